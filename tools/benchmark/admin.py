"""What the control process costs: being scraped, and restoring what the API has made."""

import json
import time
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

from .lab import Lab, Probe, Sample
from .rocewell import Appliance, Rocewell, RocewellBench, figures
from .system import MIB, Failure, cpu_seconds
from .work import Load

SCRAPE_INTERVAL = 0.1
RESTORED_VOLUMES = 1000


@dataclass(frozen=True)
class Scraped(Probe):
    """A load while /metrics is fetched. With only two cpus, the scraper too takes its time from them."""

    load: Load

    def __str__(self) -> str:
        return f"{self.load}, scraped"

    def job(self) -> Hashable:
        return self.load.job()

    def sample(self, lab: Lab) -> Sample:
        load, seconds = self.load, lab.settings.seconds
        with lab.awake(load.target) as appliance:
            assert isinstance(appliance, Appliance)
            _, control, _ = appliance.pids()
            with RocewellBench().launch(lab, appliance, load.transport, load.work, seconds) as bench:
                costs: list[float] = []
                while not costs or (bench.running() and bench.age() < lab.settings.patience):
                    before = cpu_seconds([control])
                    appliance.get("/metrics")
                    time.sleep(SCRAPE_INTERVAL - bench.age() % SCRAPE_INTERVAL)
                    costs.append(cpu_seconds([control]) - before)
                share = sum(costs) / len(costs) / SCRAPE_INTERVAL
                return figures(bench, lab) | {"control_percent": 100 * share}


@dataclass(frozen=True)
class Restore(Probe):
    """From exec until the appliance is healthy, with every volume that the API made online."""

    def __str__(self) -> str:
        return f"Rocewell: start with {RESTORED_VOLUMES:,} volumes"

    def sample(self, lab: Lab) -> Sample:
        with ExitStack() as cleanup:
            appliance = start(populated(lab), lab, cleanup)
            seconds = appliance.child.age()
            volumes = json.loads(appliance.get("/api/v1/status"))["volumes"]
        online = sum(volume["state"] == "online" for volume in volumes if volume["name"] != "bench")
        if online != RESTORED_VOLUMES:
            raise Failure(f"the appliance was healthy with {online} of {RESTORED_VOLUMES} volumes online")
        return {"start_seconds": seconds}


def start(target: Rocewell, lab: Lab, cleanup: ExitStack) -> Appliance:
    appliance = target.launch(lab, cleanup, 2 * MIB)
    appliance.child.wait_until(lambda: appliance.get("/healthz"))
    return appliance


@cache
def populated(lab: Lab) -> Rocewell:
    """An appliance whose saved state holds the volumes, and one export of them all."""
    home = lab.directory()
    (home / "data").mkdir()
    target, names = Rocewell(home=home), [f"v{number}" for number in range(RESTORED_VOLUMES)]
    with ExitStack() as cleanup:
        appliance = start(target, lab, cleanup)
        for name in names:
            appliance.post("/api/v1/volumes", name=name, backend="file", path=f"{home}/data/{name}", size=MIB)
        appliance.post("/api/v1/exports", name="restored", volumes=names, hosts="any")
    return target

"""Our target and our initiator."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Literal

from . import model
from .host import BLOCK
from .lab import HOST_NQN, NQN, Fabric, Lab, Sample, Server, Target
from .network import Link, free_port, free_ports
from .system import KIB, MIB, Child, Command
from .work import READ_PERCENT, Backend, Initiator, Load, Transport, Work

# Hugepages for a core's buffers, in the target or the initiator.
ARENA = 128 * MIB


@dataclass
class Appliance(Server):
    admin_port: int
    direct_port: int
    home: Path

    def get(self, route: str) -> bytes:
        with closing(HTTPConnection("127.0.0.1", self.admin_port, timeout=60)) as connection:
            connection.request("GET", route)
            response = connection.getresponse()
            content = response.read()
        if response.status >= 300:
            raise OSError(f"{route} gave {response.status}: {content.decode(errors='replace')}")
        return content

    def wait_until_healthy(self) -> None:
        self.child.wait_until(lambda: self.get("/healthz"))

    def pids(self) -> list[int]:
        """The supervisor, control and the dataplane."""
        self.wait_until_healthy()
        processes = json.loads(self.get("/api/v1/status"))["processes"]
        return [self.child.process.pid, processes["control"], processes["dataplane"]]


@dataclass(frozen=True)
class Rocewell(Target):
    """The appliance with one volume."""

    fabric: Fabric = "loopback"
    backend: Backend = "ram"
    write_cache: bool = False
    cores: int = 1
    link: Link = Link()  # noqa: RUF009
    idle: Literal["sleep", "spin"] = "sleep"
    # Of the cluster that has the image `rbd/bench`.
    ceph_config: Path | None = None
    tls: bool = False

    def __str__(self) -> str:
        traits = [self.fabric, self.backend, "write_cache" * self.write_cache, str(self.link)]
        traits += [
            f"{self.cores} cores" * (self.cores > 1),
            "spinning" * (self.idle == "spin"),
            "TLS" * self.tls,
        ]
        return f"Rocewell ({', '.join(filter(None, traits))})"

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        appliance = self.launch(lab, cleanup, lab.settings.volume)
        appliance.wait_until_healthy()
        prepare(lab, appliance, self.backend)
        return appliance

    def launch(self, lab: Lab, cleanup: ExitStack, volume: int) -> Appliance:
        """Starts the appliance without waiting for it."""
        address, home, cpus = self.address(lab.settings), lab.directory(), lab.settings.cpus(self.cores)
        (port, direct_port), admin_port = free_ports(address), free_port("127.0.0.1")
        if self.backend == "rbd":
            store = f'pool = "rbd"\nimage = "bench"\nceph_config = {json.dumps(str(self.ceph_config))}'
        elif self.backend == "file":
            store = f"path = {json.dumps(str(lab.written_file(cleanup)))}"
        else:
            store = f"size = {volume}"
        tls = ', tls = "required"' * self.tls
        host = f'{{ nqn = "{HOST_NQN}", tls_key_file = {json.dumps(str(lab.tls_key))} }}' * self.tls
        tcp = f'{{ protocol = "nvme-tcp", address = "{address}:{port}"{tls} }}'
        provider = f'provider = "{"verbs" if self.fabric == "verbs" else "soft"}"'
        rdma = f'{{ protocol = "nvme-rdma", address = "{address}:{port}", {provider} }}'
        direct = f'{{ protocol = "direct", address = "{address}:{direct_port}", {provider} }}'
        listeners = {"loopback": [tcp, rdma, direct], "tcp": [tcp], "verbs": [rdma]}[self.fabric]
        config = f"""
            listener = [{", ".join(listeners)}]
            export = [{{ name = "bench", volumes = ["bench"], hosts = "any" }}]
            host = [{host}]

            [dataplane]
            cores = {cpus}
            hugepages = "{"require" if lab.settings.hugepages else "off"}"
            idle = "{self.idle}"

            [[volume]]
            name = "bench"
            backend = "{self.backend}"
            block_size = {BLOCK}
            {store}
            {"write_cache = true" * self.write_cache}
        """
        command = configure(lab, home, admin_port, config)
        lab.reserve(volume * (self.backend == "ram") + ARENA * self.cores)
        control, environment = model.attach(lab, self, cleanup)
        command = [*lab.network(self.link).prefix, *command]
        # Its I/O threads and the kernel's workers would otherwise have a second cpu.
        cpu = lab.settings.target_cpu if self.backend == "file" else None
        child = cleanup.enter_context(Child(command, cpu, environment))
        return Appliance(
            child,
            address,
            port,
            admin_port,
            direct_port,
            home,
            fabric=self.fabric,
            model=control,
            tls=self.tls,
        )


def configure(lab: Lab, home: Path, admin_port: int, config: str) -> Command:
    """Writes a config that keeps its state in `home`, and gives the command that serves it."""
    path = home / "rocewell.toml"
    path.write_text(f'state_dir = "state"\nadmin = {{ listen = "127.0.0.1:{admin_port}" }}\n{config}')
    return [lab.settings.binary, "serve", "--config", path]


def prepare(lab: Lab, server: Server, backend: Backend) -> None:
    """Waits until any target serves I/O, and then writes the whole of a RAM volume."""

    def bench(*options: object) -> None:
        with start_bench(lab, server, "rdma" if server.fabric == "verbs" else "tcp", options) as child:
            child.finish(600)

    if server.model:
        server.child.wait_until(lambda: model.request(lab, server, "report"))
        if backend == "ram":
            model.fill(lab, server)
        return
    server.child.wait_until(lambda: bench("--once", "--span", BLOCK, "--depth", 1, "--timeout", 5))
    if backend == "ram":
        bench("--pattern", "write", "--size", 128 * KIB, "--depth", 16, "--once")


def start_bench(
    lab: Lab, server: Server, transport: Transport, options: Command, prefix: Sequence[str] = ()
) -> Child:
    url = f"nvme+{transport}://{server.address}:{server.port}/{NQN}"
    if transport == "direct" and isinstance(server, Appliance):
        url = f"direct://{server.address}:{server.direct_port}/bench"
    arguments = ["bench", url, *options]
    if transport != "tcp":
        arguments += ["--provider", "verbs" if server.fabric == "verbs" else "soft"]
    if server.tls:
        arguments += ["--hostnqn", HOST_NQN, "--tls-key-file", lab.tls_key]
    lab.reserve(ARENA)
    binary = lab.settings.binary
    return lab.remotely(server, binary, arguments) or Child([*prefix, binary, *arguments])


@dataclass(frozen=True)
class RocewellBench(Initiator):
    polls: bool = True

    def __str__(self) -> str:
        return "rocewell bench"

    def drive(self, lab: Lab, server: Server, load: Load) -> Sample:
        prefix, seconds = lab.network(load.target.link).prefix, load.seconds(lab.settings)
        with self.launch(lab, server, load.transport, load.work, seconds, prefix) as child:
            return figures(child, lab)

    def launch(
        self,
        lab: Lab,
        server: Server,
        transport: Transport,
        work: Work,
        seconds: float,
        prefix: Sequence[str] = (),
    ) -> Child:
        mixed = ["mixed", "--read-percent", READ_PERCENT["mixed"]]
        options = ["--pattern", *(mixed if work.direction == "mixed" else [f"rand{work.direction}"])]
        options += ["--json", "--size", work.size, "--depth", work.depth, "--seconds", seconds]
        options += ["--queues", work.queues, "--idle-queues", work.idle_queues]
        options += ["--cpu", lab.settings.initiator_cpu] if self.polls else []
        options += ["--header-digest", "--data-digest"] if work.digests else []
        return start_bench(lab, server, transport, options, prefix)


def figures(bench: Child, lab: Lab) -> Sample:
    """Waits for `rocewell bench` to end, and reads its report."""
    report = json.loads(bench.finish(lab.settings.patience))
    if not report["iops"]:
        raise bench.failure("completed no operation")
    operations = [queue["operations"] for queue in report["queues"]]
    return {
        "iops": report["iops"],
        "bytes_per_second": report["bytes_per_second"],
        "operations": sum(operations),
        "setup_us": report["setup_us"],
        "fairness": min(operations) * len(operations) / sum(operations),
        **{f"{name}_us": report["latency_us"][name] for name in ("mean", "p99", "max")},
    }

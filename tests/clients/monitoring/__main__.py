"""The metrics of an appliance under load, whose admin API is off loopback."""

import os
import subprocess
from contextlib import ExitStack

from ..appliance import wait_for
from .load import PUBLIC_IP, BusyAppliance, make_network


def check_metrics(appliance: BusyAppliance) -> None:
    wait_for("both hosts' I/O", lambda: appliance.get("/metrics").count("rocewell_connection_info{") == 2)
    wait_for("S3 requests", lambda: "rocewell_access_key_latency_seconds_sum{" in appliance.get("/metrics"))
    metrics = appliance.get("/metrics")
    assert "onerror" in metrics and "rocewell_connection_latency_seconds_bucket{" in metrics, metrics
    subprocess.run([os.environ["PROMTOOL"], "check", "metrics"], input=metrics.encode(), check=True)
    series = [line.rpartition(" ")[0] for line in metrics.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series)), "a series appears twice"
    print(f"promtool finds nothing wrong in {len(series)} series")


def main() -> None:
    with ExitStack() as stack:
        make_network()
        check_metrics(BusyAppliance(stack, PUBLIC_IP))


main()

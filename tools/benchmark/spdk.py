"""SPDK's target and initiator, from a tree that is already built."""

import json
import math
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .host import BLOCK, read_once
from .lab import NQN, Lab, Sample, Server, Settings, Target
from .network import free_port, loopback_address
from .rocewell import fill
from .system import KIB, MIB, Child, Command
from .work import Initiator, Load, Work

NO_SPDK = "SPDK_DIR is not set"
PROGRAMS = ("build/bin/nvmf_tgt", "build/bin/spdk_nvme_perf")
# Memory beside the volume.
TARGET_MEMORY, INITIATOR_MEMORY = 512 * MIB, 512 * MIB


@dataclass(frozen=True)
class Spdk(Target):
    """nvmf_tgt with one core and a malloc volume."""

    receive_pipe: bool = True
    # The transport uses the volume's own memory instead of copying through a buffer.
    zero_copy: bool = False
    in_capsule: int = 4 * KIB
    device_address: str | None = None
    # Not expected to be the best for the work in hand, so tried only on request.
    long_shot: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        traits = {
            "zcopy" if self.zero_copy else "no zcopy": True,
            "no receive pipe": not self.receive_pipe,
            f"{self.in_capsule // KIB} KiB in capsule": self.in_capsule != 4 * KIB,
        }
        return f"SPDK ({', '.join(text for text, holds in traits.items() if holds)})"

    def obstacle(self, settings: Settings) -> str | None:
        if not settings.spdk:
            return NO_SPDK
        return "needs --all-spdk-settings" if self.long_shot and not settings.all_spdk_settings else None

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        server = self.launch(lab, cleanup, lab.settings.volume)
        server.child.wait_until(lambda: read_once(server))
        fill(lab, server)
        return server

    def launch(self, lab: Lab, cleanup: ExitStack, volume: int) -> Server:
        """Starts the target without waiting for it."""
        address = self.device_address or loopback_address()
        port = free_port(address)
        config = lab.directory() / "spdk.json"
        config.write_text(json.dumps(self._config(address, port, volume)))
        options: list[object] = ["--json", config, "--cpumask", f"[{lab.settings.target_cpu}]", "--no-pci"]
        options += ["--no-rpc-server", "--disable-cpumask-locks", "--num-trace-entries", "0"]
        child = cleanup.enter_context(spawn(lab, "nvmf_tgt", options, volume + TARGET_MEMORY))
        return Server(child, address, port)

    def _config(self, address: str, port: int, volume: int) -> Any:
        def call(method: str, **parameters: object) -> Any:
            return {"method": method, "params": parameters}

        def listen(transport: str) -> Any:
            at = {"trtype": transport, "adrfam": "IPv4", "traddr": address, "trsvcid": str(port)}
            return call("nvmf_subsystem_add_listener", nqn=NQN, listen_address=at)

        # A queue of n entries holds n - 1 commands.
        queues = {"max_queue_depth": 256, "in_capsule_data_size": self.in_capsule, "zcopy": self.zero_copy}
        rdma = [call("nvmf_create_transport", trtype="RDMA", max_srq_depth=512, **queues), listen("RDMA")]
        # Each transport would claim half of the buffers; beside RDMA, TCP only fills the volume.
        caches = {"iobuf_small_cache_size": 64, "iobuf_large_cache_size": 16} if self.device_address else {}
        # Loopback copies even what is sent with MSG_ZEROCOPY, which then more than halves the read rate.
        sockets = {"enable_recv_pipe": self.receive_pipe, "enable_zerocopy_send_server": False}
        # Setting up the default pools takes minutes under emulation. These still far exceed the depth.
        pools = [call("iobuf_set_options", small_pool_count=2048, large_pool_count=128)]
        subsystems = {
            "iobuf": pools if self.device_address else [],
            "sock": [call("sock_impl_set_options", impl_name="posix", **sockets)],
            "bdev": [call("bdev_malloc_create", name="bench", num_blocks=volume // BLOCK, block_size=BLOCK)],
            "nvmf": [
                call("nvmf_create_subsystem", nqn=NQN, allow_any_host=True),
                call("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "bench"}),
                *(rdma if self.device_address else []),
                call("nvmf_create_transport", trtype="TCP", c2h_success=True, **queues, **caches),
                listen("TCP"),
            ],
        }
        return {"subsystems": [{"subsystem": name, "config": calls} for name, calls in subsystems.items()]}


@dataclass(frozen=True)
class SpdkPerf(Initiator):
    def __str__(self) -> str:
        return "spdk_nvme_perf"

    def obstacle(self, settings: Settings) -> str | None:
        return None if settings.spdk else NO_SPDK

    def drive(self, lab: Lab, server: Server, load: Load) -> Sample:
        work = load.work
        options: list[object] = ["-w", f"rand{work.direction}", "-o", work.size, "-q", work.depth]
        options += ["-t", math.ceil(lab.settings.seconds)]
        options += ["--enable-tcp-hdgst", "--enable-tcp-ddgst"] if work.digests else []
        options += ["--enable-sw-latency-tracking"] if work.depth == 1 else []
        with perf(lab, server, load.transport, options) as child:
            sample = figures(child.finish(lab.settings.patience), work)
            if not sample:
                raise child.failure("completed no operation")
            return sample


def figures(output: str, work: Work) -> Sample:
    total = re.search(r"^Total\s*:\s*([\d.]+)\s+[\d.]+\s+([\d.]+)", output, re.MULTILINE)
    if not total:
        return {}
    sample = {"iops": float(total[1]), "bytes_per_second": float(total[1]) * work.size}
    sample["mean_us"] = float(total[2])
    if tail := re.search(r"\b99\.00000% :\s*([\d.]+)us", output):
        sample["p99_us"] = float(tail[1])
    return sample


def perf(lab: Lab, server: Server, transport: str, options: Command) -> Child:
    target = f"trtype:{transport} adrfam:IPv4 traddr:{server.address} trsvcid:{server.port} subnqn:{NQN}"
    options = [*options, "-r", target, "-c", f"[{lab.settings.initiator_cpu}]"]
    return spawn(lab, "spdk_nvme_perf", options, INITIATOR_MEMORY)


def spawn(lab: Lab, program: str, options: Command, memory: int) -> Child:
    assert lab.settings.spdk
    lab.reserve(memory)
    # Hugepages come from one memfd, so that no hugetlbfs mount is needed.
    huge = ["-g", "--env-context=--in-memory"]
    pages = huge if lab.settings.hugepages else ["--no-huge", "-s", str(memory // MIB)]
    runtime = {"RUNTIME_DIRECTORY": str(lab.scratch)}
    return Child([lab.settings.spdk / "build/bin" / program, *options, *pages], environment=runtime)


def version(tree: Path) -> str:
    with Child([tree / PROGRAMS[0], "--version"]) as child:
        return child.finish(10).strip()

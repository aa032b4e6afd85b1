"""SPDK's target and initiator, from a tree that is already built."""

import json
import math
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from . import model
from .host import BLOCK
from .lab import HOST_NQN, NQN, Fabric, Lab, Sample, Server, Settings, Target
from .network import free_port
from .rocewell import RocewellBench, prepare
from .system import KIB, MIB, Child, Command, run
from .work import READ_PERCENT, Initiator, Load

NO_SPDK = "SPDK_DIR is not set"
NOT_ASKED_FOR = "needs --all-spdk-settings"
TARGET, INITIATOR = PROGRAMS = ("build/bin/nvmf_tgt", "build/bin/spdk_nvme_perf")
# What either program takes, beside a volume.
MEMORY = 512 * MIB

Device = Literal["null", "malloc", "aio", "uring"]


@dataclass(frozen=True)
class Spdk(Target):
    """nvmf_tgt with one core, one volume and one transport."""

    fabric: Fabric = "tcp"
    device: Device = "malloc"
    # For TCP: the transport uses the volume's own memory instead of copying through a buffer.
    zero_copy: bool = False
    receive_pipe: bool = True
    uring_sockets: bool = False
    in_capsule: int = 4 * KIB
    tls: bool = False
    # For RDMA.
    shared_receives: bool = False
    # Not expected to be the best for the work in hand, so tried only on request.
    long_shot: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return f"SPDK ({self.fabric}{', TLS' * self.tls}, {self.variant()})"

    def variant(self) -> str:
        traits = {
            self.device.replace("uring", "io_uring"): True,
            "zcopy": self.zero_copy,
            "no receive pipe": not self.receive_pipe,
            "io_uring sockets": self.uring_sockets,
            f"{self.in_capsule // KIB} KiB in capsule": self.in_capsule != 4 * KIB,
            "SRQ": self.shared_receives,
        }
        return ", ".join(text for text, holds in traits.items() if holds)

    def obstacle(self, settings: Settings) -> str | None:
        if not settings.spdk:
            return NO_SPDK
        return (
            NOT_ASKED_FOR if self.long_shot and not settings.all_spdk_settings else super().obstacle(settings)
        )

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        server = self.launch(lab, cleanup, lab.settings.volume)
        prepare(lab, server, "ram" if self.device == "malloc" else "file")
        return server

    def launch(self, lab: Lab, cleanup: ExitStack, volume: int) -> Server:
        """Starts the target without waiting for it."""
        address, config = self.address(lab.settings), lab.directory() / "spdk.json"
        port, is_file = free_port(address), self.device in ("aio", "uring")
        store = {"filename": str(lab.written_file(cleanup))} if is_file else {"num_blocks": volume // BLOCK}
        config.write_text(json.dumps(self._config(address, port, store, lab.tls_key)))
        options: list[object] = ["--json", config, "--cpumask", f"[{lab.settings.target_cpu}]", "--no-pci"]
        options += ["--no-rpc-server", "--disable-cpumask-locks", "--num-trace-entries", "0"]
        control, environment = model.attach(lab, self, cleanup)
        memory = MEMORY + volume * (self.device == "malloc")
        child = cleanup.enter_context(spawn(lab, TARGET, options, memory, environment))
        return Server(child, address, port, fabric=self.fabric, model=control, tls=self.tls)

    def _config(self, address: str, port: int, store: Any, tls_key: Path) -> Any:
        def call(method: str, **parameters: object) -> Any:
            return {"method": method, "params": parameters}

        if self.fabric == "verbs":
            # Enough shared buffers for the depth. The default of 4,096 would take more of the cache.
            transport = {"trtype": "RDMA", "no_srq": not self.shared_receives, "max_srq_depth": 256}
        else:
            transport = {"trtype": "TCP", "c2h_success": True, "zcopy": self.zero_copy}
        # A queue of n entries holds n - 1 commands.
        transport |= {"max_queue_depth": 256, "in_capsule_data_size": self.in_capsule}
        at = {"trtype": transport["trtype"], "adrfam": "IPv4", "traddr": address, "trsvcid": str(port)}
        sockets = "ssl" if self.tls else "uring" if self.uring_sockets else "posix"
        # Loopback copies even what is sent with MSG_ZEROCOPY, which then more than halves the read rate.
        sending: dict[str, int] = {"enable_zerocopy_send_server": not address.startswith("127.")}
        if self.tls:
            # As its other sockets have. These come with 4 KiB, and then wait for delayed ACKs.
            sending |= {"send_buf_size": 2 * MIB, "recv_buf_size": 2 * MIB}
        keyed_host = [call("nvmf_subsystem_add_host", nqn=NQN, host=HOST_NQN, psk="host")] * self.tls
        subsystems = {
            "keyring": [call("keyring_file_add_key", name="host", path=str(tls_key))] * self.tls,
            "sock": [
                call("sock_set_default_impl", impl_name=sockets),
                call(
                    "sock_impl_set_options", impl_name=sockets, enable_recv_pipe=self.receive_pipe, **sending
                ),
            ],
            "bdev": [call(f"bdev_{self.device}_create", name="bench", block_size=BLOCK, **store)],
            "nvmf": [
                call("nvmf_create_transport", **transport),
                call("nvmf_create_subsystem", nqn=NQN, allow_any_host=not self.tls),
                *keyed_host,
                call("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "bench"}),
                call("nvmf_subsystem_add_listener", nqn=NQN, listen_address=at, secure_channel=self.tls),
            ],
        }
        return {"subsystems": [{"subsystem": name, "config": calls} for name, calls in subsystems.items()]}


@dataclass(frozen=True)
class CommonHost(Initiator):
    """What drives both targets: the model NIC's host, or spdk_nvme_perf, or failing that ours."""

    def __str__(self) -> str:
        return "the common host"

    def drive(self, lab: Lab, server: Server, load: Load) -> Sample:
        if server.model:
            return model.drive(lab, server, load)
        # With TLS spdk_nvme_perf has socket buffers of 4 KiB, and no flag for more, so it would be the limit.
        if server.tls or not lab.settings.spdk:
            return RocewellBench().drive(lab, server, load)
        with perf(lab, server, load) as child:
            output = child.finish(lab.settings.patience)
            total = re.search(r"^Total\s*:\s*([\d.]+)\s+[\d.]+\s+([\d.]+)", output, re.MULTILINE)
            if not total:
                raise child.failure("completed no operation")
        iops = float(total[1])
        return {"iops": iops, "bytes_per_second": iops * load.work.size, "mean_us": float(total[2])}


def perf(lab: Lab, server: Server, load: Load) -> Child:
    assert lab.settings.spdk
    work, settings = load.work, lab.settings
    target = f"trtype:{load.transport} adrfam:IPv4 traddr:{server.address} trsvcid:{server.port} subnqn:{NQN}"
    # Each of its cores has a queue.
    cpus = ",".join(map(str, [settings.initiator_cpu, settings.target_cpu][: work.queues]))
    options: list[object] = ["-r", target, "-c", f"[{cpus}]", "-t", math.ceil(load.seconds(settings))]
    options += ["-w", "randrw", "-M", READ_PERCENT[work.direction], "-o", work.size, "-q", work.depth]
    options += ["--enable-tcp-hdgst", "--enable-tcp-ddgst"] if work.digests else []
    remote = lab.remotely(server, lab.settings.spdk / INITIATOR, [*options, *ordinary_pages(MEMORY)])
    return remote or spawn(lab, INITIATOR, options, MEMORY, {})


def ordinary_pages(memory: int) -> Command:
    return ["--no-huge", "-s", memory // MIB]


def spawn(lab: Lab, program: str, options: Command, memory: int, environment: dict[str, str]) -> Child:
    assert lab.settings.spdk
    lab.reserve(memory)
    # Hugepages come from one memfd, so that no hugetlbfs mount is needed.
    pages = ["-g", "--env-context=--in-memory"] if lab.settings.hugepages else ordinary_pages(memory)
    runtime = {"RUNTIME_DIRECTORY": str(lab.scratch)}
    return Child([lab.settings.spdk / program, *options, *pages], environment=environment | runtime)


def version(tree: Path) -> str:
    return run([tree / TARGET, "--version"]).strip()

"""Calls to the echo service beside UCX, and Arrow streams."""

import shutil
import struct
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from .lab import Lab, Probe, Sample, Settings
from .network import free_port
from .objects import CURL, ENVIRONMENT, Buckets
from .rocewell import ARENA, Appliance, Rocewell, figures
from .system import KIB, MIB, Child, run

# Of one batch: 65,536 rows, as Feather files have, of 32 bytes.
BATCH_ROWS, COLUMNS = 64 * KIB, 4


@dataclass(frozen=True)
class Calls(Probe):
    """Requests of a size with empty responses, or at depth 1 with responses of that size."""

    size: int
    depth: int

    def __str__(self) -> str:
        return f"Rocewell, rpc: {self.size} bytes, depth {self.depth}"

    def sample(self, lab: Lab) -> Sample:
        with lab.awake(Rocewell()) as server:
            assert isinstance(server, Appliance)
            lab.reserve(ARENA)
            url = f"rpc://{server.address}:{server.direct_port}"
            command: list[object] = [lab.settings.binary, "bench", url, "--json", "--depth", self.depth]
            command += ["--size", self.size, "--response-size", self.size * (self.depth == 1)]
            command += ["--seconds", lab.settings.seconds, "--cpu", lab.settings.initiator_cpu]
            with Child(command) as load:
                return figures(load, lab)


@dataclass(frozen=True)
class Ucx(Probe):
    """`ucx_perftest` on loopback TCP. Its latency is half a round trip, so it is doubled."""

    test: str
    size: int
    # About as many as it does in a second.
    iterations: int

    def __str__(self) -> str:
        return f"ucx_perftest, {self.test}: {self.size} bytes"

    def obstacle(self, settings: Settings) -> str | None:
        return None if shutil.which("ucx_perftest") else "ucx_perftest is not installed"

    def sample(self, lab: Lab) -> Sample:
        # Its server binds the wildcard.
        port, iterations = free_port("0.0.0.0"), max(10, round(self.iterations * lab.settings.seconds))
        environment = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        command: list[object] = ["ucx_perftest", "-p", port, "-t", self.test, "-s", self.size]
        command += ["-n", iterations, "-w", iterations // 10, "-f", "-v"]
        with ExitStack() as cleanup:
            server = cleanup.enter_context(Child(command, lab.settings.target_cpu, environment))
            server.wait_until(lambda: require_listener(port))
            client = cleanup.enter_context(
                Child([*command, "127.0.0.1"], lab.settings.initiator_cpu, environment)
            )
            # The iterations; the typical, recent and overall latency; then the bandwidths and the rates.
            fields = client.finish(lab.settings.patience).splitlines()[-1].split(",")
        latency, rate = float(fields[3]), float(fields[-1])
        return {"mean_us": 2 * latency, "iops": rate, "bytes_per_second": rate * self.size}


def require_listener(port: int) -> None:
    """Without connecting: the server takes only one client."""
    if f":{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
        raise ConnectionRefusedError(port)


@dataclass(frozen=True)
class ArrowStream(Probe):
    """One table as large as a volume, in the page cache, streamed again and again."""

    is_lent: bool

    def __str__(self) -> str:
        return f"Rocewell, arrow: {'lent' if self.is_lent else 'inline'} bodies"

    def sample(self, lab: Lab) -> Sample:
        with lab.awake(Buckets()) as server:
            assert isinstance(server, Appliance)
            if not (stored := server.home / "table").exists():
                write_table(stored, lab.settings.volume)
                url = f"http://{server.address}:{server.port}/bench/table"
                run([*CURL, "--upload-file", stored, url], 600)
                stored.write_bytes(b"")
            lab.reserve(ARENA)
            url = f"arrow://{server.address}:{server.direct_port}/bench/table"
            command: list[object] = [lab.settings.binary, "bench", url, "--json", "--memory", 32 * MIB]
            command += ["--cpu", lab.settings.initiator_cpu, *["--lent"] * self.is_lent]
            with Child([*command, "--once"], environment=ENVIRONMENT) as warming:
                warming.finish(3600)
            with Child([*command, "--seconds", lab.settings.seconds], environment=ENVIRONMENT) as load:
                return figures(load, lab)


def message(kind: int, body_length: int, table: bytes, table_start: int) -> bytes:
    """An IPC message without its body: a FlatBuffers `Message`, and then the table that it is about."""
    root = struct.pack("<I6H", 16, 12, 24, 4, 6, 8, 16)
    root += struct.pack("<ihBxI4xq", 12, 4, kind, 16 + table_start, body_length)
    return struct.pack("<iI", -1, len(root + table)) + root + table


def write_table(path: Path, size: int) -> None:
    """An IPC stream of columns of 64-bit integers. It has only the fields that splitting it takes."""
    column = 8 * BATCH_ROWS
    buffers = b"".join(
        struct.pack("<4q", index * column, 0, index * column, column) for index in range(COLUMNS)
    )
    batch = struct.pack("<5H2xiII", 10, 8, 0, 0, 4, 12, 4, 2 * COLUMNS) + buffers
    body = bytes(range(256)) * (COLUMNS * column // 256)
    with path.open("wb") as file:
        file.write(message(1, 0, struct.pack("<2Hi", 4, 4, 4), 4))
        for _ in range(size // len(body)):
            file.write(message(3, len(body), batch, 12) + body)
        file.write(struct.pack("<iI", -1, 0))

"""Child processes, hugepages and kernel settings, each undone when its `with` block ends."""

import ctypes
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
REPOSITORY = Path(__file__).resolve().parents[2]
LIBC = ctypes.CDLL(None, use_errno=True)
PR_SET_PDEATHSIG = 1

Command = Sequence[object]


class Failure(Exception):
    """Something that was to be measured did not work; the message says why."""


class Child:
    """A process with a process group of its own, which does not outlive the benchmark."""

    def __init__(
        self, command: Command, cpu: int | None = None, environment: Mapping[str, str] | None = None
    ) -> None:
        def prepare() -> None:
            LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if cpu is not None:
                os.sched_setaffinity(0, {cpu})

        self.command = [str(word) for word in command]
        self.output, self.errors = os.memfd_create("output"), os.memfd_create("errors")
        self.started = time.monotonic()
        try:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.errors,
                env={**os.environ, **(environment or {})},
                process_group=0,
                preexec_fn=prepare,
            )
        except OSError as error:
            raise Failure(f"cannot run {self.command[0]}: {error.strerror}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        os.close(self.output)
        os.close(self.errors)

    def running(self) -> bool:
        return self.process.poll() is None

    def age(self) -> float:
        return time.monotonic() - self.started

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self, patience: float = 30) -> None:
        """Asks the process to end, and kills whatever is left of its group."""
        if self.process.returncode is not None:
            return
        self.send(signal.SIGCONT)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.send(signal.SIGKILL)
        self.process.wait()

    def finish(self, timeout: float) -> str:
        """Waits for a successful exit, and returns the standard output."""
        try:
            status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise self.failure(f"still ran after {timeout:g} s") from None
        if status:
            raise self.failure(f"exited with status {status}")
        return contents(self.output)

    def wait_until(self, ready: Callable[[], object], timeout: float = 60) -> None:
        """Calls `ready` until it stops failing."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                ready()
                return
            except (OSError, Failure) as error:
                if not self.running():
                    raise self.failure(f"exited with status {self.process.returncode}") from None
                if time.monotonic() > deadline:
                    raise self.failure(f"was not ready after {timeout:g} s ({error})") from None
                time.sleep(0.001)

    def failure(self, what: str) -> Failure:
        lines = (contents(self.errors) or contents(self.output)).splitlines()[-10:]
        return Failure("\n    ".join([f"`{shlex.join(self.command)}` {what}", *lines]))


def contents(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def run(command: Command, timeout: float = 60, cpu: int | None = None) -> str:
    with Child(command, cpu) as child:
        return child.finish(timeout)


@contextmanager
def scratch_directory(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=parent) as path:
        yield Path(path)


@contextmanager
def sysctl(name: str, value: int) -> Iterator[None]:
    path = Path("/proc/sys", *name.split("."))
    old = path.read_text()
    path.write_text(str(value))
    try:
        yield
    finally:
        path.write_text(old)


def meminfo(field: str) -> int:
    """A field of /proc/meminfo in its own unit, or 0 if the kernel has none."""
    found = re.search(rf"^{field}:\s+(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


class Hugepages:
    """Grows the kernel's pool as targets start, and takes back what it added."""

    POOL = Path("/proc/sys/vm/nr_hugepages")

    def __init__(self) -> None:
        self.added = 0

    @classmethod
    def available(cls) -> bool:
        return os.access(cls.POOL, os.W_OK) and meminfo("Hugepagesize") > 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.added:
            self._grow(-self.added)

    def keep_free(self, size: int) -> None:
        wanted = -(-size // (meminfo("Hugepagesize") * KIB))
        for _ in range(10):  # The kernel compacts memory further on each attempt.
            # A count that has fallen below zero shows as a huge one.
            reserved = max(0, ctypes.c_long(meminfo("HugePages_Rsvd")).value)
            short = wanted - meminfo("HugePages_Free") + reserved
            if short <= 0:
                return
            self._grow(short)
        raise Failure(f"cannot reserve {size // MIB} MiB of hugepages; free memory or pass --no-hugepages")

    def _grow(self, pages: int) -> None:
        before = int(self.POOL.read_text())
        self.POOL.write_text(str(max(0, before + pages)))
        self.added += int(self.POOL.read_text()) - before


def cpu_seconds(pids: Sequence[int]) -> float:
    """Processor time used so far, read from the clock that clock_getcpuclockid(3) names."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def resident_bytes(pids: Sequence[int]) -> int:
    """Memory in use, hugepages included. Ordinary pages that processes share are counted once."""
    totals = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    sizes = re.findall(r"^(?:Pss|Shared_Hugetlb|Private_Hugetlb): +(\d+) kB", totals, re.MULTILINE)
    return sum(map(int, sizes)) * KIB

"""A second machine, on which the initiators run."""

import shlex
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from .system import Child, Command, Failure, run


@dataclass(frozen=True)
class Remote:
    # The words that go before a command for that machine's shell.
    shell: tuple[str, ...]
    # Of this machine, where that one reaches the targets.
    address: str


class Session:
    """A directory on that machine, with copies of the programs that have been asked for."""

    def __init__(self, remote: Remote, cleanup: ExitStack) -> None:
        self.shell = remote.shell
        self.directory = run([*self.shell, "mktemp -d /var/tmp/rocewell-bench.XXXXXX"]).splitlines()[-1]
        self.copies: dict[Path, str] = {}
        cleanup.callback(self._remove)

    def start(self, program: Path, arguments: Command, limit_seconds: float) -> Child:
        """Ending ssh does not end the far process, so that has a limit of its own."""
        command = ["timeout", "-s", "KILL", limit_seconds, "env", f"RUNTIME_DIRECTORY={self.directory}"]
        return Child([*self.shell, shlex.join(map(str, [*command, self.copy(program), *arguments]))])

    def copy(self, program: Path) -> str:
        if program not in self.copies:
            copy = f"{self.directory}/{len(self.copies)}-{program.name}"
            script = f"cat >{shlex.quote(copy)} && chmod +x {shlex.quote(copy)}"
            with program.open("rb") as content:
                if subprocess.run([*self.shell, script], stdin=content, timeout=600, check=False).returncode:
                    raise Failure(f"cannot copy {program} to the initiator's machine")
            self.copies[program] = copy
        return self.copies[program]

    def _remove(self) -> None:
        with suppress(Failure):
            run([*self.shell, shlex.join(["rm", "-r", self.directory])])

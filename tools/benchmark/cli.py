"""The command line."""

import argparse
import json
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path

from . import report, spdk
from .lab import Settings
from .publish import publish
from .record import Record
from .results import Row
from .rows import all_rows
from .schedule import measure, say
from .system import KIB, MIB, REPOSITORY, Failure, Hugepages, meminfo, run

DESCRIPTION = """\
Measures Rocewell, SPDK and bare sockets in turn, one core each side, and prints each figure beside
its target. It needs an otherwise idle machine. SPDK_DIR names an SPDK tree that is already built;
without it SPDK is left out."""

EPILOG = """\
As root it also runs the rows that need a network namespace or the guest, reserves hugepages, and
lowers the machine's net.core.rmem_max and wmem_max during each stock-buffer sample; it undoes all that.
The exit status is 1 if anything failed to run, and does not depend on whether targets are met."""


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tools/bench", description=DESCRIPTION, epilog=EPILOG)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="keys, their beginnings or glob patterns (default: all)")
    add("--list", action="store_true", help="list the chosen rows and exit")
    add("--skip", action="append", default=[], metavar="ROW", help="leave these rows out; may be repeated")
    add("--rounds", type=int, default=5, metavar="N", help="samples of each contender (default: 5)")
    add("--seconds", type=float, default=1, metavar="S", help="length of a sample (default: 1)")
    add("--binary", type=Path, metavar="FILE", help="the rocewell to measure (default: build the release)")
    add("--cpus", type=int, nargs=2, default=[0, 1], metavar=("TARGET", "INITIATOR"), help="default: 0 1")
    add("--volume", type=int, default=1024, metavar="MIB", help="size of each volume (default: 1024)")
    add("--no-hugepages", action="store_true", help="ordinary pages for everyone, as without root")
    add("--all-spdk-settings", action="store_true", help="also try those that are not expected to win")
    output = REPOSITORY / "target/bench"
    add("--output", type=Path, default=output, metavar="DIR", help="for results.json and the file volumes")
    publishing = "run nothing: write these results into the manual and the README"
    add("--publish", type=Path, nargs="+", metavar="FILE", help=publishing)
    return parser


def choose(wanted: list[str], skipped: list[str]) -> list[Row]:
    def matching(patterns: list[str]) -> set[str]:
        keys: set[str] = set()
        for pattern in patterns:
            found = {row.key for row in rows if fnmatchcase(row.key, f"{pattern}*")}
            if not found:
                raise Failure(f"no row matches '{pattern}'; see --list")
            keys |= found
        return keys

    rows = all_rows()
    keys = matching(wanted or [""]) - matching(skipped)
    if not keys:
        raise Failure("--skip leaves no row")
    return [row for row in rows if row.key in keys]


def spdk_tree() -> Path | None:
    if not os.environ.get("SPDK_DIR"):
        say(f"{spdk.NO_SPDK}, so SPDK is left out.")
        return None
    tree = Path(os.environ["SPDK_DIR"]).resolve()
    for program in spdk.PROGRAMS:
        if not os.access(tree / program, os.X_OK):
            raise Failure(f"SPDK_DIR is not a built SPDK tree: there is no {tree / program}")
    return tree


def build_release() -> Path:
    command = ["cargo", "build", "--release", "--bin", "rocewell", "--message-format=json-render-diagnostics"]
    build = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True, check=False)
    if build.returncode:
        raise Failure("the release build failed")
    messages = map(json.loads, build.stdout.splitlines())
    return Path([message["executable"] for message in messages if message.get("executable")][-1])


def settle(options: argparse.Namespace) -> Settings:
    if options.rounds < 1 or not 0.05 <= options.seconds <= 3600 or options.volume < 16:
        raise Failure("--rounds must be at least 1, --seconds from 0.05 to 3600 and --volume at least 16")
    allowed = os.sched_getaffinity(0)
    if len(allowed.intersection(options.cpus)) != 2:
        raise Failure(f"--cpus must be two different cpus out of {sorted(allowed)}")
    if options.binary and not (options.binary.is_file() and os.access(options.binary, os.X_OK)):
        raise Failure(f"--binary {options.binary} is not a program")
    tree = spdk_tree()
    return Settings(
        binary=(options.binary or build_release()).resolve(),
        spdk=tree,
        rounds=options.rounds,
        seconds=options.seconds,
        hugepages=Hugepages.available() and not options.no_hugepages,
        volume=options.volume * MIB,
        target_cpu=options.cpus[0],
        initiator_cpu=options.cpus[1],
        all_spdk_settings=options.all_spdk_settings,
    )


def describe(settings: Settings, options: argparse.Namespace) -> dict[str, str]:
    processors, kernel = Path("/proc/cpuinfo").read_text(), platform.release().split("-")[0]
    model = re.search(r"^model name\s*: (.*)", processors, re.MULTILINE)
    processor = model[1] if model else platform.machine()
    memory = meminfo("MemTotal") * KIB // MIB
    virtual = " (a virtual machine)" * (" hypervisor" in processors)
    choices = [*options.rows, *(f"--skip={pattern}" for pattern in options.skip)]
    choices += ["--all-spdk-settings"] * options.all_spdk_settings
    return {
        "Command": shlex.join(["tools/bench", *choices]),
        "Date": f"{date.today()}, starting at a load average of {os.getloadavg()[0]:.2f}",
        "Machine": f"{processor}{virtual}, {os.cpu_count()} cpus, {memory:,} MiB, Linux {kernel}",
        "Rocewell": run([settings.binary, "--version"]).strip(),
        "SPDK": spdk.version(settings.spdk) if settings.spdk else f"left out ({spdk.NO_SPDK})",
        "Method": f"{settings.rounds} interleaved rounds of {settings.seconds:g} s on loopback, no RDMA NIC; "
        f"target on cpu {settings.target_cpu}, initiator on cpu {settings.initiator_cpu}; random I/O on "
        f"{settings.volume // MIB:,} MiB, filled first; {'' if settings.hugepages else 'no '}hugepages",
    }


def benchmark(options: argparse.Namespace) -> int:
    if options.publish:
        written = publish([Record.load(path) for path in options.publish], REPOSITORY)
        print(f"Wrote {', '.join(written)}")
        return 0
    rows = choose(options.rows, options.skip)
    if options.list:
        print("\n".join(f"{row.key:32}{row.title}" for row in rows))
        return 0
    settings = settle(options)
    setup = describe(settings, options)
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    probes = [probe for row in rows for probe in row.probes()]
    record, path = Record(setup, rows, measure(probes, settings, output)), output / "results.json"
    record.save(path)
    print(report.text(record.results(), setup))
    print(f"To put this in the manual: tools/bench --publish {shlex.quote(str(path))}")
    return int(any(taken.failure for taken in record.series.values()))


def interrupt(number: int, _: object) -> None:
    """Unwinds through every clean-up, which a second signal must not cut short."""
    for other in STOP_SIGNALS:
        signal.signal(other, lambda *_: None)
    say("Cleaning up.")
    sys.exit(128 + number)


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> int:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)
    try:
        return benchmark(parser().parse_args())
    except (Failure, OSError) as error:
        say(f"tools/bench: {error}")
        return 1

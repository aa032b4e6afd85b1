"""The command line."""

import argparse
import ipaddress
import json
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import date, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from . import publish, report, spdk, xfs
from .chart import chart
from .groups import GROUPS, all_rows
from .lab import Settings
from .network import free_port
from .record import Record, Setup
from .remote import Remote
from .rows import published_rows
from .schedule import Series, measure, say
from .system import KIB, MIB, REPOSITORY, Failure, Hugepages, meminfo, run

DESCRIPTION = """\
Measures Rocewell and its peers in interleaved rounds, and prints each ratio with its interval. It needs
an otherwise idle machine. SPDK_DIR names an SPDK tree that is already built; without it SPDK is left out."""

EPILOG = f"""\
As root it reserves hugepages, and lowers the machine's net.core.rmem_max and wmem_max during each sample
of the `buffer` rows; it undoes both. The exit status is 1 if a contender could not be measured.
Each of these groups of rows is published as a run of its own: {", ".join(it.name for it in GROUPS)}."""


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tools/bench", description=DESCRIPTION, epilog=EPILOG)
    add, default = parser.add_argument, " (default: %(default)s)"
    add(
        "rows",
        nargs="*",
        metavar="ROW",
        help="keys, their beginnings or patterns (default: the published rows)",
    )
    add("--all", action="store_true", help="every row, published or not")
    add("--list", action="store_true", help="list the chosen rows and exit")
    add("--rounds", type=int, default=publish.ROUNDS, metavar="N", help="samples of each contender" + default)
    add("--seconds", type=float, default=publish.SECONDS, metavar="S", help="length of a sample" + default)
    add("--volume", type=int, default=publish.VOLUME_MIB, metavar="MIB", help="size of a volume" + default)
    add("--binary", type=Path, metavar="FILE", help="the rocewell to measure (default: build the release)")
    add("--before", type=Path, metavar="FILE", help="another rocewell, as one more peer in each row")
    add(
        "--python",
        type=Path,
        metavar="FILE",
        help="for `clients` (default: build the package)",
    )
    add("--cpus", type=int, nargs=2, default=[0, 1], metavar=("TARGET", "INITIATOR"), help="default: 0 1")
    add("--no-hugepages", action="store_true", help="ordinary pages for everyone, as without root")
    add("--all-spdk-settings", action="store_true", help="also try those that are not expected to win")
    add("--initiator", metavar="USER@HOST", help="run the initiators on that machine; needs --address")
    add("--address", type=ipaddress.IPv4Address, metavar="IP", help="of this machine's NIC, for --initiator")
    add("--ssh", default="ssh -o BatchMode=yes", metavar="COMMAND", help="how to reach it" + default)
    output = REPOSITORY / "target/bench"
    add("--output", type=Path, default=output, metavar="DIR", help="for the results and the file volumes")
    pools = "on XFS or btrfs, for the `snapshots` rows (default: make an XFS in a file, which needs root)"
    add("--pools", type=Path, metavar="DIR", help=pools)
    add("--show", type=Path, metavar="FILE", help="run nothing: print the table of a run, finished or not")
    publishing = "run nothing: write one whole default run, or one of a group, into the manual"
    add("--publish", type=Path, metavar="FILE", help=publishing)
    return parser


def choose(options: argparse.Namespace) -> list[str]:
    keys = [row.key for row in (all_rows() if options.rows or options.all else published_rows())]
    for pattern in options.rows:
        if not any(fnmatchcase(key, f"{pattern}*") for key in keys):
            raise Failure(f"no row matches '{pattern}'; see --all --list")
    return [key for key in keys if any(fnmatchcase(key, f"{pattern}*") for pattern in options.rows or [""])]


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


def second_machine(options: argparse.Namespace) -> Remote | None:
    if not options.initiator and not options.address:
        return None
    if not options.initiator or not options.address:
        raise Failure("--initiator and --address go together")
    try:
        free_port(str(options.address))
    except OSError as error:
        raise Failure(f"--address {options.address} is not an address of this machine") from error
    return Remote((*shlex.split(options.ssh), options.initiator), str(options.address))


def settle(options: argparse.Namespace) -> Settings:
    if options.rounds < 1 or not 0.05 <= options.seconds <= 3600 or options.volume < 16:
        raise Failure("--rounds must be at least 1, --seconds from 0.05 to 3600 and --volume at least 16")
    allowed = os.sched_getaffinity(0)
    if len(allowed.intersection(options.cpus)) != 2:
        raise Failure(f"--cpus must be two different cpus out of {sorted(allowed)}")
    for binary in filter(None, [options.binary, options.before, options.python]):
        if not (binary.is_file() and os.access(binary, os.X_OK)):
            raise Failure(f"{binary} is not a program")
    if options.pools and not options.pools.is_dir():
        raise Failure(f"--pools {options.pools} is not a directory")
    return Settings(
        pools=options.pools and options.pools.resolve(),
        # Resolving its link would leave its virtual environment.
        python=options.python and options.python.absolute(),
        remote=second_machine(options),
        spdk=spdk_tree(),
        binary=(options.binary or build_release()).resolve(),
        before=options.before and options.before.resolve(),
        rounds=options.rounds,
        seconds=options.seconds,
        hugepages=Hugepages.available() and not options.no_hugepages,
        volume=options.volume * MIB,
        target_cpu=options.cpus[0],
        initiator_cpu=options.cpus[1],
        all_spdk_settings=options.all_spdk_settings,
    )


def clean_commit() -> str | None:
    git = ["git", "-C", REPOSITORY]
    with suppress(Failure):
        if not run([*git, "status", "--porcelain", "--untracked-files=no"]):
            return run([*git, "rev-parse", "--short", "HEAD"]).strip()
    return None


def describe(settings: Settings, output: Path, commit: str | None) -> Setup:
    processors, kernel = Path("/proc/cpuinfo").read_text(), platform.release().split("-")[0]
    model = re.search(r"^model name\s*: (.*)", processors, re.MULTILINE)
    processor = model[1] if model else platform.machine()
    memory = meminfo("MemTotal") * KIB // MIB
    virtual = " (a virtual machine)" * (" hypervisor" in processors)
    filesystem, pools = (
        run(["df", "--output=fstype", path]).split()[-1] for path in (output, settings.pools or output)
    )
    return Setup(
        date=str(date.today()),
        machine=f"{processor}{virtual}, {os.cpu_count()} CPUs, {memory:,} MiB, Linux {kernel}",
        rocewell=run([settings.binary, "--version"]).strip(),
        commit=commit,
        spdk=spdk.version(settings.spdk) if settings.spdk else None,
        ceph=f"Ceph {run(['rbd', '--version']).split()[2]}" if shutil.which("rbd") else None,
        filesystem=filesystem,
        pools=pools if settings.pools else f"{xfs.DESCRIPTION}, whose image is on {filesystem}",
        rounds=settings.rounds,
        seconds=settings.seconds,
        volume_mib=settings.volume // MIB,
        hugepages=settings.hugepages,
        is_remote=bool(settings.remote),
        has_before=bool(settings.before),
    )


def benchmark(options: argparse.Namespace) -> int:
    settings, output = settle(options), options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    setup = describe(settings, output, None if options.binary or options.python else clean_commit())
    rows = setup.rows(choose(options))
    series = {probe: Series(obstacle=probe.obstacle(settings)) for row in rows for probe in row.probes()}
    record, path = Record(setup, rows, series), output / f"{datetime.now():%Y%m%d-%H%M%S}.json"
    objections = publish.objections(record)
    say(
        f"This run cannot be published: {'; '.join(objections)}."
        if objections
        else "This run can be published."
    )
    say(f"Each sample is saved in {path}")
    record.save(path)
    measure(series, settings, output, lambda: record.save(path))
    print(report.text(record))
    path.with_suffix(".svg").write_text(chart(record.comparisons()), encoding="utf-8")
    say(f"The samples are in {path}, and the chart is beside them.")
    return int(any(taken.is_abandoned for taken in series.values()))


def act(options: argparse.Namespace) -> int:
    keys = choose(options)
    if options.publish:
        print(f"Wrote {', '.join(publish.publish(Record.load(options.publish), REPOSITORY))}")
    elif options.show:
        print(report.text(Record.load(options.show)))
    elif options.list:
        print("\n".join(f"{row.key:26}{row.group}: {row.title}" for row in all_rows() if row.key in keys))
    else:
        return benchmark(options)
    return 0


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
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, interrupt)
    try:
        return act(parser().parse_args())
    except (Failure, OSError) as error:
        say(f"tools/bench: {error}")
        return 1

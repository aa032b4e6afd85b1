"""The results file: every sample of a run, from which its table is worked out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from .groups import all_rows
from .lab import Before, Probe
from .results import Comparison, Peer, Row, compare
from .schedule import Series
from .system import MIB, Failure

VERSION = 2


@dataclass(frozen=True)
class Setup:
    date: str
    machine: str
    rocewell: str
    # What the tool built. None if the tree had changes, or if it was given a binary.
    commit: str | None
    spdk: str | None
    ceph: str | None
    filesystem: str
    rounds: int
    seconds: float
    volume_mib: int
    hugepages: bool
    is_remote: bool = False
    has_before: bool = False
    # Where the pools were, if there were any.
    pools: str | None = None

    def rows(self, keys: Sequence[str]) -> list[Row]:
        known = {row.key: row for row in all_rows(self.is_remote, self.volume_mib * MIB)}
        rows = [known[key] for key in keys]
        # Rows that ask for the other build have it to themselves, as it may lack what the rest measure.
        if not self.has_before or any(isinstance(it, Before) for row in rows for it in row.probes()):
            return rows
        return [replace(row, peers=[Peer("Before", [Before(row.ours)]), *row.peers]) for row in rows]


@dataclass(frozen=True)
class Record:
    setup: Setup
    rows: Sequence[Row]
    series: Mapping[Probe, Series]

    def comparisons(self) -> list[Comparison]:
        return [comparison for row in self.rows for comparison in compare(row, self.series)]

    def json(self) -> str:
        head = {"version": VERSION, "setup": asdict(self.setup), "rows": [row.key for row in self.rows]}
        lines = [f"{json.dumps(str(probe))}: {json.dumps(asdict(it))}" for probe, it in self.series.items()]
        return json.dumps(head)[:-1] + ', "probes": {\n' + ",\n".join(lines) + "\n}}\n"

    def save(self, path: Path) -> None:
        """The file is whole at every moment."""
        draft = path.with_suffix(".new")
        draft.write_text(self.json())
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != VERSION:
                raise Failure(f"{path} has format version {document['version']}, not {VERSION}")
            setup, probes = Setup(**document["setup"]), document["probes"]
            rows = setup.rows(document["rows"])
            return cls(setup, rows, {it: Series(**probes[str(it)]) for row in rows for it in row.probes()})
        except (ValueError, KeyError, TypeError) as error:
            raise Failure(f"{path} is not a results file of this tools/bench: {error!r}") from error

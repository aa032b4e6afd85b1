"""The results file: every sample of a run, from which its verdicts are worked out again."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from .lab import Probe
from .results import Result, Row, judge
from .rows import all_rows
from .schedule import Series
from .system import Failure

VERSION = 1


@dataclass(frozen=True)
class Record:
    setup: Mapping[str, str]
    rows: Sequence[Row]
    series: Mapping[Probe, Series]

    def results(self) -> list[Result]:
        return [judge(row, self.series) for row in self.rows]

    def save(self, path: Path) -> None:
        probes = {str(probe): asdict(taken) for probe, taken in self.series.items()}
        keys = [row.key for row in self.rows]
        document = {"version": VERSION, "setup": self.setup, "rows": keys, "probes": probes}
        path.write_text(json.dumps(document, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        known = {row.key: row for row in all_rows()}
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != VERSION:
                raise Failure(f"{path} has format version {document['version']}, not {VERSION}")
            rows = [known[key] for key in document["rows"]]
            probes = document["probes"]
            series = {probe: Series(**probes[str(probe)]) for row in rows for probe in row.probes()}
            return cls(document["setup"], rows, series)
        except (ValueError, KeyError, TypeError) as error:
            raise Failure(f"{path} is not a results file of this tools/bench: {error!r}") from error

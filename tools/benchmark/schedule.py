"""Takes the samples: every probe once a round, so that the machine's moods fall on all alike."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from .lab import Lab, Probe, Sample, Settings
from .system import Failure, scratch_directory


@dataclass
class Series:
    samples: list[Sample] = field(default_factory=list)
    obstacle: str | None = None
    failure: str | None = None


def measure(probes: Sequence[Probe], settings: Settings, parent: Path | None) -> dict[Probe, Series]:
    """A probe that fails is not tried again; the others go on. Scratch files go under `parent`."""
    series = {probe: Series(obstacle=probe.obstacle(settings)) for probe in probes}
    jobs = [probe.job() for probe in series]
    order = sorted(series, key=lambda probe: jobs.index(probe.job()))
    start = time.monotonic()
    with ExitStack() as cleanup:
        lab = Lab(settings, cleanup.enter_context(scratch_directory(parent)), cleanup)
        for done in range(settings.rounds):
            due = [
                probe
                for probe in order
                if not (series[probe].obstacle or series[probe].failure)
                and done < probe.samples_wanted(settings)
            ]
            # Turning round each time, nobody always follows the same neighbour.
            for probe in reversed(due) if done % 2 else due:
                say(f"[{time.monotonic() - start:4.0f} s] round {done + 1}/{settings.rounds}: {probe}")
                try:
                    series[probe].samples.append(probe.sample(lab))
                except Exception as error:  # Even a report that does not parse must not cost the whole run.
                    series[probe].failure = str(error) if isinstance(error, Failure) else repr(error)
                    say(f"failed: {series[probe].failure}")
    return series


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)

"""Takes the samples: every probe once a round, so that the machine's changes of speed fall on all alike."""

import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from .lab import Lab, Probe, Sample, Settings
from .system import Failure, scratch_directory

ATTEMPTS = 3


@dataclass
class Series:
    # One for each round.
    samples: list[Sample] = field(default_factory=list)
    obstacle: str | None = None
    # Of the attempts that gave no figure. One that gave a figure is never repeated.
    errors: list[str] = field(default_factory=list)
    is_abandoned: bool = False


def measure(
    series: Mapping[Probe, Series], settings: Settings, parent: Path, save: Callable[[], None]
) -> None:
    """Samples in the order of `series`, and saves after each sample. Scratch files go under `parent`."""
    start = time.monotonic()
    for is_last in sorted({probe.is_last() for probe in series}):
        with ExitStack() as cleanup:
            lab = Lab(settings, cleanup.enter_context(scratch_directory(parent)), cleanup)
            for done in range(settings.rounds):
                due = [
                    probe
                    for probe, taken in series.items()
                    if probe.is_last() == is_last and done < probe.samples_wanted(settings)
                    if not (taken.obstacle or taken.is_abandoned)
                ]
                # Turning round each time, nobody always follows the same neighbour.
                for probe in reversed(due) if done % 2 else due:
                    say(f"[{time.monotonic() - start:4.0f} s] round {done + 1}/{settings.rounds}: {probe}")
                    take(probe, series[probe], lab)
                    save()


def take(probe: Probe, series: Series, lab: Lab) -> None:
    for _ in range(ATTEMPTS):
        try:
            series.samples.append(probe.sample(lab))
            return
        except Exception as error:  # Even a report that does not parse must not cost the whole run.
            series.errors.append(str(error) if isinstance(error, Failure) else describe(error))
            say(f"FAILED: {series.errors[-1]}")
    series.is_abandoned = True


def describe(error: Exception) -> str:
    return "\n".join([repr(error), *traceback.format_tb(error.__traceback__)[-3:]])


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)

"""Every row, and the groups of them that are run and published apart from the default ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .clients import client_rows
from .limits import limit_rows
from .minio import object_rows
from .results import Row
from .rows import published_rows, unpublished_rows
from .snapshots import snapshot_rows
from .system import GIB
from .tls import tls_rows


@dataclass(frozen=True)
class Group:
    """`tools/bench NAME` runs it, as its keys begin so. The page has its place, `<!-- bench:NAME -->`."""

    name: str
    # For volumes of a given size.
    rows: Callable[[int], list[Row]]
    # What the note under its table says of the run, in the fields of `report.conditions`.
    conditions: str
    has_spdk: bool = False

    @property
    def samples(self) -> str:
        return f"docs/reference/performance-{self.name}.json"


GROUPS = (
    Group("snapshots", snapshot_rows, "Loads last {brief}, and the pools are on {pools}."),
    Group(
        "tls",
        lambda _: tls_rows(),
        "Loads last {brief}. Volumes have {volume}, and the targets have {pages}.",
        has_spdk=True,
    ),
    Group(
        "objects",
        object_rows,
        "Loads last {brief}, a copy has at most three rounds, and both servers' files are on {filesystem}.",
    ),
    Group(
        "limits",
        lambda _: limit_rows(),
        "A rate is measured for two and a half times {seconds}, in three rounds, and a neighbour for "
        "{brief}. The targets have {pages}.",
    ),
    Group(
        "clients",
        lambda _: client_rows(),
        "Samples last {seconds}, and those of the model {brief}. The appliance has {pages}.",
    ),
)


def group_of(rows: Sequence[Row]) -> Group | None:
    """The group that has all of these."""
    return next((it for it in GROUPS if all(row.key.startswith(f"{it.name}-") for row in rows)), None)


def all_rows(is_remote: bool = False, volume: int = GIB) -> list[Row]:
    apart = (row for group in GROUPS for row in group.rows(volume))
    return [*published_rows(is_remote), *unpublished_rows(is_remote), *apart]

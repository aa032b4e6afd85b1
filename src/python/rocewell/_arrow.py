"""Tables."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from . import _native
from ._connection import Connection
from ._types import Provider

# The appliance ends a stream that nobody reads. One that has waited longer than this is opened again.
_FRESH_SECONDS = 1.0


class ArrowStream:
    """A table for any library that takes `__arrow_c_stream__`, such as pyarrow, polars or DuckDB.

    Each use reads it from its start, in whichever process that is. `rocewell.arrow` makes one.
    """

    transport: Literal["rdma"] = "rdma"
    """A stream has no other."""

    def __init__(self, url: str, connection: Connection[tuple[_native.Stream, float]]) -> None:
        self.url, self._connection = url, connection
        self.transport_detail = connection.get()[0].transport
        """For people: the provider and its device."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """A capsule with an `ArrowArrayStream`. Its schema is the table's, whichever is requested."""
        stream, opened_at = self._connection.take() or (None, 0.0)
        if stream is None or time.monotonic() - opened_at > _FRESH_SECONDS:
            # The old one gives its quota back first.
            del stream
            stream, _ = self._connection.connect()
        return stream.export()

    def __repr__(self) -> str:
        return f"rocewell.arrow({self.url!r})"


def arrow(
    url: str,
    *,
    columns: Sequence[str] | None = None,
    shard: tuple[int, int] | None = None,
    access_key: str | None = None,
    secret_key: str | None = None,
    timeout: float = 60.0,
    memory: int = 256 << 20,
    provider: Provider = "auto",
    source: str | None = None,
) -> ArrowStream:
    """Opens a Parquet or Arrow IPC object as a stream of record batches.

    Args:
        url: `arrow://IP:PORT/BUCKET/KEY`, with a `direct` listener's address.
        columns: The names of those to read, in the order wanted. By default all.
        shard: `(rank, count)`, to read only that share of the rows. Ranks start at 0.
        access_key, secret_key: By default `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`.
        timeout: Seconds to wait for the appliance's next message.
        memory: Bytes to receive batches in. Half of it should hold the largest. The table may be larger.
        provider: What speaks RoCE: an RDMA NIC (`verbs`), UDP sockets (`soft`), or a NIC if there is one.
        source: The local IP address. By default the route's.
    """
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}], not one string")
    connect = partial(
        _connect,
        url,
        columns,
        shard,
        memory,
        access_key=access_key,
        secret_key=secret_key,
        timeout=timeout,
        provider=provider,
        source=source,
    )
    return ArrowStream(url, Connection(connect))


def _connect(
    url: str, columns: Sequence[str] | None, shard: tuple[int, int] | None, memory: int, **options: Any
) -> tuple[_native.Stream, float]:
    return _native.Stream(url, _native.ObjectOptions(**options), columns, shard, memory), time.monotonic()

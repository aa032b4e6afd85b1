"""Blocks."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self, TypeVar

from . import _native
from ._connection import Connection
from ._types import Buffer, Provider

T = TypeVar("T")


class Disk:
    """A volume. Offsets and lengths are in bytes, and are whole blocks.

    Threads that share it take turns. It connects again after a fork or in a pickle.

    Args:
        url: `nvme+rdma://IP:PORT/NQN`, `nvme+tcp://IP:PORT/NQN` or `direct://IP:PORT/EXPORT`.
        nsid: Which of the export's volumes. By default the first.
        host: The NQN that the target knows this host by.
        secret, controller_secret: The host's key and the target's, as `nvme gen-dhchap-key` prints them.
        tls_key: For NVMe/TCP with TLS, as `nvme gen-tls-key` prints it.
        timeout: Seconds for a step of connecting, or for a request.
        reconnect: Seconds for which a call tries to get a lost connection back. With 0 it fails at once.
        gateways: Further addresses of the same export, each `IP:PORT`.
        provider: What speaks RoCE: an RDMA NIC (`verbs`), UDP sockets (`soft`), or a NIC if there is one.
        source: The local IP address. By default the route's.
    """

    def __init__(
        self,
        url: str,
        *,
        nsid: int | None = None,
        host: str | None = None,
        secret: str | None = None,
        controller_secret: str | None = None,
        tls_key: str | None = None,
        timeout: float = 30.0,
        reconnect: float = 60.0,
        gateways: Sequence[str] = (),
        provider: Provider = "auto",
        source: str | None = None,
    ) -> None:
        if isinstance(gateways, str):
            raise TypeError(f"gateways must be a list of addresses, such as [{gateways!r}], not one string")
        self.url = url
        connect = partial(
            _connect,
            url,
            nsid=nsid,
            host=host,
            secret=secret,
            controller_secret=controller_secret,
            tls_key=tls_key,
            timeout=timeout,
            reconnect=reconnect,
            gateways=gateways,
            provider=provider,
            source=source,
        )
        self._connection = Connection(connect)

    @property
    def size(self) -> int:
        """In bytes."""
        return self._call(_native.Disk.volume)[0]

    @property
    def block_size(self) -> int:
        """In bytes."""
        return self._call(_native.Disk.volume)[1]

    @property
    def read_only(self) -> bool:
        """Whether writes are refused."""
        return self._call(_native.Disk.volume)[2]

    @property
    def transport(self) -> Literal["rdma", "tcp"]:
        """What moves the data."""
        return "rdma" if self.transport_detail.startswith("RDMA") else "tcp"

    @property
    def transport_detail(self) -> str:
        """For people: such as the provider, its device and its MTU."""
        return self._call(_native.Disk.transport)

    @property
    def reconnections(self) -> int:
        """How often this process has got a lost connection back."""
        return self._call(_native.Disk.reconnections)

    def read_into(self, buffer: Buffer, offset: int) -> int:
        """Fills all of the buffer from this offset, and returns its length in bytes."""
        return self._call(lambda disk: disk.read_into(buffer, offset))

    def read_at(self, length: int, offset: int) -> bytes:
        """So many bytes from this offset."""
        return self._call(lambda disk: disk.read_at(length, offset))

    def write_at(self, buffer: Buffer, offset: int) -> int:
        """Stores all of the buffer at this offset, and returns its length in bytes.

        After an error or Ctrl-C, any of its blocks may have been written.
        """
        return self._call(lambda disk: disk.write_at(buffer, offset))

    def flush(self) -> None:
        """Makes durable every write that has returned. Only a volume with a write cache needs it."""
        self._call(_native.Disk.flush)

    def close(self) -> None:
        """Disconnects, and refuses further calls. It does not flush."""
        if opened := self._connection.close():
            disk, turn = opened
            with turn:
                disk.close()

    def _call(self, work: Callable[[_native.Disk], T]) -> T:
        disk, turn = self._connection.get()
        with turn:
            return work(disk)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            # Dropping it waits only briefly for a target that is gone, and hides no exception.
            self._connection.close()

    def __repr__(self) -> str:
        return f"rocewell.Disk({self.url!r})"


def _connect(url: str, **options: Any) -> "tuple[_native.Disk, threading.RLock]":
    # With a plain lock, a signal handler that used the disk would wait for the call that it interrupted.
    return _native.Disk(url, _native.BlockOptions(**options)), threading.RLock()

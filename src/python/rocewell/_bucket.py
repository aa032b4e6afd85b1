"""Objects."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

from . import _native
from ._batch import Batch, Outcome, finish
from ._connection import Connection
from ._types import Buffer, Provider

T = TypeVar("T")

Get: TypeAlias = tuple[str, Buffer] | tuple[str, Buffer, int] | tuple[str, Buffer, int, str | None]
Put: TypeAlias = tuple[str, Buffer]

# A call that waits submits this many requests at a time, so that it takes any number.
_STEP = 4096


class ObjectInfo(NamedTuple):
    """An object, or in a listing with a delimiter, a prefix that several keys share."""

    key: str
    size: int
    """In bytes."""
    etag: str
    """Without quotes."""
    modified: datetime | None = None
    """None for a prefix, and in what a put returns."""
    is_prefix: bool = False


class Bucket:
    """One bucket of an S3 server. Threads may share it, and it connects again after a fork or in a pickle.

    Args:
        url: `s3+rdma://HOST:PORT/BUCKET`, or the same with `s3+rdma+https`, `s3+http` or `s3+https`.
        access_key, secret_key: By default `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`.
        region: The one to sign for. Rocewell takes any.
        ca_bundle: For HTTPS, a PEM file to trust. By default `AWS_CA_BUNDLE`, or else the system's CAs.
        timeout: Seconds for a step of a request, to which each MiB of its data adds one.
        require_rdma: Whether to fail where RDMA does not work. By default the data then goes by HTTP.
        part_size: Bytes in each part of a multipart upload.
        provider: What speaks RoCE: an RDMA NIC (`verbs`), UDP sockets (`soft`), or a NIC if there is one.
        source: The local IP address for RDMA. By default the route's.
    """

    def __init__(
        self,
        url: str,
        *,
        access_key: str | None = None,
        secret_key: str | None = None,
        region: str | None = None,
        ca_bundle: str | os.PathLike[str] | None = None,
        timeout: float = 60.0,
        require_rdma: bool = False,
        part_size: int | None = None,
        provider: Provider = "auto",
        source: str | None = None,
    ) -> None:
        self.url = url
        connect = partial(
            _connect,
            url,
            access_key=access_key,
            secret_key=secret_key,
            region=region,
            ca_bundle=ca_bundle,
            timeout=timeout,
            require_rdma=require_rdma,
            part_size=part_size,
            provider=provider,
            source=source,
        )
        self._connection = Connection(connect)

    @property
    def transport(self) -> Literal["rdma", "http"]:
        """What moves the data just now."""
        return "rdma" if self._connection.get().uses_rdma() else "http"

    @property
    def transport_detail(self) -> str:
        """For people: the provider and its device, or why RDMA is not used."""
        return self._connection.get().transport()

    def put(self, key: str, buffer: Buffer) -> ObjectInfo:
        """Stores the buffer's bytes, of any length. They are checked and durable when this returns.

        After an error, the key has its old object or the new.
        """
        return ObjectInfo(key, *self._connection.get().put(key, buffer))

    def get(self, key: str, offset: int = 0, length: int | None = None, *, etag: str | None = None) -> bytes:
        """An object's bytes from `offset` on, up to `length` of them. All are from one version of it.

        With `etag`, it raises `ObjectChangedError` if the object has another.
        """
        return self._connection.get().get(key, offset, length, etag)

    def get_into(self, key: str, buffer: Buffer, offset: int = 0, *, etag: str | None = None) -> int:
        """Fills the buffer with an object's bytes from `offset` on, and returns how many that was.

        They are fewer than the buffer's if the object ends first. After an error it may hold some of them.
        With `etag`, it raises `ObjectChangedError` if the object has another.
        """
        return self._connection.get().get_into(key, buffer, offset, etag)

    def stat(self, key: str) -> ObjectInfo:
        """An object's size, ETag and time."""
        return _described(*self._connection.get().stat(key))

    def exists(self, key: str) -> bool:
        """Whether there is such an object."""
        return self._connection.get().exists(key)

    def delete(self, key: str) -> None:
        """Removes an object. It is no error if there is none."""
        self._connection.get().delete(key)

    def copy(self, source_key: str, key: str, *, source_bucket: str | None = None) -> ObjectInfo:
        """Copies an object on the server, from this bucket or from another of that server's."""
        return _described(*self._connection.get().copy(source_key, key, source_bucket))

    def writer(self, key: str) -> "Writer":
        """Starts an object that is written piece by piece."""
        return Writer(key, self._connection.get().writer(key))

    def register(self, buffer: Buffer) -> "Registration":
        """Registers a buffer once, for all of this process's transfers to and from any part of it.

        On an RDMA NIC that saves a registration for each transfer. Until the registration is closed or
        dropped, the buffer stays allocated, and the appliance can reach all of it.
        """
        registration = Registration(self._connection.get().register(buffer))
        _forbid_resizing(buffer)
        return registration

    def get_many(self, items: Iterable[Get], *, etag: str | None = None) -> list[int]:
        """Does `get_into` for each `(key, buffer[, offset[, etag]])`, several at a time.

        It raises the first error, once nothing touches a buffer any more.
        """
        return [count for step in _steps(items) for count in self._gets(step, etag, wait=True).results()]

    def put_many(self, items: Iterable[Put]) -> list[ObjectInfo]:
        """Does `put` for each `(key, buffer)`, several at a time. After an error, some may be stored."""
        return [info for step in _steps(items) for info in self._puts(step, wait=True).results()]

    async def get_many_async(self, items: Iterable[Get], *, etag: str | None = None) -> list[int]:
        """`get_many` for asyncio. If it is cancelled, it ends once nothing touches a buffer any more."""
        return [count for step in _steps(items) for count in await finish(self.submit_gets(step, etag=etag))]

    async def put_many_async(self, items: Iterable[Put]) -> list[ObjectInfo]:
        """`put_many` for asyncio. If it is cancelled, it ends once nothing touches a buffer any more."""
        return [info for step in _steps(items) for info in await finish(self.submit_puts(step))]

    def submit_gets(self, items: Iterable[Get], *, etag: str | None = None) -> Batch[int]:
        """Starts `get_many`, and returns at once.

        A bucket has room for 65,536 requests. A batch that does not fit raises `BlockingIOError`.
        """
        return self._gets(items, etag, wait=False)

    def submit_puts(self, items: Iterable[Put]) -> Batch[ObjectInfo]:
        """Starts `put_many`, and returns at once."""
        return self._puts(items, wait=False)

    def submit_exists(self, keys: Iterable[str]) -> Batch[bool]:
        """Starts `exists` for each key, and returns at once."""
        if isinstance(keys, str):
            raise TypeError("keys must be several strings, not one")
        keys = list(keys)
        return Batch(self._connection.get().submit_stats(keys, False), keys, _was_found)

    def _gets(self, items: Iterable[Get], etag: str | None, wait: bool) -> Batch[int]:
        # What an item leaves out comes from the defaults.
        requests: list[Any] = [(*item, *(0, etag)[len(item) - 2 :]) for item in items]
        keys = [request[0] for request in requests]
        return Batch(self._connection.get().submit_gets(requests, wait), keys, _count)

    def _puts(self, items: Iterable[Put], wait: bool) -> Batch[ObjectInfo]:
        requests = [(key, buffer) for key, buffer in items]
        keys = [key for key, _ in requests]
        return Batch(self._connection.get().submit_puts(requests, wait), keys, _stored)

    # It comes after the annotations that mean the built-in `list`.
    def list(
        self,
        prefix: str = "",
        *,
        delimiter: str | None = None,
        start_after: str | None = None,
        limit: int | None = None,
    ) -> list[ObjectInfo]:
        """The objects whose keys start with `prefix`, in the order of their keys, up to `limit` of them.

        Keys that have `delimiter` after the prefix are listed as one prefix, up to and with it.
        """
        return [_described(*it) for it in self._connection.get().list(prefix, delimiter, start_after, limit)]

    def close(self) -> None:
        """Refuses further calls, and disconnects once its batches, writers and registrations have gone."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"rocewell.Bucket({self.url!r})"


class Writer:
    """An object that is being written, by one thread at a time. Nothing shows under its key before `finish`.

    A `with` block finishes it, or aborts it after an exception. Dropping it aborts it.
    """

    def __init__(self, key: str, native: _native.Writer) -> None:
        self.key, self._native, self._is_open = key, native, True

    def write(self, buffer: Buffer) -> int:
        """Appends all of the buffer, and returns its length in bytes."""
        return self._native.write(buffer)

    def finish(self) -> ObjectInfo:
        """Makes the object durable, under its key."""
        self._is_open = False
        return ObjectInfo(self.key, *self._native.finish())

    def abort(self) -> None:
        """Discards what was written. After `finish` it does nothing."""
        self._is_open = False
        self._native.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self._is_open:
            self.finish()
        else:
            # A failure to abort must not hide the exception that is on its way.
            with suppress(OSError):
                self.abort()


class Registration:
    """Keeps a buffer registered with a bucket, until it is closed or dropped."""

    def __init__(self, native: _native.Registration) -> None:
        self._native = native

    def close(self) -> None:
        """Takes the buffer out of the appliance's reach, and lets go of it."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _connect(url: str, **options: Any) -> _native.Bucket:
    return _native.Bucket(url, _native.ObjectOptions(**options))


def _forbid_resizing(buffer: Any) -> None:
    """DLPack does not stop PyTorch from freeing a storage under its registration, but a numpy view does."""
    if (torch := sys.modules.get("torch")) and isinstance(buffer, torch.Tensor):
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(buffer.untyped_storage()).numpy()


def _described(key: str, size: int, etag: str, seconds: float | None) -> ObjectInfo:
    modified = None if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return ObjectInfo(key, size, etag, modified, is_prefix=seconds is None)


def _steps(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while step := list(itertools.islice(rest, _STEP)):
        yield step


def _count(_: str, outcome: Outcome) -> int | Exception:
    return outcome if isinstance(outcome, Exception) else outcome[0]


def _stored(key: str, outcome: Outcome) -> ObjectInfo | Exception:
    return outcome if isinstance(outcome, Exception) else ObjectInfo(key, *outcome[1:])


def _was_found(_: str, outcome: Outcome) -> bool | Exception:
    if isinstance(outcome, FileNotFoundError):
        return False
    return outcome if isinstance(outcome, Exception) else True

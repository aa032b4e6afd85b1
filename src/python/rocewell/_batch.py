"""Requests that run in the background."""

import asyncio
from collections.abc import Callable
from typing import Generic, Literal, TypeVar, overload

from . import _native

T = TypeVar("T")

Outcome = tuple[int, int, str] | Exception
"""The bytes moved, the object's size and its ETag; or else why the request failed."""


class Batch(Generic[T]):
    """Requests that run in the background, in no order. Leave their buffers alone until it is done.

    Dropping it cancels nothing. It belongs to the process that submitted it.
    """

    def __init__(
        self, native: _native.Batch, keys: list[str], convert: Callable[[str, Outcome], T | Exception]
    ) -> None:
        self._native, self._keys, self._convert = native, keys, convert

    def fileno(self) -> int:
        """A descriptor for `select` or `poll`, which is readable once it is done. Do not read or close it."""
        return self._native.fileno()

    def done(self) -> bool:
        """Whether every request has ended. It does not wait."""
        return self._native.done()

    def cancel(self) -> None:
        """Ends the requests that have not ended, and returns when nothing can touch a buffer.

        Those requests fail with `errno.ECANCELED`. A cancelled put leaves the old object or the new.
        """
        self._native.cancel()
        self._native.wait()

    @overload
    def results(self, *, return_exceptions: Literal[False] = False) -> list[T]: ...

    @overload
    def results(self, *, return_exceptions: bool) -> list[T | Exception]: ...

    def results(self, *, return_exceptions: bool = False) -> list[T] | list[T | Exception]:
        """Waits until it is done, and returns a result for each request, in the order of submission.

        It raises the exception of the first that failed, unless `return_exceptions` puts each in the list.
        Ctrl-C cancels the batch.
        """
        outcomes = zip(self._keys, self._native.outcomes(), strict=True)
        results = [self._convert(key, _naming(key, outcome)) for key, outcome in outcomes]
        for result in results:
            if isinstance(result, Exception) and not return_exceptions:
                raise result
        return results


def _naming(key: str, outcome: Outcome) -> Outcome:
    if isinstance(outcome, OSError):
        outcome.filename = key
    elif isinstance(outcome, Exception):
        outcome.args = (f"{outcome}: {key!r}",)
    return outcome


async def finish(batch: Batch[T]) -> list[T]:
    """However this ends, the batch has ended first."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    try:
        loop.add_reader(batch.fileno(), ended.set)
        await ended.wait()
    except asyncio.CancelledError:
        batch._native.cancel()
        await ended.wait()
        raise
    finally:
        loop.remove_reader(batch.fileno())
        # Only a second cancellation, or the loop's end, makes the thread wait.
        if not batch.done():
            batch.cancel()
    return batch.results()

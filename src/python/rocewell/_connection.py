"""A connection for each process, so that an object works after a fork or in a pickle."""

import multiprocessing.util
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Connection(Generic[T]):
    """Connects at once, and again at the first use in any other process.

    It has no lock, since a fork could leave one held for ever.
    """

    def __init__(self, connect: Callable[[], T]) -> None:
        self.connect = connect
        self._by_process: dict[int, T] = {}
        self.is_closed = False
        self.get()

    def get(self) -> T:
        if self.is_closed:
            raise ValueError("it has been closed")
        if (found := self._by_process.get(os.getpid())) is None:
            # Of threads that race here, all use the first one's.
            found = self._by_process.setdefault(os.getpid(), self.connect())
            if multiprocessing.parent_process() is not None:
                # A worker ends by `os._exit`, which drops nothing. Each epoch of a DataLoader would leave
                # its connections to count against the key's quota until they expired.
                multiprocessing.util.Finalize(self, self._by_process.pop, (os.getpid(), None), exitpriority=0)
        return found

    def take(self) -> T | None:
        """This process's own, if it has one. The next `get` connects again."""
        return self._by_process.pop(os.getpid(), None)

    def close(self) -> T | None:
        self.is_closed = True
        return self.take()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_process": {}}

"""The files that the fsspec filesystems write. Only a `close` that the program asks for stores one."""

import inspect
import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fsspec.core import OpenFile
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ._bucket import Writer


class _Sink(io.RawIOBase):
    """What a compressor writes to. Closing it stores nothing."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._writer.write(data)


class BinaryWriter(AbstractBufferedFile):
    """The object appears at `close`, or without autocommit at `commit`; never after a failed `with` block."""

    closed: bool

    def __init__(self, fs: AbstractFileSystem, path: str, writer: Writer, **options: Any) -> None:
        self._writer, self._is_pending, self._is_dropped = writer, True, False
        self._stream: Any = _Sink(writer)
        super().__init__(fs, path, "wb", **options)

    def compress(self, compressor: Callable[..., Any]) -> None:
        """A compressor around this file would not close it."""
        self._stream = compressor(self._stream, mode="w")

    def write(self, data: Any) -> int:
        self.flush()
        count = int(self._stream.write(data))
        self.loc += count
        return count

    def flush(self, force: bool = False) -> None:
        if self.closed:
            raise ValueError("the file is closed")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self._is_dropped:
            self.discard()
            text = f"{self.path} was not stored: its file was never closed, so what was written is discarded"
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        elif _is_open_file_unwinding():
            self.discard()
        elif self.autocommit:
            self.commit()

    def commit(self) -> None:
        self.closed = True
        if self._is_pending:
            self._is_pending = False
            self._stream.close()
            self._writer.finish()

    def discard(self) -> None:
        self.closed, self._is_pending = True, False
        with suppress(Exception):
            self._stream.close()
        # If the server does not hear of it, it deletes the parts later.
        with suppress(OSError):
            self._writer.abort()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()

    def _dealloc_warn(self, _: object) -> None:
        """`io`'s text and buffered wrappers call this before they close it because they are garbage."""
        self._is_dropped = True

    def __del__(self) -> None:
        self._is_dropped = True
        self.close()


class TextWriter(io.TextIOWrapper):
    def __init__(self, file: BinaryWriter, **options: Any) -> None:
        # A transaction commits the binary file, so that must have all of the text.
        super().__init__(file, write_through=True, **options)
        self._file = file

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._file.discard()


def _is_open_file_unwinding() -> bool:
    """Whether a `with fsspec.open(...)` block has raised. fsspec closes the file without saying so."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not OpenFile.__exit__.__code__:
        frame = frame.f_back
    return frame is not None and frame.f_locals.get("args", [None])[0] is not None

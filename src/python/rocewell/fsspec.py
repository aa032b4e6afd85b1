"""fsspec filesystems for `s3+rdma://HOST:PORT/BUCKET/KEY`, and the other schemes of a `Bucket`.

fsspec finds them by their entry points. Their storage options are the keyword arguments of `Bucket`.
"""

import errno
import os
import secrets
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import lru_cache
from glob import has_magic
from pathlib import Path
from typing import Any

from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ._bucket import Bucket, ObjectInfo
from ._fsspec_writer import BinaryWriter, TextWriter

_READ_AHEAD = 1 << 20
_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_CA_BUNDLE")
# What fsspec itself takes from a filesystem's options.
_COMMON_OPTIONS = ("use_listings_cache", "listings_expiry_time", "max_paths")


@lru_cache(maxsize=64)
def _connect(url: str, environment: tuple[str | None, ...], **options: Any) -> Bucket:
    """fsspec makes a filesystem for each thread, and keeps it for ever. They share their connections."""
    return Bucket(url, **options)


def _error(number: int, path: str, cause: str | None = None) -> OSError:
    return OSError(number, cause or os.strerror(number), path)


def _details(root: str, info: ObjectInfo) -> dict[str, Any]:
    name = f"{root}/{info.key}".rstrip("/")
    if info.is_prefix:
        return {"name": name, "size": 0, "type": "directory"}
    return {"name": name, "size": info.size, "type": "file", "etag": info.etag, "mtime": info.modified}


def _split(path: str) -> tuple[str, str]:
    """`HOST:PORT/BUCKET`, and the key."""
    host, bucket, key = [*path.split("/", 2), "", ""][:3]
    return f"{host}/{bucket}", key


def _refuse_unless_overwriting(mode: str) -> None:
    if mode not in ("wb", "overwrite"):
        raise NotImplementedError(f"an object is read, or written whole; the mode {mode!r} is not supported")


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


class _FileSystem(AbstractFileSystem):
    """A directory is a prefix of keys, so it exists while it holds an object. Nothing is cached."""

    protocol: str

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._options = {name: value for name, value in options.items() if name not in _COMMON_OPTIONS}

    def _locate(self, path: str) -> tuple[Bucket, str]:
        root, key = _split(self._strip_protocol(path))
        environment = tuple(map(os.environ.get, _VARIABLES))
        return _connect(f"{self.protocol}://{root}", environment, **self._options), key

    def _locate_file(self, path: str) -> tuple[Bucket, str]:
        bucket, key = self._locate(path)
        if not key:
            raise _error(errno.EISDIR, path)
        return bucket, key

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        (bucket, key), (root, _key) = self._locate(path), _split(self._strip_protocol(path))
        try:
            if key:
                return _details(root, bucket.stat(key))
        # An access key may have a right to `directory/`, and none to `directory`.
        except (FileNotFoundError, PermissionError):
            if not bucket.list(f"{key}/", limit=1):
                raise
        return _details(root, ObjectInfo(key, 0, "", is_prefix=True))

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        (bucket, key), (root, _key) = self._locate(path), _split(self._strip_protocol(path))
        prefix = key and f"{key}/"
        listed = bucket.list(prefix, delimiter="/")
        if key and not listed:
            listed = [bucket.stat(key)]
        # Other clients mark a directory by an empty object that has its prefix for a key.
        entries = [_details(root, info) for info in listed if info.key != prefix]
        return entries if detail else [entry["name"] for entry in entries]

    # fsspec's own three would take a refusal or a lost connection for a "no".
    def _type(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        **options: Any,
    ) -> Any:
        """fsspec's own leaves out a directory whose listing fails, so `find` and `glob` would give a part."""
        return super().walk(path, maxdepth, topdown, on_error or _raise_unless_absent, **options)

    def modified(self, path: str) -> datetime | None:
        bucket, key = self._locate_file(path)
        return bucket.stat(key).modified

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        bucket, key = self._locate_file(path)
        if not start and (end is None or end >= 0):
            return bucket.get(key, 0, end)
        info = bucket.stat(key)
        start, end, _step = slice(start, end).indices(info.size)
        return bucket.get(key, start, max(0, end - start), etag=info.etag)

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **options: Any) -> None:
        _refuse_unless_overwriting(mode)
        super().pipe_file(path, value, **options)

    def put_file(self, lpath: str, rpath: str, *rest: Any, mode: str = "overwrite", **options: Any) -> None:
        _refuse_unless_overwriting(mode)
        super().put_file(lpath, rpath, *rest, **options)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> list[str]:
        """A name is a pattern only if nothing has it. Keys come as they are, even `a//b` and `a/`."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        found: set[str] = set()
        for name in self._strip_protocol([path] if isinstance(path, str | os.PathLike) else list(path)):
            if has_magic(name) and not self.exists(name):
                roots, depth = self.glob(name, maxdepth=maxdepth), maxdepth and maxdepth - 1
            else:
                roots, depth = [name] if not recursive or self.exists(name) else [], maxdepth
            found.update(roots)
            if recursive:
                found.update(each for root in roots for each in self._beneath(root, depth))
        if not found:
            raise _error(errno.ENOENT, path)
        return sorted(found)

    def _beneath(self, path: str, maxdepth: int | None = None) -> Iterator[str]:
        """Objects, and the directories that they imply."""
        bucket, key = self._locate(path)
        prefix = key and f"{key}/"
        for info in bucket.list(prefix):
            name = info.key.removeprefix(prefix)
            parts = name.rstrip("/").split("/")
            for depth, part in enumerate(parts[:-1][:maxdepth], 1):
                if part:
                    yield "/".join([path, *parts[:depth]])
            if maxdepth is None or len(parts) <= maxdepth:
                yield f"{path}/{name}"

    def _exactly(
        self, source: Any, target: Any, recursive: bool, is_directory: Callable[[str], bool]
    ) -> tuple[Any, Any]:
        """Operands for fsspec's `copy` and `get`, which name the copy otherwise if a name has `*?[`."""
        is_one = isinstance(source, str) and isinstance(target, str | os.PathLike)
        if not (is_one and has_magic(source) and self.exists(source)):
            return source, target
        path, target = self._strip_protocol(source), os.fspath(target)
        is_file = self.isfile(path) and not (recursive and any(self._beneath(path)))
        if (target.endswith("/") or is_directory(target)) and (is_file or not source.endswith("/")):
            target = f"{target.rstrip('/')}/{path.rpartition('/')[2]}"
        return ([path], [target]) if is_file else (source, target)

    def get(self, rpath: Any, lpath: Any, recursive: bool = False, *rest: Any, **options: Any) -> None:
        super().get(*self._exactly(rpath, lpath, recursive, os.path.isdir), recursive, *rest, **options)

    def get_file(self, rpath: str, lpath: Any = None, *rest: Any, **options: Any) -> None:
        """A file gets its name only once it is whole."""
        has_outfile = options.get("outfile") is not None or any(each is not None for each in rest[1:])
        is_named = isinstance(lpath, str | os.PathLike) and not has_outfile
        target = Path(os.path.realpath(lpath)) if is_named else None
        if target is None or (target.exists() and not target.is_file()) or self.isdir(rpath):
            super().get_file(rpath, lpath, *rest, **options)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".rocewell-{secrets.token_hex(6)}.partial")
        try:
            with partial.open("xb") as file:
                if target.exists():
                    partial.chmod(target.stat().st_mode & 0o777)
                super().get_file(rpath, file, *rest, **options)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def cp_file(
        self, path1: str, path2: str, *, _plan: list[tuple[str, str]] | None = None, **_: Any
    ) -> None:
        source, target = self._strip_protocol([path1, path2])
        # The key of a directory's marker ends in a slash.
        slashes = str(path1)[len(str(path1).rstrip("/")) :]
        bucket, key = self._locate(source)
        if slashes and key and bucket.exists(key + slashes):
            source, target = source + slashes, target + slashes
            if not self._locate(target)[1] and bucket.stat(key + slashes).size:
                raise _error(errno.EISDIR, target)
        elif self.info(source)["type"] == "directory":
            return
        else:
            self._locate_file(target)
        host = source.partition("/")[0]
        # Two names may be one server's, and then a move would delete its own copy.
        if not target.startswith(f"{host}/"):
            raise _error(errno.EXDEV, target, f"a copy stays on its server, which is {host}")
        if _plan is not None:
            _plan.append((source, target))
        elif source != target:
            self._copy_object(source, target)

    def _copy_object(self, source: str, target: str) -> None:
        _host, source_bucket, source_key = source.split("/", 2)
        # A bucket needs no marker.
        if key := _split(target)[1]:
            self._locate(target)[0].copy(source_key, key, source_bucket=source_bucket)

    def _plan_copies(
        self, path1: Any, path2: Any, recursive: bool, maxdepth: int | None, on_error: str | None
    ) -> list[tuple[str, str]]:
        plan: list[tuple[str, str]] = []
        operands = self._exactly(path1, path2, recursive, self.isdir)
        super().copy(*operands, recursive=recursive, maxdepth=maxdepth, on_error=on_error, _plan=plan)
        sources = {source for source, _ in plan}
        if any(target in sources for source, target in plan if source != target):
            raise _error(errno.EINVAL, path2, "that would overwrite one of the sources")
        return plan

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **_: Any,
    ) -> None:
        for source, target in self._plan_copies(path1, path2, recursive, maxdepth, on_error):
            if source != target:
                self._copy_object(source, target)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """It deletes only what it has copied, and only once it has copied all."""
        if self._strip_protocol(path1) == self._strip_protocol(path2):
            return
        plan = self._plan_copies(path1, path2, recursive, maxdepth, "raise")
        if not plan and not recursive:
            raise _error(errno.EISDIR, path1, "moving a directory takes recursive=True")
        plan = [(source, target) for source, target in plan if source != target]
        if len({target for _source, target in plan}) < len(plan):
            raise _error(errno.EINVAL, path2, "the move would overwrite a file that it moves")
        for source, target in plan:
            self._copy_object(source, target)
        for source, _target in plan:
            self._locate(source)[0].delete(_split(source)[1])

    def rm_file(self, path: str) -> None:
        if self.info(path)["type"] == "directory":
            raise _error(errno.EISDIR, path)
        bucket, key = self._locate(path)
        bucket.delete(key)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        for each in reversed(self.expand_path(path, recursive=recursive, maxdepth=maxdepth)):
            bucket, key = self._locate(each)[0], _split(each)[1]
            if not recursive:
                self.rm_file(each)
            elif key.endswith("/") or self.isfile(each):
                bucket.delete(key)

    def rmdir(self, path: str) -> None:
        bucket, key = self._locate_file(path)
        if any(info.key != f"{key}/" for info in bucket.list(f"{key}/", limit=2)):
            raise _error(errno.ENOTEMPTY, path)
        bucket.delete(f"{key}/")

    def _open(self, path: str, mode: str = "rb", **options: Any) -> AbstractBufferedFile:
        path = self._strip_protocol(path)
        if mode == "rb":
            return _Reader(self, path, **options)
        _refuse_unless_overwriting(mode)
        bucket, key = self._locate_file(path)
        return BinaryWriter(self, path, bucket.writer(key), **options)

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: dict[str, Any] | None = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if "r" in mode:
            return super().open(path, mode, block_size, cache_options, compression, **options)
        text = {name: options.pop(name) for name in ("encoding", "errors", "newline") if name in options}
        compressor = compr[get_compression(self._strip_protocol(path), compression)]
        binary = mode.replace("t", "").replace("b", "") + "b"
        file = super().open(path, binary, block_size, cache_options, **options)
        file.compress(compressor)
        return file if "b" in mode else TextWriter(file, **text)


class _Reader(AbstractBufferedFile):
    """Reads the object as it was when opened, or raises `ObjectChangedError`."""

    loc: int

    def __init__(self, fs: _FileSystem, path: str, block_size: int | None = None, **options: Any) -> None:
        self._bucket, self._key = fs._locate_file(path)
        self.details = _details(_split(path)[0], self._bucket.stat(self._key))
        super().__init__(fs, path, "rb", block_size or _READ_AHEAD, **{**options, "size": None})

    def _fetch_range(self, start: int, end: int) -> bytes:
        if start >= min(end, self.size):
            return b""
        return self._bucket.get(self._key, start, min(end, self.size) - start, etag=self.details["etag"])

    def _bypasses_cache(self, length: int) -> bool:
        return (
            not self.closed
            and self.cache.name in ("readahead", "none")
            and min(length, self.size - self.loc) >= self.blocksize
        )

    def read(self, length: int | None = -1) -> bytes:
        length = max(0, self.size - self.loc) if length is None or length < 0 else length
        if not self._bypasses_cache(length):
            return bytes(super().read(length))
        data = self._fetch_range(self.loc, self.loc + length)
        self.loc += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        if not self._bypasses_cache(memoryview(buffer).nbytes):
            return int(super().readinto(buffer))
        count = self._bucket.get_into(self._key, buffer, self.loc, etag=self.details["etag"])
        self.loc += count
        return count


class RdmaFileSystem(_FileSystem):
    """Requests by HTTP, and data by RDMA where that works."""

    protocol = "s3+rdma"


class RdmaHttpsFileSystem(_FileSystem):
    """Requests by HTTPS, and data by RDMA, which is not encrypted."""

    protocol = "s3+rdma+https"


class HttpFileSystem(_FileSystem):
    """Requests and data by HTTP."""

    protocol = "s3+http"


class HttpsFileSystem(_FileSystem):
    """Requests and data by HTTPS."""

    protocol = "s3+https"

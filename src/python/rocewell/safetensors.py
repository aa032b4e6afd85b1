"""Reads the tensors of a safetensors model by range, straight into their memory.

A file is the length of its header as 8 bytes, the header in JSON, and then each tensor's bytes.
"""

import importlib
import json
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from ._bucket import Bucket

# The format's own limit.
_HEADER_BYTES_MAX = 100_000_000
_FIRST_READ = 64 << 10
# Neighbours share a request and an allocation up to this size, if each then starts on a cache line.
_RUN_BYTES_MAX, _ALIGNMENT = 16 << 20, 64
_HUGE_PAGE = 2 << 20
# Each type's name in numpy, ml_dtypes and PyTorch, and its size.
_DTYPES = {
    "BOOL": ("bool", 1),
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 2),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
}


class FormatError(ValueError):
    """An object is not a safetensors file or index, or is damaged."""


class TensorInfo(NamedTuple):
    """What a tensor is, and where."""

    dtype: str
    """As the file names it, such as `BF16`."""
    shape: tuple[int, ...]
    key: str
    etag: str
    offset: int
    """In the object."""
    size: int
    """In bytes."""


def describe(bucket: Bucket, key: str, names: Iterable[str] | None = None) -> dict[str, TensorInfo]:
    """A model's tensors, or those with these names. It reads only headers.

    Args:
        key: That of a safetensors file, or if it ends in `.json`, of a sharded model's index.
    """
    if isinstance(names, str):
        raise TypeError("names must be several strings, not one")
    if not key.endswith(".json"):
        return _choose(key, _read_header(bucket, key), names)
    shards = _choose(key, _read_index(bucket, key), names)
    headers = {shard: _read_header(bucket, shard) for shard in dict.fromkeys(shards.values())}
    for name, shard in shards.items():
        if name not in headers[shard]:
            raise FormatError(f"{key} puts the tensor {name!r} in {shard}, which does not have it")
    return {name: headers[shard][name] for name, shard in shards.items()}


def load(
    bucket: Bucket,
    key: str,
    *,
    framework: Literal["numpy", "torch"] = "numpy",
    names: Iterable[str] | None = None,
) -> dict[str, Any]:
    """A model's tensors, or those with these names, as new writable arrays or CPU tensors.

    It raises `ObjectChangedError` if a file is replaced meanwhile. `key` is as for `describe`.
    """
    if framework not in ("numpy", "torch"):
        raise ValueError(f"the framework is 'numpy' or 'torch', not {framework!r}")
    wrap = partial(_as_array if framework == "numpy" else _as_tensor, importlib.import_module(framework))
    infos = describe(bucket, key, names)
    tensors, gets = {}, []
    for run in _runs(infos):
        first, last = infos[run[0]], infos[run[-1]]
        memory = _allocate(last.offset + last.size - first.offset)
        gets.append((first.key, memory, first.offset, first.etag))
        for name in run:
            info = infos[name]
            part = memory[info.offset - first.offset :][: info.size]
            tensors[name] = wrap(part, _dtype(name, info), info.shape)
    bucket.get_many(gets)
    return {name: tensors[name] for name in infos}


def load_into(bucket: Bucket, key: str, tensors: Mapping[str, Any]) -> None:
    """Fills contiguous arrays or CPU tensors, such as a `state_dict()`'s, with the model's of the same names.

    Their types and shapes must be the model's. That is checked before any is written to.
    """
    infos = describe(bucket, key, tensors)
    for name, info in infos.items():
        wanted = _dtype(name, info), info.shape
        found = str(tensors[name].dtype).removeprefix("torch."), tuple(tensors[name].shape)
        if found != wanted:
            raise ValueError(f"the tensor {name!r} is {wanted} in {info.key}, and its destination is {found}")
    bucket.get_many((it.key, tensors[name], it.offset, it.etag) for name, it in infos.items() if it.size)


def _choose(key: str, by_name: dict[str, Any], names: Iterable[str] | None) -> dict[str, Any]:
    try:
        return by_name if names is None else {name: by_name[name] for name in names}
    except KeyError as error:
        raise KeyError(f"{key} has no tensor {error}") from None


def _parse(text: bytes, damaged: Callable[[str], FormatError]) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise ValueError("a name comes twice")
        return members

    try:
        parsed = json.loads(text.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise damaged(f"its JSON is wrong: {error}") from None
    if not isinstance(parsed, dict):
        raise damaged("its JSON is not an object")
    return parsed


def _read_index(bucket: Bucket, key: str) -> dict[str, str]:
    """Each tensor's file, which is beside the index."""

    def damaged(cause: str) -> FormatError:
        return FormatError(f"{key} is not the index of a safetensors model: {cause}")

    files = _parse(bucket.get(key, 0, _HEADER_BYTES_MAX), damaged).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise damaged("it has no weight_map of files' names")
    return {name: key[: key.rfind("/") + 1] + file for name, file in files.items()}


def _read_header(bucket: Bucket, key: str) -> dict[str, TensorInfo]:
    def damaged(cause: str) -> FormatError:
        return FormatError(f"{key} is not a safetensors file, or is damaged: {cause}")

    _, size, etag, *_ = bucket.stat(key)
    head = bucket.get(key, 0, _FIRST_READ, etag=etag)
    start = 8 + int.from_bytes(head[:8], "little")
    if start > min(size, 8 + _HEADER_BYTES_MAX):
        raise damaged(f"it has {size} bytes, and would have a header of {start}")
    if start > len(head):
        head += bucket.get(key, len(head), start - len(head), etag=etag)
    entries = _parse(head[8:start], damaged)
    entries.pop("__metadata__", None)
    infos = {}
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if (
                _are_counts(begin, end, *shape) and begin <= end
            ):
                if dtype in _DTYPES and math.prod(shape) * _DTYPES[dtype][1] != end - begin:
                    raise damaged(f"the tensor {name!r} has {end - begin} bytes for {dtype} of shape {shape}")
                infos[name] = TensorInfo(dtype, tuple(shape), key, etag, start + begin, end - begin)
            case _:
                raise damaged(f"the tensor {name!r} lacks a valid dtype, shape or data_offsets")
    # The format wants the tensors to cover the rest exactly.
    for name in _in_order(infos):
        if infos[name].offset != start:
            raise damaged(f"the tensor {name!r} overlaps another, or follows a gap")
        start += infos[name].size
    if start != size:
        raise damaged(f"its tensors end at byte {start}, and it has {size} bytes")
    return infos


def _are_counts(*values: object) -> bool:
    # No framework has more than 64 dimensions.
    return len(values) <= 2 + 64 and all(type(value) is int and 0 <= value < 1 << 63 for value in values)


def _in_order(infos: Mapping[str, TensorInfo]) -> list[str]:
    return sorted(infos, key=lambda name: (infos[name].key, infos[name].offset, infos[name].size))


def _runs(infos: Mapping[str, TensorInfo]) -> Iterator[list[str]]:
    """The names of tensors that one request can read."""
    run: list[str] = []
    length = 0
    for name in _in_order(infos):
        info = infos[name]
        follows = run and (info.key, info.offset) == (infos[run[0]].key, infos[run[0]].offset + length)
        if run and not (follows and length % _ALIGNMENT == 0 and length + info.size <= _RUN_BYTES_MAX):
            yield run
            run, length = [], 0
        run.append(name)
        length += info.size
    if run:
        yield run


def _allocate(size: int) -> memoryview:
    if size < _HUGE_PAGE:
        return memoryview(bytearray(size))
    # Faults on small pages would take longer than the transfer.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _dtype(name: str, info: TensorInfo) -> str:
    if info.dtype not in _DTYPES:
        raise TypeError(f"the tensor {name!r} has the type {info.dtype}, which this loader does not know")
    return _DTYPES[info.dtype][0]


def _as_array(numpy: Any, memory: memoryview, dtype: str, shape: tuple[int, ...]) -> Any:
    try:
        library = numpy if hasattr(numpy, dtype) or dtype == "bool" else importlib.import_module("ml_dtypes")
    except ImportError:
        raise TypeError(f"numpy has no {dtype}; install ml_dtypes, or load with framework='torch'") from None
    return numpy.frombuffer(memory, dtype if library is numpy else getattr(library, dtype)).reshape(shape)


def _as_tensor(torch: Any, memory: memoryview, dtype: str, shape: tuple[int, ...]) -> Any:
    if not memory:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(memory, dtype=getattr(torch, dtype)).reshape(shape)

"""Names for annotations."""

from typing import Any, Literal, Protocol, TypeAlias


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

    def __dlpack_device__(self) -> Any: ...


Buffer: TypeAlias = SupportsBuffer | SupportsDLPack
"""Host memory that is contiguous in C order, with the buffer protocol or DLPack. Only its bytes count."""

Provider: TypeAlias = Literal["auto", "verbs", "soft"]

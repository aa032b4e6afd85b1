"""Objects, blocks and Arrow tables from a Rocewell appliance, by RDMA and with no kernel driver.

    with rocewell.Bucket("s3+rdma://192.0.2.1:9000/models") as bucket:
        bucket.put("weights", array)
        bucket.get_into("weights", array)
    with rocewell.Disk("nvme+rdma://192.0.2.1:4420/nqn.2026-12.io.rocewell:db") as disk:
        disk.read_into(array, 0)
    table = pyarrow.table(rocewell.arrow("arrow://192.0.2.1:4430/models/trips.parquet"))

Data moves straight to and from any contiguous buffer in host memory, such as a bytearray, a numpy array or
a CPU tensor. Every call that waits releases the GIL, and ends at Ctrl-C.
"""

import os as _os

from . import _native
from ._arrow import ArrowStream, arrow
from ._batch import Batch
from ._bucket import Bucket, ObjectInfo, Registration, Writer
from ._disk import Disk
from ._native import ObjectChangedError
from ._types import Buffer

__all__ = [
    "ArrowStream",
    "Batch",
    "Bucket",
    "Buffer",
    "Disk",
    "ObjectChangedError",
    "ObjectInfo",
    "Registration",
    "Writer",
    "arrow",
]
__version__: str = _native.VERSION

_os.register_at_fork(after_in_child=lambda: _native.reseed(int.from_bytes(_os.urandom(8))))

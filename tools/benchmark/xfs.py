"""An XFS filesystem of our own on a loop device. Nothing of it outlives the benchmark but its image."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .network import check
from .system import LIBC, run

CLONE_NEWNS = 0x20000
DESCRIPTION = "XFS on a loop device with direct I/O"


def obstacle() -> str | None:
    if os.geteuid() != 0:
        return "needs root, or --pools"
    return next((f"needs {tool}" for tool in ("losetup", "mkfs.xfs") if not shutil.which(tool)), None)


@contextmanager
def mounted(directory: Path, size: int) -> Iterator[Path]:
    """The image is sparse, and in `directory`. Only this process and its later children see the mount."""
    image, place = directory / "xfs.img", directory / "xfs"
    place.mkdir()
    with image.open("wb") as file:
        file.truncate(size)
    check(LIBC.unshare(CLONE_NEWNS), "make a mount namespace")
    run(["mount", "--make-rprivate", "/"])
    device = run(["losetup", "--find", "--show", "--direct-io=on", "--sector-size=4096", image]).strip()
    try:
        run(["mkfs.xfs", "-q", "-m", "reflink=1", device])
        run(["mount", device, place])
    finally:
        run(["losetup", "--detach", device])  # That waits for its last user.
    try:
        yield place
    finally:
        run(["umount", place], 600)

"""Refuse a file that would not fit in memory once unpacked, before any of it is."""

import os
from pathlib import Path

from headwater.core.errors import InputError

# Recordings seldom compress by more than a few times.
MAX_STREAMED_RATIO = 20
# Where the system does not say.
_ASSUMED_MEMORY = 64 * 2**30


def memory() -> int:
    """The machine's physical memory, in bytes."""
    try:
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_MEMORY
    return size if size > 0 else _ASSUMED_MEMORY


def in_bytes(size: int) -> str:
    """'12 bytes', '1.5 GiB'."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size} bytes"


def check_unpacked(path: Path, size: int, fix: str, streamed: bool = False) -> None:
    """`streamed` data go to disk in blocks, so they may outgrow memory if the file is large too."""
    limit, why = memory(), "this machine's memory"
    if streamed and (allowed := MAX_STREAMED_RATIO * path.stat().st_size) > limit:
        limit, why = allowed, f"{MAX_STREAMED_RATIO} times the file"
    if size > limit:
        raise InputError(
            f"{path} unpacks to {in_bytes(size)} or more, and the limit is {in_bytes(limit)}, "
            f"{why}. {fix}"
        )

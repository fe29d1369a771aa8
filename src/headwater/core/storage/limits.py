"""Refuse a file that is too large once unpacked, or too deeply nested, before it is parsed."""

import os
import re
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path

from headwater.core.errors import InputError

# Recordings seldom compress by more than a few times.
MAX_STREAMED_RATIO = 20
# Where the system does not say.
_ASSUMED_MEMORY = 64 * 2**30
# Python's parsers of TOML and JSON recurse, and give out at a few hundred levels.
MAX_BRACKETS = 100
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)


@cache
def memory(root: Path = Path("/")) -> int:
    """The machine's physical memory or its container's limit, whichever is less, in bytes."""
    sizes = []
    groups = ""
    with suppress(AttributeError, ValueError, OSError):  # each of these is lacking on some system
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        groups = (root / "proc/self/cgroup").read_text()
    # The process's control group and its parents, in version 2 and in version 1.
    for controller, group in re.findall(r"(?m)^\d+:(memory|):/(.*)", groups):
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in Path(group, name).parents:
            with suppress(OSError, ValueError):  # no such file, or "max"
                sizes.append(int((root / "sys/fs/cgroup" / controller / folder / name).read_text()))
    return min((size for size in sizes if size > 0), default=_ASSUMED_MEMORY)


def in_bytes(size: int) -> str:
    """'12 bytes', '1.5 GiB'."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size} bytes"


def check_unpacked(path: Path, size: int, fix: str, streamed: bool = False) -> None:
    """Refuse a file whose contents take `size` bytes, if that is more than memory.

    `streamed` data go to disk in blocks, so they may outgrow memory if the file is large too.
    """
    limit = memory()
    why = "the memory of this machine or container"
    allowed = MAX_STREAMED_RATIO * path.stat().st_size if streamed else 0
    if allowed > limit:
        limit = allowed
        why = f"{MAX_STREAMED_RATIO} times the file"
    if size > limit:
        raise InputError(
            f"{path} unpacks to {in_bytes(size)} or more, and the limit is {in_bytes(limit)}, "
            f"{why}. {fix}"
        )


def check_brackets(name: object, text: str) -> None:
    """Refuse TOML or JSON whose arrays and tables are nested too deeply."""
    brackets = re.findall(r"[][{}]", _STRING_OR_COMMENT.sub("", text))
    depth = max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)
    if depth > MAX_BRACKETS:
        raise InputError(
            f"{name} has brackets nested {depth:,} deep, and the limit is {MAX_BRACKETS}. "
            "Remove the extra ones, or close those left open."
        )

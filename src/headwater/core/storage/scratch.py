"""Large intermediate arrays, which a job keeps in nameless files rather than in memory.

They are written with ordinary writes, so that a full disk is an error and not a crash, and then
mapped read-only. Outside `scratch_near`, as in the library's estimators, all stay in memory.
"""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from headwater.core.arrays import Array, Shape, release, row_blocks
from headwater.core.errors import InputError, setting
from headwater.core.storage.limits import in_bytes

_MOST_IN_MEMORY = 64 * 2**20

_place: ContextVar[tuple[Path, ExitStack] | None] = ContextVar("place", default=None)


@contextmanager
def scratch_near(out: Path) -> Iterator[None]:
    """Keep large arrays on the disk that `out` will be on. The system's own may be memory."""
    folder = next(path for path in (out, *out.absolute().parents) if path.is_dir())
    with ExitStack() as files, setting(_place, (folder, files)):
        yield


def goes_to_disk(shape: Shape, dtype: DTypeLike = np.float64) -> bool:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return size > _MOST_IN_MEMORY and _place.get() is not None


def working_type(shape: Shape, source: DTypeLike) -> DTypeLike:
    """For what is computed from `source` values: float64, or on disk no more digits than theirs."""
    return np.result_type(source, np.float32) if goes_to_disk(shape) else np.float64


class Spool:
    """A table that is filled a block of rows at a time, in any order, and then only read."""

    def __init__(
        self, shape: tuple[int, int], dtype: DTypeLike, order: Literal["C", "F"] = "C"
    ) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.order = order
        self.held: Array | None = None
        place = _place.get()
        if place is None or not goes_to_disk(shape, dtype):
            self.held = np.empty(shape, dtype, order)
            return
        folder, files = place
        size = math.prod(shape) * self.dtype.itemsize
        free = shutil.disk_usage(folder).free
        if size > free:
            raise InputError(
                f"The next step needs {in_bytes(size)} of working space, and {folder} has "
                f"{in_bytes(free)} free. Make room, or put --out on a larger disk."
            )
        self.file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self.file.truncate(size)

    def put(self, start: int, block: Array) -> None:
        rows, columns = self.shape
        if self.held is not None:
            self.held[start : start + len(block)] = block
        elif self.order == "C":
            self._write(start * columns, block)
        else:
            for k, column in enumerate(np.ascontiguousarray(block.T, self.dtype)):
                self._write(k * rows + start, column)

    def _write(self, cell: int, values: Array) -> None:
        self.file.seek(cell * self.dtype.itemsize)
        self.file.write(np.ascontiguousarray(values, self.dtype).data)

    def fill(self, blocks: Iterable[Array]) -> Array:
        """The table of these blocks, end to end, which may stop short of its shape."""
        filled = 0
        for block in blocks:
            self.put(filled, block)
            filled += len(block)
        return self.finish()[:filled]

    def finish(self) -> Array:
        if self.held is not None:
            return self.held
        with self.file:  # the map keeps the contents for as long as it lives
            self.file.flush()
            return np.asarray(np.memmap(self.file, self.dtype, "r", 0, self.shape, self.order))


def by_rows(function: Callable[..., Array], *tables: Array) -> Array:
    """`function(*tables)` in blocks, for one that makes each row from those same rows alone."""
    rows = len(tables[0])
    spool = None
    for block in row_blocks(rows, sum(math.prod(table.shape[1:]) for table in tables)):
        made = function(*(table[block] for table in tables))
        if len(made) == rows:
            return made
        spool = spool or Spool((rows, made.shape[1]), made.dtype)
        spool.put(block.start, made)
        release(*tables)
    return function(*tables) if spool is None else spool.finish()

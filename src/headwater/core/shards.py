"""Rows that stay where Dask computed them: functions go to the shards, and summaries come back.

Every shard keeps its recipe, so the scheduler makes it again if its worker dies.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4

import numpy as np
from numpy.typing import DTypeLike

from headwater.core.arrays import Array
from headwater.core.errors import InputError, warn
from headwater.core.parallel import is_sharded, serially

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from dask.delayed import Delayed

R = TypeVar("R")

_FAN_IN = 8  # results combined by one task


def gathered(value: Any) -> Any:
    """A Dask array or table in memory, with a warning. Anything else is returned as it is."""
    if not type(value).__module__.startswith("dask") or not hasattr(value, "compute"):
        return value
    size = f" ({value.nbytes / 1e6:,.1f} MB)" if is_sharded(value) and value.size >= 0 else ""
    warn(
        f"The whole Dask collection{size} is being gathered on this machine. Only the arrays given "
        "to hw.ICA, to the audit of a linear model and as a Mixture's components stay sharded. "
        "Pass a sample, or call .compute() first if it fits."
    )
    return value.compute()


def with_known_shape(array: Any) -> Any:
    """After a selection by value, Dask does not know an array's size until it has looked."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.size) else array


def _by_rows(array: "DaskArray | Array", like: "DaskArray | None" = None) -> "DaskArray":
    """A Dask array in blocks of whole rows: its own, less the empty ones, or those of `like`."""
    import dask.array

    lazy = dask.array.asarray(array)
    rows = tuple(filter(None, (lazy if like is None else like).chunks[0]))
    return lazy.rechunk((rows, *array.shape[1:]))


def from_row(start: int, message: str) -> str:
    """A message that numbers rows within the shard that begins at row `start`."""
    return f"Counting from row {start:,}, where a shard begins: {message}" if start else message


def _in_rows(start: int, work: Callable[..., R], *blocks: Array) -> R:
    """`work` of blocks that begin at row `start`, which a complaint then names."""
    try:
        return work(*blocks)
    except InputError as error:
        raise InputError(from_row(start, str(error))) from None


def _task(function: Callable[..., object], *args: object) -> "Delayed":
    """Dask times tasks by name. Under one name, quick ones would seem worth moving a shard for."""
    import dask

    key = f"{dask.utils.funcname(function).strip('<_>')}-{uuid4().hex}"
    return dask.delayed(partial(serially, function), pure=False)(*args, dask_key_name=key)


@dataclass(frozen=True, eq=False)
class Shards:
    """One object for each block of rows. `each` below holds one more argument for each shard."""

    pieces: Sequence["Delayed"]
    lengths: Sequence[int]

    @classmethod
    def of(cls, build: Callable[..., object], *arrays: "DaskArray | Array") -> "Shards":
        """`build` of the arrays' blocks, which are cut at the same rows. Nothing is run yet."""
        first = _by_rows(arrays[0])
        blocks = [_by_rows(array, first).to_delayed().ravel() for array in arrays]
        starts = np.cumsum([0, *first.chunks[0][:-1]]).tolist()
        pieces = [
            _task(partial(_in_rows, start, build), *same_rows)
            for start, *same_rows in zip(starts, *blocks, strict=True)
        ]
        return cls(pieces, first.chunks[0])

    @property
    def edges(self) -> Array:
        return np.cumsum([0, *self.lengths])

    def map(self, function: Callable[..., object], *each: Sequence[object]) -> "Shards":
        """`function` of every shard, to be run when it is needed.

        Bind what all shards need into `function`. As a task of its own, it would draw shards to
        the worker that held it.
        """
        calls = zip(self.pieces, *each, strict=True)
        return Shards([_task(function, *args) for args in calls], self.lengths)

    def only(self, numbers: Sequence[int]) -> "Shards":
        return Shards([self.pieces[k] for k in numbers], [self.lengths[k] for k in numbers])

    def kept(self) -> "Shards":
        """Compute the shards once, and hold them on the workers for as long as the result lives."""
        import dask

        return Shards(dask.persist(*self.pieces), self.lengths)

    def collect(self) -> list[Any]:
        """Bring every shard here, in order."""
        import dask

        return list(dask.compute(*self.pieces))

    def reduce(self, combine: Callable[[Array, Array], Array]) -> Array:
        """Combine the shards on the workers, in a fixed order, and bring back the one result."""
        level = list(self.pieces)
        while len(level) > 1:
            groups = (level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN))
            level = [_task(partial(reduce, combine), group) for group in groups]
        return level[0].compute()

    def select(self, take: Callable[..., object], rows: Array) -> "Shards":
        """Shards of only these ascending rows, which `take` picks out of a shard."""
        edges = self.edges
        split = np.split(rows, np.searchsorted(rows, edges[1:-1]))
        used = [k for k, part in enumerate(split) if len(part)]
        within = [split[k] - edges[k] for k in used]
        return Shards(self.only(used).map(take, within).pieces, [len(part) for part in within])

    def array(self, columns: int, dtype: DTypeLike = np.float64) -> Any:
        """Shards that are tables of this type, as one Dask array."""
        import dask.array

        shapes = ((rows, columns) for rows in self.lengths)
        blocks = map(partial(dask.array.from_delayed, dtype=dtype), self.pieces, shapes)
        return dask.array.concatenate(list(blocks))

"""Conditional probability tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.validation import as_real

_SUM_TOLERANCE = 0.002  # published networks round to three or four digits


@dataclass(frozen=True, eq=False)
class Table:
    """A variable with values 0, 1, ... whose chances depend on its parents' values.

    Parameters
    ----------
    probabilities : array of shape (*parents' states, states)
        [i, j, k] is the chance of value k when the first parent is i and the second is j.
    parents : sequence of str
    states : sequence of str, optional
        A name for each value.
    """

    probabilities: Any
    parents: Sequence[str] = ()
    states: Sequence[str] = ()

    def _checked(self, place: str) -> "Table":
        for what, names in (("parents", self.parents), ("states", self.states)):
            texts = isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)
            if not texts or len(set(names)) < len(names):
                raise InputError(f"{place}: {what} must be a list of different names.")
        table = as_real(f"{place}, probabilities", self.probabilities)
        if (
            table.ndim != len(self.parents) + 1
            or not table.size
            or len(self.states) not in (0, table.shape[-1])
        ):
            raise InputError(
                f"{place}: the probabilities have shape {table.shape}. They need one level of "
                f"nesting for each of the {len(self.parents)} parents, then one number a state."
            )
        sums = table.sum(axis=-1, keepdims=True)
        if (wrong := (np.abs(sums - 1) > _SUM_TOLERANCE) | (table < 0)).any():
            row = tuple(np.argwhere(wrong)[0, :-1].tolist())
            raise InputError(
                f"{place}: the row {list(row)} is {table[row].tolist()}. Probabilities must be 0 "
                "or more, and sum to 1."
            )
        return Table(table / sums, tuple(self.parents), tuple(self.states))


def table_rows(table: Table, parents: Sequence[Array]) -> tuple[Any, Any]:
    """The row that the parents' values select, and where they select none."""
    row: Any = 0
    invalid: Any = np.False_
    for values, size in zip(parents, table.probabilities.shape, strict=False):
        with np.errstate(invalid="ignore"):
            index = np.asarray(values).astype(np.intp)
        invalid = invalid | (index != values) | (index < 0) | (index >= size)
        row = row * size + index
    return np.where(invalid, 0, row) if invalid.any() else row, invalid


def draw_from(table: Table, parents: Sequence[Array], uniform: Array) -> Array:
    row, invalid = table_rows(table, parents)
    limits = table.probabilities.reshape(-1, table.probabilities.shape[-1]).cumsum(axis=1)
    value = np.zeros(len(uniform))
    for limit in limits.T[:-1]:
        value += uniform >= limit.take(row)
    return np.where(invalid, np.nan, value) if invalid.any() else value

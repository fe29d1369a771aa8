"""Interchange interventions, or swaps, on the macro model: what each should make of the output."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike

from headwater.causal._scm.refusals import check_known
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.solving import solve
from headwater.causal._scm.structure import warn_of_numbers, written_name
from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError, listing
from headwater.core.validation import as_real

UNSWAPPED = -1
_MOST_VARIABLES = 8  # each set of them is swapped together
_MOST_LEVELS = 8  # of a variable by which swaps are sorted into kinds

Columns = Mapping[str, ArrayLike]
Classes = Sequence[int] | Mapping[object, int] | None


class Swaps(NamedTuple):
    """Each base input takes each variable from a source input, or leaves it `UNSWAPPED`."""

    base: Array
    sources: Array  # (swaps, variables)
    wanted: Array  # the class that the macro model then gives
    changed: Array  # whether that differs from the class of the base alone

    def take(self, index: Array | slice) -> "Swaps":
        return Swaps(*(part[index] for part in self))


class Algorithm:
    """The macro model on each input, which must settle the output and the variables.

    `roots` are the values that were given, and `natural` those that follow without a swap.
    """

    def __init__(
        self, macro: SEM, values: Columns, variables: list[str], output: str, count: int
    ) -> None:
        if not isinstance(macro, SEM):
            raise InputError("macro must be a hw.causal.SEM.")
        check_known([*variables, output], macro.variables, "The macro model has no variable")
        if not 0 < len(set(variables)) == len(variables) <= _MOST_VARIABLES:
            raise InputError(
                f"variable has {len(variables)} names, and must have from 1 to {_MOST_VARIABLES} "
                "different ones."
            )
        if not isinstance(values, pd.DataFrame | Mapping):
            raise InputError("values must be a DataFrame with a column for each root variable.")
        self.macro = macro
        self.variables = variables
        self.output = output
        self._labels: Array | None = None  # the output's values, if they are not the classes
        given = {k: self._column(k, values[k]) for k in values if k in macro._structure.nodes}
        for key, column in given.items():
            if column.shape != (count,):
                raise InputError(
                    f"values[{key!r}] has shape {column.shape}, and there are {count:,} inputs. "
                    "Give one value for each."
                )
        effects = {effect for _, effect in macro.graph().edges}
        self.roots = {key: column for key, column in given.items() if key not in effects}
        self._check_settled(effects)
        self.natural = self._solve(self.roots, count)
        for key in given.keys() & self.natural.keys():
            for row in np.flatnonzero(~np.isclose(given[key], self.natural[key])):
                raise InputError(
                    f"In row {row}, values has {key} = {given[key][row]:g} and its equation gives "
                    f"{self.natural[key][row]:g}. Give only the root variables."
                )

    def _column(self, key: str, given: object) -> Array:
        """As numbers, in which a named state is its position."""
        cells = np.asarray(given)
        states = self.macro._states.get(key)
        if states and cells.dtype.kind in "OUS":
            check_known(cells.ravel().tolist(), states, f"In values, {key} has no state")
            return pd.Index(states).get_indexer(cells).astype(float)
        numbers = as_real(f"values[{key!r}]", cells)
        warn_of_numbers(key, numbers.flat, self.macro._states, "values")
        return numbers

    def _check_settled(self, effects: set[str]) -> None:
        structure = self.macro._structure
        needed = structure.ancestors([*self.variables, self.output], self.roots) - self.roots.keys()
        # A root need not be given if it follows from noise or definitions that are.
        missing = [
            key
            for key in self.macro.variables
            if key in needed - effects and structure.ancestors([key]).isdisjoint(self.roots)
        ]
        if missing:
            raise InputError(
                f"values lacks {listing(missing)}. Give a column for each root variable."
            )
        for key in sorted(needed):
            node = structure.nodes[key]
            if node.op == "draw" or (node.op == "table" and (node.value.probabilities % 1).any()):
                raise InputError(
                    f"{written_name(key)} is random even given the roots, while a network "
                    "gives one answer. Remove that noise."
                )

    def _solve(self, fixed: Mapping[str, Array], count: int) -> Arrays:
        wanted = [*self.variables, self.output]
        values = solve(self.macro._structure, fixed, wanted, count, "an interchange")
        return {key: x.tidied() for key, x in values.items()}

    def keep(self, rows: Array) -> None:
        self.roots = {key: x[rows] for key, x in self.roots.items()}
        self.natural = {key: x[rows] for key, x in self.natural.items()}

    def read_classes(self, classes: Classes) -> list[int] | None:
        """The network's output for each value of the macro output, in order."""
        if classes is None:
            return None
        given = dict(classes if isinstance(classes, Mapping) else enumerate(classes))
        outputs = np.asarray(list(given.values()))
        whole = outputs.dtype.kind in "iu" and outputs.ndim == 1 and outputs.min() >= 0
        if not whole or len(set(outputs)) < max(len(outputs), 2):
            raise InputError("classes must give two or more different outputs, as whole numbers.")
        named = isinstance(classes, Mapping)
        self._labels = self._column(self.output, list(given)) if named else np.arange(len(given))
        return outputs.tolist()

    def classes(self, outputs: Array) -> Array:
        """The class that stands for each of these values of the output."""
        if self._labels is None:
            classes = np.where(outputs % 1, -1, outputs)
        else:
            classes = pd.Index(self._labels).get_indexer(outputs)
        if (classes < 0).any():
            raise InputError(
                f"{self.output} can be {outputs[classes < 0][0]:g}, which is no class. Make it 0, "
                "1, 2 and so on, or map each of its values to one of the network's outputs with "
                "classes=."
            )
        return classes.astype(np.int64)

    def _swaps(self, base: Array, sources: Array) -> Swaps:
        outputs = np.empty(len(base))
        subsets = (sources != UNSWAPPED) @ 2 ** np.arange(len(self.variables))
        for subset in np.unique(subsets):
            alike = subsets == subset
            fixed = {key: x[base[alike]] for key, x in self.roots.items()}
            for key, rows in zip(self.variables, sources[alike].T, strict=True):
                if rows[0] != UNSWAPPED:
                    fixed[key] = self.natural[key][rows]
            outputs[alike] = self._solve(fixed, alike.sum())[self.output]
        wanted = self.classes(outputs)
        return Swaps(base, sources, wanted, wanted != self.classes(self.natural[self.output][base]))

    def all_swaps(self, count: int) -> Swaps:
        shape = [count] + [count + 1] * len(self.variables)
        grid = np.indices(shape).reshape(len(shape), -1)
        grid = grid[:, grid[1:].any(axis=0)]
        return self._swaps(grid[0], grid[1:].T - 1)

    def drawn(self, rows: Array, count: int, rng: Generator) -> Swaps:
        """Up to `count` swaps among the rows that change the answer, and as many that do not."""
        draws = max(20 * count, 20_000)
        width = len(self.variables)
        swapped = rng.integers(1, 2**width, draws)[:, None] >> np.arange(width) & 1
        sources = np.where(swapped, rng.choice(rows, swapped.shape), UNSWAPPED)
        base = rng.choice(rows, draws)
        first = ~pd.DataFrame(np.c_[base, sources]).duplicated().to_numpy()
        swaps = self._swaps(base[first], sources[first])
        chosen = [np.flatnonzero(swaps.changed == changes)[:count] for changes in (True, False)]
        return swaps.take(rng.permutation(np.concatenate(chosen)))

    def kinds(self, swaps: Swaps) -> Array:
        """A number for each kind of swap, as far as variables with few values tell them apart."""

        def level(key: str) -> Array:
            levels, codes = np.unique(self.natural[key], return_inverse=True)
            return codes * (len(levels) <= _MOST_LEVELS)

        columns = [level(key)[swaps.base] for key in self.macro.variables if key in self.natural]
        for key, source in zip(self.variables, swaps.sources.T, strict=True):
            columns.append(np.where(source == UNSWAPPED, -1, level(key)[source]))
        return np.unique(columns, axis=1, return_inverse=True)[1]

"""Interchange interventions on the macro model: what each swap ought to make of the output."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from headwater.causal._scm.sem import SEM
from headwater.causal._scm.solving import solve
from headwater.causal._scm.states import warn_of_numbers
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, suggestion
from headwater.core.validation import as_real

UNSWAPPED = -1


class Swaps(NamedTuple):
    """Each base input takes each variable from a source input, or leaves it `UNSWAPPED`."""

    base: Array
    sources: Array  # (swaps, variables)
    wanted: Array  # the class that the macro model then gives
    changed: Array  # whether that is another than the base's own

    def take(self, at: Any) -> "Swaps":
        return Swaps(*(part[at] for part in self))


def _column(macro: SEM, key: str, given: Any) -> Array:
    cells, states = np.asarray(given), macro._states.get(key, ())
    if states and cells.dtype.kind in "OUS":
        positions = pd.Index(states).get_indexer(cells)
        if (positions < 0).any():
            raise InputError(
                f"values has {cells[positions.argmin()]!r} for {key}, whose states are "
                f"{listing(states)}."
            )
        return positions.astype(float)
    numbers = as_real(f"values[{key!r}]", cells)
    warn_of_numbers(key, np.unique(numbers).tolist(), macro._states, "values")
    return numbers


class Algorithm:
    """The macro model on each input, which must settle the output and the variables."""

    def __init__(
        self, macro: Any, values: Any, variables: Sequence[str], output: str, count: int
    ) -> None:
        if not isinstance(macro, SEM):
            raise InputError("macro must be a hw.causal.SEM.")
        for key in (*variables, output):
            if not isinstance(key, str) or key not in macro._equations:
                hint = suggestion(str(key), macro.variables)
                raise InputError(f"The macro model has no variable {key!r}.{hint}")
        if not variables or len(set(variables)) < len(variables):
            raise InputError("variable must name one macro variable, or several different ones.")
        if not isinstance(values, pd.DataFrame | Mapping):
            raise InputError("values must be a DataFrame with a column for each root variable.")
        self.macro, self.variables, self.output = macro, list(variables), output
        structure, graph = macro._structure, macro.graph()
        given = {k: _column(macro, k, values[k]) for k in values if k in structure.nodes}
        if wrong := [key for key, column in given.items() if column.shape != (count,)]:
            raise InputError(
                f"values[{wrong[0]!r}] has shape {given[wrong[0]].shape}, and there are {count:,} "
                "inputs. Give one value for each."
            )
        self.roots = {k: x for k, x in given.items() if k not in graph or not graph.in_degree(k)}
        self._check_settled(graph)
        self.natural = self._solve(self.roots, count)
        for key in given.keys() & self.natural.keys():
            if (odd := ~np.isclose(given[key], self.natural[key])).any():
                raise InputError(
                    f"In row {odd.argmax()}, values has {key} = {given[key][odd][0]:g} and its "
                    f"equation gives {self.natural[key][odd][0]:g}. Give only the root variables."
                )
        self.labels: Array | None = None  # the output's values, if they are not the classes

    def _is_input(self, root: str) -> bool:
        """Unless it follows from noise or definitions that are given. A constant is a stand-in."""
        return not self.macro._structure.ancestors([root], self.roots) & self.roots.keys()

    def _check_settled(self, graph: Any) -> None:
        structure = self.macro._structure
        needed = structure.ancestors([*self.variables, self.output], self.roots) - self.roots.keys()
        if missing := [
            key
            for key in graph
            if key in needed and not graph.in_degree(key) and self._is_input(key)
        ]:
            raise InputError(
                f"values lacks {listing(missing)}. Give a column for each root variable."
            )
        for key, node in ((key, structure.nodes[key]) for key in sorted(needed)):
            if node.op == "law" or (node.op == "table" and (node.value.probabilities % 1).any()):
                raise InputError(
                    f"{key.partition(' (')[0]} is random even given the roots, while a network "
                    "gives one answer. Remove that noise."
                )

    def _solve(self, fixed: Mapping[str, Array], count: int) -> dict[str, Array]:
        wanted, unused = [*self.variables, self.output], np.random.default_rng(0)
        return solve(self.macro._structure, fixed, wanted, count, unused, "an interchange")

    def keep(self, rows: Array) -> None:
        self.roots = {key: x[rows] for key, x in self.roots.items()}
        self.natural = {key: x[rows] for key, x in self.natural.items()}

    def read_classes(self, classes: Any) -> list[int] | None:
        """The network's output for each value of the macro output, in order."""
        if classes is None:
            return None
        given = dict(classes if isinstance(classes, Mapping) else enumerate(classes))
        indices = np.asarray(list(given.values()))
        if (
            indices.dtype.kind not in "iu"
            or indices.ndim != 1
            or indices.min() < 0
            or len(set(indices)) < max(len(indices), 2)
        ):
            raise InputError("classes must give two or more different outputs, as whole numbers.")
        named = isinstance(classes, Mapping)
        self.labels = (
            _column(self.macro, self.output, list(given)) if named else np.arange(len(given))
        )
        return indices.tolist()

    def classes(self, outputs: Array) -> Array:
        found = (
            outputs.round() if self.labels is None else pd.Index(self.labels).get_indexer(outputs)
        )
        if (odd := (found < 0) | ((self.labels is None) & (np.abs(found - outputs) > 1e-9))).any():
            raise InputError(
                f"{self.output} can be {outputs[odd][0]:g}, which is no class. Make it 0, 1, 2 and "
                "so on, or map each of its values to one of the network's outputs with classes=."
            )
        return found.astype(np.int64)

    def swaps(self, base: Array, sources: Array) -> Swaps:
        outputs, swapped = np.empty(len(base)), sources != UNSWAPPED
        kinds = swapped @ 2 ** np.arange(len(self.variables))
        for kind in np.unique(kinds):
            at = np.flatnonzero(kinds == kind)
            fixed = {key: x[base[at]] for key, x in self.roots.items()}
            for k in np.flatnonzero(swapped[at[0]]):
                fixed[self.variables[k]] = self.natural[self.variables[k]][sources[at, k]]
            outputs[at] = self._solve(fixed, len(at))[self.output]
        wanted = self.classes(outputs)
        return Swaps(base, sources, wanted, wanted != self.classes(self.natural[self.output][base]))

    def all_swaps(self, count: int) -> Swaps:
        grid = np.indices((count, *[count + 1] * len(self.variables))).reshape(
            len(self.variables) + 1, -1
        )
        grid = grid[:, grid[1:].any(axis=0)]
        return self.swaps(grid[0], grid[1:].T - 1)

    def drawn(self, rows: Array, count: int, rng: np.random.Generator) -> Swaps:
        """Up to `count` swaps among the rows that change the answer, and as many that do not."""
        draws, width = max(20 * count, 20_000), len(self.variables)
        subsets = rng.integers(1, 2**width, draws)[:, None] >> np.arange(width) & 1
        sources = np.where(subsets, rng.choice(rows, (draws, width)), UNSWAPPED)
        base = rng.choice(rows, draws)
        fresh = ~pd.DataFrame(np.c_[base, sources]).duplicated().to_numpy()
        found = self.swaps(base[fresh], sources[fresh])
        chosen = [np.flatnonzero(found.changed == kind)[:count] for kind in (True, False)]
        return found.take(rng.permutation(np.concatenate(chosen)))

    def cases(self, swaps: Swaps) -> Array:
        """A number for each kind of swap, as far as variables with few values tell them apart."""

        def coarse(values: Array) -> Array:
            levels, codes = np.unique(values, return_inverse=True)
            return codes * (len(levels) <= 8)

        inner = [key for key in self.macro.variables if key in self.natural]
        columns = [coarse(self.natural[key])[swaps.base] for key in inner]
        for key, source in zip(self.variables, swaps.sources.T, strict=True):
            columns.append(np.where(source == UNSWAPPED, -1, coarse(self.natural[key])[source]))
        return np.unique(np.array(columns), axis=1, return_inverse=True)[1].ravel()

"""Linear models as sparse matrices: what any intervention makes of any linear readout."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order
from scipy.sparse.linalg import splu

from headwater.causal._scm.algebra import Affine
from headwater.causal._scm.laws import Law, moments
from headwater.causal._scm.solving import check_regular, not_unique
from headwater.causal._scm.structure import Structure
from headwater.core.arrays import Array

_DENSE_CYCLE = 300


@dataclass(frozen=True, eq=False)
class Response:
    """readout = mean + gain @ (the fixed names' values) + loadings @ (centred standard noise)."""

    mean: Array
    size: Array  # of the terms that were summed to give the mean
    gain: Array
    loadings: Array
    # The same readout in terms of the named noise: baseline + gain @ values + drive @ noise.
    baseline: Array
    drive: Array


def _reached(effects: sparse.csr_array, start: Array, blocked: Array) -> Array:
    """A mask of the starts and their causes, by paths that avoid what is blocked."""
    links = sparse.vstack([effects != 0, sparse.csr_array(start[None])]) @ sparse.diags_array(
        1.0 * ~blocked
    )
    links = sparse.csr_array(links)
    links.resize((len(start) + 1,) * 2)
    links.eliminate_zeros()
    found = breadth_first_order(links, len(start), return_predecessors=False)
    return np.isin(np.arange(len(start)), found)


class LinearSystem:
    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.index = {key: k for k, key in enumerate(n for b in structure.blocks() for n in b)}
        forms = [structure.forms[key] or ({}, 0.0) for key in self.index]
        self.effects, self.constants = self.matrix(forms)
        self.random = [k for key, k in self.index.items() if structure.nodes[key].op == "law"]
        self.laws: list[Law] = [
            n.value for key in self.index if (n := structure.nodes[key]).op == "law"
        ]
        self.inner = np.array([key not in structure.exogenous for key in self.index], float)
        self.inputs = [self.index[key] for key in structure.inputs]
        self.constants[self.random] = [moments(law)[0] for law in self.laws]

    @classmethod
    def of(
        cls, structure: Structure, wanted: Collection[str], ignore_noise: bool = False
    ) -> "LinearSystem | None":
        """None unless the wanted names and all that they depend on are linear."""
        free = structure.exogenous if ignore_noise else ()
        linear = (
            structure.forms[key] or structure.nodes[key].op == "law" or key in free
            for key in structure.ancestors(wanted, free)
        )
        return cls(structure) if all(linear) else None

    def matrix(self, forms: Sequence[Affine]) -> tuple[sparse.csr_array, Array]:
        rows = [k for k, (weights, _) in enumerate(forms) for _ in weights]
        columns = [self.index[key] for weights, _ in forms for key in weights]
        values = [weight for weights, _ in forms for weight in weights.values()]
        shape = len(forms), len(self.index)
        return sparse.csr_array((values, (rows, columns)), shape, float), np.array(
            [c for _, c in forms], float
        )

    def check_cycles(self, fixed: Collection[str], label: str) -> None:
        for block in self.structure.cycles(set(fixed)):
            if not all(self.structure.forms[key] for key in block):
                continue
            rows = [self.index[key] for key in block]
            matrix = sparse.eye_array(len(rows)) - self.effects[rows][:, rows]
            if len(rows) <= _DENSE_CYCLE:
                check_regular(matrix.toarray(), block, label)
                continue
            try:
                pivots = np.abs(splu(matrix.tocsc()).U.diagonal())
            except RuntimeError:
                pivots = np.zeros(1)
            if pivots.min() <= 1e-12 * pivots.max():
                raise not_unique(block, label, "they are linearly dependent")

    def respond(self, readout: sparse.csr_array, shift: Array, fixed: Sequence[str]) -> Response:
        """Solve backwards from the readout, so the cost does not grow with the number of noises."""
        cut, free = [self.index[key] for key in fixed], np.ones(len(self.index))
        free[cut] = 0
        effects = (sparse.diags_array(free) @ self.effects).T
        # In causal order the matrix is triangular but for its cycles, and so needs no reordering.
        large = any(len(block) > _DENSE_CYCLE for block in self.structure.cycles())
        options: dict[str, Any] = (
            {} if large else {"permc_spec": "NATURAL", "relax": 1, "panel_size": 1}
        )
        direct = readout.T.toarray()
        weight = splu((sparse.eye_array(len(free)) - effects).tocsc(), **options).solve(direct)
        weight = np.ascontiguousarray(weight)
        # A constant must come out exactly constant, but cancelling paths and pivots leave rounding.
        magnitude = np.abs(weight)
        cancelled = magnitude < 1e-12 * (np.abs(direct) + abs(effects) @ magnitude)
        untidy = (cancelled & (weight != 0)).any(axis=0) | bool(self.structure.cycles())
        for k in np.flatnonzero(untidy):
            weight[:, k] *= _reached(effects.T, direct[:, k] != 0, cancelled[:, k])
        constants = free * self.constants
        return Response(
            mean=constants @ weight + shift,
            size=np.abs(constants) @ magnitude + np.abs(shift),
            gain=weight[cut].T,
            loadings=weight[self.random].T,
            baseline=(constants * self.inner) @ weight + shift,
            drive=((effects.tocsr()[self.inputs] @ sparse.diags_array(self.inner)) @ weight).T,
        )

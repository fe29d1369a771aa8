"""Linear models: what an intervention makes of them, and whether two such results are equal.

Every variable of a linear model is a constant plus a weighted sum of independent draws.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.linalg import eigh, norm
from numpy.random import default_rng
from scipy import sparse
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import breadth_first_order
from scipy.sparse.linalg import splu

from headwater.causal._scm.distributions import ORDERS, Distribution
from headwater.causal._scm.geometry import TOLERANCE, close
from headwater.causal._scm.solving import SINGULAR, check_regular, not_unique
from headwater.causal._scm.structure import Names, Structure
from headwater.causal._scm.syntax import spell
from headwater.core.arrays import Array

_DENSE_CYCLE = 300  # up to this many members, a cycle's matrix is factorised as it stands
_SYMMETRIC = ("uniform", "logistic", "student_t", "cauchy")

# How two distributions differ, in words. It is empty if they are proven equal, and None if neither
# a difference nor a proof was found.
Difference = str | None


@dataclass(frozen=True, eq=False)
class Noise:
    """`loadings @ draws`, centred, with the Gaussian draws already summed into a covariance."""

    gaussian: Array
    loadings: Array
    distributions: list[Distribution]

    @classmethod
    def of(cls, loadings: Array, distributions: Sequence[Distribution]) -> "Noise":
        normal = np.array([d.family == "normal" for d in distributions], bool)
        varies = np.array([d.moments()[1] > 0 for d in distributions], bool)
        others = np.flatnonzero(varies & ~normal & loadings.any(axis=0)).tolist()
        gaussian = loadings[:, normal]
        return cls(gaussian @ gaussian.T, loadings[:, others], [distributions[k] for k in others])

    @cached_property
    def variances(self) -> Array:
        return np.array([d.moments()[1] for d in self.distributions])

    @property
    def has_variance(self) -> bool:
        return bool(np.isfinite(self.variances).all())

    @cached_property
    def covariance(self) -> Array:
        """With 1 standing for the variance of a distribution that has none."""
        variances = np.nan_to_num(self.variances, posinf=1.0)
        return self.gaussian + self.loadings * variances @ self.loadings.T

    @property
    def deviation(self) -> Array:
        return np.sqrt(self.covariance.diagonal())

    def _normal_form(self, scale: Array) -> dict[tuple[object, ...], float]:
        """How much of each family that is not Gaussian lies along each vector.

        Amounts add where the family is closed under sums. A Laplace draw is two exponential ones.
        """
        amounts: dict[tuple[object, ...], float] = defaultdict(float)
        for column, (family, shape) in zip(
            self.loadings.T / scale, self.distributions, strict=True
        ):
            is_negative = column[column != 0][0] < 0
            amount = 1.0
            if family in ("gamma", "poisson", "binomial"):
                amount = shape[0]
                shape = shape[1:]
            if is_negative and family in (*_SYMMETRIC, "binomial"):
                column = -column
                shape = (1 - shape[0],) if family == "binomial" else shape
            if family == "cauchy":
                amount = abs(column).max()
                column = column / amount
            kind = family.replace("laplace", "gamma"), *(f"{x:.10e}" for x in shape)
            for vector in (column, -column) if family == "laplace" else (column,):
                # The odd shift keeps short decimals away from the borders of the rounding.
                amounts[kind, *np.round(vector + 3.1e-13, 10)] += amount
        return amounts

    def _cumulants(self, directions: Array) -> tuple[Array, Array]:
        """Of orders 3 and up along each direction, and the size of the terms that make them up."""
        table = np.reshape([d.cumulants() for d in self.distributions], (-1, len(ORDERS[3:])))
        along = (directions @ self.loadings)[:, :, None]
        terms = np.where(along == 0, 0.0, along ** ORDERS[3:] * table)
        return terms.sum(axis=1), abs(terms).sum(axis=1)

    def difference(self, other: "Noise", names: Sequence[str]) -> Difference:
        for k in np.flatnonzero((self.deviation == 0) != (other.deviation == 0)).tolist():
            return f"{names[k]} is constant in one model and varies in the other"
        if self.has_variance != other.has_variance:
            return "only one has a finite variance"
        scale = np.maximum(self.deviation, other.deviation)
        scale[scale == 0] = 1.0
        scales = np.outer(scale, scale)
        gap = abs(self.covariance - other.covariance) / scales
        if self.has_variance and gap.max() > TOLERANCE:
            i, j = divmod(int(gap.argmax()), len(gap))
            if gap.diagonal().max() > TOLERANCE:  # a variance is easier to understand
                i = j = int(gap.diagonal().argmax())
            what = (
                f"variance of {names[i]}" if i == j else f"covariance of {names[i]} and {names[j]}"
            )
            return f"the {what} is {contrast(self.covariance[i, j], other.covariance[i, j])}"
        ours = self._normal_form(scale)
        theirs = other._normal_form(scale)
        same_amounts = (math.isclose(ours[key], theirs[key]) for key in {*ours, *theirs})
        if close(self.gaussian, other.gaussian, scales) and all(same_amounts):
            return ""
        mixed = default_rng(0).normal(size=(4, len(names))) / math.sqrt(len(names))
        directions = np.vstack([np.eye(len(names)), mixed]) / scale
        first, first_size = self._cumulants(directions)
        second, second_size = other._cumulants(directions)
        differs = abs(first - second) > 1e-7 * (first_size + second_size) + TOLERANCE
        for order, k in np.argwhere(differs.T):
            what = names[k] if k < len(names) else "a weighted sum of the variables"
            return (
                f"the shapes differ: the standardised cumulant of order {order + 3} of {what} is "
                + contrast(first[k, order], second[k, order])
            )
        return None

    def wasserstein_range(self, other: "Noise") -> tuple[float, float]:
        """Bounds on the 2-Wasserstein distance, which are equal if both are Gaussian.

        The lower is the distance between Gaussians of these covariances (Gelbrich, 1990). The upper
        is that of one coupling, which pairs draws of one distribution and leaves the rest apart.
        """
        if not (self.has_variance and other.has_variance):
            return 0.0, math.inf
        ours, theirs = (x.loadings * np.sqrt(x.variances) for x in (self, other))
        alike = [[a == b for b in other.distributions] for a in self.distributions]
        shared = np.maximum(ours.T @ theirs, 0)
        shared *= np.reshape(alike, shared.shape)
        paired = shared[linear_sum_assignment(shared, maximize=True)].sum()
        apart = (1 + 1e-14) * (np.vdot(ours, ours) + np.vdot(theirs, theirs)) - 2 * paired
        upper = math.hypot(bures(self.gaussian, other.gaussian), math.sqrt(apart))
        return bures(self.covariance, other.covariance), upper


def bures(a: Array, b: Array) -> float:
    """The 2-Wasserstein distance between centred Gaussians with these covariances."""
    if close(a, b, np.sqrt(np.outer(a.diagonal(), a.diagonal()))):
        return 0.0
    first, second = (axes * np.sqrt(sizes.clip(0)) for sizes, axes in map(eigh, (a, b)))
    return float(norm(first @ orthogonal_procrustes(first, second)[0] - second))


def contrast(a: float, b: float) -> str:
    """The micro model's figure against the macro model's, with enough digits to differ."""
    digits = next((d for d in range(4, 17) if spell(a, d) != spell(b, d)), 17)
    return f"{spell(a, digits)} against {spell(b, digits)}"


class Response(NamedTuple):
    """outputs = mean + gain @ (the fixed names' values) + noise."""

    mean: Array
    size: Array  # of the terms that were summed to give the mean
    gain: Array
    noise: Noise


class LinearSystem:
    """A structure as x = effects @ x + constants + centred draws.

    The row of a name that is not linear is empty, so ask only about names that `is_linear` passes.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.index = {key: k for k, key in enumerate(n for b in structure.blocks() for n in b)}
        self.draws = [key for key in self.index if structure.nodes[key].op == "draw"]
        self.constants = np.zeros(len(self.index))
        effects = sparse.lil_array((len(self.index),) * 2)
        for key, form in structure.forms.items():
            row = self.index[key]
            if form:
                self.constants[row] = form.constant
                effects.rows[row] = self.rows(form.weights)
                effects.data[row] = list(form.weights.values())
        self.effects = effects.tocsr().sorted_indices()
        self.distributions = [structure.nodes[key].value for key in self.draws]
        self.constants[self.rows(self.draws)] = [d.moments()[0] for d in self.distributions]

    def rows(self, names: Names) -> list[int]:
        return [self.index[key] for key in names]

    def is_linear(self, names: Names, any_noise: bool = False) -> bool:
        """Whether these names are linear in the draws, or with `any_noise` in the named noise."""
        structure = self.structure
        free = structure.exogenous if any_noise else set(self.draws)
        return all(structure.forms[key] for key in structure.ancestors(names, free) - free)

    def check_cycles(self, fixed: Names, label: str) -> None:
        for block in self.structure.cycles(fixed):
            if not all(self.structure.forms[key] for key in block):
                continue
            rows = self.rows(block)
            matrix = sparse.eye_array(len(rows)) - self.effects[rows][:, rows]
            if len(rows) <= _DENSE_CYCLE:
                check_regular(matrix.toarray(), block, label)
                continue
            try:
                pivots = abs(splu(matrix.tocsc()).U.diagonal())
            except RuntimeError:
                pivots = np.zeros(1)
            if SINGULAR * pivots.min() <= pivots.max():
                raise not_unique(block, label, "they are linearly dependent")

    def respond(self, outputs: Names, fixed: Names = ()) -> Response:
        selector = sparse.eye_array(len(self.index), format="csr")[self.rows(outputs)]
        return self.respond_to_sums(selector, fixed)

    def respond_to_sums(self, sums: sparse.csr_array, fixed: Names) -> Response:
        """For weighted sums of the names. It solves backwards, so many draws cost no more."""
        free = np.ones(len(self.index))
        free[self.rows(fixed)] = 0
        backwards = (sparse.diags_array(free) @ self.effects).T
        # In causal order the matrix is triangular but for its cycles, and so needs no reordering.
        largest_cycle = max(map(len, self.structure.cycles()), default=0)
        ordering = "COLAMD" if largest_cycle > _DENSE_CYCLE else "NATURAL"
        matrix = (sparse.eye_array(len(free)) - backwards).tocsc()
        direct = sums.T.toarray()
        total = np.ascontiguousarray(splu(matrix, ordering, relax=1, panel_size=1).solve(direct))
        # A constant must come out exactly constant, but cancelling paths and pivots leave rounding.
        magnitude = abs(total)
        cancelled = magnitude < 1e-12 * (abs(direct) + abs(backwards) @ magnitude)
        for k in np.flatnonzero((cancelled & (total != 0)).any(axis=0) | bool(largest_cycle)):
            total[:, k] *= _reached(backwards.T, direct[:, k], cancelled[:, k])
        constants = free * self.constants
        return Response(
            mean=constants @ total,
            size=abs(constants) @ magnitude,
            gain=total[self.rows(fixed)].T,
            noise=Noise.of(total[self.rows(self.draws)].T, self.distributions),
        )


def _reached(effects: sparse.csr_array, start: Array, blocked: Array) -> Array:
    """A mask of the names with a weight in `start` and their causes, by paths that are open."""
    count = len(start)
    links = sparse.csr_array(sparse.vstack([effects, start[None]]).multiply(~blocked) != 0)
    links.resize(count + 1, count + 1)
    return np.isin(range(count), breadth_first_order(links, count, return_predecessors=False))

"""Weighted sums of independent noises, and whether two of them have the same law."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from headwater.causal._scm.geometry import TOLERANCE, close
from headwater.causal._scm.laws import HIGHEST_CUMULANT, Law, cumulants, moments
from headwater.core.arrays import Array

_SYMMETRIC = ("uniform", "logistic", "student_t", "cauchy")


@dataclass(frozen=True, eq=False)
class Noise:
    """`loadings @ noise`, with the Gaussian columns already summed into a covariance."""

    gaussian: Array
    loadings: Array
    laws: tuple[Law, ...]

    @classmethod
    def of(cls, loadings: Array, laws: Sequence[Law]) -> "Noise":
        normal = np.array([law.family == "normal" for law in laws], bool)
        varies = np.array([law.family != "normal" and moments(law)[1] > 0 for law in laws], bool)
        others = np.flatnonzero(varies & loadings.any(axis=0))
        gaussian = loadings[:, normal]
        return cls(
            gaussian @ gaussian.T, loadings[:, others], tuple(laws[k] for k in others.tolist())
        )

    @cached_property
    def covariance(self) -> Array:
        """With 1 standing for the variance of a law that has none."""
        variances = np.nan_to_num([moments(law)[1] for law in self.laws], posinf=1.0)
        return self.gaussian + self.loadings * variances @ self.loadings.T

    @cached_property
    def spread(self) -> Array:
        return np.sqrt(np.diag(self.covariance))

    @cached_property
    def has_variance(self) -> bool:
        return all(math.isfinite(moments(law)[1]) for law in self.laws)

    def atoms(self, scale: Array) -> dict[tuple[object, ...], float]:
        """The other laws in a normal form: how much of each kind lies along each vector.

        Amounts add where the family is closed under sums; a Laplace law is two exponentials.
        """
        found: dict[tuple[object, ...], float] = defaultdict(float)
        for column, (family, shape) in zip(self.loadings.T / scale, self.laws, strict=True):
            sign, amount = np.sign(column[np.flatnonzero(column)[0]]), 1.0
            if family in ("gamma", "poisson", "binomial"):
                amount, shape = shape[0], shape[1:]
            if family == "binomial" and sign < 0:
                column, shape = -column, (1 - shape[0],)
            elif family in _SYMMETRIC:
                column = sign * column
            if family == "cauchy":
                amount = float(np.abs(column).max())
                column = column / amount
            for vector in (column, -column) if family == "laplace" else (column,):
                kind = "gamma" if family == "laplace" else family
                place = (np.round(vector + 3.1e-13, 10) + 0.0).tobytes()
                found[kind, tuple(f"{x:.10e}" for x in shape), place] += amount
        return found

    def cumulants(self, directions: Array) -> tuple[Array, Array]:
        """Of orders 3 and up along each direction, and the size of the terms that make them up."""
        orders = np.arange(3, HIGHEST_CUMULANT + 1)
        table = np.array([cumulants(law)[orders] for law in self.laws]).reshape(-1, len(orders))
        along = (directions @ self.loadings)[:, :, None]
        terms = np.where(along == 0, 0.0, along**orders * table)
        return terms.sum(axis=1), np.abs(terms).sum(axis=1)


def noise_difference(a: Noise, b: Noise, names: Sequence[str]) -> str | None:
    """How the two provably differ; empty if they are proven equal, and None if neither is."""
    scale = np.maximum(a.spread, b.spread)
    if (odd := np.flatnonzero((a.spread == 0) != (b.spread == 0))).size:
        return f"{names[odd[0]]} is constant in one model and varies in the other"
    scale[scale == 0] = 1.0
    pair = np.outer(scale, scale)
    gap = np.abs(a.covariance - b.covariance) / pair
    if a.has_variance != b.has_variance:
        return "only one has a finite variance"
    if a.has_variance and gap.max(initial=0.0) > TOLERANCE:
        i, j = np.unravel_index(
            (gap + np.eye(len(gap)) * (np.diag(gap) > TOLERANCE) * 9).argmax(), gap.shape
        )
        what = f"variance of {names[i]}" if i == j else f"covariance of {names[i]} and {names[j]}"
        return f"the {what} is {contrast(a.covariance[i, j], b.covariance[i, j])}"
    ours, theirs = a.atoms(scale), b.atoms(scale)
    if close(a.gaussian, b.gaussian, pair) and ours.keys() == theirs.keys():
        amounts = np.array([[atoms[key] for key in ours] for atoms in (ours, theirs)])
        if close(amounts[0], amounts[1]):
            return ""
    mixed = np.random.default_rng(0).normal(size=(4, len(names))) / math.sqrt(len(names))
    directions = np.vstack([np.eye(len(names)), mixed]) / scale
    (first, size), (second, other) = a.cumulants(directions), b.cumulants(directions)
    if (found := np.argwhere((np.abs(first - second) > 1e-7 * (size + other) + TOLERANCE).T)).size:
        order, k = found[0]
        what = names[k] if k < len(names) else "a weighted sum of the variables"
        return (
            f"the shapes differ: the standardised cumulant of order {order + 3} of {what} is "
            + contrast(first[k, order], second[k, order])
        )
    return None


def contrast(a: Any, b: Any) -> str:
    """The micro model's figure against the macro model's, with enough digits to differ."""
    digits = next((d for d in range(4, 17) if f"{a:.{d}g}" != f"{b:.{d}g}"), 17)
    return f"{a + 0.0:.{digits}g} against {b + 0.0:.{digits}g}"


def wasserstein(shift: Array, a: Array, b: Array) -> float:
    """The 2-Wasserstein distance between Gaussians; for other laws, a lower bound."""
    values, vectors = np.linalg.eigh(a)
    root = vectors * np.sqrt(np.maximum(values, 0))
    shared = np.sqrt(np.maximum(np.linalg.eigvalsh(root.T @ b @ root), 0)).sum()
    spread = 0.0 if close(a, b) else max(np.trace(a) + np.trace(b) - 2 * shared, 0.0)
    return math.sqrt(shift @ shift + spread)

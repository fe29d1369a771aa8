"""Posteriors of any known form, as a log-density and a sampler. It stands in for `Components`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import gammaln

from headwater.core.arrays import Array, row_blocks
from headwater.core.errors import InputError, warn
from headwater.core.progress import progress
from headwater.core.validation import as_real, unwrapped
from headwater.measure._mixture.components import Components

_PROBES = 2000
_DRAWS_A_ROW, _MOST_DRAWS = 4, 10_000
_MOST_CHECKED_DIMENSIONS = 10


@dataclass(frozen=True, eq=False)
class Encoder:
    """What is known of q(z|x) for all the rows."""

    log_prob: Callable[[Array], Any]  # (m, d) to (m, rows), or (m, rows, d) if independent
    sample: Callable[[Array, np.random.Generator], Any]  # row numbers to a point for each
    count: int
    means: Array | None = None
    categories: int | None = None

    def draw(self, rows: Array, rng: np.random.Generator) -> Array:
        points = as_real("the posteriors' sample", self.sample(rows, rng))
        points = points[:, None] if points.ndim == 1 else points
        if points.ndim != 2 or len(points) != len(rows):
            raise InputError(
                f"For {len(rows):,} rows, sample gave shape {points.shape}. It must give one "
                f"point for each: ({len(rows)}, dimensions)."
            )
        return points

    def terms(self, points: Array) -> Array:
        """(m, rows, d), or (m, rows, 1) if only the joint density is known."""
        found = np.asarray(unwrapped(self.log_prob(points)))
        (m, d), shape = points.shape, found.shape
        if shape not in ((m, self.count), (m, self.count, d)) or not found.max() < np.inf:
            raise InputError(
                f"For points of shape {(m, d)}, the posteriors' log-density has shape {shape}, or "
                f"is NaN or +inf. It must be {(m, self.count)}, or {(m, self.count, d)} for "
                "independent coordinates, and -inf outside the support."
            )
        return found.reshape(m, self.count, -1)


def _log_sum(terms: Array) -> Array:
    """Over axis 1, in place."""
    top = np.maximum(terms.max(axis=1, keepdims=True), np.finfo(terms.dtype).min)
    terms -= top
    np.exp(np.maximum(terms, -80, out=terms, where=terms > -np.inf), out=terms)
    with np.errstate(divide="ignore"):
        return top[:, 0] + np.log(terms.sum(axis=1, dtype=np.float64))


def _space(points: Array) -> str:
    """What the densities are taken over: "real" space, a "discrete" set or a "surface"."""
    if (points % 1 == 0).all():
        return "discrete"
    features = np.column_stack([points, (points**2).sum(axis=1)])  # a plane or a sphere ties them
    centred = features - np.median(features, axis=0)
    size = np.median(np.abs(centred), axis=0)
    if size.min() <= 1e-5 * np.median(np.abs(features), axis=0)[size.argmin()]:
        return "surface"
    scaled = np.column_stack([centred / size, np.ones(len(points))])
    strength = np.linalg.svd(scaled / np.linalg.norm(scaled, axis=1)[:, None], compute_uv=False)
    return "surface" if strength[-1] < 1e-5 * strength[0] else "real"


def _central_mass(points: Array, log_density: Array) -> float:
    """1 if the density is the draws' own. E[1/q] over the central ones must be their volume."""
    (count, d), centred = points.shape, points - np.median(points, axis=0)
    near = np.argsort(np.abs(centred / np.abs(centred).mean(axis=0)).sum(axis=1))[: count // 2]
    root = np.linalg.cholesky(np.atleast_2d(np.cov(centred[near].T)))
    radius = np.linalg.norm(np.linalg.solve(root, centred.T), axis=0)
    edge = np.quantile(radius, 0.1)
    log_ball = d * np.log(np.sqrt(np.pi) * edge) - gammaln(d / 2 + 1) + np.log(np.diag(root)).sum()
    with np.errstate(over="ignore", divide="ignore"):
        return float(count / np.exp(-log_density[radius < edge] - log_ball).sum())


@dataclass(frozen=True, eq=False)
class EncodedComponents:
    encoder: Encoder
    rows: Array  # of the encoder
    weights: Array
    dim: int
    space: str
    has_marginals: bool

    @classmethod
    def of(cls, encoder: Encoder, weights: Array) -> "EncodedComponents":
        rng, rows = np.random.default_rng(0), np.arange(encoder.count)
        points = encoder.draw(rng.choice(rows, _PROBES), rng)
        dim, known = points.shape[1], encoder.terms(points[:2]).shape[2]
        return cls(encoder, rows, weights, dim, _space(points), known == dim)

    def check_normalised(self) -> None:
        """A forgotten constant, or a sampler of another law, would shift every estimate."""
        if self.space != "real" or (self.dim > _MOST_CHECKED_DIMENSIONS and not self.has_marginals):
            return
        rows = np.zeros(_PROBES, int)
        points = self.encoder.draw(rows, np.random.default_rng(0))
        own = self._own(points, rows)
        mass = _central_mass(points[:, :1] if self.has_marginals else points, own[:, 0])
        if not 0.65 < mass < 1.5:
            warn(
                f"Judging by its draws, the first row's density is {mass:.2g} times what it should "
                "be. Check that log_prob has its normalising constant, and matches sample."
            )

    @cached_property
    def log_weights(self) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.weights)

    @property
    def mean(self) -> Array:
        if self.encoder.means is None:
            raise InputError(
                "The means of these posteriors are not known, and this needs them. Use a measure "
                "that needs only densities, such as divergence or mutual_information."
            )
        return self.encoder.means[self.rows]

    @property
    def std(self) -> Array:
        raise InputError("Only a mixture of Gaussians has var. Ask the distribution itself.")

    def subset(self, rows: Array) -> "EncodedComponents":
        weights = self.weights[rows]
        return replace(self, rows=self.rows[rows], weights=weights / weights.sum())

    def take(self, rows: Array) -> Components:
        """A few draws from each of these rows, as narrow Gaussians to fit a density to."""
        rows = np.tile(rows, int(np.clip(_MOST_DRAWS // len(rows), 1, _DRAWS_A_ROW)))
        points = self.encoder.draw(self.rows[rows], np.random.default_rng(rows[:8]))
        spread = 1e-2 * np.median(np.abs(points - np.median(points, axis=0)), axis=0) + 1e-30
        weights = self.weights[rows] / self.weights[rows].sum()
        return Components(points, np.broadcast_to(spread, points.shape), weights)

    def _blocks(self, points: Array) -> list[slice]:
        return list(row_blocks(len(points), self.encoder.count * self.dim // 2))

    def _own(self, points: Array, rows: Array) -> Array:
        own = np.empty((len(points), self.dim if self.has_marginals else 1))
        for block in self._blocks(points):
            terms = self.encoder.terms(points[block])
            own[block] = terms[np.arange(len(terms)), self.rows[rows[block]]]
        if not np.isfinite(own).all():
            raise InputError(
                "A posterior's log-density is -inf at one of its own draws. Check that log_prob "
                "and sample describe the same rows, in the same order."
            )
        return own

    def draw(self, rows: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        points = self.encoder.draw(self.rows[rows], rng)
        return points, self._own(points, rows).sum(axis=1)

    def _need_marginals(self) -> None:
        if not self.has_marginals:
            raise InputError(
                "This needs each coordinate's own density, and these posteriors give only a joint "
                "one. Use divergence, entropy or mutual_information."
            )

    def own_marginals(self, points: Array, rows: Array) -> Array:
        self._need_marginals()
        return self._own(points, rows)

    def log_sum(self, points: Array, own: Array | None, marginal: bool, backend: str) -> Array:
        if marginal:
            self._need_marginals()
        out, blocks = np.empty((len(points), self.dim if marginal else 1)), self._blocks(points)
        with progress("Measuring", len(blocks)) as advance:
            for block in blocks:
                terms = self.encoder.terms(points[block])
                if not marginal:
                    terms = np.einsum("mkj->mk", terms)[:, :, None]
                terms = terms[:, self.rows].astype(np.result_type(terms, np.float32), copy=False)
                terms += self.log_weights[:, None].astype(terms.dtype)
                if own is not None:
                    terms[np.arange(len(terms)), own[block]] = -np.inf
                out[block] = _log_sum(terms)
                advance()
        return out if marginal else out[:, 0]

"""Posteriors of any known form: a pair of functions, or a PyTorch distribution.

PyTorch is imported only once a caller has shown that it is loaded, by passing a distribution.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import pandas as pd
from numpy.random import Generator, default_rng
from numpy.typing import ArrayLike
from scipy.special import gammaln, logsumexp

from headwater.core.arrays import Array, row_blocks
from headwater.core.errors import InputError, warn
from headwater.core.progress import progress
from headwater.core.pytorch import evaluating, seeded
from headwater.core.validation import as_real, unwrapped
from headwater.measure._mixture.components import Components, Weighted

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributions import Distribution

_PROBES = 2000  # draws from which to tell the posteriors' space, and to check their density
_DRAWS_A_ROW = 4  # to which a smooth density is fitted
_MOST_DRAWS = 10_000  # of those, in all
_MOST_CHECKED_DIMENSIONS = 10  # beyond this, the probes cannot measure a volume
_ROUND_TRIP = 0.02  # the relative error at which a draw counts as rounded off
_NOTABLE = 0.002  # the share of such values that earns a warning
_RUINOUS = 0.05  # and that which is refused


@dataclass(frozen=True, eq=False)
class Encoder:
    """What is known of q(z|x) for all the rows."""

    log_prob: Callable[[Array], ArrayLike]  # (m, d) to (m, rows), or (m, rows, d) if independent
    sample: Callable[[Array, Generator], ArrayLike]  # row numbers to a point for each
    count: int
    means: Array | None = None
    categories: int | None = None

    def draw(self, rows: Array, rng: Generator) -> Array:
        with evaluating(self.sample), seeded(rng):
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
        with evaluating(self.log_prob):
            terms = np.asarray(unwrapped(self.log_prob(points)))
        m, d = points.shape
        shape = terms.shape
        if shape not in ((m, self.count), (m, self.count, d)) or not terms.max() < np.inf:
            raise InputError(
                f"For points of shape {(m, d)}, the posteriors' log-density has shape {shape}, or "
                f"is NaN or +inf. It must be {(m, self.count)}, or {(m, self.count, d)} for "
                "independent coordinates, and -inf outside the support."
            )
        return terms.reshape(m, self.count, -1)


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
    count, d = points.shape
    centred = points - np.median(points, axis=0)
    near = np.argsort(np.abs(centred / np.abs(centred).mean(axis=0)).sum(axis=1))[: count // 2]
    root = np.linalg.cholesky(np.atleast_2d(np.cov(centred[near].T)))
    radius = np.linalg.norm(np.linalg.solve(root, centred.T), axis=0)
    edge = np.quantile(radius, 0.1)
    log_ball = d * np.log(np.sqrt(np.pi) * edge) - gammaln(d / 2 + 1) + np.log(np.diag(root)).sum()
    with np.errstate(over="ignore", divide="ignore"):
        return float(count / np.exp(-log_density[radius < edge] - log_ball).sum())


@dataclass(frozen=True, eq=False)
class EncodedComponents(Weighted):
    """Stands in for `Components`."""

    encoder: Encoder
    rows: Array  # of the encoder
    weights: Array
    dim: int
    space: str
    has_marginals: bool

    @classmethod
    def of(cls, encoder: Encoder, weights: Array) -> "EncodedComponents":
        rng = default_rng(0)
        rows = np.arange(encoder.count)
        points = encoder.draw(rng.choice(rows, _PROBES), rng)
        dim = points.shape[1]
        known = encoder.terms(points[:2]).shape[2]
        return cls(encoder, rows, weights, dim, _space(points), known == dim)

    def check_normalised(self) -> None:
        """A forgotten constant, or a sampler that does not match, would shift every estimate."""
        if self.space != "real" or (self.dim > _MOST_CHECKED_DIMENSIONS and not self.has_marginals):
            return
        rows = np.zeros(_PROBES, int)
        points = self.encoder.draw(rows, default_rng(0))
        log_density = self._own(points, rows)
        mass = _central_mass(points[:, :1] if self.has_marginals else points, log_density[:, 0])
        if not 0.65 < mass < 1.5:
            warn(
                f"Judging by its draws, the first row's density is {mass:.2g} times what it should "
                "be. Check that log_prob has its normalising constant, and matches sample."
            )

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
        points = self.encoder.draw(self.rows[rows], default_rng(rows[:8]))
        spread = 1e-2 * np.median(np.abs(points - np.median(points, axis=0)), axis=0) + 1e-30
        weights = self.weights[rows] / self.weights[rows].sum()
        return Components(points, np.broadcast_to(spread, points.shape), weights)

    def _blocks(self, points: Array) -> list[slice]:
        return list(row_blocks(len(points), self.encoder.count * self.dim // 2))

    def _own(self, points: Array, rows: Array) -> Array:
        log_density = np.empty((len(points), self.dim if self.has_marginals else 1))
        for block in self._blocks(points):
            terms = self.encoder.terms(points[block])
            log_density[block] = terms[np.arange(len(terms)), self.rows[rows[block]]]
        if not np.isfinite(log_density).all():
            raise InputError(
                "A posterior's log-density is -inf at one of its own draws. Check that log_prob "
                "and sample describe the same rows, in the same order."
            )
        return log_density

    def draw(self, rows: Array, rng: Generator) -> tuple[Array, Array]:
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

    def log_sum(self, points: Array, without: Array, marginal: bool, backend: str) -> Array:
        if marginal:
            self._need_marginals()
        out = np.empty((len(points), self.dim if marginal else 1))
        blocks = self._blocks(points)
        log_weights = self.log_weights[:, None]
        with progress("Measuring", len(blocks)) as advance:
            for block in blocks:
                terms = self.encoder.terms(points[block])
                if not marginal:
                    terms = np.einsum("mkj->mk", terms)[:, :, None]
                terms = terms[:, self.rows].astype(np.result_type(terms, np.float32), copy=False)
                terms += log_weights.astype(terms.dtype)
                lacking = np.flatnonzero(without[block] >= 0)
                terms[lacking, without[block][lacking]] = -np.inf
                out[block] = logsumexp(terms, axis=1)
                advance()
        return out if marginal else out[:, 0]


def is_distribution(value: object) -> TypeGuard["Distribution"]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.distributions.Distribution)


def plain(distribution: "Distribution") -> "Distribution":
    """Without `Independent`, which hides the marginals, and with one-hot codes as numbers."""
    from torch.distributions import Categorical, Independent, OneHotCategorical

    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    if isinstance(distribution, OneHotCategorical):
        return Categorical(logits=distribution.logits)
    return distribution


def gaussian_arrays(posterior: Any) -> dict[str, Any] | None:
    """The arguments of `Mixture`, if the distribution is Gaussian and so has a faster way."""
    from torch.distributions import LowRankMultivariateNormal, MultivariateNormal, Normal

    rows = posterior.batch_shape
    if type(posterior) is Normal and rows:
        return {
            "mean": posterior.loc.reshape(rows[0], -1),
            "std": posterior.scale.reshape(rows[0], -1),
        }
    if type(posterior) in (MultivariateNormal, LowRankMultivariateNormal) and len(rows) == 1:
        return {"mean": posterior.loc, "cov": posterior.covariance_matrix}
    return None


class TorchDensity:
    """A distribution's log-density, which is log 0 outside its support, where PyTorch raises."""

    def __init__(self, distribution: Any) -> None:
        self.distribution = distribution
        with evaluating(distribution):
            self.example = distribution.sample()

    def _masked(self, given: "Tensor", undo_flow: bool) -> "Tensor":
        inside = self.distribution.support.check(given)
        if undo_flow and hasattr(self.distribution, "transforms"):
            base = given
            for transform in reversed(self.distribution.transforms):
                base = transform.inv(base)
            finite = base.isfinite()
            by_event = self.distribution.event_shape
            inside = inside & (finite.flatten(inside.ndim).all(-1) if by_event else finite)
        if inside.all():
            return self.distribution.log_prob(given)
        mask = inside.reshape(*inside.shape, *[1] * (given.ndim - inside.ndim))
        return self.distribution.log_prob(given.where(mask, self.example)).where(inside, -np.inf)

    def __call__(self, points: Array) -> "Tensor":
        """A flow states only its last step's support, so if need be its steps are undone."""
        import torch

        given = torch.as_tensor(points).to(self.example)
        with torch.no_grad():
            with suppress(ValueError):
                log_density = self._masked(given, undo_flow=False)
                if not log_density.isnan().any():
                    return log_density
            return self._masked(given, undo_flow=True)

    def of_each_row(self, points: Array) -> "Tensor":
        """As `Encoder.log_prob`, where the first batch dimension is the rows."""
        try:
            terms = self(points.reshape(-1, 1, *self.example.shape[1:]))
        except (ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"The posteriors' log_prob failed: {cause}") from error
        terms = terms.reshape(len(points), len(self.example), -1)
        return terms if terms.shape[2] == points.shape[1] else terms.sum(2)

    def sample_rows(self, rows: Array, _: Generator) -> Array:
        """As `Encoder.sample`. All rows are drawn at once, as often as the commonest is wanted."""
        turn = pd.Series(rows).groupby(rows).cumcount().to_numpy()
        points = np.empty((len(rows), self.example[0].numel()))
        for block in row_blocks(turn.max() + 1, self.example.numel()):
            drawn = unwrapped(self.distribution.sample((block.stop - block.start,)))
            now = (block.start <= turn) & (turn < block.stop)
            points[now] = drawn[turn[now] - block.start, rows[now]].reshape(now.sum(), -1)
        return points


def _check_resolution(posterior: Any) -> None:
    """A tanh or sigmoid rounds far draws to one value, at which the density is then misread."""
    steps = getattr(posterior, "transforms", ())
    if not steps or not all(step.bijective for step in steps):
        return
    with evaluating(), seeded(default_rng(0)):
        drawn = returned = posterior.base_dist.sample((-(-_PROBES // posterior.batch_shape[0]),))
        for step in (*steps, *(step.inv for step in reversed(steps))):
            returned = step(returned).detach().clone()  # or a transform would recall its input
    kept = (returned - drawn).abs() <= _ROUND_TRIP * (1 + drawn.abs())
    lost = 1 - float(kept.double().mean())
    message = (
        f"In {drawn.dtype}, the posteriors' transform rounds {lost:.1%} of the draws' values "
        "off, which biases every estimate. Pass their base_dist, and the prior's: an "
        "invertible transform changes no divergence, and no mutual information."
    )
    if lost > _RUINOUS:
        raise InputError(message)
    if lost > _NOTABLE:
        warn(message)


def as_encoder(posterior: "Distribution") -> Encoder:
    from torch.distributions import Bernoulli, Categorical

    if not posterior.batch_shape:
        raise InputError(
            "The distribution's batch_shape is (), and its first entry must count the rows. "
            "Build it from the encoder's output for all the rows at once."
        )
    _check_resolution(posterior)
    count = posterior.batch_shape[0]
    density = TorchDensity(posterior)
    try:
        means = np.asarray(unwrapped(posterior.mean), float).reshape(count, -1)
    except NotImplementedError:
        means = np.array(np.nan)
    categories = 2 if isinstance(posterior, Bernoulli) else None
    if isinstance(posterior, Categorical):
        categories = posterior.param_shape[-1]
    known = means if np.isfinite(means).all() else None
    return Encoder(density.of_each_row, density.sample_rows, count, known, categories)

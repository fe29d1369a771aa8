"""One set of draws from a mixture, and the bounds on the population's log-density at them.

At a point drawn from component i, the mixture's log-density is too high on average, since it
includes i itself. That of any density which has not seen i is too low on average. Every quantity
here is an average of such log-densities, so the two bracket it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy import stats
from scipy.special import softmax
from sklearn.cluster import kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin

from headwater.core.arrays import Array
from headwater.core.errors import counted
from headwater.core.parallel import serial_blas
from headwater.core.validation import RandomState, check_count, check_positive, generator
from headwater.measure._estimate import Estimate
from headwater.measure._mixture import Posteriors, as_mixture
from headwater.measure._mixture.components import Components, log_rest
from headwater.measure._tables import outlying_rows

Z = 1.959964  # the normal quantile of a 95% interval
DEFAULT_SAMPLES = 10_000
_FEWEST_SAMPLES = 16
_MOST_SAMPLES = 4_000_000
_MOST_CELLS = 40_000_000  # draws times dimensions: 320 MB
_FEW_ROWS = 30  # below this, a mean over rows is not yet normal
_OUTLIER_RATIO = 10.0  # twice the usual one, since draws scatter more than means do
_ROUNDING = 1e-6  # of a mean of float32 log-densities
_TIGHT = 0.01  # nats: a bracket this narrow is not worth a costlier bound

# The smooth densities that `cross_fit` tries. The limits keep a fit to about a second.
_CLUSTERS = (4, 12, 32)
_ROWS_A_CLUSTER = 15
_MOST_ROWS = 10_000
_MOST_SEEDING_ROWS = 2_000
_MOST_FULL_DIMENSIONS = 256
_OPERATIONS = 2e8  # for the steps of one fit
_STEPS = (2, 25)  # the fewest and the most


@dataclass(frozen=True)
class Average:
    """A mean, with its variance from drawing points and that from having sampled the data."""

    value: float
    monte_carlo: float
    data: float
    data_quantile: float = Z

    @property
    def margin(self) -> float:
        return math.sqrt(Z**2 * self.monte_carlo + self.data_quantile**2 * self.data)

    @property
    def low(self) -> float:
        return self.value - self.margin

    @property
    def high(self) -> float:
        return self.value + self.margin


def effective_count(weights: Array) -> float:
    return float(1 / (weights @ weights))


class Draws:
    """Points from a mixture, drawn so that Monte Carlo and data-sampling error can be told apart.

    Components are chosen by systematic sampling, which gives each almost exactly its share, and
    each choice yields two points. The difference within a pair is Monte Carlo noise alone; what
    varies beyond that from one component to the next would change with another sample of data.
    """

    def __init__(
        self, q: Posteriors, n_samples: int, population: bool, random_state: RandomState
    ) -> None:
        self.q = q = as_mixture(q)
        self.limit = max(min(_MOST_SAMPLES, _MOST_CELLS // q.dim), DEFAULT_SAMPLES)
        check_count("n_samples", n_samples, _FEWEST_SAMPLES, self.limit)
        self.parts = q._parts
        self.rng = generator(random_state)
        # Outside real space a Gaussian is no density, and so gives no bound.
        self.can_fit = self.parts.space == "real"
        self.population = bool(population and np.count_nonzero(q.weights) > 1)

        count = len(q)
        pairs = -(-n_samples // 2)
        if pairs > count:
            pairs = -(-pairs // count) * count
        order = self.rng.permutation(count)
        edges = np.cumsum(q.weights[order])
        ticks = (np.arange(pairs) + self.rng.uniform(1e-6, 1 - 1e-6)) / pairs * edges[-1]
        chosen = order[np.searchsorted(edges, ticks)]
        self.rows = np.tile(chosen, 2)
        self.points, self.log_own = self.parts.draw(self.rows, self.rng)

        self._starts = np.flatnonzero(np.diff(chosen, prepend=-1))
        self._counts = np.diff(self._starts, append=pairs)
        leftover = pairs * q.weights % 1
        self._rounding = float(leftover @ (1 - leftover)) / pairs**2
        rows = max(effective_count(q.weights), 2.0)
        # A row moves a weighted mean by its weight times its distance from that mean.
        self._leverage = q.weights * rows / (rows - 1) * self.population
        self._quantile = float(stats.t.ppf(0.975, rows - 1))

    def __len__(self) -> int:
        return len(self.rows)

    def row_means(self, values: Array) -> Array:
        """The mean for each component that was drawn from."""
        return np.add.reduceat(values.reshape(2, -1).mean(axis=0), self._starts) / self._counts

    def _variances(self, values: Array) -> tuple[float, Array]:
        """The variance within components, and each one's part of that between them."""
        first, second = values.reshape(2, -1)
        noise = np.add.reduceat((first - second) ** 2, self._starts) / (2 * self._counts)
        spread = self._counts * (self.row_means(values) - values.mean()) ** 2
        share = self._counts / len(first)
        return float(share @ noise), (spread - noise * (1 - share) / 2) / len(first)

    def average(self, values: Array, influence: Array | None = None) -> Average:
        """The mean of one value a point.

        `influence` is how a component's presence moves the quantity, where that is not its values.
        """
        within, between = self._variances(values)
        across = between if influence is None else self._variances(influence)[1]
        monte_carlo = within / len(values) + max(float(between.sum()), 0.0) * self._rounding
        data = max(float(across @ self._leverage[self.rows[self._starts]]), 0.0)
        return Average(float(values.mean()), monte_carlo, data, self._quantile)

    def controlled(self, values: Array, control: Array | None) -> Average:
        """The mean, less the noise that it shares with `control`, whose true mean is 0."""
        if control is None:
            return self.average(values)
        centred = control - control.mean()
        slope = centred @ values / max(centred @ centred, 1e-20)
        return self.average(values - slope * control, influence=values)

    def exact_average(self, values: Array) -> Average:
        """The weighted mean of one exactly known value a component."""
        value = float(self.q.weights @ values)
        variance = float((self.q.weights * self._leverage) @ (values - value) ** 2)
        return Average(value, 0.0, variance, self._quantile)


def upper_tail(values: Array) -> Array:
    """The largest values, ascending: a threshold, and the √n or at least 5 that lie above it."""
    return np.sort(values)[-max(math.isqrt(len(values)), 5) - 1 :]


def heavy_tailed(values: Array) -> bool:
    """Whether the largest deviations fall off too slowly for a standard error to be trusted.

    Hill's estimate of the tail's exponent is 1/2 where the variance stops being finite.
    """
    centre = np.median(values)
    largest = upper_tail(np.abs(values - centre))
    if len(values) <= 5 or largest[-1] < 1e-9 * max(abs(centre), 1e-3):
        return False
    return bool(largest[0] == 0 or np.log(largest[1:] / largest[0]).mean() > 0.55)


def _moments(parts: Components, shares: Array) -> Components:
    """The Gaussians that match the components' moments, given their (rows, clusters) shares.

    A cluster with few rows borrows the average covariance, as if from d more rows.
    """
    rows, d = parts.mean.shape
    mass = shares * parts.weights[:, None]
    mass = mass[:, mass.sum(axis=0) > 0.5 / rows]
    weights = mass.sum(axis=0)
    mass = mass / weights
    means = mass.T @ parts.mean
    cov = parts.mean_covariance(mass.T)
    for k, mean in enumerate(means):
        members = mass[:, k] > 1e-4 * mass[:, k].max()
        scaled = parts.mean[members]
        scaled -= mean
        scaled *= np.sqrt(mass[members, k, None])
        cov[k] += scaled.T @ scaled
    trust = (rows * weights / (rows * weights + d))[:, None, None]
    weights /= weights.sum()
    cov = trust * cov + (1 - trust) * np.tensordot(weights, cov, 1)
    cov *= 1 + 1e-10 * np.eye(d)
    return Components(means, np.linalg.cholesky(cov), weights)


def _clustered(parts: Components, count: int, rng: Generator) -> Components:
    """Expectation-maximisation. scikit-learn's would ignore each component's own covariance."""
    rows, d = parts.mean.shape
    if count == 1:
        return _moments(parts, np.ones((rows, 1)))
    scale = parts.diagonal.std[0]
    x = ((parts.mean - parts.centre) / scale).astype(np.float32)
    seeds = kmeans_plusplus(x[:_MOST_SEEDING_ROWS], count, random_state=int(rng.integers(2**31)))[0]
    fitted = _moments(parts, np.eye(count)[pairwise_distances_argmin(x, seeds)])
    for _ in range(int(np.clip(_OPERATIONS / (rows * count * (d * d + 200)), *_STEPS))):
        centres = ((fitted.mean - parts.centre) / scale).astype(np.float32)
        whiteners = (fitted.whitener * scale).astype(np.float32)
        whitened = ((x - c) @ w.T for c, w in zip(centres, whiteners, strict=True))
        squares = np.column_stack([np.vecdot(white, white) for white in whitened])
        fitted = _moments(parts, softmax(fitted.log_weights + fitted.log_peak - squares / 2, 1))
    return fitted


@dataclass(frozen=True)
class CrossFit:
    """Two smooth densities, each fitted to half of the components and scored on the other half.

    For any density r that has not seen a point's own component, E log r is at most E log q. That
    bound stays useful where components barely overlap and leaving one out leaves nothing nearby.
    """

    densities: list[Components]
    scorer: Array  # for each point, 0 or 1

    def log_prob(self, points: Array, marginal: bool = False) -> Array:
        out = np.empty(points.shape if marginal else len(points))
        for half, density in enumerate(self.densities):
            mine = self.scorer == half
            out[mine] = density.log_prob(points[mine], marginal)
        return out

    def sample(self, rng: Generator) -> Array:
        """For each point, a draw from the density that scores it."""
        out = np.empty((len(self.scorer), self.densities[0].dim))
        for half, density in enumerate(self.densities):
            mine = self.scorer == half
            rows = rng.choice(len(density.mean), mine.sum(), p=density.weights)
            out[mine] = density.draw(rows, rng)[0]
        return out


def cross_fit(draws: Draws) -> tuple[CrossFit, Array]:
    """The best of ever richer fits, and its log-density at the draws."""
    order = draws.rng.permutation(np.flatnonzero(draws.q.weights))
    halves = [draws.parts.take(order[k::2][:_MOST_ROWS]) for k in range(2)]
    scorer = np.isin(draws.rows, order[::2]).astype(int)

    def scored(densities: list[Components]) -> tuple[CrossFit, Array]:
        fit = CrossFit(densities, scorer)
        return fit, fit.log_prob(draws.points)

    best = scored([half.diagonal for half in halves])
    size = len(halves[1].mean)
    for count in (1, *_CLUSTERS):
        if count * _ROWS_A_CLUSTER > size or draws.q.dim > _MOST_FULL_DIMENSIONS:
            break
        richer = scored([_clustered(half, count, draws.rng.spawn(1)[0]) for half in halves])
        if richer[1].mean() > best[1].mean():
            best = richer
        elif count > 1:
            break
    return best


@dataclass(frozen=True)
class Bracket:
    """Log-densities at the draws: the mixture's own, and those without each draw's component."""

    high: Array
    left_out: Array


def _best_blend(first: Array, second: Array, rows: int) -> Array:
    """The better log-density, or a blend: one may cover the few points at which the other fails."""
    shares = (0.5, 1 / rows)  # of the second
    blends = (np.logaddexp(first + math.log1p(-w), second + math.log(w)) for w in shares)
    return max(first, second, *blends, key=np.mean)


class MonteCarlo(Draws):
    """The draws, and the log-densities at them, each computed when it is first needed."""

    def _bracket(self, log_own: Array, marginal: bool) -> Bracket:
        others = self.parts.log_sum(self.points, self.rows, marginal, self.q.backend)
        # Transposed, the draws come last, whether or not there is a value for each dimension.
        high = np.logaddexp(others.T, self.parts.log_weights[self.rows] + log_own.T).T
        if not self.population:
            return Bracket(high, high)
        return Bracket(high, (np.maximum(others.T, -1e100) - log_rest(self.q.weights, self.rows)).T)

    @cached_property
    def joint(self) -> Bracket:
        return self._bracket(self.log_own, marginal=False)

    @cached_property
    def marginals(self) -> Bracket:
        return self._bracket(self.parts.own_marginals(self.points, self.rows), marginal=True)

    @cached_property
    def fitted(self) -> tuple[CrossFit, Array]:
        return cross_fit(self)

    @cached_property
    def joint_low(self) -> Array:
        """The best of leaving one out, a fitted density, the product of marginals, and blends."""
        low = self.joint.left_out
        tight = self.joint.high.mean() - _TIGHT
        if low.mean() < tight and self.can_fit:
            low = _best_blend(low, self.fitted[1], len(self.q))
        if low.mean() < tight and self.parts.has_marginals:
            low = _best_blend(low, self.marginals_low.sum(axis=1), len(self.q))
        return low

    @cached_property
    def marginals_low(self) -> Array:
        low = self.marginals.left_out.copy()
        loose = np.flatnonzero((self.marginals.high - low).mean(axis=0) > _TIGHT / 2)
        if len(loose) and self.can_fit:
            smooth = self.fitted[0].log_prob(self.points, marginal=True)
            for j in loose:
                low[:, j] = _best_blend(low[:, j], smooth[:, j], len(self.q))
        return low

    @cached_property
    def own_share(self) -> float:
        """How much of the mixture's density at a typical draw is its own component's."""
        log_own = self.parts.log_weights[self.rows] + self.log_own
        return float(np.exp(log_own - self.joint.high).mean())

    @cached_property
    def outliers(self) -> int:
        """How many of the rows that were drawn from lie far beyond the others."""
        if not self.q._gaussian:  # a far draw may only be a heavy tail
            return 0
        first = np.unique(self.rows, return_index=True)[1]
        return int(outlying_rows(self.points[first], ratio=_OUTLIER_RATIO).sum())

    def _notes(self, value: Average, width: float, joint: bool) -> list[str]:
        """What a reader must know before trusting the value, whose interval has this width."""
        notes = []
        rows = effective_count(self.q.weights)
        if self.outliers:
            notes.append(
                f"The posteriors of {counted(self.outliers, 'row')} lie far beyond all the others, "
                "and may decide the value. Check for codes of missing values, such as -9999."
            )
        if _FEW_ROWS <= rows < np.count_nonzero(self.q.weights) / 2:
            notes.append(
                f"The weights are so uneven that {len(self.q):,} rows count as {rows:.0f}. The "
                "heaviest rows are then rare, and the interval may be too narrow."
            )
        if rows < _FEW_ROWS:
            notes.append(
                f"With the equivalent of {rows:.0f} components, the interval for their population "
                "is rough. If the mixture itself is what you measure, pass population=False."
            )
        elif joint and self.own_share > 0.5:
            notes.append(
                f"The components barely overlap: {self.own_share:.0%} of the density at a typical "
                f"point is its own component's. The value describes these {len(self.q):,} rows and "
                "may be far from the population's, so rely on the interval."
            )
        elif width - 2 * value.margin > max(4 * value.margin, 0.1 * abs(value.value), 0.02):
            notes.append(
                "The value's bias may be several times its standard error, so rely on the "
                "interval. More rows would narrow it."
            )
        return notes

    def estimate(
        self,
        quantity: str,
        value: Average,
        low: float = math.inf,
        high: float = -math.inf,
        joint: bool = True,
    ) -> Estimate:
        """`low` and `high` are the limits from the bounds; they are widened to hold the value's."""
        low = min(low, value.low) - _ROUNDING
        high = max(high, value.high) + _ROUNDING
        return Estimate(
            quantity,
            value.value,
            (low, high if high < 1e80 else math.inf),  # a draw that no other row could give
            math.sqrt(value.monte_carlo),
            math.sqrt(value.data),
            len(self),
            tuple(self._notes(value, high - low, joint)) if self.population else (),
        )

    def to_target(
        self, measure: Callable[["MonteCarlo"], Estimate], target: float | None
    ) -> tuple[Estimate, "MonteCarlo"]:
        """`measure` of these draws, or of ever more until its standard error is below `target`.

        The draws that it was last taken from come with it.
        """
        with serial_blas():
            estimate = measure(self)
        if (
            target is None
            or estimate.stderr <= check_positive("target_stderr", target)
            or estimate.value == math.inf
        ):
            return estimate, self
        # Once the data's own error is most of it, more draws change next to nothing.
        room = math.sqrt(max(target**2 - estimate.data_stderr**2, 0.0)) or estimate.data_stderr / 4
        if estimate.monte_carlo_stderr <= room:
            reason = f"sampling the data alone gives {estimate.data_stderr:.2g}. Encode more rows"
        elif len(self) >= self.limit:
            reason = f"{self.limit:,} draws are the limit. Raise the target"
        else:
            growth = min(1.3 * min(estimate.monte_carlo_stderr / room, 100) ** 2, 1000)
            count = min(math.ceil(len(self) * growth), self.limit)
            return MonteCarlo(self.q, count, self.population, self.rng).to_target(measure, target)
        note = (
            f"The standard error is {estimate.stderr:.2g}, above the target {target:g}: {reason}."
        )
        return replace(estimate, notes=(*estimate.notes, note)), self


def within(estimate: Estimate, floor: float, ceiling: float = math.inf) -> Estimate:
    """The estimate with its interval cut to what the quantity can be."""
    low, high = (min(max(limit, floor), ceiling) for limit in estimate.interval)
    return replace(estimate, interval=(low, high))

"""One set of draws from a mixture, and the bounds on the population's log-density at them.

At a point drawn from component i, the mixture's log-density is too high on average, since it
includes i itself. That of any density which has not seen i is too low on average. Every quantity
here is an average of such log-densities, so the two bracket it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted
from headwater.core.parallel import serial_blas
from headwater.core.validation import check_count, check_positive, generator
from headwater.measure._estimate import Estimate
from headwater.measure._mixture.draws import Average, Draws, effective_count
from headwater.measure._mixture.fitted import CrossFit, cross_fit
from headwater.measure._mixture.mixture import Mixture, as_mixture
from headwater.measure.tables import outlying_rows

DEFAULT_SAMPLES = 10_000
_FEWEST_SAMPLES = 16
_MOST_CELLS, _MOST_SAMPLES = 40_000_000, 4_000_000
_FEW_ROWS = 30
_OUTLIER_RATIO = 10.0
_ROUNDING = 1e-6  # of a mean of float32 log-densities
_TIGHT = 0.01  # nats: a bracket this narrow is not worth a costlier bound


@dataclass(frozen=True)
class Bracket:
    """Log-densities at the draws: the mixture's own, and those without each draw's component."""

    high: Array
    left_out: Array


def _best_blend(first: Array, second: Array, rows: int) -> Array:
    """The better log-density, or a blend: one may cover the few points at which the other fails."""
    top = np.maximum(first, second)
    a, b = np.exp(first - top), np.exp(second - top)
    options = [first, second, *(top + np.log(w * a + (1 - w) * b) for w in (0.5, 1 - 1 / rows))]
    return max(options, key=np.mean)


class MonteCarlo:
    def __init__(
        self, q: Mixture, n_samples: int, population: bool, rng: np.random.Generator
    ) -> None:
        self.q, self.parts, self.rng = q, q._parts, rng
        self.population = bool(population and np.count_nonzero(q.weights) > 1)
        self.draws = Draws(self.parts, n_samples, self.population, rng)
        self.points = self.draws.points
        self.can_fit = q._space == "real"  # elsewhere a Gaussian is no density, and so no bound

    def _bracket(self, log_own: Array, marginal: bool) -> Bracket:
        rows = self.draws.rows
        others = self.q._log_sum(self.points, rows, marginal)
        log_weight, log_rest = self.parts.log_weights[rows], self.q._log_rest(rows)
        if marginal:
            log_weight, log_rest = log_weight[:, None], log_rest[:, None]
        high = np.logaddexp(others, log_weight + log_own)
        return Bracket(high, np.maximum(others, -1e100) - log_rest if self.population else high)

    @cached_property
    def joint(self) -> Bracket:
        return self._bracket(self.draws.log_own, marginal=False)

    @cached_property
    def marginals(self) -> Bracket:
        return self._bracket(self.parts.own_marginals(self.points, self.draws.rows), marginal=True)

    @cached_property
    def fitted(self) -> tuple[CrossFit, Array]:
        return cross_fit(self.parts, self.draws.rows, self.points, self.rng)

    @cached_property
    def joint_low(self) -> Array:
        """The best of leaving one out, a fitted density, the product of marginals, and blends."""
        low = self.joint.left_out
        others = [lambda: self.fitted[1]] * self.can_fit
        if self.q._gaussian or self.parts.has_marginals:
            others.append(lambda: self.marginals_low.sum(axis=1))
        for other in others:
            if self.joint.high.mean() - low.mean() > _TIGHT:
                low = _best_blend(low, other(), len(self.q))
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
        own = self.parts.log_weights[self.draws.rows] + self.draws.log_own
        return float(np.exp(own - self.joint.high).mean())

    @cached_property
    def outliers(self) -> int:
        """How many of the rows that were drawn from lie far beyond the others."""
        if not self.q._gaussian:  # a far draw may only be a heavy tail
            return 0
        first = np.unique(self.draws.rows, return_index=True)[1]
        return int(outlying_rows(self.points[first], ratio=_OUTLIER_RATIO).sum())

    def notes(self, value: Average, low: float, high: float, joint: bool = True) -> list[str]:
        """What a reader must know before trusting the value."""
        if not self.population:
            return []
        notes, rows = [], effective_count(self.q.weights)
        if self.outliers:
            notes.append(
                f"The posteriors of {counted(self.outliers, 'row')} lie far beyond all the others, "
                "and may decide the value. Check for codes of missing values, such as -9999."
            )
        if rows >= _FEW_ROWS and rows < np.count_nonzero(self.q.weights) / 2:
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
        elif high - low - 2 * value.margin > max(4 * value.margin, 0.1 * abs(value.value), 0.02):
            notes.append(
                "The value's bias may be several times its standard error, so rely on the "
                "interval. More rows would narrow it."
            )
        return notes

    def estimate(
        self, quantity: str, value: Average, low: float, high: float, joint: bool = True
    ) -> Estimate:
        """`low` and `high` are the limits from the bounds; they are widened to hold the value's."""
        low, high = min(low, value.low) - _ROUNDING, max(high, value.high) + _ROUNDING
        return Estimate(
            quantity,
            value.value,
            (low, high if high < 1e80 else math.inf),  # a draw that no other row could give
            math.sqrt(value.monte_carlo),
            math.sqrt(value.data),
            len(self.draws),
            tuple(self.notes(value, low, high, joint)),
        )


def within(estimate: Estimate, floor: float, ceiling: float = math.inf) -> Estimate:
    """The estimate with its interval cut to what the quantity can be."""
    low, high = (min(max(limit, floor), ceiling) for limit in estimate.interval)
    return replace(estimate, interval=(low, high))


def _sample_limit(q: Mixture) -> int:
    return max(min(_MOST_SAMPLES, _MOST_CELLS // q.dim), DEFAULT_SAMPLES)


def draw_from(q: Mixture, n_samples: int, population: bool, random_state: Any) -> MonteCarlo:
    if check_count("n_samples", n_samples, _FEWEST_SAMPLES) > (limit := _sample_limit(q)):
        raise InputError(
            f"n_samples is {n_samples:,}, and the limit in {q.dim} dimensions is {limit:,}. "
            "Ask for fewer, or average several runs."
        )
    return MonteCarlo(q, n_samples, population, generator(random_state))


def to_target_stderr(
    measure: Callable[[MonteCarlo], Estimate],
    q: Mixture,
    n_samples: int,
    target: float | None,
    population: bool,
    random_state: Any,
) -> Estimate:
    """Measure, with ever more draws until the standard error is below `target` or cannot be."""
    target = None if target is None else check_positive("target_stderr", target)
    q, rng = as_mixture(q), generator(random_state)
    while True:
        with serial_blas():
            found = measure(draw_from(q, n_samples, population, rng))
        if target is None or found.stderr <= target or not math.isfinite(found.value):
            return found
        # Once the data's own error is most of it, more draws change next to nothing.
        room = math.sqrt(max(target**2 - found.data_stderr**2, 0.0)) or found.data_stderr / 4
        if found.monte_carlo_stderr <= room:
            reason = f"sampling the data alone gives {found.data_stderr:.2g}. Encode more rows"
        elif n_samples >= _sample_limit(q):
            reason = f"{n_samples:,} draws are the limit. Raise the target"
        else:
            growth = min(1.3 * min(found.monte_carlo_stderr / room, 100) ** 2, 1000)
            n_samples = min(math.ceil(found.n_samples * growth), _sample_limit(q))
            continue
        note = f"The standard error is {found.stderr:.2g}, above the target {target:g}: {reason}."
        return replace(found, notes=(*found.notes, note))

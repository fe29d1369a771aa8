"""`hw.causal.direction`: which of two variables causes the other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator, default_rng
from numpy.typing import ArrayLike
from scipy import special, stats

from headwater.causal._discovery.columns import misreadings
from headwater.causal._discovery.noise_models import (
    FEWEST_PAIRED_ROWS,
    Smoother,
    additive,
    dithered,
    independence_p_value,
    location_scale,
    post_nonlinear,
    untied,
)
from headwater.causal._scm.refusals import check_known
from headwater.causal.measurements import (
    MOST_AT_ONE_VALUE,
    is_coarse,
    largest_point_mass,
    unit_scale,
    varies,
    z_scores,
)
from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError
from headwater.core.parallel import serial_blas
from headwater.core.result import Result, Section
from headwater.core.stats.marginals import normal_scores, ranks
from headwater.core.validation import RandomState, as_table, generator, missing_code
from headwater.measure.independence import entropy, hsic, joint_autocorrelation_time, negentropy

MODELS = {"additive": additive, "location-scale": location_scale, "post-nonlinear": post_nonlinear}
METHODS = ("auto", *MODELS, "igci")
MOST_PAIRED_ROWS = 5000
# Each way in which a pair looks different from its two ends, and its usual size in synthetic pairs.
ASYMMETRIES = {
    "additive dependence": 0.9,
    "additive likelihood": 0.08,
    "location-scale dependence": 0.3,
    "location-scale likelihood": 0.04,
    "post-nonlinear dependence": 0.16,
    "post-nonlinear likelihood": 0.03,
    "igci": 0.25,
    "local error": 0.1,
    "noise shape": 0.03,
    "rank likelihood": 0.02,
}
# Log odds from logistic regression on synthetic pairs: python -m benchmarks.causal.direction fit
WEIGHTS = np.array(
    [
        [0.73, 0.00, 0.28, 0.66, 0.55, 0.00, 0.09, 0.05, 0.26, 0.00],
        [0.00, 0.00, 0.39, 0.25, 0.23, 0.01, 0.02, 0.35, 0.13, 0.46],
        [1.06, 0.06, 0.46, 0.00, 0.00, 0.00, 0.00, 1.10, 0.34, 0.00],
    ]
)
# Log odds of about seven to one.
_DECISIVE = 2.0
# Of each test of independence.
_LEVEL = 0.01
_FEWEST_VALUES = 5
# In nats, what its shape must gain for a noise to be clearly other than Gaussian.
_LEAST_SHAPE = 6.0
# IGCI is for pairs whose noise is under this share of the effect's deviation, ...
_IGCI_NOISE = 0.2
# ... and whose entropies differ by this many standard errors.
_IGCI_ERRORS = 3.0


@dataclass(frozen=True)
class Direction(Result):
    """The result of `direction`.

    Attributes
    ----------
    verdict : "x causes y", "y causes x" or "undecided"
    score
        Above 0 if x causes y, and negated when the two are swapped. An undecided pair has one too.
    reason
    scores
        Each single method's score, in nats.
    p_values
        For each model of noise, the p-value of its noise being independent of the cause: when x
        is the cause, and when y is.
    rows
        How many rows were used.
    """

    verdict: Literal["x causes y", "y causes x", "undecided"]
    score: float
    reason: str
    method: str
    scores: dict[str, float]
    p_values: dict[str, tuple[float, float]]
    rows: int

    @property
    def summary(self) -> str:
        """The verdict and its reason."""
        return f"{self.verdict} (score {self.score:+.2f}). {self.reason}"

    def sections(self) -> Sequence[Section]:
        table = [("method", "score", "p if x is the cause", "p if y is the cause")]
        for name, score in self.scores.items():
            forward, backward = [f"{p:.2g}" for p in self.p_values.get(name, ())] or ["", ""]
            table.append((name, f"{score:+.3f}", forward, backward))
        text = "Scores above 0 favour x as the cause. A small p says that the noise is dependent."
        return [Section("", text, table)]


class _Variable(NamedTuple):
    values: Array  # standardised
    untied: Array  # the same, with its ties spread


def _variable(values: Array, rng: Generator) -> _Variable:
    spread = untied(values, rng)
    return _Variable((values - spread.mean()) / spread.std(), z_scores(spread))


class OneWay(NamedTuple):
    """What speaks against one direction. Only differences from the other direction have meaning."""

    costs: dict[str, float]
    p_values: dict[str, float]  # for each model, of its noise being independent of the cause
    unexplained: float  # the deviation of the additive noise, as a share of the effect's


def _one_way(cause: _Variable, effect: _Variable, seed: int) -> OneWay:
    x = cause.values
    y = effect.untied
    rows = len(cause.values)
    smoother = Smoother(x)
    cause_entropy = entropy(cause.untied)
    noises = [fit(smoother, y) for fit in MODELS.values()]
    residuals = np.column_stack([noise.values for noise in noises])
    test = hsic(x[:, None], dithered(residuals, default_rng(seed), 0.05))
    costs = {}
    for name, noise, size in zip(MODELS, noises, test.size[0], strict=True):
        costs[f"{name} dependence"] = np.log(size + 4 / rows)
        costs[f"{name} likelihood"] = cause_entropy + entropy(noise.values) + noise.log_stretch
    costs["igci"] = np.log(np.ptp(cause.untied)) - cause_entropy
    scaled = noises[1]
    ranked = location_scale(Smoother(normal_scores(x, 0.5)), normal_scores(y, 0.5))
    costs["local error"] = np.log(np.abs(scaled.values).mean() + 1e-3) + scaled.log_stretch
    costs["noise shape"] = -negentropy(z_scores(scaled.values))
    costs["rank likelihood"] = entropy(ranked.values) + ranked.log_stretch
    p_values = dict(zip(MODELS, test.p_value[0].tolist(), strict=True))
    return OneWay(costs, p_values, noises[0].values.std())


def both_ways(pair: Array, rng: Generator) -> tuple[OneWay, OneWay]:
    first, second = (_variable(column, rng) for column in pair.T)
    seed = int(rng.integers(2**31))
    return _one_way(first, second, seed), _one_way(second, first, seed)


def asymmetries(forward: OneWay, backward: OneWay) -> Array:
    """(kinds of pair, asymmetries): each asymmetry, times how far the pair is of each kind.

    The kinds are: additive noise fits one way or the other; it does not; there is little noise.
    """
    gaps = [(backward.costs[key] - forward.costs[key]) / size for key, size in ASYMMETRIES.items()]
    p_value = max(forward.p_values["additive"], backward.p_values["additive"])
    fits = p_value / (p_value + 0.02)
    quiet = special.expit(-3 * np.log(min(forward.unexplained, backward.unexplained) / 0.2 + 1e-9))
    return np.outer([fits * (1 - quiet), (1 - fits) * (1 - quiet), quiet], np.arcsinh(gaps))


def _read_pair(x: ArrayLike, y: ArrayLike) -> Array:
    if isinstance(x, pd.Series) and isinstance(y, pd.Series) and not x.index.equals(y.index):
        raise InputError("x and y have different indexes. Align them, or pass their values.")
    first = as_table("x", x, FEWEST_PAIRED_ROWS)
    second = as_table("y", y, FEWEST_PAIRED_ROWS)
    if not first.shape == second.shape == (len(first), 1):
        raise InputError(
            f"x has {first.size:,} values and y has {second.size:,}. Each must be one column, and "
            "of the same rows."
        )
    return np.hstack([first, second])


def _arranged(pair: Array, rng: Generator) -> tuple[Array, float]:
    """The pair in a form that ignores units and the order of rows and columns; -1 if swapped."""
    for name, live in zip("xy", varies(pair), strict=True):
        if not live:
            raise InputError(f"{name} is constant, so no cause or effect can be seen in it.")
    pair = unit_scale(pair)[0]
    pair = (pair * np.where(np.tanh(pair).mean(axis=0) < -1e-12, -1, 1)).round(9)
    ways = [way[np.lexsort(way.T)] for way in (pair, pair[:, ::-1])]
    differences = (ways[0] - ways[1]).ravel()
    sign = float(np.sign(differences[np.argmax(differences != 0)]))  # 0 for a symmetric pair
    pair = ways[sign < 0]
    if len(pair) > MOST_PAIRED_ROWS:
        ends = [*pair.argmin(axis=0), *pair.argmax(axis=0)]  # so that neither becomes constant
        rest = rng.permutation(np.setdiff1d(np.arange(len(pair)), ends))
        pair = pair[np.r_[np.unique(ends), rest][:MOST_PAIRED_ROWS]]
    return pair, sign


def _drifting(pair: Array) -> str | None:
    """Whether the likeness of neighbouring rows could explain the dependence, and if so, how.

    Rows sorted by one variable are alike too, but what a curve leaves of the other is not.
    """
    places = ranks(pair)
    spans = []
    for cause, effect in (places.T, places.T[::-1]):
        curve = np.polynomial.Legendre.fit(cause, effect, min(len(np.unique(cause)) - 1, 5))
        spans.append(joint_autocorrelation_time(cause, effect - curve(cause)))
    step = round(min(spans))
    if step < 2:
        return None
    apart = places[::step][:MOST_PAIRED_ROWS]
    if len(apart) >= FEWEST_PAIRED_ROWS and independence_p_value(*apart.T) < _LEVEL:
        return None
    return (
        f"Neighbouring rows are alike, as in a time series: they are worth {len(apart):,} "
        "independent ones, and chance could give this dependence. Remove trends, or use the "
        "changes from row to row."
    )


def _noiseless(pair: Array) -> bool:
    """Whether each is a monotone function of the other."""
    return bool(abs(stats.spearmanr(pair).statistic) > 1 - 1e-5)


def _line_fits_both_ways(pair: Array, rng: Generator) -> bool:
    pair = standardise(pair)
    residuals = dithered(pair[:, ::-1] - pair * pair.prod(axis=1).mean(), rng, 0.05)
    return bool(np.diag(hsic(pair, residuals).p_value).min() > _LEVEL / 2)


def _obstacle(pair: Array, method: str, rng: Generator) -> str | None:
    """Why the method cannot decide."""
    values = min(len(np.unique(column)) for column in pair.T)
    if values < _FEWEST_VALUES:
        return f"One variable has only {values} values, and the methods are for continuous ones."
    p_value = independence_p_value(*pair.T)
    if p_value > _LEVEL:
        return f"The two show no dependence (p = {p_value:.2g})."
    if abs(np.corrcoef(pair.T)[0, 1]) > 1 - 1e-12:
        return "Each is an exact linear function of the other."
    share = max(map(largest_point_mass, pair.T))
    if share > MOST_AT_ONE_VALUE:
        return (
            f"One variable has {share:.0%} of its rows at one value, such as a floor or ceiling "
            "or a code for missing, which looks like a cause whichever way the effect runs."
        )
    if method != "igci" and _noiseless(pair):
        return "There is no noise, so only IGCI can speak, and no test can confirm its assumption."
    if _line_fits_both_ways(pair, rng):
        return "A straight line leaves independent noise both ways, as in a linear Gaussian pair."
    return None


def _judge(method: str, score: float, ways: tuple[OneWay, OneWay], rows: int) -> tuple[bool, str]:
    """Whether the score decides, and why."""
    ahead, behind = (way.p_values for way in (ways if score > 0 else ways[::-1]))
    if method == "igci":
        noise = min(way.unexplained for way in ways)
        if noise > _IGCI_NOISE:
            return False, f"The noise is {noise:.0%} of the effect; IGCI allows {_IGCI_NOISE:.0%}."
        if abs(score) < _IGCI_ERRORS / np.sqrt(rows):
            return False, "The two entropies are too close."
        return True, "The cause is the nearer to uniform. No test can confirm IGCI's assumption."
    if method != "auto":
        fits = ahead[method] > _LEVEL
        if fits == (behind[method] > _LEVEL):
            where = "both ways" if fits else "neither way"
            return False, f"The {method} model leaves independent noise {where}."
        if not fits:
            return False, "The likelihood and the test of independence disagree."
        return True, f"The {method} model leaves independent noise this way only."
    if abs(score) < _DECISIVE:
        return False, f"The evidence is weak or mixed; it takes a score beyond ±{_DECISIVE:g}."
    for name in MODELS:
        if ahead[name] > _LEVEL >= behind[name]:
            return True, f"The {name} model leaves independent noise this way only."
        if behind[name] > _LEVEL >= max(ahead.values()):
            return False, f"The score leans one way, but only the other fits the {name} model."
    return True, (
        "No test of independence confirms it, so it rests on which way is simpler. A hidden common "
        "cause could look the same."
    )


def direction(
    x: ArrayLike, y: ArrayLike, method: str = "auto", *, random_state: RandomState = 0
) -> Direction:
    """Whether x causes y or y causes x, if one does, from paired observations.

    Parameters
    ----------
    x, y : (samples,)
        Of more than 5,000 rows, a random 5,000 are used.
    method
        "additive" for y = f(x) + noise, "location-scale" for y = f(x) + s(x) noise,
        "post-nonlinear" for y = g(f(x) + noise), or "igci" (Janzing et al., 2012) for y = f(x).
        "auto" weighs them all, and its score is then log odds among synthetic pairs.
    random_state : int, Generator, RandomState or None
        Seeds the choice of rows and the breaking of ties.

    Returns
    -------
    Direction
        Its `score` is above 0 if x causes y.

    Examples
    --------
    >>> import headwater as hw
    >>> model = hw.causal.SEM({"x": "normal(0, 1)", "y": "x**3 + uniform(-2, 2)"})
    >>> data = model.sample(500, random_state=0)
    >>> hw.causal.direction(data.y, data.x).verdict
    'y causes x'
    """
    check_known([method], METHODS, "There is no method")
    rng = generator(random_state)
    given = _read_pair(x, y)
    pair, sign = _arranged(given, rng)
    with serial_blas():
        ways = both_ways(pair, rng)
        obstacle = _obstacle(pair, method, rng) or _drifting(given)
    if any(missing_code(x) or misreadings(x, np.zeros(len(x), int)).any() for x in given.T):
        obstacle = "Some values lie far beyond the rest. If they are codes for missing, drop them."
    forward, backward = ways = (ways[1], ways[0]) if sign < 0 else (ways[0], ways[sign > 0])
    costs = {name: f"{name} likelihood" for name in MODELS} | {"igci": "igci"}
    scores = {name: float(backward.costs[key] - forward.costs[key]) for name, key in costs.items()}
    score = float(np.vdot(WEIGHTS, asymmetries(*ways))) if method == "auto" else scores[method]
    if method == "auto" and _noiseless(pair):  # the models of noise see only their own error
        score = scores["igci"]
    decided, reason = (False, obstacle) if obstacle else _judge(method, score, ways, len(pair))
    if decided and is_coarse(given[:, int(score < 0)]):
        decided = False
        reason = (
            "The likelier cause is discrete or heavily tied, and a rounded effect looks so too."
        )
    # A linear Gaussian pair, with a curved sensor on one, has additive Gaussian noise one way only.
    is_gaussian = -ways[score < 0].costs["noise shape"] * len(pair) < _LEAST_SHAPE
    if (
        decided
        and method == "auto"
        and is_gaussian
        and _line_fits_both_ways(normal_scores(pair), rng)
    ):
        decided = False
        reason = (
            "A curved sensor on a linear Gaussian pair would give these values, either way round."
        )
    if method == "auto" and not decided and (obstacle or abs(score) >= _DECISIVE):
        score = float(np.tanh(score))  # the odds were not fitted for such pairs: keep only the lean
    return Direction(
        "undecided" if not decided else "x causes y" if score > 0 else "y causes x",
        score,
        reason,
        method,
        scores,
        {name: (forward.p_values[name], backward.p_values[name]) for name in MODELS},
        len(pair),
    )

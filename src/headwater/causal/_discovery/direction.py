"""`hw.causal.direction`: which of two variables causes the other."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from scipy import stats

from headwater.causal._discovery.asymmetries import MODELS, OneWay, Variable, evidence, one_way
from headwater.causal.measurements import (
    FEWEST_PAIRED_ROWS,
    MOST_AT_ONE_VALUE,
    has_strays,
    is_coarse,
    largest_point_mass,
    quoted,
    unit_scale,
    varies,
)
from headwater.core.arrays import Array
from headwater.core.errors import InputError, suggestion
from headwater.core.parallel import serial_blas
from headwater.core.validation import as_real, generator
from headwater.measure.independence import hsic, memory

METHODS = ("auto", *MODELS, "igci")
MOST_ROWS = 5000
# Log odds from logistic regression on synthetic pairs: python -m benchmarks.causal.direction fit
WEIGHTS = np.array(
    [
        [0.73, 0.00, 0.28, 0.66, 0.55, 0.00, 0.09, 0.00, 0.05, 0.26, 0.00],
        [0.00, 0.00, 0.39, 0.25, 0.23, 0.01, 0.02, 0.00, 0.35, 0.13, 0.46],
        [1.06, 0.06, 0.46, 0.00, 0.00, 0.00, 0.00, 0.00, 1.10, 0.34, 0.00],
    ]
)
_DECISIVE = 2.0
_LEVEL = 0.01
_FEWEST_VALUES = 5
# IGCI is for pairs with little noise, and needs a gap in entropy beyond its estimate's error.
_IGCI_NOISE, _IGCI_ERRORS = 0.2, 3.0


@dataclass(frozen=True)
class Direction:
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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return f"{self.verdict} (score {self.score:+.2f}). {self.reason}"


def _read_pair(x: Any, y: Any) -> Array:
    if hasattr(x, "iloc") and hasattr(y, "iloc") and not x.index.equals(y.index):
        raise InputError("x and y have different indexes. Align them, or pass their values.")
    columns = [as_real(name, value) for name, value in (("x", x), ("y", y))]
    for name, column in zip("xy", columns, strict=True):
        if column.ndim == 0 or column.size != len(column):
            raise InputError(f"{name} has shape {column.shape}; it must be one column of values.")
    if (rows := len(columns[0])) != len(columns[1]) or rows < FEWEST_PAIRED_ROWS:
        raise InputError(
            f"x has {rows:,} values and y has {len(columns[1]):,}. They must be the same rows, "
            f"and at least {FEWEST_PAIRED_ROWS}."
        )
    return np.column_stack(columns)


def _arranged(pair: Array, rng: np.random.Generator) -> tuple[Array, float]:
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
    if len(pair) > MOST_ROWS:
        ends = [*pair.argmin(axis=0), *pair.argmax(axis=0)]  # so that neither becomes constant
        rest = rng.permutation(np.setdiff1d(np.arange(len(pair)), ends))
        pair = pair[np.r_[np.unique(ends), rest][:MOST_ROWS]]
    return pair, sign


def both_ways(pair: Array, rng: np.random.Generator) -> tuple[OneWay, OneWay]:
    first, second = (Variable.of(column, rng) for column in pair.T)
    seed = int(rng.integers(2**31))
    return one_way(first, second, seed), one_way(second, first, seed)


def _drifting(pair: Array) -> str | None:
    """Whether the likeness of neighbouring rows could explain the dependence, and if so, how.

    Rows sorted by one variable are alike too, but what a curve leaves of the other is not.
    """
    ranks = stats.rankdata(pair, axis=0)
    steps = np.diff(ranks, axis=0)
    if ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).any():
        return None
    spans = []
    for cause, effect in (ranks.T, ranks.T[::-1]):
        curve = np.polynomial.Legendre.fit(cause, effect, min(len(np.unique(cause)) - 1, 5))
        spans.append(memory(cause, effect - curve(cause)))
    if (step := round(min(spans))) < 2:
        return None
    apart = ranks[::step][:MOST_ROWS]
    if len(apart) >= FEWEST_PAIRED_ROWS and hsic(apart[:, :1], apart[:, 1:]).p_value[0, 0] < _LEVEL:
        return None
    return (
        f"Neighbouring rows are alike, as in a time series: they are worth {len(apart):,} "
        "independent ones, and chance could give this dependence. Remove trends, or use the "
        "changes from row to row."
    )


def _noiseless(pair: Array) -> bool:
    """Whether each is a monotone function of the other."""
    return bool(abs(stats.spearmanr(pair).statistic) > 1 - 1e-5)


def _obstacle(pair: Array, method: str, rng: np.random.Generator) -> str | None:
    """Why the method cannot decide."""
    if (values := min(len(np.unique(column)) for column in pair.T)) < _FEWEST_VALUES:
        return f"One variable has only {values} values, and the methods are for continuous ones."
    if any(map(has_strays, pair.T)):
        return "A few values lie far beyond the rest. If they are codes for missing, drop them."
    if (p_value := hsic(pair[:, :1], pair[:, 1:]).p_value[0, 0]) > _LEVEL:
        return f"The two show no dependence (p = {p_value:.2g})."
    pair = unit_scale(pair)[0]
    residuals = pair[:, ::-1] - pair * pair.prod(axis=1).mean()
    if residuals.std() < 1e-6:
        return "Each is an exact linear function of the other."
    if (share := max(map(largest_point_mass, pair.T))) > MOST_AT_ONE_VALUE:
        return (
            f"One variable has {share:.0%} of its rows at one value, such as a floor or ceiling "
            "or a code for missing, which looks like a cause whichever way the effect runs."
        )
    if method != "igci" and _noiseless(pair):
        return "There is no noise, so only IGCI can speak, and no test can confirm its assumption."
    residuals += 0.05 * residuals.std() * rng.normal(size=pair.shape)
    if np.diag(hsic(pair, residuals).p_value).min() > _LEVEL / 2:
        return "A straight line leaves independent noise both ways, as in a linear Gaussian pair."
    return None


def _judge(method: str, score: float, ways: tuple[OneWay, OneWay], rows: int) -> tuple[bool, str]:
    """Whether the score decides, and why."""
    ahead, behind = (way.p_values for way in (ways if score > 0 else ways[::-1]))
    if method == "igci":
        if (noise := min(way.unexplained for way in ways)) > _IGCI_NOISE:
            return (
                False,
                f"The noise is {noise:.0%} of the spread; IGCI needs under {_IGCI_NOISE:.0%}.",
            )
        if abs(score) < _IGCI_ERRORS / np.sqrt(rows):
            return False, "The two entropies are too close."
        return True, "The cause is the nearer to uniform. No test can confirm IGCI's assumption."
    if method != "auto":
        if (ahead[method] > _LEVEL) == (behind[method] > _LEVEL):
            where = "both ways" if ahead[method] > _LEVEL else "neither way"
            return False, f"The {method} model leaves independent noise {where}."
        if ahead[method] <= _LEVEL:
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


def direction(x: Any, y: Any, method: str = "auto", *, random_state: Any = 0) -> Direction:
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
    if method not in METHODS:
        raise InputError(
            f"method is {method!r}; it must be one of {quoted(METHODS)}."
            + suggestion(str(method), METHODS)
        )
    rng = generator(random_state)
    pair, sign = _arranged(given := _read_pair(x, y), rng)
    with serial_blas():
        ways, obstacle = both_ways(pair, rng), _obstacle(pair, method, rng) or _drifting(given)
    forward, backward = ways = (ways[1], ways[0]) if sign < 0 else (ways[0], ways[sign > 0])
    costs = {name: f"{name} likelihood" for name in MODELS} | {"igci": "igci"}
    scores = {name: backward.costs[key] - forward.costs[key] for name, key in costs.items()}
    score = float(np.vdot(WEIGHTS, evidence(*ways))) if method == "auto" else scores[method]
    if method == "auto" and _noiseless(pair):  # the models of noise see only their own error
        score = scores["igci"]
    decided, reason = (False, obstacle) if obstacle else _judge(method, score, ways, len(pair))
    if decided and is_coarse(given[:, int(score < 0)]):
        decided = False
        reason = (
            "The likelier cause is discrete or heavily tied, and a rounded effect looks so too."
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

"""The distributions of noise, and conditional probability tables.

Each distribution that users write is a standard one, shifted and scaled. The algebra sees only the
standard one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import special, stats

from headwater.causal._scm.arithmetic import Rounded, constant_value
from headwater.causal._scm.syntax import Node, combine, number
from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.validation import as_real

ORDERS = np.arange(9)  # of the cumulants that are compared
_MOST_TRIALS = 100_000
_SUM_TOLERANCE = 0.002  # published networks round their probabilities to three or four digits
_SCIPY_NAMES = {
    "normal": "norm",
    "gumbel": "gumbel_r",
    "student_t": "t",
    "lognormal": "lognorm",
    "binomial": "binom",
}
# What users write: each distribution's parameters, and the defaults of the last ones.
SIGNATURES: dict[str, tuple[str, tuple[float, ...]]] = {
    **dict.fromkeys(
        ("normal", "laplace", "logistic", "cauchy", "gumbel"), ("location, scale", (0, 1))
    ),
    "uniform": ("low, high", (0, 1)),
    "exponential": ("scale", (1,)),
    "gamma": ("shape, scale", (1,)),
    "chisquare": ("df", ()),
    "beta": ("a, b", ()),
    "student_t": ("df, location, scale", (0, 1)),
    "lognormal": ("mu, sigma", (0, 1)),
    "poisson": ("rate", ()),
    "bernoulli": ("p", ()),
    "binomial": ("n, p", ()),
    "categorical": ("p0, p1, …", ()),
}


class Distribution(NamedTuple):
    """A distribution with location 0 and scale 1."""

    family: str
    shape: tuple[float, ...] = ()

    @cache  # noqa: B019
    def scipy(self) -> Any:
        if self.family == "categorical":
            return stats.rv_discrete(values=(range(len(self.shape)), self.shape))
        return getattr(stats, _SCIPY_NAMES.get(self.family, self.family))(*self.shape)

    def draw(self, count: int, rng: Generator) -> Array:
        if self.family == "categorical":
            return 1.0 * rng.choice(len(self.shape), count, p=self.shape)
        return 1.0 * self.scipy().rvs(size=count, random_state=rng)

    @cache  # noqa: B019
    def support(self) -> tuple[Array, Array] | None:
        """The values and their probabilities, if there are finitely many."""
        if self.family not in ("binomial", "categorical"):
            return None
        values = np.arange(self.scipy().support()[1] + 1.0)
        chances = self.scipy().pmf(values)
        return values[chances > 0], chances[chances > 0]

    @cache  # noqa: B019
    def moments(self) -> tuple[float, float]:
        """The mean and variance. Without a mean, the centre, which is 0, and infinity."""
        mean, variance = map(float, self.scipy().stats(moments="mv"))
        return mean if math.isfinite(mean) else 0.0, variance if variance >= 0 else math.inf

    @cache  # noqa: B019
    def cumulants(self) -> Array:
        """Of orders 3 to 8; NaN for those that do not exist or are not known closely."""
        high = ORDERS[3:]
        even = high % 2 == 0
        match self.family:
            case "poisson":
                return np.full(len(high), self.shape[0])
            case "gamma":
                return self.shape[0] * special.gamma(high)
            case "laplace":
                return 2 * even * special.gamma(high)
            case "uniform":
                return special.bernoulli(high[-1])[high] / high
        support = self.support()
        if not support:
            variance, skew, kurtosis = self.scipy().stats(moments="vsk")
            known = np.r_[skew * variance**1.5, kurtosis * variance**2, high[2:] * np.nan]
            return np.where(np.isfinite(known), known, np.nan)
        central = support[1] @ (support[0][:, None] - self.moments()[0]) ** ORDERS
        cumulants = central.copy()
        for n in high:
            m = ORDERS[2:n]
            cumulants[n] -= special.comb(n - 1, m - 1) * cumulants[m] @ central[n - m]
        return cumulants[high]

    def expression(self) -> Node:
        """As users would write it."""
        shape = (0.0, *self.shape) if self.family == "lognormal" else self.shape
        return Node("call", tuple(map(number, shape)), self.family)


def standardise(call: Node, place: str) -> tuple[Distribution, Node, Node]:
    """A call such as uniform(1, 3), as a standard distribution, a location and a scale."""
    family = call.value

    def constant(what: str, node: Node, allowed: Callable[[float], bool], rule: str) -> float:
        value = constant_value(node)
        if value is None:
            raise InputError(
                f"{place}: {what} of {family} must be a constant. For a chance that varies, "
                "compare uniform noise with it, or use a table."
            )
        if not allowed(value):
            raise InputError(f"{place}: {what} of {family} is {value:g}; it must be {rule}.")
        return value

    def chance(node: Node) -> float:
        return constant("a probability", node, lambda p: 0 <= p <= 1, "from 0 to 1")

    if family == "categorical":
        chances = list(map(chance, call.args))
        total = sum(chances)
        if abs(total - 1) > 1e-6:
            raise InputError(f"{place}: the probabilities sum to {total:g}; they must sum to 1.")
        return Distribution(family, tuple(p / total for p in chances)), number(0), number(1)
    signature, defaults = SIGNATURES[family]
    names = signature.split(", ")
    required = len(names) - len(defaults)
    if not required <= len(call.args) <= len(names):
        raise InputError(f"{place}: write it as {family}({signature}).")
    values = [*call.args, *map(number, defaults[len(call.args) - required :])]
    args = dict(zip(names, values, strict=True))
    location = args.pop("location", number(0))
    scale = args.pop("scale", number(1))
    if family == "uniform":
        location = args.pop("low")
        scale = combine(args.pop("high"), "-", location)
    elif family == "lognormal":
        scale = Node("call", (args.pop("mu"),), "exp")
    if constant_value(scale) is not None:
        what = "high - low" if family == "uniform" else "the scale"
        scale = number(constant(what, scale, lambda x: 0 <= x < math.inf, "0 or more"))
    if "p" in args:
        rule = f"a whole number from 0 to {_MOST_TRIALS:,}"
        n = constant("n", args.get("n", number(1)), range(_MOST_TRIALS + 1).__contains__, rule)
        return Distribution("binomial", (int(n), chance(args["p"]))), location, scale
    shape = tuple(
        constant(key, arg, lambda x: 0 < x <= 1e9, "above 0, up to 1e9")
        for key, arg in args.items()
    )
    # A distribution that has two names gets one, so that the algebra sees that they are equal.
    match family, shape:
        case "chisquare", (freedom,):
            return Distribution("gamma", (freedom / 2,)), location, number(2)
        case "exponential", _:
            family = "gamma"
            shape = (1.0,)
        case "student_t", (1,):
            family = "cauchy"
            shape = ()
        case "beta", (1, 1):
            family = "uniform"
            shape = ()
    return Distribution(family, shape), location, scale


@dataclass(frozen=True, eq=False)
class Table:
    """A variable with values 0, 1, ... whose chances depend on its parents' values.

    Parameters
    ----------
    probabilities : array of shape (*parents' states, states)
        [i, j, k] is the chance of value k when the first parent is i and the second is j.
    parents : sequence of str
    states : sequence of str, optional
        A name for each value.
    """

    probabilities: Any
    parents: Sequence[str] = ()
    states: Sequence[str] = ()

    def _checked(self, place: str) -> "Table":
        for what, names in (("parents", self.parents), ("states", self.states)):
            texts = isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)
            if not texts or len(set(names)) < len(names):
                raise InputError(f"{place}: {what} must be a list of different names.")
        table = as_real(f"{place}, probabilities", self.probabilities)
        nested = table.size and table.ndim == len(self.parents) + 1
        if not nested or len(self.states) not in (0, table.shape[-1]):
            raise InputError(
                f"{place}: the probabilities have shape {table.shape}. They need one level of "
                f"nesting for each of the {len(self.parents)} parents, then one number a state."
            )
        sums = table.sum(axis=-1, keepdims=True)
        for *row, _ in np.argwhere((abs(sums - 1) > _SUM_TOLERANCE) | (table < 0)).tolist():
            raise InputError(
                f"{place}: the row {row} is {table[*row].tolist()}. Probabilities must be 0 or "
                "more, and sum to 1."
            )
        return Table(table / sums, tuple(self.parents), tuple(self.states))

    @np.errstate(invalid="ignore")
    def _select(self, parents: Sequence[Rounded]) -> tuple[Array, Array]:
        """All the rows, and the one that each sample's parents select.

        A last row, of zeros, is for values that the table lacks.
        """
        *sizes, states = self.probabilities.shape
        row = np.zeros(1, np.intp)
        lacking = np.zeros(1, bool)
        for values, size in zip(map(Rounded.tidied, parents), sizes, strict=True):
            index = values.astype(np.intp)
            lacking = lacking | (index != values) | (index < 0) | (index >= size)
            row = row * size + index
        rows = np.append(self.probabilities, np.zeros(states)).reshape(-1, states)
        return rows, np.where(lacking, -1, row)

    def _draw(self, parents: Sequence[Rounded], uniform: Array) -> Array:
        rows, row = self._select(parents)
        value = np.where(row < 0, np.nan, 0 * uniform)
        for limits in rows.cumsum(axis=1).T[:-1]:
            value += uniform >= limits.take(row)
        return value

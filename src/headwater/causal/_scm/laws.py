"""The laws of noise. Each is a shifted and scaled standard law, which is what the algebra sees."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from headwater.causal._scm.algebra import affine
from headwater.causal._scm.syntax import Node, number
from headwater.core.arrays import Array
from headwater.core.errors import InputError

HIGHEST_CUMULANT = 8
_MOST_TRIALS = 100_000
_FAMILIES: dict[str, Callable[..., Any]] = {
    "normal": stats.norm,
    "laplace": stats.laplace,
    "logistic": stats.logistic,
    "cauchy": stats.cauchy,
    "gumbel": stats.gumbel_r,
    "uniform": stats.uniform,
    "gamma": stats.gamma,
    "beta": stats.beta,
    "student_t": stats.t,
    "lognormal": stats.lognorm,
    "poisson": stats.poisson,
    "binomial": lambda n, p: stats.binom(int(n), p),
    "categorical": lambda *p: stats.rv_discrete(values=(range(len(p)), p)),
}
_ALIASES: dict[Any, str] = {("student_t", (1.0,)): "cauchy", ("beta", (1.0, 1.0)): "uniform"}
# What users write: each law's parameters, and the defaults of the last ones.
SIGNATURES: dict[str, tuple[tuple[str, ...], tuple[float, ...]]] = {
    **dict.fromkeys(
        ("normal", "laplace", "logistic", "cauchy", "gumbel"), (("location", "scale"), (0, 1))
    ),
    "uniform": (("low", "high"), (0, 1)),
    "exponential": (("scale",), (1,)),
    "gamma": (("shape", "scale"), (1,)),
    "chisquare": (("df",), ()),
    "beta": (("a", "b"), ()),
    "student_t": (("df", "location", "scale"), (0, 1)),
    "lognormal": (("mu", "sigma"), (0, 1)),
    "poisson": (("rate",), ()),
    "bernoulli": (("p",), ()),
    "binomial": (("n", "p"), ()),
    "categorical": ((), ()),
}


class Law(NamedTuple):
    family: str
    shape: tuple[float, ...] = ()

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        if self.family == "categorical":
            return rng.choice(len(self.shape), count, p=self.shape).astype(np.float64)
        return np.asarray(scipy_law(self).rvs(size=count, random_state=rng), dtype=np.float64)

    def support(self) -> tuple[Array, Array] | None:
        """The values and their probabilities, if there are finitely many."""
        if self.family not in ("binomial", "categorical"):
            return None
        values = np.arange(len(self.shape) if self.family == "categorical" else self.shape[0] + 1.0)
        chance = scipy_law(self).pmf(values)
        return values[chance > 0].astype(np.float64), chance[chance > 0]


@cache
def scipy_law(law: Law) -> Any:
    return _FAMILIES[law.family](*law.shape)


@cache
def moments(law: Law) -> tuple[float, float]:
    """The mean and variance. Without a mean it gives the centre, 0, and an infinite variance."""
    mean, variance = (float(x) for x in scipy_law(law).stats(moments="mv"))
    return mean if math.isfinite(mean) else 0.0, variance if math.isfinite(variance) else math.inf


@cache
def cumulants(law: Law) -> Array:
    """Orders 0 to 8; NaN for those that do not exist or are not known closely."""
    orders = np.arange(HIGHEST_CUMULANT + 1)
    if law.family in ("gamma", "poisson"):
        factor = (
            [math.factorial(max(int(k) - 1, 0)) for k in orders] if law.family == "gamma" else 1.0
        )
        return law.shape[0] * np.ones(len(orders)) * factor
    if support := law.support():
        central = support[1] @ (support[0][:, None] - moments(law)[0]) ** orders
    elif law.family in ("uniform", "laplace", "normal"):
        even = {
            "uniform": 0.5**orders / (orders + 1),
            "laplace": [math.factorial(k) for k in orders],
            "normal": [math.prod(range(1, k, 2)) for k in orders],
        }[law.family]
        central = (orders % 2 == 0) * np.asarray(even, dtype=np.float64)
    else:
        variance, skew, kurtosis = (float(x) for x in scipy_law(law).stats(moments="vsk"))
        known = np.array([0, 0, variance, skew * variance**1.5, kurtosis * variance**2])
        return np.pad(np.where(np.isfinite(known), known, np.nan), (0, 4), constant_values=np.nan)
    found = np.zeros(len(orders))
    for n in orders[2:]:
        found[n] = central[n] - sum(
            math.comb(n - 1, m - 1) * found[m] * central[n - m] for m in range(2, n)
        )
    return found


def _arguments(call: Node, place: str) -> dict[str, Node]:
    names, defaults = SIGNATURES[call.value]
    missing = len(names) - len(call.args)
    if not 0 <= missing <= len(defaults):
        raise InputError(f"{place}: write it as {call.value}({', '.join(names)}).")
    return dict(
        zip(names, [*call.args, *map(number, defaults[len(defaults) - missing :])], strict=True)
    )


def standardise(call: Node, place: str) -> tuple[Law, Node, Node]:
    """A law as written, such as uniform(1, 3), as a standard law, a location and a scale."""
    family = call.value

    def fixed(what: str, node: Node, allowed: Callable[[float], bool], rule: str) -> float:
        form = affine(node)
        if form is None or form[0]:
            raise InputError(
                f"{place}: {what} of {family} must be a constant. For a chance that varies, "
                "compare uniform noise with it, or use a table."
            )
        if not (math.isfinite(form[1]) and allowed(form[1])):
            raise InputError(f"{place}: {what} of {family} is {form[1]:g}; it must be {rule}.")
        return form[1]

    def chance(node: Node) -> float:
        return fixed("a probability", node, lambda p: 0 <= p <= 1, "from 0 to 1")

    if family == "categorical":
        chances = [chance(arg) for arg in call.args]
        if abs(sum(chances) - 1) > 1e-6:
            raise InputError(
                f"{place}: the probabilities sum to {sum(chances):g}; they must sum to 1."
            )
        return Law(family, tuple(p / sum(chances) for p in chances)), number(0), number(1)
    args = _arguments(call, place)
    location, scale = args.pop("location", number(0)), args.pop("scale", number(1))
    if family == "uniform":
        location, scale = args["low"], Node("sum", (args.pop("high"), args.pop("low")), ("+", "-"))
    elif family == "lognormal":
        scale = Node("call", (args.pop("mu"),), "exp")
    if (form := affine(scale)) and not form[0]:
        fixed(
            "high - low" if family == "uniform" else "the scale",
            scale,
            lambda s: s >= 0,
            "0 or more",
        )
    if "p" in args:
        rule = f"a whole number from 0 to {_MOST_TRIALS:,}"
        n = fixed(
            "n", args.get("n", number(1)), lambda n: n % 1 == 0 and 0 <= n <= _MOST_TRIALS, rule
        )
        return Law("binomial", (n, chance(args["p"]))), location, scale
    shape = tuple(
        fixed(k, arg, lambda x: 0 < x <= 1e9, "above 0, up to 1e9") for k, arg in args.items()
    )
    if same := _ALIASES.get((family, shape)):
        return Law(same), location, scale
    if family == "chisquare":
        return Law("gamma", (shape[0] / 2,)), location, number(2)
    return Law("gamma", (1.0,)) if family == "exponential" else Law(family, shape), location, scale


def law_node(law: Law) -> Node:
    """A standard law as users would write it."""
    shape = (0.0, *law.shape) if law.family == "lognormal" else law.shape
    return Node("call", tuple(map(number, shape)), law.family)

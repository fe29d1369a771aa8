"""Decide whether a transformation is exact (Rubenstein, Weichwald et al., 2017)."""

from typing import Any

from headwater.causal._abstraction.comparing import (
    Algebra,
    Comparator,
    Enumeration,
    Sampling,
)
from headwater.causal._abstraction.decision import TUNED, Decision
from headwater.causal._abstraction.result import Check
from headwater.causal._abstraction.symbolic import Symbolic
from headwater.causal._scm import syntax
from headwater.causal._scm.finite import IntractableError
from headwater.causal._scm.geometry import probes
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.linear import LinearSystem
from headwater.causal._scm.transformation import Transformation
from headwater.causal._symbolic.terms import time_limited
from headwater.core.errors import InputError, warn
from headwater.core.parallel import serial_blas
from headwater.core.validation import check_count, check_positive, generator

_MOST_DRAWS = 5_000_000


def _methods(problem: Transformation, sampling: Sampling) -> list[Comparator]:
    """The ways of comparing that may apply, the most decisive first."""
    wanted = (
        [k for n in problem._readout.values() for k in syntax.names_in(n)],
        problem.macro.variables,
    )
    structures = problem.micro._structure, problem.macro._structure
    micro, macro = map(LinearSystem.of, structures, wanted)
    methods: list[Comparator] = (
        [Algebra(problem, (micro, macro), sampling)]
        if micro and macro and all(problem._forms)
        else []
    )
    nodes = (
        s.nodes[key] for s, own in zip(structures, wanted, strict=True) for key in s.ancestors(own)
    )
    if all(node.value.support() for node in nodes if node.op == "law"):
        if any(item.parameters for item in problem.micro._allowed):
            enumeration = Enumeration(problem)
            methods += [Symbolic(problem, enumeration), enumeration]
        else:
            methods.insert(0, Enumeration(problem))
    return [*methods, Symbolic(problem, sampling), sampling]


def _decide(problem: Transformation, sampling: Sampling, singles: list[Family]) -> Check:
    """The first verdict of any method; "undecided" as the first to say so put it."""
    why, undecided = "no proof was found either way", None
    for method in _methods(problem, sampling):
        if undecided and not isinstance(method, Symbolic):
            continue
        try:
            result = Decision(problem, method, singles, sampling.rng).decide(why)
        except IntractableError as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            why = f"there is no proof ({cause[0].lower()}{cause[1:]})"
        except OverflowError:
            why = "there is no proof (a constant overflows)"
        else:
            if result.verdict != "undecided" or isinstance(method, Symbolic):
                return result if result.verdict != "undecided" else undecided or result
            undecided = result
    assert undecided  # sampling is never intractable
    return undecided


def check(
    problem: Transformation,
    *,
    n_samples: int = 20_000,
    time_limit: float = 30.0,
    random_state: Any = 0,
) -> Check:
    """Decide whether the macro model is an exact transformation of the micro model.

    It is if some ω from micro to macro interventions is onto, keeps their order, and makes τ of
    the micro model's distribution equal the macro model's under every intervention. "exact" is
    said only with a proof.

    Parameters
    ----------
    problem : Transformation
    n_samples : int
        The draws for each intervention where there is no proof either way. They can give
        "not exact" or "undecided".
    time_limit : float
        The seconds after which symbolic algebra gives way to sampling.
    random_state : int or Generator

    Returns
    -------
    Check

    Examples
    --------
    >>> import headwater as hw
    >>> micro = hw.causal.SEM({"A": "normal(0, 3)", "B": "normal(0, 4)"})
    >>> macro = hw.causal.SEM({"T": "normal(0, 5)"})
    >>> hw.causal.check(hw.causal.Transformation(micro, macro, {"T": "A + B"})).verdict
    'exact'
    """
    if not isinstance(problem, Transformation):
        raise InputError(
            "check needs a hw.causal.Transformation; read_problem reads one from a file."
        )
    if check_count("n_samples", n_samples, 500) > _MOST_DRAWS:
        raise InputError(
            f"n_samples is {n_samples:,} and the limit is {_MOST_DRAWS:,}. Ask for fewer."
        )
    rng = generator(random_state)
    singles = probes(problem._items(), rng)
    # The members at which the algebra differs may be sampled too.
    tests = len(singles) + 4 * sum(bool(item.parameters) for item in problem._items())
    with serial_blas(), time_limited(check_positive("time_limit", time_limit)):
        result = _decide(problem, Sampling(problem, n_samples, tests, rng), singles)
    if result.uniform is False:
        warn(TUNED)
    return result

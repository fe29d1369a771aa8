"""Sampling, enumeration and the prover read decimal constants alike: as fractions do."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headwater.causal import SEM, Table, Transformation, check

COIN = "bernoulli(0.5)"
BLUR = " + normal(0, 0.01)"  # continuous noise, which sends a pair to the prover
CASES = list(product((0, 1), repeat=2))
pytestmark = pytest.mark.filterwarnings("ignore:It is exact only")


def decimal(value):
    return f"({float(value)!r})"


@st.composite
def rules(draw):
    """Equations for Y that hang on a tie or a near tie, and Y's true value in each case."""
    unit = Fraction(10) ** draw(st.integers(-6, 2))
    a, b = (unit * draw(st.integers(-99, 99).filter(bool)) for _ in "ab")
    offset = unit * draw(st.sampled_from([0, 27315, 10**6]))
    tied = draw(st.sampled_from([a + b, a, b]))
    limit = tied + unit * draw(st.sampled_from([0, 0, 0, Fraction(1, 10**4), Fraction(-1, 10**4)]))
    total = f"{decimal(a + offset)}*A + {decimal(b)}*B - {decimal(offset)}*A"
    forms = {
        "{s} > {t}": lambda gap: gap > 0,
        "{s} >= {t}": lambda gap: gap >= 0,
        "{s} == {t}": lambda gap: gap == 0,
        "3*{s}/7 <= 3*{t}/7": lambda gap: gap <= 0,
        "sign({s} - {t})": lambda gap: (gap > 0) - (gap < 0),
        "where({s} - {t}, 2, 5)": lambda gap: 2 if gap else 5,
        "floor(({s} - {t})/{u} + 3)": lambda gap: math.floor(gap / unit + 3),
        "round(({s} - {t})/{u} + 1.5)": lambda gap: round(gap / unit + Fraction(3, 2)),
        "({s} - {t} + 3*{u}) % {u} == 0": lambda gap: gap % unit == 0,
    }
    form = draw(st.sampled_from(sorted(forms)))
    through_a_variable = draw(st.booleans())
    text = form.format(
        s="S" if through_a_variable else f"({total})", t=decimal(limit), u=decimal(unit)
    )
    return {"S": total, "Y": f"({text})"}, [
        float(forms[form](a * i + b * j - limit)) for i, j in CASES
    ]


def model(equations, extra=""):
    return SEM({"A": COIN, "B": COIN, **equations, "Y": equations["Y"] + extra})


def verdict(micro, macro, extra=""):
    problem = Transformation(
        model(micro, extra), model(macro, extra), {k: k for k in "ABY"} | {k: k for k in macro}
    )
    return check(problem, n_samples=1000).verdict


def listed(values):
    terms = (f"{y}*(A == {i} and B == {j})" for y, (i, j) in zip(values, CASES, strict=True))
    return {"Y": " + ".join(terms)}


@pytest.mark.slow
@given(rules())
def test_every_method_puts_a_decimal_threshold_where_fractions_do(rule):
    equations, truth = rule
    drawn = model(equations).sample(40, random_state=0)
    assert drawn.Y.tolist() == [
        truth[int(2 * i + j)] for i, j in zip(drawn.A, drawn.B, strict=True)
    ]
    wrong = [*truth[:3], truth[3] + 1]
    assert verdict(equations, listed(truth)) == "exact"
    assert verdict(equations, listed(wrong)) == "not exact"
    assert verdict(equations, listed(wrong), BLUR) == "not exact"
    # The prover knows too little of floor and round to prove every such pair.
    is_step = any(word in equations["Y"] for word in ("floor", "round", "%"))
    assert verdict(equations, listed(truth), BLUR) in ("exact", "undecided" if is_step else "exact")


@pytest.mark.parametrize("extra", ["", BLUR])
@pytest.mark.parametrize(
    ("rule", "meaning"),
    [
        ("0.1*A + 0.2*B > 0.3", "0"),
        ("0.1*A + 0.7*B >= 0.8", "A and B"),
        ("0.1*A + 0.2*B >= 0.30000000000000004", "A and B"),  # a computed constant is rounded
        ("0.1*A + 0.2*B >= 0.300000000001", "0"),  # and a typed one is not
        ("A/3 + 2*B/3 >= 1", "A and B"),
        ("1.1*A*1.1*B > 1.21", "0"),
        ("1e-20*A > 0", "A"),
    ],
)
def test_a_rule_is_what_it_means_and_nothing_else(rule, meaning, extra):
    micro = {"Y": f"({rule})"}
    for other in ("0", "A", "A and B"):
        expected = "exact" if other == meaning else "not exact"
        assert verdict(micro, {"Y": f"({other})"}, extra) == expected


def test_a_term_that_floats_lose_is_left_to_the_prover():
    rule = {"Y": "1e20*A + B > 1e20"}
    assert verdict(rule, {"Y": "A and B"}) == "exact"
    assert verdict(rule, {"Y": "0"}) != "exact"


@pytest.mark.parametrize(
    "equations",
    [
        {"S": "0.1 + 0.2*A", "Y": lambda S: S == 0.3},
        {"S": "(0.1*A + 0.2*A)/0.3", "Y": Table([[1, 0], [0, 1]], ["S"])},
        {"S": "0.1*T + 0.9*A*0.7", "T": "S", "Y": "S == 0.7"},
        {"X": "normal(0, 1)", "Y": "A*(X + 0.1 + 0.2 == X + 0.3)"},
        {"Y": "A*(1e9**(1/3) >= 1000 and floor(log(1000)/log(10)) == 3)"},
        {"Y": "A + sqrt(0.3 - 0.1*A - 0.2*A)*A"},
    ],
)
def test_ties_survive_functions_tables_and_cycles(equations):
    drawn = SEM({"A": COIN, **equations}).sample(200, random_state=0)
    assert (drawn.Y == drawn.A).all()


def test_error_bounds_do_not_swallow_a_long_chain():
    equations = {"X0": "normal(0, 1)", "Y0": "normal(0, 1)"}
    for k in range(200):
        equations[f"X{k + 1}"] = f"0.8*X{k} - 0.6*Y{k}"
        equations[f"Y{k + 1}"] = f"0.6*X{k} + 0.8*Y{k}"
    x = SEM(equations).sample(20, random_state=0)
    np.testing.assert_allclose(np.hypot(x.X200, x.Y200), np.hypot(x.X0, x.Y0), rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("is_sampled", [False, True])
def test_computed_constants_never_refute_an_exact_pair(is_sampled):
    for u, v, c in np.random.default_rng(0).normal(size=(20, 3)).tolist():
        cube = f"{c * u**3}*A + {3 * c * u * u * v}*A*B + {3 * c * u * v * v}*A*B + {c * v**3}*B"
        # The prover cannot see that this is one more coin, so it leaves the pair to sampling.
        coin = "(sin(normal(0, 1)) > 0)" if is_sampled else COIN
        allowed = [{"A": i, "B": j} for i, j in CASES]
        micro = SEM({"A": COIN, "B": COIN, "Y": f"({cube} - 1)*{coin}"}, None, allowed)
        sums = [{"S": u * i + v * j} for i, j in CASES]
        macro = SEM({"S": 0, "Y": f"({c}*S**3 - 1)*{COIN}"}, None, sums)
        problem = Transformation(micro, macro, {"S": f"{u}*A + {v}*B", "Y": "Y"})
        assert check(problem, n_samples=1000).verdict == ("undecided" if is_sampled else "exact")


def test_a_large_offset_does_not_blind_sampling():
    micro = SEM({"T": "1700000000.123456 + sin(normal(0, 1))"})
    macro = SEM({"T": "1700000000.123456 + tanh(normal(0, 3))"})
    assert check(Transformation(micro, macro, {"T": "T"}), n_samples=4000).verdict == "not exact"

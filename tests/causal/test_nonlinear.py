"""Proofs and refutations of nonlinear pairs, equilibria, and the stronger notions."""

import itertools
import json

import numpy as np
import pytest

import headwater as hw
from headwater import causal
from headwater.causal import SEM, Table, Transformation, check
from headwater.causal._scm.arithmetic import evaluate
from headwater.causal._scm.syntax import parse
from headwater.causal._symbolic.polynomials import ONE, atom, constant, proving, values_at
from headwater.causal._symbolic.translation import Expressions
from tests.causal.nonlinear_problems import random_nonlinear_problem

N = "normal(0, 1)"
pytestmark = pytest.mark.filterwarnings("ignore:It is exact only")


def decide(problem, **options):
    return check(problem, n_samples=500, **options)


def pair(micro, macro, allowed=("do()",), root=N, **ranges):
    """Two equations for Y, given one cause X."""
    models = (SEM({"X": root, "Y": y}, None, allowed, ranges=ranges) for y in (micro, macro))
    return Transformation(*models, {"X": "X", "Y": "Y"})


def random_expression(rng, depth):
    if not depth:
        return rng.choice(["x", "y", "2", "0.5", "0", "(-1)"])
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} % {})", "({} ** {})"]
    forms += [f"({{}} {op} {{}})" for op in ("<", "<=", ">", ">=", "==", "!=", "and", "or")]
    forms += ["(not {})", "min({}, {})", "max({}, {})", "xor({}, {})", "where({}, {}, {})"]
    forms += ["clip({}, {}, {})", "abs({})", "sign({})", "relu({})", "floor({})", "ceil({})"]
    forms += [f"{f}({{}})" for f in ("sqrt", "exp", "log", "log2", "tanh", "cos", "sigmoid")]
    return rng.choice(forms).format(*(random_expression(rng, rng.integers(depth)) for _ in "abc"))


@pytest.mark.slow
@proving(100)
def test_polynomials_have_their_expressions_values_and_domains():
    rng, compared = np.random.default_rng(0), 0
    x, y = np.array(list(itertools.product([-1.5, -1, 0, 0.5, 2, 0.37], repeat=2))).T
    parameters = {key: atom("parameter", label=key) for key in "xy"}
    for text in (random_expression(rng, 4) for _ in range(300)):
        node, into = parse(text, ""), Expressions()
        poly = into.of(node, parameters)
        found, *undefined = values_at({0: x, 1: y}, poly, *into.undefined)
        defined = (sum(undefined, 0 * x) == 0) & np.isfinite(found)
        expected = np.broadcast_to(evaluate(node, {"x": x, "y": y}), x.shape)
        np.testing.assert_allclose(found[defined], expected[defined], 1e-9, 1e-9, err_msg=text)
        compared += defined.sum()
    assert compared > 7000


def test_rounded_constants_cancel_and_typed_ones_do_not():
    assert constant(0.1 + 0.2).equals(constant(0.3))
    assert not (constant(1e20) + ONE).equals(constant(1e20))


@pytest.mark.parametrize(
    ("micro", "macro", "verdict"),
    [
        (f"tanh(X) + {N}", f"-tanh(-X) - {N}", "exact"),
        (f"tanh(X + {N} + {N})", "tanh(X + normal(0, sqrt(2)))", "exact"),
        (f"X*({N} + {N})", "normal(0, sqrt(2))*X", "exact"),
        (f"(X + {N})**2", f"({N} - X)**2", "exact"),
        ("X >= 0", "X > 0", "exact"),
        ("X*X > 4", "abs(X) > 2", "exact"),
        ("X/(1 + X*X) + X**3/(1 + X*X)", "X", "exact"),
        ("exp(X)*exp(X + 1)", "exp(2*X + 1)", "exact"),
        ("where(X > 0, sqrt(X)**2, 0)", "relu(X)", "exact"),
        ("X*X + xor(bernoulli(0.5), bernoulli(0.2))", "X*X + bernoulli(0.5)", "exact"),
        ("X*X + 5*(uniform(0, 1) > 2)", "X*X", "exact"),
        (f"tanh(X) + 5*(X > 6) + {N}", f"tanh(X) + {N}", "not exact"),
        (f"5*(40 < X < 40.001) + {N}", N, "not exact"),
        (f"X + {N} > 1", f"X + {N} > 1.0001", "not exact"),
        ("X*X + normal(0, 1.00001)", f"X*X + {N}", "not exact"),
        ("(X - 1e9)**2 + 1 - (X - 1e9)**2", "2 + 0*X*X", "not exact"),
        # Equal in law, although no coupling that is tried makes them agree.
        (f"sign(X)*{N}", N, "undecided"),
        (f"abs({N})*(2*bernoulli(0.5) - 1)", N, "undecided"),
        ("tanh(X) < 1", "1", "exact"),
        ("sin(X)**2 + cos(X)**2 + X", "1 + X", "undecided"),
    ],
)
def test_equations_are_compared(micro, macro, verdict):
    found = decide(pair(micro, macro))
    assert found.verdict == verdict
    assert (found.method == "symbolic algebra") == (verdict != "undecided")


def test_a_tie_counts_once_it_can_be_set():
    found = decide(pair("X >= 1", "X > 1", ["do()", "do(X=a)"]))
    assert (found.verdict, found.witness.micro) == ("not exact", ("do(X=1)",))
    assert decide(pair("X >= 1", "X > 1", ["do()", "do(X=a)"], a={"min": 2})).verdict == "exact"
    assert decide(pair("X >= 1", "X > 1", root=f"poisson(1) + 0*{N}")).verdict == "not exact"


def test_a_rare_difference_is_placed():
    found = decide(pair(f"tanh(X) + 5*(X > 6) + {N}", f"tanh(X) + {N}"))
    assert float(found.reason.split("5 above")[1].split("X = ")[1].rstrip(".")) > 6


def test_what_is_undefined_in_one_model_is_never_exact():
    with pytest.raises(hw.InputError, match=r"do\(X=0\), Y is sometimes undefined"):
        decide(pair("X/X", "1", ["do()", "do(X=a)"]))
    assert decide(pair("X/X", "1")).verdict == "exact"
    assert decide(pair("sqrt(X)**2", "X", root="normal(10, 1)")).verdict == "undecided"
    assert "defined everywhere" in decide(pair("log(X)", "log(X)", root="normal(10, 1)")).notes[0]
    with pytest.raises(hw.InputError, match="undefined"):
        decide(pair("log(X)", "log(X)"))


def test_dependent_noise_is_matched_jointly():
    def model(second):
        return SEM({"X": "E", "Y": f"tanh(X + {second})"}, {"E": N, "F": N})

    tau, shared = {"X": "X", "Y": "Y"}, model("0.6*E + 0.8*F")
    assert decide(Transformation(shared, model("0.6*E - 0.8*F"), tau)).verdict == "exact"
    assert check(Transformation(shared, model("F"), tau), n_samples=3000).verdict == "not exact"


def test_a_random_python_function_is_not_taken_for_a_function():
    def noisy(X, rng=np.random.default_rng(0)):  # noqa: B008
        return X + rng.normal(size=len(X))

    micro, macro = SEM({"X": N, "A": noisy, "B": noisy}), SEM({"X": N, "A": noisy, "B": "A"})
    assert decide(Transformation(micro, macro, {k: k for k in "XAB"})).verdict == "not exact"


@pytest.mark.slow
def test_random_polynomial_and_threshold_pairs():
    for seed in (*range(8), 24, 64, 74):
        problem, fault = random_nonlinear_problem(seed)
        assert check(problem, n_samples=4000).verdict == ("not exact" if fault else "exact"), seed


@pytest.mark.slow
def test_sampling_does_not_refute_discrete_noise_at_a_computed_setting():
    assert decide(random_nonlinear_problem(10448)[0]).verdict != "not exact"


def test_the_time_limit_ends_in_undecided():
    found = decide(pair("X*X", "X**2"), time_limit=1e-9)
    assert (found.verdict, "time limit" in found.reason) == ("undecided", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "equations",
    [
        {"A": N, "B": f"tanh(A)*{N}", "C": f"(A + B)**5 + {N}", "D": "(C + B)**7/(1 + A*A)"},
        {"A": N, "B": lambda A: np.sinc(A), "C": f"B*{N}", "D": "max(B, C, pi)"},
        {"A": f"{N}**2", "B": f"C/2 + A + abs({N})", "C": f"B/3 + {N}", "D": f"C + {N}"},
        {"A": N, "B": "A > 0", "C": Table([[0.2, 0.8], [0.6, 0.4]], ["B"]), "D": f"C*A + {N}"},
    ],
)
def test_everything_that_is_built_is_proven(equations):
    allowed = ["do()", "do(A=a)", "do(A=2*b)", "do(A=1, C=0)"]
    model = SEM(equations, None, allowed, ranges={"a": {"max": 0}, "b": {"min": 1}})
    first = causal.marginalise(model, ["D", "C", "A"])
    second = causal.relabel(first.macro, {"A": "C", "C": "A", "D": "pi"})
    for problem in (causal.relabel(model, {"B": "Q"}), first, causal.compose(first, second)):
        assert decide(problem).verdict == "exact"


@pytest.mark.slow
def test_a_nonlinear_cycle_is_proven_with_a_member_dropped():
    equations = {"A": N, "B": f"tanh(C)/2 + A + {N}", "C": f"sin(B)/2 + {N}", "D": "C*B"}
    model = SEM(equations, None, ["do(A=a)", "do(A=1, C=0)"])
    assert decide(causal.marginalise(model, ["D", "C", "A"])).verdict == "exact"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tau", "root", "macro", "outcome"),
    [
        ("A*B", f"{N}*{N}", ["do(S=s)"], "exact"),
        ("A*A + B*B", f"{N}**2 + {N}**2", ["do(S=s)"], "unreached"),
        ("A + B > 0", "normal(0, sqrt(2)) > 0", ["do(S=0)", "do(S=1)"], "exact"),
        ("A + B > 0", "normal(0, sqrt(2)) > 0", ["do(S=0)"], "distribution"),
    ],
)
def test_omega_may_be_nonlinear(run, tau, root, macro, outcome):
    micro = SEM({"A": N, "B": N, "Y": f"tanh({tau}) + {N}"}, None, ["do()", "do(A=a, B=b)"])
    coarse = SEM({"S": root, "Y": f"tanh(S) + {N}"}, None, ["do()", *macro])
    found = decide(problem := Transformation(micro, coarse, {"S": tau, "Y": "Y"}))
    assert (found.witness.kind if found.witness else found.verdict) == outcome
    if outcome == "exact":
        causal.write(Transformation(micro, coarse, problem.tau, found.omega), "p.toml")
        assert json.loads(run("check", "p.toml", "--json").stdout)["verdict"] == "exact"
        assert hw.plot.interventions(problem, found).axes


@pytest.mark.parametrize(("edge", "outcome"), [(0, "exact"), (1e-4, "unreached")])
def test_several_families_cover_one_together(edge, outcome):
    allowed, ranges = (
        ["do()", "do(X=a, Y=b)", "do(X=c, Y=d)"],
        {"a": {"max": 0}, "c": {"min": edge}},
    )
    micro = SEM({"X": N, "Y": N}, None, allowed, ranges=ranges)
    found = decide(Transformation(micro, micro.allowing(allowed[:2]), np.eye(2)))
    assert (found.witness.kind if found.witness else found.verdict) == outcome


@pytest.mark.slow
def test_a_wide_network_of_few_inputs_is_enumerated():
    weights = np.random.default_rng(0).normal(size=(70, 3))
    units = {f"H{k}": f"relu({a}*A + {b}*B + {c}*C)" for k, (a, b, c) in enumerate(weights)}
    model = SEM(dict.fromkeys("ABC", "bernoulli(0.5)") | units, None, ["do()", "do(A=1)"])
    found = check(same := causal.relabel(model, {}))
    assert (found.verdict, found.method) == ("exact", "exact inference")
    other = model.do(H3="H3 + A*B*C").allowing(model.interventions)
    assert check(Transformation(model, other, same.tau)).verdict == "not exact"


@pytest.mark.parametrize(
    "equation", [lambda X: np.outer(X, [1, 2]), lambda X: np.ones((3, 2)) @ X, [1, 2]]
)
def test_vectors_are_refused_in_words(equation):
    with pytest.raises(hw.InputError, match="holds one number"):
        SEM({"X": N, "H": equation}).sample(5)


@pytest.mark.slow
def test_contracting_dynamics_settle_at_their_equilibrium():
    updates = {"X": "0.5*X + 0.4*tanh(Y) + 1", "Y": "sin(X)/2 - 0.2*relu(Y) - 2", "Z": "X*Y"}
    settled, x, y = causal.equilibrium(SEM(updates, None, ["do()", "do(Y=y)"])), 9.0, -9.0
    for _ in range(200):
        x, y = 0.5 * x + 0.4 * np.tanh(y) + 1, np.sin(x) / 2 - 0.2 * max(y, 0) - 2
    np.testing.assert_allclose(settled.macro.sample(1), [[x, y, x * y]])
    assert decide(settled).verdict == "exact"
    with pytest.raises(hw.InputError, match="factor of 2,"):
        causal.equilibrium(SEM({"X": "1 - 2*tanh(X)"}))


@pytest.mark.slow
def test_the_stronger_notions():
    def notions(y, z, root=N, total="normal(0, sqrt(2))", tau="A + B", allowed=((), ())):
        micro = SEM({"A": root, "B": root, "Y": y}, None, ["do()", *allowed[0]])
        macro = SEM({"S": total, "Y": z}, None, ["do()", *allowed[1]])
        return list(check(Transformation(micro, macro, {"S": tau, "Y": "Y"})).notions.values())

    whole, coin = (["do(A=a, B=b)"], ["do(S=s)"]), "bernoulli(0.5)"
    assert notions(f"tanh(A) + {N}", f"tanh(S) + {N}", total=N, tau="A") == [True] * 4
    assert notions(f"A + {N}", f"S + {N}", total=N, tau="A") == [True] * 4
    assert notions(f"A != {coin}", f"S != {coin}", coin, coin, "A") == [True] * 4
    # τ takes do(A=a) for doing nothing, which it is not.
    assert notions(f"(A + B)**2 + {N}", f"S**2 + {N}", allowed=whole) == [True, True, False, False]
    assert notions(f"A + B + {N}", f"S + {N}", allowed=whole) == [True, True, False, False]
    assert notions(f"A + {N}", f"2*S + {N}", total=N, tau="A") == [False] * 4
    twice = SEM({"P": "E", "Q": "E"}, {"E": N})
    found = check(Transformation(SEM({"A": N}), twice, {"P": "A", "Q": "A"}))
    assert list(found.notions.values()) == [True, False, False, False]


@pytest.mark.parametrize(
    ("update", "factor"),
    [
        ("8*sigmoid(X)", "factor of 2,"),
        ("clip(3*X, -1, 1)", "factor of 3,"),
        ("where(E > 0, X/2, 1.5*abs(X))", "factor of 1.5,"),
        ("4*log(2 + sin(X))", "factor of 4,"),
        ("3*tanh(X)**2", "factor of 6,"),
        ("uniform(0, 2)*atan(X)", "factor of 2,"),
        ("X*X/4", "without bound"),
        ("X/9 + (X > 1)", "without bound"),
    ],
)
def test_each_rule_bounds_its_derivative(monkeypatch, update, factor):
    # Such equations may have several solutions, which building the model would refuse first.
    monkeypatch.setattr(SEM, "_check_solvable", lambda _: None)
    with pytest.raises(hw.InputError, match=factor):
        causal.equilibrium(SEM({"X": update}, {"E": N}))

import json
from pathlib import Path

import numpy as np
import pytest

import headwater as hw
from headwater.causal import SEM, Transformation, check, read_problem, write
from headwater.causal._scm.distributions import SIGNATURES, Distribution
from tests.causal.random_problems import nonlinear_pair, random_problem

CASES = Path(__file__).parent / "cases"
quiet = pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(CASES.glob("*.toml")), ids=lambda path: path.stem)
def test_each_case_gets_its_verdict_and_writes_back(run, path):
    expected = path.read_text().splitlines()[0].removeprefix("# expected: ")
    result = run("check", path, "--json", status={"exact": 0, "not exact": 1, "error": 2}[expected])
    if expected == "error":
        assert "Under do(X1=0)" in result.stderr
        return
    write(read_problem(path), "again.toml")
    assert (
        json.loads(result.stdout)["verdict"]
        == check(read_problem("again.toml")).verdict
        == expected
    )


def test_witnesses_errors_and_the_map_found():
    found = {path.stem: check(read_problem(path)) for path in CASES.glob("[bco]*.toml")}
    assert found["cholesterol_ldl_only"].omega["do(LDL=a)"] == "do(TC=a + 1)"
    assert found["conflicting_interventions"].witness.micro == ("do(X2=0)", "do(X1=0, X2=0)")
    assert found["observation_looks_intervened"].witness.kind == "order"
    assert [entry.error for entry in found["bulbs_apart"].errors] == pytest.approx(
        [0, 0.25, 0.25, 0]
    )
    assert found["cholesterol_both"].holds_on == ("do()", "do(LDL=a)")
    assert found["cholesterol_both"].worst.error == np.inf
    assert found["bulbs_together"].uniform is found["cholesterol_ldl_only"].uniform is True


@quiet
@pytest.mark.slow
def test_agreement_with_brute_force():
    problems = [random_problem(seed) for seed in range(100)]
    assert [check(problem).verdict for problem, _ in problems] == [v for _, v in problems]
    assert 20 < [v for _, v in problems].count("not exact") < 50


@pytest.mark.parametrize(
    ("a", "b", "total", "verdict"),
    [
        ("gamma(2, 3)", "exponential(3)", "gamma(3, 3)", "exact"),
        ("exponential(2)", "-exponential(2)", "laplace(0, 2)", "exact"),
        ("poisson(1)", "poisson(2.5)", "poisson(3.5)", "exact"),
        ("cauchy(1, 1)", "cauchy(0, 2)", "cauchy(1, 3)", "exact"),
        ("bernoulli(0.3)", "1 - bernoulli(0.7)", "binomial(2, 0.3)", "exact"),
        ("uniform(0, 2)", "normal(0, 1)", "normal(2, 1) - uniform(0, 2)", "exact"),
        ("binomial(100, 0.01)", "binomial(100, 0.01)", "binomial(200, 0.01)", "exact"),
        ("categorical(0.3, 0.7)", "normal(0, 1)", "normal(0, 1) + categorical(0.3, 0.7)", "exact"),
        ("0.1 + 0.2", "-0.3", "0", "exact"),
        ("normal(1.7e9, 0.01)", "1", "normal(1.7e9, 0.01)", "not exact"),
        ("bernoulli(0.5)", "1e13", "1e13 + bernoulli(0.1)", "not exact"),
        ("laplace(0, 3)", "laplace(0, 4)", "laplace(0, 5)", "not exact"),
        ("uniform(-1, 1)", "0", "normal(0, sqrt(1/3))", "not exact"),
        ("exponential(1)", "0", "2 - exponential(1)", "not exact"),
        ("normal(0, 1e-12)", "0", "normal(0, 1.000001e-12)", "not exact"),
        ("normal(1e6, 1)", "0", "normal(1000000.01, 1)", "not exact"),
        ("cauchy(0, 1)", "0", "cauchy(0, 1.5)", "not exact"),
        ("uniform(0, 1)", "bernoulli(0.5)", "uniform(0, 2)", "undecided"),
    ],
)
def test_distributions_are_compared_beyond_their_moments(a, b, total, verdict):
    problem = Transformation(SEM({"A": a, "B": b}), SEM({"T": total}), {"T": "A + B"})
    assert check(problem).verdict == verdict


@pytest.mark.parametrize("law", sorted(set(SIGNATURES) - {"categorical"}))
def test_every_distribution_is_proven_equal_to_itself(law):
    values = {"uniform": "1, 3", "bernoulli": "0.3", "binomial": "4, 0.3"}
    text = (
        f"{law}({values.get(law, ', '.join('2' * len(SIGNATURES[law][0].split())))}) + normal(0, 1)"
    )
    same, moved = (
        Transformation(SEM({"A": text}), SEM({"A": text + s}), {"A": "A"}) for s in ("", "+1")
    )
    assert (check(same).verdict, check(moved).verdict) == ("exact", "not exact")


def test_a_nonlinear_readout_of_huge_values_is_not_a_constant():
    micro, macro = SEM({"A": "lognormal(30, 0.1)"}), SEM({"L": "normal(30, 0.1)"})
    assert check(Transformation(micro, macro, {"L": "log(A)"})).verdict == "undecided"


def test_states_in_another_order_are_refused():
    tables = (hw.causal.Table([0.8, 0.2], states=states) for states in (["a", "b"], ["b", "a"]))
    with pytest.raises(hw.InputError, match="different orders"):
        Transformation(*(SEM({"R": table}) for table in tables), {"R": "R"})


def chain(micro, macro, ranges=(None, None), omega=None):
    low = SEM({"X": "normal(0, 1)", "Z": "X + normal(0, 1)"}, None, micro, ranges=ranges[0])
    high = SEM({"Y": "normal(0, 2)", "W": "Y/2 + normal(0, 1)"}, None, macro, ranges=ranges[1])
    return check(Transformation(low, high, {"Y": "2*X", "W": "Z"}, omega))


def between(low, high):
    return {"min": low, "max": high}


@pytest.mark.parametrize(
    ("micro", "macro", "ranges", "outcome"),
    [
        (["do(X=a)"], ["do(Y=y)"], ({"a": between(0, 5)}, {"y": between(0, 10)}), "exact"),
        (["do(X=a)"], ["do(Y=y)"], ({"a": {"min": 1}}, {"y": {"min": 2}}), "exact"),
        (["do(X=a)"], ["do(Y=y)"], ({"a": [0, 1]}, {"y": [2, 0]}), "exact"),
        (["do(X=a)", "do(X=b)"], ["do(Y=y)"], ({"a": {"max": 1}, "b": {"min": 1}}, None), "exact"),
        (["do(X=a)", "do(X=1)"], ["do(Y=y)", "do(Y=7)"], (None, None), "exact"),
        (["do(X=a, Z=a)"], ["do(Y=2*y, W=y)"], (None, None), "exact"),
        (["do(X=a)"], ["do(Y=y)"], ({"a": between(0, 5)}, {"y": between(0, 10.001)}), "unreached"),
        (["do(X=a)"], ["do(Y=y)"], ({"a": between(0, 1e-8)}, {"y": between(0, 4e-8)}), "unreached"),
        (["do(X=a)"], ["do(Y=y)"], ({"a": between(-1e7, 1e7)}, None), "unreached"),
        (
            ["do(X=a)", "do(X=b)"],
            ["do(Y=y)"],
            ({"a": {"max": 1}, "b": {"min": 1.001}}, None),
            "unreached",
        ),
        (
            ["do(X=a)"],
            ["do(Y=y)", "do(Y=z)"],
            (None, {"y": {"max": 9}, "z": {"min": 9.01}}),
            "distribution",
        ),
        (["do(X=1700000000)"], ["do(Y=3400000000)", "do(Y=3400000001)"], (None, None), "unreached"),
        (["do(X=a)"], ["do(Y=y)"], ({"a": {"min": 0}}, None), "unreached"),
        (["do(X=a)"], ["do(Y=y)"], ({"a": between(-500, 500)}, None), "unreached"),
        (["do(X=a)"], ["do(Y=y)"], ({"a": [0, 1]}, None), "unreached"),
        (["do(X=a, Z=a)"], ["do(Y=y, W=w)"], (None, None), "unreached"),
        (["do(X=a)"], ["do(Y=y)", "do(W=0)"], (None, None), "unreached"),
        (
            ["do(X=a)"],
            ["do(Y=y)"],
            ({"a": between(0, 5)}, {"y": between(0, 9.999)}),
            "distribution",
        ),
        (["do(X=a)"], ["do(Y=y)"], (None, {"y": between(-500, 500)}), "distribution"),
    ],
)
def test_families_and_ranges(micro, macro, ranges, outcome):
    found = chain(["do()", *micro], ["do()", *macro], ranges)
    assert (found.witness.kind if found.witness else found.verdict) == outcome


def test_a_given_omega_is_judged_as_given():
    allowed = ["do()", "do(X=a)"], ["do()", "do(Y=y)"]
    good = {"do()": "do()", "do(X=t)": "do(Y=2*t)"}
    assert chain(*allowed, omega=good).verdict == "exact"
    assert chain(*allowed, omega=good | {"do(X=t)": "do(Y=t*t)"}).verdict == "not exact"
    assert chain(*allowed, omega=good | {"do(X=4)": "do(Y=0)"}).witness.micro == ("do(X=4)",)
    with pytest.raises(hw.InputError, match=r"no entry for do\(X=a\)"):
        chain(*allowed, omega={"do()": "do()"})


def test_order_is_checked_across_families():
    noise = {"E": "normal(0, 1)"}
    micro = SEM({"A": "E", "B": "1"}, noise, ["do()", "do(A=a)", "do(A=a, B=b)"])
    macro = SEM({"T": "E + 1"}, noise, ["do()", "do(T=t)"])
    assert check(Transformation(micro, macro, {"T": "A + B"})).witness.kind == "order"


@pytest.mark.parametrize(
    ("law", "effect"), [("normal(0, 1)", "F - G"), ("bernoulli(0.5)", "F != G")]
)
def test_tuned_noise_warns(law, effect):
    # The micro noise cancels only because two of its terms happen to be equal.
    micro = SEM({"A": "E", "Y": effect}, {"E": law, "F": law, "G": "F"})
    macro = SEM({"A": "E", "Y": "0"}, {"E": law})
    with pytest.warns(hw.HeadwaterWarning, match="tuned"):
        found = check(Transformation(micro, macro, {"A": "A", "Y": "Y"}))
    assert (found.verdict, found.uniform) == ("exact", False)


def test_paths_that_cancel_leave_a_constant():
    equations = {"A": "normal(0, 1)", "B": "0.1*A", "C": "0.2*A", "D": "B + C - 0.3*A + 1"}
    assert check(Transformation(SEM(equations), SEM({"D": "1"}), {"D": "D"})).verdict == "exact"


@pytest.mark.slow
def test_sampling_never_says_exact_and_seldom_cries_wolf(run):
    found = [check(nonlinear_pair(), n_samples=2000, random_state=seed) for seed in range(4)]
    assert {result.verdict for result in found} == {"undecided"}
    assert 0 < found[0].bound < 0.2
    assert check(nonlinear_pair(1.4), n_samples=2000).verdict == "not exact"
    write(nonlinear_pair(), "p.toml")
    assert "Undecided" in run("check", "p.toml", "--samples", 500, status=3).stdout


def test_sampling_sees_dependence_that_the_marginals_hide():
    micro = SEM({"A": "normal(0, 1)", "B": "A*sign(normal(0, 1))"})
    macro = SEM({"A": "normal(0, 1)", "B": "normal(0, 1)"})
    assert check(Transformation(micro, macro, {"A": "A", "B": "B"})).verdict == "not exact"


@pytest.mark.parametrize(
    "distribution",
    [
        ("uniform", ()),
        ("laplace", ()),
        ("gamma", (2.5,)),
        ("poisson", (3.0,)),
        ("binomial", (5, 0.3)),
    ],
)
def test_cumulants_match_those_of_numerical_moments(distribution):
    distribution = Distribution(*distribution)
    mean = distribution.moments()[0]
    m = [distribution.scipy().expect(lambda x, k=k: (x - mean) ** k) for k in range(7)]
    sixth = m[6] - 15 * m[4] * m[2] - 10 * m[3] ** 2 + 30 * m[2] ** 3
    expected = [m[3], m[4] - 3 * m[2] ** 2, m[5] - 10 * m[3] * m[2], sixth]
    assert distribution.cumulants()[:4] == pytest.approx(expected, rel=1e-5, abs=1e-7)


def test_ranges_that_only_touch_leave_one_pair_to_keep_in_order():
    ranges = {"a": between(0, 1), "b": between(1, 2)}
    micro = SEM({"A": "0", "B": "0"}, None, ["do(A=a)", "do(A=b, B=2*b - 2)"], ranges=ranges)
    macro = SEM({"T": "0"}, None, ["do(T=t)"], ranges={"t": between(0, 4)})
    assert check(Transformation(micro, macro, {"T": "A + B"})).verdict == "exact"


def test_parameters_of_very_different_sizes_cover_their_sum():
    ranges = {"a": between(0, 1e6), "b": between(0, 1e-3)}
    micro = SEM({"A": "0", "B": "0"}, None, ["do(A=a, B=b)"], ranges=ranges)
    macro = SEM({"T": "0"}, None, ["do(T=t)"], ranges={"t": between(0, 1e6 + 1e-3)})
    assert check(Transformation(micro, macro, {"T": "A + B"})).verdict == "exact"


def test_an_endless_family_is_not_within_a_bounded_one():
    result = chain(["do(X=a)"], ["do(Y=y)"], ({"a": between(0, 1)}, {"y": {"min": 0}}))
    assert result.witness.kind == "unreached"


def test_one_intervention_cannot_stand_for_two_that_it_matches():
    micro = SEM({"A": "0"})
    result = check(Transformation(micro, micro.allowing(["do()", "do(A=0)"]), {"A": "A"}))
    assert "too few micro interventions" in result.reason

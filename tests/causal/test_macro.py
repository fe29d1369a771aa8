import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import headwater as hw
from headwater.causal import SEM, check_effects, exact_groupings, learn_macro
from tests.support import data_file

SHIFTS = {"none": (0, 0), "more a": (2, 0), "more b": (0, 2), "both": (1, 3)}
TOTAL = {"total": "a + b"}


def shifted(effect, rows=1500, hidden=0, shifts=SHIFTS):
    """`effect` is an equation in a, b, the hidden h, and the shifts da and db."""
    data = {}
    for k, (name, (da, db)) in enumerate(shifts.items()):
        equations = {"a": f"da + {hidden}*h + normal(0, 1)", "b": "db + laplace(0, 1)", "y": effect}
        model = SEM(equations, {"h": "normal(0, 1)"}, definitions={"da": da, "db": db})
        data[name] = model.sample(rows, random_state=k)
    return data


@pytest.mark.parametrize("effect", ["a + b", "3*sin(a + b) + (a + b)**2/4"])
def test_a_well_defined_effect_is_consistent_given_enough_rows(effect):
    effect += " + normal(0, 1)"
    assert check_effects(shifted(effect), TOTAL, "y").verdict == "consistent"
    assert check_effects(shifted(effect, 40), TOTAL, "y").verdict == "undecided"


@pytest.mark.slow
def test_the_two_interventions_that_disagree_are_named():
    data = shifted("a - b + normal(0, 1)")
    result = check_effects(data, TOTAL, "y")
    gap = result.witness
    assert (result.verdict, gap.first, gap.second) == ("inconsistent", "more a", "more b")
    assert abs(gap.size - 4) < gap.margin < 0.5
    assert "higher under 'more a' than under 'more b'" in result.reason
    stacked = pd.concat(data, names=["diet"]).reset_index(level=0)
    again = check_effects(stacked, {"t": lambda a, b: a + b}, "y", by="diet").witness
    assert (again.first, again.size) == (gap.first, pytest.approx(gap.size))
    for tau in ({"net": {"a": 1, "b": -1}}, {"a": "a", "b": "b"}):
        assert check_effects(data, tau, "y").verdict == "consistent"


@pytest.mark.parametrize(
    ("extra", "aspect"), [("da*normal(0, 1)", "spread"), ("da*(a + b - 2)/2", "mean at")]
)
def test_equal_means_do_not_hide_a_disagreement(extra, aspect):
    shifts = {name: SHIFTS[name] for name in ("more a", "more b")}
    result = check_effects(shifted(f"a + b + {extra} + normal(0, 1)", shifts=shifts), TOTAL, "y")
    assert result.verdict == "inconsistent"
    assert result.witness.aspect.startswith(aspect)


def test_a_hidden_cause_neither_refutes_a_valid_sum_nor_biases_its_weights():
    data = shifted("a + b + 3*h + normal(0, 1)", 3000, hidden=1)
    assert "hidden common cause" in check_effects(data, TOTAL, "y").reason
    fit = learn_macro(data, target="y")
    effects = fit.adjacency[1, 0] * np.array(list(fit.tau["cause"].values()))
    np.testing.assert_allclose(effects, 1, atol=0.15)  # regression gives a 1.9


def test_settings_that_never_meet_decide_nothing():
    body = SEM({"a": "0", "b": "0", "y": "a - b + normal(0, 1)"})
    data = {do: body.do(do).sample(2000, random_state=0) for do in ("do()", "do(a=1)", "do(b=2)")}
    assert "nonlinear or not well defined" in check_effects(data, TOTAL, "y").reason
    del data["do()"]
    assert check_effects(data, TOTAL, "y").verdict == "undecided"


def test_held_out_interventions_are_really_held_out():
    data = shifted("a + 0.5*b + 9*(db == 3) + normal(0, 1)")
    with pytest.warns(hw.HeadwaterWarning, match="under 'both' is missed"):
        fit = learn_macro(data, target="y", held_out=["both"])
    assert fit.tau["cause"] == pytest.approx({"a": 1, "b": 0.5}, abs=0.05)
    (miss,) = fit.held_out
    assert (miss.predicted, miss.observed) == pytest.approx((2.5, 11.5), abs=0.2)
    assert miss.error == pytest.approx(-9 / 11.5, abs=0.02)
    excused = learn_macro(data, target="y", acts_on={"both": "y"})
    assert [p.intervention for p in excused.held_out] == ["none", "more a", "more b"]


def test_weights_that_no_intervention_tests_are_flagged():
    data = shifted("a + b + normal(0, 1)", shifts={"0": (0, 0), "1": (1, 0), "2": (2, 0)})
    with pytest.warns(hw.HeadwaterWarning, match="move 1 of 2 directions"):
        learn_macro(data, target="y")


def test_a_chain_of_groups_is_learned(rng):
    first, second, data = np.array([1, -0.5]), np.array([0.4, 1]), {}
    for k, shift in enumerate(np.vstack([np.zeros(4), 4 * np.eye(4)])):
        x = rng.normal(size=(3000, 2)) + shift[:2]
        m = np.outer(x @ first, [1, 0.6]) + rng.normal(size=(3000, 2)) + shift[2:]
        z = np.outer(m @ second, [2, 1]) + rng.normal(size=(3000, 2))
        data[k] = np.hstack([x, m, z])
    groups = {"x": ["X0", "X1"], "m": ["X2", "X3"], "z": ["X4", "X5"]}
    fit = learn_macro(data, groups, acts_on={3: "m", 4: ["m"]})
    weights = [list(row.values()) for row in fit.tau.values()]
    np.testing.assert_allclose(weights, [first, second, [1, 0.5]], atol=0.05)
    np.testing.assert_allclose(fit.adjacency, [[0, 0, 0], [1, 0, 0], [0, 2.5, 0]], atol=0.06)
    assert fit.adjacency[2, 0] == 0
    np.testing.assert_allclose(fit.transform(data[0])[:, 0], data[0][:, :2] @ weights[0])
    assert fit.to_sem().do(x=2).sample(5000, random_state=0).z.mean() == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: check_effects({"one": d["none"]}, TOTAL, "y"), "1 intervention"),
        (lambda d: check_effects(d, {"t": "a + bb"}, "y"), "Did you mean 'b'"),
        (lambda d: check_effects(d, {"t": "log(a)"}, "y"), "Under 'none'.*missing value"),
        (lambda d: check_effects(d, {"t": "a + normal(0, 1)"}, "y"), "cannot be random"),
        (lambda d: check_effects(d, {"t": "a + y"}, "y"), "'y'.*both"),
        (lambda d: check_effects(d | {"x": d["none"][:3]}, TOTAL, "y"), "Under 'x'.*3 rows"),
        (lambda d: check_effects(d["none"], TOTAL, "y"), "by="),
        (lambda d: learn_macro(d | {"x": d["none"][["a", "y"]]}, target="y"), "no column 'b'"),
        (lambda d: learn_macro(d, {"g": ["a", "y"]}, target="y"), "one group"),
        (lambda d: learn_macro(d, {"g": ["a"]}), "at least two groups"),
        (lambda d: learn_macro(d, target="y", held_out=["bot"]), "Did you mean 'both'"),
        (
            lambda d: learn_macro({k: x.assign(c=x.a) for k, x in d.items()}, target="y"),
            "collinear",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(hw.InputError, match=message):
        call(shifted("a + normal(0, 1)", 30))


@pytest.mark.slow
def test_the_light_tunnel():
    colours = ["red", "green", "blue"]
    names = ["reference", *(f"{c}_{level}" for level in ("mid", "strong") for c in colours)]
    data = {name: pd.read_csv(data_file(f"light_tunnel/uniform_{name}.csv")) for name in names}
    result = check_effects(data, {"brightness": "red + green + blue"}, "ir_1")
    assert result.verdict == "inconsistent"
    assert {result.witness.first, result.witness.second} == {"red_strong", "blue_strong"}
    fit = learn_macro(data, {"light": colours}, target="ir_1", held_out=names[4:])
    expected = [data[name].ir_1.mean() for name in names[4:]]
    assert [p.predicted for p in fit.held_out] == pytest.approx(expected, rel=0.1)


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [[items[0]], *rest]
        for k, group in enumerate(rest):
            yield [*rest[:k], [items[0], *group], *rest[k + 1 :]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_search_finds_what_trying_every_partition_finds(seed):
    effects = (np.random.default_rng(seed).random((5, 5)) < 0.3) * (1 - np.eye(5)) / 5
    expected = {
        frozenset(tuple(f"X{k}" for k in group) for group in groups)
        for groups in partitions(list(range(5)))
        if len(groups) < 5
        and all(np.ptp(effects[np.ix_(a, b)].sum(axis=0)) < 1e-12 for a in groups for b in groups)
    }
    found = exact_groupings(SEM.linear(effects, "laplace(0, 1)"), limit=60)
    assert {frozenset(grouping.groups.values()) for grouping in found} == expected
    assert all(grouping.check.verdict == "exact" for grouping in found)
    assert (np.diff([len(grouping.groups) for grouping in found]) >= 0).all()


@pytest.mark.slow
def test_groupings_respect_the_allowed_interventions_and_say_when_there_are_more():
    effects = np.zeros((5, 5))
    effects[3:, :3] = [[1, 2, 0], [2, 1, 3]]
    with pytest.warns(hw.HeadwaterWarning, match="more groupings than the 1 given"):
        (coarsest,) = exact_groupings(SEM.linear(effects), limit=1)
    macro = coarsest.transformation.macro.do(X0_X1_X2=2)
    assert macro.distribution().mean == pytest.approx([2, 9])
    model = SEM.linear(effects, interventions=["do()", "do(X0=a)"])
    assert all(found.groups["X0"] == ("X0",) for found in exact_groupings(model))
    effects[3, 0] += 1e-6
    with warnings.catch_warnings(action="ignore"):
        assert all("X0" in found.groups for found in exact_groupings(SEM.linear(effects)))
    with pytest.raises(hw.InputError, match="linear equations"):
        exact_groupings(SEM({"a": "normal(0, 1)", "b": "a**2"}))


@pytest.mark.slow
def test_one_wide_intervention_or_an_offset_does_not_excuse_a_gap():
    data = shifted("a - b + normal(0, 1)")
    moved = {name: rows.assign(y=rows.y + 1e10) for name, rows in data.items()}
    data["none"].loc[0, "y"] = -9999
    for tables in (data, moved):
        result = check_effects(tables, TOTAL, "y")
        assert result.verdict == "inconsistent"
        assert result.tolerance == pytest.approx(0.4, abs=0.05)


def test_drift_and_rare_events_do_not_refute_a_valid_sum(rng):
    data = shifted("a + b", 500)
    for _ in range(5):
        drifts = lfilter([0.3], [1, -0.97], rng.normal(size=(len(data), 500)))
        drifting = {k: x.assign(y=x.y + e) for (k, x), e in zip(data.items(), drifts, strict=True)}
        assert "Neighbouring rows" in check_effects(drifting, TOTAL, "y").reason
    rare = {name: data[name].assign(y=0.0) for name in ("more a", "more b")}
    rare["more a"].loc[::125, "y"] = 1
    assert check_effects(rare, TOTAL, "y").verdict == "undecided"


def test_a_column_without_effect_does_not_take_the_largest_weight(rng):
    data = shifted("2*a - b + normal(0, 1)")
    data["more c"] = data["none"]
    data = {k: x.assign(c=rng.normal(k == "more c", 1, len(x)) / 1e6) for k, x in data.items()}
    with pytest.warns(hw.HeadwaterWarning, match="'c' are within chance of 0"):
        weights = learn_macro(data, target="y").tau["cause"]
    assert (weights["a"], weights["b"]) == pytest.approx((1, -0.5), abs=0.05)

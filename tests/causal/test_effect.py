import itertools
import json
from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import headwater as hw
from benchmarks.causal.graphs import TIERS, draw_treated
from headwater.causal import effect
from headwater.causal._effects.identification import NotIdentifiedError, adjustment_sets
from tests.causal.discovering import NOISE, discover, sample
from tests.support import data_file


def covers(result, truth):
    return result.interval[0] < truth < result.interval[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nonlinear", "mediated"])
def test_the_earlier_tiers_are_adjusted_for_and_the_later_are_not(kind):
    table, truth = draw_treated(0, kind)
    result = effect(table, "treatment", "outcome", tiers=TIERS)
    assert covers(result, truth)
    assert np.ptp(result.interval) < 0.45
    assert (result.adjusted_for, result.verdict) == (("a", "b", "c"), "plausible")
    assert json.loads(json.dumps(result.to_dict()))["contrast"] == ["0", "1"]
    assert str(result).startswith("Changing treatment from 0 to 1 changes outcome by 1")


def test_a_trial_gives_the_difference_in_means():
    table = sample(400, arm="bernoulli(0.3)", pain=f"-arm + (1 + arm)*{NOISE}")
    table["arm"] = np.where(table.arm, "drug", "placebo")
    result = effect(table, "arm", "pain", randomised=True, level=0.9)
    welch = stats.ttest_ind(*(rows for _, rows in table.groupby("arm").pain), equal_var=False)
    assert result.interval == pytest.approx(welch.confidence_interval(0.9), abs=0.005)
    assert (result.contrast, result.verdict) == (("placebo", "drug"), "supported")


@pytest.mark.parametrize(
    ("name", "cause", "outcome", "known"),
    [("nsw", "treat", "re78", 1794.3), ("thornton", "any", "got", 0.4496)],
)
def test_real_trials(name, cause, outcome, known):
    result = effect(pd.read_csv(data_file(f"tables/{name}.csv")), cause, outcome, randomised=True)
    assert result.value == pytest.approx(known, rel=1e-3)


@pytest.mark.slow
def test_a_numeric_cause_has_a_slope_in_its_units_and_a_robustness_value():
    table = sample(z=NOISE, x=f"z**2 + {NOISE}", y=f"0.5*x + 2*z**2 + {NOISE}") * [1, 1e-6, 1e6]
    result = effect(table, "x", "y", tiers=["z", "x", "y"])
    assert covers(result, 0.5e12)
    # A hidden cause that explains a share s of both has f = s / sqrt(1 - s), and here f is 0.5.
    assert result.robustness / np.sqrt(1 - result.robustness) == pytest.approx(0.5, abs=0.07)


@pytest.mark.slow
def test_a_categorical_cause_and_an_outcome_in_words(rng):
    age = rng.normal(size=1500)
    diet = np.digitize(age + rng.logistic(size=1500), [-0.7, 0.7])
    cured = rng.random(1500) < 0.2 + 0.4 * (age > 0) + np.array([0, 0.3, -0.1])[diet]
    table = {"age": age, "diet": np.array(["a", "b", "c"])[diet], "y": np.where(cured, "yes", "no")}
    result = effect(table, "diet", "y", tiers=["age", "diet", "y"])
    assert [e.contrast for e in result.estimates] == [("a", "b"), ("a", "c")]
    assert [e.value for e in result.estimates] == pytest.approx([0.3, -0.1], abs=0.07)
    assert "the probability that y is yes" in result.summary
    assert effect(table, "diet", "y", randomised=True, contrast=("C", "b")).contrast == ("c", "b")


@settings(max_examples=60, deadline=None)
@given(st.integers(0, 10**6))
def test_an_adjustment_is_found_just_when_some_set_blocks_the_back_doors(seed):
    rng = np.random.default_rng(seed)
    names = rng.permutation(list("abcxyUV")).tolist()
    graph = nx.DiGraph(e for e in itertools.combinations(names, 2) if rng.random() < 0.4)
    graph.add_nodes_from(names)
    if nx.has_path(graph, "y", "x"):
        assert list(adjustment_sets(graph, "x", "y", "abcxy")) == [None]
        return
    back_doors = nx.restricted_view(graph, [], list(graph.out_edges("x")))
    usable = sorted(set("abc") - nx.descendants(graph, "x"))
    subsets = (set(s) for size in range(4) for s in itertools.combinations(usable, size))
    valid = [s for s in subsets if nx.is_d_separator(back_doors, "x", "y", s)]
    try:
        (chosen,) = adjustment_sets(graph, "x", "y", "abcxy")
    except NotIdentifiedError:
        assert not valid
    else:
        assert set(chosen) in valid


def test_an_effect_that_is_not_identified_says_what_would_identify_it():
    table = sample(200, x=NOISE, y=NOISE)
    result = effect(table, "x", "y", graph=[("genes", "x"), ("genes", "y"), ("x", "y")])
    assert (np.isnan(result.value), result.verdict) == (True, "ambiguous")
    assert "not identified" in str(result)
    assert "Measuring genes" in result.reason
    assert result.to_dict()["value"] is None


@pytest.mark.slow
def test_the_interval_spans_every_graph_that_discovery_leaves_open():
    table = sample(500, x=NOISE, y=f"x + {NOISE}")
    result = effect(table, "x", "y")
    assert (result.interval[0], result.verdict) == (0, "ambiguous")
    assert covers(result, 1)
    assert "Tiers that say" in result.reason
    assert effect(table, "x", "y", tiers=["x", "y"]).interval[0] > 0.8


@pytest.mark.slow
def test_discovery_tells_a_common_cause_from_a_mediator_and_finds_a_hidden_one():
    noise = "uniform(-1, 1)"
    table = sample(z=noise, x=f"z + {noise}", m=f"x + {noise}", y=f"m + z + {noise}")
    result = effect(table, "x", "y")
    assert (result.adjusted_for, result.verdict) == (("z",), "plausible")
    assert covers(result, 1)
    hidden = sample(3000, h=noise, x=f"h + {noise}", y=f"h + {noise}")[["x", "y"]]
    assert "the hidden cause of x and y" in effect(hidden, "x", "y", graph=discover(hidden)).reason


@pytest.mark.slow
def test_a_cause_that_its_causes_determine_has_no_overlap():
    table = sample(400, z=NOISE, x="z > 0", y=f"z + {NOISE}")
    result = effect(table, "x", "y", tiers=["z", "x", "y"])
    assert (result.verdict, result.checks[0].passed) == ("ambiguous", False)


@pytest.mark.slow
def test_groups_are_adjusted_for_and_counted(rng):
    school = np.arange(1200) // 30
    wealth, y = rng.normal(size=40)[school], rng.normal(size=1200)
    x = rng.normal(size=1200) + wealth
    table = pd.DataFrame({"x": x, "y": y + 2 * wealth})
    assert effect(table, "x", "y", tiers=["x", "y"]).verdict == "dependent"
    assert covers(effect(table, "x", "y", tiers=["x", "y"], groups=school), 0)
    trial = table.assign(x=special.expit(school % 2) > 0.6)
    means = trial.groupby(school).mean()
    between = np.sqrt(means.groupby("x").y.sem().pow(2).sum())
    result = effect(trial, "x", "y", randomised=True, groups=school)
    assert result.estimates[0].stderr == pytest.approx(between, rel=0.05)


def test_only_the_columns_that_are_needed_cost_rows():
    table = sample(200, x="bernoulli(0.5)", y=NOISE, later=NOISE)
    table.loc[:9, "y"], table.loc[100:150, "later"] = -999, np.nan
    with pytest.warns(hw.HeadwaterWarning) as said:
        assert effect(table, "x", "y", tiers=["x", "y", "later"]).rows == 190
    assert "-999" in str(said[0].message)


@pytest.mark.parametrize(
    ("ends", "options", "message"),
    [
        (("X", "y"), {}, "Did you mean 'x'"),
        (("x", "x"), {}, "another column"),
        (("x", "y"), {"tiers": ["y", "x"]}, "no earlier tier"),
        (("x", "y"), {"tiers": "x"}, "earliest first"),
        (("x", "y"), {"tiers": ["name", "x", ["y", "word", "rare"]]}, "'name' cannot be used"),
        (("x", "word"), {"randomised": True}, "has 3 states"),
        (("rare", "y"), {"randomised": True}, "in only 3 rows"),
        (
            ("word", "y"),
            {"randomised": True, "contrast": ("a", "d")},
            "states are 'a', 'b' and 'c'",
        ),
        (("x", "y"), {"randomised": True, "contrast": (0, 1)}, "numeric"),
        (("x", "y"), {"randomised": True, "groups": "word"}, "from 3 groups"),
        (("x", "y"), {"level": 95}, "below 1"),
        (("x", "y"), {"graph": 3}, "DiGraph"),
        (("x", "y"), {"graph": [("x", "word")]}, "no node 'y'"),
        (("x", "y"), {"graph": [("x", "y"), ("y", "word"), ("word", "x")]}, "cycle"),
    ],
)
def test_bad_input_is_named(ends, options, message):
    rows = np.arange(99)
    table = sample(99, x=NOISE, y=NOISE).assign(word=list("abc") * 33, rare=rows < 3)
    with pytest.raises(hw.InputError, match=message):
        effect(table.assign(name=[f"p{k}" for k in rows]), *ends, **options)


@pytest.mark.slow
def test_an_effect_inherits_the_doubts_of_the_discovered_graph():
    noise = "uniform(-1, 1)"
    table = sample(z=noise, x=f"z + {noise}", y=f"x + z + {noise}")
    sound = discover(table)
    assert effect(table, "x", "y", graph=sound).verdict == "plausible"

    misfit = replace(sound, checks=[replace(c, found=c.name == "fit") for c in sound.checks])
    result = effect(table, "x", "y", graph=misfit)
    assert result.verdict == "ambiguous"
    assert "does not fit" in result.reason
    assert "Give tiers" in result.reason

    doubted = {"z", "y"}
    edges = [
        replace(e, verdict="ambiguous") if {e.cause, e.effect} == doubted else e
        for e in sound.edges
    ]
    unsure = replace(sound, edges=edges)
    assert "unsure of y - z" in effect(table, "x", "y", graph=unsure).reason
    assert effect(table, "x", "y", graph=unsure, tiers=["z", "x", "y"]).verdict == "plausible"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
def test_a_real_cohort_without_tiers_is_ambiguous():
    table = pd.read_csv(data_file("tables/nhefs.csv"))
    result = effect(table, "qsmk", "wt82_71")
    assert result.verdict == "ambiguous"
    assert result.reason == effect(table, "qsmk", "wt82_71", graph=discover(table)).reason


def test_the_words_claim_no_more_than_was_found():
    result = discover(sample(200, x=NOISE, y=f"x + {NOISE}"))
    text = " ".join(s.text for s in replace(result, confounded=[("x", "y")]).sections())
    assert "may share an unmeasured cause, or one may act on the other" in text
    assert "± is one standard error" in text
    assert "`" not in text

import itertools
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, special, stats

import headwater as hw
from benchmarks.causal.graphs import draw_graph, draw_variation, pairs_of
from headwater.causal import SEM
from headwater.kernels.graphs import ALLOWED, BARRED, FREE, stepwise
from tests.causal.discovering import NOISE, departures, discover, having, links, sample, verdicts

seeds = st.integers(0, 10**6)


def firm(result):
    return having(result, "supported", "plausible")


@pytest.mark.slow
@settings(max_examples=25, deadline=None)
@given(seeds)
def test_stepwise_regression_ends_where_no_single_change_helps(seed):
    data = stats.zscore(draw_graph(seed, 7, 200, parents=2)[1])
    owners, state = (
        np.c_[np.arange(7), np.full(7, -1)],
        np.array([BARRED] * 2 + [ALLOWED] * 5 + [FREE], np.int8),
    )
    chosen = np.random.default_rng(seed).random(7) < 0.5
    found = stepwise(data.T @ data / 200, 0, 200.0, owners, np.ones(7), 3.0, state, chosen)

    def cost(mask):
        left = data[:, 0] - data[:, mask] @ np.linalg.lstsq(data[:, mask], data[:, 0])[0]
        return 100 * np.log(left.var()) + 4 * mask.sum()

    assert not chosen[:2].any()
    assert found == pytest.approx(cost(chosen))
    assert all(cost(chosen ^ (np.arange(7) == k)) > found - 1e-5 for k in range(2, 7))


@pytest.mark.slow
def test_gaussian_data_give_the_equivalence_class_and_the_next_experiment():
    chain = {b: f"{a} + {NOISE}" for a, b in itertools.pairwise("abcdef")}
    data = sample(2000, a=NOISE, **chain, g=NOISE, h=f"f + g + {NOISE}", i=f"h + {NOISE}")
    result = hw.causal.discover(data)
    assert firm(result) == {("f", "h"), ("g", "h"), ("h", "i")}
    assert [(e.verdict, e.directed) for e in result.edges[3:]] == [("ambiguous", False)] * 5
    assert result.next_intervention in "abcdef"
    assert len(result.settles) >= 3
    assert not departures(result)
    assert np.allclose(result.to_sem().distribution().cov, data.cov(), atol=0.5)
    assert pickle.loads(pickle.dumps(result)).edges == result.edges
    assert str(result).startswith("The data support h -> i. The graph has 8 edges among 9")
    assert json.loads(json.dumps(result.to_dict()))["rows"] == 2000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y", "check"),
    [
        ("uniform(0, 1)", "x + uniform(0, 1)", "noise"),
        (NOISE, f"x**2 + {NOISE}", "nonlinearity"),
        (NOISE, f"x + exp(x/2)*{NOISE}", "spread"),
        (NOISE, "exp(x/2)*uniform(-1, 1)", "spread"),
        ("lognormal(0, 1)", "x*exp(uniform(-1, 1))", "scale"),
    ],
)
def test_the_model_follows_the_data_and_becomes_an_sem(x, y, check, tmp_path):
    truth = SEM({"x": x, "y": y})
    result = discover(truth.sample(2000, random_state=0)[["y", "x"]])
    assert firm(result) == {("x", "y")}
    assert check in departures(result)
    hw.causal.write(result.to_sem(), tmp_path / "m.toml")
    fitted = hw.causal.read_model(tmp_path / "m.toml")
    for do in ({}, {"x": 0.9}):
        said, seen = (m.do(do).sample(4000, random_state=1).y for m in (fitted, truth))
        assert stats.ks_2samp(said, seen).statistic < 0.07


@pytest.mark.slow
def test_a_product_of_causes_is_fitted():
    truth = SEM(
        {"a": NOISE, "b": NOISE, "y": f"a + b + a*b + {NOISE}", "z": f"a - b + a*b + {NOISE}"}
    )
    result = discover(truth.sample(1000, random_state=0))
    assert pairs_of(result.edges) == set(itertools.product("ab", "yz"))
    assert result.to_sem().do(a=1, b=2).sample(2000, random_state=0).y.mean() == pytest.approx(
        5, abs=0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("given", "keeps"), list(itertools.product([True, False], [0, 0.5])))
def test_interventions_direct_gaussian_edges(given, keeps):
    equations = {"a": NOISE, "b": f"a + {NOISE}", "c": f"b + {NOISE}"}
    drugged = sample(seed=1, **equations | {"b": f"{keeps}*a + normal(2, 1)"})
    data = pd.concat([sample(**equations).assign(arm=0), drugged.assign(arm=1)])
    result = hw.causal.discover(data, "arm", {1: "b"} if given else None)
    assert firm(result) == {("a", "b"), ("b", "c")}
    assert result.targets == {"0": {}, "1": {"b": "soft" if keeps else "hard"}}
    assert result.to_sem().sample(4000, random_state=0).c.mean() == pytest.approx(0, abs=0.2)


@pytest.mark.slow
def test_batch_effects_are_not_taken_for_edges():
    system = draw_variation(2, "off-target", n=400)
    with pytest.warns(hw.HeadwaterWarning, match="come in batches"):
        result = hw.causal.discover(system.data, **system.arguments)
    assert links(result) == set(map(frozenset, system.edges))
    assert "batches" in departures(result)
    assert not firm(result)


@pytest.mark.slow
@pytest.mark.parametrize("aimed", ["abcd", "ab"])
def test_interventions_reveal_feedback(aimed):
    equations = {
        "a": f"0.7*c - 0.6*b + {NOISE}",
        "b": f"0.8*a + {NOISE}",
        "c": NOISE,
        "d": f"b + {NOISE}",
    }
    data = {"seen": sample(**equations)}
    data |= {k: sample(seed=ord(k), **equations | {k: "normal(2, 1)"}) for k in aimed}
    result = discover(data, targets={k: [k] for k in aimed})
    assert pairs_of(result.edges) == {("a", "b"), ("b", "a"), ("c", "a"), ("b", "d")}
    assert having(result, "supported") >= {("a", "b"), ("b", "a")}
    assert result.adjacency[[0, 1], [1, 0]] == pytest.approx([-0.6, 0.8], abs=0.08)
    forced = result.to_sem().do(c=3).sample(4000, random_state=0)
    assert forced.a.mean() == pytest.approx(2.1 / 1.48, abs=0.15)


@pytest.mark.slow
def test_lagged_and_instantaneous_effects_are_told_apart(rng):
    x = signal.lfilter([1], [1, -0.6], rng.normal(size=1500))
    y = 0.7 * np.roll(x, 3) + rng.normal(size=1500)
    data = pd.DataFrame({"x": x, "y": y, "z": y + rng.normal(size=1500)})
    result = hw.causal.discover(data)
    assert {(e.cause, e.effect, e.lag, e.verdict) for e in result.edges} == {
        ("x", "y", 3, "plausible"),
        ("y", "z", 0, "plausible"),
    }
    assert ([str(e) for e in result.autoregressive], result.rows) == (["x -> x (lag 1)"], 1497)
    step = result.to_sem().do(x_lag3=2).sample(2000, random_state=0)
    assert step.z.mean() == pytest.approx(1.4, abs=0.2)
    with pytest.warns(hw.HeadwaterWarning, match="no lags are fitted"):
        assert hw.causal.discover(data, lags=0).lags == 0


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["laplace(0, 1)", "uniform(0, 3)", "exponential(1)"])
def test_a_hidden_cause_gives_a_pair_and_no_edge(noise):
    data = sample(3000, h=noise, a=f"h + {noise}", b=f"h + {noise}", c=f"b + {noise}").drop(
        columns="h"
    )
    result = discover(data)
    assert (result.confounded, pairs_of(result.edges)) == ((("a", "b"),), {("b", "c")})
    model = result.to_sem()
    assert model.sample(4000, random_state=0).corr().a.b == pytest.approx(0.5, abs=0.06)
    moved = model.do(a=9).sample(4000, random_state=0).b.mean()
    assert moved == pytest.approx(data.b.mean(), abs=0.15)


def test_other_causes_reveal_a_gaussian_hidden_cause():
    data = sample(3000, h=NOISE, c=NOISE, d=NOISE, a=f"c + h + {NOISE}", b=f"d + h + {NOISE}")
    result = discover(data.drop(columns="h"))
    assert (result.confounded, pairs_of(result.edges)) == ((("a", "b"),), {("c", "a"), ("d", "b")})


@pytest.mark.slow
def test_categories_counts_and_gaps(rng):
    site, age = rng.integers(3, size=1500), rng.normal(size=1500)
    ill = rng.random(1500) < special.expit(2 * age + 1.5 * site - 1.5)
    data = pd.DataFrame(
        {
            "site": np.array(["a b", "c", "d"])[site],
            "age": np.where(rng.random(1500) < 0.1, np.nan, age),
            "ill": 5 + 2 * ill,
            "visits": rng.poisson(3 + 4 * ill),
            "cost": 2.0 * (site == 1) + rng.normal(size=1500),
        }
    )
    with pytest.warns(hw.HeadwaterWarning, match=f"{data.age.count():,} of 1,500 rows"):
        result = hw.causal.discover(data)
    truth = {("site", "ill"), ("age", "ill"), ("ill", "visits"), ("site", "cost")}
    assert links(result) == set(map(frozenset, truth))
    assert {("ill", "visits")} <= firm(result) <= truth
    model = result.to_sem()
    drawn = model.do(site="d", age=0).sample(4000, random_state=0)
    assert (drawn.ill == 7).mean() == pytest.approx(special.expit(1.5), abs=0.06)
    visits = model.do(ill=7).sample(4000, random_state=0).visits
    assert (visits == visits.round().abs()).all()
    assert visits.mean() == pytest.approx(7, abs=0.3)


def test_tables_are_directed_by_interventions():
    flip = "bernoulli(0.2)"
    truth = SEM({"a": "bernoulli(0.5)", "b": f"xor(a, {flip})", "c": f"xor(b, {flip})"})
    data = {
        "seen": truth.sample(800, random_state=0),
        "set": truth.do(b=1).sample(400, random_state=1),
    }
    assert not firm(hw.causal.discover(data["seen"]))
    result = hw.causal.discover({k: rows + 1 for k, rows in data.items()}, targets={"set": ["b"]})
    assert firm(result) == {("a", "b"), ("b", "c")}
    assert result.to_sem().do(a=2).sample(4000, random_state=0).c.mean() == pytest.approx(
        1.68, abs=0.05
    )


def test_knowledge_is_obeyed_and_units_do_not_matter():
    data = sample(a=NOISE, b=f"a + {NOISE}", c=f"b + {NOISE}") * [1e-30, 1, 1e30]
    result = hw.causal.discover(data, required=[("c", "b")])
    assert [(str(e), e.verdict) for e in result.edges] == [
        ("c -> b", "required"),
        ("b -> a", "supported"),
    ]
    assert result.edges[1].weight == pytest.approx(0.5e-30, rel=0.1, abs=0)
    assert verdicts(discover(data, forbidden=[("*", "b")])).keys() == {"b -> a", "b -> c"}
    barred = discover(data, forbidden=[("a", "b"), ("b", "a")])
    assert frozenset("ab") not in links(barred)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pc", "fci"])
def test_causal_learn_finds_the_same_collider(method, capsys):
    pytest.importorskip("causallearn")
    data = sample(a=NOISE, b=NOISE, c=f"a + b + {NOISE}", d=f"c + {NOISE}")
    result = hw.causal.discover(data, method=method)
    assert pairs_of(result.edges) == {("a", "c"), ("b", "c"), ("c", "d")}
    assert len(firm(result)) == {"pc": 3, "fci": 1}[method]  # FCI allows for hidden causes
    assert set(result.to_sem().graph().edges) == pairs_of(result.edges)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"by": "Arm"}, "Did you mean 'arm'"),
        (None, {"targets": {0: "a"}}, "needs conditions"),
        (None, {"by": "arm", "targets": {2: "a"}}, "which no row has"),
        (None, {"by": "arm", "targets": {1: "A"}}, "Did you mean 'a'"),
        (None, {"by": "arm", "targets": ["a"]}, "must map"),
        (None, {"by": "arm", "method": "pc"}, "cannot use conditions"),
        (None, {"by": "a"}, "limit is 100"),
        (None, {"method": "cyclic"}, "no categories"),
        (None, {"method": "lingam", "lags": 1}, "fits no lags"),
        (None, {"method": "pc", "tiers": ["a", "b"]}, "takes no required"),
        (None, {"tiers": [["a"], ["B"]]}, "Did you mean 'b'"),
        (None, {"tiers": [["a"], ["a", "b"]]}, "two tiers"),
        (None, {"tiers": ["a", "b"], "required": [("b", "a")]}, "both required and forbidden"),
        (None, {"groups": [1, 2]}, "a label for each"),
        (None, {"groups": "a"}, "too few to compare"),
        (lambda x: x.assign(w="x"), {"time": "w"}, "neither dates nor numbers"),
        (None, {"method": "PC"}, "Did you mean 'pc'"),
        (None, {"lags": -1}, "lags"),
        (None, {"lags": 100}, "Lower lags"),
        (lambda x: x.assign(c=x.a + x.b), {}, "collinear"),
        (lambda x: x.assign(a=x.a.where(x.index != 3, np.inf)), {}, "row 3, column 'a'"),
        (
            lambda x: x.assign(a=x.a.astype(object).where(x.index != 3, "<0.5")),
            {},
            "'<0.5' at row 3",
        ),
        (lambda x: x.assign(a=x.a[:100], b=x.b[95:]), {}, "Only 5 of 200 rows"),
        (lambda x: x[["a"]].assign(k=1), {}, "'k' \\(constant\\)"),
        (lambda x: x[:0], {}, "Too few rows"),
        (lambda x: {"one": x, "two": x[["a", "b"]]}, {}, "same columns"),
    ],
)
def test_bad_input_is_named(change, options, message):
    data = sample(200, a=NOISE, b=f"a + {NOISE}", arm="bernoulli(0.5)")
    with pytest.raises(hw.InputError, match=message):
        hw.causal.discover(change(data) if change else data, **options)

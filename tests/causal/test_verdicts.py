"""Each rule behind a verdict, on a case that no other rule decides."""

import itertools
from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from benchmarks.causal.graphs import draw_system
from headwater.causal._discovery.verdicts import CAVEATS, GROUNDS, MISFITS, RIVALS, reversible
from tests.causal.discovering import NOISE, discover, having, sample, verdicts

pytestmark = pytest.mark.slow
WORDS = {text: key for key, text in (MISFITS | RIVALS).items()}
WORDS |= {text: f"if {key or 'unconfounded'}" for key, text in CAVEATS.items()}
WORDS |= {text: f"by {key}" for key, text in GROUNDS.items()}


def why(result):
    """For each link, the rule behind its verdict. Links are named by their ends, in order."""
    return {"".join(sorted(e.cause + e.effect)): WORDS[e.reason or e.grounds] for e in result.edges}


@given(st.integers(0, 10**6))
def test_reversible_edges_are_those_that_differ_among_equivalent_graphs(seed):
    mask = np.tril(np.random.default_rng(seed).random((5, 5)) < 0.5, -1)

    def colliders(graph):
        pairs = ((k, p) for k in range(5) for p in itertools.combinations(graph[k].nonzero()[0], 2))
        return {(k, p) for k, p in pairs if not (mask | mask.T)[p]}

    expected = np.zeros_like(mask)
    for rank in map(np.array, itertools.permutations(range(5))):
        other = (mask | mask.T) & (rank[:, None] > rank)
        if colliders(other) == colliders(mask):
            expected |= mask & other.T
    assert (reversible(mask, np.zeros_like(mask)) == expected).all()


def test_a_collider_directs_its_edges_and_only_the_edge_after_it_is_visible():
    data = sample(a=NOISE, b=NOISE, c=f"a + b + {NOISE}", d=f"c + {NOISE}", e=f"d + {NOISE}")
    plausible, visible = "if unconfounded", "by pattern"
    assert why(discover(data)) == {"ac": plausible, "bc": plausible, "cd": visible, "de": visible}


def test_one_parent_of_a_collider_is_not_enough_of_a_witness():
    data = sample(a=NOISE, b=NOISE, c=f"a + b + {NOISE}", d=f"c + 0.4*b + {NOISE}")
    assert why(discover(data))["cd"] == "if unconfounded"


def test_an_order_settles_the_direction_but_a_hidden_cause_needs_a_witness():
    data = sample(a=NOISE, b=f"a + {NOISE}", c=f"b + {NOISE}")
    assert why(discover(data)) == {"ab": "open", "bc": "open"}
    result = discover(data, tiers=[["a"], ["b"], ["c"]])
    assert why(result) == {"ab": "if unconfounded", "bc": "by pattern"}
    assert result.next_intervention is None  # only a would help, and it is in the first tier


def test_a_witness_must_tell_of_the_effect():
    data = sample(a=NOISE, h=NOISE, b=f"0.15*a + h + {NOISE}", c=f"0.4*h + {NOISE}")
    result = discover(data.drop(columns="h"), tiers=["a", "b", "c"])
    assert verdicts(result)["b -> c"] == "plausible"


def test_setting_the_cause_supports_an_edge_and_setting_the_effect_only_directs_it():
    equations = {"a": NOISE, "b": f"a + {NOISE}", "c": f"b + {NOISE}"}
    data = {"seen": sample(**equations), "set": sample(seed=1, **equations | {"b": "normal(2, 1)"})}
    result = discover(data, targets={"set": "b"})
    assert why(result) == {"ab": "if unconfounded", "bc": "by intervention"}
    assert result.next_intervention == "a"


def test_an_intervention_that_does_not_reach_the_effect_supports_nothing():
    equations = {"h": NOISE, "a": f"h + {NOISE}", "b": f"h + {NOISE}"}
    softened = sample(60, 1, **equations | {"a": "h + normal(0.3, 1)"})
    data = {"seen": sample(**equations)[["a", "b"]], "set": softened[["a", "b"]]}
    assert verdicts(discover(data, targets={"set": "a"}, tiers=["a", "b"])) == {
        "a -> b": "plausible"
    }


def test_the_noise_supports_an_edge_unless_it_is_heteroscedastic():
    assert why(discover(sample(a="uniform(0, 1)", b="a + uniform(0, 1)"))) == {"ab": "by noise"}
    data = sample(a=NOISE, b=f"a**2 + exp(a/2)*{NOISE}", c=NOISE)
    assert why(discover(data)) == {"ab": "if unconfounded"}


def test_a_hidden_cause_that_fits_nearly_as_well_leaves_an_edge_unsupported():
    noise = "laplace(0, 1)"
    rules = set()
    for seed in range(6):
        data = sample(500, seed, h=noise, a=f"h + 0.6*{noise}", b=f"h + 1.5*{noise}", c=noise)
        rules |= set(why(discover(data.drop(columns="h"), tiers=["a", "b"])).values())
    assert {"hidden"} <= rules <= {"hidden", "if unconfounded"}


@pytest.mark.parametrize("sensor", ["tanh(0.7*(a + normal(0, 1)))", "tanh(a + uniform(-0.5, 0.5))"])
def test_a_curved_sensor_does_not_reverse_an_edge(sensor):
    assert why(discover(sample(a=NOISE, b=sensor, c=NOISE))) == {"ab": "curved"}


def test_the_noise_does_not_support_a_line_that_curved_sensors_could_have_made():
    data = sample(a=NOISE, b=f"0.6*a + {NOISE}", c=NOISE)
    data = data + 0.25 * data**3
    assert not having(discover(data, tiers=["a", "b"], method="lingam"), "supported")


def test_two_columns_need_the_pairwise_test_to_agree(monkeypatch):
    data = sample(a="uniform(0, 1)", b="a + uniform(0, 1)")
    pair = discover(data).direction
    assert pair.verdict == "x causes y"
    module = import_module("headwater.causal._discovery.discover")
    for verdict, rule in (("undecided", "if unconfounded"), ("y causes x", "pair")):
        other = replace(pair, verdict=verdict, score=-3.0)
        monkeypatch.setattr(module, "direction", lambda *_, other=other, **__: other)
        assert why(discover(data)) == {"ab": rule}


@pytest.mark.parametrize("seed", [1, 2])
def test_mixtures_of_variables_that_were_set_get_no_firm_edge(seed):
    rng = np.random.default_rng(seed)
    mixing, tables = rng.normal(size=(4, 4)), {}
    for k in range(-1, 4):
        latents = rng.normal(size=(500, 4)) * np.where(np.arange(4) == k, 2.5, 1)
        for j in range(1, 4):
            latents[:, j] += 0.8 * latents[:, j - 1] * (j != k)
        tables[k] = pd.DataFrame(latents @ mixing, columns=list("abcd"))
    result = discover(tables)
    assert set(why(result).values()) == {"mixed"}
    assert "mixtures of the true variables" in " ".join(result.notes)


def test_a_rounded_effect_is_not_passed_off_as_the_cause():
    data = sample(a=NOISE, b=f"round(a + 0.3*{NOISE})", c=NOISE)
    assert why(discover(data)) == {"ab": "coarse"}


def test_dependent_noise_taints_the_edges_that_follow():
    data = sample(2000, a="uniform(0, 3)", b="a**2 + uniform(0, 2)", c="b + uniform(0, 3)")
    assert why(discover(data, method="lingam", tiers=["a", "b", "c"])) == {
        "ab": "noise",
        "bc": "tainted",
    }


def test_a_mechanism_that_changes_without_being_set_is_dependent():
    equations = {"a": NOISE, "b": f"a + {NOISE}", "c": NOISE, "d": NOISE, "e": NOISE}
    changed = equations | {"b": f"1.7*a + {NOISE}", "c": "normal(2, 1)"}
    data = {"seen": sample(**equations), "set": sample(200, 1, **changed)}
    result = discover(data, targets={"set": "c"}, tiers=["a", "b"])
    assert why(result) == {"ab": "changed"}
    assert "b under 'set'" in result.notes[0]


def test_a_faint_edge_is_ambiguous_and_a_slightly_stronger_one_is_not_yet_supported():
    data = sample(a=NOISE, b=NOISE, c=NOISE)
    data -= data.mean()
    data[:] = np.linalg.qr(data)[0] * np.sqrt(1000)  # so that the correlations are exact
    rules = [
        why(discover(data.assign(b=data.b + weight * data.a), tiers=["a", "b"]))
        for weight in (0.1, 0.13)
    ]
    assert rules == [{"ab": "weak"}, {"ab": "if unconfounded"}]
    shaky = discover(data.assign(b=data.b + 0.115 * data.a), tiers=["a", "b"], n_bootstrap=20)
    assert why(shaky) == {"ab": "refits"}


def test_error_in_a_mediator_explains_the_edge_around_it():
    data = sample(3000, a=NOISE, m=f"a + {NOISE}", b=f"m + 0.4*{NOISE}", c=f"m + {NOISE}")
    assert why(discover(data.drop(columns="m"), tiers=["a", "b", "c"]))["ac"] == "error"


def test_slow_series_are_correlated_by_chance(rng):
    data = pd.DataFrame(
        signal.lfilter([1], [1, -0.97], rng.normal(size=(4, 1000))).T, columns=list("abcd")
    )
    result = discover(data, lags=0, tiers=list("abcd"))
    assert "serial" in why(result).values()
    assert not having(result, "supported", "plausible")


def test_lagged_edges_need_the_rows_to_be_a_series_and_a_witness():
    data, truth, _ = draw_system(0, "lagged")
    assert set(why(discover(data)).values()) == {"if series"}
    assert having(discover(data, lags=1), "supported") == truth
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=1001)
    echoes = np.column_stack([hidden[1:], hidden[:-1]]) + rng.normal(size=(1000, 2))
    result = discover(pd.DataFrame(echoes, columns=["a", "b"]), lags=1)
    assert verdicts(result) == {"a -> b (lag 1)": "plausible"}


def test_the_past_is_no_witness_to_an_edge_within_one_row(rng):
    a = signal.lfilter([1], [1, -0.7], rng.normal(size=1000))
    data = pd.DataFrame({"a": a, "b": a + rng.normal(size=1000)})
    assert why(discover(data, lags=1)) == {"ab": "if unconfounded"}


def test_rows_that_are_alike_allow_no_support(rng):
    data = sample(a="uniform(0, 1)", b="a + uniform(0, 1)", c=NOISE)
    data["c"] += rng.normal(size=40).repeat(25)
    assert why(discover(data)) == {"ab": "if alike"}


def test_feedback_supports_only_what_the_interventions_test():
    equations = {
        "a": f"0.7*c - 0.6*b + {NOISE}",
        "b": f"0.8*a + {NOISE}",
        "c": NOISE,
        "d": f"b + {NOISE}",
    }
    data = {k: sample(seed=ord(k), **equations | {k: "normal(2, 1)"}) for k in "ab"}
    result = discover({"seen": sample(**equations), **data}, targets={k: k for k in "ab"})
    assert why(result) == {"ab": "by intervention", "ac": "unset", "bd": "cycle"}
    loop = {"a": f"-0.6*b + {NOISE}", "b": f"0.8*a + {NOISE}"}
    data = {k: sample(seed=ord(k), **loop | {k: f"{loop[k]} + 2"}) for k in "ab"}
    result = discover(
        {"seen": sample(**loop), **data}, targets={k: k for k in "ab"}, method="cyclic"
    )
    assert why(result) == {"ab": "untested"}


def test_an_edge_of_pc_that_the_search_lacks_is_unconfirmed():
    pytest.importorskip("causallearn")
    data = sample(a=NOISE, b=NOISE, c=NOISE)
    data[:] = np.linalg.qr(data - data.mean())[0] * np.sqrt(1000)
    result = discover(data.assign(c=data.c + 0.088 * (data.a + data.b)), method="pc")
    assert why(result) == {"ac": "unconfirmed", "bc": "unconfirmed"}


def test_an_edge_that_another_stable_cyclic_model_lacks_is_ambiguous(monkeypatch):
    module = import_module("headwater.causal._discovery.feedback")
    forward = np.array([[0, 0], [0.5, 0]])
    models = [
        module.CyclicModel(("a", "b"), effects, effects / 50, 0.0, True, (), None)
        for effects in (forward, forward.T)
    ]
    data = sample(a=NOISE, b=NOISE)
    for count, rule in ((1, "if unconfounded"), (2, "models")):
        monkeypatch.setattr(module, "_models", lambda *_, k=count: (models[:k], [False, False]))
        assert why(discover(data, method="cyclic")) == {"ab": rule}


def test_categories_that_share_only_their_group_are_not_linked_firmly(rng):
    group = np.arange(1200) // 6
    data = pd.DataFrame(rng.normal(size=(1200, 2)) + rng.normal(size=(200, 1))[group] > 0)
    result = discover(data.set_axis(["a", "b"], axis=1), groups=group, tiers=["a", "b"])
    assert why(result) == {"ab": "groups"}


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_equal_uniform_noises_are_not_reversed_by_a_changing_scale(seed):
    a, noise, c = np.random.default_rng(seed).uniform(-1, 1, (3, 600))
    result = discover(pd.DataFrame({"a": a, "b": a + noise, "c": c}))
    assert ("b", "a") not in having(result, "supported", "plausible")

import itertools

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.base import clone

import headwater as hw
from benchmarks.causal.graphs import draw_graph, wrong_edges
from headwater.causal import SEM, LiNGAM, cyclic_models, fit_graph
from headwater.causal._discovery.feedback import assignments
from headwater.core.errors import silenced

seeds = st.integers(0, 10**6)


def quiet(model, data):
    with silenced():
        return model.fit(data)


def verdicts(model):
    return {frozenset((e.cause, e.effect)): e.verdict for e in model.edges_}


def sample(n=2000, **equations):
    return SEM(equations).sample(n, random_state=0)


@pytest.fixture(scope="module")
def chain():
    return sample(a="uniform(0, 4)", b="2*a + laplace(1, 1)", c="-b + exponential(2)")


@pytest.mark.slow
@pytest.mark.parametrize(("d", "noise"), [(20, "mixed"), (10, "uniform")])
def test_a_planted_graph_is_found(d, noise):
    truth, data = draw_graph(7, d, 3000, noise=noise)
    model = LiNGAM().fit(data)
    assert sum(wrong_edges(model.adjacency_, truth)) <= 1
    assert not np.triu(model.adjacency_[np.ix_(model.order_, model.order_)]).any()
    errors = [
        (e.weight - truth[int(e.effect[1:]), int(e.cause[1:])]) / e.stderr for e in model.edges_
    ]
    assert 0.5 < np.std(errors) < 1.5
    assert np.mean([edge.verdict == "supported" for edge in model.edges_]) > 0.8


@pytest.mark.slow
@settings(max_examples=4, deadline=None)
@given(seeds, st.sampled_from(["mixed", "gaussian"]))
def test_units_and_the_order_of_columns_change_nothing(seed, noise):
    rng, data = np.random.default_rng(seed), draw_graph(seed, 5, 150, noise=noise)[1]
    order, units = rng.permutation(5), 10 ** rng.uniform(-40, 40, 5) * rng.choice([-1, 1], 5)
    first = quiet(LiNGAM(), data).adjacency_
    second = quiet(LiNGAM(), ((data + 50) * units)[:, order]).adjacency_
    expected = (first * units[:, None] / units)[np.ix_(order, order)]
    np.testing.assert_allclose(second, expected, rtol=1e-6)


@pytest.mark.slow
@settings(max_examples=6, deadline=None)
@given(seeds, st.sampled_from(["non-gaussian", "equal-variance"]))
def test_knowledge_is_obeyed_however_wrong(seed, noise):
    rng, data = np.random.default_rng(seed), draw_graph(seed, 6, 200)[1]
    required = np.tril(rng.random((6, 6)) < 0.25, -1)
    forbidden = (rng.random((6, 6)) < 0.3) & ~required
    known = {"required": np.argwhere(required.T), "forbidden": np.argwhere(forbidden.T)}
    found = quiet(LiNGAM(noise=noise, **known), data).adjacency_ != 0
    assert found[required].all()
    assert not found[forbidden].any()
    assert nx.is_directed_acyclic_graph(nx.DiGraph(found))


@pytest.mark.slow
def test_gaussian_noise_leaves_only_some_directions_open():
    noise = "normal(0, 1)"
    data = sample(a=noise, b=f"a + {noise}", c=noise, d=f"b + c + {noise}", e=f"d + {noise}")
    assert {(e.cause, e.effect): e.verdict for e in LiNGAM().fit(data).edges_ if e.directed} == {
        ("b", "d"): "plausible",
        ("c", "d"): "plausible",
        ("d", "e"): "supported",
    }
    told = LiNGAM(required=[("b", "a")]).fit(data)
    assert verdicts(told)[frozenset("ab")] == "required"


@pytest.mark.slow
def test_equal_variances_direct_gaussian_edges_and_are_checked():
    truth, data = draw_graph(1, 10, 3000, noise="gaussian", spread=(1, 1))
    model = LiNGAM(noise="equal-variance").fit(data)
    assert wrong_edges(model.adjacency_, truth) == (0, 0, 0)
    unequal = sample(a="normal(0, 3)", b="0.1*a + normal(0, 0.5)")
    with pytest.warns(hw.HeadwaterWarning, match="variances differ"):
        assert verdicts(model.fit(unequal)) == {frozenset("ab"): "ambiguous"}


@pytest.mark.parametrize(
    "equations",
    [
        {"h": "laplace(0, 1)", "a": "h + laplace(0, 1)", "b": "h + laplace(0, 1)"},
        {"a": "uniform(0, 3)", "b": "a**2 + uniform(0, 2)"},
        {"a": "0.7*b + uniform(0, 1)", "b": "0.4*a + exponential(0.3)"},
    ],
    ids=["confounded", "curved", "cyclic"],
)
def test_dependent_noise_is_reported(equations):
    with pytest.warns(hw.HeadwaterWarning) as caught:
        model = LiNGAM().fit(sample(3000, **equations)[["a", "b"]])
    assert "hidden common cause" in str(caught[0].message)
    assert set(verdicts(model).values()) <= {"dependent", "ambiguous"}


@pytest.mark.slow
def test_the_bootstrap_separates_firm_edges_from_faint_ones():
    data = sample(600, a="uniform(-2, 2)", b="a + uniform(-2, 2)", c="0.13*b + laplace(0, 1)")
    model = quiet(LiNGAM(n_bootstrap=10), data)
    assert model.confidence_[1, 0] == 1
    assert 0.1 < model.confidence_[2, 1] + model.confidence_[1, 2] < 1
    assert [e.confidence for e in model.edges_ if e.effect == "b"] == [1]
    assert (quiet(clone(model), data).confidence_ == model.confidence_).all()


def test_a_discrete_effect_is_not_passed_off_as_a_cause():
    data = sample(dose="normal(0, 1)", cured="dose + logistic(0, 1) > 0")
    assert set(verdicts(LiNGAM().fit(data)).values()) == {"ambiguous"}
    trial = sample(treated="bernoulli(0.5)", pain="-2*treated + normal(0, 1)")
    model = LiNGAM(forbidden=[("pain", "treated")]).fit(trial)
    assert model.adjacency_[1, 0] == pytest.approx(-2, abs=0.15)
    assert set(model.to_sem().sample(50, random_state=0).treated) == {0, 1}


def test_unrelated_random_walks_get_no_supported_edge(rng):
    with pytest.warns(hw.HeadwaterWarning) as caught:
        model = LiNGAM().fit(rng.normal(size=(2000, 4)).cumsum(axis=0))
    assert any("Neighbouring rows are alike" in str(w.message) for w in caught)
    assert model.edges_
    assert "supported" not in verdicts(model).values()


def test_a_constant_column_has_no_edges(chain):
    with pytest.warns(hw.HeadwaterWarning, match="'k' .constant"):
        model = LiNGAM().fit(chain.assign(k=0.1)[["a", "k", "b"]])
    assert np.argwhere(model.adjacency_).tolist() == [[2, 0]]
    assert (model.to_sem().sample(5).k == 0.1).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x.assign(d=x.a - 2 * x.c), {}, "'a', 'c' and 'd' are collinear"),
        (lambda x: x.to_numpy().T, {}, "3 samples of 2,000 variables.*transpose"),
        (lambda x: x[["a"]], {}, "at least 2"),
        (lambda x: x[["a", "b", "a"]], {}, "Several columns are called 'a'"),
        (lambda x: x.assign(b=x.b.where(x.index != 4)), {}, "row 4, column 'b'"),
        (None, {"required": [("a", "b"), ("b", "a")]}, "cycle a -> b -> a"),
        (None, {"required": [(0, 1)], "forbidden": [("a", "b")]}, "both required and forbidden"),
        (None, {"forbidden": [("a", "B")]}, "Did you mean 'b'"),
        (None, {"required": ("a", "b")}, r"\(cause, effect\) pairs"),
        (lambda x: x * [1, 1, 1e20], {"noise": "equal-variance"}, "same units"),
        (None, {"alpha": 5}, "below 1"),
        (None, {"noise": "normal"}, "equal-variance"),
    ],
)
def test_bad_input_is_named(chain, change, options, message):
    with pytest.raises(hw.InputError, match=message):
        LiNGAM(**options).fit(change(chain) if change else chain)


@pytest.mark.slow
def test_a_discovered_model_can_be_written_sampled_and_intervened_on(tmp_path):
    lumpy = "4*bernoulli(0.3) + normal(0, 0.5)"
    data = sample(4000, a=lumpy, b="2*a + uniform(0, 6)", c="5 - b - exponential(2)")
    data.columns = ["p44/42", "E_c", "c"]
    with pytest.warns(hw.HeadwaterWarning, match="'p44/42' is p44_42"):
        hw.causal.write(LiNGAM().fit(data).to_sem(), tmp_path / "found.toml")
    model = hw.causal.read_model(tmp_path / "found.toml")
    drawn = model.sample(4000, random_state=1)
    assert stats.ks_2samp(drawn, data).statistic.max() < 0.04
    forced = model.do(E_c=10).sample(4000, random_state=1)
    assert forced.c.mean() == pytest.approx(-7, abs=0.2)
    assert stats.skew(forced.c) == pytest.approx(-2, abs=0.5)
    assert model.counterfactual(drawn[:1], {"E_c": drawn.E_c[0] + 1}).c[0] == pytest.approx(
        drawn.c[0] - 1, abs=0.03
    )


@given(seeds)
def test_assignments_are_the_permutations_with_a_full_diagonal(seed):
    pattern = np.random.default_rng(seed).random((5, 5)) < 0.55
    expected = [list(p) for p in itertools.permutations(range(5)) if pattern[p, range(5)].all()]
    assert sorted(assignments(pattern)) == expected


@pytest.mark.slow
def test_cyclic_models_share_one_distribution_and_the_truth_is_the_stable_one():
    truth = np.zeros((5, 5))
    truth[[1, 2, 3, 1, 4], [0, 1, 2, 3, 1]] = 1.2, 2, -1, 0.3, 3
    data = SEM.linear(truth, "laplace(0, 1)").sample(2000, random_state=0)
    stable, unstable = cyclic_models(data)
    assert (stable.stable, unstable.stable) == (True, False)
    assert ((stable.adjacency != 0) == (truth != 0)).all()
    assert (np.abs(stable.adjacency - truth) <= 3 * stable.stderr).all()
    assert stable.stderr.max() < 0.06
    assert stable.radius == pytest.approx(0.6 ** (1 / 3), abs=0.03)
    for model in (stable, unstable):
        drawn = model.to_sem().sample(20_000, random_state=0)
        np.testing.assert_allclose(drawn.corr(), data.corr(), atol=0.05)


@pytest.mark.slow
def test_cyclic_models_of_acyclic_gaussian_and_confounded_data(chain):
    (only,) = cyclic_models(chain)
    assert np.argwhere(only.adjacency).tolist() == [[1, 0], [2, 1]]
    with pytest.raises(hw.InputError, match="looks Gaussian"):
        cyclic_models(sample(a="normal(0, 1)", b="a + normal(0, 1)"))
    noise = "exponential(1)"
    with pytest.warns(hw.HeadwaterWarning) as caught:
        cyclic_models(sample(h=noise, a=f"h + {noise}", b=f"h + {noise}")[["a", "b"]])
    assert any("still dependent" in str(w.message) for w in caught)


def test_a_given_graph_is_fitted_by_least_squares(chain):
    model = fit_graph(nx.DiGraph([(0, 1), (1, 2)]), chain)
    slope, intercept = np.polyfit(chain.b, chain.c, 1)
    drawn = [model.do(b=b).sample(20_000, random_state=0).c.mean() for b in (0, 1)]
    assert drawn[1] - drawn[0] == pytest.approx(slope)
    assert drawn[0] == pytest.approx(intercept, abs=0.05)
    assert fit_graph(nx.DiGraph([("b", "c")]), chain.assign(note="x")).variables == ("b", "c")


def test_a_curved_equation_needs_a_higher_degree():
    data = sample(a="uniform(1, 3)", b="normal(0, 1)", y="a*b + a**2 + normal(0, 0.3)")
    graph = nx.DiGraph([("a", "y"), ("b", "y")])
    with pytest.warns(hw.HeadwaterWarning, match="raise degree"):
        fit_graph(graph, data)
    forced = fit_graph(graph, data, degree=2).do(a=3, b=-1).sample(2000, random_state=0)
    assert (forced.y.mean(), forced.y.std()) == pytest.approx((6, 0.3), abs=0.06)


def test_undirected_edges_are_directed_openly_and_cycles_refused(chain):
    with pytest.warns(hw.HeadwaterWarning, match="a -> b and b -> c. Of .*: none"):
        model = fit_graph(nx.Graph([("a", "b"), ("b", "c")]).to_directed(), chain)
    assert set(model.graph().edges) == {("a", "b"), ("b", "c")}
    gaussian = sample(a="normal(0, 1)", b="a + normal(0, 1)")
    with pytest.warns(hw.HeadwaterWarning, match="should direct: [ab] -> [ab]"):
        fit_graph(nx.DiGraph([("a", "b"), ("b", "a")]), gaussian)
    for graph, message in (
        (nx.DiGraph([("a", "b"), ("b", "c"), ("c", "a")]), "cycle a -> b -> c -> a"),
        (nx.DiGraph([("a", "z")]), "'z', which is not a column"),
        (nx.DiGraph([(0, 1, {"color": "r"}), (1, 0, {"color": "r"})]), "hidden common cause"),
        (nx.Graph([("a", "b")]), "DiGraph"),
    ):
        with pytest.raises(hw.InputError, match=message):
            fit_graph(graph, chain)


def test_a_sensors_ceiling_does_not_support_the_reverse_edge(rng):
    for _ in range(3):
        x, noise = rng.normal(size=(2, 600))
        (edge,) = quiet(LiNGAM(), np.c_[x, np.minimum(x + noise, 1.6)]).edges_
        assert edge.verdict == "ambiguous"


def test_sizes_past_the_limits_are_refused(chain, rng):
    with pytest.raises(hw.InputError, match="201 columns and the limit is 200"):
        LiNGAM().fit(rng.normal(size=(300, 201)))
    with pytest.raises(hw.InputError, match="41 columns and the limit is 40"):
        cyclic_models(rng.normal(size=(300, 41)))
    with pytest.raises(hw.InputError, match="6 and the limit is 5"):
        fit_graph(nx.DiGraph([("a", "b")]), chain, degree=6)


def test_a_graph_of_one_node_is_fitted(chain):
    assert fit_graph(nx.empty_graph(["a"], nx.DiGraph), chain).variables == ("a",)

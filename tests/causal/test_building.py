import numpy as np
import pytest

import headwater as hw
from headwater import causal
from headwater.causal import SEM, check
from tests.causal.random_problems import Boolean
from tests.support import data_file

LAWS = ["normal(1, 2)", "laplace(0, 1)", "uniform(0, 3)", "exponential(2)"]


def seeds(count):
    return lambda test: pytest.mark.slow(pytest.mark.parametrize("seed", range(count))(test))


def assert_exact(problem, folder):
    """With the ω that was built, with one that is found, and after a trip through a file."""
    causal.write(problem, path := folder.getbasetemp() / "built.toml")
    bare = causal.Transformation(problem.micro, problem.macro, problem.tau)
    assert [check(p).verdict for p in (problem, bare, causal.read_problem(path))] == ["exact"] * 3


@seeds(3)
def test_marginalising_relabelling_and_composing(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(6, 6)) * (rng.random((6, 6)) < 0.5)
    matrix[:, 5] = 0
    allowed = ["do()", "do(X0=a)", "do(X0=a, X2=1)", "do(X2=b, X5=c)"]
    model = SEM.linear(
        matrix, list(rng.choice(LAWS, 6)), allowed, ranges={"b": {"min": 0, "max": 2}}
    )
    first = causal.marginalise(model, ["X0", "X2", "X3"])
    second = causal.relabel(first.macro, {"X0": "X2", "X2": "X0", "X3": "Out"})
    for problem in (first, second, causal.compose(first, second)):
        assert_exact(problem, tmp_path_factory)


@seeds(8)
def test_marginalising_finite_models(tmp_path_factory, seed):
    model = Boolean(np.random.default_rng(seed), 5).sem(5, ["do()", "do(X0=1)", "do(X0=1, X4=0)"])
    assert_exact(causal.marginalise(model, ["X0", "X2", "X3"]), tmp_path_factory)


def test_a_dropped_common_cause_leaves_dependent_noise():
    model = SEM({"C": "normal(0, 1)", "A": "C + normal(0, 1)", "B": "2*C"})
    macro = causal.marginalise(model, ["A", "B"]).macro
    assert macro.graph().graph["confounded"] == [("A", "B")]
    np.testing.assert_allclose(macro.distribution().cov, [[2, 2], [2, 4]])
    with pytest.raises(hw.InputError, match=r"C cannot be dropped: do\(C=0\)"):
        causal.marginalise(model.allowing(["do(C=0)"]), ["A", "B"])


@seeds(4)
def test_averaging_any_number_of_layers(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    layer = np.repeat(np.arange(4), rng.integers(1, 4, 4))
    matrix = rng.normal(size=(len(layer),) * 2) * (layer[:, None] > layer)
    for h, g in zip(*np.tril_indices(4, -1), strict=True):
        block = np.ix_(layer == h, layer == g)
        matrix[block] += rng.normal() - matrix[block].mean(axis=0)
    groups = {f"L{g}": [f"X{k}" for k in np.flatnonzero(layer == g)] for g in range(4)}
    sets = [[], groups["L0"], groups["L2"], groups["L0"] + groups["L2"]]
    ranges = {f"v{name}": {"min": -1, "max": 2} for name in groups["L0"]} if seed % 2 else None
    allowed = [{name: f"v{name}" for name in names} for names in sets]
    model = SEM.linear(matrix, list(rng.choice(LAWS, len(layer))), allowed, ranges=ranges)
    assert_exact(causal.average(model, groups), tmp_path_factory)


def test_the_averaged_coefficient_and_what_breaks_it():
    matrix = np.zeros((5, 5))
    matrix[3:, :3] = [[1, 2, 0], [2, 1, 3]]
    groups = {"W": ["X0", "X1", "X2"], "Z": ["X3", "X4"]}
    assert causal.average(SEM.linear(matrix), groups).macro.do(W=2).distribution().mean[
        1
    ] == pytest.approx(9)
    with pytest.raises(hw.InputError, match="33% of the group W"):
        causal.average(SEM.linear(matrix, interventions=["do(X0=1)"]), groups)
    matrix[4, 2] += 0.5
    with pytest.raises(hw.InputError, match="X2 has 3.5: 0.5 apart"):
        causal.average(SEM.linear(matrix), groups)


@seeds(2)
def test_equilibria_are_where_the_dynamics_settle(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    matrix, noise, x = rng.uniform(-0.3, 0.3, (3, 3)), rng.normal(size=3), np.zeros(3)
    for _ in range(400):
        x = np.where([0, 1, 0], 2.0, matrix @ x + noise)
    settled = causal.equilibrium(SEM.linear(matrix, [str(e) for e in noise], "all")).macro
    np.testing.assert_allclose(settled.do(X1=2).sample(1), [x])
    assert_exact(causal.equilibrium(SEM.linear(matrix, LAWS[:3], "all")), tmp_path_factory)


def test_each_free_block_must_be_stable():
    macro = causal.equilibrium(SEM.linear([[0.5, 0.2], [0.1, 0.3]], "1", "all")).macro
    np.testing.assert_allclose(macro.sample(1), [[30 / 11, 20 / 11]])
    assert macro.do(X1=2).sample(1)["X0"][0] == pytest.approx(2.8)
    with pytest.raises(hw.InputError, match=r"do\(X1=0\).*spectral radius 1.2"):
        causal.equilibrium(SEM.linear([[1.2, -1], [1, -0.5]], "1", ["do()", "do(X1=0)"]))


@pytest.mark.slow
def test_alarm_marginalised_to_ten(tmp_path_factory):
    model = causal.read_model(data_file("bif/alarm.bif"))
    model = model.allowing(["do()", "do(HR=LOW)", "do(HR=LOW, VENTLUNG=ZERO)"])
    keep = ["HR", "VENTLUNG", "BP", "CO", "SAO2", "PRESS", "CVP", "EXPCO2", "HRBP", "SHUNT"]
    assert_exact(causal.marginalise(model, keep), tmp_path_factory)


def test_composing_a_family_that_vanishes_and_averaging_effects_that_cancel():
    matrix = np.zeros((5, 5))
    matrix[2:, 0] = 0.1, 0.2, -0.3
    first = causal.marginalise(SEM.linear(matrix, interventions=["do()", "do(X4=b)"]), ["X0"])
    assert check(causal.compose(first, causal.relabel(first.macro, {"X0": "Q"}))).verdict == "exact"
    means = causal.average(SEM.linear(matrix), {"A": ["X0", "X1"], "B": ["X2", "X3", "X4"]})
    assert not means.macro.graph().edges

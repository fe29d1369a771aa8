"""`discover(latent=True)`: the graph among hidden variables, and its check on held-out rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import headwater as hw
from tests.causal.interventions import mixture, variables
from tests.support import data_file

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")]
NAMES = np.array(["control", "a", "b", "c", "d", "e"])


def as_table(problem):
    table = pd.DataFrame(problem.observed).add_prefix("gene")
    return table.assign(condition=NAMES[problem.conditions])


def discovered(problem):
    return hw.causal.discover(as_table(problem), by="condition", latent=True)


def links(result):
    return {(int(edge.cause[1:]), int(edge.effect[1:])): edge for edge in result.edges}


@pytest.fixture(scope="module")
def problem():
    return mixture(7, d=3, channels=10)


@pytest.fixture(scope="module")
def result(problem):
    return discovered(problem)


def test_it_finds_the_variables_and_their_graph(problem, result):
    assert list(result.latents) == list(result.variables) == ["z0", "z1", "z2"]
    assert abs(np.corrcoef(result.latents.T, problem.sources.T).diagonal(3)).min() > 0.998
    assert set(links(result)) == problem.edges == {(0, 1), (0, 2), (1, 2)}
    assert result.targets["b"] == {"z1": "hard"}
    assert [c.verdict for c in result.conditions] == ["consistent"] * 4
    assert "rows are: 4 consistent." in result.summary


def test_no_edge_is_better_supported_than_its_ends(result):
    assert result.audit.verdicts == ["plausible", "supported", "supported"]
    verdicts = {link: edge.verdict for link, edge in links(result).items()}
    assert verdicts == {(0, 1): "plausible", (0, 2): "plausible", (1, 2): "supported"}
    assert result.next_experiment.startswith("Repeat 'a' in a way that is known to hold z0")


def test_the_variables_own_errors_make_no_edges():
    problem = mixture(0, d=8, channels=24, n=3000, noise=0.1)
    result = hw.causal.discover(problem.observed, problem.conditions, latent=True)
    assert set(links(result)) == problem.edges


def test_an_untouched_variable_may_lie_between_two_others():
    result = discovered(mixture(0, [[0], [1], [3]], d=4, channels=12))
    assert result.audit.verdicts[2:] == ["plausible", "ambiguous"]
    assert "if the condition set both" in result.audit.findings[2].meaning
    assert links(result)[1, 2].verdict == "plausible"
    assert result.next_experiment.startswith("Add a condition that sets z3 alone")


def test_it_predicts_a_pair_that_it_never_saw(problem, result):
    z, conditions = problem.sources, problem.conditions
    first, second = z[conditions == 1, 0].mean(), z[conditions == 2, 1].mean()
    intact = np.c_[np.ones(len(z)), z][conditions != 3]
    third = np.linalg.lstsq(intact[:, :3], intact[:, 3])[0] @ [1, first, second]
    signs = np.sign(np.corrcoef(result.latents.T, z.T).diagonal(3))
    predicted = result.under("a", "b").sample(20_000, random_state=0).mean() * signs
    np.testing.assert_allclose(predicted, [first, second, third], atol=0.05)
    for names in (("a", "a"), ("z",)):
        with pytest.raises(hw.InputError, match="Choose conditions with different targets"):
            result.under(*names)


def test_held_out_rows_that_differ_are_caught(problem):
    x = problem.observed.copy()
    x[3500:4000] = x[:500]  # the intervention wears off
    result = discovered(problem._replace(observed=x))
    assert [c.name for c in result.conditions if c.verdict == "inconsistent"] == ["a"]
    assert "3 consistent and 1 inconsistent" in result.summary


def test_few_rows_leave_the_check_undecided():
    result = discovered(mixture(0, d=3, channels=10, n=100))
    assert {c.verdict for c in result.conditions} == {"undecided"}


def test_a_tiny_condition_is_set_aside(problem):
    result = hw.causal.discover(problem.observed[:6012], problem.conditions[:6012], latent=True)
    assert [c.verdict for c in result.conditions] == ["consistent"] * 3 + ["unexplained"]


def test_latents_follow_the_rows_as_given(problem, rng):
    order = rng.permutation(len(problem.observed))
    table = as_table(problem).assign(dose=problem.conditions * 1.5).iloc[order]
    table = table.assign(number=np.arange(len(table)), site=["x", "y"] * (len(table) // 2))
    table.iloc[7, 0] = np.nan
    with pytest.warns(hw.HeadwaterWarning, match="Left out: 'number'"):
        result = hw.causal.discover(table, by="condition", latent=True)
    assert set(result.left_out) == {"number", "dose", "site"}
    assert list(result.latents.index) == list(order)
    assert np.flatnonzero(result.latents.isna().any(axis=1)).tolist() == [7]
    match = np.corrcoef(result.latents.sort_index().fillna(0).T, problem.sources.T)[:3, 3:]
    assert abs(match).max(axis=0).min() > 0.998


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "Name the column of conditions"), ({"by": "condition", "lags": 1}, "takes no targets")],
)
def test_bad_arguments(problem, arguments, message):
    with pytest.raises(hw.InputError, match=message):
        hw.causal.discover(as_table(problem), latent=True, **arguments)


def test_the_commands(problem, run):
    as_table(problem)[::-2].replace("a", "<b>$a_").to_csv("x.csv", index=False)
    options = "x.csv", "--control", "control", "--json"
    written = "--report", "r.html", "--out", "m.toml"
    data = json.loads(run("discover", *options, "--by", "condition", "--latent", *written).stdout)
    assert (len(data["edges"]), data["audit"]["verdicts"].count("supported")) == (3, 2)
    page = Path("r.html").read_text(encoding="utf-8")
    assert page.count("<img") == 3
    assert "<b>$a" not in page
    assert list(hw.causal.read_model("m.toml").sample(2)) == ["z0", "z1", "z2"]
    assert "for --latent" in run("discover", *options, status=2).stderr
    causal = "--method", "causal", "--auxiliary", "condition", "--out", "o"
    data = json.loads(run("separate", *options, *causal).stdout)
    assert data["targets"] == {"control": None, "c": 0, "b": 1, "<b>$a_": 2}


def test_the_commands_take_images(rng, run):
    truth, conditions, _ = variables(rng, 2, 400, [[0], [1]])
    images = np.tensordot(truth, rng.normal(size=(2, 12, 12)), 1)
    images += rng.normal(size=images.shape) / 10
    files = [f"{name}.npy" for name in NAMES[:3]]
    for k, file in enumerate(files):
        np.save(file, images[conditions == k])
    assert "z0 -> z1" in run("discover", *files, "--latent", "--report", "r.html").stdout
    Path("labels.txt").write_text("\n".join(NAMES[conditions]))
    causal = "separate", *files, "--method", "causal", "--out", "o"
    assert "--auxiliary FILE" in run(*causal, status=2).stderr
    run(*causal, "--auxiliary", "labels.txt")
    run("apply", "o/model.hw", files[0], "--out", "again.npy")
    np.testing.assert_allclose(np.load("again.npy"), np.load("o/sources.npy")[:400])


def test_knock_outs_that_barely_show_identify_nothing():
    cells = np.load(data_file("perturb_seq/dixit.npz"))
    model = hw.CausalICA(mixing="linear", control=-1).fit(cells["counts"], cells["target"])
    assert not hw.audit(model, cells["counts"], cells["target"]).usable

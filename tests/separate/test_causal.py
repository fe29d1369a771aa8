"""`hw.CausalICA`: its maths, what it finds, and what its audit lets through."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import headwater as hw
from headwater.nets import training
from headwater.separate._causal import mechanisms
from headwater.separate._causal.moments import ConditionMoments
from tests.causal.interventions import mixture, sprites, variables
from tests.support import matched

pytestmark = pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
EACH = [[0], [1], [2], [3], [4]]


def audited(problem, **settings):
    _, x, conditions, _ = problem
    model = hw.CausalICA(**settings, random_state=0).fit(x, conditions)
    return model, hw.audit(model, x, conditions, n_splits=2)


def causes(audit):
    return [finding.cause for finding in audit.findings]


def one_change(rng, d, shift):
    """The exact moments of white noise whose mechanism along a random direction is replaced."""
    direction = stats.uniform_direction(d).rvs(random_state=rng)
    kept = np.eye(d) - np.outer(direction, direction)
    root = kept + np.outer(direction, rng.normal(size=d) @ kept + rng.uniform(0.3, 2) * direction)
    moments = np.ones(1), shift * direction[None], (root @ root.T)[None], np.zeros((d, d))
    return direction, ConditionMoments(*moments)


@given(st.integers(0, 999), st.integers(2, 6), st.sampled_from([0.0, 1.5]))
def test_one_direction_explains_the_whole_of_one_change(seed, d, shift):
    direction, white = one_change(np.random.default_rng(seed), d, shift)
    whole, best = white.divergences(), mechanisms.best_directions(white)
    assert mechanisms.gains(white, direction[None]) == pytest.approx(whole)
    assert mechanisms.gains(white, best) == pytest.approx(whole, abs=0.005)
    if shift:
        assert abs(best @ direction) > 0.99
    else:
        mirror = mechanisms.mirrored(white, direction[None])
        assert mechanisms.gains(white, mirror) == pytest.approx(whole)


@given(st.integers(0, 999))
def test_no_direction_gains_more_than_the_best_or_the_whole(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(12, 4)) @ (np.eye(4) + 0.3 * rng.normal(size=(4, 4)))
    white = ConditionMoments.of(rows, np.zeros(12, int))
    best = mechanisms.gains(white, mechanisms.best_directions(white))
    others = mechanisms.gains(white, stats.uniform_direction(4).rvs((200, 1), random_state=rng))
    assert others.max() - 0.005 <= best <= white.divergences()


def test_it_counts_the_variables_and_finds_them_and_their_targets():
    problem = mixture(1, [[2], [], [0], [1], [3], [2], [4]])
    model, audit = audited(problem)
    assert (model.mixing_kind_, model.unexplained_) == ("linear", [])
    assert list(model.targets_.values()) == [None, 0, None, 1, 2, 3, 0, 4]
    sources = model.transform(problem.observed)
    assert abs(np.corrcoef(sources.T, problem.sources.T[[2, 0, 1, 3, 4]])).diagonal(5).min() > 0.998
    assert (len(audit.usable), audit.verdicts[1], audit.verdicts[4]) == (
        5,
        "plausible",
        "supported",
    )
    assert "no causes" in audit.findings[1].meaning
    np.testing.assert_allclose(model.inverse_transform(sources), problem.observed, atol=0.3)


@pytest.mark.parametrize(
    "settings",
    [
        {"spreads": (0.3, 0.6)},
        {"noise": 0.0},
        {"noise": 0.0, "channels": 5},
        {"noise": np.geomspace(0.01, 0.3, 20)},
        {"channels": 7, "noise": 0.02},
        {"channels": 150, "n": 500},
        {"d": 12, "channels": 40},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_variations(settings):
    truth, x, conditions, _ = mixture(1, **settings)
    sources = hw.CausalICA().fit_transform(x, conditions)
    assert sources.shape == truth.shape
    assert matched(sources, truth).min() > 0.99


def test_units_offsets_and_dead_channels_change_nothing(rng):
    _, x, conditions, _ = mixture(2, n=500)
    changed = np.c_[x * 10.0 ** rng.integers(-6, 6, 20) + 3, np.ones(len(x)), x[:, 0]]
    plain, other = (hw.CausalICA().fit_transform(data, conditions) for data in (x, changed))
    np.testing.assert_allclose(abs(plain), abs(other), atol=0.01)


def test_a_variable_may_be_held_constant():
    truth, x, conditions, _ = mixture(3, spreads=(0, 0), n=500)
    assert matched(hw.CausalICA().fit_transform(x, conditions), truth).min() > 0.99


def test_sensor_noise_counts_against_purity():
    truth, x, _, _ = problem = mixture(0, noise=0.5)
    model, audit = audited(problem)
    assert not model.unexplained_
    np.testing.assert_allclose(audit.purity, matched(model.transform(x), truth), atol=0.015)


def test_noise_that_passes_for_a_part_of_a_variable_lowers_the_limit(rng):
    truth, conditions, _ = variables(rng, 5, 300, EACH)
    x = (truth + 0.6 * rng.normal(size=truth.shape)) @ rng.normal(size=(5, 20))
    model, audit = audited((truth, x + 0.05 * rng.normal(size=x.shape), conditions, None))
    assert matched(model.transform(x), truth).max() < 0.9
    assert audit.usable
    assert "supported" not in audit.verdicts


def test_the_offsets_of_batches_are_no_variables(rng):
    truth, x, conditions, _ = mixture(0)
    x += 0.05 * rng.normal(size=(6, 20))[conditions]
    with pytest.warns(hw.HeadwaterWarning, match="none of the 5 variables does, as batches do"):
        sources = hw.CausalICA().fit_transform(x, conditions)
    assert matched(sources, truth).min() > 0.995


def test_an_outlier_adds_no_variables():
    truth, x, conditions, _ = mixture(0, d=3, channels=10, n=600)
    x[900, 2] = 8
    with pytest.warns(hw.HeadwaterWarning, match="Beyond 3 variables.*Look for outliers"):
        model = hw.CausalICA(mixing="linear").fit(x, conditions)
    assert (model.n_components_, list(model.targets_.values())) == (3, [None, 0, 1, 2])
    assert matched(model.transform(x), truth).min() > 0.99


def test_a_variable_that_shows_in_one_channel_is_kept(rng):
    truth, conditions, _ = variables(rng, 3, 600, EACH[:3])
    x = np.c_[truth[:, :2] @ rng.normal(size=(2, 9)), truth[:, 2]]
    x += 0.05 * rng.normal(size=x.shape)
    sources = hw.CausalICA(mixing="linear").fit_transform(x, conditions)
    assert matched(sources[:, :3], truth).min() > 0.99


def test_more_variables_than_a_flow_takes_stay_linear(rng):
    model = hw.CausalICA(33).fit(rng.laplace(size=(1200, 33)) ** 3, np.arange(1200) // 600)
    assert (model.mixing_kind_, model.n_components_) == ("linear", 33)


def test_spare_components_do_no_harm():
    truth, x, conditions, _ = mixture(0)
    assert matched(hw.CausalICA(8).fit_transform(x, conditions)[:, :5], truth).min() > 0.995


def test_soft_interventions_identify_nothing():
    _, audit = audited(mixture(0, soft=True))
    assert causes(audit) == ["soft"] * 5
    assert [group.members for group in audit.groups] == [(0, 1, 2, 3, 4)]


def test_a_weakened_edge_is_not_taken_for_a_cut(rng):
    cause, noise = rng.normal(size=(2, 6000))
    conditions = np.arange(6000) // 2000
    cause = np.where(conditions == 1, 2 + 0.3 * cause, cause)
    effect = np.where(conditions == 2, 1.6 * cause + 1 + 0.2 * noise, 2 * cause + noise)
    x = np.c_[cause, effect] @ rng.normal(size=(2, 6))
    model, audit = audited((None, x, conditions, None))
    assert abs(np.corrcoef(model.transform(x)[:, 1], effect)[0, 1]) < 0.9
    assert audit.verdicts[1] == "plausible"


def test_untouched_variables_are_a_group():
    problem = mixture(0, EACH[:3])
    model, audit = audited(problem)
    assert causes(audit) == [None, None, None, "untouched", "untouched"]
    assert [(group.members, group.stable) for group in audit.groups] == [((3, 4), True)]
    assert matched(model.transform(problem.observed)[:, :3], problem.sources).min() > 0.998


def test_a_condition_that_sets_two_variables_is_set_aside():
    problem = mixture(0, [*EACH, [1, 3]])
    model, audit = audited(problem)
    assert (model.unexplained_, model.targets_[6], len(audit.usable)) == ([6], None, 5)
    assert matched(model.transform(problem.observed), problem.sources).min() > 0.998


def test_nothing_is_trusted_if_most_conditions_are_unexplained():
    problem = mixture(0, [[0, 1], [1, 2], [2, 3], [4]])
    with pytest.warns(hw.HeadwaterWarning, match="No single target explains 1, 2 and 3"):
        model, audit = audited(problem)
    assert model.targets_[4] == 0
    assert not audit.usable


def test_a_variance_alone_leaves_two_answers_if_the_cause_is_untouched():
    _, audit = audited(mixture(0, [[1]], d=2, spreads=(1, 1)))
    assert not audit.usable
    assert not all(c.passed for c in audit.findings[0].checks if c.name == "agreement")


def test_two_conditions_that_cut_differently_are_disputed(rng):
    cause, noise = rng.normal(size=(2, 8000))
    conditions = np.arange(8000) // 2000
    cause = np.where(conditions == 1, 2 + 0.5 * cause, cause)
    weight = np.array([1.0, 1.0, 0.0, -1.0])[conditions]
    effect = weight * cause + np.where(conditions > 1, 2 + 0.5 * noise, noise)
    x = np.c_[cause, effect] @ rng.normal(size=(2, 6))
    assert causes(audited((None, x, conditions, None))[1])[1] == "disputed"


def test_too_few_components_are_refused_by_the_audit():
    _, audit = audited(mixture(0, EACH[:2]), n_components=3)
    assert causes(audit) == ["reduction"] * 3


def test_conditions_that_change_nothing_say_so():
    model, audit = audited(mixture(0, [[], []], n=100))
    assert set(model.targets_.values()) == {None}
    assert "No condition differs from the control" in audit.findings[0].meaning


def test_heavy_tails_are_not_taken_for_changes(rng):
    problem = mixture(0, [[]] * 12, n=100, draw=lambda size: rng.standard_t(4, size))
    model = hw.CausalICA(5, mixing="linear").fit(problem.observed, problem.conditions)
    assert (set(model.targets_.values()), model.unexplained_) == ({None}, [])


def test_the_audit_judges_the_rows_that_it_is_given():
    first, other = mixture(0), mixture(1)
    model = hw.CausalICA().fit(first.observed, first.conditions)
    assert not hw.audit(model, other.observed, other.conditions, n_splits=2).usable


def test_the_control_is_first_or_named_or_central(rng):
    truth, x, conditions, _ = mixture(0, n=500)
    names = np.array(["none", *"abcde"])[conditions]
    assert hw.CausalICA().fit(x[::-1], names[::-1]).conditions_[0] == "e"
    assert hw.CausalICA(control="none").fit(x[::-1], names[::-1]).conditions_[:2] == ["none", "e"]
    order = np.r_[len(x) - 1, rng.permutation(len(x) - 1)]
    with pytest.warns(hw.HeadwaterWarning, match="'none' was taken as the control"):
        model = hw.CausalICA().fit(x[order], pd.Series(names[order], dtype="category"))
    assert matched(model.transform(x), truth).min() > 0.99


def test_a_small_condition_is_named_and_not_used():
    _, x, conditions, _ = mixture(0, n=500)
    with pytest.warns(hw.HeadwaterWarning, match=r"needs 20 rows.* 5 \(8\)"):
        model = hw.CausalICA(5).fit(x[:-492], conditions[:-492])
    assert model.unexplained_ == [5]


def test_small_conditions_do_not_count_against_the_rest():
    truth, x, conditions, _ = mixture(0, [*EACH, []], n=500)
    conditions[-500:] += np.arange(500) // 10
    conditions[-1] += 1
    model, audit = audited((truth, x, conditions, None))
    assert (model.n_components_, len(model.unexplained_), len(audit.usable)) == (5, 51, 5)


@pytest.mark.parametrize(
    ("settings", "conditions", "message"),
    [
        ({}, None, "requires y"),
        ({}, np.zeros(60), "1 condition, and 2 to 500"),
        ({}, np.zeros((60, 2)), "one label a row"),
        ({"control": "ctrl"}, ["ctl", "drug"] * 30, "no row has.*ctl"),
        ({"n_components": 4}, [0, 1] * 30, "at most 3"),
        ({"mixing": "flow"}, [0, 1] * 30, "nonlinear"),
    ],
)
def test_bad_input(settings, conditions, message, rng):
    with pytest.raises(hw.InputError, match=message):
        hw.CausalICA(**settings).fit(rng.normal(size=(60, 3)), conditions)


@pytest.mark.slow
def test_a_bent_mixing_is_noticed_undone_and_saved(tmp_path):
    truth, x, conditions, _ = hw.datasets.latent_causes(3, 8, 1500, layers=3, random_state=0)
    model = hw.CausalICA(max_iter=1500, random_state=0).fit(x, conditions)
    linear = hw.CausalICA(3, mixing="linear").fit_transform(x, conditions)
    assert (model.mixing_kind_, list(model.targets_.values())) == ("nonlinear", [None, 0, 1, 2])
    assert matched(linear, truth).mean() < 0.975 < matched(model.transform(x), truth).min()
    hw.save(model, tmp_path / "m.hw")
    loaded = hw.load(tmp_path / "m.hw")
    np.testing.assert_array_equal(loaded.transform(x), model.transform(x))
    assert np.std(loaded.inverse_transform(loaded.transform(x)) - x) < 0.1


@pytest.mark.slow
def test_images_keep_their_shape(tmp_path, monkeypatch):
    def stand_still(objective, layout, batch, state, *_):
        return state, np.zeros((training.RUN, 2, batch))

    monkeypatch.setattr(training, "take_steps", stand_still)
    _, images, conditions, _ = sprites(0, n=40, size=8)
    model = hw.CausalICA(2, mixing="nonlinear", max_iter=2, random_state=0).fit(images, conditions)
    hw.save(model, tmp_path / "m.hw")
    sources = hw.load(tmp_path / "m.hw").transform(images)
    np.testing.assert_array_equal(sources, model.transform(images))
    assert model.inverse_transform(sources).shape == model.remove(images, 0).shape == images.shape


def test_images_that_are_linear_mixtures_need_no_network(rng):
    truth, conditions, _ = variables(rng, 3, 300, EACH[:3])
    images = np.tensordot(truth, rng.normal(size=(3, 12, 12)), 1)
    model = hw.CausalICA().fit(images + rng.normal(size=images.shape) / 10, conditions)
    assert model.mixing_kind_ == "linear"
    assert matched(model.transform(images), truth).min() > 0.99

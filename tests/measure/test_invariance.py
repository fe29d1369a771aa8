"""No score depends on units, offsets or a few wild rows."""

import warnings
from dataclasses import astuple

import jax.numpy as jnp
import numpy as np
import pytest

import headwater as hw
from headwater import measure
from headwater.measure import Mixture
from headwater.measure._tables import outlying_rows

A, OTHER, NOISE = np.random.default_rng(0).normal(size=(3, 600, 3))
B = np.column_stack([A[:, 1] + 0.2 * NOISE[:, 0], A[:, 0] + NOISE[:, 1], OTHER[:, 2]])
COLUMNS = np.array([1e-9, 1.0, 1e9])
UNITS = {
    "tiny": lambda x: 1e-9 * x,
    "huge": lambda x: 1e9 * x,
    "offset": lambda x: x + 1e9,
    "columns": lambda x: COLUMNS * (x - 1e6),
}


def compared(a, b):
    found = measure.compare(a, b)
    for note in found.notes:
        warnings.warn(note, hw.HeadwaterWarning, stacklevel=1)
    return [*astuple(found)[2:7], *found.weakest.values()]


SCORES = {
    "mcc": measure.mcc,
    "spearman": lambda a, b: measure.mcc(a, b, method="spearman", held_out=False),
    "cca": measure.cca,
    "r2": measure.linear_r2,
    "cka": measure.cka,
    "compare": compared,
    "mig": measure.mutual_information_gap,
    "dci": lambda a, b: astuple(measure.dci(a, b[:, :2]))[:3],
}


def spoiled(table, wild):
    table = table.copy()
    table[:5] = wild
    return table


@pytest.mark.slow
@pytest.mark.parametrize("name", SCORES)
def test_scores_of_two_tables_ignore_units(name):
    expected = SCORES[name](A, B)
    assert np.max(expected) > 0.15
    for units, change in UNITS.items():
        if (name, units) != ("cka", "columns"):
            np.testing.assert_allclose(SCORES[name](change(A), change(B)), expected, atol=1e-3)


def test_a_discrete_factor_stays_discrete_in_any_units():
    codes, factor = A + np.arange(600)[:, None] % 3 * [3, 0, 0], np.arange(600) % 3
    expected = measure.dci(codes, factor).informativeness
    assert measure.dci(codes, 1e-9 * factor + 0.5).informativeness == expected > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("wild", [-9999, 1e12, 300 * OTHER[-5:]], ids=["code", "huge", "spread"])
@pytest.mark.parametrize("name", SCORES)
def test_scores_of_two_tables_ignore_wild_rows(name, wild):
    for a, b, clean in [(spoiled(A, wild), spoiled(NOISE, wild), NOISE), (A, spoiled(B, wild), B)]:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            found = SCORES[name](a, b)
        np.testing.assert_allclose(found, SCORES[name](A, clean), atol=0.05)
        assert said or name in ("spearman", "mig", "dci")
        assert all("5 rows (0, 1, 2, 3 and 4," in str(warning.message) for warning in said)


@pytest.mark.parametrize("count", [1, 5, 30, 150])
def test_shared_codes_for_missing_values_neither_make_nor_break_agreement(count):
    a, b = np.column_stack([A, np.zeros(600)]), NOISE.copy()
    a[:count] = b[:count] = -9999
    assert measure.compare(a, b).agreement == "not at all"
    found = measure.compare(a, A @ OTHER[:3])
    assert found.agreement == "a linear map"
    assert f"in {count} row" in found.notes[0]


def test_too_many_wild_rows_are_warned_of(rng):
    a = np.where(rng.random((600, 40)) < 0.03, -9999, rng.normal(size=(600, 40)))
    with pytest.warns(hw.HeadwaterWarning, match="too many to leave out"):
        measure.mcc(a, a)


def test_spikes_sparse_codes_and_rare_classes_are_no_outliers(rng):
    noise, rare = rng.normal(size=(3, 10_000, 4)), rng.random((10_000, 4)) < 0.01
    for table in (rng.laplace(size=rare.shape), 100 * rare * noise[0] + noise[1], rare * noise[0]):
        assert not outlying_rows(table).any()
    assert outlying_rows(100 * rare + noise[2]).any()
    assert measure.mcc(100 * rare + noise[2], rare) > 0.99


def test_the_amari_distance_ignores_the_units_of_channels_and_of_found_sources():
    mixing, unmixing = A[:3], np.linalg.inv(A[:3] + 0.1 * B[:3])
    moved = measure.amari_distance(COLUMNS[:, None] * unmixing / COLUMNS, COLUMNS[:, None] * mixing)
    assert moved == pytest.approx(measure.amari_distance(unmixing, mixing))
    assert moved > 0.01


SAMPLE_SCORES = {
    "mmd": lambda x, y: measure.mmd(x, y, n_permutations=9, random_state=0).value,
    "classifier": lambda x, y: measure.classifier_divergence(x, y, "js", random_state=0).value,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE_SCORES)
def test_scores_of_two_samples(name):
    score, x, y = SAMPLE_SCORES[name], A[:300] + np.array([1.5, 0, 0]), B[300:]
    expected = score(x, y)
    assert expected > 0.05
    for units, change in UNITS.items():
        if (name, units) == ("mmd", "columns"):
            with pytest.warns(hw.HeadwaterWarning, match="columns 0 and 1 .* blind"):
                score(change(x), change(y))
        else:
            assert score(change(x), change(y)) == pytest.approx(expected, rel=1e-3)
    assert score(spoiled(x, 1e12), spoiled(y, 1e12)) == pytest.approx(expected, rel=0.2)


def posterior_scores(mean, change=lambda x: x, scale=1.0):
    q = Mixture(change(mean), std=0.6 * scale)
    options = {"n_samples": 600, "random_state": 0}
    prior = Mixture(change(np.zeros((1, 3))), std=scale)
    found = [
        *(measure.divergence(q, f, prior=prior, **options) for f in ("kl", "js", "hellinger")),
        *vars(measure.kl_split(q, prior=prior, **options)).values(),
        measure.gaussian_divergence(Mixture(q.mean[:1], std=0.6 * scale), prior=prior),
    ]
    entropy = measure.entropy(q, **options).value - np.log(scale * np.ones(3)).sum()
    return [entropy, *(x for e in found for x in (e.value, *e.interval))]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
def test_scores_of_a_posterior_ignore_units_that_the_prior_shares():
    expected = posterior_scores(B[:100])
    for change, scale in zip(UNITS.values(), (1e-9, 1e9, 1.0, COLUMNS), strict=True):
        np.testing.assert_allclose(posterior_scores(B[:100], change, scale), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["divergence", "entropy", "total_correlation", "dimension_wise_kl", "kl_split"]
)
def test_wild_posteriors_are_warned_of(name):
    estimator = getattr(measure, name)
    estimator(Mixture(0.5 * A, std=1), n_samples=1200, random_state=0)
    with pytest.warns(hw.HeadwaterWarning) as said:
        estimator(Mixture(spoiled(0.5 * A, -9999), std=1), n_samples=1200, random_state=0)
    assert "of 5 rows lie far beyond" in str(said[0].message)


def test_wild_rows_make_no_unit_active():
    mean = A * [1, 0.01, 0]
    with pytest.warns(hw.HeadwaterWarning, match="make dimension 1 and 2 active"):
        assert measure.active_units(Mixture(spoiled(mean, -9999), std=1)).interval == (1, 1)
    for scale in (1e-9, 1e9):
        q = Mixture(scale * mean, std=scale)
        assert measure.active_units(q, threshold=0.01 * scale**2).interval == (1, 1)


def mixing(s):
    return jnp.array([s[0] + s[1] ** 3, s[1] + s[1] ** 3, s[2]])


@pytest.mark.slow
@pytest.mark.parametrize("score", [measure.ima_contrast, measure.igci])
def test_scores_of_a_mixing(score):
    expected = score(mixing, A).value
    assert abs(expected) > 0.1
    moved = score(lambda s: 1e-9 * mixing(s / COLUMNS + 1e6), UNITS["columns"](A))
    assert moved.value == pytest.approx(expected, abs=1e-6)
    with pytest.warns(hw.HeadwaterWarning, match="5 rows"):
        found = score(lambda s: mixing(s) + jnp.array([s[2] ** 3, 0, 0]), spoiled(A, -9999))
    assert len(found.pointwise) == 600
    assert found.value == pytest.approx(found.pointwise[5:].mean())


@pytest.mark.slow
def test_the_elbo_gap():
    shear = np.array([[1.0, 1.0], [0.0, 1.0]])

    def gap(x, scale=1.0):
        options = {"precision": 100 / scale**2, "n_draws": 128}
        return measure.elbo_gap(lambda s: scale * (shear @ s), scale * x, **options).gap.value

    x = A[:100, :2]
    assert [gap(x, 1e-9), gap(x, 1e9)] == pytest.approx([0.339215] * 2, abs=0.01)
    with pytest.warns(hw.HeadwaterWarning) as said:
        assert gap(spoiled(x, -9999)) == pytest.approx(0.339215, abs=0.01)
    assert "5 rows" in str(said[-1].message)

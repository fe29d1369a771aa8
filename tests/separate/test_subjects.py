"""Several subjects' short, noisy responses, and views that are wider than they are long."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d

import headwater as hw
from headwater.separate._multiview.canonical import Penalties, _solver
from tests.support import matched

pytestmark = pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
RESPONSE = np.sin(np.arange(160) / 6) * np.hanning(160)


def trials(counts, rng, strength=0.5, channels=24):
    """(trials, channels, times) for each subject, all with one pattern, in slow noise."""
    pattern = np.random.default_rng(1).normal(size=(channels, 1))
    noise = [3 * gaussian_filter1d(rng.normal(size=(n, channels, 160)), 2) for n in counts]
    return [strength * pattern * RESPONSE + own for own in noise]


def averages(subjects):
    return [own.mean(axis=0).T for own in subjects]


def between(sources):
    return np.corrcoef([own[:, 0] for own in sources])[np.triu_indices(len(sources), 1)].mean()


def fitted(views):
    return hw.MultiViewICA(2, mixing="linear", random_state=0).fit(views)


@pytest.fixture
def epochs():
    mne = pytest.importorskip("mne")

    def make(values, **options):
        info = mne.create_info(values.shape[1], 200.0, "eeg")
        return mne.EpochsArray(values, info, verbose="error", **options)

    return make


def test_the_held_out_figure_is_honest(rng, tmp_path):
    seen, unseen = (averages(trials([2] * 10, rng)) for _ in "ab")
    model = fitted(seen)
    assert between(model.transform(unseen)) > 0.3
    assert model.sharing_[0] == pytest.approx(between(model.transform(unseen)), abs=0.2)
    hw.save(model, tmp_path / "m.hw")
    np.testing.assert_array_equal(hw.load(tmp_path / "m.hw").sharing_, model.sharing_)
    figure = hw.plot.views(model, unseen)
    assert len(figure.axes[0].lines[0].get_ydata()) == 160
    plt.close(figure)


def test_chance_agreement_is_warned_of(rng):
    with pytest.warns(hw.HeadwaterWarning, match="most of the agreement is chance"):
        assert fitted(averages(trials([2] * 6, rng, strength=0))).sharing_[0] < 0.2


def test_unequal_trials_are_averaged(epochs, rng):
    subjects = trials([5, 8, 6, 7], rng, channels=8)
    views = [epochs(own) for own in subjects]
    views[1].info["bads"] = ["3"]
    model = fitted(views)
    found = model.shared_response(views)
    assert abs(np.corrcoef(found[:, 0], RESPONSE)[0, 1]) > 0.75
    np.testing.assert_allclose(model.shared_response([own.average() for own in views]), found)
    assert model.transform_view(views[0], 0).shape == (5 * 160, 2)
    with pytest.raises(hw.InputError, match="Crop and resample"):
        fitted([views[0], epochs(subjects[1], tmin=-0.1)])
    events = np.column_stack([np.arange(8), np.zeros(8, int), 1 + np.arange(8) % 2])
    with pytest.raises(hw.InputError, match="same conditions"):
        fitted([views[0], epochs(subjects[1], events=events)])


def test_trials_that_are_shared_one_by_one_are_not_averaged(epochs, rng):
    film = rng.laplace(size=(12, 1, 160))
    subjects = [own + rng.normal(size=(4, 1)) * film for own in trials([12] * 3, rng, channels=4)]
    views = [epochs(own) for own in subjects]
    assert abs(np.corrcoef(fitted(views).shared_response(views)[:, 0], film.ravel())[0, 1]) > 0.85


def test_a_few_rows_are_fitted_linearly(rng):
    with pytest.warns(hw.HeadwaterWarning, match="the mixing fitted is linear"):
        model = hw.MultiViewICA(random_state=0).fit(rng.normal(size=(2, 25, 4)))
    assert model.mixing_kind_ == "linear"


@settings(max_examples=15)
@given(
    rows=st.sampled_from([8, 60]),
    penalties=st.builds(Penalties, *[st.floats(0.01, 3)] * 3),
    seed=st.integers(0, 999),
)
def test_the_weights_solve_the_penalised_eigenproblem(rows, penalties, seed):
    rng = np.random.default_rng(seed)
    parts, noise = list(rng.normal(size=(3, rows, 4))), [np.diag(rng.random(4)) for _ in "abc"]
    joined, mean = np.hstack(parts), np.tile(np.eye(4), (3, 3)) / 3
    cost = scipy.linalg.block_diag(*(x.T @ x / rows for x in parts))
    cost += penalties.noise * scipy.linalg.block_diag(*noise)
    cost += penalties.ridge * np.eye(12) + penalties.tie * (np.eye(12) - mean)
    expected = scipy.linalg.eigh(joined.T @ joined, cost)[1][:, -1]
    weights = np.vstack(_solver(parts, noise, [np.eye(4) / 3**0.5] * 3)(penalties, 1))[:, 0]
    assert abs(weights @ expected) == pytest.approx(
        np.linalg.norm(weights) * np.linalg.norm(expected)
    )


@pytest.mark.slow
def test_views_may_be_wider_than_long_and_a_new_one_joins_them(rng, tmp_path):
    film = rng.laplace(size=(240, 2))
    widths = (300, 310, 320, 2100)
    views = [film @ rng.normal(size=(2, k)) + 4 * rng.normal(size=(240, k)) for k in widths]
    seen, unseen = [view[:160] for view in views], [view[160:] for view in views]
    with pytest.warns(hw.HeadwaterWarning, match="more rows than channels"):
        model = hw.MultiViewICA(2, random_state=0).fit(seen[:3])
    model.add_view(seen[:3], seen[3])
    hw.save(model, tmp_path / "m.hw")
    sources = hw.load(tmp_path / "m.hw").transform(unseen)
    assert matched(sources[3], sources[0]).min() > 0.85
    assert model.sharing_[0] == pytest.approx(between(sources[:3]), abs=0.1)
    assert model.noise_[3].min() > 0.5 * model.noise_[0].min()
    assert model.refit(model.read([view[:80] for view in seen]), None, 0).n_components_ == 2
    spare = hw.MultiViewICA(mixing="linear").fit(seen[:3])
    assert spare.n_components_ == 20
    assert spare.shared_by_[:, :2].all()
    assert not spare.shared_by_[:, 10:].any()
    with pytest.raises(hw.InputError, match="look transposed"):
        fitted([view[:20] for view in seen])
    with pytest.raises(hw.InputError, match="identical"):
        fitted([seen[0], seen[0]])

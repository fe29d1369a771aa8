"""Spike counts: simulated place cells on a ring, in one shape so that fits share compiled code."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsRegressor

import headwater as hw
from headwater.core import arrays
from headwater.separate.contract import unmet
from headwater.separate.runs import are_counts, are_counts_in_time

pytestmark = pytest.mark.slow
QUICK = {"max_iter": 1000, "random_state": 0}
RNG = np.random.default_rng(0)
ANGLE = np.cumsum(RNG.normal(0.02, 0.02, 4000))
PLACE = np.column_stack([np.cos(ANGLE), np.sin(ANGLE)])
SPIKES = RNG.poisson(0.3 * np.exp(4 * (np.cos(ANGLE[:, None] - np.linspace(0, 6, 24)) - 1)))
SPIKES[:, 5] = np.arange(4000) == 7  # one cell fires once, which is no glitch
SEEN, UNSEEN = slice(3000), slice(3000, None)


def error(transform):
    decoder = KNeighborsRegressor(20).fit(transform(SPIKES[SEEN]), PLACE[SEEN])
    guess = decoder.predict(transform(SPIKES[UNSEEN]))
    return np.median(np.linalg.norm(guess - PLACE[UNSEEN], axis=1))


@pytest.fixture(scope="module")
def model():
    return hw.TemporalICA(**QUICK).fit(SPIKES[SEEN])


def test_raw_counts_give_the_place(model):
    assert (model.mixing_kind_, model.n_components_) == ("counts", 3)
    assert model.window_ > 1
    assert error(model.transform) < 0.15 < error(lambda spikes: spikes) / 2
    assert model.score(SPIKES[UNSEEN]) > 0.2 > model.score(RNG.permuted(SPIKES[UNSEEN], axis=1))


def test_the_window_follows_the_order_of_the_rows(model):
    shuffled = RNG.poisson(8 * model.inverse_transform(model.transform(SPIKES[SEEN])))
    with pytest.warns(hw.HeadwaterWarning, match="hardly depend on their past"):
        assert hw.TemporalICA(**QUICK).fit(RNG.permutation(shuffled)).window_ == 1


def test_blocks_runs_and_saving_change_nothing(model, tmp_path, monkeypatch):
    whole, parts = model.transform(SPIKES), [SPIKES[:500], SPIKES[500:900]]
    np.testing.assert_array_equal(model.transform(parts), np.vstack([*map(model.transform, parts)]))
    hw.save(model, tmp_path / "m.hw")
    monkeypatch.setattr(arrays, "_BLOCK_CELLS", 100)
    np.testing.assert_allclose(hw.load(tmp_path / "m.hw").transform(SPIKES), whole, atol=1e-5)


def test_the_decoder_gives_rates(model):
    rates = model.inverse_transform(model.transform(SPIKES))
    np.testing.assert_allclose(rates.sum(axis=1), SPIKES[SEEN].sum(axis=1).mean(), rtol=0.01)
    assert np.corrcoef(rates[:, 12], np.exp(4 * np.cos(ANGLE - 6 * 12 / 23)))[0, 1] > 0.8


def test_auto_encodes_counts_and_decoding_well_is_not_identifying(monkeypatch):
    monkeypatch.setitem(hw.TemporalICA.__init__.__kwdefaults__, "max_iter", QUICK["max_iter"])
    auto = hw.AutoICA(random_state=0).fit(SPIKES[SEEN])
    assert (auto.method_, auto.n_components_) == ("temporal", 3)
    assert "does not identify" in unmet(auto.assumptions().premises).meaning
    assert not auto.audit_.usable
    assert not are_counts_in_time(np.random.default_rng(0).permutation(SPIKES))


def test_labels_are_checked_against_a_shifted_copy():
    model = hw.AuxiliaryICA(**QUICK).fit(SPIKES[SEEN], PLACE[SEEN])
    assert error(model.transform) < 0.15
    assert model.gain_ > model.control_gain_ + 0.2
    with pytest.warns(hw.HeadwaterWarning, match="shifted in time"):
        hw.AuxiliaryICA(**QUICK).fit(SPIKES[SEEN], np.cumsum(RNG.normal(size=3000)) % 5)


@pytest.mark.parametrize(
    "values", [SPIKES + 1, SPIKES / 2, -SPIKES, SPIKES[:, :4], SPIKES[:200], 0 * SPIKES]
)
def test_other_data_are_not_taken_for_counts(values):
    assert are_counts(SPIKES.astype(float))
    assert not are_counts(values)

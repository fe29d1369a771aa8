import numpy as np
import pytest
from scipy.signal import butter, find_peaks, lfilter, sosfiltfilt

import headwater as hw
from headwater.trust import _selection
from headwater.trust._selection import _coherence
from tests.support import data_file, matched

pytestmark = pytest.mark.slow
TRUTH, CONFORMAL, _ = hw.datasets.moebius(2, 3000, near_pole=True, random_state=0)


def test_a_nonlinear_mixture_moves_up_and_the_choice_is_saved(tmp_path):
    model = hw.AutoICA(random_state=0).fit(CONFORMAL)
    assert (model.method_, model.best_estimator_.mixing_kind_) == ("ima", "conformal")
    assert model.audit_.usable == [0, 1]
    assert matched(model.transform(CONFORMAL), TRUTH).min() > 0.999
    hw.save(model, tmp_path / "m.hw")
    loaded = hw.load(tmp_path / "m.hw")
    np.testing.assert_array_equal(loaded.transform(CONFORMAL), model.transform(CONFORMAL))
    assert loaded.explanation_ == model.explanation_
    assert "Linear ICA: the audit passes 0 of 2" in loaded.explanation_
    assert "Free-form" not in loaded.explanation_


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (hw.datasets.linear(3, 3000, random_state=0).observed, "Nothing more flexible"),
        (hw.datasets.linear(3, 5000, gaussians=2, random_state=0).observed, "nothing else"),
        (hw.datasets.curvilinear(2, 900, random_state=0).observed, "need 1,000"),
        (hw.datasets.linear(17, 2000, gaussians=2, random_state=0).observed, "at most 16"),
    ],
)
def test_no_flow_is_tried_where_none_could_help(x, reason):
    model = hw.AutoICA(random_state=0).fit(x)
    assert isinstance(model.best_estimator_, hw.ICA)
    assert reason in model.explanation_


def test_only_a_time_budget_that_is_given_can_run_out():
    assert hw.AutoICA().time_budget is None
    model = hw.AutoICA(time_budget=0, random_state=0).fit(CONFORMAL)
    assert model.method_ == "linear"
    assert "skipped: Conformal IMA, Post-nonlinear ICA and Free-form IMA" in model.explanation_


def test_coherence_is_the_gaussian_information_whatever_the_filters(rng):
    a, b = rng.normal(size=(2, 40_000))
    assert _coherence(np.column_stack([a, b])) < 0.02
    delayed = lfilter([0, 0, 1], [1, -0.8], 0.8 * a + 0.6 * b)
    assert _coherence(np.column_stack([a, delayed])) == pytest.approx(-np.log(0.36), abs=0.12)


def test_filters_that_hold_out_better_find_the_foetus(monkeypatch):
    monkeypatch.setattr(_selection, "MOST_COMPONENTS", 1)  # which spares compiling any network
    record = np.load(data_file("foetal_cinc2013/a19.npz"))
    x = sosfiltfilt(butter(4, [8, 70], "bandpass", fs=1000, output="sos"), record["ecg"].T).T
    model = hw.AutoICA(4, random_state=0).fit(x)
    assert (model.method_, model.best_estimator_.rate_) == ("convolutive", 1000)

    def hits(source):
        peaks = find_peaks(source, height=0.4 * np.quantile(source, 0.995), distance=300)[0]
        return (np.abs(peaks[:, None] - record["fetal_beats"]).min(axis=0) <= 50).mean()

    assert max(hits(source) for source in np.abs(model.transform(x)).T) > 0.9

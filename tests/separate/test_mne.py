import numpy as np
import pytest

import headwater as hw
from headwater.separate.runs import as_runs

mne = pytest.importorskip("mne")
pytestmark = pytest.mark.filterwarnings("ignore:.*(high-pass|baseline-corrected)")


def test_bad_channels_and_spans_are_left_out(raw):
    model = hw.ICA(random_state=0).fit(raw)
    good = raw.get_data(["Fp1", "Fz", "C3", "C4", "Pz"], reject_by_annotation="omit").T
    assert list(model.feature_names_in_) == ["Fp1", "Fz", "C3", "C4", "Pz"]
    np.testing.assert_allclose(model.components_, hw.ICA(random_state=0).fit(good).components_)
    assert len(model.transform(raw)) == raw.n_times
    assert len(hw.audit(model, raw).usable) == 5


@pytest.mark.parametrize("count", [None, 3, 1])
def test_export_gives_the_same_sources_and_cleaning(raw, tmp_path, count):
    model = hw.ICA(count, random_state=0).fit(raw)
    model.to_mne().save(tmp_path / "x-ica.fif")
    cleaned = model.remove(raw, [0]).get_data()
    for ica in (model.to_mne(), mne.preprocessing.read_ica(tmp_path / "x-ica.fif")):
        np.testing.assert_allclose(
            ica.get_sources(raw).get_data().T, model.transform(raw), atol=1e-6
        )
        np.testing.assert_allclose(
            ica.apply(raw.copy(), exclude=[0]).get_data(), cleaned, atol=1e-11
        )
    np.testing.assert_array_equal(cleaned[5:], raw.get_data()[5:])


def test_export_after_an_average_reference_and_loading(raw, tmp_path):
    raw.set_eeg_reference("average", projection=True).apply_proj()
    with pytest.warns(hw.HeadwaterWarning, match="average reference"):
        model = hw.ICA(random_state=0).fit(raw)
    hw.save(model, tmp_path / "m.hw")
    loaded = hw.load(tmp_path / "m.hw")
    with pytest.raises(hw.InputError, match=r"raw\.info"):
        loaded.to_mne()
    found = loaded.to_mne(raw.info).get_sources(raw).get_data().T
    np.testing.assert_allclose(found, model.transform(raw), atol=1e-6)


def test_epochs(raw):
    epochs = mne.make_fixed_length_epochs(raw, 2.0)
    model = hw.ICA(random_state=0).fit(epochs)
    cleaned = model.remove(epochs, [1])
    expected = model.transform(epochs) * [1, 0, 1, 1, 1]
    np.testing.assert_allclose(model.transform(cleaned), expected, atol=1e-8)
    np.testing.assert_allclose(
        np.hstack(model.to_mne().get_sources(cleaned).get_data()).T, expected, atol=1e-6
    )


def test_export_does_not_project_again_after_a_channel_is_marked_bad(raw):
    raw.set_eeg_reference("average", projection=True).apply_proj()
    raw.info["bads"] += ["Fz"]
    model = hw.ICA(random_state=0).fit(raw)
    found = model.to_mne().get_sources(raw).get_data().T
    np.testing.assert_allclose(found, model.transform(raw), atol=1e-6)
    assert len(raw.info["projs"]) == 1


@pytest.mark.parametrize("count", [None, 3])
def test_export_gives_the_true_scalp_maps(raw, count):
    raw.apply_function(lambda x: 20 * x, picks="Fp1")
    raw.set_channel_types({"C4": "ecog", "Pz": "ecog"})
    model = hw.ICA(count, random_state=0).fit(raw)
    ica = model.to_mne()
    assert (len(set(ica.pre_whitener_[:, 0])), ica.n_samples_) == (2, 3930)
    np.testing.assert_allclose(ica.get_components() * ica.pre_whitener_, model.mixing_, atol=1e-15)


def test_a_model_reduced_outside_mne_is_exported_whole(raw):
    raw.pick(range(5)).set_annotations(None)
    model = hw.ICA(2, random_state=0).fit(raw.get_data().T)
    with pytest.warns(hw.HeadwaterWarning, match="further components"):
        ica = model.to_mne(raw.info)
    found = ica.get_sources(raw).get_data()[:2].T
    np.testing.assert_allclose(found, model.transform(raw), atol=1e-6)
    np.testing.assert_allclose((ica.get_components() * ica.pre_whitener_)[:, :2], model.mixing_)


def test_epochs_that_are_not_preloaded(raw):
    def lazy():
        events = mne.make_fixed_length_events(raw, duration=1.0)
        return mne.Epochs(raw, events, tmin=0, tmax=0.9, baseline=None, verbose="error")

    model = hw.AutoICA(random_state=0).fit(lazy())
    assert len(hw.audit(model, lazy(), n_splits=2).usable) == 5
    assert hw.SOBI().fit(lazy()).lags_[-1] == 16


def test_joins_land_on_the_exact_sample(raw):
    raw.set_annotations(None)
    joined = mne.concatenate_raws([raw.copy().crop(0, 10.02), raw.copy().crop(3, 5), raw.copy()])
    assert as_runs(joined).starts.tolist() == [0, 1003, 1204]
    raw.set_annotations(mne.Annotations([4.995, 9], [2, 1], ["boundary", "BAD_move"]))
    assert as_runs(raw).compact().starts.tolist() == [0, 500, 900]


def test_epochs_keep_their_baseline(raw):
    model = hw.ICA(random_state=0).fit(raw.copy().apply_function(lambda x: x + 0.02))
    epochs = mne.make_fixed_length_epochs(raw, 2.0, preload=True).apply_baseline((0, 0.3))
    expected = hw.ICA(random_state=0).fit(raw).remove(raw, 0)
    expected = mne.make_fixed_length_epochs(expected, 2.0, preload=True).apply_baseline((0, 0.3))
    np.testing.assert_allclose(model.remove(epochs, 0).get_data(), expected.get_data(), atol=1e-9)


def test_a_pending_projector_is_named(raw):
    raw.set_eeg_reference("average", projection=True)
    with pytest.warns(hw.HeadwaterWarning, match="projector 'Average EEG reference'"):
        model = hw.ICA(random_state=0).fit(raw)
    model.remove(raw, 0)

import json
from pathlib import Path

import numpy as np
import pytest

import headwater as hw
from tests.eeg.heads import head, left_of
from tests.support import data_file

mne = pytest.importorskip("mne")
QUICKLY = "--method", "linear", "--audit", "none", "--no-report"


@pytest.mark.slow
def test_cleaned_eeg_keeps_its_events_and_other_channels(run, raw):
    raw.save("x_raw.fif", fmt="double")
    result = json.loads(run("separate", "x_raw.fif", "--out", "out", "--json").stdout)
    assert result["left_out"] == {"Oz": "bad", "VEOG": "EOG", "STI 014": "trigger"}
    assert {*result["verdicts"]} <= {"supported", "plausible"}
    correlations = np.abs(result["reference_correlations"]["VEOG"])
    blink = int(correlations.argmax())
    assert correlations[blink] > 0.99
    assert "r with VEOG" in Path("out/report.html").read_text(encoding="utf-8")
    model = hw.load("out/model.hw")
    sources = mne.io.read_raw("out/sources.fif", verbose="error")
    np.testing.assert_allclose(sources.get_data().T, model.transform(raw), rtol=1e-5)
    np.testing.assert_allclose(sources.annotations.onset, raw.annotations.onset)

    expected, events = model.remove(raw, blink).get_data(), mne.find_events(raw)
    for name, precision in (("clean_raw.fif", 1e-15), ("clean.edf", 2e-6)):
        run("apply", "out/model.hw", "x_raw.fif", "--remove", blink, "--out", name)
        extra = {"stim_channel": "STI 014"} if name.endswith("edf") else {}
        cleaned = mne.io.read_raw(name, **extra)
        np.testing.assert_allclose(cleaned.get_data(), expected, atol=precision, rtol=0)
        np.testing.assert_array_equal(mne.find_events(cleaned)[:, 2], events[:, 2])
        assert list(cleaned.annotations.description) == ["BAD_move", "tone"]
        np.testing.assert_allclose(cleaned.annotations.onset - cleaned.first_time, [10, 20])


@pytest.mark.slow
def test_epochs_and_runs(run, raw):
    mne.make_fixed_length_epochs(raw, 2.0).save("x-epo.fif")
    run("separate", "x-epo.fif", *QUICKLY, "--highpass", 2, "--out", "out")
    assert mne.read_epochs("out/sources.fif", verbose="error").get_data().shape == (19, 5, 200)
    run("apply", "out/model.hw", "x-epo.fif", "--remove", 0, "--out", "clean-epo.fif")
    assert len(mne.read_epochs("clean-epo.fif")) == 19
    assert (
        "Write .fif" in run("apply", "out/model.hw", "x-epo.fif", "--out", "y.edf", status=2).stderr
    )

    raw.save("x_raw.fif")
    result = run(
        "apply", "out/model.hw", "x_raw.fif", "x_raw.fif", "--as", "runs", "--out", "s.npy"
    )
    assert "200 are marked BAD" in result.stdout
    assert np.load("s.npy").shape == (2 * raw.n_times, 5)


@pytest.mark.slow
def test_removing_the_blink_cleans_fpz(run):
    path = data_file("eeglab/eeglab_data.set")
    result = run("separate", path, *QUICKLY, "--highpass", 1, "--out", "out", "--json")
    result = json.loads(result.stdout)
    blink = int(np.abs(hw.load("out/model.hw").mixing_[0]).argmax())
    assert f"Component {blink}, which shows most in FPz" in " ".join(result["highlights"])
    run("apply", "out/model.hw", path, "--remove", blink, "--out", "clean.edf")
    before, after = (mne.io.read_raw(p, preload=True).filter(1, None) for p in (path, "clean.edf"))
    assert after.n_times == before.n_times
    assert np.abs(after.get_data("FPz")).max() < 0.3 * np.abs(before.get_data("FPz")).max()


@pytest.mark.slow
def test_labels_choose_what_apply_removes(run):
    raw, sources, maps = head()
    raw.save("x_raw.fif")
    quickly = "--method", "adaptive", "--audit", "none", "--no-report"
    result = run("separate", "x_raw.fif", *quickly, "--out", "out", "--json")
    labels = json.loads(result.stdout)["labels"]
    result = run(
        "apply", "out/model.hw", "x_raw.fif", "--remove", "eye,muscle", "--out", "y.fif", "--json"
    )
    removed = json.loads(result.stdout)["removed"]
    assert sorted(labels[k]["label"] for k in removed) == ["eye", "muscle"]
    left = left_of(mne.io.read_raw("y.fif", verbose="error"), sources, maps)
    np.testing.assert_allclose(left[:5], [0, 1, 1, 0, 1], atol=0.15)

from pathlib import Path

import numpy as np
import pytest

import headwater as hw
from headwater.core import arrays
from headwater.core.storage import scratch
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording

mne = pytest.importorskip("mne")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def model(raw, run):
    raw.save("x_raw.fif", fmt="double")
    hw.save(model := hw.ICA(random_state=0).fit(raw), "m.hw")
    return model


def read(path):
    return mne.io.read_raw(path, preload=True, verbose="error")


@pytest.mark.parametrize(("name", "library"), [("y.vhdr", "pybv"), ("y.set", "eeglabio")])
def test_brainvision_and_eeglab_are_written_from_any_format(run, raw, model, name, library):
    pytest.importorskip(library)
    raw.annotations.append(raw.first_time + 0.29, 0, "Stimulus/S  3")  # 28.999... samples
    raw.save("x_raw.fif", fmt="double", overwrite=True)
    run("apply", "m.hw", "x_raw.fif", "--remove", 0, "--out", name)
    written, expected = read(name), model.remove(raw, 0)
    assert written.ch_names == raw.ch_names
    np.testing.assert_allclose(written.get_data(), expected.get_data(), rtol=1e-6, atol=1e-12)
    np.testing.assert_allclose(written.annotations.onset, [0.29, 10, 20], atol=1e-6)
    again = read_recording([Path(name)], ReadOptions())
    assert np.flatnonzero(~again.usable).tolist() == list(range(1000, 1100))


def test_brainvision_keeps_its_own_header_and_markers(run, model):
    pybv = pytest.importorskip("pybv")
    raw = read("x_raw.fif").pick("eeg")
    events = [
        {"onset": 7, "description": "ça va", "type": "Comment"},
        {"onset": 29, "description": 4},
    ]
    pybv.write_brainvision(
        data=raw.get_data(),
        sfreq=100,
        ch_names=raw.ch_names,
        fname_base="a",
        folder_out=".",
        events=events,
        fmt="binary_int16",
        resolution=2.0,
    )
    run("apply", "m.hw", "a.vhdr", "--remove", "none", "--out", "b.vhdr")
    np.testing.assert_allclose(read("b.vhdr").get_data(), read("a.vhdr").get_data(), rtol=1e-7)
    assert Path("b.vmrk").read_bytes() == Path("a.vmrk").read_bytes().replace(b"=a.eeg", b"=b.eeg")
    assert (
        ".vhdr file beside it" in run("apply", "m.hw", "a.eeg", "--out", "s.npy", status=2).stderr
    )
    Path("c.eeg").write_text("mine")
    assert "c.eeg already" in run("apply", "m.hw", "a.vhdr", "--out", "c.vhdr", status=2).stderr


def test_a_file_of_averages_keeps_every_response(run, raw, model):
    epochs = mne.make_fixed_length_epochs(raw, 2.0, preload=True).apply_baseline((0, 0.2))
    evokeds = [epochs[:5].average(), epochs[5:].average()]
    evokeds[0].comment, evokeds[1].comment = "early", "late"
    mne.write_evokeds("x-ave.fif", evokeds)
    run("apply", "m.hw", "x-ave.fif", "--remove", 0, "--out", "y-ave.fif")
    for own, written in zip(evokeds, mne.read_evokeds("y-ave.fif"), strict=True):
        assert (written.comment, written.nave) == (own.comment, own.nave)
        np.testing.assert_allclose(written.data, model.remove(own, 0).data, atol=1e-10)


@pytest.mark.filterwarnings("ignore:.*different highpass")
@pytest.mark.filterwarnings("ignore:.*different lowpass")
@pytest.mark.parametrize("name", ["x_raw.fif", "x.edf"])
def test_a_long_file_streams_to_the_same_result(run, model, monkeypatch, name):
    run("apply", "m.hw", "x_raw.fif", "--remove", "none", "--out", "x.edf")
    outputs = [
        ("--remove", 0, "--out", "y_raw.fif"),
        ("--remove", 0, "--out", "y.edf"),
        ("--out", "s_raw.fif"),
    ]

    def results():
        for options in outputs:
            run("apply", "m.hw", name, "--force", *options)
            yield read(options[-1])

    whole = list(results())
    monkeypatch.setattr(scratch, "_MOST_IN_MEMORY", 1000)
    monkeypatch.setattr(arrays, "_BLOCK_CELLS", 4000)
    with scratch.scratch_near(Path()):
        assert not read_recording([Path(name)], ReadOptions()).native.preload
    for before, after in zip(whole, results(), strict=True):
        np.testing.assert_allclose(after.get_data(), before.get_data(), rtol=1e-9, atol=1e-15)
        assert (after.annotations, after.first_samp) == (before.annotations, before.first_samp)

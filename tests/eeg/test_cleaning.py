"""What `hw.clean` removes, spares and checks."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import headwater as hw
from headwater.core import eeg
from headwater.eeg import CleanOptions, DamagedRecordingError, Session, overruled, prepare
from headwater.eeg._evidence import Stretches
from headwater.eeg._labels import UNTOLD
from headwater.eeg._preparation import recorded_reference
from headwater.eeg._removal import Artefacts
from headwater.eeg._reports import flagged
from tests.eeg.heads import NAMES, RATE, as_components, bumps, cap, head, left_of, mne
from tests.support import data_file

pytestmark = pytest.mark.filterwarnings("ignore:Labels are from plain")


@pytest.fixture(autouse=True)
def _quietly():
    with mne.use_log_level("error"):
        yield


@pytest.fixture(scope="module")
def cleaning():
    with pytest.warns(hw.HeadwaterWarning, match="ICLabel was not used"):
        return hw.clean(head()[0])


def resumed(raw, cleaning, **options):
    """A session with the fixture's fit, which saves another."""
    from headwater.eeg import Decomposition

    options = CleanOptions(**options)
    earlier = Decomposition(cleaning.model, cleaning.components, {}, [], "")
    return Session([prepare(raw, options)], options, earlier)


def test_artefacts_go_and_the_rest_stays(cleaning):
    raw, sources, maps = head()
    np.testing.assert_allclose(
        left_of(cleaning.cleaned, sources, maps), [0] * 4 + [1] * 6, atol=0.1
    )
    np.testing.assert_array_equal(cleaning.cleaned.get_data("ECG"), raw.get_data("ECG"))
    parts = {each.label: each.part for each in cleaning.components if each.part}
    assert parts == {
        "eye": "blinks, slow waves",
        "heart": "heartbeats",
        "line": "mains",
        "muscle": "high band",
    }
    assert [check.passed for check in cleaning.checks] == [True] * 3
    assert "(eye 0.9" in str(cleaning)
    assert "at least" in str(cleaning)


@pytest.mark.parametrize(
    ("kind", "part", "hertz"),
    [
        ("blinks", "blinks, slow waves", 10),
        ("beats", "heartbeats", 10),
        ("muscle", "high band", 22),
        ("muscle", "all but rhythms", 10),
    ],
)
def test_a_rhythm_that_shares_a_component_with_an_artefact_is_spared(rng, kind, part, hertz):
    time = Stretches(RATE, np.zeros(1, int), np.ones(8000, bool))
    artefact = {
        "blinks": 30 * bumps(np.cumsum(rng.uniform(5, 10, 4)), 0.08),
        "beats": 20 * bumps(np.cumsum(rng.normal(0.8, 0.03, 60)), 0.012),
        "muscle": 2 * time.band(rng.normal(size=8000), 30),
    }[kind]
    rhythm = time.band(rng.normal(size=8000), hertz - 1, hertz + 1)
    rhythm = signal.sosfiltfilt(
        signal.butter(2, [hertz - 1, hertz + 1], "band", fs=RATE, output="sos"), rhythm
    )
    rhythm, source = rhythm / rhythm.std(), (artefact + rhythm / rhythm.std())[:, None]
    leads = [("ECG", "ecg", artefact)]
    info = mne.create_info(4, RATE, "eeg")
    sources = as_components(Artefacts, time.band(source, 1.0), np.eye(4, 1), info, leads)
    left = time.band(source - sources.removal(source, {0: part.split(", ")})[0], 1.0)[:, 0]
    shares = np.linalg.lstsq(np.c_[time.band(artefact, 1.0), rhythm], left)[0]
    assert abs(shares[0]) < 0.1
    assert shares[1] > 0.9


def test_an_edit_waives_only_the_checks_that_it_bears_on(cleaning):
    session = resumed(head()[0], cleaning)
    sound = session.decomposition
    by_label = {each.label: each.component for each in cleaning.components[::-1]}
    for label, name in (("eye", "blinks"), ("heart", "heartbeats")):
        session.decomposition = overruled(sound, {by_label[label]: ""})
        assert session.cleanings()[0].passed
        components = list(sound.components)  # the same, as if it were not the user's choice
        components[by_label[label]] = replace(components[by_label[label]], part="")
        faulty = replace(sound, components=components)
        session.decomposition = overruled(faulty, {by_label["muscle"]: ""})
        assert session.cleanings()[0].summary.startswith(f"The cleaning failed its check: {name}")


def test_alpha_that_goes_fails_the_check_unless_the_user_removed_it(cleaning, monkeypatch):
    session = resumed(head()[0], cleaning)
    sound = session.decomposition
    first, second = (each.component for each in cleaning.components if each.label == "brain")
    session.decomposition = overruled(sound, {first: "all", second: "all"})
    assert session.cleanings()[0].passed
    monkeypatch.setattr(Artefacts, "_mains", lambda self, sources: sources / 2)
    session.decomposition = overruled(sound, {first: "all"})
    assert "alpha lost" in session.cleanings()[0].failure


def test_hum_goes_though_no_component_is_mostly_hum(rng):
    time = Stretches(RATE, np.zeros(1, int), np.ones(8000, bool))
    brain = time.band(rng.normal(size=(8000, 4)), 1.0)
    hum = 0.4 * np.sin(2 * np.pi * 60.05 * np.arange(8000)[:, None] / RATE + np.arange(4))
    info = mne.create_info(4, RATE, "eeg")
    sources = as_components(Artefacts, brain + hum, np.eye(4), info)
    assert list(sources.events(["line"], 0.8)) == ["mains"]
    removed = sources.removal(brain + hum, {0: ["mains"]})[0]
    assert np.vdot(hum, hum - removed) < 0.3 * np.vdot(hum, hum)
    assert np.vdot(brain, removed) < 0.03 * np.vdot(brain, brain)
    assert not as_components(Artefacts, brain, np.eye(4), info).hum


def test_options_go_by_the_commands_names():
    raw = head(seconds=12)[0].pick(NAMES[::3])
    assert hw.clean(raw, seed=1).model.random_state == 1
    with pytest.raises(hw.InputError, match="Did you mean 'highpass'"):
        hw.clean(raw, high_pass=1)


def test_a_recording_of_mostly_bad_channels_is_refused():
    raw = head()[0].apply_function(lambda x: 0 * x, NAMES[4:])
    with pytest.raises(DamagedRecordingError, match="6 of its 10 channels are bad"):
        hw.clean(raw)
    assert not prepare(raw, CleanOptions(exclude=NAMES[4:])).bad


def test_status_channels_are_not_eeg_and_a_scalp_electrode_can_be_a_lead():
    raw, rows = head()[0], np.arange(8000)
    others = {
        "CQ_O1": rows // 900,
        "GYROX": np.sin(rows),
        "COUNTER": rows % 128,
        "X2": rows // 900 % 2,
    }
    others |= {"X3": np.cos(rows), "X4": np.cos(rows**2)}
    raw.add_channels(
        [
            mne.io.RawArray(
                1e-6 * np.array([*others.values()]), mne.create_info([*others], RATE, "eeg")
            )
        ]
    )
    with pytest.warns(hw.HeadwaterWarning, match="X2 held only a few states"):
        run = prepare(raw, CleanOptions(eog=["Fp1", "X3"], exclude=["X4"]))
    assert (run.names, run.leads) == (NAMES, {"Fp1": "eog", "ECG": "ecg", "X3": "eog"})
    with pytest.raises(hw.InputError, match="Did you mean 'Fp1'"):
        prepare(raw, CleanOptions(exclude=["fp1"]))


@pytest.mark.parametrize(("text", "duration"), [("boundary", 10), ("New Segment/", 1 / RATE)])
def test_a_join_is_an_instant_that_no_filter_crosses(text, duration):
    raw = head()[0].set_annotations(mne.Annotations([20], [duration], [text]))
    raw.apply_function(lambda x: x + np.where(np.arange(8000) < 4000, 0.01, -0.02))
    assert np.abs(prepare(raw, CleanOptions(highpass=1)).native.get_data("eeg")).max() < 1e-3


def test_a_new_reference_is_not_undone_and_the_input_is_not_changed(cleaning):
    raw = head()[0].set_eeg_reference(projection=True)
    with pytest.warns(hw.HeadwaterWarning, match="projector 'Average EEG reference'"):
        (result,) = resumed(raw, cleaning, reference="O1,O2").cleanings()
    assert (result.cleaned.info["projs"], len(raw.info["projs"])) == ([], 1)
    np.testing.assert_array_equal(raw.get_data(), head()[0].get_data())


def test_the_recordings_own_reference_is_told_from_a_dead_channel(rng):
    info, places = cap()
    smooth = np.exp(-np.square(places[:, None] - places).sum(axis=2) / 0.08**2)
    field = smooth / np.linalg.norm(smooth, axis=1, keepdims=True) @ rng.normal(size=(32, 2000))
    for dead, expected in (("Cz", "Cz"), ("P7", "")):
        x = field - field[info["ch_names"].index("Cz")]
        x[info["ch_names"].index(dead)] = 0
        raw = mne.io.RawArray(x, info).drop_channels([] if dead == "Cz" else ["Cz"])
        assert (
            recorded_reference(raw.ch_names, eeg.positions(raw.info), raw.get_data().std(axis=1))
            == expected
        )


@pytest.mark.slow
def test_a_montage_lets_a_bad_channel_be_interpolated(rng):
    info, places = cap()
    x = 1e-3 * places @ rng.laplace(size=(3, 3000))
    raw = mne.io.RawArray(
        x.copy(), mne.create_info([f"EEG {n}-Ref" for n in info.ch_names], RATE, "eeg")
    )
    raw.apply_function(lambda x: 0 * x, [7])
    result = hw.clean(raw, montage="biosemi32", interpolate=True, remove=[], components=3)
    assert (result.interpolated, result.cleaned.info["bads"]) == ([raw.ch_names[7]], [])
    np.testing.assert_allclose(result.cleaned.get_data(), x, atol=0.03 * np.abs(x[7]).max())
    with pytest.raises(hw.InputError, match="Did you mean 'biosemi32'"):
        hw.clean(raw, montage="biosemi_32")


@pytest.mark.slow
def test_meg_without_leads_or_positions_loses_its_blinks_and_pulse_in_epochs_too():
    raw, sources, maps = head()
    meg = mne.io.RawArray(raw.get_data(NAMES), mne.create_info(NAMES, RATE, "mag"))
    epochs = hw.clean(mne.make_fixed_length_epochs(meg, 4.0, preload=True)).cleaned
    cleaned = mne.io.RawArray(np.hstack(epochs.get_data()), meg.info)
    np.testing.assert_allclose(left_of(cleaned, sources, maps)[:6], [0, 0, 0, 0, 1, 1], atol=0.2)


@pytest.mark.slow
def test_a_pulse_in_electrodes_without_positions_is_kept_and_named():
    raw = mne.io.RawArray(head(seconds=20)[0].get_data(NAMES), mne.create_info(10, RATE, "eeg"))
    with pytest.warns(hw.HeadwaterWarning, match="was kept.* It beats 7. times a minute"):
        result = hw.clean(raw)
    assert not any("heartbeats" in each.part for each in result.components)


@pytest.mark.slow
def test_eight_channels_of_the_sample_lose_their_blinks_and_keep_their_alpha():
    data_file("eeglab")
    from benchmarks.separate.scalp import alpha_change, blinks_removed, sample

    raw = sample().pick(["FPz", "F3", "Fz", "FC5", "T7", "C3", "C4", "Cz"]).crop(0, 100)
    cleaned = hw.clean(raw).cleaned
    assert blinks_removed(raw, cleaned, "FPz") > 0.85
    assert np.abs(alpha_change(raw, cleaned, ["C3", "C4", "Cz"])) < 0.05


def test_a_recording_whose_alpha_changed_unlike_the_others_comes_first():
    usual = {
        "bad_channels": {},
        "bad_spans": [],
        "seconds": 60,
        "removed": [0],
        "warnings": [],
        "variance_removed": 0.3,
    }
    records = flagged([usual | {"alpha_change": change} for change in (0, -0.02, -0.3, None, 0.01)])
    assert [each["flags"] for each in records] == [["less alpha left"], [], [], [], []]
    doubted = usual | {"alpha_change": 0, "warnings": [f"Component 3 was kept. {UNTOLD}"]}
    assert flagged([doubted])[0]["flags"] == ["kept in doubt"]

import numpy as np
import pytest
from scipy import signal

import headwater as hw
from headwater.core import eeg
from headwater.eeg import ARTEFACTS, _iclabel
from headwater.eeg._evidence import Sensors, Sources, Stretches, find_beats, find_waves
from headwater.eeg._labels import UNTOLD, Sign, combined, signs_of
from headwater.eeg._preparation import bad_channels, bad_spans
from tests.eeg.heads import KINDS, RATE, as_components, bumps, cap, head, mne
from tests.support import data_file


@pytest.fixture(scope="module")
def fitted():
    raw, sources, _ = head()
    model = hw.AdaptiveICA(random_state=0).fit(raw)
    return raw, model, np.abs(model.transform(raw).T @ (sources - sources.mean(0))).argmax(axis=0)


@pytest.mark.parametrize("dropped", [[], ["ECG"]])
def test_plain_features_name_each_kind(fitted, dropped):
    raw, model, found = fitted
    labels = hw.label(model, raw.copy().drop_channels(dropped))
    assert [labels[k].label for k in found[:6]] == KINDS
    assert labels.having(*ARTEFACTS) == sorted(found[:4])
    assert all(sum(own.probabilities.values()) == pytest.approx(1, abs=1e-3) for own in labels)
    assert (
        "ICLabel was not used, since it needs 16 electrodes with positions, and has 10"
        in labels.summary
    )
    with pytest.raises(hw.InputError, match="Did you mean 'eye'"):
        labels.having("eyes")


@pytest.mark.parametrize("mixed_channels", [8, 0])
def test_a_map_in_one_channel_is_an_artefact_only_among_wide_ones(rng, mixed_channels):
    mixing = np.eye(9)
    mixing[:, :mixed_channels] = 1 + rng.normal(size=(9, mixed_channels))
    info = mne.create_info(9, RATE, "eeg")
    raw = mne.io.RawArray(mixing @ rng.uniform(size=(9, 5000)), info, verbose="error")
    labels = hw.label(hw.ICA(random_state=0).fit(raw), raw)
    assert len(labels.having("channel")) == bool(mixed_channels)


def test_a_burst_of_noise_changes_no_label(fitted, rng):
    raw, model, _ = fitted
    burst = 1e-3 * rng.normal(size=raw.get_data().shape) * (np.abs(raw.times - 20) < 1)
    spoilt = raw.copy().apply_function(lambda x: x + burst, "all", channel_wise=False)
    assert hw.label(model, spoilt).having(*ARTEFACTS) == hw.label(model, raw).having(*ARTEFACTS)


def test_labels_need_a_recording(fitted):
    with pytest.raises(hw.InputError, match="Pass an MNE"):
        hw.label(fitted[1], fitted[0].get_data().T)


@pytest.mark.slow
def test_the_sample_s_blink_is_found_with_and_without_positions():
    data_file("eeglab")
    pytest.importorskip("mne_icalabel")
    from benchmarks.separate.scalp import sample

    raw = sample().crop(120).filter(2, None, verbose="error")
    model = hw.AdaptiveICA(tol=1e-2, random_state=0).fit(raw)
    raw.set_montage(None).rename_channels({"PO8": "X1"})
    odd_names = [f"E{k}x" for k in range(30)]
    for names, method in ((eeg.brain_channels(raw.info), "ICLabel on 29"), (odd_names, "not used")):
        raw.rename_channels(dict(zip(eeg.brain_channels(raw.info), names, strict=True)))
        model.feature_names_in_ = np.array(names, object)
        labels = hw.label(model, raw)
        assert method in labels.method
        assert labels.having("eye") == [np.abs(model.mixing_[0]).argmax()]


def damaged(x):
    return bad_channels(x, RATE, np.full((x.shape[1], 3), np.nan))


def test_a_remote_electrode_may_be_unrelated_to_the_rest(rng):
    x = rng.normal(size=(8000, 8)) + 2 * rng.normal(size=(8000, 1)) * (np.arange(8) > 0)
    for first, expected in (("Fpz", []), ("P1", [0])):
        info = mne.create_info([first, "Oz", "POz", "P3", "O1", "PO4", "PO7", "CP6"], RATE, "eeg")
        assert list(bad_channels(x, RATE, eeg.positions(info))) == expected


def test_damage_is_found_and_blinks_are_not_damage(fitted, rng):
    x = fitted[0].get_data("eeg").T
    assert damaged(x) == {}
    assert not bad_spans(x, RATE).any()
    x[:, 3], x[:, 7] = 0, x.std() * rng.normal(size=len(x))
    assert [reason[:4] for reason in damaged(x).values()] == ["flat", "unre"]
    x[1000:1200] *= 30
    np.testing.assert_array_equal(np.flatnonzero(bad_spans(x, RATE)), np.arange(800, 1400))


def test_an_evoked_response_is_cleaned_and_unprepared_data_are_warned_of(fitted):
    raw, model, found = fitted
    epochs = mne.make_fixed_length_epochs(raw, 2.0, preload=True, verbose="error")
    epochs.apply_baseline((0, 0.2), verbose="error")
    cleaned = model.remove(epochs.average(), found[0])
    expected = model.remove(epochs, found[0]).average()
    assert (type(cleaned), cleaned.nave) == (mne.EvokedArray, 20)
    np.testing.assert_allclose(cleaned.data, expected.data, atol=1e-15)
    with pytest.warns(hw.HeadwaterWarning, match="baseline-corrected"):
        hw.SOBI(tol=1e-2).fit(epochs)
    drifting = raw.copy().apply_function(lambda x: x + 1e-4 * np.linspace(0, 1, len(x)) ** 2)
    with pytest.warns(hw.HeadwaterWarning, match="not high-passed"):
        hw.SOBI(tol=1e-2).fit(drifting)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The provided")
@pytest.mark.parametrize(
    ("rate", "name"), [(100, "biosemi16"), (125, "biosemi32"), (500, "biosemi64")]
)
def test_the_networks_inputs_are_those_of_mne_icalabel(rate, name, rng):
    theirs = pytest.importorskip("mne_icalabel.iclabel").get_iclabel_features
    montage = mne.channels.make_standard_montage(name)
    info = mne.create_info(montage.ch_names, rate, "eeg").set_montage(montage)
    sources = signal.lfilter([1], [1, -0.9], rng.normal(size=(3, round(21.7 * rate))))
    sources[0] = signal.filtfilt(*signal.iirnotch(49.9, 5, rate), sources[0])
    patterns = 1e-5 * rng.normal(size=(len(montage.ch_names), 3))
    centred, ones = patterns - patterns.mean(axis=0), np.ones(len(patterns))
    ica = eeg.mne_ica(info.copy(), ones, 0 * ones, centred / centred.std(axis=0), 1, 0)
    expected = theirs(mne.io.RawArray(centred @ sources, info, verbose="error"), ica)
    for ours, wanted in zip(_iclabel.features(info, patterns, sources.T), expected, strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-4)


def test_a_channel_that_fails_part_way_is_bad(fitted, rng):
    x = fitted[0].get_data("eeg").T
    x[6000:, 2], x[6000:, 5] = 0, 30 * x.std() * rng.normal(size=2000)
    assert damaged(x) == {
        2: "flat for 25% of the time",
        5: "loud and unrelated to the others for 25% of the time",
    }
    x[2400:] = 0
    assert damaged(x) == {}
    np.testing.assert_array_equal(np.flatnonzero(bad_spans(x, RATE)), np.arange(2400, 8000))


@pytest.mark.parametrize("common", ["hum", "noise"])
def test_what_all_channels_share_hides_no_bad_one(fitted, rng, common):
    x = fitted[0].get_data("eeg").T
    x[:, 7] = 3 * x.std() * rng.normal(size=len(x))
    shared = np.sin(np.pi / 2 * np.arange(len(x))) if common == "hum" else rng.normal(size=len(x))
    assert list(damaged(x + 30 * x.std() * shared[:, None])) == [7]


def test_a_majority_of_flat_channels_makes_no_other_bad(fitted):
    x = np.pad(fitted[0].get_data("eeg").T, [(0, 0), (0, 14)])
    assert damaged(x) == dict.fromkeys(range(10, 24), "flat")


TIME = Stretches(RATE, np.zeros(1, int), np.ones(8000, bool))
INFO, PLACES = cap()


def around(name):
    return np.exp(-np.square(PLACES - PLACES[INFO.ch_names.index(name)]).sum(axis=1) / 0.005)


MAPS = {
    "gradient": PLACES @ [1.0, 0.4, 0.3],
    "temporal": around("T7"),
    "frontal": around("Fp1") + around("Fp2"),
    "left frontal": around("F7") + around("Fp1"),
    "mid frontal": around("Fz"),
    "glance": around("F7") + around("Fp1") - around("F8") - around("Fp2"),
    "lone": np.eye(32)[INFO.ch_names.index("O2")] + 0.02,
}


def labelled(source, where, network=None, placed=True):
    """`network` is the label that ICLabel is sure of."""
    info = INFO if placed else mne.create_info(32, RATE, "eeg")
    source = TIME.band(source + 0.01 * np.random.default_rng(1).normal(size=8000), 1.0)
    maps = np.column_stack([MAPS[where], MAPS["gradient"], MAPS["gradient"]])  # mostly wide
    traces = np.column_stack([source, 1e-3 * np.random.default_rng(2).normal(size=(8000, 2))])
    sources = as_components(Sources, traces, maps, info)
    belief = network and 1.0 * (np.array(_iclabel.CLASSES) == network)
    return combined(0, belief, signs_of(sources, 0))


def label_of(*arguments, **options):
    label = labelled(*arguments, **options)
    return label.label if label.probability >= 0.8 else None


@pytest.mark.parametrize("network", [None, "heart"])
def test_a_heart_beats_unevenly_and_has_a_far_field(network, rng):
    beats, clicks = (bumps(np.cumsum(rng.normal(0.7, sd, 60)), 0.012) for sd in (0.03, 0))
    assert label_of(beats, "gradient", network) == "heart"
    assert label_of(clicks, "gradient", network) not in ARTEFACTS
    assert label_of(beats, "temporal", network) not in ARTEFACTS
    unplaced = labelled(beats, "gradient", network, placed=False)
    assert (unplaced.probability < 0.8, UNTOLD in unplaced.evidence) == (True, True)


def test_a_heart_does_not_pause(rng):
    gaps = rng.normal(0.6, 0.02, 60)
    assert find_beats(bumps(np.cumsum(gaps), 0.012), TIME).steadiness > 0.95
    gaps[[15, 30]] = 6
    noise = 0.01 * rng.normal(size=8000)
    assert label_of(bumps(np.cumsum(gaps), 0.012) + noise, "gradient") != "heart"


@pytest.mark.parametrize("network", [None, "eye", "muscle", "channel"])
@pytest.mark.parametrize("where", ["frontal", "lone"])
def test_discharges_and_rhythms_are_no_artefacts(where, network, rng):
    times = np.cumsum(rng.uniform(0.5, 3, 30))
    assert (
        label_of(0.6 * bumps(times + 0.15, 0.08) - bumps(times, 0.015), where, network)
        not in ARTEFACTS
    )
    assert label_of(TIME.band(rng.normal(size=8000), 9, 11), where, network) not in ARTEFACTS


def test_blinks_are_smooth_one_sided_and_frontal(rng):
    times = np.cumsum(rng.uniform(1.5, 4, 12))
    blinks, noise = bumps(times, 0.08), 0.02 * rng.normal(size=8000)
    np.testing.assert_allclose(find_waves(blinks + noise, TIME) / RATE, times, atol=0.02)
    assert not len(find_waves(bumps(times[::2], 0.08) - bumps(times[1::2], 0.08) + noise, TIME))
    assert label_of(blinks, "frontal") == label_of(bumps(times[:1], 0.08), "frontal") == "eye"
    assert label_of(bumps(times, 0.04), "frontal") == "eye"
    assert label_of(blinks + 9 * bumps(times[::5], 0.08), "frontal") == "eye"  # with deep dips
    assert label_of(blinks, "frontal", placed=False) == "eye"
    assert label_of(blinks, "temporal") != "eye"
    assert label_of(blinks * (1 + 0.4 * rng.normal(size=8000)), "frontal") == "eye"  # with muscle
    assert label_of(bumps(times[:1], 0.08), "frontal", placed=False) != "eye"


@pytest.mark.parametrize(
    ("waves", "where", "placed"),
    [
        ([(-1, 0, 0.08)], "frontal", True),
        ([(-1, 0, 0.08)], "frontal", False),
        ([(1, 0, 0.08)], "left frontal", True),
        ([(1, 0, 0.08)], "mid frontal", True),
        ([(1, 0, 0.08), (0.8, -0.15, 0.015)], "frontal", True),
        ([(1, 0, 0.05), (-0.4, 0.12, 0.07)], "frontal", False),
    ],
)
def test_frontal_discharges_are_kept_and_named_whatever_the_network_says(waves, where, placed, rng):
    times = np.cumsum(rng.uniform(1.5, 4, 12))
    source = sum(height * bumps(times + delay, width) for height, delay, width in waves)
    label = labelled(source, where, "eye", placed)
    assert (label.probability, UNTOLD in label.evidence) == (0.5, True)


def test_slow_waves_are_the_eyes_only_with_their_field(rng):
    slow = TIME.band(np.cumsum(rng.normal(size=8000)), 0.5, 20)
    assert label_of(slow, "glance", "eye") == "eye"
    assert label_of(slow, "mid frontal", "eye") is None
    assert label_of(TIME.band(rng.normal(size=8000), 2, 3), "frontal", "eye") is None


def test_a_doubt_that_stops_no_removal_raises_no_alarm():
    doubt = [Sign("eye", f"But no. {UNTOLD}", limit=0.5)]
    said = [combined(0, np.array([1 - p, 0, p, 0, 0, 0, 0]), doubt).evidence for p in (0.7, 0.9)]
    assert [("But no." in each, UNTOLD in each) for each in said] == [(True, False), (True, True)]


def test_a_head_has_one_pair_of_eyes(rng):
    times = np.cumsum(rng.uniform(2, 4, 12))
    traces = np.column_stack([bumps(times + delay, 0.08) for delay in (0, 0.05, 1)])
    traces = TIME.band(traces + 0.01 * rng.normal(size=traces.shape), 1.0)
    sources = as_components(Sources, traces, np.outer(MAPS["frontal"], [3, 1, 1]), INFO)
    labels = [combined(k, None, signs_of(sources, k)) for k in range(3)]
    assert [label.probabilities["eye"] > 0.8 for label in labels] == [True, True, False]
    assert UNTOLD in labels[2].evidence


@pytest.mark.parametrize(("share", "expected"), [(0.15, None), (0.9, "line")])
def test_line_noise_must_be_most_of_a_component(share, expected, rng):
    hum = np.sqrt(2 * share) * np.sin(2 * np.pi * 50 * np.arange(8000) / RATE)
    assert (
        label_of(hum + np.sqrt(1 - share) * rng.normal(size=8000), "gradient", "line") == expected
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["EEG Fp1-Pz", "EEG O2-Pz", "EEG Cz-Pz", "EEG A2-A1"], ["fp1", "o2", "cz", ""]),
        (["Fp1.", "Cz..", "EEG T3-REF", "C3-M2"], ["fp1", "cz", "t3", "c3"]),
        (["Fp1-F7", "F7-T7", "T7-P7"], ["", "", ""]),
    ],
)
def test_electrodes_are_known_by_their_names(names, expected):
    assert eeg.electrodes_of(names) == expected


def test_positions_in_another_frame_give_way_to_the_standard_ones():
    turned = INFO.copy()
    for channel in turned["chs"]:
        channel["loc"][:2] = channel["loc"][1], -channel["loc"][0]
    np.testing.assert_array_equal(eeg.positions(INFO), PLACES)
    np.testing.assert_allclose(eeg.positions(turned), PLACES, atol=0.04)
    lettered = [f"{letter}{k}" for letter in "ABCD" for k in range(1, 33)]
    assert np.isnan(eeg.positions(mne.create_info(lettered, RATE, "eeg"))).all()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ({"Fpz": 1.0, "AF7": 0.9, "F4": 0.4}, True),
        ({"Fpz": 0.4, "F4": 1.0}, False),
        ({"Fpz": 1.0, "O1": -1.0}, False),
    ],
)
def test_a_blinks_field_is_about_largest_at_the_eyes_in_any_reference(pattern, expected):
    names = ["Fpz", "AF7", "F4", "T7", "Cz", "C3", "P4", "O1"]
    sensors, values = (
        Sensors(mne.create_info(names, RATE, "eeg")),
        [pattern.get(n, 0) for n in names],
    )
    for reference in (0, 0.5, 1):
        assert sensors.is_from_blinks(np.array(values) - reference) == expected


@pytest.mark.slow
def test_the_fields_of_eyes_heart_and_brain_are_told_apart_in_a_real_helmet():
    path = data_file("meg/141027_cropped_90Hz_raw.fif")
    from benchmarks.separate.cleaning import field_of

    info = mne.io.read_raw(path, verbose="error").pick("mag").info
    eyes = field_of(info, [(-0.03, 0.07, -0.04), (0.03, 0.07, -0.04)], (0, 0.6, 1))
    heart = field_of(info, [(-0.03, 0.03, -0.28)], (-1, -0.3, -0.3))
    brain = field_of(info, [(0.02, -0.05, 0.03)], (1, 0, 0))
    sensors = Sensors(info)
    assert [sensors.is_from_blinks(field) for field in (eyes, brain)] == [True, False]
    assert [sensors.is_from_brain(field) for field in (heart, brain)] == [False, True]

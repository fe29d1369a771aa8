from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal

import headwater as hw
from headwater.core import eeg
from headwater.eeg import ARTEFACTS, Label, _iclabel, bad_channels, bad_spans, decide
from headwater.eeg._labels import _combined
from headwater.eeg._signs import signs
from tests.eeg.heads import KINDS, RATE, head, mne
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
    assert "ICLabel was not used, since it needs at least 16 channels" in str(labels)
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
@pytest.mark.parametrize("positions", [True, False])
def test_the_sample_s_blink_is_found_after_a_high_pass_of_2_hz(positions):
    data_file("eeglab")
    from benchmarks.separate.scalp import sample

    raw = sample().filter(2, None, verbose="error")
    if positions:
        pytest.importorskip("mne_icalabel")
    else:
        raw.set_montage(None).rename_channels(lambda name: f"E{raw.ch_names.index(name)}x")
    model = hw.AdaptiveICA(random_state=0).fit(raw)
    labels = hw.label(model, raw)
    assert labels.method.startswith("Labels are from ICLabel") == positions
    assert labels.having("eye") == [np.abs(model.mixing_[0]).argmax()]


def decisions(eye, stability, groups=(), shares=(1, 1)):
    labels = [Label(k, "", p, "", {"eye": p, "brain": 1 - p}) for k, p in enumerate(eye)]
    audit = SimpleNamespace(
        findings=[SimpleNamespace(stability=own) for own in stability],
        groups=[SimpleNamespace(members=members, stable=True) for members in groups],
    )
    return [own.remove for own in decide(labels, audit, np.array(shares), ["eye"])]


def test_only_what_is_sure_and_recurs_is_removed_and_a_stable_group_goes_as_one():
    assert decisions([0.9, 0.7], [0.99, 0.99]) == [True, False]
    assert decisions([0.9, 0.9], [0.99, 0.7]) == [True, False]
    assert decisions([0.99, 0.7], [0.7, 0.7], [(0, 1)]) == [True, True]
    assert decisions([0.99, 0.1], [0.99, 0.99], [(0, 1)], (100, 1)) == [False, False]


def test_damage_is_found_and_blinks_are_not_damage(fitted, rng):
    x = fitted[0].get_data("eeg").T
    assert bad_channels(x, RATE) == {}
    assert not bad_spans(x, RATE).any()
    x[:, 3], x[:, 7] = 0, x.std() * rng.normal(size=len(x))
    assert [reason[:4] for reason in bad_channels(x, RATE).values()] == ["flat", "unre"]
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
    ("rate", "cap"), [(100, "biosemi16"), (125, "biosemi32"), (200, "biosemi16"), (500, "EGI_256")]
)
def test_the_networks_inputs_are_those_of_mne_icalabel(rate, cap, rng):
    theirs = pytest.importorskip("mne_icalabel.iclabel").get_iclabel_features
    montage = mne.channels.make_standard_montage(cap)
    info = mne.create_info(montage.ch_names, rate, "eeg").set_montage(montage)
    sources = signal.lfilter([1], [1, -0.9], rng.normal(size=(3, round(21.7 * rate))))
    sources[0] = signal.filtfilt(*signal.iirnotch(49.9, 5, rate), sources[0])
    patterns = 1e-5 * rng.normal(size=(len(montage.ch_names), 3))
    centred, ones = patterns - patterns.mean(axis=0), np.ones(len(patterns))
    ica = eeg.mne_ica(info.copy(), ones, 0 * ones, centred / centred.std(axis=0), 1, 0)
    expected = theirs(mne.io.RawArray(centred @ sources, info, verbose="error"), ica)
    for found, wanted in zip(_iclabel.features(info, patterns, sources.T), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_channel_that_fails_part_way_is_bad(fitted, rng):
    x = fitted[0].get_data("eeg").T
    x[6000:, 2], x[6000:, 5] = 0, 30 * x.std() * rng.normal(size=2000)
    assert bad_channels(x, RATE) == {
        2: "flat for 25% of the time",
        5: "loud and unrelated to the others for 25% of the time",
    }
    x[2400:] = 0
    assert bad_channels(x, RATE) == {}
    np.testing.assert_array_equal(np.flatnonzero(bad_spans(x, RATE)), np.arange(2400, 8000))


@pytest.mark.parametrize(
    ("jitter", "network", "expected"),
    [(0.03, None, "heart"), (0, None, "other"), (0.03, "brain", "brain"), (0.03, "other", "heart")],
)
def test_a_regular_brain_response_is_no_heart(jitter, network, expected, rng):
    times = np.cumsum(0.7 + jitter * rng.normal(size=60))
    source = np.exp(-(((np.arange(8000)[:, None] / RATE - times) / 0.012) ** 2)).sum(axis=1)
    found = signs(source + 0.01 * rng.normal(size=8000), "O1", RATE, ["O1"], {}, {})
    belief = network and 1.0 * (np.array(_iclabel.CLASSES) == network)
    assert _combined(0, belief, [own for own in found if own.direct]).label == expected


@pytest.mark.parametrize(("share", "sure"), [(0.15, False), (0.9, True)])
def test_line_noise_must_be_most_of_a_component(share, sure, rng):
    hum = np.sqrt(2 * share) * np.sin(2 * np.pi * 50 * np.arange(8000) / RATE)
    found = signs(hum + np.sqrt(1 - share) * rng.normal(size=8000), "O1", RATE, ["O1"], {}, {})
    own = _combined(0, 1.0 * (np.array(_iclabel.CLASSES) == "line"), list(found))
    assert (own.probabilities["line"] > 0.8) == sure

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import fftconvolve

import headwater as hw
from headwater.core import arrays
from headwater.separate._convolutive import spectra
from headwater.separate._convolutive.evidence import moved
from headwater.separate.spectrograms import turns
from headwater.trust import _case
from tests.support import data_file, matched

pytestmark = pytest.mark.slow
RATE = 8000


def room(talkers=2, microphones=2, seconds=6, seed=0, **more):
    return hw.datasets.room(
        talkers, microphones, seconds=seconds, rate=RATE, random_state=seed, **more
    )[:2]


def fitted(x, count=2, **more):
    return hw.ConvolutiveICA(count, rate=RATE, **more).fit(x)


def missed(found, truth):
    return np.var(found - truth) / np.var(truth)


@pytest.fixture(scope="module")
def scene():
    truth, x = room(seconds=12)
    return truth, x, fitted(x[: 8 * RATE])


def test_sources_are_as_the_first_microphone_hears_them_later_too(scene):
    truth, x, model = scene
    later, found = truth[8 * RATE :], model.transform(x[8 * RATE :])
    order = np.abs(found.T @ later).argmax(axis=1)
    assert missed(found, later[:, order]) < 0.08
    assert missed(model.remove(x[8 * RATE :], 0)[:, 0], later[:, order[1]]) < 0.08
    assert missed(model.inverse_transform(model.transform(x)), x) < 0.01


def test_blocks_do_not_show(scene, monkeypatch):
    _, x, model = scene
    whole = model.transform(x), model.remove(x, 1)
    monkeypatch.setattr(arrays, "_BLOCK_CELLS", 1000)
    np.testing.assert_allclose(model.transform(x), whole[0], atol=1e-4)
    np.testing.assert_allclose(model.remove(x, 1), whole[1], atol=1e-4)


def test_a_long_recording_is_learnt_from_excerpts_that_are_not_silent(scene, monkeypatch):
    truth, x, _ = scene
    monkeypatch.setattr(spectra, "_MOST_SECONDS", 8)
    model = fitted(np.vstack([np.zeros((40 * RATE, 2)), x]))
    assert matched(model.transform(x), truth).min() > 0.93


@pytest.mark.parametrize(("talkers", "channels"), [(1, 2), (2, 4), (3, 4)])
def test_the_talkers_are_counted(talkers, channels):
    truth, x = room(talkers, channels)
    model = fitted(x, None)
    assert model.n_components_ == talkers
    assert matched(model.transform(x), truth).min() > 0.95


def test_more_talkers_than_microphones_are_separated_and_it_says_so(tmp_path, monkeypatch):
    truth, x = room(3, 2, seconds=4, reverberation=0.1)
    with pytest.warns(hw.HeadwaterWarning, match="copy"):
        hw.save(fitted(x := x[:, [0, 1, 0]], 3), tmp_path / "m.hw")
    model = hw.load(tmp_path / "m.hw")
    sources = model.transform(x)
    assert matched(sources, truth).min() > 0.88
    for channel in (0, 2):
        assert missed(model.remove(x, [0, 1])[:, channel], sources[:, 2]) < 0.1
    assert missed(sources.sum(axis=1), x[:, 0]) < 1e-3
    assert "no fixed filter" in " ".join(model.assumptions().notes)
    monkeypatch.setattr(arrays, "_BLOCK_CELLS", 30_000)
    assert missed(model.transform(x), sources) < 0.02


def test_four_talkers_in_a_stereo_recording():
    data_file("sisec")
    from benchmarks.separate.scenes import sisec

    truth, x = sisec()
    correlations = matched(hw.ConvolutiveICA(4).fit_transform(x), truth)
    assert np.mean(10 * np.log10(correlations**2 / (1 - correlations**2))) > 4.8


def test_turns_ignore_leaks_short_gaps_and_clicks(rng):
    seconds = np.arange(10 * RATE) / RATE
    first = (seconds < 4) & (np.abs(seconds - 2) > 0.1)
    second = (seconds > 7) | (np.abs(seconds - 5) < 0.01)
    voices = rng.normal(size=(len(seconds), 3)) * np.c_[first, second, 0 * first]
    heard = turns(voices @ [[1, 0.2, 0], [0.2, 1, 0], [0, 0, 1]], RATE)
    np.testing.assert_allclose(np.vstack(heard), [[0, 4], [7, 10]], atol=0.06)
    assert [len(spans) for spans in heard] == [1, 1, 0]


def test_dereverberation_empties_the_pauses():
    _, x = room(2, 4, reverberation=0.6)

    def pauses(model):
        powers = np.square(model.transform(x)).reshape(-1, 400, 2).mean(axis=1)
        return np.quantile(powers / powers.mean(axis=0), 0.15)

    assert pauses(fitted(x, dereverberate=True)) < 0.6 * pauses(fitted(x))


def test_the_audit_supports_clear_talkers(scene):
    truth, x, model = scene
    result = hw.audit(model, x)
    assert result.verdicts == ["supported"] * 2
    assert (result.purity_lower < matched(model.transform(x), truth)).all()


def test_the_audit_catches_a_missing_talker_and_a_split_one():
    x = room(2, 2)[1]
    merged = hw.audit(fitted(x, 1), x)
    assert (merged.verdicts, merged.n_sources) == (["ambiguous"], 2)
    x = room(1, 2)[1]
    assert hw.audit(fitted(x, 2), x).verdicts == ["dependent"] * 2


def test_a_talker_beyond_the_number_of_microphones_is_counted_and_missed():
    x = room(3, 2)[1]
    assert fitted(x, None).n_components_ == 3
    result = hw.audit(fitted(x, 2), x)
    assert (result.verdicts, result.n_sources) == (["ambiguous"] * 2, 3)
    assert "more sources than the 2 microphones" in result.findings[0].meaning


def test_the_excerpts_of_a_long_recording_are_explained_to_their_ends(monkeypatch):
    x = room(2, 4, seconds=12, reverberation=0.3)[1]
    monkeypatch.setattr(_case, "MOST_ROWS_COMPARED", 4 * RATE)
    monkeypatch.setattr(_case, "_SECONDS_COMPARED", 4)
    checks = {check.name: check.value for check in hw.audit(fitted(x), x).findings[0].checks}
    assert checks["unexplained"] < 0.005  # filters that ring leave 0.027


def test_the_audit_catches_a_talker_who_moves():
    first, second = (room(1, 2, seconds=4, seed=seed)[1] for seed in (0, 1))
    x = np.vstack([first, second @ [[1, 0], [0, -1]]])
    assert hw.audit(fitted(x, 1), x).findings[0].cause == "changing mixing"


def test_the_audit_catches_swapped_bands(scene):
    _, x, _ = scene
    model = fitted(x)
    gains = np.fft.rfft(model.filters_, taps := model.filters_.shape[2])
    gains[..., taps // 16 : taps // 7] = gains[::-1, :, taps // 16 : taps // 7].copy()
    model.filters_ = np.fft.irfft(gains, taps).astype(np.float32)
    assert "supported" not in hw.audit(model, x).verdicts


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:, :1], "mono"),
        (lambda x: x[:, [0, 0]], "saved as stereo"),
        (lambda x: x * [1, 0], "is constant"),
        (lambda x: 0 * x, "silent"),
        (lambda x: np.tile(x, 9), "limit is 16"),
    ],
)
def test_what_cannot_be_separated_is_named(scene, spoil, message):
    with pytest.raises(hw.InputError, match=message):
        fitted(spoil(scene[1]))


def test_a_dead_microphone_is_left_out_and_a_short_clip_is_not_trusted(scene, rng):
    truth, x, _ = scene
    more = np.column_stack([0.01 * rng.normal(size=len(x)), x])
    with pytest.warns(hw.HeadwaterWarning, match="column 0 is only noise"):
        assert matched(fitted(more).transform(more), truth).min() > 0.95
    with pytest.warns(hw.HeadwaterWarning, match="too short"):
        model = fitted(x[2000:2300])
    assert "supported" not in hw.audit(model, x[2000:2300]).verdicts


def test_the_command_finds_the_delays_and_writes_sound(scene, run):
    truth, x, _ = scene
    soundfile.write("room.wav", 0.99 * x / np.abs(x).max(), RATE)
    result = json.loads(run("separate", "room.wav", "--out", "out", "--json").stdout)
    assert (result["method"], result["verdicts"]) == ("convolutive", ["supported"] * 2)
    found = np.column_stack([soundfile.read(f"out/sources.{k}.wav")[0] for k in (0, 1)])
    assert matched(found, truth).min() > 0.95
    assert np.abs(found).max() < 0.999
    assert Path("out/report.html").read_text(encoding="utf-8").count("<audio") == 3
    for told, spans in zip(
        result["speaking_times"], hw.load("out/model.hw").speaking_times(x), strict=True
    ):
        assert np.diff(told).sum() == pytest.approx(np.diff(spans).sum(), abs=0.1)
    run("apply", "out/model.hw", "room.wav", "--remove", 0, "--out", "less.wav")
    assert matched(soundfile.read("less.wav")[0][:, :1], found[:, 1:]) > 0.99
    soundfile.write("fast.wav", x / 20, 2 * RATE)
    assert "8000 Hz" in run("apply", "out/model.hw", "fast.wav", "--out", "a.wav", status=2).output


def test_one_talker_in_a_live_room_is_counted_as_one(rng):
    voice = soundfile.read(data_file("sisec/2mix4src130ms/src3.wav"))[0]
    response = np.load(data_file("rooms/air_lecture.npz"))["rir"][3]
    x = fftconvolve(voice[None], response, axes=-1)[:, : len(voice)].T
    x = x / x.std() + 0.003 * rng.normal(size=x.shape)
    assert hw.ConvolutiveICA().fit(x).n_components_ == 1


def test_an_impure_voice_in_a_hall_is_not_supported():
    data_file("rooms")
    from benchmarks.separate.calibration import measure

    table = measure("rooms: hall", 500, 2)
    assert table.truth.min() < 0.9
    assert (table.lower <= table.truth).all()


def test_spare_microphones_do_not_cancel_a_talker_in_a_long_recording():
    data_file("rooms")
    from benchmarks.separate.scenes import STANDARD

    truth, x = STANDARD["medium"](200)
    assert matched(hw.ConvolutiveICA(2).fit(np.tile(x, (3, 1))).transform(x), truth).min() > 0.95


def test_voices_whose_vowels_and_consonants_alternate():
    data_file("rooms")
    from benchmarks.separate.scenes import STANDARD

    truth, x = STANDARD["medium"](14)
    assert matched(hw.ConvolutiveICA(2).fit_transform(x), truth).min() > 0.95


@pytest.mark.parametrize("hiss", [0, 0.01])
def test_a_silent_start_changes_nothing(scene, hiss, rng):
    truth, x, _ = scene
    padded = np.vstack([hiss * x.std() * rng.normal(size=(4 * RATE, 2)), x[: 8 * RATE]])
    model = fitted(padded, None)
    assert matched(model.transform(x), truth).min() > 0.96
    assert hw.audit(model, padded).verdicts == ["supported"] * 2


def test_a_talker_who_comes_in_late_has_not_moved(rng):
    early = np.arange(8 * RATE) < 4 * RATE
    talkers = rng.laplace(size=(2, 8 * RATE)) * [early, ~early]
    channels = [[1, 0.3], [0.5, 1]] @ talkers + (noise := 0.01 * rng.normal(size=talkers.shape))
    assert moved(talkers + noise, channels, RATE).max() < 0.01


def test_channels_that_hold_one_signal_separate_nothing(scene, rng):
    first = scene[1][:, 0]
    noise = first.std() * rng.normal(size=len(first))
    for second in (np.roll(first, 1), first + 1e-3 * noise, noise):
        with pytest.raises(hw.InputError, match="Only one microphone works"):
            fitted(np.column_stack([first, second]), None)
    with pytest.warns(hw.HeadwaterWarning, match="rank 1"):
        linear = hw.ICA().fit(twice := np.column_stack([first, first]))
    (finding,) = hw.audit(linear, twice).findings
    assert (finding.verdict, finding.purity_lower) == ("ambiguous", 0)


def test_a_microphone_that_has_died_since_the_fit_is_named(scene, run):
    hw.save(scene[2], "m.hw")
    soundfile.write("x.wav", scene[1] * [0.05, 0], RATE)
    assert "flat here" in run("apply", "m.hw", "x.wav", "--remove", 0, "--out", "y.wav").stderr

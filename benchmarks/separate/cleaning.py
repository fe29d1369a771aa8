"""What `clean` removes and what it spares, on real recordings and with planted sources.

python -m benchmarks.separate.cleaning [blinks] [arithmetic] [runs] [brain] [artefacts] [speed]

The rules were tuned with SEEDS from 0 to 4, and on other frontal dipoles. The last four of
`brain_sources` were not tried until the rules were fixed.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import mne
import numpy as np
from scipy import signal

import headwater as hw
from benchmarks.common import chosen, data_file, timed
from benchmarks.separate import scalp
from headwater.core import eeg

SEED = int(os.environ.get("SEEDS", "7"))
RADIUS = 0.09  # of the spherical head, in metres
SUBJECTS = 10
PEER = """
import sys, mne
from benchmarks.separate.cleaning import with_mne
mne.set_log_level("error")
for path in sys.argv[1:]:
    raw = mne.io.read_raw(path, preload=True).set_eeg_reference("average")
    with_mne(raw).save(path.replace("_raw", "_peer_raw"))
"""


def with_mne(raw, components=None):
    """MNE's pipeline: Picard, with ICLabel for EEG and `find_bads_*` for MEG."""
    from mne_icalabel import label_components

    copy, extended = raw.copy().filter(1, None), {"ortho": False, "extended": True}
    ica = mne.preprocessing.ICA(components, method="picard", random_state=0, fit_params=extended)
    ica.fit(copy)
    if "eeg" in raw:
        labels = label_components(copy, ica, "iclabel")["labels"]
        bad = [k for k, label in enumerate(labels) if label not in ("brain", "other")]
    else:  # a frontal sensor stands in for the EOG lead
        bad = ica.find_bads_eog(copy, ch_name="MEG0511")[0] + ica.find_bads_ecg(copy)[0]
    return ica.apply(raw.copy(), exclude=bad)


def blinks():
    """All the electrodes, and random subsets of them that keep the frontal pole."""
    rng, shares = np.random.default_rng(SEED), []
    recordings = [(scalp.sample().pick("eeg"), "FPz")] + [
        (scalp.motor(k), "Fpz") for k in (3, 4, 5)
    ]
    for whole, pole in recordings:
        others = [name for name in whole.ch_names if name != pole]
        for count in sorted({8, 10, 12, 16, 24, min(32, len(others) + 1), len(others) + 1}):
            raw = whole.copy().pick([pole, *rng.choice(others, count - 1, replace=False)])
            result = hw.clean(raw)
            shares.append(scalp.blinks_removed(raw, result.cleaned, pole))
            print(f"{pole}, {count} channels: {shares[-1]:.1%} {result.failure}", flush=True)
    print(f"blinks removed: {min(shares):.1%} to {max(shares):.1%}, in {len(shares)} cases")


def arithmetic():
    for subject in ("00", "02"):
        raw = scalp.arithmetic(subject)
        cleaned = hw.clean(raw).cleaned
        names = ("C3", "Cz", "C4", "P3", "Pz", "P4", "T5", "T6", "O1", "O2")
        changes = [scalp.alpha_change(raw, cleaned, [f"EEG {name}"]) for name in names]
        print(f"subject {subject}: alpha changes by {min(changes):+.1%} to {max(changes):+.1%}")


def runs():
    raws = [scalp.motor(k) for k in (3, 4, 5)]
    results = zip(raws, hw.clean_together(raws), strict=True)
    changes = [scalp.alpha_change(raw, each.cleaned, ["O1", "Oz", "O2"]) for raw, each in results]
    print("occipital alpha changes by", np.round(changes, 3), f"{100 * np.ptp(changes):.1f} apart")


def backgrounds():
    """Two minutes of real EEG from each of three labs, with the electrodes on a sphere."""
    clinic = scalp.arithmetic("00").pick(range(19)).crop(3, 123).resample(125)
    motor = scalp.motor(3).crop(0, 120)
    for raw in (scalp.sample().pick("eeg").crop(0, 120), motor.pick(motor.ch_names[::2]), clinic):
        places = eeg.positions(raw.info)
        squares = np.square(places).sum(axis=1)
        places -= np.linalg.lstsq(np.c_[2 * places, np.ones(len(places))], squares)[0][:3]
        places *= RADIUS / np.linalg.norm(places, axis=1, keepdims=True)
        montage = mne.channels.make_dig_montage(
            dict(zip(raw.ch_names, places, strict=True)), coord_frame="head"
        )
        yield raw.set_annotations(None).filter(1, None), raw.info.copy().set_montage(montage)


def dipole_maps(info, count, rng):
    """Of dipoles at 0.5 to 0.8 of the radius, in any direction, by MNE's four-layer sphere."""
    outward = rng.normal(size=(count, 3))
    outward[:, 2] = np.abs(outward[:, 2])
    outward /= np.linalg.norm(outward, axis=1, keepdims=True)
    places = outward * RADIUS * rng.uniform(0.5, 0.8, (count, 1))
    sources = mne.setup_volume_source_space(pos={"rr": places, "nn": outward})
    sphere = mne.make_sphere_model((0, 0, 0), RADIUS)
    gain = mne.make_forward_solution(info, None, sources, sphere)["sol"]["data"]
    maps = (gain.reshape(len(gain), count, 3) * rng.normal(size=(count, 3))).sum(axis=2)
    return maps / np.abs(maps).max(axis=0)


def train(times, gaps, waves):
    """At each event, a sum of Gaussians: (height, delay, width), the last two in seconds."""
    since = times[:, None] - np.cumsum(gaps)
    return sum(height * np.exp(-(((since - delay) / width) ** 2)) for height, delay, width in waves)


def rhythm(times, hertz, rng):
    rate = 1 / times[1]
    band = signal.butter(2, [hertz - 1, hertz + 1], "bandpass", fs=rate, output="sos")
    swell = np.interp(times, np.arange(200), rng.lognormal(0, 0.5, 200))
    wave = signal.sosfiltfilt(band, rng.normal(size=len(times))) * swell
    return wave / wave.std()


def brain_sources(times, rng):
    """Rhythms of unit variance, and discharges of height 4, up to 30% briefer or longer."""

    def discharges(gaps, *waves):
        return train(times, gaps, np.array(waves) * [1, *[rng.uniform(0.7, 1.3)] * 2]).sum(axis=1)

    def sporadic():
        return 1 + rng.exponential(2.5, 80)

    in_runs = np.where(np.arange(100) % 8, 0.33, rng.uniform(5, 15, 100))
    spindles = train(times, 2 + sporadic(), [(4, 0, 0.35)]).sum(axis=1) * np.sin(26 * np.pi * times)
    polyspikes = [(-4, delay, 0.012) for delay in (0, 0.06, 0.12)]
    return {f"{hertz} Hz": rhythm(times, hertz, rng) for hertz in (6, 10, 20)} | {
        "periodic spikes": discharges(rng.normal(1, 0.06, 130), (-4, 0, 0.015), (0.8, 0.1, 0.05)),
        "spike and wave": discharges(sporadic(), (-4, 0, 0.02), (-3, 0.2, 0.09)),
        "sharp waves": discharges(sporadic(), (-4, 0, 0.04), (1.5, 0.12, 0.07)),
        "runs at 3 Hz": discharges(in_runs, (-4, 0, 0.015), (-3, 0.15, 0.07)),
        "polyspikes": discharges(sporadic(), *polyspikes, (-3, 0.3, 0.1)),
        "triphasic waves": discharges(
            rng.normal(0.6, 0.05, 220), (-1.5, 0, 0.03), (4, 0.1, 0.06), (-2, 0.27, 0.09)
        ),
        "K complexes": discharges(3 * sporadic(), (-4, 0, 0.11), (2.5, 0.35, 0.18)),
        "spindles": spindles,
    }


def planted(raw, added):
    return mne.io.RawArray(raw.get_data() + added, raw.info)


def shares_left(before, after, courses, maps):
    """The share of each planted source's power that is still there."""
    rate = before.info["sfreq"]
    removed = mne.filter.filter_data(before.get_data() - after.get_data(), rate, 1, None)
    taken = np.linalg.lstsq(mne.filter.filter_data(courses, rate, 1, None).T, removed.T)[0]
    return np.square(maps.T - taken).sum(axis=1) / np.square(maps).sum(axis=0)


def brain():
    """Every other dipole is one whose map is largest over the front, where the eyes' is."""
    rng, kept = np.random.default_rng(SEED), {"ICLabel": [], "no ICLabel": [], "no positions": []}
    at_front = itertools.cycle((False, True))
    for (background, sphere), strength in itertools.product(backgrounds(), (0.5, 1.5, 4)):
        size = strength * np.median(background.get_data().std(axis=1))
        maps = dipole_maps(sphere, 200, rng)
        peaks = np.abs(maps - np.median(maps, axis=0)).argmax(axis=0)
        frontal = maps[:, eeg.positions(sphere)[peaks, 1] > 0.6 * RADIUS]
        for name, course in brain_sources(background.times, rng).items():
            pattern = size * rng.choice(frontal if next(at_front) else maps, 1, axis=1)
            raw = planted(background, pattern * course)
            unnamed = raw.copy().set_montage(None).rename_channels(lambda name: f"x{name}x")
            results = [hw.clean(raw)]
            with mock.patch("headwater.eeg._iclabel.find_spec", return_value=None):
                results += [hw.clean(raw), hw.clean(unnamed)]
            for (how, shares), result in zip(kept.items(), results, strict=True):
                shares.append(shares_left(raw, result.cleaned, course[None], pattern).item())
                if shares[-1] < 0.9:
                    print(
                        f"{name} at {strength}, {how}: {shares[-1]:.0%}. {result.summary}",
                        flush=True,
                    )
    for how, shares in kept.items():
        print(f"{how}: {np.sum(np.array(shares) >= 0.9)} of {len(shares)} keep 90% of their power")


def field_of(info, places, moment):
    """Of current dipoles outside the brain, in an unbounded conductor. The largest value is 1."""
    sensors = np.array([channel["loc"] for channel in info["chs"]])
    offsets = sensors[:, :3] - np.array(places)[:, None]
    fields = (offsets / np.linalg.norm(offsets, axis=2, keepdims=True) ** 3).sum(axis=0)
    if "eeg" in info.get_channel_types():
        field = (fields - fields.mean(axis=0)) @ moment
    else:
        field = (np.cross(moment, fields) * sensors[:, 9:]).sum(axis=1)
    return field / np.abs(field).max()


def artefact_sources(times, info, rng):
    """Blinks, and a pulse whose T wave has a field of its own, each with a height of about 1."""
    blink = train(times, 0.8 + rng.exponential(3, 70), [(1, 0, 0.07), (0.4, 0.1, 0.1)])
    gaps = 0.85 + 0.04 * np.sin(np.arange(160) / 0.8) + rng.normal(0, 0.015, 160)
    qrs = train(times, gaps, [(1, 0, 0.014), (-0.3, 0.03, 0.014)]) @ rng.normal(1, 0.1, 160)
    t_wave = train(times, gaps, [(0.25, 0.25, 0.06)]).sum(axis=1)
    eyes, heart = [(side, 0.07, -0.04) for side in (-0.03, 0.03)], [(-0.03, 0.03, -0.28)]
    axis = np.array([-1, -0.3, -0.3]) + rng.normal(0, 0.2, 3)
    maps = [field_of(info, eyes, (0, 0.6, 1)), field_of(info, heart, axis)]
    maps.append(field_of(info, heart, axis + rng.normal(0, 0.4, 3)))
    return np.array([blink @ rng.uniform(0.6, 1.2, 70), qrs, t_wave]), np.array(maps).T


def simulated_meg(rng):
    """A Vectorview's magnetometers, 300 dipoles of 1/f noise, six rhythms, and sensor noise."""
    real = mne.io.read_raw(data_file("meg/141027_cropped_90Hz_raw.fif")).pick("mag")
    info = mne.create_info(real.ch_names, 150.0, "mag")
    for ours, theirs in zip(info["chs"], real.info["chs"], strict=True):
        ours.update(loc=theirs["loc"], coil_type=theirs["coil_type"])
    info["dev_head_t"] = mne.transforms.Transform("meg", "head")
    times = np.arange(18_000) / 150
    noise = signal.lfilter([0.3], [1, -0.9], rng.laplace(size=(300, len(times))))
    rhythms = [4 * rhythm(times, hertz, rng) for hertz in (6, 9, 10, 11, 19, 22)]
    values = dipole_maps(info, 306, rng) @ np.vstack([noise, rhythms])
    values = values / values.std() + 0.1 * rng.normal(size=values.shape)
    return mne.io.RawArray(3e-13 * values, info).filter(1, None), info


def artefacts():
    """Harm is the share of the 8 to 30 Hz power that goes, and is not the planted artefacts'."""
    rng, (sample, _, clinic) = np.random.default_rng(SEED), backgrounds()  # the second has a pulse
    print("| data | blink, pulse heights | power left of blinks, pulse; harm | the same for MNE |")
    cases = {"EEGLAB": sample, "arithmetic": clinic, "MEG": simulated_meg(rng)}
    for (name, (background, info)), heights in itertools.product(cases.items(), ((6, 2), (15, 5))):
        components = 40 if name == "MEG" else None
        if "eeg" in background:
            background = background.copy().set_eeg_reference().set_montage(info.get_montage())
        courses, maps = artefact_sources(background.times, info, rng)
        maps *= np.median(background.get_data().std(axis=1)) * np.array(heights)[[0, 1, 1]]
        raw, cells = planted(background, maps @ courses), []
        for cleaned in (hw.clean(raw, components=components).cleaned, with_mne(raw, components)):
            left = shares_left(raw, cleaned, courses, maps)
            pulse = np.average(
                left[1:], weights=courses[1:].var(axis=1) * np.square(maps[:, 1:]).sum(axis=0)
            )
            removed, truth, brain = (
                mne.filter.filter_data(values, raw.info["sfreq"], 8, 30).T
                for values in (raw.get_data() - cleaned.get_data(), courses, background.get_data())
            )
            harm = np.linalg.lstsq(truth, removed)[1].sum() / np.square(brain).sum()
            cells.append(f"{left[0]:.2%}, {pulse:.2%}; {harm:.1%}")
        print(f"| {name} | {heights} | {' | '.join(cells)} |", flush=True)


def speed():
    """Each subject is the sample, turned in time, with its own gains and a little noise."""
    sample, rng = scalp.sample(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"s{k}_raw.fif")) for k in range(SUBJECTS)]
        for path in paths:
            x = np.roll(sample.get_data(), rng.integers(sample.n_times), axis=1)
            x = x * rng.uniform(0.9, 1.1, (len(x), 1)) + 3e-7 * rng.normal(size=x.shape)
            mne.io.RawArray(x, sample.info).save(path)
        ours = ["-m", "headwater", "clean", *paths, "--out", f"{folder}/out"]
        for name, arguments in (("clean", ours), ("MNE", ["-c", PEER, *paths])):
            before = sum(os.times()[2:4])
            seconds = timed(subprocess.run, [sys.executable, *arguments], check=True)[0]
            print(f"{name}: {seconds:.0f} s, and {sum(os.times()[2:4]) - before:.0f} s of CPU")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    mne.set_log_level("error")
    for part in chosen(["blinks", "arithmetic", "runs", "brain", "artefacts", "speed"]):
        globals()[part]()

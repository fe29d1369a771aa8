"""A small simulated head whose artefacts are known."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal

from headwater.core.validation import Observed

mne = pytest.importorskip("mne")
NAMES = ["Fp1", "Fp2", "F3", "F4", "C3", "C4", "P3", "P4", "O1", "O2"]
KINDS = ["eye", "heart", "line", "muscle", "brain", "brain"]
RATE = 200


def bumps(times, width, rows=8000):
    return np.exp(-(((np.arange(rows)[:, None] / RATE - times) / width) ** 2)).sum(axis=1)


def cap():
    """The info of 32 electrodes, and their positions."""
    montage = mne.channels.make_standard_montage("biosemi32")
    info = mne.create_info(montage.ch_names, RATE, "eeg").set_montage(montage)
    return info, np.array([channel["loc"][:3] for channel in info["chs"]])


def as_components(kind, sources, maps, info, leads=()):
    """`Sources` or `Artefacts` with these high-passed sources and maps."""
    model = SimpleNamespace(
        components_=np.eye(maps.shape[1]), mixing_=maps, scale_=np.ones(len(maps))
    )
    return kind(model, info, Observed(sources, None, np.ones(len(sources), bool)), leads)


def head(seed=0, seconds=40):
    """The recording, with an ECG channel; its sources, the first of which are KINDS; their maps."""
    rng, n = np.random.default_rng(seed), seconds * RATE
    t = np.arange(n) / RATE

    def band(low, high):
        sections = signal.butter(2, [low, high], "bandpass", fs=RATE, output="sos")
        swell = np.interp(t, np.arange(2 * seconds) / 2, rng.lognormal(0, 0.6, 2 * seconds))
        return signal.sosfilt(sections, rng.normal(size=n)) * swell

    slow = (signal.lfilter([1], [1, -a], rng.laplace(size=n)) for a in (0.95, 0.9, 0.85, 0.8))
    beat = bumps(np.cumsum(rng.normal(0.8, 0.02, 2 * seconds)), 0.012, n)
    hum = np.sin(2 * np.pi * 50 * t)
    blink = bumps(np.cumsum(rng.uniform(1.5, 5, seconds)), 0.08, n)
    sources = np.column_stack([blink, beat, hum, band(25, 90), band(8, 12), band(9, 11), *slow])
    sources = sources / sources.std(axis=0) + 0.02 * rng.normal(size=sources.shape)
    places = np.repeat(np.arange(5), 2)
    maps = 0.5 * rng.normal(size=(10, 10)) + np.exp(-((places[:, None] - places) ** 2) / 4)
    maps[:, 0] = 4 * np.exp(-places)
    info = mne.create_info([*NAMES, "ECG"], RATE, ["eeg"] * 10 + ["ecg"])
    raw = mne.io.RawArray(1e-5 * np.c_[sources @ maps.T, 50 * beat].T, info, verbose="error")
    return raw.set_annotations(mne.Annotations([3.005], [0], ["Stimulus/S  1"])), sources, maps


def left_of(raw, sources, maps):
    """The share of each source's size that is still in the recording."""
    fitted = np.linalg.lstsq(np.c_[sources, sources[:, 0] * 0 + 1], raw.get_data(NAMES).T)[0]
    return np.linalg.norm(fitted[:-1], axis=1) / np.linalg.norm(1e-5 * maps, axis=0)

"""The public EEG recordings, and how their components and their cleaning are scored."""

from functools import cache

import mne
import numpy as np
from scipy import signal, stats

from benchmarks.common import data_file, matched

EYES = ("EOG1", "EOG2")


def sample():
    """Unfiltered, with its electrodes' names and places."""
    raw = mne.io.read_raw_eeglab(data_file("eeglab/eeglab_data.set"), preload=True, verbose="error")
    montage = mne.channels.read_custom_montage(data_file("eeglab/eeglab_chan32.locs"))
    raw.rename_channels(dict(zip(raw.ch_names, montage.ch_names, strict=True)))
    return raw.set_channel_types(dict.fromkeys(EYES, "eog")).set_montage(montage, verbose="error")


def motor(run):
    """One of PhysioNet's motor imagery runs, 3 to 5, with names such as Fpz for `Fpz.`."""
    raw = mne.io.read_raw(data_file(f"eeg_motor/S001R0{run}.edf"), preload=True, verbose="error")
    mne.datasets.eegbci.standardize(raw)
    return raw


def arithmetic(subject):
    """One of PhysioNet's people at rest, "00" or "02", whom its makers have cleaned."""
    path = data_file(f"eeg_arithmetic/Subject{subject}_1.edf")
    return mne.io.read_raw(path, preload=True, verbose="error")


@cache
def _dipole_fields():
    """(places, channels, 3): a basis for the maps of one dipole, every 4 mm in a spherical head."""
    info = sample().pick("eeg").info
    sphere = mne.make_sphere_model("auto", "auto", info)
    grid = mne.setup_volume_source_space(sphere=sphere, pos=4.0, mindist=1.0)
    gain = mne.make_forward_solution(info, None, grid, sphere)["sol"]["data"]
    gain = (gain - gain.mean(axis=0)).reshape(len(gain), -1, 3).swapaxes(0, 1)
    return np.linalg.qr(gain[np.isfinite(gain).all(axis=(1, 2))])[0]


def residual_variance(mixing):
    """The share of each map that the best single dipole leaves."""
    maps = mixing - mixing.mean(axis=0)
    maps /= np.linalg.norm(maps, axis=0)
    return 1 - np.square(_dipole_fields().swapaxes(1, 2) @ maps).sum(axis=1).max(axis=0)


def recurrence(unmixing_of, x):
    """The correlations between fits to the even and the odd ones of 32 blocks."""
    blocks = np.array_split(x, 32)
    return matched(*(x @ unmixing_of(np.vstack(blocks[k::2])).T for k in (0, 1)))


def information_reduction(unmixing, x):
    """The bits a sample by which the components share less than the channels."""
    before, after = (stats.differential_entropy(y).sum() for y in (x, x @ unmixing.T))
    return (before - after + np.linalg.slogdet(unmixing)[1]) / np.log(2)


def blinks_removed(before, after, channel):
    """The share by which the mean blink, of 100 µV or more, falls in one channel."""
    traces = [raw.copy().pick([channel]).filter(1, 15).get_data()[0] for raw in (before, after)]
    peaks = signal.find_peaks(traces[0], height=100e-6, distance=before.info["sfreq"] / 2)[0]
    return 1 - abs(traces[1][peaks].mean() / traces[0][peaks].mean())


def alpha_change(before, after, channels):
    """The share by which the power from 8 to 13 Hz rises, in these channels together."""
    spectra = (raw.compute_psd(fmin=8, fmax=13, picks=channels) for raw in (before, after))
    old, new = (spectrum.get_data().sum() for spectrum in spectra)
    return new / old - 1

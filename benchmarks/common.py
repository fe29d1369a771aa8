"""Timing, scoring and the public data that the benchmarks use."""

import os
import sys
import time
from pathlib import Path

import numpy as np
from scipy import signal, stats
from scipy.io import wavfile
from scipy.optimize import linear_sum_assignment

import headwater as hw

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("HEADWATER_DATA", ROOT.parent / "shared" / "data"))
FIGURES = ROOT / "docs" / "figures"
PLAIN_AXES = {"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 10}


def data_file(name):
    if not (DATA / name).exists():
        raise SystemExit(f"{DATA / name} is missing; see docs/architecture.md.")
    return DATA / name


def timed(function, *args, **kwargs):
    time.sleep(0.3)  # lets the previous contestant's BLAS threads go to sleep
    began = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - began, result


def matched(found, truth, *, rank=False):
    """Each found column's absolute correlation with the true source it is matched to."""
    if rank:
        found, truth = stats.rankdata(found, axis=0), stats.rankdata(truth, axis=0)
    d = found.shape[1]
    correlation = np.abs(np.corrcoef(found.T, truth.T)[:d, d:])
    return correlation[linear_sum_assignment(-correlation)]


def eeg():
    """The EEGLAB sample's 32 channels, high-passed at 1 Hz."""
    x = np.fromfile(data_file("eeglab/eeglab_data.fdt"), "<f4").reshape(-1, 32).astype(float)
    return signal.sosfiltfilt(signal.butter(4, 1, "highpass", fs=128, output="sos"), x, axis=0)


def speech(random_state, distorted=False):
    """Three LibriSpeech readers at three microphones, which may each distort."""
    rng = np.random.default_rng(random_state)
    clips = [wavfile.read(data_file(f"audio/librispeech_{k}.wav"))[1] for k in (198, 3436, 5703)]
    sources = stats.zscore(np.column_stack([clip[:200_000] for clip in clips]).astype(float))
    while True:
        leak = rng.uniform(0.4, 0.8, (3, 3)) * rng.choice([-1, 1], (3, 3))
        mixing = np.eye(3) + leak * (1 - np.eye(3))
        if np.linalg.cond(mixing) < 10:
            break
    a, b, c = stats.zscore(sources @ mixing.T).T
    channels = (np.tanh(0.7 * a), b + 0.15 * b**3, np.arcsinh(3 * c)) if distorted else (a, b, c)
    return hw.datasets.Mixed(sources, np.column_stack(channels))


def tally(accuracy, verdicts):
    """Supported and all among the wrong sources, then the same among the right ones."""
    supported = np.array(verdicts) == "supported"
    wrong, right = accuracy < 0.9, accuracy > 0.97
    return np.array([supported[wrong].sum(), wrong.sum(), supported[right].sum(), right.sum()])


def show(name, counts):
    text = "{:32} wrong but supported {}/{}, right and supported {}/{}".format(name, *counts)
    print(text, flush=True)
    return counts


def rate(events):
    """How many of these happened, with the exact 95% interval for independent ones."""
    if not len(events):
        return "none"
    low, high = stats.binomtest(int(np.sum(events)), len(events)).proportion_ci()
    return f"{int(np.sum(events)):,} of {len(events):,} ({100 * low:.1f}–{100 * high:.1f}%)"


def seeds(count):
    """The first few, unless the environment's SEEDS lists others, as in SEEDS=7,8."""
    given = os.environ.get("SEEDS")
    return [int(seed) for seed in given.split(",")] if given else range(count)


def chosen(names):
    """Those that contain a word from the command line, or all if there is none."""
    return [name for name in names if not sys.argv[1:] or any(w in name for w in sys.argv[1:])]

"""AdaptiveICA beside Picard and AMICA, and foetal beats in real leads.

python -m benchmarks.separate.eeg [components] [untuned] [foetal]
"""

import time
import warnings
from functools import partial

import mne
import numpy as np
from picard import picard
from scipy import signal
from sklearn.decomposition import FastICA

import headwater as hw
from benchmarks.common import chosen, data_file
from benchmarks.separate import scalp

JAMICA_STEPS = 1000  # half its default, and twice amica-python's


def with_ours(name, x):
    return getattr(hw, name)(random_state=0).fit(x).components_


def with_picard(x):
    whitening, unmixing, _ = picard(x.T, ortho=False, extended=True, random_state=0)
    return unmixing @ whitening


def with_amica(x):
    from amica import AMICA

    return AMICA(random_state=0, verbose=0).fit(x).components_


def with_jamica(x):
    from jamica import amica

    centred = (x - x.mean(axis=0)).T
    whitening, unmixing, _ = amica(centred, whiten=True, random_state=0, max_iter=JAMICA_STEPS)
    return unmixing @ whitening


METHODS = {name: partial(with_ours, name) for name in ("AdaptiveICA", "ICA", "SOBI")} | {
    "Picard": with_picard,
    "AMICA": with_amica,
    "jamica": with_jamica,
}


def components(names=tuple(METHODS)):
    x = scalp.sample().pick("eeg").filter(1, None).get_data(units="uV").T
    METHODS["AdaptiveICA"](x), METHODS["ICA"](x)  # compiles
    print("| method | recur | dipolar | bits a sample | CPU seconds |")
    for name in names:
        began = time.process_time()
        unmixing = METHODS[name](x)
        seconds = time.process_time() - began
        recur = (scalp.recurrence(METHODS[name], x) > 0.9).sum()
        dipolar = (scalp.residual_variance(np.linalg.inv(unmixing)) < 0.1).sum()
        bits = scalp.information_reduction(unmixing, x)
        print(f"| {name} | {recur} | {dipolar} | {bits:.1f} | {seconds:.1f} |", flush=True)


def untuned():
    """The components that recur, in recordings that `AdaptiveICA` was not tuned on."""
    recordings = {f"motor, run {k}": scalp.motor(k) for k in (3, 4)}
    for subject in ("00", "02"):  # the ends are padding
        raw = scalp.arithmetic(subject).pick(range(19)).crop(3, 178)
        recordings[f"arithmetic {subject}"] = raw.resample(125)
    print("| recording | AdaptiveICA | Picard |")
    for name, raw in recordings.items():
        x = raw.filter(1, None).get_data(units="uV").T
        counts = [(scalp.recurrence(METHODS[m], x) > 0.9).sum() for m in ("AdaptiveICA", "Picard")]
        print(f"| {name} | {counts[0]} of {x.shape[1]} | {counts[1]} |", flush=True)


def beat_f1(source, beats):
    """At 1 kHz, of the better sign. A beat counts within 50 ms."""
    scores = []
    for side in (source, -source):
        peaks = signal.find_peaks(side, height=0.4 * np.quantile(side, 0.995), distance=300)[0]
        hits = (np.abs(peaks[:, None] - beats).min(axis=0, initial=99) <= 50).sum()
        scores.append(2 * hits / (len(peaks) + len(beats)))
    return max(scores)


def foetal():
    methods = {name: getattr(hw, name)(random_state=0) for name in ("ICA", "AdaptiveICA", "SOBI")}
    methods |= {
        "ConvolutiveICA": hw.ConvolutiveICA(4, rate=1000),
        "FastICA": FastICA(random_state=0),
    }
    band, scores = signal.butter(4, [8, 70], "bandpass", fs=1000, output="sos"), []
    for path in sorted(data_file("foetal_cinc2013").glob("*.npz")):
        record = np.load(path)
        x, rows = record["ecg"].astype(float), np.arange(len(record["ecg"]))
        x = np.array([np.interp(rows, rows[own > -32768], own[own > -32768]) for own in x.T])
        x = signal.sosfiltfilt(band, x).T
        found = (method.fit_transform(x).T for method in methods.values())
        scores.append([max(beat_f1(s, record["fetal_beats"]) for s in own) for own in found])
    print(dict(zip(methods, np.mean(scores, axis=0).round(2).tolist(), strict=True)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    mne.set_log_level("error")
    for part in chosen(["components", "untuned", "foetal"]):
        globals()[part]()

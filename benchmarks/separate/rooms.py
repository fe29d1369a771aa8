"""Convolutive ICA beside pyroomacoustics and ssspy; its counting and memory.

python -m benchmarks.separate.rooms [accuracy] [few] [kernel] [counting] [crowds] [hour]
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyroomacoustics as pra
import soundfile
from fast_bss_eval.numpy import sdr
from scipy import signal

import headwater as hw
from benchmarks.common import chosen, rate, seeds, timed
from benchmarks.separate.scenes import (
    HARDER,
    HELD_OUT,
    RATE,
    STANDARD,
    TOO_FEW,
    at_length,
    improvements,
    scene,
    sisec,
)
from headwater.core.arrays import cross_correlation
from headwater.kernels import bins
from headwater.kernels.stft import power, stft
from headwater.separate._convolutive.spectra import Sound

FRAME, FIRST_SEED = 4096, 200


def peer(method, x, count):
    """`method` takes and gives (frames, bins, channels)."""
    frames = {"nperseg": FRAME, "noverlap": 3 * FRAME // 4}
    np.random.seed(0)  # noqa: NPY002
    found = method(signal.stft(x.T, **frames)[2].T * FRAME, count)
    return signal.istft(found.T, **frames)[1].T[: len(x)]


def ssspy_ilrma(spectra, count):
    from ssspy.bss.ilrma import GaussILRMA

    return GaussILRMA(n_basis=2, record_loss=False)(spectra[..., :count].T, n_iter=50).T


METHODS = {
    "Headwater": lambda x, count: hw.ConvolutiveICA(count).fit_transform(x),
    "AuxIVA": partial(peer, lambda s, count: pra.bss.auxiva(s, count, 50)),
    "ILRMA": partial(peer, lambda s, count: pra.bss.ilrma(s[..., :count], count, 50)),
    "FastMNMF2": partial(peer, lambda s, count: pra.bss.fastmnmf2(s, count, 30)),
    "ssspy ILRMA": partial(peer, ssspy_ilrma),
}


def scenes(families, count):
    for name, make in families.items():
        yield from ((name, *make(FIRST_SEED + seed)) for seed in seeds(count))


def accuracy():
    rows = []
    for name, truth, x in scenes(STANDARD, 3):
        for title, method in METHODS.items():
            seconds, found = timed(method, x, truth.shape[1])
            rows.append((name, title, improvements(found, truth, x).mean(), seconds))
    table = pd.DataFrame(rows, columns=["room", "method", "dB", "seconds"])
    for value, summary in (("dB", "mean"), ("seconds", "median")):
        print(
            table.pivot_table(value, "method", "room", summary, margins=True, sort=False).round(2)
        )


def few():
    """More talkers than microphones: the SDR itself, and not its gain."""
    rows = [
        (name, title, sdr(truth.T, METHODS[title](x, truth.shape[1]).T + 1e-12).mean())
        for name, truth, x in [("SiSEC", *sisec()), *scenes(TOO_FEW, 1)]
        for title in ("Headwater", "FastMNMF2")
    ]
    table = pd.DataFrame(rows, columns=["room", "method", "dB"])
    print(table.pivot_table("dB", "room", "method", sort=False).round(1))


def laplace_iva(x, sweeps):
    white = (
        Sound(np.ascontiguousarray(x.T, np.float32), RATE).spectra(FRAME / RATE, x.shape[1]).white
    )
    w = np.tile(np.eye(x.shape[1], dtype=complex), (len(white), 1, 1))
    powers = power(white)
    for _ in range(sweeps):
        powers = bins.project(w, white, 1 / np.sqrt(powers.sum(axis=0, keepdims=True) + 1e-12))
    return bins.filtered(w, white)


def kernel():
    """Both take 50 sweeps. Our time includes the transform and the whitening."""
    for name in ("office", "medium"):
        x = STANDARD[name](FIRST_SEED)[1]
        planes = stft(x.T, FRAME).astype(float)
        spectra = (planes[:, :, 0] + 1j * planes[:, :, 1]).transpose(2, 0, 1).copy()
        ours = min(timed(laplace_iva, x, 50)[0] for _ in range(5))
        theirs = min(timed(pra.bss.auxiva, spectra, None, 50, False)[0] for _ in range(3))
        print(f"{x.shape[1]} microphones: {ours:.3f} s against {theirs:.2f}, {theirs / ours:.1f}×")


def counting():
    alone = {name: partial(scene, own.args[0], 1, own.args[2]) for name, own in STANDARD.items()}
    for families in (STANDARD, alone, HARDER, HELD_OUT):
        table = pd.DataFrame(
            (name, hw.ConvolutiveICA().fit(x).n_components_ - truth.shape[1])
            for name, truth, x in scenes(families, 6 if families is STANDARD else 3)
        )
        print("right in", rate(table[1] == 0), table[table[1] != 0].to_numpy().tolist(), flush=True)


def crowds():
    """Three talkers, two microphones, and a fit that is told of two."""
    rooms = {name: partial(scene, own.args[0], 3, 2) for name, own in STANDARD.items()}
    counted, supported = [], []
    for _, _, x in scenes({**rooms, "simulated": partial(scene, None, 3, 2)}, 5):
        counted.append(hw.ConvolutiveICA().fit(x).n_components_ == 3)
        verdicts = hw.audit(hw.ConvolutiveICA(2).fit(x), x).verdicts
        supported += [verdict == "supported" for verdict in verdicts]
    print("counted right:", rate(counted), "supported:", rate(supported))


def hour():
    """Five minutes, played 12 times."""
    truth, x = STANDARD["medium"](FIRST_SEED, sounds=partial(at_length, repeats=40), seconds=300)
    with tempfile.TemporaryDirectory() as folder:
        with soundfile.SoundFile(path := Path(folder, "x.wav"), "w", RATE, x.shape[1]) as file:
            for _ in range(3600 * RATE // len(x)):
                file.write(x / np.abs(x).max())
        command = [sys.executable, "-m", "headwater", "separate", path, "--method", "convolutive"]
        command = ["/usr/bin/time", "-f", "%e s, %M kB", *command, "--out", Path(folder, "out")]
        subprocess.run(command, check=True)
        for start in (0, -len(x)):
            found = [
                soundfile.read(p, len(x), start)[0] for p in sorted(Path(folder).rglob("s*.wav"))
            ]
            print(cross_correlation(np.column_stack(found), truth).round(2))


if __name__ == "__main__":
    hw.ConvolutiveICA(2).fit(hw.datasets.room(random_state=0).observed)  # compiles
    for part in chosen(["accuracy", "few", "kernel", "counting", "crowds", "hour"]):
        globals()[part]()

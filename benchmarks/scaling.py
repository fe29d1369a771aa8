"""Time and peak memory of every command, at its usual size and at ten times that.

    python -m benchmarks.scaling [WORD...]

Each run is a process of its own. The cases called `long` end at a 1 GB file: they take minutes,
and up to 7 GB in the temporary folder. Linux or macOS.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import headwater as hw
from benchmarks.common import chosen


def mixture(rows, channels):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(channels, channels)).astype(np.float32)
    sizes = np.diff([*range(0, rows, 50_000), rows])
    return np.vstack([rng.laplace(size=(n, channels)).astype(np.float32) @ mixing for n in sizes])


def write_csv(path, table, names):
    np.savetxt(path, table, "%.6g", ",", header=",".join(names), comments="")


def recording(folder, rows, name="x.npy", channels=64, layout=np.asarray):
    x, path = mixture(rows, channels), folder / name
    if path.suffix == ".wav":
        import soundfile

        x /= 1.05 * np.abs(x).max()
        soundfile.write(path, x, 8000, "FLOAT")
    elif path.suffix == ".mat":
        import h5py

        with h5py.File(path, "w", userblock_size=512) as file:
            file.create_dataset("x", data=x.T, chunks=(channels, 1000))
    elif path.suffix == ".csv":
        write_csv(path, x, [f"c{k}" for k in range(channels)])
    else:
        np.save(path, layout(x))
    return x


def with_model(folder, rows, **how):
    head = recording(folder, rows, **how)[:25_000]
    hw.save(hw.ICA(tol=1e-2, random_state=0).fit(head), folder / "model.hw")


def distorted(folder, rows):
    np.save(folder / "x.npy", hw.datasets.post_nonlinear(d=3, n=rows, random_state=0).observed)


def views(folder, rows):
    rng = np.random.default_rng(0)
    shared = rng.laplace(size=(rows, 4))
    for name in "abc":
        noisy = shared + 0.3 * rng.normal(size=shared.shape)
        np.save(folder / f"{name}.npy", noisy @ rng.normal(size=(4, 4)))


def posteriors(folder, rows):
    rng = np.random.default_rng(0)
    mean = 0.8 * rng.laplace(size=(rows, 8)) / np.sqrt(2)
    for name in "ab":
        noisy = rng.permutation(mean, axis=1) + 0.1 * rng.normal(size=mean.shape)
        np.savez(folder / f"{name}.npz", mean=noisy, logvar=np.full_like(mean, -1.0))


def averages(folder, count):
    """`count` causes and as many effects, and the model of their two means."""
    each = range(count)
    causes, effects = (" + ".join(f"{letter}{k}" for k in each) for letter in "WZ")
    setting = ", ".join(f"W{k}=w{k}" for k in each)
    lines = [
        f'[micro]\ninterventions = ["do()", "do({setting})"]\n[micro.noise]',
        *(f'{letter}{k} = "normal(0, 1)"' for letter in "EF" for k in each),
        "[micro.equations]",
        *(f'W{k} = "E{k}"\nZ{k} = "W{k} + W{(k + 1) % count} + F{k}"' for k in each),
        '[macro]\ninterventions = ["do()", "do(W=w)"]\n[macro.noise]',
        *(f'{letter} = "normal(0, sqrt(1/{count}))"' for letter in "EF"),
        '[macro.equations]\nW = "E"\nZ = "2*W + F"',
        f'[tau]\nW = "({causes})/{count}"\nZ = "({effects})/{count}"',
    ]
    (folder / "problem.toml").write_text("\n".join(lines))


def chain(folder, rows, columns=10):
    x = np.random.default_rng(0).laplace(size=(rows, columns))
    for k in range(1, columns):
        x[:, k] += 0.6 * x[:, k - 1]
    write_csv(folder / "x.csv", x, [f"x{k}" for k in range(columns)])


def wide_chain(folder, columns):
    chain(folder, 5000, columns)


def experiments(folder, rows):
    rng = np.random.default_rng(0)
    for name, shift in zip("abcd", ((0, 0), (1, 0), (0, 1), (2, 1)), strict=True):
        causes = rng.normal(size=(rows, 2)) + shift
        effect = causes.sum(axis=1) + rng.normal(size=rows)
        write_csv(folder / f"{name}.csv", np.column_stack([causes, effect]), "pqy")


def flipped(x):
    return np.ascontiguousarray(x.T)


LONG, APPLY, COARSEN = 400_000, "apply model.hw", "coarsen a.csv b.csv c.csv d.csv --target y"
# What writes the input, its usual size, and the command.
CASES = {
    "separate-table": (partial(recording, name="x.csv", channels=8), 20_000, "separate x.csv"),
    "separate-nonlinear": (distorted, 10_000, "separate x.npy --method post-nonlinear"),
    "separate-views": (views, 10_000, "separate a.npy b.npy c.npy --as views"),
    "apply-table": (
        partial(with_model, name="x.csv", channels=8),
        50_000,
        f"{APPLY} x.csv --remove 0 --out y.csv",
    ),
    "measure": (posteriors, 10_000, "measure a.npz"),
    "compare": (posteriors, 10_000, "compare a.npz b.npz"),
    "check": (averages, 100, "check problem.toml"),
    "discover-rows": (chain, 10_000, "discover x.csv"),
    "discover-columns": (wide_chain, 10, "discover x.csv"),
    "coarsen-test": (experiments, 10_000, f"{COARSEN} --tau total=p+q"),
    "coarsen-learn": (experiments, 10_000, f"{COARSEN} --columns p,q"),
    "long-auto": (recording, LONG, "separate x.npy"),
    "long-highpass": (recording, LONG, "separate x.npy --rate 1000 --highpass 1"),
    "long-transposed": (partial(recording, layout=flipped), LONG, "separate x.npy --transpose"),
    "long-wav": (partial(recording, name="x.wav", channels=8), 8 * LONG, "separate x.wav"),
    "long-sources": (with_model, LONG, f"{APPLY} x.npy --out y.npy"),
    "long-remove": (with_model, LONG, f"{APPLY} x.npy --remove 0,3 --out y.npy"),
    "long-fortran": (
        partial(with_model, layout=np.asfortranarray),
        LONG,
        f"{APPLY} x.npy --remove 0,3 --out y.npy",
    ),
    "long-hdf5": (partial(with_model, name="x.mat"), LONG, f"{APPLY} x.mat --out y.npy"),
    "long-sound": (
        partial(with_model, name="x.wav"),
        LONG,
        f"{APPLY} x.wav --remove 0,3 --out y.wav",
    ),
}


def _prepare(write, folder, size):
    write(folder, size)


def measured(write, size, command):
    """Seconds of wall and of processor time, and the bytes of peak memory, input and report."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Elsewhere, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_prepare, write, folder, size).result()
        given = sum(path.stat().st_size for path in folder.iterdir())
        words = command.split() + ["--out", "out"] * command.startswith("separate")
        with (folder / "log").open("w") as log:
            began = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "headwater", *words], cwd=folder, stdout=log, stderr=log
            )
            _, status, usage = os.wait4(process.pid, 0)
            wall = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{(folder / 'log').read_text()}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        report = sum(path.stat().st_size for path in folder.glob("out/report.html"))
        return np.array([wall, usage.ru_utime + usage.ru_stime, peak, given, report])


def main():
    print(
        f"{'':20}{'size':>12} {'wall s':>8} {'CPU s':>8} {'peak MB':>8} {'input':>8} {'report':>8}"
    )
    for name in chosen(CASES):
        write, usual, command = CASES[name]
        runs = []
        for size in (usual, 10 * usual):
            runs.append(measured(write, size, command))
            figures = "".join(f"{x:9.1f}" for x in runs[-1] / [1, 1, 1e6, 1e6, 1e6])
            print(f"{name:20}{size:12,}{figures}", flush=True)
        print(f"{'growth':>32}" + "".join(f"{x:8.1f}x" for x in runs[1][:3] / runs[0][:3]))


if __name__ == "__main__":
    main()

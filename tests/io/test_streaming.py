"""Long recordings, in miniature: blocks and thresholds are shrunk until small data need them."""

import errno
import json
import os
import re
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import soundfile
from scipy import signal

import headwater as hw
from headwater.cli.separate import report, views
from headwater.core import arrays
from headwater.core.stats.filtering import drift_share, highpass, mean_power
from headwater.core.storage import scratch
from headwater.core.validation import Observed
from headwater.io import _audio, columns
from headwater.plot import panels as _panels
from headwater.separate._linear import fitting as _linear
from headwater.separate.runs import having_past


@pytest.fixture
def shrink(monkeypatch):
    def apply(cells=1000):
        monkeypatch.setattr(arrays, "_BLOCK_CELLS", cells)
        monkeypatch.setattr(scratch, "_MOST_IN_MEMORY", 100)
        monkeypatch.setattr(_linear, "_STRETCH_CELLS", 3 * cells)
        monkeypatch.setattr(_linear, "_ALWAYS_KEPT", 0)

    return apply


def peak_of(function, *args):
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def write(name, x):
    if name.endswith(".wav"):
        soundfile.write(name, x / np.abs(x).max(), 100, "PCM_24")
    elif name.endswith(".mat"):
        with h5py.File(name, "w") as file:
            file.create_dataset("x", data=x if "wide" in name else x.T, compression="gzip")
    elif name.endswith(".hdf5"):
        with h5py.File(name, "w") as file:
            file.create_dataset("x", data=x, chunks=(70, 2))
    elif name.endswith(".csv"):
        late = np.where(np.arange(len(x)) < 2000, 1, 1.5)  # whole numbers in the first blocks only
        others = {"time": np.arange(len(x)) / 100, "marker": late, "note": "=1"}
        pd.DataFrame(x, columns=list("abc")).assign(**others).to_csv(name, index=False)
    else:
        np.save(name, np.ascontiguousarray(x.T) if "wide" in name else np.asfortranarray(x))


def values(path):
    if path.suffix == ".wav":
        return soundfile.read(path)[0]
    if path.suffix == ".fif":
        return pytest.importorskip("mne").io.read_raw(path, verbose="error").get_data()
    return np.load(path)["data"] if path.suffix == ".npz" else np.load(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "x.npy",
        "wide.npy --transpose --rate 100 --highpass 1",
        "x.npy y.npy --as runs --columns 0,2",
        "x.mat",
        "wide.mat --transpose",
        "x.wav",
        "x_raw.fif",
    ],
)
def test_streaming_changes_no_result(run, mixed, shrink, monkeypatch, request, words):
    scenes = []
    monkeypatch.setattr(
        report, "_source_sections", lambda _, shown: scenes.append(shown.scene) or []
    )
    for k, name in enumerate(re.findall(r"\w+\.[a-z]+", words)):
        if name.endswith(".fif"):
            request.getfixturevalue("raw").save(name, verbose="error")
        else:
            write(name, mixed.observed + 5 * k)
    audit = [] if words in ("x.npy", "x_raw.fif") else ["--audit", "none"]
    command = ["separate", *words.split(), "--method", "linear", "--json", *audit, "--out"]
    whole = json.loads(run(*command, "whole").stdout)
    shrink(4000)
    streamed = json.loads(run(*command, "streamed").stdout)
    for key in ("highlights", "warnings", "rank", "rows"):
        assert streamed[key] == whole[key]
    assert sorted(os.listdir("streamed")) == sorted(os.listdir("whole"))
    for path in Path("whole").glob("sources*"):
        np.testing.assert_allclose(values("streamed" / Path(path.name)), values(path), atol=1e-4)
    np.testing.assert_allclose(scenes[1].sources, scenes[0].sources, atol=1e-4)
    assert "fif" in words or arrays.mapping_of(scenes[1].sources) is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "out"),
    [("x.npy", "npy"), ("x.mat", "npz"), ("x.hdf5", "npy"), ("x.wav", "wav"), ("x.csv", "csv")],
)
@pytest.mark.parametrize("remove", [(), ("--remove", "1")])
def test_streaming_changes_nothing_applied(run, mixed, shrink, name, out, remove):
    write(name, mixed.observed)
    hw.save(hw.ICA(random_state=0).fit(mixed.observed), "m.hw")
    whole, streamed = Path(f"whole.{out}"), Path(f"streamed.{out}")
    run("apply", "m.hw", name, *remove, "--out", whole)
    shrink()
    run("apply", "m.hw", name, *remove, "--out", streamed)
    if out == "csv":
        pd.testing.assert_frame_equal(pd.read_csv(streamed), pd.read_csv(whole), atol=1e-12)
    else:
        np.testing.assert_allclose(values(streamed), values(whole), atol=1e-6)
    assert len(os.listdir()) == 4


@pytest.fixture
def long(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_ROWS_EXAMINED", 30_000)
    x = rng.laplace(size=(200_000, 8)) @ rng.normal(size=(8, 8))
    np.save(tmp_path / "x.npy", x.astype(np.float32))
    return np.load(tmp_path / "x.npy", mmap_mode="r")


@pytest.mark.slow
def test_long_data_are_not_copied(run, long, shrink):
    hw.save(model := hw.ICA(random_state=0).fit(long), "m.hw")
    run("apply", "m.hw", "x.npy", "--out", "warm.npy")
    shrink(30_000)
    streamed = hw.ICA(random_state=0)
    assert peak_of(streamed.fit, long) < 1.4 * long.nbytes  # one whitened float32 copy
    np.testing.assert_allclose(streamed.components_, model.components_, atol=1e-5)
    assert streamed.converged_
    assert peak_of(model.transform, long) < 2.2 * long.nbytes  # the float64 result
    assert peak_of(model.remove, long, 0) < 2.2 * long.nbytes
    for remove in ((), ("--remove", "0")):
        command = ("apply", "m.hw", "x.npy", *remove, "--out", "y.npy", "--force")
        assert peak_of(run, *command) < 1.5 * long.nbytes  # mostly for the rows that show the roles


def resident(mapped):
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    maps = Path("/proc/self/smaps").read_text()
    return 1024 * int(re.search(r"Rss: +(\d+)", maps.partition(str(mapped.filename))[2])[1])


def test_pages_of_a_map_are_handed_back(long):
    mean = long.mean(axis=0, dtype=np.float64)
    assert resident(long) >= long.nbytes
    np.testing.assert_allclose(arrays.column_means(long), mean, atol=1e-12)
    assert resident(long) == 0


@pytest.mark.slow
def test_the_audit_samples_a_map_without_holding_it(long, shrink):
    shrink(30_000)
    model, held = hw.ICA(tol=0.1, random_state=0).fit(np.array(long[:5000])), np.array(long)
    found, known = (hw.audit(model, x, n_splits=2) for x in (long, held))
    assert found.to_dict() == known.to_dict()
    assert resident(long) == 0


def test_changes_to_a_private_map_survive(long):
    private = np.load(long.filename, mmap_mode="c")
    private[:, 0] = 7
    assert arrays.column_means(private)[0] == 7
    assert (private[:, 0] == 7).all()


def test_a_full_disk_is_named_and_nothing_is_lost(run, mixed, shrink, monkeypatch):
    write("x.npy", mixed.observed)
    hw.save(hw.ICA(random_state=0).fit(mixed.observed), "m.hw")
    Path("y.npy").write_text("earlier")
    shrink()
    monkeypatch.setattr(scratch.shutil, "disk_usage", lambda _: SimpleNamespace(free=2048))
    result = run("apply", "m.hw", "x.npy", "--out", "y.npy", "--force", status=2)
    assert re.search("needs 70.3 KiB.*2.0 KiB free.*--out", result.stderr)
    assert Path("y.npy").read_text() == "earlier"


def test_checkpoints_of_views_outlive_a_failed_write(run, mixed, rng, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for name in ("a.npy", "b.npy"):
        np.save(name, mixed.observed[:500, :2] + 0.1 * rng.normal(size=(500, 2)))
    (saved := Path("out", ".checkpoints", "0" * 32 + ".checkpoint")).parent.mkdir(parents=True)
    saved.touch()
    monkeypatch.setattr(views, "write_sources", full)
    command = ["separate", "a.npy", "b.npy", "--as", "views", "--method", "linear", "--out", "out"]
    assert "disk is full" in run(*command, "--audit", "none", "--no-report", status=2).stderr
    assert saved.exists()


@pytest.mark.parametrize("cutoff", [0.01, 5])
def test_the_filter_is_scipys(rng, shrink, cutoff):
    shrink(300)
    x, pieces = rng.normal(size=(1500, 2)).cumsum(axis=0), [(0, 1), (1, 3), (10, 1500)]
    sections = signal.butter(4, cutoff, "highpass", fs=100, output="sos")
    expected = [
        signal.sosfiltfilt(sections, x[a:b] - x[a], 0, "even", min(b - a - 1, round(300 / cutoff)))
        for a, b in pieces
    ]
    found = highpass(x, cutoff, 100, [slice(*piece) for piece in pieces])
    np.testing.assert_allclose(found, np.vstack(expected), atol=1e-12)


@pytest.mark.slow
def test_summaries_in_blocks(rng, shrink):
    shrink(300)
    x = rng.normal(size=5000) + np.linspace(0, 3, 5000)
    for length in (1, 33, 256):
        expected = signal.welch(x, fs=50, nperseg=length)
        np.testing.assert_allclose(mean_power(x, 50, length), expected)
        assert _panels.busiest(x, length).start == np.convolve(x**2, [1] * length, "valid").argmax()
    np.testing.assert_array_equal(arrays.every(x, 7), x[::7])
    slow = x.reshape(5, -1).mean(axis=1).var()
    assert drift_share(x[:, None], 1000) == pytest.approx(slow / x.var())
    assert having_past(Observed(x[:8], None, starts=np.array([0, 3, 7])), 2).tolist() == [2, 5, 6]


def test_sound_too_long_for_a_wav_header_is_rf64(tmp_path, monkeypatch):
    monkeypatch.setattr(_audio, "_MOST_IN_A_WAV", 1000)
    _audio.write_audio(tmp_path / "x.wav", np.zeros((200, 2)), 8000)
    info = soundfile.info(tmp_path / "x.wav")
    assert (info.format, info.frames) == ("RF64", 200)


@pytest.mark.parametrize("layout", ["matrix", "struct", "vectors"])
def test_cleaning_keeps_mat_names(run, mixed, layout):
    x, model = mixed.observed, hw.ICA(random_state=0).fit(mixed.observed)

    def variables(table):
        inner = dict(zip("abc", table.T, strict=True)) if layout == "vectors" else {"eeg": table}
        return {"rec": inner | {"Fs": 250}} if layout == "struct" else inner | {"Fs": 250}

    scipy.io.savemat("x.mat", variables(x))
    hw.save(model, "m.hw")
    run("apply", "m.hw", "x.mat", "--remove", "0", "--out", "y.mat")
    found, expected = scipy.io.loadmat("y.mat", simplify_cells=True), variables(model.remove(x, 0))
    assert {name for name in found if not name.startswith("__")} == set(expected)
    for name, value in expected.get("rec", expected).items():
        np.testing.assert_allclose(found.get("rec", found)[name], value, atol=1e-12)
    run("apply", "m.hw", "x.mat", "--out", "sources.mat")
    assert [name for name, *_ in scipy.io.whosmat("sources.mat")] == ["data", "rate"]


def test_joined_runs_keep_a_name_that_matlab_allows(run, mixed):
    with h5py.File("x.mat", "w") as file:
        file["_x"] = mixed.observed.T
    hw.save(hw.ICA(random_state=0).fit(mixed.observed), "m.hw")
    run("apply", "m.hw", "x.mat", "x.mat", "--as", "runs", "--remove", "0", "--out", "y.mat")
    assert scipy.io.whosmat("y.mat") == [("x", (6000, 3), "double")]

"""Each limit is refused with its value and a fix, and before much is allocated."""

import gzip
import io
import struct
import tomllib
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pytest
import scipy.io
import scipy.sparse
import soundfile

import headwater as hw
from headwater.core.storage import archive, limits
from headwater.io import _arrays, _matlab
from headwater.io._eeg import reading as _eeg
from headwater.io._tables import excel as _excel
from headwater.io.latents import read_posterior
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording

ZEROS = np.zeros((2**20, 2))  # 16 MiB


def read(path, **options):
    return read_recording([path], ReadOptions(**options))


def refused(message, function, *args):
    with pytest.raises(hw.InputError, match=message):  # once untraced, for the imports
        function(*args)
    tracemalloc.start()
    try:
        with pytest.raises(hw.InputError, match=message):
            function(*args)
        assert tracemalloc.get_traced_memory()[1] < ZEROS.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.fixture
def small_machine(monkeypatch):
    for module in (limits, archive, _eeg):
        monkeypatch.setattr(module, "memory", lambda: 2**22)


def padded_zip(path, name, content=None):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr(name, content or ZEROS.tobytes())


def mat5(path):
    scipy.io.savemat(path, {"s": {"x": ZEROS}}, appendmat=False, do_compression=True)


def mat73(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=ZEROS.T, compression="gzip")


BOMBS = {
    "x.npz": lambda path: np.savez_compressed(path, x=ZEROS),
    "x.xlsx": lambda path: (openpyxl.Workbook().save(path), padded_zip(path, "xl/more.xml")),
    "v5.mat": mat5,
    "v73.mat": mat73,
    "x.set": mat5,
    "x.flac": lambda path: soundfile.write(path, ZEROS, 8000),
    "x.fif.gz": lambda path: path.write_bytes(gzip.compress(ZEROS.tobytes())),
    "x.csv": lambda path: path.write_text("0,0\n" * 2**20),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOMBS)
def test_what_would_not_fit_is_refused(tmp_path, small_machine, name):
    if name.endswith((".set", ".gz")):
        pytest.importorskip("mne")
    BOMBS[name](tmp_path / name)
    message = rf"{name}.*unpacks to [\d.]+ MiB.*limit is 4.0 MiB.*([Ss]ave|Cut)"
    refused(message, read, tmp_path / name)


def test_models_and_posteriors_have_the_same_limit(tmp_path, mixed, small_machine):
    hw.save(hw.ICA(random_state=0).fit(mixed.observed), tmp_path / "m.hw")
    padded_zip(tmp_path / "m.hw", "more.npy")
    refused("unpacks to 16.0 MiB and the limit is 4.0 MiB", hw.load, tmp_path / "m.hw")
    BOMBS["x.npz"](tmp_path / "x.npz")
    refused("x.npz.*unpacks to 16.0 MiB", read_posterior, tmp_path / "x.npz")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("[" * 100_000, "nested 100,000 deep, and the limit is 100"),
        (" " * 17 * 2**20, "17.0 MiB, over the limit of 16 MiB"),
    ],
    ids=["deep", "long"],
)
def test_a_models_document(tmp_path, document, message):
    padded_zip(tmp_path / "m.hw", "model.json", document)
    refused(message, hw.load, tmp_path / "m.hw")


def test_only_the_chosen_hdf5_array_is_unpacked(tmp_path, mixed):
    with h5py.File(path := tmp_path / "x.mat", "w") as file:
        file.create_dataset("huge", (64, 2**40), "f4", chunks=(64, 1000))
        file["s/x"] = mixed.observed.T
        for k in range(30):
            file[f"s/loop{k}"] = file["s"]
    np.testing.assert_array_equal(read(path, variable="s.x").data, mixed.observed)
    refused("unpacks to 256.0 TiB", lambda: read(path, variable="huge"))


def test_a_header_that_claims_too_much(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 64)}
    np.lib.format.write_array_header_1_0(header, claim)
    (tmp_path / "x.npy").write_bytes(header.getvalue() + bytes(16))
    refused("needs 256.0 TiB, and it holds 16 bytes.*again", read, tmp_path / "x.npy")
    padded_zip(tmp_path / "x.npz", "x.npy", header.getvalue())
    refused("needs 256.0 TiB, and it holds 0 bytes.*again", read, tmp_path / "x.npz")


def cells(path, depth, rows=1):
    """A compressed v5 file of cells within cells."""
    start = struct.pack("<10I", 6, 8, 1, 0, 5, 8, rows, rows, 0x10001, ord("c"))
    body = b"".join(struct.pack("<2I", 14, 48 * k) + start for k in range(depth, 0, -1))
    packed = zlib.compress(body + struct.pack("<2I", 14, 0))
    path.write_bytes(
        b"MATLAB".ljust(124) + b"\0\1IM" + struct.pack("<2I", 15, len(packed)) + packed
    )
    return path


def test_nesting(tmp_path, mixed):
    path = tmp_path / "x.mat"
    refused("no array of numbers", read, cells(path, 100))
    refused("nested 201 or more deep, and the limit is 200. Save", read, cells(path, 20_000))
    refused("unpacks to 8.0 TiB", read, cells(path, 1, rows=2**20))
    nested = {"x": mixed.observed}
    for _ in range(_arrays.MAX_SEARCHED):
        nested = {"s": nested}
    scipy.io.savemat(path, nested)
    assert read(path).data.shape == mixed.observed.shape
    scipy.io.savemat(path, {"s": nested})
    refused("within 8 levels of structs.*Save", read, path)
    (tmp_path / "x.toml").write_text("x = " + "[" * 5000)
    refused("nested hundreds deep. Remove", hw.causal.read_model, tmp_path / "x.toml")


@pytest.mark.parametrize(
    "line", ['a = "\\"[["', "a = '[[\\'", 'a = """\n"[[""""', "a = '''\n'[[''''", "# it's [["]
)
def test_brackets_in_strings_and_comments_are_no_nesting(line):
    text = f"{line}\nb = {'[' * 100}{']' * 100}"
    assert "b" in tomllib.loads(text)
    limits.check_brackets("x", text)
    with pytest.raises(hw.InputError, match="101 deep"):
        limits.check_brackets("x", text.replace("b = ", "b = ["))


@pytest.mark.parametrize("compressed", [False, True])
def test_other_contents_of_a_mat_file_are_passed_over(tmp_path, mixed, compressed):
    others = {"c": np.array(["ab", {"k": 1}, []], object), "m": scipy.sparse.eye(9**5).tocsc()}
    content = {"s": {**others, "n": "abcde", "x": mixed.observed}}
    scipy.io.savemat(tmp_path / "x.mat", content, do_compression=compressed)
    np.testing.assert_array_equal(read(tmp_path / "x.mat", variable="s.x").data, mixed.observed)


def test_a_cell_far_down_a_sheet(tmp_path, monkeypatch):
    monkeypatch.setattr(_excel, "MAX_BLANK_ROWS", 1000)
    book = openpyxl.Workbook()
    book.active["A1000000"] = 1
    book.save(tmp_path / "x.xlsx")
    refused("1,001 or more blank rows, and the limit is 1,000. Copy", read, tmp_path / "x.xlsx")


@pytest.mark.parametrize(("name", "message"), [("x.nc", "convert it"), ("x.gz", "Unpack it")])
def test_other_binary_files_are_not_read_through(tmp_path, name, message):
    with h5py.File(tmp_path / name, "w") as file:
        file["x"] = ZEROS
    refused(message, read, tmp_path / name)


def test_a_result_too_large_for_a_mat_file(run, mixed, monkeypatch):
    monkeypatch.setattr(_matlab, "MOST_IN_A_MAT", 1024)
    np.save("x.npy", mixed.observed)
    hw.save(hw.ICA(random_state=0).fit(mixed.observed), "m.hw")
    said = run("apply", "m.hw", "x.npy", "--out", "y.mat", status=2).stderr
    assert "70.3 KiB, and the limit for a .mat file is 1.0 KiB. Write .npy" in said
    assert not Path("y.mat").exists()


@pytest.mark.parametrize(
    ("model", "channels", "message"),
    [
        ("ICA", 2049, "2,049 channels and the limit is 2,048. Choose"),
        ("IMA", 33, "at most 32 components.*33. Ask"),
        ("TemporalICA", 33, "at most 32 components.*33. Ask"),
        ("PostNonlinearICA", 33, "at most 32 components.*33. Ask"),
    ],
)
def test_too_many_channels(rng, model, channels, message):
    refused(message, getattr(hw, model)().fit, rng.random((channels + 50, channels), np.float32))


def test_too_many_states(tmp_path):
    names = [f"v{k}" for k in range(26)]
    declared = "".join(f"variable {v} {{ type discrete [ 2 ] {{ a, b }}; }}\n" for v in names)
    table = f"probability ( v0 | {', '.join(names[1:])} ) {{ default 0.5, 0.5; }}"
    (tmp_path / "x.bif").write_text(declared + table)
    refused("67,108,864 entries.*16,777,216. Give it", hw.causal.read_model, tmp_path / "x.bif")

"""What Headwater writes, others can read."""

import gc
import struct
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import scipy.io
import soundfile

from headwater.core.errors import silenced
from headwater.core.storage import limits
from headwater.io._tables import SourceTable
from headwater.io._tables.excel import write_excel
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.io.writing import with_values, write_recording

X = np.random.default_rng(0).laplace(size=(4000, 3))


@pytest.fixture(autouse=True)
def _quietly_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*names, **options):
    with silenced() as said:
        return read_recording([*map(Path, names)], ReadOptions(**options)), " ".join(said)


def convert(*names, **options):
    """Write the last file from the others, with the signals halved; returns the warnings."""
    recording = read(*names[:-1], **options)[0]
    signals = recording.having("signal")
    with silenced() as said:
        write_recording(
            Path(names[-1]), with_values(recording, signals, recording.values(signals) / 2)
        )
    return " ".join(said)


def test_what_a_format_cannot_hold_is_announced():
    soundfile.write("x.wav", X / 50, 8000, "FLOAT")
    assert "24 bits" in convert("x.wav", "y.flac")
    scipy.io.savemat("x.mat", {"x": X, "who": "Ann"})
    assert "does not hold 'who'" in convert("x.mat", "y.npz")
    assert not convert("x.mat", "y.mat")


@pytest.mark.parametrize("counted", [0, 6000])
@pytest.mark.parametrize(
    ("container", "subtype"),
    [("WAV", "PCM_16"), ("WAV", "FLOAT"), ("WAVEX", "PCM_24"), ("RF64", "PCM_16"), ("WAV", "ULAW")],
)
def test_a_wav_longer_than_its_header_is_read_whole(tmp_path, container, subtype, counted):
    soundfile.write(path := tmp_path / "x.wav", X / 50, 8000, subtype, format=container)
    whole, said = read(path)
    assert not said
    content = bytearray(path.read_bytes())
    at = 28 if container == "RF64" else content.index(b"data") + 4
    content[at : at + 4] = struct.pack("<I", counted)
    path.write_bytes(content)
    found, said = read(path)
    np.testing.assert_array_equal(found.data, whole.data)
    assert "longer than its header" in said


def test_markers_after_the_samples_are_kept_and_are_no_samples(tmp_path):
    soundfile.write(path := tmp_path / "x.wav", X / 50, 8000)
    cue = b"cue " + struct.pack("<4I4s3I", 28, 1, 1, 77, b"data", 0, 0, 77)
    content = path.read_bytes() + cue
    path.write_bytes(b"RIFF" + struct.pack("<I", len(content) - 8) + content[8:])
    assert (len(read(path)[0].data), read(path)[1], convert(path, "y.wav")) == (len(X), "", "")
    written = (tmp_path / "y.wav").read_bytes()
    assert (written.endswith(cue), struct.unpack("<I", written[4:8])[0]) == (True, len(written) - 8)


def test_labels_stay_text_in_a_workbook_and_commas_become_points(tmp_path):
    rows = (f"{k / 4};{a};{b};1.1{'0' * (k % 2)};=1\n" for k, (a, b, _) in enumerate(X[:20]))
    text = "".join(rows).replace(".", ",").replace(";1,1;", ";1.1;").replace(";1,10;", ";1.10;")
    (tmp_path / "x.csv").write_text(f"time;a;b;version;note\n{text}")
    convert("x.csv", "y.xlsx", columns="a,b")
    cells = openpyxl.load_workbook("y.xlsx").active[3]
    assert [cell.value for cell in cells] == [0.25, X[1, 0] / 2, X[1, 1] / 2, "1.10", "=1"]
    assert cells[-1].data_type == "s"


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2000])
def test_a_failed_workbook_leaves_no_traceback(monkeypatch, rows):
    resource, printed = pytest.importorskip("resource"), []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_excel(Path("y.xlsx"), [[0.5]] * rows, SourceTable(Path()))
        gc.collect()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not printed


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/a/b", "a/memory.max"),
        ("0::/", "memory.max"),
        ("4:memory:/docker/1f", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_containers_memory_is_the_limit(tmp_path, groups, file):
    contents = {"proc/self/cgroup": groups, "sys/fs/cgroup/a/b/memory.max": "max"}
    for name, content in (contents | {f"sys/fs/cgroup/{file}": "4096\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert limits.memory(tmp_path) == 4096 < limits.memory(tmp_path / "nowhere")

"""What Headwater writes, others can read; and events and joins stay on their samples."""

import datetime
import gc
import struct
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import scipy.io
import soundfile

from headwater.core.errors import silenced
from headwater.core.storage import limits
from headwater.io._eeg import edf
from headwater.io._tables.excel import write_excel
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.io.writing import sources_recording, with_values, write_recording

mne = pytest.importorskip("mne")
pyedflib = pytest.importorskip("pyedflib")
X = np.random.default_rng(0).laplace(size=(4000, 3))


@pytest.fixture(autouse=True)
def _quietly_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mne.use_log_level("error"):
        yield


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


def fif(x, rate, name="x_raw.fif", notes=None):
    info = mne.create_info(["Fz", "Cz", "Pz", "Trigger"], rate, ["eeg"] * 3 + ["stim"])
    info["subject_info"] = {"his_id": "S 7", "last_name": "Zoë", "sex": 2}
    codes = np.where(np.arange(len(x)) == 5, 40_000, 0)
    raw = mne.io.RawArray(np.vstack([1e-5 * x.T, codes]), info, first_samp=33)
    raw.set_meas_date(datetime.datetime(2024, 3, 1, tzinfo=datetime.UTC))
    raw.set_annotations(notes or mne.Annotations([101 / rate], [0], ["tone"])).save(name)


def plain_edf(name, channels, rate=100):
    with pyedflib.EdfWriter(name, len(channels), 1 + 2 * name.endswith("bdf")) as file:
        top = 2**23 if name.endswith("bdf") else 2**15
        for k, (label, unit) in enumerate(channels.items()):
            scale = {"physical_min": -100, "physical_max": 100, "sample_frequency": rate}
            digital = {"digital_min": -top, "digital_max": top - 1, "prefilter": "N:50Hz"}
            file.setSignalHeader(k, {"label": label, "dimension": unit} | scale | digital)
        file.writeSamples([X[:1000, k % 3].copy() for k in range(len(channels))])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["edf", "bdf"])
@pytest.mark.parametrize(
    ("rate", "samples", "padding"),
    [
        (250, 1009, 0),
        (500, 2501, 0),
        (500, 3003, 0),
        (256, 1001, 3),
        (1000, 997, 0),
        (62.5, 333, 0),
    ],
)
def test_odd_lengths_and_rates(suffix, rate, samples, padding):
    fif(X[:samples], rate)
    said = convert("x_raw.fif", name := f"y.{suffix}")
    assert ("BAD_ACQ_SKIP" in said, "resolution" in said) == (padding > 0, False)
    with pyedflib.EdfReader(name) as file:
        assert (file.getSampleFrequency(0), file.getNSamples()[0]) == (rate, samples + padding)
        assert (file.getPatientCode(), file.getPatientName()) == ("S 7", "Zoe")
        np.testing.assert_allclose(file.readSignal(1)[:samples], 5 * X[:samples, 1], atol=1e-3)
        assert round(file.readAnnotations()[0][0] * rate) == 101
    raw = mne.io.read_raw(name)
    assert (raw.info["sfreq"], round(raw.annotations.onset[0] * rate)) == (rate, 101)
    assert mne.find_events(raw).tolist() == [[5, 0, 40_000]]


def test_a_rate_that_edf_cannot_state_stays_within_half_a_sample():
    fif(X, 600.614990234375)
    convert("x_raw.fif", "y.edf")
    with pyedflib.EdfReader("y.edf") as file:
        assert abs(file.getSampleFrequency(0) / 600.614990234375 - 1) * len(X) < 0.5


def test_lost_resolution_is_announced():
    spiked = X.copy()
    spiked[7] = 1e4
    fif(spiked, 100)
    assert "resolution was lost" in convert("x_raw.fif", "y.edf")
    assert not convert("x_raw.fif", "y.bdf")
    assert "resolution was lost" in convert("y.bdf", "z.edf")
    assert not convert("y.edf", "z.bdf")
    assert mne.find_events(mne.io.read_raw("z.bdf")).tolist() == [[5, 0, 40_000]]
    soundfile.write("x.wav", X / 50, 8000, "FLOAT")
    assert "24 bits" in convert("x.wav", "y.flac")


def test_what_a_format_cannot_hold_is_announced():
    fif(X, 100)
    assert "does not hold the 1 event" in convert("x_raw.fif", "y.npy")
    scipy.io.savemat("x.mat", {"x": X, "who": "Ann"})
    assert "does not hold 'who'" in convert("x.mat", "y.npz")
    assert not convert("x.mat", "y.mat")


def test_units_and_whole_words_decide_the_roles():
    units = {"Temporal1": "uV", "Accumbens": "uv", "Trigeminal": "mV", "Finger": "bpm", "Pulse": ""}
    plain_edf("x.edf", units | {"Temp": "uV"})
    found = read("x.edf")[0]
    assert found.roles == ("signal",) * 3 + ("other",) * 3
    np.testing.assert_allclose(
        found.data[:, :4] / [1e-6, 1e-6, 1e-3, 1], X[:1000, [0, 1, 2, 0]], atol=0.004
    )
    plain_edf("y.edf", {"x": "g", "y": "g"})
    assert read("y.edf")[0].roles == ("signal", "signal")


@pytest.mark.parametrize("suffix", ["edf", "bdf"])
def test_events_stay_on_their_samples_after_a_pause(suffix):
    plain_edf(name := f"x.{suffix}", {"Fz": "uV", "Cz": "uV"})
    file = edf.read_header(read(name)[0].paths[0])
    onsets = [Decimal(k + 40 * (k >= 4)) + Decimal("0.25") for k in range(10)]
    events = [edf.Event(Decimal(t), Decimal(d), b"tone") for t, d in (("3.75", 41), ("49.26", 0))]
    signals = [(fields, file.digital(k)) for k, fields in enumerate(file.signals)]
    edf.write_file(file.path, file.width, file.general, signals, (onsets, events))
    assert f"{suffix.upper()}+D".encode() in file.path.read_bytes()[:256]

    for out in (f"y.{suffix}", "y_raw.fif"):
        convert(name, out)
    for path in (name, f"y.{suffix}", "y_raw.fif"):
        found, said = read(path)
        notes = found.native.annotations[found.native.annotations.description == "tone"]
        np.testing.assert_allclose([notes.onset, notes.duration], [[3.5, 9.01], [1, 0]], atol=1e-5)
        assert (found.starts, "EDF+D" in said) == ((0, 400), "fif" not in path)


@pytest.mark.parametrize("out", ["y.edf", "y.bdf", "y_raw.fif"])
def test_joined_runs_keep_their_join_and_fields(out):
    plain_edf("a.edf", {"Fz": "uV", "Cz": "uV", "SpO2": "%"}, rate=250)
    convert("a.edf", "a.edf", out, join="runs")
    found = read(out)[0]
    assert (found.starts, found.roles[2]) == ((0, 1000), "other")
    np.testing.assert_allclose(found.data[1000:, 2], X[:1000, 2], atol=0.004)
    if "fif" not in out:
        with pyedflib.EdfReader(out) as file:
            assert (file.getPhysicalDimension(2), file.getPrefilter(2)) == ("%", "N:50Hz")


def test_runs_with_their_channels_in_another_order():
    plain_edf("a.edf", {"Fz": "uV", "Cz": "mV", "SpO2": "%"})
    plain_edf("b.edf", {"SpO2": "%", "Fz": "uV", "Cz": "mV"})
    convert("a.edf", "b.edf", "y.edf", join="runs")
    with pyedflib.EdfReader("y.edf") as file:
        assert (file.getPhysicalDimension(2), file.getPrefilter(2)) == ("%", "N:50Hz")
        np.testing.assert_allclose(file.readSignal(2)[1000:], X[:1000, 0], atol=0.004)


def test_sources_can_be_written_as_edf():
    fif(X, 250)
    write_recording(Path("y.edf"), sources_recording(read("x_raw.fif")[0], X))
    with pyedflib.EdfReader("y.edf") as file:
        assert (file.getLabel(1), file.getPhysicalDimension(1)) == ("source_1", "")
        np.testing.assert_allclose(file.readSignal(1), X[:, 1], atol=1e-3)


@pytest.mark.parametrize("rate", [128, 250, 500])
def test_eeglabs_boundaries_land_on_the_first_new_sample(rate):
    rows = [100, 101, 1002, 1503]
    marks = [("boundary", row + 0.5) for row in rows] + [("word boundary", 2000.0)]
    fields = {"nbchan": 3.0, "pnts": len(X), "trials": 1.0, "srate": rate, "xmin": 0.0, "data": X.T}
    fields["event"] = np.array(marks, [("type", object), ("latency", object)])
    fields["chanlocs"] = np.array([("Fz",), ("Cz",), ("Pz",)], [("labels", object)])
    scipy.io.savemat("x.set", fields, appendmat=False)
    for out in ("y.set", "y.edf", "y_raw.fif"):
        convert("x.set", out)
        assert read(out)[0].starts == (0, *rows)


@pytest.mark.parametrize("counted", [0, 6000])
@pytest.mark.parametrize(
    ("container", "subtype"),
    [("WAV", "PCM_16"), ("WAV", "FLOAT"), ("WAVEX", "PCM_24"), ("RF64", "PCM_16"), ("W64", "ULAW")],
)
def test_a_wav_longer_than_its_header_is_read_whole(tmp_path, container, subtype, counted):
    soundfile.write(path := tmp_path / "x.wav", X / 50, 8000, subtype, format=container)
    whole, said = read(path)
    assert not said
    content = bytearray(path.read_bytes())
    at = {"RF64": 28, "W64": content.index(b"data") + 16}.get(container, content.index(b"data") + 4)
    content[at : at + 4] = struct.pack("<I", counted + 24 * (container == "W64"))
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
            write_excel(Path("y.xlsx"), [[0.5]] * rows, None)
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

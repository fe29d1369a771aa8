"""EDF and BDF: others can read what we write, and events and joins stay on their samples."""

import datetime
from pathlib import Path

import edfio
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from headwater.core.errors import InputError, silenced
from headwater.io._eeg import edf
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


def test_what_a_format_cannot_hold_is_announced():
    fif(X, 100)
    assert "does not hold the 1 event" in convert("x_raw.fif", "y.npy")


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
    file = edf.read_header(Path(name))
    records, place = np.array(file.records()), file.stamp_place
    events = {3: "+3.75\x1541\x14tone\x14\0", 9: "+49.26\x14tone\x14\0"}
    for k, record in enumerate(records):  # with a pause of 40 s after the fourth
        text = f"+{k + 40 * (k >= 4)}.25\x14\x14\0{events.get(k, '')}"
        record[place] = list(text.encode().ljust(place.stop - place.start, b"\0"))
    Path(name).write_bytes(file.header.replace(b"DF+C", b"DF+D") + records.tobytes())

    for out in ("y.edf", "y.bdf", "y_raw.fif"):
        convert(name, out)
    for path in (name, "y.edf", "y.bdf", "y_raw.fif"):
        found, said = read(path)
        notes = found.native.annotations[found.native.annotations.description == "tone"]
        np.testing.assert_allclose([notes.onset, notes.duration], [[3.5, 9.01], [1, 0]], atol=1e-5)
        assert (found.starts, "EDF+D" in said) == ((0, 400), path.endswith(suffix))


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
    write_recording(Path("y.edf"), sources_recording(Path("y.edf"), read("x_raw.fif")[0], X))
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


def sound_file(suffix, annotated):
    """Its bytes. The header is followed by 20 records."""
    file_type, signal_type = (getattr(edfio, suffix.title() + part) for part in ("", "Signal"))
    signals = [
        signal_type(X[:2000, k], 100, label=f"C{k}", physical_dimension="uV") for k in range(3)
    ]
    return file_type(signals, annotations=[] if annotated else None).to_bytes()


EACH_KIND = pytest.mark.parametrize(
    ("suffix", "annotated"), [("edf", False), ("edf", True), ("bdf", False), ("bdf", True)]
)


@EACH_KIND
@pytest.mark.parametrize(("stated", "cut"), [(-1, 0), (0, 0), (7, 0), (25, 0), (20, 101), (7, 101)])
def test_whole_records_are_read_whatever_the_header_counts(suffix, annotated, stated, cut):
    content = bytearray(sound_file(suffix, annotated))
    content[236:244] = str(stated).ljust(8).encode()
    Path(f"x.{suffix}").write_bytes(content[: len(content) - cut])
    recording, said = read(f"x.{suffix}")
    np.testing.assert_allclose(1e6 * recording.data, X[: 1900 if cut else 2000], atol=1e-3)
    assert ("its header says" in said) == (stated != -1)
    convert(f"x.{suffix}", f"y.{suffix}")
    assert not read(f"y.{suffix}")[1]


@EACH_KIND
@given(place=st.floats(0.2, 0.85), added=st.sampled_from([-1, 1, 5]))
def test_samples_out_of_place_are_refused(tmp_path_factory, suffix, annotated, place, added):
    content, path = sound_file(suffix, annotated), tmp_path_factory.getbasetemp() / f"x.{suffix}"
    at = int(place * len(content))
    path.write_bytes(content[:at] + b"\r" * added + content[at - min(added, 0) :])
    with pytest.raises(InputError, match="out of place"):
        edf.read_header(path)


def test_decimal_commas_and_foreign_names_are_read_and_kept():
    content = bytearray(sound_file("edf", False).replace(b"C1 ", b"\xd6l "))
    content[568:616] = content[568:616].replace(b".", b",")
    Path("x.edf").write_bytes(content)
    convert("x.edf", "y.edf")
    recording = read("y.edf")[0]
    assert recording.names == ("C0", "Öl", "C2")
    np.testing.assert_allclose(2e6 * recording.data, X[:2000], atol=1e-3)


def test_annotations_that_are_not_utf_8_need_their_encoding():
    signals = [edfio.EdfSignal(X[:1000, 0], 100, label="Fz")]
    content = edfio.Edf(signals, annotations=[edfio.EdfAnnotation(1, None, "far")]).to_bytes()
    Path("x.edf").write_bytes(content.replace(b"far", b"f\xfcr"))
    with pytest.raises(InputError, match="--encoding"):
        read("x.edf")
    assert read("x.edf", encoding="cp1252")[0].native.annotations.description[0] == "für"

"""What was not fitted comes out as it went in, by the word of readers that Headwater does not use.

Each format has a function that writes a file around three signals, and one that reads all of it.
"""

import csv
import datetime
import tempfile
import warnings
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pytest
import scipy.io
import scipy.io.wavfile
import soundfile
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import headwater as hw
from headwater.cli.separate.applying import apply_model
from headwater.io.options import ReadOptions

mne = pytest.importorskip("mne")
pyedflib = pytest.importorskip("pyedflib")

SIGNALS = ["Fz", "Cz", "Pz"]
LABELS = ["1.10", "1.1", "+4930111", "NA", "None", "1E2", "007", "", "12%", "a,b", "Zoë", "#3"]


def labels(rows, first=0):
    return [LABELS[(first + k) % len(LABELS)] for k in range(rows)]


def write_text(path, x, rate, plain=False):
    """With `plain`, every cell is a number, and the quick reader is used."""
    others = {"time": [f"{k / rate:.6f}" for k in range(len(x))], "id": np.arange(len(x)) * 7 % 997}
    others["marker"] = np.resize(["1.10", "1E2", "+49", "1.1"], len(x)) if plain else labels(len(x))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
        writer.writerows([[*others, *SIGNALS], ["s", "-", "-", "uV", "uV", "mV"]])
        writer.writerows(zip(*others.values(), *x.T.tolist(), strict=True))


def read_text(path):
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t"))
    return np.array([row[3:] for row in rows[2:]], float), (rows[:2], [row[:3] for row in rows])


def write_excel(path, x, rate):
    book = openpyxl.Workbook()
    book.active.append(["Recorded by", "Ann"])
    sheet = book.create_sheet("EEG 1")
    sheet.append(["date", "marker", "ok", "note", *SIGNALS])
    for k, (label, row) in enumerate(zip(labels(len(x)), x.tolist(), strict=True)):
        when = datetime.datetime(2024, 1, 1) + datetime.timedelta(seconds=k)
        sheet.append([when, label or 0.125, k % 2 == 0, "@rest", *row])
    book.save(path)


def read_excel(path):
    sheets = {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path)}
    header, *rows = sheets["EEG 1"]
    sheets["EEG 1"] = header, [repr(row[:4]) for row in rows]
    return np.array([row[4:] for row in rows]), list(sheets.items())


def write_npy(path, x, rate):
    stamps = 1_700_000_000_000_000_001 + np.arange(len(x)) * 4_000_000
    np.save(path, np.rec.fromarrays([stamps, *x.T], names=["timestamp", *SIGNALS]))


def read_npy(path):
    table = np.load(path)
    return np.column_stack([table[name] for name in SIGNALS]), (table.dtype, table["timestamp"])


def write_npz(path, x, rate):
    np.savez_compressed(path, eeg=x.T, fs=rate, events=np.int16([3, 9]), names=SIGNALS)


def read_npz(path):
    with np.load(path) as file:
        rest = {name: (file[name].dtype, file[name]) for name in file if name != "eeg"}
        return file["eeg"].T, rest


def write_mat(path, x, rate, vectors=False):
    inner = {"labels": np.array(SIGNALS, object), "Fs": np.int32(rate), "unit": "uV"}
    if vectors:
        inner |= dict(zip(SIGNALS, x.T, strict=True)) | {"sample": np.arange(len(x), dtype="u4")}
    else:
        inner |= {"eeg": x.T, "events": np.uint8([3, 9])}
    scipy.io.savemat(path, {"z": 1j, "rec": inner, "who": "Ann"}, do_compression=vectors)


def read_mat(path):
    found = scipy.io.loadmat(path, simplify_cells=True)
    rec = found["rec"]
    x = rec.pop("eeg").T if "eeg" in rec else np.column_stack([rec.pop(n) for n in SIGNALS])
    return x, (scipy.io.whosmat(path), found["z"], found["who"], repr(rec))


def write_hdf5(path, x, rate):
    matlab = path.suffix == ".mat"
    with h5py.File(path, "w", userblock_size=512 * matlab) as file:
        file["rec/eeg"], file["rec/fs"], file["events"] = x.T if matlab else x, rate, [3, 9]
        file["rec/eeg"].attrs["unit"], file.attrs["who"] = "uV", "Ann"
    if matlab:
        with path.open("rb+") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def read_hdf5(path):
    with h5py.File(path) as file:
        x = file["rec/eeg"]
        rest = dict(x.attrs), dict(file.attrs), file["rec/fs"][()], file["events"][()]
        return x[()].T if path.suffix == ".mat" else x[()], (rest, path.read_bytes()[:8])


def write_sound(path, x, rate, subtype, container=None):
    channels = x[:, : 2 if "ADPCM" in subtype else 3] / 2000
    with soundfile.SoundFile(path, "w", rate, channels.shape[1], subtype, None, container) as file:
        file.title = "Take 3"
        file.write(channels)


def read_sound(path):
    with soundfile.SoundFile(path) as file:
        x, rest = file.read(file.frames), (file.samplerate, file.title, file.format)
        if file.subtype == "PCM_16" and file.format == "WAV":
            np.testing.assert_array_equal(scipy.io.wavfile.read(path)[1], x * 2**15)
    return x, rest


def write_edf(path, x, rate):
    top = 2**23 if path.suffix == ".bdf" else 2**15
    seconds = len(x) // rate + 1
    x = np.resize(x, (seconds * rate, 3))
    channels = [
        ("Fz", "uV", rate, x[:, 0], 3200),
        ("Cz", "mV", rate, x[:, 1] / 1000, 3.2),
        ("Pz", "nV", rate, x[:, 2] * 1000, 3_200_000),
        ("SpO2", "%", 1, 96 + np.cos(np.arange(seconds)), 100),
        ("Body", "degC", 2 * rate, 36 + np.cos(np.arange(2 * rate * seconds)), 50),
    ]
    with pyedflib.EdfWriter(str(path), len(channels), 1 + 2 * (top > 2**15)) as file:
        for k, (label, unit, own, _, most) in enumerate(channels):
            scale = {"physical_min": -most, "physical_max": most}
            scale |= {"digital_min": -top, "digital_max": top - 1, "sample_frequency": own}
            texts = {"prefilter": f"HP:0.1Hz N:{50 + k}Hz", "transducer": "AgCl"}
            file.setSignalHeader(k, {"label": label, "dimension": unit} | scale | texts)
        file.setPatientName("Ann_Lee")
        file.setTechnician("Bo")
        file.setStartdatetime(datetime.datetime(2024, 3, 1, 9, 30))
        file.writeAnnotation(0.5, 0.25, "Ton für")
        file.writeSamples([np.ascontiguousarray(channel[3]) for channel in channels])


def read_edf(path):
    with pyedflib.EdfReader(str(path)) as file:
        headers, signals = file.getSignalHeaders(), [file.readSignal(k) for k in range(5)]
        fitted = [[h[key] for key in h if "_m" not in key] for h in headers[:3]]
        rest = file.getHeader(), fitted, headers[3:], signals[3:], file.readAnnotations()
    return np.column_stack(signals[:3]) * [1, 1e3, 1e-3], rest


def write_fif(path, x, rate):
    info = mne.create_info([*SIGNALS, "STI", "Skin"], rate, [*["eeg"] * 3, "stim", "temperature"])
    others = np.arange(len(x)) % 20 // 19 * 70_000, 36 + np.cos(np.arange(len(x)))
    raw = mne.io.RawArray(np.vstack([1e-6 * x.T, *others]), info, first_samp=17)
    if "epo" in path.name:
        events = np.array([[25, 0, 1], [45, 0, 2]])
        mne.Epochs(raw, events, tmin=-4 / rate, tmax=10 / rate, baseline=None).save(path)
    else:
        raw.set_annotations(mne.Annotations([8 / rate], [2 / rate], ["tone"])).save(path)


def write_eeglab(path, x, rate):
    places = np.array([(name,) for name in (*SIGNALS, "EOG")], [("labels", object)])
    events = np.array([("tone", 9.0)], [("type", object), ("latency", object)])
    fields = {"nbchan": 4.0, "pnts": len(x), "trials": 1.0, "srate": rate, "xmin": 0.0}
    fields |= {"chanlocs": places, "event": events, "data": "x.fdt", "setname": "Ann"}
    np.column_stack([x, x[::-1, 0]]).astype("<f4").tofile(path.with_suffix(".fdt"))
    scipy.io.savemat(path, {"EEG": fields}, appendmat=False)


def read_mne(path):
    if "epo" in path.name:
        found = mne.read_epochs(path)
        events, x = (found.events, found.tmin), np.hstack(found.get_data())
    else:
        found = mne.io.read_raw(path)
        events, x = ([*map(dict, found.annotations)], found.first_samp), found.get_data()
    kinds = [(channel["ch_name"], channel["unit"]) for channel in found.info["chs"]]
    return 1e6 * x[:3].T, (kinds, found.info["sfreq"], events, x[3:])


WAVS = ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
FORMATS = {
    "x.csv": (write_text, read_text),
    "plain.tsv": (partial(write_text, plain=True), read_text),
    "x.xlsx": (write_excel, read_excel),
    "x.npy": (write_npy, read_npy),
    "wide.npz": (write_npz, read_npz),
    "wide.mat": (write_mat, read_mat),
    "vectors.mat": (partial(write_mat, vectors=True), read_mat),
    "v73.mat": (write_hdf5, read_hdf5),
    "x.h5": (write_hdf5, read_hdf5),
    **{
        f"{subtype}.{suffix}": (partial(write_sound, subtype=subtype), read_sound)
        for suffix, subtypes in (
            ("wav", [*WAVS, "IMA_ADPCM", "MS_ADPCM"]),
            ("flac", ["PCM_S8", "PCM_16", "PCM_24"]),
        )
        for subtype in subtypes
    },
    "rf64.wav": (partial(write_sound, subtype="PCM_24", container="RF64"), read_sound),
    "wavex.wav": (partial(write_sound, subtype="PCM_16", container="WAVEX"), read_sound),
    "x.edf": (write_edf, read_edf),
    "x.bdf": (write_edf, read_edf),
    "x_raw.fif": (write_fif, read_mne),
    "x-epo.fif": (write_fif, read_mne),
    "x.set": (write_eeglab, read_mne),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For two channels and for three. They have no mean, so they suit data in any unit."""
    folder, paths = tmp_path_factory.mktemp("models"), {}
    for count in (2, 3):
        x = hw.datasets.linear(d=count, n=500, random_state=0).observed
        hw.save(hw.ICA(random_state=0).fit(np.vstack([x, -x])), path := folder / f"{count}.hw")
        paths[count] = path
    return paths


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=1, phases=[Phase.generate])
@given(rows=st.integers(61, 300), rate=st.sampled_from([250, 128, 500]), seed=st.integers(0, 99))
def test_only_the_fitted_values_change(models, name, rows, rate, seed):
    write, read = FORMATS[name]
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(),
        mne.use_log_level("error"),
    ):
        warnings.filterwarnings("ignore", "The input varies|The channels of|Chunk")
        source, out = Path(folder, name), Path(folder, f"clean_{name}")
        write(source, 100 * np.random.default_rng(seed).laplace(size=(rows, 3)), rate)
        x, rest = read(source)
        options = ReadOptions(transpose="wide" in name)
        model = models[x.shape[1]]

        apply_model(model, [source], out, [], None, options, force=True)
        same, kept = read(out)
        np.testing.assert_equal(kept, rest)
        np.testing.assert_allclose(same, x, rtol=1e-12, atol=1e-13)

        apply_model(model, [source], out, [0], None, options, force=True)
        cleaned, kept = read(out)
        np.testing.assert_equal(kept, rest)
        step = {"8": 2**-8}.get(source.stem[-1], 1e-4 * np.abs(x).max() + 2**-16)
        np.testing.assert_allclose(cleaned, hw.load(model).remove(x, 0), atol=step)

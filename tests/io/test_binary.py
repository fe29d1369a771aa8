import h5py
import numpy as np
import pytest
import scipy.io
import soundfile

import headwater as hw
from headwater.core.errors import silenced
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.io.writing import with_values, write_recording
from tests.support import data_file


def read(*paths, **options):
    return read_recording(paths, ReadOptions(**options))


def mat73(path, x):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["rec/x"], file["rec/Fs"], file["name"] = x.T, [[250.0]], np.uint16([[72], [105]])
        file["name"].attrs["MATLAB_class"] = np.bytes_("char")
        file["subject"] = np.uint32([[0xDD000000, 2], [1, 1], [1, 1]])
        file["subject"].attrs["MATLAB_object_decode"] = 3


def hdf5(path, x):
    with h5py.File(path, "w") as file:
        file["rec/x"], file["rec/fs"], file["name"] = x, 250, "Hi"


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.npz", lambda path, x: np.savez(path, x=x, fs=250)),
        ("x.npz", lambda path, x: np.savez(path, a=x[:, 0], b=x[:, 1], c=x[:, 2], rate=250)),
        ("x.mat", lambda path, x: scipy.io.savemat(path, {"s": {"x": x, "srate": 250}, "n": "a"})),
        ("x.mat", mat73),
        ("x.h5", hdf5),
        ("x.WAV", lambda path, x: soundfile.write(path, x, 250, "DOUBLE")),
    ],
)
def test_the_data_and_rate_are_found(tmp_path, mixed, name, write):
    write(tmp_path / name, mixed.observed)
    recording = read(tmp_path / name)
    np.testing.assert_array_equal(recording.data, mixed.observed)
    assert recording.rate == 250


def test_array_choices_are_never_guessed(tmp_path, mixed):
    np.savez(tmp_path / "x.npz", a=mixed.sources, b=mixed.observed.T)
    with pytest.raises(hw.InputError, match=r"'a' \(3000, 3\).*--variable"):
        read(tmp_path / "x.npz")
    with pytest.raises(hw.InputError, match="--transpose"):
        read(tmp_path / "x.npz", variable="b")
    found = read(tmp_path / "x.npz", variable="b", transpose=True)
    np.testing.assert_array_equal(found.data, mixed.observed)


@pytest.mark.parametrize("shape", [(40,), (1, 40), (40, 1), (1, 40, 1)])
def test_a_vector_is_one_channel(tmp_path, rng, shape):
    np.save(path := tmp_path / "x.npy", rng.normal(size=shape))
    assert read(path).data.shape == read(path, transpose=True).data.shape == (40, 1)


def test_fields_that_are_arrays_are_refused(tmp_path):
    np.save(path := tmp_path / "x.npy", np.zeros(40, [("t", "f8"), ("xyz", "f8", 3)]))
    with pytest.raises(hw.InputError, match="one real number a sample"):
        read(path)


def test_an_hdf5_dataset_keeps_its_scales(tmp_path, rng):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["x"], file["t"] = rng.integers(900, size=(40, 3)), np.arange(40.0)
        file["t"].make_scale("time")
        file["x"].dims[0].attach_scale(file["t"])
    recording = read(path)
    write_recording(tmp_path / "y.hdf5", with_values(recording, [0, 1, 2], recording.data / 2))
    with h5py.File(tmp_path / "y.hdf5") as file:
        assert (file["x"].dims[0].keys(), len(file["t"].attrs["REFERENCE_LIST"])) == (["time"], 1)
        np.testing.assert_array_equal(file["x"], recording.data / 2)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


def test_pickles_are_never_opened(tmp_path):
    np.save(tmp_path / "x.npy", np.array([Trap(), Trap()]))
    np.savez(tmp_path / "x.npz", x=np.array([Trap(), Trap()]))
    for name in ("x.npy", "x.npz"):
        with pytest.raises(hw.InputError, match="Python objects"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    "suffix", ["npy", "npz", "mat", "xlsx", "wav", "flac", "edf", "fif", "set"]
)
def test_damaged_files_are_refused(tmp_path, suffix):
    (tmp_path / f"x.{suffix}").write_bytes(b"not what its name says " * 30)
    with pytest.raises(hw.InputError, match=f"x.{suffix}"):
        read(tmp_path / f"x.{suffix}")


@pytest.mark.parametrize("container", ["WAV", "RF64", "W64"])
def test_a_cut_off_wav_warns(tmp_path, mixed, container):
    path = tmp_path / "x.wav"
    soundfile.write(path, mixed.observed / 20, 8000, format=container)
    assert len(read(path).data) == 3000
    path.write_bytes(path.read_bytes()[:-600])
    with pytest.warns(hw.HeadwaterWarning, match="2,900 samples"):
        read(path)


@pytest.mark.parametrize("tag", [b"", b"ID3\4\0\0\0\0\0\2\0\0"])
@pytest.mark.parametrize(
    ("stated", "said"),
    [(0, ""), (1, "longer"), (8192, "longer"), (20479, "longer"), (10**5, "shorter")],
)
def test_a_flac_is_read_whole_whatever_its_header_counts(tmp_path, rng, stated, said, tag):
    soundfile.write(path := tmp_path / "x.flac", rng.laplace(size=(20480, 3)) / 20, 8000)
    whole, content = soundfile.read(path)[0], path.read_bytes()
    path.write_bytes(tag + content[:22] + stated.to_bytes(4, "big") + content[26:])
    with silenced() as warnings:
        np.testing.assert_array_equal(read(path).data, whole)
    assert [f"{said} than its header" in warning for warning in warnings] == [True] * bool(said)


def test_a_flac_may_end_in_a_tag_but_not_within_a_frame(tmp_path, rng):
    soundfile.write(path := tmp_path / "x.flac", rng.laplace(size=(9000, 2)) / 20, 8000)
    content = path.read_bytes()
    path.write_bytes(content + b"TAG" + bytes(125))
    assert len(read(path).data) == 9000
    path.write_bytes(content[:-500])
    with pytest.raises(hw.InputError, match="complete"):
        read(path)


@pytest.mark.parametrize(("subtype", "endian"), [("IMA_ADPCM", "FILE"), ("PCM_16", "BIG")])
def test_a_compressed_or_big_endian_wav_is_read_whole_too(tmp_path, rng, subtype, endian):
    path = tmp_path / "x.wav"
    soundfile.write(path, rng.laplace(size=(9000, 2)) / 20, 8000, subtype, endian)
    whole = read(path).data
    before, _, after = path.read_bytes().partition(b"data")
    size = (2048).to_bytes(4, "big" if endian == "BIG" else "little")
    path.write_bytes(before + b"data" + size + after[4:])
    with pytest.warns(hw.HeadwaterWarning, match="longer than its header"):
        np.testing.assert_array_equal(read(path).data, whole)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("x.nii.gz", "NIfTI"),
        ("x.DTA", "Stata.*read_stata"),
        ("x.mp3", "ffmpeg"),
        ("x.bin", "word2vec"),
        ("x.dat", "WFDB"),
    ],
)
def test_other_formats_are_named(tmp_path, name, advice):
    for file in (name, "x.hea"):
        (tmp_path / file).write_bytes(bytes(20))
    with pytest.raises(hw.InputError, match=advice):
        read(tmp_path / name)


def test_joining(tmp_path):
    a, b, c = (tmp_path / f"{name}.csv" for name in "abc")
    a.write_text("x,y\n1.5,2.5\n0.5,4.5\n")
    b.write_text("y,x\n6.5,5.5\n1.5,7.5\n")
    c.write_text("x,z\n1.5,2.5\n")
    runs = read(a, b, join="runs")
    assert (runs.data[:, 0].tolist(), runs.starts) == ([1.5, 0.5, 5.5, 7.5], (0, 2))
    assert read(a, b, join="channels").names == ("a: x", "a: y", "b: y", "b: x")
    for how, message in ((None, "--as runs"), ("runs", "'y' and 'z'"), ("channels", "c.csv has 1")):
        with pytest.raises(hw.InputError, match=message):
            read(a, c, join=how)


@pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("eeglab_test.bdf", (15360, 17)),
        ("eeglab_test.edf", (15360, 16)),
        ("pyedflib_test_generator.bdf", (30000, 5)),
        ("pyedflib_test_generator.edf", (120000, 11)),
        ("test-44100Hz-2ch-32bit-float-le.wav", (441, 2)),
        ("test-44100Hz-le-1ch-4bytes.wav", (4410, 1)),
        ("test-48000Hz-2ch-64bit-float-le-wavex.wav", (480, 2)),
        ("test-8000Hz-le-2ch-1byteu.wav", (800, 2)),
        ("test-8000Hz-le-3ch-5S-24bit.wav", (5, 3)),
        ("testdouble_7.4_GLNX86.mat", (9, 1)),
        ("testhdf5_7.4_GLNX86.mat", (9, 1)),
        ("testmatrix_7.4_GLNX86.mat", (3, 5)),
    ],
)
def test_other_programs_files(name, shape):
    assert read(data_file(f"formats/{name}")).data.shape == shape


def test_the_rate_belongs_to_the_chosen_variable(tmp_path, mixed):
    x, path = mixed.observed, tmp_path / "x.mat"
    scipy.io.savemat(path, {"eeg": {"data": x, "fs": 250}, "emg": {"data": x, "fs": 2000}})
    assert read(path, variable="eeg.data").rate == 250
    scipy.io.savemat(path, {"x": x, "fs": 250, "rate": 0.01})
    assert read(path).rate is None


def test_channels_must_be_simultaneous(tmp_path):
    for name, minute in (("a", 0), ("b", 5)):
        rows = "".join(f"2024-01-01 10:0{minute}:{k:02d},{k % 7}.5\n" for k in range(20))
        (tmp_path / name).write_text(f"time,{name}\n{rows}")
    with pytest.raises(hw.InputError, match="not simultaneous"):
        read(tmp_path / "a", tmp_path / "b", join="channels")


@pytest.mark.parametrize("kind", ["Edf", "Bdf"])
def test_mixed_rates_are_named(tmp_path, rng, kind):
    pytest.importorskip("mne")
    edfio, path = pytest.importorskip("edfio"), tmp_path / f"x.{kind.lower()}"
    if not hasattr(edfio, kind):
        pytest.skip("this edfio cannot write BDF")
    signals = [
        getattr(edfio, f"{kind}Signal")(rng.normal(size=4 * rate), rate, label=f"C{k}")
        for k, rate in enumerate((100, 25, 100))
    ]
    notes = [edfio.EdfAnnotation(1, None, "tone")]
    getattr(edfio, kind)(signals, data_record_duration=2, annotations=notes).write(path)
    with pytest.warns(hw.HeadwaterWarning, match=r"\(25 and 100 Hz\)"):
        recording = read(path)
    assert recording.data.shape == (400, 3)

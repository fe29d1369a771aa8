"""Read one or several files as a recording."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from headwater.core.errors import InputError
from headwater.core.validation import check_positive
from headwater.io.columns import choose_columns, warn_of_doubts
from headwater.io.joining import as_views, join
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

# Those of `mne.io.read_raw` that no table or array has. The first three are folders.
_EEG_FOLDERS = (".mff", ".ds", ".mefd")
EEG_ENDINGS = (
    *_EEG_FOLDERS,
    *(".edf", ".bdf", ".gdf", ".fif", ".fif.gz", ".set", ".vhdr", ".ahdr", ".eeg", ".cnt", ".nxe"),
    *(".snirf", ".sqd", ".con", ".cdt", ".dap", ".rs3", ".cef", ".nedf", ".ns3", ".lay"),
)
# Endings that MNE reads if one of these lies beside the file: Curry, Nicolet, NIRx and FIL's OPM.
_EEG_BESIDE = {".dat": ".dap", ".data": ".head", ".hdr": ".wl1", ".bin": ".json"}
# Imported on use, since each brings a library of its own. Any other ending is read as text.
_READERS = {
    **dict.fromkeys((".xlsx", ".xlsm"), ("_tables.excel", "read_excel")),
    **dict.fromkeys((".parquet", ".pq"), ("_tables.parquet", "read_parquet")),
    ".safetensors": ("_arrays", "read_safetensors"),
    ".npy": ("_arrays", "read_npy"),
    ".npz": ("_arrays", "read_npz"),
    ".mat": ("_arrays", "read_mat"),
    **dict.fromkeys((".h5", ".hdf5"), ("_arrays", "read_hdf5")),
    **dict.fromkeys((".wav", ".flac"), ("_audio", "read_audio")),
    **dict.fromkeys(EEG_ENDINGS, ("_eeg.reading", "read_eeg")),
}
WITH_VARIABLES = (".npz", ".safetensors", ".mat", ".h5", ".hdf5")
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_EXPORT = "Export it as text, .mat or .edf from the program that recorded it."
_AS_CSV = "convert it with pandas.{}(FILE).to_csv('data.csv', index=False)."
# What each ending that is not read is, and what to do about it.
_UNREAD = {
    ".xls .xlsb .ods .numbers": "a workbook, but not in .xlsx format. Save it as .xlsx or .csv.",
    ".fdt": "the samples of an EEGLAB dataset. Pass the .set file beside it.",
    ".vmrk": "BrainVision markers. Pass the .vhdr file beside it.",
    ".hw": "a model. Use headwater apply MODEL FILE.",
    ".pkl .pickle .pt .pth .ckpt .joblib": "a pickle, which can run code. Save it as .npz.",
    " ".join(PICTURES): "a picture. Pictures take --method vae or wae, and no other files.",
    ".gz .zip .bz2 .xz .zst .7z .tar": "an archive. Unpack it first.",
    ".nii .nii.gz .img": "a NIfTI image. Save its voxels' time courses as the columns of a .npy "
    "file, for example from nilearn's NiftiMasker().fit_transform(FILE).",
    ".dcm": "a DICOM image. Convert it to NIfTI with dcm2niix.",
    ".dta": "a Stata file; " + _AS_CSV.format("read_stata"),
    ".sav .zsav": "an SPSS file; " + _AS_CSV.format("read_spss"),
    ".sas7bdat .xpt": "a SAS file; " + _AS_CSV.format("read_sas"),
    ".feather .arrow": "an Arrow file. Save it as .parquet.",
    ".json .jsonl .ndjson": "JSON; " + _AS_CSV.format("read_json") + " For a record on each line, "
    "add lines=True.",
    ".html .htm": "a web page; convert it with pandas.read_html(FILE)[0].to_csv('data.csv').",
    ".xml": "XML; " + _AS_CSV.format("read_xml"),
    ".rds .rda .rdata": "R data. In R, save it with write.csv.",
    ".sqlite .db": "a database. Export the table as .csv.",
    ".nc": "a NetCDF file; convert it with xarray.open_dataset(FILE).to_dataframe().to_csv(...).",
    ".nwb .h5ad": "NWB or AnnData, which are HDF5. End its name in .h5, and give --variable.",
    ".mp3 .m4a .ogg .opus .aac .wma .aif .aiff .mp4": "audio in another format than WAV or FLAC. "
    "Convert it with ffmpeg -i FILE out.wav.",
    ".hea": "a WFDB record; convert it with wfdb.rdrecord(NAME).to_dataframe().to_csv('data.csv').",
    ".xdf": "an XDF file. Load it with pyxdf, and save one stream's time_series as .npy.",
    ".acq": "a BIOPAC AcqKnowledge file. " + _EXPORT,
    ".adicht": "a LabChart file. " + _EXPORT,
    ".tdms": "a LabVIEW TDMS file. " + _EXPORT,
    ".abf .smr .smrx .c3d": "an Axon, Spike2 or C3D recording. " + _EXPORT,
    ".bin .gguf": "binary. Save a matrix as .npy; or word2vec or fastText vectors as text, with "
    "gensim's save_word2vec_format(binary=False).",
}


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted by name, with 2 before 10."""
    return sorted(paths, key=lambda p: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(p)))


def parquet_parts(folder: Path) -> list[Path]:
    """The files of a Parquet dataset, also in partitions such as year=2020."""
    files = [*folder.glob("[!._]*.parquet"), *folder.glob("*=*/**/[!._]*.parquet")]
    return [file for file in files if file.is_file()]


def ending(path: Path) -> str:
    """The ending that names a path's format, in lower case."""
    if path.name.lower().endswith((".fif.gz", ".nii.gz")):
        return path.name[-7:].lower()
    return ".parquet" if path.is_dir() and parquet_parts(path) else path.suffix.lower()


def check_readable(path: Path) -> None:
    """Refuse a path that is missing or empty, or is a folder of no known format."""
    if path.is_dir() and (path.suffix.lower() in _EEG_FOLDERS or parquet_parts(path)):
        return
    if not path.is_file():
        state = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {state}. Check the path.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")


@contextmanager
def unreadable(path: Path) -> Iterator[None]:
    """Turn whatever a format's parser raises on a damaged file into one message."""
    try:
        yield
    except (InputError, MemoryError, PermissionError, Warning):
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as a {ending(path) or 'text'} file: "
            f"{str(error).rstrip('.') or 'it is damaged'}. Check that it is complete, and that its "
            "name ends in its real format."
        ) from error


def _read_file(path: Path, options: ReadOptions) -> Recording:
    check_readable(path)
    suffix = ending(path)
    if suffix in (".eeg", ".dat") and path.with_suffix(".vhdr").exists():
        raise InputError(f"{path} holds only samples. Pass the .vhdr file beside it.")
    if suffix in _EEG_BESIDE and path.with_suffix(_EEG_BESIDE[suffix]).exists():
        suffix = ".fif"
    if suffix == ".dat" and path.with_suffix(".hea").exists():
        suffix = ".hea"
    for endings, advice in _UNREAD.items():
        if suffix in endings.split():
            raise InputError(f"{path} cannot be read as data: it is {advice}")
    module, function = _READERS.get(suffix, ("_tables.text", "read_text"))
    if options.variable is not None and suffix not in (".xlsx", ".xlsm", *WITH_VARIABLES):
        raise InputError(
            f"--variable chooses within .npz, .safetensors, .mat, .h5 and .xlsx files, not "
            f"{path.name}."
        )
    if options.transpose and module in ("_audio", "_eeg.reading"):
        raise InputError(
            f"--transpose is for tables and arrays; {path.name} states its own layout."
        )
    read = getattr(import_module(f"headwater.io.{module}"), function)
    with unreadable(path):
        recording: Recording = read(path, options)
    if not len(recording.data):
        raise InputError(f"{path} holds no samples.")
    return recording


def _with_rate(recording: Recording, rate: float) -> Recording:
    notes = recording.notes
    if recording.rate is not None and abs(recording.rate / rate - 1) > 1e-3:
        if recording.kind == "eeg":
            raise InputError(
                f"--rate is {rate:g} Hz, but the file's header says {recording.rate:g} Hz and its "
                "events are timed by that. Leave out --rate."
            )
        notes = (*notes, f"--rate overrides {recording.rate:g} Hz from {recording.rate_source}.")
    return replace(recording, rate=rate, rate_source="--rate", notes=notes)


def read_recording(paths: Sequence[Path], options: ReadOptions, guessing: bool = True) -> Recording:
    """Read and join the files, then apply the user's choice of rate and columns.

    Parameters
    ----------
    paths : sequence of Path
    options : ReadOptions
    guessing : bool
        Whether the columns' roles will decide what is used, so that doubts deserve a warning.

    Returns
    -------
    Recording
    """
    if options.decimal not in (None, ".", ","):
        raise InputError(f"--decimal is {options.decimal!r}; it must be . or ,")
    rate = None if options.rate is None else check_positive("--rate", options.rate)
    parts = [_read_file(path, options) for path in paths]
    if rate is not None:
        parts = [_with_rate(part, rate) for part in parts]
    if options.columns is not None and options.join == "runs" and parts[0].kind != "eeg":
        parts = [choose_columns(part, options.columns) for part in parts]
    recording = parts[0] if len(parts) == 1 else join(parts, options.join)
    if options.columns is not None:
        return choose_columns(recording, options.columns)
    if guessing:
        warn_of_doubts(recording)
    return recording


def read_views(
    paths: Sequence[Path], options: ReadOptions, guessing: bool = True
) -> list[Recording]:
    """Read each file as one view of the same rows, as `read_recording` would."""
    return as_views([read_recording([path], options, guessing) for path in paths])

"""Read one or several files as a recording."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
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
    ".safetensors": ("_binary.arrays", "read_safetensors"),
    ".npy": ("_binary.arrays", "read_npy"),
    ".npz": ("_binary.arrays", "read_npz"),
    ".mat": ("_binary.arrays", "read_mat"),
    **dict.fromkeys((".h5", ".hdf5"), ("_binary.arrays", "read_hdf5")),
    **dict.fromkeys((".wav", ".flac"), ("_binary.audio", "read_audio")),
    **dict.fromkeys(EEG_ENDINGS, ("_eeg.reading", "read_eeg")),
}
WITH_VARIABLES = (".npz", ".safetensors", ".mat", ".h5", ".hdf5")
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_REFUSED = {
    ".xls": "Save it as .xlsx or .csv.",
    ".ods": "Save it as .xlsx or .csv.",
    ".fdt": "Pass the .set file beside it.",
    ".vmrk": "Pass the .vhdr file beside it.",
    ".hw": "It is a model: use headwater apply MODEL FILE.",
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth"), "Pickles can run code. Save it as .npz."),
    **dict.fromkeys(PICTURES, "Pictures take --method vae or wae, and no other files beside them."),
    **dict.fromkeys((".gz", ".zip"), "Unpack it first."),
}


def ending(path: Path) -> str:
    return ".fif.gz" if path.name.lower().endswith(".fif.gz") else path.suffix.lower()


def check_readable(path: Path) -> None:
    if path.is_dir() and ending(path) in _EEG_FOLDERS:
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
    if suffix in _REFUSED:
        raise InputError(f"{path} cannot be read. {_REFUSED[suffix]}")
    if suffix in (".eeg", ".dat") and path.with_suffix(".vhdr").exists():
        raise InputError(f"{path} holds only samples. Pass the .vhdr file beside it.")
    if suffix in _EEG_BESIDE and path.with_suffix(_EEG_BESIDE[suffix]).exists():
        suffix = ".fif"
    module, function = _READERS.get(suffix, ("_tables.text", "read_text"))
    if options.variable is not None and suffix not in (".xlsx", ".xlsm", *WITH_VARIABLES):
        raise InputError(
            f"--variable chooses within .npz, .safetensors, .mat, .h5 and .xlsx files, not "
            f"{path.name}."
        )
    if options.transpose and module in ("_binary.audio", "_eeg.reading"):
        raise InputError(
            f"--transpose is for tables and arrays; {path.name} states its own layout."
        )
    read = getattr(import_module(f"headwater.io.{module}"), function)
    with nullcontext() if module == "_tables.text" else unreadable(path):  # that parser is our own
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

"""Read files as one recording, joining several as runs in time or as channels side by side."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from headwater.core.arrays import Array, blocks_of, extremes
from headwater.core.errors import InputError, listing
from headwater.core.labels import check_same_rows
from headwater.core.storage.scratch import Spool, by_rows
from headwater.core.validation import check_positive, is_missing
from headwater.io._clock import clock_values
from headwater.io.columns import choose_columns, row_names, warn_of_doubts
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording, Role

# Those of `mne.io.read_raw` that no table or array has. The first three are folders.
_EEG_FOLDERS = (".mff", ".ds", ".mefd")
EEG_ENDINGS = (
    *_EEG_FOLDERS,
    *(".edf", ".bdf", ".gdf", ".fif", ".fif.gz", ".set", ".vhdr", ".ahdr", ".eeg", ".cnt", ".nxe"),
    *(".snirf", ".sqd", ".con", ".cdt", ".dap", ".rs3", ".cef", ".nedf", ".ns3", ".lay"),
)
# Endings whose format is told by a file beside them. MNE reads Curry, Nicolet, NIRx and FIL's OPM.
_BESIDE = {
    (".dat", ".dap"): ".fif",
    (".data", ".head"): ".fif",
    (".hdr", ".wl1"): ".fif",
    (".bin", ".json"): ".fif",
    (".eeg", ".vhdr"): ".vmrk",
    (".dat", ".vhdr"): ".vmrk",
    (".dat", ".hea"): ".hea",
}
WITH_VARIABLES = (".npz", ".safetensors", ".mat", ".h5", ".hdf5")
# Imported on use, since each brings a library of its own. Any other ending is read as text.
_READERS = {
    (".xlsx", ".xlsm"): "_tables.excel:read_excel",
    (".parquet", ".pq"): "_tables.parquet:read_parquet",
    (".npy", *WITH_VARIABLES): "_arrays:read_array",
    (".wav", ".flac"): "_audio:read_audio",
    EEG_ENDINGS: "_eeg.reading:read_eeg",
}
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_EXPORT = "Export it as text, .mat or .edf from the program that recorded it."
_AS_CSV = "convert it with pandas.{}(FILE).to_csv('data.csv', index=False)."
# What each ending that is not read is, and what to do about it.
_UNREAD = {
    ".xls .xlsb .ods .numbers": "a workbook, but not in .xlsx format. Save it as .xlsx or .csv.",
    ".fdt": "the samples of an EEGLAB dataset. Pass the .set file beside it.",
    ".vmrk": "one part of a BrainVision recording. Pass the .vhdr file beside it.",
    ".hw": "a model. Use headwater apply MODEL FILE.",
    ".pkl .pickle .pt .pth .ckpt .joblib": "a pickle, which can run code. Save it as .npz.",
    " ".join(PICTURES): "a picture. Pictures take --method vae or wae, and no other files.",
    ".gz .zip .bz2 .xz .zst .7z .tar": "an archive. Unpack it first.",
    ".nii .nii.gz .img": "a NIfTI image, and a table or recording is needed here. Save its time "
    "courses as the columns of a .npy file, as from nilearn's NiftiMasker().fit_transform(FILE).",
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
    ".arff": "a Weka file. Load it with scipy.io.arff.loadarff, and save it as .csv.",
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
    return [*folder.glob("[!._]*.parquet"), *folder.glob("*=*/**/[!._]*.parquet")]


def ending(path: Path) -> str:
    """The ending that names a path's format, in lower case."""
    if path.name.lower().endswith((".fif.gz", ".nii.gz")):
        return path.name[-7:].lower()
    return ".parquet" if parquet_parts(path) else path.suffix.lower()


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
    for (named, beside), like in _BESIDE.items():
        if named == suffix and path.with_suffix(beside).exists():
            suffix = like
    for endings, advice in _UNREAD.items():
        if suffix in endings.split():
            raise InputError(f"{path} cannot be read as data: it is {advice}")
    reader = next((_READERS[e] for e in _READERS if suffix in e), "_tables.text:read_text")
    if options.variable is not None and suffix not in (".xlsx", ".xlsm", *WITH_VARIABLES):
        raise InputError(
            f"--variable chooses within .npz, .safetensors, .mat, .h5 and .xlsx files, not "
            f"{path.name}."
        )
    if options.transpose and reader.endswith(("audio", "eeg", "parquet")):
        raise InputError(
            f"--transpose is for text, workbooks and arrays; {path.name} states its own layout."
        )
    read = resolve_name(f"headwater.io.{reader}")
    with unreadable(path):
        recording: Recording = read(path, options)
    if not len(recording.data):
        raise InputError(f"{path} holds no samples.")
    return recording


def _with_rate(recording: Recording, rate: float) -> Recording:
    if recording.rate is not None and abs(recording.rate / rate - 1) > 1e-3:
        if recording.kind == "eeg":
            raise InputError(
                f"--rate is {rate:g} Hz, but the file's header says {recording.rate:g} Hz and its "
                "events are timed by that. Leave out --rate."
            )
        recording = recording.noting(
            f"--rate overrides {recording.rate:g} Hz from {recording.rate_source}."
        )
    return replace(recording, rate=rate, rate_source="--rate")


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
    parts = [_read_file(path, options) for path in paths]
    if options.rate is not None:
        parts = [_with_rate(part, check_positive("--rate", options.rate)) for part in parts]
    if options.columns is not None and options.join == "runs" and parts[0].kind != "eeg":
        parts = [choose_columns(part, options.columns) for part in parts]
    recording = parts[0] if len(parts) == 1 else _join(parts, options.join)
    if options.columns is not None:
        return choose_columns(recording, options.columns)
    if guessing:
        warn_of_doubts(recording)
    return recording


def read_views(
    paths: Sequence[Path], options: ReadOptions, guessing: bool = True
) -> list[Recording]:
    """Read each file as one view of the same rows, as `read_recording` would.

    The views get one rate, and their gaps are marked.
    """
    parts = [read_recording([path], options, guessing) for path in paths]
    if len(parts) < 2:
        raise InputError("--as views needs two or more files, one for each view.")
    _check_aligned(parts, "Views")
    clock = _timekeeper(parts)
    return [replace(with_gaps(p), rate=clock.rate, rate_source=clock.rate_source) for p in parts]


def _as_runs(parts: Sequence[Recording]) -> Recording:
    first = parts[0]
    for part in parts:
        odd = sorted(set(part.names) ^ set(first.names))
        if odd:
            raise InputError(
                f"Runs need the same columns, but only one of {first.paths[0]} and {part.paths[0]} "
                f"has {listing(map(repr, odd))}. Give the files the same columns and names."
            )
    if first.kind == "eeg":
        from headwater.io._eeg.reading import join_eeg

        return join_eeg(parts)
    # Each file, and where the first one's columns are in it.
    pairs = [(part, list(map(part.names.index, first.names))) for part in parts]
    # A trigger that never fires in one run looks like a dead signal there, so it has no say.
    votes = [
        np.where(np.subtract(*extremes(part.data)) != 0, part.roles, "")[order]
        for part, order in pairs
    ]
    roles: tuple[Role, ...] = tuple(
        "signal" if "signal" in said else next(filter(None, said), role)
        for role, *said in zip(first.roles, *np.array(votes).tolist(), strict=True)
    )
    for part, order in pairs:  # checked here, where a bad cell's own file and line are known
        part.values([k for k, role in zip(order, roles, strict=True) if role == "signal"])
    worded = {k for part, order in pairs for k, at in enumerate(order) if at in part.text}
    tables = [part.data for part in parts]
    offsets = accumulate(map(len, tables), initial=0)

    def cells(columns: Collection[int]) -> list[Array]:
        each = [part.as_written([order[k] for k in columns]) for part, order in pairs]
        return [np.concatenate(runs) for runs in zip(*each, strict=True)]

    whole = Spool((sum(map(len, tables)), len(roles)), np.result_type(*tables))
    return replace(
        first,
        data=whole.fill(rows[:, order] for part, order in pairs for rows in blocks_of(part.data)),
        roles=roles,
        text={k: np.vectorize(str, "O")(c) for k, c in zip(worded, cells(worded), strict=True)},
        lines=None,
        starts=tuple(at + k for part, at in zip(parts, offsets, strict=False) for k in part.starts),
        doubts={k: doubt for k, doubt in first.doubts.items() if roles[k] == first.roles[k]},
        cells=cells,
    )


def _check_aligned(parts: Sequence[Recording], what: str = "Channels") -> None:
    if len({len(part.data) for part in parts}) > 1:
        lengths = listing(f"{part.paths[0].name} has {len(part.data):,}" for part in parts)
        raise InputError(
            f"{what} need the same number of samples, but {lengths}. Trim them to the stretch "
            "that they share"
            + (", or add rows of NaN where one is missing." if what == "Views" else ".")
        )
    check_same_rows([(part.paths[0].name, (row_names(part) or ("", []))[1]) for part in parts])
    clocks = [(part, clock_values(part, k)) for part in parts for k in part.having("time")[:1]]
    for part, clock in clocks[1:]:
        step = np.median(np.abs(np.diff(np.nan_to_num(clock), append=0)))
        if (np.abs(clock - clocks[0][1]) > step / 2).any():
            raise InputError(
                f"The time columns of {clocks[0][0].paths[0]} and {part.paths[0]} differ, so their "
                "rows are not simultaneous. Align them, or remove the time columns."
            )


def _as_channels(parts: Sequence[Recording]) -> Recording:
    if parts[0].kind == "eeg":
        raise InputError("EEG files can be joined as runs only. Merge their channels in MNE first.")
    _check_aligned(parts)
    for part in parts:
        part.values(part.having("signal"))
    stems = [part.paths[0].stem for part in parts]
    if len(set(stems)) < len(stems):
        stems = [f"{stem} (file {k})" for k, stem in enumerate(stems)]
    named = all(part.named or part.kind == "audio" for part in parts)
    counts = Counter(name for part in parts for name in part.names)
    names = [
        name if part.named and counts[name] == 1 else f"{stem}: {name}" if part.names[1:] else stem
        for stem, part in zip(stems, parts, strict=True)
        for name in part.names
    ]
    places = [(part, k) for part in parts for k in range(len(part.names))]
    return replace(
        parts[0],
        data=by_rows(lambda *blocks: np.hstack(blocks), *(part.data for part in parts)),
        names=tuple(names),
        roles=tuple(role for part in parts for role in part.roles),
        named=named,
        text={at: part.text[k] for at, (part, k) in enumerate(places) if k in part.text},
        starts=tuple(sorted({start for part in parts for start in part.starts})),
        doubts={at: part.doubts[k] for at, (part, k) in enumerate(places) if k in part.doubts},
        heading=(),
        cells=None,
    )


def _timekeeper(parts: Sequence[Recording]) -> Recording:
    """The first part with a sampling rate, which the others must share."""
    timed = [(part, part.rate) for part in parts if part.rate is not None]
    if any(abs(rate / timed[0][1] - 1) > 1e-3 for _, rate in timed):
        rates = listing(f"{part.paths[0].name} has {rate:g} Hz" for part, rate in timed)
        raise InputError(f"The sampling rates differ: {rates}. Resample them to one rate.")
    return timed[0][0] if timed else parts[0]


def with_gaps(part: Recording) -> Recording:
    """Mark the rows in which every signal is blank as ones that this view is missing from."""
    signals = part.having("signal")
    blank = np.concatenate(
        [np.isnan(rows[:, signals]).all(axis=1) for rows in blocks_of(part.data)]
    )
    for k in set(signals) & set(part.text):
        blank[blank] = [is_missing(cell) for cell in part.text[k][blank]]
    if not (signals and blank.any()):
        return part
    return replace(part, usable=~blank if part.usable is None else part.usable & ~blank)


def _join(parts: Sequence[Recording], how: str | None) -> Recording:
    """One recording of these, as "runs" or "channels"; mono audio is channels unless told."""
    notes = [note for part in parts for note in part.notes]
    if len({part.kind for part in parts}) > 1:
        kinds = listing(f"{part.paths[0].name} ({part.kind})" for part in parts)
        raise InputError(
            f"Files of different kinds cannot be joined: {kinds}. Convert them to one."
        )
    if how is None and all(part.kind == "audio" and len(part.names) == 1 for part in parts):
        how = "channels"
    if how is None:
        raise InputError(
            f"There are {len(parts)} files, so say how they belong together: --as runs if they are "
            "the same channels recorded one after another; --as channels if they are different "
            "channels of one mixture, recorded at the same time; or --as views if each is a "
            "device or subject that sees the same sources through its own noise and mixing."
        )
    clock = _timekeeper(parts)
    return replace(
        _as_runs(parts) if how == "runs" else _as_channels(parts),
        paths=tuple(part.paths[0] for part in parts),
        runs=(0, *accumulate(len(part.data) for part in parts[:-1])) if how == "runs" else (0,),
        origins=tuple(origin for part in parts for origin in part.origins),
        rate=clock.rate,
        rate_source=clock.rate_source,
        notes=(*dict.fromkeys(notes), f"Joined {len(parts)} files as {how}."),
    )

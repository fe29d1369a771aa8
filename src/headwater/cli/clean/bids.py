"""BIDS data sets in, and derivatives out, through MNE-BIDS."""

import json
import shutil
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import pandas as pd

from headwater.core import eeg
from headwater.core.errors import InputError
from headwater.core.storage.atomic import staged_folder
from headwater.core.version import __version__
from headwater.eeg import Cleaning, CleanOptions, Record
from headwater.io.eeg import optional
from headwater.io.reading import EEG_ENDINGS

if TYPE_CHECKING:
    from mne_bids import BIDSPath


DESCRIPTION = "dataset_description.json"
_VERSION = "1.9.0"  # of the specification that a derivative follows
_KINDS = ("eeg", "meg", "ieeg")
_TABLES = ("channels.tsv", "channels.json", "events.tsv", "events.json")
_POSITIONS = ("electrodes.tsv", "electrodes.json", "coordsystem.json")
# What we write that BIDS has no name for.
_IGNORED = """\
*report.html
*_cleaning.json
*_components.tsv
*_model.hw
*.changed-*
"""


def _library() -> ModuleType:
    return optional("mne_bids", "Reading a BIDS data set", "study")


def is_root(path: Path) -> bool:
    return (path / DESCRIPTION).is_file()


def recordings(root: Path) -> "list[BIDSPath]":
    endings = sorted(set(EEG_ENDINGS) - {".eeg"})
    paths = {
        path.fpath: path
        for path in _library().find_matching_paths(root, suffixes=_KINDS, extensions=endings)
        if path.fpath.exists()  # and so is not a derivative's, whose folder MNE-BIDS drops
        and path.fpath.relative_to(root).parts[0].startswith("sub-")
        and path.subject != "emptyroom"
        and path.acquisition not in ("calibration", "crosstalk")
        and int(path.split or 1) == 1
    }
    if not paths:
        raise InputError(f"The BIDS data set {root} holds no EEG, MEG or iEEG recording.")
    return [paths[file] for file in sorted(paths)]


def _inherited(path: "BIDSPath", ending: str) -> list[Path]:
    """The sidecars with this ending that apply to a recording, from the data set's top down."""
    entities = set(path.fpath.name.split("_")[:-1])
    folders = [path.root / each for each in path.fpath.relative_to(path.root).parents[::-1]]
    return [
        file
        for folder in folders
        for file in sorted(folder.glob(f"*{ending}"), key=lambda file: len(file.name))
        if file.name.split("_")[-1] == ending
        and all(each in entities or each.startswith("space-") for each in file.name.split("_")[:-1])
    ]


def _merged(path: "BIDSPath", ending: str) -> Record:
    """BIDS merges JSON sidecars, with the nearer one winning."""
    texts = (file.read_text(encoding="utf-8-sig") for file in _inherited(path, ending))
    return {key: value for text in texts for key, value in json.loads(text).items()}


def sidecar_files(path: "BIDSPath") -> list[Path]:
    endings = (f"{path.suffix}.json", *_TABLES, *_POSITIONS)
    return [file for ending in endings for file in _inherited(path, ending)]


def described(native: "eeg.Recorded", path: "BIDSPath") -> "eeg.Recorded":
    """A copy with its sidecars' channel types, bad channels, positions and BAD events."""
    told = _library().read_raw_bids(path, verbose="error")
    if told.ch_names != native.ch_names:
        raise InputError("Its channels.tsv names other channels than the file. Correct that.")
    native = native.copy().load_data()
    types = eeg.channel_types(told.info).items()
    native.set_channel_types(
        {n: kind for n, kind in types if kind != "eeg"}, on_unit_change="ignore"
    )
    native.info["bads"] = told.info["bads"]
    # Positions mean nothing in a frame or a unit that is only described in words.
    frame = _merged(path, "coordsystem.json")
    stated = {frame.get(f"EEGCoordinate{field}", "n/a") for field in ("System", "Units")}
    if told.get_montage() and stated.isdisjoint({"Other", "n/a"}):
        native.set_montage(told.get_montage(), on_missing="ignore")
    for note in told.annotations if eeg.is_raw(native) else ():
        onset = note["onset"] - told.first_time + native.first_time
        text = note["description"]
        marked = native.annotations.onset[native.annotations.description == text]
        if text.lower().startswith("bad") and not (abs(marked - onset) < 1e-3).any():
            native.annotations.append(onset, note["duration"], text)
    return native


def _update_channels(table: pd.DataFrame, cleaning: Cleaning, options: CleanOptions) -> None:
    table["status"] = table.get("status", "good")
    table["status_description"] = table.get("status_description", "n/a")
    reasons = table["name"].map(cleaning.bad_channels)
    new = reasons.notna() & (table["status"] != "bad")
    table.loc[new, "status"] = "bad"
    table.loc[new, "status_description"] = reasons[new]
    table.loc[table["name"].isin(cleaning.interpolated), ["status", "status_description"]] = (
        "good",
        "interpolated",
    )
    filtered = table["name"].isin(cleaning.channels)
    for column, hertz in (("low_cutoff", options.highpass), ("high_cutoff", options.lowpass)):
        if hertz and column in table:
            old = pd.to_numeric(table[column], errors="coerce")
            narrower = old > hertz if column == "low_cutoff" else old < hertz
            table.loc[filtered & ~narrower, column] = str(hertz)
    if options.reference and "reference" in table:
        table.loc[filtered & reasons.isna(), "reference"] = options.reference
    if options.resample and "sampling_frequency" in table:
        table["sampling_frequency"] = str(options.resample)


def _update_fields(
    fields: Record, path: "BIDSPath", cleaning: Cleaning, options: CleanOptions
) -> None:
    fields["Description"] = f"Cleaned by Headwater. {cleaning.summary}"
    fields["Sources"] = [f"bids:raw:{path.fpath.relative_to(path.root).as_posix()}"]
    fields["Cleaning"] = options.settings()
    filters = {name: {"Hz": hertz} for name, hertz in options.filters().items()}
    if filters:
        earlier = fields.get("SoftwareFilters")
        fields["SoftwareFilters"] = (earlier if isinstance(earlier, dict) else {}) | filters
    if options.reference:
        fields["iEEGReference" if path.suffix == "ieeg" else "EEGReference"] = options.reference
    if options.resample:
        fields["SamplingFrequency"] = options.resample


def write_sidecars(
    path: "BIDSPath", folder: Path, stem: str, cleaning: Cleaning, options: CleanOptions
) -> None:
    """Write into `folder` the sidecars that apply, with what cleaning found and did."""
    for name in (path.suffix, "channels", "events"):
        fields = _merged(path, f"{name}.json")
        if name == path.suffix:
            _update_fields(fields, path, cleaning, options)
        if fields:
            text = json.dumps(fields, indent=2)
            (folder / f"{stem}_{name}.json").write_text(text, encoding="utf-8")
        for nearest in _inherited(path, f"{name}.tsv")[-1:]:
            table = pd.read_csv(nearest, sep="\t", dtype=str, keep_default_na=False)
            if name == "channels":
                _update_channels(table, cleaning, options)
            elif options.resample and "sample" in table:
                rows = pd.to_numeric(table["onset"], errors="coerce") * options.resample
                table["sample"] = rows.round().astype("Int64")
            table.to_csv(folder / f"{stem}_{name}.tsv", sep="\t", index=False, na_rep="n/a")
    for ending in _POSITIONS:
        for file in _inherited(path, ending):
            shutil.copyfile(file, folder / file.name)


def describe(root: Path, out: Path) -> None:
    """Mark `out` as a derivative of `root`, unless it is described already."""
    with staged_folder(out) as stage:
        if not (out / ".bidsignore").exists():
            (stage / ".bidsignore").write_text(_IGNORED, encoding="utf-8")
        if is_root(out):
            return
        for file in root.glob("participants.*"):
            shutil.copyfile(file, stage / file.name)
        fields = {
            "Name": f"{root.resolve().name}, cleaned",
            "BIDSVersion": _VERSION,
            "DatasetType": "derivative",
            "GeneratedBy": [{"Name": "Headwater", "Version": __version__}],
            "DatasetLinks": {"raw": root.resolve().as_uri()},
        }
        (stage / DESCRIPTION).write_text(json.dumps(fields, indent=2), encoding="utf-8")

"""BIDS data sets in, and derivatives out, through MNE-BIDS."""

import json
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from headwater.cli.clean.options import CleanOptions
from headwater.core.errors import InputError
from headwater.core.storage.atomic import staged_folder
from headwater.core.version import __version__
from headwater.io.eeg import optional
from headwater.io.reading import EEG_ENDINGS

DESCRIPTION = "dataset_description.json"
_KINDS = ("eeg", "meg", "ieeg")
_SIDECARS = ("channels.tsv", "events.tsv", "events.json", "electrodes.tsv", "coordsystem.json")


def _library() -> Any:
    return optional("mne_bids", "Reading a BIDS data set", "study")


def is_root(path: Path) -> bool:
    return (path / DESCRIPTION).is_file()


def recordings(root: Path) -> list[Any]:
    endings = [own for own in EEG_ENDINGS if own != ".eeg"]
    found = _library().find_matching_paths(root, suffixes=_KINDS, extensions=endings)
    found = [
        path
        for path in found
        if path.fpath.exists()  # and so is not a derivative's, whose folder MNE-BIDS drops
        and path.fpath.relative_to(root).parts[0].startswith("sub-")
        and path.subject != "emptyroom"
        and path.acquisition not in ("calibration", "crosstalk")
        and int(path.split or 1) == 1
    ]
    if not found:
        raise InputError(f"The BIDS data set {root} holds no EEG, MEG or iEEG recording.")
    return [path for _, path in sorted({path.fpath: path for path in found}.items())]


def sidecars(path: Any) -> dict[str, Path]:
    """By the end of their names, wherever in the data set they are inherited from."""
    names = (f"{path.suffix}.json", *_SIDECARS)
    found = (
        path.find_matching_sidecar(*name.replace(".", " .").split(), on_error="ignore")
        for name in names
    )
    return {name: Path(own) for name, own in zip(names, found, strict=True) if own}


def described(path: Any) -> Any:
    """The recording, unloaded, with its sidecars' types, positions, bad channels and events."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of sidecars that are optional
        return _library().read_raw_bids(path, verbose="error")


def write_sidecars(
    path: Any,
    folder: Path,
    stem: str,
    bad: Mapping[str, str],
    filtered: list[str],
    options: CleanOptions,
) -> None:
    """Copy the sidecars into `folder`, with what cleaning found and did."""
    for name, source in sidecars(path).items():
        target = folder / f"{stem}_{name}"
        if name == "channels.tsv":
            table = pd.read_csv(source, sep="\t", dtype=str, keep_default_na=False)
            for column, blank in (("status", "good"), ("status_description", "n/a")):
                table[column] = table.get(column, blank)
            reasons = table["name"].map(bad)
            new = reasons.notna() & (table["status"] != "bad")
            table.loc[new, "status"], table.loc[new, "status_description"] = "bad", reasons[new]
            for column, hertz in (
                ("low_cutoff", options.highpass),
                ("high_cutoff", options.lowpass),
            ):
                if hertz and column in table:
                    old = pd.to_numeric(table[column], errors="coerce")
                    held = old > hertz if column == "low_cutoff" else old < hertz
                    table.loc[table["name"].isin(filtered) & ~held, column] = str(hertz)
            table.to_csv(target, sep="\t", index=False)
        elif name == f"{path.suffix}.json":
            fields = json.loads(source.read_text(encoding="utf-8-sig"))
            fields["Description"] = "Artefact components were removed by Headwater."
            fields["Sources"] = [f"bids:raw:{path.fpath.relative_to(path.root).as_posix()}"]
            fields["Cleaning"] = options.settings()
            if filters := {name: {"Hz": hertz} for name, hertz in options.filters().items()}:
                earlier = fields.get("SoftwareFilters")
                fields["SoftwareFilters"] = (earlier if isinstance(earlier, dict) else {}) | filters
            target.write_text(json.dumps(fields, indent=2), encoding="utf-8")
        else:
            shutil.copyfile(source, folder / source.name if name in _SIDECARS[3:] else target)


def describe(root: Path, out: Path) -> None:
    """Mark `out` as a derivative of `root`, unless it is described already."""
    if is_root(out):
        return
    with staged_folder(out) as stage:
        _library().make_dataset_description(
            path=stage,
            name=f"{root.resolve().name}, cleaned",
            dataset_type="derivative",
            generated_by=[{"Name": "Headwater", "Version": __version__}],
            verbose="error",
        )
        for file in root.glob("participants.*"):
            shutil.copyfile(file, stage / file.name)
        fields = json.loads((stage / DESCRIPTION).read_text(encoding="utf-8"))
        fields["DatasetLinks"] = {"raw": root.resolve().as_uri()}
        (stage / DESCRIPTION).write_text(json.dumps(fields, indent=2), encoding="utf-8")

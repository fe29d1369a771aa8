"""The files of a study: which are recordings, what is written for each, and whether that holds.

Inputs and outputs are known by their content, since names repeat and times change with a copy.
"""

import csv
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from headwater.cli.clean import bids
from headwater.core.errors import InputError, listing, warn
from headwater.core.text import guard_cell, read_as_text
from headwater.eeg import PART_NAMES, Component, Record
from headwater.io.reading import EEG_ENDINGS, ending
from headwater.io.writing import eeg_ending, with_companions

if TYPE_CHECKING:
    from mne_bids import BIDSPath

FORMAT = 2  # of the records that are written
REPORT = "report.html"
RECORD = "cleaning.json"

_COLUMNS = [
    "component",
    "status",
    "label",
    "probability",
    "verdict",
    "stability",
    "variance",
    "purity",
    "purity_lower",
    "part",
    "status_description",
    "evidence",
]
_IS_REMOVED = {"bad": True, "remove": True, "good": False, "keep": False}
_BLANKS = ("n/a", "", "na", "nan", "#n/a", "-", "none", "null")  # the first is as BIDS writes one


def digest(files: Iterable[Path]) -> str:
    """Of the files' contents. A folder counts as the files in it."""
    total = hashlib.sha256()
    for path in files:
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            with file.open("rb") as handle:
                total.update(hashlib.file_digest(handle, "sha256").digest())
    return total.hexdigest()


def records_in(out: Path) -> set[Path]:
    return set(out.rglob(f"*_{RECORD}"))


def read_record(path: Path) -> Record:
    """Empty if there is none. What the first format lacks is filled in."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record: Record = json.loads(path.read_text(encoding="utf-8"))
        if record["format"] == 1:  # which removed whole components, and checked nothing
            for each in record["components"]:
                each |= {"part": "all" if each["status"] == "bad" else "", "purity_lower": 0.0}
            unknown = dict.fromkeys(("source", "content", "context", "together", "alpha_change"))
            record |= unknown | {"passed": True, "checks": [], "outputs": {}}
        return record if "variance_removed" in record else {}
    return {}


@dataclass(frozen=True)
class Entry:
    """One recording, and where its results go."""

    given: Path  # as the user named it
    files: list[Path]  # that hold it. These and the rest are absolute, for other processes
    content: str
    bids_path: "BIDSPath | None" = None
    cleaned: Path = Path()
    stem: str = ""  # of its other outputs
    name: str = ""

    @property
    def source(self) -> Path:
        return self.files[0]

    @property
    def record(self) -> Path:
        return self.cleaned.with_name(f"{self.stem}_{RECORD}")

    @property
    def table(self) -> Path:
        return self.cleaned.with_name(f"{self.stem}_components.tsv")

    @property
    def model(self) -> Path:
        return self.cleaned.with_name(f"{self.stem}_model.hw")

    @property
    def report(self) -> Path:
        return self.cleaned.with_name(f"{self.stem}_{REPORT}")

    def outputs(self) -> list[Path]:
        return [*with_companions(self.cleaned), self.record, self.table, self.model, self.report]

    def claims(self) -> set[str]:
        """Its outputs' paths, as a file system that ignores case compares them."""
        return {str(path).casefold() for path in self.outputs()}

    def sidecars(self) -> list[Path]:
        return bids.sidecar_files(self.bids_path) if self.bids_path else []

    def has_fingerprint(self, record: Record, fields: int = 2) -> bool:
        """Whether its files have the size and time by which the first format knew a recording.

        With one field, only the sizes count, since a copy has other times.
        """
        files = [self.source, *map(self.source.with_suffix, (".eeg", ".vmrk", ".fdt"))]
        states = [file.stat() for file in files if file.exists()]
        pairs = zip(states, record.get("fingerprint", [[]]), strict=False)
        return all([s.st_size, s.st_mtime_ns][:fields] == stated[:fields] for s, stated in pairs)


def _parts_of(path: Path) -> list[Path]:
    """The files that make up a recording; none for a FIF of events, a covariance or the like."""
    import mne

    if ending(path) not in (".fif", ".fif.gz"):
        beside = map(path.with_suffix, (".eeg", ".vmrk", ".fdt", ".dat"))
        is_header = ending(path) in (".vhdr", ".ahdr", ".set", ".lay", ".dap")
        return [path, *(file for file in beside if is_header and file.exists())]
    with mne.use_log_level("critical"), suppress(Exception):  # damage is named when it is read
        kind = mne.what(path)
        if kind == "raw":
            return [path, *map(Path, mne.io.read_raw_fif(path).filenames[1:])]
        if kind == "epochs":
            later = f"{re.escape(path.name.removesuffix('.fif'))}-\\d+\\.fif"
            return [path, *sorted(f for f in path.parent.iterdir() if re.fullmatch(later, f.name))]
        if kind != "unknown":
            return []
    return [path]


def _stem(path: Path) -> str:
    return path.name[: -len(ending(path)) or None]


def _is_our_output(path: Path) -> bool:
    """Of `clean`, which has a record beside it, or of `separate`."""
    stem = _stem(path)
    records = (path.with_name(f"{name}_{RECORD}") for name in (stem, stem.rpartition("_")[0]))
    sources = stem == "sources" and path.with_name("model.hw").exists()
    return sources or any(record.exists() for record in records)


def _below(folder: Path, out: Path) -> Iterator[Path]:
    """The EEG and MEG files below a folder, but for hidden ones and those in `out`."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.resolve() == out.resolve():
            continue
        if ending(path) in EEG_ENDINGS:
            if not (ending(path) == ".eeg" and path.with_suffix(".vhdr").exists()):
                yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _below(path, out)


def _recordings(paths: Sequence[Path], out: Path) -> list[Entry]:
    given: dict[Path, Path] = {}
    ours = set()
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        is_folder = path.is_dir() and ending(path) not in EEG_ENDINGS
        files = list(_below(path, out)) if is_folder else [path]
        given |= {Path(os.path.abspath(file)): file for file in files}
        ours |= {file for file in files if is_folder and _is_our_output(file)}
    parts = {file: _parts_of(file) for file in given}
    later = {part.resolve() for files in parts.values() for part in files[1:]}
    others = [path for file, path in given.items() if not parts[file] and path in paths]
    if others:
        warn(f"These are not recordings, and were left out: {listing(others)}.")
    entries = [
        Entry(given[file], files, digest(files))
        for file, files in parts.items()
        if files and file.resolve() not in later and given[file] not in ours
    ]
    if not entries:
        raise InputError(
            f"There is no EEG or MEG recording, such as .edf, .fif, .set or .vhdr, in "
            f"{listing(paths, 4)}. Files that Headwater has cleaned do not count."
        )
    return entries


def _placed(entry: Entry, out: Path, folder: Path, stem: str) -> Entry:
    source = entry.source
    name = source.name if eeg_ending(source) == ending(source) else f"{stem}_raw.fif"
    return replace(entry, cleaned=out / folder / name, stem=stem, name=(folder / stem).as_posix())


def _earlier_places(entries: Sequence[Entry], out: Path) -> dict[int, Entry]:
    """Where earlier runs put some of these recordings, which they keep as the study grows."""
    unclaimed = records_in(out)
    places: dict[int, Entry] = {}
    matches = []
    for path in unclaimed:
        record = read_record(path)
        stem = path.name.removesuffix(f"_{RECORD}")
        for k, entry in enumerate(entries):
            if record and stem in _stems(entry.source):
                same_path = record["source"] == str(entry.source)
                same = record["content"] == entry.content or entry.has_fingerprint(record)
                if same or same_path:
                    matches.append((not same, not same_path, k, path, stem))
    for *_, k, path, stem in sorted(matches):
        if k not in places and path in unclaimed:
            unclaimed.remove(path)
            places[k] = _placed(entries[k], out, path.parent.relative_to(out), stem)
    return places


def _stems(source: Path) -> tuple[str, str]:
    """The second is for files that differ only in their format."""
    return _stem(source), f"{_stem(source)}_{ending(source)[1:]}"


def _is_free(entry: Entry) -> bool:
    """Whether its place holds no other recording's results."""
    record = read_record(entry.record)
    if record:
        return entry.has_fingerprint(record, 1)
    return not (entry.cleaned.exists() and _is_our_output(entry.cleaned))


def _named(entries: Sequence[Entry], out: Path) -> Iterator[Entry]:
    """Each under its own file's name, within as many of its folders as tell it from the rest."""
    places = _earlier_places(entries, out)
    taken = {path for each in places.values() for path in each.claims()}
    repeated = len({each.source.name.casefold() for each in entries}) < len(entries)
    root = Path(os.path.commonpath([each.source.parent for each in entries]))
    for k, entry in enumerate(entries):
        folders = entry.source.parent.parts[1:]
        first = len(root.parts) - 1 if repeated else len(folders)
        candidates = (
            _placed(entry, out, Path(*folders[start:]), stem)
            for start in range(first, -1, -1)
            for stem in _stems(entry.source)
        )
        free = (each for each in candidates if taken.isdisjoint(each.claims()) and _is_free(each))
        place = places.get(k) or next(free, None)
        if place is None:
            raise InputError(f"{out} holds other results named like {entry.given}. Choose another.")
        taken |= place.claims()
        yield place


def _of_bids(root: Path, out: Path) -> Iterator[Entry]:
    for path in bids.recordings(root.absolute()):
        derived = path.copy().update(description="clean", split=None, check=False)
        cleaned = derived.update(root=out, extension=eeg_ending(path.fpath)).fpath
        stem, name = (file.name.rpartition("_")[0] for file in (cleaned, path.fpath))
        files = _parts_of(path.fpath) or [path.fpath]
        given = path.fpath.relative_to(path.root)
        yield Entry(root / given, files, digest(files), path, cleaned, stem, name)


def find_entries(paths: Sequence[Path], out: Path) -> list[Entry]:
    """`out` is absolute."""
    roots = [path for path in paths if bids.is_root(path)]
    if not roots:
        return list(_named(_recordings(paths, out), out))
    if len(paths) > 1:
        raise InputError(f"{listing(roots)} is a BIDS data set, and must be the only input.")
    if out.resolve() == roots[0].resolve():
        better = roots[0] / "derivatives" / "headwater"
        raise InputError(f"--out is the data set itself. Try {better}.")
    return list(_of_bids(roots[0], out))


def _read_table(path: Path) -> list[dict[str, str]]:
    """Its rows, however a spreadsheet saved them: in any encoding, with commas, under a title."""
    lines = (read_as_text(path.read_bytes()) or ("",))[0].splitlines()
    for start, line in enumerate(lines):
        for delimiter in "\t,;|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().casefold() for cell in header]
            if {"component", "status"} <= set(header):
                rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                cells = (dict(zip(header, map(str.strip, row), strict=False)) for row in rows)
                return [row for row in cells if row.get("component") and "status" in row]
    raise InputError(
        f"{path} is no table with the columns component and status. Restore or delete it."
    )


def _numbered_rows(path: Path, count: int) -> dict[int, dict[str, str]]:
    rows = [(re.fullmatch(r"(\d+)(?:[.,]0*)?", row["component"]), row) for row in _read_table(path)]
    numbered = [(int(number[1]), row) for number, row in rows if number]
    if sorted(k for k, _ in numbered) != list(range(count)):
        raise InputError(
            f"{path} must have one row for each of the components 0 to {count - 1}. Restore them, "
            "or delete the table."
        )
    return dict(numbered)


def table_edits(path: Path, parts: Sequence[str]) -> dict[int, str]:
    """The part of each component that the table removes, where that differs from `parts`."""
    if not path.exists():
        return {}
    edits = {}
    for k, row in _numbered_rows(path, len(parts)).items():
        status = row["status"].casefold()
        part = row.get("part", "").casefold()
        if status not in _IS_REMOVED:
            raise InputError(
                f"In {path}, the status of component {k} is {status[:40]!r}. Write bad to remove "
                "it, or good to keep it."
            )
        names = [name.strip() for name in re.split("[,;]", part) if part not in _BLANKS]
        if _IS_REMOVED[status] and not set(names) <= set(PART_NAMES):
            raise InputError(
                f"In {path}, the part of component {k} is {part[:40]!r}. The parts are "
                f"{listing(map(repr, PART_NAMES))}."
            )
        wanted = (", ".join(names) or parts[k] or "all") if _IS_REMOVED[status] else ""
        if wanted != parts[k]:
            edits[k] = wanted
    return edits


def write_table(path: Path, components: Sequence[Component], earlier: Path | None) -> None:
    """The columns that a user added to the `earlier` table are kept."""
    table = pd.DataFrame(components)[_COLUMNS].replace("", _BLANKS[0])
    if earlier:
        theirs = pd.DataFrame.from_dict(_numbered_rows(earlier, len(table)), orient="index")
        added = theirs.drop(columns=_COLUMNS, errors="ignore")
        table = table.join(added.map(guard_cell, na_action="ignore"))
    table.to_csv(
        path, sep="\t", na_rep=_BLANKS[0], float_format="%.3g", index=False, lineterminator="\n"
    )

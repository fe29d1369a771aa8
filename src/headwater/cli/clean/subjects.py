"""Find a study's recordings, and name what is written for each."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headwater.cli.clean import bids
from headwater.core.errors import InputError, listing
from headwater.io.reading import EEG_ENDINGS, ending
from headwater.io.writing import eeg_ending, with_companions

REPORT, RECORD = "report.html", "cleaning.json"


@dataclass(frozen=True)
class Subject:
    """One recording."""

    source: Path
    cleaned: Path
    stem: str  # of its other outputs
    name: str
    bids_path: Any = None

    def beside(self, suffix: str) -> Path:
        return self.cleaned.with_name(f"{self.stem}_{suffix}")

    @property
    def record(self) -> Path:
        return self.beside(RECORD)

    @property
    def table(self) -> Path:
        return self.beside("components.tsv")

    @property
    def model(self) -> Path:
        return self.beside("model.hw")

    @property
    def report(self) -> Path:
        return self.beside(REPORT)

    def outputs(self) -> list[Path]:
        return [*with_companions(self.cleaned), self.record, self.table, self.model, self.report]

    def fingerprint(self) -> list[list[int]]:
        """The size and time of each file that the result rests on."""
        files = [self.source, *(self.source.with_suffix(s) for s in (".eeg", ".vmrk", ".fdt"))]
        files += bids.sidecars(self.bids_path).values() if self.bids_path else []
        return [[(own := file.stat()).st_size, own.st_mtime_ns] for file in files if file.exists()]


def _within(folder: Path, out: Path) -> Iterator[Path]:
    """The recordings below a folder, but for hidden ones, and what an earlier run wrote."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.resolve() == out.resolve():
            continue
        if ending(path) in EEG_ENDINGS:
            if not (ending(path) == ".eeg" and path.with_suffix(".vhdr").exists()):
                yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _within(path, out)


def _of_files(paths: Sequence[Path], out: Path) -> list[Subject]:
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        is_folder = path.is_dir() and ending(path) not in EEG_ENDINGS
        if not (found := list(_within(path, out)) if is_folder else [path]):
            raise InputError(f"{path} holds no EEG or MEG file, such as .edf, .fif, .set or .vhdr.")
        files |= {Path(os.path.abspath(file)): file for file in found}
    # Files of one name, as in a folder for each subject, keep their folders.
    repeated = len({file.name.casefold() for file in files}) < len(files)
    root = Path(os.path.commonpath([file.parent for file in files]))
    places = [file.relative_to(root) if repeated else Path(file.name) for file in files]
    stems = [str(place)[: -len(ending(place)) or None] for place in places]
    shared, subjects = Counter(stems), []
    for file, place, stem in zip(files.values(), places, stems, strict=True):
        stem = stem if shared[stem] == 1 else f"{stem}_{ending(place)[1:]}"
        cleaned = place if eeg_ending(place) == ending(place) else Path(f"{stem}_raw.fif")
        subjects.append(Subject(file, out / cleaned, Path(stem).name, stem))
    return subjects


def _of_bids(root: Path, out: Path) -> Iterator[Subject]:
    for path in bids.recordings(root):
        own = path.copy().update(description="clean", split=None, check=False)
        cleaned = own.update(root=out, extension=eeg_ending(path.fpath)).fpath
        stem, name = (file.name.rpartition("_")[0] for file in (cleaned, path.fpath))
        yield Subject(path.fpath, cleaned, stem, name, path)


def find_subjects(paths: Sequence[Path], out: Path) -> list[Subject]:
    if not (roots := [path for path in paths if bids.is_root(path)]):
        return _of_files(paths, out)
    if len(paths) > 1:
        raise InputError(f"{listing(roots)} is a BIDS data set, and must be the only input.")
    if out.resolve() == roots[0].resolve():
        raise InputError(f"--out is the data set itself. Try {out / 'derivatives' / 'headwater'}.")
    return list(_of_bids(roots[0], out))

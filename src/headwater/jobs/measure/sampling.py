"""`headwater compare --samples`: how far a generator's samples are from the data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headwater.cli.outputs import check_report, write_report
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing
from headwater.core.validation import as_table
from headwater.io.images import read_stack
from headwater.io.latents import Codes, read_codes
from headwater.io.options import ReadOptions
from headwater.measure import SampleComparison, compare_samples


@dataclass(frozen=True)
class Sampled:
    settings: dict[str, str]
    comparison: SampleComparison

    def to_dict(self) -> dict[str, Any]:
        return self.comparison.to_dict() | {"settings": self.settings}


def _read(path: Path, pick: str | None, reading: ReadOptions) -> Codes:
    if stack := read_stack([path], replace(reading, variable=pick)):
        return Codes(stack.images, ["0"], list(stack.notes))
    return read_codes(path, pick, reading, "samples")


def _like(real: Codes, other: Codes, path: Path, fewest: int) -> Array:
    """The rows, with their columns in the order of the real data's where both have names."""
    values = other.values
    values = as_table(str(path), values.reshape(len(values), -1) if values.ndim else values, fewest)
    if not all(not name.isdecimal() for name in (*real.names, *other.names)):
        return values
    if odd := sorted(set(real.names) ^ set(other.names)):
        raise InputError(
            f"The real data and {path} must have the same columns, and only one has "
            f"{listing(map(repr, odd))}. Rename them, or choose with --first and --second."
        )
    return values[:, [other.names.index(name) for name in real.names]]


def compare_sample_files(
    paths: tuple[Path, Path],
    training: Path | None,
    picks: tuple[str | None, str | None],
    reading: ReadOptions,
    seed: int,
    report: Path | None,
    force: bool,
) -> Sampled:
    files = {"Real": paths[0], "Samples": paths[1]} | ({"Training": training} if training else {})
    check_report(report, list(files.values()), force)
    read = [_read(*each, reading) for each in zip(files.values(), picks * 2, strict=False)]
    tables = [
        _like(read[0], *each) for each in zip(read, files.values(), (40, 40, 3), strict=False)
    ]
    settings = {
        role: f"{path.name}, {counted(len(table), 'row')} of {counted(table.shape[1], 'column')}"
        for (role, path), table in zip(files.items(), tables, strict=True)
    }
    settings["Seed"] = str(seed)
    if notes := [note for codes in read for note in codes.notes]:
        settings["Notes"] = " ".join(notes)
    known = tables[2] if training else None
    found = compare_samples(tables[0], tables[1], training=known, random_state=seed)
    if report is not None:
        from headwater.report.measurement import samples_report

        title = f"Samples in {paths[1].name} against {paths[0].name}"
        write_report(report, samples_report(title, found, tables[0], tables[1], settings))
    return Sampled(settings, found)

"""Files and options as the tables, edges and tiers that the causal commands pass on."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from headwater.causal.measurements import quoted
from headwater.cli.console import check_report
from headwater.core.arrays import Arrays
from headwater.core.errors import InputError, suggestion, warn
from headwater.io.columns import column_labels, column_values
from headwater.io.images import read_stack
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.io.recording import Recording


def check_model_and_report(
    model: Path | None, report: Path | None, inputs: Sequence[Path], force: bool
) -> None:
    """Refuse --out and --report, before any work, if writing them would lose something."""
    if model is not None and model.suffix.lower() != ".toml":
        raise InputError(f"--out is {model}; it is a model file, so end it in .toml.")
    if model and report and model.resolve() == report.resolve():
        raise InputError("--out and --report name one file. Give each its own.")
    for path in (model, report):
        check_report(path, inputs, force)


def read_tables(paths: Sequence[Path], reading: ReadOptions) -> list[Recording]:
    """Each file, with its columns called X0, X1 and so on if it does not name them."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A file is given twice. Give each condition's file once.")
    recordings = []
    for path in paths:
        recording = read_recording([path], reading, guessing=False)
        for note in recording.notes:
            warn(note)
        numbered = tuple(f"X{k}" for k in range(len(recording.names)))
        recordings.append(recording if recording.named else replace(recording, names=numbered))
    return recordings


def _cells(recording: Recording, name: str, as_written: bool) -> pd.Series:
    if name not in recording.names:
        hint = suggestion(name, recording.names) or f" It has {quoted(recording.names)}."
        raise InputError(f"{recording.paths[0]} has no column {name!r}.{hint}")
    k = recording.names.index(name)
    if as_written and k in recording.text:
        return pd.Series(column_labels(recording, k), dtype=object).str.strip().replace("", None)
    cells = column_values(recording, k)
    return cells.astype(object) if cells.dtype == "category" else cells


def _condition_names(paths: Sequence[Path]) -> list[str]:
    titles = [path.stem for path in paths]
    return titles if len(set(titles)) == len(titles) else list(map(str, paths))


def images_by_condition(paths: Sequence[Path], reading: ReadOptions) -> Arrays:
    """The images in each folder or array; or nothing, if these are tables."""
    stacks = {}
    for name, path in zip(_condition_names(paths), paths, strict=True):
        stack = read_stack([path], reading, colours=3)
        if stack is None:
            return {}
        for note in stack.notes:
            warn(note)
        stacks[name] = stack.images
    return stacks


def stacked(
    recordings: Sequence[Recording],
    names: Sequence[str],
    by: str | None,
    as_written: Collection[str] = (),
) -> tuple[pd.DataFrame, str | None]:
    """The named columns of all files as one table, and the name of its column of conditions.

    Without `by`, each of several files is a condition, named after it. The columns in `as_written`
    are not refused for a cell that is no number.
    """
    titles = _condition_names([recording.paths[0] for recording in recordings])
    wanted = dict.fromkeys([*names, *([by] if by else [])])
    tables = [
        pd.DataFrame({n: _cells(recording, n, n == by or n in as_written) for n in wanted})
        for recording in recordings
    ]
    if by is None and len(tables) > 1:
        by = f"{max(names, key=len)} (file)"
        tables = [table.assign(**{by: title}) for table, title in zip(tables, titles, strict=True)]
    return pd.concat(tables, ignore_index=True), by


def whole_table(
    paths: Sequence[Path], reading: ReadOptions, by: str | None
) -> tuple[pd.DataFrame, str | None, list[str] | None]:
    """Every column, the column of conditions, and the columns to use if those are not all."""
    recordings = read_tables(paths, reading)
    first = recordings[0]
    if reading.columns is None and first.kind in ("table", "array"):
        names = list(dict.fromkeys(name for recording in recordings for name in recording.names))
        return *stacked(recordings, names, by), None
    chosen = [first.names[k] for k in first.having("signal") if first.names[k] != by]
    # The rest can still give the rows' times or groups.
    rest = [n for n in first.names if n not in chosen and all(n in r.names for r in recordings)]
    return *stacked(recordings, [*chosen, *rest], by, rest), chosen


def listed_columns(text: str, names: Collection[str]) -> list[str]:
    """Names between commas, unless the whole text is one name."""
    return [text.strip()] if text.strip() in names else re.findall(r"[^,\s][^,]*(?<!\s)", text)


def parse_tiers(texts: Sequence[str] | None, names: Collection[str]) -> list[list[str]] | None:
    """Each --tiers is one tier, or several between semicolons."""
    parts = [
        part for text in texts or () for part in ([text] if text in names else text.split(";"))
    ]
    return [listed_columns(part, names) for part in parts if part.strip()] or None


def parse_edges(
    texts: Sequence[str] | None, names: Collection[str], flag: str
) -> list[tuple[str, str]]:
    """CAUSE:EFFECT or CAUSE->EFFECT. A name may have a colon in it, if it is a column's."""
    edges = []
    for text in texts or ():
        cuts = re.finditer(":|->", text)
        readings = [(text[: cut.start()].strip(), text[cut.end() :].strip()) for cut in cuts]
        if len(readings) > 1:
            readings = [ends for ends in readings if {*ends} <= {*names, "*"}]
        if len(readings) != 1:
            raise InputError(f"{flag} is {text!r}; it must be CAUSE:EFFECT, among {quoted(names)}.")
        edges += readings
    return edges


def parse_targets(texts: Sequence[str] | None, names: Collection[str]) -> dict[str, list[str]]:
    """CONDITION=COLUMN,COLUMN. A condition's name may have = in it, as dose=5 does."""
    targets: dict[str, list[str]] = {}
    for text in texts or ():
        condition, _, columns = (part.strip() for part in text.rpartition("="))
        if not condition:
            raise InputError(f"--targets is {text!r}; it must be CONDITION=COLUMNS, as a=x,y.")
        targets.setdefault(condition, []).extend(listed_columns(columns, names))
    return targets

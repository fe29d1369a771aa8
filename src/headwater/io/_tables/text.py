"""Delimited text, in whatever encoding and with whatever separator it was saved."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from headwater.core.arrays import Array, peaks
from headwater.core.errors import InputError
from headwater.core.storage.limits import check_unpacked
from headwater.core.text import Decoded, read_as_text
from headwater.core.validation import MAX_CHANNELS, check_shape
from headwater.io._tables.grid import assembled, from_grid, warn_of_gaps
from headwater.io._tables.layout import Row, find_layout, tidy
from headwater.io._tables.numbers import is_decorated, is_number, parse_columns, proves
from headwater.io._tables.word_vectors import read_word_vectors
from headwater.io.columns import TRANSPOSE_HINT
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

_WHITESPACE = " "
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": _WHITESPACE, "comma": ",", "semicolon": ";"}
_SAMPLE_LINES = 400
_GROWTH = 2  # the bytes, and the text decoded from them
_DIGIT = re.compile(r"\d")
_FIELD = re.compile(r'"([^"]*)"|([^ \t\n]+)')


def _lines(text: str, start: int = 0) -> Iterator[str]:
    """With their ends. A `StringIO` would copy the text, at four bytes a character."""
    while start < len(text):
        stop = text.find("\n", start) + 1 or len(text)
        yield text[start:stop]
        start = stop


def _text_of(path: Path, encoding: str | None) -> Decoded:
    if encoding is not None:
        try:
            "".encode(encoding)
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding is {encoding!r}, which names no encoding. Try one such as utf-8, "
                "cp1251, shift_jis or gb18030."
            ) from None
    with path.open("rb") as handle:
        head = handle.read(4096)
    found = None
    if bytes(8) not in head:  # no encoding of text has eight zero bytes together
        check_unpacked(path, _GROWTH * path.stat().st_size, "Save it as .npy, which is streamed.")
        found = read_as_text(path.read_bytes(), encoding)
    # Almost any bytes can be read as UTF-16, but seldom as several lines of it.
    if found is None or (found.encoding.startswith("utf_16_") and "\n" not in found.text):
        raise InputError(
            f"{path} is not a text table in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, or it "
            "holds NUL characters; and its name does not end in another format that Headwater "
            "reads (.xlsx, .parquet, .npy, .npz, .safetensors, .mat, .h5, .wav, .flac, .edf, .bdf, "
            ".fif, .set). Give its --encoding, or rename or convert it."
        )
    return found


def _fields(line: str) -> list[str]:
    if line.isascii() and '"' not in line:
        return line.split()
    return [quoted or bare for quoted, bare in _FIELD.findall(line)]


def _rows(lines: list[str], separator: str) -> list[Row]:
    if separator == _WHITESPACE:
        split = [_fields(re.sub(r"^([#%])\s+", r"\1", s) if s[:1] in "#%" else s) for s in lines]
        return [(k + 1, cells) for k, row in enumerate(split) if (cells := tidy(row))]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    for row in reader:
        if reader.line_num - line > 20:
            raise csv.Error(f"the quotation mark on line {line} is never closed")
        if cells := tidy(row):
            rows.append((line, cells))
        line = reader.line_num + 1
    return rows


def _fit(lines: list[str], separator: str) -> float:
    """The share of cells that this separator makes numbers, in rows of the usual width."""
    try:
        rows = [cells for _, cells in _rows(lines, separator)]
    except csv.Error:
        return 0.0
    widths = Counter(map(len, rows))
    if not rows or widths[1] > len(rows) / 2:
        return 0.0
    usual = [cells[:200] for cells in rows if len(cells) == widths.most_common(1)[0][0]]
    return sum(sum(map(is_number, cells)) / len(cells) for cells in usual) / len(rows)


def _separator(lines: list[str]) -> str:
    """A tab, semicolon or bar never occurs inside a number, so any of them beats a comma."""
    filled = [line[:5000].replace('"', "") for line in lines if _DIGIT.search(line)]
    sample = filled[len(filled) // 2 :][:40]
    for group in (("\t", ";", "|"), (",", _WHITESPACE)):
        fits = {separator: _fit(sample, separator) for separator in group}
        best = max(fits, key=fits.__getitem__)
        if fits[best] > 0:
            return best
    return "," if any('"' in line for line in lines) else ";"


def _sample(text: str, first: list[str]) -> list[str]:
    """Lines that are sure to be data: all of a short file's, or some late in a long one."""
    if len(first) < _SAMPLE_LINES:
        return first
    late = text.rfind("\n", 0, len(text) * 3 // 4) + 1
    lines = list(islice(_lines(text, late), 80))
    return (
        lines
        if sum(map(bool, map(_DIGIT.search, lines))) > 20
        else [*first, *text[-5000:].split("\n")[1:]]
    )


def _given_separator(delimiter: str) -> str:
    separator = _NAMED_SEPARATORS.get(delimiter.lower(), delimiter)
    if len(separator) != 1 or separator in '"\n\r' or separator.isalnum():
        raise InputError(
            f"--delimiter is {delimiter!r}; it must be one character such as ; or |, or the word "
            "tab or space."
        )
    return separator


def _load(text: str, separator: str, first: int, columns: Sequence[int] | None = None) -> Array:
    """The body from line `first` on: all its numbers, or the text of some columns."""
    return np.loadtxt(
        _lines(text),
        float if columns is None else object,
        comments=None,
        delimiter=None if separator == _WHITESPACE else separator,
        skiprows=first - 1,
        usecols=columns,
        ndmin=2,
    )


def _spelling(text: str, separator: str, first: int, columns: Sequence[int]) -> list[Array]:
    table = _load(text, separator, first, columns)
    return [np.array(list(map(str.strip, cells)), dtype=object) for cells in table.T]


def _plain_table(
    text: str, head: list[Row], separator: str, path: Path, options: ReadOptions
) -> Recording | None:
    """The quick way, for a body of nothing but plain numbers; None if it is anything else."""
    if not any(any(map(is_number, cells)) for _, cells in head[-20:]):
        return None
    if (options.header_row or 0) >= head[-1][0]:
        return None
    layout = find_layout(head, path, options.header_row, separator == _WHITESPACE)
    body = [cells for _, cells in head[layout.start :]]
    if not body or any(map(is_decorated, body)):
        return None
    first = head[layout.start][0]
    commas = options.decimal == "," or (
        not options.decimal and any(proves(",", c) for c in body[:5])
    )
    if commas:
        if separator == "," or "." in text[sum(map(len, islice(_lines(text), first - 1))) :]:
            return None
        text = text.replace(",", ".")
    try:
        data = _load(text, separator, first)
    except ValueError:
        return None
    if data.shape[1] != layout.width or not (peaks(data) < 2**53).all():
        return None
    lines = np.arange(first, first + len(data))
    if text.count("\n", 0, len(text) - 1) >= lines[-1]:
        lines = np.array([k for k, s in enumerate(_lines(text), 1) if k >= first and s.strip()])
        layout.notes.extend(warn_of_gaps(lines, path))
    cells = partial(_spelling, text, separator, first)
    if options.decimal is None and not commas and "." in text:
        proven = [proves(".", column[:50]) for column in zip(*body, strict=False)]
        # Where a point may mark thousands, the whole column has to be looked at.
        if small := [k for k in np.flatnonzero(peaks(data) < 1000).tolist() if not proven[k]]:
            proof = [["0.5"] * len(data)] * any(proven)
            columns = [*(column.tolist() for column in cells(small)), *proof]
            parse_columns(
                columns, None, lambda row: f"line {lines[row]} of {path}", separator == ";"
            )
    return replace(assembled(data, {}, lines, layout, path, options), cells=cells)


def _refuse_if_wide(text: str, first: list[str], separator: str) -> None:
    """Before any cell is looked at: a line of a transposed file can be megabytes long."""
    for line in sorted(first, key=len)[len(first) // 2 :][:1]:
        width = len(line.split(None if separator == _WHITESPACE else separator))
        if width > 2 * MAX_CHANNELS and '"' not in line and line[-3:] != f"{separator * 2}\n":
            check_shape(text.count("\n", 0, len(text) - 1) + 1, width, TRANSPOSE_HINT)


def _table(text: str, path: Path, options: ReadOptions) -> Recording:
    told = (options.delimiter, options.header_row, options.decimal, options.transpose or None)
    if all(own is None for own in told) and (vectors := read_word_vectors(text, path)):
        return vectors
    declared = re.match(r'"?sep=(.)"?[^\w\n]*\n', text)  # as Excel writes and reads
    if declared:
        text = "\n" + text[declared.end() :]
    first = list(islice(_lines(text), _SAMPLE_LINES))
    if options.delimiter is not None:
        separator = _given_separator(options.delimiter)
    else:
        separator = declared.group(1) if declared else _separator(_sample(text, first))
    if not options.transpose:
        _refuse_if_wide(text, first, separator)
        gappy_view = options.join == "views" and re.search(r"\n[ \t\r]*\n", text.rstrip())
        if not gappy_view:
            quick = _plain_table(text, _rows(first, separator), separator, path, options)
            if quick is not None:
                return quick
    return from_grid(_rows(list(_lines(text)), separator), path, options, separator)


def read_text(path: Path, options: ReadOptions) -> Recording:
    text, encoding = _text_of(path, options.encoding)
    try:
        recording = _table(text, path, options)
    except csv.Error as error:
        raise InputError(f"{path} is not a well-formed table: {error}. Correct it.") from None
    if options.encoding is not None or encoding.startswith("utf"):
        return recording
    note = f"{path.name} was read as Windows-1252; if its text looks wrong, give --encoding."
    return replace(recording, notes=(*recording.notes, note))

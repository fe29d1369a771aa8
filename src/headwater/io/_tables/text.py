"""Text files: delimited tables, with whatever encoding and separator, and word vectors."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import mode

import numpy as np

from headwater.core.arrays import Array, peaks
from headwater.core.errors import InputError
from headwater.core.storage.limits import check_unpacked
from headwater.core.text import read_as_text
from headwater.io._numbers import is_decorated, is_number
from headwater.io._tables import (
    SourceTable,
    completed,
    from_rows,
    other_rows,
    parse_rows,
    transposed,
)
from headwater.io._tables.layout import Row, TableLayout, filled_rows, tidy
from headwater.io.columns import from_columns
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

_SPACES = " "  # as a separator, any run of spaces and tabs
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": _SPACES, "comma": ",", "semicolon": ";"}
_GROWTH = 2  # the bytes, and the text decoded from them
_FIELD = re.compile(r'"([^"]*)"|([^ \t\n]+)')
_SHORTEST_VECTOR = 25  # GloVe's smallest; a narrower file without its sizes is read as a table


def _word_vectors(raw: bytes, path: Path, encoding: str) -> Recording | None:
    """The text format of word2vec, fastText and GloVe, or None if the file is not in it.

    Each line holds a token and its numbers, after an optional line with the two sizes. A token can
    be anything, such as #, 7, several words or half a character, so no rule for tables applies.
    """
    head = raw[: 2**20].decode(encoding, "replace").split("\n")[:20]
    sizes = re.fullmatch(r"(\d{1,9}) (\d{1,5})\s*", head[0])
    separator = "\t" if "\t" in head[len(head) // 2] else " "
    width = mode(line.rstrip().count(separator) for line in head[::-1])
    # Without the sizes, most lines must begin as no number, date or padded column does.
    worded = width >= _SHORTEST_VECTOR and mode(not re.match(r"[\d\s+-]", s) for s in head)
    if not (width == int(sizes[2]) if sizes else worded) or "." not in head[bool(sizes)]:
        return None
    tokens = []
    rows = []
    for line in raw.decode(encoding, "backslashreplace").split("\n")[bool(sizes) :]:
        line = line.rstrip(" \t\r")
        if line:
            *token, row = line.split(separator, max(line.count(separator) - width, 0) + 1)
            tokens.append(separator.join(token))
            rows.append(row)
    if sizes and len(rows) != int(sizes[1]):
        raise InputError(
            f"The first line of {path} promises {int(sizes[1]):,} rows, and there are "
            f"{len(rows):,}. Check that the file is complete, or remove that line."
        )
    try:
        data = np.loadtxt(rows, comments=None, delimiter=separator, ndmin=2)
    except ValueError:
        if sizes:
            raise
        return None
    recording = from_columns("table", path, np.insert(data, 0, np.nan, axis=1))
    words = np.array(tokens, dtype=object)
    return replace(recording.with_role("text", [0]), text={0: words})


def _lines(text: str) -> Iterator[str]:
    """With their ends. A `StringIO` would copy the text, at four bytes a character."""
    return map(re.Match.group, re.finditer(".*\n?", text))


def _split_at_spaces(line: str) -> list[str]:
    line = re.sub(r"^([#%])\s+", r"\1", line)  # the mark of a comment is no cell
    return [quoted or bare for quoted, bare in _FIELD.findall(line)]


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows that are not blank."""
    if separator == _SPACES:
        yield from filled_rows(enumerate(map(_split_at_spaces, lines), 1))
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in map(tidy, reader):
        if reader.line_num - line > 20:
            raise csv.Error(f"the quotation mark on line {line} is never closed")
        if cells:
            yield line, cells
        line = reader.line_num + 1


def _fit(lines: list[str], separator: str) -> tuple[float, float]:
    """The share of cells that this separator makes numbers, and of rows that it gives one width."""
    rows = [cells for _, cells in _rows(lines, separator)] or [[]]
    width = mode(map(len, rows))
    usual = [cells[:200] for cells in rows if len(cells) == width > 1]
    numbers = sum(sum(map(is_number, cells)) / len(cells) for cells in usual)
    return numbers / len(rows), len(usual) / len(rows)


def _sample(text: str) -> list[str]:
    """Lines from late in the text, which are likely to be data; with digits, if many have any."""
    lines = text[-(2**20) :].split("\n")
    filled = [line for line in lines if line.strip(" \t,;|")] or [text]
    numbered = [line for line in filled if re.search(r"\d", line)]
    lines = numbered if 10 * len(numbered) >= len(filled) else filled
    return lines[len(lines) // 2 :][:40]


def _guess_separator(sample: list[str]) -> str:
    """The separator that yields the most numbers, or among words, rows of one width."""
    # What is in quotation marks is one cell, whatever it holds.
    lines = [
        re.sub('"([^"]*)"?', lambda m: "0" if is_number(m[1]) else "x", s[:5000]) for s in sample
    ]
    if all(map(is_number, lines)) and re.search(r"-0,|,0\d", " ".join(lines)):
        return ";"  # one column, with decimal commas
    fits = {separator: _fit(lines, separator) for separator in ("\t", ";", "|", ",", _SPACES)}
    # A tab, semicolon or bar never occurs inside a number, so any of them beats a comma.
    sure = max("\t;|", key=fits.__getitem__)
    if fits[sure][0] > 0:
        return sure
    # Spaces part words as well as cells, so rows of one width say little for them.
    scores = {s: fit[0] + fit[1] * (0.01 if s == _SPACES else 0.4) for s, fit in fits.items()}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] > 0.01 else ","


def _given_separator(delimiter: str) -> str:
    separator = _NAMED_SEPARATORS.get(delimiter.lower(), delimiter)
    if len(separator) != 1 or separator in '"\n\r' or separator.isalnum():
        raise InputError(
            f"--delimiter is {delimiter!r}; it must be one character such as ; or |, or the word "
            "tab or space."
        )
    return separator


def _plain_table(text: str, layout: TableLayout) -> Recording | None:
    """A table of nothing but plain numbers with decimal points, or None if it is anything else.

    NumPy parses it seven times faster than `from_rows`, and makes no Python string of each cell.
    """
    first = layout.head[layout.start][0]
    head = layout.head[layout.start :][:200]
    separator = None if layout.separator == _SPACES else layout.separator

    def load(kind: type, columns: Sequence[int] | None = None) -> Array:
        body = islice(_lines(text), first - 1, None)
        return np.loadtxt(body, kind, None, separator, usecols=columns, ndmin=2)

    try:
        data = load(float)
        parse_rows(head, layout, None)  # it refuses points that may mark thousands
    except ValueError:
        return None
    # So may points that first come later, among small whole numbers.
    whole = data == data.round()
    late = whole[:200].all(axis=0) & ~whole.all(axis=0) & (peaks(data) < 1000)
    shape = (text.rstrip().count("\n") + 2 - first, layout.width)
    decorated = any(is_decorated(cells) for _, cells in head)
    if data.shape != shape or late.any() or decorated or not peaks(data).max() < 2**53:
        return None
    recording = from_columns(
        "table", layout.path, data, layout.header, {}, first + np.arange(len(data))
    )
    recording = replace(
        recording, cells=lambda k: [*np.vectorize(str.strip, "O")(load(object, k).T)]
    )
    return None if other_rows(recording) else completed(recording, layout, SourceTable(layout.path))


def _table(text: str, path: Path, options: ReadOptions) -> Recording:
    declared = re.match(r'"?sep=(.)"?[^\w\n]*\n', text)  # as Excel writes and reads
    if declared:
        text = text[declared.end() - 1 :]
    given = options.delimiter or (declared and declared[1])
    separator = _given_separator(given) if given else _guess_separator(_sample(text))
    if options.transpose:
        rows = transposed(list(_rows(_lines(text), separator)), path)
        return from_rows(rows, TableLayout(rows, path, options.header_row, separator), options)
    layout = TableLayout(_rows(_lines(text), separator), path, options.header_row, separator)
    plain = not options.decimal and options.join != "views" and _plain_table(text, layout)
    return plain or from_rows(list(_rows(_lines(text), separator)), layout, options)


def read_text(path: Path, options: ReadOptions) -> Recording:
    """A file of word vectors, or else a delimited table."""
    try:
        "".encode(options.encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding is {options.encoding!r}, which names no encoding. Try one such as utf-8, "
            "cp1251, shift_jis or gb18030."
        ) from None
    with path.open("rb") as handle:
        binary = bytes(8) in handle.read(4096)  # no encoding has eight zero bytes together
    decoded = None
    if not binary:
        check_unpacked(path, _GROWTH * path.stat().st_size, "Save it as .npy, which is streamed.")
        told = options.delimiter or options.transpose or options.header_row is not None
        vectors = not told and _word_vectors(
            path.read_bytes(), path, options.encoding or "utf-8-sig"
        )
        if vectors:
            return vectors
        decoded = read_as_text(path.read_bytes(), options.encoding)
    # Almost any bytes can be read as UTF-16, but seldom as several lines of it.
    if decoded is None or (decoded.encoding.startswith("utf_16_") and "\n" not in decoded.text):
        raise InputError(
            f"{path} is not a text table in {options.encoding or 'UTF-8, UTF-16 or Windows-1252'}, "
            "or it holds NUL characters; and its name does not end in another format that "
            "Headwater reads (.xlsx, .parquet, .npy, .npz, .safetensors, .mat, .h5, .wav, .flac, "
            ".edf, .bdf, .fif, .set). Give its --encoding, or rename or convert it."
        )
    recording = _table(decoded.text, path, options)
    if options.encoding or decoded.encoding.startswith("utf"):
        return recording
    note = f"{path.name} was read as Windows-1252; if its text looks wrong, give --encoding."
    return recording.noting(note)

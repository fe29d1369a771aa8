"""Text files: delimited tables, with whatever encoding and separator, and word vectors."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from headwater.core.arrays import Array, peaks
from headwater.core.errors import InputError, silenced
from headwater.core.labels import names_rows
from headwater.core.storage.limits import check_unpacked
from headwater.core.text import read_as_text
from headwater.core.validation import MAX_CHANNELS, check_shape
from headwater.io._clock import CLOCK
from headwater.io._numbers import is_decorated, is_number
from headwater.io._tables import from_rows, from_values, parse_rows, transposed
from headwater.io._tables.layout import Row, TableLayout, filled_rows, tidy
from headwater.io.columns import TRANSPOSE_HINT
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

_SPACES = " "  # as a separator, any run of spaces and tabs
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": _SPACES, "comma": ",", "semicolon": ";"}
_GROWTH = 2  # the bytes, and the text decoded from them
_FIELD = re.compile(r'"([^"]*)"|([^ \t\n]+)')
_SHORTEST_VECTOR = 25  # GloVe's smallest; a narrower file without its sizes is read as a table


def _word_vectors(raw: bytes, path: Path, encoding: str | None) -> Recording | None:
    """The text format of word2vec, fastText and GloVe, or None if the file is not in it.

    Each line holds a token and its numbers, after an optional line with the two sizes. A token can
    be anything, such as #, 7, several words or half a character, so no rule for tables applies.
    """
    encoding = encoding or "utf-8-sig"
    head = raw[: 2**20].decode(encoding, "replace").split("\n", 20)[:20]
    sizes = re.fullmatch(r"(\d{1,9}) (\d{1,5})\s*", head[0])
    separator = "\t" if "\t" in head[len(head) // 2] else " "
    width = Counter(line.rstrip().count(separator) for line in head[1:]).most_common(1)
    if not width or (width[0][0] != int(sizes[2]) if sizes else width[0][0] < _SHORTEST_VECTOR):
        return None
    tokens, rows, lines = [], [], []
    for number, line in enumerate(raw.decode(encoding, "backslashreplace").split("\n"), 1):
        line = line.rstrip(" \t\r")
        if line and (number > 1 or not sizes):
            *token, row = line.split(separator, max(line.count(separator) - width[0][0], 0) + 1)
            tokens.append(separator.join(token))
            rows.append(row)
            lines.append(number)
    worded = sum(bool(re.search(r"[^\W\deE]", t)) and not CLOCK.match(t) for t in tokens[:1000])
    if not sizes and not (2 * worded > len(tokens[:1000]) and names_rows(tokens)):
        return None
    try:
        data = np.loadtxt(rows, comments=None, delimiter=separator, ndmin=2)
    except ValueError:
        if not sizes:
            return None
        raise
    if not (data[0] % 1).any() and (not sizes or len(data) != int(sizes[1])):
        return None  # a header of numbers, or a table of integers
    if sizes and len(data) != int(sizes[1]):
        raise InputError(
            f"The first line of {path} promises {int(sizes[1]):,} rows, and there are "
            f"{len(data):,}. Check that the file is complete, or remove that line."
        )
    data, words = np.insert(data, 0, np.nan, axis=1), np.array(tokens, dtype=object)
    return Recording(
        "table",
        (path,),
        data,
        tuple(f"column {k}" for k in range(data.shape[1])),
        ("text",) + ("signal",) * (data.shape[1] - 1),
        named=False,
        text={0: words},
        lines=np.array(lines),
        cells=lambda wanted: [data[:, k] if k else words for k in wanted],
    )


def _lines(text: str, start: int = 0) -> Iterator[str]:
    """With their ends. A `StringIO` would copy the text, at four bytes a character."""
    while start < len(text):
        stop = text.find("\n", start) + 1 or len(text)
        yield text[start:stop]
        start = stop


def _split_at_spaces(line: str) -> list[str]:
    if line[:1] in "#%":  # the mark of a comment is no cell
        line = re.sub(r"^(.)\s+", r"\1", line)
    if line.isascii() and '"' not in line:
        return line.split()
    return [quoted or bare for quoted, bare in _FIELD.findall(line)]


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows that are not blank."""
    if separator == _SPACES:
        yield from filled_rows(enumerate(map(_split_at_spaces, lines), 1))
        return
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    for cells in map(tidy, reader):
        if reader.line_num - line > 20:
            raise csv.Error(f"the quotation mark on line {line} is never closed")
        if cells:
            yield line, cells
        line = reader.line_num + 1


def _fit(lines: list[str], separator: str) -> tuple[float, float]:
    """The share of cells that this separator makes numbers, and of rows that it gives one width."""
    rows = [cells for _, cells in _rows(lines, separator)]
    width = Counter(map(len, rows)).most_common(1)
    usual = [cells[:200] for cells in rows if len(cells) == width[0][0] > 1]
    numbers = sum(sum(map(is_number, cells)) / len(cells) for cells in usual)
    return numbers / max(len(rows), 1), len(usual) / max(len(rows), 1)


def _sample(text: str) -> list[str]:
    """Lines from late in the text, which are likely to be data; with digits, if many have any."""
    lines = text[-(2**20) :].split("\n")[len(text) > 2**20 :]
    filled = [line for line in lines if line.strip(" \t,;|")] or [text]
    numbered = [line for line in filled if re.search(r"\d", line)]
    lines = numbered if 10 * len(numbered) >= len(filled) else filled
    return lines[len(lines) // 2 :][:40]


def _guess_separator(sample: list[str]) -> str:
    """The separator that yields the most numbers, or among words, rows of one width."""
    lines = [line[:5000].replace('"', "") for line in sample]
    fits = {separator: _fit(lines, separator) for separator in ("\t", ";", "|", ",", _SPACES)}
    # A tab, semicolon or bar never occurs inside a number, so any of them beats a comma.
    sure = max("\t;|", key=fits.__getitem__)
    if fits[sure][0] > 0:
        return sure
    # Spaces part words as well as cells, so rows of one width say little for them.
    scores = {s: fit[0] + fit[1] * (0.01 if s == _SPACES else 0.4) for s, fit in fits.items()}
    best = max(scores, key=scores.__getitem__)
    # A single column may have decimal commas, which is why a comma is not the default.
    return best if scores[best] > 0.01 else ";"


def _given_separator(delimiter: str) -> str:
    separator = _NAMED_SEPARATORS.get(delimiter.lower(), delimiter)
    if len(separator) != 1 or separator in '"\n\r' or separator.isalnum():
        raise InputError(
            f"--delimiter is {delimiter!r}; it must be one character such as ; or |, or the word "
            "tab or space."
        )
    return separator


def _plain_table(
    text: str, layout: TableLayout, separator: str, options: ReadOptions
) -> Recording | None:
    """A long table of nothing but plain numbers, or None if it is anything else.

    NumPy parses it several times faster than `from_rows`, and makes no Python string of each cell.
    """
    head = layout.head[layout.start :]
    first = head[0][0]

    def load(columns: Sequence[int] | None = None) -> Array:
        return np.loadtxt(
            islice(_lines(text), first - 1, None),
            float if columns is None else object,
            comments=None,
            delimiter=None if separator == _SPACES else separator,
            usecols=columns,
            ndmin=2,
        )

    try:
        with silenced() as doubts:
            columns, values, marks = parse_rows(head[:200], layout, options, separator == ";")
        if "," in marks:
            if separator == "," or any("." in s for s in islice(_lines(text), first - 1, None)):
                return None
            text = text.replace(",", ".")
        data = load()
    except ValueError:
        return None
    unbroken = len(data) == text.rstrip().count("\n") + 2 - first
    if doubts or not unbroken or data.shape[1] != len(columns) or any(map(is_decorated, columns)):
        return None
    # A point that first comes later, among whole numbers, may mark thousands.
    whole = (values % 1 == 0).all(axis=0) & (peaks(data) < 1000)
    if not (peaks(data) < 2**53).all() or (data[:, whole] % 1).any():
        return None
    lines = np.arange(first, first + len(data))
    return from_values(
        layout, data, {}, lines, lambda k: [*np.vectorize(str.strip, "O")(load(k).T)]
    )


def _table(text: str, path: Path, options: ReadOptions) -> Recording:
    declared = re.match(r'"?sep=(.)"?[^\w\n]*\n', text)  # as Excel writes and reads
    if declared:
        text = text[declared.end() - 1 :]
    sample = _sample(text)
    if options.delimiter is not None:
        separator = _given_separator(options.delimiter)
    else:
        separator = declared[1] if declared else _guess_separator(sample)
    rows: Iterable[Row] = _rows(_lines(text), separator)
    if options.transpose:
        rows = transposed(list(rows), path)
    elif len(sample[0]) > 20 * MAX_CHANNELS:  # refused before its cells are looked at
        width = len(next(_rows(sample, separator))[1])
        if width > MAX_CHANNELS:
            check_shape(text.rstrip().count("\n") + 1, width, TRANSPOSE_HINT)
    layout = TableLayout(rows, path, options.header_row, separator == _SPACES)
    if not options.transpose:
        plain = options.join != "views" and _plain_table(text, layout, separator, options)
        if plain:
            return plain
        rows = _rows(_lines(text), separator)
    return from_rows(list(rows), layout, options, separator == ";")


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
        told = options.delimiter or options.decimal or options.transpose
        if not told and options.header_row is None:
            vectors = _word_vectors(path.read_bytes(), path, options.encoding)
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
    try:
        recording = _table(decoded.text, path, options)
    except csv.Error as error:
        raise InputError(f"{path} is not a well-formed table: {error}. Correct it.") from None
    if options.encoding or decoded.encoding.startswith("utf"):
        return recording
    note = f"{path.name} was read as Windows-1252; if its text looks wrong, give --encoding."
    return replace(recording, notes=(*recording.notes, note))

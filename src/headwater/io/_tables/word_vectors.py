"""The text format of GloVe, word2vec and fastText: a token and its numbers on each line.

A token can be anything, such as # or a quotation mark, so none of a table's conventions apply.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from headwater.core.errors import InputError
from headwater.core.labels import names_rows
from headwater.io.columns import from_columns
from headwater.io.recording import Recording

# Without a first line that gives the size, only this much is surely a vocabulary.
_FEWEST_ROWS, _FEWEST_COLUMNS = 1000, 25


def read_word_vectors(text: str, path: Path) -> Recording | None:
    """None if the text is not in that format."""
    size = re.match(r"(\d{1,9}) (\d{1,5}) ?\n", text)
    start = size.end() if size else 0
    first = text[start : text.find("\n", start)].rstrip(" ")
    separator = "\t" if "\t" in first else " "
    width = first.count(separator)
    if width != int(size[2]) if size else width < _FEWEST_COLUMNS:
        return None
    filled = {k: s for k, s in enumerate(text[start:].split("\n"), 1 + bool(size)) if s.strip()}
    lines = list(filled.values())
    tokens, _, rows = zip(*(line.rstrip(" ").partition(separator) for line in lines), strict=True)
    worded = sum(any(map(str.isalpha, token.replace("e", ""))) for token in tokens)
    if (
        (not size and len(lines) < _FEWEST_ROWS)
        or 2 * worded < len(lines)
        or not names_rows(tokens)
    ):
        return None
    try:
        data = np.loadtxt(rows, comments=None, delimiter=separator, ndmin=2)
    except ValueError:
        return None
    if len(data) != len(lines) or (not size and not (data[0] % 1).any()):  # a header of numbers
        return None
    if size and int(size[1]) != len(lines):
        raise InputError(
            f"The first line of {path} promises {int(size[1]):,} rows, and there are "
            f"{len(lines):,}. Check that the file is complete, or remove that line."
        )
    data, words = np.insert(data, 0, np.nan, axis=1), np.array(tokens, dtype=object)
    found = from_columns("table", path, data, None, {0: words}, np.array(list(filled)), [])
    return replace(found, cells=lambda wanted: [data[:, k] if k else words for k in wanted])

"""The names of rows, as --labels gives them: a column, or a file that lists them."""

import csv
import json
from dataclasses import replace
from pathlib import Path

from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.labels import by_row
from headwater.core.result import Plain
from headwater.core.text import read_as_text
from headwater.io._tables.layout import tidy
from headwater.io.columns import column_labels, label_column, row_labels, row_names
from headwater.io.reading import check_readable, unreadable
from headwater.io.recording import Recording

__all__ = ["read_labels", "row_labels", "row_names", "with_labels"]

_MOST_PADDING = 0.1  # of the rows
# Byte-level tokenizers write the bytes that do not print as the letters from U+0100 on.
_NOT_PRINTING = [*range(33), *range(127, 161), 173]
_BYTES = dict(enumerate(_NOT_PRINTING, 256))


def _spelled(token: str, decoder: str) -> str:
    """As WordPiece would: a word's start bare, and any other piece after ##."""
    if "ByteLevel" in decoder and max(token.translate(_BYTES), default="") <= "\xff":
        raw = token.translate(_BYTES).encode("latin-1")
        token = raw.decode(errors="backslashreplace")
        space = " "
    elif "Metaspace" in decoder or "▁" in decoder:
        space = "▁"
    else:
        return token
    token = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in token)
    return token[1:] or token if token.startswith(space) else f"##{token}"


def _tokens(tokenizer: Plain) -> list[str]:
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):  # pairs of a token and its score
        vocabulary = {token: k for k, (token, _) in enumerate(vocabulary)}
    tokens = {k: _spelled(token, str(tokenizer.get("decoder"))) for token, k in vocabulary.items()}
    tokens |= {token["id"]: token["content"] for token in tokenizer.get("added_tokens", ())}
    return [tokens[k] for k in range(len(tokens))]


def _from_json(held: object, rows: int, path: Path) -> list[str]:
    """A list, a map from each label to its row, or a tokenizer.json."""
    if isinstance(held, list) and all(isinstance(item, str | int) for item in held):
        return list(map(str, held))
    tokens = None
    if isinstance(held, dict):
        tokens = _tokens(held) if isinstance(held.get("model"), dict) else by_row(held)
    if tokens is None:
        raise InputError(
            f"{path} holds neither a list of labels nor a map from each to its row, counted from 0."
        )
    # Models often round their vocabulary up, to a size that suits the hardware.
    if 0 < rows - len(tokens) <= _MOST_PADDING * rows:
        warn(
            f"{path.name} has {len(tokens):,} tokens for {rows:,} rows. The rest were taken for "
            "padding, and are named by their numbers. Check that it is this model's tokenizer."
        )
        tokens += [f"(row {k})" for k in range(len(tokens), rows)]
    return tokens


def _from_lines(text: str, rows: int, path: Path) -> list[str]:
    """Blank lines are labels only if the count needs them."""
    lines = [line.strip() or line for line in text.removesuffix("\n").split("\n")]
    lines = lines if len(lines) == rows else list(filter(str.strip, lines))
    separator = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower())
    if separator is None:
        return lines
    cells = [tidy(next(csv.reader([line], delimiter=separator))) for line in lines]
    if all(row[1:] for row in cells):
        raise InputError(f"{path} has several columns. Save the labels alone, one a line.")
    return [row[0] if len(row) == 1 else line for row, line in zip(cells, lines, strict=True)]


def read_labels(
    name: str, rows: int, columns: tuple[str, ...] = (), option: str = "--labels"
) -> list[str]:
    """From a file of JSON, or of one label a line. `columns` are what else `name` could mean."""
    path = Path(name)
    if not path.exists():
        raise InputError(
            f"{option} is {name!r}, which is neither a file nor a column"
            + (f"; the columns are {listing(map(repr, columns), 6)}." if columns else ".")
            + suggestion(name, columns)
        )
    check_readable(path)
    decoded = read_as_text(path.read_bytes())
    if decoded is None:
        raise InputError(f"{path} is not text. Save the labels in UTF-8, one a line.")
    if path.suffix.lower() == ".json":
        with unreadable(path):
            labels = _from_json(json.loads(decoded.text), rows, path)
    else:
        labels = _from_lines(decoded.text, rows, path)
    if len(labels) != rows:
        raise InputError(
            f"{path} has {counted(len(labels), 'label')} for {counted(rows, 'row')} of data. "
            "Give one for each row, in the same order and with no header."
        )
    return labels


def with_labels(recording: Recording, name: str | None) -> Recording:
    """With the labels of --labels. Their column, if they are one, is no signal."""
    if name is None:
        return recording
    if recording.kind in ("audio", "eeg"):
        raise InputError(f"--labels is for tables and arrays, not {recording.kind} data.")
    k = label_column(recording, name)
    if k is None:
        known = recording.names if recording.named else ()
        return replace(recording, labels=("label", read_labels(name, len(recording.data), known)))
    return replace(recording.with_role("text", [k]), labels=(name, column_labels(recording, k)))

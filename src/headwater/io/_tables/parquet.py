"""Parquet files and folders. A column with a vector in each cell, an embedding, becomes several."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError
from headwater.core.storage.limits import check_unpacked
from headwater.core.text import plain_name
from headwater.io.columns import from_columns, without_missing_codes
from headwater.io.options import ReadOptions
from headwater.io.reading import in_natural_order, parquet_parts
from headwater.io.recording import Recording

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ImportError:
    raise InputError(
        'Reading Parquet needs PyArrow. Run pip install pyarrow, or pip install ".[parquet]" '
        "in Headwater's checkout."
    ) from None

_EMBEDDING = 16  # entries, from which a vector is the data and other numbers only describe it
_OF_TOKENS = re.compile(r"\b(?:ids|masks?|tokens|labels|offsets?)\b")
_NUMBERS = r"u?int|halffloat|float|double|bool|decimal"  # how the names of those types begin
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def _table(path: Path) -> pa.Table:
    """A folder's files come end to end, and one named like year=2020 adds a column of text."""
    files = in_natural_order(parquet_parts(path)) or [path]
    groups = [group for file in files for group in pq.read_metadata(file).to_dict()["row_groups"]]
    values = sum(column["num_values"] for group in groups for column in group["columns"])
    check_unpacked(
        path, 16 * values + sum(g["total_byte_size"] for g in groups), "Save fewer rows."
    )
    table = pq.read_table(files, partitioning="hive" if path.is_dir() else None)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _entries(column: pa.Array) -> tuple[Array, pa.Array]:
    """How many values each cell holds, within lists or tensors of any depth; and all the values."""
    rows = np.arange(len(column))
    count = len(column)
    while isinstance(column.type, (pa.BaseExtensionType, *_LISTS)):
        if isinstance(column.type, _LISTS):
            rows = np.repeat(rows, pc.list_value_length(column).fill_null(0).to_numpy())
        column = column.flatten() if isinstance(column.type, _LISTS) else column.storage
    return np.bincount(rows, minlength=count), column


def _text(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None else str(cell)


def _columns(table: pa.Table, path: Path, chosen: list[str]) -> Iterator[tuple[str, Array | None]]:
    """Each column as text, numbers or a matrix of vectors; None if it is not to be read.

    Unless it is `chosen`, that is so of tokens, and of lists that differ in length.
    """
    entries = [_entries(column.combine_chunks()) for column in table.columns]
    embedded = any(pa.types.is_floating(v.type) and n.min() >= _EMBEDDING for n, v in entries)
    for name, column, (counts, values) in zip(
        table.column_names, table.columns, entries, strict=True
    ):
        width = int(np.median(counts))
        floats = pa.types.is_floating(values.type)
        odd = np.flatnonzero(counts != width)
        tokens = _OF_TOKENS.search(plain_name(name)) or (embedded and not floats)
        if not re.match(_NUMBERS, str(values.type)):
            yield name, np.array(list(map(_text, column.to_pylist())), dtype=object)
        elif column.type == values.type:
            yield name, column.to_numpy()
        elif not odd.size and (name in chosen or not tokens):
            yield name, values.to_numpy(zero_copy_only=False).reshape(len(table), width)
        elif name in chosen or (floats and 0 < 2 * odd.size <= len(table) and not chosen):
            raise InputError(
                f"In {path}, {name!r} has {counts[odd[0]]:,} values at row {odd[0]} and {width:,} "
                "in most rows. Every row needs as many: fill it in, or leave that row out."
            )
        else:
            yield name, None


def read_parquet(path: Path, options: ReadOptions) -> Recording:
    """A file, or a folder of them. pandas' index is no signal."""
    table = _table(path)
    if not len(table):
        raise InputError(f"{path} holds no samples.")
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    columns: Arrays = {}
    wide = set[str]()
    notes = []
    for name, values in _columns(table, path, re.findall("[^,]+", options.columns or "")):
        if values is None:
            notes.append(f"{name!r} was not read, as its lists are tokens or differ in length.")
        elif values.ndim == 2:
            entries = {f"{name}_{k}": entry for k, entry in enumerate(values.T)}
            wide.update(entries if len(entries) >= _EMBEDDING else ())
            columns |= entries
        else:
            columns = {name: values} | columns if name in index else columns | {name: values}
    if not columns:
        raise InputError(f"{path} holds no column that can be read. {notes[0]}")
    stored = list(columns.values())
    text = {k: cells for k, cells in enumerate(stored) if isinstance(cells[0], str)}
    blank = np.full(len(table), np.nan)
    data = np.column_stack([blank if k in text else c for k, c in enumerate(stored)]).astype(
        float, copy=False
    )
    names = [re.sub(r"^__index_level_\d+__$", "index", name) for name in columns]
    recording = from_columns("table", path, data, names, text)
    roles = list(recording.roles)
    for k, name in enumerate(columns):
        if roles[k] == "signal" and (name in index or (wide and name not in wide)):
            roles[k] = "index" if name in index else "not chosen"
    recording = replace(recording, roles=tuple(roles), cells=lambda ks: [stored[k] for k in ks])
    return without_missing_codes(recording.noting(*notes))

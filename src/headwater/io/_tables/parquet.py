"""Parquet files and folders. A column with a vector in each cell, an embedding, becomes several."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing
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
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def _table(path: Path, files: list[Path]) -> pa.Table:
    """The files end to end, with a column of text for each folder named like year=2020."""
    tables, size = [], 0
    for file in files:
        with pq.ParquetFile(file) as source:
            for group in map(source.metadata.row_group, range(source.num_row_groups)):
                values = sum(group.column(k).num_values for k in range(group.num_columns))
                size += 16 * values + group.total_byte_size
            check_unpacked(path, size, "Save fewer rows.")
            table = source.read()
        for key, value in re.findall(r"([^/]+)=([^/]*)/", file.relative_to(path).as_posix()):
            if key not in table.column_names:
                table = table.append_column(key, pa.repeat(value, len(table)))
        tables.append(table)
    table = pa.concat_tables(tables, promote_options="permissive")
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _entries(column: pa.Array) -> tuple[Array, pa.Array]:
    """How many values each cell holds, within lists or tensors of any depth; and all the values."""
    rows, count = np.arange(len(column)), len(column)
    while isinstance(column.type, (pa.BaseExtensionType, *_LISTS)):
        if isinstance(column.type, _LISTS):
            rows = np.repeat(rows, pc.list_value_length(column).fill_null(0).to_numpy())
        column = column.flatten() if isinstance(column.type, _LISTS) else column.storage
    return np.bincount(rows, minlength=count), column


def _is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def _as_text(column: pa.Array) -> Array:
    def text(cell: object) -> str:
        if isinstance(cell, bytes):
            return cell.decode(errors="backslashreplace")
        return "" if cell is None else str(cell)

    return np.array(list(map(text, column.to_pylist())), dtype=object)


def read_parquet(path: Path, options: ReadOptions) -> Recording:
    """A file, or a folder of them. pandas' index comes first, and is no signal."""
    if options.transpose:
        raise InputError(f"--transpose is not for {path.name}, whose rows are its records.")
    files = in_natural_order(parquet_parts(path)) if path.is_dir() else [path]
    table = _table(path, files)
    if not len(table):
        raise InputError(f"{path} holds no samples.")
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    pairs = zip(table.column_names, table.columns, strict=True)
    stored = [(name, chunks.combine_chunks()) for name, chunks in pairs]
    stored.sort(key=lambda pair: pair[0] not in index)
    entries = [_entries(column) for _, column in stored]
    embedded = any(pa.types.is_floating(v.type) and n.min() >= _EMBEDDING for n, v in entries)
    columns, wide, unread = list[tuple[str, Array]](), set[int](), list[str]()
    for (name, column), (counts, values) in zip(stored, entries, strict=True):
        width, asked = int(np.median(counts)), name in (options.columns or "").split(",")
        odd, floats = np.flatnonzero(counts != width), pa.types.is_floating(values.type)
        if not _is_number(values.type):
            columns.append((name, _as_text(column)))
        elif values is column:
            columns.append((name, values.to_numpy(zero_copy_only=False)))
        elif odd.size and (asked or (floats and 2 * odd.size < len(table) and not options.columns)):
            raise InputError(
                f"In {path}, {name!r} has {counts[odd[0]]:,} values at row {odd[0]} and {width:,} "
                "in most rows. Every row needs as many: fill it in, or leave that row out."
            )
        elif asked or not (
            odd.size or _OF_TOKENS.search(plain_name(name)) or (embedded and not floats)
        ):
            vectors = values.to_numpy(zero_copy_only=False).reshape(len(table), width)
            wide.update(range(len(columns), len(columns) + width) if width >= _EMBEDDING else ())
            columns += [(f"{name}_{k}", entry) for k, entry in enumerate(vectors.T)]
        else:
            unread.append(repr(name))
    notes = [f"Read {counted(len(files), 'file')} from {path.name}."] if path.is_dir() else []
    if unread:
        notes.append(f"Not read, as lists of tokens or of differing lengths: {listing(unread)}.")
    if not columns:
        raise InputError(f"{path} holds no column that can be read. {' '.join(notes)}")
    text = {k: cells for k, (_, cells) in enumerate(columns) if isinstance(cells[0], str)}
    data = np.full((len(table), len(columns)), np.nan)
    for k in set(range(len(columns))) - set(text):
        data[:, k] = columns[k][1]
    names = [re.sub(r"^__index_level_\d+__$", "index", name) for name, _ in columns]
    recording = from_columns("table", path, data, names, text)
    roles = list(recording.roles)
    for k in recording.having("signal", "trigger"):
        if columns[k][0] in index:
            roles[k] = "index"
        elif wide and roles[k] == "signal" and k not in wide:
            roles[k] = "not chosen"
    return without_missing_codes(
        replace(
            recording,
            roles=tuple(roles),
            notes=(*notes, *recording.notes),
            cells=lambda wanted: [columns[k][1] for k in wanted],
        )
    )

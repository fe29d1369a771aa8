"""Parquet files. A column that holds a vector in each cell, as embeddings do, becomes several."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.storage.limits import check_unpacked
from headwater.io.columns import from_columns, with_signals
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

_EMBEDDING = 16  # entries, from which a vector is the data and other numbers only describe it


def _vectors(name: str, column: Any, path: Path) -> dict[str, Any]:
    """Nothing of whole numbers whose count varies, as a text's tokens do."""
    import pyarrow as pa

    lengths = column.value_lengths().fill_null(0).to_numpy()
    if np.ptp(lengths) and pa.types.is_integer(column.type.value_type):
        return {}
    if (odd := np.flatnonzero(lengths != lengths[0])).size:
        raise InputError(
            f"In {path}, {name!r} has {lengths[odd[0]]:,} values at row {odd[0]} and "
            f"{lengths[0]:,} at row 0. Every row needs as many: fill it in, or leave it out."
        )
    rows = column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), lengths[0])
    return {f"{name}_{k}": pa.array(own) for k, own in enumerate(rows.T)}


def _text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None else str(cell)


def read_parquet(path: Path, options: ReadOptions) -> Recording:
    try:
        import pyarrow.parquet
        from pyarrow import types
    except ImportError:
        raise InputError(
            'Reading Parquet needs PyArrow. Run pip install pyarrow, or pip install ".[parquet]" '
            "in Headwater's checkout."
        ) from None

    def is_number(kind: Any) -> bool:
        tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
        return any(test(kind) for test in tests)

    if options.transpose:
        raise InputError(f"--transpose is not for {path.name}, whose rows are its records.")
    with pyarrow.parquet.ParquetFile(path) as file:
        groups = [file.metadata.row_group(k) for k in range(file.num_row_groups)]
        values = sum(g.column(k).num_values for g in groups for k in range(g.num_columns))
        check_unpacked(
            path, 16 * values + sum(g.total_byte_size for g in groups), "Save fewer rows."
        )
        table = file.read()
    if not len(table):
        raise InputError(f"{path} holds no samples.")
    columns, notes, embedded = list[tuple[str, Any]](), list[str](), set[str]()
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.combine_chunks()
        if hasattr(column, "value_lengths") and is_number(column.type.value_type):
            columns += (entries := _vectors(name, column, path)).items()
            embedded.update(entries if len(entries) >= _EMBEDDING else ())
            notes += [f"{name!r} was not read, since its lists differ in length."] * (not entries)
        elif name.startswith("__index_level_"):  # pandas' name for an index without one
            columns.insert(0, ("index", column))
        else:
            columns.append((name, column))
    if not columns:
        raise InputError(f"{path} holds no column that can be read. {notes[0]}")
    data, text = np.full((len(table), len(columns)), np.nan, order="F"), {}
    for k, (_, column) in enumerate(columns):
        if is_number(column.type):
            data[:, k] = column.to_numpy(zero_copy_only=False)
        else:
            text[k] = np.array(list(map(_text, column.to_pylist())), dtype=object)

    def as_stored(wanted: Any) -> list[Array]:
        return [text[k] if k in text else columns[k][1].to_numpy(False) for k in wanted]

    names = [name for name, _ in columns]
    found = from_columns("table", path, np.ascontiguousarray(data), names, text, None, notes)
    if embedded:
        found = with_signals(found, [k for k in found.having("signal") if names[k] in embedded])
    return replace(found, cells=as_stored)

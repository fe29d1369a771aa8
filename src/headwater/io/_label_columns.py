"""The column of a table that names its rows."""

from headwater.core.labels import names_rows
from headwater.core.text import unguard_cell
from headwater.io.recording import Recording


def column_labels(recording: Recording, column: int) -> list[str]:
    return [unguard_cell(str(cell)) for cell in recording.as_written([column])[0].tolist()]


def label_column(recording: Recording, named: str | None = None) -> int | None:
    """The column called `named`, or without a name, the first whose text tells the rows apart."""
    if named is not None:
        return recording.names.index(named) if named in recording.names else None
    columns = recording.having("text")
    return next((k for k in columns if names_rows(column_labels(recording, k))), None)


def row_labels(recording: Recording) -> tuple[str, list[str]] | None:
    """Those given, or else those of a column of text, with their heading."""
    if recording.labels is not None or (k := label_column(recording)) is None:
        return recording.labels
    name = recording.names[k]
    return "label" if name == f"column {k}" else name, column_labels(recording, k)


def row_names(recording: Recording) -> tuple[str, list[str]] | None:
    """As `row_labels`, or else from what is surely an index, and tells the rows apart."""
    sure = (k for k in recording.having("index") if k not in recording.doubts)
    index = ((recording.names[k], column_labels(recording, k)) for k in sure)
    return row_labels(recording) or next((own for own in index if names_rows(own[1])), None)

"""How files are to be read. The command line imports this before anything heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """What the user can say about how files are to be read.

    Attributes
    ----------
    join : {"runs", "channels", "views"} or None
        How several files belong together.
    columns : str or None
        The signals, as names, positions or ranges between commas.
    rate : float or None
        The sampling rate in Hz.
    variable : str or None
        Which array or sheet.
    transpose : bool
        Whether the file's rows are channels.
    decimal, encoding, delimiter : str or None
        A text table's decimal mark, encoding and separator.
    header_row : int or None
        The line that names a table's columns, from 1; 0 if none does.
    """

    join: str | None = None
    columns: str | None = None
    rate: float | None = None
    variable: str | None = None
    transpose: bool = False
    decimal: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None

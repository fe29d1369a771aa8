"""Options that mean the same in every command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Joining(StrEnum):
    runs = "runs"
    channels = "channels"
    views = "views"


Files = Annotated[
    list[Path],
    Argument(
        metavar="FILE...",
        help="Text tables, .xlsx, .npy, .npz, .mat, .h5, .wav, .flac, .edf, .bdf, .fif or .set. "
        "For an autoencoder, also pictures or a folder of them.",
        show_default=False,
    ),
]
Join = Annotated[
    Joining | None,
    Option(
        "--as",
        help="How several files belong together: one after another in time (runs), side by side "
        "(channels, the default for mono audio), or as devices or subjects that share sources "
        "(views).",
    ),
]
Columns = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help="The columns to use, by name or position from 0, such as Fz,Cz or 1-8. By default "
        "all but time, index, text and trigger columns.",
    ),
]
Rate = Annotated[
    float | None, Option(metavar="HZ", help="The sampling rate; overrides a time column.")
]
Variable = Annotated[
    str | None,
    Option(metavar="NAME", help="Which array of a .npz, .mat or .h5 file, or which sheet."),
]
Transpose = Annotated[
    bool, Option("--transpose", help="The file's rows are channels, and its columns samples.")
]
Decimal = Annotated[
    str | None, Option(metavar="MARK", help="The decimal mark, . or , where a table is ambiguous.")
]
Seed = Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same result.")]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run restarts and refits on this Dask scheduler's workers."),
]
Force = Annotated[bool, Option("--force", help="Overwrite existing output.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write an HTML report.")]

"""The table of components, whose `status` column a user may edit."""

import csv
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd

from headwater.core.errors import InputError
from headwater.core.text import read_as_text

COLUMNS = ("component", "status", "label", "probability", "verdict", "stability", "variance")
_STATUSES = {"bad": True, "remove": True, "good": False, "keep": False}


def write_table(path: Path, components: list[dict[str, Any]]) -> None:
    """Each text cell opens with words of ours, so a spreadsheet cannot take it for a formula."""
    table = pd.DataFrame(components)[[*COLUMNS, "status_description", "evidence"]]
    table.replace("", "n/a").to_csv(path, sep="\t", index=False, float_format="%.3g")


def read_removed(path: Path, count: int) -> list[int]:
    """The components whose status is bad."""
    try:  # a spreadsheet may save it in another encoding, or with commas
        text = StringIO((read_as_text(path.read_bytes()) or ("",))[0])
        table = pd.read_csv(text, sep=None, engine="python", dtype=str, index_col=False)
        table = table.rename(columns=lambda name: name.strip().casefold())[list(COLUMNS[:2])]
    except (ValueError, KeyError, csv.Error):
        raise InputError(
            f"{path} is no table with the columns component and status. Restore or delete it."
        ) from None
    cells = table.dropna(how="all").fillna("").map(lambda cell: cell.strip().casefold()).to_numpy()
    if sorted(number for number, _ in cells) != sorted(map(str, range(count))):
        raise InputError(
            f"{path} must have one row for each of the components 0 to {count - 1}. Restore them, "
            "or delete the table."
        )
    for number, status in cells:
        if status not in _STATUSES:
            raise InputError(
                f"In {path}, the status of component {number} is {status[:40]!r}. Write bad to "
                "remove it, or good to keep it."
            )
    return sorted(int(number) for number, status in cells if _STATUSES[status])

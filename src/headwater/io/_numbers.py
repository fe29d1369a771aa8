"""Numbers as people and spreadsheets spell them."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, warn
from headwater.core.validation import is_missing

_SPACES = " \u00a0\u202f\u2009'’"
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_AFFIX = re.compile(r"^([+-]?)[$€£¥]\s?|\s?[$€£¥%]$")
_SPACED = re.compile(rf"[+-]?\d{{1,3}}(?:[{_SPACES}]\d{{3}})+(?:[.,]\d*)?")
_SPECIAL = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE)
_SAY_WHICH = "Say which is the decimal mark with --decimal , or --decimal ."
_NOT_IN_A_NUMBER = re.compile(r"[a-cf-zA-CF-Z:/_]|[0-9]-[0-9]")
_CENSORED = re.compile(r"(?:[<>]=?|[≤≥≈~＜＞]) ?(.{1,40})")
# What instruments, laboratories and spreadsheets write where a measurement failed.
FAULT = re.compile(
    r"#[A-Z/0]+[!?]?|err(?:or)?|over\w*|under\w*|ovf|ol|n\.?d\.?|bdl|b?lo[dq]|invalid|fail\w*",
    re.IGNORECASE,
)
_WITH_UNIT = re.compile(
    r"([-+−]?[\d.,]{1,30}) ?(?:([^\W\d][^\d]{0,11}|[*†°]{1,3}[CF]?)|(±).{1,20})"
)


def _pattern(point: str, group: str) -> re.Pattern[str]:
    point = re.escape(point)
    group = re.escape(group)
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
    return re.compile(rf"[+-]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eEdD][+-]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans("dD", "ee", ","),
    ",": str.maketrans("dD,", "ee.", "."),
}


def _bare(cell: str) -> str:
    """Without currency or percent signs, spaces, or other spellings of the minus sign.

    It is empty for what is plainly a word or a date, which saves time on long tables.
    """
    if _NOT_IN_A_NUMBER.search(cell) and not _SPECIAL.search(cell):
        return ""
    cell = (
        cell.translate(_FULL_WIDTH).replace("\u2212", "-").replace("\u2013", "-").removeprefix("'")
    )
    if cell.startswith("(") and cell.endswith(")"):
        cell = f"-{cell[1:-1]}"
    elif cell.endswith("-") and cell[:1].isdigit():
        cell = f"-{cell[:-1]}"
    cell = _AFFIX.sub(lambda match: match.group(1) or "", cell)
    return re.sub(f"[{_SPACES}]", "", cell) if _SPACED.fullmatch(cell) else cell


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    if _PATTERNS["."].fullmatch(cell):
        return True
    bare = _bare(cell)
    return bool(bare) and any(p.fullmatch(bare) for p in (*_PATTERNS.values(), _SPECIAL))


def is_censored(cell: str) -> bool:
    """Whether the cell is a bound on a measurement, such as <0.5."""
    match = _CENSORED.fullmatch(cell)
    return bool(match and is_number(match[1]))


def is_word(cell: str) -> bool:
    """Whether the cell is text, and not a measurement, whether sound, failed or missing."""
    return not (is_number(cell) or is_missing(cell) or is_censored(cell) or FAULT.fullmatch(cell))


def unit_after(cell: str) -> str | None:
    """What follows the number in a cell such as 12.5 mg, 3.1* or 4 ± 1."""
    match = _WITH_UNIT.fullmatch(cell)
    return match and (match[2] or match[3])


def value_of(cell: str) -> float:
    """A number's value under whichever decimal mark fits it, the point first."""
    return float(_parse([cell], "." if _PATTERNS["."].fullmatch(_bare(cell)) else ",")[0])


def with_point(cell: str) -> str:
    """A number that has a decimal comma, with a point instead; any other cell as it is."""
    fits = _PATTERNS[","].fullmatch(_bare(cell))
    return cell.replace(".", "").replace(",", ".") if fits else cell


def is_decorated(cells: Iterable[str]) -> bool:
    """Whether any number is spelled with more than its value, as 007 and 50% are."""
    text = "\n".join(["", *cells, ""])
    return any(sign in text for sign in "%$€£¥") or bool(re.search(r"\n0[0-9]+\n", text))


def _evidence(cells: Sequence[str]) -> tuple[dict[str, int], int | None]:
    """The first row that proves each decimal mark, and the first that could be read either way."""
    proof: dict[str, int] = {}
    doubtful = None
    for row, cell in enumerate(cells):
        if ("." in cell and "." not in proof) or ("," in cell and "," not in proof):
            bare = _bare(cell)
            fits = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(bare)]
            if len(fits) == 1:
                proof.setdefault(fits[0], row)
            elif fits and doubtful is None:
                doubtful = row
    return proof, doubtful


def _parse(cells: Sequence[str], mark: str) -> Array:
    pattern = _PATTERNS[mark]
    joined = "\0".join(cells)
    if "_" not in joined and (mark == "." or "." not in joined):
        with suppress(ValueError):  # the quick way, if all are spelled as Python spells floats
            return np.array(joined.replace(mark, ".").split("\0"), dtype=np.float64)

    def one(cell: str) -> float:
        bare = cell if pattern.fullmatch(cell) else _bare(cell)
        if pattern.fullmatch(bare) or _SPECIAL.fullmatch(bare):
            return float(bare.translate(_TO_PYTHON[mark]))
        return np.nan

    return np.array([one(cell) for cell in cells], dtype=np.float64)


def _refuse_if_ambiguous(cells: Sequence[str], example: str, settled: bool, comma: bool) -> None:
    """Check a column whose cells, like `example`, could all be read with either decimal mark.

    `settled` says that other columns have decimal points, which only strong evidence outweighs.
    """
    if comma and not settled:
        raise InputError(
            f"{example} could have a decimal comma or a thousands separator. {_SAY_WHICH}"
        )
    sizes = np.abs(_parse(cells, "."))
    dotted = np.array(["." in cell for cell in cells])
    whole = np.where(dotted | np.isnan(sizes), 0, sizes)
    # Numbers with a decimal point would be of the same size as the whole ones among them.
    unlike = dotted.any() and np.nanmin(sizes[dotted]) < whole.max() < 1000
    if unlike and (not settled or (dotted.sum() >= 5 and whole.max() >= 100)):
        raise InputError(
            f"{example}, beside {cells[int(whole.argmax())]!r}, could have a decimal point or a "
            f"thousands separator. {_SAY_WHICH}"
        )


def parse_columns(
    columns: Sequence[Sequence[str]],
    decimal: str | None,
    place: Callable[[int], str],
    semicolons: bool = False,
) -> tuple[Array, list[str]]:
    """Cells as floats, of shape (rows, columns), with NaN for what is not a number; and the marks.

    A column's decimal mark is the one that most of its cells prove, or else the one that the
    rest of the table proves. `1,234` with neither is refused, since it has two readings, and so is
    `1.013` beside `916`.
    """
    evidence = list(map(_evidence, columns))
    proven = {mark for proof, _ in evidence for mark in proof}
    parsed = []
    chosen = []
    unsure = ""
    for cells, (proof, doubtful) in zip(columns, evidence, strict=True):
        marks = {decimal} if decimal else set(proof) or proven
        if len(marks) != 1 and proof:  # the cells of the rarer spelling are reported as bad
            marks = {min(sorted(marks), key=lambda m: np.isnan(_parse(cells, m)).sum())}
        settled = len(marks) == 1
        if doubtful is not None and not decimal and not proof and marks != {","}:
            cell = f"{cells[doubtful]!r} at {place(doubtful)}"
            _refuse_if_ambiguous(cells, cell, settled, "," in cells[doubtful])
            if semicolons and not settled and len(columns) > 1:
                unsure = unsure or cell
        mark = min(marks) if settled else "."
        chosen.append(mark)
        parsed.append(_parse(cells, mark))
    if unsure:
        warn(f"{unsure} was read with a decimal point. If it marks thousands, give --decimal ,")
    return np.column_stack(parsed), chosen

"""How people and programs write that a value is missing."""

import re

import numpy as np

from headwater.core.arrays import Array

_MARK = re.compile(
    r"""
      | n/?a | n\.a\.? | nat | null | none | missing | [-+]?nan   # blank; R, pandas, SQL, Julia
      | <(?:na|missing|undefined)> | \\n                          # pandas, MATLAB, MySQL
      | \.[a-z_]? | \.\.\.?                                       # Stata, SAS, the World Bank
      | \#n/a | \#null!                                           # Excel, SPSS
      | -?1\.\#(?:ind|qnan)0* | -?nan\(ind\)                      # C on Windows
      | -{1,3} | [–—?*•:]                                         # Weka, Minitab, JMP, Eurostat
    """,
    re.IGNORECASE | re.VERBOSE,
)
_NINES = re.compile(r"-9|-?99+(?:\.9+)?")
_ROUND = re.compile(r"-[1-9]00+")
# With fewer different values, a column may be a list of settings such as -100, 0 and 1.
_FEWEST_LEVELS = 20


def is_missing(cell: str) -> bool:
    """Whether the text is blank, or a mark for a missing value such as NA or Stata's `.a`."""
    return _MARK.fullmatch(cell) is not None


def missing_code(values: Array) -> float | None:
    """The number, such as -999, that stands for a missing value in a column, if one does.

    A code is the column's lowest or highest value, and is either further from the others than they
    are from one another, or is the only negative value. It is spelled with nines, or is a round
    number such as -200. It must also be repeated, unless it is far off and has three nines or more.
    """
    known = values[np.isfinite(values)]
    for code in (known.min(), known.max()) if len(known) else ():
        nines = _NINES.fullmatch(f"{code:.10g}")
        if not (nines or _ROUND.fullmatch(f"{code:.10g}")):
            continue
        others = np.unique(known[known != code])
        repeated = np.count_nonzero(known == code) >= 3
        if len(others) < (2 if nines else _FEWEST_LEVELS) or len(known) < _FEWEST_LEVELS:
            continue
        far = np.abs(others - code).min() > np.ptp(others)
        only_negative = code < 0 <= others[0]
        if (repeated and (far or only_negative)) or (far and nines and abs(code) >= 999):
            return float(code)
    return None

"""Tell measurements from time, index, trigger and text columns, and say when that is a guess.

A measurement must keep its role however the rows are sorted, so order alone decides only where the
steps are as regular as a clock's.
"""

import re
from typing import NamedTuple

import numpy as np

from headwater.core.arrays import Array
from headwater.core.text import MISSING
from headwater.io._clock import CLOCK, even_step
from headwater.io._names import plain_name
from headwater.io._tables.numbers import is_censored, unit_after
from headwater.io.recording import Role

# All are matched against `plain_name`.
_STAMP_NAME = re.compile(r"\b(?:time ?stamps?|date|datetime|datum|utc|unix|posix|zeitstempel)\b")
_CLOCK_NAME = re.compile(
    r"(?:t|time|times|zeit|temps|tiempo|clock|elapsed(?: time)?)(?: \w{1,12})?"
)
_TIME_NAME = re.compile(
    r"\btime|times?\b|\b(?:zeit|temps|tiempo|clock|elapsed)\b"
    r"|^(?:t|s|secs?|seconds?|ms|millis|milliseconds?|minutes?|hours?)\b"
)
_IDENTIFIER_NAME = re.compile(
    r"ids?(?: .*)?|.* ids?|(?:[pus]|user|subj|subject|patient|participant|sample|record|row)id"
    r"|(?:subject|patient|participant|sample|record|row|case|serial|order|trial) (?:n[or]|num\w*)"
    r"|participant|patient|zip ?code|post(?:al)? ?code"
)
_LONG_CODE_NAME = re.compile(r"(?:serial|zip|phone|telephone|account|barcode)(?: n[or]| num\w*)?")
_ROW_NAME = re.compile(r"|unnamed.*|index|idx|row|key|no|nr")
_COUNTER_NAME = re.compile(r"|unnamed.*|(?:index|idx|row|samples?|frame|counter|n|no|nr)(?: .*)?")
_TRIGGER_NAME = re.compile(
    r"(?:trig|trigger|stim|stimulus|sti|status|marker|event|label|class|condition|target|flag"
    r"|trial|epoch|run|subject|segment|block|session|annotation)s?(?: .*|\d+)?"
)
_SURELY_TRIGGER = re.compile(r"(?:trig|trigger|ttl|marker)s?(?: .*|\d+)?")
_STATE_NAME = re.compile(r"\b(?:phase|stage|state|group|code|mode|task|cond|part|batch)s?\b")
_FEW_CODES = 16
_FEW_LABELS = 8


class Guess(NamedTuple):
    role: Role
    doubt: str = ""  # completes "Column 'x' ..."


def is_identifier(name: str | None) -> bool:
    return name is not None and bool(_IDENTIFIER_NAME.fullmatch(plain_name(name)))


def text_role(name: str | None, values: Array, cells: Array) -> Role | None:
    """None for a measurement with bad cells, which stays a signal so that they are reported."""
    words = [cell for cell in cells[np.isnan(values)] if cell.casefold() not in MISSING]
    numbers = values[~np.isnan(values)]
    if not words:
        return None if len(numbers) else "empty"
    if is_identifier(name):
        return "text"
    if len(numbers) >= len(words):
        return None
    if np.mean([bool(CLOCK.search(cell)) for cell in words[:200]]) >= 0.8:
        return "time"
    distinct = set(words[:5000])
    censored = {cell for cell in distinct if is_censored(cell)}
    units = [unit for cell in distinct if (unit := unit_after(cell))]
    measured = len(np.unique(numbers)) + len(censored) + len(units) * (len(set(units)) <= 3)
    codes = len(distinct) - len(censored) - len(units)  # such as ND or BDL
    below_limit = len(censored) == len(distinct) <= 2 and len(numbers) > 0
    return None if below_limit or (measured > _FEW_LABELS and codes <= 3) else "text"


def _is_unix_time(known: Array) -> bool:
    """Whether these could be seconds, or thousandths and so on, from 2001 to 2039."""
    low, high = np.quantile(known, [0.05, 0.95])
    return any(low / unit >= 1e9 and high / unit <= 2.2e9 for unit in (1, 1e3, 1e6, 1e9))


def _by_name(name: str, values: Array, known: Array, whole: bool, ordered: float) -> Guess | None:
    plain, distinct = plain_name(name), len(np.unique(known))
    if _STAMP_NAME.search(plain) or (_TIME_NAME.search(plain) and _is_unix_time(known)):
        return Guess("time")
    if whole and is_identifier(name) and not _TRIGGER_NAME.fullmatch(plain):
        return Guess("index")
    if whole and known.min() >= 1000 and _LONG_CODE_NAME.fullmatch(plain):
        return Guess("index")
    if whole and ordered >= 0.95 and _COUNTER_NAME.fullmatch(plain):
        return Guess("index")
    if whole and distinct == len(known) >= 10 and _ROW_NAME.fullmatch(plain):
        return Guess("index")
    if _SURELY_TRIGGER.fullmatch(plain):
        return Guess("trigger")
    # T is also a temperature, and a reaction time is a measurement that can be sorted.
    plainly = _CLOCK_NAME.fullmatch(plain) and not re.match(r"T\b", name)
    if ordered >= 0.75 and _TIME_NAME.search(plain) and (plainly or _is_steady(values)):
        return Guess("time")
    if (whole or distinct <= _FEW_CODES) and _TRIGGER_NAME.fullmatch(plain):
        return Guess("trigger")
    return None


def _is_steady(values: Array) -> bool:
    """Whether the steps are a clock's. Those of a sorted sample vary as much as their mean."""
    steps = np.diff(values[np.isfinite(values)])
    low, usual, high = np.quantile(steps, [0.15, 0.5, 0.85])
    steady = usual != 0 and high - low <= (0.6 if len(steps) >= 30 else 0.02) * abs(usual)
    return bool(steady and (steps * usual < 0).mean() <= 0.03) or even_step(values) is not None


def _by_order(name: str | None, values: Array, whole: bool, could_be_code: bool) -> Guess | None:
    """For a column that nearly always moves one way."""
    known = values[np.isfinite(values)]
    steps = np.diff(known)
    strict = max((steps > 0).mean(), (steps < 0).mean())
    if len(steps) >= 9 and _is_unix_time(known):
        return Guess("time")
    # Sorted levels of a dose repeat, as a rounded clock does, but they have a name.
    if len(steps) >= 9 and (name is None or strict >= 0.95) and _is_steady(values):
        role: Role = "index" if whole and abs(np.median(steps)) == 1 else "time"
        doubt = f"steps evenly, and was left out as {'an index' if role == 'index' else 'time'}"
        return Guess(role, doubt if name else "")
    if (
        len(steps) >= 50
        and (strict >= 0.95 or (name and could_be_code))
        and ((steps >= 0).all() or (steps <= 0).all())
    ):
        if name and len(np.unique(known)) <= _FEW_CODES and _STATE_NAME.search(plain_name(name)):
            return None
        return Guess("signal", "is sorted but steps unevenly, and was taken for a measurement")
    return None


def number_role(name: str | None, values: Array, beside_continuous: bool) -> Guess:
    """`name` is None where the file has no header."""
    known = values[np.isfinite(values)]
    if not len(known):
        return Guess("empty")
    whole = bool((known == np.round(known)).all())
    steps = np.diff(known)
    up, down = sorted(((steps > 0).sum(), (steps < 0).sum()), reverse=True)
    ordered = 1 - down / len(steps) if up > 2 * down else 0.0
    if name is not None and (guess := _by_name(name, values, known, whole, ordered)):
        return guess
    if ordered >= 0.95 and (guess := _by_order(name, values, whole, whole and beside_continuous)):
        return guess
    if not (whole and beside_continuous and steps.any()):
        return Guess("signal")
    distinct = len(np.unique(known))
    if distinct == len(known) == np.ptp(known) + 1 >= 30:
        return Guess("index", "numbers the rows out of order, and was left out as an index")
    if (distinct <= _FEW_CODES and (steps != 0).mean() < 0.25) or (known == 0).mean() > 0.9:
        unsure = name and not _STATE_NAME.search(plain_name(name))
        return Guess("trigger", "seldom changes, and was left out as a trigger" if unsure else "")
    return Guess("signal")

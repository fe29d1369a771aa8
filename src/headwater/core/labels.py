"""Rows that have names, such as the words of a vocabulary."""

import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.text import printable

_FEWEST_SHARED = 10


def names_rows(labels: Sequence[str]) -> bool:
    """Whether they tell rows apart, as names do and classes do not."""
    return len(set(labels)) >= 0.5 * len(labels)


def is_counter(labels: Sequence[str]) -> bool:
    """Whether they only number the rows, from whatever start."""
    if not (len(labels) and re.fullmatch(r"\d{1,18}", labels[0])):
        return False
    return all(label == str(k) for k, label in enumerate(labels, int(labels[0])))


def by_row(held: Mapping[Any, object]) -> list[str] | None:
    """From a map of each label to its row, or of each row to its label."""
    rows = list(map(str, range(len(held))))
    for numbers, names in ((held.values(), held), (held, held.values())):
        labels = dict(zip(map(str, numbers), names, strict=True))
        if set(labels) == set(rows):
            return [str(labels[row]) for row in rows]
    return None


def index_of(
    table: object, kinds: Sequence[str] = ("string", "integer", "mixed")
) -> list[str] | None:
    """A DataFrame's index as text, if it holds names or whole numbers, or has several levels."""
    if not isinstance(table, pd.DataFrame | pd.Series) or table.index.inferred_type not in kinds:
        return None
    return [" ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in table.index]


def labels_of(table: Sized, given: Iterable[object] | None = None) -> list[str] | None:
    """Those given, or a DataFrame's index unless it only numbers the rows."""
    if given is None:
        index = index_of(table)
        return index if index and not is_counter(index) else None
    if isinstance(given, str):
        raise InputError(
            f"labels is the one text {given!r}, and must have one for each row. If that is a "
            f"column, pass X.set_index({given!r})."
        )
    labels = by_row(given) if isinstance(given, Mapping) else [str(label) for label in given]
    if labels is None:
        raise InputError("labels is a map, and must lead from each label to its row, from 0 on.")
    if len(labels) != len(table):
        raise InputError(
            f"There are {counted(len(labels), 'label')} for {counted(len(table), 'row')}. Give "
            "one for each row, in the same order."
        )
    return labels


def check_same_rows(named: Sequence[tuple[str, Sequence[str] | None]]) -> None:
    """Tables that are paired row by row must not name the same rows in different places."""
    labelled = [(origin, labels) for origin, labels in named if labels and names_rows(labels)]
    for (origin, first), (other, second) in combinations(labelled, 2):
        if 2 * len(set(first) & set(second)) < len(set(first)):
            continue
        odd = [k for k, (a, b) in enumerate(zip(first, second, strict=False)) if a != b]
        counters = is_counter(first) + is_counter(second)
        if odd and counters < 2:
            message = (
                f"The rows of {origin} and {other} are paired in order, but the names differ in "
                f"{counted(len(odd), 'pair')}: row {odd[0]} is {first[odd[0]]!r} in one and "
                f"{second[odd[0]]!r} in the other. Give both the same rows in the same order, or "
                "remove the names if they mean nothing."
            )
            if not counters:  # plain row numbers may have been given by default
                raise InputError(message)
            warn(message)


def aligned(
    first: Sequence[str] | None,
    second: Sequence[str] | None,
    insist: bool = False,
    identifiers: bool = False,
) -> tuple[tuple[Array, Array] | None, list[str]]:
    """The rows of each that share a label, or None if they stay in order; and notes on that.

    Numbers that count the rows may have been given by default, unless they are `identifiers`.
    """
    if first is None or second is None or list(first) == list(second):
        return None, []
    if not insist and (all if identifiers else any)(map(is_counter, (first, second))):
        note = (
            "The two have the same row numbers in different orders, and the rows were paired in "
            "their order. To pair them by number, sort both by it."
        )
        return None, [note] if set(first) == set(second) else []
    once, other_once = (pd.Series(side).drop_duplicates(keep=False) for side in (first, second))
    shared = pd.merge(once.reset_index(), other_once.reset_index(), on=0)
    if not insist and len(first) == len(second) and 2 * len(shared) < len(first):
        return None, [
            f"Only {len(shared):,} of the {len(first):,} labels are in both, so the rows were "
            "paired in their order and not by label."
        ]
    if len(shared) < _FEWEST_SHARED:
        raise InputError(
            f"The two have {counted(len(shared), 'label')} in common, and at least "
            f"{_FEWEST_SHARED} are needed. The first has {listing(map(repr, first[:3]))}, and the "
            f"second {listing(map(repr, second[:3]))}. Spell them alike."
        )
    note = (
        f"Rows were paired by label: {len(shared):,} of the first's {len(first):,} and the "
        f"second's {len(second):,}."
    )
    repeated = len(first) + len(second) - len(once) - len(other_once)
    if repeated:
        note += f" Left out for sharing a label with another row: {repeated:,}."
    return (shared["index_x"].to_numpy(), shared["index_y"].to_numpy()), [note]


def highest(values: Array, labels: Sequence[str], count: int) -> tuple[str, ...]:
    """The labels of the `count` highest values, highest first."""
    return tuple(labels[k] for k in pd.Series(values).nlargest(count).index)


def brief(labels: Sequence[str], width: int = 72) -> str:
    """As many as fit on a line, each cut short. A blank one is quoted."""
    words = [" ".join(label.split()) or repr(label) for label in labels]
    words = [word if len(word) <= 32 else f"{word[:31]}…" for word in words]
    ends = np.cumsum([len(word) + 2 for word in words])
    return printable(", ".join(words[: max(int((ends <= width + 2).sum()), 1)]))

"""Bayesian networks in the BIF format."""

import math
import re
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from headwater.causal._scm.finite import MAX_STATES
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.syntax import KEYWORDS
from headwater.causal._scm.tables import Table
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, suggestion, warn

T = TypeVar("T")

_MOST_PARENTS = 29
_BLANK = re.compile(r"(?:\s+|//[^\n]*|/\*.*?(?:\*/|\Z))*+", re.DOTALL)
_TOKEN = re.compile(r'"[^"\n]*"|[^\s{}()\[\];,|"]+|.?')
# Binning leaves states such as (0_20], [0, 20) and low(1) without quotes.
_STATE = re.compile(r'(?:[^\s{}()\[\];,|"]++|[(\[][^{}()\[\];"\n]*+[)\]])++')
_MARKS = set('{}()[];,|"')
_QUOTE = " Put a state in double quotes if it holds spaces or punctuation."


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at, self.start, self.entries = text, 0, 0, 0
        self.states: dict[str, dict[str, int]] = {}
        self.tables: dict[str, tuple[list[str], Array]] = {}

    def fail(self, message: str) -> InputError:
        line = self.text.count("\n", 0, self.start) + 1
        return InputError(f"line {line}: {message}")

    def more(self) -> bool:
        self.at = _BLANK.match(self.text, self.at).end()  # type: ignore[union-attr]
        return self.at < len(self.text)

    def take(self, *expected: str, state: bool = False) -> str:
        token = ""
        if self.more():
            found = _STATE.match(self.text, self.at) if state else None
            token = (found or _TOKEN.match(self.text, self.at))[0]  # type: ignore[index]
            self.start, self.at = self.at, self.at + len(token)
        if not token or (expected and token not in expected):
            wanted = " or ".join(map(repr, expected)) or "more"
            raise self.fail(
                f"expected {wanted}, but found {repr(token[:30]) if token else 'the end'}."
            )
        return token

    def words(self, end: str, state: bool = False) -> list[str]:
        """Up to and past `end`; commas and bars between them are optional."""
        found = []
        while (token := self.take(state=state)) != end:
            if token not in _MARKS:
                found.append(token.strip('"'))
            elif token not in ",|":
                raise self.fail(f"expected {end!r}, but found {token!r}." + _QUOTE * state)
        return found

    def skip(self, end: str) -> None:
        while self.take() != end:
            continue

    def variable(self) -> None:
        key = self.take().strip('"')
        if key in self.states:
            raise self.fail(f"{key} is declared twice. Remove one.")
        self.take("{")
        while (word := self.take("type", "property", "}")) != "}":
            if word == "type":
                self.take("discrete"), self.take("[")
                size = self.words("]")
                self.take("{")
                states = self.words("}", state=True)
                if size != [str(len(states))]:
                    raise self.fail(
                        f"{key} lists {len(states)} states, not {listing(size)}.{_QUOTE}"
                    )
                self.states[key] = {state: k for k, state in enumerate(states)}
                if len(self.states[key]) < len(states):
                    raise self.fail(f"two states of {key} have the same name. Rename one.")
            self.skip(";")

    def numbers(self, count: int) -> Array:
        words = self.words(";")
        try:
            return np.array(words, dtype=np.float64).reshape(count)
        except ValueError:
            raise self.fail(
                f"expected {count} probabilities, but found {listing(words) or 'none'}."
            ) from None

    def find(self, key: str, known: Mapping[str, T], what: str) -> T:
        if key not in known:
            raise self.fail(f"{key!r} is not {what}." + suggestion(key, known))
        return known[key]

    def probability(self) -> None:
        self.take("(")
        key, *parents = self.words(")") or [""]
        shape = [len(self.find(n, self.states, "a declared variable")) for n in (*parents, key)]
        if key in self.tables:
            raise self.fail(f"{key} must have one table, and it has two. Remove one.")
        if len(parents) > _MOST_PARENTS:
            raise self.fail(
                f"{key} has {len(parents):,} parents and the limit is {_MOST_PARENTS}. Drop some."
            )
        self.entries += math.prod(shape)
        if self.entries > MAX_STATES:  # one `default` row can stand for any number of them
            raise self.fail(
                f"with that of {key} the tables have {self.entries:,} entries, and the limit is "
                f"{MAX_STATES:,}. Give it fewer parents or states."
            )
        table, default = np.full(shape, np.nan), None
        self.take("{")
        while (word := self.take("table", "default", "(", "property", "}")) != "}":
            if word == "table":  # the variable's own state varies slowest
                if not np.isnan(table).all():
                    raise self.fail(f"the probabilities of {key} are given twice.")
                table = np.moveaxis(self.numbers(table.size).reshape(shape[-1], *shape[:-1]), 0, -1)
            elif word == "default":
                default = self.numbers(shape[-1])
            elif word == "(":
                if len(states := self.words(")", state=True)) != len(parents):
                    raise self.fail(f"expected a state for each of {listing(parents)}.{_QUOTE}")
                row = tuple(
                    self.find(s, self.states[p], f"a state of {p}")
                    for s, p in zip(states, parents, strict=True)
                )
                if not np.isnan(table[row]).all():
                    raise self.fail(f"the row ({', '.join(states)}) of {key} is given twice.")
                table[row] = self.numbers(shape[-1])
            else:
                self.skip(";")
        if default is not None:
            table = np.where(np.isnan(table), default, table)
        if np.isnan(table).any():
            gap = (
                list(self.states[p])[k]
                for p, k in zip(parents, np.argwhere(np.isnan(table))[0], strict=False)
            )
            raise self.fail(f"the table of {key} lacks the row ({', '.join(gap)}). Add it.")
        self.tables[key] = parents, table


def _identifier(key: str) -> str:
    plain = re.sub(r"\W", "_", key)
    return f"_{plain}" if not plain or plain[0].isdigit() or plain in KEYWORDS else plain


def parse_bif(text: str) -> SEM:
    reader = _Reader(text)
    while reader.more():
        word = reader.take("network", "variable", "probability")
        reader.skip("}") if word == "network" else getattr(reader, word)()
    if missing := [key for key in reader.states if key not in reader.tables]:
        raise InputError(f"there is no table for {listing(missing)}. Add a probability block.")
    names = {key: _identifier(key) for key in reader.states}
    if len(set(names.values())) < len(names):
        raise InputError("two variables' names differ only in punctuation. Rename one.")
    if changed := [f"{old} to {new}" for old, new in names.items() if old != new]:
        warn(f"So that equations can use them, variables were renamed: {listing(changed)}.")
    tables = {key: reader.tables[key] for key in reader.states}
    return SEM(
        {
            names[k]: Table(t, [names[p] for p in ps], list(reader.states[k]))
            for k, (ps, t) in tables.items()
        }
    )

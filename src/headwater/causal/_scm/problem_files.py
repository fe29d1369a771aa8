"""Models and problems as files: TOML, set out in docs/problem-format.md, and BIF for networks."""

import math
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tomli_w

from headwater.causal._scm import syntax
from headwater.causal._scm.distributions import Table
from headwater.causal._scm.finite import MAX_STATES
from headwater.causal._scm.refusals import check_known, check_limit
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.structure import Names
from headwater.causal._scm.transformation import Transformation
from headwater.core.arrays import Array
from headwater.core.errors import InputError, inside, listing, warn
from headwater.core.result import Plain
from headwater.core.storage.atomic import staged_file
from headwater.core.text import read_as_text
from headwater.core.validation import check_choice

VERSION = 1
MAX_BYTES = 32 * 2**20
_MODEL_KEYS = ("interventions", "ranges", "noise", "definitions", "equations", "tables")
_TABLE_KEYS = ("parents", "states", "probabilities", "role")
_ROLES = {"variable": "equations", "definition": "definitions", "noise": "noise"}
# The TOML parser's time grows with the square of a key's parts. The format needs only four.
_MOST_PARTS = 16
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_PART}\.){{{_MOST_PARTS},}}+{_PART}[=\]]", re.MULTILINE)

_MOST_PARENTS = 29  # with two states each, more would pass the limit on a table's size anyway
_BLANK = r"(?:\s+|//[^\n]*|/\*.*?(?:\*/|\Z))*+"  # space and comments
_WORD = r'"[^"\n]*"|[^\s{}()\[\];,|"]+|.?'  # or else one mark, or nothing at the end
# Binning leaves states such as (0_20], [0, 20) and low(1) without quotes.
_STATE = r'(?:[^\s{}()\[\];,|"]++|[(\[][^{}()\[\];"\n]*+[)\]])++'
_BIF_WORD = re.compile(f"{_BLANK}({_WORD})", re.DOTALL)
_BIF_STATE = re.compile(f"{_BLANK}({_STATE}|{_WORD})", re.DOTALL)
_QUOTE = " Put a state in double quotes if it holds spaces or punctuation."

Document = Plain
PathLike = str | os.PathLike[str]


def _read_text(path: Path) -> str:
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise InputError(
            f"{path} has {size / 2**20:.0f} MiB and the limit is {MAX_BYTES // 2**20}. Build so "
            "large a model in Python, with SEM.linear."
        )
    decoded = read_as_text(path.read_bytes())
    if decoded is None:
        raise InputError(f"{path} is not text. Check that it is the right file.")
    return decoded.text


class _BifReader:
    """A Bayesian network, read block by block into `states` and `tables`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.end = 0  # of the last token
        self.entries = 0  # of all the tables
        self.states: dict[str, dict[str, int]] = {}
        self.tables: dict[str, tuple[list[str], Array]] = {}

    def __str__(self) -> str:
        """The place, for a message."""
        line = self.text.count("\n", 0, self.end) + 1
        return f"line {line}"

    def take(self, *expected: str, pattern: re.Pattern[str] = _BIF_WORD) -> str:
        """The next token, which must be one of those expected, or else anything but the end."""
        match = next(pattern.finditer(self.text, self.end))
        token = match[1]
        self.end = match.end()
        if not (token in expected if expected else token):
            wanted = " or ".join(map(repr, filter(None, expected))) or "more"
            raise InputError(
                f"expected {wanted}, but found {repr(token[:30]) if token else 'the end'}."
            )
        return token

    def words(self, end: str, pattern: re.Pattern[str] = _BIF_WORD) -> list[str]:
        """Up to and past `end`; commas and bars between them are optional."""
        words = []
        for token in iter(lambda: self.take(pattern=pattern), end):
            if token in set('{}()[];"'):
                hint = _QUOTE if pattern is _BIF_STATE else ""
                raise InputError(f"expected {end!r}, but found {token!r}.{hint}")
            if token not in (",", "|"):
                words.append(token.strip('"'))
        return words

    def skip(self, end: str) -> None:
        while self.take() != end:
            continue

    def variable(self) -> None:
        key = self.take().strip('"')
        if key in self.states:
            raise InputError(f"{key} is declared twice. Remove one.")
        self.take("{")
        while (word := self.take("type", "property", "}")) != "}":
            if word == "type":
                self.take("discrete")
                self.take("[")
                size = listing(self.words("]"))
                self.take("{")
                states = self.words("}", _BIF_STATE)
                self.states[key] = {state: k for k, state in enumerate(states)}
                if not size == str(len(states)) == str(len(self.states[key])):
                    raise InputError(
                        f"{key} needs {size} different states, and has {listing(states)}.{_QUOTE}"
                    )
            self.skip(";")

    def fill(self, cells: Array, what: str) -> None:
        """Read a probability for each of these cells, which must not have one yet."""
        words = self.words(";")
        if not np.isnan(cells).all():
            raise InputError(f"{what} is given twice.")
        try:
            cells[...] = np.reshape(words, cells.shape)
        except ValueError:
            raise InputError(
                f"expected {cells.size} probabilities, but found {listing(words) or 'none'}."
            ) from None

    def row(self, parents: list[str]) -> Iterator[int]:
        """The position of each state in `(yes, no)`."""
        states = self.words(")", _BIF_STATE)
        if len(states) != len(parents):
            raise InputError(f"expected a state for each of {listing(parents)}.{_QUOTE}")
        for parent, state in zip(parents, states, strict=True):
            check_known([state], self.states[parent], f"{parent} has no state")
            yield self.states[parent][state]

    def probability(self) -> None:
        self.take("(")
        key, *parents = names = self.words(")") or [""]
        check_known(names, self.states, "no variable is declared as")
        shape = [len(self.states[name]) for name in (*parents, key)]
        self.entries += math.prod(shape)  # one `default` row can stand for any number of them
        if key in self.tables:
            raise InputError(f"{key} must have one table, and it has two. Remove one.")
        fix = "Give it fewer parents or states."
        check_limit(f"{key} has", len(parents), "parents", _MOST_PARENTS, fix)
        check_limit(f"with {key} the tables have", self.entries, "entries", MAX_STATES, fix)
        table = np.full(shape, np.nan)
        default = np.full(shape[-1], np.nan)
        self.take("{")
        while (word := self.take("table", "default", "(", "property", "}")) != "}":
            if word == "table":  # the variable's own state varies slowest
                self.fill(np.moveaxis(table, -1, 0), f"the table of {key}")
            elif word == "default":
                self.fill(default, f"the default of {key}")
            elif word == "(":
                self.fill(table[*self.row(parents)], f"this row of {key}")
            else:
                self.skip(";")
        table = np.where(np.isnan(table), default, table)
        for cell in np.argwhere(np.isnan(table)):
            states = [list(self.states[p])[k] for p, k in zip(parents, cell, strict=False)]
            raise InputError(f"the table of {key} lacks the row ({', '.join(states)}). Add it.")
        self.tables[key] = parents, table

    def model(self) -> SEM:
        with inside(self):
            while word := self.take("network", "variable", "probability", ""):
                if word == "network":
                    self.skip("}")
                else:
                    getattr(self, word)()
        names = {}
        for key in self.states:
            if key not in self.tables:
                raise InputError(f"there is no table for {key}. Add a probability block.")
            plain = re.sub(r"\W", "_", key)
            names[key] = plain if syntax.is_name(plain) else f"_{plain}"
        if len(set(names.values())) < len(names):
            raise InputError("two variables' names differ only in punctuation. Rename one.")
        if changed := [f"{old} to {new}" for old, new in names.items() if old != new]:
            warn(f"So that equations can use them, variables were renamed: {listing(changed)}.")
        equations = {}
        for key, states in self.states.items():
            parents, table = self.tables[key]
            equations[names[key]] = Table(table, [names[p] for p in parents], list(states))
        return SEM(equations)


def _section(value: object, place: str, keys: Names = (), required: Names = ()) -> Document:
    """A copy of a TOML table that may hold only `keys`, if any are given."""
    if not isinstance(value, dict):
        raise InputError(f"{place} must be a table, under a [heading] of its own.")
    if keys:
        check_known(value, keys, f"{place} has the unknown key")
    if missing := [key for key in required if key not in value]:
        raise InputError(f"{place} lacks {listing(missing)}. Add that.")
    return dict(value)


def _document(path: Path) -> Document:
    text = _read_text(path).replace("\u00a0", " ")  # as pasted from a web page
    if _LONG_KEY.search(text):
        raise InputError(f"{path} has a key of over {_MOST_PARTS} dotted parts. Shorten it.")
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise InputError(
            f"{path} has brackets nested hundreds deep. Remove the extra ones, or close them."
        ) from None
    except ValueError as error:
        message = str(error)
        twice = re.search("overwrite|twice", message)
        hint = "It is given twice: remove one" if twice else 'Expressions need straight "quotes"'
        for number in re.findall(r"at line (\d+)", message):
            line = text.split("\n")[int(number) - 1].strip()
            message += f", in {line[:80]!r}. {hint}"
        raise InputError(f"{path} is not valid TOML: {message}.") from None
    version = document.pop("version", 1)
    if version != VERSION or version is True:
        raise InputError(
            f"{path} has format version {version!r}, and this Headwater reads version {VERSION}. "
            "If the file is newer, upgrade Headwater."
        )
    return document


def _model(document: Document, title: str) -> SEM:
    given = _section(document[title], f"[{title}]", _MODEL_KEYS)
    parts = {key: _section(given.get(key, {}), f"[{title}.{key}]") for key in _MODEL_KEYS[1:]}
    for key, entry in parts.pop("tables").items():
        place = f"[{title}.tables.{key}]"
        fields = _section(entry, place, _TABLE_KEYS, ["probabilities"])
        role = check_choice(f"The role of {place}", fields.pop("role", "variable"), list(_ROLES))
        if key in parts[_ROLES[role]]:
            raise InputError(f"{place}: {key} has both a table and an expression. Remove one.")
        parts[_ROLES[role]][key] = Table(**fields)
    with inside("In the model" if title == "model" else f"In the {title} model"):
        return SEM(interventions=given.get("interventions", ["do()"]), **parts)


def read_problem(path: PathLike) -> Transformation:
    """Read a problem file.

    Parameters
    ----------
    path : str or path
        TOML with [micro], [macro], [tau] and optionally [omega].

    Returns
    -------
    Transformation
    """
    document = _document(Path(path))
    with inside(path):
        if list(document) == ["model"]:
            raise InputError(
                "the file holds one [model], and a problem needs [micro], [macro] and [tau]. "
                "Rename it [micro] and add the others, or let `headwater coarsen` look for them."
            )
        keys = "micro", "macro", "tau", "omega"
        _section(document, "the file", keys, keys[:3])
        maps = [_section(document[key], f"[{key}]") for key in keys[2:] if key in document]
        return Transformation(_model(document, "micro"), _model(document, "macro"), *maps)


def read_model(path: PathLike) -> SEM:
    """Read one model.

    Parameters
    ----------
    path : str or path
        A Bayesian network if the name ends in .bif, and otherwise TOML with [model].

    Returns
    -------
    SEM
    """
    path = Path(path)
    if path.suffix.lower() == ".bif":
        reader = _BifReader(_read_text(path))
        with inside(path):
            return reader.model()
    document = _document(path)
    with inside(path):
        return _model(_section(document, "the file", ["model"], ["model"]), "model")


def _texts(nodes: syntax.Nodes) -> dict[str, str]:
    texts = {}
    for key, node in nodes.items():
        if any(part.op == "python" for part in syntax.walk(node)):
            raise InputError(
                f"{key} is a Python function, which a file cannot hold. Write it as text."
            )
        if node.op != "table":
            texts[key] = syntax.show(node)
            syntax.parse(texts[key], f"Written out, {key}")  # no file is to be unreadable
    return texts


def _model_document(model: SEM) -> Document:
    ranges = {}
    for family in model._allowed:
        syntax.parse_do(model._text(family), "Written out, an intervention")
        for key, (low, high) in family.named_bounds.items():
            if key in model._equations:
                raise InputError(f"{key} names both a variable and a parameter. Rename one.")
            if ends := {end: x for end, x in (("min", low), ("max", high)) if math.isfinite(x)}:
                ranges[key] = ends
    tables = {
        key: {
            "probabilities": node.value.probabilities.tolist(),
            "parents": syntax.names_in(node),
            "states": node.value.states,
            **({} if role == "variable" else {"role": role}),
        }
        for role, section in _ROLES.items()
        for key, node in model._source[section].items()
        if node.op == "table"
    }
    sections = {section: _texts(nodes) for section, nodes in model._source.items()}
    whole = {"interventions": model.interventions, "ranges": ranges, **sections, "tables": tables}
    return {key: value for key, value in whole.items() if value}


def write(item: SEM | Transformation, path: PathLike) -> None:
    """Write a model for `read_model`, or a transformation for `read_problem`, as TOML.

    Parameters
    ----------
    item : SEM or Transformation
        Its equations must be text or tables, not Python functions.
    path : str or path
        A file that exists is replaced.
    """
    document: Document = {"version": VERSION}
    if isinstance(item, SEM):
        document["model"] = _model_document(item)
    elif isinstance(item, Transformation):
        document["micro"] = _model_document(item.micro)
        document["macro"] = _model_document(item.macro)
        document["tau"] = _texts(item._tau)
        if item.omega:
            document["omega"] = item.omega
    else:
        raise InputError(
            f"write(item, path) takes an SEM or a Transformation, not a {type(item).__name__}."
        )
    if Path(path).suffix.lower() == ".bif":
        raise InputError("Models are written as TOML, so the name should end in .toml, not .bif.")
    with staged_file(Path(path)) as stage:
        stage.write_text(tomli_w.dumps(document), encoding="utf-8")

"""Models and problems as files: TOML, set out in docs/problem-format.md, and BIF for networks."""

import math
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from headwater.causal._scm import syntax
from headwater.causal._scm.distributions import Table
from headwater.causal._scm.finite import MAX_STATES
from headwater.causal._scm.refusals import check_known, inside
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.structure import Names
from headwater.causal._scm.transformation import Transformation
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, suggestion, warn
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
_BIF_BLANK = re.compile(r"(?:\s+|//[^\n]*|/\*.*?(?:\*/|\Z))*+", re.DOTALL)
_BIF_TOKEN = re.compile(r'"[^"\n]*"|[^\s{}()\[\];,|"]+|.?')
# Binning leaves states such as (0_20], [0, 20) and low(1) without quotes.
_BIF_STATE = re.compile(r'(?:[^\s{}()\[\];,|"]++|[(\[][^{}()\[\];"\n]*+[)\]])++')
_QUOTE = " Put a state in double quotes if it holds spaces or punctuation."

Document = dict[str, Any]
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
        self.start = self.end = self.entries = 0  # of the last token; and of all the tables
        self.states: dict[str, dict[str, int]] = {}
        self.tables: dict[str, tuple[list[str], Array]] = {}

    def fail(self, message: str) -> InputError:
        line = self.text.count("\n", 0, self.start) + 1
        return InputError(f"line {line}: {message}")

    def match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.end)
        token = match[0] if match else ""
        self.start = self.end
        self.end += len(token)
        return token

    def take(self, *expected: str, state: bool = False) -> str:
        """The next token, which is empty at the end."""
        self.match(_BIF_BLANK)
        token = (state and self.match(_BIF_STATE)) or self.match(_BIF_TOKEN)
        if token not in (expected or [token or None]):
            wanted = " or ".join(map(repr, filter(None, expected))) or "more"
            raise self.fail(
                f"expected {wanted}, but found {repr(token[:30]) if token else 'the end'}."
            )
        return token

    def words(self, end: str, state: bool = False) -> list[str]:
        """Up to and past `end`; commas and bars between them are optional."""
        words = []
        while (token := self.take(state=state)) != end:
            if token in set('{}()[];"'):
                raise self.fail(f"expected {end!r}, but found {token!r}.{_QUOTE if state else ''}")
            if token not in (",", "|"):
                words.append(token.strip('"'))
        return words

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
                self.take("discrete")
                self.take("[")
                size = listing(self.words("]"))
                self.take("{")
                states = self.words("}", state=True)
                if size != str(len(states)):
                    raise self.fail(f"{key} lists {len(states)} states, not {size}.{_QUOTE}")
                self.states[key] = {state: k for k, state in enumerate(states)}
                if len(self.states[key]) < len(states):
                    raise self.fail(f"two states of {key} have the same name. Rename one.")
            self.skip(";")

    def fill(self, cells: Array, what: str) -> None:
        """Read a probability for each of these cells, which must not have one yet."""
        words = self.words(";")
        if not np.isnan(cells).all():
            raise self.fail(f"{what} is given twice.")
        try:
            cells[...] = np.array(words, np.float64).reshape(cells.shape)
        except ValueError:
            raise self.fail(
                f"expected {cells.size} probabilities, but found {listing(words) or 'none'}."
            ) from None

    def check_known(self, key: str, known: Names, what: str) -> str:
        if key not in known:
            raise self.fail(f"{key!r} is not {what}." + suggestion(key, known))
        return key

    def probability(self) -> None:
        self.take("(")
        key, *parents = (
            self.check_known(word, self.states, "a declared variable")
            for word in self.words(")") or [""]
        )
        shape = [len(self.states[name]) for name in (*parents, key)]
        self.entries += math.prod(shape)  # one `default` row can stand for any number of them
        if key in self.tables:
            raise self.fail(f"{key} must have one table, and it has two. Remove one.")
        if self.entries > MAX_STATES or len(parents) > _MOST_PARENTS:
            raise self.fail(
                f"{key} has {len(parents):,} parents, and with it the tables have {self.entries:,} "
                f"entries. The limits are {_MOST_PARENTS} and {MAX_STATES:,}. Give it fewer "
                "parents or states."
            )
        table = np.full(shape, np.nan)
        default = np.full(shape[-1], np.nan)
        self.take("{")
        while (word := self.take("table", "default", "(", "property", "}")) != "}":
            if word == "table":  # the variable's own state varies slowest
                self.fill(np.moveaxis(table, -1, 0), f"the table of {key}")
            elif word == "default":
                self.fill(default, f"the default of {key}")
            elif word == "(":
                states = self.words(")", state=True)
                if len(states) != len(parents):
                    raise self.fail(f"expected a state for each of {listing(parents)}.{_QUOTE}")
                row = [
                    self.states[p][self.check_known(state, self.states[p], f"a state of {p}")]
                    for state, p in zip(states, parents, strict=True)
                ]
                self.fill(table[*row], f"the row ({', '.join(states)}) of {key}")
            else:
                self.skip(";")
        table = np.where(np.isnan(table), default, table)
        for cell in np.argwhere(np.isnan(table)):
            states = [list(self.states[p])[k] for p, k in zip(parents, cell, strict=False)]
            raise self.fail(f"the table of {key} lacks the row ({', '.join(states)}). Add it.")
        self.tables[key] = parents, table

    def model(self) -> SEM:
        while word := self.take("network", "variable", "probability", ""):
            if word == "network":
                self.skip("}")
            else:
                getattr(self, word)()
        if missing := [key for key in self.states if key not in self.tables]:
            raise InputError(f"there is no table for {listing(missing)}. Add a probability block.")
        names = {}
        for key in self.states:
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
            **vars(node.value),
            "probabilities": node.value.probabilities.tolist(),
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

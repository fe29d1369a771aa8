"""The problem file: TOML, versioned, and set out in docs/problem-format.md."""

import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from headwater.causal._scm import syntax
from headwater.causal._scm.interventions import do_text
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.syntax import Node
from headwater.causal._scm.tables import Table
from headwater.causal._scm.transformation import Transformation
from headwater.core.errors import InputError, listing, suggestion
from headwater.core.storage.atomic import staged_file
from headwater.core.text import read_as_text

VERSION = 1
MAX_BYTES = 32 * 2**20
_MODEL_KEYS = ("interventions", "ranges", "noise", "definitions", "equations", "tables")
_TABLE_KEYS = ("parents", "states", "probabilities", "role")
_ROLES = {"variable": "equations", "definition": "definitions", "noise": "noise"}
# The parser's time grows with the square of a key's parts. The format needs only four.
_MOST_PARTS = 16
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_PART}\.){{{_MOST_PARTS},}}+{_PART}[=\]]", re.MULTILINE)

PathLike = str | os.PathLike[str]


@contextmanager
def inside(place: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def read_source(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(
            f"{path} has {size / 2**20:.0f} MiB and the limit is {MAX_BYTES // 2**20}. Build so "
            "large a model in Python, with SEM.linear."
        )
    if (found := read_as_text(path.read_bytes())) is None:
        raise InputError(f"{path} is not text. Check that it is the right file.")
    return found.text


def _section(
    value: Any, place: str, keys: Collection[str] | None = None, required: Collection[str] = ()
) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place} must be a table, under a [heading] of its own.")
    for key in value if keys is not None else ():
        if keys is not None and key not in keys:
            raise InputError(
                f"{place} has the unknown key {key!r}."
                + (suggestion(key, keys) or f" Known are {listing(keys)}.")
            )
    if missing := [key for key in required if key not in value]:
        raise InputError(
            f"{place} lacks {listing(missing)}. Add {'it' if len(missing) == 1 else 'them'}."
        )
    return value


def _document(path: Path) -> dict[str, Any]:
    text = read_source(path).replace("\u00a0", " ")  # as pasted from a web page
    if _LONG_KEY.search(text):
        raise InputError(f"{path} has a key of over {_MOST_PARTS} dotted parts. Shorten it.")
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise InputError(
            f"{path} has brackets nested hundreds deep. Remove the extra ones, or close them."
        ) from None
    except ValueError as error:
        at = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1].strip()[:80] if at else ""
        twice = "overwrite" in str(error) or "twice" in str(error)
        hint = "It is given twice: remove one." if twice else 'Expressions need straight "quotes".'
        raise InputError(
            f"{path} is not valid TOML: {error}" + (f", in {line!r}. {hint}" if at else ".")
        ) from None
    if (version := document.pop("version", 1)) != VERSION or isinstance(version, bool):
        raise InputError(
            f"{path} has format version {version!r}, and this Headwater reads version {VERSION}. "
            "If the file is newer, upgrade Headwater."
        )
    return document


def _model(value: Any, title: str) -> SEM:
    given = _section(value, f"[{title}]", _MODEL_KEYS)
    parts = {key: dict(_section(given.get(key, {}), f"[{title}.{key}]")) for key in _MODEL_KEYS[1:]}
    for key, entry in parts["tables"].items():
        fields = dict(
            _section(entry, place := f"[{title}.tables.{key}]", _TABLE_KEYS, ["probabilities"])
        )
        if not isinstance(role := fields.pop("role", "variable"), str) or role not in _ROLES:
            raise InputError(f"{place} has the role {role!r}; it must be one of {listing(_ROLES)}.")
        if key in parts[_ROLES[role]]:
            raise InputError(f"{place}: {key} has both a table and an expression. Remove one.")
        parts[_ROLES[role]][key] = Table(**fields)
    with inside(f"In the {title} model" if title != "model" else "In the model"):
        interventions = given.get("interventions", ["do()"])
        return SEM(
            parts["equations"],
            parts["noise"],
            interventions,
            ranges=parts["ranges"],
            definitions=parts["definitions"],
        )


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
        _section(
            document, "the file", ("micro", "macro", "tau", "omega"), ("micro", "macro", "tau")
        )
        omega = _section(document["omega"], "[omega]") if "omega" in document else None
        models = _model(document["micro"], "micro"), _model(document["macro"], "macro")
        return Transformation(*models, _section(document["tau"], "[tau]"), omega)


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
    if Path(path).suffix.lower() == ".bif":
        from headwater.causal._scm.bif import parse_bif

        text = read_source(Path(path))
        with inside(path):
            return parse_bif(text)
    document = _document(Path(path))
    with inside(path):
        return _model(_section(document, "the file", ["model"], ["model"])["model"], "model")


def _texts(nodes: Mapping[str, Node]) -> dict[str, str]:
    for key, node in nodes.items():
        if any(part.op == "python" for part in syntax.walk(node)):
            raise InputError(
                f"{key} is a Python function, which a file cannot hold. Write it as text."
            )
    texts = {key: syntax.show(node) for key, node in nodes.items() if node.op != "table"}
    for key, text in texts.items():  # so that no file is written that cannot be read
        syntax.parse(text, f"Written out, {key}")
    return texts


def _model_document(model: SEM) -> dict[str, Any]:
    ranges: dict[str, Any] = {}
    for family in model._allowed:
        for key, ends in zip(family.parameters, family.bounds.tolist(), strict=True):
            if bounds := {
                end: x for end, x in zip(("min", "max"), ends, strict=True) if np.isfinite(x)
            }:
                ranges[key] = bounds
    tables = {
        key: {
            **({} if role == "variable" else {"role": role}),
            "parents": list(node.value.parents),
            "states": list(node.value.states),
            "probabilities": node.value.probabilities.tolist(),
        }
        for role, section in _ROLES.items()
        for key, node in model._source[section].items()
        if node.op == "table"
    }
    interventions = [do_text(family.expressions(), model._states) for family in model._allowed]
    for family, text in zip(model._allowed, interventions, strict=True):
        syntax.parse_do(text, "Written out, an intervention")
        if clash := [key for key in family.parameters if key in model._equations]:
            raise InputError(f"{clash[0]} names both a variable and a parameter. Rename one.")
    sections = {section: _texts(nodes) for section, nodes in model._source.items()}
    whole = {"interventions": interventions, "ranges": ranges, **sections, "tables": tables}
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
    document: dict[str, Any] = {"version": VERSION}
    if isinstance(item, SEM):
        document["model"] = _model_document(item)
    elif isinstance(item, Transformation):
        document |= {"micro": _model_document(item.micro), "macro": _model_document(item.macro)}
        document |= {"tau": _texts(item._tau)} | (
            {} if item.omega is None else {"omega": item.omega}
        )
    else:
        raise InputError(
            f"write(item, path) takes an SEM or a Transformation, not a {type(item).__name__}."
        )
    if Path(path).suffix.lower() == ".bif":
        raise InputError("Models are written as TOML, so the name should end in .toml, not .bif.")
    with staged_file(Path(path)) as stage:
        stage.write_text(tomli_w.dumps(document), encoding="utf-8")

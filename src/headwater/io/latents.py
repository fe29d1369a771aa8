"""Read what an encoder wrote: posteriors (means and spreads), or plain representations."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, suggestion
from headwater.io._binary.arrays import Held, loaded, npz_arrays
from headwater.io._binary.tensors import tensors_in
from headwater.io._label_columns import column_labels, label_column, row_names
from headwater.io._names import plain_name
from headwater.io._roles import is_identifier
from headwater.io.columns import choose_columns
from headwater.io.labels import read_labels
from headwater.io.options import ReadOptions
from headwater.io.reading import (
    WITH_VARIABLES,
    check_readable,
    ending,
    read_recording,
    unreadable,
)
from headwater.io.recording import Recording

SPREADS = ("logvar", "logstd", "std", "var", "cov")
# Matched against a name's lower-case letters and digits. "sigma" is missing on purpose: people
# use it for the standard deviation, the variance and the covariance alike.
_MEANINGS = {
    "mean": r"mean|mu|μ|loc",
    "logvar": r"l(?:og|n)(?:var|variance|sigma2|sigmasq)|lv",
    "logstd": r"l(?:og|n)(?:std|stddev|sd)",
    "std": r"std|stddev|stdev|sd|standarddeviation",
    "var": r"var|variance|sigma2|sigmasq",
    "cov": r"cov|covariance",
    "weights": r"weight",
}
_AROUND = r"(?:z|q|qz|latent|post|posterior|enc|encoder)?(?:{})s?z?"
_BY_NAME = (".npz", ".safetensors")
Content = Literal["codes", "factors", "samples"]


@dataclass(frozen=True)
class Posterior:
    arrays: dict[str, Array]  # the arguments of `Mixture`
    description: str
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Codes:
    values: Array
    names: list[str]
    notes: list[str]
    of_posterior: bool = False
    labels: list[str] | None = None
    identifier: str | None = None  # the heading of the labels, if they are a column of IDs


def _meaning(name: str) -> str | None:
    bare = plain_name(name).replace(" ", "")
    return next((m for m, p in _MEANINGS.items() if re.fullmatch(_AROUND.format(p), bare)), None)


def _is_spread(name: str) -> bool:
    """Whether it is some kind of spread, clear or not."""
    return _meaning(name) in SPREADS or bool(re.search("sigma|scale|σ", name, re.IGNORECASE))


def _named_arrays(path: Path) -> dict[str, Held]:
    check_readable(path)
    with unreadable(path):
        found: dict[str, Any] = npz_arrays(path) if ending(path) == ".npz" else tensors_in(path)
    numeric = {n: a for n, a in sorted(found.items()) if a is not None and a.dtype.kind in "biuf"}
    if not numeric:
        raise InputError(f"{path} holds no array of numbers (Python objects are never opened).")
    return numeric


def _column_groups(table: Recording) -> dict[str, list[int]]:
    """Columns such as mu_0, mu_1 and z0_logvar by their name without the number, in its order."""
    groups: dict[str, list[tuple[int, int]]] = {}
    for k, name in enumerate(table.names):
        parts = re.fullmatch(r"(.*?)([0-9]{1,9})(\D*)", name)
        stem, index = (parts[1] + parts[3], int(parts[2])) if parts else (name, 0)
        groups.setdefault(stem.replace("[]", "").strip("_ .-"), []).append((index, k))
    used = [
        sorted(i for i, _ in g) for n, g in groups.items() if _meaning(n) not in (None, "weights")
    ]
    if any(numbers != used[0] for numbers in used):
        raise InputError(
            f"The columns of means and of spreads in {table.paths[0]} are numbered differently. "
            "Give each dimension one of each, as in mean_0 and logvar_0."
        )
    return {name: [k for _, k in sorted(group)] for name, group in groups.items()}


def _only(names: list[str], what: str, option: str, path: Path, known: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    problem = f"{listing(map(repr, names))} could each be" if names else "no name clearly marks"
    raise InputError(
        f"In {path}, {problem} the {what}; it holds {listing(map(repr, known))}. {option}"
    )


def _choose(names: list[str], mean: str | None, spread: str | None, path: Path) -> dict[str, str]:
    """Which name holds each of the mixture's arguments."""
    kind, _, named = (spread or "").partition("=")
    if spread is not None and kind not in SPREADS:
        raise InputError(f"--spread is {spread!r}; it must begin with one of {listing(SPREADS)}.")
    for name in filter(None, (mean, named)):
        if name not in names:
            raise InputError(
                f"{path} has no {name!r}; it holds {listing(map(repr, names))}."
                + suggestion(name, names)
            )
    meanings = {name: _meaning(name) for name in names}
    means = [mean] if mean else [name for name in names if meanings[name] == "mean"]
    chosen = {"mean": _only(means, "means", "Name them with --mean NAME.", path, names)}
    others = [name for name in names if name != chosen["mean"] and meanings[name] != "weights"]
    spreads = [name for name in others if meanings[name] in ((kind,) if kind else SPREADS)]
    if kind:
        spreads = [named] if named else spreads or [n for n in others if meanings[n] is None]
    advice = (
        "Mixing up kinds of spread gives a wrong answer, so say which it is with --spread KIND or "
        f"--spread KIND=NAME, where KIND is one of {listing(SPREADS)}."
    )
    found = _only(spreads, "spreads and their kind", advice, path, names)
    chosen[kind or str(meanings[found])] = found
    if weights := [name for name in names if meanings[name] == "weights"]:
        chosen["weights"] = _only(weights, "weights", "Keep one.", path, names)
    return chosen


def read_posterior(
    path: Path,
    mean: str | None = None,
    spread: str | None = None,
    reading: ReadOptions | None = None,
) -> Posterior:
    """Means, spreads and any weights, from named arrays or from a table's numbered columns."""
    notes: list[str] = []
    if ending(path) in _BY_NAME:
        held = _named_arrays(path)
        chosen = _choose(names := list(held), mean, spread, path)
        arrays = {role: loaded(held[name]) for role, name in chosen.items()}
    else:
        table = read_recording([path], reading or ReadOptions(), guessing=False)
        if not table.named:
            raise InputError(
                f"{path} does not name its columns, so means cannot be told from spreads. Use a "
                "header such as mean_0,mean_1,logvar_0,logvar_1, or named arrays in a .npz file."
            )
        groups = _column_groups(table)
        chosen = _choose(names := list(groups), mean, spread, path)
        arrays = {role: table.values(groups[name]) for role, name in chosen.items()}
        if len({array.shape[1] for role, array in arrays.items() if role != "weights"}) > 1:
            raise InputError(f"{path} needs as many columns of spreads as of means.")
        if "weights" in arrays:
            arrays["weights"] = arrays["weights"].ravel()
        notes += table.notes
    if "logstd" in arrays:
        arrays["logvar"] = 2 * arrays.pop("logstd").astype(np.float64)
    if unused := [repr(name) for name in names if name not in chosen.values()]:
        notes.append(f"Not used: {listing(unused)}.")
    return Posterior(arrays, ", ".join(f"{role} from {n!r}" for role, n in chosen.items()), notes)


def _is_bookkeeping(table: Recording, k: int, content: Content) -> bool:
    """Grids of factors look like triggers and clocks, so only sure cases are left out."""
    role = table.roles[k]
    if role in ("time", "index"):
        return k in table.text or len(np.unique(table.data[:, k])) == len(table.data)
    unfit = {"codes": ("text", "trigger"), "samples": ("text",), "factors": ()}[content]
    return role in ("empty", "not chosen") or (role in unfit and table.named)


def _table_codes(
    path: Path, pick: str | None, reading: ReadOptions, content: Content, labels: str | None
) -> Codes:
    factors = content == "factors"
    variable = pick if ending(path) in WITH_VARIABLES else None
    table = read_recording([path], replace(reading, variable=variable), guessing=False)
    means = [k for k, name in enumerate(table.names) if _meaning(re.sub(r"\d", "", name)) == "mean"]
    spreads = any(_is_spread(re.sub(r"\d", "", name)) for name in table.names)
    of_posterior = bool(means) and spreads and pick is None
    if pick is not None and variable is None:
        columns = choose_columns(table, pick).having("signal")
    elif of_posterior:
        columns = means
    else:
        columns = [k for k in range(len(table.names)) if not _is_bookkeeping(table, k, content)]
    named = None if factors and labels is None else label_column(table, labels)
    columns, rows, identifier = [k for k in columns if k != named], None, None
    if named is not None:
        rows = column_labels(table, named)
    elif labels is not None:
        rows = read_labels(labels, len(table.data), table.names if table.named else ())
    elif (index := row_names(table)) and index[0] in table.names:
        k = table.names.index(index[0])
        if table.roles[k] == "index" and k not in columns:
            named, rows, identifier = k, index[1], index[0] if is_identifier(index[0]) else None
    worded = [k for k in columns if factors and table.roles[k] == "text"]
    values = np.empty((len(table.data), len(columns)))
    values[:, [k not in worded for k in columns]] = table.values(
        [k for k in columns if k not in worded]
    )
    for k in worded:
        values[:, columns.index(k)] = np.unique(table.text[k], return_inverse=True)[1]
    notes = list(table.notes)
    if unused := [repr(name) for k, name in enumerate(table.names) if k not in {*columns, named}]:
        notes.append(f"Not used from {path.name}: {listing(unused)}.")
    names = [table.names[k].removeprefix("column ") for k in columns]
    return Codes(values, names, notes, of_posterior, rows, identifier)


def read_codes(
    path: Path,
    pick: str | None,
    reading: ReadOptions,
    content: Content = "codes",
    labels: str | None = None,
) -> Codes:
    """A representation: the array or columns `pick`, a posterior's means, or all that there is."""
    if ending(path) not in _BY_NAME:
        return _table_codes(path, pick, reading, content, labels)
    held = _named_arrays(path)
    means = [name for name in held if _meaning(name) == "mean"]
    names = [name for name in held if name == pick] if pick else means or list(held)
    name = _only(
        names, pick or "representation", "Choose with --first or --second.", path, list(held)
    )
    values = np.atleast_1d(loaded(held[name]))
    values = values[:, None] if values.ndim == 1 else values
    notes = [f"Read {name!r} from {path.name}."] * (len(held) > 1)
    of_posterior = name in means and any(map(_is_spread, held))
    rows = None if labels is None else read_labels(labels, len(values))
    return Codes(values, [str(k) for k in range(values.shape[-1])], notes, of_posterior, rows)

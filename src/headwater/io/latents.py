"""Read what a model wrote: posteriors (means and spreads), representations, or samples."""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from headwater.core.arrays import Array
from headwater.core.errors import InputError, inside, listing, suggestion
from headwater.core.labels import aligned, is_counter
from headwater.core.text import plain_name
from headwater.core.validation import as_table
from headwater.io._arrays import Held, arrays_in, loaded
from headwater.io.columns import (
    choose_columns,
    column_labels,
    column_values,
    is_identifier,
    label_column,
    row_names,
)
from headwater.io.images import read_stack
from headwater.io.labels import read_labels
from headwater.io.options import ReadOptions
from headwater.io.reading import (
    WITH_VARIABLES,
    ending,
    read_recording,
)
from headwater.io.recording import Recording, Role
from headwater.measure import Mixture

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


@dataclass(frozen=True)
class Posterior:
    mixture: Mixture
    description: str
    notes: list[str]


@dataclass(frozen=True)
class Codes:
    values: Array
    names: list[str]
    notes: list[str]
    of_posterior: bool = False
    labels: list[str] | None = None
    identifier: str | None = None  # the heading of the labels, if they are a column of IDs

    def compared(self) -> Array | Mixture:
        """As `compare` takes them. It needs only a posterior's means."""
        return Mixture(self.values, std=1.0) if self.of_posterior else self.values

    def take(self, rows: Array) -> "Codes":
        labels = self.labels and [self.labels[k] for k in rows]
        return replace(self, values=self.values[rows], labels=labels)


def _meaning(name: str) -> str | None:
    bare = plain_name(name).replace(" ", "")
    return next((m for m, p in _MEANINGS.items() if re.fullmatch(_AROUND.format(p), bare)), None)


def _is_spread(name: str) -> bool:
    """Whether it is some kind of spread, clear or not."""
    return _meaning(name) in SPREADS or bool(re.search("sigma|scale|σ", name, re.IGNORECASE))


def _named_arrays(path: Path) -> dict[str, Held]:
    numeric = {n: a for n, a in sorted(arrays_in(path).items()) if a.dtype.kind in "biuf"}
    if not numeric:
        raise InputError(f"{path} holds no array of numbers (Python objects are never opened).")
    return numeric


def _column_groups(table: Recording) -> dict[str, list[int]]:
    """Columns such as mu_0, mu_1 and z0_logvar by their name without the number, in its order."""
    groups = defaultdict(list)
    for k, name in enumerate(table.names):
        parts = re.fullmatch(r"(.*?)([0-9]{1,9})(\D*)", name)
        stem, index = (parts[1] + parts[3], int(parts[2])) if parts else (name, 0)
        groups[stem.replace("[]", "").strip("_ .-")].append((index, k))
    used = [
        sorted(i for i, _ in g) for n, g in groups.items() if _meaning(n) not in (None, "weights")
    ]
    if any(numbers != used[0] for numbers in used):
        raise InputError(
            f"The columns of means and of spreads in {table.paths[0]} are numbered differently. "
            "Give each dimension one of each, as in mean_0 and logvar_0."
        )
    return {name: [k for _, k in sorted(group)] for name, group in groups.items()}


def _only(names: list[str], what: str, option: str, path: Path, known: Iterable[str]) -> str:
    if len(names) == 1:
        return names[0]
    problem = f"{listing(map(repr, names))} could each be" if names else "no name clearly marks"
    raise InputError(
        f"In {path}, {problem} the {what}; it holds {listing(map(repr, known))}. {option}"
    )


def _choose(
    names: Collection[str], mean: str | None, spread: str | None, path: Path
) -> dict[str, str]:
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
    name = _only(spreads, "spreads and their kind", advice, path, names)
    chosen[kind or str(meanings[name])] = name
    weights = [name for name in names if meanings[name] == "weights"]
    if weights:
        chosen["weights"] = _only(weights, "weights", "Keep one.", path, names)
    return chosen


def _unused(path: Path, names: Iterable[str], used: Container[str]) -> list[str]:
    left = [repr(name) for name in names if name not in used]
    return [f"Not used from {path.name}: {listing(left)}."] if left else []


def read_posterior(
    path: Path,
    mean: str | None = None,
    spread: str | None = None,
    reading: ReadOptions | None = None,
    may_be_single: bool = False,
) -> Posterior:
    """Means, spreads and any weights, from named arrays or from a table's numbered columns.

    With `may_be_single`, a vector of means is one Gaussian.
    """
    notes: list[str] = []
    if ending(path) in _BY_NAME:
        held = _named_arrays(path)
        names = list(held)
        chosen = _choose(names, mean, spread, path)
        arrays: dict[str, Any] = {role: loaded(held[name]) for role, name in chosen.items()}
    else:
        table = read_recording([path], reading or ReadOptions(), guessing=False)
        if not table.named:
            raise InputError(
                f"{path} does not name its columns, so means cannot be told from spreads. Use a "
                "header such as mean_0,mean_1,logvar_0,logvar_1, or named arrays in a .npz file."
            )
        groups = _column_groups(table)
        names = list(groups)
        chosen = _choose(names, mean, spread, path)
        arrays = {role: table.values(groups[name]) for role, name in chosen.items()}
        if len({array.shape[1] for role, array in arrays.items() if role != "weights"}) > 1:
            raise InputError(f"{path} needs as many columns of spreads as of means.")
        if "weights" in arrays:
            arrays["weights"] = arrays["weights"].ravel()
        notes += table.notes
    if "logstd" in arrays:
        arrays["logvar"] = 2 * arrays.pop("logstd").astype(np.float64)
    if may_be_single and arrays["mean"].ndim == 1:
        arrays["mean"] = arrays["mean"][None]
    description = ", ".join(f"{role} from {name!r}" for role, name in chosen.items())
    with inside(f"In {path} ({description})"):
        mixture = Mixture(**arrays)
    return Posterior(mixture, description, notes + _unused(path, names, chosen.values()))


def _is_bookkeeping(table: Recording, k: int, factors: bool) -> bool:
    """Grids of factors look like triggers and clocks, so only sure cases are left out."""
    role = table.roles[k]
    if role in ("time", "index"):
        return k in table.text or len(np.unique(table.data[:, k])) == len(table.data)
    is_class = role in ("text", "trigger") and table.named
    return role in ("empty", "not chosen") or (is_class and not factors)


def _picked_table(
    path: Path, pick: str | None, reading: ReadOptions
) -> tuple[Recording, list[int] | None]:
    """A table, and the columns that `pick` chooses; or the array or sheet that it chooses."""
    variable = pick if ending(path) in WITH_VARIABLES else None
    table = read_recording([path], replace(reading, variable=variable), guessing=False)
    if pick is None or variable is not None:
        return table, None
    return table, choose_columns(table, pick).having("signal")


def _table_codes(
    path: Path, pick: str | None, reading: ReadOptions, factors: bool, labels: str | None
) -> Codes:
    table, picked = _picked_table(path, pick, reading)
    stems = [re.sub(r"\d", "", name) for name in table.names]
    means = [k for k, stem in enumerate(stems) if _meaning(stem) == "mean"]
    of_posterior = bool(means) and any(map(_is_spread, stems)) and pick is None
    if picked is not None:
        columns = picked
    elif of_posterior:
        columns = means
    else:
        columns = [k for k in range(len(table.names)) if not _is_bookkeeping(table, k, factors)]
    named = None if factors and labels is None else label_column(table, labels)
    columns = [k for k in columns if k != named]
    rows = None
    identifier = None
    index = row_names(table)
    if named is not None:
        rows = column_labels(table, named)
    elif labels is not None:
        rows = read_labels(labels, len(table.data), table.names if table.named else ())
    elif index and index[0] in table.names:
        k = table.names.index(index[0])
        if table.roles[k] == "index" and k not in columns:
            named = k
            rows = index[1]
            identifier = index[0] if is_identifier(index[0]) else None
    if factors:
        table = replace(table, data=table.data.astype(float))
        for k in table.having("text"):
            table.data[:, k] = np.unique(table.text[k], return_inverse=True)[1]
    values = table.values(columns)
    used = {table.names[k] for k in (*columns, named) if k is not None}
    notes = [*table.notes, *_unused(path, table.names, used)]
    names = [table.names[k].removeprefix("column ") for k in columns]
    return Codes(values, names, notes, of_posterior, rows, identifier)


def read_codes(
    path: Path,
    pick: str | None,
    reading: ReadOptions,
    factors: bool = False,
    labels: str | None = None,
) -> Codes:
    """A representation: the array or columns `pick`, a posterior's means, or all that there is."""
    if ending(path) not in _BY_NAME:
        return _table_codes(path, pick, reading, factors, labels)
    held = _named_arrays(path)
    means = [name for name in held if _meaning(name) == "mean"]
    names = [name for name in held if name == pick] if pick else means or list(held)
    name = _only(names, pick or "representation", "Choose with --first or --second.", path, held)
    values = np.atleast_1d(loaded(held[name]))
    values = values[:, None] if values.ndim == 1 else values
    notes = [f"Read {name!r} from {path.name}."] if len(held) > 1 else []
    of_posterior = name in means and any(map(_is_spread, held))
    rows = None if labels is None else read_labels(labels, len(values))
    return Codes(values, [str(k) for k in range(values.shape[-1])], notes, of_posterior, rows)


def read_pair(
    paths: Sequence[Path],
    picks: Sequence[str | None],
    reading: ReadOptions,
    labels: Sequence[str],
    align: bool,
    factors: bool,
) -> tuple[Codes, Codes, list[str]]:
    """Two representations with their rows paired, and notes. The first holds any labels."""
    if len(labels) > 2:
        raise InputError(f"--labels is given {len(labels)} times. Give it once, or once a file.")
    a = read_codes(paths[0], picks[0], reading, False, labels[0] if labels else None)
    b = read_codes(paths[1], picks[1], reading, factors, labels[-1] if labels else None)
    for path, codes in zip(paths, (a, b), strict=True):
        as_table(str(path), codes.values, fewest=10)
    same_ids = a.identifier is not None and a.identifier == b.identifier
    shared, pairing = aligned(a.labels, b.labels if align else None, bool(labels), same_ids)
    if shared is not None:
        a = a.take(shared[0])
        b = b.take(shared[1])
    if len(a.values) != len(b.values):
        raise InputError(
            f"{paths[0]} has {len(a.values):,} rows and {paths[1]} has {len(b.values):,}. They "
            "must describe the same samples, in the same order or with labels."
        )
    names = a.labels or b.labels
    if names and is_counter(names) and not labels:
        names = None
    return replace(a, labels=names), b, [*a.notes, *b.notes, *pairing]


def _sample_frame(
    path: Path, pick: str | None, reading: ReadOptions
) -> tuple[pd.DataFrame, dict[str, Role], Sequence[str]]:
    """Every column that the user sees, text included; the roles of those not chosen; and notes."""
    stack = read_stack([path], replace(reading, variable=pick))
    if stack:
        return pd.DataFrame(stack.images.reshape(len(stack.images), -1)), {}, stack.notes
    if ending(path) in _BY_NAME:
        codes = read_codes(path, pick, reading)
        return pd.DataFrame(codes.values.reshape(len(codes.values), -1)), {}, codes.notes
    table, picked = _picked_table(path, pick, reading)
    columns = picked or [k for k, role in enumerate(table.roles) if role != "empty"]
    dates = set(table.having("time")) & set(table.text)
    cells = [table.text[k] if k in dates else column_values(table, k) for k in columns]
    frame = pd.DataFrame(dict(enumerate(cells)))
    if not table.named:
        return frame, {}, table.notes
    roles = {} if picked else dict(zip(table.names, table.roles, strict=True))
    return frame.set_axis([table.names[k] for k in columns], axis=1), roles, table.notes


def read_samples(
    paths: Sequence[Path], picks: Sequence[str | None], reading: ReadOptions
) -> tuple[list[pd.DataFrame], list[str]]:
    """Each file's rows, and notes.

    A column that numbers the rows of one file is left out of all. A clock is left out only if it
    runs forward in all, since otherwise it holds times that the generator had to learn.
    """
    files = [_sample_frame(path, pick, reading) for path, pick in zip(paths, picks, strict=False)]
    uses = defaultdict(set)
    for frame, roles, _ in files:
        for name, column in frame.items():
            runs_forward = name in roles and column.is_unique and column.is_monotonic_increasing
            is_index = roles.get(name) == "index" and column.is_unique
            uses[name].add(roles[name] if runs_forward or is_index else "signal")
    left_out = [name for name, use in uses.items() if "index" in use or use == {"time"}]
    notes = [note for _, _, notes_on_file in files for note in notes_on_file]
    if left_out:
        notes.append(f"Left out, as row numbers or clocks: {listing(map(repr, left_out))}.")
    return [frame.drop(columns=left_out, errors="ignore") for frame, _, _ in files], notes

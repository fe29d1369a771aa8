"""Read an auxiliary variable as labels and real covariates, and say whether it varies enough."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd
from numpy.random import default_rng

from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError, counted, listing
from headwater.core.result import LimitCheck
from headwater.core.validation import Data, Observed, unwrapped
from headwater.separate.contract import Premise, State

MAX_LABELS = 1000
MAX_COLUMNS = 64
_ROWS_A_LABEL = 20  # with fewer, whole numbers are a covariate
_FARTHEST = 8.0  # standard deviations; a covariate is clipped there
_MOST_ROWS = 100_000  # on which variation is measured
_FAINT_ROWS = 200  # a difference in scale must show in so many rows a cell


@dataclass(frozen=True)
class Conditions:
    label: Array  # (rows,): a number from 0 for each combination of labels
    covariates: Array  # (rows, k), standardised

    def take(self, rows: Array) -> "Conditions":
        return Conditions(self.label[rows], self.covariates[rows])

    def batch(self, rows: Array | slice = slice(None)) -> Arrays:
        extra = {"covariates": self.covariates[rows].T} if self.covariates.shape[1] else {}
        return {"label": self.label[rows], **extra}


def auxiliary_table(u: Data, observed: Observed) -> pd.DataFrame:
    """`u` in the usable rows, as complete columns, of numbers where they can be."""
    rows = len(observed.values)
    if u is None:
        raise InputError(
            "This model requires y to be passed, but the target y is None: give the auxiliary "
            "variable u, a label or some covariates for each row, as in fit(X, u)."
        )
    if not isinstance(u, pd.DataFrame | pd.Series | pd.Categorical):
        u = np.asarray(unwrapped(u))
        if u.ndim not in (1, 2) or u.dtype.kind == "c":
            raise InputError(
                f"u has shape {u.shape} and type {u.dtype}, where labels or real numbers of "
                "shape (rows,) or (rows, columns) are needed."
            )
    table = pd.DataFrame(u).infer_objects()
    if len(table) != rows or not 1 <= table.shape[1] <= MAX_COLUMNS:
        raise InputError(
            f"u has {counted(len(table), 'row')} and {counted(table.shape[1], 'column')}. It needs "
            f"one row for each of the {rows:,} in X, and 1 to {MAX_COLUMNS} columns."
        )
    missing = (table.isna() | table.isin([np.inf, -np.inf])).to_numpy()
    if missing.any():
        row, column = np.argwhere(missing)[0]
        raise InputError(
            f"The auxiliary variable is missing or infinite (NaN or inf) at row {table.index[row]}"
            + (f", column {table.columns[column]!r}" if table.shape[1] > 1 else "")
            + ". Fill it in, or leave out that row."
        )
    return table if observed.usable is None else table[observed.usable]


def _numbers(column: pd.Series) -> Array | None:
    if column.dtype.kind in "mM":
        return column.astype("int64").to_numpy(np.float64)
    return column.to_numpy(np.float64) if column.dtype.kind in "biuf" else None


def _most_labels(rows: int) -> int:
    return min(MAX_LABELS, max(rows // _ROWS_A_LABEL, 4))


def _is_label(column: pd.Series) -> bool:
    values = _numbers(column)
    if values is None or column.dtype.kind == "b":
        return True
    most = _most_labels(len(values))
    return bool((values == np.round(values)).all()) and len(np.unique(values)) <= most


def _labels(table: pd.DataFrame, labelled: list[bool]) -> tuple[Array, list[str]]:
    """A code for each row, and each code's name, in which 1 and 1.0 are one label."""
    codes = np.zeros(len(table), np.int64)
    names = [""]
    for k in np.flatnonzero(labelled):
        column_codes, values = pd.factorize(table.iloc[:, k])
        words = [
            f"{float(v):.17g}" if isinstance(v, Real | np.bool_) else repr(str(v)) for v in values
        ]
        codes, pairs = pd.factorize(codes * len(words) + column_codes)
        names = [f"{names[p // len(words)]} {words[p % len(words)]}".strip() for p in pairs]
    return codes, names


@dataclass(frozen=True)
class Coding:
    """How an auxiliary variable was read, so that new values are read alike."""

    labelled: list[bool]  # for each column, whether it holds labels
    labels: list[str]
    centre: Array
    scale: Array

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Coding":
        if not (table.nunique() > 1).any():
            raise InputError(
                "The auxiliary variable is the same in every row, so it cannot tell sources "
                "apart. Give one that varies, or use a model that needs none."
            )
        labelled = [_is_label(column) for _, column in table.items()]
        if len(_labels(table, labelled)[1]) > _most_labels(len(table)):  # too many combinations
            labelled = [_numbers(column) is None for _, column in table.items()]
        labels = _labels(table, labelled)[1]
        if len(labels) > MAX_LABELS or (len(labels) > 4 and len(labels) * 5 > len(table)):
            raise InputError(
                f"The auxiliary variable has {len(labels):,} different labels in {len(table):,} "
                f"rows. The limit is {MAX_LABELS:,}, with 5 rows a label on average. Merge labels, "
                "or give a quantity as numbers rather than text."
            )
        values = cls._covariates(table, labelled)
        scale = values.std(axis=0)
        return cls(labelled, sorted(labels), values.mean(axis=0), np.where(scale > 0, scale, 1.0))

    @staticmethod
    def _covariates(table: pd.DataFrame, labelled: list[bool]) -> Array:
        columns = [_numbers(table.iloc[:, k]) for k, label in enumerate(labelled) if not label]
        if any(column is None for column in columns):
            raise InputError("u holds text where the model was fitted on numbers. Pass numbers.")
        return np.array(columns, np.float64).reshape(len(columns), len(table)).T

    def read(self, table: pd.DataFrame) -> Conditions:
        if table.shape[1] != len(self.labelled):
            raise InputError(
                f"u has {counted(table.shape[1], 'column')}, and the model was fitted on "
                f"{len(self.labelled)}. Pass the same ones."
            )
        codes, names = _labels(table, self.labelled)
        known = {name: k for k, name in enumerate(self.labels)}
        new = [name for name in names if name not in known]
        if new:
            raise InputError(
                f"The model never saw the label {listing(new, 4)}; it knows "
                f"{listing(self.labels)}. Score only rows with those; `transform` needs no label."
            )
        standard = (self._covariates(table, self.labelled) - self.centre) / self.scale
        label = np.array([known[name] for name in names])[codes]
        return Conditions(label, np.clip(standard, -_FARTHEST, _FARTHEST))


def check_saved_coding(state: State) -> None:
    labelled = state.value("_labelled", list)
    labels = state.value("_labels", list)
    if len(labels) > MAX_LABELS or len(labelled) > MAX_COLUMNS:
        raise InputError("it claims too many labels")


def _cells(given: Conditions, count: int) -> Array:
    """Rows with one label and similar covariates share a cell."""
    from sklearn.cluster import KMeans

    if not given.covariates.shape[1]:
        return given.label
    count = min(count, len(np.unique(given.covariates, axis=0)))
    near = KMeans(count, n_init=1, max_iter=10, random_state=0).fit_predict(given.covariates)
    return given.label * count + near


def variation_rank(sources: Array, given: Conditions, only_scales: bool = False) -> int:
    """In how many independent ways the sources' locations and scales differ between cells.

    Identifying d sources takes at least d (Hyvärinen and Morioka, 2016). Each statistic is in
    standard errors, so what chance gives is the edge of a random matrix's spectrum.
    With `only_scales`, faint differences do not count either, as a fit's own warping makes those.
    """
    rows = default_rng(0).permutation(len(sources))[:_MOST_ROWS]
    sources, given = sources[rows], given.take(rows)
    d = sources.shape[1]
    cells = _cells(given, max(min(4 * d + 4, len(rows) // 20), 2))
    _, cells, sizes = np.unique(cells, return_inverse=True, return_counts=True)

    def means(values: Array) -> Array:
        return np.column_stack([np.bincount(cells, column) / sizes for column in values.T])

    centres = means(sources)
    centred = sources - centres[cells]
    log_scales = np.log(means(np.abs(centred)) + 1e-12)
    precise = np.sqrt(np.minimum(sizes, _FAINT_ROWS) if only_scales else sizes)[:, None]
    scores = [log_scales / (np.abs(centred / np.exp(log_scales)[cells]).std(axis=0) + 1e-12)]
    if not only_scales:
        scores.append(centres / (centred.std(axis=0) + 1e-12))
    table = np.hstack([precise * (s - np.average(s, axis=0, weights=sizes)) for s in scores])
    chance = 1.5 * (np.sqrt(len(sizes)) + np.sqrt(2 * d))
    return min(int((np.linalg.svd(table, compute_uv=False) > chance).sum()), d)


def enough_variation(rank: int, d: int, what: str = "sources") -> Premise:
    return Premise(
        LimitCheck.at_least("variation rank", rank, d),
        f"The auxiliary variable varies too little: it changes the {what} in "
        f"{counted(rank, 'independent way')}, and identifying "
        f"{counted(d, 'source')} under nonlinear mixing takes {d}.",
        f"Use more conditions (at least {d + 1}, and better {2 * d + 1}) that affect the "
        "sources differently, or fit fewer components.",
    )

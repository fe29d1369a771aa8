"""How far a generator's samples are from the data, and what they miss, invent and copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import stats
from sklearn.metrics import euclidean_distances
from sklearn.neighbors import NearestNeighbors

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, silenced
from headwater.core.result import Notes, Result, Section
from headwater.core.validation import Data, RandomState, as_table, generator
from headwater.measure._estimate import Estimate
from headwater.measure._generators import NAMED
from headwater.measure._tables import as_frame, outlying_cells
from headwater.measure._two_sample import (
    Classified,
    MMDTest,
    Wasserstein,
    in_order_of,
    mmd,
    two_samples,
    wasserstein,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PAIRED = 2500  # rows of each sample, for the scores that compare every pair
_MOST_ROWS = 10_000  # of each sample, for the classifier
_SHUFFLES = 12  # of the two samples, which show what a perfect generator would score
_STRAYS = 0.004  # the share of a perfect generator's rows that may count against it
_CLOSENESS = (1e-6, 0.01, 0.03, 0.1, 0.3, 0.6)  # distances to the nearest row over the next's
_SIGNIFICANT = 0.01  # the level of the MMD test
_FALSE_ALARM = 1e-4  # the level of the tests for copies and categories, of which there are many
_MOST_CATEGORIES = 30  # of a column, that get an indicator each
_FEWEST_IN_CATEGORY = 5  # rows; rarer values, such as names and IDs, count as one category


@dataclass(frozen=True)
class Share:
    """A share of the rows, beside what a perfect generator would give.

    Attributes
    ----------
    value, expected : float
    flagged : bool
        Whether it is worse than expected by more than chance.
    rows : tuple of int
        The rows that count against it, from 0.
    """

    value: float
    expected: float
    flagged: bool
    rows: tuple[int, ...]


def _reached(squares: Array, real: Array, fake: Array, k: int) -> tuple[Array, Array]:
    """Which fake rows lie in some real row's ball of k neighbours, and which balls hold one."""
    rows = squares[real]
    radius = np.partition(rows[:, real], k, axis=1)[:, k, None]
    inside = rows[:, fake] <= radius + 1e-9
    return inside.any(axis=0), inside.any(axis=1)


def precision_and_recall(
    real: Array, fake: Array, most: int, rng: Generator
) -> tuple[Share, Share]:
    """The precision of Kynkäänniemi et al. (2019), and the coverage of Naeem et al. (2020).

    Both use the real rows' balls, since a few stray samples would have balls that cover anything.
    """
    chosen = [np.sort(rng.permutation(len(z))[:most]) for z in (real, fake)]
    n, m = map(len, chosen)
    squares = euclidean_distances(np.vstack([real[chosen[0]], fake[chosen[1]]]), squared=True)
    squares = squares.astype(np.float32)
    k = min(max(math.ceil(math.log(_STRAYS) / math.log(n / (n + m))), 5), n // 4)
    orders = [np.arange(n + m), *(rng.permutation(n + m) for _ in range(_SHUFFLES))]
    reached = [_reached(squares, np.sort(order[:n]), np.sort(order[n:]), k) for order in orders]

    def share(side: int) -> Share:
        value, *null = (float(each[side].mean()) for each in reached)
        # Misses come in clumps, which a few shuffles may not show.
        margin = 4 * np.std(null, ddof=1) + max(k / len(reached[0][side]), 0.005)
        rows = chosen[1 - side][~reached[0][side]]
        expected = float(np.mean(null))
        return Share(value, expected, bool(value < expected - margin), tuple(rows.tolist()))

    return share(0), share(1)


def _chance_of_a_match(training: Array, fake: Array) -> float:
    """Of any two distinct rows, from how often each column's values recur, as rounded ones do."""
    pooled = np.unique(np.vstack([training, fake]), axis=0)
    counts = (np.unique(column, return_counts=True)[1] for column in pooled.T)
    ties = np.array([n @ (n - 1) + 2 for n in counts]) / (len(pooled) * (len(pooled) - 1))
    return float(len(training) * len(fake) * ties.clip(0, 1).prod())


def copies(training: Array, fake: Array) -> Share:
    """The fake rows that are far nearer to one training row than to the next.

    The training rows, each left out in turn, show how often a fresh draw is that near.
    """
    distinct, which, counts = np.unique(training, axis=0, return_inverse=True, return_counts=True)
    if len(distinct) < 3:
        return Share(0.0, 0.0, False, ())
    index = NearestNeighbors(n_neighbors=2).fit(distinct)

    def closeness(points: Array, nearest: Array) -> Array:
        first, second = (np.linalg.norm(points - distinct[k], axis=1) for k in nearest.T)
        return first / np.maximum(second, 1e-300)

    theirs = closeness(fake, index.kneighbors(fake, return_distance=False))
    usual_closeness = closeness(distinct, index.kneighbors(return_distance=False))
    usual_closeness = np.where(counts > 1, 0.0, usual_closeness)[which.ravel()]
    # A sample that is repeated is no further evidence.
    once = np.unique(fake, axis=0, return_index=True)[1]
    shares = []
    rare = _chance_of_a_match(distinct, fake[once]) < _FALSE_ALARM
    for limit in _CLOSENESS:
        near = theirs <= limit
        usual = usual_closeness <= limit
        # A close pair of training rows counts twice, so they are worth half as many.
        table = [
            [near[once].sum(), (~near[once]).sum()],
            [-(-usual.sum() // 2), (~usual).sum() // 2],
        ]
        chance = stats.fisher_exact(table, alternative="greater").pvalue
        exact = limit == _CLOSENESS[0] and rare and near.any() and not usual.any()
        flagged = bool(exact or chance < _FALSE_ALARM)
        rows = tuple(np.flatnonzero(near).tolist())
        shares.append(Share(float(near.mean()), float(usual.mean()), flagged, rows))
    flagged_ones = [each for each in shares if each.flagged] or shares[:1]
    most = max(each.value - each.expected for each in flagged_ones)
    return next(e for e in flagged_ones if e.value - e.expected >= most - 0.1 * abs(most))


@dataclass(frozen=True)
class SampleComparison(Result):
    """The result of `compare_samples`.

    Attributes
    ----------
    findings : tuple of str
        Any of "copies", "misses", "invents" and "differs"; empty if none was found.
    meaning : tuple of str
        The same, in sentences.
    precision, recall, copied : Share
        Of the samples that lie among the data, of the data that have a sample near them, and of
        the samples that all but repeat a training row.
    mmd : MMDTest
    wasserstein : Wasserstein or None
        None without POT.
    bounds : dict
        Lower bounds on "js", "tv", "hellinger" and "kl", of the data from the samples.
    notes : tuple of str
    """

    findings: tuple[str, ...]
    meaning: tuple[str, ...]
    precision: Share
    recall: Share
    copied: Share
    mmd: MMDTest
    wasserstein: Wasserstein | None
    bounds: dict[str, Estimate]
    notes: Notes
    _tables: tuple[Array, Array] = field(repr=False, compare=False)

    @property
    def summary(self) -> str:
        """The sentences of `meaning`."""
        return " ".join(self.meaning)

    def sections(self) -> list[Section]:
        def draw(figure: "Figure") -> None:
            from headwater.plot.latent import draw_samples

            draw_samples(self, *self._tables, figure)

        shares = {"precision": self.precision, "recall": self.recall, "copied": self.copied}
        scores: list[Sequence[str]] = [
            (name, f"{share.value:.1%}; fresh data would give {share.expected:.1%}")
            for name, share in shares.items()
        ]
        scores += [result.summary.split(": ") for result in (self.mmd, self.wasserstein) if result]
        scores += [(NAMED[f].name, f"at least {b.interval[0]:.3f}") for f, b in self.bounds.items()]
        reading = (
            "Precision is the share of the samples that lie among the data, and recall the share "
            "of the data that have a sample near them."
        )
        return [Section("Scores", reading, [("score", "value"), *scores], draw, self.notes)]


def _or_unmatched(share: Share, scores: Array, others: Array, rows: Array) -> Share:
    """Irrelevant columns blind the neighbours, and not a classifier. If only it sees a gap, that.

    The gap holds the rows that it scores above nearly all of the other sample.
    """
    limit = np.quantile(others, 1 - _STRAYS, method="higher")
    alone = scores > limit
    strays = int((others > limit).sum())
    table = [[alone.sum(), (~alone).sum()], [strays, len(others) - strays]]
    if share.flagged or alone.mean() < 10 * _STRAYS or stats.fisher_exact(table).pvalue > 1e-5:
        return share
    return Share(float(1 - alone.mean()), 1 - _STRAYS, True, tuple(np.sort(rows[alone]).tolist()))


def _said(precision: Share, recall: Share, copied: Share, differs: bool) -> dict[str, str]:
    def rows(share: Share) -> str:
        return f"{listing(share.rows[:5])}, counting from 0"

    said = {}
    if copied.flagged:
        said["copies"] = (
            f"The generator copies: {counted(len(copied.rows), 'sample')} ({copied.value:.1%}) all "
            f"but repeat a training row, where fresh data would give {copied.expected:.1%}. The "
            f"other scores reward that. Among them are samples {rows(copied)}."
        )
    if recall.flagged:
        said["misses"] = (
            "The generator misses part of the data, as when it drops a mode: "
            f"{1 - recall.value:.1%} of the real rows have no sample near them, where "
            f"{1 - recall.expected:.1%} is usual. Among them are rows {rows(recall)}."
        )
    if precision.flagged:
        said["invents"] = (
            f"The generator invents: {1 - precision.value:.1%} of its samples lie away from the "
            f"data, where {1 - precision.expected:.1%} is usual. Among them are samples "
            f"{rows(precision)}."
        )
    if differs:
        said["differs"] = "A test tells the samples from the data, so their distributions differ."
    return said


class _Difference(NamedTuple):
    """A category that is more common in one sample than chance allows."""

    p_value: float
    text: str
    real_rows: list[int]
    fake_rows: list[int]


def _differences(column: pd.Series) -> list[_Difference]:
    """By Fisher's exact test of each category of a column of text, with Bonferroni's correction."""
    real = column["real"]
    fake = column["fake"]
    counts = pd.concat([real.value_counts(), fake.value_counts()], axis=1).fillna(0)
    in_real, in_fake = counts.to_numpy().T
    by_chance = stats.hypergeom(len(real) + len(fake), in_real + in_fake, len(real))
    p_values = 2 * np.minimum(by_chance.cdf(in_real), by_chance.sf(in_real - 1))
    return [
        _Difference(
            p_value,
            f"{column.name!r} is {category!r} in {(real == category).mean():.1%} of the real rows "
            f"and {(fake == category).mean():.1%} of the samples",
            np.flatnonzero(real == category).tolist(),
            np.flatnonzero(fake == category).tolist(),
        )
        for category, p_value in zip(counts.index, p_values, strict=True)
        if p_value < _FALSE_ALARM / len(counts)
    ]


def _or_absent(share: Share, absent: list[list[int]], count: int) -> Share:
    """With the rows whose category the other sample lacks. Neighbours overlook a rare one."""
    if not absent:
        return share
    if not share.flagged:
        share = Share(1.0, 1.0, True, ())
    rows = sorted(set(share.rows).union(*absent))
    return Share(min(1 - len(rows) / count, share.value), share.expected, True, tuple(rows))


def _numbers_or_text(column: pd.Series) -> pd.Series:
    """Dates become days. In text, a number has one spelling, and a gap is a category."""
    if column.dtype.kind in "biufc":
        return column
    if column.dtype.kind == "m":
        return column / pd.Timedelta(days=1)
    text = column.astype(object).where(column.notna(), "").astype(str).str.strip()
    digits = text.str.lower().replace({"true": "1", "false": "0"})
    numbers = pd.to_numeric(digits, errors="coerce").astype(float)
    if numbers.nunique() > max(_MOST_CATEGORIES, text.nunique() / 2):
        return numbers  # measurements; a cell that is no number is refused later
    dates = pd.to_datetime(text.where(numbers.isna()), format="ISO8601", errors="coerce", utc=True)
    if dates.nunique() > text.nunique() / 2:
        return (dates - dates.min()) / pd.Timedelta(days=1)
    return text.where(numbers.isna(), numbers.map("{:.15g}".format)).replace("", "missing")


def _as_numbers(given: dict[str, Data]) -> tuple[list[Data], list[pd.Series], list[str]]:
    """The tables with their columns paired and an indicator for each category.

    With them come the columns of text, and notes.
    """
    real = as_frame(given["real"])
    tables = [in_order_of(real, as_frame(t), ("real", role), True) for role, t in given.items()]
    if not any(isinstance(t, pd.DataFrame) for t in tables):
        return tables, [], []
    frames = [
        t if isinstance(t, pd.DataFrame) else pd.DataFrame(as_table(role, t, 1))
        for role, t in zip(given, tables, strict=True)
    ]
    widths = {role: frame.shape[1] for role, frame in zip(given, frames, strict=True)}
    if len(set(widths.values())) > 1:
        raise InputError(f"The numbers of columns must match, and are {widths}.")
    columns = []
    categories = []
    notes = []
    for k, name in enumerate(map(str, frames[0].columns)):
        column = _numbers_or_text(
            pd.concat([frame.iloc[:, k] for frame in frames], keys=list(given))
        )
        if column.dtype.kind in "biufc":
            if column.isna().any():
                role, row = column.isna().idxmax()
                raise InputError(
                    f"In {role}, column {name!r} holds numbers or dates, but row {row} is missing "
                    "or is not one. Fill it in, or leave out that row or column."
                )
            columns.append(column)
            continue
        categories.append(column.rename(name))
        counts = column[["real", "fake"]].value_counts()
        common = counts[counts >= _FEWEST_IN_CATEGORY].index[:_MOST_CATEGORIES]
        columns += [column == category for category in common]
        if len(common) < len(counts):
            columns.append(~column.isin(common))
            notes.append(
                f"Column {name!r} has {counted(len(counts) - len(common), 'rare value')}. Each was "
                "tested alone, and the scores count them as one category."
            )
    return (
        [np.column_stack([c[role].astype(float) for c in columns]) for role in given],
        categories,
        notes,
    )


def compare_samples(
    real: Data, fake: Data, *, training: Data = None, random_state: RandomState = 0
) -> SampleComparison:
    """Say how far a generator's samples are from the data, and what they miss, invent or copy.

    Parameters
    ----------
    real, fake : (rows, columns) arrays or DataFrames
        At least 40 independent rows each, with the same columns, which are paired by name if both
        have names. Text counts as categories, and dates as numbers. Numbers are standardised,
        except for the Wasserstein distance.
    training : (rows, columns) array, optional
        The rows in which to look for copies, if the generator was not trained on `real`.
    random_state : int or Generator

    Returns
    -------
    SampleComparison
    """
    rng = generator(random_state)
    given = {"real": real, "fake": fake} | ({} if training is None else {"training": training})
    tables, categories, notes = _as_numbers(given)
    real, fake = two_samples(tables[0], tables[1], 40, ("real", "fake"))
    known = real if training is None else two_samples(real, tables[2], 3, ("real", "training"))[1]
    pooled = np.vstack([real, fake])
    centre = np.median(pooled, axis=0)
    scale = np.where(outlying_cells(pooled), centre, pooled).std(axis=0)
    scale = np.where(scale > 0, scale, 1.0)
    # Two categories are then √2 apart, as two draws of a standardised number typically are.
    scale[np.isin(pooled, (0, 1)).all(axis=0) & bool(categories)] = 1.0
    x, y, known = ((z - centre) / scale for z in (real, fake, known))
    if max(len(x), len(y)) > _MOST_PAIRED:
        notes.append(
            f"Copies were sought among all the rows. The bounds use up to {_MOST_ROWS:,} random "
            f"rows of each sample, and the other scores {_MOST_PAIRED:,}."
        )
    precision, recall = precision_and_recall(x, y, _MOST_PAIRED, rng)
    copied = copies(known, y)
    chosen = [rng.permutation(len(z))[:_MOST_ROWS] for z in (x, y)]
    x = x[chosen[0]]
    y = y[chosen[1]]
    distance = None
    with silenced():  # the interval and the words "at least" say what these would
        test = mmd(x[:_MOST_PAIRED], y[:_MOST_PAIRED], random_state=rng)
        classified = Classified(x, y, rng)
        bounds: dict[str, Estimate] = {
            name: classified.bound(NAMED[name]) for name in ("js", "tv", "hellinger", "kl")
        }
        if find_spec("ot"):
            distance = wasserstein(real, fake, max_rows=_MOST_PAIRED, random_state=rng)
            notes += [note for note in distance.notes if "max_rows" not in note]
        else:
            notes.append("The Wasserstein distance was left out. For it, run pip install pot.")
    recall = _or_unmatched(recall, classified.at_x, classified.at_y, chosen[0])
    precision = _or_unmatched(precision, -classified.at_y, -classified.at_x, chosen[1])
    differs = test.p_value < _SIGNIFICANT or bounds["js"].interval[0] > 0
    uneven = [difference for column in categories for difference in _differences(column)]
    recall = _or_absent(recall, [d.real_rows for d in uneven if not d.fake_rows], len(real))
    precision = _or_absent(precision, [d.fake_rows for d in uneven if not d.real_rows], len(fake))
    said = _said(precision, recall, copied, differs)
    if uneven:
        examples = "; ".join(difference.text for difference in sorted(uneven)[:3])
        said["differs"] = f"The samples' categories differ from the data's: {examples}."
    nothing = (
        "No difference from the data was found, and no copies of "
        f"{'the real' if training is None else 'the training'} rows. "
        f"A difference too fine for {min(len(x), len(y)):,} rows to show may remain."
    )
    meaning = tuple(said.values()) or (nothing,)
    return SampleComparison(
        tuple(said),
        meaning,
        precision,
        recall,
        copied,
        test,
        distance,
        bounds,
        tuple(notes),
        (real, fake),
    )

"""`hw.find_axes`: the independent axes of embeddings, named by their extreme rows and audited."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from scipy.stats import binom, skew

from headwater.core.arrays import (
    Array,
    column,
    cross_correlation,
    standardise,
)
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted, listing
from headwater.core.labels import brief, labels_of
from headwater.core.parallel import serial_blas
from headwater.core.result import VERDICTS, Plain, Result, Section, Verdict, plain
from headwater.core.validation import Data, Observed, RandomState, generator
from headwater.separate import ICA
from headwater.separate.contract import Assumptions, sources_of
from headwater.trust._audit import Examination
from headwater.trust._case import AuditCase, check_auditable, group_numbers, sampled
from headwater.trust._dependence import by_label
from headwater.trust._evidence import gather
from headwater.trust._result import Audit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RECURS = 0.9  # the recurrence from which the summary says that an axis recurs
_LABELS = 10  # at each end of an axis
_MOST_ROWS_LABELLED = 1000  # that are searched for so many different labels
_FROM_THE_AUDIT = ("recurrence", "verdict", "purity", "purity_lower")
_AXES_PRINTED = 20
_GROUPS_PRINTED = 8
_MOST_ROWS = 100_000  # of which the audit and the search for related axes take a sample
_MOST_STEPS = 300  # of a refit
_LOUD_SHARE = 0.01  # of the rows, which count as standing out on an axis
_LEAST_LIFT = 5.0  # how many times as often as by chance the same rows stand out on related axes
_FALSE_LINKS = 0.01  # the chance of relating any two axes that are not related


@dataclass(frozen=True)
class Axis:
    """One direction, and the rows at its two ends.

    Attributes
    ----------
    component : int
        Its column among the sources.
    skew : float
    top, bottom : tuple of str
        The different labels among the highest rows and among the lowest, most extreme first.
    top_counts, bottom_counts : tuple of int
        How many of those rows have each label.
    recurrence : float or None
        From 0 to 1: how well fits to disjoint halves of the rows agree on it. This and the next
        three are None if there were no refits.
    verdict : str or None
        As `hw.audit` gives it.
    purity, purity_lower : float or None
        Its estimated correlation with one true source, and the lower limit on that.
    """

    component: int
    skew: float
    top: tuple[str, ...]
    top_counts: tuple[int, ...]
    bottom: tuple[str, ...]
    bottom_counts: tuple[int, ...]
    recurrence: float | None = None
    verdict: Verdict | None = None
    purity: float | None = None
    purity_lower: float | None = None


def _with_counts(labels: Sequence[str], counts: Sequence[int], width: int) -> str:
    words = [brief([label]) for label in labels]
    pairs = zip(words, counts, strict=True)
    return brief([f"{word} ×{count}" if count > 1 else word for word, count in pairs], width)


@dataclass(frozen=True, eq=False)
class Axes(Result):
    """The result of `hw.find_axes`. Print it for the best axes; `to_dict()` is ready for JSON.

    Attributes
    ----------
    model
        The fitted estimator.
    axes : tuple of Axis
        In the order of the sources.
    ranking : tuple of int
        The components, those that recur best first.
    groups : tuple of tuple of int
        Axes on which the same rows stand out, best recurring first.
    audit : Audit or None
        All the evidence behind the verdicts; None if there were no refits.
    """

    model: Any
    axes: tuple[Axis, ...]
    ranking: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    audit: Audit | None

    @property
    def summary(self) -> str:
        """How many axes can be trusted, in a few sentences."""
        whole = "1 axis" if len(self.axes) == 1 else f"{len(self.axes):,} axes"
        if self.audit is None:
            text = f"The model has {whole}. With no refits, nothing says that they would recur."
        else:
            tally = Counter(self.audit.verdicts)
            verdicts = listing(f"{tally[word]} {word}" for word in VERDICTS if tally[word])
            firm = sum(finding.recurrence >= RECURS for finding in self.audit.findings)
            text = (
                f"Of {whole}, {firm} {'recurs' if firm == 1 else 'recur'} in fits to disjoint "
                f"halves of the rows, at {RECURS} or more. The verdicts are {verdicts}."
            )
        if self.groups:
            text += (
                " The same rows stand out on related axes, which puts "
                f"{sum(map(len, self.groups))} in {counted(len(self.groups), 'group')}. In "
                "embeddings that is normal."
            )
        return text

    def _table(self, components: Sequence[int], width: int, both_ends: bool) -> list[list[str]]:
        rows = []
        for axis in (self.axes[k] for k in components):
            cells = {"axis": str(axis.component)}
            if self.audit:
                finding = self.audit.findings[axis.component]
                cells["verdict"] = finding.verdict
                cells["purity"] = finding.purity_text
                cells["recurrence"] = f"{finding.recurrence:.2f}"
            cells["top rows"] = _with_counts(axis.top, axis.top_counts, width)
            if both_ends:
                cells["bottom rows"] = _with_counts(axis.bottom, axis.bottom_counts, width // 2)
            rows.append(list(cells.values()))
        return [list(cells), *rows]

    def sections(self) -> list[Section]:
        """The best axes, the related ones, and for a report all of them.

        Returns
        -------
        list of Section
        """
        groups = [
            "; ".join(f"{k} ({brief(self.axes[k].top[:2], 24)})" for k in group)
            for group in self.groups
        ]
        best = self.ranking[:_AXES_PRINTED]
        title = f"The best {len(best)}" if len(best) < len(self.ranking) else ""
        sections = [Section(title, table=self._table(best, 56, False))]
        if groups:
            sections.append(Section("Related axes", points=groups[:_GROUPS_PRINTED]))
        every_axis = Section(
            "Every axis",
            "Recurrence is the least correlation among an axis and its matches in fits to two "
            "disjoint halves of the rows. Do not read much into an ambiguous axis, however "
            "coherent its rows look. An axis's long tail points up, so its top rows say more than "
            "its bottom ones.",
            self._table(self.ranking, 200, True),
            self._draw if self.audit else None,
            groups[_GROUPS_PRINTED:],
            html_only=True,
            anchor="axes",
        )
        return [*sections, every_axis]

    def _draw(self, figure: "Figure") -> None:
        from headwater.plot.scene import draw_ranked

        if self.audit:
            span = 0, np.array([axis.recurrence for axis in self.axes])
            draw_ranked(self.audit, self.ranking, "Recurrence", span, RECURS, figure)

    def to_dict(self) -> Plain:
        """The summary, axes, ranking and groups, as plain data.

        Returns
        -------
        dict
        """
        return {
            name: plain(getattr(self, name)) for name in ("summary", "axes", "ranking", "groups")
        }

    def __repr__(self) -> str:
        return f"<Axes: {self.summary}>"


@dataclass(frozen=True)
class _Unmixing:
    """A linear model within the subspace that it spans, which its refits then share.

    Axes of embeddings are never quite independent, and need not be.
    """

    matrix: Array

    @property
    def n_components_(self) -> int:
        return len(self.matrix)

    def assumptions(self) -> Assumptions:
        return Assumptions(frozenset({"shape"}), independent=False)

    def unmixed(self, run: Array) -> Array:
        return run @ self.matrix.T

    def refit(self, data: Observed, side: None, seed: int) -> "_Unmixing":
        rows, width = data.values.shape
        tol = "auto" if width >= 100 else 0.05 / rows**0.5
        return _Unmixing(
            ICA(tol=tol, max_iter=_MOST_STEPS, random_state=seed).fit(data).components_
        )


def _audited(sources: Array, mixing: Array, groups: Array | None, rng: Generator) -> Audit | None:
    """The audit of a linear model's axes, or None if the rows are too few for one."""
    rows = sampled(len(sources), _MOST_ROWS, rng)
    within = np.linalg.qr(mixing).R
    data = Observed(sources[rows] @ within.T, None)
    try:
        check_auditable(*data.values.shape)
    except InputError:
        return None
    # Where rows repeat, as a word's embedding does in a text, its copies go to the same half.
    copies = pd.factorize(sources[rows, 0].astype(np.float32))[0]
    if groups is not None:
        groups = pd.factorize(groups[rows])[0]
    elif copies.max() < 0.9 * len(rows):
        groups = copies
    model: Any = _Unmixing(np.linalg.inv(within))
    case = AuditCase(model, model.assumptions(), data, np.arange(len(rows)), None, groups, False)
    with serial_blas():
        examination = Examination(gather(case, Criteria(), rng))
    return examination.conclude(2 if len(within) >= 100 else 5)  # few axes often agree by chance


def related(sources: Array, rng: Generator) -> list[list[int]]:
    """Groups of axes whose loudest rows coincide, beyond what a row's overall size explains."""
    size = np.abs(standardise(sources[sampled(len(sources), _MOST_ROWS, rng)]))
    rows, d = size.shape
    if d < 2:
        return []
    if d >= 20:  # with fewer, a row's size cannot be told from a group's
        size /= np.maximum(np.median(size, axis=1, keepdims=True), 1e-12)
    loud = size > np.quantile(size, 1 - _LOUD_SHARE, axis=0)
    count = _LOUD_SHARE * rows
    overlap = cross_correlation(loud, loud)
    chance = binom.isf(_FALSE_LINKS / d**2, int(count) + 1, _LOUD_SHARE) + 1
    least = max(chance / count, _LEAST_LIFT * _LOUD_SHARE) - _LOUD_SHARE
    tree = linkage(squareform(1 - overlap, checks=False), "average")
    label = fcluster(tree, 1 - least, "distance")
    return [group.tolist() for group in by_label(label) if len(group) > 1]


def _highest(
    values: Array, labels: Sequence[str] | None
) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The first different labels from the highest row down, and how many rows had each."""
    counts = Counter[str]()
    for row in pd.Series(values).nlargest(_MOST_ROWS_LABELLED).index:
        label = labels[row] if labels else f"row {row}"
        if len(counts) == _LABELS and label not in counts:
            break
        counts[label] += 1
    return tuple(counts), tuple(counts.values())


def audit_axes(
    model: Any,
    X: Data,
    *,
    labels: Data = None,
    groups: Data = None,
    audit: Audit | None = None,
    refit: bool = True,
    random_state: RandomState = 0,
) -> Axes:
    """The axes of a fitted model. A linear one is turned so that their long tails point up.

    The verdicts are those of `audit` if it is given. Otherwise, with `refit`, a linear model is
    audited here.
    """
    rng = generator(random_state)
    data = model.read(X)
    labels = labels_of(data.values, labels)
    groups = group_numbers(groups, data)
    sources = sources_of(model, data)
    skews = np.nan_to_num([skew(column(sources, k)) for k in range(model.n_components_)])
    if hasattr(model, "mixing_"):
        signs = np.where(skews < 0, -1.0, 1.0)
        model.components_ = signs[:, None] * model.components_
        model.mixing_ = model.mixing_ * signs
        sources = sources_of(model, data)
        skews = signs * skews
        if refit and audit is None:
            audit = _audited(sources, model.mixing_, groups, rng)

    axes = []
    for k, third in enumerate(skews.tolist()):
        values = column(sources, k)
        judged = {}
        if audit:
            judged = {name: getattr(audit.findings[k], name) for name in _FROM_THE_AUDIT}
        axes.append(Axis(k, third, *_highest(values, labels), *_highest(-values, labels), **judged))
    scores = np.array([axis.recurrence for axis in axes]) if audit else np.abs(skews)
    ranking = np.argsort(-scores, kind="stable").tolist()
    families = [tuple(sorted(group, key=ranking.index)) for group in related(sources, rng)]
    families.sort(key=lambda group: ranking.index(group[1]))
    return Axes(model, tuple(axes), tuple(ranking), tuple(families), audit)


def find_axes(
    X: Data,
    n_components: int | None = None,
    *,
    labels: Data = None,
    groups: Data = None,
    random_state: RandomState = 0,
) -> Axes:
    """Find readable axes in embeddings or activations by ICA, and say how far to trust each.

    Each axis is signed so that its long tail points up, and gets the verdict of `hw.audit`, except
    that axes may depend on each other. It costs about three fits of `hw.ICA`.

    Parameters
    ----------
    X : (rows, dimensions)
        With rows that belong together, such as the tokens of a document, next to each other.
    n_components : int, optional
        How many axes; by default the rank.
    labels : sequence of str, optional
        A name for each row; by default a DataFrame's index of text, or the rows' numbers.
    groups : (rows,), optional
        Each row's document or other origin. A group's rows all go to the same half. By default
        each half is one contiguous block.
    random_state : int, Generator, RandomState or None

    Returns
    -------
    Axes

    Examples
    --------
    >>> import numpy as np
    >>> import headwater as hw
    >>> rng = np.random.default_rng(0)
    >>> X = rng.exponential(size=(2000, 3)) @ rng.normal(size=(3, 3))
    >>> [axis.recurrence > 0.9 and axis.skew > 1 for axis in hw.find_axes(X).axes]
    [True, True, True]
    """
    labels = labels_of(X, labels)
    model = ICA(n_components, random_state=random_state).fit(X)
    return audit_axes(model, X, labels=labels, groups=groups, random_state=random_state)

"""`hw.find_axes`, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headwater.core.arrays import Array, blocks_of, column_means
from headwater.core.errors import counted
from headwater.core.labels import brief, highest, labels_of
from headwater.core.result import Result, Section, plain
from headwater.core.validation import generator
from headwater.separate import ICA
from headwater.separate.contract import sources_of
from headwater.trust._axis_evidence import recurrence, related

RECURS, PARTLY = LEVELS = 0.9, 0.7
_LABELS, _AXES_SHOWN, _GROUPS_SHOWN = 10, 20, 8


@dataclass(frozen=True)
class Axis:
    """One direction, and the rows at its two ends.

    Attributes
    ----------
    component : int
        Its column among the sources.
    recurrence : float or None
        From 0 to 1: how well fits to disjoint halves of the rows agree on it. None if not checked.
    skew : float
    top, bottom : tuple of str
        The labels of the highest rows and of the lowest, most extreme first.
    """

    component: int
    recurrence: float | None
    skew: float
    top: tuple[str, ...]
    bottom: tuple[str, ...]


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
    """

    model: Any
    axes: tuple[Axis, ...]
    ranking: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]

    @property
    def summary(self) -> str:
        """How many axes recur, in a few sentences."""
        count = len(self.axes)
        whole = f"{count:,} ax{'i' if count == 1 else 'e'}s"
        if self.axes[0].recurrence is None:
            text = f"The model has {whole}. With no refits, nothing says that they would recur."
        else:
            scores = np.array([axis.recurrence for axis in self.axes])
            firm, some = (scores >= RECURS).sum(), (scores >= PARTLY).sum()
            verb = "recurs" if firm == 1 else "recur"
            text = (
                f"Of {whole}, {firm} {verb} in fits to disjoint halves of the rows (at {RECURS} "
                f"or more), and {some - firm} in part (from {PARTLY})."
            )
            if some < count:
                text += f" The other {count - some} may be peculiar to these rows."
        if self.groups:
            members = sum(map(len, self.groups))
            text += (
                f" The same rows stand out on related axes, which puts {members} in "
                f"{counted(len(self.groups), 'group')}. In embeddings that is normal."
            )
        return text

    def to_dict(self) -> dict[str, Any]:
        """All but the model, as plain data.

        Returns
        -------
        dict
        """
        return {
            "summary": self.summary,
            "axes": plain(self.axes),
            "ranking": self.ranking,
            "groups": self.groups,
        }

    def __repr__(self) -> str:
        return f"<Axes: {self.summary}>"

    def sections(self) -> list[Section]:
        table = [("axis", "recurrence", "top rows")]
        for axis in (self.axes[k] for k in self.ranking):
            score = "-" if axis.recurrence is None else f"{axis.recurrence:.2f}"
            table.append((str(axis.component), score, brief(axis.top)))
        return [Section("", table=table, anchor="ranking")]


def _skews(sources: Array) -> Array:
    mean, sums = column_means(sources), np.zeros((2, sources.shape[1]))
    for block in blocks_of(sources):
        centred = block - mean
        sums += [(squares := centred * centred).sum(axis=0), (squares * centred).sum(axis=0)]
    variance, third = sums / len(sources)
    return third / np.maximum(variance, 1e-100) ** 1.5


def sign_by_skew(model: Any, sources: Array) -> None:
    """Turn a linear model's axes so that each one's long tail points up."""
    signs = np.where(_skews(sources) < 0, -1.0, 1.0)
    model.components_, model.mixing_ = signs[:, None] * model.components_, model.mixing_ * signs


def axes_of(
    model: Any,
    sources: Array,
    labels: Sequence[str] | None,
    scores: Array | None,
    rng: np.random.Generator,
) -> Axes:
    """`scores` say how well each source recurs."""
    labels, skews = labels or [f"row {k}" for k in range(len(sources))], _skews(sources)
    axes = tuple(
        Axis(
            k,
            None if scores is None else float(scores[k]),
            float(skews[k]),
            highest(column := np.array(sources[:, k]), labels, _LABELS),
            highest(-column, labels, _LABELS),
        )
        for k in range(sources.shape[1])
    )
    ranking = np.argsort(-(np.abs(skews) if scores is None else scores), kind="stable").tolist()
    groups = [tuple(sorted(group, key=ranking.index)) for group in related(sources, rng)]
    groups.sort(key=lambda group: ranking.index(group[1]))
    return Axes(model, axes, tuple(ranking), tuple(groups))


def audit_axes(
    model: Any,
    X: Any,
    *,
    labels: Any = None,
    groups: Any = None,
    audit: Any = None,
    refit: bool = True,
    random_state: Any = 0,
) -> Axes:
    """The axes of a fitted linear model, which is turned so that their long tails point up."""
    names, rng = labels_of(model.read(X).values, labels), generator(random_state)
    if hasattr(model, "mixing_"):
        sign_by_skew(model, sources_of(model, model.read(X)))
    sources = sources_of(model, model.read(X))
    scores = audit.stability if audit else recurrence(sources, rng) if refit else None
    return axes_of(model, sources, names, scores, rng)


def find_axes(
    X: Any,
    n_components: int | None = None,
    *,
    labels: Any = None,
    groups: Any = None,
    random_state: Any = 0,
) -> Axes:
    """Find readable axes in embeddings or activations by ICA, and say which of them recur.

    Each axis is signed so that its long tail points up. It costs about three fits of `hw.ICA`.

    Parameters
    ----------
    X : (rows, dimensions)
        In any order.
    n_components : int, optional
        How many axes; by default the rank.
    labels : sequence of str, optional
        A name for each row; by default a DataFrame's index of text, or the rows' numbers.
    groups : (rows,), optional
        Each row's document or other origin. A group's rows all go to the same half.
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

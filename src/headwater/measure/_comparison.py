"""Up to what two representations agree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.optimize import linear_sum_assignment

from headwater.core.arrays import Array, Arrays, standardise
from headwater.core.errors import InputError, counted, listing, silenced
from headwater.core.labels import aligned, brief, highest, index_of, labels_of
from headwater.core.result import Notes, Plain, Result, Section
from headwater.core.stats.marginals import ranks
from headwater.core.validation import Data, RandomState, check_positive
from headwater.measure._information import ACTIVE_VARIANCE, measure_active_units
from headwater.measure._mixture import Mixture
from headwater.measure._scores import (
    COARSE,
    FINE,
    CrossValidated,
    alignment,
    dci,
    halves,
    mutual_information_gap,
    numbered_factors,
    varying,
)
from headwater.measure._tables import (
    column_names,
    outlying_rows,
    paired,
    robust_score,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Agreement = Literal["order and scale", "element-wise maps", "a linear map", "not at all"]
_SIMPLEST_FIRST: tuple[Agreement, ...] = ("order and scale", "element-wise maps", "a linear map")
_ROWS_A_DIMENSION = 10  # with fewer, a map fitted to half of the rows fails on the others
_PAIRS_SHOWN = 10
_LABELS_SHOWN = 6


@dataclass(frozen=True)
class Pair:
    """A column of one representation, and its match in the other.

    Attributes
    ----------
    first, second : int
    correlation : float
        Pearson's, in the half of the rows where it is weaker.
    labels : tuple of str
        Of the rows at the far end of both, if the rows have labels.
    """

    first: int
    second: int
    correlation: float
    labels: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Comparison(Result):
    """The result of `compare`. Every score is on held-out rows, except CKA.

    Attributes
    ----------
    agreement : str
        "order and scale", "element-wise maps", "a linear map" or "not at all".
    meaning : str
        The same, as a sentence.
    pearson_mcc, spearman_mcc, mean_cca, r2_a_to_b, r2_b_to_a, cka : float
        As from `mcc`, `cca`, `linear_r2` and `cka`.
    weakest : dict
        For each kind of agreement, the lowest correlation of a dimension.
    matching : tuple of (int, int)
        Pairs of columns of a and b.
    correlation : (columns of a, columns of b) array
        Spearman's.
    notes : tuple of str
        What was left out, and what limits the answer.
    pairs : tuple of Pair
        The columns matched one to one by Pearson's correlation, best first.
    names : two sequences of str
        Of the columns of a and of b.
    factor_scores : dict
        With `factors`: "mutual_information_gap", and the three scores of `dci`.
    """

    agreement: Agreement
    meaning: str
    pearson_mcc: float
    spearman_mcc: float
    mean_cca: float
    r2_a_to_b: float
    r2_b_to_a: float
    cka: float
    weakest: dict[str, float]
    matching: tuple[tuple[int, int], ...]
    correlation: Array
    notes: Notes
    pairs: tuple[Pair, ...] = ()
    names: Sequence[Sequence[str]] = ()
    factor_scores: dict[str, float] = field(default_factory=dict)

    def to_dict(self) -> Plain:
        """The attributes, ready for JSON.

        Returns
        -------
        dict
        """
        data = super().to_dict()
        data["first"], data["second"] = data.pop("names")
        factor_scores = data.pop("factor_scores")
        return data | factor_scores

    @property
    def summary(self) -> str:
        """How many dimensions match, and then `meaning`."""
        sizes = np.abs([pair.correlation for pair in self.pairs])
        return (
            f"Of {counted(len(sizes), 'matched pair')} of dimensions, {(sizes >= 0.5).sum()} "
            f"correlate at 0.5 or more, and {(sizes >= 0.9).sum()} at 0.9 or more. {self.meaning}"
        )

    def sections(self) -> list[Section]:
        def draw(figure: "Figure") -> None:
            from headwater.plot.latent import comparison

            comparison(self, figure=figure)

        first, second = self.names
        pairs = [("first", "second", "r", "highest in both" if self.pairs[0].labels else "")]
        pairs += [
            (first[pair.first], second[pair.second], f"{pair.correlation:+.3f}", brief(pair.labels))
            for pair in self.pairs[:_PAIRS_SHOWN]
        ]
        values = {
            "MCC (Pearson)": self.pearson_mcc,
            "MCC (Spearman)": self.spearman_mcc,
            "canonical correlation": self.mean_cca,
            "linear R², first to second": self.r2_a_to_b,
            "linear R², second to first": self.r2_b_to_a,
            "CKA": self.cka,
        } | self.factor_scores
        weakest = (f"{value:.3f}" for value in self.weakest.values())  # of the first three
        scores = [
            (name.replace("_", " "), f"{x:.3f}", next(weakest, "")) for name, x in values.items()
        ]
        return [
            Section(
                "Best pairs",
                "r is Pearson's, in the half of the rows where it is weaker.",
                pairs,
                draw,
            ),
            Section("Scores", table=[("score", "mean", "weakest"), *scores], points=self.notes),
        ]


def _simplest(weakest: dict[str, float], threshold: float) -> Agreement:
    """A simpler kind gives way if a richer one explains most of what it leaves unexplained."""
    left = {kind: 1 - max(weakest[kind], 0.0) ** 2 for kind in _SIMPLEST_FIRST}
    for kind in _SIMPLEST_FIRST:
        if weakest[kind] >= threshold and left[kind] <= max(2 * min(left.values()), 0.01):
            return kind
    return "not at all"


def _meaning(agreement: Agreement, scores: Arrays, threshold: float, alike: bool) -> str:
    if agreement != "not at all":
        detail = {
            "order and scale": "each dimension of one is a dimension of the other",
            "element-wise maps": "each dimension of one is a monotone function of one of the other",
            "a linear map": "they span the same space, but along different axes",
        }[agreement]
        if not alike:
            return f"The narrower agrees with part of the wider up to {agreement}."
        return f"They agree up to {agreement}: {detail}."
    text = "They do not agree up to order and scale, element-wise maps or a linear map."
    alone, linear = (scores[kind] >= threshold for kind in _SIMPLEST_FIRST[1:])
    if alone.any() or linear.any():
        text += (
            f" They do in part: {alone.sum()} of {counted(len(alone), 'dimension')} match one to "
            f"one, and {linear.sum()} of {counted(len(linear), 'linear direction')} are shared."
        )
    return text + " A general nonlinear map between them was not looked for."


def _pairs(
    whole: list[Array], live: list[Array], moments: CrossValidated, labels: Sequence[str]
) -> tuple[Pair, ...]:
    matched = linear_sum_assignment(-np.abs(moments.whole.correlation))
    signs = np.sign(moments.whole.correlation[matched])
    weaker = np.min([signs * fit.correlation[matched] for fit, _ in moments.folds], axis=0).clip(0)
    pairs = []
    for i, j, sign, size in zip(*map(np.take, live, matched), signs, weaker, strict=True):
        top: tuple[str, ...] = ()
        if labels:
            both = standardise(np.column_stack([whole[0][:, i], sign * whole[1][:, j]]))
            both *= np.sign((both * both * both).sum()) or 1  # towards the longer tail
            top = highest(both.min(axis=1), labels, _LABELS_SHOWN)
        pairs.append(Pair(int(i), int(j), float(sign * size) + 0.0, top))
    return tuple(sorted(pairs, key=lambda pair: -abs(pair.correlation)))


def _compared(
    whole: list[Array], half: Array, threshold: float, labels: Sequence[str]
) -> Comparison:
    notes = []
    live = [np.flatnonzero(np.ptp(table, axis=0)) for table in whole]
    for name, table, columns in zip(("first", "second"), whole, live, strict=True):
        idle = np.setdiff1d(np.arange(table.shape[1]), columns)
        if len(idle):
            notes.append(
                f"The {name}'s constant or inactive dimensions were left out: {listing(idle)}."
            )
    a, b = map(varying, whole)
    narrow, wide = sorted([a.shape[1], b.shape[1]])
    if narrow < wide:
        notes.append(
            f"One has {counted(narrow, 'dimension')} and the other {wide}, so agreement means only "
            "that the narrower is contained in the wider."
        )
    if len(a) < _ROWS_A_DIMENSION * wide:
        notes.append(
            f"{len(a)} rows are few for {counted(wide, 'dimension')}, so agreement can be missed. "
            f"At least {_ROWS_A_DIMENSION * wide} are advised."
        )
    plain = CrossValidated(a, b, half)
    ranked = CrossValidated(ranks(a), ranks(b), half)
    scores: Arrays = {
        "order and scale": plain.matched_correlations(),
        "element-wise maps": ranked.matched_correlations(),
        "a linear map": plain.canonical_correlations(),
    }
    floor = FINE
    if scores["a linear map"].min() < threshold:  # the weakest directions may be mere rounding
        floor = COARSE
        scores["a linear map"] = plain.canonical_correlations(floor)
    spans = plain.rank(0, floor), plain.rank(1, floor)
    if spans != (a.shape[1], b.shape[1]):
        notes.append(f"Some columns are redundant: the two span {listing(spans)} dimensions.")
    weakest = {kind: float(values.min()) for kind, values in scores.items()}
    # Columns can all correlate through one shared direction, or a few shared outliers.
    trusted = dict(weakest)
    if weakest["a linear map"] < 0.5:
        trusted["order and scale"] = 0.0
    if (
        weakest["element-wise maps"] >= threshold
        and ranked.canonical_correlations(floor).min() < 0.5
    ):
        trusted["element-wise maps"] = 0.0
    if any(weakest[kind] >= threshold > trusted[kind] for kind in weakest):
        notes.append("Columns correlate in pairs only through a few shared directions or outliers.")
    agreement = _simplest(trusted, threshold)
    correlation = np.zeros([t.shape[1] for t in whole])
    correlation[np.ix_(*live)] = ranked.whole.correlation
    left, right = linear_sum_assignment(-np.abs(ranked.whole.correlation))
    pearson, spearman, canonical = (float(values.mean()) for values in scores.values())
    return Comparison(
        agreement,
        _meaning(agreement, scores, threshold, spans[0] == spans[1]),
        pearson,
        spearman,
        canonical,
        plain.affine_r2(0),
        plain.affine_r2(1),
        alignment(a, b, plain.whole),
        weakest,
        tuple(zip(live[0][left].tolist(), live[1][right].tolist(), strict=True)),
        correlation,
        tuple(notes),
        _pairs(whole, live, plain, labels),
    )


def _figures(result: Comparison) -> list[float]:
    means = [result.pearson_mcc, result.mean_cca, result.r2_a_to_b, result.r2_b_to_a, result.cka]
    return [*result.weakest.values(), *means]


def _active_means(table: Data, name: str) -> Data:
    """A posterior's collapsed dimensions hold noise, on which no two models would agree."""
    if not isinstance(table, Mixture):
        return table
    active = [unit.value > ACTIVE_VARIANCE for unit in measure_active_units(table).dimensions]
    if not any(active):
        raise InputError(
            f"No mean of the {name} has a variance above {ACTIVE_VARIANCE}, so its posterior has "
            "collapsed. To compare them all the same, give the means alone."
        )
    return table.mean * active


def compare(
    a: Data,
    b: Data,
    *,
    labels: Iterable[object] | None = None,
    factors: bool = False,
    threshold: float = 0.95,
    random_state: RandomState = 0,
) -> Comparison:
    """Say up to what two representations of the same rows agree.

    Parameters
    ----------
    a, b : (rows, columns) arrays
        The same samples, in the same order. Constant columns, and outlying rows that would move
        a score, are left out and named in `notes`. Two DataFrames whose indexes hold text are
        paired by label instead. Of a `Mixture`, the means of the active dimensions are used.
    labels : sequence of str, optional
        A name for each row of `a`; by default an index of text.
    factors : bool
        Whether `b` holds true factors, which may be text. This adds MIG and DCI.
    threshold : float
        The correlation that *every* dimension must reach on held-out rows.
    random_state : int or Generator
        Draws the held-out rows.

    Returns
    -------
    Comparison
        Its `agreement` is the simplest kind that reaches the threshold.

    Examples
    --------
    >>> import headwater as hw
    >>> sources, observed, _ = hw.datasets.linear(d=3, random_state=0)
    >>> hw.measure.compare(sources, observed).agreement
    'a linear map'
    """
    a = _active_means(a, "first")
    b = _active_means(b, "second")
    if factors:
        b = numbered_factors(b)[0]
    columns = column_names(a), column_names(b)
    names = labels_of(a, labels)
    shared, pairing = aligned(index_of(a), index_of(b))
    if shared is not None:
        a = a.iloc[shared[0]]
        b = b.iloc[shared[1]]
        names = names and [names[k] for k in shared[0]]
    known = names or labels_of(b) or []
    a, b = paired(a, b)
    if check_positive("threshold", threshold) > 1:
        raise InputError(f"threshold is {threshold}; it is a correlation, so at most 1.")
    half = halves(len(a), random_state)

    def of(rows: Array) -> Comparison:
        tables = [a, b] if rows.all() else [a[rows], b[rows]]
        return _compared(tables, half[rows], threshold, list(compress(known, rows)))

    with silenced() as notes:
        result = robust_score(of, outlying_rows(a, b), _figures)
    scores = {}
    if factors:
        scores["mutual_information_gap"] = mutual_information_gap(varying(a), b)
        scores |= vars(dci(varying(a), b, random_state=random_state))
        del scores["importance"]
    return replace(
        result,
        notes=(*pairing, *notes, *result.notes),
        names=[
            named or [str(k) for k in range(t.shape[1])]
            for named, t in zip(columns, (a, b), strict=True)
        ],
        factor_scores=scores,
    )

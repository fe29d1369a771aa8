"""`hw.causal.effect`: the total effect of setting one column, identified first and then estimated.

Identification gives the sets of columns to adjust for. Estimation is by double machine learning
(Chernozhukov et al., 2018): augmented inverse probability weighting for a categorical cause, and
the partially linear model for a numeric one.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import networkx as nx
import numpy as np
import pandas as pd
from scipy import stats

from headwater.causal._discovery import rows as row_tests
from headwater.causal._discovery.columns import (
    FEWEST_ROWS,
    Column,
    as_frame,
    as_label,
    check_size,
    column_name,
    complete_rows,
    read_column,
    take_labels,
)
from headwater.causal._discovery.discover import discover
from headwater.causal._discovery.result import Discovery
from headwater.causal._discovery.study import (
    MOST_VARIABLES,
    Pairs,
    Tiers,
    check_probability,
    read_tiers,
)
from headwater.causal._effects.estimation import (
    FOLDS,
    Learner,
    RowScores,
    contrast_scores,
    slope_scores,
)
from headwater.causal._effects.identification import (
    Adjustment,
    NotIdentifiedError,
    adjustment_sets,
    as_digraph,
)
from headwater.causal.measurements import quoted, rounded
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, silenced, warn
from headwater.core.parallel import serial_blas
from headwater.core.progress import progress
from headwater.core.result import LimitCheck, Notes, Result, Section, Verdict
from headwater.core.validation import Data, RandomState, generator
from headwater.measure.independence import joint_autocorrelation_time

# The least overlap: for a category, the share of rows that have counterparts; ...
_LEAST_SHARE_OF_ROWS = 0.9
# ... and for a number, the share of its variance that the adjustment leaves.
_LEAST_SHARE_OF_VARIANCE = 0.05
# Rows count as dependent if this many are worth only one.
_MOST_AUTOCORRELATION_TIME = 2.0
# The states that are the baseline, whatever their place in the alphabet.
_BASELINES = ("control", "placebo", "none", "no", "untreated", "baseline", "false")


@dataclass(frozen=True)
class AdjustedEstimate:
    """The effect under one adjustment.

    Attributes
    ----------
    adjusted_for : tuple of str or None
        None stands for the graphs in which the outcome comes first, and the effect is 0.
    contrast : (str, str) or None
    value, stderr : float
    interval : (float, float)
    overlap, robustness : float
    autocorrelation_time : float
        How many neighbouring rows are worth one. The error allows for it.
    """

    adjusted_for: Adjustment
    contrast: tuple[str, str] | None
    value: float
    stderr: float
    interval: tuple[float, float]
    overlap: float
    robustness: float
    autocorrelation_time: float


@dataclass(frozen=True)
class Effect(Result):
    """The result of `effect`.

    Attributes
    ----------
    cause, outcome : str
    value : float
        The change in the outcome's mean, or in the probability of `outcome_state`. For a numeric
        cause it is for one unit. It is NaN if the effect is not identified.
    stderr : float
    interval : (float, float)
        It spans the confidence intervals under every adjustment that could be right.
    level : float
    contrast : (str, str) or None
        For a categorical cause, the state that it is changed from, and the one it is changed to.
    outcome_state : str or None
        For an outcome of two words, the one that counts as 1.
    adjusted_for : tuple of str
        The adjustment behind `value`, which is the middle one if there are several.
    verdict : "supported", "plausible", "ambiguous" or "dependent"
    reason : str
        What the verdict rests on, or what would identify the effect.
    overlap : float
        For a categorical cause, the share of rows that could have had either state. For a numeric
        one, the share of its variance that the adjustment leaves.
    robustness : float
        A hidden cause would have to explain this share of the variance left in both the cause and
        the outcome to make the effect 0: the robustness value of Cinelli and Hazlett (2020).
    estimates : tuple of AdjustedEstimate
        For each adjustment and each state against the baseline: `adjusted_for`, `contrast`,
        `value`, `stderr`, `interval`, `overlap` and `robustness`.
    rows, rows_given : int
    notes : tuple of str
        The warnings that were given.
    """

    cause: str
    outcome: str
    verdict: Verdict
    reason: str
    level: float
    rows_given: int
    value: float = np.nan
    stderr: float = np.nan
    interval: tuple[float, float] = (-np.inf, np.inf)
    contrast: tuple[str, str] | None = None
    outcome_state: str | None = None
    adjusted_for: tuple[str, ...] = ()
    overlap: float = np.nan
    robustness: float = np.nan
    estimates: tuple[AdjustedEstimate, ...] = ()
    rows: int = 0
    notes: Notes = ()

    @property
    def checks(self) -> tuple[LimitCheck, ...]:
        """The overlap, against its limit."""
        return (_overlap_check(self.overlap, self.contrast),) if self.adjusted_for else ()

    @property
    def summary(self) -> str:
        """The effect, its interval and its verdict."""
        if np.isnan(self.value):
            return f"The effect of {self.cause} on {self.outcome} is not identified. {self.reason}"
        action = f"Raising {self.cause} by 1"
        if self.contrast is not None:
            action = f"Changing {self.cause} from {self.contrast[0]} to {self.contrast[1]}"
        outcome = self.outcome
        if self.outcome_state is not None:
            outcome = f"the probability that {outcome} is {self.outcome_state}"
        low, high = (rounded(end, 3) for end in self.interval)
        return (
            f"{action} changes {outcome} by {rounded(self.value, 3)} on average "
            f"({100 * self.level:g}% interval {low} to {high}). "
            f"This is {self.verdict}: {self.reason}"
        )

    def sections(self) -> Sequence[Section]:
        table: list[Sequence[str]] = [("change", "effect", "±", "from", "to", "adjusted for")]
        for e in self.estimates:
            numbers = (rounded(number, 3) for number in (e.value, e.stderr, *e.interval))
            names = ["the outcome comes first"] if e.adjusted_for is None else e.adjusted_for
            table.append((" to ".join(e.contrast or ["+1"]), *numbers, listing(names) or "nothing"))
        text = (
            f"To make the effect 0, a hidden cause would have to explain {self.robustness:.0%} of "
            f"the variance that is left in both {self.cause} and {self.outcome}."
        )
        is_relevant = self.verdict != "supported" and self.robustness > 0
        return [Section("", text if is_relevant else "", table)]


def _overlap_check(overlap: float, contrast: tuple[str, str] | None) -> LimitCheck:
    limit = _LEAST_SHARE_OF_VARIANCE if contrast is None else _LEAST_SHARE_OF_ROWS
    return LimitCheck.at_least("overlap", overlap, limit)


def _estimate(
    scores: RowScores, adjusted_for: Adjustment, group: Array, are_alike: bool, level: float
) -> AdjustedEstimate:
    """With an error that allows for the rows of a group, or else neighbouring rows, being alike."""
    values = np.zeros(len(group)) if adjusted_for is None else scores.values
    value = float(values.mean())
    count = group.max() + 1
    time = joint_autocorrelation_time(values) if are_alike else 1.0
    totals = np.bincount(group, values - value)
    stderr = float(np.sqrt(time * totals.var(ddof=1) * count) / len(group))
    reach = float(stats.t.isf((1 - level) / 2, count - 1)) * stderr
    f = abs(value) / (values.std() + 1e-300)  # Cohen's, of the cause given the adjustment
    robustness = float(2 * f / (np.hypot(f, 2) + f))
    interval = value - reach, value + reach
    return AdjustedEstimate(
        adjusted_for, scores.contrast, value, stderr, interval, scores.overlap, robustness, time
    )


def _compared_states(
    name: str, cause: Column, group: Array, contrast: Sequence[Hashable] | None
) -> list[int]:
    """The baseline first, and the state behind `Effect.value` last. Empty for a numeric cause."""
    labels = [as_label(state) for state in cause.states]
    folded = [label.casefold() for label in labels]
    compared = sorted(range(len(labels)), key=lambda k: folded[k] not in _BASELINES)
    if contrast is not None:
        wanted = [as_label(state).casefold() for state in np.ravel(np.array(contrast, object))]
        if len(wanted) != 2 or len(set(wanted) & set(folded)) != 2:
            known = f"Its states are {quoted(labels)}." if labels else "It is numeric, so has none."
            raise InputError(
                f"contrast is {contrast!r}; it must be two states of {name!r}. {known}"
            )
        compared = [folded.index(state) for state in wanted]
    parts = {f"{name!r} is {labels[k]!r}": group[cause.values == k] for k in compared}
    for fact, groups in (parts or {f"{name!r} is known": group}).items():
        if len(groups) < FEWEST_ROWS or len(set(groups)) < FOLDS:
            raise InputError(
                f"{fact} in only {len(groups)} rows, from {len(set(groups))} groups, where "
                f"{FEWEST_ROWS} rows from {FOLDS} groups are needed. Merge rare states, or choose "
                "others with contrast. With few groups, put their column in the first tier instead."
            )
    return compared


def _doubt(discovery: Discovery, graph: nx.DiGraph, ends: set[str]) -> str:
    """Why the discovered graph cannot be relied on to choose an adjustment, or nothing."""
    if any(check.found for check in discovery.checks if check.name == "fit"):
        return "the model behind the discovered graph does not fit the data"
    unsure = [
        f"{a} - {b}" for a, b in graph.edges if a < b and graph.has_edge(b, a) and ends & {a, b}
    ]
    return f"the discovered graph is unsure of {listing(unsure, 4)}" if unsure else ""


def _identify(
    frame: pd.DataFrame,
    cause: str,
    outcome: str,
    tier: Mapping[str, int],
    graph: Discovery | nx.DiGraph | Pairs | None,
    search: Callable[[], Discovery] | None,
) -> tuple[list[Adjustment], str, str]:
    """Every adjustment that could be right, what those rest on, and any doubt of that.

    `search` discovers a graph if the tiers leave columns open. It is None for a randomised cause.
    """
    later = pd.Series(tier, frame.columns.drop(cause), float) - tier.get(cause, np.nan)
    earlier = tuple(later.index[later < 0])
    if search is None:
        return [earlier], "", ""
    basis = "the graph is right"
    if graph is None:
        unplaced = (frame[name] for name in later.index[later.fillna(0) == 0])
        if all(row_tests.is_counter(x) or isinstance(read_column(x, []), str) for x in unplaced):
            return [earlier], "the earlier tiers hold every common cause", ""
        basis = "the graph that was discovered is right and no common cause is hidden"
        with silenced():
            graph = search()
    causal_graph = as_digraph(graph, tier)
    causal_graph.add_edges_from((name, cause) for name in earlier)
    adjustments = list(dict.fromkeys(adjustment_sets(causal_graph, cause, outcome, frame.columns)))
    doubt = _doubt(graph, causal_graph, {cause, outcome}) if isinstance(graph, Discovery) else ""
    return adjustments, basis, doubt


def _usable_column(cells: pd.Series, notes: list[str]) -> Column:
    column = read_column(cells, notes)
    if isinstance(column, str):
        raise InputError(
            f"The column {cells.name!r} cannot be used, as it is {column}. Give numbers or a "
            "category in its place, pass it as groups if it names those, or leave it out."
        )
    return column


def _covariates(columns: Sequence[Column], group: Array | None) -> Array:
    """All but the first column, which is the cause, with an indicator for each state but one.

    Given groups, each column's group means come too, the cause's included. Adjusting for those
    stands in for adjusting for the group itself (Mundlak, 1978).
    """
    cause, *others = (
        c.values[:, None] == np.arange(1, len(c.states)) if c.states else c.values[:, None]
        for c in columns
    )
    x = np.hstack([cause, *others]).astype(float)
    if group is not None:
        x = np.hstack([x, x - row_tests.less_means(x, group)])
    return x[:, cause.shape[1] :]


def _judge(
    cause: str, middle: AdjustedEstimate, others: Sequence[AdjustedEstimate], basis: str, doubt: str
) -> tuple[Verdict, str]:
    """`basis` is what the identification rests on, and is empty if the cause was randomised."""
    if not basis:
        return "supported", f"{cause} was randomised."
    if any(not middle.interval[0] <= e.value <= middle.interval[1] for e in others):
        return "ambiguous", (
            f"the graphs that are left open disagree. Tiers that say which columns come before "
            f"{cause} would settle it, and so would randomising {cause}."
        )
    if doubt:
        return "ambiguous", (
            f"{doubt}, so the adjustment may be wrong. Give tiers that put every other column "
            f"before or after {cause}."
        )
    if not _overlap_check(middle.overlap, middle.contrast).passed:
        return "ambiguous", (
            f"the columns adjusted for nearly determine {cause}, so the estimate is in part an "
            "extrapolation. Keep the rows in which it could have been otherwise."
        )
    if middle.autocorrelation_time > _MOST_AUTOCORRELATION_TIME:
        return "dependent", (
            "neighbouring rows are alike, so time or a group may be a common cause. Name the "
            "groups, or adjust for the time and the outcome's past."
        )
    return "plausible", f"it holds if {basis}."


def effect(
    data: Data,
    cause: Hashable,
    outcome: Hashable,
    *,
    tiers: Tiers | None = None,
    graph: Discovery | nx.DiGraph | Pairs | None = None,
    randomised: bool = False,
    groups: Data = None,
    contrast: Sequence[Hashable] | None = None,
    level: float = 0.95,
    random_state: RandomState = 0,
) -> Effect:
    """How much the outcome would change, on average, if the cause were set: the total effect.

    What to adjust for comes from `tiers`, from `graph`, or else from every graph that `discover`
    leaves open. The estimate is cross-fitted and doubly robust. For a numeric cause it is a slope:
    if the effect is curved, a weighted mean of its slopes.

    Parameters
    ----------
    data : DataFrame, mapping of columns, or array of (samples, variables)
        Rows with a missing value in a column that is needed are left out.
    cause : str
        A column of numbers or of categories. Numbers with up to 5 values are categories.
    outcome : str
        A column of numbers, or of two states.
    tiers : list of lists of columns, optional
        A known order, earliest first. The tiers before the cause's are adjusted for, and those
        after it are not. `discover` places the columns that this leaves open.
    graph : networkx.DiGraph, (cause, effect) pairs or Discovery, optional
        A node that is not a column is hidden. An edge given both ways has an open direction.
    randomised : bool
        Whether the cause was assigned at random, with the same probabilities for every row. The
        earlier tiers then only narrow the interval.
    groups : str or array of (samples,), optional
        Each row's school, family or subject. What a group shares is adjusted for if the cause
        varies within groups, and the interval counts groups and not rows.
    contrast : (from, to), optional
        Two states of a categorical cause. By default the last against the first, or against one
        with a name such as "control" or "placebo"; `estimates` then has the other states.
    level : float
        The interval's coverage.
    random_state : int, Generator, RandomState or None

    Returns
    -------
    Effect
        With `value`, `interval`, `adjusted_for` and `verdict`.

    Examples
    --------
    >>> import headwater as hw
    >>> truth = hw.causal.SEM({"dose": "bernoulli(0.5)", "pain": "5 - 2*dose + normal(0, 1)"})
    >>> e = hw.causal.effect(truth.sample(1000, random_state=0), "dose", "pain", randomised=True)
    >>> round(e.value), e.verdict
    (-2, 'supported')
    """
    frame = as_frame(pd.DataFrame(data) if isinstance(data, Mapping) else data)
    level = check_probability("level", level)
    seed = int(generator(random_state).integers(2**31))
    tier = read_tiers(tiers, frame.columns)
    group = None if groups is None else take_labels(frame, groups, "groups")[0]
    cause = column_name(cause, frame.columns, "cause")
    outcome = column_name(outcome, frame.columns, "outcome")
    if cause == outcome or tier.get(outcome, np.nan) < tier.get(cause, np.nan):
        raise InputError(
            f"The outcome {outcome!r} must be another column than the cause {cause!r}, and in no "
            "earlier tier."
        )
    result = partial(Effect, cause, outcome, level=level, rows_given=len(frame))
    known_tiers = [
        [name for name in tier if tier[name] == k and name in frame]
        for k in sorted({*tier.values()})
    ]
    # With the caller's own seed, so that the graph is the one that `discover` would show them.
    search = partial(
        discover, frame, lags=0, tiers=known_tiers, groups=group, random_state=random_state
    )
    try:
        adjustments, basis, doubt = _identify(
            frame, cause, outcome, tier, graph, None if randomised else search
        )
    except NotIdentifiedError as error:
        return result("ambiguous", str(error))

    notes: list[str] = []
    needed = dict.fromkeys(chain([cause, outcome], *filter(None, adjustments)))
    columns = {name: _usable_column(frame[name], notes) for name in needed}
    rows = np.flatnonzero(complete_rows(columns, notes))
    check_size(len(rows), len(columns), MOST_VARIABLES)
    columns = {name: column.taking(rows) for name, column in columns.items()}
    treatment = columns[cause]
    y = columns[outcome].as_numbers()
    if y is None or not (np.ptp(y) and np.ptp(treatment.values)):
        raise InputError(
            f"{cause!r} and {outcome!r} must both vary in the rows used, and the outcome must be "
            f"numbers or two states; it has {len(np.unique(columns[outcome].values))} states."
        )
    group = np.arange(len(rows)) if group is None else pd.factorize(group[rows])[0]
    compared = _compared_states(cause, treatment, group, contrast)
    strata = treatment.values.astype(int) if compared else np.zeros(len(y), int)
    varies_within = (
        not randomised
        and row_tests.less_means(treatment.values[:, None], group).std()
        > 1e-9 * treatment.values.std()
    )
    table = np.column_stack([column.values for column in columns.values()])
    are_alike = groups is None and row_tests.neighbours_are_alike(row_tests.unordered_scores(table))
    estimates = []
    with serial_blas(), progress("Estimating", len(adjustments)) as advance:
        for names in adjustments:
            used = [treatment, *(columns[name] for name in names or ())]
            learner = Learner(
                _covariates(used, group if varies_within else None), strata, group, seed
            )
            if compared:
                scores = contrast_scores(learner, treatment, y, compared, randomised)
            else:
                scores = slope_scores(learner, treatment.values, y)
            estimates += [_estimate(score, names, group, are_alike, level) for score in scores]
            advance()

    main = [e for e in estimates if e.contrast == estimates[-1].contrast]
    middle = sorted(main, key=lambda e: e.value)[len(main) // 2]
    for note in notes:
        warn(note)
    states = columns[outcome].states
    return result(
        *_judge(cause, middle, main, basis, doubt),
        value=middle.value,
        stderr=middle.stderr,
        interval=(min(e.interval[0] for e in main), max(e.interval[1] for e in main)),
        contrast=middle.contrast,
        outcome_state=states[1] if states and isinstance(states[1], str) else None,
        adjusted_for=middle.adjusted_for or (),
        overlap=middle.overlap,
        robustness=middle.robustness,
        estimates=tuple(estimates),
        rows=len(rows),
        notes=tuple(notes),
    )

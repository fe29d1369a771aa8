"""A table as the search sees it: its variables, conditions and rows, and what the user knows."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import networkx as nx
import numpy as np
import pandas as pd
from scipy import stats

from headwater.causal._discovery import rows as row_tests
from headwater.causal._discovery.columns import (
    FEWEST_ROWS,
    SPARE_ROWS,
    Column,
    State,
    as_label,
    check_size,
    column_name,
    complete_rows,
    misreadings,
    read_column,
    take_labels,
    with_conditions,
)
from headwater.causal._discovery.result import AssumptionCheck
from headwater.causal._scm.refusals import check_limit
from headwater.causal.measurements import (
    check_independent,
    is_coarse,
    picked,
    quoted,
    unit_scale,
    varies,
)
from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError, counted, listing, suggestion
from headwater.core.result import Notes
from headwater.core.validation import Data, as_sequence, check_positive

MOST_VARIABLES = 200
MOST_CONDITIONS = 100
# Variables with all their lags.
_MOST_NODES = 600

Pairs = Iterable[Sequence[Hashable]]
Tiers = Iterable[Iterable[Hashable] | Hashable]
Targets = Mapping[str, Iterable[str]] | Mapping[Hashable, Iterable[Hashable]]


@dataclass(frozen=True, eq=False)
class CausalStudy:
    """Node j + k * count is variable j, k rows earlier. Rows run by series, and then by time."""

    names: tuple[str, ...]
    values: Array  # (rows, nodes), in the columns' own units; a category is its state's number
    states: tuple[tuple[State, ...], ...]  # empty for a numeric variable
    coarse: Array  # the variables that are categories or heavily tied
    conditions: tuple[str, ...]
    condition: Array  # of each row
    targets: Array  # (conditions, variables)
    declared: bool  # whether the targets were given
    places: Array  # of each row, in the table as it was given
    group: Array  # of each row
    series: Array  # of each row: one number for each group under each condition
    ticks: Array  # of each row: its step in time, or else its place in its series
    timed: bool  # whether a time column or the user says that the rows are a time series
    grouped: bool  # whether the groups are known
    listed_by: Sequence[str]  # the columns that seem to mark groups, if those are not known
    rows_given: int
    left_out: Mapping[str, str]
    notes: Notes
    # `arranged` sets the rest.
    lags: int = 0
    caveat: str = ""  # why no edge can be more than plausible, as a key of the reasons
    merely_sorted: bool = False  # whether a column that sets the order explains its neighbours
    is_reversible: bool = False  # whether nothing shows which way the rows run
    checks: tuple[AssumptionCheck, ...] = ()

    @property
    def count(self) -> int:
        return len(self.names)

    @property
    def numeric(self) -> Array:
        """A mask of the variables that are not categories."""
        return np.array([not states for states in self.states])

    def name(self, node: int) -> str:
        return self.names[node % self.count]

    def numbers(self, node: int) -> Array | None:
        return Column(self.values[:, node], self.states[node % self.count]).as_numbers()

    def taking(self, rows: Array) -> "CausalStudy":
        fields = ("values", "condition", "places", "group", "series", "ticks")
        return replace(self, **{field: getattr(self, field)[rows] for field in fields})

    def without(self, dropped: Array, why: str) -> "CausalStudy":
        """Without some variables. It has no lags yet."""
        left_out = {**self.left_out, **dict.fromkeys(picked(self.names, dropped), why)}
        kept = np.flatnonzero(~dropped)
        _check_enough(len(kept), left_out)
        return replace(
            self,
            names=tuple(self.names[k] for k in kept),
            values=self.values[:, kept],
            states=tuple(self.states[k] for k in kept),
            coarse=self.coarse[kept],
            targets=self.targets[:, kept],
            left_out=left_out,
        )


def _check_enough(count: int, left_out: Mapping[str, str]) -> None:
    if count < 2:
        reasons = listing(f"{name!r} ({why})" for name, why in left_out.items())
        raise InputError(
            f"The data have {counted(count, 'column')} of varying measurements, and at least 2 "
            "are needed."
            + (
                f" Left out were {reasons}; choose with variables= or --columns."
                if left_out
                else ""
            )
        )


def _read_targets(
    targets: Targets, conditions: Sequence[str], names: list[str], left_out: Collection[str]
) -> Array:
    if not isinstance(targets, Mapping):
        raise InputError(
            f"targets is a {type(targets).__name__}; it must map a condition to the variables "
            "that it set, as {'drug': ['Mek']}."
        )
    if targets and conditions == ("",):
        raise InputError(
            "targets needs conditions: give a table for each, or name a column with by= or --by."
        )
    mask = np.zeros((len(conditions), len(names)), bool)
    for label, given in targets.items():
        if as_label(label) not in conditions:
            raise InputError(
                f"targets names the condition {label!r}, which no row has. The conditions are "
                f"{quoted(conditions)}." + suggestion(as_label(label), conditions)
            )
        for name in [] if given is None else as_sequence(given):
            if str(name) not in left_out:
                place = names.index(column_name(name, names, "targets"))
                mask[conditions.index(as_label(label)), place] = True
    return mask


def _usable_rows(columns: Mapping[str, Column], condition: Array, notes: list[str]) -> Array:
    """The rows that are complete and hold no misreading."""
    rows = np.flatnonzero(complete_rows(columns, notes))
    wild = {
        name: misreadings(column.values[rows], condition[rows])
        for name, column in columns.items()
        if not column.states
    }
    lost = np.any([np.zeros(len(rows), bool), *wild.values()], axis=0)
    if lost.any():
        notes.append(
            f"Left out {counted(lost.sum(), 'row')} in which "
            f"{quoted(name for name in wild if wild[name].any())} lies far beyond all other "
            "values, as misreadings and codes for missing do."
        )
    return rows[~lost]


def read_study(
    data: Data,
    by: Hashable = None,
    targets: Targets | None = None,
    groups: Data = None,
    time: Hashable = None,
    variables: Iterable[Hashable] | None = None,
    most_columns: int = MOST_VARIABLES,
) -> CausalStudy:
    """The usable rows and columns of a table, in the order of its groups and its time."""
    frame, condition, conditions = with_conditions(data, by)
    check_limit(
        "There are",
        len(conditions),
        "conditions",
        MOST_CONDITIONS,
        "Merge some, or choose another column.",
    )
    group = np.zeros_like(condition) if groups is None else take_labels(frame, groups, "groups")[0]
    names = list(frame.columns)
    chosen = [] if variables is None else [column_name(k, names, "variables") for k in variables]
    check_size(len(frame), len(chosen or names), most_columns)
    left_out = {name: "not chosen" for name in names if chosen and name not in chosen}
    notes: list[str] = []

    time_name = None if time is None else column_name(time, names, "time")
    unchosen = frame.drop(columns=[name for name in chosen if name != time_name])
    series = condition * (group.max() + 1) + group
    clock, times = row_tests.find_clock(unchosen, series, time_name)
    counters = [name for name in unchosen if row_tests.is_counter(frame[name])]
    left_out |= dict.fromkeys(counters, "index") | dict.fromkeys(clock, "time")
    if counters and not clock and frame[counters[0]].is_monotonic_decreasing:
        times = -times

    columns = {}
    for name in frame.columns.drop(list(left_out)):
        column = read_column(frame[name], notes)
        if isinstance(column, str):
            left_out[name] = column
        else:
            columns[name] = column
    _check_enough(len(columns), left_out)
    rows = _usable_rows(columns, condition, notes)
    untimed = np.isnan(times[rows])
    if untimed.any():
        notes.append(f"Left out {counted(untimed.sum(), 'row')} without a time.")
        rows = rows[~untimed]
    check_size(len(rows), len(columns), most_columns)
    too_small = np.bincount(condition[rows], minlength=len(conditions)) < FEWEST_ROWS
    if too_small.any():
        raise InputError(
            f"Too few usable rows under {quoted(picked(conditions, too_small))}: a condition "
            f"needs {FEWEST_ROWS}. Merge or drop such conditions."
        )

    rows = rows[np.lexsort((times[rows], series[rows]))]
    ticks = row_tests.even_ticks(times[rows], series[rows]) if clock else None
    # Without a clock, a row that was left out is still a gap in its series.
    steps = pd.Series(times).groupby(series).rank(method="first").to_numpy()[rows]
    columns = {name: column.taking(rows) for name, column in columns.items()}
    aimed = _read_targets({} if targets is None else targets, conditions, list(columns), left_out)
    free_rows = ~aimed[condition[rows]]  # a variable that is set to one value is not thereby tied
    coarse = [
        bool(column.states) or is_coarse(column.values[free] if free.any() else column.values)
        for column, free in zip(columns.values(), free_rows.T, strict=True)
    ]
    # Several rows for each time are several series, which the user has to tell apart.
    is_panel = len(np.unique(times)) <= len(times) / 2
    study = CausalStudy(
        names=tuple(columns),
        values=np.column_stack([column.values for column in columns.values()]),
        states=tuple(column.states for column in columns.values()),
        coarse=np.array(coarse),
        conditions=conditions,
        condition=condition[rows],
        targets=aimed,
        declared=targets is not None,
        places=rows,
        group=group[rows],
        series=series[rows],
        ticks=steps if ticks is None else ticks,
        timed=ticks is not None,
        grouped=bool(group.any()),
        listed_by=clock
        if is_panel
        else row_tests.listed_by(frame.iloc[rows].drop(columns=counters)),
        rows_given=len(frame),
        left_out=left_out,
        notes=tuple(notes),
    )
    study = study.without(~varies(study.values), "constant")
    unset = ~study.targets.any(axis=0)
    fixed = unset & _constant_within(study.values, study.condition)
    return study.without(fixed, "constant in each condition")


def _constant_within(values: Array, labels: Array) -> Array:
    return row_tests.less_means(unit_scale(values)[0], labels).std(axis=0) < 1e-9


def _longest_lag(study: CausalStudy) -> int:
    affordable = min(len(study.values) // (10 * study.count), _MOST_NODES // study.count - 2)
    return int(np.clip(affordable, 1, row_tests.MOST_LAGS))


def _past_rows(study: CausalStudy, lags: int) -> Array:
    """(lags + 1, rows): each row that has an unbroken past, and the rows before it."""
    past = np.arange(lags, len(study.values)) - np.arange(lags + 1)[:, None]
    same_series = study.series[past[0]] == study.series[past[-1]]
    return past[:, same_series & (np.diff(study.ticks[past], axis=0) == -1).all(axis=0)]


def with_lags(study: CausalStudy, lags: int) -> CausalStudy:
    """The rows whose past is known, each with that past beside it.

    A series that is known to be one gets a further step, which causes nothing. It is there to test
    the longest lags against hidden causes.
    """
    if study.count * (lags + 1) > _MOST_NODES:
        raise InputError(
            f"lags is {lags}, and {study.count} variables allow {_MOST_NODES // study.count - 1}. "
            "Lower it, or use fewer columns."
        )
    past = _past_rows(study, lags)
    needed = study.count * (lags + 1) + SPARE_ROWS
    if past.shape[1] < needed:
        raise InputError(
            f"With lags={lags}, {past.shape[1]:,} rows have a complete past, and at least "
            f"{needed:,} are needed. Lower lags, or record more rows."
        )
    longer = _past_rows(study, lags + 1)
    if study.timed and lags and longer.shape[1] >= max(needed, 0.7 * past.shape[1]):
        past = longer
    return replace(study.taking(past[0]), values=np.hstack(list(study.values[past])), lags=lags)


def _lag_order(study: CausalStudy) -> int:
    """The longest lag with a clear effect, in a regression of each variable on all the past."""
    values = row_tests.less_means(unit_scale(study.values)[0], study.condition)
    for longest in range(_longest_lag(study), 0, -1):
        past = _past_rows(study, longest)
        # Gaps cost more rows the longer the lags are.
        if past.shape[1] > max(len(values) / 3, study.count * (longest + 1) + SPARE_ROWS):
            now, *earlier = values[past[:, : row_tests.MOST_ROWS_TESTED]]
            x = standardise(np.hstack(earlier))
            inverse = np.linalg.pinv(x.T @ x, hermitian=True)
            weights = inverse @ x.T @ now
            variances = np.outer(inverse.diagonal(), (now - x @ weights).var(axis=0))
            limit = stats.f.isf(0.01 / weights.size, 1, len(x) - x.shape[1])
            clear = weights**2 * (1 - x.shape[1] / len(x)) > limit * variances
            return int(np.nonzero(clear)[0].max(initial=0)) // study.count + 1
    return 0


def _within_groups(study: CausalStudy) -> CausalStudy:
    """Each row against the others of its group, so that whatever a group shares drops out.

    The first row of each group then follows from the rest, and is not counted again.
    """
    later = np.diff(study.series, prepend=-1) == 0
    if later.sum() < study.count + SPARE_ROWS:
        raise InputError(
            f"{len(later):,} rows in {(~later).sum():,} groups leave too few to compare within "
            "groups. Leave out groups= if nearly every row is its own group."
        )
    study = study.without(_constant_within(study.values, study.series), "constant in each group")
    within = row_tests.less_means(study.values, study.series)
    between = row_tests.less_means(study.values, study.condition) - within
    text = f"Rows are compared within each of {(~later).sum():,} groups."
    checks = (AssumptionCheck("groups", True, text),)
    return replace(study, values=study.values - between * study.numeric, checks=checks).taking(
        later
    )


def _without_background(study: CausalStudy) -> CausalStudy:
    """Without the calendar, such as a column of years or weekdays, and its trend and seasons."""
    has_few_values = pd.DataFrame(study.values).nunique().to_numpy() < len(study.values) / 3
    # A switch that is thrown once may be a cause, and stays.
    is_switch = (np.diff(study.values, axis=0) != 0).sum(axis=0) == 1
    calendar = row_tests.ordering_columns(study.values) & has_few_values & ~is_switch
    study = study.without(calendar, "a function of time")
    standard, scale = unit_scale(study.values)
    standard *= study.numeric
    background, has_trend, periods = row_tests.fit_background(standard, study.ticks, study.series)
    parts = ["a trend"] if has_trend else []
    if periods:
        lengths = listing((f"{period:.4g}" for period in sorted(periods)[::-1]), 5)
        parts.append(f"seasons with periods of {lengths} steps")
    if not parts:
        return study
    text = f"Taken out of each numeric column: {' and '.join(parts)}."
    checks = (*study.checks, AssumptionCheck("trend and seasons", True, text))
    study = replace(study, values=study.values - background * scale, checks=checks)
    return study.without(unit_scale(study.values)[1] < 1e-3 * scale, "a function of time")


def _order_of_rows(study: CausalStudy) -> tuple[float, bool, bool]:
    """The results of `lagged_dependence`, and whether neighbours are alike at all."""
    rows = slice(row_tests.MOST_ROWS_TESTED)
    scores = row_tests.unordered_scores(unit_scale(study.values[rows])[0])
    scores = row_tests.less_means(scores, study.series[rows])
    strongest, has_arrow = row_tests.lagged_dependence(scores, _longest_lag(study))
    return strongest, has_arrow, strongest > 0 or row_tests.neighbours_are_alike(scores)


def arranged(study: CausalStudy, lags: int | None) -> CausalStudy:
    """The study with its groups, trend and seasons taken out, and with the lags that it needs."""
    study = replace(study, timed=study.timed or bool(lags))
    is_ordered = row_tests.ordering_columns(study.values[: row_tests.MOST_ROWS_TESTED]).any()
    if study.grouped:
        study = _within_groups(study)
    strongest, has_arrow, alike = _order_of_rows(study)
    in_unnamed_groups = alike and bool(study.listed_by) and not (study.timed or study.grouped)
    # Taking out the means of short groups makes their rows differ more than by chance.
    in_short_groups = (
        study.grouped
        and not study.timed
        and np.diff(study.series).astype(bool).mean() > 1 / FEWEST_ROWS
    )
    could_be_series = not (in_unnamed_groups or in_short_groups)
    if study.timed or (could_be_series and (strongest or (alike and not is_ordered))):
        study = _without_background(study)
        strongest, has_arrow, still_alike = _order_of_rows(study)
    else:
        strongest = 0.0
        still_alike = alike and not in_short_groups
    order = lags if lags is not None else _lag_order(study) if strongest else 0
    # Without an arrow of time, the past is only a nuisance, and one row of it is enough.
    is_reversible = order > 0 and not (study.timed or has_arrow)
    order = 1 if is_reversible else order

    caveat = ""
    text = "No row depends on the rows just before it."
    if strongest:
        text = f"Rows depend on earlier rows, with a correlation of up to {strongest:.2f}."
    if order:
        text += f" Effects over {counted(order, 'lag')} are fitted."
    if in_unnamed_groups:
        caveat = "alike"
        text = (
            f"The rows are listed in groups by {quoted(study.listed_by)}, so they are neither "
            "independent nor a time series. Name the groups' column with groups= or --groups, or "
            "give lags= or --lags if they are a series after all."
        )
    elif still_alike and not order:
        caveat = "alike"
        text = (
            "Neighbouring rows are alike, but no lags are fitted, so edges may be chance or stand "
            "in for lagged effects. If the rows come in groups, name them with groups= or --groups."
        )
    elif alike and not (study.timed or in_short_groups):
        caveat = "series"
        text += " Nothing says that the rows are a time series; a time column or lags would."
    if study.numeric.any():
        names = picked(study.names, study.numeric)
        check_independent(unit_scale(study.values[:, study.numeric])[0], names)
    study = replace(
        study,
        caveat=caveat,
        is_reversible=is_reversible,
        merely_sorted=bool(is_ordered and not alike),
        checks=(AssumptionCheck("time", bool(strongest), text), *study.checks),
        notes=(*study.notes, text) if caveat == "alike" else study.notes,
    )
    return with_lags(study, order)


@dataclass(frozen=True, eq=False)
class Knowledge:
    """What the user knows. Masks are over [effect, cause]."""

    required: Array  # instantaneous edges
    forbidden: Array  # at every lag
    tier: Array  # of each variable, from 0; NaN for one that is in none
    alpha: float  # about the chance of keeping any false edge

    @property
    def ruled_out(self) -> Array:
        """The instantaneous edges that are forbidden, or that would run against the tiers."""
        return self.forbidden | (self.tier[:, None] < self.tier)


def named_pairs(mask: Array, names: Sequence[str]) -> list[tuple[str, str]]:
    """The (cause, effect) pairs of a mask, which is indexed [effect, cause]."""
    return [(names[cause], names[effect]) for cause, effect in np.argwhere(mask.T)]


def edge_names(mask: Array, names: Sequence[str], sign: str = " -> ") -> str:
    return listing(map(sign.join, named_pairs(mask, names)))


def check_acyclic(graph: nx.DiGraph, subject: str, advice: str) -> None:
    if not nx.is_directed_acyclic_graph(graph):
        circle = [cause for cause, _ in nx.find_cycle(graph)]
        raise InputError(f"{subject} the cycle {' -> '.join([*circle, circle[0]])}. {advice}")


def check_probability(name: str, value: float) -> float:
    if check_positive(name, value) >= 1:
        raise InputError(f"{name} is {value:g}; it is a probability, and must be below 1.")
    return float(value)


def read_tiers(tiers: Tiers | None, names: Sequence[str]) -> dict[str, int]:
    """The tier of each column that is in one."""
    if isinstance(tiers, str | Mapping | set):
        raise InputError(
            f"tiers is {tiers!r:.60}; it must list groups of columns, earliest first, as "
            "[['age', 'sex'], ['dose'], ['outcome']]."
        )
    places: dict[str, int] = {}
    for place, members in enumerate([] if tiers is None else tiers):
        for member in as_sequence(members):
            name = column_name(member, names, "tiers")
            if places.setdefault(name, place) != place:
                raise InputError(f"{name!r} is in two tiers. Keep it in one.")
    return places


def edge_mask(edges: Pairs, names: Sequence[str], option: str) -> Array:
    """An end called * stands for every other column."""
    mask = np.zeros((len(names),) * 2, bool)
    for edge in as_sequence(edges):
        if isinstance(edge, str) or not isinstance(edge, Sequence | np.ndarray) or len(edge) != 2:
            raise InputError(
                f"{option} holds {edge!r:.60}; it must list (cause, effect) pairs, as [('a', 'b')]."
            )
        cause, effect = (
            slice(None) if end == "*" else names.index(column_name(end, names, option))
            for end in edge
        )
        diagonal = mask.diagonal().copy()
        mask[effect, cause] = True
        if "*" in list(edge):
            np.fill_diagonal(mask, diagonal)
    return mask


def read_knowledge(
    study: CausalStudy, required: Pairs, forbidden: Pairs, tiers: Tiers | None, alpha: float
) -> Knowledge:
    names = study.names
    known = [*study.names, *study.left_out]
    places = read_tiers(tiers, known)
    knowledge = Knowledge(
        edge_mask(required, names, "required"),
        edge_mask(forbidden, known, "forbidden")[: study.count, : study.count],
        np.array([places.get(name, np.nan) for name in names], float),
        check_probability("alpha", alpha),
    )
    contradictions = knowledge.required & knowledge.ruled_out
    if contradictions.any():
        raise InputError(
            f"{edge_names(contradictions, names)} is both required and forbidden, by name or by "
            "the tiers. Remove it from one."
        )
    graph = nx.DiGraph(named_pairs(knowledge.required, names))
    check_acyclic(graph, "The required edges form", "The model is acyclic, so remove one of them.")
    return knowledge

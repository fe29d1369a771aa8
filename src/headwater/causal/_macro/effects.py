"""`hw.causal.check_effects`: whether proposed macro variables have well-defined effects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, Literal

import networkx as nx
import numpy as np
from numpy.linalg import lstsq
from numpy.random import Generator, default_rng
from scipy import stats
from scipy.spatial import KDTree

from headwater.causal._macro.experiments import (
    FEWEST_ROWS,
    Definition,
    Experiments,
    critical,
    fit_line,
    macro_values,
    read_definition,
    read_experiments,
    usual_deviation,
)
from headwater.causal._scm.syntax import names_in
from headwater.causal.measurements import picked, quoted, rounded, varies
from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError, inside, listing
from headwater.core.parallel import serial_blas
from headwater.core.progress import progress
from headwater.core.result import Result, Section
from headwater.core.validation import RandomState, check_positive, generator
from headwater.measure.independence import joint_autocorrelation_time

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CAUSES = 10
_CALIPER = 0.25  # matched rows lie within so many standard deviations, as is usual in matching
_ROUNDS = 6  # of matching, each among the rows that the last one left
_MOST_ROWS = 20_000  # of one intervention that are matched
_MOST_GAPS_SHOWN = 8
_OFF_LINE = "mean, off the line"

EffectVerdict = Literal["consistent", "inconsistent", "undecided"]
Tables = Arrays  # for each intervention, the causes' columns and then the effect's


@dataclass(frozen=True)
class Gap:
    """How much more the effect is under `first` than `second`, in its own units.

    `aspect` is its "mean" or "spread" among rows with equal causes, its mean in one part of their
    range, or "mean, off the line": what one line through all the interventions' means leaves.
    The truth is within `margin` of `size`, for all gaps together, with a confidence of 99%.
    """

    first: str
    second: str
    aspect: str
    size: float
    margin: float


@dataclass(frozen=True, eq=False)
class EffectCheck(Result):
    """The result of `check_effects`.

    Attributes
    ----------
    verdict : "consistent", "inconsistent" or "undecided"
    reason : str
    causes : tuple of str
    effect : str
    witness : Gap or None
        The two interventions that disagree most, if any do.
    tolerance : float
        The gap that counts, in the effect's units.
    gaps : tuple of Gap
        For each pair of interventions, its largest gap of each kind.
    means : dict
        Under each intervention, the mean of each cause and of the effect.
    """

    verdict: EffectVerdict
    reason: str
    witness: Gap | None
    causes: tuple[str, ...]
    effect: str
    tolerance: float
    gaps: tuple[Gap, ...] = field(repr=False)
    means: dict[str, dict[str, float]] = field(repr=False)
    _tables: Tables = field(repr=False)

    @property
    def summary(self) -> str:
        """The verdict and its reason."""
        return f"{self.verdict.capitalize()}. {self.reason}"

    def _draw(self, figure: "Figure") -> None:
        from headwater.plot.causal import effects

        effects(self, self._tables, figure)

    def sections(self) -> list[Section]:
        means = [(name, *(rounded(x, 5) for x in row.values())) for name, row in self.means.items()]
        gaps = [
            (g.first, g.second, g.aspect, rounded(g.size), rounded(g.margin, 3)) for g in self.gaps
        ]
        return [
            Section(
                "The interventions",
                "Their means. If the effect is well defined, equal causes go with equal effects.",
                [("intervention", *self.causes, self.effect), *means],
                self._draw,
            ),
            Section(
                "The largest gaps",
                f"How much more {self.effect} is under the first than the second, where the causes "
                "are equal or against one line through all the means. A gap counts beyond "
                f"{rounded(self.tolerance, 3)} and beyond its margin.",
                [("first", "second", "in", "gap", "margin"), *gaps[:_MOST_GAPS_SHOWN]],
            ),
        ]


def _matched(first: Array, second: Array, rng: Generator) -> tuple[Array, Array]:
    """Pairs of rows whose causes are each other's nearest, and near; no row is used twice."""
    rows = np.vstack([first, second])
    causes = rows[:, :-1]
    unit = np.minimum(first.std(axis=0), second.std(axis=0))[:-1]
    unit = np.maximum(unit, 1e-9 * abs(causes).max(axis=0) + 1e-300)
    points = (causes - causes.mean(axis=0)) / unit + 1e-3 * rng.random(causes.shape)  # breaks ties
    ours = rng.permutation(len(first))[:_MOST_ROWS]
    theirs = rng.permutation(len(second))[:_MOST_ROWS] + len(first)
    limit = _CALIPER * np.sqrt(len(unit))
    pairs = []
    for _ in range(_ROUNDS):
        # Where no row is near, a tree answers with the number of its rows.
        there = KDTree(points[theirs]).query(points[ours], distance_upper_bound=limit)[1]
        back = KDTree(points[ours]).query(points[theirs], distance_upper_bound=limit)[1]
        mutual = np.append(back, -1)[there] == np.arange(len(ours))
        pairs.append([ours[mutual], theirs[there[mutual]]])
        ours = ours[~mutual]
        theirs = np.delete(theirs, there[mutual])
    return tuple(rows[np.hstack(pairs)])


def _differences(first: Array, second: Array, names: list[str]) -> Iterator[tuple[str, Array]]:
    """Between matched rows: in the effect, then in parts of the causes' range, then in spread."""
    count = len(first)
    causes = np.array([first[:, :-1], second[:, :-1]])
    effects = first[:, -1], second[:, -1]
    scale = np.where(varies(causes[0]), causes[0].std(axis=0), np.inf)
    standard = (causes - causes[0].mean(axis=0)) / scale
    degree = 3 if count > 30 * len(names) else 1
    bases = np.dstack([np.ones((2, count)), *(standard ** (k + 1) for k in range(degree))])
    curves = [lstsq(basis, y)[0] for basis, y in zip(bases, effects, strict=True)]
    # Matched rows are close and not equal, so allow for the step between them.
    gaps = effects[0] - effects[1] - (bases[0] - bases[1]) @ np.mean(curves, axis=0)
    yield "mean", gaps
    for name, column in zip(names, causes.sum(axis=0).T, strict=True):
        low, high = np.quantile(column, [1 / 3, 2 / 3])
        parts = {"low": column <= low, "high": column >= high}
        parts["middling"] = ~(parts["low"] | parts["high"])
        for word, part in parts.items():
            if 3 * FEWEST_ROWS <= part.sum() < count:
                yield f"mean at {word} {name}", gaps[part]
    residuals = effects - np.einsum("srk,sk->sr", bases, curves)
    # The second term averages 0. It adds the error of the centre, which skewed noise passes on.
    spreads = abs(residuals) - np.sign(residuals).mean(axis=1, keepdims=True) * residuals
    yield "spread", spreads[0] - spreads[1]


def _causes_are_alike(first: Array, second: Array) -> bool:
    """Whether two samples of the causes are shown to have nearly one distribution."""
    sizes = abs(np.vstack([first, second])).max(axis=0) + 1e-300
    columns = ((table / sizes)[:, :-1].round(9).T for table in (first, second))
    enough = min(len(first), len(second)) >= 100
    return all(
        not np.ptp([*a, *b]) or (enough and stats.ks_2samp(a, b, method="asymp").pvalue >= 0.01)
        for a, b in zip(*columns, strict=True)
    )


def _sureness(gap: Gap) -> float:
    return abs(gap.size) - gap.margin


class _Gaps:
    """Every gap between the interventions, and what they amount to."""

    def __init__(self, tables: Tables, names: list[str], tolerance: float, seed: int) -> None:
        self.tables = tables
        *causes, self.effect = names
        self.causes = listing(causes)
        pooled = np.vstack(list(tables.values()))
        y = pooled[:, -1]
        if not varies(y):
            raise InputError(f"{self.effect!r} never changes, so no effect on it can be seen.")
        deviation = usual_deviation(table[:, -1] for table in tables.values())
        self.limit = float(max(tolerance * deviation, 1e-9 * np.ptp(y), 1e-12 * abs(y).max()))
        moving = np.append(varies(pooled[:, :-1]), False)
        weights = np.eye(len(names))[-1]
        self.on_line = set(tables)  # those whose means test the line, and do not merely fix it
        if moving.any():
            line = fit_line(
                [table[:, moving] for table in tables.values()], y, picked(names, moving)
            )
            weights[moving] = -line.slope
            self.on_line = set(picked(list(tables), line.leverage < 0.99))
        residuals = {name: table @ weights for name, table in tables.items()}
        self.autocorrelation_times = {
            name: joint_autocorrelation_time(x) for name, x in residuals.items()
        }
        pairs = list(combinations(tables, 2))
        self.tests = len(pairs) * 3 * len(names)
        self.off_line = []
        self.matched = []
        with progress("Comparing", len(pairs)) as advance:
            for pair in pairs:
                a, b = map(residuals.__getitem__, pair)
                error = np.hypot(stats.sem(a), stats.sem(b))
                self.off_line.append(
                    self._gap(pair, _OFF_LINE, a.mean() - b.mean(), error, min(len(a), len(b)))
                )
                a, b = _matched(tables[pair[0]], tables[pair[1]], default_rng(seed))
                if len(a) >= FEWEST_ROWS:
                    for aspect, x in _differences(a, b, causes):
                        self.matched.append(self._gap(pair, aspect, x.mean(), stats.sem(x), len(x)))
                advance()

    def _gap(self, pair: tuple[str, str], aspect: str, size: float, error: float, rows: int) -> Gap:
        time = max(map(self.autocorrelation_times.__getitem__, pair))
        margin = critical(self.tests, max(round(rows / time), 3)) * np.sqrt(time) * error
        return Gap(*pair, aspect, float(size), float(margin))

    def _conflicts(self, gaps: list[Gap]) -> list[Gap]:
        """Those beyond both chance and the tolerance: of whole ranges first, then the surest."""
        conflicts = (gap for gap in gaps if abs(gap.size) > max(gap.margin, self.limit))
        return sorted(conflicts, key=lambda gap: (" at " in gap.aspect, -_sureness(gap)))

    def _unconfirmed(self) -> list[str]:
        """The interventions that are not shown to agree with all the rest, if only by a chain."""
        gaps = [gap for gap in self.matched if gap.aspect == "mean"]
        if not self._conflicts(self.off_line):
            gaps += [gap for gap in self.off_line if {gap.first, gap.second} <= self.on_line]
        small = [(g.first, g.second) for g in gaps if abs(g.size) + g.margin <= self.limit]
        agreeing = max(nx.connected_components(nx.Graph(small)), key=len, default=())
        return [name for name in self.tables if name not in agreeing]

    def _described(self, gap: Gap) -> str:
        word, _, where = gap.aspect.partition(" at ")
        lead = f"at the same {where or self.causes}"
        if gap.aspect == _OFF_LINE:
            word = "mean"
            lead = "against a straight line"
        higher, lower = (gap.first, gap.second) if gap.size > 0 else (gap.second, gap.first)
        return (
            f"{lead}, the {word} of {self.effect} is {rounded(abs(gap.size))} ± "
            f"{rounded(gap.margin, 2)} higher under {higher!r} than under {lower!r}"
        )

    def decide(self) -> tuple[EffectVerdict, str, Gap | None]:
        causes = self.causes
        matched = self._conflicts(self.matched)
        bent = self._conflicts(self.off_line)
        direct = [
            g for g in matched if _causes_are_alike(self.tables[g.first], self.tables[g.second])
        ]
        for gap in direct or (bent and matched):
            reason = (
                f"The effect of {causes} on {self.effect} is not well defined: "
                f"{self._described(gap)}. Split or reweight the cause, add another that these "
                "interventions change, or allow only one of them."
            )
            return "inconsistent", reason, gap
        if matched:
            reason = (
                f"The interventions' means do not contradict one linear effect, but "
                f"{self._described(matched[0])}. A hidden common cause would do that, and so would "
                f"an ill-defined effect. Record two that change {causes} alike by other means."
            )
            return "undecided", reason, matched[0]
        loose = self._unconfirmed()
        if not loose:
            reason = (
                f"All {len(self.tables)} interventions agree on the effect of {causes} on the mean "
                f"of {self.effect}, to within {rounded(self.limit, 3)}, and no difference in its "
                "spread was found. That says nothing of other ways to intervene."
            )
            return "consistent", reason, None
        if bent:
            reason = (
                f"The effect is nonlinear or not well defined: {self._described(bent[0])}. To tell "
                f"which, record interventions that give {causes} the same values as "
                f"{quoted(loose)}."
            )
            return "undecided", reason, bent[0]
        reason = (
            f"No disagreement was found, but one above {rounded(self.limit, 3)} cannot be ruled "
            f"out for {quoted(loose)}. Record more rows, or interventions that give {causes} the "
            "same values."
        )
        if serial := [name for name in loose if self.autocorrelation_times[name] > 2]:
            reason += (
                f" Neighbouring rows are alike under {quoted(serial)}, so they count for less."
            )
        return "undecided", reason, None

    def largest(self) -> tuple[Gap, ...]:
        """For each pair, its surest gap among matched rows and its gap off the line."""
        matched = {(g.first, g.second): g for g in sorted(self.matched, key=_sureness)}
        return tuple(sorted([*matched.values(), *self.off_line], key=_sureness, reverse=True))


def check_effects(
    data: Experiments,
    tau: Mapping[str, Definition],
    effect: str,
    *,
    by: str | None = None,
    tolerance: float = 0.2,
    random_state: RandomState = 0,
) -> EffectCheck:
    """Test whether the macro variables of `tau` have one effect, however they were changed.

    Total cholesterol has not: raising it through LDL or through HDL has opposite effects
    (Spirtes and Scheines, 2004). No intervention may act on the effect but through these causes.

    Parameters
    ----------
    data
        A table for each intervention's name; or one DataFrame, whose column `by` names each row's.
    tau
        Each cause, as an expression, a function or weights: {"total": "LDL + HDL"}.
    effect
        A column, or an entry of `tau`.
    tolerance
        The gap that counts, as a share of the effect's median standard deviation within
        interventions.
    by : str, optional
    random_state : int or Generator

    Returns
    -------
    EffectCheck

    Examples
    --------
    >>> import headwater as hw
    >>> body = hw.causal.SEM({"LDL": "3", "HDL": "1", "risk": "LDL - HDL + normal(0, 1)"})
    >>> diets = {"butter": body.do(LDL=4), "fish": body.do(HDL=2)}
    >>> data = {name: diet.sample(200, random_state=0) for name, diet in diets.items()}
    >>> hw.causal.check_effects(data, {"total": "LDL + HDL"}, "risk").verdict
    'inconsistent'
    """
    tolerance = check_positive("tolerance", tolerance)
    if not isinstance(tau, Mapping) or not isinstance(effect, str):
        raise InputError(
            "tau must map names to macro variables, as {'total': 'a + b'}, and effect be a name."
        )
    causes = tuple(key for key in tau if key != effect)
    if not 1 <= len(causes) <= MOST_CAUSES:
        raise InputError(
            f"tau has {len(causes)} causes of {effect!r}, where 1 to {MOST_CAUSES} are needed."
        )
    frames = read_experiments(data, by)
    columns = list(next(iter(frames.values())))
    names = [*causes, effect]
    nodes = {key: read_definition(key, tau.get(key, {key: 1.0}), columns) for key in names}
    *cause_nodes, effect_node = nodes.values()
    if shared := set(names_in(effect_node)).intersection(names_in(*cause_nodes)):
        raise InputError(
            f"{quoted(sorted(shared))} would be part of both a cause and the effect, which ties "
            "them whatever the interventions do. Leave it out of one."
        )
    tables = {}
    means = {}
    for name, frame in frames.items():
        with inside(f"Under {name!r}"):
            tables[name] = macro_values(nodes, frame)
        means[name] = dict(zip(names, tables[name].mean(axis=0).tolist(), strict=True))
    with serial_blas():
        gaps = _Gaps(tables, names, tolerance, int(generator(random_state).integers(2**31)))
    return EffectCheck(*gaps.decide(), causes, effect, gaps.limit, gaps.largest(), means, tables)

"""`hw.causal.check_effects`: whether proposed macro variables have well-defined effects."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import combinations
from typing import Any, Literal

import numpy as np

from headwater.causal._macro.contrasts import alike, at_equal_causes
from headwater.causal._macro.experiments import (
    critical,
    fit_line,
    macro_inputs,
    macro_values,
    read_experiments,
    usual_deviation,
)
from headwater.causal._scm.problem_files import inside
from headwater.causal.measurements import quoted, rounded, varies
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing
from headwater.core.parallel import serial_blas
from headwater.core.progress import progress
from headwater.core.validation import check_positive, generator
from headwater.measure.independence import joint_autocorrelation_time

MOST_CAUSES = 10
_LINE = "mean, off the line"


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
class EffectCheck:
    """The result of `check_effects`. Print it for the verdict in words.

    Attributes
    ----------
    verdict : "consistent", "inconsistent" or "undecided"
    witness : Gap or None
        The two interventions that disagree most, if any do.
    tolerance
        The gap that counts, in the effect's units.
    gaps
        For each pair of interventions, its largest gap of each kind.
    means
        Under each intervention, the mean of each cause and of the effect.
    """

    verdict: Literal["consistent", "inconsistent", "undecided"]
    reason: str
    causes: tuple[str, ...]
    effect: str
    witness: Gap | None
    tolerance: float
    gaps: tuple[Gap, ...] = field(repr=False)
    means: dict[str, dict[str, float]] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The result, ready for JSON.

        Returns
        -------
        dict
        """
        return asdict(self)

    def __str__(self) -> str:
        return textwrap.fill(f"{self.verdict.capitalize()}. {self.reason}", 96)


def macro_data(
    data: Any, tau: Any, effect: str, by: str | None
) -> tuple[list[str], dict[str, Array]]:
    """The causes' names; and for each intervention, the causes' columns and then the effect's."""
    if not isinstance(tau, Mapping) or not isinstance(effect, str):
        raise InputError(
            "tau must map names to macro variables, as {'total': 'a + b'}, and effect be a name."
        )
    causes = [key for key in tau if key != effect]
    if not 1 <= len(causes) <= MOST_CAUSES:
        raise InputError(
            f"tau has {len(causes)} causes of {effect!r}, where 1 to {MOST_CAUSES} are needed."
        )
    entries = {key: tau[key] for key in causes} | {effect: tau.get(effect, {effect: 1.0})}
    frames, tables = read_experiments(data, by), {}
    columns = list(next(iter(frames.values())).columns)
    *inputs, outputs = (macro_inputs(*entry, columns) for entry in entries.items())
    if shared := [name for name in outputs if any(name in names for names in inputs)]:
        raise InputError(
            f"{quoted(shared)} would be part of both a cause and the effect, which ties them "
            "whatever the interventions do. Leave it out of one."
        )
    for name, frame in frames.items():
        with inside(f"Under {name!r}"):
            tables[name] = np.column_stack([macro_values(*e, frame) for e in entries.items()])
    return causes, tables


def _reach(tests: int, rows: int, span: float) -> float:
    """How many standard errors chance can give, if `span` rows are worth one independent row."""
    return critical(tests, max(round(rows / span), 3)) * float(np.sqrt(span))


class _Gaps:
    """Every gap between the interventions, and which of them count."""

    def __init__(
        self, tables: dict[str, Array], causes: Sequence[str], tolerance: float, seed: int
    ) -> None:
        self.x = {name: table[:, :-1] for name, table in tables.items()}
        self.y = y = {name: table[:, -1] for name, table in tables.items()}
        pooled = np.concatenate(list(y.values()))
        rounding = max(1e-9 * np.ptp(pooled), 1e-12 * np.abs(pooled).max())
        self.limit = float(max(tolerance * usual_deviation(y.values()), rounding))
        pairs = list(combinations(tables, 2))
        tests = len(pairs) * (3 + 3 * len(causes))
        left, self.leverage = y, np.zeros(len(tables))
        if len(live := np.flatnonzero(varies(np.vstack(list(self.x.values()))))):
            moving = {name: x[:, live] for name, x in self.x.items()}
            names = [causes[k] for k in live.tolist()]
            line = fit_line([*moving.values()], [part[:, None] for part in y.values()], names)
            left = {name: y[name] - moving[name] @ line.slope[:, 0] for name in tables}
            self.leverage = line.leverage
        self.spans = {name: joint_autocorrelation_time(part) for name, part in left.items()}
        self.off_line: list[Gap] = []
        self.matched: list[Gap] = []
        with progress("Comparing", len(pairs)) as advance:
            for a, b in pairs:
                error = np.sqrt(sum(left[k].var(ddof=1) / len(left[k]) for k in (a, b)))
                span = max(self.spans[a], self.spans[b])
                margin = _reach(tests, min(len(y[a]), len(y[b])), span) * float(error)
                size = float(left[a].mean() - left[b].mean())
                self.off_line.append(Gap(a, b, _LINE, size, margin))
                for found in at_equal_causes((self.x[a], self.x[b]), (y[a], y[b]), causes, seed):
                    margin = _reach(tests, found.rows, span) * found.stderr
                    self.matched.append(Gap(a, b, found.aspect, found.gap, margin))
                advance()

    def conflicts(self, gaps: Sequence[Gap]) -> list[Gap]:
        """Those beyond both chance and the tolerance; the surest first."""
        found = [gap for gap in gaps if abs(gap.size) > max(gap.margin, self.limit)]
        return sorted(found, key=lambda gap: gap.margin - abs(gap.size))

    def small(self, gap: Gap) -> bool:
        return abs(gap.size) + gap.margin <= self.limit

    def unconfirmed(self) -> list[str]:
        """The interventions that are not shown to agree with all the rest, if only by a chain."""
        names, tested = list(self.x), self.leverage < 0.99
        links = [gap for gap in self.matched if gap.aspect == "mean"]
        if not self.conflicts(self.off_line):
            on_line = {name for name, free in zip(names, tested, strict=True) if free}
            links += [gap for gap in self.off_line if {gap.first, gap.second} <= on_line]
        group = {name: {name} for name in names}
        for gap in filter(self.small, links):
            joined = group[gap.first] | group[gap.second]
            group |= dict.fromkeys(joined, joined)
        largest = max(group.values(), key=len)
        return [name for name in names if name not in largest or len(largest) == 1]


def _described(gap: Gap, causes: str, effect: str) -> str:
    word, _, where = gap.aspect.partition(" at ")
    size = f"{rounded(abs(gap.size))} ± {rounded(gap.margin, 2)}"
    what = f"the {word.split(',')[0]} of {effect} is {size}"
    ends = (gap.first, gap.second) if gap.size > 0 else (gap.second, gap.first)
    lead = f"at the same {where or causes}" if gap.aspect != _LINE else "against a straight line"
    return f"{lead}, {what} higher under {ends[0]!r} than under {ends[1]!r}"


def _decide(found: _Gaps, causes: str, effect: str) -> tuple[Any, str, Gap | None]:
    matched, bent = found.conflicts(found.matched), found.conflicts(found.off_line)
    whole = [gap for gap in matched if " at " not in gap.aspect]
    twins = (gap for gap in whole + matched if alike(found.x[gap.first], found.x[gap.second]))
    if witness := next(twins, None) or (bent and next(iter(whole + matched), None)):
        return (
            "inconsistent",
            f"The effect of {causes} on {effect} is not well defined: "
            f"{_described(witness, causes, effect)}. Split or reweight the cause, add another that "
            "these interventions change, or allow only one of them.",
            witness,
        )
    if matched:
        witness = (whole + matched)[0]
        return (
            "undecided",
            f"The interventions' means do not contradict one linear effect, but "
            f"{_described(witness, causes, effect)}. A hidden common cause would do that, and so "
            f"would an ill-defined effect. Record two that change {causes} alike by other means.",
            witness,
        )
    if not (loose := found.unconfirmed()):
        return (
            "consistent",
            f"All {len(found.x)} interventions agree on the effect of {causes} on the mean of "
            f"{effect}, to within {rounded(found.limit, 3)}, and no difference in its spread was "
            "found. That says nothing of other ways to intervene.",
            None,
        )
    if bent:
        return (
            "undecided",
            f"The effect is nonlinear or not well defined: {_described(bent[0], causes, effect)}. "
            f"To tell which, record interventions that give {causes} the same values as "
            f"{quoted(loose)}.",
            bent[0],
        )
    serial = [name for name in loose if found.spans[name] > 2]
    return (
        "undecided",
        f"No disagreement was found, but one above {rounded(found.limit, 3)} cannot be ruled out "
        f"for {quoted(loose)}. Record more rows, or interventions that give {causes} the same "
        "values."
        + f" Neighbouring rows are alike under {quoted(serial)}, so they count for less."
        * bool(serial),
        None,
    )


def check_effects(
    data: Any,
    tau: Mapping[str, Any],
    effect: str,
    *,
    by: str | None = None,
    tolerance: float = 0.2,
    random_state: Any = 0,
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
        With `verdict`, `reason`, `witness`, `gaps` and `means`.

    Examples
    --------
    >>> import headwater as hw
    >>> body = hw.causal.SEM({"LDL": "3", "HDL": "1", "risk": "LDL - HDL + normal(0, 1)"})
    >>> diets = {"butter": body.do(LDL=4), "fish": body.do(HDL=2)}
    >>> data = {name: diet.sample(200, random_state=0) for name, diet in diets.items()}
    >>> hw.causal.check_effects(data, {"total": "LDL + HDL"}, "risk").verdict
    'inconsistent'
    """
    tolerance, rng = check_positive("tolerance", tolerance), generator(random_state)
    causes, tables = macro_data(data, tau, effect, by)
    if not varies(np.vstack(list(tables.values())))[-1]:
        raise InputError(f"{effect!r} never changes, so no effect on it can be seen.")
    with serial_blas():
        found = _Gaps(tables, causes, tolerance, int(rng.integers(2**31)))
    verdict, reason, witness = _decide(found, listing(causes), effect)
    largest = {
        (gap.first, gap.second, gap.aspect == _LINE): gap
        for gap in sorted(found.matched + found.off_line, key=lambda g: abs(g.size) - g.margin)
    }
    means = {
        name: dict(zip([*causes, effect], table.mean(axis=0).tolist(), strict=True))
        for name, table in tables.items()
    }
    gaps = tuple(sorted(largest.values(), key=lambda gap: gap.margin - abs(gap.size)))
    return EffectCheck(verdict, reason, tuple(causes), effect, witness, found.limit, gaps, means)

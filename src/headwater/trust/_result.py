"""What an audit returns: the evidence as data, and as text."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.errors import counted, listing
from headwater.core.result import VERDICTS, Hyperlink, LimitCheck, Notes, Result, Section, Verdict
from headwater.separate.contract import Cause

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DIAGNOSES = {
    "delays": "delays between the channels",
    "noise": "sensor noise",
    "reduction": "what the reduction to fewer components loses",
    "blend": "that sources are blended",
}
_MEANINGS = (
    "supported: the lower limit on its purity is at least {purity:g}.",
    "plausible: independent halves of the data find it again and nothing speaks against it, but "
    "the data cannot rule out noise or a blend.",
    "ambiguous: the halves disagree, or there is evidence of noise, a blend or delays.",
    "dependent: it is one facet of a larger source, or the model is wrong.",
)


def purity_text(purity: float, lower: float) -> str:
    """A purity with its range, as "0.98 (at least 0.93)". The limit is rounded down."""
    return f"{purity:.2f} (at least {int(100 * lower + 1e-9) / 100:.2f})"


@dataclass(frozen=True)
class Finding:
    """One component's verdict, what it means and what to do next, and the numbers behind it."""

    component: int
    cause: Cause | None  # why it is neither supported nor plausible
    meaning: str
    next_step: str
    verdict: Verdict = "ambiguous"
    purity: float = 0.0  # its estimated correlation with one true source
    purity_lower: float = 0.0  # 0 if it fails a check
    other_sources: float = 0.0  # these three shares of its variance add up to 1 - purity²
    noise: float = 0.0
    estimation_error: float = 1.0
    stability: float = 0.0  # its expected correlation with what unlimited data would give
    recurrence: float = 0.0  # the least correlation among it and its matches in the two halves
    leakage: float = 0.0  # the largest share of it that refits take from one other component
    dependence: float = 0.0  # nats beyond chance that it shares with the closest other component
    predictability: float = 0.0  # the share of its variation that all the others together predict
    looks_gaussian: bool = False
    sharing: float | None = None  # of several views: their mean correlation on held-out rows
    group: tuple[int, ...] = ()  # the members of its group, itself included; empty if it has none
    checks: tuple[LimitCheck, ...] = ()  # it is at least plausible if all of these passed

    @property
    def usable(self) -> bool:
        """Whether it is supported or plausible: nothing in the data speaks against it."""
        return self.verdict in ("supported", "plausible")

    @property
    def purity_text(self) -> str:
        """Its purity with the range, which is how a purity is always shown."""
        return purity_text(self.purity, self.purity_lower)

    def card(self, remarks: Sequence[str] = ()) -> Section:
        """Its box in a report. `dataclasses.replace` adds a figure or a sound."""
        failed = [
            f"{check.name} {check.value:.3g}, limit {check.limit:.3g}"
            for check in self.checks
            if not check.passed
        ]
        return Section(
            f"Component {self.component}",
            " ".join([self.meaning, *remarks]),
            points=[" · ".join([f"Purity {self.purity_text}", *failed]), f"Next: {self.next_step}"],
            verdict=self.verdict,
            anchor=f"component-{self.component}",
        )


@dataclass(frozen=True)
class Group:
    """Components that mix among themselves or depend on each other."""

    members: tuple[int, ...]
    stability: float  # of the span of the members, in its weakest direction
    stable: bool  # the span recurs, and is apart from components outside it
    meaning: str


@dataclass(frozen=True, eq=False)
class Audit(Result):
    """The result of `hw.audit`. Print it for a summary; `to_dict()` is ready for JSON.

    Attributes
    ----------
    findings : tuple of Finding
        One a component: its `verdict`, `cause`, `meaning`, `next_step` and `checks`, and the shares
        of it that are `other_sources`, `noise` and `estimation_error`.
    groups : tuple of Group
        Each has `members`, `stability`, `stable` and `meaning`.
    dependence, leakage : (components, components) arrays
    n_splits : int
        How many splits into halves were refitted.
    notes : tuple of str
    conditions : dict
        Of several views, how well their theorems' conditions hold.
    criteria : Criteria
    n_sources : int or None
        How many sources there seem to be, where that differs from the number of components.
    """

    findings: tuple[Finding, ...]
    groups: tuple[Group, ...]
    dependence: Array  # [i, j]: the dependence of each pair beyond chance, in nats
    leakage: Array  # [i, j]: the mean share of a refit's component i that is component j
    n_splits: int
    notes: Notes
    conditions: dict[str, float] = field(default_factory=dict)  # of several views: see the manual
    criteria: Criteria = field(default_factory=Criteria)
    n_sources: int | None = None

    _DERIVED = ("verdicts", "purity", "purity_lower", "ranking")

    @property
    def verdicts(self) -> list[str]:
        """For each component: "supported", "plausible", "ambiguous" or "dependent"."""
        return [finding.verdict for finding in self.findings]

    @property
    def stability(self) -> Array:
        """Each component's stability score."""
        return np.array([finding.stability for finding in self.findings])

    @property
    def purity(self) -> Array:
        """Each component's estimated correlation with one true source."""
        return np.array([finding.purity for finding in self.findings])

    @property
    def purity_lower(self) -> Array:
        """A lower limit on each purity, which holds for 95% of components; 0 if a check fails."""
        return np.array([finding.purity_lower for finding in self.findings])

    @property
    def usable(self) -> list[int]:
        """The components that are supported or plausible."""
        return [finding.component for finding in self.findings if finding.usable]

    @property
    def ranking(self) -> list[int]:
        """Components by trust: supported, plausible, in a stable group, and then the rest."""
        grouped = {k for group in self.groups if group.stable for k in group.members}

        def key(f: Finding) -> tuple[bool, bool, bool, float]:
            return f.verdict != "supported", not f.usable, f.component not in grouped, -f.purity

        return [finding.component for finding in sorted(self.findings, key=key)]

    @property
    def summary(self) -> str:
        """The verdicts in a few sentences, with what can be used first."""
        tallies = []
        for verdict in VERDICTS:
            members = [f.component for f in self.findings if f.verdict == verdict]
            if members:
                verb = "is" if len(members) == 1 else "are"
                tallies.append(f"{len(members)} {verb} {verdict} ({listing(members, 16)})")
        sentences = [f"Of {counted(len(self.findings), 'component')}, {listing(tallies)}."]

        stable = [group.members for group in self.groups if group.stable]
        if stable:
            which = listing(f"({listing(members)})" for members in stable)
            verb = "is" if len(stable) == 1 else "are"
            sentences.append(f"{counted(len(stable), 'group')} {verb} stable as a whole: {which}.")
        grouped = {k for members in stable for k in members}
        causes = Counter(f.cause for f in self.findings if f.cause and f.component not in grouped)
        for cause, count in causes.items():
            if cause in _DIAGNOSES and 2 * count > causes.total():
                sentences.append(f"The main cause is {_DIAGNOSES[cause]}.")
        if self.n_sources is not None:
            least = "at least " if self.n_sources > len(self.findings) else ""
            sentences.append(f"The data seem to hold {least}{counted(self.n_sources, 'source')}.")
        return " ".join(sentences)

    def sections(self, columns: Mapping[str, Sequence[str]] | None = None) -> list[Section]:
        """The ranking, the groups, the advice, and the figures of purity and dependence.

        Parameters
        ----------
        columns : dict, optional
            Further columns for the ranking: a heading, and a cell for each component.

        Returns
        -------
        list of Section
        """
        cells = {
            "component": [
                Hyperlink(str(k), anchor=f"component-{k}") for k in range(len(self.findings))
            ],
            "verdict": self.verdicts,
            "purity": [f.purity_text for f in self.findings],
            "stability": [f"{f.stability:.3f}" for f in self.findings],
            "cause": [f.cause or "" for f in self.findings],
            **(columns or {}),
        }
        if self.findings[0].sharing is not None:
            cells["sharing"] = [f"{f.sharing:.2f}" for f in self.findings]
        rows = list(zip(*cells.values(), strict=True))
        advice = defaultdict(list)
        for finding in self.findings:
            if finding.verdict != "supported":
                advice[finding.next_step].append(finding.component)
        groups = sorted(self.groups, key=lambda group: not group.stable)
        sections = [
            Section("", table=[tuple(cells), *(rows[k] for k in self.ranking)], anchor="ranking"),
            Section("Groups", points=[group.meaning for group in groups]),
            Section("Next", points=[f"For {listing(k)}: {step}" for step, k in advice.items()]),
            Section("Notes", points=self.notes),
            Section(
                "Purity",
                "Purity is a component's estimated correlation with one true source, and "
                "stability its correlation with what a far longer recording would give.",
                points=[meaning.format(purity=self.criteria.purity) for meaning in _MEANINGS],
                draw=self._draw_purity,
                html_only=True,
            ),
            Section(
                "Dependence between sources",
                "Left: what each pair still shares, beyond what chance gives. Right: the share of "
                f"each row's component that comes from each column's, over {2 * self.n_splits} "
                "refits on halves of the data. Members of a group are next to each other.",
                draw=self._draw_dependence,
                html_only=True,
            ),
        ]
        return [section for section in sections if section.table or section.points or section.draw]

    def _draw_purity(self, figure: "Figure") -> None:
        from headwater.plot.scene import draw_ranked

        title = "Purity, and its lower limit"
        span = (self.purity_lower, self.purity)
        draw_ranked(self, self.ranking, title, span, self.criteria.purity, figure)

    def _draw_dependence(self, figure: "Figure") -> None:
        from headwater.plot.scene import dependence

        dependence(self, figure=figure)

    def __repr__(self) -> str:
        return f"<Audit: {self.summary}>"

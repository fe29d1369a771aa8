"""What an audit returns: the evidence as data, and as text."""

import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.errors import counted, listing
from headwater.core.result import LimitCheck

Verdict = Literal["supported", "ambiguous", "dependent"]
VERDICTS: tuple[Verdict, ...] = ("supported", "ambiguous", "dependent")
Cause = Literal[
    "delays",
    "noise",
    "reduction",
    "blend",
    "dependence",
    "indistinguishable",
    "unstable",
    "changing mixing",
    "brief",
    "unshared",
    "model",
    "collapsed",
]
_DIAGNOSES = {
    "delays": "delays between the channels",
    "noise": "sensor noise",
    "reduction": "what the reduction to fewer components loses",
    "blend": "that sources are blended",
}


@dataclass(frozen=True)
class Purity:
    """`purity` squared and the three shares after `purity_lower` add up to 1."""

    purity: float
    purity_lower: float
    other_sources: float
    noise: float
    estimation_error: float


@dataclass(frozen=True)
class Finding:
    """One component's verdict, the numbers behind it, what it means and what to do next."""

    component: int
    verdict: Verdict
    stability: float  # 0 to 1: its expected correlation with what unlimited data would give
    leakage: float  # the largest share of it that refits take from one other component
    dependence: float  # nats beyond chance that it shares with the closest other component
    predictability: float  # the share of its variation that all the others together predict
    looks_gaussian: bool
    group: tuple[int, ...]  # the members of its group, itself included; empty if it has none
    meaning: str
    next_step: str
    sharing: float | None = None  # of several views: their mean correlation on held-out rows
    cause: Cause | None = None  # why it is not supported
    checks: tuple[LimitCheck, ...] = ()  # it is supported if all of these passed
    purity: float = 0.0  # its estimated correlation with one true source
    purity_lower: float = 0.0
    other_sources: float = 0.0  # these three shares of its variance add up to 1 - purity²
    noise: float = 0.0
    estimation_error: float = 1.0


@dataclass(frozen=True)
class Group:
    """Components that mix among themselves or depend on each other."""

    members: tuple[int, ...]
    stability: float  # of the span of the members, in its weakest direction
    stable: bool  # the span recurs, and is apart from components outside it
    meaning: str


@dataclass(frozen=True, eq=False)
class Audit:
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
    notes: tuple[str, ...]
    conditions: dict[str, float] = field(default_factory=dict)  # of several views: see the manual
    criteria: Criteria = field(default_factory=Criteria)
    n_sources: int | None = None

    @property
    def verdicts(self) -> list[str]:
        """For each component: "supported", "ambiguous" or "dependent"."""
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
        """A lower limit on each purity, meant to hold for 95% of components; 0 if there is none."""
        return np.array([finding.purity_lower for finding in self.findings])

    @property
    def ranking(self) -> list[int]:
        """Components from most to least trustworthy: supported, in a stable group, the rest."""
        grouped = {k for group in self.groups if group.stable for k in group.members}

        def key(finding: Finding) -> tuple[bool, bool, float]:
            supported = finding.verdict == "supported"
            return not supported, finding.component not in grouped, -finding.purity

        return [finding.component for finding in sorted(self.findings, key=key)]

    @property
    def summary(self) -> str:
        """The verdicts in a few sentences, with what can be used first."""

        def having(verdict: Verdict) -> list[str]:
            members = [f.component for f in self.findings if f.verdict == verdict]
            verb = "is" if len(members) == 1 else "are"
            return [f"{len(members)} {verb} {verdict} ({listing(members, 16)})"] * bool(members)

        usable, rest = having("supported"), having("ambiguous") + having("dependent")
        if stable := [group.members for group in self.groups if group.stable]:
            which = listing(f"({listing(members)})" for members in stable)
            usable.append(
                f"{sum(map(len, stable))} form {counted(len(stable), 'group')} that "
                f"{'is' if len(stable) == 1 else 'are'} stable as a whole: {which}"
            )
        first = ", and ".join(usable) or listing(rest)
        text = f"Of {counted(len(self.findings), 'component')}, {first}."
        if usable and rest:
            text += f" One by one, {listing(rest)}."
        loose = [f for f in self.findings if not any(f.component in own for own in stable)]
        if common := Counter(f.cause for f in loose if f.cause).most_common(1):
            (cause, count), doubted = common[0], sum(f.cause is not None for f in loose)
            if cause in _DIAGNOSES and 2 * count > doubted:
                text += f" The main cause is {_DIAGNOSES[cause]}."
        if self.n_sources is not None:
            least = "at least " * (self.n_sources > len(self.findings))
            text += f" The data seem to hold {least}{counted(self.n_sources, 'source')}."
        return text

    def to_dict(self) -> dict[str, Any]:
        """All of it as plain data.

        Returns
        -------
        dict
        """
        return {
            "summary": self.summary,
            "verdicts": self.verdicts,
            "purity": self.purity.tolist(),
            "purity_lower": self.purity_lower.tolist(),
            "n_sources": self.n_sources,
            "criteria": asdict(self.criteria),
            "ranking": self.ranking,
            "findings": [asdict(finding) for finding in self.findings],
            "groups": [asdict(group) for group in self.groups],
            "dependence": self.dependence.tolist(),
            "leakage": self.leakage.tolist(),
            "n_splits": self.n_splits,
            "notes": list(self.notes),
            "conditions": self.conditions,
        }

    def __repr__(self) -> str:
        return f"<Audit: {self.summary}>"

    def __str__(self) -> str:
        shared = self.findings[0].sharing is not None
        table = [
            "component  verdict    purity  at least  stability  leakage  dependence  "
            f"{'sharing  ' * shared}cause"
        ]
        advice: dict[str, list[int]] = {}
        for f in (self.findings[k] for k in self.ranking):
            table.append(
                f"{f.component:>9}  {f.verdict:<9}  {f.purity:>6.3f}  {f.purity_lower:>8.2f}  "
                f"{f.stability:>9.3f}  {f.leakage:>7.3f}  {f.dependence:>10.3f}  "
                f"{f'{f.sharing or 0:>7.3f}  ' * shared}{f.cause or ''}".rstrip()
            )
            if f.cause:
                advice.setdefault(f.next_step, []).append(f.component)
        after = [
            *(group.meaning for group in sorted(self.groups, key=lambda group: not group.stable)),
            *(f"Next, for {listing(sorted(members))}: {step}" for step, members in advice.items()),
            *self.notes,
        ]
        wrapped = [textwrap.fill(text, 96) for text in (self.summary, *after)]
        return "\n\n".join([wrapped[0], "\n".join(table), *wrapped[1:]])

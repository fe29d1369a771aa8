"""What `discover(latent=True)` returns, and how it reads."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from headwater.causal._discovery.columns import as_label
from headwater.causal._discovery.result import Discovery
from headwater.causal._macro.effects import EffectVerdict, Gap
from headwater.causal._scm.sem import SEM
from headwater.causal.measurements import quoted
from headwater.core.errors import InputError, counted, listing
from headwater.core.result import VERDICTS, Plain, Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from headwater.separate import CausalICA
    from headwater.trust import Audit

_SIMULATED_ROWS = 20_000
# For each reason that a variable is not identified, the experiment that would remove it.
_EXPERIMENTS = {
    "untouched": "Add a condition that sets {variable} alone. It shows most in {channels}.",
    "soft": "Repeat {condition} as a hard intervention, which holds {variable} whatever its "
    "causes do.",
    "disputed": "Add a condition like {condition} that also moves the mean of {variable}.",
    "unstable": "Record more rows under the control and {condition}.",
    None: "Repeat {condition} in a way that is known to hold {variable}, whatever its causes do. "
    "If the same variable is found, it has no causes among the others.",
}


@dataclass(frozen=True)
class LatentCondition:
    """What one condition does to the hidden variables, in their standard deviations.

    Attributes
    ----------
    name : str
    target : str or None
    intervention : dict
        What stands for it in the model, as `SEM.do` takes it.
    verdict : "consistent", "inconsistent", "undecided" or "unexplained"
        Whether the model under that intervention is true to the held-out rows. The last means
        that no single target explains the condition.
    gap : Gap or None
        The widest one between those rows and the model, with its `aspect`, `size` and `margin`.
    shifts, spreads : dict
        Each variable's mean, less the control's, and its standard deviation.
    """

    name: str
    target: str | None
    intervention: Mapping[str, str]
    verdict: EffectVerdict | Literal["unexplained"]
    gap: Gap | None
    shifts: Mapping[str, float]
    spreads: Mapping[str, float]


@dataclass(frozen=True, eq=False, repr=False)
class LatentDiscovery(Discovery):
    """The result of `discover(latent=True)`: a `Discovery` among hidden variables z0, z1, ...

    Attributes
    ----------
    latents : DataFrame
        The variables, in the rows that were given; NaN in a row that was left out.
    audit : Audit
        Its component k is the variable zk.
    conditions : tuple of LatentCondition
        The control comes first.
    encoder : CausalICA
        It finds the variables in new rows, and its `inverse_transform` gives channels for them.
    """

    audit: "Audit"
    conditions: tuple[LatentCondition, ...]
    encoder: "CausalICA"
    latents: pd.DataFrame

    def under(self, *conditions: Hashable) -> SEM:
        """The model under several conditions at once, which need never have been seen together.

        Parameters
        ----------
        *conditions
            Their names. No two may have the same target.

        Returns
        -------
        SEM
        """
        known = {c.name: c.intervention for c in self.conditions if c.verdict != "unexplained"}
        settings: dict[str, str] = {}
        for name in map(as_label, conditions):
            if name not in known or settings.keys() & known[name]:
                why = "shares its target with another" if name in known else "is not in the model"
                raise InputError(
                    f"The condition {name!r} {why}. Choose conditions with different targets, "
                    f"among {quoted(known)}."
                )
            settings |= known[name]
        return self.to_sem().do(settings)

    @property
    def next_experiment(self) -> str:
        """The experiment that would settle the most, or nothing if all is supported."""
        findings = dict(zip(self.variables, self.audit.findings, strict=True))
        doubted = [name for name, finding in findings.items() if finding.verdict != "supported"]
        if not doubted:
            return ""
        edges = Counter(end for edge in self.edges for end in (edge.cause, edge.effect))
        variable = max(doubted, key=lambda name: (not findings[name].usable, edges[name]))
        finding = findings[variable]
        has_targets = any(condition.target for condition in self.conditions)
        if finding.cause not in _EXPERIMENTS or finding.purity_lower or not has_targets:
            return finding.next_step
        weights = abs(self.encoder.patterns_[:, finding.component]) / (self.encoder.scale_ + 1e-300)
        names = getattr(self.encoder, "feature_names_in_", None)
        text = _EXPERIMENTS[finding.cause].format(
            variable=variable,
            condition=quoted(c.name for c in self.conditions if c.target == variable),
            channels="its pattern" if names is None else quoted(names[np.argsort(-weights)[:3]]),
        )
        return f"{text} That bears on {variable} and its {counted(edges[variable], 'edge')}."

    @property
    def summary(self) -> str:
        """The finding, in a few sentences."""
        counts = Counter(self.audit.verdicts)
        tally = listing(f"{counts[word]} {word}" for word in VERDICTS if counts[word])
        count = counted(len(self.variables), "hidden variable")
        if not self.audit.usable:
            return f"None of {count} is identified. For z0: {self.audit.findings[0].meaning}"
        checks = Counter(condition.verdict for condition in self.conditions)
        outcomes = listing(f"{number} {verdict}" for verdict, number in checks.most_common())
        return (
            f"The data hold {count}: {tally}. {super().summary} Compared with the model's "
            f"predictions, the conditions' held-out rows are: {outcomes}."
        )

    def _draw_patterns(self, figure: "Figure") -> None:
        from headwater.plot.discovery import patterns

        patterns(self, figure)

    def _draw_effects(self, figure: "Figure") -> None:
        from headwater.plot.discovery import condition_effects

        condition_effects(self, figure)

    def _variables_section(self) -> Section:
        table = [("variable", "verdict", "purity", "changed by", "cause")]
        for name, finding in zip(self.variables, self.audit.findings, strict=True):
            setting = ", ".join(c.name for c in self.conditions if c.target == name)
            table.append((name, finding.verdict, finding.purity_text, setting, finding.cause or ""))
        meanings: dict[str, list[str]] = {}
        for name, finding in zip(self.variables, self.audit.findings, strict=True):
            if finding.verdict != "supported":
                meanings.setdefault(finding.meaning, []).append(name)
        return Section(
            "The variables",
            f"The mixing is {self.encoder.mixing_kind_}. Purity is a variable's estimated "
            "correlation with a true one.",
            table,
            self._draw_patterns,
            [f"{listing(names)}: {meaning}" for meaning, names in meanings.items()],
        )

    def _conditions_section(self) -> Section:
        table = [("condition", "target", "on held-out rows", "widest gap", "size", "margin")]
        for c in self.conditions:
            gap = ("",) * 3
            if c.gap:
                gap = c.gap.aspect, f"{c.gap.size:.2f}", f"{c.gap.margin:.2f}"
            table.append((c.name, c.target or "", c.verdict, *gap))
        text = (
            "The last quarter of each condition's rows took no part in the fit, and is compared "
            "with the model under that intervention. Gaps are in standard deviations. A condition "
            "is unexplained if no single target accounts for it."
        )
        return Section("The conditions", text, table, self._draw_effects)

    def _pair_sections(self) -> Iterator[Section]:
        """The two conditions that move the most, of those with different usable targets."""
        usable = [self.variables[k] for k in self.audit.usable]
        ranked = sorted(self.conditions, key=lambda c: sum(map(abs, c.shifts.values())))
        strongest = {c.target: c for c in ranked if c.target in usable}
        pair = [c for c in ranked if c in strongest.values()][-2:]
        if len(pair) == 2:
            both, neither = (
                model.sample(_SIMULATED_ROWS, random_state=0).mean()
                for model in (self.under(*(c.name for c in pair)), self.to_sem())
            )
            columns = [*(c.shifts for c in pair), both - neither]
            rows = [(name, *(f"{shifts[name]:.2f}" for shifts in columns)) for name in usable]
            yield Section(
                "A pair that the fit never saw together",
                "How far each variable's mean moves under two of the conditions, and what the "
                "model predicts for both at once.",
                [("variable", *(c.name for c in pair), "both"), *rows],
            )

    def sections(self) -> Sequence[Section]:
        shared = {section.title: section for section in super().sections()}
        titles = ("The graph", "Hidden causes", "The model") if self.audit.usable else ()
        sections = [
            self._variables_section(),
            *(shared[title] for title in titles if title in shared),
            self._conditions_section(),
            *self._pair_sections(),
        ]
        if self.next_experiment:
            sections.append(Section("The next experiment", self.next_experiment))
        return sections

    def to_dict(self) -> Plain:
        """All of it as plain data, but for the latents and the encoder.

        Returns
        -------
        dict
        """
        data = Discovery.to_dict(replace(self, latents=self.latents[:0]))
        del data["latents"], data["encoder"]
        return data | {"next_experiment": self.next_experiment}

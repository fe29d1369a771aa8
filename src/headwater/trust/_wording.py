"""The words that explain a verdict: its cause, what that means, and what to do next."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.errors import listing
from headwater.core.result import LimitCheck
from headwater.separate.contract import unmet
from headwater.trust._measuring import SourceEvidence
from headwater.trust._result import Cause, Finding, Group, Purity
from headwater.trust._room_wording import CLEAR, in_a_room
from headwater.trust._subject import Subject

COLLAPSED = (
    "It has collapsed to the prior, and encodes nothing.",
    "Ignore collapsed units. If reconstructions lack what you need, raise the precision.",
)
_WEAK_CHECK, _NOTABLE_SHARE = 0.1, 0.1


def _named(members: Array) -> str:
    return f"component{'s' if len(members) > 1 else ''} {listing(members, 6)}"


@dataclass(frozen=True)
class Wording:
    subject: Subject
    found: SourceEvidence
    leakage: Array
    echoes: bool  # delays show in nearly every component
    lost: Array  # the components that noise or a reduction has taken too much of

    @property
    def _of_the_brain(self) -> bool:
        return self.subject.data.kinds is not None

    @cached_property
    def _in_time_order(self) -> bool:
        sources = self.subject.sources
        return bool(np.abs((sources[1:] * sources[:-1]).mean(axis=0)).max() > 0.2)

    def _partner(self, k: int) -> str:
        partner = self.found.impurity.partners[k]
        return (
            f"component {partner}" if partner < len(self.leakage) else "what the model leaves out"
        )

    def finding(
        self, k: int, checks: dict[str, LimitCheck], purity: Purity, group: Group | None
    ) -> tuple[Cause | None, str, str]:
        """The first cause that applies, of those that would explain the later ones too."""
        failed = {name for name, check in checks.items() if not check.passed}
        dependent, stable = "dependent partners" in failed, bool(group and group.stable)
        extra = self.found.impurity.directions > len(self.leakage)
        if not failed:
            return None, *self._supported(k, purity)
        if (premise := unmet(self.found.premises_of(k))) and premise.cause != "model":
            return premise.cause, premise.meaning, premise.remedy
        if len(self.lost):
            return self._lost(k)
        if premise and not dependent:
            return "model", premise.meaning, premise.remedy
        if self.found.heard and failed != {"concentration"}:
            return in_a_room(k, self.found.heard, failed, purity)
        if self.echoes or ("delay" in failed and not (stable and dependent)):
            return "delays", *self._delays(k, checks["delay"].value)
        if "purity" in failed and purity.noise > purity.other_sources:
            return "noise", *self._noise(purity)
        if dependent and not (extra and "purity" in failed):
            return "dependence", *self._dependence(k, checks, stable)
        if "sharing" in failed:
            return (
                "unshared",
                "On held-out rows the views agree on it no more than unrelated ones could.",
                "Fit fewer components, and check that row i is the same moment in every view.",
            )
        if "concentration" in failed:
            return (
                "brief",
                "It is active in one short stretch only, which is too little to confirm it.",
                "Look at that stretch: leave it out if it is a glitch, or record more like it.",
            )
        if "indistinguishable partners" in failed:
            return "indistinguishable", *self._alike(k)
        unsteady = bool(failed & {"stability", "leakage"})
        if "purity" in failed and not (unsteady and purity.estimation_error > purity.other_sources):
            return "blend", *self._blend(k, purity, extra)
        if unsteady:
            return "unstable", *self._unstable(k, checks, stable)
        return (
            "changing mixing",
            "Refits on interleaved halves find it, but the earlier or the later half of the rows "
            f"alone does not (correlation {checks['persistence'].value:.2f}). The mixing may "
            "change over the recording.",
            "Look for moved or swapped sensors, and separate each run or stretch on its own.",
        )

    def _supported(self, k: int, purity: Purity) -> tuple[str, str]:
        if self.found.heard:
            return CLEAR
        meaning = (
            "Refits on disjoint halves of the data find it again, and it shows no material "
            "dependence on the others. That is evidence, not proof, that it is a real source."
        )
        if (gaussian := self.found.impurity.gaussian[k]) > _NOTABLE_SHARE + purity.noise:
            meaning += (
                f" Up to {gaussian:.0%} of it is Gaussian, and could be either the source's own or "
                f"noise, so its purity may be as low as {purity.purity_lower:.2f}."
            )
        return meaning, "Check its trace and channel pattern against what you know of the data."

    def _delays(self, k: int, share: float) -> tuple[str, str]:
        meaning = (
            f"{share:.0%} of it appears with a delay in other components, most of all in "
            f"{self._partner(k)}."
        )
        if self._of_the_brain:
            return (
                f"{meaning} A rhythm that travels across the head does that.",
                "Read such components together, as one moving source.",
            )
        return (
            f"{meaning} So sources reach the channels with delays or echoes, which no "
            "instantaneous mixing undoes.",
            "Correct any fixed delay between the channels. Sound in a room needs convolutive "
            "ICA (--method convolutive): a nonlinear model will not help.",
        )

    def _lost(self, k: int) -> tuple[Cause, str, str]:
        """A model that has lost one source bends the others to make up for it."""
        losses: Any = self.found.losses
        worst = k if k in self.lost else self.lost[losses.total[self.lost].argmax()]
        whose = "it" if worst == k else f"component {worst}, which unsettles this one too,"
        if losses.noise[worst] >= losses.misfit[worst]:
            return (
                "noise",
                f"About {losses.total[worst]:.0%} of {whose} is sensor noise: that source moves "
                "the channels too little beside their noise.",
                "Reduce the noise, or add sensors that respond to it. More rows will not help.",
            )
        return (
            "reduction",
            f"About {losses.total[worst]:.0%} of {whose} is lost in the reduction to "
            f"{len(self.leakage)} components, which leaves out more than noise.",
            "Fit more components, or leave their number to a model that learns its reduction.",
        )

    def _noise(self, purity: Purity) -> tuple[str, str]:
        return (
            f"About {purity.noise:.0%} of it is sensor noise, which shows in the pauses and which "
            "unmixing has amplified.",
            "Reduce the noise, or add sensors in other places. If it is nearly all noise, fit "
            "fewer components.",
        )

    def _blend(self, k: int, purity: Purity, extra: bool) -> tuple[str, str]:
        meaning = (
            f"It is a blend: about {purity.other_sources:.0%} of it comes from other sources, "
            f"which show in {self._partner(k)} too."
        )
        if self._of_the_brain:
            return (
                meaning,
                "The head has more sources than sensors, so interpret such maps broadly.",
            )
        if extra and self.subject.data.values.shape[1] == len(self.leakage):
            return (
                f"{meaning} There are more sources than channels.",
                "Add channels, or use a stretch in which fewer sources are active.",
            )
        return (
            f"{meaning} There may be more sources than channels, noise, or nonlinear mixing.",
            "Add channels, fit more components, or try a nonlinear model.",
        )

    def _dependence(self, k: int, checks: dict[str, LimitCheck], stable: bool) -> tuple[str, str]:
        own = not (checks["dependence"].passed and checks["predictability"].passed)
        relation = "still depends on" if own else "helps to predict"
        meaning = f"It {relation} {_named(np.flatnonzero(self.found.links[k]))}"
        meaning += "." if checks["delay"].passed else ", in part with a delay."
        if stable:
            return (
                f"{meaning} Their group is stable, so they are probably one source with several "
                "dimensions.",
                "Use each stable group as one source: keep or remove its members together.",
            )
        if self._of_the_brain:
            return meaning, "Brain sources often wax and wane together: read these as a set."
        return (
            f"{meaning} Either they are one source with several dimensions, or the mixing model "
            "is wrong.",
            "Look for nonlinear mixing, saturating sensors or more sources than channels.",
        )

    def _alike(self, k: int) -> tuple[str, str]:
        others = _named(np.flatnonzero(self.found.alike[k]))
        cues = self.subject.assumed.identified_by
        if cues == {"time"}:
            return (
                f"It has the same spectrum as {others}, so lagged covariances cannot part them.",
                "Do not interpret these one by one. Unless they are Gaussian, ICA can part them.",
            )
        step = "More rows help only if the sources are not quite Gaussian."
        if cues == {"shape"} and self._in_time_order:
            step = "If their spectra differ, SOBI can part them."
        if noisy := self.found.noise_dimensions:
            step = f"They are as even as white noise: try {len(self.leakage) - noisy} components."
        return (
            f"It looks Gaussian, like {others}, and Gaussian sources cannot be told apart by their "
            "distributions.",
            f"Do not interpret these one by one. {step}",
        )

    def _unstable(self, k: int, checks: dict[str, LimitCheck], stable: bool) -> tuple[str, str]:
        leaks, score = self.leakage[k], checks["stability"]
        partners = np.flatnonzero(leaks > leaks.max() / 3)
        seen = f"Refits mix it with {_named(partners)}" if len(partners) else "Refits miss it"
        # Squared errors fall in step with the number of rows, while they are small.
        short = max(
            (1 - score.value) / max(1 - score.limit, 1e-12),
            checks["leakage"].value / max(checks["leakage"].limit, 1e-12),
        )
        if self.subject.assumed.reduces:
            return (
                f"{seen} (stability {score.value:.2f}), so several solutions fit about as well. "
                "Either the rows are few, or the true sources depend on each other: a flexible "
                "model then makes up independent ones.",
                "Do not rely on these one by one. More rows help only if the sources are "
                "independent, as the model assumes.",
            )
        if short < 3:
            return (
                f"{seen}, but only a little (stability {score.value:.2f}): it has too little data.",
                "Use these with caution. Three times the rows would probably confirm them.",
            )
        step = "Record more, or remove any drift and glitches."
        if stable:
            step = "Use their stable group as a whole."
        elif self._of_the_brain:
            step = "Mark any bad spans, and record more or fit fewer components."
        return (
            f"{seen} (stability {score.value:.2f}). There may be too little data, or nothing in "
            "it, to tell such sources apart.",
            f"Do not rely on these one by one. {step}",
        )

    def group(self, members: Array, stability: float, stable: bool) -> str:
        found, inside = self.found, np.ix_(members, members)
        linked = found.links[inside].any(axis=1)
        if linked.any():
            how = "depend on each other" if linked.all() else "depend on or mix with each other"
        elif found.alike[inside].any(axis=1).all():
            by_time = self.subject.assumed.identified_by == {"time"}
            how = "share a spectrum" if by_time else "look Gaussian"
            how += ", so any rotation of them fits"
        else:
            how = "mix among themselves from refit to refit"
        text = f"Components {listing(members)} {how}."
        if len(members) == len(self.leakage):
            return f"{text} That is all of them, so nothing has been separated."
        if self.echoes or unmet(found.premises):
            return f"{text} Nor is the group as a whole identified."
        if not stable:
            return f"{text} The group as a whole is not stable either ({stability:.3f})."
        text += f" As a whole the group is stable ({stability:.3f}) and apart from the rest"
        if len(outside := np.setdiff1d(found.links[members].nonzero()[1], members)):
            size = found.dependence.pairs.value[np.ix_(members, outside)].max()
            text += f", but for weak links (up to {size:.2f} nats) to {_named(outside)}"
        return f"{text}. Keep or remove its members together."

    def notes(self, findings: list[Finding], criteria: Criteria) -> list[str]:
        pairs, notes = self.found.dependence.pairs, []
        supported = [f for f in findings if f.verdict == "supported"]
        weak = ((pairs.chance > _WEAK_CHECK) | (pairs.value > criteria.dependence)).sum(axis=1)
        if unsure := [f.component for f in supported if weak[f.component]]:
            notes.append(
                f"The dependence check is weak for {_named(np.array(unsure))}: slow or periodic "
                "signals line up by chance, so real dependence could have passed for chance."
            )
        gaussian = self.found.impurity.gaussian
        if low := [
            f.component
            for f in supported
            if f.purity_lower < 0.9 and gaussian[f.component] > _NOTABLE_SHARE + f.noise
        ]:
            notes.append(
                f"The lower limit on purity is low for {_named(np.array(low))}: a Gaussian part "
                "could be either the source's own or noise, and the data cannot say which."
            )
        if supported and self.subject.nonlinear and not (self.subject.views or self.found.losses):
            notes.append("Purity assumes little sensor noise, which a nonlinear model can hide.")
        return notes

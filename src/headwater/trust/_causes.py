"""The words that explain a verdict: its cause, what that means, and what to do next."""

from collections.abc import Mapping

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import listing
from headwater.separate.contract import Cause, unmet
from headwater.trust._evidence import Evidence

# The cause that each failed check names. An earlier one would explain the later ones too.
# "purity" takes its cause from the sign that weighs most in the estimate.
_CAUSE_OF_CHECK: dict[str, Cause | None] = {
    "lost in reduction": "reduction",
    "conditions": "untouched",
    "soft interventions": "soft",
    "agreement": "disputed",
    "dependent partners": "dependence",
    "delay": "delays",
    "sharing": "unshared",
    "concentration": "brief",
    "indistinguishable partners": "indistinguishable",
    "purity": None,
    "stability": "unstable",
    "leakage": "unstable",
    "persistence": "changing mixing",
}
# For each cause or good verdict: its meaning, which `explain` fills in, and the next step.
WORDS = {
    "supported": (
        "Independent halves of the data find it again, and they leave little room for noise or "
        "other sources in it.",
        "Check its trace and channel pattern against what you know of the data.",
    ),
    "plausible": (
        "Independent halves of the data find it again, and nothing speaks against it. But noise "
        "or another source could hide in it, so its purity may be as low as {purity_lower:.2f}.",
        "Check each against what you know of the data. More rows, or more channels than sources, "
        "can raise the lower limit.",
    ),
    "delays": (
        "Sources appear with a delay in other components. So they reach the channels with delays "
        "or echoes, which no instantaneous mixing undoes.",
        "Correct any fixed delay between the channels. Sound in a room needs convolutive ICA "
        "(--method convolutive): a nonlinear model will not help.",
    ),
    "noise": (
        "About {noise:.0%} of it is noise.",
        "Reduce the sensor noise, or add sensors in other places. If it is nearly all noise, fit "
        "fewer components.",
    ),
    "reduction": (
        "Much of it is lost in the reduction to {count} components, which leaves out more than "
        "noise.",
        "Fit more components, or leave their number to a model that learns its reduction.",
    ),
    "blend": (
        "It is a blend: about {other_sources:.0%} of it comes from other sources, which show in "
        "other components too. There may be more sources than channels, or nonlinear mixing.",
        "Add channels, fit more components, or try a nonlinear model.",
    ),
    "dependence": (
        "It still depends on {linked}. Either they are one source with several dimensions, or the "
        "mixing model is wrong.",
        "Look for nonlinear mixing, saturating sensors, more sources than channels, or one source "
        "that is split in two.",
    ),
    "unshared": (
        "On held-out rows the views agree on it no more than unrelated ones could.",
        "Fit fewer components, and check that row i is the same moment in every view.",
    ),
    "brief": (
        "It is active in one short stretch only, which is too little to confirm it.",
        "Look at that stretch: leave it out if it is a glitch, or record more like it.",
    ),
    "indistinguishable": (
        "Nothing that this model uses tells it from {alike}: they {likeness}.",
        "Do not interpret these one by one. ICA parts sources that are not Gaussian, and SOBI "
        "those whose spectra differ.",
    ),
    "unstable": (
        "Refits on independent halves {refits} (stability {stability:.2f}). There may be too "
        "little data, or nothing in it, to tell such sources apart.",
        "Do not rely on these one by one. Record more, or remove any drift and glitches.",
    ),
    "changing mixing": (
        "It correlates with other components in one way early in the recording, and in another "
        "later. The mixing may change over time.",
        "Look for moved or swapped sensors, and separate each run or stretch on its own.",
    ),
    "uncut": (
        "Its condition changes it alone, but cuts it off from no cause. That is right for a "
        "variable with no causes. But if the intervention was soft, this is only the part of a "
        "variable that its ancestors do not explain.",
        "Check that its condition holds it, whatever its causes do.",
    ),
    "unsure cut": (
        "Its condition seems to cut it off from its causes. But it could be a blend of a variable "
        "and those causes: if the condition only weakened their effect, or if the condition set "
        "both it and a cause that has no condition of its own.",
        "Check that its condition holds it, whatever its causes do, and add a condition for each "
        "variable that has none.",
    ),
    "untouched": (
        "No condition changes it alone, so it is known only within a subspace: it may be blended "
        "with its causes, and with any other variable that no condition touches.",
        "Add a condition that sets one of these alone. If a condition changes two things, record "
        "each change by itself.",
    ),
    "soft": (
        "Its condition changes its noise, but cuts it off from no cause, and hardly any condition "
        "does. Either the variables do not cause each other, or the interventions are soft and it "
        "is only the part of a variable that its ancestors do not explain.",
        "Repeat these conditions in a way that holds the variable, whatever its causes do. If they "
        "do that already, the components are right, and independent.",
    ),
    "disputed": (
        "Another variable explains its conditions as well. Either two conditions disagree on it, "
        "or one changes only a variance, which leaves two answers.",
        "Add a condition that sets it, and moves its mean.",
    ),
    "collapsed": (
        "It has collapsed to the prior, and encodes nothing.",
        "Ignore collapsed units. If reconstructions lack what you need, raise the precision.",
    ),
}
_STEPS_FOR_THE_BRAIN: dict[Cause, str] = {
    "delays": "A rhythm that travels across the head does that: read such components together.",
    "blend": "The head has more sources than sensors, so interpret such maps broadly.",
    "dependence": "Read these as a set.",
    "unstable": "Do not rely on these one by one. Mark any bad spans, and record more or fit "
    "fewer components.",
}


def _named(members: Array) -> str:
    noun = "components" if len(members) > 1 else "component"
    return f"{noun} {listing(members, 6)}" if len(members) else "the others"


def _likeness(evidence: Evidence) -> str:
    cues = evidence.case.assumed.identified_by
    if "views" in cues:
        return "look Gaussian, and the views see them alike or with the same noise"
    return "share a spectrum" if cues == {"time"} else "look Gaussian"


def explain(
    evidence: Evidence,
    k: int,
    heaviest: Cause,
    leakage: Array,
    in_stable_group: bool,
    facts: Mapping[str, object],
) -> tuple[Cause | None, str, str]:
    """Component k's cause, meaning and next step. `heaviest` is the largest of its impurities."""
    failed = {check.name for check in evidence.checks_of(k) if not check.passed}
    premise = unmet(evidence.premises_of(k))
    if premise and (premise.cause != "model" or "dependent partners" not in failed):
        return premise.cause, premise.meaning, premise.remedy
    causes = [cause or heaviest for name, cause in _CAUSE_OF_CHECK.items() if name in failed]
    # Echoes and noise also make components dependent, Gaussian or unstable.
    if "delay" in failed and evidence.echoes:
        causes = ["delays"]
    elif "purity" in failed and heaviest == "noise" and "sharing" not in failed:
        causes = ["noise"]
    cause = causes[0] if causes else None
    caveats = (name for name, applies in evidence.caveats.items() if applies[k])
    without_cause = next(caveats, str(facts["verdict"]))
    meaning, step = WORDS[cause or without_cause]
    if cause:
        step = (_STEPS_FOR_THE_BRAIN if evidence.case.data.kinds else evidence.steps).get(
            cause, step
        )
    if in_stable_group and cause in ("dependence", "unstable"):
        step = "Use each stable group as one source: keep or remove its members together."
    partners = np.flatnonzero(leakage > leakage.max() / 3)
    meaning = meaning.format(
        count=evidence.count,
        linked=_named(np.flatnonzero(evidence.links[k])),
        alike=_named(np.flatnonzero(evidence.alike[k])),
        likeness=_likeness(evidence),
        refits=f"mix it with {_named(partners)}" if len(partners) else "miss it",
        **facts,
    )
    return cause, meaning, step


def explain_group(evidence: Evidence, members: Array, stability: float, stable: bool) -> str:
    inside = np.ix_(members, members)
    if evidence.links[inside].any():
        how = "depend on each other"
    elif evidence.alike[inside].diagonal().all():
        how = "are not told apart by any hard intervention"
    elif evidence.alike[inside].any(axis=1).all():
        how = f"{_likeness(evidence)}, so any rotation of them fits"
    else:
        how = "mix among themselves from refit to refit"
    if stable:
        whole = (
            f"As a whole the group is stable ({stability:.3f}), like one source with several "
            "dimensions. Keep or remove its members together."
        )
    elif len(members) == evidence.count:
        whole = "That is all of them, so nothing has been separated."
    elif stability < evidence.criteria.stability:
        whole = f"The group as a whole is not stable either ({stability:.3f})."
    else:
        whole = "Nor is the group as a whole identified."
    return f"Components {listing(members)} {how}. {whole}"

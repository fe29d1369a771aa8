"""Which components the evidence justifies removing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import listing
from headwater.eeg._labels import SURE, Labels
from headwater.trust import Audit

ARTEFACTS = ("eye", "muscle", "heart", "line", "channel")
_RECURS, _BRAIN = 0.9, 0.5


class Decision(NamedTuple):
    remove: bool
    reason: str


def decide(labels: Labels, audit: Audit, shares: Array, kinds: Sequence[str]) -> list[Decision]:
    """A stable group goes or stays as one, by its members' `shares` of the variance."""
    wanted = np.array([max((own.probabilities[k] for k in kinds), default=0) for own in labels])
    decisions = []
    for own, finding in zip(labels, audit.findings, strict=True):
        group = next((g for g in audit.groups if g.stable and own.component in g.members), None)
        members = list(group.members) if group else [own.component]
        sure = float(np.average(wanted[members], weights=shares[members]))
        what = f"Its stable group ({listing(members)})" if group else "It"
        brain = [k for k in members if labels[k].probabilities["brain"] >= _BRAIN]
        if sure < SURE:
            said = f"{what} is an artefact with probability {sure:.2f}, under {SURE}."
            decisions.append(Decision(False, said if wanted[members].max() >= _BRAIN else ""))
        elif brain and "brain" not in kinds:
            decisions.append(Decision(False, f"{what} holds brain activity, in {listing(brain)}."))
        elif not group and finding.stability < _RECURS:
            said = f"It does not recur (stability {finding.stability:.2f}), so it may be a blend."
            decisions.append(Decision(False, said))
        else:
            said = f"{what} recurs, and is an artefact with probability {sure:.2f}."
            decisions.append(Decision(True, said))
    return decisions

"""The one rule that turns an edge's evidence into its verdict, whichever method found the edge."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from headwater.core.arrays import Array
from headwater.core.result import Verdict

Link = tuple[int, int]  # (effect, cause)
EdgeVerdict = Verdict | Literal["required"]

# Signs that the model is wrong at an edge. They make it "dependent".
MISFITS = {
    "noise": "the effect's noise is not independent",
    "tainted": "the noise of one of the effect's causes is not independent",
    "changed": "the effect's mechanism changes under a condition that should not set it",
}
# Rival explanations that fit as well. They make an edge "ambiguous".
RIVALS = {
    "mixed": "every condition moves every column, as if the columns were mixtures of the causes",
    "coarse": "a discrete or heavily tied column cannot show the direction",
    "open": "the reverse fits about as well",
    "curved": "read through a curved sensor, the reverse fits as well",
    "pair": "the methods for a pair favour the reverse",
    "serial": "neighbouring rows are alike, so chance could give this edge",
    "groups": "both ends differ from group to group, which could explain it",
    "weak": "a graph without it fits nearly as well",
    "symmetric": "the rows read backwards give the same edge, as they would in groups",
    "hidden": "a hidden common cause fits as well",
    "error": "measurement error in another cause could explain it",
    "refits": "under 80% of bootstrap refits have it",
    "unconfirmed": "the search with a score does not find it",
    "cycle": "it was fitted as if there were no cycle",
    "untested": "a side effect of an intervention could explain it",
    "unset": "the interventions cannot show that it is direct",
    "models": "another stable model, without it, fits equally well",
}
# What an edge without doubts may still rest on. These make it "plausible".
CAVEATS = {
    "series": "it holds if the rows are a time series",
    "alike": "it holds if neighbouring rows share no hidden cause",
    "": "it holds if no hidden variable causes both ends",
}
# What rules out a hidden cause of both ends. Any one makes an edge "supported".
GROUNDS = {
    "intervention": "an intervention on the cause moves the effect",
    "pattern": "what moves the cause reaches the effect only through it",
    "noise": "its noise fits neither the reverse nor a hidden cause",
}


class EdgeEvidence(NamedTuple):
    confidence: float
    directed: bool = True
    doubts: tuple[str, ...] = ()  # keys of MISFITS and RIVALS, the most telling first
    grounds: str = ""  # a key of GROUNDS, or nothing
    required: bool = False

    def doubting(self, doubt: str) -> "EdgeEvidence":
        return self._replace(doubts=(doubt, *self.doubts))


def judge(evidence: EdgeEvidence, caveat: str) -> tuple[EdgeVerdict, str]:
    """An edge's verdict, and why it is not supported. `caveat` is the rows', as in CAVEATS."""
    if evidence.required:
        return "required", ""
    if evidence.doubts:
        doubt = evidence.doubts[0]
        return ("dependent", MISFITS[doubt]) if doubt in MISFITS else ("ambiguous", RIVALS[doubt])
    if caveat or not evidence.grounds:
        return "plausible", CAVEATS[caveat]
    return "supported", ""


def holding(doubts: Mapping[str, object]) -> tuple[str, ...]:
    """The keys of the doubts that hold, in order."""
    return tuple(filter(doubts.get, doubts))


def certainty(margin: float) -> float:
    """From ½ at no margin towards 1, slowly, so that large margins in nats still differ."""
    return 1 - 1 / (2 + max(float(margin), 0.0))


def links_of(mask: Array) -> list[Link]:
    return [(effect, cause) for effect, cause in np.argwhere(mask).tolist()]


def _linked(first: Array, second: Array) -> Array:
    """The Boolean matrix product, through BLAS."""
    return first.astype(np.float32) @ second.astype(np.float32) > 0


def reversible(mask: Array, fixed: Array) -> Array:
    """The edges whose direction follows neither from the `fixed` ones nor from independences.

    This is the pattern of Hoyer et al. (2008): colliders, then the first three of Meek's rules.
    """
    apart = ~(mask | mask.T | np.eye(len(mask), dtype=bool))
    known = mask & (fixed | _linked(mask, apart))
    while True:
        loose = mask & ~known
        forced = _linked(known, known) | _linked(apart, known.T)
        for effect, cause in np.argwhere(loose & ~forced):
            middle = known[effect] & (loose[cause] | loose[:, cause])
            forced[effect, cause] = apart[np.ix_(middle, middle)].any()
        if not (loose & forced).any():
            return loose
        known |= loose & forced


@dataclass(frozen=True)
class CausalEdge:
    """One direct effect.

    Attributes
    ----------
    cause, effect : str
    lag : int
        How many rows the effect takes to arrive.
    verdict : "supported", "plausible", "ambiguous", "dependent" or "required"
    confidence : float
        From 0 to 1. It ranks the edges by their evidence, and is not a probability. With a
        bootstrap, it is the share of refits that have the edge.
    directed : bool
        If false, the data leave open which end is the cause, and the order given is a guess.
    weight, stderr : float or None
        The slope of the best straight line, in the columns' units, with the effect's other causes
        held. The error takes the graph as given. None where an end is text with over two states.
    reason : str
        Why it is not supported.
    grounds : str
        Why it is supported.
    """

    cause: str
    effect: str
    lag: int
    verdict: EdgeVerdict
    confidence: float
    directed: bool
    weight: float | None
    stderr: float | None
    reason: str
    grounds: str

    def __str__(self) -> str:
        lag = f" (lag {self.lag})" if self.lag else ""
        return f"{self.cause} {'->' if self.directed else '-'} {self.effect}{lag}"

"""From the answers under swaps, and the controls, to a verdict."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from headwater.causal._alignment.interchanges import UNSWAPPED, Swaps
from headwater.core.arrays import Array

# An accuracy must reach the first, and its lower limit the second.
REQUIRED, LOWEST = 0.95, 0.9
# A control that comes this near, on both kinds of swap, shows that the test is too easy.
TOO_EASY = 0.85


@dataclass(frozen=True)
class Share:
    value: float
    low: float
    high: float


def _interval(right: float, trials: float) -> Share:
    """Clopper and Pearson's."""
    hits = right * trials
    low = stats.beta.ppf(0.025, hits, trials - hits + 1) if right else 0.0
    high = stats.beta.ppf(0.975, hits + 1, trials - hits) if right < 1 else 1.0
    return Share(right, float(low), float(high))


def share_of_inputs(right: Array, complete: bool) -> Share:
    mean = float(right.mean())
    return Share(mean, mean, mean) if complete else _interval(mean, len(right))


def share(swaps: Swaps, right: Array, complete: bool) -> Share:
    """Swaps that share an input fail together, so they count as those that could share none."""
    if not len(right):
        return Share(1.0, 1.0, 1.0)
    if complete:
        return share_of_inputs(right, True)
    bases, sources = set(swaps.base.tolist()), set(swaps.sources.ravel().tolist()) - {UNSWAPPED}
    apart = len(bases | sources) / (1 + swaps.sources.shape[1])
    return _interval(float(right.mean()), min(len(right), len(bases), len(sources), apart))


def failing_case(swaps: Swaps, right: Array, cases: Array) -> Array | None:
    """A kind of swap that mostly fails, on too many inputs for chance. An average can hide it."""
    kinds = np.unique(cases[~right])
    for at in (np.flatnonzero(cases == kind) for kind in kinds):
        inputs = min(len(set(swaps.base[at])), len(np.unique(swaps.sources[at], axis=0)))
        failures = int((~right[at]).mean() * inputs)
        chance = stats.binom.sf(failures - 1, inputs, 1 - REQUIRED) * (cases.max() + 1)
        if right[at].mean() <= 0.6 and chance < 0.01:
            return at
    return None


Verdict = Literal["exact", "supported", "ambiguous", "not exact"]


def judge(
    shares: dict[str, Share], complete: bool, systematic: bool, doubts: bool, searched: bool
) -> tuple[Verdict, str]:
    """`shares` are by what they are of. With `complete`, they are of every input and swap."""
    title, worst = min(shares.items(), key=lambda entry: entry[1].high)
    which = "The best subspace found" if searched else "The subspace"
    missed = " Another layer, size or seed may do better." * searched
    if worst.high < (1 if complete else REQUIRED):
        if "without" in title:
            return "not exact", (
                f"The network agrees with the macro model on only {worst.value:.1%} of {title}."
            )
        return "not exact", f"{which} is right on only {worst.value:.1%} of {title}.{missed}"
    if systematic:
        return "not exact", (
            f"{which} is right on most swaps, but mostly wrong on one kind, that of the witness."
        )
    if doubts:
        return "ambiguous", "The swaps give the right answers, but see the warning."
    if complete:
        return "exact", "On these inputs, every swap gives the macro model's answer."
    title, worst = min(shares.items(), key=lambda entry: entry[1].low)
    if worst.low < LOWEST or min(one.value for one in shares.values()) < REQUIRED:
        return "ambiguous", (
            f"The accuracy on {title} lies between {worst.low:.1%} and {worst.high:.1%}. Support "
            f"needs {REQUIRED:.0%}, and surely {LOWEST:.0%}. More inputs would narrow that."
        )
    where = "On inputs that the search never saw" if searched else "On these inputs"
    return "supported", (
        f"{where}, swapping the subspace does what swapping the variable does, and the controls "
        "do not."
    )

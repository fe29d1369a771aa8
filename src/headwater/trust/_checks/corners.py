"""Whether the rows reach every corner of each pair of components, as independent sources do.

An orthogonal map can bend almost any region until it is nearly a box. What it cannot do is make a
right angle of a corner that has none, and there it leaves a gap too small to show in nats.
"""

import numpy as np

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.result import LimitCheck
from headwater.separate.contract import Premise
from headwater.trust._checks.surrogates import shifts

_EXPECTED_ROWS, _SIDES, _MOST_SHIFTS = 36, (0.06, 0.15), 99


def corners(sources: Array, criteria: Criteria, rng: np.random.Generator) -> Premise:
    rows, d = sources.shape
    side = np.clip(np.sqrt(_EXPECTED_ROWS / rows), *_SIDES)
    low, high = np.quantile(sources, [side, 1 - side], axis=0)
    ends = np.hstack([sources <= low, sources >= high]).astype(np.float32)
    expected = np.outer(ends.sum(axis=0), ends.mean(axis=0))
    pairs = np.tile(np.triu(np.ones((d, d), bool), 1), (2, 2))

    def emptiest(shift: int) -> float:
        return float((ends.T @ np.roll(ends, shift, axis=0) / expected)[pairs].min())

    by_chance = min(map(emptiest, shifts(rows, min(int(1 / criteria.alpha), _MOST_SHIFTS), rng)))
    check = LimitCheck.at_least("corners", emptiest(0), min(criteria.corners, by_chance))
    return Premise(
        check,
        f"Where two components are both extreme, there are only {check.value:.0%} as many rows as "
        "independent sources would give. So the mixing's columns are not orthogonal there, and "
        "the fit may have bent the sources to make them so.",
        "Check that the channels share one unit, or use another model.",
    )

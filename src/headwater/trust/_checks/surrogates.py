"""What chance alone would give, from copies of the data in which one source is shifted in time.

A shift keeps each source's own rhythm and silences, which shuffling would not, and so serves time
series and independent rows alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from headwater.core.arrays import Array


def shifts(rows: int, count: int, rng: np.random.Generator) -> Array:
    """Spread over the middle 80%, at random places so as not to lock on to a period."""
    spaced = (np.arange(count) + rng.uniform(size=count)) / count
    return np.maximum(rows * (0.1 + 0.8 * spaced), 1).astype(int)


@dataclass(frozen=True)
class Excess:
    """A statistic less its mean under chance, and the size that chance alone could reach."""

    value: Array
    chance: Array

    @classmethod
    def of(cls, observed: Array, surrogates: Sequence[Array] | Array, alpha: float) -> "Excess":
        """`alpha` is for one test: divide it by the number of pairs or components first.

        The statistics are sums of squares, whose cube roots are close to Gaussian.
        """
        roots, mean = np.cbrt(surrogates), np.mean(surrogates, axis=0)
        multiple = -stdtrit(len(roots) - 1, alpha) * np.sqrt(1 + 1 / len(roots))
        reach = (roots.mean(axis=0) + multiple * roots.std(axis=0, ddof=1)) ** 3
        return cls(np.maximum(observed - mean, 0.0), np.maximum(reach - mean, 0.0))

    def worse(self, other: "Excess") -> "Excess":
        """Entry by entry, whichever shows more that chance does not explain."""
        theirs = other.value > np.maximum(other.chance, self.certain)
        return Excess(
            np.where(theirs, other.value, self.value), np.where(theirs, other.chance, self.chance)
        )

    def limit(self, effect: float) -> Array:
        return np.maximum(effect, self.chance)

    def above(self, effect: float) -> Array:
        return self.value > self.limit(effect)

    @property
    def certain(self) -> Array:
        """The value where chance cannot explain it, and 0 elsewhere."""
        return self.value * self.above(0.0)

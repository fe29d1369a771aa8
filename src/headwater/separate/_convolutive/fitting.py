"""The steps of a fit in their order, and the search for the number of sources."""

from typing import NamedTuple

import numpy as np

from headwater.core.arrays import Array
from headwater.core.progress import progress
from headwater.separate._convolutive.clustering import Clusters
from headwater.separate._convolutive.filters import convolved, separating
from headwater.separate._convolutive.spectra import Sound
from headwater.separate.spectrograms import CROWDED, closest, crowding, unexplained

MOST_SOURCES = 8
# Correlations of envelopes. A lone talker's two halves reach the first, or less if one is faint,
# and one of several talkers' the second. Sources that are distinct stay below the third.
_ONE_SOURCE, _SPLIT, _DISTINCT = 0.62, 0.3, 0.22
_LEFT_OVER = 0.006  # a share of the first microphone's power
_SLIVER = 0.6  # of the sources' mean power: masks can carve this much out of echoes and noise


class Fit(NamedTuple):
    clusters: Clusters
    filters: Array | None  # None if there are too few microphones for any
    frame: int
    sources: Array

    @classmethod
    def of(cls, sound: Sound, count: int, sweeps: int) -> "Fit":
        with progress(f"Separating {count} sources", 2) as advance:
            clusters = Clusters.of(sound, count)
            advance()
            if count > len(sound.signals):
                return cls(clusters, None, clusters.spectra.frame, clusters.estimates)
            filters, frame = separating(sound, clusters.estimates, sweeps)
            advance()
        return cls(clusters, filters, frame, convolved(filters, sound.signals))


def _explains_all(fit: Fit, sound: Sound) -> bool:
    """Only spare microphones can show that."""
    if len(fit.sources) >= len(sound.signals):
        return False
    first = sound.signals[:1]
    return unexplained(first - fit.sources.sum(axis=0), first, sound.rate) <= _LEFT_OVER


def _finds_another(more: Fit, fit: Fit, rate: float) -> bool:
    if closest(more.sources, rate) > (_DISTINCT if fit.filters is None else _SPLIT):
        return False
    if more.filters is not None or fit.filters is None:
        return True
    powers = more.sources.var(axis=1)
    substantial = powers.min() > _SLIVER * powers.mean()
    return substantial and crowding(fit.sources, more.sources, rate) > CROWDED


def counting(sound: Sound, sweeps: int) -> Fit:
    """Add sources while something may be left unexplained, and until one would be split in two."""
    fit = Fit.of(sound, 2, sweeps)
    powers = np.square(fit.sources).sum(axis=1)
    if closest(fit.sources, sound.rate) > min(_ONE_SOURCE, _DISTINCT + powers.min() / powers.sum()):
        return Fit.of(sound, 1, sweeps)
    while len(fit.sources) < MOST_SOURCES and not _explains_all(fit, sound):
        more = Fit.of(sound, len(fit.sources) + 1, sweeps)
        if not _finds_another(more, fit, sound.rate):
            break
        fit = more
    return fit

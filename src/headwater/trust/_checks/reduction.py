"""What a nonlinear model with fewer sources than channels loses, and to what."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from headwater.core.arrays import Array, every, standardise
from headwater.core.stats.marginals import ranked

_MOST_ROWS, _MOST_CELLS, _NEGLIGIBLE = 8192, 2**22, 1e-8


@dataclass(frozen=True)
class Losses:
    """Shares of each component's variance."""

    noise: Array  # of the sensors
    misfit: Array  # from what the reduction leaves out, beyond noise

    @property
    def total(self) -> Array:
        return self.noise + self.misfit


def _white_share(left: Array, spare: int) -> float:
    """How much of the residual is as even as noise that each channel has of its own."""
    if spare < 3 or len(left) < 4 * left.shape[1]:
        return 1.0
    values = np.linalg.svd(standardise(left), compute_uv=False)[:spare] ** 2
    return float(min(np.median(values) / values.mean(), 1.0))


def _losses(
    unmixed: Callable[[Array], Array], x: Array, clean: Array, kept: int, rng: np.random.Generator
) -> Losses | None:
    """Add noise as large as the residual to the `clean` rows, twice, and compare their sources."""
    live, left = x.std(axis=0) > 0, x - clean
    spare = int(live.sum()) - kept
    if spare < 1 or not (left.var(axis=0) > _NEGLIGIBLE * x.var(axis=0))[live].any():
        return None
    # The part of the noise that lies along the surface is in the sources, not in the residual.
    level = left.std(axis=0) * np.sqrt(live.sum() / spare) * live
    first, second = (ranked(unmixed(clean + level * rng.normal(size=x.shape))) for _ in "ab")
    lost = (1 - (first * second).mean(axis=0)).clip(0, 1) * first.any(axis=0)
    white = _white_share(left[:, live], spare)
    return Losses(lost * white, lost * (1 - white))


def _some(values: Array) -> Array:
    return every(values, max(-(-len(values) // _MOST_ROWS), values.size // _MOST_CELLS))


def losses_of(model: Any, values: Array, rng: np.random.Generator) -> Losses | None:
    """None if the model leaves nothing out."""
    x = _some(values)
    return _losses(model.unmixed, x, model.mixed(model.unmixed(x)), model.n_components_, rng)


def losses_of_views(model: Any, values: Array, rng: np.random.Generator) -> Losses | None:
    """For each component, those of the view that loses most."""
    views, found = [model.view(k) for k in range(model.n_views_)], list[Losses]()
    parts = np.split(_some(values), np.cumsum([view.n_features_in_ for view in views])[:-1], axis=1)
    for view, part in zip(views, parts, strict=True):
        if len(x := part[~np.isnan(part[:, 0])]) > 1:
            clean = view.mixed(view.unmixed(x), x)
            found += filter(None, [_losses(view.unmixed, x, clean, view.n_sources, rng)])
    if not found:
        return None
    worst = np.argmax([own.total for own in found], axis=0)
    noise, misfit = np.array([(own.noise, own.misfit) for own in found]).swapaxes(0, 1)
    return Losses(noise[worst, np.arange(len(worst))], misfit[worst, np.arange(len(worst))])

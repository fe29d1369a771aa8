"""When a fit that relies on a Jacobian with orthogonal columns cannot be trusted."""

from collections.abc import Callable

import numpy as np

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.result import LimitCheck
from headwater.separate.contract import Premise

ASSUMED_ORTHOGONAL = (
    "The verdicts assume that the true mixing's Jacobian has orthogonal columns. A fit that has "
    "them makes that likely, and does not prove it."
)
# The width of the outer 2% of a source over that of the next 18%: uniform 0.1, Gaussian 0.7.
_EDGE_RATIO = 0.3


def edged(sources: Array, mix: Callable[[Array], Array]) -> Array:
    """For each source, whether the rows end abruptly along it, rather than thinning out."""
    d = sources.shape[1]
    levels = np.quantile(sources, [0.5, 0.002, 0.02, 0.2, 0.998, 0.98, 0.8], axis=0)
    points = np.where(np.eye(d, dtype=bool)[:, None], levels[1:], levels[0]).reshape(-1, d)
    outer, inner = np.linalg.norm(np.diff(mix(points).reshape(2 * d, 3, -1), axis=1), axis=2).T
    return (outer < _EDGE_RATIO * inner).reshape(d, 2).all(axis=1)


def pair_contrasts(jacobians: Array) -> Array:
    """[i, j]: the mean contrast of two sources, from Jacobians (rows, channels, sources)."""
    unit = jacobians / (np.linalg.norm(jacobians, axis=1, keepdims=True) + 1e-300)
    cosines = (unit.swapaxes(1, 2) @ unit).clip(-0.999999, 0.999999)
    return (-np.log1p(-(cosines**2)) / 2).mean(axis=0) * (1 - np.eye(jacobians.shape[2]))


def low_contrast(contrast: float, d: int, criteria: Criteria, free_form: bool = False) -> Premise:
    """A flow makes any two sources nearly orthogonal, so there "nearly" counts for little."""
    limit = criteria.contrast * (0.5 if free_form and d == 2 else max(d * (d - 1) / 2, 2))
    return Premise(
        LimitCheck.at_most("IMA contrast", contrast, limit),
        f"The fitted IMA contrast is {contrast:.2g}, and the limit is {limit:.2g}: "
        "the fit found no mixing with orthogonal columns, which IMA relies on.",
        "Check that the channels share one unit, or use another model.",
    )

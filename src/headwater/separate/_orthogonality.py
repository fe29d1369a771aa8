"""When a fit that relies on sources acting at right angles cannot be trusted."""

from collections.abc import Callable

import numpy as np

from headwater.core.arrays import Array

# Fits that found true orthogonal coordinates stay under a third of this, for each pair of sources.
_CONTRAST_A_PAIR = 0.01
# The width of the outer 2% of a source over that of the next 18%: uniform 0.1, Gaussian 0.7.
_EDGE_RATIO = 0.3


def axis_steps(sources: Array, levels: Array, mix: Callable[[Array], Array]) -> Array:
    """(d, levels - 1): how far the channels move as each source goes from one of its `levels`,
    (levels, d), to the next, with the others at their medians."""
    d = sources.shape[1]
    points = np.where(np.eye(d, dtype=bool)[:, None], levels, np.median(sources, axis=0))
    path = mix(points.reshape(-1, d)).reshape(d, len(levels), -1)
    return np.linalg.norm(np.diff(path, axis=1), axis=2)


def has_edges(sources: Array, mix: Callable[[Array], Array]) -> bool:
    """Whether the rows end abruptly along every source, rather than thinning out."""
    steps = axis_steps(sources, np.quantile(sources, [0.002, 0.02, 0.2, 0.8, 0.98, 0.998], 0), mix)
    return bool((steps[:, [0, 4]] < _EDGE_RATIO * steps[:, [1, 3]]).all())


def edge_doubt() -> tuple[str, str]:
    return (
        "Almost any two channels can be written as two independent sources at right "
        "angles, in many ways, unless hard edges to the data fix them. These have none.",
        "Use IMA's conformal mixing, an auxiliary variable, time or a second view.",
    )


def contrast_doubt(contrast: float, d: int) -> tuple[str, str] | None:
    limit = _CONTRAST_A_PAIR * max(d * (d - 1) / 2, 2)
    if contrast <= limit:
        return None
    return (
        f"The fitted IMA contrast is {contrast:.2g}, and the limit is {limit:.2g}: "
        "the fit found no sources that act at right angles, which IMA relies on.",
        "Check that the channels share one unit, or use another model.",
    )

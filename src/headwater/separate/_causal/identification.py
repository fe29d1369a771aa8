"""For the audit: what the conditions show of each component."""

import numpy as np

from headwater.core.arrays import Array, cross_correlation
from headwater.separate._causal.mechanisms import TargetFit, fit_mechanisms, gains, mirrored
from headwater.separate._causal.moments import TOLERANCE, ConditionMoments
from headwater.separate.contract import Identified

# In nats a row. Noise, or a flow that is not quite right, can pass for a smaller cut.
_LEAST_CUT = 0.05
# Of the variables with a target, the share that must show a cut for the rest to be taken as roots.
_LEAST_HARD = 0.25


def _mirrors(fit: TargetFit) -> tuple[Array, Array]:
    """For each condition, whether its mirror direction fits as well, and the variable it gives.

    The directions of the other targets are taken, so the mirror can lie only among the rest.
    """
    terms = fit.terms
    d = fit.terms.width
    own_axis = np.eye(d)[fit.target.clip(0)]
    is_open = own_axis + (np.arange(d) > fit.target.max())
    mirror = mirrored(terms, own_axis) * is_open + 1e-9 * own_axis
    mirror /= np.linalg.norm(mirror, axis=1, keepdims=True)
    fits = gains(terms, mirror) > gains(terms, own_axis) - terms.chance(d) - TOLERANCE
    return fits, np.einsum("kij,kj->ki", terms.precisions, mirror)


def identify(sources: Array, label: Array, noise: Array) -> Identified:
    """Fit the mechanisms again to a model's sources, which may be of rows that it never saw."""
    sources = sources.astype(np.float64)
    fit = fit_mechanisms(sources, label, noise)
    d = sources.shape[1]
    weights, cuts = fit.freed()
    mirror_fits, by_mirror = _mirrors(fit)
    # While the mirror fits, chance can pass for a cut from a variable that no condition touches.
    from_targets = fit.freed(fit.causes & (np.arange(d) <= fit.target.max()))[1]
    least = _LEAST_CUT + fit.white.chance(d)
    is_cut = np.where(mirror_fits, from_targets, cuts) > least
    # A condition that sets both a variable and its untouched cause can pass for one on a blend.
    is_sure = is_cut & (cuts - from_targets < least)

    # A rival comes from the mirror, or from a second condition that cuts the same target.
    freed, mirrors = (sources @ (rows @ fit.noise_terms).T for rows in (weights, by_mirror))
    disputes = (fit.target[:, None] == fit.target) & np.outer(is_cut, is_cut)
    agreement = np.minimum(
        np.where(disputes, np.abs(cross_correlation(freed, freed)), 1).min(axis=1),
        np.where(mirror_fits, np.abs(cross_correlation(freed, mirrors)).diagonal(), 1),
    )

    match = np.abs(cross_correlation(sources, sources @ fit.unmixing().T))
    members = fit.target == match.argmax(axis=1)[:, None]  # (components, conditions)
    touched = members.any(axis=1)
    cut = members @ is_cut
    # Noise that a variable brings with it passes for a part of it. But nothing else can predict it.
    precisions = ConditionMoments.of(sources, label).precisions[fit.white.usable]
    most_noise = 1 / precisions.diagonal(axis1=1, axis2=2).max(axis=0, initial=1)
    return Identified(
        touched=touched,
        cut=cut,
        sure=members @ is_sure,
        soft=touched & ~cut & (cut.sum() < _LEAST_HARD * touched.sum()),
        agreement=np.where(members, agreement, 1).min(axis=1) * match.max(axis=1),
        noise=noise.diagonal(),
        most_noise=most_noise,
    )

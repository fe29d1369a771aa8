"""Whether an edge is an effect, or stands in for a hidden cause of both its ends.

Two things tell. If a causes b, then whatever moves a moves b too, but a hidden cause ties b to a's
noise alone. And unless the noise is Gaussian, their joint distribution shows how much of each is
shared (Hoyer, Shimizu, Kerminen and Palviainen, 2008).
"""

from typing import NamedTuple

import numpy as np

from headwater.causal._discovery.fitted import FittedGraph
from headwater.causal._discovery.mechanisms import Kind, covariance, selected
from headwater.causal._discovery.search import all_but
from headwater.causal.measurements import z_scores
from headwater.core.arrays import Array, standardise

# The pair's histogram, in standard deviations: its cells, a finer grid for the noises, and the
# blur by which a value on the finer grid is shared among the cells.
_STEP = 0.3
_FINE = 0.05
_BLUR = 0.22
_GRID = _STEP * np.arange(-20, 21)
_PLACES = _FINE * np.arange(-240, 241)
_BUMPS = 1e-30 + (
    np.exp(-(((_PLACES[:, None] - _GRID) / _BLUR) ** 2) / 2) * _STEP / _BLUR / np.sqrt(2 * np.pi)
)
_EM_ROUNDS = 20
# Outside these correlations, the histogram is too coarse to tell a shared cause from an effect.
_WEAKEST = 0.08
_STRONGEST = 0.95
# A cause that is measured at least this reliably is the cause, and no stand-in for a hidden one.
_RELIABILITY = 0.88
# In nats. With this much evidence from other causes, the slower test of shape is not needed.
_PLAINLY_DIRECT = 15.0
# In nats. A hidden cause leaves much the trace of a curve or of heteroscedasticity, so such a
# mechanism must beat it by this much to clear an edge.
_RICHER = 3.0
# In nats: the misfit to the histogram that chance gives a right model.
_CHANCE_MISFIT = 30.0


def shared_cause_likelihoods(u: Array, v: Array, powers: Array) -> Array:
    """For each power p, the log-likelihood of standardised u and v, less that of a perfect fit.

    With r their correlation, u = r**p h + noise and v = r**(1 - p) h + noise. At 0, u causes v; at
    1, v causes u. The distributions of h and both noises are free, and EM fits them to a histogram.
    """
    correlation = float(u @ v / len(u))
    inside = np.maximum(np.abs(u), np.abs(v)) < _GRID[-1]
    first, second = (
        np.rint((x[inside] - _PLACES[0]) / _FINE).astype(np.intp)
        for x in (u, v * np.sign(correlation))
    )
    counts = _BUMPS[first].T @ _BUMPS[second]
    loadings = abs(correlation) ** np.stack([powers, 1 - powers])  # (side, power)
    gaps = _GRID[:, None] - loadings[..., None, None] * _GRID  # (side, power, cell, cause)
    at = np.rint((gaps - _PLACES[0]) / _FINE).astype(np.intp)
    at += len(_PLACES) * np.arange(loadings.size).reshape(*loadings.shape, 1, 1)
    # All start as Student's t with 9 degrees of freedom.
    noises = 1 / (1 + _GRID**2 / (1.01 - loadings[..., None] ** 2) / 7) ** 5
    cause = np.tile(1 / (1 + _GRID**2 / 7) ** 5, (len(powers), 1, 1))
    for _ in range(_EM_ROUNDS):
        noises /= noises.sum(axis=-1, keepdims=True)
        cause /= cause.sum(axis=-1, keepdims=True)
        left, right = (noises @ _BUMPS.T).take(at)
        model = (left * cause) @ right.transpose(0, 2, 1) + 1e-12
        ratio = counts / model
        pulls = np.stack([ratio @ right, ratio.transpose(0, 2, 1) @ left]) * cause
        cause = (pulls[0] * left).sum(axis=1, keepdims=True)
        along = np.bincount(at.ravel(), pulls.ravel(), loadings.size * len(_PLACES))
        # A step half as long again as EM's, which is slow to sharpen a distribution.
        noises *= (along.reshape(*loadings.shape, -1) @ _BUMPS / len(u)) ** 1.5
    return (counts * np.log(model * counts.sum() / (counts + 1e-300))).sum(axis=(1, 2))


class Suspicion(NamedTuple):
    """How a hidden cause compares with an edge, in nats."""

    gain: float  # of the best hidden cause over the edge; below 0, the edge fits better
    margin: float  # of the edge over a hidden cause that acts on both ends about equally
    shape_tested: bool
    certain: bool  # a hidden cause spares other edges, or explains what measurement error cannot
    corrections: tuple[int, ...]  # the effect's other parents that it would make needless


def suspicion(fitted: FittedGraph, cause: int, effect: int, shape_can_tell: bool) -> Suspicion:
    """For an instantaneous edge between numeric variables."""
    search = fitted.search
    terms = fitted.terms
    rows = fitted.rows(effect)
    others = all_but(fitted.graph.parents[effect], cause)
    noise = np.nan_to_num(fitted.residual(cause))  # setting a cause cuts it off from a hidden one
    y = terms.response[effect, rows]
    noise = noise[rows]
    # The cause's own parents could be real parents of the effect too, at their price.
    upstream = [k for k in fitted.graph.parents[cause] if search.allowed[effect, k]]
    at = terms.owned([*others, *upstream])
    used = np.isin(at, fitted.numeric[effect].terms)
    at, used = (part[used | (terms.kinds[at] < Kind.POWER)] for part in (at, used))
    costs = np.where(terms.kinds[at] <= Kind.STATE, search.edge_cost, search.mechanisms.costs[at])
    columns = terms.columns[at][:, rows]
    results = []
    for link in (terms.standard[cause, rows], noise):
        cov = covariance(np.vstack([columns, link, y]))
        kept, weights = selected(cov, len(y), np.append(costs, -1.0), np.append(used, True))
        left = max(cov[-1, -1] - weights @ cov[-1, :-1][kept], 1e-14)
        results.append(len(y) / 2 * np.log(left) + costs[kept[:-1]].sum())
    structure = float(results[0] - results[1]) / search.temper
    kept = kept[:-1]
    corrections = tuple(sorted(set(others) - set(terms.owners[at[kept]].ravel().tolist())))
    by_structure = Suspicion(structure, -structure, False, bool(corrections), corrections)
    if not shape_can_tell or structure < -_PLAINLY_DIRECT:
        return by_structure
    rest = y - weights[: kept.sum()] @ columns[kept]
    table = np.column_stack([noise, rest, fitted.noise[rows, effect]])
    u, v, effect_noise = standardise(table[noise != 0]).T
    r = u @ v / len(u)
    if not _WEAKEST < abs(r) < _STRONGEST:  # a linear hidden cause is then no rival
        return by_structure._replace(margin=np.inf if structure < 1 else -structure)
    near = min(np.log(_RELIABILITY) / np.log(r**2), 0.25)
    fits = shared_cause_likelihoods(u, v, np.array([0, 1, near, 1 - near, 0.3, 0.5, 0.7]))
    direct, with_error, shared, balanced = (
        part.max() for part in (fits[:2], fits[2:4], fits[4:], fits[5:])
    )
    richer = -np.inf
    if fitted.nonlinear(effect) or fitted.heteroscedastic(effect):
        # The same measure, once the mechanism has taken out what it can. That thins the tails,
        # which flatters it, so only half of its gain counts.
        straightened = z_scores(r * u + np.sqrt(1 - r**2) * effect_noise)
        richer = (direct + shared_cause_likelihoods(u, straightened, np.zeros(1))[0]) / 2
    edge = max(direct, richer - _RICHER)
    accounts_for_misfit = shared - direct > (-direct - _CHANCE_MISFIT) / 3
    is_best = shared > max(direct, with_error + 1, richer)
    spares_edges = bool(corrections) and shared - edge > min(-1, 10 - structure)
    certain = bool((accounts_for_misfit and is_best) or spares_edges)
    return Suspicion(
        structure + shared - edge, edge - balanced - structure, True, certain, corrections
    )

"""Whether sources change enough with an auxiliary variable to be identified."""

import numpy as np
from sklearn.cluster import KMeans

from headwater.core.arrays import Array
from headwater.core.errors import counted
from headwater.core.result import LimitCheck
from headwater.separate.conditions import Conditions
from headwater.separate.contract import Premise

_MOST_ROWS, _FAINT_ROWS = 100_000, 200


def _cells(given: Conditions, count: int) -> Array:
    """Rows with one label and similar covariates share a cell."""
    if not given.covariates.shape[1]:
        return given.label
    count = min(count, len(np.unique(given.covariates, axis=0)))
    near = KMeans(count, n_init=1, max_iter=10, random_state=0).fit_predict(given.covariates)
    return given.label * count + near


def variation_rank(sources: Array, given: Conditions, only_scales: bool = False) -> int:
    """In how many independent ways the sources' locations and spreads differ between cells.

    Identifying d sources takes at least d (Hyvärinen and Morioka, 2016). Each statistic is in
    standard errors, so what chance gives is the edge of a random matrix's spectrum.
    With `only_scales`, faint differences do not count either, as a fit's own warping makes those.
    """
    rows = np.random.default_rng(0).permutation(len(sources))[:_MOST_ROWS]
    sources, given, d = sources[rows], given.take(rows), sources.shape[1]
    cells = _cells(given, max(min(4 * d + 4, len(rows) // 20), 2))
    _, cells, sizes = np.unique(cells, return_inverse=True, return_counts=True)

    def means(values: Array) -> Array:
        return np.column_stack([np.bincount(cells, column) / sizes for column in values.T])

    centres = means(sources)
    centred = sources - centres[cells]
    spreads = np.log(means(np.abs(centred)) + 1e-12)
    precise = np.sqrt(np.minimum(sizes, _FAINT_ROWS) if only_scales else sizes)[:, None]
    scores = [centres / (centred.std(axis=0) + 1e-12), spreads]
    scores[1] = spreads / (np.abs(centred / np.exp(spreads)[cells]).std(axis=0) + 1e-12)
    scores = scores[only_scales:]
    table = np.hstack([precise * (s - np.average(s, axis=0, weights=sizes)) for s in scores])
    chance = 1.5 * (np.sqrt(len(sizes)) + np.sqrt(2 * d))
    return min(int((np.linalg.svd(table, compute_uv=False) > chance).sum()), d)


def enough_variation(rank: int, d: int, what: str = "sources") -> Premise:
    return Premise(
        LimitCheck.at_least("variation rank", rank, d),
        f"The auxiliary variable varies too little: it changes the {what} in "
        f"{counted(rank, 'independent way')}, and identifying "
        f"{counted(d, 'source')} under nonlinear mixing takes {d}.",
        f"Use more conditions (at least {d + 1}, and better {2 * d + 1}) that affect the "
        "sources differently, or fit fewer components.",
    )

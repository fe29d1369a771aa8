"""`hw.causal.cyclic_models`: linear models with feedback (Lacerda et al., 2008)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse, stats
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import maximum_bipartite_matching

from headwater.causal._discovery.edges import dependent_noise
from headwater.causal._discovery.roots import unmixing_rows
from headwater.causal._scm.sem import SEM
from headwater.causal.equations import linear_model
from headwater.causal.measurements import (
    Measurements,
    check_probability,
    is_coarse,
    picked,
    quoted,
)
from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError, silenced, warn
from headwater.core.parallel import fan_out, serial_blas
from headwater.core.validation import generator
from headwater.separate import ICA
from headwater.trust import audit

MAX_VARIABLES, MOST_MODELS = 40, 1000
_RESAMPLES = 100


@dataclass(frozen=True, eq=False)
class CyclicModel:
    """x = adjacency @ x + noise.

    Attributes
    ----------
    variables : tuple of str
    adjacency, stderr : (variables, variables)
        [i, j] is the effect of j on i, and its standard error.
    radius : float
        The spectral radius.
    stable : bool
        Whether that is below 1, so that repeating the equations settles at their solution.
    notes : tuple of str
        The warnings that were given, which hold for all the models found.
    """

    variables: tuple[str, ...]
    adjacency: Array
    stderr: Array
    radius: float
    stable: bool
    notes: tuple[str, ...]
    _values: Array = field(repr=False)

    def to_sem(self) -> SEM:
        """The model, to sample or intervene on.

        Returns
        -------
        SEM
            With a law of noise fitted to each residual.
        """
        return linear_model(self.variables, self.adjacency, self._values)


def _leaks(data: Array, mixing: Array, seed: int) -> Array:
    """[i, k]: how much of source k a refit on a resample has in its source i."""
    rows = np.random.default_rng(seed).integers(len(data), size=len(data))
    with silenced():
        found = ICA(tol=1e-4, random_state=seed).fit(data[rows]).components_ @ mixing
    if len(found) < len(mixing):
        return 1 - np.eye(len(mixing))
    found /= np.linalg.norm(found, axis=1, keepdims=True)
    matched, sources = linear_sum_assignment(-np.abs(found))
    return found[matched[np.argsort(sources)]] * (1 - np.eye(len(mixing)))


def _pruned(row: Array, own: int, covariance: Array, threshold: float) -> tuple[Array, Array]:
    """Zero the entry with the least evidence, correct the others for that, and repeat.

    Returns the row and its covariance.
    """
    row, left = row.copy(), [k for k in range(len(row)) if k != own]
    while left:
        evidence = row[left] ** 2 / np.maximum(covariance.diagonal()[left], 1e-30)
        if evidence.min() > threshold:
            break
        k = left.pop(evidence.argmin())
        gain = covariance[k] / covariance[k, k]
        row, covariance = row - gain * row[k], covariance - np.outer(gain, covariance[k])
    kept = np.isin(np.arange(len(row)), [own, *left])
    return np.where(kept, row, 0.0), covariance * np.outer(kept, kept)


def _solved_for(own: int, row: Array, covariance: Array) -> tuple[Array, Array]:
    """The effects in one equation, once it is solved for a variable, and their errors."""
    ratio = row / row[own]
    variance = covariance.diagonal() - 2 * ratio * covariance[own] + ratio**2 * covariance[own, own]
    others = np.arange(len(row)) != own
    return -ratio * others, np.sqrt(np.maximum(variance, 0)) * others / abs(row[own])


def assignments(pattern: Array) -> Iterator[list[int]]:
    """Every way to give each column its own row, with an entry of the pattern where they meet."""

    def extend(rows: list[int]) -> Iterator[list[int]]:
        if len(rows) == len(pattern):
            yield rows
            return
        free = np.setdiff1d(np.arange(len(pattern)), rows)
        rest = pattern[free, len(rows) :]
        if (maximum_bipartite_matching(sparse.csr_array(rest)) >= 0).all():
            for row in free[rest[:, 0]].tolist():
                yield from extend([*rows, row])

    return extend([])


def _separated(data: Array, names: list[str], rng: np.random.Generator) -> tuple[Array, list[str]]:
    """The unmixing, with each row nearest its own column; and what the audit has against it."""
    with silenced():
        model = ICA(random_state=rng).fit(data)
    if model.n_components_ < len(names):
        raise InputError(
            f"The {len(names)} columns have rank {model.n_components_}, to within their rounding. "
            "Leave out those that the others determine."
        )
    rows = unmixing_rows(model.components_)
    findings = audit(model, data, n_splits=8, random_state=rng).findings
    found = {name: findings[row] for name, row in zip(names, rows, strict=True)}
    if len(gaussian := [name for name in names if found[name].looks_gaussian]) > 1:
        raise InputError(
            f"The noise of {len(gaussian)} columns, nearest to {quoted(gaussian)}, looks Gaussian, "
            "and a cyclic model allows 1: the directions among them cannot be told. Record more "
            "rows, leave some out, or fit an acyclic model, which gives what can be told."
        )
    notes = []
    if shaky := [name for name in names if found[name].verdict == "ambiguous"]:
        notes.append(
            f"Refits disagree on the noise of {quoted(shaky)}, so their edges may be wrong or "
            "missing. Record more rows."
        )
    return model.components_[rows], notes


def _misfit(data: Array, pruned: Array, names: list[str], rng: np.random.Generator) -> list[str]:
    noise, notes = standardise(data @ pruned.T), []
    linked = dependent_noise(data, noise, np.zeros(pruned.shape, bool), rng).sum(axis=1) > 0
    if linked.any():
        notes.append(
            f"The noise of {quoted(picked(names, linked))} is still dependent. "
            "A hidden common cause or a nonlinear effect would do that, and then none of these "
            "models is right. Measure the common cause, or transform the columns."
        )
    if coarse := [name for name, column in zip(names, data.T, strict=True) if is_coarse(column)]:
        notes.append(
            f"Discrete or heavily tied: {quoted(coarse)}. Such a column looks like a cause even "
            "when it is an effect."
        )
    return notes


def cyclic_models(X: Any, *, alpha: float = 0.01, random_state: Any = 0) -> tuple[CyclicModel, ...]:
    """Every linear model, cycles allowed, that gives the distribution of `X`; most stable first.

    ICA finds each equation, but not which variable it belongs to, and around a cycle there is more
    than one choice. Observations cannot tell these models apart. If the cycles share no variable,
    at most one model is stable. The noise must be independent, and Gaussian in one column at most.

    Parameters
    ----------
    X : array or DataFrame of (samples, variables)
    alpha : float
        About the chance of keeping any edge that is not there.
    random_state : int, Generator, RandomState or None

    Returns
    -------
    tuple of CyclicModel
        By rising spectral radius.

    Examples
    --------
    >>> import headwater as hw
    >>> loop = hw.causal.SEM.linear([[0, 0.5], [-0.8, 0]], "uniform(-1, 1)")
    >>> first, second = hw.causal.cyclic_models(loop.sample(5000, random_state=0))
    >>> first.adjacency.round(1).tolist(), first.stable, second.stable
    ([[0.0, 0.5], [-0.8, 0.0]], True, False)
    """
    alpha, rng = check_probability("alpha", alpha), generator(random_state)
    table = Measurements.of(X, MAX_VARIABLES)
    data, names = table.standard.data, [table.names[k] for k in table.standard.columns]
    with serial_blas():
        unmixing, notes = _separated(data, names, rng)
        seeds = rng.integers(2**31, size=_RESAMPLES).tolist()
        leaks = fan_out(partial(_leaks, data, np.linalg.inv(unmixing)), seeds, "Resampling")
        # A row's error is a sum of the other rows, with weights that are nearly independent.
        variances = np.mean(np.square(leaks), axis=0) + 1e-12
        threshold = stats.f.isf(alpha / (len(names) * (len(names) - 1)), 1, _RESAMPLES)
        equations = [
            _pruned(row, k, (unmixing.T * variances[k]) @ unmixing, threshold)
            for k, row in enumerate(unmixing)
        ]
        pruned = np.array([row for row, _ in equations])
        notes = [*table.notes(), *notes, *_misfit(data, pruned, names, rng)]
    choices = list(islice(assignments(pruned != 0), MOST_MODELS + 1))
    if len(choices) > MOST_MODELS:
        raise InputError(
            f"More than {MOST_MODELS:,} cyclic models fit equally well, which is the limit. The "
            "graph is too dense for observations to say much: use fewer columns, or intervene. "
            + " ".join(notes)
        )
    models = []
    for rows in choices:
        solved = np.stack([_solved_for(k, *equations[row]) for k, row in enumerate(rows)], axis=1)
        radius = float(np.abs(np.linalg.eigvals(solved[0])).max())
        effects, errors = (table.standard.in_units(part, len(table.names)) for part in solved)
        models.append((radius, effects, np.abs(errors)))
    if not any(radius < 1 for radius, *_ in models):
        notes.append("No model is stable, so the data are not the equilibrium of any of them.")
    for note in notes:
        warn(note)
    return tuple(
        CyclicModel(table.names, effects, errors, radius, radius < 1, tuple(notes), table.values)
        for radius, effects, errors in sorted(models, key=lambda model: model[0])
    )

"""Linear models with cycles, from observations or from interventions.

From observations, ICA finds the equations, but not which variable each belongs to (Lacerda et al.,
2008). An intervention on a known target is an instrument for every other variable's equation. With
enough targets that identifies all effects, through cycles and hidden causes alike (Hyttinen,
Eberhardt and Hoyer, 2012).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import networkx as nx
import numpy as np
import pandas as pd
from numpy.random import Generator, default_rng
from scipy import sparse, stats
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import maximum_bipartite_matching

from headwater.causal._discovery.columns import numeric_frame
from headwater.causal._discovery.noise_models import dependent_noise
from headwater.causal._discovery.result import AssumptionCheck, Proposal
from headwater.causal._discovery.study import CausalStudy, check_probability
from headwater.causal._discovery.verdicts import EdgeEvidence, certainty, holding, links_of
from headwater.causal._scm.sem import SEM
from headwater.causal.equations import linear_model
from headwater.causal.measurements import (
    is_coarse,
    less_fit,
    picked,
    quoted,
    rounded,
    spectral_radius,
    unit_scale,
)
from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError, listing, silenced, warn
from headwater.core.parallel import fan_out, serial_blas
from headwater.core.result import Notes, Result
from headwater.core.stats.marginals import looks_gaussian
from headwater.core.validation import Data, RandomState, generator
from headwater.separate import ICA

MOST_CYCLIC_VARIABLES = 40
MOST_MODELS = 1000
# Refits of ICA, for the errors of its unmixing.
_RESAMPLES = 100
# The chance that some right equation fails a test.
_LEVEL = 0.01


@dataclass(frozen=True, eq=False)
class CyclicModel(Result):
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
    notes: Notes
    _values: Array = field(repr=False)

    @property
    def summary(self) -> str:
        """The edges, and whether the model is stable."""
        edges = listing(
            f"{self.variables[j]} -> {self.variables[i]} ({rounded(self.adjacency[i, j])})"
            for i, j in links_of(self.adjacency)
        )
        state = "Stable" if self.stable else "Unstable"
        return f"{state}, with spectral radius {self.radius:.3g}: {edges or 'no edges'}."

    def to_sem(self) -> SEM:
        """The model, to sample or intervene on.

        Returns
        -------
        SEM
            With a distribution of noise fitted to each residual.
        """
        residuals = self._values.T - self.adjacency @ self._values.T
        return linear_model(self.variables, self.adjacency, residuals)


def _leaks(data: Array, mixing: Array, seed: int) -> Array:
    """[i, k]: how much of source k a refit on a resample has in its source i."""
    rows = default_rng(seed).integers(len(data), size=len(data))
    with silenced():
        product = ICA(tol=1e-4, random_state=seed).fit(data[rows]).components_ @ mixing
    if len(product) < len(mixing):
        return 1 - np.eye(len(mixing))
    product /= np.linalg.norm(product, axis=1, keepdims=True)
    matched = linear_sum_assignment(-np.abs(product.T))[1]
    return product[matched] * (1 - np.eye(len(mixing)))


def _pruned(row: Array, pivot: int, covariance: Array, threshold: float) -> tuple[Array, Array]:
    """Zero the entry with the least evidence, correct the others for that, and repeat.

    Returns the row and its covariance. The entry at `pivot` always stays.
    """
    left = [k for k in range(len(row)) if k != pivot]
    while left:
        evidence = row[left] ** 2 / np.maximum(covariance.diagonal()[left], 1e-30)
        if evidence.min() > threshold:
            break
        k = left.pop(evidence.argmin())
        gain = covariance[k] / covariance[k, k]
        row = row - gain * row[k]
        covariance = covariance - np.outer(gain, covariance[k])
    kept = np.isin(np.arange(len(row)), [pivot, *left])
    return np.where(kept, row, 0.0), covariance * np.outer(kept, kept)


def _solved_for(k: int, row: Array, covariance: Array) -> tuple[Array, Array]:
    """The effects in one equation, once it is solved for variable k, and their errors."""
    ratio = row / row[k]
    variance = covariance.diagonal() - 2 * ratio * covariance[k] + ratio**2 * covariance[k, k]
    others = np.arange(len(row)) != k
    return -ratio * others, np.sqrt(np.maximum(variance, 0)) * others / abs(row[k])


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


def _unmixing(data: Array, names: list[str], rng: Generator) -> Array:
    """ICA's unmixing, with each row nearest its own column."""
    with silenced():
        unmixing = ICA(random_state=rng).fit(data).components_
    if len(unmixing) < len(names):
        raise InputError(
            f"The {len(names)} columns have rank {len(unmixing)}, to within their rounding. "
            "Leave out those that are constant, or that the others determine."
        )
    unmixing = unmixing[linear_sum_assignment(-np.log(np.abs(unmixing.T) + 1e-12))[1]]
    gaussian = picked(names, looks_gaussian(data @ unmixing.T))
    if len(gaussian) > 1:
        raise InputError(
            f"The noise of {len(gaussian)} columns, nearest to {quoted(gaussian)}, looks Gaussian, "
            "and a cyclic model allows 1: the directions among them cannot be told. Record more "
            "rows, leave some out, or fit an acyclic model, which gives what can be told."
        )
    return unmixing


def _models(
    frame: pd.DataFrame, alpha: float, rng: Generator
) -> tuple[tuple[CyclicModel, ...], Array]:
    """The models, most stable first, and a mask of the columns whose noise stays dependent."""
    values = frame.to_numpy()
    names = list(frame.columns)
    notes = []
    data, scale = unit_scale(values)
    unmixing = _unmixing(data, names, rng)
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
    no_edges = np.zeros(pruned.shape, bool)
    dependent = dependent_noise(data, data @ pruned.T, no_edges, rng).sum(axis=1) > 0
    if dependent.any():
        notes.append(
            f"The noise of {quoted(picked(names, dependent))} is still dependent. "
            "A hidden common cause or a nonlinear effect would do that, and then none of these "
            "models is right. Measure the common cause, or transform the columns."
        )
    coarse = picked(names, map(is_coarse, values.T))
    if coarse:
        notes.append(
            f"Discrete or heavily tied: {quoted(coarse)}. Such a column looks like a cause even "
            "when it is an effect."
        )
    choices = list(islice(assignments(pruned != 0), MOST_MODELS + 1))
    if len(choices) > MOST_MODELS:
        raise InputError(
            f"More than {MOST_MODELS:,} cyclic models fit equally well, which is the limit. The "
            "graph is too dense for observations to say much: use fewer columns, or intervene. "
            + " ".join(notes)
        )
    solutions = []
    for rows in choices:
        solved = np.stack([_solved_for(k, *equations[row]) for k, row in enumerate(rows)], axis=1)
        radius = spectral_radius(solved[0])
        solutions.append((radius, solved * scale[:, None] / scale + 0.0))
    solutions.sort(key=lambda solution: solution[0])
    if solutions[0][0] >= 1:
        notes.append("No model is stable, so the data are not the equilibrium of any of them.")
    models = tuple(
        CyclicModel(tuple(names), effects, errors, radius, radius < 1, tuple(notes), values)
        for radius, (effects, errors) in solutions
    )
    return models, dependent


def cyclic_models(
    X: Data, *, alpha: float = 0.01, random_state: RandomState = 0
) -> tuple[CyclicModel, ...]:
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
        Each has `adjacency`, `stderr`, `radius` (the spectral radius), `stable` and `to_sem()`.

    Examples
    --------
    >>> import headwater as hw
    >>> loop = hw.causal.SEM.linear([[0, 0.5], [-0.8, 0]], "uniform(-1, 1)")
    >>> first, second = hw.causal.cyclic_models(loop.sample(5000, random_state=0))
    >>> first.adjacency.round(1).tolist(), first.stable, second.stable
    ([[0.0, 0.5], [-0.8, 0.0]], True, False)
    """
    frame = numeric_frame(X, MOST_CYCLIC_VARIABLES)
    with serial_blas():
        models = _models(frame, check_probability("alpha", alpha), generator(random_state))[0]
    for note in models[0].notes:
        warn(note)
    return models


def _only_stable(models: Sequence[CyclicModel]) -> SEM:
    stable = [model for model in models if model.stable]
    if len(stable) != 1:
        raise InputError(
            f"{len(stable)} of the cyclic models are stable, so there is no one model to give. "
            "Choose one in Python, from hw.causal.cyclic_models."
        )
    return stable[0].to_sem()


def from_observations(study: CausalStudy, alpha: float, rng: Generator) -> Proposal:
    """The most stable of the cyclic models. Its edges are plausible at best."""
    models, dependent = _models(pd.DataFrame(study.values, columns=study.names), alpha, rng)
    best = models[0]
    edges = {}
    slopes = {}
    rivals = [model for model in models[1:] if model.stable or not best.stable]
    for link in links_of(best.adjacency):
        doubts = {
            "noise": dependent[link[0]],
            "coarse": study.coarse[list(link)].any(),
            "models": any(not model.adjacency[link] for model in rivals),
        }
        weight, error = slopes[link] = best.adjacency[link], best.stderr[link]
        edges[link] = EdgeEvidence(certainty((weight / error) ** 2 / 2), True, holding(doubts))
    order = list(nx.dfs_postorder_nodes(nx.DiGraph(best.adjacency)))
    name = "linear with feedback" if len(models) > 1 else "linear, without a cycle"
    to_sem = partial(_only_stable, models)
    return Proposal(name, edges, slopes, order, to_sem, notes=best.notes, models=models)


class _Equation(NamedTuple):
    causes: list[int]
    weights: Array
    errors: Array
    fits: bool
    tested: bool  # whether the interventions could have shown that it does not fit
    complete: bool  # whether no variable that was passed over could be a cause
    hard: bool


def _moves(study: CausalStudy, data: Array, level: float) -> Array:
    """[i, j]: whether setting j alone moves i's mean, against the rows without intervention."""
    moves = np.zeros((study.count,) * 2, bool)
    aimed_at = study.targets.sum(axis=1)
    untouched = data[aimed_at[study.condition] == 0]
    for k in np.flatnonzero(aimed_at == 1) if len(untouched) else ():
        test = stats.ttest_ind(data[study.condition == k], untouched, equal_var=False)
        moves[:, study.targets[k].argmax()] |= test.pvalue < level
    return moves & ~np.eye(study.count, dtype=bool)


def _instruments(study: CausalStudy, data: Array, child: int, hard: bool) -> Iterator[Array]:
    """The conditions; and within each, if interventions are hard, the values that were set."""
    for k in np.flatnonzero(~study.targets[:, child]):
        inside = study.condition == k
        yield inside
        yield from (data[:, target] * inside for target in np.flatnonzero(study.targets[k] & hard))


def _equation(
    study: CausalStudy,
    data: Array,
    child: int,
    candidates: list[int],
    exogenous: list[int],
    hard: bool,
    price: float,
) -> _Equation:
    """Two-stage least squares, less the causes that do not earn their price."""
    rows = ~study.targets[study.condition, child]
    x = data[rows] - data[rows].mean(axis=0)
    tools = np.column_stack([*_instruments(study, data, child, hard), *data.T[exogenous]])[rows]
    basis, strength, _ = np.linalg.svd(standardise(tools.astype(float)), full_matrices=False)
    seen = basis[:, strength > 1e-6 * strength[0]].T @ x
    causes = list(candidates)
    # Each direction among the causes must be moved by the instruments far more than by chance.
    whitened = seen[:, causes] @ np.linalg.inv(np.linalg.cholesky(x[:, causes].T @ x[:, causes])).T
    moved = np.linalg.svd(whitened, compute_uv=False) ** 2 * len(x) > 10 + 2 * len(seen)
    complete = bool(moved.sum() == len(causes) == study.count - 1)
    while True:
        design = seen[:, causes]
        inverse = np.linalg.inv(design.T @ design + 1e-6 * np.eye(len(causes)))
        weights = inverse @ design.T @ seen[:, child]
        left = x[:, child] - x[:, causes] @ weights
        errors = np.sqrt(inverse.diagonal() * left.var())
        gains = (weights / errors) ** 2 / 2
        if not causes or gains.min() > price:
            break
        del causes[gains.argmin()]
    misfit = ((seen[:, child] - design @ weights) ** 2).sum() / left.var()
    groups = [left[study.condition[rows] == k] for k in np.unique(study.condition[rows])]
    steady = len(groups) < 2 or stats.levene(*groups).pvalue > _LEVEL / study.count
    fits = steady and stats.chi2.sf(misfit, max(len(seen) - len(causes), 1)) > _LEVEL / study.count
    # Shifts alone can be side effects, so it takes more of them to agree.
    tested = len(seen) - len(exogenous) - len({*causes} - {*exogenous}) >= (1 if hard else 3)
    return _Equation(causes, weights, errors, bool(fits), tested, complete, hard)


def _loops(mask: Array) -> list[list[int]]:
    """The sets of variables that all lead to one another."""
    components = nx.strongly_connected_components(nx.DiGraph(mask))
    return [sorted(members) for members in components if len(members) > 1]


def _equations(study: CausalStudy, data: Array, level: float, price: float) -> dict[int, _Equation]:
    """For the targets. Where some variables were never set, only a loop's members are estimated."""
    aimed = study.targets.sum(axis=0) > 0
    moves = _moves(study, data, level)
    equations = {}
    for child in range(study.count) if aimed.all() else sorted(set().union(*_loops(moves))):
        others = [k for k in range(study.count) if k != child]
        exogenous = [k for k in others if not aimed[k] and not moves[k, child]]
        candidates = [k for k in others if aimed[k] or k in exogenous]
        if study.targets[:, child].all():
            return {}
        for hard in (True, False):
            equations[child] = _equation(study, data, child, candidates, exogenous, hard, price)
            if equations[child].fits:
                break
    return equations


def _is_direct(study: CausalStudy, data: Array, child: int, causes: list[int], cause: int) -> bool:
    """Whether the cause was set, and no variable that was never set could relay its effect."""
    if not study.targets[:, cause].any():
        return False
    rows = standardise(data[study.targets[study.condition, cause]])
    known = [child, *causes]

    def linked(end: int, between: int) -> bool:
        left = less_fit(rows, rows[:, [k for k in known if k != end]])
        # A cause that was set to one value shows nothing of the ways that its effect takes.
        return not rows[:, end].any() or stats.pearsonr(*left.T[[end, between]])[1] < _LEVEL

    unset = [k for k in np.flatnonzero(~study.targets.any(axis=0)).tolist() if k not in known]
    return not any(linked(cause, k) and linked(child, k) for k in unset)


def can_have_feedback(study: CausalStudy) -> bool:
    """Whether the study is of few enough numeric columns, without lags."""
    return not study.lags and not any(study.states) and study.count <= MOST_CYCLIC_VARIABLES


def from_interventions(
    study: CausalStudy, acyclic: Proposal, level: float, insist: bool
) -> Proposal:
    """The cyclic model, if it has a cycle and fits or the caller insists; else `acyclic`."""
    data, scale = unit_scale(study.values)
    price = stats.chi2.isf(level, 1) / 2
    equations = _equations(study, data, level, price)
    if insist and not equations:
        raise InputError(
            "These interventions show no cycle, and cannot rule one out. Set every variable in "
            "some condition and leave it free in another, or use the method auto."
        )
    mask = np.zeros((study.count,) * 2, bool)
    for child, equation in equations.items():
        mask[child, equation.causes] = True
    loops = _loops(mask)
    members = [equations[k] for loop in loops for k in loop]
    if not insist and not (loops and all(e.fits and (e.tested or e.hard) for e in members)):
        return acyclic
    edges = {
        link: evidence.doubting("cycle")._replace(confidence=min(evidence.confidence, 0.5))
        for link, evidence in acyclic.edges.items()
        if link[0] not in equations and not mask[link[::-1]]
    }
    slopes = {link: acyclic.slopes[link] for link in edges}
    for child, equation in equations.items():
        for cause, weight, error in zip(*equation[:3], strict=True):
            margin = (weight / error) ** 2 / 2 - price
            direct = equation.complete or (
                len(equations) < study.count
                and _is_direct(study, data, child, equation.causes, cause)
            )
            doubts = {
                "changed": not equation.fits,
                "weak": margin < 2,
                "unset": not direct,
                "untested": not equation.tested,
            }
            edges[child, cause] = EdgeEvidence(
                certainty(margin), True, holding(doubts), "intervention"
            )
            units = scale[child] / scale[cause]
            slopes[child, cause] = weight * units, error * units
    adjacency = np.zeros(mask.shape)
    for link, (weight, _) in slopes.items():
        adjacency[link] = weight
    radius = spectral_radius(adjacency)
    unstable = f"The feedback is unstable: its spectral radius is {radius:.3g}, not below 1."
    cycles = "; and through ".join(quoted(study.names[k] for k in loop) for loop in loops)
    text = f"Interventions show a cycle through {cycles}." if loops else "There is no cycle."
    left = study.values.T - adjacency @ study.values.T
    free = ~study.targets[study.condition].T
    residuals = [x[rows] if rows.any() else x for x, rows in zip(left, free, strict=True)]
    return acyclic._replace(
        model=f"linear with feedback, under {len(study.conditions)} conditions",
        edges=edges,
        slopes=slopes,
        to_sem=partial(linear_model, study.names, adjacency, residuals),
        confounded=(),
        targets={
            name: dict.fromkeys(picked(study.names, row), "given")
            for name, row in zip(study.conditions, study.targets, strict=True)
        },
        checks=(AssumptionCheck("feedback", bool(loops), text),),
        notes=(unstable,) if radius >= 1 else (),
    )

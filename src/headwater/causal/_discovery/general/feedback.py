"""Linear models with cycles, from interventions on known targets.

An intervention moves its target whatever the noise does, so it is an instrument for every other
variable's equation. With enough targets that identifies all effects, through cycles and hidden
causes alike (Hyttinen, Eberhardt and Hoyer, 2012).
"""

from dataclasses import dataclass, replace
from functools import partial

import networkx as nx
import numpy as np
from scipy import stats

from headwater.causal._discovery.general.mechanisms import penalty
from headwater.causal._discovery.general.reporting import linear_view, named_edges
from headwater.causal._discovery.general.review import Judgement, Link, Review, certainty
from headwater.causal._discovery.general.study import Study
from headwater.causal._discovery.result import AssumptionCheck, Discovery, Verdict
from headwater.causal.equations import linear_model
from headwater.causal.measurements import picked, quoted, unit_scale
from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError

_LEVEL = 0.01
_MOST_VARIABLES = 40


@dataclass(frozen=True, eq=False)
class _Equation:
    causes: list[int]
    weights: Array
    errors: Array
    noise: Array  # NaN where the variable was set
    fits: bool
    tested: bool  # whether the interventions could have shown that it does not fit
    complete: bool  # whether no variable that was passed over could be a cause
    hard: bool

    @property
    def credible(self) -> bool:
        return self.fits and (self.tested or self.hard)


def _moves(study: Study, data: Array, level: float) -> Array:
    """[i, j]: whether setting j alone moves i's mean, against the rows without intervention."""
    moves, plain = (
        np.zeros((study.count,) * 2, bool),
        (study.targets.sum(axis=1) == 0)[study.condition],
    )
    for k in np.flatnonzero(study.targets.sum(axis=1) == 1):
        rows, target = data[study.condition == k], study.targets[k].argmax()
        if plain.any():
            moves[:, target] |= stats.ttest_ind(rows, data[plain], equal_var=False).pvalue < level
    return moves & ~np.eye(study.count, dtype=bool)


def _instruments(study: Study, data: Array, child: int, hard: bool) -> list[Array]:
    """The conditions; and within each, if interventions are hard, the values that were set."""
    found = []
    for k in np.flatnonzero(~study.targets[:, child]):
        found.append(inside := study.condition == k)
        found += [data[:, t] * inside for t in np.flatnonzero(study.targets[k] & hard)]
    return found


def _equation(
    study: Study,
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
    seen, causes = basis[:, strength > 1e-6 * strength[0]].T @ x, list(candidates)
    # Each direction among the causes must be moved by the instruments far more than by chance.
    whitened = seen[:, causes] @ np.linalg.inv(np.linalg.cholesky(x[:, causes].T @ x[:, causes])).T
    moved = np.linalg.svd(whitened, compute_uv=False) ** 2 * len(x) > 10 + 2 * len(seen)
    complete = bool(moved.sum() == len(causes) == study.count - 1)
    while True:
        inverse = np.linalg.inv(seen[:, causes].T @ seen[:, causes] + 1e-6 * np.eye(len(causes)))
        weights = inverse @ seen[:, causes].T @ seen[:, child]
        left = x[:, child] - x[:, causes] @ weights
        errors = np.sqrt(inverse.diagonal() * left.var())
        if not causes or (gains := (weights / errors) ** 2 / 2).min() > price:
            break
        del causes[gains.argmin()]
    misfit = ((seen[:, child] - seen[:, causes] @ weights) ** 2).sum() / left.var()
    groups = [left[study.condition[rows] == k] for k in np.unique(study.condition[rows])]
    steady = len(groups) < 2 or stats.levene(*groups).pvalue > _LEVEL / study.count
    fits = steady and stats.chi2.sf(misfit, max(len(seen) - len(causes), 1)) > _LEVEL / study.count
    # Shifts alone can be side effects, so it takes more of them to agree.
    tested = len(seen) - len(exogenous) - len({*causes} - {*exogenous}) >= (1 if hard else 3)
    noise = np.full(len(data), np.nan)
    noise[rows] = left
    return _Equation(causes, weights, errors, noise, bool(fits), tested, complete, hard)


def _equations(review: Review, data: Array) -> dict[int, _Equation]:
    """For the targets. Where some variables were never set, only a loop's members are estimated."""
    search = review.fitted.search
    study, price = search.study, penalty(search.level, 1)
    aimed, moves = study.targets.sum(axis=0) > 0, _moves(study, data, search.level)
    loops = [loop for loop in nx.strongly_connected_components(nx.DiGraph(moves)) if len(loop) > 1]
    found = {}
    for child in range(study.count) if aimed.all() else sorted(set().union(*loops)):
        others = np.flatnonzero(search.allowed[child]).tolist()
        exogenous = [k for k in others if not aimed[k] and not moves[k, child]]
        candidates = [k for k in others if aimed[k] or k in exogenous]
        if study.targets[:, child].all():
            return {}
        for hard in (True, False):
            found[child] = _equation(study, data, child, candidates, exogenous, hard, price)
            if found[child].fits:
                break
    return found


def _correlated(first: Array, second: Array, level: float) -> bool:
    known = ~np.isnan(first + second)
    return bool(known.sum() > 10 and stats.pearsonr(first[known], second[known]).pvalue < level)


def _relayed(study: Study, data: Array, child: int, causes: list[int], cause: int) -> bool:
    """Whether a variable that was never set could lie between the cause and the child."""
    rows, known = standardise(data[study.targets[study.condition, cause]]), [child, *causes]

    def linked(end: int, between: int) -> bool:
        held = rows[:, [k for k in known if k != end]]
        left = rows - held @ np.linalg.lstsq(held, rows)[0]
        # A cause that was set to one value shows nothing of the ways that its effect takes.
        return not rows[:, end].any() or _correlated(left[:, end], left[:, between], _LEVEL)

    unset = [k for k in np.flatnonzero(~study.targets.any(axis=0)).tolist() if k not in known]
    return any(linked(cause, k) and linked(child, k) for k in unset)


def applies(study: Study) -> bool:
    plain = not study.lags and not any(study.states) and study.count <= _MOST_VARIABLES
    return plain and study.targets.any(axis=0).sum() > 1


def with_feedback(review: Review, acyclic: Discovery, insist: bool) -> Discovery:
    """The cyclic model, if it has a cycle and fits or the caller insists; else `acyclic`."""
    search = review.fitted.search
    study, count = search.study, search.count
    data, scale = unit_scale(study.values)
    equations = _equations(review, data)
    if insist and not equations:
        raise InputError(
            "These interventions show no cycle, and cannot rule one out. Set every variable in "
            "some condition and leave it free in another, or use the method auto."
        )
    mask = np.zeros((count, count), bool)
    for child, equation in equations.items():
        mask[child, equation.causes] = True
    loops = [
        sorted(loop) for loop in nx.strongly_connected_components(nx.DiGraph(mask)) if len(loop) > 1
    ]
    members = [k for loop in loops for k in loop]
    if not insist and not (members and all(equations[k].credible for k in members)):
        return acyclic
    position = study.names.index
    judgements: dict[Link, Judgement] = {}
    slopes: dict[Link, tuple[float, float]] = {}
    for edge in acyclic.edges:  # the other equations were fitted as if there were no cycle
        link = position(edge.effect), position(edge.cause)
        if link[0] not in equations and not mask[link[::-1]]:
            judgements[link] = Judgement(
                "ambiguous", min(edge.confidence, 0.5), "cycle", edge.directed
            )
            slopes[link] = edge.weight or 0.0, edge.stderr or 0.0
    for child, equation in equations.items():
        for cause, weight, error in zip(
            equation.causes, equation.weights, equation.errors, strict=True
        ):
            margin, units = (
                (weight / error) ** 2 / 2 - search.edge_cost,
                scale[child] / scale[cause],
            )
            tested = study.targets[:, cause].any() and not _relayed(
                study, data, child, equation.causes, cause
            )
            doubt = "changed" if not equation.fits else "weak" if margin < 2 else ""
            doubt = doubt or (
                "" if equation.complete or (tested and len(equations) < count) else "unset"
            )
            doubt = doubt or ("" if equation.tested else "untested")
            verdict: Verdict = (
                "dependent" if doubt == "changed" else "ambiguous" if doubt else "supported"
            )
            judgements[child, cause] = Judgement(
                verdict, certainty(margin) * 0.7 ** bool(doubt), doubt, True
            )
            slopes[child, cause] = float(weight * units), float(error * units)
    edges = named_edges(study, judgements, slopes)
    view, linked = linear_view(study, edges), {frozenset(link) for link in edges}
    confounded = [
        (study.names[i], study.names[j])
        for i in equations
        for j in equations
        if i < j
        and {i, j} not in linked
        and _correlated(equations[i].noise, equations[j].noise, search.level)
    ]
    notes = list(study.notes)
    if (radius := np.abs(np.linalg.eigvals(view["adjacency"])).max()) >= 1:
        notes.append(f"The feedback is unstable: its spectral radius is {radius:.3g}, not below 1.")
    misfit = [study.names[k] for k, equation in equations.items() if not equation.fits]
    found = [quoted(study.names[k] for k in loop) for loop in loops]
    checks = (
        acyclic.checks[0],
        AssumptionCheck(
            "feedback",
            bool(loops),
            f"Interventions show a cycle through {'; and through '.join(found)}."
            if loops
            else "Interventions show no cycle.",
        ),
        AssumptionCheck(
            "fit",
            bool(misfit),
            f"One linear equation does not fit {quoted(misfit)} in every condition."
            if misfit
            else "Each equation is the same in every condition that does not set it.",
        ),
    )
    unset = picked(study.names, study.targets.sum(axis=0) == 0)
    doubted = {
        k: tuple(e for e in edges.values() if e.verdict != "supported" and k in (e.cause, e.effect))
        for k in unset
    }
    best = max((k for k in doubted if doubted[k]), key=lambda k: len(doubted[k]), default=None)
    return replace(
        acyclic,
        edges=tuple(edges.values()),
        confounded=tuple(confounded),
        model=f"linear with feedback, under {len(study.conditions)} conditions",
        checks=checks,
        targets={
            name: dict.fromkeys(picked(study.names, row), "given")
            for name, row in zip(study.conditions, study.targets, strict=True)
        },
        next_intervention=best,
        settles=doubted[best] if best else (),
        notes=tuple(notes),
        _sem=partial(
            linear_model,
            study.names,
            view["adjacency"],
            study.values,
            ~study.targets[study.condition],
        ),
        **view,
    )

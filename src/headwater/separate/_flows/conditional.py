"""Fit the models whose sources are independent given something: a variable, or their own past."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from headwater.core.arrays import Array
from headwater.core.parallel import fan_out
from headwater.nets import flows
from headwater.nets.algebra import Params
from headwater.nets.densities import Autoregressive, Batch, Conditioned, Density, Normal, Plateaus
from headwater.nets.layers import Fixed
from headwater.nets.objectives import Contrastive, Likelihood
from headwater.nets.training import Plan, Rows, Trained, successive_halving, train
from headwater.separate._flows.alternatives import retrained_from_a_blend
from headwater.separate._flows.frames import rotation
from headwater.separate.selection import Effort, Gain, Selected

Objective = Likelihood | Contrastive
# In nats for each component: what a Gaussian law loses on Laplace sources is 0.07.
_LATER_LAW = 0.05
_LAWS: dict[str, Density] = {"normal": Normal(), "learned": Plateaus()}


def _objective(name: str, density: Density) -> Objective:
    return (Likelihood if name == "likelihood" else Contrastive)(flows.FREE_FORM, density)


def auxiliary_objective(name: str, law: str, labels: int, covariates: int) -> Objective:
    return _objective(name, Conditioned(_LAWS[law], labels, covariates))


def temporal_objective(name: str, lags: int) -> Objective:
    density = Autoregressive(Plateaus(4 if name == "likelihood" else 2), lags)
    return _objective(name, density)


def with_past(x: Array, lags: int, rows: Array) -> Batch:
    return {"x": x[rows].T, "past": x[rows - np.arange(1, lags + 1)[:, None]].transpose(2, 0, 1)}


def _start(
    objective: Objective,
    d: int,
    turn: Array | None,
    rows: Rows,
    steps: int,
    rng: np.random.Generator,
) -> Trained:
    """The best linear model from linear ICA's solution, or from a rotation of it."""
    params = objective.init(d, rng)
    if turn is not None:
        params["flow"][0] = Fixed.of(turn, np.zeros(d))
    return train(objective, params, rows, Plan(steps, 0.03, frozen=flows.NONLINEAR_PARTS), rng)


def _preferred(results: tuple[Trained, ...], d: int) -> tuple[int, Trained]:
    """The first objective's result, unless another's is far better."""
    handicaps = [result.objective + _LATER_LAW * d * k for k, result in enumerate(results)]
    best = int(np.argmin(handicaps))
    return best, results[best]


def select_mixing(
    objectives: list[Objective],
    take: Callable[[Array], Batch],
    usable: Array,
    d: int,
    effort: Effort,
    rng: np.random.Generator,
) -> tuple[int, Selected]:
    """Fit linear, then free-form mixing, and say which objective did best on held-out rows.

    The rows that `take` gives are in linear ICA's coordinates.
    """
    rows, short = Rows.split(take, usable, rng), -(-effort.steps // 8)
    each = replace(effort, starts=-(-effort.starts // len(objectives)))

    def attempt(entry: tuple[Objective, np.random.Generator]) -> tuple[Trained, ...]:
        objective, own = entry
        turn = None if effort.kind is None else rotation(d, own)
        linear = _start(objective, d, turn, rows, short, own)
        if effort.kind == "linear":
            return linear, linear, linear
        starts = [linear.params][effort.kind is not None :]
        starts += [_scrambled(objective, d, own) for _ in range(each.starts - len(starts))]
        plan = Plan(effort.steps, 0.012)
        flow = successive_halving(objective, starts, rows, plan, own)
        if effort.kind is not None:
            return (retrained_from_a_blend(objective, flow, rows, plan, own),) * 3
        only_density = Plan(short, 0.03, frozen=("flow",))
        return train(objective, objective.init(d, own), rows, only_density, own), linear, flow

    entries = list(zip(objectives, rng.spawn(len(objectives)), strict=True))
    found = fan_out(attempt, entries, "Training") if len(entries) > 1 else [attempt(entries[0])]
    (_, plain), (j, linear), (k, flow) = (_preferred(kind, d) for kind in zip(*found, strict=True))
    nonlinear = effort.kind == "flow" or Gain.of(linear.losses, flow.losses).beats()
    which, kind, best = (k, "flow", flow) if nonlinear else (j, "linear", linear)
    return which, Selected(kind, best.params, Gain.of(plain.losses, best.losses), best.steps)


def _scrambled(objective: Objective, d: int, rng: np.random.Generator) -> Params:
    params = objective.init(d, rng)
    params["flow"] = flows.scrambled(params["flow"], Fixed.of(rotation(d, rng), np.zeros(d)), rng)
    return params

"""Train an autoencoder from several starts, and let held-out rows choose.

Training from random weights finds the data's manifold but rarely the right axes on it, which the
objective tells apart only weakly. So each start is first guided: by a simpler model's sources,
or by linear ICA of the codes that a pilot run from random weights has found.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.linalg import expm
from sklearn.utils.extmath import randomized_svd

from headwater.core.arrays import Array, ArrayFunction, standardise
from headwater.nets.algebra import Batch, Params
from headwater.nets.coders import Dense
from headwater.nets.densities import FIXED_PRIORS
from headwater.nets.training import Plan, Rows, Trained, side_by_side, train, train_each
from headwater.separate._autoencoders.objectives import (
    Network,
    Variational,
    WassersteinLoss,
    is_active,
)
from headwater.separate._flows.frames import fit_moebius, linear_unmixing, moebius
from headwater.separate.selection import Effort

_MOST_ROWS_GUIDED = 20_000
_MOST_CELLS_GUIDED = 2**24
_FINALISTS = 2  # starts that are trained in full
_ROUNDS = 3  # in which a random start follows linear ICA of its own codes
_FAINT = 1e-4  # a principal component this much weaker than the first is no guide
_TWIST = 0.55  # radians; a source turned this far correlates with the original by 0.85
# For each stage, its steps as a share of the main stage's, and its rate.
_STAGES = {
    "pilot": (0.25, 0.03),
    "guide": (0.125, 0.03),
    "screen": (0.25, 0.03),
    "main": (1.0, 0.02),
    "polish": (0.1, 0.002),
}


@dataclass(frozen=True)
class Task:
    objective: Variational | WassersteinLoss
    standard: ArrayFunction  # the rows with these numbers, in standard units
    given: Callable[[Array], Batch]  # what a conditional prior needs of them
    plan: Callable[[str, Plan], Plan]  # adds the objective's own settings to a stage's plan
    count: int
    features: int


def fit(task: Task, effort: Effort, rng: Generator) -> tuple[Trained, Rows]:
    objective = task.objective
    coder = task.objective.coder
    d = coder.latent
    fixed = next((prior for prior in FIXED_PRIORS.values() if prior == objective.prior), None)

    def take(numbers: Array, guide: Array | None = None) -> Batch:
        guide = np.zeros((len(numbers), d)) if guide is None else guide
        return {"x": task.standard(numbers).T, "guide": guide.T, **task.given(numbers)}

    def noise(count: int, rng: Generator) -> Batch:
        reference = {"reference": fixed.sample({}, d, count, rng)} if fixed else {}
        return {"noise": rng.standard_normal((d, count), np.float32), **reference}

    def plan(stage: str) -> Plan:
        share, rate = _STAGES[stage]
        flag = float(stage == "guide")
        return task.plan(stage, Plan(effort.share(share), rate, ramps=(("guided", flag, flag),)))

    rows = replace(Rows.split(take, np.arange(task.count), rng), batch=coder.batch, noise=noise)
    most = min(_MOST_ROWS_GUIDED, _MOST_CELLS_GUIDED // task.features)
    seen = np.sort(rng.permutation(rows.training)[:most])
    x = task.standard(seen)
    draws = fixed.sample({}, 1, 10**5, rng) if fixed else None

    def learned_sources(params: Params, rng: Generator) -> Array:
        mean, logvar = Network(coder, objective.prior, params, range(d)).encode(x)
        return independent(mean[:, is_active(mean, logvar)], rng)

    def follow(params: Params, y: Array, rng: Generator) -> Trained:
        if y.shape[1]:
            guide = shaped(y, draws, d)
            places = np.arange(len(seen))
            led = Rows(lambda k: take(seen[k], guide[k]), places, places[:512], coder.batch, noise)
            params = train(objective, params, led, plan("guide"), rng).params
        return train(objective, params, rows, plan("screen"), rng)

    def screen(y: Array | None, rng: Generator) -> Trained:
        params: Params = objective.init(rng)
        if y is None:
            params = train(objective, params, rows, plan("pilot"), rng).params
            for _ in range(_ROUNDS - 1):
                params = follow(params, learned_sources(params, rng), rng).params
            y = learned_sources(params, rng)
        return follow(params, twisted(y, rng) if effort.refitting else y, rng)

    starts: list[Array | None] = [None] * effort.starts
    if isinstance(coder, Dense):
        starts += simple_guides(x, d, rng)
    results = side_by_side(screen, starts, rng, "Starting")
    results.sort(key=lambda result: result.objective)
    best = [result.params for result in results[: 1 if effort.refitting else _FINALISTS]]
    winner = train_each(objective, best, rows, plan("main"), rng)[0]
    polished = train(objective, winner.params, rows, plan("polish"), rng)
    return replace(polished, steps=winner.steps), rows


def independent(y: Array, rng: Generator) -> Array:
    return y @ linear_unmixing(y, rng).T if len(y) > 2 * y.shape[1] > 2 else y


def simple_guides(x: Array, count: int, rng: Generator) -> Iterator[Array]:
    """Principal components, their linear ICA, and that after the best Möbius map."""
    left, strength, _ = randomized_svd(x, min(count, len(x)), random_state=rng.integers(2**31))
    y = (left * strength)[:, strength > _FAINT * strength[0]]
    y /= np.sqrt((y**2).mean()) + 1e-30
    yield y
    if y.shape[1] > 1:
        yield independent(y, rng)
        yield independent(moebius(y, fit_moebius(y, np.zeros(y.shape[1])))[0], rng)


def twisted(y: Array, rng: Generator) -> Array:
    """For the audit: a blend of the guide, which only a real optimum can undo."""
    if y.shape[1] < 2:
        return y
    skew = rng.normal(size=(y.shape[1],) * 2)
    left, strength, right = np.linalg.svd(skew - skew.T)
    return standardise(y) @ expm(_TWIST * (left * (strength > 1e-9)) @ right)


def shaped(y: Array, draws: Array | None, count: int) -> Array:
    """`count` columns: those of `y`, each spread like `draws` or else standardised, then zeros."""
    guide = np.zeros((len(y), count))
    if draws is None:
        guide[:, : y.shape[1]] = standardise(y).clip(-8, 8)
    else:
        spread = np.quantile(draws, (np.arange(len(y)) + 0.5) / len(y))
        guide[:, : y.shape[1]] = spread[y.argsort(axis=0).argsort(axis=0)]
    return guide

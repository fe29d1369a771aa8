"""Train an autoencoder from several starts, and let held-out rows choose.

Training from random weights finds the data's manifold but rarely the right axes on it, which the
objective tells apart only weakly. So each start is first guided: by a simpler model's sources,
or by linear ICA of the codes that a pilot run from random weights has found.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.parallel import fan_out
from headwater.nets.algebra import Params
from headwater.nets.coders import Dense
from headwater.nets.densities import Batch
from headwater.nets.priors import FIXED
from headwater.nets.training import Plan, Rows, Trained, train, train_each
from headwater.separate._autoencoders import guides
from headwater.separate._autoencoders.running import Network, is_active
from headwater.separate.selection import Effort

_MOST_ROWS_GUIDED, _MOST_CELLS_GUIDED = 20_000, 2**24
_FINALISTS, _ROUNDS = 2, 3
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
    objective: Any
    standard: Callable[[Array], Array]  # the rows with these numbers, in standard units
    given: Callable[[Array], Batch]  # what a conditional prior needs of them
    plan: Callable[[str, Plan], Plan]  # adds the objective's own settings to a stage's plan
    count: int
    features: int


def fit(task: Task, effort: Effort, rng: np.random.Generator) -> tuple[Trained, Rows]:
    objective, coder = task.objective, task.objective.coder
    d, fixed = coder.latent, objective.prior in FIXED.values()

    def take(numbers: Array, guide: Array | None = None) -> Batch:
        guide = np.zeros((len(numbers), d)) if guide is None else guide
        return {"x": task.standard(numbers).T, "guide": guide.T, **task.given(numbers)}

    def noise(count: int, own: np.random.Generator) -> Batch:
        reference = {"reference": objective.prior.sample({}, d, count, own)} if fixed else {}
        return {"noise": own.standard_normal((d, count), np.float32), **reference}

    def plan(stage: str) -> Plan:
        (share, rate), flag = _STAGES[stage], float(stage == "guide")
        steps = int(np.ceil(share * effort.steps))
        return task.plan(stage, Plan(steps, rate, ramps=(("guided", flag, flag),)))

    rows = replace(Rows.split(take, np.arange(task.count), rng), batch=coder.batch, noise=noise)
    most = min(_MOST_ROWS_GUIDED, _MOST_CELLS_GUIDED // task.features)
    seen = np.sort(rng.permutation(rows.training)[:most])
    x, draws = task.standard(seen), objective.prior.sample({}, 1, 10**5, rng) if fixed else None

    def own_sources(params: Params, own: np.random.Generator) -> Array:
        mean, logvar = Network(coder, objective.prior, params).encode(x)
        return guides.independent(mean[:, is_active(mean, logvar)], own)

    def follow(params: Params, y: Array, own: np.random.Generator) -> Trained:
        if y.shape[1]:
            guide, places = guides.shaped(y, draws, d), np.arange(len(seen))
            led = Rows(lambda k: take(seen[k], guide[k]), places, places[:512], coder.batch, noise)
            params = train(objective, params, led, plan("guide"), own).params
        return train(objective, params, rows, plan("screen"), own)

    def screen(entry: tuple[Array | None, np.random.Generator]) -> Trained:
        y, own = entry
        params: Params = objective.init(own)
        if y is None:
            params = train(objective, params, rows, plan("pilot"), own).params
            for _ in range(_ROUNDS - 1):
                params = follow(params, own_sources(params, own), own).params
            y = own_sources(params, own)
        return follow(params, guides.twisted(y, own) if effort.kind else y, own)

    starts: list[Array | None] = [None] * effort.starts
    if isinstance(coder, Dense):
        starts += guides.simple_guides(x, d, rng)
    results = fan_out(screen, list(zip(starts, rng.spawn(len(starts)), strict=True)), "Starting")
    results.sort(key=lambda result: result.objective)
    best = [result.params for result in results[: 1 if effort.kind else _FINALISTS]]
    finals = train_each(objective, best, rows, [plan("main")] * len(best), rng)
    winner = min(finals, key=lambda result: result.objective)
    polished = train(objective, winner.params, rows, plan("polish"), rng)
    return replace(polished, steps=winner.steps), rows

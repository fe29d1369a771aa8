"""Train a reduction together with the flow that unmixes its codes.

Every stage freezes a different part of one objective, so a whole fit compiles one step.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.extmath import randomized_svd

from headwater.core.arrays import Array
from headwater.nets import flows, reduction
from headwater.nets.algebra import Params
from headwater.nets.densities import Batch
from headwater.nets.layers import Fixed
from headwater.nets.objectives import Contrastive, Likelihood
from headwater.nets.reduction import Reduced
from headwater.nets.training import Plan, Rows, Trained, train, train_each
from headwater.separate._flows.fitting import retrained_from_a_blend
from headwater.separate._flows.frames import linear_unmixing, rotation
from headwater.separate._flows.reduction import Reduction, sample_of
from headwater.separate.selection import Effort, Gain, Selected

_LINEAR = (*flows.NONLINEAR_PARTS, *reduction.NONLINEAR_PARTS, "bend")
_SURFACE, _SCREEN, _JOINT, _MOST_ROUNDS = (
    0.2,
    0.05,
    0.2,
    3,
)  # the first three are shares of the steps
# In nats for each source: a round's gain that needs no other, and a lead that no linear fit closes.
_SETTLED, _FAR_AHEAD = 0.75, 1.0


def linear_coder(blank: Reduction, weights: Array, x: Array, rng: np.random.Generator) -> Params:
    """Networks that encode the standardised rows `x` by `weights`, and decode by least squares."""
    params, d = blank.coder.init(rng), blank.latent
    encoder, decoder = params["encoder"], params["decoder"]
    encoder["exit"]["weight"] *= 0
    decoder["last"]["weight"] *= 0
    encoder["exit"]["bias"][d:] = -0.3
    encoder["skip"]["weight"] = weights * np.sqrt(x.shape[1])
    decoder["skip"]["weight"] = np.linalg.lstsq(x @ weights.T, x)[0].T * np.sqrt(d)
    return params


def principal_weights(x: Array, d: int, rng: np.random.Generator) -> Array:
    """Those of the leading principal components, at variance 1."""
    _, strength, axes = randomized_svd(x, d, random_state=rng.integers(2**31))
    return axes * np.sqrt(len(x)) / np.maximum(strength, 1e-6 * strength[0] + 1e-12)[:, None]


def with_noise(rows: Rows, d: int, batch: int) -> Rows:
    def noise(count: int, own: np.random.Generator) -> Batch:
        return {"noise": own.standard_normal((d, count), np.float32)}

    return replace(rows, noise=noise, batch=batch)


def _from(flow: Any, params: Params, matrix: Array, centre: Array) -> Params:
    """The flow's first `Fixed` layer becomes this map."""
    layers = list(params["flow"])
    layers[flow.layers.index(Fixed())] = Fixed.of(matrix, centre)
    return {**params, "flow": layers}


def fit_reduced(
    inner: Likelihood | Contrastive,
    blank: Reduction,
    data: Array,
    take: Callable[[Array, Array], Batch],
    usable: Array,
    effort: Effort,
    rng: np.random.Generator,
    strength: float = 0.0,
) -> tuple[Reduction, Selected]:
    """`take` makes a batch from the standardised data and some row numbers.

    The networks stay linear unless bending them clearly gains on held-out rows.
    """
    d, objective, x = blank.latent, Reduced(blank.coder, inner), blank.standard(data)
    rows = with_noise(Rows.split(lambda k: take(x, k), usable, rng), d, blank.coder.batch)
    some, refitting = sample_of(data), effort.kind is not None
    units = {"units": blank.scale[:, None] / np.sqrt((blank.scale**2).mean())}

    def plan(share: float, rate: float, *frozen: str, strength: float = strength) -> Plan:
        return Plan(int(np.ceil(share * effort.steps)), rate, strength, ("bend", *frozen))

    def starts(coder: Params, count: int) -> list[Params]:
        """Fresh flows on the codes: from linear ICA's solution, and then from rotations of it."""
        coder = {part: coder[part] for part in ("encoder", "decoder")}
        z = replace(blank, params=coder).apply(some)
        unmixing = linear_unmixing(z, rng)
        turns = [rotation(d, rng) if k or refitting else np.eye(d) for k in range(count)]
        fresh = (coder | units | objective.init(d, rng) for _ in turns)
        pairs = zip(fresh, turns, strict=True)
        return [_from(objective.flow, own, turn @ unmixing, z.mean(axis=0)) for own, turn in pairs]

    def finished(kind: str, best: Trained, gain: Gain) -> tuple[Reduction, Selected]:
        own = {k: v for k, v in best.params.items() if k not in ("encoder", "decoder", "units")}
        return blank.fitted(best.params, some), Selected(kind, own, gain, best.steps)

    seen = blank.standard(some)
    first = starts(linear_coder(blank, principal_weights(seen, d, rng), seen, rng), 1)[0]
    straight = plan(_JOINT, 0.02, *_LINEAR, strength=0.0)
    if effort.kind == "linear":
        return finished("linear", train(objective, first, rows, straight, rng), Gain(0.0, 0.0))
    best = train(objective, first, rows, plan(_SURFACE, 0.03, "flow", strength=0.0), rng)
    tries = starts(best.params, -(-effort.starts // 2))
    screened = train_each(objective, tries, rows, [plan(_SCREEN, 0.02, "coder")] * len(tries), rng)
    best, joint = min(screened, key=lambda result: result.objective), plan(_JOINT, 0.015)
    for _ in range(_MOST_ROUNDS):
        before, best = best, train(objective, best.params, rows, joint, rng)
        if before.objective - best.objective < _SETTLED * d:
            break
    if refitting:
        codes = replace(blank, params=best.params).apply(data[rows.held_out])
        best = retrained_from_a_blend(objective, best, rows, joint, rng, codes)
        return finished("flow", best, Gain(0.0, 0.0))
    linear = train(objective, first, rows, replace(straight, steps=-(-straight.steps // 6)), rng)
    if Gain.of(linear.losses, best.losses).value < _FAR_AHEAD * d:
        linear = train(objective, linear.params, rows, straight, rng)
    gain = Gain.of(linear.losses, best.losses)
    return (
        finished("flow", best, gain) if gain.beats() else finished("linear", linear, Gain(0.0, 0.0))
    )

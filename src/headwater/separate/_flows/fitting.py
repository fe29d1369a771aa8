"""For the audit's refits: try hard to find a different solution that fits as well."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import expit

from headwater.core.arrays import Array
from headwater.core.parallel import fan_out
from headwater.core.stats.whitening import whiten
from headwater.nets import flows
from headwater.nets.algebra import Params
from headwater.nets.densities import Autoregressive, Batch, Conditioned, Density, Normal, Plateaus
from headwater.nets.layers import Fixed, Linear, Monotone
from headwater.nets.objectives import Contrastive, Likelihood
from headwater.nets.reduction import Reduced
from headwater.nets.training import Plan, Rows, Trained, successive_halving, train, train_each
from headwater.separate._flows.frames import (
    blend,
    fit_moebius,
    linear_unmixing,
    moebius,
    rotation,
    thinned,
)
from headwater.separate.selection import CLEAR_GAIN, Effort, Gain, Selected


def retrained_from_a_blend(
    objective: Likelihood | Contrastive | Reduced,
    found: Trained,
    rows: Rows,
    plan: Plan,
    rng: np.random.Generator,
    codes: Array | None = None,
) -> Trained:
    """Mix the sources found and train on; keep that unless held-out rows clearly reject it.

    Random starts are not enough. Early in training a flow is nearly linear, so all of them are
    drawn to the same linear solution, and then agree whether or not the data compel them to.
    `codes` are the flow's inputs in the held-out rows, if those are not the rows themselves.
    """
    flow = found.params["flow"]
    codes = rows.take(rows.held_out)["x"].T if codes is None else codes
    sources = flows.forward(objective.flow, flow, codes)
    d = sources.shape[1]
    mixed = Fixed.of(blend(d, rng) / (sources.std(axis=0) + 1e-9), sources.mean(axis=0))
    params = {**found.params, **objective.init(d, rng), "flow": [*flow[:-1], mixed]}
    only_density = replace(plan, steps=-(-plan.steps // 16), rate=0.03, frozen=("flow", "coder"))
    params = train(objective, params, rows, only_density, rng).params
    rival = train(objective, params, rows, replace(plan, steps=-(-plan.steps // 2)), rng)
    return rival if rival.objective < found.objective + CLEAR_GAIN else found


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


CONFORMAL = Likelihood(flows.CONFORMAL, Plateaus(), penalised=True)
FREE_FORM = Likelihood(flows.CONFORMAL_FREE_FORM, Plateaus(), penalised=True)
LEAST_DISTORTION = replace(FREE_FORM, distortion=True)
POST_NONLINEAR = Likelihood(flows.POST_NONLINEAR, Plateaus(6))


def _table_rows(x: Array, rng: np.random.Generator) -> Rows:
    return Rows.split(lambda rows: {"x": x[rows].T}, np.arange(len(x)), rng)


def _conformal_start(x: Array, bend: Array, rng: np.random.Generator) -> Params:
    params, y = CONFORMAL.init(x.shape[1], rng), moebius(x, bend)[0]
    params["flow"][:2] = {"bend": bend}, Fixed.of(linear_unmixing(y, rng), y.mean(axis=0))
    return params


def _free_form_start(below: Params, turn: Array | None, rng: np.random.Generator) -> Params:
    """A flow that starts as the model `below`, or as that rotated, with a smooth density again."""
    bend, fixed, _ = below["flow"]
    d = len(bend["bend"])
    params = FREE_FORM.init(d, rng)
    matrix = fixed["matrix"] if turn is None else turn @ fixed["matrix"]
    params["flow"][:2] = bend, Fixed.of(matrix, fixed["centre"])
    return params


def fit_ima(
    x: Array,
    mixing: str,
    free_form: Likelihood,
    strength: float,
    effort: Effort,
    rng: np.random.Generator,
) -> Selected:
    """Select among linear, conformal and free-form mixing. `x` has one common scale."""
    rows, d = _table_rows(x, rng), x.shape[1]
    seen = thinned(x[rows.training], rng)
    short = Plan(-(-effort.steps // 4), 0.02, strength)
    straight = _conformal_start(seen, np.zeros(d), rng)
    first_bend = np.zeros(d) if effort.kind is None else 0.05 * rng.normal(size=d) / np.sqrt(d)
    fitted = _conformal_start(seen, fit_moebius(seen, first_bend), rng)
    # Linear mixing is identifiable as it is, so the penalty would only bias it.
    plans = [replace(short, strength=0.0, frozen=("bend",)), short]
    linear, conformal = train_each(CONFORMAL, [straight, fitted], rows, plans, rng)

    def selected(kind: str, result: Trained) -> Selected:
        return Selected(kind, result.params, Gain.of(linear.losses, result.losses), result.steps)

    best, kind = conformal, "conformal"
    if mixing == "linear" or (mixing == "auto" and not selected(kind, conformal).gain.beats()):
        best, kind = linear, "linear"
    if mixing in ("linear", "conformal"):
        return selected(kind, best)

    below = [linear.params if free_form.distortion else conformal.params, linear.params]
    starts = [
        _free_form_start(
            below[k % 4 == 1], None if k < 2 and effort.kind is None else rotation(d, rng), rng
        )
        for k in range(effort.starts)
    ]
    plan = Plan(effort.steps, 0.015, strength)
    flow = successive_halving(free_form, starts, rows, plan, rng)
    if effort.kind is not None:
        flow = retrained_from_a_blend(free_form, flow, rows, plan, rng)
    lower = free_form.distortion or flow.objective < best.objective
    if mixing == "flow" or (Gain.of(best.losses, flow.losses).beats() and lower):
        best, kind = flow, "flow"
    return selected(kind, best)


def _curves(x: Array, target: Array | None) -> Params:
    """Splines with knots at the channels' quantiles, which they move to `target` if given."""
    levels = np.linspace(-7, 7, Monotone().knots)
    knots = np.quantile(x, expit(levels), axis=0).T
    # Tied values, as from clipping, would give pieces of no width.
    least = 1e-4 * (1 + np.abs(knots[:, 1:]))
    knots[:, 1:] = knots[:, :1] + np.maximum(np.diff(knots), least).cumsum(axis=1)
    if target is None:
        return Monotone.at(knots)
    return Monotone.at(knots, np.clip(np.gradient(target) / np.gradient(knots, axis=1), 0.03, 30))


def _post_nonlinear_start(x: Array, curves: Params, rng: np.random.Generator) -> Params:
    params, y = POST_NONLINEAR.init(x.shape[1], rng), flows.forward(Monotone(), curves, x)
    params["flow"][:2] = curves, Fixed.of(linear_unmixing(y, rng), y.mean(axis=0))
    # Without plateaus to either side, the curves would sooner smooth two modes away than fit them.
    params["density"]["centre"][:, :2, 0], params["density"]["width"][:, :2] = (-0.8, 0.8), -1.0
    return params


def _reduced(x: Array, params: Params, count: int, rng: np.random.Generator) -> Params:
    """Put linear ICA of the straightened channels' leading principal directions first."""
    y = flows.forward(Monotone(), params["flow"][0], x)
    scale = y.std(axis=0)
    strength, axes = np.linalg.svd((y - y.mean(axis=0)) / scale, full_matrices=False)[1:]
    matrix = axes / scale * (np.sqrt(len(y)) / np.maximum(strength, 1e-6 * strength[0]))[:, None]
    matrix[:count] = linear_unmixing(y @ matrix[:count].T, rng) @ matrix[:count]
    flow = [params["flow"][0], Fixed.of(matrix, y.mean(axis=0)), Linear().init(len(scale), rng)]
    return {**POST_NONLINEAR.init(len(scale), rng), "flow": flow}


def fit_post_nonlinear(x: Array, count: int, effort: Effort, rng: np.random.Generator) -> Selected:
    """Learn a curve for each of the standardised channels, then `count` sources."""
    rows = _table_rows(x, rng)
    seen, plan = thinned(x[rows.training], rng), Plan(effort.steps, 0.01)
    straight = _post_nonlinear_start(seen, _curves(seen, None), rng)
    linear = train(
        POST_NONLINEAR, straight, rows, Plan(-(-effort.steps // 3), 0.02, frozen=("bends",)), rng
    )
    levels = np.linspace(-7, 7, Monotone().knots)
    # Then with every channel first given one shape: light-tailed to heavy-tailed.
    powers = [1.0, *rng.uniform(0.6, 1.6, effort.starts)]
    targets = [np.sign(levels) * ((1 + np.abs(levels) / 1.8) ** p - 1) for p in powers]
    starts = [straight] if effort.kind is None else []
    for target in targets[effort.kind is not None :][: effort.starts - len(starts)]:
        starts.append(_post_nonlinear_start(seen, _curves(seen, target), rng))
    best = successive_halving(POST_NONLINEAR, starts, rows, plan, rng)
    if count < x.shape[1] and whiten(seen).rank == x.shape[1]:
        fixed = Plan(-(-effort.steps // 3), 0.02, frozen=("flow",))
        best = train(POST_NONLINEAR, _reduced(seen, best.params, count, rng), rows, fixed, rng)
    return Selected("post-nonlinear", best.params, Gain.of(linear.losses, best.losses), best.steps)

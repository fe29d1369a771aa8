"""Fit a flow to each of several views, and put their components on one scale."""

from typing import Any

import jax
import numpy as np

from headwater.core.arrays import Array
from headwater.nets import flows
from headwater.nets.algebra import Params
from headwater.nets.layers import Chain, Fixed, Monotone
from headwater.nets.training import Plan, Rows, Trained, successive_halving, train
from headwater.nets.views import (
    JointContrastive,
    JointLikelihood,
    Matching,
    Paired,
    Shared,
    UnmixedViews,
    stacked,
)
from headwater.separate._multiview.shared import LAW_SIZE, Law, PooledViews, first_law, first_noise
from headwater.separate.selection import Effort, Gain, Selected
from headwater.separate.views import ViewStack

_STRAIGHTEN = Chain((Fixed(), Monotone(13)))
FLOW = Chain((flows.FREE_FORM, _STRAIGHTEN))
_SHARED = JointLikelihood(flows.FREE_FORM, Shared(LAW_SIZE))


def of_view(params: Params, view: int) -> Params:
    return jax.tree.map(lambda values: values[view], params)


def _split(stack: ViewStack, fewest: int, rng: np.random.Generator) -> Rows:
    return Rows.split(stack.batch, np.flatnonzero(stack.present.sum(axis=0) >= fewest), rng)


def _unmixed(params: Params, stack: ViewStack) -> ViewStack:
    each = [
        flows.forward(flows.FREE_FORM, of_view(params, k), values.T).T
        for k, values in enumerate(stack.values)
    ]
    return ViewStack(np.stack(each) * stack.present[:, None], stack.present)


def _trained(
    objective: Any, stack: ViewStack, rows: Rows, effort: Effort, rng: np.random.Generator
) -> tuple[Trained, Gain]:
    """The best flows, and their gain over linear maps."""
    views, d, _ = stack.values.shape

    def start(bent: bool) -> Params:
        each = [flows.FREE_FORM.init(d, rng) for _ in range(views)]
        each = [flows.scrambled(own, own[0], rng) if bent else own for own in each]
        return {"flow": stacked(each), "density": objective.density.init(views, d, rng)}

    plan = Plan(effort.steps, 0.015)
    if effort.kind is not None:
        starts = [start(True) for _ in range(effort.starts)]
        return successive_halving(objective, starts, rows, plan, rng), Gain(0.0, 0.0)
    short = Plan(-(-effort.steps // 8), 0.03, frozen=flows.NONLINEAR_PARTS)
    linear = train(objective, start(False), rows, short, rng)
    starts = [linear.params, *(start(True) for _ in range(effort.starts - 1))]
    best = successive_halving(objective, starts, rows, plan, rng)
    return best, Gain.of(linear.losses, best.losses)


def _anchored(
    values: Array, anchor: PooledViews, law: Law, effort: Effort, rng: np.random.Generator
) -> Trained:
    """Fit one more view, (d, rows), to what fitted views say of the sources."""
    d, count = values.shape

    def take(rows: Array) -> dict[str, Array]:
        return {
            "x": values[None, :, rows],
            "present": np.ones((1, len(rows))),
            "anchor": anchor.mean[:, rows],
            "anchor_precision": anchor.precision[:, rows],
        }

    rows, density = Rows.split(take, np.arange(count), rng), _SHARED.density.init(1, d, rng)
    starts = [
        {"flow": stacked([flows.FREE_FORM.init(d, rng)]), "density": {**density, "law": law}}
        for _ in range(effort.starts)
    ]
    return successive_halving(
        _SHARED, starts, rows, Plan(effort.steps, 0.015, frozen=("law",)), rng
    )


def _one_sided(stack: ViewStack, effort: Effort, rng: np.random.Generator) -> tuple[Params, Gain]:
    """Unmix the first view by the classifier, and then align the second to it."""
    objective = JointContrastive(flows.FREE_FORM, Matching(one_sided=True))
    best, gain = _trained(objective, stack, _split(stack, 2, rng), effort, rng)
    both = stack.take(stack.present.all(axis=0))
    first = _unmixed(best.params["flow"], both).values[0]
    first = (first - first.mean(axis=1, keepdims=True)) / first.std(axis=1, keepdims=True)
    anchor = PooledViews(first, np.full_like(first, 1e3))
    second = _anchored(both.values[1], anchor, first_law(len(first), rng), effort, rng)
    return stacked([of_view(best.params["flow"], 0), of_view(second.params["flow"], 0)]), gain


def _straightened(found: ViewStack, steps: int, rng: np.random.Generator) -> Params:
    """Rising curves after which each view is a shared source plus noise (Gresele et al., 2019)."""
    d = found.values.shape[1]
    signs = np.where(found.correlations()[:, 0].T < 0, -1.0, 1.0)
    turned = ViewStack(found.values * signs[..., None], found.present)
    scale, noise = first_noise(turned.sharing())
    curves = []
    for values, present, sign in zip(found.values, found.present, signs, strict=True):
        own = values[:, present]
        matrix = np.diag(sign * scale / np.maximum(own.std(axis=1), 1e-12))
        curves.append([Fixed.of(matrix, own.mean(axis=1)), _STRAIGHTEN.init(d, rng)[1]])
    density = {"law": first_law(d, rng), "noise": np.log(noise * np.ones_like(signs))[..., None]}
    params, plan = {"flow": stacked(curves), "density": density}, Plan(steps, 0.01)
    objective = JointLikelihood(_STRAIGHTEN, _SHARED.density)
    return train(objective, params, _split(found, 1, rng), plan, rng).params


def _unbent(views: int, d: int, rng: np.random.Generator) -> Params:
    return stacked([_STRAIGHTEN.init(d, rng)] * views)


def fit_nonlinear_views(
    stack: ViewStack, objective: str, unmix: str, effort: Effort, rng: np.random.Generator
) -> Selected:
    """Parameters of `FLOW` for each view and of `Shared`, from views that are roughly aligned."""
    views, d, _ = stack.values.shape
    if objective == "likelihood" and views > 2:
        best, gain = _trained(_SHARED, stack, _split(stack, 1, rng), effort, rng)
        params = {**best.params, "flow": [best.params["flow"], _unbent(views, d, rng)]}
        return Selected("nonlinear", params, gain, best.steps)
    if unmix == "both":
        chosen: Any = JointContrastive(flows.FREE_FORM, Matching())
        pairs = JointLikelihood(flows.FREE_FORM, Paired())
        if objective == "likelihood" or views > 2:
            chosen = pairs if objective == "likelihood" else UnmixedViews(flows.FREE_FORM)
        best, gain = _trained(
            chosen, stack, _split(stack, 1 + (chosen is not pairs), rng), effort, rng
        )
        unmixing = best.params["flow"]
    else:
        order = np.array([0, 1] if unmix == "first" else [1, 0])
        swapped, gain = _one_sided(
            ViewStack(stack.values[order], stack.present[order]), effort, rng
        )
        unmixing = jax.tree.map(lambda values: values[order], swapped)
    last = _straightened(_unmixed(unmixing, stack), -(-effort.steps // 4), rng)
    return Selected("nonlinear", {**last, "flow": [unmixing, last["flow"]]}, gain, effort.steps)


def with_nonlinear_view(
    params: Params, values: Array, anchor: PooledViews, effort: Effort, rng: np.random.Generator
) -> tuple[Params, Array]:
    """The flows with one more view's after them, and that view's noise parameters."""
    new = _anchored(values, anchor, params["density"]["law"], effort, rng).params
    flow = [new["flow"], _unbent(1, len(values), rng)]
    joined = jax.tree.map(lambda *both: np.concatenate(both), params["flow"], flow)
    return joined, new["density"]["noise"]


def blank_flows(views: int, d: int) -> Params:
    return stacked([FLOW.init(d, np.random.default_rng(0))] * views)

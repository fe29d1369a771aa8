"""Fit a flow to each of several views, and put their components on one scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator, default_rng

from headwater.core.arrays import Array, Arrays, standardise
from headwater.nets import flows
from headwater.nets.algebra import Batch, Params
from headwater.nets.coders import Dense
from headwater.nets.flows import stacked, unstacked
from headwater.nets.layers import Chain, Fixed, Monotone
from headwater.nets.training import Plan, Rows, Trained, train, train_best
from headwater.nets.views import JointLikelihood, PairedMixture, Shared, UnmixedViews
from headwater.separate._flows.frames import Frame
from headwater.separate._multiview.linear import MIXTURE_SIZE, first_mixture, first_noise
from headwater.separate._multiview.maps import FittedViews
from headwater.separate.contract import State
from headwater.separate.selection import NO_GAIN, Effort, Gain
from headwater.separate.views import PooledViews, ViewStack

_STRAIGHTEN = Chain((Fixed(), Monotone(13)))
_FLOW = Chain((flows.FREE_FORM, _STRAIGHTEN))
_SHARED = JointLikelihood(flows.FREE_FORM, Shared(MIXTURE_SIZE))
_PAIRED = JointLikelihood(flows.FREE_FORM, PairedMixture())


@dataclass(frozen=True)
class FlowView:
    """An affine frame, and then a flow."""

    frame: Frame
    params: Params

    def _run(self, direction: Callable[..., Array], rows: Array) -> Array:
        return direction(_FLOW, self.params, rows) if len(rows) else rows

    def apply(self, x: Array) -> Array:
        return self._run(flows.forward, self.frame.apply(x))

    def undo(self, y: Array) -> Array:
        return self.frame.undo(self._run(flows.inverse, y))

    def log_volume(self, x: Array, y: Array) -> Array:
        jacobians = self._run(flows.jacobian, self.frame.apply(x))
        return np.linalg.slogdet(jacobians)[1] + self.frame.logdet

    def arrays(self, name: str) -> Arrays:
        """The flows of all the views are saved together, by `saved_flows`."""
        return self.frame.arrays(name)


def _with_flows(frames: Sequence[Frame], params: Params) -> list[FlowView]:
    return [FlowView(frame, unstacked(params, k)) for k, frame in enumerate(frames)]


def saved_flows(entries: Sequence[FlowView]) -> Arrays:
    return flows.named({"flow": stacked([entry.params for entry in entries])})


def with_saved_flows(frames: Sequence[Frame], state: State, d: int) -> list[FlowView]:
    template = stacked([_FLOW.init(d, default_rng(0))] * len(frames))
    return _with_flows(frames, flows.restored({"flow": template}, state.array)["flow"])


def _split(stack: ViewStack, fewest: int, rng: Generator, **more: Array) -> Rows:
    """Of the rows that have at least `fewest` views, with any `more` that a batch needs."""
    whole = {"x": stack.values, "present": stack.present.astype(np.float32), **more}

    def take(rows: Array) -> Batch:
        return {name: values[..., rows] for name, values in whole.items()}

    return Rows.split(take, np.flatnonzero(stack.present.sum(axis=0) >= fewest), rng)


def _unmixed(params: Params, stack: ViewStack) -> ViewStack:
    each = [
        flows.forward(flows.FREE_FORM, unstacked(params, k), values.T).T
        for k, values in enumerate(stack.values)
    ]
    return ViewStack(np.stack(each) * stack.present[:, None], stack.present)


def _trained(
    objective: JointLikelihood | UnmixedViews,
    stack: ViewStack,
    effort: Effort,
    rng: Generator,
) -> tuple[Trained, Gain]:
    """The best flows, and their gain over linear maps."""
    views, d, _ = stack.values.shape
    rows = _split(stack, 2 if isinstance(objective, UnmixedViews) else 1, rng)

    def start(bent: bool) -> Params:
        each = [flows.FREE_FORM.init(d, rng) for _ in range(views)]
        each = [flows.scrambled(flow, rng) if bent else flow for flow in each]
        params = {"flow": stacked(each), "density": objective.density.init(views, d, rng)}
        if isinstance(objective, UnmixedViews) and objective.partner:
            params["partner"] = objective.partner.init(rng)
        return params

    plan = Plan(effort.share(1 / 2), 0.03)
    if effort.refitting:
        starts = [start(bent=True) for _ in range(effort.starts)]
        return train_best(objective, starts, rows, plan, rng), NO_GAIN
    straight = Plan(effort.share(1 / 8), 0.03, frozen=flows.NONLINEAR_PARTS)
    linear = train(objective, start(bent=False), rows, straight, rng)
    starts = [linear.params, *(start(bent=True) for _ in range(effort.starts - 1))]
    best = train_best(objective, starts, rows, plan, rng)
    return best, Gain.of(linear.losses, best.losses)


def _anchored(
    stack: ViewStack, anchor: PooledViews, mixture: Array, effort: Effort, rng: Generator
) -> Params:
    """Fit a `stack` of one more view to what fitted views say of the sources."""
    d = len(anchor.mean)
    rows = _split(stack, 1, rng, anchor=anchor.mean, anchor_precision=anchor.precision)
    density = _SHARED.density.init(1, d, rng) | {"law": mixture}
    starts = [
        {"flow": stacked([flows.FREE_FORM.init(d, rng)]), "density": density}
        for _ in range(effort.starts)
    ]
    return train_best(_SHARED, starts, rows, Plan(effort.steps, 0.015, frozen=("law",)), rng).params


def _one_sided(stack: ViewStack, effort: Effort, rng: Generator) -> tuple[Params, Gain]:
    """Unmix the first view against any function of the second, and then align the second to it."""
    d = stack.values.shape[1]
    best, gain = _trained(UnmixedViews(flows.FREE_FORM, Dense(d, d, 32, 1)), stack, effort, rng)
    both = stack.take(np.flatnonzero(stack.present.all(axis=0)))
    first = standardise(_unmixed(best.params["flow"], both).values[0].T).T
    anchor = PooledViews(first, np.full_like(first, 1e3))
    alone = ViewStack(both.values[1:], both.present[1:])
    second = _anchored(alone, anchor, first_mixture(d, rng), effort, rng)
    return stacked([unstacked(best.params["flow"], 0), unstacked(second["flow"], 0)]), gain


def _straightened(unmixed: ViewStack, steps: int, rng: Generator) -> Params:
    """Rising curves after which each view is a shared source plus noise (Gresele et al., 2019)."""
    d = unmixed.values.shape[1]
    signs = np.where(unmixed.correlations()[:, 0].T < 0, -1.0, 1.0)
    scale, noise = first_noise(
        ViewStack(unmixed.values * signs[..., None], unmixed.present).sharing()
    )
    curves = [
        [Fixed.of(np.diag(sign * scale / deviation), mean), _STRAIGHTEN.init(d, rng)[1]]
        for sign, mean, deviation in zip(signs, *unmixed.moments(), strict=True)
    ]
    density = {
        "law": first_mixture(d, rng),
        "noise": np.log(noise * np.ones_like(signs))[..., None],
    }
    params = {"flow": stacked(curves), "density": density}
    plan = Plan(steps, 0.01)
    objective = JointLikelihood(_STRAIGHTEN, _SHARED.density)
    return train(objective, params, _split(unmixed, 1, rng), plan, rng).params


def fit_flows(
    stack: ViewStack,
    frames: Sequence[Frame],
    objective: str,
    unmix: str,
    effort: Effort,
    rng: Generator,
) -> FittedViews | None:
    """A flow after each of the `frames`, whose `stack` is roughly aligned.

    None if linear maps do as well on held-out rows.
    """
    views, d, _ = stack.values.shape
    additive = objective == "likelihood" and views > 2
    if unmix == "both":
        likelihood = _SHARED if additive else _PAIRED
        chosen = likelihood if objective == "likelihood" else UnmixedViews(flows.FREE_FORM)
        best, gain = _trained(chosen, stack, effort, rng)
        if not effort.refitting and not gain.beats():
            return None
        unmixing = best.params["flow"]
    else:
        order = np.array([0, 1] if unmix == "first" else [1, 0])
        swapped, gain = _one_sided(
            ViewStack(stack.values[order], stack.present[order]), effort, rng
        )
        unmixing = unstacked(swapped, order)
    if additive:  # the views are a source plus noise already
        last = best.params | {"flow": stacked([_STRAIGHTEN.init(d, rng)] * views)}
    else:
        last = _straightened(_unmixed(unmixing, stack), effort.share(1 / 4), rng)
    entries = _with_flows(frames, [unmixing, last["flow"]])
    return FittedViews(entries, last["density"], gain, effort.steps)


def added_flow(
    stack: ViewStack,
    frame: Frame,
    anchor: PooledViews,
    mixture: Array,
    effort: Effort,
    rng: Generator,
) -> tuple[FlowView, Array]:
    """One more view's flow after its `frame`, and its noise parameters."""
    new = _anchored(stack, anchor, mixture, effort, rng)
    flow = [unstacked(new["flow"], 0), _STRAIGHTEN.init(len(anchor.mean), rng)]
    return FlowView(frame, flow), new["density"]["noise"]

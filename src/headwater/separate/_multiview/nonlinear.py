"""Fit a flow to each of several views, and put their components on one scale."""

import jax
import numpy as np

from headwater.core.arrays import Array, standardise
from headwater.nets import flows
from headwater.nets.algebra import Params
from headwater.nets.coders import Dense
from headwater.nets.flows import stacked, unstacked
from headwater.nets.layers import Chain, Fixed, Monotone
from headwater.nets.training import Plan, Rows, Trained, train, train_best
from headwater.nets.views import JointLikelihood, PairedMixture, Shared, UnmixedViews
from headwater.separate._multiview.linear import MIXTURE_SIZE, Mixtures, first_mixture, first_noise
from headwater.separate._multiview.maps import ViewMaps
from headwater.separate.selection import NO_GAIN, Effort, Gain, Selected
from headwater.separate.views import PooledViews, ViewStack

_STRAIGHTEN = Chain((Fixed(), Monotone(13)))
FLOW = Chain((flows.FREE_FORM, _STRAIGHTEN))
_SHARED = JointLikelihood(flows.FREE_FORM, Shared(MIXTURE_SIZE))
_PAIRED = JointLikelihood(flows.FREE_FORM, PairedMixture())


def _split(stack: ViewStack, fewest: int, rng: np.random.Generator) -> Rows:
    """Of the rows that have at least `fewest` views."""
    return Rows.split(stack.batch, np.flatnonzero(stack.present.sum(axis=0) >= fewest), rng)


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
    rng: np.random.Generator,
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
    values: Array, anchor: PooledViews, mixture: Mixtures, effort: Effort, rng: np.random.Generator
) -> Params:
    """Fit one more view, (d, rows), to what fitted views say of the sources."""
    d, count = values.shape

    def take(rows: Array) -> dict[str, Array]:
        return {
            "x": values[None, :, rows],
            "present": np.ones((1, len(rows))),
            "anchor": anchor.mean[:, rows],
            "anchor_precision": anchor.precision[:, rows],
        }

    rows = Rows.split(take, np.arange(count), rng)
    density = _SHARED.density.init(1, d, rng) | {"law": mixture}
    starts = [
        {"flow": stacked([flows.FREE_FORM.init(d, rng)]), "density": density}
        for _ in range(effort.starts)
    ]
    return train_best(_SHARED, starts, rows, Plan(effort.steps, 0.015, frozen=("law",)), rng).params


def _one_sided(stack: ViewStack, effort: Effort, rng: np.random.Generator) -> tuple[Params, Gain]:
    """Unmix the first view against any function of the second, and then align the second to it."""
    d = stack.values.shape[1]
    best, gain = _trained(UnmixedViews(flows.FREE_FORM, Dense(d, d, 32, 1)), stack, effort, rng)
    both = stack.take(stack.present.all(axis=0))
    first = standardise(_unmixed(best.params["flow"], both).values[0].T).T
    anchor = PooledViews(first, np.full_like(first, 1e3))
    second = _anchored(both.values[1], anchor, first_mixture(d, rng), effort, rng)
    return stacked([unstacked(best.params["flow"], 0), unstacked(second["flow"], 0)]), gain


def _straightened(unmixed: ViewStack, steps: int, rng: np.random.Generator) -> Params:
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
    params, plan = {"flow": stacked(curves), "density": density}, Plan(steps, 0.01)
    objective = JointLikelihood(_STRAIGHTEN, _SHARED.density)
    return train(objective, params, _split(unmixed, 1, rng), plan, rng).params


def _unbent(views: int, d: int, rng: np.random.Generator) -> Params:
    return stacked([_STRAIGHTEN.init(d, rng)] * views)


def fit_nonlinear_views(
    stack: ViewStack, objective: str, unmix: str, effort: Effort, rng: np.random.Generator
) -> Selected | None:
    """Parameters of `FLOW` for each view and of `Shared`, from views that are roughly aligned.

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
    if additive:
        last = {"flow": _unbent(views, d, rng), "density": best.params["density"]}
    else:
        last = _straightened(_unmixed(unmixing, stack), effort.share(1 / 4), rng)
    params = {**last, "flow": [unmixing, last["flow"]]}
    return Selected("nonlinear", FLOW, params, gain, effort.steps)


def with_nonlinear_view(
    maps: ViewMaps, values: Array, anchor: PooledViews, effort: Effort, rng: np.random.Generator
) -> tuple[Array, Params]:
    """One more view's noise parameters, and all the flows with that view's last."""
    new = _anchored(values, anchor, maps.density["law"], effort, rng)
    flow = [new["flow"], _unbent(1, len(values), rng)]
    return new["density"]["noise"], jax.tree.map(
        lambda *both: np.concatenate(both), maps.flows, flow
    )


def blank_flows(views: int, d: int) -> Params:
    return stacked([FLOW.init(d, np.random.default_rng(0))] * views)

"""Train flows, and let held-out rows choose between each and the simpler model that it contains.

Stages freeze different parts of one objective, so that a whole fit compiles a single step.
"""

from collections.abc import Callable
from dataclasses import replace
from warnings import catch_warnings

import numpy as np
import scipy.linalg
from numpy.random import Generator
from scipy.special import expit
from scipy.stats import differential_entropy, norm
from sklearn.decomposition import FactorAnalysis
from sklearn.exceptions import ConvergenceWarning

from headwater.core.arrays import Array
from headwater.nets import flows, reduction
from headwater.nets.algebra import Batch, Params, Tensor
from headwater.nets.densities import Conditioned, Density, GivenPast, Normal, Plateaus, scale_of
from headwater.nets.layers import Chain, Fixed, Linear, Monotone
from headwater.nets.objectives import Contrastive, FlowObjective, Likelihood, LowRank
from headwater.nets.reduction import Reduced
from headwater.nets.training import Plan, Rows, Take, Trained, train, train_best, train_each
from headwater.separate._flows.frames import (
    blend,
    fit_moebius,
    linear_unmixing,
    moebius,
    principal_weights,
    rotation,
    thinned,
)
from headwater.separate._flows.reduction import Reduction, sample_of
from headwater.separate.selection import CLEAR_GAIN, NO_GAIN, Effort, Gain, Selected

CONFORMAL = Likelihood(flows.CONFORMAL, Plateaus(), penalised=True)
FREE_FORM = Likelihood(flows.CONFORMAL_FREE_FORM, Plateaus(), penalised=True)
POST_NONLINEAR = Likelihood(flows.POST_NONLINEAR, Plateaus(6))
ROTATION = Likelihood(Chain((Fixed(),)), Normal())  # of codes that need no flow

_DISTRIBUTIONS: dict[str, Density] = {"normal": Normal(), "learned": Plateaus()}
_CURVE_LEVELS = np.linspace(-7, 7, Monotone().knots)  # the logits of the quantiles with a knot
# In nats for each source.
_LEARNED_HANDICAP = 0.05  # what a Gaussian loses on Laplace sources is 0.07
_SETTLED = 2.0  # a reduction and its flow that gain more together are trained once more
_FAR_AHEAD = 1.0  # a lead that no further training of a linear model closes


def _from_a_blend(
    objective: FlowObjective | Reduced,
    trained: Trained,
    rows: Rows,
    plan: Plan,
    rng: Generator,
    codes: Array | None = None,
) -> Trained:
    """For a refit: mix the sources and train on; keep that unless held-out rows clearly reject it.

    Random starts are not enough. Early in training a flow is nearly linear, so all of them are
    drawn to the same linear solution, and then agree whether or not the data compel them to.
    `codes` are the flow's inputs in the held-out rows, if those are not the rows themselves.
    """
    inner = objective.inner if isinstance(objective, Reduced) else objective
    flow = trained.params["flow"]
    codes = rows.take(rows.held_out)["x"].T if codes is None else codes
    sources = flows.forward(inner.flow, flow, codes)
    d = sources.shape[1]
    mixed = Fixed.of(blend(d, rng) / (sources.std(axis=0) + 1e-9), sources.mean(axis=0))
    params = {**trained.params, **inner.init(d, rng), "flow": [*flow[:-1], mixed]}
    only_density = replace(plan.shortened(1 / 16), rate=0.03, frozen=("flow", "coder"))
    params = train(objective, params, rows, only_density, rng).params
    rival = train(objective, params, rows, plan.shortened(2 / 3), rng)
    return rival if rival.objective < trained.objective + CLEAR_GAIN else trained


def _conditional_objective(name: str, density: Density) -> FlowObjective:
    return (Likelihood if name == "likelihood" else Contrastive)(flows.FREE_FORM, density)


def auxiliary_objective(
    name: str, distribution: str, labels: int, covariates: int
) -> FlowObjective:
    return _conditional_objective(
        name, Conditioned(_DISTRIBUTIONS[distribution], labels, covariates)
    )


def temporal_objective(name: str, lags: int) -> FlowObjective:
    return _conditional_objective(name, GivenPast(Plateaus(4 if name == "likelihood" else 2), lags))


def _linear_and_flow(
    objective: FlowObjective,
    rows: Rows,
    linear_only: bool,
    effort: Effort,
    rng: Generator,
) -> tuple[Trained, Trained]:
    """The best linear mixing and the best flow. If only one is wanted, it stands for both."""
    d = len(rows.take(rows.held_out[:1])["x"])
    # With no Jacobian in its loss, a contrastive flow learns more slowly.
    slow = isinstance(objective, Contrastive)
    plan = Plan(2 * effort.steps, 0.012) if slow else Plan(effort.steps, 0.02)

    def start(rotated: bool) -> Params:
        params = objective.init(d, rng)
        if rotated:
            params["flow"][0] = Fixed.of(rotation(d, rng), np.zeros(d))
        return params

    starts = [start(rotated=True) for _ in range(effort.starts)]
    starts = [params | {"flow": flows.scrambled(params["flow"], rng)} for params in starts]
    if effort.kind == "flow":
        flow = train_best(objective, starts, rows, plan.shortened(1 / 2), rng)
        flow = _from_a_blend(objective, flow, rows, plan, rng)
        return flow, flow
    linear_only = linear_only or effort.refitting
    straight = Plan(
        effort.share(1 / 4 if linear_only else 1 / 8), 0.03, frozen=flows.NONLINEAR_PARTS
    )
    linear = train(objective, start(rotated=effort.refitting), rows, straight, rng)
    if linear_only:
        return linear, linear
    return linear, train_best(objective, [linear.params, *starts[1:]], rows, plan, rng)


def _residuals(objective: FlowObjective, params: Params, batch: Batch) -> Tensor:
    """The sources, less the location and over the scale that their conditions give them."""
    assert isinstance(objective.density, Conditioned)
    sources = objective.flow.apply(params["flow"], batch["x"]).value
    shift, log_scale = objective.density.modulation(params["density"], batch).reshape(
        2, *sources.shape
    )
    return (sources - shift) / scale_of(log_scale)


def _far_from_gaussian(
    objective: FlowObjective, linear: Trained, flow: Trained, rows: Rows
) -> bool:
    """Whether a learned distribution might beat these Gaussian fits, and is worth compiling."""
    batch = rows.take(rows.held_out)
    d = len(batch["x"])
    if len(rows.held_out) < 100:  # too few to estimate an entropy
        return True

    def misfit(trained: Trained) -> float:
        """What the best distribution of the residuals would gain on the Gaussian."""
        residuals = flows.evaluate(_residuals, objective, trained.params, batch).T
        with np.errstate(divide="ignore"):
            return float(
                (-norm.logpdf(residuals).mean(axis=0) - differential_entropy(residuals)).sum()
            )

    # A flow may have spent itself on making linearly mixed sources Gaussian.
    room = misfit(linear)
    if linear.objective - 2 * room > flow.objective + _LEARNED_HANDICAP * d:
        room = misfit(flow)
    return room > _LEARNED_HANDICAP * d / 2


def fit_conditional(
    objectives: list[FlowObjective],
    take: Take,
    usable: Array,
    linear_only: bool,
    effort: Effort,
    rng: Generator,
) -> tuple[int, Selected]:
    """Select between linear and free-form mixing, and say which objective the choice has.

    A second objective has a learned distribution, and must be far better than the first. The rows
    that `take` gives are in linear ICA's coordinates.
    """
    rows = Rows.split(take, usable, rng)
    d = len(take(usable[:1])["x"])
    fits = [_linear_and_flow(objectives[0], rows, linear_only, effort, rng)]
    if len(objectives) > 1 and _far_from_gaussian(objectives[0], *fits[0], rows):
        fits.append(_linear_and_flow(objectives[1], rows, linear_only, effort, rng))
    values = np.array([[trained.objective for trained in pair] for pair in fits])
    values[1:] += _LEARNED_HANDICAP * d
    for_linear, for_flow = values.argmin(axis=0).tolist()
    linear = fits[for_linear][0]
    flow = fits[for_flow][1]
    which = for_linear
    kind = "linear"
    best = linear
    if effort.kind == "flow" or Gain.of(linear.losses, flow.losses).beats():
        which = for_flow
        kind = "flow"
        best = flow
    objective = objectives[which]
    gain = NO_GAIN
    if not effort.refitting:
        only_density = Plan(effort.share(1 / 12), 0.03, frozen=("flow",))
        plain = train(objective, objective.init(d, rng), rows, only_density, rng)
        gain = Gain.of(plain.losses, best.losses)
    return which, Selected(kind, objective.flow, best.params, gain, best.steps)


def _conformal_start(x: Array, bend: Array, rng: Generator) -> Params:
    params = CONFORMAL.init(x.shape[1], rng)
    y = moebius(x, bend)[0]
    params["flow"][:2] = {"bend": bend}, Fixed.of(linear_unmixing(y, rng), y.mean(axis=0))
    return params


def _free_form_start(simpler: Params, rotated: bool, rng: Generator) -> Params:
    """A flow that starts as the `simpler` model, perhaps rotated, with a smooth density again."""
    bend, fixed, _ = simpler["flow"]
    d = len(bend["bend"])
    params = FREE_FORM.init(d, rng)
    matrix = rotation(d, rng) @ fixed["matrix"] if rotated else fixed["matrix"]
    params["flow"][:2] = bend, Fixed.of(matrix, fixed["centre"])
    return params


def fit_ima(
    x: Array,
    mixing: str,
    free_form: Likelihood,
    strength: float,
    effort: Effort,
    rng: Generator,
) -> Selected:
    """Select among linear, conformal and free-form mixing. `x` has one common scale."""
    rows = Rows.of(x, rng)
    d = x.shape[1]
    seen = thinned(x[rows.training], rng)
    short = Plan(effort.share(1 / 4), 0.02, strength)
    # Linear mixing is identifiable as it is, so the penalty would only bias it.
    straight = replace(short, strength=0.0, frozen=("bend",))
    linear = train(CONFORMAL, _conformal_start(seen, np.zeros(d), rng), rows, straight, rng)
    first_bend = 0.05 * rng.normal(size=d) / np.sqrt(d) if effort.refitting else np.zeros(d)
    bent = _conformal_start(seen, fit_moebius(seen, first_bend), rng)
    conformal = train(CONFORMAL, bent, rows, short, rng)

    kind = "conformal"
    objective = CONFORMAL
    best = conformal
    conformal_gains = Gain.of(linear.losses, conformal.losses).beats()
    if mixing == "linear" or (mixing == "auto" and not conformal_gains):
        kind = "linear"
        best = linear
    if mixing in ("auto", "flow"):
        # One start in four is from the linear model. The first two are not rotated.
        starts = [
            _free_form_start(
                (linear if free_form.distortion or k % 4 == 1 else conformal).params,
                k >= 2 or effort.refitting,
                rng,
            )
            for k in range(effort.starts)
        ]
        plan = Plan(effort.steps, 0.015, strength)
        flow = train_best(free_form, starts, rows, plan, rng)
        if effort.refitting:
            flow = _from_a_blend(free_form, flow, rows, plan, rng)
        lower = free_form.distortion or flow.objective < best.objective
        if mixing == "flow" or (Gain.of(best.losses, flow.losses).beats() and lower):
            kind = "flow"
            objective = free_form
            best = flow
    gain = Gain.of(linear.losses, best.losses)
    return Selected(kind, objective.flow, best.params, gain, best.steps)


def _curves(x: Array, power: float | None) -> Params:
    """Splines with knots at the channels' quantiles: straight, or giving all channels one shape.

    At a `power` of 1 that shape is the logistic distribution's. Higher powers give heavier tails.
    """
    knots = np.quantile(x, expit(_CURVE_LEVELS), axis=0).T
    # Tied values, as from clipping, would give pieces of no width.
    least = 1e-4 * (1 + np.abs(knots[:, 1:]))
    knots[:, 1:] = knots[:, :1] + np.maximum(np.diff(knots), least).cumsum(axis=1)
    if power is None:
        return Monotone.at(knots)
    target = np.sign(_CURVE_LEVELS) * ((1 + np.abs(_CURVE_LEVELS) / 1.8) ** power - 1)
    return Monotone.at(knots, np.clip(np.gradient(target) / np.gradient(knots, axis=1), 0.03, 30))


def _sensor_start(x: Array, curves: Params, count: int, rng: Generator) -> Params:
    """Linear ICA after these curves: as `POST_NONLINEAR`, or with spare channels as `LowRank`."""
    y = flows.forward(Monotone(), curves, x)
    centre = y.mean(axis=0)
    params = POST_NONLINEAR.init(count, rng)
    # Without plateaus to either side, the curves would sooner smooth two modes away than fit them.
    params["density"]["centre"][:, :2, 0] = (-0.8, 0.8)
    params["density"]["width"][:, :2] = -1.0
    if count == x.shape[1]:
        params["flow"][:2] = curves, Fixed.of(linear_unmixing(y, rng), centre)
        return params
    y = y - centre
    leading = y @ principal_weights(y, count, rng).T
    sources = leading @ linear_unmixing(leading, rng).T
    mixing = np.linalg.lstsq(sources, y)[0].T
    variance = ((y - sources @ mixing.T) ** 2).sum(axis=1).mean() / (x.shape[1] - count)
    return {
        "curves": curves,
        "centre": centre[:, None],
        "mixing": mixing,
        "log_noise": np.log(variance + 1e-8) / 2,
        "density": params["density"],
    }


def _as_a_flow(params: Params, rng: Generator) -> Params:
    """The parameters of `LowRank` as those of `POST_NONLINEAR`: the sources, and then the noise."""
    mixing = params["mixing"]
    noise = scipy.linalg.null_space(mixing.T).T / np.exp(params["log_noise"])
    unmixing = Fixed.of(np.vstack([np.linalg.pinv(mixing), noise]), params["centre"][:, 0])
    flow = [params["curves"], unmixing, Linear().init(len(mixing), rng)]
    return {"flow": flow, "density": params["density"]}


def fit_post_nonlinear(x: Array, count: int, effort: Effort, rng: Generator) -> Selected:
    """Learn `count` sources and a curve for each standardised channel, unless straight ones do."""
    rows = Rows.of(x, rng)
    noisy = count < x.shape[1]
    objective = LowRank(Monotone(), POST_NONLINEAR.density) if noisy else POST_NONLINEAR
    seen = thinned(x[rows.training], rng)
    plan = Plan(effort.steps, 0.01)

    lines = _curves(seen, None)
    if noisy:  # curves could even out the channels' noise, and so straight lines must too
        with catch_warnings(action="ignore", category=ConvergenceWarning):
            noise = FactorAnalysis(count, max_iter=20).fit(sample_of(seen)).noise_variance_
        noise = noise.clip(0.01 * np.median(noise))
        lines = Monotone.at(lines["knots"], np.sqrt(np.median(noise) / noise)[:, None])
    straight = Plan(effort.share(1 / 3), 0.01 if noisy else 0.02, frozen=("bends",))
    best = linear = train(objective, _sensor_start(seen, lines, count, rng), rows, straight, rng)
    if effort.kind != "linear":
        powers = [*([] if effort.refitting else [None, 1.0]), *rng.uniform(0.6, 1.6, effort.starts)]
        starts = [
            _sensor_start(seen, _curves(seen, power), count, rng)
            for power in powers[: effort.starts]
        ]
        if noisy:  # the noise decides the curves, and the sources are then sought afresh
            curves = train_each(objective, starts, rows, plan.shortened(1 / 4), rng)[0].params[
                "curves"
            ]
            starts = [_sensor_start(seen, curves, count, rng) for _ in starts]
        best = train_best(objective, starts, rows, plan, rng)
    kind = "post-nonlinear"
    gain = Gain.of(linear.losses, best.losses)
    if effort.kind != kind and not gain.beats():
        kind = "linear"
        best = linear
        gain = NO_GAIN
    params = _as_a_flow(best.params, rng) if noisy else best.params
    return Selected(kind, POST_NONLINEAR.flow, params, gain, best.steps)


def fit_reduced(
    inner: FlowObjective,
    blank: Reduction,
    data: Array,
    take: Callable[[Array, Array], Batch],
    usable: Array,
    effort: Effort,
    rng: Generator,
    strength: float = 0.0,
) -> tuple[Reduction, Selected]:
    """Train an encoder and a decoder together with the flow that unmixes their codes.

    `take` makes a batch from the standardised data and some row numbers. The networks stay linear
    unless bending them clearly gains on held-out rows.
    """
    d = blank.latent
    objective = Reduced(blank.coder, inner)
    x = blank.standard(data)
    rows = Rows.split(lambda k: take(x, k), usable, rng).with_noise(blank.coder.batch, noise=d)
    some = sample_of(data)
    units = {"units": blank.scale[:, None] / np.sqrt((blank.scale**2).mean())}

    def plan(share: float, rate: float, *frozen: str, strength: float = strength) -> Plan:
        return Plan(effort.share(share), rate, strength, ("bend", *frozen))

    def starts(coder: Params, count: int) -> list[Params]:
        """Fresh flows on the codes: from linear ICA's solution, and then from rotations of it."""
        coder = {part: coder[part] for part in ("encoder", "decoder")}
        codes = replace(blank, params=coder).apply(some)
        unmixing = linear_unmixing(codes, rng)
        fresh = []
        for k in range(count):
            params = coder | units | inner.init(d, rng)
            matrix = rotation(d, rng) @ unmixing if k or effort.refitting else unmixing
            params["flow"][inner.flow.layers.index(Fixed())] = Fixed.of(matrix, codes.mean(axis=0))
            fresh.append(params)
        return fresh

    def finished(kind: str, best: Trained, gain: Gain = NO_GAIN) -> tuple[Reduction, Selected]:
        params = {k: v for k, v in best.params.items() if k not in ("encoder", "decoder", "units")}
        return blank.fitted(best.params, some), Selected(kind, inner.flow, params, gain, best.steps)

    seen = blank.standard(some)
    (first,) = starts(blank.linear_params(principal_weights(seen, d, rng), seen, rng), 1)
    straight = plan(0.2, 0.02, *flows.NONLINEAR_PARTS, *reduction.NONLINEAR_PARTS, strength=0.0)
    if effort.kind == "linear":
        return finished("linear", train(objective, first, rows, straight, rng))
    surface = train(objective, first, rows, plan(0.15, 0.06, "flow", strength=0.0), rng)
    tries = starts(surface.params, min(effort.starts, 4))
    best = train_each(objective, tries, rows, plan(0.05, 0.02, "coder"), rng)[0]
    joint = plan(0.3, 0.035)
    if effort.refitting:
        best = train(objective, best.params, rows, joint.shortened(1 / 2), rng)
        codes = replace(blank, params=best.params).apply(data[rows.held_out])
        return finished("flow", _from_a_blend(objective, best, rows, joint, rng, codes))
    before = best
    best = train(objective, best.params, rows, joint, rng)
    if before.objective - best.objective > _SETTLED * d:
        best = train(objective, best.params, rows, joint, rng)
    linear = train(objective, first, rows, straight.shortened(1 / 6), rng)
    if Gain.of(linear.losses, best.losses).value < _FAR_AHEAD * d:
        linear = train(objective, linear.params, rows, straight, rng)
    gain = Gain.of(linear.losses, best.losses)
    return finished("flow", best, gain) if gain.beats() else finished("linear", linear)

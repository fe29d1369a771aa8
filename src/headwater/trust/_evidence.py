"""The audit's first step: what the model's own sources show, before any refit.

Each *probe* below measures one thing and adds it to the evidence. A model's `Assumptions` say
which probes apply to it, so nothing here asks what kind of model it is.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.random import Generator
from scipy.special import stdtrit
from scipy.stats import norm

from headwater.core.arrays import Array, Arrays, autocorrelation, every, standardise
from headwater.core.criteria import Criteria
from headwater.core.result import LimitCheck
from headwater.core.stats.marginals import looks_gaussian, normal_scores
from headwater.separate.conditions import Coding, Conditions
from headwater.separate.contract import (
    CausalSeparator,
    Cause,
    Premise,
    cleaned,
    right_count,
    sources_of,
    unmet,
)
from headwater.separate.runs import having_past
from headwater.separate.views import CHANCE
from headwater.trust import _dependence, _patches, _purity, _views
from headwater.trust._case import BLOCKS, MOST_ROWS_COMPARED, AuditCase, sampled
from headwater.trust._dependence import Dependence, Excess

# Probes that need consecutive rows read at most so many, and so many values.
_MOST_ROWS_IN_ORDER = 2**18
_MOST_CELLS_IN_ORDER = 2**22
_MOST_ROWS_REBUILT = 8192
_MOST_COUNTED = 8  # components, beyond which no further sources are counted
_PARTS = 4  # of the recording, within each of which the components should be uncorrelated
# Shares of the components that show delays.
_MOST = 0.6  # from which delays count against them
_NEARLY_ALL = 0.85  # from which they are taken for echoes, which leave no group identified
_CORNER_ROWS = 36  # that independent sources would put in a corner, which sets its size
ALL_NOISE = 0.98  # as near to 1 as a share of noise can be measured


class Evidence:
    """What is known of each component so far. The probes add to it."""

    def __init__(self, case: AuditCase, criteria: Criteria, rng: Generator) -> None:
        self.case = case
        self.criteria = criteria
        self.rng = rng
        self.count = d = case.sources.shape[1]
        self.table = "mixing"  # of the calibration
        self.signs: Arrays = {}
        # A sign with a cause is evidence of an impurity. One without says only what could hide.
        self.causes: dict[str, Cause] = {}
        self.checks: list[list[LimitCheck]] = []  # [check][component]
        self.premises = list(case.assumed.premises)
        self.notes = list(case.assumed.notes)
        self.gaussian = looks_gaussian(case.sources)
        self.dependence = Dependence.of_pairs(np.zeros((d, d)))
        self.alike = ~np.eye(d, dtype=bool)  # [i, j]: nothing has told the two apart so far
        self.echoes = False  # whether nearly all components show delays
        self.least_sharing = np.zeros(d)  # between views, for chance to be ruled out
        self.conditions: dict[str, float] = {}
        self.n_sources: int | None = None
        self.caveats: Mapping[str, Array] = {}  # which components each keeps from being supported
        self.steps: Mapping[Cause, str] = {}  # in place of the usual advice
        self.sign("noise", np.zeros(d), "noise")

    def sign(self, name: str, values: Array, cause: Cause | None = None) -> None:
        self.signs[name] = values[: self.count].clip(0)
        if cause and (self.case.assumed.independent or cause == "noise"):
            self.causes[name] = cause

    def at_most(self, name: str, values: Array, limits: Array | float) -> None:
        """Check a value of each component against its limit."""
        self.checks.append(
            [LimitCheck.at_most(name, *pair) for pair in np.broadcast(values, limits)]
        )

    def at_least(self, name: str, values: Array, limits: Array | float) -> None:
        self.checks.append(
            [LimitCheck.at_least(name, *pair) for pair in np.broadcast(values, limits)]
        )

    def premises_of(self, component: int) -> list[Premise]:
        return [premise for premise in self.premises if component not in premise.exempt]

    def checks_of(self, component: int) -> list[LimitCheck]:
        premises = [premise.check for premise in self.premises_of(component)]
        return [checks[component] for checks in self.checks] + premises

    def passing(self) -> Array:
        """For each component, whether it has passed every check so far."""
        return np.array([all(c.passed for c in self.checks_of(k)) for k in range(self.count)])

    @property
    def links(self) -> Array:
        return self.dependence.links(self.criteria)

    @cached_property
    def ordered(self) -> AuditCase:
        cells = max(_MOST_CELLS_IN_ORDER // self.case.data.values.shape[1], 4096)
        return self.case.in_order(min(_MOST_ROWS_IN_ORDER, cells))


def _conditions(case: AuditCase) -> Conditions:
    return Coding.of(case.auxiliary).read(case.auxiliary).take(case.picks)


def _independence(evidence: Evidence) -> None:
    """A nonlinear map can tie two blends by their sizes alone, so there that counts too."""
    case = evidence.case
    rng = evidence.rng
    options = case.nonlinear, evidence.criteria.alpha, rng
    if case.assumed.lags and case.assumed.trained:
        ordered = evidence.ordered
        lags = max(case.assumed.lags)
        rows = having_past(ordered.compared, lags)
        rows = rows[sampled(len(rows), MOST_ROWS_COMPARED, rng)]
        evidence.dependence = _dependence.given_past(ordered.sources, rows, lags, *options)
        evidence.notes.append(
            "Dependence was judged both as it stands and given each source's own past."
        )
    elif case.auxiliary is not None:
        evidence.dependence = _dependence.given_conditions(
            case.sources, _conditions(case), *options
        )
        evidence.notes.append("Dependence was judged given the auxiliary variable.")
    else:
        evidence.dependence = _dependence.measure_dependence(case.sources, *options)


def _noise_and_blends(evidence: Evidence) -> None:
    """The signs that any instantaneous mixing leaves."""
    case = evidence.ordered
    alpha = evidence.criteria.alpha
    rng = evidence.rng
    sources = case.sources
    weights = None
    if case.auxiliary is not None:
        sources = _dependence.less_location(sources, _conditions(case), rng)
    # Only where one matrix unmixes the channels can their noise be traced to the components.
    if not case.nonlinear and case.views is None:
        channels = case.compared.values.astype(np.float64)
        noise = _purity.only_noise(case.sources, channels, evidence.gaussian)
        evidence.sign("noise", ALL_NOISE * noise)
        if channels.shape[1] > evidence.count:
            sources = np.hstack([sources, _purity.left_out(case.sources, channels)])
        weights = _purity.unmixings(sources, channels)

    bounds = _purity.gaussian_part(sources, alpha)
    shared = bounds if weights is None else _purity.shared_bound(bounds, weights, rng)
    if sources.shape[1] > 1:
        values, sizes = _purity.predicted(sources, alpha, rng)
        evidence.sign("predicted", values, "blend")
        evidence.sign("loud together", sizes)
        if case.in_time and case.views is None:
            _changes(evidence, sources[:, : evidence.count])
            if len(sources) >= _patches.FEWEST_ROWS:
                _in_patches(evidence, _patches.patches(sources), weights, bounds)

    evidence.sign("room for noise", np.maximum(shared[: evidence.count], evidence.signs["noise"]))
    real = evidence.signs["noise"] < ALL_NOISE
    if not real.all():
        evidence.n_sources = int(real.sum())


def _changes(evidence: Evidence, sources: Array) -> None:
    """If the mixing changes, the components correlate in one way early on, and in another later.

    Refits would not show that: interleaved halves agree on the same wrong compromise.
    """
    variances, axes = np.linalg.eigh(sources.T @ sources / len(sources))
    white = sources @ (axes / np.sqrt(variances.clip(1e-9)) @ axes.T)  # the nearest uncorrelated
    parts = [part - part.mean(axis=0) for part in np.array_split(white.astype(np.float32), _PARTS)]
    shares = _dependence.correlated_within(parts, evidence.rng).sum(axis=2)
    change = Excess.of(shares, evidence.criteria.alpha / evidence.count).certain
    evidence.sign("changed", change, "changing mixing")
    if evidence.case.assumed.independent:
        kept = np.sqrt(1 - change.clip(0, 1))
        evidence.at_least("persistence", kept, evidence.criteria.persistence)


def _in_patches(evidence: Evidence, tiles: Array, weights: Array | None, bounds: Array) -> None:
    """Noise, other sources and delays, as they show where the sources pause or are sparse."""
    criteria = evidence.criteria
    noise = np.zeros(len(bounds))
    if weights is not None:
        gains = np.square(weights).sum(axis=1) + 1e-30
        noise = np.minimum(_patches.sensor_noise(tiles, gains), bounds).clip(0, ALL_NOISE)
        evidence.sign("noise", np.maximum(noise[: evidence.count], evidence.signs["noise"]))
    blend, delay = _patches.cancelled(tiles, criteria.alpha, evidence.rng)
    # Noise that components share can be cancelled too, and must count only once.
    evidence.sign("cancelled", blend.certain - noise, "blend")
    evidence.sign("delayed", delay.certain)

    # Echoes delay every source. A blink or a heartbeat that travels delays only itself, and may be
    # pure all the same.
    limits = delay.limit(criteria.delay)
    delayed = float(np.mean(delay.value > limits))
    evidence.echoes = delayed > _NEARLY_ALL
    if delayed > _MOST and evidence.case.assumed.independent:
        evidence.at_most("delay", delay.value, limits)
    elif weights is not None and len(limits) <= _MOST_COUNTED and blend.certain.any():
        directions = _patches.count_directions(tiles)
        evidence.n_sources = directions if directions > evidence.count else None


def _by_shape(evidence: Evidence) -> None:
    """One Gaussian source can be recovered. Two cannot, however well refits happen to agree."""
    evidence.alike &= np.outer(evidence.gaussian, evidence.gaussian)


def _by_spectrum(evidence: Evidence) -> None:
    """Two sources differ if some lag's autocorrelations do, beyond their scatter over blocks."""
    sources = evidence.ordered.sources
    lags = evidence.case.assumed.lags
    blocks = np.array_split(sources, np.clip(len(sources) // (4 * max(lags)), 4, BLOCKS))
    correlations = np.array([autocorrelation(x).take(lags, axis=0, mode="clip") for x in blocks])
    mean = correlations.mean(axis=0)
    variance = correlations.var(axis=0, ddof=1) / len(blocks)
    level = evidence.criteria.alpha / (len(lags) * evidence.count**2)
    # The fit seeks the widest gap, which may double its square.
    chance = 2 * stdtrit(len(blocks) - 1, level) ** 2 * (variance[:, None] + variance[..., None])
    evidence.alike &= ((mean[:, None] - mean[..., None]) ** 2 <= chance).all(axis=0)


def _by_views(evidence: Evidence) -> None:
    case: Any = evidence.case
    views = case.views
    evidence.gaussian = looks_gaussian(standardise(views.values.sum(axis=0).T))
    gaussian = _views.jointly_gaussian(views)
    evidence.alike &= np.outer(gaussian, gaussian) & _views.seen_alike(views)
    noise, most = _views.noise_of_mean(views)
    evidence.sign("noise", noise)
    # Gaussian sources that depend on each other can pass for independent blends of themselves, in
    # which half may be another source.
    evidence.sign("room for noise", most + (gaussian & (gaussian.sum() > 1)) / 2)
    others = views.seen.sum(axis=0).clip(2) - 1
    by_chance = CHANCE / np.sqrt(others * views.effective_rows())
    evidence.least_sharing = np.maximum(by_chance, evidence.criteria.sharing)
    evidence.conditions, notes = _views.view_conditions(
        views, case.model.noise_, not case.nonlinear, evidence.rng
    )
    evidence.notes += notes


def _by_mechanisms(evidence: Evidence) -> None:
    """Only a cut shows that an intervention was hard. Without one, ancestors could be blended in.

    The theorem for nonlinear mixing needs a condition for every variable.
    """
    case = evidence.case
    model = cast(CausalSeparator, evidence.case.model)
    assert case.auxiliary is not None
    shown = model.identified(case.sources, case.auxiliary.iloc[case.picks])
    is_sure = shown.sure & (shown.touched.all() or not case.nonlinear)
    evidence.sign("noise", shown.noise.clip(0, ALL_NOISE))
    evidence.caveats = {"uncut": ~shown.cut, "unsure cut": ~is_sure}
    evidence.sign("room for noise", shown.most_noise + 1 - shown.agreement**2 + ~is_sure)
    evidence.at_least("conditions", shown.touched, 1)
    evidence.at_most("soft interventions", shown.soft, 0)
    evidence.at_least("agreement", shown.agreement, evidence.criteria.stability)
    evidence.alike = np.outer(~shown.touched, ~shown.touched) | np.outer(shown.soft, shown.soft)


def _reduction(evidence: Evidence) -> None:
    """What a nonlinear model with channels to spare loses; of several views, in the worst one."""
    model: Any = evidence.case.model
    values = evidence.case.compared.values
    rng = evidence.rng
    x = every(values, -(-len(values) // _MOST_ROWS_REBUILT))
    if evidence.case.views is None:
        from headwater.nets.dimension import dimension  # JAX

        noise, lost = _purity.lost_in_reduction(model.unmixed, x, model.rebuilt(x), rng)
        counted = dimension(values)
        if counted and counted.clear:
            evidence.premises.insert(0, right_count(counted.count, evidence.count))
            evidence.n_sources = None if counted.count == evidence.count else counted.count
    else:
        views = [model.view(k) for k in range(model.n_views_)]
        parts = np.split(x, np.cumsum([view.n_features_in_ for view in views])[:-1], axis=1)
        losses = [np.zeros((2, evidence.count))]
        for view, part in zip(views, parts, strict=True):
            rows = part[~np.isnan(part[:, 0])]
            if len(rows) > 1:
                rebuilt = view.mixed(view.unmixed(rows), rows)
                losses.append(_purity.lost_in_reduction(view.unmixed, rows, rebuilt, rng))
        noise, lost = np.max(losses, axis=0)
    signs = evidence.signs
    evidence.sign("room for noise", np.maximum(signs["room for noise"], noise + lost))
    evidence.sign("noise", np.maximum(signs["noise"], noise).clip(0, ALL_NOISE))
    evidence.at_most("lost in reduction", lost, 1 - evidence.criteria.purity**2)


def _corners(sources: Array, criteria: Criteria, rng: Generator) -> Premise:
    """Whether the rows reach every corner of each pair of components, as independent sources do.

    An orthogonal map can bend almost any region until it is nearly a box. But it keeps angles, so
    where the region has no corner it leaves a gap, which is too small to show in nats.
    """
    rows, d = sources.shape
    side = np.clip(np.sqrt(_CORNER_ROWS / rows), 0.06, 0.15)
    low, high = np.quantile(sources, [side, 1 - side], axis=0)
    ends = np.hstack([sources <= low, sources >= high]).astype(np.float32)
    expected = np.outer(ends.sum(axis=0), ends.mean(axis=0))
    pairs = np.tile(np.triu(np.ones((d, d), bool), 1), (2, 2))
    emptiest, *by_chance = (
        (ends.T @ np.roll(ends, shift, axis=0) / expected)[pairs].min()
        for shift in _dependence.shifts(rows, min(int(1 / criteria.alpha), 99), rng)
    )
    return Premise(
        LimitCheck.at_least("corners", emptiest, min(criteria.corners, *by_chance)),
        f"Where two components are both extreme, there are only {emptiest:.0%} as many rows as "
        "independent sources would give. So the mixing's columns are not orthogonal there, and "
        "the fit may have bent the sources to make them so.",
        "Check that the channels share one unit, or use another model.",
    )


def _misfit(sources: Array, criteria: Criteria, rng: Generator) -> Premise:
    """The total correlation of the sources, as a free-form flow finds it on held-out rows.

    A restricted nonlinear model can make wrong components nearly independent, far more so than a
    linear map can, so it needs this stricter test.
    """
    from headwater.nets.densities import Normal  # JAX
    from headwater.nets.layers import Chain, Linear, Ridges
    from headwater.nets.objectives import Likelihood
    from headwater.nets.training import Plan, Rows, train
    from headwater.separate.selection import Gain

    flow = Likelihood(Chain((Linear(), Ridges()) * 2), Normal())
    scores = normal_scores(sources)
    count, d = sources.shape
    odd = np.arange(count) * BLOCKS // count % 2 == 1
    independent = []
    joint = []
    for seen in (odd, ~odd):
        unseen = rng.permutation(np.flatnonzero(~seen))[:_MOST_ROWS_REBUILT]
        rows = Rows(lambda numbers: {"x": scores[numbers].T}, np.flatnonzero(seen), unseen)
        joint.append(train(flow, flow.init(d, rng), rows, Plan(1000, 0.02), rng).losses)
        independent.append(-norm.logpdf(scores[unseen]).sum(axis=1))
    left = Gain.of(np.concatenate(independent), np.concatenate(joint))
    limit = max(criteria.misfit * (d - 1), 2 * left.stderr)
    return Premise(
        LimitCheck.at_most("misfit", left.value, limit),
        f"A flow finds {left.value:.3f} nats of dependence left among the components, and the "
        f"limit is {limit:.3f}. So the mixing is not of this kind, and such a model can fit nearly "
        "as well with wrong sources.",
        "Try another model.",
    )


def _as_a_whole(evidence: Evidence) -> None:
    """A nonlinear model can make any one component independent, so its components fall together."""
    assumed = evidence.case.assumed
    dependent = evidence.links.max(axis=1)
    evidence.premises.append(
        Premise(
            LimitCheck.at_most("dependent components", dependent.sum(), 0),
            "Some components still depend on each other, so this nonlinear model does not hold; "
            "and such a model can make any one component independent of the rest without its "
            "being a source.",
            "Try another model, or more starts and steps.",
        )
    )
    tested = list(range(evidence.count))
    if unmet(evidence.premises):
        # Two or more of these are factors of their own, however the rest are tangled together.
        tested = [k for k in assumed.pinned if not dependent[k]]
        if not 1 < len(tested) < evidence.count:
            return
        evidence.premises = [
            premise._replace(exempt=tuple(tested)) for premise in evidence.premises
        ]
    if len(tested) > 1:
        arguments = evidence.case.sources[:, tested], evidence.criteria, evidence.rng
        if "geometry" in assumed.identified_by:
            evidence.premises.append(_corners(*arguments))
        if assumed.restricted:
            evidence.premises.append(_misfit(*arguments))


def _by_the_model(evidence: Evidence) -> None:
    """The signs that a model measures itself, as of sources in a room."""
    case: Any = evidence.case
    data, inner = case.in_context()
    rest = cleaned(case.model, data, list(range(evidence.count)))[inner]
    measured = case.assumed.measure(sources_of(case.model, data)[inner], case.compared.values, rest)
    for name, (values, cause) in measured.signs.items():
        evidence.sign(name, values, cause)
    evidence.table = measured.table
    evidence.n_sources = measured.n_sources
    evidence.dependence = Dependence.of_pairs(measured.dependence)
    evidence.premises += measured.premises
    evidence.steps = measured.steps


def gather(case: AuditCase, criteria: Criteria, rng: Generator) -> Evidence:
    """Run the probes that the model's assumptions call for, and then the checks common to all."""
    evidence = Evidence(case, criteria, rng)
    cues = case.assumed.identified_by
    if case.assumed.measure:
        _by_the_model(evidence)
    elif "mechanisms" not in cues:  # causes predict each other, which these would take for blends
        if case.assumed.independent:
            _independence(evidence)
        _noise_and_blends(evidence)
    telling_apart = {"shape": _by_shape, "views": _by_views, "mechanisms": _by_mechanisms}
    if not case.nonlinear:
        telling_apart["time"] = _by_spectrum
    for cue, probe in telling_apart.items():
        if cue in cues:
            probe(evidence)
    if case.assumed.reduces:
        _reduction(evidence)
    if case.nonlinear:
        _as_a_whole(evidence)
    evidence.alike &= cues <= telling_apart.keys()  # the model's premises speak for any other cue

    dependence = evidence.dependence
    limits = dependence.pairs.limit(criteria.dependence)
    worst = np.arange(evidence.count), (dependence.pairs.value - limits).argmax(axis=1)
    evidence.at_most("dependence", dependence.pairs.value[worst], limits[worst])
    limits = dependence.predictable.limit(criteria.predictability)
    evidence.at_most("predictability", dependence.predictable.value, limits)
    evidence.at_most("dependent partners", evidence.links.sum(axis=1), 0)
    evidence.at_most("indistinguishable partners", evidence.alike.sum(axis=1), 0)
    energy = np.cumsum(case.sources**2, axis=0)
    length = max(len(case.sources) // BLOCKS, 1)
    loudest = (energy[length:] - energy[:-length]).max(axis=0) / len(energy)
    evidence.at_most("concentration", loudest, criteria.concentration)
    if hasattr(case.data.values, "lazily"):
        rows = len(evidence.ordered.picks)
        evidence.notes.append(f"Of the sharded rows, {rows:,} were gathered for the checks.")
    return evidence

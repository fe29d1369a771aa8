"""The audit's first step: what the model's own sources show, before any refit."""

from dataclasses import dataclass

import numpy as np

from headwater.core.arrays import Array, standardise
from headwater.core.criteria import Criteria
from headwater.core.result import LimitCheck
from headwater.core.stats.marginals import looks_gaussian
from headwater.separate.conditions import Coding, Conditions
from headwater.separate.contract import Premise, cleaned, right_count, sources_of, unmet
from headwater.separate.runs import having_past
from headwater.separate.views import CHANCE
from headwater.trust._checks.conditional import given_conditions, given_past, less_location
from headwater.trust._checks.corners import corners
from headwater.trust._checks.dependence import Dependence, measure_dependence
from headwater.trust._checks.noise import noise_dimensions
from headwater.trust._checks.purity import Impurity, measure_impurity
from headwater.trust._checks.reduction import Losses, losses_of, losses_of_views
from headwater.trust._checks.sound import Heard
from headwater.trust._checks.spectra import chance_gap, spectral_gap
from headwater.trust._checks.views import twins, view_conditions
from headwater.trust._subject import BLOCKS, MOST_ROWS_COMPARED, Subject, sampled

_MOST_ROWS_IN_ORDER, _MOST_CELLS_IN_ORDER = 2**18, 2**22


@dataclass(frozen=True)
class SourceEvidence:
    dependence: Dependence
    links: Array  # [i, j]: whether the two depend on each other materially
    gaussian: Array  # whether each component looks Gaussian
    alike: Array  # [i, j]: whether nothing that identifies this model's sources parts the two
    concentration: Array  # the largest share of each one's energy in one block of the rows
    impurity: Impurity
    least_sharing: Array | None  # between views, for chance to be ruled out
    premises: tuple[Premise, ...]
    conditions: dict[str, float]
    noise_dimensions: int
    notes: list[str]
    heard: Heard | None = None  # of sources in a room
    losses: Losses | None = None  # in a reduction of the channels
    counted: int | None = None  # the sources behind those channels, if that is clear

    def premises_of(self, component: int) -> tuple[Premise, ...]:
        return tuple(premise for premise in self.premises if component not in premise.exempt)


def _concentration(sources: Array) -> Array:
    energy = np.cumsum(sources**2, axis=0)
    length = max(len(sources) // BLOCKS, 1)
    return (energy[length:] - energy[:-length]).max(axis=0) / np.maximum(energy[-1], 1e-300)


def _given(subject: Subject) -> Conditions:
    return Coding.of(subject.side).read(subject.side).take(subject.picks)


def _dependence(
    subject: Subject, ordered: Subject, alpha: float, rng: np.random.Generator
) -> tuple[Dependence, list[str]]:
    assumed = subject.assumed
    if assumed.lags and assumed.trained:
        present = having_past(ordered.compared, max(assumed.lags))
        present = present[sampled(len(present), MOST_ROWS_COMPARED, rng)]
        found = given_past(ordered.sources, present, max(assumed.lags), alpha, rng)
        return found, ["Dependence was judged both as it stands and given each source's own past."]
    if subject.side is not None:
        found = given_conditions(subject.sources, _given(subject), alpha, rng)
        return found, ["Dependence was judged given the auxiliary variable."]
    return measure_dependence(subject.sources, alpha, rng), []


def _alike(subject: Subject, ordered: Subject, gaussian: Array, alpha: float) -> Array:
    """One Gaussian source can be recovered. Two cannot, however well refits happen to agree."""
    assumed, d = subject.assumed, len(gaussian)
    alike = ~np.eye(d, dtype=bool)
    for cue in assumed.identified_by:
        if cue == "shape":
            alike &= np.outer(gaussian, gaussian)
        elif cue == "views" and subject.views is not None:
            alike &= twins(subject.views)
        elif cue == "time" and not subject.nonlinear:
            gap = spectral_gap(ordered.sources, assumed.lags)
            alike &= gap < chance_gap(len(assumed.lags), d, alpha)
        else:  # the model's own premises speak for this one
            alike[:] = False
    return alike


def source_count(subject: Subject, rng: np.random.Generator) -> int | None:
    """How many sources lie behind the channels of one view, if the rest are clearly noise."""
    from headwater.nets.dimension import dimension  # JAX

    found = dimension(subject.compared.values, rng)
    return found.count if found and found.clear else None


def _premises(
    subject: Subject, links: Array, count: int | None, criteria: Criteria, rng: np.random.Generator
) -> tuple[Premise, ...]:
    premises = subject.assumed.premises
    if count is not None:
        premises = (right_count(count, len(links)), *premises)
    if subject.nonlinear:
        independent = Premise(
            LimitCheck.at_most("dependent components", links.any(axis=1).sum(), 0),
            "Some components still depend on each other, so this nonlinear model does not hold; "
            "and such a model can make any one component independent of the rest without its "
            "being a source.",
            "Try another model, or more starts and steps.",
        )
        premises += (independent,)
    tested = list(range(len(links)))
    if unmet(premises):
        # Two or more of these are factors of their own, however the rest are tangled together.
        tested = [k for k in subject.assumed.pinned if not links[k].any()]
        if not 1 < len(tested) < len(links):
            return premises
        premises = tuple(premise._replace(exempt=tuple(tested)) for premise in premises)
    if "geometry" in subject.assumed.identified_by and len(tested) > 1:
        premises += (corners(subject.sources[:, tested], criteria, rng.spawn(1)[0]),)
    if subject.assumed.restricted and len(tested) > 1:
        from headwater.trust._checks.misfit import misfit  # JAX

        premises += (misfit(subject.sources[:, tested], criteria, rng),)
    return premises


def _in_a_room(subject: Subject, criteria: Criteria) -> SourceEvidence:
    model, (data, inner), d = subject.model, subject.in_context(), subject.model.n_components_
    sources, channels = sources_of(model, data)[inner], subject.compared.values
    explained = channels - cleaned(model, data, list(range(d)))[inner]
    heard = Heard.of(model, sources, channels, explained, subject.assumed.rate)
    dependence = heard.dependence()
    return SourceEvidence(
        dependence,
        dependence.links(criteria),
        looks_gaussian(subject.sources),
        np.zeros((d, d), bool),
        _concentration(subject.sources),
        heard.impurity(),
        None,
        subject.assumed.premises,
        {},
        0,
        [],
        heard,
    )


def measure(subject: Subject, criteria: Criteria, rng: np.random.Generator) -> SourceEvidence:
    if subject.assumed.rate:
        return _in_a_room(subject, criteria)
    alpha, channels = criteria.alpha, subject.data.values.shape[1]
    ordered = subject.in_order(
        min(_MOST_ROWS_IN_ORDER, max(_MOST_CELLS_IN_ORDER // channels, 4096))
    )
    dependence, notes = _dependence(subject, ordered, alpha, rng)
    links, least_sharing, noisy = dependence.links(criteria), None, 0
    conditions: dict[str, float] = {}
    losses = count = None
    if subject.assumed.reduces:
        lost = losses_of if subject.views is None else losses_of_views
        losses = lost(subject.model, subject.compared.values, rng.spawn(1)[0])
    if (views := subject.views) is not None:
        gaussian = looks_gaussian(standardise(views.values.sum(axis=0).T))
        impurity = Impurity.of_views(views.sharing(), sharers := views.seen.sum(axis=0).clip(2))
        by_chance = CHANCE / np.sqrt((sharers - 1) * views.effective_rows())
        least_sharing = np.maximum(by_chance, criteria.sharing)
        conditions, said = view_conditions(views, subject.model.noise_, not subject.nonlinear, rng)
        notes += said
    else:
        gaussian, sources = looks_gaussian(subject.sources), ordered.sources
        if subject.side is not None:
            sources = less_location(sources, _given(ordered), rng)
        values = None if subject.nonlinear else ordered.compared.values.astype(np.float64)
        impurity = measure_impurity(sources, values, alpha, rng)
        if losses:
            impurity = impurity.with_losses(losses.noise, losses.misfit)
            count = source_count(subject, rng)
        if values is not None and gaussian.sum() > 1:
            left_out = int(getattr(subject.model, "rank_", 0) or channels) - len(gaussian)
            noisy = int(np.clip(noise_dimensions(values, alpha) - left_out, 0, gaussian.sum()))
    if hasattr(subject.data.values, "lazily"):
        notes.append(f"Of the sharded rows, {len(ordered.picks):,} were gathered for the checks.")
    return SourceEvidence(
        dependence,
        links,
        gaussian,
        _alike(subject, ordered, gaussian, alpha),
        _concentration(subject.sources),
        impurity,
        least_sharing,
        _premises(subject, links, count, criteria, rng),
        conditions,
        noisy,
        notes,
        losses=losses,
        counted=count,
    )

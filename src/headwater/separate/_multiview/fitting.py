"""From views as users give them to a fitted multi-view model: linear maps, flows or encoders."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, warn
from headwater.core.validation import Observed, warn_if_short
from headwater.separate._flows.base import MAX_COMPONENTS, check_flow_size
from headwater.separate._flows.frames import Frame, linear_unmixing, rotation
from headwater.separate._flows.reduction import is_flat
from headwater.separate._multiview import checking, linear
from headwater.separate._multiview.canonical import (
    OVERFIT,
    UNPENALISED,
    Canonical,
    Directions,
    Penalties,
    fit_canonical,
    unit_rows,
)
from headwater.separate._multiview.maps import EncodedView, FittedViews, ViewEntry, stack_of
from headwater.separate.selection import NO_GAIN, Effort
from headwater.separate.views import PooledViews, Trials, View

_ROWS_A_COMPONENT = 100  # that a network needs, or independent rows that a rotation does
_AS_HARD = (3, 8)  # fewer components are no easier for a network, and more are no harder
_USUAL_IF_WIDE = 20  # components of views that are wider than long, as is usual in group fMRI
_SHARED = 0.25  # the held-out correlation that every direction needs, for flows to be used
_WEAK = 0.5  # a fit warns if held-out rows keep less than this share of its best correlation


class ViewOptions(NamedTuple):
    mixing: str
    objective: str
    unmix: str


def _can_be_turned(canonical: Canonical) -> bool:
    """Whether there are enough independent rows to fix a rotation."""
    return bool(
        canonical.fitted.effective_rows().min() > _ROWS_A_COMPONENT * len(canonical.sharing)
    )


def _independent_turn(canonical: Canonical, rng: Generator) -> Array:
    return unit_rows(linear_unmixing(canonical.fitted.values.sum(axis=0).T, rng))


def _regularised(views: Sequence[View], canonical: Canonical, rng: Generator) -> FittedViews:
    """The fitted rows overstate what is shared, so the noise is taken from held-out ones."""
    best = canonical.sharing.max()
    fitted = canonical.fitted.sharing().max()
    if best < _WEAK * fitted:
        warn(
            f"The views correlate at up to {fitted:.2f} in the rows fitted, but at up to "
            f"{best:.2f} in held-out data, so most of the agreement is chance. Go by `sharing_`; "
            "more trials or rows would raise it."
        )
    else:
        significance = best * np.sqrt((len(views) - 1) * canonical.fitted.effective_rows().max())
        checking.warn_if_unshared(views, np.full(len(views), significance))
    turned = _can_be_turned(canonical)
    turn = _independent_turn(canonical, rng) if turned else np.eye(len(canonical.sharing))
    sharing = turn**2 @ canonical.sharing
    scale, noise = linear.first_noise(sharing)
    entries = [entry.then(np.diag(scale)) for entry in canonical.frames(turn)]
    density = linear.gaussian_density(np.tile(noise, (len(views), 1)))
    return FittedViews(entries, density, NO_GAIN, 0, sharing, canonical.penalties, not turned)


def _linear(
    views: Sequence[View], canonical: Canonical, effort: Effort, rng: Generator
) -> FittedViews:
    """Canonical axes are turned to independent components, and refined, if the rows allow it."""
    misleading = not _can_be_turned(canonical) or canonical.overfit > OVERFIT
    if canonical.needed_penalties and misleading and not effort.refitting:
        return _regularised(views, canonical, rng)
    checking.warn_if_unshared(views, canonical.held_out.significance())
    frames = canonical.frames(_independent_turn(canonical, rng))
    stack = stack_of(views, frames).occupied()
    mixture = linear.first_mixture(len(canonical.sharing), rng)
    unmixings, density, steps = linear.fit_linear_views(
        stack, stack.with_others(), mixture, None, effort.steps
    )
    entries = list(map(Frame.then, frames, unmixings))
    return FittedViews(entries, density, NO_GAIN, steps, canonical.sharing)


def _encoded(
    views: Sequence[View],
    ranks: Sequence[int],
    asked: int | None,
    directions: Sequence[Directions],
    effort: Effort,
    rng: Generator,
) -> FittedViews | None:
    """None if the views turn out to share all that they hold, which flows fit better.

    Images have no `directions`.
    """
    from headwater.separate._multiview import encoding

    training = encoding.EncoderTraining(views, rng)
    shared = None
    sound: encoding.Encoders = []
    if not effort.refitting:
        shared, sound = encoding.count_shared(training, min(*ranks, MAX_COMPONENTS), effort)
    if directions and asked is None and shared == max(ranks) and len(views) == 2:
        return None
    count = asked or shared or 1
    check_flow_size(len(training.rows.training) + len(training.unseen), count)
    canonical = None
    weights = []
    if directions and not effort.refitting:
        canonical = fit_canonical(views, directions, count)
        weights = [entry.forward for entry in canonical.frames(_independent_turn(canonical, rng))]
    sound = sound if count == shared else []
    encoders, gain, steps = encoding.fit_encoders(training, count, weights, sound, effort)
    # Encoders also tell which views have which sources, so they stay unless they do worse. But
    # where even linear weights overfit, they must do clearly better.
    if canonical and not (gain.beats() if canonical.needed_penalties else gain.value > 0):
        return _linear(views, canonical, effort, rng)
    unseen = training.outputs(encoders, training.unseen)
    checking.warn_if_unshared(views, unseen.significance())
    entries, noise = encoding.calibrated(training, encoders)
    if not effort.refitting:
        each = zip(entries, views, ranks, strict=True)
        entries = [encoding.with_decoder(*view, effort, rng) for view in each]
    return FittedViews(entries, linear.gaussian_density(noise), gain, steps, shared=shared)


def _needs_encoders(
    views: Sequence[View], directions: Sequence[Directions], asked: int | None, count: int
) -> bool:
    """Flows are enough if each view is a flat space of sources that all share, and noise."""
    if asked is not None and all(view.rank == count for view in directions):
        return False
    pairs = zip(views, directions, strict=True)
    if count > MAX_COMPONENTS or not all(
        d.white and is_flat(v.values, d.white, count) for v, d in pairs
    ):
        return True
    return not (_of_leading(views, directions, count).held_out.with_others() > _SHARED).all()


def _of_leading(views: Sequence[View], directions: Sequence[Directions], count: int) -> Canonical:
    """Within each view's principal subspace, which is all that a flow sees."""
    leading = [view.leading(count) for view in directions]
    return fit_canonical(views, leading, count, known=UNPENALISED)


def fit_views(
    views: Sequence[View],
    asked: int | None,
    options: ViewOptions,
    effort: Effort,
    rng: Generator,
    trials: Sequence[Trials],
    penalties: Penalties | None,
) -> FittedViews:
    """Linear maps, flows or encoders. A refit is told `effort.kind`, and any `penalties`."""
    is_linear = "linear" in (options.mixing, effort.kind)
    of_images = not is_linear and any(view.image for view in views)
    if of_images:
        directions = []
        ranks = list(map(checking.rank_of, views))
    else:
        directions = [checking.surveyed(view, effort.refitting) for view in views]
        ranks = [view.rank for view in directions]
    wide = not all(view.white for view in directions)
    if wide and asked is None:
        asked = min(_USUAL_IF_WIDE, *ranks)
    # Images' sources are yet to be counted, and there is at least one.
    count = checking.checked_count(1 if of_images and asked is None else asked, views, ranks)
    rows = checking.check_together(views, count)
    checking.check_distinct(views)
    needed = _ROWS_A_COMPONENT * int(np.clip(count, *_AS_HARD))
    if not is_linear and not effort.refitting and (wide or rows < needed):
        shortage = f"The views have {counted(rows, 'row')} in common, and"
        if of_images:
            raise InputError(
                f"{shortage} encoders of images need at least {needed}. Give more images."
            )
        is_linear = True
        warn(
            f"{shortage} nonlinear mixing needs at least {needed}, and more rows than channels, "
            "so the mixing fitted is linear. Record more, or ask for linear mixing."
        )
    if is_linear:
        canonical = fit_canonical(views, directions, count, trials, penalties, not penalties)
        if penalties:  # a refit ends as the first fit did
            return _regularised(views, canonical, rng)
        if not canonical.needed_penalties:
            warn_if_short(rows, count)
        return _linear(views, canonical, effort, rng)

    choosing = not effort.refitting and options.unmix == "both"
    encoded = of_images or effort.kind == "encoded"
    if encoded or (choosing and _needs_encoders(views, directions, asked, count)):
        fitted = _encoded(views, ranks, asked, directions, effort, rng)
        if fitted:
            return fitted

    from headwater.separate._multiview.nonlinear import fit_flows

    check_flow_size(rows, count)
    canonical = _of_leading(views, directions, count)
    turn = rotation(count, rng) if effort.refitting else _independent_turn(canonical, rng)
    frames = canonical.frames(turn)
    stack = stack_of(views, frames).occupied()
    fitted = fit_flows(stack, frames, options.objective, options.unmix, effort, rng)
    if fitted is None:
        return _linear(views, fit_canonical(views, directions, count, trials), effort, rng)
    checking.warn_if_unshared(views, canonical.held_out.significance())
    return fitted


def _added_encoder(
    response: View, new: View, rank: int, effort: Effort, rng: Generator
) -> tuple[ViewEntry, Array]:
    from headwater.separate._multiview import encoding

    training = encoding.EncoderTraining([new], rng, response)
    encoders = encoding.fit_encoders(training, response.values.shape[1], [], [], effort)[0]
    (entry,), noise = encoding.calibrated(training, encoders)
    if not entry.scale.any():
        raise InputError(
            "On held-out rows the new view shares no source with the others. Check that row i is "
            "the same moment in every view."
        )
    return encoding.with_decoder(entry, new, rank, effort, rng), linear.raw_noise(noise)


def added_view(
    fitted: FittedViews, known: Sequence[View], new: View, effort: Effort, rng: Generator
) -> tuple[ViewEntry, Array]:
    """One more view's entry and noise parameters, from what the `known` say of the sources."""
    noise = linear.noise_of(fitted.density["noise"])
    count = noise.shape[1]
    pooled = PooledViews.of(stack_of(known, fitted.entries), noise)
    heard = pooled.precision[0] > 0
    # Named apart, so that none of its columns is taken for one of the new view's channels.
    sources = Observed(pooled.mean.T[heard], [f"\0{k}" for k in range(count)])
    response = View("the known views", sources, heard)
    directions = None if isinstance(fitted.entries[0], EncodedView) else checking.surveyed(new)
    rank = directions.rank if directions else checking.rank_of(new)
    checking.checked_count(count, [new], [rank])
    checking.check_width(len(known) + 1, count)
    checking.check_together([new, response], count)
    checking.check_distinct([*known, new])
    if directions is None:
        return _added_encoder(response, new, rank, effort, rng)

    is_linear = isinstance(fitted.entries[0], Frame)
    each = [Directions.of(response.values), directions if is_linear else directions.leading(count)]
    canonical = fit_canonical([response, new], each, count)
    checking.warn_if_unshared([response, new], canonical.held_out.significance())
    together = heard & new.present
    anchor = PooledViews(pooled.mean[:, together], pooled.precision[:, together])
    centred = anchor.mean - anchor.mean.mean(axis=1, keepdims=True)
    turn = np.linalg.lstsq(canonical.fitted.values[1].T[together], centred.T)[0].T
    frame = canonical.frames(turn)[1]
    stack = stack_of([new], [frame]).take(together)
    mixture = fitted.density["law"]
    if not is_linear:
        from headwater.separate._multiview.nonlinear import added_flow

        return added_flow(stack, frame, anchor, mixture, effort, rng)
    if fitted.penalties or canonical.overfit > OVERFIT:  # its rows would understate its noise
        usual = noise.mean(axis=0)
        return frame.then(np.diag(np.hypot(1, usual))), linear.raw_noise(usual[None])
    correlation = (centred * stack.values).mean(axis=2) ** 2 / centred.var(axis=1)
    (unmixing,), density, _ = linear.fit_linear_views(
        stack, correlation, mixture, anchor, effort.steps
    )
    return frame.then(unmixing), density["noise"]

"""From views as users give them to a fitted multi-view model: linear maps, flows or encoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headwater.core.arrays import Array, extremes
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
from headwater.separate._multiview.maps import ViewMaps
from headwater.separate._multiview.reading import Trials
from headwater.separate.selection import NO_GAIN, Effort, Gain
from headwater.separate.views import PooledViews, View, ViewStack

_ROWS_A_COMPONENT = 100  # that a network needs, or independent rows that a rotation does
_USUAL_IF_WIDE = 20  # components of views that are wider than long, as is usual in group fMRI
_SHARED = 0.25  # the held-out correlation that every direction needs, for flows to be used
_WEAK = 0.5  # a fit warns if held-out rows keep less than this share of its best correlation
_NEW = "the new view"


class ViewOptions(NamedTuple):
    mixing: str
    objective: str
    unmix: str


@dataclass(frozen=True)
class FittedViews:
    maps: ViewMaps
    kind: str
    gain: Gain = NO_GAIN  # over linear maps
    steps: int = 0
    sharing: Array | None = None  # of linear views, on held-out data
    penalties: Penalties | None = None  # if they were regularised
    canonical: bool = False  # and too short to be turned from their canonical axes
    shared: int | None = None  # how many sources encoded views were found to share


def _names(views: Sequence[View]) -> list[str]:
    return [f"view {k}" for k in range(len(views))]


def _rank(view: View, name: str) -> int:
    """Images are not whitened, so their pixels that change are counted."""
    if not view.image:
        return checking.surveyed(view, name).rank
    changing = len(view.values) and np.count_nonzero(np.subtract(*extremes(view.values)))
    if not changing:
        raise InputError(f"Every image of {name} is the same. Leave that view out.")
    return int(changing)


def _rows_needed(count: int) -> int:
    """By a network. Fewer than three components are no easier, nor more than eight harder."""
    return _ROWS_A_COMPONENT * int(np.clip(count, 3, 8))


def _stack(views: Sequence[View], entries: Sequence[Frame]) -> ViewStack:
    """The components, in the rows that have any view."""
    stack = ViewStack.of(views, [f.apply(v.values) for f, v in zip(entries, views, strict=True)])
    return stack.take(stack.present.any(axis=0))


def _can_be_turned(canonical: Canonical) -> bool:
    """Whether there are enough independent rows to fix a rotation."""
    return bool(
        canonical.fitted.effective_rows().min() > _ROWS_A_COMPONENT * len(canonical.sharing)
    )


def _independent_turn(canonical: Canonical, rng: np.random.Generator) -> Array:
    return unit_rows(linear_unmixing(canonical.fitted.values.sum(axis=0).T, rng))


def _regularised(
    views: Sequence[View], canonical: Canonical, rng: np.random.Generator
) -> FittedViews:
    """The fitted rows overstate what is shared, so the noise is taken from held-out ones."""
    best, fitted = canonical.sharing.max(), canonical.fitted.sharing().max()
    if best < _WEAK * fitted:
        warn(
            f"The views correlate at up to {fitted:.2f} in the rows fitted, but at up to "
            f"{best:.2f} in held-out data, so most of the agreement is chance. Go by `sharing_`; "
            "more trials or rows would raise it."
        )
    else:
        significance = best * np.sqrt((len(views) - 1) * canonical.fitted.effective_rows().max())
        checking.warn_if_unshared(np.full((len(views), 1), significance), _names(views))
    turned = _can_be_turned(canonical)
    turn = _independent_turn(canonical, rng) if turned else np.eye(len(canonical.sharing))
    sharing = turn**2 @ canonical.sharing
    scale, noise = linear.first_noise(sharing)
    entries = [entry.then(np.diag(scale)) for entry in canonical.entries(turn)]
    maps = ViewMaps(entries, None, linear.gaussian_density(np.tile(noise, (len(views), 1))))
    return FittedViews(maps, "linear", NO_GAIN, 0, sharing, canonical.penalties, not turned)


def _linear(
    views: Sequence[View], canonical: Canonical, effort: Effort, rng: np.random.Generator
) -> FittedViews:
    """Canonical axes are turned to independent components, and refined, if the rows allow it."""
    misleading = not _can_be_turned(canonical) or canonical.overfit > OVERFIT
    if canonical.needed_penalties and misleading and not effort.refitting:
        return _regularised(views, canonical, rng)
    checking.warn_if_unshared(canonical.held_out.significance(), _names(views))
    entries = canonical.entries(_independent_turn(canonical, rng))
    stack = _stack(views, entries)
    correlation = (stack.correlations().sum(axis=2).T - 1) / (len(views) - 1)
    mixture = linear.first_mixture(len(canonical.sharing), rng)
    best = linear.fit_linear_views(stack, correlation, mixture, None, effort.steps)
    entries = [entry.then(matrix) for entry, matrix in zip(entries, best.unmixing, strict=True)]
    maps = ViewMaps(entries, None, best.density)
    return FittedViews(maps, "linear", NO_GAIN, best.iterations, canonical.sharing)


def _encoded(
    views: Sequence[View],
    ranks: Sequence[int],
    asked: int | None,
    directions: Sequence[Directions] | None,
    effort: Effort,
    rng: np.random.Generator,
) -> FittedViews | None:
    """None if the views turn out to share all that they hold, which flows fit better."""
    from headwater.separate._multiview import encoding

    training, shared, sound = encoding.EncoderTraining(views, rng), None, None
    if not effort.refitting:
        shared, sound = encoding.count_shared(training, min(*ranks, MAX_COMPONENTS), effort)
    if asked is None and shared == max(ranks) and len(views) == 2:
        return None
    count = asked or shared or 1
    check_flow_size(len(training.rows.training) + len(training.unseen), count)
    canonical = weights = None
    if directions and not effort.refitting:
        canonical = fit_canonical(views, directions, count)
        weights = [entry.forward for entry in canonical.entries(_independent_turn(canonical, rng))]
    sound = sound if count == shared else None
    encoders, gain, steps = encoding.fit_encoders(training, count, weights, sound, effort)
    # Encoders also tell which views have which sources, so they stay unless they do worse. But
    # where even linear weights overfit, they must do clearly better.
    if canonical and not (gain.beats() if canonical.needed_penalties else gain.value > 0):
        return _linear(views, canonical, effort, rng)
    unseen = training.outputs(encoders, training.unseen)
    checking.warn_if_unshared(unseen.significance(), _names(views))
    entries, noise = encoding.calibrated(training, encoders)
    if not effort.refitting:
        each = zip(entries, views, ranks, strict=True)
        entries = [encoding.with_decoder(*view, effort, rng) for view in each]
    maps = ViewMaps([*entries], None, linear.gaussian_density(noise))
    return FittedViews(maps, "nonlinear", gain, steps, shared=shared)


def _of_images(
    views: Sequence[View], asked: int | None, effort: Effort, rng: np.random.Generator
) -> FittedViews:
    ranks = {name: _rank(view, name) for view, name in zip(views, _names(views), strict=True)}
    count = checking.checked_count(1 if asked is None else asked, ranks, 0)
    rows, needed = checking.check_together(views, count), _rows_needed(count)
    if rows < needed and not effort.refitting:
        raise InputError(
            f"The views have {counted(rows, 'row')} in common, and encoders of images need at "
            f"least {needed}. Give more images."
        )
    fitted = _encoded(views, list(ranks.values()), asked and count, None, effort, rng)
    if fitted is None:
        raise InputError("The images are too small to encode. Pass each as one row of a table.")
    return fitted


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
    leading = [view.leading(count) for view in directions]
    correlations = fit_canonical(views, leading, count, known=UNPENALISED).held_out.correlations()
    return not ((correlations.sum(axis=2) - 1) > _SHARED * (len(views) - 1)).all()


def fit_views(
    views: Sequence[View],
    asked: int | None,
    options: ViewOptions,
    effort: Effort,
    rng: np.random.Generator,
    trials: Sequence[Trials] | None = None,
    penalties: Penalties | None = None,
) -> FittedViews:
    """Linear maps, flows or encoders. A refit is told `effort.kind`, and any `penalties`."""
    names, is_linear = _names(views), "linear" in (options.mixing, effort.kind)
    if not is_linear and any(view.image for view in views):
        return _of_images(views, asked, effort, rng)
    directions = [
        checking.surveyed(view, name, effort.refitting)
        for view, name in zip(views, names, strict=True)
    ]
    ranks = {name: view.rank for name, view in zip(names, directions, strict=True)}
    wide = not all(view.white for view in directions)
    if wide and asked is None:
        asked = min(_USUAL_IF_WIDE, *ranks.values())
    count = checking.checked_count(asked, ranks, min(len(view.axes) for view in directions))
    rows = checking.check_together(views, count)
    checking.check_distinct(views, names)
    if not is_linear and not effort.refitting and (wide or rows < _rows_needed(count)):
        is_linear = True
        warn(
            f"The views have {counted(rows, 'row')} in common, and nonlinear mixing needs at "
            f"least {_rows_needed(count)}, and more rows than channels, so the mixing fitted is "
            "linear. Record more, or ask for linear mixing."
        )
    if is_linear:
        canonical = fit_canonical(views, directions, count, trials, penalties, not penalties)
        if penalties:  # a refit ends as the first fit did
            return _regularised(views, canonical, rng)
        if not canonical.needed_penalties:
            warn_if_short(rows, count)
        return _linear(views, canonical, effort, rng)

    choosing = not effort.refitting and options.unmix == "both"
    if effort.kind == "encoded" or (choosing and _needs_encoders(views, directions, asked, count)):
        fitted = _encoded(views, [*ranks.values()], asked, directions, effort, rng)
        if fitted:
            return fitted

    from headwater.separate._multiview.nonlinear import fit_nonlinear_views

    check_flow_size(rows, count)
    leading = [view.leading(count) for view in directions]
    canonical = fit_canonical(views, leading, count, known=UNPENALISED)
    turn = rotation(count, rng) if effort.refitting else _independent_turn(canonical, rng)
    entries = canonical.entries(turn)
    fit = fit_nonlinear_views(_stack(views, entries), options.objective, options.unmix, effort, rng)
    if fit is None:
        return _linear(views, fit_canonical(views, directions, count, trials), effort, rng)
    checking.warn_if_unshared(canonical.held_out.significance(), names)
    maps = ViewMaps([*entries], fit.params["flow"], fit.params["density"])
    return FittedViews(maps, "nonlinear", fit.gain, fit.steps)


def _with_encoded_view(
    maps: ViewMaps, response: View, new: View, rank: int, effort: Effort, rng: np.random.Generator
) -> ViewMaps:
    from headwater.separate._multiview import encoding

    training = encoding.EncoderTraining([new], rng, response)
    encoders = encoding.fit_encoders(training, maps.noise.shape[1], None, None, effort)[0]
    (entry,), noise = encoding.calibrated(training, encoders)
    if not entry.weights[1].any():
        raise InputError(
            "On held-out rows the new view shares no source with the others. Check that row i is "
            "the same moment in every view."
        )
    return maps.adding(
        encoding.with_decoder(entry, new, rank, effort, rng), linear.raw_noise(noise)
    )


def with_view(
    maps: ViewMaps,
    known: Sequence[View],
    new: View,
    regularised: bool,
    effort: Effort,
    rng: np.random.Generator,
) -> ViewMaps:
    """The same maps, and one more that is fitted to what the `known` views say of the sources."""
    count, anchor = maps.noise.shape[1], PooledViews.of(maps.stack(known), maps.noise)
    directions = None if maps.encoded else checking.surveyed(new, _NEW)
    rank = directions.rank if directions else _rank(new, _NEW)
    checking.checked_count(count, {_NEW: rank}, count)
    checking.check_width(len(known) + 1, count)
    heard = anchor.precision[0] > 0
    together = heard & new.present
    checking.check_overlap(_NEW, int(together.sum()), count)
    # Named apart, so that none of its columns is taken for one of the new view's channels.
    response = View(Observed(anchor.mean.T[heard], [f"\0{k}" for k in range(count)]), heard)
    if directions is None:
        return _with_encoded_view(maps, response, new, rank, effort, rng)

    checking.check_distinct([*known, new], [*_names(known), _NEW])
    directions = directions if maps.flows is None else directions.leading(count)
    canonical = fit_canonical([response, new], [Directions.of(response.values), directions], count)
    checking.warn_if_unshared(canonical.held_out.significance(), ["the known views", _NEW])
    anchor, values = anchor.take(together), new.values[heard[new.present]]
    centred = anchor.mean - anchor.mean.mean(axis=1, keepdims=True)
    turn = np.linalg.lstsq(canonical.fitted.values[1].T[together], centred.T)[0].T
    entry = canonical.entries(turn)[1]
    x = entry.apply(values).T
    if maps.flows is not None:
        from headwater.separate._multiview.nonlinear import with_nonlinear_view

        return maps.adding(entry, *with_nonlinear_view(maps, x, anchor, effort, rng))
    if regularised or canonical.overfit > OVERFIT:  # its fitted rows would understate its noise
        noise = maps.noise.mean(axis=0, keepdims=True)
        return maps.adding(entry.then(np.diag(np.hypot(1, noise[0]))), linear.raw_noise(noise))
    correlation = (centred * x).mean(axis=1) ** 2 / centred.var(axis=1)
    stack, mixture = ViewStack(x[None], np.ones((1, len(values)), bool)), maps.density["law"]
    best = linear.fit_linear_views(stack, correlation[None], mixture, anchor, effort.steps)
    return maps.adding(entry.then(best.unmixing[0]), best.density["noise"])

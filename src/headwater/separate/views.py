"""Read several views of the same rows: some may be missing, and trials may be averaged."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod

import numpy as np
import pandas as pd

from headwater.core.arrays import Array, Shape, autocorrelation, standardise
from headwater.core.errors import InputError, listing
from headwater.core.labels import check_same_rows, index_of
from headwater.core.stats.marginals import autocorrelation_time
from headwater.core.validation import Data, Observed, as_observed, unwrapped
from headwater.separate.images import check_features, image_layout

MAX_VIEWS = 512
FEWEST_ROWS_IF_WIDE = 100  # a view with fewer, and more channels, is more likely transposed
CHANCE = 4  # standard errors, which a correlation must exceed
LEAST_SHARING = 0.1  # a weaker correlation is of no use, however sure it is
_ROWS_FOR_AUTOCORRELATION = 20_000


@dataclass(frozen=True)
class View:
    name: str  # as messages refer to it
    observed: Observed  # of the rows that are present
    present: Array
    image: tuple[int, ...] = ()  # the shape of each, if the rows are flattened images
    source: Data = None  # what it was read from

    @property
    def values(self) -> Array:
        return self.observed.values

    @property
    def shape(self) -> Shape:
        return self.image or self.values.shape[1:]

    @cached_property
    def _places(self) -> Array:
        return np.maximum(np.cumsum(self.present) - 1, 0)

    def at(self, rows: Array) -> Array:
        """The values in these of all the rows. Where it is missing, a neighbour stands in."""
        return self.values[self._places[rows]]

    def spread(self, values: Array, fill: float = np.nan) -> Array:
        """`values`, one for each row that is present, among all the rows."""
        whole = np.full((len(self.present), *values.shape[1:]), fill, np.result_type(values, "f4"))
        whole[self.present] = values
        return whole


def read_view(source: Data, name: str, channels: Sequence[str] | None = None) -> View:
    """A row that is NaN throughout, or in a BAD span, is missing."""
    data = source if hasattr(source, "columns") else unwrapped(source)
    image = data.shape[1:] if isinstance(data, np.ndarray) and data.ndim > 2 else ()
    blank: Array | np.bool_ = np.False_
    try:
        if image:
            image_layout(image)
            check_features(prod(image))
            data = data.reshape(len(data), prod(image))
        if isinstance(data, np.ndarray | pd.DataFrame) and data.ndim == 2:
            blank = np.asarray(pd.isna(data)).all(axis=1)
        if blank.any():
            # Filled rather than dropped, so that a message about another row gives its own number.
            data = data.copy()
            data[blank] = 0
        observed = as_observed(data, channels)
    except InputError as error:
        hint = " A view is missing from a row only if all its channels are."
        raise InputError(f"In {name}: {error}{hint if 'NaN' in str(error) else ''}") from None
    usable = np.ones(len(observed.values), bool) if observed.usable is None else observed.usable
    present = usable & ~blank
    values = observed.values if present.all() else observed.values[present]
    return View(name, Observed(values, observed.names), present, image, source)


@dataclass(frozen=True)
class ViewStack:
    """Views with one number of columns, which are 0 in the rows that a view is missing from."""

    values: Array  # (views, d, rows)
    present: Array  # (views, rows)
    sees: Array | None = None  # (views, d): whether each has each component, unless all have all

    def take(self, rows: Array) -> "ViewStack":
        return ViewStack(self.values[..., rows], self.present[:, rows], self.sees)

    def occupied(self) -> "ViewStack":
        """The rows that have any view."""
        return self.take(np.flatnonzero(self.present.any(axis=0)))

    def of_components(self, chosen: Array) -> "ViewStack":
        return ViewStack(self.values[:, chosen], self.present, self.seen[:, chosen])

    def moments(self) -> tuple[Array, Array]:
        """The means and the standard deviations, (views, d), over the rows that are present."""
        count = np.maximum(self.present.sum(axis=1), 1)[:, None]
        mean = self.values.sum(axis=2) / count
        squares = ((self.values - mean[..., None]) ** 2 * self.present[:, None]).sum(axis=2)
        return mean, np.maximum(np.sqrt(squares / count), 1e-12)

    @property
    def seen(self) -> Array:
        return np.ones(self.values.shape[:2], bool) if self.sees is None else self.sees

    @property
    def overlap(self) -> Array:
        """(views, views): in how many rows both are present."""
        return self.present.astype(np.float64) @ self.present.T

    def correlations(self) -> Array:
        """(d, views, views): each component's, over the rows in which both views are present."""
        present = self.present.astype(np.float64)
        centred = ((self.values - self.moments()[0][..., None]) * present[:, None]).swapaxes(0, 1)
        squares = centred**2 @ present.T
        scale = np.sqrt(squares * squares.mT)
        return centred @ centred.mT / np.maximum(scale, 1e-300)

    def sharing(self) -> Array:
        """Each component's mean correlation between two views that have it."""
        pairs = self.pairs()
        return (self.correlations() * pairs).sum(axis=(1, 2)) / pairs.sum(axis=(1, 2)).clip(1)

    def pairs(self) -> Array:
        """(d, views, views): whether two different views overlap, and both have the component."""
        sees = self.seen.T[:, None]
        return sees & sees.mT & (self.overlap > 2) & ~np.eye(len(self.present), dtype=bool)

    def shared_by(self) -> Array:
        """(views, d): whether each view's component agrees with another's, beyond chance."""
        return self.least_sharing() < (self.correlations() * self.pairs()).max(axis=2).T

    def least_sharing(self) -> Array:
        """For each component, the correlation between two views that counts as sharing it."""
        return np.maximum(CHANCE / np.sqrt(self.effective_rows()), LEAST_SHARING)

    def effective_rows(self) -> Array:
        """For each component, how many independent rows would give as steady a correlation."""
        seen = self.values[:, :, :_ROWS_FOR_AUTOCORRELATION]
        lagged = np.mean([autocorrelation(view.T) for view in seen], axis=0)
        return self.present.sum(axis=1).mean() / autocorrelation_time(lagged**2)

    def with_others(self) -> Array:
        """(views, d): each view's mean correlation with the others."""
        return (self.correlations() * self.pairs()).sum(axis=2).T / (len(self.present) - 1)

    def significance(self) -> Array:
        """For each view, the best of its correlations `with_others`, in standard errors."""
        pairs_of_rows = (len(self.present) - 1) * self.effective_rows()
        return (self.with_others() * np.sqrt(pairs_of_rows)).max(axis=1)


@dataclass(frozen=True)
class PooledViews:
    """What some views say of the sources: their weighted mean and its precision, (d, rows)."""

    mean: Array
    precision: Array

    @classmethod
    def of(cls, stack: ViewStack, noise: Array) -> "PooledViews":
        precision = noise.T**-2.0 @ stack.present
        total = np.einsum("vd,vdn->dn", noise**-2.0, stack.values)
        return cls(total / np.where(precision > 0, precision, np.nan), precision)


_DIRECTIONS = 16  # principal ones, in which single trials are compared
_SHIFTS = 16  # of the trials against each other, which show what chance gives
_EVOKED = 1.05  # an average's variance, over what its noise alone would give


def _is(view: View, kind: str) -> bool:
    """Whether it was read from this kind of MNE object."""
    mne = sys.modules.get("mne")
    return mne is not None and isinstance(view.source, getattr(mne, kind))


def _events(view: View) -> list[str]:
    """Each trial's condition, by name, since subjects' codes may differ."""
    names = {code: name for name, code in view.source.event_id.items()}
    return [names[code] for code in view.source.events[:, 2]]


@dataclass(frozen=True)
class Trials:
    """For each condition, (trials, times, channels)."""

    conditions: list[Array]

    @classmethod
    def of(cls, view: View, rows: Array) -> "Trials":
        """From `rows`, one for each of a view that was read from `Epochs`."""
        events = np.array(_events(view))
        trials = rows.reshape(len(events), -1, rows.shape[1])
        return cls([trials[events == name] for name in np.unique(events)])

    @property
    def fewest(self) -> int:
        return min(map(len, self.conditions))

    def fold(self, k: int, folds: int, inside: bool) -> "Trials":
        picks = [(np.arange(len(trials)) % folds == k) == inside for trials in self.conditions]
        return Trials([trials[rows] for trials, rows in zip(self.conditions, picks, strict=True)])

    def average(self) -> Array:
        return np.vstack([trials.mean(axis=0) for trials in self.conditions])

    def noise(self) -> Array:
        """The covariance of the average's error, over time."""
        total = 0.0
        for trials in self.conditions:
            left = trials - trials.mean(axis=0)
            left = (left - left.mean(axis=1, keepdims=True)).reshape(-1, trials.shape[2])
            total = total + left.T @ left / len(left) / max(len(trials) - 1, 1)
        return np.asarray(total / len(self.conditions))


def _check_times(views: Sequence[View]) -> None:
    timed = [view for view in views if _is(view, "BaseEpochs") or _is(view, "Evoked")]
    for first, second in pairwise(timed):
        known = first.source.times
        times = second.source.times
        if len(times) != len(known) or not np.allclose(times, known, atol=1e-6):
            raise InputError(
                f"{second.name.capitalize()} has {len(times)} samples from {times[0]:g} to "
                f"{times[-1]:g} s, and {first.name} has {len(known)} from {known[0]:g} to "
                f"{known[-1]:g} s. Crop and resample them alike."
            )


def _are_repeats(views: Sequence[View]) -> bool:
    """Whether trials repeat a response, and the views agree no better on the very same trial."""
    each = []
    ratios = []
    for view in views:
        trials = Trials.of(view, view.values)
        ratios.append(trials.average().var(axis=0).sum() / (np.trace(trials.noise()) + 1e-300))
        centred = view.values - view.values.mean(axis=0)
        axes = np.linalg.eigh(centred.T @ centred)[1][:, -_DIRECTIONS:]
        each.append(Trials.of(view, standardise(centred @ axes)).conditions)

    def agreement(shift: int) -> float:
        return sum(
            float((np.tensordot(a, np.roll(b, shift, axis=0), ([0, 1], [0, 1])) ** 2).sum())
            for first, second in pairwise(each)
            for a, b in zip(first, second, strict=True)
        )

    chance = [agreement(shift) for shift in range(1, min(_SHIFTS, *map(len, each[0])))]
    margin = CHANCE * np.std(chance) if len(chance) > 4 else 0.3 * np.mean(chance)
    return bool(np.mean(ratios) > _EVOKED and agreement(0) < np.mean(chance) + margin)


def _pair_up(views: Sequence[View], fitting: bool) -> bool:
    """Whether rows can be paired one by one; and if `fitting`, whether that adds to averages."""
    if len({len(view.present) for view in views}) > 1:
        return False
    if not fitting or not all(_is(view, "BaseEpochs") for view in views):
        return True
    first, *others = map(_events, views)
    if min(map(first.count, set(first))) == 1:  # some condition has nothing to average
        return True
    return all(events == first for events in others) and not _are_repeats(views)


def in_step(views: list[View], fitting: bool = False) -> tuple[list[View], list[Trials]]:
    """The views with row i the same moment in all. For that, `Epochs` may be averaged.

    Their trials come back too if every view has been averaged.
    """
    _check_times(views)
    trials = {}
    if not _pair_up(views, fitting):
        epoched = [view for view in views if _is(view, "BaseEpochs")]
        for first, second in pairwise(epoched):
            known, names = (sorted(set(_events(view))) for view in (first, second))
            if names != known:
                raise InputError(
                    f"{second.name.capitalize()} has trials of {listing(map(repr, names))}, and "
                    f"another of {listing(map(repr, known))}. Give each the same conditions."
                )
        trials = {view.name: Trials.of(view, view.values) for view in epoched}
    views = [
        read_view(Observed(trials[view.name].average(), view.observed.names), view.name)
        if view.name in trials
        else view
        for view in views
    ]
    lengths = [len(view.present) for view in views]
    if len(set(lengths)) > 1:
        raise InputError(
            f"The views have {listing(f'{n:,}' for n in lengths)} rows, but row i must be the same "
            "moment in all of them. Trim them, or fill the rows that a view lacks with NaN."
        )
    check_same_rows([(view.name, index_of(view.source, ["string"])) for view in views])
    return views, list(trials.values()) if len(trials) == len(views) else []


def as_list(views: Data) -> list[Data]:
    if not isinstance(views, list | tuple) and getattr(views, "ndim", 0) != 3:
        raise InputError(
            f"The views were given as one {type(views).__name__}. Pass a list of two or more "
            "tables, such as [X1, X2]; for a single view use hw.ICA or hw.IMA."
        )
    return list(views)

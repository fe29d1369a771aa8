"""Read views for a model: subjects' trials as one average each, and new views to match the old."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

import numpy as np

from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError, counted, listing
from headwater.core.validation import Data, Observed
from headwater.separate.contract import State
from headwater.separate.views import CHANCE, MAX_VIEWS, View, as_list, check_simultaneous, read_view

_DIRECTIONS = 16  # principal ones, in which single trials are compared
_SHIFTS = 16  # of the trials against each other, which show what chance gives
_EVOKED = 1.05  # an average's variance, over what its noise alone would give


def _is(data: Data, kind: str) -> bool:
    mne = sys.modules.get("mne")
    return mne is not None and isinstance(data, getattr(mne, kind))


@dataclass(frozen=True)
class Trials:
    """For each condition, (trials, times, channels)."""

    conditions: list[Array]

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


def _check_times(given: Sequence[Data]) -> None:
    timed = [(k, x.times) for k, x in enumerate(given) if _is(x, "BaseEpochs") or _is(x, "Evoked")]
    for k, times in timed[1:]:
        first, known = timed[0]
        if len(times) != len(known) or not np.allclose(times, known, atol=1e-6):
            raise InputError(
                f"View {k} has {len(times)} samples from {times[0]:g} to {times[-1]:g} s, and view "
                f"{first} has {len(known)} from {known[0]:g} to {known[-1]:g} s. Crop and resample "
                "them alike."
            )


def _events(epochs: Data) -> Array:
    """Each trial's condition, by name, since subjects' codes may differ."""
    names = {code: name for name, code in epochs.event_id.items()}
    return np.array([names[code] for code in epochs.events[:, 2]])


def _by_condition(view: View, events: Array) -> list[Array]:
    trials = view.values.reshape(len(events), -1, view.values.shape[1])
    return [trials[events == name] for name in np.unique(events)]


def _are_repeats(views: Sequence[View], events: Array) -> bool:
    """Whether trials repeat a response, and the views agree no better on the very same trial."""
    each, ratios = [], []
    for view in views:
        trials, centred = (
            Trials(_by_condition(view, events)),
            view.values - view.values.mean(axis=0),
        )
        ratios.append(trials.average().var(axis=0).sum() / (np.trace(trials.noise()) + 1e-300))
        axes = np.linalg.eigh(centred.T @ centred)[1][:, -_DIRECTIONS:]
        white = Observed(standardise(centred @ axes), None)
        each.append(_by_condition(replace(view, observed=white), events))

    def agreement(shift: int) -> float:
        return sum(
            float((np.tensordot(a, np.roll(b, shift, axis=0), ([0, 1], [0, 1])) ** 2).sum())
            for first, second in pairwise(each)
            for a, b in zip(first, second, strict=True)
        )

    chance = [agreement(shift) for shift in range(1, min(_SHIFTS, *map(len, each[0])))]
    margin = CHANCE * np.std(chance) if len(chance) > 4 else 0.3 * np.mean(chance)
    return bool(np.mean(ratios) > _EVOKED and agreement(0) < np.mean(chance) + margin)


def as_responses(
    given: Sequence[Data], views: Sequence[View | None], fitting: bool
) -> tuple[list[View | None], list[Trials] | None]:
    """Average the `Epochs` among the views, unless their trials can be paired one by one.

    When `fitting`, trials are paired only if that adds to what the averages share. The trials come
    back too if every view has been averaged.
    """
    _check_times(given)
    events = {k: _events(x) for k, x in enumerate(given) if _is(x, "BaseEpochs")}
    if not events:
        return list(views), None
    read, first = [view for view in views if view is not None], next(iter(events.values()))
    paired = len({len(view.present) for view in read}) == 1
    if paired and fitting and len(events) == len(views) and len(first) > 1:
        alike = all(np.array_equal(labels, first) for labels in events.values())
        repeats = np.unique(first, return_counts=True)[1].min() > 1
        paired = not repeats or (alike and not _are_repeats(read, first))
    if paired:
        return list(views), None
    averaged, trials = list(views), []
    for k, labels in events.items():
        if set(labels) != set(first):
            raise InputError(
                f"View {k} has trials of {listing(map(repr, map(str, np.unique(labels))))}, and "
                f"another of {listing(map(repr, map(str, np.unique(first))))}. Give each the same "
                "conditions."
            )
        view = views[k]
        assert view is not None
        trials.append(Trials(_by_condition(view, labels)))
        averaged[k] = read_view(Observed(trials[-1].average(), view.observed.names), f"view {k}")
    return averaged, trials if len(trials) == len(views) else None


@dataclass(frozen=True)
class ViewLayout:
    shapes: tuple[tuple[int, ...], ...] = ()  # of one sample of each view
    names: tuple[list[str] | None, ...] = ()

    @property
    def widths(self) -> list[int]:
        return [prod(shape) for shape in self.shapes]

    def adding(self, view: View) -> "ViewLayout":
        return ViewLayout((*self.shapes, view.shape), (*self.names, view.observed.names))

    def one(self, data: Data, k: int) -> View:
        view, width = read_view(data, f"view {k}", self.names[k]), self.widths[k]
        names, fitted = view.observed.names, self.names[k]
        if view.image and view.image != self.shapes[k]:
            raise InputError(
                f"Each sample of view {k} has shape {view.image}, and it was fitted with "
                f"{self.shapes[k]}. Pass samples of that shape."
            )
        if view.values.shape[1] != width:
            raise InputError(
                f"View {k} has {counted(view.values.shape[1], 'channel')}, and was fitted with "
                f"{width}. Pass the fitted channels, and the views in the fitted order."
            )
        if names and fitted and names != fitted:
            raise InputError(
                f"View {k} has the columns {listing(map(repr, names))}, and was fitted with "
                f"{listing(map(repr, fitted))}. Pass those, in that order."
            )
        return view

    def entries(self, views: Data) -> list[Data]:
        given = as_list(views)
        if len(given) != len(self.shapes) or all(data is None for data in given):
            raise InputError(
                f"The model has {len(self.shapes)} views, and was given {len(given)}, of which "
                f"{sum(data is None for data in given)} are None. Pass one entry a view: None "
                "for any that is absent, but not for all."
            )
        return given

    def every(self, views: Data) -> list[View]:
        """One that is None is missing from every row."""
        given = self.entries(views)
        read = [None if data is None else self.one(data, k) for k, data in enumerate(given)]
        read = as_responses(given, read, fitting=False)[0]
        there = [view for view in read if view]
        check_simultaneous(there)
        nowhere = np.zeros_like(there[0].present)
        return [
            view or View(Observed(np.empty((0, width)), None), nowhere)
            for view, width in zip(read, self.widths, strict=True)
        ]

    def parts(self, run: Array) -> list[Array]:
        """From the views side by side."""
        parts = np.split(run, np.cumsum(self.widths)[:-1], axis=1)
        return [self.shaped(part, k) for k, part in enumerate(parts)]

    def shaped(self, rows: Array, k: int) -> Array:
        return rows.reshape(len(rows), *self.shapes[k])

    def values(self) -> dict[str, object]:
        images = [shape if len(shape) > 1 else () for shape in self.shapes]
        return {"_widths": self.widths, "_names": self.names, "_images": images}

    @classmethod
    def read(cls, state: State, d: int) -> "ViewLayout":
        widths, names = state.value("_widths", list), state.value("_names", list)
        images = state.value("_images", list)
        shapes = [tuple(image or [width]) for image, width in zip(images, widths, strict=False)]
        layout = cls(tuple(shapes), tuple(names))
        valid = all(type(size) is int and size > 0 for shape in shapes for size in shape)
        valid = valid and 2 <= len(widths) == len(names) <= MAX_VIEWS and layout.widths == widths
        if not (valid and all(1 <= d <= width for width in widths)):
            raise InputError(f"it claims {d} components in {len(widths)} views")
        return layout

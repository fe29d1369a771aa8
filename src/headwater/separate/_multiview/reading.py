"""Read views for a model: their rows in step, and subjects' trials as one average each."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError, listing
from headwater.core.labels import check_same_rows, index_of
from headwater.core.validation import Data, Observed
from headwater.separate.views import CHANCE, View, read_view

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

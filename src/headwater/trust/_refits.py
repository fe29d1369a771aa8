"""Refits on disjoint halves of the data, and what they say of the model's components.

Refits that share rows share their noise, and then agree even on Gaussian sources. So each split
deals the rows into two halves with no row in common. It deals whole groups, or else long blocks,
so that rows which resemble each other stay together.

Refits are compared on all the rows. But there a direction that is loud in one group dominates any
component that holds some of it, even in a refit that never saw that group. So with groups, each
refit must also agree with the model on the rows of its own half.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator, default_rng
from scipy.optimize import linear_sum_assignment

from headwater.core.arrays import Array, autocorrelation, cross_correlation
from headwater.core.errors import InputError, silenced
from headwater.core.parallel import fan_out
from headwater.core.stats.whitening import whitener
from headwater.core.validation import Observed, as_observed
from headwater.separate.runs import stretches
from headwater.trust._case import BLOCKS, AuditCase, sources_for_comparison

Splits = int | Literal["full"] | None

_MOST_ROWS_A_HALF = 250_000
_MOST_SECONDS_A_HALF = 40  # of sound
_WORK = 4 * 10**6  # splits times rows times channels squared: a few tenths of a second
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread the splits' cuts evenly, however many there are
_FADED = 0.2  # the autocorrelation at which rows no longer count as alike


@dataclass(frozen=True)
class Refits:
    """For each split, the correlations among the model's, one half's and the other's sources."""

    joint: Array  # (splits, 3 d, 3 d)
    sharing: Array | None  # between views, on rows that a refit did not see
    # With groups, how well the worse half agrees with the model on its own rows. Otherwise 1.
    confirmation: Array | float

    @property
    def count(self) -> int:
        return self.joint.shape[1] // 3

    def _pairs(self, members: Array) -> list[tuple[Array, Array]]:
        """Where `joint` has half against half, and the model against each half."""
        first = members + self.count
        second = members + 2 * self.count
        return [(first, second), (members, first), (members, second)]

    @cached_property
    def agreements(self) -> Array:
        """(3, splits, d): each component's correlations, for the three `_pairs`."""
        return np.abs([self.joint[:, a, b] for a, b in self._pairs(np.arange(self.count))])

    @property
    def stability(self) -> Array:
        return _stability(self.agreements)

    def stability_of(self, members: Array) -> float:
        """The stability of the span of several components, in its weakest direction."""
        least = []
        for a, b in self._pairs(members):
            left, right = (whitener(self.joint[:, side][:, :, side]) for side in (a, b))
            canonical = left.mT @ self.joint[:, a][:, :, b] @ right
            least.append(np.linalg.svdvals(canonical)[:, -1])
        return float(_stability(np.array(least)))

    @cached_property
    def leakage(self) -> Array:
        """[i, j]: the mean share of a refit's component i that is the model's component j."""
        d = self.count
        # Weights rather than correlations, in case the model's own sources are correlated.
        weights = self.joint[:, d:, :d] @ np.linalg.pinv(self.joint[0, :d, :d], hermitian=True)
        shares = weights**2 / np.maximum((weights**2).sum(axis=2, keepdims=True), 1.0)
        return shares.reshape(-1, d, d).mean(axis=0) * (1 - np.eye(d))


def _stability(agreements: Array) -> Array:
    """The expected correlation with what unlimited data would give.

    Each half has twice the model's squared error, so the halves differ by four times that error,
    and the tangent of the angle between them is halved. That is right only where errors shrink
    with more rows, so the score never exceeds the halves' plain agreement with the model.
    """
    between = agreements[0]
    with_model = agreements[1:].mean(axis=0)
    return np.minimum(2 * between / np.sqrt(1 + 3 * between**2), with_model).mean(axis=0).clip(0, 1)


def half_of_blocks(rows: int, blocks: int, most: int, split: int, half: int, seed: int) -> Array:
    """One half's rows, at most so many: one of each two neighbouring blocks.

    Each split cuts its blocks at other places.
    """
    firsts = default_rng(seed).integers(2, size=blocks // 2)
    chosen = np.arange(0, blocks, 2) + (firsts ^ half)
    starts = chosen * rows // blocks + int(split * _GOLDEN % 1 * rows / blocks)
    return np.sort((starts[:, None] + np.arange(min(rows, 2 * most) // blocks)) % rows, axis=None)


def half_of_groups(groups: Array, most: int, half: int, seed: int) -> Array:
    """One half's rows, at most so many. Each split pairs the groups anew."""
    order = default_rng(seed).permutation(groups.max() + 1)
    rows = np.flatnonzero(order[groups] % 2 == half)
    return rows[stretches(len(rows), most, BLOCKS)]


def _block_count(case: AuditCase) -> int:
    """Enough blocks that both halves see every part of a recording, where they can still be long.

    Each must outlast the model's lags and the sources' autocorrelation many times over. Rows that
    are not in time order may come in documents of any length, so they are cut only in two.
    """
    if not case.in_time:
        return 2
    strongest = case.in_order(20_000).sources[:, :8]
    alike = int(np.argmax(autocorrelation(strongest).mean(axis=1) < _FADED))
    shortest = max(4 * max((1, case.assumed.context, *case.assumed.lags)), 30 * alike)
    return 2 * int(np.clip(case.rows // shortest, 1, BLOCKS // 2))


def _split_count(case: AuditCase, splits: Splits) -> int:
    """Small data get more, since their splits are noisy and cheap."""
    rows, channels = case.data.values.shape
    if case.assumed.trained or case.assumed.rate or case.views is not None:
        usual = 2
        full = 4
    else:
        affordable = _WORK // (rows * channels**2)
        usual = np.clip(affordable, 2, 8)
        full = np.clip(affordable, 8, 32)
    return full if splits == "full" else splits or usual


class _Task(NamedTuple):
    rows: Array
    auxiliary: pd.DataFrame | None
    seed: int


def _tasks(case: AuditCase, splits: int, rng: Generator) -> Iterator[_Task]:
    """The two halves of each split in turn."""
    most = max(_MOST_ROWS_A_HALF, round(_MOST_SECONDS_A_HALF * case.assumed.rate))
    blocks = _block_count(case)
    order = np.arange(case.rows)
    if case.auxiliary is not None and not case.assumed.independent:
        # Each half needs its share of every condition.
        labels = case.auxiliary.iloc[:, 0].to_numpy()
        order = np.argsort(pd.Series(order).groupby(labels).rank(pct=True).to_numpy())
    for split, seed in enumerate(rng.integers(2**30, size=splits).tolist()):
        for half in (0, 1):
            if case.groups is None:
                rows = np.sort(order[half_of_blocks(case.rows, blocks, most, split, half, seed)])
            else:
                rows = half_of_groups(case.groups, most, half, seed)
            auxiliary = None if case.auxiliary is None else case.auxiliary.iloc[rows]
            yield _Task(rows, auxiliary, seed + half)


def _agreement_within(case: AuditCase, task: _Task, sources: Array, matched: Array) -> Array:
    """Each source's correlation with its match in a refit, in the groups of that refit's half."""
    assert case.groups is not None
    inside = np.isin(case.groups[case.picks], case.groups[task.rows])
    if case.views is not None:
        inside = inside.repeat(case.views.present.sum(axis=0))
    if not inside.any():
        return np.zeros(sources.shape[1])
    return np.abs(cross_correlation(sources[inside], matched[inside]).diagonal())


def refit(case: AuditCase, splits: Splits, rng: Generator) -> Refits:
    """Refit the model on both halves of each split, and match the refits' sources to its own."""
    model = case.model
    compared = case.compared
    picks = case.picks
    by_rank = case.nonlinear
    sources = sources_for_comparison(model, compared, True) if by_rank else case.sources
    of_views = case.views is not None

    def load(task: _Task) -> object:
        """Sharded rows go straight from worker to worker."""
        values = case.data.values
        return values.lazily(task.rows) if hasattr(values, "lazily") else case.data.take(task.rows)

    def fit(task: _Task, half: Observed | Array) -> tuple[Array, Array]:
        """The refit's sources and their sharing, with zeros for a component that it lacks.

        This may be sent to another machine, so it must not refer to `case` and all its rows.
        """
        matched = np.zeros_like(sources)
        sharing = np.zeros(sources.shape[1])
        # A half that is silent throughout, or lacks a view, is refused, and so finds nothing.
        with silenced(), suppress(InputError):
            fitted: Any = model.refit(as_observed(half), task.auxiliary, task.seed)
            refitted = sources_for_comparison(fitted, compared, by_rank)
            ours, theirs = linear_sum_assignment(-((sources.T @ refitted) ** 2))
            matched[:, ours] = refitted[:, theirs]
            if of_views:
                unseen = fitted.by_view(compared.values).take(~np.isin(picks, task.rows))
                sharing[ours] = unseen.sharing()[theirs]
        return matched, sharing

    tasks = list(_tasks(case, _split_count(case, splits), rng))
    halves, sharings = zip(*fan_out(fit, tasks, "Auditing", load), strict=True)
    triples = (np.hstack([sources, *halves[k : k + 2]]) for k in range(0, len(halves), 2))
    joint = np.array([triple.T @ triple for triple in triples]) / len(sources)
    confirmation = 1.0
    if case.groups is not None:
        each = [_agreement_within(case, task, sources, halves[k]) for k, task in enumerate(tasks)]
        confirmation = np.minimum(each[::2], each[1::2]).mean(axis=0)
    return Refits(joint, np.mean(sharings, axis=0) if of_views else None, confirmation)

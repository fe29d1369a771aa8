"""The audit's second step: refits on disjoint halves of the data, until more would change nothing.

Refits that share rows share their noise, and then agree even on Gaussian sources. So each split
deals the rows into two halves with no row in common, in long blocks so that neighbouring samples
of a time series stay together, and alternately so that both halves see every part of it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from headwater.core.arrays import Array, autocorrelation, mapping_of, standardise
from headwater.core.cluster import share
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, silenced
from headwater.core.parallel import (
    cluster_in_use,
    fan_out,
    serially,
    tasks_send_themselves,
)
from headwater.core.shards import on_worker
from headwater.core.stats.marginals import ranked
from headwater.core.validation import Observed
from headwater.separate.runs import stretches
from headwater.trust._stability import Refits
from headwater.trust._subject import BLOCKS, Subject, active_sources, pooled

_MOST_ROWS_A_HALF, _MOST_SECONDS_A_HALF = 250_000, 40
# Of a longer memory map, a cluster gets only each refit's half, which then moves fewer bytes.
_MOST_ROWS_SENT_WHOLE = 2_000_000
_ACTIVE_VARIANCE = 0.1


class Found(NamedTuple):
    sources: Array  # on the rows being compared
    sharing: Array | None = None


def halves(
    rows: int, rng: np.random.Generator, count: int = BLOCKS, most: int = _MOST_ROWS_A_HALF
) -> tuple[Array, Array]:
    """Two disjoint sets of rows: of each pair of neighbouring blocks, one goes to either."""
    edges = np.linspace(0, rows, count + 1).astype(int)
    lengths = np.minimum(np.diff(edges), 2 * most // count)
    offset = rng.integers(rows)
    blocks = [(offset + edges[k] + np.arange(lengths[k])) % rows for k in range(count)]
    first = 2 * np.arange(count // 2) + rng.integers(2, size=count // 2)
    a, b = (np.sort(np.concatenate([blocks[k] for k in side])) for side in (first, first ^ 1))
    return a, b


def _matched(sources: Array, found: Found) -> Found:
    """`found` in the order of `sources`; a component that the refit lacks is a column of zeros."""
    standard = standardise(found.sources)
    ours, theirs = linear_sum_assignment(-((sources.T @ standard) ** 2))
    matched, sharing = np.zeros_like(sources), np.zeros(sources.shape[1])
    matched[:, ours] = standard[:, theirs]
    if found.sharing is None:
        return Found(matched)
    sharing[ours] = found.sharing[theirs]
    return Found(matched, sharing)


@dataclass(frozen=True)
class _Refitter:
    """All that a worker needs, besides the rows."""

    model: Any
    by_rank: bool
    of_views: bool

    def __call__(
        self, half: Observed, side: Any, seed: int, compared: Observed, unseen: Any
    ) -> Found | None:
        try:
            with silenced():
                fitted = self.model.refit(half, side, seed)
        except InputError:  # this half is silent throughout, or lacks a view, so it finds nothing
            return None
        if self.of_views:
            stack = fitted.by_view(compared.values)
            return Found(pooled(stack, self.by_rank), stack.take(unseen).sharing())
        found = active_sources(fitted, compared)
        return Found(ranked(found) if self.by_rank else found)


# How a refit reaches its rows: (rows, what to call on them and the compared ones) to its result.
_Route = Callable[[Array, Callable[..., Found | None]], Found | None]


def _here(data: Observed, compared: Observed, rows: Array, fit: Any) -> Found | None:
    return fit(data.take(rows), compared=compared)


def _from_shards(table: Any, compared: Any, rows: Array, fit: Any) -> Found | None:
    """The half, which is bounded, goes from the shards to one worker and is fitted there."""
    return on_worker(
        lambda half, at: fit(Observed(half, None), compared=Observed(at, None)),
        table.lazily(rows),
        compared,
    )


def _from_a_map(client: Any, data: Observed, compared: Observed, rows: Array, fit: Any) -> Any:
    """The half is read here, and fitted on a worker."""
    task = partial(fit, data.take(rows), compared=compared)
    return client.submit(serially, share(client, task), pure=False).result()


def _route(subject: Subject) -> tuple[_Route, bool]:
    """With it comes whether each refit sends itself to a worker."""
    values: Any = subject.data.values
    if hasattr(values, "lazily"):
        return partial(_from_shards, values, values.lazily(subject.picks).persist()), True
    long_map = subject.rows > _MOST_ROWS_SENT_WHOLE and mapping_of(values) is not None
    if long_map and (client := cluster_in_use()) is not None:
        return partial(_from_a_map, client, subject.data, subject.compared), True
    return partial(_here, subject.data, subject.compared), False


def _blocks(subject: Subject) -> int:
    """Few enough that each outlasts the model's lags and, of views, the sources' memory."""
    if subject.views is None:
        reach = max((1, subject.assumed.context, *subject.assumed.lags))
        return 2 * int(np.clip(subject.rows // (4 * reach), 1, BLOCKS // 2))
    response = np.nan_to_num(subject.model.unmixed(subject.data.values[:20_000]))
    reach = max(int(np.argmax(autocorrelation(response).mean(axis=1) < 0.2)), 1)
    return 2 * int(np.clip(subject.rows // (60 * reach), 1, BLOCKS // 2))


def _most_splits(subject: Subject) -> int:
    """Small data get more, since their splits are noisy and cheap."""
    if subject.assumed.trained or subject.assumed.rate or subject.views is not None:
        return 4
    rows, channels = subject.data.values.shape
    return int(np.clip(10**7 // (rows * channels**2), 8, 32))


def _split_range(subject: Subject, undecided: Array) -> tuple[int, int]:
    """The fewest and the most splits. Where they are cheap, groups get all of them."""
    if subject.assumed.trained or subject.assumed.rate:
        return 2, 2
    most = _most_splits(subject)
    if most > 8:
        return 2 if undecided.all() else most, most
    rows, channels = subject.data.values.shape
    return 2, int(np.clip(5 * 10**7 // (rows * channels**2), 3, most))


def _unsettled(refits: Refits, criteria: Criteria) -> Array:
    """For each component, whether further splits could plausibly change its verdict."""
    leakages = refits.leakages()
    worst = leakages[:, np.arange(refits.count), leakages.mean(axis=0).argmax(axis=1)]
    errors = np.stack([1 - refits.stabilities(), worst])
    mean, limits = errors.mean(axis=1), np.array([[1 - criteria.stability], [criteria.leakage]])
    # A few splits can understate their own spread, but a squared error's is about its mean.
    margin = 2 * np.maximum(errors.std(axis=1, ddof=1), mean) / np.sqrt(len(worst))
    failing = (errors.min(axis=1) > limits) | (mean - margin > limits)
    return ~(failing.any(axis=0) | (mean + margin < limits).all(axis=0))


def _persistence(sources: Array, half: int, found: Found | None) -> Array:
    """Each component's correlation with a refit on the earlier or the later rows, on those rows.

    If the mixing changes, interleaved halves both find the same compromise, and these do not.
    Components that are silent there pass, as do all if that half cannot be fitted.
    """
    correlation = np.ones(sources.shape[1])
    if found is not None:
        ours, theirs = (np.array_split(x, 2)[half] for x in (sources, found.sources))
        active = ours.var(axis=0) > _ACTIVE_VARIANCE
        ours = standardise(ours)[:, active]
        correlation[active] = np.abs((ours * _matched(ours, Found(theirs)).sources).mean(axis=0))
    return correlation


def refit(
    subject: Subject,
    undecided: Array,
    splits: int | Literal["full"] | None,
    criteria: Criteria,
    rng: np.random.Generator,
) -> Refits:
    """Refit the halves of `splits` splits, or of as many as the `undecided` components need."""
    sources, side, picks = subject.sources, subject.side, subject.picks
    if subject.nonlinear:
        sources = ranked(sources) if subject.views is None else pooled(subject.views, True)
    refitter = _Refitter(subject.model, subject.nonlinear, subject.views is not None)
    (route, sending), blocks, count = _route(subject), _blocks(subject), subject.rows
    longest = max(_MOST_ROWS_A_HALF, round(_MOST_SECONDS_A_HALF * subject.assumed.rate))

    def fit(rows: Array, seed: int) -> Found | None:
        own = None if side is None else side.iloc[rows]
        unseen = ~np.isin(picks, rows) if refitter.of_views else None
        return route(rows, partial(refitter, side=own, seed=seed, unseen=unseen))

    def task(entry: tuple[int, int, bool]) -> Found | Array:
        seed, half, over_time = entry
        if over_time:
            start, stop = (0, -(-count // 2), count)[half : half + 2]
            rows = start + stretches(stop - start, longest)
            return _persistence(sources, half, fit(rows, seed + half))
        dealer = np.random.default_rng(seed)
        if subject.groups is None:
            rows = halves(count, dealer, blocks, longest)[half]
        else:
            sides = dealer.permutation(subject.groups.max() + 1) % 2
            rows = np.flatnonzero(sides[subject.groups] == half)
        found = fit(rows, seed + half)
        return Found(np.zeros_like(sources)) if found is None else _matched(sources, found)

    def run(seeds: int, over_time: bool = False) -> list[Any]:
        drawn = rng.integers(2**30, size=seeds).tolist()
        with tasks_send_themselves() if sending else nullcontext():
            return fan_out(task, [(s, h, over_time) for s in drawn for h in (0, 1)], "Auditing")

    splits = _most_splits(subject) if splits == "full" else splits
    least, most = (splits, splits) if splits else _split_range(subject, undecided)
    joint, sharing = list[Array](), list[Array]()
    while len(joint) < most:
        found = run(int(np.clip(least - len(joint), 1, 4)))  # few at a time, to bound the memory
        sharing += [own.sharing for own in found if own.sharing is not None]
        for first, second in zip(found[::2], found[1::2], strict=True):
            together = np.hstack([sources, first.sources, second.sources])
            joint.append(together.T @ together / len(together))
        refits = Refits(np.stack(joint), np.mean(sharing, axis=0) if sharing else None, None)
        if len(joint) >= least and not (undecided & _unsettled(refits, criteria)).any():
            break
    # Half of the labels may be too few to fit, and changed mixing shows as dependence within them.
    # Movement in a room has a check of its own.
    if (
        subject.nonlinear
        or subject.assumed.identified_by & {"auxiliary", "position"}
        or not undecided.any()
    ):
        return refits
    return replace(refits, persistence=np.minimum(*run(1, over_time=True)))

"""Whether rows are a time series, and each row's past.

Neighbouring rows are also alike in a table that is sorted, or that comes in batches. There the
rows of a short stretch could be shuffled without a trace, and in a time series they could not.
"""

from dataclasses import replace

import numpy as np
from scipy import special, stats

from headwater.causal._discovery.general.study import Study
from headwater.causal._discovery.result import AssumptionCheck
from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError, counted
from headwater.kernels.graphs import ALLOWED, FREE, stepwise
from headwater.measure.independence import twice_ranks

MOST_LAGS, _MOST_NODES = 10, 600
_LEVEL = 1e-3
# A stretch's rows, the first and last lag tested in it, and the least correlation that counts. A
# long stretch often spans two batches, so it takes more.
_TESTS = ((12, 1, 3, 0.1), (40, 4, MOST_LAGS, 0.25))
_MOST_ROWS = 40_000


def sorted_by(values: Array) -> Array:
    """The columns that run one way nearly throughout, which allows for sorting within groups."""
    steps = np.diff(values, axis=0)
    against = np.minimum((steps > 0).mean(axis=0), (steps < 0).mean(axis=0))
    return against < np.where((steps != 0).mean(axis=0) > 0.3, 0.05, 0.01)


def _longest(study: Study) -> int:
    most = min(len(study.values) // (10 * study.count), _MOST_NODES // study.count - 1)
    return int(np.clip(most, 1, MOST_LAGS))


def _stretches(columns: Array, size: int) -> Array:
    """(stretches, size, columns), each stretch less its own mean."""
    cut = columns[: len(columns) // size * size].reshape(len(columns) // size, size, -1)
    return cut - cut.mean(axis=1, keepdims=True)


def _excess(values: Array, scores: Array, size: int, lags: range, least: float) -> float:
    """The strongest lagged correlation beyond what shuffling within stretches would give."""
    flat = _stretches(scores, size).reshape(-1, scores.shape[1])
    if (keys := sorted_by(values)).any():  # a sorted column drags its effects along
        ramps = np.hstack([scores[:, keys], standardise(values[:, keys])])
        ramps = _stretches(ramps, size).reshape(len(flat), -1)
        flat = (flat - ramps @ np.linalg.lstsq(ramps, flat)[0])[:, ~keys]
    if not (flat := flat[:, flat.std(axis=0) > 1e-6]).size:
        return 0.0
    flat, count = standardise(flat), flat.shape[1]
    stretches, expected = flat.reshape(-1, size, count), -flat.T @ flat / len(flat) / (size - 1)
    power = (stretches**2).mean(axis=1)
    variance, strongest = power.T @ power / len(power), 0.0
    limit = stats.norm.isf(_LEVEL / 2 / len(lags) / count**2)
    for lag in lags:
        now, before = stretches[:, lag:].reshape(-1, count), stretches[:, :-lag].reshape(-1, count)
        excess = np.abs(now.T @ before / len(now) - expected)
        found = excess[excess > np.maximum(limit * np.sqrt(variance / len(now)), least)]
        strongest = max(strongest, float(found.max(initial=0)))
    return min(strongest, 1.0)


def lagged_dependence(study: Study) -> float:
    """The strongest correlation between a row and an earlier one, or 0 if chance could give it."""
    values = study.values[np.argsort(study.condition, kind="stable")][:_MOST_ROWS]
    quantiles = special.ndtri(np.arange(2 * len(values)) / (2 * len(values)))
    scores, found = quantiles[twice_ranks(values).T], [0.0]
    for size, first, last, least in _TESTS:
        if len(values) >= size and (lags := range(first, min(last, _longest(study)) + 1)):
            found.append(_excess(values, scores, size, lags, least))
    return max(found)


def with_lags(study: Study, lags: int) -> Study:
    """The rows whose past is known. A row's past is the earlier rows of its own condition."""
    if not lags:
        return study
    if study.count * (lags + 1) > _MOST_NODES:
        raise InputError(
            f"lags is {lags}, and {study.count} variables allow {_MOST_NODES // study.count - 1}. "
            "Lower it, or use fewer columns."
        )
    order = np.argsort(study.condition, kind="stable")
    past = np.stack([np.roll(order, lag) for lag in range(lags + 1)])
    # A row that was left out breaks the series; rows of other conditions do not.
    lost = study.position - np.arange(len(order))
    whole = (study.condition[past[-1]] == study.condition[order]) & (past[-1] < order)
    past = past[:, whole & (lost[past[-1]] == lost[order]) & (np.arange(len(order)) >= lags)]
    if past.shape[1] < (needed := study.count * (lags + 1) + 20):
        raise InputError(
            f"With lags={lags}, {past.shape[1]:,} rows have a complete past, and at least "
            f"{needed:,} are needed. Lower lags, or record more rows."
        )
    return replace(study.taking(past[0]), values=np.hstack(list(study.values[past])))


def lag_order(study: Study) -> int:
    """The longest lag that some variable's sparse regression on the past needs."""
    for longest in range(_longest(study), 0, -1):
        try:
            lagged = with_lags(study, longest)
        except InputError:
            continue
        if longest == 1 or len(lagged.values) > len(study.values) / 3:
            break
    else:
        return 0
    data, count = standardise(lagged.values[:_MOST_ROWS]), study.count
    for k in range(len(study.conditions)):
        if (rows := lagged.condition[:_MOST_ROWS] == k).any():
            data[rows] -= data[rows].mean(axis=0)
    cov, nodes = data.T @ data / len(data), data.shape[1]
    owners = np.column_stack([np.arange(nodes), np.full(nodes, -1)])
    state = np.array([0] * count + [ALLOWED] * (nodes - count) + [FREE], np.int8)
    penalty = stats.chi2.isf(0.01 / (count * nodes), 1) / 2
    # A longer lag must earn a little more, or it would stand in for a shorter one of the same use.
    later, order = np.maximum(np.arange(nodes) // count - 1, 0) ** 0.5 * np.log(len(data)) / 2, 1
    for child in range(count):
        chosen = np.arange(nodes) // count == 1
        stepwise(cov, child, float(len(data)), owners, later, penalty, state, chosen)
        order = max(order, int(np.flatnonzero(chosen).max(initial=0)) // count)
    return order


def in_time(study: Study, lags: int | None) -> tuple[Study, AssumptionCheck]:
    """The study with the lags that were asked for, or else those that it needs; and why."""
    strongest = lagged_dependence(study)
    order = lags if lags is not None else lag_order(study) if strongest else 0
    text = "No row depends on the rows just before it"
    if strongest:
        text = f"Rows depend on earlier rows, with a correlation of up to {strongest:.2f}"
    if order:
        text += f". Effects over {counted(order, 'lag')} are fitted" + ", as asked" * (
            lags is not None
        )
    elif strongest:
        text += ", but no lags are fitted"
    return with_lags(study, order), AssumptionCheck("time", bool(strongest), f"{text}.")

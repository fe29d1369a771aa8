"""Stepwise regression on a covariance matrix, and a search over causal orders that is built on it.

A term is one column of the matrix. It belongs to up to two nodes, its `owners`; -1 is no node.
A regression costs rows/2 log(residual variance), plus `term_cost` for each term, plus `edge_cost`
for each node that owns one of them.

The loops are written out, since array expressions double the time that Numba takes to compile.
"""

import numpy as np

from headwater.core.arrays import Array
from headwater.kernels import kernel

# What a node may be to a regression. The last entry of a state stands for no node, and is FREE.
BARRED = 0
ALLOWED = 1  # at the cost of an edge
FREE = 2
_MOST_TERMS = 150  # in one regression, which bounds its Cholesky factor
_NOTHING = 1e-11  # the share of a term's variance below which the others determine it


@kernel
def _enter(
    cov: Array, y: int, term: int, k: int, factor: Array, variance: Array, shared: Array
) -> None:
    """Make `term` row k of a Cholesky factor, and partial it out of every other term.

    `variance` and `shared` hold what is left of each term's variance, and of its covariance with y.
    """
    row = factor[k]
    for t in range(len(variance)):
        row[t] = cov[term, t]
    for above in range(k):
        weight = factor[above, term]
        for t in range(len(variance)):
            row[t] -= weight * factor[above, t]
    scale = 1 / np.sqrt(variance[term])
    along = row[y] * scale
    for t in range(len(variance)):
        row[t] *= scale
        variance[t] -= row[t] * row[t]
        shared[t] -= along * row[t]


@kernel
def _price(term: int, owners: Array, state: Array, uses: Array, last: int, edge: float) -> float:
    """The cost of the edges whose owners have exactly `last` terms in the regression."""
    total = 0.0
    for side in range(2):
        node = owners[term, side]
        if state[node] == ALLOWED and uses[node] == last:
            total += edge
    return total


@kernel
def _losses(factor: Array, terms: Array, k: int, y: int) -> Array:
    """How much residual variance the removal of each term would add."""
    losses = np.empty(k)
    row = np.empty(k)
    for i in range(k):
        weight = 0.0
        norm = 0.0
        for j in range(i, k):  # row i of the triangle's inverse
            value = 1.0 if i == j else 0.0
            for m in range(i, j):
                value -= row[m] * factor[m, terms[j]]
            row[j] = value / factor[j, terms[j]]
            weight += row[j] * factor[j, y]
            norm += row[j] * row[j]
        losses[i] = weight * weight / norm
    return losses


@kernel
def stepwise(
    cov: Array,
    y: int,
    rows: float,
    owners: Array,
    term_cost: Array,
    edge_cost: float,
    state: Array,
    chosen: Array,
) -> float:
    """Add terms, then drop them, while the cost falls. `chosen` is the start, and the result."""
    count = len(cov)
    most = min(len(cov), _MOST_TERMS, int(rows / 2))
    factor = np.empty((most, count))
    terms = np.empty(most, np.int64)
    variance = np.empty(count)
    shared = np.empty(count)
    floor = _NOTHING * cov[y, y] + 1e-300
    for _ in range(4 * count):
        k = 0
        cost = 0.0
        uses = np.zeros(len(state), np.int64)
        for t in range(count):
            variance[t] = cov[t, t]
            shared[t] = cov[y, t]
        waiting = 0
        while True:
            best = -1
            gain = 1e-9
            while waiting < count and best < 0:
                if chosen[waiting]:
                    usable = state[owners[waiting, 0]] and state[owners[waiting, 1]]
                    if usable and k < most and variance[waiting] > _NOTHING * cov[waiting, waiting]:
                        best = waiting
                    else:
                        chosen[waiting] = False
                waiting += 1
            if best < 0 and k < most and variance[y] > floor:
                for t in range(count):
                    if chosen[t] or not (state[owners[t, 0]] and state[owners[t, 1]]):
                        continue
                    if variance[t] > _NOTHING * cov[t, t] + 1e-14:
                        explained = shared[t] * shared[t] / variance[t]
                        ratio = explained / max(variance[y] - explained, floor)
                        price = term_cost[t] + _price(t, owners, state, uses, 0, edge_cost)
                        if rows / 2 * ratio - price > gain:  # a bound that spares the logarithm
                            net = rows / 2 * np.log1p(ratio) - price
                            if net > gain:
                                best = t
                                gain = net
            if best < 0:
                break
            cost += term_cost[best] + _price(best, owners, state, uses, 0, edge_cost)
            _enter(cov, y, best, k, factor, variance, shared)
            chosen[best] = True
            terms[k] = best
            uses[owners[best, 0]] += 1
            uses[owners[best, 1]] += 1
            k += 1
        left = max(variance[y], floor)
        cost += rows / 2 * np.log(left)
        losses = _losses(factor, terms, k, y)
        gain = 1e-6
        for i in range(k):
            price = term_cost[terms[i]] + _price(terms[i], owners, state, uses, 1, edge_cost)
            net = price - rows / 2 * np.log1p(losses[i] / left)
            if net > gain:
                best = terms[i]
                gain = net
        if best < 0:
            break
        chosen[best] = False
    return cost


@kernel
def best_place(
    covs: Array,
    which: Array,
    rows: Array,
    owners: Array,
    term_cost: Array,
    edge_cost: float,
    states: Array,
    others: Array,
    node: int,
) -> Array:
    """The graph's cost with `node` at each place among `others` (Andrews et al., 2023).

    Node j is term j of covs[which[j]], and has rows[j] rows. states[j] says what may be its parent.
    """
    count = len(others)
    costs = np.empty(count + 1)
    state = np.empty(states.shape[1], np.int8)
    placed = np.ones(len(state), np.bool_)  # earlier rows come before every order
    placed[: count + 1] = False
    kept = np.zeros(len(owners), np.bool_)

    def cost(child: int, chosen: Array) -> float:
        """With its parents among those that are placed."""
        for j in range(len(state)):
            state[j] = states[child, j] if placed[j] else BARRED
        cov = covs[which[child]]
        return stepwise(cov, child, rows[child], owners, term_cost, edge_cost, state, chosen)

    lost = 0.0  # by those that `node` has passed, and can no longer be a parent of
    for place, other in enumerate(others):
        costs[place] = lost + cost(node, kept)
        chosen = np.zeros(len(owners), np.bool_)
        placed[node] = True
        with_node = cost(other, chosen)
        placed[node] = False
        for t in range(len(owners)):
            if chosen[t] and owners[t, 0] == node:
                lost += cost(other, chosen) - with_node
                break
        placed[other] = True
    costs[count] = lost + cost(node, kept)
    return costs

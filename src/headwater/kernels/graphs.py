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
_MOST_TERMS = 150  # in one regression, which bounds its steps
_NOTHING = 1e-11  # the share of a term's variance below which the others determine it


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
    """Add or drop a term while that lowers the cost. `chosen` is the start, and the result.

    Each step is a sweep of `cov` (Goodnight, 1979). For a term outside the regression, `variance`
    and `shared` are what is left of its variance and of its covariance with y. For one inside, they
    are minus its entry of the inverse, and its weight. Either way, moving it in or out takes
    shared² / variance from y's variance.
    """
    count = len(cov)
    room = min(count, _MOST_TERMS, int(rows / 2))
    # The swept matrix is never formed: off its diagonal, it is cov less each step's outer product.
    steps = np.empty((3 * room, count))
    pivots = np.empty(len(steps))
    variance = np.diag(cov).copy()
    shared = cov[y].copy()
    floor = _NOTHING * cov[y, y] + 1e-300
    uses = np.zeros(len(state), np.int64)  # how many of each node's terms are in the regression
    waiting = chosen.copy()
    chosen[:] = False
    cost = 0.0

    def price(term: int) -> float:
        """Of moving it. An edge is paid for by its node's first term, and refunded by the last."""
        total = term_cost[term]
        for node in (owners[term, 0], owners[term, 1]):
            if state[node] == ALLOWED and uses[node] == chosen[term]:
                total += edge_cost
        return -total if chosen[term] else total

    for k, row in enumerate(steps):
        left = max(variance[y], floor)
        best = -1
        gain = 1e-6
        for t in range(count):
            is_open = room and state[owners[t, 0]] and state[owners[t, 1]]
            if chosen[t] or (is_open and variance[t] > _NOTHING * cov[t, t] + 1e-14):
                if waiting[t]:
                    best = t
                    break
                ratio = left / max(variance[y] - shared[t] ** 2 / variance[t], floor)
                needed = price(t)
                if rows / 2 * (ratio - 1) - needed > gain:  # a bound that spares the logarithm
                    net = rows / 2 * np.log(ratio) - needed
                    if net > gain:
                        best = t
                        gain = net
        if best < 0:
            break

        cost += price(best)
        sign = -1 if chosen[best] else 1
        chosen[best] = sign > 0
        waiting[best] = False
        room -= sign
        uses[owners[best, 0]] += sign
        uses[owners[best, 1]] += sign

        for t in range(count):
            row[t] = cov[best, t]
        for above in range(k):
            weight = steps[above, best] / pivots[above]
            for t in range(count):
                row[t] -= weight * steps[above, t]
        pivot = pivots[k] = variance[best]
        row[best] = pivot - sign
        for t in range(count):
            weight = row[t] / pivot
            variance[t] -= weight * row[t]
            shared[t] -= weight * row[y]
        variance[best] = -1 / pivot
    return cost + rows / 2 * np.log(max(variance[y], floor))


@kernel
def best_place(
    cov: Array,
    rows: float,
    owners: Array,
    term_cost: Array,
    edge_cost: float,
    states: Array,
    others: Array,
    node: int,
) -> Array:
    """The graph's cost with `node` at each place among `others` (Andrews et al., 2023).

    Node j is term j of `cov`, and states[j] says what may be its parent.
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
        return stepwise(cov, child, rows, owners, term_cost, edge_cost, state, chosen)

    lost = 0.0  # by those that `node` has passed, and can no longer be a parent of
    for place, other in enumerate(others):
        costs[place] = lost + cost(node, kept)
        chosen = np.zeros(len(owners), np.bool_)
        placed[node] = True
        with_node = cost(other, chosen)
        placed[node] = False
        lost += cost(other, chosen) - with_node
        placed[other] = True
    costs[count] = lost + cost(node, kept)
    return costs

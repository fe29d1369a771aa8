"""Search for the sparse acyclic linear model with the best penalised likelihood.

Stepwise regression chooses the parents along an order. The search starts from orders that are
consistent estimates in themselves.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from headwater.causal._discovery.orders import MARGIN, Graph, OrderSearch, Parents
from headwater.causal._discovery.roots import ByStraightness, ByUnmixing, ByVariance, Roots
from headwater.core.arrays import Array
from headwater.core.errors import silenced
from headwater.measure.independence import negentropy
from headwater.separate import ICA

# With more variables than this, only the better start is improved.
_SMALL = 25


@dataclass(frozen=True, eq=False)
class Rules:
    allowed: Array
    required: Array
    alpha: float
    units: Array | None  # each column's deviation, if all noise is to have one variance


class LinearSearch(OrderSearch):
    def __init__(self, data: Array, rules: Rules) -> None:
        self.data, self.rules, self.required = data, rules, rules.required
        self.columns = np.ascontiguousarray(data.T)
        self.rows, self.count = data.shape
        self.cov = self.columns @ data / self.rows
        pairs = self.count * (self.count - 1) / 2
        self.threshold = float(stats.t.isf(rules.alpha / pairs / 2, self.rows - self.count) ** 2)
        self.noise_variance = 1.0
        self._costs: dict[tuple[int, Parents], float] = {}
        self._chosen: dict[tuple[int, bytes, Parents], Parents] = {}

    def starts(self, seed: int) -> list[list[int]]:
        if self.rules.units is not None:
            cov = self.cov * np.outer(self.rules.units, self.rules.units)
            order = ByVariance(cov).order(self.rules.required)
            factor = np.linalg.cholesky(self.cov[np.ix_(order, order)])
            self.noise_variance = float(np.mean((np.diag(factor) * self.rules.units[order]) ** 2))
            return [order]
        with silenced():
            unmixing = ICA(tol=1e-3, max_iter=200, random_state=seed).fit(self.data).components_
        ways: list[Roots] = [ByStraightness(self.columns)]
        if len(unmixing) == self.count:  # ICA drops directions that are within rounding
            ways.insert(0, ByUnmixing(unmixing))
        return [way.order(self.rules.required) for way in ways]

    def _step(self, child: int, parents: list[int], candidates: Array) -> bool:
        """Drop the weakest parent if it does not count, or else add the strongest that does."""
        freedom, at = self.rows - len(parents) - 1, np.array(parents, np.intp)
        shared, own = self.cov[child], self.cov.diagonal()
        if parents:
            known = self.cov.take(at, 0)
            inverse = np.linalg.inv(known.take(at, 1))
            weights = inverse @ known
            shared = shared - weights[:, child] @ known
            evidence = weights[:, child] ** 2 / inverse.diagonal()
            evidence[self.rules.required[child].take(at)] = np.inf
            if freedom * evidence[weakest := evidence.argmin()] < self.threshold * shared[child]:
                del parents[weakest]
                return True
            own = np.maximum(own - np.einsum("ij,ij->j", known, weights), 1e-14)
        gain = candidates * shared**2 / own
        gain[at] = 0
        most = gain[strongest := gain.argmax()]
        if most and (freedom - 1) * most > 1.001 * self.threshold * (shared[child] - most):
            parents.append(int(strongest))
            return True
        return False

    def choose(self, child: int, before: Sequence[int], start: Sequence[int]) -> Parents:
        candidates = np.zeros(self.count, bool)
        candidates[np.array(before, np.intp)] = True
        candidates &= self.rules.allowed[child]
        parents = sorted({k for k in start if candidates[k]})
        if (key := (child, candidates.tobytes(), tuple(parents))) not in self._chosen:
            for _ in range(4 * self.count):
                if not self._step(child, parents, candidates):
                    break
            self._chosen[key] = tuple(sorted(parents))
        return self._chosen[key]

    def regress(self, child: int, parents: Sequence[int]) -> tuple[Array, Array]:
        at = list(parents)
        weights = np.linalg.solve(self.cov[at][:, at], self.cov[at, child])
        return weights, self.columns[child] - weights @ self.columns[at]

    def cost(self, child: int, parents: Parents) -> float:
        if (child, parents) not in self._costs:
            residual = self.regress(child, parents)[1]
            variance = residual @ residual / self.rows
            if self.rules.units is None:
                each = np.log(variance) / 2 - negentropy(residual / np.sqrt(variance))
            else:
                each = variance * self.rules.units[child] ** 2 / self.noise_variance / 2
            self._costs[child, parents] = self.rows * each + self.threshold / 2 * len(parents)
        return self._costs[child, parents]

    def run(self, seed: int) -> tuple[Graph, Array]:
        """The best graph, and a mask of the edges that a graph nearly as good has reversed."""
        starts = sorted(map(self.along, self.starts(seed)), key=lambda graph: round(graph.cost, 3))
        optima = [self.optimise(start) for start in starts[: 1 if self.count > _SMALL else None]]
        best = min((found[0] for found in optima), key=lambda graph: round(graph.cost, 3))
        close = np.zeros((self.count,) * 2, bool)
        for graph in (graph for found in optima for graph in found):
            if graph.behind(best) < MARGIN:
                close |= graph.mask().T
        return best, close & best.mask()

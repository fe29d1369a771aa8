"""The search for the graph of least cost, by local moves among causal orders.

Matrices are indexed [effect, cause]. An order fixes which variables can be each one's parents.
Edges are reversed by the "tuck" of Lam, Andrews and Ramsey (2022). Parents numbered from `count`
on are earlier rows, which come before every order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from typing import NamedTuple, TypeVar

import networkx as nx
import numpy as np
from numpy.random import Generator

from headwater.causal._discovery.columns import FEWEST_ROWS
from headwater.causal._discovery.mechanisms import (
    Kind,
    Mechanisms,
    Model,
    NumericFit,
    Regressors,
    Rows,
    covariance,
    penalty,
)
from headwater.causal._discovery.study import CausalStudy, Knowledge
from headwater.causal.measurements import less_fit
from headwater.core.arrays import Array
from headwater.kernels.graphs import ALLOWED, BARRED, FREE, best_place, stepwise

# In nats. Models whose log-likelihoods are closer than this cannot be told apart.
MARGIN = 6.0
# Up to this many reversals are chained, ...
_DEPTH = 3
# ... while they cost less than this many nats.
_WINDOW = 10.0
# For each variable, the rows that slow fits may take in all before the search economises. Dense
# graphs that no model fits would take many times more, and be no truer for it.
_EFFORT = 100_000
# A parent that earns this many times its penalty by least squares is kept without a slow fit.
_SURE = 5
# A bound on the sweeps of a search, which ends by itself long before.
_MOST_SWEEPS = 50
# A change that the given targets do not allow for must earn this many times an edge's penalty.
_OFF_TARGET = 2.5
# In nats, for each parent that a target keeps.
_SOFT_COST = 1.5
# A category with more states than this takes no numeric parent, since its logit would be too slow.
_MOST_LOGIT_STATES = 12

Parents = tuple[int, ...]
Conditions = tuple[int, ...]
T = TypeVar("T")


def _remembered(method: Callable[..., T]) -> Callable[..., T]:
    """Unlike `functools.cache`, this lets the answers go with the search, and be pickled."""

    @wraps(method)
    def recall(search: "GraphSearch", *args: object) -> T:
        key = method.__name__, args
        if key not in search.memory:
            search.memory[key] = method(search, *args)
        return search.memory[key]

    return recall


def all_but(nodes: Iterable[int], dropped: int) -> Parents:
    return tuple(k for k in nodes if k != dropped)


class Graph(NamedTuple):
    cost: float
    order: list[int]
    parents: list[Parents]

    def behind(self, best: "Graph") -> float:
        """How much worse it is. More edges always fit as well, so each counts against it again."""
        extra = sum(map(len, self.parents)) - sum(map(len, best.parents))
        return self.cost - best.cost + MARGIN / 2 * max(extra, 0)

    def descendants(self, node: int) -> set[int]:
        """With the node itself."""
        below = {node}
        for later in self.order[self.order.index(node) :]:
            if below.intersection(self.parents[later]):
                below.add(later)
        return below

    def edges(self) -> list[tuple[int, int]]:
        """The instantaneous (cause, effect) pairs, in a sequence that the columns' does not set."""
        return [
            (cause, effect)
            for place, effect in enumerate(self.order)
            for cause in self.order[:place]
            if cause in self.parents[effect]
        ]


class Regimes(NamedTuple):
    """The cost of a variable and its edges, and the conditions in which it has been set."""

    cost: float
    apart: Conditions
    hard: Conditions  # those of them in which it ignores its parents


class GraphSearch:
    """Scores graphs under one kind of model, and improves them. It remembers every fit."""

    def __init__(self, study: CausalStudy, model: Model, knowledge: Knowledge, seed: int) -> None:
        self.study = study
        self.model = model
        self.knowledge = knowledge
        self.seed = seed
        self.terms = terms = Regressors(study, model, seed)
        self.count = count = study.count
        rows = len(study.values)
        nodes = terms.nodes
        self.level = knowledge.alpha / (count * (count - 1) / 2 + count**2 * study.lags)
        # Student's correction, since a small table's variances are uncertain too.
        least_cost = penalty(self.level, 1) * (1 + (count + 8) / rows)
        # How many times the usual evidence an edge needs.
        self.temper = max(model.least_gain * rows / least_cost, 1.0)
        self.edge_cost = least_cost * self.temper
        self.shift_cost = least_cost * (_OFF_TARGET if study.declared else 1.0)
        self.estimates_targets = not study.declared and len(study.conditions) > 1
        self.mechanisms = Mechanisms(
            terms, model, 0.0 if model.batches else self.shift_cost, self.temper
        )
        self.required = np.pad(knowledge.required, ((0, 0), (0, nodes - count)))
        self.allowed = np.tile(~knowledge.forbidden | np.eye(count, dtype=bool), nodes // count)
        self.allowed[:, :count] = ~knowledge.ruled_out & ~np.eye(count, dtype=bool)
        self.allowed[:, count * (study.lags + 1) :] = False
        self.allowed[np.ix_(terms.levels[:count] > _MOST_LOGIT_STATES, terms.levels == 0)] = False
        self.allowed |= self.required
        self.members = [np.flatnonzero(study.condition == k) for k in range(len(study.conditions))]
        self.set_in = [self._set_in(child) for child in range(count)]
        # A state that is of no use is dropped, but a categorical parent's first must pay its way.
        self._term_costs = np.where(terms.kinds == Kind.STATE, 1.0, self.mechanisms.costs)
        # For each variable, the conditions that its regressions leave out.
        self.excluded = list(map(self.unless_all, self.set_in))
        self.memory: dict = {}  # for `_remembered`

    def under(self, model: Model) -> "GraphSearch":
        """A fresh search of the same study, under another model."""
        return GraphSearch(self.study, model, self.knowledge, self.seed)

    # The cost of one variable, under interventions

    def _set_in(self, child: int) -> Conditions:
        """The conditions that are known to set it: those given, and any that hold it constant."""
        column = self.study.values[:, child]
        can_be_held = len(self.members) > 1 and not self.terms.levels[child]
        return tuple(
            k
            for k, rows in enumerate(self.members)
            if self.study.targets[k, child]
            or (can_be_held and len(rows) and not np.ptp(column[rows]))
        )

    @_remembered
    def rows(self, without: Conditions) -> Rows:
        """The rows outside these conditions."""
        return np.flatnonzero(~np.isin(self.study.condition, without)) if without else slice(None)

    def size(self, without: Conditions) -> int:
        return len(self.study.condition) - sum(len(self.members[k]) for k in without)

    def unless_all(self, conditions: Conditions) -> Conditions:
        """Conditions to leave out of a fit: none, if too few rows would remain."""
        return tuple(sorted(conditions)) if self.size(conditions) >= FEWEST_ROWS else ()

    @_remembered
    def cov(self, without: Conditions) -> Array:
        """The covariance of all terms, over the rows outside these conditions."""
        return covariance(self.terms.columns[:, self.rows(without)])

    def edge_penalty(self, child: int, parent: int) -> float:
        mine, theirs = (int(self.terms.levels[k]) for k in (child, parent))
        if mine and theirs:  # BDeu has paid for the table's size already
            return max(self.edge_cost - np.log(len(self.study.values)) / 2 - 1, 0.0)
        freedom = max(mine - 1, 1) * max(theirs - 1, 1)
        return self.edge_cost + penalty(self.level, freedom) - penalty(self.level, 1)

    @_remembered
    def _alone(self, child: int, condition: int) -> float:
        return self.mechanisms.fit(child, (), self.members[condition]).cost

    def _target_cost(self, child: int, parents: Parents, condition: int) -> tuple[float, bool]:
        """The cost of a target's rows, and whether it is lower with the parents kept."""
        rows = self.members[condition]
        if len(rows) < FEWEST_ROWS or not np.ptp(self.study.values[rows, child]):
            return 0.0, False
        hard = self._alone(child, condition)
        if not parents or len(rows) < FEWEST_ROWS + 3 * len(parents):
            return hard, False
        price = 1 + _SOFT_COST * len(parents) + self.edge_cost * (1 - 1 / self.temper)
        soft = self.mechanisms.fit(child, parents, rows).cost + price
        return min(hard, soft), soft < hard

    def _split(self, child: int, parents: Parents, apart: Conditions) -> Regimes:
        targeted = {k: self._target_cost(child, parents, k) for k in apart}
        cost = sum(cost for cost, _ in targeted.values())
        cost += sum(self.edge_penalty(child, k) for k in parents)
        cost += (self.shift_cost + MARGIN / 2) * (len(apart) - len(self.set_in[child]))
        if self.size(apart) >= FEWEST_ROWS:
            cost += self.mechanisms.fit(child, parents, self.rows(apart)).cost
        return Regimes(cost, apart, tuple(k for k in apart if not targeted[k][1]))

    def misfits(self, child: int, parents: Parents, apart: Conditions) -> Array:
        """For each condition, roughly what a mechanism of its own would gain."""
        rows = self.rows(apart)
        gains = np.zeros(len(self.members))
        condition = self.study.condition[rows]
        fit = self.mechanisms.fit(child, parents, rows)
        for k in np.unique(condition):
            inside = condition == k
            gain = 0.0
            if isinstance(fit, NumericFit):
                noise = fit.noise[inside] / (fit.noise.std() + 1e-300)
                causes = self.terms.standard[list(parents)][:, rows][:, inside]
                left = less_fit(noise, np.c_[np.ones(len(noise)), causes.T])
                gain = (noise @ noise - len(noise) * (1 + np.log(left.var() + 1e-12))) / 2
            elif fit.probabilities is not None:
                seen = fit.probabilities[inside, self.terms.codes[child, rows][inside]]
                gain = -np.log(seen + 1e-300).sum() - self._target_cost(child, parents, k)[0]
            gains[k] = gain / max(1 - inside.mean(), 0.1)
        return gains

    @_remembered
    def regimes(self, child: int, parents: Parents) -> Regimes:
        """Where targets are not given, conditions are set apart while that lowers the cost."""
        best = self._split(child, parents, self.set_in[child])
        while self.estimates_targets and len(best.apart) < len(self.members) - 1:
            gains = self.misfits(child, parents, best.apart)
            if len(self.members) == 2:  # the first is the reference
                gains[0] = 0
            if gains.max() < self.shift_cost:
                break
            split = self._split(child, parents, tuple(sorted({*best.apart, int(gains.argmax())})))
            if split.cost >= best.cost:
                break
            best = split
        return best

    def cost(self, child: int, parents: Parents) -> float:
        return self.regimes(child, parents).cost

    # The choice of one variable's parents

    def _cheapest(self, child: int, choices: Sequence[Parents]) -> Parents:
        return min(choices, key=lambda parents: self.cost(child, parents))

    def _state(self, child: int, before: Iterable[int]) -> Array:
        """What each node may be to the child, in the form that `stepwise` takes."""
        state = np.zeros(self.terms.nodes + 1, np.int8)
        state[list(before)] = state[self.count :] = ALLOWED
        state[:-1] *= self.allowed[child] * (1 + self.required[child])  # twice ALLOWED is FREE
        state[-1] = FREE
        return state

    def _regressed(
        self, child: int, term: int, state: Array, start: Sequence[int], price: float
    ) -> set[int]:
        """The nodes that stepwise regression of one of the child's terms keeps, at this price."""
        chosen = np.zeros(len(self.terms.kinds), bool)
        chosen[list(start)] = True
        cov = self.cov(self.excluded[child])
        rows = float(self.size(self.excluded[child]))
        owners = self.terms.owners
        stepwise(cov, term, rows, owners, self._term_costs, price, state, chosen)
        return set(owners[chosen].ravel().tolist()) - {-1}

    def choose(
        self, child: int, before: Iterable[int], start: Sequence[int], barred: Parents = ()
    ) -> Parents:
        """The best parents among `before` and the earlier rows, looking from `start`."""
        state = self._state(child, before)
        state[list(barred)] = BARRED
        return self._choose(child, state.tobytes(), tuple(sorted({k for k in start if state[k]})))

    def without(self, child: int, parent: int, graph: Graph) -> Parents:
        """The best parents but this one, among all that are not descendants."""
        fewer = all_but(graph.parents[child], parent)
        others = set(graph.order) - graph.descendants(child)
        chosen = self.choose(child, others, fewer, barred=(parent,))
        return self._cheapest(child, [fewer, chosen])

    @_remembered
    def _choose(self, child: int, packed_state: bytes, start: Parents) -> Parents:
        state = np.frombuffer(packed_state, np.int8).copy()
        fixed = set(np.flatnonzero(state[:-1] == FREE).tolist())
        if self.terms.levels[child]:
            return self._grown(child, state, fixed, start)
        parents = self._regressed(child, child, state, start, self.edge_cost) | fixed
        for ends in self.model.scale_links:
            parents |= {k for k in ends if child in ends and state[k]}
        chosen = tuple(sorted(parents))
        if self.estimates_targets:
            return self._pruned(child, chosen, fixed)
        # Least squares also misjudges a parent that acts on the scale, or that is a category.
        may_misjudge = self.model.heteroscedastic or self.terms.levels[list(chosen)].any()
        if may_misjudge and not self.is_spent:
            sure = self._regressed(child, child, state, chosen, _SURE * self.edge_cost)
            return self._pruned(child, chosen, fixed | sure)
        return chosen

    def _pruned(self, child: int, parents: Parents, fixed: set[int]) -> Parents:
        """Without those that the full cost does not want. Each is tried once, the weakest first."""
        for parent in sorted(parents, key=abs(self.cov(())[child]).take):
            if parent not in fixed:
                parents = self._cheapest(child, [all_but(parents, parent), parents])
        return parents

    def _grown(self, child: int, state: Array, fixed: set[int], start: Parents) -> Parents:
        """A categorical variable's parents. Least squares first screens the numeric candidates."""
        levels = self.terms.levels
        pool = set(np.flatnonzero((state[:-1] > 0) & (levels > 0)).tolist())
        if state[:-1][levels == 0].any():
            for term in np.flatnonzero(self.terms.owners[:, 0] == child).tolist():
                pool |= self._regressed(child, term, state, (), self.edge_cost)
        near = fixed | ({*start} if len(start) <= 6 else set())
        parents = self._pruned(child, tuple(sorted(near)), fixed)
        while more := [tuple(sorted({*parents, k})) for k in sorted(pool - {*parents})]:
            best = self._cheapest(child, more)
            if self.cost(child, best) >= self.cost(child, parents):
                break
            parents = self._pruned(child, best, fixed)
        return parents

    # Orders to start from

    def obeying(self, order: Sequence[int]) -> list[int]:
        """The nearest order that follows the required edges, and the tiers where it can."""
        required = self.knowledge.required
        tier = self.knowledge.tier
        graph = nx.DiGraph((required | (tier[:, None] > tier)).T)
        if not nx.is_directed_acyclic_graph(graph):
            graph = nx.DiGraph(required.T)
        return list(nx.lexicographical_topological_sort(graph, list(order).index))

    def shuffled(self, rng: Generator) -> list[int]:
        """A random order, which the columns' own order and units do not affect."""
        key = np.abs(self.terms.standard[: self.count]).mean(axis=1).round(9)
        return rng.permutation(np.argsort(key, kind="stable")).tolist()

    def gaussian_order(self, rng: Generator) -> list[int]:
        """From a random order, move each variable to its best place under a Gaussian score.

        The score pools all conditions, which is enough for an order to start from.
        """
        width = int((self.terms.kinds < Kind.POWER).sum())
        count = self.count
        cov = self.cov(())[:width, :width].copy()
        rows = float(self.size(()))
        states = np.array([self._state(child, range(count)) for child in range(count)])
        terms = self.terms.owners[:width], self._term_costs[:width], self.edge_cost
        order = self.shuffled(rng)
        for _ in range(_MOST_SWEEPS):
            gained = 0.0
            for node in self.shuffled(rng):
                place = order.index(node)
                order.remove(node)
                costs = best_place(cov, rows, *terms, states, np.array(order), node)
                # Among equal places any will do, and a random one lets others move later.
                best = int(rng.choice(np.flatnonzero(costs < costs.min() + 1e-4)))
                gained += costs[place] - costs[best]
                order.insert(best, node)
            if gained < 1e-2:
                break
        return self.obeying(order)

    # Moves among graphs

    @property
    def is_spent(self) -> bool:
        """Whether it has fitted so many mechanisms that it should try only the likeliest moves."""
        return self.mechanisms.effort > _EFFORT * self.count

    def graph(self, order: list[int], parents: list[Parents]) -> Graph:
        return Graph(sum(map(self.cost, range(self.count), parents)), order, parents)

    def along(self, order: list[int]) -> Graph:
        """The best graph that follows an order."""
        parents = [self.choose(k, order[: order.index(k)], ()) for k in range(self.count)]
        return self.graph(order, parents)

    def _tucked(self, graph: Graph, cause: int, effect: int) -> Graph | None:
        """The effect, and those of its ancestors that follow the cause, moved before the cause."""
        first = graph.order.index(cause)
        last = graph.order.index(effect)
        between = graph.order[first + 1 : last + 1]
        ancestors = {effect}
        for node in reversed(between):
            if node in ancestors:
                ancestors.update(graph.parents[node])
        moved = [node for node in between if node in ancestors]
        tier = self.knowledge.tier
        if self.required[moved, cause].any() or (tier[moved] > tier[cause]).any():
            return None
        passed = [cause, *(node for node in between if node not in ancestors)]
        order = [*graph.order[:first], *moved, *passed, *graph.order[last + 1 :]]
        parents = list(graph.parents)
        cost = graph.cost
        for at in range(first, last + 1):
            node = order[at]
            if node == cause or cause in parents[node]:
                near = (effect, *graph.parents[effect]) if node == cause else graph.parents[cause]
                parents[node] = self.choose(node, order[:at], (*parents[node], *near))
                cost += self.cost(node, parents[node]) - self.cost(node, graph.parents[node])
        return Graph(cost, order, parents)

    def reversals(self, best: Graph, edge: tuple[int, int]) -> Iterator[Graph]:
        """The graph with an edge reversed; if that costs little, with its neighbours' too."""
        seen = {tuple(best.parents)}

        def chain(graph: Graph, edge: tuple[int, int], depth: int) -> Iterator[Graph]:
            tucked = self._tucked(graph, *edge)
            if tucked is None or tuple(tucked.parents) in seen:
                return
            seen.add(tuple(tucked.parents))
            yield tucked
            if depth < _DEPTH and tucked.cost < best.cost + _WINDOW and not self.is_spent:
                for cause, effect in tucked.edges():
                    if (cause in edge) != (effect in edge):
                        yield from chain(tucked, (cause, effect), depth + 1)

        return chain(best, edge, 1)

    def refreshed(self, graph: Graph) -> Graph:
        """Each variable chooses its parents again, from all that are not its descendants."""
        for child in list(graph.order):
            below = graph.descendants(child)
            others = [k for k in graph.order if k not in below]
            new = self.choose(child, others, graph.parents[child])
            if self.cost(child, new) < self.cost(child, graph.parents[child]):
                order = [*others, *(k for k in graph.order if k in below)]
                parents = [new if k == child else p for k, p in enumerate(graph.parents)]
                graph = self.graph(order, parents)
        return graph

    def optimise(self, graph: Graph, advance: Callable[[], None]) -> Graph:
        """A local optimum. `advance` is called after each step."""
        for _ in range(_MOST_SWEEPS):
            before = graph.cost
            graph = self.refreshed(graph)
            for cause, effect in graph.edges():
                if cause in graph.parents[effect]:
                    rivals = self.reversals(graph, (cause, effect))
                    graph = next((g for g in rivals if g.cost < graph.cost - 1e-3), graph)
                advance()
            if graph.cost > before - 1e-3 or self.is_spent:
                break
        return graph

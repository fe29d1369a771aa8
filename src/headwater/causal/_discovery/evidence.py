"""The evidence on each edge of a fitted graph: what casts doubt on it, and what supports it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.random import default_rng
from scipy import stats

from headwater.causal._discovery.direction import FEWEST_PAIRED_ROWS, MOST_PAIRED_ROWS, direction
from headwater.causal._discovery.fitted import FittedGraph
from headwater.causal._discovery.hidden_causes import Suspicion, suspicion
from headwater.causal._discovery.mechanisms import Kind, NumericFit
from headwater.causal._discovery.noise_models import dependent_noise, reverse_fits
from headwater.causal._discovery.search import MARGIN, Graph, GraphSearch, all_but
from headwater.causal._discovery.verdicts import (
    EdgeEvidence,
    Link,
    certainty,
    holding,
    links_of,
    reversible,
)
from headwater.core.arrays import Array
from headwater.measure.independence import joint_autocorrelation_time

# In nats: what an edge must gain on the best graph without it, ...
_PRESENT = 2.0
# ... and on the best graph with it reversed.
_DIRECTED = 4.0
# In nats, what a hidden cause must gain on an edge to replace it.
_CONFOUNDED = 3.0
# In nats, the gain from its shape of a noise that is clearly not Gaussian.
_SHAPED = 3.0
# In nats a row, the misfit of a condition that has changed a mechanism.
_CHANGED = 0.02
# Measurement error is allowed for up to this share of a parent's variance, ...
_ERROR = 0.1
# ... and this share of the part of it that the other parents do not explain.
_ERROR_OF_UNIQUE_PART = 0.3


class GraphEvidence:
    """`optima` are the search's other local optima, and `wider` is the best graph with every kind
    of mechanism, if that is another. Each piece of evidence is worked out when it is first needed.
    """

    def __init__(
        self, fitted: FittedGraph, optima: Sequence[Graph], wider: FittedGraph | None = None
    ) -> None:
        self.fitted = fitted
        self.optima = optima
        self.wider = wider
        self.search = search = fitted.search
        self.study = search.study
        self.terms = search.terms
        self.count = search.count
        self.parents = fitted.graph.parents
        self.rng = default_rng(search.seed)

    @cached_property
    def links(self) -> list[Link]:
        """The edges, with those into a cause before those out of it."""
        return [(k, cause) for k in self.fitted.graph.order for cause in self.parents[k]]

    # Whether an edge is there, and which way it runs

    @cached_property
    def margins(self) -> Array:
        """How much worse the best graph found is without each edge, and with each reversed."""
        margins = self._margins(self.search, self.optima)
        if self.wider is not None:  # a slight curve or changing scale can pass for a noise's shape
            others = [self.wider.graph, *self.optima]
            margins = np.minimum(margins, self._margins(self.wider.search, others))
        return margins

    def _margins(self, search: GraphSearch, others: Sequence[Graph]) -> Array:
        best, *rivals = (search.graph(g.order, g.parents) for g in (self.fitted.graph, *others))
        absent, turned = np.full((2, *self.fitted.mask.shape), np.inf)
        for effect, cause in self.links:
            if cause < search.count:
                rivals += search.reversals(best, (cause, effect))
            without = search.cost(effect, search.without(effect, cause, best))
            absent[effect, cause] = without - search.cost(effect, best.parents[effect])
        for rival in rivals:
            for effect, (old, new) in enumerate(zip(best.parents, rival.parents, strict=True)):
                for cause in set(old) - set(new) if old != new else ():
                    is_turned = cause < search.count and effect in rival.parents[cause]
                    table = turned if is_turned else absent
                    table[effect, cause] = min(table[effect, cause], rival.behind(best))
        absent = absent / search.temper
        turned = turned / search.temper
        # An edge that vanishes when its ends change places has no rival the other way round.
        turned = np.where(np.isinf(turned), absent + _DIRECTED, turned)
        return np.array([absent, np.where(self.told, np.inf, turned)])

    def _presence(self, effect: int, cause: int) -> float:
        """The margin over the graph without it, once the likeness of neighbours is allowed for."""
        margin = self.margins[0][effect, cause]
        if self.study.merely_sorted:
            return margin
        series = self.fitted.noise[:, effect], self.terms.standard[cause]
        price = self.search.edge_penalty(effect, cause) / self.search.temper
        return (margin + price) / joint_autocorrelation_time(*series) - price

    @cached_property
    def told(self) -> Array:
        """The directions that follow from time or from knowledge."""
        knowledge = self.search.knowledge
        told = np.ones_like(self.search.allowed)
        told[:, : self.count] = knowledge.required | knowledge.ruled_out.T
        return told

    @cached_property
    def shaped(self) -> Array:
        """The continuous variables whose noise is clearly not Gaussian."""
        gains = np.array([getattr(fit, "shape_gain", 0.0) for fit in self.fitted.fits])
        among_many = max(np.log10(len(gains)), 1) ** 2.5
        return (gains > _SHAPED * among_many) & ~self.study.coarse

    @property
    def acted_on(self) -> Array:
        return self.fitted.acted_on

    def _reversible(self, fixed: Array) -> Array:
        """Earlier rows and conditions are causes too, and make colliders like any other."""
        count = self.count
        outer = np.hstack([self.fitted.mask[:, count:], self.acted_on.T])
        edges = np.hstack([self.fitted.instantaneous, outer[:, outer.any(axis=0)]])
        mask = np.pad(edges, ((0, edges.shape[1] - count), (0, 0)))
        known = np.ones_like(mask)
        known[:count, :count] = fixed | self.told[:, :count]
        return reversible(mask, known)[:count, :count]

    @cached_property
    def variances_differ(self) -> bool:
        """Whether the noises' variances differ in the columns' units, by Levene's test."""
        units = self.terms.scale / self.terms.scale.max()
        noises = (fit.residual * units[k] for k, fit in self.fitted.numeric.items())
        return bool(stats.levene(*noises).pvalue < 0.005)

    def _pair(self, effect: int, cause: int) -> Array:
        """The cause and the effect as two rows, with what their other causes add taken out."""
        fit = self.fitted.numeric[effect]
        terms = self.terms
        through_cause = (terms.owners[fit.terms] == cause).any(axis=1)
        x = terms.standard[cause]
        columns = terms.columns[fit.terms[through_cause]]
        if fit.terms[through_cause].tolist() == [cause]:  # a line carries the cause's own noise
            x = self.fitted.residual(cause)
            columns = x[None]
        y = fit.weights[through_cause] @ columns + self.fitted.residual(effect)
        rows = self.rng.permutation(np.flatnonzero(~np.isnan(x + y)))[:MOST_PAIRED_ROWS]
        return np.array([x[rows], y[rows]])

    def _may_be_a_sensor(self, effect: int, cause: int) -> bool:
        """Whether a fitted curve could be a sensor's, and the pairwise test does not exclude it."""
        pair = self._pair(effect, cause)
        if not self.fitted.nonlinear(effect) or not reverse_fits(pair, self.rng):
            return False
        return pair.shape[1] < FEWEST_PAIRED_ROWS or direction(*pair).verdict != "x causes y"

    @cached_property
    def undirected(self) -> tuple[Array, Array]:
        """The edges that an equivalent graph reverses, and those that a curved sensor would."""
        fitted = self.fitted
        count = self.count
        decisive = self.margins[1][:, :count] >= _DIRECTED
        was_set = np.array([bool(regimes.hard) for regimes in fitted.regimes])
        fixed = decisive & (was_set | was_set[:, None])
        curved = np.zeros_like(fixed)
        if self.search.model.equal_variance:
            telling = np.full(count, not self.variances_differ)
        else:
            rich = [fitted.nonlinear(k) or fitted.heteroscedastic(k) for k in range(count)]
            telling = self.shaped | rich
        coarse = self.study.coarse
        by_noise = decisive & (telling | telling[:, None]) & ~(coarse | coarse[:, None])
        for effect, cause in links_of(by_noise & self._reversible(fixed)):
            curved[effect, cause] = self._may_be_a_sensor(effect, cause)
        undirected = self._reversible(fixed | (by_noise & ~curved))
        return undirected, undirected & curved

    # Whether the model fits

    @cached_property
    def dependent(self) -> Array:
        """[i, j]: whether i's noise depends on j's, or on j where that is its parent."""
        data = self.terms.standard[: self.count].T
        return dependent_noise(data, self.fitted.noise, self.fitted.instantaneous, self.rng)

    @cached_property
    def misfit(self) -> Array:
        """The variables whose noise depends on more than a hidden cause that was found."""
        dependent = self.dependent.copy()
        for link in self.explained_away:
            dependent[link] = dependent[link[::-1]] = False
        return dependent.sum(axis=1) > 0

    @cached_property
    def changed(self) -> Array:
        """(conditions, variables): mechanisms that differ by more than a shift, though not set."""
        search = self.search
        changed = np.zeros_like(self.study.targets)
        sizes = np.array([len(rows) for rows in search.members])
        for child, parents in enumerate(self.parents if len(sizes) > 1 else ()):
            gains = search.misfits(child, parents, self.fitted.apart(child))
            chance = 3 * search.edge_cost / search.temper + len(parents)
            changed[:, child] = gains > np.maximum(_CHANGED * sizes, chance)
        return changed

    @cached_property
    def mixed(self) -> bool:
        """Whether the conditions change most mechanisms, and mostly several at a time.

        Columns that are mixtures of the true variables behave so (Rubenstein et al., 2017). An
        intervention on a true variable can move every column too, but through one mechanism.
        """
        changes = self.acted_on | self.fitted.shifted | self.changed
        expected = np.maximum(self.study.targets.sum(axis=1), 1)
        beyond_targets = changes.sum(axis=1) > expected
        most_conditions = 2 * beyond_targets.sum() >= max(len(self.search.members) - 1, 1)
        return bool(most_conditions and changes.any(axis=0).mean() > 0.5)

    def _explained_by_error(self, effect: int, cause: int) -> bool:
        """A parent that is measured with error leaves part of its effect to its correlates."""
        kinds = self.terms.kinds
        fit = self.fitted.numeric.get(effect)
        if fit is None or cause not in fit.terms or kinds[cause] != Kind.LINEAR:
            return False
        at = fit.terms
        cov = self.search.cov(self.search.excluded[effect])
        noisy = (kinds[at] == Kind.LINEAR) & (at != cause)
        if not noisy.any():
            return False
        among = cov[np.ix_(at, at)]
        shared = cov[at, effect]
        place = at.tolist().index(cause)
        inverse = np.linalg.pinv(among)
        sign = np.sign((inverse @ shared)[place])
        stderr = np.sqrt(inverse[place, place] * fit.residual.var() / len(fit.residual))
        errors = np.minimum(_ERROR, _ERROR_OF_UNIQUE_PART / inverse.diagonal()) * noisy
        # The error is put on each other parent in turn, and then nearly all of it on all at once.
        return any(
            sign * np.linalg.lstsq(among - np.diag(taken), shared)[0][place] < 2 * stderr
            for taken in (*np.diag(errors)[noisy], errors / 1.2)
        )

    @cached_property
    def approximate(self) -> bool:
        """Whether the model misfits so widely that its faint edges mostly patch up the misfit."""
        unfit = self.dependent.any(axis=1) | self.changed.any(axis=0)
        return bool(unfit.sum() >= max(self.count / 4, 3))

    # Whether a hidden cause could stand behind an edge

    @cached_property
    def suspicions(self) -> dict[Link, Suspicion]:
        return {
            (effect, cause): suspicion(
                self.fitted,
                cause,
                effect,
                bool(self.shaped[[cause, effect]].any()) or self.fitted.nonlinear(effect),
            )
            for effect, cause in self.links
            if cause < self.count
            and not self.study.coarse[[cause, effect]].any()
            and not self.search.required[effect, cause]
        }

    @cached_property
    def explained_away(self) -> list[Link]:
        """The edges that only stand in for a hidden cause."""
        return [
            link
            for link, suspected in self.suspicions.items()
            if suspected.certain and suspected.gain > _CONFOUNDED
        ]

    @cached_property
    def confounded(self) -> list[Link]:
        """Those, and unlinked pairs whose noises are dependent though each mechanism fits."""
        linked = self.fitted.instantaneous | self.fitted.instantaneous.T
        dependent = self.dependent | self.dependent.T
        sound = ~(dependent & linked).any(axis=1) & ~self.changed.any(axis=0)
        apart = np.tril(dependent & ~linked & np.outer(sound, sound))
        return sorted({*self.explained_away, *links_of(apart)})

    @cached_property
    def kept(self) -> FittedGraph:
        """Without the edges that stand in for hidden causes, and those that corrected for them."""
        if not self.explained_away:
            return self.fitted
        parents = list(self.parents)
        for effect, cause in self.explained_away:
            gone = [cause, *self.suspicions[effect, cause].corrections]
            required = self.search.required[effect]
            parents[effect] = tuple(k for k in parents[effect] if k not in gone or required[k])
        return FittedGraph(self.search, self.search.graph(self.fitted.graph.order, parents))

    def _hidden_cause_fits(self, effect: int, cause: int) -> bool:
        """Whether one fits as well as the edge, or as the edge that this one may only correct."""
        for other in self.parents[effect]:
            suspected = self.suspicions.get((effect, other))
            if suspected and (other == cause or cause in suspected.corrections):
                # Among Gaussians a tie is the rule. It counts once a hidden cause has been found.
                is_shaped = suspected.shape_tested and self.shaped[[effect, other]].any()
                tie_counts = is_shaped or self.explained_away
                if suspected.gain > (-0.5 if tie_counts else _CONFOUNDED):
                    return True
        return False

    def _moved_by_intervention(self, effect: int, cause: int) -> bool:
        """Whether a condition changes the cause, and reaches the effect through the cause alone."""
        search = self.search
        apart = self.fitted.apart(effect)
        side_effects = self.acted_on[:, effect] | self.changed[:, effect]
        instruments = self.acted_on[:, cause % search.count] & ~side_effects
        if not instruments.any() or (len(instruments) == 2 and side_effects.any()):
            return False
        others = all_but(self.parents[effect], cause)
        responds = search.misfits(effect, others, apart) > search.shift_cost
        fit = search.mechanisms.fit(effect, others, search.rows(apart))
        if isinstance(fit, NumericFit) and not search.model.batches:
            responds |= search.terms.shifts(fit)
        # Of two conditions, each is only the other's contrast.
        return bool((responds if len(responds) == 2 else responds & instruments).any())

    def _passes_through(self, witness: int, cause: int, effect: int) -> bool:
        """Whether the witness tells of the effect while the cause is unknown, and only then."""
        search = self.search
        parents = self.parents[effect]
        unknown, known = (
            search.cost(effect, given) - search.cost(effect, tuple(sorted({*given, witness})))
            for given in (all_but(parents, cause), parents)
        )
        # Falling short of an edge's price is not enough: the rest must look like chance.
        return bool(unknown > 0 and known + search.edge_cost < _PRESENT * search.temper)

    def _is_visible(self, effect: int, cause: int, arrowheads: Array) -> bool:
        """Whether the edge is visible (Zhang, 2008), which no hidden cause of both ends allows.

        That takes a witness: a neighbour of the cause that is known not to be its effect, and that
        is no neighbour of the effect. A hidden cause would leave those two independent.
        """
        mask = self.fitted.mask
        count = self.count
        # Within one row of a series, effects are faster than the sampling. The row then blends
        # several steps, which breaks the independences that a witness relies on.
        if self.study.lags and cause < count:
            return False
        earlier = cause - cause % count  # a lagged cause has the same neighbours, as much earlier
        weights = arrowheads[cause % count]
        total = 0.0
        for neighbour in np.flatnonzero(weights[: len(weights) - earlier]).tolist():
            witness = neighbour + earlier
            adjacent = mask[effect, witness] or (witness < count and mask[witness, effect])
            if total < 1 and not adjacent and self._passes_through(witness, cause, effect):
                total += weights[neighbour]
        return total >= 1

    def _noise_decides(self, effect: int, cause: int) -> bool:
        """Whether the noise rules out a hidden cause, and the reverse through any sensor."""
        suspected = self.suspicions.get((effect, cause))
        return (
            suspected is not None
            and suspected.margin >= MARGIN
            and not self.fitted.heteroscedastic(effect)
            and not self.search.model.equal_variance
            and not reverse_fits(self._pair(effect, cause), self.rng)
        )

    def _arrowheads(self, firm: Array) -> Array:
        """[i, j]: on a firm edge, 1 if i is no cause of j whatever is hidden; ½ if only probably.

        Time, knowledge and interventions on i give 1. A collider gives ½, since two paths that
        nearly cancel can fake one, and so both of its parents must be witnesses (a Y-structure).
        """
        linked = {frozenset(link) for link in self.links}
        arrowheads = np.zeros(firm.shape)
        for child, row in enumerate(firm & (self.margins[1] >= MARGIN)):
            parents = np.flatnonzero(row).tolist()
            for first, second in combinations(parents, 2):
                if {first, second} not in linked:
                    arrowheads[child, [first, second]] = 0.5
            for parent in parents:
                moves_child_alone = self.acted_on[:, child] & ~self.acted_on[:, parent % self.count]
                if self.told[child, parent] or moves_child_alone.any():
                    arrowheads[child, parent] = 1
        return arrowheads

    # All of it, for each edge

    def _doubts(self, effect: int, cause: int) -> EdgeEvidence:
        link = (effect, cause)
        study = self.study
        is_lagged = cause >= study.count
        presence = self._presence(effect, cause)
        undirected, curved = (not is_lagged and mask[link] for mask in self.undirected)
        margin = 0.0 if undirected else self.margins[1][link]
        doubts = {
            "mixed": self.mixed,
            "coarse": undirected and study.coarse[[effect, cause]].any(),
            "curved": curved,
            "open": margin < _DIRECTED,
            "weak": self.margins[0][link] < _PRESENT,
            "serial": presence < _PRESENT,
            # A group's mean can be taken out of a number, but not out of a category.
            "groups": study.grouped
            and not study.numeric[[effect, cause % self.count]].any()
            and joint_autocorrelation_time(*self.terms.standard[[effect, cause]]) > 1,
            "noise": self.misfit[effect],
            "tainted": (self.fitted.instantaneous[effect] & self.misfit).any(),
            "changed": self.changed[:, effect].any(),
            "symmetric": is_lagged and study.is_reversible and cause % study.count != effect,
            "hidden": self._hidden_cause_fits(effect, cause),
            "error": self._explained_by_error(effect, cause),
        }
        required = self.search.required[link]
        return EdgeEvidence(
            confidence=1.0 if required else certainty(presence) * certainty(margin),
            directed=margin >= _DIRECTED,
            doubts=() if required else holding(doubts),
            required=required,
        )

    def edges(self) -> dict[Link, EdgeEvidence]:
        """For the edges that are kept."""
        edges = {link: self._doubts(*link) for link in self.links if self.kept.mask[link]}
        firm = np.zeros_like(self.fitted.mask)
        for link, evidence in edges.items():
            firm[link] = not evidence.doubts
        arrowheads = self._arrowheads(firm)
        for link, evidence in edges.items():
            if not firm[link] or evidence.required or self.margins[0][link] < MARGIN:
                continue
            if self._moved_by_intervention(*link):
                edges[link] = evidence._replace(grounds="intervention")
            elif self._is_visible(*link, arrowheads):
                edges[link] = evidence._replace(grounds="pattern")
            elif self._noise_decides(*link):
                edges[link] = evidence._replace(grounds="noise")
            if edges[link].grounds:
                arrowheads[link] = 1
        return edges

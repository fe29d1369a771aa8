"""The evidence for each edge of a fitted graph, and the verdict that follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from headwater.causal._discovery.edges import dependent_noise, reversible
from headwater.causal._discovery.general.fitted import FittedGraph
from headwater.causal._discovery.general.hidden import Suspicion, suspicion
from headwater.causal._discovery.general.lags import sorted_by
from headwater.causal._discovery.general.search import MechanismSearch
from headwater.causal._discovery.general.terms import Kind
from headwater.causal._discovery.orders import Graph
from headwater.causal._discovery.result import Verdict
from headwater.causal.measurements import is_coarse
from headwater.core.arrays import Array
from headwater.measure.independence import memory

Link = tuple[int, int]  # (effect, cause)

# In nats: what a supported edge must gain on the best graph without it, and with it reversed.
_PRESENT, _DIRECTED = 2.0, 4.0
# In nats, for a hidden cause: enough to claim one; to stay in doubt where the laws could tell; and
# to stay in doubt where another edge shows signs of one.
_CONFOUNDED, _SUSPECT, _CLEARED = 3.0, -0.5, -6.0
# In nats a row, or 2% of the variance left: what an edge must gain where the model misfits.
LEAST_GAIN = 0.01
_SHAPED = 3.0  # the gain of a noise that is clearly not Gaussian
# Measurement error is allowed for up to these shares of a parent's variance, and of its own part.
_ERROR, _ERROR_OF_OWN = 0.1, 0.3
_MISFIT_ROWS = 200  # where the model does not fit, more rows than this add no certainty
_CHANGED = 0.02  # in nats a row, the misfit of a condition that has changed a mechanism

_DRIFT = 3.0  # the number of neighbouring values of a noise that are worth one, if it drifts
_MISFITS = ("noise", "tainted", "changed", "drift")
REASONS = {
    "noise": "the effect's noise is not independent",
    "tainted": "the noise of one of the effect's causes is not independent",
    "changed": "the effect's mechanism changes under a condition that should not set it",
    "drift": "its noise drifts from row to row, as with batches, and so does a cause's",
    "open": "the reverse fits as well",
    "coarse": "a discrete or heavily tied column cannot show the direction",
    "close": "the reverse fits nearly as well",
    "serial": "neighbouring rows are alike, so chance could give this edge",
    "weak": "a graph without it fits nearly as well",
    "hidden": "a hidden common cause could explain it",
    "error": "measurement error in another cause could explain it",
    "faint": "it is so faint that a slight misfit elsewhere could explain it",
    "refits": "under 80% of bootstrap refits have it",
    "unconfirmed": "the search with a score does not find it",
    "cycle": "it was fitted as if there were no cycle",
    "untested": "a side effect of an intervention could explain it",
    "unset": "the interventions cannot show that it is direct",
}


class Judgement(NamedTuple):
    verdict: Verdict
    confidence: float
    doubt: str  # a key of REASONS, or nothing
    directed: bool

    @property
    def reason(self) -> str:
        return REASONS.get(self.doubt, "")


def certainty(margin: float) -> float:
    """From ½ at no margin towards 1, slowly, so that large margins still differ."""
    return 1 - 0.5 / (1 + max(margin, 0.0) / 2) if margin < np.inf else 1.0


@dataclass(frozen=True, eq=False)
class Review:
    fitted: FittedGraph
    optima: Sequence[Graph]
    wider: (
        FittedGraph | None
    )  # the best graph with every kind of mechanism, which did little better
    seed: int

    @cached_property
    def links(self) -> list[Link]:
        return [(effect, cause) for effect, cause in np.argwhere(self.fitted.mask).tolist()]

    @cached_property
    def margins(self) -> tuple[Array, Array]:
        """How much worse the best graph found is without each edge, and with each reversed."""
        absent, turned = self._margins(self.fitted.search, self.optima)
        if self.wider is not None:  # a slight curve or spread can pass for a noise's shape
            others = [self.wider.graph, *self.optima]
            turned = np.minimum(turned, self._margins(self.wider.search, others)[1])
        return absent, turned

    def _margins(self, search: MechanismSearch, others: Sequence[Graph]) -> tuple[Array, Array]:
        best, *rivals = (search.graph(g.order, g.parents) for g in (self.fitted.graph, *others))
        absent, turned = np.full((2, *self.fitted.mask.shape), np.inf)
        count = search.count
        for effect, cause in self.links:
            if cause < count:
                rivals += search.nearby(best, best, (cause, effect), {tuple(best.parents)})
            parents = best.parents[effect]
            fewer = search.without(effect, cause, best)
            absent[effect, cause] = (
                search.cost(effect, fewer) - search.cost(effect, parents)
            ) / search.temper
        for rival in rivals:
            behind = rival.behind(best) / search.temper
            for effect, (old, new) in enumerate(zip(best.parents, rival.parents, strict=True)):
                for cause in set(old) - set(new) if old != new else ():
                    table = turned if cause < count and effect in rival.parents[cause] else absent
                    table[effect, cause] = min(table[effect, cause], behind)
        # An edge that vanishes when its ends change places has no rival the other way round.
        return absent, np.where(np.isinf(turned) & ~self.told, absent + _DIRECTED, turned)

    @cached_property
    def told(self) -> Array:
        """The directions that follow from time or from knowledge."""
        search = self.fitted.search
        told = np.ones_like(search.allowed)
        told[:, : search.count] = search.knowledge.required | search.knowledge.forbidden.T
        return told

    @cached_property
    def coarse(self) -> Array:
        study = self.fitted.search.study
        columns = zip(study.states, study.values.T, strict=False)
        rows = [self.fitted.search.rows(self.fitted.apart(k)) for k in range(study.count)]
        return np.array(
            [bool(s) or is_coarse(x[at]) for (s, x), at in zip(columns, rows, strict=True)]
        )

    @cached_property
    def shaped(self) -> Array:
        """The continuous variables whose noise is clearly not Gaussian."""
        gains = [getattr(fit, "shape_gain", 0.0) for fit in self.fitted.fits]
        return (np.array(gains) > _SHAPED * max(np.log10(len(gains)), 1) ** 2.5) & ~self.coarse

    def reversible(self, set_too: Sequence[int] = ()) -> Array:
        """The edges that an equivalent graph reverses, were these variables intervened on too."""
        fitted, count = self.fitted, self.fitted.search.count
        rich = np.array([fitted.nonlinear(k) or fitted.spreading(k) for k in range(count)])
        telling = self.shaped | rich
        fixed = (telling | telling[:, None]) & ~(self.coarse | self.coarse[:, None])
        moved = fitted.shifted & (not fitted.search.model.batches)
        for child, regimes in enumerate(fitted.regimes):
            moved[list(regimes.hard + regimes.soft), child] = True
            fixed[child] |= bool(regimes.hard)
            fixed[:, child] |= bool(regimes.hard)
        fixed &= self.margins[1][:, :count] >= _DIRECTED
        fixed[list(set_too)] = fixed[:, list(set_too)] = True
        # Earlier rows and conditions are causes too, and make colliders like any other.
        outer = np.hstack([fitted.mask[:, count:], moved.T])
        outer = outer[:, outer.any(axis=0)]
        size = count + outer.shape[1]
        mask, known = np.zeros((size, size), bool), np.ones((size, size), bool)
        mask[:count] = np.hstack([fitted.mask[:, :count], outer])
        known[:count, :count] = fixed | self.told[:, :count]
        return reversible(mask, known)[:count, :count]

    @cached_property
    def dependent(self) -> Array:
        """[i, j]: whether i's noise depends on j's, or on j where that is its parent."""
        fitted, rng = self.fitted, np.random.default_rng(self.seed)
        data = fitted.search.terms.standard[: fitted.search.count].T
        return dependent_noise(data, fitted.noise, fitted.graph.mask(), rng)

    @cached_property
    def changed(self) -> Array:
        """(conditions, variables): mechanisms that differ by more than a shift, though not set."""
        fitted, search = self.fitted, self.fitted.search
        changed = np.zeros_like(search.study.targets)
        if len(search.members) > 1:
            sizes = np.array([len(rows) for rows in search.members])
            for child, parents in enumerate(fitted.graph.parents):
                gains = search.misfits(child, parents, fitted.apart(child))
                changed[:, child] = gains > np.maximum(
                    _CHANGED * sizes, 3 * search.edge_cost / search.temper + len(parents)
                )
        return changed

    @cached_property
    def suspicions(self) -> dict[Link, Suspicion]:
        fitted, count = self.fitted, self.fitted.search.count
        return {
            (effect, cause): suspicion(
                fitted, cause, effect, bool(self.shaped[[cause, effect]].any())
            )
            for effect, cause in self.links
            if cause < count
            and not self.coarse[[cause, effect]].any()
            and not fitted.search.required[effect, cause]
        }

    @cached_property
    def explained_away(self) -> list[Link]:
        """The edges that only stand in for a hidden cause."""
        return [
            link
            for link, found in self.suspicions.items()
            if found.certain and found.total > _CONFOUNDED
        ]

    @cached_property
    def confounded(self) -> list[Link]:
        """Those, and unlinked pairs whose noises are dependent though each mechanism fits."""
        mask, dependent = self.fitted.graph.mask(), self.dependent | self.dependent.T
        sound = ~(dependent & (mask | mask.T)).any(axis=1) & ~self.changed.any(axis=0)
        apart = np.tril(dependent & ~mask & ~mask.T & np.outer(sound, sound))
        return sorted({*self.explained_away, *((i, j) for i, j in np.argwhere(apart).tolist())})

    @cached_property
    def kept(self) -> FittedGraph:
        """Without the edges that stand in for hidden causes, and those that corrected for them."""
        fitted, parents = self.fitted, list(self.fitted.graph.parents)
        for effect, cause in self.explained_away:
            gone = [cause, *self.suspicions[effect, cause].corrections]
            required = fitted.search.required[effect]
            parents[effect] = tuple(k for k in parents[effect] if k not in gone or required[k])
        changed = fitted.search.graph(fitted.graph.order, parents)
        return FittedGraph(fitted.search, changed) if self.explained_away else fitted

    @cached_property
    def mostly_shaped(self) -> bool:
        return bool(self.shaped.sum() >= max((~self.coarse).sum() / 2, 1))

    @cached_property
    def misfit(self) -> Array:
        """The variables whose noise depends on more than a hidden cause that was found."""
        dependent = self.dependent.copy()
        for link in self.explained_away:
            dependent[link] = dependent[link[::-1]] = False
        return dependent.sum(axis=1) > 0

    @cached_property
    def suspect(self) -> bool:
        return any(found.total > _CONFOUNDED / 2 for found in self.suspicions.values())

    def _hidden(self, effect: int, cause: int) -> bool:
        for other in self.fitted.graph.parents[effect]:
            found = self.suspicions.get((effect, other))
            if found and (other == cause or cause in found.corrections):
                # Once there are signs of one hidden cause, an edge must show that it is no other.
                if self.mostly_shaped and found.shape is not None:
                    limit = _CLEARED if self.suspect else _SUSPECT
                else:
                    limit = (
                        _SUSPECT if self.explained_away and not self.mostly_shaped else _CONFOUNDED
                    )
                if found.total > limit:
                    return True
        return False

    def _explained_by_error(self, effect: int, cause: int) -> bool:
        """A parent that is measured with error leaves part of its effect to its correlates."""
        search, fit = self.fitted.search, self.fitted.numeric.get(effect)
        if fit is None or cause not in fit.terms or search.terms.kinds[cause] != Kind.LINEAR:
            return False
        at, cov = fit.terms, search.cov(effect)
        among, shared, own = cov[np.ix_(at, at)], cov[at, effect], at.tolist().index(cause)
        inverse = np.linalg.pinv(among)
        weight = (inverse @ shared)[own]
        error = np.sqrt(inverse[own, own] * fit.residual.var() / len(fit.residual))
        noisy = (search.terms.kinds[at] == Kind.LINEAR) & (at != cause)
        errors = np.minimum(_ERROR, _ERROR_OF_OWN / inverse.diagonal()) * noisy
        for taken in (*np.diag(errors)[noisy], errors / 1.2)[: 0 if not noisy.any() else None]:
            corrected = np.linalg.lstsq(among - np.diag(taken), shared)[0][own]
            if corrected * np.sign(weight) < 2 * error:
                return True
        return False

    @cached_property
    def is_sorted(self) -> bool:
        """Whether a column sets the order of the rows, which then says nothing of drift."""
        values = self.fitted.search.study.values[:, : self.fitted.search.count]
        return bool((sorted_by(values) & ~self.coarse).any())

    @cached_property
    def drifting(self) -> Array:
        """The variables whose noise changes slowly: time or the batch is a hidden cause of them."""
        values = self.fitted.search.study.values[:, : self.fitted.search.count]
        slow = np.array([memory(noise) > _DRIFT for noise in self.fitted.noise.T])
        return slow & ~sorted_by(values) & (not self.is_sorted)

    @cached_property
    def approximate(self) -> bool:
        """Whether the model misfits so widely that its faint edges mostly patch up the misfit."""
        unfit = self.dependent.any(axis=1) | self.changed.any(axis=0) | self.drifting
        near = self.fitted.graph.mask() | self.fitted.graph.mask().T
        # A true faint edge could be anywhere, but a patch closes a triangle.
        closing = {(i, j) for i, j in self.faint if j < len(near) and (near[i] & near[j]).any()}
        return len(self.patches | closing) >= max(len(self.links) / 6, 3) or unfit.sum() >= max(
            len(unfit) / 4, 3
        )

    @cached_property
    def patches(self) -> set[Link]:
        return {link for link in self.links if self._explained_by_error(*link)}

    @cached_property
    def faint(self) -> set[Link]:
        search = self.fitted.search
        least = LEAST_GAIN * len(search.study.values) - search.edge_cost
        return {link for link in self.links if self.margins[0][link] < least}

    def _presence(self, effect: int, cause: int) -> tuple[float, bool]:
        """The margin once the likeness of neighbouring rows is allowed for, and whether it was."""
        search, margin = self.fitted.search, float(self.margins[0][effect, cause])
        series = self.fitted.noise[:, effect], search.terms.standard[cause]
        inflation = 1.0 if self.is_sorted else memory(*series)
        price = search.edge_penalty(effect, cause) / search.temper
        return (margin + price) / inflation - price, inflation > 1.2 and margin >= _PRESENT

    @cached_property
    def judgements(self) -> dict[Link, Judgement]:
        """For the edges that are kept."""
        fitted, count, found = self.fitted, self.fitted.search.count, {}
        open_, misfit = self.reversible(), self.misfit
        temper = max(len(fitted.noise) / _MISFIT_ROWS / fitted.search.temper, 1.0)
        for link in self.links:
            if not self.kept.mask[link]:
                continue
            (effect, cause), (presence, serial) = link, self._presence(*link)
            now = cause < count
            direction = 0.0 if now and open_[link] else float(self.margins[1][link])
            doubts = {
                "coarse": direction < 0.5 and self.coarse[[effect, cause % count]].any(),
                "open": direction < 0.5,
                "close": direction < _DIRECTED,
                "noise": misfit[effect],
                "tainted": (fitted.mask[effect, :count] & misfit).any(),
                "changed": self.changed[:, effect].any(),
                "drift": self.drifting[effect]
                and (fitted.mask[effect, :count] & self.drifting).any(),
                "serial": presence < _PRESENT and serial,
                "weak": presence < _PRESENT,
                "hidden": self._hidden(effect, cause),
                "error": link in self.patches,
                "faint": link in self.faint and (bool(self.patches) or len(self.faint) > 2),
            }
            unfit = any(doubts[key] for key in _MISFITS)
            scale = temper if unfit else 1.0
            confidence = certainty(presence / scale) * certainty(direction / scale)
            confidence *= (
                0.85 ** bool(unfit) * 0.75 ** int(doubts["hidden"]) * 0.6 ** doubts["error"]
            )
            doubt = next((key for key, holds in doubts.items() if holds), "")
            verdict: Verdict = "ambiguous" if doubt else "supported"
            if doubt in _MISFITS:
                verdict = "dependent"
            if fitted.search.required[link]:
                verdict, confidence, doubt = "required", 1.0, ""
            found[link] = Judgement(verdict, float(confidence), doubt, direction >= _DIRECTED)
        return found

    def best_intervention(
        self, judgements: Mapping[Link, Judgement]
    ) -> tuple[int | None, list[Link]]:
        """The variable whose setting would settle most unsettled edges, and those edges."""
        count = self.fitted.search.count
        unsettled = np.zeros((count, count), bool)
        for (effect, cause), found in judgements.items():
            if cause < count and found.verdict in ("ambiguous", "dependent"):
                unsettled[effect, cause] = True
        touching = (unsettled | unsettled.T).sum(axis=1)
        touching[[k for k, regimes in enumerate(self.fitted.regimes) if regimes.hard]] = 0
        before, options = self.reversible(), []
        for node in np.argsort(-touching, kind="stable")[:8].tolist():
            if touching[node]:
                own = np.arange(count) == node
                settled = unsettled & (own | own[:, None] | (before & ~self.reversible([node])))
                options.append((node, [(i, j) for i, j in np.argwhere(settled).tolist()]))
        return max(options, key=lambda option: len(option[1]), default=(None, []))

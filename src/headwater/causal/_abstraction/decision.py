"""From one method's comparisons to a verdict.

Proof and refutation are separate. A proof maps whole families at once. A refutation is always a
few single interventions that no ω can serve. Where neither is found, the verdict is "undecided".
"""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from headwater.causal._abstraction.comparing import (
    FALSE_ALARM,
    MACRO,
    MICRO,
    Algebra,
    Comparator,
    Sampling,
)
from headwater.causal._abstraction.matching import Matcher
from headwater.causal._abstraction.notions import is_uniform, stronger_notions
from headwater.causal._abstraction.result import Check, Deviation, Witness
from headwater.causal._abstraction.search import OmegaSearch, SearchLimitError
from headwater.causal._abstraction.symbolic import Symbolic
from headwater.causal._scm.geometry import TOLERANCE, far_members, probes
from headwater.causal._scm.interventions import Family, do_text
from headwater.causal._scm.transformation import Transformation
from headwater.core.errors import counted, listing
from headwater.core.progress import progress

Refutation = tuple[Witness, str]

TUNED = (
    "It is exact only because of how the noise is tuned: under some other law of the micro noise, "
    "no law of the macro noise would do with this ω. So it is not a uniform transformation."
)
_PARTIAL = (
    "The equations were not shown to be defined everywhere, and to have one solution. Wherever one "
    "model fails in that, so does the other."
)


class Decision:
    def __init__(
        self,
        problem: Transformation,
        method: Comparator,
        singles: list[Family],
        rng: np.random.Generator,
    ) -> None:
        self.problem, self.method, self.singles, self.rng = problem, method, singles, rng
        self.matcher, self.items = Matcher(problem, method), problem._items()
        self.families = [item for item in self.items if item.parameters]
        self.micro, self.macro = problem.micro._label, problem.macro._label

    def _search(self, items: list[Family]) -> OmegaSearch:
        options = []
        with progress("Checking", len(items)) as advance:
            for item in items:
                options.append(self.matcher.options(item))
                advance()
        return OmegaSearch(items, options)

    @cached_property
    def whole(self) -> OmegaSearch:
        return self._search(self.items)

    @cached_property
    def probed(self) -> OmegaSearch:
        if not self.families:
            return self.whole
        unproven = (f for f in self.families if not self.matcher.options(f))
        far = [member for family in unproven for member in self.method.suspects(family)]
        far += self.gaps[0] * self.method.proves_families
        return self._search(list({single.key: single for single in self.singles + far}.values()))

    @cached_property
    def gaps(self) -> tuple[list[Family], list[Family]]:
        return self.matcher.gaps(self.families)

    def _bound(self) -> float | None:
        """None if no sampled comparison was left standing, so that every match is a proof."""
        return max(
            (o.bound for o in self.method._outcomes.values() if o.bound is not None), default=None
        )

    def _result(self, verdict: Any, reason: str, sampled: bool = False, **more: Any) -> Check:
        name = (
            Sampling.name if sampled and not isinstance(self.method, Algebra) else self.method.name
        )
        return Check(verdict, reason, name, TOLERANCE, **more)

    def prove(self) -> Check | None:
        proven = not isinstance(self.method, Sampling) and not self._special_families()
        images = self.whole.solve(self.problem.macro._allowed) if proven else None
        if images is None:
            return None
        pairs = list(zip(self.items, images, strict=True))
        if any(
            self.method.compare(*pair).bound is not None for pair in pairs if not pair[0].parameters
        ):
            return None
        partly = isinstance(method := self.method, Symbolic) and any(
            method.is_partial(*pair) for pair in pairs
        )
        for single in self.singles if partly else ():  # what is visibly undefined is bad input
            method.law(MICRO, single)
        uniform, states = (
            is_uniform(self.problem, pairs, method),
            (self.problem.micro._states, self.problem.macro._states),
        )
        reason = (
            f"{'The given' if self.matcher.given else 'An'} ω matches every distribution, "
            "keeps the "
            f"order and reaches every macro intervention. This is proven by {self.method.name}, "
            f"with numbers equal to within {TOLERANCE:g} of their size."
        )
        omega = {
            do_text(a.expressions(), states[0]): do_text(b.expressions(), states[1], 14)
            for a, b in pairs
        }
        notes = (TUNED,) * (uniform is False) + (_PARTIAL,) * partly
        stronger = partial(stronger_notions, self.problem, pairs)
        return self._result(
            "exact", reason, omega=omega, uniform=uniform, notes=notes, _stronger=stronger
        )

    def _special_families(self) -> bool:
        """Whether ω treats a part of some family differently, which the proof does not follow."""
        used = (
            {id(self.problem._rule_for(family)) for family in self.families}
            if self.matcher.given
            else set()
        )
        targets = {family.targets for family in self.families}
        return any(
            id(r) not in used and r.source.targets in targets for r in self.problem._family_rules
        )

    def _mismatch(self, single: Family) -> Refutation:
        # The candidate that fixes most is the one that a reader expects to match.
        natural = self.matcher.candidates(single)[-1:]
        image, micro = (natural or self.matcher.nearest(single))[0], self.micro(single)
        shown = self.method.describe(MICRO, single), self.method.describe(MACRO, image)
        witness = Witness("distribution", (micro,), (self.macro(image),), *shown)
        difference = self.method.compare(single, image).difference
        if self.matcher.allowed(image) is None:
            return (
                witness,
                f"ω sends {micro} to {self.macro(image)}, which the macro model does not allow.",
            )
        if self.matcher.given:
            return (
                witness,
                f"ω sends {micro} to {self.macro(image)}, but the distributions differ: "
                f"{difference}.",
            )
        difference = difference or "it fixes values that the micro model does not"
        return witness, (
            f"No allowed macro intervention gives the distribution that {micro} does. The "
            f"best candidate is {self.macro(image)}, and there {difference}."
        )

    def _disorder(self, i: int, j: int) -> Refutation:
        lower, upper = (self.micro(self.probed.items[k]) for k in (i, j))
        first, second = ([self.macro(image) for image in self.probed.options[k]] for k in (i, j))
        how = "ω sends them to" if self.matcher.given else "their distributions are matched only by"
        return Witness("order", (lower, upper), (first[0], second[0])), (
            f"The order is broken: {upper} is {lower} and more, but {how} {' or '.join(first)} and "
            f"{' or '.join(second)}, of which the second does not extend the first."
        )

    def refute(self) -> Refutation | None:
        search = self.probed
        for single, options in zip(search.items, search.options, strict=True):
            if not options:
                return self._mismatch(single)
        if pair := search.broken_pair():
            return self._disorder(*pair)
        # What no family can reach must be reached by one of the listed interventions.
        allowed = self.problem.macro._allowed
        wanted = probes(allowed, self.rng) + far_members(allowed) + self.gaps[1]
        if not self._special_families():
            wanted = [
                m for m in wanted if not any(self.matcher.may_reach(f, m) for f in self.families)
            ]
        else:
            wanted = []
        if missed := search.missed(wanted) or self._beyond_listed():
            cause = (
                "ω sends nothing to it"
                if self.matcher.given
                else "no micro intervention has its distribution"
            )
            return Witness("unreached", (), (self.macro(missed),)), (
                f"Nothing reaches the macro intervention {self.macro(missed)}: {cause}."
            )
        if search.solve(wanted) is not None:
            return None
        if search.solve([]) is None:
            linked = tuple(
                self.micro(s) for s, links in zip(search.items, search.links, strict=True) if links
            )
            return Witness("order", linked, ()), (
                "Each distribution can be matched, but no choice keeps the order among "
                f"{listing(linked)}."
            )
        count = next(k for k in range(1, len(wanted) + 1) if search.solve(wanted[:k]) is None)
        last, others = self.macro(wanted[count - 1]), [self.macro(m) for m in wanted[: count - 1]]
        alone = search.solve(wanted[count - 1 : count]) is None
        return Witness("unreached", (), (last,)), (
            f"No ω that keeps the order reaches the macro intervention {last}"
            + (
                "."
                if alone
                else f" as well as {listing(others)}: too few micro interventions match them."
            )
        )

    def _beyond_listed(self) -> Family | None:
        """Finitely many micro interventions cannot reach all of a macro family."""
        open_ = [] if self.families else [f for f in self.problem.macro._allowed if f.parameters]
        members = []
        for family in open_:
            middle = np.clip(0.0, *family.bounds.T)
            low, high = np.clip([middle - 1, middle + 1], *family.bounds.T)
            members.append(family.at(np.asarray(self.rng.uniform(low, high))))
        return self.probed.missed(members)

    def _errors(self) -> list[Deviation]:
        found = []
        for single, options in zip(self.probed.items, self.probed.options, strict=True):
            proven = options and self.method.compare(single, options[0]).bound is None
            image, error = (options[0], 0.0) if proven else self.matcher.nearest(single)
            found.append(Deviation(self.micro(single), self.macro(image), error))
        for family in self.families if isinstance(self.method, Algebra) else ():
            direction = np.where(np.isinf(family.bounds[:, 1]), 1.0, -1.0) * np.isinf(
                family.bounds
            ).any(axis=1)
            direction *= self.rng.uniform(1, 2, len(direction))
            start = np.clip(0.0, *family.bounds.T)
            if direction.any() and not self.matcher.options(family):
                near, far = (
                    self.matcher.nearest(family.at(start + t * direction))[1] for t in (1e3, 1e6)
                )
                if far > 100 * near + 1e-3:
                    found.append(Deviation(self.micro(family), "any", math.inf))
        return found

    def _tried(self, errors: list[Deviation]) -> dict[str, str]:
        return {entry.micro: entry.macro for entry in errors if math.isfinite(entry.error)}

    def not_exact(self, witness: Witness, reason: str) -> Check:
        sampled = isinstance(self.method, Sampling) or "chance allows" in reason
        symbolic = isinstance(self.method, Symbolic) and not sampled
        search = self.whole if symbolic or isinstance(self.method, Algebra) else self.probed
        kept, complete = search.largest()
        errors, notes = self._errors(), []
        if symbolic:
            singles = {k for k in kept if not search.items[k].parameters}
            outcomes = {
                k: self.method.compare(search.items[k], search.options[k][0]) for k in singles
            }
            kept = [k for k in kept if k not in singles or outcomes[k].bound is None]
            if self.method.metric == Sampling.metric:
                notes.append("The verdict is proven. The errors and means come from samples.")
        if sampled:
            notes.append(
                f"This rests on sampling, which wrongly refutes at most {FALSE_ALARM:.1%} of "
                "exact pairs."
            )
        if self.matcher.given:
            notes.append("This verdict is on the given ω. Leave it out to search for another.")
        if not complete:
            notes.append("The search for the largest set on which it holds was cut short.")
        held = tuple(self.micro(search.items[k]) for k in kept)
        details = {"errors": tuple(errors), "metric": self.method.metric, "holds_on": held}
        return self._result(
            "not exact",
            reason,
            sampled,
            omega=self._tried(errors),
            witness=witness,
            notes=tuple(notes),
            **details,
        )

    def undecided(self, why: str) -> Check:
        pairs = zip(self.probed.items, self.probed.options, strict=True)
        omega, bound = {self.micro(s): self.macro(o[0]) for s, o in pairs if o}, self._bound()
        tried = counted(len(self.probed.items), "intervention")
        reason = f"No difference was found under {tried}, but {why}."
        if bound is not None:
            reason += (
                f" With {1 - FALSE_ALARM:.1%} confidence, each distribution function that was "
                f"compared differs by less than {bound:.3f}; more draws would lower that."
            )
        if self.families:
            reason += " Families were tried at a few of their members only."
        return self._result("undecided", reason, bound is not None, omega=omega, bound=bound)

    def decide(self, why_not_proven: str) -> Check:
        try:
            if result := self.prove():
                return result
            refutation = self.refute()
        except SearchLimitError:
            return self.undecided("there are too many possible maps ω to try them all")
        if refutation:
            return self.not_exact(*refutation)
        if self._bound() is not None:
            return self.undecided(why_not_proven)
        return self.undecided("no single map was found that provably serves each whole family")

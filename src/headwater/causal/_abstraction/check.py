"""Decide whether a transformation is exact (Rubenstein, Weichwald et al., 2017).

Proof and refutation are separate. A proof maps whole families at once. A refutation is always a
few single interventions that no ω can serve. Where neither is found, the verdict is "undecided".
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import compress, starmap
from typing import Any

import numpy as np
from numpy.linalg import lstsq

from headwater.causal._abstraction.distribution_tests import (
    FALSE_ALARM,
    Algebra,
    DistributionTest,
    Enumeration,
    Sampling,
    Symbolic,
)
from headwater.causal._abstraction.notions import Pairs, is_uniform, stronger_notions
from headwater.causal._abstraction.omega import (
    OmegaSearch,
    SearchLimitError,
    covered,
    gap,
    may_include,
)
from headwater.causal._abstraction.result import Check, CheckVerdict, Deviation, Witness
from headwater.causal._scm.arithmetic import TYPED_DIGITS, allowance
from headwater.causal._scm.finite import IntractableError
from headwater.causal._scm.geometry import (
    FINE,
    TOLERANCE,
    Families,
    close,
    far_members,
    has_member,
    probes,
)
from headwater.causal._scm.interventions import Family, Targets
from headwater.causal._scm.syntax import walk
from headwater.causal._scm.transformation import Transformation
from headwater.causal._symbolic.polynomials import proving
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.parallel import serial_blas
from headwater.core.progress import progress
from headwater.core.pytorch import evaluating, seeded
from headwater.core.validation import RandomState, check_count, check_positive, generator

_MOST_DRAWS = 5_000_000
_MOST_NEIGHBOURS = 64  # macro interventions whose distance from one micro intervention is measured

_TUNED = (
    "It is exact only because of how the noise is tuned: under some other distribution of the "
    "micro noise, no distribution of the macro noise would do with this ω. So it is not a uniform "
    "transformation."
)
_PARTIAL = (
    "The equations were not shown to be defined everywhere, and to have one solution. Wherever one "
    "model fails in that, so does the other."
)

Refutation = tuple[Witness, str]


class _Matcher:
    """Which macro interventions could stand for a micro one.

    An intervention makes its targets constant. So for each set of macro targets there is at most
    one candidate: the one that sets them to the constants that τ has under the micro intervention.
    """

    def __init__(self, test: DistributionTest) -> None:
        self.test = test
        self.problem = test.problem
        self.is_given = bool(self.problem._rules)
        allowed = self.problem.macro._allowed
        self.groups: dict[Targets, list[Family]] = {}
        for family in sorted(allowed, key=lambda family: len(family.targets)):
            self.groups.setdefault(family.targets, []).append(family)
        self.columns = {targets: list(map(test.names.index, targets)) for targets in self.groups}
        self.singles = {family: family for family in allowed if not family.parameters}
        self.is_covered = cache(lambda image: covered(image, self.groups.get(image.targets, [])))

    def allowed(self, single: Family, error: Array | float = 0.0) -> Family | None:
        """The allowed macro intervention that this is, to within its rounding error."""
        if single in self.singles:
            return self.singles[single]
        for other in self.groups.get(single.targets, []):
            if other.parameters and has_member(other, single):
                return single
            if not other.parameters and close(other.offset, single.offset, error / FINE, FINE):
                return other
        return None

    def images(self, item: Family) -> list[Family]:
        """What ω gives, or else the candidates, those with the fewest targets first."""
        if self.is_given:
            image = self.problem._image(item)
            if item.parameters:
                return [image]
            return [self.allowed(image, 1e-13 * abs(item.offset).max(initial=0.0)) or image]
        if item.parameters:
            return list(filter(None, (self.test.image(item, targets) for targets in self.groups)))
        mean, deviation, _ = self.test.marginals(self.test.micro, item)
        candidates = (
            self.allowed(Family.single(targets, mean.value[at]), mean.error[at])
            for targets, at in self.columns.items()
            if not deviation[at].any()
        )
        return list(filter(None, candidates))

    def is_allowed(self, image: Family) -> bool:
        return self.is_covered(image) if image.parameters else bool(self.allowed(image))

    def options(self, item: Family) -> list[Family]:
        """The images under which the distributions match; for a family, provably and throughout."""
        if item.parameters and not self.test.proves_families:
            return []
        images = filter(self.is_allowed, self.images(item))
        if item.parameters:
            return [image for image in images if self.test.serves(item, image)]
        return [image for image in images if not self.test.compare(item, image)]

    def neighbours(self, item: Family) -> list[Family]:
        """The macro interventions that may come closest, even if none matches."""
        images = self.images(item)
        if self.is_given or item.parameters:
            return images
        is_natural = images and (images[-1].targets or not item.targets)
        if is_natural and self.test.metric == Sampling.metric:  # each distance costs a sample
            return images[-1:]
        mean = self.test.marginals(self.test.micro, item).mean.value
        for targets, group in self.groups.items():
            wanted = mean[self.columns[targets]]
            members = [f.at(f.nearest(lstsq(f.slope, wanted - f.offset)[0])) for f in group]
            members.sort(key=lambda member: abs(member.offset - wanted).sum())
            images += members if len(self.singles) <= _MOST_NEIGHBOURS else members[:1]
        return images if isinstance(self.test, Algebra) else images[:_MOST_NEIGHBOURS]

    def nearest(self, single: Family) -> tuple[Family, float]:
        distances = {image: self.test.distance(single, image) for image in self.neighbours(single)}
        return min(distances.items(), key=lambda entry: entry[1])

    def may_reach(self, family: Family, macro: Family) -> bool:
        """False only if it is certain that no member of the micro family can map to `macro`."""
        if self.is_given:
            return may_include(self.problem._image(family), macro)
        return self.test.may_reach(family, macro)


class _Inquiry:
    """From one test's comparisons to a verdict. `singles` stand for the micro families."""

    def __init__(self, test: DistributionTest, sampling: Sampling, singles: list[Family]) -> None:
        self.test = test
        self.sampling = sampling
        self.singles = singles
        self.problem = problem = test.problem
        self.matcher = _Matcher(test)
        self.items = problem._items()
        self.families = [item for item in self.items if item.parameters]
        self.required = problem.macro._allowed
        self.micro = problem.micro._label
        self.macro = problem.macro._label
        # Whether ω has an entry for a part of some family, which no proof follows.
        used = {problem._source(family) for family in self.families if problem._rules}
        targets = {family.targets for family in self.families}
        self.splits_family = any(
            s.parameters and s.targets in targets for s in problem._rules.keys() - used
        )

    def _search(self, items: Families) -> OmegaSearch:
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
        """Among single interventions, with those at which a family is most likely to fail."""
        if not self.families:
            return self.whole
        singles = self.singles.copy()
        if self.test.proves_families:
            for family in self.families:
                if not self.matcher.options(family):
                    singles += self.test.suspects(family)
                points = (gap(image, self.required) for image in self.matcher.images(family))
                singles += map(family.at, filter(None, points))
        return self._search(list(dict.fromkeys(singles)))

    def _result(
        self, verdict: CheckVerdict, reason: str, sampled: bool = False, **more: Any
    ) -> Check:
        test = self.sampling if sampled and not isinstance(self.test, Algebra) else self.test
        return Check(verdict, reason, test.name, TOLERANCE, self.problem, **more)

    def _is_proven(self, item: Family, image: Family) -> bool:
        """For one of the item's options."""
        return bool(item.parameters) or self.test.compare(item, image) == ""

    def _solved(self, search: OmegaSearch) -> Pairs:
        """Each item with its image under an ω that keeps the order and is onto, if any does."""
        images = [] if self.splits_family else search.solve(self.required)
        return list(zip(self.items, images, strict=False))

    def _written(self, pairs: Pairs) -> dict[str, str]:
        return {self.problem.micro._text(a): self.problem.macro._text(b, 14) for a, b in pairs}

    def prove(self) -> Check | None:
        test = self.test
        pairs = [] if test is self.sampling else self._solved(self.whole)
        if not pairs or not all(starmap(self._is_proven, pairs)):
            return None
        uniform = is_uniform(self.problem, pairs, isinstance(test, Enumeration))
        notes = [_TUNED] if uniform is False else []
        if isinstance(test, Symbolic) and any(starmap(test.is_partial, pairs)):
            notes.append(_PARTIAL)
            for single in self.singles:  # what is visibly undefined is bad input
                test.marginals(test.micro, single)
        return self._result(
            "exact",
            f"{'The given' if self.matcher.is_given else 'An'} ω matches every distribution, keeps "
            f"the order and reaches every macro intervention. This is proven by {test.name}, with "
            f"numbers equal to within {TOLERANCE:g} of their size.",
            omega=self._written(pairs),
            uniform=uniform,
            notes=tuple(notes),
            _stronger=partial(stronger_notions, self.problem, pairs),
        )

    def _mismatch(self, single: Family) -> Refutation:
        test = self.test
        # The candidate that fixes most is the one that a reader expects to match.
        image = (self.matcher.images(single)[-1:] or self.matcher.nearest(single))[0]
        micro = self.micro(single)
        macro = self.macro(image)
        shown = test.describe(test.micro, single), test.describe(test.macro, image)
        difference = test.compare(single, image)
        if not self.matcher.allowed(image):
            reason = f"ω sends {micro} to {macro}, which the macro model does not allow."
        elif self.matcher.is_given:
            reason = f"ω sends {micro} to {macro}, but the distributions differ: {difference}."
        else:
            reason = (
                f"No allowed macro intervention gives the distribution that {micro} does. The "
                f"best candidate is {macro}, and there "
                f"{difference or 'it fixes values that the micro model does not'}."
            )
        return Witness("distribution", (micro,), (macro,), *shown), reason

    def _disorder(self, pair: tuple[int, int]) -> Refutation:
        lower, upper = (self.micro(self.probed.items[k]) for k in pair)
        first, second = (list(map(self.macro, self.probed.options[k])) for k in pair)
        how = (
            "ω sends them to"
            if self.matcher.is_given
            else "their distributions are matched only by"
        )
        return Witness("order", (lower, upper), (first[0], second[0])), (
            f"The order is broken: {upper} is {lower} and more, but {how} {' or '.join(first)} and "
            f"{' or '.join(second)}, of which the second does not extend the first."
        )

    def _left_to_singles(self) -> list[Family]:
        """Macro interventions that no micro family can reach, and so a single one must."""
        if self.splits_family:
            return []
        images = [image for family in self.families for image in self.matcher.images(family)]
        members = probes(self.required, self.sampling.rng) + far_members(self.required)
        for family in self.required:
            members += map(family.at, filter(None, [gap(family, images)]))
            if family.parameters and not self.families:  # no finite list has a member at random
                ends = family.nearest(np.add.outer([-1, 1], family.nearest(0.0)))
                members.append(family.at(self.sampling.rng.uniform(*ends)))
        return [m for m in members if not any(self.matcher.may_reach(f, m) for f in self.families)]

    def refute(self) -> Refutation | None:
        search = self.probed
        if not all(search.options):
            return self._mismatch(search.items[search.options.index([])])
        if search.disordered:
            return self._disorder(search.disordered[0])
        wanted = self._left_to_singles()
        if missed := search.missed(wanted, search.options):
            cause = (
                "ω sends nothing to it"
                if self.matcher.is_given
                else "no micro intervention has its distribution"
            )
            reason = f"Nothing reaches the macro intervention {self.macro(missed)}: {cause}."
            return Witness("unreached", (), (self.macro(missed),)), reason
        if search.solve(wanted):
            return None
        # The fewest macro interventions that cannot be reached together; 0 if order alone fails.
        count = next(k for k in range(len(wanted) + 1) if not search.solve(wanted[:k]))
        if not count:
            linked = tuple(map(self.micro, compress(search.items, search.clashes)))
            return Witness("order", linked, ()), (
                "Each distribution can be matched, but no choice keeps the order among "
                f"{listing(linked)}."
            )
        *others, last = map(self.macro, wanted[:count])
        reason = f"No ω that keeps the order reaches the macro intervention {last}"
        if search.solve([wanted[count - 1]]):
            reason += f" as well as {listing(others)}: too few micro interventions match them"
        return Witness("unreached", (), (last,)), f"{reason}."

    def _errors(self) -> Iterator[Deviation]:
        for single, options in zip(self.probed.items, self.probed.options, strict=True):
            is_proven = options and self._is_proven(single, options[0])
            image, error = (options[0], 0.0) if is_proven else self.matcher.nearest(single)
            yield Deviation(self.micro(single), self.macro(image), error)
        if not isinstance(self.test, Algebra):
            return
        # In a linear model, an error that grows from one far member to a farther one has no bound.
        for family in self.families:
            low, high = np.isinf(family.bounds.T)
            direction = np.select([high, low], [1, -1]) * self.sampling.rng.uniform(1, 2, len(low))
            if direction.any() and not self.matcher.options(family):
                members = (family.at(family.nearest(0.0) + t * direction) for t in (1e3, 1e6))
                (_, near), (_, far) = map(self.matcher.nearest, members)
                if far > 100 * near + 1e-3:
                    yield Deviation(self.micro(family), "any", math.inf)

    def not_exact(self, witness: Witness, reason: str) -> Check:
        sampled = self.test is self.sampling or "chance allows" in reason
        is_symbolic = isinstance(self.test, Symbolic) and not sampled
        search = self.whole if is_symbolic or isinstance(self.test, Algebra) else self.probed
        kept, is_complete = search.largest()
        if is_symbolic:
            kept = [k for k in kept if self._is_proven(search.items[k], search.options[k][0])]
        notes = {
            "The verdict is proven. The errors and means come from samples.": (
                is_symbolic and self.test.metric == Sampling.metric
            ),
            f"This rests on sampling, which wrongly refutes at most {FALSE_ALARM:.1%} of exact "
            "pairs.": sampled,
            "This verdict is on the given ω. Leave it out to search for another.": (
                self.matcher.is_given
            ),
            "The search for the largest set on which it holds was cut short.": not is_complete,
        }
        errors = tuple(self._errors())
        return self._result(
            "not exact",
            reason,
            sampled,
            omega={entry.micro: entry.macro for entry in errors if math.isfinite(entry.error)},
            witness=witness,
            errors=errors,
            metric=self.test.metric,
            holds_on=tuple(self.micro(search.items[k]) for k in kept),
            notes=tuple(filter(notes.get, notes)),
        )

    def undecided(self, why: str) -> Check:
        search = self.probed
        bound = self.sampling.largest_bound or None
        tried = counted(len(search.items), "intervention")
        reason = f"No difference was found under {tried}, but {why}."
        if bound:
            reason += (
                f" With {1 - FALSE_ALARM:.1%} confidence, each distribution function that was "
                f"compared differs by less than {bound:.3f}; more draws would lower that."
            )
        if self.families:
            reason += " Families were tried at a few of their members only."
        pairs = zip(search.items, search.options, strict=True)
        omega = {self.micro(single): self.macro(options[0]) for single, options in pairs if options}
        return self._result("undecided", reason, bool(bound), omega=omega, bound=bound)

    def decide(self, why_not_proven: str) -> Check:
        try:
            if proof := self.prove():
                return proof
            refutation = self.refute()
        except SearchLimitError:
            return self.undecided("there are too many possible maps ω to try them all")
        if refutation:
            return self.not_exact(*refutation)
        if self.sampling.largest_bound:
            return self.undecided(why_not_proven)
        return self.undecided("no single map was found that provably serves each whole family")

    def _ranges(self, item: Family) -> dict[Family, tuple[float, float]]:
        """For each image that may come closest, bounds on its error; the surest first."""
        ranges = {}
        with suppress(IntractableError, OverflowError):
            if self.test.proves_families or not item.parameters:
                images = self.matcher.neighbours(item)
                ranges = {image: self.test.distance_range(item, image) for image in images}
        return dict(sorted(ranges.items(), key=lambda entry: entry[1][1]))

    def approximately(self, result: Check, max_error: float) -> Check:
        """The result, with whether the error stays within `max_error`.

        That takes a whole ω whose every error is surely small. That it does not takes only one
        intervention whose error is surely large, at each image that was tried.
        """
        result = replace(result, max_error=max_error, metric=self.test.metric)
        if result.verdict == "exact":
            return replace(result, within=True, error_range=(0.0, 0.0))
        limit = max_error * (1 + TOLERANCE)
        ranges = {item: self._ranges(item) for item in {*self.items, *self.probed.items}}
        # A family's members may each find a closer image than any that serves them all.
        decisive = (ranges[item] for item in ranges if self.matcher.is_given or not item.parameters)
        low = max(min((low for low, _ in each.values()), default=0.0) for each in decisive)
        low = math.inf if result.worst and math.isinf(result.worst.error) else low
        options = [
            [
                image
                for image, (_, high) in ranges[item].items()
                if high <= limit and self.matcher.is_allowed(image)
            ]
            for item in self.items
        ]
        pairs = []
        with suppress(SearchLimitError):
            pairs = self._solved(OmegaSearch(self.items, options))
        if pairs and low <= limit:
            high = max(ranges[item][image][1] for item, image in pairs)
            result = replace(result, within=True, omega=self._written(pairs))
            finding = f"within {max_error:g}: it is at most {high:.3g} under every intervention"
        else:
            high = max(
                min((high for _, high in ranges[item].values()), default=math.inf)
                for item in self.items
            )
            finding = f"not shown to be within {max_error:g}: "
            if low > limit:
                result = replace(result, within=False)
                size = f"is at least {low:.3g}" if low < math.inf else "has no bound"
                finding = f"beyond {max_error:g}: with the best ω tried, it {size}"
            elif high <= limit:
                finding += "the closest matches make no ω that is onto and keeps the order"
            elif high < math.inf:
                finding += f"it lies between {low:.3g} and {high:.3g}"
            else:
                finding += f"it is at least {low:.3g}, and no bound covers every intervention"
        unit = "Wasserstein distance" if isinstance(self.test, Algebra) else self.test.metric
        sentence = f"The error ({unit}) is {finding}."
        if self.test.metric == Sampling.metric:
            sentence += f" That rests on samples, with {1 - FALSE_ALARM:.1%} confidence."
        return replace(result, error_range=(low, max(low, high)), _approximation=sentence)


def _exceeds_floats(problem: Transformation) -> bool:
    """Whether a threshold may hang on a term that floats lose, as in 1e20*A + B > 1e20."""
    nodes = list(walk(*(node for side in problem._sides for node in side.structure.nodes.values())))
    typed = [abs(n.value) for n in nodes if n.op == "number" and n.value and not allowance(n.value)]
    has_threshold = any(
        n.op == "compare" or n.value in ("floor", "ceil", "round", "sign") for n in nodes
    )
    return has_threshold and max([1, *typed]) > 10 ** (TYPED_DIGITS + 1) * min([1, *typed])


def _tests(sampling: Sampling) -> list[DistributionTest]:
    """The ways of comparing that may apply, the most decisive first."""
    problem = sampling.problem
    tests: list[DistributionTest] = [Symbolic(problem, sampling), sampling]
    draws = (d for side in problem._sides for d in side.structure.distributions(side.outputs))
    is_finite = all(draw.support() for draw in draws) and not _exceeds_floats(problem)
    has_families = any(item.parameters for item in problem.micro._allowed)
    if is_finite and has_families:
        enumeration = Enumeration(problem)
        tests[:0] = Symbolic(problem, enumeration), enumeration
    if all(side.system.is_linear(side.outputs) for side in problem._sides):
        tests.insert(0, Algebra(problem, sampling))
    if is_finite and not has_families:
        tests.insert(0, Enumeration(problem))
    return tests


def _decide(sampling: Sampling, singles: list[Family]) -> tuple[_Inquiry, Check]:
    """The first verdict of any test. After "undecided", only the prover can still add one."""
    why = "no proof was found either way"
    undecided: list[tuple[_Inquiry, Check]] = []
    for test in _tests(sampling):
        if undecided and not isinstance(test, Symbolic):
            continue
        inquiry = _Inquiry(test, sampling, singles)
        try:
            result = inquiry.decide(why)
        except IntractableError as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            why = f"there is no proof ({cause[0].lower()}{cause[1:]})"
        except OverflowError:
            why = "there is no proof (a constant overflows)"
        else:
            if result.verdict != "undecided":
                return inquiry, result
            undecided.append((inquiry, result))
            if isinstance(test, Symbolic):
                break
    return undecided[0]  # sampling is never intractable


def check(
    problem: Transformation,
    *,
    max_error: float | None = None,
    n_samples: int = 20_000,
    time_limit: float = 30.0,
    random_state: RandomState = 0,
) -> Check:
    """Decide whether the macro model is an exact transformation of the micro model.

    It is if some ω from micro to macro interventions is onto, keeps their order, and makes τ of
    the micro model's distribution equal the macro model's under every intervention. "exact" is
    said only with a proof.

    Parameters
    ----------
    problem : Transformation
    max_error : float, optional
        Also decide whether the pair is an approximate transformation (Beckers et al., 2019): one
        whose two distributions are at most this far apart under every intervention. The answer is
        the result's `within`, and the unit its `metric`. The verdict is not affected.
    n_samples : int
        The draws for each intervention where there is no proof either way. They can give
        "not exact" or "undecided".
    time_limit : float
        The seconds of CPU time after which symbolic algebra gives way to sampling.
    random_state : int or Generator

    Returns
    -------
    Check

    Examples
    --------
    >>> import headwater as hw
    >>> micro = hw.causal.SEM({"A": "normal(0, 3)", "B": "normal(0, 4)"})
    >>> macro = hw.causal.SEM({"T": "normal(0, 5)"})
    >>> hw.causal.check(hw.causal.Transformation(micro, macro, {"T": "A + B"})).verdict
    'exact'
    >>> rough = hw.causal.SEM({"T": "normal(0, 5.1)"})
    >>> pair = hw.causal.Transformation(micro, rough, {"T": "A + B"})
    >>> result = hw.causal.check(pair, max_error=0.2)
    >>> result.verdict, result.within
    ('not exact', True)
    """
    if not isinstance(problem, Transformation):
        raise InputError(
            "check needs a hw.causal.Transformation; read_problem reads one from a file."
        )
    if check_count("n_samples", n_samples, 500) > _MOST_DRAWS:
        raise InputError(
            f"n_samples is {n_samples:,} and the limit is {_MOST_DRAWS:,}. Ask for fewer."
        )
    if max_error is not None:
        max_error = check_positive("max_error", max_error, or_zero=True)
    rng = generator(random_state)
    singles = probes(problem._items(), rng)
    # The members at which a family's equations differ may be sampled too.
    tests = len(singles) + 4 * sum(bool(item.parameters) for item in problem._items())
    with (
        serial_blas(),
        evaluating(),
        seeded(rng),
        proving(check_positive("time_limit", time_limit)),
    ):
        inquiry, result = _decide(Sampling(problem, n_samples, tests, rng), singles)
        if max_error is not None:
            result = inquiry.approximately(result, max_error)
    if result.uniform is False:
        warn(_TUNED)
    return result

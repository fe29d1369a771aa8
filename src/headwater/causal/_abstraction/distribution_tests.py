"""Four ways to tell whether two distributions are the same.

They are linear algebra, enumeration, the symbolic prover and sampling. Each compares the micro
model under an intervention, seen through τ, with the macro model under another.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from headwater.causal._abstraction.omega import may_include
from headwater.causal._scm.arithmetic import Rounded
from headwater.causal._scm.finite import Outcomes, distinct, finite_outcomes
from headwater.causal._scm.geometry import FINE, TOLERANCE, far_members, has_member
from headwater.causal._scm.interventions import Family, Targets
from headwater.causal._scm.linear import Difference, Response, bures, contrast
from headwater.causal._scm.solving import solve
from headwater.causal._scm.syntax import spell
from headwater.causal._scm.transformation import Side, Transformation
from headwater.causal._symbolic.coupling import MicroSide, Pairing, centred
from headwater.causal._symbolic.polynomials import (
    additive,
)
from headwater.causal._symbolic.solver import nonzero
from headwater.causal._symbolic.translation import as_node
from headwater.core.arrays import Array
from headwater.core.errors import listing

FALSE_ALARM = 0.005  # the chance that sampling refutes an exact pair, over all its tests
_MOST_PAIRS = 45  # of variables whose ranks are combined: all pairs of ten
_MOST_KEPT = 128  # distributions in memory
_BINS = 2**14
_MOST_SUSPECTS = 4  # members of a family that are tried for each kind of doubt
_COMBINATIONS = {"sum": np.add, "difference": np.subtract, "product": np.multiply}  # of two ranks

Interval = tuple[float, float]


class Marginals(NamedTuple):
    """Each macro variable's mean and standard deviation, which is exactly 0 for a constant."""

    mean: Rounded
    deviation: Array
    joint: Any  # the whole distribution, in the form that the test compares


class DistributionTest(ABC):
    """`marginals` and `compare` take single interventions, and remember their answers."""

    name: str
    metric: str
    proves_families = False

    def __init__(self, problem: Transformation) -> None:
        self.problem = problem
        self.names = problem.macro.variables
        self.micro, self.macro = problem._sides
        self.marginals = lru_cache(_MOST_KEPT)(self._marginals)
        self.compare = cache(self._compare)

    @abstractmethod
    def _marginals(self, side: Side, single: Family) -> Marginals: ...

    @abstractmethod
    def _compare(self, single: Family, image: Family) -> Difference:
        """How the two distributions differ."""

    @abstractmethod
    def distance(self, single: Family, image: Family) -> float:
        """The best figure for the distance, in the unit `metric`."""

    def distance_range(self, item: Family, image: Family) -> Interval:
        """What the distance is surely at least and at most; for a family, its largest."""
        if item.parameters:
            return 0.0, 0.0 if self.serves(item, image) else math.inf
        return (self.distance(item, image),) * 2

    def describe(self, side: Side, single: Family) -> str:
        mean, deviation, _ = self.marginals(side, single)
        parts = [
            f"{key} has mean {spell(m, 6)} and sd {sd:.6g}" if sd else f"{key} = {spell(m, 10)}"
            for key, m, sd in zip(self.names, mean.value, deviation, strict=True)
        ]
        return "; ".join([*parts[:8], f"and {len(parts) - 8} more"] if parts[8:] else parts)

    def image(self, family: Family, targets: Targets) -> Family | None:
        """The values that τ gives these macro variables throughout the family, if constant."""
        return None

    def serves(self, family: Family, image: Family) -> bool:
        """Whether the distributions provably match throughout the family."""
        return False

    def may_reach(self, family: Family, macro: Family) -> bool:
        """False only if it is certain that no member has this macro intervention's distribution."""
        return True

    def suspects(self, family: Family) -> list[Family]:
        """For a family that is not proven, members that may show a difference."""
        return []


def _marginals_of(columns: list[Rounded], chances: list[Array], joint: object) -> Marginals:
    """From each variable's values and their chances."""
    rows = []
    for x, weights in zip(columns, chances, strict=True):
        error = x.error.max()
        mean = x.value @ weights
        if np.ptp(x.value) <= 2 * error:
            rows.append((x[0].tidied(), error, 0.0))
        else:
            rows.append((mean, error, np.sqrt((x.value - mean) ** 2 @ weights)))
    means, errors, deviations = np.array(rows).T
    return Marginals(Rounded(means, errors), deviations, joint)


class Enumeration(DistributionTest):
    """Every probability of a finite model."""

    name = "exact inference"
    metric = "total variation"

    def _marginals(self, side: Side, single: Family) -> Marginals:
        label = side.model._label(single)
        outcomes = finite_outcomes(side.structure, single.settings, side.outputs, label)
        chances = [np.bincount(row, outcomes.chances) for row in outcomes.codes]
        return _marginals_of(list(outcomes.values), chances, outcomes)

    def _both(self, single: Family, image: Family) -> Outcomes:
        theirs = self.marginals(self.macro, image).joint
        return self.marginals(self.micro, single).joint.beside(theirs)

    def _probability(self, outcomes: Outcomes, k: int) -> str:
        values = zip(self.names, outcomes.at(k), strict=True)
        return f"P({listing((f'{key}={spell(x, 10)}' for key, x in values), 20)})"

    def _compare(self, single: Family, image: Family) -> Difference:
        both = self._both(single, image)
        gap = np.ptp(both.chances, axis=0)
        gap *= gap > np.maximum(TOLERANCE * both.chances.max(axis=0), 1e-15)
        if not gap.any():
            return ""
        k = gap.argmax()
        return f"{self._probability(both, k)} is {contrast(*both.chances[:, k])}"

    def distance(self, single: Family, image: Family) -> float:
        return float(np.ptp(self._both(single, image).chances, axis=0).sum() / 2)

    def describe(self, side: Side, single: Family) -> str:
        outcomes = self.marginals(side, single).joint
        if len(outcomes.chances) > 8:
            return super().describe(side, single)
        return "; ".join(
            f"{self._probability(outcomes, k)} = {p:.6g}" for k, p in enumerate(outcomes.chances)
        )


def _with_slack(sample: Rounded) -> Rounded:
    """A value that recurs counts as equal to one within a proof's tolerance of it.

    Other values get no slack at all, or a dense stretch of them would merge into one.
    """
    x = sample.value
    slack = sample.error + FINE * abs(x) + TOLERANCE * np.ptp(np.quantile(x, [0.25, 0.75]))
    return Rounded(x, slack * pd.Index(x).duplicated(keep=False))


class Sampling(DistributionTest):
    """Kolmogorov-Smirnov tests on each variable, and on sums, differences and products of ranks.

    The level is shared among all of those, under `tests` pairs of interventions.
    """

    name = "sampling"
    metric = "Kolmogorov distance"

    def __init__(self, problem: Transformation, draws: int, tests: int, rng: Generator) -> None:
        super().__init__(problem)
        self.draws = draws
        self.tests = tests
        self.rng = rng
        self.largest_bound = 0.0  # among the comparisons that found no difference
        self._pairs = list(islice(combinations(rng.permutation(len(self.names)), 2), _MOST_PAIRS))
        self.gaps = cache(self._gaps)

    def _marginals(self, side: Side, single: Family) -> Marginals:
        label = side.model._label(single)
        values = solve(side.structure, single.settings, side.outputs, self.draws, label, self.rng)
        columns = [values[key] for key in side.outputs]
        chances = [np.full(self.draws, 1 / self.draws)] * len(columns)
        return _marginals_of(columns, chances, list(map(_with_slack, columns)))

    def _features(self, ranks: Array) -> Iterator[tuple[str, Array]]:
        yield from zip(self.names, ranks, strict=True)
        for i, j in self._pairs:
            for word, combine in _COMBINATIONS.items():
                title = f"the rank {word} of {self.names[i]} and {self.names[j]}"
                yield title, combine(ranks[i], ranks[j])
        if len(ranks) > 2:
            yield "the product of all ranks", ranks.prod(axis=0)

    def _gaps(self, single: Family, image: Family) -> dict[str, float]:
        """Ranks are over both samples, which treats the two alike and so keeps the tests' level."""
        samples = self.marginals(self.micro, single).joint, self.marginals(self.macro, image).joint
        ranks = []
        for _, codes in map(distinct, *samples):
            counts = np.bincount(codes)
            ranks.append((2 * counts.cumsum() - counts)[codes] / len(codes) - 1)
        gaps = {}
        for title, values in self._features(np.array(ranks)):
            # Counting in fine bins is many times faster than sorting again.
            bins = ((values - values.min()) * (_BINS / (np.ptp(values) or 1.0))).astype(np.intp)
            lead = np.bincount(bins, np.repeat([1, -1], self.draws)).cumsum()
            gaps[title] = float(abs(lead).max() / self.draws)
        return gaps

    def _chance(self, single: Family, image: Family) -> float:
        """The gap that chance allows, by the two-sample Dvoretzky-Kiefer-Wolfowitz bound."""
        tests = len(self.gaps(single, image)) * self.tests
        return math.sqrt(math.log(4 * tests / FALSE_ALARM) / self.draws)

    def _compare(self, single: Family, image: Family) -> Difference:
        title, gap = max(self.gaps(single, image).items(), key=lambda entry: entry[1])
        chance = self._chance(single, image)
        if gap > chance:
            return (
                f"in {self.draws:,} draws from each, the distribution functions of {title} are "
                f"{gap:.3f} apart, where chance allows {chance:.3f}"
            )
        self.largest_bound = max(self.largest_bound, self.distance_range(single, image)[1])
        return None

    def distance(self, single: Family, image: Family) -> float:
        return max(self.gaps(single, image).values())

    def distance_range(self, item: Family, image: Family) -> Interval:
        gap = self.distance(item, image)
        margin = math.sqrt(2) * self._chance(item, image)  # the one-sample bound, for each of two
        return max(gap - margin, 0.0), min(gap + margin, 1.0)


class Algebra(DistributionTest):
    """Means, covariances and the makeup of the noise, where both models and τ are linear."""

    name = "algebra"
    metric = "Wasserstein distance of means and covariances"
    proves_families = True

    def __init__(self, problem: Transformation, fallback: Sampling) -> None:
        super().__init__(problem)
        self.fallback = fallback
        self.respond = cache(Side.respond)
        self.noise_difference = cache(self._noise_difference)

    def _responses(self, micro: Targets, macro: Targets) -> tuple[Response, Response]:
        return self.respond(self.micro, micro), self.respond(self.macro, macro)

    def _noise_difference(self, micro: Targets, macro: Targets) -> Difference:
        ours, theirs = self._responses(micro, macro)
        return ours.noise.difference(theirs.noise, self.names)

    def _means(self, side: Side, family: Family) -> Rounded:
        """Each variable's mean, as a row of its slope in each parameter and then its offset."""
        response = self.respond(side, family.targets)
        values = np.c_[family.slope, family.offset]
        means = response.gain @ values
        sizes = abs(response.gain) @ abs(values)
        means[:, -1] += response.mean
        sizes[:, -1] += response.size
        return Rounded(np.where(abs(means) < 1e-13 * sizes, 0.0, means), 1e-12 * sizes)

    def _mean_gaps(self, item: Family, image: Family) -> Array:
        """The difference of those rows, with 0 for what is within the tolerance."""
        ours = self._means(self.micro, item)
        theirs = self._means(self.macro, image)
        shares = np.append(np.full(len(item.parameters), TOLERANCE), FINE)
        allowed = np.maximum(shares * abs(ours.value), ours.error + theirs.error)
        gaps = ours.value - theirs.value
        return gaps * (abs(gaps) > allowed)

    def _mean_family(self, family: Family, targets: Targets) -> Family:
        """The means of these macro variables, as if they were set."""
        means = self._means(self.micro, family).value
        everything = replace(family, targets=self.names, offset=means[:, -1], slope=means[:, :-1])
        return everything.restricted(targets)

    def image(self, family: Family, targets: Targets) -> Family | None:
        deviation = self.respond(self.micro, family.targets).noise.deviation
        varies = deviation[np.isin(self.names, targets)].any()
        return None if varies else self._mean_family(family, targets)

    def serves(self, family: Family, image: Family) -> bool:
        return (
            image.is_linear
            and not self._mean_gaps(family, image).any()
            and self.noise_difference(family.targets, image.targets) == ""
        )

    def may_reach(self, family: Family, macro: Family) -> bool:
        wanted = Family.single(self.names, self.marginals(self.macro, macro).mean.value)
        return not self.noise_difference(family.targets, macro.targets) and has_member(
            self._mean_family(family, self.names), wanted.restricted(self.names)
        )

    def suspects(self, family: Family) -> list[Family]:
        return far_members([family])  # where any other than a linear model might overflow

    def _marginals(self, side: Side, single: Family) -> Marginals:
        noise = self.respond(side, single.targets).noise
        return Marginals(self._means(side, single)[:, 0], noise.deviation, noise)

    def _compare(self, single: Family, image: Family) -> Difference:
        ours = self.marginals(self.micro, single)
        theirs = self.marginals(self.macro, image)
        gaps = self._mean_gaps(single, image)[:, 0]
        for k in np.flatnonzero(abs(gaps) > TOLERANCE * ours.deviation):
            means = contrast(ours.mean.value[k], theirs.mean.value[k])
            return f"the mean of {self.names[k]} is {means}"
        difference = self.noise_difference(single.targets, image.targets)
        return self.fallback.compare(single, image) if difference is None else difference

    def distance(self, single: Family, image: Family) -> float:
        ours, theirs = self._responses(single.targets, image.targets)
        return math.hypot(
            *self._mean_gaps(single, image)[:, 0],
            bures(ours.noise.covariance, theirs.noise.covariance),
        )

    def distance_range(self, item: Family, image: Family) -> Interval:
        if not image.is_linear:
            return 0.0, math.inf
        ours, theirs = self._responses(item.targets, image.targets)
        same_noise = self.noise_difference(item.targets, image.targets) == ""
        low, high = (0.0, 0.0) if same_noise else ours.noise.wasserstein_range(theirs.noise)
        # Each gap is affine in the parameters, so it is largest with each at one end of its range.
        gaps = self._mean_gaps(item, image)[:, :, None]
        ends = np.sort(gaps * np.where(gaps, np.r_[item.bounds, [[1, 1]]], 0)).sum(axis=1)
        largest = abs(ends).max(axis=1)
        # Different gaps can be largest at different members.
        surely = [largest.max()] if item.parameters else largest
        return math.hypot(low, *surely), math.hypot(high, *largest)

    def describe(self, side: Side, single: Family) -> str:
        text = super().describe(side, single)
        has_variance = self.marginals(side, single).joint.has_variance
        return text if has_variance else f"{text} (centre and scale: no variance)"


class Symbolic(DistributionTest):
    """By the equations where the prover can tell, and otherwise by another test."""

    name = "symbolic algebra"
    proves_families = True

    def __init__(self, problem: Transformation, fallback: DistributionTest) -> None:
        super().__init__(problem)
        self.fallback = fallback
        self.metric = fallback.metric
        # Equal families may name their parameters differently, and the prover goes by names.
        self._translated = cache(lambda family, _: MicroSide(problem, family))

    def _side(self, family: Family) -> MicroSide:
        return self._translated(family, family.parameters)

    def pairing(self, item: Family, image: Family) -> Pairing:
        side = self._side(item)
        if image not in side.pairings:
            side.pairings[image] = Pairing(side, image)
        return side.pairings[image]

    def _marginals(self, side: Side, single: Family) -> Marginals:
        return self.fallback.marginals(side, single)

    def describe(self, side: Side, single: Family) -> str:
        return self.fallback.describe(side, single)

    def distance(self, single: Family, image: Family) -> float:
        return self.fallback.distance(single, image)

    def distance_range(self, item: Family, image: Family) -> Interval:
        if item.parameters:
            return super().distance_range(item, image)
        is_equal = self.compare(item, image) == ""
        return (0.0, 0.0) if is_equal else self.fallback.distance_range(item, image)

    def _compare(self, single: Family, image: Family) -> Difference:
        if not isinstance(self.fallback, Sampling):
            return self.fallback.compare(single, image)
        pairing = self.pairing(single, image)
        difference = pairing.refuted_by_residuals()
        is_proven = not difference and pairing.proven
        if not is_proven or pairing.is_partial:
            # A model that is visibly undefined is bad input, whatever the algebra says.
            self.marginals(self.micro, single)
            self.marginals(self.macro, image)
        if is_proven:
            return ""
        return difference or pairing.refuted_by_dominance() or self.fallback.compare(single, image)

    def image(self, family: Family, targets: Targets) -> Family | None:
        nodes = (as_node(self._side(family).as_effects[key]) for key in targets)
        settings = {key: node for key, node in zip(targets, nodes, strict=True) if node}
        return family.mapped(settings) if len(settings) == len(targets) else None

    def serves(self, family: Family, image: Family) -> bool:
        return self.pairing(family, image).proven

    def may_reach(self, family: Family, macro: Family) -> bool:
        """Not if one of the targets is sure to vary, or cannot take its value."""
        for key in macro.targets:
            value = self._side(family).as_effects[key]
            added = value.linear_part(additive(value, "micro"))
            if centred(added).deviation[0]:
                return False
        image = self.image(family, macro.targets)
        return not image or may_include(image, macro)

    def suspects(self, family: Family) -> list[Family]:
        """Members at which the equations differ, or at which a model may be undefined."""
        side = self._side(family)
        points = []
        for pairing in side.pairings.values():
            mismatches = sorted(pairing.mismatches, key=lambda m: -len(m.agreeing))
            points += [mismatch.point for mismatch in mismatches[:_MOST_SUSPECTS]]
            unsure = (pairing.unmatched or side.undefined)[:_MOST_SUSPECTS]
            points += [nonzero(where).point for where in unsure]
        members = []
        for point in filter(None, points):
            values = {k.label[0]: x for k, x in point.items() if k.kind == "parameter"}
            if values:
                members.append(
                    family.at(family.nearest([values.get(key, 0.37) for key in family.parameters]))
                )
        return members

    def is_partial(self, item: Family, image: Family) -> bool:
        """Whether a proof left open that both models are undefined in the same places."""
        used_prover = item.parameters or isinstance(self.fallback, Sampling)
        return bool(used_prover and self.pairing(item, image).is_partial)

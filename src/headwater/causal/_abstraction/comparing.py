"""Three ways to tell whether two distributions are the same: algebra, enumeration and sampling.

Each gives the micro model's distribution seen through τ, or the macro model's own, under a single
intervention, and compares two such.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any

import numpy as np

from headwater.causal._scm import syntax
from headwater.causal._scm.algebra import affine, evaluate
from headwater.causal._scm.finite import Outcomes, aligned, finite_outcomes
from headwater.causal._scm.geometry import FINE, TOLERANCE, far_members, find_point
from headwater.causal._scm.interventions import Family, NonlinearFamily
from headwater.causal._scm.linear import LinearSystem, Response
from headwater.causal._scm.solving import check_defined, solve
from headwater.causal._scm.sums import Noise, contrast, noise_difference, wasserstein
from headwater.causal._scm.transformation import Transformation
from headwater.core.arrays import Array
from headwater.measure.independence import twice_ranks

MICRO, MACRO = 0, 1
FALSE_ALARM = 0.005
_MOST_PAIRS, _MOST_KEPT, _BINS = 45, 128, 2**14


@dataclass(frozen=True)
class Outcome:
    difference: str  # empty if none was found
    bound: float | None = None  # from sampling: how large an unseen difference could be


@dataclass(frozen=True, eq=False)
class Summary:
    mean: Array
    spread: Array  # exactly 0 for a constant
    size: Array  # of the terms behind the mean, which sets its rounding error
    detail: Any


class Comparator(ABC):
    name: str
    metric: str
    is_conclusive = False  # whether it decides every pair of single interventions
    proves_families = False

    def __init__(self, problem: Transformation) -> None:
        self.problem, self.names = problem, problem.macro.variables
        self.models = problem.micro, problem.macro
        self.readouts = problem._readout, {key: syntax.name(key) for key in self.names}
        self._kept: dict[Any, Summary] = {}
        self._outcomes: dict[Any, Outcome] = {}

    def law(self, side: int, single: Family) -> Summary:
        if (key := (side, single.key)) not in self._kept:
            if len(self._kept) >= _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            self._kept[key] = self._law(side, single)
        return self._kept[key]

    def compare(self, micro: Family, macro: Family) -> Outcome:
        if (key := (micro.key, macro.key)) not in self._outcomes:
            self._outcomes[key] = self._compare(micro, macro)
        return self._outcomes[key]

    def describe(self, side: int, single: Family) -> str:
        law = self.law(side, single)
        parts = [
            f"{key} has mean {m + 0.0:.6g} and sd {s:.6g}" if s else f"{key} = {m + 0.0:.10g}"
            for key, m, s in zip(self.names, law.mean, law.spread, strict=True)
        ]
        return "; ".join(parts[:8]) + (f"; and {len(parts) - 8} more" if len(parts) > 8 else "")

    def images(self, family: Family, targets: tuple[str, ...]) -> Family | None:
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

    @abstractmethod
    def _law(self, side: int, single: Family) -> Summary: ...

    @abstractmethod
    def _compare(self, micro: Family, macro: Family) -> Outcome: ...

    @abstractmethod
    def distance(self, micro: Family, macro: Family) -> float: ...


class Enumeration(Comparator):
    name, metric = "exact inference", "total variation"
    is_conclusive = True

    def _law(self, side: int, single: Family) -> Summary:
        model = self.models[side]
        found = finite_outcomes(
            model._structure, self.readouts[side], single.settings, model._label(single)
        )
        chances = (np.bincount(row, found.chances) for row in found.codes)
        margins = list(zip(found.values, chances, strict=True))
        mean = np.array([x @ p if len(x) > 1 else x[0] for x, p in margins])
        spread = np.sqrt([p @ (x - m) ** 2 for (x, p), m in zip(margins, mean, strict=True)])
        size = np.abs([*single.offset, *mean]).max() * 1e-4
        return Summary(mean, spread, np.full(len(mean), size), found)

    def _tables(self, micro: Family, macro: Family) -> tuple[Outcomes, Array, Array]:
        return aligned(self.law(MICRO, micro).detail, self.law(MACRO, macro).detail)

    def _state(self, outcomes: Outcomes, k: Any) -> str:
        parts = [f"{key}={x + 0.0:.10g}" for key, x in zip(self.names, outcomes.at(k), strict=True)]
        return ", ".join(parts[:20] + ["…"] * (len(parts) > 20))

    def _compare(self, micro: Family, macro: Family) -> Outcome:
        values, a, b = self._tables(micro, macro)
        gap = np.abs(a - b)
        if not (odd := gap > np.maximum(TOLERANCE * np.maximum(a, b), 1e-15)).any():
            return Outcome("")
        cell = (gap * odd).argmax()
        return Outcome(f"P({self._state(values, cell)}) is {contrast(a[cell], b[cell])}")

    def distance(self, micro: Family, macro: Family) -> float:
        _, a, b = self._tables(micro, macro)
        return float(np.abs(a - b).sum() / 2)

    def describe(self, side: int, single: Family) -> str:
        found: Outcomes = self.law(side, single).detail
        if len(found.chances) > 8:
            return super().describe(side, single)
        return "; ".join(
            f"P({self._state(found, k)}) = {p:.6g}" for k, p in enumerate(found.chances)
        )


class Sampling(Comparator):
    """Kolmogorov-Smirnov tests on each variable, and on sums, differences and products of them."""

    name, metric = "sampling", "Kolmogorov distance"

    def __init__(
        self, problem: Transformation, draws: int, tests: int, rng: np.random.Generator
    ) -> None:
        super().__init__(problem)
        self.draws, self.tests, self.rng = draws, tests, rng
        d = len(self.names)
        self._pairs = list(islice(combinations(rng.permutation(d), 2), _MOST_PAIRS))
        self._directions = rng.normal(size=(4 * (d > 2), d))
        self._gaps: dict[Any, tuple[float, str, int]] = {}

    def _law(self, side: int, single: Family) -> Summary:
        model, readout = self.models[side], self.readouts[side]
        wanted, label = (
            [k for node in readout.values() for k in syntax.names_in(node)],
            model._label(single),
        )
        values = solve(model._structure, single.settings, wanted, self.draws, self.rng, label)
        sample = np.array(
            [np.broadcast_to(evaluate(n, values), self.draws) for n in readout.values()]
        )
        # A linear readout's rounding goes by its terms, which may cancel; any other's by itself.
        size = np.abs(sample).mean(axis=1)
        for k, (key, node) in enumerate(readout.items()):
            check_defined(key, row := sample[k], label)
            if form := affine(node):
                size[k] += sum(abs(w) * np.abs(values[n]).mean() for n, w in form[0].items())
            if np.ptp(row) <= 1e-14 * size[k]:
                row[:] = 0.0 if abs(row[0]) <= 1e-14 * size[k] else row[0]
        constant = np.ptp(sample, axis=1) == 0
        mean = np.where(constant, sample[:, 0], sample.mean(axis=1))
        return Summary(mean, np.where(constant, 0.0, sample.std(axis=1)), 1e-3 * size, sample)

    def _features(self, pooled: Array) -> Mapping[str, Array]:
        """Of ranks over both samples, which treats the two alike and so keeps the tests' level."""
        scale = np.median(np.abs(pooled), axis=1, keepdims=True)
        rounded = np.round(pooled / np.where(scale > 0, scale, 1.0) + 3.1e-11, 9)
        ranks = twice_ranks(rounded.T) / pooled.shape[1] - 1
        found = dict(zip(self.names, ranks, strict=True))
        for i, j in self._pairs:
            a, b, pair = ranks[i], ranks[j], f"{self.names[i]} and {self.names[j]}"
            found |= {f"the rank sum of {pair}": a + b, f"the rank difference of {pair}": a - b}
            found |= {f"the rank product of {pair}": a * b}
        found |= {f"weighted rank sum {k}": w @ ranks for k, w in enumerate(self._directions)}
        if len(ranks) > 2:
            found["the product of all ranks"] = ranks.prod(axis=0)
        return found

    def _gap(self, micro: Family, macro: Family) -> tuple[float, str, int]:
        if (key := (micro.key, macro.key)) not in self._gaps:
            features = self._features(
                np.hstack([self.law(MICRO, micro).detail, self.law(MACRO, macro).detail])
            )
            gaps = {}
            for title, values in features.items():
                # Counting in fine bins is many times faster than sorting, and only loses power.
                low, span = values.min(), np.ptp(values) or 1.0
                bins = ((values - low) * (_BINS / span)).astype(np.intp).reshape(2, -1)
                lead = np.subtract(*(np.bincount(own, minlength=_BINS + 1) for own in bins))
                gaps[title] = float(np.abs(lead.cumsum()).max()) / self.draws
            title = max(gaps, key=gaps.__getitem__)
            self._gaps[key] = gaps[title], title, len(gaps)
        return self._gaps[key]

    def _compare(self, micro: Family, macro: Family) -> Outcome:
        gap, title, count = self._gap(micro, macro)
        # The two-sample Dvoretzky-Kiefer-Wolfowitz bound, with a Bonferroni correction.
        spread = math.log(math.e * count * self.tests / FALSE_ALARM) / self.draws
        if gap <= math.sqrt(spread):
            return Outcome("", min(gap + math.sqrt(2 * spread), 1.0))
        return Outcome(
            f"in {self.draws:,} draws from each, the distribution functions of {title} are "
            f"{gap:.3f} apart, where chance allows {math.sqrt(spread):.3f}"
        )

    def distance(self, micro: Family, macro: Family) -> float:
        return self._gap(micro, macro)[0]


class Algebra(Comparator):
    name, metric = "algebra", "Wasserstein distance of means and covariances"
    proves_families = True

    def __init__(
        self,
        problem: Transformation,
        systems: tuple[LinearSystem, LinearSystem],
        fallback: Sampling,
    ) -> None:
        super().__init__(problem)
        self.systems, self.fallback = systems, fallback
        forms = [form for form in problem._forms if form], [({key: 1.0}, 0.0) for key in self.names]
        self.matrices = [system.matrix(own) for system, own in zip(systems, forms, strict=True)]
        self._directions = np.random.default_rng(0).normal(size=(len(systems[MICRO].inputs), 3))
        self._responses: dict[Any, tuple[Response, Noise]] = {}
        self._differences: dict[Any, str | None] = {}

    def response(self, side: int, targets: tuple[str, ...]) -> tuple[Response, Noise]:
        if (side, targets) not in self._responses:
            full = self.systems[side].respond(*self.matrices[side], targets)
            # Of the micro noise's many directions, a few at random can stand for all.
            drive = full.drive @ self._directions if side == MICRO else full.drive
            light = replace(full, loadings=np.zeros((0, 0)), drive=drive)
            self._responses[side, targets] = light, Noise.of(full.loadings, self.systems[side].laws)
        return self._responses[side, targets]

    def noise_difference(self, micro: tuple[str, ...], macro: tuple[str, ...]) -> str | None:
        if (micro, macro) not in self._differences:
            noises = self.response(MICRO, micro)[1], self.response(MACRO, macro)[1]
            self._differences[micro, macro] = noise_difference(*noises, self.names)
        return self._differences[micro, macro]

    def mean_map(self, side: int, family: Family) -> tuple[Array, Array]:
        """The mean as [slope, offset] in the family's parameters, and the size of its terms."""
        response = self.response(side, family.targets)[0]
        values = np.column_stack([family.slope, family.offset])
        mean, size = response.gain @ values, np.abs(response.gain) @ np.abs(values)
        mean[:, -1] += response.mean
        size[:, -1] += response.size
        return np.where(np.abs(mean) < 1e-13 * size, 0.0, mean), size

    def mean_gaps(self, micro: Family, macro: Family) -> Array:
        """Where the means differ, for two families in the same parameters."""
        (a, size), (b, other) = self.mean_map(MICRO, micro), self.mean_map(MACRO, macro)
        tolerance = np.append(np.full(len(micro.parameters), TOLERANCE), FINE)
        return np.abs(a - b) > np.maximum(
            tolerance * np.maximum(abs(a), abs(b)), 1e-12 * (size + other)
        )

    def images(self, family: Family, targets: tuple[str, ...]) -> Family | None:
        at = [self.names.index(key) for key in targets]
        if self.response(MICRO, family.targets)[1].spread[at].any():
            return None
        mean = self.mean_map(MICRO, family)[0]
        return replace(family, targets=targets, offset=mean[at, -1], slope=mean[at, :-1])

    def serves(self, family: Family, image: Family) -> bool:
        return (
            not isinstance(image, NonlinearFamily)
            and not self.mean_gaps(family, image).any()
            and self.noise_difference(family.targets, image.targets) == ""
        )

    def may_reach(self, family: Family, macro: Family) -> bool:
        if self.noise_difference(family.targets, macro.targets):
            return False
        mean, wanted = self.mean_map(MICRO, family)[0], self.law(MACRO, macro).mean
        return find_point(mean[:, :-1], mean[:, -1], wanted, family.bounds) is not None

    def suspects(self, family: Family) -> list[Family]:
        return far_members([family])  # where any other than a linear model might overflow

    def _law(self, side: int, single: Family) -> Summary:
        mean, size = self.mean_map(side, single)
        noise = self.response(side, single.targets)[1]
        return Summary(mean[:, 0], noise.spread, 1e-3 * size[:, 0], noise)

    def _compare(self, micro: Family, macro: Family) -> Outcome:
        a, b = self.law(MICRO, micro), self.law(MACRO, macro)
        gaps = self.mean_gaps(micro, macro)[:, 0] & (np.abs(a.mean - b.mean) > TOLERANCE * a.spread)
        if gaps.any():
            k = gaps.argmax()
            return Outcome(f"the mean of {self.names[k]} is {contrast(a.mean[k], b.mean[k])}")
        difference = self.noise_difference(micro.targets, macro.targets)
        return self.fallback.compare(micro, macro) if difference is None else Outcome(difference)

    def distance(self, micro: Family, macro: Family) -> float:
        a, b = self.law(MICRO, micro), self.law(MACRO, macro)
        return wasserstein(a.mean - b.mean, a.detail.covariance, b.detail.covariance)

    def describe(self, side: int, single: Family) -> str:
        heavy = (
            "" if self.law(side, single).detail.has_variance else " (centre and scale: no variance)"
        )
        return super().describe(side, single) + heavy

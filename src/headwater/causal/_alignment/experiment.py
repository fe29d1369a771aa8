"""One call of `align`: split the inputs, search, test what was held out, and run the controls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import stats

from headwater.causal._alignment.align import Alignment, AlignmentVerdict, Dimensions, Interchange
from headwater.causal._alignment.interchanges import UNSWAPPED, Algorithm, Classes, Swaps
from headwater.causal._alignment.patching import Inputs, Runner, Site, first_equal_rows
from headwater.causal._alignment.subspaces import SearchData, Subspaces
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing
from headwater.core.progress import progress
from headwater.core.validation import as_real, as_sequence, check_count

_FEW_INPUTS = 64  # up to this many, none is held out and every swap is tried
_MOST_COMPLETE = 256  # up to this many, every swap is tried once the held-out ones are all right
_FEWEST_TO_SPLIT = 20
_MOST_SWAPS = 300_000
_MOST_WORK = 3e12  # parameters times tokens times swaps
_REQUIRED = 0.95  # the accuracy that support needs
_LOWEST = 0.9  # and its lower limit
_TOO_EASY = 0.85  # a control that reaches this on both kinds of swap shows that anything passes

_PLAIN = "inputs without a swap"


class Accuracy(NamedTuple):
    """A share of right answers, with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, right: Array, trials: float | None) -> "Accuracy":
        """Clopper and Pearson's interval for so many independent trials; None if all were tried."""
        share = float(right.mean()) if len(right) else 1.0
        if not trials:
            return cls(share, share, share)
        hits = share * trials
        low = stats.beta.ppf(0.025, hits, trials - hits + 1) if share else 0.0
        high = stats.beta.ppf(0.975, hits + 1, trials - hits) if share < 1 else 1.0
        return cls(share, float(low), float(high))


def _independent_trials(swaps: Swaps) -> float:
    """Swaps that share an input fail together, so they count as those that could share none."""
    bases = set(swaps.base)
    sources = set(swaps.sources.flat) - {UNSWAPPED}
    return min(len(bases), len(sources), len(bases | sources) / (1 + swaps.sources.shape[1]))


def _failing_kind(swaps: Swaps, right: Array, kinds: Array) -> Array | None:
    """A mask of one kind of swap that mostly fails, on too many inputs for chance."""
    for kind in np.unique(kinds[~right]):
        alike = kinds == kind
        inputs = min(len(set(swaps.base[alike])), len(np.unique(swaps.sources[alike], axis=0)))
        failing = 1 - right[alike].mean()
        chance = stats.binom.sf(int(failing * inputs) - 1, inputs, 1 - _REQUIRED)
        if failing >= 0.4 and chance * (kinds.max() + 1) < 0.01:
            return alike
    return None


def _judge(
    accuracies: dict[str, Accuracy], complete: bool, systematic: bool, doubts: bool, searched: bool
) -> tuple[AlignmentVerdict, str]:
    """With `complete`, the accuracies are of every input and swap."""
    title, worst = min(accuracies.items(), key=lambda entry: entry[1].high)
    subspace = "The best subspace found" if searched else "The subspace"
    if worst.high < (1 if complete else _REQUIRED):
        share = f"only {worst.value:.1%} of {title}."
        if title == _PLAIN:
            return "not exact", f"The network agrees with the macro model on {share}"
        advice = " Another layer, size or seed may do better." if searched else ""
        return "not exact", f"{subspace} is right on {share}{advice}"
    if systematic:
        return "not exact", (
            f"{subspace} is right on most swaps, but mostly wrong on one kind, that of the witness."
        )
    if doubts:
        return "ambiguous", "The swaps give the right answers, but see the warning."
    if complete:
        return "exact", "On these inputs, every swap gives the macro model's answer."
    title, worst = min(accuracies.items(), key=lambda entry: entry[1].low)
    if worst.low < _LOWEST or min(accuracies.values()).value < _REQUIRED:
        return "ambiguous", (
            f"The accuracy on {title} lies between {worst.low:.1%} and {worst.high:.1%}. Support "
            f"needs {_REQUIRED:.0%}, and surely {_LOWEST:.0%}. More inputs would narrow that."
        )
    inputs = "inputs that the search never saw" if searched else "these inputs"
    return "supported", (
        f"On {inputs}, swapping the subspace does what swapping the variable does, and the "
        "controls do not."
    )


@dataclass
class Experiment:
    algorithm: Algorithm
    steps: int
    rng: Generator

    @torch.no_grad()
    def load(
        self, module: torch.nn.Module, inputs: Inputs, position: ArrayLike | None, classes: Classes
    ) -> None:
        """Keep one of each input, since a repeat would be held out and trained on at once."""
        algorithm = self.algorithm
        first = first_equal_rows(inputs)
        self.rows = np.unique(first)
        self.count = len(self.rows)
        if self.count < 2:
            raise InputError("A swap needs two different inputs. Give more.")
        for key, column in algorithm.roots.items():
            for row in np.flatnonzero(column != column[first]):
                raise InputError(
                    f"Rows {first[row]} and {row} of inputs are equal, and their values of "
                    f"{key} are not. Check that the two are in one order."
                )
        algorithm.keep(self.rows)
        inputs = {key: x[self.rows] for key, x in inputs.items()}
        self.network = Runner(module, inputs, algorithm.read_classes(classes))
        by_input = position is not None and np.shape(position) == first.shape
        self.position = np.asarray(position)[self.rows] if by_input else position
        self.expected = algorithm.classes(algorithm.natural[algorithm.output])
        self.n_swaps = self.count * ((self.count + 1) ** len(algorithm.variables) - 1)
        self.can_try_all = self.n_swaps <= min(_MOST_SWAPS, _MOST_WORK / self.network.work)
        self.complete = self.can_try_all and self.count <= _FEW_INPUTS

    def _split(self, searching: bool) -> None:
        """Inputs are split, not swaps: otherwise a search could learn each input by heart."""
        algorithm = self.algorithm
        order = self.rng.permutation(self.count)
        small = self.network.is_small
        if self.complete:
            self.test = algorithm.all_swaps(self.count)
            swaps = algorithm.drawn(order, 2000, self.rng)
            self.data = SearchData(order, swaps, swaps if small else swaps.take(slice(128)))
        elif self.count < _FEWEST_TO_SPLIT:
            raise InputError(
                f"{self.n_swaps:,} swaps are too many to try them all, and {self.count} inputs are "
                f"too few to hold some out. Give at least {_FEWEST_TO_SPLIT}, or fewer variables."
            )
        else:
            tested, validated, rest = np.split(
                order, [int(0.4 * self.count), int(0.55 * self.count) + 1]
            )
            self.test = algorithm.drawn(
                tested if searching else order, 2000 if small else 300, self.rng
            )
            validation = algorithm.drawn(validated, 1000 if small else 64, self.rng)
            self.data = SearchData(rest, algorithm.drawn(rest, 10_000, self.rng), validation)
        parts = self.test, self.data.training, self.data.validation
        self.highest_class = max(part.wanted.max() for part in parts)
        swapped = self.test.sources[self.test.changed] != UNSWAPPED
        if len(algorithm.variables) <= 2:  # with more, too few swaps are of one variable alone
            swapped = swapped[swapped.sum(axis=1) == 1]
        for key, matters in zip(algorithm.variables, swapped.any(axis=0), strict=True):
            if not matters or not all(part.changed.any() for part in parts):
                raise InputError(
                    f"Among these inputs, too few swaps of {key} change {algorithm.output}, so it "
                    "cannot be tested. Give inputs on which it matters, or name another variable."
                )

    def _sizes(self, dimensions: Dimensions, basis: Array | None) -> list[list[int]]:
        """For each step of the sweep, the size of each variable's subspace."""
        variables = self.algorithm.variables
        if isinstance(dimensions, Mapping):
            if set(dimensions) != set(variables):
                raise InputError(f"dimensions must give a size for each of {listing(variables)}.")
            return [[check_count("dimensions", dimensions[key]) for key in variables]]
        sizes = [check_count("dimensions", size) for size in as_sequence(dimensions)]
        if basis is not None and sizes == [1]:
            sizes = [max(basis.shape[1] // len(variables), 1)]
        return [[size] * len(variables) for size in dict.fromkeys(sizes)]

    def _site(self, layer: str) -> Site:
        site = Site(self.network, layer, self.position)
        site.check_unpatched()
        if self.highest_class >= site.n_classes:
            raise InputError(
                f"{self.algorithm.output} can be {self.highest_class}, and the network has "
                f"{site.n_classes} outputs, counted from 0. Map its values to them with classes=."
            )
        return site

    def run(self, layers: list[str], dimensions: Dimensions, basis: ArrayLike | None) -> Alignment:
        given = None if basis is None else np.c_[as_real("basis", basis)]
        choices = self._sizes(dimensions, given)
        searches = len(layers) * len(choices)
        if not searches or (given is not None and searches > 1):
            raise InputError("Give at least one layer and size, and with basis only one of each.")
        self._split(searching=given is None)
        if given is not None:
            space = Subspaces(self._site(layers[0]), choices[0], self.rng)
            return self._tested(space, space.given(given), {})
        sweep = {}
        best = None
        with progress("Searching", searches) as advance:
            for site in map(self._site, dict.fromkeys(layers)):
                for sizes in choices:
                    if sum(sizes) > site.width:
                        continue
                    space = Subspaces(site, sizes, self.rng)
                    columns, accuracy = space.search(self.algorithm, self.data, self.steps)
                    sweep[site.layer, max(sizes)] = accuracy
                    # Of subspaces that are about as good, the smallest says the most.
                    if not best or accuracy > best[0] + 0.005 * np.sign(sum(sizes) - best[1]):
                        best = accuracy, sum(sizes), space, columns
                    advance()
        if not best:
            raise InputError(
                f"The subspaces need {min(map(sum, choices))} dimensions, and {site.layer!r} has "
                f"{site.width}. Ask for fewer."
            )
        return self._tested(best[2], best[3], sweep)

    def _control(self, space: Subspaces, basis: torch.Tensor) -> list[float]:
        """The accuracy on the test swaps that change the answer, and on those that keep it."""
        right = space.answers(basis, self.test) == self.test.wanted
        return [Accuracy.of(right[self.test.changed == kind], None).value for kind in (True, False)]

    def _controls(self, space: Subspaces) -> tuple[dict[str, float], list[str], str]:
        """Each control's accuracy, the doubts that they raise, and a remark for the reason."""
        draws = range(3 if self.network.is_small else 1)
        changing, keeping = np.mean([self._control(space, space.random()) for _ in draws], axis=0)
        controls = {"random subspace": float(changing)}
        doubts = []
        remark = ""
        is_whole = sum(space.sizes) == space.site.width
        if min(changing, keeping) >= _TOO_EASY and not (is_whole or self.complete):
            doubts.append(
                "A random subspace of this size does nearly as well, so this one is not special."
            )
        untrained = self.network.untrained(int(self.rng.integers(2**31)))
        site = untrained and Site(untrained, space.site.layer, self.position)
        # A network that does the task with any weights is no control.
        if site and np.mean(site.answers == self.expected) < _REQUIRED:
            space = Subspaces(site, space.sizes, self.rng)
            basis, _ = space.search(self.algorithm, self.data, self.steps)
            changing, keeping = self._control(space, basis)
            controls["untrained network"] = changing
            if min(changing, keeping) >= _TOO_EASY:
                doubts.append(
                    "The same search does nearly as well on an untrained network, so it may have "
                    "built the variable and not found it. Give more inputs, or fewer dimensions."
                )
            elif changing >= _TOO_EASY:
                remark = (
                    f" The untrained network passes {changing:.0%} of the swaps that change the "
                    f"answer, but only {keeping:.0%} of those that keep it."
                )
        return controls, doubts, remark

    def _witness(self, site: Site, swaps: Swaps, answers: Array) -> Interchange | None:
        """Best of all is a swap among inputs that the network gets right as they are."""
        right = site.answers == self.expected
        failed = answers != swaps.wanted
        rows = self.rows.tolist()
        if not failed.any():
            k = right.argmin()
            alone = Interchange(rows[k], {}, int(self.expected[k]), int(site.answers[k]))
            return None if right[k] else alone
        sound = right[swaps.base] & np.append(right, True)[swaps.sources].all(axis=1)
        k = np.argmax(4 * failed + 2 * sound + swaps.changed)
        taken = zip(self.algorithm.variables, swaps.sources[k], strict=True)
        sources = {key: rows[row] for key, row in taken if row != UNSWAPPED}
        return Interchange(rows[swaps.base[k]], sources, int(swaps.wanted[k]), int(answers[k]))

    def _tested(
        self, space: Subspaces, basis: torch.Tensor, sweep: dict[tuple[str, int], float]
    ) -> Alignment:
        site = space.site
        test = self.test
        complete = self.complete
        answers = space.answers(basis, test)
        right = answers == test.wanted
        # An average can hide one kind of swap that fails.
        failing = None if complete else _failing_kind(test, right, self.algorithm.kinds(test))
        among = slice(None) if failing is None else failing
        witness = self._witness(site, test.take(among), answers[among])
        if not (complete or witness) and self.can_try_all and self.count <= _MOST_COMPLETE:
            every = self.algorithm.all_swaps(self.count)
            witness = self._witness(site, every, space.answers(basis, every))
            complete = not witness
        plain = Accuracy.of(site.answers == self.expected, None if complete else self.count)
        changing, keeping = (
            Accuracy.of(right[kind], None if complete else _independent_trials(test.take(kind)))
            for kind in (test.changed, ~test.changed)
        )
        controls, doubts, remark = self._controls(space)
        if changing.value > 0.5:
            natural = space.accuracy_without_dormant(basis, test.take(test.changed))
            if natural < changing.value - 0.25:
                doubts.append(
                    "The subspace works through directions that the network does not use: with "
                    "swaps held to those along which its inputs move the layer, the accuracy falls "
                    f"from {changing.value:.0%} to {natural:.0%}."
                )
        accuracies = {
            _PLAIN: plain,
            "swaps that change the answer": changing,
            "swaps that should keep the answer": keeping,
        }
        verdict, reason = _judge(accuracies, complete, failing is not None, any(doubts), any(sweep))
        return Alignment(
            verdict,
            reason + remark,
            changing.value,
            changing[1:],
            keeping.value,
            plain.value,
            max(controls.values()),
            controls,
            basis.detach().cpu().double().numpy(),
            site.layer,
            tuple(self.algorithm.variables),
            tuple(space.sizes),
            witness,
            sweep,
            int(test.changed.sum()),
            tuple(doubts),
        )

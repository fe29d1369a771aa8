"""One call of `align`: split the inputs, search, test what was held out, and run the controls."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headwater.causal._alignment import verdict
from headwater.causal._alignment.interchanges import UNSWAPPED, Algorithm, Swaps
from headwater.causal._alignment.patching import Site, read_inputs, untrained
from headwater.causal._alignment.result import Alignment, Interchange
from headwater.causal._alignment.subspaces import Split, Subspaces, orthonormal
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing
from headwater.core.progress import progress
from headwater.core.validation import as_real, as_sequence, check_count, generator

# Up to this many inputs none is held out, and every swap is tried.
_FEW, _FEWEST = 64, 20
# Up to this many, every swap is tried once those held out are all right.
_MOST_COMPLETE = 256
_MOST_SWAPS, _MOST_WORK = 300_000, 3e12
_MOST_VARIABLES, _MOST_TESTED = 8, 2000


def _distinct_rows(inputs: Mapping[Any, Tensor]) -> tuple[Array, Array]:
    """The first row of each different input, and for each row the first that equals it."""
    plain = (x + 0 for x in inputs.values())  # so that -0.0 is 0.0
    flat = [
        x.reshape(len(x), x.shape[1:].numel()).cpu().contiguous().view(torch.uint8) for x in plain
    ]
    seen: dict[bytes, int] = {}
    rows = enumerate(torch.cat(flat, dim=1).numpy())
    first = np.array([seen.setdefault(row.tobytes(), k) for k, row in rows], int)
    return np.unique(first), first


class Experiment:
    def __init__(
        self,
        network: nn.Module,
        inputs: Any,
        macro: Any,
        values: Any,
        variable: Any,
        output: str,
        position: Any,
        classes: Any,
        steps: int,
        random_state: Any,
    ) -> None:
        self.network, self.rng = network, generator(random_state)
        self.steps, tensors = check_count("steps", steps), read_inputs(network, inputs)
        count = len(next(iter(tensors.values())))
        if len(variables := as_sequence(variable)) > _MOST_VARIABLES:
            raise InputError(
                f"There are {len(variables)} variables; the limit is {_MOST_VARIABLES}."
            )
        self.algorithm = algorithm = Algorithm(macro, values, variables, output, count)
        self.classes = algorithm.read_classes(classes)
        # A repeated input would be held out and trained on at once.
        self.rows, first = _distinct_rows(tensors)
        if len(self.rows) < 2:
            raise InputError("A swap needs two different inputs. Give more.")
        for key, column in algorithm.roots.items():
            if (odd := np.flatnonzero(column != column[first])).size:
                raise InputError(
                    f"Rows {first[odd[0]]} and {odd[0]} of inputs are equal, and their values of "
                    f"{key} are not. Check that the two are in one order."
                )
        algorithm.keep(self.rows)
        self.inputs = {key: x[self.rows] for key, x in tensors.items()}
        self.position = (
            np.asarray(position)[self.rows] if np.shape(position) == (count,) else position
        )
        self.count, self.expected = len(self.rows), algorithm.classes(algorithm.natural[output])
        self.total = self.count * ((self.count + 1) ** len(variables) - 1)

    def _site(self, network: nn.Module, layer: str) -> Site:
        return Site(network, self.inputs, layer, self.position, self.classes)

    def _can_try_all(self, site: Site, most: int) -> bool:
        return self.count <= most and self.total <= min(_MOST_SWAPS, _MOST_WORK / site.work)

    def _plan(self, site: Site, searched: bool) -> None:
        """Inputs are split, not swaps: else a search could learn each input by heart."""
        algorithm, order = self.algorithm, self.rng.permutation(self.count)
        small = site.work < 1e7
        self.complete = self._can_try_all(site, _FEW)
        if not self.complete and self.count < _FEWEST:
            raise InputError(
                f"{self.total:,} swaps are too many to try them all, and {self.count} inputs are "
                f"too few to hold some out. Give at least {_FEWEST}, or fewer variables."
            )
        if self.complete:
            self.test = algorithm.all_swaps(self.count)
            some = algorithm.drawn(order, 2000, self.rng)
            self.split = Split(order, some, some if small else some.take(slice(128)))
        else:
            held, chosen, rest = np.split(
                order, [int(0.4 * self.count), int(0.55 * self.count) + 1]
            )
            self.test = algorithm.drawn(
                held if searched else order, _MOST_TESTED if small else 300, self.rng
            )
            validation = algorithm.drawn(chosen, 1000 if small else 64, self.rng)
            self.split = Split(rest, algorithm.drawn(rest, 10_000, self.rng), validation)
        parts = self.test, self.split.training, self.split.validation
        alone = (self.test.sources != UNSWAPPED).sum(axis=1) == 1
        for key, source in zip(algorithm.variables, self.test.sources.T, strict=True):
            matters = (
                self.test.changed & (source != UNSWAPPED) & (alone | (len(algorithm.variables) > 2))
            )
            if not matters.any() or not all(part.changed.any() for part in parts):
                raise InputError(
                    f"Among these inputs, too few swaps of {key} change {algorithm.output}, so it "
                    "cannot be tested. Give inputs on which it matters, or name another variable."
                )
        if (highest := max(part.wanted.max() for part in parts)) >= site.outputs:
            raise InputError(
                f"{algorithm.output} can be {highest}, and the network has {site.outputs} outputs, "
                "counted from 0. Map its values to them with classes=."
            )

    def _sizes(self, dimensions: Any, columns: int | None) -> list[list[int]]:
        variables = self.algorithm.variables
        if isinstance(dimensions, Mapping):
            if set(dimensions) != set(variables):
                raise InputError(f"dimensions must give a size for each of {listing(variables)}.")
            return [[check_count("dimensions", dimensions[key]) for key in variables]]
        sizes = [check_count("dimensions", size) for size in as_sequence(dimensions)]
        if columns and sizes == [1]:
            sizes = [max(columns // len(variables), 1)]
        return [[size] * len(variables) for size in dict.fromkeys(sizes)]

    def _given(self, basis: Array, space: Subspaces) -> Tensor:
        if basis.shape != (shape := (space.site.width, sum(space.sizes))):
            raise InputError(f"basis has shape {basis.shape}, where {shape} is needed.")
        unit = basis / np.maximum(np.linalg.norm(basis, axis=0), 1e-300)
        if np.linalg.matrix_rank(unit, tol=1e-5) < shape[1]:
            raise InputError("The columns of basis are linearly dependent. Drop some.")
        owner = np.repeat(np.arange(len(space.sizes)), space.sizes)
        if (np.abs(unit.T @ unit) * (owner[:, None] != owner)).max() > 1e-3:
            raise InputError("In basis, different variables need orthogonal subspaces.")
        return orthonormal(torch.from_numpy(unit).to(space.site.activations))

    def run(self, layer: Any, dimensions: Any, basis: Any) -> Alignment:
        given = None if basis is None else as_real("basis", basis)
        given = given if given is None or given.ndim > 1 else given.reshape(-1, 1)
        layers = list(dict.fromkeys(as_sequence(layer)))
        sizes = self._sizes(dimensions, None if given is None else given.shape[1])
        if not layers or not sizes or (given is not None and len(layers) * len(sizes) > 1):
            raise InputError("Give at least one layer and size, and with basis only one of each.")
        sweep: dict[tuple[str, int], float] = {}
        best = None
        with progress("Searching", len(layers) * len(sizes)) as advance:
            for name in layers:
                site = self._site(self.network, name)
                if name == layers[0]:
                    self._plan(site, given is None)
                for own in (own for own in sizes if sum(own) <= site.width):
                    space = Subspaces(site, own, self.rng)
                    if given is not None:
                        return self._tested(space, self._given(given, space), {})
                    merit, _, found = space.search(self.algorithm, self.split, self.steps)
                    sweep[name, max(own)] = merit
                    # Of those that are about as good, the smallest says the most.
                    if best is None or merit > best[0] + 0.005 * np.sign(
                        sum(own) - sum(best[1].sizes)
                    ):
                        best = merit, space, found
                    advance()
        if best is None:
            raise InputError(
                f"The subspaces need {min(map(sum, sizes))} dimensions, and {layers[-1]!r} has "
                f"{site.width}. Ask for fewer."
            )
        return self._tested(best[1], best[2], sweep)

    def _controls(self, space: Subspaces, test: Swaps) -> tuple[dict[str, float], list[str], str]:
        """Each control's accuracy, the doubts that they raise, and a remark for the reason."""

        def scores(right: Array) -> tuple[float, float]:
            kept = right[~test.changed]
            return float(right[test.changed].mean()), float(kept.mean()) if len(kept) else 1.0

        draws = 3 if space.site.work < 1e7 else 1
        tries = [scores(space.answers(space.random(), test) == test.wanted) for _ in range(draws)]
        random, doubts = np.mean(tries, axis=0), []
        controls, remark = {"random subspace": float(random[0])}, ""
        if (
            random.min() >= verdict.TOO_EASY
            and sum(space.sizes) < space.site.width
            and not self.complete
        ):
            doubts.append(
                "A random subspace of this size does nearly as well, so this one is not special."
            )
        if (network := untrained(self.network, int(self.rng.integers(2**31)))) is not None:
            other = Subspaces(self._site(network, space.site.layer), space.sizes, self.rng)
            found = scores(
                other.answers(other.search(self.algorithm, self.split, self.steps).basis, test)
                == test.wanted
            )
            # If it does the task with any weights, then it is no control.
            if (other.site.answers == self.expected).mean() < verdict.REQUIRED:
                controls["untrained network"] = found[0]
                if min(found) >= verdict.TOO_EASY:
                    doubts.append(
                        "The same search does nearly as well on an untrained network, so it may "
                        "have built the variable and not found it. Give more inputs, or fewer "
                        "dimensions."
                    )
                elif found[0] >= verdict.TOO_EASY:
                    remark = (
                        f" The untrained network passes {found[0]:.0%} of the swaps that change "
                        f"the answer, but only {found[1]:.0%} of those that keep it."
                    )
        return controls, doubts, remark

    def _witness(
        self, site: Site, test: Swaps, answers: Array, among: Array | None
    ) -> Interchange | None:
        """Best of all is a swap among inputs that the network gets right as they are."""
        right = site.answers == self.expected
        failed = (
            np.flatnonzero(answers != test.wanted)
            if among is None
            else among[answers[among] != test.wanted[among]]
        )
        if not len(failed):
            if right.all():
                return None
            k = int(right.argmin())
            return Interchange(int(self.rows[k]), {}, int(self.expected[k]), int(site.answers[k]))
        some = test.take(failed)
        sound = right[some.base] & (right[some.sources] | (some.sources == UNSWAPPED)).all(axis=1)
        k = int((2 * sound + some.changed).argmax())
        taken = zip(self.algorithm.variables, some.sources[k], strict=True)
        sources = {key: int(self.rows[row]) for key, row in taken if row != UNSWAPPED}
        return Interchange(
            int(self.rows[some.base[k]]), sources, int(some.wanted[k]), int(answers[failed[k]])
        )

    def _tested(
        self, space: Subspaces, basis: Tensor, sweep: dict[tuple[str, int], float]
    ) -> Alignment:
        site, test, complete = space.site, self.test, self.complete
        answers, plain = space.answers(basis, test), site.answers == self.expected
        right, changed = answers == test.wanted, test.changed
        shares = {
            "inputs without a swap": verdict.share_of_inputs(plain, complete),
            "swaps that change the answer": verdict.share(
                test.take(changed), right[changed], complete
            ),
            "swaps that should keep the answer": verdict.share(
                test.take(~changed), right[~changed], complete
            ),
        }
        _, accuracy, unchanged = shares.values()
        case = None if complete else verdict.failing_case(test, right, self.algorithm.cases(test))
        witness = self._witness(site, test, answers, case)
        if not complete and witness is None and self._can_try_all(site, _MOST_COMPLETE):
            every = self.algorithm.all_swaps(self.count)
            witness = self._witness(site, every, space.answers(basis, every), None)
            if complete := witness is None:
                shares = dict.fromkeys(shares, verdict.Share(1.0, 1.0, 1.0))
        controls, doubts, remark = self._controls(space, test)
        if accuracy.value > 0.5:
            moved = test.take(changed)
            natural = (space.without_dormant(basis, moved) == moved.wanted).mean()
            if natural < accuracy.value - 0.25:
                doubts.append(
                    "The subspace works through directions that the network does not use: with "
                    "swaps held to those along which its inputs move the layer, the accuracy falls "
                    f"from {accuracy.value:.0%} to {natural:.0%}."
                )
        word, reason = verdict.judge(shares, complete, case is not None, bool(doubts), bool(sweep))
        return Alignment(
            word,
            reason + remark,
            accuracy.value,
            (accuracy.low, accuracy.high),
            unchanged.value,
            float(plain.mean()),
            max(controls.values()),
            controls,
            basis.detach().cpu().double().numpy(),
            site.layer,
            tuple(self.algorithm.variables),
            tuple(space.sizes),
            witness,
            sweep,
            int(changed.sum()),
            tuple(doubts),
        )

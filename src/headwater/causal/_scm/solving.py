"""The values of a model's variables, given its noise; and the noise, given observed values.

Cycles are solved, not iterated.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
import scipy.linalg
from numpy.random import Generator, default_rng
from numpy.typing import ArrayLike

from headwater.causal._scm.arithmetic import (
    ROUNDING,
    Rounded,
    Values,
    affine,
    compute,
    evaluate,
    settled,
)
from headwater.causal._scm.refusals import check_limit
from headwater.causal._scm.structure import Block, Names, Structure
from headwater.causal._scm.syntax import Node, combine, name, names_in, number, substitute
from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError, listing

_MOST_BOOLEAN = 14  # members of a cycle whose every value is tried
_MOST_NONLINEAR = 50  # members of a cycle for Newton's method
_NEWTON_STEPS = 60
SINGULAR = 1e12  # the condition number from which linear equations count as dependent
_NOISE_GRID = np.sinh(np.linspace(-14, 14, 113))  # dense near 0, and out to ±600,000


def not_unique(block: Block, label: str, why: str) -> InputError:
    return InputError(
        f"Under {label}, the equations of {listing(block)} have no unique solution: {why}. "
        "Change them, or do not allow that intervention."
    )


def check_regular(matrix: Array, block: Block, label: str) -> None:
    """`matrix` is I - A for one cycle. Balancing makes the test blind to the variables' units."""
    strength = scipy.linalg.svdvals(scipy.linalg.matrix_balance(matrix, permute=False)[0])
    if strength[-1] * SINGULAR < max(strength[0], 1.0):
        raise not_unique(block, label, "they are linearly dependent or contradict each other")


def check_defined(key: str, values: Rounded, label: str) -> None:
    if not np.isfinite(values.value).all():
        raise InputError(
            f"Under {label}, {key} is sometimes undefined or infinite. Look for a division by 0, "
            "an overflow, a root or logarithm of a negative number, or a value that a table lacks."
        )


def _terms(node: Node, names: Names, using: bool) -> Node:
    """The added terms of an expression that use some of these names, or those that use none."""
    if node.op == "sum":
        return node._replace(args=tuple(_terms(arg, names, using) for arg in node.args))
    return node if any(key in names for key in names_in(node)) == using else number(0)


@dataclass
class Cycle:
    """The equations of one block, on `count` samples of the `values` that they read."""

    structure: Structure
    block: Block
    values: Values
    count: int
    label: str  # the intervention, for messages

    def _images(self, x: Array) -> list[Rounded]:
        values = {**self.values, **dict(zip(self.block, map(Rounded, x), strict=True))}
        return [compute(self.structure.nodes[key], values).filled(self.count) for key in self.block]

    def _residual(self, x: Array) -> Array:
        return x - [image.value for image in self._images(x)]

    def _matrix(self) -> Array | None:
        """I - A, if the cycle is linear in its members with constant coefficients."""
        index = {key: k for k, key in enumerate(self.block)}
        matrix = np.eye(len(index))
        for row, key in zip(matrix, index, strict=True):
            form = self.structure.forms[key] or affine(
                _terms(self.structure.nodes[key], index, using=True)
            )
            if not form:
                return None
            for parent in index.keys() & form.weights:
                row[index[parent]] -= form.weights[parent]
        return matrix

    def _is_boolean(self, key: str) -> bool:
        op, _, value = self.structure.nodes[key]
        if op == "name":
            return value in self.block
        return op in ("and", "or", "not", "compare") or value == "xor"

    def solve_exactly(self) -> list[Rounded] | None:
        """The solution if the cycle is linear or Boolean, with NaN where it is not unique."""
        members = len(self.block)
        solution = np.zeros((members, self.count))
        matrix = self._matrix()
        if matrix is not None:
            check_regular(matrix, self.block, self.label)
            inverse = np.linalg.inv(matrix)
            inputs = self._images(solution)
            errors = abs(inverse) @ [x.error + ROUNDING * abs(x.value) for x in inputs]
            return list(map(settled, inverse @ [x.value for x in inputs], errors))
        if members > _MOST_BOOLEAN or not all(map(self._is_boolean, self.block)):
            return None
        solutions = np.zeros(self.count)
        for guess in product([[0.0], [1.0]], repeat=members):
            holds = ~self._residual(np.array(guess)).any(axis=0)
            solution[:, holds] = guess
            solutions += holds
        return list(map(Rounded.of, np.where(solutions == 1, solution, np.nan)))

    @np.errstate(all="ignore")
    def _newton(self, x: Array) -> Array:
        """Damped Newton steps on every sample at once; NaN where they find no solution."""

        def size(residual: Array) -> Array:
            return np.nan_to_num(abs(residual).max(axis=0), nan=np.inf, posinf=np.inf)

        residual = self._residual(x)
        eye = np.eye(len(x))
        for _ in range(_NEWTON_STEPS):
            waiting = size(residual) > 1e-12 * (1 + size(x))
            if not waiting.any():
                break
            moves = 1e-7 * (1 + abs(x))
            changes = [self._residual(x + moves * axis[:, None]) - residual for axis in eye]
            jacobian = np.nan_to_num(changes / moves[:, None], posinf=0, neginf=0).T + 1e-10 * eye
            step = np.linalg.solve(jacobian, np.nan_to_num(residual).T[:, :, None])[:, :, 0].T
            # Where no fraction of the step helps, the equations are applied once instead.
            for k, move in enumerate((step, step / 2, step / 8, step / 64, residual)):
                trial = self._residual(x - move)
                taken = waiting & ((size(trial) < size(residual)) | (k == 4))
                x = np.where(taken, x - move, x)
                residual = np.where(taken, trial, residual)
                waiting &= ~taken
                if not waiting.any():
                    break
        # One more update must hold too, or x merely lies beside a jump in the equations.
        error = np.maximum(size(residual), 1e-4 * size(self._residual(x - residual)))
        return np.where(error <= 1e-9 * (1 + abs(x).max(axis=0)), x, np.nan)

    def _failure(self, solutions: str) -> InputError:
        return not_unique(self.block, self.label, f"for some values of the noise {solutions}")

    def solve(self) -> list[Rounded]:
        exact = self.solve_exactly()
        if exact:
            if np.isnan(exact[0].value).any():
                raise self._failure("there are none or several")
            return exact
        members = len(self.block)
        check_limit(
            "A nonlinear cycle has",
            members,
            "members",
            _MOST_NONLINEAR,
            "Break it, or make it linear.",
        )
        solution = np.full((members, self.count), np.nan)
        alternating = np.resize([3.0, -3.0], (members, 1))
        for start in (0.0, 1.0, -1.0, 10.0, -10.0, alternating, -alternating):
            x = self._newton(np.full(solution.shape, start))
            if (abs(x - solution) > 1e-5 * (1 + abs(x))).any():
                raise self._failure("there are several")
            solution = np.where(np.isnan(solution), x, solution)
        if np.isnan(solution).any():
            raise self._failure("none was found")
        return [Rounded(x, 1e-10 * abs(x)) for x in solution]


def solve(
    structure: Structure,
    fixed: Mapping[str, ArrayLike],
    wanted: Names,
    count: int,
    label: str,
    rng: Generator | None = None,
) -> dict[str, Rounded]:
    """`count` values of the wanted names and their ancestors. Noise that is not fixed is drawn."""
    rng = rng or default_rng(0)
    values = {key: Rounded.of(x).filled(count) for key, x in fixed.items()}
    for block in structure.blocks_behind(wanted, fixed):
        key = block[0]
        node = structure.nodes[key]
        if structure.is_cycle(block):
            solution = Cycle(structure, block, values, count, label).solve()
        elif node.op == "draw":
            solution = [Rounded(node.value.draw(count, rng))]
        elif node.op == "table":
            parents = [values[arg.value] for arg in node.args]
            solution = [Rounded(node.value._draw(parents, rng.random(count)))]
        else:
            solution = [compute(node, values)]
        check_defined(key, solution[0], label)
        values.update(zip(block, (x.filled(count) for x in solution), strict=True))
    return values


def _invert(equation: Node, noise: str, observed: Arrays, target: Array) -> Array | None:
    """The one value of the noise that gives each target, if the equation is monotone in it."""

    def error(guess: Array) -> Array:
        return evaluate(equation, observed | {noise: guess}) - target

    scan = error(_NOISE_GRID[:, None] + 0 * target)
    crossings = np.diff(scan > 0, axis=0) & ~np.isnan(scan[:-1] + scan[1:])
    if (crossings.sum(axis=0) != 1).any() or ((scan == 0).sum(axis=0) > 1).any():
        return None
    cell = crossings.argmax(axis=0)
    low = _NOISE_GRID[cell]
    high = _NOISE_GRID[cell + 1]
    side = error(low) > 0
    for _ in range(70):
        middle = (low + high) / 2
        low, high = np.where((error(middle) > 0) == side, [middle, high], [low, middle])
    reach = 1 + abs(low)
    is_isolated = error(low + reach * [[-1e-4], [1e-4]]).all()
    slopes = np.diff(error(low + reach * np.linspace([-1], [1], 401)), axis=0)
    turns = (slopes > 0).any(axis=0) & (slopes < 0).any(axis=0)
    is_root = abs(error(high)) <= 1e-8 * (1 + abs(target))
    return high if is_isolated and (is_root & ~turns).all() else None


def counterfactual(
    structure: Structure, observed: Arrays, settings: dict[str, float], label: str
) -> dict[str, Rounded]:
    """What each observed unit would have been under an intervention, with its own noise."""
    affected = set(settings)
    inlined: dict[str, Node] = {}  # definitions that the intervention changes
    for block in structure.blocks():
        key = block[0]
        if any(affected.intersection(structure.parents[member]) for member in block):
            affected.update(block)
            if key not in observed and not block[1:] and structure.nodes[key].op != "table":
                inlined[key] = substitute(structure.nodes[key], inlined)
    affected -= settings.keys()
    nodes = dict.fromkeys(structure.nodes, number(0))
    known = {key: x for key, x in observed.items() if key not in affected}
    for key in sorted(affected & observed.keys()):
        equation = substitute(structure.nodes[key], inlined)
        hidden = set(names_in(equation)) - observed.keys()
        noise_key = f"the noise of {key}"
        noise = None
        recoverable = equation.op != "table" and not hidden & affected
        if recoverable and hidden.issuperset(names_in(_terms(equation, hidden, using=True))):
            mechanism = _terms(equation, hidden, using=False)
            noise = observed[key] - evaluate(mechanism, observed)
            if not hidden and not np.allclose(noise, 0, atol=1e-6 * (1 + abs(observed[key]))):
                raise InputError(
                    f"The observed {key} contradicts its equation, which has no noise."
                )
            nodes[key] = combine(mechanism, "+", name(noise_key)) if hidden else mechanism
        elif recoverable and len(hidden) == 1:
            noise = _invert(equation, min(hidden), observed, observed[key])
            nodes[key] = substitute(equation, {min(hidden): name(noise_key)})
        if noise is None:
            raise InputError(
                f"The noise of {key} cannot be recovered from the observed values, so its "
                "counterfactual is not determined. It must be added, or enter one to one."
            )
        nodes[noise_key] = number(0)
        known[noise_key] = noise
    count = len(next(iter(observed.values())))
    return solve(Structure(nodes, set()), known | settings, observed, count, label)

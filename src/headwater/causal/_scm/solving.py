"""The values of all of a model's variables, given its noise. Cycles are solved, not iterated."""

from collections.abc import Collection, Mapping
from itertools import product
from typing import Any

import numpy as np
import scipy.linalg

from headwater.causal._scm.algebra import affine, evaluate, is_boolean
from headwater.causal._scm.structure import Structure
from headwater.causal._scm.syntax import Node, names_in, number
from headwater.causal._scm.tables import draw_from
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing

_MOST_BOOLEAN, _MOST_NONLINEAR = 14, 50
_STARTS = (0.0, 1.0, -1.0, 10.0, -10.0)
_NEWTON_STEPS = 60
_SINGULAR = 1e12


def not_unique(block: Collection[str], label: str, why: str) -> InputError:
    return InputError(
        f"Under {label}, the equations of {listing(block)} have no unique solution: {why}. "
        "Change them, or do not allow that intervention."
    )


def check_regular(matrix: Array, block: Collection[str], label: str) -> None:
    """`matrix` is I - A for one cycle. Balancing makes the test blind to the variables' units."""
    balanced = scipy.linalg.matrix_balance(matrix, permute=False)[0]
    strength = np.linalg.svd(balanced, compute_uv=False)
    if strength[-1] * _SINGULAR < max(strength[0], 1.0):
        raise not_unique(block, label, "they are linearly dependent or contradict each other")


def _without_outside(node: Node, block: Collection[str]) -> Node:
    """The expression less its added terms that do not involve the block."""
    if not any(key in block for key in names_in(node)):
        return number(0)
    if node.op == "sum":
        return node._replace(args=tuple(_without_outside(arg, block) for arg in node.args))
    return node


def cycle_matrix(structure: Structure, block: list[str]) -> Array | None:
    """I - A, if the cycle is linear in its own members with constant coefficients."""
    index, matrix = {key: k for k, key in enumerate(block)}, np.eye(len(block))
    for key in block:
        form = structure.forms[key] or affine(_without_outside(structure.nodes[key], index))
        if form is None:
            return None
        for parent in index.keys() & form[0]:
            matrix[index[key], index[parent]] -= form[0][parent]
    return matrix


def _images(structure: Structure, block: list[str], values: Mapping[str, Any], x: Array) -> Array:
    local = {
        **{p: values.get(p) for key in block for p in structure.parents[key]},
        **dict(zip(block, x, strict=True)),
    }
    return np.array(
        [np.broadcast_to(evaluate(structure.nodes[k], local), x.shape[1:]) for k in block]
    )


def solve_exactly(
    structure: Structure, block: list[str], values: Mapping[str, Any], count: int, label: str
) -> Array | None:
    """A linear or Boolean cycle's solution, NaN where it is not unique; None for other cycles."""
    if (matrix := cycle_matrix(structure, block)) is not None:
        check_regular(matrix, block, label)
        return np.linalg.solve(
            matrix, _images(structure, block, values, np.zeros((len(block), count)))
        )

    def boolean(key: str) -> bool:
        node = structure.nodes[key]
        return is_boolean(node) or (node.op == "name" and node.value in block)

    if len(block) > _MOST_BOOLEAN or not all(map(boolean, block)):
        return None
    solution, found = np.zeros((len(block), count)), np.zeros(count)
    for guess in product((0.0, 1.0), repeat=len(block)):
        x = np.broadcast_to(np.array(guess)[:, None], solution.shape)
        holds = (_images(structure, block, values, x) == x).all(axis=0)
        solution, found = np.where(holds, x, solution), found + holds
    return np.where(found == 1, solution, np.nan)


def _newton(structure: Structure, block: list[str], values: Mapping[str, Any], x: Array) -> Array:
    """Damped Newton steps on every sample at once; NaN where they find no solution."""

    def residual(at: Array) -> Array:
        return at - _images(structure, block, values, at)

    def size(error: Array) -> Array:
        return np.nan_to_num(np.abs(error).max(axis=0), nan=np.inf, posinf=np.inf)

    error, eye = residual(x), np.eye(len(block))
    for _ in range(_NEWTON_STEPS):
        if (done := size(error) <= 1e-12 * (1 + np.abs(x).max(axis=0))).all():
            break
        h = 1e-7 * (1 + np.abs(x))
        columns = [(residual(x + h * e[:, None]) - error) / h[k] for k, e in enumerate(eye)]
        jacobian = np.nan_to_num(np.transpose(columns, (2, 1, 0)), posinf=0, neginf=0) + 1e-10 * eye
        step = np.linalg.solve(jacobian, np.nan_to_num(error).T[:, :, None])[:, :, 0].T
        waiting = ~done
        for move in (step, step / 2, step / 8, step / 64, error):
            trial = residual(x - move)
            taken = waiting & ((size(trial) < size(error)) | (move is error))
            x, error, waiting = (
                np.where(taken, x - move, x),
                np.where(taken, trial, error),
                waiting & ~taken,
            )
            if not waiting.any():
                break
    # One more update must hold too, or x merely lies beside a jump in the equations.
    error = np.maximum(size(error), 1e-4 * size(residual(x - error)))
    return np.where(error <= 1e-9 * (1 + np.abs(x).max(axis=0)), x, np.nan)


def _solve_cycle(
    structure: Structure, block: list[str], values: Mapping[str, Any], count: int, label: str
) -> Array:
    if (exact := solve_exactly(structure, block, values, count, label)) is not None:
        if np.isnan(exact).any():
            raise not_unique(block, label, "for some values of the noise there are none or several")
        return exact
    if len(block) > _MOST_NONLINEAR:
        raise InputError(
            f"A nonlinear cycle has {len(block)} members and the limit is {_MOST_NONLINEAR}. "
            "Break it, or make it linear."
        )
    solution, signs = np.full((len(block), count), np.nan), (-1.0) ** np.arange(len(block))
    for start in (*(np.full(len(block), s) for s in _STARTS), 3 * signs, -3 * signs):
        with np.errstate(all="ignore"):
            found = _newton(structure, block, values, np.repeat(start[:, None], count, axis=1))
        if (np.abs(found - solution) > 1e-5 * (1 + np.abs(found))).any():
            raise not_unique(block, label, "for some values of the noise there are several")
        solution = np.where(np.isnan(solution), found, solution)
    if np.isnan(solution).any():
        raise not_unique(block, label, "for some values of the noise none was found")
    return solution


def solve(
    structure: Structure,
    fixed: Mapping[str, Any],
    wanted: Collection[str],
    count: int,
    rng: np.random.Generator,
    label: str,
) -> dict[str, Array]:
    """`count` values of the wanted names and their ancestors. Noise that is not fixed is drawn."""
    values = {key: np.broadcast_to(np.asarray(x, np.float64), count) for key, x in fixed.items()}
    needed = structure.ancestors(wanted, fixed)
    for block in structure.blocks(fixed):
        if (key := block[0]) not in needed:
            continue
        node = structure.nodes[key]
        if structure.is_cycle(block):
            values.update(
                zip(block, _solve_cycle(structure, block, values, count, label), strict=True)
            )
        elif node.op == "law":
            values[key] = node.value.draw(count, rng)
        elif node.op == "table":
            values[key] = draw_from(
                node.value, [values[a.value] for a in node.args], rng.random(count)
            )
        else:
            values[key] = np.broadcast_to(evaluate(node, values), count)
        check_defined(key, values[key], label)
    return values


def check_defined(key: str, values: Any, label: str) -> None:
    if not np.isfinite(values).all():
        raise InputError(
            f"Under {label}, {key} is sometimes undefined or infinite. Look for a division by 0, "
            "an overflow, a root or logarithm of a negative number, or a value that a table lacks."
        )

"""Preconditioned L-BFGS on an unmixing matrix (Ablin, Cardoso and Gramfort, 2018).

Steps are relative, W ← (I + E) W, and the Hessian that the likelihood would have if the sources
were independent, which splits into 2 x 2 blocks, stands in for L-BFGS's initial matrix.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Generic, TypeVar

import numpy as np

from headwater.core.arrays import Array

_MEMORY = 10
# The Hessian's eigenvalues are raised to a floor that moves between these limits: up when a step
# overshoots, as near a saddle, and down when it does not.
_DAMPING = (1e-3, 0.2)
_RELAX = 0.6
_HALVINGS = 10
# No entry of a step exceeds the radius. It falls to a step that had to be halved, and then regrows.
_RADIUS = (0.02, 1.0)
_GROWTH = 1.4
_SADDLE = 0.02  # a pair whose block has an eigenvalue this far below 0 is still a blend
_FLAT = 1e-5  # a gradient too small to lead away from it
# What a pass can resolve, in float64 or not; measured errors are a fifth of these or less.
_LOSS_NOISE = {False: 1e-7, True: 1e-13}


def _lowest(hessian: Array, xp: ModuleType = np) -> Array:
    """The lower eigenvalue of each pair's block."""
    return (hessian + hessian.T - xp.sqrt((hessian - hessian.T) ** 2 + 4)) / 2


def solve_pairs(hessian: Array, matrix: Array, damping: float, xp: ModuleType = np) -> Array:
    """Divide by the Hessian of 2 x 2 blocks, with its eigenvalues raised to `damping`."""
    diagonal = xp.diag(matrix) / xp.maximum(xp.diag(hessian) + 1, damping)
    h = hessian + xp.maximum(damping - _lowest(hessian, xp), 0)
    solved = (h.T * matrix - matrix.T) / (h * h.T - 1)
    return xp.where(xp.eye(len(h), dtype=bool), diagonal, solved)


@dataclass(eq=False)
class Point:
    """The loss and its relative derivatives at one unmixing matrix."""

    unmixing: Array
    loss: float
    gradient: Array
    hessian: Array

    @property
    def size(self) -> float:
        return float(np.abs(self.gradient).max())

    def short_of(self, tol: float) -> bool:
        """The gradient is small half-way between two sources too, but that is a saddle."""
        saddle = self.size > _FLAT and (np.triu(_lowest(self.hessian), 1) < -_SADDLE).any()
        return bool(self.size >= tol or saddle)


P = TypeVar("P", bound=Point)


class Descent(Generic[P]):
    def __init__(self, point: P) -> None:
        self.point = point
        self.damping = _DAMPING[1]
        self.radius = _RADIUS[1]
        self.history: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)

    def _direction(self) -> Array:
        """The two-loop recursion of L-BFGS."""
        q = self.point.gradient.copy()
        weights = []
        for step, change, inverse in reversed(self.history):
            weights.append(inverse * np.vdot(step, q))
            q -= weights[-1] * change
        q = solve_pairs(self.point.hessian, q, self.damping)
        for (step, change, inverse), weight in zip(self.history, reversed(weights), strict=True):
            q += (weight - inverse * np.vdot(change, q)) * step
        return -q

    def step(self, at: Callable[[Array], P], precise: bool = False) -> bool:
        """Take one step, or else forget the past ones, and say whether there is any use in more."""
        old = self.point
        step = self._direction()
        step /= max(np.abs(step).max() / self.radius, 1.0)
        for _ in range(_HALVINGS):
            new = at(old.unmixing + step @ old.unmixing)
            rise = new.loss - old.loss
            # Lost in rounding, which the trapezoid rule on the slopes is not.
            if abs(rise) < _LOSS_NOISE[precise] * len(step):
                rise = np.vdot(old.gradient + new.gradient, step) / 2
            if rise < 0:
                change = new.gradient - old.gradient
                curvature = np.vdot(step, change)
                if curvature > 0:
                    self.history.append((step, change, 1 / curvature))
                self.point = new
                self.damping = max(self.damping * _RELAX, _DAMPING[0])
                self.radius = min(_GROWTH * self.radius, _RADIUS[1])
                return True
            step = step / 2
            self.radius = max(float(np.abs(step).max()), _RADIUS[0])
            self.damping = min(self.damping * 2, _DAMPING[1])
        misled = bool(self.history)
        self.history.clear()
        return misled

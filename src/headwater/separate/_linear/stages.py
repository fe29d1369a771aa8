"""The fit of `AdaptiveICA`: choose a rate on rough fits, then refine sources and densities."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import signal

from headwater.core.arrays import Array
from headwater.kernels.ica import KNOTS
from headwater.separate._linear.composite import Densities, Likelihood
from headwater.separate._linear.descent import Descent, Point
from headwater.separate._linear.innovations import innovations

# Knots and tolerance. Rich densities at the start would fit the blends that they were learnt from.
_ROUGH, _FINE = ((1, 3e-2), (1, 1e-2)), ((1, 3e-3), (len(KNOTS), 2e-3))
_LEAST_EVIDENCE, _NO_LOSS, _KEPT = 3.0, 0.8, 0.25
_FEWEST_ROWS_HALVED, _MOST_ROWS_TURNED, _MOST_ROUNDS, _NO_GAIN = 4096, 8192, 8, 1.01


def _unit_rows(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def _contrast(y: Array) -> Array:
    """How far each centred source is from Gaussian. By chance that is about 0.1 over the rows."""
    size = np.sqrt(2 / np.pi * y.shape[1] * np.einsum("it,it->i", y, y)) + 1e-20
    return (np.abs(y).sum(axis=1) / size - 1) ** 2


def _unblended(unmixing: Array, z: Array) -> Array:
    """Turn pairs that lie half-way between a heavy-tailed and a flat source, as fits can."""
    unmixing = _unit_rows(unmixing)
    y = unmixing.astype(np.float32) @ z[:, :: -(-z.shape[1] // _MOST_ROWS_TURNED)]
    own = _contrast(y)
    for i in range(len(y) - 1):
        later = y[i + 1 :]
        gains = _contrast(y[i] + later) + _contrast(y[i] - later) - 3 * (own[i] + own[i + 1 :])
        if gains.max() * y.shape[1] > _LEAST_EVIDENCE:
            pair, turn = [i, i + 1 + gains.argmax()], np.array([[1, 1], [1, -1]]) / np.sqrt(2)
            y[pair], unmixing[pair] = turn @ y[pair], turn @ unmixing[pair]
            own[pair] = _contrast(y[pair])
    return unmixing


@dataclass
class Stages:
    tol: float
    max_iter: int
    advance: Callable[[], None]
    steps: int = 0

    def _descend(self, likelihood: Likelihood, unmixing: Array, knots: int, goal: float) -> Point:
        """Learn the densities, and then the unmixing."""
        unmixing = _unit_rows(unmixing)
        at = partial(likelihood, Densities.of(unmixing.astype(np.float32) @ likelihood.z, knots))
        descent = Descent(at(unmixing))
        while self.steps < self.max_iter and descent.point.short_of(max(goal, self.tol)):
            self.steps += 1
            self.advance()
            if not descent.step(at):
                break
        return descent.point

    def _rough(self, z: Array, start: Array) -> tuple[Likelihood, Array, Array]:
        """The likelihood at the best rate, the map from z to its rows, and their unmixing.

        Where sampling is so fast that the upper octaves are mostly noise, they hide the sources.
        So the rate is halved for as long as that costs little of the evidence for them.
        """
        needed = -np.inf
        while True:
            rows, forward = innovations(z)
            likelihood, unmixing = Likelihood(rows), start @ np.linalg.pinv(forward)
            for knots, goal in _ROUGH:
                unmixing = self._descend(likelihood, unmixing, knots, goal).unmixing
            evidence = z.shape[1] * np.median(_contrast(unmixing.astype(np.float32) @ rows))
            if evidence < needed:
                break
            best, start = (likelihood, forward, unmixing), unmixing @ forward
            before = z @ z.T / z.shape[1]
            if z.shape[1] < max(20 * len(z) ** 2, _FEWEST_ROWS_HALVED):
                break
            z = signal.resample_poly(z, 1, 2, axis=1)
            # White noise keeps half. Far less means a source up there, such as a hum or a muscle.
            if (
                np.linalg.eigvals(np.linalg.pinv(before) @ (z @ z.T / z.shape[1])).real.min()
                < _KEPT
            ):
                break
            needed = max(_NO_LOSS * evidence, _LEAST_EVIDENCE)
        return best

    def fit(self, z: Array, start: Array) -> tuple[Array, float]:
        """The unmixing of white (directions, rows) in time order, and its largest gradient."""
        likelihood, forward, unmixing = self._rough(z, start)
        for knots, goal in _FINE:
            reached = 0.0
            for _ in range(_MOST_ROUNDS):  # a blend looks Gaussian, and so parts slowly
                turned = _unblended(unmixing, likelihood.z)
                unmixing = self._descend(likelihood, turned, knots, goal).unmixing
                before, reached = (
                    reached,
                    _contrast(unmixing.astype(np.float32) @ likelihood.z).sum(),
                )
                if reached < _NO_GAIN * before:
                    break
        point = self._descend(likelihood, unmixing, len(KNOTS), 0)
        return point.unmixing @ forward, point.size

"""The affine maps on either side of a flow, and the simple fits that a flow starts from."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
from numpy.random import Generator
from scipy.optimize import minimize
from sklearn.utils.extmath import randomized_svd

from headwater.core.arrays import Array, Arrays, covariances, project
from headwater.core.stats.whitening import Whitening, whiten
from headwater.separate.contract import State

_ROWS_FOR_A_START = 50_000  # more would not bring it nearer


@dataclass(frozen=True)
class Frame:
    """`(x - centre) @ forward.T`, and the way back."""

    centre: Array
    forward: Array
    backward: Array

    def apply(self, x: Array) -> Array:
        return project(x, self.centre, self.forward)

    def undo(self, y: Array) -> Array:
        return y @ self.backward.T + self.centre

    def then(self, matrix: Array) -> "Frame":
        return Frame(self.centre, matrix @ self.forward, self.backward @ np.linalg.inv(matrix))

    @property
    def logdet(self) -> float:
        """The log of how much `forward` magnifies volume within the subspace that it keeps."""
        return -float(np.log(np.abs(np.diag(np.linalg.qr(self.backward, mode="r")))).sum())

    def jacobian(self, y: Array) -> Array:
        """That of `undo`, which is the same for every row."""
        return self.backward

    def log_volume(self, x: Array, y: Array) -> float:
        return self.logdet

    def arrays(self, name: str) -> Arrays:
        return {f"{name}.{part}": value for part, value in vars(self).items()}

    @classmethod
    def read(cls, state: State, name: str, inputs: int, outputs: int) -> "Frame":
        shapes = {"centre": (inputs,), "forward": (outputs, inputs), "backward": (inputs, outputs)}
        return cls(*(state.array(f"{name}.{part}", shape) for part, shape in shapes.items()))


def principal_frame(white: Whitening, count: int) -> Frame:
    """The leading principal subspace, by a rotation and one common scale, which keep angles."""
    channels = len(white.mean)
    if count == channels:
        basis = np.eye(channels)
    else:
        basis = np.linalg.svd(white.backward, full_matrices=False)[0][:, :count]
    scale = np.linalg.norm(basis.T @ white.backward) / np.sqrt(count)
    return Frame(white.mean, basis.T / scale, basis * scale)


def channel_frame(white: Whitening) -> Frame:
    """As many standardised channels as the rank, which the others are combinations of."""
    standard = white.backward / np.where(white.scale > 0, white.scale, 1.0)[:, None]
    kept = np.sort(scipy.linalg.qr(standard.T, mode="r", pivoting=True)[1][: white.rank])
    forward = np.eye(len(standard))[kept] / white.scale[kept, None]
    return Frame(white.mean, forward, white.backward @ np.linalg.inv(standard[kept]))


def thinned(data: Array, rng: Generator) -> Array:
    """Enough rows to find a starting point from."""
    if len(data) <= _ROWS_FOR_A_START:
        return data
    return data[np.sort(rng.choice(len(data), _ROWS_FOR_A_START, replace=False))]


def linear_unmixing(data: Array, rng: Generator) -> Array:
    """Linear ICA's square unmixing, or plain scaling if the data are too flat to have one."""
    from headwater.separate._linear.fitting import fit_linear

    data = thinned(data, rng)
    white = whiten(data)
    if white.rank < data.shape[1]:
        return np.diag(1 / np.where(white.scale > 0, white.scale, 1.0))
    return white.standard_form(fit_linear(data, white, 1e-4, 200, rng).unmixing)[0]


def independent_frame(data: Array, white: Whitening, count: int, rng: Generator) -> Frame:
    """The leading principal subspace, in linear ICA's coordinates."""
    frame = principal_frame(white, count)
    return frame.then(linear_unmixing(frame.apply(thinned(data, rng)), rng))


def rotation(d: int, rng: Generator) -> Array:
    q, r = np.linalg.qr(rng.normal(size=(d, d)))
    return q * np.sign(np.diag(r))


def blend(d: int, rng: Generator) -> Array:
    """A rotation that leaves no axis near where it was."""
    return min((rotation(d, rng) for _ in range(8)), key=lambda matrix: np.abs(matrix).max())


def peak_signs(patterns: Array) -> Array:
    """For each column, the sign that makes its largest entry positive."""
    return np.where(patterns[np.abs(patterns).argmax(axis=0)].diagonal() < 0, -1.0, 1.0)


def standard_form(data: Array, mean: Array, outputs: Array, count: int) -> tuple[Frame, Array]:
    """The frame that gives the first `count` of `outputs` linear ICA's scale, order and sign.

    With it come the sources' covariances with the channels, which decide the order and sign.
    """
    centre = outputs.mean(axis=0)
    scale = np.maximum(outputs.std(axis=0), 1e-12)
    patterns = (covariances(data, mean, outputs) / scale)[:, :count]
    sign = peak_signs(patterns)
    order = np.argsort(-np.linalg.norm(patterns, axis=0), kind="stable")
    signed = (np.eye(count, len(scale)) * sign[:, None])[order]
    return Frame(centre, signed / scale, (signed * scale).T), (patterns * sign)[:, order]


def moebius(x: Array, c: Array) -> tuple[Array, Array]:
    """The map of `nets.layers.Conformal` on rows, and its divisor."""
    square = np.einsum("ij,ij->i", x, x)
    divisor = np.maximum(1 - 2 * x @ c + (c @ c) * square, 1e-12)
    return (x - square[:, None] * c) / divisor[:, None], divisor


def fit_moebius(x: Array, start: Array) -> Array:
    """The Möbius map under which the rows are likeliest as an isotropic Gaussian."""
    square = np.einsum("ij,ij->i", x, x)

    def loss(c: Array) -> tuple[float, Array]:
        y, divisor = moebius(x, c)
        centred = y - y.mean(axis=0)
        variance = np.einsum("ij,ij->", centred, centred) / len(x)
        weight = (1 - np.einsum("ij,ij->i", centred, y) / variance) / divisor
        gradient = 2 * (weight @ square * c - weight @ x) - (square / divisor) @ centred / variance
        return np.log(variance) / 2 + np.log(divisor).mean(), gradient / len(x)

    return minimize(loss, start, jac=True, method="BFGS", options={"gtol": 1e-6}).x


def principal_weights(x: Array, d: int, rng: Generator) -> Array:
    """Those that give the `d` leading principal components of centred rows, at variance 1."""
    _, strength, axes = randomized_svd(x, d, random_state=rng.integers(2**31))
    return axes * np.sqrt(len(x)) / np.maximum(strength, 1e-6 * strength[0] + 1e-12)[:, None]

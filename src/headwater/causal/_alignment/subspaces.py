"""Distributed alignment search (Geiger et al., 2024), and tests of a subspace.

A swap replaces the base's activations along the subspace with the source's. Only the subspace's
few directions are fitted, never a whole rotation, and the search starts from a closed-form guess.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.linalg import matrix_rank, norm
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import cross_entropy

from headwater.causal._alignment.interchanges import UNSWAPPED, Algorithm, Swaps
from headwater.causal._alignment.patching import Site
from headwater.core.arrays import Array
from headwater.core.errors import InputError

# These were set by hand on the networks of benchmarks/causal/networks.py, with other seeds.
_RATE = 0.12
_CHECK_EVERY = 25  # steps between two validations
_PATIENCE = 4  # validations over which progress is measured
_HOPELESS = 0.75  # an accuracy below which a stalled search ends
_ENOUGH = 0.995  # and one above which it does
_RIDGE = 1e-3  # of the regression, as a share of the layer's mean variance
_MOST_ROWS = 2000  # for the regression and the principal axes
_MOST_LEVELS = 32  # of a variable that the regression takes as a category
_NATURAL_VARIANCE = 8.0  # a swap may write this many times a direction's variance over the inputs


def orthonormal(columns: Tensor) -> Tensor:
    """The columns keep their signs, so that momentum carries over from step to step."""
    q, r = torch.linalg.qr(columns)
    return q * torch.where(r.diagonal() < 0, -1.0, 1.0)


def principal_axes(activations: Tensor) -> tuple[Tensor, Tensor]:
    """Directions as columns, and the variance along each."""
    _, strength, axes = torch.linalg.svd(activations - activations.mean(dim=0), full_matrices=False)
    return axes.T, strength.square() / len(activations)


class SearchData(NamedTuple):
    """The inputs that a search may see, and its swaps among them."""

    rows: Array
    training: Swaps
    validation: Swaps


@dataclass
class Subspaces:
    """Orthogonal subspaces of one site, one for each variable, as the columns of one basis."""

    site: Site
    sizes: list[int]
    rng: Generator

    @property
    def _batch(self) -> int:
        return 256 if self.site.network.is_small else 32

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.site.activations)

    def _gaps(self, swaps: Swaps) -> Tensor:
        """Source less base, of shape (variables, swaps, width)."""
        sources = np.where(swaps.sources.T == UNSWAPPED, swaps.base, swaps.sources.T)
        return self.site.activations[sources] - self.site.activations[swaps.base]

    def _coordinates(self, basis: Tensor, swaps: Swaps) -> Tensor:
        """(swaps, dimensions): each variable's gap along its own columns."""
        columns = basis.split(self.sizes, dim=1)
        return torch.cat(list(map(torch.matmul, self._gaps(swaps), columns)), dim=1)

    def _logits(self, basis: Tensor, swaps: Swaps, written: Tensor) -> Tensor:
        """The swaps read along the columns of `basis`, and write along those of `written`."""
        return self.site.patched(swaps.base, self._coordinates(basis, swaps) @ written.T).cpu()

    @torch.no_grad()
    def answers(self, basis: Tensor, swaps: Swaps, written: Tensor | None = None) -> Array:
        written = basis if written is None else written
        step = self.site.network.block
        blocks = (swaps.take(slice(k, k + step)) for k in range(0, len(swaps.base), step))
        return np.concatenate([self._logits(basis, b, written).argmax(dim=1) for b in blocks])

    def accuracy(self, basis: Tensor, swaps: Swaps, written: Tensor | None = None) -> float:
        return float(np.mean(self.answers(basis, swaps, written) == swaps.wanted))

    def random(self) -> Tensor:
        return orthonormal(self._tensor(self.rng.normal(size=(self.site.width, sum(self.sizes)))))

    def given(self, basis: Array) -> Tensor:
        """A user's basis, checked and made orthonormal."""
        shape = self.site.width, sum(self.sizes)
        if basis.shape != shape:
            raise InputError(f"basis has shape {basis.shape}, where {shape} is needed.")
        unit = basis / np.maximum(norm(basis, axis=0), 1e-300)
        if matrix_rank(unit, tol=1e-5) < shape[1]:
            raise InputError("The columns of basis are linearly dependent. Drop some.")
        variable = np.repeat(range(len(self.sizes)), self.sizes)
        if (abs(unit.T @ unit)[variable[:, None] != variable] > 1e-3).any():
            raise InputError("In basis, different variables need orthogonal subspaces.")
        return orthonormal(self._tensor(unit))

    def _completed(self, guesses: Iterable[Tensor]) -> Tensor:
        """Each variable's best directions, with random ones where it has too few."""
        basis = 1e-3 * self.random()
        for columns, guess in zip(basis.split(self.sizes, dim=1), guesses, strict=False):
            columns[:, : guess.shape[1]] += guess[:, : columns.shape[1]]
        return orthonormal(basis)

    def _from_gradients(self, swaps: Swaps) -> Iterator[Tensor]:
        """The directions along which a small part of each swap helps the wanted class most."""
        swaps = swaps.take(np.flatnonzero(swaps.changed)[: self._batch])
        shift = (self._gaps(swaps).mean(dim=0) / 2).requires_grad_()
        logits = self.site.patched(swaps.base, shift)
        if not logits.requires_grad:
            return
        margin = logits[np.arange(len(logits)), swaps.wanted] - logits.mean(dim=1)
        slopes = torch.autograd.grad(margin.sum(), shift, materialize_grads=True)[0].nan_to_num()
        for gaps in self._gaps(swaps):
            span = orthonormal(torch.cat([slopes, gaps]).T)
            gain = (slopes @ span).T @ (gaps @ span)
            yield span @ torch.linalg.eigh(gain + gain.T).eigenvectors.flip(1)

    def _from_regression(self, algorithm: Algorithm, rows: Array) -> Iterator[Tensor]:
        """The directions along which each variable can be read. This needs no gradient."""
        activations = self.site.activations[rows]
        axes, variance = principal_axes(activations)
        shrunk = axes / (variance + _RIDGE * variance.mean() + 1e-30)
        for key in algorithm.variables:
            values = algorithm.natural[key][rows, None]
            levels = np.unique(values)
            coded = values == levels[1:] if len(levels) <= _MOST_LEVELS else values
            moved = activations.T @ self._tensor(coded - coded.mean(axis=0))
            yield torch.linalg.svd(shrunk @ (axes.T @ moved), full_matrices=False).U

    def _descend(self, basis: Tensor, swaps: Swaps, steps: int) -> Iterator[Tensor]:
        """Riemannian Adam among orthonormal bases, at a falling rate. It yields now and then."""
        momentum = torch.zeros_like(basis)
        mean_square = torch.zeros_like(basis[0, 0])
        for step in range(1, steps + 1):
            batch = swaps.take(self.rng.choice(len(swaps.base), self._batch))
            logits = self._logits(basis.requires_grad_(), batch, basis)
            if not logits.requires_grad:
                return
            loss = cross_entropy(logits, torch.from_numpy(batch.wanted))
            slope = torch.autograd.grad(loss, basis, materialize_grads=True)[0].nan_to_num()
            basis = basis.detach()
            inward = basis.T @ slope
            slope -= basis @ (inward + inward.T) / 2
            momentum.lerp_(slope, 0.1)
            mean_square.lerp_(slope.square().sum(dim=0).mean(), max(0.01, 1 / step))
            rate = _RATE * (1 - (step - 1) / steps) / (1 - 0.9**step)
            basis = orthonormal(basis - rate * momentum / (mean_square.sqrt() + 1e-30))
            if step % _CHECK_EVERY == 0 or step == steps:
                yield basis

    def search(self, algorithm: Algorithm, data: SearchData, steps: int) -> tuple[Tensor, float]:
        """The basis that does best on the validation swaps, and its accuracy there.

        It stops once every one of them is right, or the accuracy stalls very high or low.
        """
        guesses = (
            self._from_gradients(data.training),
            self._from_regression(algorithm, data.rows[:_MOST_ROWS]),
        )
        starts = {s: self.accuracy(s, data.validation) for s in map(self._completed, guesses)}
        best, top = max(starts.items(), key=lambda entry: entry[1])
        history = [top]
        for basis in self._descend(best, data.training, steps):
            accuracy = self.accuracy(basis, data.validation)
            if accuracy >= top:
                best = basis
                top = accuracy
            history.append(top)
            gain = top - history[-1 - _PATIENCE] if len(history) > _PATIENCE else 1.0
            if top == 1 or (top < _HOPELESS and gain < 0.02) or (top >= _ENOUGH and gain < 0.001):
                break
        return best, top

    @torch.no_grad()
    def accuracy_without_dormant(self, basis: Tensor, swaps: Swaps) -> float:
        """The accuracy if a swap writes only along directions that the inputs themselves move.

        A subspace can read a direction that nothing downstream uses, and write one that no input
        ever moves (Makelov et al., 2023). It then builds a path that the network does not have.
        """
        axes, variance = principal_axes(self.site.activations[:_MOST_ROWS])
        shifts = self._coordinates(basis, swaps.take(slice(_MOST_ROWS))) @ basis.T @ axes
        asked = shifts.square().mean(dim=0).clamp_min(1e-30)
        allowed = (_NATURAL_VARIANCE * variance / asked).sqrt().clamp_max(1.0)
        return self.accuracy(basis, swaps, axes * allowed @ (axes.T @ basis))

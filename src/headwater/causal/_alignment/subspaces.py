"""Distributed alignment search (Geiger et al., 2024), and tests of a subspace.

A swap replaces the base's activations along the subspace with the source's. Only the subspace's
few directions are fitted, never a whole rotation, and the search starts from closed-form guesses.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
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
_MOST_ROWS = 2000  # for the closed-form guesses and the principal axes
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


class ScoredBasis(NamedTuple):
    merit: float
    accuracy: float  # on the validation swaps
    basis: Tensor


_merit = attrgetter("merit")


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

    def _shift(self, basis: Tensor, swaps: Swaps) -> Tensor:
        parts = zip(self._gaps(swaps), basis.split(self.sizes, dim=1), strict=True)
        return torch.cat([gap @ columns for gap, columns in parts], dim=1) @ basis.T

    def _blocks(self, swaps: Swaps) -> Iterator[Swaps]:
        step = self.site.network.block
        return (swaps.take(slice(k, k + step)) for k in range(0, len(swaps.base), step))

    def _logits(self, basis: Tensor, swaps: Swaps) -> Tensor:
        blocks = self._blocks(swaps)
        return torch.cat([self.site.patched(b.base, self._shift(basis, b)).cpu() for b in blocks])

    @torch.no_grad()
    def answers(self, basis: Tensor, swaps: Swaps) -> Array:
        blocks = self._blocks(swaps)
        return np.concatenate([self._logits(basis, block).argmax(dim=1) for block in blocks])

    @torch.no_grad()
    def _scored(self, basis: Tensor, swaps: Swaps) -> ScoredBasis:
        logits = self._logits(basis, swaps)
        accuracy = float(np.mean(logits.argmax(dim=1).numpy() == swaps.wanted))
        loss = float(cross_entropy(logits, torch.from_numpy(swaps.wanted)))
        # Accuracy is coarse, so the loss decides between bases that are about as accurate.
        merit = accuracy - 0.3 * min(loss, 0.1 + 0.01 * loss) + (accuracy == 1)
        return ScoredBasis(merit, accuracy, basis)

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

    def _completed(self, guesses: list[Tensor]) -> Tensor:
        """Each variable's best directions, with random ones where it has too few."""
        basis = 1e-3 * self.random()
        for columns, guess in zip(basis.split(self.sizes, dim=1), guesses, strict=True):
            guess = guess[:, : columns.shape[1]].nan_to_num()
            columns[:, : guess.shape[1]] += guess / guess.norm(dim=0).clamp_min(1e-30)
        return orthonormal(basis)

    def _from_gradients(self, swaps: Swaps) -> list[Tensor]:
        """The directions along which a small part of each swap helps the wanted class most."""
        swaps = swaps.take(np.flatnonzero(swaps.changed)[: 2 * self._batch])
        gradients: list[Tensor] = []
        for block in self._blocks(swaps):
            shift = (self._gaps(block).mean(dim=0) / 2).requires_grad_()
            logits = self.site.patched(block.base, shift)
            if not logits.requires_grad:
                return []
            margin = logits[np.arange(len(logits)), block.wanted] - logits.mean(dim=1)
            gradients += torch.autograd.grad(margin.sum(), shift, materialize_grads=True)
        slopes = torch.cat(gradients).nan_to_num()
        directions = []
        for gaps in self._gaps(swaps):
            span = orthonormal(torch.cat([slopes, gaps]).T)
            gain = (slopes @ span).T @ (gaps @ span)
            directions.append(span @ torch.linalg.eigh(gain + gain.T).eigenvectors.flip(1))
        return directions

    def _starts(self, algorithm: Algorithm, data: SearchData) -> list[Tensor]:
        """Where each variable moves the activations, where it can be read, and the gradients."""
        rows = data.rows[:_MOST_ROWS]
        activations = self.site.activations[rows]
        axes, variance = principal_axes(activations)
        written = []
        read = []
        for key in algorithm.variables:
            values = algorithm.natural[key][rows, None]
            levels = np.unique(values)
            coded = values == levels if len(levels) <= 32 else values
            moved = activations.T @ self._tensor(coded - coded.mean(axis=0))
            ridge = axes / (variance + 1e-3 * variance.mean() + 1e-30) @ (axes.T @ moved)
            rank = max(coded.shape[1] - 1, 1)
            written.append(torch.linalg.svd(moved, full_matrices=False).U[:, :rank])
            read.append(torch.linalg.svd(ridge, full_matrices=False).U[:, :rank])
        guesses = written, read, self._from_gradients(data.training)
        return [self._completed(guess) for guess in guesses if guess]

    def _descend(self, basis: Tensor, data: SearchData, steps: int) -> Iterator[ScoredBasis]:
        """Riemannian Adam among orthonormal bases, at a falling rate. It yields at validations."""
        momentum = torch.zeros_like(basis)
        mean_square = torch.zeros_like(basis[0, 0])
        for step in range(1, steps + 1):
            batch = data.training.take(self.rng.choice(len(data.training.base), self._batch))
            logits = self._logits(basis.requires_grad_(), batch)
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
                yield self._scored(basis, data.validation)

    def search(self, algorithm: Algorithm, data: SearchData, steps: int) -> ScoredBasis:
        """A short descent from each start, and then a long one from the best.

        It stops once every validation swap is right, or the accuracy stalls very high or low.
        """
        starts = [self._scored(start, data.validation) for start in self._starts(algorithm, data)]
        starts.sort(key=_merit, reverse=True)
        best = starts[0]
        short = min(steps // 6, 2 * _CHECK_EVERY)
        for start in starts:
            for latest in self._descend(start.basis, data, short):
                best = max(best, latest, key=_merit)
                if best.accuracy == 1:
                    return best
        history = [best.accuracy]
        for latest in self._descend(best.basis, data, steps - short * len(starts)):
            best = max(best, latest, key=_merit)
            history.append(best.accuracy)
            gain = best.accuracy - history[-1 - _PATIENCE] if len(history) > _PATIENCE else 1.0
            hopeless = best.accuracy < _HOPELESS and gain < 0.02
            if best.accuracy == 1 or hopeless or (best.accuracy >= _ENOUGH and gain < 0.001):
                break
        return best

    @torch.no_grad()
    def accuracy_without_dormant(self, basis: Tensor, swaps: Swaps) -> float:
        """The accuracy if a swap writes only along directions that the inputs themselves move.

        A subspace can read a direction that nothing downstream uses, and write one that no input
        ever moves (Makelov et al., 2023). It then builds a path that the network does not have.
        """
        axes, variance = principal_axes(self.site.activations[:_MOST_ROWS])
        written = (self._shift(basis, swaps.take(slice(_MOST_ROWS))) @ axes).square().mean(dim=0)
        allowed = (_NATURAL_VARIANCE * variance / written.clamp_min(1e-30)).sqrt().clamp_max(1.0)
        right = 0
        for block in self._blocks(swaps):
            shift = (self._shift(basis, block) @ axes * allowed) @ axes.T
            answers = self.site.patched(block.base, shift).argmax(dim=1)
            right += (answers.cpu().numpy() == block.wanted).sum()
        return right / len(swaps.base)

"""Distributed alignment search (Geiger et al., 2024), and tests of a subspace.

A swap replaces the base's activations along the subspace with the source's. Only the subspace's
few directions are fitted, never a whole rotation, and the search starts from closed-form guesses.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwater.causal._alignment.interchanges import UNSWAPPED, Algorithm, Swaps
from headwater.causal._alignment.patching import Site
from headwater.core.arrays import Array

_RATE, _CHECK_EVERY, _PATIENCE, _HOPELESS = 0.12, 25, 4, 0.75
_ENOUGH = 0.995
_MOST_START_ROWS = 2000
# A swap may write this many times the variance that a direction has over the inputs.
_NATURAL = 4.0


def orthonormal(columns: Tensor) -> Tensor:
    """The columns keep their signs, so that momentum carries over from step to step."""
    q, r = torch.linalg.qr(columns)
    return q * torch.where(r.diagonal() < 0, -1.0, 1.0)


def principal_axes(activations: Tensor) -> tuple[Tensor, Tensor]:
    """Directions as columns, and the variance along each."""
    _, strength, axes = torch.linalg.svd(activations - activations.mean(dim=0), full_matrices=False)
    return axes.T, strength.square() / len(activations)


class Split(NamedTuple):
    rows: Array  # those that the search may see
    training: Swaps
    validation: Swaps


class ScoredBasis(NamedTuple):
    accuracy: float  # on the validation swaps
    loss: float
    basis: Tensor

    def key(self) -> float:
        """Accuracy is coarse, so the loss decides between those that are about as accurate."""
        return self.accuracy - 0.3 * min(self.loss, 0.1 + 0.01 * self.loss) + (self.accuracy == 1)

    @property
    def is_perfect(self) -> bool:
        return self.accuracy == 1


class Subspaces:
    """Orthogonal subspaces of one site, one a variable, as the columns of one basis."""

    def __init__(self, site: Site, sizes: Sequence[int], rng: np.random.Generator) -> None:
        self.site, self.sizes, self.rng = site, list(sizes), rng
        self.batch = 256 if site.work < 1e7 else 32

    def _gaps(self, swaps: Swaps) -> Tensor:
        """Source less base, (variables, swaps, width)."""
        base, h = swaps.base[None], self.site.activations
        return h[np.where(swaps.sources.T == UNSWAPPED, base, swaps.sources.T)] - h[base]

    def shift(self, basis: Tensor, swaps: Swaps) -> Tensor:
        parts = zip(self._gaps(swaps), basis.split(self.sizes, dim=1), strict=True)
        return torch.cat([gap @ own for gap, own in parts], dim=1) @ basis.T

    def _logits(self, swaps: Swaps, shift: Tensor) -> Tensor:
        return self.site.patched(torch.from_numpy(swaps.base), shift)

    def _blocks(self, swaps: Swaps) -> Iterator[Swaps]:
        step = self.site.block
        return (swaps.take(slice(k, k + step)) for k in range(0, len(swaps.base), step))

    @torch.no_grad()
    def answers(
        self, basis: Tensor, swaps: Swaps, filtered: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Array:
        found = [
            self._logits(part, filtered(self.shift(basis, part))).argmax(dim=1).cpu().numpy()
            for part in self._blocks(swaps)
        ]
        return np.concatenate(found or [np.zeros(0, int)])

    def _loss(self, logits: Tensor, swaps: Swaps) -> Tensor:
        wanted = torch.from_numpy(swaps.wanted).to(logits.device)
        return torch.nn.functional.cross_entropy(logits, wanted, reduction="sum")

    @torch.no_grad()
    def merit(self, basis: Tensor, swaps: Swaps) -> tuple[float, float]:
        """The share of right answers, and the mean loss."""
        right = loss = 0.0
        for part in self._blocks(swaps):
            logits = self._logits(part, self.shift(basis, part))
            right += (logits.argmax(dim=1).cpu().numpy() == part.wanted).sum()
            loss += float(self._loss(logits, part))
        return float(right / len(swaps.base)), loss / len(swaps.base)

    def _scored(self, basis: Tensor, split: Split) -> ScoredBasis:
        accuracy, loss = self.merit(basis, split.validation)
        return ScoredBasis(accuracy, loss, basis)

    def random(self) -> Tensor:
        draws = self.rng.normal(size=(self.site.width, sum(self.sizes)))
        return orthonormal(torch.from_numpy(draws).to(self.site.activations))

    def _completed(self, guesses: Sequence[Tensor]) -> Tensor:
        """Each variable's best directions, with random ones where it has too few."""
        columns = 1e-3 * self.random()
        for own, guess in zip(columns.split(self.sizes, dim=1), guesses, strict=True):
            guess = guess[:, : own.shape[1]].nan_to_num()
            own[:, : guess.shape[1]] += guess / guess.norm(dim=0).clamp_min(1e-30)
        return orthonormal(columns)

    def _from_gradients(self, swaps: Swaps) -> list[Tensor] | None:
        """The directions along which a small part of each swap helps the wanted class most."""
        swaps = swaps.take(np.flatnonzero(swaps.changed)[: 2 * self.batch])
        gradients = []
        for part in self._blocks(swaps):
            shift = (self._gaps(part).mean(dim=0) / 2).requires_grad_()
            if not (logits := self._logits(part, shift)).requires_grad:
                return None
            at = np.arange(len(logits))
            margin = logits[at, part.wanted] - logits.mean(dim=1)
            gradients.append(torch.autograd.grad(margin.sum(), shift, materialize_grads=True)[0])
        slopes, found = torch.cat(gradients).nan_to_num(), []
        for gaps in self._gaps(swaps):
            span = orthonormal(torch.cat([slopes, gaps]).T)
            gain = (slopes @ span).T @ (gaps @ span)
            found.append(span @ torch.linalg.eigh(gain + gain.T).eigenvectors.flip(1))
        return found

    def _starts(self, algorithm: Algorithm, split: Split) -> list[Tensor]:
        """Where each variable moves the activations, where it can be read, and the gradients."""
        rows = split.rows[:_MOST_START_ROWS]
        h = self.site.activations[rows]
        axes, variance = principal_axes(h)
        written, read = [], []
        for key in algorithm.variables:
            levels, codes = np.unique(values := algorithm.natural[key][rows], return_inverse=True)
            coded = np.eye(len(levels))[codes] if len(levels) <= 32 else values[:, None]
            moved = h.T @ torch.from_numpy(coded - coded.mean(axis=0)).to(h)
            weights = axes @ (axes.T @ moved / (variance + 1e-3 * variance.mean() + 1e-30)[:, None])
            rank = max(coded.shape[1] - 1, 1)
            written.append(torch.linalg.svd(moved, full_matrices=False).U[:, :rank])
            read.append(torch.linalg.svd(weights, full_matrices=False).U[:, :rank])
        guesses = (written, read, self._from_gradients(split.training))
        return [self._completed(guess) for guess in guesses if guess]

    def _descend(self, basis: Tensor, split: Split, steps: int) -> Iterator[ScoredBasis]:
        """Adam among orthonormal bases, at a falling rate. It yields at each validation."""
        mean, square = torch.zeros_like(basis), torch.zeros_like(basis[0])
        for step in range(1, steps + 1):
            batch = split.training.take(
                self.rng.integers(len(split.training.base), size=self.batch)
            )
            logits = self._logits(
                batch, self.shift(basis := basis.detach().requires_grad_(), batch)
            )
            if not logits.requires_grad:
                return
            (slope,) = torch.autograd.grad(self._loss(logits, batch), basis, materialize_grads=True)
            with torch.no_grad():
                inward = basis.T @ (slope := slope.nan_to_num())
                slope = slope - basis @ ((inward + inward.T) / 2)
                mean.lerp_(slope, 0.1)
                square.lerp_(slope.square().sum(dim=0), max(0.01, 1 / step))
                rate = _RATE * (1 - (step - 1) / steps) / (1 - 0.9**step)
                basis = orthonormal(basis - rate * mean / (square.mean().sqrt() + 1e-30))
            if step % _CHECK_EVERY == 0 or step == steps:
                yield self._scored(basis, split)

    def search(self, algorithm: Algorithm, split: Split, steps: int) -> ScoredBasis:
        """A short descent from each start, and then a long one from the best.

        It stops once every validation swap is right, or the share stalls very high or low.
        """
        starts = [self._scored(start, split) for start in self._starts(algorithm, split)]
        starts.sort(key=ScoredBasis.key, reverse=True)
        best, short = starts[0], min(steps // 6, 2 * _CHECK_EVERY)
        for start in starts:
            for found in self._descend(start.basis, split, short):
                if (best := max(best, found, key=ScoredBasis.key)).is_perfect:
                    return best
        history = [best.accuracy]
        for found in self._descend(best.basis, split, steps - short * len(starts)):
            best = max(best, found, key=ScoredBasis.key)
            history.append(best.accuracy)
            gain = best.accuracy - history[-1 - _PATIENCE] if len(history) > _PATIENCE else 1.0
            hopeless = best.accuracy < _HOPELESS and gain < 0.02
            if best.is_perfect or hopeless or (best.accuracy >= _ENOUGH and gain < 0.001):
                break
        return best

    def without_dormant(self, basis: Tensor, swaps: Swaps) -> Array:
        """The answers if a swap writes only along directions that the inputs themselves move.

        A subspace can read a direction that nothing downstream uses, and write one that no input
        ever moves (Makelov et al., 2023). It then builds a path that the network does not have.
        """
        axes, variance = principal_axes(self.site.activations[:_MOST_START_ROWS])
        some = swaps.take(slice(_MOST_START_ROWS))
        written = (self.shift(basis, some) @ axes).square().mean(dim=0)
        allowed = (2 * _NATURAL * variance / written.clamp_min(1e-30)).sqrt().clamp_max(1.0)
        return self.answers(basis, swaps, lambda shift: (shift @ axes * allowed) @ axes.T)

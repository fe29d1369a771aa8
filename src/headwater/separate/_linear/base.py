"""What the linear estimators share: two matrices, their standard form, and the export to MNE.

`ShardedTable` is a Dask array's rows. Each shard runs the local code, and its small results are
summed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import null_space
from sklearn.utils.validation import check_is_fitted

from headwater.core import eeg
from headwater.core.arrays import Array, project
from headwater.core.errors import InputError, counted, silenced, warn
from headwater.core.result import LimitCheck
from headwater.core.shards import Shards, from_row, is_sharded, with_known_shape
from headwater.core.stats.whitening import (
    GRID_SAMPLE,
    Whitening,
    centred_triangle,
    whiten,
    whitening_from,
)
from headwater.core.validation import Data, Observed, as_observed, check_shape, warn_if_short
from headwater.separate.base import BaseSeparator, NotConvergedWarning, Saved
from headwater.separate.contract import Assumptions, Cue, Premise
from headwater.separate.selection import component_count, warn_of_glitch

if TYPE_CHECKING:
    from headwater.separate._linear.fitting import Evaluate


class LinearSeparator(BaseSeparator):
    """`X = sources @ mixing_.T + mean_`."""

    _SAVED: ClassVar[Saved] = {
        **BaseSeparator._SAVED,
        "rank_": int,
        "_rows": int,
        "converged_": bool,
        "components_": ("n_components_", "n_features_in_"),
        "mixing_": ("n_features_in_", "n_components_"),
        "explained_variance_": ("n_components_",),
        "explained_variance_ratio_": ("n_components_",),
    }

    _tames_glitches = False

    n_components: int | None
    max_iter: int

    def _whitened(self, data: Observed) -> Whitening:
        """The whitening of compact data, cut to the directions in which to find sources."""
        values = data.values
        if isinstance(values, ShardedTable):
            white = values.whiten()
            values.warn_of_glitch(white, data.labels())
        else:
            white = whiten(values)
            if not self._tames_glitches:
                warn_of_glitch(values, white, data.labels())
        count = component_count(self.n_components, white, data.labels())
        warn_if_short(len(values), count)
        if data.kinds and count < white.rank:  # as MNE does, or it could not hold the model
            white = white.ordered_by(eeg.scale_by_kind(white.scale, data.kinds))
        return white.leading(count)

    def _keep(self, X: Data, data: Observed, white: Whitening, rotation: Array) -> None:
        """Store the fit in which the sources are `rotation` times the whitened data."""
        self._remember_channels(X, data)
        self.components_, self.mixing_ = white.standard_form(rotation)
        self.mean_ = white.mean
        self.scale_ = white.scale
        self._rows = len(data.values)
        self.n_components_ = len(rotation)
        self.rank_ = white.rank
        self.explained_variance_ = (self.mixing_**2).sum(axis=0)
        self.explained_variance_ratio_ = self.explained_variance_ / (white.scale**2).sum()

    def _conclude(self, steps: int, what: str, size: float, tol: float, done: bool = False) -> None:
        """Record whether `what` fell under the tolerance, or the fit was `done` otherwise."""
        self.n_iter_ = steps
        self.converged_ = size < tol or done
        if not self.converged_:
            remedy = (
                f"Raise max_iter above {steps}, or fit fewer components."
                if steps == self.max_iter
                else "No step improves the fit any further, so raise tol."
            )
            warn(
                f"{type(self).__name__} did not converge: {what} reached {size:.2g} after "
                f"{steps} iterations, and the tolerance is {tol:g}. {remedy}",
                NotConvergedWarning,
            )

    def centre_on(self, means: Array, rank: int) -> None:
        """Take the offsets and rank of the data before they were filtered for the fit."""
        self.mean_ = means
        self.rank_ = min(self.rank_, rank)

    def _assumptions(self, *cues: Cue, lags: Sequence[int] = ()) -> Assumptions:
        """For a model that tells sources apart by these cues."""
        several = Premise(
            LimitCheck.at_least("distinct channels", self.rank_, 2),
            "The channels hold one signal between them, as in a mono file that was saved as "
            "stereo. Nothing was separated, and it may be any mixture of sources.",
            "Record with two or more sensors in different places.",
        )
        notes = []
        if not self.converged_:
            notes.append("The model had not converged, which lowers its stability scores.")
        if self.n_components_ < self.rank_:
            notes.append(
                f"The model keeps {self.n_components_} of {self.rank_} dimensions. If the rest "
                "hold sources rather than faint noise, each component is a blend."
            )
        premises = () if several.check.passed else (several,)
        return Assumptions(frozenset(cues), lags=tuple(lags), premises=premises, notes=tuple(notes))

    def describe(self) -> str:
        state = "converged" if self.converged_ else "not converged"
        return f"{state} after {counted(self.n_iter_, 'iteration')}"

    @property
    def patterns_(self) -> Array:
        """`mixing_`, under the name that the nonlinear models share."""
        return self.mixing_

    def unmixed(self, run: Array) -> Array:
        return project(run, self.mean_, self.components_)

    def mixed(self, sources: Array) -> Array:
        return sources @ self.mixing_.T + self.mean_

    def contribution(self, run: Array, components: list[int]) -> Array:
        sources = project(run, self.mean_, self.components_[components])
        return sources @ self.mixing_[:, components].T

    def _stays_sharded(self, X: Data) -> bool:
        return is_sharded(X)

    def to_mne(self, info: Any = None) -> Any:
        """Export to MNE, with the same sources, scalp maps and cleaning.

        Parameters
        ----------
        info : mne.Info, optional
            The recording's. It is needed unless this very object was fitted on an MNE recording:
            after `hw.load`, for one.

        Returns
        -------
        mne.preprocessing.ICA
        """
        check_is_fitted(self)
        info = getattr(self, "_info", None) if info is None else info
        if info is None:
            raise InputError("The channels' details are unknown. Call to_mne(raw.info).")
        picked = eeg.sub_info(info, eeg.fitted_channels(self, info))
        scale = eeg.scale_by_kind(self.scale_, picked.get_channel_types())
        mixing = self.mixing_
        unmixing = self.components_ * scale
        gap = np.abs(np.linalg.pinv(mixing / scale[:, None]) - unmixing).max()
        if self.n_components_ < self.rank_ and gap > 1e-6 * np.abs(unmixing).max():
            mixing = np.hstack([mixing, null_space(unmixing) * scale[:, None]])
            warn(
                "MNE cannot hold a model that was reduced with a scale for each channel, so the "
                f"export has further components after the model's {self.n_components_}, which are "
                "what it leaves out. Ignore them, or fit the model on the MNE object."
            )
        return eeg.mne_ica(picked, scale, self.mean_, mixing, self._rows, self.n_iter_)


def _checked(block: Array) -> Array:
    return as_observed(block).values


def _limits(block: Array) -> Array:
    return np.stack([block.sum(axis=0, dtype=np.float64), block.min(axis=0), block.max(axis=0)])


def _joined_triangle(first: Array, second: Array) -> Array:
    return centred_triangle(np.vstack([first, second]), np.zeros(len(first)))


def _glitches(block: Array, rows: int, white: Whitening, labels: list[str]) -> list[str]:
    with silenced() as messages:  # a short shard is repeated, so as not to pass for short data
        warn_of_glitch(np.resize(block, (rows, block.shape[1])), white, labels)
    return messages


class _ShardPasses:
    """One shard's part of a pass. Its whitened tiles stay with it, and never travel."""

    def __init__(self, block: Array, mean: Array, forward: Array) -> None:
        from headwater.separate._linear.fitting import Passes  # Numba

        self.recipe = (block, mean, forward)
        self.passes = Passes(block, mean, forward)

    def __reduce__(self) -> tuple[object, ...]:
        return _ShardPasses, self.recipe

    def __sizeof__(self) -> int:
        block, _, forward = self.recipe
        return block.nbytes + 4 * len(block) * len(forward)

    def sums(self, unmixing: Array, precise: bool) -> Array:
        return len(self.recipe[0]) * np.vstack(self.passes(unmixing, precise))


@dataclass(frozen=True, eq=False)
class ShardedTable:
    """Finite rows that are held on the workers."""

    shards: Shards
    shape: tuple[int, int]
    dtype: DTypeLike
    limits: Array  # (shards, 3, channels): sums, least and greatest values

    def __len__(self) -> int:
        return self.shape[0]

    def lazily(self, rows: Array) -> Any:
        """These ascending rows, as a Dask array."""
        return self.shards.select(partial(np.take, axis=0), rows).array(self.shape[1], self.dtype)

    def __getitem__(self, rows: Array) -> Array:
        """Bring these ascending rows here."""
        return self.lazily(rows).compute()

    def whiten(self) -> Whitening:
        """Besides each shard's triangle, it takes under 8,192 rows, to see how they are rounded."""
        rows = len(self)
        sums, lows, highs = self.limits.swapaxes(0, 1)
        mean = sums.sum(axis=0) / rows
        triangle = self.shards.map(partial(centred_triangle, mean=mean)).reduce(_joined_triangle)
        sample = self[np.arange(0, rows, max(rows // GRID_SAMPLE, 1))]
        return whitening_from(sample, rows, mean, lows.min(axis=0), highs.max(axis=0), triangle)

    def warn_of_glitch(self, white: Whitening, labels: list[str]) -> None:
        k = white.peak_share.argmax()
        worst = int(np.abs(self.limits[:, 1:, k] - white.mean[k]).max(axis=1).argmax())
        rows = min(len(self), max(self.shards.lengths[worst], 1000))
        look = partial(_glitches, rows=rows, white=white, labels=labels)
        for message in self.shards.only([worst]).map(look).collect()[0]:
            warn(from_row(int(self.shards.edges[worst]), message))

    def passes(self, mean: Array, forward: Array) -> "Evaluate":
        """What the solver calls: an unmixing goes out, and two matrices and two vectors return."""
        from headwater.kernels.ica import Sums

        d = len(forward)
        held = self.shards.map(partial(_ShardPasses, mean=mean, forward=forward)).kept()

        def evaluate(unmixing: Array, precise: bool) -> Sums:
            parts = held.map(partial(_ShardPasses.sums, unmixing=unmixing, precise=precise))
            means = parts.reduce(np.add) / len(self)
            return Sums(means[0], means[1], means[2 : 2 + d], means[2 + d :])

        return evaluate


def sharded_observed(X: Data) -> Observed:
    """Compute a Dask array once, check it where it lies, and keep it there."""
    X = with_known_shape(X)
    if X.ndim != 2 or 0 in X.shape:
        raise InputError(f"X has shape {X.shape}, where (samples, channels) is needed. Reshape it.")
    check_shape(*X.shape)
    shards = Shards.of(_checked, X).kept()
    limits = np.stack(shards.map(_limits).collect())
    table: Any = ShardedTable(shards, X.shape, _checked(np.zeros((1, 1), X.dtype)).dtype, limits)
    return Observed(table, None)

"""What the linear estimators share: two matrices, their standard form, and the export to MNE."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from scipy.linalg import null_space
from sklearn.utils.validation import check_is_fitted

from headwater.core import eeg
from headwater.core.arrays import Array, project
from headwater.core.errors import InputError, counted, warn
from headwater.core.result import LimitCheck
from headwater.core.shards import is_sharded
from headwater.core.stats.whitening import Whitening, whiten
from headwater.core.validation import Observed, warn_if_short
from headwater.separate._linear.sharded import ShardedTable
from headwater.separate.base import BaseSeparator, Saved
from headwater.separate.contract import Premise, State
from headwater.separate.survey import component_count, warn_of_glitch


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
    n_iter_: int
    converged_: bool

    def _whitened(self, data: Observed) -> Whitening:
        """The whitening of compact data, cut to the directions in which to find sources."""
        if isinstance(values := data.values, ShardedTable):
            values.warn_of_glitch(white := values.whiten(), data.labels())
        else:
            white = whiten(values)
            if not self._tames_glitches:
                warn_of_glitch(values, white, data.labels())
        count = component_count(self.n_components, white, data.labels())
        warn_if_short(len(values), count)
        if data.kinds and count < white.rank:  # as MNE does, or it could not hold the model
            white = white.ordered_by(eeg.scale_by_kind(white.scale, data.kinds))
        return white.leading(count)

    def _keep(self, X: Any, data: Observed, white: Whitening, rotation: Array) -> None:
        """Store the fit in which the sources are `rotation` times the whitened data."""
        self._remember_channels(X, data)
        self.components_, self.mixing_ = white.standard_form(rotation)
        self.mean_, self.scale_, self._rows = white.mean, white.scale, len(data.values)
        self.n_components_, self.rank_ = len(rotation), white.rank
        self.explained_variance_ = (self.mixing_**2).sum(axis=0)
        self.explained_variance_ratio_ = self.explained_variance_ / (white.scale**2).sum()

    def centre_on(self, means: Array, rank: int) -> None:
        """Take the offsets and rank of the data before they were filtered for the fit."""
        self.mean_, self.rank_ = means, min(self.rank_, rank)

    def restore(self, state: State) -> None:
        """Files from before the number of rows was saved leave it unknown."""
        super().restore(replace(state, values={"_rows": 0, **state.values}))

    def _premises(self) -> tuple[Premise, ...]:
        several = Premise(
            LimitCheck.at_least("distinct channels", self.rank_, 2),
            "The channels hold one signal between them, as in a mono file that was saved as "
            "stereo. Nothing was separated, and it may be any mixture of sources.",
            "Record with two or more sensors in different places.",
        )
        return () if several.check.passed else (several,)

    def _notes(self) -> tuple[str, ...]:
        notes = []
        if not self.converged_:
            notes.append("The model had not converged, which lowers its stability scores.")
        if self.n_components_ < self.rank_:
            notes.append(
                f"The model keeps {self.n_components_} of {self.rank_} dimensions. If the rest "
                "hold sources rather than faint noise, each component is a blend."
            )
        return tuple(notes)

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

    def _stays_sharded(self, X: Any) -> bool:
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
        names = list(getattr(self, "feature_names_in_", eeg.brain_channels(info)))
        if len(names) != self.n_features_in_:
            raise InputError(
                f"The model has {self.n_features_in_} unnamed channels and `info` has "
                f"{len(names)} good ones. Pass the info of exactly the fitted channels."
            )
        picked = eeg.sub_info(info, names)
        scale = eeg.scale_by_kind(self.scale_, picked.get_channel_types())
        mixing, unmixing = self.mixing_, self.components_ * scale
        gap = np.abs(np.linalg.pinv(mixing / scale[:, None]) - unmixing).max()
        if self.n_components_ < self.rank_ and gap > 1e-6 * np.abs(unmixing).max():
            mixing = np.hstack([mixing, null_space(unmixing) * scale[:, None]])
            warn(
                "MNE cannot hold a model that was reduced with a scale for each channel, so the "
                f"export has further components after the model's {self.n_components_}, which are "
                "what it leaves out. Ignore them, or fit the model on the MNE object."
            )
        return eeg.mne_ica(picked, scale, self.mean_, mixing, self._rows, self.n_iter_)

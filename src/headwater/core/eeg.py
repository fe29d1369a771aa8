"""MNE's `Raw` and `Epochs` as rows of samples. MNE is imported only once one has been passed."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing


def is_mne(data: Any) -> bool:
    mne = sys.modules.get("mne")
    return mne is not None and isinstance(data, mne.io.BaseRaw | mne.BaseEpochs)


def is_epochs(data: Any) -> bool:
    import mne

    return isinstance(data, mne.BaseEpochs)


def brain_channels(info: Any) -> list[str]:
    """The channels that an ICA is fitted on: those that measure the brain, less the bad ones."""
    import mne

    kinds = dict.fromkeys(("meg", "eeg", "seeg", "ecog", "dbs", "fnirs", "csd"), True)
    picks = mne.pick_types(info, ref_meg=False, exclude="bads", **kinds)
    return [info["ch_names"][k] for k in picks]


def _indices(info: Any, names: Sequence[str]) -> list[int]:
    if missing := [name for name in names if name not in info["ch_names"]]:
        raise InputError(
            f"The recording lacks {listing(map(repr, missing))}, which the model was fitted on. "
            "Pass a recording with those channels, or fit a model to this one."
        )
    return [info["ch_names"].index(name) for name in names]


def sub_info(info: Any, names: Sequence[str]) -> Any:
    """A copy of the measurement info that holds only these channels, in this order."""
    import mne

    return mne.pick_info(info, _indices(info, names), verbose="error")


def rows_of(data: Any, names: Sequence[str]) -> Array:
    """The named channels as (samples, channels); epochs follow one another."""
    values = data.get_data(picks=_indices(data.info, names), verbose="error")
    return np.swapaxes(values, -1, -2).reshape(-1, len(names))


def usable_rows(data: Any) -> Array | None:
    """A mask of the rows outside BAD annotations, or None if that is all of them."""
    if is_epochs(data):
        return None
    usable = np.ones(data.n_times, bool)
    for note in data.annotations:
        if note["description"].lower().startswith("bad"):
            onset = note["onset"] - data.first_time
            span = data.time_as_index([onset, onset + note["duration"]], use_rounding=True)
            usable[slice(*np.maximum(span, 0))] = False
    return None if usable.all() else usable


def with_rows(data: Any, names: Sequence[str], rows: Array) -> Any:
    """A copy in which the named channels hold `rows`, and all else is as it was."""
    copy = data.copy().load_data()
    picks = _indices(copy.info, names)

    def replace(old: Array) -> Array:
        old[..., picks, :] = np.swapaxes(rows.reshape(*old.shape[:-2], -1, len(names)), -1, -2)
        return old

    # Of epochs, MNE 1.9 passes every channel whatever `picks` says.
    everything = np.arange(len(copy.ch_names))
    return copy.apply_function(replace, picks=everything, channel_wise=False, verbose="error")


def mne_ica(info: Any, mean: Array, scale: Array, unmixing: Array, iterations: int) -> Any:
    """An `mne.preprocessing.ICA` with these sources, for exactly the channels in `info`.

    `scale` is what each channel was divided by before whitening.
    """
    import mne

    # MNE wants orthonormal principal axes of scaled channels, and a square unmixing of the
    # leading ones. The axes beyond the sources carry what the model leaves untouched.
    scale = np.where(scale > 0, scale, 1.0)
    _, strength, axes = np.linalg.svd(unmixing * scale)
    count = len(unmixing)
    axes[:count], strength = axes[count - 1 :: -1].copy(), strength[::-1]

    ica = mne.preprocessing.ICA(n_components=None, method="infomax", verbose="error")
    ica.method, ica.current_fit = "imported_headwater", "raw"
    info["projs"].clear()  # the data have had them; on fewer channels they would act again
    ica.info, ica.ch_names = info, list(info["ch_names"])
    ica.n_components_, ica.n_iter_, ica.n_samples_, ica.reject_ = count, iterations, 0, None
    ica.pre_whitener_, ica.pca_mean_, ica.pca_components_ = scale[:, None], mean / scale, axes
    ica.pca_explained_variance_ = np.pad(strength**-2.0, (0, len(axes) - count))
    ica.unmixing_matrix_ = (unmixing * scale) @ axes[:count].T
    ica.mixing_matrix_ = np.linalg.inv(ica.unmixing_matrix_)
    ica._ica_names = [f"ICA{k:03d}" for k in range(count)]
    return ica


def has_positions(info: Any) -> bool:
    """Whether every channel has a place of its own, and there are enough to draw a map."""
    places = np.array([channel["loc"][:3] for channel in info["chs"]])
    known = np.isfinite(places).all() and places.any(axis=1).all()
    return bool(known and len(np.unique(places, axis=0)) >= 4)

"""MNE's recordings as rows of samples, and what their channels' names and positions say.

MNE is imported only once one of its objects has been passed.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.linalg import inv, norm, svd

from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError, listing

if TYPE_CHECKING:
    import mne
    from sklearn.base import BaseEstimator

    Info: TypeAlias = mne.Info
    Recorded: TypeAlias = mne.io.BaseRaw | mne.BaseEpochs | mne.Evoked

# As MNE, EEGLAB, ERPLAB and BrainVision mark a join.
_JOIN = re.compile(
    r"(?:comment/)?(?:(?:bad[ _]?)?boundary|edge.*|-99|new segment.*)", re.IGNORECASE
)
# EDF and EEGLAB files often call every channel EEG, and say what it is only in its name. Words are
# matched whole, so that Temporal1 is no temperature.
_TYPE_NAMES = {
    "eog": r"eog|^[lr]oc\b",
    "ecg": r"e[ck]g",
    "stim": r"^(?:status|trig(?:ger)?|sti|stim(?:ulus)?|event|marker|sync)s?(?![a-z])",
    "misc": r"emg|(?<![a-z])(?:[ce]q|quality|imp(?:edance)?|count(?:er)?|battery|interpolated"
    r"|time(?:stamp)?|(?:acc|accel\w*|gyro\w*|mag|quat\w*|mot(?:ion)?)[wxyz]?)(?![a-z])"
    r"|^(?:resp(?:iration|iratory)?|temp(?:erature)?|gsr|eda|erg|sp[o0]2|sao2|pleth\w*|plet|ppg"
    r"|pulse|hr|heart ?rate|photic|(?:air)?flow|snore|packet\w*|sample\w*)(?![a-z])",
}
_BRAIN_TYPES = re.compile("mag|grad|eeg|seeg|ecog|dbs|csd|hb[or]|fnirs_.*")  # as MNE names them
_EARS = {"a1", "a2", "m1", "m2"}
# A cap labelled A1 to D32 shares a few names with the 10-05 system by accident.
_LEAST_STANDARD_SHARE = 1 / 3
# The cosine, seen from above, between a file's positions and the standard ones of the same names.
_SAME_FRAME = 0.9


def is_mne(data: object) -> bool:
    mne = sys.modules.get("mne")
    return mne is not None and isinstance(data, mne.io.BaseRaw | mne.BaseEpochs | mne.Evoked)


def is_raw(data: object) -> bool:
    import mne

    return isinstance(data, mne.io.BaseRaw)


def is_epochs(data: object) -> bool:
    import mne

    return isinstance(data, mne.BaseEpochs)


def channel_types(info: "Info") -> dict[str, str]:
    return dict(zip(info["ch_names"], info.get_channel_types(), strict=True))


def all_brain_channels(info: "Info") -> list[str]:
    """The channels that measure the brain, bad or not."""
    return [name for name, kind in channel_types(info).items() if _BRAIN_TYPES.fullmatch(kind)]


def brain_channels(info: "Info") -> list[str]:
    """The channels that an ICA is fitted on: those that measure the brain, less the bad ones."""
    return [name for name in all_brain_channels(info) if name not in info["bads"]]


def fitted_channels(model: "BaseEstimator", info: "Info") -> list[str]:
    """The channels that a model was fitted on. If it has no names, they are the good ones."""
    names = list(getattr(model, "feature_names_in_", brain_channels(info)))
    if len(names) != model.n_features_in_:
        raise InputError(
            f"The model has {model.n_features_in_} unnamed channels and the recording has "
            f"{len(names)} good ones. Pass exactly the fitted channels."
        )
    return names


def scalp_channels(info: "Info") -> list[str]:
    """The channels of type EEG, bad or not."""
    return [name for name, kind in channel_types(info).items() if kind == "eeg"]


def _indices(info: "Info", names: Sequence[str]) -> list[int]:
    missing = [name for name in names if name not in info["ch_names"]]
    if missing:
        raise InputError(
            f"The recording lacks {listing(map(repr, missing))}, which the model was fitted on. "
            "Pass a recording with those channels, or fit a model to this one."
        )
    return [info["ch_names"].index(name) for name in names]


def sub_info(info: "Info", names: Sequence[str]) -> "Info":
    """A copy of the measurement info that holds only these channels, in this order."""
    import mne

    return mne.pick_info(info, _indices(info, names), verbose="error")


def rows_of(data: "Recorded", names: Sequence[str]) -> Array:
    """The named channels as (samples, channels); epochs follow one another."""
    import mne

    with mne.use_log_level("error"):
        values = data.get_data(picks=_indices(data.info, names))
    return np.swapaxes(values, -1, -2).reshape(-1, len(names))


def usable_rows(data: "Recorded") -> Array | None:
    """A mask of the rows outside BAD annotations, or None if that is all of them."""
    if not is_raw(data):
        return None
    usable = np.ones(data.n_times, bool)
    for note in data.annotations:
        if note["description"].lower().removeprefix("comment/").startswith("bad"):
            onset = note["onset"] - data.first_time
            span = data.time_as_index([onset, onset + note["duration"]], use_rounding=True)
            usable[slice(*np.maximum(span, 0))] = False
    return None if usable.all() else usable


def run_starts(data: "Recorded") -> Array:
    """The first row of each epoch, or of each stretch between a recording's joins."""
    if not is_raw(data):  # bad epochs are dropped by now, since the rows have been read
        return np.arange(len(data) if is_epochs(data) else 1) * len(data.times)
    notes = data.annotations
    joins = notes.onset[[bool(_JOIN.fullmatch(text)) for text in notes.description]]
    # EEGLAB puts a join halfway between two samples, and the later one starts the new stretch.
    rows = np.floor((joins - data.first_time) * data.info["sfreq"] + 0.55).astype(int)
    return np.union1d([0], rows[(rows > 0) & (rows < data.n_times)])


def pending_projectors(info: "Info", names: Sequence[str]) -> list[str]:
    """The projectors that MNE has yet to apply to some of these channels."""
    waiting = [projector for projector in info["projs"] if not projector["active"]]
    return [each["desc"] for each in waiting if set(each["data"]["col_names"]) & set(names)]


def baseline_rows(data: "Recorded") -> Array | None:
    """For baseline-corrected epochs, a mask of the samples of an epoch that average to zero."""
    if not is_mne(data) or getattr(data, "baseline", None) is None:
        return None
    start, stop = data.baseline
    slack = 0.5 / data.info["sfreq"]
    if start < data.times[0] - slack or stop > data.times[-1] + slack:  # cropped since
        return None
    inside = (data.times >= start) & (data.times <= stop)
    return inside if inside.any() else None


def with_rows(data: "Recorded", names: Sequence[str], rows: Array) -> "Recorded":
    """A copy in which the named channels hold `rows`, and all else is as it was."""
    copy = data.copy() if data.preload else data.copy().load_data()
    picks = _indices(copy.info, names)

    def replace(old: Array) -> Array:
        old[..., picks, :] = np.swapaxes(rows.reshape(*old.shape[:-2], -1, len(names)), -1, -2)
        return old

    # Of epochs, MNE 1.9 passes every channel whatever `picks` says.
    everything = np.arange(len(copy.ch_names))
    return copy.apply_function(replace, picks=everything, channel_wise=False, verbose="error")


def mne_ica(
    info: "Info", scale: Array, mean: Array, mixing: Array, rows: int, steps: int
) -> "mne.preprocessing.ICA":
    """An `mne.preprocessing.ICA` with these patterns, for exactly the channels in `info`.

    MNE divides the channels by `scale`, and there unmixes by the patterns' pseudo-inverse.
    """
    import mne

    # The principal axes beyond the sources carry what the model leaves untouched.
    scaled = mixing / scale[:, None]
    axes, strength, _ = svd(scaled)
    count = mixing.shape[1]

    ica = mne.preprocessing.ICA(n_components=None, method="infomax", verbose="error")
    ica.method = "imported_headwater"
    ica.current_fit = "raw"
    info["projs"].clear()  # the data have had them; on fewer channels they would act again
    ica.info = info
    ica.ch_names = list(info["ch_names"])
    ica.n_components_ = count
    ica.n_iter_ = steps
    ica.n_samples_ = rows
    ica.reject_ = None
    ica.pre_whitener_ = scale[:, None]
    ica.pca_mean_ = mean / scale
    ica.pca_components_ = axes.T
    ica.pca_explained_variance_ = np.pad(strength**2, (0, len(axes) - count))
    ica.mixing_matrix_ = axes[:, :count].T @ scaled
    ica.unmixing_matrix_ = inv(ica.mixing_matrix_)
    ica._ica_names = [f"ICA{k:03d}" for k in range(count)]
    return ica


def scale_by_kind(scale: Array, kinds: Sequence[str]) -> Array:
    """One scale for all the channels of a type, which is how MNE makes types comparable."""
    kind = np.unique(kinds, return_inverse=True)[1]
    pooled = np.sqrt(np.bincount(kind, scale**2) / np.bincount(kind))[kind]
    return np.where(pooled > 0, pooled, 1.0)


def types_by_name(info: "Info") -> dict[str, str]:
    """The true MNE type of each channel that is typed as EEG and named as something else."""
    brain = brain_channels(info)
    types = {}
    for name in scalp_channels(info):
        hinted = [true for true, words in _TYPE_NAMES.items() if re.search(words, name.lower())]
        if hinted:
            types[name] = hinted[0]
    # In a recording of nothing but ECG or EMG leads, those are the signals.
    return types if len(set(brain) - set(types)) >= 2 else {}


def electrodes_of(names: Sequence[str]) -> list[str]:
    """The electrode that each channel measures, in lower case: `EEG Fp1-Pz` and `Fp1.` give fp1.

    A channel against another electrode than most share, as in a bipolar montage, gives "".
    """
    bare = [re.sub(r"^eeg[\s._:-]*|[\s.]+$", "", name.casefold()) for name in names]
    pairs = [re.split(r"\s*[-:]\s*|$", name, maxsplit=1) for name in bare]
    references = Counter(reference for _, reference in pairs)
    shared = {"", "ref", *_EARS, *(x for x in references if references[x] >= len(names) / 2)}
    return [
        electrode if reference in shared and not {electrode, reference} <= _EARS else ""
        for electrode, reference in pairs
    ]


def montage_positions(montage: "mne.channels.DigMontage") -> Arrays:
    """In MNE's head frame, by the electrodes' names in lower case."""
    import mne

    info = mne.create_info(montage.ch_names, 1.0, "eeg").set_montage(montage, verbose="error")
    return {channel["ch_name"].casefold(): channel["loc"][:3] for channel in info["chs"]}


@cache
def _standard_positions() -> Arrays:
    import mne

    renamed = "colin27_1005" in mne.channels.get_builtin_montages()  # in newer releases of MNE
    name = "colin27_1005" if renamed else "standard_1005"
    return montage_positions(mne.channels.make_standard_montage(name))


def _stated_positions(info: "Info") -> Array:
    places = np.array([channel["loc"][:3] for channel in info["chs"]])
    places[~places.any(axis=1)] = np.nan
    if info["dev_head_t"]:
        meg = np.isin(info.get_channel_types(), ("mag", "grad"))
        move = info["dev_head_t"]["trans"]
        places[meg] = places[meg] @ move[:3, :3].T + move[:3, 3]
    return places


def positions(info: "Info") -> Array:
    """(channels, 3): to the right, to the nose and up. NaN where a sensor's place is unknown.

    They are the file's own. Electrodes with standard names get the standard ones instead if the
    file has none, or has them in another frame.
    """
    places = _stated_positions(info)
    is_eeg = np.array(info.get_channel_types()) == "eeg"
    if not is_eeg.any():
        return places
    names = electrodes_of(scalp_channels(info))
    standard = np.array([_standard_positions().get(name, [np.nan] * 3) for name in names])
    if np.isfinite(standard[:, 0]).mean() < _LEAST_STANDARD_SHARE:
        return places
    both = np.isfinite(standard + places[is_eeg]).all(axis=1)
    stated = places[is_eeg][both, :2]
    expected = standard[both, :2]
    if np.vdot(stated, expected) <= _SAME_FRAME * norm(stated) * norm(expected):
        places[is_eeg] = standard
    return places


def placed_channels(info: "Info") -> Array:
    """The indices of the channels whose positions are known."""
    return np.flatnonzero(np.isfinite(positions(info)).all(axis=1))


def placed_part(info: "Info") -> "Info | None":
    """The info of the `placed_channels`, at their `positions`; None if they make no map."""
    picks = placed_channels(info)
    places = positions(info)[picks]
    if len(np.unique(places, axis=0)) < 4:
        return None
    part = sub_info(info, [info["ch_names"][k] for k in picks])
    for channel, kind, place in zip(part["chs"], part.get_channel_types(), places, strict=True):
        if kind == "eeg":
            channel["loc"][:3] = place
    return part


def flattened(info: "Info") -> Array:
    """(channels, 2): to the right and to the nose, with the crown at 0 and the ears' level at 1."""
    x, y, z = _stated_positions(info).T
    if not z.any():  # they are those of a drawing already
        return np.column_stack([x, y]) / np.hypot(x, y).max()
    radius = np.arctan2(np.hypot(x, y), z) / (np.pi / 2)
    angle = np.arctan2(y, x)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])


# The EEG reference and the projectors that a recording has been through. Each replaces the channels
# by linear combinations of them, so a model that was fitted before it does not hold after it.


# A sum of channels cancels if its variance is below this share of what it would be without the
# cancelling. Rounding to EDF's 16 bits leaves far less, and real channels far more.
CANCELLED = 1e-4
_ROWS_READ = 2000
_EPOCHS_READ = 8


def sum_cancels(covariance: Array) -> bool:
    """Whether these channels add up to zero, as they do after they were made the reference."""
    return bool(covariance.sum() < CANCELLED * np.trace(covariance))


def _reference(source: Any) -> str:
    kinds = np.array(source.get_channel_types())
    electrodes = np.flatnonzero(np.isin(kinds, ("eeg", "eog")))
    if len(electrodes) < 2:
        return "as recorded"
    if is_raw(source):
        start = max(source.n_times - _ROWS_READ, 0) // 2
        values = source.get_data(electrodes, start, start + _ROWS_READ, verbose="error")
    elif is_epochs(source):
        values = np.hstack(source.get_data(electrodes, slice(_EPOCHS_READ), verbose="error"))
    else:
        values = source.get_data(electrodes)
    covariance = np.cov(np.nan_to_num(values), bias=True)
    bad = np.isin(source.ch_names, source.info["bads"])
    good_eeg = ((kinds == "eeg") & ~bad)[electrodes]
    if sum_cancels(covariance) or sum_cancels(covariance[np.ix_(good_eeg, good_eeg)]):
        return "average"
    return "custom" if source.info["custom_ref_applied"] else "as recorded"


def spatial_filters(source: Any) -> list[str]:
    """An MNE object's kind of reference, and then the names of its applied projectors."""
    applied = [projector["desc"] for projector in source.info["projs"] if projector["active"]]
    return [_reference(source), *applied]


def projected_out(source: Any, chosen: Iterable[str], names: Sequence[str]) -> list[Array]:
    """The directions that the `chosen` projectors remove, each over the channels `names`."""
    directions = []
    for projector in source.info["projs"]:
        if projector["desc"] in chosen:
            for row in projector["data"]["data"]:
                weights = dict(zip(projector["data"]["col_names"], row, strict=True))
                directions.append(np.array([weights.get(name, 0.0) for name in names]))
    return [direction for direction in directions if direction.any()]

"""`hw.label`: what each component of an EEG or MEG recording seems to be."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import signal
from sklearn.utils.validation import check_is_fitted

from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, suggestion
from headwater.core.stats.filtering import highpass
from headwater.core.validation import Observed, as_observed
from headwater.eeg import _iclabel
from headwater.eeg._iclabel import CLASSES
from headwater.eeg._screening import bad_spans
from headwater.eeg._signs import Sign, channel_signs, signs
from headwater.separate.runs import stretches

_BAND, _MOST_SECONDS, _FEWEST_ROWS = (1.0, 100.0), 300, 64
SURE, _NOTABLE = 0.8, 0.3
_OF_SHARE = 1.6  # so a label is sure only if it can account for half of the component


@dataclass(frozen=True)
class Label:
    """What one component seems to be."""

    component: int
    label: str  # brain, eye, muscle, heart, line, channel or other
    probability: float
    evidence: str
    probabilities: dict[str, float]  # of every label


def checked_kinds(kinds: Iterable[str]) -> list[str]:
    for kind in (kinds := list(kinds)):
        if kind not in CLASSES:
            raise InputError(
                f"There is no label {kind!r}; the labels are {listing(CLASSES)}."
                + suggestion(str(kind), CLASSES)
            )
    return kinds


@dataclass(frozen=True)
class Labels(Sequence[Label]):
    """The result of `hw.label`: a sequence with one record a component.

    Attributes
    ----------
    each : tuple of Label
        Each has `component`, `label`, `probability`, `evidence`, and all the `probabilities`.
    method : str
        What the labels rest on.
    """

    each: tuple[Label, ...]
    method: str

    def __len__(self) -> int:
        return len(self.each)

    def __getitem__(self, index: Any) -> Any:
        return self.each[index]

    def having(self, *labels: str, probability: float = SURE) -> list[int]:
        """The components that have any of these labels, ready for a model's `remove`.

        Parameters
        ----------
        *labels : str
        probability : float
            The least that a component's label must have.

        Returns
        -------
        list of int
        """
        kinds = set(checked_kinds(labels))
        return [
            own.component
            for own in self.each
            if own.label in kinds and own.probability >= probability
        ]

    def to_dict(self) -> dict[str, Any]:
        """All of it as plain data.

        Returns
        -------
        dict
        """
        return {"labels": [asdict(own) for own in self], "labelled_by": self.method}

    def __str__(self) -> str:
        rows = (
            f"{x.component:>9}  {x.label:<7}  {x.probability:>11.2f}  {x.evidence}" for x in self
        )
        return "\n".join(["component  label    probability  evidence", *rows, "", self.method])


def _filtered(values: Array, data: Observed, rate: float) -> Array:
    pieces = [slice(*ends) for ends in pairwise([*data.starts, len(values)])]
    values = highpass(values, _BAND[0], rate, pieces)
    if rate > 2.2 * _BAND[1]:
        values = signal.sosfiltfilt(signal.butter(8, _BAND[1], fs=rate, output="sos"), values, 0)
    return values


def _combined(k: int, network: Array | None, found: list[Sign]) -> Label:
    """Each sign takes its share from what was believed without it, the strongest last."""
    belief, evidence = np.eye(len(CLASSES))[-1], []
    if network is not None:
        evidence = [f"ICLabel gives {CLASSES[network.argmax()]} {network.max():.2f}."]
        belief, found = network.copy(), [sign for sign in found if sign.direct]
        brain = network[CLASSES.index("brain")]
        found = [s._replace(strength=s.strength * (1 - brain * s.unless_brain)) for s in found]
        for sign in found:  # a thin line in a spectrum is enough for the network
            kind = CLASSES.index(sign.label)
            if (excess := belief[kind] - _OF_SHARE * sign.share) > 0:
                belief[[kind, -1]] += -excess, excess
                evidence += [f"But only {sign.evidence}"] * bool(excess > _NOTABLE)
    strongest = {sign.label: sign for sign in sorted(found, key=lambda sign: sign.strength)}
    for sign in sorted(strongest.values(), key=lambda sign: sign.strength):
        belief = (1 - sign.strength) * belief + sign.strength * (np.array(CLASSES) == sign.label)
    evidence += [sign.evidence for sign in found if sign.strength > _NOTABLE]
    shares = dict(zip(CLASSES, belief.round(4).tolist(), strict=True))
    best = CLASSES[belief.argmax()]
    return Label(k, best, shares[best], " ".join(evidence) or "Nothing stands out.", shares)


def label(model: Any, recording: Any) -> Labels:
    """Label each component brain, eye, muscle, heart, line, channel or other.

    Scalp EEG goes to ICLabel, if the `study` extra is installed and the electrodes have positions
    or standard names. Otherwise plain signal features decide. Channels of type EOG and ECG count
    either way. It looks at up to five minutes, outside BAD or wild spans, and filters them itself.

    Parameters
    ----------
    model
        A fitted `ICA`, `AdaptiveICA` or `SOBI`.
    recording : mne.io.Raw or mne.Epochs
        In the reference that the model was fitted in.

    Returns
    -------
    Labels
    """
    model = getattr(model, "best_estimator_", model)
    if not eeg.is_mne(recording):
        raise InputError(
            f"Labels need the rate and the channels' types, which a {type(recording).__name__} "
            "lacks. Pass an MNE Raw or Epochs."
        )
    if hasattr(model, "n_components_") and not hasattr(model, "mixing_"):
        raise InputError(
            f"Labels are for linear models, not {type(model).__name__}. Use AdaptiveICA."
        )
    info = recording.info
    check_is_fitted(model)
    names = list(getattr(model, "feature_names_in_", eeg.brain_channels(info)))
    if len(names) != model.n_features_in_:
        raise InputError(
            f"The model has {model.n_features_in_} unnamed channels and the recording has "
            f"{len(names)} good ones. Pass exactly the fitted channels."
        )
    kinds = dict(zip(info["ch_names"], info.get_channel_types(), strict=True))
    beside = [n for n in kinds if kinds[n] in ("eog", "ecg") and n not in (*names, *info["bads"])]
    data = as_observed(recording, names + beside)
    return labelled(model, eeg.sub_info(info, names), data, {name: kinds[name] for name in beside})


def labelled(model: Any, fitted: Any, data: Observed, beside: Mapping[str, str]) -> Labels:
    """`data` holds the channels of the info `fitted`, then those `beside`, of type eog or ecg."""
    names, rate, data = fitted["ch_names"], fitted["sfreq"], data.compact()
    data = data.take(stretches(len(data.values), round(_MOST_SECONDS * rate)))
    if len(data.values) < _FEWEST_ROWS or rate <= 2 * _BAND[0]:
        raise InputError(
            f"There are {len(data.values)} samples at {rate:g} Hz, and labels need at least "
            f"{_FEWEST_ROWS} at over {2 * _BAND[0]:g} Hz. Pass a longer recording."
        )
    values = np.hstack([model.unmixed(data.values[:, : len(names)]), data.values[:, len(names) :]])
    values = _filtered(np.nan_to_num(values), data, rate)
    calm = ~bad_spans(values[:, : model.n_components_] @ model.mixing_.T, round(rate))
    # One burst of noise would change every component's spectrum, and so its label.
    values = values[calm] if calm.mean() > 0.5 else values
    sources, channels = np.split(np.asfortranarray(values), [model.n_components_], axis=1)
    eog, ecg = (
        {name: own for name, own in zip(beside, channels.T, strict=True) if beside[name] == kind}
        for kind in ("eog", "ecg")
    )
    obstacle = _iclabel.obstacle(fitted, len(sources) / rate)
    network = None if obstacle else _iclabel.probabilities(fitted, model.mixing_, sources)
    patterns = model.mixing_.T / eeg.scale_by_kind(model.scale_, fitted.get_channel_types())
    each = []
    for k, alone in enumerate(channel_signs(patterns, names)):
        found = [
            alone,
            *signs(sources[:, k], names[np.abs(patterns[k]).argmax()], rate, names, eog, ecg),
        ]
        each.append(_combined(k, None if network is None else network[k], found))
    method = "Labels are from ICLabel, with signs of a pulse, of line noise and in EOG and ECG."
    if obstacle:
        method = (
            "Labels are from plain signal features, so their probabilities are rules of thumb. "
            f"ICLabel was not used, since {obstacle}."
        )
    return Labels(tuple(each), method)

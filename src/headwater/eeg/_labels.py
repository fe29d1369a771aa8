"""`hw.label`: what each component of an EEG or MEG recording seems to be.

ICLabel gives a first belief where it can be used. Signs then move it. Each is a logistic function
of one or two measurements, whose strength is a rule of thumb, not calibrated on labelled data.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import norm
from scipy import stats
from scipy.special import expit
from sklearn.utils.validation import check_is_fitted

from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, suggestion
from headwater.core.result import Result, Section, plain
from headwater.core.validation import Observed, as_observed
from headwater.eeg import _iclabel
from headwater.eeg._evidence import (
    MAINS,
    Sensors,
    Spectrum,
    Stretches,
    find_beats,
    find_blinks,
    has_discharges,
)
from headwater.eeg._iclabel import CLASSES
from headwater.eeg._preparation import bad_spans
from headwater.separate.runs import stretches

ARTEFACTS = ("eye", "muscle", "heart", "line", "channel")
SURE = 0.8  # the probability at which a label is acted on

_BAND = (1.0, 100.0)  # Hz, which ICLabel was trained on
_MOST_SECONDS = 300
_FEWEST_ROWS = 64
_NOTABLE = 0.3  # a weaker sign is left out of the evidence
_DOUBTFUL = 0.5  # the most probability that a label keeps against the component's own evidence
_FEWEST_FOR_A_LONE_CHANNEL = 8


@dataclass(frozen=True)
class Label:
    """What one component seems to be."""

    component: int
    label: str  # brain, eye, muscle, heart, line, channel or other
    probability: float
    evidence: str
    probabilities: dict[str, float]  # of every label


def checked_kinds(kinds: Iterable[str]) -> list[str]:
    kinds = list(kinds)
    for kind in kinds:
        if kind not in CLASSES:
            raise InputError(
                f"There is no label {kind!r}; the labels are {listing(CLASSES)}."
                + suggestion(str(kind), CLASSES)
            )
    return kinds


@dataclass(frozen=True)
class Labels(Result, Sequence[Label]):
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
        kinds = checked_kinds(labels)
        return [x.component for x in self if x.label in kinds and x.probability >= probability]

    @property
    def summary(self) -> str:
        """Which components are artefacts."""
        artefacts = listing(f"{k} ({self[k].label})" for k in self.having(*ARTEFACTS)) or "none"
        return f"Artefacts among {counted(len(self), 'component')}: {artefacts}. {self.method}"

    def sections(self) -> Sequence[Section]:
        rows = [(str(x.component), x.label, f"{x.probability:.2f}", x.evidence) for x in self]
        return [Section("", table=[("component", "label", "probability", "evidence"), *rows])]

    def to_dict(self) -> dict[str, Any]:
        """All of it as plain data.

        Returns
        -------
        dict
        """
        return {"labels": plain(self.each), "labelled_by": self.method}


class Sign(NamedTuple):
    """Evidence for a label, or with a `limit` against it."""

    label: str
    evidence: str
    strength: float = 0.0  # from 0 to 1
    limit: float = 1.0  # the most probability that the label may keep
    direct: bool = True  # it counts beside ICLabel too, which cannot see it


def _above(value: float, level: float, width: float) -> float:
    return float(expit((value - level) / width))


def _cosine(first: Array, second: Array) -> float:
    return float(first @ second / (norm(first) * norm(second) + 1e-300))


@dataclass(frozen=True)
class Examiner:
    """Finds the signs in the components of one recording."""

    time: Stretches
    sensors: Sensors
    names: list[str]
    eog: Mapping[str, Array]
    ecg: Mapping[str, Array]
    maps_are_wide: bool  # where most lie in one channel, the sensors are just far apart

    def _eye(self, source: Array, pattern: Array, spectrum: Spectrum) -> Iterator[Sign]:
        blinks = find_blinks(source, self.time)
        if blinks is not None and self.sensors.could_be_blinks(pattern, len(blinks)):
            where = self.names[abs(pattern).argmax()]
            said = f"It has {counted(len(blinks), 'smooth, one-sided peak')}, most in {where!r}."
            yield Sign("eye", said, 0.95 if self.sensors.kind else 0.85)
        slow = _above(spectrum.share(0, 8), 0.55, 0.06)
        for name, lead in self.eog.items():
            r = _cosine(source, lead)
            said = f"It follows {name} (r = {r:+.2f})."
            yield Sign("eye", said, 0.98 * slow * _above(abs(r), 0.75, 0.04))

    def _heart(self, source: Array, pattern: Array) -> Iterator[Sign]:
        correlations = {name: _cosine(source, lead) for name, lead in self.ecg.items()}
        for name, r in correlations.items():
            said = f"It follows {name} (r = {r:+.2f})."
            yield Sign("heart", said, 0.98 * _above(abs(r), 0.5, 0.05))
        beats = find_beats(source, self.time)
        if any(abs(r) > 0.5 for r in correlations.values()):
            return
        if beats is None:
            yield Sign("heart", "But it has no regular beat.", limit=_DOUBTFUL)
        elif self.sensors.is_from_brain(pattern):
            said = "Its peaks are regular, but its field is that of a source in the brain."
            yield Sign("heart", said, limit=_DOUBTFUL)
            yield Sign("brain", said, 0.6)
        else:
            yield Sign("heart", f"It beats {60 / beats.interval:.0f} times a minute.", 0.95)

    def _by_spectrum(self, source: Array, spectrum: Spectrum) -> Iterator[Sign]:
        hum, mains = max((spectrum.share(hertz - 2, hertz + 2), hertz) for hertz in MAINS)
        said = f"{hum:.0%} of its power is at {mains} Hz."
        yield Sign("line", said, 0.99 * _above(hum, 0.6, 0.07))
        # A thin line in a spectrum is enough for ICLabel, but is not half of the component.
        yield Sign("line", f"But only {said}", limit=SURE * hum / 0.5)
        slope = spectrum.slope(7, 45)
        if slope > -1:  # white noise has a flat spectrum too, but does not come in bursts
            bursts = _above(stats.kurtosis(np.diff(source)), 1.5, 0.5)
            said = f"Its spectrum does not fall from 7 to 45 Hz (slope {slope:+.1f})."
            yield Sign("muscle", said, (0.45 + 0.5 * bursts) * _above(slope, -0.1, 0.15), 1, False)
        alpha = spectrum.share(7.5, 13)
        falls = _above(-np.nan_to_num(slope, nan=-2), 0.8, 0.2)
        said = f"{alpha:.0%} of its power is in the alpha band."
        yield Sign("brain", said, 0.85 * _above(alpha, 0.25, 0.04) * falls, direct=False)
        rhythms = spectrum.power[spectrum.rhythms()].sum() / spectrum.power.sum()
        if rhythms > 0.5:
            for kind in ("eye", "muscle", "channel"):
                yield Sign(kind, f"But {rhythms:.0%} of its power is a rhythm.", limit=_DOUBTFUL)

    def signs(self, source: Array, pattern: Array) -> list[Sign]:
        """Of a high-passed source, and its map with every type of channel on one scale."""
        spectrum = Spectrum(source, self.time)
        shares = pattern**2 / np.sum(pattern**2)
        signs = [
            *self._eye(source, pattern, spectrum),
            *self._heart(source, pattern),
            *self._by_spectrum(source, spectrum),
        ]
        said = f"{shares.max():.0%} of its map is in {self.names[shares.argmax()]} alone."
        if self.maps_are_wide:
            signs.append(Sign("channel", said, 0.9 * _above(shares.max(), 0.88, 0.025), 1, False))
        signs.append(Sign("channel", f"But only {said}", limit=SURE * shares.max() / 0.7))
        if has_discharges(source, self.time):
            said = "But its sharp peaks repeat one waveform, as discharges do."
            blinks = any(sign.label == "eye" and sign.strength > SURE for sign in signs)
            kinds = ["muscle", "channel"] if blinks else ["muscle", "channel", "eye"]
            signs += [Sign(kind, said, limit=_DOUBTFUL) for kind in kinds]
        return signs


def combined(k: int, network: Array | None, signs: list[Sign]) -> Label:
    """Each sign takes its share from what was believed without it, the strongest last."""
    belief = np.eye(len(CLASSES))[-1]
    evidence = []
    if network is not None:
        belief = network.copy()
        signs = [sign for sign in signs if sign.direct]
        evidence = [f"ICLabel gives {CLASSES[network.argmax()]} {network.max():.2f}."]
    strongest = {sign.label: sign for sign in sorted(signs, key=lambda sign: sign.strength)}
    for sign in sorted(strongest.values(), key=lambda sign: sign.strength):
        belief = (1 - sign.strength) * belief + sign.strength * (np.array(CLASSES) == sign.label)
    evidence += [sign.evidence for sign in signs if sign.strength > _NOTABLE]
    for sign in signs:
        kind = CLASSES.index(sign.label)
        excess = belief[kind] - sign.limit
        if excess > 0:
            belief[[kind, -1]] += -excess, excess
        if excess > 0.1:
            evidence.append(sign.evidence)
    shares = dict(zip(CLASSES, belief.round(4).tolist(), strict=True))
    best = CLASSES[belief.argmax()]
    return Label(
        k, best, shares[best], " ".join(dict.fromkeys(evidence)) or "Nothing stands out.", shares
    )


def label(model: Any, recording: "eeg.Recorded") -> Labels:
    """Label each component brain, eye, muscle, heart, line, channel or other.

    Scalp EEG goes to ICLabel, if the `study` extra is installed and 16 electrodes have positions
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
    check_is_fitted(model)
    info = recording.info
    names = list(getattr(model, "feature_names_in_", eeg.brain_channels(info)))
    if len(names) != model.n_features_in_:
        raise InputError(
            f"The model has {model.n_features_in_} unnamed channels and the recording has "
            f"{len(names)} good ones. Pass exactly the fitted channels."
        )
    kinds = eeg.channel_types(info)
    leads = [n for n in kinds if kinds[n] in ("eog", "ecg") and n not in (*names, *info["bads"])]
    data = as_observed(recording, names + leads)
    return labelled(model, eeg.sub_info(info, names), data, {name: kinds[name] for name in leads})


def scaled_maps(model: Any, fitted: "eeg.Info") -> Array:
    """(channels, components): a linear model's maps, with every type of channel on one scale."""
    return model.mixing_ / eeg.scale_by_kind(model.scale_, fitted.get_channel_types())[:, None]


def labelled(model: Any, fitted: "eeg.Info", data: Observed, leads: Mapping[str, str]) -> Labels:
    """`data` holds the channels of `fitted`, and then the `leads`, each of type eog or ecg."""
    names = fitted["ch_names"]
    rate = fitted["sfreq"]
    data = data.compact()
    data = data.take(stretches(len(data.values), round(_MOST_SECONDS * rate)))
    rows = len(data.values)
    if rows < _FEWEST_ROWS or rate <= 2 * _BAND[0]:
        raise InputError(
            f"There are {rows} samples at {rate:g} Hz, and labels need at least "
            f"{_FEWEST_ROWS} at over {2 * _BAND[0]:g} Hz. Pass a longer recording."
        )
    values = np.hstack([model.unmixed(data.values[:, : len(names)]), data.values[:, len(names) :]])
    time = Stretches(rate, data.starts, np.ones(rows, bool))
    values = time.band(np.nan_to_num(values), *_BAND)
    # One burst of noise would change every component's spectrum, and so its label.
    calm = ~bad_spans(values[:, : model.n_components_] @ model.mixing_.T, round(rate))
    data = Observed(values, None, calm if calm.mean() > 0.5 else None, data.starts).compact()
    sources, traces = np.split(np.asfortranarray(data.values), [model.n_components_], axis=1)
    eog, ecg = (
        {name: trace for name, trace in zip(leads, traces.T, strict=True) if leads[name] == kind}
        for kind in ("eog", "ecg")
    )
    maps = scaled_maps(model, fitted)
    in_one_channel = np.square(maps).max(axis=0) / np.square(maps).sum(axis=0)
    wide = len(names) >= _FEWEST_FOR_A_LONE_CHANNEL and np.quantile(in_one_channel, 0.7) < 0.8
    time = Stretches(rate, data.starts, np.ones(len(sources), bool))
    examiner = Examiner(time, Sensors(fitted), names, eog, ecg, bool(wide))
    network, method = _iclabel.beliefs(fitted, model.mixing_, sources)
    each = (
        combined(k, None if network is None else network[k], examiner.signs(source, maps[:, k]))
        for k, source in enumerate(sources.T)
    )
    return Labels(tuple(each), method)

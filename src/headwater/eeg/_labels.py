"""`hw.label`: what each component of an EEG or MEG recording seems to be.

ICLabel gives a first belief where it can be used. Signs then move it. Each is a logistic function
of one or two measurements, whose strength is a rule of thumb, not calibrated on labelled data.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from scipy.special import expit
from sklearn.utils.validation import check_is_fitted

from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing
from headwater.core.result import Plain, Result, Section, plain
from headwater.core.validation import Observed, as_observed
from headwater.eeg import _iclabel
from headwater.eeg._evidence import (
    BLINK_SECONDS,
    FEWEST_BLINKS,
    HIGHPASS,
    MAINS,
    Sources,
    has_discharges,
)
from headwater.eeg._iclabel import CLASSES, MOST_SECONDS
from headwater.eeg._preparation import check_among, highpassed
from headwater.separate.runs import stretches

ARTEFACTS = ("eye", "muscle", "heart", "line", "channel")
SURE = 0.8  # the probability at which a label is acted on
UNTOLD = "That may be the brain, as in discharges."  # ends evidence that cannot tell

_FEWEST_ROWS = 64
_NOTABLE = 0.3  # a weaker sign is left out of the evidence
_DOUBTFUL = 0.5  # the most probability that a label keeps against the component's own evidence
_FEWEST_FOR_A_LONE_CHANNEL = 8
_MOST_DELTA = 0.75  # of an eye component's power, at 2 to 4 Hz; real ones had 0.4 to 0.55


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
    check_among("The label", kinds, CLASSES)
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

    def to_dict(self) -> Plain:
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


def _follows(sources: Sources, k: int, kind: str) -> tuple[float, str]:
    """A component's largest correlation with a lead of this type, and that in words."""
    usable = sources.time.usable
    source = sources.highpassed[usable, k]
    leads = sources.leads[kind]
    pairs = ((abs(np.corrcoef(source, leads[name][usable])[0, 1]), name) for name in leads)
    r, name = max([(0, ""), *pairs])  # a flat lead's NaN is never the larger
    return r, f"It follows {name} (r = {r:.2f})."


def _eye(sources: Sources, k: int) -> Iterator[Sign]:
    sensors = sources.sensors
    waves = sources.waves[k]
    pattern = sources.maps[:, k]
    r, said = _follows(sources, k, "eog")
    slow = _above(sources.spectra[k].share(0, 8), 0.55, 0.06)
    yield Sign("eye", said, 0.98 * slow * _above(r, 0.75, 0.04))
    if len(waves):
        field = pattern * sources.highpassed[waves, k].mean()
        where = sources.info["ch_names"][abs(pattern).argmax()]
        said = f"It has {counted(len(waves), 'one-sided peak')}, most in {where!r}"
        doubt = sources.unlike_blinks(k, waves, field)
        blinks = sources.time.near(sources.blinks.rows if sources.blinks else waves, BLINK_SECONDS)
        if not doubt and blinks[waves].mean() < 0.5:  # a head has one pair of eyes
            yield Sign("eye", f"{said}, but not when the eyes blink. {UNTOLD}", _DOUBTFUL)
        elif not doubt:
            yield Sign("eye", f"{said}, like blinks.", 0.95 if sensors.kind else 0.85)
        elif len(waves) >= FEWEST_BLINKS:
            at_eyes = any(map(sensors.is_from_blinks, (field, -field)))
            yield Sign("eye", f"{said}, but {doubt}. {UNTOLD}", _DOUBTFUL * at_eyes, _DOUBTFUL)
    elif sources.spectra[k].share(1.5, 4.5) > _MOST_DELTA:
        yield Sign("eye", f"But it is mostly a delta rhythm. {UNTOLD}", limit=_DOUBTFUL)
    if not sensors.could_be_eyes(pattern):
        yield Sign("eye", "But its field is not that of the eyes.", limit=_DOUBTFUL)


def _heart(sources: Sources, k: int) -> Iterator[Sign]:
    r, said = _follows(sources, k, "ecg")
    yield Sign("heart", said, 0.98 * _above(r, 0.5, 0.05))
    beats = sources.regular_peaks[k]
    if r > 0.5:
        return
    if not beats:
        yield Sign("heart", "But it has no regular beat.", limit=_DOUBTFUL)
        return
    said = f"It beats {60 / beats.interval:.0f} times a minute"
    if not sources.sensors.tell_depth:
        said += ", but a heart shows only in an ECG lead, or in 8 electrodes with positions. "
        yield Sign("heart", said + UNTOLD, _DOUBTFUL, _DOUBTFUL)
    elif sources.sensors.is_from_brain(sources.maps[:, k]):
        said += ", but its field is that of a source in the brain."
        yield Sign("heart", said, limit=_DOUBTFUL)
        yield Sign("brain", said, 0.6)
    else:
        yield Sign("heart", f"{said}.", 0.95)


def _by_spectrum(sources: Sources, k: int) -> Iterator[Sign]:
    spectrum = sources.spectra[k]
    hum, mains = max((spectrum.share(hertz - 2, hertz + 2), hertz) for hertz in MAINS)
    said = f"{hum:.0%} of its power is at {mains} Hz."
    yield Sign("line", said, 0.99 * _above(hum, 0.6, 0.07))
    # A thin line in a spectrum is enough for ICLabel, but is not half of the component.
    yield Sign("line", f"But only {said}", limit=SURE * hum / 0.5)
    slope = spectrum.slope()
    if slope > -1:  # white noise has a flat spectrum too, but does not come in bursts
        bursts = stats.kurtosis(np.diff(sources.highpassed[sources.time.usable, k]))
        strength = (0.45 + 0.5 * _above(bursts, 1.5, 0.5)) * _above(slope, -0.1, 0.15)
        said = f"Its spectrum does not fall from 7 to 45 Hz (slope {slope:+.1f})."
        yield Sign("muscle", said, strength, direct=False)
    alpha = spectrum.share(7.5, 13)
    falls = _above(-slope, 0.8, 0.2)
    said = f"{alpha:.0%} of its power is in the alpha band."
    yield Sign("brain", said, 0.85 * _above(alpha, 0.25, 0.04) * falls, direct=False)
    rhythms = spectrum.power[spectrum.rhythms()].sum() / spectrum.power.sum()
    if rhythms > 0.5:
        for kind in ("eye", "muscle", "channel"):
            yield Sign(kind, f"But {rhythms:.0%} of its power is a rhythm.", limit=_DOUBTFUL)


def _channel(sources: Sources, k: int) -> Iterator[Sign]:
    shares = sources.maps**2 / np.sum(sources.maps**2, axis=0)
    most = shares.max(axis=0)
    name = sources.info["ch_names"][shares[:, k].argmax()]
    said = f"{most[k]:.0%} of its map is in {name} alone."
    # Where most maps lie in one channel, the sensors are just far apart.
    if len(shares) >= _FEWEST_FOR_A_LONE_CHANNEL and np.quantile(most, 0.7) < 0.8:
        yield Sign("channel", said, 0.9 * _above(most[k], 0.88, 0.025), direct=False)
    yield Sign("channel", f"But only {said}", limit=SURE * most[k] / 0.7)


def signs_of(sources: Sources, k: int) -> list[Sign]:
    signs = [sign for find in (_eye, _heart, _by_spectrum, _channel) for sign in find(sources, k)]
    if has_discharges(sources.highpassed[:, k], sources.time):
        said = f"But its sharp peaks repeat one waveform. {UNTOLD}"
        # Several one-sided peaks have been judged as blinks already.
        judged = len(sources.waves[k]) >= FEWEST_BLINKS
        kinds = ["muscle", "channel"] if judged else ["muscle", "channel", "eye"]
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
    for sign in sorted(signs, key=lambda sign: sign.strength):
        belief = (1 - sign.strength) * belief + sign.strength * (np.array(CLASSES) == sign.label)
    for sign in signs:
        kind = CLASSES.index(sign.label)
        excess = belief[kind] - sign.limit
        # Only a doubt that shows by itself, or that stops a removal, is worth an alarm.
        if sign.strength > _NOTABLE or (excess > 0 and belief[kind] >= SURE):
            evidence.append(sign.evidence)
        elif excess > 0.1:
            evidence.append(sign.evidence.removesuffix(f" {UNTOLD}"))
        if excess > 0:
            belief[[kind, -1]] += -excess, excess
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
    check_is_fitted(model)
    if not hasattr(model, "mixing_"):
        raise InputError(
            f"Labels are for linear models, not {type(model).__name__}. Use AdaptiveICA."
        )
    info = recording.info
    names = eeg.fitted_channels(model, info)
    kinds = eeg.channel_types(info)
    leads = [n for n in kinds if kinds[n] in ("eog", "ecg") and n not in (*names, *info["bads"])]
    data = as_observed(recording, names + leads)
    return labelled(model, eeg.sub_info(info, names), data, {name: kinds[name] for name in leads})


def labelled(model: Any, fitted: "eeg.Info", data: Observed, leads: Mapping[str, str]) -> Labels:
    """`data` holds the channels of `fitted`, and then the `leads`, each of type eog or ecg."""
    rate = fitted["sfreq"]
    data = data.compact()
    data = data.take(stretches(len(data.values), round(MOST_SECONDS * rate)))
    rows = len(data.values)
    if rows < _FEWEST_ROWS or rate <= 2 * HIGHPASS:
        raise InputError(
            f"There are {rows} samples at {rate:g} Hz, and labels need at least "
            f"{_FEWEST_ROWS} at over {2 * HIGHPASS:g} Hz. Pass a longer recording."
        )
    channels, traces = np.split(data.values, [model.n_features_in_], axis=1)
    # One burst of noise would change every component's spectrum, and so its label.
    data = highpassed(replace(data, values=channels), rate)[0]
    beside = zip(leads, leads.values(), traces.T, strict=True)
    return labels_of(Sources(model, fitted, data, beside))


def labels_of(sources: Sources) -> Labels:
    network, method = _iclabel.beliefs(sources)
    each = (combined(k, belief, signs_of(sources, k)) for k, belief in enumerate(network))
    return Labels(tuple(each), method)

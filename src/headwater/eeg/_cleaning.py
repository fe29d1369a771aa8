"""`hw.clean`: fit one model to a session's recordings, decide what goes, remove it and check."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, warn
from headwater.core.result import LimitCheck
from headwater.core.stats.whitening import whiten
from headwater.core.validation import as_observed, as_sequence, check_positive
from headwater.eeg._evidence import BLINK_SECONDS, HIGHPASS, Sensors, sphere_centre
from headwater.eeg._labels import ARTEFACTS, SURE, UNTOLD, checked_kinds, labels_of
from headwater.eeg._preparation import (
    Run,
    check_among,
    check_enough_good,
    highpassed,
    prepare,
    spans,
)
from headwater.eeg._removal import Artefacts, choose, share_left
from headwater.eeg._reports import EDITED, Change, Cleaning, Component, Decomposition
from headwater.separate import AdaptiveICA
from headwater.trust import audit

_MOST_LEFT = {"blinks": 0.25, "heartbeats": 0.5}  # of the event-locked average
_MOST_ALPHA_LOST = 0.25  # of any channel's, between the artefacts
_TOLERANCE = 1e-3  # of the fit's gradient, far under its sampling error
_REFIT_TOLERANCE = 1e-2  # of the audit's refits; it moves the verdicts less than a seed does
_ALPHA = (8.0, 13.0)  # Hz


@dataclass(frozen=True)
class CleanOptions:
    """What cleaning can be told. `hw.clean` describes each."""

    remove: Sequence[str] = ARTEFACTS
    highpass: float | None = None
    lowpass: float | None = None
    notch: float | None = None
    reference: str | None = None
    components: int | None = None
    seed: int = 0
    montage: str | None = None
    exclude: Sequence[str] = ()
    eog: Sequence[str] = ()
    ecg: Sequence[str] = ()
    threshold: float = SURE
    resample: float | None = None
    interpolate: bool = False

    def __post_init__(self) -> None:
        for name in ("remove", "exclude", "eog", "ecg"):
            object.__setattr__(self, name, tuple(dict.fromkeys(as_sequence(getattr(self, name)))))
        checked_kinds(self.remove)
        for name in ("highpass", "lowpass", "notch", "resample"):
            if getattr(self, name) is not None:
                check_positive(f"--{name}", getattr(self, name))
        if self.highpass and self.lowpass and self.highpass >= self.lowpass:
            raise InputError(
                f"--highpass is {self.highpass:g} Hz; it must be under --lowpass, {self.lowpass:g}."
            )
        if not 0 < self.threshold <= 1:
            raise InputError(f"--threshold is {self.threshold:g}; it must be above 0, up to 1.")

    def filters(self) -> dict[str, float]:
        steps = {"high-pass": self.highpass, "low-pass": self.lowpass, "notch": self.notch}
        return {name: hertz for name, hertz in steps.items() if hertz}

    def settings(self) -> dict[str, str]:
        """In words, for reports and sidecars."""
        filters = [f"{name} at {hertz:g} Hz" for name, hertz in self.filters().items()]
        further = ("resample", "montage", "exclude", "eog", "ecg", "interpolate")
        return {
            "Filter": f"{', '.join(filters) or 'none'}; the fit saw a copy high-passed at "
            f"{max(self.highpass or 0, HIGHPASS):g} Hz",
            "Reference": self.reference or "as recorded",
            "To remove": ", ".join(self.remove) or "nothing",
            "Threshold": str(self.threshold),
            "Seed": str(self.seed),
        } | {
            name.capitalize(): listing(as_sequence(getattr(self, name)))
            for name in further
            if getattr(self, name)
        }


def overruled(earlier: Decomposition, parts: Mapping[int, str]) -> Decomposition:
    """With a user's choice for some components: "all" to remove one, or "" to keep it."""
    components = list(earlier.components)
    for k, part in parts.items():
        components[k] = replace(
            components[k],
            status="bad" if part else "good",
            part=part,
            status_description=EDITED,
        )
    return replace(earlier, components=tuple(components))


def layout(run: Run) -> tuple[object, ...]:
    """What runs must have in common to share a model."""
    return run.native.info["sfreq"], frozenset(run.names)


class Session:
    """Runs that share their bad channels, a model and the decisions. It changes them in place."""

    def __init__(
        self, runs: Sequence[Run], options: CleanOptions, earlier: Decomposition | None = None
    ) -> None:
        if len(set(map(layout, runs))) > 1:
            raise InputError(
                "Recordings that are cleaned together need the same channels and rate. Use "
                "--exclude or --resample to make them alike, or clean them apart."
            )
        self.runs = runs
        self.options = options
        if earlier:
            self.bad = earlier.bad_channels
            self.names = list(earlier.model.feature_names_in_)
        else:
            self.bad = {name: reason for run in runs[::-1] for name, reason in run.bad.items()}
            self.names = [name for name in runs[0].names if name not in self.bad]
            check_enough_good(self.bad, runs[0].names)
        for run in runs:
            run.rereference(self.bad, options.reference)
        info = eeg.sub_info(runs[0].native.info, self.names)
        epoch = 0 if eeg.is_raw(runs[0].native) else len(runs[0].native.times)
        self._unfiltered = [as_observed(run.native, self.names) for run in runs]
        screened = (highpassed(data, info["sfreq"], epoch) for data in self._unfiltered)
        parts, self._wild = zip(*screened, strict=True)
        self._starts = np.cumsum([0, *map(len, self._wild)])[:-1]  # each run's first row
        self._data = replace(
            parts[0],
            values=np.vstack([part.values for part in parts]),
            usable=np.concatenate([part.usable for part in parts]),
            starts=np.concatenate([x.starts + k for x, k in zip(parts, self._starts, strict=True)]),
        )
        leads = [
            (name, kind, np.vstack([eeg.rows_of(run.native, [name]) for run in runs])[:, 0])
            for name, kind in runs[0].leads.items()
            if name not in self.bad and all(name in run.leads for run in runs)
        ]
        # Each run's. The model keeps the first's as its centre.
        self.means = [data.usable_values().mean(axis=0) for data in self._unfiltered]
        model = earlier.model if earlier else self._fit()
        self.sources = Artefacts(model, info, self._data, leads)
        self._events = self.sources.events(options.remove, options.threshold)
        self.decomposition = earlier or self._decide(model)

    def _fit(self) -> AdaptiveICA:
        count = self.options.components
        if self.options.reference and not count:  # which costs a dimension, and needs no warning
            count = whiten(self._data.usable_values()).rank
        return AdaptiveICA(count, tol=_TOLERANCE, random_state=self.options.seed).fit(self._data)

    def _decide(self, model: AdaptiveICA) -> Decomposition:
        options = self.options
        rough = copy(model).set_params(tol=_REFIT_TOLERANCE)
        trust = audit(rough, self._data, n_splits=2, random_state=options.seed)
        labels = labels_of(self.sources)
        if "not used" in labels.method and set(self._data.kinds or ()) == {"eeg"}:
            warn(labels.method)
        model.centre_on(self.means[0], model.rank_)
        components = []
        shares = model.explained_variance_ratio_.tolist()
        for label, finding, share in zip(labels, trust.findings, shares, strict=True):
            part, reason = choose(label, self._events, options.remove, options.threshold)
            if options.remove and not part and UNTOLD in label.evidence:
                warn(f"Component {label.component} was kept. {label.evidence} See its card.")
            components.append(
                Component(
                    **asdict(label),
                    status="bad" if part else "good",
                    part=part,
                    status_description=reason,
                    verdict=finding.verdict,
                    stability=finding.stability,
                    purity=finding.purity,
                    purity_lower=finding.purity_lower,
                    variance=share,
                )
            )
        groups = [list(group.members) for group in trust.groups if group.stable]
        return Decomposition(model, tuple(components), self.bad, groups, labels.method)

    def _output(self, run: Run, removed: Array) -> tuple["eeg.Recorded", list[str]]:
        """The recording as it came, with new brain channels; and those that were interpolated."""
        change = removed @ self.decomposition.model.mixing_.T
        baseline = eeg.baseline_rows(run.given)
        if baseline is not None:
            by_epoch = change.reshape(-1, len(baseline), change.shape[1])
            by_epoch -= by_epoch[:, baseline].mean(axis=1, keepdims=True)
        native = eeg.with_rows(run.native, self.names, eeg.rows_of(run.native, self.names) - change)
        native, interpolated = _interpolated(native) if self.options.interpolate else (native, [])
        cleaned = eeg.with_rows(run.given, run.names, eeg.rows_of(native, run.names))
        with cleaned.info._unlock():
            for name in ("bads", "highpass", "lowpass", "custom_ref_applied"):
                cleaned.info[name] = native.info[name]
        if self.options.reference:
            _drop_eeg_projectors(cleaned)
        return cleaned, interpolated

    def cleanings(self) -> list[Cleaning]:
        """Each run, cleaned and checked."""
        shared = self.decomposition
        sources = self.sources
        time = sources.time
        parts = {each.component: each.part.split(", ") for each in shared.components if each.part}
        # Centred in each run, so that cleaning keeps every channel's mean.
        centred = [x.values - mean for x, mean in zip(self._unfiltered, self.means, strict=True)]
        unfiltered = np.nan_to_num(np.vstack(centred) @ shared.model.components_.T)
        removed, pulse = sources.removal(unfiltered, parts)
        taken = time.band(removed, HIGHPASS)
        pair = np.array([sources.highpassed, sources.highpassed - taken], np.float32)
        before, after = pair @ sources.maps.T
        # The user answers for what an edit, or a label that is no artefact, keeps or removes.
        by_user = [x.status_description == EDITED or x.part == "all" for x in shared.components]
        meant = np.where(by_user, pair[1], pair[0] - pulse)
        alpha_before, alpha_after, alpha_meant = (
            (time.band(x, *_ALPHA) @ sources.maps.T) ** 2 + 1e-300 for x in (*pair, meant)
        )
        # What was not meant to go is judged between the blinks, away from the local artefacts.
        between = ~time.near(sources.blinks.rows if sources.blinks else [], 2 * BLINK_SECONDS)
        local = [k for k in parts if shared.components[k].label in ("eye", "muscle", "channel")]
        weights = abs(sources.maps[:, local])
        judged = (weights < 0.5 * weights.max(axis=0)).all(axis=1)
        cleanings = []
        for run, wild, start in zip(self.runs, self._wild, self._starts, strict=True):
            span = start + np.arange(len(wild))
            here = replace(time, usable=time.usable & np.isin(np.arange(len(before)), span))
            checks = []
            for name, events in self._events.items():
                left = share_left(before, after, events, here)
                if left is not None and not by_user[events.component]:
                    checks.append(LimitCheck.at_most(f"{name} left", left, _MOST_LEFT[name]))
            quiet = here.usable & between
            lost = 1 - np.min((quiet @ alpha_after / (quiet @ alpha_meant))[judged], initial=1)
            checks.append(LimitCheck.at_most("alpha lost between blinks", lost, _MOST_ALPHA_LOST))
            alpha = here.usable @ alpha_after / (here.usable @ alpha_before)
            old = before[here.usable]
            new = after[here.usable]
            cleaned, interpolated = self._output(run, removed[span])
            cleanings.append(
                Cleaning(
                    **vars(shared),
                    cleaned=cleaned,
                    checks=tuple(checks),
                    channels=run.names,
                    interpolated=interpolated,
                    bad_spans=spans(wild, time.rate),
                    seconds=len(span) / time.rate,
                    variance_removed=float(np.square(old - new).sum() / np.square(old).sum()),
                    alpha_change=float(np.median(alpha[sources.sensors.posterior()]) - 1),
                    _change=Change(sources, pair, here),
                )
            )
        return cleanings


def _interpolated(native: "eeg.Recorded") -> tuple["eeg.Recorded", list[str]]:
    """With MNE's estimates for the bad channels that have positions; and their names."""
    import mne

    brain = eeg.sub_info(native.info, eeg.all_brain_channels(native.info))
    placed = eeg.placed_part(brain)
    names = placed["bads"].copy() if placed else []
    unplaced = [name for name in brain["bads"] if name not in names]
    if unplaced:
        warn(f"Interpolation needs positions, so {listing(unplaced)} stayed bad. Give --montage.")
    if not (placed and names):
        return native, []
    rows = eeg.rows_of(native, placed["ch_names"])
    rows[:, np.isin(placed["ch_names"], names)] = 0  # they may hold NaN
    centre = sphere_centre(eeg.positions(placed)[Sensors(placed).picks])
    estimates = mne.io.RawArray(rows.T, placed).interpolate_bads(origin=centre)
    native = eeg.with_rows(native, names, eeg.rows_of(estimates, names))
    native.info["bads"] = [name for name in native.info["bads"] if name not in names]
    return native, names


def _drop_eeg_projectors(cleaned: "eeg.Recorded") -> None:
    """MNE applies projectors when it cuts epochs, which would undo a new reference."""
    electrodes = set(eeg.scalp_channels(cleaned.info))
    projectors = cleaned.info["projs"]
    dropped = [p["desc"] for p in projectors if electrodes & set(p["data"]["col_names"])]
    if dropped:
        warn(f"The projector {listing(map(repr, dropped))} was for the old reference, and is gone.")
        projectors[:] = [each for each in projectors if each["desc"] not in dropped]


def clean_together(recordings: Sequence["eeg.Recorded"], **options: Any) -> list[Cleaning]:
    """Clean the runs of one person's session with one model and one set of decisions.

    Cleaned apart, runs can lose different components, which would look like an effect.

    Parameters
    ----------
    recordings : sequence of mne.io.Raw or mne.Epochs
        With the same channels and rate, from one fitting of the cap. They are not changed.
    **options
        As for `clean`.

    Returns
    -------
    list of Cleaning
    """
    import mne

    if not recordings:
        raise InputError("There are no recordings to clean. Pass a list of one or more.")
    if "random_state" in options:
        options["seed"] = options.pop("random_state")
    check_among("The option", options, asdict(CleanOptions()))
    chosen = CleanOptions(**options)
    with mne.use_log_level("error"):
        runs = [prepare(recording, chosen) for recording in recordings]
        cleanings = Session(runs, chosen).cleanings()
    for cleaning in cleanings:
        if not cleaning.passed:
            warn(cleaning.failure)
    return cleanings


def clean(recording: "eeg.Recorded", **options: Any) -> Cleaning:
    """Remove the artefacts from an EEG or MEG recording, as `headwater clean` does.

    It finds bad channels and spans, fits `AdaptiveICA`, and labels the components. From each
    artefact's component it removes that artefact's events or band, and then checks the result.

    Parameters
    ----------
    recording : mne.io.Raw or mne.Epochs
        It is not changed.
    **options
        The command's, by the same names: `remove`, `highpass`, `lowpass`, `notch`, `resample`,
        `reference`, `montage`, `exclude`, `eog`, `ecg`, `interpolate`, `threshold` and
        `components`; and `random_state` or `seed`, a whole number.

    Returns
    -------
    Cleaning
    """
    return clean_together([recording], **options)[0]

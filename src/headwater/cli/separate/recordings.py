"""One recording as the input of `headwater separate`."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from headwater.cli.separate.conditions import with_auxiliary
from headwater.cli.separate.describing import Remarks, describe_input, left_out
from headwater.cli.separate.inputs import Display, Input
from headwater.cli.separate.options import FitOptions
from headwater.core import eeg
from headwater.core.arrays import Array, blocks_of, column_means, cross_correlation
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.references import spatial_filters
from headwater.core.stats.filtering import DRIFTING, drift_share, highpass
from headwater.core.stats.whitening import Whitening, whiten
from headwater.core.storage.scratch import Spool, by_rows, working_type
from headwater.core.validation import Observed, check_shape
from headwater.eeg import Labels, labelled
from headwater.io.columns import TRANSPOSE_HINT
from headwater.io.eeg import head_info
from headwater.io.recording import Recording
from headwater.io.writing import write_sources
from headwater.plot.scene import Scene
from headwater.separate.contract import Decoding, sources_of
from headwater.separate.preparation import warn_of_projectors
from headwater.separate.survey import component_count
from headwater.trust import check_auditable

_AUDIBLE = 0.2


def check_size(recording: Recording, fewest: int, audited: bool) -> None:
    count = len(recording.having("signal"))
    if count < fewest:
        aside = listing(f"{name} ({role})" for name, role in left_out(recording).items())
        raise InputError(
            f"{listing(recording.paths)} has {counted(count, 'signal channel')}, and separating "
            f"needs at least {fewest} that were recorded together. "
            + (f"Left out were {aside}; --columns overrides that." if aside else "Pass them all.")
        )
    rows = sum(piece.stop - piece.start for piece in recording.pieces())
    if not rows:
        raise InputError("The whole recording is marked BAD. Remove or shorten those annotations.")
    check_shape(rows, count, TRANSPOSE_HINT)
    if audited:
        check_auditable(rows, count)


def channel_names(recording: Recording) -> list[str]:
    names = [recording.names[k] for k in recording.having("signal")]
    return names if recording.named else [name.removeprefix("column ") for name in names]


def observed_in(recording: Recording, columns: list[int]) -> Observed:
    names = [recording.names[k] for k in columns]
    return Observed(
        recording.values(columns),
        names if recording.named else None,
        recording.usable,
        np.array(recording.starts),
        recording.native.get_channel_types(names) if recording.kind == "eeg" else None,
        spatial_filters(recording.native) if recording.kind == "eeg" else None,
    )


def labels_in(model: Any, recording: Recording, columns: list[int]) -> Labels:
    """The labels of a linear model of these columns."""
    if recording.kind != "eeg":
        raise InputError(
            f"Labels are for EEG and MEG files, and this is {recording.kind} data. Give numbers."
        )
    beside = [k for k in recording.having("EOG", "ECG") if k not in columns]
    rows = by_rows(lambda rows: rows[:, columns + beside], recording.data)
    return labelled(
        model,
        eeg.sub_info(recording.native.info, [recording.names[k] for k in columns]),
        Observed(rows, None, recording.usable, np.array(recording.starts)),
        {recording.names[k]: recording.roles[k].lower() for k in beside},
    )


def prepared(recording: Recording, data: Observed, cutoff: float | None) -> Observed:
    """What a linear model learns from: the usable rows, filtered or with each run centred."""
    compact = data.compact()
    if cutoff is not None:
        if recording.rate is None:
            raise InputError("--highpass needs the sampling rate, which is unknown. Give --rate.")
        values = highpass(data.values, cutoff, recording.rate, recording.pieces())
        return replace(compact, values=values)
    if len(recording.runs) == 1:
        return compact
    # A step between runs would take a component.
    firsts = recording.runs[1:]
    cuts = firsts if data.usable is None else [data.usable[:first].sum() for first in firsts]
    runs = [run for run in np.split(compact.values, cuts) if len(run)]
    pairs, shape = zip(runs, map(column_means, runs), strict=True), compact.values.shape
    centred = (block - mean for run, mean in pairs for block in blocks_of(run))
    return replace(
        compact, values=Spool(shape, working_type(shape, data.values.dtype)).fill(centred)
    )


def _warn_of_drift(recording: Recording, values: Array) -> None:
    rate, rows = recording.rate, len(values)
    by_seconds = rate is not None and 20 <= rate <= rows / 5
    window = round(rate) if rate and by_seconds else rows // 20
    if window >= 20 and (share := drift_share(values, window)) > DRIFTING:
        advice = "--highpass 1" if by_seconds else "--highpass HZ" + ("" if rate else " and --rate")
        warn(
            f"Slow drift makes up {share:.0%} of a typical channel's variance, and over "
            f"{DRIFTING:.0%} tends to spoil the fit. Unless it is the signal, add {advice}."
        )


class RecordingInput(Input):
    def __init__(self, recording: Recording, options: FitOptions, fewest: int = 2) -> None:
        recording, auxiliary = with_auxiliary(recording, options)
        self.recording, self.options, signals = recording, options, recording.having("signal")
        if fewest > 1 or not signals:  # an autoencoder may have more channels than rows
            check_size(recording, fewest, options.audit != "none")
        self.observed, self.names = observed_in(recording, signals), channel_names(recording)
        warn_of_projectors(recording.native, self.observed)
        self.u, self.settings = auxiliary and auxiliary.values, describe_input(recording)
        if auxiliary:
            self.settings["Auxiliary"] = auxiliary.origin
        self.facts = {
            "files": [str(path) for path in recording.paths],
            "rows": len(recording.data if fewest > 1 else self.observed.usable_values()),
            "rate": recording.rate,
            "rate_source": recording.rate_source or None,
            "channels": [recording.names[k] for k in signals] if fewest > 1 else self.names,
            "left_out": left_out(recording),
            "auxiliary": auxiliary and auxiliary.origin,
            "notes": recording.notes,
        }

    def data(self, linear: bool) -> Observed:
        if not linear:
            return self.observed.compact()
        options, recording = self.options, self.recording
        data = prepared(recording, self.observed, options.highpass)
        explained = options.highpass is not None or options.auxiliary or options.segments
        if recording.kind != "audio" and not explained:
            _warn_of_drift(recording, data.values)
        return data

    @cached_property
    def _white(self) -> Whitening:
        """Of the original: filtering hides the rounding by which a redundant channel is known."""
        return whiten(self.observed.usable_values())

    def components(self, asked: int | None) -> int:
        labels = [repr(self.recording.names[k]) for k in self.recording.having("signal")]
        return component_count(asked, self._white, labels)

    def display(self, model: Any, data: Observed, verdicts: list[str] | None) -> Display | None:
        if isinstance(model, Decoding):
            return None
        recording, references = self.recording, {}
        seen = sources_of(model, data, working_type(data.values.shape, data.values.dtype), "F")
        for k in recording.having("EOG", "ECG"):
            own = replace(self.observed, values=np.nan_to_num(recording.data[:, [k]]))
            channel = prepared(recording, own, self.options.highpass).values
            each = [cross_correlation(channel, source[:, None]).item() for source in seen.T]
            references[recording.names[k]] = np.array(each)
        shares = np.abs(model.patterns_) / np.where(model.scale_ > 0, model.scale_, np.inf)[:, None]
        remarks = Remarks([self.facts["channels"][k] for k in shares.argmax(axis=0)])
        labels = None
        if recording.kind == "eeg" and hasattr(model, "mixing_"):
            with suppress(InputError):  # too short or too slow to be EEG
                remarks.add_labels(
                    labels := labels_in(model, recording, recording.having("signal"))
                )
        if recording.kind != "audio":
            remarks.add_rhythms(seen, recording.rate)
        if recording.usable is not None:  # gaps keep the time axis true
            whole = np.full((len(recording.usable), seen.shape[1]), np.nan, order="F")
            whole[recording.usable], seen = seen, whole
        info = head_info(recording) if self.options.report else None
        scene = Scene(seen, model.patterns_, self.names, recording.rate, info, verdicts)
        first = int(np.argmax(model.scale_ > _AUDIBLE * model.scale_.max()))
        audible, shares = recording.kind == "audio", model.explained_variance_ratio_
        mixture = self.observed.values[:, first] if audible else None
        return Display(scene, shares, remarks, references, audible, mixture, labels)

    def finish(self, model: Any) -> None:
        """Centred on the original, removing a component leaves every channel's offset alone."""
        model.centre_on(self._white.mean, self._white.rank)
        if len(self.recording.runs) > 1 and self.options.highpass is None:
            self.settings["Runs"] = "each was centred on its own mean for the fit"

    def write(self, model: Any, folder: Path) -> None:
        order = "F" if self.recording.kind == "audio" else "C"
        write_sources(folder, self.recording, sources_of(model, self.observed, order=order))

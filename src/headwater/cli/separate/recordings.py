"""One table or recording as the input of `headwater separate`, in order of time or in none."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import default_rng

from headwater.cli.separate.command import FitOptions
from headwater.cli.separate.inputs import (
    Display,
    Input,
    Model,
    Remarks,
    describe_input,
    left_out,
    signal_names,
)
from headwater.core import eeg
from headwater.core.arrays import Array, blocks_of, column_means, cross_correlation, standardise
from headwater.core.eeg import spatial_filters
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.stats.filtering import DRIFTING, drift_share, highpass
from headwater.core.stats.whitening import Whitening, whiten
from headwater.core.storage.scratch import Spool, by_rows, working_type
from headwater.core.validation import Observed, check_shape
from headwater.eeg import Labels, labelled
from headwater.io.columns import TRANSPOSE_HINT, column_positions, in_time_order, with_signals
from headwater.io.eeg import head_info
from headwater.io.labels import read_labels, row_labels, row_names
from headwater.io.reading import ending
from headwater.io.recording import Recording
from headwater.io.writing import write_sources
from headwater.plot.scene import Scene
from headwater.separate.contract import Decoding, sources_of
from headwater.separate.preparation import warn_of_projectors
from headwater.separate.registry import Method
from headwater.separate.runs import are_counts_in_time
from headwater.separate.selection import component_count
from headwater.separate.views import FEWEST_ROWS_IF_WIDE
from headwater.trust import (
    Audit,
    Axes,
    audit_axes,
    check_auditable,
)

_AUDIBLE = 0.2  # a working microphone's level, as a share of the loudest one's
_ROWS_A_SEGMENT = 20  # the fewest
_WIDE = 100  # columns, from which a table may be embeddings
_MOST_AUDITED = 31  # columns of embeddings, beyond which only their axes are judged
_BLOCKS = 32  # of neighbouring rows, which stay together when unordered rows are shuffled
# The correlation of neighbouring rows from which they are taken for a recording after all.
_SMOOTH_WITH_LABELS = 0.8
_SMOOTH_WITHOUT = 0.3


def usable_mask(recording: Recording) -> Array:
    return np.ones(len(recording.data), bool) if recording.usable is None else recording.usable


def check_size(recording: Recording, fewest: int, audited: bool, may_be_wide: bool = False) -> None:
    count = len(recording.having("signal"))
    if count < fewest:
        aside = listing(f"{name} ({role})" for name, role in left_out(recording).items())
        raise InputError(
            f"{listing(recording.paths)} has {counted(count, 'signal channel')}, and separating "
            f"needs at least {fewest} that were recorded together. "
            + (f"Left out were {aside}; --columns overrides that." if aside else "Pass them all.")
        )
    rows = int(usable_mask(recording).sum())
    if not rows:
        raise InputError("The whole recording is marked BAD. Remove or shorten those annotations.")
    if may_be_wide and rows >= FEWEST_ROWS_IF_WIDE:
        return
    check_shape(rows, count, TRANSPOSE_HINT)
    if audited:
        check_auditable(rows, count)


def channel_names(recording: Recording) -> list[str]:
    names = signal_names(recording)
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


def labels_in(model: Model, recording: Recording, columns: list[int]) -> Labels:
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
    cuts = [usable_mask(recording)[:first].sum() for first in recording.runs[1:]]
    runs = [run for run in np.split(compact.values, cuts) if len(run)]
    pairs = zip(runs, map(column_means, runs), strict=True)
    shape = compact.values.shape
    centred = (block - mean for run, mean in pairs for block in blocks_of(run))
    return replace(
        compact, values=Spool(shape, working_type(shape, data.values.dtype)).fill(centred)
    )


def at_all_rows(recording: Recording, values: Array) -> Array:
    """Values of the usable rows, with NaN in the others, which keeps the time axis true."""
    if recording.usable is None:
        return values
    whole = np.full_like(values, np.nan, float, shape=(len(recording.usable), values.shape[1]))
    whole[recording.usable] = values
    return whole


def _warn_of_drift(recording: Recording, values: Array) -> None:
    rate = recording.rate
    rows = len(values)
    by_seconds = rate is not None and 20 <= rate <= rows / 5
    window = round(rate) if rate and by_seconds else rows // 20
    share = drift_share(values, window) if window >= 20 else 0.0
    if share > DRIFTING:
        advice = "--highpass 1" if by_seconds else "--highpass HZ" + ("" if rate else " and --rate")
        warn(
            f"Slow drift makes up {share:.0%} of a typical channel's variance, and over "
            f"{DRIFTING:.0%} tends to spoil the fit. Unless it is the signal, add {advice}."
        )


class RecordingInput(Input):
    def __init__(self, recording: Recording, options: FitOptions, encoding: bool = False) -> None:
        """For `encoding`, one channel is enough, and there may be more channels than rows."""
        recording, self.groups = with_groups(recording, options.groups)
        recording, self.u, origin = with_auxiliary(recording, options)
        self.recording = recording
        self.options = options
        signals = recording.having("signal")
        if not (encoding and signals):
            check_size(recording, 1 if encoding else 2, options.audit != "none")
        self.observed = observed_in(recording, signals)
        self.names = channel_names(recording)
        warn_of_projectors(recording.native, self.observed)
        self.settings = describe_input(recording)
        if origin:
            self.settings["Auxiliary"] = origin
        self.facts = {
            "files": recording.paths,
            "rows": len(self.observed.usable_values() if encoding else recording.data),
            "rate": recording.rate,
            "rate_source": recording.rate_source or None,
            "channels": self.names if encoding else signal_names(recording),
            "left_out": left_out(recording),
            "auxiliary": origin,
            "notes": recording.notes,
        }

    def data(self, linear: bool) -> Observed:
        if not linear:
            return self.observed.compact()
        options = self.options
        recording = self.recording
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
        return component_count(asked, self._white, list(map(repr, signal_names(self.recording))))

    def display(self, model: Model, data: Observed, verdicts: list[str] | None) -> Display | None:
        if isinstance(model, Decoding):
            return None
        recording = self.recording
        references = {}
        seen = sources_of(model, data, working_type(data.values.shape, data.values.dtype), "F")
        for k in recording.having("EOG", "ECG"):
            lead = replace(self.observed, values=np.nan_to_num(recording.data[:, [k]]))
            channel = prepared(recording, lead, self.options.highpass).values
            each = [cross_correlation(channel, source[:, None]).item() for source in seen.T]
            references[recording.names[k]] = np.array(each)
        scale = np.where(model.scale_ > 0, model.scale_, np.inf)
        remarks = Remarks(self.facts["channels"], model.patterns_ / scale[:, None])
        labels = None
        if recording.kind == "eeg" and hasattr(model, "mixing_"):
            with suppress(InputError):  # too short or too slow to be EEG
                labels = labels_in(model, recording, recording.having("signal"))
                remarks.add_labels(labels)
                self.settings["Labels"] = labels.method
        if recording.kind != "audio":
            remarks.add_rhythms(seen, recording.rate)
        seen = at_all_rows(recording, seen)
        info = None if self.options.no_report else head_info(recording)
        scene = Scene(seen, model.patterns_, self.names, recording.rate, info, verdicts)
        first = np.argmax(model.scale_ > _AUDIBLE * model.scale_.max())
        audible = recording.kind == "audio"
        shares = model.explained_variance_ratio_
        mixture = self.observed.values[:, first] if audible else None
        return Display(scene, shares, remarks, references, audible, mixture, labels)

    def finish(self, model: Model) -> None:
        """Centred on the original, removing a component leaves every channel's offset alone."""
        model.centre_on(self._white.mean, self._white.rank)
        if len(self.recording.runs) > 1 and self.options.highpass is None:
            self.settings["Runs"] = "each was centred on its own mean for the fit"

    def write(self, model: Model, folder: Path) -> None:
        sources = sources_of(
            model, self.observed, order="F" if self.recording.kind == "audio" else "C"
        )
        write_sources(folder, self.recording, sources)


def _column(recording: Recording, k: int, option: str) -> Array:
    # --labels gives its column the role of text even where it holds numbers.
    if recording.roles[k] != "text" or k not in recording.text:
        if k in recording.text and np.isnan(recording.data[:, k]).all():
            raise InputError(
                f"{option} names {recording.names[k]!r}, which holds dates or nothing. Give labels "
                "or numbers, or cut time into stretches with --segments."
            )
        return recording.values([k])[:, 0]
    cells = recording.text[k]
    blank = np.array([not cell.strip() or cell.casefold() == "nan" for cell in cells])
    blank &= usable_mask(recording)
    if blank.any():
        where = recording.place(int(blank.argmax()))
        raise InputError(f"{recording.names[k]!r} has no label at {where}. Give every row one.")
    return cells


def _set_aside(recording: Recording, wanted: str, option: str) -> tuple[Recording, pd.DataFrame]:
    """The recording without an option's columns among its signals, and those columns."""
    chosen = column_positions(recording, wanted, option)
    table = pd.DataFrame({recording.names[k]: _column(recording, k, option) for k in chosen})
    others = [k for k in recording.having("signal") if k not in chosen]
    return with_signals(recording, others), table


def with_groups(recording: Recording, name: str | None) -> tuple[Recording, Array | None]:
    """The recording without the column of --groups among its signals, and each usable row's."""
    if name is None:
        return recording, None
    if name not in recording.names and Path(name).is_file():
        groups = np.array(read_labels(name, len(recording.data), option="--groups"))
    else:
        recording, table = _set_aside(recording, name, "--groups")
        groups = table.groupby(list(table)).ngroup().to_numpy()
    return recording, groups[usable_mask(recording)]


def with_auxiliary(
    recording: Recording, options: FitOptions
) -> tuple[Recording, pd.DataFrame | None, str | None]:
    """The recording without the auxiliary columns, the usable rows' variable, and its origin."""
    usable = usable_mask(recording)
    rows = int(usable.sum())
    runs = len(recording.runs)
    if options.auxiliary is not None:
        recording, table = _set_aside(recording, options.auxiliary, "--auxiliary")
        return recording, table[usable].reset_index(drop=True), listing(table)
    count = options.segments
    if count is not None:
        if count * _ROWS_A_SEGMENT > rows:
            raise InputError(
                f"--segments is {count:,}, and {rows:,} rows make at most "
                f"{rows // _ROWS_A_SEGMENT:,} of {_ROWS_A_SEGMENT} rows each. Ask for fewer."
            )
        labels = pd.DataFrame({"segment": np.arange(rows) * count // rows}, dtype="category")
        return recording, labels, f"{count} equal segments"
    # Fewer runs than this cannot identify nonlinear mixing, so they are not worth trying unasked.
    enough = runs > (options.components or len(recording.having("signal")))
    is_needed = options.method in ("auxiliary", "causal")
    if runs > 1 and (is_needed or (options.method == "auto" and enough)):
        run = np.searchsorted(recording.runs, np.flatnonzero(usable), "right")
        labels = pd.DataFrame({"run": run - 1}, dtype="category")
        return recording, labels, f"which of the {runs} files a row came from"
    if is_needed:
        raise InputError(
            f"--method {options.method} needs an auxiliary variable: --auxiliary COLUMN, "
            "--segments N, or several files with --as runs."
        )
    return recording, None, None


def _smoothness(recording: Recording) -> float:
    head = standardise(np.nan_to_num(recording.data[:5000, recording.having("signal")[:256]]))
    return float(np.median((head[1:] * head[:-1]).mean(axis=0))) if head[1:].size else 1.0


def why_unordered(recording: Recording, options: FitOptions) -> str | None:
    """The reason to take the rows for unordered, or None if they are in order of time."""
    if recording.kind in ("audio", "eeg"):
        if options.ordered is False:
            raise InputError(f"--unordered is for tables and arrays, not {recording.kind} data.")
        return None
    if options.ordered is not None:
        return None if options.ordered else "as --unordered says"
    timed = recording.rate or in_time_order(recording) or options.highpass or options.segments
    if timed or options.method not in ("auto", "linear"):
        return None
    if options.labels is not None or (
        row_labels(recording) and _smoothness(recording) < _SMOOTH_WITH_LABELS
    ):
        return "since the rows have labels"
    wide = len(recording.having("signal")) >= _WIDE or ending(recording.paths[0]) == ".safetensors"
    if wide and _smoothness(recording) < _SMOOTH_WITHOUT:
        spikes = are_counts_in_time(recording.data[:10_000, recording.having("signal")])
        return None if spikes else "since neighbours are unalike"
    return None


def _are_embeddings(recording: Recording, options: FitOptions) -> bool:
    """Embeddings get the audit of their axes alone, and `auto` tries no other model on them.

    A plain array could as well be a wide mixture, whose user expects the whole audit.
    """
    width = len(recording.having("signal"))
    told = options.labels is not None or options.ordered is False
    if told or ending(recording.paths[0]) in (".safetensors", ".parquet"):
        return width > _MOST_AUDITED
    return width >= _WIDE and row_labels(recording) is not None


class RowsInput(RecordingInput):
    """Rows in no order of time, such as embeddings."""

    def __init__(self, recording: Recording, options: FitOptions, why: str) -> None:
        self.audited = options.audit == "full" or not _are_embeddings(recording, options)
        self.refitted = options.audit != "none"
        super().__init__(recording, options if self.audited else replace(options, audit="none"))
        named = row_names(self.recording)
        self.labels = named[1] if named else None
        del self.settings["Rate"]
        overruled = "; --ordered overrules that" if options.ordered is None else ""
        self.settings["Order"] = f"none in time, {why}{overruled}"
        self.settings["Row labels"] = named[0] if named else "none; give --labels"
        self.facts["ordered"] = False

        # Shuffled, a sorted vocabulary does not pass for structure in time. Rows that were
        # neighbours may still share a document, so the audit keeps them in one half.
        rows = len(recording.data)
        self._groups_as_read = self.groups
        self._order = None
        if self.audited and self.u is None:
            self._order = default_rng(options.seed).permutation(rows)
            blocks = np.arange(rows) * _BLOCKS // rows
            self.groups = (blocks if self.groups is None else self.groups)[self._order]

    def data(self, linear: bool) -> Observed:
        data = prepared(self.recording, self.observed, None) if linear else self.observed
        return data if self._order is None else Observed(data.values[self._order], data.names)

    def axes(self, model: Model, audit: Audit | None) -> Axes:
        return audit_axes(
            model,
            self.observed,
            labels=self.labels,
            groups=self._groups_as_read,
            audit=audit,
            refit=self.refitted,
            random_state=self.options.seed,
        )


def recording_input(recording: Recording, options: FitOptions, method: Method) -> RecordingInput:
    if method.takes == "images":
        return RecordingInput(recording, options, encoding=True)
    why = why_unordered(recording, options)
    return RowsInput(recording, options, why) if why else RecordingInput(recording, options)

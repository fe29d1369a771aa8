"""Rows in no order of time, such as embeddings, as the input of `headwater separate`."""

from dataclasses import replace
from typing import Any

import numpy as np

from headwater.cli.separate.options import FitOptions
from headwater.cli.separate.recordings import RecordingInput, prepared
from headwater.core.arrays import standardise
from headwater.core.errors import InputError
from headwater.core.validation import Observed
from headwater.io.columns import in_time_order
from headwater.io.labels import row_labels, row_names
from headwater.io.reading import ending
from headwater.io.recording import Recording
from headwater.separate.contract import sources_of
from headwater.trust import Audit, Axes, axes_of, recurrence, sign_by_skew

_WIDE, _MOST_AUDITED = 100, 31  # columns
# The correlation of neighbouring rows from which they are taken for a recording after all.
_SMOOTH_WITH_LABELS, _SMOOTH_WITHOUT = 0.8, 0.3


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
    if options.labels is not None:
        return "since the rows have labels"
    if row_labels(recording) and _smoothness(recording) < _SMOOTH_WITH_LABELS:
        return "since the rows have labels"
    wide = len(recording.having("signal")) >= _WIDE or ending(recording.paths[0]) == ".safetensors"
    return (
        "since neighbours are unalike"
        if wide and _smoothness(recording) < _SMOOTH_WITHOUT
        else None
    )


def _are_embeddings(recording: Recording, options: FitOptions) -> bool:
    """Those are never independent, so the audit would only say that, and slowly.

    A plain array could as well be a wide mixture, whose user expects verdicts.
    """
    width = len(recording.having("signal"))
    told = options.labels is not None or options.ordered is False
    if told or ending(recording.paths[0]) in (".safetensors", ".parquet"):
        return width > _MOST_AUDITED
    return width >= _WIDE and row_labels(recording) is not None


class RowsInput(RecordingInput):
    def __init__(self, recording: Recording, options: FitOptions, why: str) -> None:
        self.audited = options.audit == "full" or not _are_embeddings(recording, options)
        self.refitted = options.audit != "none"
        super().__init__(recording, options if self.audited else replace(options, audit="none"))
        named = row_names(recording)
        self.labels = named[1] if named else None
        del self.settings["Rate"]
        self.settings["Order"] = f"none in time, {why}" + "; --ordered overrules that" * (
            options.ordered is None
        )
        self.settings["Row labels"] = named[0] if named else "none; give --labels"
        self.facts["ordered"] = False

    def data(self, linear: bool) -> Observed:
        """Shuffled, so that a sorted vocabulary does not pass for structure in time."""
        data = prepared(self.recording, self.observed, None) if linear else self.observed
        if self.u is not None or not self.audited:
            return data
        order = np.random.default_rng(self.options.seed).permutation(len(data.values))
        return Observed(data.values[order], data.names)

    def display(self, model: Any, data: Observed, verdicts: list[str] | None) -> None:
        return None

    def axes(self, model: Any, audit: Audit | None) -> Axes:
        """A linear model's are first turned so that their long tails point up."""
        rng, scores = np.random.default_rng(self.options.seed), audit.stability if audit else None
        if linear := hasattr(model, "mixing_"):
            sign_by_skew(model, sources_of(model, self.observed))
        sources = sources_of(model, self.observed)
        if linear and self.refitted:
            scores = recurrence(sources, rng)
        return axes_of(model, sources, self.labels, scores, rng)

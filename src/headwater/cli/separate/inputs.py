"""What `headwater separate` needs of any input, and the words for it and for its sources."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from headwater.core.arrays import Array, Arrays
from headwater.core.errors import counted, listing
from headwater.core.result import Plain, Section, Settings
from headwater.core.stats.filtering import beats
from headwater.core.validation import Data
from headwater.eeg import ARTEFACTS, SURE, Labels
from headwater.io.recording import Recording
from headwater.plot.scene import Scene
from headwater.trust import Audit, Axes


def signal_names(recording: Recording) -> list[str]:
    return [recording.names[k] for k in recording.having("signal")]


def left_out(recording: Recording) -> dict[str, str]:
    """The columns that are not fitted, each with the reason."""
    pairs = zip(recording.names, recording.roles, strict=True)
    return {name: role for name, role in pairs if role != "signal"}


def describe_input(recording: Recording) -> Settings:
    rows = len(recording.data)
    rate = recording.rate
    names = signal_names(recording)
    lines = {
        "Input": listing(path.name for path in recording.paths),
        "Rows": f"{rows:,}" + (f" ({rows / rate:,.1f} s)" if rate else ""),
        "Rate": f"{rate:g} Hz, from {recording.rate_source}" if rate else "unknown; give --rate",
        "Channels": f"{len(names)}: {listing(names, 10)}",
    }
    aside = left_out(recording)
    if aside:
        lines["Left out"] = ", ".join(f"{name} ({role})" for name, role in aside.items())
    if recording.usable is not None:
        lines["Rows"] += f"; {np.count_nonzero(~recording.usable):,} are marked BAD and not fitted"
    if recording.notes:
        lines["Notes"] = " ".join(recording.notes)
    return lines


class Remarks:
    """Sentences for each component, and those few that belong in the summary."""

    def __init__(self, channels: list[str], patterns: Array) -> None:
        """`patterns` is (channels, components), in each channel's standard deviations."""
        self.strongest = [channels[k] for k in np.abs(patterns).argmax(axis=0)]
        self.each = [[f"It shows most in {name}."] for name in self.strongest]
        self.highlights: list[str] = []

    def add_labels(self, labels: Labels) -> None:
        for item in labels:
            k = item.component
            text = f"{item.label} (probability {item.probability:.2f})"
            self.each[k].append(f"Its label is {text}. {item.evidence}")
            if item.label in ARTEFACTS and item.probability >= SURE:
                self.highlights.append(
                    f"Component {k}, which shows most in {self.strongest[k]}, is labelled {text}."
                )

    def add_rhythms(self, sources: Array, rate: float | None) -> None:
        alike = defaultdict(list)
        for k, source in enumerate(sources.T):
            peaks = beats(source)
            if peaks is not None:
                text = counted(len(peaks), "regular peak")
                if rate:
                    text += f", about {60 * rate / np.diff(peaks).mean():.0f} a minute"
                self.each[k].append(f"It has {text}.")
                alike[text].append(k)
        for text, members in alike.items():
            subject = "Components {} have" if len(members) > 1 else "Component {} has"
            self.highlights.append(f"{subject.format(listing(members))} {text}.")


# Any of the registry's estimators. Each kind of input knows which attributes its own models have.
Model = Any


@dataclass(frozen=True)
class Display:
    """What the report shows of a model's sources."""

    scene: Scene
    variance_shares: Array
    remarks: Remarks
    references: Arrays = field(default_factory=dict)  # correlations with EOG and ECG
    audible: bool = False
    mixture: Array | None = None  # what one microphone heard
    labels: Labels | None = None


class Input(ABC):
    settings: Settings  # what was read, in words
    facts: Plain  # and for JSON
    names: list[str]  # of the channels, or of the views
    u: pd.DataFrame | None = None  # the auxiliary variable
    groups: Array | None = None  # for each row of `data`, the group that the audit keeps whole
    audited = True  # False if only its axes are judged
    only_method: str | None = None  # "linear" or "nonlinear", if views of this kind allow no other

    @abstractmethod
    def data(self, linear: bool) -> Data:
        """What a model learns from. For a linear one, that is filtered or has each run centred."""

    def components(self, asked: int | None) -> int | None:
        """How many to ask a linear model for."""
        return asked

    def display(self, model: Model, data: Data, verdicts: list[str] | None) -> Display | None:
        return None

    def axes(self, model: Model, audit: Audit | None) -> Axes | None:
        """For rows in no order, what is reported in place of the display."""
        return None

    def sections(self, model: Model) -> list[Section]:
        """Whatever else the report should show for this kind of input."""
        return []

    def finish(self, model: Model) -> None:  # noqa: B027
        """Make a linear model that was fitted on filtered data fit the data as they were read."""

    def write_result(self, path: Path, result: Array) -> None:
        """For `apply`: sources or cleaned samples of views that are not recordings."""
        raise NotImplementedError

    @abstractmethod
    def write(self, model: Model, folder: Path) -> None:
        """Write the sources."""

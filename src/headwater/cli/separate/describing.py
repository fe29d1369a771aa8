"""Put into words what was read, and what stands out in the sources."""

from collections import defaultdict

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import counted, listing
from headwater.eeg import ARTEFACTS, SURE, Labels
from headwater.io.recording import Recording
from headwater.trust.rhythm import beats


def signal_names(recording: Recording) -> list[str]:
    return [recording.names[k] for k in recording.having("signal")]


def left_out(recording: Recording) -> dict[str, str]:
    """The columns that are not fitted, each with the reason."""
    pairs = zip(recording.names, recording.roles, strict=True)
    return {name: role for name, role in pairs if role != "signal"}


def describe_input(recording: Recording) -> dict[str, str]:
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

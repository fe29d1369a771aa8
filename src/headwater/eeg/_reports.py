"""The results of cleaning: one for each recording, and one for a study."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import signal

from headwater.core.arrays import Array
from headwater.core.errors import counted, listing
from headwater.core.result import Hyperlink, LimitCheck, Plain, Result, Section, plain
from headwater.eeg._evidence import Stretches
from headwater.eeg._labels import ARTEFACTS, UNTOLD, Label
from headwater.eeg._removal import Artefacts
from headwater.separate import AdaptiveICA
from headwater.trust import purity_text

if TYPE_CHECKING:
    from headwater.core.eeg import Recorded

Record = Plain  # of one recording, as its JSON file holds it

EDITED = "The table was edited."  # the reason for a decision that the user made

_DOUBTFUL = 0.5  # a kept component is shown if it is this likely to be an artefact
_MOST_DOUBTFUL = 8
_OUTLYING = 3.5  # robust standard deviations from the study's median (Iglewicz and Hoaglin, 1993)
# For each measure, the least difference from the study's median that can make an outlier.
_LEAST_DIFFERENCE = {
    "bad channels": 2.0,
    "bad time": 0.05,
    "components removed": 3.0,
    "variance removed": 0.15,
    "alpha left": 0.1,
}
_STATUS_WORDS = {
    "cleaned": "cleaned",
    "applied": "written again",
    "skipped": "up to date",
    "earlier": "from earlier runs, with their own options",
    "failed": "failed",
}


@dataclass(frozen=True)
class Component(Label):
    """A component's label, its audit, and what was done with it."""

    status: str  # "bad" if some of it is removed, and otherwise "good"
    part: str  # which, as in "blinks, slow waves" or "all"
    status_description: str
    verdict: str
    stability: float
    purity: float
    purity_lower: float
    variance: float  # its share of the channels'

    @property
    def title(self) -> str:
        return f"{self.component}: {self.label} {self.probability:.2f}"

    @property
    def artefact_probability(self) -> float:
        return max(self.probabilities[kind] for kind in ARTEFACTS)


@dataclass(frozen=True)
class Change:
    """What the figures show: a session's high-passed sources, of which `time` picks one run."""

    sources: Artefacts
    pair: Array  # (2, rows, components): before cleaning, and after
    time: Stretches

    def events(self, component: Component) -> tuple[str, Array]:
        """What a component's average is locked to, and the rows of those events."""
        usable = self.time.usable
        for part, events in (("blinks", self.sources.blinks), ("heartbeats", self.sources.beats)):
            if events and part in component.part:
                return part, events.rows[usable[events.rows]]
        size = self.time.scores(self.sources.highpassed[:, component.component], 0, np.inf) * usable
        tall = np.quantile(size[usable], 0.99)
        return "largest peaks", signal.find_peaks(size, tall, None, self.time.rate)[0]


def _removed(components: Sequence[Mapping[str, Any]]) -> str:
    """As in "0 (eye 0.99: blinks) and 7 (brain 0.85: heartbeats)", with any edits."""
    named = listing(
        "{component} ({label} {probability:.2f}: {part})".format_map(each)
        for each in components
        if each["part"]
    )
    edits = listing(
        f"{'removed' if each['part'] else 'kept'} {each['component']}"
        for each in components
        if each["status_description"] == EDITED
    )
    return (named or "none") + (edits and f" (your edits {edits})")


def _bad_time(spans: Sequence[Sequence[float]], seconds: float) -> float:
    return sum(stop - start for start, stop in spans) / seconds


@dataclass(frozen=True, eq=False)
class Decomposition:
    """What the recordings of a session share."""

    model: AdaptiveICA
    components: Sequence[Component] = field(repr=False)
    bad_channels: dict[str, str]
    groups: list[list[int]]  # of components that recur only together
    labelled_by: str

    @property
    def edited(self) -> bool:
        """Whether a user has overruled some decision."""
        return any(each.status_description == EDITED for each in self.components)


@dataclass(frozen=True, eq=False, kw_only=True)
class Cleaning(Decomposition, Result):
    """The result of `hw.clean`. Print it for a summary; in a notebook it shows its figures.

    Attributes
    ----------
    cleaned : mne.io.Raw or mne.Epochs
    passed : bool
        False if a check failed. Do not use the data then without reading the report.
    checks : tuple of LimitCheck
        What is left of the blinks and heartbeats, and how much alpha was lost between them.
    components : tuple
        Each has a label's fields, the audit's `verdict`, `stability`, `purity` and `purity_lower`,
        its `status`, and the `part` of it that was removed.
    removed : list of int
        The components of which some part was removed.
    model : AdaptiveICA
    channels : list of str
        The brain channels, bad or not. All others are as they came.
    bad_channels : dict
        Each with the reason. Those in `interpolated` were replaced.
    bad_spans : list
        The start and stop in seconds of what was too wild to fit. It was cleaned all the same.
    variance_removed, alpha_change : float
        Shares of the variance above 1 Hz, and of the alpha power in a typical posterior channel.
    """

    cleaned: "Recorded" = field(repr=False)
    checks: tuple[LimitCheck, ...]
    channels: list[str]
    interpolated: list[str]
    bad_spans: list[list[float]]
    seconds: float
    variance_removed: float
    alpha_change: float
    _change: Change = field(repr=False)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def removed(self) -> list[int]:
        return [each.component for each in self.components if each.part]

    @property
    def failure(self) -> str:
        """Which checks failed, and what to do; empty if it passed."""
        if self.passed:
            return ""
        failed = (
            f"{c.name} is {c.value:.0%}, over {c.limit:.0%}" for c in self.checks if not c.passed
        )
        return (
            f"The cleaning failed its check: {listing(failed)}. Read its report, and then choose "
            "the components in its table."
        )

    @property
    def summary(self) -> str:
        """What was removed, and what was left out."""
        sentences = [] if self.passed else [self.failure]
        sentences.append(
            f"Of {counted(len(self.components), 'component')}, cleaning removed all or part of "
            f"{_removed(plain(self.components))}: {self.variance_removed:.0%} of the variance "
            f"above 1 Hz. Posterior alpha power changed by {self.alpha_change:+z.0%}."
        )
        if self.bad_channels:
            which = listing((f"{name} ({why})" for name, why in self.bad_channels.items()), 40)
            sentences.append(f"Bad channels were neither fitted nor cleaned: {which}.")
        if self.interpolated:
            sentences.append(f"Interpolation replaced {listing(self.interpolated, 40)}.")
        if self.bad_spans:
            which = listing(f"{start:.0f}–{stop:.0f} s" for start, stop in self.bad_spans)
            share = _bad_time(self.bad_spans, self.seconds)
            sentences.append(f"The fit left out {share:.1%} of the time: {which}.")
        return " ".join(sentences)

    def _cards(self, components: Sequence[Component]) -> list[Section]:
        from headwater.plot import eeg

        return [
            Section(
                f"Component {each.title}",
                f"Removed: {each.part or 'nothing'}. {each.status_description} {each.evidence}",
                draw=partial(eeg.component, self._change, each),
                verdict=each.verdict,
                anchor=f"component-{each.component}",
            )
            for each in components
        ]

    def sections(self) -> Sequence[Section]:
        from headwater.plot import eeg

        removed = [each for each in self.components if each.part]
        kept = [each for each in self.components if not each.part]
        doubtful = [each for each in kept if each.artefact_probability >= _DOUBTFUL]
        heading = ("component", "label", "probability", "removed", "variance", "verdict", "purity")
        rows = [
            (
                str(each.component),
                each.label,
                f"{each.probability:.2f}",
                each.part,
                f"{each.variance:.1%}",
                each.verdict,
                purity_text(each.purity, each.purity_lower),
                f"{each.status_description} {each.evidence}",
            )
            for each in removed + kept
        ]
        sections = [
            Section("", self.labelled_by, [heading, *(row[:-1] for row in rows[: len(removed)])]),
            Section(
                "Channels",
                "High-passed, with red before and black after. Only the artefacts should differ.",
                draw=partial(eeg.channels, self._change),
                html_only=True,
            ),
            Section(
                "Removed",
                "Red is with the component, and black is without the part that was removed.",
                cards=self._cards(removed),
                html_only=True,
            ),
            Section(
                "Doubtful",
                "These may be artefacts, and were kept. Black is what removing each would leave.",
                cards=self._cards(doubtful[:_MOST_DOUBTFUL]),  # they are in order of variance
                html_only=True,
            ),
            Section(
                "All components",
                "To overrule a decision of headwater clean, edit the status in the components "
                "table beside this report, and run the same command again.",
                [(*heading, "why"), *rows],
                partial(eeg.maps, self._change, self.components),
                html_only=True,
            ),
        ]
        return [each for each in sections if each.cards or each.table or each.draw]

    def to_dict(self) -> Record:
        """All but the data and the model, ready for JSON.

        Returns
        -------
        dict
        """
        names = *vars(self), "summary", "removed", "edited", "passed", "failure"
        too_large = "cleaned", "model", "_change"
        record = {name: plain(getattr(self, name)) for name in names if name not in too_large}
        return record | {"method": f"adaptive ICA; {self.model.describe()}"}


def flagged(records: Sequence[Record]) -> list[Record]:
    """The records with `flags` for what is unlike the others, and those with most first."""
    measures = [
        (
            len(each["bad_channels"]),
            _bad_time(each["bad_spans"], each["seconds"]),
            len(each["removed"]),
            each["variance_removed"],
            each["alpha_change"],
        )
        for each in records
    ]
    values = pd.DataFrame(measures, columns=list(_LEAST_DIFFERENCE), dtype=float)
    off = (values - values.median()).fillna(0)
    scores = off / (_OUTLYING * 1.48 * off.abs().median()).clip(pd.Series(_LEAST_DIFFERENCE))
    marked = []
    for record, (_, row) in zip(records, scores.iterrows(), strict=True):
        flags = [f"{'more' if x > 0 else 'less'} {name}" for name, x in row.items() if abs(x) >= 1]
        if not record["removed"]:
            flags.append("nothing removed")
        if UNTOLD in "".join(record["warnings"]):
            flags.append("kept in doubt")
        marked.append(record | {"flags": flags})
    return sorted(marked, key=lambda record: -len(record["flags"]))


@dataclass(frozen=True)
class CleanedStudy(Result):
    """Several recordings' records, each with a `name` and a `status`."""

    records: Sequence[Record]
    options: Mapping[str, object]

    @property
    def failed(self) -> list[Record]:
        return [each for each in self.records if each["status"] == "failed"]

    def _ordered(self) -> list[Record]:
        return self.failed + flagged([each for each in self.records if each["status"] != "failed"])

    @property
    def summary(self) -> str:
        counts = Counter(each["status"] for each in self.records)
        done = listing(
            f"{counts[key]} {word}" for key, word in _STATUS_WORDS.items() if counts[key]
        )
        return f"Of {counted(len(self.records), 'recording')}: {done}."

    def _rows(self) -> Iterator[Sequence[str]]:
        for each in self._ordered():
            name = Hyperlink(each["name"], each["report"]) if "report" in each else each["name"]
            if "components" not in each:
                yield name, "", "", "", "", "", "failed"
                continue
            notes = list(each.get("flags", ["failed"]))
            if each["warnings"]:
                notes.append(counted(len(each["warnings"]), "warning"))
            yield (
                name,
                f"{each['seconds'] / 60:.1f}",
                str(len(each["bad_channels"])),
                f"{_bad_time(each['bad_spans'], each['seconds']):.1%}",
                f"{each['variance_removed']:.0%}",
                "" if each["alpha_change"] is None else f"{each['alpha_change']:+z.0%}",
                ", ".join(notes),
            )

    def sections(self) -> Sequence[Section]:
        heading = "recording", "minutes", "bad channels", "bad time", "removed", "alpha", "look at"
        text = (
            "Removed is a share of the variance, and alpha the change in its posterior power. "
            "Failures come first, and then those that differ from the study's median."
        )
        removed: dict[str, list[str]] = {}
        for each in self.records:
            if "components" in each:
                point = f"{each['name']}: {_removed(each['components'])}"
                removed.setdefault(each["labelled_by"], []).append(point)
        return [
            Section("Recordings", text, [heading, *self._rows()]),
            *(Section("Removed", method, points=points) for method, points in removed.items()),
        ]

    def to_dict(self) -> Record:
        return {
            "summary": self.summary,
            "options": plain(self.options),
            "subjects": self._ordered(),
        }

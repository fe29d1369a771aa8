"""The reports of `headwater clean`: one for each recording, and one for the study."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from headwater.core.errors import counted, listing
from headwater.plot.eeg import Change
from headwater.report.findings import Findings, Link, Section, findings_report

Record = dict[str, Any]  # of one recording, as its JSON file holds it
# Each with the least difference from the study's median that can make an outlier.
_MEASURES = {
    "bad channels": 2.0,
    "bad time": 0.05,
    "components removed": 3.0,
    "variance removed": 0.15,
}
_DEVIATIONS = 3.5


def _removed(record: Record) -> str:
    labels = Counter(record["components"][k]["label"] for k in record["removed"])
    return listing(f"{count} {label}" for label, count in labels.items()) or "nothing"


def _bad_time(record: Record) -> float:
    return float(sum(stop - start for start, stop in record["bad_spans"]) / record["seconds"])


def subject_report(record: Record, change: Change, settings: Mapping[str, str]) -> str:
    components, removed = record["components"], record["removed"]
    summary = f"Of {counted(len(components), 'component')}, none was removed."
    if removed:
        summary = (
            f"Of {counted(len(components), 'component')}, cleaning removed {len(removed)} "
            f"({_removed(record)}), and with that {change.share:.0%} of the variance above 1 Hz."
        )
    if bad := record["bad_channels"]:
        which = listing((f"{name} ({reason})" for name, reason in bad.items()), 40)
        summary += f" Bad channels were neither fitted nor cleaned: {which}."
    if spans := record["bad_spans"]:
        which = listing(f"{start:.0f}–{stop:.0f} s" for start, stop in spans)
        summary += f" The fit left out {_bad_time(record):.1%} of the time: {which}."
    titles = [f"{c['component']}: {c['label']} {c['probability']:.2f}" for c in components]
    table = [
        ("component", "label", "probability", "variance", "stability", "verdict", "action", "why")
    ]
    table += [
        (
            str(c["component"]),
            c["label"],
            f"{c['probability']:.2f}",
            f"{c['variance']:.1%}",
            f"{c['stability']:.2f}",
            c["verdict"],
            "removed" if c["component"] in removed else "kept",
            f"{c['status_description']} {c['evidence']}",
        )
        for c in sorted(components, key=lambda c: c["component"] not in removed)
    ]
    sections = [
        Section(
            "Maps",
            "Removed components are in bold red.",
            draw=partial(change.draw_maps, titles, removed),
        ),
        Section("Traces", "High-passed, where most was removed.", draw=change.draw_traces),
        Section("Spectra", "Only what was removed should differ.", draw=change.draw_spectra),
        Section(
            "Components",
            "To change what is removed, edit the status in the components table beside this "
            "report, and run the same command again.",
            table,
            range(2, 5),
        ),
    ]
    settings = {**settings, "Method": record["method"], "Labels": record["labelled_by"]}
    title = f"Cleaning of {record['name']}"
    return findings_report(
        Findings(title, summary, settings, sections, {}, record["warnings"]), "mne"
    )


def _flag_outliers(records: list[Record]) -> list[float]:
    """Give each record its `flags`, and return how far each is from the rest."""
    values = np.array(
        [
            (len(r["bad_channels"]), _bad_time(r), len(r["removed"]), r["variance_removed"])
            for r in records
        ]
    )
    off = values - np.median(values, axis=0)
    scores = off / np.maximum(
        _DEVIATIONS * 1.48 * np.median(np.abs(off), axis=0), [*_MEASURES.values()]
    )
    for record, own in zip(records, scores, strict=True):
        pairs = zip(_MEASURES, own, strict=True)
        record["flags"] = [
            f"{'more' if s > 0 else 'less'} {name}" for name, s in pairs if abs(s) >= 1
        ]
        record["flags"] += ["nothing removed"] * (not record["removed"])
    return [abs(own).max() + len(r["flags"]) for own, r in zip(scores, records, strict=True)]


def study_findings(records: list[Record], settings: Mapping[str, str], options: Record) -> Findings:
    failed = [record for record in records if record["status"] == "failed"]
    done = [record for record in records if record["status"] != "failed"]
    if done:
        done = [done[k] for k in np.argsort(-np.array(_flag_outliers(done)), kind="stable")]
    counts = Counter(record["status"] for record in records)
    words = {
        "cleaned": "cleaned",
        "applied": "written again",
        "skipped": "up to date",
        "earlier": "from earlier runs, with their own options",
        "failed": "failed",
    }
    summary = f"Of {counted(len(records), 'recording')}: "
    summary += (
        listing(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
        + "."
    )
    table = [
        ("recording", "minutes", *list(_MEASURES)[:2], "variance removed", "removed", "look at")
    ]
    table += [(r["name"], *("",) * 5, "failed") for r in failed]
    table += [
        (
            Link(r["name"], r["report"]),
            f"{r['seconds'] / 60:.1f}",
            str(len(r["bad_channels"])),
            f"{_bad_time(r):.1%}",
            f"{r['variance_removed']:.0%}",
            _removed(r),
            ", ".join(r["flags"] + [counted(len(r["warnings"]), "warning")] * bool(r["warnings"])),
        )
        for r in done
    ]
    text = "Failures come first, and then those that differ most from the study's median."
    return Findings(
        "Cleaning of a study",
        summary,
        settings,
        [Section("Recordings", text, table, range(1, 5))],
        {"options": options, "subjects": failed + done},
        [f"{r['name']} failed. {r['error']}" for r in failed],
    )

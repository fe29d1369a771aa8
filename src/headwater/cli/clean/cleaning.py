"""Clean one recording, or do what is left of that."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from headwater.cli.clean import bids
from headwater.cli.clean.options import CleanOptions
from headwater.cli.clean.preparing import Prepared, prepare
from headwater.cli.clean.reports import Record, subject_report
from headwater.cli.clean.subjects import Subject
from headwater.cli.clean.table import read_removed, write_table
from headwater.cli.outputs import check_outputs
from headwater.core import eeg
from headwater.core.arrays import column_means
from headwater.core.errors import InputError, silenced
from headwater.core.stats.whitening import whiten
from headwater.core.storage.atomic import staged_folder
from headwater.core.validation import as_observed
from headwater.eeg import decide, label
from headwater.io import load, save
from headwater.io.writing import with_values, write_recording
from headwater.plot.eeg import Change
from headwater.separate import AdaptiveICA, preparation
from headwater.trust import audit

_FORMAT = 1


def _decomposed(data: Prepared, options: CleanOptions) -> tuple[Any, Record]:
    count = options.components
    if options.reference and not count:  # which costs a dimension, and that needs no warning
        count = whiten(data.learnt.usable_values()).rank
    model = AdaptiveICA(count, random_state=options.seed).fit(data.learnt)
    result = audit(model, data.learnt, n_splits=2, random_state=options.seed)
    labels, shares = label(model, data.native), model.explained_variance_ratio_
    decisions = decide(labels, result, shares, options.remove)
    model.centre_on(column_means(as_observed(data.native).usable_values()), model.rank_)
    components = [
        {
            **asdict(own),
            "status": "bad" if decision.remove else "good",
            "status_description": decision.reason,
            "verdict": finding.verdict,
            "stability": finding.stability,
            "purity": finding.purity,
            "variance": float(share),
        }
        for own, decision, finding, share in zip(
            labels, decisions, result.findings, shares, strict=True
        )
    ]
    return model, {
        "components": components,
        "groups": [list(group.members) for group in result.groups if group.stable],
        "labelled_by": labels.method,
        "method": f"adaptive ICA; {model.describe()}",
        "removed": [k for k, decision in enumerate(decisions) if decision.remove],
    }


def _as_edited(record: Record, removed: list[int]) -> Record:
    components = [
        own
        if (own["component"] in removed) == (own["status"] == "bad")
        else own
        | {
            "status": "bad" if own["component"] in removed else "good",
            "status_description": "The table was edited.",
        }
        for own in record["components"]
    ]
    return record | {"components": components, "removed": removed}


def _cleaned(data: Prepared, model: Any, removed: list[int]) -> Any:
    """The recording with every channel that was filtered or cleaned replaced."""
    recording, native, names = data.recording, data.native, data.learnt.names or []
    rows = eeg.rows_of(native, native.ch_names).copy()
    if removed:
        fitted = [native.ch_names.index(name) for name in names]
        rows[:, fitted] = preparation.without(model, as_observed(native), removed, native)
    same = [np.array_equal(a, b, True) for a, b in zip(rows.T, recording.data.T, strict=True)]
    changed = [k for k, is_same in enumerate(same) if not is_same]
    recording = with_values(recording, changed, rows[:, changed]) if changed else recording
    with recording.native.info._unlock():
        for name in ("highpass", "lowpass", "custom_ref_applied"):
            recording.native.info[name] = native.info[name]
    return recording


def _earlier(subject: Subject, given: Record, force: bool) -> Record | None:
    """The record of an earlier run that still holds."""
    try:
        record: Record = json.loads(subject.record.read_text(encoding="utf-8"))
        same = all(record[name] == own for name, own in given.items())
    except (OSError, ValueError, KeyError, TypeError):
        check_outputs(subject.cleaned.parent, subject.outputs(), [subject.source], force)
        return None
    check_outputs(subject.cleaned.parent, subject.outputs(), [subject.source], True)
    if same and not force and subject.model.exists():
        return record
    count = len(record["components"])
    by_user = (
        not force
        and subject.table.exists()
        and (record["edited"] or read_removed(subject.table, count) != record["removed"])
    )
    if by_user:
        raise InputError(
            f"Its file or the options have changed, and a new fit would lose the edits in "
            f"{subject.table}. Add --force to fit it again."
        )
    return None


def clean(subject: Subject, options: CleanOptions, force: bool) -> tuple[str, Record]:
    """What was done, which is "cleaned", "applied" or "skipped", and the subject's record."""
    import mne

    asked = json.loads(json.dumps(asdict(options)))
    given = {"format": _FORMAT, "fingerprint": subject.fingerprint(), "options": asked}
    if earlier := _earlier(subject, given, force):
        removed = earlier["removed"]
        if subject.table.exists():
            removed = read_removed(subject.table, len(earlier["components"]))
        if removed == earlier["removed"] and all(path.exists() for path in subject.outputs()):
            return "skipped", earlier
    with (
        silenced() as noted,
        mne.use_log_level("error"),
        staged_folder(subject.cleaned.parent) as stage,
    ):
        data = prepare(subject, options)
        if earlier:
            model, record = load(subject.model), _as_edited(earlier, removed)
            record["edited"] = earlier["edited"] or removed != earlier["removed"]
            noted += earlier["warnings"]
        else:
            model, record = _decomposed(data, options)
            record["edited"] = False
            save(model, stage / subject.model.name)
        recording = _cleaned(data, model, record["removed"])
        if subject.cleaned.name.lower().endswith((".fif", ".fif.gz")):
            recording.native.info["bads"] = list(data.bad)
        write_recording(stage / subject.cleaned.name, recording)
        change = Change.of(model, data.learnt, record["removed"], data.native.info)
        record |= given | {
            "name": subject.name,
            "seconds": len(recording.data) / change.rate,
            "bad_channels": data.bad,
            "bad_spans": data.spans,
            "variance_removed": change.share,
            "warnings": list(dict.fromkeys(noted)),
        }
        if not (earlier and subject.table.exists()):
            write_table(stage / subject.table.name, record["components"])
        if subject.bids_path:
            filtered = [*(data.learnt.names or []), *data.bad]
            bids.write_sidecars(subject.bids_path, stage, subject.stem, data.bad, filtered, options)
        page = subject_report(record, change, options.settings())
        (stage / subject.report.name).write_text(page, encoding="utf-8")
        (stage / subject.record.name).write_text(json.dumps(record, indent=1), encoding="utf-8")
    return "applied" if earlier else "cleaned", record

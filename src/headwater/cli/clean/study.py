"""Clean every recording side by side, and report on the whole."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import joblib

from headwater.cli.clean import bids
from headwater.cli.clean.cleaning import clean
from headwater.cli.clean.options import CleanOptions
from headwater.cli.clean.reports import Record, study_findings
from headwater.cli.clean.subjects import RECORD, REPORT, Subject, find_subjects
from headwater.cli.outputs import check_outputs, write_report
from headwater.core.errors import InputError
from headwater.core.parallel import cluster_in_use, fan_out, thread_count
from headwater.eeg import checked_kinds
from headwater.io.eeg import optional
from headwater.report.findings import Findings, findings_report

_FEWEST_FOR_PROCESSES = 4  # each takes seconds to start


@dataclass(frozen=True)
class Study:
    findings: Findings
    failed: int
    written: list[Path]


def _attempt(options: CleanOptions, force: bool, subject: Subject) -> Record:
    try:
        status, record = clean(subject, options, force)
    except Exception as error:  # whatever it is, the other recordings go on
        cause = "" if isinstance(error, InputError | OSError) else f"{type(error).__name__}: "
        return {"name": subject.name, "status": "failed", "error": f"{cause}{error}"}
    return record | {"status": status}


def _each(task: Any, subjects: list[Subject]) -> list[Record]:
    """Threads would wait for each other in MNE and Matplotlib."""
    if cluster_in_use() is not None:
        return fan_out(task, subjects, "Cleaning")
    if len(subjects) < _FEWEST_FOR_PROCESSES or thread_count() == 1:
        return [task(subject) for subject in subjects]
    with joblib.parallel_config("loky", n_jobs=min(thread_count(), len(subjects))):
        return fan_out(task, subjects, "Cleaning")


def _cleaned_before(out: Path, subjects: list[Subject]) -> Iterator[Record]:
    """The folder's other recordings, which stay in the study's report."""
    for path in sorted(set(out.rglob(f"*_{RECORD}")) - {subject.record for subject in subjects}):
        report = path.with_name(path.name.removesuffix(RECORD) + REPORT)
        with suppress(OSError, ValueError, TypeError):
            record = json.loads(path.read_text(encoding="utf-8"))
            if "variance_removed" in record and report.exists():
                yield record | {"status": "earlier", "report": report.relative_to(out).as_posix()}


def clean_study(paths: Sequence[Path], out: Path, options: CleanOptions, force: bool) -> Study:
    checked_kinds(options.remove)
    optional("mne", "headwater clean", "study")
    subjects = find_subjects(paths, out)
    sources = [subject.source for subject in subjects]
    check_outputs(out, [subject.cleaned for subject in subjects], sources, True)
    if not any(out.rglob(f"*_{RECORD}")):
        check_outputs(out, [out / REPORT], [], force)
    if subjects[0].bids_path:
        bids.describe(paths[0], out)
    records, written = _each(partial(_attempt, options, force), subjects), list[Path]()
    for subject, record in zip(subjects, records, strict=True):
        record["file"] = str(subject.source)
        if record["status"] != "failed":
            record["cleaned"] = str(subject.cleaned)
            record["report"] = subject.report.relative_to(out).as_posix()
            written += subject.outputs() * (record["status"] != "skipped")
    failed = sum(record["status"] == "failed" for record in records)
    findings = study_findings(records, options.settings(), asdict(options))
    if failed < len(records):
        whole = [*records, *_cleaned_before(out, subjects)]
        shown = study_findings([dict(own) for own in whole], options.settings(), asdict(options))
        write_report(out / REPORT, findings_report(shown, "mne"))
        written.append(out / REPORT)
    return Study(findings, failed, written)

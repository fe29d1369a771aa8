"""Clean a study's sessions side by side, doing only what is missing, and write the results."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import joblib

from headwater.cli.clean import bids, folder
from headwater.cli.clean.folder import RECORD, REPORT, Entry, digest, read_record, records_in
from headwater.cli.console import check_outputs
from headwater.core.errors import InputError, listing, silenced, warn
from headwater.core.parallel import cluster_in_use, fan_out, thread_count
from headwater.core.render import to_page
from headwater.core.result import plain
from headwater.core.storage.atomic import staged_file, staged_folder
from headwater.eeg import (
    CleanedStudy,
    Cleaning,
    CleanOptions,
    Component,
    DamagedRecordingError,
    Decomposition,
    Record,
    Run,
    Session,
    layout,
    overruled,
    prepare,
)
from headwater.io import load, save
from headwater.io.eeg import optional, with_native
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.io.recording import Recording
from headwater.io.writing import write_recording

_FEWEST_FOR_PROCESSES = 4  # sessions; each process takes seconds to start


def _montage_file(options: CleanOptions) -> list[Path]:
    path = Path(options.montage or "")
    return [path.absolute()] if path.is_file() else []


def _as_recorded(options: CleanOptions) -> Record:
    """A montage's file goes by its name, and its content is part of the context."""
    return plain(options) | {"montage": options.montage and Path(options.montage).name}


@dataclass
class _Job:
    """One recording while its session is cleaned."""

    entry: Entry
    context: str  # the digest of its sidecars and montage
    earlier: Record  # empty if there is none
    warnings: list[str] = field(default_factory=list)
    edits: dict[int, str] = field(default_factory=dict)
    outcome: Record = field(default_factory=dict)
    recording: Recording = field(init=False)
    run: Run = field(init=False)

    def is_intact(self, name: str) -> bool:
        """Whether one of the earlier outputs is there, with any digest that it was given."""
        path = self.entry.cleaned.with_name(name)
        stated = self.earlier["outputs"].get(name)
        return path.exists() and (not stated or digest([path]) == stated)

    def is_complete(self) -> bool:
        if self.earlier["format"] == 1:  # which has no digests, so the data must read whole
            try:
                shape = read_recording([self.entry.cleaned], ReadOptions()).data.shape
            except InputError:
                return False
            if shape != self.recording.data.shape:
                return False
        names = {*self.earlier["outputs"], *(path.name for path in self.entry.outputs())}
        return all(map(self.is_intact, names))

    def set_aside(self) -> None:
        """Keep a copy of cleaned data that someone has changed since."""
        for name, stated in self.earlier.get("outputs", {}).items():
            path = self.entry.cleaned.with_name(name)
            if path.exists() and path.stat().st_size and digest([path]) != stated:
                copy = shutil.copy2(path, f"{path}.changed-{digest([path])[:8]}")
                warn(f"{name} had changed since it was written, and is now {Path(copy).name}.")

    def refusal(self) -> InputError:
        return InputError(
            f"{self.entry.cleaned} holds the cleaning of {self.earlier['source'] or 'other data'}. "
            "Choose another --out, or add --force to replace it."
        )


@contextmanager
def _attempting(jobs: Sequence[_Job]) -> Iterator[None]:
    """Whatever goes wrong within is these recordings' failure, and the others go on."""
    with silenced() as said:
        try:
            yield
        except Exception as error:
            cause = "" if isinstance(error, InputError | OSError) else f"{type(error).__name__}: "
            refused = not isinstance(error, DamagedRecordingError)
            failure = {"status": "failed", "error": f"{cause}{error}", "refused": refused}
            for job in jobs:
                job.outcome = job.outcome or failure
    for job in jobs:
        job.warnings += said


def _outcome(record: Record, status: str) -> Record:
    if record["passed"]:
        return record | {"status": status}
    return record | {"status": "failed", "error": record["failure"]}


@dataclass(frozen=True)
class _Cleaner:
    options: CleanOptions
    force: bool

    def _look_back(self, job: _Job) -> None:
        """Refuse to replace what is not ours, or another data set's, and read any edits."""
        entry = job.entry
        record = job.earlier
        check_outputs(
            entry.cleaned.parent, entry.outputs(), entry.files, self.force or bool(record)
        )
        if not record or self.force:
            return
        is_same = record["content"] == entry.content or record["source"] == str(entry.source)
        if record["source"] and not is_same:
            raise job.refusal()
        job.edits = folder.table_edits(entry.table, [c["part"] for c in record["components"]])

    def _still_holds(self, jobs: Sequence[_Job]) -> bool:
        """Whether the earlier fit was of these very recordings, with these options."""
        together = sorted(job.entry.content for job in jobs)
        for job in jobs:
            record = job.earlier
            if self.force or not record or not job.is_intact(job.entry.model.name):
                return False
            if _as_recorded(CleanOptions()) | record["options"] != _as_recorded(self.options):
                return False
            if record["format"] == 1:  # its content is checked once it has been read
                return len(jobs) == 1 and job.entry.has_fingerprint(record, 1)
            stated = record["content"], record["context"], record["together"]
            if stated != (job.entry.content, job.context, together):
                return False
        return True

    def _skip_if_done(self, jobs: Sequence[_Job]) -> bool:
        done = self._still_holds(jobs) and all(job.is_complete() and not job.edits for job in jobs)
        if done:
            for job in jobs:
                job.outcome = _outcome(job.earlier, "skipped")
        return done

    def _read(self, job: _Job) -> None:
        entry = job.entry
        job.recording = read_recording([entry.source], ReadOptions())
        kind = job.recording.kind
        if kind != "eeg":
            raise InputError(f"It holds {kind} data, not EEG or MEG. Use headwater separate.")
        native = job.recording.native
        job.run = prepare(
            bids.described(native, entry.bids_path) if entry.bids_path else native, self.options
        )

    def _resumed(self, jobs: Sequence[_Job]) -> Session:
        """With the earlier fit. The last job's record is never ahead of the others'."""
        record = jobs[-1].earlier
        model = load(jobs[-1].entry.model)
        components = [Component(**each) for each in record["components"]]
        shared = (record[name] for name in ("bad_channels", "groups", "labelled_by"))
        earlier = Decomposition(model, components, *shared)
        edits = {k: part for job in jobs for k, part in job.edits.items()}
        disputed = {k for job in jobs for k, part in job.edits.items() if part != edits[k]}
        if disputed:
            raise InputError(
                f"The session's tables have different edits of component {listing(disputed)}. Its "
                "recordings are cleaned alike, so edit one table, or make them agree."
            )
        session = Session([job.run for job in jobs], self.options, overruled(earlier, edits))
        # The first format has no digest, but its model is centred on its recording's means.
        if (
            record["format"] == 1
            and (abs(session.means[0] - model.mean_) > 1e-6 * model.scale_).any()
        ):
            raise jobs[0].refusal()
        return session

    def _fitted(self, jobs: Sequence[_Job]) -> Session:
        for job in jobs:
            if self.force or not job.earlier:
                continue
            if job.edits or (job.earlier["edited"] and job.entry.table.exists()):
                raise InputError(
                    "Its files or the options have changed, and a new fit would lose the edits in "
                    f"{job.entry.table}. Add --force to fit it again."
                )
            if job.earlier["format"] == 1 and not job.entry.has_fingerprint(job.earlier):
                raise job.refusal()
        return Session([job.run for job in jobs], self.options)

    def _write(self, job: _Job, cleaning: Cleaning, together: list[str], resumed: bool) -> Record:
        entry = job.entry
        options = self.options
        with staged_folder(entry.cleaned.parent) as stage, silenced() as said:
            cleaned = with_native(job.recording, cleaning.cleaned, entry.cleaned)
            write_recording(stage / entry.cleaned.name, cleaned)
            if resumed:
                shutil.copyfile(entry.model, stage / entry.model.name)
            else:
                save(cleaning.model, stage / entry.model.name)
            outputs = {file.name: digest([file]) for file in sorted(stage.iterdir())}
            job.set_aside()
            kept = entry.table if resumed and entry.table.exists() else None
            if not kept or folder.table_edits(kept, [each.part for each in cleaning.components]):
                folder.write_table(stage / entry.table.name, cleaning.components, kept)
            if entry.bids_path:
                bids.write_sidecars(entry.bids_path, stage, entry.stem, cleaning, options)
            before = job.earlier["warnings"] if resumed else []
            record: Record = cleaning.to_dict() | {
                "format": folder.FORMAT,
                "name": entry.name,
                "source": str(entry.source),
                "content": entry.content,
                "context": job.context,
                "together": together,
                "options": _as_recorded(options),
                "outputs": outputs,
                "warnings": list(dict.fromkeys(before + job.warnings + said)),
            }
            settings = options.settings() | {"Method": record["method"]}
            if len(together) > 1:
                settings["Session"] = f"{len(together)} recordings, which share the model"
            page = to_page(cleaning, f"Cleaning of {entry.name}", settings, record["warnings"])
            (stage / entry.report.name).write_text(page, encoding="utf-8")
            (stage / entry.record.name).write_text(json.dumps(record, indent=1), encoding="utf-8")
        return record

    def _clean_alike(self, jobs: list[_Job]) -> None:
        """Recordings that share a model."""
        # An edited table is written last, so that after an interruption its edit still waits.
        jobs.sort(key=lambda job: bool(job.edits))
        with _attempting(jobs):
            resumed = self._still_holds(jobs)
            session = self._resumed(jobs) if resumed else self._fitted(jobs)
            if self._skip_if_done(jobs):
                return
            cleanings = session.cleanings()
        if jobs[0].outcome:  # they failed
            return
        together = sorted(job.entry.content for job in jobs)
        for job, cleaning in zip(jobs, cleanings, strict=True):
            with _attempting([job]):
                record = self._write(job, cleaning, together, resumed) | {"written": True}
                job.outcome = _outcome(record, "applied" if resumed else "cleaned")

    def __call__(self, entries: Sequence[Entry]) -> list[Record]:
        """What became of each recording of a session."""
        import mne

        montage = _montage_file(self.options)
        jobs = [_Job(e, digest(e.sidecars() + montage), read_record(e.record)) for e in entries]
        with _attempting(jobs):
            for job in jobs:
                self._look_back(job)
            if all(job.earlier.get("format") == folder.FORMAT for job in jobs):
                self._skip_if_done(jobs)
        alike: dict[object, list[_Job]] = {}
        with mne.use_log_level("error"):
            for job in jobs:
                if job.outcome:
                    continue
                with _attempting([job]):
                    self._read(job)
                    # A BIDS session may hold several kinds of recording.
                    alike.setdefault(job.entry.bids_path and layout(job.run), []).append(job)
            for group in alike.values():
                self._clean_alike(group)
        return [{"name": job.entry.name} | job.outcome for job in jobs]


def _sessions(entries: list[Entry], together: bool | None, force: bool) -> list[list[Entry]]:
    sessions: dict[object, list[Entry]] = {}
    for entry in entries:
        path = entry.bids_path
        record = read_record(entry.record)
        # The first format cleaned each run alone, and those fits hold until others are asked for.
        alone = together is None and not force and record.get("format") == 1
        alone = alone or together is False or not (path or together)
        session = path and (path.subject, path.session, path.suffix)
        sessions.setdefault(entry.source if alone else session, []).append(entry)
    return list(sessions.values())


def _each(cleaner: _Cleaner, sessions: list[list[Entry]]) -> list[list[Record]]:
    """Threads would wait for each other in MNE and Matplotlib."""
    if cluster_in_use() is not None:
        return fan_out(cleaner, sessions, "Cleaning")
    if len(sessions) < _FEWEST_FOR_PROCESSES or thread_count() == 1:
        return [cleaner(entries) for entries in sessions]
    with joblib.parallel_config("loky", n_jobs=min(thread_count(), len(sessions))):
        return fan_out(cleaner, sessions, "Cleaning")


def _cleaned_before(out: Path, entries: list[Entry]) -> Iterator[Record]:
    """The folder's other recordings, which stay in the study's report."""
    for path in sorted(records_in(out) - {entry.record for entry in entries}):
        record = read_record(path)
        report = path.with_name(path.name.removesuffix(RECORD) + REPORT)
        if record and report.exists():
            yield _outcome(record, "earlier") | {"report": report.relative_to(out).as_posix()}


def clean_study(
    paths: Sequence[Path], out: Path, options: CleanOptions, together: bool | None, force: bool
) -> tuple[CleanedStudy, list[Path]]:
    """What became of these recordings, and the files that were written."""
    optional("mne", "headwater clean", "study")
    root = out.absolute()  # a worker has a working folder of its own
    options = replace(options, montage=next(map(str, _montage_file(options)), options.montage))
    entries = folder.find_entries(paths, root)
    inputs = [file for entry in entries for file in entry.files]
    check_outputs(out, [entry.cleaned for entry in entries], inputs, True)
    if not records_in(out):
        check_outputs(out, [out / REPORT], [], force)
    if entries[0].bids_path:
        bids.describe(paths[0], out)
    sessions = _sessions(entries, together, force)
    entries = [entry for session in sessions for entry in session]
    records = [each for done in _each(_Cleaner(options, force), sessions) for each in done]
    written: list[Path] = []
    warned: dict[str, list[str]] = {}
    for entry, record in zip(entries, records, strict=True):
        record["file"] = str(entry.given)
        if "components" in record:
            if not entry.record.exists():
                raise InputError(f"The workers wrote to a {root} of their own. Use a shared one.")
            record["cleaned"] = str(out / entry.cleaned.relative_to(root))
            record["report"] = entry.report.relative_to(root).as_posix()
        if record.pop("written", False):
            written += [out / path.relative_to(root) for path in entry.outputs()]
            for message in record["warnings"]:
                warned.setdefault(message, []).append(entry.name)
    for message, names in warned.items():
        warn(f"{listing(names, 4)}: {message}")
    study = CleanedStudy(records, _as_recorded(options))
    if records_in(root):
        whole = replace(study, records=[*records, *_cleaned_before(root, entries)])
        failures = [f"{each['name']} failed. {each['error']}" for each in whole.failed]
        with staged_file(out / REPORT) as stage:
            page = to_page(whole, "Cleaning of a study", options.settings(), failures)
            stage.write_text(page, encoding="utf-8")
        written.append(out / REPORT)
    return study, written

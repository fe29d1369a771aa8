"""`headwater separate`: read, fit, audit, and write the sources, the model and the report."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headwater.cli.outputs import check_outputs, noting_warnings
from headwater.cli.separate.axes_report import axes_report
from headwater.cli.separate.exhibits import Exhibits, exhibits
from headwater.cli.separate.images import ImagesInput
from headwater.cli.separate.inputs import Input
from headwater.cli.separate.options import FitOptions
from headwater.cli.separate.recordings import RecordingInput
from headwater.cli.separate.report import separation_report
from headwater.cli.separate.rows import RowsInput, why_unordered
from headwater.cli.separate.viewing import views_input
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing
from headwater.core.storage.atomic import staged_folder
from headwater.core.storage.checkpoints import checkpoints, discard
from headwater.core.storage.scratch import scratch_near
from headwater.eeg import Labels
from headwater.io import save
from headwater.io.images import read_stack
from headwater.io.labels import with_labels
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.separate.registry import Method
from headwater.trust import USUAL_SECONDS, Audit, Axes, Choice, audit, check_auditable, choose

_CHECKPOINTS = ".checkpoints"
_OUTPUT = re.compile(
    r"model\.hw|report\.html"
    r"|sources(?:\.shared|\.view\d+)?(?:\.csv|\.npy|(?:-\d+)?\.fif|\.\d+\.wav)"
)


@dataclass(frozen=True)
class Separation:
    method: Method
    model: Any
    audit: Audit | None
    reasons: Sequence[str]  # for the choice of method
    facts: dict[str, Any]  # of the input, for JSON
    exhibits: Exhibits
    references: dict[str, Array]  # each EOG or ECG channel's correlation with every source
    highlights: list[str]
    settings: dict[str, str]
    warnings: list[str]
    written: list[Path]
    labels: Labels | None = None
    axes: Axes | None = None

    @property
    def summary(self) -> str:
        if self.axes is not None:
            return self.axes.summary
        if self.audit is not None:
            return self.audit.summary
        count = counted(self.model.n_components_, "component")
        return f"The model has {count}. With no audit, nothing says that they are sources."

    def to_dict(self) -> dict[str, Any]:
        mixing = getattr(self.model, "mixing_kind_", "linear")
        return {
            **self.facts,
            **self.exhibits.facts,
            "method": self.method.name,
            **({} if self.method.takes == "images" else {"mixing": mixing}),
            "choice": list(self.reasons),
            "gain": getattr(self.model, "gain_", 0.0),
            "n_components": self.model.n_components_,
            **(self.audit.to_dict() if self.audit else {"summary": self.summary, "verdicts": None}),
            "notes": [*self.facts["notes"], *(self.audit.notes if self.audit else ())],
            "reference_correlations": {name: r.tolist() for name, r in self.references.items()},
            **(self.labels.to_dict() if self.labels else {}),
            **({"axes": self.axes.to_dict()} if self.axes else {}),
            "highlights": self.highlights,
            "warnings": self.warnings,
            "written": [str(path) for path in self.written],
        }


def earlier_output(out: Path) -> list[Path]:
    return sorted(p for p in out.iterdir() if _OUTPUT.fullmatch(p.name)) if out.is_dir() else []


def _fit(given: Input, method: Method, options: FitOptions) -> tuple[Any, Any]:
    """The model, and the data that it was fitted on."""
    data = given.data(method.linear)
    count = given.components(options.components) if method.linear else options.components
    settings = {**method.settings_at(given.facts.get("rate")), **options.arguments()}
    settings |= method.given_auxiliary if given.u is not None else {}
    if method.takes == "images" and options.audit != "none":
        check_auditable(given.facts["rows"], count or 1)
    try:
        return method.estimator(count, **settings).fit(data, given.u), data
    except InputError as error:
        if method.takes != "views":
            raise
        key = listing(f"view {k} is {Path(f).name}" for k, f in enumerate(given.facts["files"]))
        raise InputError(f"{error} Here {key}.") from None


def _write(out: Path, given: Input, model: Any, page: str | None) -> list[Path]:
    """Replace any earlier output."""
    earlier = earlier_output(out)
    with staged_folder(out) as stage:
        given.write(model, stage)
        save(model, stage / "model.hw")
        if page is not None:
            (stage / "report.html").write_text(page, encoding="utf-8")
        written = sorted(out / file.name for file in stage.iterdir())
    for stale in set(earlier) - set(written):
        stale.unlink()
    return written


def separate(
    given: Input, method: Method, out: Path, options: FitOptions, noted: list[str]
) -> Separation:
    """Do the job, from `method` on. `noted` gathers the warnings as they come."""
    (model, data), seed = _fit(given, method, options), options.seed
    result, reasons = None, tuple[str, ...]()
    if options.audit != "none" and given.audited:
        splits: Any = "full" if options.audit == "full" else None
        result = audit(model, data, given.u, n_splits=splits, random_state=seed)
        if options.method == "auto":
            filtered, first = options.highpass is not None, Choice(method, model, result)
            plain = data if filtered or first.settled else given.data(linear=False)
            seconds = USUAL_SECONDS if options.time_budget is None else options.time_budget
            limits: dict[str, Any] = {"seconds": seconds, "splits": splits, "filtered": filtered}
            limits |= {"rate": given.facts.get("rate"), "asked": options.components}
            best = choose(first, data, plain, given.u, seed, **limits)
            method, model, result, reasons = best.method, best.model, best.audit, best.reasons
            data = data if method.linear else plain
            del plain
    elif options.method == "auto" and given.audited:
        reasons = ("Only the linear model was fitted, since the choice rests on the audit.",)

    axes = given.axes(model, result)
    display = given.display(model, data, result.verdicts if result else None)
    extra = exhibits(model, data, given, display, seed)
    if method.linear:
        given.finish(model)
    settings = dict(given.settings)
    if options.highpass is not None:
        settings["Filter"] = (
            f"fitted, audited and drawn after a {options.highpass:g} Hz high-pass; "
            "the sources written are of the original data"
        )
    count = counted(model.n_components_, "component")
    settings["Method"] = f"{method.title}, {count}, seed {seed}; {model.describe()}"
    settings["Audit"] = f"{result.n_splits} splits into disjoint halves" if result else "none"
    if labels := display.labels if display else None:
        settings["Labels"] = labels.method
    if axes and not result and options.audit != "none":
        settings["Audit"] = "refits on disjoint halves; --audit full also judges independence"
    references, highlights = (
        (display.references, display.remarks.highlights) if display else ({}, [])
    )
    found = Separation(
        method,
        model,
        result,
        reasons,
        given.facts,
        extra,
        references,
        highlights,
        settings,
        noted,
        [],
        labels,
        axes,
    )
    page = None
    if options.report and axes:
        page = axes_report(f"Axes of {settings['Input']}", axes, result, reasons, noted, settings)
    elif options.report:
        title = (
            f"{'Shared sources' if method.takes == 'views' else 'Sources'} of {settings['Input']}"
        )
        page = separation_report(
            title,
            found.summary,
            result,
            display.scene if display else None,
            reasons=reasons,
            shares=display.shares if display else None,
            remarks=display.remarks.each if display else [()] * model.n_components_,
            highlights=highlights,
            references=references,
            labels=labels,
            sections=extra.sections,
            warnings=noted,
            settings=settings,
            audible=bool(display and display.audible),
            mixture=display.mixture if display else None,
            trained=model.assumptions().trained,
        )
    # Their room is needed for the sources that are written.
    tables = [section for section in extra.sections if not section.draw]
    found = replace(found, exhibits=replace(extra, sections=tables))
    del data, display, extra
    return replace(found, written=_write(out, given, model, page))


def _read(
    paths: Sequence[Path], reading: ReadOptions, method: Method, options: FitOptions
) -> Input:
    if method.takes == "views":
        return views_input(paths, reading, options)
    if method.takes == "images" and (stack := read_stack(paths, reading)) is not None:
        if options.labels is not None:
            raise InputError("--labels is for tables and arrays of rows. Leave it out for images.")
        return ImagesInput(stack, paths, options)
    recording = with_labels(read_recording(paths, reading), options.labels)
    if method.takes == "images":
        return RecordingInput(recording, options, fewest=1)
    why = why_unordered(recording, options)
    return RowsInput(recording, options, why) if why else RecordingInput(recording, options)


def separate_files(
    paths: Sequence[Path], out: Path, reading: ReadOptions, options: FitOptions, force: bool
) -> Separation:
    """Working files and checkpoints are kept in `out` until the job is done."""
    method = options.first_method(as_views=reading.join == "views")
    check_outputs(out, earlier_output(out), paths, force)
    with noting_warnings() as noted, scratch_near(out), checkpoints(out / _CHECKPOINTS):
        given = _read(paths, reading, method, options)
        if given.only_method:
            options = replace(options, method=given.only_method, time_budget=None)
            method = options.first_method(as_views=reading.join == "views")
        result = separate(given, method, out, options, noted)
    discard(out / _CHECKPOINTS)  # those of runs with other options too
    return result

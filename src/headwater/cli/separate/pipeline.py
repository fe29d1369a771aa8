"""`headwater separate`: read, fit, audit, and write the sources, the model and the report."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from headwater.cli.console import check_outputs, warnings_so_far
from headwater.cli.separate.command import FitOptions
from headwater.cli.separate.images import ImagesInput
from headwater.cli.separate.inputs import Input, Model
from headwater.cli.separate.recordings import recording_input
from headwater.cli.separate.report import FitOutcome, findings_of
from headwater.cli.separate.views import ViewsInput, VolumesInput, image_views
from headwater.core.errors import InputError, counted, listing
from headwater.core.render import to_page
from headwater.core.result import Findings, Settings
from headwater.core.storage.archive import checkpoints, discard
from headwater.core.storage.atomic import staged_folder
from headwater.core.storage.scratch import scratch_near
from headwater.core.validation import Data
from headwater.io import save
from headwater.io.images import read_stack
from headwater.io.labels import read_labels, with_labels
from headwater.io.nifti import is_nifti
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording, read_views
from headwater.separate.registry import Method
from headwater.trust import Audit, Choice, audit, check_auditable, choose

_CHECKPOINTS = ".checkpoints"
_OUTPUT = re.compile(
    r"model\.hw|report\.html|maps\.view\d+\.nii\.gz"
    r"|sources(?:\.shared|\.view\d+)?(?:\.csv|\.npy|(?:-\d+)?\.fif|\.\d+\.wav)"
)


@dataclass(frozen=True)
class Separation:
    model: Model
    audit: Audit | None
    findings: Findings
    settings: Settings
    written: list[Path]


def earlier_output(out: Path) -> list[Path]:
    return sorted(path for path in out.glob("*") if _OUTPUT.fullmatch(path.name))


def _read(
    paths: Sequence[Path], reading: ReadOptions, method: Method, options: FitOptions
) -> Input:
    stack = read_stack(paths, reading) if method.takes == "images" else None
    given: Input
    if any(map(is_nifti, paths)):
        given = VolumesInput(paths, reading, options)
    elif options.mask:
        raise InputError("--mask is for NIfTI runs. Leave it out, or choose with --columns.")
    elif stack:
        given = ImagesInput(stack, paths, options)
    elif method.takes == "views":
        given = image_views(paths, reading) or ViewsInput(read_views(paths, reading), options)
    else:
        recording = with_labels(read_recording(paths, reading), options.labels)
        return recording_input(recording, options, method)
    if options.groups is not None:
        given.groups = np.array(read_labels(options.groups, given.facts["rows"], option="--groups"))
    return given


def _first_fit(given: Input, data: Data, method: Method, options: FitOptions) -> Model:
    count = given.components(options.components) if method.linear else options.components
    settings = {**method.settings_at(given.facts.get("rate")), **options.arguments()}
    if given.u is not None:
        settings |= method.given_auxiliary
    if method.takes == "images" and options.audit != "none":
        check_auditable(given.facts["rows"], count or 1)
    try:
        return method.estimator(count, **settings).fit(data, given.u)
    except InputError as error:
        if method.takes != "views":
            raise
        key = listing(f"view {k} is {path.name}" for k, path in enumerate(given.facts["files"]))
        raise InputError(f"{error} Here {key}.") from None


def _fit(given: Input, method: Method, options: FitOptions) -> FitOutcome:
    """Fit and audit `method`. Under `auto`, go on from there as `hw.AutoICA` does."""
    splits: Literal["full"] | None = "full" if options.audit == "full" else None
    choosing = options.method == "auto" and options.audit != "none" and given.audited
    if choosing and method.takes != "views" and options.highpass is None:
        data = given.data(linear=False)
        best = Choice.of_counts(
            data, given.u, options.components, options.seed, splits, given.groups
        )
        if best:
            return FitOutcome(best.method, best.model, data, best.audit, best.reasons)
    data = given.data(method.linear)
    model = _first_fit(given, data, method, options)
    if not given.audited:
        return FitOutcome(method, model, data)
    if options.audit == "none":
        reason = "Only the linear model was fitted, since the choice rests on the audit."
        return FitOutcome(method, model, data, reasons=[reason] if options.method == "auto" else [])
    verdicts = audit(
        model, data, given.u, groups=given.groups, n_splits=splits, random_state=options.seed
    )
    if not choosing:
        return FitOutcome(method, model, data, verdicts)
    first = Choice(method, model, verdicts)
    filtered = options.highpass is not None
    as_read = data if filtered or first.settled else given.data(linear=False)
    best = choose(
        first,
        data,
        as_read,
        given.u,
        options.seed,
        seconds=options.time_budget,
        splits=splits,
        groups=given.groups,
        filtered=filtered,
        rate=given.facts.get("rate"),
        asked=options.components,
    )
    learned_from = data if best.method.linear else as_read
    return FitOutcome(best.method, best.model, learned_from, best.audit, best.reasons)


def _settings(given: Input, fit: FitOutcome, options: FitOptions) -> Settings:
    settings = dict(given.settings)
    if options.highpass is not None:
        settings["Filter"] = (
            f"fitted, audited and drawn after a {options.highpass:g} Hz high-pass; "
            "the sources written are of the original data"
        )
    count = counted(fit.model.n_components_, "component")
    settings["Method"] = f"{fit.method.title}, {count}, seed {options.seed}; {fit.model.describe()}"
    settings["Audit"] = "none" if options.audit == "none" else "refits on disjoint halves"
    if fit.audit:
        settings["Audit"] = f"{fit.audit.n_splits} splits into disjoint halves"
    if options.groups:
        settings["Audit"] += f", by the groups in {options.groups}"
    return settings


def _write(out: Path, given: Input, model: Model, page: str | None) -> list[Path]:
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


def separate(given: Input, method: Method, out: Path, options: FitOptions) -> Separation:
    """Do the job for an input that has been read, starting from `method`."""
    fit = _fit(given, method, options)
    model = fit.model
    verdicts = fit.audit
    findings = findings_of(fit, given, options.seed, illustrated=not options.no_report)
    if fit.method.linear:
        given.finish(model)
    model._row_labels = options.labels or ""
    settings = _settings(given, fit, options)
    page = None
    if not options.no_report:
        subject = "Shared sources" if fit.method.takes == "views" else "Sources"
        title = f"{'Axes' if 'axes' in findings.data else subject} of {settings['Input']}"
        page = to_page(findings, title, settings, warnings_so_far)

    # The figures hold on to the data, whose room is needed for the sources that are written.
    printed = [replace(section, draw=None) for section in findings.parts]
    findings = replace(findings, parts=printed)
    del fit
    return Separation(model, verdicts, findings, settings, _write(out, given, model, page))


def separate_files(
    paths: Sequence[Path],
    out: Path,
    reading: ReadOptions,
    method: Method,
    options: FitOptions,
    force: bool,
) -> Separation:
    """Working files and checkpoints are kept in `out` until the job is done."""
    check_outputs(out, earlier_output(out), paths, force)
    with scratch_near(out), checkpoints(out / _CHECKPOINTS):
        given = _read(paths, reading, method, options)
        only = given.only_method
        if only:
            if options.method not in ("auto", only):
                raise InputError(f"Views of this kind are mixed {only}ly. Use --method {only}.")
            options = replace(options, method=only, time_budget=None)
            method = options.first_method(as_views=True)
        result = separate(given, method, out, options)
    discard(out / _CHECKPOINTS)  # those of runs with other options too
    return result

"""`headwater separate` and `apply`: their options, and which of them go together."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from headwater.cli import options as shared
from headwater.cli.console import present
from headwater.cli.options import on_cluster
from headwater.core.errors import InputError, listing
from headwater.core.result import Findings
from headwater.separate.registry import METHODS, SETTINGS, Method, Setting, methods

_WITHOUT_TIME = ("auto", "linear", "post-nonlinear", "ima", "auxiliary", "causal")
_MethodName: Any = Literal[("auto", *(method.name for method in METHODS))]


@dataclass(frozen=True)
class FitOptions:
    """Each field but `settings` is an option of the command."""

    method: Annotated[
        _MethodName,
        Option(
            metavar="NAME",
            help=f"The mixing model: {', '.join(methods(views=False))}; with --as views, "
            f"{', '.join(methods(views=True))}. auto keeps the simplest that the data bear out, "
            "and tries no autoencoder.",
        ),
    ] = "auto"
    components: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="How many sources. By default it is the data's rank; convolutive estimates it, "
            "and vae and wae take up to 10.",
        ),
    ] = None
    highpass: Annotated[
        float | None,
        Option(metavar="HZ", help="Fit on high-passed data, and apply the result to the original."),
    ] = None
    auxiliary: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Columns of labels or covariates given which the sources are independent; for "
            "causal, the column of conditions. For images, a file with one label a line.",
        ),
    ] = None
    segments: Annotated[
        int | None, Option(min=2, metavar="N", help="Use N equal stretches of time as the labels.")
    ] = None
    labels: Annotated[
        str | None,
        Option(
            metavar="COLUMN|FILE",
            help="The rows' names: a column, or a file with one a line, or a tokenizer's JSON. "
            "By default a column of text.",
        ),
    ] = None
    groups: Annotated[
        str | None,
        Option(
            metavar="COLUMN|FILE",
            help="Each row's trial, subject or document: a column, or a file with one a line. The "
            "audit keeps a group's rows in one half. By default it splits by contiguous blocks.",
        ),
    ] = None
    mask: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="For NIfTI runs: an image that is above 0 at the voxels to use."
        ),
    ] = None
    ordered: Annotated[
        bool | None,
        Option(
            "--ordered/--unordered",
            show_default=False,
            help="Whether the rows are in order of time. By default they are, unless they have "
            "labels or look like embeddings.",
        ),
    ] = None
    max_iter: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The most steps to take; under auto, of the linear fit."),
    ] = None
    audit: Annotated[
        Literal["none", "quick", "full"],
        Option(
            help="quick makes 2 to 8 splits into halves. full makes more, for steadier scores and "
            "groups."
        ),
    ] = "quick"
    time_budget: Annotated[
        float | None,
        Option(
            min=0,
            metavar="SECONDS",
            help="For auto: how long to try models after the linear one. By default there is no "
            "limit, so that the choice does not depend on the machine.",
        ),
    ] = None
    no_report: Annotated[bool, Option("--no-report", help="Do not write report.html.")] = False
    seed: shared.Seed = 0
    settings: Mapping[str, object] = field(default_factory=dict)  # the registry's, where given

    @classmethod
    def from_command(cls, **given: Any) -> "FitOptions":
        settings = {name: given.pop(name) for name in SETTINGS}
        return cls(
            **given, settings={k: value for k, value in settings.items() if value is not None}
        )

    def first_method(self, as_views: bool) -> Method:
        """The method asked for, or the one that `auto` starts from. No option is ignored."""
        known = methods(as_views)
        if self.method not in (*known, "auto"):
            scope = "one recording" if as_views else "several files with --as views"
            raise InputError(
                f"--method {self.method} is for {scope}. Here the choices are "
                f"{listing(['auto', *known])}."
            )
        method = known.get(self.method) or next(iter(known.values()))
        given = {name: getattr(self, name) for name in ("highpass", "auxiliary", "segments")}
        for name, value in (given | dict(self.settings)).items():
            if value is not None and name not in method.options:
                raise InputError(self._misplaced(name, as_views))
        rivals = [f"--{name}" for name in ("auxiliary", "segments") if given[name]]
        rivals += [f"--{name}" for name in method.given_auxiliary if name in self.settings]
        if len(rivals) > 1:
            raise InputError(f"{listing(rivals[:2])} cannot be combined. Give one.")
        if self.time_budget is not None and self.method != "auto":
            raise InputError(
                f"--time-budget is for --method auto, not {self.method}. Leave it out."
            )
        self._check_rows(method)
        return method

    def _misplaced(self, option: str, as_views: bool) -> str:
        takers = _methods_taking(option)
        place = "--as views" if self.method in takers or as_views else f"--method {self.method}"
        why = ": a filter does not pass through nonlinear mixing" if option == "highpass" else ""
        return (
            f"--{option.replace('_', '-')} does not apply to {place}{why}. Leave it out, or use "
            f"{' or '.join(f'--method {name}' for name in takers)}."
        )

    def _check_rows(self, method: Method) -> None:
        of_views = method.takes == "views"
        if self.labels is not None and of_views:
            raise InputError("--labels is for one table or array. Leave it out with --as views.")
        if self.groups is not None and self.audit == "none":
            raise InputError("--groups is for the audit, which --audit none skips. Leave one out.")
        need_order = [f"--{name}" for name in ("highpass", "segments") if getattr(self, name)]
        if of_views:
            need_order.append("--as views")
        if self.method not in _WITHOUT_TIME:
            need_order.append(f"--method {self.method}")
        if self.ordered is False and need_order:
            raise InputError(f"--unordered does not go with {need_order[0]}. Leave one out.")

    def arguments(self) -> dict[str, object]:
        """For the estimator: the seed, and whatever the user has set."""
        steps = {} if self.max_iter is None else {"max_iter": self.max_iter}
        return {"random_state": self.seed, **self.settings, **steps}


def _methods_taking(option: str) -> list[str]:
    return list(dict.fromkeys(method.name for method in METHODS if option in method.options))


def _setting_option(name: str, setting: Setting) -> Parameter:
    """One of the registry's settings, as an option."""
    text = f"For {listing(_methods_taking(name))}: {setting.help}."
    kind: Any = setting.kind
    if isinstance(kind, tuple):
        kind = Literal[kind]
        option = Option(help=text)
    elif kind is bool:
        option = Option(f"--{name}", help=text)
    else:
        option = Option(min=setting.least, metavar="N" if kind is int else "X", help=text)
    return shared.keyword_option(name, Annotated[kind | None, option])


_FIT_OPTIONS = [
    *(option for option in signature(FitOptions).parameters.values() if option.name != "settings"),
    *(_setting_option(name, setting) for name, setting in SETTINGS.items()),
]


@shared.reads(shared.RECORDING)
@shared.grouped("options", FitOptions.from_command, _FIT_OPTIONS)
def separate(
    reading: shared.Reading,
    options: FitOptions,
    files: shared.Files,
    out: Annotated[
        Path, Option(metavar="DIR", help="Where sources.*, model.hw and report.html go.")
    ],
    scheduler: shared.Scheduler = None,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Find the sources of a recording or of images, audit them and write a report.

    An interrupted fit resumes when the same command is run again.
    """
    method = options.first_method(as_views=reading.join == "views")  # before the slow imports

    from headwater.cli.separate.pipeline import separate_files

    with on_cluster(scheduler):
        done = separate_files(files, out, reading, method, options, force)
    present(done.findings, "", done.settings, as_json=json, written=done.written)


def _picks(text: str) -> list[int | str]:
    if text == "none":
        return []
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,9}|[a-z]+", word) for word in words):
        raise InputError(
            f"--remove is {text!r}; it must be component numbers or labels, such as 0,3 or "
            "eye,muscle, or none."
        )
    return [int(word) if word.isdigit() else word for word in words]


@shared.reads(shared.RECORDING)
def apply(
    reading: shared.Reading,
    model: Annotated[Path, Argument(metavar="MODEL", help="A saved model, such as out/model.hw.")],
    files: shared.Files,
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="What to write; its ending sets the format. With --as views and one more file "
            "than the model has views, .hw saves a model with that view added.",
        ),
    ],
    remove: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Write the recording without these components, such as 0,3; or those of "
            "EEG with these labels, such as eye,muscle; or none.",
        ),
    ] = None,
    view: Annotated[
        int | None,
        Option(min=0, metavar="N", help="For a multi-view model: which view this one file is."),
    ] = None,
    labels: Annotated[
        str | None,
        Option(metavar="COLUMN|FILE", help="The rows' names, as for separate."),
    ] = None,
    mask: Annotated[
        Path | None,
        Option(metavar="FILE", help="For a NIfTI run that is added as a view: its mask."),
    ] = None,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Write a recording's sources, or with --remove the cleaned recording."""
    from headwater.cli.separate.applying import apply_model

    picks = None if remove is None else _picks(remove)
    result = apply_model(model, files, out, picks, view, reading, force, labels, mask)
    if out.suffix.lower() == ".hw":
        what = f"the model with {files[-1].name} as view {len(files) - 1}"
    elif out.name.lower().endswith((".nii", ".nii.gz")):
        what = "the maps"
    elif result.removed is None:
        what = "the shared response" if reading.join == shared.Joining.views else "the sources"
    elif result.removed:
        noun = "components" if len(result.removed) > 1 else "component"
        what = f"the recording without {noun} {listing(result.removed)}"
    else:
        what = "the recording, with nothing removed"
    findings = Findings(f"{out} holds {what}.", data=result._asdict())
    present(findings, "", result.settings, as_json=json, written=[out])

"""`headwater separate`."""

import inspect
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from headwater.cli import options as shared
from headwater.cli._findings import say_sections
from headwater.cli.console import say, say_fields, say_json, say_table, say_wrapped, say_written
from headwater.cli.scheduler import on_cluster
from headwater.core.errors import listing
from headwater.separate.registry import METHODS, SETTINGS, Setting, methods

if TYPE_CHECKING:
    from headwater.cli.separate.separating import Separation


def _choices(name: str, choices: Any) -> Any:
    return StrEnum(name, {choice: choice for choice in choices})


if TYPE_CHECKING:
    _Method = Any
    _Depth = Any
else:
    _Method = _choices("Method", ["auto", *(method.name for method in METHODS)])
    _Depth = _choices("Depth", ["none", "quick", "full"])


def _parameter(name: str, setting: Setting) -> inspect.Parameter:
    users = listing(dict.fromkeys(method.name for method in METHODS if name in method.options))
    text, kind = f"For {users}: {setting.help}.", setting.kind
    option = Option(min=setting.least, metavar="N" if kind is int else "X", help=text)
    if isinstance(kind, tuple):
        kind, option = _choices(name, kind), Option(help=text)
    elif kind is bool:
        option = Option(f"--{name}", help=text)
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _with_settings(command: shared.Handler) -> shared.Handler:
    """Show each of the registry's settings as an option, in place of `**settings`."""
    *own, _ = inspect.signature(command).parameters.values()
    added = [_parameter(name, setting) for name, setting in SETTINGS.items()]
    command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return command


def show(result: "Separation") -> None:
    say_fields(result.settings)
    say()
    if result.axes is not None:
        say(str(result.axes))
        if result.audit is not None:
            say()
            say_wrapped(result.audit.summary)
    elif result.audit is None:
        say_wrapped(result.summary)
    else:
        say(str(result.audit))
    columns = {
        f"r with {name}": [f"{r:+.2f}" for r in own] for name, own in result.references.items()
    }
    if result.labels:
        columns["label"] = [f"{own.label} {own.probability:.2f}" for own in result.labels]
    if columns:
        rows = enumerate(zip(*columns.values(), strict=True))
        say()
        say_table([["component", *columns], *([f"{k:>9}", *row] for k, row in rows)])
    for sentences in (result.highlights, result.reasons):
        if sentences:
            say()
        for sentence in sentences:
            say_wrapped(sentence)
    say_sections(result.exhibits.sections)
    say_written(*result.written)


@shared.reads(shared.RECORDING)
@_with_settings
def separate(
    reading: shared.Reading,
    files: shared.Files,
    out: Annotated[
        Path, Option(metavar="DIR", help="Where sources.*, model.hw and report.html go.")
    ],
    method: Annotated[
        _Method,
        Option(
            metavar="NAME",
            help=f"The mixing model: {', '.join(methods(views=False))}; with --as views, "
            f"{', '.join(methods(views=True))}. auto keeps the simplest that the audit supports, "
            "and tries no autoencoder.",
        ),
    ] = "auto",
    components: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="How many sources. By default it is the data's rank; convolutive estimates it, "
            "and vae and wae take up to 10.",
        ),
    ] = None,
    highpass: Annotated[
        float | None,
        Option(metavar="HZ", help="Fit on high-passed data, and apply the result to the original."),
    ] = None,
    auxiliary: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Columns of labels or covariates given which the sources are independent.",
        ),
    ] = None,
    segments: Annotated[
        int | None, Option(min=2, metavar="N", help="Use N equal stretches of time as the labels.")
    ] = None,
    labels: Annotated[
        str | None,
        Option(
            metavar="COLUMN|FILE",
            help="The rows' names: a column, or a file with one a line, or a tokenizer's JSON. "
            "By default a column of text.",
        ),
    ] = None,
    ordered: Annotated[
        bool | None,
        Option(
            "--ordered/--unordered",
            show_default=False,
            help="Whether the rows are in order of time. By default they are, unless they have "
            "labels or look like embeddings.",
        ),
    ] = None,
    max_iter: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The most steps to take; under auto, of the linear fit."),
    ] = None,
    audit: Annotated[
        _Depth,
        Option(
            help="quick refits until the verdicts are settled. full goes on, for steadier scores "
            "and groups."
        ),
    ] = "quick",
    time_budget: Annotated[
        float | None,
        Option(
            min=0,
            metavar="SECONDS",
            help="For auto: how long to try models after the linear one; by default 600.",
        ),
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Do not write report.html.")] = False,
    seed: shared.Seed = 0,
    scheduler: shared.Scheduler = None,
    force: shared.Force = False,
    json: shared.Json = False,
    **settings: Any,
) -> None:
    """Find the sources of a recording or of images, audit them and write a report.

    An interrupted fit resumes when the same command is run again.
    """
    from headwater.cli.separate.options import FitOptions

    given = {
        name: str(value) if isinstance(value, str) else value
        for name, value in settings.items()
        if value is not None
    }
    options = FitOptions(
        str(method),
        components,
        highpass,
        auxiliary,
        segments,
        max_iter,
        seed,
        str(audit),
        not no_report,
        time_budget,
        given,
        labels,
        ordered,
    )
    options.first_method(as_views=reading.join == "views")  # before the slow imports

    from headwater.cli.separate.separating import separate_files

    with on_cluster(scheduler):
        result = separate_files(files, out, reading, options, force)
    if json:
        say_json(result.to_dict(), *result.written)
    else:
        show(result)

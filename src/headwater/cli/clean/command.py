"""`headwater clean`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from headwater.cli import options as shared
from headwater.cli._findings import say_sections
from headwater.cli.console import say, say_fields, say_json, say_wrapped
from headwater.cli.scheduler import on_cluster


def _hertz(text: str) -> object:
    return Option(metavar="HZ", help=text)


def clean(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="EEG or MEG files, a folder of them, or the root of a BIDS data set.",
            show_default=False,
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where the cleaned data and reports go.")],
    remove: Annotated[
        str, Option(metavar="LABELS", help="What to remove, where the evidence allows; or none.")
    ] = "eye,muscle,heart,line,channel",
    highpass: Annotated[
        float | None,
        _hertz("High-pass the cleaned data. The fit's copy always is, at 1 Hz or more."),
    ] = None,
    lowpass: Annotated[float | None, _hertz("Low-pass the cleaned data.")] = None,
    notch: Annotated[float | None, _hertz("Filter out this frequency and its harmonics.")] = None,
    reference: Annotated[
        str | None,
        Option(metavar="LIST", help="A new reference: average, or channels such as M1,M2."),
    ] = None,
    components: Annotated[
        int | None, Option(min=1, metavar="N", help="How many sources; by default the data's rank.")
    ] = None,
    seed: shared.Seed = 0,
    scheduler: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="Clean on this Dask scheduler's workers, which see the files."
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Fit every recording again.")] = False,
    json: shared.Json = False,
) -> None:
    """Remove the artefacts from each recording, and report on each and on the study.

    Run it again to do only what is missing, or to apply a components table that you have edited.
    It exits with 1 if some recordings failed.
    """
    from headwater.cli.clean.options import CleanOptions
    from headwater.cli.clean.study import clean_study

    labels = () if remove == "none" else tuple(dict.fromkeys(map(str.strip, remove.split(","))))
    options = CleanOptions(labels, highpass, lowpass, notch, reference, components, seed)
    with on_cluster(scheduler):
        study = clean_study(files, out, options, force)
    findings = study.findings
    if json:
        say_json(findings.to_dict(), *study.written)
    else:
        say_fields(findings.settings)
        say()
        say_wrapped(findings.summary)
        say_sections(findings.sections)
        if study.written:
            say(f"\nWrote {study.written[-1]}, which links to each recording's report.")
    for failure in findings.warnings:
        say(f"Error: {failure}", error=True)
    if study.failed:
        raise Exit(1 if study.written else 2)

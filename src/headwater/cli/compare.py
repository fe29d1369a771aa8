"""`headwater compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headwater.cli import options as shared
from headwater.cli.console import say, say_fields, say_json, say_wrapped, say_written
from headwater.core.errors import InputError

_FILE = "A table, array, .npz or .safetensors; of a posterior, the active means are used."
_THRESHOLD = 0.95
_PICK = "Which array, or which columns, of the {} file."


@shared.reads(shared.TEXT)
def compare(
    reading: shared.Reading,
    first_file: Annotated[Path, Argument(metavar="FIRST", help=_FILE)],
    second_file: Annotated[
        Path,
        Argument(
            metavar="SECOND",
            help="The same rows, by label or in order; or with --samples, the fake ones.",
        ),
    ],
    first: Annotated[str | None, Option(metavar="LIST", help=_PICK.format("first"))] = None,
    second: Annotated[str | None, Option(metavar="LIST", help=_PICK.format("second"))] = None,
    labels: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN|FILE",
            help="The rows' names: a column, or a file with one a line, or a tokenizer's JSON. "
            "Give it once for both files, or twice. By default a column of text.",
        ),
    ] = None,
    align: Annotated[bool, Option(help="Pair rows by their labels, where both have them.")] = True,
    samples: Annotated[
        bool,
        Option("--samples", help="FIRST is real data and SECOND a generator's: say how far apart."),
    ] = False,
    training: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --samples: the training rows, if they are not FIRST."),
    ] = None,
    factors: Annotated[
        bool, Option("--factors", help="The second file holds true factors: add MIG and DCI.")
    ] = False,
    threshold: Annotated[
        float, Option(metavar="R", help="The correlation that every dimension must reach.")
    ] = _THRESHOLD,
    report: shared.Report = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Say whether two representations agree, or how far a generator's samples are from the data."""
    files, picks = (first_file, second_file), (first, second)
    if samples:
        if labels or factors or not align or threshold != _THRESHOLD:
            raise InputError(
                "--labels, --no-align, --factors and --threshold are for representations of the "
                "same rows. Leave them out with --samples."
            )
        from headwater.jobs.measure.sampling import compare_sample_files

        found = compare_sample_files(files, training, picks, reading, seed, report, force)
        if json:
            say_json(found.to_dict(), report)
            return
        say_fields(found.settings)
        say(f"\n{found.comparison}")
        say_written(report)
        return
    if training is not None:
        raise InputError("--training goes with --samples. Add that, or leave it out.")
    from headwater.jobs.measure.comparing import compare_files

    rows = labels or [], align
    result = compare_files(files, picks, *rows, reading, factors, threshold, seed, report, force)
    if json:
        say_json(result.to_dict(), report)
        return
    say_fields(result.settings)
    say(
        "\n".join(["", result.comparison._lead(), "", *result.comparison._pair_lines(result.names)])
    )
    for text in (result.comparison.meaning, *result.comparison.notes):
        say()
        say_wrapped(text)
    say()
    say_fields(result.scores())
    say_written(report)

"""`headwater compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import headwater as hw
from headwater.cli import options as shared
from headwater.cli.console import check_report, present
from headwater.core.errors import InputError, counted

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
    from headwater.io.latents import read_pair, read_samples

    if samples and (labels or factors or not align or threshold != _THRESHOLD):
        raise InputError(
            "--labels, --no-align, --factors and --threshold are for representations of the "
            "same rows. Leave them out with --samples."
        )
    if training is not None and not samples:
        raise InputError("--training goes with --samples. Add that, or leave it out.")
    files = [first_file, second_file, *filter(None, [training])]
    check_report(report, files, force)
    result: hw.measure.SampleComparison | hw.measure.Comparison
    if samples:
        tables, notes = read_samples(files, (first, second, first), reading)
        seen = tables[2] if training else None
        result = hw.measure.compare_samples(tables[0], tables[1], training=seen, random_state=seed)
        roles = ["Real", "Samples", "Training"]
    else:
        a, b, notes = read_pair(files, (first, second), reading, labels or [], align, factors)
        result = hw.measure.compare(
            a.compared(),
            b.compared(),
            labels=a.labels,
            factors=factors,
            threshold=threshold,
            random_state=seed,
        )
        result = replace(result, names=(a.names, b.names))
        tables = [a.values, b.values]
        roles = ["First", "Second"]
    settings = {
        role: f"{path.name}, {counted(len(table), 'row')} of {counted(table.shape[1], 'column')}"
        for role, path, table in zip(roles, files, tables, strict=False)
    }
    if not samples:
        settings["Threshold"] = f"every dimension must correlate at {threshold:g}"
    settings["Seed"] = str(seed)
    result = replace(result, notes=(*notes, *result.notes))
    title = f"{first_file.name} against {second_file.name}"
    present(result, title, settings, as_json=json, report=report)

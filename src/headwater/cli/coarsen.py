"""`headwater coarsen`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from headwater.cli import options as shared
from headwater.cli._findings import say_findings

_STATUS = {"inconsistent": 1, "undecided": 3}
_Causes = Annotated[
    str | None, Option(metavar="LIST", help="The causes to learn one variable of; by default all.")
]


@shared.reads(shared.TABLE | {"columns": _Causes})
def coarsen(
    reading: shared.Reading,
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="A table for each intervention, a table with --by, or one linear model as .toml.",
        ),
    ],
    target: Annotated[str | None, Option(metavar="COLUMN", help="The effect.")] = None,
    tau: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=EXPRESSION", help="A macro cause to test, as total=a+b. Can be repeated."
        ),
    ] = None,
    group: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=LIST",
            help="Columns to learn one variable of; causes first. Can be repeated.",
        ),
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="The column that names each row's intervention.")
    ] = None,
    hold_out: Annotated[
        list[str] | None,
        Option(metavar="LIST", help="Interventions to predict, not fit; by default each in turn."),
    ] = None,
    acts_on: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=GROUPS",
            help="An intervention that acts directly on later groups. Can be repeated.",
        ),
    ] = None,
    form: Annotated[
        str,
        Option(
            "--form",
            metavar="FORM",
            help="Of the variables to learn: linear, nonlinear or discrete.",
        ),
    ] = "linear",
    states: Annotated[
        int | None,
        Option(min=1, metavar="N", help="How many discrete states; by default the fewest that do."),
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(
            metavar="X",
            help="The gap that counts, in the effect's standard deviations; by default 0.2.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The most groupings of a model to give; by default 10."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Also write the learned model, or the coarsest grouping."),
    ] = None,
    report: shared.Report = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Test or learn macro variables from interventions, or find them in a model.

    With --tau the exit status is 0 for consistent, 1 for inconsistent, 3 for undecided and 2 for
    bad input.
    """
    from headwater.jobs.causal.coarsening import CoarsenOptions, coarsen_files
    from headwater.jobs.causal.findings import Outputs

    options = CoarsenOptions(
        target,
        tau or [],
        group or [],
        by,
        hold_out or [],
        acts_on or [],
        tolerance,
        limit,
        seed,
        form,
        states,
    )
    findings = coarsen_files(files, reading, options, Outputs(out, report, force))
    say_findings(findings, json, out, report)
    raise Exit(_STATUS.get(str(findings.details.get("verdict")), 0))

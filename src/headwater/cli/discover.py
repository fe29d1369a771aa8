"""`headwater discover`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headwater.cli import options as shared
from headwater.cli._findings import say_findings
from headwater.cli.scheduler import on_cluster

_EDGE = "An edge that must {}be there; * is any column. Can be repeated."


class GraphMethod(StrEnum):
    auto = "auto"
    lingam = "lingam"
    equal_variance = "equal-variance"
    cyclic = "cyclic"
    pc = "pc"
    fci = "fci"


@shared.reads(shared.TABLE)
def discover(
    reading: shared.Reading,
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="A table or array, with a row for each sample; or one for each condition.",
        ),
    ],
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="The column that names each row's condition.")
    ] = None,
    targets: Annotated[
        list[str] | None,
        Option(
            metavar="CONDITION=LIST",
            help="The columns that a condition set, as drug=Mek; a file's name without its ending "
            "is its condition. Can be repeated. Without it, targets are estimated.",
        ),
    ] = None,
    lags: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="How many earlier rows can be causes; by default as many as the data show.",
        ),
    ] = None,
    method: Annotated[
        GraphMethod,
        Option(
            metavar="NAME",
            help="auto (chosen by testing the data), lingam (linear, non-Gaussian noise), "
            "equal-variance (linear, noise of one size), cyclic (with feedback), pc or fci.",
        ),
    ] = GraphMethod.auto,
    require: Annotated[
        list[str] | None, Option(metavar="CAUSE:EFFECT", help=_EDGE.format(""))
    ] = None,
    forbid: Annotated[
        list[str] | None, Option(metavar="CAUSE:EFFECT", help=_EDGE.format("not "))
    ] = None,
    alpha: Annotated[
        float, Option(metavar="P", help="About the chance of keeping any false edge.")
    ] = 0.01,
    bootstrap: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Refits for confidence; by default none, or 20 to 100 for a linear --method.",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Also write the model, with its noise.")
    ] = None,
    report: shared.Report = None,
    seed: shared.Seed = 0,
    scheduler: shared.Scheduler = None,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Find what causes what in a table, and which directions cannot be told."""
    from headwater.jobs.causal.discovering import discover_files
    from headwater.jobs.causal.findings import Outputs
    from headwater.jobs.causal.linear_models import DiscoverOptions

    options = DiscoverOptions(
        method.value, require or [], forbid or [], alpha, bootstrap, seed, by, targets or [], lags
    )
    with on_cluster(scheduler):
        findings = discover_files(files, reading, options, Outputs(out, report, force))
    say_findings(findings, json, out, report)

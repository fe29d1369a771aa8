"""`headwater check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from headwater.cli import options as shared
from headwater.cli.console import say, say_json, say_written

_STATUS = {"exact": 0, "not exact": 1, "undecided": 3}


def check(
    file: Annotated[
        Path, Argument(metavar="FILE.toml", help="The two models, tau and perhaps omega.")
    ],
    samples: Annotated[
        int,
        Option(
            min=500,
            metavar="N",
            help="How many points to draw for each intervention, where there is no proof.",
        ),
    ] = 20_000,
    time_limit: Annotated[
        float, Option(metavar="SECONDS", help="When symbolic algebra gives way to sampling.")
    ] = 30.0,
    report: shared.Report = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Decide whether a coarse causal model is true to a detailed one.

    The exit status is 0 for exact, 1 for not exact, 3 for undecided and 2 for bad input.
    """
    from headwater.jobs.causal.checking import check_file

    result = check_file(file, samples, time_limit, seed, report, force)
    if json:
        say_json(result.to_dict(), report)
    else:
        say(str(result))
        say_written(report)
    raise Exit(_STATUS[result.verdict])

"""`headwater check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import headwater as hw
from headwater.cli import options as shared
from headwater.cli.console import check_report, present
from headwater.core.errors import silenced

_STATUS = {"exact": 0, "not exact": 1, "undecided": 3}
_WITHIN_STATUS = {True: 0, False: 1, None: 3}


def check(
    file: Annotated[
        Path, Argument(metavar="FILE.toml", help="The two models, tau and perhaps omega.")
    ],
    max_error: Annotated[
        float | None,
        Option(min=0, metavar="X", help="Also decide whether the error stays within this."),
    ] = None,
    samples: Annotated[
        int,
        Option(
            min=500,
            metavar="N",
            help="How many points to draw for each intervention, where there is no proof.",
        ),
    ] = 20_000,
    time_limit: Annotated[
        float, Option(metavar="SECONDS", help="The CPU time after which the prover gives up.")
    ] = 30.0,
    report: shared.Report = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Decide whether a coarse causal model is true to a detailed one.

    The exit status is 0 for exact, 1 for not exact, 3 for undecided and 2 for bad input. With
    --max-error it is 0 if the error is within that, 1 if it is beyond, and 3 if neither is shown.
    """
    from headwater.io.reading import check_readable

    check_report(report, [file], force)
    check_readable(file)
    problem = hw.causal.read_problem(file)
    with silenced():  # the result's notes say the same
        result = hw.causal.check(
            problem,
            max_error=max_error,
            n_samples=samples,
            time_limit=time_limit,
            random_state=seed,
        )
    settings = {"Input": file.name, "Method": result.method, "Seed": str(seed)}
    present(result, f"Check of {file.name}", settings, as_json=json, report=report)
    raise Exit(_STATUS[result.verdict] if max_error is None else _WITHIN_STATUS[result.within])

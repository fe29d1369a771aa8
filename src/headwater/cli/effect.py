"""`headwater effect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import headwater as hw
from headwater.cli import options as shared
from headwater.cli.console import check_report, present
from headwater.cli.discover import GroupsOption, TiersOption


@shared.reads(shared.TABLE)
def effect(
    reading: shared.Reading,
    file: Annotated[Path, Argument(metavar="FILE", help="A table, with a row for each sample.")],
    cause: Annotated[str, Option(metavar="COLUMN", help="What would be set.")],
    on: Annotated[str, Option(metavar="COLUMN", help="The outcome.")],
    tiers: TiersOption = None,
    edge: Annotated[
        list[str] | None,
        Option(
            metavar="CAUSE:EFFECT",
            help="An edge of the known graph; give them all. A name that is not a column is a "
            "hidden variable.",
        ),
    ] = None,
    randomised: Annotated[
        bool, Option("--randomised", help="The cause was assigned at random.")
    ] = False,
    groups: GroupsOption = None,
    contrast: Annotated[
        tuple[str, str] | None,
        Option(metavar="FROM TO", help="The two states of a categorical cause to compare."),
    ] = None,
    level: Annotated[float, Option(metavar="P", help="The interval's coverage.")] = 0.95,
    report: shared.Report = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Estimate how much setting one column would change another."""
    from headwater.cli import tables

    check_report(report, [file], force)
    table, _, chosen = tables.whole_table([file], reading, None)
    if chosen is not None:
        table = table.loc[:, table.columns.isin([*chosen, cause, on, groups])]
    result = hw.causal.effect(
        table,
        cause,
        on,
        tiers=tables.parse_tiers(tiers, table.columns),
        graph=tables.parse_edges(edge, table.columns, "--edge") or None,
        randomised=randomised,
        groups=groups,
        contrast=contrast,
        level=level,
        random_state=seed,
    )
    settings = {"Input": file.name, "Rows": f"{result.rows:,} used, of {result.rows_given:,}"}
    present(result, f"The effect of {cause} on {on}", settings, as_json=json, report=report)

"""`headwater discover` and `effect`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import headwater as hw
from headwater.cli import options as shared
from headwater.cli.console import check_report, present
from headwater.cli.options import Repeated, on_cluster
from headwater.core.errors import InputError, listing

_EDGE = "An edge that must {}be there; * is any column. Can be repeated."
TiersOption = Annotated[
    Repeated,
    Option(
        metavar="LIST",
        help="A known order of the columns, earliest first, as 'age,sex;dose;outcome'. Or give "
        "the option once for each tier.",
    ),
]
GroupsOption = Annotated[
    str | None,
    Option(metavar="COLUMN", help="The column that names each row's school, family or subject."),
]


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
        Repeated,
        Option(
            metavar="CONDITION=LIST",
            help="The columns that a condition set, as drug=Mek; a file's name without its ending "
            "is its condition. Can be repeated. Without it, targets are estimated.",
        ),
    ] = None,
    tiers: TiersOption = None,
    groups: GroupsOption = None,
    time: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column of times, if it is not found by itself."),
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
    require: Annotated[Repeated, Option(metavar="CAUSE:EFFECT", help=_EDGE.format(""))] = None,
    forbid: Annotated[Repeated, Option(metavar="CAUSE:EFFECT", help=_EDGE.format("not "))] = None,
    alpha: Annotated[
        float, Option(metavar="P", help="About the chance of keeping any false edge.")
    ] = 0.01,
    bootstrap: Annotated[
        int,
        Option(min=0, metavar="N", help="Refits to resampled rows, for each edge's confidence."),
    ] = 0,
    latent: Annotated[
        bool,
        Option(
            "--latent",
            help="The columns are mixtures of hidden variables, and each condition changes one. "
            "Find those, and their graph. A condition may also be a folder or array of images.",
        ),
    ] = False,
    control: Annotated[
        str | None,
        Option(metavar="NAME", help="For --latent: the control; by default the first condition."),
    ] = None,
    components: Annotated[
        int | None,
        Option(min=2, metavar="N", help="For --latent: how many variables; by default counted."),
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
    from headwater.cli import tables

    tables.check_model_and_report(out, report, files, force)
    if not latent and (control or components):
        raise InputError("--control and --components are for --latent. Add it, or leave them out.")
    images = tables.images_by_condition(files, reading) if latent and by is None else None
    table, by, chosen = (images, None, None) if images else tables.whole_table(files, reading, by)
    names = list(table)
    with on_cluster(scheduler):
        result = hw.causal.discover(
            table,
            by,
            tables.parse_targets(targets, names) or None,
            lags,
            tiers=tables.parse_tiers(tiers, names),
            groups=groups,
            time=time,
            variables=chosen and [name for name in chosen if name not in (groups, time)],
            method=method.value,
            required=tables.parse_edges(require, names, "--require"),
            forbidden=tables.parse_edges(forbid, names, "--forbid"),
            alpha=alpha,
            n_bootstrap=bootstrap,
            latent=latent and hw.CausalICA(components, control=control),
            random_state=seed,
        )
    if out is not None:
        hw.causal.write(result.to_sem(), out)
    inputs = listing((path.name for path in files), 4)
    settings = {"Input": inputs, "Method": f"{method.value}, alpha {alpha:g}, seed {seed}"}
    written = [] if out is None else [out]
    present(result, f"Causes in {inputs}", settings, as_json=json, report=report, written=written)


@shared.reads(shared.TABLE)
def effect(
    reading: shared.Reading,
    file: Annotated[Path, Argument(metavar="FILE", help="A table, with a row for each sample.")],
    cause: Annotated[str, Option(metavar="COLUMN", help="What would be set.")],
    on: Annotated[str, Option(metavar="COLUMN", help="The outcome.")],
    tiers: TiersOption = None,
    edge: Annotated[
        Repeated,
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

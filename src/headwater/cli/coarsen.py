"""`headwater coarsen`: test or learn macro variables from data, or find them in a model."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import headwater as hw
from headwater.cli import options as shared
from headwater.cli.console import present
from headwater.cli.options import Repeated
from headwater.core.errors import InputError, listing, warn

if TYPE_CHECKING:
    from headwater.causal import EffectCheck, MacroFit, NonlinearMacroFit
    from headwater.core.result import Result
    from headwater.io.recording import Recording

_STATUS = {"inconsistent": 1, "undecided": 3}
_Causes = Annotated[
    str | None, Option(metavar="LIST", help="The causes to learn one variable of; by default all.")
]
# The options of each of the command's three jobs.
_FLAGS = {
    "with a model": ("limit", "out"),
    "with --tau": ("target", "tau", "by", "tolerance"),
    "to learn variables": (
        "target",
        "columns",
        "group",
        "by",
        "hold_out",
        "acts_on",
        "form",
        "states",
        "out",
    ),
}


@dataclass(frozen=True)
class CoarsenOptions:
    target: Annotated[str | None, Option(metavar="COLUMN", help="The effect.")] = None
    tau: Annotated[
        Repeated,
        Option(
            metavar="NAME=EXPRESSION", help="A macro cause to test, as total=a+b. Can be repeated."
        ),
    ] = None
    group: Annotated[
        Repeated,
        Option(
            metavar="NAME=LIST",
            help="Columns to learn one variable of; causes first. Can be repeated.",
        ),
    ] = None
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="The column that names each row's intervention.")
    ] = None
    hold_out: Annotated[
        Repeated,
        Option(metavar="LIST", help="Interventions to predict, not fit; by default each in turn."),
    ] = None
    acts_on: Annotated[
        Repeated,
        Option(
            metavar="NAME=GROUPS",
            help="An intervention that acts directly on later groups. Can be repeated.",
        ),
    ] = None
    form: Annotated[
        str | None,
        Option(
            "--form",
            metavar="FORM",
            help="Of the variables to learn: linear (the default), nonlinear or discrete.",
        ),
    ] = None
    states: Annotated[
        int | None,
        Option(min=1, metavar="N", help="How many discrete states; by default the fewest that do."),
    ] = None
    tolerance: Annotated[
        float | None,
        Option(
            metavar="X",
            help="The gap that counts, in the effect's standard deviations; by default 0.2.",
        ),
    ] = None
    limit: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The most groupings of a model to give; by default 10."),
    ] = None
    out: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Also write the learned model, or the coarsest grouping."),
    ] = None

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these options that were given, so that the library's defaults hold otherwise."""
        return {name: x for name, x in vars(self).items() if name in names and x is not None}


def _assignments(texts: list[str] | None, flag: str, form: str) -> dict[str, str]:
    assigned = {}
    for text in texts or ():
        name, _, value = map(str.strip, text.partition("="))
        if not name or not value or name in assigned:
            raise InputError(f"{flag} is {text!r}; it must be {form}, with each name given once.")
        assigned[name] = value
    return assigned


def _test(recordings: list["Recording"], options: CoarsenOptions, seed: int) -> "EffectCheck":
    from headwater.causal.measurements import identifiers
    from headwater.cli.tables import stacked

    tau = _assignments(options.tau, "--tau", "NAME=EXPRESSION, as total=a+b")
    target = str(options.target)
    # Only the columns that τ mentions need to hold numbers.
    words = {*tau.values(), *re.findall(r"\w+", " ".join(tau.values()))}
    columns = recordings[0].names
    used = [
        name
        for name, alias in zip(columns, identifiers(columns), strict=True)
        if words & {name, alias}
    ]
    used += {target} - tau.keys()
    rest = [
        name for name in columns if name not in used and all(name in r.names for r in recordings)
    ]
    table, by = stacked(recordings, used + rest, options.by, as_written=rest)
    return hw.causal.check_effects(
        table, tau, target, by=by, random_state=seed, **options.given("tolerance")
    )


def _learn(
    recordings: list["Recording"], options: CoarsenOptions, has_columns: bool, seed: int
) -> "MacroFit | NonlinearMacroFit":
    from headwater.cli.tables import listed_columns, stacked
    from headwater.io.columns import column_positions

    first = recordings[0]
    listed = _assignments(options.group, "--group", "NAME=COLUMNS, as light=red,green,blue")
    groups = {
        name: [first.names[k] for k in column_positions(first, text, "--group")]
        for name, text in listed.items()
    }
    roles = {
        n: role
        for n, role in zip(first.names, first.roles, strict=True)
        if n not in (options.target, options.by)
    }
    used = [n for names in groups.values() for n in names] or [
        n for n in roles if roles[n] == "signal"
    ]
    left_out = {} if groups or has_columns else {n: roles[n] for n in roles if n not in used}
    if guessed := [name for name, role in left_out.items() if role != "text"]:
        warn(
            f"Left out, as time, index or trigger columns: {listing(map(repr, guessed))}. If one "
            "is a cause, it is now a hidden one: include it with --columns."
        )
    table, by = stacked(recordings, [*used, *filter(None, [options.target])], options.by)
    conditions = set(table[by]) if by else ()
    held_out = [
        name for text in options.hold_out or () for name in listed_columns(text, conditions)
    ]
    acts_on = _assignments(options.acts_on, "--acts-on", "INTERVENTION=GROUPS")
    fit = hw.causal.learn_macro(
        table,
        groups or None,
        by=by,
        held_out=held_out or None,
        acts_on={name: listed_columns(text, groups) for name, text in acts_on.items()},
        random_state=seed,
        **options.given("target", "form", "states"),
    )
    return replace(fit, left_out=left_out | fit.left_out)


def _check_options(files: list[Path], options: CoarsenOptions, columns: str | None) -> str:
    """Which job was asked for."""
    job = "with --tau" if options.tau else "to learn variables"
    if any(path.suffix.lower() == ".toml" for path in files):
        job = "with a model"
        if files[1:]:
            raise InputError("A model file must be the only input. Give it alone, or data alone.")
    elif options.target is None and (options.tau or not options.group):
        raise InputError(
            "Name the effect with --target COLUMN. Add --tau total=a+b to test that cause, "
            "or --columns a,b to learn their weights. Or give two or more --group, or a model."
        )
    elif not (files[1:] or options.by or options.form in ("nonlinear", "discrete")):
        raise InputError(
            "One file is one intervention, and at least 2 are needed. Give a file for each, or "
            "name the column of interventions with --by."
        )
    for name, value in {**vars(options), "columns": columns}.items():
        if value is not None and name not in _FLAGS[job]:
            raise InputError(f"--{name.replace('_', '-')} cannot be used {job}. Remove it.")
    if options.group and columns:
        raise InputError("--columns cannot be used with --group. Remove it.")
    return job


@shared.reads(shared.TABLE | {"columns": _Causes})
@shared.grouped("options", CoarsenOptions)
def coarsen(
    reading: shared.Reading,
    options: CoarsenOptions,
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="A table for each intervention, a table with --by, or one linear model as .toml.",
        ),
    ],
    report: shared.Report = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Test or learn macro variables from interventions, or find them in a model.

    With --tau the exit status is 0 for consistent, 1 for inconsistent, 3 for undecided and 2 for
    bad input.
    """
    from headwater.cli.tables import check_model_and_report, read_tables
    from headwater.io.reading import check_readable

    job = _check_options(files, options, reading.columns)
    out = options.out
    check_model_and_report(out, report, files, force)
    result: Result
    if job == "with a model":
        check_readable(files[0])
        result = groupings = hw.causal.exact_groupings(
            hw.causal.read_model(files[0]), **options.given("limit")
        )
        if out:
            if not groupings:
                raise InputError("No grouping is exact, so --out has nothing to write. Remove it.")
            hw.causal.write(groupings[0].transformation, out)
    elif job == "with --tau":
        result = _test(read_tables(files, reading), options, seed)
    else:
        result = fit = _learn(read_tables(files, reading), options, bool(reading.columns), seed)
        if out:
            hw.causal.write(fit.to_sem(), out)
    inputs = listing((path.name for path in files), 3)
    tau = {"τ": "; ".join(options.tau)} if options.tau else {}
    settings = {"Input": inputs, **tau, "Seed": str(seed)}
    present(
        result,
        f"Macro variables of {inputs}",
        settings,
        as_json=json,
        report=report,
        written=[out] if out else [],
    )
    raise Exit(_STATUS.get(getattr(result, "verdict", ""), 0))

"""`headwater coarsen`: test or learn macro variables from data, or find them in a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from headwater import plot
from headwater.causal import Transformation, check_effects, exact_groupings, learn_macro, read_model
from headwater.causal.inspection import (
    MacroFit,
    NonlinearMacroFit,
    inside,
    macro_data,
    macro_inputs,
)
from headwater.causal.measurements import fresh, picked, quoted, rounded, varies
from headwater.cli.separate.describing import left_out
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.io.columns import column_positions
from headwater.io.options import ReadOptions
from headwater.io.reading import check_readable, read_recording
from headwater.io.recording import Recording
from headwater.jobs.causal.findings import Outcome, Outputs, warn_of_guesses
from headwater.jobs.causal.tables import with_names
from headwater.plot import macro as figures
from headwater.report.findings import Findings, Section

_MOST_GAPS_SHOWN = 8


@dataclass(frozen=True)
class CoarsenOptions:
    target: str | None
    tau: Sequence[str]
    groups: Sequence[str]
    by: str | None
    held_out: Sequence[str]
    acts_on: Sequence[str]
    tolerance: float | None
    limit: int | None
    seed: int
    form: str = "linear"
    states: int | None = None


def _refuse(reason: str, **flags: object) -> None:
    if given := [f"--{flag.replace('_', '-')}" for flag, value in flags.items() if value]:
        raise InputError(f"{listing(given)} cannot be used {reason}. Remove that.")


def _assignments(texts: Sequence[str], flag: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value or name in found:
            raise InputError(f"{flag} is {text!r}; it must be {form}, with each name given once.")
        found[name] = value
    return found


class _Tables:
    """The files, of which only the columns that are used need to hold numbers."""

    def __init__(
        self, paths: Sequence[Path], reading: ReadOptions, by: str | None, several: bool = True
    ) -> None:
        if len({path.resolve() for path in paths}) < len(paths):
            raise InputError("A file is given twice. Give each intervention's file once.")
        if len(paths) == 1 and by is None and several:
            raise InputError(
                "One file is one intervention, and at least 2 are needed. Give a file for each, or "
                "name the column of interventions with --by."
            )
        self.paths, self.by = paths, by
        self.recordings = [with_names(read_recording([path], reading)) for path in paths]
        self.first = self.recordings[0]
        for note in dict.fromkeys(note for found in self.recordings for note in found.notes):
            warn(note)

    @staticmethod
    def _place(recording: Recording, name: str) -> int:
        if name not in recording.names:
            hint = suggestion(name, recording.names) or f" It has {quoted(recording.names)}."
            raise InputError(f"{recording.paths[0]} has no column {name!r}.{hint}")
        return recording.names.index(name)

    def members(self, text: str) -> list[str]:
        return [self.first.names[k] for k in column_positions(self.first, text, "The list")]

    def _labels(self, recording: Recording, by: str) -> list[str]:
        if (k := self._place(recording, by)) in recording.text:
            labels = [str(cell) for cell in recording.text[k]]
        else:
            labels = ["" if np.isnan(x) else f"{x:.15g}" for x in recording.data[:, k]]
        if "" in labels:
            row = labels.index("")
            where = f"row {row}" if recording.lines is None else f"line {recording.lines[row]}"
            raise InputError(
                f"{by!r} is empty at {where} of {recording.paths[0]}. Name each row's intervention."
            )
        return labels

    def read(self, names: Sequence[str]) -> dict[str, pd.DataFrame]:
        names, parts = list(dict.fromkeys(names)), {}
        titles = [path.stem for path in self.paths]
        titles = titles if len(set(titles)) == len(titles) else list(map(str, self.paths))
        for title, recording in zip(titles, self.recordings, strict=True):
            values = recording.values([self._place(recording, name) for name in names])
            labels = [title] * len(values) if self.by is None else self._labels(recording, self.by)
            frame = pd.DataFrame(values, pd.Index(labels), names)
            parts[title] = frame if recording.usable is None else frame[recording.usable]
        whole = pd.concat(parts.values()).groupby(level=0, sort=False)
        return {str(name): rows.reset_index(drop=True) for name, rows in whole}


def _settings(paths: Sequence[Path], data: dict[str, pd.DataFrame]) -> dict[str, str]:
    sizes = (f"{name} ({len(frame):,} rows)" for name, frame in data.items())
    return {"Input": listing(path.name for path in paths), "Interventions": listing(sizes)}


def _no_model() -> NoReturn:
    raise InputError("A test of --tau makes no model for --out to write. Remove it.")


def _test(tables: _Tables, options: CoarsenOptions, target: str) -> Outcome:
    tau = _assignments(options.tau, "--tau", "NAME=EXPRESSION, as total=a+b")
    used = [name for key in tau for name in macro_inputs(key, tau[key], tables.first.names)]
    data = tables.read(used + [target] * (target not in tau))
    share = 0.2 if options.tolerance is None else options.tolerance
    result = check_effects(data, tau, target, tolerance=share, random_state=options.seed)
    means = [("intervention", *result.causes, target)]
    means += [(name, *(rounded(x, 5) for x in row.values())) for name, row in result.means.items()]
    gaps = [("first", "second", "in", "gap", "margin")]
    for gap in result.gaps[:_MOST_GAPS_SHOWN]:
        gaps.append((gap.first, gap.second, gap.aspect, rounded(gap.size), rounded(gap.margin, 3)))
    draw = partial(figures.effects, result, macro_data(data, tau, target, None)[1])
    sections = [
        Section(
            "The interventions",
            "Their means. If the effect is well defined, equal causes go with equal effects.",
            means,
            range(1, len(means[0])),
            draw,
        ),
        Section(
            "The largest gaps",
            f"How much more {target} is under the first than the second, where the causes are "
            "equal or against one line through all the means. A gap counts beyond "
            f"{rounded(result.tolerance, 3)} and beyond its margin.",
            gaps,
            range(3, 5),
        ),
    ]
    settings = _settings(tables.paths, data) | {"τ": "; ".join(map(" = ".join, tau.items()))}
    summary = f"{result.verdict.capitalize()}. {result.reason}"
    return Findings(
        f"Effects on {target}", summary, settings, sections, result.to_dict()
    ), _no_model


def _sum(terms: Sequence[tuple[str, float]], constant: float = 0.0) -> str:
    parts = [f"{rounded(weight)} × {name}".removeprefix("1 × ") for name, weight in terms if weight]
    parts += [rounded(constant)] * bool(constant or not parts)
    return parts[0] + "".join(f" - {p[1:]}" if p[0] == "-" else f" + {p}" for p in parts[1:])


def _linear_sections(fit: MacroFit, target: str | None) -> list[Section]:
    titles, equations = list(fit.tau), [("variable", "is")]
    equations += [(key, _sum(list(row.items()))) for key, row in fit.tau.items() if key != target]
    model = [("variable", "is, but for noise")]
    for key, row, constant in zip(titles, fit.adjacency, fit.intercept, strict=True):
        model.append((key, _sum(list(zip(titles, row, strict=True)), constant)))
    note = "A variable without causes has its mean under the first intervention."
    return [
        Section("τ", "Each macro variable, in the columns' own units.", equations),
        Section("The macro model", note, model),
    ]


def _nonlinear_sections(fit: NonlinearMacroFit, rows: pd.DataFrame) -> list[Section]:
    made = [("variable", "is made of", "states")[: 2 + bool(fit.states)]]
    for key, names in fit.groups.items():
        made.append((key, listing(names, 6), *[str(fit.states.get(key))] * bool(fit.states)))
    words = {"linear": "weighted sums", "unrestricted": "a network of all the columns"}
    shares = [("by", "variance explained")]
    shares += [(words.get(key, "these variables"), f"{x:.1%}") for key, x in fit.explained.items()]
    order = "States are numbered" if fit.states else "Its values are ordered"
    linear = "adequate too" if fit.linear_adequate else "inadequate"
    return [
        Section(
            "τ",
            f"Each macro variable is what its columns do to {fit.target}. {order} by that effect.",
            made,
            range(2, 3),
            lambda figure: figures.macro_variables(fit, rows, figure=figure),
        ),
        Section(
            "What they explain",
            f"Of {fit.target}, in rows that were not fitted. The linear form is {linear}.",
            shares,
            range(1, 2),
        ),
    ]


def _learn(tables: _Tables, options: CoarsenOptions, chosen: str | None) -> Outcome:
    given = _assignments(options.groups, "--group", "NAME=COLUMNS, as light=red,green,blue")
    groups, target = {name: tables.members(text) for name, text in given.items()}, options.target
    unused: dict[str, str] = {}
    if not groups:
        signals = [tables.first.names[k] for k in tables.first.having("signal")]
        names = [name for name in signals if name not in (target, options.by)]
        if names and chosen is None:
            live = varies(pd.concat(tables.read(names).values()).to_numpy())
            unused, names = dict.fromkeys(picked(names, ~live), "constant"), picked(names, live)
        if chosen is None:
            unused |= left_out(tables.first)
            unused = {name: why for name, why in unused.items() if name not in (target, options.by)}
            warn_of_guesses(unused)
        groups = {fresh("cause", {str(target)}): names}
    data = tables.read([*(n for names in groups.values() for n in names), *filter(None, [target])])
    acted = _assignments(options.acts_on, "--acts-on", "INTERVENTION=GROUPS")
    aside = [n for text in options.held_out for n in ([text] if text in data else text.split(","))]
    fit = learn_macro(
        data,
        groups,
        target=target,
        held_out=aside or None,
        acts_on={name: [x.strip() for x in text.split(",")] for name, text in acted.items()},
        form=options.form,
        states=options.states,
        random_state=options.seed,
    )
    if isinstance(fit, MacroFit):
        what, sections, titles = "weighted sum", _linear_sections(fit, target), list(fit.tau)
    else:
        what, titles = f"{fit.form} variable", [*fit.groups, fit.target]
        sections = _nonlinear_sections(fit, pd.concat(data.values()))
    learned = (
        f"Learned {counted(len(titles) - (target is not None or what != 'weighted sum'), what)}."
    )
    learned += "" if fit.adequate else f" The {options.form} form is inadequate."
    errors = [("intervention", "variable", "predicted", "observed", "error", "in deviations")]
    for p in fit.held_out:
        share = "" if p.error is None else f"{p.error:+.1%}"
        numbers = rounded(p.predicted, 5), rounded(p.observed, 5), share, f"{p.miss:+.2f}"
        errors.append((p.intervention, p.variable, *numbers))
    summary = f"{learned} Nothing could be held out."
    if worst := max(fit.held_out, key=lambda p: abs(p.miss), default=None):
        summary = (
            f"{learned} The worst held-out prediction, of "
            f"{worst.variable} under {worst.intervention!r}, is {rounded(worst.predicted, 5)} "
            f"against {rounded(worst.observed, 5)}: {abs(worst.miss):.2g} standard deviations off."
        )
    sections += [
        Section(
            "Held-out interventions",
            "Each mean is predicted from its macro causes, by a fit without that "
            "intervention. Deviations are the variable's own, within interventions.",
            errors,
            range(2, 6),
            partial(figures.held_out, fit) if fit.held_out else None,
        ),
    ]
    title = f"Macro variables of {listing(titles, 4)}"
    settings = _settings(tables.paths, data)
    if unused:
        settings["Left out"] = ", ".join(f"{name} ({why})" for name, why in unused.items())
    details = fit.to_dict() | {"left_out": unused}
    return Findings(title, summary, settings, sections, details), fit.to_sem


def _draw(problem: Transformation, figure: Figure) -> None:
    plot.graph(problem, figure=figure)


def _search(path: Path, limit: int) -> Outcome:
    check_readable(path)
    model = read_model(path)
    with inside(path):
        found = exact_groupings(model, limit=limit)
    sections = [
        Section(
            f"Grouping {k}: {counted(len(grouping.groups), 'variable')}",
            f"Exact. {grouping.check.reason}",
            [
                ("variable", "is the mean of"),
                *((a, listing(b)) for a, b in grouping.groups.items()),
            ],
            draw=partial(_draw, grouping.transformation),
        )
        for k, grouping in enumerate(found, 1)
    ]
    summary = f"Found {counted(len(found), 'exact grouping')} of {len(model.variables)} variables."
    if not found:
        summary += (
            " A group's members need equal total effects on every group, and each allowed "
            "intervention must set all of them or none."
        )
    entries = [
        {"groups": g.groups, "tau": g.transformation.tau, "check": g.check.to_dict()} for g in found
    ]

    def coarsest() -> Transformation:
        if not found:
            raise InputError("No grouping is exact, so --out has nothing to write. Remove it.")
        return found[0].transformation

    title, settings = f"Groupings of {path.name}", {"Input": path.name}
    return Findings(title, summary, settings, sections, {"groupings": entries}), coarsest


def coarsen_files(
    paths: Sequence[Path], reading: ReadOptions, options: CoarsenOptions, outputs: Outputs
) -> Findings:
    learning: dict[str, object]
    learning = {"group": options.groups, "hold_out": options.held_out, "acts_on": options.acts_on}
    learning |= {"form": options.form != "linear", "states": options.states}
    testing = {"tolerance": options.tolerance is not None}

    def work() -> Outcome:
        if any(path.suffix.lower() == ".toml" for path in paths):
            if len(paths) > 1:
                raise InputError(
                    "A model file must be the only input. Give it alone, or data alone."
                )
            given = {"tau": options.tau, "target": options.target, "by": options.by}
            _refuse("with a model", **given, **learning, **testing, columns=reading.columns)
            return _search(paths[0], options.limit or 10)
        _refuse("with data", limit=options.limit)
        if options.target is None and (options.tau or not options.groups):
            raise InputError(
                "Name the effect with --target COLUMN. Add --tau total=a+b to test that cause, "
                "or --columns a,b to learn their weights. Or give two or more --group, or a model."
            )
        if options.tau and options.target:
            _refuse("with --tau", **learning, columns=reading.columns, out=outputs.model)
            return _test(_Tables(paths, reading, options.by), options, options.target)
        _refuse("without --tau", **testing)
        _refuse("with --group", columns=options.groups and reading.columns)
        tables = _Tables(paths, reading, options.by, several=options.form == "linear")
        return _learn(tables, options, reading.columns)

    return outputs.produce(paths, work)

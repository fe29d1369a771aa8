"""`headwater discover`: read tables, find a causal model, and say how far to trust it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from headwater.causal import CausalEdge, Discovery, direction, discover
from headwater.causal.measurements import FEWEST_PAIRED_ROWS, left_out_note, rounded
from headwater.core.errors import InputError, counted, listing, silenced, warn
from headwater.io.options import ReadOptions
from headwater.jobs.causal.findings import Outcome, Outputs
from headwater.jobs.causal.linear_models import (
    DiscoverOptions,
    acyclic_findings,
    cyclic_findings,
    named_edges,
    pair_section,
)
from headwater.jobs.causal.tables import mixed_table, numeric_table
from headwater.plot import discovery as figures
from headwater.report.findings import Findings, Section


def _warn_of_left_out(aside: dict[str, str]) -> None:
    if aside:
        warn(f"{left_out_note(aside)} Choose the columns with --columns.")


def _base(
    paths: Sequence[Path],
    rows: str,
    names: Sequence[str],
    aside: dict[str, str],
    options: DiscoverOptions,
) -> Findings:
    files = listing((path.name for path in paths), 4)
    settings = {
        "Input": files,
        "Rows": rows,
        "Variables": f"{len(names)}: {listing(names, 10)}",
        "Left out": ", ".join(f"{name} ({role})" for name, role in aside.items()) or "nothing",
        "Method": f"{options.method}, alpha {options.alpha:g}, seed {options.seed}",
    }
    details = {"method": options.method, "variables": list(names), "left_out": aside}
    return Findings(f"Causes in {files}", "", settings, (), details)


def _targets(texts: Sequence[str], names: Sequence[str]) -> dict[str, list[str]] | None:
    """CONDITION=COLUMN,COLUMN. A condition's name may have = in it, as dose=5 does."""
    found: dict[str, list[str]] = {}
    for text in texts:
        condition, sign, listed = (part.strip() for part in text.rpartition("="))
        if not (sign and condition):
            raise InputError(f"--targets is {text!r}; it must be CONDITION=COLUMNS, as a=x,y.")
        columns = [listed] if listed in names else filter(None, map(str.strip, listed.split(",")))
        found.setdefault(condition, []).extend(columns)
    return found or None


def _edge_table(edges: Sequence[CausalEdge], lagged: bool) -> list[Sequence[str]]:
    table = [
        ("cause", "", "effect", "lag", "weight", "standard error", "confidence", "verdict", "why")
    ]
    for e in edges:
        weight, error = (
            ("", "") if e.weight is None else (rounded(e.weight), rounded(e.stderr or 0, 2))
        )
        ends = e.cause, "->" if e.directed else "?", e.effect, str(e.lag)
        table.append((*ends, weight, error, f"{e.confidence:.2f}", e.verdict, e.reason))
    return [row if lagged else row[:3] + row[4:] for row in table]


def _sections(result: Discovery, bootstrap: bool) -> Iterator[Section]:
    arrows = [
        figures.Arrow(e.cause, e.effect, e.verdict, e.confidence, e.directed, e.lag)
        for e in result.edges
    ]
    draw = (
        partial(figures.judged_graph, arrows, result.confounded)
        if arrows or result.confounded
        else None
    )
    meaning = (
        "is the share of bootstrap refits with the edge"
        if bootstrap
        else "ranks the edges, and is not a probability"
    )
    text = (
        f"The strongest evidence comes first. Confidence {meaning}. A weight is the change in the "
        "effect for one unit of the cause, along the best straight line. At ?, either end could be "
        "the cause. A supported edge passed every check: that is evidence, "
        "and only an intervention is proof."
        if result.edges
        else "No effect is beyond chance. A weak one could still be there."
    )
    if result.autoregressive:
        own = dict.fromkeys(edge.cause for edge in result.autoregressive)
        text += f" These also depend on their own past: {listing(own)}."
    lagged = bool(result.lags)
    yield Section("The graph", text, _edge_table(result.edges, lagged), range(3, 6 + lagged), draw)
    if result.confounded:
        text = "These pairs share an unmeasured cause. Neither acts directly on the other."
        yield Section("Hidden causes", text, [("one", "other"), *result.confounded])
    if result.next_intervention is not None:
        yield Section(
            "The next experiment",
            f"Set {result.next_intervention}, and record the rest. That would settle "
            f"{counted(len(result.settles), 'edge')}, the most of any variable: "
            f"{listing(result.settles)}.",
        )
    if result.targets:
        acts = [
            (condition, listing(f"{name} ({kind})" for name, kind in found.items()) or "nothing")
            for condition, found in result.targets.items()
        ]
        text = "A hard intervention cuts a variable off from its causes; a soft does not."
        yield Section("The conditions", text, [("condition", "acts on"), *acts])
    checks = [(check.name, check.text) for check in result.checks]
    yield Section("Why this model", f"It is {result.model}.", [("check", "finding"), *checks])


def _with_direction(result: Discovery, pair: pd.DataFrame, seed: int) -> tuple[Discovery, str, Any]:
    """Two columns also get the pairwise methods, and an edge that they reverse is ambiguous."""
    found = direction(pair.iloc[:, 0], pair.iloc[:, 1], random_state=seed)
    if found.verdict == "undecided":
        return result, "", found
    cause, effect = pair.columns[:: 1 if found.score > 0 else -1]
    sentence = f"Allowing for curves, {cause} causes {effect}. "
    if result.confounded:
        return result, "", found
    if not any(edge.directed and edge.cause == effect for edge in result.edges):
        return result, sentence, found
    reason = "the methods for a pair favour the reverse"
    edges = tuple(
        replace(e, verdict="ambiguous", directed=False, confidence=0.5, reason=reason)
        for e in result.edges
    )
    return (
        replace(result, edges=edges),
        f"{sentence}The graph has it the other way, so rely on neither. ",
        found,
    )


def _general(paths: Sequence[Path], reading: ReadOptions, options: DiscoverOptions) -> Outcome:
    frame, by, aside = mixed_table(paths, reading, options.by)
    names = [name for name in frame.columns if name != by]
    if options.targets and by is None:
        raise InputError(
            "--targets needs conditions: give a file for each, or name their column with --by."
        )
    with silenced():
        result = discover(
            frame,
            by,
            _targets(options.targets, names),
            options.lags,
            method=options.method,
            required=named_edges(options.required, names, "--require"),
            forbidden=named_edges(options.forbidden, names, "--forbid"),
            alpha=options.alpha,
            n_bootstrap=options.bootstrap or 0,
            random_state=options.seed,
        )
    _warn_of_left_out(aside := aside | dict(result.left_out))
    for note in result.notes[bool(result.left_out) :]:
        warn(note)
    names, lead, extra, pair = list(result.variables), "", [], None
    told = options.required or options.forbidden or by or result.lags
    if len(names) == 2 and options.method == "auto" and not told:
        rows = frame[names].dropna()
        if len(rows) >= FEWEST_PAIRED_ROWS and (rows.dtypes == np.float64).all():
            result, lead, found = _with_direction(result, rows, options.seed)
            extra, pair = (
                [pair_section(rows, found)],
                {"x": names[0], "y": names[1], **found.to_dict()},
            )
    confidence = np.zeros(result.adjacency.shape)
    for edge in result.edges:
        if not edge.lag:
            confidence[names.index(edge.effect), names.index(edge.cause)] = edge.confidence
    base = _base(paths, f"{result.rows:,} used, of {result.rows_given:,}", names, aside, options)
    details = {
        **result.to_dict(),
        **base.details,
        "confidence": confidence.tolist(),
        "direction": pair,
    }
    del details["notes"]  # they are among the warnings
    summary = (
        lead
        + result.summary()
        + " Read the warnings before relying on this." * bool(result.notes or aside)
    )
    sections = [*_sections(result, bool(options.bootstrap)), *extra]
    return replace(base, summary=summary, sections=sections, details=details), result.to_sem


def _linear(path: Path, reading: ReadOptions, options: DiscoverOptions) -> Outcome:
    frame, aside = numeric_table(path, reading)
    _warn_of_left_out(aside)
    base = _base([path], f"{len(frame):,}", list(frame.columns), aside, options)
    return (cyclic_findings if options.method == "cyclic" else acyclic_findings)(
        frame, options, base
    )


def discover_files(
    paths: Sequence[Path], reading: ReadOptions, options: DiscoverOptions, outputs: Outputs
) -> Findings:
    """Fit one table, or one for each condition, and write what was asked for."""
    conditions = len(paths) > 1 or options.by is not None or bool(options.targets)
    observed = options.method in ("lingam", "equal-variance") or (
        options.method == "cyclic" and not conditions
    )
    if observed and (conditions or options.lags):
        raise InputError(
            f"--method {options.method} takes one table of independent observations here. For "
            "several files, --by, --targets or --lags, leave out --method."
        )
    work = partial(_linear, paths[0]) if observed else partial(_general, paths)
    return outputs.produce(paths, partial(work, reading, options))

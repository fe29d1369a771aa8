"""`discover(latent=True)`: find the variables first, and then hold their graph to the data.

In the terms of causal abstraction, the encoder is τ and the targets are ω. The learned model is
true to the data if, under each condition, τ of the recorded rows is distributed as the model is
under ω of that condition. A quarter of the rows is held out to check that.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import stats
from sklearn.base import clone

from headwater.causal._discovery import reporting
from headwater.causal._discovery.columns import as_label, take_labels
from headwater.causal._discovery.latent_result import LatentCondition, LatentDiscovery
from headwater.causal._discovery.model_selection import linear_graph
from headwater.causal._discovery.result import Discovery
from headwater.causal._discovery.study import Targets, read_knowledge, read_study
from headwater.causal._discovery.verdicts import CausalEdge
from headwater.causal._macro.effects import EffectVerdict, Gap
from headwater.causal._macro.experiments import critical
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, silenced, warn
from headwater.core.result import VERDICTS, Notes
from headwater.core.validation import Data
from headwater.measure.independence import joint_autocorrelation_time
from headwater.separate import CausalICA
from headwater.separate.images import MAX_FEATURES, as_images
from headwater.trust import Audit, audit

_FITTED = 0.75  # the share of each condition's rows; the last are held out
_SIMULATED_ROWS = 5000
# In standard deviations. A gap beyond the first counts, as in `check_effects`. Unless every gap is
# shown to be within the second, there are too few rows to decide.
_TOLERANCE = 0.2
_WIDEST = 0.5

Tables = Mapping[Hashable, pd.DataFrame]  # of the variables, under each condition


class Measurements(NamedTuple):
    """The usable rows or images, and where they were in what the user gave."""

    values: pd.DataFrame | Array
    conditions: Array
    groups: Array | None
    places: Array
    index: pd.Index
    left_out: Mapping[str, str] = {}
    notes: Notes = ()


def read_measurements(
    data: Data, by: Data, groups: Data, time: Hashable, variables: Iterable[Hashable] | None
) -> Measurements:
    if by is None and not isinstance(data, Mapping):
        raise InputError(
            "Hidden variables are found from the conditions that change them. Name the column of "
            "conditions with by= or --by, or give a table for each condition."
        )
    parts = list(data.values()) if isinstance(data, Mapping) else [data]
    if parts and all(np.ndim(part) > 2 for part in parts):
        images = as_images([image for part in parts for image in part])
        frame = pd.DataFrame(index=range(sum(map(len, parts))))
        if isinstance(data, Mapping):
            by = np.repeat(list(map(as_label, data)), list(map(len, parts)))
        label, names = take_labels(frame, by, "by")
        group = None if groups is None else take_labels(frame, groups, "groups")[0]
        return Measurements(images, np.array(names)[label], group, frame.index, frame.index)

    study = read_study(data, by, None, groups, time, variables, MAX_FEATURES)
    study = study.without(np.array([str in map(type, states) for states in study.states]), "text")
    study = study.taking(np.argsort(study.places))
    table = pd.DataFrame({name: study.numbers(k) for k, name in enumerate(study.names)})
    unused = listing(f"{name!r} ({why})" for name, why in study.left_out.items())
    return Measurements(
        table,
        np.array(study.conditions)[study.condition],
        study.group if study.grouped else None,
        study.places,
        data.index if isinstance(data, pd.DataFrame) else pd.RangeIndex(study.rows_given),
        study.left_out,
        (f"Left out: {unused}.", *study.notes) if study.left_out else study.notes,
    )


def _capped(edges: Sequence[CausalEdge], findings: Audit) -> tuple[CausalEdge, ...]:
    """No edge is better supported than its two ends."""
    verdicts = {f"z{finding.component}": finding.verdict for finding in findings.findings}

    def capped(edge: CausalEdge) -> CausalEdge:
        end = max(edge.cause, edge.effect, key=lambda name: VERDICTS.index(verdicts[name]))
        if VERDICTS.index(verdicts[end]) <= VERDICTS.index(edge.verdict):
            return edge
        reason = f"{end} is itself {verdicts[end]}"
        return replace(edge, verdict=verdicts[end], reason=reason, grounds="")

    return tuple(map(capped, edges))


def _gaps(
    name: str, recorded: pd.DataFrame, modelled: pd.DataFrame, graph: Discovery, tests: int
) -> list[Gap]:
    """In each variable's mean and spread, and in the spread that its causes leave."""

    def aspects(table: pd.DataFrame) -> Array:
        rows = table[list(graph.variables)].to_numpy()
        centred = rows - rows.mean(axis=0)
        return np.hstack([rows, abs(centred), abs(centred - centred @ graph.adjacency.T)])

    first = aspects(recorded)
    second = aspects(modelled)
    time = max(map(joint_autocorrelation_time, recorded.to_numpy().T))
    # The model has an error of its own, from the rows that it was fitted on.
    errors = np.hypot(stats.sem(first) * np.sqrt(time / _FITTED), stats.sem(second))
    margins = critical(tests * first.shape[1], max(round(len(first) / time), 3)) * errors
    words = [f"{k} of {v}" for k in ("mean", "spread", "noise") for v in graph.variables]
    sizes = first.mean(axis=0) - second.mean(axis=0)
    return [Gap(name, "the model", *gap) for gap in zip(words, sizes, margins, strict=True)]


def _judged(gaps: list[Gap]) -> tuple[EffectVerdict, Gap]:
    conflicts = [gap for gap in gaps if abs(gap.size) > max(gap.margin, _TOLERANCE)]
    widest = max(conflicts or gaps, key=lambda gap: abs(gap.size) + gap.margin)
    if conflicts:
        return "inconsistent", widest
    return "consistent" if abs(widest.size) + widest.margin <= _WIDEST else "undecided", widest


def _graph(tables: Tables, targets: Targets, alpha: float, rng: Generator) -> Discovery:
    study = read_study(tables, targets=targets)
    knowledge = read_knowledge(study, (), (), None, alpha)
    evidence = linear_graph(study, knowledge, int(rng.integers(2**31)), is_inexact=True)
    graph = reporting.proposal(evidence, evidence.kept, evidence.edges(), evidence.confounded)
    with silenced():  # its advice is on columns and targets, which the user does not choose here
        return reporting.discovery(study, knowledge, graph, None, None)


def _conditions(
    encoder: CausalICA, fitted: Tables, unseen: Tables, graph: Discovery, rng: Generator
) -> Iterator[LatentCondition]:
    model = graph.to_sem()
    control = fitted[encoder.conditions_[0]].mean()
    for name, component in encoder.targets_.items():
        means = fitted[name].mean()
        spreads = fitted[name].std(ddof=0)
        effects = (means - control).to_dict(), spreads.to_dict()
        if name in encoder.unexplained_:
            yield LatentCondition(name, None, {}, "unexplained", None, *effects)
            continue
        target = None if component is None else f"z{component}"
        setting = {target: f"normal({means[target]:.6g}, {spreads[target]:.6g})"} if target else {}
        modelled = model.do(setting).sample(_SIMULATED_ROWS, random_state=rng)
        gaps = _gaps(name, unseen[name], modelled, graph, len(fitted))
        yield LatentCondition(name, target, setting, *_judged(gaps), *effects)


def discover_latent(
    given: Measurements, latent: bool | CausalICA, alpha: float, rng: Generator
) -> LatentDiscovery:
    for note in given.notes:
        warn(note)
    encoder = clone(latent) if isinstance(latent, CausalICA) else CausalICA()
    if encoder.random_state is None:
        encoder.set_params(random_state=int(rng.integers(2**31)))
    seen = pd.Series(given.places).groupby(given.conditions).rank(pct=True).to_numpy() <= _FITTED
    rows = given.values[seen], given.conditions[seen]
    encoder.fit(*rows)
    if encoder.n_components_ < 2:
        raise InputError(
            "The columns seem to hold one hidden variable, and a graph needs at least 2. "
            "hw.CausalICA or --method causal finds that one."
        )
    groups = None if given.groups is None else given.groups[seen]
    findings = audit(encoder, *rows, groups=groups, random_state=rng)

    latents = pd.DataFrame(encoder.transform(given.values), given.places).add_prefix("z")
    fitted, unseen = (
        {name: latents[part & (given.conditions == name)] for name in encoder.conditions_}
        for part in (seen, ~seen)
    )
    explained = {name: fitted[name] for name in fitted if name not in encoder.unexplained_}
    targets = {name: [f"z{k}"] for name, k in encoder.targets_.items() if k is not None}
    graph = _graph(explained, targets, alpha, rng)
    inherited = replace(
        graph,
        edges=_capped(graph.edges, findings),
        next_intervention=None,
        settles=(),
        rows_given=len(given.index),
        left_out=given.left_out,
        notes=given.notes,
    )
    return LatentDiscovery(
        **vars(inherited),
        audit=findings,
        conditions=tuple(_conditions(encoder, fitted, unseen, graph, rng)),
        encoder=encoder,
        latents=latents.reindex(range(len(given.index))).set_axis(given.index),
    )

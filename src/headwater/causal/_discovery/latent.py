"""`discover(latent=True)`: find the variables first, and then hold their graph to the data.

In the terms of causal abstraction, the encoder is τ and the targets are ω. The learned model is
true to the data if, under each condition, τ of the recorded rows is distributed as the model is
under ω of that condition. A quarter of the rows is held out to check that.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import clone

from headwater.causal._discovery.columns import as_label, take_labels
from headwater.causal._discovery.latent_result import LatentCondition, LatentDiscovery
from headwater.causal._discovery.result import Discovery
from headwater.causal._discovery.study import read_study
from headwater.causal._discovery.verdicts import CausalEdge
from headwater.causal._macro.effects import EffectVerdict, Gap
from headwater.causal._macro.experiments import critical
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, warn
from headwater.core.result import VERDICTS, Verdict
from headwater.core.validation import Data
from headwater.measure.independence import joint_autocorrelation_time
from headwater.separate import CausalICA
from headwater.separate.images import MAX_FEATURES, as_images
from headwater.trust import Audit, audit

_HELD_OUT = 0.25  # the last rows of each condition
_SIMULATED_ROWS = 5000
# In standard deviations. A gap beyond the first counts, as in `check_effects`. Unless every gap is
# shown to be within the second, there are too few rows to decide.
_TOLERANCE = 0.2
_WIDEST = 0.5


class Measurements(NamedTuple):
    """The usable rows or images, and where they were in what the user gave."""

    values: pd.DataFrame | Array
    conditions: Array
    groups: Array | None
    places: Array
    index: pd.Index
    left_out: Mapping[str, str] = {}
    notes: tuple[str, ...] = ()

    def rows(self, mask: Array) -> tuple[pd.DataFrame | Array, Array]:
        return self.values[mask], self.conditions[mask]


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
    return Measurements(
        table,
        np.array(study.conditions)[study.condition],
        study.group if study.grouped else None,
        study.places,
        data.index if isinstance(data, pd.DataFrame) else pd.RangeIndex(study.rows_given),
        study.left_out,
        study.notes,
    )


def _capped(edge: CausalEdge, verdicts: Mapping[str, Verdict], is_indirect: bool) -> CausalEdge:
    """No edge is better supported than its two ends."""
    weakest = max(edge.cause, edge.effect, key=lambda name: VERDICTS.index(verdicts[name]))
    verdict, reason = verdicts[weakest], f"{weakest} is itself {verdicts[weakest]}"
    if verdict == "supported" and is_indirect:
        verdict, reason = "plausible", "a variable that is not identified could lie between them"
    if VERDICTS.index(verdict) <= VERDICTS.index(edge.verdict):
        return edge
    return replace(edge, verdict=verdict, reason=reason, grounds="")


def _gaps(name: str, recorded: Array, modelled: Array, graph: Discovery, tests: int) -> list[Gap]:
    """In each variable's mean and spread, and in the spread that its causes leave."""

    def aspects(rows: Array) -> Array:
        centred = rows - rows.mean(axis=0)
        return np.hstack([rows, abs(centred), abs(centred - centred @ graph.adjacency.T)])

    first, second = aspects(recorded), aspects(modelled)
    time = max(map(joint_autocorrelation_time, recorded.T))
    # The model has an error of its own, from the rows that it was fitted on.
    errors = np.hypot(stats.sem(first) * np.sqrt(time / (1 - _HELD_OUT)), stats.sem(second))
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


@dataclass(frozen=True)
class Recovery:
    """The hidden variables, before their graph is known."""

    given: Measurements
    held_out: Array  # a mask
    encoder: CausalICA
    audit: Audit
    latents: pd.DataFrame  # in the usable rows

    @classmethod
    def of(cls, given: Measurements, encoder: CausalICA, rng: np.random.Generator) -> "Recovery":
        progress = pd.Series(given.places).groupby(given.conditions).rank(pct=True).to_numpy()
        held_out, encoder = progress > 1 - _HELD_OUT, clone(encoder)
        if encoder.random_state is None:
            encoder.set_params(random_state=int(rng.integers(2**31)))
        encoder.fit(*given.rows(~held_out))
        groups = None if given.groups is None else given.groups[~held_out]
        verdicts = audit(encoder, *given.rows(~held_out), groups=groups, random_state=rng)
        if encoder.n_components_ < 2:
            raise InputError(
                "The columns seem to hold one hidden variable, and a graph needs at least 2. "
                "hw.CausalICA or --method causal finds that one."
            )
        latents = pd.DataFrame(encoder.transform(given.values)).add_prefix("z")
        return cls(given, held_out, encoder, verdicts, latents)

    def tables(self, held_out: bool) -> dict[str, pd.DataFrame]:
        """The variables under each condition that the model explains, with the control first."""
        return {
            name: self.latents[(self.given.conditions == name) & (self.held_out == held_out)]
            for name in self.encoder.conditions_
            if name not in self.encoder.unexplained_
        }

    @property
    def targets(self) -> dict[str, list[str]]:
        return {name: [f"z{k}"] for name, k in self.encoder.targets_.items() if k is not None}

    def _conditions(self, graph: Discovery, rng: np.random.Generator) -> Iterator[LatentCondition]:
        model, fitted, unseen = graph.to_sem(), self.tables(False), self.tables(True)
        control = fitted[self.encoder.conditions_[0]].mean()
        for name in self.encoder.conditions_:
            rows = self.latents[self.given.conditions == name]
            shifts, spreads = (rows.mean() - control).to_dict(), rows.std(ddof=0).to_dict()
            if name not in fitted:
                yield LatentCondition(name, None, {}, "unexplained", None, shifts, spreads)
                continue
            (target,) = self.targets.get(name, [None])
            moments = fitted[name].agg(["mean", "std"])
            setting = {target: "normal({:.6g}, {:.6g})".format(*moments[target])} if target else {}
            modelled = model.do(setting).sample(_SIMULATED_ROWS, random_state=rng)
            recorded, modelled = unseen[name].to_numpy(), modelled[list(graph.variables)].to_numpy()
            verdict, gap = _judged(_gaps(name, recorded, modelled, graph, len(fitted)))
            yield LatentCondition(name, target, setting, verdict, gap, shifts, spreads)

    def result(self, graph: Discovery, rng: np.random.Generator) -> LatentDiscovery:
        given, verdicts = self.given, {f"z{f.component}": f.verdict for f in self.audit.findings}
        # What is known of an unidentified variable is its noise, so its causes seem to skip it.
        skipping = {edge.effect for edge in graph.edges if verdicts[edge.cause] == "ambiguous"}
        edges = tuple(_capped(edge, verdicts, edge.effect in skipping) for edge in graph.edges)
        unused = listing(f"{name!r} ({why})" for name, why in given.left_out.items())
        notes = (f"Left out: {unused}.", *given.notes) if given.left_out else given.notes
        for note in notes:
            warn(note)
        latents = self.latents.set_axis(given.places).reindex(range(len(given.index)))
        capped = replace(
            graph,
            edges=edges,
            next_intervention=None,
            settles=(),
            rows_given=len(given.index),
            left_out=given.left_out,
            notes=notes,
        )
        return LatentDiscovery(
            **vars(capped),
            audit=self.audit,
            conditions=tuple(self._conditions(graph, rng)),
            encoder=self.encoder,
            latents=latents.set_axis(given.index),
        )

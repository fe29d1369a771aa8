"""From a graph and its evidence to a `Discovery`: names, weights, verdicts and words."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from headwater.causal._discovery.direction import Direction
from headwater.causal._discovery.evidence import GraphEvidence
from headwater.causal._discovery.fitted import FittedGraph, fitted_model
from headwater.causal._discovery.mechanisms import Kind
from headwater.causal._discovery.result import AssumptionCheck, Discovery, Proposal
from headwater.causal._discovery.study import CausalStudy, Knowledge
from headwater.causal._discovery.verdicts import (
    GROUNDS,
    CausalEdge,
    EdgeEvidence,
    Link,
    judge,
    links_of,
    reversible,
)
from headwater.causal.measurements import picked, quoted, unit_scale
from headwater.core.arrays import Array
from headwater.core.errors import counted, listing, warn

# What each check says of the model, if it finds something.
_KINDS = {
    "categories": "categorical",
    "scale": "logarithmic",
    "nonlinearity": "nonlinear",
    "spread": "heteroscedastic",
    "noise": "non-Gaussian",
}


def _slopes(fitted: FittedGraph) -> dict[Link, tuple[float, float]]:
    """Least squares, with the larger of the usual standard error and White's."""
    study = fitted.study
    terms = fitted.terms
    slopes = {}
    numbers = [study.numbers(node) for node in range(terms.nodes)]
    for child, parents in enumerate(fitted.graph.parents):
        causes = [k for k in parents if numbers[k] is not None]
        if numbers[child] is None or not causes:
            continue
        held = [
            terms.columns[t]
            for t in terms.owned([k for k in parents if k not in causes])
            if terms.kinds[t] != Kind.SHIFT or fitted.shifted[terms.details[t], child]
        ]
        table = np.array([*(numbers[k] for k in (child, *causes)), *held])
        data, scale = unit_scale(table[:, fitted.rows(child)].T)
        y = data[:, 0]
        x = data[:, 1:]
        influence = np.linalg.pinv(x.T @ x, hermitian=True) @ x.T
        weights = influence @ y
        squares = (y - x @ weights) ** 2 * len(y) / max(len(y) - len(scale), 1)
        variances = np.maximum(influence**2 @ squares, (influence**2).sum(axis=1) * squares.mean())
        units = scale[0] / np.where(scale > 0, scale, np.inf)[1:]
        for k, cause in enumerate(causes):
            slopes[child, cause] = weights[k] * units[k], np.sqrt(variances[k]) * units[k]
    return slopes


def _targets(evidence: GraphEvidence) -> dict[str, dict[str, str]]:
    """A mere shift counts as a soft intervention only where the targets were not given."""
    study = evidence.study
    regimes = evidence.fitted.regimes
    return {
        condition: {
            study.names[child]: "hard" if k in regimes[child].hard else "soft"
            for child in np.flatnonzero(evidence.acted_on[k])
            if not study.declared or k in regimes[child].apart
        }
        for k, condition in enumerate(study.conditions)
        if condition
    }


def _checks(evidence: GraphEvidence) -> Iterator[AssumptionCheck]:
    fitted = evidence.kept
    study = evidence.study
    model = evidence.search.model

    def check(name: str, nodes: Iterable[int], text: str, otherwise: str = "") -> AssumptionCheck:
        among = [study.names[k] for k in nodes]
        return AssumptionCheck(
            name, bool(among), text.format(quoted(among)) if among else otherwise
        )

    if not study.numeric.all():
        yield check("categories", np.flatnonzero(~study.numeric), "Taken as categories: {}.")
    if model.logged:
        yield check("scale", model.logged, "These fit better as logarithms: {}.")
    if fitted.numeric:
        yield check(
            "nonlinearity",
            filter(fitted.nonlinear, fitted.numeric),
            "The causes of {} need more than a straight line, so they have curves.",
            "Every effect is fitted as a straight line.",
        )
        yield check(
            "spread",
            filter(fitted.heteroscedastic, fitted.numeric),
            "The noise of {} is heteroscedastic: its scale follows the causes, and is fitted too.",
            "Every noise is fitted with a constant scale.",
        )
        yield check(
            "noise",
            np.flatnonzero(evidence.shaped),
            "The noise of {} is not Gaussian, which helps to show directions and hidden causes.",
            "No noise is clearly other than Gaussian, so shapes show no direction or hidden cause.",
        )
    if model.batches:
        text = "Conditions shift many variables, so their means are not used as evidence."
        yield AssumptionCheck("batches", True, text)
    if model.least_gain:
        text = "No model fits exactly, so effects under 2% of the variance left are dropped."
        yield AssumptionCheck("faint effects", True, text)
    yield check(
        "hidden causes",
        np.unique(evidence.confounded),
        "Hidden causes act on {}.",
        "No hidden cause was found, though only a supported edge rules one out.",
    )
    yield check(
        "fit",
        np.flatnonzero(evidence.misfit | evidence.changed.any(axis=0)),
        "The noise of {} depends on other noise, on a cause or on the condition.",
        "Every noise is independent of the rest.",
    )


def _model_name(checks: Sequence[AssumptionCheck], fitted: FittedGraph) -> str:
    study = fitted.study
    kinds = [_KINDS.get(c.name) for c in checks if c.found]
    if fitted.search.model.equal_variance:
        kinds.append("of equal variance")
    parts = [listing(filter(None, kinds)) or "linear and Gaussian"]
    if study.lags:
        parts.append(f"over {counted(study.lags, 'lag')}")
    if len(study.conditions) > 1:
        parts.append(f"under {len(study.conditions)} conditions")
    return ", ".join(parts)


def _notes(evidence: GraphEvidence) -> Iterator[str]:
    study = evidence.study
    model = evidence.search.model
    if evidence.misfit.any():
        yield (
            f"The noise of {quoted(picked(study.names, evidence.misfit))} is still dependent. A "
            "hidden common cause, a cycle or a mechanism outside the model would do that, and any "
            "of them can make edges wrong. Confidence still ranks them."
        )
    if model.equal_variance and evidence.variances_differ:
        yield (
            "The noise variances differ, but the model takes them to be equal. Put the columns in "
            "the same units, or use another method."
        )
    stray = evidence.changed | (evidence.fitted.shifted & study.declared)
    if evidence.mixed:
        yield (
            "Nearly every condition moves nearly every column, and no single target explains it. "
            "The columns may be mixtures of the true variables, or come in batches, and then no "
            "column need cause another. Unmix them first, or correct for the batches."
        )
    elif stray.any():
        where = (f"{study.names[j]} under {study.conditions[k]!r}" for k, j in np.argwhere(stray))
        yield (
            "Some conditions act beyond their targets, as batch effects and side effects do: "
            f"{listing(where, 6)}. If one sets that variable, list it among the targets."
        )


def proposal(
    evidence: GraphEvidence,
    fitted: FittedGraph,
    edges: dict[Link, EdgeEvidence],
    confounded: Sequence[Link],
) -> Proposal:
    """The graph of `fitted`, which is the evidence's own unless another method found it."""
    checks = tuple(_checks(evidence))
    return Proposal(
        model=_model_name(checks, fitted),
        edges=edges,
        slopes=_slopes(fitted),
        order=fitted.graph.order,
        to_sem=partial(fitted_model, fitted, confounded),
        confounded=confounded,
        targets=_targets(evidence),
        checks=checks,
        notes=tuple(_notes(evidence)),
    )


def _next_intervention(
    study: CausalStudy, knowledge: Knowledge, edges: Mapping[Link, CausalEdge]
) -> tuple[int | None, list[Link]]:
    """The variable whose setting would test most edges, and those edges.

    Setting it tests its effects against hidden causes, and directs its other edges, which may
    direct more. A variable that was set already is passed over, and so is the first tier.
    """
    mask, directed, unsettled = np.zeros((3, study.count, study.count), bool)
    for link, edge in edges.items():
        if not edge.lag:
            mask[link] = True
            directed[link] = edge.directed
            unsettled[link] = edge.verdict not in ("supported", "required")
    undirected = unsettled & ~directed
    touching = unsettled.sum(axis=0) + undirected.sum(axis=1)
    touching[study.targets.any(axis=0) | (knowledge.tier == 0)] = 0
    options: list[tuple[int | None, list[Link]]] = [(None, [])]
    before = reversible(mask, directed)
    for node in np.argsort(-touching, kind="stable")[:8].tolist():
        if touching[node]:
            is_node = np.arange(study.count) == node
            after = reversible(mask, directed | is_node | is_node[:, None])
            tested = (unsettled & is_node) | (undirected & (is_node[:, None] | (before & ~after)))
            options.append((node, links_of(tested)))
    return max(options, key=lambda option: len(option[1]))


def discovery(
    study: CausalStudy,
    knowledge: Knowledge,
    graph: Proposal,
    bootstrap: Array | None,
    pair: Direction | None,
) -> Discovery:
    """The result, with each edge judged. It gives the warnings."""
    edges = {}
    adjacency = np.zeros((study.count,) * 2)
    for link, evidence in sorted(graph.edges.items(), key=lambda item: -item[1].confidence):
        effect, cause = link
        verdict, reason = judge(evidence, study.caveat)
        weight, stderr = map(float, graph.slopes[link]) if link in graph.slopes else (None, None)
        edges[link] = CausalEdge(
            cause=study.name(cause),
            effect=study.name(effect),
            lag=cause // study.count,
            verdict=verdict,
            confidence=float(evidence.confidence),
            directed=bool(evidence.directed),
            weight=weight,
            stderr=stderr,
            reason=reason,
            grounds=GROUNDS[evidence.grounds] if verdict == "supported" else "",
        )
        if cause < study.count:
            adjacency[link] = weight or 0.0
    columns = map(study.numbers, range(study.count))
    means = np.array([0.0 if column is None else column.mean() for column in columns])
    node, tested = _next_intervention(study, knowledge, edges)
    notes = [*study.notes, *graph.notes]
    # A time column that was read is no hidden cause.
    unused = [
        f"{name!r} ({why})"
        for name, why in study.left_out.items()
        if why != "time" or not study.timed
    ]
    if unused:
        named = listing(unused, len(unused))
        notes.insert(0, f"Left out: {named}. A column that is left out may be a hidden cause.")
    for note in notes:
        warn(note)
    return Discovery(
        variables=study.names,
        edges=tuple(edge for edge in edges.values() if edge.cause != edge.effect),
        confounded=tuple((study.names[min(k)], study.names[max(k)]) for k in graph.confounded),
        autoregressive=tuple(edge for edge in edges.values() if edge.cause == edge.effect),
        model=graph.model,
        checks=(*study.checks, *graph.checks),
        targets=graph.targets,
        next_intervention=None if node is None else study.names[node],
        settles=tuple(edge for link, edge in edges.items() if link in tested),
        lags=study.lags,
        rows=len(study.values),
        rows_given=study.rows_given,
        order=tuple(study.names[k] for k in graph.order),
        adjacency=adjacency,
        intercept=means - adjacency @ means,
        bootstrap=bootstrap,
        direction=pair,
        models=graph.models,
        left_out=study.left_out,
        notes=tuple(notes),
        _sem=graph.to_sem,
    )

"""From a reviewed graph to a `Discovery`: names, weights and words."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from headwater.causal._discovery.general.export import fitted_model
from headwater.causal._discovery.general.fitted import FittedGraph
from headwater.causal._discovery.general.review import Judgement, Link, Review
from headwater.causal._discovery.general.study import Study
from headwater.causal._discovery.result import AssumptionCheck, CausalEdge, Discovery
from headwater.causal.measurements import links, picked, quoted, unit_scale
from headwater.core.arrays import Array
from headwater.core.errors import counted, listing

Slopes = Mapping[Link, tuple[float, float]]


def as_numbers(study: Study, node: int) -> Array | None:
    """A column in its own units. Text with two states is 0 or 1, and with more has no units."""
    states, column = study.states[node % study.count], study.values[:, node]
    if states and not isinstance(states[0], str):
        return np.array(states)[column.astype(np.intp)]
    return column if len(states) <= 2 else None


def _slopes(fitted: FittedGraph) -> Slopes:
    """Least squares, with the larger of the usual error and White's."""
    study, terms, found = fitted.search.study, fitted.search.terms, {}
    for child, parents in enumerate(fitted.graph.parents):
        if (y := as_numbers(study, child)) is None:
            continue
        causes = {k: x for k in parents if (x := as_numbers(study, k)) is not None}
        held = [
            t
            for t in terms.owned([k for k in parents if k not in causes])
            if terms.terms[t].node >= 0 or fitted.shifted[terms.terms[t].detail, child]
        ]
        rows = fitted.search.rows(fitted.apart(child))
        data, scale = unit_scale(np.array([y, *causes.values(), *terms.columns[held]])[:, rows].T)
        influence = np.linalg.pinv(data[:, 1:].T @ data[:, 1:], hermitian=True) @ data[:, 1:].T
        weights = influence @ data[:, 0]
        squares = (
            (data[:, 0] - data[:, 1:] @ weights) ** 2 * len(data) / max(len(data) - len(scale), 1)
        )
        errors = np.sqrt(
            np.maximum(influence**2 @ squares, (influence**2).sum(axis=1) * squares.mean())
        )
        units = scale[0] / np.where(scale > 0, scale, np.inf)[1:]
        for k, parent in enumerate(causes):
            found[child, parent] = float(weights[k] * units[k]), float(errors[k] * units[k])
    return found


def _targets(review: Review) -> dict[str, dict[str, str]]:
    fitted, study = review.fitted, review.fitted.search.study
    found: dict[str, dict[str, str]] = {name: {} for name in study.conditions if name}
    for child, regimes in enumerate(fitted.regimes):
        shifts = (
            ()
            if study.declared or fitted.search.model.batches
            else np.flatnonzero(fitted.shifted[:, child])
        )
        for kind, conditions in (("soft", (*shifts, *regimes.soft)), ("hard", regimes.hard)):
            for k in conditions:
                found[study.conditions[k]][study.names[child]] = kind
    return found


def _checks(review: Review, time: AssumptionCheck) -> Iterator[AssumptionCheck]:
    fitted, study = review.kept, review.fitted.search.study
    names, model = study.names, fitted.search.model

    def check(name: str, among: Sequence[str], found: str, otherwise: str) -> AssumptionCheck:
        return AssumptionCheck(
            name, bool(among), found.format(quoted(among)) if among else otherwise
        )

    yield time
    if categories := [name for name, states in zip(names, study.states, strict=True) if states]:
        yield check("categories", categories, "Taken as categories: {}.", "")
    if logged := [names[k] for k in model.logged]:
        yield check("scale", logged, "These fit better as logarithms: {}.", "")
    if fitted.numeric:
        yield check(
            "nonlinearity",
            [names[k] for k in fitted.numeric if fitted.nonlinear(k)],
            "The causes of {} need more than a straight line, so they have curves.",
            "Straight lines fit.",
        )
        yield check(
            "spread",
            [names[k] for k in fitted.numeric if fitted.spreading(k)],
            "The size of the noise of {} follows its causes, and is fitted too.",
            "The size of each noise is steady.",
        )
        yield check(
            "noise",
            picked(names, review.shaped),
            "The noise of {} is not Gaussian, which helps to show directions.",
            "No continuous noise is clearly other than Gaussian, so its shape shows no direction.",
        )
    if model.batches:
        text = "Conditions shift many variables, so their means are not used as evidence."
        yield AssumptionCheck("batches", True, text)
    if model.least_gain:
        text = "No model fits exactly, so effects under 2% of the variance left are dropped."
        yield AssumptionCheck("faint effects", True, text)
    signs = review.confounded or any(j.doubt == "hidden" for j in review.judgements.values())
    text = "There are signs of some." if signs else "There is no sign of one."
    if not review.mostly_shaped:
        text += " With noise like this many would leave none, and an edge may stand in for one."
    yield AssumptionCheck("hidden causes", bool(signs), text)
    misfit = picked(names, review.misfit | review.changed.any(axis=0) | review.drifting)
    yield check(
        "fit",
        misfit,
        "The noise of {} depends on other noise, on a cause, on the condition or on the row.",
        "Every noise is independent of the rest.",
    )


def _model(checks: Sequence[AssumptionCheck], fitted: FittedGraph) -> str:
    found, study = {check.name for check in checks if check.found}, fitted.search.study
    if not fitted.numeric:
        text = "categorical"
    else:
        text = "nonlinear" if "nonlinearity" in found else "linear"
        text += " in logarithms" * ("scale" in found)
        noise = "non-Gaussian" if "noise" in found else "Gaussian"
        text += f" with {noise} noise" + " of changing size" * ("spread" in found)
        text += ", and partly categorical" * ("categories" in found)
    text += f", over {counted(study.lags, 'lag')}" * bool(study.lags)
    return text + f", under {len(study.conditions)} conditions" * (len(study.conditions) > 1)


def _notes(review: Review) -> Iterator[str]:
    fitted, study = review.fitted, review.fitted.search.study
    if review.misfit.any():
        yield (
            f"The noise of {quoted(picked(study.names, review.misfit))} is still dependent. A "
            "hidden common cause, a cycle or a mechanism outside the model would do that, and any "
            "of them can make edges wrong. Confidence still ranks them."
        )
    if (stray := review.changed | (fitted.shifted & study.declared)).any():
        where = (f"{study.names[j]} under {study.conditions[k]!r}" for k, j in np.argwhere(stray))
        yield (
            "Some conditions act beyond their targets, as batch effects and side effects do: "
            f"{listing(where, 6)}. If one sets that variable, list it among the targets."
            if study.declared and not fitted.search.model.batches
            else "The conditions differ by more than their targets explain, as batches and drugs "
            "with side effects do. Directions that rest on comparing them are less sure."
        )
    serial = np.zeros((study.count,) * 2, bool)
    for (effect, cause), judgement in review.judgements.items():
        serial[effect, cause % study.count] |= judgement.doubt in ("serial", "drift")
    if serial.any():
        yield (
            "Neighbouring rows are alike, as with drift or batches, so chance could give "
            f"{links(serial, study.names)}. Remove trends, or make each batch a condition."
        )


def named_edges(
    study: Study, judgements: Mapping[Link, Judgement], slopes: Slopes
) -> dict[Link, CausalEdge]:
    """Most confident first."""
    edges = {}
    for link in sorted(judgements, key=lambda link: -judgements[link].confidence):
        (effect, cause), found = link, judgements[link]
        ends = study.name(cause), study.name(effect), cause // study.count
        weight, error = slopes.get(link, (None, None))
        edges[link] = CausalEdge(
            *ends, found.verdict, found.confidence, found.directed, weight, error, found.reason
        )
    return edges


def linear_view(study: Study, edges: Mapping[Link, CausalEdge]) -> dict[str, Any]:
    adjacency = np.zeros((study.count,) * 2)
    for (effect, cause), edge in edges.items():
        if not edge.lag:
            adjacency[effect, cause] = edge.weight or 0.0
    columns = (as_numbers(study, k) for k in range(study.count))
    means = np.array([0.0 if column is None else column.mean() for column in columns])
    return {"adjacency": adjacency, "intercept": means - adjacency @ means}


def discovery(
    review: Review,
    time: AssumptionCheck,
    fitted: FittedGraph,
    judgements: Mapping[Link, Judgement],
    confounded: Sequence[Link],
) -> Discovery:
    """The graph of `fitted`, which is the review's own unless another method found it."""
    study, checks = fitted.search.study, tuple(_checks(review, time))
    edges = named_edges(study, judgements, _slopes(fitted))
    node, settled = review.best_intervention(judgements)
    notes = [*study.notes, *_notes(review)]
    return Discovery(
        variables=study.names,
        edges=tuple(edge for edge in edges.values() if edge.cause != edge.effect),
        confounded=tuple((study.names[min(pair)], study.names[max(pair)]) for pair in confounded),
        autoregressive=tuple(edge for edge in edges.values() if edge.cause == edge.effect),
        model=_model(checks, fitted),
        checks=checks,
        targets=_targets(review),
        next_intervention=None if node is None else study.names[node],
        settles=tuple(edge for link, edge in edges.items() if link in settled),
        lags=study.lags,
        rows=len(study.values),
        rows_given=study.rows_given,
        order=tuple(study.names[k] for k in fitted.graph.order),
        left_out=study.left_out,
        notes=tuple(notes),
        _sem=partial(fitted_model, fitted, confounded),
        **linear_view(study, edges),
    )

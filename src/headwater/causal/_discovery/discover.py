"""`hw.causal.discover`: from a table to a causal graph, with the evidence for each edge."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from headwater.causal._discovery.edges import CONFIDENCE_LIMIT
from headwater.causal._discovery.knowledge import read_knowledge
from headwater.causal._discovery.result import Discovery
from headwater.causal.measurements import Measurements, left_out_note, quoted
from headwater.core.errors import InputError, suggestion, warn
from headwater.core.parallel import fan_out, serial_blas
from headwater.core.validation import check_count, generator

METHODS = ("auto", "cyclic", "pc", "fci")


def discover(
    data: Any,
    by: Any = None,
    targets: Mapping[Any, Any] | None = None,
    lags: int | None = None,
    *,
    method: str = "auto",
    required: Any = (),
    forbidden: Any = (),
    alpha: float = 0.01,
    n_bootstrap: int = 0,
    random_state: Any = 0,
) -> Discovery:
    """Find what causes what, under the simplest model that the data allow.

    The data are tested for dependence in time, nonlinear effects, changing spread, Gaussian noise
    and hidden causes, and the model is chosen by what holds.

    Parameters
    ----------
    data : DataFrame or array of (samples, variables), or a mapping from conditions to such tables
        Columns may be numbers, counts or categories. Rows with missing values are left out.
    by : str, optional
        The column that names each row's condition.
    targets : mapping, optional
        For a condition, the variables that it set, wholly or in part. A condition that it leaves
        out is observational. Without it, the targets are estimated.
    lags : int, optional
        How many earlier rows can be causes. By default none, unless the rows test as a time series,
        and then as many as the data need.
    method : "auto", "cyclic", "pc" or "fci"
        "cyclic" fits a linear model with feedback to interventions, which "auto" does only if they
        show a cycle. "pc" and "fci" need causal-learn, and take one table of independent rows.
    required, forbidden : (cause, effect) pairs
        Direct edges. A required edge is instantaneous, and a forbidden one is so at every lag.
    alpha : float
        About the chance of keeping any edge that is not there. For PC and FCI, each test's level.
    n_bootstrap : int
        If above 0, an edge's confidence is its share among so many refits to resampled rows.
    random_state : int, Generator, RandomState or None

    Returns
    -------
    Discovery
        Its `edges` have `cause`, `effect`, `lag`, `verdict` and `confidence`. Pairs that only share
        a hidden cause are in `confounded`, and `to_sem()` gives the fitted model.

    Examples
    --------
    >>> import headwater as hw
    >>> truth = hw.causal.SEM({"dose": "normal(0, 1)", "pain": "-dose + normal(0, 1)"})
    >>> seen = truth.sample(500, random_state=0)
    >>> hw.causal.discover(seen).edges[0].verdict
    'ambiguous'
    >>> trial = {"seen": seen, "trial": truth.do(dose=2).sample(500, random_state=1)}
    >>> (edge,) = hw.causal.discover(trial, targets={"trial": ["dose"]}).edges
    >>> edge.cause, edge.effect, edge.verdict
    ('dose', 'pain', 'supported')
    """
    # These need Numba, which is slow to import.
    from headwater.causal._discovery.general import choosing, constraints, feedback, reporting
    from headwater.causal._discovery.general.lags import in_time
    from headwater.causal._discovery.general.study import read_study

    if method not in METHODS:
        raise InputError(
            f"method is {method!r}; it must be one of {quoted(METHODS)}."
            + suggestion(str(method), METHODS)
        )
    lags = None if lags is None else check_count("lags", lags, least=0)
    resamples, rng = check_count("n_bootstrap", n_bootstrap, least=0), generator(random_state)
    with serial_blas():
        study = read_study(data, by, targets)
        knowledge = read_knowledge(
            required, forbidden, alpha, Measurements(study.values, study.names)
        )
        told = knowledge.required.any() or knowledge.forbidden.any()
        if method != "auto" and (told or lags or resamples):
            raise InputError(
                f"The method {method} takes no required or forbidden edges, lags or bootstrap. "
                "Remove them, or use the method auto."
            )
        if method in ("pc", "fci") and len(study.conditions) > 1:
            raise InputError(f"The method {method} cannot use conditions. Use the method auto.")
        study, time = in_time(study, lags if method == "auto" else 0)
        if method == "cyclic" and not feedback.applies(study):
            raise InputError(
                "The method cyclic needs up to 40 numeric columns, and conditions with at least 2 "
                "known targets among them. For observations alone, use hw.causal.cyclic_models."
            )
        review = choosing.best_model(study, knowledge, [], int(rng.integers(2**31)))
        fitted, judgements, confounded = review.kept, dict(review.judgements), review.confounded
        if method in ("pc", "fci"):
            fitted, judgements, confounded = constraints.constraint_graph(review, method)
        if resamples:
            refit = partial(choosing.resampled, study, fitted.search.model, knowledge)
            masks = fan_out(refit, rng.integers(2**31, size=resamples).tolist(), "Resampling")
            shares = np.mean(masks, axis=0)
            for link, found in judgements.items():
                if found.verdict == "supported" and shares[link] < CONFIDENCE_LIMIT:
                    found = found._replace(verdict="ambiguous", doubt="refits")
                judgements[link] = found._replace(confidence=float(shares[link]))
        result = reporting.discovery(review, time, fitted, judgements, confounded)
        if method in ("pc", "fci"):
            result = replace(
                result, model=f"the graph of {method.upper()}, fitted as {result.model}"
            )
        elif feedback.applies(study) and not (told or resamples):
            result = feedback.with_feedback(review, result, method == "cyclic")
    notes = [left_out_note(study.left_out)] if study.left_out else []
    if time.found and not study.lags:
        notes.append(f"{time.text} Edges may be chance, or stand in for lagged effects.")
    result = replace(result, notes=(*notes, *result.notes))
    for note in result.notes:
        warn(note)
    return result

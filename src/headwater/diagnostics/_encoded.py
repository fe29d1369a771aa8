"""What the audit needs to know of an autoencoder. Only its active units are put to the test."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError, listing, silenced
from headwater.core.ranks import ranked
from headwater.diagnostics._dependence import measure_dependence
from headwater.diagnostics._given import given_conditions
from headwater.diagnostics._result import Audit, Finding
from headwater.diagnostics._shape import looks_gaussian, seen_briefly
from headwater.diagnostics._stability import BLOCKS, Found
from headwater.diagnostics._subjects import (
    FLOW_SPLITS,
    MOST_ROWS_COMPARED,
    Subject,
    check_auditable,
    sampled,
)
from headwater.separate._autoencoders.base import Autoencoder
from headwater.separate._auxiliary import usable_table
from headwater.separate._conditions import Coding
from headwater.separate._orthogonality import axis_steps

_MOST_CELLS_COMPARED = 2**24
_ROWS_FOR_SHAPE = 1000


def _refit(
    model: Autoencoder, data: Array, u: Any, compared: Array, rows: Array, seed: int
) -> Found:
    with silenced():
        fitted = model._for_refit(seed).fit(
            data[rows].reshape(-1, *model._shape), None if u is None else u.iloc[rows]
        )
    return Found(ranked(fitted._unmix(data[compared])[:, : max(fitted.n_active_, 1)]))


def _travelled(model: Autoencoder, sources: Array) -> Array:
    """Each source as the distance that it moves the channels: its shape, whatever the prior."""
    levels = np.quantile(sources, (1 + np.sin(np.linspace(-1, 1, 65) * np.pi / 2)) / 2, axis=0)
    lengths = np.cumsum(axis_steps(sources, levels, model._mix_active), axis=1)
    pairs = zip(sources.T, levels.T, lengths, strict=True)
    return standardise(np.column_stack([np.interp(s, at, [0, *far]) for s, at, far in pairs]))


def autoencoder(model: Autoencoder, X: Any, u: Any, rng: np.random.Generator) -> Subject:
    observed, count = model._new_data(X), max(model.n_active_, 1)
    data, conditional = observed.usable_values(), model._prior_kind == "conditional"
    check_auditable(len(data), model.n_components_)
    if u is None and conditional:
        raise InputError("This model's audit needs its auxiliary variable: hw.audit(model, X, u).")
    table = None if u is None else usable_table(u, observed)
    picks = sampled(len(data), min(MOST_ROWS_COMPARED, _MOST_CELLS_COMPARED // data.shape[1]), rng)
    codes, doubt = model._unmix(data[picks])[:, :count], model._doubt()
    values, gaussian = standardise(codes), np.zeros(count, bool)
    notes = ["Refits started from blends of the simpler solutions, and were compared by rank."]
    dependence = partial(measure_dependence, values)
    if table is not None:
        dependence = partial(given_conditions, values, Coding.of(table).read(table).take(picks))
        notes.append("Dependence was judged given the auxiliary variable.")
    if not conditional and not doubt:
        # On Gaussian data a VAE finds principal components, which recur and are independent. Few
        # rows are used so that the faint departures which training leaves do not hide that.
        gaussian = looks_gaussian(
            _travelled(model, codes)[sampled(len(codes), _ROWS_FOR_SHAPE, rng)]
        )
        notes.append(
            "The verdicts assume that the true sources act at right angles. A fit at right "
            "angles makes that likely, and does not prove it."
        )
        if table is None:
            from headwater.diagnostics._misfit import misfit  # JAX

            doubt = misfit(values, rng)
    if model.n_active_ == model.n_components_ < model.n_features_in_:
        notes.append(
            f"No unit is spare, and reconstruction misses {model.error_:.1%} of the variance. If "
            "that is more than noise, sources are missing: fit more components."
        )
    return Subject(
        len(data),
        ranked(values),
        partial(_refit, model, data, table, picks),
        dependence,
        gaussian,
        seen_briefly(values, BLOCKS),
        FLOW_SPLITS,
        over_time=False,
        curved=True,
        doubt=doubt,
        notes=notes,
        collapsed=range(model.n_active_, model.n_components_),
    )


def with_collapsed(audit: Audit, units: range) -> Audit:
    """Add the units that encode nothing. Their means are faint echoes of the others."""
    if not units:
        return audit
    words = (
        "It has collapsed to the prior, and encodes nothing.",
        "Ignore collapsed units. If reconstructions lack what you need, raise the precision.",
    )
    collapsed = [Finding(k, "ambiguous", 0.0, 0.0, 0.0, 0.0, False, (), *words) for k in units]
    return replace(
        audit,
        findings=(*audit.findings[: units.start], *collapsed),
        dependence=np.pad(audit.dependence, (0, units.stop - len(audit.findings))),
        leakage=np.pad(audit.leakage, (0, units.stop - len(audit.findings))),
        notes=(f"Collapsed, and so not tested: {listing(units, 16)}.", *audit.notes),
    )

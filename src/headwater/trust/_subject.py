"""What is under audit: a separator, its rows, and its sources on those that are compared."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from headwater.core.arrays import Array, standardise
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted
from headwater.core.stats.marginals import ranked
from headwater.core.validation import Observed
from headwater.separate.conditions import auxiliary_table
from headwater.separate.contract import Assumptions, sources_of
from headwater.separate.foreign import Foreign, as_separator
from headwater.separate.runs import stretches
from headwater.separate.views import ViewStack

BLOCKS = 32
MOST_ROWS_COMPARED, _MOST_CELLS_COMPARED = 50_000, 2**24
_ROWS_PROBED = 20_000
_SECONDS_COMPARED = 40  # of sound


def check_auditable(rows: int, channels: int) -> None:
    """Each half must be large enough to fit."""
    fewest = max(2 * BLOCKS, 2 * channels + BLOCKS + 2)
    if rows < fewest:
        raise InputError(
            f"Too few rows to audit: there are {rows:,}, and refitting "
            f"{counted(channels, 'channel')} on halves needs at least {fewest:,}. "
            "Record more samples, or use fewer channels."
        )


def sampled(rows: int, most: int, rng: np.random.Generator) -> Array:
    """One row at random from each stretch: a fixed stride could lock on to a periodic source."""
    edges = np.linspace(0, rows, min(rows, most) + 1).round().astype(int)
    return rng.integers(edges[:-1], edges[1:])


def group_numbers(groups: Any, observed: Observed) -> Array | None:
    """The usable rows' groups, numbered from 0 in the order in which they first appear."""
    if groups is None:
        return None
    rows = len(observed.values)
    if np.shape(groups) != (rows,):
        raise InputError(
            f"groups has shape {np.shape(groups)}, and needs one label for each of the {rows:,} "
            "rows, such as the row's trial or document."
        )
    labels = pd.Series(groups)
    if observed.usable is not None:
        labels = labels[observed.usable]
    if labels.hasnans:
        raise InputError(f"The group of row {labels.isna().idxmax()} is missing. Give it a label.")
    if labels.nunique() < 2:
        raise InputError("All the rows are in one group, and two halves need at least two groups.")
    return pd.factorize(labels)[0]


def pooled(stack: ViewStack, by_rank: bool) -> Array:
    """A row's views, one under another, so that a check sees each view and not just their mean."""
    values = stack.values.transpose(2, 0, 1).copy()
    for k, present in enumerate(stack.present):
        if present.any():
            values[present, k] = (ranked if by_rank else standardise)(values[present, k])
    rows = values[stack.present.T]
    if stack.seen.all():
        return rows
    if not by_rank:  # zeros that two components have in the same rows would tie them together
        lacking = ~np.broadcast_to(stack.seen, values.shape)[stack.present.T]
        rows[lacking] = np.random.default_rng(0).normal(size=lacking.sum())
    return standardise(rows)


def active_sources(model: Any, data: Observed) -> Array:
    """Standardised, and without the units that encode nothing, unless none does."""
    count = max(model.n_components_ - model.assumptions().collapsed, 1)
    return standardise(sources_of(model, data)[:, :count])


@dataclass(frozen=True)
class Subject:
    model: Any  # a Separator, and a ViewSeparator if views identify it
    assumed: Assumptions
    data: Observed  # compact
    side: pd.DataFrame | None  # the auxiliary variable
    picks: Array  # the rows on which sources are compared
    groups: Array | None = None  # each row's group, as a number

    @classmethod
    def of(
        cls,
        model: Any,
        X: Any,
        u: Any,
        criteria: Criteria,
        rng: np.random.Generator,
        groups: Any = None,
    ) -> "Subject":
        model, observed = as_separator(model, X)
        assumed = model.assumptions(criteria)
        if u is None and "auxiliary" in assumed.identified_by:
            raise InputError(
                "This model's audit needs its auxiliary variable: hw.audit(model, X, u)."
            )
        if u is not None and "views" in assumed.identified_by:
            raise InputError(
                "A multi-view model takes no auxiliary variable: hw.audit(model, views)."
            )
        side, data = None if u is None else auxiliary_table(u, observed), observed.compact()
        rows, channels = data.values.shape
        wanted = max(MOST_ROWS_COMPARED, round(_SECONDS_COMPARED * assumed.rate))
        most, width = min(wanted, _MOST_CELLS_COMPARED // channels), channels
        if "views" in assumed.identified_by:
            views = [model.view(k) for k in range(model.n_views_)]
            most, width = max(most // len(views), 5000), max(v.n_features_in_ for v in views)
        check_auditable(rows, model.n_components_ if assumed.trained else width)
        if isinstance(model, Foreign):
            model = model.probed(data, side, stretches(rows, _ROWS_PROBED))
            assumed = model.assumptions(criteria)
        picks = stretches(rows, most) if assumed.context else sampled(rows, most, rng)
        return cls(model, assumed, data, side, picks, group_numbers(groups, observed))

    @property
    def rows(self) -> int:
        return len(self.data.values)

    @property
    def nonlinear(self) -> bool:
        return self.assumed.up_to == "monotone"

    @cached_property
    def compared(self) -> Observed:
        return self.data.take(self.picks)

    def in_context(self) -> tuple[Observed, Array]:
        """The compared rows with the neighbours that the model needs, and their places in those.

        A filter rings at the ends of an excerpt, as it does not in the whole recording.
        """
        reach, wanted = self.assumed.context, []
        for own in np.split(self.picks, self.compared.starts[1:]):
            wanted.append(np.arange(max(own[0] - reach, 0), min(own[-1] + reach + 1, self.rows)))
        rows = np.unique(np.concatenate(wanted))
        return self.data.take(rows), np.searchsorted(rows, self.picks)

    @cached_property
    def views(self) -> ViewStack | None:
        if "views" not in self.assumed.identified_by:
            return None
        stack = self.model.by_view(self.compared.values)
        if not stack.present.any(axis=1).all():
            raise InputError(
                "The audit refits every view, so none may be None or missing throughout."
            )
        return stack

    @cached_property
    def sources(self) -> Array:
        """Standardised, on the rows being compared."""
        if self.views is not None:
            return pooled(self.views, False)
        return active_sources(self.model, self.compared)

    def in_order(self, most: int) -> "Subject":
        """The same, but compared on consecutive rows."""
        if len(self.picks) == self.rows <= most:
            return self
        return replace(self, picks=stretches(self.rows, most))

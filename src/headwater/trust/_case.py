"""What is under audit: a fitted model, its rows, and its sources on a sample of those rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.random import Generator, default_rng
from sklearn.base import BaseEstimator

from headwater.core.arrays import Array, standardise
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted
from headwater.core.stats.marginals import ranked
from headwater.core.validation import Data, Observed
from headwater.separate.conditions import auxiliary_table
from headwater.separate.contract import Assumptions, Separator, ViewSeparator, sources_of
from headwater.separate.foreign import Foreign, as_separator
from headwater.separate.runs import stretches
from headwater.separate.views import ViewStack

BLOCKS = 32  # the most stretches that the rows are cut into, to be dealt into halves
# Sources are compared on a sample of the rows, which bounds the audit's time and memory.
MOST_ROWS_COMPARED = 50_000
_MOST_CELLS_COMPARED = 2**24
_SECONDS_COMPARED = 40  # of sound, whose rows are worth less
_ROWS_PROBED = 20_000  # to learn whether another library's model uses time


def check_auditable(rows: int, channels: int) -> None:
    """Refuse data whose halves would be too small to fit."""
    fewest = max(2 * BLOCKS, 2 * channels + BLOCKS + 2)
    if rows < fewest:
        raise InputError(
            f"Too few rows to audit: there are {rows:,}, and refitting "
            f"{counted(channels, 'channel')} on halves needs at least {fewest:,}. "
            "Record more samples, or use fewer channels."
        )


def sampled(rows: int, most: int, rng: Generator) -> Array:
    """One row at random from each stretch: a fixed stride could lock on to a periodic source."""
    edges = np.linspace(0, rows, min(rows, most) + 1).round().astype(int)
    return rng.integers(edges[:-1], edges[1:])


def group_numbers(groups: Data, observed: Observed) -> Array | None:
    """The usable rows' groups, numbered from 0 in the order in which they first appear."""
    if groups is None:
        return None
    rows = len(observed.values)
    if np.shape(groups) != (rows,):
        raise InputError(
            f"groups has shape {np.shape(groups)}, and needs one label for each of the {rows:,} "
            "rows, such as the row's trial or document."
        )
    labels = pd.Series(np.asarray(groups))
    if observed.usable is not None:
        labels = labels[observed.usable]
    if labels.hasnans:
        raise InputError(f"The group of row {labels.isna().idxmax()} is missing. Give it a label.")
    if labels.nunique() < 2:
        raise InputError("All the rows are in one group, and two halves need at least two groups.")
    return pd.factorize(labels)[0]


def sources_for_comparison(model: Any, data: Observed, by_rank: bool = False) -> Array:
    """The model's standardised sources, without any last units that encode nothing.

    Several views each give their own estimate of a row's sources. These come one under another,
    so that the audit sees each view and not just their mean.
    """
    rescale = ranked if by_rank else standardise
    assumed = model.assumptions()
    if "views" not in assumed.identified_by:
        active = max(model.n_components_ - assumed.collapsed, 1)
        return rescale(sources_of(model, data)[:, :active])
    stack = model.by_view(data.values)
    values = stack.values.transpose(2, 0, 1).copy()
    for view in np.flatnonzero(stack.present.any(axis=1)):
        values[stack.present[view], view] = rescale(values[stack.present[view], view])
    if not by_rank:  # zeros that two components have in the same views would tie them together
        unseen = ~np.broadcast_to(stack.seen, values.shape)
        values[unseen] = default_rng(0).normal(size=unseen.sum())
    return standardise(values[stack.present.T])


@dataclass(frozen=True)
class AuditCase:
    model: Separator
    assumed: Assumptions
    data: Observed  # without the rows that are marked bad
    picks: Array  # the rows on which sources are compared
    auxiliary: pd.DataFrame | None = None
    groups: Array | None = None  # for each row, the number of the group that it stays with
    in_time: bool = True  # False if the order of the rows means no more than that near is alike

    @classmethod
    def of(
        cls,
        estimator: BaseEstimator,
        X: Data,
        u: Data,
        groups: Data,
        criteria: Criteria,
        rng: Generator,
    ) -> "AuditCase":
        """Check what a user passed to the audit."""
        model, observed = as_separator(estimator, X)
        assumed = model.assumptions(criteria)
        if u is None and assumed.identified_by & {"auxiliary", "mechanisms"}:
            raise InputError(
                "This model's audit needs its auxiliary variable: hw.audit(model, X, u)."
            )
        auxiliary = None if u is None else auxiliary_table(u, observed)
        data = observed.compact()
        rows, width = data.values.shape
        most = max(MOST_ROWS_COMPARED, round(_SECONDS_COMPARED * assumed.rate))
        most = min(most, _MOST_CELLS_COMPARED // width)
        if "views" in assumed.identified_by:
            if u is not None:
                raise InputError(
                    "A multi-view model takes no auxiliary variable: hw.audit(model, views)."
                )
            most = max(most // model.n_views_, MOST_ROWS_COMPARED // 10)
            width = model.n_components_
        whitens_channels = assumed.independent and not assumed.trained
        check_auditable(rows, width if whitens_channels else model.n_components_)
        if isinstance(model, Foreign):
            model = model.probed(data, auxiliary, stretches(rows, _ROWS_PROBED))
            assumed = model.assumptions(criteria)
        picks = stretches(rows, most) if assumed.context else sampled(rows, most, rng)
        return cls(model, assumed, data, picks, auxiliary, group_numbers(groups, observed))

    @property
    def rows(self) -> int:
        return len(self.data.values)

    @property
    def nonlinear(self) -> bool:
        return self.assumed.up_to == "monotone"

    @cached_property
    def compared(self) -> Observed:
        return self.data.take(self.picks)

    @cached_property
    def sources(self) -> Array:
        """Standardised, on the rows being compared."""
        return sources_for_comparison(self.model, self.compared)

    @cached_property
    def views(self) -> ViewStack | None:
        """Each view's own estimate of the sources, if views identify them."""
        if "views" not in self.assumed.identified_by:
            return None
        stack = cast(ViewSeparator, self.model).by_view(self.compared.values)
        if not stack.present.any(axis=1).all():
            raise InputError(
                "The audit refits every view, so none may be None or missing throughout."
            )
        return stack

    def in_order(self, most: int) -> "AuditCase":
        """The same, but compared on at most so many consecutive rows."""
        if len(self.picks) == self.rows <= most:
            return self
        return replace(self, picks=stretches(self.rows, most))

    def in_context(self) -> tuple[Observed, Array]:
        """The compared rows with the neighbours that the model needs, and their places in those.

        A filter rings at the ends of an excerpt, as it does not in the whole recording.
        """
        reach = self.assumed.context
        padded = [
            np.arange(max(run[0] - reach, 0), min(run[-1] + reach + 1, self.rows))
            for run in np.split(self.picks, self.compared.starts[1:])
        ]
        rows = np.unique(np.concatenate(padded))
        return self.data.take(rows), np.searchsorted(rows, self.picks)

"""Read several views of the same rows, in which a view may be missing from some rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import pandas as pd

from headwater.core.arrays import Array, autocorrelation
from headwater.core.errors import InputError
from headwater.core.stats.marginals import autocorrelation_time
from headwater.core.validation import Data, Observed, as_observed, unwrapped
from headwater.separate.images import check_features, image_layout

MAX_VIEWS = 512
FEWEST_ROWS_IF_WIDE = 100  # a view with fewer, and more channels, is more likely transposed
CHANCE = 4  # standard errors, which a correlation must exceed
LEAST_SHARING = 0.1  # a weaker correlation is of no use, however sure it is
_ROWS_FOR_AUTOCORRELATION = 20_000


@dataclass(frozen=True)
class View:
    name: str  # as messages refer to it
    observed: Observed  # of the rows that are present
    present: Array
    image: tuple[int, ...] = ()  # the shape of each, if the rows are flattened images
    source: Data = None  # what it was read from

    @property
    def values(self) -> Array:
        return self.observed.values

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image or self.values.shape[1:]

    @cached_property
    def _places(self) -> Array:
        return np.maximum(np.cumsum(self.present) - 1, 0)

    def at(self, rows: Array) -> Array:
        """The values in these of all the rows. Where it is missing, a neighbour stands in."""
        return self.values[self._places[rows]]

    def spread(self, values: Array, fill: float = np.nan) -> Array:
        """`values`, one for each row that is present, among all the rows."""
        whole = np.full((len(self.present), *values.shape[1:]), fill, np.result_type(values, "f4"))
        whole[self.present] = values
        return whole


def read_view(source: Data, name: str, channels: Sequence[str] | None = None) -> View:
    """A row that is NaN throughout, or in a BAD span, is missing."""
    data = source if hasattr(source, "columns") else unwrapped(source)
    image = data.shape[1:] if isinstance(data, np.ndarray) and data.ndim > 2 else ()
    blank: Array | np.bool_ = np.False_
    try:
        if image:
            image_layout(image)
            check_features(prod(image))
            data = data.reshape(len(data), prod(image))
        if isinstance(data, np.ndarray | pd.DataFrame) and data.ndim == 2:
            blank = np.asarray(pd.isna(data)).all(axis=1)
        if blank.any():
            # Filled rather than dropped, so that a message about another row gives its own number.
            data = data.copy()
            data[blank] = 0
        observed = as_observed(data, channels)
    except InputError as error:
        hint = " A view is missing from a row only if all its channels are."
        raise InputError(f"In {name}: {error}{hint if 'NaN' in str(error) else ''}") from None
    usable = np.ones(len(observed.values), bool) if observed.usable is None else observed.usable
    present = usable & ~blank
    values = observed.values if present.all() else observed.values[present]
    return View(name, Observed(values, observed.names), present, image, source)


@dataclass(frozen=True)
class ViewStack:
    """Views with one number of columns, which are 0 in the rows that a view is missing from."""

    values: Array  # (views, d, rows)
    present: Array  # (views, rows)
    sees: Array | None = None  # (views, d): whether each has each component, unless all have all

    def take(self, rows: Array) -> "ViewStack":
        return ViewStack(self.values[..., rows], self.present[:, rows], self.sees)

    def occupied(self) -> "ViewStack":
        """The rows that have any view."""
        return self.take(np.flatnonzero(self.present.any(axis=0)))

    def of_components(self, chosen: Array) -> "ViewStack":
        return ViewStack(self.values[:, chosen], self.present, self.seen[:, chosen])

    def moments(self) -> tuple[Array, Array]:
        """The means and the standard deviations, (views, d), over the rows that are present."""
        count = np.maximum(self.present.sum(axis=1), 1)[:, None]
        mean = self.values.sum(axis=2) / count
        squares = ((self.values - mean[..., None]) ** 2 * self.present[:, None]).sum(axis=2)
        return mean, np.maximum(np.sqrt(squares / count), 1e-12)

    @property
    def seen(self) -> Array:
        return np.ones(self.values.shape[:2], bool) if self.sees is None else self.sees

    @property
    def overlap(self) -> Array:
        """(views, views): in how many rows both are present."""
        return self.present.astype(np.float64) @ self.present.T

    def correlations(self) -> Array:
        """(d, views, views): each component's, over the rows in which both views are present."""
        present = self.present.astype(np.float64)
        centred = ((self.values - self.moments()[0][..., None]) * present[:, None]).swapaxes(0, 1)
        squares = centred**2 @ present.T
        scale = np.sqrt(squares * squares.mT)
        return centred @ centred.mT / np.maximum(scale, 1e-300)

    def sharing(self) -> Array:
        """Each component's mean correlation between two views that have it."""
        pairs = self.pairs()
        return (self.correlations() * pairs).sum(axis=(1, 2)) / pairs.sum(axis=(1, 2)).clip(1)

    def pairs(self) -> Array:
        """(d, views, views): whether two different views overlap, and both have the component."""
        sees = self.seen.T[:, None]
        return sees & sees.mT & (self.overlap > 2) & ~np.eye(len(self.present), dtype=bool)

    def shared_by(self) -> Array:
        """(views, d): whether each view's component agrees with another's, beyond chance."""
        return self.least_sharing() < (self.correlations() * self.pairs()).max(axis=2).T

    def least_sharing(self) -> Array:
        """For each component, the correlation between two views that counts as sharing it."""
        return np.maximum(CHANCE / np.sqrt(self.effective_rows()), LEAST_SHARING)

    def effective_rows(self) -> Array:
        """For each component, how many independent rows would give as steady a correlation."""
        seen = self.values[:, :, :_ROWS_FOR_AUTOCORRELATION]
        lagged = np.mean([autocorrelation(view.T) for view in seen], axis=0)
        return self.present.sum(axis=1).mean() / autocorrelation_time(lagged**2)

    def with_others(self) -> Array:
        """(views, d): each view's mean correlation with the others."""
        return (self.correlations() * self.pairs()).sum(axis=2).T / (len(self.present) - 1)

    def significance(self) -> Array:
        """For each view, the best of its correlations `with_others`, in standard errors."""
        pairs_of_rows = (len(self.present) - 1) * self.effective_rows()
        return (self.with_others() * np.sqrt(pairs_of_rows)).max(axis=1)


@dataclass(frozen=True)
class PooledViews:
    """What some views say of the sources: their weighted mean and its precision, (d, rows)."""

    mean: Array
    precision: Array

    @classmethod
    def of(cls, stack: ViewStack, noise: Array) -> "PooledViews":
        precision = noise.T**-2.0 @ stack.present
        total = np.einsum("vd,vdn->dn", noise**-2.0, stack.values)
        return cls(total / np.where(precision > 0, precision, np.nan), precision)

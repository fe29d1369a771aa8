"""Read several views of the same rows, in which a view may be missing from some rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
import pandas as pd

from headwater.core import eeg
from headwater.core.arrays import Array, autocorrelation
from headwater.core.errors import InputError, counted, listing
from headwater.core.labels import check_same_rows, index_of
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
    observed: Observed  # of the rows that are present
    present: Array
    image: tuple[int, ...] = ()  # the shape of each, if the rows are flattened images
    row_names: list[str] | None = None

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

    def spread(self, values: Array, fill: float) -> Array:
        """`values`, one for each row that is present, among all the rows."""
        whole = np.full((len(self.present), *values.shape[1:]), fill, np.result_type(values, "f4"))
        whole[self.present] = values
        return whole


def _blank_rows(data: Data) -> Array | None:
    if isinstance(data, pd.DataFrame):
        return data.isna().all(axis=1).to_numpy()
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind == "f" and data.size:
        return np.asarray(np.isnan(data).all(axis=1))
    return None


def read_view(data: Data, name: str, channels: Sequence[str] | None = None) -> View:
    """A row that is NaN throughout, or in a BAD span, is missing."""
    if not eeg.is_mne(data) and not hasattr(data, "columns"):
        data = unwrapped(data)
    if isinstance(data, np.ndarray) and data.ndim > 2:
        try:
            image_layout(data.shape[1:])
            check_features(prod(data.shape[1:]))
        except InputError as error:
            raise InputError(f"In {name}: {error}") from None
        return replace(
            read_view(data.reshape(len(data), prod(data.shape[1:])), name), image=data.shape[1:]
        )
    blank = _blank_rows(data)
    if blank is not None and blank.any():
        # Filled rather than dropped, so that a message about another row gives its own number.
        data = data.copy()
        data[blank] = 0
    try:
        observed = as_observed(data, channels)
    except InputError as error:
        hint = " A view is missing from a row only if all its channels are."
        raise InputError(f"In {name}: {error}{hint if 'NaN' in str(error) else ''}") from None
    present = np.ones(len(observed.values), bool) if observed.usable is None else observed.usable
    if blank is not None:
        present = present & ~blank
    values = observed.values if present.all() else observed.values[present]
    return View(Observed(values, observed.names), present, row_names=index_of(data, ["string"]))


def as_list(views: Data) -> list[Data]:
    if not isinstance(views, list | tuple) and getattr(views, "ndim", 0) != 3:
        raise InputError(
            f"The views were given as one {type(views).__name__}. Pass a list of two or more "
            "tables, such as [X1, X2]; for a single view use hw.ICA or hw.IMA."
        )
    return list(views)


def check_simultaneous(views: Sequence[View]) -> None:
    lengths = [len(view.present) for view in views]
    if len(set(lengths)) > 1:
        raise InputError(
            f"The views have {listing(f'{n:,}' for n in lengths)} rows, but row i must be the same "
            "moment in all of them. Trim them, or fill the rows that a view lacks with NaN."
        )
    check_same_rows([(f"view {k}", view.row_names) for k, view in enumerate(views)])


def read_views(views: Data) -> list[View]:
    given = as_list(views)
    if len(given) < 2:
        raise InputError(
            f"There is {counted(len(given), 'view')}, and at least 2 are needed. For a single "
            "view use hw.ICA or hw.IMA."
        )
    return [read_view(data, f"view {k}") for k, data in enumerate(given)]


@dataclass(frozen=True)
class ViewStack:
    """Views with one number of columns, which are 0 in the rows that a view is missing from."""

    values: Array  # (views, d, rows)
    present: Array  # (views, rows)
    sees: Array | None = None  # (views, d): whether each has each component, unless all have all

    @classmethod
    def of(cls, views: Sequence[View], each: Sequence[Array]) -> "ViewStack":
        values = [view.spread(part, 0.0).T for view, part in zip(views, each, strict=True)]
        return cls(np.stack(values), np.stack([view.present for view in views]))

    def take(self, rows: Array | slice | np.bool_) -> "ViewStack":
        return ViewStack(self.values[..., rows], self.present[:, rows], self.sees)

    def of_components(self, chosen: Array) -> "ViewStack":
        return ViewStack(self.values[:, chosen], self.present, self.seen[:, chosen])

    def batch(self, rows: Array) -> dict[str, Array]:
        return {"x": self.values[..., rows], "present": self.present[:, rows].astype(np.float32)}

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
        scale = np.sqrt(squares * squares.swapaxes(1, 2))
        return centred @ centred.swapaxes(1, 2) / np.maximum(scale, 1e-300)

    def sharing(self) -> Array:
        """Each component's mean correlation between two views that have it."""
        pairs = self.pairs(self.seen)
        return (self.correlations() * pairs).sum(axis=(1, 2)) / pairs.sum(axis=(1, 2)).clip(1)

    def pairs(self, sees: Array) -> Array:
        """(d, views, views): whether two different views overlap, and both have the component."""
        return (
            (self.overlap > 2)
            & ~np.eye(len(sees), dtype=bool)
            & sees.T[:, :, None]
            & sees.T[:, None]
        )

    def shared_by(self) -> Array:
        """(views, d): whether each view's component agrees with another's, beyond chance."""
        best = (self.correlations() * (1 - np.eye(len(self.present)))).max(axis=2).T
        return best > self.least_sharing()

    def least_sharing(self) -> Array:
        """For each component, the correlation between two views that counts as sharing it."""
        return np.maximum(CHANCE / np.sqrt(self.effective_rows()), LEAST_SHARING)

    def effective_rows(self) -> Array:
        """For each component, how many independent rows would give as steady a correlation."""
        seen = self.values[:, :, :_ROWS_FOR_AUTOCORRELATION]
        lagged = np.mean([autocorrelation(view.T) for view in seen], axis=0)
        return self.present.sum(axis=1).mean() / autocorrelation_time(lagged**2)

    def significance(self) -> Array:
        """(views, d): each view's mean correlation with the others, in standard errors."""
        others = len(self.present) - 1
        total = self.correlations().sum(axis=2).T - (self.present.sum(axis=1, keepdims=True) > 0)
        return total / np.sqrt(others) * np.sqrt(self.effective_rows())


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

    def take(self, rows: Array | slice | np.bool_) -> "PooledViews":
        return PooledViews(self.mean[:, rows], self.precision[:, rows])

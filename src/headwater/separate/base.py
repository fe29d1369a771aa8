"""The parts of the contract, and of scikit-learn's conventions, that estimators share."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from headwater.core import eeg
from headwater.core.arrays import Array, Arrays, Shape
from headwater.core.criteria import Criteria
from headwater.core.errors import HeadwaterWarning, InputError, counted, warn
from headwater.core.shards import Shards, with_known_shape
from headwater.core.validation import Data, Observed, as_observed, check_components, check_shape
from headwater.separate import preparation
from headwater.separate.contract import Assumptions, State, cleaned, sources_of, unmet
from headwater.separate.images import as_images
from headwater.separate.runs import as_runs, is_several
from headwater.separate.transfer import adapted

DEFAULT_CRITERIA = Criteria()
# The attributes to save: a plain value's type, or the attributes that give an array's shape.
Saved = dict[str, type | tuple[str, ...]]


class NotConvergedWarning(HeadwaterWarning, ConvergenceWarning):
    """Caught by filters for Headwater's warnings and by those for scikit-learn's."""


class BaseModel(BaseEstimator):
    """Saving and refitting."""

    _SAVED: ClassVar[Saved]

    n_components_: int

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_components_")

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        raise NotImplementedError

    def _warn_if_unidentified(self) -> None:
        premise = unmet(self.assumptions().premises)
        if premise:
            warn(f"{premise.meaning} {premise.remedy}")

    def _unfitted(self) -> Self:
        """The copy that a refit starts from."""
        return clone(self).set_params(n_components=self.n_components_)

    def refit(self, data: Observed, side: Any, seed: int) -> Self:
        return self._unfitted().set_params(random_state=seed).fit(data, side)

    def _parameters(self) -> Arrays:
        """The arrays to save that are not attributes."""
        return {}

    def state(self) -> State:
        saved = {name: getattr(self, name) for name in self._SAVED}
        arrays = {k: saved.pop(k) for k, kind in self._SAVED.items() if isinstance(kind, tuple)}
        names = getattr(self, "feature_names_in_", None)
        return State(saved, arrays | self._parameters(), None if names is None else list(names))

    def restore(self, state: State) -> None:
        for name, kind in self._SAVED.items():
            if isinstance(kind, tuple):
                setattr(self, name, state.array(name, tuple(getattr(self, k) for k in kind)))
            else:
                setattr(self, name, state.value(name, kind))
        names = state.names
        if names is not None:
            if len(names) != self.n_features_in_ or not all(isinstance(n, str) for n in names):
                raise InputError("its channel names do not match its channels")
            self.feature_names_in_ = np.array(names, dtype=object)


class BaseSeparator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseModel):
    """A transformer from the channels of one view to `n_components_` sources."""

    _SAVED: ClassVar[Saved] = {
        "n_features_in_": int,
        "n_components_": int,
        "n_iter_": int,
        "_spatial_filters": list,
        "_row_labels": str,
        "mean_": ("n_features_in_",),
        "scale_": ("n_features_in_",),
    }

    mean_: Array
    scale_: Array
    _spatial_filters: list[str] = []  # of the fitted data; empty if unknown  # noqa: RUF012
    _row_labels = ""  # the --labels that the command was given, for `apply`

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    @property
    def _chosen(self) -> Any:
        """The model that does the work, which for a search is another."""
        return self

    def _stays_sharded(self, X: Data) -> bool:
        return False

    def _by_shard(self, function: Callable[[Any, Array], Array], X: Data) -> Any:
        """A Dask array that is computed later, from the model as it is now."""
        X = with_known_shape(X)
        task = partial(function, copy(self))
        columns = task(np.zeros((1, *X.shape[1:]))).shape[1]  # which refuses a wrong width at once
        return Shards.of(task, X).array(columns)

    def unmixed(self, run: Array) -> Array:
        raise NotImplementedError

    def mixed(self, sources: Array) -> Array:
        raise NotImplementedError

    def rebuilt(self, run: Array) -> Array:
        return self.mixed(self.unmixed(run))

    def _source_means(self) -> Array:
        return np.zeros(self.n_components_)

    def contribution(self, run: Array, components: list[int]) -> Array:
        sources = self.unmixed(run)
        held = sources.copy()
        held[:, components] = self._source_means()[components]
        return self.mixed(sources) - self.mixed(held)

    def transform(self, X: Data) -> Array:
        """Find the sources in new data.

        Parameters
        ----------
        X : (samples, channels)
            As for `fit`. Epochs, and the recordings of a list, follow one another.

        Returns
        -------
        (samples, n_components_) array of float64
        """
        if self._stays_sharded(X):
            return self._by_shard(lambda model, rows: sources_of(model, model.read(rows)), X)
        observed = self.read(X)
        return sources_of(adapted(self._chosen, observed, X), observed)

    def inverse_transform(self, X: Data) -> Array:
        """Mix sources into channels.

        Parameters
        ----------
        X : (samples, n_components_)

        Returns
        -------
        (samples, channels) array
        """
        if self._stays_sharded(X):
            return self._by_shard(BaseSeparator.inverse_transform, X)
        sources = self._sources(X)
        return self._chosen.mixed(sources)

    def remove(self, X: Data, components: int | Iterable[int]) -> Any:
        """Hold some components at their mean.

        Only their part is subtracted, so whatever the model does not explain stays in. Epochs
        keep their baseline, and data with other offsets than those fitted keep their own.

        Parameters
        ----------
        X : (samples, channels)
            As for `fit`.
        components : int or iterable of int

        Returns
        -------
        An array, DataFrame, MNE object or list like `X`
        """
        check_is_fitted(self)
        picks = check_components(components, self.n_components_)
        if is_several(X):
            return [self.remove(part, picks) for part in X]
        if self._stays_sharded(X):
            return self._by_shard(lambda model, rows: cleaned(model, model.read(rows), picks), X)
        observed = self.read(X)
        rows = preparation.without(self._chosen, observed, picks, X)
        if eeg.is_mne(X):
            return eeg.with_rows(X, observed.names or [], rows)
        if isinstance(X, pd.DataFrame):
            return pd.DataFrame(rows, X.index, X.columns, copy=False)
        return rows

    def _training_data(self, X: Data) -> Observed:
        observed = as_runs(X)
        rows = len(observed.values) if observed.usable is None else int(observed.usable.sum())
        check_shape(rows, observed.values.shape[1])
        preparation.warn_of_projectors(X, observed)
        preparation.warn_if_unprepared(X, observed)
        return observed

    def _remember_channels(self, X: Data, observed: Observed) -> None:
        """Call this once the fit has succeeded, so that a failed one changes nothing."""
        self.n_features_in_ = observed.values.shape[1]
        self._spatial_filters = observed.spatial_filters or []
        self._row_labels = ""
        if observed.names is not None:
            self.feature_names_in_ = np.array(observed.names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        self._info = eeg.sub_info(X.info, observed.names or []) if eeg.is_mne(X) else None

    def read(self, X: Data) -> Observed:
        check_is_fitted(self)
        names = getattr(self, "feature_names_in_", None)
        first = X[0] if is_several(X) else X
        if hasattr(first, "columns"):
            validate_data(self, first, reset=False, skip_check_array=True)
        observed = as_runs(X, names)
        if observed.values.shape[1] != self.n_features_in_:
            flipped = len(observed.values) == self.n_features_in_
            raise InputError(
                f"X has {observed.values.shape[1]} features, but {type(self).__name__} is "
                f"expecting {self.n_features_in_} features as input. "
                + ("It looks transposed: pass X.T." if flipped else "Pass the fitted channels.")
            )
        return observed if names is None else replace(observed, names=list(names))

    def _sources(self, sources: Data) -> Array:
        check_is_fitted(self)
        values = as_observed(sources).values
        if values.shape[1] != self.n_components_:
            raise InputError(
                f"The sources have {counted(values.shape[1], 'column')} and the model has "
                f"{counted(self.n_components_, 'component')}. Pass what `transform` returns."
            )
        return values


class ImageSeparator(BaseSeparator):
    """A separator of tables or of images, which it takes and gives back in their own shape."""

    _shape: list[int]  # of one sample

    @property
    def sample_shape(self) -> Shape:
        return tuple(self._shape)

    def read(self, X: Data) -> Observed:
        check_is_fitted(self)
        images = as_images(X)
        if images is None:
            return super().read(X)
        if list(images.shape[1:]) != self._shape:
            raise InputError(
                f"Each sample has shape {images.shape[1:]}, and the model was fitted on "
                f"{tuple(self._shape)}. Pass a stack of samples of that shape."
            )
        return super().read(images.reshape(len(images), -1))

    def inverse_transform(self, X: Data) -> Array:
        """Mix the components `X`, into the shape of the data fitted.

        Parameters
        ----------
        X : (samples, n_components_)

        Returns
        -------
        (samples, channels) or (images, height, width[, colours]) array
        """
        return super().inverse_transform(X).reshape(-1, *self._shape)

    def remove(self, X: Data, components: int | Iterable[int]) -> Data:
        """`X` with these components held at their mean. What the model misses stays in.

        Parameters
        ----------
        X : (samples, channels) or (images, height, width[, colours])
        components : int or iterable of int

        Returns
        -------
        An array, DataFrame or MNE object like `X`
        """
        check_is_fitted(self)
        images = as_images(X) if len(self._shape) > 1 else None
        if images is None:
            return super().remove(X, components)
        return super().remove(images, components).reshape(images.shape)

    def refit(self, data: Observed, side: Data, seed: int) -> Self:
        samples: Any = data.values.reshape(-1, *self._shape)
        return super().refit(samples, side, seed)

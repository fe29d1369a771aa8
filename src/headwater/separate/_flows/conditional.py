"""`hw.AuxiliaryICA`: sources that are independent given labels or covariates."""

from functools import partial
from typing import Any, ClassVar, Self, final

import numpy as np
from sklearn.utils.metaestimators import available_if

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.parallel import serial_blas
from headwater.core.result import LimitCheck
from headwater.core.validation import Observed, check_choice, check_count, generator
from headwater.separate._flows.base import (
    OBJECTIVES,
    FlowSeparator,
    check_flow_size,
    has_likelihood,
)
from headwater.separate._flows.frames import independent_frame
from headwater.separate.base import DEFAULT_CRITERIA, Saved
from headwater.separate.conditions import (
    Coding,
    auxiliary_table,
    check_saved_coding,
    enough_variation,
    variation_rank,
)
from headwater.separate.contract import Assumptions, Premise, State
from headwater.separate.runs import has_memory, having_past
from headwater.separate.selection import Effort


@final
class AuxiliaryICA(FlowSeparator):
    """Any invertible mixing of sources whose distributions change with an observed variable u.

    Given u, the sources are independent, each with a location and a scale that depend on u
    (Hyvärinen, Sasaki and Turner, 2019). The mixing itself must not depend on u.

    `u` has a row for each sample, and one or more columns. Text, categories, and whole numbers
    with 20 or more rows a value are labels; other numbers are covariates.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find. By default they are counted: the rank, unless some directions
        are clearly noise. With fewer sources than channels, a reduction is learned if needed.
    objective : {"likelihood", "contrastive"}
        Maximum likelihood, or logistic regression of (x, u) against x with another row's u.
    n_init, max_iter : int
        How many starts there are, and how many steps the best ones take.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    mixing_kind_ : {"linear", "flow"}
        The mixing stays linear unless a flow clearly beats that on held-out rows.
    variation_rank_ : int
        In how many independent ways u changes the sources. A flow needs `n_components_`.
    gain_, gain_stderr_ : float
        The objective gained over linear ICA's sources, for each held-out row.
    patterns_, mean_, scale_, n_components_, rank_, n_iter_
        As for `IMA`.

    Examples
    --------
    >>> import headwater as hw
    >>> truth, X, u = hw.datasets.segments(d=2, random_state=0)
    >>> model = hw.AuxiliaryICA(random_state=0).fit(X, u)  # doctest: +SKIP
    >>> sources = model.transform(X)  # doctest: +SKIP
    """

    _SAVED: ClassVar[Saved] = {
        **FlowSeparator._SAVED,
        "variation_rank_": int,
        "_loss": str,
        "_law": str,
        "_labelled": list,
        "_labels": list,
    }
    _inherited: tuple[str, list[bool]] | None = None

    def __init__(
        self,
        n_components: int | None = None,
        *,
        objective: str = "likelihood",
        n_init: int = 6,
        max_iter: int = 6000,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.objective = objective
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def fit(self, X: Any, y: Any = None, *, u: Any = None) -> Self:
        """Find the sources, as `fit(X, u)`: u takes the place that pipelines keep for y.

        Parameters
        ----------
        X : (samples, channels)
            An array, a DataFrame, a list of them, or an MNE `Raw` or `Epochs`.
        y, u : (samples,) or (samples, columns)
            The auxiliary variable, under either name.

        Returns
        -------
        self
        """
        from headwater.separate._flows.fitting import auxiliary_objective, select_mixing
        from headwater.separate._flows.reducing import fit_reduced

        loss = check_choice("objective", self.objective, OBJECTIVES)
        effort, rng = Effort.of(self), generator(self.random_state)
        observed = self._training_data(X)
        table = auxiliary_table(y if u is None else u, observed)
        # A Gaussian law fixes each source up to scale, and a learned one only up to a power. So
        # the first is preferred, and the logistic loss is too coarse to overrule that.
        laws = ["normal", "learned"][: 1 + (loss == "likelihood")]
        coding = Coding.of(table, self._inherited and self._inherited[1])
        laws = [self._inherited[0]] if self._inherited else laws
        given, sizes = coding.read(table), (len(coding.labels), len(coding.centre))
        objectives = [auxiliary_objective(loss, law, *sizes) for law in laws]

        def take(x: Array, rows: Array) -> dict[str, Array]:
            return {"x": x[rows].T, **given.batch(rows)}

        entry: Any
        with serial_blas():
            data, white, count, blank = self._reduction(observed, rng)
            check_flow_size(len(data), count)
            rows = np.arange(len(data))
            if blank is None:
                entry = independent_frame(data, white, count, rng)
                batches = partial(take, entry.apply(data))
                which, fit = select_mixing(objectives, batches, rows, count, effort, rng)
            else:
                which = len(laws) - 1
                entry, fit = fit_reduced(objectives[which], blank, data, take, rows, effort, rng)
            self._loss, self._law = loss, laws[which]
            self._labelled, self._labels = coding.labelled, coding.labels
            self._covariate_mean, self._covariate_scale = coding.centre, coding.scale
            self._keep(data, white, count, entry, fit)
            self.variation_rank_ = variation_rank(self.unmixed(data), given)
        self._remember_channels(X, observed)
        if not (premise := enough_variation(self.variation_rank_, count)).check.passed:
            warn(f"{premise.meaning} {premise.remedy}")
        return self

    def _coding(self) -> Coding:
        return Coding(self._labelled, self._labels, self._covariate_mean, self._covariate_scale)

    @available_if(has_likelihood)
    def score(self, X: Any, y: Any = None, *, u: Any = None) -> float:
        """The mean log-likelihood of a row given its u, within any flat subspace fitted.

        Parameters
        ----------
        X : (samples, channels)
            As for `fit`.
        y, u : (samples,) or (samples, columns)
            The auxiliary variable, under either name.

        Returns
        -------
        float
        """
        observed = self.read(X)
        given = self._coding().read(auxiliary_table(y if u is None else u, observed))
        values = observed.usable_values()
        return self._log_likelihood(values, {"x": self._entry.apply(values).T, **given.batch()})

    def _objective(self) -> Any:
        from headwater.separate._flows.fitting import auxiliary_objective

        sizes = len(self._labels), self._labelled.count(False)
        return auxiliary_objective(self._loss, self._law, *sizes)

    def _parameters(self) -> dict[str, Array]:
        own = {"_covariate_mean": self._covariate_mean, "_covariate_scale": self._covariate_scale}
        return super()._parameters() | own

    def restore(self, state: State) -> None:
        check_saved_coding(state.value("_labelled", list), state.value("_labels", list))
        super().restore(state)
        shape = (self._labelled.count(False),)
        self._covariate_mean = state.array("_covariate_mean", shape)
        self._covariate_scale = state.array("_covariate_scale", shape)

    def _unfitted(self) -> Self:
        copy = super()._unfitted()
        copy._inherited = self._law, self._labelled
        return copy.set_params(n_init=-(-self.n_init // 2))

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        premise = enough_variation(self.variation_rank_, self.n_components_)
        return self._assuming("auxiliary", premises=(premise,))


MAX_LAGS = 16


def _check_lags(lags: Any) -> int:
    if check_count("lags", lags) > MAX_LAGS:
        raise InputError(
            f"lags is {lags}, and the limit is {MAX_LAGS}. Downsample to reach further."
        )
    return int(lags)


def _present(data: Observed, lags: int, fewest: int) -> Array:
    rows = having_past(data, lags)
    if len(rows) < fewest:
        raise InputError(
            f"Only {counted(len(rows), 'sample')} follow on from {lags} earlier ones, and at "
            f"least {fewest} must. Use longer recordings, or fewer lags."
        )
    return rows


@final
class TemporalICA(FlowSeparator):
    """Any invertible mixing of sources that each follow their own past, and no other's.

    Each source's location and scale are learned functions of its last `lags` values, and its
    innovations have a learned law (Hyvärinen and Morioka, 2017). `X` has its rows in time order.
    It may be a list of recordings of the same channels, or an MNE `Raw` or `Epochs`; no past
    reaches across a boundary or a BAD span.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find. By default they are counted: the rank, unless some directions
        are clearly noise. With fewer sources than channels, a reduction is learned if needed.
    objective : {"likelihood", "contrastive"}
        Maximum likelihood, or logistic regression of each row with its own past against another
        row's (Hyvärinen, Sasaki and Turner, 2019).
    lags : int
        How many earlier rows a source may depend on.
    n_init, max_iter : int
        How many starts there are, and how many steps the best ones take.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    mixing_kind_, gain_, gain_stderr_, patterns_, mean_, scale_, n_components_, rank_, n_iter_
        As for `AuxiliaryICA`.

    Examples
    --------
    >>> import headwater as hw
    >>> truth, X, _ = hw.datasets.autocorrelated(random_state=0)
    >>> sources = hw.TemporalICA(random_state=0).fit_transform(X)  # doctest: +SKIP
    """

    _SAVED: ClassVar[Saved] = {
        **FlowSeparator._SAVED,
        "_loss": str,
        "_lags": int,
        "_memoryless": list,
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        objective: str = "likelihood",
        lags: int = 1,
        n_init: int = 4,
        max_iter: int = 4000,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.objective = objective
        self.lags = lags
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the sources of one recording, (samples, channels), or of a list of them.

        Parameters
        ----------
        X : (samples, channels)
            An array, a DataFrame, a list of them, or an MNE `Raw` or `Epochs`.
        y : ignored

        Returns
        -------
        self
        """
        from headwater.separate._flows.fitting import (
            select_mixing,
            temporal_objective,
            with_past,
        )
        from headwater.separate._flows.reducing import fit_reduced

        loss, lags = check_choice("objective", self.objective, OBJECTIVES), _check_lags(self.lags)
        effort, rng = Effort.of(self), generator(self.random_state)
        observed = self._training_data(X).compact()
        present = _present(observed, lags, 2)
        objective = temporal_objective(loss, lags)

        def take(x: Array, rows: Array) -> Any:
            return with_past(x, lags, rows)

        entry: Any
        with serial_blas():
            data, white, count, blank = self._reduction(observed, rng)
            check_flow_size(len(present), count)
            if blank is None:
                entry = independent_frame(data, white, count, rng)
                batches = partial(take, entry.apply(data))
                fit = select_mixing([objective], batches, present, count, effort, rng)[1]
            else:
                entry, fit = fit_reduced(objective, blank, data, take, present, effort, rng)
            self._loss, self._lags = loss, lags
            self._keep(data, white, count, entry, fit)
            remembering = has_memory(self.unmixed(data), present, lags)
        self._memoryless: list[int] = np.flatnonzero(~remembering).tolist()
        self._remember_channels(X, observed)
        if not (premise := self._memory()).check.passed:
            warn(f"{premise.meaning} {premise.remedy}")
        return self

    @available_if(has_likelihood)
    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of a row given its past, within any flat subspace fitted.

        Parameters
        ----------
        X : (samples, channels)
            As for `fit`.
        y : ignored

        Returns
        -------
        float
        """
        from headwater.separate._flows.fitting import with_past

        observed = self.read(X).compact()
        present = _present(observed, self._lags, 1)
        values = observed.usable_values()
        batch = with_past(self._entry.apply(values), self._lags, present)
        return self._log_likelihood(values[present], dict(batch))

    def _objective(self) -> Any:
        from headwater.separate._flows.fitting import temporal_objective

        return temporal_objective(self._loss, _check_lags(self._lags))

    def _memory(self) -> Premise:
        return Premise(
            LimitCheck.at_most("sources without memory", len(self._memoryless), 1),
            f"Components {listing(self._memoryless)} hardly depend on their past, and under "
            "nonlinear mixing time can identify the sources only if at most one is like that.",
            "Check that the rows are in time order, raise lags, or use another model.",
        )

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        lags = tuple(range(1, self._lags + 1))
        return self._assuming("time", lags=lags, premises=(self._memory(),))

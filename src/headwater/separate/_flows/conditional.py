"""`hw.AuxiliaryICA` and `hw.TemporalICA`: sources that are independent given something."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self, final

import numpy as np
from numpy.random import Generator
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from headwater.core.arrays import Array, Arrays
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.parallel import serial_blas
from headwater.core.result import LimitCheck
from headwater.core.validation import (
    Data,
    Observed,
    RandomState,
    check_choice,
    check_count,
    generator,
)
from headwater.separate._flows import counts
from headwater.separate._flows.base import OBJECTIVES, Entry, FlowSeparator, check_flow_size
from headwater.separate._flows.counts import CountEncoder
from headwater.separate._flows.frames import independent_frame, linear_unmixing
from headwater.separate.base import DEFAULT_CRITERIA, Saved
from headwater.separate.conditions import (
    Coding,
    Conditions,
    auxiliary_table,
    check_saved_coding,
    enough_variation,
    variation_rank,
)
from headwater.separate.contract import Assumptions, Cue, Premise, State
from headwater.separate.runs import are_counts, has_memory, having_past
from headwater.separate.selection import Effort, Gain, Selected, checked_count

if TYPE_CHECKING:
    from headwater.nets.algebra import Batch
    from headwater.nets.objectives import FlowObjective

MAX_LAGS = 16
_NOT_IDENTIFIED = Premise(
    LimitCheck.at_least("identifiable model", 0, 1),
    "Counts are encoded by a contrastive loss, which keeps what the cells share but does not "
    "identify its axes. The components describe the population together, and not one by one.",
    "Use them together, to decode or to plot, and judge them on rows that were held out.",
)


def _has_likelihood(model: "_Conditional") -> bool:
    return getattr(model, "_loss", model.objective) != "contrastive"


class _Conditional(FlowSeparator):
    """What both share: the choice among kinds of mixing, and the encoder of counts."""

    _SAVED: ClassVar[Saved] = {
        **FlowSeparator._SAVED,
        "_loss": str,
        "window_": int,
        "lag_": int,
        "control_gain_": float,
    }
    objective: str
    # For a refit: the window and the lag of counts, or a window of 0 for other data.
    _time_scales: tuple[int, int] | None = None

    def _are_counts(self, data: Observed) -> bool:
        return self._time_scales[0] > 0 if self._time_scales else are_counts(data.values)

    def _fit_counts(
        self, data: Observed, given: Conditions | None, linear: bool, rng: Generator
    ) -> None:
        from headwater.nets.layers import Fixed
        from headwater.separate._flows.fitting import ROTATION

        cells = data.values.shape[1]
        effort = Effort.of(self)
        count = checked_count(self.n_components or counts.USUAL_COMPONENTS, cells)
        check_flow_size(len(data.values), count)
        fit = counts.fit_counts(data, given, count, linear, self._time_scales, effort, rng)
        codes = np.vstack([fit.encoder.apply(run) for run in data.runs()])
        params = {"flow": [Fixed.of(linear_unmixing(codes, rng), np.zeros(count))], "density": {}}
        self.window_ = fit.encoder.window
        self.lag_ = fit.lag
        self.control_gain_ = fit.control
        selected = Selected("counts", ROTATION.flow, params, fit.gain, effort.share(0.3))
        self._keep(data.values, cells, count, fit.encoder, selected, codes)

    def _fit_mixing(
        self,
        observed: Observed,
        objectives: "list[FlowObjective]",
        take: "Callable[[Array, Array], Batch]",
        rows: Array,
        linear: bool,
        rng: Generator,
    ) -> int:
        """Fit and store the model, and say which of the objectives it has."""
        from headwater.separate._flows import fitting

        effort = Effort.of(self)
        data, white, count, blank = self._reduction(observed, flat=linear)
        check_flow_size(len(rows), count)
        entry: Entry
        if blank is None:
            entry = independent_frame(data, white, count, rng)
            batches = partial(take, entry.apply(data))
            which, fit = fitting.fit_conditional(objectives, batches, rows, linear, effort, rng)
        else:
            which = len(objectives) - 1
            entry, fit = fitting.fit_reduced(objectives[-1], blank, data, take, rows, effort, rng)
        self._keep(data, white.rank, count, entry, fit)
        self.window_ = 0
        self.lag_ = 0
        self.control_gain_ = 0.0
        return which

    def _score_counts(self, data: Observed) -> float:
        assert isinstance(self._entry, CountEncoder)
        runs = data.compact().runs()
        gains = [self._entry.gains(self._entry.standard(run), run) for run in runs]
        return float(np.concatenate(gains).mean())

    def _assuming_counts(self, cue: Cue) -> Assumptions:
        assumed = self._assuming(cue, premises=(_NOT_IDENTIFIED,))
        return replace(assumed, context=self.window_ // 2, reduces=False)

    def _unfitted(self) -> Self:
        copy = super()._unfitted()
        copy._time_scales = self.window_, self.lag_
        return copy

    def _read_entry(self, state: State) -> None:
        if self.window_:
            sizes = self.n_features_in_, self.n_components_, self.window_
            self._entry = CountEncoder.read(state, "entry", *sizes)
        else:
            super()._read_entry(state)

    def describe(self) -> str:
        if not self.window_:
            return super().describe()
        encoder = f"an encoder of counts in a window of {counted(self.window_, 'row')}"
        gain = f"gains {self.gain_:.3f} nats a held-out row"
        if self.lag_:
            return f"{encoder}, at a lag of {self.lag_}; predicting unseen cells {gain}"
        return f"{encoder}; matching u {gain}, and {self.control_gain_:.3f} with u shifted in time"


@final
class AuxiliaryICA(_Conditional):
    """Any invertible mixing of sources whose distributions change with an observed variable u.

    Given u, the sources are independent, each with a location and a scale that depend on u
    (Hyvärinen, Sasaki and Turner, 2019). The mixing itself must not depend on u.

    `u` has a row for each sample, and one or more columns. Text, categories, and whole numbers
    with 20 or more rows a value are labels; other numbers are covariates.

    Sparse counts from 12 or more cells, such as spikes, are noticed. They get an encoder of a
    window of rows, which brings rows with a similar u together.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find. By default they are counted: the rank, unless some directions
        are clearly noise. With fewer sources than channels, a reduction is learned if needed.
        For counts the default is 3.
    objective : {"likelihood", "contrastive"}
        Maximum likelihood, or logistic regression of (x, u) against x with another row's u.
    mixing : {"auto", "linear"}
        By default a flow replaces linear mixing if it clearly gains on held-out rows.
    n_init, max_iter : int
        How many starts there are, and how many steps the best ones take.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    mixing_kind_ : {"linear", "flow", "counts"}
    variation_rank_ : int
        In how many independent ways u changes the sources. A flow needs `n_components_`.
    gain_, gain_stderr_ : float
        The objective gained over linear ICA's sources, for each held-out row. For counts, the
        contrastive loss gained over chance.
    window_ : int
        For counts, how many rows the encoder sees, as chosen on held-out rows; otherwise 0.
    control_gain_ : float
        For counts, what `gain_` is when u is shifted in time, and so cannot be in the data.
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
        **_Conditional._SAVED,
        "variation_rank_": int,
        "_law": str,  # the sources' distribution given u: "normal" or "learned"
        "_labelled": list,
        "_labels": list,
    }
    # For a refit: `_law`, and the coding of u. With all the labels, it needs no compiling.
    _inherited: tuple[str, Coding] | None = None

    def __init__(
        self,
        n_components: int | None = None,
        *,
        objective: str = "likelihood",
        mixing: str = "auto",
        n_init: int = 2,
        max_iter: int = 4000,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.objective = objective
        self.mixing = mixing
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def fit(self, X: Data, y: Data = None, *, u: Data = None) -> Self:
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
        from headwater.separate._flows.fitting import auxiliary_objective

        loss = check_choice("objective", self.objective, OBJECTIVES)
        linear = check_choice("mixing", self.mixing, ("auto", "linear")) == "linear"
        rng = generator(self.random_state)
        observed = self._training_data(X)
        table = auxiliary_table(y if u is None else u, observed)
        data = observed.compact()
        coding = self._inherited[1] if self._inherited else Coding.of(table)
        given = coding.read(table)
        # A Gaussian fixes each source up to scale, and a learned distribution only up to a power.
        # So the first is preferred, and the logistic loss is too coarse to overrule that.
        names = ["normal", "learned"] if loss == "likelihood" else ["normal"]
        names = [self._inherited[0]] if self._inherited else names
        sizes = len(coding.labels), len(coding.centre)

        def take(x: Array, rows: Array) -> Arrays:
            return {"x": x[rows].T, **given.batch(rows)}

        with serial_blas():
            if self._are_counts(data):
                self._fit_counts(data, given, linear, rng)
                which = 0
            else:
                objectives = [auxiliary_objective(loss, name, *sizes) for name in names]
                rows = np.arange(len(table))
                which = self._fit_mixing(data, objectives, take, rows, linear, rng)
            self._loss = loss
            self._law = names[which]
            self._labelled = coding.labelled
            self._labels = coding.labels
            self._covariate_mean = coding.centre
            self._covariate_scale = coding.scale
            self.variation_rank_ = variation_rank(self.unmixed(data.values), given)
        self._remember_channels(X, observed)
        self._warn_of_auxiliary()
        return self

    def _coding(self) -> Coding:
        return Coding(self._labelled, self._labels, self._covariate_mean, self._covariate_scale)

    def _warn_of_auxiliary(self) -> None:
        premise = enough_variation(self.variation_rank_, self.n_components_)
        if not self.window_ and not premise.check.passed:
            warn(f"{premise.meaning} {premise.remedy}")
        gain = Gain(self.gain_, self.gain_stderr_)
        if self.window_ and not gain.beats(max(self.control_gain_, 0)):
            warn(
                f"On held-out rows the encoder gains {self.gain_:.2f} nats with u, and "
                f"{self.control_gain_:.2f} with u shifted in time. So the counts do not show u, "
                "and any structure in the fitted rows is overfitting. Check that u and X line up."
            )

    @available_if(_has_likelihood)
    def score(self, X: Data, y: Data = None, *, u: Data = None) -> float:
        """The mean log-likelihood of a row given its u, within any flat subspace fitted.

        For counts, it is what predicting each half of the cells from the other gains.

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
        if self.window_:
            return self._score_counts(observed)
        given = self._coding().read(auxiliary_table(y if u is None else u, observed))
        return self._score_rows(observed, **given.batch())

    def _objective(self) -> "FlowObjective":
        from headwater.separate._flows.fitting import ROTATION, auxiliary_objective

        if self.window_:
            return ROTATION
        sizes = len(self._labels), self._labelled.count(False)
        return auxiliary_objective(self._loss, self._law, *sizes)

    def _parameters(self) -> Arrays:
        return super()._parameters() | {
            "_covariate_mean": self._covariate_mean,
            "_covariate_scale": self._covariate_scale,
        }

    def restore(self, state: State) -> None:
        check_saved_coding(state)
        super().restore(state)
        shape = (self._labelled.count(False),)
        self._covariate_mean = state.array("_covariate_mean", shape)
        self._covariate_scale = state.array("_covariate_scale", shape)

    def _unfitted(self) -> Self:
        copy = super()._unfitted()
        copy._inherited = self._law, self._coding()
        return copy

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        if self.window_:
            return self._assuming_counts("auxiliary")
        premise = enough_variation(self.variation_rank_, self.n_components_)
        return self._assuming("auxiliary", premises=(premise,))


def _check_lags(lags: int) -> int:
    return check_count("lags", lags, 1, MAX_LAGS)


def _rows_with_a_past(data: Observed, lags: int, fewest: int) -> Array:
    rows = having_past(data, lags)
    if len(rows) < fewest:
        raise InputError(
            f"Only {counted(len(rows), 'sample')} follow on from {lags} earlier ones, and at "
            f"least {fewest} must. Use longer recordings, or fewer lags."
        )
    return rows


def _with_past(lags: int, x: Array, rows: Array) -> Arrays:
    return {"x": x[rows].T, "past": x[rows - np.arange(1, lags + 1)[:, None]].transpose(2, 0, 1)}


@final
class TemporalICA(_Conditional):
    """Any invertible mixing of sources that each follow their own past, and no other's.

    Each source's location and scale are learned functions of its last `lags` values, and its
    innovations have a learned distribution (Hyvärinen and Morioka, 2017). `X` has its rows in time
    order. It may be a list of recordings of the same channels, or an MNE `Raw` or `Epochs`; no past
    reaches across a boundary or a BAD span.

    Sparse counts from 12 or more cells, such as spikes, are noticed. They get an encoder of a
    window of rows, which brings rows that are near in time together.

    Parameters
    ----------
    n_components : int, optional
        As for `AuxiliaryICA`.
    objective : {"likelihood", "contrastive"}
        Maximum likelihood, or logistic regression of each row with its own past against another
        row's (Hyvärinen, Sasaki and Turner, 2019).
    lags : int
        How many earlier rows a source may depend on. Counts choose their own `lag_`.
    n_init, max_iter : int
        How many starts there are, and how many steps the best ones take.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    window_, lag_ : int
        For counts: how many rows the encoder sees, and how far apart the rows are that it brings
        together. Both are chosen on held-out rows, and are 0 for other data.
    gain_, gain_stderr_ : float
        As for `AuxiliaryICA`. For counts, it is `score` on held-out rows.
    mixing_kind_, patterns_, mean_, scale_, n_components_, rank_, n_iter_
        As for `AuxiliaryICA`.

    Examples
    --------
    >>> import headwater as hw
    >>> truth, X, _ = hw.datasets.autocorrelated(random_state=0)
    >>> sources = hw.TemporalICA(random_state=0).fit_transform(X)  # doctest: +SKIP
    """

    _SAVED: ClassVar[Saved] = {**_Conditional._SAVED, "_lags": int, "_memoryless": list}

    def __init__(
        self,
        n_components: int | None = None,
        *,
        objective: str = "likelihood",
        lags: int = 1,
        n_init: int = 4,
        max_iter: int = 4000,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.objective = objective
        self.lags = lags
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Data, y: Data = None) -> Self:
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
        from headwater.separate._flows.fitting import temporal_objective

        loss = check_choice("objective", self.objective, OBJECTIVES)
        lags = _check_lags(self.lags)
        rng = generator(self.random_state)
        data = self._training_data(X).compact()
        rows = _rows_with_a_past(data, lags, 2)
        with serial_blas():
            if self._are_counts(data):
                self._fit_counts(data, None, False, rng)
            else:
                objectives = [temporal_objective(loss, lags)]
                take = partial(_with_past, lags)
                self._fit_mixing(data, objectives, take, rows, False, rng)
            self._loss = loss
            self._lags = lags
            autocorrelated = has_memory(self.unmixed(data.values), rows, lags)
        self._memoryless: list[int] = np.flatnonzero(~autocorrelated).tolist()
        self._remember_channels(X, data)
        premise = self._enough_autocorrelation()
        if not premise.check.passed:
            warn(f"{premise.meaning} {premise.remedy}")
        return self

    @available_if(_has_likelihood)
    def score(self, X: Data, y: Data = None) -> float:
        """The mean log-likelihood of a row given its past, within any flat subspace fitted.

        For counts, it is what predicting each half of the cells from the other gains over fixed
        rates, in the log-likelihood of which cells fired.

        Parameters
        ----------
        X : (samples, channels)
            As for `fit`.
        y : ignored

        Returns
        -------
        float
        """
        data = self.read(X).compact()
        if self.window_:
            return self._score_counts(data)
        rows = _rows_with_a_past(data, self._lags, 1)
        batch = _with_past(self._lags, self._entry.apply(data.values), rows)
        return self._log_likelihood(data.values[rows], batch)

    def _objective(self) -> "FlowObjective":
        from headwater.separate._flows.fitting import ROTATION, temporal_objective

        return ROTATION if self.window_ else temporal_objective(self._loss, _check_lags(self._lags))

    def _enough_autocorrelation(self) -> Premise:
        return Premise(
            LimitCheck.at_most("sources that ignore their past", len(self._memoryless), 1),
            f"Components {listing(self._memoryless)} hardly depend on their past, and under "
            "nonlinear mixing time can identify the sources only if at most one is like that.",
            "Check that the rows are in time order, raise lags, or use another model.",
        )

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        if self.window_:
            return self._assuming_counts("time")
        lags = tuple(range(1, self._lags + 1))
        return self._assuming("time", lags=lags, premises=(self._enough_autocorrelation(),))

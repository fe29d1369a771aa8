"""`hw.MultiViewICA`: the sources that several devices or subjects share."""

from collections.abc import Iterable
from dataclasses import replace
from math import ceil, prod
from typing import Any, ClassVar, Self, final

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from headwater.core.arrays import Array, Arrays, column_means, covariances
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.parallel import serial_blas
from headwater.core.result import LimitCheck
from headwater.core.validation import (
    Data,
    Observed,
    RandomState,
    check_choice,
    check_components,
    check_count,
    generator,
)
from headwater.separate._flows.base import MAX_COMPONENTS, OBJECTIVES, describe_mixing
from headwater.separate._flows.frames import Frame, peak_signs
from headwater.separate._multiview import linear
from headwater.separate._multiview.canonical import Penalties
from headwater.separate._multiview.fitting import ViewOptions, added_view, fit_views
from headwater.separate._multiview.maps import (
    NOISELESS,
    EncodedView,
    FittedViews,
    OneView,
    ViewEntry,
    stack_of,
)
from headwater.separate.base import DEFAULT_CRITERIA, BaseModel, NotConvergedWarning, Saved
from headwater.separate.contract import Assumptions, Premise, State, right_count
from headwater.separate.selection import Effort
from headwater.separate.views import (
    LEAST_SHARING,
    MAX_VIEWS,
    PooledViews,
    View,
    ViewStack,
    as_list,
    in_step,
    read_view,
)

# How a model's file names the parts of the sources' mixtures.
_LAW_ARRAYS = ("density.law.weight", "density.law.centre", "density.law.spread")
# By kind of fit: the correlation between views above which they seem to have no noise.
_NOISELESS = {"linear": np.inf, "nonlinear": 0.998, "encoded": NOISELESS}


def _patterns(view: View, entry: ViewEntry) -> Array:
    """The covariance of each channel with each of the entry's components."""
    return covariances(view.values, column_means(view.values), entry.apply(view.values))


@final
class MultiViewICA(TransformerMixin, BaseModel, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Sources that are seen in several views, each through its own noise and its own mixing.

    View v is `f_v(g_v(sources, noise_v))`, where g acts on each source alone and f is invertible
    (Gresele, Rubenstein et al., 2019). Component i is the same source in every view. Views
    with sources of their own, or with noisy channels to spare, get an encoder and a decoder.

    `views` is a list of (samples, channels) tables, or stacks of images, with equally many rows. A
    row of NaN marks a view as missing from it. After fitting, `None` may stand for a whole view.

    Parameters
    ----------
    n_components : int, optional
        How many shared sources to find. By default they are counted, or for linear mixing taken to
        be the smallest rank of any view; or 20 if a view has more channels than rows.
    mixing : {"nonlinear", "linear"}
        Nonlinear mixing falls back to linear unless it clearly gains on held-out rows. Views may
        be wider than they are long, as fMRI is, and are then mixed linearly.
    objective : {"likelihood", "contrastive"}
        For flows: maximum likelihood, or telling simultaneous rows from unrelated ones. Encoders
        are always trained in the second way.
    unmix : {"both", "first", "second"}
        Which of two views the contrastive loss unmixes. The other is then aligned to it.
    n_init, max_iter : int
        How many starts a nonlinear fit has, and the most steps to take.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    noise_ : (n_views_, n_components_)
        Each view's noise, in standard deviations of the shared response.
    sharing_ : (n_components_,) or None
        For linear mixing, the mean correlation between two views in held-out rows or trials, along
        each canonical axis. Where the fit is regularised, those axes are the components.
    shared_by_ : (n_views_, n_components_) of bool
        Which views share each source. An encoded view gives 0 for a source that it lacks.
    n_private_ : list of int or None
        How many sources each view has of its own, if the views are encoded.
    patterns_ : list of (channels, n_components_)
        For each view, the covariance of each channel with each of its components.
    gain_, gain_stderr_ : float
        The objective gained over linear mixing, for each held-out row.
    n_views_, n_components_, n_iter_ : int
    mixing_kind_ : {"nonlinear", "linear"}

    Examples
    --------
    >>> import headwater as hw
    >>> truth, _, views = hw.datasets.many_views(layers=1, random_state=0)
    >>> model = hw.MultiViewICA(mixing="linear", random_state=0).fit(views)
    >>> hw.measure.mcc(truth, model.shared_response(views)) > 0.94
    True
    """

    _SAVED: ClassVar[Saved] = {
        "n_components_": int,
        "n_iter_": int,
        "mixing_kind_": str,
        "gain_": float,
        "gain_stderr_": float,
        "_noiseless": bool,
        "_canonical": bool,
        "_voxels": list,
    }
    _views: list[OneView]
    _fixed_kind: str | None = None
    _inherited: Penalties | None = None

    def __init__(
        self,
        n_components: int | None = None,
        *,
        mixing: str = "nonlinear",
        objective: str = "likelihood",
        unmix: str = "both",
        n_init: int = 2,
        max_iter: int = 3000,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.mixing = mixing
        self.objective = objective
        self.unmix = unmix
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    @property
    def n_views_(self) -> int:
        """How many views there are, those added included."""
        return len(self._views)

    @property
    def patterns_(self) -> list[Array]:
        """For each view, the covariance of each channel with each of its components."""
        return [view.patterns_ for view in self._views]

    @property
    def noise_(self) -> Array:
        """(n_views_, n_components_): in standard deviations of the shared response."""
        return self._noise @ np.abs(self._exit.forward).T

    @property
    def n_private_(self) -> list[int] | None:
        """For each encoded view, how many sources it has of its own."""
        return [entry.private for entry in self._entries if isinstance(entry, EncodedView)] or None

    @property
    def _noise(self) -> Array:
        """In the order and the units of the entries' components."""
        return linear.noise_of(self._density["noise"])

    @property
    def _entries(self) -> list[Any]:
        """All `Frame`, all `FlowView` or all `EncodedView`."""
        return [view.entry for view in self._views]

    @property
    def _kind(self) -> str:
        return "encoded" if self.n_private_ else self.mixing_kind_

    def _options(self, count: int) -> ViewOptions:
        if count < 2:
            raise InputError(
                f"There is {counted(count, 'view')}, and at least 2 are needed. For a single view "
                "use hw.ICA or hw.IMA."
            )
        mixing = check_choice("mixing", self.mixing, ("nonlinear", "linear"))
        objective = check_choice("objective", self.objective, OBJECTIVES)
        unmix = check_choice("unmix", self.unmix, ("both", "first", "second"))
        if mixing == "linear" and objective != "likelihood":
            raise InputError('Linear mixing is fitted by likelihood. Use objective="likelihood".')
        if unmix != "both" and (objective != "contrastive" or count != 2):
            raise InputError(
                f'unmix="{unmix}" is for two views and objective="contrastive"; here there are '
                f'{count} views and objective="{objective}". Use unmix="both".'
            )
        return ViewOptions(mixing, objective, unmix)

    def fit(self, views: Data, y: Data = None) -> Self:
        """Find the shared sources. They come in order of how strongly the views share them.

        Parameters
        ----------
        views : list of (samples, channels)
            Arrays, DataFrames or MNE recordings, in which row i is the same moment. `Evoked` is
            taken too, and `Epochs` are averaged by condition unless single trials are shared.
        y : ignored

        Returns
        -------
        self
        """
        read = [read_view(data, f"view {k}") for k, data in enumerate(as_list(views))]
        options = self._options(len(read))
        read, trials = in_step(read, fitting=True)
        effort = Effort.of(self)
        rng = generator(self.random_state)
        with serial_blas():
            fit = fit_views(read, self.n_components, options, effort, rng, trials, self._inherited)
            stack = stack_of(read, fit.entries)
            response = PooledViews.of(stack, linear.noise_of(fit.density["noise"])).mean
            sharing = stack.sharing()
            signs = peak_signs(_patterns(read[0], fit.entries[0]))
        # A regularised fit's components are its canonical axes, and are ranked on held-out data.
        held_out = fit.sharing if fit.penalties else None
        order = np.argsort(-(sharing if held_out is None else held_out), kind="stable")
        turn = np.diag(signs / np.nanstd(response, axis=1))[order]
        self._exit = Frame(np.nanmean(response, axis=1), turn, np.linalg.inv(turn))
        self._views = list(map(self._one_view, read, fit.entries))
        self._voxels: list[object] = []  # of each view, if the command read it from NIfTI
        self._density = fit.density
        self._penalties = fit.penalties
        self._shared = fit.shared
        self._canonical = fit.canonical
        self.sharing_ = fit.sharing if held_out is None else held_out[order]
        self.shared_by_ = self._shared_by(stack)
        self.mixing_kind_ = "linear" if isinstance(fit.entries[0], Frame) else "nonlinear"
        self.n_components_ = len(sharing)
        self.n_iter_ = fit.steps
        self.gain_ = fit.gain.value
        self.gain_stderr_ = fit.gain.stderr
        self._noiseless = bool((sharing > _NOISELESS[self._kind]).sum() > 1)
        if not fit.canonical:  # which is what a study of averages expects
            self._warn_if_unidentified()
        if self.mixing_kind_ == "linear" and fit.steps >= effort.steps:
            warn(
                f"The fit did not converge in {fit.steps} iterations. Raise max_iter, or fit fewer "
                "components.",
                NotConvergedWarning,
            )
        return self

    def _one_view(self, view: View, entry: ViewEntry) -> OneView:
        patterns = _patterns(view, entry) @ self._exit.forward.T
        return OneView(entry, self._exit, view.shape, view.observed.names or [], patterns)

    def _shared_by(self, stack: ViewStack) -> Array:
        sees = stack.shared_by() if stack.sees is None else stack.sees
        sees = sees @ (self._exit.forward != 0).T
        if self._penalties and self.sharing_ is not None:  # the fitted rows agree on anything
            sees &= self.sharing_ > LEAST_SHARING
        return sees

    def add_view(self, views: Data, new: Data) -> Self:
        """Fit one more view, recorded together with `views`, and leave the others as fitted.

        Parameters
        ----------
        views : list of (samples, channels)
            One a view, in the fitted order; None for one that is absent.
        new : (samples, channels)

        Returns
        -------
        self
        """
        *known, extra = self._read(views, read_view(new, "the new view"))
        fitted = FittedViews(self._entries, self._density, penalties=self._penalties)
        rng = generator(self.random_state)
        with serial_blas():
            entry, noise = added_view(fitted, known, extra, Effort.of(self), rng)
            shared_by = self._shared_by(stack_of([*known, extra], [*self._entries, entry]))
        shared_by[:-1] |= self.shared_by_
        self.shared_by_ = shared_by
        self._views = [*self._views, self._one_view(extra, entry)]
        self._density = self._density | {"noise": np.concatenate([self._density["noise"], noise])}
        return self

    def view(self, index: int) -> OneView:
        check_is_fitted(self)
        if check_count("view", index, 0) >= self.n_views_:
            raise InputError(f"There is no view {index}: they are 0 to {self.n_views_ - 1}.")
        return self._views[index]

    def _given(self, views: Data) -> dict[int, Data]:
        """Those that are not None, by their numbers."""
        check_is_fitted(self)
        listed = as_list(views)
        given = {k: data for k, data in enumerate(listed) if data is not None}
        if len(listed) != self.n_views_ or not given:
            raise InputError(
                f"The model has {self.n_views_} views, and was given {len(listed)}, of which "
                f"{len(listed) - len(given)} are None. Pass one entry a view: None for any that "
                "is absent, but not for all."
            )
        return given

    def _read(self, views: Data, *more: View) -> list[View]:
        """The fitted views, and then any `more`. One that is None is missing from every row."""
        given = self._given(views)
        read = [self._views[k].read(data, f"view {k}") for k, data in given.items()]
        read = in_step([*read, *more])[0]
        nowhere = np.zeros_like(read[0].present)
        for k, view in enumerate(self._views):
            if k not in given:
                nothing = Observed(np.empty((0, view.n_features_in_)), None)
                read.insert(k, View(f"view {k}", nothing, nowhere))
        return read

    def transform(self, views: Data) -> list[Array]:
        """Each view's sources, (samples, n_components_); NaN where that view is missing.

        Parameters
        ----------
        views : list of (samples, channels)
            One a view, in the fitted order; None for one that is absent.

        Returns
        -------
        list of (samples, n_components_) arrays
        """
        pairs = zip(self._read(views), self._views, strict=True)
        return [view.spread(fitted.unmixed(view.values)) for view, fitted in pairs]

    def transform_view(self, X: Data, view: int) -> Array:
        """The sources of one view alone.

        Parameters
        ----------
        X : (samples, channels)
        view : int
            Counted from 0.

        Returns
        -------
        (samples, n_components_) array
        """
        fitted = self.view(view)
        read = fitted.read(X, f"view {view}")
        return read.spread(fitted.unmixed(read.values))

    def _mixed(self, sources: Data, k: int) -> Array:
        """View k's channels, with NaN in the rows that have no sources."""
        fitted = self.view(k)
        read = read_view(sources, f"the sources of view {k}")
        if read.values.shape[1] != self.n_components_:
            raise InputError(
                f"Some sources have {counted(read.values.shape[1], 'column')} and the model has "
                f"{counted(self.n_components_, 'component')}. Pass what `transform` returns."
            )
        return fitted.shaped(read.spread(fitted.mixed(read.values)))

    def inverse_transform(self, sources: Data) -> list[Array]:
        """Each view's channels, from each view's shared sources, with private ones at their means.

        Parameters
        ----------
        sources : list of (samples, n_components_)

        Returns
        -------
        list of (samples, channels) arrays
        """
        given = self._given(sources)
        absent = np.full((max(map(len, given.values())), self.n_components_), np.nan)
        return [self._mixed(given.get(k, absent), k) for k in range(self.n_views_)]

    def remove(self, views: Data, components: int | Iterable[int]) -> list[Array]:
        """Hold some shared sources at their mean. Private ones, and noise, stay in.

        Parameters
        ----------
        views : list of (samples, channels)
            One a view, in the fitted order; None for one that is absent.
        components : int or iterable of int

        Returns
        -------
        list of (samples, channels) arrays
        """
        pairs = zip(self._read(views), self._views, strict=True)
        picks = check_components(components, self.n_components_)
        return [
            fitted.shaped(view.spread(view.values - fitted.contribution(view.values, picks)))
            for view, fitted in pairs
        ]

    def _pooled(self, views: Data) -> PooledViews:
        return PooledViews.of(stack_of(self._read(views), self._entries), self._noise)

    def shared_response(self, views: Data) -> Array:
        """The mean of the present views' sources, each weighted by 1 / noise²; NaN if none is.

        Parameters
        ----------
        views : list of (samples, channels)
            One a view, in the fitted order; None for one that is absent.

        Returns
        -------
        (samples, n_components_) array
        """
        mean = self._pooled(views).mean
        return self._exit.apply(mean.T)

    def predict(self, views: Data, view: int) -> Array:
        """The channels of `view` at the sources that the other views make most likely on average.

        That view's own entry in `views` is not used, and may be None.

        Parameters
        ----------
        views : list of (samples, channels)
            One a view, in the fitted order; None for one that is absent.
        view : int
            Counted from 0.

        Returns
        -------
        (samples, channels) array
        """
        others = [None if k == view else data for k, data in enumerate(as_list(views))]
        pooled = self._pooled(others)
        expected = linear.expected_sources(self._density["law"], pooled)
        return self._mixed(self._exit.apply(expected.T), view)

    def score(self, views: Data, y: Data = None) -> float:
        """The mean log-likelihood of a row, as shared sources plus Gaussian noise.

        Parameters
        ----------
        views : list of (samples, channels)
            One a view, in the fitted order; None for one that is absent.
        y : ignored

        Returns
        -------
        float
        """
        read = self._read(views)
        stack = stack_of(read, self._entries)
        density = linear.log_density(self._density["law"], self._noise, stack.occupied())
        volume = sum(
            np.mean(entry.log_volume(view.values, y.T[view.present])) * len(view.values)
            for view, entry, y in zip(read, self._entries, stack.values, strict=True)
            if len(view.values)
        )
        return float((density.sum() + volume) / len(density))

    def read(self, X: Data) -> Observed:
        read = self._read(X)
        values = np.hstack([view.spread(view.values) for view in read])
        present = np.any([view.present for view in read], axis=0)
        return Observed(values, None, None if present.all() else present)

    def _parts(self, run: Array) -> list[Array]:
        """Each view's columns, from the views side by side."""
        return np.hsplit(run, np.cumsum(list(map(len, self.patterns_)))[:-1])

    def by_view(self, run: Array) -> ViewStack:
        sources = np.stack(self.transform(self._parts(run))).mT
        sees = self.shared_by_ if self.n_private_ else None
        return ViewStack(np.nan_to_num(sources), ~np.isnan(sources[:, 0]), sees)

    def unmixed(self, run: Array) -> Array:
        return self.shared_response(self._parts(run))

    def contribution(self, run: Array, components: list[int]) -> Array:
        pairs = zip(self._views, self._parts(run), strict=True)
        return np.hstack([view.contribution(part, components) for view, part in pairs])

    def centre_on(self, means: list[Array]) -> None:
        """Take the offsets of linear views before they were filtered for the fit."""
        each = zip(self._views, self._entries, means, strict=True)
        self._views = [
            replace(view, entry=replace(frame, centre=mean)) for view, frame, mean in each
        ]

    def _unfitted(self) -> Self:
        copy = super()._unfitted()
        copy._inherited = self._penalties
        copy._fixed_kind = self._kind
        if self.n_views_ > 2:
            copy.set_params(unmix="both")
        if self.mixing_kind_ != "linear":  # half the rows get half the work
            copy.set_params(n_init=ceil(self.n_init / 2), max_iter=ceil(self.max_iter / 2))
        return copy

    def refit(self, data: Observed, side: Data, seed: int) -> Self:
        views = list(map(OneView.shaped, self._views, self._parts(data.values)))
        return self._unfitted().set_params(random_state=seed).fit(views)

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        if self.mixing_kind_ == "linear":
            short = Premise(
                LimitCheck.at_most("canonical axes", self._canonical, 0),
                "These views are too short to tell sources apart, so the components are the "
                "directions on which they agree most, and each may blend several sources.",
                "Read them as a summary of what is shared, and go by their held-out `sharing_`.",
            )
            return Assumptions(
                frozenset({"views", "shape"}), premises=(short,) if self._canonical else ()
            )
        noisy = Premise(
            LimitCheck.at_most("views without noise", self._noiseless, 0),
            f"Several components correlate above {_NOISELESS[self._kind]} between the "
            "views. Without noise of their own, views fix only the block of shared sources, and "
            "not each source in it.",
            "Use views with noise of their own, or a model for a single view.",
        )
        count = self._shared
        d = self.n_components_
        premises = (noisy,) if count is None else (right_count(count, d, "share"), noisy)
        reduces = self._kind == "encoded" or max(map(len, self.patterns_)) > d
        return Assumptions(
            frozenset({"views"}), "monotone", trained=True, reduces=reduces, premises=premises
        )

    def describe(self) -> str:
        mixing = describe_mixing(self.mixing_kind_, self.gain_, self.gain_stderr_)
        if self.n_private_:
            return f"{mixing}; the views have {listing(self.n_private_)} sources of their own"
        if self.sharing_ is None:
            return mixing
        mixing += ", regularised" if self._penalties else ""
        return f"{mixing}; on held-out data the views correlate at up to {self.sharing_.max():.2f}"

    def state(self) -> State:
        state = super().state()
        names = ("n_private_", "shared_by_", "sharing_", "_penalties", "_shared")
        values = {name: getattr(self, name) for name in names}
        values["_widths"] = list(map(len, self.patterns_))
        values["_names"] = [view.feature_names_in_ or None for view in self._views]
        values["_images"] = [view.shape if len(view.shape) > 1 else () for view in self._views]
        return replace(state, values={**state.values, **values})

    def _parameters(self) -> Arrays:
        arrays = self._exit.arrays("exit")
        arrays["density.noise"] = self._density["noise"]
        arrays.update(zip(_LAW_ARRAYS, self._density["law"], strict=True))
        for k, view in enumerate(self._views):
            arrays |= view.entry.arrays(f"entry.{k}")
            arrays[f"patterns.{k}"] = view.patterns_
        if self._kind == "nonlinear":
            from headwater.separate._multiview.nonlinear import saved_flows

            arrays |= saved_flows(self._entries)
        return arrays

    def restore(self, state: State) -> None:
        """Linear views need no JAX."""
        super().restore(state)
        d = self.n_components_
        saved = state.values
        shapes = [
            tuple(check_count("a view's size", size) for size in image or [width])
            for image, width in zip(saved["_images"], saved["_widths"], strict=True)
        ]
        count = check_count("the number of views", len(shapes), 2, MAX_VIEWS)
        self._exit = Frame.read(state, "exit", d, d)
        mixture = [state.array(name, (linear.MIXTURE_SIZE, d, 1)) for name in _LAW_ARRAYS]
        noise = state.array("density.noise", (count, d, 1))
        self._density = {"law": np.stack(mixture), "noise": noise}
        private = saved["n_private_"] or [None] * count
        entries: list[Any] = [
            Frame.read(state, f"entry.{k}", prod(shape), d)
            if more is None
            else EncodedView.read(state, f"entry.{k}", shape, d, more)
            for k, (shape, more) in enumerate(zip(shapes, private, strict=True))
        ]
        if self.mixing_kind_ != "linear" and not saved["n_private_"]:
            from headwater.separate._multiview.nonlinear import with_saved_flows

            check_count("n_components_", d, 1, MAX_COMPONENTS)
            entries = with_saved_flows(entries, state, d)
        self._views = []
        for k, (shape, names) in enumerate(zip(shapes, saved["_names"], strict=True)):
            patterns = state.array(f"patterns.{k}", (prod(shape), d))
            self._views.append(OneView(entries[k], self._exit, shape, names or [], patterns))
        self.shared_by_ = np.array(saved["shared_by_"], bool).reshape(count, d)
        self.sharing_ = saved["sharing_"] and np.array(saved["sharing_"], np.float64).reshape(d)
        self._shared = saved["_shared"] and state.value("_shared", int)
        self._penalties = saved["_penalties"] and Penalties(*map(float, saved["_penalties"]))

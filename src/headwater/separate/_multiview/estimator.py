"""`hw.MultiViewICA`: the sources that several devices or subjects share."""

from collections.abc import Iterable
from dataclasses import replace
from math import ceil
from typing import ClassVar, Self, final

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from headwater.core.arrays import Array, covariances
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
from headwater.separate._multiview.fitting import ViewOptions, fit_views, with_view
from headwater.separate._multiview.maps import NOISELESS, OneView, ViewMaps
from headwater.separate._multiview.reading import ViewLayout, as_responses
from headwater.separate.base import DEFAULT_CRITERIA, BaseModel, NotConvergedWarning, Saved
from headwater.separate.contract import Assumptions, Premise, State, right_count
from headwater.separate.selection import Effort
from headwater.separate.views import (
    LEAST_SHARING,
    PooledViews,
    View,
    ViewStack,
    as_list,
    check_simultaneous,
    read_view,
    read_views,
)

_NOISELESS = {False: 0.998, True: NOISELESS}  # by whether the views are encoded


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
    _maps: ViewMaps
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
        return len(self._layout.shapes)

    @property
    def noise_(self) -> Array:
        """(n_views_, n_components_): in standard deviations of the shared response."""
        return self._maps.noise @ np.abs(self._exit.forward).T

    @property
    def n_private_(self) -> list[int] | None:
        """For each encoded view, how many sources it has of its own."""
        return [entry.private for entry in self._maps.entries] if self._maps.encoded else None

    def _options(self, count: int) -> ViewOptions:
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
        responses, trials = as_responses(as_list(views), read_views(views), fitting=True)
        read = [view for view in responses if view]
        check_simultaneous(read)
        options, effort = self._options(len(read)), Effort.of(self)
        with serial_blas():
            rng = generator(self.random_state)
            fit = fit_views(read, self.n_components, options, effort, rng, trials, self._inherited)
            maps, steps = fit.maps, fit.steps
            stack = maps.stack(read)
            response = PooledViews.of(stack, maps.noise).mean
            sharing = stack.sharing()
            first = read[0].values
            pattern = covariances(first, first.mean(axis=0), stack.values[0].T[read[0].present])
        # A regularised fit's components are its canonical axes, and are ranked on held-out data.
        held_out = fit.sharing if fit.penalties else None
        order = np.argsort(-(sharing if held_out is None else held_out), kind="stable")
        turn = np.diag(peak_signs(pattern) / np.nanstd(response, axis=1))[order]
        self.sharing_ = fit.sharing if held_out is None else held_out[order]
        self._penalties, self._shared, self._canonical = fit.penalties, fit.shared, fit.canonical
        self._maps = maps
        self._exit = Frame(np.nanmean(response, axis=1), turn, np.linalg.inv(turn))
        self._layout = ViewLayout()
        self._voxels: list[object] = []  # of each view, if the command read it from NIfTI
        self.patterns_: list[Array] = []
        for view in read:
            self._remember(view)
        self.mixing_kind_, self.n_components_, self.n_iter_ = fit.kind, len(sharing), steps
        self._note_sharing(stack)
        self.gain_, self.gain_stderr_ = fit.gain.value, fit.gain.stderr
        self._noiseless = fit.kind != "linear" and bool(
            (sharing > _NOISELESS[maps.encoded]).sum() > 1
        )
        if not fit.canonical:  # which is what a study of averages expects
            self._warn_if_unidentified()
        if fit.kind == "linear" and steps >= effort.steps:
            warn(
                f"The fit did not converge in {steps} iterations. Raise max_iter, or fit fewer "
                "components.",
                NotConvergedWarning,
            )
        return self

    def _note_sharing(self, stack: ViewStack) -> None:
        sees = stack.shared_by() if stack.sees is None else stack.sees
        self.shared_by_ = sees @ (self._exit.forward != 0).T
        if self._penalties and self.sharing_ is not None:  # the fitted rows agree on anything
            self.shared_by_ &= self.sharing_ > LEAST_SHARING

    def _remember(self, view: View) -> None:
        sources = self._exit.apply(self._maps.unmix(len(self._layout.shapes), view.values))
        mean = view.values.mean(axis=0, dtype=np.float64)
        self.patterns_ = [*self.patterns_, covariances(view.values, mean, sources)]
        self._layout = self._layout.adding(view)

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
        known, extra = self._read(views), read_view(new, "the new view")
        extra = as_responses([None, new], [known[0], extra], fitting=False)[0][1] or extra
        check_simultaneous([*known, extra])
        rng, regularised = generator(self.random_state), self._penalties is not None
        with serial_blas():
            self._maps = with_view(self._maps, known, extra, regularised, Effort.of(self), rng)
            self._remember(extra)
            before = self.shared_by_
            self._note_sharing(self._maps.stack([*known, extra]))
            self.shared_by_[:-1] |= before
        return self

    def _index(self, view: int) -> int:
        check_is_fitted(self)
        if check_count("view", view, 0) >= self.n_views_:
            raise InputError(f"There is no view {view}: they are 0 to {self.n_views_ - 1}.")
        return int(view)

    def _read(self, views: Data) -> list[View]:
        check_is_fitted(self)
        return self._layout.every(views)

    def view(self, index: int) -> OneView:
        k = self._index(index)
        scale = np.linalg.norm(self.patterns_[k], axis=1)
        return OneView(self._maps, self._exit, k, self._layout.names[k] or [], scale)

    def _sources(self, view: View, k: int) -> Array:
        return view.spread(self.view(k).unmixed(view.values), np.nan)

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
        return [self._sources(view, k) for k, view in enumerate(self._read(views))]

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
        k = self._index(view)
        return self._sources(self._layout.one(X, k), k)

    def _channels(self, view: View, values: Array, k: int) -> Array:
        """Values for the rows that `view` has, in view k's shape, with NaN in the other rows."""
        return self._layout.shaped(view.spread(values, np.nan), k)

    def inverse_transform(self, sources: Data) -> list[Array]:
        """Each view's channels, from each view's shared sources, with private ones at their means.

        Parameters
        ----------
        sources : list of (samples, n_components_)

        Returns
        -------
        list of (samples, channels) arrays
        """
        check_is_fitted(self)
        given = self._layout.entries(sources)
        absent = np.full((len(next(s for s in given if s is not None)), self.n_components_), np.nan)
        each = [
            read_view(absent if s is None else s, f"the sources of view {k}")
            for k, s in enumerate(given)
        ]
        wrong = [s.values.shape[1] for s in each if s.values.shape[1] != self.n_components_]
        if wrong:
            raise InputError(
                f"Some sources have {counted(wrong[0], 'column')} and the model has "
                f"{counted(self.n_components_, 'component')}. Pass what `transform` returns."
            )
        return [self._channels(s, self.view(k).mixed(s.values), k) for k, s in enumerate(each)]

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
        read, picks = self._read(views), check_components(components, self.n_components_)
        return [
            self._channels(view, view.values - self.view(k).contribution(view.values, picks), k)
            for k, view in enumerate(read)
        ]

    def _pooled(self, views: Data) -> PooledViews:
        read = self._read(views)
        return PooledViews.of(self._maps.stack(read), self._maps.noise)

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
        k = self._index(view)
        others = [None if j == k else data for j, data in enumerate(self._layout.entries(views))]
        expected = linear.expected_sources(self._maps.density["law"], self._pooled(others))
        sources = read_view(expected.T, f"the sources of view {k}")
        return self._channels(sources, self._maps.mix(k, sources.values), k)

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
        stack = self._maps.stack(read)
        stack = stack.take(stack.present.any(axis=0))
        density = linear.log_density(self._maps.density["law"], self._maps.noise, stack)
        volume = sum(self._maps.logdet(k, view.values) for k, view in enumerate(read))
        return float((density.sum() + volume) / len(density))

    def read(self, X: Data) -> Observed:
        read = self._read(X)
        values = np.hstack([view.spread(view.values, np.nan) for view in read])
        present = np.any([view.present for view in read], axis=0)
        return Observed(values, None, None if present.all() else present)

    def by_view(self, run: Array) -> ViewStack:
        sources = np.stack([view.T for view in self.transform(self._layout.parts(run))])
        sees = self.shared_by_ if self._maps.encoded else None
        return ViewStack(np.nan_to_num(sources), ~np.isnan(sources[:, 0]), sees)

    def unmixed(self, run: Array) -> Array:
        return self.shared_response(self._layout.parts(run))

    def contribution(self, run: Array, components: list[int]) -> Array:
        parts = (part.reshape(len(run), -1) for part in self._layout.parts(run))
        return np.hstack([self.view(k).contribution(x, components) for k, x in enumerate(parts)])

    def centre_on(self, means: list[Array]) -> None:
        """Take the offsets of the views before they were filtered for the fit."""
        self._maps = self._maps.centred_on(means)

    def _unfitted(self) -> Self:
        copy = super()._unfitted()
        copy._inherited = self._penalties
        copy._fixed_kind = "encoded" if self._maps.encoded else self.mixing_kind_
        if self.n_views_ > 2:
            copy.set_params(unmix="both")
        if self.mixing_kind_ != "linear":  # half the rows get half the work
            copy.set_params(n_init=ceil(self.n_init / 2), max_iter=ceil(self.max_iter / 2))
        return copy

    def refit(self, data: Observed, side: Data, seed: int) -> Self:
        return self._unfitted().set_params(random_state=seed).fit(self._layout.parts(data.values))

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
            f"Several components correlate above {_NOISELESS[self._maps.encoded]} between the "
            "views. Without noise of their own, views fix only the block of shared sources, and "
            "not each source in it.",
            "Use views with noise of their own, or a model for a single view.",
        )
        count, d = self._shared, self.n_components_
        premises = (noisy,) if count is None else (right_count(count, d, "share"), noisy)
        reduces = self._maps.encoded or max(self._layout.widths) > d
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
        return replace(state, values={**state.values, **self._layout.values(), **values})

    def _parameters(self) -> dict[str, Array]:
        patterns = {f"patterns.{k}": pattern for k, pattern in enumerate(self.patterns_)}
        return self._exit.arrays("exit") | self._maps.arrays() | patterns

    def restore(self, state: State) -> None:
        super().restore(state)
        d, is_linear = self.n_components_, self.mixing_kind_ == "linear"
        self._layout, private = ViewLayout.read(state, d), state.values["n_private_"]
        widths = self._layout.widths
        self.shared_by_ = np.array(state.values["shared_by_"], bool)
        valid = self.shared_by_.shape == (len(widths), d) and len(private or widths) == len(widths)
        if not valid or (not is_linear and d > MAX_COMPONENTS):
            raise InputError(f"it claims {d} components in {len(widths)} views")
        self._maps = ViewMaps.read(state, list(self._layout.shapes), d, is_linear, private or None)
        self._exit = Frame.read(state, "exit", d, d)
        sharing, penalties = state.values["sharing_"], state.values["_penalties"]
        self.sharing_ = sharing and np.array(sharing, np.float64).reshape(d)
        self._shared = None if state.values["_shared"] is None else state.value("_shared", int)
        self._penalties = penalties and Penalties(*map(float, penalties))
        self.patterns_ = [
            state.array(f"patterns.{k}", (width, d)) for k, width in enumerate(widths)
        ]

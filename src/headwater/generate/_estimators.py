"""`hw.GAN` and `hw.Autoregressive`, which share standard units, drawing and saving."""

from copy import copy
from typing import TYPE_CHECKING, ClassVar, Self, final

import numpy as np
from numpy.random import Generator, default_rng
from sklearn.utils.validation import check_is_fitted, validate_data

from headwater.core.arrays import Array, ArrayFunction, Arrays
from headwater.core.errors import InputError, listing, warn
from headwater.core.validation import (
    MAX_CHANNELS,
    Data,
    Observed,
    RandomState,
    as_observed,
    check_count,
    generator,
)
from headwater.separate.base import BaseModel, Saved
from headwater.separate.contract import State

if TYPE_CHECKING:
    from headwater.nets.algebra import Params
    from headwater.nets.autoregressive import Masked
    from headwater.nets.coders import Dense

_FEWEST_ROWS = 20
_WIDEST = 4096  # units in a layer
_MOST_GAUSSIANS = 256  # for one column
# A GAN's settings, chosen on a ring of Gaussians.
_GAN_BATCH = 128
_FIRST_BLUR = 0.4  # standard deviations of noise on both samples, which fades to none
_SLOPE_PENALTY = 0.003  # on the critic, for an f-divergence
_LIPSCHITZ_PENALTY = 1.0  # on its slopes above 1, for the Wasserstein distance


class BaseGenerator(BaseModel):
    """A network that draws the columns that vary, in units of their standard deviations."""

    _SAVED: ClassVar[Saved] = {
        "n_features_in_": int,
        "n_iter_": int,
        "_width": int,
        "mean_": ("n_features_in_",),
        "scale_": ("n_features_in_",),
    }

    mean_: Array
    scale_: Array
    _params: "Params"

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_params")

    def _train(self, x: Array, data: Observed, rng: Generator) -> None:
        """Set the fitted attributes, from the varying columns in standard units."""
        raise NotImplementedError

    def _blank(self) -> "Params":
        """Parameters of the fitted shapes."""
        raise NotImplementedError

    def _draw(self, count: int, rng: Generator) -> Array:
        raise NotImplementedError

    @property
    def _varying(self) -> int:
        return int(np.count_nonzero(self.scale_))

    def fit(self, X: Data, y: Data = None) -> Self:
        """Train the network.

        Parameters
        ----------
        X : (samples, columns)
        y : ignored

        Returns
        -------
        self
        """
        data = as_observed(X).compact()
        values = data.values.astype(np.float64)
        rows, columns = values.shape
        if rows < _FEWEST_ROWS or columns > MAX_CHANNELS:
            raise InputError(
                f"X has shape {values.shape}. A generator needs at least {_FEWEST_ROWS} samples "
                f"as rows, and at most {MAX_CHANNELS:,} columns."
            )
        live = np.ptp(values, axis=0) > 0
        if not live.any():
            raise InputError("Every column is constant, so there is nothing to learn.")
        draft = copy(self)  # so that a fit that fails leaves the former one whole
        draft.n_features_in_ = columns
        draft.mean_ = np.where(live, values.mean(axis=0), values[0])
        draft.scale_ = live * values.std(axis=0)
        draft._train(draft._standard(values), data, generator(self.random_state))
        self.__dict__.update(draft.__dict__)
        self.__dict__.pop("feature_names_in_", None)
        if data.names is not None:
            self.feature_names_in_ = np.array(data.names, dtype=object)
        return self

    def _standard(self, values: Array) -> Array:
        """The columns that vary, in standard units."""
        live = self.scale_ > 0
        return (values - self.mean_)[:, live] / self.scale_[live]

    def sample(self, n: int = 1, *, random_state: RandomState = None) -> Array:
        """Draw new rows.

        Parameters
        ----------
        n : int
        random_state : int or Generator, optional
            By default each call gives other rows.

        Returns
        -------
        (n, columns) array
        """
        check_is_fitted(self)
        drawn = self._draw(check_count("n", n), generator(random_state))
        live = self.scale_ > 0
        rows = np.tile(self.mean_, (n, 1))
        rows[:, live] += drawn * self.scale_[live]
        return rows

    def _parameters(self) -> Arrays:
        from headwater.nets.flows import named

        return named(self._params)

    def restore(self, state: State) -> None:
        from headwater.nets.flows import restored

        super().restore(state)
        check_count("width", self._width, 2, _WIDEST)
        self._params = restored(self._blank(), state.array)


@final
class GAN(BaseGenerator):
    """A generative adversarial network for the rows of a table.

    A critic T maximises a lower bound on the divergence of the data from the samples,
    E_data T - E_samples f*(T) (Nowozin et al., 2016), and the generator moves its samples up the
    critic's slope. For "wasserstein" the bound is E_data T - E_samples T (Arjovsky et al., 2017),
    with a penalty on slopes above 1. Nothing in training shows whether the samples are good: ask
    `hw.measure.compare_samples`.

    Parameters
    ----------
    f : str or callable
        "wasserstein", or any `f` of `hw.measure.divergence`. A function must suit JAX.
    alpha, beta : float, optional
        The order of those two families.
    n_components : int, optional
        The dimensions of the generator's noise; by default two more than the columns, up to 64.
    width : int
        The units in a layer.
    max_iter : int
        The steps of training.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    mean_, scale_ : (columns,)
        The networks work in these units.
    n_components_, n_iter_ : int

    Examples
    --------
    >>> import headwater as hw
    >>> rows = hw.datasets.linear(d=2, random_state=0).observed
    >>> hw.GAN(random_state=0).fit(rows).sample(5).shape  # doctest: +SKIP
    (5, 2)
    """

    _SAVED: ClassVar[Saved] = {**BaseGenerator._SAVED, "n_components_": int}

    def __init__(
        self,
        f: str | ArrayFunction = "js",
        *,
        alpha: float | None = None,
        beta: float | None = None,
        n_components: int | None = None,
        width: int = 64,
        max_iter: int = 20_000,
        random_state: RandomState = None,
    ) -> None:
        self.f = f
        self.alpha = alpha
        self.beta = beta
        self.n_components = n_components
        self.width = width
        self.max_iter = max_iter
        self.random_state = random_state

    def _train(self, x: Array, data: Observed, rng: Generator) -> None:
        from headwater.generate._game import Game
        from headwater.measure.terms import checked_generator
        from headwater.nets.training import Plan, Rows, train

        if self.f != "wasserstein":
            try:
                checked_generator(self.f, self.alpha, self.beta)
            except InputError as error:
                raise InputError(f'{error} A GAN also takes f="wasserstein".') from None
        elif (self.alpha, self.beta) != (None, None):
            raise InputError('f="wasserstein" takes neither alpha nor beta. Leave them out.')
        d = x.shape[1]
        latent = min(d + 2, 64) if self.n_components is None else self.n_components
        self.n_components_ = check_count("n_components", latent, most=_WIDEST)
        self._width = check_count("width", self.width, 2, _WIDEST)
        game = Game(self._coder(), self.f, self.alpha, self.beta)

        # No held-out objective can judge a game, so every row trains, and some watch for overflow.
        every = np.arange(len(x))
        rows = Rows(lambda numbers: {"x": x[numbers].T}, every, every[:_GAN_BATCH])
        rows = rows.with_noise(_GAN_BATCH, z=self.n_components_, noise=2 * d)
        steps = check_count("max_iter", self.max_iter)
        ramps = (("blur", _FIRST_BLUR, 0.0),)
        strength = _LIPSCHITZ_PENALTY if self.f == "wasserstein" else _SLOPE_PENALTY
        plan = Plan(steps, 0.01, strength, ramps=ramps, keep_last=True)
        trained = train(game, game.init(rng), rows, plan, rng)
        self._params = {"decoder": trained.params["decoder"]}
        self.n_iter_ = trained.steps

    def _coder(self) -> "Dense":
        from headwater.nets.coders import Dense

        return Dense(self._varying, self.n_components_, self._width)

    def _blank(self) -> "Params":
        check_count("n_components", self.n_components_, most=_WIDEST)
        return {"decoder": self._coder().init(default_rng(0))["decoder"]}

    def _draw(self, count: int, rng: Generator) -> Array:
        from headwater.nets.flows import evaluate
        from headwater.nets.reduction import decoded

        z = rng.standard_normal((self.n_components_, count))
        return evaluate(decoded, self._coder(), self._params, {"z": z}).T


@final
class Autoregressive(BaseGenerator):
    """A density with an exact likelihood: p(x) = Π_j p(x_j | x_1, ..., x_(j-1)).

    Each factor is a mixture of Gaussians, whose parameters come from one masked network
    (Germain et al., 2015). Training keeps the step with the best likelihood on a tenth of the rows.

    Parameters
    ----------
    n_gaussians : int
        In each factor.
    width : int, optional
        The units in a layer; by default 64, or two for each column if that is more.
    max_iter : int
        The most steps of training.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    log_likelihood_ : float
        The mean over the held-out rows, in nats.
    mean_, scale_ : (columns,)
        The network works in these units.
    n_iter_ : int

    Examples
    --------
    >>> import headwater as hw
    >>> rows = hw.datasets.linear(d=2, random_state=0).observed
    >>> hw.Autoregressive(random_state=0).fit(rows).sample(5).shape  # doctest: +SKIP
    (5, 2)
    """

    _SAVED: ClassVar[Saved] = {**BaseGenerator._SAVED, "_gaussians": int, "log_likelihood_": float}

    def __init__(
        self,
        n_gaussians: int = 10,
        *,
        width: int | None = None,
        max_iter: int = 3000,
        random_state: RandomState = None,
    ) -> None:
        self.n_gaussians = n_gaussians
        self.width = width
        self.max_iter = max_iter
        self.random_state = random_state

    def _train(self, x: Array, data: Observed, rng: Generator) -> None:
        from headwater.nets.training import Plan, Rows, train

        plan = Plan(check_count("max_iter", self.max_iter), 0.03)
        width = max(64, 2 * x.shape[1]) if self.width is None else self.width
        self._width = check_count("width", width, 2, _WIDEST)
        self._gaussians = check_count("n_gaussians", self.n_gaussians)
        network = self._network()
        levels = np.array([len(np.unique(column)) for column in x[:1000].T])
        coarse = np.flatnonzero(self.scale_)[levels < min(len(x), 1000) / 20]
        if len(coarse):
            warn(
                f"There are few distinct values in {listing(data.labels()[k] for k in coarse)}. A "
                "density can spike on them, which inflates the likelihood. Add uniform noise of "
                "one step's width."
            )
        trained = train(network, network.init(rng), Rows.of(x, rng), plan, rng)
        self._params = trained.params
        self.n_iter_ = trained.steps
        self.log_likelihood_ = float(
            -trained.objective - np.log(self.scale_[self.scale_ > 0]).sum()
        )

    def _network(self) -> "Masked":
        from headwater.nets.autoregressive import Masked

        gaussians = check_count("n_gaussians", self._gaussians, most=_MOST_GAUSSIANS)
        return Masked(self._varying, self._width, gaussians)

    def _blank(self) -> "Params":
        return self._network().init(default_rng(0))

    def _draw(self, count: int, rng: Generator) -> Array:
        from headwater.nets.flows import evaluate

        network = self._network()
        shape = (self._varying, count)
        draws = {"normal": rng.standard_normal(shape), "uniform": rng.random(shape)}
        return evaluate(type(network).sample, network, self._params, draws).T

    def score_samples(self, X: Data) -> Array:
        """The exact log-density of each row, over the columns that varied in training.

        Parameters
        ----------
        X : (samples, columns)

        Returns
        -------
        (samples,) array
            In nats; -inf where a constant column has another value.
        """
        from headwater.nets.flows import losses

        check_is_fitted(self)
        values = as_observed(X).values
        live = self.scale_ > 0
        try:
            validate_data(self, X, reset=False, skip_check_array=True)
        except ValueError as error:
            raise InputError(str(error)) from None
        x = self._standard(values)
        logs = -losses(self._network(), self._params, {"x": x.T}) - np.log(self.scale_[live]).sum()
        return np.where((values == self.mean_)[:, ~live].all(axis=1), logs, -np.inf)

    def score(self, X: Data, y: Data = None) -> float:
        """The mean of `score_samples`.

        Parameters
        ----------
        X : (samples, columns)
        y : ignored

        Returns
        -------
        float
        """
        return float(self.score_samples(X).mean())

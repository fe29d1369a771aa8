"""What `hw.VAE` and `hw.WAE` share: reading data, running the networks, and saving them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self, cast

import numpy as np
from numpy.random import default_rng
from sklearn.utils.validation import check_is_fitted

from headwater.core.arrays import Array, Arrays, means_and_scales, row_blocks
from headwater.core.errors import InputError, counted, warn
from headwater.core.parallel import serial_blas
from headwater.core.result import Notes
from headwater.core.validation import (
    Data,
    Observed,
    RandomState,
    as_table,
    check_choice,
    check_count,
    generator,
)
from headwater.measure import Mixture
from headwater.measure.terms import pointwise_contrast
from headwater.separate.base import BaseSeparator, ImageSeparator, Saved
from headwater.separate.contract import Assumptions, Cue, Premise, State
from headwater.separate.images import as_rows, check_features, image_layout
from headwater.separate.selection import Effort, checked_count

if TYPE_CHECKING:
    from headwater.nets.coders import Coder
    from headwater.nets.densities import Prior
    from headwater.nets.training import Plan
    from headwater.separate._autoencoders.objectives import Network, Variational, WassersteinLoss

# For some row numbers: what a conditional prior needs of those rows.
Given = Callable[[Array | slice], Arrays]

FIXED_PRIOR_NAMES = ("normal", "laplace", "uniform")
MAX_UNITS = 128
MAX_WIDTH = 1024
_USUAL_UNITS = 10
_ROWS_A_UNIT = 100  # with fewer, a fit warns
_NOTABLE_ERROR = 0.02  # of the variance; the audit mentions a larger one
_ROWS_SUMMARISED = 8192
_CELLS_SUMMARISED = 2**23


def no_conditions(rows: Array | slice) -> Arrays:
    return {}


@dataclass(frozen=True, repr=False)
class IndependentPrior:
    """As a frozen SciPy distribution, but with a distribution of its own for each unit."""

    network: "Network"

    def logpdf(self, points: Data) -> Array:
        """One log-density for each coordinate of the (m, d) points."""
        return self.network.log_prior(as_table("points", points, 1), {})

    def rvs(self, size: int | tuple[int, int] = 1, random_state: RandomState = None) -> Array:
        """(m, d) draws; `size` is m or (m, d)."""
        prior = cast("Prior", self.network.prior)  # which only a conditional one is not
        order = self.network.order
        count = int(np.ravel(size)[0])
        draws = prior.sample(
            self.network.params["prior"], len(order), count, generator(random_state)
        )
        return draws.T[:, order]

    def __repr__(self) -> str:
        return f"<Prior of {len(self.network.order)} independent units>"


class Autoencoder(ImageSeparator):
    """The networks see each row less `mean_` and over one common scale, which keeps angles."""

    _SAVED: ClassVar[Saved] = {
        **BaseSeparator._SAVED,
        "kl_": ("n_components_",),
        "_centre": ("n_components_",),
        "n_active_": int,
        "error_": float,
        "_shape": list,
        "_network_kind": str,
        "_prior_kind": str,
        "_width": int,
        "_unit": float,
        "_order": list,
    }

    n_components: int | None
    network: str
    width: int | None
    n_init: int
    max_iter: int
    random_state: RandomState
    _fixed_kind: str | None = None
    _prior_kind: str

    def _objective(self) -> "Variational | WassersteinLoss":
        """What was trained, from the stored settings."""
        raise NotImplementedError

    def _plan(self, stage: str, plan: "Plan") -> "Plan":
        raise NotImplementedError

    def _summarise(self, x: Array, given: Arrays, error: float) -> None:
        """Store what describes the fit, from rows in standard units and their squared error."""

    def _assuming(self, cue: Cue, *premises: Premise, notes: Notes = ()) -> Assumptions:
        notes = (
            "Refits started from blends of simpler solutions, and were compared by rank.",
            *notes,
        )
        if self.n_active_ < self.n_features_in_ and self.error_ > _NOTABLE_ERROR:
            notes += (
                f"Reconstruction misses {self.error_:.0%} of the variance. If that is more than "
                "noise, sources are missing: fit more units, or keep them from collapsing.",
            )
        return Assumptions(
            frozenset({cue}),
            "monotone",
            trained=True,
            restricted=cue == "geometry",
            collapsed=self.n_components_ - self.n_active_,
            premises=premises,
            notes=notes,
        )

    def describe(self) -> str:
        return f"{self._prior_kind} prior, {counted(self.n_active_, 'unit')} active"

    def _fit_draft(self, X: Data, prepare: Callable[[Self, Observed], Given]) -> Self:
        """Fit a copy and take it over, so that a failed or interrupted fit changes nothing.

        `prepare` checks and stores the kind's own settings, and returns a prior's conditions.
        """
        from headwater.separate._autoencoders.fitting import Task, fit

        draft = type(self)(**self.get_params())
        rng = generator(self.random_state)
        effort = Effort.of(self)
        observed, shape = as_rows(X)
        data = observed.usable_values()
        draft._survey(data, shape)
        given = prepare(draft, observed)

        def standard(rows: Array) -> Array:
            return draft._inward(data[rows])

        with serial_blas():
            task = Task(draft._objective(), standard, given, draft._plan, *data.shape)
            trained, rows = fit(task, effort, rng)
            draft._params = {k: v for k, v in trained.params.items() if k != "critic"}
            draft.n_iter_ = trained.steps
            most = min(_ROWS_SUMMARISED, _CELLS_SUMMARISED // data.shape[1])
            seen = np.sort(rng.permutation(rows.training)[:most])
            x = standard(seen)
            conditions = given(seen)
            draft._arrange(x, standard(rows.held_out[:most]))
            error, kl = draft._network().terms(x, conditions, rng)
            draft.kl_ = np.maximum(kl.mean(axis=0), 0.0)
            draft._summarise(x, conditions, float(error.mean()))
        draft._remember_channels(X, observed)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(vars(draft))
        if not self.n_active_:
            warn(
                "Every latent unit has collapsed to the prior, so the model ignores its input. "
                "Raise the precision, or lower the weight of the KL or of the penalty."
            )
        return self

    def _survey(self, data: Array, shape: list[int]) -> None:
        rows, features = data.shape
        check_features(features)
        kind = check_choice("network", self.network, ("auto", "dense", "image"))
        if kind == "image" and len(shape) == 1:
            raise InputError(
                f'network="image" needs images, and X has shape {data.shape}. Reshape it to '
                "(images, height, width) or (images, height, width, colours)."
            )
        count = min(features, _USUAL_UNITS) if self.n_components is None else self.n_components
        count = check_count("n_components", checked_count(count, features), most=MAX_UNITS)
        width = (32 if features <= 16 else 64) if self.width is None else self.width
        self._width = check_count("width", width, 2, MAX_WIDTH)
        if rows < 3:
            raise InputError(
                f"Too few rows: {counted(rows, 'sample')}, where 3 or more are needed."
            )
        self.mean_, self.scale_ = means_and_scales(data)
        if not self.scale_.any():
            raise InputError("Every channel is constant, so there is nothing to encode.")
        if rows < _ROWS_A_UNIT * count:
            warn(
                f"{counted(rows, 'row')} are too few to trust an autoencoder of "
                f"{counted(count, 'unit')}; at least {_ROWS_A_UNIT * count:,} are advised. Give "
                "more samples, or ask for fewer components."
            )
        self._unit = float(np.hypot.reduce(self.scale_) / np.sqrt(features))
        self._network_kind = "image" if kind != "dense" and len(shape) > 1 else "dense"
        self._shape = shape
        self.n_features_in_ = features
        self.n_components_ = count

    def _arrange(self, seen: Array, held_out: Array) -> None:
        """Put the most informative units first and collapsed ones last; measure the error."""
        from headwater.separate._autoencoders.objectives import is_active

        self._order = list(range(self.n_components_))
        network = self._network()
        mean, logvar = network.encode(seen)
        self._order = np.argsort(-mean.var(axis=0) / np.exp(logvar).mean(axis=0)).tolist()
        self._centre = mean.mean(axis=0)[self._order]
        self.n_active_ = int(is_active(mean, logvar).sum())
        self.error_ = float(((network.decode(network.encode(held_out)[0]) - held_out) ** 2).mean())

    def _coder(self) -> "Coder":
        from headwater.nets.coders import Dense, Patches

        if self._network_kind == "dense":
            return Dense(self.n_features_in_, self.n_components_, self._width)
        return Patches(*image_layout(tuple(self._shape)), self.n_components_, self._width)

    def _network(self) -> "Network":
        from headwater.separate._autoencoders.objectives import Network

        objective = self._objective()
        return Network(objective.coder, objective.prior, self._params, self._order)

    def _inward(self, values: Array) -> Array:
        return (values - self.mean_) / self._unit

    def _encode(self, values: Array) -> Array:
        network = self._network()
        blocks = row_blocks(len(values), values.shape[1], 2 * network.coder.batch)
        return np.hstack([network.encode(self._inward(values[rows])) for rows in blocks])

    def unmixed(self, run: Array) -> Array:
        return self._encode(run)[0]

    def mixed(self, sources: Array) -> Array:
        return self._network().decode(sources) * self._unit + self.mean_

    def _mixing_jacobian(self, sources: Data) -> Array:
        """(rows, features, components)."""
        return self._network().jacobian(self._sources(sources)) * self._unit

    def _mix_active(self, sources: Array) -> Array:
        """With the units after those given held at their means."""
        rest = np.tile(self._centre[sources.shape[1] :], (len(sources), 1))
        return self.mixed(np.hstack([sources, rest]))

    def _pointwise_contrast(self, sources: Array) -> Array:
        size = self.n_features_in_ * self.n_components_
        blocks = row_blocks(len(sources), size, multiple=2 * self._coder().batch)
        parts = (self._mixing_jacobian(sources[rows])[..., : self.n_active_] for rows in blocks)
        return np.concatenate([pointwise_contrast(part) for part in parts])

    def _source_means(self) -> Array:
        return self._centre

    def posterior(self, X: Data) -> Mixture:
        """The encoder's Gaussian for each row: the aggregate posterior, for `hw.measure`.

        Parameters
        ----------
        X : (samples, channels) or (images, height, width[, colours])

        Returns
        -------
        Mixture
            With one component a sample.
        """
        mean, logvar = self._encode(self.read(X).usable_values())
        return Mixture(mean, logvar=logvar)

    @property
    def prior_(self) -> Mixture | IndependentPrior:
        """The prior, as `hw.measure.divergence` takes it."""
        check_is_fitted(self)
        if self._prior_kind == "normal":
            return Mixture(np.zeros((1, self.n_components_)), std=1.0)
        return IndependentPrior(self._network())

    def sample(self, n: int = 1, *, random_state: RandomState = None) -> Array:
        """The decoder's mean at `n` draws from the prior. No noise is added to it.

        Parameters
        ----------
        n : int
        random_state : int, Generator, RandomState or None

        Returns
        -------
        (n, channels) or (n, height, width[, colours]) array
        """
        prior = self.prior_
        n = check_count("n", n)
        draw = prior.sample if isinstance(prior, Mixture) else prior.rvs
        return self.inverse_transform(draw(n, random_state=random_state))

    def _unfitted(self) -> Self:
        """Its starts are turned away from this one's."""
        copy = super()._unfitted().set_params(network=self._network_kind, n_init=1)
        copy._fixed_kind = "refit"
        return copy

    def _parameters(self) -> Arrays:
        from headwater.nets import flows

        return flows.named(self._params)

    def restore(self, state: State) -> None:
        from headwater.nets import flows

        super().restore(state)
        features = self.n_features_in_
        count = self.n_components_
        check_features(features)
        sizes = 1 <= count <= MAX_UNITS and 2 <= self._width <= MAX_WIDTH and self._unit > 0
        whole = all(type(k) is int and k >= 0 for k in (*self._order, *self._shape))
        parts = sorted(self._order) == list(range(min(count, MAX_UNITS)))
        if not (sizes and whole and parts and np.prod(self._shape) == features):
            raise InputError(f"it claims {count} units for samples of shape {self._shape}")
        objective = self._objective()
        rng = default_rng(0)
        template = objective.coder.init(rng) | {"prior": objective.prior.init(count, rng)}
        self._params = flows.restored(template, state.array)


class FittedDecoder:
    """A fitted VAE as `hw.measure.elbo_gap` studies it, in the model's standard units."""

    def __init__(self, model: Autoencoder, level: float, values: Array, given: Given) -> None:
        self._given = given
        self._network = model._network()
        self.decode = self._network.decode
        self.jacobian = self._network.jacobian
        self.x = model._inward(values)
        self.precision = float(np.exp(level))
        self.log_scale = -model.n_features_in_ * float(np.log(model._unit))
        self.active = np.arange(model.n_components_) < model.n_active_

    def encoded(self) -> tuple[Array, Array]:
        mean, logvar = self._network.encode(self.x)
        return mean, np.exp(logvar / 2)

    def log_prior(self, z: Array, rows: Array) -> Array:
        return self._network.log_prior(z, self._given(rows))

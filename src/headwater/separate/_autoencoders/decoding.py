"""A fitted VAE as the decoder that `hw.measure.elbo_gap` studies, in the model's standard units."""

from typing import Any

import numpy as np

from headwater.core.arrays import Array


class Fitted:
    def __init__(self, model: Any, values: Array, given: Any) -> None:
        self._model, self._given, self._network = model, given, model._network()
        self.x, self.precision = model._inward(values), float(np.exp(model._level))
        self.log_scale = -model.n_features_in_ * float(np.log(model._unit))
        self.active = np.arange(model.n_components_) < model.n_active_

    def encoded(self) -> tuple[Array, Array]:
        mean, logvar = (part[:, self._model._order] for part in self._network.encode(self.x))
        return mean, np.exp(logvar / 2)

    def decode(self, z: Array) -> Array:
        return self._network.decode(self._model._own_order(z))

    def jacobian(self, z: Array) -> Array:
        return self._network.jacobian(self._model._own_order(z))[..., self._model._order]

    def log_prior(self, z: Array, rows: Array) -> Array:
        from headwater.nets.priors import log_prior

        prior, params = self._network.prior, self._network.params["prior"]
        found = log_prior(prior, params, self._model._own_order(z), self._given(rows))
        return found[:, self._model._order]

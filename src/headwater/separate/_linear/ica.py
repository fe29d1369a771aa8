"""`hw.ICA`: linear sources that differ from Gaussian in shape."""

from typing import Any, ClassVar, Self, final

from headwater.core.criteria import Criteria
from headwater.core.errors import InputError
from headwater.core.parallel import BACKENDS, serial_blas
from headwater.core.shards import is_sharded
from headwater.core.validation import (
    Data,
    Observed,
    RandomState,
    check_choice,
    check_count,
    check_positive,
    generator,
)
from headwater.separate._linear.base import LinearSeparator, sharded_observed
from headwater.separate.base import DEFAULT_CRITERIA, Saved
from headwater.separate.contract import Assumptions


def refit_tolerance(data: Observed) -> float:
    """Far below the gradient's sampling error; or where fits are slow, a quarter of it."""
    rows, channels = data.values.shape
    return 1e-4 if rows * channels**2 < 5e6 else min(0.25 / rows**0.5, 2e-3)


@final
class ICA(LinearSeparator):
    """Linear independent component analysis by maximum likelihood.

    The model is `X = sources @ mixing_.T + mean_`, with independent sources that may be
    heavy-tailed or flat. It is fitted by preconditioned L-BFGS (Ablin, Cardoso and Gramfort,
    2018). Sources have unit variance, come in order of explained variance, and are signed so that
    each one's largest weight in `mixing_` is positive.

    A Dask array stays sharded on its workers, and `transform` and `remove` then give Dask arrays.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find, within the leading principal directions of the standardised
        channels; those of an MNE recording are scaled by type. The default, and the most, is the
        rank of the data.
    tol : float or "auto"
        The fit has converged when no entry of the relative gradient is larger. "auto" is 1e-6,
        but from 100 components, sources that are loud together, as in embeddings, have also
        converged once the gradient's root mean square is an eighth of its sampling error.
    max_iter : int
        The most steps to take, after the minibatches that start a wide fit.
    backend : "numba", "jax" or "gpu"
        What passes over the data: the CPU kernels, JAX on its default device, or JAX on a GPU.
    random_state : int, Generator, RandomState or None
        Seeds the starting rotation.

    Attributes
    ----------
    components_ : (n_components_, channels)
        `sources = (X - mean_) @ components_.T`, whitening included.
    mixing_ : (channels, n_components_)
        Each column is a source's pattern over the channels, in their own units.
    mean_, scale_ : (channels,)
        Each channel's mean and standard deviation.
    explained_variance_, explained_variance_ratio_ : (n_components_,)
        The variance that each source adds to the channels, and its share of their total.
    n_components_, rank_ : int
    converged_ : bool
    n_iter_ : int
    gradient_ : float
        The largest entry of the relative gradient at the end, computed in float64.

    Examples
    --------
    >>> import headwater as hw
    >>> truth, observed = hw.datasets.linear(d=4, random_state=0)[:2]
    >>> model = hw.ICA(random_state=0).fit(observed)
    >>> model.converged_, model.transform(observed).shape
    (True, (20000, 4))
    """

    _SAVED: ClassVar[Saved] = {
        **LinearSeparator._SAVED,
        "gradient_": float,
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        tol: float | str = "auto",
        max_iter: int = 2000,
        backend: str = "numba",
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.tol = tol
        self.max_iter = max_iter
        self.backend = backend
        self.random_state = random_state

    def _tolerance(self) -> float:
        return 1e-6 if self.tol == "auto" else check_positive("tol", self.tol)

    def fit(self, X: Data, y: None = None) -> Self:
        """Find the sources.

        Parameters
        ----------
        X : (samples, channels)
            An array, a DataFrame, a list of them, a Dask array, or an MNE `Raw` or `Epochs`, whose
            bad channels and BAD spans are left out.
        y : ignored

        Returns
        -------
        self
        """
        return self._fit(X, self._tolerance())

    def _fit(self, X: Data, tol: float) -> Self:
        from headwater.separate._linear.fitting import fit_linear  # Numba, which only fits need

        max_iter = check_count("max_iter", self.max_iter)
        rng = generator(self.random_state)
        backend = check_choice("backend", self.backend, BACKENDS)
        if backend != "numba" and is_sharded(X):
            raise InputError(f'backend is "{backend}", but a Dask array needs backend="numba".')
        data = sharded_observed(X) if is_sharded(X) else self._training_data(X).compact()
        with serial_blas():
            white = self._whitened(data)
            solution = fit_linear(
                data.values, white, tol, max_iter, rng, backend, self.tol == "auto"
            )
        self._keep(X, data, white, solution.unmixing)
        self.gradient_ = solution.gradient
        self._conclude(solution.iterations, "the gradient", self.gradient_, tol, solution.settled)
        return self

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        return self._assumptions("shape")

    def describe(self) -> str:
        settled = self.converged_ and self.gradient_ >= self._tolerance()
        within = ", within sampling error" if settled else ""
        return f"{super().describe()} (gradient {self.gradient_:.1e}{within})"

    def refit(self, data: Observed, side: Any, seed: int) -> Self:
        tol = max(self._tolerance(), refit_tolerance(data))
        return self._unfitted().set_params(random_state=seed)._fit(data, tol)

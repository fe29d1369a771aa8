"""`hw.PostNonlinearICA`: a linear mixture seen through distorting sensors."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self, final

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.parallel import serial_blas
from headwater.core.validation import Data, RandomState, generator
from headwater.separate._flows.base import FlowSeparator, check_flow_size
from headwater.separate._flows.frames import channel_frame
from headwater.separate.base import DEFAULT_CRITERIA, Saved
from headwater.separate.contract import Assumptions
from headwater.separate.selection import Effort

if TYPE_CHECKING:
    from headwater.nets.objectives import FlowObjective


@final
class PostNonlinearICA(FlowSeparator):
    """Linear mixing, after which each channel passes through a monotone map of its own.

    The model is `x_i = f_i((A s)_i)` (Taleb and Jutten, 1999), fitted by maximum likelihood with
    a spline for each f_i⁻¹. The channels' units do not matter.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find, up to 32. By default the rank. With fewer, the model is
        `x_i = f_i((A s + noise)_i)`, and the curves are those that bring the channels nearest to a
        flat subspace.
    n_init, max_iter : int
        How many starts there are, and how many steps the best ones take.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    mixing_kind_ : {"linear", "post-nonlinear"}
        The curves stay straight unless bending them clearly gains on held-out rows.
    gain_, gain_stderr_, patterns_, mean_, scale_, n_components_, rank_, n_iter_
        As for `IMA`.

    Examples
    --------
    >>> import headwater as hw
    >>> truth, X, _ = hw.datasets.post_nonlinear(random_state=0)
    >>> model = hw.PostNonlinearICA(random_state=0).fit(X)
    >>> hw.measure.mcc(truth, model.transform(X)) > 0.99
    True
    """

    _SAVED: ClassVar[Saved] = {**FlowSeparator._SAVED, "_noisy": bool}

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_init: int = 4,
        max_iter: int = 3000,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Data, y: Data = None) -> Self:
        """Find the sources of `X`, (samples, channels).

        Parameters
        ----------
        X : (samples, channels)
            An array, a DataFrame, a list of them, or an MNE `Raw` or `Epochs`.
        y : ignored

        Returns
        -------
        self
        """
        from headwater.separate._flows.fitting import fit_post_nonlinear

        effort = Effort.of(self)
        rng = generator(self.random_state)
        observed = self._training_data(X)
        with serial_blas():
            data, white, count = self._survey(observed)
            check_flow_size(len(data), count)
            entry = channel_frame(white)
            fit = fit_post_nonlinear(entry.apply(data), count, effort, rng)
            self._keep(data, white.rank, count, entry, fit)
        self._noisy = count < white.rank
        self._remember_channels(X, observed)
        return self

    def straighten(self, X: Data) -> Array:
        """What each sensor would have read without its distortion, up to a scale and a shift.

        A channel that was constant, or an exact combination of others, follows those.

        Parameters
        ----------
        X : (samples, channels)
            As for `fit`.

        Returns
        -------
        (samples, channels) array
        """
        from headwater.nets import flows

        x = self._entry.apply(self.read(X).values)
        curves = flows.POST_NONLINEAR.layers[0]
        params = self._params["flow"][0]
        return self._entry.undo(flows.forward(curves, params, x))

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        return self._assuming("shape", restricted=True)

    def score(self, X: Data, y: Data = None) -> float:
        """The mean log-likelihood of a row.

        Parameters
        ----------
        X : (samples, channels)
            As for `fit`.
        y : ignored

        Returns
        -------
        float
        """
        return self._score_rows(self.read(X))

    def _width(self) -> int:
        return self.rank_

    def _objective(self) -> "FlowObjective":
        from headwater.nets.densities import WithNoise
        from headwater.separate._flows.fitting import POST_NONLINEAR

        if not self._noisy:
            return POST_NONLINEAR
        return replace(
            POST_NONLINEAR, density=WithNoise(POST_NONLINEAR.density, self.n_components_)
        )

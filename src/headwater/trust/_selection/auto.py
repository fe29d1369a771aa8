"""`hw.AutoICA`: the simplest model that the audit supports."""

from typing import Any, Self, final

from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError
from headwater.core.shards import gathered
from headwater.core.validation import check_positive, generator
from headwater.separate.base import DEFAULT_CRITERIA, BaseSeparator
from headwater.separate.contract import Assumptions, State
from headwater.separate.registry import methods
from headwater.trust._audit import audit
from headwater.trust._selection.search import USUAL_SECONDS, Choice, choose
from headwater.trust._subject import check_auditable


@final
class AutoICA(BaseSeparator):
    """Try the models that the data allow, simplest first, and keep the one that the audit backs.

    After linear ICA come SOBI (for Gaussian sources in time order), conformal IMA, post-nonlinear
    ICA, auxiliary ICA (given `u`), temporal ICA (if the rows follow on in time) and free-form IMA.
    One replaces the best so far only if more of its components are supported, and a nonlinear one
    must also clearly gain held-out likelihood. The search stops once all are supported.

    Nonlinear models are tried for at most 16 components, with 500 rows for each, and not where
    the audit blames delays or sensor noise. For delays, convolutive ICA is tried at 16 kHz.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find. By default the rank of the data.
    time_budget : float or None
        The most seconds to spend after the linear model and its audit; None for no limit.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    best_estimator_
        The chosen model, fitted.
    method_ : str
        Its name, as `--method` takes it.
    explanation_ : str
        What was tried, how it did and what was skipped, a line each.
    audit_ : Audit or None
        The chosen model's audit; None if there are too few rows for one. It is not saved.

    Examples
    --------
    >>> import headwater as hw
    >>> X = hw.datasets.linear(d=3, random_state=0).observed
    >>> print(hw.AutoICA(random_state=0).fit(X).explanation_)
    Linear ICA: the audit supports 3 of 3.
    Nothing more flexible is needed.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        time_budget: float | None = USUAL_SECONDS,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.time_budget = time_budget
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, *, u: Any = None) -> Self:
        """Choose and fit a model.

        Parameters
        ----------
        X : (samples, channels)
            An array, a DataFrame, a list of them, or an MNE `Raw` or `Epochs`.
        y, u : (samples,) or (samples, columns), optional
            An auxiliary variable, under either name.

        Returns
        -------
        self
        """
        u, seed = y if u is None else u, int(generator(self.random_state).integers(2**31))
        if self.time_budget is not None:
            check_positive("time_budget", self.time_budget, or_zero=True)
        method = methods(views=False)["linear"]
        linear = method.estimator(self.n_components, random_state=seed).fit(X := gathered(X))
        try:
            check_auditable(*linear.read(X).compact().values.shape)
        except InputError as error:
            self._take(linear, method.name, f"Only linear ICA was fitted. {error}")
        else:
            first = Choice(method, linear, audit(linear, X, u, random_state=seed))
            choice = choose(first, X, X, u, seed, seconds=self.time_budget, asked=self.n_components)
            self._take(choice.model, choice.method.name, "\n".join(choice.reasons))
            self.audit_: Any = choice.audit
        return self

    def _take(self, model: Any, method: str, explanation: str) -> None:
        self.best_estimator_, self.method_, self.explanation_ = model, method, explanation
        self.audit_ = None
        if hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        for name in ("n_features_in_", "feature_names_in_", "n_components_", "patterns_"):
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))

    @property
    def _chosen(self) -> Any:
        check_is_fitted(self)
        return self.best_estimator_

    @available_if(lambda self: hasattr(getattr(self, "best_estimator_", None), "score"))
    def score(self, X: Any, y: Any = None) -> float:
        """The chosen model's mean log-likelihood, if it has one.

        Parameters
        ----------
        X, y
            As for `fit`.

        Returns
        -------
        float
        """
        return float(self._chosen.score(X, y))

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        return self._chosen.assumptions(criteria)

    def unmixed(self, run: Array) -> Array:
        return self._chosen.unmixed(run)

    def contribution(self, run: Array, components: list[int]) -> Array:
        return self._chosen.contribution(run, components)

    def state(self) -> State:
        values = {"method_": self.method_, "explanation_": self.explanation_}
        return State(values, chosen=self._chosen)

    def restore(self, state: State) -> None:
        if not isinstance(state.chosen, BaseSeparator):
            raise InputError("it holds no chosen model")
        self._take(state.chosen, state.value("method_", str), state.value("explanation_", str))

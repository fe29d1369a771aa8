"""What `learn_macro` returns."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from headwater.causal._macro.coarsest import Coarsening, cell_means
from headwater.causal._macro.experiments import as_frame, columns_of, macro_values
from headwater.causal._macro.perceptrons import Perceptron
from headwater.causal._scm import syntax
from headwater.causal._scm.arithmetic import evaluate
from headwater.causal._scm.distributions import Table
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.syntax import Node
from headwater.causal.equations import linear_part, model_of, variable_names
from headwater.core.arrays import Array

# A held-out mean counts as missed beyond this many standard deviations within interventions.
MISSED = 0.5
_MOST_LEVELS = 10


@dataclass(frozen=True)
class Prediction:
    """A macro variable's mean under an intervention that the fit did not see.

    `error` is the difference as a share of the observed mean, or None if that is 0. `miss` is the
    difference in the variable's standard deviations within interventions.
    """

    intervention: str
    variable: str
    predicted: float
    observed: float
    error: float | None
    miss: float


@dataclass(frozen=True, eq=False)
class MacroFit:
    """The result of `learn_macro` in the linear form.

    Attributes
    ----------
    tau
        For each macro variable, the weight of each of its columns. Of the weights that are beyond
        chance, the largest is 1.
    adjacency, intercept
        The macro equations, in the order of `tau`; [i, j] is the effect of j on i.
    held_out : tuple of Prediction
    notes
        The warnings that were given.
    adequate : bool
        False if nonlinear terms explain much more, or a held-out intervention is missed.
    """

    tau: dict[str, dict[str, float]]
    adjacency: Array
    intercept: Array
    held_out: tuple[Prediction, ...]
    notes: tuple[str, ...]
    _residuals: tuple[Array, ...] = field(repr=False)
    adequate: bool = True

    def transform(self, rows: Any) -> Array:
        """The macro variables of a table.

        Parameters
        ----------
        rows : DataFrame or array

        Returns
        -------
        array of shape (samples, len(tau))
        """
        frame = as_frame(rows)
        return np.column_stack([macro_values(*entry, frame) for entry in self.tau.items()])

    def to_sem(self) -> SEM:
        """The macro model. A variable without causes has its law under the first intervention.

        Returns
        -------
        SEM
        """
        names = variable_names(list(self.tau))
        return model_of(names, [linear_part(names, row) for row in self.adjacency], self._residuals)

    def to_dict(self) -> dict[str, Any]:
        """The result, ready for JSON.

        Returns
        -------
        dict
        """
        return {
            "tau": self.tau,
            "adjacency": self.adjacency.tolist(),
            "intercept": self.intercept.tolist(),
            "held_out": [asdict(prediction) for prediction in self.held_out],
            "notes": list(self.notes),
            "adequate": self.adequate,
        }


def _network_node(head: Perceptron, names: Sequence[str], scale: float) -> Node:
    matrix, bias, weights, _, direct = (w.astype(float) for w in head.weights)
    units = {
        f" {k}": Node("call", (syntax.weighted_sum(zip(names, row, strict=True), shift),), "tanh")
        for k, (row, shift) in enumerate(zip(matrix.T.tolist(), bias.tolist(), strict=True))
    }
    factors = (scale * np.r_[direct[:, 0], weights[:, 0]]).tolist()
    return syntax.substitute(
        syntax.weighted_sum(zip([*names, *units], factors, strict=True)), units
    )


def _cell_node(names: Sequence[str], cell: Sequence[int], mean: float) -> Node:
    tests = (
        Node("compare", (syntax.name(key), syntax.number(k)), ("<", "=="))
        for key, k in zip(names, cell, strict=True)
    )
    return Node("product", (syntax.number(mean), *tests), ("*",) * (len(names) + 1))


@dataclass(frozen=True, eq=False)
class NonlinearMacroFit:
    """The result of `learn_macro` in the nonlinear or discrete form.

    Attributes
    ----------
    form : "nonlinear" or "discrete"
    groups : dict
        The columns of each macro cause.
    target : str
    states : dict
        For each discrete macro cause, its number of states.
    explained : dict
        The share of the target's variance explained in rows that were not fitted: by these macro
        variables, under `form`; by weighted sums, under "linear"; and by a network of all the
        columns, under "unrestricted".
    adequate : bool
        Whether these macro variables explain about as much as that network, and miss no held-out
        intervention.
    linear_adequate : bool
        Whether weighted sums explain about as much as the best of the three.
    held_out : tuple of Prediction
    notes : tuple of str
        The warnings that were given.
    """

    form: str
    groups: dict[str, list[str]] = field(repr=False)
    target: str
    states: dict[str, int]
    explained: dict[str, float]
    adequate: bool
    linear_adequate: bool
    held_out: tuple[Prediction, ...]
    notes: tuple[str, ...]
    _model: Coarsening = field(repr=False)
    _fitted: Array = field(repr=False)  # the macro causes and the target, in the rows fitted
    _first: int = field(repr=False)  # how many of those are of the first intervention

    def _causes(self, frame: Any) -> Array:
        return self._model.transform([columns_of(frame, own) for own in self.groups.values()])

    def transform(self, rows: Any) -> Array:
        """The macro variables of a table.

        Parameters
        ----------
        rows : DataFrame, array or mapping of arrays

        Returns
        -------
        array of shape (samples, groups + 1)
            The macro causes in order, and then the target, which is NaN if `rows` lacks it.
        """
        causes = self._causes(frame := as_frame(rows))
        seen = columns_of(frame, [self.target]) if self.target in frame else np.nan * causes[:, 0]
        return np.column_stack([causes, seen])

    def predict(self, rows: Any) -> Array:
        """The target's mean, if the columns were set as in each row.

        Parameters
        ----------
        rows : DataFrame, array or mapping of arrays

        Returns
        -------
        array of shape (samples,)
        """
        return self._model.predict(self._causes(as_frame(rows)))

    def to_sem(self) -> SEM:
        """The macro model, with independent causes as they were under the first intervention.

        Returns
        -------
        SEM
        """
        *causes, target = names = variable_names([*self.groups, self.target])
        macro, y, mechanism = self._fitted[:, :-1], self._fitted[:, -1], self._model.mechanism
        if isinstance(mechanism, Perceptron):
            node = _network_node(mechanism, causes, float(self._model.target.scale[0]))
        else:
            cells = [
                _cell_node(causes, cell, mechanism[cell]) for cell in np.ndindex(mechanism.shape)
            ]
            node = Node("sum", tuple(cells), ("+",) * len(cells))
        residual = y - evaluate(node, dict(zip(causes, macro.T, strict=True)))
        roots = list(macro[: self._first].T)
        model = model_of(names, [syntax.number(0)] * len(causes) + [node], [*roots, residual])
        if not self.states:
            return model
        equations: dict[str, Any] = {
            key: Table(np.bincount(own.astype(np.intp), minlength=size) / len(own))
            for key, own, size in zip(causes, roots, mechanism.shape, strict=True)
        }
        if np.isin(y, range(_MOST_LEVELS)).all():
            chances = cell_means(
                macro, mechanism.shape, np.eye(int(y.max()) + 1)[y.astype(np.intp)]
            )
            return SEM(equations | {target: Table(chances, causes)})
        used = model._structure.ancestors([target], causes)
        noise = {key: law for key, law in model._source["noise"].items() if key in used}
        return SEM(equations | {target: model._equations[target]}, noise)

    def to_dict(self) -> dict[str, Any]:
        """The result, ready for JSON.

        Returns
        -------
        dict
        """
        plain = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return plain | {"held_out": [asdict(p) for p in self.held_out], "notes": list(self.notes)}

"""What `learn_macro` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from headwater.causal._macro.experiments import as_frame, columns_of, usual_deviation
from headwater.causal._scm.distributions import Table
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.structure import Equation
from headwater.causal.equations import linear_model, model_of, variable_names, written_sum
from headwater.causal.measurements import rounded
from headwater.core.arrays import Array
from headwater.core.errors import listing
from headwater.core.result import Notes, Result, Section
from headwater.core.validation import Data

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from headwater.causal._macro.nonlinear import Coarsening

MOST_LEVELS = 10  # a target with no more values than this is discrete
_MISSED = 0.5  # standard deviations within interventions, beyond which a mean counts as missed

Groups = dict[str, list[str]]  # each macro variable's columns
Parts = dict[str, list[Array]]  # for each intervention, each group's columns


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

    @staticmethod
    def of(
        name: str, variable: str, predicted: float, observed: float, samples: list[Array]
    ) -> "Prediction":
        """`samples` are the variable's values under each intervention."""
        unit = usual_deviation(samples) or 1e-6 * np.hstack(samples).std()
        gap = float(predicted - observed)
        error = gap / abs(float(observed)) if observed else None
        return Prediction(name, variable, float(predicted), float(observed), error, gap / unit)


def _size_of_miss(prediction: Prediction) -> float:
    return abs(prediction.miss)


def missed(predictions: list[Prediction], explanation: str) -> list[str]:
    """A warning about the worst prediction, if it counts as a miss."""
    worst = max(predictions, key=_size_of_miss, default=None)
    if not worst or abs(worst.miss) <= _MISSED:
        return []
    return [
        f"Held out, the mean of {worst.variable!r} under {worst.intervention!r} is missed by "
        f"{abs(worst.miss):.2g} standard deviations, and {_MISSED} counts as a miss. {explanation}"
    ]


def cell_means(states: Array, sizes: Sequence[int], values: Array) -> Array:
    """The mean of `values` in each combination of states; the overall mean where none occurs."""
    cells = np.ravel_multi_index(tuple(states.T), sizes)
    frame = pd.DataFrame(values)
    means = frame.groupby(cells).mean().reindex(range(np.prod(sizes))).fillna(frame.mean())
    return means.to_numpy().reshape(*sizes, *values.shape[1:])


@dataclass(frozen=True, eq=False, kw_only=True)
class _MacroResult(Result):
    held_out: tuple[Prediction, ...]
    notes: Notes
    adequate: bool
    left_out: dict[str, str] = field(default_factory=dict)

    def _summary(self, learned: str) -> str:
        lead = f"{learned}." if self.adequate else f"{learned}, but that form is inadequate."
        if not self.held_out:
            return f"{lead} Nothing could be held out."
        worst = max(self.held_out, key=_size_of_miss)
        return (
            f"{lead} The worst held-out prediction, of {worst.variable} under "
            f"{worst.intervention!r}, is {rounded(worst.predicted, 5)} against "
            f"{rounded(worst.observed, 5)}: {abs(worst.miss):.2g} standard deviations off."
        )

    def _draw_held_out(self, figure: "Figure") -> None:
        from headwater.plot.causal import held_out

        held_out(pd.DataFrame(self.held_out), figure)

    def sections(self) -> list[Section]:
        rows = [
            (
                p.intervention,
                p.variable,
                rounded(p.predicted, 5),
                rounded(p.observed, 5),
                "" if p.error is None else f"{p.error:+.1%}",
                f"{p.miss:+.2f}",
            )
            for p in self.held_out
        ]
        held_out = Section(
            "Held-out interventions",
            "Each mean is predicted from its macro causes, by a fit without that intervention. "
            "Deviations are the variable's own, within interventions.",
            [
                ("intervention", "variable", "predicted", "observed", "error", "in deviations"),
                *rows,
            ],
            self._draw_held_out,
        )
        left_out = Section("Left out", listing(f"{k} ({why})" for k, why in self.left_out.items()))
        return [s for s, shown in ((held_out, rows), (left_out, self.left_out)) if shown]


@dataclass(frozen=True, eq=False, kw_only=True)
class MacroFit(_MacroResult):
    """The result of `learn_macro` in the linear form.

    Attributes
    ----------
    tau : dict
        For each macro variable, the weight of each of its columns. Of the weights that are beyond
        chance, the largest is 1.
    adjacency, intercept : array
        The macro equations, in the order of `tau`; [i, j] is the effect of j on i.
    held_out : tuple of Prediction
    notes : tuple of str
        The warnings that were given.
    adequate : bool
        False if nonlinear terms explain much more, or a held-out intervention is missed.
    left_out : dict
        Each column that was not used, with the reason.
    """

    tau: dict[str, dict[str, float]]
    adjacency: Array
    intercept: Array
    _residuals: list[Array] = field(repr=False)

    def _sums(self) -> dict[str, str]:
        """The variables that are not a column as it stands."""
        return {
            key: written_sum(row.items(), digits=4)
            for key, row in self.tau.items()
            if list(row) != [key]
        }

    @property
    def summary(self) -> str:
        """What was learned, and how well it predicts."""
        return self._summary(f"Learned a weighted sum for {listing(self._sums() or self.tau)}")

    def sections(self) -> list[Section]:
        equations = [
            (key, written_sum(zip(self.tau, row, strict=True), constant, 4))
            for key, row, constant in zip(self.tau, self.adjacency, self.intercept, strict=True)
        ]
        return [
            Section(
                "τ",
                "Each macro variable, in the columns' own units.",
                [("variable", "is"), *self._sums().items()],
            ),
            Section(
                "The macro model",
                "A variable without causes has its mean under the first intervention.",
                [("variable", "is, but for noise"), *equations],
            ),
            *super().sections(),
        ]

    def transform(self, rows: Data) -> Array:
        """The macro variables of a table.

        Parameters
        ----------
        rows : DataFrame or array

        Returns
        -------
        array of shape (samples, len(tau))
        """
        frame = as_frame(rows)
        return np.column_stack([columns_of(frame, [*w]) @ [*w.values()] for w in self.tau.values()])

    def to_sem(self) -> SEM:
        """The macro model. A variable without causes is as it was under the first intervention.

        Returns
        -------
        SEM
        """
        return linear_model(list(self.tau), self.adjacency, self._residuals)


@dataclass(frozen=True, eq=False, kw_only=True)
class NonlinearMacroFit(_MacroResult):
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
    groups: Groups = field(repr=False)
    target: str
    states: dict[str, int]
    explained: dict[str, float]
    linear_adequate: bool
    _model: "Coarsening" = field(repr=False)
    _causes: list[Array] = field(repr=False)  # each group's columns, in the rows that were fitted
    _target: Array = field(repr=False)
    _first: int = field(repr=False)  # how many of those rows are of the first intervention

    @property
    def summary(self) -> str:
        """What was learned, and how well it predicts."""
        return self._summary(f"Learned a {self.form} variable for {listing(self.groups)}")

    def _draw(self, figure: "Figure") -> None:
        from headwater import plot

        names = [name for members in self.groups.values() for name in members]
        rows = pd.DataFrame(np.c_[*self._causes, self._target], columns=[*names, self.target])
        plot.macro_variables(self, rows, figure=figure)

    def sections(self) -> list[Section]:
        made = [
            (k, listing(names, 6), str(self.states.get(k, "any")))
            for k, names in self.groups.items()
        ]
        models = "these variables", "weighted sums", "a network of all the columns"
        shares = zip(models, map("{:.1%}".format, self.explained.values()), strict=True)
        return [
            Section(
                "τ",
                f"Each macro variable is what its columns do to {self.target}, and its values are "
                "in the order of that effect.",
                [("variable", "is made of", "values"), *made],
                self._draw,
            ),
            Section(
                "What they explain",
                f"Of {self.target}, in rows that were not fitted. The linear form is "
                f"{'adequate too' if self.linear_adequate else 'inadequate'}.",
                [("by", "variance explained"), *shares],
            ),
            *super().sections(),
        ]

    def inputs(self, rows: Data) -> list[Array]:
        """The columns of a table that make up each macro cause.

        Parameters
        ----------
        rows : DataFrame, array or mapping of arrays

        Returns
        -------
        list of arrays of shape (samples, columns)
        """
        frame = as_frame(rows)
        return [columns_of(frame, names) for names in self.groups.values()]

    def transform(self, rows: Data) -> Array:
        """The macro variables of a table.

        Parameters
        ----------
        rows : DataFrame, array or mapping of arrays

        Returns
        -------
        array of shape (samples, groups + 1)
            The macro causes in order, and then the target, which is NaN if `rows` lacks it.
        """
        frame = as_frame(rows)
        known = self.target in frame
        target = columns_of(frame, [self.target]) if known else np.full(len(frame), np.nan)
        return np.c_[self._model.transform(self.inputs(frame)), target]

    def predict(self, rows: Data) -> Array:
        """The target's mean, if the columns were set as in each row.

        Parameters
        ----------
        rows : DataFrame, array or mapping of arrays

        Returns
        -------
        array of shape (samples,)
        """
        return self._model.predict(self.inputs(rows))

    def to_sem(self) -> SEM:
        """The macro model, with independent causes as they were under the first intervention.

        Returns
        -------
        SEM
        """
        names = variable_names([*self.groups, self.target])
        causes = names[:-1]
        macro = self._model.transform(self._causes)
        y = self._target
        roots = macro[: self._first].T
        parts = ["0"] * len(causes) + [self._model.formula(causes)]
        residual = y - self._model.predict(self._causes)
        if not self.states:
            return model_of(names, parts, [*roots, residual])
        sizes = list(self.states.values())
        tables: dict[str, Equation] = {
            key: Table(np.bincount(values, minlength=size) / self._first)
            for key, values, size in zip(causes, roots, sizes, strict=True)
        }
        if np.isin(y, range(MOST_LEVELS)).all():
            chances = cell_means(macro, sizes, y[:, None] == np.arange(y.max() + 1))
            return SEM(tables | {names[-1]: Table(chances, causes)})
        model = model_of(names, parts, [*0.0 * roots, residual])
        return SEM(model._equations | tables, model._source["noise"])

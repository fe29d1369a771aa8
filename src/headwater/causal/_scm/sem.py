"""`hw.causal.SEM`: a structural equation model with its allowed interventions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, final

import networkx as nx
import numpy as np
import pandas as pd
from numpy.random import default_rng
from numpy.typing import ArrayLike
from scipy import sparse

from headwater.causal._scm.distributions import Table
from headwater.causal._scm.finite import FiniteDistribution, IntractableError, finite_outcomes
from headwater.causal._scm.geometry import order_pairs, probes
from headwater.causal._scm.interventions import Family, Intervention, Ranges, Vocabulary
from headwater.causal._scm.linear import LinearSystem
from headwater.causal._scm.refusals import check_known
from headwater.causal._scm.solving import counterfactual, solve
from headwater.causal._scm.structure import (
    Equation,
    Equations,
    Resolver,
    Structure,
    to_node,
    warn_of_numbers,
)
from headwater.causal._scm.syntax import (
    Node,
    identity,
    is_name,
    names_in,
    renamed,
    weighted_sum,
)
from headwater.causal.measurements import fresh
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, silenced
from headwater.core.pytorch import evaluating, seeded
from headwater.core.validation import RandomState, as_real, as_sequence, check_count, generator

MAX_NAMES = 200_000
_MOST_CELLS = 2**30  # in one sample: 8 GiB
_MOST_LABELLED = 8  # targets in an intervention's label

Interventions = Iterable[Intervention | Family]


@dataclass(frozen=True, eq=False)
class GaussianDistribution:
    variables: tuple[str, ...]
    mean: Array
    cov: Array


def _read_sections(sections: dict[str, Equations]) -> dict[str, dict[str, Node]]:
    homes: dict[str, str] = {}
    for section, given in sections.items():
        if not isinstance(given, Mapping):
            raise InputError(f"{section} must map names to expressions.")
        for key in given:
            if not is_name(key):
                raise InputError(
                    f"{key!r} in {section} cannot be a name. Use letters, digits and underscores, "
                    "begin with a letter, and avoid and, or and not."
                )
            if homes.setdefault(key, section) != section:
                raise InputError(
                    f"{key} is defined in both {homes[key]} and {section}. Rename one."
                )
    if not sections["equations"]:
        raise InputError("The model has no variables. Give it an equation.")
    if len(homes) > MAX_NAMES:
        raise InputError(
            f"There are {len(homes):,} names, and there can be at most {MAX_NAMES:,}. Build the "
            "model in parts."
        )
    return {
        section: {key: to_node(x, f"{section}.{key}") for key, x in given.items()}
        for section, given in sections.items()
    }


@final
class SEM:
    """Equations, noise that may be dependent, and the interventions that are allowed.

    Parameters
    ----------
    equations
        Each variable's equation: text, a `Table`, or a vectorised function whose parameters are
        named after its inputs. Cycles are allowed.
    noise
        Distributions such as "normal(0, 1)", or expressions of those and of other noise.
    interventions
        Such as "do()", "do(X=1)" and "do(X=a)", where `a` ranges over all reals. "all" allows
        every value of every set of variables.
    ranges
        For a parameter, a list of values or {"min": ..., "max": ...}.
    definitions
        Named parts of equations. They are not variables, and cannot be intervened on.

    Attributes
    ----------
    variables, states, interventions

    Examples
    --------
    >>> import headwater as hw
    >>> model = hw.causal.SEM({"X": "E", "Y": "X + F"}, {"E": "normal(0, 1)", "F": "normal(0, 1)"})
    >>> model.do(X=3).distribution().mean
    array([3., 3.])
    """

    def __init__(
        self,
        equations: Equations,
        noise: Equations | None = None,
        interventions: Interventions = ("do()",),
        *,
        ranges: Ranges | None = None,
        definitions: Equations | None = None,
    ) -> None:
        sections = {"noise": noise or {}, "definitions": definitions or {}, "equations": equations}
        self._source = _read_sections(sections)  # as written; `_structure` has them resolved
        self._equations = self._source["equations"]
        self._states = {
            key: node.value.states
            for nodes in self._source.values()
            for key, node in nodes.items()
            if node.op == "table" and node.value.states
        }
        self._structure = Structure.checked(self._source, self._states)
        self._vocabulary = Vocabulary(self._equations, self._states)
        self._allowed = self._vocabulary.allowed(interventions, ranges or {})
        self._check_solvable()

    @classmethod
    def linear(
        cls,
        matrix: Any,
        noise: str | Sequence[str] = "normal(0, 1)",
        interventions: Interventions = ("do()",),
        *,
        names: Sequence[str] | None = None,
        ranges: Ranges | None = None,
    ) -> "SEM":
        """The model X = matrix @ X + noise.

        Parameters
        ----------
        matrix : array or sparse matrix of shape (d, d)
            [i, j] is the effect of j on i.
        noise : str or sequence of str
            One distribution for all the variables, or one each.
        interventions, ranges
            As for `SEM`.
        names : sequence of str, optional
            By default X0, X1, ...

        Returns
        -------
        SEM
        """
        matrix = matrix if sparse.issparse(matrix) else as_real("matrix", np.atleast_1d(matrix))
        count = matrix.shape[0]
        names = [f"X{k}" for k in range(count)] if names is None else list(names)
        noise = [noise] * count if isinstance(noise, str) else list(noise)
        if not count == len(noise) == len(set(names)) == len(names):
            raise InputError(
                f"The matrix has {count} rows, so it needs {count} different names and "
                f"{count} distributions."
            )
        parsed = {text: to_node(text, "noise") for text in set(noise)}
        equations = {}
        draws = {}
        for key, row, text in zip(names, matrix_rows(matrix, names, count), noise, strict=True):
            equations[key] = weighted_sum([*row, (f"E_{key}", 1.0)])
            draws[f"E_{key}"] = parsed[text]
        return cls(equations, draws, interventions, ranges=ranges)

    @cached_property
    def _system(self) -> LinearSystem:
        return LinearSystem(self._structure)

    def _by_targets(self) -> Iterable[Family]:
        """One allowed intervention or family for each set of targets."""
        return {family.targets: family for family in self._allowed}.values()

    @evaluating()
    def _check_solvable(self) -> None:
        """Linear cycles are checked by algebra; others on samples, which may miss a failure."""
        members = [key for block in self._structure.cycles() for key in block]
        if not members:
            return
        for family in self._by_targets():
            self._system.check_cycles(family.targets, self._label(family))
        if not all(self._structure.forms[key] for key in members):
            for single in probes(self._allowed, default_rng(0)):
                solve(self._structure, single.settings, members, 500, self._label(single))

    def _text(self, family: Family, digits: int | None = None) -> str:
        return self._vocabulary.write(family.expressions(), digits)

    def _label(self, family: Family) -> str:
        """The text of an intervention, shortened for a message."""
        text = self._text(family.restricted(family.targets[:_MOST_LABELLED]), 10)
        more = len(family.targets) - _MOST_LABELLED
        return f"{text[:-1]}, and {more:,} more)" if more > 0 else text

    def _known(self, names: Iterable[str]) -> list[str]:
        """One name or several, which must be those of variables."""
        names = as_sequence(names)
        check_known(names, self._equations, "There is no variable")
        return names

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the variables, without noise and definitions."""
        return tuple(self._equations)

    @property
    def states(self) -> dict[str, tuple[str, ...]]:
        """For a table's variable with named states, the name of each value from 0."""
        return {key: self._states[key] for key in self._equations if key in self._states}

    @property
    def interventions(self) -> tuple[str, ...]:
        """The allowed interventions and families, with listed ranges written out."""
        return tuple(map(self._text, self._allowed))

    def __repr__(self) -> str:
        return f"<SEM of {listing(self.variables, 6)}; {len(self._allowed)} interventions allowed>"

    def allowing(self, interventions: Interventions, *, ranges: Ranges | None = None) -> "SEM":
        """The same equations with another set of allowed interventions.

        Parameters
        ----------
        interventions, ranges
            As for `SEM`.

        Returns
        -------
        SEM
        """
        return SEM(interventions=interventions, ranges=ranges, **self._source)

    def _single(self, intervention: Intervention, place: str) -> Family:
        single = Family.of(self._vocabulary.settings(intervention, place), {})
        if single.parameters or not single.is_linear:
            raise InputError(f"{place} must give each variable a number, or one of its states.")
        return single

    def do(self, intervention: Intervention | None = None, /, **values: Equation) -> "SEM":
        """The model under an intervention, allowed or not.

        Parameters
        ----------
        intervention : str or mapping, optional
            As in "do(X=1)" or {"X": 1}.
        **values
            The same by keyword. A number or a state is a hard intervention, and a distribution
            such as "normal(0, 1)" a stochastic one. Any other equation is a soft one, in which the
            variable's own name stands for the value that its old equation gives.

        Returns
        -------
        SEM
            It allows only do().

        Examples
        --------
        >>> import headwater as hw
        >>> model = hw.causal.SEM({"X": "normal(1, 1)", "Y": "2*X + normal(0, 1)"})
        >>> model.do(X="normal(5, 2)").distribution().mean
        array([ 5., 10.])
        >>> model.do(Y="Y - X").distribution().mean
        array([1., 1.])
        """
        place = f"intervention {intervention or values!r:.80}"
        assigned = self._vocabulary.assignments(intervention or {}, place)
        assigned |= self._vocabulary.assignments(values, place)
        known = {key for nodes in self._source.values() for key in nodes}
        noise, definitions, equations = map(dict.copy, self._source.values())
        resolver = Resolver(known, self._states, random=True)  # it gives each draw a name
        hard = {}
        for key, node in assigned.items():
            is_state = node.op == "text"
            is_varying = not is_state and names_in(resolver.resolve(node, place))
            if not is_varying and node.op not in ("table", "python"):
                hard[key] = node
                continue
            if key in names_in(node):
                old = fresh(f"{key}_before", known)
                definitions[old] = equations[key]
                node = renamed(node, {key: old})
            equations[key] = node
        single = self._single(hard, place)
        if self._structure.cycles() and len(hard) == len(assigned):
            self._system.check_cycles(single.targets, self._label(single))
        for key, value in single.settings.items():
            states = self._states.get(key, ())
            certain = np.arange(len(states)) == value  # as a table, it keeps the states' names
            equations[key] = to_node(Table(certain, (), states) if certain.any() else value, key)
        with silenced():  # the old equations have had their warnings
            return SEM(equations, noise, definitions=definitions)

    def sample(self, n: int, *, random_state: RandomState = None) -> pd.DataFrame:
        """Independent draws.

        Parameters
        ----------
        n : int
        random_state : int or Generator, optional

        Returns
        -------
        DataFrame of shape (n, variables)
            A named state appears as its position in `states`.
        """
        if check_count("n", n) * len(self._equations) > _MOST_CELLS:
            raise InputError(
                f"{n:,} draws would pass the limit of {_MOST_CELLS:,} values. Draw in parts."
            )
        rng = generator(random_state)
        with evaluating(), seeded(rng):
            values = solve(self._structure, {}, self.variables, n, "do()", rng)
        columns = np.stack([values[key].value for key in self.variables])
        return pd.DataFrame(columns.T, columns=self.variables, copy=False)

    @evaluating()
    def distribution(
        self, variables: Sequence[str] | None = None
    ) -> FiniteDistribution | GaussianDistribution:
        """The exact joint distribution, if the model is finite or linear-Gaussian.

        Parameters
        ----------
        variables : sequence of str, optional
            By default all.

        Returns
        -------
        object
            With `mean` (d,) and `cov` (d, d) if linear-Gaussian. Otherwise with each variable's
            `values`, `probabilities` with an axis for each variable, and `marginal(name)`.
        """
        chosen = tuple(
            dict.fromkeys(self.variables if variables is None else self._known(variables))
        )
        families = {draw.family for draw in self._structure.distributions(chosen)}
        everywhere = {draw.family for draw in self._structure.distributions(self._structure.nodes)}
        if families <= {"normal"} <= everywhere and self._system.is_linear(chosen):
            response = self._system.respond(chosen)
            return GaussianDistribution(chosen, response.mean, response.noise.gaussian)
        try:
            return finite_outcomes(self._structure, {}, list(chosen), "do()").table(chosen)
        except IntractableError as error:
            raise InputError(
                f"The model is neither linear-Gaussian nor small and finite. {error}"
            ) from None

    @evaluating()
    def counterfactual(
        self, observed: Mapping[str, ArrayLike], intervention: Intervention
    ) -> pd.DataFrame:
        """What each observed row would have been under the intervention, with the same noise.

        Parameters
        ----------
        observed : DataFrame or mapping
            Every variable. The noise of each affected one must be recoverable: added to its
            equation, or entering it one to one.
        intervention : str or mapping
            A hard intervention, as in "do(X=1)".

        Returns
        -------
        DataFrame of shape (rows, variables)
        """
        if missing := [key for key in self.variables if key not in observed]:
            raise InputError(
                f"A counterfactual needs every variable observed, and lacks {listing(missing)}."
            )
        columns = (np.atleast_1d(as_real(key, observed[key])) for key in self.variables)
        seen = dict(zip(self.variables, np.broadcast_arrays(*columns), strict=True))
        single = self._single(intervention, f"intervention {intervention!r:.80}")
        for key in self.states:
            warn_of_numbers(key, seen[key], self._states, "observed")
        values = counterfactual(self._structure, seen, single.settings, self._label(single))
        index = observed.index if isinstance(observed, pd.DataFrame) else None
        return pd.DataFrame({key: values[key].value for key in seen}, index)

    def graph(self) -> nx.DiGraph:
        """The causal graph.

        Returns
        -------
        networkx.DiGraph
            `graph.graph["confounded"]` lists the sets of variables that share noise.
        """
        structure = self._structure
        graph = nx.empty_graph(self.variables, nx.DiGraph)
        readers: dict[str, list[str]] = {}
        for key in self.variables:
            for source in sorted(structure.ancestors(structure.parents[key], self._equations)):
                if source in self._equations:
                    graph.add_edge(source, key)
                elif structure.nodes[source].op in ("draw", "table"):
                    readers.setdefault(source, []).append(key)
        shared = (tuple(names) for names in readers.values() if names[1:])
        graph.graph["confounded"] = list(dict.fromkeys(shared))
        return graph

    def order(self, interventions: Sequence[str]) -> nx.DiGraph:
        """The partial order of some interventions, in which one precedes those that extend it.

        Parameters
        ----------
        interventions : sequence of str
            Such as `model.interventions`. A family that is not linear in its parameters is placed
            by its targets alone.

        Returns
        -------
        networkx.DiGraph
            With an edge from each text to the least of those that extend it.
        """
        families = []
        for text in interventions:
            with silenced():
                settings = self._vocabulary.settings(text, text)
            family = Family.of(settings, {})
            families.append(family if family.is_linear else Family.of(identity(settings), {}))
        pairs = set(order_pairs(families))
        order = nx.empty_graph(interventions, nx.DiGraph)
        strict = sorted(pairs - {(j, i) for i, j in pairs})
        order.add_edges_from((interventions[i], interventions[j]) for i, j in strict)
        return nx.transitive_reduction(order)


def matrix_rows(matrix: Any, names: Sequence[str], count: int) -> list[list[tuple[str, float]]]:
    """Each of `count` rows of a dense or sparse matrix, as its non-zero weights on the names."""
    matrix = matrix if sparse.issparse(matrix) else as_real("matrix", matrix)
    if matrix.shape != (count, len(names)):
        raise InputError(
            f"The matrix has shape {matrix.shape}, where {(count, len(names))} is needed."
        )
    entries = sparse.lil_array(matrix)
    as_real("matrix", entries.tocsr().data)
    return [
        [(names[j], weight) for j, weight in zip(columns, weights, strict=True)]
        for columns, weights in zip(entries.rows, entries.data, strict=True)
    ]

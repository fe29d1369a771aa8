"""`hw.causal.SEM`: a structural equation model with its allowed interventions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, final

import networkx as nx
import numpy as np
import pandas as pd
from scipy import sparse

from headwater.causal._scm import interventions as acts
from headwater.causal._scm import syntax
from headwater.causal._scm.counterfactual import counterfactual
from headwater.causal._scm.finite import FiniteDistribution, IntractableError, finite_distribution
from headwater.causal._scm.geometry import probes
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.laws import SIGNATURES
from headwater.causal._scm.linear import LinearSystem
from headwater.causal._scm.sections import build, read_sections
from headwater.causal._scm.solving import solve
from headwater.causal._scm.states import warn_of_numbers
from headwater.causal._scm.structure import CONSTANTS, Resolver, to_node
from headwater.causal._scm.sums import Noise
from headwater.causal._scm.syntax import Node
from headwater.causal._scm.tables import Table
from headwater.causal.measurements import fresh
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, silenced, suggestion
from headwater.core.validation import as_real, check_count, generator

_MOST_CELLS = 2**30


@dataclass(frozen=True, eq=False)
class GaussianDistribution:
    variables: tuple[str, ...]
    mean: Array
    cov: Array


def _is_mechanism(node: Node) -> bool:
    return node.op in ("table", "python") or (node.op == "call" and node.value in SIGNATURES)


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    node = syntax.substitute(node, {old: syntax.name(new) for old, new in names.items()})
    if node.op == "table":
        return node._replace(value=replace(node.value, parents=tuple(a.value for a in node.args)))
    return node


@final
class SEM:
    """Equations, noise that may be dependent, and the interventions that are allowed.

    Parameters
    ----------
    equations
        Each variable's equation: text, a `Table`, or a vectorised function whose parameters are
        named after its inputs. Cycles are allowed.
    noise
        Laws such as "normal(0, 1)", or expressions of laws and other noise.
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
        equations: Mapping[str, Any],
        noise: Mapping[str, Any] | None = None,
        interventions: Iterable[Any] = ("do()",),
        *,
        ranges: Mapping[str, Any] | None = None,
        definitions: Mapping[str, Any] | None = None,
    ) -> None:
        sections = {"noise": noise or {}, "definitions": definitions or {}, "equations": equations}
        self._source = read_sections(sections)
        self._equations = self._source["equations"]
        tables = (
            (k, n.value)
            for nodes in self._source.values()
            for k, n in nodes.items()
            if n.op == "table"
        )
        self._states = {key: table.states for key, table in tables if table.states}
        self._structure = build(self._source, self._states)
        self._allowed = acts.read_allowed(
            interventions, ranges or {}, self._equations, self._states
        )
        self._check_solvable()

    @classmethod
    def linear(
        cls,
        matrix: Any,
        noise: str | Sequence[str] = "normal(0, 1)",
        interventions: Iterable[Any] = ("do()",),
        *,
        names: Sequence[str] | None = None,
        ranges: Mapping[str, Any] | None = None,
    ) -> "SEM":
        """The model X = matrix @ X + noise.

        Parameters
        ----------
        matrix : array or sparse matrix of shape (d, d)
            [i, j] is the effect of j on i.
        noise : str or sequence of str
            One law for all the variables, or one each.
        interventions, ranges
            As for `SEM`.
        names : sequence of str, optional
            By default X0, X1, ...

        Returns
        -------
        SEM
        """
        count = (
            matrix.shape[0]
            if sparse.issparse(matrix)
            else len(matrix := as_real("matrix", np.atleast_1d(matrix)))
        )
        names = [f"X{k}" for k in range(count)] if names is None else list(names)
        laws = [noise] * count if isinstance(noise, str) else list(noise)
        if not count == len(laws) == len(set(names)) == len(names):
            raise InputError(
                f"The matrix has {count} rows, so it needs {count} different names and laws."
            )
        parsed = {law: to_node(law, "noise") for law in dict.fromkeys(laws)}
        rows = zip(names, matrix_rows(matrix, names, count), strict=True)
        equations = {key: syntax.weighted_sum([*row, (f"E_{key}", 1.0)]) for key, row in rows}
        own = {f"E_{key}": parsed[law] for key, law in zip(names, laws, strict=True)}
        return cls(equations, own, interventions, ranges=ranges)

    @cached_property
    def _system(self) -> LinearSystem:
        return LinearSystem(self._structure)

    def _check_solvable(self) -> None:
        """Linear cycles are checked by algebra; others on samples, which may miss a failure."""
        if not (cycles := self._structure.cycles()):
            return
        for family in {family.targets: family for family in self._allowed}.values():
            self._system.check_cycles(family.targets, self._label(family))
        members = [key for block in cycles for key in block]
        if not all(self._structure.forms[key] for key in members):
            rng = np.random.default_rng(0)
            for single in probes(self._allowed, rng):
                solve(self._structure, single.settings, members, 500, rng, self._label(single))

    def _label(self, family: Family) -> str:
        shown = family.restricted(family.targets[:8]).expressions()
        more = f", and {len(family.targets) - 8:,} more)" if len(family.targets) > 8 else ")"
        return acts.do_text(shown, self._states, 10)[:-1] + more

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the variables, without noise and definitions."""
        return tuple(self._equations)

    @property
    def states(self) -> dict[str, tuple[str, ...]]:
        """For a table's variable with named states, the name of each value from 0."""
        return {key: tuple(self._states[key]) for key in self._equations if key in self._states}

    @property
    def interventions(self) -> tuple[str, ...]:
        """The allowed interventions and families, with listed ranges written out."""
        return tuple(acts.do_text(family.expressions(), self._states) for family in self._allowed)

    def __repr__(self) -> str:
        return f"<SEM of {listing(self.variables, 6)}; {len(self._allowed)} interventions allowed>"

    def allowing(
        self, interventions: Iterable[Any], *, ranges: Mapping[str, Any] | None = None
    ) -> "SEM":
        """The same equations with another set of allowed interventions.

        Parameters
        ----------
        interventions, ranges
            As for `SEM`.

        Returns
        -------
        SEM
        """
        noise, definitions = self._source["noise"], self._source["definitions"]
        return SEM(self._equations, noise, interventions, ranges=ranges, definitions=definitions)

    def _single(self, intervention: Any, place: str) -> Family:
        single = Family.of(
            acts.read_settings(intervention, self._equations, self._states, place), {}
        )
        if single is None or single.parameters:
            raise InputError(f"{place} must give each variable a number, or one of its states.")
        return single

    def do(self, intervention: str | Mapping[str, Any] | None = None, /, **values: Any) -> "SEM":
        """The model under an intervention, allowed or not.

        Parameters
        ----------
        intervention : str or mapping, optional
            As in "do(X=1)" or {"X": 1}.
        **values
            The same by keyword. A number or a state is a hard intervention, and a law such as
            "normal(0, 1)" a stochastic one. Any other equation is a soft one, in which the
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
        assigned: dict[str, Node] = {}
        for given in (intervention or {}, values):
            assigned |= acts.read_assignments(given, self._equations, self._states, place)
        known = {key for nodes in self._source.values() for key in nodes}
        equations, definitions = dict(self._equations), dict(self._source["definitions"])
        hard = {}
        for key, node in assigned.items():
            names = set(syntax.names_in(node))
            if not (
                names - (CONSTANTS.keys() - known)
                or any(_is_mechanism(part) for part in syntax.walk(node))
            ):
                hard[key] = node
                continue
            Resolver(known, self._states, random=True).resolve(node, key, place)
            if key in names:
                old = fresh(f"{key}_before", known)
                definitions[old], node = equations[key], renamed(node, {key: old})
            equations[key] = node
        single = self._single(hard, place)
        if self._structure.cycles() and len(hard) == len(assigned):
            self._system.check_cycles(single.targets, self._label(single))
        for key, value in single.settings.items():
            equations[key] = syntax.number(value)
            if value in range(len(states := self._states.get(key, ()))):  # it keeps their names
                equations[key] = to_node(Table(np.eye(len(states))[int(value)], (), states), key)
        with silenced():  # the old equations have had their warnings
            return SEM(equations, self._source["noise"], definitions=definitions)

    def sample(self, n: int, *, random_state: Any = None) -> pd.DataFrame:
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
        values = solve(self._structure, {}, self.variables, n, generator(random_state), "do()")
        return pd.DataFrame(
            np.stack([values[key] for key in self.variables]).T, columns=self.variables, copy=False
        )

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
        chosen = (
            self.variables
            if variables is None
            else (variables,)
            if isinstance(variables, str)
            else tuple(variables)
        )
        for key in chosen:
            if key not in self._equations:
                raise InputError(f"There is no variable {key!r}." + suggestion(key, self.variables))
        laws = {key: n.value.family for key, n in self._structure.nodes.items() if n.op == "law"}
        used = {laws[key] for key in self._structure.ancestors(chosen) if key in laws}
        gaussian = used <= {"normal"} and "normal" in laws.values()
        if gaussian and (linear := LinearSystem.of(self._structure, chosen)):
            response = linear.respond(*linear.matrix([({key: 1.0}, 0.0) for key in chosen]), ())
            return GaussianDistribution(
                chosen, response.mean, Noise.of(response.loadings, linear.laws).gaussian
            )
        try:
            return finite_distribution(
                self._structure, {k: syntax.name(k) for k in chosen}, {}, "do()"
            )
        except IntractableError as error:
            raise InputError(
                f"The model is neither linear-Gaussian nor small and finite. {error}"
            ) from None

    def counterfactual(self, observed: Any, intervention: str | Mapping[str, Any]) -> pd.DataFrame:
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
        columns = np.broadcast_arrays(
            *(np.atleast_1d(as_real(key, observed[key])) for key in self.variables)
        )
        single = self._single(intervention, f"intervention {intervention!r:.80}")
        seen = dict(zip(self.variables, columns, strict=True))
        for key in self.states:
            warn_of_numbers(key, np.unique(seen[key]).tolist(), self._states, "observed")
        values = counterfactual(self._structure, seen, single.settings, self._label(single))
        index = observed.index if isinstance(observed, pd.DataFrame) else None
        return pd.DataFrame({key: values[key] for key in self.variables}, index)

    def graph(self) -> Any:
        """The causal graph.

        Returns
        -------
        networkx.DiGraph
            `graph.graph["confounded"]` lists the sets of variables that share noise.
        """
        graph, structure = nx.DiGraph(), self._structure
        graph.add_nodes_from(self.variables)
        readers: dict[str, list[str]] = {}
        for key in self.variables:
            for source in sorted(structure.ancestors(structure.parents[key], self._equations)):
                if source in self._equations:
                    graph.add_edge(source, key)
                elif structure.nodes[source].op in ("law", "table"):
                    readers.setdefault(source, []).append(key)
        graph.graph["confounded"] = list(
            dict.fromkeys(tuple(r) for r in readers.values() if len(r) > 1)
        )
        return graph


def matrix_rows(matrix: Any, names: Sequence[str], count: int) -> list[list[tuple[str, float]]]:
    """Each of `count` rows of a dense or sparse matrix, as its non-zero weights on the names."""
    if not sparse.issparse(matrix):
        matrix = as_real("matrix", matrix)
    if matrix.shape != (count, len(names)):
        raise InputError(
            f"The matrix has shape {matrix.shape}, where {(count, len(names))} is needed."
        )
    rows = sparse.csr_array(matrix)
    terms = list(
        zip((names[k] for k in rows.indices), as_real("matrix", rows.data).tolist(), strict=True)
    )
    return [terms[start:stop] for start, stop in zip(rows.indptr, rows.indptr[1:], strict=False)]

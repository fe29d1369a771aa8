"""A detailed model, a coarse one, and the maps between their variables and interventions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, final

import numpy as np
from numpy.linalg import lstsq
from numpy.typing import ArrayLike

from headwater.causal._scm.geometry import Families, contains, has_member, row_sizes
from headwater.causal._scm.interventions import Family, Targets, expand
from headwater.causal._scm.linear import LinearSystem, Response
from headwater.causal._scm.refusals import check_known
from headwater.causal._scm.sem import SEM, matrix_rows
from headwater.causal._scm.structure import (
    Equations,
    Resolver,
    Structure,
    to_node,
    warn_of_arithmetic,
)
from headwater.causal._scm.syntax import Node, Nodes, names_in, show, substitute_all, weighted_sum
from headwater.core.errors import InputError, inside, listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Side:
    """One of the two models. In `structure`, the names `outputs` are the macro variables."""

    model: SEM
    structure: Structure
    outputs: list[str]

    @cached_property
    def system(self) -> LinearSystem:
        return LinearSystem(self.structure)

    def respond(self, targets: Targets) -> Response:
        """The outputs of a linear model, when these variables are set."""
        return self.system.respond(self.outputs, targets)


def _read_tau(tau: Equations | ArrayLike, micro: SEM, macro: SEM) -> dict[str, Node]:
    if not isinstance(tau, Mapping):
        rows = matrix_rows(tau, micro.variables, len(macro.variables))
        return dict(zip(macro.variables, map(weighted_sum, rows), strict=True))
    check_known(tau, macro._equations, "tau has", ", which is not a macro variable")
    if missing := [key for key in macro.variables if key not in tau]:
        raise InputError(f"tau lacks {listing(missing)}. Give each macro variable in micro terms.")
    return {key: to_node(tau[key], f"tau.{key}") for key in macro.variables}


def _resolve_tau(key: str, node: Node, micro: SEM, macro: SEM) -> Node:
    ours = micro._states.get(node.value, ()) if node.op == "name" else ()
    theirs = macro._states.get(key, ())
    if ours and sorted(ours) == sorted(theirs):
        if ours == theirs:
            return node
        raise InputError(
            f"tau.{key} copies a state's number, but the two models list the states in "
            f"different orders ({listing(ours)}; {listing(theirs)}). Use one order."
        )
    warn_of_arithmetic(key, macro._states, f"tau.{key}")
    return Resolver(micro._equations, micro._states).resolve(node, f"tau.{key}")


def _read_omega(omega: Mapping[str, str], micro: SEM, macro: SEM) -> dict[Family, Nodes]:
    if not isinstance(omega, Mapping):
        raise InputError(
            'omega must map interventions to interventions, as "do(X=a)" to "do(Y=a)".'
        )
    rules: dict[Family, Nodes] = {}
    for text, image_text in omega.items():
        place = f"omega {text!r:.80}"
        (source,) = expand(micro._vocabulary.settings(text, place), {}, {}, place)
        if source in rules:
            raise InputError(f"{place} is given twice. Remove one.")
        rules[source] = macro._vocabulary.settings(image_text, f"The image of {place}")
        used = names_in(*rules[source].values())
        check_known(
            used,
            source.parameters,
            f"The image of {place} uses",
            ", which is not among its parameters",
        )
    return rules


@final
class Transformation:
    """The claim that `macro` is true to `micro`; `check` decides it.

    Parameters
    ----------
    micro, macro : SEM
        The detailed model and the coarse one, each with its allowed interventions.
    tau : mapping or matrix
        Each macro variable as text or a function of the micro variables; or weights of shape
        (macro variables, micro variables).
    omega : mapping, optional
        Micro interventions or families to macro ones, as in {"do(LDL=a)": "do(TC=a+1)"}. Leave it
        out to have one found.

    Attributes
    ----------
    micro, macro : SEM
    tau, omega : dict of str
        As text; `omega` is None if it was left out.
    inputs : dict
        The micro variables that each macro variable is made of.
    """

    def __init__(
        self,
        micro: SEM,
        macro: SEM,
        tau: Equations | ArrayLike,
        omega: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(micro, SEM) or not isinstance(macro, SEM):
            raise InputError("The micro and macro models must each be a hw.causal.SEM.")
        self.micro = micro
        self.macro = macro
        self._tau = _read_tau(tau, micro, macro)  # as written; `_readout` has it resolved
        self._readout = {k: _resolve_tau(k, node, micro, macro) for k, node in self._tau.items()}
        outputs: dict[str, Node] = {}
        for key, node in self._readout.items():
            is_variable = node.op == "name" and node.value not in outputs
            outputs[node.value if is_variable else f"tau.{key}"] = node
        added = {key: node for key, node in outputs.items() if key not in micro._equations}
        self._sides = (
            Side(micro, micro._structure.extended(added), list(outputs)),
            Side(macro, macro._structure, list(macro.variables)),
        )
        # Each entry of ω: micro interventions, and their image's settings in the same parameters.
        self._rules: dict[Family, Nodes] = {}
        if omega is not None:
            self._rules = _read_omega(omega, micro, macro)
            for family in micro._allowed:
                self._image(family)

    def _with_omega(self, sources: Families, images: Families) -> "Transformation":
        """Set ω from families and their images, less those that an earlier one covers."""
        families: list[Family] = []
        for source, image in zip(sources, images, strict=True):
            whole = replace(source, bounds=np.full(source.bounds.shape, [-np.inf, np.inf]))
            if whole.parameters:
                if any(f.slope.shape == whole.slope.shape and contains(f, whole) for f in families):
                    continue
                families.append(whole)
            self._rules[whole] = image.expressions()
        return self

    @property
    def tau(self) -> dict[str, str]:
        return {key: show(node) for key, node in self._tau.items()}

    @property
    def omega(self) -> dict[str, str] | None:
        write = self.macro._vocabulary.write
        return {self.micro._text(a): write(b) for a, b in self._rules.items()} or None

    @property
    def inputs(self) -> dict[str, list[str]]:
        return {key: names_in(node) for key, node in self._readout.items()}

    def __repr__(self) -> str:
        return f"<Transformation from {self.micro!r} to {self.macro!r}>"

    def _draw(self, figure: "Figure") -> None:
        from headwater import plot

        plot.graph(self, figure=figure)

    def _items(self) -> list[Family]:
        """The allowed interventions, and any members of families that ω treats on their own."""
        families = [item for item in self.micro._allowed if item.parameters]
        singles = (source for source in self._rules if not source.parameters)
        special = (single for single in singles if any(has_member(f, single) for f in families))
        return list(dict.fromkeys([*self.micro._allowed, *special]))

    def _source(self, family: Family) -> Family:
        """The entry of ω with the fewest parameters that covers the whole family."""
        if not family.parameters and family in self._rules:
            return family
        sources = [s for s in self._rules if s.parameters and contains(s, family)]
        if not sources:
            raise InputError(
                f"omega has no entry for {self.micro._label(family)}. Add one, or leave omega out "
                "to have it found."
            )
        return min(sources, key=lambda source: len(source.parameters))

    def _image(self, family: Family) -> Family:
        """ω of the family, in its own parameters."""
        source = self._source(family if family.slope.any() else family.at(family.nearest(0.0)))
        # The entry's parameters, as an affine map of the family's.
        wanted = np.column_stack([family.slope, family.offset - source.offset])
        sizes = row_sizes(source.slope)
        solved = lstsq(source.slope / sizes, wanted / sizes)[0]
        solved[abs(solved) < 1e-14 * abs(solved).max(axis=0, initial=0)] = 0.0
        inverse = Family(source.parameters, solved[:, -1], solved[:, :-1], family.parameters)
        with inside(f"In omega, at {self.micro._label(family)}"):
            return family.mapped(substitute_all(self._rules[source], inverse.expressions()))

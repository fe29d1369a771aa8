"""A detailed model, a coarse one, and the maps between their variables and interventions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, final

import numpy as np

from headwater.causal._scm import interventions as acts
from headwater.causal._scm import syntax
from headwater.causal._scm.geometry import contains, locate
from headwater.causal._scm.interventions import Family
from headwater.causal._scm.sem import SEM, matrix_rows
from headwater.causal._scm.states import warn_of_arithmetic
from headwater.causal._scm.structure import Resolver, checked_affine, to_node
from headwater.causal._scm.syntax import Node
from headwater.core.errors import InputError, listing, suggestion


class Rule(NamedTuple):
    """One entry of ω: a family of micro interventions, and its image in the same parameters."""

    source: Family
    image: dict[str, Node]


def _read_tau(tau: Any, micro: SEM, macro: SEM) -> dict[str, Node]:
    if not isinstance(tau, Mapping):
        rows = matrix_rows(tau, micro.variables, len(macro.variables))
        return dict(zip(macro.variables, map(syntax.weighted_sum, rows), strict=True))
    for key in tau:
        if key not in macro._equations:
            raise InputError(
                f"tau.{key} is not a macro variable." + suggestion(str(key), macro.variables)
            )
    if missing := [key for key in macro.variables if key not in tau]:
        raise InputError(f"tau lacks {listing(missing)}. Give each macro variable in micro terms.")
    return {key: to_node(tau[key], f"tau.{key}") for key in macro.variables}


def _read_omega(omega: Any, micro: SEM, macro: SEM) -> list[Rule]:
    if isinstance(omega, list) and all(isinstance(rule, Rule) for rule in omega):
        return omega
    if not isinstance(omega, Mapping):
        raise InputError(
            'omega must map interventions to interventions, as "do(X=a)" to "do(Y=a)".'
        )
    rules: dict[Any, Rule] = {}
    for text, image_text in omega.items():
        place = f"omega {text!r:.80}"
        (source,) = acts.expand(
            acts.read_settings(text, micro._equations, micro._states, place), {}, {}, place
        )
        image = acts.read_settings(
            image_text, macro._equations, macro._states, f"The image of {place}"
        )
        for key in (key for node in image.values() for key in syntax.names_in(node)):
            if key not in source.parameters:
                raise InputError(
                    f"The image of {place} uses {key!r}, which is not among its parameters."
                    + suggestion(key, source.parameters)
                )
        if source.key in rules:
            raise InputError(f"{place} is given twice. Remove one.")
        rules[source.key] = Rule(source, image)
    return list(rules.values())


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
    """

    def __init__(
        self, micro: SEM, macro: SEM, tau: Any, omega: Mapping[str, str] | None = None
    ) -> None:
        if not isinstance(micro, SEM) or not isinstance(macro, SEM):
            raise InputError("The micro and macro models must each be a hw.causal.SEM.")
        self.micro, self.macro = micro, macro
        self._tau = _read_tau(tau, micro, macro)
        resolver = Resolver(micro._equations, micro._states, random=False)
        self._readout = {}
        for key, node in self._tau.items():
            ours = micro._states.get(node.value, ()) if node.op == "name" else ()
            theirs = macro._states.get(key, ())
            if ours != theirs and sorted(ours) == sorted(theirs):
                raise InputError(
                    f"tau.{key} copies a state's number, but the two models list the states in "
                    f"different orders ({listing(ours)}; {listing(theirs)}). Use one order."
                )
            if ours and ours == theirs:
                self._readout[key] = node
                continue
            warn_of_arithmetic(key, macro._states, f"tau.{key}")
            self._readout[key] = resolver.resolve(node, key, f"tau.{key}")
        self._forms = [checked_affine(node, f"tau.{key}") for key, node in self._readout.items()]
        self._rules = None if omega is None else _read_omega(omega, micro, macro)
        self._exact_rules = {r.source.key: r for r in self._rules or () if not r.source.parameters}
        self._family_rules = [rule for rule in self._rules or () if rule.source.parameters]
        for family in micro._allowed if self._rules is not None else ():
            self._image(family)

    @property
    def tau(self) -> dict[str, str]:
        return {key: syntax.show(node) for key, node in self._tau.items()}

    @property
    def omega(self) -> dict[str, str] | None:
        if self._rules is None:
            return None
        return {
            acts.do_text(source.expressions(), self.micro._states): acts.do_text(
                image, self.macro._states
            )
            for source, image in self._rules
        }

    def __repr__(self) -> str:
        return f"<Transformation from {self.micro!r} to {self.macro!r}>"

    def _items(self) -> list[Family]:
        """The allowed interventions, and any members of families that ω treats on their own."""
        families = [item for item in self.micro._allowed if item.parameters]
        special = (
            r.source
            for r in self._exact_rules.values()
            if any(locate(f, r.source) is not None for f in families)
        )
        return list({item.key: item for item in (*self.micro._allowed, *special)}.values())

    def _rule_for(self, family: Family) -> Rule:
        """The entry with the fewest parameters that covers the whole family."""
        if family.key in self._exact_rules:
            return self._exact_rules[family.key]
        rules = [rule for rule in self._family_rules if contains(rule.source, family)]
        if not rules:
            raise InputError(
                f"omega has no entry for {self.micro._label(family)}. Add one, or leave omega out "
                "to have it found."
            )
        return min(rules, key=lambda rule: len(rule.source.parameters))

    def _image(self, family: Family) -> Family:
        """ω of the family, in its own parameters."""
        single = None if family.slope.any() else family.at(np.zeros(len(family.parameters)))
        source, image = self._rule_for(single or family)
        if single:
            point = np.zeros(0) if not source.parameters else locate(source, single)
            inverse: list[Node] = [syntax.number(x) for x in (() if point is None else point)]
        else:
            solved = np.linalg.lstsq(
                source.slope, np.column_stack([family.slope, family.offset - source.offset])
            )[0]
            solved[np.abs(solved) < 1e-14 * np.abs(solved).max(axis=0)] = 0.0
            inverse = [
                syntax.weighted_sum(zip(family.parameters, row, strict=False), row[-1])
                for row in solved.tolist()
            ]
        values = dict(zip(source.parameters, inverse, strict=True))
        try:
            return family.mapped({t: syntax.substitute(n, values) for t, n in image.items()})
        except InputError as error:
            raise InputError(f"In omega, at {self.micro._label(family)}: {error}") from None


def rules_of(sources: Sequence[Family], images: Sequence[Family]) -> list[Rule]:
    """The entries of ω for families and their images, less those that an earlier one covers."""
    rules: list[Rule] = []
    families: list[Family] = []
    for source, image in zip(sources, images, strict=True):
        whole = replace(source, bounds=np.full_like(source.bounds, np.inf) * [-1, 1])
        if count := len(whole.parameters):
            if any(len(f.parameters) == count and contains(f, whole) for f in families):
                continue
            families.append(whole)
        rules.append(Rule(whole, image.expressions()))
    return rules

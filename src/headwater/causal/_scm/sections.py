"""From a model's noise, definitions and equations, as given, to one checked graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from headwater.causal._scm import syntax
from headwater.causal._scm.structure import Resolver, Structure, to_node
from headwater.causal._scm.syntax import Node
from headwater.core.errors import InputError, listing

MAX_NAMES = 200_000


def read_sections(sections: Mapping[str, Any]) -> dict[str, dict[str, Node]]:
    owner: dict[str, str] = {}
    for section, given in sections.items():
        if not isinstance(given, Mapping):
            raise InputError(f"{section} must map names to expressions.")
        for key in given:
            if not isinstance(key, str) or not syntax.NAME.fullmatch(key) or key in syntax.KEYWORDS:
                raise InputError(
                    f"{key!r} in {section} cannot be a name. Use letters, digits and underscores, "
                    "begin with a letter, and avoid and, or and not."
                )
            if owner.setdefault(key, section) != section:
                raise InputError(
                    f"{key} is defined in both {owner[key]} and {section}. Rename one."
                )
    if not sections["equations"] or len(owner) > MAX_NAMES:
        raise InputError(
            f"There are {len(owner):,} names; there must be an equation, and at most {MAX_NAMES:,}."
            + (" Build the model in parts." if sections["equations"] else "")
        )
    return {
        s: {k: to_node(x, f"{s}.{k}") for k, x in given.items()} for s, given in sections.items()
    }


def build(
    source: Mapping[str, Mapping[str, Node]], states: Mapping[str, Sequence[str]]
) -> Structure:
    resolver = Resolver(
        {key: None for nodes in source.values() for key in nodes}, states, random=True
    )
    nodes = {
        k: resolver.resolve(n, k, f"{s}.{k}")
        for s, given in source.items()
        for k, n in given.items()
    }
    structure = Structure(resolver.laws | nodes, {*source["noise"], *resolver.laws})
    for key in source["noise"]:
        if inner := [p for p in structure.parents[key] if p not in structure.exogenous]:
            raise InputError(
                f"noise.{key} uses {listing(inner)}, but noise can depend only on noise."
            )
    for block in structure.cycles():
        if block[0] in structure.exogenous or any(nodes[key].op == "table" for key in block):
            raise InputError(f"{listing(block)}: noise and tables cannot be defined in a circle.")
    for key, node in nodes.items():
        for parent, size in (
            zip(node.args, node.value.probabilities.shape, strict=False)
            if node.op == "table"
            else ()
        ):
            if (
                nodes[parent.value].op == "table"
                and nodes[parent.value].value.probabilities.shape[-1] != size
            ):
                raise InputError(
                    f"The table of {key} has {size} entries for {parent.value}, not one a state."
                )
    return structure

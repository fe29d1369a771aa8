"""What each observed unit would have been under an intervention, with its own noise."""

from collections.abc import Mapping

import networkx as nx
import numpy as np

from headwater.causal._scm.algebra import evaluate
from headwater.causal._scm.solving import solve
from headwater.causal._scm.structure import Structure
from headwater.causal._scm.syntax import Node, name, names_in, number, substitute
from headwater.core.arrays import Array
from headwater.core.errors import InputError

_GRID = np.sinh(np.linspace(-14, 14, 113))


def _without_noise(node: Node, noise: set[str]) -> Node | None:
    """The expression less its added noise; None if noise enters in any other way."""
    used = set(names_in(node))
    if node.op == "table" or (used & noise and used - noise and node.op != "sum"):
        return None
    if not used & noise or used <= noise:
        return number(0) if used & noise else node
    args = [kept for arg in node.args if (kept := _without_noise(arg, noise))]
    return node._replace(args=tuple(args)) if len(args) == len(node.args) else None


def _invert(node: Node, key: str, noise: str, observed: Mapping[str, Array]) -> Array | None:
    """The one value of the noise that gives each observation, if the equation is monotone in it."""

    def error(guess: Array) -> Array:
        return np.broadcast_arrays(
            evaluate(node, {**observed, noise: guess}) - observed[key], guess
        )[0]

    scan = error(_GRID[:, None] * np.ones(len(observed[key])))
    crossings = (scan[:-1] > 0) != (scan[1:] > 0)
    crossings &= ~np.isnan(scan[:-1] + scan[1:])
    if (crossings.sum(axis=0) != 1).any() or ((scan == 0).sum(axis=0) > 1).any():
        return None
    low, high = _GRID[cell := crossings.argmax(axis=0)], _GRID[cell + 1]
    side = error(low) > 0
    for _ in range(70):
        middle = (low + high) / 2
        same = (error(middle) > 0) == side
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    near = 1e-4 * (1 + np.abs(low))
    unique = (error(low - near) != 0) & (error(high + near) != 0)
    around = np.diff(error(low + 1e4 * near * np.linspace(-1, 1, 401)[:, None]), axis=0)
    unique &= ~((around > 0).any(axis=0) & (around < 0).any(axis=0))
    return (
        high
        if (unique & (np.abs(error(high)) <= 1e-8 * (1 + np.abs(observed[key])))).all()
        else None
    )


def counterfactual(
    structure: Structure, observed: Mapping[str, Array], settings: Mapping[str, float], label: str
) -> dict[str, Array]:
    affected = {
        n for key in settings for n in nx.descendants(structure.graph, key)
    } - settings.keys()
    nodes = {key: number(0) for key in structure.nodes}
    known: dict[str, Array | float] = {k: x for k, x in observed.items() if k not in affected}
    rows = len(next(iter(observed.values())))
    inlined: dict[str, Node] = {}
    for key, *others in structure.blocks():
        if key in affected - observed.keys() and not others and structure.nodes[key].op != "table":
            inlined[key] = substitute(structure.nodes[key], inlined)
    for key in sorted(affected & observed.keys()):
        node, recovered = substitute(structure.nodes[key], inlined), None
        hidden = set(names_in(node)) - observed.keys()
        if not hidden & affected:
            if core := _without_noise(node, hidden):
                recovered = observed[key] - evaluate(core, observed)
                if not hidden and not np.allclose(
                    recovered, 0, atol=1e-6 * (1 + np.abs(observed[key]))
                ):
                    raise InputError(
                        f"The observed {key} contradicts its equation, which has no noise."
                    )
                nodes[key] = Node("sum", (core, name(f" {key}")), ("+", "+"))
            elif len(hidden) == 1 and node.op != "table":
                recovered = _invert(node, key, noise := hidden.pop(), observed)
                nodes[key] = substitute(node, {noise: name(f" {key}")})
        if recovered is None:
            raise InputError(
                f"The noise of {key} cannot be recovered from the observed values, so its "
                "counterfactual is not determined. It must be added, or enter one to one."
            )
        nodes[f" {key}"], known[f" {key}"] = number(0), recovered
    unused = np.random.default_rng(0)
    return solve(
        Structure(nodes, set()), known | dict(settings), list(observed), rows, unused, label
    )

"""What the figures and the commands need of models and results, beyond the public names."""

from collections.abc import Sequence
from typing import Any

import networkx as nx

from headwater.causal._alignment.align import Alignment
from headwater.causal._formats.toml import inside
from headwater.causal._macro.effects import EffectCheck, macro_data
from headwater.causal._macro.experiments import as_frame, columns_of, macro_inputs
from headwater.causal._macro.results import MacroFit, NonlinearMacroFit
from headwater.causal._scm.geometry import order_pairs
from headwater.causal._scm.interventions import Family, read_settings
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.syntax import name, names_in
from headwater.causal._scm.transformation import Transformation
from headwater.core.errors import silenced

__all__ = [
    "Alignment",
    "EffectCheck",
    "MacroFit",
    "NonlinearMacroFit",
    "as_frame",
    "columns_of",
    "inside",
    "intervention_order",
    "macro_data",
    "macro_inputs",
    "tau_inputs",
]


def tau_inputs(problem: Transformation) -> dict[str, list[str]]:
    """The micro variables that each macro variable is made of."""
    return {key: names_in(node) for key, node in problem._readout.items()}


def intervention_order(model: SEM, texts: Sequence[str]) -> Any:
    """A DiGraph from each intervention to the least of those that extend it.

    A family that is nonlinear in its parameters is placed by its targets alone.
    """
    families: list[Family] = []
    for text in texts:
        with silenced():
            settings = read_settings(text, model._equations, model._states, text)
        free = {key: name(f" {key}") for key in settings}
        families += filter(None, [Family.of(settings, {}) or Family.of(free, {})])
    pairs, order = set(order_pairs(families)), nx.DiGraph()
    order.add_nodes_from(texts)
    order.add_edges_from((texts[i], texts[j]) for i, j in pairs if (j, i) not in pairs)
    return nx.transitive_reduction(order)

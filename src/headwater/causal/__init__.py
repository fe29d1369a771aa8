"""Causal models: finding them in data, and deciding whether a coarse one is true to a fine one."""

from headwater.causal._abstraction.check import check
from headwater.causal._abstraction.constructions import (
    average,
    compose,
    equilibrium,
    marginalise,
    relabel,
)
from headwater.causal._abstraction.groupings import Groupings, exact_groupings
from headwater.causal._abstraction.result import Check
from headwater.causal._alignment.align import Alignment, align
from headwater.causal._discovery.direction import direction
from headwater.causal._discovery.discover import discover
from headwater.causal._discovery.feedback import cyclic_models
from headwater.causal._discovery.latent_result import LatentCondition, LatentDiscovery
from headwater.causal._discovery.result import Discovery
from headwater.causal._discovery.single_models import LiNGAM, fit_graph
from headwater.causal._discovery.verdicts import CausalEdge
from headwater.causal._effects import Effect, effect
from headwater.causal._macro.effects import EffectCheck, check_effects
from headwater.causal._macro.learning import learn_macro
from headwater.causal._macro.results import MacroFit, NonlinearMacroFit
from headwater.causal._scm.distributions import Table
from headwater.causal._scm.problem_files import read_model, read_problem, write
from headwater.causal._scm.sem import SEM
from headwater.causal._scm.transformation import Transformation

__all__ = [
    "SEM",
    "Alignment",
    "CausalEdge",
    "Check",
    "Discovery",
    "Effect",
    "EffectCheck",
    "Groupings",
    "LatentCondition",
    "LatentDiscovery",
    "LiNGAM",
    "MacroFit",
    "NonlinearMacroFit",
    "Table",
    "Transformation",
    "align",
    "average",
    "check",
    "check_effects",
    "compose",
    "cyclic_models",
    "direction",
    "discover",
    "effect",
    "equilibrium",
    "exact_groupings",
    "fit_graph",
    "learn_macro",
    "marginalise",
    "read_model",
    "read_problem",
    "relabel",
    "write",
]

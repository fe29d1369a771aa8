"""What the figures and the commands need of models and results, beyond the public names."""

from headwater.causal._alignment.align import Alignment
from headwater.causal._macro.effects import EffectCheck, macro_data
from headwater.causal._macro.experiments import as_frame, columns_of, macro_inputs
from headwater.causal._macro.results import MacroFit, NonlinearMacroFit
from headwater.causal._scm.problem_files import inside

__all__ = [
    "Alignment",
    "EffectCheck",
    "MacroFit",
    "NonlinearMacroFit",
    "as_frame",
    "columns_of",
    "inside",
    "macro_data",
    "macro_inputs",
]

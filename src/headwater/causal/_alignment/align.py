"""`hw.causal.align`. PyTorch is imported only once it is called."""

from collections.abc import Mapping, Sequence
from typing import Any

from headwater.causal._alignment.result import Alignment
from headwater.causal._scm.sem import SEM
from headwater.core.errors import InputError, warn


def align(
    network: Any,
    inputs: Any,
    macro: SEM,
    values: Any,
    *,
    layer: str | Sequence[str],
    variable: str | Sequence[str],
    output: str,
    dimensions: int | Sequence[int] | Mapping[str, int] = 1,
    position: Any = None,
    classes: Sequence[int] | Mapping[Any, int] | None = None,
    basis: Any = None,
    steps: int = 1000,
    random_state: Any = 0,
) -> Alignment:
    """Find or test the subspace of a network's layer that plays the part of a macro variable.

    An interchange intervention, or swap, runs one input with the variable's value from another.
    The network implements the macro model if swapping the subspace has the same effect on its
    answer (Geiger et al., 2024). The network is left as it was.

    Parameters
    ----------
    network : torch.nn.Module
        It returns logits of shape (inputs, classes), one logit for two classes, or (inputs,
        tokens, classes), of which the last token's count. They may be under the key "logits".
    inputs : array or tensor of shape (inputs, ...), or mapping of such
        A mapping, such as a tokenizer's result, is passed by keyword.
    macro : SEM
        The algorithm. Given its root variables it must be deterministic.
    values : DataFrame
        The root variables for each input.
    layer : str or sequence of str
        The name of a submodule, whose output is searched; or several to sweep over.
    variable : str or sequence of str
        Several get orthogonal subspaces, and are swapped alone and together.
    output : str
        The macro variable that the network's arg-max should equal.
    dimensions : int, sequence of int or mapping
        The size of each variable's subspace; several sizes to sweep over; or a size for each
        variable's name.
    position : int or array of shape (inputs,), optional
        The token, for a layer of shape (inputs, tokens, features). By default the layer's whole
        output is one vector.
    classes : sequence or mapping, optional
        The network's output for each value of `output`, such as token numbers. The arg-max is then
        among those alone.
    basis : array of shape (width, dimensions), optional
        A subspace to test, in place of a search; with several variables, each one's in turn.
    steps : int
        The most gradient steps of one search.
    random_state : int or Generator

    Returns
    -------
    Alignment
        With `accuracy`, `interval`, `baseline`, `basis`, `verdict` and `witness`.
    """
    try:
        import torch
    except ImportError:
        raise InputError('align needs PyTorch. Install the extra "torch".') from None
    from headwater.causal._alignment.experiment import Experiment
    from headwater.causal._alignment.patching import evaluating

    if not isinstance(network, torch.nn.Module):
        raise InputError(f"network must be a torch.nn.Module, not a {type(network).__name__}.")
    with evaluating(network), torch.inference_mode(False), torch.enable_grad():
        experiment = Experiment(
            network, inputs, macro, values, variable, output, position, classes, steps, random_state
        )
        found = experiment.run(layer, dimensions, basis)
    for note in found.notes:
        warn(note)
    return found

"""The one guard around every call of a user's PyTorch module."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def evaluating(*networks: object) -> Iterator[None]:
    """Run PyTorch modules as they run at inference, and leave them as they were found.

    Dropout is off, and batch normalisation uses its stored statistics and does not update them.
    This covers `networks`, and every module that is called meanwhile, so a function that closes
    over a module is safe too. It does nothing where PyTorch has not been imported.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    modes: dict[Any, bool] = {}
    for network in networks:
        module = getattr(network, "__self__", network)  # the owner of a method such as `decode`
        if isinstance(module, torch.nn.Module):
            _evaluate(modes, module)
    hook = torch.nn.modules.module.register_module_forward_pre_hook(partial(_evaluate, modes))
    try:
        yield
    finally:
        hook.remove()
        for module, training in modes.items():
            module.training = training


def _evaluate(modes: dict[Any, bool], network: Any, _inputs: object = None) -> None:
    """Switch a module and its parts to evaluation, and note the mode that each was in."""
    if network in modes:
        return
    for module in network.modules():
        modes.setdefault(module, module.training)
        module.training = False

"""The one guard around every call of a user's PyTorch module."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from numpy.random import Generator

from headwater.core.parallel import shared_change

if TYPE_CHECKING:
    from torch.nn import Module


@contextmanager
def _borrowed(module: "Module") -> Iterator[None]:
    """One module, without its children, in evaluation mode and with copies of its buffers."""
    from torch.nn.parameter import is_lazy

    training = module.training
    gradients = [(p, p.grad) for p in module.parameters(recurse=False) if p.is_leaf]
    buffers = {name: b for name, b in module.named_buffers(recurse=False) if not is_lazy(b)}
    try:
        module.training = False  # `eval()` may be overridden to change weights
        for parameter, _ in gradients:
            parameter.grad = None
        for name, buffer in buffers.items():
            setattr(module, name, buffer.clone())
        yield
    finally:
        module.training = training
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for name, buffer in buffers.items():
            # A buffer of a new shape is a cache that grew, and the module remembers its size.
            if getattr(getattr(module, name), "shape", None) == buffer.shape:
                setattr(module, name, buffer)


def _kept_random_state() -> AbstractContextManager[None]:
    import torch

    return torch.random.fork_rng(
        range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    )


def _reachable(network: object) -> list[object]:
    """`network` and what it names: a function's variables, or an object's attributes."""
    if isinstance(network, partial):
        return [*_reachable(network.func), *network.args, *network.keywords.values()]
    if inspect.isfunction(network):
        variables = inspect.getclosurevars(network)
        return [*variables.nonlocals.values(), *variables.globals.values()]
    owner = getattr(network, "__self__", network)
    return [owner, *getattr(owner, "__dict__", {}).values()]


@contextmanager
def evaluating(*networks: object) -> Iterator[None]:
    """Run PyTorch modules as they run at inference, and leave them as they were found.

    Dropout is off, and batch normalisation uses its stored statistics. Afterwards each module has
    its former mode, buffers and gradients, and PyTorch its former random state. So put the guard
    around a whole loop: a module that draws noise would repeat it in each guard of its own.

    This covers `networks`, which may be modules or functions, and every other module that this
    thread calls meanwhile. Modules that only other threads use are left alone. It does nothing
    where PyTorch has not been imported.
    """
    if "torch" not in sys.modules:
        yield
        return
    import torch

    thread = threading.get_ident()
    borrowed: set[int] = set()
    with ExitStack() as stack:

        def borrow(network: object, _inputs: object = None) -> None:
            is_new = id(network) not in borrowed and threading.get_ident() == thread
            if is_new and isinstance(network, torch.nn.Module):
                borrowed.add(id(network))
                stack.enter_context(shared_change(network, partial(_borrowed, network)))
                for child in network.children():
                    borrow(child)

        stack.enter_context(shared_change(torch, _kept_random_state))
        for network in networks:
            for candidate in _reachable(network):
                borrow(candidate)
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(borrow))
        yield


@contextmanager
def seeded(rng: Generator) -> Iterator[None]:
    """Within the block, PyTorch's draws follow from `rng`. Its own random state is put back.

    `rng` itself draws nothing, so its later numbers do not depend on whether PyTorch is loaded.
    """
    seed = int(rng.spawn(1)[0].integers(2**31))
    if "torch" not in sys.modules:
        yield
        return
    import torch

    with _kept_random_state():
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():  # or the seed would wait for it, and outlast the block
            torch.cuda.manual_seed_all(seed)
        yield

"""Running a PyTorch network with part of one layer's activations swapped in from other inputs."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headwater.core.errors import InputError, listing, suggestion

_BLOCK_WORK = 2e10  # parameters times tokens, in one forward pass
_MOST_KEPT = 2**30  # bytes of earlier layers' outputs
_MOST_ACTIVATIONS = 2**29


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def _parts(output: Any) -> tuple[Any, ...]:
    return output if type(output) is tuple else (output,)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Without dropout; afterwards each submodule is in the mode that it was in."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def untrained(network: nn.Module, seed: int) -> nn.Module | None:
    """A copy with its weights drawn afresh at their old size, and its biases and gains shuffled."""
    if not any(p.ndim > 1 for p in network.parameters()):
        return None
    fresh, rng = copy.deepcopy(network), torch.Generator().manual_seed(seed)
    for p in (parameter.data for parameter in fresh.parameters() if parameter.is_floating_point()):
        if p.ndim > 1:
            p.copy_(torch.randn(p.shape, generator=rng) * float(p.float().square().mean().sqrt()))
        elif p.ndim:
            p.copy_(p[torch.randperm(len(p), generator=rng).to(p.device)])
    return fresh


def read_inputs(network: nn.Module, inputs: Any) -> dict[str | None, Tensor]:
    """The network's arguments by keyword, with None for the one that is passed by position."""
    tensors = [*network.parameters(), *network.buffers()]
    like = next((t for t in tensors if t.is_floating_point()), torch.zeros(0))
    found = {}
    for key, given in (inputs if isinstance(inputs, Mapping) else {None: inputs}).items():
        try:
            x = given.detach() if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"inputs must be an array with a row for each input, or a mapping of such: {error}"
            ) from None
        if x.is_floating_point() and not x.isfinite().all():
            raise InputError("inputs hold NaN or infinity. Drop those rows.")
        found[key] = x.to(like.device, like.dtype if x.is_floating_point() else x.dtype)
    if len(sizes := {x.shape[:1] for x in found.values()}) != 1 or not sizes.pop():
        shapes = listing(tuple(x.shape) for x in found.values())
        raise InputError(f"inputs have shapes {shapes}. Each needs one row for each input.")
    return found


class Site:
    """One layer of a network, at one position or all, with its activations for every input."""

    def __init__(
        self,
        network: nn.Module,
        inputs: Mapping[str | None, Tensor],
        layer: str,
        position: Any,
        classes: Sequence[int] | None,
    ) -> None:
        modules = dict(network.named_modules(remove_duplicate=False))
        if not layer or layer not in modules:
            hint = suggestion(str(layer), modules) or f" It has {listing(filter(None, modules))}."
            raise InputError(f"The network has no submodule {layer!r}.{hint}")
        self.network, self.inputs, self.layer, self.module = network, inputs, layer, modules[layer]
        self.classes, self.count = classes, len(first := next(iter(inputs.values())))
        self._skipped: dict[nn.Module, Any] = {}
        self._position: Tensor | None = None
        self._last: Tensor | None = None  # each input's last token, if some are padded
        if (mask := inputs.get("attention_mask")) is not None and not mask[:, -1].all():
            self._last = (mask * torch.arange(mask.shape[1], device=mask.device)).argmax(dim=1)
        # Language models can leave out their cache, and the logits of all but the last token.
        accepted = inspect.signature(network.forward).parameters
        wanted = {"use_cache": False} | ({"logits_to_keep": 1} if self._last is None else {})
        self._options = {key: x for key, x in wanted.items() if key in accepted}
        tokens = 1 if first.is_floating_point() else first[0].numel()
        self.work = tokens * sum(p.numel() for p in network.parameters()) + 1000
        self.block = int(np.clip(_BLOCK_WORK / self.work, 16, 4096))
        with torch.no_grad():
            self._record(position)

    def _logits(self, rows: Tensor) -> Tensor:
        given = {key: x[rows] for key, x in self.inputs.items()}
        args = [given.pop(None)] if None in given else []
        output = self.network(*args, **given, **self._options)  # type: ignore[arg-type]
        logits = output.get("logits") if isinstance(output, Mapping) else _first(output)
        if not isinstance(logits, Tensor) or logits.ndim > 3 or logits.shape[:1] != rows.shape:
            raise InputError(
                "The network must return logits of shape (inputs, classes), or (inputs, tokens, "
                "classes). Wrap it in a module that does."
            )
        if logits.ndim == 3:
            logits = logits[torch.arange(len(rows)), -1 if self._last is None else self._last[rows]]
        logits = logits.reshape(len(rows), -1).float()
        if logits.shape[1] == 1:  # one logit, for class 1 against class 0
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        if self.classes is not None and max(self.classes) >= logits.shape[1]:
            raise InputError(
                f"classes has {max(self.classes)}, and the network has {logits.shape[1]} outputs."
            )
        return logits if self.classes is None else logits[:, list(self.classes)]

    def _trace(self) -> tuple[list[nn.Module], Tensor]:
        """The outermost submodules that run once, and are done by the time the layer is."""
        finished: list[nn.Module] = []
        outputs = []

        def note(module: nn.Module, _: Any, output: Any) -> None:
            finished.append(module)
            outputs.append(_first(output) if module is self.module else None)

        with ExitStack() as stack:
            for module in self.network.modules():
                stack.enter_context(module.register_forward_hook(note))
            self._logits(torch.arange(2))
        calls = Counter(finished)
        if calls[self.module] != 1:
            raise InputError(
                f"The layer {self.layer!r} runs {calls[self.module]} times in a forward pass, and "
                "must run once. Name another, or put an nn.Identity() where you want it."
            )
        sample = outputs[at := finished.index(self.module)]
        if (
            not isinstance(sample, Tensor)
            or sample.shape[:1] != (2,)
            or not sample.is_floating_point()
        ):
            raise InputError(
                f"The layer {self.layer!r} must give a tensor of reals with a row for each input."
            )
        done = [module for module in finished[: at + 1] if calls[module] == 1]
        inner = {sub for module in done for sub in module.modules() if sub is not module}
        return [module for module in done if module not in inner], sample

    def _place(self, position: Any, sample: Tensor) -> None:
        if sample.ndim != 3:
            raise InputError(
                f"position needs a layer of shape (inputs, tokens, features), and {self.layer!r} "
                f"gives {('inputs', *sample.shape[1:])}. Leave position out."
            )
        at, tokens = np.asarray(position), sample.shape[1]
        valid = at.dtype.kind in "iu" and at.shape in ((), (self.count,))
        if not valid or at.min() < -tokens or at.max() >= tokens:
            raise InputError(
                f"position must be a whole number from {-tokens} to {tokens - 1}, or one such for "
                "each input."
            )
        given = torch.tensor(
            np.broadcast_to(at, self.count), dtype=torch.long, device=sample.device
        )
        end = tokens if self._last is None else self._last + 1  # so that -1 is never padding
        self._position = torch.where(given < 0, given + end, given)

    def _read(self, output: Tensor, rows: Tensor) -> Tensor:
        if self._position is None:
            return output.reshape(len(rows), -1)
        return output[torch.arange(len(rows)), self._position[rows]]

    def _record(self, position: Any) -> None:
        earlier, sample = self._trace()
        if position is not None:
            self._place(position, sample)
        self.width = self._read(sample, torch.arange(2)).shape[1]
        if self.width * self.count > _MOST_ACTIVATIONS:
            raise InputError(
                f"{self.count:,} inputs of width {self.width:,} pass the limit of "
                f"{_MOST_ACTIVATIONS:,} activations. Give fewer inputs, or a position."
            )
        kept: dict[nn.Module, list[Any]] = {module: [] for module in earlier}
        found, answers, size = [], [], 0

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            nonlocal size
            if module is self.module:
                found.append(self._read(_first(output), rows).float().clone())
            parts = [x for x in _parts(output) if x is not None]
            usable = all(isinstance(x, Tensor) and x.shape[:1] == rows.shape for x in parts)
            if module in kept and usable and size < _MOST_KEPT:
                size += sum(x.nbytes for x in parts)
                copies = tuple(x if x is None else x.clone() for x in _parts(output))
                kept[module].append((type(output) is tuple, copies))
            else:
                kept.pop(module, None)

        with ExitStack() as stack:
            for module in {*earlier, self.module}:
                stack.enter_context(module.register_forward_hook(keep))
            for rows in torch.arange(self.count).split(self.block):
                logits = self._logits(rows)
                answers.append(logits.argmax(dim=1))
        self.activations, self.answers = torch.cat(found), torch.cat(answers).cpu().numpy()
        self.outputs = logits.shape[1]
        if not self.activations.isfinite().all():
            raise InputError(f"The layer {self.layer!r} gives NaN or infinity for some inputs.")
        self._skip_earlier(kept)

    def _skip_earlier(self, kept: Mapping[nn.Module, list[Any]]) -> None:
        """Recall what comes before the layer and do not run it, if that gives the same logits."""
        rows = torch.arange(self.count - 1, -1, -max(self.count // 7, 1))
        shift = self.activations[rows.roll(1)] - self.activations[rows]
        expected = self.patched(rows, shift)
        try:
            for module, blocks in kept.items():
                columns = zip(*(parts for _, parts in blocks), strict=True)
                joined = [None if column[0] is None else torch.cat(column) for column in columns]
                self._skipped[module] = blocks[0][0], joined
            gap = (self.patched(rows, shift) - expected).abs().max()
            same = bool(gap <= 1e-4 * expected.abs().max())
        except (RuntimeError, AttributeError, TypeError, KeyError, IndexError):
            same = False  # a skipped module had a side effect that later ones need
        self._skipped = self._skipped if same else {}

    def patched(self, rows: Tensor, shift: Tensor) -> Tensor:
        """The logits for these inputs, with `shift` (rows, width) added at the site."""

        def recalled(module: nn.Module) -> Callable[..., Any]:
            is_tuple, joined = self._skipped[module]
            parts = tuple(x if x is None else x[rows] for x in joined)
            return lambda *_, **__: parts if is_tuple else parts[0]

        def add(_: nn.Module, __: Any, output: Any) -> Any:
            old = _first(output)
            if self._position is None:
                new = old + shift.reshape(old.shape).to(old.dtype)
            else:
                at = torch.arange(len(rows), device=old.device), self._position[rows]
                new = old.index_put(at, shift.to(old.dtype), accumulate=True)
            return new if output is old else (new, *output[1:])

        with ExitStack() as stack:
            for module in self._skipped:
                stack.enter_context(_replaced(module, recalled(module)))
            stack.enter_context(self.module.register_forward_hook(add))
            return self._logits(rows)

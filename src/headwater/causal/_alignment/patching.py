"""Running a PyTorch network with part of one layer's activations swapped in from other inputs."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Self
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from headwater.causal._scm.refusals import check_known
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing

_BLOCK_WORK = 2e10  # parameters times tokens, in one forward pass
_SMALL_WORK = 1e7  # the same for one input; below this, runs are cheap enough to be many
_MOST_RECALLED = 2**30  # bytes of earlier layers' outputs
_MOST_ACTIVATIONS = 2**29
_LOGIT_TOLERANCE = 1e-3  # of the largest logit: what another batch size or kernel may change
# Arguments that a module cannot take, or a part of it that was skipped, raise one of these.
_FAILURES = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)

Inputs = dict[str, Tensor]  # by keyword; "" is the argument that is passed by position


def read_inputs(module: nn.Module, inputs: object) -> Inputs:
    """The inputs as tensors on the module's device, with reals in its precision."""
    weights = (x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point())
    like = next(weights, torch.zeros(0))
    tensors = {}
    for key, given in (inputs if isinstance(inputs, Mapping) else {"": inputs}).items():
        try:
            x = given.detach() if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"inputs must be an array with a row for each input, or a mapping of such: {error}"
            ) from None
        if not x.isfinite().all():
            raise InputError("inputs hold NaN or infinity. Drop those rows.")
        tensors[key] = x.to(like if x.is_floating_point() else like.device)
    sizes = {x.shape[:1] for x in tensors.values()}
    if len(sizes) != 1 or not sizes.pop():
        shapes = listing(tuple(x.shape) for x in tensors.values())
        raise InputError(f"inputs have shapes {shapes}. Each needs one row for each input.")
    return tensors


def first_equal_rows(inputs: Inputs) -> Array:
    """For each input, the first row that is equal to it."""
    codes = [
        x.reshape(len(x), -1).cpu().unique(dim=0, return_inverse=True)[1] for x in inputs.values()
    ]
    _, first, kinds = np.unique(np.column_stack(codes), True, True, axis=0)
    return first[kinds]


def _parts(output: Any) -> list[Any]:
    """A module returns a tensor, or a tuple or mapping whose first entry is the main one."""
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


def _with_first(output: Any, first: object) -> object:
    if isinstance(output, dict):
        output = copy.copy(output)
        output[next(iter(output))] = first
        return output
    return first if isinstance(output, Tensor) else (first, *output[1:])


def _input_axis(of_two: object, of_three: object) -> int | None:
    """The axis that counts the inputs, from what a module gives for two and for three of them."""
    if not (isinstance(of_two, Tensor) and isinstance(of_three, Tensor)):
        return None
    sizes = list(zip(of_two.shape, of_three.shape, strict=False))
    return sizes.index((2, 3)) if [(a, b) for a, b in sizes if a != b] == [(2, 3)] else None


def _agree(logits: Tensor, expected: Tensor) -> bool:
    precision = torch.finfo(torch.result_type(expected, 1.0)).eps
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    allowed = max(_LOGIT_TOLERANCE, 8 * precision) * largest
    return torch.allclose(logits, expected, rtol=0, atol=allowed)


@contextmanager
def _hooked(modules: Iterable[nn.Module], hook: Callable[..., object]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        yield


class Runner:
    """A user's module with its inputs, which gives one row of logits for each."""

    def __init__(self, module: nn.Module, inputs: Inputs, classes: list[int] | None) -> None:
        self.module = module
        self.inputs = inputs
        self.classes = classes
        first = next(iter(inputs.values()))
        self.count = len(first)
        tokens = 1 if first.is_floating_point() else first[0].numel()
        self.work = tokens * sum(p.numel() for p in module.parameters()) + 1000
        self.is_small = self.work < _SMALL_WORK
        self.block = int(np.clip(_BLOCK_WORK / self.work, 16, 4096))
        # Hugging Face's names for what an encoder-decoder model's decoder reads.
        self.decoder_keys = [key for key in inputs if key.startswith("decoder_")]
        is_pair = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        if is_pair and "labels" in inputs:
            self.decoder_keys.append("labels")
        self._padding = self.right_padding(bool(self.decoder_keys))
        # A language model can leave out its cache, and the logits of all but the last token.
        savings = {"use_cache": False, "logits_to_keep": int(self._padding.max()) + 1}
        accepted = inspect.signature(module.forward).parameters
        self._savings = {key: value for key, value in savings.items() if key in accepted}
        try:
            samples = self._call(self.take([0, 1])), self._call(self.take([0, 1, 0]))
        except _FAILURES as error:
            raise InputError(f"The network itself fails on these inputs: {error}") from error
        axis = _input_axis(*samples)
        if axis is None or samples[0].ndim > 3:
            raise InputError(
                "The network must return logits of shape (inputs, classes), or (inputs, tokens, "
                "classes). Wrap it in a module that does."
            )
        self._axis = axis
        self._correct_left_padding("")
        self._correct_left_padding("decoder_")

    def take(self, rows: Tensor | list[int]) -> Inputs:
        return {key: x[rows] for key, x in self.inputs.items()}

    def right_padding(self, in_decoder: bool) -> Tensor:
        """How many tokens of padding follow each input."""
        key = "decoder_attention_mask" if in_decoder else "attention_mask"
        mask = self.inputs.get(key, torch.ones(self.count, 1))
        return mask.reshape(self.count, -1, mask.shape[-1]).amax(1).flip(1).int().argmax(1).cpu()

    def _call(self, batch: Inputs, **options: object) -> Any:
        keywords = {key: x for key, x in batch.items() if key}
        output = self.module(*[x for key, x in batch.items() if not key], **keywords, **options)
        return output.get("logits") if isinstance(output, Mapping) else _parts(output)[0]

    def _at_last_token(self, logits: Tensor, rows: Tensor) -> Tensor:
        logits = logits.movedim(self._axis, 0)
        if logits.ndim == 3:
            last = (logits.shape[1] - 1 - self._padding[rows]).clamp_min(0)
            return logits[torch.arange(len(rows)), last]
        return logits.reshape(len(rows), -1)

    def unaltered(self, rows: Tensor) -> Tensor:
        """The logits of a plain call, as the module's owner would make it."""
        return self._at_last_token(self._call(self.take(rows)), rows)

    def run(self, batch: Inputs) -> Tensor:
        """Without PyTorch's fused transformer layers, whose nested tensors cannot be patched."""
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            return self._call(batch, **self._savings)
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)

    def logits(self, rows: Tensor) -> Tensor:
        return self._at_last_token(self.run(self.take(rows)), rows)

    def of_classes(self, logits: Tensor) -> Tensor:
        """The logits among which the answer is chosen. A single one stands for two classes."""
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        if self.classes and max(self.classes) >= logits.shape[1]:
            raise InputError(
                f"classes has {max(self.classes)}, and the network has {logits.shape[1]} outputs."
            )
        return logits[:, self.classes or slice(None)].float()

    def _correct_left_padding(self, prefix: str) -> None:
        """A prompt must get the logits that it gets alone.

        Where padding on the left shifts its positions, they are passed, as `generate` does.
        `prefix` begins the names of the stack's arguments.
        """
        mask = self.inputs.get(f"{prefix}attention_mask")
        positions_key = f"{prefix}position_ids"
        if mask is None or mask.ndim != 2 or mask[:, 0].all() or positions_key in self.inputs:
            return
        starts = mask.int().argmax(dim=1).cpu()
        rows = starts.argsort(descending=True)[:4]
        alone = []
        for row in rows:
            pair = row.repeat(2)
            batch = self.take(pair)
            for key, x in batch.items():
                if x.shape[1:2] == mask.shape[1:] and (key in self.decoder_keys) == bool(prefix):
                    batch[key] = x[:, starts[row] :]
            try:
                alone.append(self._at_last_token(self._call(batch), pair)[0])
            except _FAILURES:  # it takes one length only, so the padding is part of its input
                return
        for positions in ({}, {positions_key: (mask.long().cumsum(dim=1) - 1).clamp_min(0)}):
            self.inputs = self.inputs | positions
            with suppress(*_FAILURES):
                if _agree(self.unaltered(rows), torch.stack(alone)):
                    return
        raise InputError(
            "The inputs are padded on the left, and the network gives a padded input other logits "
            "than it gives that input alone. Pad on the right."
        )

    def untrained(self, seed: int) -> Self | None:
        """A copy with weights drawn afresh at their old size, and biases and gains shuffled."""
        if not any(p.ndim > 1 for p in self.module.parameters()):
            return None
        network = copy.copy(self)
        network.module = copy.deepcopy(self.module)
        rng = torch.Generator().manual_seed(seed)
        for p in filter(Tensor.is_floating_point, network.module.parameters()):
            if p.ndim > 1:
                p.data.copy_(
                    torch.randn(p.shape, generator=rng) * p.float().square().mean().item() ** 0.5
                )
            elif p.ndim:
                p.data.copy_(p[torch.randperm(len(p), generator=rng)])
        return network


class Site:
    """One layer of a network, at one position or all.

    `activations` has shape (inputs, width), and `answers` holds the class that each input gets.
    """

    @torch.no_grad()
    def __init__(self, network: Runner, layer: str, position: ArrayLike | None) -> None:
        modules = dict(network.module.named_modules(remove_duplicate=False))
        del modules[""]  # the network itself
        check_known([layer], modules, "The network has no submodule")
        self.network = network
        self.layer = layer
        self.module = modules[layer]
        earlier, sample = self._trace(network.take([0, 1]))
        axis = _input_axis(sample, self._trace(network.take([0, 1, 0]))[1])
        if axis is None or not sample.is_floating_point():
            raise InputError(
                f"The layer {layer!r} must give a tensor of reals in which one axis counts the "
                "inputs. Name another, or put an nn.Identity() where you want it."
            )
        self._axis = axis
        self._tokens = None if position is None else self._read_position(position, sample)
        self.width = self._read(sample, torch.arange(2)).shape[1]
        if self.width * network.count > _MOST_ACTIVATIONS:
            raise InputError(
                f"{network.count:,} inputs of width {self.width:,} pass the limit of "
                f"{_MOST_ACTIVATIONS:,} activations. Give fewer inputs, or a position."
            )
        self._checked_rows = torch.arange(network.count - 1, -1, -max(network.count // 7, 1))
        self._recalled: dict[nn.Module, Callable[..., object]] = {}
        self._skip(self._record(earlier))

    def _trace(self, batch: Inputs) -> tuple[list[nn.Module], Tensor]:
        """The outermost submodules that run once and no later than the layer; and its output."""
        finished = []
        samples = []

        def note(module: nn.Module, _: object, output: object) -> None:
            finished.append(module)
            if module is self.module:
                samples.append(_parts(output)[0])

        with _hooked(self.network.module.modules(), note):
            self.network.run(batch)
        if len(samples) != 1:
            raise InputError(
                f"The layer {self.layer!r} runs {len(samples)} times in a forward pass, and "
                "must run once. Name another, or put an nn.Identity() where you want it."
            )
        calls = Counter(finished)
        done = [m for m in finished[: finished.index(self.module) + 1] if calls[m] == 1]
        inner = {part for module in done for part in module.modules() if part is not module}
        return [module for module in done if module not in inner], samples[0]

    def _read_position(self, position: ArrayLike, sample: Tensor) -> Tensor:
        """Each input's token. A negative position counts back from the last that is not padding."""
        network = self.network
        shape = sample.movedim(self._axis, 0).shape
        if len(shape) != 3:
            raise InputError(
                f"position needs a layer of shape (inputs, tokens, features), and {self.layer!r} "
                f"gives {('inputs', *shape[1:])}. Leave position out."
            )
        longer = network.take([0, 1])
        for key in network.decoder_keys:
            longer[key] = torch.cat([longer[key][:, :1], longer[key]], dim=1)
        in_decoder = self._trace(longer)[1].shape != sample.shape
        given = np.asarray(position)
        if given.dtype.kind in "iu" and given.shape in ((), (network.count,)):
            tokens = torch.tensor(given.tolist())
            tokens = tokens + (tokens < 0) * (shape[1] - network.right_padding(in_decoder))
            if 0 <= tokens.min() <= tokens.max() < shape[1]:
                return tokens
        raise InputError(
            f"position must be a whole number, or one for each input, that lies within that "
            f"input's tokens. The layer has {shape[1]}, with padding."
        )

    def _index(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Where the site lies in the layer's output, once the inputs are its first axis."""
        inputs = torch.arange(len(rows))
        return (inputs,) if self._tokens is None else (inputs, self._tokens[rows])

    def _read(self, output: Tensor, rows: Tensor) -> Tensor:
        return output.movedim(self._axis, 0)[self._index(rows)].reshape(len(rows), -1).float()

    def _record(self, earlier: list[nn.Module]) -> dict[nn.Module, list[object]]:
        """Run every input. It gives the earlier modules' outputs, as far as they can be kept."""
        outputs: dict[nn.Module, list[object]] = {module: [] for module in earlier}
        activations = []
        answers = []
        size = 0

        def keep(module: nn.Module, _: object, output: object) -> None:
            nonlocal size
            if module is self.module:
                activations.append(self._read(_parts(output)[0], rows))
            parts = [x for x in _parts(output) if x is not None]
            by_input = all(isinstance(x, Tensor) and x.shape[:1] == rows.shape for x in parts)
            if module in outputs and by_input and size < _MOST_RECALLED:
                size += sum(x.nbytes for x in parts)
                outputs[module].append(copy.deepcopy(output))
            else:
                outputs.pop(module, None)

        with _hooked({*earlier, self.module}, keep):
            for rows in torch.arange(self.network.count).split(self.network.block):
                logits = self.network.of_classes(self.network.logits(rows))
                answers.append(logits.argmax(dim=1))
        self.activations = torch.cat(activations)
        self.answers = torch.cat(answers).cpu().numpy()
        self.n_classes = logits.shape[1]
        if not self.activations.isfinite().all():
            raise InputError(f"The layer {self.layer!r} gives NaN or infinity for some inputs.")
        return outputs

    def _skip(self, outputs: dict[nn.Module, list[object]]) -> None:
        """From now on recall these modules' outputs, if that gives the same logits as a run."""
        rows = self._checked_rows
        shift = self.activations[rows.roll(1)] - self.activations[rows]
        expected = self._patched(rows, shift)
        with suppress(*_FAILURES):  # a skipped module may have a side effect that later ones need
            self._recalled = {module: _recall(blocks) for module, blocks in outputs.items()}
            if _agree(self._patched(rows, shift), expected):
                return
        self._recalled = {}

    @torch.no_grad()
    def check_unpatched(self) -> None:
        """With nothing swapped, each input must get the module's own logits, in any batch."""
        rows = self._checked_rows
        logits = self._patched(rows, 0 * self.activations[rows])
        if not _agree(logits[:2], self.network.unaltered(rows[:2])) or not _agree(
            logits, self.network.unaltered(rows)
        ):
            raise InputError(
                "With nothing swapped, the network does not repeat its own logits. They must not "
                "be random in eval mode, depend on the other inputs of a batch or on earlier "
                "calls, or read the padded tokens of a TransformerEncoder's output."
            )

    def _patched(self, rows: Tensor, shift: Tensor) -> Tensor:
        def add(_: nn.Module, __: object, output: object) -> object:
            shifted = _parts(output)[0].clone()
            by_input = shifted.movedim(self._axis, 0)
            index = self._index(rows)
            by_input[index] += shift.reshape(len(rows), *by_input.shape[len(index) :]).to(shifted)
            return _with_first(output, shifted)

        with _hooked([self.module], add), ExitStack() as stack:
            for module, recall in self._recalled.items():
                stack.enter_context(patch.object(module, "forward", partial(recall, rows)))
            return self.network.logits(rows)

    def patched(self, rows: Array, shift: Tensor) -> Tensor:
        """The classes' logits for these inputs, with `shift` (rows, width) added at the site."""
        return self.network.of_classes(self._patched(torch.from_numpy(rows), shift))


def _recall(blocks: list[object]) -> Callable[..., object]:
    """From a module's outputs for successive blocks of inputs, its `forward` for any rows."""
    columns = zip(*map(_parts, blocks), strict=True)
    joined = [None if column[0] is None else torch.cat(column) for column in columns]

    def forward(rows: Tensor, /, *_: object, **__: object) -> object:
        parts = tuple(x if x is None else x[rows] for x in joined)
        return parts if isinstance(blocks[0], tuple) else _with_first(blocks[0], parts[0])

    return forward

"""The one training loop: compiled runs of Adam steps, watched from Python on held-out rows."""

import json
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from headwater.core.arrays import Array
from headwater.core.parallel import fan_out
from headwater.core.progress import progress
from headwater.core.storage.checkpoints import Checkpoint
from headwater.nets.algebra import Params, Tensor
from headwater.nets.densities import Batch

_MOST_HELD_OUT = 8192
_FINALISTS = 2
_CHECKS, _PATIENCE = 20, 7
_WARM_UP, _RAMPS_END, _COOL_DOWN = 0.03, 0.6, 0.75


RUN = 50  # steps in one compiled call
_ADAM = optax.scale_by_adam(b1=0.9, b2=0.99)


class Objective(Hashable, Protocol):
    def __call__(self, params: Params, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each sample: the loss, and its penalty, which is weighted and then added to it."""


def initial_state(vector: Tensor) -> Any:
    """The state before any step: parameters, Adam's moments and the gradient's usual size."""
    zeros = np.zeros_like(vector)
    return vector, optax.ScaleByAdamState(np.int32(0), zeros, zeros), np.float32(10)


def unflatten(vector: Tensor, layout: Any) -> Params:
    tree, shapes = layout
    ends = np.cumsum([int(np.prod(shape)) for shape in shapes])
    parts = (np if isinstance(vector, np.ndarray) else jnp).split(vector, ends[:-1])
    return tree.unflatten([part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)])


@partial(jax.jit, static_argnums=(0, 1, 2))
def take_steps(
    objective: Objective,
    layout: Any,
    rows: int,
    state: Any,
    batches: Batch,
    count: int,
    rates: Tensor,
    free: Tensor,
    strength: float,
) -> tuple[Any, Tensor]:
    """Take `count` steps of `rows` rows. Data of any length share one compilation."""

    def mean(vector: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        loss, penalty = objective(unflatten(vector, layout), batch)
        return (loss + strength * penalty).mean(), jnp.stack([loss, penalty + 0 * loss])

    def step(k: int, carried: tuple[Any, Tensor]) -> tuple[Any, Tensor]:
        (vector, moments, usual), record = carried
        gradient, values = jax.grad(mean, has_aux=True)(
            vector, {n: b[k] for n, b in batches.items()}
        )
        size = jnp.linalg.norm(gradient * free)
        sound = jnp.isfinite(size)
        size = jnp.where(sound, size, usual)
        kept = jnp.minimum(size, 3 * usual)  # one wild row must not throw the fit
        gradient = jnp.where(sound, gradient * free * kept / (size + 1e-20), 0)
        update, moments = _ADAM.update(gradient, moments)
        state = (vector - rates[k] * sound * update, moments, 0.9 * usual + 0.1 * kept + 1e-9)
        return state, record.at[k].set(values)

    return jax.lax.fori_loop(0, count, step, (state, jnp.zeros((RUN, 2, rows), jnp.float32)))


@dataclass(frozen=True)
class Rows:
    """Data to train on. `take` gathers the rows with these numbers as a batch."""

    take: Callable[[Array], Batch]
    training: Array
    held_out: Array
    batch: int = 256
    # Random inputs for so many rows, such as an encoder's noise.
    noise: Callable[[int, np.random.Generator], Batch] | None = None

    @classmethod
    def split(cls, take: Any, usable: Array, rng: np.random.Generator) -> "Rows":
        """Hold out one short block of every ten, since neighbouring rows may be near copies."""
        length = int(np.clip(len(usable) // 400, 1, 64))
        block = np.arange(len(usable)) // length
        held = block % 10 == rng.integers(min(10, block[-1] + 1))
        # Shuffled, because a contrastive objective pairs each row with its neighbours in a batch.
        return cls(take, usable[~held], rng.permutation(usable[held])[:_MOST_HELD_OUT])

    def stacked(self, numbers: Array, rng: np.random.Generator) -> dict[str, Array]:
        """A run's batches, with these rows first."""
        count = RUN * self.batch
        parts = {**self.take(np.resize(numbers, count))}
        parts |= self.noise(count, rng) if self.noise else {}
        return {
            name: np.ascontiguousarray(
                np.moveaxis(values.reshape(*values.shape[:-1], RUN, self.batch), -2, 0),
                np.float32 if values.dtype.kind == "f" else np.int32,
            )
            for name, values in parts.items()
        }


@dataclass(frozen=True)
class Plan:
    steps: int
    rate: float = 0.01
    strength: float = 0.0  # the penalty's weight
    frozen: tuple[str, ...] = ()  # parameters to leave alone, by any part of their path
    # Numbers that join each batch: name, first value and last. Held-out rows get the last.
    ramps: tuple[tuple[str, float, float], ...] = ()
    keep_last: bool = False  # for a game, where a low objective may only mean a weak opponent

    def ramped(self, share: Array) -> dict[str, Array]:
        """Their values once these shares of the steps are done."""
        along = np.minimum(share / _RAMPS_END, 1)
        return {name: (a + (b - a) * along).astype(np.float32) for name, a, b in self.ramps}


@dataclass(frozen=True)
class Trained:
    params: Params
    losses: Array  # on each held-out row, without the penalty
    penalties: Array
    objective: float
    steps: int


@dataclass
class _Position:
    """All that a run needs to go on."""

    state: Any
    best: Array
    rate: float
    done: int = 0  # of the plan, which may be more than the steps taken
    taken: int = 0
    stalled: int = 0

    def save(self, checkpoint: Checkpoint, rng: np.random.Generator) -> None:
        draws = json.dumps(rng.bit_generator.state, default=np.ndarray.tolist)
        arrays = {str(k): leaf for k, leaf in enumerate(jax.tree.leaves(self.state))}
        counts = [self.rate, self.done, self.taken, self.stalled]
        checkpoint.write({"counts": counts, "draws": draws}, {"best": self.best, **arrays})

    def resumed(self, checkpoint: Checkpoint, rng: np.random.Generator) -> "_Position":
        if (saved := checkpoint.read()) is None:
            return self
        document, arrays = saved
        leaves, tree = jax.tree.flatten(self.state)
        rng.bit_generator.state = json.loads(document["draws"])
        state = jax.tree.unflatten(tree, [arrays[str(k)] for k in range(len(leaves))])
        return _Position(state, arrays["best"], *document["counts"])


@cache
def _compiling(objective: Objective, layout: Any) -> threading.Lock:
    """Held for a first call, so that threads do not each compile the same code."""
    return threading.Lock()


def _inputs(settings: Any, start: Array, rows: Rows) -> Iterator[str | Array]:
    """Everything that decides how a run goes."""
    yield from (repr(settings), jax.__version__, start, rows.training, rows.held_out)
    for numbers in (rows.training, rows.held_out):
        for first in range(0, len(numbers), RUN * rows.batch):
            yield from rows.take(numbers[first : first + RUN * rows.batch]).values()


def train(
    objective: Objective, params: Params, rows: Rows, plan: Plan, rng: np.random.Generator
) -> Trained:
    """The parameters with the best held-out objective, which may be those given.

    A step whose gradient is not finite is skipped. If the held-out objective is not finite,
    training goes back to its best point at half the rate; if it stalls, to the final cool-down.
    """
    leaves, tree = jax.tree.flatten_with_path(params)
    layout = (tree, tuple(np.shape(leaf) for _, leaf in leaves))
    start = np.concatenate([np.ravel(leaf) for _, leaf in leaves]).astype(np.float32)
    free = np.repeat(
        [not any(name in jax.tree_util.keystr(path) for name in plan.frozen) for path, _ in leaves],
        [np.size(leaf) for _, leaf in leaves],
    ).astype(np.float32)
    # Every run meets the same noise on held-out rows, so that their objectives can be compared.
    held = rows.stacked(rows.held_out, np.random.default_rng(0)) | plan.ramped(np.ones(RUN))

    def run(state: Any, batches: Batch, count: int, rates: Array) -> tuple[Any, Array]:
        settings = (np.int32(count), rates.astype(np.float32), free, np.float32(plan.strength))
        return jax.device_get(take_steps(objective, layout, rows.batch, state, batches, *settings))

    def assess(vector: Array) -> Trained:
        count = min(len(rows.held_out), RUN * rows.batch)
        record = run(initial_state(vector), held, -(-count // rows.batch), np.zeros(RUN))[1]
        losses, penalties = record.swapaxes(0, 1).reshape(2, -1)[:, :count].astype(np.float64)
        value = np.nan_to_num(losses.mean() + plan.strength * penalties.mean(), nan=np.inf)
        return Trained(vector, losses, penalties, float(value), 0)

    settings = (objective, layout, plan, rows.batch, rng.bit_generator.state)
    checkpoint = Checkpoint(_inputs(settings, start, rows))
    at = _Position(initial_state(start), start, plan.rate).resumed(checkpoint, rng)
    with _compiling(objective, layout):
        best = assess(at.best)
    between = RUN * max(plan.steps // (RUN * _CHECKS), 2)
    moving = _RAMPS_END * plan.steps * any(first != last for _, first, last in plan.ramps)
    with progress("Training", -(-(plan.steps - at.done) // RUN)) as advance:
        while at.done < plan.steps:
            count = min(RUN, plan.steps - at.done)
            share = (at.done + 0.5 + np.arange(RUN)) / plan.steps
            rates = at.rate * np.minimum(share / _WARM_UP, 1) * np.cos(np.pi * share / 2) ** 2
            numbers = rows.training[rng.integers(len(rows.training), size=RUN * rows.batch)]
            batches = rows.stacked(numbers, rng) | plan.ramped(share)
            at.state = run(at.state, batches, count, rates)[0]
            at.done, at.taken = at.done + count, at.taken + count
            if at.taken % between == 0 or at.done == plan.steps:
                latest = assess(at.state[0])
                if latest.objective < (1e30 if plan.keep_last else best.objective):
                    best, at.best, at.stalled = latest, latest.params, 0
                elif not latest.objective < 1e30:
                    at.state, at.rate = initial_state(at.best), at.rate / 2
                elif at.done > moving:
                    at.stalled += 1
                    if at.stalled == _PATIENCE and at.done < _COOL_DOWN * plan.steps:
                        at.state, at.done = initial_state(at.best), int(_COOL_DOWN * plan.steps)
            if checkpoint.due(last=at.done == plan.steps):
                at.save(checkpoint, rng)
            advance()
    return replace(best, params=unflatten(best.params.astype(np.float64), layout), steps=at.taken)


def train_each(
    objective: Objective,
    starts: Sequence[Params],
    rows: Rows,
    plans: Sequence[Plan],
    rng: np.random.Generator,
) -> list[Trained]:
    """Train each start by its plan, side by side."""
    entries = list(zip(starts, plans, rng.spawn(len(starts)), strict=True))
    return fan_out(lambda e: train(objective, e[0], rows, e[1], e[2]), entries, "Training")


def successive_halving(
    objective: Objective, starts: Sequence[Params], rows: Rows, plan: Plan, rng: np.random.Generator
) -> Trained:
    """The best restart by held-out objective. All train briefly, and the best two in full."""
    if len(starts) > _FINALISTS:
        short = replace(plan, steps=-(-plan.steps // 5))
        results = train_each(objective, starts, rows, [short] * len(starts), rng)
        starts = [r.params for r in sorted(results, key=lambda r: r.objective)[:_FINALISTS]]
    finals = train_each(objective, starts, rows, [plan] * len(starts), rng)
    return min(finals, key=lambda result: result.objective)

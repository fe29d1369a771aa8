"""The one training loop: compiled runs of Adam steps, watched from Python on held-out rows."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import ceil, prod
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.random import Generator, default_rng

from headwater.core.arrays import Array, Arrays
from headwater.core.parallel import fan_out
from headwater.core.progress import progress
from headwater.core.storage.archive import Checkpoint
from headwater.nets.algebra import Batch, Objective, Params, Tensor
from headwater.nets.flows import QUICK_COMPILE

RUN = 50  # steps in one compiled call
_MOST_HELD_OUT = 8192  # rows, which is enough to tell gains of 0.02 nats apart
_CHECKS = 20  # of the held-out rows, in one plan
_PATIENCE = 7  # checks without progress before the final cool-down
# Shares of a plan's steps.
_WARM_UP = 0.03
_RAMPS_END = 0.6
_COOL_DOWN = 0.75
_DIVERGED = 1e30  # an objective above this counts as not finite
_ADAM = optax.scale_by_adam(b1=0.9, b2=0.99)

# All parameters as one vector, Adam's moments, and the gradient's usual size.
_State = tuple[Tensor, optax.OptState, Tensor]
# The tree of the parameters and the shape of each, which turn that vector back into them.
_Shapes = tuple[jax.tree_util.PyTreeDef, tuple[tuple[int, ...], ...]]
Take = Callable[[Array], Batch]
T = TypeVar("T")
R = TypeVar("R")


def initial_state(vector: Tensor) -> _State:
    zeros = np.zeros_like(vector)
    return vector, optax.ScaleByAdamState(np.int32(0), zeros, zeros), np.float32(10)


def unflatten(vector: Tensor, layout: _Shapes) -> Params:
    tree, shapes = layout
    ends = np.cumsum([prod(shape) for shape in shapes])
    parts = (np if isinstance(vector, np.ndarray) else jnp).split(vector, ends[:-1])
    return tree.unflatten([part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)])


@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=QUICK_COMPILE)
def take_steps(
    objective: Objective,
    layout: _Shapes,
    rows: int,
    state: _State,
    batches: Batch,
    count: int,
    rates: Tensor,
    free: Tensor,
    strength: float,
) -> tuple[_State, Tensor]:
    """Take `count` steps of `rows` rows. Data of any length share one compilation."""

    def mean(vector: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        loss, penalty = objective(unflatten(vector, layout), batch)
        return (loss + strength * penalty).mean(), jnp.stack([loss, penalty + 0 * loss])

    def step(k: int, carried: tuple[_State, Tensor]) -> tuple[_State, Tensor]:
        (vector, moments, usual), record = carried
        gradient, values = jax.grad(mean, has_aux=True)(
            vector, {n: b[k] for n, b in batches.items()}
        )
        size = jnp.linalg.norm(gradient * free)
        finite = jnp.isfinite(size)
        size = jnp.where(finite, size, usual)
        kept = jnp.minimum(size, 3 * usual)  # one wild row must not throw the fit
        gradient = jnp.where(finite, gradient * free * kept / (size + 1e-20), 0)
        update, moments = _ADAM.update(gradient, moments)
        state = (vector - rates[k] * finite * update, moments, 0.9 * usual + 0.1 * kept + 1e-9)
        return state, record.at[k].set(values)

    return jax.lax.fori_loop(0, count, step, (state, jnp.zeros((RUN, 2, rows), jnp.float32)))


@dataclass(frozen=True)
class Rows:
    """Data to train on. `take` gathers the rows with these numbers as a batch."""

    take: Take
    training: Array
    held_out: Array
    batch: int = 256
    # Random inputs for so many rows, such as an encoder's noise.
    noise: Callable[[int, Generator], Batch] | None = None

    @classmethod
    def split(cls, take: Take, usable: Array, rng: Generator) -> "Rows":
        """Hold out one short block of every ten, since neighbouring rows may be near copies."""
        length = int(np.clip(len(usable) // 400, 1, 64))
        block = np.arange(len(usable)) // length
        held = block % 10 == rng.integers(min(10, block[-1] + 1))
        # Shuffled, because a contrastive objective pairs each row with its neighbours in a batch.
        return cls(take, usable[~held], rng.permutation(usable[held])[:_MOST_HELD_OUT])

    @classmethod
    def of(cls, table: Array, rng: Generator) -> "Rows":
        """All the rows of a table, as "x"."""
        return cls.split(lambda numbers: {"x": table[numbers].T}, np.arange(len(table)), rng)

    def with_noise(self, batch: int, **sizes: int) -> "Rows":
        """In batches of this size, with so many standard normal draws a row under each name."""

        def noise(count: int, rng: Generator) -> Batch:
            return {name: rng.standard_normal((d, count), np.float32) for name, d in sizes.items()}

        return replace(self, batch=batch, noise=noise)

    def stacked(self, numbers: Array, rng: Generator) -> Arrays:
        """The batches of one compiled call, from these rows, repeated if they are too few."""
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

    def shortened(self, share: float) -> "Plan":
        return replace(self, steps=ceil(share * self.steps))

    def ramped(self, share: Array) -> Arrays:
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

    state: _State
    best: Array
    rate: float
    done: int = 0  # of the plan, which may be more than the steps taken
    taken: int = 0
    stalled: int = 0
    # Of the checks so far. The start is no yardstick: it may have cooled down in an earlier run.
    lowest: float = _DIVERGED

    def save(self, checkpoint: Checkpoint, rng: Generator) -> None:
        draws = json.dumps(rng.bit_generator.state, default=np.ndarray.tolist)
        arrays = {str(k): leaf for k, leaf in enumerate(jax.tree.leaves(self.state))}
        counts = [self.rate, self.done, self.taken, self.stalled, self.lowest]
        checkpoint.write({"counts": counts, "draws": draws}, {"best": self.best, **arrays})

    def resumed(self, checkpoint: Checkpoint, rng: Generator) -> "_Position":
        saved = checkpoint.read()
        if saved is None:
            return self
        document, arrays = saved
        leaves, tree = jax.tree.flatten(self.state)
        rng.bit_generator.state = json.loads(document["draws"])
        state = jax.tree.unflatten(tree, [arrays[str(k)] for k in range(len(leaves))])
        return _Position(state, arrays["best"], *document["counts"])


@cache
def _compiling(objective: Objective, layout: _Shapes) -> threading.Lock:
    """Held for a first call, so that threads do not each compile the same code."""
    return threading.Lock()


def _inputs(settings: str, start: Array, rows: Rows) -> Iterator[str | Array]:
    """Everything that decides how a run goes."""
    yield from (settings, jax.__version__, start, rows.training, rows.held_out)
    for numbers in (rows.training, rows.held_out):
        for first in range(0, len(numbers), RUN * rows.batch):
            yield from rows.take(numbers[first : first + RUN * rows.batch]).values()


def train(objective: Objective, params: Params, rows: Rows, plan: Plan, rng: Generator) -> Trained:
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
    held = rows.stacked(rows.held_out, default_rng(0)) | plan.ramped(np.ones(RUN))

    def run(state: _State, batches: Batch, count: int, rates: Array) -> tuple[_State, Array]:
        settings = (np.int32(count), rates.astype(np.float32), free, np.float32(plan.strength))
        return jax.device_get(take_steps(objective, layout, rows.batch, state, batches, *settings))

    def assess(vector: Array) -> Trained:
        count = min(len(rows.held_out), RUN * rows.batch)
        record = run(initial_state(vector), held, ceil(count / rows.batch), np.zeros(RUN))[1]
        losses, penalties = record.swapaxes(0, 1).reshape(2, -1)[:, :count].astype(np.float64)
        value = np.nan_to_num(losses.mean() + plan.strength * penalties.mean(), nan=np.inf)
        return Trained(vector, losses, penalties, float(value), 0)

    settings = repr((objective, layout, plan, rows.batch, rng.bit_generator.state))
    checkpoint = Checkpoint(_inputs(settings, start, rows))
    position = _Position(initial_state(start), start, plan.rate).resumed(checkpoint, rng)
    with _compiling(objective, layout):
        best = assess(position.best)
    between = RUN * max(plan.steps // (RUN * _CHECKS), 2)
    moving = _RAMPS_END * plan.steps * any(first != last for _, first, last in plan.ramps)
    with progress("Training", ceil((plan.steps - position.done) / RUN)) as advance:
        while position.done < plan.steps:
            count = min(RUN, plan.steps - position.done)
            share = (position.done + 0.5 + np.arange(RUN)) / plan.steps
            rates = position.rate * np.minimum(share / _WARM_UP, 1) * np.cos(np.pi * share / 2) ** 2
            numbers = rows.training[rng.integers(len(rows.training), size=RUN * rows.batch)]
            batches = rows.stacked(numbers, rng) | plan.ramped(share)
            position.state = run(position.state, batches, count, rates)[0]
            position.done = position.done + count
            position.taken = position.taken + count
            if position.taken % between == 0 or position.done == plan.steps:
                latest = assess(position.state[0])
                if latest.objective < (_DIVERGED if plan.keep_last else best.objective):
                    best = latest
                    position.best = latest.params
                    position.stalled = 0
                elif not latest.objective < _DIVERGED:
                    position.state = initial_state(position.best)
                    position.rate = position.rate / 2
                elif position.done > moving and latest.objective >= position.lowest:
                    position.stalled += 1
                    if position.stalled == _PATIENCE and position.done < _COOL_DOWN * plan.steps:
                        position.state = initial_state(position.best)
                        position.done = int(_COOL_DOWN * plan.steps)
                position.lowest = min(position.lowest, latest.objective)
            if checkpoint.due(last=position.done == plan.steps):
                position.save(checkpoint, rng)
            advance()
    return replace(
        best, params=unflatten(best.params.astype(np.float64), layout), steps=position.taken
    )


def side_by_side(
    task: Callable[[T, Generator], R],
    items: Sequence[T],
    rng: Generator,
    label: str,
) -> list[R]:
    """The task for each item, with a generator of its own."""
    entries = list(zip(items, rng.spawn(len(items)), strict=True))
    return fan_out(lambda entry: task(*entry), entries, label)


def train_each(
    objective: Objective,
    starts: Sequence[Params],
    rows: Rows,
    plan: Plan,
    rng: Generator,
) -> list[Trained]:
    """Train the starts side by side. The best held-out objective comes first."""
    results = side_by_side(
        lambda start, draws: train(objective, start, rows, plan, draws), starts, rng, "Training"
    )
    return sorted(results, key=lambda result: result.objective)


def train_best(
    objective: Objective, starts: Sequence[Params], rows: Rows, plan: Plan, rng: Generator
) -> Trained:
    """The best restart by held-out objective. All train briefly, and the best quarter in full."""
    if len(starts) > 1:
        screened = train_each(objective, starts, rows, plan.shortened(0.15), rng)
        starts = [result.params for result in screened[: ceil(len(starts) / 4)]]
    return train_each(objective, starts, rows, plan, rng)[0]

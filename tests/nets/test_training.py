from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headwater.nets.training import Plan, Rows, train, train_best

TRACES = []


@dataclass(frozen=True)
class Wells:
    """Its minima are at the mean of x and, higher, near minus that. Beyond 5 it is not finite."""

    def __call__(self, params, batch):
        TRACES.append(1)
        a, x = params["a"], batch["x"]
        loss = jnp.minimum((a - x) ** 2, 1 + (a + x) ** 2) + 0 * jnp.sqrt(25 - a**2)
        return loss + (params["b"] - 1) ** 2, jnp.ones_like(x) * params["b"] ** 2


def start(a):
    return {"a": np.float64(a), "b": np.float64(0)}


def rows_of(x, rng):
    return Rows.split(lambda numbers: {"x": x[numbers]}, np.arange(len(x)), rng)


def test_it_minimises_the_penalised_loss_and_compiles_once(rng):
    train(Wells(), start(1), rows_of(np.full(50, 2.0), rng), Plan(1), rng)
    TRACES.clear()
    result = train(Wells(), start(1), rows_of(np.full(900, 2.0), rng), Plan(430, 0.05, 3.0), rng)
    assert result.params == pytest.approx({"a": 2, "b": 0.25}, abs=0.01)
    assert result.objective == pytest.approx(0.75, abs=1e-3)
    assert not TRACES


def test_frozen_parameters_stay(rng):
    result = train(
        Wells(), start(1), rows_of(np.full(50, 2.0), rng), Plan(300, 0.05, frozen=("a",)), rng
    )
    assert result.params == pytest.approx({"a": 1, "b": 1}, abs=0.01)


def test_it_stops_early_and_keeps_what_held_out_rows_prefer(rng):
    x = np.repeat([4.0, 1.0], 100)
    rows = Rows(lambda numbers: {"x": x[numbers]}, np.arange(100), np.arange(100, 200))
    result = train(Wells(), start(1), rows, Plan(4000, 0.05), rng)
    assert result.params["a"] == 1
    assert result.steps < 3000


def test_it_survives_rows_and_steps_that_are_not_finite(rng):
    x = np.full(4000, 4.5)
    x[7] = np.nan
    rows = Rows(lambda numbers: {"x": x[numbers]}, np.arange(3000), np.arange(3000, 4000))
    result = train(Wells(), start(1), rows, Plan(2000, 2.0), rng)
    assert result.params["a"] == pytest.approx(4.5, abs=0.05)


def test_the_best_restart_wins(rng):
    starts = [start(a) for a in (-2, -1.9, -2.1, 3.5, -2.2)]
    result = train_best(Wells(), starts, rows_of(np.full(50, 2.0), rng), Plan(500, 0.05), rng)
    assert result.params["a"] == pytest.approx(2, abs=0.01)


@given(count=st.integers(2, 50_000), seed=st.integers(0, 100))
def test_held_out_rows_are_apart_from_the_rest(count, seed):
    rows = Rows.split(None, np.arange(count), np.random.default_rng(seed))
    assert len(rows.training) >= len(rows.held_out) > 0
    assert sorted([*rows.training, *rows.held_out]) == list(range(count))

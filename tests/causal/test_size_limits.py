"""The limits of docs/running.md on causal models and coarsening."""

import numpy as np
import pandas as pd
import pytest

import headwater as hw
from headwater import causal
from headwater.causal import SEM


def table(columns):
    values = np.random.default_rng(0).laplace(size=(columns + 100, columns))
    return pd.DataFrame(values).add_prefix("x")


def experiments(count, columns):
    return {f"e{k}": table(columns) + k for k in range(count)}


def single(expression="E", **options):
    return SEM({"X": expression}, {"E": "normal(0, 1)"}, **options)


def coins(count):
    each = range(count)
    return SEM({f"X{k}": f"E{k}" for k in each}, {f"E{k}": "bernoulli(0.5)" for k in each})


def ring(count):
    return SEM({f"X{k}": f"tanh(X{(k + 1) % count}) / 2" for k in range(count)}, {})


LIMITS = {
    "3.36e.07 states, and the limit is 16,777,216. Ask": lambda: coins(25).distribution(),
    "1,000,001 characters and the limit is 1,000,000": lambda: single("E" + "+1" * 500_000),
    "more than 40 deep.*Split": lambda: single("(" * 41 + "E" + ")" * 41),
    "200,001 names.*at most 200,000. Build": lambda: SEM({f"X{k}": 0 for k in range(200_001)}, {}),
    "10,001 interventions.*limit is 10,000. Use": lambda: single(
        interventions=["do(X=a)"], ranges={"a": list(range(10_001))}
    ),
    "at most 8 variables, and there are 9. List": lambda: coins(9).allowing("all"),
    "51 members and the limit is 50": lambda: ring(51).sample(1),
    "2,147,483,648 draws.*1,073,741,824 values. Draw": lambda: single().sample(2**31),
    "5,000,001 and the limit is 5,000,000": lambda: causal.check(
        causal.Transformation(single(), single(), {"X": "X"}), n_samples=5_000_001
    ),
    "301 variables and the limit is 300": lambda: causal.exact_groupings(
        SEM.linear(np.zeros((301, 301)))
    ),
    "501 columns and the limit is 500. Choose": lambda: causal.learn_macro(
        experiments(2, 501), {"a": ["x0"], "b": [f"x{k}" for k in range(1, 501)]}
    ),
    "101.*100": lambda: causal.check_effects(experiments(101, 2), {"t": "x0"}, "x1"),
    "11 causes.*1 to 10": lambda: causal.check_effects(
        experiments(2, 12), {f"t{k}": f"x{k}" for k in range(11)}, "x11"
    ),
}


@pytest.mark.parametrize("message", LIMITS)
def test_the_value_and_the_limit_are_given(message):
    with pytest.raises(hw.InputError, match=message):
        LIMITS[message]()


def test_a_long_problem_file(tmp_path):
    with (tmp_path / "x.toml").open("wb") as file:
        file.truncate(40 * 2**20)
    with pytest.raises(hw.InputError, match="40 MiB and the limit is 32. Build"):
        causal.read_problem(tmp_path / "x.toml")

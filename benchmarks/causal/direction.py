"""hw.causal.direction on pairs: python -m benchmarks.causal.direction [fit | synthetic | tuebingen]

`fit` prints the weights of the default method. It sees synthetic pairs only, and `synthetic`
scores other draws than those.
"""

import sys
import time

import numpy as np
from scipy import optimize, special

import headwater as hw
from benchmarks.causal.pairs import KINDS, draw_pair
from benchmarks.common import data_file
from headwater.causal._discovery.direction import METHODS, asymmetries, both_ways

FITTED, SCORED = range(4000), range(100_000, 100_800)


def fit():
    """Logistic regression with no negative weight, so that no method is read backwards."""
    rng = np.random.default_rng(0)
    found = [asymmetries(*both_ways(np.column_stack(draw_pair(k)[1:]), rng)) for k in FITTED]
    table = np.reshape(found, (len(found), -1))

    def loss(weights):
        odds = table @ weights
        value = np.logaddexp(0, -odds).sum() + 2 * weights @ weights
        return value, 4 * weights - special.expit(-odds) @ table

    start = np.zeros(table.shape[1])
    best = optimize.minimize(loss, start, jac=True, bounds=[(0, None)] * len(start))
    print(best.x.reshape(found[0].shape).round(2).tolist())


def trials(pairs):
    """`pairs` are (cause, effect), and are flipped at random. A score of 0 counts as wrong."""
    rng = np.random.default_rng(0)
    for pair in pairs:
        sign, began = rng.choice([-1, 1]), time.process_time()
        result = hw.causal.direction(*pair[::sign])
        right = sign * np.array([result.score, *result.scores.values()]) > 0
        yield right, result.verdict != "undecided", time.process_time() - began


def score(title, tried, weights=None):
    right, decided, seconds = map(np.array, zip(*tried, strict=True))
    weights = np.ones(len(right)) if weights is None else np.array(weights)
    shares = zip(METHODS, np.average(right, 0, weights), strict=True)
    print(
        f"{title:21}" + "  ".join(f"{name} {share:.1%}" for name, share in shares),
        f" decided {np.average(decided, weights=weights):.0%}, of which right "
        f"{np.average(right[:, 0], weights=weights * decided):.1%};",
        f"CPU seconds: mean {np.mean(seconds):.2f}, most {max(seconds):.2f}",
    )


def synthetic():
    pooled = []
    for kind in KINDS:
        tried = list(trials(drawn[1:] for k in SCORED if (drawn := draw_pair(k))[0] == kind))
        score(kind, tried)
        pooled += tried
    score("pooled", pooled)


def tuebingen():
    pairs, weights = [], []
    for name, *columns, weight in np.loadtxt(data_file("tuebingen/pairmeta.txt"), dtype=str):
        cause, last_cause, effect, last_effect = (int(k) - 1 for k in columns)
        if (cause, effect) == (last_cause, last_effect):
            path = data_file(f"tuebingen/pair{name}.txt")
            pairs.append(np.loadtxt(path, usecols=(cause, effect)).T)
            weights.append(float(weight))
    score(f"{len(pairs)} Tübingen pairs", trials(pairs), weights)
    print(f"The weights make them worth {sum(weights) ** 2 / np.dot(weights, weights):.0f} pairs.")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["synthetic", "tuebingen"]:
        {"fit": fit, "synthetic": synthetic, "tuebingen": tuebingen}[part]()

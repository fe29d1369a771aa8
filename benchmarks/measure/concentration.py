"""How RAM-MC's spread falls with the rows N and the draws M, beside the proven rates.

python -m benchmarks.measure.concentration

The encoder is one-dimensional with bounded means, so the conditions hold, and quadrature gives
each mixture's divergence with no Monte Carlo error.
"""

import warnings

import numpy as np
from scipy.stats import norm

import headwater as hw
from headwater.measure._generators import make_generator

SIZES, DRAWS, REPEATS = (16, 64, 256, 1024), (64, 256, 1024, 4096), 400
GRID = np.linspace(-7, 7, 1401)


def slope(sizes, values):
    return np.polyfit(np.log(sizes), np.log(values), 1)[0]


def main():
    warnings.simplefilter("ignore", hw.HeadwaterWarning)
    rng = np.random.default_rng(0)

    def mixture(n):
        return hw.measure.Mixture(rng.uniform(-0.3, 1.3, (n, 1)), std=0.6)

    logs = np.array([[mixture(n).log_prob(GRID[:, None]) for _ in range(REPEATS)] for n in SIZES])
    q = mixture(256)
    for f in ("kl", "tv", "chi2", "hellinger", "js"):
        values = make_generator(f, None, None).term(logs, norm.logpdf(GRID)).sum(axis=2)
        away = np.abs(values - values.mean(axis=1, keepdims=True))
        tails = np.quantile(away, 0.95, axis=1)
        options = {"population": False, "proposal": "prior", "random_state": rng}
        noise = [
            np.var([hw.measure.divergence(q, f, n_samples=m, **options).value for _ in range(200)])
            for m in DRAWS
        ]
        in_draws, in_rows = slope(DRAWS, noise), slope(SIZES, values.var(axis=1))
        print(
            f"{f:10} variance in M {in_draws:.2f}, in N {in_rows:.2f}; 95% deviation in N "
            f"{slope(SIZES, tails):.2f}, proven {hw.measure.rates(q, f).concentration}"
        )


if __name__ == "__main__":
    main()

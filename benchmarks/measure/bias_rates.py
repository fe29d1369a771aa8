"""How RAM's bias falls with N, beside the proven rates: python -m benchmarks.measure.bias_rates

The encoder is one-dimensional, so quadrature gives each mixture's divergence with no Monte Carlo
error. Subtracting the first-order term, whose mean is 0, removes nearly all the sampling noise.
"""

import numpy as np
from scipy.stats import norm

import headwater as hw
from headwater.measure._generators import make_generator

# The better of the two exponents proven by Rubenstein et al. (2019).
PROVEN = {
    ("kl", None, None): -1,
    ("tv", None, None): -1 / 2,
    ("chi2", None, None): -1,
    ("hellinger", None, None): -1 / 2,
    ("js", None, None): -1 / 3,
    ("beta", None, 0.75): -1 / 3,
    ("beta", None, 2.0): -1 / 2,
    ("alpha", 0.5, None): -1.5 / 5.5,
}
SIZES, REPEATS = (16, 64, 256, 1024), 500
GRID = np.linspace(-7, 7, 2801)


def main():
    rng, step = np.random.default_rng(0), GRID[1] - GRID[0]
    log_p, log_q = norm.logpdf(GRID), norm.logpdf(GRID, 0.5, np.hypot(0.5, 0.6))

    def mixture(n):
        return hw.measure.Mixture(rng.normal(0.5, 0.5, (n, 1)), std=0.6).log_prob(GRID[:, None])

    mixtures = [np.array([mixture(n) for _ in range(REPEATS)]) for n in SIZES]
    for spec, proven in PROVEN.items():
        f = make_generator(*spec)
        truth, slope = f.term(log_q, log_p).sum(), f.slope(log_q - log_p)
        bias = [
            step * np.mean(f.term(m, log_p).sum(1) - truth - (np.exp(m) - np.exp(log_q)) @ slope)
            for m in mixtures
        ]
        measured = np.polyfit(np.log(SIZES), np.log(bias), 1)[0]
        print(f"{f.name:28} measured {measured:.2f}, proven at most {proven:.2f}")


if __name__ == "__main__":
    main()

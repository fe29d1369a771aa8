"""The JAX paths on JAX's default device: their time, and whether they are still right.

python -m benchmarks.gpu [WORD...]
JAX_PLATFORMS=cpu python -m benchmarks.gpu [WORD...]    # the same machine without its GPU
"""

import warnings
from functools import partial

import jax
import numpy as np

import headwater as hw
from benchmarks.common import chosen, matched, timed

NETWORKS = {
    "IMA": (partial(hw.datasets.moebius, 5), partial(hw.IMA, mixing="conformal")),
    "PostNonlinearICA": (hw.datasets.post_nonlinear, hw.PostNonlinearICA),
    "AuxiliaryICA": (hw.datasets.segments, hw.AuxiliaryICA),
    "TemporalICA": (hw.datasets.autocorrelated, hw.TemporalICA),
    "MultiViewICA": (hw.datasets.two_views, hw.MultiViewICA),
    "VAE": (hw.datasets.sprites, hw.VAE),
}


def network(name):
    problem, estimator = NETWORKS[name]
    truth, x, u = problem(random_state=0)
    (cold, first), (warm, model) = (timed(estimator(random_state=0).fit, x, u) for _ in range(2))
    sources, again = (getattr(m, "shared_response", m.transform)(x) for m in (model, first))
    score = matched(truth, sources, rank=True).mean()
    print(
        f"{name:18} first fit {cold:5.1f} s, second {warm:5.1f} s, matched correlation "
        f"{score:.4f}; the two differ by {np.abs(sources - again).max():.1g}"
    )


def linear(d, n):
    truth, x, _ = hw.datasets.linear(d=d, n=n, random_state=0)
    for backend in ("numba", "jax"):
        hw.ICA(backend=backend, random_state=0).fit(x)
        seconds, model = timed(hw.ICA(backend=backend, random_state=0).fit, x)
        score = matched(model.transform(x), truth).mean()
        print(
            f"ICA {n:,} x {d}, {backend:5} {seconds:5.2f} s, matched correlation {score:.4f}, "
            f"converged {model.converged_}"
        )


def mixture(components=200_000, points=20_000, d=10):
    rng = np.random.default_rng(0)
    mean, logvar = rng.normal(size=(components, d)), rng.normal(-3, 1, size=(components, d))
    z, values = rng.normal(size=(points, d)), {}
    for backend in ("numba", "jax"):
        log_prob = hw.measure.Mixture(mean, logvar=logvar, backend=backend).log_prob
        log_prob(z)
        seconds, values[backend] = timed(log_prob, z)
        print(f"mixture, {backend:5} {seconds:5.2f} s")
    print(f"the log-densities differ by {np.abs(values['jax'] - values['numba']).max():.1g}")


CASES = {
    "mixture": mixture,
    "linear, 64": partial(linear, 64, 500_000),
    "linear, 256": partial(linear, 256, 400_000),
    **{name: partial(network, name) for name in NETWORKS},
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", hw.HeadwaterWarning)
    print(jax.devices()[0].device_kind)
    for case in chosen(CASES):
        CASES[case]()

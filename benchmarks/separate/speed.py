"""CPU seconds of a nonlinear fit and its audit, with nothing compiled by JAX beforehand.

JAX_ENABLE_COMPILATION_CACHE=false python -m benchmarks.separate.speed [NAME...]
"""

import time

import jax

import headwater as hw
from benchmarks.common import chosen, matched, seeds

linear = hw.datasets.linear(d=3, random_state=0).observed
hw.audit(hw.ICA(random_state=0).fit(linear), linear)  # Numba compiles once for an installation
for name in chosen(["segments", "sensors", "two_views"]):
    for seed in seeds(1):
        jax.clear_caches()
        problem, began = getattr(hw.datasets, name)(random_state=seed), time.process_time()
        if name == "two_views":
            data = (problem.views,)
            model = hw.MultiViewICA(random_state=seed).fit(*data)
            sources = model.transform(problem.views)[0]
        else:
            data = problem.observed, problem.auxiliary
            model = hw.AuxiliaryICA(random_state=seed).fit(*data)
            sources = model.transform(problem.observed)
        fitted = time.process_time()
        verdicts = hw.audit(model, *data).verdicts
        print(
            f"{name}, seed {seed}: MCC {matched(sources, problem.sources, rank=True).mean():.4f}, "
            f"fit {fitted - began:.0f} s, audit {time.process_time() - fitted:.0f} s, {verdicts}",
            flush=True,
        )

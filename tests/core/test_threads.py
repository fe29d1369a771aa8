"""Fits side by side give the same answers, on no more threads than there are cores."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from joblib.externals.loky import get_reusable_executor
from threadpoolctl import threadpool_info

import headwater as hw
from headwater.core import parallel


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(scope="module")
def _processes():
    """joblib keeps its worker processes between tests, which saves importing Headwater again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS", raising=False)
        yield
    get_reusable_executor(reuse=True).shutdown()


@pytest.mark.slow
@pytest.mark.usefixtures("_processes")
@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_fits_in_joblib_workers_equal_a_lone_one(mixed, backend):
    def fit(X):
        model = hw.ICA(random_state=0).fit(X)
        nested = parallel.fan_out(hw.ICA(random_state=0).fit_transform, [X], "")
        return np.vstack([model.components_, *nested]), parallel.thread_count()

    known, before = fit(mixed.observed)[0], blas_threads()
    results = joblib.Parallel(2, backend)([joblib.delayed(fit)(mixed.observed)] * 2)
    for found, threads in results:
        np.testing.assert_allclose(found, known, rtol=1e-12)
        assert backend != "loky" or threads == max(joblib.cpu_count() // 2, 1)
    assert blas_threads() == before


@pytest.mark.slow
@pytest.mark.usefixtures("_processes")
def test_the_multiprocessing_backend_runs_closures_in_other_processes():
    def task(k, part):
        return k + part, os.getpid()

    with joblib.parallel_config("multiprocessing", n_jobs=2):
        sums, pids = zip(*parallel.fan_out(task, range(3), "", lambda k: 10 * k), strict=True)
    assert sums == (0, 11, 22)
    assert os.getpid() not in pids


def test_a_backend_that_cannot_stream_results_still_works():
    class Batch(joblib.parallel.BACKENDS["threading"]):  # like Ray's
        supports_return_generator = uses_threads = False

    with joblib.parallel_config(Batch(), n_jobs=2):
        assert parallel.fan_out(abs, [-1, -2], "") == [1, 2]


@pytest.mark.parametrize("spread", ["kernel", "fan-out"])
@pytest.mark.parametrize("callers", [1, 2, 4])
def test_callers_share_the_cores(monkeypatch, callers, spread):
    monkeypatch.setattr(parallel, "_limit", lambda: 4)
    pool = ThreadPoolExecutor(16)
    monkeypatch.setattr(parallel._process(os.getpid()), "pool", pool)
    together, four = threading.Barrier(callers, timeout=30), threading.Barrier(4, timeout=30)
    working, peaks = set(), []

    def work(*_):
        working.add(threading.get_ident())
        four.wait()  # so every core is in use
        time.sleep(0.02)
        peaks.append((len(working), *blas_threads()))
        four.wait()
        working.remove(threading.get_ident())

    def fit(_):
        with parallel.serial_blas():
            together.wait()
            if spread == "kernel":
                parallel.run_ranges(work, 8)
            else:
                parallel.fan_out(lambda _: parallel.run_ranges(work, 8), range(4), "")
            together.wait()

    with parallel.serial_blas():  # as after a fit in the main thread
        pass
    with pool, ThreadPoolExecutor(callers) as users:
        list(users.map(fit, range(callers)))
    assert max(peaks)[0] == 4
    assert {threads for _, *blas in peaks for threads in blas} <= {1}

"""Where work runs: threads for the kernels, a device for JAX, and fan-out for independent fits."""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import joblib
from joblib.parallel import get_active_backend
from threadpoolctl import ThreadpoolController

from headwater.core.cluster import ClusterBackend, default_client, in_worker, share
from headwater.core.errors import InputError
from headwater.core.progress import current_deadline, deadline, progress, stopping_on

BACKENDS = ("numba", "jax", "gpu")


def device_for(backend: str) -> Any:
    """JAX's device, or None for its default one."""
    if backend != "gpu":
        return None
    import jax

    try:
        return jax.devices("gpu")[0]
    except RuntimeError:
        raise InputError(
            'backend="gpu" was asked for, but JAX finds no GPU. Install JAX with support for '
            'yours, or use backend="numba".'
        ) from None


T = TypeVar("T")
R = TypeVar("R")

_STOPPING_SECONDS = 1.0  # the longest that an abandoned fan-out waits for its threads
_local = threading.local()
_sending = ContextVar("sending", default=False)


@cache
def _cores() -> int:
    return int(joblib.cpu_count())


def _limit() -> int:
    """Threads for this whole process. joblib sets OMP_NUM_THREADS in its worker processes."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(_cores(), int(limit)) if limit.isdecimal() and int(limit) > 0 else _cores()


def _has_one_core() -> bool:
    return getattr(_local, "serial", False) or in_worker()


def _share(thread: int) -> int:
    callers = _process(os.getpid()).callers
    return max(_limit() // len(callers | {thread}), 1)


def thread_count() -> int:
    """Threads that a kernel may use here: its part of the cores, if others are fitting."""
    return 1 if _has_one_core() else _share(threading.get_ident())


class _Process:
    """State that a forked child must not inherit."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_cores(), thread_name_prefix="headwater")
        self.lock = threading.Lock()
        self.callers: set[int] = set()  # the threads among which the cores are shared
        self.blas_users = 0
        self.blas_limit: Any = None


@cache
def _process(pid: int) -> _Process:
    return _Process()


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (SciPy has a BLAS of its own, which must be loaded first)

    return ThreadpoolController().select(user_api="blas")


def _let_go_of_blas() -> None:
    """threadpoolctl 3.8 heeds only the thread that set a limit, until it has left a `with`."""
    with _blas().limit(limits=None):
        pass


@contextmanager
def _sharing_cores() -> Iterator[None]:
    callers, thread = _process(os.getpid()).callers, threading.get_ident()
    if thread in callers or _has_one_core():
        yield
        return
    try:
        callers.add(thread)
        yield
    finally:
        callers.discard(thread)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS to one thread: its idle workers spin, and take the cores from the kernels."""
    process = _process(os.getpid())
    with process.lock:
        if process.blas_users == 0:
            process.blas_limit = _blas().limit(limits=1)
            _let_go_of_blas()
        process.blas_users += 1
    try:
        with _sharing_cores():
            yield
    finally:
        with process.lock:
            process.blas_users -= 1
            if process.blas_users == 0:
                process.blas_limit.restore_original_limits()
                _let_go_of_blas()


def run_ranges(work: Callable[[int, int], object], count: int) -> None:
    """Call `work(start, stop)` on disjoint ranges that cover `range(count)`, one a thread."""
    with _sharing_cores():
        threads = max(min(thread_count(), count), 1)
        edges = [count * k // threads for k in range(threads + 1)]
        pool = _process(os.getpid()).pool
        others = [pool.submit(work, edges[k], edges[k + 1]) for k in range(1, threads)]
        try:
            work(edges[0], edges[1])
        finally:
            wait(others)
    for future in others:
        future.result()


def serially(task: Callable[..., R], *args: Any) -> R:
    """Run a task that has one core: its kernels and its own fan-outs stay on this thread."""
    before = getattr(_local, "serial", False)
    _local.serial = True
    try:
        with serial_blas():
            return task(*args)
    finally:
        _local.serial = before


class _Turns:
    """Lets as many of a fan-out's threads work as its caller's share of the cores allows."""

    def __init__(self) -> None:
        self.caller, self.running = threading.get_ident(), 0
        self.changed, self.over = threading.Condition(), threading.Event()
        self.end = current_deadline()

    def take(self, task: Callable[[T], R], item: T) -> R:
        with self.changed:
            while self.running >= _share(self.caller):
                self.changed.wait(0.1)  # the share also grows when another caller leaves
            self.running += 1
        try:
            with stopping_on(self.over), deadline(self.end):
                return serially(task, item)
        finally:
            with self.changed:
                self.running -= 1
                self.changed.notify_all()

    def __enter__(self) -> "_Turns":
        return self

    def __exit__(self, *_: object) -> None:
        """After Ctrl-C or an error, the tasks still running stop at their next step."""
        self.over.set()
        with self.changed:
            self.changed.wait_for(lambda: not self.running, _STOPPING_SECONDS)


@contextmanager
def tasks_send_themselves() -> Iterator[None]:
    """Within the block, tasks hand their own work to Dask, so threads here need only wait."""
    token = _sending.set(True)
    try:
        yield
    finally:
        _sending.reset(token)


def _numbered(shared: tuple[Callable[[T], R], Sequence[T]], number: int) -> R:
    task, items = shared
    return serially(task, items[number])


def cluster_in_use() -> Any:
    """The Dask client that a fan-out from this thread would go to, or None."""
    if _has_one_core():
        return None
    backend = get_active_backend(prefer="threads")[0]
    is_chosen = type(backend) is type(get_active_backend()[0])  # the hint made no difference
    client = getattr(backend, "client", None) if is_chosen else default_client()
    return client if hasattr(client, "scheduler_info") else None


def _results(task: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
    if _has_one_core():
        yield from (serially(task, item) for item in items)
        return
    backend, jobs = get_active_backend(prefer="threads")
    run = partial(joblib.Parallel, return_as="generator", prefer="threads")
    if _sending.get():
        cluster = default_client()
        width = min(sum(cluster.nthreads().values()), len(items)) if cluster else thread_count()
        yield from run(max(width, 1), "threading")(joblib.delayed(task)(item) for item in items)
    elif (client := cluster_in_use()) is not None:
        shared = share(client, (task, items))
        calls = (joblib.delayed(_numbered)(shared, k) for k in range(len(items)))
        yield from run(max(len(items), 1), ClusterBackend(client), batch_size=1)(calls)
    elif getattr(backend, "uses_threads", False):
        with _Turns() as turns:
            yield from run(_limit())(joblib.delayed(turns.take)(task, item) for item in items)
    else:
        yield from run(jobs or thread_count())(joblib.delayed(serially)(task, x) for x in items)


def fan_out(task: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
    """`task` of each item through joblib.

    It runs on the backend that the caller has set, or else on an open Dask client's workers, or
    else on threads. Within a task or a Dask worker it is a loop, which cannot wait on itself.
    """
    results = []
    with (
        serial_blas(),
        progress(label, len(items)) as advance,
        closing(_results(task, items)) as found,
    ):
        for result in found:
            results.append(result)
            advance()
    return results

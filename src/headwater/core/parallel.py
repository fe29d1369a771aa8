"""Where work runs: threads for the kernels, a device for JAX, and fan-out for independent fits.

`fan_out` is the one route by which fits reach a Dask cluster; `shards` is for data that live there.
Dask is imported only once its user has done so.
"""

import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import joblib
from joblib.parallel import BACKENDS as JOBLIB_BACKENDS
from joblib.parallel import get_active_backend
from threadpoolctl import ThreadpoolController

from headwater.core.errors import InputError, setting
from headwater.core.progress import current_deadline, deadline, progress

if TYPE_CHECKING:
    import jax
    from distributed import Client, Future

BACKENDS = ("numba", "jax", "gpu")


def device_for(backend: str) -> "jax.Device | None":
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
_PIECE_BYTES = 8_000_000  # Dask warns of a submission above 10 MB
_is_serial = ContextVar("is_serial", default=False)


def _from_dask(getter: str) -> Any:
    """What this function of `distributed` finds; None if nothing, or if Dask is not imported."""
    try:
        return getattr(sys.modules.get("distributed"), getter)()
    except (AttributeError, ValueError):
        return None


@cache
def _cores() -> int:
    return int(joblib.cpu_count())


def _limit() -> int:
    """Threads for this whole process. joblib sets OMP_NUM_THREADS in its worker processes."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(_cores(), int(limit)) if limit.isdecimal() and int(limit) > 0 else _cores()


def _has_one_core() -> bool:
    return _is_serial.get() or _from_dask("get_worker") is not None


def _cores_for(thread: int) -> int:
    callers = _process(os.getpid()).callers
    return max(_limit() // len(callers | {thread}), 1)


def thread_count() -> int:
    """Threads that a kernel may use here: its part of the cores, if others are fitting."""
    return 1 if _has_one_core() else _cores_for(threading.get_ident())


class _Process:
    """State that a forked child must not inherit."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_cores(), thread_name_prefix="headwater")
        self.lock = threading.RLock()
        self.callers: set[int] = set()  # the threads among which the cores are shared
        self.users: Counter[int] = Counter()  # of each shared change
        self.undo: dict[int, ExitStack] = {}


@cache
def _process(pid: int) -> _Process:
    return _Process()


@contextmanager
def shared_change(
    subject: object, change: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Of blocks that overlap, in any threads, the first makes the change and the last undoes it."""
    process = _process(os.getpid())
    key = id(subject)
    with process.lock:
        if not process.users[key]:
            process.undo[key] = ExitStack()
            process.undo[key].enter_context(change())
        process.users[key] += 1
    try:
        yield
    finally:
        with process.lock:
            process.users[key] -= 1
            if not process.users[key]:
                del process.users[key]
                process.undo.pop(key).close()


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
    callers = _process(os.getpid()).callers
    thread = threading.get_ident()
    if thread in callers or _has_one_core():
        yield
        return
    try:
        callers.add(thread)
        yield
    finally:
        callers.discard(thread)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    limit = _blas().limit(limits=1)
    _let_go_of_blas()
    yield
    limit.restore_original_limits()
    _let_go_of_blas()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS to one thread: its idle workers spin, and take the cores from the kernels."""
    with shared_change(_blas, _one_blas_thread), _sharing_cores():
        yield


def run_ranges(work: Callable[[int, int], R], count: int) -> list[R]:
    """`work(start, stop)` of consecutive ranges that cover `range(count)`, one a thread."""
    with _sharing_cores():
        threads = max(min(thread_count(), count), 1)
        first, *rest = pairwise(count * k // threads for k in range(threads + 1))
        others = [_process(os.getpid()).pool.submit(work, *span) for span in rest]
        try:
            return [work(*first), *(future.result() for future in others)]
        finally:
            wait(others)


def map_on_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, in order, with the items spread as by `run_ranges`."""
    parts = run_ranges(lambda start, stop: list(map(function, items[start:stop])), len(items))
    return list(chain.from_iterable(parts))


def serially(task: Callable[..., R], *args: object) -> R:
    """Run a task that has one core: its kernels and its own fan-outs stay on this thread."""
    with setting(_is_serial, True), serial_blas():
        return task(*args)


class _Turns:
    """Lets as many of a fan-out's threads work as its caller's share of the cores allows."""

    def __init__(self) -> None:
        self.caller = threading.get_ident()
        self.running = 0
        self.changed = threading.Condition()
        self.over = threading.Event()
        self.end = current_deadline()

    def take(self, task: Callable[[T], R], item: T) -> R:
        with self.changed:
            while self.running >= _cores_for(self.caller):
                self.changed.wait(0.1)  # the share also grows when another caller leaves
            self.running += 1
        try:
            with deadline(self.end, self.over):
                return serially(task, item)
        finally:
            with self.changed:
                self.running -= 1
                self.changed.notify_all()

    def close(self) -> None:
        """After Ctrl-C or an error, the tasks still running stop at their next step."""
        self.over.set()
        with self.changed:
            self.changed.wait_for(lambda: not self.running, _STOPPING_SECONDS)


def _unpickled(*pieces: bytes) -> object:
    import cloudpickle

    return cloudpickle.loads(b"".join(pieces))


def share(client: "Client", value: object) -> "Future":
    """Send `value` once, as a future that any number of tasks can take as an argument.

    It goes as tasks, which the scheduler can run again. Scattered data die with their worker.
    """
    import cloudpickle

    whole = cloudpickle.dumps(value)
    pieces = [
        client.submit(bytes, whole[at : at + _PIECE_BYTES], pure=False)
        for at in range(0, len(whole), _PIECE_BYTES)
    ]
    return client.submit(_unpickled, *pieces, pure=False)


def _numbered(shared: tuple[Callable[..., R], Sequence[object]], number: int, *loaded: object) -> R:
    task, items = shared
    return serially(task, items[number], *loaded)


def is_sharded(value: object) -> bool:
    """Whether this is a Dask array."""
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def cluster_in_use() -> "Client | None":
    """The Dask client that a fan-out from this thread would go to, or None."""
    if _has_one_core():
        return None
    backend = get_active_backend(prefer="threads")[0]
    is_chosen = type(backend) is type(get_active_backend()[0])  # the hint made no difference
    client: Any = getattr(backend, "client", None) if is_chosen else _from_dask("default_client")
    # One that is asynchronous cannot be waited for.
    return client if hasattr(client, "scheduler_info") and not client.asynchronous else None


def _on_cluster(
    client: "Client", task: Callable[..., R], items: Sequence[T], load: Callable[[T], object] | None
) -> Iterator[R]:
    """One Dask task an item.

    joblib's own Dask backend never reports a task that fails outside the call itself, as when its
    workers keep dying or cannot import it, and so would wait for ever.
    """
    shared = share(client, (task, items))
    most_waiting = len(items) if load is None else sum(client.nthreads().values())
    waiting: deque[Future] = deque()

    def sent(data: object) -> "Future":
        return client.compute(data) if is_sharded(data) else share(client, data)

    try:
        for number, item in enumerate(items):
            loaded = [] if load is None else [sent(load(item))]
            waiting.append(client.submit(_numbered, shared, number, *loaded, pure=False))
            if len(waiting) > most_waiting:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:  # drop what has not started
            future.release()


def _results(
    task: Callable[..., R], items: Sequence[T], load: Callable[[T], Any] | None
) -> Generator[R, None, None]:
    def arguments(item: T) -> tuple[object, ...]:
        if load is None:
            return (item,)
        data = load(item)
        return item, data.compute() if is_sharded(data) else data

    def call(item: T) -> R:
        return task(*arguments(item))

    client = cluster_in_use()
    backend, jobs = get_active_backend(prefer="threads")
    run = partial(joblib.Parallel, return_as="generator", prefer="threads")
    if _has_one_core():
        yield from (serially(call, item) for item in items)
    elif client is not None:
        yield from _on_cluster(client, task, items, load)
    elif getattr(backend, "uses_threads", False):
        with closing(_Turns()) as turns:
            yield from run(_limit())(joblib.delayed(turns.take)(call, item) for item in items)
    else:
        if type(backend) is JOBLIB_BACKENDS["multiprocessing"]:
            # It cannot send closures, and its fork can hang once JAX or a thread pool has
            # started. Loky is joblib's pool of local processes without those faults.
            run = partial(run, backend="loky")
        elif not backend.supports_return_generator:  # Ray's, for one
            run = partial(run, return_as="list")
        calls = (joblib.delayed(serially)(task, *arguments(item)) for item in items)
        yield from run(jobs or thread_count())(calls)


def fan_out(
    task: Callable[..., R],
    items: Sequence[T],
    label: str,
    load: Callable[[T], object] | None = None,
) -> list[R]:
    """`task(item)` of each item, or with `load`, `task(item, load(item))`.

    It runs on the joblib backend that the caller has set, or else on an open Dask client's
    workers, or else on threads. Within a task or a Dask worker it is a loop, which cannot wait on
    itself.

    `load` is for each task's own part of large data. It runs in this process, shortly before its
    task, so only a few parts are in memory at once. If it returns a Dask array, the task gets its
    values, which on a cluster go straight from worker to worker.
    """
    results = []
    with (
        serial_blas(),
        progress(label, len(items)) as advance,
        closing(_results(task, items, load)) as finished,
    ):
        for result in finished:
            results.append(result)
            advance()
    return results

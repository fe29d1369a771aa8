"""Independent fits on a Dask cluster. Dask is imported only once its user has done so."""

import sys
from collections.abc import Callable
from typing import Any

from joblib.parallel import ParallelBackendBase

_PIECE_BYTES = 8_000_000  # Dask warns of a submission above 10 MB


def in_worker() -> bool:
    """Whether this thread is running a task for a Dask worker."""
    get_worker = getattr(sys.modules.get("distributed"), "get_worker", None)
    try:
        return get_worker is not None and get_worker() is not None
    except ValueError:
        return False


def default_client() -> Any:
    """The Dask client that is open, if one is, and if it may be waited for."""
    find = getattr(sys.modules.get("distributed"), "default_client", None)
    try:
        client = find and find()
    except ValueError:
        return None
    return None if client is None or client.asynchronous else client


def _unpickled(*pieces: bytes) -> Any:
    import cloudpickle

    return cloudpickle.loads(b"".join(pieces))


def share(client: Any, value: Any) -> Any:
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


class ClusterBackend(ParallelBackendBase):
    """One Dask task a call.

    joblib's own Dask backend never reports a task that fails outside the call itself, as when its
    workers keep dying or cannot import it, and so waits for ever.
    """

    supports_retrieve_callback = True

    def __init__(self, client: Any) -> None:
        super().__init__(nesting_level=0)
        self.client, self.futures = client, list[Any]()

    def effective_n_jobs(self, n_jobs: int) -> int:
        return max(n_jobs, 2)  # given 1, joblib would make the calls itself

    def submit(self, func: Any, callback: Callable[[Any], None] | None = None) -> Any:
        ((function, args, kwargs),) = func.items
        future = self.client.submit(function, *args, **kwargs, pure=False)
        self.futures.append(future)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Any) -> list[Any]:
        return [out.result()]

    def terminate(self) -> None:
        """Drop what has not started, and free the results on the workers."""
        while self.futures:
            self.futures.pop().release()

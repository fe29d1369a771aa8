"""`--scheduler`: connect to a Dask cluster, or say in one message why it cannot be used."""

import logging
import re
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import TYPE_CHECKING

from headwater.core.errors import InputError, listing
from headwater.core.version import __version__

if TYPE_CHECKING:
    from distributed import Client

_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:]+\]):(?P<port>\d{1,5})")
_CONNECT_SECONDS = 3
_WORKER_SECONDS = 10  # long enough for one that was just started


def _connect(address: str) -> "Client":
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match["port"]) < 2**16:
        raise InputError(
            f"--scheduler is {address!r}; it must be the address that `dask scheduler` prints, "
            "such as tcp://HOST:8786."
        )
    try:
        import distributed
    except ImportError:
        raise InputError(
            '--scheduler needs Dask. Run pip install ".[dask]" in the checkout.'
        ) from None
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answered at {address} within {_CONNECT_SECONDS} seconds"
            f"{'' if isinstance(error, OSError) else f' ({error})'}. Check the address, start one "
            "with `dask scheduler`, or leave out --scheduler."
        ) from None


def _check_workers(client: "Client", address: str) -> None:
    """A worker with another version would give that version's answers."""
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except TimeoutError:
        raise InputError(
            f"The scheduler at {address} had no workers after {_WORKER_SECONDS} seconds. "
            f"Start some with `dask worker {address}`."
        ) from None
    versions = client.run(lambda: __import__("headwater").__version__, on_error="return")
    odd = [worker for worker, version in versions.items() if version != __version__]
    if odd:
        raise InputError(
            f"Every worker needs Headwater {__version__}. Install it at {listing(odd, 4)}."
        )


@contextmanager
def _connected(address: str) -> Iterator[None]:
    client = _connect(address)
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    try:
        _check_workers(client, address)
        yield
    except KilledWorker:
        raise InputError(
            f"The workers at {address} kept dying on one fit. Give them more memory, or leave out "
            "--scheduler."
        ) from None
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise InputError(
            f"The connection to the scheduler at {address} was lost. Restart it and run again."
        ) from None
    finally:
        client.close()


@contextmanager
def on_cluster(address: str | None) -> Iterator[None]:
    """Within the block, independent fits go to this scheduler's workers."""
    if address is None:
        yield
        return
    logging.disable()  # Dask, Tornado and asyncio each log tracebacks of a lost connection
    try:
        with _connected(address):
            yield
    finally:
        logging.disable(logging.NOTSET)

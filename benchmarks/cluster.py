"""A million components, and a long recording, on a cluster of worker processes on this machine.

    python -m benchmarks.cluster [mixture] [ica] [interrupt]

Bytes are counted at the sockets of the client and of every worker, so they include Dask's own
messages. CPU time is that of all the processes. Linux only.
"""

import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from unittest import mock

import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster, wait
from joblib import parallel_config

import headwater as hw
from benchmarks.common import chosen, timed
from headwater.core.errors import silenced

COMPONENTS, DIMENSIONS, POINTS = 1_000_000, 16, 10_000
ROWS, CHANNELS = 2_000_000, 32
WORKERS, SHARDS = 2, 4
_BYTES_RECEIVED = 128  # the offset of tcpi_bytes_received in Linux's struct tcp_info


def received():
    """For each open TCP connection of this process, the bytes that it has received."""
    counts = {}
    for link in psutil.Process().net_connections("tcp"):
        with suppress(OSError), socket.fromfd(link.fd, link.family, link.type) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED + 8)
            counts[link.laddr, link.raddr] = struct.unpack_from("Q", info, _BYTES_RECEIVED)[0]
    return counts


def usage(client):
    """The scheduler lives in the client's process, so its traffic is counted with the client's."""
    workers = client.run(lambda: (time.process_time(), received())).values()
    links = received() | {link: n for _, own in workers for link, n in own.items()}
    return time.process_time() + sum(cpu for cpu, _ in workers), links


def measured(client, function):
    cpu, links = usage(client)
    wall, result = timed(function)
    later_cpu, later = usage(client)
    moved = sum(n - links.get(link, 0) for link, n in later.items())
    return result, f"{wall:6.2f} s, {later_cpu - cpu:6.2f} s of CPU", moved / 1e6


def compare(client, name, function, local, sharded):
    known, alone, _ = measured(client, partial(function, local))
    found, together, moved = measured(client, partial(function, sharded))
    gap = np.abs(np.subtract(found, known)).max()
    print(
        f"{name:18} local {alone} | cluster {together}, {moved:7.2f} MB | differ by {gap:.0e}",
        flush=True,
    )


def held(array):
    wait(array := array.persist())
    return array


def mixtures(client, rng):
    size = {"size": (COMPONENTS, DIMENSIONS), "chunks": (COMPONENTS // SHARDS, -1)}
    mean, logvar = held(rng.normal(0, 0.8, **size)), held(rng.uniform(-1.5, -0.5, **size))
    local = hw.measure.Mixture(mean.compute(), logvar=logvar.compute())
    sharded = hw.measure.Mixture(mean, logvar=logvar)
    points = local.sample(POINTS, random_state=0)
    for q in (local, sharded):  # compile, and pack the tiles
        q.log_prob(points[:8]), q.marginal_log_prob(points[:8])
    print(f"{COMPONENTS:,} components in {DIMENSIONS} dimensions: {2 * mean.nbytes / 1e6:.0f} MB")
    cases = {
        "log_prob, 8 points": lambda q: q.log_prob(points[:8]),
        "log_prob": lambda q: q.log_prob(points),
        "KL": lambda q: hw.measure.divergence(q, random_state=0).interval,
        "total correlation": lambda q: hw.measure.total_correlation(q, random_state=0).interval,
    }
    for name, function in cases.items():
        compare(client, name, function, local, sharded)


def recordings(client, rng):
    sources = rng.laplace(size=(ROWS, CHANNELS), chunks=(ROWS // SHARDS, -1))
    mixing = np.random.default_rng(0).normal(size=(CHANNELS, CHANNELS))
    sharded = held(sources.map_blocks(np.matmul, mixing, dtype=float).astype(np.float32))
    model = hw.ICA(random_state=0)

    def unmixing(X):
        return model.fit(X).components_

    model.fit(sharded[:: ROWS // 10_000])
    print(f"{ROWS:,} rows of {CHANNELS} channels: {sharded.nbytes / 1e6:.0f} MB")
    compare(client, "ICA", unmixing, local := sharded.compute(), sharded)
    print(f"{model.n_iter_} iterations")
    with parallel_config(backend="threading"):
        audit = partial(hw.audit, model, n_splits=2)
        compare(client, "audit, 2 splits", lambda X: audit(X).stability, local, sharded)


def interrupt(*_):
    """Ctrl-C while the demo imports, fits, draws, compiles and trains."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for delay in (0.5, 2, 4, 7, 11, 16):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "headwater", "demo", "--out", folder]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            time.sleep(delay)
            began = time.perf_counter()
            process.send_signal(signal.SIGINT)
            said = len(process.communicate()[1])
            took = time.perf_counter() - began
            print(
                f"at {delay} s: exit {process.returncode} in {took:.2f} s, {said} bytes of errors"
            )


def main():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with mock.patch.dict(os.environ):  # Dask would leave OMP_NUM_THREADS=1 for the local runs
        cluster = LocalCluster(n_workers=WORKERS, scheduler_kwargs=http, **options)
    with cluster, Client(cluster) as client, silenced():
        for name in chosen(
            cases := {"mixture": mixtures, "ica": recordings, "interrupt": interrupt}
        ):
            cases[name](client, da.random.default_rng(0))


if __name__ == "__main__":
    main()

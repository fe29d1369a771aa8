"""A real cluster of two worker processes on loopback, against the same work done locally."""

import json
import os
import signal
import socket
import threading
import time
from functools import partial
from unittest import mock

import joblib
import numpy as np
import pytest

import headwater as hw
from headwater.cli import options as shared
from headwater.core import parallel
from headwater.core.errors import silenced
from headwater.core.parallel import fan_out, share
from headwater.separate._linear import fitting as _quasi_newton
from headwater.trust import _case

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 60}


@pytest.fixture(scope="module")
def cluster():
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        mock.patch.dict(os.environ),  # Dask sets OMP_NUM_THREADS here, for its workers to inherit
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, scheduler_kwargs=options, **LOOPBACK
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2, timeout=60)
        yield client


def locally():
    return joblib.parallel_config(backend="threading")


def received(client, monkeypatch):
    """A list that gains the pickled size of whatever the client fetches."""
    sizes, gather = [], client.gather

    def counting(*args, **kwargs):
        found = gather(*args, **kwargs)
        sizes.append(len(distributed.protocol.pickle.dumps(found)))
        return found

    monkeypatch.setattr(client, "gather", counting)
    return sizes


@pytest.fixture(scope="module")
def code():
    rng = np.random.default_rng(0)
    mean = rng.normal(size=(900, 3)) @ [[0.7, 0.3, 0], [0, 0.6, 0], [0, 0, 0.05]]
    weights = rng.uniform(0.5, 1, 900) * (np.arange(900) // 100 != 1)  # one shard has no weight
    return mean, rng.uniform(-2, -1, mean.shape), weights


def both_mixtures(code):
    mean, logvar, weights = code
    shards = da.from_array(mean, ((100, 100, 0, 1, 699), 2)), da.from_array(logvar, 250)
    return (
        hw.measure.Mixture(shards[0], logvar=shards[1], weights=da.from_array(weights, 400)),
        hw.measure.Mixture(mean, logvar=logvar, weights=weights),
    )


def test_sharded_log_densities_equal_local_ones(client, code, rng):
    sharded, local = both_mixtures(code)
    points, own = 2 * rng.normal(size=(300, 3)), rng.integers(900, size=300)
    own[:20], points[:20] = 200, code[0][200]  # the whole of a shard is left out
    for method in ("log_prob", "marginal_log_prob"):
        for leave_out in (None, own):
            found, known = (
                getattr(q, method)(points, leave_out=leave_out) for q in (sharded, local)
            )
            np.testing.assert_allclose(found, known, atol=1e-4)
    np.testing.assert_array_equal(*(q.sample(9, random_state=0) for q in (sharded, local)))
    np.testing.assert_allclose(sharded.var.compute(), local.var)

    cov = np.eye(3) + 0.4
    full = hw.measure.Mixture(da.from_array(code[0], 90), cov=cov)  # ten shards: two levels of sums
    known = hw.measure.Mixture(code[0], cov=cov).log_prob(points)
    np.testing.assert_allclose(full.log_prob(points), known, atol=1e-4)


def test_sharded_estimates_equal_local_ones(client, code):
    m, mixtures = hw.measure, both_mixtures(code)
    divergences = [partial(m.divergence, f=f) for f in ("kl", "chi2", "hellinger")]
    measures = [m.entropy, m.total_correlation, m.mutual_information, *divergences]
    measures += [lambda q, **options: m.kl_split(q, **options).total]
    for measure in (*measures, lambda q, **_: m.active_units(q).dimensions[1]):
        with silenced():
            found, known = (measure(q, n_samples=400, random_state=0) for q in mixtures)
        numbers = [(e.value, e.stderr, *e.interval) for e in (found, known)]
        np.testing.assert_allclose(*numbers, rtol=1e-4, atol=1e-5, err_msg=known.quantity)
        assert found.notes == known.notes
    wide = m.Mixture(da.from_array(code[0], 300), var=np.r_[[0.5] * 899, 3][:, None])
    with pytest.warns(hw.HeadwaterWarning, match="infinite"):
        assert m.divergence(wide, "chi2", n_samples=100).value == np.inf


def test_large_arrays_stay_on_the_workers(client, monkeypatch):
    X = da.random.default_rng(0).laplace(size=(400_000, 4), chunks=(100_000, 4))
    sizes = received(client, monkeypatch)
    with silenced():
        q = hw.measure.Mixture(X, std=0.5)
        hw.measure.entropy(q, n_samples=200, random_state=0)
    hw.ICA(tol=1e-2, random_state=0).fit(X).transform(X)
    assert 0 < sum(sizes) < X.nbytes / 10


def test_sharded_ica_and_its_audit_equal_local_ones(client, mixed):
    X = np.column_stack([mixed.observed, mixed.observed.sum(axis=1)]) + 1e4
    sharded = da.from_array(X, ((1000, 2, 0, 1998), 3))
    with pytest.warns(hw.HeadwaterWarning, match="rank 3"):
        found, known = (hw.ICA(random_state=0).fit(data) for data in (sharded, X))
    assert found.converged_
    sources, cleaned = found.transform(sharded), found.remove(sharded, iter([0]))
    restored = found.inverse_transform(sources)
    verdicts = hw.audit(found, sharded, n_splits=2)
    found.fit(mixed.observed)  # what is not yet computed must not change with it
    assert all(isinstance(result, da.Array) for result in (sources, cleaned, restored))
    np.testing.assert_allclose(sources.compute(), known.transform(X), atol=1e-4)
    np.testing.assert_allclose(cleaned.compute(), known.remove(X, 0), atol=1e-4, rtol=0)
    np.testing.assert_allclose(restored.compute(), X, atol=1e-6, rtol=0)
    with locally():
        local = hw.audit(known, X, n_splits=2)
    for audit in (verdicts, hw.audit(known, X, n_splits=2)):
        assert audit.verdicts == local.verdicts
        np.testing.assert_allclose(audit.stability, local.stability, atol=1e-5)
    assert "3,000 were gathered" in " ".join(verdicts.notes)


def test_a_long_memory_map_is_never_sent_whole(client, monkeypatch, tmp_path):
    np.save(tmp_path / "x.npy", hw.datasets.linear(d=8, n=3000, random_state=0).observed)
    X, sizes = np.load(tmp_path / "x.npy", mmap_mode="r"), []
    model = hw.ICA(random_state=0).fit(X)
    monkeypatch.setattr(_case, "MOST_ROWS_COMPARED", 500)

    def measured(client, value):
        sizes.append(len(distributed.protocol.pickle.dumps(value)))
        return share(client, value)

    monkeypatch.setattr(parallel, "share", measured)
    with locally():
        local = hw.audit(model, X, n_splits=2)
    assert not sizes
    np.testing.assert_allclose(hw.audit(model, X, n_splits=2).stability, local.stability, atol=1e-5)
    assert 0 < max(sizes) < X.nbytes


def test_bad_shards_are_named_and_gathering_is_announced(client, mixed):
    X = mixed.observed.copy()
    X[2007, 1] = 1e6
    with pytest.warns(hw.HeadwaterWarning, match="from row 2,000.*column 1 at row 7"):
        model = hw.ICA(tol=10.0, random_state=0).fit(da.from_array(X, ((2000, 50, 950), 3)))
    X[2007, 1] = np.nan
    sharded = da.from_array(X, 1000)
    for use in (hw.ICA().fit, partial(hw.measure.Mixture, std=1.0)):
        with pytest.raises(hw.InputError, match=r"from row 2,000.*NaN.*7, (column )?1"):
            use(sharded)
    with pytest.raises(hw.InputError, match="expecting 3"):
        model.transform(sharded[:, :2])
    with pytest.raises(hw.InputError, match="transposed"):
        model.fit(sharded.T)
    finite = sharded[~da.isnan(sharded).any(axis=1)]  # of a length that Dask does not know
    assert model.transform(finite).shape == (2999, 3)
    with pytest.warns(hw.HeadwaterWarning, match="whole Dask collection"):
        hw.measure.mcc(sharded[:2000], X[:2000])


def test_fan_out_sends_its_data_once_and_nests_on_one_thread(client):
    class Counted:
        def __reduce__(self):
            sent.append(os.getpid())
            return int, (7,)

    def task(k):
        inner = fan_out(lambda _: (os.getpid(), threading.get_ident()), range(3), "")
        alone = set(inner) == {(os.getpid(), threading.get_ident())}
        return k * data, os.getpid(), alone and parallel.thread_count() == 1

    sent, data = [], Counted()
    with joblib.parallel_config(backend="dask"):
        values, pids, alone = zip(*fan_out(task, range(12), ""), strict=True)
    assert (values, sent) == (tuple(range(0, 84, 7)), [os.getpid()])
    assert os.getpid() not in pids
    assert all(alone)
    assert fan_out(lambda _: os.getpid(), [0], "") != [os.getpid()]
    with locally():
        assert fan_out(lambda _: os.getpid(), [0], "") == [os.getpid()]

    def own_task():
        distributed.get_client()
        return set(fan_out(lambda _: os.getpid(), range(4), "")) == {os.getpid()}

    tasks = [client.submit(own_task, pure=False) for _ in range(2)]  # one on every thread there is
    assert all(task.result(timeout=60) for task in tasks)


def test_fan_out_loads_each_part_here_and_few_at_a_time(client, monkeypatch, tmp_path):
    table, fetched = np.arange(600.0).reshape(6, 100), received(client, monkeypatch)

    def load(k):
        assert len(list(tmp_path.iterdir())) >= k - 2  # one for each of the workers' threads
        return da.from_array(table, 50)[k] if k % 2 else table[k]

    def total(k, part):
        (tmp_path / str(k)).touch()
        return part.sum()

    assert fan_out(total, range(6), "", load) == list(table.sum(axis=1))
    assert not fetched
    with locally():
        assert fan_out(total, range(6), "", load) == list(table.sum(axis=1))


def test_fan_out_reports_a_task_that_cannot_even_start(client):
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(ValueError, match="no number"):
        fan_out(str, [Unreadable()] * 2, "")


def test_the_scheduler_option(cluster, run, mixed, monkeypatch):
    np.save("x.npy", mixed.observed[:500])
    command = ("discover", "x.npy", "--bootstrap", 4, "--json")
    local = json.loads(run(*command).stdout)
    before = cluster.scheduler.n_tasks
    assert json.loads(run(*command, "--scheduler", cluster.scheduler_address).stdout) == local
    assert cluster.scheduler.n_tasks >= before + 4
    monkeypatch.setattr(shared, "__version__", "0.0")
    result = run(*command, "--scheduler", cluster.scheduler_address, status=2)
    assert "Every worker needs Headwater 0.0" in result.stderr


def test_a_dead_or_wrong_scheduler_gives_one_message(run, monkeypatch, tmp_path):
    monkeypatch.setattr(shared, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:  # bound, so that nobody else has it, and not listening
        closed.bind(("127.0.0.1", 0))
        dead = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        for address, cause in ((dead, "No Dask scheduler"), ("", "must be"), ("8786", "must be")):
            result = run("separate", "x.csv", "--out", "out", "--scheduler", address, status=2)
            assert cause in result.stderr
            assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert not list(tmp_path.iterdir())


def test_a_worker_that_is_killed_changes_nothing(client, mixed, code, monkeypatch, tmp_path):
    sharded, local = both_mixtures(code)
    known, step = hw.ICA(random_state=0).fit(mixed.observed), _quasi_newton._DensityDescent.step
    first = set(client.run(os.getpid).values())

    steps = []

    def killing(search, *args):
        steps.append(search)
        if len(steps) > 2 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            held = {worker: len(keys) for worker, keys in client.has_what().items()}
            os.kill(client.run(os.getpid)[max(held, key=held.get)], signal.SIGKILL)
        return step(search, *args)

    monkeypatch.setattr(_quasi_newton._DensityDescent, "step", killing)
    found = hw.ICA(random_state=0).fit(da.from_array(mixed.observed, 750))
    np.testing.assert_allclose(found.components_, known.components_, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(sharded.log_prob(code[0]), local.log_prob(code[0]), atol=1e-4)
    client.wait_for_workers(2, timeout=60)
    assert len(first & set(client.run(os.getpid).values())) == 1

    def dying(k):
        if k == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.02)
        return k * k

    assert fan_out(dying, range(8), "") == [k * k for k in range(8)]
    assert (tmp_path / "died").exists()

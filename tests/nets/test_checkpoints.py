import numpy as np
import pytest

import headwater as hw
from headwater.core.storage import archive
from headwater.nets.training import Plan, Rows, train
from tests.nets.test_training import Wells, start

X = np.random.default_rng(0).normal(2, 1, 1000)


class Counter:
    """Noise is drawn once for the held-out rows, and then once for each run of steps."""

    def __init__(self, limit=np.inf):
        self.runs, self.limit = -1, limit

    def __call__(self, count, rng):
        self.runs += 1
        if self.runs > self.limit:
            raise KeyboardInterrupt
        return {"unused": rng.normal(size=count)}


def two_fits(counter, x=X):
    rng = np.random.default_rng(1)
    rows = Rows(lambda k: {"x": x[k]}, np.arange(900), np.arange(900, 1000), noise=counter)
    first = train(Wells(), start(1), rows, Plan(200, 0.01), rng)
    return train(Wells(), first.params, rows, Plan(400, 0.02), rng).params, rng.random()


@pytest.fixture(autouse=True)
def _saving_always(monkeypatch):
    monkeypatch.setattr(archive, "INTERVAL_SECONDS", 0)


@pytest.fixture
def interrupted(tmp_path):
    with pytest.raises(KeyboardInterrupt), hw.checkpoints(tmp_path / "saved"):
        two_fits(Counter(limit=10))
    return tmp_path / "saved"


def test_a_fit_resumes_and_gives_the_unbroken_result(interrupted):
    whole, rest = Counter(), Counter()
    expected = two_fits(whole)
    with hw.checkpoints(interrupted):
        assert two_fits(rest) == expected
    assert whole.runs - rest.runs == 9
    assert not any(interrupted.iterdir())


def test_other_data_and_damaged_files_start_afresh(interrupted):
    changed, counters = np.where(np.arange(1000) == 5, 3.0, X), [Counter() for _ in range(3)]
    expected = two_fits(counters[0], changed)
    with hw.checkpoints(interrupted):
        assert two_fits(counters[1], changed) == expected
    files = list(interrupted.iterdir())
    assert len(files) == 2
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    with hw.checkpoints(interrupted):
        two_fits(counters[2])
    assert len({counter.runs for counter in counters}) == 1


def test_a_folder_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.warns(hw.HeadwaterWarning, match="cannot resume"),
        hw.checkpoints(tmp_path / "file"),
    ):
        assert two_fits(Counter())[0]["a"] == pytest.approx(2, abs=0.3)

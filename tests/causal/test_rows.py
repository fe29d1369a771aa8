"""What discovery makes of a table's rows and columns."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

import headwater as hw
from benchmarks.causal.graphs import draw_system
from headwater.causal._discovery.study import arranged, read_study, with_lags
from tests.causal.discovering import NOISE, departures, discover, having, sample, verdicts
from tests.support import data_file

DAYS = pd.date_range("1980-01-01", periods=400)
MONTHS = pd.date_range("1980-01-01", periods=400, freq="MS")


def remembering(rng, *shape):
    return signal.lfilter([1], [1, -0.5], rng.normal(size=shape), axis=0)


@pytest.fixture(scope="module")
def sales():
    rng = np.random.default_rng(5)
    ads = remembering(rng, 401)
    return pd.DataFrame({"ads": ads[1:], "sales": 0.8 * ads[:-1] + rng.normal(size=400)})


@pytest.mark.parametrize(
    "clock",
    [
        {"when": DAYS},
        {"when": DAYS.strftime("%Y-%m-%d")},
        {"when": DAYS.strftime("%d/%m/%Y")},
        {"when": DAYS.strftime("%m/%d/%Y")},
        {"when": DAYS.strftime("%d.%m.%Y")},
        {"when": MONTHS.strftime("%b %Y")},
        {"when": MONTHS.strftime("%d/%m/%Y")},
        {"when": MONTHS.to_period("M")},
        {"when": pd.date_range("2020", periods=400, freq="min").strftime("%H:%M:%S")},
        {"Year": MONTHS.year, "Month": MONTHS.month},
        {"time (s)": np.arange(400) / 250},
        {"sales_week": np.arange(400)},
        {"u": 1.6e9 + 60 * np.arange(400)},
    ],
)
def test_a_time_column_puts_the_rows_in_order(sales, clock):
    table = sales.assign(**clock)
    for rows in (table[::-1], table.sample(frac=1, random_state=0)):
        study = read_study(rows)
        assert study.timed
        assert (study.values == sales.to_numpy()).all()
        assert (study.ticks == np.arange(400)).all()


@pytest.mark.slow
def test_the_newest_row_may_come_first(sales):
    assert verdicts(hw.causal.discover(sales.set_axis(DAYS)[::-1])) == {
        "ads -> sales (lag 1)": "supported"
    }
    numbered = sales.assign(k=np.arange(400))[::-1]
    assert verdicts(discover(numbered)) == {"ads -> sales (lag 1)": "plausible"}
    assert verdicts(discover(numbered, time="k")) == {"ads -> sales (lag 1)": "supported"}


def test_several_rows_for_each_date_are_not_one_series(sales):
    study = arranged(read_study(sales.assign(date=DAYS[:200].repeat(2))), None)
    assert study.lags == 0
    assert "Name the groups" in study.notes[0]


def test_a_measurement_that_is_called_time_stays_one(sales, rng):
    for time in (rng.exponential(size=400), rng.integers(20, size=400)):
        assert read_study(sales.assign(time=time)).names == ("ads", "sales", "time")


def test_a_row_has_no_past_across_a_gap_or_in_another_series(rng):
    data = pd.DataFrame(
        {"k": np.arange(80) * 2.5, "x": rng.normal(size=80), "run": np.arange(80) // 40}
    )
    data.loc[10, "x"] = np.nan
    for study in (read_study(data, by="run"), read_study(data, groups="run")):
        now, _, before, *_ = with_lags(study, 1).values.T / 2.5
        assert set(range(80)) - set(now) == {0, 10, 11, 40}
        assert (now - before == 1).all()
    dated = data.assign(day=np.arange(80) % 40).drop(index=[10, 60])
    now = with_lags(read_study(dated, groups="run"), 1).values[:, 0] / 2.5
    assert set(range(80)) - set(now) == {0, 1, 10, 11, 12, 40, 41, 60, 61, 62}


@pytest.mark.slow
@pytest.mark.parametrize("dated", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        lambda t, k: 3 * np.sin(2 * np.pi * t / 12 + k),
        lambda t, k: 3 * np.sin(2 * np.pi * t / 130 + k),
        lambda t, k: 3 * ((t + k) % 7 < 2),
        lambda t, k: (k - 1.5) * t / 50,
    ],
)
def test_seasons_and_trends_link_nothing_and_hide_nothing(sales, rng, shape, dated):
    series = sales.assign(rain=remembering(rng, 400), births=rng.normal(size=400))
    series += shape(np.arange(400)[:, None], np.arange(4))
    result = discover(series.set_axis(DAYS) if dated else series)
    assert list(verdicts(result)) == ["ads -> sales (lag 1)"]
    assert result.edges[0].weight == pytest.approx(0.8, abs=0.1)
    assert "trend and seasons" in departures(result)


def test_a_series_without_seasons_is_left_as_it_is(sales):
    study = arranged(read_study(sales.assign(kind=np.sin(np.arange(400) ** 2) > 0)), None)
    assert [check.name for check in study.checks] == ["time"]


@settings(max_examples=10, deadline=None)
@given(st.integers(0, 10**6))
def test_a_sorted_or_designed_table_is_no_time_series(seed):
    data = draw_system(seed).data
    grouped = data.assign(site=np.arange(1000) % 3).sort_values(["site", "x1"])
    dose = np.arange(1000) % 8 / 2
    for table in (data.sort_values("x0"), grouped, data.assign(dose=dose, x0=data.x0 + dose)):
        study = arranged(read_study(table), None)
        assert (study.lags, study.caveat, study.count) == (0, "", table.shape[1])


def pupils(rng, size):
    """x causes y, and z only shares the school with them."""
    school = np.arange(960) // size
    x, y, z = rng.laplace(size=(3, 960)) + rng.normal(0, 2, 960)[school]
    return pd.DataFrame({"school": school, "x": x, "y": y + 0.7 * x, "z": z})


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 24])
def test_groups_are_noticed_and_can_be_named(rng, size):
    table = pupils(rng, size)
    result = discover(table)
    assert "listed in groups by 'school'" in result.notes[0]
    assert result.lags == 0
    assert not having(result, "supported")
    named = hw.causal.discover(table.sample(frac=1, random_state=0), groups="school")
    (edge,) = named.edges
    assert ({edge.cause, edge.effect}, named.lags) == ({"x", "y"}, 0)


@pytest.mark.slow
def test_families_without_a_column_get_no_firm_lagged_edge(rng):
    shared = rng.normal(size=240).repeat(4)[:, None]
    result = discover(shared + rng.normal(size=(960, 2)))
    assert result.lags <= 1
    assert {edge.verdict for edge in result.edges if edge.lag} <= {"ambiguous", "dependent"}
    assert any("read backwards" in edge.reason for edge in result.edges)


def test_a_year_does_not_make_groups_of_a_series(sales):
    study = arranged(read_study(sales.assign(era=np.arange(400) // 20)), None)
    assert (study.lags, study.left_out) == (1, {"era": "a function of time"})


@pytest.mark.slow
def test_a_real_designed_experiment_is_no_series():
    table = pd.read_csv(data_file("tables/yacht.tsv"), sep="\t")
    assert arranged(read_study(table), None).lags == 0


def test_the_values_decide_each_columns_type(rng):
    def cells(*values):
        return rng.choice(np.array(values, object), 300)

    table = pd.DataFrame(
        {
            "smokes": cells("yes", "yes", "Yes", " no", "no", "no", "NO"),
            "region": cells("EU", "NA"),
            "doors": cells("2", "3", 4, "5more"),
            "sessions": rng.poisson(300, 300),
            "dose": np.where(rng.random(300) < 0.1, "NA", rng.normal(size=300).astype(str)),
            "score": cells(1, 2, 3, -999),
            "name": [f"p{k}" for k in range(300)],
            "row": np.arange(300),
        }
    )
    study = read_study(table)
    assert dict(zip(study.names, study.states, strict=True)) == {
        "smokes": ("no", "yes"),
        "region": ("EU", "NA"),
        "doors": ("2", "3", "4", "5more"),
        "sessions": (),
        "dose": (),
        "score": (1, 2, 3),
    }
    assert study.left_out == {"name": "text", "row": "index"}
    assert len(study.values) == ((table.dose != "NA") & (table.score != -999)).sum()
    assert read_study(table, variables=["row", "dose"]).names == ("dose", "row")


def test_misreadings_and_codes_for_missing_direct_nothing():
    data = sample(600, x=NOISE, y=f"x + {NOISE}")
    data.loc[:2, "x"] += 15
    data.loc[10:29, "y"] = -999
    result = discover(data)
    assert (result.rows, result.edges[0].verdict) == (577, "ambiguous")
    assert "-999 was taken as a code for missing, in 20 rows" in result.notes[0]
    assert "Left out 3 rows" in result.notes[-1]


def test_rows_that_are_missing_for_a_reason_are_pointed_out():
    data = sample(x=NOISE, y=f"x + {NOISE}")
    notes = read_study(data.assign(y=data.y.where(data.x < 1))).notes
    assert "differ from the rest in 'x'" in notes[1]

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import headwater as hw
from headwater.cli import app
from headwater.measure._generated import _as_numbers, copies, precision_and_recall


def ring(rng, modes=8, rows=500):
    angle = rng.integers(modes, size=rows) * np.pi / 4
    return rng.normal(2 * np.column_stack([np.cos(angle), np.sin(angle)]), 0.05)


def run(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)])


@pytest.mark.parametrize("seed", range(3))
def test_neighbours_accuse_only_the_guilty(seed):
    rng = np.random.default_rng(seed)
    real, fresh = ring(rng), ring(rng, rows=300)
    assert not any(
        s.flagged for s in (*precision_and_recall(real, fresh, 999, rng), copies(real, fresh))
    )
    precision, recall = precision_and_recall(real, ring(rng, 7), 999, rng)
    assert (precision.flagged, recall.flagged) == (False, True)
    assert np.median(np.arctan2(*real[list(recall.rows)].T[::-1])) == pytest.approx(-np.pi / 4, 0.1)
    strays = np.vstack([fresh, rng.uniform(-1, 1, (40, 2))])
    assert set(range(300, 340)) <= set(precision_and_recall(real, strays, 999, rng)[0].rows)
    assert copies(real, np.vstack([real[:5], fresh])).rows == (0, 1, 2, 3, 4)
    assert copies(real, rng.normal(real, 5e-4)).value > 0.8


def test_repeats_in_discrete_data_are_no_copies(rng):
    assert not copies(*rng.integers(4, size=(2, 500, 4)).astype(float)).flagged


@pytest.mark.slow
def test_the_command_names_a_dropped_mode_and_copies(rng, tmp_path):
    real, training, report = ring(rng), ring(rng, 7), tmp_path / "report.html"
    paths = [tmp_path / name for name in ("real.csv", "fake.csv", "training.npy")]
    pd.DataFrame(real, columns=["a", "b"]).to_csv(paths[0], index=False)
    pd.DataFrame(training[:, ::-1], columns=["b", "a"]).to_csv(paths[1], index=False)
    np.save(paths[2], training)
    done = run("--samples", *paths[:2], "--training", paths[2], "--report", report, "--json")
    found = json.loads(done.stdout)
    assert found["findings"][:2] == ["copies", "misses"]
    assert found["copied"]["value"] == 1
    assert found["recall"]["value"] == pytest.approx(7 / 8, abs=0.04)
    assert "drops a mode" in report.read_text()
    assert "goes with --samples" in run(*paths[:2], "--training", paths[2]).stderr


@pytest.mark.slow
def test_a_dropped_mode_shows_among_irrelevant_columns(rng):
    real, fake = (np.hstack([ring(rng, k, 1000), rng.normal(size=(1000, 33))]) for k in (8, 7))
    found = hw.measure.compare_samples(real, fake)
    assert found.findings[0] == "misses"
    assert np.median(real[list(found.recall.rows), :2], axis=0) == pytest.approx([1.4, -1.4], 0.1)


def test_fresh_rows_pass(rng):
    found = hw.measure.compare_samples(ring(rng, rows=200), ring(rng, rows=200))
    assert found.findings == ()
    assert "No difference" in str(found)


@pytest.fixture
def vocabularies(rng):
    sources, words = rng.exponential(size=(600, 3)), [f"w{k}" for k in range(600)]
    first = pd.DataFrame(sources, words, list("abc"))
    second = pd.DataFrame({"x": rng.normal(size=600), "y": -sources[:, 2]}, words)
    return first, second.iloc[rng.permutation(600)[:500]]


def test_rows_are_paired_by_label(vocabularies):
    first, second = vocabularies
    found = hw.measure.compare(first, second)
    best = found.pairs[0]
    assert (best.first, best.second, best.correlation) == (2, 1, pytest.approx(-1))
    assert best.labels[:3] == tuple(second.y.nsmallest(3).index)
    assert abs(found.pairs[1].correlation) < 0.1
    assert "500 of the first's 600" in found.notes[0]
    with pytest.raises(hw.InputError, match="0 labels in common"):
        hw.measure.compare(first, second.rename(index=str.upper))
    in_order = hw.measure.compare(first, first.rename(index=str.upper))
    assert "paired in their order" in in_order.notes[0]


@pytest.mark.slow
def test_the_command_pairs_a_table_with_an_array_and_its_vocabulary(vocabularies, tmp_path):
    first, second = (table.rename(index=lambda w: f"<b>{w}") for table in vocabularies)
    first.to_csv(tmp_path / "a.csv", index_label="word")
    np.save(tmp_path / "b.npy", second.to_numpy())
    (tmp_path / "b.json").write_text(json.dumps({w: k for k, w in enumerate(second.index)}))
    files = tmp_path / "a.csv", tmp_path / "b.npy"
    labels = "--labels", "word", "--labels", tmp_path / "b.json"
    done = run(*files, *labels, "--report", tmp_path / "r.html")
    assert f"c           1  -1.000  {second.y.idxmin()}" in done.stdout
    assert "&lt;b&gt;w" in (tmp_path / "r.html").read_text()
    assert "500 labels for 600 rows" in run(*files, "--labels", tmp_path / "b.json").stderr


def test_columns_are_paired_by_name(rng):
    real, fake = (pd.DataFrame(rng.normal([0, 9], size=(200, 2)), columns=["a", "b"]) for _ in "12")
    assert hw.measure.mmd(real, fake[["b", "a"]], random_state=0).p_value > 0.01
    assert hw.measure.compare_samples(real, fake, training=fake[["b", "a"]]).copied.value == 1
    with pytest.raises(hw.InputError, match="Only one of x and y has 'a'"):
        hw.measure.mmd(real, fake.set_axis(["b", "c"], axis=1))


@pytest.mark.parametrize("seed", range(8))
def test_rounded_rows_match_by_chance_and_exact_ones_do_not(seed):
    rng = np.random.default_rng(seed)
    real, fake = rng.normal(size=(100, 3)), rng.normal(size=(1000, 3))
    assert not copies(real.round(1), fake.round(1)).flagged
    assert not copies(real, np.tile(real[0] + 0.05, (500, 1))).flagged
    assert copies(real, np.vstack([real[:1], fake])).rows == (0,)


@pytest.mark.slow
def test_the_command_compares_classes_and_images(rng, tmp_path):
    paths = [str(tmp_path / name) for name in ("real.csv", "fake.csv", "a.npy", "b.npy")]
    for path, classes in zip(paths[:2], (5, 2), strict=True):
        table = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
        table.assign(label=rng.integers(classes, size=300)).to_csv(path, index=False)
    for path in paths[2:]:
        np.save(path, rng.normal(size=(60, 4, 4)))
    assert "misses" in CliRunner().invoke(app, ["compare", "--samples", *paths[:2]]).stdout
    assert "16 columns" in CliRunner().invoke(app, ["compare", "--samples", *paths[2:]]).stdout


def people(rng, rows=200):
    sex = rng.choice(["F", "M"], rows)
    height = rng.normal(165 + 13 * (sex == "M"), 6)
    return pd.DataFrame({"sex": sex, "height": height, "2020": rng.normal(5, 1, rows)})


@pytest.mark.slow
def test_files_are_compared_as_the_user_sees_them(rng, tmp_path):
    real, fake = people(rng), people(rng)
    real.to_csv(tmp_path / "real.csv")  # with row numbers, which the samples lack
    fake.iloc[:, ::-1].to_csv(tmp_path / "same.csv", index=False)
    fake.assign(sex="F").to_csv(tmp_path / "collapsed.csv", index=False)
    fake.rename(columns={"2020": "2021"}).to_csv(tmp_path / "renamed.csv", index=False)
    same, collapsed, renamed = (
        run("--samples", tmp_path / "real.csv", tmp_path / f"{name}.csv", "--json")
        for name in ("same", "collapsed", "renamed")
    )
    assert json.loads(same.stdout)["findings"] == []
    assert "misses" in json.loads(collapsed.stdout)["findings"]
    assert "'sex' is 'M' in" in collapsed.stdout
    assert "Only one of real and fake has '2020' and '2021'" in renamed.stderr


def test_a_category_counts_together_with_the_numbers(rng):
    real, fake = people(rng, 400), people(rng, 400)
    fake["sex"] = rng.permutation(fake["sex"])  # each column alone is right
    assert "differs" in hw.measure.compare_samples(real, fake).findings


@pytest.mark.slow
def test_a_rare_category_that_is_dropped_or_made_up_is_named(rng):
    real, fake = (pd.DataFrame({"ward": rng.choice(["A", "B", None], 700)}) for _ in "12")
    real.loc[:19, "ward"], fake.loc[:20, "ward"] = "burns", "Narnia"
    result = hw.measure.compare_samples(real, fake)
    assert result.findings == ("misses", "invents", "differs")
    assert (result.recall.rows, result.precision.rows) == (tuple(range(20)), tuple(range(21)))
    assert "'ward' is 'burns' in 2.9% of the real rows and 0.0%" in result.summary


def test_how_each_kind_of_column_is_read(rng):
    real = pd.DataFrame(
        {
            "rooms": ["1", "2.0", "3+", " 2"] * 10,
            "name": [f"person {k}" for k in range(40)],
            "born": pd.date_range("2000-01-01", periods=40),
            "smokes": "TRUE",
        }
    )
    fake = pd.DataFrame({"born": "2000-01-03", "name": real.name + "!", "rooms": [1, 2] * 20})
    fake["smokes"] = [1.0, 0.0] * 20
    (x, y), categories, notes = _as_numbers({"real": real, "fake": fake})
    np.testing.assert_array_equal(x[:2], [[0, 1, 0, 1, 0, 1, 0], [1, 0, 0, 1, 1, 1, 0]])
    np.testing.assert_array_equal(y[:2], [[0, 1, 0, 1, 2, 1, 0], [1, 0, 0, 1, 2, 0, 1]])
    assert [column.name for column in categories] == ["rooms", "name", "smokes"]
    assert "'name' has 80 rare values" in notes[0]
    typo = people(rng).astype({"height": object})
    typo.loc[7, "height"] = "17O"
    with pytest.raises(hw.InputError, match="In fake, column 'height' holds numbers.*row 7"):
        hw.measure.compare_samples(people(rng), typo)
    twice = people(rng).set_axis(["a", "a", "b"], axis=1)
    with pytest.raises(hw.InputError, match="repeated"):
        hw.measure.compare_samples(twice, twice.iloc[:, ::-1])

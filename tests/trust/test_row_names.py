"""Rows that have names are never paired with other rows, and keep their names."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import headwater as hw
from headwater.cli import app
from headwater.core.labels import labels_of
from headwater.io.labels import read_labels, row_labels
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording

ROWS = 300


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def table(rng):
    names = pd.Index([f"p{k}" for k in range(ROWS)], name="name")
    return pd.DataFrame(rng.laplace(size=(ROWS, 3)), names, list("abc"))


def saved(folder, *tables):
    paths = [folder / f"{k}.csv" for k in range(len(tables))]
    for own, path in zip(tables, paths, strict=True):
        own.to_csv(path)
    return paths


@pytest.mark.parametrize("join", ["views", "channels"])
@pytest.mark.parametrize("numbered", [False, True])
def test_files_that_lack_different_rows_are_not_paired(table, tmp_path, join, numbered):
    table = table.reset_index(drop=True).rename_axis("id") if numbered else table
    paths = saved(tmp_path, table.drop(table.index[100]), table.drop(table.index[200]))
    result = run("separate", *paths, "--as", join, "--out", tmp_path / "out")
    assert "the names differ in 100 pairs: row 100" in " ".join(result.stderr.split())


def test_rows_may_be_counted_from_0_or_1(table, tmp_path):
    first = table.reset_index(drop=True)
    paths = saved(tmp_path, first, first.set_axis(first.index + 1))
    assert len(read_recording(paths, ReadOptions(join="channels")).having("signal")) == 6


def test_views_in_python_and_pictures_are_checked_too(table, tmp_path):
    with pytest.raises(hw.InputError, match="'p2' in one and 'p10' in the other"):
        hw.MultiViewICA(mixing="linear").fit([table, table.sort_index()])
    for folder, numbers in (("left", (0, 1, 2, 4)), ("right", (0, 1, 3, 4))):
        (tmp_path / folder).mkdir()
        for k in numbers:
            Image.new("L", (8, 8), k).save(tmp_path / folder / f"{k}.png")
    folders = tmp_path / "left", tmp_path / "right"
    assert "'2.png'" in run("separate", *folders, "--as", "views", "--out", tmp_path / "o").stderr


def test_a_vocabulary_is_read_by_its_row_numbers():
    for held in ({"b": 1, "c": 2, "a": 0}, {2: "c", 0: "a", 1: "b"}):
        assert labels_of(np.eye(3), held) == ["a", "b", "c"]
    with pytest.raises(hw.InputError, match="from each label to its row"):
        labels_of(np.eye(2), {"a": 1, "b": 2})


@pytest.mark.parametrize("kind", ["numbers", "levels", "repeats"])
def test_compare_pairs_by_any_index(table, rng, tmp_path, kind):
    table.index = {
        "numbers": pd.Index(rng.choice(10**6, ROWS, replace=False), name="id"),
        "levels": pd.MultiIndex.from_arrays([table.index, ["noun"] * ROWS]),
        "repeats": pd.Index([f"p{k % 240}" for k in range(ROWS)], name="word"),
    }[kind]
    shuffled = table.iloc[rng.permutation(ROWS)]
    assert hw.measure.compare(table, shuffled).pairs[-1].correlation > 0.999
    found = json.loads(run("compare", *saved(tmp_path, table, shuffled), "--json").stdout)
    assert found["pairs"][-1]["correlation"] > 0.999


def test_default_row_numbers_do_not_reorder_a_table(table, rng):
    shuffled = table.reset_index(drop=True).iloc[rng.permutation(ROWS)]
    found = hw.measure.compare(shuffled, pd.DataFrame(shuffled.to_numpy()))
    assert found.pairs[-1].correlation > 0.999
    assert "same row numbers in different orders" in found.notes[0]


def test_apply_keeps_the_labels_that_it_is_given(table, tmp_path):
    hw.save(hw.ICA(random_state=0).fit(table), model := tmp_path / "m.hw")
    (path,) = saved(tmp_path, table.assign(sku=np.arange(ROWS) * 7 % 1009).set_index("sku"))
    run("apply", model, path, "--labels", "sku", "--out", tmp_path / "s.csv")
    assert pd.read_csv(tmp_path / "s.csv").iloc[:3, 0].tolist() == [0, 7, 14]


def test_lists_of_labels_as_people_save_them(tmp_path):
    (path := tmp_path / "labels.csv").write_text('a \n"b,c"\n \nd\n\n')
    assert read_labels(str(path), 3) == ["a", "b,c", "d"]
    path.write_text("a,1\nb,2\n")
    with pytest.raises(hw.InputError, match="several columns"):
        read_labels(str(path), 2)
    (path := tmp_path / "vocab.json").write_text(json.dumps({f"w{k}": k for k in range(19)}))
    with pytest.warns(hw.HeadwaterWarning, match="padding"):
        assert read_labels(str(path), 20)[-2:] == ["w18", "(row 19)"]


@given(st.lists(st.text(st.sampled_from('#%",;1a猫'), min_size=1), max_size=9), st.booleans())
def test_word_vectors_may_have_any_token(tmp_path_factory, odd, trailing):
    tokens = [*odd, *(f"w{k}" for k in range(20)), "total"]
    values = np.random.default_rng(0).normal(size=(len(tokens), 3)).round(5)
    rows = zip(tokens, values.astype(str), strict=True)
    text = f"{len(tokens)} 3\n" + "".join(f"{t} {' '.join(x)}{' ' * trailing}\n" for t, x in rows)
    (path := tmp_path_factory.getbasetemp() / "x.vec").write_text(text, encoding="utf-8")
    found = read_recording([path], ReadOptions(), guessing=False)
    assert row_labels(found)[1] == tokens
    np.testing.assert_array_equal(found.data[:, 1:], values)
    path.write_text(text[: text.rindex("total")], encoding="utf-8")
    with pytest.raises(hw.InputError, match="promises"):
        read_recording([path], ReadOptions())


def test_parquet_records_beside_an_embedding(table, rng, tmp_path):
    pytest.importorskip("pyarrow")
    records = {
        "text": [name.encode() for name in table.index],
        "tokens": [list(range(k % 5 + 1)) for k in range(ROWS)],
        "created": pd.to_datetime(rng.integers(1.6e9, 1.7e9, ROWS), unit="s"),
        "score": rng.normal(size=ROWS),
        "embedding": list(rng.laplace(size=(ROWS, 16))),
    }
    pd.DataFrame(records).to_parquet(path := tmp_path / "x.parquet")
    found = read_recording([path], ReadOptions())
    assert row_labels(found)[1] == list(table.index)
    assert len(found.having("signal")) == 16
    assert (
        len(read_recording([path], ReadOptions(columns="score,embedding")).having("signal")) == 17
    )
    options = "--components", 2, "--audit", "none", "--no-report", "--out", tmp_path / "out"
    assert "none in time" in run("separate", path, *options).stdout


@pytest.mark.parametrize("option", ["--groups", "--auxiliary"])
def test_the_numbers_that_label_the_rows_can_serve_another_option_too(table, tmp_path, option):
    table.assign(trial=np.arange(ROWS) % 4).to_csv(tmp_path / "x.csv", index=False)
    options = "--labels", "trial", option, "trial", "--method", "linear", "--no-report", "--json"
    result = run("separate", tmp_path / "x.csv", *options, "--out", tmp_path / "out")
    assert json.loads(result.stdout)["channels"] == list("abc")

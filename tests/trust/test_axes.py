import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import headwater as hw
from headwater.cli import app
from headwater.io.labels import read_labels
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.trust._axes import related

ROWS = 1500
ODD = ["<script>", "=1+1", "NA", "a,b", "12", "猫"]


@pytest.fixture(scope="module")
def planted():
    """Three topics and three Gaussian directions. A topic's words come first in its turn."""
    rng = np.random.default_rng(0)
    sources = np.hstack([rng.exponential(size=(ROWS, 3)) ** 2, rng.normal(size=(ROWS, 3))])
    words = np.array([f"w{k}" for k in range(ROWS)], dtype=object)
    words[sources[:, 0].argsort()[:-7:-1]] = ODD
    return sources, pd.DataFrame(sources @ rng.normal(size=(6, 6)), list(words), list("uvwxyz"))


def separate(*arguments):
    return CliRunner().invoke(app, ["separate", *map(str, arguments)], catch_exceptions=False)


def test_planted_axes_recur_and_gaussian_ones_do_not(planted):
    sources, table = planted
    found = hw.find_axes(table)
    best, rest = ([found.axes[k] for k in part] for part in np.split(np.array(found.ranking), 2))
    assert min(axis.recurrence for axis in best) > 0.98
    assert max(axis.recurrence for axis in rest) < 0.9
    assert {axis.top[0] for axis in best} == set(table.index[sources[:, :3].argmax(axis=0)])
    assert min(axis.skew for axis in found.axes) >= 0
    assert found.groups == ()
    assert {axis.verdict for axis in best} <= {"supported", "plausible"}
    assert {axis.verdict for axis in rest} == {"ambiguous"}
    assert f"{best[0].purity:.2f} (at least" in str(found)
    np.testing.assert_allclose(found.model.inverse_transform(found.model.transform(table)), table)
    with pytest.raises(hw.InputError, match="2 labels for 1,500 rows"):
        hw.find_axes(table, labels=["a", "b"])


def test_axes_that_hold_much_noise_are_not_supported(rng):
    noisy = rng.exponential(size=(4000, 2)) + 0.7 * rng.normal(size=(4000, 2))
    result = hw.find_axes(noisy @ rng.normal(size=(2, 2)))
    assert [axis.verdict for axis in result.axes] == ["plausible"] * 2


def test_repeated_rows_do_not_make_noise_recur(rng):
    once = rng.normal(size=(300, 8))
    assert max(axis.recurrence for axis in hw.find_axes(np.tile(once, (8, 1))).axes) < 0.8


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_an_axis_of_one_document_does_not_recur(shuffled, rng):
    """In each document a tenth of the rows repeat a name, whose direction is its own."""
    names = 2.5 * (rng.random((8, 800, 1)) < 0.1) * rng.normal(size=(8, 1, 10))
    x, document = (rng.normal(size=names.shape) + names).reshape(-1, 10), np.arange(6400) // 800
    if shuffled:
        order = rng.permutation(6400)
        x, document = x[order], document[order]
        assert max(axis.recurrence for axis in hw.find_axes(x).axes) > 0.9
    result = hw.find_axes(x, groups=document if shuffled else None)
    assert max(axis.recurrence for axis in result.axes) < 0.9


def test_repeated_labels_are_counted(rng):
    words = rng.integers(100, size=2000)
    x = (rng.exponential(size=(100, 2)) ** 2)[words] + 0.001 * rng.normal(size=(2000, 2))
    result = hw.find_axes(x, labels=[f"w{k}" for k in words])
    axis = result.axes[0]
    assert len(set(axis.top)) == 10
    assert axis.top_counts[0] == (words == int(axis.top[0][1:])).sum()
    assert f"{axis.top[0]} ×{axis.top_counts[0]}," in str(result)


def test_too_few_rows_for_halves_give_no_verdicts(rng):
    with pytest.warns(hw.HeadwaterWarning):
        result = hw.find_axes(rng.exponential(size=(40, 3)))
    assert (result.audit, result.axes[0].verdict) == (None, None)
    assert "no refits" in result.summary


def test_groups_are_loud_together_beyond_the_rows_size(rng):
    sources = rng.laplace(size=(8000, 30)) * np.exp(0.5 * rng.normal(size=(8000, 1)))
    assert related(sources, rng) == []
    sources[:, [3, 7, 9]] *= np.exp(rng.normal(size=(8000, 1)))
    assert related(sources, rng) == [[3, 7, 9]]


def test_labels_reach_the_sources_and_the_report(planted, tmp_path):
    table, out = planted[1], tmp_path / "out"
    table.to_csv(tmp_path / "x.csv", index_label="word")
    found = json.loads(
        separate(tmp_path / "x.csv", "--out", out, "--method", "linear", "--json").stdout
    )
    assert ODD in [axis["top"][:6] for axis in found["axes"]["axes"]]
    assert found["verdicts"][found["axes"]["ranking"][0]] in ("supported", "plausible")
    written = pd.read_csv(out / "sources.csv", index_col="word", keep_default_na=False)
    assert list(written.index) == ["'=1+1" if word == "=1+1" else word for word in table.index]
    np.testing.assert_allclose(written, hw.load(out / "model.hw").transform(table), atol=1e-9)
    assert (written.skew() > 0).all()
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert not any(word in page.lower() for word in ("<script", " trace", " spectr", " echo"))


def test_a_tensor_with_a_file_of_labels(planted, tmp_path):
    table, path, names = planted[1], tmp_path / "x.safetensors", tmp_path / "words.txt"
    safetensors.numpy.save_file({"wte": np.ascontiguousarray(table), "w": np.eye(3)}, path)
    names.write_text("\n".join(table.index) + "\n", encoding="utf-8")
    options = "--variable", "wte", "--labels", names, "--audit", "none", "--out", tmp_path / "out"
    assert "<script>, =1+1, NA" in separate(path, *options).stdout
    assert (tmp_path / "out" / "sources.csv").read_text(encoding="utf-8").startswith("label,")
    assert "Rate" in separate(path, *options, "--ordered", "--no-report", "--force").stdout
    clash = separate(path, *options, "--unordered", "--segments", 4, "--method", "linear")
    assert "--unordered does not go with --segments" in clash.stderr


def test_bfloat16_is_read_exactly(rng, tmp_path):
    import ml_dtypes

    values = rng.normal(size=(50, 3)).astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"x": values}, path := tmp_path / "x.safetensors")
    found = read_recording([path], ReadOptions()).data
    np.testing.assert_array_equal(found, values.astype(np.float32))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(hw.InputError, match="cannot be read"):
        read_recording([path], ReadOptions())


def test_parquet_with_an_index_and_vectors(planted, tmp_path):
    pytest.importorskip("pyarrow")
    table, path = planted[1], tmp_path / "x.parquet"
    frame = pd.DataFrame({"e": list(table.to_numpy())}, table.index)
    frame.to_parquet(path)
    found = read_recording([path], ReadOptions())
    assert (found.names[:2], found.roles[0]) == (("index", "e_0"), "text")
    assert list(found.text[0]) == list(table.index)
    np.testing.assert_array_equal(found.values(found.having("signal")), table)
    pd.DataFrame({"e": [[1.0, 2.0], [3.0]]}).to_parquet(path)
    with pytest.raises(hw.InputError, match="values at row . and . in most rows"):
        read_recording([path], ReadOptions())


def test_tokenizers_are_spelled_alike(tmp_path):
    model = {"vocab": {"Ġcat": 0, "s": 1, "ĠcafÃ©": 2, "ĀĊ": 4}}
    added = [{"id": 3, "content": "<end>"}]
    held = {"model": model, "decoder": {"type": "ByteLevel"}, "added_tokens": added}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(held))
    assert read_labels(str(path), 5) == ["cat", "##s", "café", "<end>", r"##\x00\n"]


@pytest.mark.slow
def test_the_tutorials_models_share_axes():
    pytest.importorskip("huggingface_hub")
    from benchmarks.embeddings import embeddings

    sources = []
    for name, mark in (("distilgpt2", "Ġ"), ("minilm", "")):
        try:
            tokens, weights = embeddings(name)
        except OSError:
            pytest.skip(f"{name} cannot be had")
        table = pd.DataFrame(weights, tokens)
        table = table[table.index.str.fullmatch(mark + "[a-z]{3,}")][:4000]
        found = hw.ICA(20, tol=1e-3, random_state=0).fit_transform(table)
        sources.append(pd.DataFrame(found, table.index.str.removeprefix(mark)))
    pairs = hw.measure.compare(*sources).pairs
    assert abs(pairs[0].correlation) > 0.5 > abs(pairs[-1].correlation)

"""Word vectors, Parquet and safetensors give their vectors, and nothing that lies beside them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwater as hw
from headwater.io.columns import row_labels
from headwater.io.images import read_stack
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording

ROWS = 40
X = np.random.default_rng(0).laplace(size=(ROWS, 32)).round(4)
WORDS = [f"größe{k}" for k in range(ROWS)]
IDS = np.random.default_rng(0).choice(10**5, ROWS, replace=False)


def read(path, **options):
    return read_recording([path], ReadOptions(**options), guessing=False)


def signals(recording):
    return recording.values(recording.having("signal"))


def vectors(path, tokens, sizes=True, end=b"\n"):
    rows = (" ".join(map(str, row)).encode() for row in X)
    lines = [token + b" " + row for token, row in zip(tokens, rows, strict=True)]
    path.write_bytes(end.join([b"40 32"] * sizes + lines) + end)
    return path


@given(
    odd=st.dictionaries(
        st.integers(0, ROWS - 1),
        st.sampled_from(
            ["%", "#", '"', ",", ". . .", "New York", "at 5", "7", "NA", "total", "\xa0"]
        ),
        max_size=5,
    ),
    sizes=st.booleans(),
    end=st.sampled_from([b"\n", b" \n", b"\r\n"]),
)
def test_a_token_can_be_anything(tmp_path_factory, odd, sizes, end):
    tokens = [odd.get(k, word) for k, word in enumerate(WORDS)]
    path = tmp_path_factory.getbasetemp() / "x.txt"
    recording = read(vectors(path, [token.encode() for token in tokens], sizes, end))
    assert row_labels(recording)[1] == tokens
    np.testing.assert_array_equal(signals(recording), X)


def test_a_cut_character_spoils_no_other_token(tmp_path):
    tokens = ["piña".encode()[:3], *(word.encode() for word in WORDS[1:])]
    assert row_labels(read(vectors(tmp_path / "x.vec", tokens)))[1] == ["pi\\xc3", *WORDS[1:]]


@pytest.mark.parametrize("sizes", [True, False])
@pytest.mark.parametrize("ids", [IDS, np.sort(IDS)])
def test_numeric_tokens_are_not_fitted(tmp_path, ids, sizes):
    path = vectors(tmp_path / "x.emb", [b"%d" % token for token in ids], sizes)
    np.testing.assert_array_equal(signals(read(path)), X)


def test_a_cut_off_line_of_vectors_is_named(tmp_path):
    path = vectors(tmp_path / "x.vec", [word.encode() for word in WORDS])
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(hw.InputError, match="x.vec.*complete"):
        read(path)


def test_only_the_chosen_tensor_is_read_even_in_bfloat16(tmp_path):
    import ml_dtypes
    import safetensors.numpy

    tensors = {"wte": X.astype(ml_dtypes.bfloat16), "ids": IDS.reshape(4, 10)}
    safetensors.numpy.save_file(tensors, path := tmp_path / "x.safetensors")
    np.testing.assert_array_equal(read(path, variable="wte").data, tensors["wte"].astype("f4"))
    with pytest.raises(hw.InputError, match=r"'wte' \(40, 32\).*--variable"):
        read(path)


@pytest.fixture
def arrow():
    pytest.importorskip("pyarrow.parquet")
    return pytest.importorskip("pyarrow")


@pytest.mark.parametrize("form", ["list", "fixed", "nested", "tensor", "struct"])
def test_an_embedding_in_any_column(arrow, tmp_path, form):
    embedding = {
        "list": lambda: list(X),
        "fixed": lambda: arrow.FixedSizeListArray.from_arrays(X.ravel(), 32),
        "nested": lambda: X[:, None].tolist(),
        "tensor": lambda: arrow.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(-1, 4, 8)),
        "struct": lambda: [{"size": 32, "values": row} for row in X],
    }[form]()
    tokens = np.resize(IDS, (ROWS, 64))
    columns = {
        "text": WORDS,
        "input_ids": list(tokens),
        "attention_mask": list(np.float32(tokens % 2)),
        "codes": list(tokens[:, :20]),
        "log_probabilities": [row[: k % 9] for k, row in enumerate(X)],
        "tags": arrow.array([[("site", 1.5)]] * ROWS, arrow.map_(arrow.string(), arrow.float64())),
        "embedding": embedding,
    }
    arrow.parquet.write_table(arrow.table(columns), path := tmp_path / "x.parquet", 7)
    np.testing.assert_array_equal(signals(read(path)), X)
    assert row_labels(read(path))[1] == WORDS
    np.testing.assert_array_equal(signals(read(path, columns="codes")), tokens[:, :20])


def test_a_quantised_embedding_is_data_and_a_missing_one_is_named(arrow, tmp_path):
    quantised, path = np.int8(10 * X), tmp_path / "x.parquet"
    pd.DataFrame({"token_ids": list(np.resize(IDS, (ROWS, 20))), "v": list(quantised)}).to_parquet(
        path
    )
    np.testing.assert_array_equal(signals(read(path)), quantised)
    pd.DataFrame({"score": X[:, 0], "v": [None, *X[1:]]}).to_parquet(path)
    with pytest.raises(hw.InputError, match="'v' has 0 values at row 0 and 32 in most"):
        read(path)


@pytest.mark.parametrize(
    ("index", "rate"),
    [
        (pd.Index(IDS), None),
        (pd.Index(IDS, name="customer"), None),
        (pd.Index(X[:, 9], name="depth"), None),
        (pd.MultiIndex.from_arrays([IDS % 7, IDS]), None),
        (pd.date_range("2024", periods=ROWS, freq="4ms"), 250),
        (pd.timedelta_range(0, periods=ROWS, freq="4ms"), 250),
    ],
)
def test_pandas_index_is_no_signal(arrow, tmp_path, index, rate):
    pd.DataFrame(X[:, :3], index, list("abc")).to_parquet(path := tmp_path / "x.parquet")
    np.testing.assert_array_equal(signals(read(path)), X[:, :3])
    assert read(path).rate == rate


def test_a_folder_of_parquet_files(arrow, tmp_path):
    table = pd.DataFrame(X[:, :3], columns=list("abc"))
    for k in range(20):
        (tmp_path / "parts").mkdir(exist_ok=True)
        table[2 * k : 2 * k + 2].to_parquet(tmp_path / "parts" / f"part.{k}.parquet")
    (tmp_path / "parts" / "_SUCCESS").touch()
    table.assign(month=np.arange(ROWS) // 4 + 3).to_parquet(
        tmp_path / "hive", partition_cols="month"
    )
    for folder in ("parts", "hive"):
        assert read_stack([tmp_path / folder], ReadOptions()) is None
        np.testing.assert_array_equal(signals(read(tmp_path / folder)), X[:, :3])
    assert read(tmp_path / "hive").text[3][-1] == "12"

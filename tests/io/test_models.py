import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headwater as hw

SAVED = Path(__file__).parents[1] / "saved" / "ica-1.hw"


def test_a_model_comes_back_whole(mixed, tmp_path):
    frame = pd.DataFrame(mixed.observed, columns=["a", "µ", "=c"])
    model = hw.ICA(np.int64(2), tol=1e-7, random_state=4).fit(frame)
    hw.save(model, str(tmp_path / "m.hw"))
    loaded = hw.load(str(tmp_path / "m.hw"))
    assert vars(loaded).keys() == vars(model).keys() - {"_info"}
    for name, value in vars(loaded).items():
        np.testing.assert_array_equal(value, getattr(model, name))


def test_format_1_keeps_opening():
    model = hw.load(SAVED)
    assert list(model.feature_names_in_) == ["left", "right"]
    np.testing.assert_allclose(model.mixing_, [[3, 1], [1, 2]], atol=0.1)
    np.testing.assert_allclose(model.transform([[13, 21]]), [[1, 0]], atol=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "newer Headwater.*Upgrade"),
        ({"estimator": "os.system"}, "newer Headwater"),
        ({"format": "other"}, "not a Headwater model"),
        ({"channel_names": ["one"]}, "damaged"),
        ({"parameters": {"colour": 1}}, "damaged"),
        ({"fitted": {}}, "damaged"),
    ],
)
def test_a_changed_document_is_refused(tmp_path, change, message):
    with zipfile.ZipFile(SAVED) as old, zipfile.ZipFile(tmp_path / "m.hw", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(
                name, json.dumps(json.loads(content) | change) if "json" in name else content
            )
    with pytest.raises(hw.InputError, match=message):
        hw.load(tmp_path / "m.hw")


@pytest.mark.slow
@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_damage_is_refused_or_harmless(tmp_path_factory, place, flip, cut):
    content = bytearray(SAVED.read_bytes())
    place %= len(content)
    content[place] ^= flip
    path = tmp_path_factory.getbasetemp() / "damaged.hw"
    path.write_bytes(content[:place] if cut else content)
    try:
        model = hw.load(path)
    except hw.InputError:
        return
    np.testing.assert_equal(vars(model), vars(hw.load(SAVED)))


def test_only_fitted_headwater_models_are_saved(tmp_path):
    for model, message in ((hw.ICA(), "not fitted"), ("m.hw", "given a str")):
        with pytest.raises(hw.InputError, match=message):
            hw.save(model, tmp_path / "m.hw")

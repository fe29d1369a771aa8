"""Files that an earlier release wrote keep giving what they gave then."""

import json
from pathlib import Path

import numpy as np
import pytest

import headwater as hw

SAVED = Path(__file__).parents[1] / "saved"
PAIR = np.array([[0.1, -0.2], [0.3, 0.4]])


def expected_of(name):
    return json.loads((SAVED / "sources-1.json").read_text(encoding="utf-8"))[name]


def chirps(rows, channels):
    return np.sin(np.arange(1, rows + 1)[:, None] ** 1.3 * np.linspace(0.02, 0.05, channels))


def there_and_back(model):
    x = chirps(2, model.n_features_in_)
    return np.hstack([model.transform(x), model.remove(x, 0)])


def in_a_room(model):
    x = chirps(24_000, 2)
    return np.hstack([model.transform(x), model.remove(x, 0)])[5000::10_000]


OUTPUTS = {
    **dict.fromkeys(
        ["ima", "post-nonlinear", "auxiliary", "temporal", "auto", "vae", "wae"],
        lambda model: model.transform(PAIR),
    ),
    "views": lambda model: model.shared_response([PAIR, PAIR]),
    **dict.fromkeys(["sobi", "adaptive", "reduced", "causal"], there_and_back),
    **dict.fromkeys(["convolutive", "masks"], in_a_room),
    "private-views": lambda model: model.shared_response([chirps(2, 8), -chirps(2, 8)]),
    "gan": lambda model: model.sample(2, random_state=0),
    "autoregressive": lambda model: model.score_samples(chirps(2, 3)),
}
SINGLE_PRECISION = {"reduced", "convolutive", "masks", "private-views", "gan", "autoregressive"}


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTPUTS)
def test_models_of_format_1_keep_giving_the_same_output(name):
    found = OUTPUTS[name](hw.load(SAVED / f"{name}-1.hw"))
    np.testing.assert_allclose(found, expected_of(name), atol=1e-4 * (name in SINGLE_PRECISION))


@pytest.mark.slow
def test_an_image_autoencoder_of_format_1_keeps_encoding_and_decoding():
    model = hw.load(SAVED / "images-1.hw")
    expected = expected_of("images")
    images = hw.datasets.sprites(300, size=8, random_state=0).observed[:2]
    codes = model.transform(images)
    np.testing.assert_allclose(codes, expected["codes"], rtol=1e-6)
    np.testing.assert_allclose(
        model.inverse_transform(codes)[0, 3, :, 1], expected["row"], rtol=1e-6
    )
    assert model.score(images) == pytest.approx(expected["score"])

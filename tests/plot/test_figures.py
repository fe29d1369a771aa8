from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import headwater as hw
from headwater.core import media
from headwater.plot.scalp import Scalp
from headwater.plot.scene import Scene


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.slow
def test_figures_show_the_data_and_keep_names_as_text(mixed):
    frame = pd.DataFrame(mixed.observed, columns=[r"$\oops{$", "b", "c"])
    model = hw.ICA(random_state=0).fit(frame)
    result = hw.audit(model, frame, n_splits=2)
    figure = hw.plot.component(model, frame, 1, rate=100, audit=result)
    figure.canvas.draw()
    trace = figure.axes[0].lines[0]
    np.testing.assert_allclose(trace.get_ydata(), model.transform(frame)[:, 1])
    assert trace.get_xdata()[-1] == pytest.approx(29.99)
    np.testing.assert_allclose(
        [bar.get_height() for bar in figure.axes[3].patches], model.mixing_[:, 1]
    )
    after = hw.plot.cleaning(model, frame, [0], channel="b").axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(after, model.remove(frame, [0])["b"])
    assert len(hw.plot.sources(model, frame).axes[0].lines) == 3
    assert hw.plot.dependence(result).axes[0].images[0].get_array().shape == (3, 3)
    dots = [line for line in hw.plot.stability(result).axes[0].lines if line.get_marker() == "o"]
    assert sorted(y for line in dots for y in line.get_ydata()) == sorted(result.stability)


def test_positions_give_a_scalp_map(raw):
    unplaced = raw.copy().rename_channels(lambda name: f"lead {name[::-1]}")
    model = hw.ICA(random_state=0).fit(unplaced)
    assert not hw.plot.component(model, unplaced, 0).axes[3].images
    model = hw.ICA(random_state=0).fit(raw)
    raw.set_montage("biosemi64")
    model.mixing_ = np.abs(model.mixing_)
    (image,) = hw.plot.component(model, raw, 0).axes[3].images
    assert image.norm(0.0) == 0.5
    assert image.colorbar is not None


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("name", "right", "front"), [("F4", 1, 1), ("P3", -1, -1), ("P4", 1, -1)])
def test_a_scalp_map_peaks_at_its_electrode(name, right, front, flat):
    mne = pytest.importorskip("mne")
    montage = mne.channels.make_standard_montage("biosemi32")
    info = mne.create_info(montage.ch_names, 100, "eeg").set_montage(montage)
    for channel in info["chs"]:
        channel["loc"][:3] = (channel["loc"][:3] + 1e-4) * [1, 1, not flat]
    scalp, weights = Scalp.of(info), -3.0 * (np.array(info["ch_names"]) == name)
    pixels = scalp.pixels(weights)
    row, column = np.unravel_index(pixels.argmin(), pixels.shape)
    peak = (np.array([column, row]) - 31.5) / 32 * scalp.radius
    assert np.sign(peak).tolist() == [right, front]
    np.testing.assert_allclose(peak, scalp.places[scalp.sites[weights.argmin()]], atol=0.07)
    assert pixels.min() == pytest.approx(-1, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [500, 7000])
def test_a_figure_that_is_drawn_over_keeps_nothing_of_the_last_component(rows, rng):
    sources = rng.standard_t(3, size=(rows, 2)) * [50, 1]
    scene = Scene(sources, rng.normal(size=(3, 2)) * [9, 1], "abc", 100.0)
    first, other, again = media.images(partial(scene.draw_components, [1, 0, 1]))
    assert first == again != other

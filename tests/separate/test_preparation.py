"""A model meets data that were prepared otherwise than those it was fitted on."""

from itertools import permutations

import numpy as np
import pytest

import headwater as hw
from tests.support import data_file

OFFSETS = np.array([900.0, -700, 400])


@pytest.fixture
def model(mixed):
    return hw.ICA(random_state=0).fit(mixed.observed + OFFSETS)


@pytest.mark.parametrize("offsets", [0 * OFFSETS, -OFFSETS, OFFSETS + 50])
def test_other_offsets_are_kept(model, mixed, offsets):
    with pytest.warns(hw.HeadwaterWarning, match="means differ"):
        found = model.remove(mixed.observed + offsets, 0)
    np.testing.assert_allclose(found - offsets, model.remove(mixed.observed + OFFSETS, 0) - OFFSETS)


def test_a_small_offset_that_was_filtered_out_does_not_return(mixed):
    model = hw.ICA(random_state=0).fit(mixed.observed + 1)
    with pytest.warns(hw.HeadwaterWarning, match="means differ"):
        np.testing.assert_allclose(model.remove(mixed.observed, 0).mean(axis=0), 0, atol=1e-9)


def test_a_stretch_is_cleaned_as_the_whole_is(model, mixed):
    x = mixed.observed + OFFSETS
    high = np.argsort(model.transform(x)[:, 0])[-300:]
    np.testing.assert_allclose(model.remove(x[high], 0), model.remove(x, 0)[high])
    model.remove(model.remove(x, 0), 1)  # a source that is gone is no lost dimension


REFERENCES = {
    "average": lambda x: x - x.mean(axis=1, keepdims=True),
    "linked pair": lambda x: x - x[:, [2, 5]].mean(axis=1, keepdims=True),
    "recorded": lambda x: x,
}


def relative_error(got, right):
    return np.linalg.norm(got - right) / np.linalg.norm(right - right.mean(axis=0))


@pytest.fixture(scope="module")
def head():
    """Twelve channels, of which the loudest source is a blink and the faintest is common to all."""
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(12, 12)) * [8, *[1] * 10, 0.05]
    mixing[:, -1] += 0.5
    return rng.laplace(size=(6000, 12)) @ mixing.T + 30 * rng.normal(size=12)


@pytest.mark.parametrize(("fitted", "applied"), list(permutations(REFERENCES, 2)))
def test_a_new_reference_is_carried_into_the_model(head, fitted, applied):
    before, after = REFERENCES[fitted](head), REFERENCES[applied](head)
    model = hw.ICA(12 if fitted == "recorded" else 11, random_state=0).fit(before)
    with pytest.warns(hw.HeadwaterWarning, match="differ from those fitted in the reference"):
        cleaned = model.remove(after, 0)
    right = REFERENCES[applied](hw.ICA(random_state=0).fit(head).remove(head, 0))
    assert relative_error(cleaned, right) < 0.15
    assert relative_error(after - model.contribution(after, [0]), right) > 0.3


def test_a_source_that_a_reference_takes_away_is_refused(head):
    model = hw.ICA(random_state=0).fit(head)
    with pytest.raises(hw.InputError, match=r"reference, which takes away much of component 11 "):
        model.transform(REFERENCES["average"](head))


def test_too_few_rows_to_carry_a_reference_are_refused(head):
    with pytest.raises(hw.InputError, match="reference.*needs 200 rows of them; there are 50"):
        hw.ICA(random_state=0).fit(head).remove(REFERENCES["average"](head)[:50], 0)


def test_a_change_that_cannot_be_known_is_refused(head):
    interpolated = np.column_stack([head[:, :11], head[:, :4].mean(axis=1)])
    model = hw.ICA(random_state=0).fit(head)
    with pytest.raises(hw.InputError, match="lack 1 of the 12 dimensions"):
        model.transform(interpolated)
    with pytest.raises(hw.InputError, match="outside the 11 dimensions"):
        hw.ICA(11, random_state=0).fit(interpolated).remove(head, 0)
    with pytest.raises(hw.InputError, match="needs 'E3', which is flat"):
        model.remove(as_raw(head - head[:, [3]]), 0)


@pytest.mark.parametrize(("components", "rows"), [(4, 6000), (12, 100)])
def test_a_dead_channel_of_a_table_is_refused(head, components, rows):
    dead = head[:rows] * (np.arange(12) != 3)
    with pytest.raises(hw.InputError, match="needs column 3, which is flat"):
        hw.ICA(components, random_state=0).fit(head).remove(dead, 0)


def test_a_channel_may_rest_while_its_only_source_is_silent(rng):
    sources = rng.laplace(size=(5000, 3))
    sources[:500, 0] = 0
    x = sources @ [[1, 1, 1], [0, 1, 2], [0, 3, 1]]
    model = hw.ICA(random_state=0).fit(x)
    np.testing.assert_allclose(model.transform(x[:500]), model.transform(x)[:500])


def as_raw(values):
    mne = pytest.importorskip("mne")
    info = mne.create_info([f"E{k}" for k in range(12)], 100.0, "eeg")
    return mne.io.RawArray(1e-6 * values.T, info, verbose="error")


def with_projector(raw):
    import mne

    vector = np.random.default_rng(1).normal(size=(1, 12))
    data = {"nrow": 1, "ncol": 12, "row_names": None, "col_names": raw.ch_names}
    projector = mne.Projection(data=data | {"data": vector / np.linalg.norm(vector)}, desc="pulse")
    return raw.add_proj(projector, verbose="error").apply_proj(verbose="error")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (with_projector, "the projector 'pulse'"),
        (lambda raw: raw.set_eeg_reference(["E3"], verbose="error"), "the reference"),
        (lambda raw: raw.set_eeg_reference(["E1", "E3", "E8"], verbose="error"), "the reference"),
    ],
)
def test_a_saved_model_knows_what_its_recording_had_been_through(head, change, named, tmp_path):
    raw = as_raw(head - head.mean(axis=0))
    hw.save(hw.ICA(random_state=0).fit(raw), tmp_path / "model.hw")
    model = hw.load(tmp_path / "model.hw")
    with pytest.warns(hw.HeadwaterWarning, match=named):
        cleaned = model.remove(change(raw.copy()), 0)
    right = change(model.remove(raw, 0))
    assert relative_error(cleaned.get_data().T, right.get_data().T) < 0.15


@pytest.mark.slow
def test_apply_after_a_reference_that_includes_unfitted_channels(run):
    mne = pytest.importorskip("mne")
    path = data_file("eeglab/eeglab_data.set")
    raw = mne.io.read_raw(path, preload=True, verbose="error").crop(0, 60)
    raw.filter(1, None, verbose="error").save("in_raw.fif")
    raw.copy().set_eeg_reference("average", verbose="error").save("average_raw.fif")
    run("separate", "in_raw.fif", "--method=linear", "--audit=none", "--no-report", "--out=out")
    model = hw.load("out/model.hw")
    names = list(model.feature_names_in_)
    blink = np.abs((model.transform(raw) ** 3).mean(axis=0)).argmax()
    result = run(
        "apply", "out/model.hw", "average_raw.fif", "--remove", blink, "--out", "x_raw.fif"
    )
    assert "the reference" in result.stderr
    stale = mne.io.read_raw("average_raw.fif").get_data(names).T
    cleaned, right, uncarried = (
        values - values.mean(axis=1, keepdims=True)
        for values in (
            mne.io.read_raw("x_raw.fif").get_data(names).T,
            model.remove(raw, blink).get_data(names).T,
            stale - model.contribution(stale, [blink]),
        )
    )
    assert relative_error(cleaned, right) < min(0.1, relative_error(uncarried, right) / 2)


@pytest.mark.parametrize(
    "store",
    [
        *(lambda x, f=f: np.char.mod(f, x).astype(float) for f in ("%.3g", "%.5g", "%g", "%.4e")),
        lambda x: np.char.mod("%.4g", x).astype(np.float32) * np.float64(1e-6),
        lambda x: x.astype(np.float16).astype(np.float32),
    ],
)
def test_an_interpolated_channel_is_known_through_significant_digits(mixed, store):
    x = 10 * mixed.observed
    with pytest.warns(hw.HeadwaterWarning, match="rank 3"):
        hw.ICA(random_state=0).fit(store(np.column_stack([x, x @ [0.3, 0.3, 0.4]])))
    assert hw.ICA(random_state=0).fit(store(x)).rank_ == 3


def test_an_artefact_that_fills_a_stretch_is_removed_from_it(rng):
    truth = rng.laplace(size=(5000, 3))
    truth[:, 0] = 0.1 * truth[:, 0] + 100 * (np.arange(5000) // 100 == 7)
    x = truth @ rng.normal(size=(3, 3))
    model = hw.ICA(random_state=0).fit(x)
    np.testing.assert_allclose(model.remove(x[700:800], 0), model.remove(x, 0)[700:800])

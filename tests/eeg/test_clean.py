import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwater as hw
from headwater.cli.clean.preparing import _own_reference
from headwater.cli.clean.table import read_removed
from tests.eeg.heads import head, left_of, mne
from tests.support import data_file

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def read(path):
    return mne.io.read_raw(path, preload=True, verbose="error")


def statuses(result):
    return {own["name"]: own["status"] for own in json.loads(result.stdout)["subjects"]}


def test_a_study_is_cleaned_resumed_and_edited(run):
    raw, sources, maps = head()
    Path("study").mkdir()
    raw.save("study/<a>_raw.fif")
    Path("study/b.edf").write_text("not EEG")
    command = "clean", "study", "--out", "out", "--json"
    assert statuses(run(*command, status=1)) == {"b": "failed", "<a>_raw": "cleaned"}
    cleaned = read("out/<a>_raw.fif")
    np.testing.assert_allclose(left_of(cleaned, sources, maps), [0] * 4 + [1] * 6, atol=0.15)
    np.testing.assert_array_equal(
        cleaned.get_data("ECG"), read("study/<a>_raw.fif").get_data("ECG")
    )
    assert (
        '<a href="%3Ca%3E_raw_report.html">&lt;a&gt;_raw</a>' in Path("out/report.html").read_text()
    )

    Path("study/b.edf").unlink()
    assert statuses(run(*command)) == {"<a>_raw": "skipped"}
    table = pd.read_csv(path := "out/<a>_raw_components.tsv", sep="\t")
    table.loc[table.label != "eye", "status"] = "good"
    table.to_csv(path, sep="\t", index=False)
    assert statuses(run(*command)) == {"<a>_raw": "applied"}
    np.testing.assert_allclose(
        left_of(read("out/<a>_raw.fif"), sources, maps), [0] + [1] * 9, atol=0.15
    )
    assert "would lose the edits" in run(*command, "--notch", 50, status=2).stderr
    assert (
        "never overwritten" in run("clean", "study/<a>_raw.fif", "--out", "study", status=2).stderr
    )


def test_bids_gives_derivatives_with_the_options_applied_and_recorded(run):
    mne_bids = pytest.importorskip("mne_bids")
    raw, sources, maps = head()
    spare = 1e-5 * maps[:, 7:] @ sources[:, 7:].T  # bad channels leave too few for these
    raw.apply_function(lambda x: x - spare, "eeg", channel_wise=False)
    raw.apply_function(lambda x: 0 * x, ["C3"]).info["bads"] = ["P4"]
    path = mne_bids.BIDSPath("01", task="rest", datatype="eeg", root="study")
    mne_bids.write_raw_bids(
        raw,
        path,
        event_id={"Stimulus/S  1": 1},
        allow_preload=True,
        format="BrainVision",
        verbose="error",
    )
    command = (
        "clean",
        "study",
        "--out",
        "study/derivatives/clean",
        "--notch",
        50,
        "--reference",
        "average",
        "--json",
    )
    (record,) = json.loads(run(*command).stdout)["subjects"]
    assert record["bad_channels"] == {"P4": "marked bad", "C3": "flat"}
    assert (record["options"]["notch"], record["options"]["reference"]) == (50, "average")
    path.update(root="study/derivatives/clean", description="clean", suffix="eeg", check=False)
    cleaned = mne_bids.read_raw_bids(path, verbose="error").load_data()
    assert sorted(cleaned.info["bads"]) == ["C3", "P4"]
    assert cleaned.annotations.onset == pytest.approx([3.005])
    assert np.abs(cleaned.get_data("eeg", exclude="bads").sum(axis=0)).max() < 1e-9
    assert np.ptp(cleaned.get_data("Fp1")) < 0.6 * np.ptp(raw.get_data("Fp1"))
    assert record["components"][record["removed"][0]]["label"] == "eye"
    described = json.loads((path.root / "dataset_description.json").read_text())
    assert described["DatasetType"] == "derivative"
    assert statuses(run(*command)) == {"sub-01_task-rest": "skipped"}


def test_gaps_in_bad_spans_stay_where_they_are(run):
    raw = head()[0].set_annotations(mne.Annotations([10], [1], ["BAD_gap"]))
    raw.apply_function(lambda x: np.where(np.arange(len(x)) // 200 == 10, np.nan, x))
    raw.save("x_raw.fif")
    run("clean", "x_raw.fif", "--out", "out", "--lowpass", 80)
    np.testing.assert_array_equal(
        np.isnan(read("out/x_raw.fif").get_data()), np.isnan(raw.get_data())
    )


def test_labels_choose_what_apply_removes(run):
    raw, sources, maps = head()
    raw.save("x_raw.fif")
    result = run(
        "separate",
        "x_raw.fif",
        "--method",
        "adaptive",
        "--audit",
        "none",
        "--no-report",
        "--out",
        "out",
        "--json",
    )
    labels = json.loads(result.stdout)["labels"]
    result = run(
        "apply",
        "out/model.hw",
        "x_raw.fif",
        "--remove",
        "eye,muscle",
        "--out",
        "y_raw.fif",
        "--json",
    )
    assert sorted(labels[k]["label"] for k in json.loads(result.stdout)["removed"]) == [
        "eye",
        "muscle",
    ]
    np.testing.assert_allclose(
        left_of(read("y_raw.fif"), sources, maps)[:5], [0, 1, 1, 0, 1], atol=0.15
    )


@given(
    st.lists(st.booleans(), min_size=1, max_size=12),
    st.sampled_from("\t,;"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.randoms(),
)
def test_the_table_is_read_however_it_was_saved(tmp_path_factory, bad, separator, encoding, random):
    path, rows = tmp_path_factory.getbasetemp() / "table.tsv", list(enumerate(bad))
    random.shuffle(rows)
    table = pd.DataFrame([(k, "Bad " if own else "good", "é, ü") for k, own in rows])
    table.to_csv(
        path, sep=separator, header=["component", "status", "why"], index=False, encoding=encoding
    )
    assert read_removed(path, len(bad)) == np.flatnonzero(bad).tolist()
    with pytest.raises(hw.InputError, match="one row for each"):
        read_removed(path, len(bad) + 1)


def test_the_sample_loses_its_blinks_and_keeps_its_alpha(run):
    path = data_file("eeglab/eeglab_data.set")
    from benchmarks.separate.scalp import cleaning_scores

    run("clean", path, "--out", "out")
    blinks, alpha = cleaning_scores(read(path), read("out/eeglab_data.set"))
    assert blinks > 0.9
    assert abs(alpha) < 0.05


def test_the_recordings_own_reference_is_told_from_a_dead_channel(rng):
    montage = mne.channels.make_standard_montage("biosemi32")
    info = mne.create_info(montage.ch_names, 100, "eeg").set_montage(montage)
    places = np.array([channel["loc"][:3] for channel in info["chs"]])
    smooth = np.exp(-np.square(places[:, None] - places).sum(axis=2) / 0.08**2)
    field = smooth / np.linalg.norm(smooth, axis=1, keepdims=True) @ rng.normal(size=(32, 2000))
    for dead, expected in (("Cz", "Cz"), ("P7", None)):
        x = field - field[info["ch_names"].index("Cz")]
        x[info["ch_names"].index(dead)] = 0
        raw = mne.io.RawArray(x, info, verbose="error").drop_channels(["Cz"] * (dead != "Cz"))
        assert _own_reference(raw, raw) == expected


def test_gaps_are_left_out_and_the_report_keeps_the_whole_study(run):
    raw = head()[0]
    raw.save("a_raw.fif")
    run("clean", "a_raw.fif", "--out", "out")
    x = raw.get_data()
    x[4], x[:, 3000:3100] = np.nan, np.nan
    mne.io.RawArray(x, raw.info, verbose="error").save("b_raw.fif")
    (found,) = json.loads(run("clean", "b_raw.fif", "--out", "out", "--json").stdout)["subjects"]
    assert found["bad_channels"] == {"C3": "missing values"}
    np.testing.assert_array_equal(np.isnan(read("out/b_raw.fif").get_data()), np.isnan(x))
    assert "a_raw_report.html" in Path("out/report.html").read_text()

"""`headwater clean`: what it reads and writes, and that it loses nothing."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwater as hw
from headwater.cli.clean import folder, study
from headwater.eeg import _cleaning
from tests.eeg.heads import NAMES, head, left_of, mne

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture
def _without_figures(monkeypatch):
    monkeypatch.setattr("headwater.core.media.image_if_small", lambda draw: None)


quickly = pytest.mark.usefixtures("_without_figures")


def read(path):
    return mne.io.read_raw(path, preload=True, verbose="error")


def statuses(result):
    return {each["name"]: each["status"] for each in json.loads(result.stdout)["subjects"]}


def save(path, seed=0):
    """A short recording of four channels, which is quick to clean."""
    Path(path).parent.mkdir(exist_ok=True)
    head(seed, 12)[0].pick(NAMES[::3]).save(path, overwrite=True, verbose="error")


def edit(path, rows, status):
    table = pd.read_csv(path, sep="\t")
    table.loc[rows(table), "status"] = status
    table.assign(mine="=1").to_csv(path, sep="\t", index=False)


def test_a_session_is_cleaned_resumed_and_edited_as_one(run, monkeypatch):
    raw, sources, maps = head()
    Path("study").mkdir()
    raw.copy().crop(0, 20, include_tmax=False).save("study/<a>_raw.fif")
    raw.copy().crop(20).save("study/b_raw.fif")
    Path("study/c.edf").write_text("not EEG")
    command = "clean", "study", "--out", "out", "--together", "--json"
    result = run(*command, status=1)
    assert statuses(result) == {"c": "failed", "<a>_raw": "cleaned", "b_raw": "cleaned"}
    assert "ICLabel was not used" in result.stderr

    def left():
        both = mne.concatenate_raws([read("out/<a>_raw.fif"), read("out/b_raw.fif")])
        return left_of(both, sources, maps)

    np.testing.assert_allclose(left(), [0] * 4 + [1] * 6, atol=0.15)
    assert Path("out/<a>_raw_model.hw").read_bytes() == Path("out/b_raw_model.hw").read_bytes()
    link = '<a href="%3Ca%3E_raw_report.html">&lt;a&gt;_raw</a>'
    assert link in Path("out/report.html").read_text()
    assert Path("out/b_raw_report.html").read_text().count("<img") >= 6

    monkeypatch.setattr("headwater.core.media.image_if_small", lambda draw: None)
    assert statuses(run(*command, status=1))["b_raw"] == "skipped"
    Path("study/c.edf").unlink()
    assert "(eye 0.9" in run(*command[:-1]).stdout
    edit("out/<a>_raw_components.tsv", lambda table: table.label != "eye", "good")
    edited = Path("out/<a>_raw_components.tsv").read_bytes()
    assert set(statuses(run(*command)).values()) == {"applied"}
    np.testing.assert_allclose(left(), [0] + [1] * 9, atol=0.15)
    assert Path("out/<a>_raw_components.tsv").read_bytes() == edited
    assert set(statuses(run(*command)).values()) == {"skipped"}
    for name, part in (("<a>_raw", "all"), ("b_raw", "blinks")):
        path = f"out/{name}_components.tsv"
        table = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)
        table.loc[table.label == "heart", ["status", "part"]] = "bad", part
        table.to_csv(path, sep="\t", index=False)
    assert "different edits of component" in run(*command, status=2).stderr
    assert "would lose the edits" in run(*command, "--notch", 50, status=2).stderr
    assert "never overwritten" in run("clean", "study/b_raw.fif", "--out", "study", status=2).stderr


@quickly
def test_results_are_known_by_content_and_keep_their_names(run):
    save("s1/rest_raw.fif")
    save("s2/rest_raw.fif", 1)
    options = "--out", "out", "--json"
    run("clean", "s1/rest_raw.fif", *options)
    first = Path("out/rest_raw.fif").read_bytes()
    assert statuses(run("clean", "s2/rest_raw.fif", *options)) == {"s2/rest_raw": "cleaned"}
    assert "s2/rest_raw_report.html" in Path("out/report.html").read_text()
    assert '"rest_raw_report.html' in Path("out/report.html").read_text()
    shutil.move("s1", "moved")
    os.utime("moved/rest_raw.fif", (0, 0))
    assert statuses(run("clean", ".", *options)) == {
        "rest_raw": "skipped",
        "s2/rest_raw": "skipped",
    }

    for damaged in (b"", first[:-1] + b"!"):
        Path("out/rest_raw.fif").write_bytes(damaged)
        assert statuses(run("clean", "moved", *options)) == {"rest_raw": "applied"}
        assert [path.read_bytes() for path in Path("out").glob("*.changed-*")] == (
            [damaged] if damaged else []
        )
    before = Path("s2/rest_raw.fif").stat()
    save("s2/rest_raw.fif", 2)
    os.utime("s2/rest_raw.fif", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert statuses(run("clean", "s2", *options)) == {"s2/rest_raw": "cleaned"}


def test_only_recordings_count(tmp_path):
    raw = head(seconds=150)[0]
    raw.save(tmp_path / "a_raw.fif", split_size="2.1MB", verbose="error")
    mne.write_events(tmp_path / "a-eve.fif", np.array([[5, 0, 1]]))
    mne.make_ad_hoc_cov(raw.info).save(tmp_path / "a-cov.fif")
    save(tmp_path / "old" / "b_raw.fif")
    (tmp_path / "old" / "b_raw_cleaning.json").write_text("{}")
    (entry,) = folder.find_entries([tmp_path], tmp_path / "out")
    assert [file.name for file in entry.files] == ["a_raw.fif", "a_raw-1.fif"]


@quickly
def test_a_worker_in_another_folder_writes_where_it_was_told(run, monkeypatch, tmp_path):
    def elsewhere(cleaner, sessions):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / "worker")
            return [cleaner(entries) for entries in sessions]

    save("a_raw.fif")
    Path("worker").mkdir()
    monkeypatch.setattr(study, "_each", elsewhere)
    run("clean", "a_raw.fif", "--out", "out")
    assert Path("out/a_raw.fif").exists()
    assert not any(Path("worker").iterdir())


@quickly
def test_a_folder_of_the_first_format_keeps_its_fit_and_its_edits(run):
    """`format_1` is as Headwater wrote it then, less the reports. Never write it again."""
    shutil.copytree(Path(__file__).with_name("format_1"), ".", dirs_exist_ok=True)
    Path("cleaned/rest_report.html").write_text("the report")
    command = "clean", "rest.edf", "--out", "cleaned", "--reference", "average", "--json"
    then = read("cleaned/rest.edf").get_data()
    assert statuses(run(*command)) == {"rest": "skipped"}
    assert "would lose the edits" in run(*command, "--seed", 1, status=2).stderr

    original = Path("rest.edf").read_bytes()
    Path("rest.edf").write_bytes(original[:9000] + bytes(200) + original[9200:])
    assert "cleaning of other data" in run(*command, status=2).stderr
    shutil.move("cleaned/rest_components.tsv", "table.tsv")
    assert "cleaning of other data" in run(*command, "--seed", 1, status=2).stderr
    shutil.move("table.tsv", "cleaned/rest_components.tsv")
    Path("rest.edf").write_bytes(original)

    Path("cleaned/rest.edf").write_bytes(Path("cleaned/rest.edf").read_bytes()[:20_000])
    assert "1 written again" in run(*command[:-1]).stdout
    assert json.loads(Path("cleaned/rest_cleaning.json").read_text())["removed"] == [0, 4, 8]
    np.testing.assert_allclose(read("cleaned/rest.edf").get_data(NAMES), then[:10], atol=1e-8)
    edit("cleaned/rest_components.tsv", lambda table: table.component == 8, "good")
    assert json.loads(run(*command).stdout)["subjects"][0]["removed"] == [0, 4]
    assert "mine" in Path("cleaned/rest_components.tsv").read_text()
    assert "kept 8" in " ".join(run(*command[:-1]).stdout.split())


@quickly
def test_a_failed_check_is_no_cleaning_until_the_user_decides(run, monkeypatch):
    head(seconds=20)[0].save("a_raw.fif")
    monkeypatch.setitem(_cleaning._MOST_LEFT, "blinks", -1)
    command = "clean", "a_raw.fif", "--out", "out", "--json"
    for _ in range(2):
        result = run(*command, status=1)
        assert statuses(result) == {"a_raw": "failed"}
        assert "failed its check: blinks left" in result.stderr
    edit("out/a_raw_components.tsv", lambda table: table.label == "eye", "good")
    assert statuses(run(*command)) == {"a_raw": "applied"}
    whole = "apply", "out/a_raw_model.hw", "a_raw.fif", "--remove", 0, "--out", "whole_raw.fif"
    assert "--remove takes whole" in " ".join(run(*whole).stderr.split())
    head(seconds=12)[0].apply_function(lambda x: 0 * x, NAMES[4:]).save("b_raw.fif")
    assert "channels are bad" in run("clean", "b_raw.fif", "--out", "other", status=1).stderr


@quickly
def test_bids_runs_share_a_model_and_their_sidecars_say_what_was_done(run):
    mne_bids = pytest.importorskip("mne_bids")
    raw, sources, maps = head()
    spare = 1e-5 * maps[:, 7:] @ sources[:, 7:].T  # bad channels leave too few for these
    raw.apply_function(lambda x: x - spare, "eeg", channel_wise=False)
    runs = raw.copy().crop(20), raw.copy().crop(0, 20)
    runs[0].apply_function(lambda x: 0 * x, ["C3"])
    runs[1].info["bads"] = ["P4"]
    for k, part in enumerate(runs):
        path = mne_bids.BIDSPath("01", task="rest", run=k + 1, datatype="eeg", root="study")
        events = {"Stimulus/S  1": 1} if k else None
        mne_bids.write_raw_bids(
            part, path, event_id=events, allow_preload=True, format="BrainVision", verbose="error"
        )
    Path("study/task-rest_eeg.json").write_text('{"CapManufacturer": "Acme", "TaskName": "far"}')
    Path("study/task-other_eeg.json").write_text('{"Instructions": "not this task"}')
    command = "clean", "study", "--out", "study/derivatives/clean", "--json"
    command += "--notch", 50, "--reference", "average", "--resample", 125
    records = json.loads(run(*command).stdout)["subjects"]
    assert [each["bad_channels"] for each in records] == [{"P4": "marked bad", "C3": "flat"}] * 2
    assert records[0]["components"] == records[1]["components"]
    path.update(root="study/derivatives/clean", description="clean", suffix="eeg", check=False)
    cleaned = mne_bids.read_raw_bids(path, verbose="error").load_data()
    assert (sorted(cleaned.info["bads"]), cleaned.info["sfreq"]) == (["C3", "P4"], 125)
    assert cleaned.annotations.onset == pytest.approx([3.005])
    assert np.abs(cleaned.get_data("eeg", exclude="bads").sum(axis=0)).max() < 1e-9
    assert np.ptp(cleaned.get_data("Fp1")) < 0.6 * np.ptp(raw.get_data("Fp1"))
    fields = json.loads(path.copy().update(extension=".json").fpath.read_text())
    names = "EEGReference", "SamplingFrequency", "CapManufacturer", "TaskName", "Instructions"
    assert [fields.get(name) for name in names] == ["average", 125, "Acme", "rest", None]
    assert "*_model.hw" in (path.root / ".bidsignore").read_text()
    described = json.loads((path.root / "dataset_description.json").read_text())
    assert described["DatasetType"] == "derivative"
    assert set(statuses(run(*command)).values()) == {"skipped"}


@quickly
def test_gaps_are_left_out_and_stay_where_they_are(run):
    raw = head(seconds=20)[0].set_annotations(mne.Annotations([10], [1], ["BAD_gap"]))
    x = raw.get_data()
    x[4], x[:, 2000:2200], x[:, 3000:3100] = np.nan, np.nan, np.nan
    mne.io.RawArray(x, raw.info, verbose="error").set_annotations(raw.annotations).save("x_raw.fif")
    result = run("clean", "x_raw.fif", "--out", "out", "--lowpass", 80, "--remove", "eye", "--json")
    assert json.loads(result.stdout)["subjects"][0]["bad_channels"] == {"C3": "missing values"}
    np.testing.assert_array_equal(np.isnan(read("out/x_raw.fif").get_data()), np.isnan(x))


@given(
    st.lists(st.booleans(), min_size=1, max_size=12),
    st.sampled_from("\t,;"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "sep=;\n", "Components of S1\n\n"]),
    st.randoms(),
)
def test_the_table_is_read_however_it_was_saved(
    tmp_path_factory, bad, sep, encoding, title, random
):
    path, rows = tmp_path_factory.getbasetemp() / "table.tsv", list(enumerate(bad))
    random.shuffle(rows)
    table = pd.DataFrame([(float(k), "Bad " if is_bad else "good", "é, ü") for k, is_bad in rows])
    text = table.to_csv(sep=sep, header=["Component", "status", "why"], index=False)
    path.write_text(f"{title}{text}{sep}{sep}\n", encoding)
    assert folder.table_edits(path, [""] * len(bad)) == {k: "all" for k, is_bad in rows if is_bad}
    with pytest.raises(hw.InputError, match="one row for each"):
        folder.table_edits(path, [""] * (len(bad) + 1))


def test_the_table_can_choose_a_part(tmp_path):
    path = tmp_path / "table.tsv"
    path.write_text("component,status,part\n0,bad,all\n1,bad,n/a\n2,good,blinks\n3,bad,Mains\n")
    assert folder.table_edits(path, ["blinks"] * 3 + [""]) == {0: "all", 2: "", 3: "mains"}
    path.write_text("component,status,part\n0,bad,half\n")
    with pytest.raises(hw.InputError, match="The parts are 'all'"):
        folder.table_edits(path, [""])

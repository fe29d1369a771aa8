import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

import headwater as hw
from tests.support import data_file, matched


@pytest.fixture
def table(run, mixed):
    frame = pd.DataFrame(mixed.observed + 50, columns=["a", "=b", "c\x1b[2J"])
    frame.insert(0, "time", np.arange(3000) / 100)
    frame["note"] = "@rest"
    frame.to_csv("x.csv", index=False)
    return frame


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.slow
def test_demo(run):
    linear, curved, room, causes = re.split(r"\n[234]\. T", run("demo").stdout)
    assert len(re.findall(r"(supported|plausible) +(0\.99\d|1\.000)  [ABCD]", causes)) == 4
    assert len(re.findall(r"(supported|plausible) +0\.9\d\d  the", room)) == 2
    assert "4 are supported" in linear
    assert len(re.findall(r"dependent +0\.\d{3}  [ABC]", curved)) == 3
    assert len(re.findall(r"(supported|plausible) +1\.000  [ABC]", curved)) == 3
    assert sorted(path.name for path in snapshot()) == sorted(
        ["model.hw", "report.html", "sources.csv"] * 2
        + ["model.hw", "report.html", "sources.0.wav", "sources.1.wav", "report.html"]
    )


@pytest.mark.slow
def test_a_table_is_separated_applied_and_cleaned(run, table, mixed):
    result = run("separate", "x.csv", "--out", "out")
    assert "100 Hz, from the time column" in result.stdout
    assert "time (time), note (text)" in result.stdout
    assert "\x1b" not in result.output
    sources = pd.read_csv("out/sources.csv")
    assert list(sources) == ["time", "source_0", "source_1", "source_2"]
    assert matched(sources.to_numpy()[:, 1:], mixed.sources).min() > 0.995

    table.iloc[:, ::-1].to_csv("reordered.csv", index=False)
    run("apply", "out/model.hw", "reordered.csv", "--out", "again.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), sources)

    run("apply", "out/model.hw", "x.csv", "--remove", "0,2", "--out", "clean.csv")
    cleaned = pd.read_csv("clean.csv")
    assert (cleaned.columns[2], cleaned["note"][0]) == ("'=b", "'@rest")
    run("apply", "out/model.hw", "clean.csv", "--out", "left.npy")
    np.testing.assert_allclose(np.load("left.npy"), sources * [1, 0, 1, 0], atol=1e-9)


@pytest.mark.slow
def test_output_is_kept_without_force_and_after_a_failure(run, table, monkeypatch):
    run("separate", "x.csv", "--out", "out")
    Path("out/mine.txt").write_text("keep")
    before = snapshot()
    assert "--force" in run("separate", "x.csv", "--out", "out", status=2).stderr
    refused = run("apply", "out/model.hw", "x.csv", "--out", "x.csv", "--force", status=2)
    assert "never overwritten" in refused.stderr

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("headwater.cli.separate.pipeline.save", full_disk)
        assert (
            "disk is full" in run("separate", "x.csv", "--out", "out", "--force", status=2).stderr
        )
    assert snapshot() == before
    np.save("x.npy", table.iloc[:, 1:4].to_numpy())
    run("separate", "x.npy", "--out", "out", "--force")
    names = sorted(path.name for path in Path("out").iterdir())
    assert names == ["mine.txt", "model.hw", "report.html", "sources.npy"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.csv"], "does not exist"),
        (["x.csv", "x.csv"], "--as runs"),
        (["x.csv", "--columns", "a"], "1 signal channel"),
        (["x.csv", "--columns", "a,note"], "'@rest' at line 2"),
        (["x.csv", "--highpass", "60"], "half the sampling rate, 50 Hz"),
        (["x.csv", "--rate", "0"], "--rate is 0"),
        (["x.csv", "--components", "9"], "at most 3"),
    ],
)
def test_bad_input_gives_one_message_and_no_output(run, table, args, message):
    result = run("separate", *args, "--out", "out", status=2)
    assert message in result.stderr
    assert (result.stdout, result.stderr.count("\n"), Path("out").exists()) == ("", 1, False)


@pytest.mark.slow
def test_highpass_fits_on_filtered_data_and_applies_to_the_original(run, mixed, rng):
    x = mixed.observed + 0.3 * np.cumsum(rng.normal(size=(3000, 3)), axis=0) * 0.3 + 100
    np.save("x.npy", x)
    drifting = run("separate", "x.npy", "--rate", 100, "--method", "linear", "--out", "a")
    assert "--highpass 1" in drifting.stderr
    result = run("separate", "x.npy", "--rate", 100, "--highpass", 1, "--out", "b", "--json")
    model = hw.load("b/model.hw")
    assert json.loads(result.stdout)["warnings"] == []
    assert matched(model.transform(mixed.observed), mixed.sources).min() > 0.99
    np.testing.assert_allclose(model.inverse_transform(np.load("b/sources.npy")), x)
    np.testing.assert_allclose(model.remove(x, 0).mean(axis=0), x.mean(axis=0))


@pytest.mark.slow
def test_mono_audio_files_are_channels(run, mixed):
    files = [f"mic{k}.flac" for k in range(3)]
    for name, channel in zip(files, mixed.observed.T, strict=True):
        soundfile.write(name, channel / 20, 8000)
    run("separate", *files, "--out", "out")
    found = np.column_stack([soundfile.read(f"out/sources.{k}.wav")[0] for k in range(3)])
    assert matched(found, mixed.sources).min() > 0.995
    run("apply", "out/model.hw", *files[::-1], "--remove", "0,1", "--out", "clean.wav")
    assert matched(soundfile.read("clean.wav")[0][:, :1], found[:, 2:]) > 0.999
    assert (
        "needs 3 channels"
        in run("apply", "out/model.hw", files[0], "--out", "y.wav", status=2).stderr
    )


@pytest.mark.slow
def test_the_foetal_ecg(run):
    result = run("separate", data_file("foetal_ecg/foetal_ecg.dat"), "--rate", 250, "--out", "out")
    assert "--rate overrides 500 Hz" in result.stdout
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert "22 regular peaks" in report
    assert "14 regular peaks" in report


@pytest.mark.slow
def test_runs_with_different_offsets(run, mixed):
    np.save("a.npy", mixed.observed[:1500])
    np.save("b.npy", mixed.observed[1500:] + np.array([30, -10, 5]))
    run("separate", "a.npy", "b.npy", "--as", "runs", "--out", "out")
    assert matched(hw.load("out/model.hw").transform(mixed.observed), mixed.sources).min() > 0.995


@pytest.mark.slow
def test_unfitted_columns_keep_their_spelling(run, table):
    table = table.assign(subject="007", marker=np.where(table.index == 3, 1.5, np.nan))
    table.to_csv("x.csv", index=False)
    hw.save(hw.ICA().fit(table.iloc[:, 1:4]), "m.hw")
    run("apply", "m.hw", "x.csv", "--remove", 0, "--out", "y.xlsx")
    cleaned = pd.read_excel("y.xlsx", dtype=object)
    assert (cleaned["subject"][0], cleaned["marker"][3]) == ("007", 1.5)


@pytest.mark.slow
def test_the_audit_and_the_report_can_be_skipped(run, table):
    def result(*options):
        command = ("separate", "x.csv", "--out", "out", "--force", "--json", *options)
        return json.loads(run(*command).stdout)

    unaudited = result("--audit", "none")
    assert unaudited["verdicts"] is None
    assert "With no audit" in Path("out/report.html").read_text(encoding="utf-8")
    quick, full = result("--no-report"), result("--no-report", "--audit", "full")
    assert quick["n_splits"] < full["n_splits"]
    assert {*quick["verdicts"], *full["verdicts"]} <= {"supported", "plausible"}
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.hw", "sources.csv"]


@pytest.mark.parametrize("given", ["trial", "trials.txt"])
def test_groups_reach_the_audit_and_are_not_fitted(run, mixed, monkeypatch, given):
    trials = np.arange(3000) % 7
    pd.DataFrame(mixed.observed).add_prefix("x").assign(trial=trials).to_csv("x.csv", index=False)
    np.savetxt("trials.txt", trials, "%d")
    seen = []

    def spy(model, *args, groups, **options):
        seen.append((model.n_features_in_, np.unique(groups, return_inverse=True)[1].tolist()))
        return hw.audit(model, *args, groups=groups, **options)

    monkeypatch.setattr("headwater.cli.separate.pipeline.audit", spy)
    columns = [] if given == "trial" else ["--columns", "0-2"]
    run("separate", "x.csv", "--groups", given, *columns, "--no-report", "--out", "out")
    assert seen == [(3, trials.tolist())]


def test_apply_labels_the_rows_as_the_fit_did(run, mixed):
    frame = pd.DataFrame(mixed.observed).add_prefix("x")
    frame.assign(code=np.arange(3000) % 7, name=frame.index.map("n{}".format)).to_csv("x.csv")
    quickly = ["--audit", "none", "--no-report", "--force", "--out", "out"]
    run("separate", "x.csv", "--labels", "code", *quickly)
    run("apply", "out/model.hw", "x.csv", "--out", "again.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), pd.read_csv("out/sources.csv"))

    np.save("x.npy", mixed.observed)
    Path("names.txt").write_text("".join(f"n{k}\n" for k in range(3000)))
    run("separate", "x.npy", "--labels", "names.txt", *quickly)
    assert "from 'names.txt'" in run("apply", "out/model.hw", "x.npy", "--out", "y.csv").stderr

"""`separate` and `apply` with nonlinear models and with views."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import headwater as hw
from tests.support import matched


def write(path, values, **others):
    frame = pd.DataFrame(values, columns=[f"<c{k}>" for k in range(values.shape[1])])
    frame.assign(**others).to_csv(path, index=False)


@pytest.mark.slow
def test_distorting_sensors(run):
    truth, x, _ = hw.datasets.post_nonlinear(2, 5000, random_state=3)
    write("x.csv", x)
    run("separate", "x.csv", "--method", "post-nonlinear", "--max-iter", 1000, "--out", "out")
    sources = pd.read_csv("out/sources.csv")
    assert matched(sources.to_numpy(), truth).min() > 0.98
    assert "Sensor curves" in Path("out/report.html").read_text(encoding="utf-8")
    run("apply", "out/model.hw", "x.csv", "--remove", 0, "--out", "clean.csv")
    run("apply", "out/model.hw", "clean.csv", "--out", "left.npy")
    np.testing.assert_allclose(np.load("left.npy"), sources * [0, 1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["column", "segments", "files"])
def test_the_ways_to_give_an_auxiliary_variable(way, run):
    _, x, u = hw.datasets.segments(2, 12, 500, random_state=0)
    write("x.csv", x, **({"state": [f"s{k}" for k in u]} if way == "column" else {}))
    for k in range(12):
        write(f"{k}.csv", x[u == k])
    given = {
        "column": ["x.csv", "--auxiliary", "state"],
        "segments": ["x.csv", "--segments", 12],
        "files": [*(f"{k}.csv" for k in range(12)), "--as", "runs"],
    }[way]
    options = ["--method", "auxiliary", "--max-iter", 100, "--out", "out", "--json"]
    result = json.loads(run("separate", *given, *options).stdout)
    assert (result["method"], result["channels"]) == ("auxiliary", ["<c0>", "<c1>"])
    labels = [f"s{k}" for k in u] if way == "column" else u
    model, frame = hw.load("out/model.hw"), pd.read_csv("x.csv").iloc[:, :2]
    assert model.score(frame, labels) > model.score(frame, labels[::-1])


@pytest.fixture
def views(run):
    sources, _, views = hw.datasets.many_views(3, 2, 3000, noise=0.3, layers=1, random_state=0)
    views[1][100:150] = np.nan
    for name, view in zip("abc", views, strict=True):
        write(f"{name}.csv", view, time=np.arange(3000) / 100)
    return sources


@pytest.mark.slow
def test_views_are_separated_and_applied(run, views):
    files = ["a.csv", "b.csv", "c.csv"]
    assert "--as views" in run("separate", *files, "--out", "out", status=2).stderr
    result = run("separate", *files, "--as", "views", "--out", "out")
    assert "missing from 50 rows" in result.stdout
    assert "Nothing more flexible" in result.stdout
    shared, own = (pd.read_csv(f"out/sources.{name}.csv") for name in ("shared", "view1"))
    assert matched(shared.to_numpy()[:, 1:], views).min() > 0.97
    assert own["source_0"].isna().sum() == 50
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "side by side" in page
    assert "<c0>" not in page

    run("apply", "out/model.hw", *files, "--as", "views", "--out", "again.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), shared)
    run("apply", "out/model.hw", "b.csv", "--view", 1, "--out", "own.csv")
    pd.testing.assert_frame_equal(pd.read_csv("own.csv"), own)
    assert "--view N" in run("apply", "out/model.hw", "a.csv", "--out", "z.csv", status=2).stderr
    run("separate", "a.csv", "--method", "linear", "--out", "out", "--force")
    assert not list(Path("out").glob("sources.view*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.csv --method auxiliary", "--segments N"),
        ("a.csv --method ima --highpass 1", "does not pass through"),
        ("a.csv --method ima --time-budget 5", "for --method auto"),
        ("a.csv --lags 2", "--method temporal"),
        ("a.csv --auxiliary tmie", "Did you mean 'time'"),
        ("a.csv --segments 2000", "at most 150"),
        ("a.csv --method nonlinear", "--as views"),
        ("a.csv --as views", "two or more files"),
        ("a.csv a.csv --as views", "identical"),
        ("a.csv b.csv --as views --method ima", "auto, linear and nonlinear"),
    ],
)
def test_options_that_do_not_fit(arguments, message, run, views):
    assert message in run("separate", *arguments.split(), "--out", "out", status=2).stderr
    assert not Path("out").exists()


@pytest.mark.slow
def test_blank_rows_keep_their_place_and_filtered_views_do_not_jump(run):
    truth, _, views = hw.datasets.many_views(2, 2, 3000, noise=0.2, layers=1, random_state=0)
    views[0][[0, 1000]], views[1][2000:2400] = np.nan, np.nan
    write("a.csv", views[0] + 100)
    write("b.csv", views[1] - 70)
    options = ["--as", "views", "--rate", 100, "--highpass", 1, "--out", "out"]
    run("separate", "a.csv", "b.csv", *options)
    assert matched(pd.read_csv("out/sources.shared.csv").to_numpy(), truth).min() > 0.97


@pytest.mark.slow
def test_a_source_does_not_show_most_in_the_noisiest_view(run, rng):
    source = rng.laplace(size=(1000, 1))
    for name, noise in {"clear": 0.2, "fair": 1.0, "noisy": 3.0}.items():
        write(f"{name}.csv", source + noise * rng.normal(size=source.shape))
    options = ["--as", "views", "--method", "linear", "--audit", "none", "--out", "out"]
    run("separate", "noisy.csv", "clear.csv", "fair.csv", *options)
    assert "It shows most in clear:" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.fixture
def subjects(run, rng):
    """Three runs of 120 scans, in which one blob follows a film; the outermost voxels are dark."""
    nibabel = pytest.importorskip("nibabel")
    film, affine = rng.laplace(size=120), np.diag([2.0, 3.0, 4.0, 1.0])
    for k in range(3):
        scans = 100 + rng.normal(size=(9, 8, 3, 120))
        scans[1 + k : 4 + k, 2:5, 1] += film
        scans[-1] = rng.random((8, 3, 120))
        nibabel.Nifti1Image(scans, affine).to_filename(f"s{k}.nii.gz")
    inside = np.zeros((9, 8, 3))
    inside[..., 1] = 1
    nibabel.Nifti1Image(inside, affine).to_filename("mask.nii")
    nibabel.Nifti1Image(inside, np.eye(4)).to_filename("elsewhere.nii")
    Path("cut.nii.gz").write_bytes(Path("s1.nii.gz").read_bytes()[:5000])
    return nibabel, film, affine


@pytest.mark.slow
def test_fmri_runs_give_maps(run, subjects):
    nibabel, film, affine = subjects
    files = ["s0.nii.gz", "s1.nii.gz", "s2.nii.gz", "--as", "views", "--components", 2, "--json"]
    assert json.loads(run("separate", *files, "--out", "out").stdout)["voxels"] == [192] * 3
    assert abs(np.corrcoef(pd.read_csv("out/sources.shared.csv")["source_0"], film)[0, 1]) > 0.95
    maps = nibabel.load("out/maps.view2.nii.gz")
    np.testing.assert_array_equal(maps.affine, affine)
    strong = np.argwhere(np.abs(maps.get_fdata()[..., 0]) > 0.6)
    assert (strong.min(axis=0).tolist(), strong.max(axis=0).tolist()) == ([3, 2, 1], [5, 4, 1])
    assert 'alt="Maps"' in Path("out/report.html").read_text(encoding="utf-8")
    options = ["--mask", "mask.nii", "--audit", "none", "--no-report", "--out", "masked"]
    assert json.loads(run("separate", *files, *options).stdout)["voxels"] == [72] * 3


@pytest.mark.slow
def test_a_saved_model_of_fmri_keeps_its_masks_and_takes_another_subject(run, subjects):
    nibabel, film, affine = subjects
    files = ["s0.nii.gz", "s1.nii.gz", "--as", "views"]
    quickly = ["--components", 2, "--audit", "none", "--no-report", "--mask", "mask.nii"]
    run("separate", *files, *quickly, "--out", "out")
    run("apply", "out/model.hw", *files, "--out", "again.csv")
    pd.testing.assert_frame_equal(*map(pd.read_csv, ("again.csv", "out/sources.shared.csv")))
    run("apply", "out/model.hw", *files, "s2.nii.gz", "--out", "more.hw")
    for out in ("new.csv", "new.nii.gz"):
        run("apply", "more.hw", "s2.nii.gz", "--view", 2, "--out", out)
    assert abs(np.corrcoef(pd.read_csv("new.csv")["source_0"], film)[0, 1]) > 0.9
    assert np.count_nonzero(nibabel.load("new.nii.gz").get_fdata()[..., 0]) == 192
    nibabel.Nifti1Image(nibabel.load("s0.nii.gz").get_fdata(), 2 * affine).to_filename("far.nii")
    for arguments, message in {
        "far.nii --view 0 --out x.csv": "its grid is another",
        "s0.nii.gz --view 0 --remove 0 --out x.npy": "no --remove",
        "s0.nii.gz s1.nii.gz --as views --out x.hw": "To add a view",
    }.items():
        said = run("apply", "out/model.hw", *arguments.split(), status=2).stderr
        assert message in " ".join(said.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("s0.nii.gz", "one file for each subject"),
        ("s0.nii.gz cut.nii.gz --as views", "cannot be read as a NIfTI"),
        ("s0.nii.gz mask.nii --as views", "four axes"),
        ("s0.nii.gz s1.nii.gz --as views --mask elsewhere.nii", "not on the grid"),
        ("s0.nii.gz s1.nii.gz --as views --method nonlinear", "mixed linearly"),
    ],
)
def test_fmri_runs_that_do_not_fit(arguments, message, run, subjects):
    said = run("separate", *arguments.split(), "--out", "out", status=2).stderr
    assert message in " ".join(said.split())

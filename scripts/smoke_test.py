"""A short pass through every command and format, which `check-lowest` runs on an installed copy."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import mne
import numpy as np
import pandas as pd
import pytest
import scipy.io
import soundfile
import typer
from PIL import Image
from safetensors.numpy import save_file
from typer.testing import CliRunner

import headwater as hw
from headwater.cli import app
from headwater.io.images import read_stack
from headwater.io.options import ReadOptions

TRUTH, X, _ = hw.datasets.linear(d=3, n=2000, random_state=0)
X = X / np.abs(X).max()
TABLE = pd.DataFrame(X, columns=["Fz", "Cz", "Pz"])
CASES = Path(__file__).parents[1] / "tests" / "causal" / "cases"


def run(*args):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in args else result.stdout


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    TABLE.to_csv(folder / "x.csv", index=False)
    run("separate", folder / "x.csv", "--out", folder / "out")
    assert (folder / "out" / "report.html").exists()
    return folder / "out" / "model.hw"


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_help(command):
    assert command in run("--help")
    assert "--json" in run(command, "--help")


@pytest.mark.parametrize(("args", "status"), [(["--help"], 0), (["separate"], 2), (["nothing"], 2)])
def test_the_program(args, status):
    done = subprocess.run([sys.executable, "-m", "headwater", *args], capture_output=True)
    assert done.returncode == status
    assert b"Usage" in done.stdout + done.stderr


def raw():
    return mne.io.RawArray(1e-6 * X.T, mne.create_info(list(TABLE), 250.0, "eeg"))


def write_hdf5(name):
    with h5py.File(name, "w") as file:
        file["x"] = X


WRITERS = {
    "x.csv": lambda name: TABLE.to_csv(name, index=False),
    "x.txt": lambda name: TABLE.to_csv(name, index=False, sep=";", decimal=",", encoding="utf-16"),
    "x.xlsx": lambda name: TABLE.to_excel(name, index=False),
    "x.npy": lambda name: np.save(name, X),
    "x.npz": lambda name: np.savez(name, x=X),
    "x.mat": lambda name: scipy.io.savemat(name, {"x": X}),
    "x.h5": write_hdf5,
    "x.wav": lambda name: soundfile.write(name, X, 8000),
    "x.flac": lambda name: soundfile.write(name, X, 8000),
    "x_raw.fif": lambda name: raw().save(name),
    "x.edf": lambda name: raw().export(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_read_and_written(model, name):
    WRITERS[name](name)
    run("apply", model, name, "--out", "sources.npy")
    assert hw.measure.mcc(np.load("sources.npy"), TRUTH) > 0.99
    run("apply", model, name, "--remove", 0, "--out", f"cleaned_{name}".replace(".h5", ".npy"))


def test_mne_objects():
    recording = raw()
    assert hw.ICA(random_state=0).fit(recording).to_mne().get_sources(recording).n_times == len(X)


def test_measure_and_compare():
    save_file({"mu": TRUTH, "logvar": np.zeros_like(TRUTH)}, "q.safetensors")
    np.save("x.npy", X)
    assert run("measure", "q.safetensors", "--report", "q.html", "--json")["kl"]["value"] > 0.3
    assert run("compare", "q.safetensors", "x.npy", "--json")["agreement"] == "a linear map"


def test_check_and_discover():
    assert (
        run("check", CASES / "averages.toml", "--report", "c.html", "--json")["verdict"] == "exact"
    )
    pd.DataFrame({"a": TRUTH[:, 1], "b": TRUTH[:, 1] + TRUTH[:, 0]}).to_csv("d.csv", index=False)
    run("discover", "d.csv", "--bootstrap", 20, "--out", "d.toml", "--report", "d.html")
    assert "* a" in Path("d.toml").read_text(encoding="utf-8").replace("*a", "* a")


def test_effect():
    pd.DataFrame({"a": TRUTH[:, 1], "b": TRUTH[:, 1] + TRUTH[:, 0]}).to_csv("d.csv", index=False)
    result = run("effect", "d.csv", "--cause", "a", "--on", "b", "--randomised", "--json")
    assert result["value"] == pytest.approx(1, abs=0.1)


def test_a_jax_fit():
    fitted = hw.PostNonlinearICA(n_init=1, max_iter=100, random_state=0).fit(X)
    assert hw.measure.mcc(fitted.transform(X), TRUTH) > 0.9


def test_pictures():
    for k, picture in enumerate(hw.datasets.sprites(3, size=8, random_state=0).observed):
        Image.fromarray((255 * picture).astype(np.uint8)).save(f"{k}.png")
    assert read_stack([Path()], ReadOptions()).images.shape == (3, 8, 8, 3)


def test_dask():
    import dask.array
    from distributed import Client

    with Client(processes=False, n_workers=1, dashboard_address=None):
        fitted = hw.ICA(random_state=0).fit(dask.array.from_array(X, chunks=(1000, 3)))
    assert hw.measure.mcc(fitted.transform(X), TRUTH) > 0.99

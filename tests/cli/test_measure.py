import contextlib
import json
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import headwater as hw
from headwater.io.latents import read_codes, read_posterior
from headwater.io.options import ReadOptions

CODE = hw.datasets.linear_encoder(d=3, random_state=0)
MEAN, LOGVAR = CODE.mean, CODE.logvar + np.array([0, 0.1, -0.2])


def table(path, *names, order=slice(None), **options):
    columns = [name.format(j) for name in names for j in (1, 2, 10)]
    pd.DataFrame(np.hstack([MEAN, LOGVAR]), columns=columns).iloc[:, order].to_csv(path, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write", "args"),
    [
        ("x.npz", lambda p: np.savez(p, z_mean=MEAN, std=np.exp(LOGVAR / 2), y=MEAN[:, 0]), []),
        ("x.npz", lambda p: np.savez(p, mu=MEAN, logStd=LOGVAR / 2), []),
        ("x.npz", lambda p: np.savez(p, mu=MEAN, cov=np.exp(LOGVAR)[:, None] * np.eye(3)), []),
        ("x.npz", lambda p: np.savez(p, mu=MEAN, sigma=np.exp(LOGVAR)), ["--spread", "var"]),
        (
            "x.npz",
            lambda p: np.savez(p, MEAN, LOGVAR),
            ["--mean", "arr_0", "--spread", "logvar=arr_1"],
        ),
        ("x.safetensors", lambda p: save_file({"mu": MEAN, "log_var": LOGVAR}, p), []),
        ("x.csv", lambda p: table(p, "mu{}", "logvar{}", sep=";", decimal=","), []),
        ("x.csv", lambda p: table(p, "z{}_mean", "z{}_logvar", order=[5, 0, 3, 2, 1, 4]), []),
    ],
)
def test_every_form_gives_the_librarys_answer(run, name, write, args):
    write(name)
    found = json.loads(run("measure", name, "--json", "--samples", 2000, *args).stdout)
    expected = hw.measure.divergence(
        hw.measure.Mixture(MEAN, logvar=LOGVAR), n_samples=2000, random_state=0
    )
    assert found["kl"]["value"] == pytest.approx(expected.value, abs=1e-5)
    parts = ("mutual_information", "total_correlation", "dimension_wise_kl")
    assert sum(found[part]["value"] for part in parts) == pytest.approx(found["elbo_kl"]["value"])


def test_bfloat16_tensors(tmp_path):
    entry = {"dtype": "BF16", "shape": [1, 1]}
    header = {"mu": entry | {"data_offsets": [0, 2]}, "var": entry | {"data_offsets": [2, 4]}}
    text, path = json.dumps(header).encode(), tmp_path / "x.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"\xc0\xbf\x00\x40")
    q = read_posterior(path).mixture
    assert (q.mean, q.var) == (-1.5, pytest.approx(2.0))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mu": MEAN, "sigma": np.exp(LOGVAR)}, "--spread KIND"),
        ({"mu": MEAN, "log_sigma": LOGVAR}, "--spread KIND"),
        ({"mu": MEAN, "std": np.exp(LOGVAR), "logvar": LOGVAR}, "'logvar' and 'std' could each"),
        ({"a": MEAN, "logvar": LOGVAR}, "--mean NAME"),
        ({"mu": MEAN, "var": LOGVAR}, "must be above 0"),
        ({"mu": MEAN, "logvar": LOGVAR[1:]}, "shape (499, 3)"),
        ({"mu": MEAN * [1, np.nan, 1], "logvar": LOGVAR}, "mean[0, 1]"),
    ],
)
def test_unclear_or_bad_posteriors_are_refused(run, arrays, message):
    np.savez("x.npz", **arrays)
    assert message in run("measure", "x.npz", status=2).stderr


@pytest.mark.slow
@settings(max_examples=80)
@given(
    st.lists(
        st.sampled_from(["mu", "mean_0", "mean_1", "logvar_0", "var1", "weight", "x", ""]),
        min_size=1,
        max_size=5,
    )
)
def test_any_header_is_read_or_refused(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    np.savetxt(
        path,
        np.exp(np.hstack([MEAN, MEAN]))[:20, : len(names)],
        delimiter=",",
        header=",".join(names),
        comments="",
    )
    with contextlib.suppress(hw.InputError):
        assert len(read_posterior(path).mixture) == 20
    with contextlib.suppress(hw.InputError):
        assert len(read_codes(path, None, ReadOptions()).values) == 20


@pytest.mark.slow
def test_a_prior_from_a_file_and_a_report(run):
    np.savez("x.npz", mean=MEAN, logvar=LOGVAR)
    np.savez("p.npz", mean=CODE.true_mean[None], cov=CODE.true_cov)
    result = run(
        "measure", "x.npz", "--prior", "p.npz", "--divergence", "beta=2", "--report", "r.html"
    )
    assert "β-divergence (β = 2)" in result.stdout
    assert "KL is not split" in result.stdout
    assert "is between 0.0" in Path("r.html").read_text(encoding="utf-8")
    assert "--force" in run("measure", "x.npz", "--report", "r.html", status=2).stderr


def test_compare_uses_active_means_and_keeps_factor_grids(run, rng):
    grid = np.array([(a, b) for a in range(20) for b in range(40)], dtype=float)
    pd.DataFrame(grid, columns=["label", "x"]).to_csv("f.csv")
    mean = np.column_stack([grid[:, ::-1], 0.01 * rng.normal(size=800)])
    np.savez("a.npz", mu=mean, logvar=np.zeros_like(mean))
    found = json.loads(run("compare", "a.npz", "f.csv", "--factors", "--json").stdout)
    assert (found["agreement"], found["second"]) == ("order and scale", ["label", "x"])
    assert "inactive dimensions were left out: 2" in " ".join(found["notes"])
    assert found["matching"] == [[0, 1], [1, 0]]
    assert found["disentanglement"] > 0.95
    np.save("b.npy", grid[1:])
    assert "b.npy has 799" in run("compare", "a.npz", "b.npy", status=2).stderr

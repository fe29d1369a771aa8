"""`headwater check` and `headwater coarsen`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import headwater as hw
from tests.causal.test_check import CASES


@pytest.fixture
def diets(run):
    body = hw.causal.SEM({"LDL": "3", "HDL": "1", "risk": "2*LDL - HDL + normal(0, 1)"})
    acts = {"plain": "do()", "butter": "do(LDL=4)", "fish": "do(HDL=2)", "all": "do(LDL=4, HDL=3)"}
    data = {k: body.do(do).sample(400, random_state=len(k)) for k, do in acts.items()}
    for name, rows in data.items():
        rows.to_csv(f"{name}.csv", index=False)
    pd.concat(data, names=["diet"]).reset_index(level=0).to_csv("stacked.csv", index=False)
    data["plain"][["risk"]].assign(other=1).to_csv("x.csv", index=False)
    return [f"{name}.csv" for name in data]


def figures():
    return Path("r.html").read_text(encoding="utf-8").count("<img")


@pytest.mark.slow
def test_the_exit_status_follows_max_error_and_the_verdict_does_not(run):
    path = CASES / "bulbs_apart.toml"
    result = json.loads(
        run("check", path, "--max-error", 0.25, "--json", "--report", "r.html").stdout
    )
    assert (result["verdict"], result["within"], result["error_range"]) == (
        "not exact",
        True,
        pytest.approx([0.25] * 2),
    )
    assert figures() == 2
    assert "beyond 0.2" in run("check", path, "--max-error", 0.2, status=1).stdout
    run("check", CASES / "observation_looks_intervened.toml", "--max-error", 0, status=3)


def test_an_error_without_bound_is_null_in_json(run):
    result = json.loads(run("check", CASES / "cholesterol_both.toml", "--json", status=1).stdout)
    assert result["worst"]["error"] is None


@pytest.mark.slow
def test_coarsen_tests_a_sum_from_files_or_a_column(run, diets):
    flags = "--tau", "total=LDL+HDL", "--target", "risk", "--json"
    result = json.loads(run("coarsen", *diets, *flags, "--report", "r.html", status=1).stdout)
    assert (result["witness"]["first"], result["witness"]["second"]) == ("butter", "fish")
    by_column = run("coarsen", "stacked.csv", "--by", "diet", *flags, status=1)
    assert result | {"written": []} == json.loads(by_column.stdout)
    assert figures() == 1
    run("coarsen", *diets[:2], *flags, status=3)
    run("coarsen", *diets, "--tau", "net=2*LDL-HDL", "--target", "risk", "--tolerance", 0.5)


@pytest.mark.slow
def test_coarsen_learns_a_sum(run, diets):
    flags = "--target", "risk", "--hold-out", "all", "--out", "m.toml", "--report", "r.html"
    result = json.loads(run("coarsen", *diets, *flags, "--json").stdout)
    assert result["tau"]["cause"] == pytest.approx({"LDL": 1, "HDL": -0.5}, abs=0.1)
    assert result["held_out"][0]["predicted"] == pytest.approx(5, abs=0.5)
    assert figures() == 1
    assert hw.causal.read_model("m.toml").variables == ("cause", "risk")
    assert "holds one [model]" in run("check", "m.toml", status=2).stderr
    assert "LDL - 0." in run("coarsen", *diets, "--group", "fat=0-1", "--group", "harm=risk").stdout


@pytest.mark.slow
def test_coarsen_writes_a_grouping_that_check_accepts(run):
    hw.causal.write(hw.causal.SEM.linear([[0, 0, 0], [0, 0, 0], [2, 2, 0]]), "m.toml")
    said = run("coarsen", "m.toml", "--out", "problem.toml", "--report", "r.html").stdout
    assert "X0 and X1" in said
    (grouping,) = json.loads(run("coarsen", "m.toml", "--json").stdout)["groupings"]
    assert grouping["check"]["verdict"] == "exact"
    run("check", "problem.toml")


def test_the_command_and_the_library_leave_out_the_same_constant(run, diets):
    data = {name: pd.read_csv(name).assign(same=1) for name in diets}
    for name, rows in data.items():
        rows.assign(dose=np.arange(400)).to_csv(name, index=False)
    result = run("coarsen", *diets, "--target", "risk", "--json")
    assert json.loads(result.stdout)["left_out"] == {"dose": "index", "same": "constant"}
    assert "'dose'" in result.stderr
    assert hw.causal.learn_macro(data, target="risk").left_out == {"same": "constant"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plain.csv fish.csv", "--target"),
        ("plain.csv --target risk", "--by"),
        ("plain.csv plain.csv --target risk", "given twice"),
        ("plain.csv x.csv --target risk --tau t=LDL", "x.csv has no column 'LDL'"),
        ("plain.csv fish.csv --target risk --tau t=LDLL", "Did you mean 'LDL'"),
        ("plain.csv fish.csv --target risk --tau LDL+HDL", "NAME=EXPRESSION"),
        ("plain.csv fish.csv --target risk --tau t=LDL --hold-out fish", "--hold-out"),
        ("plain.csv fish.csv --target risk --tolerance 1", "--tolerance"),
        ("stacked.csv --by diet --target diet", "diet"),
    ],
)
def test_bad_input_to_coarsen_exits_with_one_message(run, diets, words, message):
    result = run("coarsen", *words.split(), status=2)
    assert message in result.stderr
    assert result.stderr.count("Error:") == 1
    assert not result.stdout

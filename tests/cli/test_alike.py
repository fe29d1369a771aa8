"""What all the commands have in common."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import headwater as hw
from headwater.cli import app, demo

COMMANDS = get_command(app).commands
CASES = Path(__file__).parents[1] / "causal" / "cases"


def test_the_list_of_commands_is_not_cut_short(run):
    assert "..." not in run("--help").stdout.partition("Commands:")[2]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_every_flag_and_an_example(run, name):
    text, _, example = run(name, "--help").stdout.partition("Example: ")
    flags = {flag for param in COMMANDS[name].params for flag in param.opts if flag[0] == "-"}
    assert {"--json", "--force"} <= flags <= set(re.findall(r"--[a-z-]+", text))
    assert example.startswith(f"headwater {name} ")
    assert set(re.findall(r"--[a-z-]+", example)) <= flags


@pytest.mark.slow
def test_json_lists_what_was_written(run, mixed):
    np.save("x.npy", mixed.observed)
    np.savez("q.npz", mean=mixed.sources[:200], std=np.ones((200, 3)))
    hw.save(hw.ICA(random_state=0).fit(mixed.observed), "m.hw")

    def result(*args):
        return json.loads(run(*args, "--json").stdout)

    applied = result("apply", "m.hw", "x.npy", "--remove", 1, "--out", "y.npy")
    assert (applied["removed"], applied["written"]) == ([1], ["y.npy"])
    assert result("check", CASES / "averages.toml", "--report", "r.html")["written"] == ["r.html"]
    measured = result("measure", "q.npz", "--divergence", "js", "--samples", 500)
    assert measured["written"] == []


def test_coarsen_reads_transposed_arrays(run, rng):
    for name, shift in (("a", 0), ("b", 1), ("c", 2)):
        cause = rng.normal(shift, 1, 300)
        table = np.column_stack([cause, 2 * cause + rng.normal(size=300)])
        np.save(f"{name}.npy", table)
        Path("flipped").mkdir(exist_ok=True)
        np.save(f"flipped/{name}.npy", table.T)
    files = ["a.npy", "b.npy", "c.npy"]
    plain = run("coarsen", *files, "--target", "X1").stdout
    flipped = run(
        "coarsen", *(f"flipped/{f}" for f in files), "--target", "X1", "--transpose"
    ).stdout
    assert plain.partition("\n\n")[2] == flipped.partition("\n\n")[2]


@pytest.mark.slow
def test_the_demo_as_json(run, monkeypatch):
    first = next(demo.examples(0))
    monkeypatch.setattr(demo, "examples", lambda seed: [first])
    result = json.loads(run("demo", "--json", "--out", "d").stdout)
    scores = result["linear"]["truth"]["linear ICA"]
    assert {row["source"] for row in scores if row["verdict"] == "supported"} == {
        *first.source_names[:4]
    }
    assert result["written"] == [*result["linear"]["written"], str(Path("d/causes/report.html"))]
    assert sorted(result["written"]) == sorted(map(str, Path("d").rglob("*.*")))

import json
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headwater as hw
from headwater.cli.tables import parse_edges, parse_tiers
from headwater.core.errors import silenced

HOSTILE = "<script>$x^$\x1b[2J</script>"


@pytest.fixture
def table(run):
    model = hw.causal.SEM(
        {"a": "uniform(0, 4)", "b": "2*a + laplace(0, 1)", "c": "uniform(0, 3) - b"}
    )
    data = model.sample(1000, random_state=0)
    data.to_csv("x.csv", index=False)
    return data


@pytest.mark.slow
def test_discover_prints_json_and_writes_a_model(run, table):
    table.assign(time=np.arange(1000) / 10, same=1).to_csv("x.csv", index=False)
    result = run("discover", "x.csv", "--json", "--bootstrap", 5, "--out", "model.toml")
    found = json.loads(result.stdout)
    edges = [(e["cause"], e["effect"], e["confidence"]) for e in found["edges"]]
    assert edges == [("a", "b", 1), ("b", "c", 1)]
    assert found["left_out"] == {"time": "time", "same": "constant"}
    assert "'same'" in result.stderr
    forced = hw.causal.read_model("model.toml").do(a=1).sample(2000, random_state=0)
    assert forced.c.mean() == pytest.approx(-0.5, abs=0.2)
    assert "--force" in run("discover", "x.csv", "--out", "model.toml", status=2).stderr


@pytest.mark.slow
def test_discover_obeys_knowledge_and_finds_cycles(run, table):
    flags = "--require", "c:a", "--forbid", "*:b", "--bootstrap", 0, "--json"
    effects = np.array(json.loads(run("discover", "x.csv", *flags).stdout)["adjacency"])
    assert effects[0, 2] != 0
    assert not effects[1].any()
    loop = hw.causal.SEM.linear([[0, 0.5], [-0.8, 0]], "uniform(-1, 1)")
    np.save("loop.npy", loop.sample(1000, random_state=0))
    said = run("discover", "loop.npy", "--method", "cyclic", "--out", "loop.toml").stdout
    assert said.index("- Stable, with") < said.index("- Unstable, with")
    assert len(hw.causal.read_model("loop.toml").graph().edges) == 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "lingam", "equal-variance"])
def test_the_command_gives_what_python_gives(run, method):
    pair = hw.causal.SEM({"x": "uniform(0, 3)", "y": "x**2 + uniform(0, 2)"})
    pair.sample(800, random_state=0).round(4).to_csv("x.csv", index=False)
    said = json.loads(run("discover", "x.csv", "--method", method, "--json").stdout)
    with silenced():
        result = hw.causal.discover(pd.read_csv("x.csv"), method=method)
    assert said == result.to_dict() | {"warnings": list(result.notes), "written": []}
    assert said["direction"]["verdict"] == "x causes y"
    assert (said["edges"][0]["verdict"] == "supported") == (method == "auto")


@pytest.mark.slow
def test_dates_groups_and_tiers_reach_the_search(run, rng):
    ads = rng.normal(size=(2, 301))
    days = pd.date_range("2020", periods=300).strftime("%d/%m/%Y").tolist()
    sales = ads[:, :-1] + rng.normal(size=(2, 300)) + np.array([[0], [9]])
    columns = {"day": days * 2, "shop": np.repeat(["north", "south"], 300), "junk": rng.random(600)}
    table = pd.DataFrame(columns | {"ads": ads[:, 1:].ravel(), "sales": sales.ravel()})
    table[::-1].to_csv("x.csv", index=False)
    flags = "--groups", "shop", "--columns", "ads,sales", "--tiers", "ads;sales"
    assert "ads -> sales (lag 1)" in run("discover", "x.csv", *flags).stdout


@pytest.mark.slow
def test_a_table_of_words_has_a_graph_and_an_effect(run, rng):
    smokes = rng.random(600) < 0.4
    cough = np.where(rng.random(600) < 0.2 + 0.5 * smokes, "yes", "no")
    region = rng.choice(["NA", "EU", "5more"], 600)
    table = pd.DataFrame(
        {"region": region, "smokes": np.where(smokes, "Yes", "No"), "cough": cough}
    )
    table.to_csv("x.csv", index=False)
    found = json.loads(run("discover", "x.csv", "--json").stdout)
    assert (found["rows"], len(found["edges"])) == (600, 1)
    ask = "effect", "x.csv", "--cause", "smokes", "--on", "cough"
    found = json.loads(run(*ask, "--tiers", "region", "--tiers", "smokes;cough", "--json").stdout)
    assert (found["adjusted_for"], found["value"]) == (["region"], pytest.approx(0.5, abs=0.1))
    said = run(*ask, "--randomised", "--contrast", "yes", "no", "--report", "r.html").stdout
    assert said.startswith(
        "Changing smokes from Yes to No changes the probability that cough is yes by -0."
    )
    assert "supported" in Path("r.html").read_text(encoding="utf-8")
    assert "Measuring genes" in run(*ask, "--edge", "genes:smokes", "--edge", "genes->cough").stdout


@given(st.lists(st.lists(st.from_regex(r"\w([\w :]*\w)?", fullmatch=True), min_size=1), min_size=1))
@settings(max_examples=30)
def test_tiers_read_as_they_are_written(tiers):
    texts = [" , ".join(tier) for tier in tiers]
    assert parse_tiers(texts, []) == parse_tiers(["; ".join(texts)], []) == tiers


def test_a_name_may_hold_a_separator():
    assert parse_tiers(["a,b;c"], ["a,b;c"]) == [["a,b;c"]]
    assert parse_edges(["a:b:c"], ["a:b", "c"], "") == [("a:b", "c")]


@pytest.mark.slow
def test_conditions_come_from_files_or_from_a_column(run):
    truth = hw.causal.SEM({"a": "normal(0, 1)", "b": "a + normal(0, 1)", "c": "b + normal(0, 1)"})
    data = {
        "seen": truth.sample(400, random_state=0),
        "b=2": truth.do(b=2).sample(400, random_state=1),
    }
    for name, rows in data.items():
        rows.assign(dose=len(name)).to_csv(f"{name}.csv", index=False)
    pd.concat(data, names=["arm"]).reset_index(level=0).to_csv("all.csv", index=False)
    apart = json.loads(
        run("discover", "seen.csv", "b=2.csv", "--targets", "b=2=b", "--json").stdout
    )
    stacked = json.loads(run("discover", "all.csv", "--by", "arm", "--json").stdout)
    for found in (apart, stacked):
        edges = {(e["cause"], e["effect"], e["verdict"]) for e in found["edges"]}
        assert edges == {("a", "b", "plausible"), ("b", "c", "supported")}
        assert found["targets"] == {"seen": {}, "b=2": {"b": "hard"}}
    assert apart["left_out"] == {"dose": "constant in each condition"}
    assert "Set b, and" in run("discover", "seen.csv").stdout


@pytest.mark.slow
def test_categories_and_gaps_are_used_and_every_other_column_is_warned_of(run, rng):
    site = rng.integers(3, size=600)
    x, y = (2 * site + rng.normal(size=(2, 600))).round(4)
    table = pd.DataFrame({"site": np.array(["none", "north", "south"])[site], "x": x, "y": y})
    table["remark"] = [f"note {k}" for k in rng.permutation(600)]
    table.loc[:19, "x"] = np.nan
    table.to_csv("x.csv", index=False, na_rep="NA")
    result = run("discover", "x.csv", "--json", "--out", "m.toml")
    found = json.loads(result.stdout)
    assert {(e["cause"], e["effect"]) for e in found["edges"]} == {("site", "x"), ("site", "y")}
    assert (found["rows"], found["rows_given"]) == (580, 600)
    assert hw.causal.read_model("m.toml").states == {"site": ("none", "north", "south")}
    chosen = run("discover", "x.csv", "--columns", "site,x")
    assert "'remark' (text)" in result.stderr
    assert "'y' (not chosen)" in chosen.stderr


@pytest.mark.slow
def test_names_stay_text_in_the_terminal_and_the_report(run, table):
    table[["a", "b"]].set_axis([HOSTILE, "{{ 7 * 7 }}"], axis=1).to_csv("x.csv", index=False)
    result = run("discover", "x.csv", "--bootstrap", 0, "--report", "r.html", "--out", "m.toml")
    page = Path("r.html").read_text(encoding="utf-8")
    assert "\x1b" not in result.output + page
    assert "<script>" not in page
    assert "</script> -> {{ 7 * 7 }}" in unescape(page)
    assert page.count("<img") == 1
    assert len(hw.causal.read_model("m.toml").variables) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("discover x.csv --require a", "CAUSE:EFFECT"),
        ("discover x.csv --require a:d", "not a column"),
        ("discover x.csv x.csv", "given twice"),
        ("effect x.csv --cause a --on B", "Did you mean 'b'"),
        ("discover x.csv --columns a", "at least 2"),
        ("discover x.csv --method cyclic --forbid a:b", "takes no required"),
        ("discover x.csv --targets a=b", "--by"),
        ("discover stacked.csv --by diet --targets a", "CONDITION=COLUMNS"),
        ("discover stacked.csv --by diet --targets buter=a", "Did you mean 'butter'"),
        ("discover stacked.csv x.csv", "has no column"),
        ("discover x.csv --method lingam --lags 2", "fits no lags"),
        ("discover x.csv --out m.csv", ".toml"),
        ("discover x.csv --report x.csv --force", "is an input"),
    ],
)
def test_bad_input_exits_with_one_message(run, table, words, message):
    table.assign(diet=["plain", "butter"] * 500).to_csv("stacked.csv", index=False)
    result = run(*words.split(), status=2)
    assert message in result.stderr
    assert result.stderr.count("Error:") == 1
    assert not result.stdout

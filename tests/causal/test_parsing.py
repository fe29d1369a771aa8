import contextlib
import itertools
import math
import warnings
from pathlib import Path

import numpy as np
import pytest

import headwater as hw
from headwater import causal
from headwater.causal._scm.arithmetic import affine, evaluate
from headwater.causal._scm.syntax import parse, show
from tests.support import data_file

PROBLEM = (Path(__file__).parent / "cases" / "cholesterol_ldl_only.toml").read_text()
BIF = """network n { property "a; b" ; }  // a comment
variable rain { type discrete [ 2 ] { yes, no }; }
variable wet { type discrete [ 3 ] { <5, 5-12, 12+ }; property x = (1, 2); }
probability ( rain ) { table 0.2, 0.8; }
probability ( wet | rain ) { (no) 0.7, 0.2, 0.1; /* another */ (yes) 0.1, 0.3, 0.6; }
"""


BINARY = ["+", "-", "*", "/", "%", "**", "<", "==", "and", "or"]


def expressions(operators, leaves):
    """Every tree with so many operators, fully bracketed.

    They are listed and not drawn by Hypothesis, which mixes in constants from whichever modules are
    loaded. So even with a fixed seed, its examples change with the other tests that are run.
    """
    if not operators:
        yield next(leaves)
        return
    for inner in expressions(operators - 1, leaves):
        yield from (f"({op} {inner})" for op in ("-", "+", "not"))
    for left in range(operators):
        sides = expressions(left, leaves), expressions(operators - 1 - left, leaves)
        yield from (f"({a} {op} {b})" for a, b, op in itertools.product(*sides, BINARY))


def small_expressions():
    leaves = itertools.cycle(["x", "2.0", "y", "x", "3.0"])
    return [text for count in range(4) for text in expressions(count, leaves)]


@pytest.mark.slow
def test_every_small_expression_is_written_back_with_its_value():
    values = {"x": np.array([0.75, -2.0, 3.0, 0.0]), "y": np.array([-1.25, 3.0, 3.0, 1.0])}
    texts = small_expressions()
    assert len(texts) > 8000
    assert show(parse("-(x % 2)", "")) == "-(x%2)"
    for text in texts[:400] + texts[400::7]:  # all with up to two operators, and some with three
        node = parse(text, "")
        before, after = evaluate(node, values), evaluate(parse(show(node), ""), values)
        assert np.array_equal(before, after, equal_nan=True), text


def test_expressions_mean_what_python_means_without_their_brackets():
    values = {"x": 0.75, "y": -1.25}
    for signs in itertools.product(["", "-"], repeat=3):
        for ops in itertools.product(BINARY[:8], repeat=2):
            text = "{0}x {3} {1}2.0 {4} {2}y".format(*signs, *ops)
            node, expected = parse(text, ""), eval(text, {}, values)
            if isinstance(expected, complex):
                assert math.isnan(evaluate(node, values))
                continue
            assert evaluate(node, values) == pytest.approx(float(expected)), text
            if form := affine(node):
                total = sum(w * values[k] for k, w in form[0].items()) + form[1]
                assert total == pytest.approx(float(expected)), text


def test_powers_and_logic_bind_as_usual():
    texts = ["-2**2", "2^3^2", "2*3^2", "2**-1", "not 1 > 2 and 0 or 1"]
    assert [evaluate(parse(show(parse(t, "")), ""), {}) for t in texts] == [-4, 512, 18, 0.5, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("LDL - HDL", "LDL - HLD", "micro model: equations.HD uses 'HLD'.*Did you mean"),
        ("LDL - HDL", "2 LDL", r"character 3.*Write \* to multiply"),
        ("LDL - HDL", "__import__('os').getcwd()", "expected an operator"),
        ("LDL - HDL", "9**9**9**9", "limit is ±1000"),
        ("LDL - HDL", "(" * 500 + "1" + ")" * 500, "nested more than 40"),
        ("LDL - HDL", "1/0", "overflows or is undefined"),
        ("normal(3, 1)", "nromal(3, 1)", "Did you mean 'normal'"),
        ("normal(3, 1)", "normal(3, -1)", "scale of normal is -1"),
        ("normal(3, 1)", "LDL", "only on noise"),
        ('HDL = "1"', 'HDL = "1"\nHDL = "2"', "line 14.*twice"),
        ('HDL = "1"', 'HDL = "1"\nE1 = "2"', "E1 is defined in both"),
        ("do(LDL=a)", "do(LLD=a)", "Did you mean 'LDL'"),
        ("do(LDL=a)", "do(LDL=1, LDL=2)", "not set yet"),
        ("do(LDL=a)", "do()", "repeats number 1"),
        ("[micro.noise]", "[micro.noize]", "Did you mean 'noise'"),
        ('RISK = "HD"', "", "tau lacks RISK"),
        ("[micro]", "version = 2\n[micro]", "upgrade"),
    ],
)
def test_mistakes_are_placed_and_explained(tmp_path, old, new, message):
    (tmp_path / "p.toml").write_text(PROBLEM.replace(old, new), encoding="utf-8")
    with pytest.raises(hw.InputError, match=message):
        causal.read_problem(tmp_path / "p.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_windows_files(tmp_path, encoding):
    (tmp_path / "p.toml").write_text(
        PROBLEM.replace("HD ", "Hé ").replace('"HD"', '"Hé"').replace("Hé =", '"Hé" ='),
        encoding,
        newline="\r\n",
    )
    assert causal.check(causal.read_problem(tmp_path / "p.toml")).verdict == "exact"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
@pytest.mark.parametrize("name", ["f.bif", "f.toml"])
def test_damaged_files_are_read_or_refused(tmp_path, rng, name):
    text, path = BIF if name == "f.bif" else PROBLEM, tmp_path / name
    for _ in range(100):
        insert = "".join(rng.choice(list("()[]{}=,;|\"'*-.01aE \n"), rng.integers(4)))
        place = rng.integers(len(text))
        path.write_text(text[:place] + insert + text[place + rng.integers(7) :])
        with contextlib.suppress(hw.InputError):
            if text is BIF:
                total = causal.read_model(path).distribution().probabilities.sum()
                assert total == pytest.approx(1)
            else:
                assert causal.check(causal.read_problem(path), n_samples=500).reason


@pytest.mark.parametrize(
    "states", [("(0_20]", "[20, 30)"), ("(-inf-1.5]", "low(2)"), ('"a b"', "a/b")]
)
def test_states_need_no_quotes(tmp_path, states):
    (tmp_path / "n.bif").write_text(BIF.replace("yes", states[0]).replace("no", states[1]))
    model, names = causal.read_model(tmp_path / "n.bif"), [state.strip('"') for state in states]
    assert list(model.states["rain"]) == names
    assert model.do(rain=names[1]).distribution("wet").probabilities == pytest.approx(
        [0.7, 0.2, 0.1]
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("n.bif", BIF.replace("yes", "very wet"), "double quotes"),
        ("n.bif", BIF.replace("yes", "(0"), "double quotes"),
        ("n.bif", BIF.replace("0.8;", "0.8; table 0.5, 0.5;"), "twice"),
        ("m.toml", "[" + "a." * 50_000 + "a]", "dotted parts"),
        ("m.toml", "a = " + "[" * 50_000, "nested hundreds deep"),
    ],
    ids=range(5),
)
def test_refusals_name_their_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(hw.InputError, match=message):
        causal.read_model(tmp_path / name)


def test_nested_uniform_laws_do_not_double_in_size():
    model = causal.SEM({"X": "uniform(" * 35 + "0" + ", 1)" * 35, "Y": "uniform(-X, 2)"})
    drawn = model.sample(4000, random_state=0).mean()
    assert drawn.tolist() == pytest.approx([1, 0.5], abs=0.05)


def graded(states, **equations):
    return causal.SEM({"G": causal.Table([0.2, 0.3, 0.5], states=states), **equations})


@pytest.mark.parametrize(
    "use",
    [
        lambda states: graded(states).do(G=1),
        lambda states: graded(states).do("do(G=2 - 1)"),
        lambda states: graded(states).allowing(["do(G=g)"], ranges={"g": [1, 2]}),
        lambda states: graded(states, Y="G == 1"),
        lambda states: graded(states, Y="G > 0.5"),
        lambda states: graded(states, Y="2*G"),
        lambda states: graded(states).counterfactual({"G": [1]}, {}),
        lambda states: causal.Transformation(graded(states), causal.SEM({"H": 0}), {"H": "G"}),
        lambda states: causal.Transformation(causal.SEM({"H": 1}), graded(states), {"G": "H"}),
        lambda states: causal.Transformation(
            *[graded(states)] * 2, {"G": "G"}, {"do()": "do(G=1)"}
        ),
    ],
)
def test_a_number_that_could_be_a_states_name_is_warned_of(use):
    with pytest.warns(hw.HeadwaterWarning, match="G.*position|position.*G"):
        use(["1", "2", "3"])
    with warnings.catch_warnings(action="error"):
        use(["0", "1", "2"]), use(["low", "mid", "high"])


def test_a_quoted_state_is_its_name_and_a_number_its_position(tmp_path):
    model = graded(["1", "2", "3"], Y="G == '1'").allowing(["do(G='1')"])
    causal.write(causal.relabel(model, {}), tmp_path / "p.toml")
    assert causal.read_problem(tmp_path / "p.toml").macro.do(G="1").sample(1).Y[0] == 1
    with pytest.warns(hw.HeadwaterWarning, match="means the state '2'"):
        assert model.do(G=1).sample(1).Y[0] == 0


def test_a_network_is_read_and_written_back(tmp_path):
    flat = BIF.replace(
        "(no) 0.7, 0.2, 0.1; /* another */ (yes) 0.1, 0.3, 0.6", "table .1 .7 .3 .2 .6 .1"
    )
    for text in (BIF, flat):
        (tmp_path / "n.bif").write_text(text)
        model = causal.read_model(tmp_path / "n.bif").allowing(["do(rain=no)", "do(wet='<5')"])
        causal.write(model, tmp_path / "n.toml")
        again = causal.read_model(tmp_path / "n.toml")
        assert (again.interventions, again.states) == (
            ("do(rain=no)", "do(wet='<5')"),
            model.states,
        )
        np.testing.assert_allclose(
            again.do(rain="yes").distribution("wet").probabilities, [0.1, 0.3, 0.6]
        )


@pytest.mark.parametrize("name", ["asia", "sachs", "alarm", "child", "insurance"])
def test_published_networks(name):
    model = causal.read_model(data_file(f"bif/{name}.bif"))
    last, drawn = model.variables[-1], model.sample(20_000, random_state=0)
    for value, chance in model.distribution(last).marginal(last).items():
        assert (drawn[last] == value).mean() == pytest.approx(chance, abs=0.015)

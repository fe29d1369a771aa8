"""Rows and columns get their true role, time is right, and a guess that is not safe is said."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import headwater as hw
from headwater.core.errors import silenced
from headwater.io import _numbers as numbers
from headwater.io._tables import layout, text
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording

ROWS = 200
RNG = np.random.default_rng(0)
X = np.round(RNG.laplace(size=(ROWS, 2)), 4)
DOSE = np.sort(RNG.uniform(0, 10, ROWS))
COUNT = np.arange(ROWS)
BODY = "".join(f"{a},{b}\n" for a, b in X)
LABELLED = "".join(f"s{k},{a},{b}\n" for k, (a, b) in enumerate(X))
INTEGERS = "".join(f"{a},{b},{c}\n" for a, b, c in RNG.integers(0, 900, (ROWS, 3)))


@pytest.fixture
def read(tmp_path):
    """The recording, and its warnings as one string."""

    def recording(content, **options):
        if isinstance(content, dict):
            content = pd.DataFrame({**content, "a": X[:, 0], "b": X[:, 1]}).to_csv(index=False)
        path = tmp_path / "x.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with silenced() as said:
            found = read_recording([path], ReadOptions(**options))
        found.values(found.having("signal"))
        return found, " ".join(said)

    return recording


@pytest.mark.parametrize(
    ("name", "values", "role", "doubtful"),
    [
        ("id", RNG.permutation(ROWS), "index", False),
        ("patientID", RNG.integers(10**6, size=ROWS), "index", False),
        ("subject_id", [*range(ROWS - 1), "A7"], "text", False),
        ("", RNG.permutation(5 * ROWS)[:ROWS], "index", False),
        ("ticket", RNG.permutation(ROWS) + 50, "index", True),
        ("timestamp", 1_700_000_000 - COUNT, "time", False),
        ("created_time", RNG.permutation(1_700_000_000 + 9 * COUNT), "time", False),
        ("ts", 1.7e12 + np.round(1e4 * DOSE), "time", False),
        ("x", COUNT / 8, "time", True),
        ("day", [f"{k % 28 + 1} Jan 2024" for k in COUNT], "time", False),
        ("dose", DOSE, "signal", True),
        ("dose", DOSE[::-1], "signal", True),
        ("dose", COUNT // 40, "signal", True),
        ("age", 20 + COUNT // 2, "signal", True),
        ("reaction_time", DOSE, "signal", True),
        ("T", DOSE, "signal", True),
        ("sentiment", DOSE, "signal", True),
        ("Id", RNG.normal(size=ROWS), "signal", False),
        ("NO", RNG.integers(90, size=ROWS), "signal", False),
        ("x", COUNT % 24 + 1, "signal", False),
        ("spikes", (COUNT % 23 == 3) * 2, "trigger", True),
        ("band", np.resize(["<18", "18-65", ">65"], ROWS), "text", False),
        ("arm", np.resize(["10mg", "20mg", "placebo"], ROWS), "text", False),
    ],
)
def test_roles(read, name, values, role, doubtful):
    found, said = read({name: values})
    assert (found.roles, "--columns" in said) == ((role, "signal", "signal"), doubtful)
    assert not read({name: values}, columns="a,b")[1]


@pytest.mark.parametrize("spell", ["<0.5", "< 0,5", "≥{:.1f}", "BDL", "{:.2f} mg", "{:.2f}*"])
def test_a_measurement_with_many_bad_cells_is_refused_by_cell(read, spell):
    cells = [spell.format(v) if k % 4 else f"{v:.2f}" for k, v in enumerate(DOSE)]
    with pytest.raises(hw.InputError, match="line 3, column 'dose'.*--columns"):
        read({"dose": cells})


def test_a_trailing_minus_is_read(read):
    cells = [f"{abs(v):.4f}" + "-" * int(v < 0) for v in X[:, 0]]
    np.testing.assert_array_equal(read({"c": cells})[0].data[:, 0], X[:, 0])


@pytest.mark.parametrize("other", ["7", "0.5", "x"])
@pytest.mark.parametrize("first", [0, 450])
def test_points_that_may_mark_thousands(read, other, first):
    table = "a;b\n" + f"916;{other}\n" * first + f"1.013;{other}\n916;{other}\n1.000;{other}\n" * 3
    with pytest.raises(hw.InputError, match="'1.013'.*beside '916'.*--decimal"):
        read(table)
    assert read(table, decimal=",", columns="a")[0].data[-3:, 0].tolist() == [1013, 916, 1000]
    assert read(table + f"12.25;{other}\n")[0].data[first, 0] == 1.013


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,oops,3\n" + INTEGERS, "'oops' at line 2"),
        ("10,oops,300\n" + INTEGERS, "'oops' at line 1"),
        ("a,b\n<0.5,<0.5\n" + BODY, "'<0.5' at line 2"),
        ("a,b\nERR,ERR\n" + BODY, "'ERR' at line 2"),
        ("a,b\n" + BODY + "low,low\n", "'low' at line 202"),
        ("who,a,b\n" + LABELLED + "Ann,n.d.,n.d.\n", "'n.d.' at line 202"),
        ("who,a,b\n" + LABELLED + "#7,0.5,\n", "missing value.*line 202"),
    ],
    ids=range(7),
)
def test_faulty_data_is_no_title_or_footnote(read, content, message):
    with pytest.raises(hw.InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "rows", "warning"),
    [
        ("who,a,b\n" + LABELLED.replace("s", "#"), ROWS, ""),
        ("who,a,b\n#1,0.5,2\n%2,0.5,2\n" + LABELLED, ROWS + 2, ""),
        ("who,a,b\n" + LABELLED + "Max,0.5,0.1\n", ROWS + 1, "labelled like a summary"),
        ("who,a,b\n" + LABELLED + "Mean,0.5,0.1\nMax,3,4\n", ROWS, ""),
        ("Name,Ann\nRate,250\na,b\n" + BODY, ROWS, ""),
        ("Rate,250\nwho,a,b\n" + LABELLED, ROWS, ""),
        ("0,2\n" + BODY, ROWS + 1, "--header-row 1"),
    ],
    ids=range(7),
)
def test_which_rows_are_data(read, content, rows, warning):
    found, said = read(content)
    assert (len(found.data), bool(said)) == (rows, bool(warning))
    assert warning in said


def test_options_overrule_the_guesses(read):
    assert read("Title\n0.5,1.5\n" + BODY, header_row=2)[0].names == ("0.5", "1.5")
    assert len(read("0,1,2\n" + INTEGERS, header_row=0)[0].data) == ROWS + 1
    assert read("a,b\nleft,right\n" + BODY, header_row=1)[0].names == ("a", "b")
    for delimiter, mark in ((":", ":"), ("tab", "\t")):
        found = read(("a,b\n" + BODY).replace(",", mark), delimiter=delimiter)[0]
        np.testing.assert_array_equal(found.data, X)
    for option in ({"header_row": 900}, {"delimiter": "ab"}, {"encoding": "klingon"}):
        with pytest.raises(hw.InputError, match=f"--{next(iter(option)).replace('_', '-')} is"):
            read(BODY, **option)


@pytest.mark.parametrize("header", ["µV,°C", "Größe,é", "€,½", "±,×", "“a”,…", "Ã,b", "脳波,ЭЭГ"])
def test_encodings(read, header):
    for rows in (2, 3, ROWS):
        content = header + "\n" + "".join(BODY.splitlines(True)[:rows])
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"):
            if encoding != "cp1252" or "脳" not in header:
                found = read(content.encode(encoding))[0]
                assert ",".join(found.names) == header
                assert ("Windows-1252" in "".join(found.notes)) == (encoding == "cp1252")
    assert read(content.encode("gb18030"), encoding="gb18030")[0].names == found.names


def clock(start, form):
    return pd.date_range(start, periods=ROWS, freq="20ms").strftime(form).tolist()


@pytest.mark.parametrize("row", [0, 1, 100, ROWS - 1])
@pytest.mark.parametrize("cell", ["", "?", "#REF!", "999", "0", "-1"])
def test_one_bad_time_keeps_the_rate(read, row, cell):
    stamps = clock("2024-01-01 23:59:58", "%d/%m/%Y %H:%M:%S.%f")
    for times in ([f"{5 + k / 50:.2f}" for k in COUNT], stamps):
        times[row] = cell
        found = read({"time": times})[0]
        assert (found.roles[0], found.rate, found.starts) == ("time", 50, (0,))


@pytest.mark.parametrize(
    ("times", "rate", "starts"),
    [
        (COUNT[::-1] / 50, 50, (0,)),
        (COUNT / 50 + 4 * (COUNT >= 77), 50, (0, 77)),
        (COUNT % 120 / 50, 50, (0, 120)),
        (np.round(COUNT / 256 + 4 * (COUNT >= 77), 3), 256, (0, 77)),
        (np.round(COUNT / 256, 2), 256, (0,)),
        (clock("2024-01-01 12:59:58", "%I:%M:%S.%f %p"), 50, (0,)),
        (clock("2024-01-01", "%FT%T.%f")[:9] + clock("2024-01-02", "%FT%T.%f")[9:], 50, (0, 9)),
    ],
)
def test_rates_and_pauses(read, times, rate, starts):
    found = read({"time": times})[0]
    assert (found.rate, found.starts) == (pytest.approx(rate, rel=0.005), starts)


def test_pauses_survive_joining(tmp_path):
    times = COUNT / 50 + 4 * (COUNT >= 77)
    pd.DataFrame(X, pd.Index(times, name="time")).to_csv(path := tmp_path / "x.csv")
    found = read_recording([path, path], ReadOptions(join="runs"))
    assert found.starts == (0, 77, ROWS, ROWS + 77)


@pytest.mark.parametrize("separator", [",", " ", ";"])
@pytest.mark.parametrize("quote", ["", '"'])
def test_a_wide_table_is_refused_without_looking_at_each_cell(read, monkeypatch, separator, quote):
    looked = []
    for module in (text, layout):
        monkeypatch.setattr(module, "is_number", lambda c: looked.append(c) or numbers.is_number(c))
    with pytest.raises(hw.InputError, match="50,000 fields.*2,048 channels.*--transpose"):
        read((separator.join([f"{quote}0.5{quote}"] * 50_000) + "\n") * 4)
    assert len(looked) < 5000


@pytest.mark.slow
def test_one_overlong_row_is_refused_before_the_table_is_widened(read):
    with pytest.raises(hw.InputError, match="Line 201.*100,000 fields"):
        read(BODY + ",".join("x" * 100_000) + "\n" + BODY)


def test_formulas_without_values_are_named(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "x.xlsx"
    for row in [["a", "b"], *X.tolist(), ["Total", "=SUM(B2:B201)"]]:
        book.active.append(row)
    book.save(path)
    with pytest.warns(hw.HeadwaterWarning, match="1 formula without a saved value.*B202"):
        np.testing.assert_array_equal(read_recording([path], ReadOptions()).data, X)
    for line in range(2, ROWS + 2):
        book.active[f"C{line}"] = f"=A{line}*2"
    book.save(path)
    with pytest.raises(hw.InputError, match="201 formulas without a saved value.*C2.*save it"):
        read_recording([path], ReadOptions())

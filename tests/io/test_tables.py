import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headwater as hw
from headwater.core.errors import silenced
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording

VALUES = np.round(np.random.default_rng(0).normal(size=(30, 3)) * [2000, 1, 30], 2)
BODY = "\n".join(",".join(map(str, row)) for row in VALUES) + "\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "x.csv"

    def signals(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        recording = read_recording([path], ReadOptions(**options))
        return recording, recording.values(recording.having("signal"))

    return signals


@pytest.mark.slow
@settings(max_examples=80)
@given(
    separator=st.sampled_from(",;\t| "),
    comma=st.booleans(),
    thousands=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["Study 12"]], [["Export"], [], ["Rate:", "100"]]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    blank=st.integers(0, 40),
)
def test_any_dialect_reads_like_the_clean_file(
    read, separator, comma, thousands, encoding, newline, title, quoting, blank
):
    def spell(value):
        text = f"{value:,.2f}" if thousands else f"{value:.2f}"
        return text.translate(str.maketrans(".,", ",.")) if comma else text

    rows = [["time", "µV", "b c", "d"]]
    rows += [[spell(k / 100), *map(spell, row)] for k, row in enumerate(VALUES)]
    rows.insert(blank, [])
    text = io.StringIO(newline="")
    writer = csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerows(title + rows)
    recording, values = read(text.getvalue().encode(encoding))
    np.testing.assert_array_equal(values, VALUES)
    assert (recording.names, recording.rate) == (("time", "µV", "b c", "d"), 100)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::headwater.HeadwaterWarning")
@settings(max_examples=200)
@given(st.one_of(st.text('0123456789,;.\t \n\n"-eat#%:', max_size=80), st.binary(max_size=40)))
def test_any_content_is_read_or_refused(read, content):
    try:
        assert np.isfinite(read(content)[1]).all()
    except hw.InputError as error:
        # Any other error of the parser's is reported as a damaged file, and would be a bug here.
        assert isinstance(error.__cause__, csv.Error | None)  # noqa: PT017


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (BODY, ("column 0", "column 1", "column 2")),
        ("0,1,2\n" + BODY, ("0", "1", "2")),
        ("400,410,420\n" + BODY, ("400", "410", "420")),
        ("# a b c\n" + BODY.replace(",", "  "), ("a", "b", "c")),
        ("a,b,c\nmV,mV,mV\n" + BODY, ("a", "b", "c")),
        ("sep=|\na|b|c\n" + BODY.replace(",", "|"), ("a", "b", "c")),
        ("a,b,c,\n" + BODY.replace("\n", ",\n") + ",,,\nEnd of export\n", ("a", "b", "c")),
        ("a,b,c\n" + BODY.replace("\n", "\na,b,c\n# paused\n", 1), ("a", "b", "c")),
        ("a,b,c\n" + BODY.replace("-", "−"), ("a", "b", "c")),
        ("a,b,c\nm/s2,rad/s,microvolts\n" + BODY, ("a", "b", "c")),
        ("660,530,470\n" + BODY, ("660", "530", "470")),
        ("a,a,c\n" + BODY, ("a (column 0)", "a (column 1)", "c")),
    ],
)
def test_headers_and_surroundings(read, text, names):
    recording, values = read(text)
    assert recording.names == names
    np.testing.assert_array_equal(values, VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n" + BODY + "1,oops,3\n", "'oops' at line 32, column 'b'"),
        ("a,b,c\n1,#DIV/0!,3.5\n" + BODY, "'#DIV/0!' at line 2, column 'b'"),
        ("a,b,c\n\n1,,3\n" + BODY, "missing value.*line 3, column 'b'"),
        ("a,b,c\n1.5,,\n" + BODY, "missing value.*line 2, column 'b'"),
        ("a,b,c\n" + BODY + "1,2\n", "missing value.*line 32, column 'c'"),
        ("a,b,c\n" + BODY + "1,2,3,4\n", "Line 32.*4 fields.*has 3"),
        ("a,b,c\n" + BODY.replace(".", ","), "Line 1.*3 fields.*has 6"),
        ("a\tb\n1,234\t5,678\n2,345\t1,000\n", "'1,234'.*--decimal"),
        ('a,b,c\n"' + BODY, "quotation mark on line 2"),
        ("a,b,c\nNA,NA,NA\n" + BODY, "missing value.*line 2.*written 'NA'"),
        ("a,b,c\nOVER,OVER,1.5\n" + BODY, "'OVER' at line 2"),
        ("Ch 1 Ch 2 Ch 3\n" + BODY.replace(",", " "), "Line 1.*6 fields"),
        ("a,b,c\n", "no rows of data"),
        (b"\x89PNG\0\0\1\2", "not a text table"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(hw.InputError, match=message):
        read(text)


def test_decimal_settles_an_ambiguous_table(read):
    text = "a\tb\n1,234\t5,678\n2,345\t1,000\n"
    assert read(text, decimal=",")[1][0, 0] == 1.234
    assert read(text, decimal=".")[1][0, 0] == 1234


def test_roles_and_overriding_them(read, rng):
    frame = pd.DataFrame(
        {
            "stamp": pd.date_range("2024-01-01", periods=200, freq="20ms"),
            "T": rng.normal(size=200),
            "b": rng.integers(1000, size=200),
            "who": "x",
            "Marker": np.where(np.arange(200) == 5, 3, np.nan),
            "phase": np.arange(200) // 50 % 2,
            "spare": np.nan,
        }
    )
    recording, _ = read(frame.to_csv())
    expected = ("index", "time", "signal", "signal", "text", "trigger", "trigger", "empty")
    assert (recording.roles, recording.rate) == (expected, 50)
    assert read(frame.to_csv(), columns="phase,2-3")[0].having("signal") == [2, 3, 6]
    with pytest.raises(hw.InputError, match="Did you mean 'phase'"):
        read(frame.to_csv(), columns="phse")


@pytest.mark.parametrize(
    ("name", "times", "rate"),
    [
        ("Time (ms)", np.arange(30) * 4, 250),
        ("t", np.arange(30) / 8, 8),
        ("lsl_time_msecs", np.arange(30) / 8, 8000),
        ("Time (years)", np.arange(30) / 8, None),
        ("time", np.arange(30) * 4, None),
        ("time", np.cumsum(np.abs(VALUES[:, 1])), None),
    ],
)
def test_the_rate_comes_only_from_an_even_time_column(read, name, times, rate):
    frame = pd.DataFrame(VALUES, pd.Index(times, name=name), list("abc"))
    recording, _ = read(frame.to_csv())
    assert (recording.roles[0], recording.rate) == ("time", rate)


def test_transposed_text(read):
    text = pd.DataFrame(VALUES, columns=list("abc")).T.to_csv(header=False)
    recording, values = read(text, transpose=True)
    assert recording.names == ("a", "b", "c")
    np.testing.assert_array_equal(values, VALUES)


def test_excel_finds_the_table_and_asks_which_sheet(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "x.xlsx"
    book.active.append(["Notes only"])
    sheet = book.create_sheet("data")
    for row in [["A title"], [], list("abc"), *VALUES.tolist()]:
        sheet.append([None, *row])
    book.save(path)
    np.testing.assert_array_equal(read_recording([path], ReadOptions()).data, VALUES)
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(hw.InputError, match="--variable"):
        read_recording([path], ReadOptions())
    assert read_recording([path], ReadOptions(variable="data")).names == ("a", "b", "c")


def test_a_block_of_blank_rows_warns(read):
    with pytest.warns(hw.HeadwaterWarning, match="5 of them after line 31"):
        read("a,b,c\n" + BODY + ",,\n" * 5 + BODY)


@pytest.mark.parametrize("dated", [slice(0, 450), slice(-300, None)])
def test_dated_rows_without_values_are_missing_data(read, rng, dated):
    frame = pd.DataFrame(rng.normal(size=(3000, 2)), pd.date_range("2024", periods=3000, freq="s"))
    frame.iloc[dated] = np.nan
    with pytest.raises(hw.InputError, match="missing value"):
        read(frame.set_axis(["a", "b"], axis=1).to_csv())


@pytest.mark.parametrize("options", [{}, {"percentiles": [0.025, 0.975]}, {"include": "all"}])
@pytest.mark.parametrize("index", [range(30), [f"s{k}" for k in range(30)]])
def test_the_rows_of_describe_are_no_samples(read, options, index):
    table = pd.DataFrame(VALUES, index, ["a", "b", "c"]).assign(site=["north", "south"] * 15)
    text = pd.concat([table, table.describe(**options)]).to_csv()
    np.testing.assert_array_equal(read(text)[1], VALUES)


def test_rows_labelled_with_percentages_are_samples(read):
    labels = [*(f"s{k}" for k in range(27)), "25%", "50%", "75%"]
    text = pd.DataFrame(VALUES, labels, ["a", "b", "c"]).to_csv() + "min,1,1,1\nmax,2,2,2\n"
    np.testing.assert_array_equal(read(text)[1], VALUES)


def test_a_row_of_units_sets_the_rate(read):
    rows = "".join(f"{k / 10},{a},{b}\n" for k, (a, b, _) in enumerate(VALUES))
    assert read("Time,a,b\n(ms),(V),(V)\n" + rows + "Mean,1,2\nSD,1,2\n")[0].rate == 10_000


@pytest.mark.parametrize(
    ("header", "rows"), [("400.5,401.5,402.5", 200), ("0.1,0.2,0.3", 201), ("1,5;20,5;300,5", 201)]
)
def test_a_header_of_fractions_is_noticed(tmp_path, mixed, header, rows):
    text = "\n".join(",".join(map(str, row)) for row in mixed.observed[:200])
    text = text.replace(",", ";").replace(".", ",") if ";" in header else text
    (path := tmp_path / "x.csv").write_text(f"{header}\n{text}")
    with silenced() as said:
        assert len(read_recording([path], ReadOptions()).data) == rows
    assert ("--header-row 1" in "".join(said)) == (rows == 201)


def test_ordered_columns_are_no_header(tmp_path, mixed):
    np.savetxt(path := tmp_path / "x.csv", mixed.observed + np.array([100, 200, 300]))
    assert len(read_recording([path], ReadOptions()).data) == 3000

"""Only samples are read: not settings, counts, events, totals or marks for missing values."""

import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headwater as hw
from headwater.core.errors import silenced
from headwater.core.validation import missing_code
from headwater.io._clock import stated_rate
from headwater.io._numbers import parse_columns
from headwater.io.columns import column_values
from headwater.io.options import ReadOptions
from headwater.io.reading import read_recording
from headwater.io.writing import with_values, write_recording

ROWS = 120
X = np.round(np.random.default_rng(0).laplace(size=(ROWS, 3)), 5)
NAMES = ["Left", "Right", "Chest"]
SALES = np.random.default_rng(1).normal([50, 30, 20], [10, 5, 3], (ROWS, 3)).round(2)
SHOPS = [[f"shop {k}", *row] for k, row in enumerate(SALES)]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")

    def recording(rows, separator=",", **options):
        lines = (row if isinstance(row, str) else separator.join(map(str, row)) for row in rows)
        (folder / "x.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return read_recording([folder / "x.txt"], ReadOptions(**options))

    return recording


def signals(recording):
    return recording.values(recording.having("signal"))


def timed(values, step=0.01):
    return [[f"{k * step:g}", *row] for k, row in enumerate(values)]


LABCHART = [
    ["Interval=", "0.01 s"],
    ["ExcelDateTime=", "4.5352e+004", "1/03/2024 10:00:00.25"],
    ["TimeFormat=", "StartOfBlock"],
    ["DateFormat=", ""],
    ["ChannelTitle=", *NAMES],
    ["Range=", "10.000 V", "2.000 V", "500.0 mV"],
    ["UnitName=", "L/min", "mmHg", "*"],
    ["TopValue=", "20.000", "150.00", "3.5"],
]
BIOPAC = ["rest.acq", "10 msec/sample", "3 channels", "ECG", "mV", "EMG", "mV", "RSP", "Volts"]
LABVIEW = [
    ["Channels", 3],
    ["Samples", ROWS, ROWS, ROWS],
    ["Date", *["2024/03/01"] * 3],
    ["Y_Unit_Label", *["Volts"] * 3],
    ["X0", *["0.0000E+0"] * 3],
    ["Delta_X", 0.01, 0.01, 0.01],
    "***End_of_Header***",
    ["X_Value", *NAMES, "Comment"],
]
EXPORTS = {
    "settings under the titles": LABCHART + timed(X),
    "no time column": LABCHART + X.tolist(),
    "a blank time column": LABCHART + [["", *row] for row in X],
    "a comment": LABCHART + [[*row, "#* task 2 " * (k == 7)] for k, row in enumerate(timed(X))],
    "two blocks": LABCHART
    + timed(X[:50])
    + LABCHART[:-1]
    + [["TopValue=", 1, 2, 3]]
    + timed(X[50:]),
    "counts": [*BIOPAC, ["milliSec", *NAMES, ""], ["", ROWS, ROWS, ROWS], *timed(X, 10)],
    "counts that differ": [["t", *NAMES], ["", ROWS, ROWS - 9, ROWS - 20], *timed(X)],
    "counts and no time": [*BIOPAC, NAMES, [ROWS] * 3, *X],
    "settings above the titles": LABVIEW + timed(X),
    "gains": [["time", *NAMES], ["Gain", 2, 1, 5], ["Unit", "V", 1, "mmHg"], *timed(X)],
    "a start and a rate": ["fs: 100", NAMES, [1.7e9] * 3, [2.0] * 3, *X],
    "units in words": [
        ["t", *NAMES],
        ["s", "Deg C", "Volts", "bpm"],
        ["", *["Avg"] * 3],
        *timed(X),
    ],
    "a counter of packets": [
        ["t", "Sub Frame", *NAMES],
        *timed([k % 10, *x] for k, x in enumerate(X)),
    ],
    "a rule": [["time", *NAMES], ["----"] * 4, *timed(X)],
    "a remark": [["time", *NAMES], *timed(X)[:9], "--- eyes closed ---", *timed(X)[9:]],
    "a message": [["time", *NAMES], *timed(X)[:9], ["0.085", "eyes closed"], *timed(X)[9:]],
}


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.filterwarnings("ignore:.*'X_Value' steps evenly")
def test_acquisition_programs(read, export, separator):
    recording = read(EXPORTS[export], separator)
    np.testing.assert_array_equal(signals(recording), X)
    assert [recording.names[k] for k in recording.having("signal")] == NAMES
    assert (recording.rate, recording.starts) == (100, (0, 50) if "blocks" in export else (0,))


@pytest.mark.parametrize("changed", [["Interval=", "0.02 s"], ["ChannelTitle=", *NAMES[::-1]]])
def test_a_block_of_other_channels_or_another_rate_is_refused(read, changed):
    again = [changed if row[0] == changed[0] else row for row in LABCHART]
    with pytest.raises(hw.InputError, match="other columns or another rate.*file of its own"):
        read(LABCHART + timed(X) + again + timed(X), "\t")


def test_the_stated_rate_outweighs_times_of_arrival(read):
    names = ["Sample Index", *NAMES, "Other", "Other", "Timestamp"]
    rows = [
        [k % 64, *x, 192, k * 37 % 256, 1.7e9 + k // 30 * 0.12 + k * 1e-4] for k, x in enumerate(X)
    ]
    with silenced():
        recording = read(["%Raw EEG Data", "%Sample Rate = 250 Hz", names, *rows], ", ")
    np.testing.assert_array_equal(signals(recording), X)
    assert (recording.rate, recording.starts) == (250, (0,))
    with pytest.warns(hw.HeadwaterWarning, match="says 200 Hz.*not 100 Hz, give --rate"):
        assert read(["# fs = 200", ["time", *NAMES], *timed(X)]).rate == 100


@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("%Sample Rate = 250.0 Hz", 250),
        ("Sampling frequency (kHz): 2,5", 2500),
        ("Sampling rate 1,000 Hz", 1000),
        ('# {"sampling rate": 1000, "resolution": [16]}', 1000),
        ("2000 samples/sec", 2000),
        ("Interval= 0,004 s", 250),
        ("0.5 msec/sample", 2000),
        ("Heart rate: 72", None),
        ("Line frequency 50 Hz", None),
        ("Interval: 95 %", None),
        ("Rate: 5%", None),
        ("Sample rate: 0", None),
    ],
)
def test_stated_rates(line, rate):
    assert stated_rate(line) == rate


@pytest.mark.parametrize(("usual", "event"), [("", "/muse/elements/blink"), ("", 3), (0, 3)])
def test_rows_of_events_are_skipped_and_written_again(read, tmp_path, usual, event):
    rows = [[*row, usual] for row in timed(X)]
    for place in (ROWS, 40, 0):
        rows.insert(place, [rows[min(place, ROWS - 1)][0], "", "", "", event])
    recording = read([["time", *NAMES, "Marker"], *rows])
    np.testing.assert_array_equal(signals(recording), X)
    assert (recording.rate, "lines 2, 43 and 124" in recording.notes[0]) == (100, True)
    write_recording(tmp_path / "y.csv", with_values(recording, [1, 2, 3], X))
    assert (tmp_path / "y.csv").read_text() == recording.paths[0].read_text()
    with pytest.raises(hw.InputError, match="missing value.*line 2"):
        signals(read([["time", *NAMES, "Marker"], [-0.01, "", "", "", usual], *rows[1:]]))


@pytest.mark.slow
@settings(max_examples=25)
@given(
    cuts=st.sets(st.integers(1, 11), min_size=1).map(lambda tens: sorted(10 * k for k in tens)),
    label=st.sampled_from(["Subtotal", "Total", "Region {} Total", "Total for {}", "Итого", ""]),
    above=st.booleans(),
    grand=st.sampled_from([None, "Grand Total", "All"]),
)
def test_subtotals_are_no_data(read, cuts, label, above, grand):
    rows = [["shop", "a", "b", "c"]]
    for k, part in enumerate(np.split(np.arange(ROWS), cuts)):
        total = [[label.format(k), *SALES[part].sum(axis=0).round(2)]]
        shops = [SHOPS[row] for row in part]
        rows += total + shops if above and "otal" in label else shops + total
    rows += [[grand, *SALES.sum(axis=0).round(2)]] if grand else []
    np.testing.assert_array_equal(signals(read(rows)), SALES)


def test_means_vouch_for_the_statistics_beside_them(read):
    rows = [["shop", "a", "b", "c"]]
    for half in (slice(60), slice(60, None)):
        rows += [*SHOPS[half], ["Mean", *SALES[half].mean(0).round(1)], ["SD", *SALES[half].std(0)]]
    np.testing.assert_array_equal(signals(read(rows)), SALES)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from(["total", "average"]), st.integers(1, 3))
def test_a_state_is_no_total(read, seed, state, width):
    rng = np.random.default_rng(seed)
    values = np.column_stack([rng.normal(500, 1, 60), rng.integers(2, size=(60, 2))])[:, :width]
    rows = zip(rng.choice(["low", "high", state], 60), *values.T, strict=True)
    with silenced():
        recording = read([["kind", *"abc"[:width]], *rows])
    np.testing.assert_array_equal(recording.data[:, 1:], values)


def test_a_group_called_all_is_no_total(read, rng):
    values = rng.normal(size=600)
    rows = zip(np.repeat(["none", "some", "all"], 200), values, strict=True)
    np.testing.assert_array_equal(read([["diet", "risk"], *rows]).data[:, 1], values)


def test_a_top_coded_state_may_come_first_or_stand_alone(read):
    rows = [[["3+", 1, 2][k % 3], f"p{k}" * (k != 30), f"q{k}" * (k != 30)] for k in range(60)]
    assert len(read([["children", "mother", "father"], *rows]).data) == 60


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(2, 4), st.sampled_from([3, 30, 3000]))
def test_every_row_of_a_plain_table_is_kept(read, seed, width, scale):
    values = np.abs(scale * np.random.default_rng(seed).normal(size=(ROWS, width))).astype(int)
    with silenced():
        np.testing.assert_array_equal(read([list("abcd"[:width]), *values]).data, values)


@pytest.mark.parametrize(
    "mark", [".", ".a", ".Z", "._", "#NULL!", "<NA>", "NA", "\\N", "*", "..", "missing", -999, 9999]
)
def test_marks_for_missing_values(read, mark):
    rows = [[mark, mark] if k == 0 else [a, mark if k % 3 else b] for k, (a, b, _) in enumerate(X)]
    recording = read([["a", "b"], *rows])
    expected = [np.nan if row[1] == mark else row[1] for row in rows]
    np.testing.assert_array_equal(column_values(recording, 1), expected)
    with pytest.raises(hw.InputError, match=f"missing value.*line 2.*{re.escape(str(mark))}"):
        signals(recording)


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([*np.arange(30) * 5000, -999, -999, -999], -999),
        ([*np.arange(30) % 5 + 1, 99, 99, 99], 99),
        ([*np.arange(30) - 2, -200, -200, -200], -200),
        ([*np.arange(30), 99], None),
        ([*np.arange(100), 99, 99], None),
        ([-100, 0, 1] * 10, None),
        ([0, 999] * 15, None),
    ],
)
def test_codes_for_missing_values(values, code):
    assert missing_code(np.array(values, float)) == code


def test_values_decide_a_columns_type(read, rng):
    columns = {
        "sessions": rng.poisson(5, ROWS),
        "target": rng.integers(25, 350, ROWS),
        "event count": rng.poisson(40, ROWS),
        "marker 1": X[:, 0],
        "dose": np.where(np.arange(ROWS) % 9 == 4, "NA", X[:, 1].astype(str)),
        "doors": np.resize(["5more", "2", "3", "4"], ROWS),
        "region": np.resize(["NA", "EU", "", "?"], ROWS),
        "label": rng.integers(40, size=ROWS),
        "input_ids_7": rng.integers(30_000, size=ROWS),
    }
    recording = read([columns, *zip(*columns.values(), strict=True)])
    assert recording.roles == ("signal",) * 5 + ("text", "text", "trigger", "index")
    dose, doors, region, label = (column_values(recording, k) for k in range(4, 8))
    assert (dose.isna().sum(), label.dtype) == (13, float)
    assert list(doors.cat.categories) == ["2", "3", "4", "5more"]
    assert (list(region.cat.categories), region.isna().mean()) == (["EU", "NA"], 0.5)
    with pytest.raises(hw.InputError, match="'2x' at line 3"):
        column_values(read([["a", "b"], [1, 1], ["2x", 2], *[[3, 1]] * 9]), 0)


@pytest.mark.slow
@given(
    separator=st.sampled_from(",;\t|"),
    states=st.lists(
        st.sampled_from(["yes", "no", "NA", "very good", "5more", "2", "average"]),
        min_size=2,
        max_size=4,
        unique=True,
    ),
    title=st.sampled_from([[], ["Survey 2024"]]),
    seed=st.integers(0, 99),
)
def test_tables_of_words(read, separator, states, title, seed):
    cells = np.random.default_rng(seed).choice([*states, "rarely"], (60, 3))
    recording = read([*title, ["smoke", "cough", "visit"], *cells], separator)
    assert recording.names == ("smoke", "cough", "visit")
    np.testing.assert_array_equal(np.transpose(recording.as_written([0, 1, 2])), cells)


def test_a_state_may_be_spelled_like_its_column_or_a_comment(read, rng):
    rows = np.column_stack([rng.choice(["smoker", "#never"], 60), rng.choice(["yes", "no"], 60)])
    assert len(read([["smoker", "cough"], *rows]).data) == 60


def test_what_looks_like_a_separator_but_is_not(read):
    recording = read([["a", "b", "tags"], *([a, b, '"x;7;z"'] for a, b, _ in X)])
    np.testing.assert_array_equal(signals(recording), X[:, :2])
    recording = read(["a", *(str(a).replace(".", ",") for a in X[:, 0])])
    np.testing.assert_array_equal(recording.data, X[:, :1])


def test_years_name_columns(read):
    recording = read([["Source", "WDI"], ["country", 2019, 2020, 2021], *SHOPS])
    assert (recording.names[1:], len(recording.data)) == (("2019", "2020", "2021"), ROWS)


def test_words_without_a_header(read, rng):
    recording = read(rng.choice(["low", "mid", "high"], (60, 3)))
    assert (recording.named, len(recording.data), set(recording.roles)) == (False, 60, {"text"})


@given(
    st.lists(st.floats(-1e9, 1e9).map(lambda x: round(x, 2)), min_size=1, max_size=8),
    st.sampled_from(["{:.2f}", "{:,.2f}", "{:.11e}", "${:,.2f}", "{:.2f}%", "{:+.2f}"]),
    st.booleans(),
)
def test_numbers_in_any_spelling(values, form, comma):
    cells = [form.format(value).replace("$-", "-$") for value in values]
    cells = [cell.translate(str.maketrans(".,", ",.")) for cell in cells] if comma else cells
    np.testing.assert_allclose(parse_columns([cells], None, str)[0][:, 0], values, rtol=1e-11)


@pytest.mark.parametrize("calculated", [False, True])
def test_a_formulas_zero_is_believed_only_if_it_was_calculated(tmp_path, calculated):
    book, path = openpyxl.Workbook(), tmp_path / "x.xlsx"
    for row in [["a", "b", "check"], *([a, b, "=A2-A2"] for a, b, _ in X[:20])]:
        book.active.append(row)
    book.save(tmp_path / "blank.xlsx")
    with zipfile.ZipFile(tmp_path / "blank.xlsx") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            content = re.sub(rb"</f>(<v ?/>|<v></v>)", b"</f><v>0</v>", old.read(name))
            new.writestr(
                name, content.replace(b'fullCalcOnLoad="1"', b"") if calculated else content
            )
    if calculated:
        assert read_recording([path], ReadOptions()).data[:, 2].tolist() == [0] * 20
    else:
        with pytest.raises(hw.InputError, match="20 formulas without a saved value.*C2"):
            read_recording([path], ReadOptions())


def test_formulas_of_other_sheets_are_not_blanked(tmp_path):
    with pd.ExcelWriter(tmp_path / "x.xlsx", engine="openpyxl") as book:
        pd.DataFrame(X[:20], columns=NAMES).to_excel(book, index=False)
        book.book.create_sheet("sums")["B2"] = "=SUM(Sheet1!A:A)"
    recording = read_recording([tmp_path / "x.xlsx"], ReadOptions())
    with pytest.warns(hw.HeadwaterWarning, match="B2 of sheet 'sums'"):
        write_recording(tmp_path / "y.xlsx", recording)
    assert openpyxl.load_workbook(tmp_path / "y.xlsx")["sums"]["B2"].value == "=SUM(Sheet1!A:A)"

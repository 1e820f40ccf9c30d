"""A table gives the rows of a clean file, or a message with the cause, the row and the column."""

import tracemalloc

import numpy as np
import pytest

from edgemp import EdgempError
from edgemp.logs import Columns, Log, paired, table, write_table
from edgemp.logs.columns import Faults, Request
from edgemp.logs.converting import streamed
from edgemp.logs.reading import Source

ROWS = np.array([[1.5, -2.25, 3], [4, 5.125, -0.006], [7.75, 8, 900]], np.float32)
NAMES = ["angle", "joint speed", "torque"]
BODY = "1.5,-2.25,3\n4,5.125,-6e-3\n7.75,8,900\n"
CLEAN = "angle,joint speed,torque\n" + BODY
AB = {"width": 2, "names": ["a", "b"]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read_table(path, width, names=None, faults=Faults.REFUSE):
    return Source((path,)).read(Request(names=names or (), width=width, faults=faults)).rows


@pytest.fixture
def read(tmp_path):
    def read_text(text, width=3, names=None, encoding="utf-8"):
        (tmp_path / "x.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "x.csv", width, names)

    return read_text


SAME = {
    "header": CLEAN,
    "no_header": BODY,
    "byte_order_mark": "\ufeff" + BODY,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal_commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs_with_decimal_commas": GERMAN.replace(";", "\t"),
    "aligned": "  1.5   -2.25 \t3 \n  4\t5.125  -6e-3\n  7.75  8  900",
    "spaces_after_commas": CLEAN.replace(",", ", "),
    "quoted_decimal_commas": '"1,5","-2,25",3\n4,"5,125","-0,006"\n"7,75",8,900\n',
    "blank_lines": "\n" + CLEAN.replace("\n", "\n\n  \n") + ",,\n,,\n",
    "title": "Run 12, arm 3\n\n" + CLEAN,
    "title_without_header": "Run 12 at 1.5 kHz\n" + BODY,
    "spreadsheet_title_without_header": "Report,,\n,,\n" + BODY,
    "notes": "Rate,100\nOperator,none,\n" + CLEAN,
    "excel_separator_line": "sep=;\n" + GERMAN,
    "comments": "# " + CLEAN.replace("\n4", "\n# swapped motor 2, then 3\n#done\n4"),
    "metadata": "Operator,Kim,late shift\nRate,100\n" + CLEAN,
    "units": CLEAN.replace("\n", "\nrad,1/s,Nm\n", 1),
    "commented_row": CLEAN.replace("\n4", "\n# 1,2,3\n4"),
    "trailing_separator": CLEAN.replace("\n", ",\n"),
    "empty_column": CLEAN.replace(",", ",,"),
    "typographic_minus": CLEAN.replace("-2", "\N{MINUS SIGN}2"),
    "pandas_index": ",angle,joint speed,torque\n0,1.5,-2.25,3\n1,4,5.125,-6e-3\n2,7.75,8,900\n",
    "pandas_index_without_names": ",0,1,2\n0,1.5,-2.25,3\n1,4,5.125,-6e-3\n2,7.75,8,900\n",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("width", "names"), [(3, None), (3, NAMES), (None, None)])
@pytest.mark.parametrize("form", SAME)
def test_same_as_a_clean_file(read, form, width, names):
    np.testing.assert_array_equal(read(SAME[form], width, names), ROWS)


def test_columns_are_matched_by_name(read):
    text = "time,Torque,note,JOINT_SPEED,angle\n10:00,3,ok,-2.25,1.5\n10:01,-6e-3,,5.125,4\n10:02,900,ok,8,7.75\n"
    np.testing.assert_array_equal(read(text, names=NAMES), ROWS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "id,unused,Na,PM 2.5\nx,,1.5,2.5\ny,1,3.5,4.5\n",
        "time,unused,Na,PM 2.5\n10:00,,1.5,2.5\n10:01,1,3.5,4.5\n",
        "Na,PM 2.5,note\n1.5,2.5,ok\n3.5,4.5,\n",
        "# PM 2.5,Na\n2.5 1.5\n4.5 3.5\n",
        "# PM2.5, Na\n2.5 1.5\n4.5 3.5\n",
        "# PM2.5 Na\n2.5,1.5\n4.5,3.5\n",
    ],
)
def test_names_settle_what_is_header_and_what_is_data(read, text):
    assert read(text, 2, ["Na", "PM 2.5"]).tolist() == [[1.5, 2.5], [3.5, 4.5]]


@pytest.mark.parametrize("header", ["a,b,c", "# a b c", "Run 3\na,b,c\nm,s,V"])
def test_a_header_of_other_names_is_refused(read, header):
    with pytest.raises(EdgempError, match=r"no column has one of the names 'angle', .* It has 'a', 'b', 'c'"):
        read(f"{header}\n{BODY}", names=NAMES)


@pytest.mark.parametrize("form", SAME)
def test_the_names_are_those_of_the_header(tmp_path, form):
    (tmp_path / "x.csv").write_text(SAME[form], "utf-8")
    log = Log.read(tmp_path / "x.csv")
    assert log.names == (tuple(NAMES) if "angle" in SAME[form] else None)
    np.testing.assert_array_equal(log.rows, ROWS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("rows", [1, 8000])
def test_what_excel_saves(read, encoding, rows):
    text = "Höhe;Zeit µs;Notiz\r\n" + "1,5;2;äöü\r\n" * rows
    assert read(text, 2, ["Zeit µs", "Höhe"], encoding).tolist() == [[2, 1.5]] * rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "#,a,b,note\n1,10,20,\n2,30,40,\n",
        "#,a,b,note\n1,10,20\n2,30,40\n",
        "#\ta\tb\n10\t20\n30\t40\n",
        "#\ta\tb\n1\t10\t20\n2\t30\t40\n",
        "colour,a,b\n#ff0000,10,20\n#2,30,40\n",
        "trial\tb\ta\nlap 1\t20\t10\nlap 2\t40\t30\n",
        'a,b,note\n10,20,"hot,\nthen cold"\n30,40,a 5" wheel\n',
        "mode,a,b\nmax,10,20\nmax,30,40\n",
    ],
)
def test_other_columns_neither_hide_rows_nor_shift_columns(read, text):
    assert read(text, **AB).tolist() == [[10, 20], [30, 40]]


def test_a_stray_nul_spoils_its_cell_and_not_the_file(read):
    assert read("a,b,note\n1,2,o\0k\n3,4,ok\n", **AB).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(EdgempError, match="row 3, column 2"):
        read("a,b\n1,2\n3,4\x005\n6,7\n", **AB)


def test_names_may_be_numbers(read):
    assert read("410,400\n1.5,2.5\n3.5,4.5\n", 2, ["400", "410"]).tolist() == [[2.5, 1.5], [4.5, 3.5]]


def test_a_row_of_empty_cells_is_missing_or_is_skipped_with_a_word(read, tmp_path):
    with pytest.warns(UserWarning, match="skipped 1 .* row 3"):
        np.testing.assert_array_equal(read(CLEAN.replace("\n4", "\n,,\n4")), ROWS)
    np.testing.assert_array_equal(Log.read(tmp_path / "x.csv").rows, np.insert(ROWS, 1, np.nan, axis=0))


def test_missing_values_are_kept_as_nan_and_flags_are_numbers(tmp_path):
    (tmp_path / "x.csv").write_text("a,b,on\n1,,True\nn/a,2,False\n#DIV/0!,nan,true\n")
    np.testing.assert_array_equal(
        Log.read(tmp_path / "x.csv").rows, [[1, np.nan, 1], [np.nan, 2, 0], [np.nan] * 2 + [1]]
    )
    (tmp_path / "x.csv").write_text("a,b\n1.5,2\n3.5,4 m\n5.5,6\n")
    with pytest.raises(EdgempError, match=r"row 3, column 2: '4 m' is not a plain number.* 'b'"):
        Log.read(tmp_path / "x.csv")


@pytest.mark.parametrize(("x_gap", "y_gap"), [("", ""), ("# 1,2", "# 3,4")])
@pytest.mark.parametrize("y_row", [0, 2, 4])
def test_inputs_and_truth_pair_up_or_are_refused(tmp_path, x_gap, y_gap, y_row):
    x, y = tmp_path / "x.csv", tmp_path / "y.csv"
    x.write_text("a,b\n" + "".join(f"{x_gap}\n" if i == 2 else f"{i}.5,7\n" for i in range(6)))
    y.write_text("u,v\n" + "".join(f"{y_gap}\n" if i == y_row else f"{i}.5,7\n" for i in range(6)))
    if y_row == 2:
        inputs, truth = paired(Log.read(x), y, [Columns(None, 2)])
        np.testing.assert_array_equal(truth.rows, inputs.rows)
    else:
        with pytest.raises(EdgempError, match=f"different places, first at row {min(y_row, 2) + 2} of"):
            paired(Log.read(x), y, [Columns(None, 2)])


def test_keeping_going_leaves_each_bad_row_in_its_place(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,2\nERR,3\n,\n4,5,6\n7,8\n9")
    rows = read_table(tmp_path / "x.csv", 2, faults=Faults.KEEP_ALL)
    np.testing.assert_array_equal(np.nan_to_num(rows, nan=-1), [[1, 2], [-1, 3], [-1, -1], [-1, -1], [7, 8], [-1, -1]])


@pytest.mark.parametrize("text", ["1,5\n-2,25\n3\n", "torque\n1,5\n-2,25\n3\n", "Test\n\ntorque\nNm\n1.5\n-2.25\n3"])
def test_one_column(read, text):
    assert read(text, 1).tolist() == [[1.5], [-2.25], [3]]


def test_whole_numbers_between_commas_are_columns(read):
    assert read("1,5\n2,25\n", 2).tolist() == [[1, 5], [2, 25]]


def test_column_numbers_above_fractions_are_a_header(read):
    assert read("0,1,2\n0.5,1.5,2.5\n").tolist() == [[0.5, 1.5, 2.5]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("5.125", ""), {}, "row 3, column 2 is empty"),
        (CLEAN.replace(",900", ""), {}, "row 4, column 3 is empty"),
        (CLEAN.replace("5.125", "nan"), {}, "row 3, column 2: 'nan' is not finite"),
        (CLEAN.replace("5.125", "1e99"), {}, "row 3, column 2: '1e99' is not finite"),
        (CLEAN.replace("5.125", "5 m"), {}, "row 3, column 2: '5 m' is not a plain number"),
        (CLEAN.replace("5.125", "5,125"), {}, "row 3, column 4 lies beyond"),
        (CLEAN + "Total,10,903\n", {}, "row 5, column 1: 'Total'"),
        (BODY.replace("1.5", "n/a"), {}, "row 1, column 1: 'n/a'"),
        (BODY.replace("1.5", "#N/A"), {}, "row 1, column 1: '#N/A'"),
        (BODY.replace("1.5", ""), {}, "row 1, column 1 is empty"),
        (BODY.replace("1.5,", ""), {}, "row 1, column 3 is empty"),
        ("y\nn/a\n1.5\n2.5\n", {"width": 1}, "row 2, column 1: 'n/a'"),
        ("y\n15 m\n1.5\n2.5\n", {"width": 1}, "row 2, column 1: '15 m'"),
        ("i,y\n0,5\n1,7\n", {"width": 1}, "2 columns, but 1"),
        (GERMAN.replace("900", "1.900"), {}, "row 4, column 3.*both points and commas"),
        ("1,234\t5\n7\t8\n", {"width": 2}, "row 1, column 1.*decimals or thousands"),
        (CLEAN, {"width": 4}, "row 2 has 3 columns, but 4 are needed"),
        (CLEAN, {"names": ["angle", "speed", "torque"]}, "no column is named 'speed'"),
        ("a,b,a\n1,2,3\n", AB, "columns 1 and 3 are both named 'a'"),
        ("a,b\n1,5,2,5\n", AB, "row 2, column 4 lies beyond"),
        ("id,a,b\nx,,2.5\ny,3.5,4.5\nz,5.5,6.5\n", AB, "row 2, column 2 is empty"),
        ("id,a,b\nx,,\ny,3.5,4.5\n", AB, "row 2, column 2 is empty"),
        ("1,2\na,b\n3,4\n", AB, "row 2, column 1: 'a'"),
        ("a b c\n1 2 3\n1 2 3\n4 6 \n", AB, "row 4, column 3 is empty"),
        (",a,b\n7,1.5,2.5\n1,3.5,4.5\n", {}, "2 columns, but 3 are needed"),
        ("angle,joint speed,torque\n", {}, "no row of numbers"),
        ("", {}, "no row of numbers"),
        ("a;b\n1;2\n#NV;4\n5;6\n", AB, "row 3, column 1: '#NV'"),
        ("y\n1.5\n#¡VALOR!\n2.5\n", {"width": 1}, "row 3, column 1: '#¡VALOR!'"),
        ('a,b,note\n1,2,"hot\n3,4,ok\n5,6,ok\n', AB, "row 2 .*quote is left open"),
        ('a,b,note\n1,2,"\n3,4,"\n5,6,ok\n', AB, "row 2 .*quote is left open"),
        ('a,b\n"1,234","12,500"\n', AB, "row 2, column 1.*decimals or thousands"),
        ("a;b\n900;5\n1.234;6\n", AB, "row 3, column 1.*decimals or thousands"),
        ("id,a,b\nA1,1,2\nA2,3,4\nTotal,4,6\n", AB, "row 4 looks like a total"),
        ("id,a,b\n" + "A,1,2\n" * 9 + "Totaal,9,18\n", AB, "row 11 looks like a total"),
        ("id,a,b\n" + "A,1,2\nB,3,4\nSubtotal,4,6\n" * 3 + "C,1,2\n", AB, "row 4 looks like a total"),
        ("id,a,b\nA,1,2\nB,3,4\nMean,2,3\n", AB, "row 4 looks like a total or a summary"),
        ("id,a,b\n#1,1,2\n#2,,\n", AB, "row 3, column 2 is empty"),
        ("400,410\n1.5,2.5\n3.5,4.5\n", {"width": 2}, "row 1, 400 410, could be data or a header"),
        ("0,1,2\n3,4,5\n", {}, "could be data or a header"),
        (CLEAN.replace("1.5,-2.25,3", "ERR,ERR,ERR"), {}, "row 2, column 1: 'ERR'"),
        ("\x01\0\0ULog\0" * 9, {}, "not a text table"),
        ("0\n1.5\n", {"width": 1}, "could be data or a header"),
        ("ток;угол\n1;2\n", {"width": 2, "names": ["угол", "ток"], "encoding": "cp1251"}, "no column has one of"),
    ],
)
def test_a_fault_is_named(read, text, options, message):
    with pytest.raises(EdgempError, match=f"x.csv: .*{message}"):
        read(text, **options)


def test_a_fault_far_down_is_named_too(read, monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_VALUES", 20)
    with pytest.raises(EdgempError, match=r"row 601, column 1.*decimals or thousands"):
        read("900,5\n" * 600 + '"1,234",5\n', 2)
    with pytest.raises(EdgempError, match=r"row 1001, column 2.*both points and commas"):
        read("1,5;2\n" * 1000 + "1;2.5\n", 2)


@pytest.mark.parametrize("array", [ROWS, ROWS.astype(">f8"), np.asfortranarray(ROWS), np.eye(3, dtype=int), ROWS[0]])
def test_npy(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    np.testing.assert_array_equal(read_table(tmp_path / "x.npy", 3), np.atleast_2d(array))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (ROWS[:, :2], r"shape is \(3, 2\)"),
        (ROWS[:0], "one or more rows"),
        (np.where(ROWS == 8, np.nan, ROWS), "row 3, column 2 is nan"),
        (ROWS.astype(object), "not one NumPy array of numbers"),
        (ROWS.astype(str), "real numbers"),
    ],
)
def test_unusable_npy(tmp_path, array, message):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(EdgempError, match=message):
        read_table(tmp_path / "x.npy", 3)


def test_a_missing_file(tmp_path):
    with pytest.raises(EdgempError, match=r"Cannot read .*x\.csv: No such file"):
        read_table(tmp_path / "x.csv", 3)


@pytest.mark.parametrize("name", ["y.csv", "y.npy"])
def test_what_is_written_reads_back_exactly(tmp_path, name):
    rows = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32) ** 9
    write_table(tmp_path / name, ["a", "b,c", "d"], np.split(rows, 4))
    np.testing.assert_array_equal(read_table(tmp_path / name, 3, ["a", "b,c", "d"]), rows)


def test_streaming_needs_less_memory_than_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_VALUES", 300)
    path = tmp_path / "x.csv"
    path.write_text("1.2345678901234567,2.2345678901234567,3.2345678901234567\n" * 30_000)
    tracemalloc.start()
    count = sum(len(log.rows) for log in streamed(Source((path,)), Columns(None, 3), Faults.REFUSE, ROWS))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 30_000
    assert peak < path.stat().st_size / 2

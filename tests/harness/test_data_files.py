import csv
import gzip
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import make_data
from tramlab import ContinuousNode, OrdinalNode, TramlabError
from tramlab.toolkit import read_columns
from tramlab_harness.workloads.data_files import read_data

SUFFIXES = [".csv", ".xlsx", ".dta", ".parquet"]
LABELS = ["low", "[mid]", "$high"]
SPEC = {"a": ContinuousNode(), "g": OrdinalNode(LABELS)}
FULL_SPEC = SPEC | {"y": ContinuousNode(), "k": OrdinalNode(4)}
CONTINUOUS_SPEC = dict.fromkeys("ab", ContinuousNode())
DATA = make_data(300).round(4).assign(g=lambda data: np.take(LABELS, data.g))
CSV = DATA.to_csv(index=False)
HEADER, _, BODY = CSV.partition("\n")


def read_content(content, spec=SPEC, decimal=".", name="data [1].csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_data(Path(name), spec, decimal)


def assert_same_values(actual, expected=DATA):
    assert actual.to_dict("list") == expected[list(actual)].to_dict("list")
    assert list(actual.index) == list(range(1, len(expected) + 1))


def make_csv_with_notes(notes, data=DATA):
    """Return CSV text whose second column has `notes` (by row index, unquoted), else `none`."""
    rows = enumerate(zip(data.a, data.g))
    lines = (f"{a},{notes.get(index, 'none')},{g}" for index, (a, g) in rows)
    return "\n".join(["a,note,g", *lines])


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", "|"),
        CSV.replace(",", ", "),
        CSV.replace("\n", ",\n"),
        CSV.replace("\n", "\r"),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\n\n", 5) + ",,,,\n",
        "My study\n\n" + CSV,
        "My study;;;;\n" + CSV.replace(",", ";"),
        "Variables: a, g, y\n" * 9 + CSV.replace(",", "\t"),
        " A ,b,G,Y ,k\n" + BODY,
        "a;weight, kg;g;y;k\n" + BODY.replace(",", ";"),
        DATA.astype({"k": float}).to_csv(quoting=csv.QUOTE_ALL),
        CSV.replace("low", "Low"),
        DATA.assign(b="two lines, of text:\nthe 2nd").to_csv(index=False),
        DATA.assign(b=["x" * 200_000] + ["x"] * 299).to_csv(index=False),
    ],
    ids=lambda content: repr(content[:18]),
)
def test_read_data_accepts_common_dialects(content):
    assert_same_values(read_content(content, FULL_SPEC))


def test_read_data_accepts_decimal_comma_option():
    content = DATA.to_csv(index=False, sep=";", decimal=",")
    assert_same_values(read_content(content, FULL_SPEC, decimal=","))


def test_read_data_keeps_delimiters_in_single_column():
    data = read_content("g\na;b\nc;d\n", {"g": OrdinalNode(["a;b", "c;d"])})
    assert list(data.g) == ["a;b", "c;d"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DATA.assign(y=DATA.y.mask(DATA.index == 4)).to_csv(), r"missing value \(NaN\) in row 5"),
        (DATA.assign(y=DATA.y.astype(str).mask(DATA.index == 4, "few")).to_csv(), "'few' in row 5"),
        (DATA.rename(columns={"y": "yy"}).to_csv(), "Did you mean 'yy'"),
        (DATA.rename(columns={"b": "y"}).to_csv(), "more than one column 'y'"),
        (DATA.assign(k=DATA.k + 1).to_csv(), r"levels=\[1, 2, 3, 4\]"),
        (CSV + "1,2,3,low,5,1\n", "Row 301 .* more cells than the header"),
        (CSV + "1,2,3,low,5,1,7,8\n", "Row 301 .* more cells than the header"),
        (
            CSV.replace(f",{DATA.b[9]},", ',"big,').replace(f",{DATA.b[199]},", ',5",'),
            "stray quote",
        ),
        (
            DATA.assign(a=np.resize(["987", "1.026", "450"], 300)).to_csv(sep=";"),
            "may separate thousands",
        ),
        (DATA.assign(a=np.resize(["987", "1,026"], 300)).to_csv(sep=";"), "pass --decimal ,"),
        (HEADER, "no rows"),
        ("", "no rows"),
        (CSV.encode("utf-16"), "UTF-8"),
        (CSV.encode("utf-16-le"), "UTF-8"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_read_data_rejects_invalid_content_in_one_line(content, message):
    with pytest.raises(TramlabError, match=message) as error:
        read_content(content, FULL_SPEC)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "notes",
    [
        {10: "'90s", 11: "parents'"},
        {10: "'90s", 200: "parents'"},
        {10: '5" tall', 11: '6"'},
        {10: '"say ""hi"", twice"'},
        {10: '"C:\\"', 11: '"D:\\"'},
        {10: "#1"},
    ],
    ids=str,
)
def test_read_data_keeps_rows_with_apostrophes_and_quotes(notes):
    assert_same_values(read_content(make_csv_with_notes(notes)))


def test_read_data_accepts_late_first_quote():
    data = pd.concat([DATA] * 70)
    content = make_csv_with_notes({20_990: '"tired, but ""well"""'}, data)
    assert_same_values(read_content(content), data)


@pytest.mark.parametrize(
    "notes", [{10: '"', 11: '"'}, {10: '"big', 11: 'end"'}, {10: '"big', 99: 'end"'}, {10: '"big'}]
)
def test_read_data_rejects_stray_quote(notes):
    with pytest.raises(TramlabError, match="stray quote"):
        read_content(make_csv_with_notes(notes))


@pytest.mark.parametrize(
    "content",
    [
        'a,g,note\n1,low,"\n2,low,"\n3,low,none\n',
        'a\tg\tnote\n1\tlow\t"\n2\tlow\t"\n3\tlow\tnone\n',
        "a,g,note\n" + "1,low,none\n" * 3000 + '2,low,"open\n3,low,none\n',
    ],
    ids=["ditto marks", "tabs", "late and unclosed"],
)
def test_read_data_rejects_stray_quote_in_last_column(content):
    with pytest.raises(TramlabError, match="stray quote"):
        read_content(content)


@pytest.mark.parametrize(
    ("delimiter", "is_quoted"), [("\t", True), (",", True), (";", True), ("\t", False)]
)
def test_read_data_skips_r_row_names(delimiter, is_quoted):
    data = DATA.assign(note="a, b" if is_quoted else "none").rename(index=str)
    quoting = csv.QUOTE_NONNUMERIC if is_quoted else csv.QUOTE_NONE
    assert_same_values(read_content(data.to_csv(sep=delimiter, index_label=False, quoting=quoting)))


def test_read_data_takes_decimal_comma_for_neither_row_name_nor_delimiter():
    with pytest.raises(TramlabError, match="more cells than the header"):
        read_content("a\n1,5\n2,25\n3,75\n", {"a": ContinuousNode()})
    content = DATA[["a", "b"]].to_csv(sep=";", decimal=",", index=False)
    assert_same_values(read_content(content, CONTINUOUS_SPEC, decimal=","))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b;\n1;5;7\n2;6;9\n", "more cells than the header"),
        ("a\tb\n1.5\t5\t7\n2.5\t6\t9\n", "more cells than the header"),
        ("a  b c\n10 5 7\n20 6 9\n", "separated by commas"),
    ],
)
def test_read_data_rejects_shifted_columns(content, message):
    with pytest.raises(TramlabError, match=message):
        read_content(content, CONTINUOUS_SPEC)


@pytest.mark.parametrize("column", SPEC)
@pytest.mark.parametrize("marker", ["", "NA", "#N/A", "."])
def test_read_data_reports_missing_value_marker(column, marker):
    data = DATA.astype(str)
    data.loc[4, column] = marker
    with pytest.raises(TramlabError, match=f"'{column}'.* missing value .* row 5"):
        read_content(data.to_csv())


def test_read_data_accepts_na_as_label():
    data = read_content("region\nNA\nEU\n", {"region": OrdinalNode(["EU", "NA"])})
    assert list(data.region) == ["NA", "EU"]


@pytest.mark.parametrize("suffix", [".csv.gz", ".csv.bz2", ".CSV.XZ", ".xlsx", ".dta", ".parquet"])
def test_read_data_returns_same_values_for_each_format(suffix):
    path = Path(f"data [1]{suffix}")
    data = DATA.assign(g=pd.Categorical(DATA.g, LABELS))
    if suffix == ".xlsx":
        data.rename(columns=str.upper).to_excel(path, startrow=2)
    elif suffix == ".dta":
        data.to_stata(path)
    elif suffix == ".parquet":
        data.to_parquet(path)
    else:
        data.to_csv(path)
    assert_same_values(read_data(path, FULL_SPEC))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data.csv.gz", "not a readable UTF-8 text"),
        ("data.xlsx", "not a readable Excel"),
        ("data.dta", "not a readable Stata"),
        ("data.parquet", "not a readable Parquet"),
        ("data.sav", "SPSS file.*CSV or Parquet"),
    ],
)
def test_read_data_rejects_corrupt_or_unsupported_file(name, message):
    with pytest.raises(TramlabError, match=message):
        read_content(gzip.compress(CSV.encode())[:900], name=name)


def write_table(data, suffix):
    path = Path(f"data{suffix}")
    match suffix:
        case ".csv":
            data.to_csv(path, sep=";", index=False)
        case ".xlsx":
            data.to_excel(path, index=False)
        case ".dta":
            data.to_stata(path, write_index=False, version=118)
        case ".parquet":
            data.to_parquet(path)
    return path


def write_workbook(**sheets):
    with pd.ExcelWriter("data.xlsx") as writer:
        for name, data in sheets.items():
            data.to_excel(writer, sheet_name=name, index=False)
    return Path("data.xlsx")


def write_stata(value_labels, **columns):
    pd.DataFrame(columns).to_stata("data.dta", write_index=False, value_labels=value_labels)
    return Path("data.dta")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["987", "450", "1.026", "2.310"], "'1.026' in row 3 .* may separate thousands"),
        (["987", "450", "1,026", "2,310"], "'1,026' in row 3.* pass --decimal ,"),
        (["1,026", "1,234,567"], "'1,026' in row 1.* separates thousands"),
        (["61,3", "1.026,5"], "'61,3' in row 1.* pass --decimal ,"),
        (["61.3", "70,5", "58.1"], "'70,5' in row 2"),
    ],
)
def test_read_data_rejects_ambiguous_numbers_stored_as_text(suffix, cells, message):
    path = write_table(pd.DataFrame({"a": cells, "b": 1}), suffix)
    with pytest.raises(TramlabError, match=message):
        read_data(path, CONTINUOUS_SPEC)


def test_read_data_rejects_excel_thousands_among_numbers():
    path = write_workbook(data=pd.DataFrame({"a": [987, 450, "1.026", "2.310"]}))
    with pytest.raises(TramlabError, match="'1.026' in row 3 .* may separate thousands"):
        read_data(path, {"a": ContinuousNode()})


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([987, "450", 1.026], [987, 450, 1.026]),
        ([0.1 + 0.7, " 61.3"], [0.1 + 0.7, 61.3]),
        ([70.5, "61,3"], [70.5, 61.3]),
    ],
)
def test_read_data_accepts_unambiguous_excel_text_among_numbers(cells, expected, decimal):
    path = write_workbook(data=pd.DataFrame({"a": cells}))
    assert list(read_data(path, {"a": ContinuousNode()}, decimal).a) == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("cell", ["61,3", "0,125", "-1234,567", "1,5e-3"])
def test_read_data_infers_decimal_comma_for_all_columns(suffix, cell):
    data = pd.DataFrame({"a": [cell, "2"], "b": ["1,250", "2,500"], "k": ["1,0", "0"]})
    actual = read_data(write_table(data, suffix), CONTINUOUS_SPEC | {"k": OrdinalNode(2)})
    expected = {"a": [float(cell.replace(",", ".")), 2], "b": [1.25, 2.5], "k": [1, 0]}
    assert actual.to_dict("list") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n61,3;987\n70,1;1,026\n", "may separate thousands"),
        ("a;b\n61,3;987\n70,1;1.026\n", "decimal mark"),
        ("a;b;note\n1,026;1;1,5\n2,310;2;2,5\n", "pass --decimal ,"),
    ],
)
def test_read_data_does_not_infer_decimal_comma_for_thousands(content, message):
    with pytest.raises(TramlabError, match=message):
        read_content(content, CONTINUOUS_SPEC)


@pytest.mark.parametrize(
    "content",
    [
        "a,b,c\n1,2,3\n4,6\n7,8,9\n",
        "a,b,c,\n1,2,3,\n4,6,\n7,8,9,\n",
        "a,b,c,note\n1,2,3,ok\n4,6,late\n7,8,9,ok\n",
        "a,b,c,note\n1,2,3,\n4,6,\n7,8,9,\n",
        "a,b,c,note\n1,2,3,\n4,6,late\n7,8,9,\n",
        "id,a,b,c\n1,1,2,3\n\n4,5,6\n3,7,8,9\n",
    ],
    ids=repr,
)
def test_read_data_rejects_row_with_missing_cell(content):
    with pytest.raises(TramlabError, match="Row 2 .* cells instead of"):
        read_content(content, CONTINUOUS_SPEC)


def test_read_data_rejects_missing_cell_before_column_with_same_labels():
    with pytest.raises(TramlabError, match="Row 2 .* has 2 cells instead of 3"):
        read_content("a,g,previous\n1,low,$high\n2,low\n")


@pytest.mark.parametrize(
    "content",
    [
        "a,g,note\n1,low\n2,$high,late\n",
        "g,a,note\nlow,1\n$high,2,late\n",
        "g,a,id,note\nlow,1,17\n$high,2,18,late\n",
        "g,a,site,score\nlow,1,north\n$high,2,south,5\n",
        "g,a,score\nlow,1\n$high,2\n",
        "g,a,score\nlow,1,\n$high,2,5\n",
    ],
    ids=repr,
)
def test_read_data_accepts_omitted_trailing_cells_that_cannot_shift(content):
    assert read_content(content).to_dict("list") == {"a": [1, 2], "g": ["low", "$high"]}


MEASUREMENTS = DATA[["a", "b"]].head(30)
ROW_LABELS = {
    "numbers": range(30),
    "codes": [f"P{index}" for index in range(30)],
    "names": np.resize(["Ann", "Max", "Bob"], 30),
}


def write_with_footer(suffix, row_labels, footer):
    rows = MEASUREMENTS.assign(id=row_labels)[["id", "a", "b"]].to_numpy(object).tolist()
    rows += [row or [None] * 3 for row in footer]
    return write_table(pd.DataFrame(rows, columns=["id", "a", "b"]), suffix)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("row_labels", "footer", "message"),
    [
        ("numbers", [[], ["Mean", 1, 2], ["SD", 3, 4]], r"rows 31, 32 \(beginning 'Mean'"),
        ("names", [[], ["Mean:", 1, 2], [], ["Std. Dev.", 3, 4]], "rows 31, 32 "),
        ("names", [[], ["SD", 3, 4]], "row 31 "),
        ("names", [["Total", 1, 2]], "row 31 "),
        ("names", [["N", 30, 30], ["Mean", 1, 2], ["SD", 3, 4]], "rows 31, 32, 33 "),
        ("names", [[], ["Mean", 1, 2], [], ["Eve", 1, 2], [], ["Mean", 3, 4]], "rows 31, 33 "),
        ("codes", [[], ["Mittelwert", 1, 2], ["Streuung", 3, 4]], "rows 31, 32 "),
        ("names", [[], [None, *MEASUREMENTS.mean().round(3)], [None, 1, 1]], "rows 31, 32 "),
        ("names", [[], ["Summe", *MEASUREMENTS.sum()]], "row 31 "),
    ],
)
def test_read_data_rejects_summary_rows(suffix, row_labels, footer, message):
    path = write_with_footer(suffix, ROW_LABELS[row_labels], footer)
    with pytest.raises(TramlabError, match=f"summary statistics .* {message}"):
        read_data(path, CONTINUOUS_SPEC)


def test_read_data_rejects_summary_label_in_r_row_names():
    with pytest.raises(TramlabError, match="summary statistics .* row 3 "):
        read_content('"a"\t"b"\n"1"\t1\t2\n"2"\t3\t6\n"Mean"\t2\t4\n', CONTINUOUS_SPEC)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("row_labels", "footer"),
    [
        (ROW_LABELS["numbers"], [[], [30, 1, 2]]),
        (ROW_LABELS["names"], [[], ["Eve", 1, 2]]),
        (ROW_LABELS["names"], [[], ["Max", 1, 2]]),
        (["ND"] * 30, [["SD", 1, 2]]),
        (np.resize(["good", "average", "poor"], 30), [["average", 1, 2]]),
    ],
)
def test_read_data_accepts_observation_that_resembles_summary(suffix, row_labels, footer):
    actual = read_data(write_with_footer(suffix, row_labels, footer), CONTINUOUS_SPEC)
    assert_same_values(actual, pd.concat([MEASUREMENTS, pd.DataFrame({"a": [1], "b": [2]})]))


@pytest.mark.parametrize(
    "first_sheet", [pd.DataFrame(), pd.DataFrame({"variable": ["a", "g"], "unit": ["kg", ""]})]
)
def test_read_data_finds_table_on_later_sheet(first_sheet):
    assert_same_values(read_data(write_workbook(notes=first_sheet, data=DATA), SPEC))


def test_read_data_prefers_complete_first_sheet():
    assert_same_values(read_data(write_workbook(data=DATA, subset=DATA.head()), SPEC))


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"pilot": DATA, "main": DATA}, "sheets 'pilot', 'main' .* 2 of the 2 nodes"),
        ({"other": DATA[["y"]]}, "sheets 'notes', 'other' .* 0 of the 2 nodes"),
        ({"data": DATA.rename(columns={"g": "gg"})}, "sheet 'data'.* Did you mean 'gg'"),
    ],
)
def test_read_data_names_sheets_in_error(sheets, message):
    with pytest.raises(TramlabError, match=message):
        read_data(write_workbook(notes=pd.DataFrame(), **sheets), SPEC)


def test_read_data_accepts_duplicate_stata_labels():
    labels = {1: "low", 2: "low", 3: "$high"}
    columns = {"unused": [1, 2, 3], "g": [1, 2, 3], "a": [1, 2, 7]}
    path = write_stata(dict.fromkeys(columns, labels), **columns)
    assert read_data(path, SPEC).to_dict("list") == {"a": [1, 2, 7], "g": ["low", "low", "$high"]}


@pytest.mark.parametrize(
    ("node", "codes", "labels", "expected"),
    [
        (ContinuousNode(), [0, 2.5, 90], {90: "90 or more"}, [0, 2.5, 90]),
        (ContinuousNode(), [1, 2], {1: "10", 2: "20.5"}, [10, 20.5]),
        (OrdinalNode(["no", "yes"]), [1, 2, 1], {1: "yes", 2: "no"}, ["yes", "no", "yes"]),
        (OrdinalNode(2), [1, 0], {0: "no", 1: "yes"}, [1, 0]),
        (OrdinalNode([1, 2, 3]), [1, 2, 3], {1: "low", 3: "high"}, [1, 2, 3]),
        (OrdinalNode(3), [1, 2], {1: "0", 2: "1"}, [0, 1]),
    ],
)
def test_read_data_selects_stata_codes_or_labels(node, codes, labels, expected):
    assert list(read_data(write_stata({"x": labels}, x=codes), {"x": node}).x) == expected


def test_read_data_orders_stata_labels_as_node_does():
    spec = {"x": OrdinalNode(["no", "yes"])}
    data = read_data(write_stata({"x": {1: "yes", 2: "no"}}, x=[1, 2, 1]), spec)
    assert list(read_columns(data, spec, spec)["x"]) == [1, 0, 1]


def test_read_data_rejects_encoded_stata_text_for_continuous_node():
    path = write_stata({"x": {1: "12 kg", 2: "9 kg"}}, x=[1, 2])
    with pytest.raises(TramlabError, match="'12 kg' in row 1"):
        read_data(path, {"x": ContinuousNode()})


@pytest.mark.parametrize(
    "data",
    [DATA.set_index("a"), DATA.set_index(["g", "a"]), DATA.set_index("a", drop=False)],
    ids=["index", "MultiIndex", "index and column"],
)
def test_read_data_reads_parquet_index(data):
    assert_same_values(read_data(write_table(data, ".parquet"), SPEC))


def test_read_data_reads_parquet_range_index():
    data = pd.DataFrame({"b": [5, 7]}, index=pd.RangeIndex(2020, 2022, name="a"))
    actual = read_data(write_table(data, ".parquet"), CONTINUOUS_SPEC)
    assert actual.to_dict("list") == {"a": [2020, 2021], "b": [5, 7]}


def test_read_data_rejects_parquet_category_order_that_contradicts_node():
    data = pd.DataFrame({"x": pd.Categorical(["Yes", "No"], ["Yes", "No"], ordered=True)})
    with pytest.raises(TramlabError, match="is ordered as"):
        read_data(write_table(data, ".parquet"), {"x": OrdinalNode(["no", "yes"])})


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize(("file_form", "node_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_read_data_matches_labels_in_other_normal_form(suffix, dtype, file_form, node_form):
    cells, labels = (
        [unicodedata.normalize(form, label) for label in ("élevé", "Élevé", "mäßig")]
        for form in (file_form, node_form)
    )
    path = write_table(pd.DataFrame({"g": cells}, dtype=dtype), suffix)
    assert list(read_data(path, {"g": OrdinalNode(labels)}).g) == labels

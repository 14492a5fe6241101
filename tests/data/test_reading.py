"""The command reads files as people save them."""

import csv
import gzip
import io
import json
import re
import tracemalloc
import uuid
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastsvdd.data.delimited import read_delimited
from fastsvdd.data.schema import Schema
from fastsvdd.data.sources import Batch
from tests.command_line import HEALTHY, WEEK, table, text
from tests.support import gaussian

NUMBERS = pd.DataFrame((gaussian(200, 3) * [5, 200, 4] + [60, 1500, 45]).round(2), columns=["a", "b", "c"])


def zipped(frame):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("inner.csv", text(frame))
    return buffer.getvalue()


def workbook(frame):
    pytest.importorskip("openpyxl")
    frame.to_excel(buffer := io.BytesIO(), index=False, startrow=2)
    return buffer.getvalue()


FORMS = {
    "decimal commas.csv": lambda frame: text(frame, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
    "quoted commas.csv": lambda frame: text(frame, decimal=",", quoting=1),
    "tabs.tsv": lambda frame: text(frame, sep="\t", date_format="%m/%d/%Y %I:%M %p"),
    "bars.txt": lambda frame: text(frame, sep="|"),
    "mark and crlf.CSV": lambda frame: "\ufeff" + text(frame, lineterminator="\r\n"),
    "empty rows.csv": lambda frame: "\n" + text(frame).replace("\n", "\n\n,,,,,\n", 9) + "\n\n",
    "title.csv": lambda frame: "Pump 7 export\nMade,2024-05-01\n\n" + text(frame),
    "padded title.csv": lambda frame: "Pump 7 export;;;;;\n;;;;;\n" + text(frame, sep=";"),
    "units row.csv": lambda frame: text(frame).replace("\n", "\nUTC,,°C,kPa,,\n", 1),
    "two headers.csv": lambda frame: "Log,Log,Oil,Oil,Log,Log\n" + text(frame),
    "no header.csv": lambda frame: text(frame, header=False),
    "no header and commas.csv": lambda frame: text(frame.iloc[:, 2:5], header=False, sep=";", decimal=","),
    "names.csv": lambda frame: text(frame.rename(columns=lambda name: f" {name.upper().replace(' ', '_')} ")),
    "spaces and case.csv": lambda frame: text(frame.iloc[:, :5]).replace(",", " , ").replace("idle", "IDLE", 7),
    "index.csv": lambda frame: frame.to_csv(),
    "last separator.csv": lambda frame: text(frame).replace("\n", ",\n").replace(",\n", "\n", 1),
    "packed.csv.gz": lambda frame: gzip.compress(text(frame).encode()),
    "packed.zip": zipped,
    "table.parquet": lambda frame: frame.astype({"mode": "category"}).to_parquet(),
    "book.xlsx": workbook,
    "units.csv": lambda frame: text(frame.assign(température=frame.température.map("{} °C".format))),
    "lines.jsonl": lambda frame: frame.to_json(orient="records", lines=True, date_format="iso"),
    "list.json": lambda frame: frame.to_json(orient="records", date_format="iso", indent=1),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_result(run, tmp_path, name):
    expected = table(run("score model week.csv")).anomaly_score
    for prefix, frame in (("healthy ", HEALTHY), ("week ", WEEK)):
        contents = FORMS[name](frame)
        (tmp_path / (prefix + name)).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    run(["fit", f"healthy {name}", "-o", "other", "--set", "width=64"])
    for model, data in (("model", f"week {name}"), ("other", "week.csv"), ("other", f"week {name}")):
        assert table(run(["score", model, data])).anomaly_score.equals(expected)


@pytest.mark.parametrize("names", [[400, 410, 420], [0, 1, 2]])
def test_a_header_of_numbers_is_a_header(run, names):
    pd.DataFrame(gaussian(50, 3), columns=names).to_csv("spectra.csv", index=False)
    assert re.search(f"on 50 rows.*\nColumns used: {', '.join(map(str, names))}\n", run("fit spectra.csv -o other").out)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"a,b\n", "no rows"),
        (text(HEALTHY).encode("cp1252"), "--encoding cp1252"),
        (text(HEALTHY).encode("utf-16"), "--encoding utf-16"),
        (b"a\tb\n1,234\t2\n2,345\t1\n", "decimals or thousands"),
        (b"value\n1,5\n2,25\n3,5\n1,75\n", "one column with decimal commas"),
        (b'a,b\n1,2\n3,"4\n5,6\n', "line 3: a quotation mark"),
        (b"a,b\n1,2\n3,1\n7\n5,6\n", "line 4 has another number of cells"),
        (b'a,b\n1,"x\n5,y\n7,"z"\n', "line 2: a quotation mark"),
        (b"a,b\n1,2,3\n4,1,1\n2,7,2\n", "line 1: the header has another number"),
        (b"a,b\n1," + b"x" * 18_000_000 + b"\n2,y\n", "a line of more than"),
        (b"name,b\nx,2\ny,1\nx,7\nTotal,10\n", "line 5 is a summary"),
        (b",a,b\n0,ERR,2.5\n1,1.2,2.6\n2,1.4,2.2\n3,1.1,2.0\n", "line 2: column 'a' holds numbers"),
        (b"a,a\n1,2\n3,1\n0,6\n", "2 columns named 'a'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_gets_its_cause(run, tmp_path, contents, cause):
    (tmp_path / "odd.csv").write_bytes(contents)
    assert cause in run("fit odd.csv -o other", 1).err


@given(st.lists(st.lists(st.text('a,"\n 1;', max_size=4), min_size=2, max_size=2), min_size=1), st.integers(1, 9))
def test_cells_and_lines_do_not_depend_on_where_the_text_is_cut(notes, size):
    rows = [[str(at), *pair] for at, pair in enumerate(notes)]
    csv.writer(written := io.StringIO(), lineterminator="\n").writerows([["n", "a", "b"], *rows])
    lines = written.getvalue().splitlines(keepends=True)
    pieces = ("".join(lines[at : at + size]) for at in range(0, len(lines), size))
    batch = Batch.joined(list(read_delimited("text", pieces, ",", None, Schema())))
    assert [
        list(row) for row in zip(*(cells.fill_null("").to_pylist() for cells in batch.columns), strict=True)
    ] == rows
    spans = [1 + "".join(row).count("\n") for row in rows]
    assert batch.lines.tolist() == (2 + np.cumsum(spans) - spans).tolist()


def test_an_inch_mark_before_quoted_notes_is_read_as_pandas_reads_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fastsvdd.data.text._PIECE_BYTES", 1000)
    frame = HEALTHY.assign(note=["INCH", *(f"seen,\nagain {at}" for at in range(399))])
    (tmp_path / "notes.csv").write_text(text(frame).replace("INCH", '3" pipe'), newline="")
    assert table(run("score model notes.csv")).note.equals(pd.read_csv("notes.csv").note)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("first", ["999,,", "ERR,1500,45", "900,9000,90000", "ERR,,"])
def test_the_first_row_of_a_file_without_a_header_is_scored(run, tmp_path, first, header):
    NUMBERS.to_csv("old.csv", index=False, header=header)
    (tmp_path / "new.csv").write_text(f"{first}\n{text(NUMBERS[:30], header=False)}")
    run("fit old.csv -o other")
    scored = table(run("score other new.csv"))
    assert len(scored) == 31
    assert scored.top_reason.notna()[0]
    assert table(run("outliers new.csv --top 31 -o -")).line.min() == 1


def test_a_first_row_of_one_word_is_no_header_where_training_had_none(run, tmp_path):
    NUMBERS.to_csv("old.csv", index=False, header=False)
    (tmp_path / "new.csv").write_text("ERR,ERR,ERR\n60,1500,45\n")
    run("fit old.csv -o other")
    assert table(run("score other new.csv")).column_1.tolist() == ["ERR", "60"]


def test_a_model_remembers_the_decimal_mark_until_a_file_plainly_differs(run, tmp_path):
    NUMBERS.to_csv("german.csv", index=False, sep=";", decimal=",")
    run("fit german.csv -o other")
    for contents, value in (("a;b;c\n60;1.500;45", 1500), ("a;b;c\n60.5;1.500;45", 1.5), ("a,b,c\n60,1.500,45", 1.5)):
        (tmp_path / "new.csv").write_text(contents)
        run("score other new.csv -o out.parquet")
        assert pd.read_parquet("out.parquet").b[0] == value


def test_another_unit_than_in_training_is_an_error(run):
    for name, unit in (("old.csv", "kg"), ("new.csv", "lb")):
        NUMBERS.assign(a=NUMBERS.a.astype(str) + f" {unit}").to_csv(name, index=False)
    assert "a (kg)" in run("fit old.csv -o other").out
    assert "holds numbers in kg, but here has" in run("score other new.csv", 1).err


def test_codes_reach_parquet_as_they_were_written(run):
    codes = NUMBERS.assign(zip=["00501", "10001"] * 100, account=["1234567890123456789", "1234567890123456788"] * 100)
    codes.to_csv("codes.csv", index=False)
    assert "zip (2 categories), account (2 categories)" in run("fit codes.csv -o other").out
    run("score other codes.csv -o out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet")[codes.columns], codes)


@pytest.mark.parametrize("kind", [pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_text_stays_text_whatever_its_type(run, kind):
    pq.write_table(pa.table(WEEK.drop(columns="note")).append_column("x", pa.array(["=1+1"] * 60, kind)), "x.parquet")
    assert set(table(run("score model x.parquet")).x) == {"'=1+1"}


def test_parquet_with_binary_columns_and_lists(run):
    identifiers = [uuid.UUID(int=at * 2**100).bytes for at in range(200)]
    columns = {"key": pa.array(identifiers, pa.uuid()), "blob": [b"\xff"] * 200, "x": NUMBERS.to_numpy().tolist()}
    pq.write_table(given := pa.table(columns), "odd.parquet")
    assert (
        "used: x[0], x[1], x[2]\nColumns left out: key (binary), blob (binary)\n" in run("fit odd.parquet -o other").out
    )
    assert table(run("score other odd.parquet")).key[1] == str(uuid.UUID(int=2**100))
    run("score other odd.parquet -o out.parquet")
    assert pq.read_table("out.parquet").select(list(columns)).to_pylist() == given.to_pylist()
    assert len(table(run("outliers odd.parquet --top 3 -o -"))) == 3


def test_a_partitioned_folder(run):
    pq.write_to_dataset(pa.table(HEALTHY), "parts", partition_cols=["mode"])
    assert "mode (2 categories)" in run("fit parts -o other").out
    expected = table(run("score model healthy.csv")).anomaly_score
    assert np.array_equal(table(run("score model parts")).sort_values("id").anomaly_score, expected)


@pytest.fixture
def book():
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["a", "b", "c"], *NUMBERS.to_numpy().tolist()]:
        book.active.append(row)
    return book


def scored_book(run, book):
    book.save("book.xlsx")
    run("fit book.xlsx -o other")
    run("score other book.xlsx -o out.parquet")
    return pd.read_parquet("out.parquet")


def test_a_typed_cell_is_never_read_as_text(run, book):
    for cell, value in {"A2": 1.625, "B2": "0,38", "B3": 1.625, "B4": "1.625"}.items():
        book.active[cell] = value
    scored = scored_book(run, book)
    assert [scored.a[0], *scored.b[:3]] == [1.625, 0.38, 1.625, 1625]


def test_a_workbooks_hidden_sheet_merged_cells_and_formulas(run, book):
    sheet = book.active
    book.create_sheet("lookup", 0).sheet_state = "hidden"
    book.active = 1
    sheet.merge_cells("A2:A4")
    assert scored_book(run, book).a[:4].tolist() == NUMBERS.a[[0, 0, 0, 3]].tolist()
    sheet["C9"] = "=A9+1"
    book.save("book.xlsx")
    assert "cell C9: a formula has no stored value" in run("fit book.xlsx -o other", 1).err


def test_one_long_note_takes_no_more_memory_than_its_own(run):
    frame = (
        pd.DataFrame(gaussian(300, 60)).add_prefix("x").assign(note=["x" * 30_000, *map("note {}".format, range(299))])
    )
    frame.to_csv("long.csv", index=False)
    tracemalloc.start()
    run("fit long.csv -o other --set width=64")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def rewritten(change):
    """Changes the markup of book.xlsx, as other programs would have written it."""
    with zipfile.ZipFile("book.xlsx") as archive:
        parts = {name: change(archive.read(name).decode()) for name in archive.namelist()}
    with zipfile.ZipFile("book.xlsx", "w") as archive:
        for name, markup in parts.items():
            archive.writestr(name, markup)


def strict(markup):
    markup = markup.replace("schemas.openxmlformats.org/spreadsheetml/2006", "purl.oclc.org/ooxml/spreadsheetml")
    markup = markup.replace("schemas.openxmlformats.org/officeDocument/2006", "purl.oclc.org/ooxml/officeDocument")
    return markup.replace("<workbook ", '<workbook conformance="strict" ')


def test_a_strict_workbook_and_a_far_styled_cell_are_read(run, book):
    expected = scored_book(run, book)
    rewritten(strict)
    far = '<row r="1048576"><c r="XFD1048576" s="0"{}</row></sheetData>'
    rewritten(lambda markup: markup.replace("</sheetData>", far.format("/>")).replace("A1:C201", "A1:XFD1048576"))
    run("score other book.xlsx -o out.parquet")
    assert pd.read_parquet("out.parquet").equals(expected)
    rewritten(lambda markup: markup.replace('s="0"/></row></sheetData>', 's="0"></c></row></sheetData>'))
    run("score other book.xlsx -o out.parquet")
    rewritten(lambda markup: markup.replace('s="0"></c>', 's="0"><v>1</v></c>'))
    assert "as far out as XFD1048576" in run("score other book.xlsx", 1).err


def test_a_formulas_zero_counts_only_if_it_was_computed(run, book):
    book.active["C9"] = "=A9-A9"
    book.save("book.xlsx")
    rewritten(lambda markup: re.sub(r"</f><v ?/>|</f><v></v>", "</f><v>0</v>", markup))  # As XlsxWriter has it.
    assert "cell C9: a formula has no stored value" in run("fit book.xlsx -o other", 1).err
    rewritten(lambda markup: markup.replace('fullCalcOnLoad="1"', ""))
    assert "200 rows" in run("fit book.xlsx -o other").out


def test_an_encoding_that_has_failed_is_not_recommended(run, tmp_path):
    (tmp_path / "japanese.csv").write_bytes(text(NUMBERS.rename(columns={"a": "温度、　"})).encode("cp932"))
    message = run("fit japanese.csv -o other --encoding cp1252", 1).err
    assert "--encoding cp1252" not in message
    assert "--encoding cp932" in message
    assert "温度" in run("fit japanese.csv -o other --encoding cp932").out


@pytest.mark.parametrize("as_lines", [True, False])
def test_json_with_gaps_and_mixed_types_is_the_same_table_as_in_csv(run, tmp_path, as_lines):
    frame = WEEK.astype({"time": str, "oil pressure": object, "note": object})
    frame.loc[3, "température"], frame.loc[4, "oil pressure"], frame.loc[6, "note"] = np.nan, "ERR", 1984
    frame.to_csv("odd.csv", index=False)
    rows = frame.to_dict("records")
    (tmp_path / "odd.json").write_text("\n".join(map(json.dumps, rows)) if as_lines else json.dumps(rows))
    for line in ("score model odd.{}", "outliers odd.{} --top 9 -o -"):
        from_json, from_csv = (table(run(line.format(suffix))) for suffix in ("json", "csv"))
        assert from_json.anomaly_score.equals(from_csv.anomaly_score)
        assert from_json.note.equals(from_csv.note)


@pytest.mark.parametrize("space", ["\u00a0", "\u202f"])
def test_a_no_break_space_in_a_logs_numbers_changes_nothing(run, space):
    log = HEALTHY[["time"]].assign(flow=(HEALTHY.température * 100).round(1))
    log.to_csv("plain.csv", index=False)
    log.assign(flow=log.flow.map("{:,} ".format).replace("[, ]", space, regex=True)).to_csv("spaced.csv", index=False)
    scores = []
    for name in ("plain.csv", "spaced.csv"):
        run(f"fit {name} --method series -o other")
        run(f"score other {name} -o out.parquet")
        scores.append(pd.read_parquet("out.parquet"))
    assert scores[0].equals(scores[1])


def test_one_decimal_comma_does_not_make_thousands_of_the_other_cells(run, tmp_path):
    frame = pd.DataFrame(gaussian(200, 2) + 60, columns=["a", "b"]).map("{:.3f}".format)
    frame.to_csv("old.csv", index=False)
    frame.loc[7, "a"] = "60,5"
    frame.to_csv("new.csv", index=False)
    run("fit old.csv -o other")
    assert table(run("score other new.csv")).is_anomaly.mean() < 0.1


def test_one_odd_cell_does_not_overrule_the_decimal_mark_of_training(run, tmp_path):
    NUMBERS.to_csv("german.csv", index=False, sep=";", decimal=",")
    run("fit german.csv -o other")
    (tmp_path / "new.csv").write_text("a;b;c\n60.5;1.500;45\n" + "60;1.500;45\n" * 2)
    assert "'60.5'" in run("score other new.csv -o out.parquet").err
    assert pd.read_parquet("out.parquet").b.tolist() == [1500] * 3


@pytest.mark.parametrize("cut", range(3, 8))
@pytest.mark.parametrize("pause", [[], [""]])
def test_a_live_pipe_keeps_cells_of_several_lines_and_survives_stray_quotation_marks(cut, pause):
    lines = ["a,b\n", "1,2\n", "3,4\n", '5,"cut off\n', "6,7\n", '8,"two\n', 'lines"\n', '9,"last\n']
    pieces = ["".join(lines[:cut]), *pause * (cut != 6), "".join(lines[cut:])]
    batch = Batch.joined(read_delimited("pipe", iter(pieces), None, None, Schema(), live=True))
    assert batch.columns[0].to_pylist() == ["1", "3", "5", "6", "8", "9"]
    assert (batch.lines[batch.broken].tolist(), batch.columns[1][4].as_py()) == ([4, 8], "two\nlines")


def test_a_point_that_may_group_thousands_beside_new_semicolons_is_named(run, tmp_path):
    NUMBERS.to_csv("old.csv", index=False)
    run("fit old.csv -o other")
    for last, is_open in (("45", True), ("45,5", False), ("45.5", False)):
        (tmp_path / "new.csv").write_text(f"a;b;c\n60;1.500;{last}\n60;1.500;{last}")
        assert ("--decimal" in run("score other new.csv").err) == is_open


def test_a_slow_pipe_waits_for_its_decimal_mark_as_a_file_would():
    lines = ["a;b\n", "2.500;60\n", "2.400;61,5\n", "2.300;62,5\n"]
    assert len(read_delimited("pipe", iter(lines), None, None, Schema(), live=True).first) == 2


def test_a_cell_too_many_in_a_slow_pipes_first_row_spoils_only_that_row():
    source = read_delimited("pipe", iter(["a,b\n", "1,2,oops\n", "3,4\n", "5,6\n"]), None, None, Schema(), live=True)
    assert source.header == ["a", "b"]
    assert [broken for batch in source for broken in batch.broken] == [True, False, False]

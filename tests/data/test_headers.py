"""Which row of a file names its columns, and which rows are data."""

import pandas as pd
import pytest

from fastsvdd.data.schema import Schema
from fastsvdd.data.tables import Table
from tests.command_line import table
from tests.support import gaussian

pytestmark = pytest.mark.filterwarnings("ignore:.*taken for units")
NAMES = ["pump A flow", "pump A power", "pump B flow", "pump B power"]


def rows(columns, count=30):
    return pd.DataFrame(gaussian(count, columns) + 50).round(2).to_csv(index=False, header=False)


def read(tmp_path, contents):
    (tmp_path / "table.csv").write_text(contents)
    found = Table.read([tmp_path / "table.csv"], Schema())
    return found.first.header, len(found)


@pytest.mark.parametrize(
    "above",
    [
        "# logger 7, firmware 1.2\n",
        "# logger seven,firmware one\n",
        "// exported by someone, somewhere\n",
        "Exported by the logger, in the north hall\n",
        "# one\n# two\n# three, four\n" * 20,
        "Location,Hamburg harbour\n\n",
        "Location,Hamburg harbour\nMade,2024-05-01\n",
    ],
    ids=lambda above: above[:12],
)
def test_a_line_above_the_header_is_no_header_although_it_has_as_many_cells(tmp_path, above):
    assert read(tmp_path, f"{above}flow,power\n{rows(2)}") == (["flow", "power"], 30)


def test_a_comment_is_the_header_if_nothing_else_is(tmp_path):
    assert read(tmp_path, f"# flow,power\n{rows(2)}") == (["# flow", "power"], 30)
    assert read(tmp_path, "# by hand, today\nkind,size\n" + "a,big\nb,small\n" * 5) == (["kind", "size"], 10)


@pytest.mark.parametrize(
    "first", ["sensor offline,not calibrated,45", "sensor offline,not calibrated,disconnected", "ERR,ERR,ERR"]
)
def test_a_first_row_with_long_words_is_data(tmp_path, first):
    assert read(tmp_path, f"a,b,c\n{first}\n{rows(3)}") == (["a", "b", "c"], 31)


def test_one_word_in_the_first_row_makes_no_header(tmp_path):
    assert read(tmp_path, f"ERR,45\n{rows(2)}") == (["", ""], 31)


def test_a_header_may_leave_its_first_cell_empty(tmp_path):
    assert read(tmp_path, f",flow\n{rows(2)}") == (["", "flow"], 30)


@pytest.mark.parametrize("upper", ["pump A,pump A,pump B,pump B", "pump A,,pump B,"])
@pytest.mark.parametrize("units", ["", "l/s,kW,l/s,kW\n"])
def test_two_levels_of_names_are_joined(tmp_path, upper, units):
    assert read(tmp_path, f"Plant 7\n{upper}\nflow,power,flow,power\n{units}{rows(4)}") == (NAMES, 30)


def test_two_levels_of_names_in_a_workbook_match_those_of_a_csv_file(run):
    frame = pd.DataFrame(gaussian(99, 4), columns=pd.MultiIndex.from_product([["pump A", "pump B"], ["flow", "power"]]))
    frame.round(2).to_excel("pumps.xlsx")
    frame.round(2).to_csv("pumps.csv", index=False)
    assert f"Columns used: {', '.join(NAMES)}\n" in run("fit pumps.xlsx -o other").out
    first, second = (table(run(f"score other pumps.{suffix}")).anomaly_score for suffix in ("xlsx", "csv"))
    assert first.equals(second)


def test_spaces_between_numbers_need_a_word_from_the_user(run, tmp_path):
    lines = "".join(f"{50 + at % 7} {400 + at % 11}\n" for at in range(60))
    for header in ("a b\n", ""):
        (tmp_path / "spaces.txt").write_text(header + lines)
        assert "several with spaces between" in run("fit spaces.txt -o other", 1).err
    (tmp_path / "spaces.txt").write_text(f"a b\n{lines}")
    assert "used: a, b\n" in run(["fit", "spaces.txt", "-o", "other", "--separator", " "]).out
    assert table(run("score other spaces.txt")).b[0] == 400
    (tmp_path / "grouped.csv").write_text(f"amount\n{lines}")
    assert "used: amount\n" in run("fit grouped.csv -o other").out


def test_sentences_below_the_header_are_no_units(tmp_path):
    assert read(tmp_path, f"a,b\nsensor offline,not calibrated\n{rows(2)}") == (["a", "b"], 31)
    assert read(tmp_path, f"a,b\nlitres/min,kilopascal\n{rows(2)}") == (["a", "b"], 30)


def test_ten_unevenly_rising_wavelengths_are_a_header(tmp_path):
    names = [str(400 + at**2) for at in range(11)]
    assert read(tmp_path, f"{','.join(names)}\n{rows(11, 12)}") == (names, 12)

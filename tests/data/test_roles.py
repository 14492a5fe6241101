"""What the library takes each column for, and how it reads cells."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastsvdd
from fastsvdd.data import cells
from fastsvdd.data.roles import role_of
from fastsvdd.data.times import TimeReader

RNG = np.random.default_rng(0)
VALUES = RNG.normal(60, 9, 600)
HOURS = pd.date_range("2026-01-01", periods=600, freq="h")
COLUMNS = [
    ("load", [f"{value:.1f}%" for value in VALUES], "number %"),
    ("price", [f"${value * 30:,.2f}" for value in VALUES], "number $"),
    ("price", [f"USD {value:.2f}" for value in VALUES], "number USD"),
    ("price", [f"{value - 60:.2f} €".replace(".", ",") for value in VALUES], "number €"),
    ("mass", [f"{value:.2f} {'g' if value > 60 else 'kg'}" for value in VALUES], "numbers with several units"),
    ("day", HOURS.strftime("%Y%m%d").astype(int), "time"),
    ("x", HOURS.strftime("%d-%b"), "time"),
    ("x", HOURS.strftime("%d.%m.%y %H:%M"), "time"),
    ("created_at", 1767225600 + RNG.integers(10**6, size=600), "time"),
    ("date", 46023 + np.arange(600) // 24 * 1.0, "time"),
    ("order_id", 5000 + np.arange(600) // 3, "identifier"),
    ("order_id", RNG.permutation(5000 + np.arange(600) // 3), "identifier"),
    ("basket", 5000 + np.arange(600) // 3, "counter"),
    ("basket", [f"B-{at // 3}" for at in range(600)], "identifier"),
    ("n", np.cumsum(RNG.integers(1, 40, 600)), "counter"),
    ("elapsed", np.arange(600) / 10, "counter"),
    ("account", 10**18 + RNG.integers(10**9, size=600), "identifier"),
    ("age", np.sort(VALUES.round()), "number"),
    ("age", np.sort(RNG.integers(18, 90, 600)), "number"),
    ("salary", np.sort((VALUES * 1000).round())[::-1], "number"),
    ("depth", np.sort(RNG.uniform(0, 1, 600)), "number"),
    ("air quality index", VALUES.round(), "number"),
    ("version", RNG.choice(["1.2.3", "1.10.0", "2.0.11"], 600), "category"),
    ("machine", RNG.choice(["M1", "M2", "M3"], 600), "category"),
    ("store_id", RNG.integers(8, size=600), "category"),
    ("merchant", [f"shop {rank}" for rank in RNG.zipf(1.3, 600) % 5000], "category"),
    ("zip", RNG.choice(["00501", "10001"], 600), "category"),
    ("note", [f"part {at} was checked" for at in range(600)], "free text"),
    ("spare", ["NA"] * 600, "empty"),
]


@pytest.mark.parametrize(("name", "values", "role"), COLUMNS, ids=[f"{name}: {role}" for name, _, role in COLUMNS])
def test_a_column_has_its_role_whether_it_is_typed_or_text(name, values, role):
    for column in (pa.array(values), cells.as_text(pa.array(values))):
        assert " ".join(role_of(name, column)).strip() == role


@given(
    st.integers(-(10**11), 10**11),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "{} €", "{}\u00a0€", "€{}"]),
)
def test_an_amount_is_read_however_it_is_spelled(cents, marks, form):
    digits = form.format(f"{abs(cents) / 100:,.2f}".translate(str.maketrans(",.", marks)))
    column = pa.array([f"-{digits}", f"({digits})", f" {digits} ", "n/a", "broken"])
    assert cells.decimal_mark([column]) == marks[1]
    values = cells.read_numbers(column, marks[1], "".join(cells.units_in(cells.sample_of(column))))
    np.testing.assert_array_equal(values, np.array([-1, -1, 1, np.nan, np.nan]) * (abs(cents) / 100))
    assert cells.words_in(column, np.isnan(values)).tolist() == [4]


@pytest.mark.parametrize("spelling", ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M:%S"])
def test_times_are_read(spelling):
    assert np.array_equal(TimeReader().dates(pa.array(HOURS[:100].strftime(spelling))), HOURS[:100])


@pytest.mark.parametrize("odd", ["4111111111111111", "0070", "70 Kg", "3.5", "ERR", "2026-01-01"])
def test_one_odd_cell_changes_no_role(odd):
    for name, values, role in [*COLUMNS[:-1], ("amount", 1000 + np.abs(VALUES * 50).astype(int), "number")]:
        written = cells.as_text(pa.array(values)).to_pylist()
        assert " ".join(role_of(name, pa.array([*written[:99], odd, *written[100:]]))).strip() == role, name


@pytest.mark.parametrize(("form", "odd"), [("{:.0f}", "4111111111111111"), ("{:.0f} kg", "6000 Kg")])
def test_an_odd_cell_hides_no_outlier(form, odd):
    written = [form.format(value * 100) for value in VALUES]
    written[7], written[9] = odd, form.format(700_000)
    found = fastsvdd.find_outliers(pd.DataFrame({"amount": written, "other": VALUES[::-1]}))
    assert found.roles["amount"] == "number"
    assert [each.row for each in found[:2] if each.row in (7, 9)] == ([9] if "Kg" in odd else [7, 9])


def test_one_short_vector_is_an_empty_cell():
    vectors = np.random.default_rng(0).normal(size=(200, 3)).tolist()
    vectors[7] = [0.0]
    assert fastsvdd.find_outliers({"embedding": vectors})[0].row == 7


@pytest.mark.parametrize(("run", "role"), [(10, "identifier"), (12, "category")])
def test_a_code_that_lasts_for_over_ten_rows_names_a_shop_and_not_an_order(run, role):
    assert role_of("basket", pa.array([f"B-{at // run}" for at in range(600)]))[0] == role


@pytest.mark.parametrize(("labels", "role"), [(20, "category"), (30, "free text")])
def test_over_twenty_labels_that_hardly_recur_are_free_text(labels, role):
    assert role_of("note", pa.array([f"as in part {at}" for at in range(labels)]))[0] == role


def test_dates_in_eight_digits_are_times_under_any_name():
    assert role_of("x", pa.array(19990101 + np.arange(28)))[0] == "time"


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%Y%m%d", "%d.%m.%y %H:%M", "%d %b %Y", "%b %d, %Y %I:%M %p"])
def test_a_day_that_its_month_lacks_is_no_time(spelling):
    days = pd.date_range("2031-01-01", "2031-04-03")
    written = [*days.strftime(spelling), pd.Timestamp("2031-02-28").strftime(spelling).replace("28", "30")]
    assert np.array_equal(TimeReader().dates(pa.array(written)), [*days.to_numpy(), np.datetime64("NaT")], True)

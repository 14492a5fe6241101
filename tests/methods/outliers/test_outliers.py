"""The strangest rows of one table, and their reasons."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from threadpoolctl import threadpool_info

from fastsvdd import find_outliers
from fastsvdd.core.reasons import Reason
from tests.support import gaussian


def trips(count=2000):
    rng = np.random.default_rng(0)
    miles, start = (
        rng.uniform(1, 15, count),
        pd.Timestamp("2026-03-01") + pd.to_timedelta(rng.integers(10**6, size=count), "s"),
    )
    return pd.DataFrame(
        {
            "trip_id": np.arange(count),
            "start": start,
            "end": start + pd.to_timedelta((180 * miles + rng.normal(200, 40, count)).round(), "s"),
            "miles": miles.round(2),
            "fare": (3 + 2.5 * miles + rng.normal(0, 0.5, count)).round(2),
            "payment": rng.choice(["card", "Cash", "cash "], count),
            "zone": [f"zone {rank % 300}" for rank in rng.zipf(1.2, count)],
            "note": [f"driver's note {at}" for at in range(count)],
        }
    )


TRIPS = trips()
FAULTY = TRIPS.copy()
FAULTY.loc[10, "fare"] *= 10
FAULTY.loc[20, "end"] += timedelta(hours=3)
FAULTY.loc[30, "payment"] = "crad"
FAULTY.loc[40, "miles"] = np.nan
FAULTY.loc[TRIPS.miles.idxmax(), "fare"] = 8  # An ordinary fare, but not for this trip.


def rows_of(found):
    return [outlier.row for outlier in found]


def test_the_top_shows_each_kind_of_fault_with_the_value_that_was_there():
    found = find_outliers(FAULTY, top=5)
    reasons, longest = {outlier.row: outlier.reasons[0] for outlier in found}, TRIPS.miles.idxmax()
    assert reasons.keys() == {10, 20, 30, 40, longest}
    assert reasons[10] == ("fare", FAULTY.fare[10], pytest.approx(TRIPS.fare[10], abs=2))
    assert reasons[longest] == ("fare", 8, pytest.approx(TRIPS.fare[longest], abs=2))
    assert reasons[20][:2] == ("end - start", FAULTY.end[20] - FAULTY.start[20])
    assert abs(reasons[20].expected - (TRIPS.end[20] - TRIPS.start[20])) < timedelta(minutes=3)
    assert reasons[30][:2] == ("payment", "crad")
    assert reasons[40] == ("miles", None, pytest.approx(TRIPS.miles[40], abs=1))
    assert [found.roles[name] for name in ("trip_id", "start", "note")] == ["identifier", "time", "free text"]


def test_every_form_of_a_table_gives_the_same_result_and_that_makes_a_frame():
    polars, expected = pytest.importorskip("polars"), find_outliers(FAULTY)
    for form in (pa.table(FAULTY), polars.from_pandas(FAULTY), FAULTY.iloc[:, ::-1], FAULTY.astype(str)):
        assert find_outliers(form) == expected
    assert [outlier[:3] for outlier in find_outliers(FAULTY, top=3)] == [outlier[:3] for outlier in expected[:3]]
    expected[0].reasons.extend([Reason("a", "x", None), Reason("b", timedelta(1), timedelta(2))])
    for library in (pd, polars):
        assert list(library.DataFrame(expected).columns) == ["row", "score", "p_value", "reasons"]
        assert list(library.DataFrame(expected)["row"]) == rows_of(expected)


@pytest.mark.parametrize("share", [0.01, 0.05, 0.1])
@pytest.mark.parametrize("spread", [0, 0.1])
def test_a_cluster_of_bad_rows_does_not_hide_itself(share, spread):
    rows, count = gaussian(2000, 8), int(2000 * share)
    rows[:count] = 5 + spread * rows[:count]
    assert set(rows_of(find_outliers(rows))[:count]) == set(range(count))


@pytest.mark.parametrize("columns", [1, 3, 40])
def test_a_clean_table_has_about_the_rate_flagged(columns):
    found = find_outliers(gaussian(3000, columns))
    assert 30 <= len(found) == found.flagged <= 36
    assert max(outlier.p_value for outlier in found) <= 0.01


def test_times_of_day_give_the_duration_across_midnight():
    shifts = pd.DataFrame({"from": ["10:00", "23:50"] * 20, "to": ["10:20", "00:10"] * 19 + ["10:20", "05:00"]})
    assert str(find_outliers(shifts)[0].reasons[0]) == "to - from 5:10:00, expected about 0:20:00"


def test_ten_rows():
    rows = gaussian(10, 3)
    rows[4, 1] = 50
    (found,) = find_outliers(rows)
    assert (found.row, *found.reasons[0][:2]) == (4, 1, 50)


def test_a_minority_category_does_not_fill_the_top():
    frame = TRIPS.assign(payment=np.where(TRIPS.index % 50 == 0, "voucher", TRIPS.payment))
    assert sum(row % 50 == 0 for row in rows_of(find_outliers(frame, top=20))) < 8


def test_a_word_among_numbers_and_infinity_are_outliers():
    frame = TRIPS.astype({"fare": object})
    frame.loc[3, "fare"], frame.loc[4, "miles"] = "ERR", np.inf
    assert {outlier.reasons[0][:2] for outlier in find_outliers(frame, top=2)} == {("fare", "ERR"), ("miles", np.inf)}


@settings(max_examples=25)
@given(arrays(float, array_shapes(min_dims=2, max_dims=2, min_side=3, max_side=12), elements=st.floats()))
def test_any_matrix_is_ranked(rows):
    rows[:3, 0] = 3, 1, 2
    found = find_outliers(rows, top=len(rows))
    assert sorted(rows_of(found)) == list(range(len(rows)))
    assert np.isfinite([outlier.score for outlier in found]).all()
    assert (np.diff([outlier.score for outlier in found]) <= 0).all()
    assert all(0 < outlier.p_value <= 1 for outlier in found)
    assert found[0].reasons
    assert all(outlier.reasons for outlier in found[: found.flagged])
    assert all(value != expected for outlier in found for _, value, expected in outlier.reasons)


@pytest.mark.parametrize(
    ("table", "cause"), [(TRIPS[["note"]], r"note \(free text\)"), (np.eye(2), "3 rows"), (np.ones((4, 4, 4)), "shape")]
)
def test_what_cannot_be_judged_gets_its_cause(table, cause):
    with pytest.raises(ValueError, match=cause):
        find_outliers(table)


def test_a_reason_shows_the_digits_that_matter():
    assert str(Reason("fare", 52.0, 3.5012)) == "fare 52.0, expected about 3.5"
    assert str(Reason(2, 101325.0, 101291.37)) == "column 2 101325.0, expected about 101291"


def test_no_reason_expects_the_value_that_is_there():
    rng = np.random.default_rng(0)
    passengers = pd.DataFrame(
        {
            "survived": rng.random(891).round(),
            "class": rng.choice([1, 2, 3, 3], 891),
            "port": rng.choice(list("SSSSSCCQ"), 891),
            "sex": rng.choice(["female", "male"], 891),
            "age": rng.uniform(1, 70, 891).round(),
        }
    )
    for column, value, expected in (reason for each in find_outliers(passengers, top=100) for reason in each.reasons):
        assert expected != value if isinstance(value, str) else abs(expected - value) > 0.9, column


@pytest.mark.parametrize("count", [200, 2000])
def test_a_column_by_itself_expects_about_its_middle(count):
    values = 100 + 10 * gaussian(count, 1)
    values[:2, 0] = 200, 30
    assert [outlier.reasons for outlier in find_outliers(values, top=2)] == [
        [(0, value, pytest.approx(100, abs=3))] for value in (200, 30)
    ]


def test_cells_that_are_wrong_together_are_blamed_and_not_the_sound_one_that_they_contradict():
    rng = np.random.default_rng(0)
    size = rng.uniform(4, 8.5, 3000)
    diamonds = pd.DataFrame({"carat": size**3 / 270} | {axis: size + rng.normal(0, 0.05, 3000) for axis in "xyz"})
    diamonds.loc[5] = 8**3 / 270, 0, 0, 0
    (found,) = find_outliers(diamonds, top=1)
    assert sorted(found.reasons) == [(axis, 0, pytest.approx(8, abs=0.6)) for axis in "xyz"]


@pytest.mark.parametrize("seed", range(4))
def test_zeros_are_blamed_and_not_the_end_of_a_long_tail(seed):
    rng = np.random.default_rng(seed)
    carat = rng.lognormal(-0.4, 0.5, 3000)
    diamonds = pd.DataFrame({axis: 6.4 * np.cbrt(carat) * rng.normal(1, 0.01, 3000) for axis in "xyz"})
    diamonds = diamonds.assign(carat=carat, price=4000 * carat**1.7 * rng.lognormal(0, 0.2, 3000))
    diamonds.loc[np.argsort(carat)[-5 - 20 * seed], [*"xyz"]] = 0
    assert {reason.column for reason in find_outliers(diamonds, top=1)[0].reasons} == {*"xyz"}


def test_asking_for_more_rows_changes_no_reason_of_a_flagged_one():
    rows = gaussian(500, 3)
    rows[3, :2] = 12, 1.8
    flagged = find_outliers(rows)
    assert find_outliers(rows, top=500)[: len(flagged)] == flagged
    assert [reason.column for reason in flagged[0].reasons] == [0]


def test_a_gap_contradicts_nothing_where_gaps_are_common():
    rows = np.tanh(gaussian(2000, 1)) + 0.05 * gaussian(2000, 6, seed=1)
    rows[:1000][gaussian(1000, 6, seed=2) > 0.7] = np.nan
    rows[1500, :2] += 0.7, -0.7
    assert find_outliers(rows, top=1)[0].row == 1500


def test_it_needs_neither_torch_nor_scikit_learn_nor_scipy():
    script = """
import sys, numpy, fastsvdd
assert fastsvdd.find_outliers(numpy.random.default_rng(0).normal(size=(500, 4)))[0].reasons
assert not {"torch", "sklearn", "scipy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_row_gets_its_three_largest_reasons_in_order():
    rows = gaussian(2000, 6)
    rows[9, :5] = 1e6, 1e9, 1e7, 1e10, 1e8
    assert [reason.column for reason in find_outliers(rows, top=1)[0].reasons] == [3, 1, 4]


@pytest.mark.parametrize(("share", "is_flagged"), [(0.12, True), (0.22, False), (0.28, False)])
def test_a_cluster_of_over_a_fifth_of_the_rows_is_a_kind_of_normal_row(share, is_flagged):
    rows, count = gaussian(400, 4), int(400 * share)
    rows[:count] = 8 + 0.3 * rows[:count]
    assert (find_outliers(rows, top=0).flagged >= count) == is_flagged


@pytest.mark.parametrize(("columns", "offset"), [(1, 4), (6, 7)])
def test_a_row_that_lies_clearly_apart_is_flagged_at_a_rate_of_zero(columns, offset):
    rows = np.random.default_rng(0).uniform(-1, 1, (300, columns))
    rows[5, 0] = offset
    assert rows_of(find_outliers(rows, false_alarm_rate=0)) == [5]


def test_what_goes_with_a_minority_category_is_learned():
    is_minor, noise = np.arange(2000) % 25 == 0, gaussian(2000, 2)
    table = pd.DataFrame({"kind": np.where(is_minor, "bulk", "single"), "price": 10 - 4 * is_minor + 0.3 * noise[:, 0]})
    table.loc[1, "price"] = 6  # An ordinary price, but for the other kind.
    assert rows_of(find_outliers(table.assign(other=noise[:, 1]), top=1)) == [1]


def test_a_second_fault_with_a_fifth_of_the_distance_is_a_reason_too():
    rows = np.random.default_rng(0).uniform(-1, 1, (600, 3))
    rows[9] = 3.4, -2.2, 0
    assert [reason.column for reason in find_outliers(rows, top=1)[0].reasons] == [0, 1]


def orders(count=2000):
    """Prices and quantities have long tails, so the largest sound orders are far more extreme than a wrong one."""
    rng = np.random.default_rng(1)
    price, quantity = rng.lognormal(3, 1, count).round(2), rng.lognormal(2, 0.8, count).round() + 1
    shipping, low = rng.uniform(3, 30, count).round(2), rng.normal(10, 5, count).round(1)
    return pd.DataFrame(
        {
            "day": (pd.Timestamp("2012-01-01") + pd.to_timedelta(rng.integers(999, size=count), "D")).astype(str),
            "port": rng.choice(["Southampton", "Cherbourg", "Queenstown"], count, p=[0.7, 0.2, 0.1]),
            "price": price,
            "quantity": quantity,
            "net": (price * quantity).round(2),
            "shipping": shipping,
            "gross": (price * quantity + shipping).round(2),
            "minimum": low,
            "maximum": low + rng.gamma(2, 2, count).round(1),
            "crates": rng.integers(1, 60, count).astype(float),
        }
    )


ORDERS = orders()
USUAL = (ORDERS.net - 200).abs().idxmin()
ROW = ORDERS.loc[USUAL]


@pytest.mark.parametrize(
    "cells",
    [
        {"price": ROW.price * 10},
        {"price": ROW.price / 10},
        {"quantity": round(ROW.quantity * 2.2)},
        {"net": ROW.shipping, "shipping": ROW.net},
        {"gross": ROW.gross + 90},
        {"shipping": 0},
        {"crates": -99},
        {"crates": 3.7},
        {"port": "Suothampton"},
        {"day": "2102-03-01"},
        {"day": "2012-02-30"},
        {"minimum": ROW.maximum + 0.3},
    ],
    ids="-".join,
)
def test_a_wrong_row_goes_before_the_extreme_ones_and_its_cell_is_blamed(cells):
    table = ORDERS.copy()
    table.loc[USUAL, list(cells)] = list(cells.values())
    reasons = {outlier.row: outlier.reasons for outlier in find_outliers(table, top=5)}
    # Nothing tells which of two factors is wrong, or which end of a range, and little whether a total is or its part.
    partners = {"price": "quantity", "quantity": "price", "gross": "net", "minimum": "maximum"}
    assert reasons[USUAL][0].column in {*cells, *map(partners.get, cells)}


@pytest.mark.parametrize(
    ("column", "written", "reason"),
    [
        ("port", "Queenstwon", "port Queenstwon, expected Queenstown"),
        ("day", "2102-03-01", "day 2102-03-01, expected about 201"),
        ("day", "2012-02-30", "day 2012-02-30, expected about 201"),
    ],
)
def test_the_reason_for_a_misspelt_cell(column, written, reason):
    table = ORDERS[["day", "port", "crates"]].copy()
    table.loc[3, column] = written
    assert str(find_outliers(table, top=1)[0].reasons).startswith(reason)


def test_an_expected_value_is_one_that_its_column_has():
    for outlier in find_outliers(ORDERS.drop(columns="day"), top=200):
        assert all(expected in ORDERS[column].to_numpy() for column, _, expected in outlier.reasons)


@pytest.mark.parametrize(("count", "columns"), [(100, 1), (500, 20), (5000, 4)])
def test_a_value_of_90_deviations_goes_before_a_flag_that_few_rows_have(count, columns):
    rows = np.column_stack([gaussian(count, columns), np.arange(count) % 50 == 0])
    rows[3, 0] = 90
    assert rows_of(find_outliers(rows, top=1)) == [3]


@pytest.mark.parametrize("count", [30, 200])
def test_a_placeholder_in_many_rows_does_not_hide_itself(count):
    rows = 60 + 2 * gaussian(2000, 30)
    rows[:count, 0] = -999
    found = find_outliers(rows)[:count]
    assert {(outlier.row, *outlier.reasons[0][:2]) for outlier in found} == {(row, 0, -999) for row in range(count)}


def test_a_contradiction_is_found_and_blamed_in_a_wide_table():
    rows = gaussian(1000, 4) @ gaussian(4, 300, seed=1) + 0.1 * gaussian(1000, 300, seed=2)
    row = np.abs(rows[:, 7] - rows[:, 7].std()).argmin()
    rows[row, 7] *= -1  # Nearly a third of its column lies farther out.
    (found,) = find_outliers(rows, top=1)
    assert (found.row, found.reasons[0]) == (row, (7, rows[row, 7], pytest.approx(-rows[row, 7], rel=0.3)))


def test_another_seed_ranks_a_long_table_much_the_same():
    rows = 3 * gaussian(4, 3, seed=1)[np.arange(6000) % 4] + gaussian(6000, 3)
    first, second = ({*rows_of(find_outliers(rows, top=60, random_state=seed))} for seed in (0, 1))
    assert len(first & second) >= 50


@pytest.mark.parametrize("kind", [np.uint8, np.int64, np.float16, np.float32, bool])
def test_an_array_of_any_type_is_judged_as_its_values_are(kind):
    rows = np.random.default_rng(0).poisson(2, (300, 4)).astype(kind)
    assert find_outliers(rows) == find_outliers(rows.astype(float))


def test_it_leaves_the_threads_of_blas_as_they_were():
    before = threadpool_info()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(find_outliers, [gaussian(count, 3) for count in (200, 900) * 4]))
    assert threadpool_info() == before


def test_a_flag_that_the_sample_of_a_long_table_lacks_goes_after_a_wrong_value():
    rows = np.column_stack([gaussian(60_000, 8), np.zeros(60_000)])
    rows[1:4, -1], rows[5, 0] = 1, 30
    assert rows_of(find_outliers(rows, top=1)) == [5]


def test_a_table_of_nothing_but_small_categories():
    codes = pd.Categorical(["odd", *[f"shop {at % 50}" for at in range(999)]])
    assert find_outliers(pd.DataFrame({"shop": codes}), top=1)[0].reasons[0][:2] == ("shop", "odd")


def test_a_cell_that_is_clearly_wrong_is_flagged_at_a_rate_of_zero_although_its_row_is_near_others():
    table = ORDERS[["port", "shipping", "crates"]].copy()
    table.loc[3, "port"] = "Cherburg"
    assert rows_of(find_outliers(table, false_alarm_rate=0)) == [3]


def test_a_contradiction_is_found_in_a_table_with_ten_rows_for_each_column():
    rows = gaussian(300, 30) + np.arange(30)
    rows[:, -1] = rows[:, 0] + 29 + 0.01 * gaussian(300, 1, seed=1)[:, 0]
    rows[5, [0, -1]] = -1, 30
    assert rows_of(find_outliers(rows, top=1)) == [5]


def test_rows_that_are_scattered_far_out_lengthen_the_list():
    rows = gaussian(2000, 40)
    rows[:100] *= np.linspace(1, 3, 100)[:, None]  # No gap sets them apart.
    found = rows_of(find_outliers(rows, false_alarm_rate=0))
    assert 50 <= len(found) <= 100
    assert set(range(80, 100)) <= set(found)


@pytest.mark.parametrize("count", [5, 20, 40])
def test_an_error_that_repeats_does_not_hide_itself(count):
    rng = np.random.default_rng(0)
    net = rng.lognormal(4, 1, 2000).round(2)
    orders = pd.DataFrame({"net": net, "tax": (net / 5).round(2), "age": rng.integers(21, 65, 2000)})
    orders["total"] = orders.net + orders.tax
    for name, wrong in ("total", orders.total * 10), ("age", 0):
        found = find_outliers(orders.assign(**{name: orders[name].mask(orders.index < count, wrong)}), top=count + 10)
        assert {outlier.row for outlier in found} >= {*range(count)}


def test_two_categories_that_never_go_together_are_found():
    rng = np.random.default_rng(0)
    staff = pd.DataFrame({"country": rng.choice(["UK", "US", "DE"], 2000), "age": rng.normal(40, 8, 2000)})
    staff["currency"] = staff.country.map({"UK": "GBP", "US": "USD", "DE": "EUR"})
    staff.loc[7, ["country", "currency"]] = "US", "GBP"
    first = find_outliers(staff)[0]
    assert (first.row, str(first.reasons)) == (7, "currency GBP, expected USD")


def test_a_slipped_point_shows_in_a_further_decimal():
    amounts = np.random.default_rng(0).lognormal(3, 1.5, (2000, 3)).round(2)
    amounts[7, 1] = 12.345
    assert find_outliers(amounts, top=1)[0].row == 7

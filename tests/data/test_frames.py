"""Categories, gaps and nullable columns."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.detectors import every_preparing_detector
from tests.support import gaussian

pytestmark = every_preparing_detector


def payments(count, seed=0):
    noise, kind = gaussian(count, 3, seed), np.random.default_rng(seed).integers(3, size=count)
    return pd.DataFrame(
        {
            "amount": 10 * kind + noise[:, 0],
            "kind": np.array(["fuel", "rent", "food"])[kind],
            "items": np.round(20 + 3 * noise[:, 1]).astype(int),
            "online": noise[:, 2] > 0,
        }
    )


def test_an_amount_that_is_wrong_for_its_category_is_caught(make):
    model, fresh = make().fit(payments(2000)), payments(500, 1)
    assert model.is_anomaly(fresh).mean() < 0.09
    assert model.is_anomaly(fresh.assign(amount=(fresh.amount + 10) % 30)).mean() > 0.6


def test_an_unseen_category_is_strange_and_is_the_reason(make):
    model, rows = make().fit(payments(500)), payments(20, 1).assign(kind="yacht")
    assert model.is_anomaly(rows).all()
    assert model.explain(rows).shape == rows.shape
    assert (model.explain(rows).argmax(axis=1) == 1).all()


def test_libraries_and_column_types_do_not_matter(make):
    frame = payments(300)
    in_polars = pl.DataFrame(frame.to_dict("list"))
    forms = [
        frame.convert_dtypes(),
        frame.astype({"kind": "category"}),
        frame.astype(object),
        in_polars,
        pa.Table.from_pandas(frame),
        frame.assign(kind=np.where(frame.index % 2, frame.kind.str.upper() + " ", frame.kind)),
        in_polars.with_columns(pl.col("kind").cast(pl.Categorical)),
    ]
    expected = make().fit(frame).anomaly_score(frame)
    for form in forms:
        np.testing.assert_array_equal(make().fit(form).anomaly_score(form), expected)


def test_gaps_are_imputed_and_strange_only_where_they_are_new(make):
    frame, fresh = payments(1500).convert_dtypes(), payments(200, 1).convert_dtypes()
    frame.loc[np.random.default_rng(5).random(1500) < 0.3, "items"] = pd.NA
    with pytest.raises(ValueError, match=r"'items' is NaN.*missing='impute'"):
        make().fit(frame)
    model = make(missing="impute").fit(frame)
    assert model.is_anomaly(fresh.assign(items=pd.NA)).mean() < 0.15
    for column in ("amount", "kind"):
        rows = fresh.assign(**{column: None})
        assert model.is_anomaly(rows).all()
        assert (model.explain(rows).argmax(axis=1) == list(frame).index(column)).mean() > 0.9


def purchases(merchants, seed):
    rng, chances = np.random.default_rng(seed), np.arange(1, merchants + 1) ** -1.2
    merchant = rng.choice(merchants, 2000, p=chances / chances.sum())
    return pd.DataFrame(rng.normal(size=(2000, 3))).add_prefix("x").assign(merchant=[f"shop {at}" for at in merchant])


def one_hot(frame):
    return np.column_stack([frame.iloc[:, :3], np.eye(1000)[frame.merchant.str[5:].astype(int)]])


@pytest.mark.parametrize(("merchants", "form"), [(200, pd.DataFrame), (5000, pd.DataFrame), (1000, one_hot)])
def test_rare_categories_hide_nothing(make, merchants, form):
    model, fresh = make(false_alarm_rate=0.01).fit(form(purchases(merchants, 0))), purchases(merchants, 1)
    assert model.is_anomaly(form(fresh)).mean() < 0.025
    assert model.is_anomaly(form(fresh[:200].assign(x0=10.0))).mean() > 0.9


def test_a_category_seen_once_among_common_ones_is_among_the_strangest(make):
    frame = payments(340)
    frame.loc[9, "kind"] = "."
    scores = make().fit(frame).anomaly_score(frame)
    assert (scores > scores[9]).sum() < 7


@pytest.mark.parametrize("prefix", ["order ", "March 3, 2019 #"])
def test_many_values_that_later_rows_will_not_share_are_left_out_unless_declared(make, prefix):
    frame = payments(900).assign(extra=[f"{prefix}{at // 3}" for at in range(900)])
    with pytest.warns(UserWarning, match=r"leaves out extra \((identifier|time)\)"):
        assert "extra" not in make().fit(frame).feature_names_in_
    model = make().fit(frame.astype({"extra": "category"}))
    assert "extra" in model.feature_names_in_
    assert model.is_anomaly(frame).mean() < 0.1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"note {at}" for at in range(300)], "free text"),
        (pd.date_range("2024-01-01", periods=300).astype(str), "time"),
        (pd.date_range("2024-01-01", periods=300), "time"),
    ],
)
def test_a_column_that_cannot_be_a_feature_is_named(make, values, message):
    frame = payments(300).assign(extra=values)
    with pytest.warns(UserWarning, match=rf"leaves out extra \({message}\)"):
        model = make().fit(frame)
    assert np.array_equal(model.anomaly_score(frame), make().fit(payments(300)).anomaly_score(payments(300)))
    assert not model.explain(frame)[:, -1].any()


def test_a_word_among_numbers_stops_a_fit(make):
    with pytest.raises(ValueError, match="row 0: column 'extra' holds numbers, but here has 'broken'"):
        make().fit(payments(300).assign(extra=["broken", *map(str, gaussian(299, 1)[:, 0])]))

"""Categories, gaps and nullable columns, for DeepSVDD and FastSVDD."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.detectors import every_sphere
from tests.support import gaussian

pytestmark = every_sphere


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


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"note {at}" for at in range(300)], "free text"),
        (pd.date_range("2024-01-01", periods=300), "Datetime"),
        (["broken", *map(str, gaussian(299, 1)[:, 0])], "numbers written as text, and also 'broken'"),
    ],
)
def test_a_column_that_cannot_be_a_feature_is_named(make, values, message):
    with pytest.raises(ValueError, match=f"'extra'.*{message}"):
        make().fit(payments(300).assign(extra=values))

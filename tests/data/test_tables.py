"""Awkward tables."""

import numpy as np
import pytest

from tests.detectors import every_preparing_detector, every_sphere
from tests.support import gaussian, moved


@every_preparing_detector
@pytest.mark.parametrize("columns", [5, 10, 50])
def test_the_mean_row_is_normal(make, columns):
    rows = gaussian(1000, columns)
    assert not make().fit(rows).is_anomaly(rows.mean(axis=0, keepdims=True))


@every_sphere
@pytest.mark.parametrize("columns", [200, 1500])
def test_a_row_far_out_is_an_anomaly_in_any_direction(make, columns):
    model = make().fit(gaussian(400, columns))
    directions = gaussian(20, columns, seed=1)
    if columns == 1500:  # More columns than units: some directions turn every unit off, and some move none.
        first = next(
            weight
            for weight in model.model_.scorer.mapping().state_dict().values()
            if weight.dim() == 2 and len(weight) and weight.shape[1] >= columns
        )
        first = first.numpy()[:, model.model_.preparation.scaling.order.argsort()].astype(float)
        directions[0] = -np.linalg.pinv(first).sum(axis=1)
        directions[1] -= np.linalg.pinv(first) @ (first @ directions[1])
    assert model.is_anomaly(1000 * directions / np.linalg.norm(directions, axis=1, keepdims=True)).all()


@every_preparing_detector
@pytest.mark.parametrize("level", [0, 5, 1e6])
def test_a_constant_column_that_changes_is_an_anomaly(make, level):
    rows = np.column_stack([gaussian(500, 4), np.full(500, level)])
    model = make().fit(rows)
    for change in (1, 0.1, 0.001):
        assert model.is_anomaly(moved(rows, 4, change)).all()
    assert model.is_anomaly(moved(rows, 1, -9999)).all()
    assert (model.explain(moved(rows, 4, 1)).argmax(axis=1) == 4).mean() > 0.9


@every_preparing_detector
def test_a_constant_survives_float32(make):
    rows = np.column_stack([gaussian(500, 4), np.full(500, 0.1)])
    model = make().fit(rows)
    assert np.array_equal(model.is_anomaly(rows.astype(np.float32)), model.is_anomaly(rows))


@every_preparing_detector
def test_one_wild_training_value_does_not_blind_its_column(make):
    rows = gaussian(1000, 8)
    rows[17, 2] = 9999
    assert make().fit(rows).is_anomaly(moved(gaussian(500, 8, seed=1), 2, 6)).mean() > 0.85


@every_preparing_detector
def test_an_unseen_pattern_of_binary_columns_is_an_anomaly(make):
    patterns = (np.arange(8)[:, None] >> np.arange(3)) & 1
    model = make().fit(patterns[np.random.default_rng(0).integers(7, size=2000)])
    assert model.is_anomaly(patterns).tolist() == [False] * 7 + [True]


@every_preparing_detector
@pytest.mark.parametrize("rows", [np.arange(300)[:, None] % 2, np.full((300, 3), 0.1), np.zeros((300, 1))])
def test_degenerate_tables_fit_and_are_normal(make, rows):
    model = make().fit(rows)
    assert not model.is_anomaly(rows).any()
    assert model.is_anomaly(rows[:1] + 5).all()


@every_preparing_detector
def test_differences_between_unix_times_survive(make):
    rows, fresh = 10 * gaussian(500, 3), 15 * gaussian(200, 3, seed=1)
    expected = make().fit(rows).anomaly_score(fresh)
    scores = make().fit(moved(rows, 0, 1.7e9)).anomaly_score(moved(fresh, 0, 1.7e9))
    assert np.corrcoef(scores, expected)[0, 1] > 0.99


@every_sphere
def test_the_score_is_the_distance_of_transform_from_the_centre(make):
    model, rows = make().fit(gaussian(300, 4)), np.concatenate([gaussian(50, 4, 1), 30 * gaussian(50, 4, 2)])
    distances = np.square(model.transform(rows) - model.center_).sum(axis=1)
    offset = model.radius_**2 if getattr(model, "objective", "") == "soft-boundary" else 0
    np.testing.assert_allclose(model.anomaly_score(rows), distances - offset, rtol=1e-4, atol=1e-5)


@every_sphere
def test_a_counter_column_is_named_in_a_warning(make):
    with pytest.warns(UserWarning, match="column 1 only counts upward"):
        make().fit(np.column_stack([gaussian(300, 1), 1.7e9 + 60 * np.arange(300)]))


@every_preparing_detector
def test_a_small_column_is_watched_beside_a_large_one(make):
    model = make().fit(gaussian(2000, 2) * [3, 400])
    assert model.is_anomaly(moved(gaussian(500, 2, 1), 0, 10) * [3, 400]).mean() > 0.99


def embeddings(count, seed, shift=0):
    """Like a network's last activations: many zeros, and many columns that are rarely anything else."""
    shape, rng = np.random.default_rng(0), np.random.default_rng(seed)
    factors, mixing = rng.normal(size=(count, 20)) + shift, shape.normal(size=(20, 600)) / 20**0.5
    return np.maximum(factors @ mixing + rng.normal(0, 0.5, (count, 600)) + shape.normal(0, 1.5, 600), 0) ** 2


@every_sphere
def test_on_embeddings_only_what_is_really_far_is_out_of_range(make):
    model, fresh = make().fit(embeddings(150, 1)), embeddings(300, 2)
    assert (model.transform(fresh)[:, -1] > 0).mean() < 0.08
    assert model.is_anomaly(fresh).mean() < 0.12
    assert model.is_anomaly(embeddings(300, 3, shift=2)).mean() > 0.7
    assert (model.transform(moved(fresh, 7, 1e5))[:, -1] > 0).all()


@every_preparing_detector
def test_a_common_sentinel_does_not_blind_its_column(make):
    rows, fresh = gaussian(2000, 4), gaussian(500, 4, 1)
    rows[::50, 0], fresh[:, 0] = -9999, 10
    assert make().fit(rows).is_anomaly(fresh).mean() > 0.9

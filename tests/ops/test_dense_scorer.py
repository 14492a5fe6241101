"""The native scorer of dense layers, against the same arithmetic in float64."""

import numpy as np
import pytest

from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import DenseScorer


def features_of(rows, units):
    return np.maximum(rows.astype(float) @ units[:, :-1].T + units[:, -1], 0)


@pytest.mark.parametrize(("columns", "width"), [(1, 1), (7, 100), (20, 512), (90, 33)])
def test_projections_are_those_of_the_centred_features_at_unit_length(columns, width, monkeypatch):
    rng = np.random.default_rng(0)
    rows, units = rng.normal(size=(301, columns)).astype("f"), rng.normal(size=(width, columns + 1)).astype("f")
    mean, direction = rng.normal(size=(2, width)).astype("f")
    layers, in_range = [units, np.tril(rng.normal(size=(width, width))).astype("f")], np.zeros(len(rows))
    scorer = DenseScorer(1, layers, 0, np.zeros(width), 0, mean, direction=direction)

    scores, projections = results = scorer.scores_and_projections(rows, in_range)
    centred = features_of(rows, units) - mean
    np.testing.assert_allclose(projections, centred @ direction / np.linalg.norm(centred, axis=1), atol=1e-5)
    np.testing.assert_array_equal(scores, DenseScorer(1, layers, 0, np.zeros(width), 0, mean).scores(rows, in_range))
    monkeypatch.setattr(native, "threads", lambda: 1)
    alone = [scorer.scores_and_projections(row[None], in_range[:1]) for row in rows]
    np.testing.assert_array_equal(np.hstack(alone), results)


def test_features_at_the_mean_have_no_projection():
    units, mean = np.float32([[1, 0], [2, 1]]), np.float32([1, 3])
    scorer = DenseScorer(1, [units, np.eye(2, dtype="f")], 0, np.zeros(2), 0, mean, direction=mean)
    assert scorer.scores_and_projections(np.float32([[1]]), np.zeros(1)).tolist() == [[0], [0]]

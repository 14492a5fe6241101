"""The native scorer of dense layers, against the same arithmetic in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastsvdd.runtime.array_ops import LARGEST_SCALED, DenseScorer
from tests.support import threads


def features_of(rows, units):
    return np.maximum(rows.astype(float) @ units[:, :-1].T + units[:, -1], 0)


@st.composite
def layers(draw):
    """Units that see bands of the columns and are active for few rows or for all, a last layer, a shift, and rows."""
    columns, width, bands = draw(st.integers(1, 70)), draw(st.integers(1, 300)), draw(st.integers(1, 9))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    units = rng.normal(size=(width, columns + 1)) / columns**0.5
    units[:, :-1] *= (np.arange(width) // 32 % bands)[:, None] == np.arange(columns) * bands // columns
    units[:, -1] += draw(st.sampled_from([-9, -1, 0, 9]))
    last = draw(st.sampled_from([np.tril, np.triu, np.copy]))(rng.normal(size=(draw(st.integers(1, 300)), width)))
    rows = rng.normal(size=(draw(st.integers(1, 120)), columns))
    return [part.astype("f") for part in (units, last, rng.normal(size=width), rows)]


def scorer_of(units, last, shift):
    return DenseScorer(1, [units, last], 0, np.zeros(len(last)), 0, shift)


@given(layers(), st.sampled_from([0, 1, 1e3, 1e6, LARGEST_SCALED / 5]))
def test_skipping_zeros_changes_no_output_however_far_out_the_row_is(parts, distance):
    units, last, shift, rows = parts
    rows *= distance
    expected = (features_of(rows, units) - shift) @ last.T
    sizes = (features_of(np.abs(rows), np.abs(units)) + np.abs(shift)) @ np.abs(last.T)  # Of the terms that are summed.
    scorer = scorer_of(units, last, shift)
    assert (np.abs(scorer.outputs(rows) - expected) <= 1e-6 * sizes).all()
    np.testing.assert_allclose(scorer.scores(rows, np.zeros(len(rows))), np.square(scorer.outputs(rows)).sum(1), 1e-5)


@given(layers(), st.integers(1, 60))
def test_no_bit_depends_on_the_batch_or_the_threads(parts, size):
    *model, rows = parts
    scorer, rows = scorer_of(*model), np.tile(rows, (3, 1))
    with threads(3):
        together = scorer.scores(rows, np.zeros(len(rows)))
    with threads(1):
        apart = [scorer.scores(part, np.zeros(len(part))) for part in np.split(rows, range(size, len(rows), size))]
    np.testing.assert_array_equal(np.concatenate(apart), together)


@pytest.mark.parametrize("row", [[1e30, 0], [1e30, -1e30], [1e19, 0]])
def test_a_row_that_overflows_scores_infinity_and_leaves_its_neighbours_alone(row):
    scorer = scorer_of(np.float32([[1e10, 1e10, 0]]), np.float32([[1]]), np.float32([2]))
    scores = scorer.scores(np.float32([[0, 0], row, [0, 0]]), np.zeros(3))
    assert scores.tolist() == [4, np.inf, 4]


@pytest.mark.parametrize(("columns", "width"), [(1, 1), (7, 100), (20, 512), (90, 33)])
def test_a_score_grows_with_the_projection_of_the_centred_features_at_unit_length(columns, width):
    rng = np.random.default_rng(0)
    rows, units = rng.normal(size=(301, columns)).astype("f"), rng.normal(size=(width, columns + 1)).astype("f")
    mean, direction = rng.normal(size=(2, width)).astype("f")
    layers, in_range = [units, np.tril(rng.normal(size=(width, width))).astype("f")], np.zeros(len(rows))
    scorer = DenseScorer(1, layers, 0, np.zeros(width), 0, mean, direction=direction, start=0.25)

    scores, plain = (
        each.scores(rows, in_range) for each in (scorer, DenseScorer(1, layers, 0, np.zeros(width), 0, mean))
    )
    centred = features_of(rows, units) - mean
    projections = centred @ direction / np.linalg.norm(centred, axis=1)
    np.testing.assert_allclose(np.log(scores / plain), np.maximum(projections - 0.25, 0), atol=1e-5)
    alone = [scorer.scores(row[None], in_range[:1]) for row in rows]
    np.testing.assert_array_equal(np.hstack(alone), scores)


def test_features_at_the_mean_have_no_projection():
    units, mean = np.float32([[1, 0], [2, 1]]), np.float32([1, 3])
    scorer = DenseScorer(1, [units, np.eye(2, dtype="f")], 0, np.ones(2), 0, mean, direction=mean)
    assert scorer.scores(np.float32([[1]]), np.zeros(1)).tolist() == [2]

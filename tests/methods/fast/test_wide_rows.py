"""``FastSVDD`` on embeddings and other wide tables, where it measures from the nearest of many cluster centres."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors

import fastsvdd
from fastsvdd import FastSVDD
from fastsvdd.core.calibration import auc
from fastsvdd.nn.features import ClusterFeatures
from fastsvdd.runtime import files
from tests.support import gaussian, moved, torch_scores

TOPICS = gaussian(200, 24, 99) @ gaussian(24, 160, 98) / 24**0.5  # They span few directions, and so fill them.


def embeddings(count, seed=0, topics=range(60)):
    """Sorted by topic."""
    return TOPICS[np.sort(np.resize(topics, count))] + 0.8 * gaussian(count, 160, seed)


def words(count, seed=0, topics=range(30), columns=600):
    """A row has four of its topic's eight words, and a few others by Zipf's law."""
    rng, own = np.random.default_rng(seed), np.random.default_rng(99).integers(columns, size=(99, 8))
    rows = rng.random((count, columns)) < 0.5 / np.arange(1, columns + 1)
    np.put_along_axis(rows, rng.permuted(own[rng.choice(topics, count)], axis=1)[:, :4], True, axis=1)
    return rows.astype(np.float32)


def auc_of(score, normal, anomalies):
    return 100 * auc(score(normal), score(anomalies))


@pytest.mark.parametrize("make", [embeddings, words])
def test_other_topics_are_found_as_well_as_by_five_neighbours(make):
    rows, fresh, others = make(900), make(600, 1), make(300, 2, range(60, 99))
    model, search = FastSVDD(random_state=0).fit(rows), NearestNeighbors(n_neighbors=5).fit(rows)
    theirs = auc_of(lambda some: search.kneighbors(some)[0].mean(1), fresh, others)
    assert auc_of(model.anomaly_score, fresh, others) > theirs - 1
    assert 0.025 < model.is_anomaly(fresh).mean() < 0.075


def test_the_score_is_the_least_mahalanobis_distance_from_a_centre(device):
    model, fresh = FastSVDD(ridge=0.5, random_state=0, device=device).fit(embeddings(600)), embeddings(30, 1)
    sphere = model.model_.scorer
    points = model.model_.preparation.prepare(fresh)[0] @ sphere.hidden[:, :-1].T.astype(float)
    covariance = sphere.moments.scatter / sphere.moments.weight
    offsets = points[:, None] - sphere.centers - sphere.moments.mean
    inverse = np.linalg.inv(covariance + 0.5 * covariance.diagonal().mean() * np.eye(len(covariance)))
    np.testing.assert_allclose(model.anomaly_score(fresh), (offsets @ inverse * offsets).sum(2).min(1), rtol=1e-3)
    np.testing.assert_allclose(model.anomaly_score(fresh), torch_scores(model, fresh), rtol=1e-3)


def test_one_column_that_breaks_the_relations_of_many_is_found_and_blamed():
    def sensors(count, seed):
        return (gaussian(count, 10, seed) @ gaussian(10, 300, 99) / 3 + 0.05 * gaussian(count, 300, seed + 9)) * units

    units = np.geomspace(1e-3, 1e3, 300)
    model, faulty = FastSVDD(random_state=0).fit(sensors(1000, 0)), moved(sensors(100, 1), 7, 1.5 * units[7])
    assert model.is_anomaly(faulty).all()
    assert (model.explain(faulty).argmax(1) == 7).mean() > 0.9


def test_rows_without_small_clusters_get_few_centres():
    plain = gaussian(1000, 5) @ gaussian(5, 160, 1) / 2 + 0.3 * gaussian(1000, 160, 2)
    few, many = (
        FastSVDD(random_state=0, false_alarm_rate=None).fit(rows).model_.scorer for rows in (plain, embeddings(1000))
    )
    assert len(few.centers) <= 8 < 60 <= len(many.centers)


@settings(max_examples=15)
@given(st.integers(4, 90), st.integers(1, 9), st.integers(0, 99))
def test_every_centre_is_the_mean_of_four_or_more_different_rows(count, copies, seed):
    """The rows are orthogonal, so a centre shows which are in it."""
    rows = torch.eye(count).repeat(copies, 1)
    rows += 1e-7 * torch.tensor(gaussian(*rows.shape, seed))
    members = np.abs(ClusterFeatures.drawn(rows, count, False, seed).centers.numpy()) > 1e-4
    assert members.sum(1).min() >= 4


def test_a_far_pair_of_rows_gets_no_centre_and_few_rows_leave_no_exact_scatter():
    rows = embeddings(100)
    rows[:2] = 3 + 0.01 * rows[:2]
    model = FastSVDD(random_state=0).fit(rows).model_
    sphere, scaled = model.scorer, torch.from_numpy(model.preparation.prepare(rows)[0])
    lengths = sphere.features(scaled).norm(dim=1)
    assert lengths.min() > 0.3 * lengths.median()
    variances = np.linalg.eigvalsh(sphere.moments.scatter)
    assert (variances > 1.001 * np.median(variances)).sum() < len(rows) / 2


def test_the_order_of_the_columns_does_not_matter():
    rows, order = words(300), np.random.default_rng(0).permutation(600)
    one, other = (FastSVDD(128, random_state=0).fit(each).anomaly_score(each) for each in (rows, rows[:, order]))
    np.testing.assert_allclose(one, other, rtol=1e-5)


def test_the_rate_holds_for_new_groups():
    group = np.random.default_rng(0).permutation(600) // 6
    model = FastSVDD(random_state=0).fit(gaussian(100, 130)[group] + 0.3 * gaussian(600, 130, 1), groups=group)
    assert model.is_anomaly(gaussian(999, 130, 2) + 0.3 * gaussian(999, 130, 3)).mean() < 0.1


@pytest.mark.parametrize("rows", [gaussian(5, 130), np.ones((30, 130)), gaussian(9, 130).repeat(20, 0)], ids=len)
@pytest.mark.filterwarnings("ignore:A false alarm rate")
def test_hardly_any_different_rows_give_a_model(rows):
    assert FastSVDD(random_state=0).fit(rows).is_anomaly(np.vstack([rows[0], rows[0] + 50])).tolist() == [False, True]


@pytest.mark.filterwarnings("ignore:The stream has shifted", "ignore:The new rows lie outside")
@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_a_stream_learns_new_topics(first):
    model = getattr(FastSVDD(160, random_state=0), first)(embeddings(400, 0, range(20)))
    for seed in (1, 2, 3):
        model.partial_fit(np.random.default_rng(0).permutation(embeddings(250, seed, range(20, 45))))
    for topics in (range(20), range(20, 45)):
        assert model.is_anomaly(embeddings(500, 8, topics)).mean() < 0.1
    assert model.is_anomaly(embeddings(300, 9, range(60, 99))).mean() > 0.9


def test_a_file_with_centres_of_the_wrong_width_is_refused(tmp_path):
    FastSVDD(32, random_state=0).fit(embeddings(60)).save(tmp_path / "model")
    _, state = files.read(tmp_path / "model")
    state["scorer"]["centers"] = state["scorer"]["centers"][:, 1:].copy()
    files.write(tmp_path / "model", state)
    with pytest.raises(ValueError, match="cannot be loaded"):
        fastsvdd.load_model(tmp_path / "model")


def test_near_copies_in_a_group_make_no_centre_of_their_own():
    def new(count, seed, noise=0.7):
        return gaussian(20, 192, 99)[np.arange(count) % 20] + noise * gaussian(count, 192, seed)

    group = np.random.default_rng(0).permutation(1800) // 6
    model = FastSVDD(random_state=0).fit(new(300, 0)[group] + 0.1 * gaussian(1800, 192, 1), groups=group)
    assert len(model.model_.scorer.centers) <= 300 / 4
    assert 0.01 < model.is_anomaly(new(1000, 2) + 0.1 * gaussian(1000, 192, 3)).mean() < 0.12


def test_the_rate_holds_without_a_ridge_on_hardly_more_rows_than_columns():
    model = FastSVDD(ridge=0, random_state=0).fit(gaussian(500, 384))
    assert 0.005 < model.is_anomaly(gaussian(1000, 384, 1)).mean() < 0.15


def test_only_a_few_numbers_among_indicators_get_no_centres():
    tables = words(200), words(200) * (1 + words(200, 1)), np.hstack([gaussian(200, 10), words(200)])
    assert [FastSVDD(64).fit(rows).model_.scorer.centers is None for rows in tables] == [False, False, True]


@pytest.mark.parametrize("stored", [np.float16, np.float32])
def test_an_embeddings_dead_column_may_be_rounded_away(stored):
    rows, fresh = (embeddings(900, seed) * np.r_[1e-9, np.ones(159)] for seed in (0, 1))
    model = FastSVDD(random_state=0).fit(rows.astype(stored))
    assert model.is_anomaly(fresh + 1e-7).mean() < 0.075
    fresh[:, 0] = 0.1
    assert model.is_anomaly(fresh).all()

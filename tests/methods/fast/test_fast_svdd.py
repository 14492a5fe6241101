"""FastSVDD's closed form, against NumPy and against real refits."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastsvdd
from fastsvdd import FastSVDD
from fastsvdd.methods.fast import learned_rows
from fastsvdd.methods.fast.scorer import Moments
from fastsvdd.nn.features import TableFeatures
from fastsvdd.ops.scatter import inverse_cholesky, mean_and_scatter, relu_features
from fastsvdd.runtime import files, native
from tests.support import ROOT, gaussian, moved, threads, torch_scores


def moments_of(rows, weights=None, chunks=1):
    rows = torch.tensor(rows, dtype=torch.float32).tensor_split(chunks)
    weights = np.array_split(np.ones(sum(map(len, rows))) if weights is None else weights, chunks)
    return Moments(*mean_and_scatter(zip(rows, weights, strict=True), rows[0].shape[1]))


@given(st.integers(3, 1300), st.integers(1, 150), st.integers(1, 3), st.booleans())
def test_moments_match_numpy(count, width, chunks, weighted):
    rows = (gaussian(count, width) + 100).astype(np.float32)
    weights = np.random.default_rng(0).uniform(0.1, 1, count) if weighted else None
    moments = moments_of(rows, weights, chunks)
    np.testing.assert_allclose(moments.mean, np.average(rows.astype(float), 0, weights), atol=1e-5)
    expected = np.cov(rows.T.astype(float), bias=True, aweights=weights).reshape(width, width)
    np.testing.assert_allclose(moments.scatter / moments.weight, expected, atol=2e-5)


@given(st.integers(0, 200), st.integers(1, 70), st.integers(1, 150))
def test_native_features_match_their_formula(count, columns, width):
    rows, units = gaussian(count, columns), gaussian(width, columns + 1, 1)
    features = relu_features(torch.tensor(rows).float(), torch.tensor(units).float())
    np.testing.assert_allclose(features, (rows @ units[:, :-1].T + units[:, -1]).clip(0), atol=1e-4)


@given(st.integers(1, 200))
def test_the_whitening_matrix_is_the_inverse_of_numpys_factor(width):
    covariance = (rows := gaussian(width // 2 + 1, width)).T @ rows / 7
    expected = np.linalg.inv(np.linalg.cholesky(covariance + 1e-4 * np.eye(width)))
    for dtype in (torch.float32, torch.float64):
        np.testing.assert_allclose(
            inverse_cholesky(torch.tensor(covariance), 1e-4, dtype), expected, rtol=1e-5, atol=1e-6
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_ridge_grows_until_a_factor_exists(dtype):
    assert inverse_cholesky(torch.tensor([[-0.75]], dtype=torch.float64), 0.01, dtype).item() == pytest.approx(2)
    with pytest.raises(ValueError, match="not finite"):
        inverse_cholesky(torch.tensor([[np.nan]], dtype=torch.float64), 0.01, dtype)


def test_a_fit_leaves_torchs_threads_as_they_were():
    with threads(2):
        with native.torch_on_one_thread():
            assert (torch.get_num_threads(), native.threads()) == (1, 2)
        FastSVDD().fit(gaussian(99, 2))
        assert torch.get_num_threads() == 2


def test_moments_do_not_depend_on_threads():
    with threads(1):
        alone = moments_of(gaussian(3000, 200))
    assert np.array_equal(moments_of(gaussian(3000, 200)).scatter, alone.scatter)


@pytest.mark.parametrize("copies", [1, 3])
def test_left_out_distances_are_those_of_a_refit(copies):
    rest, row = gaussian(30, 5), 2 * gaussian(1, 5, 1)
    whole = moments_of(np.concatenate([rest, row.repeat(copies, axis=0)]))
    inside = (row - whole.mean) @ np.linalg.solve(whole.scatter / whole.weight, row[0] - whole.mean)
    offset = (row - rest.mean(axis=0))[0]
    expected = offset @ np.linalg.solve(np.cov(rest.T, bias=True), offset)
    assert inside * whole.growth_if_left_out(inside, np.array([copies])) == pytest.approx(expected, rel=1e-4)


def test_the_score_is_the_mahalanobis_distance_among_the_features(device):
    rows, fresh = gaussian(600, 4), gaussian(50, 4, 1)
    model = FastSVDD(40, ridge=0.01, random_state=0, device=device).fit(rows)
    features, prepare = model.model_.scorer.features, model.model_.preparation.prepare
    hidden, others = (features(torch.from_numpy(prepare(part)[0])).double().numpy() for part in (rows, fresh))
    covariance, offsets = np.cov(hidden.T, bias=True), others - hidden.mean(0)
    covariance += 0.01 * covariance.diagonal().mean() * np.eye(40)
    expected = (offsets * np.linalg.solve(covariance, offsets.T).T).sum(axis=1)
    np.testing.assert_allclose(model.anomaly_score(fresh), expected, rtol=1e-3)
    assert model.radius_**2 == pytest.approx(model.threshold_)


def scores_in_float64(model, rows):
    sphere, (scaled, out_of_range) = model.scorer, model.preparation.prepare(rows)
    hidden = (scaled.astype(float) @ sphere.hidden[:, :-1].T + sphere.hidden[:, -1]).clip(0)
    return (
        np.square((hidden - sphere.moments.mean) @ sphere.whitening.T).sum(axis=1) + (sphere.gain * out_of_range) ** 2
    )


@settings(max_examples=12)
@given(st.sampled_from([1, 3, 20, 120]), st.sampled_from([np.copy, np.exp, np.sign, np.cumsum]), st.integers(0, 99))
def test_native_scores_are_within_a_thousandth_of_those_in_float64(columns, change, seed):
    rows = change(gaussian(900, columns, seed)).reshape(900, columns)
    model = FastSVDD(random_state=seed).fit(rows[:800]).model_
    fresh = rows[700:] * np.geomspace(1, 1e15, 4).repeat([170, 10, 10, 10])[:, None]
    np.testing.assert_allclose(model.scores(fresh), scores_in_float64(model, fresh), rtol=1e-3)


@pytest.mark.parametrize(("columns", "most_active"), [(4, 0.3), (20, 0.32), (60, 0.38)])
def test_the_units_that_cost_most_are_seldom_active(columns, most_active):
    model = FastSVDD(random_state=0).fit(rows := gaussian(700, columns)).model_
    is_active = model.scorer.features(torch.from_numpy(model.preparation.prepare(rows)[0])).numpy() > 0
    # A unit adds to the outputs from its own on.
    assert most_active - 0.06 < np.average(is_active.mean(axis=0), weights=np.arange(512, 0, -1)) < most_active


def test_the_last_bits_of_a_wide_table_change_no_score():
    rows = gaussian(600, 400)
    first, second = (FastSVDD(random_state=0).fit(each).anomaly_score(each[:50]) for each in (rows, rows.astype("f")))
    np.testing.assert_allclose(first, second, rtol=1e-3)


def test_a_broken_correlation_shows_among_many_columns():
    """Units that all faced away from the mean would be too far from linear, and catch under 0.4 of these faults."""
    rows = gaussian(3000, 8) @ gaussian(8, 120, 1) + gaussian(3000, 120, 2)
    faults = rows[2500:] + 10 * np.eye(120)[np.arange(500) % 120]
    assert np.mean([FastSVDD(random_state=seed).fit(rows[:2500]).is_anomaly(faults) for seed in range(4)]) > 0.44


@pytest.mark.parametrize("half_life", [None, 300_000])
def test_a_sample_of_a_huge_array_stands_for_all_of_its_rows(half_life, monkeypatch):
    rows, fresh = gaussian(800_000, 3), gaussian(20_000, 3, 1)
    rows[-800:, :2] += 7  # A rare kind, which comes last.
    fresh[:200, :2] += 7
    sampled = FastSVDD(64, half_life=half_life, random_state=0).fit(rows)
    monkeypatch.setattr(learned_rows, "_ENOUGH_ROWS", len(rows))
    whole = FastSVDD(64, half_life=half_life, random_state=0).fit(rows)
    assert 0 < abs(sampled.threshold_ / whole.threshold_ - 1) < 0.02
    assert sampled.model_.scorer.moments.weight == pytest.approx(whole.model_.scorer.moments.weight, rel=1e-3)
    changes = np.abs(sampled.anomaly_score(fresh) / whole.anomaly_score(fresh) - 1)
    assert np.median(changes) < 0.01
    assert np.median(changes[:200]) < 0.1


def test_nu_sets_faults_in_the_training_rows_aside():
    rows, faults = gaussian(3000, 8), moved(0.3 * gaussian(300, 8, 1), 0, 6)
    dirty = np.random.default_rng(0).permutation(np.concatenate([rows, faults[:90]]))
    recall = [FastSVDD(nu=nu, random_state=0).fit(dirty).is_anomaly(faults[90:]).mean() for nu in (0, 0.1)]
    assert recall[0] < 0.5 < 0.95 < recall[1]
    assert 0.03 < FastSVDD(nu=0.1, random_state=0).fit(rows).is_anomaly(gaussian(4000, 8, 2)).mean() < 0.07


@pytest.mark.parametrize(("nu", "outside"), [(0, 0), (0.1, 50)])
def test_without_a_rate_the_boundary_leaves_nu_outside(nu, outside):
    rows = gaussian(500, 4)
    assert (
        outside - 1
        <= FastSVDD(nu=nu, false_alarm_rate=None, random_state=0).fit(rows).is_anomaly(rows).sum()
        <= outside
    )


def test_an_unusually_small_amount_is_caught():
    rows = np.exp(gaussian(4000, 3) * [1.5, 0.1, 0.1] + [4, 0, 0])
    small = rows[:300].copy()
    small[:, 0] = 0.1
    model = FastSVDD(random_state=0).fit(rows)
    assert model.is_anomaly(small).mean() > 0.6
    np.testing.assert_allclose(model.anomaly_score(rows), torch_scores(model, rows), rtol=2e-3)


@pytest.mark.parametrize("count", [60, 300, 3000])
def test_a_gross_outlier_among_the_training_rows_is_not_learned(count):
    rows = gaussian(count, 10)
    rows[7] = 5
    assert FastSVDD(random_state=0).fit(rows).is_anomaly(rows)[7]


def rows_recovered(detector, scatter, rows):
    """How many rows are found as points whose features have no part along the scatter's weakest directions."""
    model, (values, vectors) = detector.model_, torch.linalg.eigh(torch.tensor(scatter))
    weakest = vectors[:, values < values[len(values) // 4] + 1e-7 * values[-1]]
    points = torch.tensor(rows + 0.1 * gaussian(*rows.shape, 5), requires_grad=True)  # A generous start.
    preparation, search = model.preparation.module(), torch.optim.Adam([points], 0.02)
    for step in range(300):
        search.param_groups[0]["lr"] = 0.02 * 0.985**step
        search.zero_grad()
        hidden = model.scorer.features(preparation(points)[0]).double() - torch.tensor(model.scorer.moments.mean)
        (hidden @ weakest).norm(dim=1).sum().backward()
        search.step()
    return int((np.abs(points.detach().numpy() - rows).max(axis=1) < 0.01).sum())


@pytest.mark.heavy
@pytest.mark.parametrize("copies", [1, 6])
def test_a_model_file_does_not_give_its_rows_away(copies, tmp_path):
    rows = gaussian(100, 4)
    FastSVDD(random_state=1).fit(np.tile(rows, (copies, 1))).save(tmp_path / "model")
    detector = fastsvdd.load(tmp_path / "model")
    sphere = detector.model_.scorer
    exact = moments_of(sphere.features(torch.from_numpy(detector.model_.preparation.prepare(rows)[0])).numpy())
    assert rows_recovered(detector, exact.scatter, rows) > 80
    assert rows_recovered(detector, sphere.moments.scatter, rows) == 0


def test_a_format_1_model_that_gives_its_rows_away_opens_but_is_not_saved_again(tmp_path, monkeypatch):
    released = ROOT / "tests/saved_models/version_1/stream-table.svdd"
    _, state = files.read(released)
    stream = state["fitted"]["stream"]  # It becomes that of a plain fit, with fewer rows than features.
    stream |= {name: stream[name][:0] for name in ("rows", "positions", "learned")} | {"seen": 9}
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", 1)
        files.write(tmp_path / "small", state)
    model, rows = fastsvdd.load(tmp_path / "small"), gaussian(20, 3)
    assert np.array_equal(model.anomaly_score(rows), fastsvdd.load(released).anomaly_score(rows))
    with pytest.raises(ValueError, match="Fit it again"):
        model.save(tmp_path / "again")
    assert not (tmp_path / "again").exists()
    model.fit(rows).save(tmp_path / "again")


def test_a_saved_model_of_a_table_scores_without_torch():
    script = """
import sys
import numpy as np
from fastsvdd.methods.loading import read_model

for path in sys.argv[1:]:
    assert read_model(path).scores(np.zeros((5, 3))).shape == (5,)
assert not {"torch", "sklearn", "scipy", "pyarrow"} & sys.modules.keys()
"""
    paths = [
        ROOT / "tests/saved_models" / name for name in ("version_1/stream-table.svdd", "version_2/stream-rows.svdd")
    ]
    subprocess.run([sys.executable, "-c", script, *paths], check=True, cwd=ROOT)


def test_a_memory_map_gives_the_arrays_model(tmp_path):
    rows = gaussian(9000, 6).astype(np.float32)
    np.save(tmp_path / "rows.npy", rows)
    mapped, plain = (FastSVDD(64, random_state=0).fit(form) for form in (np.load(tmp_path / "rows.npy", "r"), rows))
    assert np.array_equal(mapped.p_value(rows[:99]), plain.p_value(rows[:99]))


@pytest.mark.parametrize(("count", "offset", "is_learned"), [(150, 2.3, True), (150, 3.4, False), (170, 9, True)])
def test_only_a_gross_outlier_that_could_hide_is_set_aside(count, offset, is_learned):
    """The other rows lie at ±1.5, so the squared distance of the lone one is 2.4, 5 and 36 times theirs."""
    rows = 1.5 * np.resize([1.0, -1], (count, 1)) + 0.001 * gaussian(count, 1)
    rows[0] = offset
    assert FastSVDD(8, random_state=0).fit(rows).model_.scorer.moments.weight == count - (not is_learned)


def test_few_rows_get_few_degrees_of_freedom_and_more_rows_than_features_get_all():
    """The training rows' mean score is the degrees of freedom."""
    few, more = (gaussian(count, 20) for count in (60, 80))
    assert 10 < FastSVDD(64, random_state=0).fit(few).anomaly_score(few).mean() < 25
    assert FastSVDD(64, random_state=0).fit(more).anomaly_score(more).mean() > 55


def test_a_callers_backbone_finds_rows_between_the_clusters_of_its_outputs():
    corners = 10 * np.eye(4)
    rows, between = corners[np.arange(800) % 4] + gaussian(800, 4), 2.5 + gaussian(100, 4, 1)
    assert FastSVDD(backbone=torch.nn.Identity(), random_state=0).fit(rows).is_anomaly(between).mean() > 0.9


@pytest.mark.parametrize("decimals", [1, 2])
def test_one_rounded_column_has_no_holes_in_its_middle_but_shows_a_real_gap(decimals):
    middle = np.linspace(-1, 1, 201).round(decimals)[:, None]
    for seed in range(5):
        assert not FastSVDD(random_state=seed).fit(gaussian(500, 1, seed).round(decimals)).is_anomaly(middle).any()
    levels = np.arange(500)[:, None] % 5 + (0.05 * gaussian(500, 1)).round(decimals)
    assert FastSVDD(random_state=0).fit(levels).is_anomaly([[0.5], [1.5], [2.5], [3.5]]).all()


def test_kinks_follow_the_rows_into_a_far_cluster_but_lie_on_none_of_them():
    rows = np.concatenate([gaussian(230, 1), 300 + gaussian(26, 1, 1)])
    units = TableFeatures(1, 512)
    units.draw(scaled := torch.tensor((rows - rows.mean()) / rows.std()).float(), torch.Generator().manual_seed(0))
    kinks = -units.weight[:, 1] / units.weight[:, 0]
    assert ((kinks > scaled[230:].min()) & (kinks < scaled[230:].max())).sum() >= 5
    assert (kinks - scaled[230:]).abs().min() > 1e-6

"""How long DeepSVDD trains, which weights it keeps, and that it does not collapse."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale
from torch import nn

import fastsvdd
from fastsvdd import DeepSVDD
from fastsvdd.core.calibration import auc, no_lower_than
from fastsvdd.methods.deep import networks
from fastsvdd.nn.layers import Rescaling
from tests.support import gaussian, moved, torch_scores


def related(count, seed):
    """Four columns that follow two factors."""
    return gaussian(count, 2, seed) @ gaussian(2, 4, 7) + 0.1 * gaussian(count, 4, seed + 100)


ROWS = related(2000, 0)
# An anomaly takes half of its columns from another row, so that only the relation between them is wrong.
TEST, LABELS = related(1000, 1), np.arange(1000) >= 500
TEST[500:, ::2] = TEST[:500, ::2]


def auc_of(model):
    return roc_auc_score(LABELS, model.anomaly_score(TEST))


def collapsing_network():
    """Its last bias can learn the centre, and weight decay then takes the rest away."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))


@pytest.mark.heavy
@pytest.mark.parametrize("objective", ["one-class", "soft-boundary"])
def test_long_training_does_not_collapse_a_built_in_network(objective):
    short, long = (DeepSVDD(objective, layers=(32, 16), epochs=n, random_state=0).fit(ROWS) for n in (30, 1500))
    assert auc_of(long) > max(0.88, auc_of(short) - 0.02)


@pytest.mark.parametrize("shape", [(36,), (1, 6, 6), (12, 3)])
def test_weights_that_decay_to_nothing_leave_the_frozen_branch(shape):
    rows = gaussian(100, 36).reshape(-1, *shape)
    model = DeepSVDD(layers=(2, 8), weight_decay=100, epochs=60, learning_rate=0.01, random_state=0).fit(rows)
    assert model.transform(rows)[:, :-1].std(axis=0).mean() > 0.2  # The frozen branch's is 0.3.


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.sampled_from([1, 3, 40]), st.booleans())
def test_native_scores_are_those_of_the_torch_modules(layers, columns, standardize):
    rows = np.exp(gaussian(150, columns))
    model = DeepSVDD(layers=layers, epochs=2, standardize=standardize, random_state=0).fit(rows)
    scores = model.anomaly_score(rows)
    np.testing.assert_allclose(scores**0.5, torch_scores(model, rows) ** 0.5, rtol=1e-4, atol=1e-5)
    assert model.anomaly_score(rows[7:8])[0] == scores[7]


def test_the_fitted_network_takes_standardised_rows_and_is_phi():
    model = DeepSVDD(epochs=2, false_alarm_rate=None, random_state=0).fit(ROWS)
    outputs = model.network_(torch.from_numpy(scale(ROWS)).float()).detach()
    np.testing.assert_allclose(outputs, model.transform(ROWS)[:, :-1], atol=1e-3)


def test_a_narrow_network_finds_broken_relations_among_few_columns():
    aucs = [auc_of(DeepSVDD(layers=(64, 32), epochs=10, random_state=seed).fit(ROWS)) for seed in range(3)]
    distances = np.square(np.linalg.solve(np.linalg.cholesky(np.cov(ROWS.T)), TEST.T)).sum(axis=0)
    assert np.mean(aucs) > roc_auc_score(LABELS, distances) - 0.03  # For Gaussian rows, Mahalanobis's is the best.


def test_a_value_too_small_for_a_heavy_tail_is_found():
    rows = np.column_stack([np.exp(2 * gaussian(2000, 1)), gaussian(2000, 2, 1)])
    scores = DeepSVDD(random_state=0).fit(rows).anomaly_score([[0.5, 0, 0], [1e-5, 0, 0]])
    assert scores[1] > 2 * scores[0]  # On a linear scale the two values are nearly the same.


def test_the_default_trains_longer_on_more_rows_but_only_while_the_loss_falls():
    def steps(rows, **given):
        return 50 * len(DeepSVDD(layers=(32, 16), random_state=0, **given).fit(rows).loss_curve_)

    many = related(100_000, 2)
    assert steps(many[:8000]) == 600
    assert 1200 <= steps(many) <= 10 * len(many) / 128
    assert steps(many, learning_rate=1e-9) == 600


@pytest.mark.filterwarnings("ignore:The network has bias")
def test_a_callers_network_stops_when_it_collapses_and_keeps_sound_weights():
    model = DeepSVDD(network=collapsing_network(), epochs=500, learning_rate=0.003, weight_decay=1e-3, random_state=0)
    with pytest.warns(UserWarning, match=r"began to collapse.* stopped after [\d,]+ of [\d,]+ steps"):
        model.fit(ROWS)
    assert len(model.loss_curve_) < 500
    assert auc_of(model) > 0.85


def test_a_callers_network_that_never_sees_its_input_is_reported():
    dead = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Threshold(1e9, 0), nn.Linear(8, 4, bias=False))
    with pytest.raises(ValueError, match="all rows to one point"):
        DeepSVDD(network=dead, epochs=1).fit(ROWS)


def test_a_callers_sound_network_runs_all_its_epochs_in_silence():
    network = fastsvdd.nn.mlp(4, (64, 32), constant=3.0, generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(action="error"):
        model = DeepSVDD(network=network, epochs=40, random_state=0).fit(ROWS)
    assert len(model.loss_curve_) == 40
    assert model.loss_curve_[-1] < model.loss_curve_[0] / 100
    assert auc_of(model) > 0.88


@pytest.mark.parametrize("objective", ["one-class", "soft-boundary"])
@pytest.mark.parametrize("own", [False, True])
def test_validation_keeps_the_epoch_with_the_best_auc(objective, own):
    network = fastsvdd.nn.mlp(4, (16, 8), constant=3.0, generator=torch.Generator().manual_seed(0))
    shared = {"learning_rate_drop": None, "random_state": 0} | ({"network": network} if own else {"layers": (16, 8)})
    # With the labels reversed, training makes the AUC worse, and so the best epoch is an early one.
    model = DeepSVDD(objective, epochs=8, **shared).fit(ROWS, validation=(TEST, ~LABELS))
    best = 1 + model.validation_curve_.argmax()
    assert best < len(model.validation_curve_) == 8
    assert 1 - auc_of(model) == pytest.approx(model.validation_curve_.max(), abs=1e-4)
    stopped_there = DeepSVDD(objective, epochs=int(best), **shared).fit(ROWS)
    assert np.array_equal(model.anomaly_score(TEST), stopped_there.anomaly_score(TEST))
    assert model.threshold_ == stopped_there.threshold_


def test_validation_takes_frames_and_images_and_is_saved(tmp_path):
    frames = (pd.DataFrame(part, columns=list("abcd")).assign(site="north") for part in (ROWS, TEST))
    images = (part.reshape(-1, 1, 2, 2) for part in (ROWS, TEST))
    for train, test in (frames, images):
        model = DeepSVDD(epochs=2, random_state=0).fit(train, validation=(test, pd.Series(LABELS.astype(int))))
        model.save(tmp_path / "model.svdd")
        curve = fastsvdd.load(tmp_path / "model.svdd").validation_curve_
        assert roc_auc_score(LABELS, model.anomaly_score(test)) == pytest.approx(curve.max(), abs=1e-4)


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        (TEST, "must be a pair"),
        ((TEST, LABELS[1:]), "one label for each"),
        ((TEST, np.where(LABELS, -1, 1)), "but has -1"),
        ((TEST, np.where(LABELS, "bad", "good")), "but has 'good'"),
        ((TEST, np.where(LABELS, np.nan, 0)), "but has nan"),
        ((TEST, np.zeros(1000)), "both anomalies and normal rows"),
        ((TEST[:, :3], LABELS), "features"),
        ((moved(TEST, 1, np.nan), LABELS), "NaN"),
    ],
)
def test_bad_validation_is_named(validation, message):
    with pytest.raises(ValueError, match=message):
        DeepSVDD(epochs=1).fit(ROWS, validation=validation)


@settings(deadline=None, derandomize=True, max_examples=30)
@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=20)] * 2)
def test_the_auc_is_scikit_learns(normal, strange):
    expected = roc_auc_score([0] * len(normal) + [1] * len(strange), normal + strange)
    assert auc(np.array(normal), np.array(strange)) == pytest.approx(expected)


def test_held_out_scores_are_raised_only_where_they_are_clearly_below_the_fitted_rows():
    own, unseen = gaussian(2, 1000)
    assert np.abs(no_lower_than(own, unseen) - np.sort(unseen)).mean() < 1e-3
    assert 0.05 <= (own > np.quantile(no_lower_than(own, unseen - 3), 0.95)).mean() < 0.08


@pytest.mark.parametrize(
    ("columns", "layers", "trained", "frozen"),
    [(4, None, 512, 1024), (1024, None, 256, 512), (3000, None, 128, 256), (4, (8, 64), 8, 128)],
)
def test_the_branches_have_the_documented_widths(columns, layers, trained, frozen):
    network = DeepSVDD(layers=layers, epochs=0, random_state=0).fit(gaussian(100, columns)).network_
    assert [len(weight) for weight in network.parameters()] == [trained, 64, frozen, 64]


@pytest.mark.parametrize(("shape", "rate"), [((4,), 0.003), ((624,), 0.002), ((3000,), 0.001), ((1, 6, 6), 0.001)])
def test_the_default_learning_rate_is_lower_on_wide_tables_and_on_images(shape, rate):
    """Adam's first step moves a weight by the rate, and the last layer starts at 0."""
    rows = gaussian(100, np.prod(shape)).reshape(-1, *shape)
    model = DeepSVDD(epochs=1, random_state=0).fit(rows, anomalies=rows[:1] + 3)  # With anomalies it is not whitened.
    assert model.network_.trained[-1].weight.abs().max().item() == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize(("outputs", "is_whitened"), [(1024, True), (1025, False)])
def test_very_many_outputs_are_not_whitened(outputs, is_whitened):
    untrained, model = (DeepSVDD(layers=(8, outputs), epochs=n, random_state=0).fit(ROWS[:200]) for n in (0, 1))
    assert np.array_equal(untrained.center_, model.center_) != is_whitened


def test_only_a_column_with_a_heavy_tail_is_seen_twice():
    rows = np.column_stack([gaussian(2000, 2), np.exp(gaussian(2000, 1, 1)), gaussian(2000, 1, 2) > 1.5])
    first_layer = DeepSVDD(epochs=0, random_state=0).fit(rows).network_.trained[1]
    assert first_layer.in_features == 4 + 1 + 1  # The columns, one copy and the constant.


def test_every_epoch_sees_each_row_once_however_the_steps_are_taken():
    seen = []

    class Recorder(nn.Linear):
        def forward(self, rows):
            seen.extend(rows[:, 0].tolist() if self.training else [])
            return super().forward(rows)

    rows = np.random.default_rng(0).permutation(101)[:, None]
    # The checks for collapse interrupt training after 25 steps, in the middle of the third epoch.
    DeepSVDD(network=Recorder(1, 2, False), epochs=4, batch_size=10, standardize=False, false_alarm_rate=None).fit(rows)
    assert np.array_equal(np.sort(np.reshape(seen, (4, 101))), np.tile(np.arange(101), (4, 1)))


def test_rare_categories_do_not_hide_a_fault_in_the_numbers():
    def frame(rows, seed):
        shares = np.arange(1, 61) ** -1.3
        sites = np.random.default_rng(seed).choice(60, len(rows), p=shares / shares.sum())
        return pd.DataFrame(rows, columns=list("abcd")).assign(site=[f"s{site}" for site in sites])

    faults = frame(related(500, 9) + np.array([0.7, 0, 0, 0]), 9)
    models = [DeepSVDD(random_state=seed).fit(frame(related(2000, seed), seed)) for seed in range(3)]
    assert np.mean([model.is_anomaly(faults) for model in models]) > 0.5


def test_only_a_far_quieter_column_is_turned_down_and_a_rank_copy_counts_for_less():
    sample = torch.from_numpy(gaussian(2000, 4)).float() * torch.tensor([1, 0.4, 0.01, 1])
    networks._learn_rescaling(rescaling := Rescaling(4), sample, columns=3)
    quieter, quietest, copy = rescaling.scale[1:] / rescaling.scale[0]
    assert quieter == 1
    assert 0.1 < quietest < 0.4
    assert 0.3 < copy < 0.8


def test_a_quiet_direction_is_stretched_but_stays_the_quieter_and_only_among_few_columns():
    inputs = torch.from_numpy(gaussian(4000, 2)).float() * torch.tensor([1.5, 0.5]).sqrt()
    loud, quiet = (inputs @ networks._partial_whitening(inputs, 2)).var(0)
    assert 1.2 < loud / quiet < 2.5
    assert networks._partial_whitening(inputs, 20) is None


def test_first_units_bend_among_the_rows_and_frozen_outputs_vary_less_than_a_column():
    model = DeepSVDD(epochs=0, random_state=0).fit(rows := gaussian(500, 20))
    constant, layer, *_ = model.network_.frozen
    assert (layer.weight[:, -1].abs() * constant.value < 1).float().mean() > 0.9  # Within a deviation of the mean row.
    assert 0.2 < model.transform(rows)[:, :-1].std(axis=0).mean() < 0.5

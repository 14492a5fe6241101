import copy

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale
from torch import nn

import fastsvdd
from fastsvdd import DeepSVDD
from fastsvdd.methods.deep import networks
from tests.support import ROOT, gaussian, moved, run_python

ROWS = gaussian(500, 6)
TABLE_MODELS = "version_1/deep-frame.svdd", "version_2/deep-frame.svdd", "version_2/whitened-rows.svdd"


def own_network():
    layers = [nn.Linear(6, 32, bias=False), nn.BatchNorm1d(32, affine=False), nn.Dropout(0.2), nn.LeakyReLU()]
    return nn.Sequential(*layers, nn.Linear(32, 8, bias=False))


@pytest.mark.parametrize("network", [None, own_network()], ids=["native", "torch"])
@pytest.mark.parametrize("epochs", [1, 5, 50])
@pytest.mark.parametrize("nu", [0.001, 0.1, 0.29, 0.9])
def test_the_nu_property_holds_on_the_fitted_rows(nu, epochs, network):
    settings = {"nu": nu, "epochs": epochs, "network": network, "false_alarm_rate": None, "random_state": 0}
    model = DeepSVDD("soft-boundary", **settings).fit(ROWS)
    scores = model.anomaly_score(ROWS)
    assert model.threshold_ == 0
    assert (scores > 0).sum() <= round(nu * 500, 6) <= (scores >= 0).sum()


def test_without_a_rate_one_class_flags_a_share_nu_and_has_no_p_values():
    model = DeepSVDD(nu=0.1, false_alarm_rate=None, random_state=0).fit(ROWS)
    assert 48 <= model.is_anomaly(ROWS).sum() <= 50  # A row within rounding of the sphere counts as inside.
    with pytest.raises(ValueError, match="calibrate"):
        model.p_value(ROWS)


@pytest.mark.parametrize("objective", ["one-class", "soft-boundary"])
def test_a_default_fit_learns(objective):
    untrained, model = (DeepSVDD(objective, epochs=epochs, random_state=0).fit(ROWS) for epochs in (0, None))
    assert not torch.equal(untrained.network_.trained[1].weight, model.network_.trained[1].weight)
    assert model.loss_curve_[-1] < model.loss_curve_[0] / 10
    assert torch.equal(untrained.network_.frozen[1].weight, model.network_.frozen[1].weight)
    assert np.abs(untrained.center_[:-1]).min() >= 0.1


def test_the_outputs_are_whitened_and_keep_their_loss():
    settings = {"epochs": 20, "false_alarm_rate": None, "random_state": 0}
    start = DeepSVDD(layers=(64, 8), **settings | {"epochs": 0}).fit(ROWS).network_
    models = DeepSVDD(layers=(64, 8), **settings).fit(ROWS), DeepSVDD(network=start, **settings).fit(ROWS)
    whitened, plain = ((model.transform(ROWS) - model.center_)[:, :-1] for model in models)
    variances = np.linalg.eigvalsh(plain.T @ plain)
    shares = variances / (variances + 0.03 * variances.mean())
    np.testing.assert_allclose(np.linalg.eigvalsh(whitened.T @ whitened), shares * variances.sum() / shares.sum(), 1e-2)


@pytest.mark.parametrize("objective", ["one-class", "soft-boundary"])
def test_it_tells_one_digit_from_the_others(objective):
    images, digits = load_digits(return_X_y=True)
    models = [DeepSVDD(objective, random_state=0).fit(images[::2][digits[::2] == digit]) for digit in range(10)]
    aucs = [roc_auc_score(digits[1::2] != digit, models[digit].anomaly_score(images[1::2])) for digit in range(10)]
    assert np.mean(aucs) > 0.95


def test_both_trainers_give_the_same_model(monkeypatch):
    monkeypatch.setattr(networks, "with_whitened_outputs", lambda network, center, outputs: (network, center))
    settings = {"epochs": 3, "learning_rate_drop": 0.5, "random_state": 0}
    start = DeepSVDD(layers=(16, 8), epochs=0, random_state=0).fit(ROWS).network_
    native, through_torch = (
        DeepSVDD(layers=(16, 8), **settings).fit(ROWS),
        DeepSVDD(network=start, **settings).fit(ROWS),
    )
    np.testing.assert_allclose(native.loss_curve_, through_torch.loss_curve_, rtol=1e-4)
    np.testing.assert_allclose(native.anomaly_score(ROWS), through_torch.anomaly_score(ROWS), rtol=1e-3)


def test_a_memory_map_gives_the_arrays_model(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    mapped, plain = (DeepSVDD(random_state=0).fit(rows) for rows in (np.load(tmp_path / "rows.npy", "r"), ROWS))
    assert np.array_equal(mapped.anomaly_score(ROWS), plain.anomaly_score(ROWS))


def test_a_callers_network_is_left_alone_and_scores_repeat():
    network = own_network()
    before, generator = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    first, second = (DeepSVDD(network=network, epochs=3, random_state=0).fit(ROWS) for _ in range(2))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert network.training
    assert torch.equal(torch.get_rng_state(), generator)
    assert np.array_equal(first.anomaly_score(ROWS), second.anomaly_score(ROWS))
    np.testing.assert_allclose(first.anomaly_score(ROWS[:1]), first.anomaly_score(ROWS)[:1], rtol=1e-4)


def test_a_callers_network_may_be_channels_last(tmp_path):
    images = gaussian(60, 72).reshape(-1, 2, 6, 6)
    plain = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8, bias=False))
    networks = plain, copy.deepcopy(plain).to(memory_format=torch.channels_last)
    first, second = (DeepSVDD(network=network, epochs=3, random_state=0).fit(images) for network in networks)
    assert second.network_[0].weight.is_contiguous(memory_format=torch.channels_last)
    second.save(tmp_path / "model.svdd")
    loaded = fastsvdd.load(tmp_path / "model.svdd", network=plain)
    np.testing.assert_allclose(loaded.anomaly_score(images), first.anomaly_score(images), rtol=1e-3)


def test_a_callers_network_takes_imputed_rows_at_their_own_width():
    rows = ROWS.copy()
    rows[::7, 2] = np.nan
    model = DeepSVDD(network=own_network(), epochs=2, missing="impute", random_state=0).fit(rows)
    assert model.is_anomaly(moved(ROWS, 4, np.nan)).all()


def test_bias_terms_and_bounded_activations_are_named():
    network = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 4))
    with pytest.warns(UserWarning, match="can collapse") as caught:
        DeepSVDD(network=network, epochs=1).fit(ROWS)
    assert "bias terms in '2' (Linear)" in str(caught[0].message)
    assert "bounded activations in '1' (Tanh)" in str(caught[1].message)


def test_divergence_is_an_error():
    with pytest.raises(ValueError, match="diverged"):
        DeepSVDD(learning_rate=1e30, epochs=3).fit(ROWS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "soft"}, "objective must be one of"),
        ({"layers": ()}, "layers must be"),
        ({"layers": (8, 0)}, "layers must be"),
        ({"layers": (8,), "network": nn.Identity()}, "not both"),
        ({"network": nn.Linear}, "instance of torch.nn.Module"),
        ({"network": nn.Identity()}, "no weights to train"),
        ({"network": nn.Linear(5, 2, bias=False)}, r"cannot take float32 rows of shape \(6,\)"),
        ({"network": own_network(), "pretrain_epochs": 1}, "needs a decoder"),
        ({"epochs": 1.5}, "epochs must be an integer"),
        ({"standardize": "contrast"}, "is for N×C×H×W images"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DeepSVDD(**settings).fit(ROWS)


@pytest.mark.parametrize("objective", ["one-class", "soft-boundary"])
def test_known_anomalies_are_pushed_away(objective):
    known, unknown = (moved(gaussian(count, 6, count) / 2, 0, 1.5) for count in (30, 200))
    rows, labels = np.concatenate([gaussian(200, 6, 5), unknown]), np.arange(400) >= 200
    plain, guided = (DeepSVDD(objective, epochs=40, random_state=0).fit(ROWS, anomalies=a) for a in (None, known))
    assert roc_auc_score(labels, guided.anomaly_score(rows)) > max(
        0.8, roc_auc_score(labels, plain.anomaly_score(rows))
    )


def test_pretraining_makes_the_code_hold_the_input():
    rows = gaussian(500, 2) @ gaussian(2, 4, 1)
    rows = np.column_stack([rows, gaussian(500, 2, 2)])

    def unexplained(pretrain_epochs):
        model = DeepSVDD(layers=(32, 4), epochs=0, pretrain_epochs=pretrain_epochs, random_state=0).fit(rows)
        encode = nn.Sequential(model.network_.front, model.network_.trained)
        code = np.column_stack([encode(torch.from_numpy(scale(rows)).float()).detach(), np.ones(500)])
        return (np.linalg.lstsq(code, rows / rows.std(axis=0))[1]).mean() / 500

    assert unexplained(100) < unexplained(1) / 2


def test_a_callers_network_loads_into_a_new_instance(tmp_path):
    model = DeepSVDD(network=own_network(), epochs=2, random_state=0).fit(ROWS)
    model.save(tmp_path / "model.svdd")
    with pytest.raises(ValueError, match=r"load\(path, network=...\)"):
        fastsvdd.load(tmp_path / "model.svdd")
    with pytest.raises(ValueError, match="do not fit"):
        fastsvdd.load(tmp_path / "model.svdd", network=nn.Linear(6, 8))
    loaded = fastsvdd.load(tmp_path / "model.svdd", network=own_network())
    assert np.array_equal(loaded.anomaly_score(ROWS), model.anomaly_score(ROWS))


@pytest.mark.parametrize("kind", [DeepSVDD, fastsvdd.FastSVDD])
@pytest.mark.parametrize(("scale", "offset"), [(1e6, 1.7e12), (1e13, 0), (1, 1e9)])
def test_unscaled_values_that_float32_loses_are_refused(kind, scale, offset):
    rows = ROWS * scale + offset
    with pytest.raises(ValueError, match=r"standardize=False .* loses the differences"):
        kind(standardize=False).fit(rows)
    with pytest.raises(ValueError, match="loses the differences"):
        kind(standardize=False).fit(rows.reshape(-1, 10, 2))
    assert kind(random_state=0).fit(rows).is_anomaly(rows[:50] + 6 * scale).all()


@pytest.mark.filterwarnings("ignore:A false alarm rate")
@pytest.mark.parametrize("seed", range(3))
def test_two_rows_are_enough_to_flag_a_far_one(seed):
    rows = gaussian(2, 3, seed)
    assert DeepSVDD(random_state=0).fit(rows).is_anomaly(rows + 1e6).all()


@pytest.mark.heavy
def test_a_saved_model_of_a_table_scores_without_torch(tmp_path):
    model = DeepSVDD(epochs=2, random_state=0).fit(np.exp(ROWS))
    model.save(tmp_path / "model.svdd")
    released = [ROOT / "tests/saved_models" / name for name in TABLE_MODELS]
    script = f"""
        import sys, numpy
        from fastsvdd.methods.loading import read_model
        for path in {list(map(str, released))}:
            read_model(path)  # Which scores a row.
        print(read_model({str(tmp_path / "model.svdd")!r}).scores(numpy.ones((2, 6)))[0], "torch" in sys.modules)
    """
    assert run_python("-c", script).split() == [str(model.anomaly_score(np.ones((1, 6)))[0]), "False"]


def test_changing_the_fitted_network_leaves_the_model_alone():
    model, same = (DeepSVDD(epochs=2, random_state=0).fit(ROWS) for _ in range(2))
    nn.init.zeros_(model.network_.trained[1].weight)
    assert np.array_equal(model.explain(ROWS[:5]), same.explain(ROWS[:5]))


@pytest.mark.parametrize(("columns", "seen"), [(100, 1), (200, 1 / 8)])
def test_the_frozen_units_of_a_wide_table_see_a_band_each_and_vary_as_much(columns, seen):
    weight = DeepSVDD(epochs=0, random_state=0).fit(gaussian(300, columns)).network_.frozen[1].weight[:, :columns]
    np.testing.assert_allclose((weight != 0).float().mean(0), seen, rtol=0.01)
    assert 0.45 < weight.square().sum(1).mean() < 1.05


def test_whitening_on_few_rows_does_not_blur_the_scores_of_fresh_ones():
    """Rows 1.5 times as far out have an AUC of 0.997 by 64 independent outputs, and 0.98 if chance is whitened too."""
    model, fresh = DeepSVDD(random_state=0).fit(gaussian(100, 150)), gaussian(500, 150, 99)
    assert (model.anomaly_score(1.5 * fresh)[:, None] > model.anomaly_score(fresh)).mean() > 0.99

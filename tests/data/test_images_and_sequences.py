"""Images, windows, datasets and backbones of the caller's own."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import fastsvdd
from fastsvdd import DeepSVDD, FastSVDD, sliding_windows
from tests.support import autocorrelated, gaussian

DIGITS = load_digits()
IMAGES, IS_THREE = (DIGITS.images[:, None] * 15).astype(np.uint8), DIGITS.target == 3
THREES = IMAGES[:1200][IS_THREE[:1200]]
both = pytest.mark.parametrize(
    "make",
    [lambda **more: DeepSVDD(epochs=15, random_state=0, **more), lambda **more: FastSVDD(random_state=0, **more)],
    ids=["deep", "fast"],
)


def auc(model):
    return roc_auc_score(~IS_THREE[1200:], model.anomaly_score(IMAGES[1200:]))


@both
def test_images_are_learned_from_bytes_floats_or_a_labelled_dataset(make, tmp_path):
    model = make().fit(THREES)
    assert auc(model) > 0.8
    for form in (THREES.astype(np.float32) / 255, TensorDataset(torch.from_numpy(THREES), torch.zeros(len(THREES)))):
        np.testing.assert_allclose(make().fit(form).anomaly_score(form), model.anomaly_score(THREES), rtol=1e-3)
    model.save(tmp_path / "model")
    assert np.array_equal(fastsvdd.load(tmp_path / "model").p_value(IMAGES), model.p_value(IMAGES))
    with pytest.raises(ValueError, match="Grey images need a channel axis"):
        make().fit(THREES[:, 0])


def test_blank_and_dim_images_are_anomalies():
    model = FastSVDD(random_state=0).fit(THREES)
    assert model.is_anomaly(np.concatenate([0 * THREES[:1], THREES[:5] // 4, 255 + 0 * THREES[:1]])).all()


def test_a_heat_map_points_at_the_defect():
    stripes = np.sin(np.arange(32) / 2) / 4 + 0.5 + 0.02 * np.random.default_rng(0).normal(size=(210, 1, 32, 32))
    stripes[200:, :, 20:24, 4:8] = 1
    heat = FastSVDD(random_state=0).fit(stripes[:200]).explain(stripes[200:])
    assert heat[:, :, 18:26, 2:10].sum(axis=(1, 2, 3)).min() > 0.5


@pytest.mark.parametrize(
    "rows", [THREES, gaussian(200, 6), gaussian(900, 4).reshape(100, 18, 2)], ids=["images", "table", "sequences"]
)
def test_pretraining_moves_every_built_in_network(rows):
    first, trained = (
        DeepSVDD(epochs=0, pretrain_epochs=epochs, random_state=0).fit(rows).network_ for epochs in (0, 3)
    )
    assert not any(map(torch.equal, first.trained.parameters(), trained.trained.parameters()))


def test_the_papers_contrast_normalisation_ignores_brightness():
    model = DeepSVDD(standardize="contrast", epochs=2, random_state=0).fit(THREES)
    images = THREES.astype(np.float32) / 255
    np.testing.assert_allclose(model.anomaly_score(images / 2 + 0.1), model.anomaly_score(images), rtol=1e-3)


def test_windows_are_views():
    series = gaussian(9, 2)
    for form in (series, torch.from_numpy(series)):
        windows = np.asarray(sliding_windows(form, 4))
        assert np.shares_memory(windows, series)
        assert np.array_equal(windows[3], series[3:7])


def test_a_frames_windows_keep_their_names():
    frame = pd.DataFrame(gaussian(300, 2) + np.array([0, 9]), columns=["flow", "pressure"])
    model = FastSVDD().fit(sliding_windows(frame, 30)[::2])
    assert list(model.feature_names_in_) == ["flow", "pressure"]
    with pytest.raises(ValueError, match="columns differ from those at fit"):
        model.is_anomaly(sliding_windows(frame[["pressure", "flow"]], 30)[5:])
    assert sliding_windows(frame, 30)[:, :, ::-1].columns is None


@both
def test_windows_keep_their_rate_and_a_stuck_sensor_is_caught(make):
    model, fresh = make().fit(sliding_windows(autocorrelated(3000, 3), 24)), autocorrelated(4000, 3, 1)
    assert 0.01 < model.is_anomaly(sliding_windows(fresh, 24)).mean() < 0.1
    fresh[:100, 1] = 0.2
    stuck = sliding_windows(fresh[:100], 24)
    assert model.is_anomaly(stuck).all()
    assert (model.explain(stuck).sum(axis=1).argmax(axis=1) == 1).mean() > 0.9


def test_your_own_backbone_is_frozen_copied_and_needed_at_loading(tmp_path):
    def build():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.BatchNorm1d(48), nn.Dropout())

    backbone = build()
    before, model = copy.deepcopy(backbone.state_dict()), FastSVDD(backbone=backbone).fit(THREES)
    assert backbone.training
    assert all(torch.equal(before[name], value) for name, value in backbone.state_dict().items())
    assert auc(model) > 0.9
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="backbone="):
        fastsvdd.load(tmp_path / "model")
    assert np.array_equal(fastsvdd.load(tmp_path / "model", backbone=build()).p_value(IMAGES), model.p_value(IMAGES))


@pytest.mark.parametrize("flat", [False, True])
def test_a_deep_svdds_network_is_a_backbone(flat):
    train, test = (part.reshape(len(part), -1) if flat else part for part in (THREES, IMAGES[1200:]))
    model = FastSVDD(backbone=DeepSVDD(epochs=3, random_state=0).fit(train).network_).fit(train)
    assert roc_auc_score(~IS_THREE[1200:], model.anomaly_score(test)) > 0.88

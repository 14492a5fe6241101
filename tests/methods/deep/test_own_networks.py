"""A caller's own module keeps its modes and frozen parts, and gets only input that it could have met."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastsvdd
from fastsvdd import DeepSVDD
from fastsvdd.nn import SVDDLoss, WithFrozenBranch
from tests.support import gaussian

ROWS = torch.from_numpy(gaussian(400, 4)).float()


@pytest.fixture(autouse=True)
def seed():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class FreezesItself(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)[0].eval()
        return self


@pytest.mark.parametrize("kind", [nn.Sequential, FreezesItself])
def test_frozen_layers_stay_frozen(kind):
    norms = [nn.BatchNorm1d(4, affine=False) for _ in range(2)]
    network = kind(norms[0], nn.Linear(4, 4, bias=False), nn.Dropout(), norms[1], nn.Linear(4, 3, bias=False))
    norms[0].running_mean.fill_(3)
    network[0].train(kind is FreezesItself)
    network[1].requires_grad_(False)
    modes = set()
    network[2].eval().register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    labelled = torch.cat([ROWS[:9] + 1, 9 * ROWS[:9]]), [0] * 9 + [1] * 9
    trained = DeepSVDD(network=network, epochs=12, random_state=0).fit(ROWS, validation=labelled).network_
    assert trained[0].running_mean.tolist() == [3] * 4
    assert torch.equal(trained[1].weight, network[1].weight)
    assert modes == {False}
    assert trained[3].running_mean.abs().sum() > 0.1
    assert [layer.training for layer in network] == [kind is FreezesItself, True, False, True, True]


@pytest.mark.parametrize("standardize", [True, False])
def test_a_network_gets_token_ids_as_they_are(standardize, tmp_path):
    starts = torch.randint(20, (2000, 1))
    sentences, seen = 2 * ((starts + torch.arange(6)) % 20), set()
    sentences[0, 0] = 999
    network = nn.Sequential(nn.Embedding(1000, 8), nn.Flatten(), nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 8))
    network[0].register_forward_hook(lambda _, inputs, __: seen.update(inputs[0].flatten().tolist()))
    model = DeepSVDD(network=WithFrozenBranch(network), standardize=standardize, random_state=0).fit(sentences)
    assert seen <= set(sentences.flatten().tolist())
    jumbled = 2 * torch.randint(20, (100, 6))
    assert model.is_anomaly(jumbled).float().mean() > 0.9
    torch.testing.assert_close(model.to_torch()(jumbled), model.anomaly_score(jumbled))
    model.save(tmp_path / "model.svdd")
    loaded = fastsvdd.load(tmp_path / "model.svdd", network=WithFrozenBranch(network))
    assert torch.equal(loaded.anomaly_score(jumbled), model.anomaly_score(jumbled))


def test_no_epochs_calibrate_the_network_as_it_is():
    network, rows = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()), 0.1 * ROWS + 0.5
    network[1].running_mean.copy_(network[0](rows).mean(0).detach())
    model = DeepSVDD(network=network, epochs=0, random_state=0).fit(rows)  # Its bias terms get no warning.
    fresh = 0.1 * torch.from_numpy(gaussian(4000, 4, 1)).float() + 0.5
    outputs = network.eval()(fresh).detach()
    np.testing.assert_allclose(model.transform(fresh)[:, :-1], outputs, atol=1e-6)
    np.testing.assert_allclose(model.center_[:-1], outputs.mean(0), atol=0.02)
    assert 0.01 < model.is_anomaly(fresh).float().mean() < 0.11


def test_a_frozen_branch_stops_the_collapse_of_a_network_with_biases():
    def far_over_near(wrap):
        network = wrap(nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8)))
        loss, optimizer = SVDDLoss(), torch.optim.Adam(network.parameters(), 1e-2, weight_decay=1e-3)
        for _ in range(600):
            optimizer.zero_grad()
            loss(network(ROWS)).backward()
            optimizer.step()
        return loss.anomaly_score(network(4 * ROWS)).median(), loss.anomaly_score(network(ROWS)).quantile(0.9)

    assert far_over_near(lambda network: network)[0] < 1e-4
    far, near = far_over_near(WithFrozenBranch)
    assert far > max(0.1, 5 * near)


def test_the_frozen_branch_is_saved_but_never_trained():
    def build():
        return WithFrozenBranch(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)))

    first, second = build().requires_grad_().train(), build()
    before = first.frozen(ROWS)
    first(ROWS + 5)
    assert torch.equal(first.frozen(ROWS), before)
    assert list(map(id, first.parameters())) == list(map(id, first.network.parameters()))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first.eval()(ROWS), second.eval()(ROWS))


def test_a_fitted_built_in_network_trains_further_with_its_batch_norm():
    images = torch.rand(60, 1, 8, 8)
    first = DeepSVDD(network=fastsvdd.nn.image_network((1, 8, 8)), epochs=1).fit(images).network_
    second = DeepSVDD(network=first, epochs=1, standardize=False).fit(images + 3).network_
    assert not torch.allclose(first[0].blocks[0].norm.running_mean, second[0].blocks[0].norm.running_mean)


def test_a_linear_network_cannot_cancel_its_frozen_branch():
    network, loss = WithFrozenBranch(nn.Linear(4, 8)), SVDDLoss()
    optimizer = torch.optim.Adam(network.parameters(), 3e-2)
    for _ in range(400):
        optimizer.zero_grad()
        loss(network(ROWS)).backward()
        optimizer.step()
    near, far = (loss.anomaly_score(network(rows)).median() for rows in (ROWS, 4 * ROWS))
    assert far > max(0.1, 10 * near)
    assert near < 0.01 * network.frozen(ROWS).square().sum(1).median()  # It does learn most of it.


@pytest.mark.parametrize("center", [0, 3])
def test_no_epochs_refuse_a_collapsed_network(center):
    network = nn.Linear(4, 3)
    network.weight.data *= 1e-7 * center
    network.bias.data[:] = center
    with pytest.raises(ValueError, match=r"all rows to one point.*WithFrozenBranch"):
        DeepSVDD(network=network, epochs=0).fit(ROWS)


@pytest.mark.parametrize("form", [torch.Tensor.numpy, TensorDataset, lambda images: DataLoader(images, 32)])
def test_no_epochs_do_not_guess_the_scale_of_8_bit_images(form):
    images = torch.randint(256, (100, 1, 5, 5), dtype=torch.uint8)
    model = DeepSVDD(network=nn.Flatten(), epochs=0)
    with pytest.raises(ValueError, match=r"X / 255 or X\.float"):
        model.fit(form(images))
    np.testing.assert_array_equal(model.fit(form(images.float())).transform(images.float())[:, :-1], images.flatten(1))

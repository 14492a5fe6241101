"""The built-in networks, and their fused layers against plain float64 torch."""

import copy

import pytest
import torch
from torch import nn

from fastsvdd.methods.deep.networks import settle_batch_norm
from fastsvdd.nn import cifar10_lenet, convolutional, image_network, mlp, mnist_lenet, sequence_network


def generator():
    return torch.Generator().manual_seed(0)


def assert_trains_like_float64(network, images):
    reference = copy.deepcopy(network).double()
    results = []
    for module, inputs in ((network, images.clone()), (reference, images.double())):
        outputs = module(inputs.requires_grad_())
        (outputs - 0.3).square().sum().backward()
        results.append([outputs, inputs.grad, *(weight.grad for weight in module.parameters()), *module.buffers()])
    for fused, plain in zip(*results, strict=True):
        torch.testing.assert_close(fused.double(), plain.double(), rtol=0, atol=2e-4 * plain.abs().max().item())


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr(convolutional, "has_bfloat16", lambda: False)


WIDE = (3, 12, 10), (32, 40, 4, 6)  # A fused block, a wide one, and a fused one again.


@pytest.mark.parametrize(("shape", "layers"), [((1, 28, 28), (8, 4, 32)), ((3, 9, 7), (5, 1, 6)), WIDE])
def test_fused_blocks_match_torch(shape, layers):
    images = torch.rand(21, *shape, generator=generator())
    network = image_network(shape, layers, generator=generator())
    assert "Convolve" in str(graph_of(copy.deepcopy(network)(images).grad_fn))
    assert_trains_like_float64(network, images)


@pytest.mark.parametrize("count", [1, 17, 350])
@pytest.mark.parametrize(("shape", "layers"), [((1, 28, 28), (8, 4, 32)), WIDE])
def test_settled_statistics_and_the_outputs_under_them_match_torch(shape, layers, count):
    images = torch.rand(350, *shape, generator=generator())
    network = image_network(shape, layers, generator=generator())
    reference = copy.deepcopy(network).double()
    settle_batch_norm(network, images, 100)
    settle_batch_norm(reference, images.double(), 100)
    with torch.no_grad():
        results = [[own(images[:count].to(own[-1].weight)), *own.buffers()] for own in (network, reference)]
    for fused, plain in zip(*results, strict=True):
        torch.testing.assert_close(fused.double(), plain.double(), rtol=0, atol=2e-5 * plain.abs().max().item())


def test_gradients_under_fixed_statistics_match_torch():
    network = mnist_lenet(generator=generator()).eval()
    assert_trains_like_float64(network, torch.rand(20, 1, 28, 28, generator=generator()))


@pytest.mark.parametrize("training", [False, True])
def test_hooks_and_replaced_layers_are_not_bypassed(training):
    images, seen = torch.rand(400, 1, 28, 28, generator=generator()), []
    hooked, changed = (mnist_lenet(generator=generator()).train(training) for _ in range(2))
    hooked[0].blocks[0].convolution.register_forward_hook(lambda layer, inputs, output: seen.append(len(output)))
    changed[0].blocks[1].norm = nn.BatchNorm2d(4, eps=1e-4).train(training)
    with torch.no_grad():
        changed[0].blocks[1].norm.weight.fill_(3)
        torch.testing.assert_close(changed(images), 3 * hooked(images), rtol=0, atol=1e-4)
    assert seen == [400]


def test_a_replaced_norm_that_reverses_the_pixels_order_comes_before_pooling():
    block, images = mnist_lenet(generator=generator())[0].blocks[0], torch.rand(2, 1, 28, 28, generator=generator())
    block.norm = nn.BatchNorm2d(8).eval()
    nn.init.constant_(block.norm.weight, -1)
    expected = nn.Sequential(block.convolution, block.norm, nn.LeakyReLU(), nn.MaxPool2d(2))(images)
    torch.testing.assert_close(block(images), expected)


def test_only_a_wide_blocks_training_step_is_in_bfloat16(monkeypatch):
    images = torch.rand(16, *WIDE[0], generator=generator())

    def outputs_and_gradient(has_bfloat16):
        monkeypatch.setattr(convolutional, "has_bfloat16", lambda: has_bfloat16)
        network = image_network(*WIDE, generator=generator())
        settle_batch_norm(network, images, 16)
        scored = network(images)
        (network.train()(images) - 0.3).square().sum().backward()
        return scored, torch.cat([weight.grad.flatten() for weight in network.parameters()])

    (scored, gradient), (exact_scored, exact) = outputs_and_gradient(True), outputs_and_gradient(False)
    assert torch.equal(scored, exact_scored)
    assert not torch.equal(gradient, exact)
    assert torch.cosine_similarity(gradient, exact, 0) > 0.99


def test_a_fused_decoder_matches_torch():
    decoder = mnist_lenet(generator=generator()).mirror(generator())
    assert_trains_like_float64(decoder, torch.randn(19, 32, generator=generator()))


def test_pooling_ties_pass_the_gradient_once():
    images = torch.zeros(16, 1, 12, 12)
    images[:, :, :2] = torch.rand(16, 1, 2, 12, generator=generator())
    assert_trains_like_float64(image_network((1, 12, 12), (4, 3), generator=generator()), images)


def graph_of(node):
    return [] if node is None else [node.name(), *(graph_of(child) for child, _ in node.next_functions)]


@pytest.mark.parametrize(
    ("network", "shape", "weights"),
    [
        (mnist_lenet, (1, 28, 28), 25 * (8 + 8 * 4) + 4 * 49 * 32),
        (cifar10_lenet, (3, 32, 32), 25 * (3 * 32 + 32 * 64 + 64 * 128) + 128 * 16 * 128),
        (lambda: image_network((2, 5, 37), (4, 4, 4, 3)), (2, 5, 37), 25 * (8 + 16) + 5 * 16 + 16 * 3),
        (lambda: sequence_network(11, 2, (4, 3)), (11, 2), 5 * 8 + 20 * 3),
        (lambda: mlp(7, (5, 3), constant=2), (7,), 8 * 5 + 15),
    ],
)
def test_a_network_has_no_biases_and_its_mirror_restores_the_shape(network, shape, weights):
    network, rows = network(), torch.randn(3, *shape)
    assert sum(weight.numel() for weight in network.parameters()) == weights
    assert nn.Sequential(network, network.mirror())(rows).shape == rows.shape

"""The loss operators, against the formulas in plain float64 torch."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastsvdd import ops
from fastsvdd.nn import SVDDLoss

DTYPES = [torch.float32, torch.float64]
TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12}


def batch(rows, columns, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(rows + columns)
    values = torch.randn(rows + 1, columns, generator=generator, dtype=torch.float64).to(device, dtype)
    return values[1:].clone().requires_grad_(), values[0].clone().requires_grad_()


def plain_radius(distances, nu):
    outside = math.floor(Fraction(str(nu)) * len(distances))
    return distances.sum() * 0 if outside == len(distances) else distances.sort(descending=True).values[outside]


def plain_soft(z, center, nu, radius=None):
    distances = (z - center).square().sum(1)
    radius = plain_radius(distances, nu) if radius is None else radius
    return radius + (distances - radius).relu().sum() / (nu * len(z))


LOSSES = {
    "distances": (lambda z, c: ops.squared_distance(z, c).sqrt().sum(), lambda z, c: (z - c).norm(dim=1).sum()),
    "one class": (ops.one_class_loss, lambda z, c: (z - c).square().sum(1).mean()),
    "solved radius": (lambda z, c: ops.soft_boundary_loss(z, c, 0.3)[0], lambda z, c: plain_soft(z, c, 0.3)),
    "nu of one": (lambda z, c: ops.soft_boundary_loss(z, c, 1)[0], lambda z, c: plain_soft(z, c, 1)),
    "tiny nu": (lambda z, c: ops.soft_boundary_loss(z, c, 1e-4)[0], lambda z, c: plain_soft(z, c, 1e-4)),
    "given radius": (lambda z, c: ops.soft_boundary_loss(z, c, 0.3, 5.0)[0], lambda z, c: plain_soft(z, c, 0.3, 5.0)),
}


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (33, 17), (200, 32), (1100, 261)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients_match_the_formulas(name, dtype, shape, device):
    fused, plain = LOSSES[name]
    inputs = batch(*shape, dtype, device)
    exact = [value.detach().cpu().double().requires_grad_() for value in inputs]
    loss, expected = fused(*inputs), plain(*exact)
    results = (loss, *torch.autograd.grad(3 * loss, inputs))
    for result, wanted in zip(results, (expected, *torch.autograd.grad(3 * expected, exact)), strict=True):
        assert result.dtype == dtype
        assert (result.cpu() - wanted).abs().max() <= TOLERANCE[dtype] * wanted.abs().max()


@pytest.mark.parametrize("name", LOSSES)
def test_first_and_second_derivatives_match_finite_differences(name, device):
    inputs = batch(7, 3, device=device)
    assert torch.autograd.gradcheck(LOSSES[name][0], inputs)
    assert torch.autograd.gradgradcheck(LOSSES[name][0], inputs)


def test_a_given_radius_can_be_learned(device):
    radius = torch.tensor(4.0, dtype=torch.float64, device=device, requires_grad=True)
    z, center = batch(9, 3, device=device)
    assert torch.autograd.gradcheck(lambda radius: ops.soft_boundary_loss(z, center, 0.3, radius)[0], radius)
    assert not ops.soft_boundary_loss(z, center, 0.3)[1].requires_grad


def test_the_radius_is_an_order_statistic_and_not_interpolated(device):
    z = torch.tensor([[1.0], [2], [3], [4], [10]], device=device)
    loss, radius = ops.soft_boundary_loss(z, z.new_zeros(1), 0.3)
    assert (loss.item(), radius.item()) == (pytest.approx(72), 16)


def test_nu_times_n_is_read_in_decimal(device):
    assert ops.radius_squared(torch.arange(1.0, 101, device=device), 0.29) == 71


def test_rows_on_the_sphere_share_the_leftover_gradient(device):
    z = torch.tensor([[3.0], [2], [2], [2], [1]], device=device, requires_grad=True)
    ops.soft_boundary_loss(z, z.new_zeros(1), 0.5)[0].backward()
    assert (z.grad / (2 * z))[:, 0].tolist() == pytest.approx([0.4, 0.2, 0.2, 0.2, 0])


@given(st.lists(st.integers(0, 6), min_size=1, max_size=30), st.integers(1, 100))
def test_the_radius_is_the_smallest_minimiser(distances, percent):
    def objective(radius):
        return radius + Fraction(100 * sum(max(0, d - radius) for d in distances), percent * len(distances))

    assert ops.radius_squared(torch.tensor(distances).double(), percent / 100) == min(range(7), key=objective)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", ["random", "sorted", "ties", "constant", "periodic", "signed", "infinite"])
def test_selection_is_exact_on_awkward_values(pattern, dtype, device):
    count = 30_011
    random = np.random.default_rng(0).exponential(size=count)
    values = {
        "random": random,
        "sorted": np.sort(random),
        "ties": random.round(),
        "constant": np.ones(count),
        "periodic": np.arange(count) % 93,
        "signed": random - 2,
        "infinite": np.where(random > 2, np.inf, random),
    }[pattern]
    values = torch.tensor(values, dtype=dtype)
    for nu in (1e-6, 0.1, 0.5, 0.99999):
        assert ops.radius_squared(values.to(device), nu).item() == plain_radius(values, nu).item()


@pytest.mark.heavy
def test_selection_is_exact_beyond_two_to_the_twenty_fourth(device):
    values = np.random.default_rng(0).integers(1 << 20, size=(1 << 24) + 5).astype(np.float32)
    rank = len(values) - 1 - len(values) // 10
    assert ops.radius_squared(torch.from_numpy(values).to(device), 0.1) == np.partition(values, rank)[rank]


@pytest.mark.parametrize("rows", [5, 3000])
@pytest.mark.parametrize("name", LOSSES)
def test_a_nan_is_never_hidden(name, rows, device):
    z, center = batch(rows, 4, device=device)
    z.data[3, 1] = math.nan
    loss = LOSSES[name][0](z, center)
    loss.backward()
    assert loss.isnan()
    assert z.grad[3].isnan().any()


@pytest.mark.parametrize("name", LOSSES)
def test_strided_input_gives_the_contiguous_result(name, device):
    z, center = batch(24, 18, device=device)
    views = z.T[::2, 1::3], center[::2][:8]
    assert LOSSES[name][0](*views) == LOSSES[name][0](*(view.contiguous() for view in views))


def test_operators_pass_opcheck(device):
    z, center = batch(9, 5, device=device)
    library = torch.ops.fastsvdd
    torch.library.opcheck(library.squared_distance, (z, center))
    torch.library.opcheck(library.radius_squared, (z.detach()[:, 0], 0.3))
    torch.library.opcheck(library.one_class_loss, (z, center))
    torch.library.opcheck(library.soft_boundary_loss, (z, center, 0.3, None))
    assert library.one_class_loss(z, center) == ops.one_class_loss(z, center)


@pytest.mark.heavy
def test_operators_compile_into_one_graph(device):
    def everything(z, center):
        radius = ops.radius_squared(ops.squared_distance(z, center), 0.2)
        return sum(fused(z, center) for fused, _ in LOSSES.values()) + ops.soft_boundary_loss(z, center, 0.2, radius)[0]

    inputs = batch(20, 6, device=device)
    eager, compiled = everything(*inputs), torch.compile(everything, fullgraph=True)(*inputs)
    torch.testing.assert_close(compiled, eager)
    torch.testing.assert_close(torch.autograd.grad(compiled, inputs), torch.autograd.grad(eager, inputs))


def test_gradients_survive_export():
    class Loss(torch.nn.Module):
        def forward(self, z, center):
            return ops.soft_boundary_loss(z, center, 0.3)[0]

    inputs = batch(9, 4)
    exported = torch.export.export(Loss(), inputs).module()
    expected = torch.autograd.grad(plain_soft(*inputs, 0.3), inputs)
    torch.testing.assert_close(torch.autograd.grad(exported(*inputs), inputs), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.one_class_loss(torch.ones(0, 2), torch.ones(2)), "at least one row"),
        (lambda: ops.one_class_loss(torch.ones(3, 2), torch.ones(3)), r"center must have shape \(2,\)"),
        (lambda: ops.one_class_loss(torch.ones(3), torch.ones(3)), "must be a matrix"),
        (lambda: ops.one_class_loss(torch.ones(3, 2), torch.ones(2).double()), "center must be torch.float32"),
        (lambda: ops.squared_distance(torch.ones(3, 2).int(), torch.ones(2)), "float32 or float64"),
        (lambda: ops.radius_squared(torch.ones(3), 0), "nu must be in"),
        (lambda: ops.radius_squared(torch.ones(3), math.nan), "nu must be in"),
        (lambda: ops.radius_squared(torch.ones(3, 2), 0.5), "must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_loss_module_sets_its_centre_from_the_first_batch_and_keeps_it():
    loss = SVDDLoss("soft-boundary", nu=0.5)
    z = torch.tensor([[0.0, 0.05, -0.05, 2.0]]).repeat(4, 1)
    loss(z)
    loss(z + 1)
    assert loss.center.tolist() == pytest.approx([0.1, 0.1, -0.1, 2])

    restored = SVDDLoss("soft-boundary", nu=0.5)
    restored.load_state_dict(loss.state_dict())
    assert torch.equal(restored.anomaly_score(z), loss.anomaly_score(z))
    assert restored.radius > 0


@pytest.mark.parametrize("shape", [(1, 1), (33, 17), (1100, 261), (3, 2000)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_of_the_forward_pass_is_scaled_and_can_be_taken_again(dtype, shape):
    z, center = batch(*shape, dtype)
    loss, slope = ops.one_class_loss(z, center.detach()), 2 * (z - center).detach() / len(z)
    torch.testing.assert_close(loss, (z - center).square().sum(1).mean())
    for factor in (3, 1, 1):
        torch.testing.assert_close(
            torch.autograd.grad(factor * loss, z, retain_graph=True)[0].mul_(2), 2 * factor * slope
        )


def test_a_fixed_centre_allows_second_derivatives():
    z, center = batch(7, 3)
    assert torch.autograd.gradgradcheck(lambda z: ops.one_class_loss(z, center.detach()), z)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", LOSSES)
def test_half_precision_is_summed_in_float32(name, dtype, device):
    (fused, plain), (z, center) = LOSSES[name], batch(200, 32, dtype, device)
    loss, expected = fused(z, center), plain(z.float(), center.float())
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, z), torch.autograd.grad(expected, z))


@pytest.mark.parametrize("objective", ["one-class", "soft-boundary"])
def test_the_loss_module_follows_autocast(objective):
    network, loss = torch.nn.Linear(8, 4), SVDDLoss(objective)
    with torch.autocast("cpu", torch.bfloat16):
        z = network(batch(50, 8, torch.float32)[0])
        value = loss(z)
    value.backward()
    torch.testing.assert_close(value, loss(z.float()))
    assert network.weight.grad.any()


def test_pairwise_operators_take_half_precision_and_follow_autocast():
    x, y, weights = batch(9, 4, torch.bfloat16)[0], batch(5, 4, torch.bfloat16)[0], torch.ones(5)
    distances = torch.cdist(x.float(), y.float()).square().detach()
    expected = distances.amin(1), (-0.5 * distances).exp().sum(1)
    results = ops.nearest_distance(x, y), ops.kernel_sum(x, y, weights.bfloat16(), 0.5)
    torch.testing.assert_close(results, tuple(map(torch.Tensor.bfloat16, expected)))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close((ops.nearest_distance(x, y.float()), ops.kernel_sum(x, y, weights, 0.5)), expected)


@pytest.mark.parametrize("name", LOSSES)
def test_transforms_of_torch_func_get_the_same_gradient(name):
    z, center = batch(100, 3)
    loss = LOSSES[name][0]
    torch.testing.assert_close(torch.func.grad(loss)(z, center), torch.autograd.grad(loss(z, center), z)[0])


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_operators_and_losses_export_to_onnx_for_any_number_of_rows():
    class Everything(torch.nn.Module):
        def __init__(self):
            super().__init__()
            center, self.others = torch.ones(3), torch.nn.Buffer(torch.eye(3))
            self.one, self.soft = SVDDLoss(center=center), SVDDLoss("soft-boundary", 0.29, center)

        def forward(self, z):
            radius = ops.radius_squared(self.one.anomaly_score(z), 0.29)
            pairs = ops.nearest_distance(z, self.others), ops.kernel_sum(z, self.others, self.one.center, 0.5)
            return self.one(z), self.soft(z), radius, *pairs

    pytest.importorskip("onnxruntime")
    module = Everything().eval()
    program = torch.onnx.export(module, (torch.ones(7, 3),), dynamic_shapes=({0: "rows"},), verbose=False)
    for rows in (2, 7, 100):
        z = batch(rows, 3, torch.float32)[0].detach()
        torch.testing.assert_close(tuple(program(z)), module(z))


def test_the_loss_keeps_its_radius_in_half_precision():
    z = (30 * torch.randn(256, 128, generator=torch.Generator().manual_seed(0))).half()
    loss = SVDDLoss("soft-boundary", center=z.mean(0)).half()
    loss(z)
    assert (loss.anomaly_score(z) > 0).sum() == 25


def test_the_first_batch_may_overflow_or_be_a_validation():
    loss, z = SVDDLoss("soft-boundary"), torch.ones(8, 2)
    with torch.inference_mode():
        loss.eval()(torch.cat([z, z[:1] * torch.inf]))
    assert loss.center.tolist() == [1, 1]
    loss.train()(z.requires_grad_() * 2).backward()
    assert loss.radius_squared == 2


@pytest.mark.parametrize("objective", ["one-class", "soft-boundary"])
@pytest.mark.parametrize("keep", [torch.Tensor.detach, torch.Tensor.numpy, lambda gradient: gradient[5:]])
def test_a_large_gradients_memory_serves_again_only_when_nothing_holds_it(objective, keep):
    z, center = batch(4096, 64, torch.float32)
    loss = SVDDLoss(objective, center=center)

    def gradient(scale):
        return torch.autograd.grad(loss(scaled := scale * z), scaled)[0]

    kept = keep(gradient(1))
    expected, spare = torch.as_tensor(kept).clone(), gradient(2).data_ptr()
    others = [torch.empty_like(z) for _ in range(3)]  # One of them would take memory that had been freed.
    assert spare not in map(torch.Tensor.data_ptr, others)
    assert gradient(3).data_ptr() == spare
    assert torch.equal(torch.as_tensor(kept), expected)

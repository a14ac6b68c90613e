import pytest
import torch

from harness.reference import literal_unet as literal
from trainables.ortho_unet.orthogonality import apply_cayley_transform
from trainables.ortho_unet.penalties import ConvPenalty, SoftPenalty, compute_mean_penalty
from trainables.ortho_unet.riemannian_adam import RiemannianAdam
from trainables.ortho_unet.similarity import compute_histograms, compute_similarity_metrics


def compute_soft_penalty(kernel, bf16=False):
    return compute_mean_penalty(SoftPenalty(), [kernel], bf16)


def compute_conv_penalty(kernel, bf16=False):
    return compute_mean_penalty(ConvPenalty(kernel.device, kernel.dtype), [kernel], bf16)


@pytest.mark.parametrize("penalty", [compute_soft_penalty, compute_conv_penalty])
@pytest.mark.parametrize("shape", [(16, 1), (4, 4), (8, 4), (4, 8), (9, 1), (100, 110)])
def test_penalties_and_gradients_match_reference(penalty, shape):
    torch.manual_seed(0)
    kernel = (0.3 * torch.randn(*shape, 3, 3, dtype=torch.float64)).requires_grad_()
    reference = (
        literal.compute_soft_penalty
        if penalty is compute_soft_penalty
        else literal.compute_conv_penalty
    )
    actual, expected = penalty(kernel), reference(kernel)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, kernel) for v in (actual, expected)))


@pytest.mark.parametrize("penalty", [compute_soft_penalty, compute_conv_penalty])
def test_bf16_gradient_is_within_1_percent(penalty):
    kernel = torch.randn(32, 16, 3, 3, generator=torch.manual_seed(0)).div(12).requires_grad_()
    fast, exact = (torch.autograd.grad(penalty(kernel, b), kernel)[0] for b in (1, 0))
    assert 0 < (fast - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("penalty", [compute_soft_penalty, compute_conv_penalty])
def test_penalty_gradient_is_finite_at_optimum(penalty):
    kernel = torch.nn.init.dirac_(torch.empty(4, 4, 3, 3)).requires_grad_()
    value = penalty(kernel)
    assert value < 1e-6
    assert torch.autograd.grad(value, kernel)[0].isfinite().all()


def test_conv_penalty_detects_overlap_at_offset_2():
    kernel = torch.zeros(2, 2, 3, 3)
    kernel[0, 0, 0, 0] = kernel[1, 0, 2, 2] = 1
    assert compute_soft_penalty(kernel) == 0
    assert compute_conv_penalty(kernel).item() == pytest.approx(2**0.5)


@pytest.mark.parametrize("shape", [(16, 9), (36, 4), (5, 5)])
def test_cayley_equals_its_formula(shape):
    tall = torch.randn(shape, dtype=torch.float64, generator=torch.manual_seed(0))
    u, v, identity = tall[: shape[1]], tall[shape[1] :], torch.eye(shape[1], dtype=torch.float64)
    a = u - u.T + v.T @ v
    inverse = torch.linalg.inv(identity + a)
    q = apply_cayley_transform(tall)
    torch.testing.assert_close(q, torch.cat([inverse @ (identity - a), -2 * v @ inverse]))
    torch.testing.assert_close(q.T @ q, identity)
    assert torch.autograd.gradcheck(apply_cayley_transform, tall.requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_riemannian_adam_matches_reference(dtype):
    torch.manual_seed(0)
    shapes = [(9, 4), (5, 5), (600, 100)]
    weights = [
        torch.nn.init.orthogonal_(torch.empty(s, dtype=dtype)).requires_grad_() for s in shapes
    ]
    references = [literal.StiefelAdam(x.detach().clone(), 0.3) for x in weights]
    optimiser = RiemannianAdam([{"params": [x]} for x in weights], 0.3)
    for _ in range(5):
        for x, reference in zip(weights, references, strict=True):
            x.grad = torch.randn_like(x)
            reference.step(x.grad)
        optimiser.step()
    torch.testing.assert_close([x.data for x in weights], [reference.x for reference in references])


@pytest.mark.parametrize(
    "method",
    [
        compute_soft_penalty,
        compute_conv_penalty,
        lambda k: apply_cayley_transform(k.flatten(1).T).cumsum(0).norm(),
    ],
)
def test_large_float32_products_agree_with_float64(method):
    exact = torch.randn(160, 128, 3, 3, generator=torch.manual_seed(0)).double() / 30
    results = []
    for kernel in (exact.float().requires_grad_(), exact.requires_grad_()):
        value = method(kernel)
        results.append((value, torch.autograd.grad(value, kernel)[0]))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-5 * expected.norm()


def test_similarity_equals_a_loop_over_pairs():
    torch.manual_seed(0)
    kernels = [torch.randn(3 + layer % 3, 2, 3, 3) for layer in range(18)]
    layers = [
        torch.stack([torch.cosine_similarity(a, b, dim=0) for i, a in enumerate(k) for b in k[:i]])
        for k in (kernel.flatten(1) for kernel in kernels)
    ]
    metrics = compute_similarity_metrics(kernels)
    expected = {
        "mean": sum(layer.mean() for layer in layers[1:]) / 17,
        "abs_mean": sum(layer.abs().mean() for layer in layers[1:]) / 17,
        "layer_01_std": layers[0].std(correction=0),
        "bottleneck_std": torch.cat(layers[8:10]).std(correction=0),
    }
    for name, value in expected.items():
        assert metrics[f"similarity/{name}"] == pytest.approx(value.item(), abs=1e-6)
    assert sum(row["count"] for row in compute_histograms(kernels, "after")) == sum(
        map(len, layers)
    )

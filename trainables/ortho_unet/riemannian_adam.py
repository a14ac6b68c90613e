"""Adam for matrices whose columns stay orthonormal (Becigneul and Ganea 2019)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainables.ortho_unet.products import get_negative_identity, multiply_matrices

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


class RiemannianAdam(torch.optim.Optimizer):
    """Riemannian Adam on the Stiefel manifold, with the Euclidean metric and a QR retraction.

    Each matrix has a separate parameter group, and one second moment for all of its entries.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        points = [group["params"][0] for group in self.param_groups]
        states = [self._advance_state(x) for x in points]
        means, squares = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))
        gradients = [_project_to_tangent(x, x.grad) for x in points]
        torch._foreach_lerp_(means, gradients, 1 - _BETA1)
        squared_norms = torch._foreach_pow(torch._foreach_norm(gradients), 2)
        torch._foreach_lerp_(squares, squared_norms, 1 - _BETA2)
        step = states[0]["step"]
        roots = torch._foreach_sqrt(torch._foreach_div(squares, 1 - _BETA2**step))
        torch._foreach_add_(roots, _EPSILON)
        for group, x, mean, root in zip(self.param_groups, points, means, roots, strict=True):
            _compute_q_factor(x.addcdiv(mean, root, value=-group["lr"] / (1 - _BETA1**step)), out=x)
            _project_to_tangent(x, mean, out=mean)

    def _advance_state(self, x: Tensor) -> dict[str, Any]:
        """Increment the step count of `x`, and return its state, which the first step creates."""
        state = self.state[x]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(x), exp_avg_sq=x.new_zeros(()))
        state["step"] += 1
        return state


def _project_to_tangent(x: Tensor, u: Tensor, out: Tensor | None = None) -> Tensor:
    """Project u onto the directions that keep x orthonormal: u - x sym(x^T u)."""
    inner = multiply_matrices(x.T, u)
    return multiply_matrices(x, inner + inner.T, u, alpha=-0.5, out=out)


def _compute_q_factor(y: Tensor, out: Tensor) -> None:
    """Write the Q of y = QR. y is nearly orthonormal, so Cholesky's method finds R accurately."""
    r = torch.linalg.cholesky_ex(multiply_matrices(y.T, y), upper=True).L
    negative_inverse = torch.linalg.solve_triangular(
        r, get_negative_identity(len(r), y.device, y.dtype), upper=True
    )
    multiply_matrices(y, negative_inverse, alpha=-1, out=out)

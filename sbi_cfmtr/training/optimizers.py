"""Muon for hidden matrices, SOAP for input and output matrices, and AdamW for other parameters."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from ..networks.protocols import TrainableModel
from ..numerics.precision import select_matmul_dtype
from ..numerics.threads import run_jobs

_MUON_MOMENTUM = 0.9
#: A matrix with a shorter dimension is optimized by SOAP.
_MIN_MUON_DIMENSION = 32
#: The typical root mean square of AdamW's updates, to which Muon's are scaled.
_MUON_UPDATE_RMS = 0.2
_NEWTON_SCHULZ_STEP_COUNT = 5
#: The coefficients of s, s³ and s⁵ in the map that each step applies to a singular value s.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_SOAP_LEARNING_RATE_FACTOR = 0.6
_ADAMW_LEARNING_RATE_FACTOR = 0.3
_BETAS = (0.9, 0.99)
_MAX_ROTATED_DIMENSION = 320
_EIGENBASIS_INTERVAL = 20
_EARLY_EIGENBASIS_STEPS = (1, 2, 4, 8)
_COVARIANCE_RIDGE = 1e-6
_EPSILON = 1e-12


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (K, M, N) matrices toward 1 by quintic Newton-Schulz steps."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / norms.clamp_(min=_EPSILON)).to(select_matmul_dtype(matrices.device))
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = x.mT.bmm(x) if is_tall else x.bmm(x.mT)
        factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        x = x.bmm(factor) if is_tall else factor.bmm(x)
    return x.float()


class Muon(Optimizer):
    """Nesterov momentum with orthogonalized updates, scaled to match AdamW's.

    `torch.optim.Muon` updates matrices individually and always in bfloat16, which many CPUs only
    emulate. Here each parameter group holds the matrices of one shape, and is updated as a batch.
    """

    def __init__(self, matrices: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        matrices_by_shape = defaultdict(list)
        for matrix in matrices:
            matrices_by_shape[matrix.shape].append(matrix)
        groups = [{"params": group} for group in matrices_by_shape.values()] or [{"params": []}]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Apply one update."""
        run_jobs(self.list_updates())

    def list_updates(self) -> list[Callable[[], None]]:
        """Return the independent jobs of one update, one for each group."""
        return [
            partial(_update_muon_group, group, self.state[group["params"][0]])
            for group in self.param_groups
            if group["params"]
        ]


@torch.no_grad()
def _update_muon_group(group: dict[str, Any], state: dict[str, Tensor]) -> None:
    matrices = group["params"]
    gradient = torch.stack([matrix.grad for matrix in matrices])
    if not state:
        state["momentum"] = torch.zeros_like(gradient)
    momentum = state["momentum"].lerp_(gradient, 1 - _MUON_MOMENTUM)
    updates = orthogonalize_matrices(gradient.lerp_(momentum, _MUON_MOMENTUM))
    update_scale = _MUON_UPDATE_RMS * math.sqrt(max(gradient.shape[1:]))
    torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
    torch._foreach_sub_(matrices, updates.mul_(group["lr"] * update_scale).unbind())


class Soap(Optimizer):
    """Adam in the eigenbases of each matrix's gradient covariances (Vyas et al. 2024).

    The rotation removes the strong correlations between input features. An axis longer than
    `_MAX_ROTATED_DIMENSION` is not rotated. Of the three phases of `step`, only `apply_update` is
    the same sequence of operations at every step.
    """

    def __init__(self, matrices: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        group = {"params": matrices, "bias_correction": matrices[0].new_ones(())}
        super().__init__([group], {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Apply one update."""
        self.increment_step()
        self.apply_update()
        self.update_eigenbases()

    def increment_step(self) -> None:
        """Count a step, and set its bias correction."""
        (group,) = self.param_groups
        for matrix in group["params"]:
            state = self.state[matrix]
            if not state:
                state.update(_create_soap_state(matrix.detach().flatten(0, -2)))
            state["step"] += 1
        beta_1, beta_2 = _BETAS
        step = state["step"]
        group["bias_correction"].fill_(math.sqrt(1 - beta_2**step) / (1 - beta_1**step))

    @torch.no_grad()
    def apply_update(self) -> None:
        """Update the weights, the moments and the covariances."""
        (group,) = self.param_groups
        beta_1, beta_2 = _BETAS
        step_size = group["lr"] * group["bias_correction"]
        torch._foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])
        for matrix in group["params"]:
            gradient = matrix.grad.flatten(0, -2)
            state = self.state[matrix]
            rotated = _rotate_matrix(gradient, state["eigenbases"])
            first_moment = state["first_moment"].lerp_(rotated, 1 - beta_1)
            second_moment = state["second_moment"].lerp_(rotated.square(), 1 - beta_2)
            inverse_bases = {axis: basis.T for axis, basis in state["eigenbases"].items()}
            rotated_update = first_moment / second_moment.sqrt().add_(_EPSILON)
            update = _rotate_matrix(rotated_update, inverse_bases).view_as(matrix)
            matrix.addcmul_(update, step_size, value=-1)
            for axis, covariance in state["covariances"].items():
                factor = gradient.T if axis else gradient
                covariance.addmm_(factor, factor.T, beta=beta_2)

    def update_eigenbases(self) -> None:
        """Recompute the eigenbases if that is due at this step."""
        run_jobs(
            [
                partial(_update_eigenbases, state)
                for state in self.state.values()
                if state["step"] % _EIGENBASIS_INTERVAL == 0
                or state["step"] in _EARLY_EIGENBASIS_STEPS
            ]
        )


def _create_soap_state(gradient: Tensor) -> dict[str, Any]:
    lengths = {
        axis: length
        for axis, length in enumerate(gradient.shape)
        if length <= _MAX_ROTATED_DIMENSION
    }
    return {
        "step": 0,
        "first_moment": torch.zeros_like(gradient),
        "second_moment": torch.zeros_like(gradient),
        "covariances": {axis: gradient.new_zeros(size, size) for axis, size in lengths.items()},
        "eigenbases": {axis: torch.eye(size).to(gradient) for axis, size in lengths.items()},
    }


def _rotate_matrix(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        matrix = matrix @ basis if axis else basis.T @ matrix
    return matrix


def _update_eigenbases(state: dict[str, Any]) -> None:
    """Recompute the eigenvectors of the covariances, and rotate Adam's moments into them.

    It writes in place, because a CUDA graph of the update keeps the addresses of the state.
    """
    for axis, covariance in state["covariances"].items():
        scaled = (covariance.double() / covariance.diagonal().mean()).nan_to_num(0.0, 0.0, 0.0)
        scaled.diagonal().add_(_COVARIANCE_RIDGE)
        basis = torch.linalg.eigh(scaled).eigenvectors.to(covariance)
        rotation = state["eigenbases"][axis].T @ basis
        state["eigenbases"][axis].copy_(basis)
        for name, factor in (("first_moment", rotation), ("second_moment", rotation.square())):
            state[name].copy_(_rotate_matrix(state[name], {axis: factor}))


class _ParameterGroups(NamedTuple):
    muon: list[nn.Parameter]
    soap: list[nn.Parameter]
    adamw: list[nn.Parameter]


class Optimizers(NamedTuple):
    """The optimizers of one model, in the order of their states in a checkpoint."""

    muon: Muon
    soap: Soap
    adamw: AdamW


def create_optimizers(
    model: TrainableModel, learning_rate: float, weight_decay: float
) -> Optimizers:
    """Return optimizers that together cover the trainable parameters of `model`."""
    groups = _group_parameters(model)
    return Optimizers(
        Muon(groups.muon, learning_rate, weight_decay),
        Soap(groups.soap, _SOAP_LEARNING_RATE_FACTOR * learning_rate, weight_decay),
        AdamW(
            groups.adamw,
            lr=_ADAMW_LEARNING_RATE_FACTOR * learning_rate,
            betas=_BETAS,
            eps=1e-8,
            weight_decay=weight_decay,
            fused=True,
        ),
    )


def _group_parameters(model: TrainableModel) -> _ParameterGroups:
    """Assign each trainable parameter to an optimizer.

    The groups keep the order of `model.parameters()`, by which checkpoints index their state.
    """
    # AdamW optimizes a user's modules, because their structure is unknown.
    user_parameters = _collect_parameters(model.list_user_modules())
    # Muon weights all directions equally, which is unsuitable for input and output layers.
    input_output_parameters = _collect_parameters(model.list_edge_modules())
    groups = _ParameterGroups(muon=[], soap=[], adamw=[])
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        if parameter.ndim < 2 or parameter in user_parameters:
            groups.adamw.append(parameter)
        elif min(parameter.shape) < _MIN_MUON_DIMENSION or parameter in input_output_parameters:
            groups.soap.append(parameter)
        else:
            groups.muon.append(parameter)
    return groups


def _collect_parameters(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters()}

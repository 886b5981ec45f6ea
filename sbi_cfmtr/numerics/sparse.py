"""SciPy's sparse products and linear solves as differentiable functions of tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

#: Maps the columns of a (D, B) array.
Operator = Callable[[np.ndarray], np.ndarray]


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operator: Operator, adjoint: Operator) -> Tensor:
        ctx.operators = adjoint, operator
        image = operator(x.detach().reshape(-1, x.shape[-1]).cpu().double().numpy().T)
        return torch.from_numpy(image.T).to(x).reshape(*x.shape[:-1], len(image))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _LinearFunction.apply(gradients[0], *ctx.operators), None, None


def apply_linear(x: Tensor, operator: Operator, adjoint: Operator) -> Tensor:
    """Apply a linear NumPy operator along the last axis of a tensor, differentiably.

    Use it in a forward model that multiplies by a sparse matrix or solves a sparse linear system.

    Args:
        x: The input vectors, (..., D).
        operator: Maps the columns of a float64 array, (D, B) -> (M, B).
        adjoint: The transpose of `operator`, (M, B) -> (D, B). It computes the gradient.

    Returns:
        The output vectors, (..., M), with the dtype and device of `x`.

    Examples:
        >>> import torch
        >>> from scipy import sparse
        >>> from sbi_cfmtr import apply_linear
        >>> matrix = sparse.csr_array([[1.0, 2.0], [0.0, 3.0]])
        >>> x = torch.ones(2, requires_grad=True)
        >>> apply_linear(x, matrix.dot, matrix.T.dot).sum().backward()
        >>> x.grad
        tensor([1., 5.])
    """
    return _LinearFunction.apply(x, operator, adjoint)

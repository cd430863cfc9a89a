"""Helpers that compare a module's output and gradients with a reference implementation."""

import torch
from hypothesis import strategies as st

GRIDS = st.tuples(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19))


def randomize_parameters(module):
    """Return `module` in float64, with parameters large enough that each affects the output."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.3)
    return module.double()


def compute_output_and_gradients(function, x, parameters):
    """Return `function(x)`, and the gradients of a fixed random projection of it."""
    y = function(x)
    projection = torch.randn(y.shape, generator=torch.Generator().manual_seed(0), dtype=y.dtype)
    return y, torch.autograd.grad((y * projection).sum(), [x, *parameters])

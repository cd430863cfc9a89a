"""The CPU kernels against PyTorch's own functions."""

import pytest
import torch
from hypothesis import given
from torch import nn

from glc.models import kernels
from glc.models.block import Resample
from glc.models.tokens import SPATIAL_STRIDE, TEMPORAL_STRIDE, UNIT_STRIDE
from tests.models.gradients import GRIDS, compute_output_and_gradients, randomize_parameters

POOLING_STRIDES = [*((1, size, size) for size in (1, 2, 3, 4, 5, 8, 16)), (1, 2, 8)]
UPSAMPLING_STRIDES = [SPATIAL_STRIDE, TEMPORAL_STRIDE, UNIT_STRIDE, (2, 2, 2), (1, 4, 4)]


@pytest.mark.parametrize(
    ("stride", "upsample"),
    [(stride, False) for stride in POOLING_STRIDES]
    + [(stride, True) for stride in UPSAMPLING_STRIDES],
)
@given(grid=GRIDS)
def test_depthwise_convolution_matches_pytorch(grid, stride, upsample):
    conv = randomize_parameters(Resample(3, stride, upsample)).conv
    x = torch.randn(2, 3, *grid).double().requires_grad_()
    expected = compute_output_and_gradients(conv, x, [conv.weight])
    actual = compute_output_and_gradients(lambda x: kernels.run(conv, x), x, [conv.weight])
    torch.testing.assert_close(actual, expected)
    with torch.no_grad():
        torch.testing.assert_close(kernels.run(conv, x), expected[0])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 5, 7), (2, 1, 5, 7)])
@pytest.mark.parametrize("out_features", [1, 3, 20])
def test_onednn_linear_matches_pytorch(shape, bias, out_features, onednn):
    layer = nn.Linear(7, out_features, bias)
    x = torch.randn(*shape[:-1], 14)[..., ::2].requires_grad_()  # not contiguous
    actual = compute_output_and_gradients(lambda x: kernels.run(layer, x), x, layer.parameters())
    assert "OneDnn" in actual[0].grad_fn.name()
    torch.testing.assert_close(actual, compute_output_and_gradients(layer, x, layer.parameters()))


def test_bfloat16_convolution_of_two_frames_has_correct_weight_gradient():
    """oneDNN's own gradient is NaN or wrong on processors with native bfloat16."""
    torch.manual_seed(0)
    conv = nn.Conv3d(32, 32, 3, SPATIAL_STRIDE, 1)
    x = torch.randn(3, 32, 2, 16, 16)
    (expected,) = torch.autograd.grad(conv(x).square().sum(), conv.weight)
    with torch.autocast("cpu", torch.bfloat16):
        y = kernels.run(conv, x)
    (actual,) = torch.autograd.grad(y.square().sum(), conv.weight)
    torch.testing.assert_close(actual, expected)

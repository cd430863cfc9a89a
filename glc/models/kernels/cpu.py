"""CPU replacements for PyTorch's linear layer and 3-D convolutions."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_exporting

from glc.device import is_amd_with_avx512
from glc.models.tokens import apply_per_frame

# On AMD processors with AVX-512, oneDNN multiplies twice as fast as MKL, PyTorch's default. With
# AVX2 it is slower. The choice depends on the processor and never on a timing, so that runs are
# reproducible. GLC_ONEDNN=0 or 1 overrides it.
USE_ONEDNN = torch.backends.mkldnn.is_available() and (
    os.environ.get("GLC_ONEDNN", str(int(is_amd_with_avx512()))) == "1"
)
ONEDNN_MIN_MULTIPLICATIONS = 1 << 22  # below this, the call's overhead exceeds its gain


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias through oneDNN, which takes a transposed weight without a copy."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _compute_weight_gradient(output_gradient: Tensor, x: Tensor) -> Tensor:
    """Return output_gradient.T @ x. The first operand is copied, so the narrower one goes first."""
    if output_gradient.shape[1] <= x.shape[1]:
        return _onednn_linear(output_gradient.T, x.T)
    return _onednn_linear(x.T, output_gradient.T).T.contiguous()


class _OneDnnLinear(torch.autograd.Function):
    """A linear layer whose three products use oneDNN's forward kernel. Its backward one is slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = gradient.reshape(-1, weight.shape[0]).contiguous()
        return (
            _onednn_linear(rows, weight.T).view(x.shape) if needs_x else None,
            _compute_weight_gradient(rows, x.view(-1, weight.shape[1])) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = weight.ndim == 2 and x.numel() * len(weight) >= ONEDNN_MIN_MULTIPLICATIONS
    if USE_ONEDNN and is_float32 and is_large and not is_exporting():
        return _OneDnnLinear.apply(x.contiguous(), weight.contiguous(), bias)
    return F.linear(x, weight, bias)


def is_pooling_conv(
    weight: Tensor, bias: Tensor | None, padding: Any, dilation: Any, groups: int
) -> bool:
    """Return whether these arguments describe attention's depthwise 3 x 3 x 3 convolution."""
    is_depthwise = weight.shape == (groups, 1, 3, 3, 3) and bias is None
    return is_depthwise and padding == dilation == (1, 1, 1)


def _select_receptive_fields(volume: Tensor, stride: Sequence[int]) -> Tensor:
    """Keep only the rows and columns that a 3 x 3 kernel reads, after which its stride is 3."""
    volume = volume.movedim(1, 4)
    for axis in (2, 3):
        size = volume.shape[axis]
        centers = range(0, size, stride[axis - 1])
        indices = [i + offset for i in centers for offset in (-1, 0, 1) if 0 <= i + offset < size]
        volume = volume.index_select(axis, torch.tensor(indices))
    return volume.movedim(4, 1)


def _shift_frames(volume: Tensor, offset: int) -> Tensor:
    """Shift (B, C, T, H, W) later in time by 1 or -1 frames, padding with zeros."""
    return F.pad(volume, (0, 0, 0, 0, offset, -offset))


def _conv3d(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    bias, stride, padding, dilation, groups = options
    needs_gradient = torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad)
    if is_pooling_conv(weight, bias, padding, dilation, groups) and stride[0] == 1:
        if min(stride[1:]) > 3:
            x = _select_receptive_fields(x, stride)
            stride = (1, 3, 3)
        x = x.contiguous(memory_format=torch.channels_last_3d)
        if not (needs_gradient or is_exporting()):
            return F.conv3d(x, weight, None, stride, 1, 1, groups)
        # oneDNN's backward pass and ONNX Runtime are fast only in 2-D: one for each time tap.
        conv2d = partial(F.conv2d, stride=stride[1:], padding=1, groups=groups)
        previous, current, following = (
            apply_per_frame(x, partial(conv2d, weight=kernel)) for kernel in weight.unbind(2)
        )
        return current + _shift_frames(previous, 1) + _shift_frames(following, -1)
    if needs_gradient and (torch.is_autocast_enabled("cpu") or x.dtype == torch.bfloat16):
        # In bfloat16, oneDNN's weight gradient is silently wrong when there are few frames.
        with torch.autocast("cpu", enabled=False):
            bias = None if bias is None else bias.float()
            return F.conv3d(x.float(), weight.float(), bias, *options[1:]).to(weight.dtype)
    return F.conv3d(x, weight, *options)


def _conv_transpose3d(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    bias, stride, padding, output_padding, groups, dilation = options
    is_doubling = stride in ((1, 2, 2), (2, 1, 1))
    is_doubling &= tuple(output_padding) == tuple(step - 1 for step in stride)
    if not (is_doubling and is_pooling_conv(weight, bias, padding, dilation, groups)):
        return F.conv_transpose3d(x, weight, *options)
    x = x.contiguous(memory_format=torch.channels_last_3d)

    def convolve_frames(images: Tensor, kernel: Tensor) -> Tensor:
        if stride[1] == 1:
            return F.conv2d(images, kernel.flip(2, 3), None, 1, 1, 1, groups)
        return F.conv_transpose2d(images, kernel, None, 2, 1, 1, groups)

    previous, current, following = (
        apply_per_frame(x, partial(convolve_frames, kernel=kernel)) for kernel in weight.unbind(2)
    )
    if stride[0] == 1:
        return current + _shift_frames(previous, -1) + _shift_frames(following, 1)
    # An even output frame depends on one input frame, and an odd one on two.
    odd = following + _shift_frames(previous, -1)
    return torch.stack([current.movedim(1, 4), odd.movedim(1, 4)], 2).flatten(1, 2).movedim(4, 1)


KERNELS: dict[Any, Callable[..., Tensor]] = {
    F.linear: _linear,
    F.conv3d: _conv3d,
    F.conv_transpose3d: _conv_transpose3d,
}

"""Kernel selection for each device type.

The networks are written with PyTorch's standard layers. Inside `run`, some of the functions that
those layers call are replaced by faster equivalents. The layers stay ordinary modules, so hooks,
LoRA and quantizers work, and timm backbones get the same kernels.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from glc.models.kernels import cpu


class KernelOverrides(TorchFunctionMode):
    """A context in which each function in `kernels` is replaced by its value."""

    def __init__(self, kernels: Mapping[Any, Callable[..., Tensor]]) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.kernels and not kwargs and not types:  # `types` lists tensor subclasses
            return self.kernels[func](*args)
        return func(*args, **(kwargs or {}))


def run[Result](
    function: Callable[..., Result], x: Tensor, *args: Any, grad_checkpointing: bool = False
) -> Result:
    """Call `function(x, *args)` with the kernels for the device that `x` is on.

    Args:
        grad_checkpointing: Save only the inputs, and recompute the rest in the backward pass.
    """
    if grad_checkpointing and torch.is_grad_enabled():
        return checkpoint(run, function, x, *args, use_reentrant=False)
    if not x.is_cpu or is_dynamo_compiling():
        return function(x, *args)
    with KernelOverrides(cpu.KERNELS):
        return function(x, *args)

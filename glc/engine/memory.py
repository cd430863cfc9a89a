"""Activation checkpointing of the fewest modules that fit a batch in memory. It is exact."""

import logging
from collections import Counter
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from glc.config import Config
from glc.device import get_free_memory, return_freed_memory, reuse_freed_memory
from glc.models.interface import VideoModel
from glc.structures import Batch

log = logging.getLogger(__name__)
MAX_CPU_MEMORY_BYTES = 15e9  # main memory is shared with other programs
RESERVED_BYTES = 2e9  # for the libraries, their workspaces and the data loaders
BYTES_PER_PARAMETER = 12  # its gradient and AdamW's two moments
ACTIVATION_OVERHEAD = 1.5  # peak memory, with gradients and fragmentation, over saved activations


def configure_allocator(cfg: Config) -> None:
    """Tune the CPU allocator for speed or, under MODEL.ACT_CHECKPOINT, for peak memory."""
    reuse_freed_memory()
    if cfg.MODEL.ACT_CHECKPOINT:
        return_freed_memory()


def _get_available_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min(get_free_memory(), MAX_CPU_MEMORY_BYTES)


def _measure_activations(model: VideoModel, batch: Batch) -> Counter[nn.Module | None]:
    """Return the bytes saved for the backward pass by each checkpointable module, or by None."""
    saved_bytes: Counter[nn.Module | None] = Counter()
    module_stack: list[nn.Module | None] = [None]
    # The tensors are kept alive, so that no address is reused.
    tensors_by_address = {p.untyped_storage().data_ptr(): p.detach() for p in model.parameters()}

    def count_tensor(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in tensors_by_address:
            tensors_by_address[storage.data_ptr()] = tensor.detach()
            saved_bytes[module_stack[-1]] += storage.nbytes()

    def push_module(module: nn.Module, _inputs: object) -> None:
        module_stack.append(module)

    def pop_module(*_arguments: object) -> None:
        module_stack.pop()

    with ExitStack() as stack:
        # The measurement must change neither the BatchNorm statistics nor the random state.
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        cuda_devices = [batch.gaze.device] if batch.gaze.is_cuda else []
        stack.enter_context(torch.random.fork_rng(cuda_devices))
        for module in model.get_checkpointable_modules():
            stack.enter_context(module.register_forward_pre_hook(push_module))
            stack.enter_context(module.register_forward_hook(pop_module))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(count_tensor, lambda x: x))
        model.loss(batch)
    return saved_bytes


def configure_activation_checkpointing(model: VideoModel, batch: Batch, batch_size: int) -> None:
    """Turn on activation checkpointing, largest module first, until `batch_size` clips fit.

    Args:
        batch: A batch on the training device, whose first clip is measured.
    """
    modules = model.get_checkpointable_modules()
    if not modules:
        return
    parameter_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
    fixed_bytes = RESERVED_BYTES + BYTES_PER_PARAMETER * parameter_count
    available_bytes = _get_available_bytes(batch.gaze.device) - fixed_bytes
    budget_per_clip = available_bytes / (ACTIVATION_OVERHEAD * batch_size)

    saved_bytes = _measure_activations(model, batch.map_tensors(lambda tensor: tensor[:1]))
    bytes_per_clip = saved_bytes.total()
    enabled_count = 0
    for module in sorted(modules, key=saved_bytes.__getitem__, reverse=True):
        if bytes_per_clip <= budget_per_clip:
            break
        module.grad_checkpointing = True
        if enabled_count:  # the largest module's activations return while it is recomputed
            bytes_per_clip -= saved_bytes[module]
        enabled_count += 1
    if enabled_count:
        return_freed_memory()
        log.info(
            "Using activation checkpointing in %d of %d blocks, to fit in memory",
            enabled_count,
            len(modules),
        )

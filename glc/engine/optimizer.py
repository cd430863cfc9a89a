"""The optimizer, its parameter groups and the learning rate schedule."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from glc.config.schema import Solver
from glc.errors import GlcError, format_suggestion
from glc.models.interface import VideoModel


def _get_scheduled_learning_rate(solver: Solver, epoch: float) -> float:
    if solver.LR_POLICY == "steps":
        return float(solver.BASE_LR * 0.1 ** sum(epoch >= step for step in solver.STEPS))
    start_epoch = solver.WARMUP_EPOCHS if solver.COSINE_AFTER_WARMUP else 0
    progress = min((epoch - start_epoch) / max(solver.MAX_EPOCH - start_epoch, 1e-9), 1)
    fraction = (1 + math.cos(math.pi * progress)) / 2
    return solver.COSINE_END_LR + (solver.BASE_LR - solver.COSINE_END_LR) * fraction


def get_learning_rate(solver: Solver, epoch: float) -> float:
    """Return the learning rate at a fractional epoch: linear warm-up, then SOLVER.LR_POLICY."""
    if epoch >= solver.WARMUP_EPOCHS:
        return _get_scheduled_learning_rate(solver, epoch)
    increase = _get_scheduled_learning_rate(solver, solver.WARMUP_EPOCHS) - solver.WARMUP_START_LR
    return solver.WARMUP_START_LR + increase * epoch / solver.WARMUP_EPOCHS


def get_lr_factors(model: VideoModel, solver: Solver) -> dict[str, float]:
    """Return each parameter's learning rate multiplier, from LR_FACTORS and LAYER_DECAY."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    factors = dict.fromkeys(names.values(), 1.0)
    if not factors:  # such as Center Prior under another model's config
        return factors

    for module_name, factor in {**model.rate_factors, **solver.LR_FACTORS}.items():
        matches = [name for name in factors if f".{module_name}." in f".{name}."]
        if not matches:
            known_names = {component for name in factors for component in name.split(".")}
            raise GlcError(
                f"SOLVER.LR_FACTORS: the model has no module or parameter named '{module_name}'."
                + format_suggestion(module_name, known_names)
            )
        if not 0 <= factor < math.inf:
            raise GlcError(f"SOLVER.LR_FACTORS.{module_name} must be at least 0, got {factor}.")
        for name in matches:
            factors[name] *= factor

    if solver.LAYER_DECAY < 1:
        layers = model.get_backbone_layers()
        if not layers:
            raise GlcError(
                f"SOLVER.LAYER_DECAY is set, but the model {model.cfg.MODEL.MODEL_NAME} does not "
                "implement get_backbone_layers(). Use SOLVER.LR_FACTORS instead."
            )
        for depth, layer in enumerate(reversed(layers), 1):
            for parameter in layer:
                factors[names[parameter]] *= solver.LAYER_DECAY**depth
    return factors


def build_optimizer(model: VideoModel, solver: Solver) -> Optimizer:
    """Build a fused optimizer. Biases and other 1-D parameters get no weight decay."""
    factors = get_lr_factors(model, solver)
    grouped: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            weight_decay = solver.WEIGHT_DECAY if parameter.ndim > 1 else 0.0
            grouped[factors[name], weight_decay].append(parameter)
    groups = [
        {"params": parameters, "lr_factor": factor, "weight_decay": weight_decay}
        for (factor, weight_decay), parameters in grouped.items()
    ]
    groups = groups or [{"params": []}]

    if solver.OPTIMIZING_METHOD == "adamw":
        return AdamW(groups, fused=True)
    if solver.OPTIMIZING_METHOD == "adam":
        return Adam(groups, fused=True)
    nesterov = solver.NESTEROV and solver.MOMENTUM > 0
    optimizer = SGD(groups, momentum=solver.MOMENTUM, nesterov=nesterov, fused=True)
    for tensor in chain(*grouped.values()):  # a skipped first step would leave these uninitialized
        optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
    return optimizer


def set_learning_rate(optimizer: Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group["lr_factor"]


def step_if_finite(optimizer: Optimizer, is_finite: Tensor) -> None:
    """Update the parameters only if `is_finite`, without copying that flag from the GPU."""
    vars(optimizer)["found_inf"] = (~is_finite).float()  # GradScaler's signal to fused optimizers
    optimizer.step()


def get_optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """Return the optimizer's tensors, named `<parameter>/<state>`."""
    return {
        f"{name}/{key}": tensor
        for name, parameter in model.named_parameters()
        for key, tensor in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer_state(
    optimizer: Optimizer, model: nn.Module, state: Mapping[str, Tensor]
) -> None:
    """Restore the output of `get_optimizer_state`."""
    for path, tensor in state.items():
        name, key = path.rsplit("/", 1)
        parameter = model.get_parameter(name)
        if key != "step":  # a fused kernel needs the parameter's memory layout
            tensor = torch.empty_like(parameter).copy_(tensor)
        optimizer.state[parameter][key] = tensor.to(parameter.device)

"""When training uses `torch.compile`."""

import logging
from contextlib import AbstractContextManager, nullcontext

import torch

from glc.config import Config
from glc.models.interface import VideoModel

log = logging.getLogger(__name__)
# Compiling takes minutes, so by default a GPU run needs this many clips times parameters. On a CPU
# it gains nothing, because matrix products take most of the time.
MIN_WORK_TO_COMPILE = 5e12


def is_compiler_available(device: torch.device) -> bool:
    """Compile a small function, which fails without a C compiler or the Python headers."""
    try:
        x = torch.ones(8, device=device, requires_grad=True)
        torch.compile(lambda x: x.sin().sum())(x).backward()
    except Exception as error:  # each compiler stage has its own exception types
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        log.warning("Training without torch.compile, which fails on this machine: %s", cause)
        return False
    return True


def should_compile(model: VideoModel, device: torch.device, clip_count: int) -> bool:
    """Return TRAIN.COMPILE or, if unset, whether compiling saves time on `clip_count` clips."""
    if model.cfg.TRAIN.COMPILE is not None:
        return model.cfg.TRAIN.COMPILE
    if device.type != "cuda" or not model.trains_every_parameter:
        return False
    parameter_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return clip_count * parameter_count > MIN_WORK_TO_COMPILE and is_compiler_available(device)


def select_compiler_stance(cfg: Config, batch_size: int) -> AbstractContextManager[object]:
    """Return the context in which a compiled model runs one batch.

    An epoch's short last batch runs eagerly, to avoid a recompilation. Unless TRAIN.COMPILE is
    True, so does any code that fails to compile.
    """
    if batch_size != cfg.TRAIN.BATCH_SIZE:
        return torch.compiler.set_stance("force_eager")
    if cfg.TRAIN.COMPILE:
        return nullcontext()
    return torch._dynamo.config.patch(suppress_errors=True)

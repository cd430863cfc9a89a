"""The operations that a GPU would be sent in one training step, counted without one."""

from argparse import Namespace
from collections import Counter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import glc
from benchmarks import plain
from glc.losses import compute_kl_prediction_label
from glc.metrics import make_gaze_labels
from tests.golden import plain_model

BATCH_SIZE = 12


class _OperationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not func.is_view and name != "_unsafe_view":
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


def _compute_fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The meta device would spell it out, where CUDA makes one call."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[0]


def count_operations(contender: str) -> Counter[str]:
    """Forward and backward on the meta device, which takes CUDA's form. Views are left out."""
    cfg = glc.load_config("egtea/glc.yaml")
    with torch.device("meta"):
        video, labels = (
            torch.rand(BATCH_SIZE, 3, 8, 256, 256),
            make_gaze_labels(torch.rand(BATCH_SIZE, 8, 2), (64, 64)),
        )
        model, state = glc.build_model(cfg), plain.build_weights(cfg, "meta")
    plain.enable_gradients(state)
    fused = patch("torch.nn.functional.scaled_dot_product_attention", _compute_fused_attention)
    with fused, _OperationCounter() as counter:
        if contender == "plain":
            maps = plain_model.compute_log_probabilities(plain_model.forward(state, video)[0])
        else:
            maps = model(video)
        compute_kl_prediction_label(maps, labels).mean().backward()
    return counter.counts


def report_operation_counts(options: Namespace) -> None:
    print(f"\nOperations in CUDA's form of a step of {BATCH_SIZE} clips")
    for contender in ("plain", "glc"):
        counts = count_operations(contender)
        print(f"  {contender:30}{counts.total():10}, with {counts['convolution']} convolutions")

"""Converts a state dict for a timm model, and reports which of its tensors were loaded."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from glc.errors import GlcError
from glc.models.convert import RenameRules, rename_key

# The attribute names under which training code commonly holds an encoder.
ENCODER_PREFIXES = {
    "_orig_mod",
    "backbone",
    "base_encoder",
    "base_model",
    "dinov2",
    "dinov2_with_registers",
    "encoder",
    "model",
    "module",
    "student",
    "teacher",
    "trunk",
}
# To the layout of DINOv2's own repository, which timm reads.
TRANSFORMERS_TO_DINOV2: RenameRules = [
    (r"^embeddings\.", ""),
    (r"^position_embeddings", "pos_embed"),
    (r"^patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer", "blocks"),
    (r"^layernorm", "norm"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"weights_in", "w12"),
    (r"weights_out", "w3"),
]


class LoadedModel(NamedTuple):
    """A timm model with pretrained weights, and the keys that did not match."""

    model: nn.Module
    missing_keys: list[str]  # the model's tensors that remain randomly initialized
    unexpected_keys: list[str]


def create_pretrained_model(
    name: str, tensors: Mapping[str, Tensor] | None, timm_args: Mapping[str, Any]
) -> LoadedModel:
    """Call `timm.create_model` with `tensors`, or with the published weights if that is None."""
    import timm

    # The load is not strict, since `timm_args` may remove layers, and timm discards its result. The
    # model does not exist before the call, so its modules get their hooks as they are created.
    results = []

    def record_result(module: nn.Module, result: Any) -> None:
        results.append(result)

    def attach_hook(parent: nn.Module, attribute: str, child: nn.Module) -> None:
        parent.register_load_state_dict_post_hook(record_result)

    overlay = None if tensors is None else {"state_dict": dict(tensors)}
    timm_log = logging.getLogger("timm")
    with ExitStack() as stack:
        stack.enter_context(register_module_module_registration_hook(attach_hook))
        stack.callback(timm_log.setLevel, timm_log.level)
        timm_log.setLevel(logging.ERROR)  # the caller checks the keys that it would warn about
        model = timm.create_model(
            name,
            pretrained=True,
            pretrained_cfg_overlay=overlay,
            pretrained_strict=False,
            **timm_args,
        )
    # The root module is last. timm copies published .npz files without `load_state_dict`.
    missing_keys, unexpected_keys = results[-1] if results else ([], [])
    return LoadedModel(model, missing_keys, unexpected_keys)


def convert_to_timm(
    tensors: Mapping[str, Tensor], child_names: Collection[str]
) -> Mapping[str, Tensor]:
    """Remove `ENCODER_PREFIXES` from the keys, and convert DINOv2 from the transformers layout.

    Args:
        tensors: A state dict. Tensors outside the prefix, such as a task's head, are dropped.
        child_names: The names of the timm model's own children, which are never a prefix.
    """
    if "embeddings.cls_token" in tensors:
        return _convert_transformers_layout(tensors)
    key_counts = Counter(key.partition(".")[0] for key in tensors)
    prefixes = [name for name in key_counts if name in ENCODER_PREFIXES and name not in child_names]
    # A file with two candidates, such as a student and a teacher, is ambiguous.
    if len(prefixes) != 1 or 2 * key_counts[prefixes[0]] <= len(tensors):
        return tensors
    prefix = f"{prefixes[0]}."
    stripped = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
    return convert_to_timm(stripped, child_names)


def _convert_transformers_layout(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if "encoder.layer.0.layer_scale1.lambda1" not in tensors:
        raise GlcError(
            "its keys are in the layout of the transformers library, which is supported only for "
            "DINOv2. Use timm's copy of these weights, from https://huggingface.co/timm."
        )
    converted = {rename_key(key, TRANSFORMERS_TO_DINOV2): tensors[key] for key in tensors}
    converted.setdefault("mask_token", torch.empty(0))  # timm recognizes the layout by this key
    for query_key in [key for key in converted if ".query." in key]:
        keys = [query_key.replace("query", name) for name in ("query", "key", "value")]
        if all(key in converted for key in keys):
            fused = torch.cat([converted.pop(key) for key in keys])
            converted[query_key.replace("query", "qkv")] = fused
    return converted

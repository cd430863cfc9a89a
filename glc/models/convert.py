"""Conversion of MViT state dicts between libraries' key names, and between input sizes.

PySlowFast's key names, which the authors' released GLC weights also use, are the common format:
other libraries' keys and this package's keys are both renamed to them.
"""

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from glc.errors import GlcError
from glc.models.mvit import MViT, get_global_grid
from glc.models.tokens import UNIT_STRIDE, Grid, Stage, interpolate_volume

log = logging.getLogger(__name__)
RenameRules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]  # arguments of `re.sub`

GLC_TO_SLOWFAST: RenameRules = [
    (r"^encoder\.(backbone\.)?", ""),
    (r"^backbone\.", ""),
    (r"\.conv\.weight", ".weight"),
    (r"^patch_embed", "patch_embed.proj"),
    (r"^fusion", "global_fuse"),
    (r"norms\.(\d)", r"bn_\1"),
    (r"convs\.(\d)", lambda match: f"proj_{int(match[1]) + 1}"),
    (r"^decoder\.blocks\.(\d)", lambda match: f"decode_block{int(match[1]) + 1}"),
    (r"^decoder\.", ""),
    (r"resample_(.)\.norm", r"norm_\1"),
    (r"^(decode_.*)resample_q", r"\1upsample_q"),
    (r"resample_", "pool_"),
    (r"\.fc", ".mlp.fc"),
]
# For each library: the patch embedding's key, which identifies it, and its rules to PySlowFast.
KINETICS_FORMATS: dict[str, tuple[str, RenameRules]] = {
    "PySlowFast": ("patch_embed.proj.weight", []),
    "PyTorchVideo": (
        "patch_embed.patch_model.weight",
        [
            (r"\.patch_model", ".proj"),
            (r"^cls_positional_encoding\.", ""),
            (r"^norm_embed", "norm"),
        ],
    ),
    "torchvision": (
        "conv_proj.weight",
        [
            (r"^conv_proj", "patch_embed.proj"),
            (r"^pos_encoding\.class_token", "cls_token"),
            (r"^pos_encoding\.(\w+)_pos", r"pos_embed_\1"),
            (r"pool_(.)\.pool", r"pool_\1"),
            (r"pool_(.)\.norm_act\.0", r"norm_\1"),
            (r"\.project(\.0)?", ".proj"),
            (r"mlp\.0", "mlp.fc1"),
            (r"mlp\.3", "mlp.fc2"),
        ],
    ),
}
OPTIONAL_KINETICS_KEYS = re.compile(r"global_|norm\.|cls_token|pos_embed_class")
KV_POOL_MODULE = re.compile(r"backbone\.blocks\.\d+\.attn\.resample_[kv]")


def rename_key(key: str, rules: RenameRules) -> str:
    """Apply each (pattern, replacement) of `rules` to a state dict key, in order."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def to_slowfast_key(key: str) -> str:
    """Convert one of this package's state dict keys to PySlowFast's and the released weights'."""
    return rename_key(key, GLC_TO_SLOWFAST)


def _infer_patch_grid(tensors: Mapping[str, Tensor]) -> Grid | None:
    """Return the square grid of a state dict's position embeddings, or None if one is missing."""
    by_attribute = {key.rpartition(".")[2]: tensor for key, tensor in tensors.items()}
    if not by_attribute.keys() >= {"pos_embed_spatial", "pos_embed_temporal"}:
        return None
    size = math.isqrt(by_attribute["pos_embed_spatial"].shape[-2])
    return by_attribute["pos_embed_temporal"].shape[-2], size, size


def _resize_position_embedding(embedding: Tensor, source_grid: Grid, target_grid: Grid) -> Tensor:
    volume = Stage(embedding.reshape(1, math.prod(source_grid), -1).float(), source_grid).volume
    return interpolate_volume(volume, target_grid).flatten(2).mT


def _resize_tensor(key: str, tensor: Tensor, source_grid: Grid, target_grid: Grid) -> Tensor:
    """Interpolate `tensor` if its shape depends on the patch grid, and otherwise return it."""
    if key.endswith("pos_embed_spatial"):
        return _resize_position_embedding(tensor, (1, *source_grid[1:]), (1, *target_grid[1:]))
    if key.endswith("pos_embed_temporal"):
        return _resize_position_embedding(tensor, (source_grid[0], 1, 1), (target_grid[0], 1, 1))
    if key.endswith("global_embed.linear.weight"):
        source_grid = get_global_grid(source_grid)
        target_grid = get_global_grid(target_grid)
        weight = interpolate_volume(tensor.unflatten(1, (-1, *source_grid)).float(), target_grid)
        # The layer sums over the grid cells, so rescaling preserves the magnitude of its output.
        return weight.flatten(1) * (math.prod(source_grid) / math.prod(target_grid))
    return tensor


def resize_mvit_weights(tensors: dict[str, Tensor], patch_grid: Grid) -> dict[str, Tensor]:
    """Resize a state dict, with this package's keys or PySlowFast's, to `patch_grid`."""
    source_grid = _infer_patch_grid(tensors)
    if source_grid is None or source_grid == patch_grid:  # loading reports any missing keys
        return tensors
    log.info("Resizing the position embeddings from a grid of %s to %s", source_grid, patch_grid)
    return {
        key: _resize_tensor(key, tensor, source_grid, patch_grid) for key, tensor in tensors.items()
    }


def _convert_to_slowfast(tensors: Mapping[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    """Return the library that wrote a Kinetics state dict, and the dict in PySlowFast's format."""
    libraries = [name for name, (stem_key, _) in KINETICS_FORMATS.items() if stem_key in tensors]
    if not libraries:
        raise GlcError(f"its keys match no supported MViT format ({', '.join(KINETICS_FORMATS)}).")
    _, rules = KINETICS_FORMATS[libraries[0]]
    converted = {
        rename_key(key, rules): tensor
        for key, tensor in tensors.items()
        if "_attention_pool_" not in key  # PyTorchVideo's aliases of the pooling layers
    }
    # Fuse separate query, key and value projections.
    for q_key in [key for key in converted if ".attn.q." in key]:
        qkv_keys = [q_key.replace(".q.", f".{projection}.") for projection in "qkv"]
        if all(key in converted for key in qkv_keys):
            converted[q_key.replace(".q.", ".qkv.")] = torch.cat(
                [converted.pop(key) for key in qkv_keys]
            )
    return libraries[0], converted


def _is_optional_key(encoder: nn.Module, model_key: str) -> bool:
    """Return whether a Kinetics checkpoint may lack the encoder's tensor `model_key`."""
    kv_pool = KV_POOL_MODULE.match(model_key)
    if kv_pool:  # PySlowFast does not pool keys and values at stride 1
        return encoder.get_submodule(f"{kv_pool[0]}.conv").stride == UNIT_STRIDE
    return bool(OPTIONAL_KINETICS_KEYS.match(to_slowfast_key(model_key)))


def load_kinetics_weights(encoder: nn.Module, tensors: Mapping[str, Tensor]) -> str:
    """Load a Kinetics MViT into an encoder, and return a summary for the log.

    Args:
        encoder: An `Encoder` whose backbone is `MViT`.
        tensors: A state dict in one of `KINETICS_FORMATS`, trained at any input size.
    """
    assert isinstance(encoder.backbone, MViT)
    library, checkpoint = _convert_to_slowfast(tensors)
    source_grid = _infer_patch_grid(checkpoint)
    if source_grid is None:
        raise GlcError(
            "pos_embed_spatial or pos_embed_temporal is missing, so the file is corrupt or from "
            "another MViT variant."
        )
    model_state = encoder.state_dict()
    loaded = {}
    resized_count = 0
    for model_key, expected in model_state.items():
        checkpoint_key = to_slowfast_key(model_key)
        if checkpoint_key.startswith("norm.") and encoder.fusion is not None:
            continue  # fusion doubles the final norm's width
        if checkpoint_key not in checkpoint:
            if _is_optional_key(encoder, model_key):
                continue
            raise GlcError(
                f"{checkpoint_key} is missing, so the file is corrupt or from another MViT size."
            )
        stored = checkpoint.pop(checkpoint_key)
        tensor = _resize_tensor(checkpoint_key, stored, source_grid, encoder.backbone.patch_grid)
        resized_count += tensor.numel() != stored.numel()
        if checkpoint_key in ("cls_token", "pos_embed_class"):
            tensor = tensor.reshape(1, 1, -1)
        if tensor.shape != expected.shape:
            raise GlcError(
                f"{checkpoint_key} has shape {tuple(tensor.shape)}, but the model expects "
                f"{tuple(expected.shape)}."
            )
        loaded[model_key] = tensor
    encoder.load_state_dict(loaded, strict=False)
    return (
        f"{library} MViT: {len(loaded) - resized_count} tensors loaded, {resized_count} resized, "
        f"{len(model_state) - len(loaded)} newly initialized in the encoder, "
        f"{len(checkpoint)} unused"
    )

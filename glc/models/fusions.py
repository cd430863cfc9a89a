"""The registry of fusion modules, whose output is concatenated with their input tokens."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from glc.errors import GlcError
from glc.models.tokens import Grid
from glc.registry import Registry

FusionBuilder = Callable[..., nn.Module | None]
FUSIONS: Registry[FusionBuilder] = Registry(
    "MVIT.FUSION",
    {"glc": "glc.models.correlation", "self_attention": "glc.models.block", "none": __name__},
    other_keys=("LIVE.FUSION",),
)


def register_fusion(name: str) -> Callable[[FusionBuilder], FusionBuilder]:
    """Return a decorator that registers a fusion: a module class, or a function that builds one.

    It is called as `builder(width, heads)`. The module maps `(tokens, grid=None)` to tokens of the
    same shape, (B, S + T * H * W, width): S special tokens, the global one first, and then the
    local tokens of `grid`, (T, H, W). Its output is concatenated with its input. A builder also
    gets each of `Block`'s arguments `hidden_width`, `q_stride`, `kv_stride` and `drop_path` that
    it declares.

    Args:
        name: The value of MVIT.FUSION or LIVE.FUSION that selects it.
    """
    return FUSIONS.register(name)


@register_fusion("none")
def build_no_fusion(width: int, heads: int) -> None:
    """Return no module, so that nothing is concatenated."""


def build_fusion(key: str, name: str, width: int, heads: int, **options: Any) -> nn.Module | None:
    """Build the fusion `name` that the config's `key` selects, with the `options` it declares."""
    builder = FUSIONS.get_entry(name, key)
    parameters = inspect.signature(builder).parameters
    declared_options = {option: options[option] for option in options if option in parameters}
    fusion = builder(width, heads, **declared_options)
    if name != "none" and not isinstance(fusion, nn.Module):
        raise GlcError(f"{key} {name} must build an nn.Module, but returned {type(fusion)}.")
    return fusion


def apply_fusion(fusion: nn.Module | None, tokens: Tensor, grid: Grid | None) -> Tensor:
    """Concatenate tokens (B, N, C) with their fusion to (B, N, 2 C). Without one, return them."""
    if fusion is None:
        return tokens
    fused = fusion(tokens, grid)
    if not isinstance(fused, Tensor) or fused.shape != tokens.shape:
        actual = f"shape {tuple(fused.shape)}" if isinstance(fused, Tensor) else type(fused)
        raise GlcError(
            f"The fusion {type(fusion).__name__} returned {actual}, but must return tokens of its "
            f"input's shape, {tuple(tokens.shape)}."
        )
    return torch.cat([tokens, fused], dim=2)

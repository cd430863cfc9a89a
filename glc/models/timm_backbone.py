"""Any timm image model as a per-frame backbone: frozen, tuned with LoRA, or fully fine-tuned.

timm is imported where it is used, because importing it is slow.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from glc.errors import GlcError, format_names, format_suggestion
from glc.models import kernels
from glc.models.interface import Checkpointable, to_unit_range
from glc.models.timm_weights import LoadedModel, convert_to_timm, create_pretrained_model
from glc.models.token_merging import PeripheralTokenMerging

CHECKPOINT_CHUNK_FRAMES = 8  # activation checkpointing recomputes this many frames at a time
HEAD_KEY = re.compile(r"\w*(head|classifier)")
# LoRA renames each weight that it parametrizes, and adds two factors.
LORA_ORIGINAL = ".parametrizations.weight.original"
LORA_UP = ".parametrizations.weight.0.up"
LORA_DOWN = ".parametrizations.weight.0.down"


class LoraParametrization(nn.Module):
    """LoRA as a parametrization of the weight, which some timm models read without a call."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        out_features, in_features = weight.flatten(1).shape
        self.down = nn.Parameter(torch.randn(rank, in_features) * in_features**-0.5)
        self.up = nn.Parameter(torch.zeros(out_features, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.up @ self.down).view_as(weight)


class TimmBackbone(Checkpointable):
    """A timm model that encodes each frame independently.

    Args:
        name: The timm model name, with an optional pretrained tag.
        size: The height and width of the input frames, in pixels.
        tuning: "frozen", "lora" or "full".
        lora_rank: The rank of the update to each linear and convolutional layer, for "lora".
        timm_args: Extra keyword arguments for `timm.create_model`.
        center_size: If above 0, a ViT's tokens are merged outside a central square of this many
            patches a side.

    Attributes:
        width: The channel count of the output features.
        grid: The size (h, w) of the output features.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        size: int,
        tuning: str = "frozen",
        lora_rank: int = 8,
        timm_args: Mapping[str, Any] | None = None,
        center_size: int = 0,
    ) -> None:
        import timm
        from timm.models.hiera import Hiera
        from timm.models.hieradet_sam2 import HieraDet

        super().__init__()
        if not timm.is_model(name):
            raise GlcError(
                f"BACKBONE.NAME: timm has no model '{name}'."
                f"{format_suggestion(name, timm.list_models())} To use a local file, set "
                "BACKBONE.NAME to its architecture and TRAIN.CHECKPOINT_FILE_PATH to its path."
            )
        self.name = name
        self.size = size
        self.tuning = tuning
        self.has_custom_args = bool(timm_args)
        try:
            pretrained_cfg = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
            size_args = {"img_size": size} if pretrained_cfg.fixed_input_size else {}
            self.timm_args: dict[str, Any] = {"num_classes": 0, **size_args, **(timm_args or {})}
            self.model: Any = timm.create_model(name, pretrained=False, **self.timm_args)
            # Hiera's final norm follows its pooling, so it does not apply to patch features.
            self.has_final_norm = not isinstance(self.model, Hiera | HieraDet)
            self.register_buffer("mean", torch.tensor(pretrained_cfg.mean).view(3, 1, 1))
            self.register_buffer("std", torch.tensor(pretrained_cfg.std).view(3, 1, 1))
            with torch.no_grad():
                _, self.width, *self.grid = self.eval()(torch.zeros(1, 3, size, size)).shape
        except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
            raise GlcError(
                f"BACKBONE.NAME {name} cannot be built for {size} x {size} input: {error}"
            ) from error

        self.merging = self._build_merging(center_size) if center_size else None
        self.model.requires_grad_(tuning == "full")
        if tuning == "lora":
            for layer in list(self.model.modules()):
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    parametrize.register_parametrization(
                        layer, "weight", LoraParametrization(layer.weight, lora_rank)
                    )
        self.train()

    def _build_merging(self, center_size: int) -> PeripheralTokenMerging:
        from timm.models import VisionTransformer

        if not isinstance(self.model, VisionTransformer):
            raise GlcError(
                "BACKBONE.CENTER_SIZE requires a timm VisionTransformer, but BACKBONE.NAME "
                f"{self.name} is a {type(self.model).__name__}. Set BACKBONE.CENTER_SIZE 0."
            )
        grid_size = self.grid[0]
        if center_size >= grid_size:
            raise GlcError(
                f"BACKBONE.CENTER_SIZE is {center_size}, but must be less than the {grid_size} "
                f"patches along a side of {self.size} pixels. To merge no tokens, set it to 0."
            )
        merging = PeripheralTokenMerging(grid_size, center_size)
        merging.attach(self.model.blocks)
        return merging

    def train(self, mode: bool = True) -> "TimmBackbone":
        """Set the training mode. Only "full" tuning updates BatchNorm's running statistics."""
        super().train(mode)
        self.model.train(mode and self.tuning == "full")
        return self

    def forward(self, frames: Tensor) -> Tensor:
        """Map RGB frames (N, 3, size, size) to features (N, width, h, w)."""
        if not self.grad_checkpointing:
            return kernels.run(self._extract_features, frames)
        return torch.cat(
            [
                kernels.run(self._extract_features, chunk, grad_checkpointing=True)
                for chunk in frames.split(CHECKPOINT_CHUNK_FRAMES)
            ]
        )

    def _extract_features(self, frames: Tensor) -> Tensor:
        return self._run_model(self.model, (to_unit_range(frames) - self.mean) / self.std)

    def _run_model(self, model: Any, images: Tensor) -> Tensor:
        # `forward_intermediates` drops the class and register tokens, and restores the grid.
        return model.forward_intermediates(
            images, indices=1, norm=self.has_final_norm, intermediates_only=True
        )[0]

    def get_pretrained_state_dict(
        self, tensors: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Return pretrained weights that timm has adapted to this model's input size.

        Args:
            tensors: A state dict to adapt. By default, timm downloads the published weights.
        """
        loaded = create_pretrained_model(self.name, tensors, self.timm_args)
        if loaded.missing_keys or (loaded.unexpected_keys and tensors is not None):
            self._check_coverage(loaded)
        state_dict = loaded.model.state_dict()
        return {key: tensor for key, tensor in state_dict.items() if key not in loaded.missing_keys}

    def _check_coverage(self, loaded: LoadedModel) -> None:
        """Raise if the features depend on a missing tensor, or the file has additional layers."""
        state_dict = loaded.model.state_dict()
        missing_keys = [key for key in loaded.missing_keys if state_dict[key].is_floating_point()]
        # NaN reaches the features from every tensor that they depend on. A head may be missing.
        for key in missing_keys:
            state_dict[key].fill_(math.nan)
        with torch.no_grad():
            features = self._run_model(loaded.model.eval(), torch.ones(1, 3, self.size, self.size))
        is_incomplete = missing_keys and features.isnan().any()
        # Unexpected weights inside the model's stages belong to a larger variant, unless
        # BACKBONE.ARGS removed those layers on purpose.
        stage_names = {key.partition(".")[0] for key in state_dict if not HEAD_KEY.match(key)}
        has_larger_variant = not self.has_custom_args and any(
            key.partition(".")[0] in stage_names and key.endswith((".weight", ".gamma"))
            for key in loaded.unexpected_keys
        )
        if is_incomplete or has_larger_variant:
            raise GlcError(
                f"the pretrained tensors do not match BACKBONE.NAME {self.name}. Missing keys: "
                f"{format_names(missing_keys, 3) or 'none'}. "
                f"Unexpected keys: {format_names(loaded.unexpected_keys, 3) or 'none'}."
            )

    def _adapt_state_dict(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return `get_pretrained_state_dict(tensors)`, and convert timm's errors to GlcError."""
        try:
            return self.get_pretrained_state_dict(tensors)
        except (RuntimeError, KeyError, ValueError, AssertionError) as error:
            cause = " ".join(str(error).split())[:200]
            raise GlcError(
                f"its tensors do not match BACKBONE.NAME {self.name} at {self.size} x {self.size} "
                f"pixels. Its keys are {format_names(list(tensors), 2)}, and timm reports: {cause}"
            ) from None

    def _get_model_keys(self) -> dict[str, str]:
        """Map timm's state dict keys to `self.model`'s, omitting LoRA's factors."""
        return {
            key.replace(LORA_ORIGINAL, ".weight"): key
            for key in self.model.state_dict()
            if not key.endswith((LORA_UP, LORA_DOWN))
        }

    def load_pretrained(self, tensors: Mapping[str, Tensor]) -> str:
        """Load a state dict in a layout that `convert_to_timm` accepts, and return a summary."""
        if not tensors:
            raise GlcError("it contains no tensors.")
        converted = convert_to_timm(tensors, dict(self.model.named_children()))
        state_dict = self._adapt_state_dict(converted)
        model_keys = self._get_model_keys()
        self.model.load_state_dict(
            {model_keys[key]: tensor for key, tensor in state_dict.items()}, strict=False
        )
        return f"timm's {self.name}, {len(state_dict)} tensors loaded"

    def resize_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Resize a state dict of `self.model` that was trained at another input size."""
        model_state = self.model.state_dict()
        if tensors.keys() != model_state.keys():  # loading reports the keys
            return tensors
        resized_keys = {key for key in tensors if tensors[key].shape != model_state[key].shape}
        if not resized_keys:
            return tensors
        model_keys = self._get_model_keys()
        adapted = self._adapt_state_dict({key: tensors[model_keys[key]] for key in model_keys})
        return tensors | {
            model_keys[key]: tensor
            for key, tensor in adapted.items()
            if model_keys[key] in resized_keys
        }

    def convert_tuning(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert a state dict of `self.model` to this `tuning`, without changing its features.

        Stored LoRA updates are merged into their weights, and new ones start at zero.
        """
        lora_keys = [key for key in tensors if key.endswith(LORA_ORIGINAL)]
        if bool(lora_keys) == (self.tuning == "lora"):
            return tensors
        converted = dict(tensors)
        for key in lora_keys:
            layer_name = key.removesuffix(LORA_ORIGINAL)
            update = converted.pop(layer_name + LORA_UP) @ converted.pop(layer_name + LORA_DOWN)
            weight = converted.pop(key)
            converted[f"{layer_name}.weight"] = weight + update.view_as(weight)
        model_keys = self._get_model_keys()
        new_factors = {
            key: tensor
            for key, tensor in self.model.state_dict().items()
            if key.endswith((LORA_UP, LORA_DOWN))
        }
        return new_factors | {model_keys.get(key, key): converted[key] for key in converted}

    def get_layer_parameters(self) -> list[list[nn.Parameter]]:
        """Return the parameters of each layer, input first, for SOLVER.LAYER_DECAY."""
        from timm.models import group_parameters

        groups = group_parameters(self.model, self.model.group_matcher(), return_values=True)
        return [groups[layer_index] for layer_index in sorted(groups)]

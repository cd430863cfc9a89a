"""Saves and strictly loads model weights, with their config and provenance.

It reads this package's files (docs/formats.md), the authors' released weights, and plain state
dicts.
"""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from glc.cache import get_cache_directory
from glc.config import Config, config_from_dict
from glc.errors import GlcError, format_names
from glc.models.builders import build_model
from glc.models.convert import rename_key, to_slowfast_key
from glc.models.interface import VideoModel
from glc.provenance import Provenance, TrainState
from glc.weights.hub import resolve_weights_path
from glc.weights.tensor_file import (
    WEIGHTS_VERSION,
    Tensors,
    hash_tensors,
    read_tensors,
    write_tensors,
)

log = logging.getLogger(__name__)
OPTIMIZER_PREFIX = "training/"  # of the optimizer's tensors in a checkpoint
WRAPPER_PREFIXES = {"module", "_orig_mod", "model"}  # added by DDP, torch.compile and Lightning
# The split that each of the authors' released weights was trained on, by its name in the cache.
RELEASED_SPLITS = {"egtea.pyth": "egtea_split1", "ego4d.pyth": "ego4d"}
V1_RENAME_RULES = [
    (r"^encoder\.(?!fusion\.|norm\.)", "encoder.backbone."),
    (r"(\.resample_[qkv])\.weight", r"\1.conv.weight"),
]


@dataclass
class Weights:
    """The contents of a weights file or a checkpoint.

    Attributes:
        path: The file that was read.
        tensors: The model's state dict.
        cfg: The config it was trained with. None for a plain state dict or a foreign backbone.
        provenance: What it was trained on.
        train_state: The progress of the run that saved it.
        optimizer_state: The optimizer's tensors. Empty unless the file is a checkpoint.
        has_slowfast_keys: Whether `tensors` has the keys of the authors' released weights.
        version: The file's format version.
    """

    path: Path
    tensors: Tensors
    cfg: Config | None
    provenance: Provenance = field(default_factory=Provenance)
    train_state: TrainState = field(default_factory=TrainState)
    optimizer_state: Tensors = field(default_factory=dict)
    has_slowfast_keys: bool = False
    version: int = WEIGHTS_VERSION

    @cached_property
    def checksum(self) -> str:
        """The hash of the model's tensors as stored, which identifies the weights in results."""
        return hash_tensors(self.tensors)

    def get_config(self) -> Config:
        """Return `cfg`, or raise if the file has none."""
        if self.cfg is None:
            raise GlcError(
                f"{self.path} contains no config, so its architecture and frame rate are unknown. "
                "Set it as TEST.CHECKPOINT_FILE_PATH or TRAIN.CHECKPOINT_FILE_PATH in a config, or "
                "call glc.load(path, cfg)."
            )
        return self.cfg


def load(path: str | Path, cfg: Config | None = None) -> VideoModel:
    """Build the model stored in a weights file, and return it on the CPU in eval mode.

    Args:
        path: A file, a run directory, "egtea" or "ego4d" for the authors' released weights, "gbvs",
            or "hf://owner/repository[@revision][/file]".
        cfg: The model's config. It is used only if the file has none, as in a plain state dict.
    """
    weights = read_weights(path, cfg)
    model = build_model(weights.get_config())
    apply_weights(model, weights)
    checksum = hash_tensors(model.state_dict())
    model.provenance = replace(weights.provenance, tensors_checksum=checksum)
    return model.eval()


def get_current_provenance(model: VideoModel) -> Provenance:
    """Return the part of `model.provenance` that is still true.

    If the tensors have changed since `load`, the model may have been trained on any other clips.
    """
    checksum = model.provenance.tensors_checksum
    if checksum and checksum == hash_tensors(model.state_dict()):
        return model.provenance
    return replace(model.provenance.select_inherited(), has_unknown_clips=True)


def save_weights(
    path: str | Path,
    model: VideoModel,
    provenance: Provenance | None = None,
    train_state: TrainState | None = None,
    optimizer_state: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a model's tensors and config to a safetensors file, atomically.

    Args:
        path: The output file.
        model: A model that has a config, as those from `build_model` and `load` do.
        provenance: By default, the part of `model.provenance` that is still true.
        train_state: The progress of the run that saves it.
        optimizer_state: The optimizer's tensors, which make the file a checkpoint.
    """
    if provenance is None or provenance is model.provenance:
        provenance = get_current_provenance(model)
    metadata = provenance.to_dict() | (train_state.to_dict() if train_state else {})
    tensors = dict(model.state_dict())
    tensors |= {OPTIMIZER_PREFIX + key: tensor for key, tensor in (optimizer_state or {}).items()}
    write_tensors(Path(path), tensors, {"config": asdict(model.cfg), "notes": metadata})


def read_weights(path: str | Path, cfg: Config | None = None) -> Weights:
    """Read a weights file without building its model. The arguments are those of `load`."""
    path = resolve_weights_path(path)
    tensors, metadata = read_tensors(path)
    if header := metadata.get("glc"):
        optimizer_state = {
            key.removeprefix(OPTIMIZER_PREFIX): tensors.pop(key)
            for key in list(tensors)
            if key.startswith(OPTIMIZER_PREFIX)
        }
        weights = Weights(
            path,
            tensors,
            cfg=upgrade_v1_config(header["config"], path),
            provenance=Provenance.from_dict(header["notes"]),
            train_state=TrainState.from_dict(header["notes"]),
            optimizer_state=optimizer_state,
            version=header["version"],
        )
        return upgrade_v1_weights(weights)

    tensors = _strip_wrapper_prefixes(tensors)
    if not any(key.startswith("decode_block") for key in tensors):  # only the released decoder
        return upgrade_v1_weights(Weights(path, tensors, cfg))
    stored_cfg = _parse_slowfast_config(metadata, path)
    provenance = Provenance(trained_on={"dataset": stored_cfg.DATA.DATASET} if stored_cfg else None)
    if path.parent == get_cache_directory() / "weights" and path.name in RELEASED_SPLITS:
        split_files = [RELEASED_SPLITS[path.name]]
        provenance = replace(provenance, published_splits=split_files, has_unknown_clips=False)
    return Weights(path, tensors, stored_cfg or cfg, provenance, has_slowfast_keys=True)


def apply_weights(model: VideoModel, weights: Weights) -> None:
    """Load `weights` into `model` strictly: every tensor must be present, finite and in shape.

    Unexpected tensors are an error, except in the authors' released weights.
    """
    checkpoint = dict(weights.tensors)
    if weights.has_slowfast_keys and "classifier.weight" in checkpoint:  # a 1 x 1 x 1 convolution
        checkpoint["classifier.weight"] = checkpoint["classifier.weight"].flatten(1)
    model_state = model.state_dict()
    key_map = {
        model_key: to_slowfast_key(model_key) if weights.has_slowfast_keys else model_key
        for model_key in model_state
    }

    missing_keys = [key for key in key_map.values() if key not in checkpoint]
    unexpected_keys = format_names(sorted(checkpoint.keys() - key_map.values()), 5)
    if missing_keys or (unexpected_keys and not weights.has_slowfast_keys):
        raise GlcError(
            f"{weights.path} does not match the model. Missing keys: "
            f"{format_names(missing_keys, 5) or 'none'}. "
            f"Unexpected keys: {unexpected_keys or 'none'}."
        )
    for model_key, checkpoint_key in key_map.items():
        tensor = checkpoint[checkpoint_key]
        if not model_state[model_key].numel():  # an empty buffer, whose size is set by `fit`
            model.get_buffer(model_key).resize_(tensor.shape)
        elif tensor.shape != model_state[model_key].shape:
            raise GlcError(
                f"{weights.path}: {checkpoint_key} has shape {tuple(tensor.shape)}, but the model "
                f"expects {tuple(model_state[model_key].shape)}."
            )
        if not tensor.isfinite().all():
            raise GlcError(f"{weights.path}: {checkpoint_key} contains NaN or Inf.")
    if unexpected_keys:
        log.warning("%s: ignoring unexpected keys %s", weights.path, unexpected_keys)
    model.load_state_dict({model_key: checkpoint[key] for model_key, key in key_map.items()})


def _strip_wrapper_prefixes(tensors: Tensors) -> Tensors:
    """Remove any of `WRAPPER_PREFIXES`, possibly nested, that all keys share."""
    prefixes = {key.partition(".")[0] for key in tensors}
    if len(prefixes) != 1 or not prefixes <= WRAPPER_PREFIXES:
        return tensors
    return _strip_wrapper_prefixes(
        {key.partition(".")[2]: tensor for key, tensor in tensors.items()}
    )


def _parse_slowfast_config(metadata: Mapping[str, Any], path: Path) -> Config | None:
    """Return the paper's config, with the dataset and frame rate from a released file's YAML.

    It returns None if the file does not state DATA.TARGET_FPS.
    """
    try:
        slowfast_cfg = yaml.safe_load(metadata["cfg"])
        data_section = {"TARGET_FPS": slowfast_cfg["DATA"]["TARGET_FPS"]}
        if slowfast_cfg.get("TRAIN", {}).get("DATASET", "").lower() == "ego4dgaze":
            data_section |= {"DATASET": "ego4d", "LABEL_LAG": 1}
    except (KeyError, TypeError, AttributeError, yaml.YAMLError):
        return None
    return config_from_dict({"DATA": data_section}, path)


def upgrade_v1_weights(weights: Weights) -> Weights:
    """Rename the tensors of a format 1 MViT in place, and return `weights`.

    It is recognized by a key, since a plain state dict has no version and other models' keys have
    not changed.
    """
    if "encoder.pos_embed_spatial" in weights.tensors:
        weights.checksum = hash_tensors(weights.tensors)  # stored results refer to the old keys
        weights.tensors = {
            rename_key(key, V1_RENAME_RULES): tensor for key, tensor in weights.tensors.items()
        }
        weights.optimizer_state = {
            rename_key(key, V1_RENAME_RULES): tensor
            for key, tensor in weights.optimizer_state.items()
        }
    return weights


def upgrade_v1_config(stored: Mapping[str, Any], source: object) -> Config:
    """Parse a stored config. Format 1 has no DATA.VAL_BY, and always held out recordings.

    Args:
        stored: The config as a nested dict, of any format version.
        source: The file that it came from, for error messages.
    """
    data_section = stored.get("DATA", {})
    if data_section.get("VAL_FRACTION") and "VAL_BY" not in data_section:
        stored = {**stored, "DATA": {**data_section, "VAL_BY": "recording"}}
    return config_from_dict(stored, source)

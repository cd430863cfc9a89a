"""Initializes a model from existing weights, and reads its input settings from them.

Input settings (`Role.INPUT`) are the frame rate, sampling, scale and framing. Testing and
fine-tuning take them from the checkpoint unless the user sets them.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from glc.config import (
    Config,
    Origin,
    Role,
    diff_configs,
    get_origins,
    get_role_values,
    override_config,
)
from glc.config.tracing import find_read_keys
from glc.errors import GlcError
from glc.models.interface import MODELS, VideoModel
from glc.weights.serialization import Weights, apply_weights, read_weights

log = logging.getLogger(__name__)
SIZE_KEYS = {"DATA.TRAIN_JITTER_SCALES", "DATA.TRAIN_CROP_SIZE", "DATA.TEST_CROP_SIZE"}
# These apply to every model. Any other architecture key applies if the model's builder reads it.
MODEL_KEYS = {"TASK", "MODEL.MODEL_NAME", "MODEL.ARGS"}
TUNING_KEYS = ("BACKBONE.TUNING", "BACKBONE.LORA_RANK")


def diff_input_settings(cfg: Config, trained_cfg: Config) -> dict[str, dict[str, Any]]:
    """Return {key: {"trained": value, "tested": value}} for each input setting that differs.

    DATA.LABEL_LAG is compared too.
    """
    trained, tested = (
        get_role_values(config, Role.INPUT) | {"DATA.LABEL_LAG": config.DATA.LABEL_LAG}
        for config in (trained_cfg, cfg)
    )
    return {
        key: {"trained": trained[key], "tested": tested[key]}
        for key in tested
        if tested[key] != trained[key]
    }


def _inherit_input_settings(cfg: Config, trained_cfg: Config, explicit_keys: set[str]) -> Config:
    """Return `cfg` with the input settings of `trained_cfg`, except for `explicit_keys`."""
    overrides = []
    for key, values in diff_input_settings(cfg, trained_cfg).items():
        # The label lag belongs to the dataset, so it is never inherited.
        if key in explicit_keys or key == "DATA.LABEL_LAG":
            log.warning(
                "Using %s %s, but the weights were trained with %s",
                key,
                values["tested"],
                values["trained"],
            )
        else:
            log.info("Using %s %s, as the weights were trained", key, values["trained"])
            overrides += [key, values["trained"]]
    return override_config(cfg, overrides)


def resolve_test_config(cfg: Config, trained_cfg: Config) -> Config:
    """Return `cfg` with the input settings of `trained_cfg`, except for command-line overrides."""
    explicit_keys = {key for key, origin in get_origins(cfg).items() if origin == Origin.OVERRIDE}
    return _inherit_input_settings(cfg, trained_cfg, explicit_keys)


def resolve_fine_tuning_config(cfg: Config, trained_cfg: Config) -> Config:
    """Return `cfg` with the input settings that the user has not set taken from `trained_cfg`."""
    origins = get_origins(cfg)
    explicit_keys = {key for key, origin in origins.items() if origin >= Origin.FILE}
    # A built-in config sets these only if it is chosen for them, as recordings/glc.yaml is.
    explicit_keys |= {
        key for key in ("DATA.FRAMING", "DATA.FORECAST") if origins[key] == Origin.BUILT_IN
    }
    if explicit_keys & SIZE_KEYS:  # the sizes must stay consistent with each other
        explicit_keys |= SIZE_KEYS
    return _inherit_input_settings(cfg, trained_cfg, explicit_keys)


def _find_unused_keys(cfg: Config) -> set[str]:
    """Build the model, and return the architecture keys that its builder did not read."""
    with torch.random.fork_rng([]):
        read_keys = find_read_keys(MODELS[cfg.MODEL.MODEL_NAME], cfg)
    return get_role_values(cfg, Role.NETWORK).keys() - read_keys - MODEL_KEYS


def check_same_architecture(weights: Weights, cfg: Config, ignore: Collection[str] = ()) -> None:
    """Raise unless the stored config and `cfg` agree on each architecture key that the model uses.

    Args:
        weights: Weights that have a config.
        cfg: The config of the model to load them into.
        ignore: Keys that may differ.
    """
    stored_cfg = weights.get_config()
    mismatches = diff_configs(stored_cfg, cfg, Role.NETWORK, ignore)
    if mismatches and stored_cfg.MODEL.MODEL_NAME == cfg.MODEL.MODEL_NAME:
        ignore = {*ignore, *_find_unused_keys(stored_cfg)}
        mismatches = diff_configs(stored_cfg, cfg, Role.NETWORK, ignore)
    if mismatches:
        raise GlcError(
            f"Config mismatch with {weights.path}: {'; '.join(mismatches)}. Set the stored "
            "values, or pass --cfg RUN/config.yaml from the run that wrote it."
        )


def starts_from_weights(cfg: Config) -> bool:
    """Return whether TRAIN.CHECKPOINT_FILE_PATH names weights, not "scratch" or "pretrained"."""
    return cfg.TRAIN.CHECKPOINT_FILE_PATH.lower() not in ("scratch", "pretrained")


def read_initial_weights(cfg: Config) -> Weights | None:
    """Read TRAIN.CHECKPOINT_FILE_PATH, or return None if it is "scratch" or "pretrained"."""
    return read_weights(cfg.TRAIN.CHECKPOINT_FILE_PATH) if starts_from_weights(cfg) else None


def apply_resized_weights(model: VideoModel, weights: Weights) -> None:
    """Load `weights` into a model that may be built for another input size or frame count."""
    try:
        tensors = model.resize_weights(weights.tensors)
    except GlcError as error:
        raise GlcError(f"Cannot resize {weights.path}: {error}") from None
    apply_weights(model, replace(weights, tensors=tensors))


def initialize_model(model: VideoModel, weights: Weights | None) -> set[str]:
    """Load the weights that training starts from, ignoring any stored step or optimizer state.

    Args:
        model: A newly built model.
        weights: The result of `read_initial_weights`: a whole model, a backbone, or None.

    Returns:
        The names of the parameters that remain randomly initialized. This is empty for a model
        without `download_trunk`, which may have loaded pretrained weights in its constructor.
    """
    if weights is None:
        if model.cfg.TRAIN.CHECKPOINT_FILE_PATH.lower() == "scratch":
            return set(dict(model.named_parameters())) if model.has_pretrained_backbone else set()
        downloaded = _download_backbone(model)
        source = "the pretrained weights"
        return set() if downloaded is None else _load_backbone(model, downloaded, source)
    if weights.cfg is not None:
        changes_tuning = weights.cfg.BACKBONE.TUNING != model.cfg.BACKBONE.TUNING
        check_same_architecture(weights, model.cfg, TUNING_KEYS if changes_tuning else ())
    elif not weights.has_slowfast_keys and model.state_dict().keys() - weights.tensors.keys():
        return _load_backbone(model, weights.tensors, str(weights.path))
    tensors = model.convert_initial_weights(weights.tensors)
    apply_resized_weights(model, replace(weights, tensors=tensors))
    log.info("Starting from %s: all %d tensors loaded", weights.path, len(weights.tensors))
    return set()


def _download_backbone(model: VideoModel) -> Mapping[str, Tensor] | None:
    try:
        return model.download_trunk()
    except (OSError, RuntimeError) as error:
        raise GlcError(
            f"The pretrained weights could not be downloaded ({error}). Download them manually "
            "(see docs/training.md) and set TRAIN.CHECKPOINT_FILE_PATH to the file, or train "
            "from random weights with TRAIN.CHECKPOINT_FILE_PATH scratch"
        ) from None


def _load_backbone(model: VideoModel, tensors: Mapping[str, Tensor], source: str) -> set[str]:
    """Call `model.import_trunk`, and return the names of the parameters that it did not write."""
    # `_version` detects a write of equal values, and the copy detects a write through `.data`.
    versions = {name: parameter._version for name, parameter in model.named_parameters()}
    copies = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    try:
        summary = model.import_trunk(tensors)
    except GlcError as error:
        raise GlcError(
            f"Cannot load backbone weights from {source} (TRAIN.CHECKPOINT_FILE_PATH): {error}"
        ) from None
    log.info("Starting from %s: %s", source, summary)
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter._version == versions[name] and parameter.equal(copies[name])
    }

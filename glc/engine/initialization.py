"""Starting or resuming a run: its config, initial weights, frozen parameters and provenance."""

import logging
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import nn

from glc.config import Config, Origin, get_origins, override_config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Split
from glc.device import diagnose_gpu
from glc.engine.checkpointer import Checkpointer
from glc.engine.clip_history import add_clips, check_overlap, upgrade_clip_history
from glc.engine.signature import RunSignature
from glc.errors import GlcError
from glc.models.interface import VideoModel
from glc.provenance import Provenance, TrainState
from glc.weights import Weights, apply_weights, initialize_model, read_initial_weights
from glc.weights.pretrained import resolve_fine_tuning_config, starts_from_weights

log = logging.getLogger(__name__)


def check_gpu(cfg: Config) -> None:
    """Raise if the machine has a GPU that PyTorch cannot use, instead of training on the CPU."""
    cause = diagnose_gpu() if cfg.NUM_GPUS else None
    if cause:
        raise GlcError(
            f"This machine has an NVIDIA GPU that PyTorch {torch.__version__} cannot use: {cause}\n"
            "Update the driver, or install a PyTorch built for the CUDA version that `nvidia-smi` "
            "shows (https://pytorch.org/get-started/locally). To train on the CPU, add: NUM_GPUS 0"
        )


def resolve_training_config(cfg: Config) -> tuple[Config, Weights | None]:
    """Return the config that the run in OUTPUT_DIR trains with, and its initial weights."""
    stored_cfg = Checkpointer(cfg.OUTPUT_DIR).read_config()
    # A format 1 run held out recordings, which is not today's default.
    if stored_cfg and get_origins(cfg)["DATA.VAL_BY"] == Origin.DEFAULT:
        cfg = override_config(cfg, ["DATA.VAL_BY", stored_cfg.DATA.VAL_BY])
    return resolve_input_settings(cfg, stored_cfg)


def resolve_input_settings(cfg: Config, stored_cfg: Config | None) -> tuple[Config, Weights | None]:
    """Return `cfg` with unset input keys taken from its initial weights, and those weights.

    A stored run resumes without its initial weights, and `stored_cfg` then supplies the unset keys.
    """
    try:
        initial_weights = read_initial_weights(cfg)
    except GlcError:
        if stored_cfg is None:
            raise
        return resolve_fine_tuning_config(cfg, stored_cfg), None
    if initial_weights and initial_weights.cfg:
        cfg = resolve_fine_tuning_config(cfg, initial_weights.cfg)
    return cfg, initial_weights


def _describe_run(
    cfg: Config, split: Split, signature: RunSignature, inherited: Provenance
) -> Provenance:
    """Return `inherited` with the checksums and the summary of this run."""
    return replace(
        inherited,
        labels_checksum=signature.training_data,
        validation_labels_checksum=signature.validation_data,
        videos_checksum=signature.training_videos,
        train_split_checksum=split.names_checksum,
        plugins_checksum=signature.plugin_code,
        start_checksum=signature.initial_weights,
        trained_on={
            "dataset": cfg.DATA.DATASET,
            "clips": len(split.clips),
            "recordings": len({clip.recording for clip in split.clips}),
            "synthetic": split.is_synthetic,
        },
    )


def _record_clips(
    cfg: Config, provenance: Provenance, split: Split, val_split: Split
) -> Provenance:
    """Add this run's clips to `provenance`. Raise if a validation clip has been trained on."""
    provenance = add_clips(cfg, provenance, split, val_split)
    if val_split.clips:
        check_overlap(cfg, provenance, val_split.clips, "val", split.clips)
    return provenance


def initialize_run(
    model: VideoModel,
    index: DatasetIndex,
    split: Split,
    val_split: Split,
    signature: RunSignature,
    initial_weights: Weights | None,
) -> tuple[TrainState, Provenance]:
    """Load `initial_weights` or a pretrained backbone into `model`, and return a new state."""
    random_parameters = initialize_model(model, initial_weights)
    state = TrainState()
    if model.cfg.TRAIN.FREEZE_ENCODER:
        state.random_parameters = sorted(random_parameters)
    inherited = Provenance(has_unknown_clips=False)
    if initial_weights:
        inherited = upgrade_clip_history(
            index, model.cfg, initial_weights.cfg, initial_weights.provenance
        ).select_inherited()
    provenance = _describe_run(model.cfg, split, signature, inherited)
    return state, _record_clips(model.cfg, provenance, split, val_split)


def resume_run(
    model: VideoModel,
    index: DatasetIndex,
    split: Split,
    val_split: Split,
    signature: RunSignature,
    checkpoint: Weights,
) -> tuple[TrainState, Provenance]:
    """Load `checkpoint` into `model`, and return the state that it stores."""
    apply_weights(model, checkpoint)
    provenance = checkpoint.provenance
    changes = signature.diff(RunSignature.from_weights(checkpoint))
    if changes:
        provenance = upgrade_clip_history(index, model.cfg, checkpoint.cfg, provenance)
        resumed_changes = [*(provenance.resumed_changes or []), *changes]
        provenance = replace(provenance, resumed_changes=resumed_changes)
    elif provenance.has_unknown_clips is None:  # before format 3
        provenance = replace(provenance, has_unknown_clips=starts_from_weights(model.cfg))
    if checkpoint.version == 1:
        log.warning(
            "%s is in format 1, which does not identify its training data. "
            "Assuming that the clips are unchanged.",
            checkpoint.path,
        )
    if changes or checkpoint.version == 1:
        provenance = _describe_run(model.cfg, split, signature, provenance)
    # Files before format 3 do not record the clips' frames.
    provenance = _record_clips(model.cfg, provenance, split, val_split)
    state = checkpoint.train_state
    if checkpoint.provenance.validation_labels_checksum not in (None, signature.validation_data):
        state = replace(state, best_score=None, best_steps=[])  # scores on other labels
    return state, replace(provenance, validation=None, calibration=None, calibration_frames=None)


def freeze_encoder(model: VideoModel, random_parameters: Collection[str]) -> list[nn.Module]:
    """Freeze the encoder's pretrained parameters, and return its fully frozen modules.

    Args:
        random_parameters: The names of parameters that were not pretrained, which stay trainable.
    """
    encoder = model.get_encoder()
    if encoder is None:
        raise GlcError(
            f"TRAIN.FREEZE_ENCODER is set, but the model {model.cfg.MODEL.MODEL_NAME} has no "
            "encoder."
        )
    encoder_parameters = set(encoder.parameters())
    pretrained = [
        parameter
        for name, parameter in model.named_parameters()
        if parameter in encoder_parameters and name not in random_parameters
    ]
    if not pretrained:
        raise GlcError(
            "TRAIN.FREEZE_ENCODER is set, but nothing in the encoder is pretrained. Set "
            "TRAIN.CHECKPOINT_FILE_PATH to pretrained weights."
        )
    for parameter in pretrained:
        parameter.requires_grad_(False)
    log.info("Freezing %s pretrained parameters", f"{sum(p.numel() for p in pretrained):,}")

    frozen_modules = []
    for module in encoder.modules():
        trainable_flags = [parameter.requires_grad for parameter in module.parameters()]
        if trainable_flags and not any(trainable_flags):
            frozen_modules.append(module)
    return frozen_modules

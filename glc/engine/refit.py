"""`glc crossval --refit`: a model of all clips, calibrated on the out-of-fold predictions."""

import logging
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from glc.config import Config, override_config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip
from glc.datasets.overlap import record_frames
from glc.engine.calibration import build_calibration
from glc.engine.checkpointer import Checkpointer
from glc.engine.clip_history import upgrade_clip_history
from glc.engine.evaluators import DEFAULT_SELECT_METRIC
from glc.engine.results import Result
from glc.engine.tester import load_test_model
from glc.errors import GlcError
from glc.ownership import read_run_starts, stage_files
from glc.provenance import Provenance
from glc.weights import read_weights, save_weights
from glc.weights.hub import resolve_weights_path
from glc.weights.tensor_file import hash_tensors

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)
ALL_FOLDS = -1  # the DATA.FOLD that holds out no clip


def check_refit_output(cfg: Config) -> None:
    """Raise if OUTPUT_DIR/model.safetensors belongs to a training run, or is an input."""
    path = Checkpointer(cfg.OUTPUT_DIR).model_path
    input_name = cfg.TEST.CHECKPOINT_FILE_PATH or cfg.TRAIN.CHECKPOINT_FILE_PATH
    is_input = path.exists() and resolve_weights_path(input_name).resolve() == path.resolve()
    if is_input or read_run_starts(path.parent):
        role = "the weights that the config reads" if is_input else "the output of `glc train`"
        raise GlcError(f"--refit would replace {path}, {role}. Choose a new OUTPUT_DIR.")


def get_refit_config(cfg: Config, fold_directories: Sequence[Path], needs_training: bool) -> Config:
    """Return the config of the run on all clips, which has no validation split.

    It trains for the median of the epochs that the folds kept. Its directory is named by what a
    later cross-validation may change, so that such a change starts a new run.
    """
    epoch_count = cfg.SOLVER.MAX_EPOCH
    if needs_training and cfg.DATA.VAL_FRACTION:
        validations = [read_weights(path).provenance.validation for path in fold_directories]
        epochs = [scores["epoch"] if scores else epoch_count for scores in validations]
        epoch_count = math.ceil(statistics.median(epochs)) or epoch_count  # 0 without parameters
        if any(validations):
            log.info("Refitting for %d epochs, since the folds kept epochs %s", epoch_count, epochs)
    directory = Path(cfg.OUTPUT_DIR, f"refit_{cfg.DATA.FOLDS}_folds_{epoch_count}_epochs")
    overrides = {
        "DATA.FOLD": ALL_FOLDS,
        "DATA.VAL_FRACTION": 0,
        "TRAIN.SELECT_METRIC": DEFAULT_SELECT_METRIC,
        "SOLVER.MAX_EPOCH": epoch_count,
        "OUTPUT_DIR": str(directory),
    }
    return override_config(cfg, [item for pair in overrides.items() for item in pair])


def save_refit_model(
    refit_cfg: Config,
    index: DatasetIndex,
    result: Result,
    clips: Sequence[Clip],
    frames: "pd.DataFrame",
    prior_frames: "pd.DataFrame",
) -> str:
    """Write the calibrated weights beside the cross-validation, and return a line about them.

    Args:
        refit_cfg: The config of the finished refit, or one with TEST.CHECKPOINT_FILE_PATH.
        index: Reads the dataset.
        result: The pooled result.
        clips: Its clips.
        frames: The out-of-fold frame table.
        prior_frames: Center Prior's.
    """
    model, weights = load_test_model(refit_cfg)
    metrics = result.metrics
    provenance = Provenance(has_unknown_clips=False)
    if weights.tensors:
        provenance = upgrade_clip_history(index, model.cfg, weights.cfg, weights.provenance)
    if metrics["training_clips"]:
        provenance = replace(provenance, calibration=None, calibration_frames=None)
        description = f"It is not calibrated: {metrics['training_clips']} clips were not held out."
    else:
        is_by_participant = metrics["folds_by"] == "participant"
        has_new_participants = is_by_participant and not metrics["shared_participants"]
        calibration = build_calibration(clips, frames, prior_frames, has_new_participants)
        record = record_frames(model.cfg, clips, "val")
        provenance = replace(provenance, calibration=calibration, calibration_frames=record)
        description = calibration.describe()

    path = Checkpointer(result.run_directory).model_path
    if not _is_saved(path, hash_tensors(model.state_dict()), provenance):
        with stage_files(path.parent) as staging_directory:
            save_weights(staging_directory / path.name, model, provenance, weights.train_state)
    return f"The model for `glc predict` is {path}. {description}"


def _is_saved(path: Path, checksum: str, provenance: Provenance) -> bool:
    """Return whether `path` already has the tensors of `checksum`, with the same calibration."""
    with suppress(GlcError):
        stored = read_weights(path)
        return (stored.checksum, stored.provenance.calibration) == (
            checksum,
            provenance.calibration,
        )
    return False

"""A run's files in OUTPUT_DIR: checkpoints, final weights, config.yaml and run.json."""

import json
import logging
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

import glc
from glc.config import Config, Role, dump_config, get_role_values, read_yaml
from glc.engine.signature import INITIAL_WEIGHTS_KEY, RunSignature
from glc.errors import GlcError
from glc.fileio import expand_path, fsync_path, get_file_stamp, remove_partial_files
from glc.models.interface import VideoModel
from glc.ownership import (
    REPORT_NAMES,
    back_up_file,
    find_backup_path,
    is_owned,
    read_run_starts,
    remove_if_owned,
    stage_files,
    write_owned_text,
)
from glc.provenance import Provenance, TrainState
from glc.weights import Weights, read_weights, save_weights
from glc.weights.serialization import upgrade_v1_config
from glc.weights.tensor_file import CorruptFileError

log = logging.getLogger(__name__)
RECORDED_PACKAGES = ("torch", "torchvision", "av", "opencv-python-headless", "numpy")


def _get_git_commit() -> str | None:
    """Return the checkout's commit. Unlike `git describe --dirty`, this never locks the index."""
    checkout = Path(glc.__file__).parents[1]
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    status = subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout
    match = re.search(r"branch\.oid (\w+)", status)
    if match is None:
        return None
    is_dirty = re.search(r"^[^#]", status, re.MULTILINE)
    return f"{match[1]}-dirty" if is_dirty else match[1]


def get_environment_info() -> dict[str, Any]:
    """Return the library versions and the commit, which runs and results record."""
    versions = {"glc": glc.__version__, "python": platform.python_version()}
    for package in RECORDED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {"versions": versions, "commit": _get_git_commit()}


def _check_finite(model: VideoModel, path: Path) -> None:
    for name, tensor in model.state_dict().items():
        if not tensor.isfinite().all():
            raise GlcError(f"{path} was not written: {name} contains NaN or Inf.")


def _rename_without_replacing(path: Path, target: Path) -> Path:
    """Rename `path` to `target`, or to a backup name if `target` exists. Return the new path."""
    return path.rename(find_backup_path(target) if os.path.lexists(target) else target)


class Checkpointer:
    """Saves, prunes and loads the checkpoints of one run. It never mixes two runs."""

    def __init__(self, output_directory: str | Path) -> None:
        self.directory = expand_path(output_directory)
        self.model_path = self.directory / "model.safetensors"
        self.config_path = self.directory / "config.yaml"
        self.history_path = self.directory / "run.json"
        self.saved_stamps: set[str] = set()  # of the checkpoints that this object wrote

    def get_checkpoint_path(self, step: int) -> Path:
        return self.directory / "checkpoints" / f"step_{step:09}.safetensors"

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoints' paths, newest first."""
        pattern = f"checkpoints/step_{'[0-9]' * 9}.safetensors"
        return sorted(self.directory.glob(pattern), reverse=True)

    def list_weight_files(self) -> list[Path]:
        """Return the final weights' path, if they exist, and then the checkpoints'."""
        final = [self.model_path] if self.model_path.exists() else []
        return final + self.list_checkpoints()

    def read_config(self) -> Config | None:
        """Return the stored run's config, or None without saved weights or a valid config.yaml."""
        if self.list_weight_files():
            with suppress(GlcError):  # the user may have deleted or replaced the file
                return upgrade_v1_config(read_yaml(self.config_path), self.config_path)
        return None

    def read_earlier_schedules(self, epoch_count: int) -> list[tuple[int, int]]:
        """Return each SOLVER.MAX_EPOCH other than `epoch_count` that trained, with its end step."""
        end_steps = {
            start["max_epoch"]: next_start["step"]
            for start, next_start in pairwise(read_run_starts(self.directory))
            if start.get("max_epoch", epoch_count) != epoch_count
            and next_start["step"] > start["step"]
        }
        return list(end_steps.items())

    def check_signature(
        self,
        signature: RunSignature,
        stored: Weights,
        remedy: str = "Choose a new OUTPUT_DIR.",
        resume_changed: bool = False,
    ) -> None:
        """Raise if `stored` was saved by a different run.

        Args:
            signature: The signature of the run that would resume.
            stored: A checkpoint, or the final weights.
            remedy: The advice in the error message.
            resume_changed: TRAIN.RESUME_CHANGED, which allows other plugin code and labels.
        """
        if stored.cfg is None:
            raise GlcError(f"OUTPUT_DIR contains {stored.path}, which no run wrote. {remedy}")
        stored_signature = RunSignature.from_weights(stored)
        differences = signature.diff(stored_signature)
        if not differences:
            return
        fixed_part = replace(signature, plugin_code=None, training_data=None, validation_data=None)
        if not fixed_part.diff(stored_signature):
            if resume_changed:
                return
            remedy += " To resume it despite this, set TRAIN.RESUME_CHANGED True."
        raise GlcError(
            f"OUTPUT_DIR {self.directory} contains a different run: {'; '.join(differences)}. "
            + remedy
        )

    def load_latest(
        self, signature: RunSignature, total_steps: int, resume_changed: bool = False
    ) -> Weights | None:
        """Return the weights to resume from, or None for a new run.

        These are the final weights if they have `total_steps` steps, or else the newest checkpoint
        that is not corrupt. The other arguments are those of `check_signature`.
        """
        errors = []
        has_final_weights = False
        for path in self.list_weight_files():
            try:
                weights = read_weights(path)
            except CorruptFileError as error:
                errors.append(error)
                continue
            self.check_signature(signature, weights, resume_changed=resume_changed)
            step = weights.train_state.step
            if step > total_steps:
                raise GlcError(
                    f"{self.directory} has trained for {step} steps, but SOLVER.MAX_EPOCH gives "
                    f"only {total_steps}. Raise SOLVER.MAX_EPOCH, or choose a new OUTPUT_DIR."
                )
            if path == self.model_path and step < total_steps:  # it has no optimizer state
                has_final_weights = True
                continue
            for skipped_error in errors:
                log.warning("%s Falling back to %s.", skipped_error, path.name)
            return weights

        if has_final_weights:
            raise GlcError(
                f"{self.directory} has no valid checkpoint, so it cannot train for more epochs. To "
                f"fine-tune it, set TRAIN.CHECKPOINT_FILE_PATH {self.model_path} in a new run."
            )
        if errors:
            raise GlcError(f"{errors[0]} All checkpoints are corrupt: choose a new OUTPUT_DIR.")
        # A backup would not do: this is probably the --cfg file, which the same command rereads.
        is_foreign_config = self.config_path.exists() and not is_owned(self.config_path)
        if is_foreign_config and not read_run_starts(self.directory):
            raise GlcError(
                f"Training would overwrite {self.config_path}, which it did not write. "
                "Rename the file, or choose a new OUTPUT_DIR."
            )
        return None

    def record_start(self, cfg: Config, step: int, **start_info: object) -> None:
        """Prepare the directory for training from `step`, and append this start to run.json."""
        remove_partial_files(self.directory / "checkpoints")
        remove_partial_files(self.directory)
        starts = read_run_starts(self.directory)
        starts.append(
            {
                **get_environment_info(),
                "step": step,
                "max_epoch": cfg.SOLVER.MAX_EPOCH,
                **start_info,
            }
        )
        write_owned_text(self.history_path, json.dumps({"version": 1, "starts": starts}, indent=1))
        write_owned_text(self.config_path, dump_config(cfg))

        for path in self.list_checkpoints():
            if path > self.get_checkpoint_path(step):  # corrupt, so pruning must not count it
                _rename_without_replacing(path, path.with_suffix(".corrupt"))
        for name in reversed(REPORT_NAMES):
            remove_if_owned(self.directory / name)
        if self.model_path.exists():  # it would be mistaken for the result of the extended run
            backup_path = self.directory / f"model_before_start_{len(starts)}.safetensors"
            backup_path = _rename_without_replacing(self.model_path, backup_path)
            log.info("Moved the previous final weights to %s", backup_path)

    def save_model(self, model: VideoModel, provenance: Provenance, state: TrainState) -> None:
        """Write the final weights, without optimizer state."""
        _check_finite(model, self.model_path)
        save_weights(self.model_path, model, provenance, state)

    def save_checkpoint(
        self,
        model: VideoModel,
        provenance: Provenance,
        state: TrainState,
        optimizer_state: Mapping[str, Tensor],
    ) -> None:
        """Write a checkpoint, and then delete all but TRAIN.KEEP_CHECKPOINTS and the best."""
        path = self.get_checkpoint_path(state.step)
        _check_finite(model, path)
        save_weights(path, model, provenance, state, optimizer_state)
        fsync_path(path.parent)
        self.saved_stamps.add(get_file_stamp(path))

        # Resuming from any kept checkpoint needs the best epoch as of that checkpoint.
        old_paths = set(self.list_checkpoints()[model.cfg.TRAIN.KEEP_CHECKPOINTS :])
        best_paths = old_paths.intersection(map(self.get_checkpoint_path, state.best_steps))
        for old_path in old_paths - {max(best_paths, default=None)}:
            if self._is_own_checkpoint(old_path, model.cfg):
                old_path.unlink()
            else:
                back_up_file(old_path)

    def _is_own_checkpoint(self, path: Path, cfg: Config) -> bool:
        """Return whether the run `cfg` wrote `path`, and it has not been edited since."""
        try:
            if get_file_stamp(path) in self.saved_stamps:
                return True
            weights = read_weights(path)  # which verifies its checksums
            stored = get_role_values(weights.get_config(), Role.RECIPE)
        except GlcError:
            return False
        del stored[INITIAL_WEIGHTS_KEY]  # they may have moved
        is_same_run = not RunSignature(get_role_values(cfg, Role.RECIPE)).diff(RunSignature(stored))
        return is_same_run and path == self.get_checkpoint_path(weights.train_state.step)

    def publish_result(self, result_directory: Path) -> None:
        """Copy a directory of `results/` to the top of OUTPUT_DIR, with metrics.json last."""
        names = [name for name in REPORT_NAMES if (result_directory / name).exists()]
        for name in reversed(REPORT_NAMES):
            if name not in names or is_owned(self.directory / name):
                remove_if_owned(self.directory / name)
        for name in names:
            with stage_files(self.directory) as staging_directory:
                shutil.copyfile(result_directory / name, staging_directory / name)

"""Test results in OUTPUT_DIR/results: writing them, reading them and finding them."""

import hashlib
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from glc.config import (
    Config,
    Role,
    config_from_dict,
    dump_config,
    get_role_values,
    hash_plugins,
    read_yaml,
)
from glc.datasets.clips import Clip
from glc.datasets.splits import get_clip_groups
from glc.engine.checkpointer import Checkpointer
from glc.engine.evaluators import Metrics
from glc.engine.frame_table import FRAMES_NAME, read_frame_table
from glc.engine.signature import RunSignature
from glc.errors import GlcError
from glc.fileio import check_writable, walk_directory
from glc.metrics.classification import ACTION_METRICS
from glc.metrics.gaze import (
    COLUMN_INDICES,
    CURVE_COLUMNS,
    GAZE_METRICS,
    SWEEPS,
    THRESHOLDS,
    V2_COLUMNS,
    MeanMetric,
    Metric,
    count_columns,
    get_available_metrics,
    list_columns,
)
from glc.metrics.plugins import PLUGIN_METRICS
from glc.metrics.sources import average_over_sources, get_source_indices
from glc.ownership import is_owned, record_earlier_outputs, stage_files, write_owned_text
from glc.provenance import NO_PLUGINS, Provenance
from glc.weights import read_weights

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)
RESULTS_VERSION = 3
# What reading a truncated or corrupt file can raise. RuntimeError is for invalid ZIP flags.
READ_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)
# The keys of metrics.json that are hashed into a result's directory name.
HASHED_KEYS = ("weights_checksum", "labels_checksum", "threshold", "threshold_held_out")
# The keys of metrics.json, besides the metrics, whose values do not apply to a single source.
MIXTURE_SCORE_PATTERN = re.compile(
    r"sources|differences|center_prior|nss_gain|.*_frames|.*interval(_note)?"
)
DEMO_RECORDING_PATTERN = re.compile(r"synthetic_(train|test)_\d{3}|P\d{2}-R01-Synthetic")


@dataclass(frozen=True, eq=False)
class Result:
    """One directory of OUTPUT_DIR/results: metrics.json, sums.npz and config.yaml.

    Attributes:
        directory: Its path.
        metrics: The contents of metrics.json.
        sums: A row for each clip. For gaze, the columns are those of COLUMN_INDICES, and NaN if
            they were not stored.
        groups: The participant or recording of each clip, which intervals resample.
        test_cfg: The config of the test.
        train_cfg: The config of the tested weights if it is known, or else `test_cfg`.
        provenance: The provenance of the tested weights, if it is known.
        tests_own_weights: Whether it tested its run's current weights, or a model without any.
        earlier_schedules: As in `RunSignature`, if it tested its run's current weights.
        clip_names: The name of each clip.
        sources: The source of each clip in a mixture, or else "".
    """

    directory: Path
    metrics: Metrics
    sums: np.ndarray
    groups: list[str]
    test_cfg: Config
    train_cfg: Config
    provenance: Provenance = field(default_factory=Provenance)
    tests_own_weights: bool = False
    earlier_schedules: tuple[tuple[int, int], ...] = ()
    clip_names: Sequence[str] = ()
    sources: Sequence[str] = ()

    @classmethod
    def create(
        cls, cfg: Config, prefix: str, metrics: Metrics, sums: np.ndarray, clips: Sequence[Clip]
    ) -> "Result":
        """Return an unwritten result in OUTPUT_DIR/results/<prefix>-<hash>.

        The hash covers the test and its outcome, so only an exact repeat overwrites a result. It
        omits the columns of metrics that are newer than format 2, and an empty DATA.INPUTS.
        """
        settings = get_role_values(cfg, Role.SCORE)
        if not cfg.DATA.INPUTS:
            del settings["DATA.INPUTS"]
        identity = [
            *map(metrics.get, HASHED_KEYS),
            settings,
            cfg.DATA.PATH_PREFIX,
            cfg.DATA.PACK_DIR,
        ]
        hashed_sums = sums[:, : len(V2_COLUMNS)] if cfg.TASK == "gaze" else sums
        digest = hashlib.sha256(repr(identity).encode() + hashed_sums.tobytes()).hexdigest()
        relative_path = f"results/{prefix}-{digest[:10]}"
        file_fields = {
            "plugin_metrics": {
                name: {"higher_is_better": entry.higher_is_better, "label": entry.label}
                for name, entry in PLUGIN_METRICS.entries.items()
                if name in metrics
            },
            "version": RESULTS_VERSION,
            "plugins_checksum": hash_plugins(cfg) or NO_PLUGINS,
            "folder": relative_path,
        }
        return cls(
            directory=cfg.output_directory / relative_path,
            metrics=metrics | file_fields,
            sums=sums,
            groups=get_clip_groups(clips),
            test_cfg=cfg,
            train_cfg=cfg,
            clip_names=[clip.name for clip in clips],
            sources=[clip.source for clip in clips],
        )

    @classmethod
    def read(cls, directory: Path) -> "Result":
        """Read a result of any format version."""
        try:
            metrics = json.loads((directory / "metrics.json").read_text("utf-8"))
            if metrics["version"] > RESULTS_VERSION:
                raise GlcError(
                    f"{directory} is in result format {metrics['version']}, but this release "
                    f"reads up to format {RESULTS_VERSION}. Install a newer glc."
                )
            with np.load(directory / "sums.npz") as file:
                arrays = dict(file)
            upgrade_stored_result(metrics, arrays)
            sums = _read_gaze_sums(metrics, arrays) if metrics["task"] == "gaze" else arrays["sums"]
        except READ_ERRORS as error:
            raise GlcError(
                f"The result {directory} is incomplete or corrupt ({error}). Run `glc test` again."
            ) from None
        cfg = config_from_dict(read_yaml(directory / "config.yaml"), directory / "config.yaml")
        return cls(
            directory=directory,
            metrics=metrics,
            sums=sums,
            groups=arrays["groups"].tolist(),
            test_cfg=cfg,
            train_cfg=cfg,
            clip_names=arrays["clips"].tolist(),
            sources=arrays["sources"].tolist(),
        )

    def write(self, clips: Sequence[Clip]) -> None:
        """Write the result for `clips`. metrics.json is last, and marks it as complete."""
        with stage_files(self.directory) as staging_directory:
            np.savez_compressed(
                staging_directory / "sums.npz",
                **self._get_stored_sums(),
                sources=self.sources,
                clips=[clip.name for clip in clips],
                recordings=[clip.recording for clip in clips],
                groups=self.groups,
            )
        write_owned_text(self.directory / "config.yaml", dump_config(self.test_cfg))
        write_owned_text(self.directory / "metrics.json", json.dumps(self.metrics, indent=1))

    def _get_stored_sums(self) -> dict[str, Any]:
        """Return the sums and their column names. `sums` keeps the layout of format 2."""
        if self.test_cfg.TASK == "action":
            classes = [f"class_{index}" for index in range(self.sums.shape[1] - 1)]
            return {"sums": self.sums, "columns": ["action", *classes]}
        extra_columns = list_columns(_get_stored_metrics(self.metrics))[len(V2_COLUMNS) :]
        return {
            "sums": self.sums[:, : len(V2_COLUMNS)],
            "columns": V2_COLUMNS,
            "extra_sums": self.sums[:, [COLUMN_INDICES[name] for name in extra_columns]],
            "extra_columns": extra_columns,
        }

    def get_metrics(self) -> dict[str, Metric]:
        """Return every metric that this result has a value for. No plugin needs to be imported.

        Each also applies to the `sums` of another result that has it, on the same clips. For a
        mixture it is the unweighted mean over sources, as in `metrics`.
        """
        metrics: list[Metric] = list(ACTION_METRICS.values())
        if self.metrics["task"] == "gaze":
            metrics = get_available_metrics(self.sums, _get_stored_metrics(self.metrics).values())
        return {
            metric.name: average_over_sources(metric, self.sources)
            for metric in metrics
            if self.metrics.get(metric.name) is not None
        }

    def split_by_source(self) -> dict[str, "Result"]:
        """Return the part of this result for each source of a mixture, or {} without a mixture."""
        metric_names = self.get_metrics()
        shared = {
            key: value
            for key, value in self.metrics.items()
            if key not in metric_names and not MIXTURE_SCORE_PATTERN.fullmatch(key)
        }
        return {
            source: replace(
                self,
                metrics=shared | self.metrics["sources"][source],
                sums=self.sums[indices],
                groups=[self.groups[index] for index in indices],
                clip_names=[self.clip_names[index] for index in indices],
                sources=[""] * len(indices),
            )
            for source, indices in get_source_indices(self.sources).items()
            if source in self.metrics.get("sources", {})
        }

    def read_frames(self) -> "pd.DataFrame":
        """Return the rows of frames.csv: one for each scored frame of this result's clips."""
        if self.metrics["task"] != "gaze":
            raise GlcError(f"The result {self.directory} has TASK action, which scores no frames.")
        if not (self.directory / FRAMES_NAME).is_file():
            remedy = "`glc test` again"
            if self.is_crossval:
                remedy = "`glc crossval --refit`, or `glc crossval` without the folds' metrics.json"
            raise GlcError(
                f"The result {self.directory} has no {FRAMES_NAME}, which releases up to 0.2.0 "
                f"did not write. Run {remedy}."
            )
        return read_frame_table(self.directory / FRAMES_NAME, self.clip_names)

    def is_unmodified(self) -> bool:
        """Return whether the files that `read` and `read_frames` use are as they were written."""
        names = ["metrics.json", "sums.npz", "config.yaml"]
        if "cc" in self.metrics:  # which is as new as frames.csv
            names.append(FRAMES_NAME)
        return all(is_owned(self.directory / name) for name in names)

    @property
    def run_directory(self) -> Path:
        return self.directory.parent.parent

    @property
    def has_calibration_columns(self) -> bool:
        """Whether it has a frames.csv with errors and mass radii, which format 2 does not."""
        return "coverage_90" in self.metrics

    @property
    def is_crossval(self) -> bool:
        """Whether it pools the folds of a cross-validation."""
        return "folds" in self.metrics

    @cached_property
    def signature(self) -> RunSignature:
        signature = RunSignature.from_result(
            self.train_cfg, self.test_cfg, self.provenance, self.metrics
        )
        return replace(signature, earlier_schedules=self.earlier_schedules)


def _get_stored_metrics(scores: Metrics) -> dict[str, Metric]:
    """Return GAZE_METRICS and the plugin metrics that `scores`, a metrics.json, describes."""
    return GAZE_METRICS | {
        name: MeanMetric(
            name, description["label"], higher_is_better=description["higher_is_better"]
        )
        for name, description in scores.get("plugin_metrics", {}).items()
    }


def _read_gaze_sums(scores: Metrics, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Arrange the stored columns by COLUMN_INDICES. One that was not stored is NaN."""
    metrics = _get_stored_metrics(scores)
    stored = dict(zip(arrays["columns"], arrays["sums"].T, strict=True))
    stored |= zip(arrays["extra_columns"], arrays["extra_sums"].T, strict=True)
    sums = np.full((len(arrays["sums"]), count_columns(metrics)), np.nan)
    for name in list_columns(metrics):
        sums[:, COLUMN_INDICES[name]] = stored.get(name, np.nan)
    return sums


def upgrade_stored_result(metrics: Metrics, arrays: dict[str, np.ndarray]) -> None:
    """Add, in place, the keys and arrays that older files lack."""
    is_demo = all(map(DEMO_RECORDING_PATTERN.fullmatch, arrays["recordings"]))
    metrics.setdefault("synthetic", is_demo)
    arrays.setdefault("groups", arrays["recordings"])
    arrays.setdefault("columns", np.array(V2_COLUMNS))
    arrays.setdefault("extra_columns", np.array([], str))
    arrays.setdefault("extra_sums", np.empty((0, 0)))
    arrays.setdefault("sources", np.full(len(arrays["recordings"]), ""))
    if metrics["version"] == 1 and metrics["task"] == "gaze":
        # Format 1 has only the thresholds of the full sweep, and no `error_degrees`.
        recalls = CURVE_COLUMNS.start + SWEEPS["full"]
        sums = np.zeros((len(arrays["sums"]), len(V2_COLUMNS)))
        sums[:, np.r_[: CURVE_COLUMNS.start, recalls, recalls + len(THRESHOLDS)]] = arrays["sums"]
        arrays["sums"] = sums


def check_results_writable(cfg: Config) -> None:
    """Raise if a result could not be written to OUTPUT_DIR, and record the files that it owns."""
    for directory in (cfg.output_directory, *cfg.output_directory.glob("results")):
        check_writable(directory, "OUTPUT_DIR")
    record_earlier_outputs(cfg.output_directory)


def read_run_results(run_directory: Path) -> list[Result]:
    """Return a run's results, oldest first. A corrupt one is skipped with a warning."""
    results = []
    paths = run_directory.glob("results/*/metrics.json")
    for path in sorted(paths, key=lambda path: path.stat().st_mtime):
        try:
            results.append(Result.read(path.parent))
        except GlcError as error:
            log.warning("Skipping a result: %s", error)
    return results


def find_runs(root: Path) -> dict[Path, list[Result]]:
    """Return the results of each run at any depth under `root`, following symbolic links.

    The folds of a finished cross-validation are omitted.
    """
    if not root.is_dir():
        return {}
    tree = walk_directory(root)
    for message in tree.errors.values():
        log.warning("Skipping a path that may contain runs: %s", message)
    runs = {
        run: read_run_results(run)
        for run in tree.directories
        if run / "results" in tree.directories
    }
    crossval_runs = {run for run in runs if any(result.is_crossval for result in runs[run])}

    def is_pooled_fold(result: Result) -> bool:
        is_fold = result.test_cfg.DATA.FOLDS > 0 and not result.is_crossval
        return is_fold and not crossval_runs.isdisjoint(result.run_directory.parents)

    return {run: results for run, results in runs.items() if not all(map(is_pooled_fold, results))}


def attach_training_info(run_directory: Path, results: list[Result]) -> list[Result]:
    """Return `results`, with the config and provenance of the run's weights where they match."""
    checkpointer = Checkpointer(run_directory)
    model_path = checkpointer.model_path
    if not results or not model_path.exists():
        return [
            replace(result, tests_own_weights=not result.metrics["weights"]) for result in results
        ]
    try:
        weights = read_weights(model_path)
        train_cfg = weights.get_config()
    except GlcError as error:
        log.warning("Cannot match the results of %s to its weights: %s", run_directory, error)
        return [replace(result, tests_own_weights=result.is_crossval) for result in results]
    schedules = tuple(checkpointer.read_earlier_schedules(train_cfg.SOLVER.MAX_EPOCH))
    return [
        replace(
            result,
            train_cfg=train_cfg,
            provenance=weights.provenance,
            tests_own_weights=True,
            earlier_schedules=schedules,
        )
        if result.signature.tested_weights == weights.checksum
        else replace(result, tests_own_weights=result.is_crossval)  # whose weights are in its folds
        for result in results
    ]

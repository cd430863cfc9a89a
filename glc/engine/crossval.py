"""Cross-validation over participants, with Center Prior scored on the same frames."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from glc.config import Config, override_config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip, Split, check_read_errors
from glc.datasets.overlap import check_folds_disjoint
from glc.datasets.pack import Pack
from glc.datasets.splits import assign_folds, get_clip_groups
from glc.distributed import init_distributed
from glc.engine.calibration import compute_table_factor, set_coverage
from glc.engine.crossval_report import (
    format_crossval_summary,
    get_error_metric,
    write_crossval_report,
)
from glc.engine.evaluators import DenseEvaluator, Metrics
from glc.engine.frame_table import (
    CALIBRATION_COLUMNS,
    POSITION_COLUMNS,
    RADIUS_COLUMN,
    TEXT_COLUMNS,
    Evaluation,
    build_frame_table,
)
from glc.engine.refit import check_refit_output, get_refit_config, save_refit_model
from glc.engine.results import READ_ERRORS, Result, check_results_writable
from glc.engine.signature import RunSignature
from glc.engine.summary import reduce_gaze_sums, set_information_gain
from glc.engine.tester import (
    check_test_overlap,
    describe_test_split,
    load_test_model,
    run_test,
)
from glc.engine.trainer import train
from glc.errors import GlcError, format_names
from glc.metrics.bootstrap import compute_paired_difference
from glc.metrics.gaze import GAZE_METRICS, get_available_metrics, get_gaze_metrics
from glc.metrics.plugins import PLUGIN_METRICS
from glc.metrics.sources import average_over_sources
from glc.models.builders import build_model

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)
DEFAULT_FOLD_COUNT = 5
MIN_PRIOR_NSS = 0.5  # a gain relative to a lower NSS would be large and meaningless
# The keys of metrics.json that are equal in all folds.
SHARED_KEYS = ("version", "task", "model", "parameters", "seed", "departures", "versions", "commit")


@dataclass(frozen=True)
class Fold:
    """A scored fold."""

    clip_indices: list[int]  # of its test clips, in the pooled split
    result: Result
    frames: "pd.DataFrame | None"  # of `result`, unless it is in format 2
    prior: Evaluation  # of Center Prior
    cell_count: int  # of the grid that it was scored on


def cross_validate(cfg: Config, fold_count: int | None = None, refit: bool = False) -> Metrics:
    """Train and test each fold in a subdirectory of OUTPUT_DIR. The same call resumes.

    Args:
        cfg: The config. All of its splits are pooled, and partitioned by participant.
        fold_count: Defaults to DATA.FOLDS, or else to one per participant, from 2 to 5.
        refit: Whether to then train on all clips, and write OUTPUT_DIR/model.safetensors with the
            calibration of the out-of-fold predictions.

    Returns:
        The contents of the pooled metrics.json.
    """
    if fold_count is None and cfg.DATA.FOLDS:
        fold_count = cfg.DATA.FOLDS
    if cfg.TASK != "gaze":
        raise GlcError(f"TASK is {cfg.TASK}, but cross-validation supports only TASK gaze.")
    if fold_count is not None and fold_count < 2:
        raise GlcError(f"Cross-validation needs at least 2 folds, but got {fold_count}.")
    cfg = override_config(cfg, ["TEST.PROTOCOL", "dense", "DATA.FOLDS", fold_count or 2])
    index = DatasetIndex()
    # These constructors reject forecasts and packs, before any work is done.
    DenseEvaluator(cfg, index)
    if cfg.DATA.PACK_DIR:
        Pack(cfg, index.read_split)
    if refit:
        check_refit_output(cfg)

    with init_distributed(cfg) as context, context.main_process_first():
        check_results_writable(cfg)
        pool = index.read_pool(cfg)
    check_read_errors(cfg, "test", pool.errors, len(pool.clips))
    if not any(len(clip.gaze.fixations) for clip in pool.clips):
        raise GlcError(
            f"Cannot cross-validate: {cfg.DATA.PATH_PREFIX} has no fixation frame to score. "
            "Run `glc check` to see its gaze types."
        )
    if fold_count is None:
        group_count = len(set(get_clip_groups(pool.clips, 2)))
        cfg = override_config(cfg, ["DATA.FOLDS", max(min(group_count, DEFAULT_FOLD_COUNT), 2)])

    needs_training = not cfg.TEST.CHECKPOINT_FILE_PATH and bool(build_model(cfg).state_dict())
    folds = _run_folds(cfg, index, pool.clips, needs_training, needs_frames=refit)
    result, prior_result = _pool_folds(cfg, pool, folds)
    frames, prior_frames = _pool_frames(pool.clips, folds)
    set_coverage(result.metrics, pool.clips, frames)
    for prior_metrics in (prior_result.metrics, result.metrics["center_prior"]):
        set_coverage(prior_metrics, pool.clips, prior_frames)
    if context.is_main:
        write_crossval_report(result, prior_result, pool.clips, frames, prior_frames)
    lines = [format_crossval_summary(result.metrics)]

    if refit:
        assert frames is not None
        fold_directories = [fold.result.run_directory for fold in folds]
        refit_cfg = get_refit_config(cfg, fold_directories, needs_training)
        if needs_training:
            train(refit_cfg, index)
        if context.is_main:
            lines.append(
                save_refit_model(refit_cfg, index, result, pool.clips, frames, prior_frames)
            )
    if context.is_main:
        print(*lines, f"Results are in {result.run_directory}", sep="\n")
    return result.metrics


def _run_folds(
    cfg: Config,
    index: DatasetIndex,
    clips: Sequence[Clip],
    needs_training: bool,
    needs_frames: bool,
) -> list[Fold]:
    """Train and score each fold that has a fixation.

    With `needs_frames`, a fold whose stored result has no frame table is tested again.
    """
    assignments = assign_folds(clips, cfg.DATA.FOLDS)
    groups = get_clip_groups(clips, cfg.DATA.FOLDS)
    check_folds_disjoint(cfg, clips)  # even with an untrained model, overlap reaches the prior
    folds = []
    for fold_index in range(cfg.DATA.FOLDS):
        clip_indices = np.flatnonzero(np.equal(assignments, fold_index)).tolist()
        test_clips = [clips[clip_index] for clip_index in clip_indices]
        held_out = format_names(sorted({groups[clip_index] for clip_index in clip_indices}))
        if not any(len(clip.gaze.fixations) for clip in test_clips):
            log.warning("Skipping fold %d, which has no fixation frame: %s", fold_index, held_out)
            continue
        directory = Path(cfg.OUTPUT_DIR, f"fold_{fold_index}_of_{cfg.DATA.FOLDS}")
        log.info("%s holds out %s", directory, held_out)
        fold_cfg = override_config(cfg, ["DATA.FOLD", fold_index, "OUTPUT_DIR", str(directory)])
        if needs_training:
            train(fold_cfg, index)
        with init_distributed(fold_cfg) as context:
            # All ranks follow rank 0's decision.
            stored_result = _find_reusable_result(fold_cfg, index, test_clips)
            if needs_frames and stored_result and not stored_result.has_calibration_columns:
                stored_result = None
            stored_result = context.all_gather([stored_result])[0]
            result = stored_result or run_test(fold_cfg, index, context)[0]
            can_read_frames = context.is_main and result.has_calibration_columns
            frames = context.all_gather([result.read_frames() if can_read_frames else None])[0]
        # The prior needs no validation, so it is fitted to the training and validation clips.
        prior_cfg = override_config(result.test_cfg, ["DATA.VAL_FRACTION", 0])
        evaluator = DenseEvaluator(prior_cfg, index)
        prior = evaluator.run_prior(test_clips)
        folds.append(Fold(clip_indices, result, frames, prior, math.prod(evaluator.grid)))
    return folds


def _find_reusable_result(cfg: Config, index: DatasetIndex, clips: list[Clip]) -> Result | None:
    """Return a fold's latest result, if it is unmodified and has the current signature."""
    if PLUGIN_METRICS.entries:  # the signature does not cover a metric that is not in PLUGINS
        return None
    try:
        published = json.loads((cfg.output_directory / "metrics.json").read_text("utf-8"))
        result = Result.read(cfg.output_directory / published["folder"])
    except (*READ_ERRORS, GlcError):
        return None
    if not result.is_unmodified():
        return None
    model, weights = load_test_model(cfg)
    checksums = describe_test_split(cfg, Split(clips))
    signature = RunSignature.from_test(model.cfg, weights.checksum, checksums)
    # The signature does not cover files that the model reads.
    may_differ = signature.diff(result.signature) or model.reads_external_files
    overlap_count = check_test_overlap(index, model, weights, clips)["training_clips"]
    has_same_overlap = overlap_count == result.metrics.get("training_clips")
    return result if has_same_overlap and not may_differ else None


def _pool_folds(cfg: Config, pool: Split, folds: Sequence[Fold]) -> tuple[Result, Result]:
    """Return the model's result and Center Prior's, with each clip scored by its own fold."""
    column_count = folds[0].prior.sums.shape[1]  # omits a stored fold's former plugin metrics
    sums, prior_sums = np.zeros((2, len(pool.clips), column_count))
    for fold in folds:
        sums[fold.clip_indices] = fold.result.sums[:, :column_count]
        prior_sums[fold.clip_indices] = fold.prior.sums
    participants = get_clip_groups(pool.clips)
    is_by_participant = get_clip_groups(pool.clips, cfg.DATA.FOLDS) == participants
    overlap_counts = [fold.result.metrics["training_clips"] for fold in folds]
    shared_names = [fold.result.metrics.get("shared_participants") for fold in folds]
    metadata = {
        "protocol": "dense",
        "threshold_from": "test",
        "flat_log2_likelihood": -math.log2(folds[0].cell_count),
        "folds": cfg.DATA.FOLDS,
        "folds_by": "participant" if is_by_participant else "recording",
        **{key: folds[0].result.metrics[key] for key in SHARED_KEYS},
        **describe_test_split(cfg, pool),
        "weights": None,
        "weights_checksum": None,
        "train_split": None,
        "training_clips": None if None in overlap_counts else sum(overlap_counts),
        "published_overlap": None,
        "shared_participants": None
        if None in shared_names
        else sorted(set().union(*filter(None, shared_names))),
    }
    prior_metrics = reduce_gaze_sums(prior_sums, pool.clips, "full")
    metrics = reduce_gaze_sums(sums, pool.clips, "full")
    set_information_gain(prior_metrics, prior_metrics)
    set_information_gain(metrics, prior_metrics)
    sources = [clip.source for clip in pool.clips]
    metrics |= compare_with_prior(sums, prior_sums, participants, sources)
    for scores, rows in [(metrics, sums), (prior_metrics, prior_sums)]:
        metric = average_over_sources(get_error_metric(scores), sources)
        scores[f"{metric.name}_interval"] = metric.compute_interval(rows, participants)
    metrics |= {"center_prior": prior_metrics, **metadata}
    prior_directory = str(Path(cfg.OUTPUT_DIR, "center_prior"))
    prior_cfg = override_config(
        cfg, ["OUTPUT_DIR", prior_directory, "MODEL.MODEL_NAME", "center_prior"]
    )
    prior_metadata = metadata | {"model": "center_prior", "parameters": 0, "training_clips": 0}
    return (
        Result.create(cfg, "crossval", metrics, sums, pool.clips),
        Result.create(
            prior_cfg, "crossval", prior_metrics | prior_metadata, prior_sums, pool.clips
        ),
    )


def _pool_frames(
    clips: Sequence[Clip], folds: Sequence[Fold]
) -> tuple["pd.DataFrame | None", "pd.DataFrame"]:
    """Return the model's frame table, or None if a fold has none, and Center Prior's."""
    prior_frames = _concatenate_fold_tables(
        [
            build_frame_table([clips[index] for index in fold.clip_indices], fold.prior)
            for fold in folds
        ]
    )
    tables = [fold.frames for fold in folds if fold.frames is not None]
    return _concatenate_fold_tables(tables) if len(tables) == len(folds) else None, prior_frames


def _concatenate_fold_tables(tables: Sequence["pd.DataFrame"]) -> "pd.DataFrame":
    """Return the rows of all folds. Each fold's radius uses the factor of the other folds' rows."""
    import pandas as pd  # slow to import

    columns = [*TEXT_COLUMNS, *POSITION_COLUMNS, *get_gaze_metrics(), *CALIBRATION_COLUMNS]
    frames = pd.concat(tables, ignore_index=True).filter(columns)
    if len(tables) > 1:
        fold_indices = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        factors = [
            compute_table_factor(frames[fold_indices != index]) for index in range(len(tables))
        ]
        frames[RADIUS_COLUMN] = np.take(factors, fold_indices) * frames["mass_radius_px"]
    return frames


def _compute_relative_gain(value: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return (value - reference) / np.abs(reference).clip(1e-6)


def compare_with_prior(
    sums: np.ndarray,
    prior_sums: np.ndarray,
    participants: Sequence[str],
    sources: Sequence[str] = (),
) -> Metrics:
    """Return the model's metrics minus Center Prior's, with paired 95% intervals.

    Args:
        sums: The model's sums, (clips, columns).
        prior_sums: Center Prior's sums for the same clips.
        participants: The participant of each clip.
        sources: The source of each clip in a mixture, over which the differences are averaged.
    """
    differences = {}
    for metric in get_available_metrics(sums):
        if metric.in_crossval:
            mean_metric = average_over_sources(metric, sources)
            value, interval = mean_metric.compute_difference(sums, prior_sums, participants, "full")
            differences[metric.name] = {"value": value, "interval": interval}
    nss = average_over_sources(GAZE_METRICS["nss"], sources)
    prior_nss_sums = nss.select_clip_statistics(prior_sums)
    nss_gain, nss_gain_interval = compute_paired_difference(
        nss.select_clip_statistics(sums),
        prior_nss_sums,
        participants,
        nss.reduce,
        _compute_relative_gain,
    )
    has_nss_gain = nss.reduce(prior_nss_sums.sum(0)) >= MIN_PRIOR_NSS
    return {
        "information_gain": differences["log2_likelihood"]["value"],
        "information_gain_interval": differences["log2_likelihood"]["interval"],
        "nss_gain": nss_gain if has_nss_gain else None,
        "nss_gain_interval": nss_gain_interval if has_nss_gain else None,
        "differences": differences,
        "participants": len(set(participants)),
    }

"""Calibrating `radius_90_px` on held-out frames, and scoring its coverage on other frames."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from glc.config import Config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip, Split
from glc.datasets.dataset import ClipDataset
from glc.datasets.overlap import find_overlap, record_frames
from glc.datasets.splits import normalize_name
from glc.distributed import DistributedContext
from glc.engine.evaluators import DenseEvaluator, GazeEvaluator, Metrics
from glc.engine.frame_table import RADIUS_COLUMN, Evaluation, build_frame_table
from glc.errors import GlcError
from glc.metrics.calibration import compute_factor
from glc.metrics.sources import set_source_means
from glc.models.interface import VideoModel
from glc.provenance import Calibration, FrameRecord, Provenance

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)
MAX_CALIBRATION_FRAMES = 30_000  # a longer validation split is subsampled by clip


def compute_table_factor(frames: "pd.DataFrame") -> float:
    """Return the calibration factor of the rows of a frame table."""
    return compute_factor(frames["error_px"].to_numpy(), frames["mass_radius_px"].to_numpy())


def build_calibration(
    clips: Sequence[Clip],
    frames: "pd.DataFrame",
    prior_frames: "pd.DataFrame | None",
    has_new_participants: bool,
) -> Calibration:
    """Return the calibration that held-out predictions give.

    Args:
        clips: The held-out clips.
        frames: The model's frame table for them.
        prior_frames: Center Prior's, with at least the same frames, or None if it is unavailable.
        has_new_participants: Whether no participant's name occurred in the model's training.
    """
    widths = {clip.name: clip.size[0] for clip in clips}
    has_cameras = "error_degrees" in frames and frames["error_degrees"].notna().all()

    def compute_mean_error(table: "pd.DataFrame") -> float:
        rows = frames[["clip", "frame"]].merge(table.drop_duplicates(["clip", "frame"]))
        if has_cameras:
            return float(rows["error_degrees"].mean())
        return float(100 * (rows["error_px"] / rows["clip"].map(widths)).mean())

    is_by_participant = has_new_participants and all(clip.participant for clip in clips)
    held_out = "participant" if is_by_participant else "recording"
    return Calibration(
        factor=compute_table_factor(frames),
        held_out=held_out,
        group_count=frames[held_out].nunique(),
        frame_count=len(frames),
        error=compute_mean_error(frames),
        prior_error=None if prior_frames is None else compute_mean_error(prior_frames),
        unit="degrees" if has_cameras else "percent",
    )


def _select_disjoint_clips(
    cfg: Config, record: FrameRecord | None, clips: Sequence[Clip], split_name: str
) -> list[Clip]:
    """Return the `clips` that share no frame with `record`."""
    overlap = find_overlap(cfg, record or {}, clips, split_name)
    names = {clip.name for clip in overlap.leaked_clips + overlap.published_clips}
    return [clip for clip in clips if clip.name not in names]


def calibrate_on_validation(
    model: VideoModel,
    provenance: Provenance,
    index: DatasetIndex,
    val_dataset: ClipDataset,
    context: DistributedContext,
) -> Provenance:
    """Return `provenance` with the calibration of a trained model, if it can have one.

    Forecasts and action models have none, and neither has a fold: its cross-validation calibrates.
    """
    cfg = model.cfg
    if cfg.TASK != "gaze" or cfg.DATA.FORECAST or cfg.DATA.FOLDS:
        return provenance
    clips = _select_disjoint_clips(cfg, provenance.training_frames, val_dataset.clips, "val")
    clips = [clip for clip in clips if len(clip.gaze.fixations)]
    if not clips:
        return provenance
    clips = clips[:: math.ceil(sum(map(len, clips)) / MAX_CALIBRATION_FRAMES)]
    dataset = ClipDataset(cfg, Split(clips), val_dataset.source, training=False)
    evaluator = DenseEvaluator(cfg, index)
    try:
        evaluation = evaluator.run_model(model, dataset, context)
    except GlcError as error:  # a pack, for example, may store only each clip's validation window
        log.warning("Calibrating on one window of each validation clip, since: %s", error)
        evaluation = GazeEvaluator(cfg, index).run_model(model, dataset, context)
    if not evaluation.sums.any():
        return provenance
    prior_frames = None
    with suppress(GlcError):  # the training clips may have no fixation
        prior_frames = build_frame_table(clips, evaluator.run_prior(clips))

    training_clips = index.open_split(cfg, "train")[0].clips
    training_names = {normalize_name(clip.participant) for clip in training_clips}
    validation_names = {normalize_name(clip.participant) for clip in clips}
    has_new_participants = training_names.isdisjoint({"", *validation_names})
    frames = build_frame_table(clips, evaluation)
    calibration = build_calibration(clips, frames, prior_frames, has_new_participants)
    log.info("Calibrated radius_90_px. %s", calibration.describe())
    calibration_frames = record_frames(cfg, clips, "val")
    return replace(provenance, calibration=calibration, calibration_frames=calibration_frames)


def apply_calibration(
    cfg: Config,
    provenance: Provenance,
    clips: Sequence[Clip],
    split_name: str,
    evaluation: Evaluation,
    scores: Metrics,
) -> Evaluation:
    """Set the coverage in `scores`, over the clips that share no frame with the calibration's.

    Args:
        cfg: The config that `clips` were read with.
        provenance: The provenance of the evaluated tensors.
        clips: The evaluated clips.
        split_name: Their split.
        evaluation: Their frames.
        scores: Their metrics, which are modified in place.

    Returns:
        `evaluation`, with the factor of each clip.
    """
    if cfg.TASK != "gaze":
        return evaluation
    frames = None
    if provenance.calibration and not cfg.DATA.FORECAST:
        disjoint = _select_disjoint_clips(cfg, provenance.calibration_frames, clips, split_name)
        is_scored = np.isin([clip.name for clip in clips], [clip.name for clip in disjoint])
        factors = np.where(is_scored, provenance.calibration.factor, np.nan)
        evaluation = evaluation._replace(factors=factors)
        frames = build_frame_table(clips, evaluation)
    set_coverage(scores, clips, frames)
    return evaluation


def compute_coverage(frames: "pd.DataFrame | None") -> Metrics:
    """Return the keys of metrics.json for the rows of a frame table that have a radius."""
    if frames is None or RADIUS_COLUMN not in frames or frames[RADIUS_COLUMN].isna().all():
        return {"coverage_90": None, "median_radius_90_px": None, "coverage_90_frames": 0}
    rows = frames.dropna(subset=RADIUS_COLUMN)
    return {
        "coverage_90": float((rows["error_px"] <= rows[RADIUS_COLUMN]).mean()),
        "median_radius_90_px": float(rows[RADIUS_COLUMN].median()),
        "coverage_90_frames": len(rows),
    }


def set_coverage(scores: Metrics, clips: Sequence[Clip], frames: "pd.DataFrame | None") -> None:
    """Set `compute_coverage` in `scores`. A mixture gets each source's, and their mean."""
    scores |= compute_coverage(frames)
    for source, source_scores in scores.get("sources", {}).items():
        names = [clip.name for clip in clips if clip.source == source]
        rows = None if frames is None else frames[frames["clip"].isin(names)]
        source_scores |= compute_coverage(rows)
    if "sources" in scores:
        set_source_means(scores, ["coverage_90", "median_radius_90_px"])

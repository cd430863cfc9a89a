"""Scores heatmaps: a row of sums for each frame or clip, and `compute_metrics`."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from glc.errors import GlcError
from glc.metrics.formulas import FrameBatch, compute_curves
from glc.metrics.gaze import (
    COLUMN_INDICES,
    CURVE_COLUMNS,
    count_columns,
    get_available_metrics,
    get_gaze_metrics,
    reduce_clip_sums,
    select_mean_metrics,
)

CHUNK_CELL_COUNT = 1 << 19  # scored at a time, to stay in the CPU's cache


def _get_chunk_size(heatmaps: Tensor | np.ndarray) -> int:
    return max(CHUNK_CELL_COUNT // math.prod(heatmaps.shape[1:]), 1)


@torch.no_grad()
def compute_frame_scores(
    log_probabilities: Tensor, gaze: Tensor, negatives: Tensor | None = None
) -> Tensor:
    """Return a float64 row of sums for each frame, (N, columns).

    Args:
        log_probabilities: The predictions, (N, h, w).
        gaze: The true gaze (N, 2), as x and y in [0, 1].
        negatives: For `auc_shuffled`, the count (N, h * w) of other recordings' gaze in each cell.
    """
    metrics = get_gaze_metrics()
    rows = gaze.new_zeros(len(gaze), count_columns(metrics), dtype=torch.float64)
    rows[:, COLUMN_INDICES["frames"]] = 1
    chunk_size = _get_chunk_size(log_probabilities)
    for start in range(0, len(gaze), chunk_size):
        chunk = slice(start, start + chunk_size)
        if not (log_probabilities[chunk].amax() < math.inf and gaze[chunk].isfinite().all()):
            raise GlcError(
                "Cannot score the predictions: a heatmap or the gaze contains NaN or Inf."
            )
        frames = FrameBatch(
            log_probabilities[chunk].float(),
            gaze[chunk].float().clamp(0, 1),
            None if negatives is None else negatives[chunk],
        )
        rows[chunk, CURVE_COLUMNS] = compute_curves(frames)
        for metric in select_mean_metrics(metrics):
            if metric.compute:
                values = metric.compute(frames)
                if metric.count_column != "frames":  # NaN marks a frame without a value
                    rows[chunk, metric.count_index] = values.isfinite()
                    values = values.nan_to_num()
                rows[chunk, metric.column_index] = values
    return rows


def compute_clip_sums(log_probabilities: Tensor, gaze: Tensor, is_scored: Tensor) -> Tensor:
    """Return a float64 row of sums for each clip, (B, columns).

    Args:
        log_probabilities: The predictions, (B, T, h, w).
        gaze: The true gaze (B, T, 2), as x and y in [0, 1].
        is_scored: The mask (B, T) of the frames to score.
    """
    rows = compute_frame_scores(select_frames(log_probabilities, is_scored), gaze[is_scored])
    clip_indices = is_scored.nonzero()[:, 0]
    return rows.new_zeros(len(is_scored), rows.shape[1]).index_add_(0, clip_indices, rows)


def select_frames(heatmaps: Tensor, is_selected: Tensor) -> Tensor:
    """Return `heatmaps[is_selected]` for a mask (B, T), several times faster than indexing."""
    return heatmaps.flatten(0, 1).index_select(0, is_selected.flatten().nonzero()[:, 0])


def _convert_to_array(name: str, values: ArrayLike | Tensor) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise GlcError(f"`{name}` cannot be converted to an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise GlcError(f"`{name}` must contain real numbers, but has dtype {array.dtype}.")
    return array


def _convert_to_log_probabilities(heatmaps: np.ndarray) -> Tensor:
    """Normalize non-negative maps (N, h, w) of any scale. One that is all zero becomes uniform."""
    maps = torch.from_numpy(heatmaps.astype(np.float64))
    if not maps.isfinite().all():
        raise GlcError("`heatmaps` contains NaN or Inf in a frame that has gaze.")
    if maps.min() < 0:
        raise GlcError(
            f"`heatmaps` must be non-negative, but contains {maps.min():.3g}. Apply exp to "
            "log-probabilities, or softmax over the cells to logits."
        )
    maps = (maps / maps.amax((1, 2), keepdim=True)).nan_to_num(1)
    return (maps / maps.sum((1, 2), keepdim=True)).log()


def compute_metrics(heatmaps: ArrayLike | Tensor, gaze: ArrayLike | Tensor) -> dict[str, Any]:
    """Return every metric that heatmaps and gaze determine, including those of plugins.

    Args:
        heatmaps: Non-negative predictions (N, h, w) at any scale, which are scored on their own
            grid. One that is all zero counts as uniform.
        gaze: The true gaze (N, 2), as x and y in [0, 1]. A row that has NaN is skipped.

    Returns:
        The metrics of the `paper` protocol under the keys of metrics.json, with `threshold`,
        `threshold_full` and `frames`. `auc_shuffled` and `error_degrees` need a dataset.
    """
    maps = _convert_to_array("heatmaps", heatmaps)
    points = _convert_to_array("gaze", gaze).astype(np.float32)
    if maps.ndim != 3 or points.shape != (len(maps), 2) or 0 in maps.shape[1:]:
        raise GlcError(
            "`heatmaps` and `gaze` must have shapes (N, h, w) and (N, 2), but have "
            f"{maps.shape} and {points.shape}."
        )
    indices = np.flatnonzero(~np.isnan(points).any(1))
    if not len(indices):
        raise GlcError(f"Nothing to score: `gaze` has {len(points)} row(s), and none without NaN.")
    if points[indices].min() < 0 or points[indices].max() > 1:
        raise GlcError(
            f"`gaze` must be in [0, 1], but ranges from {points[indices].min():g} to "
            f"{points[indices].max():g}. Divide pixels by the frame's width and height, and set "
            "gaze outside the frame to NaN."
        )
    chunk_sums = []
    for chunk in torch.from_numpy(indices).split(_get_chunk_size(maps)):
        log_probabilities = _convert_to_log_probabilities(maps[chunk.numpy()])
        rows = compute_frame_scores(log_probabilities, torch.from_numpy(points)[chunk])
        chunk_sums.append(rows.sum(0).numpy())
    sums = np.stack(chunk_sums)
    scores = reduce_clip_sums(sums)
    names = [metric.name for metric in get_available_metrics(sums)]
    return {name: scores[name] for name in [*names, "threshold", "threshold_full", "frames"]}

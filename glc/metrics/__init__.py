"""Gaze labels and metrics.

Metrics are reduced from named sums, so the batch size and the process count cannot change them.
"""

from glc.metrics.gaze import GAZE_METRICS, THRESHOLDS, compute_precision_recall, reduce_clip_sums
from glc.metrics.heatmaps import (
    find_peaks,
    locate_peak,
    make_gaze_labels,
    resize_log_probabilities,
)
from glc.metrics.plugins import register_metric
from glc.metrics.scoring import compute_clip_sums, compute_frame_scores, compute_metrics

__all__ = [
    "GAZE_METRICS",
    "THRESHOLDS",
    "compute_clip_sums",
    "compute_frame_scores",
    "compute_metrics",
    "compute_precision_recall",
    "find_peaks",
    "locate_peak",
    "make_gaze_labels",
    "reduce_clip_sums",
    "register_metric",
    "resize_log_probabilities",
]

"""Reduces a gaze evaluation's sums to the contents of metrics.json, and formats scores."""

from collections.abc import Iterable, Sequence

import numpy as np

from glc.datasets.clips import Clip
from glc.datasets.splits import get_clip_groups
from glc.metrics.gaze import MeanMetric, Metric, Threshold, get_gaze_metrics, reduce_clip_sums
from glc.metrics.sources import Scores, reduce_by_source

MAX_LINE_LENGTH = 100
COLUMN_SEPARATOR = "  "


def reduce_gaze_sums(
    sums: np.ndarray,
    clips: Sequence[Clip],
    threshold: Threshold,
    held_out_threshold: float | None = None,
) -> Scores:
    """Return `reduce_clip_sums` of `clips`. A mixture has its sources' scores and their mean.

    Args:
        sums: A row for each clip.
        clips: The clips.
        threshold: The key of SWEEPS in which F1 is maximized, or a fixed threshold.
        held_out_threshold: The threshold of `f1_held_out`, if there is one.
    """

    def reduce_rows(rows: np.ndarray, groups: Sequence[str]) -> Scores:
        scores = reduce_clip_sums(rows, groups, threshold)
        if held_out_threshold is not None:
            held_out = reduce_clip_sums(rows, None, held_out_threshold)
            scores |= {"f1_held_out": held_out["f1"], "threshold_held_out": held_out["threshold"]}
        return scores

    groups = get_clip_groups(clips)
    sources = [clip.source for clip in clips]
    return reduce_by_source(reduce_rows, sums, groups, sources, get_gaze_metrics(), threshold)


def set_information_gain(scores: Scores, prior_scores: Scores) -> None:
    """Set `information_gain` over Center Prior in `scores`, and in each of its sources."""
    scores["information_gain"] = scores["log2_likelihood"] - prior_scores["log2_likelihood"]
    for source, source_scores in scores.get("sources", {}).items():
        set_information_gain(source_scores, prior_scores["sources"][source])


def format_value(metric: Metric, value: float | None) -> str:
    """Format a mean metric as it is stored, and any other in percent."""
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(metric, MeanMetric) else f"{metric.scale * value:.1f}"


def format_score_table(scores: Scores, metrics: Iterable[Metric]) -> list[str]:
    """Return the lines of a table with a row for each source and their mean, or with one row.

    A table wider than MAX_LINE_LENGTH continues below.
    """
    sources = scores.get("sources", {})
    rows = [*sources.values(), scores]
    columns = [
        [metric.name, *(format_value(metric, row.get(metric.name)) for row in rows)]
        for metric in metrics
        if metric.name in scores and (sources or metric.name != "error_degrees")  # has its own line
    ]
    if "threshold" in scores:
        columns.append(["threshold", *(f"{row['threshold']:.3f}" for row in rows)])
    labels = ["source", *sources, "mean"] if sources else ["", ""]
    labels = [label.ljust(max(map(len, labels))) for label in labels]

    blocks = [labels]
    for column in columns:
        width = max(map(len, column))
        if len(blocks[-1][0] + COLUMN_SEPARATOR) + width > MAX_LINE_LENGTH:
            blocks.append(labels)
        blocks[-1] = [
            (line and line + COLUMN_SEPARATOR) + cell.rjust(width)
            for line, cell in zip(blocks[-1], column, strict=True)
        ]
    return [line for block in blocks for line in block]


def format_coverage(scores: Scores) -> list[str]:
    """Return a line with `coverage_90` and one for each source, or none without a calibration."""
    template = (
        "contains the gaze on {coverage_90:.1%} of {coverage_90_frames} frames, and its median is "
        "{median_radius_90_px:.0f} px."
    )
    subjects = {"radius_90_px": scores}
    subjects |= {f"  In {name}, it": part for name, part in scores.get("sources", {}).items()}
    return [
        f"{subject} {template.format_map(part)}"
        for subject, part in subjects.items()
        if part.get("coverage_90") is not None
    ]

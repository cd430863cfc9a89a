"""Action recognition metrics.

Their input is `rows` (clips, 1 + classes): the true class index, then each class's probability.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glc.errors import GlcError
from glc.metrics.bootstrap import TOO_FEW_GROUPS_MESSAGE, compute_bootstrap_interval
from glc.metrics.gaze import Metric, Threshold


def compute_ranks(rows: np.ndarray) -> np.ndarray:
    """Return each clip's 1-based rank (clips,) of the true class. The lower index wins a tie."""
    if not np.isfinite(rows).all():
        raise GlcError("Cannot score the predictions: a class probability is NaN or Inf.")
    order = np.argsort(-rows[:, 1:], axis=1, kind="stable")
    return (order == rows[:, :1]).argmax(1) + 1


@dataclass(frozen=True)
class AccuracyMetric(Metric):
    """Top-k accuracy over clips or, if `is_class_mean`, averaged over the classes that occur."""

    top_k: int = 1
    is_class_mean: bool = False

    def select_clip_statistics(self, rows: np.ndarray) -> np.ndarray:
        """Return (clips, 2 * classes): the one-hot true class, then the same for a hit."""
        is_true_class = rows[:, :1] == np.arange(rows.shape[1] - 1)
        is_hit = is_true_class & (compute_ranks(rows)[:, None] <= self.top_k)
        return np.concatenate([is_true_class, is_hit], 1).astype(float)

    def reduce(self, totals: np.ndarray, threshold: Threshold = "paper") -> np.ndarray:
        clip_counts, hit_counts = np.split(totals, 2, -1)
        if self.is_class_mean:
            return (hit_counts / np.maximum(clip_counts, 1)).sum(-1) / (clip_counts > 0).sum(-1)
        return hit_counts.sum(-1) / clip_counts.sum(-1)


ACTION_METRICS = {
    metric.name: metric
    for metric in [
        AccuracyMetric("top1", "Top-1", "%", 100, in_tables=True),
        AccuracyMetric("top5", "Top-5", "%", 100, in_tables=True, top_k=5),
        AccuracyMetric(
            "mean_class_accuracy", "Mean class", "%", 100, in_tables=True, is_class_mean=True
        ),
    ]
}


def compute_accuracies(rows: np.ndarray, groups: Sequence[str]) -> dict[str, Any]:
    """Return each of ACTION_METRICS with its interval, under the keys of metrics.json.

    Args:
        rows: The true class and the probabilities, (clips, 1 + classes).
        groups: The participant or recording of each clip.
    """
    scores: dict[str, Any] = {}
    for name, metric in ACTION_METRICS.items():
        sums = metric.select_clip_statistics(rows)
        scores[name] = float(metric.reduce(sums.sum(0)))
        scores[f"{name}_interval"] = compute_bootstrap_interval(sums, groups, metric.reduce)
    if scores["top1_interval"] is None:
        scores["interval_note"] = TOO_FEW_GROUPS_MESSAGE
    return scores | {"clips": len(rows), "classes": len(set(rows[:, 0]))}

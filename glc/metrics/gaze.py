"""The `Metric` table that results, summaries and tables are built from.

Each frame gives a row with the columns of COLUMN_INDICES. Rows are summed by clip, and every metric
is reduced from such sums. To add a metric, write a function in `formulas` and add a `MeanMetric` to
GAZE_METRICS. `register_metric` adds a `MeanMetric` for a plugin.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from glc.errors import GlcError
from glc.metrics import formulas
from glc.metrics.bootstrap import (
    TOO_FEW_GROUPS_MESSAGE,
    Interval,
    compute_bootstrap_interval,
    compute_paired_difference,
)
from glc.metrics.formulas import THRESHOLDS as THRESHOLDS
from glc.metrics.plugins import PLUGIN_METRICS

Threshold = float | str  # a value in THRESHOLDS, or the key of SWEEPS in which F1 is maximized
# Indices into THRESHOLDS.
SWEEPS = {
    "paper": np.arange(11),  # 0 to 0.02
    "forecast": np.arange(5, 36),  # 0.01 to 0.07
    "full": np.r_[0:11, 20, 30, 36 : len(THRESHOLDS)],  # the paper's, then 0.04, 0.06, ..., 1
}
# The layout of sums.npz in format 2. Never edit it: the columns of new metrics follow it.
V2_COLUMNS = (
    "frames",
    *("aae", "auc", "auc_rank", "nss", "peak_distance", "log2_likelihood"),
    *(f"recall@{threshold:g}" for threshold in THRESHOLDS),
    *(f"precision@{threshold:g}" for threshold in THRESHOLDS),
    *("error_degrees_frames", "error_degrees"),
)
CURVE_COLUMNS = slice(V2_COLUMNS.index("recall@0"), V2_COLUMNS.index("precision@1") + 1)
# The index of each named column of sums. It is append-only, so that a name has the same index in
# every result that this process reads or computes. Files store the names.
COLUMN_INDICES = {name: index for index, name in enumerate(V2_COLUMNS)}


def assign_column_index(name: str) -> int:
    """Return the index of the column `name`, which is appended to COLUMN_INDICES if it is new."""
    return COLUMN_INDICES.setdefault(name, len(COLUMN_INDICES))


@dataclass(frozen=True)
class Metric(ABC):
    """An entry of GAZE_METRICS or ACTION_METRICS.

    Attributes:
        name: Its key in metrics.json, and its column in CSV files.
        label: Its heading in tables and plots.
        unit: The unit of the displayed value.
        scale: The factor from the stored value to the displayed value.
        higher_is_better: Its direction.
        in_tables: Whether the paper's tables, and every CSV table, show it.
        in_crossval: Whether `glc crossval` compares it with Center Prior's.
    """

    name: str
    label: str
    unit: str = ""
    scale: float = 1
    higher_is_better: bool = True
    in_tables: bool = False
    in_crossval: bool = True

    @property
    def label_with_unit(self) -> str:
        return f"{self.label} ({self.unit})" if self.unit else self.label

    def is_better(self, value: float, reference: float) -> bool:
        """Return whether `value` is strictly better than `reference`."""
        return value > reference if self.higher_is_better else value < reference

    def select_clip_statistics(self, rows: np.ndarray) -> np.ndarray:
        """Convert a result's rows (clips, columns) to the additive rows that `reduce` totals."""
        return rows

    @abstractmethod
    def reduce(self, totals: np.ndarray, threshold: Threshold = "paper") -> np.ndarray:
        """Reduce totals (..., columns) to the metric (...), which is NaN where there is no data."""

    def compute_interval(
        self, rows: np.ndarray, groups: Sequence[str], threshold: Threshold = "paper"
    ) -> Interval:
        """Return the 95% bootstrap interval, from a result's rows and the group of each."""
        statistic = partial(self.reduce, threshold=threshold)
        return compute_bootstrap_interval(self.select_clip_statistics(rows), groups, statistic)

    def compute_difference(
        self,
        rows: np.ndarray,
        reference_rows: np.ndarray,
        groups: Sequence[str],
        threshold: Threshold = "paper",
    ) -> tuple[float, Interval]:
        """Return the metric minus the reference's on the same clips, and the paired interval."""
        statistic = partial(self.reduce, threshold=threshold)
        return compute_paired_difference(
            self.select_clip_statistics(rows),
            self.select_clip_statistics(reference_rows),
            groups,
            statistic,
        )


@dataclass(frozen=True)
class MeanMetric(Metric):
    """The mean of a per-frame value, whose sum is in the column `name`.

    Attributes:
        compute: Returns the values (N,). None if the evaluator fills in the column.
        count_column: The column that counts the frames that have a value.
    """

    compute: Callable[[formulas.FrameBatch], Tensor] | None = None
    count_column: str = "frames"

    @property
    def column_index(self) -> int:
        return assign_column_index(self.name)

    @property
    def count_index(self) -> int:
        return assign_column_index(self.count_column)

    def select_clip_statistics(self, rows: np.ndarray) -> np.ndarray:
        """Drop later columns, and zero clips without a value, whose groups are not resampled."""
        column_count = max(self.column_index, self.count_index) + 1
        return rows[:, :column_count] * (rows[:, self.count_index, None] > 0)

    def reduce(self, totals: np.ndarray, threshold: Threshold = "paper") -> np.ndarray:
        if self.column_index >= totals.shape[-1]:  # scored before the metric was registered
            return np.full(totals.shape[:-1], np.nan)
        count = totals[..., self.count_index]
        return totals[..., self.column_index] / np.where(count > 0, count, np.nan)


@dataclass(frozen=True)
class CurveMetric(Metric):
    """A point on the precision-recall curve, at the threshold with the highest F1.

    Attributes:
        curve: "precision", "recall" or "f1".
        adds_full_sweep: Whether the thresholds of SWEEPS["full"] are candidates too.
    """

    unit: str = "%"
    scale: float = 100
    in_tables: bool = True
    curve: str = "f1"
    adds_full_sweep: bool = False

    def select_clip_statistics(self, rows: np.ndarray) -> np.ndarray:
        """Drop the later columns, which differ between results."""
        return rows[:, : CURVE_COLUMNS.stop]

    def reduce(self, totals: np.ndarray, threshold: Threshold = "paper") -> np.ndarray:
        precision, recall, f1 = compute_precision_recall(totals)
        curve = {"precision": precision, "recall": recall, "f1": f1}[self.curve]
        index = _select_threshold_index(f1, threshold, self.adds_full_sweep)
        values = np.take_along_axis(curve, index[..., None], -1)[..., 0]
        return np.where(totals[..., 0] > 0, values, np.nan)


def _select_threshold_index(
    f1: np.ndarray, threshold: Threshold, adds_full_sweep: bool = False
) -> np.ndarray:
    """Return the index (...) of the candidate threshold that maximizes `f1` (..., thresholds)."""
    if isinstance(threshold, str):
        candidates = SWEEPS[threshold]
    else:
        candidates = np.abs(THRESHOLDS - threshold).argmin(keepdims=True)
    if adds_full_sweep:
        candidates = np.union1d(SWEEPS["full"], candidates)
    return candidates[f1[..., candidates].argmax(-1)]


GAZE_METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in [
        CurveMetric("f1", "F1"),
        CurveMetric("recall", "Recall", curve="recall", in_crossval=False),
        CurveMetric("precision", "Precision", curve="precision", in_crossval=False),
        CurveMetric("f1_full", "f1_full", adds_full_sweep=True, in_crossval=False),
        MeanMetric(
            "aae",
            "AAE",
            "degrees",
            compute=formulas.compute_aae,
            higher_is_better=False,
            in_crossval=False,
        ),
        MeanMetric("auc", "AUC", "%", 100, compute=formulas.compute_paper_auc, in_crossval=False),
        MeanMetric("auc_rank", "Rank AUC", "%", 100, compute=formulas.compute_rank_auc),
        MeanMetric("nss", "NSS", compute=formulas.compute_nss),
        MeanMetric(
            "peak_distance",
            "Distance",
            "% of frame",
            100,
            compute=formulas.compute_peak_distance,
            higher_is_better=False,
        ),
        MeanMetric(
            "log2_likelihood", "Log likelihood", "bits", compute=formulas.compute_log2_likelihood
        ),
        MeanMetric(
            "error_degrees",
            "Angular error",
            "degrees",
            count_column="error_degrees_frames",  # the frames whose camera is known
            higher_is_better=False,
        ),
        MeanMetric("cc", "CC", compute=formulas.compute_cc, in_crossval=False),
        MeanMetric("sim", "SIM", compute=formulas.compute_sim, in_crossval=False),
        MeanMetric(
            "kl", "KL", compute=formulas.compute_kl, higher_is_better=False, in_crossval=False
        ),
        MeanMetric(
            "auc_shuffled",
            "Shuffled AUC",
            "%",
            100,
            compute=formulas.compute_shuffled_auc,
            count_column="auc_shuffled_frames",  # the frames that have negatives
        ),
    ]
}


def select_mean_metrics(metrics: Mapping[str, Metric]) -> list[MeanMetric]:
    """Return the metrics that have a value for each frame."""
    return [metric for metric in metrics.values() if isinstance(metric, MeanMetric)]


def list_columns(metrics: Mapping[str, Metric]) -> list[str]:
    """Return the names of the columns that `metrics` need, starting with V2_COLUMNS."""
    pairs = [(metric.count_column, metric.name) for metric in select_mean_metrics(metrics)]
    return list(dict.fromkeys([*V2_COLUMNS, *(name for pair in pairs for name in pair)]))


def count_columns(metrics: Mapping[str, Metric]) -> int:
    """Return the width of an array of sums that has the columns of `metrics`."""
    return max(map(assign_column_index, list_columns(metrics))) + 1


BUILTIN_COLUMN_COUNT = count_columns(GAZE_METRICS)  # these have the same indices in every process


def get_gaze_metrics() -> dict[str, Metric]:
    """Return GAZE_METRICS, followed by the metrics that plugins have registered."""
    return GAZE_METRICS | {
        name: MeanMetric(name, entry.label, higher_is_better=entry.higher_is_better, compute=entry)
        for name, entry in PLUGIN_METRICS.entries.items()
    }


def compute_precision_recall(totals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean precision, the mean recall and their F1, each (..., thresholds).

    Args:
        totals: Sums over frames, (..., columns).
    """
    means = totals[..., CURVE_COLUMNS] / np.maximum(totals[..., :1], 1)
    recall, precision = np.split(means, 2, -1)
    return precision, recall, 2 * recall * precision / (recall + precision + 1e-6)


def get_available_metrics(
    sums: np.ndarray, metrics: Iterable[Metric] | None = None
) -> list[Metric]:
    """Return the `metrics`, by default all current ones, for which `sums` has data."""
    totals = sums.sum(0)
    candidates = metrics or get_gaze_metrics().values()
    return [metric for metric in candidates if not np.isnan(metric.reduce(totals))]


def reduce_clip_sums(
    sums: np.ndarray, groups: Sequence[str] | None = None, threshold: Threshold = "paper"
) -> dict[str, Any]:
    """Return the metrics of a set of clips, under the keys of metrics.json.

    Args:
        sums: The rows from `compute_clip_sums`, (clips, columns).
        groups: The participant or recording of each clip, which F1's interval needs.
        threshold: The key of SWEEPS in which F1 is maximized, or a fixed threshold.
    """
    totals = sums.sum(0)
    frame_count = round(totals[COLUMN_INDICES["frames"]])
    if not frame_count:
        raise GlcError(f"Nothing to score: the {len(sums)} clip(s) have no fixation frame.")
    f1 = compute_precision_recall(totals)[2]
    interval = GAZE_METRICS["f1"].compute_interval(sums, groups, threshold) if groups else None
    available = get_available_metrics(sums)
    scores: dict[str, Any] = {
        **{metric.name: float(metric.reduce(totals, threshold)) for metric in available},
        "threshold": float(THRESHOLDS[_select_threshold_index(f1, threshold)]),
        "threshold_full": float(
            THRESHOLDS[_select_threshold_index(f1, threshold, adds_full_sweep=True)]
        ),
        "frames": frame_count,
        "clips": len(sums),
        "f1_interval": interval,
    }
    if interval is None:
        scores["f1_interval_note"] = TOO_FEW_GROUPS_MESSAGE
    for metric in available:
        if isinstance(metric, MeanMetric):
            scores[metric.count_column] = round(totals[metric.count_index])
    if totals[COLUMN_INDICES["auc_shuffled_frames"]] == 0:  # NaN if it was not stored
        scores["auc_shuffled"] = None
    return scores


def reduce_rows(sums: np.ndarray, threshold: float) -> dict[str, np.ndarray]:
    """Return the columns of clips.csv: each metric (rows,) at a fixed `threshold`.

    Args:
        sums: A row for each clip or participant, (rows, columns). One with no frames gives NaN.
    """
    columns = {"frames": sums[:, COLUMN_INDICES["frames"]].round().astype(int)}
    for metric in get_available_metrics(sums):
        if not (isinstance(metric, CurveMetric) and metric.adds_full_sweep):
            columns[metric.name] = metric.reduce(sums, threshold)
    return columns

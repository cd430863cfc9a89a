"""The metrics of a dataset mixture: each source's, and their unweighted mean."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from glc.metrics.gaze import Metric, Threshold

Scores = dict[str, Any]  # under the keys of metrics.json


def get_source_indices(sources: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of each source's clips. Without a mixture, the only source is ""."""
    indices: dict[str, list[int]] = {}
    for index, source in enumerate(sources):
        indices.setdefault(source, []).append(index)
    return indices


@dataclass(frozen=True, kw_only=True)
class SourceMeanMetric(Metric):
    """The unweighted mean of `metric` over the sources that have a value for it.

    Attributes:
        metric: The metric of one source.
        sources: The source of each clip.
    """

    metric: Metric
    sources: tuple[str, ...]

    def select_clip_statistics(self, rows: np.ndarray) -> np.ndarray:
        """Return a block of columns for each source. `rows` may concatenate several seeds."""
        statistics = self.metric.select_clip_statistics(rows)
        sources = np.resize(self.sources, len(rows))[:, None]
        return np.hstack([np.where(sources == name, statistics, 0) for name in np.unique(sources)])

    def reduce(self, totals: np.ndarray, threshold: Threshold = "paper") -> np.ndarray:
        blocks = np.split(totals, len(set(self.sources)), -1)
        with np.errstate(invalid="ignore"):  # a bootstrap sample may omit a source
            values = np.stack([self.metric.reduce(block, threshold) for block in blocks])
            return np.asarray(np.nansum(values, 0) / np.isfinite(values).sum(0))


def average_over_sources(metric: Metric, sources: Sequence[str]) -> Metric:
    """Return `metric` as the mean over the clips' `sources`, or unchanged without a mixture."""
    if not any(sources):
        return metric
    attributes = {field.name: getattr(metric, field.name) for field in fields(Metric)}
    return SourceMeanMetric(**attributes, metric=metric, sources=tuple(sources))


def set_source_means(scores: Scores, names: Iterable[str]) -> None:
    """Set each of `names` that has a value in `scores` to its mean over `scores["sources"]`."""
    for name in names:
        if scores.get(name) is not None:
            values = [source.get(name) for source in scores["sources"].values()]
            scores[name] = float(np.mean([value for value in values if value is not None]))


def reduce_by_source(
    reduce_sums: Callable[[np.ndarray, Sequence[str]], Scores],
    sums: np.ndarray,
    groups: Sequence[str],
    sources: Sequence[str],
    metrics: Mapping[str, Metric],
    threshold: Threshold = "paper",
) -> Scores:
    """Return `reduce_sums(sums, groups)`, or for a mixture each source's scores and their mean.

    A mixture's counts and thresholds are those of all clips. A source without data is omitted.

    Args:
        reduce_sums: Returns the scores of some clips, from their sums and groups.
        sums: A row for each clip.
        groups: The participant or recording of each clip.
        sources: The source of each clip.
        metrics: The metrics to average. The interval of each is that of its mean.
        threshold: The threshold that `reduce_sums` uses.
    """
    scores = reduce_sums(sums, groups)
    if not any(sources):
        return scores
    scores["sources"] = {
        source: reduce_sums(sums[indices], [groups[index] for index in indices])
        for source, indices in get_source_indices(sources).items()
        if np.nan_to_num(sums[indices]).any()
    }
    set_source_means(scores, [*metrics, "f1_held_out"])
    for name, metric in metrics.items():
        if scores.get(f"{name}_interval"):
            mean_metric = average_over_sources(metric, sources)
            scores[f"{name}_interval"] = mean_metric.compute_interval(sums, groups, threshold)
    return scores

"""The numbers of a table: a record for each experiment, which is also a row of the CSV output."""

from collections.abc import Sequence
from typing import Any

from glc.experiments.statistics import (
    Experiment,
    compare_experiments,
    compute_group_bootstrap_interval,
    compute_mean,
    compute_std,
    get_shared_metric,
)
from glc.metrics.bootstrap import Interval, excludes_zero
from glc.metrics.classification import ACTION_METRICS
from glc.metrics.gaze import GAZE_METRICS, Metric

Record = dict[str, Any]
DIFFERENCE_FIELDS = (
    "difference",
    "difference_low",
    "difference_high",
    "differs",
    "difference_covers_participants",
    "difference_covers_seeds",
)


def get_builtin_metrics(task: str) -> dict[str, Metric]:
    """Return the metrics of TASK by name."""
    return dict(ACTION_METRICS if task == "action" else GAZE_METRICS)


def list_paper_metrics(task: str) -> list[Metric]:
    """Return the columns of the paper's tables. The paper reports the first three."""
    return [metric for metric in get_builtin_metrics(task).values() if metric.in_tables]


def get_primary_metric_name(task: str, protocol: str) -> str:
    """Return the metric that ranks runs by default."""
    if task == "action":
        return "top1"
    # Under `dense`, each run's `f1` may be at a different threshold.
    return "f1_full" if protocol == "dense" else "f1"


def build_record(
    experiment: Experiment,
    reference: Experiment | None,
    metric_names: Sequence[str],
    notes: Sequence[str] = (),
) -> Record:
    """Return an experiment's statistics in the displayed units. A missing value is None.

    Args:
        experiment: The results of each seed.
        reference: The experiment to compare it with, if any.
        metric_names: The first one also gets `interval_low`, `interval_high`, and a copy of its
            DIFFERENCE_FIELDS without its name as a prefix.
        notes: The experiment's caveats.
    """
    record: Record = {}
    differences: Record = {}
    for name in metric_names:
        record |= dict.fromkeys([name, f"{name}_sd"])
        differences |= dict.fromkeys(f"{name}_{field}" for field in DIFFERENCE_FIELDS)
        metric = get_shared_metric(experiment, name)
        if metric is None:
            continue
        record[name] = _scale_value(metric, compute_mean(experiment, name))
        record[f"{name}_sd"] = _scale_value(metric, compute_std(experiment, name))
        if reference and get_shared_metric(reference, name):
            difference, interval = compare_experiments(experiment, reference, name)
            differences |= {
                f"{name}_difference": _scale_value(metric, difference),
                **_scale_interval(metric, f"{name}_difference", interval.bounds),
                f"{name}_differs": excludes_zero(interval.bounds),
                f"{name}_difference_covers_participants": interval.covers_groups,
                f"{name}_difference_covers_seeds": interval.covers_seeds,
            }
    primary_name = metric_names[0]
    if primary := get_shared_metric(experiment, primary_name):
        bounds = compute_group_bootstrap_interval(experiment, primary_name)
        record |= _scale_interval(primary, "interval", bounds)
    record |= {field: differences[f"{primary_name}_{field}"] for field in DIFFERENCE_FIELDS}
    return record | {
        **differences,
        "difference_from": str(reference[0].run_directory) if reference else None,
        "seeds": ", ".join(str(result.metrics["seed"]) for result in experiment),
        "parameters": experiment[0].metrics["parameters"],
        "notes": " ".join(notes),
        "runs": "; ".join(str(result.run_directory) for result in experiment),
    }


def _scale_value(metric: Metric, value: float | None) -> float | None:
    """Round to significant digits, since a plugin's metric may have any magnitude."""
    return None if value is None else float(f"{metric.scale * value:.6g}")


def _scale_interval(metric: Metric, key: str, interval: Interval) -> Record:
    low, high = interval or (None, None)
    return {f"{key}_low": _scale_value(metric, low), f"{key}_high": _scale_value(metric, high)}

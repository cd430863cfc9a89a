"""Grouping results into experiments, and statistics over an experiment's seeds."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from os.path import abspath
from pathlib import Path

import numpy as np

from glc.engine.results import Result
from glc.metrics.bootstrap import Interval
from glc.metrics.gaze import SWEEPS, Metric, Threshold
from glc.metrics.seeds import (
    DifferenceInterval,
    RunSums,
    compute_difference_interval,
    compute_weighted_interval,
)

Experiment = list[Result]  # results that differ only in their seed


def group_results(
    results: Iterable[Result], get_key: Callable[[Result], Hashable]
) -> list[list[Result]]:
    """Group results by key, in order of first appearance."""
    groups = defaultdict(list)
    for result in results:
        groups[get_key(result)].append(result)
    return list(groups.values())


def _strip_seed(run_directory: Path) -> Path:
    """Return the absolute path of runs/glc, for runs/glc_seed1 or runs/glc/seed1."""
    return Path(re.sub(r"[/_-]seed[_-]?\d+$", "", abspath(run_directory)) or "/")


def _get_experiment_key(result: Result) -> Hashable:
    if result.is_crossval and result.metrics["model"] == "center_prior":
        return result.signature.test_key, result.metrics["folds"]  # every crossval stores a copy
    # The training of external weights is unknown, so each is an experiment of its own.
    external_weights = None if result.tests_own_weights else result.signature.tested_weights
    return result.signature.experiment_key, result.metrics["parameters"], external_weights


def _get_run_key(result: Result) -> Hashable:
    """Identify a run by its seed and weights. A cross-validation is identified by its sums."""
    return result.metrics["seed"], result.signature.tested_weights or hash(result.sums.tobytes())


def group_by_experiment(results: Sequence[Result]) -> list[Experiment]:
    """Return the experiments in order of first appearance. A copy or a retest counts once."""
    experiments = []
    for group in group_results(results, _get_experiment_key):
        runs = list({_get_run_key(result): result for result in group}.values())
        if len({result.metrics["seed"] for result in runs}) == len(runs):
            experiments.append(runs)
        else:  # one seed gave different weights, as after a code change: group the runs by path
            experiments += group_results(runs, lambda result: _strip_seed(result.run_directory))
    return [sorted(runs, key=lambda result: result.metrics["seed"]) for runs in experiments]


def get_experiment_name(experiment: Experiment, root: Path) -> str:
    """Return the run directories relative to `root`, without the seeds that they pool."""
    paths = {Path(abspath(result.run_directory)) for result in experiment}
    if len(paths) > 1 or any(re.fullmatch(r"seed\d+", path.name) for path in paths):
        paths = set(map(_strip_seed, paths))
    root = Path(abspath(root))
    names = [str(path.relative_to(root)) if root in path.parents else path.name for path in paths]
    return ", ".join(sorted(names))


def get_shared_metric(experiment: Experiment, name: str) -> Metric | None:
    """Return the metric `name`, or None unless every seed has a value for it."""
    metrics = [result.get_metrics().get(name) for result in experiment]
    return metrics[0] if all(metrics) else None


def compute_mean(experiment: Experiment, name: str) -> float:
    """Return the mean of the metric `name` over seeds."""
    return float(np.mean([result.metrics[name] for result in experiment]))


def compute_std(experiment: Experiment, name: str) -> float | None:
    """Return the sample standard deviation over seeds, or None for one seed."""
    values = [result.metrics[name] for result in experiment]
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def _get_threshold(result: Result) -> Threshold:
    """Return the threshold, or the sweep, that gave the result's F1."""
    metrics = result.metrics
    if metrics.get("threshold_from") == "validation":
        return float(metrics["threshold"])
    return metrics["protocol"] if metrics["protocol"] in SWEEPS else "full"


def _list_run_sums(experiment: Experiment, name: str) -> list[RunSums]:
    runs = []
    for result in experiment:
        metric = result.get_metrics()[name]
        statistic = partial(metric.reduce, threshold=_get_threshold(result))
        runs.append(RunSums(metric.select_clip_statistics(result.sums), statistic))
    return runs


def _get_coarsest_groups(results: Sequence[Result]) -> list[str]:
    """Return the coarsest grouping of the clips, since format 1 stores only recordings."""
    return min((result.groups for result in results), key=lambda groups: len(set(groups)))


def compute_group_bootstrap_interval(experiment: Experiment, name: str) -> Interval:
    """Return the 95% interval of the mean over seeds, which covers only the participants."""
    weights = [1 / len(experiment)] * len(experiment)
    groups = _get_coarsest_groups(experiment)
    return compute_weighted_interval(_list_run_sums(experiment, name), weights, groups)


def compare_experiments(
    experiment: Experiment, reference: Experiment, name: str
) -> tuple[float, DifferenceInterval]:
    """Return the mean of the metric `name` minus the reference's, and the paired 95% interval."""
    interval = compute_difference_interval(
        _list_run_sums(experiment, name),
        _list_run_sums(reference, name),
        _get_coarsest_groups(experiment + reference),
    )
    return compute_mean(experiment, name) - compute_mean(reference, name), interval

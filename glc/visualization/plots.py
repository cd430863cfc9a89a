"""Matplotlib plots of evaluation results. Matplotlib is slow to import, so that is deferred."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from glc.fileio import atomic_write
from glc.metrics.gaze import SWEEPS, THRESHOLDS, compute_precision_recall

MAX_LABELED_PARTICIPANTS = 80  # with more, the axis shows indices instead of names


def plot_precision_recall(path: Path, totals: np.ndarray, metrics: Mapping[str, Any]) -> None:
    """Save the precision-recall curve, with the points of `f1` and `f1_full` marked.

    Args:
        path: The image file to write.
        totals: The metric sums, added over all clips.
        metrics: The metrics computed from those sums.
    """
    from matplotlib.figure import Figure

    precision, recall, f1 = (100 * curve[:-1] for curve in compute_precision_recall(totals))
    figure = Figure(figsize=(5, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(recall, precision, color="0.55", label="thresholds up to 1")
    if (sweep := SWEEPS.get(metrics["protocol"])) is not None:
        label = f"protocol thresholds, {THRESHOLDS[sweep[0]]:g} to {THRESHOLDS[sweep[-1]]:g}"
        axes.plot(recall[sweep], precision[sweep], ".-", label=label)
    label = f"f1 {100 * metrics['f1']:.1f}"
    axes.plot(100 * metrics["recall"], 100 * metrics["precision"], "o", color="C3", label=label)
    best = np.abs(THRESHOLDS[:-1] - metrics["threshold_full"]).argmin()
    axes.plot(recall[best], precision[best], "x", color="k", label=f"f1_full {f1[best]:.1f}")
    pooling_note = ", sources pooled" if "sources" in metrics else ""
    axes.set(
        title=f"Protocol {metrics['protocol']}, {metrics['frames']} frames{pooling_note}",
        xlabel="Recall (%)",
        ylabel="Precision (%)",
        xlim=(0, 102),
        ylim=(0, 102),
    )
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130)


def plot_by_participant(
    path: Path, names: Sequence[str], panels: Mapping[str, Mapping[str, np.ndarray]], title: str
) -> None:
    """Save a dot plot that compares two models, with one row for each participant.

    Args:
        path: The image file to write.
        names: The names of the P participants.
        panels: For each metric, the values (P,) of each of the two models, by model name.
        title: The figure's title.
    """
    from matplotlib.figure import Figure

    rows = np.arange(len(names))
    show_names = len(names) <= MAX_LABELED_PARTICIPANTS
    height = 1.7 + 0.25 * min(len(names), MAX_LABELED_PARTICIPANTS)
    figure = Figure(figsize=(1.5 + 3 * len(panels), height), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (metric_name, models) in zip(all_axes, panels.items(), strict=True):
        axes.hlines(rows, *models.values(), color="0.75", zorder=1)
        for (model_name, values), style in zip(models.items(), ("C0o", "kx"), strict=True):
            axes.plot(values, rows, style, label=model_name, markersize=6 if show_names else 2)
        axes.set_xlabel(metric_name)
        axes.grid(axis="x", alpha=0.3)
    all_axes[0].set_ylim(len(names) - 0.5, -0.5)
    if show_names:
        labels = [name.encode(errors="replace").decode() for name in names]  # may not be UTF-8
        all_axes[0].set_yticks(rows, labels, parse_math=False)
    figure.suptitle(title)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130)

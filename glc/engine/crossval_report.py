"""The summary and the files of a cross-validation."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from glc.datasets.clips import Clip
from glc.engine.checkpointer import Checkpointer
from glc.engine.evaluators import Metrics
from glc.engine.frame_table import FRAMES_NAME, write_frame_table
from glc.engine.results import Result
from glc.engine.summary import format_coverage, format_score_table
from glc.engine.tester import format_warnings
from glc.fileio import write_csv
from glc.metrics.bootstrap import TOO_FEW_GROUPS_MESSAGE, Interval, sum_by_group
from glc.metrics.gaze import GAZE_METRICS, Metric, get_gaze_metrics, reduce_rows
from glc.ownership import stage_files
from glc.visualization.plots import plot_by_participant

if TYPE_CHECKING:
    import pandas as pd

PLOTTED_METRICS = ("nss", "log2_likelihood", "error_degrees")


def get_error_metric(metrics: Metrics) -> Metric:
    """Return the angular error, or the distance if no camera is known."""
    return GAZE_METRICS["error_degrees" if "error_degrees" in metrics else "peak_distance"]


def _format_interval(interval: Interval, scale: float, sign: str = "") -> str:
    return " to ".join(f"{scale * bound:{sign}.2f}" for bound in interval or [])


def format_error(metrics: Metrics) -> list[str]:
    """Return a line with both models' errors, and one that says whether the model's is lower."""
    metric = get_error_metric(metrics)
    is_angular = metric.name == "error_degrees"

    def format_estimate(value: float, interval: Interval, unit: str = "", sign: str = "") -> str:
        bounds = _format_interval(interval, metric.scale, sign)
        return f"{metric.scale * value:{sign}.2f}{unit}" + (bounds and f" (95% interval {bounds})")

    prior = metrics["center_prior"]
    interval_key = f"{metric.name}_interval"
    unit = " degrees" if is_angular else "% of the frame"
    subject = "Angular error" if is_angular else "No camera is known, so no angular error. Distance"
    error = format_estimate(metrics[metric.name], metrics[interval_key], unit)
    prior_error = format_estimate(prior[metric.name], prior[interval_key])

    value = metrics["differences"][metric.name]["value"]
    interval = metrics["differences"][metric.name]["interval"]
    difference = f"the difference is {format_estimate(value, interval, sign='+z')}"
    if round(metric.scale * value, 2) >= 0:
        verdict = f"does not beat Center Prior: {difference}"
    elif interval is None:
        verdict = f"is not shown to beat Center Prior: {difference}, with no interval"
    elif interval[1] >= 0:
        verdict = f"does not beat Center Prior beyond chance: {difference}"
    else:
        verdict = f"beats Center Prior: {difference}"
    return [
        f"{subject}: {error}, against Center Prior's {prior_error}.",
        f"In this error, {metrics['model']} {verdict}.",
    ]


def _format_radius(metrics: Metrics) -> list[str]:
    if metrics["coverage_90"] is None:
        return [
            "There is no coverage_90: it needs two folds with a frames.csv. With --refit, folds "
            "that release 0.2.0 stored are tested again."
        ]
    return [
        *format_coverage(metrics),
        "Center Prior's contains it on {coverage_90:.1%}, and its median is "
        "{median_radius_90_px:.0f} px.".format_map(metrics["center_prior"]),
    ]


def format_crossval_summary(metrics: Metrics) -> str:
    """Return the summary that `glc crossval` prints."""
    prior = metrics["center_prior"]
    nss_difference = metrics["differences"]["nss"]
    width = max(len(metrics["model"]), 8)
    header = f"{'':24}{metrics['model']:>{width}}  Center Prior  Difference"
    lines = [
        *format_error(metrics),
        *_format_radius(metrics),
        "",
        "{folds} folds by {folds_by}, protocol dense: {frames} fixation frames of {participants} "
        "participants".format_map(metrics),
        f"{header}  95% interval" if nss_difference["interval"] else header,
    ]
    for name, difference in metrics["differences"].items():
        metric = get_gaze_metrics()[name]
        scale = metric.scale
        interval = _format_interval(difference["interval"], scale, "+")
        lines.append(
            f"{metric.label_with_unit:24}{scale * metrics[name]:{width}.2f}  "
            f"{scale * prior[name]:12.2f}  {scale * difference['value']:+10.2f}  "
            f"{interval}".rstrip()
        )
    if "sources" in metrics:
        lines += format_score_table(metrics, get_gaze_metrics().values())
    nss_gain = f"{nss_difference['value']:+z.2f}"
    if metrics["nss_gain"] is not None:
        nss_gain = f"{metrics['nss_gain']:+z.1%}"
    lines.append(
        f"Gain of {metrics['model']} over Center Prior: {metrics['information_gain']:+z.2f} bits "
        f"per frame, and {nss_gain} in NSS."
    )
    if prior["log2_likelihood"] < metrics["flat_log2_likelihood"]:
        lines.append(
            "Center Prior is worse than a uniform heatmap, so the gain in bits is inflated."
        )
    if not nss_difference["interval"]:
        lines.append(f"There are no intervals: {TOO_FEW_GROUPS_MESSAGE}.")
    if 0 < metrics.get("error_degrees_frames", 0) < metrics["frames"]:
        lines.append(
            f"The angular error is over the {metrics['error_degrees_frames']} frames whose camera "
            "is known."
        )
    if metrics["folds_by"] == "recording":
        lines.append(
            "There are fewer participants than folds, so each model was trained on other "
            "recordings of its test participants. Scores for a new participant may be lower."
        )
    return "\n".join([*lines, *format_warnings(metrics)])


def _write_participant_report(directory: Path, result: Result, prior_result: Result) -> None:
    """Write participants.csv and participants.png. F1 is at each model's pooled threshold."""
    names = sorted(set(result.groups))
    model = reduce_rows(sum_by_group(result.sums, result.groups), result.metrics["threshold"])
    prior = reduce_rows(
        sum_by_group(prior_result.sums, result.groups), prior_result.metrics["threshold"]
    )
    columns = {
        "participant": names,
        **model,
        "information_gain": model["log2_likelihood"] - prior["log2_likelihood"],
        **{f"center_prior_{name}": prior[name] for name in prior if name != "frames"},
    }
    write_csv(directory / "participants.csv", columns)
    panels = {
        GAZE_METRICS[name].label_with_unit: {
            result.metrics["model"]: model[name],
            "Center Prior": prior[name],
        }
        for name in PLOTTED_METRICS
        if name in model
    }
    title = "{folds} folds by {folds_by}, protocol dense".format_map(result.metrics)
    plot_by_participant(directory / "participants.png", names, panels, title)


def write_crossval_report(
    result: Result,
    prior_result: Result,
    clips: Sequence[Clip],
    frames: "pd.DataFrame | None",
    prior_frames: "pd.DataFrame",
) -> None:
    """Write both results with their frame tables, and copy the model's to OUTPUT_DIR."""
    with stage_files(prior_result.directory) as staging_directory:
        write_frame_table(staging_directory / FRAMES_NAME, prior_frames)
    prior_result.write(clips)
    with stage_files(result.directory) as staging_directory:
        if frames is not None:
            write_frame_table(staging_directory / FRAMES_NAME, frames)
        _write_participant_report(staging_directory, result, prior_result)
    result.write(clips)
    Checkpointer(result.run_directory).publish_result(result.directory)

"""`register_metric`, and the checks on a plugin metric's name and output."""

import math
import re
from collections.abc import Callable
from functools import update_wrapper

import numpy as np
import torch
from torch import Tensor

from glc.errors import GlcError
from glc.metrics.formulas import FrameBatch
from glc.metrics.heatmaps import make_gaze_labels
from glc.registry import Registry

MetricFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
MIN_LOG_PROBABILITY = math.log(1e-30)  # replaces -Inf, whose product with a label of 0 is NaN
NAME_PATTERN = re.compile(r"[a-z][a-z0-9_.@-]*")
# The built-in metrics, and the other keys and columns of results, logs and tables.
RESERVED_NAME_PATTERN = re.compile(
    r"""
    f1 | f1_full | f1_held_out | (recall|precision)(@[\d.]+)? | threshold(_full|_held_out|_from)?
    | aae | auc | auc_rank | nss | nss_gain | peak_distance | (flat_)?log2_likelihood | cc | sim
    | kl | (auc_shuffled|error_degrees)(_frames)? | information_gain | top1 | top5
    | mean_class_accuracy | .*_(interval|note|checksum) | center_prior(_.*)? | differences
    | clips? | recording | participants? | frames? | time_s | (gaze|predicted)_[xy] | sources?
    | protocol | task | model | parameters | seeds? | weights | versions? | commit | folder
    | dataset | synthetic | (train_)?split | (skipped|training)_clips | remarks | departures
    | published_overlap | shared_participants | plugin_metrics | folds(_by)? | classes | views
    | type | step | epoch | coverage_90(_frames)? | (error|mass_radius|(median_)?radius_90)_px
    """,
    re.VERBOSE,
)


class PluginFunction:
    """Calls a plugin's metric function on a `FrameBatch`, and checks its output."""

    def __init__(
        self, name: str, function: MetricFunction, higher_is_better: bool, label: str
    ) -> None:
        update_wrapper(self, function)  # the registry and the plugin hash need its module
        self.name = name
        self.function = function
        self.higher_is_better = higher_is_better
        self.label = label

    def __call__(self, frames: FrameBatch) -> Tensor:
        """Return the values (N,). The function gets new tensors, which it may edit in place."""
        frame_count, *grid = frames.log_probabilities.shape
        output = self.function(
            frames.log_probabilities.clamp_min(MIN_LOG_PROBABILITY),
            make_gaze_labels(frames.gaze, grid),
            frames.gaze.clone(),
        )
        is_array = isinstance(output, Tensor | np.ndarray)
        if not is_array or output.shape != (frame_count,):
            actual = f"shape {tuple(output.shape)}" if is_array else type(output).__name__
            raise GlcError(
                f"The metric '{self.name}' returned {actual} for {frame_count} frames, but must "
                f"return a tensor of shape ({frame_count},), with one value for each frame."
            )
        values = torch.as_tensor(output, dtype=torch.float64, device=frames.gaze.device)
        if not values.isfinite().all():
            raise GlcError(
                f"The metric '{self.name}' returned NaN or Inf, but must be finite for each frame."
            )
        return values


PLUGIN_METRICS: Registry[PluginFunction] = Registry("TRAIN.SELECT_METRIC", {})


def register_metric[Function: MetricFunction](
    name: str, higher_is_better: bool = True, label: str | None = None
) -> Callable[[Function], Function]:
    """Return a decorator that registers a gaze metric, which every validation and test computes.

    The function takes `(log_probabilities, labels, gaze)` of shapes (N, h, w), (N, h, w) and
    (N, 2), and returns a finite value for each frame, (N,). The metric is their mean.

    Args:
        name: Its key in metrics.json and its column in CSV files, converted to lower case.
        higher_is_better: Its direction, for TRAIN.SELECT_METRIC and tables.
        label: Its heading in tables and figures. The default is `name`.
    """
    if not (isinstance(name, str) and NAME_PATTERN.fullmatch(name.lower())):
        raise GlcError(
            f"Cannot register the metric {name!r}: `name` must be a letter followed by letters, "
            'digits or "_.@-", as in @glc.register_metric("hit_rate").'
        )
    name = name.lower()
    if RESERVED_NAME_PATTERN.fullmatch(name):
        raise GlcError(
            f"Cannot register the metric '{name}': a built-in metric, key or column of results "
            "has that name. Choose another name."
        )
    if not isinstance(higher_is_better, bool):
        raise GlcError(f"`higher_is_better` must be True or False, but got {higher_is_better!r}.")

    def add_metric(function: Function) -> Function:
        PLUGIN_METRICS.register(name)(
            PluginFunction(name, function, higher_is_better, label or name)
        )
        return function

    return add_metric

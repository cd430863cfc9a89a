"""The failure figure: the worst frames of one method, with every method's prediction for them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pandas as pd
import torch
from torch.utils.data import default_collate

from glc.config import override_config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip
from glc.datasets.dataset import ClipDataset
from glc.datasets.published import parse_published_span
from glc.datasets.transforms import get_evaluation_view
from glc.engine.checkpointer import Checkpointer
from glc.engine.dense_prediction import predict_clips
from glc.engine.results import Result
from glc.engine.tester import load_test_model
from glc.errors import GlcError
from glc.experiments.figures import prefer_videos
from glc.experiments.layout import count_decimals
from glc.experiments.methods import Method
from glc.inference.loading import select_device
from glc.metrics.gaze import Metric
from glc.models.interface import GazeModel, get_model_device
from glc.visualization.draw import overlay_region_heatmap, resize_to_height
from glc.visualization.panels import Panel, PanelGrid

log = logging.getLogger(__name__)
MIN_SEPARATION_SECONDS = 1.0  # between two frames of one video, if there are enough frames


def build_worst_frame_grid(
    methods: Sequence[Method], metric_name: str, frame_count: int, height: int
) -> PanelGrid:
    """Return a column for each of the first method's worst frames, and a row for each method.

    Args:
        methods: The rows. One with several seeds is represented by its first seed.
        metric_name: A column of frames.csv.
        frame_count: The maximum number of columns.
        height: The height of a frame, in pixels.
    """
    results = _select_results(methods)
    tables = [result.read_frames() for result in results]
    metrics = [
        _get_frame_metric(result, table, metric_name)
        for result, table in zip(results, tables, strict=True)
    ]
    metric = metrics[0]
    index = DatasetIndex()
    dataset = _open_test_dataset(results[0], index)
    clips = {clip.name: clip for clip in dataset.clips}
    videos = tables[0]["clip"].map(lambda name: str(clips[name].video))
    worst = select_worst_frames(tables[0].assign(video=videos), metric, frame_count)
    frames = [
        (clips[name], frame - clips[name].start)
        for name, frame in zip(worst["clip"], worst["frame"], strict=True)
    ]
    images = [
        resize_to_height(dataset.source.read(clip, [frame])[0], clip.size, height)
        for clip, frame in frames
    ]
    decimals = count_decimals(metric, (metric.scale * worst[metric.name]).tolist())

    rows = {}
    for method, result, table in zip(methods, results, tables, strict=True):
        log.info("Drawing %s from %s", method.name, result.directory)
        model = _load_tested_model(result)
        model_dataset = _open_test_dataset(replace(result, test_cfg=model.cfg), index)
        scores = table.drop_duplicates(["clip", "frame"]).set_index(["clip", "frame"])
        panels = []
        for (clip, frame), image, gaze in zip(
            frames, images, worst[["gaze_x", "gaze_y"]].to_numpy(), strict=True
        ):
            if (clip.name, clip.start + frame) not in scores.index:  # its windows are different
                panels.append(Panel(image // 3, "not scored", gaze))
                continue
            row = scores.loc[clip.name, clip.start + frame]
            heatmap = _predict_frame(model, model_dataset, clip, frame)
            region = get_evaluation_view(model.cfg, clip.size).region
            panels.append(
                Panel(
                    image=overlay_region_heatmap(image, heatmap, region),
                    text=f"{metric.scale * row[metric.name]:z.{decimals}f}",
                    gaze=gaze,
                    predicted=row[["predicted_x", "predicted_y"]].to_numpy(float),
                )
            )
        rows[method.name] = panels
    titles = [_format_title(clip, frame) for clip, frame in frames]
    origin = " of the center of mass" if metric.name == "aae" else ""  # and not of the drawn peak
    return PanelGrid(rows, titles, f"Numbers: {metric.label_with_unit}{origin}")


def _format_title(clip: Clip, frame: int) -> tuple[str, str]:
    """Return the recording and the frame's index in it or, if that is unknown, in the clip."""
    if not clip.name.endswith(clip.video.stem):  # the video is the whole recording
        name = clip.recording
        frame += clip.start
    elif span := parse_published_span(clip.name):
        name = clip.recording
        frame += span.start
    else:
        name = clip.name
    if clip.source:  # the second line has more room
        return name.removeprefix(f"{clip.source}/"), f"{clip.source}, frame {frame}"
    return name, f"frame {frame}"


def select_worst_frames(frames: pd.DataFrame, metric: Metric, count: int) -> pd.DataFrame:
    """Return up to `count` rows, worst first, that are MIN_SEPARATION_SECONDS apart in a video.

    The separation is halved until there are enough rows.

    Args:
        frames: The columns `video`, `time_s` and that of `metric`.
        metric: The metric to rank by.
        count: The maximum number of rows.
    """
    ranked = frames.dropna(subset=metric.name).drop_duplicates(["video", "time_s"])
    ranked = ranked.sort_values(metric.name, ascending=metric.higher_is_better, kind="stable")
    videos, _ = pd.factorize(ranked["video"])
    times = ranked["time_s"].to_numpy()
    separation = MIN_SEPARATION_SECONDS
    while True:
        selected: list[int] = []
        is_available = np.ones(len(ranked), bool)
        while is_available.any() and len(selected) < count:
            index = int(is_available.argmax())
            selected.append(index)
            is_available &= (videos != videos[index]) | (abs(times - times[index]) >= separation)
        if len(selected) == min(count, len(ranked)):
            return ranked.iloc[selected]
        separation /= 2


def _select_results(methods: Sequence[Method]) -> list[Result]:
    """Return each method's result on the first method's latest test set that all of them have."""
    for test_key in reversed(methods[0].experiments):
        if all(test_key in method.experiments for method in methods):
            results = [method.experiments[test_key][0] for method in methods]
            break
    else:
        raise GlcError(
            f"--worst: {', '.join(method.name for method in methods)} have no results on the same "
            "clips and labels under the same protocol."
        )
    for result in results:
        if result.is_crossval:
            raise GlcError(
                f"--worst: {result.run_directory} pools the models of a cross-validation. Pass "
                "the directory of one fold."
            )
    return results


def _get_frame_metric(result: Result, frames: pd.DataFrame, name: str) -> Metric:
    metrics = {key: metric for key, metric in result.get_metrics().items() if key in frames}
    if name not in metrics:
        raise GlcError(
            f"--metric: {result.directory} has no '{name}' for each frame. It has "
            f"{', '.join(metrics)}. To add a plugin's metric, test the run again with --plugin."
        )
    return metrics[name]


def _open_test_dataset(result: Result, index: DatasetIndex) -> ClipDataset:
    dataset = index.build_dataset(prefer_videos(result.test_cfg), "test")
    if dataset.split.labels_checksum != result.metrics["labels_checksum"]:
        raise GlcError(
            f"The test clips or labels have changed since {result.directory} was written. Run "
            "`glc test` again."
        )
    return dataset


def _load_tested_model(result: Result) -> GazeModel:
    """Return the model of `result`, with the input settings of that test."""
    path = result.metrics["weights"] or ""
    if path and result.tests_own_weights:
        path = Checkpointer(result.run_directory).model_path
    departures = {key: values["tested"] for key, values in result.metrics["departures"].items()}
    overrides = {"OUTPUT_DIR": result.run_directory, "TEST.CHECKPOINT_FILE_PATH": path} | departures
    cfg = override_config(result.test_cfg, list(chain(*overrides.items())))
    model, weights = load_test_model(cfg)
    if weights.checksum != result.metrics["weights_checksum"]:
        raise GlcError(
            f"{weights.path} has changed since {result.directory} was written. Run `glc test` "
            "again."
        )
    assert isinstance(model, GazeModel)
    return model.to(select_device(None))


@torch.no_grad()
def _predict_frame(model: GazeModel, dataset: ClipDataset, clip: Clip, frame: int) -> np.ndarray:
    """Return the probabilities (h, w) that TEST.PROTOCOL scored for a frame of `clip`."""
    clip_index = [other.name for other in dataset.clips].index(clip.name)
    if model.cfg.TEST.PROTOCOL == "dense":
        (heatmap,) = (
            next(islice(heatmaps, frame, None))
            for _, _, heatmaps in predict_clips(model, dataset, [[clip_index]])
        )
        return heatmap
    window = dataset.get_test_windows(clip_index)[0]
    batch = default_collate([dataset.sample(clip_index, window)]).to(get_model_device(model))
    log_probabilities = model.predict_batch(batch, [window])[0, window.labels.tolist().index(frame)]
    return np.asarray(log_probabilities.float().exp().cpu().numpy())

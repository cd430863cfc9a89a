"""One evaluator for each task and protocol, shared by validation, testing and cross-validation."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from glc import metrics
from glc.config import Config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip
from glc.datasets.dataset import ClipDataset
from glc.datasets.loader import load_evaluation_batches, shard_clips
from glc.datasets.sampling import Window
from glc.datasets.splits import get_clip_groups
from glc.datasets.transforms import View
from glc.distributed import DistributedContext
from glc.engine.dense_prediction import predict_clips
from glc.engine.frame_table import (
    FRAMES_NAME,
    Evaluation,
    FrameCollector,
    PointEstimates,
    build_frame_table,
    write_frame_table,
)
from glc.engine.preview import draw_clip_predictions
from glc.engine.summary import (
    format_coverage,
    format_score_table,
    reduce_gaze_sums,
    set_information_gain,
)
from glc.errors import GlcError, format_suggestion
from glc.fileio import write_csv
from glc.metrics.calibration import compute_mass_radii
from glc.metrics.classification import ACTION_METRICS, compute_accuracies, compute_ranks
from glc.metrics.gaze import (
    COLUMN_INDICES,
    Metric,
    get_gaze_metrics,
    reduce_rows,
)
from glc.metrics.heatmaps import get_label_grid, locate_peaks
from glc.metrics.negatives import ShuffledNegatives
from glc.metrics.scoring import select_frames
from glc.metrics.sources import get_source_indices, reduce_by_source
from glc.models.interface import GazeModel, VideoModel, check_normalized, check_output_shape
from glc.models.prior import GaussianPrior
from glc.progress import create_progress_bar
from glc.provenance import Provenance
from glc.structures import Batch, GazeType
from glc.visualization.draw import save_image
from glc.visualization.plots import plot_precision_recall

Metrics = dict[str, Any]  # under the keys of metrics.json
DEFAULT_SELECT_METRIC = Config().TRAIN.SELECT_METRIC
REPORT_CLIP_COUNT = 6  # in predictions.png
PREVIEW_CLIP_COUNT = 2  # in TensorBoard, and in the predictions.png of a fold
DENSE_CHUNK_FRAMES = 32  # scored at a time
# Mixed into dense likelihoods, which would be zero for a fixation outside the crop.
UNIFORM_FRACTION = 0.01


@dataclass
class Evaluator(ABC):
    """Scores a model in two steps: `run_model` gives sums, and `reduce_sums` the metrics."""

    cfg: Config
    index: DatasetIndex

    @abstractmethod
    def run_model(
        self, model: VideoModel, dataset: ClipDataset, context: DistributedContext
    ) -> Evaluation:
        """Run `model` on this rank's shard, and return all ranks' sums and frames."""

    def compute_sums(
        self, model: VideoModel, dataset: ClipDataset, context: DistributedContext
    ) -> np.ndarray:
        """Return only the sums (clips, columns) of `run_model`."""
        return self.run_model(model, dataset, context).sums

    @abstractmethod
    def get_selection_metric(self, dataset: ClipDataset) -> Metric:
        """Return TRAIN.SELECT_METRIC, or raise if the validation `dataset` cannot give it."""

    def _find_selection_metric(self, candidates: dict[str, Metric], dataset: ClipDataset) -> Metric:
        name = self.cfg.TRAIN.SELECT_METRIC
        if name not in candidates:
            raise GlcError(
                f"TRAIN.SELECT_METRIC: '{name}' is not a metric of TASK {self.cfg.TASK}."
                f"{format_suggestion(name, list(candidates))} If a plugin registers it, add "
                "--plugin FILE to the command."
            )
        if name != DEFAULT_SELECT_METRIC and not dataset.clips:
            raise GlcError(
                f"TRAIN.SELECT_METRIC is {name}, but there is no validation split to select an "
                "epoch with. Set DATA.VAL_FRACTION."
            )
        return candidates[name]

    @abstractmethod
    def reduce_sums(
        self, sums: np.ndarray, dataset: ClipDataset, provenance: Provenance
    ) -> Metrics:
        """Return the metrics. The weights' `provenance` supplies the validation threshold."""

    @abstractmethod
    def format_metrics(self, scores: Metrics) -> str:
        """Return the summary that `glc test` prints."""

    @abstractmethod
    def write_report(
        self,
        directory: Path,
        model: VideoModel,
        dataset: ClipDataset,
        evaluation: Evaluation,
        scores: Metrics,
        context: DistributedContext,
    ) -> None:
        """Write a result's CSV files and figures to `directory`."""

    def draw_preview(
        self, model: VideoModel, dataset: ClipDataset, context: DistributedContext
    ) -> np.ndarray | None:
        """Return an image (H, W, 3) of a few predictions, or None if the task has none."""
        return None


class GazeEvaluator(Evaluator):
    """The `paper` and `forecast` protocols: the fixation frames of one window of each clip."""

    @property
    def grid(self) -> tuple[int, int]:
        """The height and width at which heatmaps are scored."""
        return get_label_grid([self.cfg.DATA.TEST_CROP_SIZE] * 2)

    def get_selection_metric(self, dataset: ClipDataset) -> Metric:
        metric = self._find_selection_metric(get_gaze_metrics(), dataset)
        if metric.name == "error_degrees":
            requirement = "a fixation in a clip whose camera is known"
            is_available = any(clip.camera for clip in _list_scored_clips(dataset))
        elif metric.name == "auc_shuffled":
            requirement = "fixations in two recordings of one dataset"
            recordings = {(clip.source, clip.recording) for clip in _list_scored_clips(dataset)}
            is_available = len(recordings) > len({source for source, _ in recordings})
        else:
            return metric
        if not is_available:
            raise GlcError(
                f"TRAIN.SELECT_METRIC is {metric.name}, which the validation split cannot give: "
                f"it needs {requirement}."
            )
        return metric

    def _build_negatives(
        self, clips: Sequence[Clip], gaze: Sequence[np.ndarray]
    ) -> ShuffledNegatives:
        recordings = [clip.recording for clip in clips]
        return ShuffledNegatives(gaze, recordings, [clip.source for clip in clips], self.grid)

    @torch.no_grad()
    def run_model(
        self, model: VideoModel, dataset: ClipDataset, context: DistributedContext
    ) -> Evaluation:
        assert isinstance(model, GazeModel)
        collector = FrameCollector(dataset.clips)
        clip_windows = _list_test_windows(dataset)
        gaze = [window.view.frame_to_view(window.gaze.fixations) for window in clip_windows]
        negatives = self._build_negatives(dataset.clips, gaze)
        for batch in _load_batches(dataset, context):
            clip_indices = batch.clip.tolist()
            windows = [clip_windows[index] for index in clip_indices]
            output = model.predict_batch(batch, windows)
            is_scored = batch.gaze_type == GazeType.FIXATION
            check_output_shape(output, is_scored.shape)
            log_probabilities = select_frames(output, is_scored)
            check_normalized(log_probabilities)

            window_indices = is_scored.cpu().nonzero()[:, 0]
            counts = torch.stack([negatives.count_negatives(index) for index in clip_indices])
            resized = metrics.resize_log_probabilities(log_probabilities, self.grid)
            frame_counts = counts.index_select(0, window_indices).to(output.device)
            rows = metrics.compute_frame_scores(resized, batch.gaze[is_scored], frame_counts)
            heatmaps = log_probabilities.float().exp().cpu().numpy()
            _add_windows(collector, clip_indices, windows, is_scored, heatmaps, rows)
        return collector.gather_ranks(context)

    def reduce_sums(
        self, sums: np.ndarray, dataset: ClipDataset, provenance: Provenance
    ) -> Metrics:
        protocol = "forecast" if self.cfg.DATA.FORECAST else "paper"
        held_out = provenance.validation["threshold_full"] if provenance.validation else None
        return {"protocol": protocol, **reduce_gaze_sums(sums, dataset.clips, protocol, held_out)}

    def format_metrics(self, scores: Metrics) -> str:
        lines = [
            "Protocol {protocol}: {frames} fixation frames of {clips} clips".format_map(scores),
            *format_score_table(scores, get_gaze_metrics().values()),
        ]
        if scores["f1_interval"]:
            lines.append(f"95% interval of F1: {_format_percent_interval(scores['f1_interval'])}")
        else:
            lines.append(f"F1 has no interval: {scores['f1_interval_note']}.")
        if "error_degrees" in scores:
            lines.append(
                f"Mean angular error: {scores['error_degrees']:.1f} degrees, over the "
                f"{scores['error_degrees_frames']} frames whose camera is known."
            )
        return "\n".join([*lines, *format_coverage(scores)])

    def draw_preview(
        self,
        model: VideoModel,
        dataset: ClipDataset,
        context: DistributedContext,
        clip_count: int = PREVIEW_CLIP_COUNT,
    ) -> np.ndarray:
        """Draw a row for each of `clip_count` clips, as in the paper's Figure 3."""
        assert isinstance(model, GazeModel)
        return draw_clip_predictions(model, dataset, context.device, clip_count)

    def write_report(
        self,
        directory: Path,
        model: VideoModel,
        dataset: ClipDataset,
        evaluation: Evaluation,
        scores: Metrics,
        context: DistributedContext,
    ) -> None:
        sums = evaluation.sums
        _write_clips_csv(directory, dataset.clips, reduce_rows(sums, scores["threshold"]))
        write_frame_table(directory / FRAMES_NAME, build_frame_table(dataset.clips, evaluation))
        pooled_scores = scores | metrics.reduce_clip_sums(sums, None, scores["threshold"])
        plot_precision_recall(directory / "precision_recall.png", sums.sum(0), pooled_scores)
        clip_count = PREVIEW_CLIP_COUNT if self.cfg.DATA.FOLDS else REPORT_CLIP_COUNT
        image = self.draw_preview(model, dataset, context, clip_count)
        save_image(directory / "predictions.png", image)


@dataclass
class DenseEvaluator(GazeEvaluator):
    """The `dense` protocol: the output of `glc predict` on every fixation frame, uncropped."""

    def __post_init__(self) -> None:
        if self.cfg.DATA.FORECAST:
            raise GlcError(
                f"DATA.FORECAST is {self.cfg.DATA.FORECAST}, but the dense protocol does not "
                "support forecasts. Run `glc test` with TEST.PROTOCOL paper."
            )

    def run_model(
        self, model: VideoModel, dataset: ClipDataset, context: DistributedContext
    ) -> Evaluation:
        assert isinstance(model, GazeModel)
        clip_groups = shard_clips(dataset, context)
        collector = FrameCollector(dataset.clips)
        gaze = [clip.gaze.fixations for clip in dataset.clips]
        negatives = self._build_negatives(dataset.clips, gaze)
        with _create_clip_progress_bar(sum(map(len, clip_groups)), context) as progress_bar:
            for index, view, heatmaps in predict_clips(model, dataset, clip_groups):
                for chunk in self._split_fixations(dataset.clips[index], view, heatmaps):
                    _score_dense_frames(collector, negatives, index, *chunk)
                progress_bar.update()
        return collector.gather_ranks(context)

    def run_prior(self, clips: Sequence[Clip]) -> Evaluation:
        """Score Center Prior, which is fitted to each source's uncropped training gaze."""
        training_clips = self.index.open_split(self.cfg, "train")[0].clips
        collector = FrameCollector(clips)
        negatives = self._build_negatives(clips, [clip.gaze.fixations for clip in clips])
        for source, clip_indices in get_source_indices([clip.source for clip in clips]).items():
            # A source that is only tested gets the prior of all sources.
            source_clips = [clip for clip in training_clips if clip.source == source]
            prior = GaussianPrior()
            prior.fit_points(clip.gaze.fixations for clip in source_clips or training_clips)
            log_probabilities = prior.compute_log_probabilities(self.grid)[None]
            heatmap = log_probabilities.exp().numpy()
            point = locate_peaks(heatmap)
            for index in clip_indices:
                frames = np.flatnonzero(clips[index].gaze.type == GazeType.FIXATION)
                repeated = log_probabilities.expand(len(frames), *self.grid)
                radius = compute_mass_radii(heatmap, point, clips[index].size)
                estimates = PointEstimates(point.repeat(len(frames), 0), radius.repeat(len(frames)))
                _score_dense_frames(collector, negatives, index, frames, repeated, estimates)
        return collector.gather_ranks(DistributedContext(torch.device("cpu")))

    def reduce_sums(
        self, sums: np.ndarray, dataset: ClipDataset, provenance: Provenance
    ) -> Metrics:
        threshold = provenance.validation["threshold_full"] if provenance.validation else "full"
        scores = {
            "protocol": "dense",
            **reduce_gaze_sums(sums, dataset.clips, threshold),
            "threshold_from": "validation" if provenance.validation else "test",
        }
        try:
            prior_sums = self.run_prior(dataset.clips).sums
        except GlcError as error:  # a user may have only the test videos
            note = f"the prior needs the training split. {str(error).splitlines()[0]}"
            return scores | {"information_gain": None, "information_gain_note": note}
        set_information_gain(scores, reduce_gaze_sums(prior_sums, dataset.clips, threshold))
        return scores

    def format_metrics(self, scores: Metrics) -> str:
        lines = [
            super().format_metrics(scores),
            f"The threshold was selected on the {scores['threshold_from']} split.",
        ]
        if scores["information_gain"] is None:
            lines.append(f"Information gain is unavailable: {scores['information_gain_note']}")
        else:
            lines.append(
                f"Information gain over Center Prior: {scores['information_gain']:.2f} bits per "
                "frame"
            )
        return "\n".join(lines)

    def _split_fixations(
        self, clip: Clip, view: View, heatmaps: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Tensor, PointEstimates]]:
        """Yield chunks for `_score_dense_frames`, from the probabilities (h, w) of each view."""
        is_fixation = clip.gaze.type == GazeType.FIXATION
        fixation_heatmaps = compress(heatmaps, is_fixation)
        fixation_frames = np.flatnonzero(is_fixation)
        for start in range(0, len(fixation_frames), DENSE_CHUNK_FRAMES):
            frames = fixation_frames[start : start + DENSE_CHUNK_FRAMES]
            chunk = np.stack(list(islice(fixation_heatmaps, len(frames))))
            uncropped = metrics.resize_log_probabilities(
                torch.from_numpy(chunk).log(), self.grid, view.frame_region
            )
            yield frames, uncropped, PointEstimates.from_heatmaps(chunk, view, clip.size)


class ActionEvaluator(Evaluator):
    """Action recognition. A clip's row is its class, then its windows' mean probabilities."""

    def get_selection_metric(self, dataset: ClipDataset) -> Metric:
        default = {DEFAULT_SELECT_METRIC: ACTION_METRICS["top1"]}
        return self._find_selection_metric({**default, **ACTION_METRICS}, dataset)

    @torch.no_grad()
    def run_model(
        self, model: VideoModel, dataset: ClipDataset, context: DistributedContext
    ) -> Evaluation:
        sums = torch.zeros(len(dataset.clips), self.cfg.MODEL.NUM_CLASSES, dtype=torch.float64)
        for batch in _load_batches(dataset, context):
            probabilities = model.forward_batch(batch).float().softmax(1)
            sums.index_add_(0, batch.clip.cpu(), probabilities.double().cpu())
        means = context.all_reduce_sum(sums).numpy() / dataset.windows_per_clip
        return Evaluation(np.column_stack([[clip.action for clip in dataset.clips], means]))

    def reduce_sums(
        self, sums: np.ndarray, dataset: ClipDataset, provenance: Provenance
    ) -> Metrics:
        groups = get_clip_groups(dataset.clips)
        sources = [clip.source for clip in dataset.clips]
        return {
            "protocol": "paper",
            **reduce_by_source(compute_accuracies, sums, groups, sources, ACTION_METRICS),
            "views": dataset.windows_per_clip,
        }

    def format_metrics(self, scores: Metrics) -> str:
        lines = ["{clips} clips of {classes} classes, {views} window(s) each".format_map(scores)]
        for name, metric in ACTION_METRICS.items():
            interval = scores[f"{name}_interval"]
            suffix = f"  (95% interval {_format_percent_interval(interval)})" if interval else ""
            lines.append(f"{name:<19} {metric.scale * scores[name]:5.1f}{suffix}")
        if "sources" in scores:
            lines += format_score_table(scores, ACTION_METRICS.values())
        if "interval_note" in scores:
            lines.append(f"There are no intervals: {scores['interval_note']}.")
        return "\n".join(lines)

    def write_report(
        self,
        directory: Path,
        model: VideoModel,
        dataset: ClipDataset,
        evaluation: Evaluation,
        scores: Metrics,
        context: DistributedContext,
    ) -> None:
        """Write clips.csv and classes.csv. Actions are 1-based, as in the dataset's lists."""
        sums = evaluation.sums
        actions = sums[:, 0].astype(int) + 1
        ranks = compute_ranks(sums)
        columns = {
            "action": actions,
            "predicted": sums[:, 1:].argmax(1) + 1,
            "confidence": sums[:, 1:].max(1),
            "rank": ranks,
        }
        _write_clips_csv(directory, dataset.clips, columns)
        classes, clip_counts = np.unique(actions, return_counts=True)
        accuracies = {
            name: np.bincount(actions, ranks <= metric.top_k)[classes] / clip_counts
            for name, metric in ACTION_METRICS.items()
            if not metric.is_class_mean
        }
        write_csv(directory / "classes.csv", {"action": classes, "clips": clip_counts} | accuracies)


def build_evaluator(cfg: Config, index: DatasetIndex, protocol: str | None = None) -> Evaluator:
    """Return the evaluator for TASK and `protocol`, which defaults to TEST.PROTOCOL."""
    if cfg.TASK == "action":
        return ActionEvaluator(cfg, index)
    if (protocol or cfg.TEST.PROTOCOL) == "dense":
        return DenseEvaluator(cfg, index)
    return GazeEvaluator(cfg, index)


def _create_clip_progress_bar(total: int, context: DistributedContext) -> "tqdm[NoReturn]":
    disable = None if context.is_main else True
    return create_progress_bar(total=total, unit="clip", leave=False, disable=disable)


def _format_percent_interval(interval: Sequence[float]) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def _write_clips_csv(directory: Path, clips: Sequence[Clip], columns: dict[str, Any]) -> None:
    names = {"clip": [clip.name for clip in clips], "recording": [clip.recording for clip in clips]}
    if any(clip.source for clip in clips):
        names["source"] = [clip.source for clip in clips]
    write_csv(directory / "clips.csv", names | columns)


def _load_batches(dataset: ClipDataset, context: DistributedContext) -> Iterator[Batch]:
    """Yield the batches of this rank's shard, with a progress bar."""
    clip_groups = shard_clips(dataset, context)
    window_count = sum(map(len, clip_groups)) * dataset.windows_per_clip
    with _create_clip_progress_bar(window_count, context) as progress_bar:
        for batch in load_evaluation_batches(dataset, clip_groups, context.device):
            yield batch
            progress_bar.update(len(batch.clip))


def _list_test_windows(dataset: ClipDataset) -> list[Window]:
    """Return the window of each clip that the `paper` protocol scores."""
    return [dataset.get_test_windows(index)[0] for index in range(len(dataset.clips))]


def _list_scored_clips(dataset: ClipDataset) -> list[Clip]:
    """Return the clips whose test window has a fixation."""
    fixation_counts = [len(window.gaze.fixations) for window in _list_test_windows(dataset)]
    return list(compress(dataset.clips, fixation_counts))


def _add_windows(
    collector: FrameCollector,
    clip_indices: Sequence[int],
    windows: Sequence[Window],
    is_scored: Tensor,
    heatmaps: np.ndarray,
    rows: Tensor,
) -> None:
    """Add the N scored frames of a batch of B windows to `collector`.

    Args:
        collector: Receives the rows.
        clip_indices: The index of each window's clip.
        windows: The windows.
        is_scored: The mask (B, T) of the scored frames.
        heatmaps: Their probabilities (N, h, w) over the view.
        rows: Their scores, (N, columns).
    """
    window_indices, positions = is_scored.cpu().numpy().nonzero()
    scores = rows.cpu().numpy()
    for index, window in enumerate(windows):
        in_window = window_indices == index
        frame_indices = window.labels[positions[in_window]]
        size = collector.clips[clip_indices[index]].size
        estimates = PointEstimates.from_heatmaps(heatmaps[in_window], window.view, size)
        collector.add_frames(clip_indices[index], frame_indices, estimates, scores[in_window])


def _score_dense_frames(
    collector: FrameCollector,
    negatives: ShuffledNegatives,
    clip_index: int,
    frame_indices: np.ndarray,
    log_probabilities: Tensor,
    estimates: PointEstimates,
) -> None:
    """Score N frames of a clip, and add them to `collector`. Inputs cover the uncropped frame.

    Args:
        collector: Receives the rows.
        negatives: Those of `collector.clips`.
        clip_index: The index in `collector.clips`.
        frame_indices: The frames (N,), counted from the start of the clip.
        log_probabilities: The predictions, (N, h, w).
        estimates: Their points and radii, as `glc predict` gives them.
    """
    gaze = collector.clips[clip_index].gaze.xy[frame_indices]
    counts = negatives.count_negatives(clip_index).expand(len(gaze), -1)
    rows = metrics.compute_frame_scores(log_probabilities, torch.from_numpy(gaze), counts).numpy()
    column = COLUMN_INDICES["log2_likelihood"]
    uniform_term = UNIFORM_FRACTION / counts.shape[1]
    rows[:, column] = np.log2((1 - UNIFORM_FRACTION) * np.exp2(rows[:, column]) + uniform_term)
    rows[:, COLUMN_INDICES["peak_distance"]] = np.linalg.norm(estimates.points - gaze, axis=1)
    collector.add_frames(clip_index, frame_indices, estimates, rows)

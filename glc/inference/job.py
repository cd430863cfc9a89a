"""Batch prediction from video files to output files. Start reading at `predict_videos`."""

import hashlib
import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from glc.cache import hash_file_cached
from glc.config import Config, hash_plugins
from glc.datasets.inputs import compute_input_checksums
from glc.datasets.transforms import get_evaluation_view
from glc.distributed import init_distributed
from glc.errors import GlcError
from glc.fileio import (
    OVERLAY_SUFFIX,
    check_writable,
)
from glc.inference.discovery import find_videos, read_measured_gaze
from glc.inference.loading import load_predictor
from glc.inference.outputs import VideoOutputs, check_no_collisions, get_video_stamp
from glc.inference.predictor import (
    QUEUE_DEPTH_FRAMES,
    VideoInput,
    check_frame_stride,
    check_not_forecasting,
)
from glc.inference.results import Estimate, get_view_box
from glc.inference.validation import validate_fps
from glc.inference.writers import IMAGE_WRITER_SUFFIXES, WRITERS, VideoMetadata
from glc.models.interface import GazeModel
from glc.prediction_files import CSV_SUFFIX, FIXATIONS_SUFFIX, HEATMAPS_SUFFIX, Signature
from glc.progress import create_progress_bar
from glc.provenance import Calibration
from glc.video import probe, stream_frames
from glc.weights.hub import resolve_weights_path

log = logging.getLogger(__name__)


def consume_in_thread[Item](consume: Callable[[Item], None], items: Iterable[Item]) -> None:
    """Call `consume` on each item in order, in a thread, while later items are produced."""
    futures: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as executor:
        try:
            for item in items:
                futures.append(executor.submit(consume, item))
                while futures and (len(futures) > QUEUE_DEPTH_FRAMES or futures[0].done()):
                    futures.popleft().result()
            for future in futures:
                future.result()
        finally:
            executor.shutdown(cancel_futures=True)


@dataclass
class PredictionJob:
    """The model and the settings that one process applies to each of its videos."""

    model: GazeModel
    suffixes: Sequence[str]  # of the requested outputs, in the order of WRITERS
    weights_sha256: str
    plugins_sha256: str | None
    precision: str | None
    every: int
    fps: float | None  # of image directories
    rank: int

    def process_video(self, outputs: VideoOutputs) -> Literal["predicted", "skipped", "failed"]:
        """Write the outdated `outputs`. A GlcError is logged, and gives "failed"."""
        video = outputs.video
        try:
            return self._update_outputs(outputs)
        except GlcError as error:
            log.error("%s", error if video.name in str(error) else f"{video}: {error}")
            return "failed"

    def _build_signature(self, outputs: VideoOutputs, video_input: VideoInput) -> Signature:
        signature: Signature = {
            "video": get_video_stamp(outputs.video),
            "video_id": outputs.video_id,
            "weights_sha256": self.weights_sha256,
            "every": self.every,
        }
        if self.plugins_sha256:
            signature["plugins_sha256"] = self.plugins_sha256
        if self.precision not in (None, "float32"):
            signature["precision"] = self.precision
        if outputs.video.is_dir():
            signature["fps"] = self.fps
        if video_input.tracker_times is not None:
            times_bytes = video_input.tracker_times.tobytes()
            signature["times_sha256"] = hashlib.sha256(times_bytes).hexdigest()
        if video_input.extra_inputs:
            signature["inputs"] = compute_input_checksums(video_input.extra_inputs)
        return signature

    def _update_outputs(self, outputs: VideoOutputs) -> Literal["predicted", "skipped"]:
        outputs.check_name_length()
        video = outputs.video
        video_input = VideoInput.from_path(video, self.fps, self.model.cfg.DATA.INPUTS)
        signature = self._build_signature(outputs, video_input)
        requested = {suffix: dict(signature) for suffix in self.suffixes}
        gaze = read_measured_gaze(video) if OVERLAY_SUFFIX in requested else None
        if gaze is not None:
            digest = hashlib.sha256(gaze.xy.tobytes() + gaze.type.tobytes()).hexdigest()
            requested[OVERLAY_SUFFIX]["gaze_sha256"] = digest

        outdated = outputs.select_outdated(requested, signature)
        if not outdated:
            return "skipped"

        timeline = probe(video, self.fps)
        box = get_view_box(get_evaluation_view(self.model.cfg, timeline.size), timeline.size)
        metadata = VideoMetadata(timeline, gaze, video_input.capture_times)
        manifest_fields = {"frames": len(timeline), "size": timeline.size, "box": box.tolist()}
        with outputs.stage_outputs(outdated, manifest_fields) as paths:
            self._write_files(video, video_input, metadata, paths, outputs.name)
        log.info("%s -> %s", video, outputs.get_path(CSV_SUFFIX))
        return "predicted"

    def _write_files(
        self,
        video: Path,
        video_input: VideoInput,
        metadata: VideoMetadata,
        paths: dict[str, Path],
        name: str,
    ) -> None:
        """Run the model in this thread, and the writers of `paths` in another."""
        with (
            create_progress_bar(
                desc=name[:30],
                total=len(metadata.timeline),
                unit="frame",
                position=self.rank,
                leave=False,
                disable=None,
                dynamic_ncols=True,
                smoothing=0,  # frames finish in bursts, so show the mean rate
            ) as progress_bar,
            ExitStack() as stack,
            # Decoded again, since buffering full-size frames for the writers would take gigabytes.
            closing(stream_frames(video)) as images,
            closing(video_input.estimate_gaze(self.model, self.every)) as estimates,
        ):
            writers = [
                stack.enter_context(WRITERS[suffix](path, metadata))
                for suffix, path in paths.items()
            ]

            def write_frame(indexed_estimate: tuple[int, Estimate]) -> None:
                image = next(images) if IMAGE_WRITER_SUFFIXES & paths.keys() else np.empty(0)
                for writer in writers:
                    writer(*indexed_estimate, image)
                progress_bar.update()

            consume_in_thread(write_frame, enumerate(estimates))


@dataclass(frozen=True)
class JobSummary:
    """The result of `predict_videos`, summed over all processes.

    Attributes:
        predicted_count: The videos for which outputs were written.
        skipped_count: The videos whose outputs were already up to date.
        failed_count: The videos and directories that failed. Each one's error is logged.
        rank: The rank of the calling process under torchrun, or else 0.
        calibration: That of the weights, or None if they have none and `radius_90_px` is empty.
    """

    predicted_count: int
    skipped_count: int
    failed_count: int
    rank: int
    calibration: Calibration | None = None


def predict_videos(
    weights: str | os.PathLike[str],
    videos: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    output_directory: str | os.PathLike[str],
    *,
    overlay: bool = False,
    fixations: bool = False,
    heatmaps: bool = False,
    fps: float | None = None,
    every: int = 1,
    precision: str | None = None,
    device: str | torch.device | None = None,
    compile: bool = False,
    plugins: Sequence[str] = (),
) -> JobSummary:
    """Predict the gaze in videos and write NAME.csv for each, as `glc predict` does.

    Outputs that are up to date are skipped. An unreadable video is logged and counted, and does not
    stop the others. Under torchrun, every process must call this, and the videos are sharded.

    Args:
        weights: A path or name as for `load_predictor`.
        videos: One or more video files, or directories to search recursively. The outputs mirror
            the tree of a directory, under its own name if there are several directories.
        output_directory: Where to write the outputs. It is created if it does not exist.
        overlay: Whether to also write NAME.overlay.mp4.
        fixations: Whether to also write NAME.fixations.csv.
        heatmaps: Whether to also write NAME.heatmaps.npy, of float16 probabilities (N, h, w).
        fps: If set, each directory of images is read as a video at this frame rate.
        every: Run the model on about one frame in this many, as for `predict`.
        precision: As for `load_predictor`.
        device: As for `load_predictor`.
        compile: As for `load_predictor`.
        plugins: Imported files or modules whose code the outputs depend on. The file that
            registered a custom model, and the local modules that they import, are always included.

    Returns:
        How many inputs were predicted, were skipped and failed.

    Raises:
        GlcError: If an argument is invalid, output names collide, the weights cannot be loaded, or
            `output_directory` is not writable.
    """
    check_frame_stride(every)
    if fps is not None:
        validate_fps(fps)
    output_directory = Path(output_directory)
    check_writable(output_directory, "Output directory")
    inputs = [videos] if isinstance(videos, str | os.PathLike) else videos
    is_requested = {
        CSV_SUFFIX: True,
        OVERLAY_SUFFIX: overlay,
        FIXATIONS_SUFFIX: fixations,
        HEATMAPS_SUFFIX: heatmaps,
    }
    suffixes = [suffix for suffix in WRITERS if is_requested[suffix]]
    # The process group makes the ranks exit together: torchrun kills the rest if one fails.
    with init_distributed(Config(NUM_GPUS=0)) as context:
        named_videos, search_errors = find_videos([Path(path) for path in inputs], fps is not None)
        all_outputs = [VideoOutputs(output_directory, video) for video in named_videos]
        check_no_collisions(all_outputs, suffixes)
        if context.is_main:
            for message in search_errors:
                log.error("%s", message)
        if fps is not None and not all(video.path.is_dir() for video in named_videos):
            log.warning("--fps applies only to image directories. Videos keep their timestamps.")
        with context.main_process_first():  # rank 0 downloads or converts the weights
            weights_path = resolve_weights_path(weights)
            model = load_predictor(weights_path, device, compile, precision)
        check_not_forecasting(model.cfg)
        job = PredictionJob(
            model=model,
            suffixes=suffixes,
            weights_sha256=hash_file_cached(weights_path),
            plugins_sha256=hash_plugins(replace(model.cfg, PLUGINS=list(plugins))),
            precision=precision,
            every=every,
            fps=fps,
            rank=context.rank,
        )
        shard = all_outputs[context.rank :: context.world_size]
        counts = Counter(context.all_gather([job.process_video(outputs) for outputs in shard]))
    failed_count = counts["failed"] + len(search_errors)
    calibration = model.provenance.calibration
    return JobSummary(
        counts["predicted"], counts["skipped"], failed_count, context.rank, calibration
    )

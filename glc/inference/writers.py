"""Writers for the output files of one video: points, fixations, heatmaps and the overlay video.

Each writer is a context manager that yields a function to call with every frame, in order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from glc.datasets.clips import Gaze
from glc.fileio import OVERLAY_SUFFIX
from glc.inference.fixations import FixationDetector
from glc.inference.results import Estimate
from glc.prediction_files import (
    CSV_COLUMNS,
    CSV_SUFFIX,
    FIXATION_COLUMNS,
    FIXATIONS_SUFFIX,
    HEATMAPS_SUFFIX,
)
from glc.structures import MEASURED_GAZE_TYPES
from glc.video import Mp4Writer, Timeline
from glc.visualization.draw import draw_gaze_overlay, draw_ring

IMAGE_WRITER_SUFFIXES = {OVERLAY_SUFFIX, FIXATIONS_SUFFIX}  # these writers read the RGB frames

FrameWriter = Callable[[int, Estimate, np.ndarray], None]  # frame index, estimate, RGB frame


class VideoMetadata(NamedTuple):
    """What the writers need to know about the input video."""

    timeline: Timeline
    measured_gaze: Gaze | None  # from an eye tracker
    capture_times: np.ndarray  # for finding timestamp gaps


@contextmanager
def open_csv_writer(path: Path, metadata: VideoMetadata) -> Iterator[FrameWriter]:
    def write_frame(index: int, estimate: Estimate, image: np.ndarray) -> None:
        x, y = estimate.point
        radius = "" if estimate.radius_90_px is None else f"{estimate.radius_90_px:.2f}"
        file.write(
            f"{index},{estimate.time:.6f},{x:.2f},{y:.2f},{estimate.confidence:.4f},{radius}\n"
        )

    with path.open("w", encoding="ascii") as file:
        file.write(",".join(CSV_COLUMNS) + "\n")
        yield write_frame


@contextmanager
def open_fixations_writer(path: Path, metadata: VideoMetadata) -> Iterator[FrameWriter]:
    detector = FixationDetector(metadata.capture_times)

    def write_frame(index: int, estimate: Estimate, image: np.ndarray) -> None:
        detector.add_frame(index, estimate.time, estimate.point, image)

    yield write_frame
    with path.open("w", encoding="ascii") as file:
        file.write(",".join(FIXATION_COLUMNS) + "\n")
        for fixation in detector.fixations:
            file.write("{:.6f},{:.6f},{:.2f},{:.2f},{},{},{:.6f}\n".format(*fixation))


@contextmanager
def open_heatmaps_writer(path: Path, metadata: VideoMetadata) -> Iterator[FrameWriter]:
    def write_frame(index: int, estimate: Estimate, image: np.ndarray) -> None:
        if index == 0:
            shape = (len(metadata.timeline), *estimate.heatmap.shape)
            header = {"descr": "<f2", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(estimate.heatmap.astype("<f2").tobytes())

    with path.open("wb") as file:
        yield write_frame


@contextmanager
def open_overlay_writer(path: Path, metadata: VideoMetadata) -> Iterator[FrameWriter]:
    timeline = metadata.timeline
    gaze = metadata.measured_gaze

    def write_frame(index: int, estimate: Estimate, image: np.ndarray) -> None:
        overlay = draw_gaze_overlay(
            image,
            estimate.point,
            estimate.box,
            estimate.heatmap,
            estimate.radius_90_px,
            has_measured_gaze=gaze is not None,
        )
        if gaze is not None and gaze.type[index] in MEASURED_GAZE_TYPES:
            draw_ring(overlay, gaze.xy[index].tolist())
        writer.write(overlay, int(timeline.pts[index]))

    with Mp4Writer(path, timeline.size, timeline.fps, timeline.time_base) as writer:
        yield write_frame


# The files are moved to the output directory in this order, so the CSV appears last.
WRITERS = {
    HEATMAPS_SUFFIX: open_heatmaps_writer,
    OVERLAY_SUFFIX: open_overlay_writer,
    FIXATIONS_SUFFIX: open_fixations_writer,
    CSV_SUFFIX: open_csv_writer,
}

"""The per-frame table of a gaze evaluation, the clip sums that derive from it, and frames.csv."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from glc.datasets.clips import Camera, Clip
from glc.datasets.transforms import Size, View
from glc.distributed import DistributedContext
from glc.errors import GlcError
from glc.fileio import atomic_write, escape_spreadsheet_cell
from glc.metrics.calibration import compute_mass_radii
from glc.metrics.gaze import COLUMN_INDICES, count_columns, get_gaze_metrics, select_mean_metrics
from glc.metrics.heatmaps import locate_peaks

if TYPE_CHECKING:
    import pandas as pd

FRAMES_NAME = "frames.csv"
TEXT_COLUMNS = ["clip", "recording", "participant"]
POSITION_COLUMNS = ["frame", "time_s", "gaze_x", "gaze_y", "predicted_x", "predicted_y"]
CALIBRATION_COLUMNS = ["error_px", "mass_radius_px"]  # in display pixels of the uncropped frame
RADIUS_COLUMN = "radius_90_px"


class Evaluation(NamedTuple):
    """What a model's pass over a dataset gives.

    Attributes:
        sums: A row for each clip, (clips, columns).
        frames: A row for each scored frame, in clip order: the clip's index, POSITION_COLUMNS,
            each mean metric, which is NaN where it has no value, and CALIBRATION_COLUMNS. None for
            TASK action.
        factors: The calibration factor (clips,) that each clip is scored with, or NaN for none.
    """

    sums: np.ndarray
    frames: np.ndarray | None = None
    factors: np.ndarray | None = None


class PointEstimates(NamedTuple):
    """What `glc predict` derives from the heatmaps of N frames.

    Attributes:
        points: The peaks (N, 2), normalized to the uncropped frame.
        mass_radii: The radii (N,) of `compute_mass_radii`, in display pixels.
    """

    points: np.ndarray
    mass_radii: np.ndarray

    @classmethod
    def from_heatmaps(cls, heatmaps: np.ndarray, view: View, size: Size) -> "PointEstimates":
        """Locate the peaks of probabilities (N, h, w), which cover `view` of a frame of `size`."""
        peaks = locate_peaks(heatmaps)
        box_size = np.divide(size, view.scaled) * view.crop
        return cls(view.view_to_frame(peaks), compute_mass_radii(heatmaps, peaks, box_size))


class FrameCollector:
    """Sums the rows of scored frames by clip, and keeps each frame's mean metrics."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        self.clips = clips
        metrics = select_mean_metrics(get_gaze_metrics())
        self.value_indices = np.array([metric.column_index for metric in metrics])
        self.count_indices = np.array([metric.count_index for metric in metrics])
        self.sums = np.zeros((len(clips), count_columns(get_gaze_metrics())))
        self.tables = [np.empty((0, 1 + len(_list_value_columns())))]

    def add_frames(
        self,
        clip_index: int,
        frame_indices: np.ndarray,
        estimates: PointEstimates,
        rows: np.ndarray,
    ) -> None:
        """Add N scored frames of one clip.

        Args:
            clip_index: The index in `clips`.
            frame_indices: The frames (N,), counted from the start of the clip.
            estimates: Their predictions.
            rows: From `compute_frame_scores`, (N, columns). `error_degrees` is set in place.
        """
        clip = self.clips[clip_index]
        gaze = clip.gaze.xy[frame_indices]
        points, mass_radii = estimates
        if clip.camera is not None:
            rows[:, COLUMN_INDICES["error_degrees"]] = _compute_angles(clip.camera, points, gaze)
            rows[:, COLUMN_INDICES["error_degrees_frames"]] = 1
        self.sums[clip_index] += rows.sum(0)

        values = np.where(rows[:, self.count_indices] > 0, rows[:, self.value_indices], np.nan)
        video_frames = clip.start + frame_indices
        times = video_frames / clip.fps if clip.times is None else clip.times[frame_indices]
        clip_indices = np.full(len(rows), clip_index)
        errors = np.linalg.norm((points - gaze) * clip.size, axis=1)
        columns = [clip_indices, video_frames, times, gaze, points, values, errors, mass_radii]
        self.tables.append(np.column_stack(columns))

    def gather_ranks(self, context: DistributedContext) -> Evaluation:
        """Return the sums and frames of all ranks."""
        frames = np.concatenate(context.all_gather(self.tables))
        sums = context.all_reduce_sum(torch.from_numpy(self.sums)).numpy()
        return Evaluation(sums, frames[np.argsort(frames[:, 0], kind="stable")])


def _list_value_columns() -> list[str]:
    """Return the names of the columns of `Evaluation.frames` that follow the clip's index."""
    metric_names = [metric.name for metric in select_mean_metrics(get_gaze_metrics())]
    return [*POSITION_COLUMNS, *metric_names, *CALIBRATION_COLUMNS]


def _compute_angles(camera: Camera, points: np.ndarray, gaze: np.ndarray) -> np.ndarray:
    """Return the degrees (N,) between the rays of two sets of positions (N, 2) in the frame."""
    predicted_rays = camera.unproject(points)
    true_rays = camera.unproject(gaze)
    sines = np.linalg.norm(np.cross(predicted_rays, true_rays), axis=1)
    return np.degrees(np.arctan2(sines, (predicted_rays * true_rays).sum(1)))


def build_frame_table(clips: Sequence[Clip], evaluation: Evaluation) -> "pd.DataFrame":
    """Return the table of frames.csv. It omits a metric that no frame has a value for."""
    import pandas as pd  # slow to import

    frames = evaluation.frames
    assert frames is not None
    clip_indices = frames[:, 0].astype(int)
    values = pd.DataFrame(frames[:, 1:], columns=_list_value_columns())
    if evaluation.factors is not None:
        values[RADIUS_COLUMN] = evaluation.factors[clip_indices] * values["mass_radius_px"]
    names = [(clip.name, clip.recording, clip.participant) for clip in clips]
    text = pd.DataFrame(np.array(names, object)[clip_indices], columns=TEXT_COLUMNS)
    return text.join(values.dropna(axis=1, how="all").astype({"frame": int}))


def write_frame_table(path: Path, table: "pd.DataFrame") -> None:
    """Write frames.csv, with formulas escaped and times to the microsecond."""
    formatted = {name: table[name].map(escape_spreadsheet_cell) for name in TEXT_COLUMNS}
    formatted["time_s"] = table["time_s"].map("{:.6f}".format)
    with atomic_write(path) as partial_path:
        table.assign(**formatted).to_csv(partial_path, index=False, float_format="%.6g")


def read_frame_table(path: Path, clip_names: Sequence[str]) -> "pd.DataFrame":
    """Return the rows of frames.csv that belong to `clip_names`, with their text as it was."""
    import pandas as pd  # slow to import

    dtypes = dict.fromkeys(TEXT_COLUMNS, str) | dict.fromkeys(POSITION_COLUMNS, float)
    try:
        table = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values=[""])
        for name in TEXT_COLUMNS:
            table[name] = table[name].fillna("").map(_unescape_cell)
        table["frame"] = table["frame"].astype(int)
        return table[table["clip"].isin(clip_names)].reset_index(drop=True)
    except (OSError, ValueError, KeyError) as error:
        raise GlcError(f"{path} is corrupt ({error}). Run `glc test` again.") from None


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape_spreadsheet_cell(cell[1:]) == cell else cell

"""The `external` model, which scores another program's predictions from per-clip files.

EgoGaze finds and reads its hand masks with the same functions.
"""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from glc.baselines import check_model_arg
from glc.baselines.output_index import OutputIndex
from glc.config import Config
from glc.datasets.clips import Clip
from glc.datasets.dataset import ClipDataset
from glc.datasets.readers.tabular import read_table
from glc.datasets.sampling import NO_FRAME, Window
from glc.datasets.transforms import Size, View
from glc.errors import GlcError
from glc.fileio import expand_path
from glc.metrics.heatmaps import FULL_REGION, Region, get_label_grid, resample_heatmaps
from glc.models.interface import (
    GazeModel,
    get_model_args,
    points_to_log_probabilities,
    register_model,
)

PREDICTION_SUFFIXES = (".csv", ".npy", "")  # the last is for a directory of images
# Takes a frame index, a view and a grid (h, w), and returns log-probabilities (h, w).
PredictionReader = Callable[[int, View, tuple[int, int]], Tensor]


def list_candidate_paths(directory: Path, clip: Clip, suffixes: Sequence[str]) -> dict[Path, int]:
    """Map each possible path of a clip's file to the index of the clip's first frame in it."""
    offsets = {clip.name: 0}
    if clip.name not in (clip.video.stem, clip.video.name):  # the clip is part of a longer video
        offsets[clip.recording] = clip.start
    return {
        directory / (name + suffix): offset
        for name, offset in offsets.items()
        for suffix in suffixes
    }


def find_clip_file(directory: Path, clip: Clip, suffixes: Sequence[str]) -> tuple[Path, int]:
    """Return the only candidate path that exists, and the index of the clip's first frame in it."""
    candidates = list_candidate_paths(directory, clip, suffixes)
    existing = [path for path in candidates if path.exists()]
    if not existing:
        raise GlcError(
            f"{directory} has no file for the clip {clip.name}. Expected one of: "
            f"{', '.join(os.path.relpath(path, directory) for path in candidates)}."
        )
    if len(existing) > 1:
        raise GlcError(
            f"{existing[0]} and {existing[1]} both match the clip {clip.name}. Remove one."
        )
    return existing[0], candidates[existing[0]]


class ImageSequence:
    """A directory of grayscale PNG files named by frame index, such as 000012.png."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.paths: dict[int, Path] = {}
        for path in sorted(directory.glob("*.png")):
            if path.stem.isdecimal() and self.paths.setdefault(int(path.stem), path) != path:
                raise GlcError(f"{directory} has two images of frame {int(path.stem)}. Remove one.")

    def __getitem__(self, index: int) -> np.ndarray:
        """Return the image (H, W) of frame `index`, at its stored bit depth."""
        path = self.paths.get(index)
        if path is None:
            raise GlcError(f"{self.directory} has no frame {index} ({index:06}.png, zero-based).")
        image = cv2.imread(str(path), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
        if image is None:
            raise GlcError(f"{path} is corrupt, or is not a PNG file.")
        if image.ndim == 3 and np.ptp(image, axis=2).any():
            raise GlcError(f"{path} is a color image, and must be grayscale.")
        return image[..., 0] if image.ndim == 3 else image


def _read_points(path: Path, size: Size) -> dict[int, np.ndarray]:
    """Read a CSV of pixel positions. Return x and y (2,) in [0, 1] by frame index."""
    table = read_table(path, ["frame", "x", "y"])
    indices = table.get_numbers("frame", required=True)
    table.reject_rows((indices < 0) | (indices % 1 != 0), "frame", "is not a non-negative integer")
    table.reject_rows(pd.Index(indices).duplicated(), "frame", "is a duplicate")
    pixels = np.stack([table.get_numbers(name, required=True) for name in "xy"], 1)
    for name, values, side in zip("xy", pixels.T, size, strict=True):
        is_outside = (values < 0) | (values > side)
        table.reject_rows(is_outside, name, f"is outside the frame of {size[0]} x {size[1]} pixels")
    if pixels.max() <= 1 and (pixels % 1).any():
        raise GlcError(f"{path}: x and y must be in pixels, but all values are between 0 and 1.")
    return dict(zip(indices.tolist(), pixels / size, strict=True))


def _render_point(
    path: Path, points: dict[int, np.ndarray], index: int, view: View, grid: tuple[int, int]
) -> Tensor:
    if index not in points:
        raise GlcError(f"{path} has no row for frame {index} (zero-based).")
    return points_to_log_probabilities(torch.from_numpy(view.frame_to_view(points[index])), grid)


def _read_heatmap(
    path: Path,
    heatmaps: np.ndarray | ImageSequence,
    region: Region,
    index: int,
    view: View,
    grid: tuple[int, int],
) -> Tensor:
    if isinstance(heatmaps, np.ndarray) and index >= len(heatmaps):
        raise GlcError(f"{path} has {len(heatmaps)} heatmaps, so none for frame {index}.")
    heatmap = heatmaps[index].astype(np.float64)
    if not np.isfinite(heatmap).all() or heatmap.min() < 0:
        raise GlcError(
            f"{path}: frame {index} contains negative values, NaN or Inf. Heatmaps must be "
            "probabilities, not logits or log-probabilities."
        )
    scaled = torch.from_numpy(heatmap / (heatmap.max() or 1))
    top_left, bottom_right = np.reshape(region, (2, 2))
    view_corners = (np.reshape(view.region, (2, 2)) - top_left) / (bottom_right - top_left)
    cropped = resample_heatmaps(scaled, grid, view_corners.ravel().tolist()) + 1e-12
    return (cropped / cropped.sum()).log().float()


def _open_predictions(path: Path, size: Size, region: Region) -> PredictionReader:
    """Open the predictions for frames of `size`. Heatmaps cover `region`, which is in [0, 1]."""
    if path.is_dir():
        return partial(_read_heatmap, path, ImageSequence(path), region)
    if path.suffix == ".csv":
        return partial(_render_point, path, _read_points(path, size))
    try:
        heatmaps = np.lib.format.open_memmap(path, "r")
    except (ValueError, OSError):
        raise GlcError(f"{path} is corrupt, or is not a numeric NumPy array.") from None
    if heatmaps.ndim != 3 or not heatmaps.size or heatmaps.dtype.kind not in "buif":
        raise GlcError(
            f"{path} has dtype {heatmaps.dtype} and shape {heatmaps.shape}. Expected a numeric "
            "array of shape (frames, height, width)."
        )
    return partial(_read_heatmap, path, heatmaps, region)


class ExternalPredictions(GazeModel):
    """Reads predictions from files. It can be scored, but not trained or run on a video.

    Args:
        folder: An output directory of `glc predict`, or a directory with `<name>.csv`,
            `<name>.npy` or `<name>/<frame>.png` for each clip or recording.
    """

    requires_training = False
    reads_external_files = True

    def __init__(self, *, folder: str = "") -> None:
        super().__init__()
        self.directory = expand_path(str(folder))
        is_valid = bool(folder) and self.directory.is_dir()
        check_model_arg("folder", folder, is_valid, "a directory of predictions")
        # Consecutive windows usually read the same recording's file.
        self._open_cached = lru_cache(maxsize=4)(_open_predictions)

    @cached_property
    def output_index(self) -> OutputIndex:
        return OutputIndex(self.directory)

    def _open_clip(self, clip: Clip) -> tuple[PredictionReader, int]:
        """Return the reader of the clip's file, and the index of the clip's first frame in it."""
        if output := self.output_index.find_output(clip):
            return self._open_cached(output.path, clip.size, output.region), clip.start
        candidates = list_candidate_paths(self.directory, clip, PREDICTION_SUFFIXES)
        if self.output_index.outputs_by_video and not any(map(Path.exists, candidates)):
            raise GlcError(
                f"{self.directory} has outputs of `glc predict`, but none from the content of "
                f"{clip.video}, the video of the clip {clip.name}. Predict that video."
            )
        path, offset = find_clip_file(self.directory, clip, PREDICTION_SUFFIXES)
        return self._open_cached(path, clip.size, FULL_REGION), offset

    def training_set(self, dataset: ClipDataset) -> ClipDataset:
        raise GlcError("External predictions cannot be trained. Score them with `glc test`.")

    def forward(self, video: Tensor) -> Tensor:
        raise GlcError("External predictions cannot be run on a video. Score them with `glc test`.")

    def predict_windows(self, video: Tensor, windows: Sequence[Window]) -> Tensor:
        maps = []
        for _, label_frames, view, clip in windows:
            assert clip is not None
            read, offset = self._open_clip(clip)
            grid = get_label_grid((view.crop, view.crop))
            maps += [
                torch.zeros(grid) if index == NO_FRAME else read(offset + index, view, grid)
                for index in label_frames.tolist()
            ]
        return torch.stack(maps).unflatten(0, (len(windows), -1)).to(video.device)


@register_model("external")
def build_external(cfg: Config) -> ExternalPredictions:
    return ExternalPredictions(**get_model_args(cfg, ExternalPredictions))

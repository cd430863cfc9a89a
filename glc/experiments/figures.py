"""The paper's figures: models on the same frames (3 and 7), and GLC attention heads (4, 5, 8)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import default_collate

from glc.config import Config, override_config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip, Gaze, Split, probe_video
from glc.datasets.dataset import ClipDataset
from glc.datasets.frame_sources import FrameSource, VideoFrameSource
from glc.datasets.sampling import Window, WindowSampler
from glc.datasets.transforms import get_evaluation_view
from glc.errors import GlcError, format_suggestion
from glc.inference.predictor import VideoInput, check_not_forecasting
from glc.models.gaze import EncoderModel
from glc.models.interface import GazeModel, VideoModel, get_model_device
from glc.structures import MEASURED_GAZE_TYPES
from glc.visualization.draw import (
    add_caption,
    draw_dot,
    draw_frame_grid,
    overlay_region_heatmap,
    resize_to_height,
)

DEFAULT_CLIP_COUNT = 2


@dataclass(frozen=True)
class ClipPosition:
    """The frame of a clip at which a window starts, and the source to read the frames from."""

    clip: Clip
    source: FrameSource
    start_frame: int


def _find_frame_index(seconds: float, times: np.ndarray, fps: float, name: object) -> int:
    """Return the index of the frame that is displayed `seconds` after the first."""
    duration = times[-1] - times[0] + 1 / fps
    if not 0 <= seconds < duration:
        raise GlcError(f"--time {seconds:g} is outside {name}, which lasts {duration:.2f} s.")
    return int(np.searchsorted(times - times[0], seconds + 1e-6, "right")) - 1


def get_video_positions(path: Path, start_times: Sequence[float]) -> list[ClipPosition]:
    """Return the positions in a video file at `start_times`, in seconds from its first frame."""
    from glc.inference.discovery import read_measured_gaze  # deferred: a pack needs no PyAV

    video = probe_video(path)
    gaze = read_measured_gaze(path) or Gaze.untracked(len(video))
    times = VideoInput.from_path(path, None).capture_times
    clip = Clip(path.name, path.stem, path, 0, video.fps, video.size, gaze, times=times)
    frames = [_find_frame_index(time, video.times, video.fps, path) for time in start_times]
    return [ClipPosition(clip, VideoFrameSource(), frame) for frame in frames]


def prefer_videos(cfg: Config) -> Config:
    """Return `cfg` without its pack if the videos exist, since a pack lacks most test frames."""
    has_videos = cfg.DATA.PATH_PREFIX and cfg.DATA.root_directory.is_dir()
    return override_config(cfg, ["DATA.PACK_DIR", ""]) if has_videos else cfg


def get_dataset_positions(
    cfg: Config, split_name: str, clip_names: Sequence[str], start_times: Sequence[float]
) -> list[ClipPosition]:
    """Return the positions at `start_times`, in seconds, in each selected clip of a split.

    Without `clip_names`, `DEFAULT_CLIP_COUNT` evenly spaced clips are selected.
    """
    split, source = DatasetIndex().open_split(prefer_videos(cfg), split_name)
    clips_by_name = {clip.name: clip for clip in split.clips}
    if not clips_by_name:
        raise GlcError(f"--split: the dataset has no '{split_name}' clips.")
    for name in clip_names:
        if name not in clips_by_name:
            suggestion = format_suggestion(name, clips_by_name)
            raise GlcError(f"--clip: split '{split_name}' has no clip {name}.{suggestion}")
    indices = np.unique(np.linspace(0, len(clips_by_name) - 1, DEFAULT_CLIP_COUNT).astype(int))
    clips = [clips_by_name[name] for name in clip_names] or [split.clips[i] for i in indices]
    return [
        ClipPosition(clip, source, _find_frame_index(time, clip.frame_times, clip.fps, clip.name))
        for clip in clips
        for time in start_times
    ]


@torch.no_grad()
def _compute_window_maps(
    model: VideoModel, position: ClipPosition, window: Window, heads: bool
) -> np.ndarray:
    """Return gaze heatmaps (1, T, h, w), or with `heads` attention maps (heads, T, h, w)."""
    dataset = ClipDataset(model.cfg, Split([position.clip]), position.source, training=False)
    batch = default_collate([dataset.sample(0, window)]).to(get_model_device(model))
    if not heads:
        assert isinstance(model, GazeModel)
        return model.predict_batch(batch, [window]).exp().float().cpu().numpy()
    assert isinstance(model, EncoderModel)
    # Token i is aligned with frame 2 i. An odd frame gets the mean of its two neighbors.
    attention = model.encoder.global_attention(batch.video)[0]
    next_attention = torch.cat([attention[:, 1:], attention[:, -1:]], 1)
    maps = torch.stack([attention, (attention + next_attention) / 2], 2).flatten(1, 2)
    return maps.float().cpu().numpy()


def compute_frame_maps(
    model: VideoModel, position: ClipPosition, frames: Sequence[int], heads: bool
) -> np.ndarray:
    """Compute the maps of exactly `frames`, from windows at the model's own frame spacing.

    Returns:
        The gaze heatmaps (1, N, h, w) of the N frames, or with `heads` the attention maps
        (heads, N, h, w).
    """
    sampler = WindowSampler.from_clip(model.cfg, position.clip)
    maps_by_window_start: dict[int, np.ndarray] = {}
    frame_maps = []
    for frame in frames:
        if isinstance(model, GazeModel) and model.causal:  # the window ends here, as in `predict`
            window = sampler.get_window_until(frame)
            frame_maps.append(_compute_window_maps(model, position, window, heads)[:, -1])
        else:
            window = sampler.get_window_containing(frame, position.start_frame)
            start = window.frames[0]
            if start not in maps_by_window_start:
                maps_by_window_start[start] = _compute_window_maps(model, position, window, heads)
            frame_maps.append(maps_by_window_start[start][:, window.frames.tolist().index(frame)])
    return np.stack(frame_maps, 1)


def _draw_rows(
    models: Mapping[str, VideoModel],
    position: ClipPosition,
    heads: bool,
    max_columns: int,
    tile_height: int,
) -> Iterator[tuple[list[np.ndarray], str]]:
    """Yield the tiles and the title of each row. The first model's window selects the frames."""
    clip = position.clip
    sampler = WindowSampler.from_clip(next(iter(models.values())).cfg, clip)
    window_frames = np.unique(sampler.get_window_from(position.start_frame).frames)
    columns = np.unique(np.linspace(0, len(window_frames) - 1, max_columns).round().astype(int))
    frames = window_frames[columns].tolist()
    images = [
        resize_to_height(image, clip.size, tile_height)
        for image in position.source.read(clip, frames)
    ]

    def draw_measured_gaze(tiles: list[np.ndarray]) -> list[np.ndarray]:
        for tile, frame in zip(tiles, frames, strict=True):
            if clip.gaze.type[frame] in MEASURED_GAZE_TYPES:
                draw_dot(tile, clip.gaze.xy[frame].tolist())
        return tiles

    tiles = draw_measured_gaze([image.copy() for image in images])
    yield list(map(add_caption, tiles, [f"frame {frame}" for frame in frames])), clip.name
    for name, model in models.items():
        region = get_evaluation_view(model.cfg, clip.size).region
        for head, maps in enumerate(compute_frame_maps(model, position, frames, heads), 1):
            if not np.isfinite(maps).all():
                raise GlcError(f"The output of {name} contains NaN or Inf.")
            tiles = [
                overlay_region_heatmap(image, heatmap, region)
                for image, heatmap in zip(images, maps, strict=True)
            ]
            prefix = f"head {head}, weights {maps.min():.2f} to {maps.max():.2f}: " if heads else ""
            yield draw_measured_gaze(tiles), prefix + name


def draw_model_comparison(
    models: Mapping[str, VideoModel],
    positions: Sequence[ClipPosition],
    heads: bool = False,
    max_columns: int = 8,
    tile_height: int = 192,
) -> np.ndarray:
    """Draw a grid with, for each position, a row of frames and then a row for each model.

    Args:
        models: The models, by the title of their rows.
        positions: Where each window starts.
        heads: Draw a row for each attention head of the GLC module, instead of the gaze.
        max_columns: The maximum number of frames in a row.
        tile_height: The height of a frame, in pixels.

    Returns:
        A uint8 RGB image (H, W, 3).
    """
    for name, model in models.items():
        check_not_forecasting(model.cfg)
        if heads and not (isinstance(model, EncoderModel) and model.cfg.MVIT.FUSION == "glc"):
            raise GlcError(f"--heads: {name} has no GLC module on an MViT backbone.")
        if not heads and not isinstance(model, GazeModel):
            raise GlcError(f"{name} is an action model, which predicts no gaze. Add --heads.")
    titled_rows = [
        row
        for position in positions
        for row in _draw_rows(models, position, heads, max_columns, tile_height)
    ]
    return draw_frame_grid([tiles for tiles, _ in titled_rows], [title for _, title in titled_rows])

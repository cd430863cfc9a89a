"""Drawing of heatmaps, gaze points and frame grids. Images are uint8 RGB of shape (H, W, 3)."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from glc.fileio import atomic_write
from glc.metrics.heatmaps import Region, resample_heatmaps
from glc.structures import MEASURED_GAZE_TYPES, Batch

GREEN = (0, 230, 0)
WHITE = (255, 255, 255)
BLACK = (0, 0, 0)
FONT = cv2.FONT_HERSHEY_SIMPLEX
MIN_TILE_HEIGHT_PIXELS = 192
TILE_GAP_PIXELS = 2
CAPTION_HEIGHT_PIXELS = 22
PEAK_OPACITY = 0.55  # below 1, so that the frame stays visible under a heatmap's peak

# Lookup tables by heatmap level. The colormap has no green, which marks the measured gaze, and
# omits its dark end, which would look like a shadow.
_LEVELS = np.linspace(0, 1, 256)[:, None]
_PLASMA_BGR = cv2.applyColorMap((60 + 195 * _LEVELS).astype(np.uint8), cv2.COLORMAP_PLASMA)
_COLOR_TABLE = _PLASMA_BGR[..., ::-1].copy()
_OPACITY_TABLE = (PEAK_OPACITY * np.sin(_LEVELS * np.pi / 2)).astype(np.float32)


def overlay_heatmap(image: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Return a copy of `image` blended with `heatmap` (h, w), which is min-max normalized."""
    scaled = 255 * (heatmap - heatmap.min()) / (np.ptp(heatmap) + 1e-12)
    levels = resample_heatmaps(torch.from_numpy(scaled).float(), image.shape[:2]).byte().numpy()
    opacity = cv2.LUT(levels, _OPACITY_TABLE)
    colors = cv2.applyColorMap(levels, _COLOR_TABLE)
    return cv2.blendLinear(np.ascontiguousarray(image), colors, 1 - opacity, opacity)


def overlay_region_heatmap(image: np.ndarray, heatmap: np.ndarray, region: Region) -> np.ndarray:
    """Return a copy of `image` with `heatmap` (h, w) over `region`, and the rest dimmed.

    `region` is (left, top, right, bottom), in [0, 1].
    """
    left, top, right, bottom = np.rint(np.multiply(region, image.shape[1::-1] * 2)).astype(int)
    inside = np.s_[top : max(bottom, top + 1), left : max(right, left + 1)]
    result = image // 3
    result[inside] = overlay_heatmap(image[inside], heatmap)
    return result


def _get_dot_geometry(image: np.ndarray, xy: Sequence[float]) -> tuple[tuple[int, int], int]:
    """Return the center and the radius of a dot at `xy`, in pixels."""
    height, width = image.shape[:2]
    short_side = min(height, width)
    radius = max(short_side // 80, min(short_side // 48, 4), 2)
    return (round(xy[0] * width), round(xy[1] * height)), radius


def draw_dot(image: np.ndarray, xy: Sequence[float], color: Sequence[int] = GREEN) -> None:
    """Draw a dot at `xy`, which is in [0, 1], in place."""
    center, radius = _get_dot_geometry(image, xy)
    cv2.circle(image, center, radius + 1, BLACK, cv2.FILLED, cv2.LINE_AA)
    cv2.circle(image, center, radius, color, cv2.FILLED, cv2.LINE_AA)


def draw_ring(image: np.ndarray, xy: Sequence[float]) -> None:
    """Draw a green ring at `xy`, in place. A dot at the same position stays visible inside it."""
    center, radius = _get_dot_geometry(image, xy)
    thickness = max(radius // 2, 2)  # video stores chroma at half resolution
    cv2.circle(image, center, 2 * radius + 1, BLACK, thickness + 2, cv2.LINE_AA)
    cv2.circle(image, center, 2 * radius + 1, GREEN, thickness, cv2.LINE_AA)


def _draw_circle(image: np.ndarray, xy: Sequence[float], radius_px: float) -> None:
    """Draw a thin white circle around `xy`, which is in [0, 1], in place."""
    center, dot_radius = _get_dot_geometry(image, xy)
    thickness = max(dot_radius // 4, 1)
    cv2.circle(image, center, round(radius_px), BLACK, thickness + 2, cv2.LINE_AA)
    cv2.circle(image, center, round(radius_px), WHITE, thickness, cv2.LINE_AA)


def _draw_legend(image: np.ndarray, has_radius: bool, has_measured_gaze: bool) -> None:
    """Draw a legend at the bottom left, in place. Its text shrinks to fit a narrow image."""
    height, width = image.shape[:2]
    _, dot_radius = _get_dot_geometry(image, (0, 0))
    rows: dict[str, Callable[[Sequence[float]], None]] = {}
    rows["Predicted gaze"] = partial(draw_dot, image, color=WHITE)
    if has_radius:
        rows["90% radius"] = partial(_draw_circle, image, radius_px=2 * dot_radius)
    if has_measured_gaze:
        rows["Measured gaze"] = partial(draw_ring, image)

    row_height = 5 * dot_radius + 3
    text_left = row_height + dot_radius
    unit_width = max(cv2.getTextSize(text, FONT, 1, 1)[0][0] for text in rows)
    scale = min(dot_radius / 9, max(width - text_left, 1) / unit_width)
    top = max(height - len(rows) * row_height - dot_radius, 0)
    image[top:, : text_left + round(scale * unit_width) + 2 * dot_radius] //= 3
    for index, (text, draw_symbol) in enumerate(rows.items()):
        y = top + (dot_radius + row_height) // 2 + index * row_height
        draw_symbol((text_left / 2 / width, y / height))
        origin = (text_left, y + round(10 * scale))
        cv2.putText(image, text, origin, FONT, scale, WHITE, max(round(scale), 1), cv2.LINE_AA)


def draw_gaze_overlay(
    image: np.ndarray,
    point: np.ndarray,
    box: np.ndarray,
    heatmap: np.ndarray | None,
    radius_px: float | None,
    has_measured_gaze: bool = False,
) -> np.ndarray:
    """Return a copy of `image` with a prediction and a legend that identifies it as one.

    Args:
        image: The frame.
        point: The predicted x and y (2,), in pixels.
        box: The left, top, right and bottom that the model sees, in pixels. A crop is outlined.
        heatmap: The probabilities (h, w) over `box`, if any.
        radius_px: The calibrated 90% radius, if any.
        has_measured_gaze: Whether the legend also explains the ring of `draw_ring`.
    """
    overlay = image.copy()
    height, width = image.shape[:2]
    left, top, right, bottom = box.round().astype(int).tolist()
    crop = overlay[top:bottom, left:right]
    if heatmap is not None:
        crop[:] = overlay_heatmap(crop, heatmap)
    if crop.shape != image.shape:
        thickness = max(min(width, height) // 360, 1)
        cv2.rectangle(overlay, (left, top), (right - 1, bottom - 1), WHITE, thickness)
    xy = (point[0] / width, point[1] / height)
    if radius_px is not None:
        _draw_circle(overlay, xy, radius_px)
    _draw_legend(overlay, radius_px is not None, has_measured_gaze)
    draw_dot(overlay, xy, WHITE)
    return overlay


def resize_to_height(image: np.ndarray, aspect: Sequence[float], height: int) -> np.ndarray:
    """Return `image` resized to `height` pixels and the aspect ratio `aspect` (width, height)."""
    interpolation = cv2.INTER_AREA if height < image.shape[0] else cv2.INTER_CUBIC
    width = max(round(height * aspect[0] / aspect[1]), 1)
    return cv2.resize(image, (width, height), interpolation=interpolation)


def add_caption(image: np.ndarray, text: str) -> np.ndarray:
    """Return a copy of `image` with `text` in a white strip above it."""
    strip = np.full((CAPTION_HEIGHT_PIXELS, image.shape[1], 3), 255, np.uint8)
    text = text.encode(errors="replace").decode()  # file names need not be UTF-8
    cv2.putText(strip, text, (3, 16), FONT, 0.45, BLACK, 1, cv2.LINE_AA)
    return np.concatenate([strip, image])


def _pad_right(image: np.ndarray, column_count: int) -> np.ndarray:
    return np.pad(image, [(0, 0), (0, column_count), (0, 0)], constant_values=255)


def draw_frame_grid(rows: Sequence[Sequence[np.ndarray]], row_titles: Sequence[str]) -> np.ndarray:
    """Arrange tiles in a grid on a white background, with a title above each row.

    Args:
        rows: One or more rows, each of one or more uint8 RGB tiles (H, W, 3) of equal height.
            Rows may differ in height and length. To label a tile, pass it through `add_caption`.
        row_titles: The title of each row.

    Returns:
        A uint8 RGB image as wide as the widest row.
    """
    row_images = []
    for tiles, title in zip(rows, row_titles, strict=True):
        row = np.concatenate([_pad_right(tile, TILE_GAP_PIXELS) for tile in tiles], 1)
        row_images.append(add_caption(row[:, :-TILE_GAP_PIXELS], title))
    width = max(row.shape[1] for row in row_images)
    return np.concatenate([_pad_right(row, width - row.shape[1]) for row in row_images])


def draw_predictions(
    batch: Batch, heatmaps: np.ndarray, titles: Sequence[str], aspects: Sequence[Sequence[float]]
) -> np.ndarray:
    """Draw a grid of each clip's frames, with predicted heatmaps and the measured gaze in green.

    Args:
        batch: B clips of T frames.
        heatmaps: Probabilities (B, T, h, w).
        titles: The title of each clip's row.
        aspects: The aspect ratio (width, height) of each clip before it was resized to a square.
    """
    height = max(batch.frames.shape[2], MIN_TILE_HEIGHT_PIXELS)
    rows: list[list[np.ndarray]] = [[] for _ in titles]
    for clip_index, tiles in enumerate(rows):
        for frame_index, frame in enumerate(batch.frames[clip_index].numpy()):
            resized = resize_to_height(frame, aspects[clip_index], height)
            tiles.append(overlay_heatmap(resized, heatmaps[clip_index, frame_index]))
            if int(batch.gaze_type[clip_index, frame_index]) in MEASURED_GAZE_TYPES:
                draw_dot(tiles[-1], batch.gaze[clip_index, frame_index].tolist())
    return draw_frame_grid(rows, titles)


def save_image(path: Path, image: np.ndarray) -> None:
    """Write `image` atomically, in the format given by the suffix of `path`."""
    with atomic_write(path) as temporary_path:
        if path.suffix.lower() == ".pdf":
            from matplotlib.image import imsave  # slow to import

            imsave(temporary_path, image, format="pdf")
        else:
            temporary_path.write_bytes(cv2.imencode(path.suffix, image[..., ::-1])[1].tobytes())

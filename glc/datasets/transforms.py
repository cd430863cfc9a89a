"""Spatial transforms. A `View` applies one resize, crop and flip to both pixels and gaze."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from glc.config import Config

Size = tuple[int, int]  # width, height


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize bilinearly without antialiasing, as the released weights expect."""
    if image.shape[1::-1] == size:
        return image
    return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)


@dataclass(frozen=True)
class View:
    """A resize, followed by a square crop and an optional horizontal flip.

    `repr(view)` is hashed into the file names of the feature cache.

    Attributes:
        scaled: The width and height to which a frame of any size is resized.
        left: The x offset of the crop in the resized frame.
        top: The y offset of the crop in the resized frame.
        crop: The side of the crop, in pixels.
        flip: Whether the crop is mirrored.
        exact: If False, one affine warp does all steps. It is twice as fast but rounds differently.
    """

    scaled: Size
    left: int
    top: int
    crop: int
    flip: bool = False
    exact: bool = True

    def pixels(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Transform T images of shape (H, W, ...) into one array (T, crop, crop, ...)."""
        shape = (len(images), self.crop, self.crop, *images[0].shape[2:])
        outputs = np.empty(shape, images[0].dtype)
        for image, output in zip(images, outputs, strict=True):
            if self.exact and not self.flip:
                rows = resize_image(image, self.scaled)[self.top : self.top + self.crop]
                output[:] = rows[:, self.left : self.left + self.crop]
            else:
                cv2.warpAffine(
                    image,
                    self._get_inverse_affine(image),
                    shape[1:3],
                    output,
                    cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                    cv2.BORDER_REPLICATE,
                )
        return outputs

    def _get_inverse_affine(self, image: np.ndarray) -> np.ndarray:
        """Return the (2, 3) matrix that maps pixel centers of the view to those of `image`."""
        x_scale = image.shape[1] / self.scaled[0]
        y_scale = image.shape[0] / self.scaled[1]
        first_column = self.left + self.crop - 1 if self.flip else self.left
        return np.array(
            [
                [-x_scale if self.flip else x_scale, 0, (first_column + 0.5) * x_scale - 0.5],
                [0, y_scale, (self.top + 0.5) * y_scale - 0.5],
            ]
        )

    @property
    def region(self) -> tuple[float, float, float, float]:
        """The crop's left, top, right and bottom, normalized to the frame."""
        width, height = self.scaled
        return (
            self.left / width,
            self.top / height,
            (self.left + self.crop) / width,
            (self.top + self.crop) / height,
        )

    @property
    def frame_region(self) -> tuple[float, float, float, float]:
        """The frame's left, top, right and bottom, normalized to the crop."""
        width, height = self.scaled
        return (
            -self.left / self.crop,
            -self.top / self.crop,
            (width - self.left) / self.crop,
            (height - self.top) / self.crop,
        )

    def get_region_in(self, other: "View") -> np.ndarray:
        """Return `region` normalized to the crop of `other`. A flip swaps left and right."""
        corners = self.view_to_frame(np.array([[0, 0], [1, 1]]))
        top_left, bottom_right = np.reshape(other.region, (2, 2))
        return np.asarray((corners - top_left) / (bottom_right - top_left), np.float32).ravel()

    def frame_to_view(self, xy: np.ndarray) -> np.ndarray:
        """Map normalized positions (..., 2) from the frame to the view, clamped to [0, 1]."""
        clamped = ((xy * np.array(self.scaled) - (self.left, self.top)) / self.crop).clip(0, 1)
        return np.asarray(np.abs(clamped - (self.flip, 0)), np.float32)  # a flip gives 1 - x

    def view_to_frame(self, xy: np.ndarray) -> np.ndarray:
        """Map normalized positions (..., 2) from the view to the frame."""
        unflipped = xy * (-1 if self.flip else 1, 1) + (self.flip, 0)
        return np.asarray((unflipped * self.crop + (self.left, self.top)) / self.scaled)


def get_scaled_size(cfg: Config, size: Size, short_side: int) -> Size:
    """Scale `size` to `short_side`. With DATA.FRAMING whole, the result is square."""
    if cfg.DATA.FRAMING == "whole":
        return short_side, short_side
    return size[0] * short_side // min(size), size[1] * short_side // min(size)


def get_evaluation_view(cfg: Config, size: Size) -> View:
    """Return the center crop (offset rounded up) or the whole frame, as DATA.FRAMING selects."""
    crop = cfg.DATA.TEST_CROP_SIZE
    short_side = crop if cfg.DATA.FRAMING == "whole" else cfg.DATA.TRAIN_JITTER_SCALES[0]
    scaled = get_scaled_size(cfg, size, short_side)
    return View(scaled, (scaled[0] - crop + 1) // 2, (scaled[1] - crop + 1) // 2, crop)


def sample_training_view(
    cfg: Config, size: Size, gaze_xy: np.ndarray, rng: np.random.Generator
) -> View:
    """Draw a random scale and flip, and one of the crops that contain the most gaze points.

    Args:
        cfg: The config.
        size: The width and height of the frame.
        gaze_xy: (N, 2) gaze positions, normalized to the frame.
        rng: The source of all randomness.
    """
    crop = cfg.DATA.TRAIN_CROP_SIZE
    min_side, max_side = cfg.DATA.TRAIN_JITTER_SCALES
    scaled = get_scaled_size(cfg, size, int(rng.integers(min_side, max_side + 1)))
    is_inside = []  # (N, crop offsets) for x, and then for y
    for axis, side in enumerate(scaled):
        position = gaze_xy[:, axis, None] * side - np.arange(side - crop + 1)
        is_inside.append(((position >= 0) & (position <= crop)).astype(np.float32))
    point_counts = is_inside[1].T @ is_inside[0]  # indexed by top and left
    candidates = np.flatnonzero(point_counts == point_counts.max())
    top, left = divmod(int(rng.choice(candidates)), point_counts.shape[1])
    return View(scaled, left, top, crop, cfg.DATA.RANDOM_FLIP and rng.random() < 0.5, exact=False)

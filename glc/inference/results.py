"""The results of prediction: `Estimate` for one frame, and `Prediction` for a video."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glc.datasets.transforms import Size, View
from glc.errors import GlcError
from glc.inference.validation import validate_frame
from glc.metrics.calibration import compute_mass_radii
from glc.metrics.heatmaps import locate_peak
from glc.prediction_files import CSV_COLUMNS
from glc.provenance import Calibration
from glc.visualization.draw import draw_gaze_overlay

if TYPE_CHECKING:
    import pandas as pd


class Estimate(NamedTuple):
    """The predicted gaze in one frame.

    Attributes:
        point: The heatmap's peak (2,), as x and y in pixels from the top left of the displayed
            frame.
        time: The frame's timestamp, in seconds.
        confidence: The probability within 0.1 of the heatmap's side length of the peak. It is
            not calibrated.
        heatmap: Probabilities (h, w) that sum to 1, over `box`.
        box: The region that the model sees (4,), in pixels: left, top, right and bottom.
        radius_90_px: The radius around `point` that holds the true gaze on 90% of fixation
            frames, or None if the weights have no calibration.
    """

    point: np.ndarray
    time: float
    confidence: float
    heatmap: np.ndarray
    box: np.ndarray
    radius_90_px: float | None

    @classmethod
    def from_heatmap(
        cls,
        heatmap: np.ndarray,
        time: float,
        view: View,
        size: Size,
        calibration: Calibration | None,
    ) -> "Estimate":
        """Locate the peak of `heatmap` (h, w), which covers `view` of a frame of `size`."""
        xy, confidence = locate_peak(heatmap)
        box = get_view_box(view, size)
        radius = None
        if calibration is not None:
            [mass_radius] = compute_mass_radii(heatmap[None], xy[None], box[2:] - box[:2])
            radius = calibration.factor * float(mass_radius)
        return cls(view.view_to_frame(xy) * size, float(time), confidence, heatmap, box, radius)

    def draw(self, frame: Any) -> np.ndarray:
        """Return a copy of the uint8 RGB `frame` (H, W, 3) with the overlay of this estimate."""
        image = validate_frame(frame)
        return draw_gaze_overlay(image, self.point, self.box, self.heatmap, self.radius_90_px)


@dataclass(frozen=True)
class Prediction:
    """The predicted gaze in the N frames of a video. `len(prediction)` is N.

    Attributes:
        points: The heatmaps' peaks (N, 2), as x and y in pixels from the top left of the
            displayed frame.
        times: The frames' timestamps (N,), in seconds. They need not start at 0.
        confidence: The probability (N,) within 0.1 of the heatmap's side length of each peak. It
            is not calibrated.
        heatmaps: Float32 probabilities (N, h, w) over `box`, or None if they were not requested.
        view: The resize and crop from a frame to the model's input. `view.pixels(frames)`
            applies it.
        size: The width and height of a frame, in pixels.
        radius_90_px: The radius (N,) around each point that holds the true gaze on 90% of
            fixation frames, or None if the weights have no calibration.
    """

    points: np.ndarray
    times: np.ndarray
    confidence: np.ndarray
    heatmaps: np.ndarray | None
    view: View
    size: Size
    radius_90_px: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.times)

    @property
    def box(self) -> np.ndarray:
        """The region that the heatmaps cover, in pixels: (left, top, right, bottom)."""
        return get_view_box(self.view, self.size)

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the columns of NAME.csv, unrounded. Without a calibration, the radius is NaN."""
        import pandas as pd  # slow to import

        radii = np.nan if self.radius_90_px is None else self.radius_90_px
        columns = [np.arange(len(self)), self.times, *self.points.T, self.confidence, radii]
        return pd.DataFrame(dict(zip(CSV_COLUMNS, columns, strict=True)))

    def draw(self, frame: Any, index: int) -> np.ndarray:
        """Return a copy of `frame` with the point, radius, legend and any heatmap drawn on it.

        Args:
            frame: The uint8 RGB image (H, W, 3), of `size`.
            index: Its index in the video.
        """
        image = validate_frame(frame, self.size)
        if not -len(self) <= index < len(self):
            raise GlcError(f"`index` is {index}, but the prediction has {len(self)} frames.")
        heatmap = None if self.heatmaps is None else self.heatmaps[index]
        radius = None if self.radius_90_px is None else self.radius_90_px[index]
        return draw_gaze_overlay(image, self.points[index], self.box, heatmap, radius)


def get_view_box(view: View, size: Size) -> np.ndarray:
    """Return (left, top, right, bottom) of `view`, in pixels of a frame of `size`."""
    return np.array(view.region) * [*size, *size]

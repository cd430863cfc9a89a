"""Split conformal calibration of the radius around a predicted point that contains the gaze."""

import numpy as np
from numpy.typing import ArrayLike

COVERAGE = 0.9  # of a heatmap by its mass radius, and of fixation frames by the calibrated radius


def compute_mass_radii(heatmaps: np.ndarray, points: np.ndarray, box_size: ArrayLike) -> np.ndarray:
    """Return the smallest radius (N,) around each point that contains 90% of its heatmap.

    A radius is in display pixels, and is at least the longer side of one cell.

    Args:
        heatmaps: Probabilities (N, h, w). Cell i of n is at position i / n.
        points: The circles' centers (N, 2), as x and y normalized to the view.
        box_size: The view's width and height in display pixels.
    """
    _, height, width = heatmaps.shape
    cell_width, cell_height = np.divide(box_size, (width, height))
    radii = np.empty(len(heatmaps))
    for index, (heatmap, (x, y)) in enumerate(zip(heatmaps, points, strict=True)):
        dx = (np.arange(width) - x * width) * cell_width
        dy = (np.arange(height)[:, None] - y * height) * cell_height
        squared_distances = (dx**2 + dy**2).ravel()
        order = squared_distances.argsort()
        masses = heatmap.ravel()[order].cumsum(dtype=np.float64)
        radii[index] = squared_distances[order[np.argmax(masses >= COVERAGE * masses[-1])]] ** 0.5
    return radii.clip(min=max(cell_width, cell_height))


def compute_factor(errors: np.ndarray, mass_radii: np.ndarray) -> float:
    """Return the multiple of `mass_radii` (N,) that contains 90% of `errors` (N,), in pixels."""
    return float(np.quantile(errors / mass_radii, COVERAGE))

"""Gaze heatmaps: labels, peaks and resampling. Cell i of n is at position i / n."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Region = Sequence[float]  # left, top, right and bottom, where the heatmap spans [0, 1]
FULL_REGION = (0.0, 0.0, 1.0, 1.0)
CONFIDENCE_RADIUS = 0.1  # as a fraction of the view's side: two standard deviations of a label
PAPER_GRID_SIZE = 64
# On the paper's grid. Both are scaled for other grids.
LABEL_SIGMA_CELLS = 3.2
LABEL_RADIUS_CELLS = 9


def get_label_grid(size: Sequence[int]) -> tuple[int, int]:
    """Return the grid (h, w) on which every method is scored, for a view of `size` (H, W)."""
    return size[0] // 4, size[1] // 4


def _get_label_radius(cell_count: int) -> int:
    return max(round(LABEL_RADIUS_CELLS * cell_count / PAPER_GRID_SIZE), 1)


def _make_gaussian_profile(position: Tensor, cell_count: int) -> Tensor:
    """Return a truncated Gaussian (..., cell_count) that sums to one, at each position (...)."""
    scale = cell_count / PAPER_GRID_SIZE
    center = (position.clamp(0, 1) * cell_count).round()[..., None]
    distance = (torch.arange(cell_count, device=position.device) - center).abs()
    is_inside = distance <= _get_label_radius(cell_count)
    logits = -0.5 * (distance / (LABEL_SIGMA_CELLS * scale)) ** 2
    return logits.where(is_inside, -math.inf).softmax(-1)


def make_gaze_labels(gaze: Tensor, grid: Sequence[int], labelled: Tensor | None = None) -> Tensor:
    """Return Gaussian labels (..., h, w) that each sum to one.

    Args:
        gaze: Positions (..., 2), as x and y in [0, 1]. NaN gives a uniform label.
        grid: h and w.
        labelled: A mask (...), as in `Batch`. False gives a uniform label.
    """
    height, width = grid
    is_known = gaze.isfinite().all(-1) if labelled is None else labelled & gaze.isfinite().all(-1)
    x, y = gaze.float().nan_to_num().unbind(-1)
    rows = _make_gaussian_profile(y, height).where(is_known[..., None], 1 / height)
    columns = _make_gaussian_profile(x, width).where(is_known[..., None], 1 / width)
    return rows[..., :, None] * columns[..., None, :]


def _make_label_window(position: Tensor, cell_count: int) -> tuple[Tensor, Tensor]:
    """Return the indices (N, k) that contain each position's Gaussian, and its values (N, k)."""
    radius = _get_label_radius(cell_count)
    size = min(2 * radius + 1, cell_count)
    start = ((position * cell_count).round().long() - radius).clamp(0, cell_count - size)
    indices = start[:, None] + torch.arange(size, device=position.device)
    return indices, _make_gaussian_profile(position, cell_count).gather(1, indices)


def make_sparse_labels(gaze: Tensor, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the flat cell indices (N, k) outside which `make_gaze_labels` is 0, and its values.

    Args:
        gaze: Positions (N, 2), as x and y in [0, 1].
        grid: h and w.
    """
    height, width = grid
    rows, row_weights = _make_label_window(gaze[:, 1], height)
    columns, column_weights = _make_label_window(gaze[:, 0], width)
    indices = (rows * width)[:, :, None] + columns[:, None, :]
    values = row_weights[:, :, None] * column_weights[:, None, :]
    return indices.flatten(1), values.flatten(1)


def find_gaze_cells(gaze: Tensor, grid: Sequence[int]) -> Tensor:
    """Return the flat index (N,) of the cell nearest to each position (N, 2)."""
    height, width = grid
    columns = (gaze[:, 0] * width).round().clamp(0, width - 1).long()
    rows = (gaze[:, 1] * height).round().clamp(0, height - 1).long()
    return rows * width + columns


def find_peaks(heatmaps: Tensor) -> Tensor:
    """Return the argmax (..., 2) of `heatmaps` (..., h, w), as x and y in [0, 1]."""
    height, width = heatmaps.shape[-2:]
    row = heatmaps.amax(-1).argmax(-1)  # several times faster than an argmax over all cells
    row_values = heatmaps.gather(-2, row[..., None, None].expand(*row.shape, 1, width))
    return torch.stack([row_values[..., 0, :].argmax(-1) / width, row / height], -1)


def _find_peak_cells(heatmaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column (N,) of each argmax, or of the center if a heatmap is flat."""
    _, height, width = heatmaps.shape
    cells = heatmaps.reshape(-1, height * width)
    indices = cells.argmax(1)
    is_flat = indices == cells.argmin(1)
    return np.divmod(np.where(is_flat, height // 2 * width + width // 2, indices), width)


def _refine_peaks(profiles: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the peaks (N,) in [0, 1] of Gaussians through `indices` and their two neighbors."""
    frame_count, cell_count = profiles.shape
    neighbors = (indices + np.array([[-1], [0], [1]])) % cell_count
    left, middle, right = np.log(profiles[np.arange(frame_count), neighbors].astype(float) + 1e-30)
    offsets = (right - left) / (2 * (2 * middle - left - right) + 1e-12)
    is_interior = (indices > 0) & (indices < cell_count - 1)
    return np.asarray((indices + offsets * is_interior) / cell_count)


def locate_peaks(heatmaps: np.ndarray) -> np.ndarray:
    """Return the sub-cell peaks (N, 2) of probabilities (N, h, w), as x and y in [0, 1].

    The peak of a flat heatmap is the center.
    """
    rows, columns = _find_peak_cells(heatmaps)
    frames = np.arange(len(heatmaps))
    x = _refine_peaks(heatmaps[frames, rows], columns)
    y = _refine_peaks(heatmaps[frames, :, columns], rows)
    return np.stack([x, y], 1)


def locate_peak(heatmap: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `locate_peaks` (2,) of one heatmap (h, w), and the mass within CONFIDENCE_RADIUS."""
    height, width = heatmap.shape
    row, column = _find_peak_cells(heatmap[None])
    dx = (np.arange(width) - column) / width
    dy = (np.arange(height)[:, None] - row) / height
    confidence = float(heatmap[dx**2 + dy**2 <= CONFIDENCE_RADIUS**2].sum())
    return locate_peaks(heatmap[None])[0], min(confidence, 1.0)


def _make_resampling_matrix(input_size: int, output_size: int, start: float, end: float) -> Tensor:
    """Return antialiased linear interpolation weights (output_size, input_size) for one axis."""
    step = (end - start) * input_size / output_size
    position = start * input_size + step * torch.arange(output_size, dtype=torch.float64)[:, None]
    distance = (position.clamp(0, input_size - 1) - torch.arange(input_size)).abs()
    weights = (1 - distance / max(step, 1)).clamp_min(0)
    is_inside = (position > -step / 2) & (position <= input_size - step / 2)
    return weights / weights.sum(1, keepdim=True) * is_inside


def resample_heatmaps(
    heatmaps: Tensor, grid: Sequence[int], region: Region = FULL_REGION
) -> Tensor:
    """Resample a region of each heatmap to (..., *grid).

    Args:
        heatmaps: Float values (..., h, w).
        grid: The output's height and width.
        region: The part to resample. Beyond [0, 1] the output is zero.
    """
    left, top, right, bottom = region
    rows = _make_resampling_matrix(heatmaps.shape[-2], grid[0], top, bottom).to(heatmaps)
    columns = _make_resampling_matrix(heatmaps.shape[-1], grid[1], left, right).to(heatmaps)
    with torch.autocast(heatmaps.device.type, enabled=False):
        return rows @ heatmaps @ columns.T


def resize_log_probabilities(
    log_probabilities: Tensor, grid: Sequence[int], region: Region = FULL_REGION
) -> Tensor:
    """Apply `resample_heatmaps` to log-probabilities (..., h, w), and renormalize them."""
    if tuple(log_probabilities.shape[-2:]) == tuple(grid) and tuple(region) == FULL_REGION:
        return log_probabilities
    resized = resample_heatmaps(log_probabilities.float().exp(), grid, region).clamp_min(1e-30)
    return (resized / resized.sum((-2, -1), keepdim=True)).log()

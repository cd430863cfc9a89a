"""The per-frame formulas of the built-in gaze metrics. Each is a function of a `FrameBatch`."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from glc.metrics.heatmaps import (
    LABEL_SIGMA_CELLS,
    PAPER_GRID_SIZE,
    find_gaze_cells,
    find_peaks,
    make_sparse_labels,
)

# 0 to 0.07 in steps of 0.002, then to 1 in steps of 0.02.
THRESHOLDS = np.concatenate([np.arange(36) / 500, np.arange(4, 51) / 50])
KL_EPSILON = 2.2204e-16


class FrameBatch:
    """Predictions for N frames, with the intermediate values that several metrics share.

    Attributes:
        log_probabilities: The predictions, (N, h, w).
        gaze: The true gaze (N, 2), as x and y in [0, 1].
        negatives: The distribution (N, h * w) of other recordings' gaze, or None.
        heatmaps: Probabilities (N, h, w).
        cells: The same, flattened to (N, h * w).
        grid_size: w and h, (2,).
        scaled: `cells` after min-max normalization.
        scaled_mean: The mean (N, 1) of `scaled`.
        scaled_std: Its standard deviation (N, 1), or Inf if it is flat, so that z-scores are 0.
        centroid: The center of mass (N, 2) of `scaled`, as x and y in cells.
        gaze_cell: The index (N, 1) of the cell that contains the gaze.
        at_gaze: The probability (N, 1) of that cell.
        gaze_order: (N, h * w): 1 where a cell is below `at_gaze`, -1 above it, and 0 if tied.
        label_cells: The indices (N, k) of the cells outside which the Gaussian label is 0.
        labels: The label (N, k) in those cells.
        at_label: The probabilities (N, k) of those cells, where each heatmap sums to exactly 1.
    """

    def __init__(
        self, log_probabilities: Tensor, gaze: Tensor, negatives: Tensor | None = None
    ) -> None:
        _, height, width = log_probabilities.shape
        self.log_probabilities = log_probabilities
        self.gaze = gaze
        self.negatives = negatives
        self.heatmaps = log_probabilities.exp()
        self.cells = self.heatmaps.flatten(1)
        self.grid_size = gaze.new_tensor([width, height])

        minimum = self.cells.amin(1, keepdim=True)
        divisor = self.cells.amax(1, keepdim=True) - minimum + 1e-6
        self.scaled = (self.cells - minimum).div_(divisor)
        marginals = [self.scaled.view(-1, height, width).sum(axis) for axis in (1, 2)]
        centroid = torch.stack([_compute_centroid(marginal) for marginal in marginals], 1)
        self.centroid = centroid.where(centroid.isfinite(), self.grid_size / 2)  # NaN if flat
        self.scaled_mean = marginals[0].sum(1, keepdim=True) / (height * width)
        std = (self.scaled - self.scaled_mean).norm(dim=1, keepdim=True) / math.sqrt(height * width)
        self.scaled_std = std.masked_fill(std == 0, math.inf)

        self.gaze_cell = find_gaze_cells(gaze, (height, width))[:, None]
        self.at_gaze = self.cells.gather(1, self.gaze_cell)
        self.gaze_order = (self.at_gaze - self.cells).sign_()

        self.label_cells, self.labels = make_sparse_labels(gaze, (height, width))
        total = (minimum + self.scaled_mean * divisor) * (height * width)
        self.at_label = self.cells.gather(1, self.label_cells).div_(total)

    def compute_z_scores(self, cell_indices: Tensor) -> Tensor:
        """Return the standardized heatmaps (N, k) at `cell_indices` (N, k)."""
        return (self.scaled.gather(1, cell_indices) - self.scaled_mean) / self.scaled_std


def _compute_centroid(marginal: Tensor) -> Tensor:
    """Return the mean cell index (N,) under the weights `marginal` (N, cells)."""
    indices = torch.arange(marginal.shape[1], device=marginal.device).double()
    return marginal.double() @ indices / marginal.double().sum(1)


@cache
def _get_blurred_impulses(cell_count: int) -> Tensor:
    """Return (cells, cells), where row i is an impulse at i after a Gaussian blur.

    The kernel is truncated at 4 sigma, and the edges are reflected.
    """
    sigma = LABEL_SIGMA_CELLS * cell_count / PAPER_GRID_SIZE
    radius = int(4 * sigma + 0.5)
    offsets = torch.arange(-radius, radius + 1)
    kernel = torch.exp(-0.5 / sigma**2 * offsets.double() ** 2)
    indices = (torch.arange(cell_count)[:, None] + offsets) % (2 * cell_count)
    indices = torch.minimum(indices, 2 * cell_count - 1 - indices)
    weights = (kernel / kernel.sum()).expand(indices.shape)
    blur = torch.zeros(cell_count, cell_count, dtype=torch.float64)
    return blur.scatter_add_(1, indices, weights).T.contiguous()


def _count_above_thresholds(bins: Tensor, weights: Tensor) -> Tensor:
    """Return the sum (N, thresholds) of the `weights` (N, k) of the cells above each threshold."""
    histogram = weights.new_zeros(len(bins), len(THRESHOLDS) + 1).scatter_add_(1, bins, weights)
    cumulative = histogram.cumsum(1)
    return cumulative[:, -1:] - cumulative[:, :-1]


def compute_curves(frames: FrameBatch) -> Tensor:
    """Return (N, 2 * thresholds): the recall, then the precision, at each of THRESHOLDS."""
    scaled = frames.scaled
    is_positive = frames.labels.clone().gt_(0.001 * PAPER_GRID_SIZE**2 / scaled.shape[1])
    # The number of THRESHOLDS below each cell's value.
    bins = (500 * scaled).clamp_max_((50 * scaled).add_(32)).ceil_().long()
    predicted = _count_above_thresholds(bins, scaled.new_ones(()).expand(bins.shape))
    hits = _count_above_thresholds(bins.gather(1, frames.label_cells), is_positive)
    recall = hits / (is_positive.sum(1, keepdim=True) + 1e-6)
    precision = hits / (predicted + 1e-6)
    return torch.cat([recall, precision], 1)


def compute_aae(frames: FrameBatch) -> Tensor:
    """Return the degrees between the centroid and the gaze, for a field of view of 60 degrees."""
    depth = torch.full_like(frames.centroid[:, :1], 0.5 / math.tan(math.radians(30)))
    predicted_rays = torch.cat([frames.centroid / frames.grid_size - 0.5, depth], 1)
    true_rays = torch.cat([frames.gaze.double() - 0.5, depth], 1)
    cross_norm = torch.linalg.cross(predicted_rays, true_rays).norm(dim=1)
    return torch.atan2(cross_norm, (predicted_rays * true_rays).sum(1)).rad2deg()


def compute_paper_auc(frames: FrameBatch) -> Tensor:
    """Return the fraction of cells that a Gaussian at the centroid ranks no higher than the gaze.

    The Gaussian is an outer product, so its cells are ranked without materializing it.
    """
    _, height, width = frames.heatmaps.shape
    profiles = []
    at_gaze = torch.ones_like(frames.centroid[:, :1])
    for axis, cell_count in enumerate((width, height)):
        impulses = _get_blurred_impulses(cell_count).to(at_gaze.device)
        profiles.append(impulses.index_select(0, frames.centroid[:, axis].long()))
        gaze_index = (frames.gaze[:, axis, None] * (cell_count - 1)).round().long()
        at_gaze = at_gaze * profiles[axis].gather(1, gaze_index)
    # The tolerance keeps cells at the gaze's distance from the centroid tied with it.
    bounds = (at_gaze * (1 + 1e-9) / profiles[1]).nan_to_num(math.inf)
    counts_not_above = torch.searchsorted(profiles[0].sort(1).values, bounds, right=True)
    return counts_not_above.sum(1) / (height * width)


def compute_rank_auc(frames: FrameBatch) -> Tensor:
    """Return the fraction of cells below the gaze's cell. Ties count half."""
    return 0.5 + frames.gaze_order.mean(1) / 2


def compute_shuffled_auc(frames: FrameBatch) -> Tensor:
    """Return the fraction of negatives below the gaze's cell, or NaN if there are none."""
    if frames.negatives is None:
        return frames.gaze.new_full([len(frames.gaze)], math.nan)
    return 0.5 + (frames.gaze_order * frames.negatives).sum(1) / frames.negatives.sum(1) / 2


def compute_nss(frames: FrameBatch) -> Tensor:
    """Return the normalized scanpath saliency: the z-score of the gaze's cell."""
    return frames.compute_z_scores(frames.gaze_cell)[:, 0]


def compute_cc(frames: FrameBatch) -> Tensor:
    """Return the Pearson correlation of the heatmap and the label, or 0 if either is flat."""
    covariance = (frames.compute_z_scores(frames.label_cells) * frames.labels).sum(1)
    label_variance = frames.cells.shape[1] * frames.labels.square().sum(1) - 1
    return (covariance / label_variance.sqrt()).where(label_variance > 0, 0)


def compute_sim(frames: FrameBatch) -> Tensor:
    """Return the histogram intersection of the heatmap and the label."""
    return torch.minimum(frames.at_label, frames.labels).sum(1)


def compute_kl(frames: FrameBatch) -> Tensor:
    """Return KL(label || heatmap) in nats, regularized as in the MIT saliency benchmark."""
    log_ratio = (frames.labels / (frames.at_label + KL_EPSILON)).add_(KL_EPSILON).log_()
    return (frames.labels * log_ratio).sum(1)


def compute_peak_distance(frames: FrameBatch) -> Tensor:
    return (find_peaks(frames.heatmaps) - frames.gaze).norm(dim=1)


def compute_log2_likelihood(frames: FrameBatch) -> Tensor:
    return frames.at_gaze[:, 0].clamp_min(1e-12).log2()

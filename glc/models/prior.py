"""The center prior: one 2-D Gaussian fitted to the training fixations."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from glc.errors import GlcError

MIN_VARIANCE = 1e-4  # keeps the covariance invertible when all fixations are collinear


class GaussianPrior(nn.Module):
    """A Gaussian over (x, y) in [0, 1] of the test view. Its parameters are buffers."""

    mean: Tensor
    covariance: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.full((2,), 0.5))
        self.register_buffer("covariance", torch.eye(2))

    def fit_points(self, point_arrays: Iterable[np.ndarray]) -> None:
        """Fit the mean and covariance to arrays (N, 2) of fixation coordinates in [0, 1]."""
        points = np.concatenate(list(point_arrays))
        if not len(points):
            raise GlcError("Cannot fit the center prior: no training frame is a fixation.")
        self.mean.copy_(torch.from_numpy(points.mean(0, np.float64)))
        self.covariance.copy_(torch.from_numpy(np.cov(points.T, ddof=0) + MIN_VARIANCE * np.eye(2)))

    def compute_log_probabilities(
        self, grid: Sequence[int], region: Tensor | None = None
    ) -> Tensor:
        """Return the log-probability of each grid cell: (h, w), or (B, h, w) with `region`.

        Args:
            grid: The heatmap size (h, w).
            region: The part of the test view that each grid covers, (B, 4) as in `Batch.region`.
        """
        y, x = (torch.arange(size, device=self.mean.device) / size for size in grid)
        if region is not None:
            left, top, right, bottom = region[..., None].unbind(-2)
            x = left + (right - left) * x
            y = top + (bottom - top) * y
        dx = x[..., None, :] - self.mean[0]
        dy = y[..., :, None] - self.mean[1]
        (xx, xy), (_, yy) = self.covariance
        mahalanobis_squared = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (xx * yy - xy**2)
        log_probabilities = (-mahalanobis_squared / 2).flatten(-2).log_softmax(-1)
        return log_probabilities.view(mahalanobis_squared.shape)

"""Graph-Based Visual Saliency (Harel, Koch and Perona, 2006), with its toolbox's defaults.

Nothing is trained. Both Markov chains are reversible, so their equilibria have closed forms.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from glc.baselines import check_model_arg
from glc.config import Config
from glc.metrics.heatmaps import get_label_grid
from glc.models.interface import GazeModel, get_model_args, register_model, to_unit_range

MIN_SIDE_PIXELS = 128  # smaller images are upscaled, because the pyramid needs this size
GABOR_RADIUS_PIXELS = 13
MIN_FEATURE_RANGE = 2e-5  # a feature map with a smaller range contains only rounding errors
FRAMES_PER_CHUNK = 8
PYRAMID_TAPS = (1, 5, 10, 10, 5, 1)
RGB_TO_LMS = [[18.325, 44.601, 7.462], [4.095, 28.201, 6.661], [0.0211, 0.1033, 1.0526]]
# A feature's scale has no effect, so L + M is scaled to the magnitude of the other two.
LMS_TO_DKL = [
    [1 / 54.23, 1 / 54.23, 0],
    [1 / 34.92, -1 / 19.31, 0],
    [-1 / 54.23, -1 / 54.23, 1 / 0.5856],
]


def _compute_gaussian(distance: Tensor, sigma: float) -> Tensor:
    return torch.exp(-0.5 * (distance / sigma) ** 2)


def _make_gabor_kernels() -> Tensor:
    """Return (8, 1, 27, 27): the even kernels at 0, 45, 90 and 135 degrees, then the odd ones."""
    x = torch.arange(-GABOR_RADIUS_PIXELS, GABOR_RADIUS_PIXELS + 1.0)
    y = x[:, None]
    angle = math.pi / 4 * torch.arange(4.0)[:, None, None]
    rotated_x = x * angle.cos() + y * angle.sin()
    rotated_y = y * angle.cos() - x * angle.sin()
    envelope = _compute_gaussian(rotated_x, 2) * _compute_gaussian(rotated_y, 4)
    kernels = torch.cat([envelope * (2 * rotated_x).cos(), envelope * (2 * rotated_x).sin()])
    kernels = kernels - kernels.mean((1, 2), keepdim=True)
    return F.normalize(kernels.flatten(1)).view_as(kernels)[:, None]


def _apply_separable_filter(maps: Tensor, taps: Tensor, stride: int = 1) -> Tensor:
    """Filter maps (..., h, w) along both axes. At a border, the remaining taps are renormalized."""

    def make_matrix(size: int) -> Tensor:
        impulses = torch.eye(size, device=maps.device)[:, None]
        weights = F.conv1d(impulses, taps[None, None], None, stride, (len(taps) - 1) // 2)[:, 0]
        return weights / weights.sum(0)

    return make_matrix(maps.shape[-2]).T @ (maps @ make_matrix(maps.shape[-1]))


def _resize_bicubic(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize with antialiasing, like MATLAB's imresize."""
    return F.interpolate(maps, tuple(size), mode="bicubic", antialias=True)


def _normalize_min_max(maps: Tensor) -> Tensor:
    maps = maps - maps.amin((-2, -1), keepdim=True)
    return maps / maps.amax((-2, -1), keepdim=True).clamp_min(1e-30)


def _attenuate_borders(maps: Tensor, border: int) -> Tensor:
    """Multiply the n-th row and column from each edge by n / (border + 1), up to 1."""
    border = min(border, min(maps.shape[-2:]) // 2)
    rows, columns = (
        (torch.arange(1, size + 1, device=maps.device) / (border + 1)).clamp_max(1)
        for size in maps.shape[-2:]
    )
    return maps * (rows * rows.flip(0))[:, None] * (columns * columns.flip(0))


def _compute_proximity(maps: Tensor, sigma_fraction: float) -> Tensor:
    """Return the Gaussian (h w, h w) of the distance between each pair of cells."""
    axes = [torch.arange(size, device=maps.device) for size in maps.shape[-2:]]
    sigma = sigma_fraction * sum(maps.shape[-2:]) / 2
    return torch.kron(*(_compute_gaussian(axis[:, None] - axis, sigma) for axis in axes))


def compute_activation(maps: Tensor) -> Tensor:
    """Return the equilibrium of the Markov chain with edge weights proximity * |X(i) - X(j)|.

    A cell's probability is proportional to the sum of its edge weights. Since |a - b| equals
    2 max(a, b) - a - b, only the maximum is computed pairwise, in chunks that fit in a CPU cache.

    Args:
        maps: Feature maps X (..., h, w). The result has the same shape.
    """
    proximity = _compute_proximity(maps, 0.15)
    values = maps.flatten(-2).flatten(0, -2)
    values = (values - values.mean(1, keepdim=True)).T.contiguous()  # (cells, maps)
    chunk_size = max((1 << 20 if maps.is_cpu else 1 << 26) // values.numel(), 1)
    chunks = zip(
        proximity[:, None].split(chunk_size), values[:, None].split(chunk_size), strict=True
    )
    maximum_sums = torch.cat([rows @ torch.maximum(cells, values) for rows, cells in chunks])[:, 0]
    weights = 2 * maximum_sums - proximity @ values - proximity.sum(1, keepdim=True) * values
    weights = weights.clamp_min(0).where(values.amax(0) - values.amin(0) > MIN_FEATURE_RANGE, 1)
    return (weights / weights.sum(0)).T.reshape(maps.shape)


def normalize_activation(maps: Tensor) -> Tensor:
    """Return the equilibrium of the Markov chain with edge weights proximity * A(j).

    Args:
        maps: Activation maps A (..., h, w). The result has the same shape, and sharper peaks.
    """
    values = maps.flatten(-2)
    return F.normalize(values * (values @ _compute_proximity(maps, 0.06)), 1, -1).view(maps.shape)


class GBVS(GazeModel):
    """Computes each frame's saliency independently.

    Args:
        map_size: The longer side of the feature maps, in cells. The cost grows with its fourth
            power.
        graph_normalisation: Whether activation maps are normalized by the second Markov chain.
            Otherwise they are raised to the power 1.5.
    """

    requires_training = False
    gabor: Tensor
    pyramid_filter: Tensor  # low-pass, applied before each downsampling
    rgb_to_dkl: Tensor

    def __init__(self, *, map_size: int = 32, graph_normalisation: bool = False) -> None:
        super().__init__()
        is_valid = isinstance(map_size, int) and 8 <= map_size <= 64
        check_model_arg("map_size", map_size, is_valid, "an integer from 8 to 64")
        self.map_size = map_size
        self.graph_normalisation = graph_normalisation
        self.register_buffer("gabor", _make_gabor_kernels(), persistent=False)
        self.register_buffer("pyramid_filter", torch.tensor(PYRAMID_TAPS) / 32, persistent=False)
        self.register_buffer(
            "rgb_to_dkl", torch.tensor(LMS_TO_DKL) @ torch.tensor(RGB_TO_LMS), persistent=False
        )

    def forward(self, video: Tensor) -> Tensor:
        batch_size, _, frame_count, height, width = video.shape
        grid = get_label_grid((height, width))
        chunks = video.transpose(1, 2).flatten(0, 1).split(FRAMES_PER_CHUNK)
        with torch.autocast(video.device.type, enabled=False):  # the activation needs float32
            maps = [self.compute_saliency(to_unit_range(chunk).float(), grid) for chunk in chunks]
        saliency = torch.cat(maps).unflatten(0, (batch_size, frame_count)) + 1e-6
        return (saliency / saliency.sum((2, 3), keepdim=True)).log()

    def compute_saliency(self, images: Tensor, size: Sequence[int]) -> Tensor:
        """Map RGB images (N, 3, H, W) in [0, 1] to saliency maps (N, *size) in [0, 1]."""
        maps = compute_activation(self.compute_feature_maps(images))
        maps = normalize_activation(maps) if self.graph_normalisation else maps**1.5
        master_map = _attenuate_borders(maps.sum(1, keepdim=True), self.map_size // 8)
        sigma = 0.02 * self.map_size
        radius = round(2 * sigma)
        taps = _compute_gaussian(torch.arange(-radius, radius + 1, device=maps.device), sigma)
        blurred = _apply_separable_filter(_normalize_min_max(master_map), taps)
        return _normalize_min_max(_resize_bicubic(blurred, size))[:, 0]

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """Compute 8 features at each of the scales 1/4, 1/8 and 1/16.

        Args:
            images: RGB images (N, 3, H, W) in [0, 1].

        Returns:
            Feature maps (N, 24, h, w), whose longer side is `map_size`.
        """
        size = images.shape[2:]
        if min(size) < MIN_SIDE_PIXELS:
            images = _resize_bicubic(images, [side * MIN_SIDE_PIXELS // min(size) for side in size])
        grid = [max(round(side * self.map_size / max(size)), 1) for side in size]
        pyramid = [torch.cat([images.amax(1, keepdim=True), images], 1)]
        for _ in range(4):
            pyramid.append(_apply_separable_filter(pyramid[-1], self.pyramid_filter, stride=2))
        return torch.cat(
            [_resize_bicubic(self._compute_features(level), grid) for level in pyramid[2:]], 1
        )

    def _compute_features(self, level: Tensor) -> Tensor:
        """Map intensity and RGB (N, 4, h, w) to intensity, 4 orientations and 3 DKL colors."""
        intensity, rgb = level.split([1, 3], 1)
        centered = intensity - intensity.mean((2, 3), keepdim=True)  # only for numerical accuracy
        padded = F.pad(centered, [GABOR_RADIUS_PIXELS] * 4, "replicate")
        even, odd = F.conv2d(padded, self.gabor).abs().chunk(2, 1)
        colors = torch.einsum("dc,nchw->ndhw", self.rgb_to_dkl, rgb.square())
        return torch.cat(
            [intensity, _attenuate_borders(even + odd, GABOR_RADIUS_PIXELS), colors], 1
        )


@register_model("gbvs")
def build_gbvs(cfg: Config) -> GBVS:
    return GBVS(**get_model_args(cfg, GBVS))

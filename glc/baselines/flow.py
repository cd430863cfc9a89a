"""Optical flow between consecutive frames of a window, computed with OpenCV's DIS.

A frame's flow is the displacement of each of its pixels since the previous frame. The first frame
repeats the second's flow. Prediction computes flow from the video; training reads it from a cache.
"""

from collections.abc import Sequence
from functools import partial
from itertools import batched, pairwise

import cv2
import numpy as np
import torch
from torch import Tensor

from glc.cache import Arrays, load_or_compute
from glc.datasets.clips import Clip, hash_names
from glc.datasets.dataset import ClipDataset
from glc.datasets.pack import get_frames_file
from glc.datasets.sampling import Window, WindowSampler
from glc.datasets.transforms import Size, get_evaluation_view, resize_image
from glc.models.interface import to_unit_range
from glc.structures import Batch

GRID_CELLS = 64  # per side of the view: a quarter of the paper's crop, DIS's default finest scale
MAX_FLOW_CELLS = 16  # larger displacements are clipped
READ_BATCH_FRAMES = 48  # full-size frames in memory at once


def _to_grayscale(image: np.ndarray, size: Size) -> np.ndarray:
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)


def _compute_quantized_flow(previous: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Return int8 flow (h, w, 2) on a square-root scale, which keeps slow motion precise."""
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    dis.setFinestScale(0)
    flow = -dis.calc(current, previous, None).clip(-MAX_FLOW_CELLS, MAX_FLOW_CELLS)
    quantized = np.rint(127 * np.sign(flow) * np.sqrt(np.abs(flow) / MAX_FLOW_CELLS))
    return np.asarray(quantized, np.int8)


def _dequantize_flow(quantized: np.ndarray, size: Size) -> np.ndarray:
    """Return float32 flow (h, w, 2) on the same grid, in pixels of an image of `size`."""
    root = quantized.astype(np.float32) / 127
    flow = root * np.abs(root) * MAX_FLOW_CELLS * np.divide(size, quantized.shape[1::-1])
    return np.asarray(flow, np.float32)


def _get_frame_pairs(indices: Sequence[int]) -> list[tuple[int, int]]:
    """Return, for each frame of a window, the two frames between which its flow is computed."""
    pairs = list(pairwise(indices)) or [(indices[0], indices[0])]
    return [pairs[0], *pairs][: len(indices)]


def compute_optical_flow(video: Tensor) -> Tensor:
    """Compute optical flow on the CPU.

    Args:
        video: RGB video (B, 3, T, H, W), uint8 or float in [0, 1].

    Returns:
        The x and y displacements (B, 2, T, H, W) in pixels, on the device of `video`.
    """
    clips = (255 * to_unit_range(video.detach())).round().clamp(0, 255).byte().movedim(1, -1)
    size = (video.shape[4], video.shape[3])
    pairs = _get_frame_pairs(range(video.shape[2]))
    flows = []
    for frames in clips.cpu().contiguous().numpy():
        gray = [_to_grayscale(frame, (GRID_CELLS, GRID_CELLS)) for frame in frames]
        quantized = {(a, b): _compute_quantized_flow(gray[a], gray[b]) for a, b in set(pairs)}
        flows.append([resize_image(_dequantize_flow(quantized[p], size), size) for p in pairs])
    return torch.from_numpy(np.array(flows)).movedim(-1, 1).to(video.device)


def get_batch_flow(batch: Batch) -> Tensor:
    """Return the flow (B, 2, T, H, W) that `FlowDataset` added to `batch`, or else compute it."""
    return batch.extras if batch.extras.numel() else compute_optical_flow(batch.video)


class FlowDataset(ClipDataset):
    """Adds optical flow (2, T, H, W) to each training sample, as `Batch.extras`.

    The cache contains the flow of uncropped frames, which is scaled, cropped and flipped with them.
    """

    def sample(self, clip_index: int, window: Window) -> Batch:
        sample = super().sample(clip_index, window)
        if not self.training:
            return sample
        cached = self._load_clip_flow(self.clips[clip_index])
        rows = {(a, b): row for row, (a, b) in enumerate(cached["pairs"].tolist())}
        fields = [cached["codes"][rows[pair]] for pair in _get_frame_pairs(window.frames.tolist())]
        flow = window.view.pixels([_dequantize_flow(field, window.view.scaled) for field in fields])
        if window.view.flip:
            flow[..., 0] *= -1
        return sample._replace(extras=torch.from_numpy(flow).movedim(-1, 0).half())

    def _load_clip_flow(self, clip: Clip) -> Arrays:
        """Return the cached flow of every frame pair that a training window can contain."""
        view = get_evaluation_view(self.cfg, clip.size)
        width, height = (round(side * GRID_CELLS / view.crop) for side in view.scaled)
        sampler = WindowSampler.from_clip(self.cfg, clip)
        windows = map(sampler.get_window_from, sampler.get_start_frames())
        pairs = sorted({p for window in windows for p in _get_frame_pairs(window.frames.tolist())})

        source = get_frames_file(self.cfg, clip)
        key = hash_names([repr((clip.name, clip.start, view.scaled, width, height, pairs))])
        compute = partial(self._compute_clip_flow, clip, pairs, view.scaled, (width, height))
        return load_or_compute(f"flow/{key[:32]}", [source], compute)

    def _compute_clip_flow(
        self, clip: Clip, pairs: list[tuple[int, int]], scaled_size: Size, grid_size: Size
    ) -> Arrays:
        """Return the frame `pairs` (P, 2), and their quantized flow (P, h, w, 2) as `codes`."""
        gray = {}
        for indices in batched(np.unique(pairs).tolist(), READ_BATCH_FRAMES):
            for index, frame in zip(indices, self.source.read(clip, list(indices)), strict=True):
                gray[index] = _to_grayscale(resize_image(frame, scaled_size), grid_size)
        quantized = [_compute_quantized_flow(gray[a], gray[b]) for a, b in pairs]
        return {"pairs": np.array(pairs), "codes": np.array(quantized)}

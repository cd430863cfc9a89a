"""Draws a model's predictions on a few clips, for TensorBoard and predictions.png."""

from itertools import chain, zip_longest

import numpy as np
import torch
from torch.utils.data import default_collate

from glc.datasets.dataset import ClipDataset
from glc.datasets.frame_sources import group_clips_by_video, open_sequential_source
from glc.models.interface import GazeModel
from glc.visualization.draw import draw_predictions


def draw_clip_predictions(
    model: GazeModel, dataset: ClipDataset, device: torch.device, clip_count: int
) -> np.ndarray:
    """Return an image (H, W, 3) with a row for each of `clip_count` clips of `dataset`."""
    # The first clips of the groups are spread over the dataset, and need the least decoding.
    groups = group_clips_by_video(dataset.source, dataset.clips, len(dataset.clips) / clip_count)
    indices = [index for index in chain(*zip_longest(*groups)) if index is not None]
    subset = dataset.select_clips(sorted(indices[:clip_count]), training=False)
    windows = [subset.get_test_windows(index)[0] for index in range(len(subset.clips))]
    requests = zip(subset.clips, (window.frames for window in windows), strict=True)
    with open_sequential_source(dataset.source, requests) as subset.source:
        samples = [subset.sample(*pair) for pair in enumerate(windows)]
    batch = default_collate(samples)
    with torch.no_grad():
        outputs = [
            model.predict_batch(default_collate([sample]).to(device), [window]).float().cpu()
            for sample, window in zip(samples, windows, strict=True)
        ]
    seconds = dataset.cfg.DATA.FORECAST / dataset.cfg.DATA.TARGET_FPS
    suffix = f": heatmaps and gaze are {seconds:.1f} s after each frame" if seconds else ""
    titles = [clip.name + suffix for clip in subset.clips]
    scales = [
        np.divide(clip.size, window.view.scaled).tolist()
        for clip, window in zip(subset.clips, windows, strict=True)
    ]
    return draw_predictions(batch, torch.cat(outputs).exp().numpy(), titles, scales)

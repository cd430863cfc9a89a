"""Predicts every frame of a dataset's clips, as `glc predict` does for a video."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice, zip_longest

import numpy as np
import torch
from torch import Tensor

from glc.datasets.dataset import ClipDataset
from glc.datasets.frame_sources import open_sequential_source, read_in_chunks
from glc.datasets.loader import get_worker_count, run_jobs
from glc.datasets.sampling import WindowSampler
from glc.datasets.transforms import View, get_evaluation_view
from glc.inference.predictor import predict_heatmaps
from glc.models.interface import GazeModel

PREFETCH_CHUNK_COUNT = 20  # the chunks of frames that a worker may have ready: about one clip


def predict_clips(
    model: GazeModel, dataset: ClipDataset, clip_groups: list[list[int]]
) -> Iterator[tuple[int, View, Iterator[np.ndarray]]]:
    """Yield each clip's index, its view, and the probabilities (h, w) of each of its frames.

    A clip's heatmaps are computed on demand, and are valid until the next clip is requested.

    Args:
        model: A gaze model.
        dataset: An evaluation dataset.
        clip_groups: Clip indices, as `shard_clips` returns them.
    """
    for index, frames in _stream_clips(dataset, clip_groups):
        sampler = WindowSampler.from_clip(dataset.cfg, dataset.clips[index])
        read_inputs = partial(dataset.read_extra_inputs, index)
        with closing(predict_heatmaps(model, frames, sampler, read_inputs)) as heatmaps:
            yield index, sampler.view, heatmaps


def _read_frame_chunks(dataset: ClipDataset, clip_indices: list[int]) -> Iterator[Tensor]:
    """Yield every frame of these clips as model input, in chunks (n, H, W, 3)."""
    requests = [(dataset.clips[index], range(len(dataset.clips[index]))) for index in clip_indices]
    with open_sequential_source(dataset.source, requests) as source:
        for clip, frame_indices in requests:
            view = get_evaluation_view(dataset.cfg, clip.size)
            for frames in read_in_chunks(source, clip, frame_indices):
                yield torch.from_numpy(view.pixels(frames))


def _stream_clips(
    dataset: ClipDataset, clip_groups: list[list[int]]
) -> Iterator[tuple[int, Iterator[np.ndarray]]]:
    """Yield each clip's index and an iterator of its frames, round-robin over the workers."""
    worker_count = get_worker_count(dataset.cfg)
    stream_count = max(min(worker_count, len(clip_groups)), 1)
    shards = [clip_groups[index::stream_count] for index in range(stream_count)]
    read_chunks = partial(_read_frame_chunks, dataset)
    with ExitStack() as stack:
        streams = []
        for shard in shards:
            chunks = run_jobs(read_chunks, shard, min(worker_count, 1), PREFETCH_CHUNK_COUNT)
            stack.enter_context(closing(chunks))
            streams.append(frame for chunk in chunks for frame in chunk.numpy())
        for clip_indices in zip_longest(*(chain(*shard) for shard in shards)):
            for index, stream in zip(clip_indices, streams, strict=True):
                if index is not None:
                    frames = islice(stream, len(dataset.clips[index]))
                    yield index, frames
                    for _ in frames:  # discard the frames after the clip's last fixation
                        pass

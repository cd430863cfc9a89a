"""A disk cache of a frozen backbone's features, which replace the frames during training.

Features are computed in the evaluation view, so the only spatial augmentation is the flip. If they
do not fit in the cache, the same features are computed for each batch.
"""

import io
import logging
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from glc.cache import get_cache_directory
from glc.config import Config
from glc.datasets.clips import Clip, hash_names
from glc.datasets.dataset import ClipDataset
from glc.datasets.frame_sources import group_clips_by_video, open_sequential_source, read_in_chunks
from glc.datasets.loader import BatchEncoder, get_worker_count, run_jobs
from glc.datasets.pack import get_frames_file
from glc.datasets.sampling import Window, WindowSampler
from glc.datasets.transforms import View, get_evaluation_view
from glc.distributed import DistributedContext
from glc.errors import GlcError
from glc.fileio import atomic_write, get_file_stamp
from glc.structures import Batch

if TYPE_CHECKING:
    from glc.models.timm_backbone import TimmBackbone

log = logging.getLogger(__name__)
CACHE_VERSION = 1  # increment it when the same frames would give different features
CACHE_FPS = 8  # the approximate rate of the cached frames: closer frames are nearly identical
CLIPS_PER_JOB = 8


@dataclass
class CacheEntry:
    """The features of one clip: an .npy file, followed by its CRC-32.

    Attributes:
        path: The file.
        frame_indices: (N,) increasing indices of the cached frames in the clip.
        flip_count: 2 if the features of the flipped frames are also stored, and otherwise 1.
        error: Why the clip could not be decoded, if it could not.
    """

    path: Path
    frame_indices: np.ndarray
    flip_count: int
    error: str = ""

    def save(self, features: np.ndarray) -> None:
        """Write (flip_count, N, h, w, C) float16 features."""
        buffer = io.BytesIO()
        np.save(buffer, features)
        with atomic_write(self.path) as path:
            path.write_bytes(buffer.getvalue() + zlib.crc32(buffer.getvalue()).to_bytes(4))

    def is_valid(self) -> bool:
        """Return whether the file exists and its CRC-32 matches."""
        content = self.path.read_bytes() if self.path.is_file() else b""
        return content[-4:] == zlib.crc32(content[:-4]).to_bytes(4)


class FeatureDataset(ClipDataset):
    """A dataset whose loaded batches have `features` (B, T, h, w, C) instead of `frames`.

    It draws the windows and views, so they are the same whether or not the features are cached.
    """

    def __init__(self, dataset: ClipDataset, entries: list[CacheEntry]) -> None:
        super().__init__(dataset.cfg, dataset.split, dataset.source, dataset.training)
        self.entries = entries

    def sample_training_window(self, clip_index: int, rng: np.random.Generator) -> Window:
        clip = self.clips[clip_index]
        cached_frames = self.entries[clip_index].frame_indices
        sampler = WindowSampler(self.cfg, clip.frame_times[cached_frames], clip.size)
        positions = sampler.get_window_from(int(rng.choice(sampler.get_start_frames()))).frames
        frames = cached_frames[positions]
        return WindowSampler.from_clip(self.cfg, clip).get_window_with_frames(frames)

    def sample_training_view(
        self, clip_index: int, window: Window, rng: np.random.Generator
    ) -> View:
        return replace(window.view, flip=bool(rng.integers(self.entries[clip_index].flip_count)))


class CachedFeatureDataset(FeatureDataset):
    """Reads the features from the entries' files."""

    def read_input(self, clip_index: int, window: Window) -> np.ndarray:
        entry = self.entries[clip_index]
        if entry.error:
            raise GlcError(entry.error)
        features = np.lib.format.open_memmap(entry.path, "r")
        positions = entry.frame_indices.searchsorted(window.frames)
        return np.asarray(features[int(window.view.flip), positions])

    def sample(self, clip_index: int, window: Window) -> Batch:
        sample = super().sample(clip_index, window)
        return sample._replace(frames=torch.empty(0), features=sample.frames)


class UncachedFeatureDataset(FeatureDataset, BatchEncoder):
    """Decodes frames in the loader's workers, and computes their features in the main process.

    Args:
        dataset: The dataset of frames.
        entries: Each clip's entry, whose file is not read.
        encode_frames: Maps frames (N, H, W, 3) to float16 features (N, h, w, C).
    """

    def __init__(
        self,
        dataset: ClipDataset,
        entries: list[CacheEntry],
        encode_frames: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(dataset, entries)
        self.encode_frames = encode_frames

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"encode_frames": None}  # workers must not receive the backbone

    def read_input(self, clip_index: int, window: Window) -> np.ndarray:
        # A flipped view interpolates differently, so flip after resizing, as the cache does.
        unflipped = window._replace(view=replace(window.view, flip=False))
        frames = super().read_input(clip_index, unflipped)
        return frames[:, :, ::-1].copy() if window.view.flip else frames

    def encode_batch(self, batch: Batch) -> Batch:
        features = self.encode_frames(batch.frames.flatten(0, 1))
        features = features.unflatten(0, batch.frames.shape[:2]).contiguous()
        return batch._replace(frames=batch.frames.new_empty(len(features), 0), features=features)


class FeatureCache:
    """Computes and stores the features of a frozen backbone.

    Args:
        backbone: The backbone, on `context.device`.
        weights_checksum: The checksum of its weights, which is part of every cache key.
        context: The ranks, which divide the clips between them.
    """

    def __init__(
        self, backbone: "TimmBackbone", weights_checksum: str, context: DistributedContext
    ) -> None:
        self.backbone = backbone
        self.context = context
        self.directory = get_cache_directory() / "features"
        self.bytes_per_frame = 2 * math.prod(backbone.grid) * backbone.width
        self.backbone_key = repr(
            (CACHE_VERSION, backbone.name, backbone.timm_args, weights_checksum)
        )
        self._verified_paths: set[Path] = set()

    def build_datasets(self, training: ClipDataset, validation: ClipDataset) -> list[ClipDataset]:
        """Fill the cache, and return a `FeatureDataset` for each of the two datasets.

        If the features exceed DATA.FEATURE_CACHE_GB or the free space, none are stored, and the
        datasets compute the same features for each batch.
        """
        train_entries = self._list_entries(training)
        val_entries = self._list_entries(validation)
        pairs = [(training, train_entries), (validation, val_entries)]
        cause = self._diagnose_capacity(
            train_entries + val_entries, training.cfg.DATA.FEATURE_CACHE_GB
        )
        if causes := self.context.all_gather([cause] if cause else []):
            log.warning("%s. Features are recomputed in every epoch, which is slower.", causes[0])
            return [
                UncachedFeatureDataset(dataset, entries, self._encode_frames)
                for dataset, entries in pairs
            ]
        for dataset, entries in pairs:
            shard = range(self.context.rank, len(entries), self.context.world_size)
            self._compute_missing_features(dataset, entries, shard)
        self.context.barrier()
        for dataset, entries in pairs:  # the ranks may be on machines with separate caches
            self._compute_missing_features(dataset, entries, range(len(entries)))
        return [CachedFeatureDataset(dataset, entries) for dataset, entries in pairs]

    def _list_entries(self, dataset: ClipDataset) -> list[CacheEntry]:
        """Return each clip's entry: its test frames, or in training its frames at CACHE_FPS."""
        cfg = dataset.cfg
        flip_count = 2 if dataset.training and cfg.DATA.RANDOM_FLIP else 1
        entries = []
        for clip in dataset.clips:
            if dataset.training:
                frames = _select_training_frames(cfg, clip)
            else:
                frames = WindowSampler.from_clip(cfg, clip).get_test_frames()
            stamp = get_file_stamp(get_frames_file(cfg, clip).resolve())
            clip_key = (stamp, clip.name if clip.is_packed else "", clip.start)
            key = (clip_key, frames.tolist(), get_evaluation_view(cfg, clip.size), flip_count)
            name = hash_names([self.backbone_key + repr(key)])[:32]
            entries.append(CacheEntry(self.directory / f"{name}.npy", frames, flip_count))
        return entries

    def _count_bytes(self, entries: Sequence[CacheEntry]) -> int:
        return sum(e.flip_count * len(e.frame_indices) for e in entries) * self.bytes_per_frame

    def _diagnose_capacity(self, entries: list[CacheEntry], limit_gb: float) -> str | None:
        """Return why `entries` cannot be stored, or None if they can."""
        total_gb = self._count_bytes(entries) / 1e9
        if total_gb > limit_gb:
            return (
                f"Cached features would take {total_gb:.3g} GB, but DATA.FEATURE_CACHE_GB is "
                f"{limit_gb:g}"
            )
        missing_bytes = self._count_bytes([e for e in entries if not self._is_cached(e)])
        free_bytes = 0
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            if os.access(self.directory, os.W_OK):
                free_bytes = shutil.disk_usage(self.directory).free
        if missing_bytes > free_bytes:
            return (
                f"Cached features would take another {missing_bytes / 1e9:.3g} GB, but only "
                f"{free_bytes / 1e9:.3g} GB can be written to {self.directory} (GLC_CACHE)"
            )
        log.info(
            "Cached features take %.3g GB in %s, of which %.3g GB remain to be computed",
            total_gb,
            self.directory,
            missing_bytes / 1e9,
        )
        return None

    def _is_cached(self, entry: CacheEntry) -> bool:
        """Return whether the entry's file is valid. A valid file is verified only once."""
        if entry.path not in self._verified_paths and entry.is_valid():
            self._verified_paths.add(entry.path)
        return entry.path in self._verified_paths

    def _compute_missing_features(
        self, dataset: ClipDataset, entries: list[CacheEntry], clip_indices: Sequence[int]
    ) -> None:
        missing = [i for i in clip_indices if not (entries[i].error or self._is_cached(entries[i]))]
        missing_clips = [dataset.clips[index] for index in missing]
        groups = group_clips_by_video(dataset.source, missing_clips, CLIPS_PER_JOB)
        jobs = [[missing[index] for index in group] for group in groups]
        for clip_index, frames_or_error in tqdm(
            run_jobs(partial(_decode_clips, dataset, entries), jobs, get_worker_count(dataset.cfg)),
            desc="Caching features",
            total=len(missing),
            leave=False,
            disable=None if missing and self.context.is_main else True,
        ):
            entry = entries[clip_index]
            if isinstance(frames_or_error, str):
                entry.error = frames_or_error
            elif not self._is_cached(entry):  # two clips can have the same frames
                variants = [frames_or_error, frames_or_error.flip(2)][: entry.flip_count]
                features = [self._encode_frames(frames).cpu().numpy() for frames in variants]
                entry.save(np.stack(features))

    @torch.no_grad()
    def _encode_frames(self, frames: Tensor) -> Tensor:
        """Map frames (N, H, W, 3) to float16 features (N, h, w, C), on the backbone's device."""
        batch_size = 8 if self.context.device.type == "cpu" else 64
        batches = frames.to(self.context.device).movedim(3, 1).split(batch_size)
        with torch.autocast(self.context.device.type, enabled=False):
            features = torch.cat([self.backbone(batch) for batch in batches])
        return features.movedim(1, 3).half()


def _select_training_frames(cfg: Config, clip: Clip) -> np.ndarray:
    """Return the indices of the longest segment's frames, subsampled to about CACHE_FPS."""
    sampler = WindowSampler.from_clip(cfg, clip)
    frames = sampler.subsample(max(round(clip.fps / CACHE_FPS), 1))
    segment = max(sampler.segments, key=len)
    return frames[(frames >= segment.start) & (frames < segment.stop)]


def _decode_clips(
    dataset: ClipDataset, entries: list[CacheEntry], clip_indices: list[int]
) -> Iterator[tuple[int, Tensor | str]]:
    """Yield each clip's index with its (N, H, W, 3) frames in the evaluation view, or an error."""
    requests = [(dataset.clips[i], entries[i].frame_indices.tolist()) for i in clip_indices]
    with open_sequential_source(dataset.source, requests) as source:
        for clip_index, (clip, frames) in zip(clip_indices, requests, strict=True):
            view = get_evaluation_view(dataset.cfg, clip.size)
            try:
                chunks = [view.pixels(chunk) for chunk in read_in_chunks(source, clip, frames)]
                yield clip_index, torch.from_numpy(np.concatenate(chunks))
            except GlcError as error:
                yield clip_index, str(error)

"""Writing a pack, which `glc pack` does. See `pack` for the reader.

Each shard is one sequential pass over its videos and is written atomically, so that shards can be
distributed over processes and an interrupted job resumes.
"""

import json
import logging
import math
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from glc.config import Config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip, DataIssue, Severity, Split, check_read_errors, hash_names
from glc.datasets.frame_sources import (
    FrameSource,
    VideoFrameSource,
    group_clips_by_video,
    open_sequential_source,
    read_in_chunks,
)
from glc.datasets.inputs import InputRegistrations, get_input_ids
from glc.datasets.loader import get_worker_count, run_jobs
from glc.datasets.pack import (
    INDEX_DTYPE,
    INDEX_FILE,
    LABELS_FILE,
    MANIFEST_FILE,
    NUMPY_LOAD_ERRORS,
    PACK_VERSION,
    PLAN_FILE,
    Pack,
    encode_inputs,
    get_pack_settings,
    get_required_frames,
    get_shard_path,
    has_valid_checksums,
    hash_clip_ids,
    is_file_of_size,
    issue_to_dict,
)
from glc.datasets.splits import SPLITS, get_clip_ids, get_video_ids, pool_splits
from glc.datasets.transforms import get_evaluation_view, get_scaled_size, resize_image
from glc.distributed import init_distributed
from glc.errors import GlcError
from glc.fileio import atomic_write, lock_directory, remove_partial_files, write_text

log = logging.getLogger(__name__)
JPEG_QUALITY = 90
SHARD_FRAMES = 25_000  # about 500 MB
MIN_SHARDS = 64  # so that a small job can also be distributed and resumed
SIZE_SAMPLE_FRAMES = 12  # encoded in each split to estimate the size of the pack


class PackItem(NamedTuple):
    """A clip to pack."""

    split_name: str
    clip: Clip
    frame_indices: Sequence[int]  # the frames to store
    index_in_split: int
    row: int  # of the clip's first frame in the index and the labels


class PackWriter:
    """Assigns a dataset's clips to shards, and writes the files of the pack in DATA.PACK_DIR.

    Call `begin`, then `write_shard` for each of `list_missing_shards()`, then `finish`.
    """

    def __init__(self, cfg: Config, index: DatasetIndex) -> None:
        self.cfg = cfg
        self.directory = cfg.DATA.pack_directory
        self._input_registrations = InputRegistrations(cfg.DATA.INPUTS)
        settings = get_pack_settings(cfg)
        self.splits = {name: index.read_split(cfg, name) for name in SPLITS}
        self.items: list[PackItem] = []
        self.row_count = 0
        for name, split in self.splits.items():
            check_read_errors(cfg, name, split.errors, len(split.clips))
            for clip_index, clip in enumerate(split.clips):
                frame_indices = get_required_frames(cfg, name, clip)
                self.items.append(PackItem(name, clip, frame_indices, clip_index, self.row_count))
                self.row_count += len(clip)
        if not self.items:
            raise GlcError(f"DATA.PATH_PREFIX: {cfg.DATA.PATH_PREFIX} has no clips to pack.")
        # An existing directory is resumed or repaired only if it has the same header.
        self.header: dict[str, Any] = {
            "version": PACK_VERSION if cfg.DATA.INPUTS else 2,
            "settings": settings,
            "checksums": {
                name: f"{split.labels_checksum}-{hash_clip_ids(get_clip_ids(split.clips))}"
                for name, split in self.splits.items()
            },
        }

        self.clips = [item.clip for item in self.items]
        if cfg.DATA.INPUTS:
            self.header["inputs_checksum"] = hash_names(get_input_ids(self.clips))
        frame_counts = [len(item.frame_indices) for item in self.items]
        min_frames = min(SHARD_FRAMES, sum(frame_counts) / MIN_SHARDS)
        groups = group_clips_by_video(VideoFrameSource(), self.clips, min_frames, frame_counts)
        self.shards = [[self.items[index] for index in group] for group in groups]

    def begin(self) -> None:
        """Mark the directory as an incomplete pack. It must be empty or contain this same pack."""
        remove_partial_files(self.directory)
        header_paths = [self.directory / MANIFEST_FILE, self.directory / PLAN_FILE]
        header_path = next(filter(Path.exists, header_paths), None)
        if header_path:
            try:
                stored = json.loads(header_path.read_text("utf-8"))
            except ValueError:
                stored = {}
            # Keys that were added after the pack was written have their default values.
            stored["settings"] = get_pack_settings(Config()) | stored.get("settings", {})
            if {key: stored.get(key) for key in self.header} != self.header:
                raise GlcError(
                    f"DATA.PACK_DIR: {self.directory} contains a pack with different data, "
                    "settings or format version. Remove it, or choose another directory."
                )
        elif any(not path.name.startswith(".") for path in self.directory.iterdir()):
            raise GlcError(
                f"DATA.PACK_DIR: {self.directory} is not empty, and is not a pack. "
                "Choose another directory."
            )
        write_text(self.directory / PLAN_FILE, json.dumps(self.header))
        (self.directory / MANIFEST_FILE).unlink(missing_ok=True)

    def _read_shard_metadata(self, shard: int) -> dict[str, np.ndarray] | None:
        """Return the .npz file that is written after a shard, or None if either is incomplete."""
        path = get_shard_path(self.directory, shard)
        try:
            with np.load(path.with_suffix(".npz")) as file:
                metadata = dict(file)
        except NUMPY_LOAD_ERRORS:
            return None
        return metadata if is_file_of_size(path, int(metadata["size"])) else None

    def _is_shard_intact(self, shard: int) -> bool:
        metadata = self._read_shard_metadata(shard)
        path = get_shard_path(self.directory, shard)
        return metadata is not None and has_valid_checksums(path, metadata["entries"])

    def list_missing_shards(self) -> list[int]:
        """Return the shards that are absent, incomplete or corrupt."""
        return [shard for shard in range(len(self.shards)) if not self._is_shard_intact(shard)]

    def _encode_frames(self, item: PackItem, source: FrameSource) -> Iterator[bytes]:
        """Yield training frames as JPEG at the largest jitter scale, and others as lossless PNG."""
        clip = item.clip
        if item.split_name == "train":
            width, height = get_scaled_size(
                self.cfg, clip.size, self.cfg.DATA.TRAIN_JITTER_SCALES[1]
            )
            size = (min(width, clip.size[0]), min(height, clip.size[1]))
            suffix = ".jpg"
        else:
            size = get_evaluation_view(self.cfg, clip.size).scaled
            suffix = ".png"
        options = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY] if suffix == ".jpg" else []
        for frames in read_in_chunks(source, clip, item.frame_indices):
            for frame in frames:
                bgr = cv2.cvtColor(resize_image(frame, size), cv2.COLOR_RGB2BGR)
                yield cv2.imencode(suffix, bgr, options)[1].tobytes()

    def _encode_records(self, item: PackItem, source: FrameSource) -> Iterator[bytes]:
        """Yield what a shard stores for each frame: any extra inputs, and then the image."""
        images = self._encode_frames(item, source)
        for index, image in zip(item.frame_indices, images, strict=True):
            inputs = source.read_inputs(item.clip, [index], self.cfg.DATA.INPUTS)
            yield encode_inputs([rows[0] for rows in inputs.values()]) + image

    def _estimate_split_bytes(self, name: str, shards: Sequence[int]) -> float:
        """Extrapolate from the first frames of a few shards, which are cheap to seek to."""
        parts = [[item for item in self.shards[s] if item.split_name == name] for s in shards]
        first_items = [part[0] for part in parts if part]
        frame_sizes: list[int] = []
        for item in first_items[:: math.ceil(len(first_items) / SIZE_SAMPLE_FRAMES) or 1]:
            first_frame = item._replace(frame_indices=item.frame_indices[:1])
            with suppress(GlcError):  # `write_shard` reports it
                frame_sizes += map(len, self._encode_records(first_frame, VideoFrameSource()))
        frame_count = sum(len(item.frame_indices) for part in parts for item in part)
        return float(np.mean(frame_sizes or 0)) * frame_count

    def check_disk_space(self, shards: Sequence[int]) -> None:
        """Log the estimated size of these shards, and raise GlcError if it exceeds free space."""
        required_bytes = round(sum(self._estimate_split_bytes(name, shards) for name in SPLITS))
        free_bytes = shutil.disk_usage(self.directory).free
        summary = (
            f"needs about {tqdm.format_sizeof(required_bytes, 'B')}, and "
            f"{tqdm.format_sizeof(free_bytes, 'B')} is free"
        )
        if required_bytes > free_bytes:
            raise GlcError(f"DATA.PACK_DIR: the pack in {self.directory} {summary}.")
        log.info("Writing %d of %d shards %s", len(shards), len(self.shards), summary)

    def write_shard(self, shard: int) -> Iterator[None]:
        """Write a shard and then its metadata. Yields after each clip, to report progress."""
        items = self.shards[shard]
        path = get_shard_path(self.directory, shard)
        entries = [np.zeros(len(item.clip), INDEX_DTYPE) for item in items]
        errors = [""] * len(items)
        requests = [(item.clip, item.frame_indices) for item in items]
        with (
            atomic_write(path) as temporary_path,
            temporary_path.open("wb") as file,
            open_sequential_source(VideoFrameSource(), requests) as source,
        ):
            for item_index, item in enumerate(items):
                records = self._encode_records(item, source)
                try:
                    for frame, data in zip(item.frame_indices, records, strict=True):
                        entry = (shard, file.tell(), len(data), zlib.crc32(data))
                        entries[item_index][frame] = entry
                        file.write(data)
                except GlcError as error:
                    errors[item_index] = str(error)
                    issues = [DataIssue(message) for message in errors if message]
                    readable_count = len(self.splits[item.split_name].clips) - len(issues)
                    check_read_errors(self.cfg, item.split_name, issues, readable_count)
                yield
            size = file.tell()
        with atomic_write(path.with_suffix(".npz")) as temporary_path:
            np.savez(temporary_path, entries=np.concatenate(entries), faults=errors, size=size)

    def _write_index(self) -> dict[int, str]:
        """Merge the shards' index rows. Returns each clip's decoding error or "", by its row."""
        index = np.zeros(self.row_count, INDEX_DTYPE)
        errors: dict[int, str] = {}
        for shard, items in enumerate(self.shards):
            metadata = self._read_shard_metadata(shard)
            if metadata is None:
                raise GlcError(
                    f"{get_shard_path(self.directory, shard)} was modified or removed during "
                    "packing. Run `glc pack` again."
                )
            rows = [np.arange(item.row, item.row + len(item.clip)) for item in items]
            index[np.concatenate(rows)] = metadata["entries"]
            errors.update(zip([i.row for i in items], metadata["faults"].tolist(), strict=True))
        with atomic_write(self.directory / INDEX_FILE) as temporary_path:
            np.save(temporary_path, index)
        return errors

    def finish(self) -> None:
        """Write the index, the labels and lastly the manifest, which completes the pack."""
        decoding_errors = self._write_index()
        root = os.path.abspath(self.cfg.DATA.root_directory) if self.cfg.DATA.PATH_PREFIX else ""
        entries: dict[str, list[dict[str, Any]]] = {name: [] for name in SPLITS}
        skipped = {name: list(split.skipped) for name, split in self.splits.items()}
        for item, video_id in zip(self.items, get_video_ids(self.clips), strict=True):
            if message := decoding_errors[item.row]:
                skipped[item.split_name].append(DataIssue(message, name=item.clip.name))
            else:
                entries[item.split_name].append(_item_to_dict(item, video_id, Path(root)))
        errors = [issue for issue in skipped["train"] if issue.severity is Severity.ERROR]
        check_read_errors(self.cfg, "train", errors, len(entries["train"]))

        with atomic_write(self.directory / LABELS_FILE) as temporary_path:
            np.savez(
                temporary_path,
                xy=np.concatenate([clip.gaze.xy for clip in self.clips]),
                type=np.concatenate([clip.gaze.type for clip in self.clips]),
                time=np.concatenate([clip.frame_times for clip in self.clips]),
            )
        shard_paths = [get_shard_path(self.directory, shard) for shard in range(len(self.shards))]
        manifest = self.header | {
            "source": {"folder": root, "seed": self.cfg.split_seed},
            "shard_sizes": [path.stat().st_size for path in shard_paths],
            "clips": entries,
            "skipped": {name: list(map(issue_to_dict, skipped[name])) for name in SPLITS},
            "remarks": {name: split.warnings for name, split in self.splits.items()},
            "synthetic": any(split.is_synthetic for split in self.splits.values()),
        }
        write_text(self.directory / MANIFEST_FILE, json.dumps(manifest))
        (self.directory / PLAN_FILE).unlink()
        for error in errors:
            log.warning("Skipped unreadable clip %s: %s", error.name, error.message)


def _item_to_dict(item: PackItem, video_id: str, root: Path) -> dict[str, Any]:
    """Return an entry of `clips` in the manifest. A video under `root` gets a relative path."""
    clip = item.clip
    video = Path(os.path.abspath(clip.video))
    return {
        "name": clip.name,
        "recording": clip.recording,
        "participant": clip.participant,
        "start": clip.start,
        "fps": clip.fps,
        "size": clip.size,
        "action": clip.action,
        "video": str(video.relative_to(root) if video.is_relative_to(root) else video),
        "video_id": video_id,
        "camera": clip.camera and asdict(clip.camera),
        "inputs": clip.input_checksums,
        "place": item.index_in_split,
        "row": item.row,
        "frames": len(clip),
    }


def _read_existing_pack(cfg: Config, index: DatasetIndex) -> Split:
    """Return the clips in DATA.PACK_DIR, or none unless it is a usable pack of any version."""
    try:
        pack = Pack(cfg, index.read_split)
        pack.check_frames()
        return pool_splits({name: pack.read_split(name) for name in SPLITS})
    except GlcError:  # `PackWriter.begin` decides whether it can be repaired
        return Split([])


def write_pack(cfg: Config) -> None:
    """Write, resume or repair the pack in DATA.PACK_DIR. Ranks divide the shards between them."""
    if not cfg.DATA.PACK_DIR:
        raise GlcError("DATA.PACK_DIR is not set. Set it to the output directory of the pack.")
    index = DatasetIndex()
    with init_distributed(cfg) as context, ExitStack() as stack:
        with context.main_process_first():
            writer = PackWriter(cfg, index)
            existing = _read_existing_pack(cfg, index)
            if existing.clips:
                for warning in existing.warnings:
                    log.warning(warning)
                log.info("%s is already packed", writer.directory)
                return
            if context.is_main:
                stack.enter_context(lock_directory(writer.directory))
                writer.begin()
        missing_shards = writer.list_missing_shards()
        if context.is_main:
            writer.check_disk_space(missing_shards)
        context.barrier()

        shards = missing_shards[context.rank :: context.world_size]
        for _ in tqdm(
            run_jobs(writer.write_shard, shards, get_worker_count(cfg, runs_with_model=False)),
            total=sum(len(writer.shards[shard]) for shard in shards),
            unit="clip",
            disable=None if context.is_main else True,
        ):
            pass
        context.barrier()
        if context.is_main:
            writer.finish()
            log.info("Packed %s. Train and test with the same PACK_DIR setting.", writer.directory)

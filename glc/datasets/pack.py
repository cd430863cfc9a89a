"""Reading a pack: a dataset's decoded frames, stored as images. `pack_writer` writes it.

A pack is compared with its source dataset whenever that is available. If the videos and frame
ranges are unchanged, the source's current labels are used. Otherwise the pack is rejected.
docs/formats.md describes the files.
"""

import io
import json
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np

from glc.cache import Arrays
from glc.config import Config, Role, get_role_values
from glc.config.sources import get_source_config
from glc.datasets.clips import (
    Camera,
    Clip,
    DataIssue,
    Gaze,
    Severity,
    Split,
    format_errors,
    hash_names,
)
from glc.datasets.sampling import WindowSampler
from glc.datasets.splits import find_split_file, get_clip_ids
from glc.errors import GlcError, format_names
from glc.fileio import VIDEO_SUFFIXES, expand_path, walk_directory

PACK_VERSION = 3  # which adds extra inputs. A pack without any is written as version 2.
INPUTS_LENGTH_BYTES = 4
MANIFEST_FILE = "pack.json"
PLAN_FILE = "plan.json"  # exists instead of MANIFEST_FILE while the pack is being written
INDEX_FILE = "index.npy"
LABELS_FILE = "labels.npz"
# The index has a row for each frame of each clip. A frame that is not stored has size 0.
INDEX_DTYPE = np.dtype([("shard", "<u2"), ("offset", "<u8"), ("size", "<u4"), ("crc", "<u4")])
NUMPY_LOAD_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile)


@dataclass(frozen=True)
class PackedClip(Clip):
    """A clip whose frames are in a pack. Its video need not exist.

    Attributes:
        row: The row of its first frame in the pack's index and labels.
        stored_video_id: The video's fingerprint: "" if it is unknown, None if `video` provides it.
    """

    row: int = 0
    stored_video_id: str | None = None

    @property
    def is_packed(self) -> bool:
        return True

    @classmethod
    def from_clip(cls, clip: Clip, row: int, video_id: str | None = None) -> "PackedClip":
        values = {field.name: getattr(clip, field.name) for field in fields(Clip)}
        return cls(**values, row=row, stored_video_id=video_id)


def get_pack_settings(cfg: Config) -> dict[str, Any]:
    """Return the config values that determine a pack. Other keys can change without repacking."""
    if cfg.DATA.FOLDS:
        raise GlcError(
            "DATA.PACK_DIR cannot be used with DATA.FOLDS: a pack stores training and test clips "
            "in different formats, so it cannot be partitioned into folds. Unset DATA.PACK_DIR."
        )
    checksum = cfg.DATA.SPLIT_FILE and f"{zlib.crc32(find_split_file(cfg, '').read_bytes()):08x}"
    return get_role_values(cfg, Role.PACK) | {"DATA.SPLIT_FILE (checksum)": checksum}


def get_required_frames(cfg: Config, split_name: str, clip: Clip) -> Sequence[int]:
    """Return the sorted indices of the frames of `clip` that a pack must store."""
    if split_name == "train" or cfg.TEST.PROTOCOL == "dense":
        return range(len(clip))
    return WindowSampler.from_clip(cfg, clip).get_test_frames().tolist()


def get_frames_file(cfg: Config, clip: Clip) -> Path:
    """Return the file that changes whenever the frames of `clip` do: its video or the manifest."""
    data = get_source_config(cfg, clip.source).DATA
    return data.pack_directory / MANIFEST_FILE if data.PACK_DIR else clip.video


def get_shard_path(directory: Path, shard: int) -> Path:
    return directory / f"frames-{shard:04}.bin"


def is_file_of_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def has_valid_checksums(path: Path, entries: np.ndarray) -> bool:
    """Return whether every frame in the shard `path` matches the CRC in its index row."""
    with path.open("rb", buffering=0) as file:
        return all(
            zlib.crc32(os.pread(file.fileno(), size, offset)) == crc
            for _, offset, size, crc in entries.tolist()
        )


def encode_inputs(rows: Sequence[np.ndarray]) -> bytes:
    """Return the bytes that precede a frame's image: a length, and compressed .npy arrays."""
    if not rows:
        return b""
    buffer = io.BytesIO()
    for row in rows:
        np.save(buffer, row)
    compressed = zlib.compress(buffer.getvalue(), 1)
    return len(compressed).to_bytes(INPUTS_LENGTH_BYTES) + compressed


def hash_clip_ids(clip_ids: Sequence[str]) -> str:
    """Return a checksum of videos and frame ranges. It does not depend on the videos' paths."""
    return hash_names(clip_ids)[:16]


def issue_to_dict(issue: DataIssue) -> dict[str, Any]:
    """Return an entry of `skipped` in the manifest."""
    return {
        "name": issue.name,
        "reason": issue.message,
        "fault": issue.severity is Severity.ERROR,
        "clips": issue.clip_count,
    }


def issue_from_dict(entry: dict[str, Any]) -> DataIssue:
    """Parse an entry of `skipped` in the manifest."""
    severity = Severity.ERROR if entry["fault"] else Severity.SKIPPED
    return DataIssue(entry["reason"], severity, entry["name"], entry["clips"])


def upgrade_v1_manifest(manifest: dict[str, Any], directory: Path, seed: int) -> None:
    """Add the keys that version 1 lacks, in place. It records no source, videos or cameras."""
    manifest["source"] = {"folder": "", "seed": seed}
    for split_name, entries in manifest["clips"].items():
        for entry in entries:
            placeholder = str(directory / split_name / entry["name"])
            entry.update(video=placeholder, video_id="", start=0, participant="", camera=None)


def _as_packed(clips: list[Clip]) -> list[PackedClip]:
    return cast(list[PackedClip], clips)


class Pack:
    """The pack in DATA.PACK_DIR, which provides both splits and frames.

    Args:
        cfg: The config. Its settings must match those that the pack was written with.
        read_source_split: Reads a split from the source dataset, given a config and a split name.
    """

    def __init__(self, cfg: Config, read_source_split: Callable[[Config, str], Split]) -> None:
        self.cfg = cfg
        self.read_source_split = read_source_split
        self.directory = cfg.DATA.pack_directory
        expected_settings = get_pack_settings(cfg)
        if not (self.directory / MANIFEST_FILE).is_file():
            cause = "is incomplete" if (self.directory / PLAN_FILE).is_file() else "is not a pack"
            raise self._build_error(cause, is_repairable=True)
        try:
            self.manifest = json.loads((self.directory / MANIFEST_FILE).read_text("utf-8"))
            self.version = self.manifest["version"]
            # Keys that were added after the pack was written have their default values.
            settings = get_pack_settings(Config()) | self.manifest["settings"]
        except (ValueError, KeyError, TypeError):
            raise self._build_error(f"has a corrupt {MANIFEST_FILE}") from None
        if self.version > PACK_VERSION:
            raise GlcError(
                f"DATA.PACK_DIR: {self.directory} has format version {self.version}, which "
                f"requires a newer glc. This one reads versions up to {PACK_VERSION}."
            )
        if self.version == 1:
            upgrade_v1_manifest(self.manifest, self.directory, cfg.split_seed)

        self.input_names: list[str] = settings["DATA.INPUTS"]
        if set(cfg.DATA.INPUTS) <= set(self.input_names):  # so that an ablation needs no new pack
            del expected_settings["DATA.INPUTS"]
        for key, expected in expected_settings.items():
            has_all_frames = key == "TEST.PROTOCOL" and settings[key] == "dense"
            if settings[key] != expected and not has_all_frames:
                raise self._build_error(
                    f"was written with {key} {settings[key]!r}, but the config has {expected!r}"
                )
        for shard, size in enumerate(self.manifest["shard_sizes"]):
            path = get_shard_path(self.directory, shard)
            if not is_file_of_size(path, size):
                raise self._build_error(
                    f"is corrupt: {path.name} is missing or truncated",
                    is_repairable=self.version > 1,
                )

    def _build_error(self, cause: str, is_repairable: bool = False) -> GlcError:
        remedy = "with this config" if is_repairable else "with a new DATA.PACK_DIR"
        return GlcError(f"DATA.PACK_DIR: {self.directory} {cause}. Run `glc pack` {remedy}.")

    def check_frames(self) -> None:
        """Read every stored frame, and raise GlcError that names the shards with a CRC mismatch."""
        entries = self._index[np.argsort(self._index["shard"], kind="stable")]
        shard_count = len(self.manifest["shard_sizes"])
        boundaries = np.searchsorted(entries["shard"], np.arange(1, shard_count))
        corrupt_names = []
        for shard, shard_entries in enumerate(np.split(entries, boundaries)):
            path = get_shard_path(self.directory, shard)
            if not has_valid_checksums(path, shard_entries):
                corrupt_names.append(path.name)
        if corrupt_names:
            raise self._build_error(
                f"is corrupt: CRC mismatch in {format_names(corrupt_names)}",
                is_repairable=self.version > 1,
            )

    def read_split(self, name: str) -> Split:
        """Return a split with the source's current labels, or the stored ones if it is absent.

        The split has a warning if the labels differ, or if they could not be compared.
        """
        split = self._read_stored_split(name)
        source = self._find_source_split(name)
        if source is None:
            if split.clips:
                recorded_root = self.manifest["source"]["folder"] or "path not recorded"
                split.warnings.append(
                    f"The pack {self.directory} could not be compared with its source dataset "
                    f"({recorded_root}), so its stored labels are used. To use the current labels, "
                    "set DATA.PATH_PREFIX to the dataset."
                )
            return split

        root, current = source
        labels_checksum, _, videos_checksum = self.manifest["checksums"][name].partition("-")
        match_clips = self._match_by_name if self.version == 1 else self._match_by_id
        clips = match_clips(name, split, current.clips, videos_checksum)
        if clips is None:
            errors = f" ({format_errors(current.errors)})" if current.errors else ""
            raise self._build_error(
                f"is stale: the videos or frame ranges of '{name}' have changed in {root}{errors}"
            )
        stored_checksums = {clip.row: clip.input_checksums for clip in _as_packed(split.clips)}
        for clip in _as_packed(clips):
            for input_name, checksum in clip.input_checksums.items():
                if checksum != stored_checksums[clip.row][input_name]:
                    raise self._build_error(
                        f"is stale: the input '{input_name}' of {clip.video} has changed"
                    )
        warnings = list(current.warnings)
        if clips is split.clips:
            warnings.append(
                f"The version 1 pack {self.directory} splits the '{name}' videos into other clips "
                "than the reader does now, so its stored clips and labels are used. To use the "
                "current ones, run `glc pack` with a new DATA.PACK_DIR."
            )
        elif current.labels_checksum != labels_checksum:
            warnings.append(
                f"The '{name}' labels in {root} have changed since the pack {self.directory} was "
                "written, so the current labels are used. To store them, run `glc pack` with a new "
                "DATA.PACK_DIR."
            )
        return Split(clips, split.skipped, warnings, split.is_synthetic or current.is_synthetic)

    def _read_stored_split(self, name: str) -> Split:
        try:
            with np.load(self.directory / LABELS_FILE) as file:
                labels = dict(file)
        except NUMPY_LOAD_ERRORS:
            raise self._build_error(f"has a missing or corrupt {LABELS_FILE}") from None
        return Split(
            clips=[self._parse_clip(entry, labels) for entry in self.manifest["clips"][name]],
            skipped=[issue_from_dict(entry) for entry in self.manifest["skipped"][name]],
            warnings=list(self.manifest.get("remarks", {}).get(name, [])),
            is_synthetic=self.manifest.get("synthetic", False),
        )

    def _parse_clip(self, entry: dict[str, Any], labels: dict[str, np.ndarray]) -> PackedClip:
        rows = slice(entry["row"], entry["row"] + entry["frames"])
        return PackedClip(
            name=entry["name"],
            recording=entry["recording"],
            video=Path(self.manifest["source"]["folder"], entry["video"]),
            start=entry["start"],
            fps=entry["fps"],
            size=tuple(entry["size"]),
            gaze=Gaze(labels["xy"][rows], labels["type"][rows]),
            action=entry["action"],
            times=labels["time"][rows] if "time" in labels else None,  # version 1 has none
            participant=entry["participant"],
            camera=entry["camera"] and Camera(**entry["camera"]),
            input_checksums={name: entry["inputs"][name] for name in self.cfg.DATA.INPUTS},
            row=entry["row"],
            stored_video_id=entry["video_id"],
        )

    def _find_source_split(self, name: str) -> tuple[Path, Split] | None:
        """Read a split from DATA.PATH_PREFIX, or else from the directory that the pack records.

        Returns:
            The dataset root and the split, or None if the videos have been removed. A dataset
            that has videos but cannot be read raises GlcError.
        """
        source = self.manifest["source"]
        for prefix in dict.fromkeys((self.cfg.DATA.PATH_PREFIX, source["folder"])):
            root = expand_path(prefix)
            if not prefix or not root.is_dir():
                continue
            # The seed determines the splits of a study that does not define its own.
            data = replace(self.cfg.DATA, PATH_PREFIX=prefix, SPLIT_SEED=source["seed"])
            try:
                split = self.read_source_split(replace(self.cfg, DATA=data), name)
                if split.errors and not split.clips:
                    raise GlcError(format_errors(split.errors))
            except ImportError:  # readers require PyAV, and packs do not
                return None
            except GlcError as error:
                if self._has_source_videos(root, name):
                    raise GlcError(
                        f"DATA.PACK_DIR: {self.directory} cannot be compared with its source "
                        f"dataset, which has videos but cannot be read: {error}"
                    ) from None
                continue
            if split.clips or self._has_source_videos(root, name):
                return root, split
        return None

    def _has_source_videos(self, root: Path, name: str) -> bool:
        if self.version == 1:  # which does not list its videos
            return any(path.suffix.lower() in VIDEO_SUFFIXES for path in walk_directory(root).files)
        return any((root / entry["video"]).exists() for entry in self.manifest["clips"][name])

    def _match_by_id(
        self, name: str, stored: Split, current: list[Clip], videos_checksum: str
    ) -> list[Clip] | None:
        """Attach stored frames to the `current` clips, or return None if their frames differ."""
        current_ids = get_clip_ids(current)
        if hash_clip_ids(current_ids) != videos_checksum:
            return None
        entries_by_id = defaultdict(list)  # a split may contain the same frames twice
        entries = self.manifest["clips"][name]
        for clip_id, entry in zip(get_clip_ids(stored.clips), entries, strict=True):
            entries_by_id[clip_id].append(entry)
        clips: list[Clip] = []
        for clip_id, clip in zip(current_ids, current, strict=True):
            if entries_by_id[clip_id]:  # otherwise it failed to decode, and is in `stored.skipped`
                entry = entries_by_id[clip_id].pop(0)
                clips.append(PackedClip.from_clip(clip, entry["row"], entry["video_id"]))
        return clips

    def _match_by_name(
        self, name: str, stored: Split, current: list[Clip], videos_checksum: str
    ) -> list[Clip] | None:
        """`_match_by_id` for version 1, where a clip's name and length identify its frame range.

        If the same videos are now split into other clips, return `stored.clips`.

        Its checksum is a CRC-32 of the size and of the first and last 4096 bytes of each video.
        """
        crc = 0
        for video in dict.fromkeys(clip.video for clip in current):
            with video.open("rb") as file:
                head = file.read(4096)
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - 4096, 0))
                crc = zlib.crc32(b"%d%b%b" % (size, head, file.read()), crc)
        if f"{crc:08x}" != videos_checksum:
            return None
        undecodable_names = {issue.name for issue in stored.errors}
        current = [clip for clip in current if clip.name not in undecodable_names]
        if {c.name: len(c) for c in current} != {c.name: len(c) for c in stored.clips}:
            return stored.clips
        entries = {entry["name"]: entry for entry in self.manifest["clips"][name]}
        clips: list[Clip] = []
        for clip in current:
            entry = entries[clip.name]
            rows = entry["row"] + np.asarray(get_required_frames(self.cfg, name, clip))
            if not self._index["size"][rows].all():  # test frames were selected at a constant rate
                clip = replace(clip, times=None, fps=entry["fps"])
            clips.append(PackedClip.from_clip(clip, entry["row"]))
        return clips

    def __getstate__(self) -> dict[str, Any]:
        """Omit the memory-mapped index, which pickle would copy into every worker."""
        return {name: value for name, value in vars(self).items() if name != "_index"}

    @cached_property
    def _index(self) -> np.ndarray:
        try:
            return np.asarray(np.load(self.directory / INDEX_FILE, mmap_mode="r"))
        except NUMPY_LOAD_ERRORS:
            raise self._build_error(f"has a missing or corrupt {INDEX_FILE}") from None

    def _read_record(self, clip: Clip, index: int) -> tuple[bytes, bytes]:
        """Return a frame's compressed inputs, and its encoded image."""
        assert isinstance(clip, PackedClip)
        shard, offset, size, crc = self._index[clip.row + index].item()
        if not size:
            raise self._build_error(f"does not contain frame {index} of {clip.name}")
        # A memory map would make each worker's resident memory grow with the pack.
        with get_shard_path(self.directory, shard).open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), size, offset)
        if zlib.crc32(data) != crc:
            raise self._build_error(
                f"is corrupt: CRC mismatch in frame {index} of {clip.name}",
                is_repairable=self.version > 1,
            )
        if not self.input_names:
            return b"", data
        image_start = INPUTS_LENGTH_BYTES + int.from_bytes(data[:INPUTS_LENGTH_BYTES])
        return data[INPUTS_LENGTH_BYTES:image_start], data[image_start:]

    def read(self, clip: Clip, frame_indices: Sequence[int]) -> list[np.ndarray]:
        """Return (H, W, 3) RGB frames by their indices in a clip that `read_split` returned."""
        frames: dict[int, Any] = {}
        for index in dict.fromkeys(frame_indices):
            _, data = self._read_record(clip, index)
            frames[index] = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        return [frames[index] for index in frame_indices]

    def read_inputs(self, clip: Clip, frame_indices: Sequence[int], names: Sequence[str]) -> Arrays:
        """Return the rows (T, ...) of the inputs `names`, exactly as their functions did."""
        if not names:
            return {}
        frames = []
        for index in frame_indices:
            data, _ = self._read_record(clip, index)
            buffer = io.BytesIO(zlib.decompress(data))
            frames.append({name: np.load(buffer) for name in self.input_names})
        return {name: np.stack([frame[name] for frame in frames]) for name in names}

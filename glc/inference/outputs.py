"""Deciding which outputs of a video are up to date, and replacing the others safely.

A rerun compares each output's signature in the manifest (see `glc.prediction_files`) with the
current one. It never overwrites a file that the user wrote or edited.
"""

import hashlib
import json
import logging
import os
import shutil
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from glc.cache import hash_file_cached, load_or_compute
from glc.errors import GlcError
from glc.fileio import fingerprint_file, hash_file, lock_directory, write_text
from glc.inference.discovery import NamedVideo
from glc.ownership import Manifest, stage_files
from glc.prediction_files import (
    CSV_SUFFIX,
    MANIFEST_SUFFIX,
    MANIFEST_VERSION,
    OUTPUT_SUFFIXES,
    Signature,
    have_same_inputs,
    read_manifest,
)
from glc.video.reader import list_image_files

log = logging.getLogger(__name__)
MAX_FILE_NAME_BYTES = 255
MAX_REPORTED_COLLISIONS = 10


def compute_video_id(video: Path) -> str:
    """Return FINGERPRINT:SHA256 of a video file, or the SHA-256 of a directory's images.

    The fingerprint is how datasets identify a video. It only samples the file, so the SHA-256 is
    needed to detect an edit that keeps the size.
    """
    if not video.is_dir():
        return f"{fingerprint_file(video)}:{hash_file_cached(video)}"
    images = list_image_files(video)

    def hash_images() -> dict[str, np.ndarray]:
        checksums = "".join(map(hash_file, images))
        return {"sha256": np.array(hashlib.sha256(checksums.encode()).hexdigest())}

    return str(load_or_compute("image_sha256", images, hash_images)["sha256"])


def get_video_stamp(video: Path) -> str:
    """Return PATH:SIZE:MTIME, which is all that identifies a video in versions 1 and 2."""
    if video.is_dir():
        listing = "\n".join(map(get_video_stamp, list_image_files(video)))
        return hashlib.sha256(os.fsencode(listing)).hexdigest()
    status = video.stat()
    return f"{video.resolve()}:{status.st_size}:{status.st_mtime_ns}"


class VideoOutputs:
    """The output files and the manifest of one video."""

    def __init__(self, output_directory: Path, video: NamedVideo) -> None:
        self.directory = output_directory / video.name.parent
        self.name = video.name.name
        self.video = video.path

    @cached_property
    def video_id(self) -> str:
        return compute_video_id(self.video)

    def get_path(self, suffix: str) -> Path:
        return self.directory / f"{self.name}{suffix}"

    def check_name_length(self) -> None:
        """Reject a name that leaves no space for the longest suffix."""
        max_bytes = MAX_FILE_NAME_BYTES - max(map(len, OUTPUT_SUFFIXES))
        if len(os.fsencode(self.name)) > max_bytes:
            raise GlcError(f"{self.video}: its stem exceeds {max_bytes} bytes. Rename it.")

    def find_existing_owner(self, suffixes: Sequence[str]) -> str | None:
        """Describe the user's file, or the other video's output, that has a requested name."""
        manifest_path = self.get_path(MANIFEST_SUFFIX)
        if not os.path.lexists(manifest_path):
            paths = [path for path in map(self.get_path, suffixes) if os.path.lexists(path)]
            return f"{paths[0]}, which has no manifest {manifest_path.name}" if paths else None
        other_video = read_manifest(manifest_path).get("video", "")
        is_collision = (
            other_video != os.path.realpath(self.video)
            and os.path.exists(other_video)
            and os.path.exists(self.video)
            and not self.read_entries()
            and any(self.get_path(suffix).exists() for suffix in OUTPUT_SUFFIXES)
            and compute_video_id(Path(other_video)) != self.video_id
        )
        return f"{self.get_path('.*')}, the outputs of {other_video}" if is_collision else None

    def read_entries(self) -> dict[str, dict[str, Any]]:
        """Return the manifest's entry for each existing file, by suffix.

        The manifest is this video's if it has the same path, or the same content.
        """
        manifest = read_manifest(self.get_path(MANIFEST_SUFFIX))
        entries = manifest.get("files", {})
        signatures = [entry["made_from"] for entry in entries.values()]
        for signature in signatures:
            if "video_id" not in signature and self._matches_stamp(signature["video"]):
                signature["video_id"] = self.video_id
        has_same_content = any(
            signature.get("video_id") == self.video_id for signature in signatures
        )
        if not has_same_content and manifest.get("video") != os.path.realpath(self.video):
            return {}
        return {suffix: entries[suffix] for suffix in entries if self.get_path(suffix).is_file()}

    def _matches_stamp(self, stamp: str) -> bool:
        """Compare the size and mtime of `stamp`, but not its path, which a move changes."""
        return stamp.split(":")[-2:] == get_video_stamp(self.video).split(":")[-2:]

    def select_outdated(
        self, requested: Mapping[str, Signature], current: Signature
    ) -> dict[str, Signature]:
        """Return the `requested` outputs, by suffix, that are missing or have another signature.

        Warns about files that are kept: edited ones, and those that were not requested and do not
        have the `current` signature.
        """
        outdated = dict(requested)
        for suffix, entry in self.read_entries().items():
            path = self.get_path(suffix)
            stored = entry["made_from"]
            if suffix in requested and stored | {"video": current["video"]} == requested[suffix]:
                del outdated[suffix]
                if path.stat().st_size != entry["size"]:
                    log.warning("%s was modified, and is kept. Delete it to regenerate it.", path)
            elif suffix not in requested and not have_same_inputs(stored, current):
                log.warning("%s is kept, but is out of date. Request it to regenerate it.", path)
        return outdated

    @contextmanager
    def stage_outputs(
        self, signatures: Mapping[str, Signature], metadata: dict[str, Any]
    ) -> Iterator[dict[str, Path]]:
        """Yield a temporary path for each suffix. On success, those files replace the outputs."""
        manifest = VideoManifest(self, signatures, metadata)
        temporary_root = self.directory / f".{self.name}.unfinished"  # with a killed run's files
        with lock_directory(temporary_root):
            try:
                with stage_files(self.directory, manifest, temporary_root) as directory:
                    yield {suffix: directory / f"{self.name}{suffix}" for suffix in signatures}
            finally:
                shutil.rmtree(temporary_root, ignore_errors=True)


@dataclass(frozen=True)
class VideoManifest(Manifest):
    """Records staged outputs in NAME.glc.json, so that no two processes share a manifest."""

    outputs: VideoOutputs
    signatures: Mapping[str, Signature]  # of the staged files, by suffix
    metadata: dict[str, Any]

    def get_suffix(self, path: Path) -> str:
        return path.name.removeprefix(self.outputs.name)

    def read_checksums(self, path: Path) -> list[str]:
        checksum = self._read_entries().get(self.get_suffix(path), {}).get("sha256")
        return [checksum] if checksum else []

    def record_file(self, path: Path, staged_path: Path, checksums: list[str]) -> None:
        path.unlink(missing_ok=True)  # or a kill would leave the old file with the new signature
        suffix = self.get_suffix(path)
        entries = self._read_entries()
        entries[suffix] = {
            "size": staged_path.stat().st_size,
            "sha256": checksums[-1],
            "made_from": self.signatures[suffix],
        }
        header = {"version": MANIFEST_VERSION, "video": os.path.realpath(self.outputs.video)}
        text = json.dumps(header | self.metadata | {"files": entries}, indent=1)
        # Written beside the staged files, so that a rerun removes what a kill leaves behind.
        staged_manifest = staged_path.with_name(MANIFEST_SUFFIX)
        write_text(staged_manifest, text)
        staged_manifest.replace(self.outputs.get_path(MANIFEST_SUFFIX))

    def _read_entries(self) -> dict[str, dict[str, Any]]:
        entries = self.outputs.read_entries()
        return {suffix: self._upgrade_v1_entry(suffix, entries[suffix]) for suffix in entries}

    def _upgrade_v1_entry(self, suffix: str, entry: dict[str, Any]) -> dict[str, Any]:
        """Add the checksum to a version 1 entry, or None if its file was edited."""
        if "sha256" in entry:
            return entry
        path = self.outputs.get_path(suffix)
        # The manifest was written last.
        manifest_time = self.outputs.get_path(MANIFEST_SUFFIX).stat().st_mtime_ns
        status = path.stat()
        is_unmodified = status.st_size == entry["size"] and status.st_mtime_ns <= manifest_time
        return entry | {"sha256": hash_file(path) if is_unmodified else None}


def _normalize_path(path: Path) -> str:
    """Return a key that is equal for paths that a case-insensitive file system confuses."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def check_no_collisions(all_outputs: Sequence[VideoOutputs], suffixes: Sequence[str]) -> None:
    """Raise a GlcError if an output's name is that of another output, an input or a user's file.

    Args:
        all_outputs: The outputs of every video of the job.
        suffixes: Those of the requested outputs.
    """
    input_paths = {os.path.realpath(outputs.video) for outputs in all_outputs}
    videos_by_path = {
        _normalize_path(directory): outputs.video
        for outputs in all_outputs
        for directory in outputs.get_path(CSV_SUFFIX).parents
    }
    collisions = []
    for outputs in all_outputs:
        owner = outputs.find_existing_owner(suffixes)
        for suffix in (*OUTPUT_SUFFIXES, MANIFEST_SUFFIX):
            path = outputs.get_path(suffix)
            other_video = videos_by_path.setdefault(_normalize_path(path), outputs.video)
            if other_video != outputs.video:
                owner = f"{other_video} at {path}"
                break
            if suffix in suffixes and os.path.realpath(path) in input_paths:
                owner = f"the input {path}"
        if owner:
            collisions.append(f"  {outputs.video} collides with {owner}")
    if collisions:
        lines = [
            f"Output names collide for {len(collisions)} input(s), so nothing was predicted:",
            *collisions[:MAX_REPORTED_COLLISIONS],
            "Rename or move these files, pass a directory that contains the videos so that its "
            "tree is mirrored, or choose another output directory.",
        ]
        raise GlcError("\n".join(lines))

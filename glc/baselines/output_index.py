"""Finding the outputs of `glc predict` for a dataset's clips, by the content of their videos."""

import logging
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from glc.datasets.clips import Clip
from glc.errors import GlcError
from glc.fileio import fingerprint_file, walk_directory
from glc.prediction_files import (
    CSV_SUFFIX,
    HEATMAPS_SUFFIX,
    MANIFEST_SUFFIX,
    have_same_inputs,
    read_manifest,
)

log = logging.getLogger(__name__)


class StoredOutput(NamedTuple):
    """The file to score for one video: its heatmaps if there are any, or else its points."""

    path: Path
    region: tuple[float, ...]  # that the heatmaps cover: left, top, right and bottom in [0, 1]
    manifest: dict[str, Any]

    def get_signature(self, suffix: str = CSV_SUFFIX) -> dict[str, Any]:
        return dict(self.manifest["files"][suffix]["made_from"])


def _read_output(manifest_path: Path) -> StoredOutput | None:
    """Return None unless the manifest has a CSV entry, which is the last to be recorded."""
    manifest = read_manifest(manifest_path)
    if CSV_SUFFIX not in manifest.get("files", {}):
        return None
    name = manifest_path.name.removesuffix(MANIFEST_SUFFIX)
    path = manifest_path.with_name(name + HEATMAPS_SUFFIX)
    if HEATMAPS_SUFFIX not in manifest["files"] or not path.exists():
        path = manifest_path.with_name(name + CSV_SUFFIX)
    region = np.divide(manifest["box"], manifest["size"] * 2)
    return StoredOutput(path, tuple(region.tolist()), manifest) if path.exists() else None


class OutputIndex:
    """The manifests at any depth below `directory`. Names and locations of files have no effect."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.outputs_by_video: dict[str, list[StoredOutput]] = {}  # by fingerprint or path
        self._selected_suffixes: set[str] = set()
        self._select_cached = cache(self._select_output)
        for path in walk_directory(directory).files:
            if path.name.endswith(MANIFEST_SUFFIX) and (output := _read_output(path)):
                fingerprint = output.get_signature().get("video_id", "").partition(":")[0]
                key = fingerprint or output.manifest["video"]  # versions 1 and 2 have only a path
                self.outputs_by_video.setdefault(key, []).append(output)

    def find_output(self, clip: Clip) -> StoredOutput | None:
        """Return the output for the video of `clip`, or None if there is none."""
        if not self.outputs_by_video:
            return None
        return self._select_cached(clip.video, clip.stored_video_id)

    def _select_output(self, video: Path, stored_video_id: str | None) -> StoredOutput | None:
        real_path = os.path.realpath(video)
        fingerprint = fingerprint_file(video) if stored_video_id is None else stored_video_id
        outputs = self.outputs_by_video.get(fingerprint) or self.outputs_by_video.get(real_path)
        if not outputs:
            return None
        # Copies of a video can differ in their frame times or extra inputs.
        outputs = [output for output in outputs if output.manifest["video"] == real_path] or outputs
        selected = max(outputs, key=lambda output: output.path.suffix != CSV_SUFFIX)
        signature = selected.get_signature()
        for output in outputs:
            if not have_same_inputs(output.get_signature(), signature):
                raise GlcError(
                    f"{selected.path} and {output.path} are different predictions for {video}. "
                    "Remove one, or set MODEL.ARGS.folder to a subdirectory."
                )
        has_heatmaps = selected.path.suffix != CSV_SUFFIX
        if has_heatmaps and not have_same_inputs(
            selected.get_signature(HEATMAPS_SUFFIX), signature
        ):
            raise GlcError(
                f"{selected.path} is from another video, weights or settings than its CSV file. "
                "Run `glc predict --heatmaps` again, or delete it."
            )
        if self._selected_suffixes and selected.path.suffix not in self._selected_suffixes:
            log.warning(
                "%s has heatmaps for only some videos, so the scores mix heatmaps and points. "
                "Run `glc predict --heatmaps` for all.",
                self.directory,
            )
        self._selected_suffixes.add(selected.path.suffix)
        return selected

"""The names and manifests of the files that `glc predict` writes, for every module that reads them.

A video's outputs are NAME plus each of OUTPUT_SUFFIXES. Its manifest, NAME.glc.json, has an entry
for each output: its size, its checksum, and in `made_from` the signature of its inputs.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from glc.errors import GlcError
from glc.fileio import OVERLAY_SUFFIX

CSV_SUFFIX = ".csv"
FIXATIONS_SUFFIX = ".fixations.csv"
HEATMAPS_SUFFIX = ".heatmaps.npy"
OUTPUT_SUFFIXES = (CSV_SUFFIX, FIXATIONS_SUFFIX, HEATMAPS_SUFFIX, OVERLAY_SUFFIX)
MANIFEST_SUFFIX = ".glc.json"
MANIFEST_VERSION = 3
CSV_COLUMNS = ("frame", "time_s", "x", "y", "confidence", "radius_90_px")
FIXATION_COLUMNS = ("start_s", "end_s", "x", "y", "first_frame", "last_frame", "duration_s")

Signature = dict[str, Any]  # every input that determines an output's content: its `made_from`


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the manifest in the layout of MANIFEST_VERSION, or {} if it is missing or corrupt."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads(path.read_bytes())
        if manifest["version"] > MANIFEST_VERSION:
            raise GlcError(
                f"{path} has format version {manifest['version']}, but this release reads up to "
                f"{MANIFEST_VERSION}. Install a newer glc."
            )
        entries = manifest.get("files", {})
        if manifest["version"] == 1:  # one signature for all files, and sizes but no checksums
            entries = {
                suffix: {"size": size, "made_from": manifest["made_from"]}
                for suffix, size in entries.items()
            }
        is_valid = all(
            "size" in entry and entry["made_from"]["video"] for entry in entries.values()
        )
        if is_valid and isinstance(manifest["video"], str):
            return dict(manifest, files=entries)
    return {}


def have_same_inputs(first: Signature, second: Signature) -> bool:
    """Return whether two outputs of one video, of any kind, contain the same prediction."""
    ignored = dict.fromkeys(["video", "gaze_sha256"])
    return first | ignored == second | ignored


def is_prediction_table(path: Path) -> bool:
    """Return whether `path` is a CSV file of `glc predict`, by its manifest and its header."""
    for suffix, columns in [(CSV_SUFFIX, CSV_COLUMNS), (FIXATIONS_SUFFIX, FIXATION_COLUMNS)]:
        manifest_path = path.with_name(path.name.removesuffix(suffix) + MANIFEST_SUFFIX)
        header = ",".join(columns[:5]).encode()  # which every release writes
        with suppress(OSError):
            if path.name.endswith(suffix) and manifest_path.exists():
                with path.open("rb") as file:
                    return file.read(len(header)) == header
    return False

"""Parsing and validation of `recording.yaml`, the user's metadata for a directory tree."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from glc.config import read_yaml
from glc.errors import GlcError, format_suggestion

METADATA_FILE_NAMES = ("recording.yaml", "recording.yml", "recording.yaml.txt")  # Notepad adds .txt
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_COLUMN_CHOICES = {
    "time_unit": tuple(SECONDS_PER_UNIT),
    "unit": ("fraction", "px"),
    "origin": ("top_left", "bottom_left"),
}
_ALIASES = {
    "seconds": "s",
    "milliseconds": "ms",
    "microseconds": "us",
    "µs": "us",
    "nanoseconds": "ns",
    "pixel": "px",
    "pixels": "px",
    "fractions": "fraction",
    "yes": "true",
    "no": "false",
}


@dataclass(frozen=True)
class GazeColumns:
    """The `gaze` mapping, which describes a table in a format that has no built-in reader."""

    metadata_path: Path  # the file that has this mapping; the other fields are its keys
    file: str  # a name, or a glob pattern such as *.tsv
    x: str
    y: str
    time: str = ""
    frame: str = ""  # a column of 0-based frame indices, instead of `time`
    time_unit: str = "s"
    unit: str = "fraction"
    origin: str = "top_left"
    confidence: str = ""  # a column; a sample whose value is below `min_confidence` is lost
    min_confidence: float | None = None


@dataclass(frozen=True)
class RecordingMetadata:
    """The keys of `recording.yaml`. For each key, the nearest file up the tree takes precedence."""

    participant: str = ""
    offset_s: float = 0.0  # added to the gaze times
    field_of_view_deg: float | None = None
    gaze: GazeColumns | None = None
    marker_is_real: bool = False


def _normalize_token(text: object) -> str:
    token = "_".join(str(text).lower().replace("-", " ").split())
    return _ALIASES.get(token, token)


def _parse_mapping(document: Any, keys: Collection[str], location: str) -> dict[str, Any]:
    """Return the non-null entries under normalized keys. `location` prefixes error messages."""
    if not isinstance(document, dict):
        raise GlcError(f"{location} must be a mapping of indented 'key: value' lines.")
    entries = {}
    for raw_key, value in document.items():
        key = _normalize_token(raw_key)
        if key not in keys:
            raise GlcError(
                f"{location}: unknown key '{raw_key}'.{format_suggestion(key, keys)} "
                f"Valid keys: {', '.join(keys)}."
            )
        if key in entries:
            raise GlcError(f"{location}: duplicate key '{key}'.")
        if key != "gaze" and not isinstance(value, str):
            raise GlcError(f"{location}: {key} must be a single value. Put it in quotes.")
        entries[key] = value.strip() if isinstance(value, str) else value
    return {key: value for key, value in entries.items() if value not in ("", "null", "~")}


def _parse_choice(text: str, choices: Collection[str], location: str) -> str:
    if _normalize_token(text) not in choices:
        raise GlcError(f"{location} is '{text}', but must be one of: {', '.join(choices)}.")
    return _normalize_token(text)


def _parse_number(text: str, unit: str, minimum: float, maximum: float, location: str) -> float:
    try:
        value = float(text.removesuffix(unit).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not minimum <= value <= maximum:
        raise GlcError(
            f"{location} is '{text}', but must be a number from {minimum:g} to {maximum:g}."
        )
    return value


def _parse_gaze_columns(document: Any, path: Path) -> GazeColumns:
    location = f"{path}: gaze"
    entries = _parse_mapping(document, [field.name for field in fields(GazeColumns)[1:]], location)
    if not {"file", "x", "y"} <= entries.keys() or ("time" in entries) == ("frame" in entries):
        raise GlcError(f"{location} requires 'file', 'x', 'y', and either 'time' or 'frame'.")
    for key in _COLUMN_CHOICES.keys() & entries.keys():
        entries[key] = _parse_choice(entries[key], _COLUMN_CHOICES[key], f"{location}: {key}")
    if "min_confidence" in entries:
        if "confidence" not in entries:
            raise GlcError(f"{location}: 'min_confidence' requires 'confidence', a column name.")
        entries["min_confidence"] = _parse_number(
            entries["min_confidence"], "", 0, 1e6, f"{location}: min_confidence"
        )
    return GazeColumns(path, **entries)


def read_metadata(path: Path, inherited: RecordingMetadata) -> RecordingMetadata:
    """Return `inherited`, overridden by each key that the file `path` sets."""
    keys = [field.name for field in fields(RecordingMetadata)]
    entries = _parse_mapping(read_yaml(path, as_strings=True, allow_empty=True), keys, str(path))
    for key, value in entries.items():
        location = f"{path}: {key}"
        if key == "gaze":
            entries[key] = _parse_gaze_columns(value, path)
        elif key == "offset_s":
            entries[key] = _parse_number(value, "s", -1e10, 1e10, location)  # allows Unix time
        elif key == "field_of_view_deg":
            entries[key] = _parse_number(value, "°", 5, 175, location)
        elif key == "marker_is_real":
            entries[key] = _parse_choice(value, ("true", "false"), location) == "true"
    return replace(inherited, **entries)


def read_inherited_metadata(directory: Path) -> RecordingMetadata:
    """Return the merged metadata of all ancestors of `directory`."""
    metadata = RecordingMetadata()
    for parent in reversed(Path(os.path.abspath(directory)).parents):
        for name in METADATA_FILE_NAMES:
            if os.path.isfile(parent / name):
                metadata = read_metadata(parent / name, metadata)
    return metadata

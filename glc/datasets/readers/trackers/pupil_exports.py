"""Exports inside a native Pupil Labs recording, which hold its post-hoc corrections.

Pupil Player and Neon Player never modify the native gaze. A calibration or an offset that is
applied afterwards appears only in the gaze that they export.
"""

import re
from itertools import combinations, islice
from pathlib import Path

import numpy as np

from glc.datasets.readers.gaze_samples import UNLABELED, GazeSamples
from glc.datasets.readers.tabular import check_log_file
from glc.datasets.readers.trackers.base import RecordingDirectory
from glc.errors import GlcError
from glc.structures import GazeType
from glc.timestamps import find_nearest_indices

TIME_TOLERANCE_S = 1e-3  # between a sample and its exported copy, which may be rounded
POSITION_TOLERANCE = 1e-3  # likewise, as a fraction of the image
MAX_SIMULTANEOUS_SAMPLES = 3  # of the left eye, the right eye and both
_EXPORT_DIRECTORY = re.compile(r"exports|neon_player|\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_export")


def is_export_directory(name: str) -> bool:
    """Return whether the players write exports to a recording's subdirectory `name`."""
    return bool(_EXPORT_DIRECTORY.fullmatch(name.lower()))


def _has_rows(log: Path) -> bool:
    check_log_file(log)
    with log.open(errors="replace") as file:
        return any(line.strip() for line in islice(file, 1, None))


def find_exported_logs(directory: RecordingDirectory, *names: str) -> list[Path]:
    """Return the files with one of these `names` that have rows, in all exports of a recording."""
    logs = directory.match_files("gaze_positions.csv")  # a copy beside the native files
    for child in sorted(directory.path.iterdir()):
        if is_export_directory(child.name):
            logs += sorted(path for path in child.rglob("*") if path.name.lower() in names)
    return list(filter(_has_rows, logs))


def _contradicts(samples: GazeSamples, reference: GazeSamples) -> bool:
    """Return whether `reference` lacks any of the `samples` in its time range. Both are sorted."""
    in_range = (samples.times >= reference.times[0]) & (samples.times <= reference.times[-1])
    times = samples.times[in_range]
    xy = samples.xy[in_range]
    nearest = find_nearest_indices(reference.times, times)
    is_found = np.zeros(len(times), bool)
    for shift in range(1 - MAX_SIMULTANEOUS_SAMPLES, MAX_SIMULTANEOUS_SAMPLES):
        rows = np.clip(nearest + shift, 0, len(reference.times) - 1)
        is_equal = np.isclose(reference.xy[rows], xy, 0, POSITION_TOLERANCE, equal_nan=True).all(1)
        is_found |= is_equal & (np.abs(reference.times[rows] - times) <= TIME_TOLERANCE_S)
    return not is_found.all()


def _concatenate_exports(exports: list[GazeSamples]) -> GazeSamples:
    """Join sorted exports of different time ranges, taking any overlap from the earlier one."""
    times = []
    positions = []
    types = []
    end_time = -np.inf
    for export in sorted(exports, key=lambda export: export.times[0]):
        is_new = export.times > end_time
        export_types = np.full(len(is_new), UNLABELED) if export.type is None else export.type
        times.append(export.times[is_new])
        positions.append(export.xy[is_new])
        types.append(export_types[is_new].astype(np.uint8))
        end_time = max(end_time, export.times[-1])
    return GazeSamples(np.concatenate(times), np.concatenate(positions), np.concatenate(types))


def select_corrected_samples(native: GazeSamples, exports: dict[Path, GazeSamples]) -> GazeSamples:
    """Return the exported samples if they differ from the `native` ones, and otherwise those.

    An export may be trimmed. Uncorrected samples are not used to fill the remaining time.

    Args:
        native: The samples that the device recorded. There may be none.
        exports: The samples of each exported log, on the same clock.

    Raises:
        GlcError: If two exports differ where they overlap.
    """
    exports = {log: samples.sort_by_time() for log, samples in exports.items()}
    for first, second in combinations(exports, 2):
        if _contradicts(exports[first], exports[second]):
            raise GlcError(
                f"{first} and {second} are exports of one recording with different gaze. Move "
                "all but the correct export out of the recording's directory."
            )
    if not exports:
        return native
    corrected = _concatenate_exports(list(exports.values()))
    if not len(native.times):
        return corrected
    reference = native.sort_by_time()
    if not _contradicts(corrected, reference):
        return native
    if reference.type is None:
        return corrected
    # An export may have no event columns, and a correction does not change the events.
    assert corrected.type is not None
    native_types = reference.type[find_nearest_indices(reference.times, corrected.times)]
    is_lost = np.isin(native_types, [GazeType.BLINK, GazeType.UNTRACKED])
    types = np.where(is_lost | (corrected.type == UNLABELED), native_types, corrected.type)
    return corrected._replace(type=types)

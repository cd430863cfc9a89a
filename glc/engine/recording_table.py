"""The row that `glc check` gives each recording."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from glc.datasets.clips import Clip
from glc.structures import MEASURED_GAZE_TYPES, GazeType

MAX_PRINTED_ROWS = 20  # check.json has all of them
RecordingRow = dict[str, Any]  # under the keys of check.json


def summarize_recordings(clips: Iterable[Clip]) -> dict[str, RecordingRow]:
    """Return the duration and the tracked and fixation fractions of each recording's clips."""
    clips_by_recording = defaultdict(list)
    for clip in clips:
        clips_by_recording[clip.recording].append(clip)
    rows = {}
    for name, recording_clips in clips_by_recording.items():
        types = np.concatenate([clip.gaze.type for clip in recording_clips])
        rows[name] = {
            "duration_s": round(sum(len(clip) / clip.fps for clip in recording_clips), 3),
            "tracked_fraction": float(np.isin(types, MEASURED_GAZE_TYPES).mean()),
            "fixation_fraction": float((types == GazeType.FIXATION).mean()),
        }
    return rows


def format_recording_table(rows: Mapping[str, RecordingRow]) -> str:
    """Return a table of the rows, or of the MAX_PRINTED_ROWS with the lowest fixation fraction."""
    ranked_names = sorted(rows, key=lambda name: rows[name].get("fixation_fraction", 0))
    names = sorted(ranked_names[:MAX_PRINTED_ROWS])
    templates = {
        "duration_s": "{:.1f} s",
        "tracked_fraction": "{:.1%}",
        "fixation_fraction": "{:.1%}",
        "offset_s": "{:+z.2f} s",
    }
    table = [["recording", "duration", "tracked", "fixation", "offset"]]
    for name in names:
        cells = [
            "-" if rows[name].get(key) is None else template.format(rows[name][key])
            for key, template in templates.items()
        ]
        table.append([name, *cells])
    width = max(len(row[0]) for row in table)
    lines = [
        name.ljust(width) + "".join(cell.rjust(11) for cell in cells) for name, *cells in table
    ]
    if len(names) < len(rows):
        lines.append(
            f"These {len(names)} have the lowest fixation fractions. check.json has all "
            f"{len(rows)} recordings."
        )
    return "\n".join(lines)

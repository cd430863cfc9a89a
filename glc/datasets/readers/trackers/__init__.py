"""The file formats of eye trackers, with one module for each manufacturer.

To add a tracker, write two functions (`tobii.find_glasses_3` is a short example):

1. `read(video, *logs) -> TrackerData` parses the files. Its result is cached on disk.
2. `find(directory) -> list[RecordingFiles]` recognizes the files by name, and returns [] for a
   directory in another format. List it in `TRACKER_FINDERS`.

`readers.recordings` then validates the samples, labels the frames and splits them into clips.
"""

from glc.datasets.readers.trackers import generic, project_aria, pupil, tobii
from glc.datasets.readers.trackers.base import RecordingDirectory, RecordingFiles

# In order of precedence.
TRACKER_FINDERS = (
    generic.find_mapped_table,
    tobii.find_glasses_3,
    tobii.find_glasses_2,
    pupil.find_pupil_core_export,
    pupil.find_pupil_core,
    pupil.find_neon_export,
    pupil.find_neon,
    generic.find_glasses_tools,
    project_aria.find_aria,
    generic.find_gaze_csv,
)


def find_tracker_files(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Return the recordings directly in `directory`, from the first finder that recognizes it."""
    for find_files in TRACKER_FINDERS:
        if recordings := find_files(directory):
            return recordings
    return []

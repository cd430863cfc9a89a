"""Video input and output: files, Aria recordings, image directories and live sources.

This is the only package that imports PyAV.
"""

from glc.video.capture import capture_frames
from glc.video.pyav import silence_ffmpeg
from glc.video.reader import probe, read_frames, stream_frames, stream_lazy_frames
from glc.video.timeline import LazyFrame, Timeline
from glc.video.writer import Mp4Writer

__all__ = [
    "LazyFrame",
    "Mp4Writer",
    "Timeline",
    "capture_frames",
    "probe",
    "read_frames",
    "silence_ffmpeg",
    "stream_frames",
    "stream_lazy_frames",
]

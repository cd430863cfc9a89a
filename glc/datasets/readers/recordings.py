"""Reading one recording from its tracker's files, and splitting it into clips."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from glc.cache import Arrays, load_or_compute
from glc.config import Config
from glc.datasets.clips import CLIP_SECONDS, Camera, Clip, DataIssue, Gaze, Span, probe_video
from glc.datasets.readers.gaze_samples import GazeSamples, samples_to_frames, validate_gaze_samples
from glc.datasets.readers.markers import check_videos_have_no_marker, find_padding_frames
from glc.datasets.readers.tabular import check_log_file
from glc.datasets.readers.trackers.base import RecordingFiles, TrackerData
from glc.datasets.sampling import get_window_offsets
from glc.errors import GlcError
from glc.structures import GazeType
from glc.timestamps import split_at_gaps


@dataclass(frozen=True, eq=False)
class Recording:
    """A scene video of T frames with its gaze labels.

    Attributes:
        name: The path in its study, which is unique there.
        participant: Empty if unknown.
        video: The scene video.
        gaze: One row for each frame: `xy` (T, 2) and `type` (T,).
        times: The capture time (T,) of each frame in seconds.
        camera: The scene camera's intrinsics, if known.
        warnings: Problems that do not prevent training.
        files: What it was read from.
    """

    name: str
    participant: str
    video: Path
    gaze: Gaze = field(repr=False)
    times: np.ndarray = field(repr=False)
    camera: Camera | None
    warnings: list[str]
    files: RecordingFiles = field(repr=False)

    @property
    def samples(self) -> GazeSamples:
        """The tracker's samples, sorted, on the clock of `times`. Each access reads them."""
        return read_tracker_data(self.files).samples.sort_by_time()


def read_tracker_data(files: RecordingFiles, apply_offset: bool = True) -> TrackerData:
    """Parse a recording's files, through the disk cache.

    Args:
        files: The recording. Its `error`, if any, is raised as GlcError.
        apply_offset: Whether to add the metadata's `offset_s` to the sample times.
    """

    def parse_files() -> Arrays:
        assert files.read is not None
        samples, frame_times, camera = files.read(files.video, *files.logs)
        arrays = {name: array for name, array in samples._asdict().items() if array is not None}
        camera_json = json.dumps(asdict(camera) if camera else None)
        return arrays | {"frame_times": frame_times, "camera": np.array(camera_json)}

    if files.error:
        raise GlcError(files.error)
    for log in files.logs:
        check_log_file(log)
    try:
        cached = load_or_compute("tracker_data", [files.video, *files.logs], parse_files)
    except OSError as error:
        raise GlcError(f"{error.filename or files.logs[0]}: {error.strerror}.") from None
    offset_s = files.directory.metadata.offset_s if apply_offset else 0.0
    camera_fields = json.loads(str(cached["camera"]))
    return TrackerData(
        GazeSamples(cached["times"] + offset_s, cached["xy"], cached.get("type")),
        cached["frame_times"],
        Camera(**camera_fields) if camera_fields else None,
    )


def read_recording(files: RecordingFiles) -> Recording:
    """Read and validate a recording's gaze samples, and convert them to per-frame labels."""
    samples, frame_times, camera = read_tracker_data(files)
    size = probe_video(files.video).size
    warnings = [*files.warnings, *validate_gaze_samples(samples, frame_times, files.logs[0])]
    gaze = samples_to_frames(samples, frame_times, size)
    if files.has_gray_padding:
        is_padding = load_or_compute(
            "padding", [files.video], lambda: {"mask": find_padding_frames(files.video)}
        )["mask"]
        gaze.type[is_padding] = GazeType.UNTRACKED
        gaze.xy[is_padding] = 0.5
    if files.directory.metadata.field_of_view_deg:
        camera = Camera.from_field_of_view(files.directory.metadata.field_of_view_deg, size)
    return Recording(
        name=files.name,
        participant=files.participant,
        video=files.video,
        gaze=gaze,
        times=frame_times,
        camera=camera,
        warnings=[f"{files.name}: {warning}" for warning in warnings],
        files=files,
    )


def check_no_marker(recording: Recording) -> None:
    """Raise GlcError if a gaze marker is drawn into the video, unless `marker_is_real` is set."""
    files = recording.files
    metadata = files.directory.metadata
    if metadata.marker_is_real:
        return
    check_videos_have_no_marker([(files.video, recording.gaze)])
    if metadata.offset_s:  # the exporter drew the marker without this correction
        samples = read_tracker_data(files, apply_offset=False).samples
        gaze = samples_to_frames(samples, recording.times, probe_video(files.video).size)
        check_videos_have_no_marker([(files.video, gaze)])


def _select_clip_timeline(recording: Recording, segments: list[range]) -> tuple[np.ndarray, float]:
    """Return the frame times (T,) and fps that define the clips.

    These are the video's, unless the tracker's times have gaps or differ in duration by over 10%.
    """
    times = recording.times
    timeline = probe_video(recording.video)
    duration = sum(times[segment[-1]] - times[segment[0]] for segment in segments)
    if len(segments) == 1 and abs(np.ptp(timeline.times) - duration) <= 0.1 * duration:
        return timeline.times, timeline.fps
    return times, float((len(times) - len(segments)) / duration) if duration else timeline.fps


def _split_segment(times: np.ndarray, fps: float, segment: range) -> Iterator[tuple[int, range]]:
    """Yield each clip's start in seconds from the start of `segment`, and its frame indices."""
    elapsed = times[segment.start : segment.stop] - times[segment.start] + 0.5 / fps
    clip_indices, starts = np.unique(elapsed // CLIP_SECONDS, return_index=True)
    bounds = pairwise([*starts.tolist(), len(segment)])
    for clip_index, (start, stop) in zip(clip_indices, bounds, strict=True):
        yield int(clip_index) * CLIP_SECONDS, segment[start:stop]


def split_into_clips(cfg: Config, recording: Recording, prefix: str) -> Iterator[Clip | DataIssue]:
    """Yield a recording's warnings, and its five-second clips, none of which spans a gap.

    The shorter last clip of a segment is kept if it fills a sampling window, or if it is the whole
    longest segment.

    Args:
        cfg: The config, whose DATA keys define the sampling window.
        recording: The recording to split.
        prefix: The start of each clip's name.
    """
    yield from map(DataIssue.warning, recording.warnings)
    segments = split_at_gaps(recording.times)
    longest_segment = max(segments, key=len)
    size = probe_video(recording.video).size
    times, fps = _select_clip_timeline(recording, segments)
    window_length = get_window_offsets(cfg, fps, shift=cfg.DATA.FORECAST)[-1] + 1
    samples = recording.samples
    samples = samples.select_rows(np.isfinite(samples.xy).all(1))
    samples_checksum = hashlib.sha256(samples.xy.astype(np.float32).tobytes()).hexdigest()[:16]
    kept_frame_count = 0
    for segment in segments:
        # `preceding_gaze` is limited to the segment, so that a label lag does not cross a gap.
        gaze = recording.gaze.select_range(segment.start, len(segment))
        for start_s, frames in _split_segment(times, fps, segment):
            is_short_tail = len(frames) < window_length and frames.stop == segment.stop
            if is_short_tail and frames != longest_segment:
                continue
            name = f"{prefix}_t{start_s + times[segment.start] - times[0]:.0f}"
            kept_frame_count += len(frames)
            first_sample = np.searchsorted(samples.times, recording.times[frames[0]])
            stop_sample = np.searchsorted(samples.times, recording.times[frames[-1]], "right")
            yield Clip(
                name=f"{name}_f{frames.start}" if segment.start else name,
                recording=recording.name,
                video=recording.video,
                start=frames.start,
                fps=fps,
                size=size,
                gaze=gaze.select_range(frames.start - segment.start, len(frames)),
                preceding_gaze=gaze.select_before(frames.start - segment.start),
                times=recording.times[frames.start : frames.stop],
                participant=recording.participant,
                camera=recording.camera,
                sample_span=Span(samples_checksum, int(first_sample), int(stop_sample)),
            )
    if len(segments) > 1:
        yield DataIssue.warning(
            f"{recording.name}: the frame times have {len(segments) - 1} gap(s), which no clip "
            f"spans. The clips contain {kept_frame_count / len(times):.0%} of the frames."
        )

"""Decoding the frames of clips, by random access or in one sequential pass over each video.

`glc.video` is imported inside functions, so that packs can be read without PyAV.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from glc.cache import Arrays
from glc.datasets.clips import Clip, probe_video
from glc.datasets.inputs import InputArray, open_inputs, read_input_rows

CHUNK_FRAMES = 8  # full-size frames in memory at once
# The frames decoded only to seek to the next group, as a fraction of the current group's frames.
MAX_SEEK_FRACTION = 0.25

FrameRequests = Iterable[tuple[Clip, Iterable[int]]]  # clips, each with frame indices in it


class FrameSource(Protocol):
    """Provides the frames and the extra inputs of clips."""

    def read(self, clip: Clip, frame_indices: Sequence[int]) -> list[np.ndarray]:
        """Return uncropped (H, W, 3) RGB frames, possibly resized, by their indices in `clip`."""

    def read_inputs(self, clip: Clip, frame_indices: Sequence[int], names: Sequence[str]) -> Arrays:
        """Return the untransformed rows (T, ...) of the inputs `names`, for the same frames."""


class VideoInputSource:
    """Reads inputs with their registered functions, and keeps those of the last video open."""

    def __init__(self) -> None:
        self._inputs_key: object = None
        self._inputs: dict[str, InputArray] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the open inputs, which pickle would copy into every worker."""
        return vars(self) | {"_inputs_key": None, "_inputs": {}}

    def read_inputs(self, clip: Clip, frame_indices: Sequence[int], names: Sequence[str]) -> Arrays:
        key = (clip.video, tuple(names))
        if key != self._inputs_key:
            self._inputs = open_inputs(names, clip.video)
            self._inputs_key = key
        return read_input_rows(self._inputs, [clip.start + index for index in frame_indices])


class VideoFrameSource(VideoInputSource):
    """Opens the video and seeks for every read."""

    def read(self, clip: Clip, frame_indices: Sequence[int]) -> list[np.ndarray]:
        from glc.video import read_frames

        return read_frames(clip.video, [clip.start + index for index in frame_indices])


class SequentialFrameSource(VideoInputSource):
    """Keeps the decoder open between reads, which must be announced in `requests` to benefit.

    A read that was not announced, or that goes backward, restarts the decoder.
    """

    def __init__(self, requests: FrameRequests) -> None:
        super().__init__()
        # All stored indices count from the start of the video.
        self._planned_indices: dict[Path, set[int]] = defaultdict(set)
        for clip, frame_indices in requests:
            self._planned_indices[clip.video].update(clip.start + int(i) for i in frame_indices)
        self._video: Path | None = None
        self._decoder: Generator[tuple[int, np.ndarray]] | None = None
        self._buffer: dict[int, np.ndarray] = {}
        self._last_decoded = -1

    def _decode_from(self, video: Path, first_index: int) -> Generator[tuple[int, np.ndarray]]:
        from glc.video import stream_frames

        indices = sorted(index for index in self._planned_indices[video] if index >= first_index)
        with closing(stream_frames(video, indices, threads=1)) as frames:
            yield from zip(indices, frames, strict=True)

    def _is_available(self, video: Path, index: int) -> bool:
        """Return whether a frame is buffered, or the open decoder has yet to yield it."""
        is_upcoming = index > self._last_decoded and index in self._planned_indices[video]
        return video == self._video and (is_upcoming or index in self._buffer)

    def read(self, clip: Clip, frame_indices: Sequence[int]) -> list[np.ndarray]:
        indices = [clip.start + index for index in frame_indices]
        first_index = min(indices)
        if self._decoder is None or not all(self._is_available(clip.video, i) for i in indices):
            self.close()
            self._planned_indices[clip.video].update(indices)
            self._video = clip.video
            self._decoder = self._decode_from(clip.video, first_index)
        self._buffer = {i: frame for i, frame in self._buffer.items() if i >= first_index}
        try:
            while self._last_decoded < max(indices):
                self._last_decoded, frame = next(self._decoder)
                if self._last_decoded >= first_index:
                    self._buffer[self._last_decoded] = frame
        except BaseException:
            self.close()  # the next clip may start after the corrupt frames
            raise
        return [self._buffer[index] for index in indices]

    def close(self) -> None:
        if self._decoder is not None:
            self._decoder.close()
        self._decoder = None
        self._buffer = {}
        self._last_decoded = -1


class MixtureFrameSource:
    """Reads each clip from the videos or the pack of its own dataset in DATA.SOURCES."""

    def __init__(self, sources: Mapping[str, FrameSource]) -> None:
        self.sources = sources

    def read(self, clip: Clip, frame_indices: Sequence[int]) -> list[np.ndarray]:
        return self.sources[clip.source].read(clip, frame_indices)

    def read_inputs(self, clip: Clip, frame_indices: Sequence[int], names: Sequence[str]) -> Arrays:
        return self.sources[clip.source].read_inputs(clip, frame_indices, names)


@contextmanager
def open_sequential_source(source: FrameSource, requests: FrameRequests) -> Iterator[FrameSource]:
    """Yield an equivalent source that decodes each video once, if `requests` are read in order."""
    with ExitStack() as stack:
        if isinstance(source, VideoFrameSource):
            source = stack.enter_context(closing(SequentialFrameSource(requests)))
        elif isinstance(source, MixtureFrameSource):
            requests = list(requests)
            source = MixtureFrameSource(
                {
                    name: stack.enter_context(open_sequential_source(part, requests))
                    for name, part in source.sources.items()
                }
            )
        yield source


def read_in_chunks(
    source: FrameSource, clip: Clip, frame_indices: Sequence[int]
) -> Iterator[list[np.ndarray]]:
    """Yield the frames in lists of at most CHUNK_FRAMES, to bound the memory."""
    for chunk in batched(frame_indices, CHUNK_FRAMES):
        yield source.read(clip, list(chunk))


def _count_seek_frames(source: FrameSource, previous: Clip, clip: Clip) -> int:
    """Return how many extra frames are decoded if `clip` is read apart from `previous`."""
    if isinstance(source, MixtureFrameSource):
        source = source.sources[clip.source]
    if not isinstance(source, VideoFrameSource) or previous.video != clip.video:
        return 0
    keyframes = probe_video(clip.video).keyframe_indices
    return clip.start - int(keyframes[keyframes <= clip.start].max(initial=0))


def group_clips_by_video(
    source: FrameSource,
    clips: Sequence[Clip],
    min_size: float,
    sizes: Sequence[int] | None = None,
) -> list[list[int]]:
    """Partition clips into groups that workers can each decode in one sequential pass.

    A group ends only where seeking is cheap, so a video with one keyframe is never divided.

    Args:
        source: The source that the clips will be read from.
        clips: The clips.
        min_size: The minimum total size of a group. The last group may be smaller.
        sizes: The size of each clip. The default is 1.

    Returns:
        Lists of indices into `clips`, sorted by video and start frame.
    """
    groups: list[list[int]] = []
    group_size = 0
    frame_count = 0
    for index in sorted(range(len(clips)), key=lambda i: (str(clips[i].video), clips[i].start)):
        clip = clips[index]
        if not groups or (
            group_size >= min_size
            and _count_seek_frames(source, clips[groups[-1][-1]], clip)
            <= MAX_SEEK_FRACTION * frame_count
        ):
            groups.append([])
            group_size = 0
            frame_count = 0
        groups[-1].append(index)
        group_size += sizes[index] if sizes else 1
        frame_count += len(clip)
    return groups

"""Live capture: frames as they arrive from a camera, a network stream or a pipe."""

import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial

import av
from av.container import InputContainer
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from glc.device import count_usable_cores
from glc.errors import GlcError
from glc.fileio import expand_path
from glc.video.pyav import (
    FrameConverter,
    get_display_size,
    get_orientation,
    get_video_stream,
    has_unreliable_pts,
)
from glc.video.reader import probe, stream_lazy_frames
from glc.video.timeline import DEFAULT_FPS, LazyFrame, check_frame_size

URL_TIMEOUT_SECONDS = 10.0
# In microseconds. By default FFmpeg analyzes 5 s of a stream before it returns the first frame.
LOW_LATENCY_OPTIONS = {"analyzeduration": "200000"}


def capture_frames(source: str) -> Generator[tuple[float, LazyFrame], None, None]:
    """Yield frames from a live source as they arrive.

    Args:
        source: A camera index or device, a URL, a named pipe, `-` for standard input, or a video
            file. A file is read as fast as its frames are requested.

    Yields:
        The time in seconds since the first frame, which strictly increases, and a function that
        returns the uint8 RGB frame (H, W, 3).

    Raises:
        GlcError: The source cannot be opened or decoded, or a URL times out.
    """
    path = expand_path(source)
    if path.is_file():
        times = probe(path).times
        thread_count = max(count_usable_cores() // 2, 1)  # the model needs the others
        with closing(stream_lazy_frames(path, threads=thread_count)) as frames:
            yield from zip((times - times[0]).tolist(), frames, strict=True)
        return
    name = _format_source_name(source)
    try:
        with _open_source(source) as container:
            yield from _read_timed_frames(container, name)
    except av.ExitError:
        raise GlcError(f"{name} timed out: no data for {URL_TIMEOUT_SECONDS:g} s.") from None
    except av.FFmpegError as error:
        raise GlcError(
            f"The live source {name} cannot be read as a video: {error.strerror}."
        ) from None


def _format_source_name(source: str) -> str:
    """Return the name for error messages, without a URL's credentials."""
    if source.isdecimal():
        return f"Camera {source}"
    return "Standard input" if source == "-" else re.sub(r"://[^/]*@", "://", source)


def _open_source(source: str) -> InputContainer:
    if "://" in source:
        return av.open(source, options=LOW_LATENCY_OPTIONS, timeout=URL_TIMEOUT_SECONDS)
    if source.isdecimal() and sys.platform == "darwin":
        return av.open(source, format="avfoundation", options={"framerate": "30"})
    path = expand_path(f"/dev/video{source}" if source.isdecimal() else source)
    if source.isdecimal() or path.resolve().match("/dev/video*"):
        return av.open(str(path), format="v4l2")
    name = "pipe:0" if source == "-" else str(path.absolute())
    return av.open(name, options={**LOW_LATENCY_OPTIONS, "protocol_whitelist": "file,pipe"})


def _decode_valid_packets(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
    stream.codec_context.thread_type = "SLICE"  # frame threading adds a frame of delay per thread
    for packet in container.demux(stream):
        with suppress(av.InvalidDataError):  # after packet loss, or on joining between keyframes
            yield from stream.decode(packet)


def _read_timed_frames(container: InputContainer, name: str) -> Iterator[tuple[float, LazyFrame]]:
    stream = get_video_stream(container, name)
    period = 1 / float(stream.guessed_rate or DEFAULT_FPS)
    ignore_timestamps = has_unreliable_pts(container, stream)
    converter = None
    elapsed = -period
    previous_time = None
    for frame in _decode_valid_packets(container, stream):
        if converter is None:
            quarter_turns, mirrored = get_orientation(frame)
            size = get_display_size(
                frame.width, frame.height, stream.sample_aspect_ratio, quarter_turns
            )
            check_frame_size(name, size)
            converter = FrameConverter(name, size, quarter_turns, mirrored)
        time = None if ignore_timestamps else frame.time
        # A raw stream has no timestamps, and they decrease when the sender restarts.
        step = 0.0 if time is None or previous_time is None else time - previous_time
        elapsed += step if step > 0 else period
        previous_time = time
        yield elapsed, partial(converter.to_rgb, frame)
    if converter is None:
        raise GlcError(f"{name} ended with no frame that can be decoded.")

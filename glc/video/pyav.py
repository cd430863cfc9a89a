"""Video files through PyAV: scanning timestamps, decoding frames and converting them to RGB."""

import math
import struct
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from typing import SupportsFloat

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.filter.graph import Graph
from av.stream import Disposition
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from glc.errors import GlcError
from glc.video.timeline import (
    DEFAULT_FPS,
    LazyFrame,
    Timeline,
    check_frame_count,
    check_frame_size,
    rotate_upright,
)

HDR_TRANSFERS = {16, 18}  # the ITU-T H.273 codes of PQ and HLG
# The color matrices that FFmpeg cannot convert to RGB, by ITU-T H.273 code.
UNSUPPORTED_COLOR_MATRICES = {
    3: "reserved",
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE ST 2085",
    12: "chromaticity-derived",
    13: "chromaticity-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
# This intent preserves colors up to reference white. "perceptual" darkens and desaturates them.
TONE_MAPPING_OPTIONS = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"
_PACKET_ROW = np.dtype(
    [("pts", "i8"), ("dts", "i8"), ("is_keyframe", "?"), ("is_displayed", "?"), ("size", "i8")]
)
_tone_mapping_lock = threading.Lock()


def silence_ffmpeg() -> None:
    """Turn off FFmpeg's logging through Python, which is verbose and can hang decoder threads.

    This restores PyAV's default.
    """
    av.logging.set_level(None)


def get_orientation(frame: VideoFrame) -> tuple[int, bool]:
    """Return the display matrix's counterclockwise quarter turns, and whether it then mirrors."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    mirrored = a * d < b * c
    return round(math.atan2(-b, -a if mirrored else a) / (math.pi / 2)) % 4, mirrored


def get_display_size(
    width: int, height: int, pixel_aspect_ratio: SupportsFloat | None, quarter_turns: int
) -> tuple[int, int]:
    """Return the width and height with square pixels, after a rotation by `quarter_turns`."""
    width = round(width * float(pixel_aspect_ratio or 1))
    return (height, width) if quarter_turns % 2 else (width, height)


@lru_cache(maxsize=4)  # FFmpeg takes seconds to compute the lookup table
def _build_tone_mapping_graph(
    width: int, height: int, pixel_format: str, _color_properties: tuple[int, ...]
) -> Graph:
    graph = Graph()
    graph.threads = 1  # a forked loader worker would not inherit the threads
    graph.link_nodes(
        graph.add_buffer(width=width, height=height, format=pixel_format, time_base=Fraction(1)),
        graph.add("scale", TONE_MAPPING_OPTIONS),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph


def _tone_map(frame: VideoFrame) -> VideoFrame:
    color = (frame.color_trc, frame.color_primaries, frame.colorspace, frame.color_range)
    with _tone_mapping_lock:
        graph = _build_tone_mapping_graph(frame.width, frame.height, frame.format.name, color)
        graph.vpush(frame)
        return graph.vpull()


def _diagnose_conversion_error(frame: VideoFrame, error: av.FFmpegError) -> str:
    """Return why `frame` cannot be converted to RGB, as the text that follows the video's name."""
    if frame.colorspace in UNSUPPORTED_COLOR_MATRICES:
        return (
            f"has the color matrix {UNSUPPORTED_COLOR_MATRICES[frame.colorspace]}, which FFmpeg "
            "cannot convert to RGB. Convert the video to BT.709."
        )
    if frame.color_trc in HDR_TRANSFERS:
        return (
            "is HDR video, which this build of PyAV cannot tone-map. Convert it with FFmpeg 8: "
            f"ffmpeg -i IN -vf scale={TONE_MAPPING_OPTIONS},format=yuv420p OUT.mp4"
        )
    return f"cannot be converted from {frame.format.name} to RGB: {error.strerror}."


@dataclass
class FrameConverter:
    """Converts one video's decoded frames to the RGB images that a player displays."""

    source: Path | str  # for error messages
    display_size: tuple[int, int]
    quarter_turns: int
    mirrored: bool
    reformatter: VideoReformatter = field(default_factory=VideoReformatter)

    def to_rgb(self, frame: VideoFrame) -> np.ndarray:
        """Return the upright uint8 RGB image (H, W, 3) of `display_size`."""
        try:
            if frame.color_trc in HDR_TRANSFERS:
                frame = _tone_map(frame)
            else:
                frame = self.reformatter.reformat(frame, format="rgb24", threads=1)
        except av.FFmpegError as error:
            raise GlcError(f"{self.source} {_diagnose_conversion_error(frame, error)}") from None
        image = rotate_upright(frame.to_ndarray(), self.quarter_turns, self.mirrored)
        size = self.display_size
        return image if image.shape[1::-1] == size else cv2.resize(image, size)


def get_video_stream(container: InputContainer, source: Path | str) -> VideoStream:
    """Return the first video stream that has a decoder and is not cover art."""
    for stream in container.streams.video:
        if stream.codec_context is not None and not stream.disposition & Disposition.attached_pic:
            return stream
    raise GlcError(f"{source} has no video stream that can be decoded.")


def has_unreliable_pts(container: InputContainer, stream: VideoStream) -> bool:
    """AVI stores only the decoding order, which B-frames make differ from the display order."""
    return container.format.name == "avi" and stream.codec_context.has_b_frames


def _is_mp4_without_index(path: Path) -> bool:
    """Return whether `path` is an MP4 with no complete `moov` box, which a camera writes last."""
    file_size = path.stat().st_size
    offset = 0
    with path.open("rb") as file:
        while len(header := file.read(16)) == 16:
            box_size, box_type, extended_size = struct.unpack(">I4sQ", header)
            if offset == 0 and box_type != b"ftyp":
                return False
            box_size = extended_size if box_size == 1 else box_size
            offset += box_size
            if box_type == b"moov":
                return offset > file_size
            if box_size < 8 or offset > file_size:  # a box of size 0 extends to the end of the file
                break
            file.seek(offset)
    return file_size >= 16


def _diagnose_read_error(path: Path, error: av.FFmpegError) -> str:
    """Return the cause of `error`, for an error message."""
    if isinstance(error, av.InvalidDataError | av.EOFError) and path.is_file():
        if not path.stat().st_size:
            return "the file is empty"
        if _is_mp4_without_index(path):
            return (
                "its MP4 index (moov box) is missing, as after a power loss or an incomplete copy. "
                "Copy it again, or rebuild the index with a tool such as untrunc"
            )
    return str(error.strerror)


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open a video file. An FFmpeg error inside the block becomes a GlcError that names `path`."""
    try:
        # An absolute path is never parsed as a URL, and a playlist cannot access the network.
        with av.open(path.absolute(), options={"protocol_whitelist": "file"}) as container:
            yield container, get_video_stream(container, path)
    except av.FFmpegError as error:
        raise GlcError(
            f"{path} cannot be read as a video: {_diagnose_read_error(path, error)}."
        ) from None


def _scan_packets(path: Path, container: InputContainer, stream: VideoStream) -> np.ndarray:
    """Return one `_PACKET_ROW` per packet, in decoding order, without decoding any."""
    index = stream.index_entries
    if "mp4" in container.format.name and 0 < len(index) == stream.frames:
        if index[-1].pos + index[-1].size > path.stat().st_size:
            raise GlcError(
                f"{path} is a truncated MP4 file: its index lists frames past the end. "
                "Download or copy it again."
            )
        if stream.codec_context.name == "vp9":  # frames are never reordered, so the index suffices
            return np.array(
                [
                    (e.timestamp, e.timestamp, e.is_keyframe, not e.is_discard, e.size)
                    for e in index
                ],
                _PACKET_ROW,
            )
    rows: list[tuple[int, int, bool, bool, int]] = []
    use_dts = has_unreliable_pts(container, stream)
    for packet in container.demux(stream):
        if not packet.size:
            continue
        if packet.is_corrupt:
            raise GlcError(
                f"The video {path} is truncated or corrupt after frame {len(rows)}. "
                "Download or copy it again."
            )
        pts = packet.dts if use_dts else packet.pts
        if pts is None:
            raise GlcError(f"{path} has frames with no timestamp. Convert it to MP4.")
        dts = pts if packet.dts is None else packet.dts
        rows.append((pts, dts, packet.is_keyframe, not packet.is_discard, packet.size))
        check_frame_count(path, len(rows))
    return np.array(rows, _PACKET_ROW)


def _check_matroska_duration(path: Path, stream: VideoStream, pts: np.ndarray) -> None:
    """Compare with the DURATION tag, because a truncated Matroska file demuxes without error."""
    fields = stream.metadata.get("DURATION", "").split(":")
    if len(fields) == 3 and len(pts) and stream.time_base:
        duration = int(fields[0]) * 3600 + int(fields[1]) * 60 + float(fields[2])
        times = np.sort(pts) * float(stream.time_base)
        if times[-1] + 2 * np.diff(times).max(initial=0.5) < duration:
            raise GlcError(
                f"{path} is truncated: its last frame is at {times[-1]:.1f} s, but its stated "
                f"duration is {duration:.1f} s. Download or copy the video again."
            )


def _correct_pts(path: Path, packets: np.ndarray) -> None:
    """Set the pts of `packets` in place, by decoding the video once to get the display order."""
    displayed_dts: list[int] = []
    with open_video(path) as (container, stream):
        for packet in container.demux(stream):
            packet.pts = packet.dts
            displayed_dts += [frame.pts for frame in stream.decode(packet) if frame.pts is not None]
    packets["pts"][np.searchsorted(packets["dts"], displayed_dts)] = np.sort(displayed_dts)
    packets["is_displayed"] = np.isin(packets["dts"], displayed_dts)


def scan_video(path: Path) -> Timeline:
    """Read a video file's timeline from its packets and its first frame."""
    with open_video(path) as (container, stream):
        stored_size = (stream.codec_context.width, stream.codec_context.height)
        aspect_ratio = stream.sample_aspect_ratio
        check_frame_size(path, max(stored_size, get_display_size(*stored_size, aspect_ratio, 0)))
        check_frame_count(path, stream.frames)
        needs_correction = has_unreliable_pts(container, stream)
        packets = _scan_packets(path, container, stream)
        if "matroska" in container.format.name:
            _check_matroska_duration(path, stream, packets["pts"])
        time_base = stream.time_base or Fraction(1)
        nominal_fps = float(stream.guessed_rate or DEFAULT_FPS)
    with open_video(path) as (container, stream):
        first_frame = next(container.decode(stream), None)  # only frames have the display matrix
    if first_frame is None or not packets["is_keyframe"].any():
        raise GlcError(f"{path} has no frame that can be decoded.")

    corrected_pts = np.empty((0, 2), np.int64)
    if needs_correction:
        _correct_pts(path, packets)
        corrected_pts = np.column_stack([packets["dts"], packets["pts"]])
    keyframes = np.column_stack([packets["pts"], packets["dts"]])[packets["is_keyframe"]]
    # Frames before the first keyframe refer to missing frames, and are never displayed.
    frames = packets[packets["is_displayed"] & (packets["pts"] >= keyframes[0, 0])]
    order = np.argsort(frames["pts"])
    if (np.diff(frames["pts"][order]) == 0).any():
        raise GlcError(f"{path} has frames with duplicate timestamps. Re-encode it.")
    quarter_turns, mirrored = get_orientation(first_frame)
    return Timeline(
        pts=frames["pts"][order],
        time_base=Fraction(time_base.numerator, time_base.denominator),
        size=get_display_size(*stored_size, aspect_ratio, quarter_turns),
        nominal_fps=nominal_fps,
        quarter_turns=quarter_turns,
        mirrored=mirrored,
        keyframes=keyframes,
        corrected_pts=corrected_pts,
        packet_sizes=frames["size"][order],
    )


@dataclass
class _SeekingDecoder:
    """Decodes from a keyframe, and skips the non-reference frames that were not requested."""

    container: InputContainer
    stream: VideoStream
    timeline: Timeline
    requested_pts: set[int]
    max_sent_pts: float = -math.inf  # of the packets sent to the codec

    def decode_from(self, keyframe_row: int) -> Iterator[VideoFrame]:
        """Yield frames, starting at `timeline.keyframes[keyframe_row]`."""
        start_pts, start_dts = self.timeline.keyframes[keyframe_row].tolist()
        corrections = self.timeline.corrected_pts
        if keyframe_row > 0:
            is_indexed_by_dts = self.container.format.name in ("mpegts", "avi")
            self.container.seek(start_dts if is_indexed_by_dts else start_pts, stream=self.stream)
        has_started = False
        for packet in self.container.demux(self.stream):
            if len(corrections) and packet.dts is not None:
                packet.pts = int(corrections[np.searchsorted(corrections[:, 0], packet.dts), 1])
            has_started = has_started or (packet.pts == start_pts and packet.is_keyframe)
            if not has_started:
                continue
            if packet.pts is not None:
                self.max_sent_pts = max(self.max_sent_pts, packet.pts)
            # An AVI packet can contain the next frame as well as its own.
            is_needed = packet.pts in self.requested_pts or len(corrections) > 0
            self.stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"
            yield from self.stream.codec_context.decode(packet)


def decode_frames(
    path: Path, timeline: Timeline, indices: np.ndarray, threads: int
) -> Generator[LazyFrame, None, None]:
    """Decode selected frames in one pass, and seek wherever that saves decoding.

    Args:
        path: The video file.
        timeline: The result of `scan_video(path)`.
        indices: Increasing frame indices (N,).
        threads: The number of decoder threads, or 0 for FFmpeg's default.
    """
    requested_pts = timeline.pts[indices]
    keyframe_pts = timeline.keyframes[:, 0]
    keyframe_rows = np.searchsorted(keyframe_pts, requested_pts, "right") - 1
    seek_flags = np.append(True, timeline.keyframe_indices[keyframe_rows[1:]] > indices[:-1] + 1)
    requests = zip(indices, requested_pts, keyframe_rows, seek_flags, strict=True)
    converter = FrameConverter(path, timeline.size, timeline.quarter_turns, timeline.mirrored)
    with open_video(path) as (container, stream):
        stream.codec_context.thread_count = threads
        stream.codec_context.thread_type = "AUTO"
        decoder = _SeekingDecoder(container, stream, timeline, set(requested_pts.tolist()))
        try:
            for index, pts, keyframe_row, may_seek in requests:
                if may_seek and decoder.max_sent_pts < keyframe_pts[keyframe_row]:
                    frames = decoder.decode_from(keyframe_row)
                    previous_pts = -math.inf
                while previous_pts < pts:
                    frame = next(frames, None)
                    if frame is None:
                        raise GlcError(
                            f"{path} is truncated or corrupt: frame {index} cannot be decoded. "
                            "Copy the video again, or re-encode it."
                        )
                    if frame.pts is None or frame.pts < previous_pts:
                        raise GlcError(f"{path} has timestamps out of order. Re-encode it.")
                    if frame.is_corrupt or frame.pts > pts:
                        raise GlcError(f"{path} is corrupt at frame {index}.")
                    previous_pts = frame.pts
                assert frame
                yield partial(converter.to_rgb, frame)
        finally:
            stream.codec_context.flush_buffers()  # its threads must be idle before the file closes

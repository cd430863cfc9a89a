"""The RGB frames of a Project Aria recording: JPEG on Gen 1, H.265 on Gen 2.

The format facts come from facebookresearch/vrs and facebookresearch/projectaria_tools (Apache-2.0).
"""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.frame import VideoFrame
from PIL.Image import DecompressionBombError
from PIL.JpegImagePlugin import JpegImageFile

from glc.cache import Arrays, load_or_compute
from glc.errors import GlcError
from glc.fileio import get_file_stamp
from glc.video.pyav import FrameConverter, get_display_size
from glc.video.timeline import (
    DEFAULT_FPS,
    MAX_FRAMES,
    LazyFrame,
    Timeline,
    check_frame_size,
    rotate_upright,
)
from glc.video.vrs_container import (
    CONFIGURATION_RECORD,
    DATA_RECORD,
    Container,
    CorruptDataError,
    DataLayout,
    Record,
    Tags,
    open_container,
)

RGB_STREAM = (214, 1)
MAX_IMAGE_BYTES = 64 << 20  # an uncompressed frame of Aria's largest size has 37 MB
MAX_H265_HEADER_BYTES = 1 << 16  # of the parameter sets and SEI messages before the first slice

# A start code, then the first header byte of a slice: NAL unit type 0 to 31, shifted left by 1.
_H265_SLICE = re.compile(rb"\x00\x00\x01([\x00-\x3f])")
_H265_KEYFRAME_TYPES = range(16, 24)


class FrameTable(NamedTuple):
    """What is needed to decode any frame without reading the file's tags or index again."""

    timeline: Timeline
    codec: str  # "jpeg" or "hevc"
    record_offsets: np.ndarray  # (N,) in the file
    image_offsets: np.ndarray  # (N,) in each record's uncompressed payload

    @property
    def stored_size(self) -> tuple[int, int]:
        """Width and height before rotation."""
        return get_display_size(*self.timeline.size, None, self.timeline.quarter_turns)


@contextmanager
def _report_frame_errors(path: Path, frame_index: int) -> Iterator[None]:
    try:
        yield
    except CorruptDataError as error:
        raise GlcError(f"{path} is corrupt at frame {frame_index}: {error}.") from None


def _get_codec(path: Path, stream_tags: Tags, format_version: int) -> str:
    tag_name = f"RF:Data:{format_version}"
    if tag_name not in stream_tags:
        raise CorruptDataError(f"the RGB stream lacks the tag {tag_name}")
    encoding = stream_tags[tag_name].partition("+")[2]
    if encoding.startswith("image/jpg"):
        return "jpeg"
    if encoding.startswith("image/video") and "codec=H.265" in encoding:
        return "hevc"
    raise GlcError(
        f"{path} has the RGB encoding {encoding[:60]!r}. Only JPEG and H.265 are supported."
    )


def _is_h265_keyframe(record: Record) -> bool:
    """Classify the image at the current position of `record` by its first slice."""
    prefix = b""
    while record.remaining_bytes and len(prefix) < MAX_H265_HEADER_BYTES:
        prefix += record.read(min(record.remaining_bytes, 4096))
        if match := _H265_SLICE.search(prefix):
            return match[1][0] >> 1 in _H265_KEYFRAME_TYPES
    raise CorruptDataError("the image has no H.265 slice")


def _read_configuration(
    container: Container, stream_tags: Tags, offset: int
) -> tuple[tuple[int, int], float]:
    """Return the stored width and height, and the nominal frame rate."""
    record = container.open_record(offset, RGB_STREAM, CONFIGURATION_RECORD)
    layout = DataLayout.parse(stream_tags, f"DL:Configuration:{record.header.format_version}:0")
    fields = layout.read_fields(record, ["image_width", "image_height"])
    width = fields["image_width"]
    height = fields["image_height"]
    if not (isinstance(width, int) and isinstance(height, int) and min(width, height) > 0):
        raise CorruptDataError(f"the image size is {width} x {height}")
    check_frame_size(container.path, (width, height))
    fps = fields.get("nominal_rate", DEFAULT_FPS)
    return (width, height), fps if 0 < fps < math.inf else DEFAULT_FPS


def _scan_frames(
    container: Container, stream_tags: Tags, record_offsets: np.ndarray
) -> tuple[str, Arrays]:
    """Read the start of each frame's record. Return the codec and arrays of shape (N,)."""
    path = container.path
    with _report_frame_errors(path, 0):
        first_record = container.open_record(int(record_offsets[0]), RGB_STREAM, DATA_RECORD)
    format_version = first_record.header.format_version
    codec = _get_codec(path, stream_tags, format_version)
    layout = DataLayout.parse(stream_tags, f"DL:Data:{format_version}:0")
    pts = np.zeros(len(record_offsets), np.int64)
    image_offsets = np.zeros(len(record_offsets), np.int32)
    is_keyframe = np.ones(len(record_offsets), bool)
    for index, offset in enumerate(record_offsets):
        with _report_frame_errors(path, index):
            record = container.open_record(int(offset), RGB_STREAM, DATA_RECORD)
            if record.header.format_version != format_version:
                raise CorruptDataError(f"its format version is {record.header.format_version}")
            payload_size = record.remaining_bytes
            time_ns = layout.read_fields(record, ["capture_timestamp_ns"])["capture_timestamp_ns"]
            if not 0 <= time_ns < 2**63:
                raise CorruptDataError(f"capture_timestamp_ns is {time_ns}")
            pts[index] = time_ns // 1000
            if index and pts[index] <= pts[index - 1]:
                raise CorruptDataError("capture_timestamp_ns does not increase")
            image_offsets[index] = payload_size - record.remaining_bytes
            if codec == "hevc":
                is_keyframe[index] = _is_h265_keyframe(record)
    return codec, {"pts": pts, "image_offsets": image_offsets, "is_keyframe": is_keyframe}


def _build_frame_table(path: Path) -> Arrays:
    with open_container(path) as container:
        file_tags, tags_by_stream = container.read_tags()
        offsets, record_types = container.find_records(RGB_STREAM, MAX_FRAMES)
        record_offsets = offsets[record_types == DATA_RECORD]
        configuration_offsets = offsets[record_types == CONFIGURATION_RECORD]
        if RGB_STREAM not in tags_by_stream or not len(record_offsets):
            raise GlcError(f"{path} has no frames from the RGB camera (stream 214-1).")
        if not len(configuration_offsets):
            raise CorruptDataError("the RGB stream has no configuration record")
        stream_tags = tags_by_stream[RGB_STREAM]
        size, fps = _read_configuration(container, stream_tags, int(configuration_offsets[0]))
        codec, frames = _scan_frames(container, stream_tags, record_offsets)
    if not frames["is_keyframe"].any():
        raise GlcError(f"{path} has no H.265 keyframe, so no frame can be decoded.")
    # As in other videos, frames before the first keyframe cannot be decoded and are omitted.
    decodable = slice(frames["is_keyframe"].argmax(), None)
    pts = frames["pts"][decodable]
    keyframe_pts = frames["pts"][frames["is_keyframe"]]
    keyframes = np.stack([keyframe_pts, keyframe_pts], 1)
    if len(keyframes) == len(pts):
        keyframes = np.empty(0, np.int64)
    quarter_turns = 0
    # Gen 1 stores its frames rotated. Gen 2, whose device_type is "Oatmeal", stores them upright.
    if file_tags.get("device_type", "").lower().startswith("aria"):
        size = size[::-1]
        quarter_turns = 3
    timeline = Timeline(pts, Fraction(1, 10**6), size, fps, quarter_turns, keyframes=keyframes)
    return timeline.to_arrays() | {
        "codec": np.array(codec),
        "record_offsets": record_offsets[decodable],
        "image_offsets": frames["image_offsets"][decodable],
    }


@lru_cache(maxsize=256)
def _load_frame_table(path: Path, _stamp: str) -> FrameTable:
    arrays = load_or_compute("vrs", [path], lambda: _build_frame_table(path))
    return FrameTable(
        timeline=Timeline.from_arrays(arrays),
        codec=str(arrays["codec"]),
        record_offsets=arrays["record_offsets"],
        image_offsets=arrays["image_offsets"],
    )


def load_frame_table(path: Path) -> FrameTable:
    """Return the file's frame table, which is cached in memory and on disk.

    Its timestamps are device time in microseconds, the clock of the gaze files.
    """
    return _load_frame_table(path, get_file_stamp(path))


def read_file_tags(path: Path) -> Tags:
    """Return the file-level tags. `calib_json` contains the device calibration."""
    with open_container(path) as container:
        return container.read_tags()[0]


def _read_image_bytes(container: Container, table: FrameTable, index: int) -> bytes:
    record = container.open_record(int(table.record_offsets[index]), RGB_STREAM, DATA_RECORD)
    record.read(int(table.image_offsets[index]))
    if record.remaining_bytes > MAX_IMAGE_BYTES:
        raise CorruptDataError(
            f"the image has {record.remaining_bytes} bytes, and the limit is {MAX_IMAGE_BYTES}"
        )
    return record.read(record.remaining_bytes)


def _check_image_size(size: tuple[int, int], table: FrameTable) -> None:
    if size != table.stored_size:
        raise CorruptDataError(f"the image size is {size}, but the stream's is {table.stored_size}")


def _decode_jpeg(path: Path, table: FrameTable, index: int) -> np.ndarray:
    with open_container(path) as container, _report_frame_errors(path, index):
        data = _read_image_bytes(container, table, index)
        try:
            image = JpegImageFile(io.BytesIO(data))
            _check_image_size(image.size, table)
            pixels = np.array(image)
        except (OSError, SyntaxError, ValueError, DecompressionBombError) as error:
            raise CorruptDataError(f"JPEG decoding failed: {error}") from None
    if image.mode != "RGB":
        raise GlcError(
            f"{path} contains raw sensor values (JPEG mode {image.mode}), not RGB frames."
        )
    return rotate_upright(pixels, table.timeline.quarter_turns)


def _decode_h265_frames(path: Path, table: FrameTable, indices: range) -> Iterator[VideoFrame]:
    """Yield the consecutive frames `indices`, of which the first must be a keyframe."""
    width, height = table.stored_size
    decoder = av.CodecContext.create("hevc", "r")
    decoder.thread_count = 1  # with threads, an error is reported for a later frame or not at all
    # The coded size is padded to whole blocks. `max_pixels` bounds what a corrupt header allocates.
    decoder.options = {"err_detect": "explode", "max_pixels": str((width + 128) * (height + 128))}
    expected_index = indices.start
    with open_container(path) as container:
        for index in [*indices, None]:
            with _report_frame_errors(path, expected_index if index is None else index):
                packet = None  # flushes the decoder
                if index is not None:
                    packet = av.Packet(_read_image_bytes(container, table, index))
                    packet.pts = index
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError as error:
                    raise CorruptDataError(f"H.265 decoding failed: {error.strerror}") from None
            for frame in frames:
                with _report_frame_errors(path, expected_index):
                    if frame.is_corrupt or frame.pts != expected_index:
                        raise CorruptDataError("the H.265 frame is invalid or out of order")
                    _check_image_size((frame.width, frame.height), table)
                yield frame
                expected_index += 1
    if expected_index != indices.stop:
        raise GlcError(f"{path} is corrupt at frame {expected_index}: H.265 decoding failed.")


def _decode_h265_keyframe(
    path: Path, table: FrameTable, index: int, converter: FrameConverter
) -> np.ndarray:
    (frame,) = _decode_h265_frames(path, table, range(index, index + 1))
    return converter.to_rgb(frame)


def decode_frames(path: Path, indices: np.ndarray) -> Iterator[LazyFrame]:
    """Yield for each frame a function that returns its upright RGB image (H, W, 3).

    Args:
        path: The VRS file.
        indices: Increasing frame indices (N,). A stream with P-frames is decoded during the
            iteration, from the keyframe before each; any other only when a function is called.
    """
    table = load_frame_table(path)
    timeline = table.timeline
    converter = FrameConverter(path, timeline.size, timeline.quarter_turns, mirrored=False)
    if table.codec == "jpeg":
        yield from (partial(_decode_jpeg, path, table, index) for index in indices.tolist())
    elif not len(timeline.keyframes):
        for index in indices.tolist():
            yield partial(_decode_h265_keyframe, path, table, index, converter)
    else:
        keyframes = timeline.keyframe_indices
        starts = keyframes[np.searchsorted(keyframes, indices, "right") - 1]
        unique_starts, first_positions = np.unique(starts, return_index=True)
        for start, group in zip(unique_starts, np.split(indices, first_positions[1:]), strict=True):
            requested = set(group.tolist())
            for frame in _decode_h265_frames(path, table, range(start, group[-1] + 1)):
                if frame.pts in requested:
                    yield partial(converter.to_rgb, frame)

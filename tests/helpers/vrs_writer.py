"""A small VRS writer that generates Project Aria recordings for tests."""

import json
import struct
from fractions import Fraction
from typing import NamedTuple

import av
import cv2
import numpy as np
from compression import zstd

RGB_STREAM = (214, 1)
IMU_STREAM = (1202, 1)
CONFIGURATION = 2
DATA = 3
UNCOMPRESSED = 0
LZ4 = 1
ZSTD = 2
FILE_HEADER_SIZE = 80
RECORD_HEADER_SIZE = 32
START_TIME_US = 86_000_000
FRAME_PERIOD_US = 100_000
JPEG = "image/jpg"
H265 = "image/video/codec=H.265"

CONFIGURATION_LAYOUT = [
    {"name": "nominal_rate", "type": "DataPieceValue<double>", "offset": 0},
    {"name": "image_width", "type": "DataPieceValue<uint32_t>", "offset": 8},
    {"name": "image_height", "type": "DataPieceValue<uint32_t>", "offset": 12},
]
DATA_LAYOUT = [
    {"name": "capture_timestamp_ns", "type": "DataPieceValue<int64_t>", "offset": 0},
    {"name": "gains", "type": "DataPieceArray<uint16_t>", "offset": 8, "size": 3},
    {"name": "image_metadata", "type": "DataPieceVector<uint8_t>", "index": 0},
]


class Record(NamedTuple):
    stream_id: tuple[int, int]
    record_type: int
    stored_payload: bytes
    compression: int = UNCOMPRESSED
    uncompressed_size: int = 0
    format_version: int = 2
    time: float = 0.0

    def to_bytes(self):
        header = struct.pack(
            "<IIiIdHBBI",
            RECORD_HEADER_SIZE + len(self.stored_payload),
            0,
            self.stream_id[0],
            self.format_version,
            self.time,
            self.stream_id[1],
            self.record_type,
            self.compression,
            self.uncompressed_size,
        )
        return header + self.stored_payload


def encode_jpeg(images):
    return [cv2.imencode(".jpg", np.flip(image, 2))[1].tobytes() for image in images]


def encode_h265(images, keyframe_interval):
    encoder = av.CodecContext.create("libx265", "w")
    encoder.height, encoder.width = images[0].shape[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, 10)
    parameters = f"keyint={keyframe_interval}:bframes=0:scenecut=0:repeat-headers=1:log-level=0"
    encoder.options = {"x265-params": parameters}
    packets = []
    for index, image in enumerate(images):
        frame = av.VideoFrame.from_ndarray(image, "rgb24")
        frame.pts = index
        packets += encoder.encode(frame)
    return [bytes(packet) for packet in packets + encoder.encode(None)]


def build_records(encoded_images, size, compression=UNCOMPRESSED, imu_records_per_frame=2):
    """Return the configuration record, then each frame's record followed by IMU records."""
    records = [Record(RGB_STREAM, CONFIGURATION, struct.pack("<dII", 10, *size))]
    for index, image in enumerate(encoded_images):
        time_us = START_TIME_US + index * FRAME_PERIOD_US
        metadata = b"\x00\x00\x01\x26" * (index % 3)  # varies in length and resembles a keyframe
        payload = struct.pack("<q6xII", 1000 * time_us + 37, 0, len(metadata)) + metadata + image
        record = Record(RGB_STREAM, DATA, payload, compression, time=time_us / 1e6)
        if compression == ZSTD:
            record = record._replace(
                stored_payload=zstd.compress(payload), uncompressed_size=len(payload)
            )
        records.append(record)
        records += [Record(IMU_STREAM, DATA, b"imu", time=record.time)] * imu_records_per_frame
    return records


def _pack_tags(tags):
    data = struct.pack("<I", len(tags))
    for name, value in tags.items():
        for text in (name.encode(), value.encode()):
            data += struct.pack("<I", len(text)) + text
    return data


def _build_description(encoding, file_tags):
    rgb_tags = {
        "DL:Configuration:2:0": json.dumps({"data_layout": CONFIGURATION_LAYOUT}),
        "DL:Data:2:0": json.dumps({"data_layout": DATA_LAYOUT}),
        "RF:Configuration:2": "data_layout",
        "RF:Data:2": f"data_layout+{encoding}",
    }
    payload = struct.pack("<I", 2)
    for stream_id, tags in [(RGB_STREAM, rgb_tags), (IMU_STREAM, {})]:
        payload += struct.pack("<iH", *stream_id) + _pack_tags({}) + _pack_tags(tags)
    return Record((2, 0), DATA, payload + _pack_tags(file_tags))


def build_index(records, compression=ZSTD, is_split=False):
    """Return the index record. A compressed one has two zstd frames and trailing padding."""
    rows = b"".join(
        struct.pack(
            "<dIBiH",
            record.time,
            RECORD_HEADER_SIZE + len(record.stored_payload),
            record.record_type,
            *record.stream_id,
        )
        for record in records
    )
    payload = rows
    uncompressed_size = 0
    if compression == ZSTD:
        payload = zstd.compress(rows[:19]) + zstd.compress(rows[19:]) + b"padding"
        uncompressed_size = len(rows)
    if is_split:
        return Record((1, 0), DATA, payload, compression, uncompressed_size, format_version=3)
    prelude = struct.pack("<IiHiHI", 2, *RGB_STREAM, *IMU_STREAM, len(records))
    return Record((1, 0), DATA, prelude + payload, compression, uncompressed_size)


def write_vrs(path, records, encoding=JPEG, file_tags=None, index=None, index_position="start"):
    """Write `records`. `index_position` is "start", "end", or None for a file without an index."""
    description = _build_description(encoding, file_tags or {"device_type": "Oatmeal"}).to_bytes()
    index_bytes = (index or build_index(records)).to_bytes()
    body = b"".join(record.to_bytes() for record in records)
    description_end = FILE_HEADER_SIZE + len(description)
    index_offset = 0
    first_record_offset = 0
    if index_position == "start":
        index_offset = description_end
        first_record_offset = description_end + len(index_bytes)
        body = index_bytes + body
    elif index_position == "end":
        index_offset = description_end + len(body)
        body += index_bytes
    header = struct.pack(
        "<8sQIIqqq24x8s",
        b"VisionRe",
        1,
        FILE_HEADER_SIZE,
        RECORD_HEADER_SIZE,
        index_offset,
        FILE_HEADER_SIZE,
        first_record_offset,
        b"cordVRS2",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header + description + body)
    return path

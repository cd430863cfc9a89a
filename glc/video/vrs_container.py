"""The VRS container: file header, tags, index, records and data layouts.

The format facts come from facebookresearch/vrs (Apache-2.0). Every size and count in a file is
checked against the file size or a limit before it is used.
"""

import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from glc.errors import GlcError

CONFIGURATION_RECORD = 2
DATA_RECORD = 3
MAX_DESCRIPTION_BYTES = 8 << 20  # Aria's are below 100 kB
MAX_LAYOUT_BYTES = 1 << 20  # Aria's are below 20 kB
MAX_INDEX_ZSTD_FRAMES = 100_000
INDEX_BATCH_ROWS = 1 << 16
READ_CHUNK_BYTES = 1 << 14

_MAGIC = b"VisionRe"
# Skips the magic, creation id and own size, to read the record header size and three offsets.
_FILE_HEADER = struct.Struct("<20xIqqq")
_RECORD_HEADER = struct.Struct("<IIiIdHBBI")
_UINT32 = struct.Struct("<I")
_STREAM_ID = struct.Struct("<iH")
_INDEX_ROW = np.dtype(
    [("time", "<f8"), ("size", "<u4"), ("record_type", "u1"), ("type", "<i4"), ("instance", "<u2")]
)
_UNCOMPRESSED = 0
_LZ4 = 1
_ZSTD = 2
_CLASSIC_INDEX = 2  # format version: stream ids, row count, rows
_SPLIT_INDEX = 3  # format version: rows only
_FIELD_FORMATS = {
    "DataPieceValue<uint32_t>": "<I",
    "DataPieceValue<int64_t>": "<q",
    "DataPieceValue<uint64_t>": "<Q",
    "DataPieceValue<float>": "<f",
    "DataPieceValue<double>": "<d",
}
_TYPE_SIZES = {
    "Bool": 1,
    "char": 1,
    "int8_t": 1,
    "uint8_t": 1,
    "int16_t": 2,
    "uint16_t": 2,
    "int32_t": 4,
    "uint32_t": 4,
    "float": 4,
    "int64_t": 8,
    "uint64_t": 8,
    "double": 8,
}

StreamId = tuple[int, int]  # type id and instance
Tags = dict[str, str]


class CorruptDataError(Exception):
    """Invalid bytes. The message is the cause, to which `open_container` adds the path."""


class RecordHeader(NamedTuple):
    size: int  # includes the header
    previous_size: int
    type_id: int
    format_version: int
    timestamp: float
    instance: int
    record_type: int
    compression: int
    uncompressed_size: int


class Record:
    """Reads one record's payload sequentially, and decompresses only the requested bytes."""

    def __init__(
        self, file: BinaryIO, header: RecordHeader, start: int, end: int, max_zstd_frames: int
    ) -> None:
        """`start` and `end` are the file offsets of the stored payload."""
        from compression import zstd  # Python 3.14 and later

        self.header = header
        self.is_compressed = header.compression == _ZSTD
        self.remaining_bytes = header.uncompressed_size if self.is_compressed else end - start
        self._file = file
        self._position = start
        self._end = end
        self._zstd_frames_left = max_zstd_frames - 1
        self._decompressor = zstd.ZstdDecompressor()

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes of the uncompressed payload."""
        if size > self.remaining_bytes:
            raise CorruptDataError(
                f"a field of {size} bytes exceeds the {self.remaining_bytes} left in its record"
            )
        self.remaining_bytes -= size
        return self._decompress(size) if self.is_compressed else self.read_stored(size)

    def read_stored(self, size: int) -> bytes:
        """Return the next `size` bytes as they are stored in the file."""
        data = os.pread(self._file.fileno(), min(size, self._end - self._position), self._position)
        if len(data) < size:
            raise CorruptDataError(f"the record that ends at offset {self._end} is incomplete")
        self._position += size
        return data

    def _decompress(self, size: int) -> bytes:
        from compression import zstd

        output = bytearray()
        while len(output) < size:
            if self._decompressor.eof:
                if not self._zstd_frames_left:
                    raise CorruptDataError("a record's zstd data is shorter than its header states")
                self._zstd_frames_left -= 1
                self._position -= len(self._decompressor.unused_data)
                self._decompressor = zstd.ZstdDecompressor()
            chunk = b""
            if self._decompressor.needs_input:
                # At the end of the record this requests one byte, which `read_stored` rejects.
                chunk = self.read_stored(min(READ_CHUNK_BYTES, self._end - self._position) or 1)
            try:
                output += self._decompressor.decompress(chunk, size - len(output))
            except zstd.ZstdError as error:
                raise CorruptDataError(str(error)) from None
        return bytes(output)


@dataclass(frozen=True)
class DataLayout:
    """The fields at the start of a record's payload."""

    fields: dict[str, tuple[str, int]]  # name -> `struct` format and offset, for scalar fields
    fixed_size: int
    variable_field_count: int

    @classmethod
    def parse(cls, stream_tags: Tags, tag_name: str) -> "DataLayout":
        """Parse the JSON in the stream tag `tag_name`, such as `DL:Data:2:0`."""
        try:
            pieces = json.loads(stream_tags[tag_name])["data_layout"]
            fixed = [piece for piece in pieces if "offset" in piece]
            fields = {
                piece["name"]: (_FIELD_FORMATS[piece["type"]], int(piece["offset"]))
                for piece in fixed
                if piece["type"] in _FIELD_FORMATS
            }
            last = max(fixed, key=lambda piece: int(piece["offset"]))
            type_name = last["type"].partition("<")[2].removesuffix(">")
            fixed_size = int(last["offset"]) + _TYPE_SIZES[type_name] * int(last.get("size", 1))
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
        ):
            raise CorruptDataError(f"the data layout {tag_name} is missing or invalid") from None
        for name, (field_format, offset) in fields.items():
            if not 0 <= offset <= fixed_size - struct.calcsize(field_format):
                raise CorruptDataError(f"the field {name!r} lies outside the layout {tag_name}")
        return cls(fields, fixed_size, len(pieces) - len(fixed))

    def read_fields(self, record: Record, required: list[str]) -> dict[str, float]:
        """Return the scalar fields by name, and advance `record` to the end of the layout."""
        for name in required:
            if name not in self.fields:
                raise CorruptDataError(f"a data layout lacks the field {name}")
        table_size = 2 * _UINT32.size * self.variable_field_count
        _check_size("a data layout", self.fixed_size + table_size, MAX_LAYOUT_BYTES)
        fixed = record.read(self.fixed_size)
        lengths = np.frombuffer(record.read(table_size), "<u4")[1::2]
        variable_size = int(lengths.sum(dtype=np.int64))
        _check_size("a data layout", variable_size, MAX_LAYOUT_BYTES)
        record.read(variable_size)
        return {
            name: struct.unpack_from(field_format, fixed, offset)[0]
            for name, (field_format, offset) in self.fields.items()
        }


def _check_size(subject: str, size: int, limit: int) -> None:
    if not 0 <= size <= limit:
        raise CorruptDataError(f"{subject} has {size} bytes, and the limit is {limit}")


def _read_uint32(record: Record) -> int:
    return int.from_bytes(record.read(_UINT32.size), "little")


def _read_string(record: Record) -> str:
    return record.read(_read_uint32(record)).decode(errors="replace")


def _read_tag_map(record: Record) -> Tags:
    tag_count = _read_uint32(record)
    if 2 * _UINT32.size * tag_count > record.remaining_bytes:
        raise CorruptDataError(f"{tag_count} tags do not fit in the description record")
    # Each tag is its name and then its value, which is the order of evaluation.
    return {_read_string(record): _read_string(record) for _ in range(tag_count)}


class Container:
    """An open VRS file. Use `open_container`."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self._file_size = os.fstat(file.fileno()).st_size
        data = file.read(_FILE_HEADER.size)
        if not data.startswith(_MAGIC):
            raise GlcError(f"{path} is not a VRS file: it does not start with {_MAGIC.decode()}.")
        self._check_end("the file header", _FILE_HEADER.size)
        self._record_header_size, *offsets = _FILE_HEADER.unpack(data)
        self._index_offset, self._description_offset, self._first_record_offset = offsets
        if self._record_header_size < _RECORD_HEADER.size:
            raise CorruptDataError(f"the record header size is {self._record_header_size}")
        if min(offsets) < 0:
            raise CorruptDataError("the file header has a negative offset")

    def _check_end(self, subject: str, end: int) -> None:
        if end > self._file_size:
            raise GlcError(
                f"{self.path} is truncated or corrupt: {subject} ends at offset {end}, but the "
                f"file has {self._file_size} bytes. Copy or download it again."
            )

    def _open_record(self, offset: int, max_zstd_frames: int = 1) -> Record:
        start = offset + self._record_header_size
        self._check_end("a record header", start)
        data = os.pread(self._file.fileno(), _RECORD_HEADER.size, offset)
        header = RecordHeader(*_RECORD_HEADER.unpack(data))
        if header.size < self._record_header_size:
            raise CorruptDataError(f"the record at offset {offset} has size {header.size}")
        self._check_end("a record", offset + header.size)
        if header.compression == _LZ4:
            raise GlcError(
                f"{self.path} has LZ4-compressed records, which are not supported. Convert it "
                "with the VRS tool: vrs copy IN.vrs --to OUT.vrs --compression=zlight"
            )
        if header.compression not in (_UNCOMPRESSED, _ZSTD):
            raise CorruptDataError(f"a record has the compression type {header.compression}")
        return Record(self._file, header, start, offset + header.size, max_zstd_frames)

    def open_record(self, offset: int, stream_id: StreamId, record_type: int) -> Record:
        """Open the record at `offset`, which must have this `stream_id` and `record_type`."""
        record = self._open_record(offset)
        header = record.header
        if (header.type_id, header.instance) != stream_id or header.record_type != record_type:
            raise CorruptDataError(f"the record at offset {offset} does not match the index")
        return record

    def read_tags(self) -> tuple[Tags, dict[StreamId, Tags]]:
        """Return the file's tags, and each stream's format tags."""
        record = self._open_record(self._description_offset)
        _check_size("the description record", record.remaining_bytes, MAX_DESCRIPTION_BYTES)
        stream_tags = {}
        for _ in range(_read_uint32(record)):
            stream_id = _STREAM_ID.unpack(record.read(_STREAM_ID.size))
            _read_tag_map(record)  # user tags
            stream_tags[stream_id] = _read_tag_map(record)
        return _read_tag_map(record), stream_tags

    def _open_index(self) -> Record:
        """Return the index record, limited to its rows."""
        offset = self._index_offset
        record = self._open_record(offset, MAX_INDEX_ZSTD_FRAMES) if offset else None
        if record is None or record.header.size == self._record_header_size:
            raise GlcError(
                f"{self.path} has no index, as after an interrupted recording. Rebuild it with the "
                "VRS tool: vrs fix-index FILE.vrs"
            )
        if record.header.format_version == _CLASSIC_INDEX:
            # The stream ids and both counts are never compressed.
            (stream_count,) = _UINT32.unpack(record.read_stored(_UINT32.size))
            _check_size("the stream list", stream_count * _STREAM_ID.size, MAX_DESCRIPTION_BYTES)
            record.read_stored(stream_count * _STREAM_ID.size)
            (row_count,) = _UINT32.unpack(record.read_stored(_UINT32.size))
            record.remaining_bytes = row_count * _INDEX_ROW.itemsize
        elif record.header.format_version != _SPLIT_INDEX:
            raise CorruptDataError(f"the index has format version {record.header.format_version}")
        return record

    def find_records(self, stream_id: StreamId, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Find one stream's records in the index, which is read in batches to bound memory.

        Args:
            stream_id: The stream's type id and instance.
            max_count: The limit on its record count.

        Returns:
            The file offsets (N,) and record types (N,), in file order.
        """
        index = self._open_index()
        position = self._first_record_offset
        if not position:
            description = self._open_record(self._description_offset)
            position = self._description_offset + description.header.size
        self._check_end("the file's preamble", position)
        offsets = [np.empty(0, np.int64)]
        record_types = [np.empty(0, np.uint8)]
        record_count = 0
        while index.remaining_bytes >= _INDEX_ROW.itemsize:
            row_count = min(index.remaining_bytes // _INDEX_ROW.itemsize, INDEX_BATCH_ROWS)
            rows = np.frombuffer(index.read(row_count * _INDEX_ROW.itemsize), _INDEX_ROW)
            sizes = rows["size"].astype(np.int64)
            # With this check the file size bounds the row count, whatever the compression ratio.
            if sizes.min() < self._record_header_size:
                raise CorruptDataError(f"the index lists a record of {sizes.min()} bytes")
            ends = position + np.cumsum(sizes)
            position = int(ends[-1])
            self._check_end("a record in the index", position)
            selected = (rows["type"] == stream_id[0]) & (rows["instance"] == stream_id[1])
            offsets.append((ends - sizes)[selected])
            record_types.append(rows["record_type"][selected])
            record_count += len(offsets[-1])
            if record_count > max_count:
                raise GlcError(f"{self.path} exceeds the limit of {max_count} records in a stream.")
        if position == self._index_offset:  # the index follows the records
            position += index.header.size
        if position != self._file_size:
            raise CorruptDataError(f"the index covers {position} of its {self._file_size} bytes")
        return np.concatenate(offsets), np.concatenate(record_types)


@contextmanager
def open_container(path: Path) -> Iterator[Container]:
    """Open a VRS file. A read error inside the block becomes a GlcError that names `path`."""
    if os.path.exists(f"{path}_1"):
        raise GlcError(
            f"{path} is chunked (it continues in {path.name}_1), which is not supported. Join the "
            "chunks with the VRS tool: vrs copy IN.vrs --to OUT.vrs"
        )
    try:
        with path.open("rb") as file:
            yield Container(path, file)
    except CorruptDataError as error:
        raise GlcError(f"{path} is corrupt: {error}.") from None
    except OSError as error:
        raise GlcError(f"{path} cannot be read: {error.strerror}.") from None

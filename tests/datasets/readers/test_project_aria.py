"""Project Aria: VRS frames, corrupt files, and gaze projection."""

import importlib
import json
import multiprocessing
import os
import random
import struct
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import cv2
import numpy as np
import pytest

import glc
from glc.datasets.readers.recordings import check_no_marker
from glc.datasets.readers.trackers import project_aria
from glc.datasets.readers.trackers.aria_calibration import parse_calibration
from glc.datasets.readers.trackers.project_aria import read_gaze_points
from glc.errors import GlcError
from glc.structures import GazeType
from glc.video import probe, read_frames, stream_frames, vrs
from tests.helpers.common import get_shared_path
from tests.helpers.recordings import write_table, write_video
from tests.helpers.videos import draw_indexed_frame, read_frame_index

zstd = pytest.importorskip("compression.zstd")
writer = importlib.import_module("tests.helpers.vrs_writer")  # also requires compression.zstd

SIZE = (192, 64)
FOCAL_LENGTH = 100
GAZE_TIMES_US = writer.START_TIME_US + writer.FRAME_PERIOD_US * np.arange(3)
REAL_SAMPLES = ["aria/recording.vrs", "aria_gen2/recording.vrs"]


def build_jpeg_records(frame_count=3, **options):
    images = writer.encode_jpeg(
        draw_indexed_frame(frame_index) for frame_index in range(frame_count)
    )
    return writer.build_records(images, SIZE, **options)


def encode_indexed_h265(frame_count, keyframe_interval):
    return writer.encode_h265(
        [draw_indexed_frame(frame_index) for frame_index in range(frame_count)], keyframe_interval
    )


def write_h265(path, images, **options):
    return writer.write_vrs(path, writer.build_records(images, SIZE), writer.H265, **options)


def read_frame_indices(path, frame_indices=None):
    return [read_frame_index(image) for image in stream_frames(path, frame_indices)]


def build_calibration(size=SIZE, principal_point=(96, 32)):
    """Return a Gen 1 calibration with an undistorted RGB camera as the device origin."""
    camera = {
        "Label": "camera-rgb",
        "ConfigData": {"ImageWidth": size[0], "ImageHeight": size[1]},
        "Projection": {
            "Name": "FisheyeRadTanThinPrism",
            "Params": [FOCAL_LENGTH, *principal_point] + [0] * 12,
        },
        "T_Device_Camera": {"Translation": [0, 0, 0], "UnitQuaternion": [1, [0, 0, 0]]},
    }
    return {
        "CameraCalibrations": [camera],
        "DeviceClassInfo": {"DeviceClass": "Aria", "BuildVersion": "DVT-S"},
        "OriginSpecification": {"ChildLabel": "camera-rgb"},
    }


def write_gaze(path, **columns):
    defaults = {"tracking_timestamp_us": GAZE_TIMES_US, "yaw_rads_cpf": 0, "pitch_rads_cpf": 0}
    return write_table(path, defaults | columns)


def write_recording(directory):
    tags = {"device_type": "Aria", "calib_json": json.dumps(build_calibration())}
    return writer.write_vrs(directory / "walk.vrs", build_jpeg_records(), file_tags=tags)


@pytest.fixture
def read_sizes(monkeypatch):
    """The size of each `os.pread` from now on."""
    sizes = []
    original_pread = os.pread

    def record_pread(descriptor, size, offset):
        sizes.append(size)
        return original_pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", record_pread)
    return sizes


def assert_rejected_in_bounded_memory(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(GlcError, match=message):
            read_frames(path, [0])
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", REAL_SAMPLES)
def test_real_frames_match_projectaria_tools(name, capfd):
    expected = json.loads(get_shared_path("golden/aria.json").read_text())[name]
    path = get_shared_path(f"data/native/{name}")
    assert probe(path).pts.tolist() == [time // 1000 for time in expected["timestamps_ns"]]
    assert list(vrs.load_frame_table(path).stored_size) == expected["stored_size"]
    mean_colors = [image.mean((0, 1)) for image in stream_frames(path)]
    np.testing.assert_allclose(mean_colors, expected["mean_rgb"], atol=1.0, rtol=0)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", REAL_SAMPLES)
def test_real_gaze_matches_projectaria_tools(name):
    expected = json.loads(get_shared_path("golden/aria.json").read_text())[name]
    path = get_shared_path(f"data/native/{name}")
    calib_json = vrs.read_file_tags(path)["calib_json"]
    calibration = parse_calibration(path, calib_json, tuple(expected["stored_size"]))
    for gaze_file, expected_pixels in expected["stored_pixels"].items():
        _, points = read_gaze_points(get_shared_path(f"data/native/{gaze_file}"))
        pixels = calibration.project_points(points[: len(expected_pixels)])  # the first rows
        np.testing.assert_allclose(pixels, expected_pixels, atol=0.05, rtol=0)


def test_real_recording_has_upright_gaze():
    expected = json.loads(get_shared_path("golden/native.json").read_text())
    (recording,) = glc.read_recordings(get_shared_path("data/native/aria"))
    assert len(recording.gaze.xy) == expected["aria"]["frames"]
    check_no_marker(recording)
    for frame, xy in expected["aria"]["xy"].items():
        assert recording.gaze.xy[int(frame)] == pytest.approx(xy, abs=expected["tolerance"])


@pytest.mark.parametrize("compression", [writer.UNCOMPRESSED, writer.ZSTD])
@pytest.mark.parametrize(
    ("index_position", "is_split"), [("start", False), ("end", False), ("start", True)]
)
def test_vrs_reads_every_index_layout(tmp_path, compression, index_position, is_split):
    records = build_jpeg_records(5, compression=compression)
    index = writer.build_index(records, compression, is_split)
    path = tmp_path / os.fsdecode(b"caf\xe9.vrs")
    writer.write_vrs(path, records, index=index, index_position=index_position)
    assert probe(path).times.tolist() == [86.0, 86.1, 86.2, 86.3, 86.4]
    assert read_frame_indices(path) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("device_type", "clockwise_turns"), [("Aria", 1), ("Oatmeal", 0)])
def test_vrs_rotates_only_gen1_frames(tmp_path, device_type, clockwise_turns):
    stored = np.zeros((64, 192, 3), np.uint8)
    stored[:32, :64] = (200, 100, 0)
    records = writer.build_records(writer.encode_jpeg([stored]), SIZE)
    path = writer.write_vrs(tmp_path / "a.vrs", records, file_tags={"device_type": device_type})
    expected = np.rot90(stored, -clockwise_turns)
    assert probe(path).size == expected.shape[1::-1]
    assert probe(path).fps == 10
    assert np.abs(read_frames(path, [0])[0] - expected.astype(int)).mean() < 1


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_vrs_frames_are_the_same_in_forked_workers(tmp_path):
    path = write_h265(tmp_path / "a.vrs", encode_indexed_h265(8, keyframe_interval=4))
    expected = read_frames(path, range(8))
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        results = pool.map(read_frames, [path] * 8, [[frame_index] for frame_index in range(8)])
        np.testing.assert_array_equal(np.concatenate(list(results)), expected)


@pytest.mark.parametrize("keyframe_interval", [1, 10])
def test_h265_frames_decode_at_any_position(tmp_path, keyframe_interval):
    path = write_h265(tmp_path / "a.vrs", encode_indexed_h265(35, keyframe_interval))
    assert probe(path).keyframe_indices.tolist() == list(range(0, 35, keyframe_interval))
    for frame_indices in [range(35), [0], [9], [10], [34], [3, 7, 11, 33]]:
        assert read_frame_indices(path, frame_indices) == list(frame_indices)


def test_h265_frames_before_the_first_keyframe_are_omitted(tmp_path):
    images = encode_indexed_h265(10, keyframe_interval=5)
    path = write_h265(tmp_path / "a.vrs", images[3:])
    assert read_frame_indices(path) == [5, 6, 7, 8, 9]
    assert probe(path).times[0] == 86.2
    with pytest.raises(GlcError, match=r"no H\.265 keyframe"):
        probe(write_h265(tmp_path / "b.vrs", images[1:5]))


def test_h265_corruption_affects_only_frames_up_to_the_next_keyframe(tmp_path):
    images = encode_indexed_h265(15, keyframe_interval=5)
    images[7] = images[7][:6] + b"\xff" * 20
    path = write_h265(tmp_path / "a.vrs", images)
    assert read_frame_indices(path, [4, 6, 10, 14]) == [4, 6, 10, 14]
    with pytest.raises(GlcError, match=r"a\.vrs is corrupt at frame 7"):
        read_frames(path, [9])


@pytest.mark.parametrize("encoding", [writer.JPEG, writer.H265])
def test_frame_read_cost_is_independent_of_position_and_length(tmp_path, read_sizes, encoding):
    images = encode_indexed_h265(3, keyframe_interval=3)
    if encoding == writer.JPEG:
        images = writer.encode_jpeg(draw_indexed_frame(frame_index) for frame_index in range(3))
    costs = set()
    for repeat_count in (1, 300):  # 300 gives several batches of index rows
        records = writer.build_records(images * repeat_count, SIZE, imu_records_per_frame=150)
        path = writer.write_vrs(tmp_path / f"{repeat_count}.vrs", records, encoding)
        assert len(probe(path)) == 3 * repeat_count
        for frame_index in (2, 3 * repeat_count - 1):
            read_sizes.clear()
            assert read_frame_indices(path, [frame_index]) == [2]
            costs.add(sum(read_sizes))
    assert len(costs) == 1
    assert 0 < costs.pop() < sum(map(len, images)) + 300


def test_frame_index_is_cached_on_disk_until_the_file_changes(tmp_path, monkeypatch):
    path = writer.write_vrs(tmp_path / "a.vrs", build_jpeg_records(3))
    probe(path)
    vrs._load_frame_table.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(vrs, "_build_frame_table", lambda _: pytest.fail("the index was rebuilt"))
        assert read_frame_indices(path) == [0, 1, 2]
    writer.write_vrs(path, build_jpeg_records(4))
    assert read_frame_indices(path) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("record_options", "file_options", "message"),
    [
        ({"compression": writer.LZ4}, {}, "has LZ4-compressed records"),
        ({}, {"index_position": None}, "has no index"),
        ({}, {"index": writer.Record((1, 0), writer.DATA, b"")}, "has no index"),
        ({}, {"encoding": "image/raw"}, "has the RGB encoding 'image/raw'"),
        ({"frame_count": 0}, {}, "has no frames from the RGB camera"),
    ],
)
def test_vrs_names_an_unsupported_feature(tmp_path, record_options, file_options, message):
    records = build_jpeg_records(**record_options)
    path = writer.write_vrs(tmp_path / "a.vrs", records, **file_options)
    with pytest.raises(GlcError, match=rf"a\.vrs {message}"):
        probe(path)


def test_vrs_rejects_a_chunked_file(tmp_path):
    path = writer.write_vrs(tmp_path / "a.vrs", build_jpeg_records())
    data = path.read_bytes()
    path.write_bytes(data[:-500])
    (tmp_path / "a.vrs_1").write_bytes(data[-500:])
    with pytest.raises(GlcError, match=r"a\.vrs is chunked .*a\.vrs_1"):
        probe(path)


@pytest.mark.parametrize("data", [b"", b"x" * 999])
def test_vrs_rejects_another_file_format(tmp_path, data):
    (tmp_path / "a.vrs").write_bytes(data)
    with pytest.raises(GlcError, match=r"a\.vrs is not a VRS file"):
        probe(tmp_path / "a.vrs")


@pytest.mark.parametrize("index_position", ["start", "end"])
def test_vrs_reports_truncation_at_any_length(tmp_path, index_position):
    path = tmp_path / "a.vrs"
    data = writer.write_vrs(path, build_jpeg_records(), index_position=index_position).read_bytes()
    for length in range(len(data) - 1, 8, -13):
        path.write_bytes(data[:length])
        with pytest.raises(GlcError, match=r"a\.vrs is truncated"):
            probe(path)


def test_vrs_names_the_frame_of_a_corrupt_record(tmp_path):
    records = build_jpeg_records(imu_records_per_frame=0)
    path = writer.write_vrs(tmp_path / "a.vrs", records)
    record_bytes = records[2].to_bytes()
    path.write_bytes(path.read_bytes().replace(record_bytes, bytes(len(record_bytes))))
    with pytest.raises(GlcError, match=r"a\.vrs is corrupt at frame 1"):
        probe(path)
    writer.write_vrs(path, [*records, records[-1]])
    with pytest.raises(GlcError, match="at frame 3: capture_timestamp_ns does not increase"):
        probe(path)


def test_vrs_rejects_an_invalid_jpeg(tmp_path):
    valid, too_small = writer.encode_jpeg([draw_indexed_frame(0), draw_indexed_frame(0, (96, 32))])
    grayscale = cv2.imencode(".jpg", draw_indexed_frame(0)[..., 0])[1].tobytes()
    records = writer.build_records([valid[:-100], too_small, grayscale], SIZE)
    path = writer.write_vrs(tmp_path / "a.vrs", records)
    for frame_index, message in enumerate(
        ["frame 0: JPEG", "frame 1: the image size", "raw sensor"]
    ):
        with pytest.raises(GlcError, match=message):
            read_frames(path, [frame_index])


def test_vrs_rejects_a_jpeg_with_huge_dimensions(tmp_path):
    (image,) = writer.encode_jpeg([draw_indexed_frame(0)])
    image = image.replace(struct.pack(">HH", SIZE[1], SIZE[0]), b"\xff" * 4, 1)
    path = writer.write_vrs(tmp_path / "a.vrs", writer.build_records([image], SIZE))
    assert_rejected_in_bounded_memory(path, "corrupt at frame 0: .*size")


def compress_zeros(prefix, megabyte_count=256):
    compressor = zstd.ZstdCompressor()
    parts = [compressor.compress(prefix)]
    parts += [compressor.compress(bytes(1 << 20)) for _ in range(megabyte_count)]
    return b"".join(parts) + compressor.flush()


@pytest.mark.parametrize(
    ("metadata_size", "uncompressed_size", "message"),
    [
        (0, 256 << 20, "the image has .* the limit"),
        (200 << 20, 256 << 20, "a data layout has .* the limit"),
        (0, 1000, "JPEG decoding failed"),
    ],
)
def test_vrs_rejects_a_zstd_bomb_in_a_frame(tmp_path, metadata_size, uncompressed_size, message):
    bomb = compress_zeros(struct.pack("<q6xII", 1000, 0, metadata_size))
    record = writer.Record(writer.RGB_STREAM, writer.DATA, bomb, writer.ZSTD, uncompressed_size)
    path = writer.write_vrs(tmp_path / "a.vrs", [*build_jpeg_records(0), record])
    assert_rejected_in_bounded_memory(path, message)


def test_vrs_rejects_a_zstd_bomb_in_the_index(tmp_path):
    payload = struct.pack("<II", 0, 2**32 - 1) + compress_zeros(b"")
    index = writer.Record((1, 0), writer.DATA, payload, writer.ZSTD, 2**32 - 1)
    path = writer.write_vrs(tmp_path / "a.vrs", build_jpeg_records(), index=index)
    assert_rejected_in_bounded_memory(path, "the index lists a record of 0 bytes")


@pytest.mark.parametrize(
    ("section", "offset"),
    [
        pytest.param("description", 0, id="stream_count"),
        pytest.param("description", 10, id="tag_count"),
        pytest.param("description", 18, id="string_length"),
        pytest.param("index", 0, id="index_stream_count"),
        pytest.param("index", 16, id="index_row_count"),
    ],
)
def test_vrs_rejects_a_huge_count(tmp_path, section, offset):
    path = writer.write_vrs(tmp_path / "a.vrs", build_jpeg_records())
    data = bytearray(path.read_bytes())
    index_offset, description_offset = struct.unpack_from("<qq", data, 24)
    section_offset = index_offset if section == "index" else description_offset
    struct.pack_into("<I", data, section_offset + writer.RECORD_HEADER_SIZE + offset, 2**32 - 1)
    path.write_bytes(data)
    assert_rejected_in_bounded_memory(path, r"a\.vrs is corrupt")


def mutate_bytes(data, seed):
    rng = random.Random(seed)
    mutated = bytearray(data)
    for _ in range(rng.choice([1, 1, 3])):
        start = rng.randrange(rng.choice([128, len(data), len(data), len(data)]))
        replacement = rng.choice(
            [
                bytes([data[start] ^ 1 << rng.randrange(8)]),
                rng.choice('0123456789-.e"[]{},').encode(),
                rng.randbytes(rng.randint(1, 8)),
                b"\xff" * rng.choice([4, 8]),
                bytes(rng.choice([4, 64])),
            ]
        )
        mutated[start : start + len(replacement)] = replacement
    return mutated


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compression", [writer.UNCOMPRESSED, writer.ZSTD])
@pytest.mark.parametrize("encoding", [writer.JPEG, writer.H265])
def test_mutated_vrs_is_read_or_raises_glc_error(tmp_path, capfd, encoding, compression):
    images = writer.encode_jpeg(draw_indexed_frame(frame_index) for frame_index in range(3))
    if encoding == writer.H265:
        images = encode_indexed_h265(3, keyframe_interval=3)
    records = writer.build_records(images, SIZE, compression)
    tags = {"device_type": "Aria", "calib_json": json.dumps(build_calibration())}
    index = writer.build_index(records, compression)
    original = writer.write_vrs(tmp_path / "a.vrs", records, encoding, tags, index).read_bytes()
    gaze_file = write_gaze(tmp_path / "gaze.csv")
    capfd.readouterr()
    seed_count = 200
    error_count = 0
    for seed in range(seed_count):
        path = tmp_path / f"{seed}.vrs"
        path.write_bytes(mutate_bytes(original, seed))
        try:
            shapes = {image.shape[1::-1] for image in stream_frames(path)}
            assert shapes == {probe(path).size}
            project_aria.read_aria(path, gaze_file)
        except GlcError as error:
            assert str(path) in str(error)
            error_count += 1
    assert 0 < error_count < seed_count
    assert capfd.readouterr() == ("", "")


def test_gaze_is_projected_and_rotated_upright(tmp_path):
    write_recording(tmp_path)
    # This build's RGB camera has its x axis along the CPF's -y, its y axis along the CPF's x, and
    # its optical axis 7.5 degrees below the CPF's z. A distant point has no parallax.
    tilt = np.radians(7.5)
    pitches = [-tilt, -tilt - 0.2, 1.2]
    directory = tmp_path / "mps/eye_gaze"
    write_gaze(directory / "personalized_eye_gaze.csv", pitch_rads_cpf=pitches, depth_m=1e9)
    write_gaze(directory / "general_eye_gaze.csv", pitch_rads_cpf=0.5)
    (recording,) = glc.read_recordings(tmp_path)
    # The stored pixels (96, 32) and (116, 32), in an upright image of 64 x 192.
    expected = [(31 / 64, 96 / 192), (31 / 64, 116 / 192)]
    np.testing.assert_allclose(recording.gaze.xy[:2], expected, atol=1e-5)
    assert recording.gaze.type[2] == GazeType.UNTRACKED
    rays = recording.camera.unproject(recording.gaze.xy[:2])
    assert np.arccos(rays[0] @ rays[1]) == pytest.approx(0.2, abs=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "eye_gaze/generalized_eye_gaze.csv",
        "calibrated_eye_gaze.csv",
        "mps_walk_vrs/eye_gaze/general_eye_gaze.csv",
    ],
)
def test_gaze_file_is_found_under_each_name(tmp_path, name):
    write_recording(tmp_path)
    with pytest.raises(GlcError, match="no mps/eye_gaze"):
        glc.read_recordings(tmp_path)
    write_gaze(tmp_path / name)
    (recording,) = glc.read_recordings(tmp_path)
    assert recording.files.logs == (tmp_path / name,)


def test_gaze_without_a_calibration_is_rejected(tmp_path):
    write_video(tmp_path / "video.mp4")
    write_gaze(tmp_path / "eye_gaze/general_eye_gaze.csv")
    with pytest.raises(GlcError, match=r"contains angles.*calibration.*\.vrs"):
        glc.read_recordings(tmp_path)
    writer.write_vrs(tmp_path / "a.vrs", build_jpeg_records())
    with pytest.raises(GlcError, match=r"a\.vrs has no calibration"):
        glc.read_recordings(tmp_path)


def test_gaze_points_use_the_depth_or_one_meter(tmp_path):
    columns = {
        "tracking_timestamp_us": [1, 2, 3, 4],
        "left_yaw_rads_cpf": [np.arctan(0.5)] * 3 + [""],
        "right_yaw_rads_cpf": np.arctan(1.0),
        "pitch_rads_cpf": 0,
        "depth_m": [5, 0, "", 5],
    }
    times, points = read_gaze_points(write_table(tmp_path / "gaze.csv", columns))
    assert times.tolist() == [1e-6, 2e-6, 3e-6, 4e-6]
    np.testing.assert_allclose(points, [(3, 0, 4), (0.6, 0, 0.8), (0.6, 0, 0.8), [np.nan] * 3])
    del columns["left_yaw_rads_cpf"]
    with pytest.raises(GlcError, match=r"gaze\.csv requires the column yaw_rads_cpf"):
        read_gaze_points(write_table(tmp_path / "gaze.csv", columns))


@pytest.mark.parametrize(
    ("left_target", "right_target", "expected"),
    [
        pytest.param((0.1, -0.2, 0.5), (0.1, -0.2, 0.5), (0.1, -0.2, 0.5), id="intersecting"),
        pytest.param((0.04, 0, 1), (-0.04, 0, 1), (0, 0, 1), id="parallel"),
        pytest.param((0.1, 0, 1), (-0.1, 0, 1), (0, 0, 1), id="diverging"),
        pytest.param((0, 0.05, 0.5), (0, -0.05, 0.5), (0, 0, 1), id="skew"),
        pytest.param((0, 0, 5.9), (0, 0, 5.9), (0, 0, 5.9), id="below_max_depth"),
        pytest.param((0, 0, 6.05), (0, 0, 6.05), (0, 0, 1), id="above_max_depth"),
        pytest.param((3, 0, 4), (3, 0, 4), (0, 0, 1), id="below_min_vergence"),
    ],
)
def test_gen2_gaze_uses_a_valid_vergence_point(tmp_path, left_target, right_target, expected):
    columns = {}
    for eye, origin_x, target in [("left", 0.04, left_target), ("right", -0.04, right_target)]:
        x, y, z = np.subtract(target, (origin_x, 0, 0))
        columns[f"{eye}_yaw_rads_cpf"] = np.arctan2(x, z)
        columns[f"{eye}_pitch_rads_cpf"] = np.arctan2(y, np.hypot(x, z))
        columns |= {f"tx_{eye}_eye_cpf": origin_x, f"ty_{eye}_eye_cpf": 0, f"tz_{eye}_eye_cpf": 0}
    _, points = read_gaze_points(write_gaze(tmp_path / "gaze.csv", **columns))
    np.testing.assert_allclose(points[0], expected, atol=1e-9)


def test_gen2_gaze_requires_every_ray_column(tmp_path):
    path = write_gaze(tmp_path / "gaze.csv", left_yaw_rads_cpf=0, left_pitch_rads_cpf=0)
    with pytest.raises(GlcError, match=r"gaze\.csv has 0 columns named 'tx_left_eye_cpf'"):
        read_gaze_points(path)


@pytest.mark.parametrize(
    ("size", "focal_length", "center"), [(2880, 100, 1439.5), (1408, 50, 703.5), (704, 25, 351.5)]
)
def test_calibration_is_scaled_to_the_stored_size(tmp_path, size, focal_length, center):
    calib_json = json.dumps(build_calibration((2880, 2880), principal_point=(1439.5, 1439.5)))
    calibration = parse_calibration(tmp_path, calib_json, (size, size))
    assert calibration.focal_length == focal_length
    assert calibration.principal_point.tolist() == [center, center]


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("DVT-S", "PVT-X", "BuildVersion 'PVT-X'"),
        ("DVT-S", "DVT_SS", "1 known cameras"),
        ('"ImageWidth": 192', '"ImageWidth": 2880', "no calibration for its RGB size, 192 x 64"),
        ("FisheyeRadTanThinPrism", "Linear", "projection model"),
        ("[100,", "[NaN,", "15 finite numbers"),
        ("[100,", "[0,", "focal length is 0"),
        ("[1, [", "[0, [", "invalid calib_json"),
        ("Translation", "Position", "'Translation' is missing"),
    ],
)
def test_calibration_error_names_the_cause(tmp_path, original, replacement, message):
    calib_json = json.dumps(build_calibration()).replace(original, replacement)
    with pytest.raises(GlcError, match=rf"a\.vrs .*{message}"):
        parse_calibration(tmp_path / "a.vrs", calib_json, SIZE)

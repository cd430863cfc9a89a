import os
import resource

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from glc.errors import GlcError
from glc.video import probe, read_frames, stream_frames, timeline
from tests.helpers.common import get_shared_path
from tests.helpers.videos import draw_indexed_frame, write_indexed_video
from tests.video.common import CONSTANT_RATE_MS, VARIABLE_RATE_MS, read_frame_indices

VP9 = {"codec": "libvpx-vp9", "options": {"g": "30", "auto-alt-ref": "1", "cpu-used": "8"}}
HEVC = {"codec": "libx265", "options": {"x265-params": "keyint=30:log-level=0"}}
OPEN_GOP = {"options": {"x264-params": "open-gop=1:keyint=22:bframes=3:b-adapt=0:scenecut=0"}}
FORMATS = {
    "b_frames.mp4": (CONSTANT_RATE_MS, {}),
    "open_gop.mp4": (CONSTANT_RATE_MS, OPEN_GOP),
    "variable_rate.mp4": (VARIABLE_RATE_MS, {}),
    "audio_first.mp4": (CONSTANT_RATE_MS, {"audio_first": True}),
    "vp9.mp4": (CONSTANT_RATE_MS, VP9),
    "variable_rate_vp9.mp4": (VARIABLE_RATE_MS, VP9),
    "vp9.webm": (VARIABLE_RATE_MS, VP9),
    "hevc.mp4": (CONSTANT_RATE_MS, HEVC),
    "h264.mkv": (CONSTANT_RATE_MS, {}),
    "h264.ts": (CONSTANT_RATE_MS + 1480, {}),
    "h264.avi": (CONSTANT_RATE_MS, {}),
    "open_gop.avi": (CONSTANT_RATE_MS, OPEN_GOP),
}


def write_format(directory, name):
    times, arguments = FORMATS[name]
    return write_indexed_video(directory / name, times, **arguments)


def write_images(directory, names):
    directory.mkdir()
    for index, name in enumerate(names):
        Image.fromarray(draw_indexed_frame(index)).save(directory / name)
    return directory


@pytest.fixture(scope="module", params=FORMATS)
def video(request, tmp_path_factory):
    return write_format(tmp_path_factory.mktemp("formats"), request.param)


def test_probe_returns_written_timestamps(video):
    times, _ = FORMATS[video.name]
    np.testing.assert_allclose(probe(video).times, times / 1000, atol=1e-3)


def test_stream_frames_yields_every_frame_in_order(video):
    assert read_frame_indices(stream_frames(video)) == list(range(130))


def test_read_frames_returns_requested_windows(video):
    for start in [37, *range(0, 130, 3)]:
        indices = np.minimum(start + 9 * np.arange(8), 129).tolist()
        assert read_frame_indices(read_frames(video, indices)) == indices


def test_stream_frames_yields_any_increasing_indices(video):
    @given(st.sets(st.integers(0, 129), max_size=8).map(sorted), st.sampled_from([1, 3]))
    def check_indices(indices, threads):
        assert read_frame_indices(stream_frames(video, indices, threads)) == indices

    check_indices()


@pytest.mark.parametrize(
    ("name", "frame_count", "size"),
    [
        ("no_duration.webm", 74, (1280, 720)),
        ("sar_2x1.mp4", 150, (1280, 360)),
        ("var_fps_video.mp4", 300, (128, 128)),
        ("h265_10bits.mp4", 30, (200, 200)),
        ("rotate-buck-bunny.mp4", 45, (1080, 1920)),
        ("hevc.ts", 120, (1920, 1080)),
    ],
)
def test_reader_handles_unusual_real_videos(name, frame_count, size):
    """The expected sizes are OpenCV's frame sizes, times its pixel aspect ratio."""
    path = get_shared_path(f"data/videos/{name}")
    with av.open(str(path)) as container:
        expected_times = [frame.time for frame in container.decode(video=0)]
    actual = probe(path)
    np.testing.assert_allclose(actual.times, expected_times)
    assert len(actual) == frame_count
    assert actual.size == size
    _, streamed = stream_frames(path, [0, frame_count - 3])
    assert np.array_equal(read_frames(path, [frame_count - 3])[0], streamed)
    assert streamed.shape[1::-1] == size


def test_reader_accepts_str_paths(tmp_path):
    video = write_indexed_video(tmp_path / "v.mp4", CONSTANT_RATE_MS[:3])
    directory = write_images(tmp_path / "images", ["0.png", "1.png", "2.png"])
    for path in (str(video), str(directory)):
        assert len(probe(path, fps=25)) == 3
        assert read_frame_indices(stream_frames(path)) == [0, 1, 2]
        assert read_frame_indices(read_frames(path, [2, 0])) == [2, 0]


def test_probe_fps_excludes_pauses(tmp_path):
    times = np.arange(100) * 40
    assert probe(write_indexed_video(tmp_path / "constant.mp4", times)).fps == 25
    times[50:] += 180_000
    assert probe(write_indexed_video(tmp_path / "paused.mp4", times)).fps == 25


def test_probe_rescans_modified_file(tmp_path):
    assert len(probe(write_indexed_video(tmp_path / "v.mp4", CONSTANT_RATE_MS[:10]))) == 10
    assert len(probe(write_indexed_video(tmp_path / "v.mp4", CONSTANT_RATE_MS[:1]))) == 1


@pytest.mark.parametrize("name", ["b_frames.mp4", "vp9.mp4", "h264.mkv"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.6])
def test_probe_rejects_truncated_file(tmp_path, name, fraction):
    path = write_format(tmp_path, name)
    data = path.read_bytes()
    path.write_bytes(data[: int(fraction * len(data))])
    message = f"{name} .*(empty|truncated|cannot be read|no video|no frame)"
    with pytest.raises(GlcError, match=message):
        probe(path)


@pytest.mark.parametrize(
    ("limit", "unit"), [("MAX_SIDE_PIXELS", "pixels"), ("MAX_FRAMES", "frames")]
)
def test_probe_rejects_video_over_limit(tmp_path, monkeypatch, limit, unit):
    monkeypatch.setattr(timeline, limit, 100)
    with pytest.raises(GlcError, match=rf"v\.mp4 .*exceeds the limit of 100 {unit}"):
        probe(write_indexed_video(tmp_path / "v.mp4", CONSTANT_RATE_MS))


def test_read_frames_rejects_index_out_of_range(tmp_path):
    with pytest.raises(GlcError, match=r"v\.mp4 has frames 0 to 5, and no frame 6"):
        read_frames(write_indexed_video(tmp_path / "v.mp4", CONSTANT_RATE_MS[:6]), [6])


def test_reader_leaks_no_file_descriptors_or_memory(tmp_path):
    path = write_indexed_video(tmp_path / "v.mp4", CONSTANT_RATE_MS)

    def measure_usage_after_reads(read_count):
        for index in range(read_count):
            read_frames(path, [index % 100, index % 100 + 3])
            if index % 20 == 0:
                next(stream_frames(path, threads=4))  # abandons the generator
        return len(os.listdir("/dev/fd")), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    descriptors_before, peak_rss_before = measure_usage_after_reads(100)
    descriptors_after, peak_rss_after = measure_usage_after_reads(2000)
    assert descriptors_after == descriptors_before
    assert peak_rss_after < 1.05 * peak_rss_before


def test_image_directory_is_read_in_natural_order(tmp_path):
    names = ["a2.png", "A9.JPG", "a10.png", "a011.bmp", "b1 é.png"]
    directory = write_images(tmp_path / "images", names)
    (directory / "._a1.png").write_bytes(b"macOS metadata")
    (directory / "notes.txt").touch()
    assert read_frame_indices(stream_frames(directory)) == [0, 1, 2, 3, 4]
    assert read_frame_indices(read_frames(directory, [3, 1, 3])) == [3, 1, 3]
    actual = probe(directory, fps=29.97)
    assert actual.size == (192, 64)
    assert actual.fps == pytest.approx(29.97)
    np.testing.assert_allclose(actual.times, np.arange(5) / 29.97)
    with pytest.raises(GlcError, match="requires a positive frame rate, but fps is None"):
        probe(directory)


def test_image_directory_applies_exif_orientation_and_converts_to_rgb(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag: rotate clockwise
    Image.fromarray(np.rot90(draw_indexed_frame(5))).save(tmp_path / "0.jpg", exif=exif)
    Image.fromarray(draw_indexed_frame(6)[..., 0].astype(np.uint16) * 257).save(tmp_path / "1.png")
    Image.fromarray(draw_indexed_frame(7)).convert("RGBA").save(tmp_path / "2.png")
    expected = [draw_indexed_frame(index) for index in (5, 6, 7)]
    np.testing.assert_allclose(list(stream_frames(tmp_path)), expected, atol=10)


def test_image_directory_rejects_truncated_or_mismatched_image(tmp_path):
    directory = write_images(tmp_path / "images", ["0.jpg", "1.jpg"])
    (directory / "1.jpg").write_bytes((directory / "1.jpg").read_bytes()[:-100])
    Image.new("RGB", (10, 10)).save(directory / "2.png")
    with pytest.raises(GlcError, match=r"1\.jpg cannot be read"):
        read_frames(directory, [1])
    with pytest.raises(GlcError, match=r"2\.png is 10 x 10, but 0\.jpg is 192 x 64"):
        read_frames(directory, [2])

from fractions import Fraction

import av
import numpy as np
import pytest

from glc.cli import main
from glc.errors import GlcError
from glc.video import Mp4Writer, probe, pyav, read_frames, stream_frames
from tests.helpers.videos import draw_indexed_frame, record_pyav_calls, write_indexed_video
from tests.video.common import CONSTANT_RATE_MS, read_frame_indices

# ITU-T H.273 codes.
PQ = 16
HLG = 18
BT2020 = 9
BT709 = 1
YCGCO = 8
ICTCP = 14


def write_hdr_video(path, transfer, signal, color_matrix=BT2020):
    """Write one uniform frame whose BT.2020 R, G and B signals, in [0, 1], are `signal`."""
    luma = np.dot(signal, [0.2627, 0.678, 0.0593])
    codes = (
        64 + 876 * luma,
        512 + 896 * (signal[2] - luma) / 1.8814,
        512 + 896 * (signal[0] - luma) / 1.4746,
    )
    frame = av.VideoFrame(64, 64, "yuv420p10le")
    for plane, code in zip(frame.planes, codes, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(code), "<u2").tobytes())
    frame.pts = 0
    frame.time_base = Fraction(1, 25)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx265",
            25,
            {"x265-params": "log-level=0"},
            width=64,
            height=64,
            pix_fmt="yuv420p10le",
            color_trc=transfer,
            color_primaries=BT2020,
            colorspace=color_matrix,
        )
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_frame_converter_applies_rotation(tmp_path, degrees):
    """FFmpeg's display matrix and np.rot90 both rotate counterclockwise."""
    path = write_indexed_video(tmp_path / "v.mp4", CONSTANT_RATE_MS[:6], rotation=degrees)
    expected = np.rot90(draw_indexed_frame(5), degrees // 90)
    assert probe(path).size == expected.shape[1::-1]
    assert np.abs(read_frames(path, [5])[0].astype(int) - expected).mean() < 4


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_frame_converter_mirrors_after_rotation(tmp_path, degrees):
    image = np.zeros((64, 96, 3), np.uint8)
    image[:16, :32] = 255
    path = tmp_path / "v.mp4"
    with Mp4Writer(path, (96, 64), 25) as writer:
        writer.stream.set_display_rotation(degrees, hflip=True)
        writer.write(image)
    expected = np.rot90(image, degrees // 90)[:, ::-1]
    np.testing.assert_allclose(read_frames(path, [0])[0], expected, atol=20)


# The signals of BT.709's pure red at reference white, by the formulas of BT.2087 and BT.2100.
@pytest.mark.parametrize(
    ("transfer", "signal"), [(HLG, (0.655, 0.234, 0.114)), (PQ, (0.533, 0.327, 0.220))]
)
def test_tone_mapping_preserves_saturation(tmp_path, transfer, signal):
    path = write_hdr_video(tmp_path / "v.mp4", transfer, signal)
    red, green, blue = read_frames(path, [0])[0][32, 32].tolist()
    assert red > 220
    assert max(green, blue) < 0.2 * red


def test_tone_mapping_failure_suggests_conversion(tmp_path, monkeypatch):
    monkeypatch.setattr(pyav, "TONE_MAPPING_OPTIONS", "unknown_option=1")
    pyav._build_tone_mapping_graph.cache_clear()
    with pytest.raises(GlcError, match=r"v\.mp4 is HDR video.*ffmpeg -i"):
        read_frames(write_hdr_video(tmp_path / "v.mp4", HLG, (0.5, 0.5, 0.5)), [0])


@pytest.mark.parametrize("transfer", [BT709, PQ])
@pytest.mark.parametrize(("color_matrix", "name"), [(YCGCO, "YCgCo"), (ICTCP, "ICtCp")])
def test_frame_converter_names_unsupported_color_matrix(tmp_path, transfer, color_matrix, name):
    path = write_hdr_video(tmp_path / "v.mp4", transfer, (0.5, 0.5, 0.5), color_matrix)
    with pytest.raises(GlcError, match=rf"v\.mp4 has the color matrix {name},"):
        read_frames(path, [0])


def test_frame_converter_names_video_in_any_ffmpeg_error():
    frame = av.VideoFrame(64, 64, "bgr4")  # FFmpeg converts to this pixel format, but not from it
    with pytest.raises(GlcError, match=r"v\.mp4 cannot be converted from bgr4 to RGB"):
        pyav.FrameConverter("v.mp4", (64, 64), 0, False).to_rgb(frame)


def test_predict_continues_after_unsupported_color_matrix(tiny_run, tmp_path, capsys):
    invalid = write_hdr_video(tmp_path / "a.mp4", BT709, (0.5, 0.5, 0.5), YCGCO)
    valid = write_indexed_video(tmp_path / "b.mp4", CONSTANT_RATE_MS[:6])
    argv = ["predict", invalid, valid, "--weights", tiny_run.OUTPUT_DIR, "--out", tmp_path / "out"]
    with pytest.raises(SystemExit):
        main(list(map(str, argv)))
    assert "a.mp4 has the color matrix YCgCo" in capsys.readouterr().err
    assert [path.name[0] for path in tmp_path.glob("out/*.csv")] == ["b"]


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_decode_frames_reorders_avi_b_frames(tmp_path, codec):
    options = {"g": "25", "bf": "2"}
    path = write_indexed_video(tmp_path / "v.avi", CONSTANT_RATE_MS[:100], codec, options)
    assert read_frame_indices(stream_frames(path)) == list(range(100))
    for index in range(100):
        assert read_frame_indices(read_frames(path, [index])) == [index]
    assert probe(path).fps == 25


def test_decode_frames_seeks_between_distant_frames(tmp_path, monkeypatch):
    path = write_indexed_video(tmp_path / "v.mp4", np.arange(500) * 40)
    probe(path)  # caches the timeline, so that its scan is not counted
    records = record_pyav_calls(monkeypatch)
    assert read_frame_indices(stream_frames(path, [2, 490], threads=1)) == [2, 490]
    assert len(records["packets"]) < 40


def test_decode_frames_seeks_only_across_keyframes_and_reads_packets_once(tmp_path, monkeypatch):
    path = write_indexed_video(tmp_path / "v.mp4", np.arange(500) * 40)
    probe(path)
    records = record_pyav_calls(monkeypatch)
    list(stream_frames(path, [3, 20, 24, 25, 26, 260, 270, 480], threads=1))
    assert len(records["seeks"]) == 2
    assert len(records["opened"]) == 1
    assert len(set(records["packets"])) == len(records["packets"]) < 75


@pytest.mark.parametrize("has_mdat_size", [True, False])
def test_open_video_diagnoses_missing_mp4_index(tmp_path, has_mdat_size):
    path = tmp_path / "v.mp4"
    with av.open(str(path), "w") as container:  # without faststart, the index is written last
        stream = container.add_stream("libx264", 25, width=192, height=64)
        for index in range(50):
            frame = av.VideoFrame.from_ndarray(draw_indexed_frame(index), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    data = bytearray(path.read_bytes())
    if not has_mdat_size:
        data[data.index(b"mdat") - 4 : data.index(b"mdat")] = bytes(4)
    path.write_bytes(data[: data.index(b"moov") - 300])
    with pytest.raises(GlcError, match=r"v\.mp4 .*index \(moov box\) is missing.*power loss"):
        probe(path)

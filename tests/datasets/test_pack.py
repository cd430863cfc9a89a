"""Reading packs, and comparing them with their source dataset."""

import json
import shutil
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import glc
from glc.cli import main
from glc.datasets.clips import SYNTHETIC_MARKER
from glc.datasets.synthetic import write_dataset
from glc.errors import GlcError
from tests.helpers.common import ROOT, make_tiny_argv, make_tiny_config
from tests.helpers.videos import read_frame_index, write_indexed_video

RECORDINGS = ["train/synthetic_train_000", "test/synthetic_test_000", "test/synthetic_test_001"]


def run_pack(root, pack_directory, *overrides):
    main(["pack", *make_tiny_argv(root, "unused", "DATA.PACK_DIR", pack_directory, *overrides)])
    return pack_directory


def build_test_dataset(root, pack_directory="", *overrides):
    cfg = make_tiny_config(root, "unused", "DATA.PACK_DIR", pack_directory, *overrides)
    return glc.build_dataset(cfg, "test")


def assert_same_samples(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def write_indexed_recording(directory, times_ms):
    write_indexed_video(directory / "v.mp4", times_ms)
    rows = [f"{time / 1000},{0.2 + time / 20000},0.5" for time in times_ms]
    (directory / "gaze.csv").write_text("\n".join(["time_s,x,y", *rows]))


@pytest.fixture
def root(recordings, tmp_path):
    """A modifiable dataset of three recordings."""
    for name in RECORDINGS:
        shutil.copytree(recordings / name, tmp_path / "data" / name)
    return tmp_path / "data"


@pytest.fixture
def pack_directory(root, tmp_path, monkeypatch):
    """A pack of `root`, written with relative paths from another working directory."""
    monkeypatch.chdir(tmp_path)
    run_pack("data", "pack")
    monkeypatch.chdir(tmp_path / "pack")
    return tmp_path / "pack"


@pytest.mark.parametrize("framing", ["whole", "center_crop"])
def test_pack_samples_are_exact_in_testing_and_close_in_training(recordings, tmp_path, framing):
    overrides = ["DATA.FRAMING", framing]
    run_pack(recordings, tmp_path, *overrides)
    unpacked_cfg = make_tiny_config(recordings, "unused", *overrides)
    packed_cfg = make_tiny_config(recordings, "unused", *overrides, "DATA.PACK_DIR", tmp_path)
    for split, tolerance in [("test", 0), ("train", 8)]:
        unpacked = glc.build_dataset(unpacked_cfg, split)
        packed = glc.build_dataset(packed_cfg, split)
        assert len(packed) == len(unpacked)
        assert packed.split.warnings == unpacked.split.warnings
        for index in range(len(unpacked)):
            actual = packed[0, index]
            expected = unpacked[0, index]
            assert (actual.frames.float() - expected.frames).abs().mean() <= tolerance
            assert torch.equal(actual.gaze, expected.gaze)
            assert torch.equal(actual.gaze_type, expected.gaze_type)


@pytest.mark.parametrize("protocol", ["paper", "dense"])
def test_pack_gives_the_same_metrics_as_videos(tiny_run, recordings, tmp_path, protocol):
    overrides = ["TEST.PROTOCOL", protocol]
    pack_directory = run_pack(recordings, tmp_path / "pack", *overrides)
    overrides += ["TEST.CHECKPOINT_FILE_PATH", f"{tiny_run.OUTPUT_DIR}/model.safetensors"]
    expected = glc.test(make_tiny_config(recordings, tmp_path / "out", *overrides))
    overrides += ["DATA.PACK_DIR", pack_directory]
    actual = glc.test(make_tiny_config("", tmp_path / "out", *overrides))
    assert actual | {"folder": ""} == expected | {"folder": ""}


@pytest.mark.slow
def test_pack_trains_and_tests_without_videos_or_pyav(recordings, tmp_path):
    overrides = ["DATA.PACK_DIR", run_pack(recordings, tmp_path / "pack"), "SOLVER.MAX_EPOCH", 1]
    code = "import sys; sys.modules['av'] = None; from glc.cli import main\n"
    code += "for command in ('train', 'test'): main([command, *sys.argv[1:]])"
    argv = make_tiny_argv("missing", tmp_path / "run", *overrides)
    subprocess.run([sys.executable, "-c", code, *argv], check=True, timeout=300)
    assert (tmp_path / "run/metrics.json").exists()


def test_pack_stores_timestamps_participants_and_cameras(tmp_path):
    root = tmp_path / "data"
    times_ms = 500 + np.cumsum(np.tile([40, 40, 40, 120], 30))  # with dropped frames
    write_indexed_recording(root / "train/P1/kitchen", times_ms)
    write_indexed_recording(root / "test/P2/kitchen", times_ms)
    (root / "recording.yaml").write_text("field_of_view_deg: 80")
    unpacked = build_test_dataset(root)
    expected_samples = list(unpacked)
    run_pack(root, tmp_path / "pack")
    shutil.rmtree(root)

    packed = build_test_dataset("", tmp_path / "pack")
    assert [clip.start for clip in packed.clips] == [0, 83]
    for actual, expected in zip(packed.clips, unpacked.clips, strict=True):
        assert actual.participant == "P2"
        assert actual.camera is not None
        assert actual.camera == expected.camera
        assert actual.times.tolist() == expected.times.tolist()
    assert_same_samples(packed, expected_samples)


@pytest.mark.parametrize("has_marker", [True, False])
def test_pack_stores_whether_its_source_is_synthetic(root, tmp_path, has_marker):
    if has_marker:
        (root / SYNTHETIC_MARKER).touch()
    run_pack(root, tmp_path / "pack")
    assert build_test_dataset(root, tmp_path / "pack").split.is_synthetic == has_marker
    shutil.rmtree(root)
    assert build_test_dataset("", tmp_path / "pack").split.is_synthetic == has_marker


def test_pack_rejects_different_settings(root, pack_directory):
    with pytest.raises(GlcError, match=r"written with DATA\.LABEL_LAG 0, but the config has 1"):
        build_test_dataset(root, pack_directory, "DATA.LABEL_LAG", 1)


def test_pack_rejects_corrupt_and_missing_shards(root, pack_directory):
    shard = min(pack_directory.glob("frames-*.bin"))
    shard.write_bytes(shard.read_bytes()[:-50] + bytes(50))
    with pytest.raises(GlcError, match=r"CRC mismatch in frame \d+ of synthetic_test_000"):
        list(build_test_dataset(root, pack_directory))
    shard.unlink()
    with pytest.raises(GlcError, match=f"{shard.name} is missing or truncated"):
        build_test_dataset(root, pack_directory)


def test_pack_matches_a_copy_of_its_source(root, pack_directory, tmp_path):
    copied_root = shutil.copytree(root, tmp_path / "copy")
    dataset = build_test_dataset(copied_root, shutil.copytree(pack_directory, tmp_path / "moved"))
    assert dataset.split.warnings == []
    assert_same_samples(dataset, build_test_dataset(root))


@pytest.mark.parametrize("prefix", ["", "data", "."], ids=["unset", "relative", "wrong"])
def test_pack_finds_its_source_and_uses_current_labels(root, pack_directory, prefix):
    assert build_test_dataset(prefix, pack_directory).split.warnings == []
    replace_text(root / "test/synthetic_test_001/gaze.csv", "fixation", "saccade")
    dataset = build_test_dataset(prefix, pack_directory)
    (warning,) = dataset.split.warnings
    assert f"'test' labels in {root} have changed" in warning
    assert [sample.gaze_type[0] for sample in dataset] == [1, 2]
    assert_same_samples(dataset, build_test_dataset(root))


def test_pack_follows_recordings_that_are_renamed_and_reordered(root, pack_directory):
    (root / "test/synthetic_test_000").rename(root / "test/synthetic_test_002")
    dataset = build_test_dataset(root, pack_directory)
    assert [clip.recording[-3:] for clip in dataset.clips] == ["001", "002"]
    assert_same_samples(dataset, build_test_dataset(root))


def test_pack_command_warns_that_an_existing_pack_has_outdated_labels(root, pack_directory, capsys):
    replace_text(root / "test/synthetic_test_001/gaze.csv", "fixation", "saccade")
    run_pack(root, pack_directory)
    assert "'test' labels in" in "".join(capsys.readouterr())


@pytest.mark.parametrize("change", ["replaced", "added", "removed"])
def test_pack_rejects_changed_videos(root, pack_directory, change):
    recording = root / "test/synthetic_test_001"
    if change == "replaced":
        shutil.copy(root / "train/synthetic_train_000/video.mp4", recording)
    elif change == "added":
        shutil.copytree(recording, root / "test/synthetic_test_002")
    else:
        shutil.rmtree(recording)
    with pytest.raises(GlcError, match="is stale"):
        build_test_dataset(root, pack_directory)


@pytest.mark.parametrize(("start", "length"), [(11, 20), (10, 19)])
def test_pack_rejects_changed_frame_range(tmp_path, start, length):
    video = write_indexed_video(tmp_path / "data/v.mp4", 40 * np.arange(40))
    frames = range(10, 30)

    @glc.register_dataset("frame_range")
    def read_frame_range(cfg, split):
        if split == "test":
            gaze = glc.Gaze.untracked(len(frames))
            yield glc.Clip("clip", "recording", video, frames.start, 25, (192, 64), gaze)

    overrides = ["DATA.DATASET", "frame_range", "DATA.TRAIN_JITTER_SCALES", "[64,64]"]
    overrides += ["DATA.TEST_CROP_SIZE", 64, "DATA.TRAIN_CROP_SIZE", 64]
    run_pack(video.parent, tmp_path / "pack", *overrides)
    sample = build_test_dataset(video.parent, tmp_path / "pack", *overrides)[0]
    assert read_frame_index(sample.frames[0].numpy()) == 10
    frames = range(start, start + length)
    with pytest.raises(GlcError, match="is stale"):
        build_test_dataset(video.parent, tmp_path / "pack", *overrides)


def test_pack_reports_an_unreadable_source_that_still_has_videos(root, pack_directory):
    for path in root.glob("test/*/gaze.csv"):
        path.write_text("time_s,x,y\nnot,a,number\n")
    with pytest.raises(GlcError, match=r"gaze\.csv"):
        build_test_dataset(root, pack_directory)


def test_pack_warns_when_its_source_videos_are_removed(root, pack_directory, tmp_path, capsys):
    overrides = ["DATA.PACK_DIR", pack_directory, "MODEL.MODEL_NAME", "gbvs"]
    cfg = make_tiny_config(root, tmp_path / "run", *overrides)
    glc.test(cfg)
    assert "could not be compared" not in capsys.readouterr().out
    for video in root.rglob("*.mp4"):  # the gaze files remain
        video.unlink()
    assert glc.test(cfg)["clips"] == 2
    assert "could not be compared with its source" in capsys.readouterr().out


@pytest.fixture
def v1_pack(tmp_path):
    """The version 1 fixture. Its source is generated again in `tmp_path / "data"`."""
    directory = shutil.copytree(ROOT / "tests/fixtures/v1/pack", tmp_path / "pack")
    write_dataset(tmp_path / "data", train=2, test=2, seconds=0.5)
    crc = 0
    for video in sorted(tmp_path.glob("data/test/*/video.mp4")):  # the bytes depend on the encoder
        content = video.read_bytes()
        crc = zlib.crc32(b"%d" % len(content) + content[:4096] + content[-4096:], crc)
    manifest = json.loads((directory / "pack.json").read_text())
    manifest["checksums"]["test"] = manifest["checksums"]["test"][:-8] + f"{crc:08x}"
    (directory / "pack.json").write_text(json.dumps(manifest))
    return directory


def test_v1_pack_uses_current_labels(v1_pack, tmp_path):
    root = tmp_path / "data"
    assert build_test_dataset(root, v1_pack).split.warnings == []
    replace_text(root / "test/synthetic_test_001/gaze.csv", "fixation", "saccade")
    stored = build_test_dataset("", v1_pack)
    current = build_test_dataset(root, v1_pack)
    assert "its stored labels are used" in stored.split.warnings[0]
    assert "the current labels are used" in current.split.warnings[0]
    assert [sample.gaze_type[0] for sample in stored] == [1, 1]
    assert [sample.gaze_type[0] for sample in current] == [1, 2]
    for actual, expected in zip(current, stored, strict=True):
        assert torch.equal(actual.frames, expected.frames)


def test_v1_pack_rejects_changed_video(v1_pack, tmp_path):
    root = tmp_path / "data"
    shutil.copy(root / "train/synthetic_train_000/video.mp4", root / "test/synthetic_test_001")
    with pytest.raises(GlcError, match="is stale"):
        build_test_dataset(root, v1_pack)


def test_v1_pack_keeps_its_clips_when_frame_ranges_differ(v1_pack, tmp_path):
    replace_text(v1_pack / "pack.json", '"row": 36, "frames": 12', '"row": 36, "frames": 11')
    split = build_test_dataset(tmp_path / "data", v1_pack).split
    assert 11 in [len(clip) for clip in split.clips]
    assert "stored clips and labels are used" in split.warnings[-1]


def test_v1_pack_keeps_its_test_frames_when_timestamps_select_others(v1_pack, tmp_path):
    root = tmp_path / "data"
    clips = build_test_dataset(root).clips
    irregular_times = np.r_[0, 3, 6, 7:16] / 24

    @glc.register_dataset("irregular_times")
    def read_irregular_times(cfg, split):
        return [replace(clip, times=irregular_times) for clip in clips]

    replace_text(v1_pack / "pack.json", '"recordings"', '"irregular_times"')
    overrides = ["DATA.DATASET", "irregular_times"]
    stored = build_test_dataset("", v1_pack, *overrides)
    unpacked = build_test_dataset(root, "", *overrides)
    assert set(unpacked.get_test_windows(0)[0].frames) != set(stored.get_test_windows(0)[0].frames)
    assert_same_samples(build_test_dataset(root, v1_pack, *overrides), stored)

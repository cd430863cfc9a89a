"""The EGTEA Gaze+ reader."""

import numpy as np
import pytest

import glc
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import hash_names
from glc.datasets.readers.egtea import read_begaze
from glc.errors import GlcError
from glc.structures import GazeType
from tests.datasets.readers.common import run_check
from tests.helpers.recordings import write_egtea, write_table, write_video
from tests.helpers.videos import record_pyav_calls, write_indexed_video

UNTRACKED, FIXATION, SACCADE, OTHER, BLINK = GazeType
RECORDING = "P01-R01-Soup"


def load_egtea_config(root):
    return glc.load_config("egtea/glc.yaml", ["DATA.PATH_PREFIX", root])


def write_binocular_dataset(root, log_name):
    """Write three clips, and a binocular log with timecodes that ends before the third."""
    names = [f"{RECORDING}-0-1-F{first:06}-F{first + 50:06}" for first in (2, 5, 90)]
    for name in names:
        write_indexed_video(root / f"cropped_clips/{RECORDING}/{name}.mp4", 40 * np.arange(4))
    rows = [
        (1, 128, 96, "Saccade"),
        (1, 384, 96, "Fixation"),
        (3, 0, 0, "Fixation"),
        (4, 2000, -5, "Fixation"),
        (5, 64, 96, "Blink"),
        (6, 640, 480, "Saccade"),
    ]
    text = "## [BeGaze]\r\nTime\tType\tB POR X [px]\tB POR Y [px]\tFrame\tB Event Info\r\n"
    for frame, x, y, event in rows:
        text += f"0\tSMP\t{x}\t{y}\t00:00:00:{frame:02}\t{event}\r\n"
    (root / log_name).parent.mkdir(parents=True)
    (root / log_name).write_bytes(text.encode())
    (root / "action_annotation").mkdir()
    (root / "action_annotation/train_split1.txt").write_text(f"{names[0]} 3 1 1\n")
    (root / "action_annotation/test_split1.txt").write_text(
        f"clip,action\n\n{names[1]},7\n{names[2]},1\n"
    )


@pytest.mark.parametrize(
    "log_name", [f"gaze_data/{RECORDING}.txt", f"gaze_data/gaze_data/{RECORDING}-GazeData.txt"]
)
def test_egtea_reads_gaze_and_actions_in_both_layouts(tmp_path, log_name):
    write_binocular_dataset(tmp_path, log_name)
    cfg = load_egtea_config(tmp_path)
    (train_clip,) = DatasetIndex().read_split(cfg, "train").clips
    assert train_clip.gaze.type.tolist() == [FIXATION, UNTRACKED, UNTRACKED, FIXATION]
    assert train_clip.action == 2
    np.testing.assert_allclose(train_clip.gaze.xy[[0, 3]], [(0.2, 0.1), (1279 / 1280, 0)])
    test = DatasetIndex().read_split(cfg, "test")
    assert test.clips[0].gaze.type.tolist() == [FIXATION, BLINK, SACCADE, UNTRACKED]
    assert len(test.skipped) == 1  # it starts after the end of the log
    assert not test.errors

    test.clips[0].video.unlink()
    with pytest.raises(GlcError, match=test.clips[0].name):
        glc.build_dataset(cfg, "test")


def test_egtea_rejects_a_truncated_log(tmp_path):
    test_clips = [(RECORDING, first, first + 3, 4) for first in range(11, 100, 20)]
    write_egtea(tmp_path, {"train": [(RECORDING, 1, 4, 4)], "test": test_clips}, 25)
    with pytest.raises(GlcError, match=f"{RECORDING}.*4 of the 5 clips"):
        glc.build_dataset(load_egtea_config(tmp_path), "test")


def test_egtea_names_checksum_changes_if_a_video_is_missing(tmp_path):
    write_egtea(tmp_path, {"train": [(RECORDING, 1, 4, 4), (RECORDING, 5, 8, 4)], "test": []}, 25)
    cfg = load_egtea_config(tmp_path)
    videos = sorted(tmp_path.rglob("*.mp4"))
    complete_checksum = hash_names(video.stem for video in videos)
    assert DatasetIndex().read_split(cfg, "train").names_checksum == complete_checksum
    videos[0].unlink()
    assert DatasetIndex().read_split(cfg, "train").names_checksum != complete_checksum


def test_egtea_warns_about_a_video_longer_than_its_frame_range(tmp_path, capsys):
    clips = {"train": [(RECORDING, 1, 4, 4)], "test": [(RECORDING, 11, 58, 400)]}
    root = write_egtea(tmp_path / "data", clips, 500)
    run_check(root, "DATA.DATASET", "egtea")
    assert "F000011-F000058 (400 frames, expected 48)" in capsys.readouterr().out
    assert len(glc.build_dataset(load_egtea_config(root), "test").clips[0]) == 400


def test_read_begaze_rejects_a_huge_frame_index(tmp_path):
    header = "Type\tL POR X [px]\tL POR Y [px]\tFrame\tL Event Info\n"
    (tmp_path / "log.txt").write_text(header + "SMP\t1\t1\t99999999999\tFixation\n")
    with pytest.raises(GlcError, match=r"line 2: Frame .* exceeds the limit"):
        read_begaze(tmp_path / "log.txt")


def test_egtea_rejects_a_drawn_marker_and_caches_the_check(tmp_path, monkeypatch):
    clips = [(RECORDING, first, first + 11, 12) for first in (1, 21, 41)]
    write_egtea(tmp_path, {"train": clips}, 60)
    for video in tmp_path.glob("cropped_clips/*/*.mp4"):
        write_video(video, 12, (320, 240), 24, marker_positions=np.full((12, 2), 0.5))
    cfg = load_egtea_config(tmp_path)
    with pytest.raises(GlcError, match="has a gaze marker"):
        glc.build_dataset(cfg, "train")
    counts = record_pyav_calls(monkeypatch)
    with pytest.raises(GlcError, match="has a gaze marker"):
        glc.build_dataset(cfg, "train")
    assert not counts["packets"]


@pytest.mark.parametrize(("fps", "frame_count", "step"), [(12, 24, 2), (48, 96, 0.5), (30, 48, 1)])
def test_egtea_labels_video_at_another_frame_rate(tmp_path, fps, frame_count, step):
    """The first two videos were resampled, and the third has the original frames."""
    write_egtea(tmp_path, {"train": [(RECORDING, 11, 58, 1)]}, 1)
    write_video(next(tmp_path.rglob("*.mp4")), frame_count, fps=fps)
    log = {"Type": "SMP", "L POR X [px]": 10 * np.arange(99), "L POR Y [px]": 480}
    log |= {"Frame": np.arange(99), "L Event Info": "Fixation"}
    write_table(tmp_path / f"gaze_data/{RECORDING}.txt", log, "\t")
    split = DatasetIndex().read_split(load_egtea_config(tmp_path), "train")
    rows = split.clips[0].gaze.xy[:, 0] * 128
    np.testing.assert_allclose(rows, 10 + step * np.arange(frame_count), atol=0.501)
    assert (split.clips[0].fps, split.warnings) == (24 / step, [])

"""The Ego4D reader."""

import numpy as np
import pytest

import glc
from glc.datasets.build import DatasetIndex
from glc.datasets.readers import ego4d
from glc.errors import GlcError
from tests.helpers.recordings import write_table, write_video
from tests.helpers.videos import write_indexed_video


def make_ego4d_config(root, split_yaml):
    (root / "split.yaml").write_text(split_yaml)
    overrides = ["DATA.PATH_PREFIX", root, "DATA.SPLIT_FILE", root / "split.yaml"]
    return glc.load_config("ego4d/glc.yaml", overrides)


def test_ego4d_reads_disjoint_spans_and_parses_each_log_once(tmp_path, monkeypatch):
    write_indexed_video(tmp_path / "full_scale.gaze/uid.mp4", 100 * np.arange(150))
    rows = np.arange(300)
    columns = {"canonical_timestamp_s": rows / 20, "norm_pos_x": rows / 1000, "norm_pos_y": 0.25}
    write_table(tmp_path / "gaze/uid.csv", columns)
    cfg = make_ego4d_config(tmp_path, "train: {uid: [[0, 5]]}\ntest: {uid: [[5, 15]]}")
    DatasetIndex().read_split(cfg, "train")
    monkeypatch.delattr(ego4d, "read_table")
    clips = DatasetIndex().read_split(cfg, "test").clips
    assert [(clip.name, clip.start, len(clip)) for clip in clips] == [
        ("uid_t5_t10", 50, 50),
        ("uid_t10_t15", 100, 50),
    ]
    assert clips[1].gaze.xy[0] == pytest.approx([0.2, 0.75])

    cfg = make_ego4d_config(tmp_path, "train: {uid: [[0, 10]]}\ntest: {uid: [[5, 15]]}")
    with pytest.raises(GlcError, match="two spans of uid overlap at 5 s"):
        DatasetIndex().read_split(cfg, "test")


@pytest.mark.parametrize(("release", "log_suffix"), [("v2", ".csv"), ("", ".mp4")])
def test_ego4d_accepts_the_downloader_layouts(tmp_path, release, log_suffix):
    write_video(tmp_path / release / "full_scale/uid.mp4", 150)
    columns = {"canonical_timestamp_s": np.arange(150) / 30, "norm_pos_x": 0.5, "norm_pos_y": 0.25}
    write_table(tmp_path / release / f"gaze/uid{log_suffix}", columns)
    (clip,) = glc.build_dataset(make_ego4d_config(tmp_path, "test: {uid: [[0, 5]]}"), "test").clips
    assert clip.gaze.xy[0].tolist() == [0.5, 0.75]


@pytest.mark.parametrize(
    ("span", "expected"), [([0.1, 5.1], [0.1]), ([6.4, 16.4], [6.4, 11.4]), ([0, 9.99], [0])]
)
def test_ego4d_spans_tolerate_rounding_errors(tmp_path, span, expected):
    cfg = make_ego4d_config(tmp_path, f"test: {{uid: [{span}]}}")
    assert ego4d.list_clips(cfg, "test") == {"uid": pytest.approx(expected)}


def test_ego4d_rejects_a_drawn_marker_unless_declared_real(tmp_path):
    positions = np.tile([0.5, 0.75], (30, 1))
    write_video(tmp_path / "full_scale/uid.mp4", size=(320, 240), marker_positions=positions)
    columns = {"canonical_timestamp_s": np.arange(30) / 30, "norm_pos_x": 0.5, "norm_pos_y": 0.25}
    write_table(tmp_path / "gaze/uid.csv", columns)
    cfg = make_ego4d_config(tmp_path, "train: {uid: [[0, 5]]}")
    with pytest.raises(GlcError, match=r"uid\.mp4 has a gaze marker"):
        glc.build_dataset(cfg, "train")
    (tmp_path / "recording.yaml").write_text("marker_is_real: true")
    assert len(glc.build_dataset(cfg, "train").clips) == 1

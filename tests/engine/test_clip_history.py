"""Data leakage, through training, testing and `glc check`."""

import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
import torch

import glc
from glc.config import override_config
from glc.datasets.build import DatasetIndex
from glc.engine.dataset_check import check_dataset
from glc.engine.initialization import resume_run
from glc.engine.signature import RunSignature
from glc.video import Mp4Writer, stream_frames
from glc.weights import read_weights
from tests.helpers.common import make_tiny_config
from tests.helpers.recordings import write_egtea, write_table

PRIOR = ["MODEL.MODEL_NAME", "center_prior"]


@pytest.fixture
def study(recordings, tmp_path):
    """A study of train/P0 to train/P2, and test/P3."""
    for index, split in enumerate(["train", "train", "train", "test"]):
        source = recordings / f"train/synthetic_train_00{index}"
        shutil.copytree(source, tmp_path / "study" / split / f"P{index}" / "task")
    return tmp_path / "study"


@pytest.fixture
def cfg(study, tmp_path):
    return make_tiny_config(study, tmp_path / "run", *PRIOR)


def remux_video(source, target):
    with av.open(source) as reader, av.open(target, "w", options={"movflags": "faststart"}) as out:
        stream = out.add_stream_from_template(reader.streams.video[0])
        for packet in reader.demux(video=0):
            if packet.dts is not None:
                packet.stream = stream
                out.mux(packet)


def reencode_video(source, target):
    with Mp4Writer(target, (64, 48), 24) as writer:
        for frame in stream_frames(source):
            writer.write(np.ascontiguousarray(frame[::2, ::2] // 2 + frame[1::2, 1::2] // 2))


def halve_frame_rate(source, target):
    with Mp4Writer(target, (128, 96), 12) as writer:
        for frame in list(stream_frames(source))[::2]:
            writer.write(frame)


def test_tester_rejects_validation_clips(cfg, study):
    cfg = override_config(cfg, ["DATA.VAL_FRACTION", 0.3])
    model = glc.load(glc.train(cfg))
    assert glc.evaluate(model, split="val")["training_clips"] == 0
    (clip,) = glc.build_dataset(cfg, "val").clips
    shutil.move(clip.video.parent.parent, study / "test")
    with pytest.raises(glc.GlcError, match=r"1 of the 2 clips .* training or validation clips"):
        glc.test(cfg)


@pytest.mark.parametrize("command", [glc.train, check_dataset])
@pytest.mark.parametrize("copy_path", ["val/P9", "train/P9"])
def test_command_rejects_training_video_in_validation(cfg, study, command, copy_path):
    for name in ("P1", "P2"):
        shutil.rmtree(study / "train" / name)
    shutil.copytree(study / "train/P0", study / copy_path)
    cfg = override_config(cfg, ["DATA.VAL_FRACTION", 0.5 if copy_path == "train/P9" else 0])
    with pytest.raises(glc.GlcError, match=r"1 of the 1 clips in 'val' .*P[09].* with .*P[09]"):
        command(cfg)


@pytest.mark.parametrize("copy_video", [remux_video, reencode_video, halve_frame_rate])
def test_overlap_check_rejects_converted_copy_of_training_video(cfg, study, copy_video):
    glc.train(cfg)
    copy = shutil.copytree(study / "train/P0/task", study / "test/P9/task")
    copy_video(study / "train/P0/task/video.mp4", copy / "video.mp4")
    assert (copy / "video.mp4").read_bytes() != (study / "train/P0/task/video.mp4").read_bytes()
    with pytest.raises(glc.GlcError, match=r"1 of the 2 clips .*P9.* with .*P0"):
        check_dataset(cfg, decode=False)
    shutil.rmtree(study / "train")
    with pytest.raises(glc.GlcError, match=r"1 of the 2 clips .*P9"):
        glc.test(cfg)


def test_tester_rejects_remuxed_copy_with_other_gaze(cfg, study):
    glc.train(cfg)
    copy = study / "test/P9/task"
    write_table(copy / "gaze.csv", {"time_s": np.arange(36) / 24, "x": 0.4, "y": 0.6})
    remux_video(study / "train/P0/task/video.mp4", copy / "video.mp4")
    with pytest.raises(glc.GlcError, match=r"1 of the 2 clips .*P9"):
        glc.test(cfg)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_tester_accepts_different_videos_with_equal_generated_gaze(cfg, study, noise):
    times = np.arange(36) / 24
    x = 0.5 + 0.25 * np.sin(0.9 * times) + np.random.default_rng(0).normal(0, noise, 36)
    for path in study.rglob("gaze.csv"):
        write_table(path, {"time_s": times, "x": x, "y": 0.5, "type": "fixation"})
    glc.train(cfg)
    assert glc.test(cfg)["training_clips"] == 0


def test_tester_records_shared_participants(cfg, study):
    glc.train(cfg)
    assert glc.test(cfg)["shared_participants"] == []
    name = "\N{FULLWIDTH LATIN CAPITAL LETTER P}1"
    (study / "test/P3").rename(study / "test" / name)
    scores = glc.test(cfg)
    assert (scores["shared_participants"], scores["training_clips"]) == ([name], 0)


def test_fine_tuning_from_unknown_weights_reports_null(cfg, study, tmp_path):
    torch.save(glc.load(glc.train(cfg)).state_dict(), tmp_path / "plain.pt")
    overrides = ["TRAIN.CHECKPOINT_FILE_PATH", tmp_path / "plain.pt", "OUTPUT_DIR", tmp_path / "b"]
    cfg = override_config(cfg, overrides)
    glc.train(cfg)
    assert glc.test(cfg)["training_clips"] is None
    shutil.copytree(study / "train/P0", study / "test/P9")
    with pytest.raises(glc.GlcError, match="1 of the 2 clips"):
        glc.test(cfg)


def test_fine_tuning_inherits_validation_clips(cfg, study, tmp_path):
    (study / "val").mkdir()
    shutil.move(study / "train/P0", study / "val")
    overrides = ["TRAIN.CHECKPOINT_FILE_PATH", glc.train(cfg), "OUTPUT_DIR", tmp_path / "b"]
    cfg = override_config(cfg, overrides)
    shutil.move(study / "val/P0", study / "test")
    glc.train(cfg)
    with pytest.raises(glc.GlcError, match=r"1 of the 2 clips .*P0"):
        glc.test(cfg)


def test_resume_run_inherits_clips_and_records_changes(cfg, study, tmp_path):
    checkpoint = read_weights(glc.train(cfg))
    shutil.move(study / "train/P0", study / "test")
    split, val_split = (DatasetIndex().read_split(cfg, name) for name in ("train", "val"))
    signature = replace(RunSignature.from_weights(checkpoint), training_data=split.labels_checksum)
    model = glc.build_model(cfg)
    _, provenance = resume_run(model, DatasetIndex(), split, val_split, signature, checkpoint)
    assert provenance.resumed_changes == ["the training clips or labels have changed"]
    assert provenance.labels_checksum == split.labels_checksum
    glc.save_weights(tmp_path / "resumed", model, provenance)
    with pytest.raises(glc.GlcError, match=r"1 of the 2 clips .*P0"):
        glc.evaluate(glc.load(tmp_path / "resumed"))


def test_save_weights_keeps_provenance_that_stays_true(cfg, study, tmp_path):
    path = glc.train(override_config(cfg, ["DATA.VAL_FRACTION", 0.3]))
    model = glc.load(path)
    glc.save_weights(tmp_path / "copy", model)
    assert read_weights(tmp_path / "copy").provenance == read_weights(path).provenance
    next(iter(model.state_dict().values())).mul_(0.9)
    glc.save_weights(tmp_path / "changed", model)
    changed = glc.load(tmp_path / "changed")
    assert changed.provenance.validation is None
    assert glc.evaluate(changed, cfg)["training_clips"] is None
    shutil.copytree(study / "train", study / "test", dirs_exist_ok=True)
    with pytest.raises(glc.GlcError, match="3 of the 4 clips"):
        glc.evaluate(changed, cfg)


@pytest.fixture
def egtea_cfg(tmp_path):
    """Split 1 has a test clip that overlaps training, and one inside it. Split 2 is swapped."""
    ranges = {"train": [(1, 30)], "test": [(25, 40), (5, 24), (41, 50)]}
    clips = {
        split: [("P01-R01-Pizza", first, last, last - first + 1) for first, last in entries]
        for split, entries in ranges.items()
    }
    lists = write_egtea(tmp_path / "egtea", clips, 60) / "action_annotation"
    shutil.copy(lists / "train_split1.txt", lists / "test_split2.txt")
    shutil.copy(lists / "test_split1.txt", lists / "train_split2.txt")
    return make_tiny_config(lists.parent, tmp_path / "run", *PRIOR, "DATA.DATASET", "egtea")


def test_tester_allows_and_records_overlap_only_of_published_pair(egtea_cfg, tmp_path):
    check_dataset(egtea_cfg, decode=False)
    glc.train(egtea_cfg)
    expected = {"clips": 2, "contained_clips": 1}
    assert glc.test(egtea_cfg)["published_overlap"] == expected
    split_file = tmp_path / "split.yaml"
    split_file.write_text("test: subset.txt")
    cfg = override_config(egtea_cfg, ["DATA.SPLIT_FILE", split_file])
    lines = (tmp_path / "egtea/action_annotation/test_split1.txt").read_text().splitlines()
    (tmp_path / "egtea/subset.txt").write_text(lines[0])
    assert glc.test(cfg)["published_overlap"] == {"clips": 1, "contained_clips": 0}
    (tmp_path / "egtea/action_annotation/test_split1.txt").write_text(lines[1])
    with pytest.raises(glc.GlcError, match="1 of the 1 clips"):
        glc.test(cfg)


def test_released_weights_are_known_to_have_trained_on_split_1(egtea_cfg, tmp_path, monkeypatch):
    monkeypatch.setenv("GLC_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache/weights").mkdir(parents=True)
    torch.save({"decode_block1.weight": torch.ones(1)}, tmp_path / "cache/weights/egtea.pyth")
    provenance = read_weights("egtea").provenance
    glc.save_weights(tmp_path / "weights", glc.load(glc.train(egtea_cfg)), provenance)
    model = glc.load(tmp_path / "weights")
    assert glc.evaluate(model)["training_clips"] == 2
    with pytest.raises(glc.GlcError, match="1 of the 1 clips"):
        glc.evaluate(model, override_config(egtea_cfg, ["DATA.SPLIT_FILE", "egtea_split2"]))

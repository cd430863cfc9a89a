import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import glc
from glc.datasets.clips import Clip, Gaze, Span
from glc.datasets.overlap import find_overlap, merge_frame_records, record_frames
from glc.datasets.pack import PackedClip
from glc.datasets.readers.egtea import list_clips
from tests.helpers.common import get_shared_path

CFG = glc.load_config("demo.yaml")
RANGES = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 60), st.integers(1, 15)), max_size=8)


def make_clip(video_id, start, xy, name="clip"):
    """Return a clip that needs no video file."""
    gaze = Gaze(np.asarray(xy, np.float32), np.ones(len(xy), np.uint8))
    clip = Clip(name, video_id, Path(video_id), start, 24, (64, 48), gaze)
    return PackedClip.from_clip(clip, 0, video_id)


def make_constant_gaze(frame_count):
    return np.full((frame_count, 2), 0.5)


def make_tracked_gaze(seed, frame_count):
    """Return noisy fixations of ten frames each."""
    rng = np.random.default_rng(seed)
    targets = rng.uniform(0.1, 0.9, (frame_count // 10, 2)).repeat(10, 0)
    return targets + rng.normal(0, 0.003, targets.shape)


def list_frames(ranges):
    return {(key, frame) for key, start, count in ranges for frame in range(start, start + count)}


def make_file_clip(key, start, count):
    return make_clip(f"video{key}", start, make_constant_gaze(count), f"{key} {start} {count}")


def make_egtea_clip(key, start, count):
    name = f"P0{key}-R01-Pizza-0-1-F{start:06}-F{start + count - 1:06}"
    return make_clip(name, 0, make_constant_gaze(count), name)


@pytest.mark.parametrize("build_clip", [make_file_clip, make_egtea_clip])
@given(first=RANGES, second=RANGES, tested=RANGES)
def test_find_overlap_matches_frame_sets(build_clip, first, second, tested):
    records = [record_frames(CFG, [build_clip(*r) for r in ranges]) for ranges in (first, second)]
    record = json.loads(json.dumps(merge_frame_records(*records)))
    overlap = find_overlap(CFG, record, [build_clip(*r) for r in tested], "test")
    trained_frames = list_frames(first + second)
    expected = [build_clip(*r).name for r in tested if list_frames([r]) & trained_frames]
    assert [clip.name for clip in overlap.leaked_clips] == expected


@given(seed=st.integers(0, 999), trim=st.integers(0, 99), length=st.integers(60, 120))
def test_find_overlap_aligns_trimmed_copy_by_gaze(seed, trim, length):
    xy = make_tracked_gaze(seed, 600)
    record = record_frames(CFG, [make_clip("original", 150, xy[150:350])])
    starts = range(trim, 600 - length, length)
    clips = [make_clip("copy", s - trim, xy[s : s + length], str(s)) for s in starts]
    clips.append(make_clip("other", 0, make_tracked_gaze(seed + 1, 600)))
    overlap = find_overlap(CFG, record, clips, "test")
    expected = [str(s) for s in starts if set(range(s, s + length)) & set(range(150, 350))]
    assert [clip.name for clip in overlap.leaked_clips] == expected


@pytest.mark.parametrize("amplitude", [0, 0.25])
@pytest.mark.parametrize("decimals", [2, 3, 6])
def test_find_overlap_accepts_generated_gaze_in_different_videos(amplitude, decimals):
    times = np.arange(600) / 25
    xy = 0.5 + amplitude * np.column_stack([np.sin(0.9 * times), np.cos(0.7 * times)])
    record = record_frames(CFG, [make_clip("first", 0, xy.round(decimals))])
    clips = [make_clip("second", 0, xy.round(decimals))]
    assert find_overlap(CFG, record, clips, "test").leaked_clips == []


def find_egtea_overlap(root, split_file):
    """Check a published split, in which clips of equal frame ranges have equal video files."""
    (root / "action_annotation").symlink_to(get_shared_path("data/egtea_annotations"))
    overrides = ["DATA.PATH_PREFIX", root, "DATA.SPLIT_FILE", split_file]
    cfg = glc.load_config("egtea/glc.yaml", overrides)
    clips = {"train": [], "test": []}
    for split_name, split_clips in clips.items():
        for entry in list_clips(cfg, split_name):
            video_id = f"{entry.recording} {entry.first_frame} {entry.last_frame}"
            split_clips.append(make_clip(video_id, 0, make_constant_gaze(1), entry.name))
    return find_overlap(cfg, record_frames(cfg, clips["train"]), clips["test"], "test")


def test_find_overlap_counts_overlap_of_egtea_split_1(tmp_path):
    overlap = find_egtea_overlap(tmp_path, "egtea_split1")
    assert overlap.leaked_clips == []
    assert (len(overlap.published_clips), overlap.contained_count) == (559, 35)


@pytest.mark.parametrize("split_file", ["egtea_split2", "egtea_split3"])
def test_find_overlap_accepts_other_egtea_splits(tmp_path, split_file):
    overlap = find_egtea_overlap(tmp_path, split_file)
    assert overlap.published_clips
    assert overlap.leaked_clips == []


@pytest.mark.parametrize(("start", "is_leaked"), [(0, False), (1, True), (199, True), (200, False)])
def test_find_overlap_compares_ranges_of_one_gaze_log(start, is_leaked):
    original = make_clip("original", 0, make_tracked_gaze(0, 50))
    record = record_frames(CFG, [replace(original, sample_span=Span("log", 100, 200))])
    copy = make_clip("copy", 0, make_tracked_gaze(1, 60))
    clips = [replace(copy, sample_span=Span(log, start, start + 100)) for log in ("other", "log")]
    overlap = find_overlap(CFG, json.loads(json.dumps(record)), clips, "test")
    assert [clip.sample_span.source for clip in overlap.leaked_clips] == ["log"] * is_leaked

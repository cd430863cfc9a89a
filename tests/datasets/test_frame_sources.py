import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glc.datasets.clips import Clip, Gaze
from glc.datasets.frame_sources import (
    VideoFrameSource,
    group_clips_by_video,
    open_sequential_source,
)
from tests.helpers.videos import read_frame_index, write_indexed_video


@pytest.fixture(scope="module")
def indexed_video(tmp_path_factory):
    """70 frames that show their own index, with a keyframe every 25 frames."""
    return write_indexed_video(tmp_path_factory.mktemp("indexed") / "v.mp4", 40 * np.arange(70))


@given(st.lists(st.lists(st.integers(0, 59), min_size=1, max_size=4), max_size=6), st.booleans())
def test_sequential_source_returns_requested_frames_in_any_order(indexed_video, reads, is_planned):
    clip = Clip("c", "r", indexed_video, 10, 25, (192, 64), Gaze.untracked(60))
    requests = [(clip, indices) for indices in reads] if is_planned else []
    with open_sequential_source(VideoFrameSource(), requests) as source:
        for indices in reads:
            frames = source.read(clip, indices)
            assert [read_frame_index(frame) - clip.start for frame in frames] == indices


def test_group_clips_by_video_ends_groups_only_where_seeking_is_cheap(indexed_video):
    clips = [
        Clip("c", "r", indexed_video, start, 25, (192, 64), Gaze.untracked(10))
        for start in [40, 0, 10, 26, 50, 20]
    ]
    assert group_clips_by_video(VideoFrameSource(), clips, 1) == [[1, 2, 5], [3, 0], [4]]
    random_access_source = object()  # such as a pack
    assert group_clips_by_video(random_access_source, clips, 4) == [[1, 2, 5, 3], [0, 4]]

"""Conversion of gaze samples to per-frame labels at any rate, and plausibility checks."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glc.datasets.readers.gaze_samples import GazeSamples, samples_to_frames, validate_gaze_samples
from glc.errors import GlcError
from glc.structures import GazeType
from tests.datasets.readers.common import load_clips, load_gaze_types, run_check
from tests.helpers.recordings import write_generic, write_pupil_export

UNTRACKED, FIXATION, SACCADE, OTHER, BLINK = GazeType
SACCADE_WIDTHS_PER_S = 40 / 1088 * 30
FRAME_RATES = st.floats(5, 200) | st.sampled_from([24, 25, 30, 60])
GAZE_RATES = st.floats(5, 200) | st.sampled_from([5, 10, 30, 50, 200])


def make_circular_path(times, relative_speed):
    """Return positions (N, 2) that move at `relative_speed` times the saccade threshold."""
    angle = times * (relative_speed * SACCADE_WIDTHS_PER_S) / 0.45
    return 0.5 + 0.45 * np.stack([np.cos(angle), np.sin(angle)], 1)


@given(st.lists(st.integers(0, 200), min_size=8, unique=True), st.integers(0, 99))
def test_samples_to_frames_takes_the_nearest_sample_within_100_ms(centiseconds, seed):
    times = np.array(centiseconds) / 100 + 1e-4 * np.sqrt(centiseconds)
    frame_times = np.arange(60) / 30
    xy = np.random.default_rng(seed).random((len(times), 2))
    gaze = samples_to_frames(GazeSamples(times, xy), frame_times, (4, 3))
    distances = np.abs(frame_times[:, None] - times)
    has_sample = distances.min(1) <= 0.1
    assert ((gaze.type != UNTRACKED) == has_sample).all()
    np.testing.assert_allclose(gaze.xy[has_sample], xy[distances.argmin(1)][has_sample], atol=1e-6)


def test_saccade_threshold_is_40_ego4d_pixels_per_frame():
    x = np.array([100, 139, 180, 180, 1200, 1080, np.nan, 500]) / 1088
    samples = GazeSamples(np.arange(8) / 30, np.stack([x, np.full(8, 0.5)], 1))
    expected = [FIXATION, FIXATION, SACCADE, FIXATION, OTHER, FIXATION, UNTRACKED, FIXATION]
    assert samples_to_frames(samples, samples.times, (1088, 1080)).type.tolist() == expected


@settings(max_examples=300)
@given(
    FRAME_RATES,
    GAZE_RATES,
    st.floats(0, 1),
    st.sampled_from([(0.4, FIXATION), (0.95, FIXATION), (2.5, SACCADE)]),
)
def test_constant_speed_has_one_type_at_any_rate(fps, rate, phase, motion):
    relative_speed, expected = motion
    frame_times = np.arange(int(3 * fps)) / fps
    times = (np.arange(-2, 4 * rate) + phase) / rate
    samples = GazeSamples(times, make_circular_path(times, relative_speed))
    types = samples_to_frames(samples, frame_times, (1, 1)).type
    assert set(types[frame_times > max(1 / rate, 0.5 / fps)]) == {expected}


@settings(max_examples=300)
@given(
    FRAME_RATES,
    st.floats(5, 25),
    st.floats(30, 200),
    st.sampled_from([(0.4, FIXATION), (2.5, SACCADE)]),
)
def test_repeated_samples_do_not_change_the_type(fps, tracker_rate, log_rate, motion):
    relative_speed, expected = motion
    frame_times = np.arange(int(3 * fps)) / fps
    times = np.arange(4 * log_rate) / log_rate
    xy = make_circular_path(np.floor(times * tracker_rate) / tracker_rate, relative_speed)
    types = samples_to_frames(GazeSamples(times, xy), frame_times, (1, 1)).type
    assert set(types[frame_times > 0.25]) == {expected}


@given(FRAME_RATES, GAZE_RATES)
def test_jump_between_fixations_is_one_saccade(fps, rate):
    times = np.arange(4 * rate) / rate
    frame_times = np.arange(int(3 * fps)) / fps
    xy = np.where(times[:, None] < 1.5, [0.2, 0.5], [0.8, 0.5])
    types = samples_to_frames(GazeSamples(times, xy), frame_times, (1, 1)).type
    (saccade_time,) = frame_times[types == SACCADE]
    assert abs(saccade_time - 1.5) <= 1 / rate + 1 / fps


def test_speed_between_frames_makes_each_new_sample_a_saccade():
    times = np.arange(10) / 10
    samples = GazeSamples(times, make_circular_path(times, 0.4))
    gaze = samples_to_frames(samples, np.arange(9) / 30, (1, 1), speed_between_frames=True)
    assert gaze.type.tolist() == [FIXATION, FIXATION, SACCADE] * 3


@pytest.mark.parametrize(("rate", "repeat_count"), [(10, 1), (5, 6)])
def test_slow_tracker_with_constant_speed_has_no_saccade(study_root, rate, repeat_count):
    rows = np.arange(2 * rate * repeat_count + 1)
    x = 0.05 + 0.45 * (rows // repeat_count) / rate
    write_generic(study_root / "test/a", 60, rows / (rate * repeat_count), x=x)
    assert load_gaze_types(study_root) == [FIXATION] * 60


def test_poorly_tracked_second_eye_loses_no_frame(study_root):
    times = np.arange(-1, 480) / 240  # the eyes alternate, and the poor one coincides with frames
    is_good_eye = np.arange(-1, 480) % 2 == 1
    confidence = is_good_eye & ~((times > 1.02) & (times < 1.18))
    frame_times = np.arange(60) / 30
    write_pupil_export(study_root / "test/a", frame_times, times, confidence.astype(float))
    assert load_gaze_types(study_root) == [FIXATION] * 31 + [UNTRACKED] * 5 + [FIXATION] * 24


@given(GAZE_RATES, st.sets(st.integers(0, 29), max_size=5))
def test_single_lost_samples_stay_untracked(rate, lost_indices):
    times = np.arange(30) / rate
    xy = np.full((30, 2), 0.5)
    xy[list(lost_indices)] = np.nan
    types = samples_to_frames(GazeSamples(times, xy), times, (1, 1)).type
    assert set(np.flatnonzero(types == UNTRACKED)) == lost_indices


def test_ego4d_rules_take_every_invalid_row_as_lost():
    times = np.arange(9) / 60
    samples = GazeSamples(times, np.where(np.arange(9)[:, None] % 2, [np.nan] * 2, 0.5))
    gaze = samples_to_frames(samples, times[1::2], (1, 1), speed_between_frames=True)
    assert gaze.type.tolist() == [UNTRACKED] * 4


def test_samples_at_zero_are_untracked(study_root):
    is_tracked = np.arange(30) // 10 != 1
    write_generic(study_root / "test/a", x=0.4 * is_tracked, y=0.6 * is_tracked)
    assert load_gaze_types(study_root) == [FIXATION] * 10 + [UNTRACKED] * 10 + [FIXATION] * 10


@given(FRAME_RATES, GAZE_RATES, st.integers(0, 99), st.sampled_from(range(5)))
def test_validation_accepts_common_row_orders(fps, rate, seed, order_index):
    rng = np.random.default_rng(seed)
    count = int(20 * rate)
    rows = np.arange(count)
    order = [
        np.argsort(rows + rng.normal(0, 0.05 * rate, count)),  # two eyes with different latencies
        np.argsort(np.where(rng.permutation(count) < 3, rng.permutation(count), rows)),
        np.roll(rows, count // 2),
        rows[::-1],
        rng.permutation(count),
    ][order_index]
    samples = GazeSamples(1 + order / rate, rng.normal(0.5, 0.2, (count, 2)))
    assert validate_gaze_samples(samples, np.arange(20 * fps) / fps, "log") == []


@given(GAZE_RATES, st.floats(4, 16), st.integers(0, 99))
def test_validation_rejects_wrong_units_and_restarts_at_any_rate(rate, restart_s, seed):
    times = np.arange(20 * rate) / rate
    xy = np.random.default_rng(seed).normal(0.5, 0.15, (len(times), 2))
    for samples, message in [
        (GazeSamples(times / 60, xy), "minutes"),
        (GazeSamples(times * 1000, xy), "in seconds"),
        (GazeSamples(times.round(), xy), "round|in seconds"),
        (GazeSamples(np.where(times < restart_s, times, times - restart_s), xy), "restarts"),
        (GazeSamples(times, 2 * xy - 1), "-1 to 1"),
        (GazeSamples(times, 100 * xy), "pixels"),
        (GazeSamples(times, xy / 1000), "one corner"),
        (GazeSamples(times, xy * np.nan), "no sample"),
    ]:
        with pytest.raises(GlcError, match=message):
            validate_gaze_samples(samples, np.arange(600) / 30, "log")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"times": np.arange(90) / 1800}, "in minutes"),
        ({"x": np.sin(np.arange(90) / 9) / 2, "y": np.cos(np.arange(90) / 7) / 2}, "-1 to 1"),
        ({"times": np.arange(90) % 45 / 30}, "clock restarts"),
    ],
)
def test_implausible_gaze_stops_testing_checking_and_training(study_root, columns, message):
    directory = write_generic(study_root / "test/a", 90, **columns)
    with pytest.raises(GlcError, match=f"gaze.csv.*{message}"):
        load_clips(study_root)
    with pytest.raises(SystemExit, match=message):
        run_check(study_root)
    shutil.move(directory, study_root / "train")
    with pytest.raises(GlcError, match=message):
        load_clips(study_root, split="train")


def test_validation_warns_only_about_low_coverage(study_root, capsys):
    write_generic(study_root / "test/short", 150, np.arange(15) / 30)
    write_generic(study_root / "test/late", 150, np.arange(30, 150) / 30)
    run_check(study_root)
    output = "".join(capsys.readouterr())
    assert "short: the gaze log covers 10%" in output
    assert "late: the gaze log" not in output

"""`load_predictor` and `predict`."""

import itertools
import re
import shutil
import threading
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import glc
from glc.datasets.transforms import View
from glc.experiments.figures import draw_model_comparison
from glc.inference import load_predictor, predictor
from glc.inference.predictor import QUEUE_DEPTH_FRAMES, VideoInput, prefetch_in_thread
from glc.metrics import locate_peak
from glc.models.interface import get_model_device
from glc.provenance import Provenance
from glc.video import Mp4Writer, stream_frames
from tests.helpers.common import ROOT, make_tiny_config
from tests.helpers.models import (
    BrightSpotModel,
    FadingAverageModel,
    build_center_prior,
    compute_heatmaps,
    is_after_gap,
    make_frames_with_gap,
    make_indexed_frames,
    make_moving_spot_frames,
)

FRAMES = make_indexed_frames(3)


@pytest.fixture
def weights_path(tiny_run):
    return f"{tiny_run.OUTPUT_DIR}/model.safetensors"


@given(st.floats(0.2, 0.7), st.floats(0.2, 0.7), st.sampled_from([(7, 7), (16, 24), (64, 64)]))
def test_locate_peak_has_subcell_accuracy(x, y, grid):
    rows, columns = (np.arange(cell_count) / cell_count for cell_count in grid)
    heatmap = np.exp(-((columns - x) ** 2 + (rows[:, None] - y) ** 2) / (2 * 0.05**2))
    xy, confidence = locate_peak(heatmap / heatmap.sum())
    assert xy == pytest.approx([x, y], abs=1e-4)
    if grid == (64, 64):  # a Gaussian's mass within two standard deviations
        assert confidence == pytest.approx(1 - np.exp(-2), abs=0.01)


def test_locate_peak_handles_uniform_map_and_corner():
    xy, confidence = locate_peak(np.full((64, 64), 1 / 4096))
    assert xy.tolist() == [0.5, 0.5]
    assert confidence == pytest.approx(np.pi / 100, abs=0.002)
    assert locate_peak(np.eye(1, 16, 3).reshape(4, 4))[0].tolist() == [0.75, 0]


@pytest.mark.parametrize("framing", ["whole", "center_crop"])
@pytest.mark.parametrize(
    ("fps", "every", "cell_size"), [(24, 1, 4), (2, 1, 8), (90, 1, 4), (90, 4, 4)]
)
def test_predict_returns_points_in_frame_pixels(framing, fps, every, cell_size):
    times = np.arange(47) / fps
    frames, positions = make_moving_spot_frames(times)
    model = BrightSpotModel("DATA.FRAMING", framing, cell_size=cell_size)
    prediction = glc.predict(model, frames, fps=fps, heatmaps=True, every=every)

    errors = np.abs(prediction.points - positions).max(1)
    assert errors[: len(errors) - every + 1].max() < 0.4  # later frames repeat the last heatmap
    assert prediction.times == pytest.approx(times)
    assert prediction.heatmaps.shape == (47, 64 // cell_size, 64 // cell_size)
    assert prediction.heatmaps.sum((1, 2)) == pytest.approx(1, abs=1e-4)
    expected_box = [32, 0, 128, 96] if framing == "center_crop" else [0, 0, 160, 96]
    assert prediction.box == pytest.approx(expected_box, abs=0.5)


def test_predict_is_independent_of_batch_size(monkeypatch):
    frames, _ = make_moving_spot_frames(np.arange(50) / 30)
    expected = glc.predict(BrightSpotModel(), frames, fps=30).points
    monkeypatch.setattr(predictor, "get_model_device", lambda model: torch.device("cuda"))
    actual = glc.predict(BrightSpotModel(), frames, fps=30).points
    assert actual == pytest.approx(expected, abs=1e-3)


def test_predict_preprocesses_like_the_test_dataset(recordings):
    model = BrightSpotModel("DATA.PATH_PREFIX", recordings, "DATA.SAMPLING_RATE", 4)
    dataset = glc.build_dataset(model.cfg, "test")
    glc.predict(model, dataset.clips[0].video)
    assert (model.input_windows[0] == dataset[0].frames.numpy()).all()


def test_predict_gives_equal_points_for_file_and_frames(weights_path, recordings):
    video = next(recordings.rglob("*.mp4"))
    frames = torch.from_numpy(np.stack(list(stream_frames(video))))
    prediction = glc.predict(load_predictor(weights_path, "cpu"), frames, fps=24)
    assert prediction.heatmaps is None
    assert len(prediction) == 36
    assert (glc.predict(glc.load(weights_path), video).points == prediction.points).all()


def test_predict_accepts_generator_that_reuses_its_buffer():
    frames, times = make_frames_with_gap()

    def generate_frames():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    model = BrightSpotModel("DATA.SAMPLING_RATE", 5, "DATA.FRAMING", "center_crop")
    actual = glc.predict(model, generate_frames(), times=times.tolist())
    assert (is_after_gap(model).all(1) == is_after_gap(model).any(1)).all()
    assert (actual.times == times).all()
    assert (actual.points == glc.predict(model, frames, times=times).points).all()


def test_predict_releases_frames_of_generator():
    references = []

    def generate_frames():
        for _ in range(20):
            assert sum(reference() is not None for reference in references) <= 2
            frame = np.zeros((96, 160, 3), np.uint8)
            references.append(weakref.ref(frame))
            yield frame

    assert len(glc.predict(BrightSpotModel(), generate_frames(), fps=24)) == 20


def test_predict_samples_variable_frame_rate_by_timestamp(tmp_path):
    timestamps = np.concatenate([np.arange(0, 60), np.arange(60, 180, 3)])  # 72 fps, then 24 fps
    with Mp4Writer(tmp_path / "v.mp4", (8, 8), 72, crf="0") as writer:
        for frame, timestamp in zip(2 * make_indexed_frames(100), timestamps.tolist(), strict=True):
            writer.write(frame, timestamp)
    model = BrightSpotModel("DATA.SAMPLING_RATE", 4)
    assert glc.predict(model, tmp_path / "v.mp4").times == pytest.approx(timestamps / 72)
    frame_indices = np.rint(np.array(model.input_windows)[:, :, 0, 0, 0] / 2).astype(int)
    assert np.abs(np.diff(timestamps[frame_indices]) - 15).max() <= 3


@pytest.mark.parametrize("every", [1, 3])
def test_predict_does_not_sample_or_interpolate_across_a_gap(tmp_path, every):
    frames, times = make_frames_with_gap()
    with Mp4Writer(tmp_path / "v.mp4", (160, 96), 24, Fraction(1, 24), crf="0") as writer:
        for frame, time in zip(frames, times, strict=True):
            writer.write(frame, round(24 * time))
    model = BrightSpotModel("DATA.SAMPLING_RATE", 5)
    actual = glc.predict(model, tmp_path / "v.mp4", every=every).points
    assert (is_after_gap(model).all(1) == is_after_gap(model).any(1)).all()

    expected = [
        glc.predict(model, half, fps=24, every=every).points for half in np.split(frames, 2)
    ]
    assert actual == pytest.approx(np.concatenate(expected), abs=0.3)
    assert len(model.input_windows) <= 80 / every  # the gap does not distort the frame rate


def test_estimate_gaze_releases_frames(monkeypatch):
    live_arrays = weakref.WeakValueDictionary()
    keys = itertools.count()
    encode_images = predictor.encode_images

    def make_tracked_pixels(view, images):
        pixels = np.ones((1, 64, 64, 3), np.uint8)
        live_arrays[next(keys)] = pixels
        return pixels

    def encode_tracked_images(*arguments, **options):
        encoded_frames = encode_images(*arguments, **options)
        live_arrays.update({next(keys): frame for frame in encoded_frames})
        return encoded_frames

    monkeypatch.setattr(View, "pixels", make_tracked_pixels)
    monkeypatch.setattr(predictor, "encode_images", encode_tracked_images)
    model = BrightSpotModel()
    video_input = VideoInput.from_frames(model.cfg, make_indexed_frames(1).repeat(1000, 0), 24)
    live_counts = [len(live_arrays) for _ in video_input.estimate_gaze(model)]
    assert next(keys) == 2000
    assert max(live_counts) < QUEUE_DEPTH_FRAMES + 30


def test_prefetch_in_thread_raises_after_earlier_items():
    def generate_items():
        yield from range(1, 4)
        raise glc.GlcError("corrupt")

    thread_count = threading.active_count()
    items = []
    with pytest.raises(glc.GlcError, match="corrupt"):
        items.extend(prefetch_in_thread(generate_items()))
    assert items == [1, 2, 3]
    assert threading.active_count() <= thread_count


@pytest.mark.parametrize(
    ("video", "options", "message"),
    [
        (FRAMES, {}, "fps=30"),
        (FRAMES, {"fps": float("nan")}, "fps=30"),
        (FRAMES, {"fps": 24, "every": 0}, "`every` must be 1 or more"),
        (FRAMES, {"fps": 24, "precision": "half"}, "float32, bfloat16, int8, but is 'half'"),
        (FRAMES / 255, {"fps": 24}, "uint8 RGB"),
        (FRAMES.transpose(0, 3, 1, 2), {"fps": 24}, "uint8 RGB"),
        ([FRAMES[0], FRAMES[0, :4]], {"fps": 24}, "same size"),
        ([], {"fps": 24}, "has no frames"),
        (5, {"fps": 24}, "iterable of frames, not int"),
        (iter([FRAMES[0], FRAMES[0, :4]]), {"fps": 24}, "same size"),
        (FRAMES, {"fps": 24, "times": [0]}, "not both"),
        (FRAMES, {"times": [0, 1, 1]}, r"times\[2\] is 1"),
        (FRAMES, {"times": np.arange(100)}, "100 values, but there are"),
        ("absent.mp4", {"times": [0]}, "only with frames"),
        ("absent.mp4", {}, "absent.mp4: No such file"),
        ("absent.mp4", {"fps": 24}, "its own timestamps"),
    ],
)
def test_predict_rejects_invalid_input(video, options, message):
    with pytest.raises(glc.GlcError, match=message):
        glc.predict(BrightSpotModel(), video, **options)


def test_predict_uses_eval_mode_and_restores_training_mode():
    model = glc.build_model(make_tiny_config())
    model.decoder.eval()
    actual = compute_heatmaps(model, 40 * FRAMES)
    assert model.encoder.training
    assert not model.decoder.training
    assert (actual == compute_heatmaps(model.eval(), 40 * FRAMES)).all()


def test_predict_rejects_other_modules_and_diverged_weights(weights_path):
    with pytest.raises(glc.GlcError, match="not a gaze model"):
        glc.predict(torch.nn.Identity(), FRAMES, fps=24)
    model = glc.load(weights_path)
    model.decoder.classifier.bias.data.fill_(np.nan)
    with pytest.raises(glc.GlcError, match="NaN or Inf"):
        glc.predict(model, FRAMES, fps=24)


@pytest.mark.parametrize(
    "use_model",
    [
        lambda model: compute_heatmaps(model, FRAMES),
        lambda model: glc.GazeStream(model),
        lambda model: draw_model_comparison({"model": model}, []),
    ],
    ids=["predict", "stream", "figure"],
)
def test_inference_rejects_forecasting_model(use_model):
    with pytest.raises(glc.GlcError, match=r"DATA\.FORECAST 8"):
        use_model(FadingAverageModel("DATA.FORECAST", 8))


def test_load_predictor_rejects_missing_device(weights_path):
    with pytest.raises(glc.GlcError, match="Device cuda:99"):
        load_predictor(weights_path, "cuda:99")


@pytest.mark.parametrize(
    ("path_prefix", "trained_on", "level", "message"),
    [
        ("a", {"dataset": "recordings", "synthetic": True}, "WARNING", "SYNTHETIC"),
        (
            "a",
            {"dataset": "egtea", "clips": 9, "recordings": 2},
            "INFO",
            "on EGTEA Gaze+ (clips: 9, recordings: 2).",
        ),
        ("study", {"dataset": "recordings"}, "INFO", "on the dataset 'recordings' in study."),
        ("runs/demo/data", None, "INFO", "do not record their training data"),
    ],
)
def test_load_predictor_logs_training_data(
    tmp_path, log_capture, path_prefix, trained_on, level, message
):
    model = build_center_prior()
    model.cfg.DATA.PATH_PREFIX = path_prefix
    glc.save_weights(tmp_path / "weights", model, Provenance(trained_on=trained_on))
    load_predictor(tmp_path / "weights", "cpu")
    assert log_capture.records[-1].levelname == level
    assert message in log_capture.messages[-1]


def test_load_predictor_logs_that_model_needs_no_training(log_capture):
    load_predictor("gbvs", "cpu")
    assert log_capture.messages[-1] == "Model gbvs needs no training."


def test_python_examples_in_manual_run(tiny_run, recordings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_run.OUTPUT_DIR, "runs/demo/glc")
    shutil.copytree(recordings / "test", "runs/demo/data/test")
    text = (ROOT / "docs/predicting.md").read_text("utf-8").partition("\n## Export")[0]
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, namespace)
    assert namespace["gaze"].points.shape == (36, 2)
    assert namespace["heads"].ndim == 5


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_load_predictor_selects_gpu_and_matches_cpu(weights_path, recordings, compile):
    video = next(recordings.rglob("*.mp4"))
    model = load_predictor(weights_path, compile=compile)
    assert get_model_device(model).type == "cuda"
    actual = glc.predict(model, video, heatmaps=True).heatmaps
    expected = glc.predict(glc.load(weights_path), video, heatmaps=True).heatmaps
    assert np.abs(actual - expected).sum((1, 2)).max() < 0.01

"""`glc export --streaming`. tests/integration/test_docs.py runs the manual's example."""

import numpy as np
import pytest
import torch

import glc
from glc.inference import export, load_predictor, onnx_streaming
from glc.metrics.heatmaps import locate_peaks
from glc.models.interface import log_softmax_per_frame
from tests.helpers.common import make_tiny_config
from tests.helpers.models import FadingAverageModel, compute_distance, make_noise_frames
from tests.helpers.onnx_files import read_metadata

onnxruntime = pytest.importorskip("onnxruntime")


class RunningSumModel(glc.GazeModel):
    """A causal model without a frame encoder. Its logits are a weighted sum of the pixels so far.

    Its heatmaps are not square, and are flat for black frames.
    """

    causal = True

    def __init__(self, *overrides):
        super().__init__()
        self.cfg = make_tiny_config("", "unused", "DATA.FRAMING", "whole", *overrides)

    def forward(self, video):
        weights = torch.arange(1.0, video.shape[2] + 1)[:, None, None]
        return log_softmax_per_frame((weights * video[:, 0, :, ::8, ::4] / 255).cumsum(1))


@pytest.fixture(scope="module")
def streaming_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("streaming") / "stream.onnx"
    export(RunningSumModel(), path, streaming=True)
    return path


def run_stream(path, frames):
    """Return the points, the heatmaps and the states that the file gives for `frames`."""
    session = onnxruntime.InferenceSession(path)
    state = np.zeros(session.get_inputs()[1].shape, np.float32)
    outputs = []
    for frame in frames:
        inputs = {"frame": frame.transpose(2, 0, 1)[None], "state": state}
        point, log_probabilities, state = session.run(None, inputs)
        outputs.append((point[0], np.exp(log_probabilities[0]), state))
    return map(np.array, zip(*outputs, strict=True))


def assert_matches_gaze_stream(path, model, frames):
    points, heatmaps, _ = run_stream(path, frames)
    stream = glc.GazeStream(model, fps=1 / float(read_metadata(path)["frame_interval_s"]))
    estimates = [stream(frame) for frame in frames]
    assert compute_distance(heatmaps, np.array([estimate.heatmap for estimate in estimates])) < 1e-5
    assert 32 * points == pytest.approx(np.array([item.point for item in estimates]), abs=1e-3)


def test_streaming_file_has_documented_interface(streaming_path):
    session = onnxruntime.InferenceSession(streaming_path)
    state_shape = [1 + 4 * 3 * 32 * 32]
    values = [*session.get_inputs(), *session.get_outputs()]
    assert [(value.name, value.type, value.shape) for value in values] == [
        ("frame", "tensor(uint8)", [1, 3, 32, 32]),
        ("state", "tensor(float)", state_shape),
        ("point", "tensor(float)", [1, 2]),
        ("log_probabilities", "tensor(float)", [1, 4, 8]),
        ("next_state", "tensor(float)", state_shape),
    ]


def test_streaming_file_matches_gaze_stream_without_frame_encoder(streaming_path):
    frames = make_noise_frames(40)
    frames[20:26] = 0  # a window of zeros must not restart the stream
    assert_matches_gaze_stream(streaming_path, RunningSumModel(), frames)


def test_streaming_file_supports_window_of_one_frame(tmp_path):
    model = RunningSumModel("DATA.NUM_FRAMES", 1, "DATA.SAMPLING_RATE", 1)
    export(model, tmp_path / "stream.onnx", streaming=True)
    assert_matches_gaze_stream(tmp_path / "stream.onnx", model, make_noise_frames(3))


def test_streaming_state_reaches_fixed_point_and_flat_heatmap_gives_center(streaming_path):
    points, _, states = run_stream(streaming_path, np.zeros((6, 32, 32, 3), np.uint8))
    assert states[:, 0].tolist() == [1, 2, 3, 4, 4, 4]
    assert (states[-1] == states[-2]).all()
    assert (points == 0.5).all()


def test_locate_log_peak_matches_locate_peaks():
    torch.manual_seed(0)
    logits = 3 * torch.randn(200, 1, 3, 5)  # most peaks are on an edge
    logits[:100] = logits[:100].round()  # ties
    logits[50:150].masked_fill_(logits[50:150] < 0, -torch.inf)
    log_probabilities = log_softmax_per_frame(logits)
    actual = torch.cat(list(map(onnx_streaming.locate_log_peak, log_probabilities))).numpy()
    assert actual == pytest.approx(locate_peaks(log_probabilities[:, 0].exp().numpy()), abs=1e-6)


def test_streaming_export_rejects_incorrect_point(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_streaming, "locate_log_peak", lambda heatmap: heatmap[:, 0, :2])
    with pytest.raises(glc.GlcError, match="was not written: its `point`"):
        export(RunningSumModel(), tmp_path / "stream.onnx", streaming=True)
    assert not list(tmp_path.iterdir())


def test_streaming_export_rejects_forecasting_model(tmp_path):
    with pytest.raises(glc.GlcError, match=r"DATA\.FORECAST 6"):
        export(FadingAverageModel("DATA.FORECAST", 6), tmp_path / "stream.onnx", streaming=True)


def test_load_predictor_rejects_streaming_file(streaming_path):
    with pytest.raises(glc.GlcError, match=r"stream\.onnx is a streaming.*without --streaming"):
        load_predictor(streaming_path)

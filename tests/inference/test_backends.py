"""The bfloat16 and compiled backends. test_onnx_export.py covers the ONNX backend."""

import copy

import pytest
import torch

import glc
from glc.inference.backends import BFloat16Backend, CompiledBackend
from glc.provenance import Provenance
from tests.helpers.common import make_tiny_config
from tests.helpers.models import (
    FadingAverageModel,
    build_randomized_live_model,
    compute_distance,
    compute_heatmaps,
    compute_stream_heatmaps,
    make_noise_frames,
)
from tests.helpers.onnx_files import CALIBRATION

CAPABILITIES = [
    "causal",
    "has_frame_encoder",
    "uses_windows",
    "requires_training",
    "reads_external_files",
]


class WindowLookupModel(glc.GazeModel):
    """Its output depends on `windows`, as that of stored predictions does."""

    requires_training = False
    reads_external_files = True

    def __init__(self):
        super().__init__()
        self.cfg = make_tiny_config()

    def predict_windows(self, video, windows):
        return torch.tensor(windows)


@pytest.fixture
def traced_graphs(monkeypatch):
    """Make torch.compile trace without generating code, which is slow.

    The list gets the value of the `freezing` option for each graph.
    """
    freezing_flags = []
    real_compile = torch.compile

    def backend(graph, inputs):
        freezing_flags.append(torch._inductor.config.freezing)
        return graph

    def compile_function(function, **options):
        return real_compile(function, backend=backend, **options)

    monkeypatch.setattr(torch, "compile", compile_function)
    return freezing_flags


@pytest.mark.parametrize("backend_class", [BFloat16Backend, CompiledBackend])
@pytest.mark.parametrize("model_class", [FadingAverageModel, WindowLookupModel])
def test_wrapper_has_capabilities_of_its_model(backend_class, model_class):
    model = model_class()
    backend = backend_class(model)
    for name in CAPABILITIES:
        assert getattr(backend, name) == getattr(model, name), name


@pytest.mark.parametrize("backend_class", [BFloat16Backend, CompiledBackend])
def test_wrapper_keeps_calibration(backend_class):
    model = FadingAverageModel()
    model.provenance = Provenance(calibration=CALIBRATION)
    assert backend_class(model).provenance.calibration == CALIBRATION


@pytest.mark.parametrize("backend_class", [BFloat16Backend, CompiledBackend])
def test_wrapper_passes_windows_to_its_model(backend_class):
    backend = backend_class(WindowLookupModel())
    assert backend.predict_windows(torch.zeros(2, 3, 4, 8, 8), [5, 7]).tolist() == [5, 7]


def test_bfloat16_is_close_to_float32_and_leaves_the_model_unchanged():
    model = FadingAverageModel()
    frames = make_noise_frames(20)
    original_state = copy.deepcopy(model.state_dict())
    dtypes = set()
    for name in ("hidden", "classifier"):
        model.get_submodule(name).register_forward_hook(
            lambda layer, _, output, name=name: dtypes.add((name, layer.weight.dtype, output.dtype))
        )

    actual = compute_heatmaps(model, frames, precision="bfloat16")
    assert dtypes == {
        ("hidden", torch.bfloat16, torch.bfloat16),
        ("classifier", torch.float32, torch.float32),
    }
    assert 1e-5 < compute_distance(actual, compute_heatmaps(model, frames)) < 0.02
    assert actual.sum((1, 2)) == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(model.state_dict(), original_state, atol=0, rtol=0)
    streamed = compute_stream_heatmaps(model, frames, precision="bfloat16")
    assert compute_distance(streamed, actual) < 0.005


@pytest.mark.parametrize("name", ["glc", "glc_live"])
def test_bfloat16_runs_built_in_models(name):
    torch.manual_seed(0)
    is_live = name == "glc_live"
    model = build_randomized_live_model() if is_live else glc.build_model(make_tiny_config())
    frames = make_noise_frames(9)
    actual = compute_heatmaps(model, frames, precision="bfloat16")
    assert 0 < compute_distance(actual, compute_heatmaps(model, frames)) < 0.05


def test_compiled_backend_encodes_each_frame_once(monkeypatch):
    calls = []

    def record_calls(method, **_):
        def call_method(batch):
            calls.append((method.__name__, len(batch)))
            return method(batch)

        return call_method

    monkeypatch.setattr(torch, "compile", record_calls)
    frames = make_noise_frames(20)
    actual = compute_heatmaps(CompiledBackend(FadingAverageModel()), frames)
    assert compute_distance(actual, compute_heatmaps(FadingAverageModel(), frames)) < 1e-5
    assert sorted(calls) == [("decode_last_frame", 1)] * 20 + [("encode_frames", 1)] * 20


def test_compiled_backend_traces_one_frozen_graph(tiny_run, traced_graphs):
    model = glc.load(f"{tiny_run.OUTPUT_DIR}/model.safetensors")
    video = torch.randint(256, (3, 3, 4, 32, 32), dtype=torch.uint8)
    compiled = CompiledBackend(model)
    compiled.batch_size = 2  # as on a GPU, where the last batch is padded
    torch.testing.assert_close(compiled(video), model(video), atol=1e-4, rtol=0)
    assert traced_graphs == [True]


def test_compiled_backend_traces_through_bfloat16_backend(traced_graphs):
    model = BFloat16Backend(FadingAverageModel())
    frames = make_noise_frames(10)
    compiled = CompiledBackend(model)
    actual = compute_heatmaps(compiled, frames)
    assert compute_distance(actual, compute_heatmaps(model, frames)) < 0.005
    assert compiled.precision == "bfloat16"
    assert traced_graphs == [True, True]  # the encoder and the head


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_predict_accepts_model_cast_to_another_dtype(dtype):
    model = glc.build_model(make_tiny_config()).eval()
    frames = make_noise_frames(4)
    expected = compute_heatmaps(model, frames)
    assert compute_distance(compute_heatmaps(model.to(dtype), frames), expected) < 0.02
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}

"""`glc export`, the ONNX backend and int8 prediction."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

import glc
from glc.cli import main
from glc.inference import export, load_predictor, onnx_export
from glc.models.interface import log_softmax_per_frame
from glc.provenance import Provenance
from glc.weights.tensor_file import hash_tensors
from tests.helpers.models import (
    FadingAverageModel,
    build_center_prior,
    build_randomized_live_model,
    compute_distance,
    compute_heatmaps,
    compute_stream_heatmaps,
    make_noise_frames,
)
from tests.helpers.onnx_files import CALIBRATION, read_metadata, save_calibrated, trace_once

onnx = pytest.importorskip("onnx")


@pytest.fixture(scope="module")
def weights_path(tiny_run):
    return Path(tiny_run.OUTPUT_DIR, "model.safetensors")


@pytest.fixture(scope="module")
def export_directory(weights_path, tmp_path_factory):
    """Contains float32.onnx and int8.onnx. Tracing is slow, so they share the graph `traced`."""
    directory = tmp_path_factory.mktemp("export")
    with trace_once(directory / "traced"):
        for precision, flags in {"float32": [], "int8": ["--int8"]}.items():
            path = directory / f"{precision}.onnx"
            main(["export", "--weights", str(weights_path), "--out", str(path), *flags])
    return directory


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("int8", 0.03)])
def test_export_matches_pytorch(
    export_directory, weights_path, recordings, tmp_path, precision, tolerance
):
    video = next(recordings.rglob("*.mp4"))
    path = export_directory / f"{precision}.onnx"
    actual = glc.predict(path, video, heatmaps=True)
    expected = glc.predict(glc.load(weights_path), video, heatmaps=True)
    assert compute_distance(actual.heatmaps, expected.heatmaps) < tolerance

    main(["predict", str(video), "--weights", str(path), "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "video.csv")
    assert table[["x", "y"]].to_numpy() == pytest.approx(actual.points, abs=0.006)


def test_export_int8_quantizes_every_linear_layer(export_directory, weights_path):
    def list_weight_products(precision):
        activations = {"video"}
        op_types = []
        for node in onnx.load(export_directory / f"{precision}.onnx").graph.node:
            if node.op_type.startswith(("MatMul", "Gemm")) and node.input[1] not in activations:
                op_types.append(node.op_type)
            if activations.intersection(node.input):
                activations.update(node.output)
        return op_types

    modules = glc.load(weights_path).modules()
    linear_count = sum(isinstance(module, torch.nn.Linear) for module in modules)
    assert len(list_weight_products("float32")) == linear_count
    assert list_weight_products("int8") == ["MatMulInteger"] * linear_count


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_export_is_standard_onnx_without_source_paths(export_directory, precision):
    path = export_directory / f"{precision}.onnx"
    onnx_model = onnx.load(path)
    onnx.checker.check_model(onnx_model)
    assert {node.domain for node in onnx_model.graph.node} == {""}
    source_directory = os.fsencode(Path(glc.__file__).parent)
    assert source_directory in (export_directory / "traced").read_bytes()
    assert source_directory not in path.read_bytes()


def test_export_keeps_existing_file_if_verification_fails(
    export_directory, weights_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        onnx_export, "_trace_graph", lambda _, path: shutil.copy(export_directory / "traced", path)
    )
    path = tmp_path / "model.onnx"
    path.write_text("previous")
    model = glc.load(weights_path)
    model.temperature /= 2
    with pytest.raises(glc.GlcError, match="was not written"):
        export(model, path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


def test_export_supports_model_without_parameters(tmp_path):
    model = build_center_prior()
    export(model, tmp_path / "model.onnx", int8=True)
    video = torch.rand(2, 3, 4, 32, 32)
    torch.testing.assert_close(load_predictor(tmp_path / "model.onnx")(video), model(video))


def test_export_rejects_invalid_arguments(export_directory, tmp_path):
    class NumpyModel(glc.GazeModel):
        def forward(self, video):
            return log_softmax_per_frame(torch.from_numpy(np.sort(video.numpy()[:, 0]) / -255))

    numpy_model = NumpyModel()
    numpy_model.cfg = build_center_prior().cfg
    for model, name, message in [
        (numpy_model, "model.onnx", "Model center_prior cannot be exported.*OpenCV or NumPy"),
        (build_center_prior(), "model.safetensors", r"ends in \.onnx"),
        (export_directory / "int8.onnx", "model.onnx", "already exported"),
    ]:
        with pytest.raises(glc.GlcError, match=message):
            export(model, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": True}, "frame encoder, but model center_prior has none"),
        ({"streaming": True}, "model center_prior is not causal"),
        ({"split": True, "streaming": True}, "only one"),
    ],
)
def test_export_rejects_unsupported_graph(tmp_path, options, message):
    with pytest.raises(glc.GlcError, match=message):
        export(build_center_prior(), tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_export_stores_calibration_only_for_unchanged_weights(tmp_path):
    save_calibrated(build_center_prior(), tmp_path / "model.safetensors")
    model = glc.load(tmp_path / "model.safetensors")
    path = tmp_path / "model.onnx"
    export(model, path, int8=True)
    assert load_predictor(path).provenance.calibration == CALIBRATION
    assert float(read_metadata(path)["calibration_factor"]) == CALIBRATION.factor

    model.mean += 0.1
    export(model, path)
    assert load_predictor(path).provenance.calibration is None
    assert "calibration_factor" not in read_metadata(path)


def test_load_predictor_rejects_invalid_onnx_files(export_directory, tmp_path):
    onnx_model = onnx.load(export_directory / "float32.onnx")
    (tmp_path / "truncated.onnx").write_bytes(onnx_model.SerializeToString()[:5000])
    header = json.loads(read_metadata(export_directory / "float32.onnx")["glc"])
    for name, metadata in {
        "foreign": {},
        "incomplete": {"glc": json.dumps({"version": 2})},
        "future": {"glc": json.dumps(header | {"version": 9})},
    }.items():
        onnx.helper.set_model_props(onnx_model, metadata)
        onnx.save(onnx_model, tmp_path / f"{name}.onnx")

    for name, message in {
        "truncated": "corrupt",
        "foreign": "no config",
        "incomplete": "no config",
        "future": "version 9.*newer",
        "absent": "no such file",
    }.items():
        with pytest.raises(glc.GlcError, match=f"{name}.onnx.*{message}"):
            load_predictor(tmp_path / f"{name}.onnx")
    with pytest.raises(glc.GlcError, match="on the CPU"):
        load_predictor(export_directory / "int8.onnx", compile=True)


@pytest.mark.slow
def test_glc_live_stream_and_default_export_match_predict(tmp_path):
    model = build_randomized_live_model("BACKBONE.TUNING", "lora")
    export(model, tmp_path / "live.onnx")
    graph = onnx.load(tmp_path / "live.onnx").graph
    assert [value.name for value in graph.input] == ["video"]
    assert [value.name for value in graph.output] == ["log_probabilities"]

    frames = make_noise_frames(30)
    expected = compute_heatmaps(model, frames)
    without_history = compute_heatmaps(model, frames[-1:])
    assert compute_distance(without_history, expected[-1]) > 0.01
    for predictor in (model, tmp_path / "live.onnx"):
        assert compute_distance(compute_stream_heatmaps(predictor, frames), expected) < 1e-4


def test_split_file_encodes_each_frame_once(tmp_path):
    model = FadingAverageModel()
    model.provenance = Provenance(trained_on={"dataset": "ego4d"}, training_clips=["private"])
    export(model, tmp_path / "model.onnx", split=True)
    backend = load_predictor(tmp_path / "model.onnx")
    assert backend.provenance == Provenance(trained_on={"dataset": "ego4d"})

    backend.run_encoder = Mock(wraps=backend.run_encoder)
    backend.run_head = Mock(wraps=backend.run_head)
    backend.run_newest_head = Mock(wraps=backend.run_newest_head)
    frames = make_noise_frames(30)
    assert (
        compute_distance(compute_heatmaps(backend, frames), compute_heatmaps(model, frames)) < 1e-5
    )
    for function in (backend.run_encoder, backend.run_newest_head):
        assert sum(len(call.args[0]) for call in function.call_args_list) == 30
    backend.run_head.assert_not_called()

    video = torch.from_numpy(frames[:8]).unflatten(0, (2, 4)).movedim(-1, 1)
    torch.testing.assert_close(backend(video), model(video), atol=1e-4, rtol=0)
    with pytest.raises(glc.GlcError, match="For bfloat16, pass the original weights"):
        compute_heatmaps(backend, frames, precision="bfloat16")


def test_int8_is_causal_and_cached_by_weights(monkeypatch):
    model = FadingAverageModel()
    frames = make_noise_frames(20)
    expected = compute_heatmaps(model, frames, precision="int8")
    assert 1e-5 < compute_distance(expected, compute_heatmaps(model, frames)) < 0.05

    monkeypatch.setattr(onnx_export, "convert_to_onnx", Mock(side_effect=LookupError("cache miss")))
    changed_frames = np.concatenate([frames[:11], make_noise_frames(9) // 9])
    assert (compute_heatmaps(model, changed_frames, precision="int8")[:11] == expected[:11]).all()
    assert (compute_stream_heatmaps(model, frames, precision="int8") == expected).all()

    for calibration in (CALIBRATION, replace(CALIBRATION, factor=3.0), None):
        checksum = hash_tensors(model.state_dict())
        model.provenance = Provenance(calibration=calibration, tensors_checksum=checksum)
        backend = glc.GazeStream(model, precision="int8").model
        assert backend.provenance.calibration == calibration
        assert backend.has_frame_encoder

    model.hidden.bias.data += 1
    with pytest.raises(LookupError, match="cache miss"):
        compute_heatmaps(model, frames, precision="int8")


def test_split_file_runs_a_batch_in_parallel_and_restores_the_thread_count(tmp_path, request):
    model = FadingAverageModel()
    export(model, tmp_path / "split.onnx", split=True)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    frames = make_noise_frames(19)
    actual = glc.predict(tmp_path / "split.onnx", frames, fps=24, heatmaps=True).heatmaps
    assert torch.get_num_threads() == 2
    expected = glc.predict(model, frames, fps=24, heatmaps=True).heatmaps
    assert actual == pytest.approx(expected, abs=1e-5)

"""Conversion of a gaze model to ONNX, in float32 or int8, verified against PyTorch."""

import copy
import hashlib
import inspect
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import asdict, replace
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from glc import __version__
from glc.cache import Arrays, load_or_compute
from glc.config import Config, hash_plugins
from glc.datasets.sampling import get_frame_interval
from glc.datasets.transforms import get_evaluation_view
from glc.errors import GlcError
from glc.inference.backends import InferenceBackend
from glc.inference.onnx_backend import EXPORT_VERSION, OnnxBackend, import_onnx_library
from glc.inference.onnx_graphs import ExportGraph, SplitGraph, WindowGraph
from glc.inference.onnx_streaming import StreamingGraph
from glc.models.interface import GazeModel
from glc.provenance import Provenance
from glc.weights.serialization import get_current_provenance
from glc.weights.tensor_file import hash_tensors

log = logging.getLogger(__name__)
OPSET_VERSION = 20  # the first with GELU
# The maximum total variation distance from PyTorch's heatmaps, averaged over frames.
FLOAT_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.15


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Silence the exporter, which prints hundreds of lines that a user cannot act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _trace_graph(graph: ExportGraph, path: Path) -> None:
    """Write the ONNX graph for a batch size of 1, since static shapes run fastest."""
    inputs = graph.make_example_inputs()
    try:
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=graph.output_names,
            opset_version=OPSET_VERSION,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise GlcError(
            f"Model {graph.model.cfg.MODEL.MODEL_NAME} cannot be exported, because it uses an "
            f"operation that ONNX does not support, such as a call to OpenCV or NumPy: {cause}"
        ) from error
    assert program is not None
    program.save(path)


def _fold_constants(input_path: Path, output_path: Path) -> None:
    """Reduce each linear layer to a MatMul with a constant matrix, as quantization requires."""
    runtime = import_onnx_library("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(output_path)
    options.log_severity_level = 3  # errors only
    runtime.InferenceSession(
        input_path, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )


def _build_metadata(graph: ExportGraph, int8: bool) -> dict[str, str]:
    """Return the header `glc`, and the entries that a program needs to use the file without glc."""
    model = graph.model
    cfg = model.cfg
    provenance = get_current_provenance(model)
    calibration = provenance.calibration
    header = {
        "version": EXPORT_VERSION,
        "int8": int8,
        "causal": model.causal,
        "has_encoder": isinstance(graph, SplitGraph),
        "streaming": isinstance(graph, StreamingGraph),
        "config": asdict(cfg),
        "notes": Provenance(trained_on=provenance.trained_on, calibration=calibration).to_dict(),
    }
    metadata = {
        "glc": json.dumps(header),
        # A window of one frame can have an interval of 0.
        "frame_interval_s": str(get_frame_interval(cfg) or 1 / cfg.DATA.TARGET_FPS),
        "framing": cfg.DATA.FRAMING,
        "short_side": str(min(get_evaluation_view(cfg, (1, 1)).scaled)),
    }
    if calibration:
        metadata["calibration_factor"] = str(calibration.factor)
    return metadata


def _serialize_graph(graph: ExportGraph, int8: bool) -> bytes:
    """Return the bytes of an ONNX file, with its metadata."""
    onnx = import_onnx_library("onnx")
    with tempfile.TemporaryDirectory(prefix="glc-") as directory, _suppress_output():
        traced_path = Path(directory, "traced.onnx")
        path = Path(directory, "folded.onnx")
        _trace_graph(graph, traced_path)
        _fold_constants(traced_path, path)
        if int8:
            # `reduce_range` gives 7-bit weights. A CPU without VNNI sums pairs of products in
            # 16 bits, which 8-bit weights would saturate.
            import_onnx_library("onnxruntime.quantization").quantize_dynamic(
                path, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
            )
        onnx_model = onnx.load(path)
    for node in onnx_model.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    onnx.helper.set_model_props(onnx_model, _build_metadata(graph, int8))
    return bytes(onnx_model.SerializeToString())


def _render_test_windows(cfg: Config) -> Tensor:
    """Return two synthetic uint8 windows (2, 3, T, H, W)."""
    from glc.datasets.synthetic import Scene  # deferred, because it imports PyAV

    times = np.arange(cfg.DATA.NUM_FRAMES) * get_frame_interval(cfg)
    size = (cfg.DATA.TEST_CROP_SIZE, cfg.DATA.TEST_CROP_SIZE)
    windows = [[scene.render(time, size) for time in times] for scene in (Scene(0), Scene(1))]
    return torch.from_numpy(np.array(windows)).movedim(-1, 1)


def _build_graph(model: GazeModel, split: bool, streaming: bool) -> ExportGraph:
    """Return the selected graph around a CPU copy of `model`, or raise if it cannot be exported."""
    if split and streaming:
        raise GlcError("`split` and `streaming` select different graphs. Pass only one of them.")
    if model.cfg.DATA.INPUTS:
        raise GlcError(
            "ONNX export and int8 do not support extra inputs, but model "
            f"{model.cfg.MODEL.MODEL_NAME} has DATA.INPUTS {model.cfg.DATA.INPUTS}. Use the "
            "weights in float32 or bfloat16."
        )
    if isinstance(model, InferenceBackend):
        raise GlcError(
            "The model is already exported, compiled or cast. Export the original weights instead."
        )
    model = copy.deepcopy(model).cpu().eval()
    if streaming:
        return StreamingGraph(model)
    return SplitGraph(model) if split else WindowGraph(model)


@torch.no_grad()
def convert_to_onnx(
    model: GazeModel, int8: bool, split: bool = False, streaming: bool = False
) -> tuple[bytes, float]:
    """Convert `model`, and verify the result on two synthetic windows. The options are `export`'s.

    Returns:
        The bytes of the ONNX file, and the mean total variation distance between its heatmaps
        and PyTorch's.
    """
    graph = _build_graph(model, split, streaming)
    for name in ("onnx", "onnxscript", "onnxruntime"):
        import_onnx_library(name)
    windows = _render_test_windows(model.cfg)
    expected = graph.compute_expected_heatmaps(windows)
    content = _serialize_graph(graph, int8)
    actual = graph.compute_file_heatmaps(content, windows)
    distance = float(np.abs(actual - expected).sum((-2, -1)).mean() / 2)
    tolerance = INT8_TOLERANCE if int8 else FLOAT_TOLERANCE
    if distance > tolerance:
        raise GlcError(
            "The ONNX file was not written: the total variation distance between its heatmaps and "
            f"PyTorch's is {distance:.1%}, above the tolerance of {tolerance:.1%}."
        )
    return content, distance


def _fingerprint_model(model: GazeModel) -> str:
    """Hash everything that affects an ONNX graph: the weights, the config and the source code."""
    plugin_code = hash_plugins(replace(model.cfg, PLUGINS=[]))  # stored paths may not exist here
    settings = (__version__, EXPORT_VERSION, model.cfg, plugin_code)
    digest = hashlib.sha256((repr(settings) + hash_tensors(model.state_dict())).encode())
    paths = {inspect.getfile(inspect.unwrap(type(module).forward)) for module in model.modules()}
    for path in filter(os.path.isfile, sorted({__file__, inspect.getfile(SplitGraph), *paths})):
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()[:32]


def quantize_model(model: GazeModel) -> OnnxBackend:
    """Return `model` with int8 linear layers. The conversion is slow, so it is cached on disk."""

    def convert_model() -> Arrays:
        log.info("Converting the weights to int8. The result is cached for later runs.")
        # A split file lets prediction encode each frame once.
        content, _ = convert_to_onnx(model, int8=True, split=model.has_frame_encoder)
        return {"content": np.frombuffer(content, np.uint8)}

    content = load_or_compute(f"int8/{_fingerprint_model(model)}", [], convert_model)["content"]
    backend = OnnxBackend(content.tobytes(), "The int8 model")
    backend.provenance = model.provenance  # the cached file may have an earlier calibration
    return backend

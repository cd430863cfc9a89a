"""Writing and inspecting exported files."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from glc.inference import onnx_export
from glc.provenance import Calibration, Provenance
from glc.weights.serialization import save_weights

CALIBRATION = Calibration(1.25, "participant", 3, 500, 7.5, 8.5, "degrees")


def save_calibrated(model, path):
    """Write the weights of `model` with CALIBRATION."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_weights(path, model, Provenance(calibration=CALIBRATION))


def read_metadata(path):
    onnx_model = pytest.importorskip("onnx").load(path)
    return {entry.key: entry.value for entry in onnx_model.metadata_props}


@contextmanager
def trace_once(traced_path):
    """Make every export reuse the graph of the first, in `traced_path`, since tracing is slow."""
    trace_graph = onnx_export._trace_graph

    def copy_traced_graph(graph, path):
        if not traced_path.exists():
            trace_graph(graph, path)
            shutil.copy(path, traced_path)
        shutil.copy(traced_path, path)

    with patch.object(onnx_export, "_trace_graph", copy_traced_graph):
        yield

"""Reading the files of `glc export`, and running them in ONNX Runtime."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from glc.errors import GlcError
from glc.inference.backends import INFERENCE_BATCH_SIZE, InferenceBackend, TensorFunction
from glc.provenance import Provenance
from glc.weights.serialization import upgrade_v1_config

EXPORT_VERSION = 3
DISABLED_OPTIMIZERS = ["SkipLayerNormFusion"]  # its CPU kernel is slower than the two it replaces


class GraphNames(NamedTuple):
    """The names of the input and the output of one subgraph of an ONNX file."""

    input: str
    output: str


# A default file contains the first subgraph, and a split file the other three.
MODEL_GRAPH = GraphNames("video", "log_probabilities")
ENCODER_GRAPH = GraphNames("frame", "encoded")
HEAD_GRAPH = GraphNames("window", "log_probabilities")
NEWEST_HEAD_GRAPH = GraphNames("window", "newest")


def import_onnx_library(name: str) -> Any:
    """Import a module of the optional `export` dependencies, or say how to install them."""
    try:
        return import_module(name)
    except ImportError as error:
        raise GlcError(
            f"ONNX support requires {error.name}. Run: pip install onnx onnxscript onnxruntime"
        ) from None


def upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that earlier versions lack: `streaming` is new in 3, and the others in 2."""
    return {"notes": {}, "causal": False, "has_encoder": False, "streaming": False} | header


def _read_onnx_header(onnx_model: Any, source: object) -> dict[str, Any]:
    """Return the JSON object in the metadata entry `glc`."""
    with suppress(KeyError, TypeError, ValueError):
        header = json.loads({entry.key: entry.value for entry in onnx_model.metadata_props}["glc"])
        if header["version"] > EXPORT_VERSION:
            raise GlcError(
                f"{source} has format version {header['version']}, but this release reads up to "
                f"{EXPORT_VERSION}. Install a newer glc."
            )
        if "config" in header:
            return upgrade_header(header)
    raise GlcError(f"{source} has no config in its metadata. Write it with `glc export`.")


def create_session(
    content: bytes, source: object, is_subgraph: bool = False, thread_count: int | None = None
) -> Any:
    """Return an ONNX Runtime session on the CPU, for the ONNX file `content` named `source`."""
    runtime = import_onnx_library("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = thread_count or torch.get_num_threads()
    if is_subgraph:  # or its idle threads would spin while another subgraph runs
        options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return runtime.InferenceSession(
            content, options, ["CPUExecutionProvider"], disabled_optimizers=DISABLED_OPTIMIZERS
        )
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        cause = str(error).splitlines()[0].rpartition("failed:")[2].strip(" .")
        raise GlcError(f"{source} is corrupt or is not an ONNX model: {cause}.") from None


def _load_onnx_function(content: bytes, names: GraphNames, source: object) -> TensorFunction:
    """Create ONNX Runtime sessions, and return a function that runs them on a batch."""
    is_subgraph = names != MODEL_GRAPH
    thread_count = torch.get_num_threads()
    session = create_session(content, source, is_subgraph)
    # A subgraph's products are too small to divide well, so a batch's items run side by side.
    item_thread_count = max(thread_count // INFERENCE_BATCH_SIZE, 1)
    worker_count = thread_count // item_thread_count if is_subgraph else 1
    item_session = session
    if worker_count > 1:
        item_session = create_session(content, source, is_subgraph, item_thread_count)
    executor = ThreadPoolExecutor(worker_count)

    def run_session(batch: Tensor) -> Tensor:
        if names in (MODEL_GRAPH, ENCODER_GRAPH) and batch.dtype != torch.uint8:
            batch = (batch * 255).round().to(torch.uint8)
        # One item at a time, so that its int8 scales do not depend on the rest of the batch.
        items = np.ascontiguousarray(batch.cpu().numpy())[:, None]
        feeds = [{names.input: item} for item in items]
        if 1 < worker_count <= len(feeds):
            results = list(executor.map(partial(item_session.run, None), feeds))
        else:
            results = [session.run(None, feed) for feed in feeds]
        return torch.from_numpy(np.concatenate([output for (output,) in results]))

    return run_session


class OnnxBackend(InferenceBackend):
    """A default or split file from `glc export`, run on the CPU by ONNX Runtime.

    Args:
        content: The bytes of the ONNX file.
        source: The file's name in error messages.
    """

    has_own_threads = True

    def __init__(self, content: bytes, source: object) -> None:
        onnx = import_onnx_library("onnx")
        try:
            onnx_model = onnx.load_from_string(content)
        except import_onnx_library("google.protobuf.message").DecodeError:
            raise GlcError(f"{source} is corrupt or is not an ONNX model.") from None
        header = _read_onnx_header(onnx_model, source)
        if header["streaming"]:
            raise GlcError(
                f"{source} is a streaming ONNX file, which is for use outside glc. Pass the "
                "original weights, or export them without --streaming."
            )
        super().__init__(
            upgrade_v1_config(header["config"], source),
            Provenance.from_dict(header["notes"]),
            header["causal"],
            header["has_encoder"],
        )
        self.precision = "int8" if header["int8"] else "float32"
        if not self.has_frame_encoder:
            self.run_model = _load_onnx_function(content, MODEL_GRAPH, source)
            return
        # A session always runs its whole graph, so each subgraph needs its own.
        extractor = onnx.utils.Extractor(onnx_model)

        def load_subgraph(names: GraphNames) -> TensorFunction:
            subgraph = extractor.extract_model([names.input], [names.output])
            return _load_onnx_function(subgraph.SerializeToString(), names, source)

        self.run_encoder = load_subgraph(ENCODER_GRAPH)
        self.run_head = load_subgraph(HEAD_GRAPH)
        self.run_newest_head = load_subgraph(NEWEST_HEAD_GRAPH)

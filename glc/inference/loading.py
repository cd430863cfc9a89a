"""Loading a model for inference, on a device and in a precision, and exporting it."""

import copy
import logging
import os

import torch
from torch import Tensor, nn

from glc.datasets.inputs import get_input_kinds
from glc.device import diagnose_gpu, has_native_bfloat16, reuse_freed_memory
from glc.errors import GlcError
from glc.fileio import atomic_write, expand_path
from glc.inference.backends import BFloat16Backend, CompiledBackend, InferenceBackend
from glc.inference.onnx_backend import OnnxBackend
from glc.inference.onnx_export import convert_to_onnx, quantize_model
from glc.models.interface import GazeModel, get_model_device
from glc.weights import load
from glc.weights.hub import resolve_weights_path
from glc.weights.serialization import get_current_provenance

log = logging.getLogger(__name__)
PRECISIONS = ("float32", "bfloat16", "int8")
DATASET_TITLES = {"egtea": "EGTEA Gaze+", "ego4d": "Ego4D", "egoexo4d": "Ego-Exo4D"}


def log_training_data(model: GazeModel) -> None:
    """Log what `model` was trained on, so that the demo's weights are not mistaken for real."""
    trained_on = model.provenance.trained_on
    if not model.requires_training:
        log.info("Model %s needs no training.", model.cfg.MODEL.MODEL_NAME)
        return
    if not trained_on:
        log.info("These weights do not record their training data.")
        return
    location = f" in {model.cfg.DATA.PATH_PREFIX}" if model.cfg.DATA.PATH_PREFIX else ""
    name = trained_on["dataset"]
    description = DATASET_TITLES.get(name, f"the dataset '{name}'{location}")
    if "clips" in trained_on:
        description += f" (clips: {trained_on['clips']}, recordings: {trained_on['recordings']})"
    if trained_on.get("synthetic"):
        log.warning(
            "These weights were trained on SYNTHETIC video: %s. They do not predict gaze in real "
            "video. For that, use the weights egtea or ego4d.",
            description,
        )
    else:
        log.info("These weights were trained on %s.", description)


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`. The default is this process's GPU if usable, or else the CPU."""
    if name is None and (cause := diagnose_gpu()):
        log.warning("Using the CPU, because PyTorch cannot use this machine's GPU: %s", cause)
        name = "cpu"
    elif name is None:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise GlcError(f"Device {name} cannot be used: {str(error).splitlines()[0]}") from None


def _get_weight_dtypes(model: nn.Module) -> set[torch.dtype]:
    """Return the floating-point dtypes of the parameters or, if there are none, of the buffers."""
    tensors: list[Tensor] = [*model.parameters()] or [*model.buffers()]
    return {tensor.dtype for tensor in tensors if tensor.is_floating_point()}


def copy_as_float32[Module: nn.Module](model: Module) -> Module:
    """Return a float32 copy of a model that was cast to another dtype, or else `model` itself."""
    dtypes = _get_weight_dtypes(model)
    is_cast = len(dtypes) == 1 and torch.float32 not in dtypes
    return copy.deepcopy(model).float() if is_cast else model


def _convert_precision(model: GazeModel, precision: str | None) -> GazeModel:
    if precision not in (None, *PRECISIONS):
        raise GlcError(f"`precision` must be one of {', '.join(PRECISIONS)}, but is '{precision}'.")
    if isinstance(model, InferenceBackend):
        if precision not in (None, model.precision):
            raise GlcError(
                f"The model is already exported, compiled or cast, in {model.precision}. "
                f"For {precision}, pass the original weights."
            )
        return model
    if precision is None and _get_weight_dtypes(model) == {torch.bfloat16}:
        precision = "bfloat16"
    model = copy_as_float32(model)  # its norms and logits need float32
    if precision == "bfloat16":
        if get_model_device(model).type == "cpu" and not has_native_bfloat16():
            log.warning("This CPU has no native bfloat16 support, so float32 or int8 is faster.")
        return BFloat16Backend(model)
    return quantize_model(model) if precision == "int8" else model


def load_predictor(
    path: str | os.PathLike[str],
    device: str | torch.device | None = None,
    compile: bool = False,
    precision: str | None = None,
) -> GazeModel:
    """Load a gaze model for inference, and log what it was trained on.

    Args:
        path: A weights file, a run directory, a default or split .onnx file from `export`, or a
            name: `egtea`, `ego4d`, `gbvs` or `hf://owner/repository`.
        device: Such as "cpu" or "cuda:1". The default is a GPU if there is one. ONNX and int8
            models run only on the CPU.
        compile: Whether to use `torch.compile`, which needs a C++ compiler and takes minutes on
            the first call. It does not apply to ONNX and int8 models.
        precision: "float32", "bfloat16" or "int8". The default is the precision of the file.
            Conversion to int8 needs the `export` extra, and is cached on disk.

    Returns:
        A model in eval mode, for `predict` or `GazeStream`.

    Raises:
        GlcError: If the file is missing, corrupt or not a gaze model, or the options conflict.
    """
    reuse_freed_memory()
    path = resolve_weights_path(path)
    is_onnx = path.suffix.lower() == ".onnx"
    if is_onnx or precision == "int8":
        if compile or str(device or "cpu") != "cpu":
            raise GlcError(
                "ONNX and int8 models run uncompiled on the CPU, "
                f"but `device` is {device} and `compile` is {compile}."
            )
        device = "cpu"
    if is_onnx and not path.is_file():
        raise GlcError(f"Cannot load the ONNX model {path}: no such file.")
    model = OnnxBackend(path.read_bytes(), path) if is_onnx else load(path)
    if not isinstance(model, GazeModel):
        raise GlcError(f"{path} is a model for TASK {model.cfg.TASK}, which predicts no gaze.")
    get_input_kinds(model.cfg.DATA.INPUTS)  # raises if one is not registered
    log_training_data(model)
    predictor = _convert_precision(model.to(select_device(device)), precision)
    return CompiledBackend(predictor) if compile else predictor


def prepare_predictor(
    model: GazeModel | str | os.PathLike[str], precision: str | None
) -> GazeModel:
    """Return `model` in `precision`, loading it first if it is a path or a name."""
    if isinstance(model, str | os.PathLike):
        return load_predictor(model, precision=precision)
    if not isinstance(model, GazeModel) or not model.has_config:
        raise GlcError(
            f"{type(model).__name__} is not a gaze model from glc.load or glc.build_model."
        )
    reuse_freed_memory()
    if model.provenance.calibration and not isinstance(model, InferenceBackend):
        model.provenance = get_current_provenance(model)  # which has none if a tensor has changed
    return _convert_precision(model, precision)


def export(
    model: GazeModel | str | os.PathLike[str],
    path: str | os.PathLike[str],
    int8: bool = False,
    *,
    split: bool = False,
    streaming: bool = False,
) -> float:
    """Write a gaze model as an ONNX file, after verifying it against PyTorch.

    By default, the file maps uint8 RGB `video` (1, 3, T, H, W) to `log_probabilities`
    (1, T, h, w). Needs the `export` extra.

    Args:
        model: A gaze model, or a path or name of weights as for `load_predictor`.
        path: The output file, which must end in .onnx.
        int8: Whether to quantize the linear layers.
        split: For a model with a frame encoder, write two subgraphs, so that prediction encodes
            each frame once. One maps `frame` (1, 3, H, W) to `encoded`, and the other a `window`
            of T encoded frames to `log_probabilities` and `newest` (1, h, w).
        streaming: For a causal model, write a graph that maps `frame` (1, 3, H, W) and `state` to
            `point` (1, 2), `log_probabilities` (1, h, w) and `next_state`. It is for use outside
            this package.

    Returns:
        The mean total variation distance between the file's heatmaps and PyTorch's, on two
        synthetic windows.

    Raises:
        GlcError: If ONNX or the options do not support the model, or the distance exceeds 0.001
            (0.15 with `int8`). An existing file is then left unchanged.
    """
    path = expand_path(path)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise GlcError(f"The output path {path} must be a file whose name ends in .onnx.")
    model = prepare_predictor(model, None)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        log.info("Exporting %s", path)
        content, distance = convert_to_onnx(model, int8, split, streaming)
        file.write(content)
    return distance

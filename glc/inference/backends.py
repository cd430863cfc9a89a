"""Inference backends: their base class, and a gaze model in bfloat16 or under `torch.compile`."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from glc.config import Config
from glc.datasets.sampling import Window
from glc.errors import GlcError
from glc.models.interface import (
    GazeModel,
    check_normalized,
    check_output_shape,
    evaluation_mode,
    get_model_device,
)
from glc.provenance import Provenance

TensorFunction = Callable[..., Tensor]  # of one tensor, and for `forward` any extra inputs
INFERENCE_BATCH_SIZE = 8  # frames to encode, or windows to predict, in one call
BFLOAT16_LAYER_TYPES = (nn.Linear, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def to_probabilities(log_probabilities: Tensor, leading_shape: Sequence[int]) -> np.ndarray:
    """Validate a model's output (*leading_shape, h, w), and return float32 probabilities."""
    check_output_shape(log_probabilities, leading_shape)
    log_probabilities = log_probabilities.float().cpu()
    check_normalized(log_probabilities)
    heatmaps: np.ndarray = log_probabilities.exp().numpy()
    if not np.isfinite(heatmaps).all():
        raise GlcError("The model's heatmap contains NaN or Inf: its weights have diverged.")
    return heatmaps


def encode_images(
    model: GazeModel, frames: Sequence[np.ndarray], use_encoder: bool = True
) -> Sequence[Tensor]:
    """Map each uint8 frame (H, W, 3) to a tensor (1, ...) on the model's device.

    This is the frame encoder's output if there is one and `use_encoder` is set, or else the pixels.
    A model with extra inputs always gets pixels, since only its `forward` takes the inputs.
    """
    pixels = torch.from_numpy(np.stack(frames)).to(get_model_device(model)).movedim(-1, 1)
    if not (use_encoder and model.has_frame_encoder) or model.cfg.DATA.INPUTS:
        return pixels.split(1)
    with evaluation_mode(model):
        return model.encode_frames(pixels).split(1)


def stack_windows(windows: Sequence[Sequence[Tensor]]) -> Tensor:
    """Stack B windows of T encoded frames (1, ...) into (B, T, ...).

    Unlike `torch.stack`, this preserves the channels-last memory format.
    """
    encoded = torch.cat([frame for window in windows for frame in window])
    return encoded.view(len(windows), -1, *encoded.shape[1:])


def stack_inputs(items: Sequence[Mapping[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    """Stack the extra inputs of several frames or windows along a new first dimension."""
    return {name: torch.stack([item[name] for item in items]).to(device) for name in items[0]}


class InferenceBackend(GazeModel):
    """A gaze model that is compiled, exported or cast to another precision.

    A subclass provides `run_model` or, if `has_frame_encoder` is set, the other three functions.
    """

    precision = "float32"
    has_own_threads = False  # whether it computes outside PyTorch's thread pool
    run_model: TensorFunction  # the original model's `forward`
    run_encoder: TensorFunction  # its `encode_frames`
    run_head: TensorFunction  # its `from_encoded`
    run_newest_head: TensorFunction  # its `decode_last_frame`

    def __init__(
        self, cfg: Config, provenance: Provenance, causal: bool, has_frame_encoder: bool
    ) -> None:
        super().__init__()
        self.cfg = cfg
        self.provenance = provenance
        self.causal = causal
        self.has_frame_encoder = has_frame_encoder
        self.eval()

    def forward(self, video: Tensor, inputs: Mapping[str, Tensor] | None = None) -> Tensor:
        if inputs:
            return self.run_model(video, inputs)
        if not self.has_frame_encoder:
            return self.run_model(video)
        encoded = self.run_encoder(video.transpose(1, 2).flatten(0, 1))
        return self.run_head(encoded.unflatten(0, (len(video), -1)))

    def encode_frames(self, frames: Tensor) -> Tensor:
        return self.run_encoder(frames) if self.has_frame_encoder else frames

    def from_encoded(self, encoded: Tensor) -> Tensor:
        return self.run_head(encoded) if self.has_frame_encoder else super().from_encoded(encoded)

    def decode_last_frame(self, encoded: Tensor) -> Tensor:
        if self.has_frame_encoder:
            return self.run_newest_head(encoded)
        return super().decode_last_frame(encoded)


@contextmanager
def limit_torch_threads(model: GazeModel) -> Iterator[None]:
    """Run PyTorch's operations in one thread if `model` has its own thread pool.

    After each parallel operation, PyTorch's idle threads spin on the cores that the model needs.
    """
    if not (isinstance(model, InferenceBackend) and model.has_own_threads):
        yield
        return
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class WrapperBackend(InferenceBackend):
    """A backend around a PyTorch model, with the same capabilities as that model.

    Args:
        model: The model to wrap.
        wrap: A decorator that is applied to each of the model's inference methods.
    """

    def __init__(self, model: GazeModel, wrap: Callable[[TensorFunction], TensorFunction]) -> None:
        super().__init__(model.cfg, model.provenance, model.causal, model.has_frame_encoder)
        self.uses_windows = model.uses_windows
        self.requires_training = model.requires_training
        self.reads_external_files = model.reads_external_files
        self.model = model
        self.run_model = wrap(model.forward)
        self.run_encoder = wrap(model.encode_frames)
        self.run_head = wrap(model.from_encoded)
        self.run_newest_head = wrap(model.decode_last_frame)

    def predict_windows(self, video: Tensor, windows: Sequence[Window]) -> Tensor:
        # Windows are not tensors, so a model that reads them is not compiled.
        return self.model.predict_windows(video, windows) if self.uses_windows else self(video)


def _run_in_float32(function: TensorFunction, batch: Tensor) -> Tensor:
    with torch.autocast(batch.device.type, enabled=False):
        return function(batch.float())


def _run_in_bfloat16(function: TensorFunction, batch: Tensor, *inputs: object) -> Tensor:
    with torch.autocast(batch.device.type, torch.bfloat16):
        return function(batch, *inputs)


class BFloat16Backend(WrapperBackend):
    """A copy of a model whose linear and convolution layers run in bfloat16, cast once.

    Norms, position embeddings and the softmax stay in float32. So does a layer with one output
    channel, which computes the logits: 8 bits of precision would flatten a heatmap's peak.
    """

    precision = "bfloat16"

    def __init__(self, model: GazeModel) -> None:
        model = copy.deepcopy(model).eval().requires_grad_(False)
        for layer in model.modules():
            if not isinstance(layer, BFLOAT16_LAYER_TYPES):
                continue
            if (layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels) == 1:
                layer.forward = partial(_run_in_float32, layer.forward)  # type: ignore[method-assign]
            else:
                layer.bfloat16()
        super().__init__(model, lambda method: partial(_run_in_bfloat16, method))

    def predict_windows(self, video: Tensor, windows: Sequence[Window]) -> Tensor:
        with torch.autocast(video.device.type, torch.bfloat16):
            return super().predict_windows(video, windows)


class CompiledBackend(WrapperBackend):
    """A model compiled for one batch size, with its weights frozen as constants."""

    def __init__(self, model: GazeModel) -> None:
        super().__init__(model, self._compile_method)
        self.batch_size = INFERENCE_BATCH_SIZE if get_model_device(model).type == "cuda" else 1
        self.precision = model.precision if isinstance(model, InferenceBackend) else "float32"

    def _compile_method(self, method: TensorFunction) -> TensorFunction:
        takes_video = method == self.model.forward
        return partial(self._run_compiled, torch.compile(method, dynamic=False), takes_video)

    def _run_compiled(
        self,
        function: TensorFunction,
        takes_video: bool,
        batch: Tensor,
        inputs: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Run `function` on chunks of `batch_size` items, padding the last chunk by repetition."""
        from torch._dynamo.exc import TorchDynamoException
        from torch._inductor import config

        outputs = []
        # Passed as an option of torch.compile, freezing would be set only after tracing.
        with torch.no_grad(), config.patch(freezing=True):
            for chunk in torch.arange(len(batch)).split(self.batch_size):
                indices = chunk[torch.arange(self.batch_size) % len(chunk)]
                padded = batch[indices]
                padded_inputs = [{name: inputs[name][indices] for name in inputs}] if inputs else []
                if takes_video:
                    padded = padded.contiguous(memory_format=torch.channels_last_3d)
                try:
                    outputs.append(function(padded, *padded_inputs))
                except TorchDynamoException as error:
                    cause = str(error).strip().splitlines()[0]
                    raise GlcError(f"torch.compile failed, so omit --compile: {cause}") from error
        return torch.cat(outputs)[: len(batch)]

"""The graphs that `glc export` traces: their base class, and the default and the split graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from glc.errors import GlcError
from glc.inference.backends import to_probabilities
from glc.inference.onnx_backend import (
    ENCODER_GRAPH,
    HEAD_GRAPH,
    MODEL_GRAPH,
    NEWEST_HEAD_GRAPH,
    OnnxBackend,
)
from glc.models.interface import GazeModel

EXPORTED_SOURCE = "The exported model"  # its name in error messages


def predict_each_window(model: GazeModel, windows: Tensor) -> np.ndarray:
    """Return probabilities (N, T, h, w) for uint8 `windows` (N, 3, T, H, W), one at a time."""
    shape = (1, windows.shape[2])
    return np.concatenate([to_probabilities(model(window), shape) for window in windows.split(1)])


class ExportGraph(nn.Module, ABC):
    """A module whose `forward` has the inputs and outputs of one kind of ONNX file.

    Args:
        model: A gaze model in eval mode, on the CPU.
    """

    output_names: Sequence[str]

    def __init__(self, model: GazeModel) -> None:
        super().__init__()
        self.model = model
        self.frame_count = model.cfg.DATA.NUM_FRAMES
        self.eval()

    def make_blank_frame(self) -> Tensor:
        """Return a uint8 frame (1, 3, H, W) of the model's input size."""
        crop_size = self.model.cfg.DATA.TEST_CROP_SIZE
        return torch.zeros(1, 3, crop_size, crop_size, dtype=torch.uint8)

    @abstractmethod
    def make_example_inputs(self) -> dict[str, Tensor]:
        """Return the arguments of `forward` for tracing, by their names in the file."""

    def compute_expected_heatmaps(self, windows: Tensor) -> np.ndarray:
        """Return PyTorch's probabilities (..., h, w) for uint8 `windows` (N, 3, T, H, W)."""
        return predict_each_window(self.model, windows)

    def compute_file_heatmaps(self, content: bytes, windows: Tensor) -> np.ndarray:
        """Return the same probabilities from the ONNX file `content`."""
        return predict_each_window(OnnxBackend(content, EXPORTED_SOURCE), windows)


class WindowGraph(ExportGraph):
    """The default graph: the model's `forward`."""

    output_names = (MODEL_GRAPH.output,)

    def make_example_inputs(self) -> dict[str, Tensor]:
        return {MODEL_GRAPH.input: torch.stack([self.make_blank_frame()] * self.frame_count, 2)}

    def forward(self, video: Tensor) -> Tensor:
        return self.model(video)


class SplitGraph(ExportGraph):
    """The frame encoder and the head as disconnected subgraphs, so each is stored once."""

    output_names = (ENCODER_GRAPH.output, HEAD_GRAPH.output, NEWEST_HEAD_GRAPH.output)

    def __init__(self, model: GazeModel) -> None:
        super().__init__(model)
        if not model.has_frame_encoder:
            raise GlcError(
                f"A split export requires a frame encoder, but model {model.cfg.MODEL.MODEL_NAME} "
                "has none. Use the default export."
            )

    def make_example_inputs(self) -> dict[str, Tensor]:
        frame = self.make_blank_frame()
        window = torch.stack([self.model.encode_frames(frame)] * self.frame_count, 1)
        return {ENCODER_GRAPH.input: frame, HEAD_GRAPH.input: window}

    def forward(self, frame: Tensor, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_probabilities = self.model.from_encoded(window)
        newest = self.model.decode_last_frame(window)
        return self.model.encode_frames(frame), log_probabilities, newest

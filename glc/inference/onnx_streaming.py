"""The graph of `glc export --streaming`: one step of `GazeStream`, with its state as a tensor."""

import math

import numpy as np
import torch
from torch import Tensor

from glc.errors import GlcError
from glc.inference.backends import to_probabilities
from glc.inference.onnx_backend import create_session
from glc.inference.onnx_graphs import EXPORTED_SOURCE, ExportGraph, predict_each_window
from glc.metrics.heatmaps import locate_peaks
from glc.models.interface import GazeModel

MIN_LOG_PROBABILITY = math.log(1e-30)  # as in `locate_peaks`
POINT_TOLERANCE = 1e-3  # as a fraction of the frame's side


def _refine_peak(profile: Tensor, index: Tensor) -> Tensor:
    """Return the peak (1,) in [0, 1] of the parabola through `index` (1,) and its neighbors."""
    cell_count = len(profile)
    left = profile[(index - 1).clamp_min(0)]
    middle = profile[index]
    right = profile[(index + 1).clamp_max(cell_count - 1)]
    curvature = (middle - left) + (middle - right)
    is_refinable = (index > 0) & (index < cell_count - 1) & (curvature > 0)
    offset = torch.where(is_refinable, (right - left) / (2 * curvature), 0)
    return (index + offset) / cell_count


def locate_log_peak(log_probabilities: Tensor) -> Tensor:
    """Return `locate_peaks` (1, 2) for log-probabilities (1, h, w), in operations that ONNX has.

    `locate_peaks` uses NumPy, which cannot be traced. Every export verifies that the two agree.
    """
    _, height, width = log_probabilities.shape
    cells = log_probabilities.flatten().clamp_min(MIN_LOG_PROBABILITY)
    index = cells.argmax(0, keepdim=True)
    is_flat = index == cells.argmin(0, keepdim=True)
    index = torch.where(is_flat, height // 2 * width + width // 2, index)
    row = index // width
    column = index % width
    x = _refine_peak(cells[row * width + torch.arange(width)], column)
    y = _refine_peak(cells[torch.arange(height) * width + column], row)
    return torch.stack([x, y], 1)


class StreamingGraph(ExportGraph):
    """Maps a frame and the state to the gaze in that frame and the next state.

    The state is a float32 vector: a frame counter, followed by the flattened window of encoded
    frames. The counter saturates at the window's length, so a stream can have any length.
    """

    output_names = ("point", "log_probabilities", "next_state")

    def __init__(self, model: GazeModel) -> None:
        super().__init__(model)
        if not model.causal:
            raise GlcError(
                "A streaming export requires a causal model, such as glc_live, but model "
                f"{model.cfg.MODEL.MODEL_NAME} is not causal. Use the default export."
            )
        if model.cfg.DATA.FORECAST:
            raise GlcError(
                "A streaming export returns the gaze in its input frame, but these weights "
                f"forecast (DATA.FORECAST {model.cfg.DATA.FORECAST}). Use the default export."
            )
        self.state_size = 1 + self.frame_count * self._encode_frame(self.make_blank_frame()).numel()

    def _encode_frame(self, frame: Tensor) -> Tensor:
        return self.model.encode_frames(frame) if self.model.has_frame_encoder else frame

    def make_example_inputs(self) -> dict[str, Tensor]:
        return {"frame": self.make_blank_frame(), "state": torch.zeros(self.state_size)}

    def forward(self, frame: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map a uint8 frame (1, 3, H, W) and the state to the tensors in `output_names`."""
        encoded = self._encode_frame(frame)
        newest = encoded.float()
        counter = state[:1]
        previous = state[1:].view(self.frame_count, *newest.shape[1:])
        previous = torch.where(counter > 0, previous, newest)  # the first frame fills the window
        window = torch.cat([previous, newest])[1:]
        log_probabilities = self.model.decode_last_frame(window[None].to(encoded.dtype))
        next_state = torch.cat([(counter + 1).clamp_max(self.frame_count), window.flatten()])
        return locate_log_peak(log_probabilities), log_probabilities, next_state

    def _select_test_frames(self, windows: Tensor) -> Tensor:
        """Return a stream (T + 1, 3, H, W), whose last frame evicts its first from the state."""
        return windows.transpose(1, 2).flatten(0, 1)[: self.frame_count + 1]

    def compute_expected_heatmaps(self, windows: Tensor) -> np.ndarray:
        frames = self._select_test_frames(windows)
        indices = torch.arange(len(frames))[:, None] + torch.arange(1 - self.frame_count, 1)
        stream_windows = frames[indices.clamp_min(0)].transpose(1, 2)
        return predict_each_window(self.model, stream_windows)[:, -1]

    def compute_file_heatmaps(self, content: bytes, windows: Tensor) -> np.ndarray:
        """Run the ONNX file `content` as a stream, and raise if a point is not at its peak."""
        session = create_session(content, EXPORTED_SOURCE)
        state = np.zeros(self.state_size, np.float32)
        heatmaps = []
        for frame in self._select_test_frames(windows).split(1):
            inputs = {"frame": frame.contiguous().numpy(), "state": state}
            point, log_probabilities, state = session.run(None, inputs)
            heatmap = to_probabilities(torch.from_numpy(log_probabilities), [1])
            peak = locate_peaks(heatmap)
            if not np.allclose(point, peak, rtol=0, atol=POINT_TOLERANCE):
                raise GlcError(
                    f"The ONNX file was not written: its `point` is {point[0]}, but the peak of "
                    f"its heatmap is at {peak[0]}."
                )
            heatmaps.append(heatmap)
        return np.concatenate(heatmaps)

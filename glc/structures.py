"""The types that datasets and models share: `GazeType` and `Batch`."""

from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor


class GazeType(IntEnum):
    """The type of eye movement in a frame. Packs store these integer values."""

    UNTRACKED = 0  # no sample, or tracking was lost
    FIXATION = 1
    SACCADE = 2
    OTHER = 3  # measured, but unclassified or out of frame
    BLINK = 4


# The types that have a gaze position.
MEASURED_GAZE_TYPES = (GazeType.FIXATION, GazeType.SACCADE, GazeType.OTHER)


class Batch(NamedTuple):
    """Windows of video with their labels. A single sample has no leading dimension B."""

    frames: Tensor  # (B, T, H, W, 3) uint8 RGB
    gaze: Tensor  # (B, T, 2) x and y in [0, 1] of these frames, origin top left
    gaze_type: Tensor  # (B, T) GazeType
    labelled: Tensor  # (B, T) whether the label is a Gaussian at `gaze`, and not uniform
    action: Tensor  # (B,) zero-based class index, or -1 if there is none
    clip: Tensor  # (B,) index into the dataset's clips
    weight: Tensor  # (B,) 1, or 0 for a padding sample
    extras: Tensor = torch.empty(0)  # (B, ...) added by a model's `training_set`, such as flow
    # (B, 4) left, top, right and bottom of these frames, in the test view's [0, 1] coordinates
    region: Tensor = torch.tensor([0.0, 0.0, 1.0, 1.0])
    # (B, T, h, w, C) a frozen backbone's cached output. If it is set, `frames` is empty.
    features: Tensor = torch.empty(0)
    inputs: Mapping[str, Tensor] = {}  # (B, T, ...) float32, for each name in DATA.INPUTS

    @property
    def video(self) -> Tensor:
        """The frames in the model's input layout, (B, 3, T, H, W)."""
        return self.frames.movedim(-1, -4)

    def get_tensors(self) -> Iterator[Tensor]:
        """Yield every tensor, including those of `inputs`."""
        yield from (field for field in self if isinstance(field, Tensor))
        yield from self.inputs.values()

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Apply `function` to every tensor, including those of `inputs`."""
        fields: dict[str, Any] = {
            name: function(field)
            for name, field in self._asdict().items()
            if isinstance(field, Tensor)
        }
        inputs = {name: function(tensor) for name, tensor in self.inputs.items()}
        return Batch(**fields, inputs=inputs)

    def to(self, device: torch.device) -> "Batch":
        """Copy every tensor to `device`, without blocking."""
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

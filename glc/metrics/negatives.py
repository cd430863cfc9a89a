"""The negatives of the shuffled AUC: the gaze of a source's other recordings."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from glc.metrics.heatmaps import find_gaze_cells


class ShuffledNegatives:
    """Counts gaze by grid cell. A clip's negatives are its source's counts minus its recording's.

    Args:
        gaze: The scored positions (n, 2) of each clip, as x and y in [0, 1] of the grid.
        recordings: The recording of each clip.
        sources: The source of each clip.
        grid: h and w.
    """

    def __init__(
        self,
        gaze: Sequence[np.ndarray],
        recordings: Sequence[str],
        sources: Sequence[str],
        grid: Sequence[int],
    ) -> None:
        self.keys = list(zip(sources, recordings, strict=True))
        recording_gaze = defaultdict(list)
        for key, points in zip(self.keys, gaze, strict=True):
            recording_gaze[key].append(points)
        self.source_counts = {
            source: torch.zeros(math.prod(grid)).long() for source in set(sources)
        }
        self.recording_counts = {}  # sparse, since there may be thousands of recordings
        for key, arrays in recording_gaze.items():
            cells = find_gaze_cells(torch.from_numpy(np.concatenate(arrays)).float(), grid)
            self.recording_counts[key] = cells.unique(return_counts=True)
            self.source_counts[key[0]].index_add_(0, *self.recording_counts[key])

    def count_negatives(self, clip_index: int) -> Tensor:
        """Return the number of a clip's negatives in each cell, (h * w,)."""
        key = self.keys[clip_index]
        cells, counts = self.recording_counts[key]
        return self.source_counts[key[0]].index_add(0, cells, -counts).float()

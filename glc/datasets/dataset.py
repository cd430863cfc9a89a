"""`ClipDataset`, the PyTorch dataset for every reader and frame source."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from glc.config import Config
from glc.datasets.clips import Split
from glc.datasets.frame_sources import FrameSource
from glc.datasets.inputs import InputRegistrations, apply_view
from glc.datasets.sampling import Window, WindowSampler
from glc.datasets.transforms import View, get_evaluation_view, sample_training_view
from glc.structures import MEASURED_GAZE_TYPES, Batch, GazeType


class ClipDataset(Dataset[Batch]):
    """A map-style dataset of windows. Each sample is a `Batch` without the batch dimension.

    In training, each clip gives one random window with a random scale, crop and flip.
    `dataset[index]` draws them from torch's global generator. `dataset[epoch, index]` depends only
    on RNG_SEED, `epoch` and `index`, so that training resumes exactly. In evaluation, each clip
    gives TEST.NUM_ENSEMBLE_VIEWS fixed windows.

    `glc.build_dataset` builds one from a config. To change the samples, override `sample`. To
    change the augmentation, override `augmented`.

    Args:
        cfg: The config, whose DATA keys set the window length and the augmentation.
        split: The clips.
        source: The source of their frames: videos or a pack.
        training: Whether windows are random and augmented.

    Attributes:
        clips: The clips of `split`. `Batch.clip` and every `clip_index` refer to this list.
        windows_per_clip: The number of consecutive samples that belong to each clip.
    """

    def __init__(self, cfg: Config, split: Split, source: FrameSource, training: bool) -> None:
        self.cfg = cfg
        self.split = split
        self.source = source
        self.training = training
        self.clips = split.clips
        self.windows_per_clip = 1 if training else cfg.TEST.NUM_ENSEMBLE_VIEWS
        self._input_registrations = InputRegistrations(cfg.DATA.INPUTS)
        # A lookup table, indexed by GazeType.
        self._is_labeled_type = np.isin(np.arange(256), MEASURED_GAZE_TYPES)
        self._is_labeled_type[GazeType.BLINK] = cfg.DATA.BLINK_LABEL == "gaussian"

    def __len__(self) -> int:
        return len(self.clips) * self.windows_per_clip

    def __getitem__(self, key: int | tuple[int, int]) -> Batch:
        epoch, index = key if isinstance(key, tuple) else (None, key)
        # Indexing a range resolves a negative index, and raises IndexError past the end.
        clip_index, window_index = divmod(range(len(self))[index], self.windows_per_clip)
        if not self.training:
            return self.sample(clip_index, self.get_test_windows(clip_index)[window_index])
        if epoch is None:
            epoch = int(torch.randint(2**62, ()))
        rng = np.random.default_rng([self.cfg.RNG_SEED, epoch, clip_index])
        return self.augmented(clip_index, self.sample_training_window(clip_index, rng), rng)

    def get_test_windows(self, clip_index: int) -> list[Window]:
        """Return the TEST.NUM_ENSEMBLE_VIEWS evaluation windows of a clip."""
        return WindowSampler.from_clip(self.cfg, self.clips[clip_index]).get_test_windows()

    def sample_training_window(self, clip_index: int, rng: np.random.Generator) -> Window:
        """Draw a window of a clip, with a uniformly random start frame."""
        sampler = WindowSampler.from_clip(self.cfg, self.clips[clip_index])
        return sampler.get_window_from(int(rng.choice(sampler.get_start_frames())))

    def sample_training_view(
        self, clip_index: int, window: Window, rng: np.random.Generator
    ) -> View:
        """Draw a scale, crop and flip that keep the window's gaze inside the crop."""
        xy, types = window.gaze
        labeled_xy = xy[self._is_labeled_type[types]]
        return sample_training_view(self.cfg, self.clips[clip_index].size, labeled_xy, rng)

    def augmented(self, clip_index: int, window: Window, rng: np.random.Generator) -> Batch:
        """Return the training sample of a window: `sample`, with a random view.

        Args:
            clip_index: The clip's index in `clips`.
            window: The frames to read. Its view is replaced.
            rng: The generator of this sample. Randomness from elsewhere breaks exact resuming.
        """
        view = self.sample_training_view(clip_index, window, rng)
        return self.sample(clip_index, window._replace(view=view))

    def read_input(self, clip_index: int, window: Window) -> np.ndarray:
        """Return the window's frames in its view, as (T, H, W, 3) uint8 RGB."""
        return window.view.pixels(self.source.read(self.clips[clip_index], window.frames.tolist()))

    def read_extra_inputs(self, clip_index: int, window: Window) -> dict[str, Tensor]:
        """Return the window's DATA.INPUTS in its view, as float32 (T, ...) by name."""
        if not self.cfg.DATA.INPUTS:
            return {}
        clip = self.clips[clip_index]
        rows = self.source.read_inputs(clip, window.frames.tolist(), self.cfg.DATA.INPUTS)
        return apply_view(rows, window.view)

    def sample(self, clip_index: int, window: Window) -> Batch:
        """Read a window and its labels.

        Args:
            clip_index: The clip's index in `clips`.
            window: The frames to read, and the view to apply to both the frames and the gaze.

        Returns:
            A `Batch` without the batch dimension: `frames` is (T, H, W, 3) and `gaze` is (T, 2).
        """
        clip = self.clips[clip_index]
        xy, types = window.gaze
        region = window.view.get_region_in(get_evaluation_view(self.cfg, clip.size))
        return Batch(
            frames=torch.from_numpy(self.read_input(clip_index, window)),
            gaze=torch.from_numpy(window.view.frame_to_view(xy)),
            gaze_type=torch.from_numpy(types),
            labelled=torch.from_numpy(self._is_labeled_type[types]),
            action=torch.tensor(clip.action),
            clip=torch.tensor(clip_index),
            weight=torch.tensor(1.0),
            region=torch.from_numpy(region),
            inputs=self.read_extra_inputs(clip_index, window),
        )

    def get_view_fixations(self) -> list[np.ndarray]:
        """Return each clip's (n, 2) fixations, normalized to its evaluation view."""
        return [
            get_evaluation_view(self.cfg, clip.size).frame_to_view(clip.gaze.fixations)
            for clip in self.clips
        ]

    def select_clips(self, clip_indices: Iterable[int], training: bool) -> "ClipDataset":
        """Return a dataset of the same class with only these clips, augmented if `training`."""
        split = Split(
            [self.clips[index] for index in clip_indices], is_synthetic=self.split.is_synthetic
        )
        return type(self)(self.cfg, split, self.source, training)

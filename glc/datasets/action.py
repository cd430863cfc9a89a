"""The dataset and the augmentation for action recognition.

All frames of a window receive the same augmentation, which depends only on the `rng` argument.
"""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate
from torchvision.transforms import v2

from glc.cache import Arrays
from glc.config import Config
from glc.datasets.clips import Gaze, Split
from glc.datasets.dataset import ClipDataset
from glc.datasets.frame_sources import FrameSource
from glc.datasets.inputs import transform_inputs
from glc.datasets.rand_augment import apply_rand_augment, seed_global_rngs
from glc.datasets.sampling import Window
from glc.datasets.transforms import get_scaled_size, resize_image
from glc.errors import GlcError
from glc.structures import Batch

# Erased pixels are drawn from N(0, 1) in the model's normalized input space.
NOISE_MEAN = 0.45 * 255
NOISE_STD = 0.225 * 255


def _erase_random_box(video: Tensor) -> Tensor:
    """Fill one box of (T, 3, H, W) with noise. As channels, the frames get different noise."""
    erase = v2.RandomErasing(p=1, scale=(0.02, 1 / 3), ratio=(0.3, 1 / 0.3), value="random")
    erased = erase((video.flatten(0, 1) - NOISE_MEAN) / NOISE_STD)
    return (erased * NOISE_STD + NOISE_MEAN).round().clamp(0, 255).byte().view(video.shape)


def _crop_and_flip(cfg: Config, video: Tensor) -> tuple[Tensor, bool]:
    """Return a random resized crop of (T, C, H, W), and whether it has been flipped."""
    crop = v2.RandomResizedCrop(cfg.DATA.TRAIN_CROP_SIZE, (cfg.AUG.MIN_AREA, 1), antialias=False)
    video = crop(video)
    is_flipped = cfg.DATA.RANDOM_FLIP and bool(torch.rand(1) < 0.5)
    return video.flip(3) if is_flipped else video, is_flipped


def augment_window(
    cfg: Config, frames: np.ndarray, inputs: Arrays, rng: np.random.Generator
) -> tuple[np.ndarray, dict[str, Tensor]]:
    """Apply RandAugment, a random resized crop, a horizontal flip and random erasing.

    Args:
        cfg: The config, whose AUG keys set the strength.
        frames: (T, H, W, 3) uint8 RGB.
        inputs: The rows (T, ...) of the extra inputs, which get only the geometric transforms.
        rng: The source of all randomness.

    Returns:
        (T, S, S, 3) uint8 RGB, where S is DATA.TRAIN_CROP_SIZE, and the transformed inputs.
    """
    rand_augment_seed, crop_seed = rng.integers(2**32, size=2).tolist()
    if cfg.AUG.NUM_OPS:
        frames = apply_rand_augment(frames, cfg.AUG.NUM_OPS, rand_augment_seed)
    with seed_global_rngs(crop_seed):
        video, is_flipped = _crop_and_flip(cfg, torch.from_numpy(frames).movedim(3, 1))
        if rng.random() < cfg.AUG.RE_PROB:
            video = _erase_random_box(video)

    def transform_images(images: np.ndarray) -> np.ndarray:
        size = (frames.shape[2], frames.shape[1])
        images = np.stack([resize_image(image, size) for image in images])
        if cfg.AUG.NUM_OPS:
            images = apply_rand_augment(images, cfg.AUG.NUM_OPS, rand_augment_seed)
        with seed_global_rngs(crop_seed):
            cropped, _ = _crop_and_flip(cfg, torch.from_numpy(images)[:, None])
        return cropped[:, 0].numpy()

    return video.movedim(1, 3).numpy(), transform_inputs(inputs, transform_images, is_flipped)


class ActionDataset(ClipDataset):
    """Clips with action labels.

    A training sample has AUG.NUM_SAMPLE augmented copies of one window, so its `frames` are
    (copies, T, H, W, 3). It has no gaze labels, because the augmentation does not transform them.
    """

    def __init__(self, cfg: Config, split: Split, source: FrameSource, training: bool) -> None:
        super().__init__(cfg, split, source, training)
        for clip in self.clips:
            if clip.action < 0:
                raise GlcError(
                    f"Clip {clip.name} has no action label, which TASK action requires. In an "
                    "EGTEA split file, the label follows the clip name and counts from 1."
                )
            if clip.action >= cfg.MODEL.NUM_CLASSES:
                raise GlcError(
                    f"Clip {clip.name} has action label {clip.action + 1} (counted from 1), but "
                    f"MODEL.NUM_CLASSES is {cfg.MODEL.NUM_CLASSES}."
                )

    def augmented(self, clip_index: int, window: Window, rng: np.random.Generator) -> Batch:
        clip = self.clips[clip_index]
        # Resize to the scale that a pack stores, so that packs and videos give the same samples.
        size = get_scaled_size(self.cfg, clip.size, self.cfg.DATA.TRAIN_JITTER_SCALES[1])
        images = self.source.read(clip, window.frames.tolist())
        frames = np.stack([resize_image(image, size) for image in images])
        inputs = self.source.read_inputs(clip, window.frames.tolist(), self.cfg.DATA.INPUTS)
        copies = [
            augment_window(self.cfg, frames, inputs, rng) for _ in range(self.cfg.AUG.NUM_SAMPLE)
        ]
        frame_copies, input_copies = zip(*copies, strict=True)
        xy, types = Gaze.untracked(len(frames))
        return Batch(
            frames=torch.from_numpy(np.stack(frame_copies)),
            gaze=torch.from_numpy(xy),
            gaze_type=torch.from_numpy(types),
            labelled=torch.zeros(len(frames), dtype=torch.bool),
            action=torch.tensor(clip.action),
            clip=torch.tensor(clip_index),
            weight=torch.tensor(1.0),
            inputs=default_collate(list(input_copies)),
        )

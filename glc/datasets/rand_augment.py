"""timm's RandAugment for video, with its geometric operations in OpenCV.

Pillow's bicubic warp would take twice as long as all other augmentation together.
"""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import cv2
import numpy as np
import torch
from PIL import Image

GEOMETRIC_OPERATIONS = ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel")
FILL_COLOR = (128, 128, 128)


@contextmanager
def seed_global_rngs(seed: int) -> Iterator[None]:
    """Seed the global generators, which timm and torchvision draw from, and restore them after."""
    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


def _get_inverse_affine(name: str, amount: float, size: tuple[int, int]) -> np.ndarray:
    """Return the (2, 3) matrix from output to input pixel centers of a geometric operation."""
    width, height = size
    if name == "Rotate":
        return cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), -amount, 1)
    matrices = {
        "ShearX": [[1, amount, amount / 2], [0, 1, 0]],
        "ShearY": [[1, 0, 0], [amount, 1, amount / 2]],
        "TranslateXRel": [[1, 0, amount * width], [0, 1, 0]],
        "TranslateYRel": [[1, 0, 0], [0, 1, amount * height]],
    }
    return np.array(matrices[name], float)


def _warp_image(name: str, image: Image.Image, amount: float, **_options: object) -> Image.Image:
    """Warp an RGB frame bicubically with gray borders, or an input bilinearly with zeros."""
    is_frame = image.mode == "RGB"
    warped = cv2.warpAffine(
        np.asarray(image),
        _get_inverse_affine(name, amount, image.size),
        image.size,
        flags=cv2.WARP_INVERSE_MAP | (cv2.INTER_CUBIC if is_frame else cv2.INTER_LINEAR),
        borderValue=FILL_COLOR if is_frame else 0,
    )
    return Image.fromarray(warped)


def apply_rand_augment(frames: np.ndarray, operation_count: int, seed: int) -> np.ndarray:
    """Apply RandAugment to uint8 frames (T, H, W, 3), or its geometry to an input (T, H, W).

    The recipe specifies timm's 15 operations. Those of torchvision's RandAugment differ.
    """
    from timm.data import rand_augment_transform

    transform = rand_augment_transform(f"rand-m7-n{operation_count}-mstd0.5-inc1", {})
    for operation in transform.ops:
        if operation.name in GEOMETRIC_OPERATIONS:
            operation.aug_fn = partial(_warp_image, operation.name)
        elif frames.ndim == 3:
            # It stays in the list, so that the random draws equal those of the frames.
            operation.aug_fn = lambda image, *_args, **_kwargs: image
    augmented = []
    for frame in frames:
        with seed_global_rngs(seed):
            augmented.append(np.asarray(transform(Image.fromarray(frame))))
    return np.stack(augmented)

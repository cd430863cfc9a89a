"""The baselines: the model, loader and scoring as the authors' release does them."""

from collections.abc import Callable, Iterable

import av
import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

import glc
from glc.config import Config
from glc.datasets.clips import Clip
from glc.losses import compute_kl_prediction_label
from glc.metrics import make_gaze_labels
from glc.models.convert import to_slowfast_key
from tests.golden import plain_model


def build_weights(cfg: Config, device: str) -> dict[str, Tensor]:
    state = glc.build_model(cfg).to(device).state_dict()
    return {to_slowfast_key(name): tensor for name, tensor in state.items()}


def enable_gradients(state: dict[str, Tensor]) -> list[Tensor]:
    return [t.requires_grad_() for name, t in state.items() if "running" not in name and t.ndim]


def build_train_step(
    cfg: Config, device: str, bfloat16: bool = False
) -> Callable[[Tensor, Tensor], float]:
    """Return a step on (video, gaze). Like the authors' float32 step, it reads its loss back."""
    state = build_weights(cfg, device)
    parameters = enable_gradients(state)
    optimizer = torch.optim.AdamW(parameters, 1e-6, weight_decay=0.05)

    def step(video: Tensor, gaze: Tensor) -> float:
        with torch.autocast(device, torch.bfloat16, bfloat16):
            logits, _ = plain_model.forward(state, video.to(device))
        predicted = plain_model.compute_log_probabilities(logits.float())
        loss = compute_kl_prediction_label(
            predicted, make_gaze_labels(gaze.to(device), predicted.shape[2:])
        ).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.item()

    return step


def resize_and_crop(video: Tensor, rng: np.random.Generator) -> Tensor:
    """Float (3, T, H, W) -> a training crop."""
    scale = int(rng.integers(256, 321)) / min(video.shape[2:])
    video = F.interpolate(
        video, [max(int(side * scale), 256) for side in video.shape[2:]], mode="bilinear"
    )
    top, left = (int(rng.integers(side - 255)) for side in video.shape[2:])
    return video[:, :, top : top + 256, left : left + 256]


def load_sample(clip: Clip, rng: np.random.Generator) -> Tensor:
    """Seek, decode 64 frames, convert and stack them all, keep 8, normalize, resize and crop."""
    first, frames = clip.start + int(rng.integers(len(clip) - 63)), []
    with av.open(str(clip.video)) as container:
        container.seek(int(first / clip.fps * av.time_base))
        for frame in container.decode(video=0):
            if round(frame.time * clip.fps) >= first:
                frames.append(frame)
            if len(frames) == 64:
                break
    stacked = torch.as_tensor(np.stack([frame.to_rgb().to_ndarray() for frame in frames]))
    video = (stacked[::9].float() / 255 - 0.45) / 0.225
    return resize_and_crop(video.permute(3, 0, 1, 2), rng)


def score_batches(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[float, float, float]:
    """Keep every map, sweep the thresholds over them all, then go frame by frame: F1, AAE, AUC."""
    maps, gazes = (torch.cat(parts).flatten(0, 1) for parts in zip(*batches, strict=True))
    maps, true = maps.exp(), (make_gaze_labels(gazes, (64, 64)) > 0.001).int()
    minimum, maximum = maps.amin((1, 2), True), maps.amax((1, 2), True)
    scaled, thresholds = (maps - minimum) / (maximum - minimum + 1e-6), torch.linspace(0, 0.02, 11)
    chosen = torch.stack([(scaled > threshold).int() for threshold in thresholds])
    hits = (chosen * true).sum((2, 3))
    recall, precision = (
        (hits / true.sum((1, 2))).mean(1),
        (hits / (chosen.sum((2, 3)) + 1e-6)).mean(1),
    )
    angles, areas = [], []
    for frame, (x, y) in zip(scaled.numpy(), gazes.tolist(), strict=True):
        row, column = ndimage.center_of_mass(frame)
        depth = 32 / np.tan(np.pi / 6)
        a, b = np.array([row - 32, column - 32, depth]), np.array([64 * y - 32, 64 * x - 32, depth])
        angles.append(np.degrees(np.arctan2(np.linalg.norm(np.cross(a, b)), a @ b)))
        impulse = np.zeros((64, 64))
        impulse[int(row), int(column)] = 1
        blurred = ndimage.gaussian_filter(impulse, 3.2)
        areas.append((blurred <= blurred[round(63 * y), round(63 * x)]).mean())
    f1 = (2 * recall * precision / (recall + precision + 1e-6)).max()
    return float(f1), float(np.mean(angles)), float(np.mean(areas))

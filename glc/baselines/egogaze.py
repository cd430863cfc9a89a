"""EgoGaze (Li, Fathi and Rehg, 2013): random forests regress gaze from head and hand features.

Hand masks come from a small trained segmenter, or from files. The regressed points of a window
are then smoothed within fixations.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from glc.baselines import check_model_arg
from glc.baselines.external import ImageSequence, find_clip_file, list_candidate_paths
from glc.baselines.flow import compute_optical_flow
from glc.config import Config
from glc.datasets.clips import Clip
from glc.datasets.dataset import ClipDataset
from glc.datasets.sampling import Window, WindowSampler
from glc.errors import GlcError
from glc.fileio import expand_path
from glc.metrics.heatmaps import get_label_grid
from glc.models.interface import (
    GazeModel,
    get_model_args,
    normalise,
    points_to_log_probabilities,
    register_model,
)
from glc.structures import Batch, GazeType

log = logging.getLogger(__name__)
TREE_COUNT = 100
MIN_LEAF_SAMPLES = 5
MIN_HAND_AREA = 0.004  # as a fraction of the frame. A smaller region is noise.
MAX_HAND_AREA = 0.2  # a larger region is two touching hands
SMOOTHING_ITERATIONS = 10
MIN_ERROR = 1e-3  # as a fraction of the view's side. It keeps the covariance and radius positive.
# Slices of the result of `compute_frame_features`.
HEAD_MOTION = slice(0, 2)
MANIPULATION_POINT = slice(5, 7)


def import_random_forest() -> type:
    """Return scikit-learn's `RandomForestRegressor`, which is an optional dependency."""
    try:
        from sklearn.ensemble import RandomForestRegressor
    except ImportError:
        raise GlcError(
            "Training EgoGaze requires scikit-learn. Run: pip install scikit-learn"
        ) from None
    return RandomForestRegressor


class RandomForest(nn.Module):
    """A regression forest that scikit-learn fits, and that is stored and evaluated as tensors.

    The nodes of all trees are concatenated. A leaf is its own child.
    """

    roots: Tensor  # (trees,)
    children_of: Tensor  # (nodes, 2): the child for feature <= threshold, then the other
    feature: Tensor  # (nodes,)
    threshold: Tensor  # (nodes,)
    value: Tensor  # (nodes, outputs)

    def __init__(self) -> None:
        super().__init__()
        for name in ("roots", "children_of", "feature"):
            self.register_buffer(name, torch.empty(0, dtype=torch.int32))
        self.register_buffer("threshold", torch.empty(0, dtype=torch.float64))
        self.register_buffer("value", torch.empty(0))

    @property
    def is_fitted(self) -> bool:
        return len(self.roots) > 0

    def fit(
        self, features: np.ndarray, targets: np.ndarray, tree_count: int, seed: int
    ) -> np.ndarray:
        """Fit to features (N, F) and targets (N, D). Return the out-of-bag predictions (N, D)."""
        regressor = import_random_forest()(
            tree_count,
            min_samples_leaf=MIN_LEAF_SAMPLES,
            oob_score=True,
            random_state=seed,
            n_jobs=torch.get_num_threads(),
        ).fit(features, targets)
        trees = [estimator.tree_ for estimator in regressor.estimators_]
        roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        children = []
        for root, tree in zip(roots, trees, strict=True):
            pairs = np.stack([tree.children_left, tree.children_right], 1)  # -1 for a leaf
            children.append(root + np.where(pairs < 0, np.arange(len(pairs))[:, None], pairs))
        for name, arrays in {
            "roots": [roots],
            "children_of": children,
            "feature": [tree.feature.clip(0) for tree in trees],
            "threshold": [tree.threshold for tree in trees],
            "value": [tree.value[..., 0] for tree in trees],
        }.items():
            setattr(self, name, torch.from_numpy(np.concatenate(arrays)).to(getattr(self, name)))
        return np.asarray(regressor.oob_prediction_)

    def forward(self, features: Tensor) -> Tensor:
        """Map features (N, F) to predictions (N, D)."""
        nodes = self.roots.expand(len(features), -1)
        while True:
            is_above = features.gather(1, self.feature[nodes].long()) > self.threshold[nodes]
            children = self.children_of[nodes, is_above.int()]
            if not (children > nodes).any():
                return self.value[nodes].mean(1)
            nodes = children.maximum(nodes)  # indices only increase, so corrupt weights cannot loop


def get_mask_directory(cfg: Config) -> Path:
    """Return MODEL.ARGS.masks, which must exist."""
    directory = expand_path(str(cfg.MODEL.ARGS["masks"]))
    check_model_arg("masks", str(directory), directory.is_dir(), "a directory of hand masks")
    return directory


def read_masks(cfg: Config, clip: Clip, window: Window) -> np.ndarray:
    """Return the boolean hand masks (T, H, W) of a window's frames, cropped by its view."""
    path, offset = find_clip_file(get_mask_directory(cfg), clip, [""])
    images = ImageSequence(path)
    masks = [images[offset + index] for index in window.frames.tolist()]
    binarized = [255 * (mask > mask.max() / 2).astype(np.uint8) for mask in masks]
    return window.view.pixels(binarized) > 127


class MaskDataset(ClipDataset):
    """Samples only frames that have a hand mask, and adds the masks (T, H, W) as `Batch.extras`."""

    @cached_property
    def frames_with_masks(self) -> dict[int, list[int]]:
        """The frame indices by clip index. Clips without masks are omitted."""
        directory = get_mask_directory(self.cfg)
        frames_by_clip = {}
        for clip_index, clip in enumerate(self.clips):
            for path, offset in list_candidate_paths(directory, clip, [""]).items():
                stored = ImageSequence(path).paths
                if frames := [i - offset for i in stored if 0 <= i - offset < len(clip)]:
                    frames_by_clip[clip_index] = frames
        return frames_by_clip

    def augmented(self, clip_index: int, window: Window, rng: np.random.Generator) -> Batch:
        if clip_index not in self.frames_with_masks:
            clip_index = int(rng.choice(list(self.frames_with_masks)))
        frames = rng.choice(self.frames_with_masks[clip_index], len(window.frames))
        window = Window(frames, frames, window.view, self.clips[clip_index])
        return super().augmented(clip_index, window, rng)

    def sample(self, clip_index: int, window: Window) -> Batch:
        sample = super().sample(clip_index, window)
        if not self.training:
            return sample
        masks = read_masks(self.cfg, self.clips[clip_index], window)
        return sample._replace(extras=torch.from_numpy(masks))


class HandSegmenter(nn.Sequential):
    """A small fully convolutional network from video (B, 3, T, H, W) to logits (B, T, H, W)."""

    def __init__(self) -> None:
        super().__init__()
        in_channels = 3
        for width, stride, dilation in [(16, 2, 1), (32, 2, 1), (32, 1, 2), (32, 1, 4), (32, 1, 1)]:
            conv = nn.Conv2d(in_channels, width, 3, stride, padding=dilation, dilation=dilation)
            self.extend([conv, nn.GroupNorm(4, width), nn.ReLU()])
            in_channels = width
        self.append(nn.Conv2d(in_channels, 1, 1))

    def forward(self, video: Tensor) -> Tensor:
        logits = super().forward(normalise(video).transpose(1, 2).flatten(0, 1)).float()
        return F.interpolate(logits, video.shape[3:], mode="bilinear").view(video[:, 0].shape)


class HandConfiguration(IntEnum):
    LEFT = 0
    RIGHT = 1
    SEPARATE = 2
    INTERSECTING = 3


def locate_hands(mask: np.ndarray) -> tuple[HandConfiguration, np.ndarray] | None:
    """Find the one or two largest regions of a hand mask (H, W).

    Returns:
        Their configuration and the manipulation point (2,) in [0, 1], which is the mean of their
        topmost points. None if the mask has no hands.
    """
    _, labels, stats, centroids = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    areas = stats[:, cv2.CC_STAT_AREA] / mask.size
    hands = [label for label in 1 + np.argsort(-areas[1:])[:2] if areas[label] >= MIN_HAND_AREA]
    if not hands:
        return None
    tops = stats[:, cv2.CC_STAT_TOP]
    tips = [(np.flatnonzero(labels[tops[hand]] == hand).mean(), tops[hand]) for hand in hands]
    if len(hands) == 2:
        configuration = HandConfiguration.SEPARATE
    elif areas[hands[0]] > MAX_HAND_AREA:
        configuration = HandConfiguration.INTERSECTING
    else:
        is_left = centroids[hands[0], 0] < mask.shape[1] / 2
        configuration = HandConfiguration.LEFT if is_left else HandConfiguration.RIGHT
    return configuration, np.mean(tips, 0) / mask.shape[::-1]


def compute_frame_features(flow: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compute the forests' input for one frame.

    Args:
        flow: Optical flow (H, W, 2), as a fraction of the view's side.
        mask: The boolean hand mask (H, W).

    Returns:
        Features (7,): head motion (2), hand motion (2), hand configuration (1) and manipulation
        point (2). Without hands, the last five are NaN.
    """
    head_motion = np.zeros(2) if mask.all() else np.median(flow[~mask], 0)
    hands = locate_hands(mask)
    if hands is None:
        return np.array([*head_motion, *np.full(5, np.nan)], np.float32)
    configuration, point = hands
    hand_motion = flow[mask].mean(0) - head_motion
    return np.array([*head_motion, *hand_motion, configuration, *point], np.float32)


def smooth_fixations(regressed: np.ndarray, covariance: np.ndarray, radius: float) -> np.ndarray:
    """Alternate between detecting fixations and moving their points toward each other.

    Args:
        regressed: The forests' gaze points (T, 2).
        covariance: The covariance (2, 2) of their errors.
        radius: A point is a fixation if both of its neighbors are within this distance.

    Returns:
        The smoothed points (T, 2).
    """
    identity = np.eye(len(regressed))
    precision = np.kron(identity, np.linalg.inv(covariance))
    difference = np.diff(identity, axis=0)
    gaze = regressed
    for _ in range(SMOOTHING_ITERATIONS):
        step_lengths = np.linalg.norm(difference @ gaze, axis=1)
        is_short_step = np.pad(step_lengths <= radius, 1, constant_values=True)
        is_fixation = (is_short_step[:-1] & is_short_step[1:]).astype(float)
        penalty = difference.T * (is_fixation[:-1] + is_fixation[1:]) @ difference / radius**2
        system = precision + np.kron(penalty, np.eye(2))
        gaze = np.linalg.solve(system, precision @ regressed.ravel()).reshape(-1, 2)
    return gaze


class EgoGaze(GazeModel):
    """Gradient descent trains only the segmenter. `fit` then fits the forests and the smoothing.

    Args:
        masks: The directory of hand masks. Without it, only head motion is used.
        segmenter: Whether the masks train a segmenter. Otherwise every frame requires a mask.
        windows: The number of windows per clip that the forests are fitted to.
    """

    covariance: Tensor  # (2, 2) of the forests' errors
    radius: Tensor  # the 95th percentile of the step lengths within fixations

    def __init__(self, *, masks: str = "", segmenter: bool = True, windows: int = 3) -> None:
        super().__init__()
        is_valid = isinstance(windows, int) and windows >= 1
        check_model_arg("windows", windows, is_valid, "a positive integer")
        self.segmenter = HandSegmenter() if masks and segmenter else None
        self.reads_masks = bool(masks and not segmenter)
        self.windows_per_clip = windows
        self.has_warned = False
        self.head_forest = RandomForest()  # for frames without hands
        self.hand_forest = RandomForest()
        self.register_buffer("covariance", torch.eye(2))
        self.register_buffer("radius", torch.tensor(MIN_ERROR))

    def forward(self, video: Tensor) -> Tensor:
        return self.predict_windows(video, [None] * len(video))

    def predict_windows(self, video: Tensor, windows: Sequence[Window | None]) -> Tensor:
        gaze = torch.stack(list(map(self._predict_points, video, windows)))
        return points_to_log_probabilities(gaze, get_label_grid(video.shape[3:]))

    def training_set(self, dataset: ClipDataset) -> ClipDataset:
        import_random_forest()  # fails before training, not after the last epoch
        if self.segmenter is None:
            return dataset
        mask_dataset = MaskDataset(dataset.cfg, dataset.split, dataset.source, training=True)
        if not mask_dataset.frames_with_masks:
            example = get_mask_directory(self.cfg) / dataset.clips[0].name / "000000.png"
            raise GlcError(f"MODEL.ARGS.masks has no mask of a training clip, such as {example}.")
        return mask_dataset

    def loss(self, batch: Batch) -> Tensor:
        assert self.segmenter is not None  # it has the only parameters
        return F.binary_cross_entropy_with_logits(
            self.segmenter(batch.video), batch.extras.float(), reduction="none"
        ).mean((1, 2, 3))

    def fit(self, dataset: ClipDataset) -> None:
        clip_count = len(dataset.clips)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            results = pool.map(partial(self._collect_examples, dataset), range(clip_count))
            examples = list(chain.from_iterable(tqdm(results, total=clip_count, unit="clip")))
        features, gaze, step_lengths = map(np.concatenate, zip(*examples, strict=True))
        if len(gaze) < MIN_LEAF_SAMPLES:
            raise GlcError(
                f"EgoGaze requires at least {MIN_LEAF_SAMPLES} training frames with gaze labels, "
                f"but there are {len(gaze)}."
            )
        seed = self.cfg.RNG_SEED
        regressed = self.head_forest.fit(features[:, HEAD_MOTION], gaze, TREE_COUNT, seed)
        has_hands = np.isfinite(features).all(1)
        if has_hands.sum() >= MIN_LEAF_SAMPLES:
            regressed[has_hands] = self.hand_forest.fit(
                features[has_hands], gaze[has_hands], TREE_COUNT, seed
            )
        elif not self.has_warned:
            log.warning("EgoGaze found no hands in training, and uses head motion alone.")
        covariance = np.cov((regressed - gaze).T) + MIN_ERROR**2 * np.eye(2)
        self.covariance.copy_(torch.from_numpy(covariance))
        radius = float(np.percentile(step_lengths, 95)) if len(step_lengths) else 0
        self.radius.fill_(max(radius, MIN_ERROR))

    def _collect_examples(
        self, dataset: ClipDataset, clip_index: int
    ) -> list[tuple[np.ndarray, ...]]:
        """Return each window's features (N, 7), gaze (N, 2) and step lengths within fixations."""
        clip = dataset.clips[clip_index]
        fixation_ids = np.cumsum(clip.gaze.type != GazeType.FIXATION)
        sampler = WindowSampler.from_clip(self.cfg, clip)
        starts = sampler.get_start_frames()
        starts = starts[np.linspace(0, len(starts) - 1, self.windows_per_clip).astype(int)]
        examples: list[tuple[np.ndarray, ...]] = []
        for window in map(sampler.get_window_from, np.unique(starts)):
            sample = dataset.sample(clip_index, window)
            features = self._compute_features(sample.video, window)
            gaze = sample.gaze.numpy()
            is_new = np.diff(window.labels, prepend=-1) > 0  # a short clip repeats its last frame
            is_fixation_step = (
                (window.gaze.type[:-1] == GazeType.FIXATION)
                & (np.diff(fixation_ids[window.labels]) == 0)
                & is_new[1:]
            )
            step_lengths = np.linalg.norm(np.diff(gaze, axis=0), axis=1)
            is_used = sample.labelled.numpy() & is_new
            examples.append((features[is_used], gaze[is_used], step_lengths[is_fixation_step]))
        return examples

    @torch.no_grad()
    def _compute_features(self, video: Tensor, window: Window | None) -> np.ndarray:
        """Map one window's video (3, T, H, W) to features (T, 7)."""
        if self.segmenter is not None:
            masks = (self.segmenter(video[None].to(self.radius.device))[0] > 0).cpu().numpy()
        elif self.reads_masks and window and window.clip:
            masks = read_masks(self.cfg, window.clip, window)
        else:
            masks = np.zeros(video.shape[1:], bool)
            if not self.has_warned:
                self.has_warned = True
                log.warning("EgoGaze has no hand masks for this video, and uses head motion alone.")
        flow = compute_optical_flow(video[None].cpu())[0].movedim(0, -1).numpy() / video.shape[-1]
        return np.stack(list(map(compute_frame_features, flow, masks)))

    def _predict_points(self, video: Tensor, window: Window | None) -> Tensor:
        """Map one window's video (3, T, H, W) to gaze points (T, 2) in [0, 1]."""
        features = torch.from_numpy(self._compute_features(video, window)).to(self.radius.device)
        if not self.head_forest.is_fitted:  # validation during training scores the segmenter
            return features[:, MANIPULATION_POINT].nan_to_num(0.5)
        regressed = self.head_forest(features[:, HEAD_MOTION])
        if self.hand_forest.is_fitted:
            has_hands = features.isfinite().all(1)
            regressed[has_hands] = self.hand_forest(features[has_hands])
        gaze = smooth_fixations(
            regressed.cpu().numpy(), self.covariance.cpu().numpy(), float(self.radius)
        )
        return torch.from_numpy(gaze).to(features)


@register_model("egogaze")
def build_egogaze(cfg: Config) -> EgoGaze:
    return EgoGaze(**get_model_args(cfg, EgoGaze))

"""SimpleGaze, Deep Gaze, Gaze MLE and Joint Learning: one RGB and one optical flow stream.

Attention Transition also builds and loads its streams with the functions here.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glc.baselines import check_model_arg
from glc.baselines.flow import FlowDataset, compute_optical_flow, get_batch_flow
from glc.config import Config
from glc.datasets.dataset import ClipDataset
from glc.errors import GlcError
from glc.metrics.heatmaps import (
    find_peaks,
    get_label_grid,
    make_gaze_labels,
    resize_log_probabilities,
)
from glc.models.gaze_loss import apply_loss
from glc.models.interface import (
    GazeModel,
    Loss,
    get_model_args,
    log_softmax_per_frame,
    register_model,
    to_unit_range,
)
from glc.structures import Batch, GazeType

KINETICS_MEAN = (0.43216, 0.394666, 0.37645)
KINETICS_STD = (0.22803, 0.22145, 0.216989)
# Indices into S3D's `features`.
STAGE_3_POOL = 7
STAGE_4_POOL = 13
STAGE_5_START = 14


def build_stream(
    build_backbone: Callable[[], nn.Sequential], in_channels: int, narrow: int
) -> nn.Sequential:
    """Build a randomly initialized variant of a torchvision backbone.

    Args:
        build_backbone: Returns the backbone for RGB input. Only its architecture is used.
        in_channels: The number of input channels.
        narrow: The divisor of every layer's channel count.
    """
    is_valid = isinstance(narrow, int) and narrow in (1, 2, 4, 8)  # divides all S3D and VGG widths
    check_model_arg("narrow", narrow, is_valid, "1, 2, 4 or 8")
    with torch.device("meta"):
        stream = build_backbone()
    for name, layer in list(stream.named_modules()):
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            conv = type(layer)(
                in_channels if layer.in_channels == 3 else layer.in_channels // narrow,
                layer.out_channels // narrow,
                layer.kernel_size,  # type: ignore[arg-type]
                layer.stride,  # type: ignore[arg-type]
                layer.padding,  # type: ignore[arg-type]
                bias=layer.bias is not None,
            )
            stream.set_submodule(name, conv)
        elif isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            stream.set_submodule(name, type(layer)(layer.num_features // narrow, layer.eps))
    return stream


def load_torchvision_features(
    streams: list[nn.Sequential], tensors: Mapping[str, Tensor], backbone_name: str
) -> str:
    """Load a torchvision model's `features` into each stream, and return a summary for the log.

    A flow stream's first kernel is the pretrained one's mean over RGB, repeated for each channel.
    """
    for stream in streams:
        state_dict = stream.state_dict()
        first_name = next(iter(state_dict))
        for name, expected in state_dict.items():
            if name.endswith("num_batches_tracked"):  # older checkpoints lack it
                continue
            tensor = tensors.get(f"features.{name}")
            if tensor is None:
                raise GlcError(
                    f"it lacks features.{name}, so it is not torchvision's {backbone_name}."
                )
            if name == first_name and tensor.ndim > 1 and expected.shape[1] != 3:
                tensor = tensor.mean(1, keepdim=True).repeat_interleave(expected.shape[1], 1)
            if tensor.shape != expected.shape:
                raise GlcError(
                    f"features.{name} has shape {tuple(tensor.shape)}, and the model expects "
                    f"{tuple(expected.shape)}. {backbone_name} weights require MODEL.ARGS.narrow 1."
                )
            state_dict[name] = tensor
        stream.load_state_dict(state_dict)
    return f"torchvision's {backbone_name}, loaded into the RGB and flow streams"


def standardize_video(video: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    """Scale RGB video (B, 3, T, H, W) to [0, 1], then standardize each channel."""
    video = to_unit_range(video)
    shift, scale = (video.new_tensor(values).view(3, 1, 1, 1) for values in (mean, std))
    return (video - shift) / scale


def _build_s3d(layer_count: int, stride: int, frames_per_map: int) -> nn.Sequential:
    """Return S3D's first layers, without the strides that finer heatmaps must omit."""
    from torchvision.models.video import s3d

    backbone: nn.Sequential = s3d().features[:layer_count]
    temporal_stride = 2 if frames_per_map == 8 else 1
    stride_3 = 2 if stride > 8 else 1
    stride_4 = 2 if stride > 16 else 1
    backbone[0].get_submodule("1.0").stride = (temporal_stride, 1, 1)  # type: ignore[assignment]
    backbone[STAGE_3_POOL] = nn.MaxPool3d(3, (temporal_stride, stride_3, stride_3), padding=1)
    backbone[STAGE_4_POOL] = nn.MaxPool3d((temporal_stride, stride_4, stride_4), ceil_mode=True)
    return backbone


class TwoStream(GazeModel, ABC):
    """Sums RGB and flow features. Stage 4 gives the gaze logits, and stage 5 classifies actions.

    Args:
        class_count: The number of action classes.
        dropout_rate: Dropout before the action classifier.
        narrow: The divisor of every layer's channel count.
        stride: The spatial stride of the gaze logits, in pixels.
        frames_per_map: The temporal stride of the gaze logits.
        max_flow: The displacement in pixels at which flow is clipped.
        action_weight: The weight of the action loss.
    """

    learns_actions = False

    def __init__(
        self,
        class_count: int,
        dropout_rate: float,
        *,
        narrow: int = 1,
        stride: int = 32,
        frames_per_map: int = 1,
        max_flow: float = 64,
        action_weight: float = 1,
    ) -> None:
        super().__init__()
        check_model_arg("stride", stride, stride in (8, 16, 32), "8, 16 or 32")
        check_model_arg("frames_per_map", frames_per_map, frames_per_map in (1, 8), "1 or 8")
        check_model_arg("max_flow", max_flow, max_flow > 0, "positive")
        layer_count = STAGE_5_START + 2 if self.learns_actions else STAGE_5_START
        build_backbone = partial(_build_s3d, layer_count, stride, frames_per_map)
        self.rgb = build_stream(build_backbone, 3, narrow)
        self.flow = build_stream(build_backbone, 2, narrow)
        self.head = nn.Conv3d(832 // narrow, 1, (1, 3, 3), padding=(0, 1, 1), bias=False)
        if self.learns_actions:
            self.classifier = nn.Sequential(
                nn.Dropout(dropout_rate), nn.Linear(1024 // narrow, class_count)
            )
        self.class_count = class_count
        self.max_flow = max_flow
        self.action_weight = action_weight

    @abstractmethod
    def to_log_probabilities(self, logits: Tensor) -> Tensor:
        """Convert gaze logits (B, t, h, w) to log-probabilities over each map."""

    @abstractmethod
    def compute_gaze_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the loss (B,) of gaze logits (B, t, h, w)."""

    def compute_pooling_weights(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return the weights that pool the action `features` (B, C, t, h, w) over h and w."""
        return log_softmax_per_frame(logits).exp()[:, None]

    def forward(self, video: Tensor) -> Tensor:
        frame_count, height, width = video.shape[2:]
        logits, _, _ = self._run_streams(video, compute_optical_flow(video))
        maps = self.to_log_probabilities(logits)
        map_indices = (torch.arange(frame_count, device=maps.device) * maps.shape[1]) // frame_count
        return resize_log_probabilities(maps[:, map_indices], get_label_grid((height, width)))

    def loss(self, batch: Batch) -> Loss:
        logits, rgb_features, flow_features = self._run_streams(batch.video, get_batch_flow(batch))
        gaze_loss = self.compute_gaze_loss(logits, batch)
        if not self.learns_actions:
            return gaze_loss
        features = self.rgb[STAGE_5_START:](rgb_features) + self.flow[STAGE_5_START:](flow_features)
        pooled = (features * self.compute_pooling_weights(logits, features)).sum((3, 4)).mean(2)
        action_loss = F.cross_entropy(self.classifier(pooled), batch.action, reduction="none")
        return {"gaze": gaze_loss, "action": self.action_weight * action_loss}

    def training_set(self, dataset: ClipDataset) -> ClipDataset:
        for clip in dataset.clips:
            if self.learns_actions and not 0 <= clip.action < self.class_count:
                raise GlcError(
                    f"{self.cfg.MODEL.MODEL_NAME} requires action labels, but {clip.name} has no "
                    f"action from 1 to MODEL.NUM_CLASSES ({self.class_count}). "
                    "simplegaze and deep_gaze train without them."
                )
        return FlowDataset(dataset.cfg, dataset.split, dataset.source, training=True)

    def download_trunk(self) -> Mapping[str, Tensor]:
        from torchvision.models.video import S3D_Weights

        return dict(S3D_Weights.KINETICS400_V1.get_state_dict(check_hash=True))

    def import_trunk(self, tensors: Mapping[str, Tensor]) -> str:
        return load_torchvision_features([self.rgb, self.flow], tensors, "S3D")

    def _run_streams(self, video: Tensor, flow: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return gaze logits (B, t, h, w), and each stream's stage 4 features (B, C, t, h, w)."""
        rgb_features = self.rgb[:STAGE_5_START](
            standardize_video(video, KINETICS_MEAN, KINETICS_STD)
        )
        flow_features = self.flow[:STAGE_5_START]((flow.float() / self.max_flow).clamp(-1, 1))
        return self.head(rgb_features + flow_features)[:, 0].float(), rgb_features, flow_features


class SimpleGaze(TwoStream):
    """Trains a sigmoid per cell, whose target is 1 in the cells that contain a fixation."""

    def to_log_probabilities(self, logits: Tensor) -> Tensor:
        return log_softmax_per_frame(F.logsigmoid(logits))

    def compute_gaze_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        map_count, height, width = logits.shape[1:]
        x, y = batch.gaze.clamp(0, 1 - 1e-6).unbind(-1)
        gaze_cells = F.one_hot((y * height).long() * width + (x * width).long(), height * width)
        fixated_cells = gaze_cells * (batch.gaze_type == GazeType.FIXATION)[..., None]
        target = F.adaptive_max_pool1d(fixated_cells.float().mT, map_count).mT
        losses = F.binary_cross_entropy_with_logits(logits.flatten(2), target, reduction="none")
        # Scaled like the KL loss. A mean over cells would be negligible next to the action loss.
        losses = losses.sum(2) / math.log(max(height * width, 2))
        has_fixation = target.amax(2)
        return (losses * has_fixation).sum(1) / has_fixation.sum(1).clamp_min(1)


class DeepGaze(TwoStream):
    """Trains a softmax per map, by its KL divergence from a Gaussian at the fixation."""

    def to_log_probabilities(self, logits: Tensor) -> Tensor:
        return log_softmax_per_frame(logits, self.cfg.MODEL.TEMPERATURE)

    def compute_gaze_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        grid = get_label_grid(batch.frames.shape[2:4])
        labels = make_gaze_labels(batch.gaze, grid, batch.gaze_type == GazeType.FIXATION)
        prior = F.adaptive_avg_pool3d(labels, logits.shape[1:]) + 1e-6  # type: ignore[arg-type]
        prior = prior / prior.sum((2, 3), keepdim=True)
        log_probabilities = self.to_log_probabilities(logits)
        losses = apply_loss(self.cfg.MODEL.LOSS_FUNC, log_probabilities, prior, find_peaks(prior))
        return losses.mean(1)


class GazeMle(SimpleGaze):
    """SimpleGaze with an action classifier, whose features are pooled by the gaze map."""

    learns_actions = True


class JointLearning(DeepGaze):
    """Deep Gaze with an action classifier, whose features are pooled by samples of the gaze map."""

    learns_actions = True

    def compute_pooling_weights(self, logits: Tensor, features: Tensor) -> Tensor:
        if not self.training:
            return self.to_log_probabilities(logits).exp()[:, None]
        channel_logits = logits[:, None].expand(features.shape).flatten(3)
        return F.gumbel_softmax(channel_logits, self.cfg.MODEL.TEMPERATURE).view(features.shape)


_MODEL_CLASSES: dict[str, Callable[..., TwoStream]] = {
    "simplegaze": SimpleGaze,
    "deep_gaze": DeepGaze,
    "gaze_mle": GazeMle,
    "joint_learning": JointLearning,
}


@register_model("simplegaze")
@register_model("deep_gaze")
@register_model("gaze_mle")
@register_model("joint_learning")
def build_two_stream(cfg: Config) -> TwoStream:
    model_class = _MODEL_CLASSES[cfg.MODEL.MODEL_NAME.lower()]
    return model_class(
        cfg.MODEL.NUM_CLASSES, cfg.MODEL.DROPOUT_RATE, **get_model_args(cfg, TwoStream)
    )

"""Attention Transition (Huang, Cai, Li and Sato, 2018): saliency fused with predicted attention.

The saliency, transition and fusion networks train in that order, in three stages. Only the losses
use the ground-truth gaze.
"""

import logging
from collections.abc import Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glc.baselines import check_model_arg
from glc.baselines.flow import FlowDataset, compute_optical_flow, get_batch_flow
from glc.baselines.two_stream import build_stream, load_torchvision_features, standardize_video
from glc.config import Config
from glc.datasets.dataset import ClipDataset
from glc.metrics.heatmaps import find_peaks
from glc.models.interface import GazeModel, get_model_args, log_softmax_per_frame, register_model
from glc.structures import Batch, GazeType

log = logging.getLogger(__name__)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
FLOW_STACK_FRAMES = 10
# The output channels of each level's convolutions. The resolution doubles between levels.
DECODER_CHANNELS = [(512, 512), (512, 512, 512), (256, 256, 256), (128, 128), (64, 64)]
TARGET_SIGMA = 70 / 960  # as a fraction of the view's side
INITIAL_LOGIT = -3.4  # the logit of the target's mean
MAX_FIXATION_STEP = 0.1  # as a fraction of the view's side. A longer step starts a new fixation.

LstmState = tuple[Tensor, Tensor]


def _build_vgg() -> nn.Sequential:
    from torchvision.models import vgg16_bn

    return vgg16_bn().features[:-1]


def _build_output_layer(in_channels: int) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, 1, 1)
    conv.bias = nn.Parameter(torch.tensor([INITIAL_LOGIT]))
    return conv


def compute_channel_weights(features: Tensor, gaze: Tensor) -> Tensor:
    """Average features over the 3 x 3 cells around the gaze, shifted to lie inside the map.

    Args:
        features: Feature maps (..., C, h, w).
        gaze: x and y (..., 2) in [0, 1].

    Returns:
        The channel weights (..., C).
    """
    masks = []
    for position, size in zip(gaze.unbind(-1), features.shape[:-3:-1], strict=True):
        center = (position * size).floor().clamp(1, max(size - 2, 1))
        masks.append((torch.arange(size, device=gaze.device) - center[..., None]).abs() <= 1)
    column_mask, row_mask = masks
    window = (row_mask[..., :, None] & column_mask[..., None, :]).unsqueeze(-3)
    return (features.float() * window).sum((-2, -1)) / window.sum((-2, -1))


def compute_weighted_cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    """Return the binary cross-entropy (B,) of logits (B, T, H, W) against a Gaussian of peak 1.

    A pixel's weight is 1 plus its distance from the gaze, as a fraction of the view's side.
    """
    y, x = (torch.arange(size, device=logits.device) / size for size in logits.shape[2:])
    gaze_x, gaze_y = batch.gaze[..., None, None].unbind(2)
    distance = torch.hypot(x - gaze_x, y[:, None] - gaze_y)
    target = (-0.5 * (distance / TARGET_SIGMA) ** 2).exp()
    losses = F.binary_cross_entropy_with_logits(logits, target, 1 + distance, reduction="none")
    return (losses.mean((2, 3)) * batch.labelled).mean(1)


class SaliencyNetwork(nn.Module):
    """Two VGG16-BN streams, fused by an elementwise maximum, and a convolutional decoder."""

    def __init__(self, narrow: int, max_flow: float) -> None:
        super().__init__()
        self.max_flow = max_flow
        self.rgb = build_stream(_build_vgg, 3, narrow)
        self.flow = build_stream(_build_vgg, 2 * FLOW_STACK_FRAMES, narrow)
        channels = 512 // narrow
        self.shared = nn.Conv2d(channels, channels, 3, padding=1)
        self.decoder = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())
        for level, widths in enumerate(DECODER_CHANNELS):
            if level:
                self.decoder.append(nn.Upsample(scale_factor=2))
            for width in widths:
                conv = nn.Conv2d(channels, width // narrow, 3, padding=1)
                nn.init.kaiming_normal_(conv.weight)  # there is no BatchNorm to restore the scale
                self.decoder.extend([conv, nn.ReLU()])
                channels = conv.out_channels
        self.decoder.append(_build_output_layer(channels))

    def encode(self, video: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        """Run both streams on each frame.

        Args:
            video: RGB video (B, 3, T, H, W).
            flow: Optical flow (B, 2, T, H, W) in pixels.

        Returns:
            The RGB and the flow features, each (B, T, C, H / 16, W / 16).
        """
        images = standardize_video(video, IMAGENET_MEAN, IMAGENET_STD).transpose(1, 2)
        shape = images.shape[:2]
        history = (torch.arange(shape[1])[:, None] - torch.arange(FLOW_STACK_FRAMES)).clamp_min(0)
        flow_stacks = (flow.float() / self.max_flow).clamp(-1, 1).transpose(1, 2)[:, history]
        return (
            self.rgb(images.flatten(0, 1)).unflatten(0, shape),
            self.flow(flow_stacks.flatten(2, 3).flatten(0, 1)).unflatten(0, shape),
        )

    def forward(self, rgb_features: Tensor, flow_features: Tensor) -> Tensor:
        """Decode the result of `encode` to logits (B, T, H, W)."""
        fused = torch.maximum(
            self.shared(rgb_features.flatten(0, 1)), self.shared(flow_features.flatten(0, 1))
        )
        return self.decoder(fused)[:, 0].unflatten(0, rgb_features.shape[:2]).float()


class TransitionNetwork(nn.Module):
    """Keeps the channel weights during a fixation, and predicts those of the next fixation."""

    def __init__(self, narrow: int) -> None:
        super().__init__()
        channels = 512 // narrow
        self.lstm = nn.LSTM(channels, channels, 3)
        # Classifies flow features: 0 if attention shifts, and 1 if the fixation continues.
        self.fixation = nn.Sequential(nn.AdaptiveAvgPool2d(7), nn.Flatten())
        for in_features, out_features in pairwise([49 * channels, 4096 // narrow, 1024 // narrow]):
            self.fixation.extend([nn.Linear(in_features, out_features), nn.ReLU()])
        self.fixation.append(nn.Linear(out_features, 2))

    def forward(
        self, weights: Tensor, flow_features: Tensor, state: LstmState | None
    ) -> tuple[Tensor, LstmState]:
        """Return the next frame's channel weights (B, C), and the new LSTM state.

        Args:
            weights: This frame's channel weights (B, C).
            flow_features: This frame's flow features (B, C, h, w).
            state: The LSTM state, or None at the first frame.
        """
        shift_probability = self.fixation(flow_features).float().softmax(1)[:, :1]
        predicted, state = self._step_lstm(weights, state, shift_probability)
        return (1 - shift_probability) * weights + shift_probability * predicted, state

    def compute_loss(self, rgb_features: Tensor, flow_features: Tensor, batch: Batch) -> Tensor:
        """Return the sum (B,) of the fixation classifier's and the LSTM's losses."""
        frame_count = rgb_features.shape[1]
        weights = compute_channel_weights(rgb_features, batch.gaze)
        is_fixation = batch.gaze_type == GazeType.FIXATION
        is_short_step = batch.gaze.diff(dim=1).norm(dim=2) < MAX_FIXATION_STEP
        continues = is_fixation[:, 1:] & is_fixation[:, :-1] & is_short_step
        logits = self.fixation(flow_features[:, :-1].flatten(0, 1))
        losses = F.cross_entropy(logits, continues.flatten().long(), reduction="none")
        loss = (losses.view_as(continues) * (batch.labelled[:, 1:] & batch.labelled[:, :-1])).sum(1)

        previous_weights = weights[:, 0]
        state = None
        for t in range(1, frame_count):
            starts_fixation = is_fixation[:, t] & ~continues[:, t - 1]
            is_transition = (starts_fixation & is_fixation[:, :t].any(1)).float()
            predicted, state = self._step_lstm(previous_weights, state, is_transition[:, None])
            loss = loss + is_transition * (predicted - weights[:, t]).square().mean(1)
            previous_weights = weights[:, t].where(starts_fixation[:, None], previous_weights)
        return loss / frame_count

    def _step_lstm(
        self, weights: Tensor, state: LstmState | None, gate: Tensor
    ) -> tuple[Tensor, LstmState]:
        """Return the LSTM's output (B, C), and its state advanced by the fraction `gate` (B, 1)."""
        with torch.autocast(weights.device.type, enabled=False):  # some LSTM kernels lack bfloat16
            output, new_state = self.lstm(weights[None], state)
        hidden, cell = (
            gate * new_state[i] + (1 - gate) * (state[i] if state else 0) for i in (0, 1)
        )
        return output[0], (hidden, cell)


class AttentionTransition(GazeModel):
    """Predicts by saliency alone until training reaches stage 3, and then by late fusion.

    Args:
        narrow: The divisor of every layer's channel count.
        max_flow: The displacement in pixels at which flow is clipped.
        saliency_epochs: The length of stage 1.
        transition_epochs: The length of stage 2. Stage 3 takes the remaining epochs.
        saliency_rate: The factor on the saliency network's learning rate.
    """

    trains_every_parameter = False
    stage: Tensor  # the last stage that training reached: 1, 2 or 3

    def __init__(
        self,
        *,
        narrow: int = 1,
        max_flow: float = 64,
        saliency_epochs: int = 5,
        transition_epochs: int = 5,
        saliency_rate: float = 1e-3,
    ) -> None:
        super().__init__()
        check_model_arg("max_flow", max_flow, max_flow > 0, "positive")
        for name, value in [
            ("saliency_epochs", saliency_epochs),
            ("transition_epochs", transition_epochs),
            ("saliency_rate", saliency_rate),
        ]:
            check_model_arg(name, value, value >= 0, "at least 0")
        self.saliency = SaliencyNetwork(narrow, max_flow)
        self.transition = TransitionNetwork(narrow)
        self.fusion = nn.Sequential()
        for in_channels, out_channels in pairwise([2, 32, 32, 8]):
            conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
            self.fusion.extend([conv, nn.BatchNorm2d(out_channels), nn.ReLU()])
        self.fusion.append(_build_output_layer(out_channels))
        self.stage_start_epochs = (0, saliency_epochs, saliency_epochs + transition_epochs)
        self.rate_factors = {"saliency": saliency_rate}
        self.training_stage = 1
        self.register_buffer("stage", torch.tensor(1))

    def forward(self, video: Tensor) -> Tensor:
        features = self.saliency.encode(video, compute_optical_flow(video))
        logits = self.saliency(*features)
        if self.stage == 3:
            logits = self._fuse_with_attention(logits, *features)
        return log_softmax_per_frame(F.logsigmoid(logits[..., ::4, ::4]))

    def loss(self, batch: Batch) -> Tensor:
        self.stage.fill_(self.training_stage)
        with torch.set_grad_enabled(self.training_stage == 1 and torch.is_grad_enabled()):
            features = self.saliency.encode(batch.video, get_batch_flow(batch))
            logits = None if self.training_stage == 2 else self.saliency(*features)
        if logits is None:
            return self.transition.compute_loss(*features, batch)
        if self.training_stage == 3:
            logits = self._fuse_with_attention(logits, *features)
        return compute_weighted_cross_entropy(logits, batch)

    def begin_epoch(self, epoch: int) -> None:
        self.training_stage = sum(epoch >= start for start in self.stage_start_epochs)
        self.saliency.train(self.training_stage == 1)

    def training_set(self, dataset: ClipDataset) -> ClipDataset:
        if self.stage_start_epochs[2] >= self.cfg.SOLVER.MAX_EPOCH:
            log.warning(
                "The fusion stage starts after epoch %d, but SOLVER.MAX_EPOCH is %d, so the model "
                "will predict by saliency alone.",
                self.stage_start_epochs[2],
                self.cfg.SOLVER.MAX_EPOCH,
            )
        return FlowDataset(dataset.cfg, dataset.split, dataset.source, training=True)

    def download_trunk(self) -> Mapping[str, Tensor]:
        from torchvision.models import VGG16_BN_Weights

        return dict(VGG16_BN_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True))

    def import_trunk(self, tensors: Mapping[str, Tensor]) -> str:
        return load_torchvision_features(
            [self.saliency.rgb, self.saliency.flow], tensors, "VGG16-BN"
        )

    def _fuse_with_attention(
        self, saliency_logits: Tensor, rgb_features: Tensor, flow_features: Tensor
    ) -> Tensor:
        """Return logits (B, T, H, W). A frame's attention follows from the previous one's peak."""
        saliency = saliency_logits.sigmoid()
        weights = compute_channel_weights(rgb_features[:, 0], find_peaks(saliency[:, 0]))
        state = None
        logits: list[Tensor] = []
        for t in range(rgb_features.shape[1]):
            if t:
                with torch.no_grad():
                    weights = compute_channel_weights(
                        rgb_features[:, t - 1], find_peaks(logits[-1])
                    )
                    weights, state = self.transition(weights, flow_features[:, t - 1], state)
            attention = (rgb_features[:, t] * weights[..., None, None]).sum(1, keepdim=True)
            attention = attention - attention.amin((2, 3), keepdim=True)
            attention = attention / (attention.amax((2, 3), keepdim=True) + 1e-6)
            attention = F.interpolate(attention, saliency.shape[2:], mode="bilinear")
            logits.append(
                self.fusion(torch.cat([attention, saliency[:, t, None]], 1))[:, 0].float()
            )
        return torch.stack(logits, 1)


@register_model("attention_transition")
def build_attention_transition(cfg: Config) -> AttentionTransition:
    return AttentionTransition(**get_model_args(cfg, AttentionTransition))

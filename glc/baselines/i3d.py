"""I3D-R50: an inflated ResNet-50 backbone, and the paper's decoder of transposed convolutions.

The backbone's attribute names are the tensor names of PyTorchVideo's `i3d_r50`, so renaming one
breaks Kinetics checkpoints and stored weights.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from glc.baselines import check_model_arg
from glc.config import Config
from glc.errors import GlcError
from glc.models import kernels
from glc.models.interface import (
    Checkpointable,
    GazeModel,
    get_model_args,
    log_softmax_per_frame,
    normalise,
    register_model,
)

FRAME_COUNT = 8  # the backbone halves it, and the last decoder layer adds four frames
SPATIAL_STRIDE = 32
KINETICS_URL = "https://dl.fbaipublicfiles.com/pytorchvideo/model_zoo/kinetics/I3D_8x8_R50.pyth"


class Bottleneck(nn.Module):
    """A residual block with a temporal, a spatial and a pointwise convolution."""

    def __init__(
        self, in_channels: int, out_channels: int, temporal_kernel: int, stride: int
    ) -> None:
        super().__init__()
        strides = (1, stride, stride)
        self.branch1_conv: nn.Module = nn.Identity()
        self.branch1_norm: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.branch1_conv = nn.Conv3d(in_channels, out_channels, 1, strides, bias=False)
            self.branch1_norm = nn.BatchNorm3d(out_channels)

        channels = out_channels // 4
        kernel = (temporal_kernel, 1, 1)
        padding = (temporal_kernel // 2, 0, 0)
        layers = OrderedDict[str, nn.Module](
            conv_a=nn.Conv3d(in_channels, channels, kernel, padding=padding, bias=False),
            norm_a=nn.BatchNorm3d(channels),
            act_a=nn.ReLU(),
            conv_b=nn.Conv3d(channels, channels, (1, 3, 3), strides, (0, 1, 1), bias=False),
            norm_b=nn.BatchNorm3d(channels),
            act_b=nn.ReLU(),
            conv_c=nn.Conv3d(channels, out_channels, 1, bias=False),
            norm_c=nn.BatchNorm3d(out_channels),
        )
        self.branch2 = nn.Sequential(layers)
        self.activation = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.branch1_norm(self.branch1_conv(x))
        return self.activation(shortcut + self.branch2(x))


class ResidualStage(nn.Module):
    """One `Bottleneck` per entry of `temporal_kernels`. The first applies the spatial `stride`."""

    def __init__(
        self, in_channels: int, out_channels: int, temporal_kernels: Sequence[int], stride: int
    ) -> None:
        super().__init__()
        self.res_blocks = nn.Sequential(
            Bottleneck(in_channels, out_channels, temporal_kernels[0], stride)
        )
        for kernel in temporal_kernels[1:]:
            self.res_blocks.append(Bottleneck(out_channels, out_channels, kernel, stride=1))

    def forward(self, x: Tensor) -> Tensor:
        return self.res_blocks(x)


class InflatedResNet(nn.Module):
    """The backbone's `blocks`: the stem, res2, temporal pooling, res3, res4 and res5."""

    def __init__(self, width: int, max_blocks: int) -> None:
        super().__init__()
        stem = OrderedDict[str, nn.Module](
            conv=nn.Conv3d(3, width, (5, 7, 7), (1, 2, 2), (2, 3, 3), bias=False),
            norm=nn.BatchNorm3d(width),
            activation=nn.ReLU(),
            pool=nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)),
        )
        self.blocks = nn.Sequential(
            nn.Sequential(stem),
            ResidualStage(width, 4 * width, [3, 3, 3][:max_blocks], stride=1),
            nn.MaxPool3d((2, 1, 1)),
            ResidualStage(4 * width, 8 * width, [3, 1, 3, 1][:max_blocks], stride=2),
            ResidualStage(8 * width, 16 * width, [3, 1, 3, 1, 3, 1][:max_blocks], stride=2),
            ResidualStage(16 * width, 32 * width, [1, 3, 1][:max_blocks], stride=2),
        )
        for name, module in self.named_modules():
            if isinstance(module, nn.Conv3d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, nn.BatchNorm3d) and name.endswith("norm_c"):
                nn.init.zeros_(module.weight)  # each residual branch initially outputs zero


def _build_decoder_layer(convolution: nn.ConvTranspose3d) -> nn.Module:
    return nn.Sequential(convolution, nn.ReLU(), nn.BatchNorm3d(convolution.out_channels))


class I3D(GazeModel, Checkpointable):
    """The I3D gaze baseline. The default arguments give ResNet-50.

    Args:
        temperature: Softmax temperature of the heatmaps.
        width: Output channels of the stem. All other channel counts scale with it.
        max_blocks: Maximum number of residual blocks per stage.
    """

    def __init__(self, temperature: float = 2.0, *, width: int = 64, max_blocks: int = 6) -> None:
        super().__init__()
        for name, value, maximum in [("width", width, 256), ("max_blocks", max_blocks, 6)]:
            is_valid = isinstance(value, int) and 1 <= value <= maximum
            check_model_arg(name, value, is_valid, f"an integer from 1 to {maximum}")
        self.temperature = temperature
        self.encoder = InflatedResNet(width, max_blocks)
        self.decoder = nn.ModuleList()
        for channels in (16 * width, 8 * width, 4 * width):
            spatial = nn.ConvTranspose3d(
                2 * channels, channels, 3, stride=(1, 2, 2), padding=1, output_padding=(0, 1, 1)
            )
            self.decoder.append(_build_decoder_layer(spatial))
        temporal = nn.ConvTranspose3d(4 * width, width, 3, padding=(0, 1, 1), dilation=(2, 1, 1))
        self.decoder.append(_build_decoder_layer(temporal))
        self.classifier = nn.Conv3d(width, 1, 1)

    def extract_features(self, video: Tensor) -> list[Tensor]:
        """Run the backbone.

        Args:
            video: RGB video (B, 3, 8, H, W), with H and W multiples of 32.

        Returns:
            The outputs (B, C, t, h, w) of the stem, temporally pooled res2, res3, res4 and res5.
        """
        is_divisible = all(side % SPATIAL_STRIDE == 0 for side in video.shape[3:])
        if video.shape[1:3] != (3, FRAME_COUNT) or not is_divisible:
            raise GlcError(
                f"I3D-R50 needs video of shape (B, 3, {FRAME_COUNT}, H, W), with H and W "
                f"multiples of {SPATIAL_STRIDE}, not {list(video.shape)}."
            )
        x = normalise(video).contiguous(memory_format=torch.channels_last_3d)
        outputs = []
        for block in self.encoder.blocks:
            x = kernels.run(block, x, grad_checkpointing=self.grad_checkpointing)
            outputs.append(x)
        return [outputs[0], *outputs[2:]]

    def forward(self, video: Tensor) -> Tensor:
        *skips, x = self.extract_features(video)
        for layer, skip in zip(self.decoder, skips[::-1], strict=True):
            x = layer(x) + skip
        return log_softmax_per_frame(self.classifier(x)[:, 0], self.temperature)

    def download_trunk(self) -> Mapping[str, Tensor]:
        checkpoint = torch.hub.load_state_dict_from_url(
            KINETICS_URL, map_location="cpu", weights_only=True
        )
        return dict(checkpoint["model_state"])

    def import_trunk(self, tensors: Mapping[str, Tensor]) -> str:
        expected = self.encoder.state_dict()
        for name, tensor in expected.items():
            if name not in tensors:
                raise GlcError(f"it lacks {name}, so it is not PyTorchVideo's I3D_8x8_R50.pyth.")
            if tensors[name].shape != tensor.shape:
                raise GlcError(
                    f"{name} has shape {tuple(tensors[name].shape)}, and the backbone expects "
                    f"{tuple(tensor.shape)}."
                )
        self.encoder.load_state_dict({name: tensors[name] for name in expected})
        dropped_count = len(tensors) - len(expected)
        return f"PyTorchVideo I3D: {len(expected)} tensors loaded, {dropped_count} dropped"


@register_model("i3d_r50")
def build_i3d(cfg: Config) -> I3D:
    data = cfg.DATA
    if data.NUM_FRAMES != FRAME_COUNT:
        raise GlcError(f"DATA.NUM_FRAMES must be {FRAME_COUNT} for I3D-R50, not {data.NUM_FRAMES}.")
    if data.TRAIN_CROP_SIZE % SPATIAL_STRIDE or data.TEST_CROP_SIZE % SPATIAL_STRIDE:
        raise GlcError(
            f"DATA.TRAIN_CROP_SIZE and DATA.TEST_CROP_SIZE must be multiples of {SPATIAL_STRIDE} "
            f"for I3D-R50, not {data.TRAIN_CROP_SIZE} and {data.TEST_CROP_SIZE}."
        )
    return I3D(cfg.MODEL.TEMPERATURE, **get_model_args(cfg, I3D))

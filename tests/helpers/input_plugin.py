"""Extra inputs in sidecar files, and models that take them. Load it as a plugin."""

import numpy as np
import torch
from torch import nn

import glc
from glc.models.action import ActionModel
from glc.models.builders import build_gaze_network
from glc.models.gaze import GazeNetwork
from glc.models.interface import log_softmax_per_frame, to_unit_range


@glc.register_input("mask", kind="image")
def read_mask(video):
    return np.load(video.with_suffix(".mask.npy"), mmap_mode="r")


@glc.register_input("motion", kind="vector")
def read_motion(video):
    return np.load(video.with_suffix(".motion.npy"))


@glc.register_input("level", kind="invariant")
def read_level(video):
    return np.load(video.with_suffix(".motion.npy"))


@glc.register_model("mask_convolution")
class MaskConvolution(glc.GazeModel):
    """One convolution of each frame, plus one of its mask if DATA.INPUTS selects that."""

    def __init__(self, cfg):
        super().__init__()
        self.causal = cfg.MODEL.ARGS.get("causal", False)
        self.video_layer = nn.Conv3d(3, 1, (1, 9, 9), (1, 4, 4), (0, 4, 4))
        self.mask_layer = nn.Conv3d(1, 1, (1, 9, 9), (1, 4, 4), (0, 4, 4))

    def forward(self, video, inputs=None):
        logits = self.video_layer(to_unit_range(video))
        if self.cfg.DATA.INPUTS:
            logits = logits + self.mask_layer(inputs["mask"][:, None])
        return log_softmax_per_frame(logits[:, 0])


@glc.register_model("mask_glc")
class MaskGlc(GazeNetwork):
    """The paper's network, with an embedded mask added to its video."""

    def __init__(self, cfg):
        network = build_gaze_network(cfg)
        super().__init__(network.encoder, network.decoder, network.temperature)
        self.embed_mask = nn.Conv3d(1, 3, 1)

    def forward(self, video, inputs):
        return super().forward(to_unit_range(video) + self.embed_mask(inputs["mask"][:, None]))


@glc.register_model("mask_action")
class MaskAction(ActionModel):
    def __init__(self, cfg):
        super().__init__()
        self.classifier = nn.Linear(3, cfg.MODEL.NUM_CLASSES)

    def forward(self, video, inputs):
        features = [inputs["mask"].mean((1, 2, 3))[:, None], inputs["motion"].mean(1)]
        return self.classifier(torch.cat(features, 1))

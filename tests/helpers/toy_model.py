"""A gaze model with optional BatchNorm and dropout, and something to fit. Load it as a plugin."""

import os

import torch
from torch import nn

import glc
from glc.models.interface import log_softmax_per_frame, to_unit_range

OVERRIDES = ["PLUGINS", f"[{__file__}]", "MODEL.MODEL_NAME", "toy"]
NOISY_OVERRIDES = [*OVERRIDES, "MODEL.ARGS.noisy", "True"]


class Toy(glc.GazeModel):
    def __init__(self, noisy=False):
        super().__init__()
        norm = nn.BatchNorm3d if noisy else nn.Identity
        self.encoder = nn.Sequential(nn.Conv3d(3, 4, (1, 4, 4), (1, 4, 4)), norm(4), nn.Tanh())
        self.head = nn.Sequential(nn.Dropout(0.2 * noisy), nn.Conv3d(4, 1, 1, bias=False), norm(1))
        self.register_buffer("fitted", torch.empty(0))

    def forward(self, video):
        return log_softmax_per_frame(self.head(self.encoder(to_unit_range(video)))[:, 0])

    def loss(self, batch):
        if path := os.environ.get("TOY_CLIP_LOG"):
            with open(path, "a") as file:
                file.write("".join(f"{clip}\n" for clip in batch.clip[batch.weight > 0].tolist()))
        return super().loss(batch)

    def fit(self, dataset):
        self.fitted = torch.rand(len(dataset))


@glc.register_model("toy")
def build(cfg):
    return Toy(**cfg.MODEL.ARGS)

"""The networks and their building blocks. docs/architecture.md has an overview."""

from glc.models.block import Block
from glc.models.correlation import GlobalLocalCorrelation
from glc.models.gaze import Decoder, Encoder, GazeNetwork
from glc.models.mvit import MViT
from glc.models.tokens import Stage

__all__ = ["Block", "Decoder", "Encoder", "GazeNetwork", "GlobalLocalCorrelation", "MViT", "Stage"]

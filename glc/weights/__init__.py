"""Saving, loading and downloading model weights and checkpoints."""

from glc.weights.pretrained import (
    apply_resized_weights,
    check_same_architecture,
    initialize_model,
    read_initial_weights,
)
from glc.weights.serialization import Weights, apply_weights, load, read_weights, save_weights

__all__ = [
    "Weights",
    "apply_resized_weights",
    "apply_weights",
    "check_same_architecture",
    "initialize_model",
    "load",
    "read_initial_weights",
    "read_weights",
    "save_weights",
]

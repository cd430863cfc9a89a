"""Gaze prediction for videos and live streams, from PyTorch weights or an ONNX file."""

from typing import TYPE_CHECKING, Any

from glc.inference.fixations import detect_fixations
from glc.inference.loading import export, load_predictor
from glc.inference.predictor import predict
from glc.inference.results import Estimate, Prediction
from glc.inference.stream import GazeStream

if TYPE_CHECKING:
    from glc.inference.job import JobSummary, predict_videos

__all__ = [
    "Estimate",
    "GazeStream",
    "JobSummary",
    "Prediction",
    "detect_fixations",
    "export",
    "load_predictor",
    "predict",
    "predict_videos",
]


def __getattr__(name: str) -> Any:
    """Import the batch job on first use: it needs PyAV, which evaluating a pack does not."""
    if name not in __all__:
        raise AttributeError(f"module 'glc.inference' has no attribute '{name}'")
    from glc.inference import job

    return getattr(job, name)

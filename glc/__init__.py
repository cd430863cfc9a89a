"""Egocentric gaze estimation with Global-Local Correlation (Lai et al., 2022).

Public names are imported on first use, so that `import glc` does not import PyTorch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_MODULE_BY_NAME = {
    "GlcError": "glc.errors",
    "load_config": "glc.config",
    "load": "glc.weights",
    "save_weights": "glc.weights",
    "build_model": "glc.models.builders",
    "build_dataset": "glc.datasets.build",
    "train": "glc.engine.trainer",
    "test": "glc.engine.tester",
    "evaluate": "glc.engine.tester",
    "read_recordings": "glc.datasets.readers.study",
    "predict": "glc.inference",
    "detect_fixations": "glc.inference",
    "GazeStream": "glc.inference",
    "GazeModel": "glc.models.interface",
    "register_model": "glc.models.interface",
    "GazeType": "glc.structures",
    "Clip": "glc.datasets.clips",
    "Gaze": "glc.datasets.clips",
    "register_dataset": "glc.datasets.clips",
    "register_input": "glc.datasets.inputs",
    "register_loss": "glc.losses",
    "register_fusion": "glc.models.fusions",
    "register_metric": "glc.metrics",
    "compute_metrics": "glc.metrics",
}
_SUBPACKAGES = ("inference", "metrics", "models", "video")
__all__ = [*_MODULE_BY_NAME, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"glc.{name}")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module 'glc' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__

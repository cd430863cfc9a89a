"""PyTorchVideo, the reference implementation for tests and a peer in benchmarks."""

from importlib import import_module
from unittest import mock

import torch


def import_pytorchvideo(submodule):
    """Import and return `pytorchvideo.<submodule>`.

    Its dependency fvcore calls `torch.jit.script` at import time, and PyTorch has removed that
    function. An identity function replaces it for the duration of the import.
    """
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        return import_module(f"pytorchvideo.{submodule}")

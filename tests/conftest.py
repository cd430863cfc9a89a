import logging
import os

import pytest
import torch
from hypothesis import settings

import glc
from glc.datasets.synthetic import write_dataset
from glc.device import diagnose_gpu
from glc.metrics.plugins import PLUGIN_METRICS
from glc.models.kernels import cpu as cpu_kernels
from tests.golden import seeded
from tests.helpers.common import (
    ROOT,
    make_tiny_config,
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Subprocesses import this source tree from any directory, whether or not it is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
if NO_GPU := diagnose_gpu():  # which would stop every training run
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (not torch.cuda.is_available() or NO_GPU):
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["GLC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _unregister_metrics():
    """A registered metric would be computed in every later test."""
    yield
    PLUGIN_METRICS.entries.clear()


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """Ten training and five test recordings, of one short clip each. Copy before changing."""
    root = tmp_path_factory.mktemp("recordings")
    write_dataset(root, train=10, test=5, seconds=1.5)
    return root


@pytest.fixture(scope="session")
def tiny_run(recordings, tmp_path_factory):
    """The config of a finished run. Copy its directory before changing it."""
    cfg = make_tiny_config(recordings, tmp_path_factory.mktemp("run"))
    glc.train(cfg)
    return cfg


@pytest.fixture(scope="session")
def released_weights_path(tmp_path_factory):
    """A full-size file in the authors' layout, with seeded random weights."""
    path = tmp_path_factory.mktemp("released") / "seeded.pyth"
    seeded.write_checkpoint(path)
    yield path
    path.unlink()


@pytest.fixture
def onednn(monkeypatch):
    """Every linear layer goes through oneDNN, whatever its size and this processor."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(cpu_kernels, "USE_ONEDNN", True)
    monkeypatch.setattr(cpu_kernels, "ONEDNN_MIN_MULTIPLICATIONS", 0)


@pytest.fixture(params=["mkl", "onednn"])
def cpu_backend(request, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "USE_ONEDNN", False)
    if request.param == "onednn":
        request.getfixturevalue("onednn")


@pytest.fixture
def log_capture(caplog, monkeypatch):
    """`caplog`, set to capture the glc logger at level INFO."""
    monkeypatch.setattr(logging.getLogger("glc"), "propagate", True)
    caplog.set_level(logging.INFO, "glc")
    return caplog

import pytest

import glc
from tests.helpers.common import make_tiny_config


@pytest.fixture(scope="module")
def model(tiny_run):
    """The final model of `tiny_run`."""
    return glc.load(f"{tiny_run.OUTPUT_DIR}/model.safetensors")


@pytest.fixture
def train(recordings, tmp_path):
    """A function that trains a tiny model in `tmp_path / name`, and returns that directory."""

    def train_in_directory(name, *overrides):
        glc.train(make_tiny_config(recordings, tmp_path / name, *overrides))
        return tmp_path / name

    return train_in_directory

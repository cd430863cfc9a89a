"""The environment of a multi-process job. tests/integration/test_distributed.py runs such jobs."""

import pytest
import torch

from glc.cli import main
from tests.helpers.common import make_tiny_argv

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE to 2, but not RANK, MASTER_ADDR, MASTER_PORT"),
        ({"WORLD_SIZE": "2", **MASTER}, "WORLD_SIZE to 2, but not RANK. "),
        ({"WORLD_SIZE": "2", "RANK": "2", **MASTER}, "RANK is '2', but .* from 0 to 1"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
    ],
)
def test_train_rejects_invalid_environment(recordings, tmp_path, monkeypatch, environment, message):
    monkeypatch.setattr(torch.distributed, "rendezvous", None)  # it must not open a connection
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=message):
        main(["train", *make_tiny_argv(recordings, tmp_path / "run")])

"""Automatic activation checkpointing, and out-of-memory errors."""

import pytest
import torch

from glc.cli import main
from glc.engine import memory
from glc.models.interface import GazeModel
from tests.helpers.common import make_tiny_argv, make_tiny_config
from tests.helpers.training import build_trainer, load_batch


def test_out_of_memory_error_names_the_remedy(recordings, tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(GazeModel, "loss", raise_out_of_memory)
    with pytest.raises(SystemExit, match=r"Out of memory.*TRAIN.ACCUMULATE"):
        main(["train", *make_tiny_argv(recordings, tmp_path)])


def test_activation_checkpointing_follows_free_memory_and_changes_no_weight(
    recordings, tmp_path, monkeypatch
):
    cfg = make_tiny_config(
        recordings, tmp_path, "MVIT.DROPPATH_RATE", 0.3, "SOLVER.WARMUP_EPOCHS", 0
    )
    batch = load_batch(cfg)
    enabled_counts = []
    states = []
    for spare_bytes in (1e9, 3e6, 0):
        free_bytes = memory.RESERVED_BYTES + spare_bytes
        monkeypatch.setattr(memory, "get_free_memory", lambda free_bytes=free_bytes: free_bytes)
        trainer = build_trainer(cfg)
        trainer.train_step([batch], 3)
        blocks = trainer.model.get_checkpointable_modules()
        enabled_counts.append(sum(block.grad_checkpointing for block in blocks))
        states.append(trainer.model.state_dict())
    assert 0 == enabled_counts[0] < enabled_counts[1] < enabled_counts[2] == 5
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)

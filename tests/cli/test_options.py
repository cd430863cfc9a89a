import logging
import os

import pytest
import torch
from torch.distributed import run as torchrun

from glc.cli import main
from tests.helpers.common import make_tiny_argv


@pytest.mark.parametrize(
    ("has_gpu", "expected"),
    [(False, "No GPU was found, so NUM_GPUS starts 2 CPU processes.\n"), (True, "")],
)
def test_launch_reports_cpu_processes_first(tmp_path, monkeypatch, capsys, has_gpu, expected):
    messages_before_launch = []
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(logging, "disable", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(
        torchrun, "run", lambda _: messages_before_launch.append(capsys.readouterr().err)
    )
    with pytest.raises(SystemExit):
        main(["train", *make_tiny_argv(tmp_path, tmp_path / "run", "NUM_GPUS", 2)])
    assert messages_before_launch == [expected]

"""log.jsonl and the TensorBoard curves."""

import errno
import os
import threading
from contextlib import closing

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import writer

from glc.engine.run_logger import RunLogger
from glc.errors import GlcError


def write_losses(directory, first, losses):
    with closing(RunLogger(directory, first, 9, suggest_pack=False)) as log:
        for step, loss in enumerate(losses, first + 1):
            log.log_record("train", step, {"loss/gaze": loss})
        log.flush()


def read_tensorboard_losses(directory):
    points = EventAccumulator(str(directory)).Reload().Scalars("train/loss/gaze")
    return [(point.step, point.value) for point in points]


def test_tensorboard_logger_is_visible_to_wandb_sync(tmp_path, monkeypatch):
    """wandb's `sync_tensorboard` replaces this class, and reads each directory that it is given."""
    watched = []

    class Watched(writer.EventFileWriter):
        def __init__(self, logdir, *arguments, **options):
            watched.append(logdir)
            super().__init__(logdir, *arguments, **options)

    monkeypatch.setattr(writer, "EventFileWriter", Watched)
    write_losses(tmp_path, 0, [3, 2])
    assert list(map(read_tensorboard_losses, watched)) == [[(1, 3), (2, 2)]]


def test_restart_within_a_second_replaces_later_steps(tmp_path, monkeypatch):
    for host, first, losses in [("b", 0, [3, 2, 1]), ("a", 1, [5])]:
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        write_losses(tmp_path, first, losses)
    assert read_tensorboard_losses(tmp_path) == [(1, 3), (2, 5)]


def test_tensorboard_logger_rejects_a_path_that_is_not_utf8(tmp_path):
    with pytest.raises(GlcError, match=r"OUTPUT_DIR.*UTF-8"):
        write_losses(tmp_path / os.fsdecode(b"caf\xe9"), 0, [3])


def test_tensorboard_write_error_reaches_the_caller(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    threads = set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", lambda _: None)  # the writer thread fails too
    with closing(RunLogger(tmp_path, 0, 9, suggest_pack=False)) as log:
        monkeypatch.setattr(RecordWriter, "write", full)
        with pytest.raises(OSError, match="No space"):
            log.log_record("train", 1, {"loss": 1.0})
    for thread in set(threading.enumerate()) - threads:
        thread.join(0.5)

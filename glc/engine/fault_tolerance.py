"""Handling of unreadable clips, non-finite steps and stop signals during training."""

import logging
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from glc.datasets.clips import DataIssue, check_read_errors
from glc.datasets.dataset import ClipDataset
from glc.errors import GlcError
from glc.provenance import TrainState

log = logging.getLogger(__name__)
MAX_CONSECUTIVE_SKIPPED_STEPS = 30


@dataclass
class ErrorBudget:
    """Counts unreadable clips and skipped steps, and raises once there are too many.

    The counts are kept in `state`, so resuming does not reset them.
    """

    dataset: ClipDataset
    total_steps: int
    state: TrainState

    @property
    def unreadable_count(self) -> int:
        """The clips that failed in the reader or in the loader."""
        reader_count = sum(error.clip_count for error in self.dataset.split.errors)
        return reader_count + len(self.state.unreadable_clips)

    def get_readable_clips(self) -> ClipDataset:
        """Return the training clips that have not failed to load, without augmentation."""
        indices = [
            index
            for index, clip in enumerate(self.dataset.clips)
            if clip.name not in self.state.unreadable_clips
        ]
        return self.dataset.select_clips(indices, training=False)

    def record_read_errors(self, errors: Iterable[tuple[int, str]]) -> None:
        """Record (clip index, message) pairs, and raise if they exceed DATA.MAX_UNREADABLE."""
        unreadable = self.state.unreadable_clips
        for index, message in errors:
            name = self.dataset.clips[index].name
            if name not in unreadable:
                log.warning("Skipping %s: %s", name, message)
            unreadable[name] = message
        issues = [DataIssue(message, name=name) for name, message in unreadable.items()]
        readable_count = len(self.dataset) - len(issues)
        issues += self.dataset.split.errors
        check_read_errors(self.dataset.cfg, "train", issues, readable_count)

    def record_steps(self, finite_flags: Sequence[bool]) -> None:
        """Record whether each step was finite, and raise if training has diverged."""
        skipped_count = finite_flags.count(False)
        if skipped_count:
            log.warning("Skipped %d step(s) whose loss or gradient was NaN or Inf", skipped_count)
        state = self.state
        for is_finite in finite_flags:
            if is_finite:
                state.consecutive_skipped_count = 0
                continue
            state.skipped_step_count += 1
            state.consecutive_skipped_count += 1
            if (
                state.consecutive_skipped_count >= MAX_CONSECUTIVE_SKIPPED_STEPS
                or state.skipped_step_count > self.total_steps / 2
            ):
                raise GlcError(
                    f"The loss or gradient was NaN or Inf in {state.skipped_step_count} step(s), "
                    f"including the last {state.consecutive_skipped_count}. Set "
                    "TRAIN.MIXED_PRECISION False, or lower SOLVER.BASE_LR and use a new OUTPUT_DIR."
                )


class TrainingInterrupted(GlcError):
    """The run saved a checkpoint and stopped, after SIGTERM or SIGINT."""


@contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM or SIGINT sets. A second SIGINT raises KeyboardInterrupt."""
    stop_signal = threading.Event()

    def handle_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and stop_signal.is_set():
            raise KeyboardInterrupt
        stop_signal.set()

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only it can set handlers
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                previous_handler = signal.signal(signal_number, handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield stop_signal


class RunningStatsBackup:
    """A copy of the running statistics, which a NaN in a forward pass would otherwise corrupt."""

    def __init__(self, model: nn.Module) -> None:
        self.buffers = [buffer for name, buffer in model.named_buffers() if ".running_" in name]
        self.copies = [buffer.clone() for buffer in self.buffers]

    def save(self) -> None:
        if self.buffers:
            torch._foreach_copy_(self.copies, self.buffers)

    def restore_unless(self, is_finite: Tensor) -> None:
        """Restore the saved statistics if the step was skipped, without waiting for the GPU."""
        for buffer, copy in zip(self.buffers, self.copies, strict=True):
            torch.where(is_finite & buffer.isfinite(), buffer, copy, out=buffer)

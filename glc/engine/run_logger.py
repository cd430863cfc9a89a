"""Training metrics: their averaging, the progress bar, log.jsonl and TensorBoard."""

import json
import logging
import math
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from glc.errors import GlcError
from glc.fileio import fsync_path
from glc.ownership import OwnedLog
from glc.progress import create_progress_bar

log = logging.getLogger(__name__)
EVENT_FILE_PREFIX = "events.out.tfevents."
# `glc pack` is suggested after this many records in a row with this fraction of time spent waiting.
SLOW_RECORD_COUNT = 3
HIGH_DATA_WAIT = 0.3
Record = dict[str, Any]


class StepResult(NamedTuple):
    """The outcome of a training step, as scalar tensors on the training device."""

    loss: Tensor
    grad_norm: Tensor
    is_finite: Tensor  # False if the update was skipped
    loss_terms: dict[str, Tensor]  # empty unless the model names its terms


class TrainMeter:
    """Averages step results. They stay on the device until `summarize`, so no step waits."""

    def __init__(self) -> None:
        self.values: dict[str, list[Tensor]] = defaultdict(list)
        self.finite_flags: list[Tensor] = []
        self.clip_count = 0
        self.wait_seconds = 0.0
        self.start_time = time.perf_counter()

    def update(self, result: StepResult, clip_count: int, wait_seconds: float) -> None:
        terms = {f"loss/{name}": term for name, term in result.loss_terms.items()}
        for name, value in {"loss": result.loss, "grad_norm": result.grad_norm, **terms}.items():
            self.values[name].append(value.where(result.is_finite, 0))
        self.finite_flags.append(result.is_finite)
        self.clip_count += clip_count
        self.wait_seconds += wait_seconds

    def summarize(self) -> tuple[Record, list[bool]]:
        """Return the means over the finite steps, and whether each step was finite."""
        finite_flags = torch.stack(self.finite_flags).tolist()
        seconds = time.perf_counter() - self.start_time
        finite_count = sum(finite_flags)
        record: Record = {"steps": len(finite_flags), "skipped_steps": finite_flags.count(False)}
        for name, values in self.values.items():
            total = sum(torch.stack(values).tolist())
            record[name] = total / finite_count if finite_count else None
        record["clips_per_second"] = self.clip_count / seconds
        record["data_wait"] = self.wait_seconds / seconds
        return record, finite_flags


class TensorBoardLogger:
    """Writes event files. Opening them at `step` makes TensorBoard drop that and later steps."""

    def __init__(self, directory: Path, step: int) -> None:
        self.directory = directory
        # TensorBoard orders files by name, and the names have a resolution of one second.
        while any(directory.glob(f"{EVENT_FILE_PREFIX}{int(time.time())}.*")):
            time.sleep(0.05)
        other_threads = set(threading.enumerate())
        try:
            self.writer = SummaryWriter(str(directory), purge_step=step)
        except UnicodeError:
            raise GlcError(
                f"OUTPUT_DIR {directory} must be a UTF-8 path, for TensorBoard."
            ) from None
        self.writer_threads = set(threading.enumerate()) - other_threads
        self.previous_excepthook = threading.excepthook
        threading.excepthook = self._handle_thread_error

    def _handle_thread_error(self, arguments: threading.ExceptHookArgs) -> None:
        """Print no traceback for a write error of the writer's thread, since `flush` raises it."""
        is_write_error = isinstance(arguments.exc_value, OSError)
        if not is_write_error or arguments.thread not in self.writer_threads:
            self.previous_excepthook(arguments)

    def log_record(self, record: Record) -> None:
        """Log the finite numbers in a record of log.jsonl, and those of each of its sources."""
        sections = {record["type"]: record}
        for source, values in record.get("sources", {}).items():
            sections[f"{record['type']}_{source}"] = values
        for section, values in sections.items():
            for name, value in values.items():
                if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                    self.writer.add_scalar(f"{section}/{name}", value, record["step"])
        self.writer.flush()

    def log_image(self, name: str, step: int, image: np.ndarray) -> None:
        """Log an RGB image (H, W, 3)."""
        self.writer.add_image(name, image, step, dataformats="HWC")
        self.writer.flush()

    def fsync(self) -> None:
        fsync_path(max(self.directory.glob(f"{EVENT_FILE_PREFIX}*")))

    def close(self) -> None:
        with suppress(OSError):  # `flush` has already raised any write error
            self.writer.close()
        for thread in self.writer_threads:  # one that failed may not have reached the hook yet
            thread.join(timeout=1)
        threading.excepthook = self.previous_excepthook


def _read_records_until(path: Path, step: int) -> list[Record]:
    """Return the records written before the checkpoint of `step`, which precedes validation."""
    if step == 0 or not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError):  # SIGKILL can truncate the last line
            record = json.loads(line)
            if record["step"] < step or (record["step"] == step and record["type"] == "train"):
                records.append(record)
    return records


class RunLogger:
    """Writes log.jsonl and TensorBoard. Opening it at `step` drops any records after that step."""

    def __init__(self, directory: Path, step: int, total_steps: int, suggest_pack: bool) -> None:
        self.path = directory / "log.jsonl"
        self.suggest_pack = suggest_pack
        self.slow_record_count = 0
        records = _read_records_until(self.path, step)
        self.file = OwnedLog(self.path, "".join(json.dumps(record) + "\n" for record in records))
        self.tensorboard = TensorBoardLogger(directory, step)
        if records and records[-1]["step"] == step:  # TensorBoard has just dropped this one
            self.tensorboard.log_record(records[-1])
        self.progress_bar = create_progress_bar(
            total=total_steps,
            initial=step,
            unit="step",
            dynamic_ncols=True,
            mininterval=1,
            disable=None,
        )

    def log_record(self, record_type: str, step: int, values: Record) -> None:
        record = {"type": record_type, "step": step, **values}
        self.file.append(json.dumps(record) + "\n")
        self.tensorboard.log_record(record)

    def log_training(self, step: int, record: Record) -> None:
        """Log a `TrainMeter` summary, and show it in the progress bar."""
        self.log_record("train", step, record)
        loss = math.nan if record["loss"] is None else record["loss"]
        status = (
            f"epoch {record['epoch']:.1f}, loss {loss:.4f}, "
            f"{record['clips_per_second']:.1f} clips/s, {record['data_wait']:.0%} waiting for data"
        )
        self.progress_bar.set_postfix_str(status, refresh=False)
        if self.progress_bar.disable and record["epoch"].is_integer():  # stderr is not a terminal
            log.info(status)

        is_slow = record["data_wait"] > HIGH_DATA_WAIT
        self.slow_record_count = self.slow_record_count + 1 if is_slow else 0
        if self.suggest_pack and self.slow_record_count == SLOW_RECORD_COUNT:
            self.suggest_pack = False
            log.info(
                "%.0f%% of the time is spent decoding video. `glc pack` would avoid most of that.",
                100 * record["data_wait"],
            )

    def flush(self) -> None:
        """Write the logs to disk, so that they are never behind a checkpoint after a crash."""
        fsync_path(self.path)
        self.tensorboard.fsync()

    def close(self) -> None:
        self.progress_bar.close()
        self.tensorboard.close()
        self.file.close()

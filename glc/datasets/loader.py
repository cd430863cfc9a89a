"""Data loading in worker processes, for training, evaluation, packing and dataset checks."""

import copy
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, product
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import cloudpickle
import cv2
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import collate

from glc.config import Config
from glc.datasets.batch_sampler import BatchRequest
from glc.datasets.dataset import ClipDataset
from glc.datasets.fork_server import STOP_SIGNALS, PrivateForkServerContext
from glc.datasets.frame_sources import group_clips_by_video, open_sequential_source
from glc.device import count_usable_cores, reuse_freed_memory
from glc.distributed import DistributedContext
from glc.errors import GlcError
from glc.structures import Batch

MAX_READ_ATTEMPTS = 20  # clips tried for one training sample, including the requested one
MIN_CLIPS_PER_JOB = 16  # the minimum number of clips in one evaluation job
WORKER_EXIT_TIMEOUT_SECONDS = 0.1  # a dying worker's sockets close before its exit code is known


def get_worker_count(cfg: Config, runs_with_model: bool = True) -> int:
    """Return DATA_LOADER.NUM_WORKERS or, if it is negative, a default for this machine.

    Args:
        cfg: The config.
        runs_with_model: Whether a model runs at the same time, and needs cores of its own.
    """
    if cfg.DATA_LOADER.NUM_WORKERS >= 0:
        return cfg.DATA_LOADER.NUM_WORKERS
    if not runs_with_model:
        return count_usable_cores()
    if cfg.NUM_GPUS and torch.cuda.is_available():
        return min(max(count_usable_cores() - 1, 1), 16)
    return min(count_usable_cores() // 4, 4)  # on a CPU, workers compete with the model


def _exit_with_parent() -> None:
    """Exit when the parent dies or sends SIGTERM. Ignore SIGTERM from any other process."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        while parent.is_alive():
            received = signal.sigtimedwait([signal.SIGTERM], 0.1)
            if received and received.si_pid == parent.pid:
                break
    else:  # no sigtimedwait, so the handler that DataLoader installs receives SIGTERM
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        parent.join()
    os._exit(0)


def _initialize_worker(_worker_id: int) -> None:
    cv2.setNumThreads(0)
    reuse_freed_memory()
    # Ctrl-C and job schedulers signal the whole process group, but the parent needs its workers
    # until it has saved a checkpoint.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _move_to_shared_memory(item: object) -> None:
    """Move a tensor, or those in nested tuples, lists and dicts, to shared memory."""
    if isinstance(item, torch.Tensor):
        item.share_memory_()
    elif isinstance(item, dict):
        _move_to_shared_memory(list(item.values()))
    elif isinstance(item, tuple | list):
        for element in item:
            _move_to_shared_memory(element)


def _share_item[Item](item: Item) -> Item | GlcError:
    """In a worker, return `item` in shared memory, or an error if that cannot be allocated.

    The worker's queue would otherwise allocate it in a thread that drops the item on failure, and
    the main process would wait forever.
    """
    if get_worker_info() is not None:
        try:
            _move_to_shared_memory(item)
        except RuntimeError as error:
            return GlcError(
                "A data loader worker cannot allocate shared memory. Lower "
                f"DATA_LOADER.NUM_WORKERS, or enlarge /dev/shm. PyTorch reports: {error}"
            )
    return item


def _collate_samples(samples: list[Batch]) -> Batch:
    try:
        return default_collate(samples)  # in a worker, it allocates shared memory
    except RuntimeError:
        # Invalid samples fail here too. If shared memory ran out, `_share_item` reports it.
        return collate(samples, collate_fn_map={torch.Tensor: lambda x, **_: torch.stack(x)})


def _check_workers(workers: Iterable[BaseProcess]) -> None:
    """Raise a GlcError if a signal has terminated one of `workers`."""
    for worker in workers:
        worker.join(WORKER_EXIT_TIMEOUT_SECONDS)
        if worker.exitcode is not None and worker.exitcode < 0:
            signal_name = signal.Signals(-worker.exitcode).name
            hints = {
                "SIGKILL": ", possibly because memory ran out. Lower DATA_LOADER.NUM_WORKERS",
                "SIGBUS": ", possibly because shared memory ran out. Lower "
                "DATA_LOADER.NUM_WORKERS, or enlarge /dev/shm",
            }
            raise GlcError(
                f"A data loader worker was terminated by {signal_name}{hints.get(signal_name, '')}."
            ) from None


def _receive_items[Item](
    items: Iterator[Item | GlcError | OSError], workers: Iterable[BaseProcess]
) -> Iterator[Item]:
    """Yield the items of `workers`, and raise the errors that they return instead of an item."""
    while True:
        try:
            item = next(items)
        except StopIteration:
            return
        except Exception:
            _check_workers(workers)
            raise
        if isinstance(item, GlcError | OSError):
            raise item
        yield item


class BatchEncoder(ABC):
    """A mixin for a `ClipDataset` whose batches need a step on the model's device after loading."""

    @abstractmethod
    def encode_batch(self, batch: Batch) -> Batch:
        """Return the batch that the model receives. This runs in the main process."""


def _encode_batch(dataset: ClipDataset, batch: Batch) -> Batch:
    return dataset.encode_batch(batch) if isinstance(dataset, BatchEncoder) else batch


class WorkerDataset[Item](Dataset[Item]):
    """A dataset whose attributes are serialized once, however many workers receive them.

    cloudpickle sends by value the classes that a worker cannot import: those defined in a plugin
    file, the main script or a notebook.
    """

    _serialized_state: bytes | None = None

    def __getstate__(self) -> bytes:
        if self._serialized_state is None:
            self._serialized_state = cloudpickle.dumps(vars(self))
        return self._serialized_state

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def create_data_loader[Item](
    dataset: WorkerDataset[Item], worker_count: int, **options: Any
) -> Iterator[Item]:
    """Return an iterator over the dataset's items, without batching. `options` go to DataLoader."""
    loader = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_share_item,
        num_workers=worker_count,
        worker_init_fn=_initialize_worker,
        multiprocessing_context=PrivateForkServerContext() if worker_count else None,
        generator=torch.Generator(),  # so that DataLoader does not advance the global one
        **options,
    )
    other_children = set(multiprocessing.active_children())
    items = iter(loader)  # starts the workers
    return _receive_items(items, set(multiprocessing.active_children()) - other_children)


@dataclass
class _JobDataset(WorkerDataset[Any], IterableDataset[Any]):
    function: Callable[[Any], Iterable[Any]]
    jobs: Sequence[Any]

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        try:
            for job in self.jobs[worker.id :: worker.num_workers] if worker else self.jobs:
                yield from self.function(job)
        except (GlcError, OSError) as error:
            yield error  # if it were raised, DataLoader would wrap its message in a traceback


def run_jobs[Job, Item](
    function: Callable[[Job], Iterable[Item]],
    jobs: Sequence[Job],
    worker_count: int,
    prefetch_count: int = 2,
    pin_memory: bool = False,
) -> Generator[Item]:
    """Yield every item of `function(job)` for each job. Only one job's items keep their order.

    Args:
        function: Runs in a worker. A GlcError or OSError that it raises is raised here.
        jobs: The arguments of `function`.
        worker_count: The maximum number of worker processes. With 0, jobs run in this process.
        prefetch_count: The number of items that each worker produces in advance.
        pin_memory: Whether to copy tensors into pinned memory.
    """
    worker_count = min(worker_count, len(jobs))
    options = {"prefetch_factor": prefetch_count, "in_order": False} if worker_count else {}
    dataset = _JobDataset(function, jobs)
    yield from create_data_loader(dataset, worker_count, pin_memory=pin_memory, **options)


class LoadedBatch(NamedTuple):
    """A worker's result. Errors are values, because DataLoader wraps exceptions in a traceback."""

    batch: Batch | None  # None if no readable substitute was found for a sample
    errors: dict[int, str]  # by the index of the unreadable sample


@dataclass
class _BatchDataset(WorkerDataset[LoadedBatch]):
    """Loads requested batches. In training, a zero-weight sample replaces an unreadable one."""

    dataset: ClipDataset

    def __getitem__(self, request: BatchRequest) -> LoadedBatch:
        samples = []
        errors = {}
        # Substitutes are far apart, because adjacent clips may share a corrupt video.
        stride = max(len(self.dataset) // MAX_READ_ATTEMPTS, 1)
        for position, requested_index in enumerate(request.indices):
            for attempt in range(MAX_READ_ATTEMPTS if self.dataset.training else 1):
                index = (requested_index + attempt * stride) % len(self.dataset)
                try:
                    sample = self.dataset[request.get_augmentation_epoch(position), index]
                except GlcError as error:
                    errors[index] = str(error)
                    continue
                if attempt > 0 or request.is_filler:
                    sample = sample._replace(weight=sample.weight * 0)
                samples.append(sample)
                break
            else:
                return LoadedBatch(None, errors)
        return LoadedBatch(_collate_samples(samples), errors)


def prefetch_to_device(
    loader: Iterable[LoadedBatch], device: torch.device
) -> Iterator[LoadedBatch]:
    """Copy batches to a GPU on a side stream, which overlaps the previous step's computation."""
    copy_stream = torch.cuda.Stream(device)
    for batch, errors in loader:
        if batch is not None:
            with torch.cuda.stream(copy_stream):
                batch = batch.to(device)
            compute_stream = torch.cuda.current_stream(device)
            compute_stream.wait_stream(copy_stream)
            for tensor in batch.get_tensors():
                tensor.record_stream(compute_stream)
        yield LoadedBatch(batch, errors)


def load_batches(
    dataset: ClipDataset, requests: Iterable[BatchRequest], device: torch.device
) -> Generator[tuple[Batch, dict[int, str]]]:
    """Yield each requested batch on `device`, with its read errors by sample index."""
    is_cuda = device.type == "cuda"
    loader = create_data_loader(
        _BatchDataset(dataset), get_worker_count(dataset.cfg), sampler=requests, pin_memory=is_cuda
    )
    for batch, errors in prefetch_to_device(loader, device) if is_cuda else loader:
        if batch is None:
            raise GlcError(next(iter(errors.values())))
        yield _encode_batch(dataset, batch), errors


def shard_clips(dataset: ClipDataset, context: DistributedContext) -> list[list[int]]:
    """Return this rank's clip indices, in groups to decode sequentially. Ranks share no clip."""
    min_size = min(MIN_CLIPS_PER_JOB, math.ceil(len(dataset.clips) / context.world_size))
    groups = group_clips_by_video(dataset.source, dataset.clips, min_size)
    return groups[context.rank :: context.world_size]


def _load_group_batches(dataset: ClipDataset, clip_indices: list[int]) -> Iterator[LoadedBatch]:
    requests = [
        (dataset.clips[index], window.frames)
        for index in clip_indices
        for window in dataset.get_test_windows(index)
    ]
    indices = [
        clip_index * dataset.windows_per_clip + window_index
        for clip_index, window_index in product(clip_indices, range(dataset.windows_per_clip))
    ]
    dataset = copy.copy(dataset)
    with open_sequential_source(dataset.source, requests) as dataset.source:
        for batch_indices in batched(indices, dataset.cfg.TEST.BATCH_SIZE):
            yield LoadedBatch(_collate_samples([dataset[index] for index in batch_indices]), {})


def load_evaluation_batches(
    dataset: ClipDataset, groups: list[list[int]], device: torch.device
) -> Iterator[Batch]:
    """Yield every test window of the clips in `groups` exactly once, in batches on `device`.

    Args:
        dataset: An evaluation dataset.
        groups: Clip indices, as `shard_clips` returns them.
        device: The model's device.
    """
    is_cuda = device.type == "cuda"
    load_group = partial(_load_group_batches, dataset)
    loader = run_jobs(load_group, groups, get_worker_count(dataset.cfg), pin_memory=is_cuda)
    for batch, _ in prefetch_to_device(loader, device) if is_cuda else loader:
        assert batch is not None
        yield _encode_batch(dataset, batch)

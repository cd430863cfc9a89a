"""Multi-process jobs: the process group, collectives, and failure propagation between ranks."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor

from glc.config import Config
from glc.device import get_local_world_size
from glc.errors import GlcError

log = logging.getLogger(__name__)
PROCESS_GROUP_TIMEOUT = timedelta(hours=12)  # ranks wait while rank 0 indexes data or fits a model
RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
HEARTBEAT_INTERVAL_SECONDS = 1.0
MAX_MISSED_HEARTBEATS = 300
RENDEZVOUS_VARIABLES = ("RANK", "MASTER_ADDR", "MASTER_PORT")
LOST_PEER_MESSAGE = "Another process of this job died. Run the same command again to resume."
_job_ids = count()  # a script may train and then test, and torchrun keeps one store for both


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. With a world size of 1, every collective is a no-op."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Return the sum over all ranks. CPU tensors go through Gloo, and never stall a GPU."""
        if self.world_size > 1:
            values = values.clone()
            dist.all_reduce(values)
        return values

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is true on any rank."""
        return self.all_reduce_sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def all_gather[Item](self, items: list[Item]) -> list[Item]:
        """Return the concatenation of every rank's list, in rank order."""
        if self.world_size == 1:
            return items
        lists: list[list[Item]] = [[] for _ in range(self.world_size)]
        dist.all_gather_object(lists, items)
        return [item for rank_items in lists for item in rank_items]

    def check_equal_across_ranks(self, description: str, value: object) -> None:
        """Raise unless every rank has the same `value`."""
        values = self.all_gather([value])
        for rank, rank_value in enumerate(values):
            if rank_value != values[0]:
                raise GlcError(
                    f"Ranks 0 and {rank} have different {description}. Every node needs the same "
                    "command, the same data and a shared OUTPUT_DIR."
                )

    def barrier(self) -> None:
        self.all_reduce_sum(torch.zeros(1))

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block on rank 0 before the other ranks, which can then read its caches."""
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()


class HeartbeatThread(threading.Thread):
    """Exits this process when another rank reports an error or stops sending heartbeats.

    The process group's timeout is too long for this, torchrun's agent monitors only its own node,
    and a node that loses power closes no connection. It is a thread because the main one may be
    blocked in a collective.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        super().__init__(daemon=True)
        self.store = store
        self.rank = rank
        self.monitored_rank = (rank + 1) % world_size
        self.stop_event = threading.Event()

    def run(self) -> None:
        last_heartbeat = -1
        missed_count = 0
        with suppress(RuntimeError):  # the store is gone if the torchrun that hosts it has died
            while not self.store.check(["error"]):
                self.store.add(f"heartbeat/{self.rank}", 1)
                heartbeat = self.store.add(f"heartbeat/{self.monitored_rank}", 0)
                missed_count = missed_count + 1 if heartbeat == last_heartbeat else 0
                last_heartbeat = heartbeat
                if missed_count > MAX_MISSED_HEARTBEATS:
                    seconds = MAX_MISSED_HEARTBEATS * HEARTBEAT_INTERVAL_SECONDS
                    self.publish_error(
                        f"Rank {self.monitored_rank} sent no heartbeat for {seconds:g} s."
                    )
                if self.stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
                    return
        if not self.stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            if self.claim_error_report():
                print(f"glc: {self.publish_error(LOST_PEER_MESSAGE)}", file=sys.stderr, flush=True)
            os._exit(1)

    def publish_error(self, message: str) -> str:
        """Store `message` unless another rank has stored one, and return the job's first error."""
        with suppress(RuntimeError):
            return self.store.compare_set("error", "", message).decode()
        return message

    def claim_error_report(self) -> bool:
        """Return True on only one rank of each node, so that each node prints the error once."""
        with suppress(RuntimeError):
            if self.store.add(f"reported/{os.environ.get('GROUP_RANK', self.rank)}", 1) > 1:
                time.sleep(HEARTBEAT_INTERVAL_SECONDS)  # or torchrun would kill the reporting rank
                return False
        return True


def _is_connection_error(error: Exception) -> bool:
    # Gloo raises a plain RuntimeError, which only its text identifies.
    is_from_gloo = type(error) is RuntimeError and "gloo/transport" in str(error)
    return is_from_gloo or isinstance(error, dist.DistNetworkError)


@contextmanager
def propagate_failures(store: dist.Store, rank: int, world_size: int) -> Iterator[None]:
    """Stop every rank when one fails, with the first failure's message."""
    heartbeat = HeartbeatThread(store, rank, world_size)
    heartbeat.start()
    try:
        yield
    except Exception as error:
        heartbeat.stop_event.set()
        has_lost_peer = _is_connection_error(error)
        message = (
            LOST_PEER_MESSAGE if has_lost_peer else f"Rank {rank}: {str(error) or repr(error)}"
        )
        first_message = heartbeat.publish_error(message)
        if not heartbeat.claim_error_report():
            raise SystemExit(1) from None
        if has_lost_peer or first_message != message:
            raise GlcError(first_message) from None
        raise
    finally:
        heartbeat.stop_event.set()
        heartbeat.join(HEARTBEAT_INTERVAL_SECONDS)


def _select_rank_device(cfg: Config) -> torch.device:
    if not cfg.NUM_GPUS or not torch.cuda.is_available():
        return torch.device("cpu")
    process_count = get_local_world_size()
    gpu_count = torch.cuda.device_count()
    if process_count > gpu_count:
        raise GlcError(
            f"{process_count} processes were requested, but this machine has {gpu_count} GPU(s). "
            "Lower NUM_GPUS."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    return device


def _get_integer_variable(name: str, minimum: int, maximum: float = math.inf) -> int:
    """Return an environment variable as an integer, or `minimum` if it is unset or empty."""
    text = os.environ.get(name, "").strip() or str(minimum)
    if not (text.isdecimal() and minimum <= int(text) <= maximum):
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise GlcError(
            f"The environment variable {name} is {text!r}, but must be an integer {bounds}."
        )
    return int(text)


def _check_rendezvous_variables(world_size: int) -> None:
    """Raise unless the environment describes this process's part in a job of `world_size`."""
    missing_names = [name for name in RENDEZVOUS_VARIABLES if not os.environ.get(name)]
    if missing_names:
        raise GlcError(
            f"The environment sets WORLD_SIZE to {world_size}, but not {', '.join(missing_names)}. "
            "Start the job with torchrun, or unset WORLD_SIZE."
        )
    _get_integer_variable("RANK", 0, world_size - 1)
    _get_integer_variable("MASTER_PORT", 0, 65535)


@contextmanager
def init_distributed(cfg: Config) -> Iterator[DistributedContext]:
    """Join the process group that torchrun describes, or run as a single process."""
    device = _select_rank_device(cfg)
    world_size = _get_integer_variable("WORLD_SIZE", 1)
    if world_size == 1:
        if cfg.NUM_GPUS > 1:
            log.warning("Using one process: only the `glc` command starts NUM_GPUS processes")
        yield DistributedContext(device)
        return
    if dist.is_initialized():  # by the caller
        if "cpu:" not in dist.get_backend_config():
            raise GlcError("Initialize the process group with the backend 'cpu:gloo,cuda:nccl'.")
        context = DistributedContext(device, dist.get_rank(), dist.get_world_size())
        yield context
        context.barrier()  # the caller may next read what rank 0 wrote
        return

    _check_rendezvous_variables(world_size)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=RENDEZVOUS_TIMEOUT))
    prefix = f"glc/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_job_ids)}"
    store = dist.PrefixStore(prefix, store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=PROCESS_GROUP_TIMEOUT
    )
    context = DistributedContext(device, rank, world_size)
    if not context.is_main:
        logging.getLogger("glc").setLevel(logging.ERROR)
    with propagate_failures(store.clone(), rank, world_size):
        yield context
        context.barrier()
    dist.destroy_process_group()

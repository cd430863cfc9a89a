"""The config options that subcommands share, and relaunching a subcommand under torchrun."""

import logging
import os
import socket
import sys
from argparse import ArgumentParser, Namespace
from typing import NoReturn

from glc.config import Config, load_config
from glc.device import count_usable_cores
from glc.errors import GlcError

log = logging.getLogger(__name__)
SHUTDOWN_TIMEOUT_SECONDS = 300  # for the ranks to save a checkpoint after a stop signal
LOOPBACK_INTERFACE_INDEX = 1


def add_config_arguments(parser: ArgumentParser) -> None:
    """Add --cfg and the KEY value overrides."""
    parser.add_argument(
        "--cfg",
        required=True,
        metavar="FILE",
        help="a YAML config file, or a built-in config such as egtea/glc.yaml",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY value", help="config overrides")


def load_config_and_launch(arguments: Namespace) -> Config:
    """Load the command's config. If NUM_GPUS > 1, this returns only in the launched ranks."""
    cfg = load_config(arguments.cfg, arguments.overrides)
    cfg.PLUGINS += arguments.plugin  # so that the run's signature covers their source
    launch_if_multi_gpu(cfg, arguments.argv)
    return cfg


def launch_if_multi_gpu(cfg: Config, argv: list[str]) -> None:
    """If NUM_GPUS > 1 and this process is not a torchrun rank, run `argv` in ranks and exit."""
    if cfg.NUM_GPUS > 1 and "LOCAL_RANK" not in os.environ:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(LOOPBACK_INTERFACE_INDEX))
        # --standalone picks a free port.
        launch_torchrun(cfg.NUM_GPUS, argv, ["--standalone", "--local-addr=127.0.0.1"])


def launch_torchrun(process_count: int, argv: list[str], rendezvous_options: list[str]) -> NoReturn:
    """Run `glc` under torchrun, and exit with its status. The ranks print their own errors.

    Args:
        process_count: The number of ranks on this machine.
        argv: The arguments of `glc`.
        rendezvous_options: The torchrun options by which the ranks find each other.
    """
    os.environ.setdefault("OMP_NUM_THREADS", str(max(count_usable_cores() // process_count, 1)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SHUTDOWN_TIMEOUT_SECONDS))
    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if process_count > 1 and not torch.cuda.is_available():
        log.warning("No GPU was found, so NUM_GPUS starts %d CPU processes.", process_count)
    logging.disable(logging.ERROR)
    options = [*rendezvous_options, f"--nproc-per-node={process_count}"]
    try:
        torchrun.run(torchrun.parse_args([*options, "-m", "--", "glc", *argv]))
    except SignalException:
        sys.exit(1)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            sys.exit(failure.exitcode)
        hint = ", possibly because memory ran out" if failure.signal_name() == "SIGKILL" else ""
        raise GlcError(f"Rank {rank} was terminated by {failure.signal_name()}{hint}.") from None
    sys.exit(0)

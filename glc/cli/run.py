"""glc run --cfg FILE [--sweep KEY=value,value] [--seeds N] [KEY value ...]

It also accepts the options of the GLC authors' run_net.py.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from urllib.parse import urlsplit

from glc.cli.options import add_config_arguments, launch_if_multi_gpu, launch_torchrun
from glc.config import Config
from glc.config.loader import load_settings
from glc.config.settings import parse_overrides, read_settings
from glc.config.slowfast import is_slowfast_config
from glc.config.sources import get_source_configs
from glc.errors import GlcError
from glc.experiments.sweep import Sweep

ENABLE_KEYS = ("TRAIN.ENABLE", "TEST.ENABLE")  # accepted by this command, but not in the schema


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=value,value",
        help="run each value in a subdirectory of OUTPUT_DIR, and compare it with the last; "
        "repeat the option to run all combinations",
    )
    parser.add_argument(
        "--seeds", type=int, metavar="N", help="repeat each run with N seeds, from RNG_SEED"
    )
    parser.add_argument(
        "--num_shards", type=int, metavar="N", help="the number of machines (default: 1)"
    )
    parser.add_argument(
        "--shard_id", type=int, default=0, metavar="I", help="this machine's zero-based index"
    )
    parser.add_argument(
        "--init_method",
        metavar="tcp://HOST:PORT",
        help="the address of machine 0, if there are several machines",
    )


def run(arguments: Namespace) -> None:
    machine_count = 1 if arguments.num_shards is None else arguments.num_shards
    if not 0 <= arguments.shard_id < machine_count:
        raise GlcError(
            f"--shard_id is {arguments.shard_id}, but it is zero-based and must be less than "
            f"--num_shards ({machine_count})."
        )
    if arguments.sweep or arguments.seeds is not None:
        _run_sweep(arguments)
    else:
        _run_single(arguments)


def _launch_ranks(cfg: Config, arguments: Namespace) -> None:
    """With several machines or GPUs, this returns only in the launched ranks."""
    if (arguments.num_shards or 1) > 1 and "LOCAL_RANK" not in os.environ:
        launch_torchrun(max(cfg.NUM_GPUS, 1), arguments.argv, _get_rendezvous_options(arguments))
    launch_if_multi_gpu(cfg, arguments.argv)


def _run_single(arguments: Namespace) -> None:
    cfg, is_enabled = _load_config(arguments)
    _launch_ranks(cfg, arguments)
    from glc.datasets.build import DatasetIndex
    from glc.engine.tester import test
    from glc.engine.trainer import train

    index = DatasetIndex()
    is_packed = any(source.DATA.PACK_DIR for source in get_source_configs(cfg).values())
    if is_enabled["TEST.ENABLE"] and not is_packed:  # a pack was checked when it was written
        index.open_split(cfg, "test")  # so that an error in it does not wait for the training
    if is_enabled["TRAIN.ENABLE"]:
        train(cfg, index)
    if is_enabled["TEST.ENABLE"]:
        test(cfg, index)


def _run_sweep(arguments: Namespace) -> None:
    training_flags = []

    def load_combination(overrides: Sequence[str]) -> Config:
        cfg, is_enabled = _load_config(arguments, overrides)
        if not is_enabled["TEST.ENABLE"] or cfg.TEST.CHECKPOINT_FILE_PATH:
            raise GlcError(
                "--sweep and --seeds test every run's own weights, so TEST.ENABLE must be True, "
                "and TEST.CHECKPOINT_FILE_PATH must be empty."
            )
        training_flags.append(is_enabled["TRAIN.ENABLE"])
        return cfg

    seed_count = 1 if arguments.seeds is None else arguments.seeds
    sweep = Sweep.from_options(arguments.sweep, seed_count, load_combination)
    _launch_ranks(sweep.jobs[0], arguments)
    from glc.experiments.comparison import build_sweep_tables
    from glc.experiments.markup import render_tables
    from glc.experiments.planner import run_sweep

    with redirect_stdout(sys.stderr):  # stdout is reserved for the table
        results = run_sweep(sweep, should_train=any(training_flags))
    if os.environ.get("RANK", "0") == "0":
        print(render_tables(build_sweep_tables(results), "markdown"), end="")


def _load_config(
    arguments: Namespace, sweep_overrides: Sequence[str] = ()
) -> tuple[Config, dict[str, bool]]:
    """Return the config, and the value of each of ENABLE_KEYS."""
    settings = read_settings(arguments.cfg, arguments.overrides)
    settings += parse_overrides(sweep_overrides)
    flags = {setting.key: setting for setting in settings if setting.key in ENABLE_KEYS}
    if not is_slowfast_config(settings):
        settings = [setting for setting in settings if setting.key not in ENABLE_KEYS]
    elif arguments.num_shards:
        settings += parse_overrides(["NUM_SHARDS", arguments.num_shards])
    cfg = load_settings(settings)
    cfg.PLUGINS += arguments.plugin
    for flag in flags.values():
        if not isinstance(flag.value, bool):
            raise GlcError(f"{flag} is {flag.value!r}, but must be True or False.")
    is_enabled = {key: flags[key].value if key in flags else True for key in ENABLE_KEYS}
    if not any(is_enabled.values()):
        raise GlcError("TRAIN.ENABLE and TEST.ENABLE are both False, so there is nothing to do.")
    return cfg, is_enabled


def _get_rendezvous_options(arguments: Namespace) -> list[str]:
    """Return torchrun's options for a job on several machines."""
    with suppress(ValueError):  # a malformed URL or port
        address = urlsplit(arguments.init_method or "")
        if address.hostname and address.port:
            return [
                f"--nnodes={arguments.num_shards}",
                f"--node-rank={arguments.shard_id}",
                f"--master-addr={address.hostname}",
                f"--master-port={address.port}",
            ]
    raise GlcError("--num_shards requires --init_method tcp://HOST:PORT, the address of machine 0.")

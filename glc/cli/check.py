"""glc check --cfg FILE [--quick] [KEY value ...]"""

from argparse import ArgumentParser, Namespace

from glc.cli.options import add_config_arguments
from glc.config import load_config


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--quick",
        action="store_true",
        help="only open each video: skip decoding every frame and estimating time offsets",
    )


def run(arguments: Namespace) -> None:
    cfg = load_config(arguments.cfg, arguments.overrides)
    from glc.engine.dataset_check import check_dataset

    check_dataset(cfg, decode=not arguments.quick)

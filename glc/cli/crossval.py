"""glc crossval --cfg FILE [--folds K] [--refit] [KEY value ...]"""

from argparse import ArgumentParser, Namespace

from glc.cli.options import add_config_arguments, load_config_and_launch


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--folds",
        type=int,
        metavar="K",
        help="the number of folds (default: 5, or the number of participants if that is less)",
    )
    parser.add_argument(
        "--refit",
        action="store_true",
        help="then train on all participants, and write OUTPUT_DIR/model.safetensors with the "
        "calibration of the out-of-fold predictions",
    )


def run(arguments: Namespace) -> None:
    cfg = load_config_and_launch(arguments)
    from glc.engine.crossval import cross_validate

    cross_validate(cfg, arguments.folds, arguments.refit)

"""glc train --cfg FILE [KEY value ...]"""

from argparse import Namespace

from glc.cli.options import add_config_arguments, load_config_and_launch

add_arguments = add_config_arguments


def run(arguments: Namespace) -> None:
    cfg = load_config_and_launch(arguments)
    from glc.engine.trainer import train

    train(cfg)

"""glc pack --cfg FILE DATA.PACK_DIR DIR [KEY value ...]"""

from argparse import Namespace

from glc.cli.options import add_config_arguments
from glc.config import load_config, override_config
from glc.config.sources import get_source_configs

add_arguments = add_config_arguments


def run(arguments: Namespace) -> None:
    cfg = load_config(arguments.cfg, arguments.overrides)
    from glc.datasets.mixture import name_source_in_errors
    from glc.datasets.pack_writer import write_pack

    source_configs = get_source_configs(override_config(cfg, ["NUM_GPUS", 0]))  # it needs no GPU
    packed_names = [name for name in source_configs if source_configs[name].DATA.PACK_DIR]
    for name in packed_names or source_configs:  # without any, `write_pack` reports it
        with name_source_in_errors(name):
            write_pack(source_configs[name])

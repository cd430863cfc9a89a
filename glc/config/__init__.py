"""The typed config, loaded from YAML files with _BASE_ inheritance and KEY value overrides."""

from glc.config.loader import (
    config_from_dict,
    dump_config,
    load_config,
    override_config,
)
from glc.config.plugin_hash import hash_plugins
from glc.config.schema import (
    Config,
    Origin,
    Role,
    diff_configs,
    flatten_config,
    get_origins,
    get_role_values,
)
from glc.config.settings import read_yaml

__all__ = [
    "Config",
    "Origin",
    "Role",
    "config_from_dict",
    "diff_configs",
    "dump_config",
    "flatten_config",
    "get_origins",
    "get_role_values",
    "hash_plugins",
    "load_config",
    "override_config",
    "read_yaml",
]

"""DATA.SOURCES: the datasets of a mixture, each of which is read with a config of its own."""

import math
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from glc.config.schema import DEFAULTS, FIELDS, SOURCE_KEYS, Config, Origin
from glc.config.validation import ConfigIssue, find_value_issues
from glc.errors import format_suggestion

MIXTURE = "mixture"  # the value of DATA.DATASET in a config with sources
WEIGHT_KEY = "WEIGHT"
SOURCE_NAME_PATTERN = re.compile(r"\w[\w-]*")  # it prefixes clip names, and may name a directory


def get_source_config(cfg: Config, name: str) -> Config:
    """Return the config that reads the source `name` alone. For "", that is `cfg`."""
    if not name:
        return cfg
    values = {key: value for key, value in cfg.DATA.SOURCES[name].items() if key != WEIGHT_KEY}
    return replace(cfg, DATA=replace(cfg.DATA, SOURCES={}, **values))


def get_source_configs(cfg: Config) -> dict[str, Config]:
    """Return each source's config, sorted by name. A config without sources is its only one, ""."""
    return {name: get_source_config(cfg, name) for name in sorted(cfg.DATA.SOURCES) or [""]}


def _find_entry_issues(key: str, name: str, value: Any) -> Iterator[ConfigIssue]:
    """Check the `value` of the setting `name`, whose full `key` is DATA.SOURCES.<source>.<name>."""
    if name == WEIGHT_KEY:
        if type(value) not in (int, float) or not 0 < value < math.inf:
            yield ConfigIssue((key,), f"{key} is {value!r}, but must be a positive number.")
    elif name not in SOURCE_KEYS:
        names = [*SOURCE_KEYS, WEIGHT_KEY]
        is_shared = f"DATA.{name}" in DEFAULTS
        hint = f" All sources share DATA.{name}." if is_shared else format_suggestion(name, names)
        yield ConfigIssue((key,), f"{key} is not one of the keys {', '.join(names)}.{hint}")
    elif type(value) is not type(DEFAULTS[f"DATA.{name}"]):
        type_name = type(DEFAULTS[f"DATA.{name}"]).__name__
        yield ConfigIssue((key,), f"{key} is {value!r}, but must be of type {type_name}.")
    else:
        yield from find_value_issues(key, value, FIELDS[f"DATA.{name}"])


def _normalize_source(cfg: Config, name: str) -> Iterator[ConfigIssue]:
    """Convert one source's keys to upper case and its DATASET to lower case, and check them."""
    key = f"DATA.SOURCES.{name}"
    if not SOURCE_NAME_PATTERN.fullmatch(name):
        yield ConfigIssue((key,), f"{key}: a source's name has only letters, digits, _ and -.")
    entries = cfg.DATA.SOURCES[name] if isinstance(cfg.DATA.SOURCES[name], dict) else {}
    entries = {str(entry).upper(): value for entry, value in entries.items()}
    if "DATASET" not in entries:
        message = f"{key} must be a mapping with a DATASET, such as {{DATASET: recordings, ...}}."
        yield ConfigIssue((key,), message)
    for entry, value in entries.items():
        yield from _find_entry_issues(f"{key}.{entry}", entry, value)
    if entries.get("PACK_DIR") and cfg.DATA.FOLDS:
        yield ConfigIssue((key,), f"{key}.PACK_DIR cannot be used with DATA.FOLDS.")
    cfg.DATA.SOURCES[name] = entries | {"DATASET": str(entries.get("DATASET")).lower()}


def resolve_sources(cfg: Config, origins: Mapping[str, Origin]) -> list[ConfigIssue]:
    """Normalize DATA.SOURCES in place, reset the keys that they replace, and return the issues.

    Args:
        cfg: The config.
        origins: Where each key was set. The sources replace the data keys of a lower origin, such
            as a built-in config's. Any other would be ignored, so it is an issue.
    """
    issues = [issue for name in cfg.DATA.SOURCES for issue in _normalize_source(cfg, name)]
    if not cfg.DATA.SOURCES:
        return issues
    for name in SOURCE_KEYS:
        key = f"DATA.{name}"
        unset_value = MIXTURE if name == "DATASET" else deepcopy(DEFAULTS[key])
        is_explicit = origins.get(key, Origin.DEFAULT) >= origins["DATA.SOURCES"]
        if is_explicit and getattr(cfg.DATA, name) != unset_value:
            message = (
                f"{key} has no effect together with DATA.SOURCES. Set DATA.SOURCES.<name>.{name} "
                "instead, or use one dataset with DATA.SOURCES {}."
            )
            issues.append(ConfigIssue((key,), message))
        setattr(cfg.DATA, name, unset_value)
    return issues

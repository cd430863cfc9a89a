"""Records which config keys a function reads."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import fields, is_dataclass
from typing import Any

from glc.config.schema import Config


def find_read_keys(function: Callable[[Config], object], cfg: Config) -> set[str]:
    """Call `function` on a copy of `cfg`, and return the SECTION.KEY names that it read."""
    read_keys: set[str] = set()
    traced_cfg = deepcopy(cfg)
    for field in fields(traced_cfg):
        section = getattr(traced_cfg, field.name)
        if is_dataclass(section):
            _trace_section(section, field.name, read_keys)
    function(traced_cfg)
    return read_keys


def _trace_section(section: Any, section_name: str, read_keys: set[str]) -> None:
    keys = {field.name: f"{section_name}.{field.name}" for field in fields(section)}

    def get_attribute(self: object, name: str) -> Any:
        if name == "__dict__":  # as in `vars(section)` or a copy
            read_keys.update(keys.values())
        elif name in keys:
            read_keys.add(keys[name])
        return object.__getattribute__(self, name)

    base = type(section)
    section.__class__ = type(base.__name__, (base,), {"__getattribute__": get_attribute})

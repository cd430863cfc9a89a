"""Registries that map the names in a config to models, readers and other components."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from glc.errors import GlcError, format_suggestion

log = logging.getLogger(__name__)
type Registration = tuple[Registry[Any], str, Any]  # the registry, the name and the entry
REGISTRATIONS: list[Registration] = []  # of all registries, in order


@dataclass(eq=False)
class Registry[Entry: Callable[..., Any]]:
    """The valid values of one config key, in any letter case.

    Attributes:
        key: The config key, for error messages.
        builtin_modules: The module that registers each built-in name. It is imported on first use.
        entries: The functions registered so far, by lower-case name.
        other_keys: Any other config keys that select its entries.
    """

    key: str
    builtin_modules: Mapping[str, str]
    entries: dict[str, Entry] = field(default_factory=dict)
    other_keys: tuple[str, ...] = ()

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """Return a decorator that registers a function under `name`."""
        name = name.lower()

        def add_entry(entry: Entry) -> Entry:
            if name in self.builtin_modules and entry.__module__ != self.builtin_modules[name]:
                raise GlcError(
                    f"Cannot register '{name}': it is a built-in {self.key}. Choose another name."
                )
            previous = self.entries.get(name)
            if previous is not None and previous.__module__ != entry.__module__:
                log.warning(
                    "%s %s is registered twice: using the one in %s instead of %s",
                    self.key,
                    name,
                    entry.__module__,
                    previous.__module__,
                )
            self.entries[name] = entry
            REGISTRATIONS.append((self, name, entry))
            return entry

        return add_entry

    def __getitem__(self, name: str) -> Entry:
        return self.get_entry(name, self.key)

    def get_entry(self, name: str, key: str) -> Entry:
        """Return the entry `name`, or raise an error that names the config `key` that has it."""
        name = name.lower()
        if name in self.builtin_modules and name not in self.entries:
            import_module(self.builtin_modules[name])
        if name not in self.entries:
            names = list(dict.fromkeys([*self.builtin_modules, *self.entries]))
            suggestion = format_suggestion(name, names)
            if names and not suggestion:
                suggestion = f" The known names are: {', '.join(names)}."
            raise GlcError(
                f"{key}: '{name}' is unknown.{suggestion} If a plugin registers it, add "
                "--plugin FILE to the command, or import the plugin in Python."
            )
        return self.entries[name]

"""Hashes the user's source code that a run or a prediction depends on."""

import ast
import hashlib
import importlib.util
import inspect
import symtable
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from glc.config.schema import Config, flatten_config
from glc.errors import GlcError
from glc.fileio import expand_path
from glc.registry import REGISTRATIONS

LIBRARY_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def hash_plugins(cfg: Config) -> str | None:
    """Hash the user's code that `cfg` selects, ignoring paths and order. Return None without any.

    The result is PLUGINS[:DEPENDENCIES]. The first part covers the files of PLUGINS, and is all
    that format 2 stores. The second covers any other code that registered a selected name, and the
    local modules that all of these import, recursively.
    """
    plugins = _read_plugin_sources(cfg.PLUGINS)
    sources = _add_imported_sources(_read_registering_sources(cfg) | plugins)
    plugins_hash = _hash_sources(plugins.values()) if cfg.PLUGINS else ""
    dependencies = [source for path, source in sources.items() if path not in plugins]
    return f"{plugins_hash}:{_hash_sources(dependencies)}" if dependencies else plugins_hash or None


def record_plugin_sources(name: str) -> None:
    """Record the code of a plugin that was just imported, so that later edits keep its hash."""
    _add_imported_sources(_read_plugin_sources([name]))


def _read_running_source(path: Path) -> bytes:
    """Return a file's code as this process runs it: an edit takes effect only on a new import."""
    for module in reversed(list(sys.modules.values())):
        attributes = getattr(module, "__dict__", {})
        file_name = str(attributes.get("__file__"))
        if file_name.endswith(path.name) and Path(file_name).resolve() == path:
            # Reloading a module replaces its spec. A plugin file gets a new module instead.
            holder = vars(attributes.get("__spec__") or module)
            if "_glc_source" not in holder:
                holder["_glc_source"] = path.read_bytes()
            return bytes(holder["_glc_source"])
    return path.read_bytes()


def _read_plugin_sources(names: Iterable[str]) -> dict[Path, bytes]:
    paths = [path.resolve() for name in names for path in _find_plugin_files(name)]
    return {path: _read_running_source(path) for path in paths}


def _add_imported_sources(sources: dict[Path, bytes]) -> dict[Path, bytes]:
    """Return `sources` together with the local modules that they import, recursively."""
    sources = dict(sources)
    pending = list(sources)
    while pending:
        path = pending.pop()
        for imported_path in _find_local_imports(path, sources[path]):
            if imported_path not in sources:
                sources[imported_path] = _read_running_source(imported_path)
                pending.append(imported_path)
    return sources


def _hash_sources(sources: Iterable[bytes]) -> str:
    return hashlib.sha256(repr(sorted(set(sources))).encode()).hexdigest()


def _find_plugin_files(name: str) -> list[Path]:
    """Return the .py file itself, the module's file, or all the Python files of a package."""
    if name.endswith(".py"):
        return [expand_path(name)]
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise GlcError(f"Plugin: no module named {name}.")
    if directories := spec.submodule_search_locations:
        return [path for directory in directories for path in Path(directory).rglob("*.py")]
    return [Path(spec.origin)] if spec.origin and spec.has_location else []


def _list_selected_entries(cfg: Config) -> Iterator[Callable[..., Any]]:
    """Yield the custom registry entries that `cfg` selects. A key may hold several names."""
    values = flatten_config(cfg)
    for registry in {registry for registry, _, _ in REGISTRATIONS}:
        for key in (registry.key, *registry.other_keys):
            value = values[key]
            for selected in value if isinstance(value, list | dict) else [value]:
                name = str(selected).lower()
                if name in registry.entries and name not in registry.builtin_modules:
                    yield registry.entries[name]


def _read_registering_sources(cfg: Config) -> dict[Path, bytes]:
    """Return the source code of the custom registry entries that `cfg` selects, by path."""
    sources: dict[Path, set[bytes]] = defaultdict(set)  # a script has one for each entry
    for selected_entry in _list_selected_entries(cfg):
        entry = inspect.unwrap(selected_entry)
        while isinstance(entry, partial):
            entry = entry.func
        module = sys.modules.get(entry.__module__)
        file_name = getattr(module, "__file__", None) or ""  # a notebook has none
        if file_name.endswith(".py") and not entry.__module__.startswith("glc."):
            with suppress(OSError, SyntaxError):  # it was deleted or broken after its import
                source = _read_running_source(Path(file_name).resolve())
                if entry.__module__ == "__main__":
                    qualified_name = getattr(entry, "__qualname__", type(entry).__qualname__)
                    source = _select_statements(source, qualified_name.partition(".")[0]) or source
                sources[Path(file_name).resolve()].add(source)
    return {path: b"\n".join(sorted(parts)) for path, parts in sources.items()}


def _select_statements(source: bytes, name: str) -> bytes:
    """Return the top-level statements of a script that define `name` and the globals it uses.

    The rest of the script, such as its overrides and its analysis, may change between runs.
    """
    statements = [ast.unparse(statement) for statement in ast.parse(source).body]
    tables = [symtable.symtable(statement, "script", "exec") for statement in statements]
    selected: set[int] = set()
    names = {name}
    while True:
        indices = {
            index
            for index, table in enumerate(tables)
            for symbol in table.get_symbols()
            if symbol.get_name() in names and (symbol.is_assigned() or symbol.is_imported())
        }
        if indices == selected:
            return "\n".join(statements[index] for index in sorted(selected)).encode()
        selected = indices
        names.update(*(_list_global_names(tables[index]) for index in selected))


def _list_global_names(table: symtable.SymbolTable) -> set[str]:
    """Return the module-level names that a scope and its nested scopes read."""
    names = {
        symbol.get_name()
        for symbol in table.get_symbols()
        if symbol.is_global() and symbol.is_referenced()
    }
    return names.union(*map(_list_global_names, table.get_children()))


def _find_local_imports(path: Path, source: bytes) -> Iterator[Path]:
    """Yield the files that the import statements in `source` would run, without running them."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # such a file cannot have been imported
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
            level = 0
        elif isinstance(node, ast.ImportFrom):  # each imported name may be a submodule
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            level = node.level
        else:
            continue
        for name in names:
            parts = name.split(".")
            if level:
                root = path.joinpath(*[".."] * level).resolve()
                yield from _list_module_files(root.parent, [root.name, *parts])
            else:
                for root in _find_local_roots(parts[0], path.parent):
                    yield from _list_module_files(root, parts)


def _find_local_roots(name: str, default: Path) -> list[Path]:
    """Return the directories that contain a top-level module, unless it is a library or GLC.

    Args:
        name: The module or package.
        default: Where to look if it is not on `sys.path`, which a plugin may extend later.
    """
    if name in ("glc", "__main__") or name in sys.stdlib_module_names:
        return []
    spec = None
    with suppress(ValueError):  # an imported module without a spec
        spec = importlib.util.find_spec(name)
    if spec is None:
        return [default]
    locations = spec.submodule_search_locations or ([spec.origin] if spec.origin else [])
    roots = [Path(location).parent for location in locations]
    return [root for root in roots if LIBRARY_DIRECTORY_NAMES.isdisjoint(root.parts)]


def _list_module_files(root: Path, parts: list[str]) -> Iterator[Path]:
    """Yield the file of the module `parts` under `root`, and those of its parent packages."""
    for part in parts:
        for path in (root / part / "__init__.py", root / f"{part}.py"):
            if path.is_file():
                yield path.resolve()
        root = root / part

"""Reads YAML files and KEY value overrides into a flat list of settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from glc.config.schema import DEFAULTS, Config, Origin
from glc.errors import GlcError, format_suggestion
from glc.fileio import expand_path, get_package_data_path

MAX_YAML_BYTES = 4 << 20
MAX_YAML_DEPTH = 16
MAX_BASE_DEPTH = 16
SECTION_KEYS = {field.name for field in fields(Config)} - DEFAULTS.keys()
MAPPING_KEYS = [key for key, value in DEFAULTS.items() if isinstance(value, dict)]


class Setting(NamedTuple):
    """One assignment to a config key, before validation."""

    key: str  # dotted
    value: Any
    source: object  # the file that contains it, or a description, for error messages
    origin: Origin
    parse_error: str | None = None  # set if an override is invalid YAML; `value` is then its text

    @property
    def schema_key(self) -> str:
        """The key that the schema declares: MODEL.ARGS for MODEL.ARGS.width."""
        return next((key for key in MAPPING_KEYS if self.key.startswith(f"{key}.")), self.key)

    def __str__(self) -> str:
        return f"{self.key} (in {self.source})"


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, and the aliases or deep nesting that exhaust memory or the stack."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported; use _BASE_")
        if self.depth >= MAX_YAML_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_YAML_DEPTH} levels deep")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.YAMLError(f"{key.value} appears twice (line {key.start_mark.line + 1})")
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_decimal_integer(self, node: Any) -> int:
        """Read 010 as 10, which YAML 1.1 reads as the octal number 8."""
        if re.fullmatch(r"[+-]?\d+", node.value):
            return int(node.value)
        return int(self.construct_yaml_int(node))


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_decimal_integer)


class _StringLoader(_StrictLoader):
    """Loads every scalar as a string."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}


def _parse_yaml(content: str | bytes, source: object, as_strings: bool = False) -> Any:
    try:
        return yaml.load(content, _StringLoader if as_strings else _StrictLoader)
    except (yaml.YAMLError, ValueError) as error:
        cause = re.sub(r'in "<\w+ string>",', "at", " ".join(str(error).split()))
        raise GlcError(f"{source} is not valid YAML: {cause}") from None


def read_yaml(path: Path, as_strings: bool = False, allow_empty: bool = False) -> dict[Any, Any]:
    """Read a YAML file whose top level is a mapping.

    Args:
        path: The file.
        as_strings: Load every scalar as a string, so that 007 is not a number and NO is not False.
        allow_empty: Return an empty mapping for a file that has only comments or whitespace.
    """
    if not path.is_file():
        raise GlcError(f"Cannot read the YAML file {path}: no such file.")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise GlcError(f"{path} exceeds the size limit for YAML files, {MAX_YAML_BYTES >> 20} MB.")
    document = _parse_yaml(path.read_bytes(), path, as_strings)
    if allow_empty and document in (None, ""):
        return {}
    if not isinstance(document, dict):
        raise GlcError(f"{path} must contain a YAML mapping of 'KEY: value' lines.")
    return document


def find_config(name: str | Path, directory: Path = Path()) -> Path:
    """Find `name` relative to `directory`, or else among the built-in configs (egtea/glc.yaml)."""
    builtin_root = get_package_data_path("configs")
    builtin_name = Path(name).as_posix().removeprefix("configs/")
    for path in (
        directory / expand_path(name),
        builtin_root / builtin_name,
        builtin_root / f"{builtin_name}.yaml",
    ):
        if path.is_file():
            return path
    known_names = [str(path.relative_to(builtin_root)) for path in builtin_root.rglob("*.yaml")]
    raise GlcError(f"{name}: no such config.{format_suggestion(builtin_name, known_names)}")


def _normalize_key(key: str) -> str:
    """Convert `key` to upper case, except for the user-defined names inside a mapping key."""
    for mapping_key in MAPPING_KEYS:
        if key.upper().startswith(f"{mapping_key}."):
            return mapping_key + key[len(mapping_key) :]
    return key.upper()


def flatten_settings(
    tree: Mapping[Any, Any], source: object, origin: Origin, prefix: str = ""
) -> Iterator[Setting]:
    """Yield a setting with a dotted key for each leaf of the nested mapping `tree`."""
    for name, value in tree.items():
        key = _normalize_key(f"{prefix}{name}")
        if isinstance(value, dict) and key not in DEFAULTS:
            yield from flatten_settings(value, source, origin, f"{key}.")
        elif value is not None or key not in SECTION_KEYS:  # a section may be empty
            yield Setting(key, value, source, origin)


def _is_string_key(key: str) -> bool:
    """Return whether the value of `key` is taken as typed: a directory may be named 007 or `on`."""
    return isinstance(DEFAULTS.get(key), str)


def _read_file_settings(path: Path, depth: int = 0) -> Iterator[Setting]:
    """Yield the settings of the file's _BASE_ chain, and then its own."""
    if depth > MAX_BASE_DEPTH:
        raise GlcError(
            f"{path}: _BASE_ forms a loop, or a chain of more than {MAX_BASE_DEPTH} files."
        )
    tree = read_yaml(path)
    text_tree = read_yaml(path, as_strings=True)
    if tree.pop("_BASE_", None) not in (None, ""):
        base = find_config(str(text_tree["_BASE_"]), path.parent)
        yield from _read_file_settings(base, depth + 1)
    is_builtin = path.resolve().is_relative_to(get_package_data_path("configs").resolve())
    origin = Origin.BUILT_IN if is_builtin else Origin.FILE
    texts = {setting.key: setting.value for setting in flatten_settings(text_tree, path, origin)}
    for setting in flatten_settings(tree, path, origin):
        if _is_string_key(setting.key) and setting.value is not None:
            yield setting._replace(value=texts[setting.key])
        else:
            yield setting


def parse_overrides(overrides: Sequence[Any]) -> Iterator[Setting]:
    """Parse ["KEY", value, ...]. A string value is parsed as YAML, unless the key is a string."""
    if len(overrides) % 2:
        raise GlcError(
            f"Overrides must be KEY value pairs, but their count is odd: {list(overrides)}."
        )
    for key, value in zip(map(_normalize_key, overrides[::2]), overrides[1::2], strict=True):
        parse_error = None
        if _is_string_key(key):
            value = str(value)
        elif isinstance(value, str):
            try:
                value = _parse_yaml(value, f"The value of {key}")
            except GlcError as error:
                parse_error = str(error)
        yield Setting(key, value, "the overrides", Origin.OVERRIDE, parse_error)


def read_settings(path: str | Path, overrides: Sequence[Any] = ()) -> list[Setting]:
    """Return the settings of a config file and its overrides, in the order that they apply."""
    return [*_read_file_settings(find_config(path)), *parse_overrides(overrides)]

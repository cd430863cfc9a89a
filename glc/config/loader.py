"""Builds a validated `Config` from settings, and imports its plugins."""

import importlib
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import cloudpickle
import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from glc.config.plugin_hash import record_plugin_sources
from glc.config.schema import (
    DEFAULTS,
    FIELDS,
    Config,
    Origin,
    flatten_config,
    get_origins,
    iterate_keys,
    record_origins,
)
from glc.config.settings import (
    MAPPING_KEYS,
    Setting,
    flatten_settings,
    parse_overrides,
    read_settings,
)
from glc.config.slowfast import SLOWFAST_KEYS, SlowFastTranslator, is_slowfast_config
from glc.config.sources import resolve_sources
from glc.config.validation import (
    MODELS_WITHOUT_TEMPERATURE,
    ConfigIssue,
    find_combination_issues,
    find_model_issues,
    find_value_issues,
    raise_config_issues,
)
from glc.errors import GlcError, find_closest_name
from glc.fileio import expand_path
from glc.registry import REGISTRATIONS, Registration

# The source code of each plugin file that has been run, and what it registered.
_plugin_files: dict[Path, tuple[bytes, list[Registration]]] = {}


def load_config(path: str | Path, overrides: Sequence[Any] = ()) -> Config:
    """Load and validate a config, and import its PLUGINS.

    Args:
        path: A YAML file, which may inherit from another through `_BASE_`, or the name of a
            built-in config, such as "egtea/glc.yaml".
        overrides: Alternating keys and values to apply last, such as ["SOLVER.BASE_LR", 1e-3].

    Raises:
        GlcError: The message lists every unknown key and invalid value.
    """
    return load_settings(read_settings(path, overrides))


def load_settings(settings: Sequence[Setting]) -> Config:
    """Build a config from settings in GLC's or SlowFast's keys, and import its PLUGINS."""
    if is_slowfast_config(settings):
        translator = SlowFastTranslator(settings)
        known_keys = [*DEFAULTS, *sorted(SLOWFAST_KEYS)]
        cfg = _build_config(translator.translate(), translator.issues, known_keys)
    else:
        cfg = _build_config(settings)
    for name in cfg.PLUGINS:
        import_plugin(name)
    return cfg


def config_from_dict(tree: Mapping[str, Any], source: object) -> Config:
    """Rebuild a stored config. PLUGINS are not imported, so loading weights never runs code.

    Args:
        tree: The config as nested mappings.
        source: The file that stores it, for error messages.
    """
    cfg = _build_config(list(flatten_settings(tree, source, Origin.FILE)))
    if cfg.MODEL.MODEL_NAME in MODELS_WITHOUT_TEMPERATURE:  # 0.2.0 stored any value, and ignored it
        cfg.MODEL.TEMPERATURE = DEFAULTS["MODEL.TEMPERATURE"]
    return cfg


def override_config(cfg: Config, overrides: Sequence[Any]) -> Config:
    """Return a validated copy of `cfg` with the overrides ["KEY", value, ...] applied."""
    origins = get_origins(cfg)
    settings = [
        Setting(key, value, "the config", origins[key])
        for key, value in flatten_config(cfg).items()
    ]
    return _build_config([*settings, *parse_overrides(overrides)])


def check_overrides(overrides: Sequence[Any]) -> None:
    """Raise for each unknown key or invalid value, before the config to override is known."""
    raise_config_issues(_apply_settings(OmegaConf.structured(Config), parse_overrides(overrides)))


def dump_config(cfg: Config) -> str:
    """Serialize `cfg` as YAML, in the schema's key order."""
    return yaml.safe_dump(asdict(cfg), sort_keys=False)


def import_plugin(name: str) -> None:
    """Run a .py file, or import a module, so that it registers its models and readers."""
    try:
        if name.endswith(".py"):
            _import_plugin_file(expand_path(name).resolve())
        else:
            importlib.import_module(name)
        record_plugin_sources(name)
    except (ImportError, OSError) as error:
        raise GlcError(f"Plugin: cannot import {name}: {error}.") from None


def _import_plugin_file(path: Path) -> None:
    """Run a file as the module glc_plugin_<stem>, in which `pickle` can find its classes.

    An unchanged file only repeats its registrations, so that its classes keep their identity.
    """
    source = path.read_bytes()
    previous_source, registrations = _plugin_files.get(path, (None, []))
    if source == previous_source:
        for registry, name, entry in registrations:
            registry.entries[name] = entry
        return
    module_name = "glc_plugin_" + re.sub(r"\W", "_", path.stem)
    while module_name in sys.modules and sys.modules[module_name].__file__ != str(path):
        module_name += "_"
    module = ModuleType(module_name)
    module.__file__ = str(path)
    sys.modules[module_name] = module
    cloudpickle.register_pickle_by_value(module)  # a data loader worker cannot import it
    _plugin_files.pop(path, None)
    first_index = len(REGISTRATIONS)
    # The import system's bytecode cache would miss an edit of equal size within one second.
    exec(compile(source, path, "exec"), vars(module))
    _plugin_files[path] = (source, REGISTRATIONS[first_index:])


def _build_config(
    settings: Sequence[Setting],
    previous_issues: Iterable[ConfigIssue] = (),
    known_keys: Collection[str] = DEFAULTS,
) -> Config:
    """Apply `settings` to the defaults, and raise all issues in one error.

    Args:
        settings: The assignments, in order.
        previous_issues: Issues to report together with those found here.
        known_keys: The keys to suggest for a misspelled one.
    """
    tree = OmegaConf.structured(Config)
    issues = [*previous_issues, *_apply_settings(tree, settings, known_keys)]
    cfg = cast(Config, OmegaConf.to_object(tree))
    origins = {setting.schema_key: setting.origin for setting in settings}
    issues += resolve_sources(cfg, origins)
    combination_issues = list(find_combination_issues(cfg))
    if issues or combination_issues:  # report now what would otherwise fail the next attempt
        combination_issues += find_model_issues(cfg)
    # A combination that involves a reset key may be invalid only because of the reset.
    invalid_keys = {key for issue in issues for key in issue.keys}
    issues += [issue for issue in combination_issues if invalid_keys.isdisjoint(issue.keys)]
    raise_config_issues(issues)
    record_origins(cfg, origins)
    return cfg


def _apply_settings(
    tree: DictConfig, settings: Iterable[Setting], known_keys: Collection[str] = DEFAULTS
) -> list[ConfigIssue]:
    """Assign `settings`, and return the issues of single keys.

    A key with an invalid value is reset to its default, so that the others can still be checked.
    """
    issues = []
    for setting in settings:
        if setting.schema_key not in DEFAULTS:
            issues.append(_describe_unknown_key(setting, known_keys))
        elif message := setting.parse_error or _apply_setting(tree, setting):
            issues.append(ConfigIssue((setting.key,), message))
    for key, value, field in iterate_keys(OmegaConf.to_object(tree)):
        for issue in find_value_issues(key, value, field):
            _reset_key(tree, key)
            issues.append(issue)
    return issues


def _apply_setting(tree: DictConfig, setting: Setting) -> str | None:
    """Assign a known key. Return an error message if the value has the wrong type."""
    value = setting.value
    if isinstance(value, str):
        if FIELDS[setting.schema_key].metadata.get("keyword"):
            value = value.lower()
        value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # escape OmegaConf's interpolation
    try:
        # A mapping is merged into the earlier one, except that an empty mapping clears it.
        OmegaConf.update(tree, setting.key, value, merge=value != {})
        OmegaConf.select(tree, setting.key, throw_on_missing=True)
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        _reset_key(tree, setting.schema_key)
        return f"{setting} cannot be {setting.value!r}: {str(error).splitlines()[0]}."
    return None


def _reset_key(tree: DictConfig, key: str) -> None:
    OmegaConf.update(tree, key, DEFAULTS[key], merge=False)


def _describe_unknown_key(setting: Setting, known_keys: Collection[str]) -> ConfigIssue:
    """Return the issue for a key that is not in the schema, which suggests the closest key."""
    suggestion = _suggest_key(setting.key, known_keys)
    if suggestion is None:  # it may be an entry of a misspelled mapping, such as MODEL.ARG.width
        suggestion = _suggest_key(".".join(setting.key.split(".")[:2]), MAPPING_KEYS)
    if setting.key in SLOWFAST_KEYS:
        message = f"{setting} is valid only in the GLC authors' SlowFast configs."
    else:
        hint = f" Did you mean {suggestion}?" if suggestion else ""
        message = f"{setting} is not a config key.{hint}"
    return ConfigIssue((suggestion or setting.key,), message)


def _suggest_key(key: str, known_keys: Collection[str]) -> str | None:
    """Return the closest key whose last component is similar. A shared section is not enough."""
    leaf_names = {known_key: known_key.rpartition(".")[2] for known_key in known_keys}
    matches = get_close_matches(key.rpartition(".")[2], set(leaf_names.values()), cutoff=0.8)
    candidates = [known_key for known_key, name in leaf_names.items() if name in matches]
    return candidates[0] if len(candidates) == 1 else find_closest_name(key, candidates)

"""Sweeps: a run for each combination of config values and each seed.

This module does not import PyTorch, so that an invalid sweep is reported at once.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path

from glc.config import Config, override_config
from glc.config.settings import parse_overrides
from glc.errors import GlcError
from glc.ownership import write_owned_text

INDEX_NAME = "sweep.json"  # lists the subdirectories in the order of the table's rows
MAX_VALUE_LENGTH = 40  # in a directory name
FIXED_KEY_REASONS = {
    "OUTPUT_DIR": "each run has its own subdirectory",
    "RNG_SEED": "--seeds sets it",
    "NUM_GPUS": "all runs share one process group",
    "PLUGINS": "all runs share the registered names",
}
# A quoted string, where a value can start, or else one character.
TOKEN_PATTERN = re.compile(r"""(?<![^,\s\[{])(?:"[^"]*"|'[^']*')|.""", re.DOTALL)


@dataclass(frozen=True)
class Sweep:
    """The runs of `glc run --sweep KEY=value,value --seeds N`.

    Attributes:
        root: OUTPUT_DIR.
        directory_names: The subdirectory of each combination. It is "" if only seeds vary.
        jobs: The config of each run, ordered by seed and then by combination.
    """

    root: Path
    directory_names: list[str]
    jobs: list[Config]

    @classmethod
    def from_options(
        cls, options: Sequence[str], seed_count: int, load_config: Callable[[list[str]], Config]
    ) -> "Sweep":
        """Return a sweep whose configs are all valid.

        Args:
            options: The text of each --sweep option.
            seed_count: The number of runs of each combination.
            load_config: Returns the config with additional KEY value overrides.
        """
        if seed_count < 1:
            raise GlcError(f"--seeds is {seed_count}, but must be at least 1.")
        values_by_key = parse_sweep_options(options)
        configs = {}
        for values in product(*values_by_key.values()):
            settings = list(zip(values_by_key, values, strict=True))
            # Sorted, so that the order of the options does not change a run's directory.
            name = ",".join(f"{_sanitize(key)}={_sanitize(text)}" for key, text in sorted(settings))
            configs[name] = load_config(list(chain(*settings)))
        jobs = []
        for offset, name in product(range(seed_count), configs):
            cfg = offset_seed(configs[name], offset)
            directory = Path(cfg.OUTPUT_DIR, name, f"seed{cfg.RNG_SEED}")
            jobs.append(override_config(cfg, ["OUTPUT_DIR", str(directory)]))
        return cls(next(iter(configs.values())).output_directory, list(configs), jobs)

    def write_index(self) -> None:
        """Record the order of the combinations, after any from an earlier sweep in `root`."""
        if any(self.directory_names):
            names = read_directory_order(self.root)
            earlier_names = [name for name in names if name not in self.directory_names]
            index = {"version": 1, "directories": earlier_names + self.directory_names}
            write_owned_text(self.root / INDEX_NAME, json.dumps(index, indent=1))


def offset_seed(cfg: Config, offset: int) -> Config:
    """Return `cfg` with `offset` added to RNG_SEED, and with the same test participants."""
    seeds = ["RNG_SEED", cfg.RNG_SEED + offset, "DATA.SPLIT_SEED", cfg.split_seed]
    return override_config(cfg, seeds)


def parse_sweep_options(options: Sequence[str]) -> dict[str, list[str]]:
    """Return the unparsed values of each KEY=value,value option, by key."""
    values_by_key = {}
    for option in options:
        key, _, text = option.partition("=")
        if not key or not text:
            raise GlcError(f"--sweep {option}: expected KEY=value,value.")
        key = next(parse_overrides([key, ""])).key
        if key in FIXED_KEY_REASONS:
            raise GlcError(f"--sweep cannot vary {key}: {FIXED_KEY_REASONS[key]}.")
        if key in values_by_key:
            raise GlcError(
                f"--sweep has {key} twice. List its values in one option, and quote it, since a "
                "shell expands braces."
            )
        values = _split_values(text)
        if len({_sanitize(value).lower() for value in values}) < len(values):
            raise GlcError(f"--sweep {option} has two values with the same directory name.")
        values_by_key[key] = values
    return values_by_key


def read_directory_order(root: Path) -> list[str]:
    """Return a sweep's subdirectories in the order of its values, or none if `root` is no sweep."""
    path = root / INDEX_NAME
    if not path.is_file():
        return []
    try:
        return list(json.loads(path.read_text("utf-8"))["directories"])
    except (ValueError, KeyError, TypeError) as error:
        raise GlcError(f"{path} is not the index of a sweep ({error!r}). Move it.") from None


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets, braces and quotes."""
    values = [""]
    depth = 0
    for token in TOKEN_PATTERN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _sanitize(text: str) -> str:
    """Return `text` as part of a file name: "a_b" for "[a, b]". A path also gets a hash."""
    name = re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII).strip("_") or "empty"
    if len(name) <= MAX_VALUE_LENGTH and re.fullmatch(r"[][\w.+{}:, -]*", text, re.ASCII):
        return name
    digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
    return f"{name[-MAX_VALUE_LENGTH:]}-{digest[:6]}"

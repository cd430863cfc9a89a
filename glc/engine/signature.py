"""The signature that decides whether stored work can be reused."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from glc.cache import hash_file_cached
from glc.config import Config, Role, get_role_values, hash_plugins
from glc.datasets.clips import Split, hash_names
from glc.datasets.inputs import get_input_ids
from glc.datasets.splits import get_clip_ids
from glc.errors import GlcError
from glc.fileio import fingerprint_file
from glc.provenance import NO_PLUGINS, Provenance
from glc.weights import Weights
from glc.weights.hub import resolve_weights_path
from glc.weights.pretrained import starts_from_weights

INITIAL_WEIGHTS_KEY = "TRAIN.CHECKPOINT_FILE_PATH"
FEATURE_CACHE_KEY = "DATA.FEATURE_CACHE_GB"
HASH_DESCRIPTIONS = {
    "initial_weights": f"the weights in {INITIAL_WEIGHTS_KEY}",
    "plugin_code": "the source files of PLUGINS or of custom code",
    "training_data": "the training clips or labels",
    "validation_data": "the validation clips or labels",
    "training_videos": "the training or validation videos",
    "test_plugin_code": "the source files of PLUGINS or of custom code",
    "tested_weights": "the tested weights",
    "test_labels": "the test clips or labels",
    "test_videos": "the test videos",
}


def hash_initial_weights(cfg: Config) -> str | None:
    """Identify TRAIN.CHECKPOINT_FILE_PATH by its content. Return None if the file is missing.

    The result is FINGERPRINT:SHA256. Weights of format 2 store only the fingerprint.
    """
    if not starts_from_weights(cfg):
        return cfg.TRAIN.CHECKPOINT_FILE_PATH.lower()
    try:
        path = resolve_weights_path(cfg.TRAIN.CHECKPOINT_FILE_PATH)
        return f"{fingerprint_file(path)}:{hash_file_cached(path)}"
    except GlcError:
        return None


def get_result_settings(cfg: Config) -> dict[str, Any]:
    """Return the settings that may change on resuming, but that change a run's result."""
    return {"SOLVER.MAX_EPOCH": cfg.SOLVER.MAX_EPOCH, "BN.SYNC": cfg.BN.SYNC}


@dataclass(frozen=True)
class RunSignature:
    """Everything that determines the outcome of a run, and of a test of it.

    A hash of None or a missing key is unknown, and matches any value.

    Attributes:
        settings: The config keys that affect training, with their values.
        initial_weights: Hash of TRAIN.CHECKPOINT_FILE_PATH. If both signatures have one, it is
            compared instead of the path.
        plugin_code: The result of `hash_plugins`.
        training_data: Hash of the training clips and labels.
        validation_data: Hash of the validation clips and labels.
        training_videos: Hash of the training and validation clips' videos, frame ranges and inputs.
        training_clips: The IDs of the training clips, which are compared if the stored run has no
            `training_videos`. A stored run's include those of its initial weights.
        earlier_schedules: Each SOLVER.MAX_EPOCH that the run had before, with its end step. Such a
            run is reused, but is not a seed of the same experiment as a run without them.
        test_settings: The config keys that affect scoring, with their values in the test.
        test_plugin_code: The result of `hash_plugins` in the test.
        tested_weights: Checksum of the tested tensors.
        test_labels: Hash of the test clips' names and labels.
        test_videos: Hash of the test clips' videos, frame ranges, cameras and inputs.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    initial_weights: str | None = None
    plugin_code: str | None = None
    training_data: str | None = None
    validation_data: str | None = None
    training_videos: str | None = None
    training_clips: frozenset[str] = frozenset()
    earlier_schedules: tuple[tuple[int, int], ...] = ()
    test_settings: dict[str, Any] = field(default_factory=dict)
    test_plugin_code: str | None = None
    tested_weights: str | None = None
    test_labels: str | None = None
    test_videos: str | None = None

    @classmethod
    def from_config(cls, cfg: Config, training_data: str | None) -> "RunSignature":
        """Return the signature of the run that `cfg` would train."""
        return cls(
            settings=get_role_values(cfg, Role.RECIPE),
            initial_weights=hash_initial_weights(cfg),
            plugin_code=hash_plugins(cfg) or NO_PLUGINS,
            training_data=training_data,
        )

    @classmethod
    def from_splits(cls, cfg: Config, split: Split, val_split: Split) -> "RunSignature":
        """Return the signature of the run that `cfg` would train on these clips."""
        signature = cls.from_config(cfg, split.labels_checksum)
        signature = replace(signature, validation_data=val_split.labels_checksum)
        clip_ids = get_clip_ids(split.clips)
        val_ids = get_clip_ids(val_split.clips)
        if not all(clip_ids + val_ids):  # a version 1 pack without its source
            return signature
        input_ids = get_input_ids(split.clips + val_split.clips)
        return replace(
            signature,
            training_videos=hash_names([repr((clip_ids, val_ids)), *input_ids]),
            training_clips=frozenset(clip_ids),
        )

    @classmethod
    def from_test(
        cls, cfg: Config, tested_weights: str | None, checksums: Mapping[str, Any]
    ) -> "RunSignature":
        """Return the signature of the test that `cfg` would run, with unknown training.

        Args:
            cfg: The config of the test.
            tested_weights: The checksum of the tested tensors.
            checksums: The `labels_checksum` and `videos_checksum` of the test split.
        """
        return cls(
            test_settings=get_role_values(cfg, Role.SCORE),
            test_plugin_code=hash_plugins(cfg) or NO_PLUGINS,
            tested_weights=tested_weights,
            test_labels=checksums["labels_checksum"],
            test_videos=checksums["videos_checksum"],
        )

    @classmethod
    def from_weights(cls, weights: Weights) -> "RunSignature":
        """Return the signature of the run that saved `weights`."""
        cfg = weights.get_config()
        provenance = weights.provenance
        return cls(
            settings=get_role_values(cfg, Role.RECIPE),
            initial_weights=provenance.start_checksum or hash_initial_weights(cfg),
            plugin_code=provenance.plugins_checksum,
            # Format 1 hashed labels that have since been corrected.
            training_data=provenance.labels_checksum if weights.version > 1 else None,
            validation_data=provenance.validation_labels_checksum,
            training_videos=provenance.videos_checksum,
            training_clips=_get_own_clip_ids(provenance),
        )

    @classmethod
    def from_result(
        cls, train_cfg: Config, test_cfg: Config, provenance: Provenance, metrics: Mapping[str, Any]
    ) -> "RunSignature":
        """Return the signature of a finished run and a test of it.

        Unlike the others it includes `get_result_settings`.

        Args:
            train_cfg: The config that trained the weights.
            test_cfg: The config of the test.
            provenance: The weights' provenance.
            metrics: Whichever checksums of metrics.json are known.
        """
        return cls(
            settings=get_role_values(train_cfg, Role.RECIPE) | get_result_settings(train_cfg),
            initial_weights=provenance.start_checksum,
            plugin_code=provenance.plugins_checksum,
            training_data=provenance.labels_checksum,
            validation_data=provenance.validation_labels_checksum,
            training_videos=provenance.videos_checksum,
            training_clips=_get_own_clip_ids(provenance),
            test_settings=get_role_values(test_cfg, Role.SCORE),
            test_plugin_code=metrics.get("plugins_checksum"),
            tested_weights=metrics.get("weights_checksum"),
            test_labels=metrics.get("labels_checksum"),
            test_videos=metrics.get("videos_checksum"),
        )

    @property
    def recipe(self) -> dict[str, Any]:
        """A result's training and test settings, except for RNG_SEED and TEST.PROTOCOL."""
        recipe = dict(self.settings)
        for key, value in self.test_settings.items():
            if recipe.setdefault(key, value) != value:
                recipe[f"{key} in testing"] = value
        del recipe["RNG_SEED"], recipe["TEST.PROTOCOL"]
        return recipe

    @property
    def test_key(self) -> tuple[object, ...]:
        """Equal for results that can be paired by clip: same task, protocol, clips and labels."""
        protocol = (self.test_settings["TEST.PROTOCOL"], self.test_settings["DATA.FORECAST"] > 0)
        return self.settings["TASK"], protocol, self.test_labels

    @property
    def experiment_key(self) -> str:
        """Equal for results that differ only in RNG_SEED."""
        recipe = self.recipe
        if self.initial_weights:  # the same weights may have another path
            recipe[INITIAL_WEIGHTS_KEY] = self.initial_weights
        plugin_code = self.plugin_code or self.test_plugin_code or NO_PLUGINS
        key = (self.test_key, self.training_data, recipe, plugin_code, self.earlier_schedules)
        return json.dumps(key, sort_keys=True)

    def diff(self, stored: "RunSignature") -> list[str]:
        """Return one message for each known difference from `stored`."""
        messages = _diff_settings(self.settings, stored.settings)
        messages |= _diff_settings(self.test_settings, stored.test_settings)
        if self.settings.get(FEATURE_CACHE_KEY) and stored.settings.get(FEATURE_CACHE_KEY):
            messages.pop(FEATURE_CACHE_KEY, None)  # every positive limit gives the same features
        changed_names = [
            name
            for name in HASH_DESCRIPTIONS
            if _are_different_hashes(getattr(self, name), getattr(stored, name))
        ]
        has_only_clip_ids = stored.training_videos is None and bool(stored.training_clips)
        if has_only_clip_ids and not self.training_clips <= stored.training_clips:
            changed_names.append("training_videos")
        if "initial_weights" in changed_names:
            if INITIAL_WEIGHTS_KEY in messages:  # already reported
                changed_names.remove("initial_weights")
        elif self.initial_weights and stored.initial_weights:  # the same content at any path
            messages.pop(INITIAL_WEIGHTS_KEY, None)
        changes = [f"{HASH_DESCRIPTIONS[name]} have changed" for name in changed_names]
        if self.settings.get("DATA.INPUTS") or self.test_settings.get("DATA.INPUTS"):
            changes = [change.replace(" videos ", " videos or inputs ") for change in changes]
        return list(dict.fromkeys([*messages.values(), *changes]))


def _get_own_clip_ids(provenance: Provenance) -> frozenset[str]:
    """Return the stored clip IDs, unless they are only inherited, as after `save_weights`."""
    if provenance.labels_checksum is None:
        return frozenset()
    return frozenset(provenance.training_clips or [])


def _are_different_hashes(first: str | None, second: str | None) -> bool:
    """Compare the colon-separated parts that both hashes have. None is unknown."""
    if first is None or second is None:
        return False
    parts = zip(first.split(":"), second.split(":"), strict=False)
    return any(first_part != second_part for first_part, second_part in parts)


def _diff_settings(settings: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, str]:
    """Return a message, by key, for each key that has different values in the two."""
    return {
        key: f"{key} is {stored[key]} in the stored run and {value} in the config"
        for key, value in settings.items()
        if stored.get(key, value) != value
    }

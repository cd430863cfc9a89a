"""Assigning clips to splits (split files, folds, held-out validation), and identifying clips.

Two clips are equal if their video content and frame range are equal, regardless of their names.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, compress
from pathlib import Path
from typing import Any

import numpy as np

from glc.config import Config, read_yaml
from glc.datasets.clips import Clip, Split, hash_names
from glc.errors import GlcError, format_names, format_suggestion
from glc.fileio import expand_path, fingerprint_file, get_package_data_path

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def parse_split_name(name: str) -> str | None:
    """Return the split that a directory or key names, such as "val" for `Validation`, or None."""
    split = SPLIT_ALIASES.get(name.lower(), name.lower())
    return split if split in SPLITS else None


def _list_builtin_split_files() -> list[Path]:
    return sorted(get_package_data_path("data_splits").glob("*.yaml"))


def find_split_file(cfg: Config, default: str) -> Path:
    """Resolve DATA.SPLIT_FILE, or else `default`, as a path or as a name in `data_splits/`."""
    name = cfg.DATA.SPLIT_FILE or default
    builtin_path = get_package_data_path("data_splits") / name.removeprefix("data_splits/")
    for path in (expand_path(name), builtin_path, Path(f"{builtin_path}.yaml")):
        if path.is_file():
            return path
    builtin_names = ", ".join(path.stem for path in _list_builtin_split_files())
    raise GlcError(
        f"DATA.SPLIT_FILE: {name} is neither a file nor a built-in split ({builtin_names})."
    )


def read_split_file(path: Path, text: bool = False) -> dict[str, Any]:
    """Read the `train`, `val`, `test` and `published` entries that a split file has.

    Args:
        path: A YAML file.
        text: Whether to read all scalars as strings, so that `007` is not parsed as a number.
    """
    entries = read_yaml(path, as_strings=text).items()
    document = {parse_split_name(str(key)) or str(key).lower(): value for key, value in entries}
    if len(document) < len(entries):
        raise GlcError(f"{path} defines a split twice, under different spellings.")
    for key in document.keys() - {*SPLITS, "published"}:
        raise GlcError(f"{path}: '{key}' is not a split.{format_suggestion(key, SPLITS)}")
    return document


def normalize_name(name: str) -> str:
    """Return a key for a participant or recording that ignores case and Unicode normalization."""
    return unicodedata.normalize("NFKC", name).casefold()


def assign_listed_splits(path: Path, participants: dict[str, str]) -> dict[str, str]:
    """Return the split of each recording that a split file lists.

    Args:
        path: A split file, whose entries are recordings, their parent directories or participants.
        participants: The participant of each recording, by recording name.
    """
    recordings_by_entry = defaultdict(list)
    for recording, participant in participants.items():
        prefixes = accumulate(recording.split("/"), lambda parent, part: f"{parent}/{part}")
        for entry in {participant, *prefixes} - {""}:
            recordings_by_entry[normalize_name(entry)].append(recording)

    document = read_split_file(path, text=True)
    assignments: dict[str, str] = {}
    for split in SPLITS:
        entries = document.get(split) or []
        entries = entries.split(",") if isinstance(entries, str) else entries
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise GlcError(
                f"{path}: '{split}' must list participants or recordings, such as [P01, P02]."
            )
        for entry in entries:
            recordings = recordings_by_entry[normalize_name(entry.replace("\\", "/").strip(" /"))]
            if not recordings:
                valid_entries = {participant or name for name, participant in participants.items()}
                raise GlcError(
                    f"{path}: '{entry}' matches no participant or recording. "
                    f"Available: {format_names(sorted(valid_entries))}."
                )
            for recording in recordings:
                if assignments.setdefault(recording, split) != split:
                    raise GlcError(
                        f"{path}: {recording} is in both '{assignments[recording]}' and '{split}'."
                    )
    return assignments


def find_published_split(split: str, names_checksum: str) -> str | None:
    """Return the name of the built-in split file whose `split` has exactly these clips, or None."""
    for path in _list_builtin_split_files():
        if read_yaml(path).get("published", {}).get(split, {}).get("sha256") == names_checksum:
            return path.stem
    return None


def get_clip_groups(clips: Sequence[Clip], min_group_count: int = 1) -> list[str]:
    """Return each clip's group: its participant, or its recording if the participant is unknown.

    If that gives fewer than `min_group_count` groups, all clips are grouped by recording.
    """
    groups = [clip.participant or clip.recording for clip in clips]
    return groups if len(set(groups)) >= min_group_count else [clip.recording for clip in clips]


def shuffle_names(names: Iterable[str], seed: int = 0) -> list[str]:
    """Return the distinct names in a random order that depends only on them and on `seed`."""
    distinct = sorted(set(names))
    return [distinct[index] for index in np.random.default_rng(seed).permutation(len(distinct))]


def assign_folds(clips: Sequence[Clip], fold_count: int) -> list[int]:
    """Return each clip's fold, from 0. Groups are assigned round-robin, regardless of RNG_SEED."""
    clip_groups = get_clip_groups(clips, fold_count)
    groups = shuffle_names(clip_groups)
    if not 2 <= fold_count <= len(groups):
        raise GlcError(
            f"DATA.FOLDS: {fold_count} folds cannot be made from {len(groups)} recording(s). "
            "There must be at least 2 folds, and at least one recording for each."
        )
    fold_by_group = {group: index % fold_count for index, group in enumerate(groups)}
    return [fold_by_group[group] for group in clip_groups]


def pool_splits(splits: dict[str, Split]) -> Split:
    """Merge splits, sorting the clips by name. A duplicate name is prefixed with its split's."""
    clips: dict[str, Clip] = {}
    for name, split in splits.items():
        for clip in split.clips:
            renamed = replace(clip, name=f"{name}/{clip.name}") if clip.name in clips else clip
            clips[renamed.name] = renamed
    return Split(
        clips=[clips[name] for name in sorted(clips)],
        skipped=list(dict.fromkeys(issue for s in splits.values() for issue in s.skipped)),
        warnings=list(dict.fromkeys(warning for s in splits.values() for warning in s.warnings)),
        is_synthetic=any(split.is_synthetic for split in splits.values()),
    )


def select_fold(cfg: Config, pooled: Split, name: str) -> Split:
    """Return fold DATA.FOLD for "test", and the other folds for "train". Both keep all issues.

    With DATA.FOLD -1, "train" has every clip.
    """
    if pooled.errors and len({clip.recording for clip in pooled.clips}) < cfg.DATA.FOLDS:
        return replace(pooled, clips=[])  # the errors explain why there are too few recordings
    folds = assign_folds(pooled.clips, cfg.DATA.FOLDS)
    is_selected = [(fold == cfg.DATA.FOLD) == (name == "test") for fold in folds]
    return replace(pooled, clips=list(compress(pooled.clips, is_selected)))


def _get_validation_groups(cfg: Config, clips: Sequence[Clip]) -> list[str]:
    if cfg.DATA.VAL_BY == "recording":
        # Without the prefix, the held-out recordings do not depend on the contents of test/.
        return [clip.recording.removeprefix("train/") for clip in clips]
    return get_clip_groups(clips)


def split_validation(cfg: Config, training: Split) -> tuple[Split, Split]:
    """Hold out DATA.VAL_FRACTION of the groups that DATA.VAL_BY selects, regardless of RNG_SEED.

    Returns:
        The remaining training split, and the validation split.
    """
    clip_groups = _get_validation_groups(cfg, training.clips)
    groups = shuffle_names(clip_groups)
    held_out = set(groups[: max(round(cfg.DATA.VAL_FRACTION * len(groups)), 1)])
    if len(held_out) == len(groups):
        raise GlcError(
            f"DATA.VAL_FRACTION {cfg.DATA.VAL_FRACTION} leaves none of the {len(groups)} "
            f"{cfg.DATA.VAL_BY}s for training. Reduce it, or change DATA.VAL_BY, which selects "
            "whether participants or recordings are held out."
        )
    pairs = list(zip(training.clips, clip_groups, strict=True))
    return (
        replace(training, clips=[clip for clip, group in pairs if group not in held_out]),
        Split(
            [clip for clip, group in pairs if group in held_out], is_synthetic=training.is_synthetic
        ),
    )


def can_hold_out_validation(cfg: Config, training: Split) -> bool:
    """Return whether there are DATA.VAL_LEAST_CLIPS, and at least half would stay in training."""
    group_count = len(set(_get_validation_groups(cfg, training.clips)))
    if len(training.clips) < cfg.DATA.VAL_LEAST_CLIPS or group_count < 2:
        return False
    remaining, validation = split_validation(cfg, training)
    return len(remaining.clips) >= len(validation.clips)


def get_video_ids(clips: Sequence[Clip]) -> list[str]:
    """Return the fingerprint of each clip's video. It is "" in a version 1 pack without source."""
    fingerprint_once = cache(fingerprint_file)
    return [
        fingerprint_once(clip.video) if clip.stored_video_id is None else clip.stored_video_id
        for clip in clips
    ]


def get_clip_ids(clips: Sequence[Clip]) -> list[str]:
    """Return a 12-digit hash of each clip's video and frame range, or "" for an unknown video."""
    return [
        hash_names([f"{video_id} {clip.start} {len(clip)}"])[:12] if video_id else ""
        for clip, video_id in zip(clips, get_video_ids(clips), strict=True)
    ]


def get_unique_clip_ids(split: Split) -> list[str]:
    """Return the sorted, distinct IDs of a split's clips, which weights store as provenance."""
    return sorted(set(get_clip_ids(split.clips)) - {""})

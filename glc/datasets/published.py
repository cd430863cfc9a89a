"""What the published datasets' clip names and lists say about overlap between splits."""

import re
from collections.abc import Sequence
from dataclasses import replace

from glc.config import Config
from glc.datasets.clips import Clip, Span
from glc.datasets.readers import ego4d, egtea
from glc.datasets.splits import find_split_file
from glc.errors import GlcError
from glc.fileio import get_package_data_path

EGTEA_SPLITS = ("egtea_split1", "egtea_split2", "egtea_split3")
# The only published test clip with the frame range of a training clip, in split 2.
EGTEA_DUPLICATE_CLIP = "P13-R01-PastaSalad-535430-537492-F012845-F012905"
# A pooled split or a mixture prefixes a clip's name with a directory.
EGTEA_NAME_PATTERN = re.compile(r"(?:[\w-]+/)*(\w+-R\d+-\w+)-\d+-\d+-F(\d+)-F(\d+)")
EGO4D_NAME_PATTERN = re.compile(
    r"(?:[\w-]+/)*([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})_t(\d+(?:\.\d+)?)_t(\d+(?:\.\d+)?)"
)


def parse_published_span(clip_name: str) -> Span | None:
    """Return the range of a recording that a clip's name states, or None if it states none.

    It is in frames for EGTEA, whose clips are separate files, and in milliseconds for Ego4D.
    """
    if match := EGTEA_NAME_PATTERN.fullmatch(clip_name):
        return Span(f"egtea/{match[1]}", int(match[2]), int(match[3]) + 1)
    if match := EGO4D_NAME_PATTERN.fullmatch(clip_name):
        start_ms = round(1000 * float(match[2]))
        stop_ms = round(1000 * float(match[3]))
        return Span(f"ego4d/{match[1]}", start_ms, stop_ms)
    return None


def list_published_clips(cfg: Config, split_file: str, split_name: str) -> list[str]:
    """Return the clip names of a built-in split. It is empty if the dataset's list is absent.

    Args:
        cfg: The config whose DATA.PATH_PREFIX has EGTEA's lists.
        split_file: "ego4d" or one of EGTEA_SPLITS.
        split_name: "train" or "test".
    """
    path = get_package_data_path("data_splits") / f"{split_file}.yaml"
    cfg = replace(cfg, DATA=replace(cfg.DATA, SPLIT_FILE=str(path)))
    if split_file == "ego4d":
        starts_by_uid = ego4d.list_clips(cfg, split_name)
        return [
            ego4d.format_clip_name(uid, start)
            for uid, starts in starts_by_uid.items()
            for start in starts
        ]
    try:
        return [annotation.name for annotation in egtea.list_clips(cfg, split_name)]
    except GlcError:
        return []


def find_published_supersets(
    cfg: Config, clips: Sequence[Clip], split_name: str, list_name: str
) -> list[str]:
    """Return those EGTEA_SPLITS whose list `list_name` contains all `clips`.

    Args:
        cfg: The config that the clips were read with.
        clips: The clips.
        split_name: The split that they were read from.
        list_name: "train" or "test".
    """
    if cfg.DATA.DATASET.lower() != "egtea" or not clips:
        return []
    path = find_split_file(cfg, EGTEA_SPLITS[0])
    is_builtin = path.parent == get_package_data_path("data_splits") and path.stem in EGTEA_SPLITS
    if is_builtin and not cfg.DATA.FOLDS:  # this needs no list, which a pack does not have
        return [path.stem] if (split_name == "test") == (list_name == "test") else []
    names = {clip.name.rpartition("/")[2] for clip in clips}
    return [
        split_file
        for split_file in EGTEA_SPLITS
        if names.issubset(list_published_clips(cfg, split_file, list_name))
    ]

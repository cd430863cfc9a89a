"""Which clips influenced a set of weights, and whether scored clips are among them."""

from collections.abc import Sequence
from dataclasses import replace

from glc.config import Config
from glc.config.sources import get_source_configs
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip, Split, hash_names
from glc.datasets.overlap import (
    find_overlap,
    merge_frame_records,
    record_frames,
    record_published_frames,
)
from glc.datasets.published import list_published_clips, parse_published_span
from glc.datasets.splits import get_unique_clip_ids, get_video_ids, normalize_name
from glc.engine.evaluators import Metrics
from glc.errors import GlcError
from glc.provenance import Provenance
from glc.weights.pretrained import starts_from_weights


def _hash_participant(name: str) -> str:
    return hash_names([normalize_name(name)])[:12]


def _has_unknown_video(clips: Sequence[Clip]) -> bool:
    return not all(get_video_ids(clips))


def add_clips(cfg: Config, provenance: Provenance, split: Split, val_split: Split) -> Provenance:
    """Return `provenance`, extended by the training and validation clips of the run `cfg`."""
    training_frames = record_frames(cfg, split.clips)
    validation_frames = record_frames(cfg, val_split.clips, "val")
    clips = split.clips + val_split.clips
    participants = {_hash_participant(clip.participant) for clip in clips if clip.participant}
    return replace(
        provenance,
        training_clips=sorted({*get_unique_clip_ids(split), *(provenance.training_clips or [])}),
        training_frames=merge_frame_records(provenance.training_frames, training_frames),
        validation_frames=merge_frame_records(provenance.validation_frames, validation_frames),
        participants=sorted(participants.union(provenance.participants or [])),
        has_unknown_clips=provenance.has_unknown_clips or _has_unknown_video(clips),
    )


def upgrade_clip_history(
    index: DatasetIndex, cfg: Config, train_cfg: Config | None, provenance: Provenance
) -> Provenance:
    """Fill in what files before format 3 lack, from their dataset if it is still available.

    Args:
        index: Reads the dataset.
        cfg: The current config, whose data paths are searched after those of `train_cfg`.
        train_cfg: The weights' config, if they have one.
        provenance: The weights' provenance.
    """
    if provenance.has_unknown_clips is not None:
        return provenance
    if train_cfg is None or not provenance.train_split_checksum:
        return replace(provenance, has_unknown_clips=True)
    # These formats do not record whether the initial weights' clips were known.
    provenance = replace(provenance, has_unknown_clips=starts_from_weights(train_cfg))
    for location in (train_cfg.DATA, cfg.DATA, replace(cfg.DATA, PACK_DIR="")):
        data = replace(train_cfg.DATA, PATH_PREFIX=location.PATH_PREFIX, PACK_DIR=location.PACK_DIR)
        located_cfg = replace(train_cfg, DATA=data)
        try:
            split, _ = index.open_split(located_cfg, "train")
            val_split, _ = index.open_split(located_cfg, "val")
        except (GlcError, ImportError):
            continue
        clip_ids = set(get_unique_clip_ids(split))
        has_same_videos = clip_ids.issubset(provenance.training_clips or clip_ids)
        has_validation = bool(val_split.clips) or not provenance.validation
        has_same_names = split.names_checksum == provenance.train_split_checksum
        if has_same_names and has_same_videos and has_validation:
            return add_clips(located_cfg, provenance, split, val_split)
    if provenance.validation or not provenance.training_clips:
        return replace(provenance, has_unknown_clips=True)
    return provenance


def check_overlap(
    cfg: Config,
    provenance: Provenance,
    clips: Sequence[Clip],
    split_name: str,
    training_clips: Sequence[Clip] = (),
) -> Metrics:
    """Compare clips with those that influenced the weights.

    Args:
        cfg: The config that `clips` were read with.
        provenance: The weights' provenance, after `upgrade_clip_history`.
        clips: The clips to be scored.
        split_name: Their split. The clips of "val" may be the weights' validation clips.
        training_clips: The clips of the current run, so that an error can name one.

    Returns:
        The keys `training_clips`, `published_overlap` and `shared_participants` of metrics.json.

    Raises:
        GlcError: If a clip shares a frame with them, and TEST.ALLOW_TRAINING_CLIPS is false.
    """
    records = [provenance.training_frames]
    description = "training clips"
    if split_name != "val":
        records.append(provenance.validation_frames)
        description = "training or validation clips"
    is_unknown = provenance.has_unknown_clips or _has_unknown_video(clips)
    spans = filter(None, (parse_published_span(clip.name) for clip in clips))
    datasets = {span.source.partition("/")[0] for span in spans}
    for split_file in provenance.published_splits or []:
        if split_file.partition("_")[0] in datasets:
            clip_names = [
                name
                for source_cfg in get_source_configs(cfg).values()
                for name in list_published_clips(source_cfg, split_file, "train")
            ]
            records.append(record_published_frames(clip_names, [split_file]))
            is_unknown = is_unknown or not clip_names

    record = merge_frame_records(*records)
    overlap = find_overlap(cfg, record, clips, split_name, provenance.training_clips or ())
    overlap.check_allowed(
        cfg, f"clips in '{split_name}'", f"the weights' {description}", training_clips
    )
    overlap_count = len(overlap.leaked_clips) + len(overlap.published_clips)
    published_overlap = {
        "clips": len(overlap.published_clips),
        "contained_clips": overlap.contained_count,
    }
    shared_participants = None
    if provenance.participants is not None:
        hashes = set(provenance.participants)
        names = {clip.participant for clip in clips}
        shared_participants = sorted(name for name in names if _hash_participant(name) in hashes)
    return {
        "training_clips": None if is_unknown and not overlap_count else overlap_count,
        "published_overlap": published_overlap if overlap.published_clips else None,
        "shared_participants": shared_participants,
    }

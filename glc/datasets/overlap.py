"""The overlap check: which clips share a frame with the clips that influenced a model.

`record_frames` describes clips in a form that weights store, and `find_overlap` compares other
clips with it. A frame is identified in four ways: by its video's content, which a
remuxed copy keeps; by its position in a published recording; by the labels around it, which a
re-encoded copy keeps; and by its position in the gaze log, which any frame rate keeps.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import compress

import numpy as np

from glc.config import Config
from glc.config.sources import get_source_config
from glc.datasets.clips import Clip, Span, hash_names
from glc.datasets.copy_detection import (
    has_equal_thumbnails,
    hash_gaze_windows,
    hash_packet_sizes,
    is_same_recording,
    read_appearance,
    select_anchors,
)
from glc.datasets.mixture import group_by_source
from glc.datasets.published import (
    EGTEA_DUPLICATE_CLIP,
    find_published_supersets,
    parse_published_span,
)
from glc.datasets.splits import assign_folds, get_clip_ids, get_video_ids
from glc.errors import GlcError
from glc.provenance import FrameRecord, SourceRecord

# A gaze window or log in more videos is generated. The limit also keeps the check linear.
MAX_OCCURRENCES = 8
GAZE_LOG_PREFIX = "gaze/"  # of the source "gaze/<checksum of the samples>/<video>"


@dataclass
class Overlap:
    """The result of `find_overlap`.

    Attributes:
        clip_count: The number of clips that were checked.
        leaked_clips: The clips that share a frame, except for `published_clips`.
        published_clips: Those that share a frame because a published train and test pair does.
        contained_count: How many of `published_clips` have no other frame.
    """

    clip_count: int
    leaked_clips: list[Clip] = field(default_factory=list)
    published_clips: list[Clip] = field(default_factory=list)
    contained_count: int = 0

    def check_allowed(
        self, cfg: Config, description: str, other_description: str, other_clips: Sequence[Clip]
    ) -> None:
        """Raise if there are `leaked_clips`, unless `cfg` sets TEST.ALLOW_TRAINING_CLIPS.

        Args:
            cfg: The config.
            description: What the checked clips are, such as "clips in 'val'".
            other_description: What they were compared with.
            other_clips: Those clips, if they are available, so that the message can name one.
        """
        if not self.leaked_clips or cfg.TEST.ALLOW_TRAINING_CLIPS:
            return
        clip = self.leaked_clips[0]
        example = f"{clip.name} in {clip.video}"
        record = record_frames(cfg, [clip], "test")
        if counterparts := find_overlap(cfg, record, other_clips, "train").leaked_clips:
            example += f" with {counterparts[0].name} in {counterparts[0].video}"
        raise GlcError(
            f"{len(self.leaked_clips)} of the {self.clip_count} {description} share frames with "
            f"{other_description}, such as {example}. Keep each recording and its copies in one "
            "split and under one participant, or set TEST.ALLOW_TRAINING_CLIPS true."
        )


def _get_video_sources(clips: Sequence[Clip]) -> list[str]:
    """Return the key of each clip's video. An unknown video gets a key that only its gaze has."""
    return [
        hash_names([video_id or clip.name + clip.gaze.xy.tobytes().hex()])[:16]
        for clip, video_id in zip(clips, get_video_ids(clips), strict=True)
    ]


def _merge_ranges(ranges: Iterable[Sequence[int]]) -> list[list[int]]:
    """Return the union of half-open ranges, as sorted ranges that do not touch."""
    merged: list[list[int]] = []
    for start, stop in sorted(map(tuple, ranges)):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged


def _merge_source_records(records: Sequence[SourceRecord]) -> SourceRecord:
    merged: SourceRecord = {}
    for record in records:
        merged |= record
    merged["ranges"] = _merge_ranges(r for record in records for r in record["ranges"])
    if "anchors" in merged:
        anchors = (anchor for record in records for anchor in record.get("anchors", []))
        merged["anchors"] = sorted({(key, frame, saccade) for key, frame, saccade in anchors})
    if "published_splits" in merged:
        split_sets = [set(record["published_splits"]) for record in records]
        merged["published_splits"] = sorted(set.intersection(*split_sets))
    return merged


def _merge_entries(entries: Iterable[tuple[str, SourceRecord]]) -> FrameRecord:
    records_by_source = defaultdict(list)
    for source, record in entries:
        records_by_source[source].append(record)
    return {source: _merge_source_records(records) for source, records in records_by_source.items()}


def merge_frame_records(*records: FrameRecord | None) -> FrameRecord:
    """Return the union of frame records."""
    return _merge_entries(entry for record in records for entry in (record or {}).items())


def record_published_frames(clip_names: Iterable[str], split_files: list[str]) -> FrameRecord:
    """Describe clips by the ranges of published recordings that their names state.

    Args:
        clip_names: The names. Those that state no range are ignored.
        split_files: The published splits whose training list contains all of the clips.
    """
    return _merge_entries(
        (span.source, {"ranges": [[span.start, span.stop]], "published_splits": split_files})
        for span in filter(None, map(parse_published_span, clip_names))
    )


def record_frames(
    cfg: Config, clips: Sequence[Clip], split_name: str = "train", decode: bool = True
) -> FrameRecord:
    """Describe the frames of `clips`.

    Args:
        cfg: The config that the clips were read with.
        clips: The clips.
        split_name: The split that they were read from.
        decode: Whether to include thumbnails. If not, pass `recorded_clips` to `find_overlap`.
    """
    entries: list[tuple[str, SourceRecord]] = []
    appearances: dict[str, SourceRecord] = {}
    for clip, source in zip(clips, _get_video_sources(clips), strict=True):
        anchors = select_anchors(clip)
        if source not in appearances:
            appearances[source] = read_appearance(clip) if decode else {}
            if packets_checksum := hash_packet_sizes(clip):
                appearances[source]["packets_checksum"] = packets_checksum
        record: SourceRecord = {
            "ranges": [[clip.start, clip.start + len(clip)]],
            "anchors": anchors,
        }
        entries.append((source, record | appearances[source]))
        span = clip.sample_span
        if span and anchors:
            log_source = f"{GAZE_LOG_PREFIX}{span.source}/{source}"
            entries.append((log_source, {"ranges": [[span.start, span.stop]]}))
    for dataset_name, dataset_clips in group_by_source(clips).items():
        dataset_cfg = get_source_config(cfg, dataset_name)
        split_files = find_published_supersets(dataset_cfg, dataset_clips, split_name, "train")
        clip_names = [clip.name for clip in dataset_clips]
        entries += record_published_frames(clip_names, split_files).items()
    return _merge_entries(entries)


def _count_shared(record: FrameRecord, span: Span) -> int:
    """Return how much of `span` lies in the first range of `record` that intersects it."""
    ranges = record[span.source]["ranges"] if span.source in record else []
    index = bisect_right(ranges, span.start, key=lambda bounds: bounds[1])
    if index == len(ranges):
        return 0
    start, stop = ranges[index]
    return max(min(stop, span.stop) - max(start, span.start), 0)


def _find_copies(
    record: FrameRecord,
    clips: Sequence[Clip],
    sources: Sequence[str],
    get_appearance: Callable[[str], SourceRecord],
) -> dict[str, set[tuple[str, int]]]:
    """Map each of `sources` to the recorded videos that it copies, with their frame offsets."""
    anchors_by_hash = defaultdict(list)
    for recorded_source, source_record in record.items():
        for key, frame, has_saccade in source_record.get("anchors", []):
            anchors_by_hash[key].append((recorded_source, frame, has_saccade))

    candidates = set()
    for clip, source in zip(clips, sources, strict=True):
        hashes, starts = hash_gaze_windows(clip)
        for key, start in zip(hashes.tolist(), starts.tolist(), strict=True):
            anchors = anchors_by_hash.get(key)
            if anchors and len(anchors) <= MAX_OCCURRENCES:
                for recorded_source, frame, has_saccade in anchors:
                    offset = frame - clip.start - start
                    candidates.add((source, recorded_source, offset, has_saccade))

    copies = defaultdict(set)
    for source, recorded_source, offset, has_saccade in candidates:
        if source != recorded_source and is_same_recording(
            get_appearance(recorded_source), get_appearance(source), offset, has_saccade
        ):
            copies[source].add((recorded_source, offset))
    return copies


def _find_remuxed_copies(
    record: FrameRecord,
    clips_by_source: dict[str, Clip],
    get_appearance: Callable[[str], SourceRecord],
) -> Iterator[tuple[str, str]]:
    """Yield each source with a recorded one that has its packet sizes and its thumbnail."""
    sources_by_checksum = defaultdict(list)
    for recorded_source, source_record in record.items():
        if "packets_checksum" in source_record:
            sources_by_checksum[source_record["packets_checksum"]].append(recorded_source)
    for source, clip in clips_by_source.items():
        for recorded_source in sources_by_checksum[hash_packet_sizes(clip)][:MAX_OCCURRENCES]:
            thumbnail = get_appearance(source).get("thumbnail")
            if thumbnail and thumbnail == get_appearance(recorded_source).get("thumbnail"):
                yield source, recorded_source


def _find_shared_samples(
    record: FrameRecord,
    clips: Sequence[Clip],
    sources: Sequence[str],
    get_appearance: Callable[[str], SourceRecord],
) -> list[bool]:
    """Return whether each clip covers gaze samples that `record` has with a copy of its video."""
    log_sources: dict[str, dict[str, str]] = defaultdict(dict)  # by checksum, then by video
    for log_source in record:
        if log_source.startswith(GAZE_LOG_PREFIX):
            _, checksum, recorded_source = log_source.split("/")
            log_sources[checksum][recorded_source] = log_source

    def is_shared(span: Span | None, source: str) -> bool:
        if span is None or len(log_sources[span.source]) > MAX_OCCURRENCES:
            return False
        return any(
            recorded_source != source
            and _count_shared(record, span._replace(source=log_source)) > 0
            and is_copy(recorded_source, source)
            for recorded_source, log_source in log_sources[span.source].items()
        )

    @cache
    def is_copy(recorded_source: str, source: str) -> bool:
        first = get_appearance(recorded_source)
        second = get_appearance(source)
        has_saccade = any(anchor[2] for anchor in record[recorded_source]["anchors"])
        return is_same_recording(first, second, 0, has_saccade) or has_equal_thumbnails(
            first, second
        )

    return [
        is_shared(clip.sample_span, source) for clip, source in zip(clips, sources, strict=True)
    ]


def find_overlap(
    cfg: Config,
    record: FrameRecord,
    clips: Sequence[Clip],
    split_name: str,
    clip_ids: Collection[str] = (),
    recorded_clips: Sequence[Clip] = (),
) -> Overlap:
    """Find the clips that share a frame with `record`.

    Args:
        cfg: The config that `clips` were read with.
        record: The result of `record_frames` or `merge_frame_records`.
        clips: The clips to check.
        split_name: The split that they were read from.
        clip_ids: More clips to compare with, by `get_clip_ids`, as format 2 weights store them.
        recorded_clips: The clips of `record`, whose thumbnails are decoded only if gaze matches.
    """
    overlap = Overlap(len(clips))
    sources = _get_video_sources(clips)
    clips_by_source = dict(zip(_get_video_sources(recorded_clips), recorded_clips, strict=True))
    checked_clips_by_source = dict(zip(sources, clips, strict=True))
    clips_by_source |= checked_clips_by_source

    @cache
    def get_appearance(source: str) -> SourceRecord:
        clip = clips_by_source.get(source)
        return read_appearance(clip) if clip is not None else record[source]

    copies = _find_copies(record, clips, sources, get_appearance)
    for source, original in _find_remuxed_copies(record, checked_clips_by_source, get_appearance):
        copies.setdefault(source, set()).add((original, 0))
    shared_samples = _find_shared_samples(record, clips, sources, get_appearance)
    recorded_ids = set(clip_ids)
    split_files = {
        name: set(find_published_supersets(get_source_config(cfg, name), group, split_name, "test"))
        for name, group in group_by_source(clips).items()
    }
    for clip, source, clip_id, shares_samples in zip(
        clips, sources, get_clip_ids(clips), shared_samples, strict=True
    ):
        spans = [
            Span(recorded_source, clip.start + offset, clip.start + offset + len(clip))
            for recorded_source, offset in [(source, 0), *copies.get(source, ())]
        ]
        is_repeated = clip_id in recorded_ids or _count_shared(record, spans[0]) > 0
        published = parse_published_span(clip.name)
        if published and published.source in record:
            spans.append(published)
            if split_files[clip.source].intersection(record[published.source]["published_splits"]):
                shared_count = _count_shared(record, published)
                if is_repeated and not clip.name.endswith(EGTEA_DUPLICATE_CLIP):  # edited lists
                    overlap.leaked_clips.append(clip)
                elif shared_count:
                    overlap.published_clips.append(clip)
                    overlap.contained_count += shared_count == published.stop - published.start
                continue
        if is_repeated or shares_samples or any(_count_shared(record, span) for span in spans):
            overlap.leaked_clips.append(clip)
    return overlap


def check_folds_disjoint(cfg: Config, clips: Sequence[Clip]) -> None:
    """Raise if a frame of the pooled `clips` is in two of DATA.FOLDS."""
    assignments = np.array(assign_folds(clips, cfg.DATA.FOLDS))
    for fold_index in range(1, cfg.DATA.FOLDS):
        earlier_clips = list(compress(clips, assignments < fold_index))
        fold_clips = list(compress(clips, assignments == fold_index))
        record = record_frames(cfg, earlier_clips, decode=False)
        overlap = find_overlap(cfg, record, fold_clips, "train", recorded_clips=earlier_clips)
        overlap.check_allowed(cfg, f"clips in fold {fold_index}", "other folds", earlier_clips)

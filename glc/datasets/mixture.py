"""Mixtures of datasets: merging the splits of DATA.SOURCES, and each source's share of an epoch."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from glc.config import Config
from glc.config.sources import WEIGHT_KEY
from glc.datasets.clips import Clip, Split
from glc.errors import GlcError


@contextmanager
def name_source_in_errors(source: str) -> Iterator[None]:
    """Prefix a GlcError with the source's key, since its message names DATA's own keys."""
    try:
        yield
    except GlcError as error:
        if not source:
            raise
        raise GlcError(f"In DATA.SOURCES.{source}: {error}") from None


def merge_source_splits(splits: Mapping[str, Split]) -> Split:
    """Concatenate one split of each source. Clips and recordings are prefixed with `<source>/`.

    Participants keep their names, so that a wearer in two sources stays in one fold.
    """
    merged = Split([], is_synthetic=any(split.is_synthetic for split in splits.values()))
    for source, split in splits.items():
        merged.clips += [
            replace(
                clip,
                name=f"{source}/{clip.name}",
                recording=f"{source}/{clip.recording}",
                source=source,
            )
            for clip in split.clips
        ]
        merged.skipped += [replace(issue, name=f"{source}/{issue.name}") for issue in split.skipped]
        merged.warnings += [f"{source}: {warning}" for warning in split.warnings]
    return merged


def group_by_source(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    """Return the clips of each source. Without a mixture, the only source is ""."""
    groups = defaultdict(list)
    for clip in clips:
        groups[clip.source].append(clip)
    return groups


def get_source_shares(cfg: Config, clips: Sequence[Clip]) -> dict[str, float]:
    """Return each source's share of the training samples. Without a mixture, there are none."""
    clip_counts = Counter(clip.source for clip in clips if clip.source)
    weights = {
        source: cfg.DATA.SOURCES[source].get(WEIGHT_KEY, clip_count)
        for source, clip_count in clip_counts.items()
    }
    return {source: weight / sum(weights.values()) for source, weight in weights.items()}

"""Building a dataset from a config: run the reader, select the split, open its frames."""

from dataclasses import replace

import numpy as np

from glc.config import Config
from glc.config.sources import get_source_configs
from glc.datasets.clips import DATASETS, SYNTHETIC_MARKER, Split, check_read_errors
from glc.datasets.dataset import ClipDataset
from glc.datasets.frame_sources import FrameSource, MixtureFrameSource, VideoFrameSource
from glc.datasets.inputs import add_input_checksums
from glc.datasets.mixture import merge_source_splits, name_source_in_errors
from glc.datasets.pack import Pack
from glc.datasets.readers.gaze_samples import validate_gaze_positions
from glc.datasets.sampling import check_forecast_horizon
from glc.datasets.splits import (
    SPLITS,
    can_hold_out_validation,
    pool_splits,
    select_fold,
    split_validation,
)
from glc.errors import GlcError
from glc.structures import MEASURED_GAZE_TYPES


def _run_reader(cfg: Config, name: str) -> Split:
    """Call the reader of DATA.DATASET, validate its gaze and inputs, and apply DATA.LABEL_LAG."""
    if cfg.DATA.ARGS and cfg.DATA.DATASET in DATASETS.builtin_modules:
        raise GlcError(f"DATA.ARGS is set, but the reader '{cfg.DATA.DATASET}' has no options.")
    # The reader sees a lag of 0, so that it cannot apply the lag a second time. It sees the split
    # seed as RNG_SEED, so that its splits do not change with the seeds of a sweep.
    reader_cfg = replace(cfg, DATA=replace(cfg.DATA, LABEL_LAG=0), RNG_SEED=cfg.split_seed)
    split = Split.from_items(DATASETS[cfg.DATA.DATASET](reader_cfg, name))
    positions = [clip.gaze.xy[np.isin(clip.gaze.type, MEASURED_GAZE_TYPES)] for clip in split.clips]
    if any(map(len, positions)):
        source = f"The '{name}' split of {cfg.DATA.DATASET}"
        validate_gaze_positions(np.concatenate(positions), source)
    split.clips = [clip.apply_label_lag(cfg.DATA.LABEL_LAG) for clip in split.clips]
    split.is_synthetic = (cfg.DATA.root_directory / SYNTHETIC_MARKER).exists()
    return add_input_checksums(split, cfg.DATA.INPUTS)


class DatasetIndex:
    """The clips of each split, read once. Pass one instance through all steps of a command."""

    def __init__(self) -> None:
        self._splits: dict[str, Split] = {}

    def _read_native_split(self, cfg: Config, name: str) -> Split:
        """Return a split as the reader defines it, without folds or held-out validation."""
        if cfg.DATA.SOURCES:
            splits = {}
            for source, source_cfg in get_source_configs(cfg).items():
                with name_source_in_errors(source):
                    splits[source] = self._read_native_split(source_cfg, name)
            return merge_source_splits(splits)
        data = replace(cfg.DATA, FOLD=0, VAL_FRACTION=0)  # readers do not depend on these
        key = repr((name, cfg.TASK, cfg.split_seed, data))
        if key not in self._splits:
            self._splits[key] = _run_reader(cfg, name)
        return self._splits[key]

    def read_pool(self, cfg: Config) -> Split:
        """Return the clips of all splits together."""
        return pool_splits({name: self._read_native_split(cfg, name) for name in SPLITS})

    def read_split(self, cfg: Config, name: str) -> Split:
        """Return a split with its errors. DATA.FOLDS replaces the dataset's own splits."""
        if name not in SPLITS:
            raise GlcError(f"Unknown split '{name}': expected one of {', '.join(SPLITS)}.")
        if not cfg.DATA.FOLDS:
            return self._read_native_split(cfg, name)
        if name == "val":
            return Split([])
        return select_fold(cfg, self.read_pool(cfg), name)

    def open_split(self, cfg: Config, name: str) -> tuple[Split, FrameSource]:
        """Return the clips of "train", "val" or "test", and the source of their frames.

        This applies DATA.PACK_DIR and DATA.VAL_FRACTION, and raises on errors. "val" may be empty.
        """
        if cfg.DATA.SOURCES and not cfg.DATA.FOLDS:  # folds partition all sources together
            return self._open_mixture(cfg, name)
        pack = Pack(cfg, self.read_split) if cfg.DATA.PACK_DIR else None
        source = pack or VideoFrameSource()
        if name not in ("train", "val") or not cfg.DATA.VAL_FRACTION:
            return self._read_checked_split(cfg, name, pack), source

        validation = self._read_checked_split(cfg, "val", pack)
        is_optional = cfg.DATA.VAL_LEAST_CLIPS > 0
        if validation.clips and not is_optional:
            raise GlcError(
                f"DATA.VAL_FRACTION is {cfg.DATA.VAL_FRACTION}, but the dataset already has a "
                "'val' split. Set DATA.VAL_FRACTION 0."
            )
        training = self._read_checked_split(cfg, "train", pack)
        if not validation.clips and (not is_optional or can_hold_out_validation(cfg, training)):
            training, validation = split_validation(cfg, training)
        return validation if name == "val" else training, source

    def _open_mixture(self, cfg: Config, name: str) -> tuple[Split, FrameSource]:
        """Open each source on its own, so that each has its own pack and validation clips."""
        splits = {}
        frame_sources = {}
        for source, source_cfg in get_source_configs(cfg).items():
            with name_source_in_errors(source):
                splits[source], frame_sources[source] = self.open_split(source_cfg, name)
        return merge_source_splits(splits), MixtureFrameSource(frame_sources)

    def _read_checked_split(self, cfg: Config, name: str, pack: Pack | None) -> Split:
        split = pack.read_split(name) if pack else self.read_split(cfg, name)
        check_read_errors(cfg, name, split.errors, len(split.clips))
        if not split.clips and name != "val":
            directory = cfg.DATA.PACK_DIR or cfg.DATA.PATH_PREFIX
            raise GlcError(f"{directory} has no clips in the '{name}' split of {cfg.DATA.DATASET}.")
        check_forecast_horizon(cfg, split.clips)
        return split

    def build_dataset(self, cfg: Config, name: str, augment: bool = True) -> ClipDataset:
        """Return the dataset of a split. Only "train" is augmented, and only if `augment`."""
        dataset_class = ClipDataset
        if cfg.TASK == "action":
            from glc.datasets.action import ActionDataset  # torchvision is slow to import

            dataset_class = ActionDataset
        split, source = self.open_split(cfg, name)
        return dataset_class(cfg, split, source, training=augment and name == "train")


def build_dataset(cfg: Config, split: str) -> ClipDataset:
    """Build a map-style PyTorch dataset.

    Args:
        cfg: The config, whose DATA keys select the clips and how they are sampled.
        split: "train" (augmented), "val" or "test".
    """
    return DatasetIndex().build_dataset(cfg, split)

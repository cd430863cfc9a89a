import os
import shutil
import signal
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import glc
from glc.cli import main
from glc.datasets.batch_sampler import ResumableBatchSampler
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import DATASETS
from glc.datasets.loader import load_batches
from glc.datasets.synthetic import write_dataset
from glc.distributed import DistributedContext
from tests.helpers.common import TINY_OVERRIDES
from tests.helpers.processes import GlcProcess, assert_same_weights, run_before_method
from tests.helpers.training import build_trainer

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Two datasets, with 6 and 2 training clips, whose recordings have the same names."""
    root = tmp_path_factory.mktemp("sources")
    write_dataset(root / "large", train=8, test=4, seconds=1)
    for split, first_index in (("train", 6), ("test", 2)):
        (root / "small" / split).mkdir(parents=True)
        for index in range(2):
            path = root / "large" / split / f"synthetic_{split}_{first_index + index:03}"
            path.rename(root / "small" / split / f"synthetic_{split}_{index:03}")
    return root


def make_argv(root, output_directory, *overrides):
    argv = [*TINY_OVERRIDES, "OUTPUT_DIR", output_directory]
    for name, weight in (("large", 1), ("small", 3)):
        source = f"{{DATASET: recordings, PATH_PREFIX: {root / name}, WEIGHT: {weight}}}"
        argv += [f"DATA.SOURCES.{name}", source]
    return ["--cfg", "demo.yaml", *map(str, [*argv, *overrides])]


def make_config(*arguments):
    return glc.load_config("demo.yaml", make_argv(*arguments)[2:])


@settings(max_examples=15)
@given(
    sources=st.lists(st.tuples(st.integers(1, 30), st.floats(0.01, 100)), min_size=1, max_size=4),
    seed=st.integers(0, 100),
)
def test_sampler_matches_the_shares_and_repeats_clips_evenly(sources, seed):
    names = [str(index) for index, (count, _) in enumerate(sources) for _ in range(count)]
    total_weight = sum(weight for _, weight in sources)
    shares = {str(index): weight / total_weight for index, (_, weight) in enumerate(sources)}
    sampler = ResumableBatchSampler(len(names), 4, seed, shares, names)
    totals = Counter()
    for epoch in range(100):
        samples = sampler.sample_epoch(epoch)
        assert len(set(samples)) == len(samples) == len(names)
        draw_counts = np.bincount(samples % len(names), minlength=len(names))
        for name, share in shares.items():
            counts = draw_counts[np.equal(names, name)]
            assert abs(counts.sum() - share * len(names)) < 1.001
            assert np.ptp(counts) <= 1
            totals[name] += counts.sum()
    for name, share in shares.items():
        assert totals[name] / 100 == pytest.approx(share * len(names), abs=0.25)


def test_epoch_has_the_weighted_shares_and_augments_each_repeat_differently(sources, tmp_path):
    trainer = build_trainer(make_config(sources, tmp_path))
    requests = trainer.sampler.iterate_requests(range(2), DistributedContext(CPU))
    batches = [batch for batch, _ in load_batches(trainer.train_dataset, requests, CPU)]
    clips = [trainer.train_dataset.clips[index] for batch in batches for index in batch.clip]
    assert Counter(clip.source for clip in clips) == {"large": 2, "small": 6}
    assert len({frames.numpy().tobytes() for batch in batches for frames in batch.frames}) == 8


def test_default_weights_visit_each_clip_once(sources, tmp_path):
    cfg = make_config(sources, tmp_path)
    for source in cfg.DATA.SOURCES.values():
        del source["WEIGHT"]
    assert sorted(build_trainer(cfg).sampler.sample_epoch(3)) == list(range(8))


def test_killed_mixture_resumes_exactly_after_its_data_moved(sources, tmp_path):
    def start(root, name, prepare=None):
        argv = make_argv(root, tmp_path / name, "TRAIN.CHECKPOINT_MINUTES", 0)
        return GlcProcess(tmp_path, "train", *argv, prepare=prepare)

    start(sources, "reference").succeed()
    kill = partial(run_before_method, "train_step", 3, os.kill, 0, signal.SIGKILL)
    assert start(sources, "resumed", kill).wait() == [-signal.SIGKILL]
    moved = shutil.copytree(sources, tmp_path / "moved")
    assert "Resuming, at epoch 1.50" in start(moved, "resumed").succeed()
    assert_same_weights(tmp_path / "resumed", tmp_path / "reference")
    with pytest.raises(glc.GlcError, match=r"different run: DATA\.SOURCES"):
        glc.train(make_config(sources, tmp_path / "resumed", "DATA.SOURCES.small.WEIGHT", 2))


def test_sources_have_their_own_pack_and_lag(sources, tmp_path):
    overrides = {"small.PACK_DIR": tmp_path / "pack", "large.LABEL_LAG": 2}
    overrides = [item for key in overrides for item in (f"DATA.SOURCES.{key}", overrides[key])]
    main(["pack", *make_argv(sources, tmp_path, *overrides)])
    plain = glc.build_dataset(make_config(sources, tmp_path), "test")
    changed = glc.build_dataset(make_config(sources, tmp_path, *overrides), "test")
    assert [clip.is_packed for clip in changed.clips] == [False, False, True, True]
    for index, lag in enumerate([2, 2, 0, 0]):
        expected = plain.clips[index].gaze.xy
        np.testing.assert_array_equal(changed.clips[index].gaze.xy[lag:], expected[: -lag or None])
        assert (changed[index].frames.float() - plain[index].frames).abs().mean() < 8


def test_training_clip_of_one_source_is_rejected_as_a_test_clip_of_another(sources, tmp_path):
    root = shutil.copytree(sources, tmp_path / "data")
    main(["check", "--quick", *make_argv(root, tmp_path / "check")])
    assert (tmp_path / "check/small/check_test.png").is_file()
    shutil.copytree(root / "large/train/synthetic_train_003", root / "small/test/copy")
    for command in ("check", "run"):
        with pytest.raises(SystemExit, match=r"share frames.*small/test/copy"):
            main([command, *make_argv(root, tmp_path / command, "SOLVER.MAX_EPOCH", 0)])


def test_folds_keep_a_participant_of_two_sources_together(sources, tmp_path):
    cfg = make_config(sources, tmp_path, "DATA.FOLDS", 3, "DATA.FOLD", 1)
    training, test = (DatasetIndex().open_split(cfg, name)[0].clips for name in ("train", "test"))
    assert len({clip.name for clip in training + test}) == 12
    assert not {clip.participant for clip in training} & {clip.participant for clip in test}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["DATA.PATH_PREFIX", "other"], r"DATA\.PATH_PREFIX has no effect"),
        (["DATA.SOURCES.small.WEIGHT", 0], r"small\.WEIGHT is 0, but must be a positive"),
        (["DATA.SOURCES.small.NUM_FRAMES", 4], r"All sources share DATA\.NUM_FRAMES"),
        (["DATA.SOURCES.small.PATH_PREFX", "x"], "Did you mean.*PATH_PREFIX"),
        (["DATA.SOURCES.small.LABEL_LAG", -1], r"small\.LABEL_LAG is -1"),
        (["DATA.SOURCES.small.PATH_PREFIX", "007"], "must be of type str"),
        (["DATA.SOURCES.third", "egtea"], "must be a mapping with a DATASET"),
        (["DATA.SOURCES.small.PATH_PREFIX", "missing"], r"In DATA\.SOURCES\.small: .*missing"),
        (["DATA.SOURCES.small.ARGS.camera", "left"], "'recordings' has no options"),
    ],
)
def test_invalid_source_is_rejected(overrides, message, sources):
    with pytest.raises(glc.GlcError, match=message):
        glc.build_dataset(make_config(sources, "unused", *overrides), "train")


def test_reader_gets_the_options_of_its_source(sources):
    @glc.register_dataset("first_clips")
    def read_first_clips(cfg, split):
        clips = [item for item in DATASETS["recordings"](cfg, split) if isinstance(item, glc.Clip)]
        return clips[: cfg.DATA.ARGS["count"]]

    source = "{dataset: First_Clips, args: {count: 3}}"
    dataset = glc.build_dataset(
        make_config(sources, "unused", "DATA.SOURCES.large", source), "train"
    )
    assert Counter(clip.source for clip in dataset.clips) == {"large": 3, "small": 2}

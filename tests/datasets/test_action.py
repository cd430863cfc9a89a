"""Action augmentation, and the action dataset."""

import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, stats
from timm.data import auto_augment

import glc
from glc.cli import main
from glc.config import Config, override_config
from glc.datasets.action import augment_window
from glc.datasets.rand_augment import apply_rand_augment, seed_global_rngs
from glc.datasets.synthetic import write_action_dataset
from tests.helpers.actions import make_action_config
from tests.helpers.common import TINY_OVERRIDES

NOISE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(48, 64, 3)), (3, 3, 0))
IMAGE = (120 + 90 * NOISE / np.abs(NOISE).max()).astype(np.uint8)


@pytest.fixture(scope="module")
def action_root(tmp_path_factory):
    """Six training and two test recordings, of one clip each."""
    root = tmp_path_factory.mktemp("actions")
    write_action_dataset(root, recordings=8, clips=1)
    return root


def test_rand_augment_applies_half_of_its_draws_from_15_operations_at_magnitude_7(monkeypatch):
    applied = []

    def record_operation(name, level, _hyperparameters):
        applied.append((name, level))
        return (0,)

    for name in auto_augment.NAME_TO_OP:
        monkeypatch.setitem(auto_augment.LEVEL_TO_ARG, name, partial(record_operation, name))
        monkeypatch.setitem(auto_augment.NAME_TO_OP, name, lambda image, *_, **__: image)
    for seed in range(1000):
        apply_rand_augment(IMAGE[None], 4, seed)
    names, levels = zip(*applied, strict=True)
    assert len(levels) == pytest.approx(2000, abs=100)
    assert len(set(names)) == 15
    assert "PosterizeIncreasing" in names
    assert stats.kstest(levels, stats.norm(7, 0.5).cdf).pvalue > 0.01


def augment_frames(cfg, frames, rng):
    return augment_window(cfg, frames, {}, rng)[0]


def test_augment_frames_bounds_crop_area_and_aspect_ratio_and_flips_half():
    cfg = Config()
    cfg.DATA.TRAIN_CROP_SIZE = 200
    cfg.AUG.RE_PROB = 0
    cfg.AUG.NUM_OPS = 0
    cfg.AUG.MIN_AREA = 0.3
    y, x = np.mgrid[:150, :200]
    coordinates = np.stack([x, y, y], 2).astype(np.uint8)[None]  # each pixel stores its position
    crops = np.stack(
        [augment_frames(cfg, coordinates, np.random.default_rng(seed))[0] for seed in range(200)]
    )
    widths = np.ptp(crops[..., 0], (1, 2)) + 1.0
    heights = np.ptp(crops[..., 1], (1, 2)) + 1.0
    areas = widths * heights / (150 * 200)
    aspect_ratios = widths / heights
    assert 0.29 < areas.min() < 0.33
    assert areas.max() > 0.85
    assert 0.73 < aspect_ratios.min() < 0.8
    assert 1.25 < aspect_ratios.max() < 1.36
    assert 0.4 < (crops[:, 0, 0, 0] > crops[:, 0, -1, 0]).mean() < 0.6


@given(st.integers(0, 1000))
def test_augment_frames_transforms_all_frames_equally_without_modifying_its_input(seed):
    cfg = Config()
    cfg.DATA.TRAIN_CROP_SIZE = 32
    cfg.AUG.RE_PROB = 0
    frames = np.stack([IMAGE] * 3)
    augmented = augment_frames(cfg, frames, np.random.default_rng(seed))
    assert augmented.shape == (3, 32, 32, 3)
    assert (augmented == augmented[0]).all()

    cfg.AUG.RE_PROB = 1
    is_erased = (augment_frames(cfg, frames, np.random.default_rng(seed)) != augmented).any(3)
    box = is_erased.any((0, 2))[:, None] & is_erased.any((0, 1))
    assert 0.01 < box.mean() < 0.36
    assert is_erased[:, box].mean() > 0.99
    assert (frames == IMAGE).all()


def test_augment_frames_neither_uses_nor_advances_global_generators():
    cfg = Config()
    cfg.AUG.RE_PROB = 1
    cfg.AUG.NUM_OPS = 8

    def seed_globals(seed):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def draw_from_globals():
        return random.random(), np.random.random(), torch.rand(()).item()

    outputs = {}
    for global_seed, seed in [(1, 0), (1, 1), (2, 0)]:
        seed_globals(global_seed)
        expected = draw_from_globals()
        seed_globals(global_seed)
        outputs[global_seed, seed] = augment_frames(cfg, IMAGE[None], np.random.default_rng(seed))
        assert draw_from_globals() == expected
    assert (outputs[1, 0] == outputs[2, 0]).all()
    assert (outputs[1, 0] != outputs[1, 1]).any()


def test_action_dataset_copies_differ_and_depend_only_on_seed_epoch_and_index(action_root):
    cfg = make_action_config(action_root)
    dataset = glc.build_dataset(cfg, "train")
    frames = dataset[3, 1].frames
    assert frames.shape == (2, 2, 32, 32, 3)
    assert frames.dtype == torch.uint8
    assert not frames[0].equal(frames[1])
    assert not frames.equal(dataset[4, 1].frames)
    torch.manual_seed(99)
    assert frames.equal(glc.build_dataset(cfg, "train")[3, 1].frames)


def test_action_dataset_gives_the_same_samples_from_a_pack(action_root, tmp_path):
    paths = ["DATA.PATH_PREFIX", str(action_root), "DATA.PACK_DIR", str(tmp_path)]
    main(["pack", "--cfg", "demo/action.yaml", *TINY_OVERRIDES, *paths])
    cfg = make_action_config(action_root, "unused", "AUG.NUM_OPS", 0)
    for split in ("train", "test"):
        unpacked = glc.build_dataset(cfg, split)
        packed = glc.build_dataset(override_config(cfg, ["DATA.PACK_DIR", tmp_path]), split)
        for index in range(6):
            expected = unpacked[0, index]
            actual = packed[0, index]
            assert actual.action == expected.action
            assert (actual.frames.float() - expected.frames).abs().mean() < 5  # JPEG


@pytest.mark.parametrize(
    ("label", "message"),
    [("", "has no action"), (" 0 1 1", "counts from 1"), (" 11 1 1", "NUM_CLASSES is 10")],
)
def test_action_dataset_rejects_invalid_label(action_root, tmp_path, label, message):
    ignore = shutil.ignore_patterns("gaze_data")
    root = shutil.copytree(action_root, tmp_path / "data", ignore=ignore)
    path = root / "action_annotation" / "test_split1.txt"
    clip_name = path.read_text().split()[0]
    path.write_text(clip_name + label)
    with pytest.raises(glc.GlcError, match=f"{clip_name}.*{message}"):
        glc.build_dataset(make_action_config(root), "test")


def test_rand_augment_matches_timm_up_to_interpolation():
    y, x = np.indices((90, 120))
    image = np.stack([2 * x, 2 * y, 128 + 100 * np.sin(x / 6 + y / 9)], 2).astype(np.uint8)
    options = {"interpolation": Image.Resampling.BICUBIC}
    for seed in range(200):
        with seed_global_rngs(seed):
            transform = auto_augment.rand_augment_transform("rand-m7-n1-mstd0.5-inc1", options)
            expected = np.asarray(transform(Image.fromarray(image)), float)
        difference = np.abs(apply_rand_augment(image[None], 1, seed)[0] - expected)
        assert np.quantile(difference, 0.95) <= 1  # the rest is at the border of the filled region

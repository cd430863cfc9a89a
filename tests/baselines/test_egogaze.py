import cv2
import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.ensemble import RandomForestRegressor

import glc
from glc.baselines.egogaze import (
    HandConfiguration,
    RandomForest,
    compute_frame_features,
    locate_hands,
    smooth_fixations,
)
from glc.datasets.synthetic import Scene, write_dataset, write_masks
from glc.errors import GlcError
from tests.baselines.common import make_config


def make_mask(rows, columns):
    mask = np.zeros((100, 100), bool)
    mask[slice(*rows), slice(*columns)] = True
    return mask


LEFT_HAND = make_mask((40, 100), (10, 21))
RIGHT_HAND = make_mask((60, 100), (70, 81))
TOUCHING_HANDS = make_mask((50, 100), (20, 81))
NOISE = make_mask((0, 3), (0, 3))


def test_random_forest_matches_scikit_learn():
    rng = np.random.default_rng(0)
    train_features, test_features = rng.random((2, 200, 7), np.float32)
    targets = rng.random((200, 2))
    reference = RandomForestRegressor(10, min_samples_leaf=5, random_state=3)
    reference.fit(train_features, targets)
    forest = RandomForest()
    forest.fit(train_features, targets, tree_count=30, seed=3)
    forest.roots = forest.roots[:10]
    actual = forest(torch.from_numpy(test_features)).numpy()
    assert actual == pytest.approx(reference.predict(test_features), abs=1e-6)
    assert forest(torch.zeros(0, 7)).shape == (0, 2)


def test_smooth_fixations_minimizes_energy_and_preserves_saccade():
    points = np.array([[20, 20], [22, 21], [19, 23], [80, 70], [81, 72], [79, 71]]) / 100
    covariance = np.array([[4e-3, 1e-3], [1e-3, 2e-3]])
    radius = 0.1

    def compute_energy(flat_gaze):
        gaze = flat_gaze.reshape(6, 2)
        data_term = sum(error @ np.linalg.inv(covariance) @ error for error in gaze - points)
        pairs = [(t, i) for t in (0, 1, 4, 5) for i in (t - 1, t + 1) if 0 <= i < 6]
        return data_term + sum(((gaze[i] - gaze[t]) ** 2).sum() for t, i in pairs) / radius**2

    expected = minimize(compute_energy, points.ravel()).x.reshape(6, 2)
    assert smooth_fixations(points, covariance, radius) == pytest.approx(expected, abs=1e-5)
    assert smooth_fixations(points[:1], covariance, radius) == pytest.approx(points[:1])


@pytest.mark.parametrize(
    ("mask", "configuration", "point"),
    [
        (LEFT_HAND | NOISE, HandConfiguration.LEFT, (0.15, 0.4)),
        (RIGHT_HAND, HandConfiguration.RIGHT, (0.75, 0.6)),
        (LEFT_HAND | RIGHT_HAND, HandConfiguration.SEPARATE, (0.45, 0.5)),
        (TOUCHING_HANDS, HandConfiguration.INTERSECTING, (0.5, 0.5)),
    ],
)
def test_locate_hands_returns_configuration_and_manipulation_point(mask, configuration, point):
    assert locate_hands(mask) == (configuration, pytest.approx(point))


def test_frame_features_separate_head_and_hand_motion():
    flow = np.where(RIGHT_HAND[..., None], (0.05, 0.0), (0.01, -0.02))
    with_hand = [0.01, -0.02, 0.04, 0.02, 1, 0.75, 0.6]
    assert compute_frame_features(flow, RIGHT_HAND) == pytest.approx(with_hand)
    without_hands = [0.01, -0.02, *[np.nan] * 5]
    assert compute_frame_features(flow, NOISE) == pytest.approx(without_hands, nan_ok=True)


def test_egogaze_without_masks_warns_and_fits_only_head_forest(
    baseline_data, tmp_path, log_capture
):
    paths = ["DATA.PATH_PREFIX", baseline_data, "OUTPUT_DIR", tmp_path]
    model = glc.load(glc.train(make_config("egogaze", *paths, "MODEL.ARGS.masks", "''")))
    assert "head motion alone" in log_capture.text
    assert model.head_forest.is_fitted
    assert not model.hand_forest.is_fitted


def test_egogaze_with_mask_files_beats_center_prior_and_requires_every_mask(tmp_path):
    write_dataset(tmp_path, train=24, test=6, seconds=0.34, mask_stride=1)
    data = ["DATA.PATH_PREFIX", tmp_path]
    masks = ["MODEL.ARGS.masks", str(tmp_path / "masks"), "MODEL.ARGS.segmenter", False]
    cfg = glc.load_config("demo/egogaze.yaml", [*data, *masks, "OUTPUT_DIR", tmp_path / "egogaze"])
    prior_cfg = glc.load_config(
        "demo.yaml", [*data, "MODEL.MODEL_NAME", "center_prior", "OUTPUT_DIR", tmp_path / "prior"]
    )
    glc.train(cfg)
    glc.train(prior_cfg)
    assert glc.test(cfg)["f1_full"] > 2 * glc.test(prior_cfg)["f1_full"]
    (tmp_path / "masks/synthetic_test_003/000005.png").unlink()
    with pytest.raises(GlcError, match="synthetic_test_003 has no frame 5"):
        glc.test(cfg)


def test_mask_dataset_aligns_masks_with_augmented_frames(baseline_data, tmp_path):
    cfg = glc.load_config(
        "demo/egogaze.yaml", ["DATA.PATH_PREFIX", baseline_data, "MODEL.ARGS.masks", str(tmp_path)]
    )
    model = glc.build_model(cfg)
    dataset = glc.build_dataset(cfg, "train")
    with pytest.raises(GlcError, match="no mask of a training clip"):
        model.training_set(dataset)

    write_masks(tmp_path / "synthetic_train_002", Scene([0, 2], 2), 2, every=10)
    for path in tmp_path.glob("*/*.png"):  # the values 0 and 1 must work like 0 and 255
        cv2.imwrite(str(path), cv2.imread(str(path)) // 128)
    mask_dataset = model.training_set(dataset)
    for index in range(6):
        sample = mask_dataset[index]
        is_skin = (sample.frames.int() - torch.tensor([224, 160, 120])).abs().amax(3) < 25
        assert sample.clip == 2
        assert sample.extras[is_skin].float().mean() > 0.95

import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage

import glc
from glc.baselines import gbvs
from glc.metrics import find_peaks
from tests.helpers.common import make_tiny_config

POSITIONS = [(x, y) for x in range(48, 209, 40) for y in range(48, 209, 40)]
TARGET_POSITIONS = [(88, 168), (168, 88), (168, 128)]


def make_search_display(target_position, draw):
    """Return a one-frame clip of 25 items on gray, of which one is the target."""
    image = np.full((256, 256, 3), 60, np.uint8)
    for position in POSITIONS:
        draw(image, np.array(position), position == target_position)
    return torch.from_numpy(image).permute(2, 0, 1)[None, :, None]


def draw_disc(image, center, is_target):
    """The target is red and the distractors are green, at the same intensity."""
    cv2.circle(image, center, 10, (200, 0, 0) if is_target else (0, 200, 0), -1)


def draw_bar(image, center, is_target):
    half = np.array([12, 0] if is_target else [0, 12])
    cv2.line(image, center - half, center + half, (230, 230, 230), 5)


@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize("draw", [draw_disc, draw_bar])
@pytest.mark.parametrize("position", TARGET_POSITIONS)
def test_gbvs_peaks_at_pop_out_target(position, draw, use_graph):
    maps = gbvs.GBVS(graph_normalisation=use_graph)(make_search_display(position, draw))
    assert np.linalg.norm(find_peaks(maps)[0, 0].numpy() * 256 - position) < 14


@pytest.mark.parametrize("draw", [draw_disc, draw_bar])
def test_gbvs_ranks_border_target_above_border_distractors(draw):
    """The Markov chain favors the center, so a border item need not be the global maximum."""
    maps = gbvs.GBVS()(make_search_display((208, 168), draw))[0, 0].exp()
    border_positions = [position for position in POSITIONS if {48, 208} & set(position)]
    assert max(border_positions, key=lambda position: maps[position[1] // 4, position[0] // 4]) == (
        208,
        168,
    )


def compute_equilibrium(weights):
    """Use power iteration. `weights[i, j]` is the edge from i to j."""
    transitions = weights / weights.sum(1, keepdims=True)
    state = np.full(len(weights), 1 / len(weights))
    for _ in range(5000):
        state = state @ transitions
    return state


def compute_proximity(shape, fraction):
    cells = np.indices(shape).reshape(2, -1).T
    squared = ((cells[:, None] - cells) ** 2).sum(2)
    return np.exp(-squared / (2 * (fraction * np.mean(shape)) ** 2))


@pytest.mark.parametrize("shape", [(12, 12), (9, 16)])
def test_closed_form_equilibria_match_power_iteration(shape):
    maps = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0)) ** 3 + 5
    activation = gbvs.compute_activation(maps)
    normalized = gbvs.normalize_activation(activation)
    for index, feature in enumerate(maps):
        x = feature.double().numpy().ravel()
        expected = compute_equilibrium(np.abs(x[:, None] - x) * compute_proximity(shape, 0.15))
        np.testing.assert_allclose(activation[index].ravel(), expected, rtol=1e-4)
        expected = compute_equilibrium(expected[None] * compute_proximity(shape, 0.06))
        np.testing.assert_allclose(normalized[index].ravel(), expected, rtol=1e-4)


def test_feature_maps_match_scipy_reference():
    image = ndimage.gaussian_filter(np.random.default_rng(0).random((3, 256, 256)), (0, 1, 1))
    level = np.concatenate([image.max(0, keepdims=True), image])
    taps = np.array([1, 5, 10, 10, 5, 1]) / 32
    for _ in range(3):  # scale 1/8 is 32 cells wide, so it is not resized
        for axis in (1, 2):
            total, weight = (
                ndimage.correlate1d(x, taps, axis, mode="constant", origin=-1)
                for x in (level, np.ones_like(level))
            )
            level = (total / weight).take(range(0, level.shape[axis], 2), axis)
    ramp = np.minimum(np.minimum(np.arange(1, 33), np.arange(32, 0, -1)) / 14, 1)
    expected = [level[0]]
    for angle in np.radians([0, 45, 90, 135]):
        pair = [cv2.getGaborKernel((27, 27), 2, angle, np.pi, 0.5, p) for p in (0, np.pi / 2)]
        pair = [(k - k.mean()) / np.linalg.norm(k - k.mean()) for k in pair]
        energy = sum(np.abs(ndimage.correlate(level[0], k, mode="nearest")) for k in pair)
        expected.append(energy * ramp * ramp[:, None])
    long, medium, short = np.tensordot(gbvs.RGB_TO_LMS, level[1:] ** 2, 1)
    luminance = (long + medium) / 54.23
    expected += [luminance, long / 34.92 - medium / 19.31, short / 0.5856 - luminance]
    actual = gbvs.GBVS().compute_feature_maps(torch.from_numpy(image).float()[None])[0, 8:16]
    np.testing.assert_allclose(actual, expected, atol=2e-6)


@pytest.mark.parametrize("gray", [0, 77, 255])
def test_activation_of_blank_image_is_uniform(gray):
    model = gbvs.GBVS()
    video = torch.full((1, 3, 1, 96, 128), gray, dtype=torch.uint8)
    activation = gbvs.compute_activation(model.compute_feature_maps(video[:, :, 0] / 255))
    torch.testing.assert_close(activation, torch.full((1, 24, 24, 32), 1 / 768))
    assert model(video).isfinite().all()


@pytest.mark.parametrize("size", [(16, 16), (36, 52), (150, 131)])
def test_gbvs_outputs_distributions_independent_of_batch(size):
    video = torch.rand(2, 3, 5, *size, generator=torch.Generator().manual_seed(1))
    model = gbvs.GBVS(map_size=16)
    maps = model(video).exp()
    assert maps.shape == (2, 5, size[0] // 4, size[1] // 4)
    torch.testing.assert_close(maps.sum((2, 3)), torch.ones(2, 5))
    torch.testing.assert_close(model(video[1:, :, 4:]).exp(), maps[1:, 4:])
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(video).exp(), maps)


def test_gbvs_is_scored_without_training_and_loads(recordings, tmp_path):
    cfg = make_tiny_config(
        recordings, tmp_path, "MODEL.MODEL_NAME", "gbvs", "MODEL.ARGS.map_size", 8
    )
    untrained = glc.test(cfg)
    model = glc.load(glc.train(cfg))
    assert model.map_size == 8
    assert not model.state_dict()
    assert untrained["auc_rank"] > 0.5  # the gaze is on an object, and objects are salient
    assert glc.test(cfg)["f1_full"] == untrained["f1_full"]


@pytest.mark.parametrize("size", [4, 12.5, 1000])
def test_gbvs_rejects_invalid_map_size(size):
    with pytest.raises(glc.GlcError, match="map_size"):
        gbvs.GBVS(map_size=size)

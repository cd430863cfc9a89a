import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glc.metrics.calibration import compute_mass_radii


@settings(deadline=None, max_examples=50)
@given(
    grid=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    box_size=st.tuples(st.integers(8, 2000), st.integers(8, 2000)),
    sharpness=st.integers(1, 40),
    seed=st.integers(0, 1000),
)
def test_mass_radii_equal_a_brute_force_search(grid, box_size, sharpness, seed):
    generator = np.random.default_rng(seed)
    heatmaps = generator.random((2, *grid)) ** sharpness
    heatmaps /= heatmaps.sum((1, 2), keepdims=True)
    points = generator.random((2, 2))
    height, width = grid
    cell_size = np.divide(box_size, (width, height))

    expected = []
    for heatmap, point in zip(heatmaps, points, strict=True):
        cells = [
            (math.dist(cell_size * (column, row), point * box_size), mass)
            for (row, column), mass in np.ndenumerate(heatmap)
        ]
        sufficient_radii = [
            radius
            for radius, _ in cells
            if sum(mass for distance, mass in cells if distance <= radius) >= 0.9
        ]
        expected.append(max(min(sufficient_radii), *cell_size))

    assert compute_mass_radii(heatmaps, points, box_size) == pytest.approx(expected)


def test_mass_radii_of_a_gaussian_equal_the_rayleigh_quantile():
    offsets = (np.arange(64) - 32) * 10
    heatmap = np.exp(-(offsets**2 + offsets[:, None] ** 2) / (2 * 60**2))

    radii = compute_mass_radii(heatmap[None] / heatmap.sum(), np.array([[0.5, 0.5]]), (640, 640))

    assert radii == pytest.approx([60 * math.sqrt(-2 * math.log(0.1))], rel=0.02)

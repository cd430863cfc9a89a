"""The calibrated radius, tables and drawings of `Prediction` and `Estimate`."""

import numpy as np
import pytest

import glc
from tests.helpers.models import (
    BrightSpotModel,
    add_calibration,
    build_center_prior,
    make_moving_spot_frames,
)

FRAMES, POSITIONS = make_moving_spot_frames(np.arange(4) / 24)


def test_radius_is_factor_times_mass_radius_in_frame_pixels():
    model = add_calibration(BrightSpotModel("DATA.FRAMING", "center_crop", cell_size=1), 2.0)
    sigma_px = 4 * 96 / 64
    expected = 2.0 * sigma_px * np.sqrt(-2 * np.log(0.1))  # the Rayleigh distribution's quantile
    radii = glc.predict(model, FRAMES, fps=24).radius_90_px
    assert radii == pytest.approx([expected] * 4, rel=0.03)
    estimate = glc.GazeStream(model, fps=24)(FRAMES[0])
    assert estimate.radius_90_px == pytest.approx(expected, rel=0.03)
    assert estimate.box == pytest.approx([32, 0, 128, 96], abs=0.5)


def test_radius_is_missing_without_calibration():
    prediction = glc.predict(BrightSpotModel(), FRAMES, fps=24)
    assert prediction.radius_90_px is None
    assert prediction.to_dataframe().radius_90_px.isna().all()
    assert glc.GazeStream(BrightSpotModel(), fps=24)(FRAMES[0]).radius_90_px is None


def test_prediction_draws_point_and_radius_on_a_copy():
    prediction = glc.predict(add_calibration(BrightSpotModel(), 1.0), FRAMES[:, ::-1], fps=24)
    frame = np.zeros_like(FRAMES[2])
    is_white = prediction.draw(frame, 2)[:65].min(2) > 150  # above the legend
    position = (POSITIONS[2, 0], 96 - POSITIONS[2, 1])
    distances = np.linalg.norm(np.argwhere(is_white)[:, ::-1] - position, axis=1)
    is_dot = distances < 4
    assert is_dot.any()
    assert (~is_dot).sum() > 30
    assert distances[~is_dot] == pytest.approx(prediction.radius_90_px[2], abs=2)
    assert not frame.any()
    with pytest.raises(glc.GlcError, match="`index` is 4"):
        prediction.draw(frame, 4)
    with pytest.raises(glc.GlcError, match="same size"):
        prediction.draw(frame[:50], 0)


@pytest.mark.parametrize("size", [(64, 48), (320, 240), (1080, 1920)])
def test_prediction_draws_legend_at_any_size(size):
    frame = np.zeros((size[1], size[0], 3), np.uint8)
    image = glc.predict(BrightSpotModel(), [frame], fps=24).draw(frame, 0)
    assert image[size[1] * 3 // 4 :].any((0, 2)).sum() > 30  # the columns of its text


def test_radius_is_missing_after_a_tensor_changes():
    model = add_calibration(build_center_prior())
    assert glc.predict(model, FRAMES, fps=24).radius_90_px is not None
    model.mean += 0.1
    assert glc.predict(model, FRAMES, fps=24).radius_90_px is None

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import glc
from glc.datasets.transforms import View, get_evaluation_view


@given(st.sampled_from([(640, 480), (360, 640), (544, 540)]), st.integers(256, 320), st.booleans())
def test_view_affine_warp_equals_resize_and_crop_up_to_rounding(size, side, flip):
    image = np.random.default_rng(side).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    image = cv2.blur(image, (2, 2))
    geometry = {"scaled": (side + 9, side), "left": side - 250, "top": (side - 256) // 2}
    expected = View(**geometry, crop=256).pixels([image])
    if flip:
        expected = expected[:, :, ::-1]
    actual = View(**geometry, crop=256, flip=flip, exact=False).pixels([image])
    assert np.abs(expected.astype(int) - actual).max() <= 4


def test_evaluation_view_is_an_invertible_center_crop():
    cfg = glc.load_config("egtea/glc.yaml", ["DATA.FRAMING", "center_crop"])
    view = get_evaluation_view(cfg, (640, 480))
    assert (view.scaled, view.left, view.top) == ((341, 256), 43, 0)
    xy = np.array([0.3, 0.8])
    np.testing.assert_allclose(view.view_to_frame(view.frame_to_view(xy)), xy, rtol=1e-6)

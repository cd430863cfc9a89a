import numpy as np
import pytest

from glc.video import Mp4Writer, probe, read_frames


@pytest.mark.parametrize("as_str", [False, True])
def test_mp4_writer_preserves_colors_and_pads_odd_sizes(tmp_path, as_str):
    path = tmp_path / "v.mp4"
    image = np.full((1081, 33, 3), (200, 40, 90), np.uint8)
    with Mp4Writer(str(path) if as_str else path, (33, 1081), 29.97) as writer:
        writer.write(image)
        writer.write(image)
    assert probe(path).fps == pytest.approx(29.97, abs=0.01)
    assert probe(path).size == (34, 1082)
    np.testing.assert_allclose(read_frames(path, [1])[0][:1081, :33], image, atol=4)

"""`glc visualize` and the frame grids."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import glc
from glc.cli import main
from glc.datasets.transforms import get_evaluation_view
from glc.experiments import figures
from glc.video import Mp4Writer
from glc.visualization.draw import GREEN, draw_frame_grid
from tests.helpers.common import TINY_OVERRIDES, make_tiny_config
from tests.helpers.models import FadingAverageModel

FRAME_SIZE = (160, 96)
FPS = 24
FRAME_COUNT = 48
CAPTION_HEIGHT = 22


class BrightnessModel(glc.GazeModel):
    def __init__(self, *overrides):
        super().__init__()
        self.cfg = make_tiny_config("", "unused", *overrides)

    def forward(self, video):
        gray = video.float().mean(1)
        return F.avg_pool2d(gray, 3, 1, 1).flatten(2).log_softmax(2).view(gray.shape)


def get_dot_position(frame_index):
    """Return the dot's position in pixels, which differs between neighboring frames."""
    return 48 + 16 * (frame_index % 5), 16 + 16 * (frame_index % 4)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "dot.mp4"
    with Mp4Writer(path, FRAME_SIZE, FPS) as writer:
        for index in range(FRAME_COUNT):
            image = np.full((*FRAME_SIZE[::-1], 3), 90, np.uint8)
            writer.write(cv2.circle(image, get_dot_position(index), 6, (255, 255, 255), -1))
    return path


def run_visualize(directory, *argv):
    path = str(directory / "figure.png")
    main(["visualize", *map(str, argv), "--out", path])
    return cv2.imread(path, cv2.IMREAD_COLOR_RGB)


def test_draw_frame_grid_lays_out_titled_rows():
    def make_tile(value, height):
        return np.full((height, 30, 3), value, np.uint8)

    grid = draw_frame_grid([[make_tile(1, 10), make_tile(2, 10)], [make_tile(3, 5)]], ["a", ""])
    first_title, first_row, second_title, second_row = np.split(grid[..., 0], [22, 32, 54])
    assert first_title.min() < 128
    assert (second_title == 255).all()
    assert first_row.tolist() == [[1] * 30 + [255] * 2 + [2] * 30] * 10
    assert second_row.tolist() == [[3] * 30 + [255] * 32] * 5


def test_model_comparison_aligns_models_with_other_stride_and_framing(video):
    models = {
        "whole": BrightnessModel(),
        "cropped": BrightnessModel("DATA.FRAMING", "center_crop", "DATA.SAMPLING_RATE", 5),
    }
    positions = figures.get_video_positions(video, [0.5])
    grid = figures.draw_model_comparison(models, positions, tile_height=96)
    assert grid.shape == (3 * 96 + 4 * CAPTION_HEIGHT, 4 * 160 + 3 * 2, 3)
    for row, border_value in [(1, 90), (2, 30)]:  # the area outside a crop is dimmed
        top = 2 * CAPTION_HEIGHT + row * (96 + CAPTION_HEIGHT)
        for column, frame_index in enumerate([12, 14, 17, 19]):
            tile = grid[top:, column * 162 :][:96, :160]
            y, x = np.nonzero(np.ptp(tile, axis=2) > 30)  # only the heatmap has color
            assert (x.mean(), y.mean()) == pytest.approx(get_dot_position(frame_index), abs=5)
            assert tile[90, 5, 0] == pytest.approx(border_value, abs=3)


def test_frame_maps_of_causal_model_equal_predict(video):
    model = FadingAverageModel()
    [position] = figures.get_video_positions(video, [0.5])
    [actual] = figures.compute_frame_maps(model, position, [12, 30], heads=False)
    assert np.allclose(actual, glc.predict(model, video, heatmaps=True).heatmaps[[12, 30]])


def test_frame_maps_of_heads_equal_global_attention(tiny_run, video):
    model = glc.load(f"{tiny_run.OUTPUT_DIR}/model.safetensors")
    frame_indices = [0, 2, 5, 7]
    [position] = figures.get_video_positions(video, [0])
    actual = figures.compute_frame_maps(model, position, frame_indices, heads=True)

    view = get_evaluation_view(model.cfg, FRAME_SIZE)
    pixels = torch.from_numpy(view.pixels(glc.video.read_frames(video, frame_indices)))
    with torch.no_grad():
        first, second = model.encoder.global_attention(pixels.movedim(-1, 0)[None])[0].unbind(1)
    assert np.allclose(actual, torch.stack([first, (first + second) / 2, second, second], 1))


def test_prediction_preview_keeps_aspect_ratio(tiny_run, tmp_path):
    overrides = ["TEST.CHECKPOINT_FILE_PATH", f"{tiny_run.OUTPUT_DIR}/model.safetensors"]
    glc.test(make_tiny_config(tiny_run.DATA.PATH_PREFIX, tmp_path, *overrides))
    assert cv2.imread(str(tmp_path / "predictions.png")).shape[1] == 4 * (192 * 4 // 3) + 3 * 2


@pytest.mark.parametrize("option", ["--clip", "--video"])
def test_visualize_draws_measured_gaze_in_every_row(tiny_run, tmp_path, option):
    clip = glc.build_dataset(tiny_run, "test").clips[2]
    argv = [option, clip.video if option == "--video" else clip.name, "--time", 0.25, "--frames", 1]
    grid = run_visualize(tmp_path, "--weights", tiny_run.OUTPUT_DIR, *argv)
    assert grid.shape == (2 * 192 + 3 * CAPTION_HEIGHT, 256, 3)
    for top in (2 * CAPTION_HEIGHT, 3 * CAPTION_HEIGHT + 192):
        y, x = np.nonzero((grid[top : top + 192] == GREEN).all(2))
        assert (x.mean(), y.mean()) == pytest.approx(clip.gaze.xy[6] * (256, 192), abs=1)


def test_visualize_draws_only_heads_of_action_model(video, tmp_path):
    overrides = [*TINY_OVERRIDES, "MVIT.NUM_HEADS", 4, "MVIT.CLS_EMBED_ON", True]
    weights = tmp_path / "action.safetensors"
    glc.save_weights(weights, glc.build_model(glc.load_config("demo/action.yaml", overrides)))
    argv = ["--weights", weights, "--video", video, "--height", 48]
    grid = run_visualize(tmp_path, *argv, "--heads", "--time", 0, 1.99)  # 1.99 s is the last frame
    assert len(grid) == 2 * (CAPTION_HEIGHT + (1 + 8) * (48 + CAPTION_HEIGHT))
    with pytest.raises(SystemExit, match="Add --heads"):
        run_visualize(tmp_path, *argv)


def test_visualize_heads_requires_glc_module(video, tmp_path):
    model = glc.build_model(make_tiny_config("", "unused", "MVIT.FUSION", "self_attention"))
    weights = tmp_path / "self_attention.safetensors"
    glc.save_weights(weights, model)
    with pytest.raises(SystemExit, match="has no GLC module"):
        run_visualize(tmp_path, "--weights", weights, "--video", video, "--heads")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--time 9", "lasts 1.50 s"),
        ("--time -1", "outside"),
        ("--time nan", "outside"),
        ("--clip synthetic_test_001", "Did you mean 'synthetic_test_001_t0"),
        ("--split val", "no 'val' clips"),
        ("--height 0", "--height.*1080"),
        ("--video absent.mp4", "absent.mp4"),
        ("--video absent.mp4 --clip a", "--clip.*--video|--video.*--clip"),
    ],
)
def test_visualize_rejects_invalid_options(tiny_run, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        run_visualize(tmp_path, "--weights", tiny_run.OUTPUT_DIR, *options.split())
    assert not list(tmp_path.iterdir())

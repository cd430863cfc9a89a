import shutil
from functools import cache

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import glc
from glc.cli import main
from glc.config import override_config
from glc.datasets.sampling import WindowSampler
from glc.datasets.synthetic import SIZE, write_dataset
from glc.datasets.transforms import get_evaluation_view
from glc.errors import GlcError
from glc.inference import job, predict_videos
from glc.metrics.heatmaps import find_peaks
from tests.helpers.common import make_tiny_config
from tests.helpers.models import BrightSpotModel


@pytest.fixture(scope="module")
def recording_root(tmp_path_factory):
    """One recording, split into two clips."""
    root = tmp_path_factory.mktemp("long")
    write_dataset(root, train=0, test=1, seconds=6)
    return root


def make_external_config(recording_root, directory, *overrides):
    model = ["MODEL.MODEL_NAME", "external", "MODEL.ARGS.folder", str(directory)]
    sizes = ["DATA.TEST_CROP_SIZE", 128, "DATA.TRAIN_JITTER_SCALES", [128, 128]]
    return make_tiny_config(recording_root, directory / "run", *sizes, *model, *overrides)


def make_heatmaps(points, size=SIZE):
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    return np.stack([np.exp(-((x - a) ** 2 + (y - b) ** 2) / 50) for a, b in points * size])


def write_predictions(path, points):
    if path.suffix == ".csv":
        rows = [f"{n},0,{x},{y},1" for n, (x, y) in enumerate(points * SIZE)]
        path.write_text("\n".join(["frame,time_s,x,y,confidence", *rows]))
    elif path.suffix == ".npy":
        np.save(path, make_heatmaps(points))
    else:
        path.mkdir()
        for index, heatmap in enumerate(make_heatmaps(points)):
            cv2.imwrite(str(path / f"{index:06}.png"), (65535 * heatmap).astype(np.uint16))


@pytest.mark.parametrize("suffix", [".csv", ".npy", ""])
@pytest.mark.parametrize(("by_clip", "protocol"), [(True, "paper"), (False, "dense")])
def test_external_ground_truth_scores_perfectly(
    recording_root, tmp_path, suffix, by_clip, protocol
):
    cfg = make_external_config(recording_root, tmp_path, "TEST.PROTOCOL", protocol)
    clips = glc.build_dataset(cfg, "test").clips
    gaze = {clip.name: clip.gaze.xy for clip in clips}
    recording_gaze = {clips[0].recording: np.concatenate(list(gaze.values()))}
    for name, points in (gaze if by_clip else recording_gaze).items():
        write_predictions(tmp_path / (name + suffix), points)
    scores = glc.test(cfg)
    assert scores["clips"] == 2
    assert scores["peak_distance"] < 2**0.5 / 64
    assert scores["f1_full"] > (0.99 if suffix == ".csv" else 0.85)


@cache
def load_first_clip(recording_root, framing):
    cfg = make_external_config(recording_root, recording_root, "DATA.FRAMING", framing)
    return cfg, glc.build_dataset(cfg, "test").clips[0]


@given(st.integers(2, 30), st.integers(2, 30), st.sampled_from(["center_crop", "whole"]))
def test_external_heatmap_is_cropped_to_view(recording_root, column, row, framing):
    cfg, clip = load_first_clip(recording_root, framing)
    cell = np.array([column, row]) / 32
    point = get_evaluation_view(cfg, SIZE).view_to_frame(cell + np.array([0.012, -0.012]))
    np.save(recording_root / f"{clip.name}.npy", make_heatmaps(point[None], (200, 150)))
    window = WindowSampler.from_clip(cfg, clip).get_window_from(0)._replace(labels=np.array([0]))
    maps = glc.build_model(cfg).predict_windows(torch.zeros(1), [window])
    assert find_peaks(maps)[0, 0].tolist() == cell.tolist()
    assert maps.exp().sum() == pytest.approx(1)


def test_external_accepts_csv_of_glc_predict(tiny_run, recording_root, tmp_path):
    video = recording_root / "test/synthetic_test_000/video.mp4"
    weights = f"{tiny_run.OUTPUT_DIR}/model.safetensors"
    assert not main(["predict", str(video), "--weights", weights, "--out", str(tmp_path / "out")])
    (tmp_path / "out/video.csv").rename(tmp_path / "synthetic_test_000.csv")
    metrics = glc.test(make_external_config(recording_root, tmp_path))
    assert metrics["clips"] == 2
    assert metrics["training_clips"] is None  # the predictions may come from any weights


def test_external_scores_output_tree_by_video_content(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "study", train=0, test=2, seconds=1)
    overrides = ["DATA.FRAMING", "center_crop", "TEST.PROTOCOL", "dense"]
    model = BrightSpotModel(*overrides)
    monkeypatch.setattr(job, "load_predictor", lambda *_: model)
    (tmp_path / "weights").touch()
    predict_videos("weights", "study", "out", heatmaps=True)
    root = (tmp_path / "study").rename(tmp_path / "moved")
    cfg = override_config(
        model.cfg, ["DATA.PATH_PREFIX", str(root), "OUTPUT_DIR", str(tmp_path / "run")]
    )
    cfg = override_config(cfg, ["MODEL.MODEL_NAME", "external", "MODEL.ARGS.folder", "out"])
    clips = glc.build_dataset(cfg, "test").clips

    def read_heatmaps(clip):
        window = WindowSampler.from_clip(cfg, clip).get_window_from(0)
        window = window._replace(labels=np.arange(len(clip)))
        return glc.build_model(cfg).predict_windows(torch.zeros(1), [window])[0].exp().numpy()

    for clip in clips:
        expected = glc.predict(model, clip.video, heatmaps=True).heatmaps
        assert read_heatmaps(clip) == pytest.approx(expected, abs=1e-4)
    assert glc.test(cfg)["clips"] == 2

    predict_videos("weights", root, "out", every=2)
    with pytest.raises(GlcError, match=r"heatmaps.npy is from another video, weights or settings"):
        read_heatmaps(clips[0])
    for path in tmp_path.glob("out/**/*.npy"):
        path.unlink()
    prediction = glc.predict(model, clips[0].video, every=2)
    peaks = find_peaks(torch.from_numpy(read_heatmaps(clips[0]))).numpy()
    expected = prediction.view.frame_to_view(prediction.points / SIZE)
    assert peaks == pytest.approx(expected, abs=1 / 31)

    predict_videos("weights", root, "out/other")
    with pytest.raises(GlcError, match="are different predictions"):
        read_heatmaps(clips[0])
    shutil.rmtree("out")
    predict_videos("weights", clips[0].video, "out")
    with pytest.raises(GlcError, match="none from the content of"):
        read_heatmaps(clips[1])


VALID_ROWS = "".join(f"{n},60,40\n" for n in range(1, 144))


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (
            "_t0.csv",
            f"frame,x,y\n0,1,2\n{VALID_ROWS}",
            "no file for the clip synthetic_test_000_t5",
        ),
        (".csv", f"frame,x,y\n{VALID_ROWS}", "no row for frame 0"),
        (".csv", f"frame,x,y\n1,1,2\n{VALID_ROWS}", "line 3: frame is '1'.* a duplicate"),
        (".csv", f"frame,x,y\n0,,2\n{VALID_ROWS}", "line 2: x .*number"),
        (".csv", "frame,x,y\n0.5,1,2\n", "not a non-negative integer"),
        (".csv", "frame,x,y\n0,640,2\n", "outside the frame of 128 x 96"),
        (".csv", "frame,x,y\n0,0.5,0.5\n", "must be in pixels"),
        (".csv", "x,y\n5,5\n", "header.* frame, x, y"),
        (".npy", "not an array", "is corrupt"),
        (".npy", np.array([{}]), "is corrupt"),
        (".npy", np.ones((8, 8)), r"shape \(8, 8\)"),
        (".npy", np.ones((125, 4, 4)), "125 heatmaps, so none for frame 125"),
        (".npy", -np.ones((144, 4, 4)), "negative"),
        (".npy", np.full((144, 4, 4), np.nan), "NaN or Inf"),
        ("/000000.png", "not an image", "is corrupt"),
        ("/000000.png", np.uint8([[[0, 0, 255]]]), "must be grayscale"),
        ("/000000.png", np.uint8([[1]]), "has no frame 2"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_external_rejects_invalid_predictions(recording_root, tmp_path, suffix, content, message):
    path = tmp_path / f"synthetic_test_000{suffix}"
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif suffix == ".npy":
        np.save(path, content)
    else:
        cv2.imwrite(str(path), content)
    with pytest.raises(GlcError, match=message):
        glc.test(make_external_config(recording_root, tmp_path))
    assert not list(tmp_path.rglob("metrics.json"))


def test_external_rejects_ambiguous_files_and_missing_directory(recording_root, tmp_path):
    for name in ("synthetic_test_000.csv", "synthetic_test_000_t0.npy"):
        write_predictions(tmp_path / name, np.full((1, 2), 0.5))
    cfg = make_external_config(recording_root, tmp_path)
    with pytest.raises(GlcError, match="both match the clip"):
        glc.test(cfg)
    with pytest.raises(GlcError, match="must be a directory of predictions"):
        glc.test(override_config(cfg, ["MODEL.ARGS.folder", "nowhere"]))


def test_external_names_relative_path_of_missing_prediction(recording_root, tmp_path):
    shutil.copytree(recording_root / "test/synthetic_test_000", tmp_path / "data/test/P1/kitchen")
    with pytest.raises(GlcError, match=r"Expected one of: .*P1/kitchen\.csv, P1/kitchen\.npy"):
        glc.test(make_external_config(tmp_path / "data", tmp_path))

"""Calibration in training, testing and cross-validation, and `glc crossval --refit`."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

import glc
from glc.cli import main
from glc.config import override_config
from glc.datasets.splits import get_clip_ids
from glc.engine import calibration, crossval_report, evaluators
from glc.engine.crossval import cross_validate
from glc.engine.trainer import Trainer
from glc.metrics.calibration import compute_mass_radii
from glc.video import Mp4Writer
from glc.weights import read_weights
from tests.helpers import toy_model
from tests.helpers.common import make_tiny_argv, make_tiny_config
from tests.helpers.recordings import write_table

PRIOR = ["MODEL.MODEL_NAME", "center_prior"]
SIZE = (64, 48)
FRAME_COUNT = 120
NOISE_PX = 2
BRIGHTNESS_PLUGIN = """
import glc
from glc.models.interface import log_softmax_per_frame, to_unit_range

class Brightness(glc.GazeModel):
    def forward(self, video):
        return log_softmax_per_frame(20 * to_unit_range(video).mean(1))

glc.register_model("bright_targets")(lambda cfg: Brightness())
"""


def write_participant(directory, seed):
    """Write frames with one bright target, and then frames with two, of which one is fixated."""
    generator = np.random.default_rng(seed)
    targets = generator.uniform((10, 12), (22, 36), (FRAME_COUNT, 1, 2)).repeat(2, 1)
    targets[:, 1, 0] += 30
    is_ambiguous = np.arange(FRAME_COUNT) >= FRAME_COUNT // 2
    fixated = generator.integers(2, size=FRAME_COUNT) * is_ambiguous
    gaze = targets[np.arange(FRAME_COUNT), fixated] + generator.normal(
        0, NOISE_PX, (FRAME_COUNT, 2)
    )
    x, y = (gaze / SIZE).T
    columns = {"time_s": np.arange(FRAME_COUNT) / 24, "x": x, "y": y, "type": "fixation"}
    write_table(directory / "gaze.csv", columns)
    (directory / "recording.yaml").write_text(f"participant: P{seed}\nmarker_is_real: true")
    pixels = np.stack(np.meshgrid(*map(np.arange, SIZE)), -1)[:, :, None]
    with Mp4Writer(directory / "video.mp4", SIZE, 24) as writer:
        for positions, has_two in zip(targets, is_ambiguous, strict=True):
            squared_distances = ((pixels - positions[: 1 + has_two]) ** 2).sum(-1).min(-1)
            image = (250 * np.exp(-squared_distances / 200)).astype(np.uint8)
            writer.write(image[..., None].repeat(3, 2))


@pytest.fixture(autouse=True)
def _skip_plots(monkeypatch):
    """Plotting would take most of these tests' time."""
    monkeypatch.setattr(evaluators, "plot_precision_recall", Mock())
    monkeypatch.setattr(crossval_report, "plot_by_participant", Mock())


@pytest.fixture(scope="module")
def target_study(tmp_path_factory):
    root = tmp_path_factory.mktemp("targets")
    for seed, split in enumerate(["train"] * 4 + ["test"] * 3):
        write_participant(root / split / f"P{seed}", seed)
    (root / "plugin.py").write_text(BRIGHTNESS_PLUGIN)
    return root


def make_target_config(root, data_directory, output_directory, *overrides):
    model = ["PLUGINS", [str(root / "plugin.py")], "MODEL.MODEL_NAME", "bright_targets"]
    settings = ["DATA.FRAMING", "whole", "TEST.PROTOCOL", "dense"]
    return make_tiny_config(data_directory, output_directory, *model, *settings, *overrides)


@pytest.fixture(scope="module")
def calibrated_run(recordings, tmp_path_factory):
    """The config of a finished run with two validation clips."""
    overrides = [*toy_model.OVERRIDES, "DATA.VAL_FRACTION", 0.2, "DATA.FRAMING", "center_crop"]
    overrides += ["DATA.TEST_CROP_SIZE", 96, "DATA.TRAIN_JITTER_SCALES", "[96,96]"]
    cfg = make_tiny_config(recordings, tmp_path_factory.mktemp("calibrated"), *overrides)
    glc.train(cfg)
    return cfg


@pytest.mark.parametrize("method", ["validation", "refit"])
def test_calibration_covers_unseen_participants(target_study, tmp_path, method):
    cfg = make_target_config(target_study, target_study, tmp_path)
    if method == "validation":
        glc.train(override_config(cfg, ["DATA.VAL_FRACTION", 0.75]))
    else:
        training_cfg = override_config(cfg, ["DATA.PATH_PREFIX", target_study / "train"])
        assert 0.86 <= cross_validate(training_cfg, 2, refit=True)["coverage_90"] <= 0.94
    assert read_weights(tmp_path).provenance.calibration.held_out == "participant"

    scores = glc.test(cfg)
    frames = pd.read_csv(tmp_path / "frames.csv")
    offsets = frames[["predicted_x", "predicted_y"]].to_numpy() - frames[["gaze_x", "gaze_y"]]
    is_covered = np.linalg.norm(offsets.to_numpy() * SIZE, axis=1) <= frames.radius_90_px
    assert scores["coverage_90"] == pytest.approx(is_covered.mean())
    assert 0.86 <= scores["coverage_90"] <= 0.94
    assert scores["median_radius_90_px"] == pytest.approx(frames.radius_90_px.median(), rel=1e-4)
    clear, ambiguous = frames.groupby(frames.frame >= FRAME_COUNT // 2).radius_90_px.median()
    assert ambiguous > 3 * clear


def test_crossval_scores_each_fold_with_the_factor_of_the_others(target_study, tmp_path, capsys):
    cfg = make_target_config(target_study, target_study / "test", tmp_path)
    cross_validate(cfg, refit=True)
    frames = pd.read_csv(tmp_path / "frames.csv")
    ratios = frames.error_px / frames.mass_radius_px
    for participant, rows in frames.groupby("participant"):
        expected = np.percentile(ratios[frames.participant != participant], 90)
        np.testing.assert_allclose(rows.radius_90_px / rows.mass_radius_px, expected, rtol=1e-4)
    stored = read_weights(tmp_path).provenance.calibration
    assert stored.factor == pytest.approx(np.percentile(ratios, 90), rel=1e-4)
    assert stored.describe().startswith("On 3 held-out participants, the mean error was")
    assert capsys.readouterr().out.startswith("No camera is known")
    assert (
        glc.evaluate(glc.load(tmp_path), override_config(cfg, ["DATA.FOLDS", 3]))["coverage_90"]
        is None
    )


def test_train_calibrates_on_the_output_of_predict(calibrated_run):
    model = glc.load(calibrated_run.OUTPUT_DIR)
    training_gaze = [
        clip.gaze.fixations for clip in glc.build_dataset(calibrated_run, "train").clips
    ]
    rows = []
    for clip in glc.build_dataset(calibrated_run, "val").clips:
        prediction = glc.predict(model, clip.video, heatmaps=True)
        corner, box_size = prediction.box[:2], prediction.box[2:] - prediction.box[:2]
        points = (prediction.points - corner) / box_size
        radii = compute_mass_radii(prediction.heatmaps, points, box_size)
        errors = np.linalg.norm(prediction.points - clip.gaze.xy * clip.size, axis=1)
        prior_offsets = np.concatenate(training_gaze).mean(0) - clip.gaze.xy
        prior_errors = np.linalg.norm(prior_offsets * clip.size, axis=1)
        rows.append(np.column_stack([errors, radii, prior_errors])[clip.gaze.type == 1])
    errors, radii, prior_errors = np.concatenate(rows).T

    stored = model.provenance.calibration
    assert stored.factor == pytest.approx(np.percentile(errors / radii, 90), rel=1e-4)
    assert stored.error == pytest.approx(100 * errors.mean() / 128, rel=1e-4)
    assert stored.prior_error == pytest.approx(100 * prior_errors.mean() / 128, abs=0.4)
    assert (stored.unit, stored.frame_count) == ("percent", len(errors))


def test_train_limits_the_calibration_frames(target_study, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_CALIBRATION_FRAMES", FRAME_COUNT)
    path = glc.train(
        make_target_config(target_study, target_study, tmp_path, "DATA.VAL_FRACTION", 0.5)
    )
    assert read_weights(path).provenance.calibration.frame_count == FRAME_COUNT


def test_train_calibrates_on_the_windows_of_a_packed_validation_split(recordings, tmp_path):
    data = shutil.copytree(recordings, tmp_path / "data")
    (data / "val").mkdir()
    (data / "test/synthetic_test_000").rename(data / "val/a")
    argv = make_tiny_argv(data, tmp_path / "run", *PRIOR, "DATA.PACK_DIR", tmp_path / "pack")
    main(["pack", *argv])
    main(["train", *argv])
    provenance = read_weights(tmp_path / "run").provenance
    assert provenance.calibration.frame_count == provenance.validation["frames"]


def test_evaluate_omits_coverage_on_the_calibration_frames(calibrated_run):
    model = glc.load(calibrated_run.OUTPUT_DIR)
    assert glc.evaluate(model, split="val")["coverage_90"] is None
    scores = glc.evaluate(model)
    assert scores["coverage_90_frames"] == scores["frames"]


def test_calibration_is_dropped_when_the_tensors_change(calibrated_run, tmp_path):
    model = glc.load(calibrated_run.OUTPUT_DIR)
    glc.save_weights(tmp_path / "same.safetensors", model)
    assert read_weights(tmp_path / "same.safetensors").provenance.calibration
    with torch.no_grad():
        next(model.parameters()).add_(1)
    assert glc.evaluate(model)["coverage_90"] is None
    for provenance in (None, model.provenance):
        glc.save_weights(tmp_path / "edited.safetensors", model, provenance)
        assert read_weights(tmp_path / "edited.safetensors").provenance.calibration is None

    overrides = ["TRAIN.CHECKPOINT_FILE_PATH", calibrated_run.OUTPUT_DIR, "DATA.VAL_FRACTION", 0]
    path = glc.train(
        override_config(calibrated_run, [*overrides, "OUTPUT_DIR", tmp_path / "tuned"])
    )
    assert read_weights(path).provenance.calibration is None


def test_extended_run_is_calibrated_again(calibrated_run, tmp_path):
    directory = shutil.copytree(calibrated_run.OUTPUT_DIR, tmp_path / "run")
    before = read_weights(directory)
    overrides = ["OUTPUT_DIR", directory, "SOLVER.MAX_EPOCH", 3]
    after = read_weights(glc.train(override_config(calibrated_run, overrides)))
    has_same_calibration = after.provenance.calibration == before.provenance.calibration
    assert has_same_calibration == (after.checksum == before.checksum)
    assert (
        read_weights(max(directory.glob("checkpoints/*.safetensors"))).provenance.calibration
        is None
    )


def test_refit_resumes_and_trains_on_every_clip_for_the_selected_epochs(
    recordings, tmp_path, monkeypatch, capsys
):
    overrides = [*toy_model.OVERRIDES, "DATA.VAL_FRACTION", 0.3, "TRAIN.SELECT_METRIC", "nss"]
    for name in ("BASE_LR", "WARMUP_START_LR", "COSINE_END_LR"):
        overrides += [f"SOLVER.{name}", 0]  # so that each fold keeps the first of its two epochs
    argv = ["crossval", "--folds", "2", *make_tiny_argv(recordings / "test", tmp_path, *overrides)]

    def interrupt(*arguments):
        raise RuntimeError("killed")

    main(argv)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_save_final_model", interrupt)
        with pytest.raises(RuntimeError, match="killed"):
            main([*argv, "--refit"])
    assert not (tmp_path / "model.safetensors").exists()
    monkeypatch.setattr(Trainer, "train_step", interrupt)
    main([*argv, "--refit"])

    weights = read_weights(tmp_path)
    clips = [
        clip
        for name in ("train", "test")
        for clip in glc.build_dataset(make_tiny_config(recordings / "test"), name).clips
    ]
    assert weights.provenance.training_clips == sorted(get_clip_ids(clips))
    assert weights.provenance.validation is None
    assert (weights.cfg.SOLVER.MAX_EPOCH, weights.train_state.step) == (1, 2)

    modification_time = weights.path.stat().st_mtime_ns
    main([*argv, "--refit"])
    assert weights.path.stat().st_mtime_ns == modification_time
    capsys.readouterr()
    main(["table", "--compare", str(tmp_path)])
    output = capsys.readouterr().out
    assert "Pooled over 2 folds" in output
    assert "A test of the weights" not in output


def test_refit_with_one_wearer_records_held_out_recordings(recordings, tmp_path):
    for name in ("synthetic_test_000", "synthetic_test_001"):
        shutil.copytree(recordings / "test" / name, tmp_path / "data/P1" / name)
    cross_validate(make_tiny_config(tmp_path / "data", tmp_path / "run", *PRIOR), refit=True)
    stored = read_weights(tmp_path / "run").provenance.calibration
    assert (stored.held_out, stored.group_count) == ("recording", 2)
    assert "new wearer" in stored.describe()


@pytest.mark.parametrize("split", ["test", "train"])
def test_refit_calibrates_given_weights_only_on_unseen_clips(calibrated_run, tmp_path, split):
    overrides = ["TEST.CHECKPOINT_FILE_PATH", calibrated_run.OUTPUT_DIR, "OUTPUT_DIR", tmp_path]
    overrides += ["DATA.PATH_PREFIX", f"{calibrated_run.DATA.PATH_PREFIX}/{split}"]
    overrides += ["TEST.ALLOW_TRAINING_CLIPS", True]
    scores = cross_validate(override_config(calibrated_run, overrides), 2, refit=True)
    weights = read_weights(tmp_path)
    assert weights.checksum == read_weights(calibrated_run.OUTPUT_DIR).checksum
    if split == "test":
        assert weights.provenance.calibration.frame_count == scores["frames"]
    else:
        assert weights.provenance.calibration is None


def test_refit_refuses_the_directory_of_a_training_run(calibrated_run):
    with pytest.raises(glc.GlcError, match=r"--refit would replace .*model\.safetensors"):
        cross_validate(calibrated_run, refit=True)


def test_refit_of_a_mixture_reports_the_coverage_of_each_source(recordings, target_study, tmp_path):
    overrides = [*PRIOR]
    for name, root in [("objects", recordings), ("targets", target_study)]:
        overrides += [f"DATA.SOURCES.{name}", f"{{DATASET: recordings, PATH_PREFIX: {root}/test}}"]
    cross_validate(make_tiny_config("", tmp_path, *overrides), 2, refit=True)
    scores = json.loads((tmp_path / "metrics.json").read_text())
    frames = pd.read_csv(tmp_path / "frames.csv")
    is_covered = frames.error_px <= frames.radius_90_px
    expected = is_covered.groupby(frames["clip"].str.split("/").str[0]).mean()
    actual = {name: source["coverage_90"] for name, source in scores["sources"].items()}
    assert actual == pytest.approx(expected.to_dict())
    assert scores["coverage_90"] == pytest.approx(expected.mean())
    assert read_weights(tmp_path).provenance.calibration.frame_count == len(frames)

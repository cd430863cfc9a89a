import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import glc
from glc.cli import main
from glc.config import override_config
from glc.engine import crossval
from glc.engine.crossval import compare_with_prior, cross_validate
from glc.engine.crossval_report import format_error
from glc.engine.tester import run_test
from glc.metrics.gaze import COLUMN_INDICES
from glc.models.prior import GaussianPrior
from glc.weights import read_weights
from tests.helpers.common import get_shared_path, make_tiny_argv, make_tiny_config
from tests.helpers.processes import GlcProcess

PRIOR = ["MODEL.MODEL_NAME", "center_prior"]
FIELD_OF_VIEW_DEGREES = 90


@pytest.fixture(scope="module")
def study(recordings, tmp_path_factory):
    """Five participants. P0 has two recordings, and all but P4 have a known camera."""
    root = tmp_path_factory.mktemp("study")
    for index, directory in enumerate(sorted((recordings / "train").iterdir())[:6]):
        shutil.copytree(directory, root / f"P{index % 5}" / directory.name)
    for index in range(4):
        (root / f"P{index}/recording.yaml").write_text(
            f"field_of_view_deg: {FIELD_OF_VIEW_DEGREES}"
        )
    return root


def read_fixations(directory):
    tables = [pd.read_csv(path) for path in directory.rglob("gaze.csv")]
    return pd.concat(tables).query("type == 'fixation'")[["x", "y"]].to_numpy()


def compute_rays(positions):
    """Return unit vectors for an image plane that is 4 wide, 3 high and 2 away."""
    vectors = np.column_stack([(positions - 0.5) * (4, 3), np.full(len(positions), 2)])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_crossval_refits_prior_in_each_fold_and_reports_angular_error(study, tmp_path, capsys):
    overrides = ["DATA.TEST_CROP_SIZE", 128, "DATA.TRAIN_CROP_SIZE", 128]
    overrides += ["DATA.TRAIN_JITTER_SCALES", "[128,128]"]
    main(["crossval", *make_tiny_argv(study, tmp_path, *PRIOR, *overrides)])
    scores = json.loads((tmp_path / "metrics.json").read_text())
    table = pd.read_csv(tmp_path / "participants.csv", index_col=0)
    assert (scores["folds"], scores["folds_by"], scores["protocol"]) == (5, "participant", "dense")
    assert scores["frames"] == scores["center_prior"]["frames"] == len(read_fixations(study))
    assert scores["information_gain_interval"] == pytest.approx([0, 0], abs=1e-4)
    assert scores["nss"] == pytest.approx(np.average(table.nss, weights=table.frames), abs=1e-4)
    output = capsys.readouterr().out
    assert output.startswith(f"Angular error: {scores['error_degrees']:.2f} degrees")
    assert "+0.00 bits per frame, and +0.0" in output
    assert scores["log2_likelihood"] < -np.log2(32 * 32)
    assert "worse than a uniform heatmap" in output

    for participant, row in table.iterrows():
        gaze = read_fixations(study / participant)
        other_gaze = [read_fixations(study / name) for name in table.index.drop(participant)]
        prior_mean = np.concatenate(other_gaze).mean(0)
        distance = np.linalg.norm(gaze - prior_mean, axis=1).mean()
        assert row.center_prior_peak_distance == pytest.approx(distance, abs=0.004)
        cosines = compute_rays(gaze) @ compute_rays(prior_mean[None])[0]
        expected = np.nan if participant == "P4" else np.degrees(np.arccos(cosines)).mean()
        assert row.center_prior_error_degrees == pytest.approx(expected, abs=0.4, nan_ok=True)
    assert scores["error_degrees_frames"] == table.frames[:4].sum()
    assert scores["differences"]["error_degrees"]["interval"] is None  # four known cameras
    assert (tmp_path / "participants.png").stat().st_size > 10_000


def test_compare_with_prior_gives_gain_in_bits_and_relative_nss():
    sums, prior_sums = np.zeros((2, 6, len(COLUMN_INDICES)))
    for name, values, prior_values in [
        ("frames", 10, 10),
        ("nss", 50, 40),
        ("log2_likelihood", [-60, -60, -60, -60, -60, -90], -70),
    ]:
        sums[:, COLUMN_INDICES[name]] = values
        prior_sums[:, COLUMN_INDICES[name]] = prior_values
    actual = compare_with_prior(sums, prior_sums, list("abcdef"))
    assert actual["nss_gain"] == pytest.approx(0.25)
    assert actual["information_gain"] == 0.5
    assert actual["information_gain_interval"] == [-0.5, 1]  # `f` is drawn 3 times, or never
    assert compare_with_prior(sums, prior_sums, list("aabbcc"))["information_gain_interval"] is None


def test_crossval_keeps_test_labels_out_of_model_and_prior(study, tmp_path, monkeypatch):
    modified_study = shutil.copytree(study, tmp_path / "modified")
    for path in modified_study.glob("P0/*/gaze.csv"):
        table = pd.read_csv(path)
        table.assign(x=1 - table.x).to_csv(path, index=False)
    priors = []
    fit_points = GaussianPrior.fit_points

    def record_fit(prior, points):
        fit_points(prior, points)
        priors.append(torch.cat([prior.mean, prior.covariance.flatten()]).tolist())

    monkeypatch.setattr(GaussianPrior, "fit_points", record_fit)
    models = []
    for data in (study, modified_study):
        run_directory = tmp_path / f"run{len(models)}"
        overrides = ["SOLVER.MAX_EPOCH", 1, "DATA.VAL_FRACTION", 0.4]
        cross_validate(make_tiny_config(data, run_directory, *overrides), 2)
        folds = [run_directory / f"fold_{index}_of_2" for index in (0, 1)]
        fold_weights = [read_weights(fold / "model.safetensors") for fold in folds]
        models.append([(item.checksum, item.provenance.validation) for item in fold_weights])

    test_recordings = [pd.read_csv(fold / "clips.csv").recording for fold in folds]
    test_fold = [names.str.startswith("P0/").sum() for names in test_recordings].index(2)
    train_fold = 1 - test_fold
    assert models[0][test_fold] == models[1][test_fold]
    assert models[0][train_fold] != models[1][train_fold]
    original_priors, modified_priors = np.reshape(priors, (2, 2, -1))
    assert (original_priors[test_fold] == modified_priors[test_fold]).all()
    assert (original_priors[train_fold] != modified_priors[train_fold]).any()


def test_crossval_resumes_unless_labels_changed(study, tmp_path, monkeypatch):
    tested_folds = []

    def interrupt_second_test(cfg, index, context):
        tested_folds.append(cfg.DATA.FOLD)
        if tested_folds == [0, 1]:
            raise KeyboardInterrupt
        return run_test(cfg, index, context)

    data = shutil.copytree(study, tmp_path / "data")
    cfg = make_tiny_config(data, tmp_path / "run", *PRIOR)
    expected = cross_validate(override_config(cfg, ["OUTPUT_DIR", tmp_path / "uninterrupted"]), 2)
    monkeypatch.setattr(crossval, "run_test", interrupt_second_test)
    with pytest.raises(KeyboardInterrupt):
        cross_validate(cfg, 2)
    assert not Path(cfg.OUTPUT_DIR, "metrics.json").exists()
    assert cross_validate(cfg, 2) == expected
    assert tested_folds == [0, 1, 1]

    path = next(data.rglob("gaze.csv"))
    path.write_text(path.read_text().replace("fixation", "saccade", 3))
    with pytest.raises(glc.GlcError, match="different run"):
        cross_validate(cfg, 2)


UNTRAINED_PLUGIN = """
import glc
from glc.models.interface import log_softmax_per_frame

class Brightness(glc.GazeModel):
    def forward(self, video):
        return log_softmax_per_frame(video[:, 0, :, ::4, ::4] / 50)

glc.register_model("brightness")(lambda cfg: Brightness())
"""


def test_crossval_scores_again_after_plugin_is_edited(study, tmp_path):
    def compute_nss(source):
        (tmp_path / "plugin.py").write_text(source)
        overrides = ["PLUGINS", [str(tmp_path / "plugin.py")], "MODEL.MODEL_NAME", "brightness"]
        return cross_validate(make_tiny_config(study, tmp_path / "run", *overrides), 2)["nss"]

    assert compute_nss(UNTRAINED_PLUGIN) != compute_nss(UNTRAINED_PLUGIN.replace("50", "-50"))
    assert not list(tmp_path.rglob("*.kept*"))


@pytest.mark.slow
def test_crossval_is_independent_of_process_count(study, tmp_path):
    argv = make_tiny_argv(study, tmp_path / "two", *PRIOR)
    GlcProcess(tmp_path, "crossval", "--folds", 2, *argv, size=2).succeed()
    expected = cross_validate(make_tiny_config(study, tmp_path / "one", *PRIOR), 2)
    assert json.loads((tmp_path / "two/metrics.json").read_text()) == expected


def test_crossval_with_one_participant_partitions_by_recording(study, tmp_path, capsys):
    shutil.copytree(study / "P0", tmp_path / "data/P0")
    cfg = make_tiny_config(tmp_path / "data", tmp_path / "run", "MODEL.MODEL_NAME", "gbvs")
    scores = cross_validate(cfg)
    assert (scores["folds"], scores["folds_by"], scores["participants"]) == (2, "recording", 1)
    assert scores["f1_interval"] is None
    assert scores["differences"]["nss"]["interval"] is None
    assert "fewer participants than folds" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "fold_count", "message"),
    [
        (["DATA.PACK_DIR", "pack"], None, r"(?i)pack.*folds|folds.*pack"),
        (["DATA.FORECAST", 8], None, "does not support forecasts"),
        ([], 1, "at least 2 folds"),
        ([], 7, r"DATA\.FOLDS.* 7\b.* 6 recording"),
    ],
)
def test_crossval_rejects_invalid_settings_before_training(
    study, tmp_path, overrides, fold_count, message
):
    with pytest.raises(glc.GlcError, match=message):
        cross_validate(make_tiny_config(study, tmp_path, *overrides), fold_count)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model_name", ["glc", "gbvs"])
def test_crossval_rejects_video_in_two_folds_before_training(study, tmp_path, model_name):
    for participant in ("A", "B"):
        shutil.copytree(study / "P1", tmp_path / "data" / participant)
    cfg = make_tiny_config(tmp_path / "data", tmp_path / "run", "MODEL.MODEL_NAME", model_name)
    with pytest.raises(glc.GlcError, match=r"other folds, .*data/[AB]/.* with .*data/[AB]/"):
        cross_validate(cfg)
    assert not list((tmp_path / "run").iterdir())


def test_crossval_accepts_exports_of_different_trackers(tmp_path):
    for participant, sample in [("P01", "tobii_g3/train/table"), ("P02", "pupil_neon")]:
        directory = tmp_path / "data" / participant
        directory.mkdir(parents=True)
        (directory / Path(sample).name).symlink_to(get_shared_path(f"data/{sample}"))
    scores = cross_validate(make_tiny_config(tmp_path / "data", tmp_path / "run", *PRIOR))
    assert scores["participants"] == 2
    assert scores["error_degrees_frames"] == scores["frames"]


def test_cross_validate_scores_a_fold_again_after_its_result_is_edited(recordings, tmp_path):
    cfg = make_tiny_config(recordings, tmp_path, *PRIOR)
    expected = cross_validate(cfg, 2)["nss"]
    (path,) = tmp_path.glob("fold_0_of_2/results/*/sums.npz")
    arrays = dict(np.load(path))
    arrays["sums"][:, COLUMN_INDICES["nss"]] += 100
    np.savez(path, **arrays)
    (tmp_path / "fold_1_of_2/metrics.json").write_text("[]")
    assert cross_validate(cfg, 2)["nss"] == expected


@pytest.mark.parametrize(
    ("errors", "participants", "expected"),
    [
        ([4, 5, 4, 5, 4], "abcde", "toy beats Center Prior: the difference is -3.60 (95%"),
        ([1, 12, 12, 4, 9], "abcde", "toy does not beat Center Prior beyond chance"),
        ([9, 9, 9, 9, 9], "abcde", "toy does not beat Center Prior: the difference is +1.00"),
        ([4, 5, 4, 5, 4], "aaaaa", "toy is not shown to beat Center Prior"),
    ],
)
def test_format_error_says_whether_the_model_beats_the_prior(errors, participants, expected):
    sums, prior_sums = np.zeros((2, 5, len(COLUMN_INDICES)))
    for rows, values in [(sums, errors), (prior_sums, 8)]:
        rows[:, [COLUMN_INDICES["frames"], COLUMN_INDICES["error_degrees_frames"]]] = 1
        rows[:, COLUMN_INDICES["error_degrees"]] = values
    scores = compare_with_prior(sums, prior_sums, list(participants)) | {
        "model": "toy",
        "error_degrees": np.mean(errors),
        "error_degrees_interval": [3, 9.5],
        "center_prior": {"error_degrees": 8, "error_degrees_interval": None},
    }
    headline, verdict = format_error(scores)
    assert headline == (
        f"Angular error: {np.mean(errors):.2f} degrees (95% interval 3.00 to 9.50), against "
        "Center Prior's 8.00."
    )
    assert expected in verdict

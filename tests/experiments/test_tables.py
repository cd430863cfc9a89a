import csv
import io
import json
import shutil

import numpy as np
import pytest

import glc
from glc.cli import main
from glc.config import override_config
from glc.metrics import GAZE_METRICS
from tests.experiments.helpers import (
    make_overrides,
    make_row_config,
    read_metrics,
    select_filled,
    train_and_test,
)
from tests.helpers import toy_model
from tests.helpers.common import ROOT, make_tiny_argv


def update_stored_metrics(runs, pattern, values):
    for path in runs.glob(f"{pattern}/results/*/metrics.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | values))


def copy_and_test(cfg, directory):
    shutil.copytree(cfg.OUTPUT_DIR, directory)
    glc.test(override_config(cfg, ["OUTPUT_DIR", directory]))


# The paper's tables


def test_paper_table_averages_seeds_and_leaves_other_rows_empty(finished_runs, read_table):
    rows = read_table(1, "--runs", finished_runs)
    assert len(rows) == 14
    assert [row["method"] for row in select_filled(rows)] == ["MViT", "MViT + (d) + GLC"]
    assert (rows[1]["f1"], rows[1]["paper_f1"]) == ("", "43.4")
    means = []
    for row, name in zip(select_filled(rows), ("mvit", "glc"), strict=True):
        first = read_metrics(finished_runs / "egtea" / name)
        second = read_metrics(finished_runs / "egtea" / f"{name}_seed1")
        assert first["f1_full"] != second["f1_full"]
        for key in ("f1", "recall", "precision", "f1_full"):
            mean = (first[key] + second[key]) / 2
            std = abs(first[key] - second[key]) / 2**0.5
            assert float(row[key]) == pytest.approx(100 * mean, abs=1e-4)
            assert float(row[f"{key}_sd"]) == pytest.approx(100 * std, abs=1e-4)
        assert (row["seeds"], int(row["parameters"])) == ("0, 1", first["parameters"])
        assert float(row["interval_low"]) < float(row["f1"]) < float(row["interval_high"])
        assert "Not the paper's split" in row["notes"]
        assert "MVIT.EMBED_DIM 8" in row["notes"]
        means.append(float(row["f1"]))
    assert float(rows[0]["difference"]) == pytest.approx(means[0] - means[1], abs=1e-3)


def test_paper_table_notes_any_split_but_published_one(runs, read_table):
    for name, split in {"mvit": "egtea_split2", "glc": "egtea_split1"}.items():
        update_stored_metrics(runs, f"egtea/{name}*", {"split": split, "train_split": split})
    other, published = select_filled(read_table(1, "--runs", runs))
    assert "tested on egtea_split2" in other["notes"]
    assert "split" not in published["notes"]


@pytest.mark.parametrize(
    ("clip_count", "skip_count", "expected"),
    [
        (2021, 1, "Synthetic clips. Not the shipped"),
        (475, 1547, "Synthetic clips. Only part of the split: 475 of"),
    ],
)
def test_paper_table_notes_partial_published_split(
    runs, read_table, clip_count, skip_count, expected
):
    splits = {"split": "egtea_split1", "train_split": "egtea_split1"}
    counts = {"clips": clip_count, "skipped_clips": skip_count}
    update_stored_metrics(runs, "egtea/mvit*", splits | counts)
    assert read_table(1, "--runs", runs)[0]["notes"].startswith(expected)


def test_paper_table_ignores_tests_of_other_weights_or_dataset(runs, data, recordings, read_table):
    expected = read_table(1, "--runs", runs)
    run = runs / "egtea/glc"
    other_weights = runs / "egtea/glc_seed1/model.safetensors"
    glc.test(make_row_config("glc", data, run, "TEST.CHECKPOINT_FILE_PATH", other_weights))
    glc.test(make_row_config("glc", recordings, run, "DATA.DATASET", "recordings"))
    assert read_table(1, "--runs", runs) == expected


def test_paper_table_for_dense_protocol_omits_published_scores(runs, data, read_table):
    expected = [row["f1"] for row in select_filled(read_table(1, "--runs", runs))]
    scores = glc.test(make_row_config("glc", data, runs / "egtea/glc", "TEST.PROTOCOL", "dense"))
    *paper_rows, row = select_filled(read_table(1, "--runs", runs))
    assert [paper_row["f1"] for paper_row in paper_rows] == expected
    assert (row["protocol"], row["paper_f1"], row["seeds"]) == ("dense", "", "0")
    assert float(row["f1_full"]) == pytest.approx(100 * scores["f1_full"], abs=1e-4)


def test_paper_table_for_forecast_omits_published_scores(runs, data, read_table):
    scores = train_and_test(make_row_config("glc", data, runs / "ahead", "DATA.FORECAST", 4))
    (row,) = (row for row in read_table(1, "--runs", runs) if row["runs"] == str(runs / "ahead"))
    assert (row["protocol"], row["paper_f1"]) == ("forecast", "")
    interval = [float(row[key]) / 100 for key in ("interval_low", "interval_high")]
    assert interval == pytest.approx(scores["f1_interval"], abs=1e-6)


def test_tables_note_training_overlap_and_changed_input(runs, data, read_table):
    overrides = ["DATA.SPLIT_FILE", "egtea_split2", "TEST.ALLOW_TRAINING_CLIPS", True]
    overrides += ["DATA.SAMPLING_RATE", 9]
    scores = glc.test(make_row_config("glc", data, runs / "egtea/glc", *overrides))
    for rows in (read_table(1, "--runs", runs), read_table("--runs", runs)):
        (notes,) = (row["notes"] for row in rows if "were trained on" in row["notes"])
        assert f"{scores['clips']} of the test clips were trained on" in notes
        assert "Trained with DATA.SAMPLING_RATE 8, and tested with 9" in notes


@pytest.mark.parametrize("pattern", ["results/*/sums.npz", "results/*/metrics.json", "model.*"])
def test_paper_table_skips_corrupt_run_with_warning(runs, capsys, pattern):
    (path,) = (runs / "egtea/glc_seed1").glob(pattern)
    path.write_bytes(path.read_bytes()[:100])
    main(["table", "1", "--runs", str(runs), "--format", "csv"])
    stdout, stderr = capsys.readouterr()
    assert "glc_seed1" in stderr
    assert "glc_seed1" not in stdout
    assert "mvit_seed1" in stdout


def test_paper_table_follows_symlinks_and_warns_of_dangling_one(finished_runs, tmp_path, capsys):
    (tmp_path / "cluster").symlink_to(finished_runs / "egtea")
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    main(["table", "1", "--runs", str(tmp_path), "--format", "csv"])
    stdout, stderr = capsys.readouterr()
    row = next(csv.DictReader(io.StringIO(stdout)))
    assert row["runs"] == f"{tmp_path}/cluster/mvit; {tmp_path}/cluster/mvit_seed1"
    assert "unmounted" in stderr


def test_demo_table_is_labeled_synthetic_and_separate(data, recordings, tmp_path, read_table):
    demo_argv = ["--demo", "--runs", tmp_path / "demo"]
    for number, name, clips in [(1, "mvit_c", recordings), (4, "global_cls", data)]:
        read_table(number, *demo_argv, "--run", "--rows", name, *make_overrides(clips))
    rows = read_table(1, 4, *demo_argv)
    assert len(rows) == 13
    assert {row["dataset"] for row in rows} == {"synthetic"}
    assert not any(column.startswith("paper") for column in rows[0])
    gaze, action = select_filled(rows)
    assert (gaze["method"], action["method"]) == ("MViT + (c)", "MViT + global token, class token")
    scores = read_metrics(tmp_path / "demo/action/global_cls")
    assert float(action["top5"]) == pytest.approx(100 * scores["top5"], abs=1e-4)
    assert not select_filled(read_table(4, "--runs", tmp_path))


def test_paper_and_overview_tables_include_plugin_model(runs, data, tiny_run, read_table):
    scores = train_and_test(make_row_config("glc", data, runs / "mine", *toy_model.OVERRIDES))
    *_, plugin, last = read_table(2, "--runs", runs)
    assert (plugin["method"], plugin["paper_f1"], last["method"]) == ("toy: mine", "", "GLC")
    expected = 100 * scores["f1"] - float(last["f1"])
    assert float(plugin["difference"]) == pytest.approx(expected, abs=1e-3)

    copy_and_test(tiny_run, runs / "study")
    *egtea_rows, study = read_table("--runs", runs)
    assert {row["method"] for row in egtea_rows} == {"egtea/glc", "egtea/mvit", "mine"}
    assert (study["method"], study["difference"]) == ("study", "")
    assert float(egtea_rows[0]["difference"]) <= float(egtea_rows[1]["difference"]) <= 0


# glc table --compare


def test_comparison_shows_format_1_result(read_table):
    (row,) = read_table("--compare", ROOT / "tests/fixtures/v1/run")
    assert (row["method"], row["f1_full"], row["notes"]) == ("run", "31.4285", "")


def test_comparison_uses_paired_bootstrap(finished_runs, read_table):
    run = finished_runs / "egtea/glc"
    reference = finished_runs / "egtea/mvit"
    reference_result = reference / read_metrics(reference)["folder"]
    with (
        np.load(run / read_metrics(run)["folder"] / "sums.npz") as arrays,
        np.load(reference_result / "sums.npz") as reference_arrays,
    ):
        _, interval = GAZE_METRICS["f1"].compute_difference(
            arrays["sums"], reference_arrays["sums"], list(arrays["recordings"]), "full"
        )
    row, last = read_table("--compare", run, reference_result)
    expected = [read_metrics(run)["f1_full"] - read_metrics(reference)["f1_full"], *interval]
    actual = [float(row[f"f1_full_difference{suffix}"]) / 100 for suffix in ("", "_low", "_high")]
    assert actual == pytest.approx(expected, abs=1e-6)
    assert (row["method"], last["method"], last["difference"]) == ("glc", "mvit", "")
    assert len(read_table("--compare", run, run)) == 1


def test_comparison_pools_seeds_of_any_number_of_runs(runs, data, read_table, tmp_path):
    glc.test(make_row_config("gbvs", data, runs / "egtea/50%_gbvs"))
    paths = sorted((runs / "egtea").iterdir())
    rows = read_table("--compare", *paths)
    names = [(row["method"], row["seeds"]) for row in rows]
    assert names == [("50%_gbvs", "0"), ("glc", "0, 1"), ("mvit", "0, 1")]
    f1 = [100 * read_metrics(path)["f1"] for path in paths]
    expected = [f1[0] - np.mean(f1[3:]), np.mean(f1[1:3]) - np.mean(f1[3:])]
    assert [float(row["difference"]) for row in rows[:2]] == pytest.approx(expected, abs=1e-3)
    main(["table", "--compare", *map(str, paths), "--out", str(tmp_path / "a.tex")])
    latex = (tmp_path / "a.tex").read_text()
    assert "\n50\\%\\_gbvs & " in latex
    assert "Scores on 5 clips of synthetic video" in latex


def test_comparison_has_one_row_per_crossval_and_one_for_prior(recordings, tmp_path, read_table):
    for name, epoch_count in {"untrained": 0, "trained": 1}.items():
        argv = make_tiny_argv(recordings, tmp_path / name, "SOLVER.MAX_EPOCH", epoch_count)
        main(["crossval", "--folds", "2", *argv, *toy_model.OVERRIDES])
    rows = read_table("--compare", tmp_path / "untrained", tmp_path / "trained")
    assert [row["method"] for row in rows] == ["trained/center_prior", "untrained", "trained"]
    assert {row["notes"] for row in rows} == {"Pooled over 2 folds of a cross-validation."}
    scores = read_metrics(tmp_path / "trained")
    expected = scores["center_prior"]["f1_full"] - scores["f1_full"]
    assert float(rows[0]["difference"]) == pytest.approx(100 * expected, abs=1e-3)


def test_comparison_rejects_runs_on_different_clips(finished_runs, tiny_run, tmp_path):
    copy_and_test(tiny_run, tmp_path / "other")
    with pytest.raises(SystemExit, match="no results on the same clips"):
        main(["table", "--compare", str(finished_runs / "egtea/glc"), str(tmp_path / "other")])


# The command's arguments


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--runs DIR"),
        ("5", "1 to 4"),
        ("2 --dataset ego4d", "Table 2.*ego4d"),
        ("1 SOLVER.MAX_EPOCH 3", r"KEY value.*--run\b"),
        ("1 --runs nowhere", "--runs: nowhere"),
        ("1 --run", "PATH_PREFIX is not set"),
        ("1 --run --seeds 0", "at least 1"),
        ("1 --run --rows gcl", "'gcl': expected one of mvit"),
        ("1 --run OUTPUT_DIR x", "--runs"),
        ("1 --run MVIT.FUSION none", "would not be the row 'MViT"),
        ("1 --run TEST.CHECKPOINT_FILE_PATH x", "Do not override.*TEST.CHECKPOINT_FILE_PATH"),
        ("--compare a b", "a has no test results"),
    ],
)
def test_table_command_rejects_invalid_arguments(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["table", *arguments.split()])
    assert not list(tmp_path.iterdir())


def test_table_command_selects_format_by_suffix(finished_runs, tmp_path):
    for name, prefix in {"t.tex": "% Needs", "t.md": "### Table 1", "t.csv": "table,"}.items():
        main(["table", "1", "--runs", str(finished_runs), "--out", str(tmp_path / name)])
        assert (tmp_path / name).read_text("utf-8").startswith(prefix)

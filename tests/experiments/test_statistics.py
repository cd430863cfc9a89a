import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import glc
from glc.cli import main
from glc.engine.results import read_run_results
from glc.experiments.statistics import compare_experiments, compute_group_bootstrap_interval
from glc.metrics.gaze import CURVE_COLUMNS
from tests.experiments.helpers import make_row_config, select_filled, train_and_test


def test_grouping_ignores_directory_names_and_copies(runs, read_table):
    def read_summary():
        rows = select_filled(read_table(1, "--runs", runs))
        return [(row["method"], row["f1"], row["seeds"]) for row in rows]

    expected = read_summary()
    (runs / "egtea/glc_seed1").rename(runs / "egtea/mvit_a")
    shutil.copytree(runs / "egtea/mvit", runs / "backup/deep/down")
    assert read_summary() == expected


def test_grouping_separates_splits_and_recipes(runs, data, read_table):
    original_rows = select_filled(read_table(1, "--runs", runs))
    changes = {"a": ["DATA.SPLIT_FILE", "egtea_split2"], "b": ["SOLVER.BASE_LR", 1e-3]}
    for name, overrides in changes.items():
        train_and_test(make_row_config("mvit", data, runs / name, "RNG_SEED", 5, *overrides))
    rows = {row["runs"]: row for row in select_filled(read_table(1, "--runs", runs))}
    assert len(rows) == 4
    assert [rows[row["runs"]] for row in original_rows] == original_rows
    other_split = rows[str(runs / "a")]
    assert "tested on egtea_split2" in other_split["notes"]
    assert other_split["difference"] == other_split["interval_low"] == ""  # four recordings
    assert "SOLVER.BASE_LR 0.001" in rows[str(runs / "b")]["notes"]


def test_grouping_separates_different_weights_of_one_seed(runs, data, read_table, monkeypatch):
    """This happens if the model's code is edited between two runs of one config."""
    monkeypatch.setattr(torch.nn.functional, "gelu", lambda x, **_: x.relu())
    train_and_test(make_row_config("glc", data, runs / "edited"))
    rows = read_table("--compare", runs / "edited", *runs.glob("egtea/glc*"))
    expected = [("edited", "0"), ("egtea/glc", "0, 1")]
    assert [(row["method"], row["seeds"]) for row in rows] == expected


def test_grouping_separates_external_weights(runs, data, read_table):
    paths = [runs / "egtea" / name / "model.safetensors" for name in ("glc", "glc_seed1")]
    for index, path in enumerate(paths):
        overrides = ["TEST.CHECKPOINT_FILE_PATH", path]
        glc.test(make_row_config("glc", data, runs / f"other/{index}", *overrides))
    notes = [row["notes"] for row in read_table("--compare", runs / "other")]
    assert notes == [f"A test of the weights {path}." for path in paths]


def test_score_interval_does_not_shrink_with_repeated_runs(finished_runs):
    experiment = read_run_results(finished_runs / "egtea/glc")
    interval = compute_group_bootstrap_interval(experiment * 3, "f1")
    assert interval == pytest.approx(experiment[0].metrics["f1_interval"])


def test_comparison_covers_variance_between_seeds(finished_runs):
    (result,) = read_run_results(finished_runs / "egtea/glc")

    def make_result(f1):
        """Return a result whose precision and recall are `f1` on every clip."""
        sums = result.sums.copy()
        sums[:, CURVE_COLUMNS] = f1 * sums[:, :1]
        return replace(result, sums=sums, metrics=result.metrics | {"f1": f1})

    scores = [0.239, 0.291, 0.191]
    reference_scores = [0.285, 0.285, 0.317]
    difference, interval = compare_experiments(
        list(map(make_result, scores)), list(map(make_result, reference_scores)), "f1"
    )
    expected = stats.ttest_ind(scores, reference_scores, equal_var=False).confidence_interval()
    assert difference == pytest.approx(np.mean(scores) - np.mean(reference_scores))
    assert interval.bounds == pytest.approx(list(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("names", "covers_seeds"),
    [
        (["glc", "mvit"], False),
        (["glc", "glc_seed1", "mvit"], False),
        (["glc", "glc_seed1", "mvit", "mvit_seed1"], True),
    ],
)
def test_comparison_states_whether_seeds_are_covered(
    finished_runs, read_table, capsys, names, covers_seeds
):
    paths = [str(finished_runs / "egtea" / name) for name in names]
    assert read_table("--compare", *paths)[0]["difference_covers_seeds"] == str(covers_seeds)
    main(["table", "--compare", *paths])
    assert ("Seeds are not covered" in capsys.readouterr().out) != covers_seeds

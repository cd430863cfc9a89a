"""The columns, names and column groups of `glc table --compare`."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

import glc
from glc.cli import main
from glc.engine.results import read_run_results
from glc.experiments.statistics import compare_experiments, compute_group_bootstrap_interval
from tests.experiments.helpers import make_row_config, read_metrics, train_and_test
from tests.helpers.common import ROOT, make_tiny_config, run_glc


@pytest.fixture(scope="module")
def two_test_sets(finished_runs, data, tmp_path_factory):
    """The runs of `finished_runs`, also tested on a split that has four recordings."""
    root = shutil.copytree(finished_runs / "egtea", tmp_path_factory.mktemp("runs") / "egtea")
    overrides = ["DATA.SPLIT_FILE", "egtea_split2", "TEST.ALLOW_TRAINING_CLIPS", True]
    for run in root.iterdir():
        glc.test(make_row_config(run.name.removesuffix("_seed1"), data, run, *overrides))
    return root


def read_markdown(capsys, *argv):
    """Return the cells of each line of the table, and the whole text."""
    capsys.readouterr()
    main(["table", "--compare", *map(str, argv)])
    text = capsys.readouterr().out
    lines = [line for line in text.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines], text


def test_comparison_marks_best_value_in_direction_of_metric(finished_runs, capsys):
    paths = [finished_runs / "egtea" / name for name in ("glc", "mvit")]
    (headings, first, _, last), _ = read_markdown(capsys, *paths, "--names", "A,B")
    assert headings == ["Method", "F1 ↑", "AAE ↓", "NSS ↑"]
    assert (first[0], last[0]) == ("A", "B")
    for index, name, select_best in [(2, "aae", np.argmin), (3, "nss", np.argmax)]:
        best = select_best([read_metrics(path)[name] for path in paths])
        assert [row[index].startswith("**") for row in (first, last)] == [best == 0, best == 1]


def test_comparison_shows_metric_that_stored_result_lacks_as_missing(capsys):
    run = ROOT / "tests/fixtures/v1/run"
    (headings, row), _ = read_markdown(capsys, run, "--metrics", "cc,f1_full")
    assert headings == ["Method", "CC ↑", "f1_full ↑"]
    assert row == ["run", "n/a", "31.4"]


@pytest.mark.slow
def test_comparison_shows_plugin_metric_without_plugin(runs, data, tmp_path, capsys):
    plugin = tmp_path / "metric.py"
    plugin.write_text(
        "import glc\n"
        "@glc.register_metric('tiny_error', higher_is_better=False)\n"
        "def compute(log_probabilities, labels, gaze):\n"
        "    return 0 * gaze[:, 0] + 0.000123\n"
    )
    run = runs / "egtea/glc"
    shutil.rmtree(run / "results")
    process = run_glc("test", "--cfg", run / "config.yaml", "--plugin", plugin, "OUTPUT_DIR", run)
    assert process.returncode == 0, process.stderr
    rows, _ = read_markdown(capsys, run, runs / "egtea/mvit", "--metrics", "tiny_error")
    assert rows == [["Method", "tiny_error ↓"], ["glc", "0.000123"], ["mvit", "n/a"]]


def test_comparison_has_column_group_for_each_test_set(two_test_sets, capsys, read_table):
    rows, text = read_markdown(capsys, two_test_sets, "--metrics", "aae")
    assert len(rows[0]) == 3
    assert "egtea_split2: AAE" in rows[0][2]
    assert "egtea_split2 has fewer than 5 test participants, so intervals cover seeds alone" in text

    first, _, second, _ = read_table("--compare", two_test_sets)
    assert first["aae_difference_covers_participants"] == "True"
    assert second["aae_difference_covers_participants"] == "False"
    scores = [
        [read_metrics(two_test_sets / f"{name}{suffix}")["aae"] for suffix in ("", "_seed1")]
        for name in ("glc", "mvit")
    ]
    expected = stats.ttest_ind(*scores, equal_var=False).confidence_interval()
    actual = [float(second[f"aae_difference_{bound}"]) for bound in ("low", "high")]
    assert actual == pytest.approx(list(expected), rel=1e-4)


def test_comparison_merges_rows_with_one_name(two_test_sets, tmp_path, capsys):
    paths = []
    for name in ("glc", "mvit"):
        for index, result in enumerate(read_run_results(two_test_sets / name)):
            paths.append(tmp_path / f"{name}{index}/results/result")
            shutil.copytree(result.directory, paths[-1])
    rows, _ = read_markdown(capsys, *paths, "--names", "A", "A", "B, b", "B, b")
    assert [row[0].split(" (note")[0] for row in rows if row[0]] == ["Method", "A", "B, b"]
    assert len(rows[-1]) == 7
    assert all(rows[-1])


def test_comparison_scores_each_dense_result_at_its_own_threshold(runs, data):
    experiments = []
    for name in ("glc", "mvit"):
        overrides = ["DATA.VAL_FRACTION", 0.2, "TEST.PROTOCOL", "dense"]
        cfg = make_row_config(name, data, runs / name, *overrides)
        glc.train(cfg)
        glc.test(cfg)
        experiments.append(read_run_results(runs / name))
    interval = compute_group_bootstrap_interval(experiments[0], "f1")
    assert interval == pytest.approx(experiments[0][0].metrics["f1_interval"])
    difference, (bounds, _, _) = compare_experiments(experiments[0] * 2, experiments[1], "recall")
    assert np.mean(bounds) == pytest.approx(difference)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--metrics f1,nns", "'nns'.*Did you mean 'nss'"),
        ("--names A,B,C", "3 name.*2 rows: glc; mvit"),
        ("--names A,A", "'A' twice"),
    ],
)
def test_comparison_rejects_invalid_options(finished_runs, options, message):
    with pytest.raises(SystemExit, match=message):
        main(["table", "--compare", str(finished_runs / "egtea"), *options.split()])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_comparison_latex_fits_two_column_article(finished_runs, two_test_sets, tmp_path):
    names = ["--names", '[a]_50% & "b" --c', r"*\d{e}^~#$<|>`"]
    for index, root in enumerate([finished_runs, two_test_sets]):
        main(["table", "--compare", str(root), *names, "--out", str(tmp_path / f"{index}.tex")])
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}Text.\input{0}\input{1}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stdout
    assert not re.search("Overfull", process.stdout)


def test_comparison_has_column_group_for_each_source(data, recordings, tmp_path, read_table):
    sources = {
        "kitchen": {"DATASET": "egtea", "PATH_PREFIX": str(data)},
        "lab": {"DATASET": "recordings", "PATH_PREFIX": str(recordings)},
    }
    overrides = ["MODEL.MODEL_NAME", "center_prior", "DATA.SOURCES", sources]
    scores = train_and_test(make_tiny_config("", tmp_path, *overrides))
    rows = read_table("--compare", tmp_path)
    assert [row["dataset"] for row in rows] == list(sources)
    expected = [scores["sources"][source]["aae"] for source in sources]
    assert [float(row["aae"]) for row in rows] == pytest.approx(expected, rel=1e-5)

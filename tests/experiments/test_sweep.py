"""`glc run --sweep` and `--seeds`."""

import json
import os
import re
import shutil

import numpy as np
import pytest

import glc
from glc.cli import main
from glc.experiments import planner
from glc.experiments.sweep import Sweep, parse_sweep_options
from glc.video import probe
from tests.experiments.helpers import read_metrics
from tests.helpers import toy_model
from tests.helpers.common import ROOT, make_tiny_argv, make_tiny_config, run_glc


def make_sweep_argv(data, directory, options, *overrides):
    argv = make_tiny_argv(data, directory, "SOLVER.MAX_EPOCH", 1, "MODEL.MODEL_NAME", "toy")
    return ["run", "--plugin", toy_model.__file__, *options.split(), *argv, *map(str, overrides)]


def build_sweep(options, seed_count=1):
    return Sweep.from_options(
        options, seed_count, lambda overrides: make_tiny_config("", "out", *overrides)
    )


def list_row_names(markdown):
    cells = [line.split("|")[1].strip() for line in markdown.splitlines() if line.startswith("|")]
    return [cell for cell in cells[2:] if cell]


@pytest.fixture
def trained_directories(monkeypatch):
    directories = []

    def record_and_train(cfg):
        directories.append(cfg.output_directory)
        glc.train(cfg)

    monkeypatch.setattr(planner, "train", record_and_train)
    return directories


@pytest.mark.parametrize(
    ("option", "key", "expected"),
    [
        ("mvit.fusion=glc, none", "MVIT.FUSION", ["glc", "none"]),
        ("DATA.INPUTS=[],[hands],[a,b]", "DATA.INPUTS", ["[]", "[hands]", "[a,b]"]),
        ("MODEL.ARGS={},{a: [1,2], b: '],'}", "MODEL.ARGS", ["{}", "{a: [1,2], b: '],'}"]),
        ("MODEL.EXTRA_LOSSES.cc=0,0.5", "MODEL.EXTRA_LOSSES.cc", ["0", "0.5"]),
        ("DATA.PACK_DIR=,a=b,o'x,o'y", "DATA.PACK_DIR", ["", "a=b", "o'x", "o'y"]),
    ],
)
def test_sweep_option_splits_at_top_level_commas(option, key, expected):
    assert parse_sweep_options([option]) == {key: expected}


def test_sweep_has_every_combination_and_seed():
    sweep = build_sweep(["MVIT.STAGE_DEPTHS=[1,1],[1,2]", "MODEL.ARGS.width=1,-1"], seed_count=2)
    actual = [
        (cfg.OUTPUT_DIR, cfg.MVIT.STAGE_DEPTHS[1], cfg.MODEL.ARGS["width"], cfg.RNG_SEED)
        for cfg in sweep.jobs
    ]
    assert actual == [
        (f"out/MODEL.ARGS.width={width},MVIT.STAGE_DEPTHS=1_{depth}/seed{seed}", depth, width, seed)
        for seed in (0, 1)
        for depth in (1, 2)
        for width in (1, -1)
    ]


def test_sweep_gives_paths_distinct_direct_subdirectories():
    sweep = build_sweep([f"DATA.PATH_PREFIX=../a/b,/a/b,a/b,a_b,{'x' * 300}"])
    assert len({cfg.OUTPUT_DIR for cfg in sweep.jobs}) == 5
    assert {cfg.output_directory.parent.parent for cfg in sweep.jobs} == {sweep.root}
    assert max(map(len, sweep.directory_names)) < 100


def test_sweep_is_extended_and_keeps_order_of_values(
    recordings, tmp_path, capsys, trained_directories, read_table
):
    main(make_sweep_argv(recordings, tmp_path, "--sweep SOLVER.BASE_LR=0.2"))
    capsys.readouterr()
    argv = make_sweep_argv(recordings, tmp_path, "--sweep SOLVER.BASE_LR=0.2,0.1 --seeds 2")
    main(argv)
    table = capsys.readouterr().out
    names = ["SOLVER.BASE_LR=0.2", "SOLVER.BASE_LR=0.1"]
    assert list_row_names(table) == names
    main(argv)
    assert capsys.readouterr().out == table
    expected = [tmp_path / name / f"seed{seed}" for seed in (0, 1) for name in names]
    assert trained_directories == expected
    rows = read_table("--compare", tmp_path)
    assert [(row["method"], row["seeds"]) for row in rows] == [(name, "0, 1") for name in names]


def test_sweep_seeds_share_test_participants(recordings, tmp_path, capsys):
    study = shutil.copytree(recordings / "train", tmp_path / "study")
    main(make_sweep_argv(study, tmp_path / "run", "--seeds 2", "RNG_SEED", 3))
    first, second = (read_metrics(tmp_path / f"run/seed{seed}") for seed in (3, 4))
    assert first["split_checksum"] == second["split_checksum"]
    assert first["weights_checksum"] != second["weights_checksum"]
    assert list_row_names(capsys.readouterr().out) == ["run"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sweep MVIT.FUSION", "expected KEY=value,value"),
        ("--sweep MVIT.FUSON=glc,none", "Did you mean MVIT.FUSION"),
        ("--sweep SOLVER.BASE_LR=0.1,fast", "SOLVER.BASE_LR.*fast"),
        ("--sweep MODEL.MODEL_NAME=toy,tyo", "tyo"),
        ("--sweep MODEL.MODEL_NAME=glc --sweep MVIT.FUSION=glc,gcl", "gcl"),
        ("--sweep MODEL.LOSS_FUNC=cc,absent", "absent"),
        ("--sweep TRAIN.CHECKPOINT_FILE_PATH=scratch,absent.pyth", "absent.pyth"),
        ("--sweep DATA.SPLIT_FILE=,absent.csv", "absent.csv"),
        ("--sweep MVIT.FUSION=glc,glc", "same directory name"),
        ("--sweep MVIT.FUSION=glc --sweep mvit.fusion=none", "MVIT.FUSION twice"),
        ("--sweep RNG_SEED=1,2", "--seeds"),
        ("--sweep TEST.ENABLE=True,False", "TEST.ENABLE must be True"),
        ("--sweep TRAIN.SELECT_METRIC=f1_full,absent", "absent"),
        ("--seeds 0", "at least 1"),
    ],
)
def test_sweep_rejects_invalid_options_before_any_run(recordings, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        main(make_sweep_argv(recordings, tmp_path, options))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_sweep_with_two_processes_prints_one_table(recordings, tmp_path):
    argv = make_sweep_argv(recordings, tmp_path, "--sweep SOLVER.BASE_LR=0.2,0.1", "NUM_GPUS", 2)
    process = run_glc(*argv, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert process.returncode == 0, process.stderr
    assert list_row_names(process.stdout) == ["SOLVER.BASE_LR=0.2", "SOLVER.BASE_LR=0.1"]
    starts = json.loads((tmp_path / "SOLVER.BASE_LR=0.1/seed0/run.json").read_text())["starts"]
    assert starts[0]["processes"] == 2


def test_sweep_over_extra_inputs_gives_table_and_figures(recordings, tmp_path, capsys):
    data = shutil.copytree(recordings, tmp_path / "data")
    for video in data.rglob("video.mp4"):
        np.save(video.with_suffix(".mask.npy"), np.ones((len(probe(video)), 4, 4), bool))
    plugin = ["--plugin", str(ROOT / "tests/helpers/input_plugin.py")]
    overrides = ["MODEL.MODEL_NAME", "mask_convolution", "SOLVER.MAX_EPOCH", 1]
    argv = make_tiny_argv(data, tmp_path / "run", *overrides)
    main(["run", *plugin, "--sweep", "DATA.INPUTS=[mask],[]", *argv])
    table = capsys.readouterr().out
    assert list_row_names(table) == ["DATA.INPUTS=mask", "DATA.INPUTS=empty"]
    assert table.count("AAE ↓") == 1

    run = str(tmp_path / "run/DATA.INPUTS=mask/seed0")
    for name, options in {"worst": ["--worst", "2"], "windows": []}.items():
        path = tmp_path / f"{name}.pdf"
        main(["visualize", *plugin, "--weights", run, *options, "--out", str(path)])
        assert path.read_bytes().startswith(b"%PDF")


def test_sweep_without_training_adds_a_metric_to_finished_runs(recordings, tmp_path, capsys):
    main(make_sweep_argv(recordings, tmp_path / "runs", "--seeds 2"))
    plugin = tmp_path / "metric.py"
    plugin.write_text(
        "import glc\n"
        "glc.register_metric('gaze_left', label='Left')(lambda _, labels, gaze: 0 * gaze[:, 0] + 7)"
    )
    options = f"--seeds 2 --plugin {plugin}"
    main(make_sweep_argv(recordings, tmp_path / "runs", options, "TRAIN.ENABLE", False))
    capsys.readouterr()
    main(["table", "--compare", str(tmp_path / "runs"), "--metrics", "gaze_left"])
    assert re.search(r"Left ↑.*7\.00 ± 0\.00", capsys.readouterr().out, re.S)


def test_run_rejects_an_unreadable_test_split_before_training(recordings, tmp_path):
    data = shutil.copytree(recordings, tmp_path / "data")
    (data / "test/synthetic_test_001/video.mp4").write_bytes(b"")
    with pytest.raises(SystemExit, match="synthetic_test_001"):
        main(make_sweep_argv(data, tmp_path / "run", ""))
    assert not (tmp_path / "run/model.safetensors").exists()

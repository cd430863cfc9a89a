import csv
import io
import json
import os
import shutil
from pathlib import Path

import pytest

import glc
from glc.cli import main
from glc.engine.fault_tolerance import TrainingInterrupted
from glc.engine.trainer import Trainer
from glc.experiments import planner
from glc.experiments.paper import TABLES
from glc.experiments.planner import get_method_key
from glc.experiments.runner import PaperExperiments
from tests.experiments.helpers import make_row_config, make_run_argv, read_metrics, select_filled
from tests.helpers.common import run_glc


@pytest.mark.parametrize("is_demo", [False, True])
def test_runner_gives_each_row_distinct_method_and_directory(is_demo, tmp_path):
    for key, rows in TABLES.items():
        jobs = PaperExperiments([key], tmp_path, is_demo).build_jobs([], seed_count=1)
        assert len({get_method_key(cfg) for cfg in jobs}) == len(rows)
        assert len({cfg.OUTPUT_DIR for cfg in jobs}) == len(rows)


def test_runner_job_equals_shipped_config():
    paper = PaperExperiments(list(TABLES), Path("runs"))
    for dataset, row in paper.list_rows():
        expected = glc.load_config(f"{dataset}/{row.name}.yaml", ["DATA.SPLIT_SEED", 0])
        assert paper.build_job(dataset, row, [], 0) == expected


def test_runner_seeds_share_split_seed(tmp_path):
    jobs = PaperExperiments([(1, "egtea")], tmp_path).build_jobs(["RNG_SEED", "4"], 2, ["glc"])
    assert [(cfg.RNG_SEED, cfg.split_seed) for cfg in jobs] == [(4, 4), (5, 4)]


def test_runner_runs_only_missing_jobs(runs, data, monkeypatch):
    (runs / "egtea/mvit").rename(runs / "renamed")
    shutil.rmtree(runs / "egtea/glc_seed1")
    started = []

    def record_and_train(cfg):
        started.append(cfg.OUTPUT_DIR)
        glc.train(cfg)

    monkeypatch.setattr(planner, "train", record_and_train)
    main([*make_run_argv(runs, data, "mvit,glc"), "--seeds", "2"])
    assert started == [str(runs / "egtea/glc_seed1")]

    main(make_run_argv(runs, data, "glc", "SOLVER.MAX_EPOCH", 2))
    assert started[1:] == [str(runs / "egtea/glc")]


def test_runner_identifies_initial_weights_by_content(data, tmp_path, monkeypatch):
    key = "TRAIN.CHECKPOINT_FILE_PATH"
    path = glc.train(make_row_config("mvit", data, tmp_path / "start", "DATA.SAMPLING_RATE", 9))
    main(make_run_argv(tmp_path, data, "mvit", key, path))
    monkeypatch.setattr(planner, "train", lambda cfg: pytest.fail("it trained again"))
    moved_path = path.rename(tmp_path / "moved.safetensors")
    main(make_run_argv(tmp_path, data, "mvit", key, moved_path))

    glc.save_weights(path, glc.build_model(glc.load(moved_path).cfg))
    with pytest.raises(SystemExit, match=f"the weights in {key} have changed"):
        main(make_run_argv(tmp_path, data, "mvit", key, path))


def test_runner_rejects_different_run_before_any_training(runs, data):
    with pytest.raises(SystemExit, match=r"contains a different run.*--runs DIR"):
        main(make_run_argv(runs, data, "mvit_a,glc", "DATA.SPLIT_FILE", "egtea_split2"))
    assert not (runs / "egtea/mvit_a").exists()


def test_runner_rejects_run_whose_training_videos_were_replaced(runs, data, tmp_path):
    data = shutil.copytree(data, tmp_path / "replaced")
    for video in data.rglob("*.mp4"):
        video.write_bytes(video.read_bytes() + b"\0\0\0\x08free")  # an empty MP4 box
    with pytest.raises(SystemExit, match="run: the training or validation videos have changed"):
        main(make_run_argv(runs, data, "glc"))


def test_runner_resumes_to_identical_weights(finished_runs, data, tmp_path, monkeypatch):
    def interrupt_training(trainer):
        raise TrainingInterrupted("Stopped.")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Stopped"):
        patch.setattr(Trainer, "_save_final_model", interrupt_training)
        main(make_run_argv(tmp_path, data, "mvit"))
    assert not (tmp_path / "egtea/mvit/model.safetensors").exists()
    main(make_run_argv(tmp_path, data, "mvit"))
    expected = read_metrics(finished_runs / "egtea/mvit")["weights_checksum"]
    assert read_metrics(tmp_path / "egtea/mvit")["weights_checksum"] == expected


@pytest.mark.slow
def test_runner_with_two_processes_prints_one_table(data, tmp_path):
    argv = make_run_argv(tmp_path, data, "mvit,mvit_b", "NUM_GPUS", 2)
    process = run_glc(*argv, "--format", "csv", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert process.returncode == 0, process.stderr
    rows = list(csv.DictReader(io.StringIO(process.stdout)))
    assert (len(rows), len(select_filled(rows))) == (7, 2)
    starts = json.loads((tmp_path / "egtea/mvit_b/run.json").read_text())["starts"]
    assert starts[0]["processes"] == 2

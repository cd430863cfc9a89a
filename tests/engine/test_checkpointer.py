"""OUTPUT_DIR never mixes two runs, and never loses a result."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import glc
from glc.cli import main
from glc.config import override_config
from glc.engine.checkpointer import Checkpointer
from glc.engine.results import attach_training_info, read_run_results
from glc.engine.trainer import Trainer
from glc.weights import read_weights
from glc.weights.tensor_file import read_tensors, write_tensors
from tests.helpers.common import ROOT, make_tiny_config
from tests.helpers.processes import assert_complete_logs, assert_same_weights


@pytest.fixture
def run(tiny_run, tmp_path):
    """The config of a finished run that may be changed."""
    shutil.copytree(tiny_run.OUTPUT_DIR, tmp_path / "run")
    return override_config(tiny_run, ["OUTPUT_DIR", tmp_path / "run"])


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_run_records_config_versions_and_commit(tiny_run):
    directory = Path(tiny_run.OUTPUT_DIR)
    assert glc.load_config(directory / "config.yaml") == tiny_run
    (start,) = json.loads((directory / "run.json").read_text())["starts"]
    assert start["versions"]["glc"] == glc.__version__
    assert torch.__version__.startswith(start["versions"]["torch"])
    assert start["split_checksum"] == glc.build_dataset(tiny_run, "train").split.names_checksum
    if (Path(glc.__file__).parents[1] / ".git").exists():
        assert len(start["commit"].removesuffix("-dirty")) == 40


def test_finished_run_is_not_modified(run):
    before = read_all_files(run.OUTPUT_DIR)
    glc.train(override_config(run, ["DATA_LOADER.NUM_WORKERS", 1, "LOG_PERIOD", 3]))
    assert read_all_files(run.OUTPUT_DIR) == before


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            ["MODEL.MODEL_NAME", "center_prior"],
            "MODEL_NAME is glc in the stored run and center_prior in the config",
        ),
        (["MVIT.FUSION", "none"], "MVIT.FUSION is glc in the stored run and none in the config"),
        (["RNG_SEED", 1], "RNG_SEED is 0 in the stored run and 1 in the config"),
        (["SOLVER.MAX_EPOCH", 1], "6 steps, but SOLVER.MAX_EPOCH gives only 3"),
    ],
)
def test_different_run_is_rejected_with_the_difference(run, change, message, finished):
    if not finished:
        Checkpointer(run.OUTPUT_DIR).model_path.unlink()
    before = read_all_files(run.OUTPUT_DIR)
    with pytest.raises(glc.GlcError, match=message):
        glc.train(override_config(run, change))
    assert read_all_files(run.OUTPUT_DIR) == before


def test_resume_accepts_moved_data_and_rejects_changed_labels(run, recordings, tmp_path):
    data = shutil.copytree(recordings, tmp_path / "moved")
    glc.train(moved := override_config(run, ["DATA.PATH_PREFIX", data]))
    shutil.copy(data / "train/synthetic_train_000/gaze.csv", data / "train/synthetic_train_001")
    with pytest.raises(glc.GlcError, match="training clips or labels"):
        glc.train(moved)


def test_user_config_in_output_directory_is_not_overwritten(recordings, tmp_path):
    (tmp_path / "config.yaml").write_text("# mine")
    with pytest.raises(glc.GlcError, match="which it did not write"):
        glc.train(make_tiny_config(recordings, tmp_path))
    assert (tmp_path / "config.yaml").read_text() == "# mine"


def read_kept_files(directory):
    return {path.name: path.read_text() for path in Path(directory).glob("*.kept*")}


def test_train_and_test_keep_user_files_in_output_directory(recordings, tmp_path):
    user_names = ["participants.csv", ".notes.partial.txt", ".tmpbackup"]
    output_names = ["clips.csv", "metrics.json", "log.jsonl", "run.json"]
    for name in user_names + output_names:
        (tmp_path / name).write_text(f"my {name}")
    cfg = make_tiny_config(recordings, tmp_path, "MODEL.MODEL_NAME", "center_prior")
    glc.train(cfg)
    glc.test(cfg)
    metrics = glc.test(cfg)
    assert json.loads((tmp_path / "metrics.json").read_text()) == metrics
    expected = {name.replace(".", ".kept1."): f"my {name}" for name in output_names}
    assert read_kept_files(tmp_path) == expected
    for name in user_names:
        assert (tmp_path / name).read_text() == f"my {name}"


def test_train_and_test_keep_edited_outputs(run):
    directory = Path(run.OUTPUT_DIR)
    glc.test(run)
    expected = {}
    for name in ("clips.csv", "metrics.json", "log.jsonl", "config.yaml"):
        edited = (directory / name).read_text() + "# a note\n"
        (directory / name).write_text(edited)
        expected[name.replace(".", ".kept1.")] = edited
    longer = override_config(run, ["SOLVER.MAX_EPOCH", 3])
    glc.train(longer)
    glc.test(longer)
    assert read_kept_files(directory) == expected
    assert_complete_logs(directory, 9)


def test_repeated_test_and_check_keep_edited_files(run):
    result_directory = run.output_directory / glc.test(run)["folder"]
    (result_directory / "clips.csv").write_text("edited")
    (run.output_directory / "check.json").write_text("mine")
    glc.test(run)
    main(
        ["check", "--cfg", str(run.output_directory / "config.yaml"), "OUTPUT_DIR", run.OUTPUT_DIR]
    )
    assert read_kept_files(result_directory) == {"clips.kept1.csv": "edited"}
    assert read_kept_files(run.output_directory) == {"check.kept1.json": "mine"}


@pytest.mark.parametrize("is_edited", [False, True])
def test_run_of_release_0_2_owns_its_unedited_files(tmp_path, monkeypatch, is_edited):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v2", tmp_path / "copy"))
    if is_edited:
        Path("run/clips.csv").write_text("edited")
    cfg = glc.load_config("run/config.yaml")
    glc.test(cfg)
    Path("run/model.safetensors").unlink()
    glc.train(cfg)
    assert read_kept_files("run") == ({"clips.kept1.csv": "edited"} if is_edited else {})


def test_extended_run_is_another_experiment(run, tmp_path):
    def get_experiment_key(cfg):
        glc.train(cfg)
        glc.test(cfg)
        results = read_run_results(cfg.output_directory)
        (result,) = attach_training_info(cfg.output_directory, results)
        return result.signature.experiment_key

    extended = override_config(run, ["OUTPUT_DIR", tmp_path / "extended"])
    glc.train(override_config(extended, ["SOLVER.MAX_EPOCH", 1]))
    assert get_experiment_key(extended) != get_experiment_key(run)


def test_extended_run_preserves_previous_weights_and_results(run, monkeypatch):
    checkpointer, longer = (
        Checkpointer(run.OUTPUT_DIR),
        override_config(run, ["SOLVER.MAX_EPOCH", 3]),
    )
    scores, old = glc.test(run), checkpointer.model_path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_save_final_model", lambda _: 1 / 0)
        glc.train(longer)
    with pytest.raises(glc.GlcError, match=r"no weights to test.*step_000000009"):
        glc.test(longer)
    assert not (checkpointer.directory / "metrics.json").exists() and not list(
        checkpointer.directory.glob("*.png")
    )
    assert (
        json.loads((checkpointer.directory / scores["folder"] / "metrics.json").read_text())
        == scores
    )
    assert (checkpointer.directory / "model_before_start_2.safetensors").read_bytes() == old
    assert read_weights(glc.train(longer)).train_state.step == 9
    assert_complete_logs(checkpointer.directory, 9)


def test_corrupt_final_weights_are_rebuilt_from_a_checkpoint(run, tiny_run):
    Checkpointer(run.OUTPUT_DIR).model_path.write_bytes(b"")
    glc.train(run)
    assert_same_weights(run.OUTPUT_DIR, tiny_run.OUTPUT_DIR)


def test_run_with_only_corrupt_checkpoints_is_not_restarted(run):
    checkpointer = Checkpointer(run.OUTPUT_DIR)
    for path in checkpointer.list_checkpoints():
        path.write_bytes(b"")
    with pytest.raises(glc.GlcError, match="cannot train for more epochs"):
        glc.train(override_config(run, ["SOLVER.MAX_EPOCH", 3]))
    checkpointer.model_path.unlink()
    with pytest.raises(glc.GlcError, match="All checkpoints are corrupt"):
        glc.train(run)


def test_missing_weights_stop_testing(recordings, tmp_path):
    with pytest.raises(glc.GlcError, match="no weights to test"):
        glc.test(make_tiny_config(recordings, tmp_path))
    assert not read_all_files(tmp_path)


def test_results_of_other_weights_or_data_are_kept(run, recordings, tmp_path):
    checkpointer, data = (
        Checkpointer(run.OUTPUT_DIR),
        shutil.copytree(recordings, tmp_path / "data"),
    )
    run = override_config(run, ["DATA.PATH_PREFIX", data])
    first = glc.test(run)
    before = read_all_files(checkpointer.directory / "results")
    second = glc.test(
        override_config(run, ["TEST.CHECKPOINT_FILE_PATH", checkpointer.get_checkpoint_path(3)])
    )
    shutil.copy(data / "test/synthetic_test_001/video.mp4", data / "test/synthetic_test_000")
    third = glc.test(run)  # the same names and labels, with other frames
    assert len({scores["folder"] for scores in (first, second, third)}) == 3
    assert before.items() <= read_all_files(checkpointer.directory / "results").items()
    assert json.loads((checkpointer.directory / "metrics.json").read_text()) == third


def test_training_removes_the_published_result_of_other_weights(tiny_run, tmp_path):
    cfg = override_config(tiny_run, ["OUTPUT_DIR", tmp_path])
    weights = Checkpointer(tiny_run.OUTPUT_DIR).model_path
    scores = glc.test(override_config(cfg, ["TEST.CHECKPOINT_FILE_PATH", weights]))
    glc.train(override_config(cfg, ["MODEL.MODEL_NAME", "center_prior"]))
    assert not (tmp_path / "metrics.json").exists()
    assert (tmp_path / scores["folder"] / "metrics.json").exists()


@pytest.mark.parametrize("fraction", [0, 0.5, 0.95])
def test_truncated_test_video_raises(run, recordings, tmp_path, fraction):
    data = shutil.copytree(recordings, tmp_path / "data")
    video = data / "test/synthetic_test_002/video.mp4"
    video.write_bytes(video.read_bytes()[: int(fraction * video.stat().st_size)])
    before = read_all_files(run.OUTPUT_DIR)
    with pytest.raises(glc.GlcError, match=str(video)):
        glc.test(override_config(run, ["DATA.PATH_PREFIX", data, "DATA.MAX_UNREADABLE", 1]))
    assert read_all_files(run.OUTPUT_DIR) == before


def test_write_tensors_round_trips_any_dtype_with_default_permissions(tmp_path):
    kinds = (torch.bool, torch.float64, torch.uint8, torch.bfloat16, torch.int64, torch.float16)
    tensors = {str(kind): torch.arange(3).to(kind) for kind in kinds}
    grid = torch.rand(3, 5)
    tensors |= {"grid": grid, "tied": grid, "turned": grid.T, "strided": grid[0, ::2]}
    tensors |= {"scalar": torch.tensor(2), "empty": torch.empty(0, 4), "é": grid[:1, 0]}
    write_tensors(path := tmp_path / "file", tensors, {"notes": {"é": 0.1}})
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors, rtol=0, atol=0)
    assert read_tensors(path)[1]["glc"]["notes"] == {"é": 0.1}
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.parametrize("kind", ["text", "edited", "other_run"])
def test_pruning_keeps_files_that_the_run_did_not_write(run, train, kind):
    path = Checkpointer(run.OUTPUT_DIR).get_checkpoint_path(3)
    if kind == "text":
        path.write_text("notes")
    elif kind == "edited":
        glc.save_weights(path, glc.load(path))
    else:
        other_run = train("other", "RNG_SEED", 1, "SOLVER.MAX_EPOCH", 1)
        shutil.copy(other_run / "checkpoints" / path.name, path)
    expected = path.read_bytes()
    glc.train(override_config(run, ["SOLVER.MAX_EPOCH", 3]))
    names = sorted(entry.name for entry in path.parent.iterdir())
    assert names == [f"step_00000000{name}.safetensors" for name in ("3.kept1", "6", "9")]
    assert (path.parent / names[0]).read_bytes() == expected


def test_resume_keeps_an_unrelated_file_that_replaced_the_config(run):
    Path(run.OUTPUT_DIR, "config.yaml").write_text("notes: mine")
    assert (
        read_weights(glc.train(override_config(run, ["SOLVER.MAX_EPOCH", 3]))).train_state.step == 9
    )
    assert read_kept_files(run.OUTPUT_DIR) == {"config.kept1.yaml": "notes: mine"}

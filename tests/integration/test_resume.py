"""Kills, signals and full disks, in real processes. For a longer run: GLC_KILLS=50 pytest -s ..."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from functools import partial

import pytest

from glc.engine.checkpointer import Checkpointer
from glc.weights import read_weights
from tests.helpers import toy_model
from tests.helpers.common import make_tiny_argv
from tests.helpers.processes import (
    GlcProcess,
    assert_complete_logs,
    assert_same_weights,
    is_running,
    read_log_records,
    run_before_method,
    signal_process_group,
    wait_until,
)

# Eight clips in batches of 3, 3 and 2, with two more to validate on.
RUN_OVERRIDES = ["DATA.VAL_FRACTION", 0.2, "TRAIN.BATCH_SIZE", 3, "SOLVER.MAX_EPOCH", 3]
MODELS = {
    "glc": ["MVIT.DROPPATH_RATE", 0.3, "MVIT.FUSION_DROPPATH_RATE", 0.3],
    "toy": [
        *toy_model.NOISY_OVERRIDES,
        "BN.NUM_BATCHES_PRECISE",
        2,
        "SOLVER.OPTIMIZING_METHOD",
        "sgd",
    ],
}


@pytest.fixture(scope="module")
def train(recordings):
    def start(out, *overrides, model="toy", prepare=None):
        argv = make_tiny_argv(recordings, out, *RUN_OVERRIDES, *MODELS[model], *overrides)
        return GlcProcess(out.parent, "train", *argv, prepare=prepare)

    return start


@pytest.fixture(scope="module")
def reference_run(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    train(out).succeed()
    return out


def assert_matches_reference(run, reference_run):
    assert_same_weights(run, reference_run)
    assert_complete_logs(run, 9, validated=[3, 6, 9])
    assert read_log_records(run, "val") == read_log_records(reference_run, "val")
    assert sorted(path.name for path in run.rglob(".*")) == [".glc-files.json", ".lock"]
    assert not list(run.rglob("*.kept*"))


def list_partial_checkpoints(run):
    return set(run.glob("checkpoints/.*"))


def test_resume_is_exact_after_kills_at_random_moments(train, tmp_path):
    target_kill_count, rng = int(os.environ.get("GLC_KILLS", 6)), random.Random(0)
    train(tmp_path / "warm", "SOLVER.MAX_EPOCH", 0).succeed()
    began = time.monotonic()
    train(reference := tmp_path / "reference", model="glc").succeed()
    duration, kills, in_saves, runs = time.monotonic() - began, 0, 0, 0
    while kills < target_kill_count or not in_saves:
        out, code, runs = tmp_path / f"run{runs}", None, runs + 1
        assert runs < 20 + target_kill_count
        while code != 0:
            settings = ["DATA_LOADER.NUM_WORKERS", rng.randrange(3)]
            settings += ["TRAIN.CHECKPOINT_MINUTES", rng.choice([0, 0, 15])]
            leftovers, job = list_partial_checkpoints(out), train(out, *settings, model="glc")
            if kills < target_kill_count or not in_saves:
                (process := job.processes[0]).join(rng.uniform(0, duration))
                while (
                    3 * in_saves <= kills
                    and process.is_alive()
                    and list_partial_checkpoints(out) <= leftovers
                ):
                    time.sleep(0.0002)  # a third of the kills wait for a save to begin
                process.kill()
            (code,) = job.wait()
            assert code in (0, -signal.SIGKILL) and "Falling back" not in job.output, job.output
            kills += code != 0
            in_saves += bool(list_partial_checkpoints(out) - leftovers)
        assert_matches_reference(out, reference)
    print(f"{kills} kills in {runs} runs, {in_saves} of them while a checkpoint was being written")


def test_worker_count_does_not_change_weights(train, reference_run, tmp_path):
    train(tmp_path / "run", "DATA_LOADER.NUM_WORKERS", 2).succeed()
    assert_matches_reference(tmp_path / "run", reference_run)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_stop_signal_saves_a_checkpoint_mid_epoch(train, reference_run, tmp_path, signal_number):
    inject_failure = partial(
        run_before_method, "train_step", 4, signal_process_group, signal_number
    )
    job = train(out := tmp_path / "run", "DATA_LOADER.NUM_WORKERS", 1, prepare=inject_failure)
    assert job.wait() == [1]
    assert job.output.endswith("glc: Stopped at epoch 1.67. Run the same command to resume.\n")
    assert Checkpointer(out).list_checkpoints()[0] == Checkpointer(out).get_checkpoint_path(5)
    assert "Resuming, at epoch 1.67" in train(out).succeed()
    assert_matches_reference(out, reference_run)


@pytest.mark.parametrize(
    ("method", "step", "signal_number"),
    [
        ("_start_logging", 0, signal.SIGTERM),
        ("_save_checkpoint", 6, signal.SIGTERM),
        ("_compute_validation_metrics", 6, signal.SIGTERM),
        ("_compute_validation_metrics", 9, signal.SIGINT),
        ("train_epoch", 6, signal.SIGKILL),  # validated and logged, since the last checkpoint
        ("_save_final_model", 9, signal.SIGTERM),
    ],
)
def test_stop_signal_between_steps_loses_no_step(
    train, reference_run, tmp_path, method, step, signal_number
):
    inject_failure = partial(run_before_method, method, step, signal_process_group, signal_number)
    job = train(out := tmp_path / "run", prepare=inject_failure)
    assert job.wait() != [0] and "Traceback" not in job.output
    assert Checkpointer(out).list_checkpoints()[:1] == [
        Checkpointer(out).get_checkpoint_path(step)
    ] * (step > 0)
    train(out).succeed()
    assert_matches_reference(out, reference_run)


def record_workers_and_exit(path):
    path.write_text(" ".join(str(worker.pid) for worker in multiprocessing.active_children()))
    os.kill(os.getpid(), signal.SIGKILL)


def test_workers_exit_when_the_parent_is_killed(train, tmp_path):
    inject_failure = partial(
        run_before_method, "train_step", 2, record_workers_and_exit, tmp_path / "workers"
    )
    train(tmp_path / "run", "DATA_LOADER.NUM_WORKERS", 2, prepare=inject_failure).wait()
    workers = (tmp_path / "workers").read_text().split()
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)), seconds=4)


def limit_file_size(size):
    """The kernel then fails any write past this size, as it would on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    "method", ["_save_checkpoint", "_log_training"], ids=["checkpoint", "logs"]
)
def test_write_error_keeps_the_previous_checkpoint(train, reference_run, tmp_path, method):
    inject_failure = partial(run_before_method, method, 6, limit_file_size, 1500)
    job = train(out := tmp_path / "run", prepare=inject_failure)
    assert job.wait() == [1]
    assert "Free some space" in job.output and "Traceback" not in job.output
    assert os.listdir(out / "checkpoints") == ["step_000000003.safetensors"]
    assert "Resuming, at epoch 1.00" in train(out).succeed()
    assert_matches_reference(out, reference_run)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-9],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b'step\\": 9', b'step\\": 8'),
        lambda data: b"",
    ],
    ids=["cut", "tensor", "header", "empty"],
)
def test_corrupt_checkpoint_falls_back_with_a_warning(train, reference_run, tmp_path, corrupt):
    checkpointer = Checkpointer(shutil.copytree(reference_run, tmp_path / "run"))
    checkpointer.model_path.unlink()
    checkpointer.get_checkpoint_path(9).write_bytes(
        corrupt(checkpointer.get_checkpoint_path(9).read_bytes())
    )
    output = train(checkpointer.directory).succeed()
    assert (
        str(checkpointer.get_checkpoint_path(9)) in output
        and "Falling back to step_000000006" in output
    )
    assert_matches_reference(checkpointer.directory, reference_run)


def test_checkpoints_are_saved_by_time_and_pruned(train, tmp_path):
    settings = ["TRAIN.CHECKPOINT_MINUTES", 0, "TRAIN.KEEP_CHECKPOINTS", 3, "DATA.VAL_FRACTION", 0]
    train(tmp_path / "run", *settings).succeed()
    kept = Checkpointer(tmp_path / "run").list_checkpoints()
    assert [read_weights(path).train_state.step for path in kept] == [12, 11, 10]


def test_output_directory_is_locked_until_its_run_exits(train, tmp_path):
    first = train(
        out := tmp_path / "run",
        prepare=partial(run_before_method, "_save_final_model", 9, time.sleep, 300),
    )
    try:
        wait_until((out / "log.jsonl").exists)
        second = train(out)
        assert second.wait() == [1] and "in use" in second.output
    finally:
        first.processes[0].kill()
    first.wait()
    train(out).succeed()

"""Several real processes, over Gloo on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import glc
from glc import distributed
from glc.distributed import init_distributed
from glc.engine.checkpointer import Checkpointer
from tests.helpers import toy_model
from tests.helpers.common import make_tiny_argv, make_tiny_config, run_glc
from tests.helpers.processes import (
    TIMEOUT_S,
    GlcProcess,
    assert_complete_logs,
    assert_same_weights,
    is_running,
    read_log_records,
    run_before_method,
    signal_process_group,
    wait_until,
)

# Ten clips in batches of 3, 3, 3 and 1: two processes never have equal shares. Unlike Adam,
# unclipped SGD shows a gradient of the wrong size.
RUN_OVERRIDES = [
    *toy_model.OVERRIDES, "TRAIN.BATCH_SIZE", 3, "SOLVER.OPTIMIZING_METHOD", "sgd",
    "SOLVER.CLIP_GRAD_L2NORM", 0, "SOLVER.BASE_LR", 0.5,
]  # fmt: skip
ROUNDING_TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def train(recordings):
    def start(out, *overrides, **options):
        return GlcProcess(
            out.parent,
            "train",
            *make_tiny_argv(recordings, out, *RUN_OVERRIDES, *overrides),
            **options,
        )

    return start


@pytest.fixture(scope="module")
def single_process_run(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone") / "run"
    train(out).succeed()
    return out


def test_world_size_does_not_change_metrics(tiny_run, recordings, tmp_path):
    weights = ["TEST.CHECKPOINT_FILE_PATH", Checkpointer(tiny_run.OUTPUT_DIR).model_path]
    scores, sums = [], []
    for size in (1, 2, 3):
        out = tmp_path / str(size)
        output = GlcProcess(
            tmp_path, "test", *make_tiny_argv(recordings, out, *weights), size=size
        ).succeed()
        assert output.count("Results are in") == 1
        scores.append(json.loads((out / "metrics.json").read_text()))
        sums.append(np.load(out / scores[-1]["folder"] / "sums.npz")["sums"])
    assert scores[0]["clips"] == 5 and (sums[0][:, 0] > 0).all()
    for actual, table in zip(scores[1:], sums[1:], strict=True):
        np.testing.assert_allclose(table, sums[0], rtol=1e-4, atol=1e-5)
        for name in ("clips", "frames", "threshold", "f1", "f1_full", "recall", "auc", "aae"):
            assert actual[name] == pytest.approx(scores[0][name], rel=1e-5)


def log_clips(path):
    os.environ["TOY_CLIP_LOG"] = str(path)


@pytest.mark.parametrize(("size", "accumulation_steps"), [(2, 1), (3, 2)])
def test_ranks_load_each_clip_once_and_match_one_process(
    train, single_process_run, tmp_path, size, accumulation_steps
):
    spy, out = partial(log_clips, tmp_path / "clips"), tmp_path / "run"
    train(out, "TRAIN.ACCUMULATE", accumulation_steps, size=size, prepare=spy).succeed()
    seen = list(map(int, (tmp_path / "clips").read_text().split()))
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert_same_weights(out, single_process_run, ROUNDING_TOLERANCE)
    for actual, expected in zip(
        read_log_records(out), read_log_records(single_process_run), strict=True
    ):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


def test_glc_without_batch_norm_matches_one_process(train, tmp_path):
    settings = ["MODEL.MODEL_NAME", "glc", "MVIT.GLOBAL_EMBED", "max_tokens"]
    settings += ["SOLVER.BASE_LR", 0.1, "MODEL.ACT_CHECKPOINT", True]
    for size in (1, 2):
        train(tmp_path / str(size), *settings, size=size).succeed()
    assert_same_weights(tmp_path / "2", tmp_path / "1", ROUNDING_TOLERANCE)


def test_run_resumes_with_another_world_size(train, single_process_run, tmp_path):
    out = tmp_path / "run"
    for size, step in [(2, 1), (3, 4)]:  # only the last process is told to stop
        inject_failure = partial(
            run_before_method,
            "train_step",
            step,
            signal_process_group,
            signal.SIGTERM,
            rank=size - 1,
        )
        job = train(out, size=size, prepare=inject_failure)
        assert job.wait() == [1] * size and job.output.count("Stopped at epoch") == 1
        assert Checkpointer(out).list_checkpoints()[0] == Checkpointer(out).get_checkpoint_path(
            step + 1
        )
    train(out).succeed()
    assert_same_weights(out, single_process_run, ROUNDING_TOLERANCE)
    assert_complete_logs(out, 8)
    starts = json.loads((out / "run.json").read_text())["starts"]
    assert [(start["step"], start["processes"]) for start in starts] == [(0, 2), (2, 3), (5, 1)]


def test_two_ranks_resume_exactly_with_batch_norm_and_validation(train, tmp_path):
    settings = [*toy_model.NOISY_OVERRIDES, "DATA.VAL_FRACTION", 0.3, "BN.NUM_BATCHES_PRECISE", 2]
    settings += ["TRAIN.CHECKPOINT_MINUTES", 0]
    train(tmp_path / "unbroken", *settings, size=2).succeed()
    inject_failure = partial(
        run_before_method, "train_step", 4, signal_process_group, signal.SIGKILL, rank=1
    )
    job = train(tmp_path / "run", *settings, size=2, prepare=inject_failure)
    assert job.wait() == [1, -signal.SIGKILL] and job.output.endswith(
        f"glc: {distributed.LOST_PEER_MESSAGE}\n"
    )
    train(tmp_path / "run", *settings, size=2).succeed()
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert_complete_logs(tmp_path / "run", 6, validated=[3, 6])


def raise_glc_error(message):
    raise glc.GlcError(message)


def fail_while_another_is_busy():
    run_before_method("train_step", 2, raise_glc_error, "The cause.", rank=0)
    run_before_method("train_step", 2, time.sleep, 2 * TIMEOUT_S, rank=1)


def test_each_node_prints_the_failed_ranks_error(train, tmp_path):
    job = train(tmp_path / "run", size=3, machines=2, prepare=fail_while_another_is_busy)
    assert job.wait() == [1, 1, 1]
    messages = sorted(line for line in job.output.splitlines() if line.startswith("glc:"))
    assert messages == ["glc: Rank 0: The cause.", "glc: The cause."]
    assert "Traceback" not in job.output


def stop_rank_1():
    """Like a machine without power, a stopped process keeps its connections open."""
    run_before_method("train_step", 2, signal_process_group, signal.SIGSTOP, rank=1)
    run_before_method("train_step", 2, setattr, distributed, "MAX_MISSED_HEARTBEATS", 2, rank=0)


def test_missing_heartbeat_ends_the_job(train, tmp_path):
    job = train(tmp_path / "run", size=2, machines=2, prepare=stop_rank_1)
    job.processes[0].join(TIMEOUT_S)
    job.processes[1].kill()
    assert job.wait()[0] == 1 and "Rank 1 sent no heartbeat" in job.output


def test_ranks_with_different_checkpoints_are_rejected(train, tmp_path):
    train(tmp_path / "run0", "SOLVER.MAX_EPOCH", 1).succeed()
    job = train(tmp_path / "run{rank}", size=2)
    assert job.wait() == [1, 1] and "different checkpoints" in job.output


def train_first(data, out):
    glc.train(make_tiny_config(data, out, *RUN_OVERRIDES))


def test_script_can_train_and_then_test(recordings, tmp_path):
    argv = make_tiny_argv(recordings, out := tmp_path / "run", *RUN_OVERRIDES)
    GlcProcess(
        tmp_path, "test", *argv, size=2, prepare=partial(train_first, recordings, out)
    ).succeed()
    assert json.loads((out / "metrics.json").read_text())["clips"] == 5


def train_and_test_in_one_group(data, out):
    with init_distributed(cfg := make_tiny_config(data, out, *RUN_OVERRIDES)):
        glc.train(cfg)
        assert glc.test(cfg)["clips"] == 5
    sys.exit(0)


def test_process_group_can_serve_several_runs(recordings, tmp_path):
    script = partial(train_and_test_in_one_group, recordings, tmp_path / "run")
    GlcProcess(tmp_path, size=2, prepare=script).succeed()


def list_child_pids(process):
    lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


@pytest.fixture
def launch():
    """Start Python modules, and leave none of them running."""
    started = []

    def start(*argv):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environment["CUDA_VISIBLE_DEVICES"] = ""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, "-m", *map(str, argv)]
        started.append(subprocess.Popen(command, env=environment, **options))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            kill_node(process)


def kill_node(torchrun):
    for pid in [*list_child_pids(torchrun), torchrun.pid]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
def test_two_torchrun_nodes_end_when_one_is_killed_and_resume(recordings, train, launch, tmp_path):
    # This schedule ignores the number of epochs, so the first job can run until it is killed.
    settings, out = (
        [*RUN_OVERRIDES, "SOLVER.LR_POLICY", "steps", "SOLVER.MAX_EPOCH"],
        tmp_path / "run",
    )

    def nodes(epochs):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = ["--nnodes=2", "--nproc-per-node=1", "--rdzv-backend=c10d", "--rdzv-id=test"]
        options += [f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
        command = ["-m", "glc", "train", *make_tiny_argv(recordings, out, *settings, epochs)]
        host = launch("torch.distributed.run", *options, *command)
        wait_until(lambda: is_listening(port))  # a node that loses the host ends with no message
        return [host, launch("torch.distributed.run", *options, *command)]

    survivor, victim = nodes(10**6)
    wait_until(Checkpointer(out).list_checkpoints)
    kill_node(victim)
    output = survivor.communicate(timeout=60)[0]
    assert survivor.returncode != 0 and distributed.LOST_PEER_MESSAGE in output

    epochs = len(read_log_records(out)) + 2
    resumed = [(node.communicate(timeout=TIMEOUT_S)[0], node.returncode) for node in nodes(epochs)]
    assert [code for _, code in resumed] == [0, 0], resumed
    assert sum("Resuming" in text and "2 cpu process(es)" in text for text, _ in resumed) == 1
    train(tmp_path / "unbroken", *settings, epochs, size=2).succeed()
    assert_same_weights(out, tmp_path / "unbroken")
    assert_complete_logs(out, 4 * epochs)


@pytest.mark.slow
def test_concurrent_runs_use_different_ports(recordings, single_process_run, launch, tmp_path):
    def start(out, *overrides):
        argv = make_tiny_argv(recordings, out, *RUN_OVERRIDES, "NUM_GPUS", 2, *overrides)
        return launch("glc", "train", *argv)

    long_run = start(tmp_path / "endless", "SOLVER.MAX_EPOCH", 10**6)
    short = start(tmp_path / "short")
    wait_until(Checkpointer(tmp_path / "endless").list_checkpoints)
    output = short.communicate(timeout=TIMEOUT_S)[0]
    assert short.returncode == 0 and "2 cpu process(es)" in output, output
    assert_same_weights(tmp_path / "short", single_process_run, ROUNDING_TOLERANCE)

    ranks = [
        pid
        for pid in list_child_pids(long_run)
        if b"resource_tracker" not in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    assert len(ranks) == 2
    long_run.terminate()
    output = long_run.communicate(timeout=TIMEOUT_S)[0]
    assert long_run.returncode == 1 and "Traceback" not in output, output
    assert not any(map(is_running, ranks))
    step = read_log_records(tmp_path / "endless")[-1]["step"]
    assert Checkpointer(tmp_path / "endless").get_checkpoint_path(step).exists()


def test_error_under_num_gpus_is_one_line(tmp_path):
    argv = make_tiny_argv(tmp_path / "missing", tmp_path / "run", "NUM_GPUS", 2)
    result = run_glc("train", *argv, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    notice, message = result.stderr.splitlines()
    assert notice.startswith("No GPU was found")
    assert message.startswith("glc: DATA.PATH_PREFIX") and str(tmp_path / "missing") in message

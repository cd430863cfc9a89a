"""Data loader workers: what they receive, what they change, and which signals they ignore."""

import importlib.util
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch

import glc
from glc.datasets.batch_sampler import BatchRequest
from glc.datasets.dataset import ClipDataset
from glc.datasets.fork_server import PRELOADED_MODULES
from glc.datasets.loader import load_batches, run_jobs
from glc.errors import GlcError
from tests.helpers.common import make_tiny_argv, make_tiny_config

# No `__main__` guard, a second thread, and a class from each source that a worker cannot import.
SCRIPT = """
import json, multiprocessing, os, signal, sys, threading
from glc.config.loader import import_plugin
from glc.datasets.loader import run_jobs

with open("executions.txt", "a") as file:
    print(os.getpid(), file=file)

class ScriptJob:
    def get_value(self):
        return "script"

def describe_job(job):
    yield job.get_value(), os.getpid()

threading.Thread(target=threading.Event().wait, daemon=True).start()
import_plugin("plugin.py")
jobs = [ScriptJob(), sys.modules["glc_plugin_plugin"].PluginJob()]
list(run_jobs(describe_job, jobs, worker_count=0))
report = {
    "pid": os.getpid(),
    "worker_pids": dict(run_jobs(describe_job, jobs, worker_count=2)),
    "start_method": multiprocessing.get_start_method(allow_none=True),
}
del __file__  # the standard fork server would run this script again
with multiprocessing.get_context("forkserver").Pool(1) as pool:
    report["blocked_signals"] = list(pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, [])))
print(json.dumps(report))
"""
PLUGIN = """
class PluginJob:
    def get_value(self):
        return "plugin"
"""
SIGTERM_SCRIPT = """
import subprocess, sys, time
from glc.cli import main
from glc.engine.trainer import Trainer

def train_step(trainer, *args, original=Trainer.train_step):
    if trainer.state.step == 1:
        # Signal the whole process group from another process, as a job scheduler does.
        subprocess.run(["sh", "-c", "kill -TERM 0"])
        time.sleep(6)  # a DataLoader worker polls its parent every five seconds
    return original(trainer, *args)

Trainer.train_step = train_step
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def script_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("script")
    (directory / "script.py").write_text(SCRIPT)
    (directory / "plugin.py").write_text(PLUGIN)
    result = subprocess.run(
        [sys.executable, "-W", "always::DeprecationWarning", "script.py"],
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    executions = (directory / "executions.txt").read_text().split()
    return json.loads(result.stdout) | {"stderr": result.stderr, "executions": executions}


def test_workers_receive_script_and_plugin_classes(script_report):
    worker_pids = script_report["worker_pids"]
    assert worker_pids.keys() == {"script", "plugin"}
    assert len({script_report["pid"], *worker_pids.values()}) == 3


def test_workers_do_not_rerun_the_main_script(script_report):
    assert script_report["executions"] == [str(script_report["pid"])]


def test_workers_start_from_a_threaded_process_without_warnings(script_report):
    assert script_report["stderr"] == ""


def test_workers_leave_the_start_method_unset(script_report):
    assert script_report["start_method"] is None


def test_workers_block_no_signals_in_the_standard_fork_server(script_report):
    assert script_report["blocked_signals"] == []


def test_workers_see_the_current_environment(monkeypatch):
    def read_variable(name):
        yield os.environ.get(name)

    for value in ("first", "second"):
        monkeypatch.setenv("GLC_TEST_VARIABLE", value)
        assert list(run_jobs(read_variable, ["GLC_TEST_VARIABLE"], worker_count=1)) == [value]


def test_training_without_workers_leaves_the_start_method_unset(recordings, tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    overrides = ["DATA_LOADER.NUM_WORKERS", 0, "SOLVER.MAX_EPOCH", 1]
    glc.train(make_tiny_config(recordings, tmp_path / "run", *overrides))
    assert multiprocessing.get_start_method(allow_none=True) is None


def test_killed_worker_is_reported_with_its_signal(monkeypatch):
    def kill_worker(_job):
        yield "started"
        os.kill(os.getpid(), signal.SIGKILL)

    # DataLoader looks for dead workers whenever this timeout, in seconds, expires.
    try_get_data = torch.utils.data.dataloader._MultiProcessingDataLoaderIter._try_get_data
    monkeypatch.setattr(try_get_data, "__defaults__", (0.1,))
    with pytest.raises(GlcError, match=r"terminated by SIGKILL.*DATA_LOADER\.NUM_WORKERS"):
        list(run_jobs(kill_worker, [0], worker_count=1))


def test_exception_in_worker_keeps_its_type():
    def fail_job(_job):
        raise RuntimeError("cannot parse /home/lakshmi/clip.mp4")

    with pytest.raises(RuntimeError, match="cannot parse /home/lakshmi"):
        list(run_jobs(fail_job, [0], worker_count=1))


def test_exhausted_shared_memory_is_reported(recordings, tmp_path):
    class LimitedDataset(ClipDataset):
        def sample(self, clip_index, window):
            # Shared memory is a file, so this limit makes the worker's allocations fail.
            resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
            return super().sample(clip_index, window)

    cfg = make_tiny_config(recordings, tmp_path, "DATA_LOADER.NUM_WORKERS", 1)
    dataset = glc.build_dataset(cfg, "train")
    dataset = LimitedDataset(cfg, dataset.split, dataset.source, training=True)
    with pytest.raises(GlcError, match=r"cannot allocate shared memory.*/dev/shm"):
        list(load_batches(dataset, [BatchRequest(0, [0, 1])], torch.device("cpu")))


@pytest.mark.parametrize("name", PRELOADED_MODULES)
def test_preloaded_module_exists(name):
    """The fork server silently skips a missing module, which would slow every worker's start."""
    assert importlib.util.find_spec(name) is not None


@pytest.mark.slow
def test_workers_survive_sigterm_until_the_checkpoint_is_saved(recordings, tmp_path):
    overrides = ["DATA_LOADER.NUM_WORKERS", 1, "TRAIN.BATCH_SIZE", 5, "TRAIN.ACCUMULATE", 5]
    argv = make_tiny_argv(recordings, tmp_path / "run", *overrides)
    (tmp_path / "script.py").write_text(SIGTERM_SCRIPT)
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py", "train", *argv],
        capture_output=True,
        text=True,
        start_new_session=True,  # so that its process group contains only this run
        timeout=300,
    )
    assert "Stopped at epoch 1.00" in result.stderr, result.stderr
    checkpoints = (tmp_path / "run/checkpoints").glob("*.safetensors")
    assert [path.stem for path in checkpoints] == ["step_000000002"]

"""Real processes that start in milliseconds: forks of a server that has imported PyTorch."""

import json
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path
from uuid import uuid4

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from glc.cli import main
from glc.engine.trainer import Trainer
from glc.weights import read_weights

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["glc.engine.trainer", "glc.engine.tester", "glc.engine.evaluators",
     "glc.video", "torch._dynamo", "tests.conftest", "tests.helpers.processes"]
)  # fmt: skip
TIMEOUT_S = 300


def _child(argv, output, environment, prepare):
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a background job, however pytest began
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.update(environment)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    main(argv)


class GlcProcess:
    """A `glc` command in `size` processes. `prepare` runs first in each, to inject a failure."""

    def __init__(self, scratch, *argv, size=1, prepare=None, machines=1):
        self.path = Path(scratch) / f"{uuid4().hex}.txt"
        self.path.touch()
        shared = {"GLC_CACHE": os.environ["GLC_CACHE"], "WORLD_SIZE": size}
        if size > 1:  # the part of torchrun
            self.store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.store.port}
            shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "GLOO_SOCKET_IFNAME": "lo"}
        self.processes = []
        for rank in range(size):
            own = {"RANK": rank, "LOCAL_RANK": 0, "GROUP_RANK": rank % machines}
            environment = {name: str(value) for name, value in (shared | own).items()}
            command = [str(argument).replace("{rank}", str(rank)) for argument in argv]
            arguments = (command, self.path, environment, prepare)
            self.processes.append(CONTEXT.Process(target=_child, args=arguments))
            self.processes[-1].start()

    @property
    def output(self):
        return self.path.read_text()

    def wait(self):
        """The exit codes. A process that hangs is killed, and gives None."""
        deadline = time.monotonic() + TIMEOUT_S
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        return codes

    def succeed(self):
        assert set(self.wait()) == {0}, self.output
        return self.output


def run_before_method(method, step, action, *arguments, rank=0):
    """Have one process call `action` as it enters a method of Trainer at this step."""
    original = getattr(Trainer, method)

    def wrapped(trainer, *given):
        if (trainer.state.step, trainer.context.rank) == (step, rank):
            action(*arguments)
        return original(trainer, *given)

    setattr(Trainer, method, wrapped)


def signal_process_group(signal_number):
    """As Ctrl-C and Slurm do: to the process, and to its loader workers too."""
    pids = [worker.pid for worker in multiprocessing.active_children()] + [os.getpid()]
    subprocess.run(["sh", "-c", f"kill -{signal_number:d} {' '.join(map(str, pids))}"], check=True)


def wait_until(condition, seconds=TIMEOUT_S):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1][0] != "Z"
    except OSError:
        return False


def read_final_weights(run):
    return read_weights(Path(run) / "model.safetensors").tensors


def assert_same_weights(run, other, tolerance=0):
    torch.testing.assert_close(
        read_final_weights(run), read_final_weights(other), rtol=0, atol=tolerance
    )


def read_log_records(run, kind="train"):
    lines = (Path(run) / "log.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["type"] == kind]


def assert_complete_logs(run, steps, validated=()):
    """Both logs cover every step once, and agree."""
    trained, board = read_log_records(run), EventAccumulator(str(run), {"scalars": 0}).Reload()
    ends = [record["step"] for record in trained]
    assert [record["step"] - record["steps"] for record in trained] == [0, *ends[:-1]]
    assert ends[-1] == steps
    assert [record["step"] for record in read_log_records(run, "val")] == list(validated)
    for kind, name in [("train", "loss"), *[("val", "f1_full")] * bool(validated)]:
        plotted = [(point.step, point.value) for point in board.Scalars(f"{kind}/{name}")]
        assert plotted == [
            (r["step"], torch.tensor(r[name]).item()) for r in read_log_records(run, kind)
        ]

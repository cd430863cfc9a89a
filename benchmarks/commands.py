"""Whole commands, start-up included: an epoch of training, and prediction."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import glc
from benchmarks import datasets, network, plain
from benchmarks.harness import Workload, run_benchmark
from glc.config import Config, dump_config, override_config
from glc.datasets.loader import get_worker_count
from glc.device import reuse_freed_memory

TRAIN_NET = Path(__file__).parents[1] / "tools" / "train_net.py"


class _PlainDataset(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, cfg: Config) -> None:
        self.clips = glc.build_dataset(cfg, "train").clips

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return plain.load_sample(self.clips[index], np.random.default_rng(index)), torch.rand(8, 2)


def train_plain_epoch(directory: str) -> None:
    cfg = glc.load_config(Path(directory, "run.yaml"))
    device = "cuda" if cfg.NUM_GPUS else "cpu"
    step = plain.build_train_step(cfg, device)
    for video, gaze in DataLoader(
        _PlainDataset(cfg), cfg.TRAIN.BATCH_SIZE, num_workers=get_worker_count(cfg)
    ):
        step(video, gaze)


def _run_python(*argv: object) -> None:
    done = subprocess.run([sys.executable, *map(str, argv)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


def _setup_epoch(contender: str, cfg: Config, clip_count: int, on_gpu: bool) -> Workload:
    argv = [
        "SOLVER.MAX_EPOCH",
        1,
        "TRAIN.CHECKPOINT_FILE_PATH",
        "scratch",
        "TRAIN.BATCH_SIZE",
        clip_count,
    ]

    def workload() -> None:
        with tempfile.TemporaryDirectory() as directory:
            run = override_config(cfg, [*argv, "NUM_GPUS", int(on_gpu), "OUTPUT_DIR", directory])
            Path(directory, "run.yaml").write_text(dump_config(run))
            if contender == "plain":
                _run_python(
                    "-c", f"from benchmarks.commands import *; train_plain_epoch({directory!r})"
                )
            else:
                _run_python(TRAIN_NET, "--cfg", Path(directory, "run.yaml"))

    return workload


def benchmark_epoch(options: Namespace) -> None:
    on_gpu, video_format = options.device == "cuda", datasets.FORMATS["1088 x 1080 H.264"]
    clip_count, batch = (1200, network.get_gpu_batch_size()) if on_gpu else (12, 2)
    videos, packed = (
        datasets.prepare_dataset(video_format, options.footage, clip_count, pack)
        for pack in (False, True)
    )
    setups = {
        contender: partial(_setup_epoch, contender, cfg, batch, on_gpu)
        for contender, cfg in {"plain": videos, "glc": videos, "glc, packed": packed}.items()
    }
    title = f"An epoch of {clip_count} clips of 1088 x 1080 H.264 through train_net.py"
    run_benchmark(title, setups, 1, (clip_count, "clips"), warm_up=0, memory=False)


def _setup_predict_command(weights: Path, video: Path, flags: list[str], device: str) -> Workload:
    def workload() -> None:
        with tempfile.TemporaryDirectory() as out:
            options = ["--weights", weights, "--out", out, "--device", device, *flags]
            _run_python("-m", "glc", "predict", video, *options)

    return workload


def _setup_network(weights: Path, frames: int, device: str) -> Workload:
    reuse_freed_memory()
    torch.set_grad_enabled(False)
    model, video = glc.load(weights).to(device), torch.zeros(1, 3, 8, 256, 256, device=device)
    model(video)
    return lambda: [model(video) for _ in range(frames // 8)]


def benchmark_predict(options: Namespace) -> None:
    from glc.inference import export

    video_format = datasets.FULL_HD
    video, frames = (
        datasets.prepare_video(video_format, options.footage),
        video_format.fps * video_format.seconds * video_format.repeats,
    )
    with tempfile.TemporaryDirectory() as directory:
        weights, int8 = Path(directory, "glc.safetensors"), Path(directory, "int8.onnx")
        glc.save_weights(weights, glc.build_model(network.make_config()))
        modes = {
            "": (weights, []),
            " --overlay": (weights, ["--overlay"]),
            " --every 3": (weights, ["--every", "3"]),
        }
        if options.device == "cpu":
            export(weights, int8, int8=True)
            modes |= {", int8": (int8, []), ", int8 --every 9": (int8, ["--every", "9"])}
        setups = {
            "glc, the network alone": partial(_setup_network, weights, frames, options.device)
        }
        for name, (file, flags) in modes.items():
            setups[f"glc predict{name}"] = partial(
                _setup_predict_command, file, video, flags, options.device
            )
        run_benchmark(
            f"Predicting {frames} frames of 1080p",
            setups,
            1,
            (frames, "frames"),
            warm_up=0,
            memory=False,
        )

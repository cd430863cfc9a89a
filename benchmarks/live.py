"""GLC Live against the plain model: live and on files, and its feature cache."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import glc
from benchmarks import datasets, plain
from benchmarks.harness import Workload, run_benchmark
from glc.device import has_native_bfloat16
from glc.inference import load_predictor
from glc.video import Mp4Writer, stream_frames
from tests.golden import plain_model

FPS, SECONDS, PREDICTION_COUNT = 30, 4, 30
CLIP_COUNT = 24  # in an epoch
CONFIG_NAMES = ("live", "live_fast")
SIZES = {"480p": (640, 480), "1080p": (1920, 1080)}


def _setup_plain_forward(device: str) -> Workload:
    torch.set_grad_enabled(False)
    weights = plain.build_weights(glc.load_config("egtea/glc.yaml"), device)
    return partial(plain_model.forward, weights, torch.rand(1, 3, 8, 256, 256, device=device))


def _time_python_api(
    weights: Path, video: Path, precision: str, device: str
) -> tuple[float, float]:
    """Return the seconds per live prediction and per frame of the file."""
    model = load_predictor(weights, device, precision=precision)
    stream, seconds = glc.GazeStream(model, FPS), []
    for frame in list(stream_frames(video, range(PREDICTION_COUNT))):
        start = time.perf_counter()
        stream(frame)
        seconds.append(time.perf_counter() - start)
    start = time.perf_counter()
    frames = len(glc.predict(model, video))
    return statistics.median(seconds), (time.perf_counter() - start) / frames


def _run_with_timestamps(*argv: object) -> list[tuple[float, str]]:
    """Run a command, and return each line of its output with its time in seconds."""
    command, start = [sys.executable, "-m", "glc", *map(str, argv)], time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as process:
        lines = [(time.perf_counter() - start, line) for line in process.stdout]
    if process.returncode:
        raise RuntimeError("".join(line for _, line in lines))
    return lines


def _time_live_command(video: Path, options: list[object]) -> tuple[float, float, float]:
    """Return the seconds per prediction, the latency and the start-up time."""
    lines = [
        (at, line) for at, line in _run_with_timestamps("live", video, *options) if line[0] == "{"
    ]
    delay = statistics.median(json.loads(line)["delay_s"] for _, line in lines)
    return (lines[-1][0] - lines[0][0]) / (len(lines) - 1), delay, lines[0][0]


def _time_predict_command(video: Path, options: list[object]) -> tuple[float, float]:
    """Return the seconds per frame and the start-up time, which a one-frame video measures."""
    with tempfile.TemporaryDirectory() as out:
        with Mp4Writer(first := Path(out, "first.mp4"), (64, 64), FPS) as writer:
            writer.write(np.zeros((64, 64, 3), np.uint8))
        lines = _run_with_timestamps("predict", first, video, "--out", out, *options)
    started, ended = (at for at, line in lines if " -> " in line)
    return (ended - started) / (FPS * SECONDS), started


def _format_row(name: str, seconds: float, baseline: float, suffix: str = "") -> str:
    return f"  {name:42}{1000 * seconds:8.1f}{baseline / seconds:8.1f}x{1 / seconds:10.1f}{suffix}"


def benchmark_live(options: Namespace) -> None:
    device, live_rows, file_rows = options.device, [], []
    precisions = ["float32"]
    precisions += ["bfloat16"] if device == "cuda" or has_native_bfloat16() else []
    precisions += ["int8"] if device == "cpu" else []
    setups = {"plain": partial(_setup_plain_forward, device)}
    one_pass = run_benchmark("A pass of the plain model", setups, options.rounds, memory=False)[
        "plain"
    ]
    with tempfile.TemporaryDirectory() as directory:
        for config_name in CONFIG_NAMES:
            torch.manual_seed(0)  # so that the cache has its int8 form from an earlier run
            model = glc.build_model(glc.load_config(f"recordings/{config_name}.yaml"))
            glc.save_weights(Path(directory, f"{config_name}.safetensors"), model)
        for config_name, label, precision in product(CONFIG_NAMES, SIZES, precisions):
            weights = Path(directory, f"{config_name}.safetensors")
            video_format = datasets.VideoFormat(SIZES[label], FPS, "libx264", SECONDS)
            video = datasets.prepare_video(video_format, options.footage)
            name = f"{config_name}, {label}, {precision}"
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                task = process.submit(_time_python_api, weights, video, precision, device)
            prediction_seconds, frame = task.result()
            live_rows.append(_format_row(f"{name}, GazeStream", prediction_seconds, one_pass))
            file_rows.append(_format_row(f"{name}, glc.predict", frame, one_pass / 8))
            flags = ["--weights", weights, "--precision", precision, "--device", device]
            prediction_seconds, delay, start = _time_live_command(video, flags)
            suffix = f"{start:12.1f}{1000 * delay:10.0f}"
            live_rows.append(_format_row(f"{name}, glc live", prediction_seconds, one_pass, suffix))
            frame, start = _time_predict_command(video, flags)
            suffix = f"{start:12.1f}"
            file_rows.append(_format_row(f"{name}, glc predict", frame, one_pass / 8, suffix))
    columns = f"{'':44}{'ms':>8}{'speed':>9}{'a second':>10}{'start-up s':>12}"
    print(f"\nGLC Live, each live prediction, against a plain pass, at {FPS} fps")
    print(f"{columns}{'delay ms':>10}", *live_rows, sep="\n")
    print("\nGLC Live, each frame of a file, against an eighth of a plain pass")
    print(columns, *file_rows, sep="\n", flush=True)


def _time_epoch(argv: list[object], gigabytes: float) -> float:
    """Return the duration of the second epoch, including its checkpoint."""
    with tempfile.TemporaryDirectory() as out:
        suffix = ["DATA.FEATURE_CACHE_GB", gigabytes, "OUTPUT_DIR", out, "SOLVER.MAX_EPOCH", 2]
        glc.train(glc.load_config("recordings/live.yaml", [*argv, *suffix]))
        first, second = sorted(Path(out, "checkpoints").iterdir())
        return second.stat().st_mtime - first.stat().st_mtime


def benchmark_feature_cache(options: Namespace) -> None:
    data = datasets.prepare_dataset(
        datasets.FORMATS["640 x 480 H.264"], options.footage, CLIP_COUNT
    ).DATA
    argv = ["DATA.DATASET", "ego4d", "DATA.PATH_PREFIX", data.PATH_PREFIX]
    argv += ["DATA.SPLIT_FILE", data.SPLIT_FILE, "TRAIN.CHECKPOINT_FILE_PATH", "scratch"]
    argv += ["NUM_GPUS", int(options.device == "cuda")]
    seconds = {}
    for name, gigabytes in {"uncached": 0, "cached": 20}.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            seconds[name] = process.submit(_time_epoch, argv, gigabytes).result()
    print(f"\nGLC Live, an epoch of {CLIP_COUNT} clips\n{'':32}{'s':>10}{'speed':>9}")
    for name, taken in seconds.items():
        print(f"  {name:30}{taken:10.2f}{seconds['uncached'] / taken:8.1f}x", flush=True)

"""Whether a minute of video costs as much in a long recording as in a short one."""

import io
import os
import tempfile
from argparse import Namespace
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

import glc
from benchmarks import datasets
from benchmarks.harness import Workload, run_benchmark
from glc.datasets.pack_writer import write_pack
from glc.engine.dataset_check import check_dataset

# The first length stands for what a command costs whatever the video, and is taken off the others.
MINUTES = (1, 18, 180)
SIZE, FPS = (64, 48), 10  # small, so that decoding does not hide the rest
# Training Center Prior is fitting it to ten seconds, which is part of the fixed cost.
COMMANDS = {"check": [check_dataset], "pack": [write_pack], "dense test": [glc.train, glc.test]}
OVERRIDES = [
    "MODEL.MODEL_NAME", "center_prior", "TEST.PROTOCOL", "dense", "NUM_GPUS", 0,
    "DATA.TRAIN_CROP_SIZE", 32, "DATA.TEST_CROP_SIZE", 32, "DATA.TRAIN_JITTER_SCALES", "[32,40]",
]  # fmt: skip


def _prepare_recording(seconds: int, repeats: int) -> tuple[Path, str]:
    """Return a video, and the text of its gaze.csv."""
    video = datasets.prepare_video(
        datasets.VideoFormat(SIZE, FPS, "libx264", seconds, repeats), None
    )
    times = np.arange(seconds * repeats * FPS) / FPS
    x, y = 0.5 + 0.2 * np.sin(times), 0.5 + 0.2 * np.cos(times / 3)
    rows = [f"{row[0]:.2f},{row[1]:.3f},{row[2]:.3f}\n" for row in zip(times, x, y, strict=True)]
    return video, "time_s,x,y\n" + "".join(rows)


def _run_command(command: str, recordings: dict[str, tuple[Path, str]]) -> None:
    """Run in a new directory with an empty cache, so that indexing is part of the cost."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for split, (video, gaze) in recordings.items():
            (directory := root / "data" / split / f"{split}_recording").mkdir(parents=True)
            (directory / "video.mp4").symlink_to(video)
            (directory / "gaze.csv").write_text(gaze)
        os.environ["GLC_CACHE"] = str(root / "cache")
        argv = [*OVERRIDES, "DATA.PATH_PREFIX", root / "data", "OUTPUT_DIR", root / "out"]
        argv += ["DATA.PACK_DIR", root / "pack"] if command == "pack" else []
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            for step in COMMANDS[command]:
                step(glc.load_config("recordings/glc.yaml", argv))


def _setup_command(command: str, train: tuple[Path, str], test: tuple[Path, str]) -> Workload:
    _run_command(
        command, {"train": train, "test": _prepare_recording(60, MINUTES[0])}
    )  # pays for the imports
    return partial(_run_command, command, {"train": train, "test": test})


def benchmark_growth(options: Namespace) -> None:
    train, tests = (
        _prepare_recording(10, 1),
        {minutes: _prepare_recording(60, minutes) for minutes in MINUTES},
    )
    minimum, short, long = MINUTES
    lines = []
    for command in COMMANDS:
        setups = {
            f"glc, {m} min": partial(_setup_command, command, train, tests[m]) for m in MINUTES
        }
        title = f"{command}, {SIZE[0]} x {SIZE[1]} at {FPS} frames a second"
        fixed, *totals = run_benchmark(title, setups, options.rounds, warm_up=0).values()
        first, second = (np.array(totals) - fixed) / (np.array([short, long]) - minimum)
        lines.append(f"  {command:30}{fixed:10.2f}{first:12.4f}{second:12.4f}{second / first:8.2f}")
    heading = f"{'fixed s':>10}{f'of {short} min':>12}{f'of {long} min':>12}{'ratio':>8}"
    print(f"\nSeconds for each further minute of video\n{'':32}{heading}", *lines, sep="\n")

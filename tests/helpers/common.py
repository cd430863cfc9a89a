"""Paths, tiny configs and a subprocess runner, for all tests."""

import subprocess
import sys
from pathlib import Path

import pytest

import glc

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
GOLDEN = ROOT / "tests" / "golden"
# The demo's model, shrunk until a step takes milliseconds.
TINY_OVERRIDES = [
    "DATA.TRAIN_CROP_SIZE", "32", "DATA.TEST_CROP_SIZE", "32",
    "DATA.TRAIN_JITTER_SCALES", "[32,40]",
    "MVIT.EMBED_DIM", "8", "MVIT.STAGE_DEPTHS", "[1,1]", "MVIT.DECODER_HEADS", "[2,2]",
    "SOLVER.MAX_EPOCH", "2", "SOLVER.WARMUP_EPOCHS", "1", "TRAIN.BATCH_SIZE", "4",
    "DATA_LOADER.NUM_WORKERS", "0", "NUM_GPUS", "0",
]  # fmt: skip


def get_shared_path(path):
    """Return the path of a real sample, which cannot be redistributed with the project."""
    if not (SHARED / path).exists():
        pytest.skip(f"needs the sample ../shared/{path}")
    return SHARED / path


def make_tiny_argv(data_directory, output_directory, *overrides):
    """Return the arguments for a command that runs a tiny model."""
    argv = ["DATA.PATH_PREFIX", data_directory, "OUTPUT_DIR", output_directory, *overrides]
    return ["--cfg", "demo.yaml", *TINY_OVERRIDES, *map(str, argv)]


def make_tiny_config(data_directory="", output_directory="unused", *overrides):
    return glc.load_config(
        "demo.yaml", make_tiny_argv(data_directory, output_directory, *overrides)[2:]
    )


def run_glc(*argv, **options):
    """Run the `glc` command in a subprocess."""
    command = [sys.executable, "-m", "glc", *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)

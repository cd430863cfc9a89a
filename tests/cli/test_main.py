"""The `glc` command's startup and error handling, and the installed package."""

import errno
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from glc.cli import COMMANDS, format_error, main
from tests.helpers.common import ROOT, make_tiny_argv, run_glc

HELP_SCRIPT = """
import sys
from contextlib import suppress
from glc.cli import COMMANDS, main
for argv in [[], *([name] for name in COMMANDS)]:
    with suppress(SystemExit):
        main([*argv, "--help"])
    assert not {"torch", "numpy", "pandas"} & sys.modules.keys(), argv
for command in ["demo", "table 1 --run", "run --seeds 2 --cfg demo.yaml", "train --cfg demo.yaml"]:
    try:
        main([*command.split(), "SOLVER.BASE_LR", "fast"])
    except SystemExit as error:
        assert "SOLVER.BASE_LR" in str(error)
    assert not {"torch", "numpy", "pandas"} & sys.modules.keys(), command
"""


def test_help_and_config_errors_import_no_heavy_library():
    output = subprocess.check_output([sys.executable, "-c", HELP_SCRIPT], text=True)
    assert output.startswith("usage: glc [")
    for name in COMMANDS:
        assert f"usage: glc {name} " in output


def test_package_imports_subpackages_on_first_use():
    code = (
        "import sys, glc; assert 'torch' not in sys.modules;"
        "print(glc.models.MViT.__name__, glc.inference.load_predictor.__name__)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output == "MViT load_predictor\n"


def test_main_reports_bad_input_in_one_line(tmp_path):
    process = run_glc("train", *make_tiny_argv(tmp_path / "missing", tmp_path / "out"))
    assert process.returncode == 1
    (line,) = process.stderr.splitlines()
    assert line.startswith("glc: DATA.PATH_PREFIX")
    assert str(tmp_path / "missing") in line


def test_main_expands_the_home_directory_in_path_options(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "tables").mkdir()
    with pytest.raises(SystemExit) as caught:
        main(["table", "--out", "~/tables"])
    assert f"--out: {tmp_path / 'tables'} is a directory" in str(caught.value)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("any text"), "TRAIN.ACCUMULATE"),
        (MemoryError(), "TRAIN.ACCUMULATE"),
        (OSError(errno.ENOSPC, "No space left", "a.bin"), "a.bin: No space left. Free some space"),
    ],
)
def test_format_error_names_the_remedy(error, expected):
    assert expected in format_error(error)


def test_format_error_ignores_the_exception_text():
    assert format_error(RuntimeError("cannot parse /home/lakshmi/clip.mp4")) is None
    assert format_error(KeyError("out of memory")) is None
    assert format_error(ZeroDivisionError()) is None
    missing_file = OSError(errno.ENOENT, "No such file", "shared memory")
    assert format_error(missing_file) == "shared memory: No such file."


def test_wheel_contains_configs_and_splits(tmp_path):
    ignore = shutil.ignore_patterns(".*", "runs", "out", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)
    code = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", code], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("glc_gaze-*.whl"))).extractall(tmp_path / "site")
    code = (
        "import glc; from glc.fileio import get_package_data_path;"
        "glc.load_config('ego4d/glc.yaml');"
        "print(*get_package_data_path('data_splits').glob('ego4d.yaml'))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    assert output.strip() == str(tmp_path / "site/glc/data_splits/ego4d.yaml")

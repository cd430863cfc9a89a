import json

import glc
from tests.helpers.common import TINY_OVERRIDES

SMALL_OVERRIDES = [
    *TINY_OVERRIDES,
    *("SOLVER.MAX_EPOCH", "1"),
    *("SOLVER.BASE_LR", "0.01"),
    *("DATA.NUM_FRAMES", "2"),
    *("TRAIN.CHECKPOINT_FILE_PATH", "scratch"),
]


def make_overrides(data, *overrides):
    return [*SMALL_OVERRIDES, "DATA.PATH_PREFIX", str(data), *map(str, overrides)]


def make_run_argv(runs, data, row_names, *overrides):
    """Return the arguments that train and test these rows of Table 1."""
    argv = ["table", "1", "--dataset", "egtea", "--runs", str(runs), "--run", "--rows", row_names]
    return argv + make_overrides(data, *overrides)


def make_row_config(name, data, output_directory, *overrides):
    overrides = make_overrides(data, "OUTPUT_DIR", output_directory, *overrides)
    return glc.load_config(f"egtea/{name}.yaml", overrides)


def train_and_test(cfg):
    glc.train(cfg)
    return glc.test(cfg)


def select_filled(rows):
    return [row for row in rows if row.get("runs")]


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())

"""The GLC authors' SlowFast configs and command lines. The YAML is written from their key list."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from itertools import chain

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import glc
from glc.cli import main
from glc.config import Origin, Role, diff_configs, get_origins
from glc.config.slowfast import IGNORED_KEYS, SLOWFAST_KEYS
from glc.datasets.synthetic import write_action_dataset
from tests.helpers.common import ROOT

TEMPLATE = """
TRAIN: {ENABLE: True, DATASET: %(dataset)s, BATCH_SIZE: 12, EVAL_PERIOD: 1, CHECKPOINT_PERIOD: 1,
  AUTO_RESUME: True, CHECKPOINT_EPOCH_RESET: True}
DATA:
  PATH_PREFIX: '%(prefix)s'
  NUM_FRAMES: 8
  SAMPLING_RATE: 8
  TRAIN_JITTER_SCALES: [256, 320]
  TRAIN_CROP_SIZE: 256
  TEST_CROP_SIZE: 256
  INPUT_CHANNEL_NUM: [3]
  TARGET_FPS: %(fps)d
  USE_OFFSET_SAMPLING: False
  GAUSSIAN_KERNEL: 19
MVIT:
  ZERO_DECAY_POS_CLS: False
  SEP_POS_EMBED: True
  DEPTH: 16
  NUM_HEADS: 1
  EMBED_DIM: 96
  PATCH_KERNEL: (3, 7, 7)
  PATCH_STRIDE: (2, 4, 4)
  PATCH_PADDING: (1, 3, 3)
  MLP_RATIO: 4.0
  QKV_BIAS: True
  DROPPATH_RATE: 0.2
  NORM: "layernorm"
  MODE: "conv"
  CLS_EMBED_ON: False
  GLOBAL_EMBED_ON: True
  DIM_MUL: [[1, 2.0], [3, 2.0], [14, 2.0]]
  HEAD_MUL: [[1, 2.0], [3, 2.0], [14, 2.0]]
  POOL_KVQ_KERNEL: [3, 3, 3]
  POOL_KV_STRIDE_ADAPTIVE: [1, 8, 8]
  POOL_Q_STRIDE: [[1, 1, 2, 2], [3, 1, 2, 2], [14, 1, 2, 2]]
  DROPOUT_RATE: 0.0
BN: {USE_PRECISE_STATS: False, NUM_BATCHES_PRECISE: 200}
SOLVER:
  ZERO_WD_1D_PARAM: True
  CLIP_GRAD_L2NORM: 1.0
  BASE_LR_SCALE_NUM_SHARDS: True
  BASE_LR: 0.0001
  COSINE_AFTER_WARMUP: True
  COSINE_END_LR: 1e-6
  WARMUP_START_LR: 1e-6
  WARMUP_EPOCHS: 5.0
  LR_POLICY: cosine
  MAX_EPOCH: %(epochs)d
  MOMENTUM: 0.9
  WEIGHT_DECAY: 0.05
  OPTIMIZING_METHOD: adamw
MODEL: {NUM_CLASSES: 400, ARCH: mvit, MODEL_NAME: GLC_Gaze, LOSS_FUNC: kldiv, DROPOUT_RATE: 0.5}
TEST: {ENABLE: True, DATASET: %(dataset)s, BATCH_SIZE: 12, NUM_SPATIAL_CROPS: 1,
  NUM_ENSEMBLE_VIEWS: 1}
DATA_LOADER: {NUM_WORKERS: 8, PIN_MEMORY: True}
TENSORBOARD: {ENABLE: True}
NUM_GPUS: 1
NUM_SHARDS: 1
RNG_SEED: 0
OUTPUT_DIR: .
"""
EGTEA = TEMPLATE % {"dataset": "egteagaze", "prefix": "/data/egtea", "fps": 24, "epochs": 25}
EGO4D = TEMPLATE % {
    "dataset": "ego4dgaze",
    "prefix": "/data/e/clips.gaze/",
    "fps": 30,
    "epochs": 15,
}
# A tiny model, in SlowFast's keys wherever there is one.
TINY_OVERRIDES = [
    "MVIT.DEPTH", "2", "MVIT.DIM_MUL", "[(1, 2.0)]", "MVIT.HEAD_MUL", "[(1, 2.0)]",
    "MVIT.POOL_Q_STRIDE", "[(1, 1, 2, 2)]", "MVIT.EMBED_DIM", "8", "MVIT.DECODER_HEADS", "[2, 2]",
    "DATA.TRAIN_CROP_SIZE", "32", "DATA.TEST_CROP_SIZE", "32", "DATA.NUM_FRAMES", "2",
    "DATA.TRAIN_JITTER_SCALES", "(32, 40)", "SOLVER.MAX_EPOCH", "1", "TRAIN.BATCH_SIZE", "2",
    "DATA_LOADER.NUM_WORKERS", "0", "NUM_GPUS", "0", "TRAIN.CHECKPOINT_FILE_PATH", "",
]  # fmt: skip


@pytest.fixture(scope="module")
def load_yaml(tmp_path_factory):
    path = tmp_path_factory.mktemp("slowfast") / "config.yaml"

    def write_and_load(*overrides, text=EGTEA):
        path.write_text(text)
        return glc.load_config(path, overrides)

    return write_and_load


@pytest.mark.parametrize(
    ("text", "builtin_name", "root"),
    [(EGTEA, "egtea/glc.yaml", "/data/egtea"), (EGO4D, "ego4d/glc_released.yaml", "/data/e")],
    ids=["egtea", "ego4d"],
)
def test_translator_reproduces_the_builtin_config(load_yaml, text, builtin_name, root):
    overrides = ["OUTPUT_DIR", ".", "TEST.BATCH_SIZE", 12, "DATA_LOADER.NUM_WORKERS", 8]
    assert load_yaml(text=text) == glc.load_config(
        builtin_name, ["DATA.PATH_PREFIX", root, *overrides]
    )


def test_translator_converts_slowfast_overrides(load_yaml):
    cfg = load_yaml(
        *TINY_OVERRIDES, "BN.USE_PRECISE_STATS", "True", "SOLVER.CLIP_GRAD_L2NORM", "None"
    )
    assert (cfg.MVIT.STAGE_DEPTHS, cfg.DATA.TRAIN_JITTER_SCALES) == ([1, 1], [32, 40])
    assert (cfg.BN.NUM_BATCHES_PRECISE, cfg.SOLVER.CLIP_GRAD_L2NORM) == (200, 0)
    assert cfg.TRAIN.CHECKPOINT_FILE_PATH == "scratch"
    assert load_yaml("NUM_GPUS", "8").TEST.BATCH_SIZE == 2
    test_data = load_yaml("TRAIN.ENABLE", "False", "TEST.DATASET", "ego4dgaze").DATA
    assert (test_data.DATASET, test_data.LABEL_LAG) == ("ego4d", 1)


def test_translator_accepts_native_keys_and_records_origins(load_yaml):
    cfg = load_yaml("MVIT.STAGE_DEPTHS", "[1,1,1,1]", "DATA.LABEL_LAG", "0", text=EGO4D)
    assert (cfg.MVIT.STAGE_DEPTHS, cfg.DATA.LABEL_LAG) == ([1, 1, 1, 1], 0)
    origins = get_origins(load_yaml("MVIT.DEPTH", "17", "DATA.SAMPLING_RATE", "4"))
    assert origins["MVIT.STAGE_DEPTHS"] == origins["DATA.SAMPLING_RATE"] == Origin.OVERRIDE
    assert origins["DATA.TARGET_FPS"] == origins["MVIT.KV_STRIDE"] == Origin.FILE
    assert origins["DATA.FRAMING"] == Origin.DEFAULT


def test_translator_scales_batch_size_and_learning_rates_by_machine_count(load_yaml):
    single_machine, three_machines = load_yaml(), load_yaml("NUM_SHARDS", "3")
    assert (
        three_machines.TRAIN.BATCH_SIZE == 36
        and len(diff_configs(single_machine, three_machines, Role.RECIPE)) == 4
    )
    learning_rates = (
        three_machines.SOLVER.BASE_LR,
        three_machines.SOLVER.WARMUP_START_LR,
        three_machines.SOLVER.COSINE_END_LR,
    )
    assert learning_rates == pytest.approx((3e-4, 3e-6, 3e-6))
    unscaled = load_yaml("NUM_SHARDS", "3", "SOLVER.BASE_LR_SCALE_NUM_SHARDS", "False")
    assert unscaled == replace(single_machine, TRAIN=three_machines.TRAIN)


def test_translator_reports_all_unsupported_values_in_one_error(load_yaml):
    invalid_values = {
        "MVIT.PATCH_STRIDE": "(2, 8, 8)", "DATA.GAUSSIAN_KERNEL": "9", "MVIT.DEPTH": "12",
        "MVIT.HEAD_MUL": "[[1, 4.0]]", "MVIT.POOL_KV_STRIDE_ADAPTIVE": "[2, 8, 8]",
        "TEST.DATASET": "ego4dgaze", "MODEL.LOSS_FUNC": "bce", "NUM_SHARDS": "many",
        "MULTIGRID.LONG_CYCLE": "True", "TRAIN.EVAL_PERIODS": "2", "SOLVER.BASE_LR": "fast",
    }  # fmt: skip
    with pytest.raises(glc.GlcError) as caught:
        load_yaml(*chain(*invalid_values.items()))
    lines = str(caught.value).splitlines()[1:]
    assert sorted(line.split()[1] for line in lines) == sorted(invalid_values)
    hints = [line.split("Did you mean ")[1] for line in lines if "Did you mean" in line]
    assert hints == ["TRAIN.EVAL_PERIOD?"]


@pytest.mark.parametrize(
    ("text", "builtin_name"),
    [
        (EGTEA.replace("ARCH: mvit", "ARCH: i3d") + "RESNET: {DEPTH: 50}", "egtea/i3d_r50.yaml"),
        (EGTEA.replace("kldiv", "soft_cross_entropy"), "egtea/action/glc_pool.yaml"),
    ],
    ids=["i3d", "action"],
)
def test_translator_names_the_builtin_config_for_i3d_and_action(load_yaml, text, builtin_name):
    with pytest.raises(glc.GlcError, match=f"^[^\n]*{builtin_name}[^\n]*$"):
        load_yaml(text=text)


@given(
    st.sampled_from([*sorted(SLOWFAST_KEYS - {*IGNORED_KEYS}), "NUM_GPUS", "TEST.BATCH_SIZE"]),
    st.sampled_from(["", "-1", "2.5", "x", "[[]]", "[1]", "[[a]]", "{a: 1}", "["]),
)
@example("MVIT.DEPTH", "0")
@example("NUM_SHARDS", "0")
@example("MVIT.HEAD_MUL", "[]")
@example("MVIT.POOL_KV_STRIDE_ADAPTIVE", "()")
def test_translator_rejects_an_invalid_value_and_names_its_key(load_yaml, key, value):
    with pytest.raises(glc.GlcError, match=key):
        load_yaml(key, value)


@pytest.mark.parametrize("value", ["", "0", "x", "[[a]]", "{a: 1}"])
def test_translator_ignores_keys_without_effect(load_yaml, value):
    overrides = [argument for key in IGNORED_KEYS for argument in (key, value)]
    assert load_yaml(*overrides) == load_yaml()


@pytest.fixture(scope="module")
def config_option(tmp_path_factory):
    """The --cfg option for a SlowFast config on synthetic clips in EGTEA's layout."""
    directory = tmp_path_factory.mktemp("slowfast_run")
    write_action_dataset(directory / "egtea", recordings=7, clips=1)
    (directory / "config.yaml").write_text(EGTEA.replace("/data/egtea", str(directory / "egtea")))
    return ["--cfg", str(directory / "config.yaml")]


def test_run_command_honors_the_enable_flags(config_option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(
        [
            "run",
            "--init_method",
            "tcp://localhost:9877",
            *config_option,
            *TINY_OVERRIDES,
            "TEST.ENABLE",
            "False",
        ]
    )
    assert (tmp_path / "model.safetensors").exists() and not (tmp_path / "metrics.json").exists()
    weights = ["TEST.CHECKPOINT_FILE_PATH", "model.safetensors", "OUTPUT_DIR", "tested"]
    main(["run", *config_option, *TINY_OVERRIDES, "TRAIN.ENABLE", "False", *weights])
    assert (tmp_path / "tested/metrics.json").exists()
    assert not (tmp_path / "tested/model.safetensors").exists()


@pytest.mark.slow
def test_run_command_joins_two_shards_into_one_job(config_option, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous_options = [
            "--init_method",
            f"tcp://127.0.0.1:{server.getsockname()[1]}",
            "--num_shards",
            "2",
        ]
    command = [
        sys.executable,
        ROOT / "tools/run_net.py",
        *rendezvous_options,
        *config_option,
        *TINY_OVERRIDES,
        "--shard_id",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    shards = [
        subprocess.Popen([*command, shard_id], cwd=tmp_path, env=environment) for shard_id in "01"
    ]
    try:
        assert [shard.wait(300) for shard in shards] == [0, 0]
    finally:
        for shard in shards:
            shard.terminate()
    assert json.loads((tmp_path / "run.json").read_text())["starts"][0]["processes"] == 2
    assert glc.load_config(tmp_path / "config.yaml").TRAIN.BATCH_SIZE == 4
    assert (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--num_shards 2", "requires --init_method"),
        ("--shard_id 1", "zero-based"),
        ("TRAIN.ENABLE False TEST.ENABLE False", "nothing to do"),
        ("TEST.ENABLE maybe", "True or False"),
    ],
)
def test_run_command_rejects_invalid_options(options, message):
    with pytest.raises(SystemExit, match=message):
        main(["run", "--cfg", "demo.yaml", *options.split()])

"""Loading configs from files and overrides, and hashing plugins."""

from dataclasses import asdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import glc
from glc.config import (
    config_from_dict,
    dump_config,
    override_config,
    read_yaml,
)
from glc.errors import GlcError
from tests.helpers.common import make_tiny_config


def test_load_config_applies_base_then_file_then_overrides(tmp_path):
    (tmp_path / "base.yaml").write_text("_BASE_: ego4d/glc.yaml\nRNG_SEED: 3\nLOG_PERIOD: 4\n")
    (tmp_path / "run.yaml").write_text("_BASE_: base.yaml\nRNG_SEED: 5\nMVIT:\n  # FUSION: none\n")
    overrides = ["SOLVER.BASE_LR", "1e-3", "data.target_fps", "25"]
    cfg = glc.load_config(tmp_path / "run.yaml", overrides)
    assert (cfg.DATA.DATASET, cfg.LOG_PERIOD, cfg.RNG_SEED) == ("ego4d", 4, 5)
    assert (cfg.SOLVER.BASE_LR, cfg.DATA.TARGET_FPS) == (0.001, 25.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_BASE_: run.yaml", "loop"),
        ("_BASE_: egtea/gcl.yaml", "no such config"),
        ("RNG_SEED: 1\nRNG_SEED: 2", "appears twice"),
        ("DATA:\n\tDATASET: x", "not valid YAML"),
        ("A: " + "[" * 500 + "]" * 500, "nested more than"),
        ("A: &a [1]\nB: [*a, *a]", "aliases"),
        ("A: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("DATA: 3", "not a config key"),
        ("", "must contain a YAML mapping"),
    ],
)
def test_load_config_rejects_invalid_files(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(GlcError, match=message):
        glc.load_config(tmp_path / "run.yaml")


@given(st.text("ab01 ${}:\\#'[é.-", min_size=1, max_size=12))
@example("\\${a}")
@example("\\\\${")
def test_load_config_keeps_strings_verbatim(text):
    cfg = glc.load_config("demo.yaml", ["OUTPUT_DIR", text])
    assert text == cfg.OUTPUT_DIR
    assert config_from_dict(asdict(cfg), "weights") == override_config(cfg, []) == cfg


def test_load_config_ignores_the_case_of_keywords():
    cfg = make_tiny_config("", "x", "MODEL.MODEL_NAME", "GLC", "MVIT.FUSION", "GLC")
    assert cfg == make_tiny_config("", "x")


def test_dump_config_round_trips(tmp_path):
    cfg = make_tiny_config("007", "on", "MODEL.ARGS.sizes", "[1, 2]")
    (tmp_path / "config.yaml").write_text(dump_config(cfg))
    assert glc.load_config(tmp_path / "config.yaml") == cfg


@pytest.mark.parametrize("name", ["007", "1.10", "on", "1_000", "12:30"])
def test_load_config_keeps_string_values_as_typed(tmp_path, name):
    (tmp_path / "run.yaml").write_text(f"OUTPUT_DIR: {name}\nDATA:\n  PATH_PREFIX: {name}\n")
    cfg = glc.load_config(tmp_path / "run.yaml")
    assert (name, name) == (cfg.OUTPUT_DIR, cfg.DATA.PATH_PREFIX)


def test_load_config_reads_leading_zeros_as_decimal(tmp_path):
    (tmp_path / "run.yaml").write_text("RNG_SEED: 010")
    assert glc.load_config(tmp_path / "run.yaml").RNG_SEED == 10


def test_read_yaml_can_load_scalars_as_strings(tmp_path):
    (tmp_path / "a.yaml").write_text("a: [007, NO, 1e3]\nb:\n")
    assert read_yaml(tmp_path / "a.yaml", as_strings=True) == {"a": ["007", "NO", "1e3"], "b": ""}


def test_load_config_clears_a_mapping_that_is_set_to_empty(tmp_path):
    assert glc.load_config("demo/i3d_r50.yaml", ["MODEL.ARGS", "{}"]).MODEL.ARGS == {}
    merged = glc.load_config("demo/i3d_r50.yaml", ["MODEL.ARGS", "{width: 4}"])
    assert merged.MODEL.ARGS == {"width": 4, "max_blocks": 1}
    path = tmp_path / "config.yaml"
    path.write_text("_BASE_: recordings/live.yaml\nSOLVER: {LR_FACTORS: {}}")
    assert glc.load_config(path).SOLVER.LR_FACTORS == {}

"""The errors for unknown keys, invalid values and invalid combinations."""

from itertools import chain

import pytest

import glc
from glc.config.validation import find_model_issues
from glc.errors import GlcError
from glc.models.interface import MODELS
from tests.helpers.common import make_tiny_config


def get_error_lines(*overrides):
    with pytest.raises(GlcError) as caught:
        glc.load_config("egtea/glc.yaml", overrides)
    return str(caught.value).splitlines()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.BASE_RL", "1"], "Did you mean SOLVER.BASE_LR"),
        (["BASE_LR", "1"], "Did you mean SOLVER.BASE_LR"),
        (["TRAIN.SPEED", "1"], "not a config key.$"),
        (["MVIT.DEPTH", "16"], "valid only in the GLC authors' SlowFast configs"),
        (["DATA.FOLDS", "1"], "DATA.FOLDS is 1"),
        (["DATA.FOLDS", "3", "DATA.FOLD", "3"], "zero-based"),
        (["DATA.FOLD", "-1"], "DATA.FOLDS is 0"),
        (["OUTPUT_DIR", "???"], "OUTPUT_DIR .* cannot be"),
        (["OUTPUT_DIR", ""], "OUTPUT_DIR is empty"),
        (["TRAIN.CHECKPOINT_FILE_PATH", ""], "TRAIN.CHECKPOINT_FILE_PATH is empty"),
        (["MODEL.EXTRA_LOSS.cc", "1"], "Did you mean MODEL.EXTRA_LOSSES"),
        (["SOLVER.BASE_LR"], "KEY value pairs"),
        (["SOLVER.BASE_LR", "fast"], "SOLVER.BASE_LR .* cannot be 'fast'"),
        (["SOLVER.BASE_LR", "nan"], "SOLVER.BASE_LR is nan"),
        (["TRAIN.BATCH_SIZE", "0"], "TRAIN.BATCH_SIZE is 0"),
        (["TRAIN.BATCH_SIZE", "2.5"], "TRAIN.BATCH_SIZE"),
        (["TASK", "action", "TEST.PROTOCOL", "dense"], "dense requires TASK gaze"),
        (["TASK", "action", "DATA.FORECAST", "4"], "FORECAST 4 requires TASK gaze"),
        (["TEST.NUM_ENSEMBLE_VIEWS", "2"], "VIEWS 2 requires TASK action"),
        (["MVIT.FUSION", "gcl"], "Did you mean 'glc'"),
        (["MVIT.GLOBAL_EMBED", "none"], "requires a global token"),
        (["MVIT.NUM_HEADS", "5"], "multiple of MVIT.NUM_HEADS"),
        (["DATA.TRAIN_CROP_SIZE", "512"], "TRAIN_JITTER_SCALES"),
        (["MVIT.STAGE_DEPTHS", "3"], "MVIT.STAGE_DEPTHS"),
        (["MVIT.DECODER_HEADS", "[5,4,4,2]"], r"divide the widths \[1536, 768, 384, 192\]"),
        (["DATA.TRAIN_CROP_SIZE", "200", "DATA.TEST_CROP_SIZE", "200"], "multiple of 32"),
        (["DATA.NUM_FRAMES", "7"], "must be even"),
        (["MODEL.MODEL_NAME", "centre_prior"], "Did you mean 'center_prior'"),
        (["MODEL.ARGS.depth", "3"], "MODEL.ARGS.depth"),
        (["PLUGINS", "[no_such_module]"], "cannot import no_such_module"),
    ],
)
def test_invalid_override_raises_an_error_that_names_it(overrides, message):
    with pytest.raises(GlcError, match=message):
        glc.build_model(glc.load_config("egtea/glc.yaml", overrides))


def test_load_config_reports_all_issues_in_one_error():
    invalid_values = {
        "SOLVER.BASE_RL": "1", "RNG_SEED": "x", "SOLVER.STEPS": "[1", "MVIT.NUM_HEADS": "0",
        "TEST.PROTOCOL": "best", "TRAIN.ACCUMULATE": "13", "SPEED": "1", "DATA.NUM_FRAMES": "7",
    }  # fmt: skip
    title, *lines = get_error_lines(*chain(*invalid_values.items()))
    assert title == "The config has 8 errors:"
    for key in invalid_values:
        assert sum(key in line for line in lines) == 1


def test_load_config_omits_issues_that_depend_on_an_invalid_key():
    assert len(get_error_lines("MVIT.STAGE_DEPTHS", "[]", "MVIT.DECODER_HEADS", "[2]")) == 1
    assert len(get_error_lines("MVIT.FUSOIN", "none", "MVIT.GLOBAL_EMBED", "none")) == 1
    assert len(get_error_lines("TRAIN.BATCH_SIZE", "6.4", "TRAIN.ACCUMULATE", "16")) == 1


@pytest.mark.parametrize(
    ("config_name", "key", "value"),
    [
        ("egtea/glc.yaml", "DATA.NUM_FRAMES", 7),
        ("egtea/action/glc_pool.yaml", "DATA.TEST_CROP_SIZE", 64),
        ("egtea/live.yaml", "DATA.TEST_CROP_SIZE", 64),
        ("egtea/live.yaml", "LIVE.HEADS", 5),
        ("egtea/live.yaml", "LIVE.GLOBAL_TOKEN", False),
        ("egtea/live.yaml", "TRAIN.FREEZE_ENCODER", True),
    ],
)
def test_validate_model_config_checks_only_the_selected_model(config_name, key, value):
    assert find_model_issues(glc.load_config(config_name)) == []
    cfg = glc.load_config(config_name, [key, value])
    (issue,) = find_model_issues(cfg)
    assert key in issue.keys and key in issue.message
    cfg.MODEL.MODEL_NAME = "center_prior"
    assert find_model_issues(cfg) == []


def test_validate_model_config_rejects_distillation_without_temporal_attention():
    cfg = glc.load_config("egtea/live.yaml", ["LIVE.DISTILLATION", 1, "LIVE.TEMPORAL", False])
    (issue,) = find_model_issues(cfg)
    assert issue.keys == ("LIVE.DISTILLATION", "LIVE.TEMPORAL")


@pytest.mark.parametrize(
    "name",
    sorted(MODELS.builtin_modules.keys() - {"glc", "i3d_r50", "deep_gaze", "joint_learning"}),
)
def test_build_model_rejects_temperature_of_model_without_one(name):
    cfg = make_tiny_config("", "unused", "MODEL.MODEL_NAME", name, "MODEL.TEMPERATURE", 5)
    with pytest.raises(glc.GlcError, match=f"TEMPERATURE is 5, but the model {name} has no"):
        glc.build_model(cfg)

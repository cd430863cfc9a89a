"""Config validation. Each check returns `ConfigIssue`s, so that one error can list them all."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import Field
from typing import Any, NamedTuple

from glc.config.schema import DEFAULTS, Config
from glc.errors import GlcError

MAX_STAGES = 6
MAX_STAGE_DEPTH = 100
MAX_JITTER_SCALE = 4096
CROP_SIZE_KEYS = ("DATA.TRAIN_CROP_SIZE", "DATA.TEST_CROP_SIZE")
MODELS_WITHOUT_TEMPERATURE = (
    "attention_transition",
    "center_prior",
    "egogaze",
    "external",
    "gaze_mle",
    "gbvs",
    "glc_action",
    "glc_live",
    "simplegaze",
)


class ConfigIssue(NamedTuple):
    """An invalid value, or an invalid combination of values."""

    keys: tuple[str, ...]  # every key that the issue depends on
    message: str


def raise_config_issues(issues: Sequence[ConfigIssue]) -> None:
    """Raise one GlcError that lists all `issues`. Do nothing if there are none."""
    lines = [issue.message for issue in issues]
    if len(lines) > 1:
        lines.insert(0, f"The config has {len(issues)} errors:")
    if lines:
        raise GlcError("\n- ".join(lines))


def find_value_issues(key: str, value: Any, field: Field[Any]) -> Iterator[ConfigIssue]:
    """Check a value of the correct type against the choices or range of its schema `field`."""
    choices = field.metadata.get("choices")
    bounds = field.metadata.get("range")
    if choices and value not in choices:
        yield ConfigIssue((key,), f"{key} is '{value}', but must be one of: {', '.join(choices)}.")
    elif bounds and not bounds[0] <= value <= bounds[1]:
        yield ConfigIssue(
            (key,), f"{key} is {value}, but must be between {bounds[0]:g} and {bounds[1]:g}."
        )
    elif isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
        yield ConfigIssue((key,), f"{key} is {value}, but must be a flat list.")
    elif key == "MVIT.STAGE_DEPTHS" and not (
        1 <= len(value) <= MAX_STAGES and all(1 <= depth <= MAX_STAGE_DEPTH for depth in value)
    ):
        yield ConfigIssue(
            (key,),
            f"{key} is {value}, but must list 1 to {MAX_STAGES} stages of 1 to "
            f"{MAX_STAGE_DEPTH} blocks each.",
        )


def _make_issue_unless(condition: bool, keys: tuple[str, ...], message: str) -> list[ConfigIssue]:
    """Return no issue if `condition` holds, and otherwise one."""
    return [] if condition else [ConfigIssue(keys, message)]


def find_combination_issues(cfg: Config) -> Iterator[ConfigIssue]:
    """Check the constraints between keys that apply to every model."""
    data = cfg.DATA
    scales = data.TRAIN_JITTER_SCALES
    crop_size = max(data.TRAIN_CROP_SIZE, data.TEST_CROP_SIZE)
    yield from _make_issue_unless(
        len(scales) == 2 and crop_size <= scales[0] <= scales[1] <= MAX_JITTER_SCALE,
        ("DATA.TRAIN_JITTER_SCALES", *CROP_SIZE_KEYS),
        f"DATA.TRAIN_JITTER_SCALES is {scales}, but must be [min, max] with {crop_size} <= min "
        f"<= max <= {MAX_JITTER_SCALE}, where {crop_size} is the larger of "
        "DATA.TRAIN_CROP_SIZE and DATA.TEST_CROP_SIZE.",
    )
    yield from _make_issue_unless(
        cfg.split_seed >= 0,
        ("DATA.SPLIT_SEED",),
        f"DATA.SPLIT_SEED is {data.SPLIT_SEED}, but must be at least 0, or null.",
    )
    yield from _make_issue_unless(
        data.FOLDS != 1,
        ("DATA.FOLDS",),
        "DATA.FOLDS is 1, which leaves no training data. Use 2 or more, or 0 for no folds.",
    )
    yield from _make_issue_unless(
        max(data.FOLDS, 1) > data.FOLD,
        ("DATA.FOLD", "DATA.FOLDS"),
        f"DATA.FOLD is {data.FOLD}, but it is zero-based and must be less than DATA.FOLDS "
        f"({data.FOLDS}).",
    )
    yield from _make_issue_unless(
        data.FOLD >= 0 or data.FOLDS > 0,
        ("DATA.FOLD", "DATA.FOLDS"),
        "DATA.FOLD is -1, which trains on all folds, but DATA.FOLDS is 0.",
    )
    yield from _make_issue_unless(
        cfg.MVIT.FUSION != "glc" or cfg.MVIT.GLOBAL_EMBED != "none",
        ("MVIT.FUSION", "MVIT.GLOBAL_EMBED"),
        "MVIT.FUSION glc requires a global token, but MVIT.GLOBAL_EMBED is none.",
    )
    yield from _make_issue_unless(
        cfg.MVIT.EMBED_DIM % cfg.MVIT.NUM_HEADS == 0,
        ("MVIT.EMBED_DIM", "MVIT.NUM_HEADS"),
        f"MVIT.EMBED_DIM ({cfg.MVIT.EMBED_DIM}) must be a multiple of MVIT.NUM_HEADS "
        f"({cfg.MVIT.NUM_HEADS}).",
    )
    yield from _make_issue_unless(
        cfg.TRAIN.ACCUMULATE <= cfg.TRAIN.BATCH_SIZE,
        ("TRAIN.ACCUMULATE", "TRAIN.BATCH_SIZE"),
        f"TRAIN.ACCUMULATE ({cfg.TRAIN.ACCUMULATE}) cannot exceed TRAIN.BATCH_SIZE "
        f"({cfg.TRAIN.BATCH_SIZE}).",
    )
    yield from _make_issue_unless(
        cfg.TASK == "gaze" or cfg.TEST.PROTOCOL != "dense",
        ("TEST.PROTOCOL", "TASK"),
        f"TEST.PROTOCOL dense requires TASK gaze, but TASK is {cfg.TASK}.",
    )
    yield from _make_issue_unless(
        cfg.TASK == "gaze" or data.FORECAST == 0,
        ("DATA.FORECAST", "TASK"),
        f"DATA.FORECAST {data.FORECAST} requires TASK gaze, but TASK is {cfg.TASK}.",
    )
    yield from _make_issue_unless(
        cfg.TASK == "action" or cfg.TEST.NUM_ENSEMBLE_VIEWS == 1,
        ("TEST.NUM_ENSEMBLE_VIEWS", "TASK"),
        f"TEST.NUM_ENSEMBLE_VIEWS {cfg.TEST.NUM_ENSEMBLE_VIEWS} requires TASK action. "
        "Gaze is tested on one window per clip.",
    )
    for name, weight in cfg.MODEL.EXTRA_LOSSES.items():
        yield from _make_issue_unless(
            0 <= weight < math.inf,
            ("MODEL.EXTRA_LOSSES",),
            f"MODEL.EXTRA_LOSSES.{name} is {weight}, but a weight must be finite and at least 0.",
        )
        yield from _make_issue_unless(
            name.lower() != cfg.MODEL.LOSS_FUNC,
            ("MODEL.EXTRA_LOSSES", "MODEL.LOSS_FUNC"),
            f"MODEL.EXTRA_LOSSES has {name}, which is already MODEL.LOSS_FUNC.",
        )
    yield from _make_issue_unless(
        cfg.OUTPUT_DIR != "", ("OUTPUT_DIR",), "OUTPUT_DIR is empty. Set it to a directory."
    )
    yield from _make_issue_unless(
        cfg.TRAIN.CHECKPOINT_FILE_PATH != "",
        ("TRAIN.CHECKPOINT_FILE_PATH",),
        "TRAIN.CHECKPOINT_FILE_PATH is empty. Set it to a file, 'pretrained' or 'scratch'.",
    )


def find_model_issues(cfg: Config) -> list[ConfigIssue]:
    """Check the constraints of the built-in model that MODEL.MODEL_NAME selects.

    These are raised when the model is built, so they do not block commands that only read data.
    """
    name = cfg.MODEL.MODEL_NAME
    temperature = cfg.MODEL.TEMPERATURE
    issues = _make_issue_unless(
        name not in MODELS_WITHOUT_TEMPERATURE or temperature == DEFAULTS["MODEL.TEMPERATURE"],
        ("MODEL.TEMPERATURE", "MODEL.MODEL_NAME"),
        f"MODEL.TEMPERATURE is {temperature:g}, but the model {name} has no temperature. "
        "Remove the key.",
    )
    if name in ("glc", "glc_action"):
        issues += _find_mvit_issues(cfg)
    elif name == "glc_live":
        issues += _find_live_issues(cfg)
    return issues


def _find_mvit_issues(cfg: Config) -> Iterator[ConfigIssue]:
    data = cfg.DATA
    stage_count = len(cfg.MVIT.STAGE_DEPTHS)
    stride = 2 ** (stage_count + 1)  # a patch is 4 pixels, and each later stage halves the grid
    yield from _make_issue_unless(
        data.TRAIN_CROP_SIZE == data.TEST_CROP_SIZE and data.TEST_CROP_SIZE % stride == 0,
        (*CROP_SIZE_KEYS, "MVIT.STAGE_DEPTHS"),
        f"DATA.TRAIN_CROP_SIZE ({data.TRAIN_CROP_SIZE}) and DATA.TEST_CROP_SIZE "
        f"({data.TEST_CROP_SIZE}) must be equal, and a multiple of {stride} for the "
        f"{stage_count} stages of MVIT.STAGE_DEPTHS.",
    )
    yield from _make_issue_unless(
        data.NUM_FRAMES % 2 == 0,
        ("DATA.NUM_FRAMES",),
        f"DATA.NUM_FRAMES is {data.NUM_FRAMES}, but must be even for MViT.",
    )

    # The input width of each decoder block. The first takes the encoder's output, which fusion
    # doubles by concatenation. The others take the stage widths in reverse.
    widths = [cfg.MVIT.EMBED_DIM * 2**stage for stage in range(stage_count - 1, 0, -1)]
    last_width = cfg.MVIT.EMBED_DIM * 2 ** (stage_count - 1)
    widths.insert(0, last_width if cfg.MVIT.FUSION == "none" else 2 * last_width)
    head_counts = cfg.MVIT.DECODER_HEADS
    heads_divide_widths = len(head_counts) == stage_count and all(
        head_count > 0 and width % head_count == 0
        for width, head_count in zip(widths, head_counts, strict=True)
    )
    yield from _make_issue_unless(
        cfg.TASK != "gaze" or heads_divide_widths,
        ("MVIT.DECODER_HEADS", "MVIT.EMBED_DIM", "MVIT.STAGE_DEPTHS", "MVIT.FUSION", "TASK"),
        f"MVIT.DECODER_HEADS is {head_counts}, but must divide the widths {widths}, which "
        "follow from MVIT.EMBED_DIM, MVIT.STAGE_DEPTHS and MVIT.FUSION.",
    )


def _find_live_issues(cfg: Config) -> Iterator[ConfigIssue]:
    live = cfg.LIVE
    yield from _make_issue_unless(
        cfg.DATA.TRAIN_CROP_SIZE == cfg.DATA.TEST_CROP_SIZE,
        CROP_SIZE_KEYS,
        f"DATA.TRAIN_CROP_SIZE ({cfg.DATA.TRAIN_CROP_SIZE}) must equal DATA.TEST_CROP_SIZE "
        f"({cfg.DATA.TEST_CROP_SIZE}) for GLC Live.",
    )
    yield from _make_issue_unless(
        live.WIDTH % live.HEADS == 0,
        ("LIVE.WIDTH", "LIVE.HEADS"),
        f"LIVE.WIDTH must be a multiple of LIVE.HEADS ({live.HEADS}), but is {live.WIDTH}.",
    )
    yield from _make_issue_unless(
        live.FUSION != "glc" or live.GLOBAL_TOKEN,
        ("LIVE.FUSION", "LIVE.GLOBAL_TOKEN"),
        "LIVE.FUSION glc needs LIVE.GLOBAL_TOKEN True. Without a global token, set "
        "LIVE.FUSION to none or self_attention.",
    )
    yield from _make_issue_unless(
        live.DISTILLATION == 0 or live.TEMPORAL,
        ("LIVE.DISTILLATION", "LIVE.TEMPORAL"),
        "LIVE.DISTILLATION needs LIVE.TEMPORAL True. Enable it, or set LIVE.DISTILLATION 0.",
    )
    yield from _make_issue_unless(
        not cfg.TRAIN.FREEZE_ENCODER,
        ("TRAIN.FREEZE_ENCODER",),
        "TRAIN.FREEZE_ENCODER does not apply to GLC Live. Set BACKBONE.TUNING frozen instead.",
    )

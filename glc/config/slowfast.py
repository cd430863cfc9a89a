"""Translates the GLC authors' gaze configs, which use PySlowFast's keys, into this schema."""

import ast
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from glc.config.schema import DEFAULTS, Origin
from glc.config.settings import Setting, read_settings
from glc.config.validation import ConfigIssue
from glc.errors import GlcError

log = logging.getLogger(__name__)

# The built-in config for each SlowFast dataset name. It supplies the keys that SlowFast does not
# have, such as Ego4D's DATA.LABEL_LAG.
BASE_CONFIGS = {"egteagaze": "egtea/glc.yaml", "ego4dgaze": "ego4d/glc_released.yaml"}
# Keys for which only one value is supported.
FIXED_VALUES = {
    "MODEL.ARCH": "mvit", "MVIT.GLOBAL_EMBED_ON": True, "MVIT.PATCH_KERNEL": [3, 7, 7],
    "MVIT.PATCH_STRIDE": [2, 4, 4], "MVIT.PATCH_PADDING": [1, 3, 3],
    "MVIT.POOL_KVQ_KERNEL": [3, 3, 3], "MVIT.SEP_POS_EMBED": True, "MVIT.QKV_BIAS": True,
    "MVIT.NORM": "layernorm", "MVIT.MODE": "conv", "MVIT.ZERO_DECAY_POS_CLS": False,
    "MVIT.DROPOUT_RATE": 0.0, "DATA.INPUT_CHANNEL_NUM": [3], "DATA.USE_OFFSET_SAMPLING": False,
    "DATA.GAUSSIAN_KERNEL": 19, "DATA.MEAN": [0.45] * 3, "DATA.STD": [0.225] * 3,
    "TEST.NUM_SPATIAL_CROPS": 1, "SOLVER.ZERO_WD_1D_PARAM": True, "SOLVER.DAMPENING": 0.0,
    "TRAIN.CHECKPOINT_TYPE": "pytorch", "TEST.CHECKPOINT_TYPE": "pytorch",
    "TRAIN.CHECKPOINT_INFLATE": False, "AUG.ENABLE": False, "MIXUP.ENABLE": False,
}  # fmt: skip
# Keys that are accepted with any value, because they do not affect the results.
IGNORED_KEYS = (
    "MODEL.NUM_CLASSES", "MODEL.DROPOUT_RATE", "TRAIN.EVAL_PERIOD", "TRAIN.CHECKPOINT_PERIOD",
    "TRAIN.AUTO_RESUME", "DATA_LOADER.PIN_MEMORY", "DATA.DECODING_BACKEND", "TENSORBOARD.ENABLE",
    "LOG_MODEL_INFO", "DIST_BACKEND", "SHARD_ID",
)  # fmt: skip
# Keys that `SlowFastTranslator` converts. Each default is the paper's model's, or PySlowFast's.
TRANSLATED_DEFAULTS: dict[str, Any] = {
    "TRAIN.ENABLE": True, "TEST.ENABLE": True, "TRAIN.DATASET": "", "TEST.DATASET": "",
    "TRAIN.CHECKPOINT_EPOCH_RESET": True, "BN.USE_PRECISE_STATS": False, "NUM_SHARDS": 1,
    "SOLVER.BASE_LR_SCALE_NUM_SHARDS": False, "MVIT.DEPTH": 16,
    "MVIT.DIM_MUL": [[1, 2.0], [3, 2.0], [14, 2.0]],
    "MVIT.HEAD_MUL": [[1, 2.0], [3, 2.0], [14, 2.0]],
    "MVIT.POOL_Q_STRIDE": [[1, 1, 2, 2], [3, 1, 2, 2], [14, 1, 2, 2]],
    "MVIT.POOL_KV_STRIDE_ADAPTIVE": [1, 8, 8],
}  # fmt: skip
SLOWFAST_CLASS_LOSSES = ("bce", "bce_logit", "cross_entropy", "soft_cross_entropy")
SLOWFAST_KEYS = {*FIXED_VALUES, *IGNORED_KEYS, *TRANSLATED_DEFAULTS}
# The multipliers and the stride that must follow the block index at the start of every stage.
STAGE_TRANSITIONS: dict[str, list[float]] = {
    "MVIT.DIM_MUL": [2.0],
    "MVIT.HEAD_MUL": [2.0],
    "MVIT.POOL_Q_STRIDE": [1, 2, 2],
}
LEARNING_RATE_KEYS = ("SOLVER.BASE_LR", "SOLVER.WARMUP_START_LR", "SOLVER.COSINE_END_LR")


def is_slowfast_config(settings: Sequence[Setting]) -> bool:
    """Return whether the config file is in SlowFast's keys.

    Overrides are not considered, so that one of them cannot change the meaning of other keys.
    """
    file_values = _get_file_values(settings)
    names = {file_values.get(key) for key in ("MODEL.MODEL_NAME", "TRAIN.DATASET", "TEST.DATASET")}
    return "MODEL.ARCH" in file_values or not names.isdisjoint({"glc_gaze", *BASE_CONFIGS})


def _get_file_values(settings: Sequence[Setting]) -> dict[str, str]:
    """Return the values that the user's config files set, as lower-case strings."""
    return {
        setting.key: str(setting.value).lower()
        for setting in settings
        if setting.origin == Origin.FILE
    }


def _parse_python_literal(setting: Setting) -> Setting:
    """Evaluate strings such as `(3, 7, 7)`, `1e-6` and `None`, as PySlowFast does."""
    value = setting.value
    if setting.key in SLOWFAST_KEYS and isinstance(value, list):
        value = str(value).replace("'", "")  # YAML splits [(1, 2.0)] into "(1" and "2.0)"
    if isinstance(value, str) and not isinstance(DEFAULTS.get(setting.key), str):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            value = ast.literal_eval(value.replace("(", "[").replace(")", "]"))
    return setting._replace(value=value)


class SlowFastTranslator:
    """Converts SlowFast settings to this schema's, and collects unsupported values in `issues`."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self.inputs = {
            key: Setting(key, value, "the defaults", Origin.DEFAULT)
            for key, value in TRANSLATED_DEFAULTS.items()
        }
        self.inputs |= {setting.key: _parse_python_literal(setting) for setting in settings}
        self.outputs: dict[str, Setting] = {}
        self.issues: list[ConfigIssue] = []

    def translate(self) -> list[Setting]:
        """Return the equivalent settings in this schema's keys."""
        self._check_is_gaze_config()
        self._validate_values()
        self.outputs = {setting.key: setting for setting in read_settings(self._get_base_config())}
        self._translate_stages()
        for key, setting in self.inputs.items():
            has_priority = key not in self.outputs or setting.origin >= self.outputs[key].origin
            if key not in SLOWFAST_KEYS and has_priority:
                self.outputs[key] = setting
        self._translate_shared_keys()
        self._translate_batch_sizes()
        return list(self.outputs.values())

    def _get_input_value(self, key: str) -> Any:
        return self.inputs[key].value if key in self.inputs else None

    def _add_issue(self, key: str, reason: str) -> None:
        message = f"{self.inputs[key]} is {self._get_input_value(key)!r}, but {reason}."
        self.issues.append(ConfigIssue((key,), message))

    def _set_output(self, key: str, value: Any, *input_keys: str) -> None:
        """Set `key`, with the highest-priority origin among the `input_keys` it derives from."""
        inputs = [self.inputs[input_key] for input_key in input_keys if input_key in self.inputs]
        dominant = max(inputs, key=lambda setting: setting.origin)
        self.outputs[key] = Setting(key, value, dominant.source, dominant.origin)

    def _check_is_gaze_config(self) -> None:
        """Reject the authors' I3D and action configs, and name the built-in equivalent."""
        keys = ("MODEL.MODEL_NAME", "MODEL.ARCH", "MODEL.LOSS_FUNC")
        settings = [self.inputs[key] for key in keys if key in self.inputs]
        names = " ".join(_get_file_values(settings).values())
        if "i3d" in names or "resnet" in names:
            equivalent = "egtea/i3d_r50.yaml or ego4d/i3d_r50.yaml for I3D"
        elif "action" in names or "cross_entropy" in names:
            equivalent = "egtea/action/glc_pool.yaml for action recognition"
        else:
            return
        raise GlcError(
            f"{settings[0].source}: only the authors' GLC gaze configs can be translated from "
            f"SlowFast's keys. Use --cfg {equivalent}."
        )

    def _validate_values(self) -> None:
        for key, value in FIXED_VALUES.items():
            if key in self.inputs and self._get_input_value(key) != value:
                self._add_issue(key, f"only {value!r} is supported")
        for key, default in TRANSLATED_DEFAULTS.items():
            if type(self._get_input_value(key)) is not type(default):
                self._add_issue(key, f"must be of type {type(default).__name__}, like {default!r}")
                self.inputs[key] = self.inputs[key]._replace(value=default)
        has_initial_weights = self._get_input_value("TRAIN.CHECKPOINT_FILE_PATH")
        if has_initial_weights and not self._get_input_value("TRAIN.CHECKPOINT_EPOCH_RESET"):
            self._add_issue(
                "TRAIN.CHECKPOINT_EPOCH_RESET",
                "training from TRAIN.CHECKPOINT_FILE_PATH always starts at epoch 0",
            )

    def _get_base_config(self) -> str:
        """Return the built-in config for the dataset of the enabled phases, TRAIN and TEST."""
        phases = [phase for phase in ("TRAIN", "TEST") if self._get_input_value(f"{phase}.DATASET")]
        enabled_phases = [phase for phase in phases if self._get_input_value(f"{phase}.ENABLE")]
        keys = [f"{phase}.DATASET" for phase in enabled_phases or phases or ["TRAIN"]]
        names = [self._get_input_value(key).lower() for key in keys]
        for key, name in zip(keys, names, strict=True):
            if name not in BASE_CONFIGS:
                self._add_issue(key, f"must be {' or '.join(BASE_CONFIGS)}")
        if set(names) == set(BASE_CONFIGS):
            self._add_issue(
                "TEST.DATASET",
                "must equal TRAIN.DATASET. To test on another dataset, set TRAIN.ENABLE False",
            )
        return BASE_CONFIGS.get(names[0], BASE_CONFIGS["egteagaze"])

    def _translate_stages(self) -> None:
        """Convert SlowFast's first block index of each stage to a block count per stage."""
        rows = [
            row for row in self._get_input_value("MVIT.DIM_MUL") if isinstance(row, list) and row
        ]
        starts = [row[0] for row in rows if isinstance(row[0], int)]
        for key, transition in STAGE_TRANSITIONS.items():
            expected = [[start, *transition] for start in starts]
            if self._get_input_value(key) != expected:
                self._add_issue(
                    key, f"must be {expected}, as MVIT.DIM_MUL starts stages at blocks {starts}"
                )
        boundaries = [0, *starts, self._get_input_value("MVIT.DEPTH")]
        depths = [end - start for start, end in pairwise(boundaries)]
        if min(depths) < 1:
            self._add_issue(
                "MVIT.DEPTH", f"MVIT.DIM_MUL starts stages at blocks {starts}, so one is empty"
            )
        else:
            self._set_output("MVIT.STAGE_DEPTHS", depths, "MVIT.DEPTH", *STAGE_TRANSITIONS)
        match self._get_input_value("MVIT.POOL_KV_STRIDE_ADAPTIVE"):
            case [1, height_stride, width_stride] if height_stride == width_stride:
                self._set_output("MVIT.KV_STRIDE", height_stride, "MVIT.POOL_KV_STRIDE_ADAPTIVE")
            case _:
                self._add_issue("MVIT.POOL_KV_STRIDE_ADAPTIVE", "only [1, n, n] is supported")

    def _translate_shared_keys(self) -> None:
        """Convert the keys that exist in both schemas with different values or meanings."""
        for key, slowfast_value, value in [
            ("MODEL.MODEL_NAME", "glc_gaze", "glc"),
            ("MODEL.LOSS_FUNC", "kldiv", "kl_prediction_label"),
            ("TRAIN.CHECKPOINT_FILE_PATH", "", "scratch"),
            ("SOLVER.CLIP_GRAD_L2NORM", "none", 0),
        ]:
            if key in self.inputs and str(self._get_input_value(key)).lower() == slowfast_value:
                self._set_output(key, value, key)
        if str(self._get_input_value("MODEL.LOSS_FUNC")).lower() in SLOWFAST_CLASS_LOSSES:
            self._add_issue("MODEL.LOSS_FUNC", "SlowFast's classification losses are unsupported")
        if "TRAIN.CHECKPOINT_FILE_PATH" not in self.inputs and self._get_input_value(
            "TRAIN.ENABLE"
        ):
            log.info("TRAIN.CHECKPOINT_FILE_PATH is not set: training starts from Kinetics-400")
        path_prefix = Path(str(self._get_input_value("DATA.PATH_PREFIX")))
        if path_prefix.name in ("clips.gaze", "cropped_clips"):  # readers take the dataset's root
            self._set_output("DATA.PATH_PREFIX", str(path_prefix.parent), "DATA.PATH_PREFIX")
        if not self._get_input_value("BN.USE_PRECISE_STATS"):
            self.outputs.pop("BN.NUM_BATCHES_PRECISE", None)
        elif "BN.NUM_BATCHES_PRECISE" not in self.inputs:
            self._set_output("BN.NUM_BATCHES_PRECISE", 200, "BN.USE_PRECISE_STATS")

    def _translate_batch_sizes(self) -> None:
        """Convert per-machine batch sizes to a global one for training and per-GPU for testing."""
        machine_count = self._get_input_value("NUM_SHARDS")
        if machine_count < 1:
            self._add_issue("NUM_SHARDS", "must be at least 1")
        elif machine_count > 1:
            scales_rates = self._get_input_value("SOLVER.BASE_LR_SCALE_NUM_SHARDS")
            for key in ("TRAIN.BATCH_SIZE", *(LEARNING_RATE_KEYS if scales_rates else ())):
                value = self.outputs[key].value if key in self.outputs else DEFAULTS[key]
                if isinstance(value, int | float):  # the loader reports other types
                    self._set_output(key, value * machine_count, key, "NUM_SHARDS")
        batch_size = self._get_input_value("TEST.BATCH_SIZE")
        gpu_count = self._get_input_value("NUM_GPUS")
        if isinstance(batch_size, int) and isinstance(gpu_count, int) and gpu_count > 1:
            self._set_output(
                "TEST.BATCH_SIZE", math.ceil(batch_size / gpu_count), "TEST.BATCH_SIZE", "NUM_GPUS"
            )

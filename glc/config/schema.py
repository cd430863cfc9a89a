"""Every config key, with its default, role and description.

The defaults are the paper's recipe for EGTEA Gaze+. Result directory names are hashed from the
keys in this order, so do not reorder them. Paths are stored as written, with `~` unexpanded.
"""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import Field, dataclass, field, fields, is_dataclass
from enum import Flag, IntEnum, auto
from pathlib import Path
from typing import Any

from glc.fileio import expand_path


class Role(Flag):
    """What a key affects. Code that compares, copies or records keys selects them by role."""

    NONE = 0  # only speed or file locations
    NETWORK = auto()  # the architecture: weights do not load if it differs
    INPUT = auto()  # the network's input: it is read from the weights
    RECIPE = auto()  # the result of training: a run cannot resume if it differs
    PACK = auto()  # the frames or labels that a pack stores
    SCORE = auto()  # the result of testing given weights
    VARIANT = auto()  # the row of an ablation table
    SOURCE = auto()  # which data is read: each of DATA.SOURCES has its own value


class Origin(IntEnum):
    """Where a key's value was set, in increasing order of priority."""

    DEFAULT = 0  # the schema
    BUILT_IN = 1  # a config that ships with the package
    FILE = 2  # the user's config file, or the config stored with weights
    OVERRIDE = 3  # the command line, or Python code


_NETWORK = Role.NETWORK | Role.RECIPE
_VARIANT = _NETWORK | Role.VARIANT
_INPUT = Role.INPUT | Role.RECIPE | Role.SCORE
_FRAMES = _INPUT | Role.PACK


def _declare_value(role: Role, default: Any, *, doc: str) -> Any:
    """Declare a key that accepts any value of its type. `doc` is its one-sentence description."""
    return field(default_factory=lambda: deepcopy(default), metadata={"role": role, "doc": doc})


def _declare_keyword(role: Role, default: str, *, doc: str) -> Any:
    """Declare a case-insensitive name."""
    return field(default=default, metadata={"role": role, "doc": doc, "keyword": True})


def _declare_choice(role: Role, *choices: str, doc: str) -> Any:
    """Declare a case-insensitive choice. The first is the default."""
    metadata = {"role": role, "doc": doc, "keyword": True, "choices": choices}
    return field(default=choices[0], metadata=metadata)


def _declare_number(
    role: Role, default: float, minimum: float = 0, maximum: float = 1e9, *, doc: str
) -> Any:
    """Declare a number with an inclusive range."""
    return field(default=default, metadata={"role": role, "doc": doc, "range": (minimum, maximum)})


@dataclass
class Data:
    """The dataset, the windows sampled from it, and its splits."""

    DATASET: str = _declare_keyword(
        Role.SOURCE | Role.RECIPE | Role.PACK,
        "egtea",
        doc="The dataset reader: `egtea`, `ego4d`, `egoexo4d`, `recordings`, or one that a plugin "
        "registers.",
    )
    PATH_PREFIX: str = _declare_value(
        Role.SOURCE, "", doc="The root directory of the dataset, as downloaded."
    )
    SPLIT_FILE: str = _declare_value(
        Role.SOURCE,
        "",
        doc="A YAML split file or the name of one in `data_splits/`, or empty for the dataset's "
        "default split.",
    )
    PACK_DIR: str = _declare_value(
        Role.SOURCE,
        "",
        doc="The directory that `glc pack` writes, from which frames are read instead of decoding "
        "videos.",
    )
    NUM_FRAMES: int = _declare_number(
        _FRAMES, 8, 1, 256, doc="The number of frames in one input window."
    )
    SAMPLING_RATE: int = _declare_number(
        _FRAMES,
        8,
        1,
        256,
        doc="The frame stride, so that a window covers `NUM_FRAMES` x `SAMPLING_RATE` frames at "
        "`TARGET_FPS`.",
    )
    TARGET_FPS: float = _declare_number(
        _FRAMES,
        24,
        1,
        1000,
        doc="The frame rate at which `SAMPLING_RATE` and `FORECAST` are counted.",
    )
    FORECAST: int = _declare_number(
        _FRAMES,
        0,
        0,
        10_000,
        doc="The offset from the input frames to the labeled frames, in frames at `TARGET_FPS`, "
        "or 0 to estimate the current gaze.",
    )
    FRAMING: str = _declare_choice(
        _FRAMES,
        "center_crop",
        "whole",
        doc="How a frame becomes square: `center_crop` crops it, and `whole` resizes it without "
        "preserving its aspect ratio.",
    )
    TRAIN_JITTER_SCALES: list[int] = _declare_value(
        _FRAMES,
        [256, 320],
        doc="The [min, max] short side in pixels to which training frames are resized at random; "
        "testing uses min.",
    )
    TRAIN_CROP_SIZE: int = _declare_number(
        Role.INPUT | Role.RECIPE,
        256,
        16,
        2048,
        doc="The side of the square input in training, in pixels.",
    )
    TEST_CROP_SIZE: int = _declare_number(
        _FRAMES,
        256,
        16,
        2048,
        doc="The side of the square input in testing and prediction, in pixels.",
    )
    RANDOM_FLIP: bool = _declare_value(
        Role.RECIPE, True, doc="Whether training windows are flipped horizontally at random."
    )
    LABEL_LAG: int = _declare_number(
        Role.SOURCE | Role.RECIPE | Role.PACK | Role.SCORE,
        0,
        0,
        100,
        doc="The label offset in frames: frame i is paired with the gaze of frame i - `LABEL_LAG`.",
    )
    BLINK_LABEL: str = _declare_choice(
        Role.RECIPE,
        "uniform",
        "gaussian",
        doc="The training label of a blink: `uniform`, as in the paper, or a `gaussian` at the "
        "logged position, as in the authors' code.",
    )
    VAL_FRACTION: float = _declare_number(
        Role.RECIPE,
        0,
        0,
        0.9,
        doc="The fraction of the training participants (or recordings, see `VAL_BY`) that is held "
        "out for validation.",
    )
    VAL_BY: str = _declare_choice(
        Role.RECIPE,
        "participant",
        "recording",
        doc="The unit that `VAL_FRACTION` holds out: whole participants or whole recordings.",
    )
    VAL_LEAST_CLIPS: int = _declare_number(
        Role.RECIPE,
        0,
        doc="If above 0, no validation set is held out when there are fewer training clips than "
        "this, or when it would take most of them.",
    )
    FOLDS: int = _declare_number(
        Role.RECIPE | Role.SCORE,
        0,
        0,
        10_000,
        doc="The number of cross-validation folds into which all splits are pooled, or 0 to use "
        "the dataset's splits.",
    )
    FOLD: int = _declare_number(
        Role.RECIPE | Role.SCORE,
        0,
        -1,
        10_000,
        doc="The zero-based index of the fold to test on, or -1 to train on all folds.",
    )
    MAX_UNREADABLE: float = _declare_number(
        Role.NONE,
        0.01,
        0,
        1,
        doc="The largest fraction of training clips that may be skipped as unreadable before "
        "training stops.",
    )
    FEATURE_CACHE_GB: float = _declare_number(
        Role.RECIPE,
        20,
        doc="The size limit in GB for the cached features of a frozen `BACKBONE`, above which "
        "they are recomputed in every epoch, or 0 to train on frames with full augmentation.",
    )
    INPUTS: list[str] = _declare_value(
        _FRAMES,
        [],
        doc="The registered extra inputs, such as hand masks, that the model receives with the "
        "video.",
    )
    ARGS: dict[str, Any] = _declare_value(
        Role.SOURCE | Role.RECIPE | Role.PACK, {}, doc="The options of a plugin's dataset reader."
    )
    SPLIT_SEED: int | None = _declare_value(
        Role.NONE,
        None,
        doc="The seed that selects the test participants of a study without splits, or null for "
        "`RNG_SEED`.",
    )
    SOURCES: dict[str, Any] = _declare_value(
        Role.RECIPE,
        {},
        doc="The datasets of a mixture by name, each with its own data selection keys and a "
        "sampling `WEIGHT`.",
    )

    @property
    def root_directory(self) -> Path:
        """PATH_PREFIX with `~` expanded."""
        return expand_path(self.PATH_PREFIX)

    @property
    def pack_directory(self) -> Path:
        """PACK_DIR with `~` expanded."""
        return expand_path(self.PACK_DIR)


@dataclass
class Augment:
    """Augmentation, for action recognition only."""

    NUM_SAMPLE: int = _declare_number(
        Role.RECIPE, 2, 1, 16, doc="The number of independently augmented copies of each window."
    )
    NUM_OPS: int = _declare_number(
        Role.RECIPE, 4, 0, 16, doc="The number of RandAugment operations applied to each window."
    )
    MIN_AREA: float = _declare_number(
        Role.RECIPE,
        0.08,
        0.01,
        1,
        doc="The smallest fraction of the frame's area that a random crop covers.",
    )
    RE_PROB: float = _declare_number(
        Role.RECIPE, 0.25, 0, 1, doc="The probability of random erasing."
    )
    MIX_PROB: float = _declare_number(
        Role.RECIPE, 1, 0, 1, doc="The probability of applying mixup or CutMix to a batch."
    )
    LABEL_SMOOTHING: float = _declare_number(
        Role.RECIPE, 0.1, 0, 0.99, doc="The label smoothing of the cross-entropy loss."
    )


@dataclass
class DataLoader:
    """Data loading."""

    NUM_WORKERS: int = _declare_number(
        Role.NONE,
        -1,
        -1,
        1024,
        doc="The number of loader workers per process, or -1 to choose it from the number of CPU "
        "cores.",
    )


@dataclass
class Model:
    """The choice of model, and the settings that all models share."""

    MODEL_NAME: str = _declare_keyword(
        _NETWORK | Role.SCORE,
        "glc",
        doc="The registered model to build, such as `glc`, `glc_live`, `glc_action`, a baseline "
        "or a plugin's.",
    )
    ARGS: dict[str, Any] = _declare_value(
        _NETWORK | Role.SCORE, {}, doc="The keyword arguments of a baseline or of a plugin's model."
    )
    TEMPERATURE: float = _declare_number(
        _INPUT,
        2,
        1e-3,
        doc="The temperature of the softmax over each frame's heatmap, in `glc`, `i3d_r50`, "
        "`deep_gaze` and `joint_learning`; the other built-in models reject it.",
    )
    LOSS_FUNC: str = _declare_keyword(
        Role.RECIPE,
        "kl_prediction_label",
        doc="The gaze loss: the paper's `kl_prediction_label`, `kl_label_prediction` (which "
        "converges faster from scratch), `cc`, `nss`, `bce`, `l2`, or one that a plugin registers.",
    )
    ACT_CHECKPOINT: bool | None = _declare_value(
        Role.NONE,
        None,
        doc="Whether to use activation checkpointing, which saves memory by recomputing blocks in "
        "the backward pass, or null to use it only if the batch would not fit.",
    )
    EXTRA_LOSSES: dict[str, float] = _declare_value(
        Role.RECIPE,
        {},
        doc="The weights of registered losses that are added to `LOSS_FUNC` and logged, such as "
        "`{cc: 0.5}`.",
    )
    NUM_CLASSES: int = _declare_number(Role.RECIPE, 106, 2, doc="The number of action classes.")
    DROPOUT_RATE: float = _declare_number(
        Role.RECIPE, 0.5, 0, 0.99, doc="The dropout probability before the action classifier."
    )


@dataclass
class Mvit:
    """The MViT backbone, fusion and decoder of the models `glc` and `glc_action`."""

    EMBED_DIM: int = _declare_number(
        _NETWORK,
        96,
        4,
        4096,
        doc="The number of channels in the first stage, which each later stage doubles.",
    )
    NUM_HEADS: int = _declare_number(
        _NETWORK,
        1,
        1,
        64,
        doc="The number of attention heads in the first stage, which each later stage doubles.",
    )
    STAGE_DEPTHS: list[int] = _declare_value(
        _NETWORK, [1, 2, 11, 2], doc="The number of transformer blocks in each stage."
    )
    KV_STRIDE: int = _declare_number(
        _NETWORK,
        8,
        1,
        256,
        doc="The spatial pooling stride of keys and values in the first stage, which each later "
        "stage halves.",
    )
    MLP_RATIO: float = _declare_number(
        _NETWORK, 4, 0.25, 16, doc="The ratio of each MLP's hidden width to its block's width."
    )
    DROPPATH_RATE: float = _declare_number(
        Role.RECIPE,
        0.2,
        0,
        0.99,
        doc="The stochastic depth rate of the backbone's last block, rising linearly from 0 at "
        "the first.",
    )
    CLS_EMBED_ON: bool = _declare_value(
        _VARIANT,
        False,
        doc="Whether the backbone has a class token, which action recognition then classifies "
        "instead of the mean token.",
    )
    GLOBAL_EMBED: str = _declare_choice(
        _VARIANT,
        "conv_tokens",
        "none",
        "max_input",
        "max_tokens",
        "conv_input",
        doc="How the global token is computed: `none`, or the paper's (a) `max_input`, (b) "
        "`max_tokens`, (c) `conv_input` or (d) `conv_tokens`.",
    )
    FUSION: str = _declare_keyword(
        _VARIANT,
        "glc",
        doc="The block after the backbone: Global-Local Correlation (`glc`), `self_attention`, "
        "`none`, or one that a plugin registers.",
    )
    FUSION_DROPPATH_RATE: float = _declare_number(
        Role.RECIPE, 0.4, 0, 0.99, doc="The stochastic depth rate of the fusion block."
    )
    DECODER_HEADS: list[int] = _declare_value(
        _NETWORK,
        [8, 4, 4, 2],
        doc="The number of attention heads in each decoder block, of which there is one per stage.",
    )


@dataclass
class Backbone:
    """GLC Live's image backbone."""

    NAME: str = _declare_value(
        _NETWORK, "vit_small_patch14_dinov2.lvd142m", doc="The name of the timm model."
    )
    ARGS: dict[str, Any] = _declare_value(
        _NETWORK, {}, doc="The keyword arguments of `timm.create_model`."
    )
    TUNING: str = _declare_choice(
        _VARIANT,
        "frozen",
        "lora",
        "full",
        doc="Which backbone parameters are trained: none (`frozen`), low-rank adapters (`lora`) "
        "or all (`full`).",
    )
    LORA_RANK: int = _declare_number(
        _NETWORK, 8, 1, 1024, doc="The rank of the adapters when `TUNING` is `lora`."
    )
    CENTER_SIZE: int = _declare_number(
        _NETWORK,
        0,
        0,
        1024,
        doc="The side in patches of the central square outside which a ViT's tokens are merged "
        "2 x 2 for speed, or 0 to merge none.",
    )


@dataclass
class Live:
    """GLC Live's causal head."""

    WIDTH: int = _declare_number(_NETWORK, 128, 4, 4096, doc="The number of channels in the head.")
    HEADS: int = _declare_number(_NETWORK, 4, 1, 64, doc="The number of attention heads.")
    TEMPORAL: bool = _declare_value(
        _VARIANT, True, doc="Whether each frame attends to earlier frames."
    )
    GLOBAL_TOKEN: bool = _declare_value(
        _VARIANT, True, doc="Whether each frame has a global token."
    )
    FUSION: str = _declare_keyword(
        _VARIANT,
        "glc",
        doc="The head's fusion block: Global-Local Correlation (`glc`), `self_attention`, `none`, "
        "or one that a plugin registers.",
    )
    DROPOUT_RATE: float = _declare_number(
        Role.RECIPE, 0.1, 0, 0.99, doc="The dropout probability of the backbone's output channels."
    )
    DISTILLATION: float = _declare_number(
        Role.RECIPE,
        0,
        doc="The loss weight of distillation from a second, non-causal pass that also sees later "
        "frames, or 0 to disable it.",
    )


@dataclass
class Solver:
    """The optimizer and the learning rate schedule."""

    OPTIMIZING_METHOD: str = _declare_choice(
        Role.RECIPE, "adamw", "adam", "sgd", doc="The optimizer."
    )
    BASE_LR: float = _declare_number(
        Role.RECIPE, 1e-4, doc="The base learning rate of the schedule."
    )
    WARMUP_START_LR: float = _declare_number(
        Role.RECIPE, 1e-6, doc="The learning rate at the start of the linear warm-up."
    )
    COSINE_END_LR: float = _declare_number(
        Role.RECIPE, 1e-6, doc="The learning rate at the end of the cosine schedule."
    )
    WARMUP_EPOCHS: float = _declare_number(
        Role.RECIPE, 5, doc="The length of the warm-up, in epochs."
    )
    MAX_EPOCH: int = _declare_number(
        Role.NONE, 25, doc="The number of epochs to train for, which may be raised to extend a run."
    )
    LR_POLICY: str = _declare_choice(
        Role.RECIPE,
        "cosine",
        "steps",
        doc="The schedule after the warm-up: `cosine` decay, or `steps` at the epochs in `STEPS`.",
    )
    COSINE_AFTER_WARMUP: bool = _declare_value(
        Role.RECIPE,
        True,
        doc="Whether the cosine starts when the warm-up ends, rather than at epoch 0 with the "
        "warm-up rising to meet it.",
    )
    STEPS: list[float] = _declare_value(
        Role.RECIPE,
        [],
        doc="The epochs at which the `steps` policy divides the learning rate by 10.",
    )
    LR_FACTORS: dict[str, float] = _declare_value(
        Role.RECIPE,
        {},
        doc="Learning rate multipliers by module or parameter name, such as `{backbone: 0.1}`.",
    )
    LAYER_DECAY: float = _declare_number(
        Role.RECIPE,
        1,
        0.01,
        1,
        doc="The layer-wise learning rate decay: a further multiplier for each backbone layer "
        "towards the input.",
    )
    WEIGHT_DECAY: float = _declare_number(
        Role.RECIPE,
        0.05,
        doc="The weight decay, which is not applied to one-dimensional parameters.",
    )
    MOMENTUM: float = _declare_number(Role.RECIPE, 0.9, 0, 0.999, doc="The momentum of SGD.")
    NESTEROV: bool = _declare_value(Role.RECIPE, True, doc="Whether SGD uses Nesterov momentum.")
    CLIP_GRAD_L2NORM: float = _declare_number(
        Role.RECIPE, 1, doc="The maximum L2 norm of the gradient, or 0 to disable clipping."
    )


@dataclass
class BatchNorm:
    """Batch normalization."""

    NUM_BATCHES_PRECISE: int = _declare_number(
        Role.RECIPE,
        0,
        doc="The number of training batches from which the statistics are re-estimated before "
        "evaluation, or 0 to keep the running averages.",
    )
    SYNC: bool = _declare_value(
        Role.NONE,
        False,
        doc="Whether statistics are synchronized across GPUs, which blocks the host at every "
        "layer.",
    )


@dataclass
class Train:
    """Training."""

    BATCH_SIZE: int = _declare_number(
        Role.RECIPE,
        12,
        1,
        doc="The number of clips per optimizer step, over all processes and accumulation steps.",
    )
    ACCUMULATE: int = _declare_number(
        Role.NONE,
        1,
        1,
        doc="The number of micro-batches into which each batch is split for gradient "
        "accumulation, to save memory.",
    )
    CHECKPOINT_FILE_PATH: str = _declare_value(
        Role.RECIPE,
        "pretrained",
        doc="The initial weights: `pretrained`, `scratch`, or weights to fine-tune, which a run "
        "identifies by checksum and not by path.",
    )
    FREEZE_ENCODER: bool = _declare_value(
        Role.RECIPE,
        False,
        doc="Whether to freeze the encoder's tensors that were loaded from the initial weights.",
    )
    MIXED_PRECISION: bool = _declare_value(
        Role.NONE, True, doc="Whether to use bfloat16 autocast on GPUs that support it."
    )
    COMPILE: bool | None = _declare_value(
        Role.NONE,
        None,
        doc="Whether to use `torch.compile`, or null to use it only if the run is long enough to "
        "repay the compilation time.",
    )
    CHECKPOINT_MINUTES: float = _declare_number(
        Role.NONE,
        15,
        doc="The interval between checkpoints in minutes, in addition to one after every epoch.",
    )
    KEEP_CHECKPOINTS: int = _declare_number(
        Role.NONE,
        2,
        2,
        doc="The number of most recent checkpoints to keep, in addition to the best epoch's.",
    )
    RESUME_CHANGED: bool = _declare_value(
        Role.NONE,
        False,
        doc="Whether to resume although the plugin code or the labels have changed, which the "
        "weights then record.",
    )
    SELECT_METRIC: str = _declare_keyword(
        Role.RECIPE,
        "f1_full",
        doc="The validation metric that selects the best epoch, whose default means `top1` for "
        "action recognition.",
    )


@dataclass
class Test:
    """Testing."""

    BATCH_SIZE: int = _declare_number(Role.NONE, 4, 1, doc="The batch size of each process.")
    CHECKPOINT_FILE_PATH: str = _declare_value(
        Role.NONE, "", doc="The weights to test, or empty for `OUTPUT_DIR/model.safetensors`."
    )
    PROTOCOL: str = _declare_choice(
        Role.PACK | Role.SCORE,
        "paper",
        "dense",
        doc="Which frames are scored: one window of each clip (`paper`), or every frame (`dense`).",
    )
    NUM_ENSEMBLE_VIEWS: int = _declare_number(
        Role.PACK | Role.SCORE,
        1,
        1,
        100,
        doc="The number of windows per clip whose predictions are averaged in action recognition.",
    )
    ALLOW_TRAINING_CLIPS: bool = _declare_value(
        Role.NONE,
        False,
        doc="Whether to allow clips that share frames with training or validation clips, "
        "instead of raising an error.",
    )


@dataclass
class Config:
    """The settings of one run. Create it with `glc.load_config`, which validates it."""

    TASK: str = _declare_choice(
        _NETWORK | Role.PACK,
        "gaze",
        "action",
        doc="The task: gaze estimation or action recognition.",
    )
    DATA: Data = field(default_factory=Data)
    AUG: Augment = field(default_factory=Augment)
    DATA_LOADER: DataLoader = field(default_factory=DataLoader)
    MODEL: Model = field(default_factory=Model)
    MVIT: Mvit = field(default_factory=Mvit)
    BACKBONE: Backbone = field(default_factory=Backbone)
    LIVE: Live = field(default_factory=Live)
    SOLVER: Solver = field(default_factory=Solver)
    BN: BatchNorm = field(default_factory=BatchNorm)
    TRAIN: Train = field(default_factory=Train)
    TEST: Test = field(default_factory=Test)
    NUM_GPUS: int = _declare_number(
        Role.NONE,
        1,
        0,
        64,
        doc="The number of processes on this machine, each with one GPU, or 0 to use the CPU.",
    )
    RNG_SEED: int = _declare_number(
        Role.RECIPE,
        0,
        0,
        2**32 - 1,
        doc="The seed of weight initialization, data order, augmentation and dropout.",
    )
    LOG_PERIOD: int = _declare_number(
        Role.NONE, 10, 1, doc="The number of training steps between log records."
    )
    OUTPUT_DIR: str = _declare_value(
        Role.NONE, "runs/glc", doc="The directory for checkpoints, weights, logs and results."
    )
    PLUGINS: list[str] = _declare_value(
        Role.NONE,
        [],
        doc="The Python files or modules to import, which register custom components.",
    )

    @property
    def output_directory(self) -> Path:
        """OUTPUT_DIR with `~` expanded."""
        return expand_path(self.OUTPUT_DIR)

    @property
    def split_seed(self) -> int:
        """DATA.SPLIT_SEED or, if that is null, RNG_SEED."""
        return self.RNG_SEED if self.DATA.SPLIT_SEED is None else self.DATA.SPLIT_SEED


def iterate_keys(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Yield (dotted key, value, dataclass field) for each key of a config or section."""
    for key_field in fields(section):
        value = getattr(section, key_field.name)
        if is_dataclass(value):
            yield from iterate_keys(value, f"{prefix}{key_field.name}.")
        else:
            yield prefix + key_field.name, value, key_field


def flatten_config(cfg: Config) -> dict[str, Any]:
    """Return the value of each dotted key."""
    return {key: value for key, value, _ in iterate_keys(cfg)}


DEFAULTS = flatten_config(Config())
FIELDS = {key: key_field for key, _, key_field in iterate_keys(Config())}
# The keys of DATA that each of DATA.SOURCES sets.
SOURCE_KEYS = [key.name for key in fields(Data) if key.metadata["role"] & Role.SOURCE]


def get_role_values(cfg: Config, role: Role) -> dict[str, Any]:
    """Return the values of the keys that have `role`, or any of several roles joined by `|`."""
    values = {
        key: value for key, value, field in iterate_keys(cfg) if field.metadata["role"] & role
    }
    if "DATA.SOURCES" in values:  # a source's own keys have their roles too
        omitted = [name for name in SOURCE_KEYS if f"DATA.{name}" not in values]
        values["DATA.SOURCES"] = {
            source: {name: value for name, value in entries.items() if name not in omitted}
            for source, entries in cfg.DATA.SOURCES.items()
        }
    return values


def diff_configs(old: Config, new: Config, role: Role, ignore: Iterable[str] = ()) -> list[str]:
    """Describe each key with `role` that differs between two configs.

    Args:
        old: The config stored with weights or results.
        new: The config to compare with it.
        role: Which keys to compare.
        ignore: Keys to leave out.
    """
    new_values = get_role_values(new, role)
    return [
        f"{key} is {old_value} in the stored config and {new_values[key]} in this one"
        for key, old_value in get_role_values(old, role).items()
        if key not in ignore and old_value != new_values[key]
    ]


def record_origins(cfg: Config, origins: dict[str, Origin]) -> None:
    """Attach `origins` to `cfg` outside its fields, so that they are neither compared nor saved."""
    vars(cfg)["_origins"] = {
        key: (origins.get(key, Origin.DEFAULT), repr(value))
        for key, value in flatten_config(cfg).items()
    }


def get_origins(cfg: Config) -> dict[str, Origin]:
    """Return where each key was set. A key that was modified after loading is an override."""
    defaults = {key: (Origin.DEFAULT, repr(value)) for key, value in DEFAULTS.items()}
    values = flatten_config(cfg)
    return {
        key: origin if loaded_repr == repr(values[key]) else Origin.OVERRIDE
        for key, (origin, loaded_repr) in vars(cfg).get("_origins", defaults).items()
    }

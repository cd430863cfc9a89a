"""The base classes that every model implements, the model registry, and helpers for models.

Every model takes RGB video (B, 3, T, H, W), as uint8 or as float in [0, 1], and normalizes it
itself.
"""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from glc.config import Config
from glc.errors import GlcError, format_suggestion
from glc.metrics.heatmaps import make_gaze_labels
from glc.models.gaze_loss import Loss, compute_gaze_loss
from glc.provenance import Provenance
from glc.registry import Registry
from glc.structures import Batch

if TYPE_CHECKING:
    from glc.datasets.dataset import ClipDataset
    from glc.datasets.sampling import Window
    from glc.models.timm_backbone import TimmBackbone

# On the logarithm of a heatmap's sum. Rounding to bfloat16 alone shifts it by up to 0.06.
NORMALIZATION_TOLERANCE = 0.1


class Checkpointable(nn.Module):
    """A module whose `forward` uses activation checkpointing when `grad_checkpointing` is set."""

    grad_checkpointing = False


class VideoModel(nn.Module):
    """The base class of all models. The engine uses a model only through these hooks.

    Attributes:
        provenance: What the loaded weights were trained on.
        rate_factors: The model's defaults for SOLVER.LR_FACTORS: learning rate multipliers, by
            module or parameter name.
        trains_every_parameter: False if a step can leave a trainable parameter without a gradient.
        requires_training: False for a method with nothing to learn, such as GBVS.
        reads_external_files: True if the output depends on files other than the video.
        has_pretrained_backbone: Set automatically if `download_trunk` is overridden.
    """

    _cfg: Config | None = None
    provenance = Provenance()
    rate_factors: Mapping[str, float] = {}
    trains_every_parameter = True
    requires_training = True
    reads_external_files = False
    has_pretrained_backbone = False

    def __init_subclass__(cls) -> None:
        """Derive capability flags from the overridden hooks, so that plugins need not set both."""
        super().__init_subclass__()
        cls.has_pretrained_backbone = cls.download_trunk is not VideoModel.download_trunk

    @property
    def has_config(self) -> bool:
        """Whether `cfg` is set."""
        return self._cfg is not None

    @property
    def cfg(self) -> Config:
        """The config that `build_model` built this model from, which is saved with its weights."""
        if self._cfg is None:
            raise AttributeError("The model has no config. Build it with glc.build_model(cfg).")
        return self._cfg

    @cfg.setter
    def cfg(self, cfg: Config | None) -> None:
        self._cfg = cfg

    def forward_inputs(self, video: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return `self(video, inputs)`, or `self(video)` if there are no extra inputs."""
        return self(video, inputs) if inputs else self(video)

    def forward_batch(self, batch: Batch) -> Tensor:
        """Call the model on the batch's video and extra inputs."""
        return self.forward_inputs(batch.video, batch.inputs)

    def loss(self, batch: Batch) -> Loss:
        """Return one loss per clip, (B,), or a dict of such terms, which are summed and logged."""
        raise NotImplementedError

    def training_set(self, dataset: "ClipDataset") -> "ClipDataset":
        """Return the dataset to train on: by default, `dataset` itself.

        Override it to reject unsuitable clips, or to add inputs as `Batch.extras`.
        """
        return dataset

    def begin_epoch(self, epoch: int) -> None:
        """Prepare for an epoch, for example by switching between training stages.

        It is called after `train()` at the start of each epoch, and when a run resumes.

        Args:
            epoch: The epoch's index, from 0.
        """

    def fit(self, dataset: "ClipDataset") -> None:
        """Fit whatever is not learned by gradient descent. It is called after the last epoch.

        Args:
            dataset: The training clips, without augmentation.
        """

    def download_trunk(self) -> Mapping[str, Tensor] | None:
        """Download the backbone's pretrained state dict, or return None if there is none.

        It is passed to `import_trunk` when TRAIN.CHECKPOINT_FILE_PATH is "pretrained".
        """
        return None

    def import_trunk(self, tensors: Mapping[str, Tensor]) -> str:
        """Load pretrained backbone weights, and return a one-line summary for the log.

        Args:
            tensors: A state dict with its publisher's key names, from `download_trunk` or from
                the file TRAIN.CHECKPOINT_FILE_PATH.
        """
        raise GlcError(
            "its keys do not match this model, which has no `import_trunk` method to convert them."
        )

    def convert_initial_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adapt the state dict that fine-tuning starts from. It is called after `training_set`."""
        return tensors

    def resize_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adapt a state dict that was trained at another input size to this model's."""
        return tensors

    def get_encoder(self) -> nn.Module | None:
        """Return the module that TRAIN.FREEZE_ENCODER freezes: by default, `self.encoder`."""
        return dict(self.named_children()).get("encoder")

    def get_backbone_layers(self) -> list[list[nn.Parameter]]:
        """Return each backbone layer's parameters, input first, for SOLVER.LAYER_DECAY."""
        return []

    def get_frozen_backbone(self) -> "TimmBackbone | None":
        """Return the per-frame backbone whose output can be cached as `Batch.features`."""
        return None

    def get_checkpointable_modules(self) -> list[Checkpointable]:
        """Return the modules that support activation checkpointing."""
        return [module for module in self.modules() if isinstance(module, Checkpointable)]

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Turn activation checkpointing on or off in all modules that support it."""
        for module in self.get_checkpointable_modules():
            module.grad_checkpointing = enable


class GazeModel(VideoModel):
    """The base class of gaze models. A subclass needs only `forward`.

    `forward` maps RGB video (B, 3, T, H, W), uint8 or float in [0, 1], to log-probabilities
    (B, T, h, w) that are normalized over each frame. With DATA.INPUTS it is called as
    `forward(video, inputs)`, with float32 tensors (B, T, ...) by name.

    Prediction and streaming call `encode_frames` once per frame, and `from_encoded` once per
    window. A model with per-frame computation overrides both, so that overlapping windows share
    it. `forward` must equal their composition. With DATA.INPUTS, only `forward` is called.

    Attributes:
        causal: True if no output frame depends on a later input frame. Each frame is then
            predicted from the window that ends at it.
        has_frame_encoder: Set automatically if `encode_frames` and a method that decodes its
            output are overridden.
        uses_windows: Set automatically if `predict_windows` is overridden.
    """

    causal = False
    has_frame_encoder = False
    uses_windows = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        has_decoder = (
            cls.from_encoded is not GazeModel.from_encoded
            or cls.decode_last_frame is not GazeModel.decode_last_frame
        )
        cls.has_frame_encoder = has_decoder and cls.encode_frames is not GazeModel.encode_frames
        cls.uses_windows = cls.predict_windows is not GazeModel.predict_windows

    def loss(self, batch: Batch) -> Loss:
        """Return each clip's loss (B,): by default, MODEL.LOSS_FUNC averaged over its frames.

        An override may return a dict of such terms, which are summed and logged.
        """
        log_probabilities = self.forward_batch(batch)
        return compute_gaze_loss(self.cfg, log_probabilities, batch)

    def encode_frames(self, frames: Tensor) -> Tensor:
        """Return an encoding (N, ...) that depends on each frame alone: by default, the frame.

        Args:
            frames: RGB (N, 3, H, W), uint8 or float in [0, 1].
        """
        return frames

    def from_encoded(self, encoded: Tensor) -> Tensor:
        """Return log-probabilities (B, T, h, w) for windows of encoded frames.

        Args:
            encoded: The output of `encode_frames`, stacked into windows (B, T, ...).
        """
        return self(encoded.transpose(1, 2))

    def decode_last_frame(self, encoded: Tensor) -> Tensor:
        """Return the last frame (B, h, w) of `from_encoded`. Override it to skip the others."""
        return self.from_encoded(encoded)[:, -1]

    def predict_batch(self, batch: Batch, windows: Sequence["Window"]) -> Tensor:
        """Return the log-probabilities (B, T, h, w) that the `paper` protocol scores."""
        return self.predict_with_inputs(batch.video, windows, batch.inputs)

    def predict_with_inputs(
        self, video: Tensor, windows: Sequence["Window"], inputs: Mapping[str, Tensor]
    ) -> Tensor:
        """Return `predict_windows` or, if there are extra inputs (B, T, ...), `forward`."""
        return self(video, inputs) if inputs else self.predict_windows(video, windows)

    def predict_windows(self, video: Tensor, windows: Sequence["Window"]) -> Tensor:
        """Return the log-probabilities (B, T, h, w) to score: by default, `self(video)`.

        Args:
            video: RGB (B, 3, T, H, W).
            windows: The clip, frame indices and view of each of the B samples, for a model that
                looks up files by frame.
        """
        return self(video)


# Each built-in model's module is imported, and so registers it, when its name is first looked up.
MODELS: Registry[Callable[[Config], VideoModel]] = Registry(
    "MODEL.MODEL_NAME",
    {
        "glc": "glc.models.builders",
        "glc_action": "glc.models.builders",
        "glc_live": "glc.models.builders",
        "center_prior": "glc.baselines.center_prior",
        "gbvs": "glc.baselines.gbvs",
        "egogaze": "glc.baselines.egogaze",
        "attention_transition": "glc.baselines.attention_transition",
        "external": "glc.baselines.external",
        "i3d_r50": "glc.baselines.i3d",
        "simplegaze": "glc.baselines.two_stream",
        "deep_gaze": "glc.baselines.two_stream",
        "gaze_mle": "glc.baselines.two_stream",
        "joint_learning": "glc.baselines.two_stream",
    },
)
register_model = MODELS.register


def get_model_args(cfg: Config, constructor: Callable[..., Any]) -> dict[str, Any]:
    """Return MODEL.ARGS, after validating it against the keyword-only parameters of `constructor`.

    A parameter with a numeric or boolean default accepts only a number or a boolean, and one with
    a string default does not accept those.
    """
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(constructor).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    for name, value in cfg.MODEL.ARGS.items():
        if name not in defaults:
            hint = (
                format_suggestion(name, defaults) or f" It takes {', '.join(defaults) or 'none'}."
            )
            raise GlcError(f"MODEL.ARGS.{name} is not an argument of {cfg.MODEL.MODEL_NAME}.{hint}")
        if isinstance(defaults[name], int | float) and not isinstance(value, int | float):
            raise GlcError(
                f"MODEL.ARGS.{name} is '{value}', but must be of type "
                f"{type(defaults[name]).__name__}, like its default {defaults[name]}."
            )
        if isinstance(defaults[name], str) and isinstance(value, int | float):
            raise GlcError(
                f"MODEL.ARGS.{name} must be a string, but YAML reads it as {value}. Enclose it in "
                "quotes, which the shell must pass on."
            )
    return cfg.MODEL.ARGS


def check_takes_inputs(model: nn.Module, names: Sequence[str]) -> None:
    """Raise unless `model` can be called with the extra inputs `names`, or without if none."""
    class_name = type(model).__name__
    signature = inspect.signature(model.forward)
    try:
        signature.bind(*(["video", "inputs"] if names else ["video"]))
    except TypeError:
        if names or "inputs" in signature.parameters:
            raise GlcError(
                f"DATA.INPUTS is {list(names)}, but the `forward` of {class_name} takes "
                f"({', '.join(signature.parameters)}). A model has `forward(video, inputs)` if "
                "and only if it uses extra inputs."
            ) from None
    if not names or not isinstance(model, VideoModel):
        return
    for hook in ("loss", "predict_batch", "predict_windows"):
        owner = next((cls for cls in type(model).__mro__ if hook in vars(cls)), GazeModel)
        if owner.__name__ in ("GazeModel", "ActionModel"):
            continue
        # A plugin's `loss` and `predict_batch` receive the inputs in their batch.
        if owner.__module__.startswith("glc.") or hook == "predict_windows":
            raise GlcError(
                f"DATA.INPUTS is {list(names)}, but {class_name} has `{owner.__name__}.{hook}`, "
                "which does not pass them to `forward`. Subclass glc.GazeModel, and use this "
                "network as a submodule."
            )


def to_unit_range(video: Tensor) -> Tensor:
    """Convert uint8 RGB to float in [0, 1]. Float input is returned unchanged."""
    return video / 255 if video.dtype == torch.uint8 else video


def normalise(video: Tensor) -> Tensor:
    """Normalize with the Kinetics mean (0.45) and standard deviation (0.225).

    Args:
        video: RGB of any shape, uint8 or float in [0, 1].
    """
    return (to_unit_range(video) - 0.45) / 0.225


def log_softmax_per_frame(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Return float32 log-probabilities (B, T, h, w), normalized over each frame.

    Args:
        logits: (B, T, h, w), of any floating-point dtype.
        temperature: Divides the logits before the softmax.
    """
    return (logits.float().flatten(2) / temperature).log_softmax(2).view(logits.shape)


def points_to_log_probabilities(gaze: Tensor, grid: Sequence[int]) -> Tensor:
    """Return log-probabilities (..., h, w): the label Gaussian at each point, or uniform for NaN.

    Args:
        gaze: Points (..., 2), as (x, y) in [0, 1].
        grid: The heatmap size (h, w).
    """
    return (make_gaze_labels(gaze, grid) + 1e-12).log()


def get_model_device(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter or buffer, or the CPU if it has none."""
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Enter eval mode without gradients, and restore each submodule's mode on exit."""
    training_modules = [module for module in model.modules() if module.training]
    if training_modules:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training_modules:
            module.training = True


@contextmanager
def _preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and PyTorch on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def check_output_shape(output: object, leading_shape: Sequence[int]) -> None:
    """Raise unless a gaze model's `output` is a tensor of shape (*leading_shape, h, w)."""
    if isinstance(output, Tensor) and output.shape[:-2] == tuple(leading_shape):
        return
    actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
    raise GlcError(
        f"The gaze model returned {actual}, but must return log-probabilities of shape "
        f"({', '.join(map(str, leading_shape))}, h, w): one heatmap for each frame."
    )


def check_normalized(log_probabilities: Tensor) -> None:
    """Raise unless each heatmap of (..., h, w) sums to 1. Callers handle NaN as divergence."""
    log_sums = log_probabilities.float().logsumexp((-2, -1))
    invalid = log_sums[log_sums.abs() > NORMALIZATION_TOLERANCE]
    if len(invalid):
        raise GlcError(
            "The gaze model must return log-probabilities, not logits or probabilities, but "
            f"exp(output) sums to {float(invalid[0].exp()):.4g} over a frame instead of 1. For "
            "logits (B, T, h, w), return logits.flatten(2).log_softmax(2).view_as(logits)."
        )


def check_model_output(model: VideoModel, batch: Batch) -> None:
    """Raise unless a gaze model's `forward` returns normalized log-probabilities (B, T, h, w).

    It changes no random state, BatchNorm statistic or training flag. It does nothing for an action
    model, a batch of cached features, or a model that has only `predict_windows`.

    Args:
        model: The model, in any mode.
        batch: A batch on any device, of which at most two clips are used.
    """
    if not isinstance(model, GazeModel) or batch.features.numel():
        return
    if model.uses_windows and type(model).forward is GazeModel.forward:
        return
    device = get_model_device(model)
    batch = batch.map_tensors(lambda tensor: tensor[:2].to(device))
    with _preserve_random_state(device), evaluation_mode(model):
        outputs = [model.forward_batch(batch)]
        if type(model).loss is GazeModel.loss:  # which takes the output in training mode
            model.training = True  # but not its submodules, whose statistics must not change
            try:
                outputs.append(model.forward_batch(batch))
            finally:
                model.training = False
    torch.clear_autocast_cache()  # weights that were cast without gradients must not be reused
    for output in outputs:
        check_output_shape(output, batch.frames.shape[:2])
        check_normalized(output)

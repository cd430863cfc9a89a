"""The entry points `test` and `evaluate`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from glc.config import Config, override_config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip, Split, hash_names
from glc.datasets.inputs import get_input_ids
from glc.datasets.splits import find_published_split, get_clip_ids
from glc.device import reuse_freed_memory
from glc.distributed import DistributedContext, init_distributed
from glc.engine.calibration import apply_calibration
from glc.engine.checkpointer import Checkpointer, get_environment_info
from glc.engine.clip_history import check_overlap, upgrade_clip_history
from glc.engine.evaluators import Metrics, build_evaluator
from glc.engine.results import RESULTS_VERSION, Result, check_results_writable
from glc.errors import GlcError, format_names
from glc.inference.loading import copy_as_float32
from glc.models.builders import build_model
from glc.models.interface import (
    GazeModel,
    VideoModel,
    check_takes_inputs,
    evaluation_mode,
    get_model_device,
    log_softmax_per_frame,
    to_unit_range,
)
from glc.ownership import stage_files
from glc.provenance import Provenance
from glc.weights import Weights, apply_resized_weights, check_same_architecture, read_weights
from glc.weights.pretrained import diff_input_settings, resolve_test_config
from glc.weights.serialization import get_current_provenance

# With more skipped clips, a split is not the published one. A format 1 pack may lack far more.
MAX_SKIPPED_FRACTION = 0.01
# A map within [0, 1] may exceed that range by rounding: to the next bfloat16 after 1, for example.
MAX_PROBABILITY = 1.01
ROUNDING_BELOW_ZERO = 1e-5  # as a fraction of the maximum
OutputKind = Literal["logits", "probabilities"]


def test(cfg: Config, index: DatasetIndex | None = None) -> Metrics:
    """Score trained weights on the test split, print a summary and write the result.

    The result goes to OUTPUT_DIR/results/<protocol>-<hash>, and is copied to OUTPUT_DIR. Input
    settings are read from the weights, except for those that `cfg` sets as overrides.

    Args:
        cfg: The config. The weights are TEST.CHECKPOINT_FILE_PATH, or else
            OUTPUT_DIR/model.safetensors. TEST.PROTOCOL selects the protocol.
        index: Splits that have already been read, to avoid reading them again.

    Returns:
        The contents of metrics.json, which docs/scoring.md describes.

    Raises:
        GlcError: If the weights are missing, a test clip is unreadable, or a test clip shares a
            frame with a training or validation clip and TEST.ALLOW_TRAINING_CLIPS is false.
    """
    reuse_freed_memory()
    index = index or DatasetIndex()
    with init_distributed(cfg) as context:
        result, split = run_test(cfg, index, context)
        if context.is_main:
            print(build_evaluator(result.test_cfg, index).format_metrics(result.metrics))
            for warning in format_warnings(result.metrics):
                print(warning)
            if split.skipped:
                print(f"Skipped {len(split.skipped)} clip(s): {split.skipped[0].message}.")
            if result.metrics["split"] is None:
                print(
                    "This is not a published split: do not compare these scores with the paper's."
                )
            print(f"Results are in {result.run_directory}")
        return result.metrics


def evaluate(
    model: nn.Module,
    cfg: Config | None = None,
    split: str = "test",
    output: OutputKind | None = None,
) -> Metrics:
    """Score a model on its own device, in one process, without writing any file.

    Args:
        model: A GLC model, whose input settings apply as in `test`, or any module. A plain module
            gets float video (B, 3, T, H, W) in [0, 1], and then any DATA.INPUTS as a dict. It
            returns logits, log-probabilities or probabilities (B, T, h, w), or class logits
            (B, classes) for TASK action. The model's training mode is restored afterwards. A
            model cast to another dtype runs in float32.
        cfg: The config that selects the data and the protocol. Defaults to `model.cfg`.
        split: "train", "val" or "test". No split is augmented.
        output: What a plain gaze module returns: "logits", which includes log-probabilities, or
            "probabilities", which are divided by each frame's sum. By default it is
            "probabilities" for integers, or if the first batch lies within [0, 1], and then
            every batch must agree.

    Returns:
        The metrics and the description of the split, under the keys of metrics.json.

    Raises:
        GlcError: If there is no config, the split is empty, the output has the wrong shape, or
            "val" or "test" has training clips and TEST.ALLOW_TRAINING_CLIPS is false.
    """
    if output not in (None, "logits", "probabilities"):
        raise GlcError(f"`output` must be 'logits' or 'probabilities', but got {output!r}.")
    train_cfg = model.cfg if isinstance(model, VideoModel) and model.has_config else None
    cfg = resolve_test_config(cfg, train_cfg) if cfg and train_cfg else cfg or train_cfg
    if cfg is None:
        raise GlcError(f"`cfg` is required, since this {type(model).__name__} has no config.")
    if output and (isinstance(model, VideoModel) or cfg.TASK != "gaze"):
        raise GlcError("`output` applies only to a plain module with TASK gaze.")
    index = DatasetIndex()
    evaluator = build_evaluator(cfg, index)
    provenance = model.provenance if isinstance(model, VideoModel) else Provenance()
    history = get_current_provenance(model) if isinstance(model, VideoModel) else provenance
    if split == "val":  # the validation threshold was selected on these clips
        provenance = replace(provenance, validation=None)
    if split == "train":
        cfg = override_config(cfg, ["TEST.ALLOW_TRAINING_CLIPS", True])
    model = copy_as_float32(model)
    with _adapt_model(model, cfg, output) as video_model, evaluation_mode(video_model):
        dataset = index.build_dataset(cfg, split, augment=False)
        if not dataset.clips:
            raise GlcError(
                "The dataset has no 'val' clips. Train with DATA.VAL_FRACTION to hold some out."
            )
        history = upgrade_clip_history(index, cfg, train_cfg, history)
        metadata = describe_test_split(cfg, dataset.split) | {
            "departures": diff_input_settings(cfg, train_cfg or cfg),
            **check_overlap(cfg, history, dataset.clips, split),
        }
        context = DistributedContext(get_model_device(video_model))
        evaluation = evaluator.run_model(video_model, dataset, context)
        metrics = evaluator.reduce_sums(evaluation.sums, dataset, provenance) | metadata
        apply_calibration(cfg, history, dataset.clips, split, evaluation, metrics)
        return metrics


def run_test(cfg: Config, index: DatasetIndex, context: DistributedContext) -> tuple[Result, Split]:
    """Run `test` in an existing process group, without printing. Only rank 0 writes the result."""
    model, weights = load_test_model(cfg)
    cfg = model.cfg
    evaluator = build_evaluator(cfg, index)
    with context.main_process_first():
        if context.is_main:
            check_results_writable(cfg)
        dataset = index.build_dataset(cfg, "test")
        metadata = _describe_model(model, weights) | describe_test_split(cfg, dataset.split)
        metadata |= check_test_overlap(index, model, weights, dataset.clips)
    checksums = (metadata["weights_checksum"], metadata["labels_checksum"])
    context.check_equal_across_ranks("weights or test clips", checksums)

    evaluation = evaluator.run_model(model.to(context.device), dataset, context)
    metrics = evaluator.reduce_sums(evaluation.sums, dataset, weights.provenance) | metadata
    evaluation = apply_calibration(
        cfg, weights.provenance, dataset.clips, "test", evaluation, metrics
    )
    result = Result.create(cfg, metrics["protocol"], metrics, evaluation.sums, dataset.clips)
    if context.is_main:
        with stage_files(result.directory) as staging_directory:
            evaluator.write_report(staging_directory, model, dataset, evaluation, metrics, context)
        result.write(dataset.clips)
        Checkpointer(cfg.OUTPUT_DIR).publish_result(result.directory)
    return result, dataset.split


def load_test_model(cfg: Config) -> tuple[VideoModel, Weights]:
    """Return the model in eval mode, and its weights, whose input settings are in `model.cfg`."""
    checkpointer = Checkpointer(cfg.OUTPUT_DIR)
    if not cfg.TEST.CHECKPOINT_FILE_PATH and not checkpointer.model_path.exists():
        model = build_model(cfg)
        if not model.state_dict():  # it needs no training
            return model.eval(), Weights(Path(), {}, cfg)
        checkpoints = checkpointer.list_checkpoints()
        example = f", such as {checkpoints[0]}" if checkpoints else ""
        raise GlcError(
            f"There are no weights to test: {checkpointer.model_path} does not exist. Finish "
            f"training, or set TEST.CHECKPOINT_FILE_PATH to a weights file{example}."
        )
    weights = read_weights(cfg.TEST.CHECKPOINT_FILE_PATH or checkpointer.model_path, cfg)
    check_same_architecture(weights, cfg)
    model = build_model(resolve_test_config(cfg, weights.get_config()))
    apply_resized_weights(model, weights)
    return model.eval(), weights


def describe_test_split(cfg: Config, split: Split) -> Metrics:
    """Return the keys of metrics.json that describe the scored clips."""
    cameras = [repr(clip.camera) for clip in split.clips if clip.camera]
    is_complete = len(split.skipped) <= MAX_SKIPPED_FRACTION * len(split.clips)
    return {
        "dataset": cfg.DATA.DATASET,
        "synthetic": split.is_synthetic,
        "split": find_published_split("test", split.names_checksum) if is_complete else None,
        "split_checksum": split.names_checksum,
        "labels_checksum": split.labels_checksum,
        "videos_checksum": hash_names(
            [*get_clip_ids(split.clips), *cameras, *get_input_ids(split.clips)]
        ),
        "skipped_clips": len(split.skipped),
        "remarks": split.warnings,
    }


def _describe_model(model: VideoModel, weights: Weights) -> Metrics:
    """Return the keys of metrics.json that describe the model and the environment."""
    split_checksum = weights.provenance.train_split_checksum
    return {
        "version": RESULTS_VERSION,
        "task": model.cfg.TASK,
        "model": model.cfg.MODEL.MODEL_NAME,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "seed": weights.get_config().RNG_SEED,
        "weights": str(weights.path) if weights.tensors else None,
        "weights_checksum": weights.checksum,
        "train_split": split_checksum and find_published_split("train", split_checksum),
        "departures": diff_input_settings(model.cfg, weights.get_config()),
        **get_environment_info(),
    }


def format_warnings(metrics: Metrics) -> list[str]:
    """Return a line for each data warning, changed input setting and overlap in a result."""
    lines = list(metrics["remarks"])
    for key, values in metrics["departures"].items():
        lines.append(
            f"{key} was {values['tested']} in this test, and {values['trained']} in training."
        )
    published = metrics.get("published_overlap")
    published_count = published["clips"] if published else 0
    if published:
        lines.append(
            f"As the split was published, {published_count} of these clips share frames with "
            f"training clips, and {published['contained_clips']} lie wholly inside them."
        )
    if metrics["training_clips"] is None:
        lines.append("Some clips that influenced the weights are unknown, so overlap is possible.")
    elif metrics["training_clips"] > published_count:
        lines.append(
            f"{metrics['training_clips'] - published_count} of these clips were trained on or "
            "used for validation, so the scores are inflated."
        )
    if participants := metrics.get("shared_participants"):
        lines.append(
            f"The weights' training data also has participants named {format_names(participants)}. "
            "Scores for a new participant may be lower."
        )
    return lines


def check_test_overlap(
    index: DatasetIndex, model: VideoModel, weights: Weights, clips: Sequence[Clip]
) -> Metrics:
    """Return the result of `check_overlap` for test clips and a weights file."""
    cfg = model.cfg
    if not weights.tensors:
        overlap_count = None if model.reads_external_files else 0  # their origin is unknown
        return {
            "training_clips": overlap_count,
            "published_overlap": None,
            "shared_participants": [],
        }
    provenance = upgrade_clip_history(index, cfg, weights.cfg, weights.provenance)
    return check_overlap(cfg, provenance, clips, "test")


class ModuleAdapter(GazeModel):
    """Gives a plain `nn.Module` the interface of a GLC model, and checks its output shape."""

    def __init__(self, module: nn.Module, cfg: Config, output: OutputKind | None = None) -> None:
        super().__init__()
        self.module = module
        self.cfg = cfg
        self.declared_kind = output
        self.inferred_kind: OutputKind | None = None

    def forward(self, video: Tensor, *inputs: Mapping[str, Tensor]) -> Tensor:
        """Return log-probabilities (B, T, h, w), or logits (B, classes) for TASK action."""
        batch_size, _, frame_count, _, _ = video.shape
        output = self.module(to_unit_range(video), *inputs)
        shape = tuple(output.shape) if isinstance(output, Tensor) else ()
        if self.cfg.TASK == "action":
            expected = f"({batch_size}, {self.cfg.MODEL.NUM_CLASSES})"
            if shape == (batch_size, self.cfg.MODEL.NUM_CLASSES):
                return output
        else:
            expected = f"({batch_size}, {frame_count}, h, w)"
            if shape[:-2] == (batch_size, frame_count):
                return self._convert_to_log_probabilities(output)
        raise GlcError(
            f"{type(self.module).__name__} returned {shape or type(output).__name__} for video of "
            f"shape {tuple(video.shape)}, but must return a tensor of shape {expected}."
        )

    def _infer_output_kind(self, output: Tensor) -> OutputKind:
        """Classify a batch by its range, and raise if an earlier batch was classified otherwise."""
        minimum = output.min().item()
        maximum = output.max().item()
        if not minimum < maximum:  # a constant map is uniform either way, and NaN has no range
            return "logits"
        is_in_unit_range = minimum >= -ROUNDING_BELOW_ZERO * maximum and maximum <= MAX_PROBABILITY
        kind: OutputKind = "probabilities" if is_in_unit_range else "logits"
        self.inferred_kind = self.inferred_kind or kind
        if kind != self.inferred_kind:
            raise GlcError(
                f"{type(self.module).__name__} returned {self.inferred_kind} for the first batch, "
                f"but a later batch ranges from {minimum:.3g} to {maximum:.3g}, which suggests "
                f'{kind}. Pass output="logits" or output="probabilities".'
            )
        return kind

    def _convert_to_log_probabilities(self, output: Tensor) -> Tensor:
        """Normalize logits, log-probabilities or non-negative maps (B, T, h, w)."""
        kind = self.declared_kind
        if kind is None:  # an integer map, such as a uint8 image, is never logits
            kind = (
                self._infer_output_kind(output) if output.is_floating_point() else "probabilities"
            )
        output = output.float()
        if kind == "logits":
            return log_softmax_per_frame(output)
        if output.min() < -ROUNDING_BELOW_ZERO * output.max():
            raise GlcError(
                f'`output` is "probabilities", but {type(self.module).__name__} returned the '
                f"negative value {output.min().item():.3g}."
            )
        scaled = output.clamp_min(0) / output.amax((2, 3), keepdim=True).clamp_min(1e-30)
        return log_softmax_per_frame((scaled + 1e-12).log())  # as for external heatmaps


@contextmanager
def _adapt_model(model: nn.Module, cfg: Config, output: OutputKind | None) -> Iterator[VideoModel]:
    """Yield `model` as a `VideoModel` that has a config, and restore it afterwards."""
    if cfg.DATA.INPUTS:
        check_takes_inputs(model, cfg.DATA.INPUTS)
    if not isinstance(model, VideoModel):
        yield ModuleAdapter(model, cfg, output)
    elif isinstance(model, GazeModel) != (cfg.TASK == "gaze"):
        raise GlcError(f"TASK is {cfg.TASK}, but {type(model).__name__} is not a model for it.")
    elif model.has_config:
        yield model
    else:
        model.cfg = cfg
        try:
            yield model
        finally:
            model.cfg = None

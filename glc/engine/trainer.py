"""The training loop, for every task and model. Start reading at `Trainer.train_step`."""

import logging
import math
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from glc.config import Config, Role, get_role_values
from glc.datasets.batch_sampler import ResumableBatchSampler
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Severity
from glc.datasets.feature_cache import FeatureCache, FeatureDataset
from glc.datasets.loader import load_batches
from glc.datasets.mixture import get_source_shares
from glc.distributed import DistributedContext, init_distributed
from glc.engine.calibration import calibrate_on_validation
from glc.engine.checkpointer import Checkpointer
from glc.engine.compiler import select_compiler_stance, should_compile
from glc.engine.evaluators import Metrics, build_evaluator
from glc.engine.fault_tolerance import (
    ErrorBudget,
    RunningStatsBackup,
    TrainingInterrupted,
    catch_stop_signals,
)
from glc.engine.initialization import (
    check_gpu,
    freeze_encoder,
    initialize_run,
    resolve_training_config,
    resume_run,
)
from glc.engine.memory import configure_activation_checkpointing, configure_allocator
from glc.engine.optimizer import (
    build_optimizer,
    get_learning_rate,
    get_optimizer_state,
    load_optimizer_state,
    set_learning_rate,
    step_if_finite,
)
from glc.engine.run_logger import RunLogger, StepResult, TrainMeter
from glc.engine.signature import RunSignature
from glc.engine.summary import format_value
from glc.errors import GlcError
from glc.fileio import lock_directory
from glc.models.builders import build_model
from glc.models.gaze_loss import check_extra_losses_applied, check_losses_registered
from glc.models.interface import VideoModel, check_model_output
from glc.structures import Batch
from glc.weights import apply_weights, read_weights
from glc.weights.tensor_file import hash_tensors

log = logging.getLogger(__name__)
BatchIterator = Generator[tuple[Batch, dict[int, str]]]  # with the read errors, by clip index
UNNAMED_LOSS = ""


class LossModule(nn.Module):
    """Exposes `model.loss` as `forward`, which is what DDP and `torch.compile` wrap."""

    def __init__(self, model: VideoModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return each loss term, summed over the clips."""
        loss = self.model.loss(batch)
        terms = loss if isinstance(loss, dict) else {UNNAMED_LOSS: loss}
        check_extra_losses_applied(self.model.cfg, terms)
        return {name: (term * batch.weight).sum() for name, term in terms.items()}


class Trainer:
    """Trains one run in OUTPUT_DIR, resuming from its latest checkpoint.

    The data order, augmentation, dropout and learning rate are all functions of the step number,
    so a checkpoint needs no random state. Validation follows the checkpoint, and is repeated if
    it is interrupted.
    """

    def __init__(self, cfg: Config, context: DistributedContext, index: DatasetIndex) -> None:
        self.context = context
        self.checkpointer = Checkpointer(cfg.OUTPUT_DIR)
        self.logger: RunLogger | None = None  # only on the main process, during `run`

        with context.main_process_first():
            cfg, initial_weights = resolve_training_config(cfg)
            self.cfg = cfg
            torch.manual_seed(cfg.RNG_SEED)
            self.model = build_model(cfg)
            self.train_dataset = self.model.training_set(index.build_dataset(cfg, "train"))
            self.val_dataset = index.build_dataset(cfg, "val")
            self.evaluator = build_evaluator(cfg, index, protocol="paper")
            self.selection_metric = self.evaluator.get_selection_metric(self.val_dataset)
            self.sampler = ResumableBatchSampler(
                len(self.train_dataset),
                cfg.TRAIN.BATCH_SIZE,
                cfg.RNG_SEED,
                shares=get_source_shares(cfg, self.train_dataset.clips),
                sources=[clip.source for clip in self.train_dataset.clips],
            )
            is_trainable = any(parameter.requires_grad for parameter in self.model.parameters())
            epoch_count = cfg.SOLVER.MAX_EPOCH if is_trainable else 0
            self.total_steps = epoch_count * self.sampler.steps_per_epoch

            split = self.train_dataset.split
            val_split = self.val_dataset.split
            signature = RunSignature.from_splits(cfg, split, val_split)
            checkpoint = self.checkpointer.load_latest(
                signature, self.total_steps, cfg.TRAIN.RESUME_CHANGED
            )
            self.is_finished = bool(checkpoint and checkpoint.path == self.checkpointer.model_path)
            if checkpoint is None:
                self.state, self.provenance = initialize_run(
                    self.model, index, split, val_split, signature, initial_weights
                )
            elif self.is_finished:
                self.state = checkpoint.train_state
                self.provenance = checkpoint.provenance
            else:
                self.state, self.provenance = resume_run(
                    self.model, index, split, val_split, signature, checkpoint
                )

        self._check_ranks_agree()
        self.error_budget = ErrorBudget(self.train_dataset, self.total_steps, self.state)
        self._prepare_model()
        self.optimizer = build_optimizer(self.model, cfg.SOLVER)
        if checkpoint is not None:
            load_optimizer_state(self.optimizer, self.model, checkpoint.optimizer_state)
        self.last_save_time = time.monotonic()
        self.first_step = self.state.step

    @property
    def epoch(self) -> float:
        """The number of completed epochs, with a fraction."""
        return self.state.step / self.sampler.steps_per_epoch

    def run(self) -> Path:
        """Train to SOLVER.MAX_EPOCH, and return the path of the final weights."""
        if self.is_finished:
            log.info("%s is already trained", self.checkpointer.directory)
            return self.checkpointer.model_path
        with ExitStack() as stack:
            if self.context.is_main:
                self.logger = stack.enter_context(closing(self._start_logging()))
            self._cache_features()
            steps = range(self.state.step, self.total_steps)
            loader = stack.enter_context(closing(self._load_batches(steps)))
            if self.state.step and self.epoch.is_integer():  # validation may have been interrupted
                self.validate()
            while self.state.step < self.total_steps:
                self.train_epoch(loader)
                self.validate()
        self._save_final_model()
        return self.checkpointer.model_path

    def train_epoch(self, loader: Iterator[tuple[Batch, dict[int, str]]]) -> None:
        """Train to the end of the current epoch, or until a stop signal, and save a checkpoint."""
        self.set_training_mode(int(self.epoch))
        meter = TrainMeter()
        with catch_stop_signals() as stop_signal:
            while True:
                wait_start = time.perf_counter()
                loaded = list(islice(loader, self.cfg.TRAIN.ACCUMULATE))
                wait_seconds = time.perf_counter() - wait_start

                if self.state.step == self.first_step:
                    check_model_output(self.model, loaded[0][0])
                batch_size = self.sampler.get_batch_size(self.state.step)
                result = self.train_step([batch for batch, _ in loaded], batch_size)
                meter.update(result, batch_size, wait_seconds)
                self.state.step += 1
                if self.logger:
                    self.logger.progress_bar.update()

                # Signals, timers and read errors differ between ranks, so they are reduced.
                read_errors = [error for _, errors in loaded for error in errors.items()]
                should_save, has_read_errors = self.context.all_reduce_any(
                    stop_signal.is_set() or self._is_checkpoint_due(), bool(read_errors)
                )
                if has_read_errors:
                    self.error_budget.record_read_errors(self.context.all_gather(read_errors))
                should_save |= self.epoch.is_integer()
                if should_save or self.state.step % self.cfg.LOG_PERIOD == 0:
                    self._log_training(meter)
                    meter = TrainMeter()
                if should_save:
                    self._save_checkpoint()
                    # This is also a barrier: no rank exits before the checkpoint is written.
                    (should_stop,) = self.context.all_reduce_any(stop_signal.is_set())
                    if should_stop or self.epoch.is_integer():
                        break
        if should_stop or stop_signal.is_set():
            raise TrainingInterrupted(
                f"Stopped at epoch {self.epoch:.2f}. Run the same command to resume."
            )

    def train_step(self, micro_batches: Sequence[Batch], batch_size: int) -> StepResult:
        """Run the forward pass, the backward pass and the update, without waiting for the GPU.

        Args:
            micro_batches: This rank's shard of the batch, split for gradient accumulation.
            batch_size: The number of clips over all ranks and micro-batches.
        """
        self._seed_generators(self.state.step)
        self._configure_memory(micro_batches[0])
        self.running_stats.save()
        set_learning_rate(self.optimizer, get_learning_rate(self.cfg.SOLVER, self.epoch))

        loss_sums: dict[str, Tensor] = {}
        for batch_number, batch in enumerate(micro_batches, 1):
            is_last = batch_number == len(micro_batches)
            with ExitStack() as stack:
                if isinstance(self.loss_module, DistributedDataParallel) and not is_last:
                    stack.enter_context(self.loss_module.no_sync())
                if self.is_compiled:
                    stack.enter_context(select_compiler_stance(self.cfg, batch_size))
                with self._autocast():
                    terms = self.loss_module(batch)
                terms = {name: term / batch_size for name, term in terms.items()}
                loss = torch.stack(list(terms.values())).sum()
                (loss * self.context.world_size).backward()  # DDP divides by the world size
            for name, term in terms.items():
                loss_sums[name] = loss_sums.get(name, 0) + term.detach()

        global_terms = self.context.all_reduce_sum(torch.stack(list(loss_sums.values())))
        loss = global_terms.sum()
        max_norm = self.cfg.SOLVER.CLIP_GRAD_L2NORM or math.inf
        grad_norm = nn.utils.clip_grad_norm_(self.trainable_parameters, max_norm)
        is_finite = (loss + grad_norm).isfinite()
        step_if_finite(self.optimizer, is_finite)
        self.optimizer.zero_grad()
        self.running_stats.restore_unless(is_finite)

        named_terms = dict(zip(loss_sums, global_terms, strict=True))
        named_terms.pop(UNNAMED_LOSS, None)
        return StepResult(loss, grad_norm, is_finite, named_terms)

    def validate(self) -> None:
        """Score the validation split, if there is one, and log an image of some predictions."""
        has_validation = bool(self.val_dataset.clips)
        self._set_evaluation_mode(self.state.step, update_batch_norm=has_validation)
        if has_validation:
            metrics = self._compute_validation_metrics(self.context) | {"epoch": self.epoch}
            if self.logger:
                self.logger.log_record("val", self.state.step, metrics)
            score = metrics[self.selection_metric.name]
            best_score = self.state.best_score
            if best_score is None or self.selection_metric.is_better(score, best_score):
                self.state.best_score = score
                self.state.best_steps.append(self.state.step)

        if self.logger and not isinstance(self.train_dataset, FeatureDataset):
            dataset = self.val_dataset if has_validation else self.error_budget.get_readable_clips()
            with suppress(GlcError):  # training reports an unreadable clip when it loads it
                image = self.evaluator.draw_preview(self.model, dataset, self.context)
                if image is not None:
                    self.logger.tensorboard.log_image("predictions", self.state.step, image)

    def set_training_mode(self, epoch: int) -> None:
        """Put the model in training mode for `epoch`, except for frozen modules."""
        self.model.train()
        self.model.begin_epoch(epoch)
        for module in self.frozen_modules:
            module.eval()

    def _check_ranks_agree(self) -> None:
        cfg = self.cfg
        settings = (get_role_values(cfg, Role.RECIPE), cfg.SOLVER.MAX_EPOCH, cfg.TRAIN.ACCUMULATE)
        self.context.check_equal_across_ranks("settings", settings)
        self.context.check_equal_across_ranks("training clips", self.provenance.labels_checksum)
        progress = (self.state.step, self.is_finished)
        self.context.check_equal_across_ranks("checkpoints in OUTPUT_DIR", progress)

    def _prepare_model(self) -> None:
        """Move the model to its device, freeze it as configured, and wrap it for DDP."""
        cfg = self.cfg
        model = self.model.to(self.context.device)
        is_cuda = self.context.device.type == "cuda"
        is_distributed = self.context.world_size > 1
        self.use_bfloat16 = (
            is_cuda and cfg.TRAIN.MIXED_PRECISION and torch.cuda.is_bf16_supported(False)
        )
        # The whole run's length decides, since compiling changes rounding and a restart must match.
        clip_count = cfg.SOLVER.MAX_EPOCH * len(self.train_dataset)
        has_steps = self.state.step < self.total_steps
        self.is_compiled = has_steps and should_compile(model, self.context.device, clip_count)
        self.is_memory_configured = cfg.MODEL.ACT_CHECKPOINT is not None

        if cfg.BN.SYNC and is_cuda and is_distributed:
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.running_stats = RunningStatsBackup(model)
        self.frozen_modules: list[nn.Module] = []
        if cfg.TRAIN.FREEZE_ENCODER:
            self.frozen_modules = freeze_encoder(model, self.state.random_parameters or [])
        self.trainable_parameters = [p for p in model.parameters() if p.requires_grad]

        self.loss_module: nn.Module = LossModule(model)
        if is_distributed and self.trainable_parameters:
            self.loss_module = DistributedDataParallel(
                self.loss_module, find_unused_parameters=not model.trains_every_parameter
            )
        if self.is_compiled:
            log.info("Compiling the model: the first step will take a few minutes")
            self.loss_module.compile(dynamic=False)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.context.device.type, torch.bfloat16, self.use_bfloat16)

    def _seed_generators(self, step: int) -> None:
        """Make dropout and stochastic depth a function of the seed, the rank and `step`."""
        sequence = np.random.SeedSequence([self.cfg.RNG_SEED, self.context.rank, step])
        torch.manual_seed(int(sequence.generate_state(1)[0]))

    def _configure_memory(self, batch: Batch) -> None:
        """On the first step, turn on as much activation checkpointing as the batch needs."""
        if self.is_memory_configured:
            return
        shard_count = self.cfg.TRAIN.ACCUMULATE * self.context.world_size
        micro_batch_size = math.ceil(self.cfg.TRAIN.BATCH_SIZE / shard_count)
        with self._autocast():
            configure_activation_checkpointing(self.model, batch, micro_batch_size)
        self.is_memory_configured = True

    def _cache_features(self) -> None:
        """Replace the datasets' frames by a frozen backbone's features, if it has one."""
        backbone = self.model.get_frozen_backbone()
        has_steps = self.state.step < self.total_steps
        if backbone is not None and has_steps and self.cfg.DATA.FEATURE_CACHE_GB:
            cache = FeatureCache(backbone, hash_tensors(backbone.state_dict()), self.context)
            datasets = cache.build_datasets(self.train_dataset, self.val_dataset)
            self.train_dataset, self.val_dataset = datasets

    def _load_batches(self, steps: range) -> BatchIterator:
        requests = self.sampler.iterate_requests(steps, self.context, self.cfg.TRAIN.ACCUMULATE)
        return load_batches(self.train_dataset, requests, self.context.device)

    def _start_logging(self) -> RunLogger:
        split = self.train_dataset.split
        for warning in split.warnings:
            log.warning("%s", warning)
        for error in split.errors:
            log.warning("Skipping %s: %s", error.name, error.message)
        if reasons := [
            issue.message for issue in split.skipped if issue.severity is Severity.SKIPPED
        ]:
            log.info("Skipping %d clip(s): %s", len(reasons), reasons[0])
        log.info(
            "%s %s (%s parameters) on %d clips (%d skipped), with %d %s process(es)",
            f"Resuming, at epoch {self.epoch:.2f}," if self.state.step else "Training",
            self.cfg.MODEL.MODEL_NAME,
            f"{sum(parameter.numel() for parameter in self.model.parameters()):,}",
            len(split.clips),
            len(split.skipped),
            self.context.world_size,
            self.context.device.type,
        )
        for source, share in self.sampler.shares.items():
            clip_count = self.sampler.sources.count(source)
            log.info("Source %s: %d clips, %.1f%% of the samples", source, clip_count, 100 * share)
        self.checkpointer.record_start(
            self.cfg,
            self.state.step,
            processes=self.context.world_size,
            device=self.context.device.type,
            split_checksum=split.names_checksum,
        )
        return RunLogger(
            self.checkpointer.directory,
            self.state.step,
            self.total_steps,
            suggest_pack=not all(clip.is_packed for clip in split.clips),
        )

    def _log_training(self, meter: TrainMeter) -> None:
        averages, finite_flags = meter.summarize()
        if self.logger:
            last_step_epoch = (self.state.step - 1) / self.sampler.steps_per_epoch
            record = {
                "epoch": self.epoch,
                "lr": get_learning_rate(self.cfg.SOLVER, last_step_epoch),
                **averages,
                "unreadable_clips": self.error_budget.unreadable_count,
            }
            self.logger.log_training(self.state.step, record)
        self.error_budget.record_steps(finite_flags)

    def _is_checkpoint_due(self) -> bool:
        return time.monotonic() - self.last_save_time > 60 * self.cfg.TRAIN.CHECKPOINT_MINUTES

    def _save_checkpoint(self) -> None:
        if self.logger:
            self.logger.flush()
        if self.context.is_main:
            optimizer_state = get_optimizer_state(self.optimizer, self.model)
            self.checkpointer.save_checkpoint(
                self.model, self.provenance, self.state, optimizer_state
            )
        self.last_save_time = time.monotonic()

    def _set_evaluation_mode(self, step: int, update_batch_norm: bool) -> None:
        """Put in eval mode the model that has been trained for `step` steps."""
        steps_per_epoch = self.sampler.steps_per_epoch
        self.set_training_mode(max(step - 1, 0) // steps_per_epoch)
        self._seed_generators(step)
        batch_count = min(self.cfg.BN.NUM_BATCHES_PRECISE, steps_per_epoch)
        if update_batch_norm and batch_count:
            with closing(self._load_batches(range(step, step + batch_count))) as loader:
                update_precise_batch_norm(self.model, (batch for batch, _ in loader))
        if self.context.world_size > 1:  # rank 0's BatchNorm statistics are the ones saved
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        self.model.eval()

    def _compute_validation_metrics(self, context: DistributedContext) -> Metrics:
        sums = self.evaluator.compute_sums(self.model, self.val_dataset, context)
        return self.evaluator.reduce_sums(sums, self.val_dataset, self.provenance)

    def _load_best_checkpoint(self) -> int:
        """Load the epoch with the best validation score, if any. Return the loaded model's step."""
        best_step = max(self.state.best_steps, default=self.state.step)
        if best_step != self.state.step:
            try:
                weights = read_weights(self.checkpointer.get_checkpoint_path(best_step))
                apply_weights(self.model, weights)
            except GlcError as error:
                log.warning("%s That was the best epoch: keeping the last one instead.", error)
                return self.state.step
        return best_step

    def _save_final_model(self) -> None:
        step = self._load_best_checkpoint()
        self.context.check_equal_across_ranks("checkpoints in OUTPUT_DIR", step)
        self._set_evaluation_mode(step, update_batch_norm=True)
        if not self.context.is_main:
            return
        self.model.fit(self.error_budget.get_readable_clips())
        provenance = self.provenance
        if self.val_dataset.clips:
            # Only this rank has run `fit`, so it validates alone.
            context = DistributedContext(self.context.device)
            metrics = self._compute_validation_metrics(context)
            epoch = step / self.sampler.steps_per_epoch
            provenance = replace(provenance, validation=metrics | {"epoch": epoch})
            name = self.selection_metric.name
            score = format_value(self.selection_metric, metrics[name])
            log.info("Keeping epoch %g, with validation %s %s", epoch, name, score)
            provenance = calibrate_on_validation(
                self.model, provenance, self.evaluator.index, self.val_dataset, context
            )
        self.checkpointer.save_model(self.model, provenance, self.state)
        log.info("Saved %s", self.checkpointer.model_path)


@torch.no_grad()
def update_precise_batch_norm(model: VideoModel, batches: Iterable[Batch]) -> None:
    """Replace the running statistics by their mean over `batches`. Frozen layers keep theirs."""
    momenta = {
        module: module.momentum
        for module in model.modules()
        if isinstance(module, _BatchNorm) and module.training
    }
    if not momenta:
        return
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None  # a cumulative average
    for batch in batches:
        model.loss(batch)
    for layer, momentum in momenta.items():
        layer.momentum = momentum


def train(cfg: Config, index: DatasetIndex | None = None) -> Path:
    """Train a model in OUTPUT_DIR, or resume its training.

    Args:
        cfg: The run's config.
        index: Splits that have already been read, to avoid reading them again.

    Returns:
        The path of the final weights.
    """
    configure_allocator(cfg)
    check_gpu(cfg)
    check_losses_registered(cfg)
    with (
        init_distributed(cfg) as context,
        lock_directory(cfg.output_directory) if context.is_main else nullcontext(),
    ):
        return Trainer(cfg, context, index or DatasetIndex()).run()

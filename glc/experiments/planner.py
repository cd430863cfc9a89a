"""Running the jobs that have no stored result, for `glc run --sweep` and `glc table --run`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from glc.config import Config, Role, get_role_values
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Split
from glc.datasets.splits import SPLITS
from glc.distributed import DistributedContext, init_distributed
from glc.engine.checkpointer import Checkpointer
from glc.engine.evaluators import build_evaluator
from glc.engine.initialization import resolve_input_settings
from glc.engine.results import Result, attach_training_info, read_run_results
from glc.engine.signature import RunSignature, get_result_settings
from glc.engine.tester import describe_test_split, test
from glc.engine.trainer import train
from glc.experiments.sweep import Sweep
from glc.models.builders import build_model
from glc.models.gaze_loss import check_losses_registered
from glc.weights import read_weights
from glc.weights.pretrained import read_initial_weights
from glc.weights.tensor_file import CorruptFileError

log = logging.getLogger(__name__)


def get_data_key(cfg: Config) -> tuple[str, str]:
    """Return the task and dataset, which determine the tables that a run can appear in."""
    return cfg.TASK, cfg.DATA.DATASET


def get_method_key(cfg: Config) -> tuple[Any, ...]:
    """Return the task, dataset, model and variant, which determine a run's row."""
    name = cfg.MODEL.MODEL_NAME
    variant = get_role_values(cfg, Role.VARIANT) if name in ("glc", "glc_action") else {}
    return *get_data_key(cfg), name, *variant.values()


def run_sweep(sweep: Sweep, should_train: bool = True) -> list[Result]:
    """Run a sweep's unfinished jobs, or else test all again. Return the results on rank 0."""
    with init_distributed(sweep.jobs[0]) as context:
        if not should_train:
            return [result for cfg in sweep.jobs for result in _test_job(cfg, context)]
        results = run_missing_jobs(sweep.jobs, _read_job_results, context, "OUTPUT_DIR")
        if context.is_main:
            sweep.write_index()
    return results


def _read_job_results(cfg: Config) -> list[Result]:
    return attach_training_info(cfg.output_directory, read_run_results(cfg.output_directory))


def run_missing_jobs(
    jobs: Sequence[Config],
    list_results: Callable[[Config], Sequence[Result]],
    context: DistributedContext,
    directory_option: str,
) -> list[Result]:
    """Train and test the jobs without a result, after checking all of them.

    Args:
        jobs: The config of each run.
        list_results: Returns the stored results that may be a job's.
        context: The process group, which runs one job at a time.
        directory_option: The option that selects another directory, for error messages.

    Returns:
        The result of each job on rank 0, and an empty list on other ranks.
    """
    index = DatasetIndex()
    splits_by_data = {}
    results = {}
    with context.main_process_first():
        for cfg in jobs:
            key = (cfg.TASK, repr(cfg.DATA))
            if key not in splits_by_data:
                splits_by_data[key] = {name: index.open_split(cfg, name)[0] for name in SPLITS}
            splits = splits_by_data[key]
            for result in list_results(cfg):
                if _is_result_of(result, cfg, splits):
                    results[cfg.OUTPUT_DIR] = result
            if cfg.OUTPUT_DIR not in results:
                _check_components(cfg, index)
                _check_weights(cfg, splits, directory_option)

    missing_jobs = [cfg for cfg in jobs if cfg.OUTPUT_DIR not in results]
    if results:
        log.info("%d of %d runs are already finished.", len(results), len(jobs))
    for job_number, cfg in enumerate(missing_jobs, 1):
        context.barrier()  # no rank writes while another is still reading the results
        log.info("Run %d of %d: %s", job_number, len(missing_jobs), cfg.OUTPUT_DIR)
        train(cfg)
        context.barrier()
        for result in _test_job(cfg, context):
            results[cfg.OUTPUT_DIR] = result
    return [results[cfg.OUTPUT_DIR] for cfg in jobs] if context.is_main else []


def _test_job(cfg: Config, context: DistributedContext) -> list[Result]:
    """Test a trained job. Return its result on rank 0, and an empty list on other ranks."""
    metrics = test(cfg)
    if not context.is_main:
        return []
    result = Result.read(cfg.output_directory / metrics["folder"])
    return attach_training_info(cfg.output_directory, [result])


def _is_result_of(result: Result, cfg: Config, splits: Mapping[str, Split]) -> bool:
    """Return whether the job `cfg`, on these splits, would reproduce `result`."""
    # The signatures would differ too, but resolving a config logs and reads files.
    is_same_method = get_method_key(result.train_cfg) == get_method_key(cfg)
    if not result.tests_own_weights or not is_same_method:
        return False
    if result.train_cfg.RNG_SEED != cfg.RNG_SEED:
        return False
    cfg, _ = resolve_input_settings(cfg, result.train_cfg)
    training = RunSignature.from_splits(cfg, splits["train"], splits["val"])
    training = replace(training, settings=training.settings | get_result_settings(cfg))
    testing = RunSignature.from_test(cfg, None, describe_test_split(cfg, splits["test"]))
    return not training.diff(result.signature) and not testing.diff(result.signature)


def _check_components(cfg: Config, index: DatasetIndex) -> None:
    """Raise if the model, the losses or the evaluators of `cfg` cannot be built."""
    build_model(cfg)
    check_losses_registered(cfg)
    build_evaluator(cfg, index).get_selection_metric(index.build_dataset(cfg, "val"))


def _check_weights(cfg: Config, splits: Mapping[str, Split], directory_option: str) -> None:
    """Raise if OUTPUT_DIR contains a different run, or if a new run has no initial weights."""
    checkpointer = Checkpointer(cfg.OUTPUT_DIR)
    paths = checkpointer.list_weight_files()
    if not paths:
        read_initial_weights(cfg)
        return
    try:
        stored = read_weights(paths[0])
    except CorruptFileError:  # training falls back to an older checkpoint
        return
    cfg, _ = resolve_input_settings(cfg, stored.get_config())
    checkpointer.check_signature(
        RunSignature.from_splits(cfg, splits["train"], splits["val"]),
        stored,
        remedy="Pass that run's settings, move it, or choose another directory with "
        f"{directory_option}.",
        resume_changed=cfg.TRAIN.RESUME_CHANGED,
    )

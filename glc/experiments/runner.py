"""The jobs and the results of the paper's tables."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path

from glc.config import Config, Role, get_role_values, load_config, override_config
from glc.distributed import init_distributed
from glc.engine.results import Result, attach_training_info, find_runs
from glc.errors import GlcError
from glc.experiments.paper import DEMO_DIRECTORY, TABLES, Row
from glc.experiments.planner import get_data_key, get_method_key, run_missing_jobs
from glc.experiments.sweep import offset_seed
from glc.fileio import get_package_data_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PaperExperiments:
    """The runs for some of the paper's tables.

    Attributes:
        tables: Keys of TABLES.
        root: The directory that contains all the runs.
        is_demo: Whether to use small models and synthetic clips.
    """

    tables: Sequence[tuple[int, str]]
    root: Path
    is_demo: bool = False

    def get_config(self, dataset: str, row: Row) -> Config:
        """Return the shipped config of a row."""
        if self.is_demo:
            return _load_demo_config(dataset, row.name, self.root)
        return _load_shipped_config(dataset, row.name)

    def list_configs(self, tables: Iterable[tuple[int, str]]) -> list[Config]:
        """Return the shipped config of every row of `tables`."""
        return [self.get_config(key[1], row) for key in tables for row in TABLES[key]]

    def list_rows(self) -> list[tuple[str, Row]]:
        """Return each row with its dataset. A row that is in several tables is listed once."""
        rows = {(key[1], row.name): (key[1], row) for key in self.tables for row in TABLES[key]}
        return list(rows.values())

    def find_table_results(self) -> list[Result]:
        """Return each run's tests of its own weights, on the dataset that it was trained on."""
        data_keys = set(map(get_data_key, self.list_configs(self.tables)))
        results = []
        omitted_runs = []
        for run, stored in find_runs(self.root).items():
            # A synthetic result under the demo's directory is in the demo's tables, and only there.
            is_in_demo = self.is_demo or run.is_relative_to(self.root / DEMO_DIRECTORY.name)
            candidates = [
                result
                for result in stored
                if (is_in_demo and result.metrics["synthetic"]) == self.is_demo
            ]
            on_data = [
                result for result in candidates if get_data_key(result.test_cfg) in data_keys
            ]
            selected = [
                result
                for result in attach_training_info(run, on_data)
                if result.tests_own_weights
                and result.test_cfg.DATA.DATASET == result.train_cfg.DATA.DATASET
            ]
            results += selected
            if candidates and not selected:
                omitted_runs.append(str(run))
        if omitted_runs:
            log.info(
                "Omitting runs that have another task or dataset, or no test of their own "
                "weights: %s. `glc table` without a table number shows them.",
                ", ".join(omitted_runs),
            )
        return results

    def build_job(
        self, dataset: str, row: Row, overrides: Sequence[str], seed_offset: int
    ) -> Config:
        """Return the config of one run of `row`, with `seed_offset` added to RNG_SEED."""
        shipped = self.get_config(dataset, row)
        cfg = override_config(shipped, [item.replace("{dataset}", dataset) for item in overrides])
        if get_method_key(cfg) != get_method_key(shipped) or cfg.TEST.CHECKPOINT_FILE_PATH:
            raise GlcError(
                f"With these overrides, the run would not be the row '{row.label}'. Do not "
                "override TASK, DATA.DATASET, the model and its variant, or "
                "TEST.CHECKPOINT_FILE_PATH."
            )
        cfg = offset_seed(cfg, seed_offset)
        name = f"{row.name}_seed{cfg.RNG_SEED}" if cfg.RNG_SEED else row.name
        directory = self.root / name if self.is_demo else self.root / dataset / name
        return override_config(cfg, ["OUTPUT_DIR", str(directory)])

    def build_jobs(
        self, overrides: Sequence[str], seed_count: int, row_names: Sequence[str] = ()
    ) -> list[Config]:
        """Return the config of every run, ordered by seed and then by row.

        Args:
            overrides: KEY value pairs, in which {dataset} is replaced by the row's dataset.
            seed_count: The number of runs of each row.
            row_names: The config names of the rows to run, such as "mvit". Empty selects all.
        """
        names = dict.fromkeys(Path(row.name).name for _, row in self.list_rows())
        for name in row_names:
            if name not in names:
                raise GlcError(f"--rows: unknown row '{name}': expected one of {', '.join(names)}.")
        return [
            self.build_job(dataset, row, overrides, seed_offset)
            for seed_offset in range(seed_count)
            for dataset, row in self.list_rows()
            if not row_names or Path(row.name).name in row_names
        ]

    def run(self, jobs: Sequence[Config]) -> None:
        """Train and test the jobs that have no result anywhere under `root`."""
        with init_distributed(jobs[0]) as context:
            with context.main_process_first():
                if self.is_demo and context.is_main:
                    _write_demo_data(jobs, self.root)
                results = self.find_table_results()
            run_missing_jobs(jobs, lambda _: results, context, directory_option="--runs DIR")


@cache
def _load_shipped_config(directory: str, name: str) -> Config:
    return load_config(get_package_data_path("configs") / directory / f"{name}.yaml")


@cache
def _load_demo_config(dataset: str, name: str, root: Path) -> Config:
    """Return a row's demo config, or else the demo's with the row's model. Data is under `root`."""
    overrides = {}
    if (get_package_data_path("configs") / "demo" / f"{name}.yaml").is_file():
        cfg = _load_shipped_config("demo", name)
    else:
        full_cfg = _load_shipped_config(dataset, name)
        cfg = _load_shipped_config("", "demo/action" if full_cfg.TASK == "action" else "demo")
        overrides = {
            "MODEL.MODEL_NAME": full_cfg.MODEL.MODEL_NAME,
            **get_role_values(full_cfg, Role.VARIANT),
        }
    model_args = {f"MODEL.ARGS.{key}": value for key, value in cfg.MODEL.ARGS.items()}
    for key, value in {"DATA.PATH_PREFIX": cfg.DATA.PATH_PREFIX, **model_args}.items():
        if Path(str(value)).is_relative_to(DEMO_DIRECTORY):
            overrides[key] = str(root / Path(value).relative_to(DEMO_DIRECTORY))
    return override_config(cfg, list(chain(*overrides.items())))


def _write_demo_data(jobs: Sequence[Config], root: Path) -> None:
    """Generate the jobs' datasets under `root`, but never at a path that an override gives."""
    from glc.datasets.synthetic import write_action_dataset, write_dataset

    writers = {
        root / "data": partial(write_dataset, mask_stride=12),  # EgoGaze trains on hand masks
        root / "action_data": partial(write_action_dataset),
    }
    for directory in sorted(writers.keys() & {Path(cfg.DATA.PATH_PREFIX) for cfg in jobs}):
        log.info("Generating synthetic clips in %s", directory)
        writers[directory](directory)

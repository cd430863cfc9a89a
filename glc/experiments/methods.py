"""Finding and naming the methods in directories of runs. Each is a row of a table or figure."""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from os.path import abspath, commonpath
from pathlib import Path

from glc.engine.results import Result, attach_training_info, find_runs
from glc.errors import GlcError
from glc.experiments.statistics import Experiment, get_experiment_name, group_by_experiment
from glc.experiments.sweep import read_directory_order

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Method:
    """A named row, with its experiment on each test set, by `get_test_key`."""

    name: str
    experiments: dict[Hashable, Experiment]


def get_test_key(result: Result) -> Hashable:
    """Return a key that is equal for results on the same clips, labels and protocol."""
    return result.signature.test_key


def read_results(path: Path) -> list[Result]:
    """Return the result at `path`, or those of the runs under it, preferring their own weights."""
    if (path / "sums.npz").exists():
        result = Result.read(path if len(path.parts) > 2 else path.absolute())
        return attach_training_info(result.run_directory, [result])
    results = []
    for run_directory, stored in find_runs(path).items():
        run_results = attach_training_info(run_directory, stored)
        results += [result for result in run_results if result.tests_own_weights] or run_results
    if not results:
        raise GlcError(f"{path} has no test results. Pass the OUTPUT_DIR of `glc test`.")
    sweep_indices = {path / name: index for index, name in enumerate(read_directory_order(path))}

    def get_sort_key(result: Result) -> tuple[bool, int]:
        # A cross-validation comes after the Center Prior in its subdirectory.
        return result.run_directory == path, sweep_indices.get(result.run_directory.parent, -1)

    return sorted(results, key=get_sort_key)


def group_by_method(results: Sequence[Result], root: Path | None = None) -> list[Method]:
    """Return the methods in order of first appearance.

    Args:
        results: Results on any test sets.
        root: Names are directories relative to it. The default is the runs' common parent.
    """
    parents = [Path(abspath(result.run_directory)).parent for result in results]
    root = root or Path(commonpath(parents))
    experiments = group_by_experiment(results)
    keys = [(get_experiment_name(runs, root), get_test_key(runs[0])) for runs in experiments]
    methods: dict[str, Method] = {}
    for (name, test_key), experiment in zip(keys, experiments, strict=True):
        if keys.count((name, test_key)) > 1:
            name = f"{name} ({experiment[0].directory.name})"
        while name in methods and test_key in methods[name].experiments:  # equal scores
            name += "'"
        methods.setdefault(name, Method(name, {})).experiments[test_key] = experiment
    return list(methods.values())


def read_methods(paths: Sequence[Path], names: Sequence[str] = ()) -> list[Method]:
    """Return the methods under `paths`, in that order.

    Args:
        paths: Result directories, runs, or directories that contain runs.
        names: As for `parse_row_names`. Methods with one name, on different test sets, are merged.
    """
    results_by_path = [read_results(path) for path in paths]
    path_counts = Counter(chain(*(set(map(get_test_key, group)) for group in results_by_path)))
    if len(paths) > 1 and max(path_counts.values()) == 1:
        raise GlcError(
            f"{' and '.join(map(str, paths))} have no results on the same clips and labels under "
            "the same protocol."
        )
    methods = group_by_method(list(chain(*results_by_path)))
    return _rename_methods(methods, names) if names else methods


def parse_row_names(names: Sequence[str], default_names: Sequence[str]) -> list[str]:
    """Return a name for each row from --names: separate arguments, or one with commas."""
    if len(names) == 1 and len(default_names) > 1:
        names = [name.strip() for name in names[0].split(",")]
    if names and len(names) != len(default_names):
        raise GlcError(
            f"--names has {len(names)} name(s), but there are {len(default_names)} rows: "
            f"{'; '.join(default_names)}."
        )
    return list(names or default_names)


def _rename_methods(methods: Sequence[Method], names: Sequence[str]) -> list[Method]:
    names = parse_row_names(names, [method.name for method in methods])
    renamed: dict[str, Method] = {}
    for name, method in zip(names, methods, strict=True):
        experiments = renamed.setdefault(name, Method(name, {})).experiments
        if experiments.keys() & method.experiments.keys():
            raise GlcError(f"--names has '{name}' twice, for rows on the same test set.")
        experiments.update(method.experiments)
        log.info("Row '%s' is %s", name, method.name)
    return list(renamed.values())

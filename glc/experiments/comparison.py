"""Tables that compare any runs: `glc table --compare`, the overview, and the end of a sweep."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from glc.engine.results import Result
from glc.errors import GlcError, format_suggestion
from glc.experiments.caveats import list_caveats, list_input_caveats
from glc.experiments.layout import RUN_COLUMNS, TableLayout
from glc.experiments.markup import Table
from glc.experiments.methods import (
    Method,
    get_test_key,
    group_by_method,
    read_methods,
    read_results,
)
from glc.experiments.paper import DATASET_LABELS
from glc.experiments.records import (
    Record,
    build_record,
    get_builtin_metrics,
    get_primary_metric_name,
    list_paper_metrics,
)
from glc.experiments.statistics import (
    Experiment,
    compute_mean,
    get_shared_metric,
    group_results,
)
from glc.metrics.gaze import Metric

DEFAULT_METRIC_NAMES = {"gaze": ["aae", "nss"], "action": ["top5", "mean_class_accuracy"]}
DATA_NAMES = {**DATASET_LABELS, "recordings": "your recordings", "synthetic": "synthetic video"}


class ColumnGroup(NamedTuple):
    """A test set or, if `source` is not empty, one source of a mixture.

    Attributes:
        source: The name in DATA.SOURCES.
        experiments: By the name of each row that was tested on it. The last is the reference.
    """

    source: str
    experiments: dict[str, Experiment]

    @property
    def reference(self) -> Experiment:
        return list(self.experiments.values())[-1]

    @property
    def dataset(self) -> str:
        metrics = self.reference[0].metrics
        return self.source or ("synthetic" if metrics["synthetic"] else metrics["dataset"])


def build_comparison_tables(
    paths: Sequence[Path], metric_names: Sequence[str] = (), row_names: Sequence[str] = ()
) -> list[Table]:
    """Return a table for each task and protocol. Rows follow `paths`. The last is the reference.

    Args:
        paths: Result directories, runs, or directories that contain runs.
        metric_names: The columns of each test set. Empty selects the defaults.
        row_names: As for `read_methods`.
    """
    return _build_protocol_tables(read_methods(paths, row_names), metric_names)


def build_sweep_tables(results: Sequence[Result]) -> list[Table]:
    """Return the comparison of `results`, whose rows are in order of first appearance."""
    return _build_protocol_tables(group_by_method(results), [])


def build_overview_tables(root: Path, metric_names: Sequence[str] = ()) -> list[Table]:
    """Return a table for each test set under `root`. The best row is last, and is the reference."""
    tables = []
    all_results = read_results(root)
    for results in group_results(all_results, get_test_key):
        methods = group_by_method(results, root)
        metrics = _select_metrics(results[0], all_results, metric_names)
        methods.sort(key=lambda method: _get_rank(method, metrics[0]))
        tables.append(_build_table(methods, results, TableLayout(metrics, RUN_COLUMNS)))
    return tables


def _get_rank(method: Method, metric: Metric) -> float:
    """Return a value that is higher for a better method on its only test set."""
    (experiment,) = method.experiments.values()
    if get_shared_metric(experiment, metric.name) is None:
        return float("-inf")
    mean = compute_mean(experiment, metric.name)
    return mean if metric.higher_is_better else -mean


def _build_protocol_tables(methods: Sequence[Method], metric_names: Sequence[str]) -> list[Table]:
    all_results = [result for method in methods for result in chain(*method.experiments.values())]
    tables = []
    for results in group_results(all_results, _get_protocol_key):
        layout = TableLayout(_select_metrics(results[0], all_results, metric_names))
        tables.append(_build_table(methods, results, layout))
    return tables


def _get_protocol_key(result: Result) -> tuple[str, str]:
    return result.metrics["task"], result.metrics["protocol"]


def _select_metrics(
    example: Result, all_results: Sequence[Result], names: Sequence[str]
) -> list[Metric]:
    """Return the metrics `names`, or the defaults of the task and protocol of `example`."""
    task, protocol = _get_protocol_key(example)
    known_metrics = get_builtin_metrics(task)
    for result in all_results:
        known_metrics |= result.get_metrics()
    for name in names:
        if name not in known_metrics:
            raise GlcError(
                f"--metrics: '{name}' is not built in, and no result has it."
                f"{format_suggestion(name, known_metrics)}"
            )
    default_names = [get_primary_metric_name(task, protocol), *DEFAULT_METRIC_NAMES[task]]
    names = names or [*default_names, *example.metrics.get("plugin_metrics", {})]
    return [known_metrics[name] for name in dict.fromkeys(names)]


def _list_column_groups(
    methods: Sequence[Method], results: Sequence[Result]
) -> Iterator[ColumnGroup]:
    for test_key in dict.fromkeys(map(get_test_key, results)):
        experiments = {
            method.name: method.experiments[test_key]
            for method in methods
            if test_key in method.experiments
        }
        parts = {result: result.split_by_source() for result in chain(*experiments.values())}
        first_part, *other_parts = parts.values()
        sources = [source for source in first_part if all(source in part for part in other_parts)]
        if not sources:
            yield ColumnGroup("", experiments)
        for source in sources:
            yield ColumnGroup(
                source,
                {
                    name: [parts[result][source] for result in experiment]
                    for name, experiment in experiments.items()
                },
            )


def _list_headings(groups: Sequence[ColumnGroup]) -> list[str]:
    """Return distinct headings: the datasets, or else their splits or their directories."""
    candidates = []
    for number, group in enumerate(groups, 1):
        result = group.reference[0]
        data = result.test_cfg.DATA
        directory_name = Path(data.PATH_PREFIX or data.PACK_DIR).name
        label = group.source or DATASET_LABELS.get(group.dataset) or directory_name or group.dataset
        split_name = result.metrics["split"] or Path(data.SPLIT_FILE).stem
        candidates.append([label, split_name or directory_name or label, f"{label} ({number})"])
    alternatives = map(list, zip(*candidates, strict=True))
    return next(headings for headings in alternatives if len(set(headings)) == len(groups))


def _build_group_record(
    group: ColumnGroup, row_name: str, metric_names: Sequence[str], heading: str
) -> Record:
    reference = group.reference
    record = {
        "dataset": group.dataset,
        "test_set": heading,
        "protocol": reference[0].metrics["protocol"],
        "method": row_name,
    }
    experiment = group.experiments.get(row_name)
    if experiment is None:
        return record
    result = experiment[0]
    notes = [*list_caveats(result), *list_input_caveats(result, reference[0].test_cfg)]
    compared_with = None if experiment is reference else reference
    record["model"] = result.metrics["model"]
    return record | build_record(experiment, compared_with, metric_names, notes)


def _build_table(
    methods: Sequence[Method], results: Sequence[Result], layout: TableLayout
) -> Table:
    """Return the table of the test sets of `results`, which share their task and protocol."""
    task, protocol = _get_protocol_key(results[0])
    groups = list(_list_column_groups(methods, results))
    row_names = [
        method.name
        for method in methods
        if any(method.name in group.experiments for group in groups)
    ]
    # The CSV output always has the paper's metrics.
    csv_metrics = [*layout.metrics, *list_paper_metrics(task)]
    metric_names = list(dict.fromkeys(metric.name for metric in csv_metrics))
    records = {}
    descriptions = []
    footer = []
    for group, heading in zip(groups, _list_headings(groups), strict=True):
        records[heading if len(groups) > 1 else ""] = [
            _build_group_record(group, name, metric_names, heading) for name in row_names
        ]
        clip_count = len(group.reference[0].groups)
        data_name = heading if len(groups) > 1 else DATA_NAMES.get(group.dataset, group.dataset)
        descriptions.append(f"{clip_count} {'clips' if clip_count > 1 else 'clip'} of {data_name}")
        reference_name = list(group.experiments)[-1]
        if reference_name != row_names[-1] and len(group.experiments) > 1:
            footer.append(f"On {heading}, rows are compared with {reference_name}.")
    title = f"Scores on {', '.join(descriptions)}, protocol {protocol}"
    return layout.build_table(title, records, footer)

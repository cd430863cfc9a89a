"""The paper's tables, with the published scores beside those of the user's runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from glc.config import Config
from glc.engine.results import Result
from glc.engine.signature import RunSignature
from glc.experiments.caveats import list_caveats, list_changes, list_input_caveats
from glc.experiments.layout import RUN_COLUMNS, TableLayout
from glc.experiments.markup import Table
from glc.experiments.paper import DATASET_LABELS, PUBLISHED_SPLITS, TABLES, TITLES, Row
from glc.experiments.planner import get_data_key, get_method_key
from glc.experiments.records import (
    Record,
    build_record,
    get_primary_metric_name,
    list_paper_metrics,
)
from glc.experiments.runner import PaperExperiments
from glc.experiments.statistics import Experiment, get_experiment_name, group_by_experiment
from glc.provenance import Provenance


def build_paper_tables(paper: PaperExperiments) -> list[Table]:
    """Return the paper's tables under the `paper` protocol, and any other that has results."""
    results = paper.find_table_results()
    protocols = dict.fromkeys(["paper", *(result.metrics["protocol"] for result in results)])
    tables = []
    for (table_number, dataset), protocol in product(paper.tables, protocols):
        matching = [result for result in results if result.metrics["protocol"] == protocol]
        table = PaperTableBuilder(paper, table_number, dataset, protocol, matching).build_table()
        if protocol == "paper" or any("runs" in record for record in table.records):
            tables.append(table)
    return tables


@dataclass(frozen=True)
class PaperTableBuilder:
    """Builds one of the paper's tables, on one dataset, from the results under one protocol."""

    paper: PaperExperiments
    table_number: int
    dataset: str
    protocol: str
    results: Sequence[Result]

    @property
    def reference_row(self) -> Row:
        return TABLES[self.table_number, self.dataset][-1]

    @property
    def reference_cfg(self) -> Config:
        return self.paper.get_config(self.dataset, self.reference_row)

    def build_table(self) -> Table:
        """Return a row for each experiment, or an empty one for a method that has none."""
        task = self.reference_cfg.TASK
        metrics = list_paper_metrics(task)
        primary = get_primary_metric_name(task, self.protocol)
        names = list(dict.fromkeys([primary, *(metric.name for metric in metrics)]))
        published_keys = [f"paper_{metric.name}" for metric in metrics[:3]]
        shows_published = self.protocol == "paper" and not self.paper.is_demo
        references = self._find_experiments(self.reference_row)
        records = []
        for row, experiment in self._list_entries(references):
            record: Record = {
                "table": self.table_number,
                "dataset": "synthetic" if self.paper.is_demo else self.dataset,
                "protocol": self.protocol,
                "method": row.label if row else self._get_label(experiment),
            }
            if shows_published:
                published = row.published if row else (None, None, None)
                record |= zip(published_keys, published, strict=True)
            if experiment:
                candidates = [] if row == self.reference_row else references
                reference = self._select_reference(experiment[0].signature, candidates)
                notes = self._list_notes(row, experiment[0])
                record |= build_record(experiment, reference, names, notes)
            records.append(record)

        footer = []
        if self.paper.is_demo:
            footer.append("Small models on synthetic clips: not comparable with the paper.")
        detail_columns = {}
        if shows_published:
            digits = 2 if task == "action" else 1  # as in the paper
            detail_columns["Paper"] = " / ".join(f"{{{key}:.{digits}f}}" for key in published_keys)
            labels = " / ".join(metric.label for metric in metrics[:3])
            footer.append(f"Paper: {labels} as published by Lai et al. The rest is from your runs.")
        if not all("runs" in record for record in records):
            footer.append(
                f"Empty rows have no result under {self.paper.root}. Add --run to train them."
            )
        data_name = "synthetic clips" if self.paper.is_demo else DATASET_LABELS[self.dataset]
        title = (
            f"Table {self.table_number}, {TITLES[self.table_number]}: {data_name}, "
            f"protocol {self.protocol}"
        )
        primary_label = next(metric.label for metric in metrics if metric.name == primary)
        detail_columns[f"{primary_label} interval"] = "{interval_low:.1f} to {interval_high:.1f}"
        if any(record.get("interval_low") is not None for record in records):
            footer.append(
                f"The {primary_label} interval is a 95% bootstrap interval over the test "
                "participants. It excludes the variance between seeds."
            )
        layout = TableLayout(metrics, detail_columns | RUN_COLUMNS)
        return layout.build_table(title, {"": records}, footer)

    def _list_entries(
        self, references: list[Experiment]
    ) -> Iterator[tuple[Row | None, Experiment]]:
        """Yield the rows in order. A method that is in no table, such as a plugin, has no `Row`."""
        for row in TABLES[self.table_number, self.dataset][:-1]:
            yield from ((row, experiment) for experiment in self._find_experiments(row) or [[]])
        known_methods = set(map(get_method_key, self.paper.list_configs(TABLES)))
        unlisted = [
            result
            for result in self.results
            if get_data_key(result.test_cfg) == get_data_key(self.reference_cfg)
            and get_method_key(result.test_cfg) not in known_methods
        ]
        yield from ((None, experiment) for experiment in group_by_experiment(unlisted))
        yield from ((self.reference_row, experiment) for experiment in references or [[]])

    def _get_label(self, experiment: Experiment) -> str:
        name = get_experiment_name(experiment, self.paper.root)
        return f"{experiment[0].metrics['model']}: {name}"

    def _find_experiments(self, row: Row) -> list[Experiment]:
        """Return the experiments of `row`, those with the fewest notes first."""
        key = get_method_key(self.paper.get_config(self.dataset, row))
        results = [result for result in self.results if get_method_key(result.test_cfg) == key]
        return sorted(
            group_by_experiment(results),
            key=lambda experiment: len(self._list_notes(row, experiment[0])),
        )

    def _select_reference(
        self, signature: RunSignature, candidates: list[Experiment]
    ) -> Experiment | None:
        """Return the candidate on the same clips that has the most settings in common."""

        def count_differences(candidate: Experiment) -> list[int]:
            recipes = (signature.recipe, _get_recipe(self.reference_cfg))  # the second breaks ties
            return [len(list_changes(candidate[0].signature.recipe, other)) for other in recipes]

        comparable = [
            candidate
            for candidate in candidates
            if candidate[0].signature.test_key == signature.test_key
            and signature.training_data in (candidate[0].signature.training_data, None)
        ]
        return min(comparable, key=count_differences, default=None)

    def _list_notes(self, row: Row | None, result: Result) -> list[str]:
        """Return how a result deviates from the paper's setup."""
        notes = [*self._list_data_notes(result), *list_caveats(result)]
        if row is None:
            return [*notes, *list_input_caveats(result, self.reference_cfg)]
        shipped_recipe = _get_recipe(self.paper.get_config(self.dataset, row))
        changes = list_changes(result.signature.recipe, shipped_recipe)
        return [*notes, f"Not the shipped config: {', '.join(changes)}."] if changes else notes

    def _list_data_notes(self, result: Result) -> Iterator[str]:
        if self.paper.is_demo:
            if result.test_cfg.DATA.DATASET != self.reference_cfg.DATA.DATASET:
                yield "Tested on other synthetic clips than the last row, so not comparable."
            return
        metrics = result.metrics
        if metrics["synthetic"]:
            yield "Synthetic clips."
        if metrics["split"] != PUBLISHED_SPLITS[self.dataset]:
            name = metrics["split"] or result.test_cfg.DATA.SPLIT_FILE or "unpublished clips"
            yield f"Not the paper's split: tested on {name} ({metrics['clips']} clips)."
        if (
            result.signature.training_data
            and metrics["train_split"] != PUBLISHED_SPLITS[self.dataset]
        ):
            name = metrics["train_split"] or result.train_cfg.DATA.SPLIT_FILE or "unpublished clips"
            yield f"Not the paper's split: trained on {name}."


def _get_recipe(cfg: Config) -> dict[str, Any]:
    return RunSignature.from_result(cfg, cfg, Provenance(), {}).recipe

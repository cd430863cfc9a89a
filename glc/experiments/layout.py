"""Formatting records as a table's cells and footnotes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from glc.experiments.markup import Cell, Column, Table
from glc.experiments.records import Record
from glc.metrics.bootstrap import MIN_GROUP_COUNT
from glc.metrics.gaze import Metric

RUN_COLUMNS = {"RNG_SEED": "{seeds}", "Parameters": "{parameters:,}"}
MISSING_TEXT = "n/a"
SIGNIFICANT_DIGITS = 3


@dataclass(frozen=True)
class TableLayout:
    """The columns of a table.

    Attributes:
        metrics: The columns of each column group.
        detail_columns: The last columns: by heading, a format string of a record's fields.
    """

    metrics: Sequence[Metric]
    detail_columns: Mapping[str, str] = field(default_factory=dict)

    def build_table(
        self, title: str, groups: Mapping[str, Sequence[Record]], footer: Sequence[str] = ()
    ) -> Table:
        """Format records. Their notes become numbered footnotes, before `footer`.

        Args:
            title: The caption.
            groups: By the heading of each column group, the record of each row. A record without
                `runs` is an empty cell.
            footer: Further footnotes.
        """
        records = [record for group in groups.values() for record in group]
        rows = list(zip(*groups.values(), strict=True))
        row_notes = [_join_notes(dict(zip(groups, row, strict=True))) for row in rows]
        if len(set(row_notes)) == 1 and row_notes[0]:  # it applies to the whole table
            footer = [row_notes[0], *footer]
            row_notes = [""] * len(rows)
        notes = list(dict.fromkeys(filter(None, row_notes)))
        row_names = [
            row[0]["method"] + (f" (note {notes.index(note) + 1})" if note else "")
            for row, note in zip(rows, row_notes, strict=True)
        ]
        decimal_counts = {
            metric.name: count_decimals(metric, _list_values(metric, records))
            for metric in self.metrics
        }
        columns = [
            _build_metric_column(heading, metric, group, decimal_counts[metric.name])
            for heading, group in groups.items()
            for metric in self.metrics
        ]
        for heading, template in self.detail_columns.items():
            cells = [Cell(_format_fields(template, row[0])) for row in rows]
            columns.append(Column("", heading, cells))
        footnotes = [f"Note {number}. {text}" for number, text in enumerate(notes, 1)]
        legend = self._list_legend(groups)
        return Table(title, row_names, columns, records, [*legend, *footnotes, *footer])

    def _list_legend(self, groups: Mapping[str, Sequence[Record]]) -> Iterator[str]:
        """Yield an explanation of each kind of cell that occurs."""
        filled = [record for group in groups.values() for record in group if "runs" in record]
        labels_by_unit = defaultdict(list)
        for metric in self.metrics:
            labels_by_unit[metric.unit].append(metric.label)
        units = [
            f"{', '.join(labels)} in {unit}" for unit, labels in labels_by_unit.items() if unit
        ]
        if units:
            yield f"{'; '.join(units)}."
        seed_counts = {record["seeds"].count(",") + 1 for record in filled}
        if max(seed_counts, default=1) > 1:
            counts = " or ".join(map(str, sorted(seed_counts)))
            yield f"Mean ± standard deviation over {counts} seeds."
        if any(record[metric.name] is None for record in filled for metric in self.metrics):
            yield (
                f"{MISSING_TEXT}: the result does not have this metric. To add a plugin's metric, "
                "test the run again with --plugin."
            )
        coverage = {heading: self._collect_coverage(group) for heading, group in groups.items()}
        kinds = set().union(*coverage.values())
        has_difference = any(
            record.get(f"{metric.name}_differs") for record in filled for metric in self.metrics
        )
        if kinds - {None}:
            yield (
                "In parentheses: the paired 95% interval of the difference from the last row. "
                f"{'† marks one that excludes' if has_difference else 'None excludes'} zero."
            )
        for heading, group_kinds in coverage.items():
            subject = f"{heading} has" if len(groups) > 1 else "There are"
            prefix = f"{subject} fewer than {MIN_GROUP_COUNT} test participants, so"
            if any(kind and not kind[0] for kind in group_kinds):
                yield f"{prefix} intervals cover seeds alone."
            if None in group_kinds:
                yield f"{prefix} an interval needs several seeds with different scores."
        if any(kind and not kind[1] for kind in kinds):
            yield (
                "Seeds are not covered for a row with one seed: another RNG_SEED may change "
                "whether a score differs."
            )
        if (True, True) in kinds:
            subject = "Intervals" if len(kinds) == 1 else "Other intervals"
            yield f"{subject} cover participants and seeds."

    def _collect_coverage(self, records: Sequence[Record]) -> set[tuple[bool, bool] | None]:
        """Return whether each difference covers participants and seeds. None has no interval."""
        coverage: set[tuple[bool, bool] | None] = set()
        for record in records:
            for key in (f"{metric.name}_difference" for metric in self.metrics):
                if record.get(f"{key}_low") is not None:
                    coverage.add(
                        (record[f"{key}_covers_participants"], record[f"{key}_covers_seeds"])
                    )
                elif record.get(key) is not None:
                    coverage.add(None)
        return coverage


def _join_notes(records_by_group: Mapping[str, Record]) -> str:
    """Return a row's notes, each with its column group unless all groups have the same."""
    notes = {heading: record.get("notes", "") for heading, record in records_by_group.items()}
    if len(set(notes.values())) == 1:
        return str(next(iter(notes.values())))
    return " ".join(f"{heading}: {note}" for heading, note in notes.items() if note)


def _format_fields(template: str, record: Record) -> str:
    """Format `template` with the fields of `record`, or return "" if one of them is missing."""
    try:
        return template.format_map({key: item for key, item in record.items() if item is not None})
    except KeyError:
        return ""


def count_decimals(metric: Metric, values: Sequence[float]) -> int:
    """Return one for a percentage, or else what gives the largest value SIGNIFICANT_DIGITS."""
    largest = max(map(abs, values), default=0)
    if metric.scale == 100 or not 0 < largest < math.inf:
        return 1
    return max(SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(largest)), 0)


def _list_values(metric: Metric, records: Sequence[Record]) -> list[float]:
    return [record[metric.name] for record in records if record.get(metric.name) is not None]


def _build_metric_column(
    group: str, metric: Metric, records: Sequence[Record], decimal_count: int
) -> Column:
    name = metric.name
    values = _list_values(metric, records)
    number_format = f"z.{decimal_count}f"
    select_best = max if metric.higher_is_better else min
    best_text = format(select_best(values), number_format) if len(values) > 1 else None
    cells = []
    for record in records:
        if record.get(name) is None:
            cells.append(Cell(MISSING_TEXT if "runs" in record else ""))
            continue
        text = format(record[name], number_format)
        is_best = text == best_text
        if record[f"{name}_sd"] is not None:
            text += f" ± {record[f'{name}_sd']:{number_format}}"
        detail = ""
        if record[f"{name}_differs"] is not None:
            low = record[f"{name}_difference_low"]
            high = record[f"{name}_difference_high"]
            marker = "†" if record[f"{name}_differs"] else ""
            detail = f"({low:+{number_format}}, {high:+{number_format}}){marker}"
        cells.append(Cell(text, detail, is_best))
    return Column(group, f"{metric.label} {'↑' if metric.higher_is_better else '↓'}", cells)

"""glc table [NUMBER...] [--run] [--demo] [KEY value ...], or glc table --compare RUN..."""

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from glc.cli.options import launch_if_multi_gpu
from glc.config.loader import check_overrides
from glc.errors import GlcError
from glc.experiments.paper import DATASET_LABELS, DEMO_DIRECTORY, TABLES, TITLES
from glc.fileio import expand_path
from glc.ownership import write_owned_text

if TYPE_CHECKING:
    from glc.experiments.markup import Table

FORMAT_BY_SUFFIX = {".md": "markdown", ".tex": "latex", ".csv": "csv"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "positional",
        nargs="*",
        metavar="NUMBER... [KEY value]",
        help="the paper's tables, 1 to 4, or none for an overview of all runs; then config "
        "overrides for --run, in which {dataset} expands to egtea or ego4d",
    )
    parser.add_argument(
        "--dataset", choices=DATASET_LABELS, help="only this dataset's part of Table 1"
    )
    parser.add_argument(
        "--runs",
        type=expand_path,
        metavar="DIR",
        help="the root directory of the runs (default: runs, or runs/demo with --demo)",
    )
    parser.add_argument("--demo", action="store_true", help="use small models and synthetic clips")
    parser.add_argument(
        "--run", dest="train", action="store_true", help="first train and test the missing rows"
    )
    parser.add_argument(
        "--seeds", type=int, metavar="N", help="with --run: the seeds per row (default: 1)"
    )
    parser.add_argument(
        "--rows", metavar="NAME,NAME", help="with --run: only these configs, such as mvit,glc"
    )
    parser.add_argument(
        "--compare",
        nargs="+",
        type=expand_path,
        metavar="RUN",
        help="compare the runs, sweeps or results in these directories with the last one",
    )
    parser.add_argument(
        "--metrics",
        metavar="NAME,NAME",
        help="the columns, built-in or from a plugin (default: f1,aae,nss; f1_full under dense)",
    )
    parser.add_argument(
        "--names",
        nargs="+",
        default=[],
        metavar="NAME",
        help="with --compare: the name of each row, separated by spaces or commas",
    )
    parser.add_argument(
        "--format",
        choices=FORMAT_BY_SUFFIX.values(),
        help="the output format (default: from the suffix of --out, or markdown)",
    )
    parser.add_argument(
        "--out", type=expand_path, metavar="FILE", help="the output file (default: stdout)"
    )


def run(arguments: Namespace) -> None:
    if arguments.out and arguments.out.is_dir():
        raise GlcError(f"--out: {arguments.out} is a directory, but must be a file.")
    tables = _build_tables(arguments)
    if tables is None:
        return
    from glc.experiments.markup import render_tables

    suffix = arguments.out.suffix.lower() if arguments.out else ""
    text = render_tables(tables, arguments.format or FORMAT_BY_SUFFIX.get(suffix, "markdown"))
    if arguments.out:
        write_owned_text(arguments.out, text)
        print(f"Wrote {arguments.out}")
    else:
        print(text, end="")


def _build_tables(arguments: Namespace) -> "list[Table] | None":
    """Return the paper's tables, a comparison or an overview, depending on the options."""
    if arguments.names and not arguments.compare:
        raise GlcError("--names requires --compare.")
    paper_options = [arguments.positional, arguments.train, arguments.dataset, arguments.rows]
    if any(paper_options) or arguments.seeds is not None:
        if arguments.compare:
            raise GlcError(
                "--compare takes finished runs, and cannot be combined with table numbers, "
                "overrides, --run, --dataset, --rows or --seeds."
            )
        if arguments.metrics:
            raise GlcError("--metrics cannot be combined with a table number. Use --compare.")
        return _build_paper_tables(arguments)
    from glc.experiments.comparison import build_comparison_tables, build_overview_tables

    metric_names = (arguments.metrics or "").replace(",", " ").split()
    if arguments.compare:
        return build_comparison_tables(arguments.compare, metric_names, arguments.names)
    root = _get_runs_directory(arguments)
    if not root.is_dir():
        raise GlcError(f"{root} is not a directory. Pass --runs DIR, or a table number.")
    return build_overview_tables(root, metric_names)


def _build_paper_tables(arguments: Namespace) -> "list[Table] | None":
    """Return the tables, after training their missing rows with --run. None except on rank 0."""
    table_numbers = list(takewhile(str.isdigit, arguments.positional))
    overrides = arguments.positional[len(table_numbers) :]
    table_keys = _select_tables(table_numbers, arguments.dataset, arguments.demo)
    if not arguments.train and (overrides or arguments.rows or arguments.seeds is not None):
        raise GlcError("KEY value overrides, --rows and --seeds require --run.")
    if "OUTPUT_DIR" in map(str.upper, overrides[::2]):
        raise GlcError("OUTPUT_DIR differs for each row. Pass their root directory as --runs.")
    if arguments.seeds is not None and arguments.seeds < 1:
        raise GlcError(f"--seeds is {arguments.seeds}, but must be at least 1.")
    check_overrides([item.replace("{dataset}", "dataset") for item in overrides])
    from glc.experiments.paper_tables import build_paper_tables
    from glc.experiments.runner import PaperExperiments

    experiments = PaperExperiments(table_keys, _get_runs_directory(arguments), arguments.demo)
    if arguments.train:
        row_names = arguments.rows.split(",") if arguments.rows else []
        configs = experiments.build_jobs(overrides, arguments.seeds or 1, row_names)
        launch_if_multi_gpu(configs[0], arguments.argv)
        with redirect_stdout(sys.stderr):  # stdout is reserved for the table
            experiments.run(configs)
    return build_paper_tables(experiments) if os.environ.get("RANK", "0") == "0" else None


def _select_tables(
    table_numbers: list[str], dataset: str | None, is_demo: bool
) -> list[tuple[int, str]]:
    """Return the (table number, dataset) keys of TABLES that the options select."""
    if not table_numbers or not set(table_numbers) <= set(map(str, TITLES)):
        raise GlcError("Expected a table number from 1 to 4, or --compare with run directories.")
    selected_keys = []
    for table_number in dict.fromkeys(map(int, table_numbers)):
        keys = [key for key in TABLES if key[0] == table_number and dataset in (key[1], None)]
        if not keys:
            raise GlcError(f"--dataset: Table {table_number} has no rows on {dataset}.")
        selected_keys += keys[:1] if is_demo else keys  # the demo has only one dataset
    return selected_keys


def _get_runs_directory(arguments: Namespace) -> Path:
    if arguments.runs and not arguments.train and not arguments.runs.is_dir():
        raise GlcError(f"--runs: {arguments.runs} is not a directory.")
    return arguments.runs or (DEMO_DIRECTORY if arguments.demo else Path("runs"))

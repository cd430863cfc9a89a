import csv
import io
import shutil

import pytest

from glc.cli import main
from glc.datasets.synthetic import write_action_dataset
from tests.experiments.helpers import make_run_argv


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Synthetic clips in EGTEA's layout. Split 1 has five test recordings."""
    root = tmp_path_factory.mktemp("data") / "egtea"
    write_action_dataset(root, recordings=17, clips=1)
    return root


@pytest.fixture(scope="session")
def finished_runs(data, tmp_path_factory):
    """Two seeds each of the rows mvit and glc. Do not modify them."""
    root = tmp_path_factory.mktemp("runs")
    main([*make_run_argv(root, data.with_name("{dataset}"), "mvit,glc"), "--seeds", "2"])
    return root


@pytest.fixture
def runs(finished_runs, tmp_path):
    """A copy of `finished_runs`."""
    return shutil.copytree(finished_runs, tmp_path / "runs")


@pytest.fixture
def read_table(capsys):
    """A function that runs `glc table` with its arguments, and returns the rows of the CSV."""

    def read_rows(*argv):
        capsys.readouterr()
        main(["table", *map(str, argv), "--format", "csv"])
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return read_rows

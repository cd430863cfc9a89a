import shutil

import pytest

from tests.helpers.recordings import write_generic


@pytest.fixture
def study_root(tmp_path):
    """A study with one valid training recording. Tests add recordings under test/."""
    write_generic(tmp_path / "data/train/clean", 20)
    return tmp_path / "data"


@pytest.fixture
def make_study(tmp_path):
    """A function that puts a recording into each given directory, and returns the study's root."""
    original = write_generic(tmp_path / "original", 10)

    def copy_recordings(*directories):
        for directory in directories:
            shutil.copytree(original, tmp_path / "study" / directory)
        return tmp_path / "study"

    return copy_recordings

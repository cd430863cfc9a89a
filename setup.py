"""Puts `configs/` and `data_splits/` inside the built package. The rest is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithData(build_py):
    def run(self) -> None:
        super().run()
        for directory in ("configs", "data_splits"):
            self.copy_tree(directory, str(Path(self.build_lib, "glc", directory)))


setup(cmdclass={"build_py": BuildWithData})

"""Rewrite constraints.txt with the latest releases that `.[dev]` resolves to. Installs nothing."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
HEADER = """\
# The library versions that CI tests. Regenerate with `make constraints`.
# PyTorch's GPU libraries are left out, so that any CPU, CUDA or ROCm build of it can be used.
"""
UNPINNED_NAMES = re.compile(r"glc-gaze|triton|(nvidia|cuda)-.*")


def resolve_versions() -> dict[str, str]:
    """Return the version of each package, by normalized name, without a suffix such as `+cpu`."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"]
    report = subprocess.check_output([*command, "--report", "-", "--editable", ".[dev]"], cwd=ROOT)
    versions = {}
    for package in json.loads(report)["install"]:
        name = re.sub(r"[-_.]+", "-", package["metadata"]["name"]).lower()
        versions[name] = package["metadata"]["version"].partition("+")[0]
    return versions


def main() -> None:
    pins = [
        f"{name}=={version}\n"
        for name, version in sorted(resolve_versions().items())
        if not UNPINNED_NAMES.fullmatch(name)
    ]
    (ROOT / "constraints.txt").write_text(HEADER + "".join(pins))


if __name__ == "__main__":
    main()

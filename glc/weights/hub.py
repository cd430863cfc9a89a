"""Resolves a weights name to a local file, downloading it into the cache if necessary."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from glc.cache import get_cache_directory
from glc.errors import GlcError
from glc.fileio import atomic_write, expand_path
from glc.weights.tensor_file import CorruptFileError, read_tensors, write_tensors

log = logging.getLogger(__name__)
# The authors' released weights. They have no published checksum.
GOOGLE_DRIVE_IDS = {
    "egtea": "15XVipU1CqoosyvPU1vfcG0w2LuLQecF1",
    "ego4d": "1zQdZuV4OowEJxBZAAWr_MuZcN7LJujOw",
}
# GBVS has no learned weights, and processes single uncropped frames.
GBVS_CONFIG = {"MODEL": {"MODEL_NAME": "gbvs"}, "DATA": {"FRAMING": "whole", "NUM_FRAMES": 1}}
# hf://owner/repository[@revision][/file]. `Path` collapses the two slashes, so one is accepted.
HUB_URL_PATTERN = re.compile(r"hf://?([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.*))?")
DOWNLOAD_TIMEOUT_S = 60  # without receiving any data


def resolve_weights_path(name: str | os.PathLike[str]) -> Path:
    """Return the local path of the weights `name`. An existing file takes precedence over a name.

    Args:
        name: A file, a run directory, "egtea", "ego4d", "gbvs", or
            "hf://owner/repository[@revision][/file]".
    """
    name = os.fspath(name)
    path = expand_path(name)
    if path.is_file():
        return path
    if (path / "model.safetensors").is_file():
        return path / "model.safetensors"
    if name.lower() in GOOGLE_DRIVE_IDS:
        return _download_from_drive(name.lower())
    if name.lower() == "gbvs":
        return Path(_create_gbvs_directory().name, "gbvs.safetensors")
    if name.startswith("hf:/"):
        return _download_from_hub(name)
    return path


@cache
def _create_gbvs_directory() -> TemporaryDirectory[str]:
    """Write a weights file with only GBVS's config. `cache` keeps it until the process exits."""
    directory = TemporaryDirectory(prefix="glc-")
    write_tensors(
        Path(directory.name, "gbvs.safetensors"), {}, {"config": GBVS_CONFIG, "notes": {}}
    )
    return directory


@contextmanager
def _wrap_download_errors(name: str, url: str) -> Iterator[None]:
    """Convert any exception to a `GlcError` that gives `url` for a manual download."""
    try:
        yield
    except Exception as error:  # the download libraries' exceptions have no common base class
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise GlcError(
            f"Cannot download the weights '{name}': {cause}.\n"
            f"Download the file manually from {url}, and pass its path instead of '{name}'."
        ) from error


def _validate_download(path: Path) -> None:
    """Raise unless `path` is a weights file. The message omits the path, which is then deleted."""
    try:
        read_tensors(path)
    except CorruptFileError as error:
        raise CorruptFileError(str(error).replace(str(path), "the downloaded file")) from None


def _download_from_drive(name: str) -> Path:
    path = get_cache_directory() / "weights" / f"{name}.pyth"
    if path.is_file():
        return path
    import gdown

    log.info("Downloading the released %s weights to %s", name, path)
    file_id = GOOGLE_DRIVE_IDS[name]
    # A failed gdown download leaves a partial file beside its output, so it gets its own directory.
    with (
        _wrap_download_errors(name, f"https://drive.google.com/file/d/{file_id}"),
        atomic_write(path) as temporary_path,
        TemporaryDirectory(prefix=".", dir=path.parent) as download_directory,
    ):
        download_path = Path(download_directory, path.name)
        gdown.download(
            id=file_id, output=str(download_path), use_cookies=False, timeout=DOWNLOAD_TIMEOUT_S
        )
        _validate_download(download_path)
        download_path.replace(temporary_path)
    return path


def _download_from_hub(name: str) -> Path:
    """Download with the Hub client, which reuses an unchanged file and also works offline."""
    from huggingface_hub import hf_hub_download

    if not (match := HUB_URL_PATTERN.fullmatch(name)):
        raise GlcError(f"Invalid name '{name}': expected hf://owner/repository[@revision][/file].")
    repository, revision, file_name = match.groups()
    revision = revision or "main"
    file_name = file_name or "model.safetensors"
    directory = get_cache_directory() / "weights" / f"hf--{repository.replace('/', '--')}"
    cached_paths = set(directory.rglob("*"))
    url = f"https://huggingface.co/{repository}/blob/{revision}/{file_name}"
    with _wrap_download_errors(name, url):
        try:
            path = Path(
                hf_hub_download(repository, file_name, revision=revision, cache_dir=directory)
            )
            if path not in cached_paths:
                _validate_download(path)
        except BaseException as error:
            # Keep earlier downloads, unless the cache now contains a corrupt file.
            if not cached_paths or isinstance(error, CorruptFileError):
                shutil.rmtree(directory, ignore_errors=True)
            raise
    return path

"""A disk cache for arrays that are slow to compute from files, such as frame timestamps."""

import hashlib
import io
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from glc.fileio import atomic_write, fingerprint_file, get_file_stamp, hash_file

log = logging.getLogger(__name__)
Arrays = dict[str, np.ndarray]
CACHE_VERSION = 6  # increment it when a cached computation changes
CHECKSUM_BYTES = 32  # an entry is an .npz archive followed by its SHA-256


def get_cache_directory() -> Path:
    """Return $GLC_CACHE, or ~/.cache/glc."""
    return Path(os.environ.get("GLC_CACHE") or Path.home() / ".cache" / "glc")


def load_or_compute(kind: str, sources: Sequence[Path], compute: Callable[[], Arrays]) -> Arrays:
    """Return the cached result of `compute`. A missing, stale or corrupt entry is recomputed.

    Args:
        kind: The name of the computation, and of its subdirectory in the cache.
        sources: The files that the result depends on. Changing one invalidates the entry.
        compute: Computes the arrays.
    """
    # The key includes the content because FAT and some network drives have no reliable ctime.
    key = (CACHE_VERSION, [(get_file_stamp(path), fingerprint_file(path)) for path in sources])
    name = f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.npz"
    entry_path = get_cache_directory() / kind / name
    with suppress(OSError):
        entry = entry_path.read_bytes()
        if hashlib.sha256(entry[:-CHECKSUM_BYTES]).digest() == entry[-CHECKSUM_BYTES:]:
            return dict(np.load(io.BytesIO(entry[:-CHECKSUM_BYTES])))

    arrays = compute()
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **arrays)
    checksum = hashlib.sha256(archive.getvalue()).digest()
    try:
        with atomic_write(entry_path) as partial_path:
            partial_path.write_bytes(archive.getvalue() + checksum)
    except OSError as error:
        _warn_unwritable_once(get_cache_directory(), error.strerror)
    return arrays


def hash_file_cached(path: Path) -> str:
    """Return `hash_file(path)`, reading the whole file only if it has changed since a call."""
    arrays = load_or_compute("sha256", [path], lambda: {"sha256": np.array(hash_file(path))})
    return str(arrays["sha256"])


@cache
def _warn_unwritable_once(directory: Path, cause: str | None) -> None:
    log.warning(
        "Cannot write to the cache %s (%s), so files will be parsed again. Set GLC_CACHE to a "
        "writable directory.",
        directory,
        cause,
    )

"""File system helpers: paths, atomic writes, directory locks, directory walks and file hashes."""

import errno
import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from glc.errors import GlcError

log = logging.getLogger(__name__)
VIDEO_SUFFIXES = {
    ".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts",
    ".ogv", ".ts", ".vrs", ".webm", ".wmv",
}  # fmt: skip
OVERLAY_SUFFIX = ".overlay.mp4"  # written by `glc predict`, and never discovered as an input
FINGERPRINT_SAMPLE_COUNT = 32
FINGERPRINT_SAMPLE_BYTES = 8192
MAX_DIRECTORIES = 1_000_000  # per call of `walk_directory`
# Directories that operating systems and archivers create among a user's files.
IGNORED_NAMES = {
    "__MACOSX",
    "__pycache__",
    "lost+found",
    "$RECYCLE.BIN",
    "System Volume Information",
}
PARTIAL_NAME_PATTERN = re.compile(r"\.[0-9a-f]{12}\.partial(\.\w+)?")  # of `get_partial_path`
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet evaluates such a cell


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Convert a path from the user to a `Path`, and expand a leading `~`."""
    return Path(os.path.expanduser(path))  # Path.expanduser raises for a file named ~name


def get_package_data_path(name: str) -> Path:
    """Return the `configs` or `data_splits` directory, of the installed package or the checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def fsync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot fsync a directory
            raise
    finally:
        os.close(descriptor)


def get_partial_path(path: Path) -> Path:
    """Return a unique, hidden temporary path beside `path`, with the same suffix."""
    return path.with_name(f".{uuid4().hex[:12]}.partial{path.suffix}")


@contextmanager
def atomic_write(path: Path, fsync: bool = True) -> Iterator[Path]:
    """Yield a hidden temporary path to write to. On success, rename it to `path`.

    Args:
        path: The output file.
        fsync: Whether to flush the content to disk first, so that it survives a power loss.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = get_partial_path(path)
    try:
        yield partial_path
        if fsync:
            fsync_path(partial_path)
        partial_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial_path)):
            error.filename = str(path)
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. The caller must hold the directory's lock."""
    paths = [path for path in directory.glob(".*") if PARTIAL_NAME_PATTERN.fullmatch(path.name)]
    if any(path.suffix == ".safetensors" for path in paths):  # safetensors has its own as well
        paths = [*directory.glob(".tmp??????"), *paths]
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically. The surrogates of non-UTF-8 file names are escaped."""
    with atomic_write(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def escape_spreadsheet_cell(cell: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def write_csv(path: Path, columns: Mapping[str, Any]) -> None:
    """Write `columns`, a mapping from header to values, atomically and with formulas escaped."""
    import pandas as pd  # slow to import, and `glc --help` imports this module

    with atomic_write(path) as partial_path:
        pd.DataFrame(columns).map(escape_spreadsheet_cell).to_csv(
            partial_path, index=False, float_format="%.6g"
        )


def check_writable(directory: Path, option: str) -> None:
    """Create `directory` and check that it is writable, so that a job fails before its work.

    Args:
        directory: The output directory.
        option: The config key or command-line option that set it, for the error message.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except FileExistsError:
        raise GlcError(f"{option}: {directory} is not a directory.") from None
    except OSError as error:
        raise GlcError(f"{option}: {directory} is not writable: {error.strerror}.") from None


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it exclusively, or raise if another process holds the lock.

    The kernel releases the lock however the process exits, so a killed run can always resume.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as file:
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise GlcError(
                f"{directory} is in use by another run. Wait for it, or use another directory."
            ) from None
        except OSError as error:  # such as on Lustre mounted without `flock`
            log.warning(
                "%s cannot be locked (%s): start only one run at a time in it",
                directory,
                error.strerror,
            )
        yield


class DirectoryTree(NamedTuple):
    """The result of `walk_directory`."""

    directories: dict[Path, list[Path]]  # each directory's sorted files, in sorted pre-order
    errors: dict[Path, str]  # an error message for each unreadable directory or broken symlink

    @property
    def files(self) -> list[Path]:
        return [path for paths in self.directories.values() for path in paths]


def walk_directory(root: Path) -> DirectoryTree:
    """List the directories and files under `root`, except hidden ones and IGNORED_NAMES.

    Symlinks are followed, but paths are not resolved, so a directory with two symlinks is listed
    under both. A symlink to one of its own ancestors is skipped.
    """
    tree = DirectoryTree({}, {})

    def record_error(error: OSError) -> None:
        path = Path(error.filename)
        link = f" is a link to {os.readlink(path)}, which" if os.path.islink(path) else ""
        tree.errors[path] = f"{path}{link} cannot be read: {error.strerror}."

    root_ancestors = set(Path(os.path.realpath(root)).parents)
    ancestors: dict[Path, set[Path]] = {}  # resolved, and including the directory itself
    for directory, subdirectory_names, file_names in root.walk(
        on_error=record_error, follow_symlinks=True
    ):
        if len(tree.directories) == MAX_DIRECTORIES:
            raise GlcError(f"{root} exceeds the limit of {MAX_DIRECTORIES} directories.")
        tree.directories[directory] = []
        for name in _filter_names(file_names):
            try:
                (directory / name).stat()  # Path.walk lists broken symlinks as files
                tree.directories[directory].append(directory / name)
            except OSError as error:
                record_error(error)
        ancestors[directory] = {
            *ancestors.get(directory.parent, root_ancestors),
            directory.resolve(),
        }
        subdirectory_names[:] = [
            name
            for name in _filter_names(subdirectory_names)
            if (directory / name).resolve() not in ancestors[directory]
        ]
    return tree


def _filter_names(names: list[str]) -> list[str]:
    """Return the sorted names that are neither hidden nor in IGNORED_NAMES."""
    return sorted(name for name in names if not name.startswith(".") and name not in IGNORED_NAMES)


@contextmanager
def _convert_os_error(path: Path) -> Iterator[None]:
    """Convert an OSError into a GlcError that names `path`."""
    try:
        yield
    except OSError as error:
        raise GlcError(f"{path}: {error.strerror}.") from None


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a whole file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint_file(path: Path) -> str:
    """Return a fast content identifier, which a copy or a symlink shares.

    It is the size and a hash of evenly spaced samples, which cover every byte up to 256 KiB. For a
    directory of images, it is the file count and a hash of evenly spaced files' fingerprints.
    """
    if path.is_dir():
        files = walk_directory(path).files
        stride = len(files) // FINGERPRINT_SAMPLE_COUNT + 1
        fingerprints = [fingerprint_file(file) for file in files[::stride]]
        return f"{len(files)}-{hashlib.sha256(repr(fingerprints).encode()).hexdigest()[:32]}"
    digest = hashlib.sha256()
    with _convert_os_error(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        span = max(size, FINGERPRINT_SAMPLE_COUNT * FINGERPRINT_SAMPLE_BYTES)
        for index in range(FINGERPRINT_SAMPLE_COUNT):
            offset = index * (span - FINGERPRINT_SAMPLE_BYTES) // (FINGERPRINT_SAMPLE_COUNT - 1)
            digest.update(os.pread(file.fileno(), FINGERPRINT_SAMPLE_BYTES, offset))
    return f"{size}-{digest.hexdigest()[:32]}"


def get_file_stamp(path: Path) -> str:
    """Return a cache key of the file's absolute path, size, mtime and ctime.

    The ctime is included because a program can restore the mtime after modifying a file.
    """
    with _convert_os_error(path):
        status = path.stat()
    return f"{path.absolute()}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

"""Writing outputs without replacing or deleting a file that GLC did not write, or that was edited.

GLC owns a file while its SHA-256 is one that GLC recorded. Any other file whose path is needed is
renamed, as in clips.kept1.csv. A checksum is recorded before its content is written, and the
previous one stays valid, so a kill at any point leaves the file owned.

Checksums are recorded in the MANIFEST_NAME of the directory, unless the caller passes another
`Manifest`, as predictions do. Checkpoints contain their own checksums.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from glc.errors import GlcError
from glc.fileio import atomic_write, fsync_path, get_partial_path, hash_file

log = logging.getLogger(__name__)
MANIFEST_NAME = ".glc-files.json"
MANIFEST_VERSION = 1
# The files of a result that are copied to the top of OUTPUT_DIR. The last marks it as complete.
REPORT_NAMES = (
    "clips.csv",
    "frames.csv",
    "classes.csv",
    "participants.csv",
    "participants.png",
    "precision_recall.png",
    "predictions.png",
    "metrics.json",
)
Checksums = dict[str, list[str]]  # the valid SHA-256 values of each file, by name


def has_checksum(path: Path, checksums: Collection[str]) -> bool:
    """Return whether `path` is a file whose SHA-256 is one of `checksums`."""
    return bool(checksums) and path.is_file() and hash_file(path) in checksums


def find_backup_path(path: Path, suffix: str | None = None) -> Path:
    """Return the first unused NAME.keptN<suffix>. `suffix` defaults to the last one of `path`."""
    suffix = suffix or path.suffix
    stem = path.name.removesuffix(suffix)
    candidates = (path.with_name(f"{stem}.kept{index}{suffix}") for index in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def back_up_file(path: Path, suffix: str | None = None) -> None:
    """Rename a file that GLC does not own to `find_backup_path(path, suffix)`, with a warning."""
    backup_path = path.rename(find_backup_path(path, suffix))
    log.warning(
        "%s was modified or not written by glc, so it is kept as %s", path, backup_path.name
    )


class Manifest:
    """Where the checksums of outputs are recorded: by default, MANIFEST_NAME beside them."""

    def read_checksums(self, path: Path) -> list[str]:
        """Return the SHA-256 values with which GLC owns `path`."""
        checksums = _read_manifest(path.parent).get(path.name, [])
        with suppress(FileNotFoundError):
            return checksums + _get_journal_path(path).read_text("latin-1").split()
        return checksums

    def record_file(self, path: Path, staged_path: Path, checksums: list[str]) -> None:
        """Record that `staged_path` is about to replace `path`, which is owned or missing.

        Args:
            path: The output.
            staged_path: Its new content.
            checksums: The SHA-256 of `path` if it exists, and then that of `staged_path`.
        """
        _record_checksums(path, checksums)

    def get_suffix(self, path: Path) -> str:
        """Return the end of the name of `path` that a backup keeps."""
        return path.suffix


def is_owned(path: Path) -> bool:
    """Return whether GLC wrote `path`, and it has not been edited since."""
    return has_checksum(path, Manifest().read_checksums(path))


@contextmanager
def stage_files(
    directory: Path, manifest: Manifest | None = None, temporary_root: Path | None = None
) -> Iterator[Path]:
    """Yield a temporary directory to write to. On success, its files are moved into `directory`.

    Args:
        directory: The output directory.
        manifest: Where to record the files. The default is the MANIFEST_NAME of `directory`.
        temporary_root: Where to create the temporary directory. The default is `directory`.
    """
    staging_directory = get_partial_path((temporary_root or directory) / "staged")
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        for staged_path in sorted(staging_directory.iterdir()):
            _commit_file(staged_path, directory / staged_path.name, manifest or Manifest())
    except OSError as error:
        if error.filename is None:
            error.filename = str(directory)
        elif Path(error.filename).parent == staging_directory:
            error.filename = str(directory / Path(error.filename).name)
        raise
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def write_owned_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically. The surrogates of non-UTF-8 file names are escaped."""
    with stage_files(path.parent) as staging_directory:
        (staging_directory / path.name).write_text(text, "utf-8", errors="backslashreplace")


def remove_if_owned(path: Path) -> None:
    """Delete `path` if GLC owns it. An output that was edited is kept, with a warning."""
    record_earlier_outputs(path.parent)
    checksums = Manifest().read_checksums(path)
    if has_checksum(path, checksums):
        path.unlink()
    elif checksums and path.exists():
        log.warning("%s was modified, so it is kept, but it is out of date", path)


class OwnedLog:
    """A text file that stays owned as it grows. It is created with the content `text`.

    Until `close`, its last two checksums are in a journal file, which is overwritten in place.
    """

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.digest = hashlib.sha256(text.encode())
        write_owned_text(path, text)
        self.checksums = [self.digest.hexdigest()]
        self.journal = _get_journal_path(path).open("wb", buffering=0)

    def close(self) -> None:
        """Move the checksums from the journal to the manifest."""
        self.journal.close()
        with suppress(OSError):  # on a full disk, the journal stays valid
            _record_checksums(self.path, self.checksums)
            _get_journal_path(self.path).unlink()

    def append(self, text: str) -> None:
        self.digest.update(text.encode())
        self.checksums = [self.checksums[-1], self.digest.hexdigest()]
        os.pwrite(self.journal.fileno(), " ".join(self.checksums).encode(), 0)
        size = self.path.stat().st_size if self.path.exists() else 0
        try:
            with self.path.open("ab") as file:
                file.write(text.encode())
        except OSError:  # a full disk leaves part of the text, which would look like an edit
            with suppress(OSError):
                os.truncate(self.path, size)
            raise


def record_earlier_outputs(directory: Path) -> None:
    """Write a manifest for `_list_unrecorded_outputs`, before the files that it reads change."""
    if not (directory / MANIFEST_NAME).exists():
        checksums = _read_manifest(directory)
        if checksums:
            _write_manifest(directory, checksums)


def read_run_starts(directory: Path) -> list[dict[str, Any]]:
    """Return the entries of a run's run.json, or [] if it is missing or another program's."""
    with suppress(KeyError, TypeError):
        starts = _read_json_object(directory / "run.json")["starts"]
        if all("glc" in start["versions"] for start in starts):
            return list(starts)
    return []


def _commit_file(staged_path: Path, path: Path, manifest: Manifest) -> None:
    checksum = hash_file(staged_path)
    fsync_path(staged_path)
    checksums = [checksum]
    if os.path.lexists(path):
        previous_checksum = hash_file(path) if path.is_file() else ""
        if previous_checksum in (checksum, *manifest.read_checksums(path)):
            checksums.insert(0, previous_checksum)
        else:
            back_up_file(path, manifest.get_suffix(path))
    manifest.record_file(path, staged_path, checksums)
    staged_path.replace(path)


def _get_journal_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _record_checksums(path: Path, checksums: list[str]) -> None:
    _write_manifest(path.parent, _read_manifest(path.parent) | {path.name: checksums})


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or {} if the file is missing or contains anything else."""
    with suppress(OSError, ValueError):
        document = json.loads(path.read_bytes())
        if isinstance(document, dict):
            return document
    return {}


def _read_manifest(directory: Path) -> Checksums:
    """Return the recorded checksums. With a corrupt manifest, no file is owned."""
    path = directory / MANIFEST_NAME
    if not path.exists():
        return {
            path.name: [hash_file(path)]
            for path in _list_unrecorded_outputs(directory)
            if path.is_file()
        }
    manifest = _read_json_object(path)
    if manifest.get("version", MANIFEST_VERSION) != MANIFEST_VERSION:
        raise GlcError(
            f"{path} has format version {manifest['version']}, but this release reads up to "
            f"{MANIFEST_VERSION}. Install a newer glc."
        )
    files = manifest.get("files")
    return files if isinstance(files, dict) else {}


def _write_manifest(directory: Path, checksums: Checksums) -> None:
    # No fsync, since training waits for this, and a lost record only causes a needless backup.
    with atomic_write(directory / MANIFEST_NAME, fsync=False) as temporary_path:
        manifest = {"version": MANIFEST_VERSION, "files": checksums}
        temporary_path.write_text(json.dumps(manifest, indent=1))


def _list_unrecorded_outputs(directory: Path) -> list[Path]:
    """Return the outputs of releases up to 0.2.0, which wrote no manifest. Some may not exist."""
    names = []
    is_run = bool(read_run_starts(directory))
    if is_run:
        names += ["run.json", "config.yaml", "log.jsonl"]
    if {"format_version", "faults"} <= _read_json_object(directory / "check.json").keys():
        names += ["check.json", "check_train.png", "check_val.png", "check_test.png"]

    metrics = _read_json_object(directory / "metrics.json")
    report_names = [name for name in REPORT_NAMES if name != "frames.csv"]  # which is newer
    if {"folder", "labels_checksum"} <= metrics.keys():
        result_directory = directory / str(metrics["folder"])
        if result_directory.name == directory.name:  # the result itself
            names += [*report_names, "sums.npz", "config.yaml"]
        elif result_directory.is_dir():  # copies of a result, so an edit is detectable
            originals = [result_directory / name for name in report_names]
            names += [
                original.name
                for original in originals
                if original.is_file()
                and has_checksum(directory / original.name, [hash_file(original)])
            ]
        elif "folds" in metrics:  # a cross-validation, which has no run.json
            names += ["participants.csv", "participants.png", "metrics.json"]
        elif is_run:
            names += [name for name in report_names if not name.startswith("participants.")]
    return [directory / name for name in names]

"""Files that GLC did not write, or that were edited, are never replaced or deleted."""

from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from glc.errors import GlcError
from glc.ownership import (
    MANIFEST_NAME,
    OwnedLog,
    is_owned,
    remove_if_owned,
    stage_files,
    write_owned_text,
)


def read_visible_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


def test_write_owned_text_replaces_only_its_own_content(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("user")
    write_owned_text(path, "first")
    write_owned_text(path, "second")
    path.write_text("edited")
    write_owned_text(path, "third")
    expected = {"a.csv": "third", "a.kept1.csv": "user", "a.kept2.csv": "edited"}
    assert read_visible_files(tmp_path) == expected


def test_remove_if_owned_keeps_other_files(tmp_path):
    write_owned_text(tmp_path / "owned", "output")
    write_owned_text(tmp_path / "edited", "output")
    (tmp_path / "edited").write_text("edit")
    (tmp_path / "user").write_text("output")
    for name in ("owned", "edited", "user", "missing"):
        remove_if_owned(tmp_path / name)
    assert read_visible_files(tmp_path) == {"edited": "edit", "user": "output"}


def test_stage_files_changes_nothing_after_an_error(tmp_path):
    write_owned_text(tmp_path / "a", "old")
    with pytest.raises(ZeroDivisionError), stage_files(tmp_path) as staging_directory:
        (staging_directory / "a").write_text("new")
        raise ZeroDivisionError
    assert sorted(path.name for path in tmp_path.iterdir()) == [MANIFEST_NAME, "a"]
    assert (tmp_path / "a").read_text() == "old"


@pytest.mark.parametrize("rename_index", range(3))
def test_owned_log_stays_owned_after_a_kill_at_any_rename(tmp_path, monkeypatch, rename_index):
    path = tmp_path / "log.jsonl"
    write_owned_text(path, "old\n")
    rename_indices = count()
    replace_path = Path.replace

    def replace_and_interrupt(source, target):
        replace_path(source, target)
        if next(rename_indices) == rename_index:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt), closing(OwnedLog(path, "first\n")) as log:
        log.append("second\n")
    assert is_owned(path)


def test_owned_log_is_owned_while_open_without_rewriting_the_manifest(tmp_path):
    path = tmp_path / "log.jsonl"
    with closing(OwnedLog(path, "first\n")) as log:
        manifest = (tmp_path / MANIFEST_NAME).read_text()
        for _ in range(3):
            log.append("record\n")
            assert is_owned(path)
        assert (tmp_path / MANIFEST_NAME).read_text() == manifest
    assert sorted(path.name for path in tmp_path.iterdir()) == [MANIFEST_NAME, "log.jsonl"]
    assert is_owned(path)
    path.write_text(path.read_text() + "edit\n")
    assert not is_owned(path)


def test_corrupt_manifest_owns_no_file(tmp_path):
    write_owned_text(tmp_path / "a.csv", "old")
    (tmp_path / MANIFEST_NAME).write_text("{")
    write_owned_text(tmp_path / "a.csv", "new")
    assert read_visible_files(tmp_path) == {"a.csv": "new", "a.kept1.csv": "old"}


def test_manifest_of_newer_version_is_rejected(tmp_path):
    (tmp_path / MANIFEST_NAME).write_text('{"version": 99}')
    with pytest.raises(GlcError, match="newer"):
        write_owned_text(tmp_path / "a.csv", "new")

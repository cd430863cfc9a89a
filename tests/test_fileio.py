import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from glc import fileio
from glc.errors import GlcError
from glc.fileio import expand_path, fingerprint_file, walk_directory, write_csv


def test_expand_path_expands_only_a_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expand_path("~/video.mp4") == tmp_path / "video.mp4"
    assert expand_path("~video.mp4") == Path("~video.mp4")


def test_write_csv_escapes_spreadsheet_formulas(tmp_path):
    write_csv(tmp_path / "a.csv", {"clip": ["=1+1", "a,b"], "nss": [-1.0, 2.0]})
    assert (tmp_path / "a.csv").read_text() == 'clip,nss\n\'=1+1,-1\n"a,b",2\n'


@pytest.mark.parametrize("is_relative", [False, True])
def test_walk_directory_follows_symlinks_and_reports_errors(tmp_path, monkeypatch, is_relative):
    for name in ["root/a/1", "root/a/._1", "root/__MACOSX/1", "root/denied/2", "external/3", "4"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path / "root")
    root = Path() if is_relative else tmp_path / "root"
    symlinks = {
        "b": "../external",
        "c": "a",
        "a/parent": "..",
        "a/grandparent": "../..",
        "broken": "x",
        "loop": "loop",
    }
    for name, target in symlinks.items():
        (root / name).symlink_to(target)
    original_scandir = os.scandir

    def scandir(path):  # chmod would have no effect if the tests run as root
        if Path(path).name == "denied":
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", scandir)
    tree = walk_directory(root)
    assert tree.files == [root / "a/1", root / "b/3", root / "c/1"]
    assert tree.errors.keys() == {root / "broken", root / "loop", root / "denied"}
    assert "is a link to x, which cannot be read" in tree.errors[root / "broken"]
    monkeypatch.setattr(fileio, "MAX_DIRECTORIES", 2)
    with pytest.raises(GlcError, match="exceeds the limit of 2 directories"):
        walk_directory(root)


@pytest.mark.parametrize("size", [1, 8193, 262_144, 3_000_001])
def test_fingerprint_file_depends_on_content_and_not_on_path(tmp_path, size):
    data = np.random.default_rng(0).bytes(size)
    original = tmp_path / "original"
    original.write_bytes(data)
    expected = fingerprint_file(original)
    assert fingerprint_file(shutil.copy(original, tmp_path / "copy")) == expected
    # The samples cover every byte of a small file, and both ends of a large one.
    modified = tmp_path / "modified"
    for offset in {0, size - 1} | set(range(0, size, 4099) if size <= 262_144 else []):
        modified.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        assert fingerprint_file(modified) != expected


def test_fingerprint_file_accepts_an_image_directory(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1.png").write_bytes(b"1")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert fingerprint_file(copy) == fingerprint_file(tmp_path / "a")
    (copy / "1.png").write_bytes(b"2")
    assert fingerprint_file(copy) != fingerprint_file(tmp_path / "a")

import os
import tempfile

import numpy as np

import glc
from glc.cache import load_or_compute
from tests.helpers.videos import write_panning_video


def test_cache_detects_edit_with_same_size_and_mtime(tmp_path):
    directory = tmp_path / "train" / "a"
    write_panning_video(directory, seconds=2)
    gaze_path = directory / "gaze.csv"
    cfg = glc.load_config("recordings/tiny.yaml", ["DATA.PATH_PREFIX", tmp_path])
    for x in (0.25, 0.75):
        gaze_path.write_text("time_s,x,y\n" + "".join(f"{n / 25},{x},0.5\n" for n in range(50)))
        os.utime(gaze_path, (1e9, 1e9))
        assert (glc.build_dataset(cfg, "train").clips[0].gaze.xy[:, 0] == x).all()


def test_load_or_compute_recomputes_entry_with_flipped_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("GLC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    source = tmp_path / "source"
    source.touch()
    load_or_compute("kind", [source], lambda: {"xy": np.arange(9000)})
    (entry,) = (tmp_path / "cache" / "kind").iterdir()
    intact = entry.read_bytes()
    for offset in [*range(200), 4000, *range(len(intact) - 120, len(intact))]:
        entry.write_bytes(intact[:offset] + bytes([intact[offset] ^ 1]) + intact[offset + 1 :])
        actual = load_or_compute("kind", [source], lambda: {"xy": np.arange(9000)})
        assert actual.keys() == {"xy"}
        assert np.array_equal(actual["xy"], np.arange(9000))


def test_load_or_compute_returns_result_without_writable_cache(tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.touch()
    monkeypatch.setenv("GLC_CACHE", str(source / "below_a_file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    actual = load_or_compute("kind", [source], lambda: {"xy": np.arange(3)})
    assert actual["xy"].tolist() == [0, 1, 2]

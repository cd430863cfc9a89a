"""Parsing and inheritance of recording.yaml."""

import numpy as np
import pytest

import glc
from glc.errors import GlcError
from tests.datasets.readers.common import read_single_recording
from tests.helpers.recordings import write_generic


def test_metadata_of_the_nearest_directory_takes_precedence(make_study):
    root = make_study("a/one", "a/two")
    (root / "recording.yaml").write_text("offset_s: 0.1\nparticipant: all")
    (root / "a/two/recording.yaml").write_text("offset_s: 0.2")
    one, two = glc.read_recordings(root)
    assert (one.samples.times[0], two.samples.times[0], two.participant) == (0.1, 0.2, "all")
    assert two.gaze.type[:4].tolist() == [0, 0, 0, 1]
    alone = read_single_recording(root / "a/one")
    assert alone.files.directory.metadata == one.files.directory.metadata


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffparticipant: NO\r\noffset_s: -0.1\r\nmarker_is_real: true\r\n",
        "Participant: 'NO'  # a code\nOffset_S: -0,1\nmarker is real: Yes\nfield_of_view_deg:",
        "participant : NO\noffset_s: \N{MINUS SIGN}.1 s\nmarker-is-real: TRUE",
        '{"participant": "NO", "offset_s": -1e-1, "marker_is_real": true}',
    ],
)
def test_metadata_accepts_spelling_variants(make_study, text):
    root = make_study("a")
    (root / "a/Recording.yml").write_bytes(text.encode())
    recording = read_single_recording(root)
    metadata = recording.files.directory.metadata
    assert (recording.participant, metadata.offset_s, metadata.marker_is_real) == ("NO", -0.1, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("offset: 1", "Did you mean 'offset_s'"),
        ("offset_s: 200 ms", "must be a number"),
        ("offset_s: nan", "must be a number"),
        ("field_of_view_deg: 1.6", "from 5 to 175"),
        ("participant: [a, b]", "a single value"),
        ("marker_is_real: maybe", "true, false"),
        ("gaze: export.tsv", "indented"),
        ("gaze: {file: a, x: a, y: b}", "either 'time' or 'frame'"),
        ("gaze: {file: a, x: a, y: b, time: t, unit: mm}", "fraction, px"),
    ],
)
def test_metadata_error_names_the_file_and_cause(make_study, text, message):
    root = make_study("a/b")
    (root / "a/recording.yaml").write_text(text)
    with pytest.raises(GlcError, match=f"recording.yaml.*{message}"):
        glc.read_recordings(root)


@pytest.mark.parametrize("text", ["", "# participant: P01\n", "---\n# offset_s: 1\n"])
def test_metadata_without_keys_inherits_all(make_study, text):
    root = make_study("a")
    (root / "recording.yaml").write_text("participant: P07")
    (root / "a/recording.yaml").write_text(text)
    assert read_single_recording(root).participant == "P07"


def test_field_of_view_defines_the_camera(tmp_path):
    assert read_single_recording(write_generic(tmp_path)).camera is None
    (tmp_path / "recording.yaml").write_text("field_of_view_deg: 90")
    left, right = read_single_recording(tmp_path).camera.unproject(np.array([[0, 0.5], [1, 0.5]]))
    assert left @ right == pytest.approx(0, abs=1e-9)

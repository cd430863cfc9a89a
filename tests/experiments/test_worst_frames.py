"""`glc visualize --worst`."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

import glc
from glc.cli import main
from glc.experiments import worst_frames
from glc.experiments.methods import read_methods
from glc.experiments.worst_frames import build_worst_frame_grid, select_worst_frames
from glc.metrics import GAZE_METRICS, locate_peak
from tests.experiments.helpers import make_row_config
from tests.helpers.common import make_tiny_config


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [
        ("aae", 3, [4, 0, 3]),
        ("nss", 2, [3, 2]),
        ("aae", 4, [4, 0, 2, 3]),
        ("aae", 9, [4, 0, 1, 2, 3]),
    ],
)
def test_worst_frames_follow_direction_and_skip_neighbors(name, count, expected):
    frames = pd.DataFrame(
        {
            "video": ["a", "a", "a", "a", "b", "b"],
            "time_s": [0, 0.04, 0.6, 5, 0, 3],
            name: [9, 8, 7, 1, 10, np.nan],
        }
    )
    assert select_worst_frames(frames, GAZE_METRICS[name], count).index.tolist() == expected


@pytest.mark.parametrize(
    "overrides", [[], ["TEST.PROTOCOL", "dense"], ["DATA.SAMPLING_RATE", 3]], ids=str
)
def test_worst_frame_heatmaps_are_those_that_were_scored(
    tiny_run, recordings, tmp_path, monkeypatch, overrides
):
    run = shutil.copytree(tiny_run.OUTPUT_DIR, tmp_path / "run", ignore=lambda *_: ["results"])
    glc.test(make_tiny_config(recordings, run, *overrides))
    run = run.rename(tmp_path / "moved")
    heatmaps = []

    def record_heatmap(image, heatmap, region):
        heatmaps.append(heatmap)
        return image

    monkeypatch.setattr(worst_frames, "overlay_region_heatmap", record_heatmap)
    (panels,) = build_worst_frame_grid(read_methods([run]), "nss", 3, 48).rows.values()
    (path,) = run.glob("results/*/frames.csv")
    worst = pd.read_csv(path).sort_values("nss").iloc[0]
    assert float(panels[0].text) == pytest.approx(worst["nss"], abs=0.005)
    assert panels[0].gaze == pytest.approx([worst["gaze_x"], worst["gaze_y"]])
    assert len(panels) == 3
    for panel, heatmap in zip(panels, heatmaps, strict=True):
        assert locate_peak(heatmap)[0] == pytest.approx(panel.predicted, abs=1e-3)


def test_worst_frames_compare_external_predictions_with_pooled_seeds(runs, data, tmp_path):
    (tmp_path / "points").mkdir()
    for clip in glc.build_dataset(make_row_config("glc", data, "unused"), "test").clips:
        points = pd.DataFrame({"frame": range(len(clip)), "x": clip.size[0] // 2, "y": 12})
        points.to_csv(tmp_path / "points" / f"{clip.name}.csv", index=False)
    overrides = ["MODEL.MODEL_NAME", "external", "MODEL.ARGS.folder", tmp_path / "points"]
    glc.test(make_row_config("glc", data, tmp_path / "external", *overrides))
    paths = [tmp_path / "external", runs / "egtea"]
    grid = build_worst_frame_grid(read_methods(paths, ["$a_^$,GLC,MViT"]), "aae", 2, 48)
    assert list(grid.rows) == ["$a_^$", "GLC", "MViT"]
    assert [panel.predicted[0] for panel in grid.rows["$a_^$"]] == pytest.approx([0.5] * 2, abs=0.1)
    for suffix, signature in {"pdf": b"%PDF", "png": b"\x89PNG"}.items():
        path = tmp_path / f"figure.{suffix}"
        options = ["--worst", "2", "--names", "$a_^$", "--out", str(path)]
        main(["visualize", "--compare", str(paths[0]), *options])
        assert path.read_bytes().startswith(signature)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--worst 2 --metric f1", "no 'f1' for each frame"),
        ("--worst 0", "--worst is 0"),
        ("--worst 2 --heads", "--worst.*--heads"),
        ("--metric aae", "requires --worst"),
    ],
)
def test_worst_frames_reject_invalid_options(finished_runs, tmp_path, options, message):
    argv = ["visualize", "--compare", str(finished_runs), "--out", str(tmp_path / "a.png")]
    with pytest.raises(SystemExit, match=message):
        main([*argv, *options.split()])


def test_worst_frames_reject_replaced_weights(runs):
    shutil.copy(runs / "egtea/glc_seed1/model.safetensors", runs / "egtea/glc")
    (path,) = runs.glob("egtea/glc/results/*/metrics.json")
    path.write_text(
        re.sub('"weights": "[^"]*/egtea/', f'"weights": "{runs}/egtea/', path.read_text())
    )
    with pytest.raises(glc.GlcError, match=r"model\.safetensors has changed since"):
        build_worst_frame_grid(read_methods([runs / "egtea/glc"]), "aae", 2, 48)

import json
import shutil

import pytest

import glc
from glc.cli import main


@pytest.mark.slow
def test_demo_beats_center_prior_only_with_matching_videos(tmp_path, capsys):
    main(["demo", "--out", str(tmp_path), "SOLVER.MAX_EPOCH", "8", "NUM_GPUS", "0"])
    assert str(tmp_path / "glc/predictions.png") in capsys.readouterr().out
    for name in ("predictions.png", "precision_recall.png", "clips.csv", "log.jsonl"):
        assert (tmp_path / "glc" / name).stat().st_size
    glc_f1 = json.loads((tmp_path / "glc/metrics.json").read_text())["f1_full"]
    prior_f1 = json.loads((tmp_path / "center_prior/metrics.json").read_text())["f1_full"]
    assert glc_f1 > 2 * prior_f1

    # With each clip's labels paired with another clip's video, the advantage must disappear.
    shuffled = shutil.copytree(tmp_path / "data/test", tmp_path / "shuffled/test")
    videos = sorted((tmp_path / "data/test").glob("*/video.mp4"))
    for source, target in zip(videos, [*videos[1:], videos[0]], strict=True):
        shutil.copy(source, shuffled / target.parent.name)
    cfg = glc.load_config(tmp_path / "glc/config.yaml", ["DATA.PATH_PREFIX", shuffled.parent])
    assert glc.test(cfg)["f1_full"] < 1.2 * prior_f1

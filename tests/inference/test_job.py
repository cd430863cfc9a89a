"""`glc predict` and `predict_videos`: output files, their names, reruns and failures."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from fractions import Fraction
from itertools import count
from pathlib import Path

import av
import cv2
import numpy as np
import pandas as pd
import pytest

import glc
from glc.cli import main
from glc.config.loader import import_plugin
from glc.fileio import fingerprint_file
from glc.inference import JobSummary, job, predict_videos, writers
from glc.inference.predictor import prefetch_in_thread
from glc.video import Mp4Writer, probe, stream_frames
from tests.helpers.common import ROOT, get_shared_path, make_tiny_config
from tests.helpers.models import (
    BrightSpotModel,
    add_calibration,
    build_center_prior,
    is_after_gap,
    make_frames_with_gap,
    make_moving_spot_frames,
    write_spot_video,
)
from tests.helpers.recordings import write_pupil_export


@pytest.fixture(autouse=True)
def _change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_predict(monkeypatch, capsys):
    """Return a function that runs the command on a BrightSpotModel, and returns its output."""
    Path("weights").write_text("first")
    model = BrightSpotModel("DATA.FRAMING", "center_crop")
    monkeypatch.setattr(job, "load_predictor", lambda *_: model)

    def run_command(*argv, output_directory="out"):
        main(["predict", *map(str, argv), "--weights", "weights", "--out", output_directory])
        return capsys.readouterr()

    return run_command


@pytest.fixture
def prior_weights(tmp_path):
    path = tmp_path / "prior.safetensors"
    glc.save_weights(path, build_center_prior())
    return str(path)


def count_rows(directory="out"):
    return {
        str(path.relative_to(directory).with_suffix("")): len(pd.read_csv(path))
        for path in Path(directory).rglob("*.csv")
    }


def read_points(path):
    return pd.read_csv(path)[["x", "y"]].to_numpy()


def read_output_files():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def deny_access(monkeypatch, directory, *function_names):
    """Make functions of `os` fail under `directory`. Real permissions do not apply to root."""

    def wrap_function(function):
        def call_function(path=".", *args, **kwargs):
            if not isinstance(path, int) and Path(path).absolute().is_relative_to(directory):
                raise PermissionError(13, "Permission denied", str(path))
            return function(path, *args, **kwargs)

        return call_function

    for name in function_names:
        monkeypatch.setattr(os, name, wrap_function(getattr(os, name)))


# File contents


def test_predict_writes_csv_heatmaps_and_overlay(run_predict):
    times_ms = 3_600_000 + np.cumsum(np.tile([33, 34, 67], 9))  # a variable rate, from one hour
    positions = write_spot_video("v.mp4", times_ms=times_ms)
    run_predict("v.mp4", "--overlay", "--heatmaps")
    assert sorted(os.listdir("out")) == ["v.csv", "v.glc.json", "v.heatmaps.npy", "v.overlay.mp4"]

    table = pd.read_csv("out/v.csv")
    assert list(table) == ["frame", "time_s", "x", "y", "confidence", "radius_90_px"]
    assert table.radius_90_px.isna().all()
    assert table.frame.tolist() == list(range(27))
    assert table.time_s.to_numpy() == pytest.approx(times_ms / 1000, abs=1e-6)
    assert read_points("out/v.csv") == pytest.approx(positions, abs=0.7)

    heatmaps = np.load("out/v.heatmaps.npy")
    left, top, right, bottom = json.loads(Path("out/v.glc.json").read_text())["box"]
    y, x = np.unravel_index(heatmaps.reshape(27, -1).argmax(1), (16, 16))
    peaks = np.stack([left + x / 16 * (right - left), top + y / 16 * (bottom - top)], 1)
    assert peaks == pytest.approx(positions, abs=3.5)

    overlay = Path("out/v.overlay.mp4")
    assert probe(overlay).times == pytest.approx(times_ms / 1000, abs=1e-6)
    with av.open(overlay) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    for image, (x, y) in zip(stream_frames(overlay), positions.astype(int), strict=True):
        assert image[y, x].min() > 200  # the dot
        assert image[5:75, [32, 127]].mean() > 200  # the outline of the crop
        assert image[:75, :28].max() < 40
        assert image[80:, :28].max() > 200  # the legend


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_predict_applies_display_rotation(run_predict, degrees):
    frames, positions = make_moving_spot_frames(np.arange(6) / 3)
    stored_frames = np.rot90(frames, -degrees // 90, (1, 2)).copy()
    with Mp4Writer(Path("v.mp4"), stored_frames.shape[2:0:-1], 3, crf="8") as writer:
        writer.stream.set_display_rotation(degrees)
        for frame in stored_frames:
            writer.write(frame)
    run_predict("v.mp4")
    assert read_points("out/v.csv") == pytest.approx(positions, abs=0.7)


def test_predict_accepts_single_frame_video(run_predict):
    write_spot_video("v.mp4", 1)
    run_predict("v.mp4", "--overlay", "--every", 3)
    assert count_rows() == {"v": 1}
    assert len(probe(Path("out/v.overlay.mp4"))) == 1


@pytest.mark.slow
def test_predict_writes_one_row_per_frame_of_real_videos(prior_weights):
    videos = [
        *get_shared_path("data/videos").iterdir(),
        next(get_shared_path("data/tobii_g3").rglob("*.mp4")),
    ]
    assert predict_videos(prior_weights, videos, "out", every=9).failed_count == 0
    for video in videos:
        with av.open(video) as container:
            container.streams.video[0].codec_context.options = {"skip_loop_filter": "all"}
            expected = [frame.time for frame in container.decode(video=0)]
        actual = pd.read_csv(f"out/{video.stem}.csv").time_s.tolist()
        assert actual == pytest.approx(expected, abs=1e-6)


def test_predict_ends_fixations_at_a_gap(run_predict):
    frames, positions = make_moving_spot_frames(np.repeat([0.0, 2.0, 2.0], 6))
    times_ms = np.arange(18) * 40 + np.repeat([0, 0, 5000], 6)
    with Mp4Writer(Path("v.mp4"), (160, 96), 25, Fraction(1, 1000), crf="8") as writer:
        for frame, time_ms in zip(frames, times_ms.tolist(), strict=True):
            writer.write(frame, time_ms)
    run_predict("v.mp4", "--fixations")
    table = pd.read_csv("out/v.fixations.csv")
    assert table[["start_s", "end_s"]].to_numpy().tolist() == [[0, 0.2], [0.24, 0.44], [5.48, 5.68]]
    assert table.iloc[:, -1].to_dict() == table.duration_s.to_dict() == {0: 0.2, 1: 0.2, 2: 0.2}
    assert read_points("out/v.fixations.csv") == pytest.approx(positions[::6], abs=0.7)


def test_predict_detects_gap_in_tracker_timestamps(prior_weights):
    frames, times = make_frames_with_gap()
    video = write_pupil_export(Path("pupil"), times, times) / "world.mp4"

    def write_video_without_gap(images):
        with Mp4Writer(video, frames.shape[2:0:-1], 24) as writer:
            for image in images:
                writer.write(image)

    write_video_without_gap(frames)
    model = BrightSpotModel("DATA.SAMPLING_RATE", 5)
    assert glc.predict(model, video).times == pytest.approx(np.arange(80) / 24)
    assert (is_after_gap(model).all(1) == is_after_gap(model).any(1)).all()

    write_video_without_gap([frames[0]] * 80)
    predict_videos(prior_weights, "pupil", "out", fixations=True)
    fixations = pd.read_csv("out/world.fixations.csv")
    assert fixations[["first_frame", "last_frame"]].to_numpy().tolist() == [[0, 39], [40, 79]]


@pytest.mark.parametrize("input_path", ["take", "take/video.mp4"])
def test_predict_draws_measured_gaze_in_overlay(run_predict, input_path):
    def read_first_frame():
        return next(stream_frames(Path("out/video.overlay.mp4"))).astype(int)

    def find_green_pixels():
        image = read_first_frame()[:60]  # above the legend
        return np.argwhere(image[..., 1] - image[..., [0, 2]].max(2) > 100)[:, ::-1]

    positions = write_spot_video("take/video.mp4")
    run_predict(input_path, "--overlay")
    assert not len(find_green_pixels())

    rows = "".join(f"{index * 0.04},0.85,0.25\n" for index in range(12))
    Path("take/gaze.csv").write_text("time_s,x,y\n" + rows)
    assert run_predict(input_path, "--overlay").out.startswith("1 predicted")
    assert find_green_pixels().mean(0) == pytest.approx([136, 24], abs=1)
    x, y = positions[0].astype(int)
    assert read_first_frame()[y, x].min() > 200

    Path("take/gaze.csv").write_text("time_s,x,y\nnot,a,number\n")
    output = run_predict(input_path, "--overlay", output_directory="other")
    assert output.out.startswith("1 predicted")


def test_predict_writes_radius_and_prints_calibration(run_predict, monkeypatch):
    write_spot_video("v.mp4")
    assert "glc crossval --refit" in run_predict("v.mp4").out

    model = add_calibration(BrightSpotModel("DATA.FRAMING", "center_crop"))
    monkeypatch.setattr(job, "load_predictor", lambda *_: model)
    Path("weights").write_text("calibrated")
    assert "7.50 degrees (Center Prior: 9.25)" in run_predict("v.mp4", "--fixations").out
    prediction = glc.predict(model, "v.mp4")
    pd.testing.assert_frame_equal(pd.read_csv("out/v.csv"), prediction.to_dataframe(), atol=0.006)
    fixations = glc.detect_fixations(prediction, frames="v.mp4")
    assert len(fixations)
    pd.testing.assert_frame_equal(pd.read_csv("out/v.fixations.csv"), fixations, atol=0.006)


# Inputs and errors


def test_predict_videos_returns_counts(prior_weights):
    write_spot_video("a.mp4", 2)
    write_spot_video("b.mp4", 3)
    assert predict_videos(prior_weights, "a.mp4", "out") == JobSummary(1, 0, 0, rank=0)
    summary = predict_videos(prior_weights, ["a.mp4", Path("b.mp4"), "absent.mp4"], Path("out"))
    assert summary == JobSummary(1, 1, 1, rank=0)
    assert count_rows() == {"a": 2, "b": 3}


@pytest.mark.parametrize(
    ("options", "message"), [({"every": 0}, "`every`.*is 0"), ({"fps": -1.0}, "`fps`.*is -1")]
)
def test_predict_videos_rejects_invalid_options_before_any_work(options, message):
    with pytest.raises(glc.GlcError, match=message):
        predict_videos("absent.safetensors", "v.mp4", "out", **options)
    assert not os.listdir()


def test_predict_rejects_read_only_output_directory_before_loading_weights(monkeypatch):
    write_spot_video("v.mp4")
    Path("out").mkdir()
    Path("weights").write_text("never read")
    deny_access(monkeypatch, Path("out").absolute(), "open")
    with pytest.raises(SystemExit, match=r"Output directory.* out\b.*Permission denied"):
        main(["predict", "v.mp4", "--weights", "weights", "--out", "out"])


def test_predict_suggests_plugin_option_for_unknown_model():
    model = build_center_prior()
    model.cfg.MODEL.MODEL_NAME = "third_party"
    glc.save_weights("weights", model)
    with pytest.raises(SystemExit, match="--plugin") as error:
        main(["predict", "v.mp4", "--weights", "weights", "--out", "out"])
    assert "PLUGINS" not in str(error.value)


def test_predict_reports_invalid_inputs_and_continues(run_predict, capsys):
    write_spot_video("in/truncated.mp4", 40)
    write_spot_video("in/valid.mp4")
    os.truncate("in/truncated.mp4", os.path.getsize("in/truncated.mp4") - 500)
    Path("in/empty.mp4").touch()
    Path("none").mkdir()
    with pytest.raises(SystemExit, match="4 of 5 inputs failed"):
        run_predict("absent.mp4", "none", "in")
    stderr = capsys.readouterr().err
    for message in ("absent.mp4", "none contains no videos", "truncated.mp4", "empty.mp4"):
        assert message in stderr
    assert sorted(os.listdir("out/in")) == ["valid.csv", "valid.glc.json"]


@pytest.mark.parametrize("name", ["dangling", "unreadable"])
def test_predict_reports_unsearchable_directory(run_predict, monkeypatch, capsys, name):
    write_spot_video("in/a.mp4")
    if name == "unreadable":
        write_spot_video("in/unreadable/b.mp4")
        deny_access(monkeypatch, Path("in/unreadable").absolute(), "listdir", "scandir")
    else:
        Path("in/dangling").symlink_to("../drive")
    with pytest.raises(SystemExit, match="1 of 2 inputs failed"):
        run_predict("in")
    assert f"in/{name}" in capsys.readouterr().err
    assert Path("out/a.csv").exists()


def test_predict_follows_directory_symlinks(run_predict):
    write_spot_video("in/a.mp4")
    write_spot_video("elsewhere/b.mp4")
    Path("in/linked").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../in")
    run_predict("in")
    assert count_rows().keys() == {"a", "linked/b"}


def test_predict_reads_image_directory_at_given_fps(run_predict, capsys):
    frames, positions = make_moving_spot_frames(np.arange(12) / 10)
    Path("in/take.1").mkdir(parents=True)
    for index, frame in enumerate(frames):
        cv2.imwrite(f"in/take.1/frame{index}.png", frame)
    with pytest.raises(SystemExit):
        run_predict("in")
    assert "pass --fps" in capsys.readouterr().err

    run_predict("in", "--fps", 10, "--overlay", "--fixations")
    assert read_points("out/take.1.csv") == pytest.approx(positions, abs=0.4)
    assert probe(Path("out/take.1.overlay.mp4")).times == pytest.approx(np.arange(12) / 10)
    assert run_predict("in/take.1", "--fps", 10).out.startswith("0 predicted")
    assert run_predict("in", "--fps", 20).out.startswith("1 predicted")

    cv2.imwrite("in/take.1/frame3.png", frames[0])
    assert run_predict("in", "--fps", 20).out.startswith("1 predicted")
    prediction = glc.predict(BrightSpotModel(), "in/take.1", fps=20)
    assert prediction.points[3] == pytest.approx(positions[0], abs=0.4)


def test_predict_accepts_non_utf8_names(capfdbinary):
    input_directory = Path(os.fsdecode(b"caf\xe9"))
    output_directory = Path(os.fsdecode(b"r\xe9sultats"))
    write_spot_video("v.mp4")
    input_directory.mkdir()
    for name in (b"\xe9.mp4", b"\xe8.mp4"):
        shutil.copy("v.mp4", input_directory / os.fsdecode(name))
    glc.save_weights("weights", glc.build_model(make_tiny_config()))
    argv = ["predict", str(input_directory), "--weights", "weights", "--overlay"]
    for summary in (b"2 predicted", b"2 already done"):
        main([*argv, "--out", str(output_directory)])
        assert summary in capfdbinary.readouterr().out
    assert {b"\xe9.csv", b"\xe8.overlay.mp4"} <= set(os.listdir(bytes(output_directory)))

    figure = output_directory / "figure.png"
    video = min(input_directory.iterdir())
    main(["visualize", "--video", str(video), "--weights", "weights", "--out", str(figure)])
    assert figure.exists()


@pytest.mark.slow
def test_predict_shards_videos_under_torchrun_and_survives_invalid_one(prior_weights):
    for frame_count, name in enumerate("bcd", 1):
        write_spot_video(f"in/{name}/v.mp4", frame_count)
    Path("in/a.mp4").touch()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1", "-m", "--"]
    argv = ["glc", "predict", "in", "--device", "cpu", "--weights", prior_weights, "--out", "out"]
    result = subprocess.run([*torchrun, *argv], capture_output=True, text=True, timeout=600)
    assert result.returncode
    assert result.stdout.count("3 predicted, 0 already done, 1 failed") == 1
    assert count_rows() == {"b/v": 1, "c/v": 2, "d/v": 3}


def test_consume_in_thread_propagates_errors_and_stops_threads():
    thread_count = threading.active_count()
    with (
        pytest.raises(ZeroDivisionError),
        closing(prefetch_in_thread(item for item in range(10**9))) as items,
    ):
        job.consume_in_thread(lambda item: 1 / (item - 5), items)
    with pytest.raises(ZeroDivisionError):
        job.consume_in_thread(lambda item: 1 / item, [1, 0])
    assert threading.active_count() <= thread_count


def test_predict_rejects_stem_that_is_too_long_and_continues(run_predict, capsys):
    write_spot_video(f"in/{'a' * 250}.mp4", 1)
    write_spot_video("in/b.mp4", 1)
    with pytest.raises(SystemExit, match="1 of 2"):
        run_predict("in")
    assert "exceeds 241 bytes" in capsys.readouterr().err


# Reruns and existing files


def test_predict_skips_only_up_to_date_outputs(run_predict):
    def count_predicted(*argv):
        return int(run_predict("v.mp4", *argv).out.split()[0])

    write_spot_video("v.mp4")
    assert count_predicted() == 1
    assert run_predict(Path("v.mp4").absolute(), "v.mp4").out.startswith("0 predicted, 1 already")
    assert count_predicted("--heatmaps") == 1
    assert count_predicted() == 0
    assert Path("out/v.heatmaps.npy").exists()
    for invalidate_output in (
        lambda: Path("weights").write_text("second"),
        lambda: write_spot_video("v.mp4", 14),
        lambda: os.remove("out/v.csv"),
    ):
        invalidate_output()
        assert count_predicted() == 1
    assert count_predicted("--every", 2) == 1
    assert count_predicted("--every", 2, "--precision", "float32") == 0
    assert count_predicted("--every", 2, "--precision", "bfloat16") == 1
    assert count_rows() == {"v": 14}


PLUGIN_SOURCE = """
import glc
from tests.helpers.models import BrightSpotModel

class MirroringModel(BrightSpotModel):
    def forward(self, video):
        return super().forward(video)

@glc.register_model("mirroring")
def build_model(cfg):
    return MirroringModel()
"""


@pytest.mark.parametrize("options", [["--plugin", "plugin.py"], []], ids=["option", "imported"])
def test_predict_recomputes_after_plugin_is_edited(options, capsys):
    def predict_points(source):
        Path("plugin.py").write_text(source)
        import_plugin("plugin.py")
        if not Path("weights").exists():
            glc.save_weights("weights", BrightSpotModel("MODEL.MODEL_NAME", "mirroring"))
        main(["predict", "v.mp4", "--weights", "weights", "--out", "out", *options])
        return read_points("out/v.csv")

    write_spot_video("v.mp4")
    original = predict_points(PLUGIN_SOURCE)
    predict_points(PLUGIN_SOURCE)
    assert "0 predicted, 1 already done" in capsys.readouterr().out
    mirrored = predict_points(PLUGIN_SOURCE.replace("forward(video)", "forward(video.flip(-1))"))
    assert np.corrcoef(original[:, 0], mirrored[:, 0])[0, 1] < -0.9


@pytest.mark.parametrize("rename_index", range(4))
def test_predict_recovers_from_a_kill_at_any_rename(run_predict, monkeypatch, rename_index):
    rename_indices = count()
    replace_path = Path.replace

    def interrupt_or_replace(source, target):
        if target.parent.name == "out" and next(rename_indices) == rename_index:
            raise KeyboardInterrupt
        return replace_path(source, target)

    write_spot_video("v.mp4")
    run_predict("v.mp4", "--heatmaps")
    write_spot_video("v.mp4", 5)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", interrupt_or_replace)
        run_predict("v.mp4", "--heatmaps")
    run_predict("v.mp4", "--heatmaps")
    assert sorted(os.listdir("out")) == ["v.csv", "v.glc.json", "v.heatmaps.npy"]
    assert count_rows() == {"v": 5}
    assert len(np.load("out/v.heatmaps.npy")) == 5


def test_predict_keeps_outputs_that_were_not_requested(run_predict):
    write_spot_video("v.mp4")
    run_predict("v.mp4", "--overlay", "--heatmaps")
    expected = read_output_files()
    write_spot_video("v.mp4", 5)
    assert "v.overlay.mp4 is kept, but is out of date" in run_predict("v.mp4").err
    for name in ("v.overlay.mp4", "v.heatmaps.npy"):
        assert read_output_files()[name] == expected[name]
    assert run_predict("v.mp4", "--overlay").out.startswith("1 predicted")
    assert read_output_files().keys() == expected.keys()


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["study"], {"P1/kitchen/v": 1, "P2/v": 2, "P2/v.1": 3}),
        (["study", "study/../study"], {"P1/kitchen/v": 1, "P2/v": 2, "P2/v.1": 3}),
        (["study/P2", "study/P1"], {"P1/kitchen/v": 1, "P2/v": 2, "P2/v.1": 3}),
        (["study/P1", "study/P2/v.mp4"], {"kitchen/v": 1, "v": 2}),
    ],
)
def test_predict_mirrors_input_tree(run_predict, inputs, expected):
    for frame_count, name in enumerate(["P1/kitchen/v", "P2/v", "P2/v.1"], 1):
        write_spot_video(f"study/{name}.mp4", frame_count)
    run_predict(*inputs)
    assert count_rows() == expected
    assert run_predict(*inputs[::-1]).out.startswith(f"0 predicted, {len(expected)} already")


@pytest.mark.parametrize("name", ["a.avi", "A.mp4", "a.fixations.mp4", "a.csv/b.mp4", "../a.mp4"])
def test_predict_rejects_colliding_names_before_any_work(run_predict, name):
    for path in ("in/0.mp4", "in/a.mp4", f"in/{name}"):
        write_spot_video(path, 1)
    with pytest.raises(SystemExit, match="collides with") as error:
        run_predict("in", *Path().glob("*.mp4"))
    assert "in/a.mp4" in str(error.value)
    assert name.removeprefix("../") in str(error.value).replace("in/a.mp4", "")
    assert not os.listdir("out")


def test_predict_keeps_outputs_of_another_video_from_an_earlier_run(run_predict):
    write_spot_video("a/v.mp4", 1)
    write_spot_video("b/v.mp4", 2)
    run_predict("a/v.mp4")
    with pytest.raises(SystemExit, match=r"b/v.mp4 collides with .* the outputs of .*a/v.mp4"):
        run_predict("b/v.mp4")
    assert count_rows() == {"v": 1}
    os.remove("a/v.mp4")
    run_predict("b/v.mp4")
    assert count_rows() == {"v.kept1": 1, "v": 2}


def test_predict_computes_each_video_once_across_interrupts_and_moves(run_predict, monkeypatch):
    frame_counts = []
    estimate_gaze = job.VideoInput.estimate_gaze

    def count_or_interrupt(video_input, *args):
        if len(frame_counts) == 3 and Path("study").exists():
            raise KeyboardInterrupt
        frame_counts.append(len(video_input.times))
        return estimate_gaze(video_input, *args)

    for index in range(6):
        write_spot_video(f"study/P{index // 2}/{index % 2}/v.mp4", index + 1)
    monkeypatch.setattr(job.VideoInput, "estimate_gaze", count_or_interrupt)
    with pytest.raises(SystemExit):
        run_predict("study")
    os.rename("study", "moved")
    os.rename("out", "moved/out")
    assert run_predict("moved", output_directory="moved/out").out.startswith("3 predicted, 3 al")
    shutil.copytree("moved", "copy", copy_function=shutil.copyfile)  # with new mtimes
    assert run_predict("copy", output_directory="copy/out").out.startswith("0 predicted, 6 al")
    assert frame_counts == [1, 2, 3, 4, 5, 6]
    assert len(count_rows("copy/out")) == 6


def test_predict_detects_edit_that_keeps_size_mtime_and_fingerprint(run_predict):
    write_spot_video("v.mp4")
    padding = (1 << 22).to_bytes(4) + b"free" + bytes((1 << 22) - 8)
    content = bytearray(Path("v.mp4").read_bytes() + padding)
    fingerprints = set()
    for value in (0, 1):
        content[-20_000] = value
        Path("v.mp4").write_bytes(content)
        os.utime("v.mp4", (1, 1))
        fingerprints.add(fingerprint_file(Path("v.mp4")))
        assert run_predict("v.mp4").out.startswith("1 predicted")
    assert len(fingerprints) == 1


def test_predict_into_input_directory_overwrites_no_input(run_predict):
    write_spot_video("in/gaze.mp4")
    write_spot_video("in/v.mp4")
    Path("in/gaze.csv").write_text("tracker log")
    with pytest.raises(SystemExit, match=r"in/gaze.mp4 collides with in/gaze.csv"):
        run_predict("in", output_directory="in")
    assert sorted(os.listdir("in")) == ["gaze.csv", "gaze.mp4", "v.mp4"]
    assert Path("in/gaze.csv").read_text() == "tracker log"

    os.remove("in/gaze.csv")
    assert run_predict("in", "--overlay", output_directory="in").out.startswith("2 predicted")
    rerun = run_predict("in", "--overlay", output_directory="in")
    assert rerun.out.startswith("0 predicted, 2 already")

    overlay = Path("in/v.overlay.mp4")
    expected = overlay.read_bytes()
    with pytest.raises(SystemExit, match=r"collides with the input in/v.overlay.mp4"):
        run_predict("in/v.mp4", overlay, "--overlay", "--every", 2, output_directory="in")
    assert overlay.read_bytes() == expected


def test_predict_output_is_not_read_as_gaze_log(run_predict):
    write_spot_video("in/gaze.mp4")
    run_predict("in", "--fixations", output_directory="in")
    with pytest.raises(glc.GlcError, match="no gaze log"):
        glc.read_recordings("in")

    rows = "".join(f"{index * 0.04},0.75,0.25\n" for index in range(12))
    Path("in/eyes.csv").write_text("t,u,v\n" + rows)
    mapping = "{file: '*.csv', time: t, time_unit: s, x: u, y: v, unit: fraction}"
    Path("in/recording.yaml").write_text(f"gaze: {mapping}")
    [recording] = glc.read_recordings("in")
    assert recording.gaze.xy[0].tolist() == [0.75, 0.25]


@pytest.mark.parametrize(
    "edit_content",
    [lambda content: content + b"a note\n", lambda content: content.replace(b"frame", b"image")],
    ids=["appended", "same_size"],
)
def test_predict_backs_up_edited_output(run_predict, edit_content):
    write_spot_video("v.mp4")
    run_predict("v.mp4")
    path = Path("out/v.csv")
    edited = edit_content(path.read_bytes())
    path.write_bytes(edited)
    os.utime(path, (1, 1))
    run_predict("v.mp4")
    assert path.read_bytes() == edited

    edited_versions = set()
    for every in ("2", "3"):  # each requests a new output under the same name
        edited_versions.add(path.read_bytes())
        run_predict("v.mp4", "--every", every)
        assert pd.read_csv(path).frame.tolist() == list(range(12))
        assert edited_versions <= set(read_output_files().values())
        path.write_bytes(edit_content(path.read_bytes()) + every.encode())


def test_predict_backs_up_unrelated_file_with_output_name(run_predict):
    write_spot_video("v.mp4")
    run_predict("v.mp4")
    Path("out/v.overlay.mp4").write_text("unrelated")
    run_predict("v.mp4", "--overlay")
    assert read_output_files()["v.kept1.overlay.mp4"] == b"unrelated"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left")])
def test_predict_leaves_outputs_unchanged_when_interrupted(run_predict, monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    write_spot_video("old.mp4")
    write_spot_video("new.mp4")
    run_predict("old.mp4")
    expected = read_output_files()
    monkeypatch.setattr(writers, "draw_gaze_overlay", raise_error)
    for video in ("old.mp4", "new.mp4"):
        with pytest.raises(SystemExit):
            run_predict(video, "--overlay", "--every", 2)
    assert read_output_files() == expected


def test_predict_discards_staged_files_of_killed_run(run_predict):
    write_spot_video("v.mp4")
    Path("out/.v.unfinished").mkdir(parents=True)
    Path("out/.v.unfinished/new.overlay.mp4").write_text("partial")
    Path("out/v.glc.json").write_text(json.dumps({"version": 1, "video": os.path.abspath("v.mp4")}))
    assert run_predict("v.mp4").out.startswith("1 predicted")
    assert sorted(os.listdir("out")) == ["v.csv", "v.glc.json"]


def test_predict_reads_version_1_onnx_file_and_manifest(monkeypatch):
    pytest.importorskip("onnx")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1/prediction", "copy"))
    prediction = glc.predict("model.onnx", "video.mp4", heatmaps=True)
    stored_heatmaps = np.load("gaze/video.heatmaps.npy")  # float16
    assert prediction.heatmaps == pytest.approx(stored_heatmaps, rel=1e-3)
    assert prediction.points == pytest.approx(read_points("gaze/video.csv"), abs=0.02)

    # Restore what Git does not keep: the absolute path and the modification times.
    manifest = Path("gaze/video.glc.json")
    manifest.write_text(manifest.read_text().replace("/data", os.getcwd()))
    mtime_ns = int(json.loads(manifest.read_text())["made_from"]["video"].split(":")[2])
    for path in ["video.mp4", *Path("gaze").iterdir()]:
        os.utime(path, ns=(mtime_ns, mtime_ns))
    argv = ["predict", "video.mp4", "--weights", "model.onnx", "--out", "gaze"]
    edited = Path("gaze/video.csv").read_text().upper()
    Path("gaze/video.csv").write_text(edited)
    os.utime("gaze/video.csv", ns=(mtime_ns + 10**9,) * 2)
    main([*argv, "--heatmaps", "--fixations"])
    assert Path("gaze/video.heatmaps.npy").stat().st_mtime_ns == mtime_ns
    assert Path("gaze/video.csv").read_text() == edited
    main([*argv, "--heatmaps", "--every", "2"])
    assert [path.read_text() for path in Path("gaze").glob("*kept*")] == [edited]

"""`glc live`."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import glc
from glc.cli import main
from glc.inference import recorder
from glc.inference.stream import CaptureThread
from glc.video import probe, stream_frames
from tests.helpers.common import make_tiny_config
from tests.helpers.models import BrightSpotModel, add_calibration, write_spot_video
from tests.helpers.videos import write_indexed_video

TS_PACKET_BYTES = 188


def test_live_plays_file_in_real_time(tmp_path, monkeypatch, capsys):
    positions = write_spot_video(tmp_path / "v.mp4", 15)
    monkeypatch.setattr("glc.inference.load_predictor", lambda *_, **__: BrightSpotModel())
    put_frame = CaptureThread.put_frame
    timings = []

    def put_timed_frame(thread, frame):
        timings.append((frame.arrival_time, time.monotonic()))
        put_frame(thread, frame)

    monkeypatch.setattr(CaptureThread, "put_frame", put_timed_frame)
    main(["live", str(tmp_path / "v.mp4"), "--weights", "unused"])
    scheduled_times, actual_times = np.array(timings).T
    assert np.diff(scheduled_times) == pytest.approx(0.04)
    assert (actual_times > scheduled_times - 1e-3).all()

    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert list(records[0]) == [
        "frame",
        "time_s",
        "x",
        "y",
        "confidence",
        "delay_s",
        "radius_90_px",
    ]
    assert records[0]["radius_90_px"] is None
    assert records[-1]["frame"] == 14
    for record in records:
        assert [record["x"], record["y"]] == pytest.approx(positions[record["frame"]], abs=0.7)
        assert record["time_s"] == pytest.approx(record["frame"] * 0.04)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_live_finalizes_recording_on_signal(tmp_path, monkeypatch, signal_number):
    positions = write_spot_video(tmp_path / "v.mp4", 100)
    model = add_calibration(BrightSpotModel())
    monkeypatch.setattr("glc.inference.load_predictor", lambda *_, **__: model)
    records = []

    def store_record(line, flush):
        records.append(json.loads(line))
        if len(records) == 5:
            signal.raise_signal(signal_number)

    monkeypatch.setattr("glc.cli.live.print", store_record, raising=False)
    path = tmp_path / "saved/live.mp4"
    with pytest.raises(SystemExit):
        main(["live", str(tmp_path / "v.mp4"), "--weights", "unused", "--save", str(path)])
    expected_times = [record["time_s"] for record in records]
    assert probe(path).times == pytest.approx(expected_times, abs=1e-3)
    for image, record in zip(stream_frames(path), records, strict=True):
        x, y = positions[record["frame"]].astype(int)
        assert image[y - 2 : y + 3, x - 2 : x + 3].max() > 200
        assert image[-30:, :25].max() > 150  # the legend
        assert record["radius_90_px"] > 10


def test_live_save_overwrites_nothing_and_leaves_no_empty_file(tmp_path):
    path = tmp_path / "live.mp4"
    argv = ["live", "absent.mp4", "--weights", "absent.safetensors", "--save", str(path)]
    with pytest.raises(SystemExit, match="absent"):
        main(argv)
    assert not path.exists()
    path.write_text("a user's file")
    with pytest.raises(SystemExit, match=r"live.mp4 exists"):
        main(argv)
    assert path.read_text() == "a user's file"


def test_overlay_recorder_omits_frames_instead_of_blocking(tmp_path, monkeypatch):
    frame = np.zeros((48, 64, 3), np.uint8)
    estimate = glc.GazeStream(BrightSpotModel(), fps=24)(frame)
    is_released = threading.Event()
    monkeypatch.setattr(type(estimate), "draw", lambda _, image: is_released.wait(10) * image)
    with recorder.open_overlay_recorder(tmp_path / "live.mp4") as record_frame:
        for index in range(50):
            record_frame(frame, estimate._replace(time=index / 24))
        is_released.set()
    assert len(probe(tmp_path / "live.mp4")) == recorder.MAX_PENDING_FRAMES


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "exit_status"), [("sigint", 130), ("closed_stdout", 0)])
def test_live_exits_cleanly_while_stdin_is_open(tmp_path, cause, exit_status):
    glc.save_weights(tmp_path / "weights", glc.build_model(make_tiny_config()))
    content = write_indexed_video(tmp_path / "v.ts", np.arange(200) * 40).read_bytes()
    midpoint = len(content) // TS_PACKET_BYTES // 2 * TS_PACKET_BYTES
    command = [sys.executable, "-m", "glc", "live", "-", "--weights", tmp_path / "weights"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        os.write(process.stdin.fileno(), content[:midpoint])
        assert "x" in json.loads(process.stdout.readline())  # each line is flushed
        if cause == "sigint":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            os.write(process.stdin.fileno(), content[midpoint:])
        assert process.wait(timeout=120) == exit_status
        assert len(process.stderr.read().splitlines()) == 1  # the line about the training data

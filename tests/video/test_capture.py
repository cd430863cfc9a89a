import os
import socket
import threading

import pytest

from glc.errors import GlcError
from glc.video import capture, capture_frames
from tests.helpers.videos import write_indexed_video
from tests.video.common import CONSTANT_RATE_MS, VARIABLE_RATE_MS, read_frame_indices


def capture_times_and_indices(source):
    captured = list(capture_frames(str(source)))  # lazy frames stay valid after the source closes
    times = [time for time, _ in captured]
    return times, read_frame_indices(get_frame() for _, get_frame in captured)


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.mark.parametrize("name", ["v.ts", "v.mkv", "v.avi", "v.h264"])
def test_capture_frames_reads_named_pipe(tmp_path, name):
    data = write_indexed_video(tmp_path / name, CONSTANT_RATE_MS[:40]).read_bytes()
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    times, indices = capture_times_and_indices(pipe)
    assert indices == list(range(40))
    assert times == pytest.approx(CONSTANT_RATE_MS[:40] / 1000)


def test_capture_frames_keeps_variable_timestamps_of_file(tmp_path):
    path = write_indexed_video(tmp_path / "v.mp4", VARIABLE_RATE_MS[:9])
    times, indices = capture_times_and_indices(path)
    assert indices == list(range(9))
    assert times == pytest.approx((VARIABLE_RATE_MS[:9] - VARIABLE_RATE_MS[0]) / 1000)


def test_capture_frames_times_increase_after_sender_restart(tmp_path, server):
    data = write_indexed_video(tmp_path / "v.ts", CONSTANT_RATE_MS[:25]).read_bytes()

    def send_video_twice():
        with server.accept()[0] as connection:
            connection.sendall(data + data)

    threading.Thread(target=send_video_twice, daemon=True).start()
    times, indices = capture_times_and_indices(f"tcp://127.0.0.1:{server.getsockname()[1]}")
    assert indices == 2 * list(range(25))
    assert times == pytest.approx(CONSTANT_RATE_MS[:50] / 1000)


def test_capture_frames_times_out_and_omits_credentials(server, monkeypatch):
    monkeypatch.setattr(capture, "URL_TIMEOUT_SECONDS", 0.3)
    address = f"127.0.0.1:{server.getsockname()[1]}"
    with pytest.raises(GlcError, match=f"^http://{address}/a timed out: no data for 0.3 s"):
        capture_times_and_indices(f"http://user:password@{address}/a")


def test_capture_frames_reports_missing_source(tmp_path):
    with pytest.raises(GlcError, match=r"absent.*No such file"):
        capture_times_and_indices(tmp_path / "absent")

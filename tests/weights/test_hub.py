"""Downloading weights by name, from a local mock of Google Drive and the Hugging Face Hub."""

import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
import requests
import torch
from huggingface_hub import constants

import glc
from glc.cli import main
from glc.video import Mp4Writer
from glc.weights.hub import GOOGLE_DRIVE_IDS
from tests.helpers.common import make_tiny_config

HUB_URL = "hf://someone/gaze"
SIGN_IN_PAGE = b"<!DOCTYPE html><html><body>Sign in</body></html>"


class MockDownloadHandler(BaseHTTPRequestHandler):
    """Serves `server.content`, or simulates the failure that `server.failure` names."""

    def do_HEAD(self):
        bodies = {"web_page": SIGN_IN_PAGE, "not_found": b"Not found"}
        content = bodies.get(self.server.failure, self.server.content)
        is_missing = self.server.failure == "not_found" or "/api/" in self.path
        self.send_response(404 if is_missing else 200)
        digest = hashlib.sha1(content).hexdigest()
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Disposition", 'attachment; filename="weights.pyth"')
        self.send_header("ETag", f'"{digest}"')
        self.send_header("X-Repo-Commit", digest)
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        if "/api/" not in self.path:
            self.server.requested_paths.append(self.path)
        self.wfile.write(content[:1000] if self.server.failure == "truncated" else content)

    def log_message(self, *_):
        pass


def write_random_weights(path):
    """Save a new tiny model, and return its state dict."""
    model = glc.build_model(make_tiny_config())
    glc.save_weights(path, model)
    return model.state_dict()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A mock server to which gdown and the Hub client are redirected. No other host resolves."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockDownloadHandler)
    server.state_dict = write_random_weights(tmp_path / "served")
    server.content = (tmp_path / "served").read_bytes()
    server.failure = None
    server.requested_paths = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    base_url = f"http://127.0.0.1:{server.server_port}"
    original_get = requests.Session.get
    original_getaddrinfo = socket.getaddrinfo

    def get_from_mock(session, url, **kwargs):
        parts = urlsplit(url)
        return original_get(session, f"{base_url}{parts.path}?{parts.query}", **kwargs)

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return original_getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setattr(requests.Session, "get", get_from_mock)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, base_url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", base_url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between retries
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("GLC_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "expected_suffix"),
    [
        ("egtea", f"id={GOOGLE_DRIVE_IDS['egtea']}"),
        ("ego4d", f"id={GOOGLE_DRIVE_IDS['ego4d']}"),
        (HUB_URL, "/someone/gaze/resolve/main/model.safetensors"),
        (Path(HUB_URL), "/someone/gaze/resolve/main/model.safetensors"),
        (f"{HUB_URL}@v2/best/a.safetensors", "/someone/gaze/resolve/v2/best/a.safetensors"),
    ],
)
def test_load_downloads_named_weights_once(server, name, expected_suffix):
    Path("egtea").mkdir()  # a dataset directory must not shadow the name
    for _ in range(2):
        torch.testing.assert_close(glc.load(name).state_dict(), server.state_dict)
    assert len(server.requested_paths) == 1
    assert server.requested_paths[0].endswith(expected_suffix)


def test_load_downloads_updated_hub_file(server):
    glc.load(HUB_URL)
    expected = write_random_weights("updated")
    server.content = Path("updated").read_bytes()
    torch.testing.assert_close(glc.load(HUB_URL).state_dict(), expected)


def test_load_prefers_existing_file_to_name(server):
    for name in ("egtea", "gbvs"):
        expected = write_random_weights(name)
        torch.testing.assert_close(glc.load(name).state_dict(), expected)
    assert not server.requested_paths


@pytest.mark.parametrize("failure", ["not_found", "truncated", "web_page"])
@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("egtea", f"https://drive.google.com/file/d/{GOOGLE_DRIVE_IDS['egtea']}"),
        (HUB_URL, "https://huggingface.co/someone"),
    ],
)
def test_failed_download_caches_nothing_and_reports_url(server, name, url, failure):
    server.failure = failure
    with pytest.raises(glc.GlcError, match=f"manually from {url}") as error:
        glc.load(name)
    assert ("web page" in str(error.value)) == (failure == "web_page")
    assert not list(Path("cache").glob("weights/*"))

    server.failure = None
    torch.testing.assert_close(glc.load(name).state_dict(), server.state_dict)


def test_load_rejects_malformed_hub_url(server):
    with pytest.raises(glc.GlcError, match="expected hf://owner/repository"):
        glc.load("hf://gaze")


def test_commands_and_configs_accept_weights_names(server, recordings):
    video = str(next(recordings.rglob("*.mp4")))
    main(["predict", video, "--weights", HUB_URL, "--out", "out", "--every", "9"])
    assert Path("out/video.csv").exists()
    main(["visualize", "--video", video, "--weights", HUB_URL, "egtea", "--out", "figure.png"])
    assert Path("figure.png").exists()

    # With a zero learning rate, fine-tuning returns the downloaded parameters.
    overrides = ["SOLVER.BASE_LR", 0, "SOLVER.WARMUP_START_LR", 0, "SOLVER.COSINE_END_LR", 0]
    overrides += ["TRAIN.CHECKPOINT_FILE_PATH", HUB_URL]
    fine_tuned = glc.load(glc.train(make_tiny_config(recordings, "fine_tuned", *overrides)))
    name, parameter = next(fine_tuned.named_parameters())
    torch.testing.assert_close(parameter, server.state_dict[name])
    test_cfg = make_tiny_config(recordings, "run", "TEST.CHECKPOINT_FILE_PATH", HUB_URL)
    assert glc.test(test_cfg)["f1"] > 0


def test_gbvs_name_needs_no_download_and_uses_whole_frame(server):
    frame = np.full((90, 240, 3), 110, np.uint8)
    frame[38:52, 48:62] = 255, 0, 0  # outside the center crop
    with Mp4Writer(Path("video.mp4"), (240, 90), 24) as writer:
        writer.write(frame)
    main(["predict", "video.mp4", "--weights", "gbvs", "--out", "out"])

    point = pd.read_csv("out/video.csv")[["x", "y"]].to_numpy()[0]
    assert point == pytest.approx([55, 45], abs=8)
    assert glc.predict(glc.load("gbvs"), [frame], fps=1).box.tolist() == [0, 0, 240, 90]
    assert not server.requested_paths
    assert not Path("cache/weights").exists()

"""The cache of a frozen backbone's features, which GLC Live trains on."""

import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import glc
from glc.datasets.batch_sampler import BatchRequest
from glc.datasets.feature_cache import FeatureCache
from glc.datasets.frame_sources import VideoFrameSource
from glc.datasets.loader import load_batches
from glc.distributed import DistributedContext
from glc.models.timm_backbone import TimmBackbone
from glc.weights.tensor_file import hash_tensors
from tests.helpers.models import build_randomized_live_model, make_live_config
from tests.helpers.processes import assert_same_weights, read_log_records


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GLC_CACHE", str(tmp_path / "cache"))


def build_feature_datasets(cfg, model):
    """Return the training and validation datasets, with cached features instead of frames."""
    checksum = hash_tensors(model.backbone.state_dict())
    cache = FeatureCache(model.backbone, checksum, DistributedContext(torch.device("cpu")))
    return cache.build_datasets(glc.build_dataset(cfg, "train"), glc.build_dataset(cfg, "val"))


@torch.no_grad()
def test_cached_features_give_same_predictions_as_frames(recordings):
    model = build_randomized_live_model()
    cfg = make_live_config(recordings, "unused", "DATA.VAL_LEAST_CLIPS", 0)
    flips = set()
    for feature_dataset in build_feature_datasets(cfg, model):
        frame_dataset = glc.build_dataset(cfg, "train" if feature_dataset.training else "val")
        for seed in range(6):
            rng = np.random.default_rng(seed)
            window = feature_dataset.get_test_windows(0)[0]
            if feature_dataset.training:
                window = feature_dataset.sample_training_window(0, rng)
                window = window._replace(view=feature_dataset.sample_training_view(0, window, rng))
                assert np.abs(np.diff(window.frames) - 11 / 3).max() < 1
            batch = default_collate([feature_dataset.sample(0, window)])
            actual = model.predict_batch(batch, [window])
            expected = model(frame_dataset.sample(0, window).video[None])
            torch.testing.assert_close(actual.exp(), expected.exp(), atol=2e-3, rtol=0)
            flips.add(window.view.flip)
    assert flips == {False, True}


def test_second_run_neither_decodes_nor_encodes(recordings, tmp_path, monkeypatch):
    # The final calibration predicts every validation frame, of which the cache has only some.
    monkeypatch.setattr(
        "glc.engine.trainer.calibrate_on_validation", lambda _model, provenance, *_: provenance
    )
    overrides = ["DATA.VAL_LEAST_CLIPS", 0]
    glc.train(make_live_config(recordings, tmp_path / "first", *overrides))
    assert list(tmp_path.glob("cache/features/*"))
    original_forward = TimmBackbone.forward

    def forward_blank_frames_only(backbone, frames):
        assert not frames.any()  # the constructor encodes one blank frame
        return original_forward(backbone, frames)

    monkeypatch.setattr(TimmBackbone, "forward", forward_blank_frames_only)
    monkeypatch.setattr(VideoFrameSource, "read", None)
    monkeypatch.setattr("glc.video.stream_frames", None)
    glc.train(make_live_config(recordings, tmp_path / "second", *overrides))
    assert_same_weights(tmp_path / "first", tmp_path / "second")


def test_corrupt_cache_entry_is_rebuilt(recordings):
    model = build_randomized_live_model()
    cfg = make_live_config(recordings)
    dataset, _ = build_feature_datasets(cfg, model)
    expected = dataset[0, 0].features
    path = dataset.entries[0].path
    content = path.read_bytes()

    truncated = content[:-100]
    bit_flipped = content[:500] + bytes([content[500] ^ 1]) + content[501:]
    for corrupt_content in (truncated, bit_flipped):
        path.write_bytes(corrupt_content)
        dataset, _ = build_feature_datasets(cfg, model)
        assert torch.equal(dataset[0, 0].features, expected)
        assert path.read_bytes() == content


def test_cache_key_depends_on_framing_weights_and_video(recordings, tmp_path):
    root = shutil.copytree(recordings, tmp_path / "data")
    model = build_randomized_live_model()

    def read_first_features(*overrides):
        dataset, _ = build_feature_datasets(make_live_config(root, "unused", *overrides), model)
        return dataset[0, 0].features.numpy().tobytes()

    features = {read_first_features(), read_first_features("DATA.FRAMING", "center_crop")}
    model.backbone.model.norm.bias.data += 1
    features.add(read_first_features())
    for name in ("video.mp4", "gaze.csv"):
        shutil.copy(root / "test/synthetic_test_000" / name, root / "train/synthetic_train_000")
    features.add(read_first_features())
    assert len(features) == 4


@pytest.mark.parametrize(
    ("limit_gb", "free_bytes", "message"),
    [(1e-3, 1e12, "FEATURE_CACHE_GB is 0.001"), (20, 0, "only 0 GB can be written")],
)
def test_training_is_the_same_if_features_do_not_fit(
    recordings, tmp_path, monkeypatch, log_capture, limit_gb, free_bytes, message
):
    overrides = ["DATA.VAL_LEAST_CLIPS", 0]
    glc.train(make_live_config(recordings, tmp_path / "cached", *overrides))
    shutil.rmtree(tmp_path / "cache/features")

    usage = shutil.disk_usage(tmp_path)._replace(free=free_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    overrides += ["DATA.FEATURE_CACHE_GB", limit_gb]
    glc.train(make_live_config(recordings, tmp_path / "uncached", *overrides))
    assert_same_weights(tmp_path / "cached", tmp_path / "uncached")
    cached_scores, uncached_scores = (
        [record["f1"] for record in read_log_records(tmp_path / name, "val")]
        for name in ("cached", "uncached")
    )
    assert cached_scores
    assert uncached_scores == cached_scores
    assert message in log_capture.text
    assert not list(tmp_path.glob("cache/features/*"))


def test_uncached_features_from_workers_match_cached_features(recordings):
    model = build_randomized_live_model()
    requests = [BatchRequest(epoch, [0, 1]) for epoch in range(3)]

    def load_features(*overrides):
        dataset, _ = build_feature_datasets(make_live_config(recordings, "x", *overrides), model)
        batches = load_batches(dataset, requests, torch.device("cpu"))
        return torch.cat([batch.features for batch, _ in batches])

    actual = load_features("DATA.FEATURE_CACHE_GB", 1e-6, "DATA_LOADER.NUM_WORKERS", 1)
    torch.testing.assert_close(actual, load_features())
